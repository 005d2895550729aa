"""Eight distributions of other families than the tuning tasks. Do not tune `fit` on these."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import logsumexp, softplus
from jax.scipy.special import log_ndtr, ndtri
from numpy.random import Generator
from scipy import special

from benchmarks.fitting.tasks import Samples, Task


def make_correlation(dim: int, seed: int) -> np.ndarray:
    factor = np.random.default_rng(seed).normal(size=(dim, 2 * dim))
    factor /= np.linalg.norm(factor, axis=1, keepdims=True)
    return factor @ factor.T


def sample_copula(rng: Generator, num_rows: int) -> Samples:
    """Sample a Gaussian copula with four Weibull and four logistic marginals."""
    correlation = make_correlation(8, 1)
    powers = np.array([5.0, 6, 7, 8])
    excess_precision = np.linalg.inv(correlation) - np.eye(8)

    def log_density(x: Array) -> Array:
        hazards = x[:4] ** powers
        survival = jnp.concatenate([jnp.exp(-hazards), 1 / (1 + jnp.exp(4 * x[4:]))])
        cdf = jnp.concatenate([-jnp.expm1(-hazards), 1 / (1 + jnp.exp(-4 * x[4:]))])
        z = jnp.where(cdf < 0.5, 1, -1) * ndtri(jnp.minimum(cdf, survival))
        marginals = (powers - 1) * jnp.log(x[:4]) - hazards + 4 * x[4:] - 2 * softplus(4 * x[4:])
        return marginals.sum() - z @ excess_precision @ z / 2

    u = special.ndtr(rng.multivariate_normal(np.zeros(8), correlation, num_rows))
    return np.c_[(-np.log1p(-u[:, :4])) ** (1 / powers), special.logit(u[:, 4:]) / 4], log_density


def sample_sources(rng: Generator, num_rows: int) -> Samples:
    """Sample linear combinations of four Gumbel and four Student's t(5) sources."""
    parameter_rng = np.random.default_rng(2)
    rotation, _ = np.linalg.qr(parameter_rng.normal(size=(8, 8)))
    mixing = rotation * parameter_rng.uniform(0.6, 1.6, 8)
    unmixing = np.linalg.inv(mixing)

    def log_density(x: Array) -> Array:
        gumbel, student = jnp.split(unmixing @ x, 2)
        return -jnp.sum(gumbel + jnp.exp(-gumbel) + 3 * jnp.log1p(student**2 / 5))

    sources = np.c_[rng.gumbel(size=(num_rows, 4)), rng.standard_t(5, (num_rows, 4))]
    return sources @ mixing.T, log_density


def sample_volatility(rng: Generator, num_rows: int) -> Samples:
    """Sample ten steps of an autoregression whose variance grows with the previous value."""

    def log_density(x: Array) -> Array:
        variances = 0.3 + 0.5 * x[:-1] ** 2
        terms = (x[1:] - 0.5 * x[:-1]) ** 2 / variances + jnp.log(variances)
        return -(x[0] ** 2 + terms.sum()) / 2

    x = rng.normal(size=(num_rows, 10))
    for j in range(1, 10):
        x[:, j] = 0.5 * x[:, j - 1] + np.sqrt(0.3 + 0.5 * x[:, j - 1] ** 2) * x[:, j]
    return x, log_density


def sample_dirichlet(rng: Generator, num_rows: int) -> Samples:
    """Sample the first five of the six coordinates of a Dirichlet distribution."""
    concentrations = np.arange(7.0, 13.0)
    x = rng.dirichlet(concentrations, num_rows)[:, :5]
    return x, lambda x: jnp.sum((concentrations - 1) * jnp.log(jnp.append(x, 1 - x.sum())))


def sample_clusters(rng: Generator, num_rows: int) -> Samples:
    """Sample a mixture of three Student's t(4) distributions in six dimensions."""
    centers = 2.5 * np.random.default_rng(3).normal(size=(3, 6))
    factors = np.linalg.cholesky([make_correlation(6, seed) for seed in (4, 5, 6)])
    inverses = np.linalg.inv(factors)
    _, log_determinants = np.linalg.slogdet(factors)

    def log_density(x: Array) -> Array:
        z = jnp.einsum("kij,kj->ki", inverses, x - centers)
        return logsumexp(-5 * jnp.log1p(jnp.sum(z**2, 1) / 4) - log_determinants)

    labels = rng.integers(3, size=num_rows)
    z = rng.normal(size=(num_rows, 6)) / np.sqrt(rng.chisquare(4, (num_rows, 1)) / 4)
    return centers[labels] + np.einsum("nij,nj->ni", factors[labels], z), log_density


def sample_rings(rng: Generator, num_rows: int) -> Samples:
    """Sample three independent noisy circles."""

    def log_density(x: Array) -> Array:
        radii = jnp.hypot(x[:3], x[3:])
        return -jnp.sum((radii - 2) ** 2 / 0.18 + jnp.log(radii))

    radii = rng.normal(2, 0.3, (num_rows, 3))
    angles = rng.uniform(0, 2 * np.pi, (num_rows, 3))
    return np.c_[radii * np.cos(angles), radii * np.sin(angles)], log_density


def sample_skew_normal(rng: Generator, num_rows: int) -> Samples:
    """Sample the skew-normal distribution of Azzalini and Dalla Valle (1996) in 8 dimensions."""
    correlation = make_correlation(8, 7)
    slant = 2 * np.random.default_rng(8).normal(size=8)
    precision = np.linalg.inv(correlation)
    x = rng.multivariate_normal(np.zeros(8), correlation, num_rows)
    x *= np.where(rng.normal(size=num_rows) < x @ slant, 1, -1)[:, None]
    return x, lambda x: log_ndtr(slant @ x) - x @ precision @ x / 2


def sample_lattice(rng: Generator, num_rows: int) -> Samples:
    """Sample a cycle of eight coupled double wells, with one Metropolis chain for each row."""
    x = rng.normal(size=(num_rows, 8))
    for sweep in range(2000):
        field = 0.6 * (np.roll(x, 1, 1) + np.roll(x, -1, 1))
        proposal = rng.normal(x)
        log_ratios = (x**2 - 1) ** 2 - (proposal**2 - 1) ** 2 + field * (proposal - x)
        is_accepted = (np.log(rng.random(x.shape)) < log_ratios) & (np.arange(8) % 2 == sweep % 2)
        x = np.where(is_accepted, proposal, x)
    return x, lambda x: jnp.sum(0.6 * x * jnp.roll(x, 1) - (x**2 - 1) ** 2)


HELD_OUT_TASKS: dict[str, Task] = {
    "copula": sample_copula,
    "sources": sample_sources,
    "volatility": sample_volatility,
    "dirichlet": sample_dirichlet,
    "clusters": sample_clusters,
    "rings": sample_rings,
    "skew_normal": sample_skew_normal,
    "lattice": sample_lattice,
}
