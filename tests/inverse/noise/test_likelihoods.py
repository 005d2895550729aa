import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import scorejax as sj

rng = np.random.default_rng(0)
KERNEL = rng.random((4, 3))
SAMPLED = rng.random((7, 5)) < 0.4


def test_noise_free_prox_projects_onto_observed():
    y = np.where(SAMPLED, 1.0, np.nan)
    likelihood = sj.GaussianLikelihood(y, sj.Mask(SAMPLED), 0.0)
    np.testing.assert_array_equal(
        likelihood.prox(np.full((7, 5), 3.0), 0.1), np.where(SAMPLED, 1, 3)
    )
    with pytest.raises(ValueError, match="prox=True"):
        likelihood.gradient(y)


def test_likelihoods_equal_negative_log_densities(x64):
    x = rng.random((7, 5))
    y = rng.random((7, 5))
    counts = rng.poisson(3, (7, 5))
    gaussian = sj.GaussianLikelihood(y, sj.Mask(SAMPLED), 0.3)
    assert gaussian(x) == pytest.approx(-stats.norm(x, 0.3).logpdf(y)[SAMPLED].sum())
    poisson = sj.PoissonLikelihood(counts, peak=5)
    assert poisson(x) == pytest.approx(-stats.poisson(5 * x).logpmf(counts).sum())
    speckle = sj.FisherTippettLikelihood(y, 2.5)
    assert speckle(x) == pytest.approx(-stats.loggamma(2.5, x - np.log(2.5)).logpdf(y).sum())


class Quartic(sj.AbstractLikelihood):
    y: jax.Array

    def __call__(self, x):
        return 50 * jnp.sum((x - self.y) ** 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda y: sj.PoissonLikelihood(np.ceil(20 * y), peak=20),
        lambda y: sj.PoissonLikelihood(np.ceil(20 * y), sj.Blur(KERNEL, "circular"), 20),
        lambda y: sj.FisherTippettLikelihood(y, 3),
        Quartic,
        lambda y: sj.GaussianLikelihood(y, sj.Blur(KERNEL) @ jnp.exp, 0.1),
        lambda y: sj.GaussianLikelihood(y, lambda x: x + x**3, 0.1),
    ],
)
def test_prox_equals_scipy_minimizer(x64, make):
    y, z = rng.uniform(0.3, 1, (2, 5, 4))
    likelihood = make(y)
    cost = jax.jit(
        jax.value_and_grad(
            lambda x: likelihood(x.reshape(5, 4)) + ((x - z.ravel()) ** 2).sum() / 0.1
        )
    )
    expected = optimize.minimize(cost, z.ravel(), jac=True, tol=1e-10).x
    x, converged = likelihood.solve(*map(jnp.asarray, (z, 0.05, z)))
    np.testing.assert_allclose(x.ravel(), expected, atol=1e-5)
    assert converged


@pytest.mark.parametrize(
    "make",
    [
        lambda y: sj.GaussianLikelihood(y, lambda x: jnp.cumsum(x, 0), 0.3),
        lambda y: sj.GaussianLikelihood(y, lambda x: x + x**3, 0.3),
        lambda y: sj.PoissonLikelihood(20 * y, sj.Blur(KERNEL, "circular"), 20),
        Quartic,
    ],
)
def test_prox_gradient_equals_finite_differences(x64, make):
    y, z, dy, dz = np.random.default_rng(0).uniform(0.3, 1, (4, 5, 4))

    def value(t):
        return jnp.sum(make(y + t * dy).prox(z + t * dz, 0.05) ** 2)

    assert_exportable_derivative(value)


@pytest.mark.parametrize("row_count", [3, 9])
@pytest.mark.parametrize("noise_std", [0.0, 0.3])
def test_prox_is_differentiable_in_operator(x64, row_count, noise_std):
    matrix, change = np.random.default_rng(0).normal(size=(2, row_count, 5))

    def value(t):
        y = jnp.arange(row_count, dtype=float)
        likelihood = sj.GaussianLikelihood(y, lambda x: (matrix + t * change) @ x, noise_std)
        return jnp.sum(likelihood.prox(jnp.ones(5), 0.05) ** 2)

    assert_exportable_derivative(value)


def assert_exportable_derivative(function):
    """Compare the derivative at 0 with finite differences. An export rejects host callbacks."""
    value_and_grad = jax.jit(jax.value_and_grad(function))
    (forward, _), (backward, _), (_, derivative) = map(value_and_grad, (1e-3, -1e-3, 0.0))
    assert derivative == pytest.approx(float(forward - backward) / 2e-3, rel=1e-3)
    assert (
        "callback" not in jax.export.export(value_and_grad, platforms=["cuda"])(0.0).mlir_module()
    )


@pytest.mark.parametrize("peak", [1e4, 1e6, 1e7, 1e9])
def test_poisson_prox_is_accurate_at_large_counts(peak):
    x = sj.PoissonLikelihood([0.3 * peak, 0.0], peak=peak).prox([0.3, 0.3], 1.0)
    np.testing.assert_allclose(x, [0.3, 0.0], rtol=1e-5)


def test_speckle_prox_is_accurate_at_extremes():
    residual, step = np.meshgrid(np.linspace(-40, 40, 41), np.logspace(-6, 4, 21))
    prox = jax.vmap(jax.vmap(sj.FisherTippettLikelihood(0.0, 1).prox))
    x = np.asarray(prox(-residual, step), float)
    newton_step = (step * (1 - np.exp(-x)) + x + residual) / (step * np.exp(-x) + 1)
    assert np.abs(newton_step).max() < 1e-4


def test_poisson_likelihood_is_finite_at_zero_rate():
    impulse = np.zeros((12, 12), "f")
    blur = sj.Blur(np.ones((3, 3)), "circular")
    impulse[5, 5] = 1
    likelihood = sj.PoissonLikelihood(np.round(np.abs(900 * blur(impulse))), blur, 900)
    assert np.isfinite(likelihood(impulse)) and np.isfinite(likelihood.gradient(impulse)).all()
    np.testing.assert_allclose(likelihood.prox(impulse, 1e-3), impulse, atol=0.1)


def test_solve_that_returns_array_raises():
    class ArraySolve(Quartic):
        def solve(self, z, step_size, guess):
            return z

    with pytest.raises(TypeError, match=r"ArraySolve.solve must return a Solution"):
        ArraySolve(jnp.zeros(2)).prox([0.0, 1.0], 1.0)


def test_prox_override_raises():
    with pytest.raises(TypeError, match=r"defines `prox`.*`solve`"):

        class CustomProx(Quartic):
            def prox(self, z, step_size, guess=None):
                return z
