"""`reverse_sde`, `probability_flow` and `flow_log_likelihood` against closed forms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import scorejax as sj


@pytest.mark.parametrize("generate", [sj.reverse_sde, sj.probability_flow])
def test_samples_match_mixture(generate, key, bimodal_prior, assert_moments):
    x = np.asarray(jax.vmap(lambda key: generate(key, bimodal_prior))(jax.random.split(key, 3000)))
    is_positive_mode = x[:, 0] > 0
    assert stats.binomtest(int(is_positive_mode.sum()), len(x), 0.75).pvalue > 1e-3
    assert_moments(x[None, is_positive_mode], [2, 1], [0.04, 0.16])
    assert_moments(x[None, ~is_positive_mode], [-2, 0], [0.09, 0.04])


def test_log_likelihood_equals_log_density_at_any_scale(key, bimodal_prior, compilations):
    points = jax.vmap(bimodal_prior.sample)(jax.random.split(key, 8))
    for scale, sigma in [(1.0, 0.0), (1e-3, 0.0), (1e3, 500.0)]:
        covariances = scale**2 * bimodal_prior.covariances
        prior = sj.GaussianMixture(bimodal_prior.weights, scale * bimodal_prior.means, covariances)
        x = scale * points
        compilations.clear()
        actual = jax.vmap(partial(sj.flow_log_likelihood, prior, sigma=sigma))(x)
        assert scale == 1 or not compilations
        expected = jax.vmap(prior.log_density, (0, None))(x, sigma)
        np.testing.assert_allclose(actual, expected, atol=0.01)


def test_prior_without_moments_takes_them_as_arguments(key, assert_moments):
    prior = sj.from_score(lambda x, sigma: (3 - x) / (4 + sigma**2), sigma=(0.1, 2.0))
    with pytest.raises(ValueError, match="pass `mean` and `covariance`"):
        sj.reverse_sde(key, prior)
    with pytest.raises(ValueError, match="covariance must have shape"):
        sj.reverse_sde(key, prior, mean=jnp.zeros(3), covariance=jnp.ones(2))

    def sample(key):
        return sj.reverse_sde(key, prior, mean=jnp.full((2, 3), 3.0), covariance=4.0)

    assert_moments(jax.vmap(sample)(jax.random.split(key, 2000))[None], 3, 4.01)


@pytest.mark.parametrize("generate", [sj.reverse_sde, sj.probability_flow])
def test_insufficient_max_sigma_raises(generate, key, bimodal_prior):
    moments = {"mean": bimodal_prior.mean, "covariance": bimodal_prior.covariance}
    prior = sj.from_score(bimodal_prior.unchecked_score, sigma=(0.01, 0.5))
    with pytest.raises(ValueError, match=r"0.5, must be at least .* 1.8.*objective=\"dsm\""):
        jax.jit(lambda key: generate(key, prior, **moments))(key)
    with pytest.raises(ValueError, match="range of noise levels"):
        generate(key, sj.from_score(bimodal_prior.score), **moments)


def test_smallest_valid_max_sigma_preserves_mode_weights(key, bimodal_prior):
    moments = {"mean": bimodal_prior.mean, "covariance": bimodal_prior.covariance}
    prior = sj.from_score(bimodal_prior.unchecked_score, sigma=(0.01, 1.9))
    x = jax.vmap(lambda key: sj.reverse_sde(key, prior, **moments))(jax.random.split(key, 3000))
    assert abs(np.mean(x[:, 0] > 0) - 0.75) < 0.03


def test_sliced_log_likelihood_is_unbiased(key):
    prior = sj.GaussianMixture([1], [[0.0, 0.0]], [[[1.0, 0.8], [0.8, 1.0]]])
    x = np.float32([0.5, -0.2])
    estimate = jax.jit(jax.vmap(lambda key: sj.flow_log_likelihood(prior, x, key, num_slices=1)))
    values = np.asarray(estimate(jax.random.split(key, 400)))
    assert values.std() > 0.1
    assert values.mean() == pytest.approx(float(prior.log_density(x)), abs=float(values.std()) / 5)
