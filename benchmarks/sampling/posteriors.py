"""Posteriors that require no data files: large ones, difficult ones, and the tuning set."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import factor, sample
from numpyro.distributions import constraints
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine

from benchmarks.sampling.posteriordb import (
    Posterior,
    record_values,
    regression_model,
    sample_improper,
)

_rng = np.random.default_rng(0)
_SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
_SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
_X = _rng.normal(size=(100, 30))
_Y = _X[:, :3] @ np.array([2.0, -1.5, 1]) + _rng.normal(size=100)
_SHORT_RETURNS = np.exp(np.cumsum(0.1 * _rng.normal(size=200))) * _rng.standard_t(10, 200)
_LONG_RETURNS = np.exp(np.cumsum(0.08 * _rng.normal(size=1000))) * _rng.standard_t(10, 1000)
_ITEM_LOGITS = 0.75 + _rng.normal(size=(400, 1)) - _rng.normal(size=100)
_ITEM_RESPONSES = _rng.logistic(size=_ITEM_LOGITS.shape) < _ITEM_LOGITS


def centered_schools_model() -> None:
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    theta = sample("theta", dist.Normal(mu, tau).expand([8]))
    sample("y", dist.Normal(theta, _SCHOOL_ERRORS), obs=_SCHOOL_EFFECTS)
    record_values(jnp.log(tau), mu, theta)


def horseshoe_model() -> None:
    tau = sample("tau", dist.HalfCauchy(1))
    local_scales = sample("local_scales", dist.HalfCauchy(np.ones(30)))
    beta = tau * local_scales * sample("whitened", dist.Normal(np.zeros(30)))
    noise = sample("noise", dist.HalfNormal(2))
    sample("y", dist.Normal(_X @ beta, noise), obs=_Y)
    record_values(jnp.log(tau), noise, beta)


def volatility_model(returns: np.ndarray, is_centered: bool) -> None:
    tau = sample("tau", dist.Exponential(20))
    nu = sample("nu", dist.Gamma(2, 0.1))
    if is_centered:
        log_volatility = sample("log_volatility", dist.GaussianRandomWalk(tau, len(returns)))
    else:
        log_volatility = tau * jnp.cumsum(sample("whitened", dist.Normal(0 * returns)))
    sample("y", dist.StudentT(nu, 0, jnp.exp(log_volatility)), obs=returns)
    record_values(jnp.log(tau), nu, log_volatility)


def item_response_model() -> None:
    intercept = sample("intercept", dist.Normal(0.75))
    skill = sample("skill", dist.Normal(np.zeros(400)))
    difficulty = sample("difficulty", dist.Normal(np.zeros(100)))
    logits = intercept + skill[:, None] - difficulty
    sample("y", dist.Bernoulli(logits=logits), obs=_ITEM_RESPONSES)
    record_values(intercept, skill, difficulty)


def logistic_model(features: np.ndarray, labels: np.ndarray) -> None:
    x = jnp.asarray(np.c_[(features - features.mean(0)) / features.std(0), np.ones(len(features))])
    w = sample("w", dist.Normal(np.zeros(x.shape[1])))
    sample("y", dist.Bernoulli(logits=x @ w), obs=labels)
    record_values(w)


def gaussian_model(stds: np.ndarray, axes: np.ndarray) -> None:
    """A Gaussian with `stds` along the rows of `axes`, and 1 in all orthogonal directions."""
    x = sample_improper("x", constraints.real, axes.shape[1])
    projected = jnp.asarray(axes) @ x
    factor("gaussian", (projected @ projected - x @ x - jnp.sum((projected / stds) ** 2)) / 2)
    record_values(x)


def make_rotated_gaussian(stds: np.ndarray, dim: int) -> Posterior:
    axes = np.linalg.qr(np.random.default_rng(dim).normal(size=(dim, len(stds))))[0].T
    moments = np.zeros(dim), np.sqrt(1 + (stds**2 - 1) @ axes**2)
    return Posterior(f"Gaussian in {dim} dimensions", partial(gaussian_model, stds, axes), moments)


def funnel_model() -> None:
    v = sample("v", dist.Normal(0, 2))
    x = sample("x", dist.Normal(np.zeros(9), jnp.exp(v / 2)))
    record_values(v, x * jnp.exp(-v / 2))


def banana_model() -> None:
    x = sample("x", dist.Normal(0, 10))
    y = sample("y", dist.Normal(0.03 * (x**2 - 100)))
    record_values(x, y)


def hierarchical_poisson_model(groups: np.ndarray, x: np.ndarray, y: np.ndarray) -> None:
    beta = sample("beta", dist.Normal(np.zeros(3), 5))
    tau = sample("tau", dist.HalfNormal(1))
    effects = tau * sample("whitened", dist.Normal(np.zeros(40)))
    sample("y", dist.Poisson(jnp.exp(x @ beta + effects[groups])), obs=y)
    record_values(beta, tau, effects)


def growth_model(times: np.ndarray, y: np.ndarray) -> None:
    parameters = sample("parameters", dist.LogNormal(np.array([5, -1, 3, 1]), 2))
    capacity, rate, midpoint, noise = parameters
    sample("y", dist.Normal(capacity * jax.nn.sigmoid(rate * (times - midpoint)), noise), obs=y)
    record_values(parameters)


def make_large_posteriors() -> list[Posterior]:
    return [
        Posterior("stochastic volatility", partial(volatility_model, _LONG_RETURNS, False)),
        Posterior("item response", item_response_model),
        Posterior("breast cancer", partial(logistic_model, *load_breast_cancer(return_X_y=True))),
    ]


def make_hard_posteriors() -> list[Posterior]:
    return [
        Posterior("centered schools", centered_schools_model),
        Posterior("horseshoe", horseshoe_model),
        Posterior("centered volatility", partial(volatility_model, _SHORT_RETURNS, True)),
    ]


def make_tuning_posteriors() -> list[Posterior]:
    """Return the posteriors on which the settings of `BAOAB` were chosen."""
    rng = np.random.default_rng(1)
    wine_features, wine_classes = load_wine(return_X_y=True)
    diabetes_features, progression = load_diabetes(return_X_y=True, scaled=False)
    years = np.arange(1980.0, 2020)
    times = np.arange(40.0)
    groups = rng.integers(40, size=400)
    x = np.c_[np.ones(400), rng.normal(3, 1, (400, 2))]
    counts = rng.poisson(np.exp(x @ [1, 0.3, -0.2] + 0.5 * rng.normal(size=40)[groups]))
    sizes = 900 / (1 + np.exp(0.2 * (25 - times))) + 20 * rng.normal(size=40)
    prices = 3e5 + 4e3 * (years - 2000) + 3e4 * rng.normal(size=40)
    low_noise_y = 1e-3 * rng.normal(size=100) + _X[:, :4] @ [50, -30, 0.1, 7]
    return [
        Posterior("diabetes", partial(regression_model, progression, *diabetes_features.T)),
        Posterior("prices", partial(regression_model, prices, years)),
        Posterior("low noise", partial(regression_model, low_noise_y, *_X[:, :4].T)),
        Posterior("wine", partial(logistic_model, wine_features, wine_classes == 1)),
        Posterior("counts", partial(hierarchical_poisson_model, groups, x, counts)),
        Posterior("growth", partial(growth_model, times, sizes)),
        Posterior("funnel", funnel_model, (np.zeros(10), np.r_[2, np.ones(9)])),
        Posterior("banana", banana_model, (np.zeros(2), np.sqrt([100, 19]))),
        make_rotated_gaussian(np.geomspace(0.03, 1, 100), 100),
        make_rotated_gaussian(np.array([0.02, 0.05, 10, 30]), 1000),
    ]
