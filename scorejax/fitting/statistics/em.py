"""Expectation-maximization (EM), and its steps for Gaussian mixtures, in NumPy float64.

`docs/methods.md` derives the M step for components that share a noise covariance.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_MIN_VARIANCE = 1e-8  # Of a component, relative to the variance of the data.
_BLOCK_ROWS = 2048  # The E step works on blocks of this size, which fit in the CPU cache.
# Up to this dimension, the E step is two matrix products with the outer products of the points.
_MAX_OUTER_PRODUCT_DIM = 24
_MAX_CACHED_ENTRIES = 2**24  # Of those outer products.


@dataclass(frozen=True)
class _Settings:
    """The settings of EM for Gaussian mixtures."""

    tolerance_nats: float = 0.02  # On the change in the total log likelihood.
    min_responsibility: float = 1e-6  # A smaller one is omitted from a component's moments.
    min_shared_noise_count: int = 8  # The fewest points of a component with shared noise.
    # A margin on the upper edge of the Marchenko-Pastur distribution of the noise's eigenvalues.
    noise_edge_margin: float = 1.3


_SETTINGS = _Settings()


def run_em[Model, Statistics](
    model: Model,
    e_step: Callable[[Model], Statistics],
    m_step: Callable[[Statistics], Model],
    has_converged: Callable[[Statistics, Statistics], bool],
    max_steps: int,
) -> tuple[Model, Statistics]:
    """Alternate `e_step` and `m_step` from an initial `model`, at least once.

    The iteration stops early once `has_converged` accepts the results of two successive E steps.

    Returns:
        The results of the last M step, and of the E step before it.
    """
    statistics = e_step(model)
    for _ in range(max_steps - 1):
        previous = statistics
        statistics = e_step(m_step(previous))
        if has_converged(previous, statistics):
            break
    return m_step(statistics), statistics


class Mixture(NamedTuple):
    """A Gaussian mixture.

    Attributes:
        weights: Of shape `(num_components,)`.
        means: Of shape `(num_components, dim)`.
        covariances: Of shape `(num_components, dim, dim)`.
        noise: The noise covariance that the components share, or `None` if they are unconstrained.
        num_parameters: The number of free parameters, inflated for components with few points.
    """

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray
    noise: np.ndarray | None
    num_parameters: float


class Expectation(NamedTuple):
    """The result of an E step.

    Attributes:
        log_likelihood: The total over the points.
        moments: Each component's weighted sum of the outer products of `(z, 1)`, of shape
            `(num_components, dim + 1, dim + 1)`. It contains the count and the first two moments.
        noise: The shared noise covariance of the mixture, which the M step updates.
    """

    log_likelihood: float
    moments: np.ndarray
    noise: np.ndarray | None


class SmoothedPoints:
    """Whitened samples that are convolved with Gaussian noise, and the E step on them.

    Args:
        z: The samples, of shape `(rows, dim)`.
        smoothing_variances: The variance of the noise in each coordinate, of shape `(dim,)`.
    """

    def __init__(self, z: np.ndarray, smoothing_variances: np.ndarray) -> None:
        self._points = np.c_[z, np.ones(len(z))]
        self._smoothing = np.diag(np.r_[smoothing_variances, 0])
        self._upper_indices = np.triu_indices(len(self._smoothing))
        self._uses_outer_products = z.shape[1] <= _MAX_OUTER_PRODUCT_DIM
        self._outer_products = None
        num_entries = len(z) * len(self._upper_indices[0])
        if self._uses_outer_products and num_entries <= _MAX_CACHED_ENTRIES:
            self._outer_products = self._get_outer_products(slice(None))

    def run_e_step(self, mixture: Mixture, inverse_temperature: float = 1.0) -> Expectation:
        """Return the E step, with the components' log densities times `inverse_temperature`."""
        forms = inverse_temperature * _compute_quadratic_forms(mixture)
        forms[:, -1, -1] += np.sum(forms * self._smoothing, (1, 2))
        log_likelihood = 0.0
        moments = np.zeros_like(forms)
        for start in range(0, len(self._points), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            logits = self._evaluate_forms(forms, block)
            max_logits = logits.max(0)
            logits -= max_logits
            # Single precision suffices here, and the clip avoids slow subnormal numbers.
            densities = np.exp(np.maximum(logits, -60, dtype=np.float32)).astype(float)
            totals = densities.sum(0)
            log_likelihood += np.sum(max_logits + np.log(totals))
            moments += self.compute_moments(densities / totals, block)
        return Expectation(log_likelihood, moments, mixture.noise)

    def compute_moments(
        self, responsibilities: np.ndarray, block: slice = slice(None)
    ) -> np.ndarray:
        """Return `Expectation.moments` for `responsibilities` of shape `(num_components, rows)`."""
        sums = np.empty((len(responsibilities), *self._smoothing.shape))
        if self._uses_outer_products:
            i, j = self._upper_indices
            sums[:, i, j] = sums[:, j, i] = responsibilities @ self._get_outer_products(block)
        else:
            for component, weights in enumerate(responsibilities):
                is_used = weights > _SETTINGS.min_responsibility
                weighted = self._points[block][is_used] * np.sqrt(weights[is_used, None])
                sums[component] = weighted.T @ weighted
        return sums + sums[:, -1:, -1:] * self._smoothing

    def _get_outer_products(self, block: slice) -> np.ndarray:
        if self._outer_products is not None:
            return self._outer_products[block]
        i, j = self._upper_indices
        return self._points[block, i] * self._points[block, j]

    def _evaluate_forms(self, forms: np.ndarray, block: slice) -> np.ndarray:
        if self._uses_outer_products:
            i, j = self._upper_indices
            return (forms[:, i, j] * np.where(i == j, 1, 2)) @ self._get_outer_products(block).T
        points = self._points[block]
        return np.stack([np.einsum("ni,ni->n", points @ form, points) for form in forms])


def run_m_step(moments: np.ndarray, noise: np.ndarray | None) -> Mixture:
    """Return the mixture with the given `moments`, without the components that have few points.

    With a shared `noise` covariance, a component keeps only the directions in which its variance
    is significantly larger, and the noise absorbs the rest. Near a noisy manifold, each component
    then has only the tangent directions to estimate.
    """
    dim = moments.shape[1] - 1
    num_covariance_entries = dim * (dim + 1) / 2
    counts = moments[:, -1, -1]
    min_count = 2 * dim + 4 if noise is None else _SETTINGS.min_shared_noise_count
    counts, means, scatters = _center_moments(moments[counts >= min(counts.max(), min_count)])
    weights = counts / counts.sum()
    if noise is None:
        bias = compute_precision_bias(counts, dim)
        covariances = scatters * np.minimum(bias, 2)[:, None, None]
        num_parameters = np.sum(1 + dim + num_covariance_entries * bias)
        return Mixture(weights, means, covariances, None, num_parameters)

    cholesky = np.linalg.cholesky(noise)
    whitening = np.linalg.inv(cholesky)
    variances, axes = np.linalg.eigh(whitening @ scatters @ whitening.T)
    is_signal = variances > (1 + _SETTINGS.noise_edge_margin * np.sqrt(dim / counts[:, None])) ** 2
    axes = cholesky @ axes
    covariances = (axes * np.where(is_signal, variances, 1)[:, None]) @ axes.mT
    noise = noise + np.tensordot(weights, scatters - covariances, 1)
    ranks = is_signal.sum(1)
    noise_bias = compute_precision_bias(counts.sum() - len(counts), dim)
    num_parameters = np.sum(1 + dim + ranks * (dim - (ranks - 1) / 2))
    num_parameters += num_covariance_entries * noise_bias
    return Mixture(weights, means, covariances, noise, num_parameters)


def initialize_mixture(
    points: SmoothedPoints, memberships: np.ndarray, *, share_noise: bool
) -> Mixture:
    """Return a mixture with one component for each row of the one-hot `memberships`."""
    moments = points.compute_moments(memberships)
    if not share_noise:
        return run_m_step(moments, None)
    sums = moments[:, -1]
    within_scatter = (moments.sum(0) - (sums.T / sums[:, -1]) @ sums)[:-1, :-1]
    noise = within_scatter / memberships.shape[1] + _MIN_VARIANCE * np.eye(len(within_scatter))
    mixture = run_m_step(moments, noise)
    for _ in range(4):
        mixture = run_m_step(moments, mixture.noise)
    return mixture


def refine_mixture(
    points: SmoothedPoints, mixture: Mixture, max_steps: int, inverse_temperature: float = 1.0
) -> Mixture:
    """Run EM from `mixture`. An `inverse_temperature` below 1 makes the components overlap more."""

    def has_converged(previous: Expectation, current: Expectation) -> bool:
        return abs(current.log_likelihood - previous.log_likelihood) < _SETTINGS.tolerance_nats

    mixture, _ = run_em(
        mixture,
        e_step=lambda mixture: points.run_e_step(mixture, inverse_temperature),
        m_step=lambda expectation: run_m_step(expectation.moments, expectation.noise),
        has_converged=has_converged,
        max_steps=max_steps,
    )
    return mixture


def merge_closest_components(points: SmoothedPoints, mixture: Mixture) -> Mixture:
    """Merge the two components of `mixture` whose merger loses the least likelihood."""

    def compute_costs(moments: np.ndarray) -> np.ndarray:
        counts, _, scatters = _center_moments(moments)
        return counts * np.linalg.slogdet(scatters)[1]

    moments = points.run_e_step(mixture).moments
    costs = compute_costs(moments)
    i, j = np.triu_indices(len(moments), 1)
    best_pair = np.argmin(compute_costs(moments[i] + moments[j]) - costs[i] - costs[j])
    moments[i[best_pair]] += moments[j[best_pair]]
    return run_m_step(np.delete(moments, j[best_pair], 0), mixture.noise)


def average_mixtures(mixtures: list[Mixture]) -> Mixture:
    """Return the mixture whose density is the mean of the densities of `mixtures`."""
    return Mixture(
        weights=np.concatenate([mixture.weights for mixture in mixtures]) / len(mixtures),
        means=np.concatenate([mixture.means for mixture in mixtures]),
        covariances=np.concatenate([mixture.covariances for mixture in mixtures]),
        noise=None,
        num_parameters=float(np.mean([mixture.num_parameters for mixture in mixtures])),
    )


def compute_precision_bias(counts: np.ndarray, dim: int) -> np.ndarray:
    """Return the mean factor by which an inverse sample covariance, and its score, is too large."""
    return counts / np.maximum(counts - dim - 2, 0.1)


def run_k_means(rng: np.random.Generator, x: np.ndarray, num_clusters: int) -> np.ndarray:
    """Return one-hot memberships of shape `(clusters, rows)`, omitting any empty cluster.

    The centers come from greedy k-means++ and three steps of Lloyd's algorithm, on a subsample.
    SciPy's `kmeans2` tries one candidate for each center, and is less accurate with 20 clusters.
    """
    sample = x[rng.permutation(len(x))[: max(1000, 30 * num_clusters)]]
    squared_norms = np.sum(sample**2, 1)
    indices = [0]
    min_distances = np.sum((sample - sample[0]) ** 2, 1)
    for _ in range(num_clusters - 1):
        thresholds = rng.random(3) * min_distances.sum() * (1 - 1e-9)
        trials = np.searchsorted(np.cumsum(min_distances), thresholds)
        distances = squared_norms[trials, None] + squared_norms - 2 * sample[trials] @ sample.T
        distances = np.clip(distances, 0, min_distances)
        best = distances.sum(1).argmin()
        indices.append(trials[best])
        min_distances = distances[best]
    centers = sample[indices]
    for _ in range(3):
        memberships = _assign_to_centers(sample, centers)
        centers = memberships @ sample / memberships.sum(1, keepdims=True)
    return _assign_to_centers(x, centers)


def _assign_to_centers(x: np.ndarray, centers: np.ndarray) -> np.ndarray:
    labels = np.argmax(x @ centers.T - np.sum(centers**2, 1) / 2, 1)
    return (labels == np.unique(labels)[:, None]).astype(float)


def _center_moments(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the count, the mean and the sample covariance of each component."""
    counts = np.maximum(moments[:, -1, -1], _MIN_VARIANCE)
    means = moments[:, -1, :-1] / counts[:, None]
    scatters = moments[:, :-1, :-1] / counts[:, None, None] - means[:, :, None] * means[:, None]
    return counts, means, scatters + _MIN_VARIANCE * np.eye(means.shape[1])


def _compute_quadratic_forms(mixture: Mixture) -> np.ndarray:
    """Return matrices `Q` such that `(z, 1)' Q (z, 1)` is each weighted component's log density."""
    num_components, dim = mixture.means.shape
    identities = np.tile(np.eye(dim), (num_components, 1, 1))
    centering = np.concatenate([identities, -mixture.means[..., None]], 2)
    forms = -centering.mT @ np.linalg.solve(mixture.covariances, centering) / 2
    log_determinants = np.linalg.slogdet(2 * math.pi * mixture.covariances)[1]
    forms[:, -1, -1] += np.log(mixture.weights) - log_determinants / 2
    return forms
