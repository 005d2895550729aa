"""Priors: distributions that are defined by their score."""
