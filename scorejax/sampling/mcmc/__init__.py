"""Langevin and Hamiltonian kernels for NumPyro's `MCMC`."""
