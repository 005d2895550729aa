"""Posteriors from simulations, against closed forms."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

import scorejax as sj

MATRIX = np.array([[1.0, 0.5], [0.0, 2.0], [1.0, -1.0]])


@pytest.fixture(autouse=True)
def close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def simulate_linear(seed, num_rows):
    rng = np.random.default_rng(seed)
    theta = rng.normal(size=(num_rows, 2))
    return theta, theta @ MATRIX.T + rng.normal(size=(num_rows, 3))


def compute_exact_posterior(observations):
    covariance = np.linalg.inv(np.eye(2) + len(observations) * MATRIX.T @ MATRIX)
    return stats.multivariate_normal(covariance @ MATRIX.T @ np.sum(observations, 0), covariance)


@pytest.fixture(scope="module")
def family():
    theta, x = simulate_linear(0, 6000)
    family, history = sj.fit(jax.random.key(0), theta, given=x, num_steps=200)
    assert history.chosen == "linear"
    assert "Chose 'linear'" in str(history)
    return family


def test_saved_posterior_matches_closed_form(key, family, tmp_path):
    x = np.array([1.0, -1.0, 2.0])
    point = np.array([1.0, -0.3])
    sj.save(tmp_path / "family", family)
    sj.save(tmp_path / "posterior", sj.load(tmp_path / "family").given(x))
    posterior = sj.load(tmp_path / "posterior")
    truth = compute_exact_posterior([x])
    precision = np.linalg.inv(truth.cov)
    np.testing.assert_allclose(posterior.log_density(point), truth.logpdf(point), atol=0.05)
    np.testing.assert_allclose(posterior.score(point), precision @ (truth.mean - point), atol=0.15)
    np.testing.assert_allclose(sj.hessian(posterior, point), -precision, atol=0.3)
    np.testing.assert_allclose(posterior.mean, truth.mean, atol=0.04)
    np.testing.assert_allclose(posterior.covariance, truth.cov, atol=0.02)
    np.testing.assert_array_equal(posterior.sample(key), family.given(x).sample(key))


def test_given_vmaps_over_observations(family):
    theta, x = simulate_linear(1, 5)
    actual = jax.jit(jax.vmap(lambda x, theta: family.given(x).score(theta)))(x, theta)
    expected = [family.given(row).score(point) for row, point in zip(x, theta, strict=True)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert jax.vmap(family.given)(x).novelty.shape == (5,)


@pytest.mark.parametrize("kernel", [NUTS, sj.BAOAB])
def test_given_all_sums_scores_of_observations(key, family, kernel, tmp_path):
    x = MATRIX @ [1.0, -0.5] + np.random.default_rng(2).normal(size=(12, 3))
    point = jnp.ones(2)
    sj.save(tmp_path / "pooled", family.given_all(x))
    pooled = sj.load(tmp_path / "pooled")
    truth = compute_exact_posterior(x)
    expected_score = sum(family.given(row).score(point) for row in x) - 11 * family.prior.score(
        point
    )
    np.testing.assert_allclose(pooled.score(point), expected_score, rtol=1e-4)
    assert not pooled.is_normalized
    assert not pooled.can_sample
    with jax.numpy_dtype_promotion("standard"):
        sampler = kernel(lambda: numpyro.sample("theta", sj.ScorePrior(pooled)))
        mcmc = MCMC(sampler, num_warmup=400, num_samples=2000, progress_bar=False)
        mcmc.run(key)
    samples = np.asarray(mcmc.get_samples()["theta"])
    std = np.sqrt(truth.cov.diagonal())
    np.testing.assert_allclose((samples.mean(0) - truth.mean) / std, 0, atol=0.25)
    np.testing.assert_allclose(samples.std(0) / std, 1, atol=0.12)


def test_outlying_observation_warns(family):
    assert (
        np.mean(jax.vmap(lambda x: family.given(x).novelty)(simulate_linear(3, 2000)[1]) > 1)
        < 0.005
    )
    for x in ([40.0, 0.0, 0.0], [5.0, -6.0, -5.0]):  # Each entry of the second is within its range.
        with pytest.warns(UserWarning, match="unlike any simulation"):
            assert np.isfinite(family.given(x).mean).all()


def test_calibration_rejects_only_overconfident_posterior(key, family):
    theta, x = simulate_linear(4, 500)
    calibration = sj.check_calibration(key, family, theta, x)
    assert calibration.is_calibrated
    assert "look calibrated" in str(calibration)
    assert calibration.information == pytest.approx(
        -np.linalg.slogdet(compute_exact_posterior([x[0]]).cov)[1] / 2, abs=0.15
    )
    assert len(calibration.figure.axes[0].lines) == len(calibration.ranks) == 3
    noisier = x + np.random.default_rng(5).normal(size=x.shape)
    assert not sj.check_calibration(key, family, theta, noisier).is_calibrated


@pytest.mark.optimized
def test_fit_learns_bimodal_bounded_and_constrained_parameters(key):
    rng = np.random.default_rng(0)
    theta = {"shift": rng.uniform(-2, 2, 4000), "rate": rng.gamma(2, size=4000)}
    squares = theta["shift"] ** 2 + rng.normal(0, 0.2, 4000)
    counts = rng.poisson(3 * theta["rate"])
    x = pd.DataFrame({"square": squares, "count": counts, "constant": 7.0})
    support = {"rate": dist.constraints.positive}
    family, history = sj.fit(key, theta, given=x, support=support, num_steps=500)
    assert history.weights["linear"] < 0.05
    posterior = family.given({"count": 10, "constant": 7, "square": 2.0})
    samples = jax.jit(jax.vmap(posterior.sample))(jax.random.split(key, 2000))
    assert stats.kstest(samples["rate"], stats.gamma(12, scale=1 / 4).cdf).statistic < 0.08
    assert stats.kstest(np.square(samples["shift"]), stats.norm(1.99, 0.2).cdf).statistic < 0.08
    assert abs(np.mean(samples["shift"] > 0) - 0.5) < 0.08
    at_bound = family.given(pd.Series({"square": 4.0, "count": 3, "constant": 7}))
    assert abs(jax.vmap(at_bound.sample)(jax.random.split(key, 500))["shift"]).max() < 2.01
    subset = {name: values[:300] for name, values in theta.items()}
    assert sj.check_calibration(key, family, subset, x[:300]).is_calibrated


def test_invalid_input_raises(key, family):
    theta, x = simulate_linear(0, 200)
    for options, message in [
        ({"given": x[1:]}, "one observation for each of the 200"),
        ({"given": np.where(x > 3, np.nan, x)}, "In `given`: data has NaN"),
        ({"given": x, "sigma": 0.1}, "adds no noise"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.fit(key, theta, **options)
    with pytest.raises(ValueError, match="at least 100 simulations"):
        sj.fit(key, theta[:50], given=x[:50])
    with pytest.raises(ValueError, match="fixed or discrete"):
        sj.fit(key, theta.round(), given=x)
    with pytest.raises(ValueError, match="given_all"):
        family.given(x)
    with pytest.raises(ValueError, match="NaN"):
        family.given([0.0, np.nan, 0.0])
    with pytest.raises(ValueError, match="number of observations"):
        family.given_all(x[:0])
