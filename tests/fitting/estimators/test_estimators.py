"""Tests of each estimator on a distribution that suits it, and of `fit`'s selection among them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from matplotlib import pyplot as plt
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal
from scipy import stats

import scorejax as sj
from scorejax.fitting.batching import compute_log_densities

# Each `sample_*` function returns rows, and their log density up to a constant.


def sample_funnel(rng, num_rows):
    log_variance = 2 * rng.normal(size=num_rows)
    rows = np.c_[np.exp(log_variance / 2) * rng.normal(size=num_rows), log_variance]
    return rows, lambda x: -(x[1] ** 2) / 8 - x[1] / 2 - jnp.exp(-x[1]) * x[0] ** 2 / 2


def sample_student(rng, num_rows):
    rows = stats.multivariate_t([1, 2], df=3).rvs(num_rows, rng)
    return rows, lambda x: -2.5 * jnp.log1p(((x[0] - 1) ** 2 + (x[1] - 2) ** 2) / 3)


def sample_mixed_sources(rng, num_rows):
    def log_density(x):
        sources = jnp.stack([x[0] + x[1], x[0] - x[1]])
        return -jnp.sum(sources + jnp.exp(-sources))

    return rng.gumbel(size=(num_rows, 2)) @ np.array([[1, 1], [1, -1]]) / 2, log_density


def sample_log_normal(rng, num_rows):
    def log_density(x):
        a, b = jnp.log(x)
        return -(a**2) / 0.5 - (b - a) ** 2 / 0.18 - a - b

    return np.exp(np.cumsum(rng.normal(0, [0.5, 0.3], (num_rows, 2)), 1)), log_density


def sample_positive_banana(rng, num_rows):
    def log_density(x):
        return -(x[0] ** 2) / 2 - (jnp.log(x[1]) - jnp.cos(x[0])) ** 2 / 0.5 - jnp.log(x[1])

    a = rng.normal(size=num_rows)
    return np.c_[a, np.exp(rng.normal(np.cos(a), 0.5))], log_density


def sample_modulated_gaussian(rng, num_rows):
    def energy(x):
        return 1.5 + 1.5 * jnp.sin(2.5 * (x[0] + x[1]))

    proposals = rng.normal(size=(10 * num_rows, 2))
    is_accepted = rng.random(len(proposals)) < np.exp(-energy(proposals.T))
    return proposals[is_accepted][:num_rows], lambda x: -x @ x / 2 - energy(x)


def sample_coupled_wells(rng, num_rows):
    def log_density(x):
        return x[0] * x[1] - (x[0] ** 2 - 1) ** 2 - x[1] ** 4 / 2

    proposals = rng.uniform(-2.5, 2.5, (30 * num_rows, 2))
    is_accepted = rng.random(len(proposals)) < np.exp(log_density(proposals.T) - 1)
    return proposals[is_accepted][:num_rows], log_density


CASES = {
    "conditionals": (sample_funnel, sj.ConditionalsEstimator()),
    "elliptical": (sample_student, sj.EllipticalEstimator()),
    "sources": (sample_mixed_sources, sj.SourcesEstimator()),
    "copula": (sample_log_normal, sj.CopulaEstimator()),
    "unconstrained conditionals": (
        sample_positive_banana,
        sj.UnconstrainedEstimator(sj.ConditionalsEstimator()),
    ),
    "field": (sample_coupled_wells, sj.FieldEstimator()),
    "network": (sample_modulated_gaussian, sj.NetworkEstimator()),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.optimized
def test_estimator_fits_normalized_density(name, key, rng, draw, error, tmp_path):
    sample_rows, estimator = CASES[name]
    rows, log_density = sample_rows(rng, 4500 if name == "network" else 2500)
    rows, test_points = np.split(rows, [-500])
    prior, history = sj.fit(key, rows, estimators=[sj.GaussianEstimator(), estimator])
    assert history.chosen == name
    assert f"Chose {name!r}" in str(history)
    assert prior.is_normalized
    assert prior.can_sample
    assert error(prior, log_density, test_points) < 0.05

    # On each cell between the data's quantiles, the mass must equal the fraction of the samples.
    edges = np.quantile(rows, np.linspace(0.02, 0.98, 97), axis=0).T
    centers = np.stack(np.meshgrid(*(edges[:, 1:] + edges[:, :-1]) / 2, indexing="ij"), -1)
    densities = np.exp(compute_log_densities(prior, centers.reshape(-1, 2))).reshape(96, 96)
    masses = densities * np.outer(*np.diff(edges))
    fractions = np.histogram2d(*draw(prior, 8192).T, list(edges[:, ::32]))[0] / 8192
    np.testing.assert_allclose(masses.reshape(3, 32, 3, 32).sum((1, 3)), fractions, atol=0.015)
    assert masses.sum() == pytest.approx(fractions.sum(), abs=0.025)

    sj.save(tmp_path / "prior", prior)
    chex.assert_trees_all_equal(sj.load(tmp_path / "prior"), prior)


def test_conditionals_with_two_parents_support_vmap_and_hessian(key, rng, error):
    rows = rng.normal(size=(2000, 3))
    rows[:, 0] = np.sin(2 * rows[:, 1]) + rows[:, 2] ** 2 + 0.3 * rows[:, 0]
    prior, history = sj.fit(key, rows, estimators=[sj.ConditionalsEstimator()])
    assert "0 given 1, 2" in str(history)

    def log_density(x):
        return -(x[1:] @ x[1:]) / 2 - (x[0] - jnp.sin(2 * x[1]) - x[2] ** 2) ** 2 / 0.18

    assert error(prior, log_density, rows) < 0.05
    points = jnp.asarray(rows, float)
    sequential = jax.lax.map(prior.log_density, points)
    np.testing.assert_allclose(jax.jit(jax.vmap(prior.log_density))(points), sequential, atol=1e-3)
    compute_hessians = jax.jit(lambda x: (sj.hessian(prior, x), jax.hessian(prior.log_density)(x)))
    np.testing.assert_allclose(*compute_hessians(points[0]), rtol=1e-3, atol=1e-3)


def test_fit_independent_bimodal_columns(key, rng, error):
    def log_density(x):
        return jnp.logaddexp(-2 * (x - 1) ** 2, -2 * (x + 1) ** 2).sum()

    rows = rng.normal(rng.choice([-1, 1], (2000, 15)), 0.5)
    prior, _ = sj.fit(key, rows)
    assert error(prior, log_density, rows) < 0.01
    assert jnp.trace(sj.hessian(prior, np.zeros(15))) / 15 == pytest.approx(12, abs=1.5)


@pytest.mark.optimized
def test_distilled_network_matches_smoothed_score(key, rng):
    rows = rng.normal(rng.choice([-1, 1], (2000, 12)), 0.5)
    distillation = sj.TaughtEstimator((sj.GaussianEstimator(), sj.CopulaEstimator()))
    estimators = [sj.GaussianEstimator(), distillation]
    prior, history = sj.fit(key, rows, sigma=(0.1, 1.0), estimators=estimators, num_steps=4000)
    assert history.chosen == distillation.name == "taught network"
    for sigma in (0.1, 0.5, 1.0):
        variance = 0.25 + sigma**2
        points = rng.normal(rows[:300], sigma)
        expected = (np.tanh(points / variance) - points) / variance
        actual = jax.vmap(prior.score, (0, None))(points, sigma)
        assert np.sum((actual - expected) ** 2) < 0.06 * np.sum(expected**2)
    _, history = sj.fit(key, rows.round(), sigma=0.5, estimators=estimators, num_steps=4000)
    assert history.weights[distillation.name] == 0


def test_groups_estimator_fits_each_independent_group(key, rng, draw, error):
    student_rows, log_student = sample_student(rng, 2000)
    source_rows, log_sources = sample_mixed_sources(rng, 2000)
    rows = np.c_[student_rows, source_rows][:, [0, 2, 1, 3]]
    prior, history = sj.fit(key, rows, estimators=[sj.CopulaEstimator(), sj.GroupsEstimator()])
    assert history.chosen == "groups"
    assert error(prior, lambda x: log_student(x[::2]) + log_sources(x[1::2]), rows) < 0.03
    np.testing.assert_allclose(np.median(draw(prior, 2048), 0), np.median(rows, 0), atol=0.12)


def test_fit_uniform_square_is_flat_and_bounded(key, rng, draw):
    prior, _ = sj.fit(key, rng.random((2000, 2)))
    np.testing.assert_allclose(compute_log_densities(prior, rng.random((1000, 2))), 0, atol=0.02)
    samples = draw(prior, 10_000)
    assert 0 < samples.min() < samples.max() < 1


@pytest.mark.parametrize(("num_rows", "dim", "decimals"), [(10, 1, 9), (14, 3, 9), (300, 2, 1)])
def test_fit_small_or_rounded_table(key, rng, num_rows, dim, decimals):
    rows = rng.gamma(4, size=(num_rows + 200, dim)).round(decimals)
    prior, _ = sj.fit(key, rows[:num_rows])
    true_log_likelihood = stats.gamma(4).logpdf(rows[num_rows:]).mean()
    assert (
        np.median(compute_log_densities(prior, rows[num_rows:])) / dim > true_log_likelihood - 0.5
    )


class FalseModeEstimator(sj.AbstractEstimator):
    """Puts a tenth of the mass in a false mode, and still has more likelihood than one Gaussian."""

    name = "false mode"

    def __call__(self, key, table):
        means = [[-3, 0], [3, 0], [0, 9]]
        return sj.Candidate(sj.GaussianMixture([9, 9, 2], means, [np.eye(2)] * 3))


def test_fit_rejects_candidate_with_false_mode(key, rng):
    rows = rng.normal(np.c_[rng.choice([-3, 3], 2000), np.zeros(2000)])
    _, history = sj.fit(key, rows, estimators=[sj.GaussianEstimator(), FalseModeEstimator()])
    assert history.held_out_losses["false mode"] < history.held_out_losses["gaussian"]
    assert history.rejected[0] == "false mode"
    assert history.chosen == "gaussian"
    assert history.misplaced["false mode"] == pytest.approx(0.1, abs=0.03)
    assert "rejected" in str(history)


@pytest.fixture(scope="module")
def named_table():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"rate": rng.exponential(1e3, 2000), "$mean": rng.normal(5, 1e-2, 2000)})


@pytest.fixture(scope="module")
def named_prior(named_table):
    return sj.fit(jax.random.key(0), named_table)[0]


def test_columns_are_matched_by_name(named_prior, named_table, tmp_path):
    sj.save(tmp_path / "prior", named_prior)
    prior = sj.load(tmp_path / "prior")
    row = named_table.iloc[0]
    expected = prior.score(named_table.to_numpy()[0])
    for point in (row, row[::-1], dict(row[::-1])):
        np.testing.assert_array_equal(prior.score(point), expected)
    expected_loss = sj.held_out_loss(prior, named_table.to_numpy()).value
    assert sj.held_out_loss(prior, named_table.iloc[:, ::-1]).value == expected_loss
    with pytest.raises(ValueError, match=r"lacks \['rate'\] and has \['speed'\]"):
        prior.score(row.rename({"rate": "speed"}))


def test_fit_accepts_dictionary_of_samples(key, rng):
    prior, _ = sj.fit(key, {"mu": rng.normal(size=500), "theta": rng.normal(3, 1, (500, 2))})
    assert prior.columns == ("mu", "theta[0]", "theta[1]")
    np.testing.assert_allclose(prior.score({"theta": [2, 3], "mu": 0}), [0, 1, 0], atol=0.25)


def test_numpyro_inference_with_bounded_prior(key, named_prior):
    """With an exponential prior and `exp(-rate / 1000)` as its likelihood, the mean rate is 500."""

    def model():
        numpyro.factor("y", -numpyro.sample("x", sj.ScorePrior(named_prior))[0] / 1e3)

    with jax.numpy_dtype_promotion("standard"):
        assert Predictive(model, num_samples=500)(key)["x"][:, 0].mean() == pytest.approx(1e3, 0.15)
        mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=2000, progress_bar=False)
        mcmc.run(key)
        np.testing.assert_allclose(mcmc.get_samples()["x"].mean(0), [500, 5], rtol=0.12)
        guide = AutoNormal(model)
        svi = SVI(model, guide, optax.adam(0.01), Trace_ELBO(8))
        median = guide.median(svi.run(key, 800, progress_bar=False).params)["x"]
    np.testing.assert_allclose(median, [320, 5], rtol=0.2)
    assert dist.biject_to(sj.ScorePrior(named_prior).support)(jnp.full(2, -3.0))[0] > 0


def test_plot_fit_shows_data_and_samples(key, named_prior, named_table):
    plt.switch_backend("agg")
    figure = sj.plot_fit(key, named_prior, named_table, columns=["$mean", 0])
    figure.canvas.draw()
    assert [axes.get_title() for axes in figure.axes[::3]] == ["$mean", "rate"]
    samples, data = (axes.collections[0].get_offsets() for axes in figure.axes[1:3])
    np.testing.assert_allclose(data, named_table.iloc[:, ::-1], rtol=1e-6)
    assert stats.ks_2samp(samples[:, 1], data[:, 1]).statistic < 0.06
    plt.close(figure)


def test_unconstrained_estimator_ignores_estimated_bounds(key, rng):
    first = rng.gamma(3, size=2000) - 7.3
    rows = np.c_[first, rng.normal(first)]
    estimators = [sj.GaussianEstimator(), sj.UnconstrainedEstimator(sj.MixtureEstimator())]
    _, history = sj.fit(key, rows, estimators=estimators)
    assert "unconstrained mixture" not in history.descriptions
