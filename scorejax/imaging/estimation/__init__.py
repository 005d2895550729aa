"""Estimation of the noise and the scale of an observation, in NumPy on the host."""
