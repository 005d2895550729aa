"""Normalized densities, and the bijectors from which `fit` builds them."""
