"""Inverse problems of any shape: operators, noise models, likelihoods and algorithms."""
