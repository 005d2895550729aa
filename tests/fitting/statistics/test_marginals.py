"""Tests of the univariate distribution that is selected for each column."""

import numpy as np
import pytest
from scipy import stats

from scorejax.densities.transformed import StandardNormal, TransformedDensity
from scorejax.fitting.batching import compute_log_densities
from scorejax.fitting.statistics.marginals import fit_marginals

DISTRIBUTIONS = {
    "normal": stats.norm(3, 1e-4),
    "gamma": stats.gamma(5, scale=1e5),
    "log-normal": stats.lognorm(2.5),
    "Student": stats.cauchy(-7),
    "exponential": stats.expon(),
    "beta": stats.beta(9, 2),
    "uniform": stats.uniform(2, 3),
    "shifted gamma": stats.gamma(2, loc=100),
}


def fit_density(rows):
    shape = rows.shape[1:]
    return TransformedDensity(StandardNormal(shape), fit_marginals(rows).bijectors, shape)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_density_and_samples_match_distribution(name, sign, rng, draw):
    distribution = DISTRIBUTIONS[name]
    prior = fit_density(sign * distribution.rvs((4000, 1), rng))
    points = distribution.ppf(np.linspace(0.02, 0.98, 25))[:, None]
    actual = compute_log_densities(prior, sign * points)
    np.testing.assert_allclose(actual, distribution.logpdf(points)[:, 0], atol=0.15)
    assert stats.kstest(sign * draw(prior, 4000)[:, 0], distribution.cdf).statistic < 0.04


def test_selects_true_families(rng):
    rows = np.transpose([distribution.rvs(8000, rng) for distribution in DISTRIBUTIONS.values()])
    assert [fit.family.name for fit in fit_marginals(rows).column_fits] == list(DISTRIBUTIONS)


def test_score_outside_support_points_inward(rng):
    prior = fit_density(rng.exponential(size=(2000, 1)))
    assert -1e4 < prior.log_density([-0.01]) < -20
    assert 0 < prior.score([-0.01])[0] < np.inf


def test_separated_modes_keep_their_weights(rng, draw):
    prior = fit_density(rng.normal(rng.choice([0, 30, 100], (3000, 1), p=[0.6, 0.3, 0.1])))
    fractions = np.histogram(draw(prior, 4000), [-5, 5, 25, 35, 95, 105])[0] / 4000
    np.testing.assert_allclose(fractions, [0.6, 0, 0.3, 0, 0.1], atol=0.03)


@pytest.mark.parametrize("seed", [0, 3])
def test_log_gamma_with_tiny_shape_fits_shifted_exponential(seed):
    distribution = stats.expon(5)
    prior = fit_density(distribution.rvs((1000, 1), np.random.default_rng(seed)))
    points = distribution.ppf(np.linspace(0.02, 0.98, 25))[:, None]
    actual = compute_log_densities(prior, points)
    np.testing.assert_allclose(actual, distribution.logpdf(points)[:, 0], atol=0.15)
