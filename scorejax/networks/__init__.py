"""GELU networks that are priors, and their derivatives in closed form."""
