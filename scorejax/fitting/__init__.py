"""Density and score estimation for a table of samples.

Each layer imports only from those before it: `statistics` has the numerical methods; the modules
here have the input handling, the estimator interface and model selection; `estimators` has the
built-in estimators.
"""
