import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS

import scorejax as sj
from scorejax.fitting.mcmc_samples import compute_model_scores, read_named_samples
from scorejax.fitting.validation import as_float_table

pytestmark = pytest.mark.optimized


def run_model():
    log_rate = jnp.log(numpyro.sample("rate", dist.Gamma(3.0, 2.0)))
    numpyro.sample("x", dist.Normal(jnp.sin(2 * log_rate), 0.3))


def compute_log_density(z):
    """The model's log density in its unconstrained coordinates."""
    return 3 * z[0] - 2 * jnp.exp(z[0]) - (z[1] - jnp.sin(2 * z[0])) ** 2 / 0.18


@pytest.fixture(scope="module")
def mcmc():
    mcmc = MCMC(NUTS(run_model), num_warmup=300, num_samples=1000, progress_bar=False)
    with jax.numpy_dtype_promotion("standard"):
        mcmc.run(jax.random.key(0))
    return mcmc


def test_model_scores_include_the_jacobian_and_the_tails(mcmc, rng):
    table, sites = read_named_samples(mcmc, None, None)
    rows, _ = as_float_table(table)
    points, scores = compute_model_scores(mcmc, sites, rows, rng)
    expected = jax.jit(jax.vmap(jax.grad(compute_log_density)))(points)
    np.testing.assert_allclose(scores, expected, rtol=1e-3, atol=1e-3)
    assert np.all(np.ptp(points, axis=0) > np.ptp(rows, axis=0))


def test_fit_regresses_on_the_scores_of_a_run(mcmc, key, error):
    estimators = [sj.GaussianEstimator(), sj.NetworkEstimator()]
    prior, history = sj.fit(key, mcmc, estimators=estimators, num_steps=1000)
    assert "known scores" in history.descriptions[history.chosen]
    rows, _ = as_float_table(read_named_samples(mcmc, None, None)[0])
    assert error(prior.unconstrained, compute_log_density, rows) < 0.005


def test_no_network_is_trained_if_a_closed_form_matches_the_scores(key, rng):
    rows = rng.normal(size=(2000, 2))
    estimators = [sj.GaussianEstimator(), sj.NetworkEstimator()]
    _, history = sj.fit(key, rows, scores=-rows, estimators=estimators)
    assert "network" not in history.descriptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scores": np.ones((20, 2))}, "scores must have shape"),
        ({"scores": np.full((50, 2), np.nan)}, "In `scores`"),
        ({"scores": np.ones((50, 2)), "sigma": 0.1}, "Omit sigma"),
    ],
)
def test_invalid_scores_raise(key, rng, options, message):
    with pytest.raises(ValueError, match=message):
        sj.fit(key, rng.normal(size=(50, 2)), **options)
