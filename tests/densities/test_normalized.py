import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from scorejax.densities.normalized import normalize_energy
from scorejax.priors.adapters import as_prior

pytestmark = pytest.mark.optimized

NOISE_STD = 0.1


def compute_log_density(x):
    """Five standard normals, then the square of each plus a little noise."""
    u, v = jnp.split(x, 2)
    return -jnp.sum(u**2) / 2 - jnp.sum((v - (u**2 - 1) / 2) ** 2) / (2 * NOISE_STD**2)


def test_constant_and_samples_of_thin_curved_density(key):
    density = normalize_energy(key, as_prior(compute_log_density, is_log_density=True), 10)
    assert density.log_constant == pytest.approx(5 * np.log(2 * np.pi * NOISE_STD), abs=0.25)
    u, v = np.split(
        np.asarray(jax.jit(jax.vmap(density.sample))(jax.random.split(key, 2000))), 2, 1
    )
    assert stats.kstest((v - (u**2 - 1) / 2).ravel() / NOISE_STD, "norm").statistic < 0.03
    assert stats.kstest(u.ravel(), "norm").statistic < 0.05
