import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp, softmax
from scipy.stats import multivariate_normal

import scorejax as sj


def sample_parameters(seed, num_components=3, dim=4):
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(num_components, dim, dim))
    covariances = factors @ factors.mT / dim + 0.2 * np.eye(dim)
    weights = rng.dirichlet(np.full(num_components, 3.0))
    return weights, rng.normal(size=(num_components, dim)), covariances


@jax.jit
def compute_log_density_and_score(prior, x, sigma):
    return prior.log_density(x, sigma), prior.score(x, sigma)


@pytest.mark.parametrize("sigma", [0.0, 1e-3, 0.7])
@pytest.mark.parametrize("scales", [np.ones(4), np.array([1.0, 1e-3, 1e3, 0.1])])
@pytest.mark.parametrize("seed", range(3))
def test_matches_scipy_for_any_column_scales(seed, scales, sigma):
    weights, means, covariances = sample_parameters(seed)
    prior = sj.GaussianMixture(weights, means * scales, covariances * np.outer(scales, scales))
    noisy_scales = np.hypot(scales, sigma)
    x = np.random.default_rng(seed).normal(size=4)
    means = means * scales / noisy_scales
    covariances = covariances * np.outer(scales, scales) + sigma**2 * np.eye(4)
    covariances /= np.outer(noisy_scales, noisy_scales)
    logits = np.log(weights) + [
        multivariate_normal(*part).logpdf(x) for part in zip(means, covariances, strict=True)
    ]
    expected = softmax(logits) @ np.linalg.solve(covariances, (means - x)[..., None])[..., 0]

    value, score = compute_log_density_and_score(prior, x * noisy_scales, sigma)
    np.testing.assert_allclose(value, logsumexp(logits) - np.log(noisy_scales).sum(), rtol=1e-5)
    np.testing.assert_allclose(score * noisy_scales, expected, atol=1e-4)


@pytest.mark.parametrize("sigma", [0.0, 0.5])
def test_covariance_gradient_with_repeated_eigenvalues(sigma):
    x = np.array([0.3, -1.0, 2.0], np.float32)

    def log_density(covariance):
        return sj.GaussianMixture([1], np.zeros((1, 3)), covariance[None]).log_density(x, sigma)

    variance = 2 + sigma**2
    expected = (np.outer(x, x) / variance**2 - np.eye(3) / variance) / 2
    np.testing.assert_allclose(jax.jit(jax.grad(log_density))(2 * jnp.eye(3)), expected, atol=1e-6)


def test_samples_match_moments(key):
    prior = sj.GaussianMixture(*sample_parameters(0))
    keys = jax.random.split(key, 40_000)
    samples = jax.jit(jax.vmap(lambda key: prior.sample(key, 0.5)))(keys)
    covariance = prior.covariance + 0.25 * np.eye(4)
    standard_error = np.sqrt(covariance.max() / len(keys))
    np.testing.assert_allclose(samples.mean(0), prior.mean, atol=4 * standard_error)
    np.testing.assert_allclose(np.cov(samples.T), covariance, atol=10 * standard_error)


def test_trained_mixture_remains_normalized(key):
    mixing = np.array([[1, 1], [0, 0.3]], "f")
    data = np.random.default_rng(0).normal(size=(500, 2)).astype("f") @ mixing
    initial = sj.GaussianMixture([1, 1], [[-1, 0], [1, 0]], [np.eye(2)] * 2)
    loss = eqx.Partial(sj.dsm_loss, sigma=0.2)
    prior, _ = sj.train(key, initial, loss, optax.adam(0.02), data, num_steps=300)
    x = np.array([0.3, -0.4], "f")
    np.testing.assert_allclose(prior.score(x, 0.0), prior.score(x, 1e-6), rtol=1e-3)
    grid = np.stack(np.meshgrid(*[np.arange(-7, 7, 0.05, "f")] * 2), -1).reshape(-1, 2)
    assert np.exp(jax.vmap(prior.log_density)(grid)).sum() * 0.05**2 == pytest.approx(1, abs=1e-3)


def test_accepts_integer_lists_and_zero_weight():
    prior = sj.GaussianMixture([2, 0], [[1], [5]], [[[4]], [[1]]])
    _, score = compute_log_density_and_score(prior, np.array([3.0]), 0.0)
    np.testing.assert_allclose(score, [-0.5])


@pytest.mark.parametrize(
    ("weights", "means", "covariances", "message"),
    [
        ([1], [0, 0], [np.eye(2)], "must have shape"),
        ([1, 1], [[0, 0]], [np.eye(2)], "must have shape"),
        ([1], [[0, 0]], [[1, 1]], "must have shape"),
        ([-1], [[0, 0]], [np.eye(2)], "weights"),
        ([0], [[0, 0]], [np.eye(2)], "weights"),
        ([1], [[0, np.nan]], [np.eye(2)], "means"),
        ([1], [[0, 0]], [[[1, 2], [2, 1]]], "positive definite"),
        ([1], [[0, 0]], [[[1, 0], [0, 0]]], "positive definite"),
        ([1], [[0, 0]], [[[1, 0], [0.5, 1]]], "symmetric"),
    ],
)
def test_invalid_parameters_raise(weights, means, covariances, message):
    with pytest.raises(ValueError, match=message):
        sj.GaussianMixture(weights, means, covariances)
