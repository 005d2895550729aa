"""The estimators from which `fit` selects a model."""
