"""The distributions on which the settings of `fit` were chosen. Each has an exact log density."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from benchmarks.fitting.tasks import Function, Samples, Task

_RNG = np.random.default_rng(1)
_FREQUENCIES = 1.2 * _RNG.normal(size=(7, 4))
_PHASES = _RNG.uniform(0, 6, 7)
_HIDDEN_WEIGHTS = _RNG.normal(size=(10, 5))
_OUTPUT_WEIGHTS = _RNG.normal(size=(3, 10)) / 2
_DESIGN_MATRIX = np.random.default_rng(4).normal(size=(10, 7)) / 3


def sample_funnel(rng: Generator, num_rows: int) -> Samples:
    def log_density(x: Array) -> Array:
        return -(x[0] ** 2) / 18 - 4.5 * x[0] - jnp.exp(-x[0]) * jnp.sum(x[1:] ** 2) / 2

    log_variance = 3 * rng.normal(size=(num_rows, 1))
    x = np.exp(log_variance / 2) * rng.normal(size=(num_rows, 9))
    return np.c_[log_variance, x], log_density


def sample_banana(rng: Generator, num_rows: int) -> Samples:
    def log_density(x: Array) -> Array:
        return -jnp.sum(x[:5] ** 2) / 2 - 2 * jnp.sum((x[5:] - x[:5] ** 2) ** 2)

    x, noise = rng.normal(size=(2, num_rows, 5))
    return np.c_[x, x**2 + noise / 2], log_density


def sample_chain(rng: Generator, num_rows: int) -> Samples:
    def log_density(x: Array) -> Array:
        return -(x[0] ** 2) / 2 - jnp.sum((x[1:] - 2 * jnp.sin(1.5 * x[:-1])) ** 2) / 0.98

    x = rng.normal(size=(num_rows, 10))
    for j in range(1, 10):
        x[:, j] = 2 * np.sin(1.5 * x[:, j - 1]) + 0.7 * x[:, j]
    return x, log_density


def sample_student(rng: Generator, num_rows: int) -> Samples:
    x = rng.normal(size=(num_rows, 10)) / np.sqrt(rng.chisquare(3, (num_rows, 1)) / 3)
    return x, lambda x: -6.5 * jnp.log1p(jnp.sum(x**2) / 3)


def sample_lognormal(rng: Generator, num_rows: int) -> Samples:
    return np.exp(rng.normal(size=(num_rows, 10))), lambda x: -jnp.sum((jnp.log(x) + 1) ** 2) / 2


def sample_gamma(rng: Generator, num_rows: int) -> Samples:
    return rng.gamma(5, size=(num_rows, 10)), lambda x: jnp.sum(4 * jnp.log(x) - x)


def sample_bimodal(rng: Generator, num_rows: int) -> Samples:
    x = rng.choice([-1, 1], (num_rows, 30)) + rng.normal(size=(num_rows, 30)) / 2
    return x, lambda x: jnp.logaddexp(-2 * (x - 1) ** 2, -2 * (x + 1) ** 2).sum()


def sample_by_rejection(energy: Function, dim: int, rng: Generator, num_rows: int) -> Samples:
    """Sample a standard normal times `exp(-energy)`, for a nonnegative `energy`."""
    x = rng.normal(size=(400 * num_rows, dim))
    is_accepted = rng.uniform(size=len(x)) < np.exp(-np.asarray(jax.vmap(energy)(x)))
    return x[is_accepted][:num_rows], lambda x: -jnp.sum(x**2) / 2 - energy(x)


def sinusoid_energy(x: Array) -> Array:
    return 0.9 * jnp.sum(1 + jnp.sin(_FREQUENCIES @ x + _PHASES))


def network_energy(x: Array) -> Array:
    return 3 * jnp.sum(jnp.tanh(_OUTPUT_WEIGHTS @ jnp.tanh(0.7 * _HIDDEN_WEIGHTS @ x)) ** 2)


def product_energy(x: Array) -> Array:
    return 4 * jnp.sum(jnp.tanh(x[:3] * x[3:] - 0.7 * jnp.roll(x, 1)[:3] - 0.4 * x[:2:-1]) ** 2)


def mix_sources(sources: np.ndarray, log_density: Function) -> Samples:
    """Multiply `sources`, which have this `log_density`, by a fixed random matrix."""
    dim = sources.shape[1]
    mixing = np.eye(dim) + np.random.default_rng(dim).normal(size=(dim, dim)) / (2 * dim**0.5)
    return sources @ mixing.T, lambda x: log_density(np.linalg.inv(mixing) @ x)


def sample_signals(rng: Generator, num_rows: int) -> Samples:
    """Sample linear combinations of three logistic sources and four log-gamma sources."""

    def log_density(s: Array) -> Array:
        return jnp.sum(2 * s[3:] - jnp.exp(s[3:])) - 2 * jnp.log(jnp.cosh(s[:3])).sum()

    sources = np.c_[rng.logistic(size=(num_rows, 3)) / 2, np.log(rng.gamma(2, size=(num_rows, 4)))]
    return mix_sources(sources, log_density)


def sample_one_signal(rng: Generator, num_rows: int) -> Samples:
    """Sample linear combinations of one skewed source and eight normal sources."""
    sources = np.c_[np.log(rng.gamma(0.7, size=num_rows)) / 2, rng.normal(size=(num_rows, 8))]
    return mix_sources(sources, lambda s: 1.4 * s[0] - jnp.exp(2 * s[0]) - s[1:] @ s[1:] / 2)


def sample_soft_truncation(rng: Generator, num_rows: int) -> Samples:
    """Sample linear combinations of five normal sources, one of them truncated by a sigmoid."""
    x = rng.normal(size=(4 * num_rows, 5))
    x = x[rng.logistic(size=len(x)) < 15 * x[:, 0]][:num_rows]
    return mix_sources(x, lambda s: jax.nn.log_sigmoid(15 * s[0]) - s @ s / 2)


def sample_by_metropolis(log_density: Function, dim: int, rng: Generator, num_rows: int) -> Samples:
    """Return the final states of `num_rows` independent Metropolis-within-Gibbs chains."""

    def step(x: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        index, key = inputs
        proposal_key, acceptance_key = jax.random.split(key)
        proposal = x.at[:, index % dim].add(1.5 * jax.random.normal(proposal_key, (num_rows,)))
        log_ratios = jax.vmap(log_density)(proposal) - jax.vmap(log_density)(x)
        is_accepted = log_ratios > -jax.random.exponential(acceptance_key, (num_rows,))
        return jnp.where(is_accepted[:, None], proposal, x), None

    keys = jax.random.split(jax.random.key(rng.integers(2**31)), 400 * dim)
    initial = jnp.asarray(rng.normal(size=(num_rows, dim)), float)
    x, _ = jax.lax.scan(step, initial, (jnp.arange(len(keys)), keys))
    return np.asarray(x, float), log_density


def shrinkage_log_density(x: Array) -> Array:
    """Return the log posterior of a linear regression with independent Cauchy priors."""
    return -jnp.sum((_DESIGN_MATRIX @ (x - 0.5)) ** 2) / 2 - jnp.log1p(4 * x**2).sum()


def poisson_log_density(x: Array) -> Array:
    """Return the log posterior of the log rates of nine counts, with an autoregressive prior."""
    innovations = jnp.sum((x[1:] - 0.8 * x[:-1]) ** 2) + 0.8 * x[0] ** 2
    return jnp.sum(np.arange(9) % 3 * x - jnp.exp(x)) - innovations / 4


def ising_log_density(x: Array) -> Array:
    """Return the log density of a continuous Ising model, with two modes in each column."""
    coupling = jnp.sum((_DESIGN_MATRIX[:6, :6] @ x) ** 2) / 4
    return jnp.sum(jnp.logaddexp(4 * x, -4 * x) - 2 * x**2) + coupling


# The energies of these tasks couple all columns.
DENSE_TASKS: dict[str, Task] = {
    "waves": partial(sample_by_rejection, sinusoid_energy, 4),
    "sheets": partial(sample_by_rejection, network_energy, 5),
    "products": partial(sample_by_rejection, product_energy, 6),
}
TUNING_TASKS: dict[str, Task] = {
    "funnel": sample_funnel,
    "banana": sample_banana,
    "chain": sample_chain,
    "student": sample_student,
    "lognormal": sample_lognormal,
    "gamma": sample_gamma,
    "bimodal": sample_bimodal,
    **DENSE_TASKS,
}
SOURCE_AND_FIELD_TASKS: dict[str, Task] = {
    "signals": sample_signals,
    "one_signal": sample_one_signal,
    "soft_edge": sample_soft_truncation,
    "shrinkage": partial(sample_by_metropolis, shrinkage_log_density, 7),
    "counts": partial(sample_by_metropolis, poisson_log_density, 9),
    "spins": partial(sample_by_metropolis, ising_log_density, 6),
}
