"""Noisy manifolds and Gaussian mixtures with exact scores, and the baselines for them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.numpy import cos, pi, sin
from scipy.special import softmax
from sklearn.mixture import GaussianMixture

import scorejax as sj
from benchmarks.fitting.tasks import Derivatives, Function

type ExactPrior = sj.NoisyManifold | sj.GaussianMixture


def helix(u: Array) -> Array:
    return jnp.array([cos(4 * pi * u[0]), sin(4 * pi * u[0]), 2 * u[0] - 1]) / 2**0.5


def sheet(u: Array) -> Array:
    return jnp.append(2 * u - 1, sin(2 * pi * u[0]) * cos(pi * u[1])) / 3**0.5


def trefoil(u: Array) -> Array:
    t = 2 * pi * u[0]
    return jnp.array([sin(t) + 2 * sin(2 * t), cos(t) - 2 * cos(2 * t), -sin(3 * t)]) / 3


def harmonics(u: Array) -> Array:
    angles = 2 * pi * u[0] * jnp.arange(1.0, 5.0)
    return jnp.concatenate([cos(angles), sin(angles)]) / 2


def torus(u: Array) -> Array:
    return jnp.concatenate([cos(2 * pi * u), sin(2 * pi * u)]) / 2**0.5


def swiss_roll(u: Array) -> Array:
    t = 1.5 * pi * (1 + 2 * u[0])
    return jnp.array([t * cos(t) / 14, t * sin(t) / 14, u[1] - 0.5])


def saddle(u: Array) -> Array:
    a, b = 2 * u - 1
    return jnp.array([a, b, a * b, a**2 - b**2, sin(3 * a) * b / 2]) / 2


def make_manifold(g: Function, d: int, dim: int) -> ExactPrior:
    """Embed the `d`-dimensional manifold `g` in `dim` dimensions at random, with noise 0.1."""
    axes, _ = np.linalg.qr(np.random.default_rng(dim).normal(size=(dim, dim)))
    return sj.NoisyManifold(lambda u: g(u) @ axes[: len(g(u))], d, 0.1)


def make_mixture(num_components: int, dim: int, spacing: float) -> ExactPrior:
    """Return a Gaussian mixture with random parameters, whose means have the scale `spacing`."""
    rng = np.random.default_rng(100 + dim)
    factors = rng.normal(size=(num_components, dim, dim))
    covariances = factors @ factors.mT / dim + 0.1 * np.eye(dim)
    weights = rng.dirichlet(np.full(num_components, 5.0))
    means = spacing * rng.normal(size=(num_components, dim))
    return sj.GaussianMixture(weights, means, covariances)


# The settings of `fit` were chosen on the helix and the sheet, and on other seeds of the torus and
# the Swiss roll.
MANIFOLD_TASKS: dict[str, Callable[[], ExactPrior]] = {
    "helix, D = 16": partial(make_manifold, helix, 1, 16),
    "sheet, D = 16": partial(make_manifold, sheet, 2, 16),
    "helix, D = 64": partial(make_manifold, helix, 1, 64),
    "trefoil knot, D = 32": partial(make_manifold, trefoil, 1, 32),
    "curve spanning 8, D = 16": partial(make_manifold, harmonics, 1, 16),
    "torus, D = 24": partial(make_manifold, torus, 2, 24),
    "Swiss roll, D = 16": partial(make_manifold, swiss_roll, 2, 16),
    "saddle spanning 5, D = 64": partial(make_manifold, saddle, 2, 64),
}
TASKS = MANIFOLD_TASKS | {
    "5 Gaussians, D = 8": partial(make_mixture, 5, 8, 2.0),
    "3 overlapping Gaussians, D = 12": partial(make_mixture, 3, 12, 0.5),
}


def sample_rows(prior: ExactPrior, num_rows: int, seed: int) -> np.ndarray:
    """Draw `num_rows` samples of `prior`, and convert them to float64."""
    return np.asarray(_sample_rows(prior, jax.random.split(jax.random.key(seed), num_rows)), float)


@jax.jit
def _sample_rows(prior: ExactPrior, keys: Array) -> Array:
    return jax.vmap(lambda key: prior.sample(key))(keys)


def select_mixture_by_bic(data: np.ndarray) -> GaussianMixture:
    """Fit mixtures of increasing size, until three in a row do not improve the BIC."""
    best = GaussianMixture()
    min_bic = np.inf
    stall_count = 0
    for num_components in (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 64):
        model = GaussianMixture(num_components, random_state=0).fit(data)
        bic = model.bic(data)
        stall_count += 1
        if bic < min_bic:
            best = model
            min_bic = bic
            stall_count = 0
        if stall_count == 3:
            break
    return best


def estimate_by_mixture(data: np.ndarray, points: np.ndarray) -> Derivatives:
    """Return the derivatives at `points` of scikit-learn's mixture, fitted to `data`."""
    model = select_mixture_by_bic(data)
    offsets = model.means_[:, None] - points
    component_scores = offsets @ model.precisions_
    log_peaks = np.log(model.weights_) + np.linalg.slogdet(model.precisions_)[1] / 2
    responsibilities = softmax(log_peaks[:, None] - np.sum(component_scores * offsets, 2) / 2, 0)
    scores = np.einsum("kn,kni->ni", responsibilities, component_scores)
    deviations = (component_scores - scores).transpose(1, 0, 2)
    mean_precisions = np.tensordot(responsibilities.T, model.precisions_, 1)
    return scores, (responsibilities.T[..., None] * deviations).mT @ deviations - mean_precisions


def estimate_by_pca_and_mixture(data: np.ndarray, points: np.ndarray) -> Derivatives:
    """Use a mixture for the components above the Marchenko-Pastur edge, and white noise below."""
    num_rows, dim = data.shape
    variances, axes = np.linalg.eigh(np.cov(data.T))
    is_signal = variances > 1.02 * np.median(variances) * (1 + np.sqrt(dim / num_rows)) ** 2
    basis = axes[:, is_signal]
    mean = data.mean(0)
    precision = (np.eye(dim) - basis @ basis.T) / variances[~is_signal].mean()
    scores, hessians = estimate_by_mixture((data - mean) @ basis, (points - mean) @ basis)
    return scores @ basis.T - (points - mean) @ precision, basis @ hessians @ basis.T - precision
