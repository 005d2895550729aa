import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import i0e, ndtr

import scorejax as sj


def circle(u):
    return jnp.array([jnp.cos(2 * jnp.pi * u[0]), jnp.sin(2 * jnp.pi * u[0])])


def circle_log_density(x, std):
    radius = jnp.linalg.norm(x)
    exponent = -((radius - 1) ** 2) / (2 * std**2)
    return exponent + jnp.log(i0e(radius / std**2) / (2 * jnp.pi * std**2))


def square_log_density(x, std):
    return jnp.sum(jnp.log(ndtr(x / std) - ndtr((x - 1) / std)))


@pytest.mark.parametrize(
    ("g", "d", "exact"), [(circle, 1, circle_log_density), (lambda u: u, 2, square_log_density)]
)
def test_matches_closed_form_at_every_sigma(x64, g, d, exact):
    prior = sj.NoisyManifold(g, d, 0.05)

    @jax.jit
    def evaluate(x, sigma):
        std = jnp.hypot(0.05, sigma)
        actual = prior.log_density(x, sigma), prior.score(x, sigma), sj.hessian(prior, x, sigma)
        return actual, (exact(x, std), jax.grad(exact)(x, std), jax.hessian(exact)(x, std))

    for sigma in (0.0, 0.1, 3.0):
        for actual, expected in zip(*evaluate(np.array([0.55, 0.9]), sigma), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def test_ou_score_matches_contracted_manifold():
    prior = sj.NoisyManifold(circle, 1, 0.1)
    x = np.array([0.3, 0.6], np.float32)
    t = 0.2
    decay = float(np.exp(-t))
    std = float(np.sqrt((0.1 * decay) ** 2 + 1 - decay**2))
    expected = jax.jit(jax.grad(lambda x: circle_log_density(x / decay, std / decay)))(x)
    np.testing.assert_allclose(jax.jit(sj.ou_score)(prior, x, t), expected, rtol=1e-4)


def test_moments_and_samples_match_closed_form(key):
    prior = sj.NoisyManifold(lambda u: u, 2, 0.1)
    keys = jax.random.split(key, 40_000)
    np.testing.assert_allclose(prior.mean, 0.5, atol=1e-6)
    np.testing.assert_allclose(prior.covariance, (1 / 12 + 0.01) * np.eye(2), atol=1e-6)
    samples = jax.jit(jax.vmap(lambda key: prior.sample(key, 0.2)))(keys)
    variance = 1 / 12 + 0.05
    np.testing.assert_allclose(samples.mean(0), 0.5, atol=4 * np.sqrt(variance / len(keys)))
    np.testing.assert_allclose(samples.var(0), variance, rtol=4 * np.sqrt(2 / len(keys)))


def test_smooth_map_is_bounded_with_power_law_spectrum(key):
    u = np.linspace(0, 2, 64, endpoint=False)[:, None]
    points = jax.jit(lambda: jax.vmap(sj.smooth_map(key, 1, 200, 1.5))(u))()
    assert np.linalg.norm(points, axis=1).max() <= 1
    amplitudes = np.linalg.norm(np.fft.rfft(points, axis=0), axis=1)[1:17]
    exponent, _ = np.polyfit(np.log(np.arange(1, 17)), np.log(amplitudes), 1)
    assert exponent == pytest.approx(-2, abs=0.06)


@pytest.mark.parametrize(
    ("g", "d", "noise_std", "message"),
    [
        (circle, 0, 0.1, "d must"),
        (circle, 1, 0.0, "noise_std"),
        (circle, 1, 1e-6, "limit"),
        (lambda u: u[0], 1, 0.1, "shape"),
        (lambda u: 1 / u, 1, 0.1, "finite"),
    ],
)
def test_invalid_arguments_raise(g, d, noise_std, message):
    with pytest.raises(ValueError, match=message):
        sj.NoisyManifold(g, d, noise_std)


@pytest.mark.parametrize("alpha", [2, 3])
def test_lemma_3_2_inequalities(key, alpha):
    """Use sinusoids of period down to far below `std`, where the second bound is nearly tight."""
    dim = 2
    std = 0.2
    prior = sj.NoisyManifold(circle, 1, std)
    points = jax.jit(jax.vmap(prior.sample))(jax.random.split(key, 4000))

    @jax.jit
    def compute_ratios(frequencies):
        def h(x):
            return jnp.sin(frequencies @ x + 1)

        seminorms = {k: sj.sobolev_seminorms(h, points, k).sum() for k in (0, 1, alpha)}
        divergence = jnp.mean(jax.vmap(lambda x: sj.divergence(h, x))(points) ** 2)
        highest_order = std ** (2 * alpha) * seminorms[alpha]
        factor = alpha / std**2 * seminorms[0] ** (1 - 1 / alpha)
        divergence_bound = factor * dim * (seminorms[0] + highest_order) ** (1 / alpha)
        gradient_bound = factor * dim ** (1 - 1 / alpha)
        gradient_bound *= (dim * seminorms[0] + highest_order) ** (1 / alpha)
        return divergence / divergence_bound, seminorms[1] / gradient_bound

    rng = np.random.default_rng(0)
    scales = np.geomspace(0.1, 100, 30)
    ratios = np.array([compute_ratios(scale * rng.normal(size=(2, 2))) for scale in scales])
    assert ratios.max() <= 1
    assert ratios.max(0).min() > 0.1
