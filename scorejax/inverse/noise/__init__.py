"""Noise models and likelihoods."""
