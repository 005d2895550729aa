import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from scorejax.sbi.mixture_density_network import Architecture, init_network


@pytest.mark.parametrize("dim", [1, 2, 3, 6])
def test_log_density_matches_samples(key, dim):
    rng = np.random.default_rng(dim)
    architecture = Architecture(width=8, depth=1, max_components=1, max_outputs=0, output_gain=1.0)

    def perturb(array):
        return array + jnp.asarray(0.1 * rng.normal(size=array.shape), float)

    network = jax.tree.map(perturb, init_network(rng, 2, dim, architecture))
    mixture = network(jnp.ones(2))
    assert len(np.unique(np.asarray(mixture.couplings))) == dim * (dim - 1) // 2 + 1
    samples = np.asarray(jax.vmap(mixture.sample)(jax.random.split(key, 50_000)))
    expected = stats.multivariate_normal(samples.mean(0), np.cov(samples.T)).logpdf(samples[:20])
    np.testing.assert_allclose(jax.vmap(mixture.log_density)(samples[:20]), expected, atol=0.15)
