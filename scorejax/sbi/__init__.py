"""Simulation-based inference by neural posterior estimation, with mixture density networks."""
