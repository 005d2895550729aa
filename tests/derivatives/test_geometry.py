import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj


def circle(u):
    return jnp.array([jnp.cos(2 * jnp.pi * u[0]), jnp.sin(2 * jnp.pi * u[0]), 0.0])


@pytest.mark.parametrize(("g", "d"), [(circle, 1), (lambda u: jnp.append(u, u[0] * u[1]), 2)])
def test_local_dimension_matches_manifold(g, d):
    prior = sj.NoisyManifold(g, d, 0.05)
    x = g(np.full(d, 0.4, np.float32)) + 0.03
    assert jax.jit(sj.local_dimension)(prior, x) == d
    assert jax.jit(sj.local_dimension)(prior, x, 0.12, noise_std=0.13) == d


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_find_mode_of_anisotropic_mixture_from_distant_points(scale):
    means = np.array([[-3.0, 0], [3, 1]])
    prior = sj.GaussianMixture([1, 2], scale * means, [scale**2 * np.diag([0.5, 1e-3])] * 2)
    initial_points = scale * np.array([[-9.0, -2], [-2, 0.1], [30, 4]])
    result = jax.vmap(sj.find_mode, (None, 0))(prior, initial_points)
    np.testing.assert_allclose(result.x / scale, means[[0, 0, 1]], atol=1e-3)
    assert result.converged.all()


def test_find_mode_does_not_converge_at_saddle():
    result = sj.find_mode(lambda x: jnp.array([1.0, -1.0]) * x, np.zeros(2))
    assert not result.converged
    np.testing.assert_array_equal(result.x, 0)


def test_find_ridge_projects_onto_circle(key):
    prior = sj.NoisyManifold(circle, 1, 0.05)
    initial_points = jax.jit(jax.vmap(prior.sample))(jax.random.split(key, 50))
    result = jax.vmap(sj.find_ridge, (None, 0))(prior, initial_points)
    directions = np.asarray(initial_points) * [1, 1, 0]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    np.testing.assert_allclose(result.x, (1 - 0.05**2 / 2) * directions, atol=1e-3)
    assert result.converged.all()


def test_denoised_moments_match_gaussian_posterior():
    clean_covariance = np.array([[2.0, 0.6], [0.6, 0.5]])
    y = np.array([1.0, -1.0])
    covariance = np.linalg.inv(np.linalg.inv(clean_covariance) + np.eye(2) / 0.25)
    noisy = sj.GaussianMixture([1], [[0, 0]], [clean_covariance + 0.25 * np.eye(2)])
    clean = sj.GaussianMixture([1], [[0, 0]], [clean_covariance])
    for prior, sigma in ((noisy, 0.0), (clean, 0.5)):
        moments = jax.jit(sj.denoised_moments)(prior, y, 0.5, sigma)
        np.testing.assert_allclose(moments[0], covariance @ y / 0.25, atol=1e-5)
        np.testing.assert_allclose(moments[1], covariance, atol=1e-5)
