"""Priors in NumPyro models, MCMC kernels, and generation by reverse diffusion."""
