"""The estimate of the inverse mass matrix from draws and their gradients."""

import jax.numpy as jnp
import numpy as np
import pytest

from scorejax.sampling.mcmc.mass_matrix import fit_scale


@pytest.mark.parametrize("seed", range(3))
def test_dense_fit_is_exact_for_gaussian_with_few_draws(seed):
    rng = np.random.default_rng(seed)
    true_scale = rng.normal(size=(4, 4)) * 10 ** rng.uniform(-2, 2, (4, 1))
    noise = rng.normal(size=(12, 4))
    positions = jnp.asarray(noise @ true_scale.T)
    gradients = jnp.asarray(noise @ np.linalg.inv(true_scale))
    is_held_out = np.arange(12)[:, None] < 3
    scale, inverse_transpose = fit_scale(
        jnp.eye(4), positions, gradients, jnp.zeros(4), is_held_out
    )
    whitened = np.linalg.solve(true_scale, scale)
    np.testing.assert_allclose(whitened @ whitened.T, np.eye(4), atol=0.02)
    np.testing.assert_allclose(scale.T @ inverse_transpose, np.eye(4), atol=1e-3)
