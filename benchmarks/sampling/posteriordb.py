"""NumPyro models for one posterior of each posteriordb family that has reference draws.

Each model has a deterministic site `values`: its parameters, in the order of the reference moments.
"""

import json
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints

Data = SimpleNamespace


class Posterior(NamedTuple):
    """A model, and the true means and standard deviations of its `values`, if they are known."""

    name: str
    model: Callable[[], None]
    moments: tuple[np.ndarray, np.ndarray] | None = None
    needs_float64: bool = False


def record_values(*values: ArrayLike) -> None:
    """Concatenate `values` as the deterministic site that the benchmarks read."""
    deterministic("values", jnp.concatenate([jnp.ravel(value) for value in values]))


def sample_improper(
    name: str, support: constraints.Constraint = constraints.real, *shape: int
) -> Array:
    """Sample a site that has an improper uniform prior on `support`."""
    return sample(name, dist.ImproperUniform(support, (), shape))


def regression_model(
    y: np.ndarray, *columns: np.ndarray, noise_prior: dist.Distribution | None = None
) -> None:
    """A linear regression of `y` on `columns` and an intercept, with flat priors by default."""
    x = np.stack([np.ones(len(y)), *columns], 1)
    beta = sample_improper("beta", constraints.real, x.shape[1])
    if noise_prior is None:
        sigma = sample_improper("sigma", constraints.positive)
    else:
        sigma = sample("sigma", noise_prior)
    sample("y", dist.Normal(jnp.asarray(x) @ beta, sigma), obs=y)
    record_values(beta, sigma)


def autoregressive_model(data: Data) -> None:
    alpha = sample("alpha", dist.Normal(0, 10))
    beta = sample("beta", dist.Normal(np.zeros(5), 10))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    lagged = np.array([data.y[5 - lag : -lag] for lag in range(1, 6)])
    sample("y", dist.Normal(alpha + beta @ lagged, sigma), obs=data.y[5:])
    record_values(alpha, beta, sigma)


def arma_model(data: Data) -> None:
    mu = sample("mu", dist.Normal(0, 10))
    phi = sample("phi", dist.Normal(0, 2))
    theta = sample("theta", dist.Normal(0, 2))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    residuals = data.y - mu - phi * jnp.r_[mu, data.y[:-1]]
    _, errors = jax.lax.scan(lambda error, x: (x - theta * error,) * 2, 0.0, residuals)
    factor("y", jax.scipy.stats.norm.logpdf(errors, 0, sigma).sum())
    record_values(mu, phi, theta, sigma)


def garch_model(data: Data) -> None:
    mu = sample_improper("mu")
    alpha0 = sample_improper("alpha0", constraints.positive)
    alpha1 = sample("alpha1", dist.Uniform())
    beta = sample("relative_beta", dist.Uniform()) * (1 - alpha1)
    factor("jacobian", jnp.log1p(-alpha1))
    inputs = alpha0 + alpha1 * (data.y[:-1] - mu) ** 2
    _, variances = jax.lax.scan(lambda last, x: (x + beta * last,) * 2, data.sigma1**2, inputs)
    sample("y", dist.Normal(mu, jnp.r_[data.sigma1, jnp.sqrt(variances)]), obs=data.y)
    record_values(mu, alpha0, alpha1, beta)


def marginalize_states(concentration: np.ndarray, log_emissions: Array) -> Array:
    """Add the likelihood of a hidden Markov model, and return its sampled transition matrix."""
    theta = sample("theta", dist.Dirichlet(concentration))

    def step_forward(log_probs: Array, log_emission: Array) -> tuple[Array, None]:
        return jax.nn.logsumexp(log_probs[:, None] + jnp.log(theta), 0) + log_emission, None

    log_probs, _ = jax.lax.scan(step_forward, log_emissions[0], log_emissions[1:])
    factor("y", jax.nn.logsumexp(log_probs))
    return theta


def sample_ordered_pair(
    name: str, support: constraints.Constraint, means: list[float], std: float = 1.0
) -> Array:
    value = sample_improper(name, support, 2)
    factor(f"{name}_prior", dist.Normal(np.array(means), std).log_prob(value).sum())
    return value


def gaussian_hmm_model(data: Data) -> None:
    mu = sample_ordered_pair("mu", constraints.positive_ordered_vector, [3, 10])
    theta = marginalize_states(np.ones((2, 2)), dist.Normal(mu).log_prob(data.y[:, None]))
    record_values(theta, mu)


def exponential_hmm_model(data: Data) -> None:
    u_rate = sample_ordered_pair("u", constraints.positive_ordered_vector, [0, 3])
    v_rate = sample_ordered_pair("v", constraints.positive_ordered_vector, [0, 3])
    log_emissions = jnp.log(u_rate * v_rate) - data.u[:, None] * u_rate - data.v[:, None] * v_rate
    record_values(marginalize_states(data.alpha, log_emissions), u_rate, v_rate)


def mixture_model(data: Data) -> None:
    mu = sample_ordered_pair("mu", constraints.ordered_vector, [0, 0], 2)
    sigma = sample("sigma", dist.HalfNormal(np.full(2, 2)))
    theta = sample("p", dist.Beta(5, 5))
    log_weights = jnp.log(jnp.r_[theta, 1 - theta])
    factor("y", jax.nn.logsumexp(dist.Normal(mu, sigma).log_prob(data.y[:, None]) + log_weights, 1))
    record_values(mu, sigma, theta)


def diamonds_model(data: Data) -> None:
    b = sample("b", dist.Normal(np.zeros(24)))
    intercept = sample("intercept", dist.StudentT(3, 8, 10))
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    x = jnp.asarray(data.X[:, 1:] - data.X[:, 1:].mean(0))
    sample("y", dist.Normal(intercept + x @ b, sigma), obs=data.Y)
    record_values(b, intercept, sigma)


def eight_schools_model(data: Data) -> None:
    mu = sample("mu", dist.Normal(0, 5))
    tau = sample("tau", dist.HalfCauchy(5))
    theta = mu + tau * sample("whitened", dist.Normal(np.zeros(8)))
    sample("y", dist.Normal(theta, data.sigma), obs=data.y)
    record_values(theta, mu, tau)


def sample_covariance(x: np.ndarray) -> tuple[Array, Array, Array]:
    """Return the length scale, the amplitude and the matrix of a squared exponential kernel."""
    rho = sample("rho", dist.Gamma(25, 4))
    alpha = sample("alpha", dist.HalfNormal(2))
    return rho, alpha, alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))


def gp_model(data: Data) -> None:
    rho, alpha, covariance = sample_covariance(data.x)
    sigma = sample("sigma", dist.HalfNormal(1))
    sample("y", dist.MultivariateNormal(0, covariance + sigma * np.eye(11)), obs=data.y)
    record_values(rho, alpha, sigma)


def poisson_gp_model(data: Data) -> None:
    rho, alpha, covariance = sample_covariance(data.x)
    whitened = sample("whitened", dist.Normal(np.zeros(11)))
    log_rate = jnp.linalg.cholesky(covariance + 1e-10 * np.eye(11)) @ whitened
    factor("y", data.k * log_rate - jnp.exp(log_rate))
    record_values(rho, alpha, log_rate)


def solve_ode(
    vector_field: Callable[[Array, Array], Array], y0: ArrayLike, times: np.ndarray, substeps: int
) -> Array:
    """Return the solution at `times`, from `y0` at time 0, by the classical Runge-Kutta method."""

    def step(y: Array, interval: Array) -> tuple[Array, Array]:
        t, h = interval
        k1 = vector_field(t, y)
        k2 = vector_field(t + h / 2, y + h / 2 * k1)
        k3 = vector_field(t + h / 2, y + h / 2 * k2)
        k4 = vector_field(t + h, y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, y

    knots = np.arange(len(times) + 1)
    grid = np.interp(np.arange(len(times) * substeps + 1) / substeps, knots, np.r_[0, times])
    _, solution = jax.lax.scan(step, y0, np.c_[grid[:-1], np.diff(grid)])
    return solution[substeps - 1 :: substeps]


def lotka_volterra_model(data: Data) -> None:
    means = np.array([1, 0.05, 1, 0.05])
    stds = np.array([0.5, 0.05, 0.5, 0.05])
    theta = sample("theta", dist.TruncatedNormal(means, stds, low=0))
    start = sample("start", dist.LogNormal(np.log([10, 10])))
    sigma = sample("sigma", dist.LogNormal(-np.ones(2)))
    alpha, beta, gamma, delta = theta

    def vector_field(_: Array, log_y: Array) -> Array:
        return jnp.stack([alpha - beta * jnp.exp(log_y[1]), delta * jnp.exp(log_y[0]) - gamma])

    log_y = jnp.vstack([jnp.log(start), solve_ode(vector_field, jnp.log(start), data.ts, 3)])
    sample("y", dist.Normal(log_y, sigma), obs=np.log(np.vstack([data.y_init, data.y])))
    record_values(theta, start, sigma)


def michaelis_menten_model(data: Data) -> None:
    parameters = sample("parameters", dist.HalfCauchy(np.ones(4)))
    absorption_rate, half_saturation, max_rate, sigma = parameters

    def vector_field(t: Array, concentration: Array) -> Array:
        absorption = jnp.exp(-absorption_rate * t) * data.D * absorption_rate
        elimination = max_rate * concentration / (half_saturation + concentration)
        return (absorption - elimination) / data.V

    concentrations = solve_ode(vector_field, 0.0, data.times, 4)
    sample("y", dist.Normal(jnp.log(concentrations), sigma), obs=np.log(data.C_hat))
    record_values(parameters)


def temperature_trend_model(data: Data) -> None:
    alpha = sample("alpha", dist.Normal(data.pmualpha, data.psalpha))
    beta = sample("beta", dist.Normal(data.pmubeta, data.psbeta))
    sigma = sample_improper("sigma", constraints.positive)
    sample("y", dist.Normal(alpha + beta * data.x, sigma), obs=data.y)
    record_values(alpha, beta, sigma)


def ridge_regression_model(data: Data) -> None:
    beta = sample("beta", dist.Normal(np.zeros(5), 10))
    sigma = sample("sigma", dist.HalfNormal(10))
    sample("y", dist.Normal(jnp.asarray(data.X) @ beta, sigma), obs=data.y)
    record_values(beta, sigma)


def election_model(data: Data) -> None:
    ages = (data.age_discrete == group for group in (2, 3, 4))
    regression_model(
        data.partyid7, data.real_ideo, data.race_adj, *ages, data.educ1, data.gender, data.income
    )


def mesquite_model(data: Data) -> None:
    sizes = data.diam1, data.diam2, data.canopy_height, data.total_height
    regression_model(data.weight, *sizes, data.density, data.group)


def kid_score_model(data: Data) -> None:
    columns = data.mom_hs, data.mom_iq, data.mom_hs * data.mom_iq
    regression_model(data.kid_score, *columns, noise_prior=dist.HalfCauchy(2.5))


MODELS: dict[str, Callable[[Data], None]] = {
    "arK-arK": autoregressive_model,
    "arma-arma11": arma_model,
    "bball_drive_event_0-hmm_drive_0": exponential_hmm_model,
    "diamonds-diamonds": diamonds_model,
    "earnings-earn_height": lambda data: regression_model(data.earn, data.height),
    "earnings-logearn_interaction": lambda data: regression_model(
        np.log(data.earn), data.height, data.male, data.height * data.male
    ),
    "eight_schools-eight_schools_noncentered": eight_schools_model,
    "garch-garch11": garch_model,
    "gp_pois_regr-gp_pois_regr": poisson_gp_model,
    "gp_pois_regr-gp_regr": gp_model,
    "hmm_example-hmm_example": gaussian_hmm_model,
    "hudson_lynx_hare-lotka_volterra": lotka_volterra_model,
    "kidiq-kidscore_interaction": kid_score_model,
    "kidiq_with_mom_work-kidscore_mom_work": lambda data: regression_model(
        data.kid_score, *(data.mom_work == category for category in (2, 3, 4))
    ),
    "kilpisjarvi_mod-kilpisjarvi": temperature_trend_model,
    "low_dim_gauss_mix-low_dim_gauss_mix": mixture_model,
    "mesquite-mesquite": mesquite_model,
    "nes2000-nes": election_model,
    "one_comp_mm_elim_abs-one_comp_mm_elim_abs": michaelis_menten_model,
    "sblrc-blr": ridge_regression_model,
}


def load_posteriors(directory: Path) -> Iterator[Posterior]:
    """Read `reference_moments.json` and posteriordb's `data/*.json.zip` from `directory`."""
    references = json.loads((directory / "reference_moments.json").read_text())
    for name, model in MODELS.items():
        reference = references[name]
        with zipfile.ZipFile(directory / "data" / f"{reference['data']}.json.zip") as archive:
            fields = json.loads(archive.read(archive.namelist()[0]))
        data = Data(**{field: np.asarray(value, float) for field, value in fields.items()})
        mean, std = np.transpose([(p["mean"], p["sd"]) for p in reference["parameters"].values()])
        needs_float64 = model is poisson_gp_model
        yield Posterior(name.split("-")[1], partial(model, data), (mean, std), needs_float64)
