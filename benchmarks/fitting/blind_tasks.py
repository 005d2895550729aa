"""Eight distributions that were fixed before `fit_score` was designed. Never tune on these.

In the first four, every column depends nonlinearly on all the others.
"""

from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid, softplus
from numpy.random import Generator
from scipy import special

from benchmarks.fitting.markov_chains import sample_by_hmc
from benchmarks.fitting.tasks import Samples, Task

_RNG = np.random.default_rng(2027)
_SIGNED_FEATURES = _RNG.normal(size=(14, 8)) + 0.5
_SENSING_MATRIX = _RNG.normal(size=(9, 6)) / 6**0.5
_INTENSITIES = (_SENSING_MATRIX @ _RNG.normal(size=6)) ** 2
_RATINGS = np.outer(*_RNG.normal(size=(2, 4))) + 0.7 * _RNG.normal(size=(4, 4))
_SPIN_COUPLINGS = _RNG.normal(size=(7, 7, 7)) / 7
_HYPERBOLIC_FACTOR = np.eye(8) + _RNG.normal(size=(8, 8)) / 5
_HYPERBOLIC_SKEWNESS = _RNG.normal(size=8) / 3
_TREE_PARENTS = _RNG.integers(np.arange(1, 12))
_TREE_SLOPES = _RNG.choice([-1, 1], 11) * _RNG.uniform(1, 2, 11)


def classifier_log_density(x: Array) -> Array:
    """Return the log posterior of a logistic regression on 14 nearly separable observations."""
    return jnp.sum(log_sigmoid(2 * _SIGNED_FEATURES @ x)) - x @ x / 2


def phase_retrieval_log_density(x: Array) -> Array:
    """Return the log posterior of a signal, given nine noisy squared projections."""
    return -jnp.sum(((_SENSING_MATRIX @ x) ** 2 - _INTENSITIES) ** 2) / 1.28 - x @ x / 2


def factorization_log_density(x: Array) -> Array:
    """Return the log posterior of the two factors of a noisy 4 x 4 matrix of rank 1."""
    return -jnp.sum((jnp.outer(x[:4], x[4:]) - _RATINGS) ** 2) / 0.98 - x @ x / 2


def spin_glass_log_density(x: Array) -> Array:
    """Return the log density of a 3-spin glass, with a soft spherical constraint."""
    return 0.6 * _SPIN_COUPLINGS @ x @ x @ x - (x @ x - 7) ** 2 / 8


def hyperbolic_log_density(x: Array) -> Array:
    """Return the log density of a skewed multivariate hyperbolic distribution."""
    z = _HYPERBOLIC_FACTOR @ x
    return _HYPERBOLIC_SKEWNESS @ z - 2 * jnp.sqrt(1 + z @ z)


def sample_clayton(rng: Generator, num_rows: int) -> Samples:
    """Sample six logistic marginals that a Clayton copula with parameter 1 joins."""

    def log_density(x: Array) -> Array:
        return -jnp.sum(x) - 7 * jnp.log1p(jnp.sum(jnp.exp(-x)))

    u = 1 / (1 + rng.exponential(size=(num_rows, 6)) / rng.exponential(size=(num_rows, 1)))
    return special.logit(u), log_density


def sample_tree(rng: Generator, num_rows: int) -> Samples:
    """Sample a tree of 12 nodes, each a softplus of its parent plus logistic noise."""

    def log_density(x: Array) -> Array:
        noise = 3 * (x[1:] - softplus(_TREE_SLOPES * x[_TREE_PARENTS]) + 1)
        return jnp.sum(log_sigmoid(noise) + log_sigmoid(-noise)) - x[0] ** 2 / 2

    x = np.c_[rng.normal(size=num_rows), rng.logistic(size=(num_rows, 11)) / 3]
    for child, (parent, slope) in enumerate(zip(_TREE_PARENTS, _TREE_SLOPES, strict=True), 1):
        x[:, child] += np.logaddexp(0, slope * x[:, parent]) - 1
    return x, log_density


def sample_wishart(rng: Generator, num_rows: int) -> Samples:
    """Sample the upper triangle of a 3 x 3 Wishart matrix with 14 degrees of freedom."""
    symmetric_indices = np.array([[0, 1, 2], [1, 3, 4], [2, 4, 5]])

    def log_density(x: Array) -> Array:
        matrix = x[symmetric_indices]
        return 5 * jnp.log(jnp.linalg.det(matrix)) - jnp.trace(matrix) / 2

    factors = rng.normal(size=(num_rows, 3, 14))
    return (factors @ factors.mT)[:, *np.triu_indices(3)], log_density


BLIND_TASKS: dict[str, Task] = {
    "classifier": partial(sample_by_hmc, classifier_log_density, 8, 0.2),
    "phase_retrieval": partial(sample_by_hmc, phase_retrieval_log_density, 6, 0.2),
    "factorization": partial(sample_by_hmc, factorization_log_density, 8, 0.2),
    "spin_glass": partial(sample_by_hmc, spin_glass_log_density, 7, 0.2),
    "hyperbolic": partial(sample_by_hmc, hyperbolic_log_density, 8, 0.5),
    "clayton": sample_clayton,
    "tree": sample_tree,
    "wishart": sample_wishart,
}
