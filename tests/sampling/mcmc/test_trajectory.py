"""Hamiltonian Monte Carlo, which is `BAOAB`'s default, with and without a log density."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.diagnostics import effective_sample_size

import scorejax as sj

parametrize_density = pytest.mark.parametrize(
    "has_density", [True, False], ids=["density", "score"]
)


def make_model(log_density, dim, has_density):
    """Return a model of `log_density`, which exposes only its gradient unless `has_density`."""

    def model():
        if has_density:
            x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (dim,)))
            numpyro.factor("target", log_density(x))
        else:
            numpyro.sample("x", sj.ScorePrior(sj.from_score(jax.grad(log_density), shape=(dim,))))

    return model


@parametrize_density
@pytest.mark.parametrize(
    ("log_density", "mean", "variance"),
    [
        (lambda x: -abs(x).sum(), 0, 2),
        # The mean and variance of the logarithm of Gamma(0.7) are digamma(0.7) and trigamma(0.7).
        (lambda x: jnp.sum(0.7 * x - jnp.exp(x)), -1.22002, 2.83405),
    ],
    ids=["laplace", "log_gamma"],
)
def test_moments_match_non_gaussian_target(log_density, mean, variance, has_density, run_mcmc):
    mcmc = run_mcmc(sj.BAOAB(make_model(log_density, 1, has_density)), num_samples=40_000)
    x = mcmc.get_samples()["x"]
    fields = mcmc.get_extra_fields()
    assert x.mean() == pytest.approx(mean, abs=0.05)
    assert x.std() == pytest.approx(variance**0.5, rel=0.03)
    assert not fields["diverging"].any()
    assert fields["bias"][-1] == 0 if has_density else 0 < fields["bias"][-1] < 0.03


@parametrize_density
@pytest.mark.optimized
def test_moments_match_funnel(has_density, run_mcmc, assert_moments):
    def log_density(x):
        return -(x[0] ** 2) / 8 - 2 * x[0] - jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) / 2

    mcmc = run_mcmc(sj.BAOAB(make_model(log_density, 5, has_density)), num_samples=10_000)
    assert_moments(mcmc.get_samples(group_by_chain=True)["x"][..., 0], 0, 4)


@parametrize_density
@pytest.mark.parametrize("dim", [10, 1000], ids=["dense", "low_rank"])
@pytest.mark.optimized
def test_effective_sample_size_on_ill_conditioned_gaussian(dim, has_density, run_mcmc):
    rng = np.random.default_rng(dim)
    axes, _ = np.linalg.qr(rng.normal(size=(dim, 2)))
    stds = np.array([0.03, 20])
    scales = 10 ** rng.uniform(-2, 2, dim)

    def log_density(x):
        projected = (x / scales) @ axes
        residual = projected @ projected - jnp.sum((x / scales) ** 2)
        return (residual - jnp.sum((projected / stds) ** 2)) / 2

    kernel = sj.BAOAB(make_model(log_density, dim, has_density))
    mcmc = run_mcmc(kernel, num_warmup=1000, num_samples=1000, extra_fields=("num_steps",))
    projected = (np.asarray(mcmc.get_samples()["x"]) / scales) @ axes
    np.testing.assert_allclose(projected.std(0), stds, rtol=0.12)
    assert effective_sample_size(projected[None]).min() > 300
    assert mcmc.get_extra_fields()["num_steps"].mean() < (10 if dim == 10 else 200)


def test_infinite_barrier_is_respected_and_reported(run_mcmc, assert_moments):
    def log_density(x):
        return jnp.where(x > 0, -(x**2) / 2, -jnp.inf).sum()

    mcmc = run_mcmc(sj.BAOAB(make_model(log_density, 1, has_density=True)), num_samples=5000)
    assert_moments(mcmc.get_samples()["x"][None], (2 / np.pi) ** 0.5, 1 - 2 / np.pi)
    assert mcmc.get_extra_fields()["diverging"].any()


@pytest.mark.optimized
def test_snore_gradient_matches_closed_form(score_only_prior, run_mcmc):
    def model():
        x = numpyro.sample("x", sj.ScorePrior(score_only_prior, sigma=0.5, gradient="snore"))
        numpyro.sample("y", dist.Normal(x, 1.0), obs=jnp.ones(2))

    x = run_mcmc(sj.BAOAB(model)).get_samples()["x"]
    # The posterior's mean and variance are equal, since the observation is 1.
    np.testing.assert_allclose([x.mean(), x.var()], 1 / (1 + 1 / 1.25), rtol=0.05)
