"""Regression of one column on its parents with additive noise, scored by marginal likelihood."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import linalg, ndimage, special

_SIGNAL_TO_NOISE_GRID = np.geomspace(1e-3, 1e5, 25)  # Prior variance over noise variance.


@dataclass(frozen=True)
class _Settings:
    """The settings of the regression, tuned on benchmarks/causal/order.py with seeds from 100."""

    bandwidths_in_stds: tuple[float, ...] = (0.6, 1.1, 2.0)
    additive_bandwidth_in_stds: float = 1.1
    inducing_point_counts: tuple[int, ...] = (20, 50, 90, 130)  # For 1, 2, 3 and more parents.
    # With these penalties, linear Gaussian data is rarely fitted by a more flexible model.
    nonlinear_penalty_nats: float = 6.0
    non_gaussian_penalty_nats: float = 4.0
    num_histogram_bins: int = 256
    histogram_bandwidths_in_bins: tuple[float, ...] = (2.0, 4.0, 8.0)


_SETTINGS = _Settings()


class Mechanism(NamedTuple):
    """The fitted regression of a column on its parents.

    Attributes:
        evidence: The log marginal likelihood, up to a constant that all mechanisms share.
        residuals: The residual of each row, divided by their standard deviation.
        log_likelihoods: The log likelihood of each row, up to a constant.
        is_linear_gaussian: Whether the function is linear and the noise is Gaussian.
    """

    evidence: float
    residuals: np.ndarray
    log_likelihoods: np.ndarray
    is_linear_gaussian: bool


def fit_mechanism(
    y: Float[np.ndarray, " rows"],
    parents: Float[np.ndarray, "rows parents"],
    detect_nonlinearity: Callable[[np.ndarray], bool],
) -> Mechanism:
    """Fit the best of a linear function and several Gaussian processes, and the noise's density.

    Args:
        y: A standardized column, whose rows are in random order.
        parents: Zero or more standardized columns.
        detect_nonlinearity: Returns whether the residuals of the linear fit justify the cost of
            fitting the Gaussian processes.
    """
    num_rows, num_parents = parents.shape
    design = np.c_[np.ones(num_rows), parents]
    linear_basis = design @ np.linalg.inv(np.linalg.cholesky(design.T @ design)).T
    linear_residuals = y - linear_basis @ (linear_basis.T @ y)
    residuals = linear_residuals
    evidence = -num_rows / 2 * math.log(residuals @ residuals / num_rows)
    is_linear = True
    if num_parents and detect_nonlinearity(linear_residuals):
        for kernels in _generate_kernels(parents.astype(np.float32)):
            gp_evidence, gp_residuals = _fit_gaussian_process(
                linear_residuals, linear_basis, *kernels
            )
            if gp_evidence - _SETTINGS.nonlinear_penalty_nats > evidence:
                evidence = gp_evidence - _SETTINGS.nonlinear_penalty_nats
                residuals = gp_residuals
                is_linear = False

    noise_std = residuals.std()
    residuals = residuals / noise_std
    log_ratios = _estimate_noise_log_ratios(residuals)
    # Like the linear Gaussian likelihood, the BIC penalty is the same in both directions.
    evidence += log_ratios.sum() - num_parents * math.log(num_rows) / 2
    log_likelihoods = log_ratios - residuals**2 / 2 - math.log(noise_std)
    return Mechanism(evidence, residuals, log_likelihoods, is_linear and not log_ratios.any())


def _generate_kernels(parents: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each prior's kernel matrices: rows by inducing points, and among inducing points."""
    num_rows, num_parents = parents.shape
    counts = _SETTINGS.inducing_point_counts
    num_points = int(counts[min(num_parents, len(counts)) - 1] * (num_rows / 1000) ** 0.25)
    squared_distances, indices = _select_inducing_points(parents, num_points)
    for bandwidth in _SETTINGS.bandwidths_in_stds:
        kernel = _evaluate_rbf(squared_distances, bandwidth)
        yield kernel, kernel[indices]
    if num_parents > 1:  # A sum of univariate functions needs far fewer rows.
        cross_kernels = []
        inducing_kernels = []
        for column in parents.T:
            squared_distances, indices = _select_inducing_points(column[:, None], counts[0])
            kernel = _evaluate_rbf(squared_distances, _SETTINGS.additive_bandwidth_in_stds)
            cross_kernels.append(kernel)
            inducing_kernels.append(kernel[indices])
        yield np.hstack(cross_kernels), linalg.block_diag(*inducing_kernels)


def _evaluate_rbf(squared_distances: np.ndarray, bandwidth: float) -> np.ndarray:
    """Return the Gaussian kernel, clipped from below because subnormal numbers are slow."""
    return np.exp(np.maximum(squared_distances * np.float32(-0.5 / bandwidth**2), -20))


def _select_inducing_points(points: np.ndarray, count: int) -> tuple[np.ndarray, list[int]]:
    """Select rows by farthest-point sampling. Return all squared distances to them, and indices."""
    squared_norms = np.sum(points**2, 1)
    scaled_transpose = np.ascontiguousarray(-2 * points.T)
    min_distances = np.full(len(points), np.inf, points.dtype)
    index = int(squared_norms.argmin())
    indices = []
    distances = []
    for _ in range(min(count, len(points) // 3)):
        indices.append(index)
        products = np.dot(points[index], scaled_transpose)
        distances.append(products + squared_norms + squared_norms[index])
        min_distances = np.minimum(min_distances, distances[-1])
        index = int(min_distances.argmax())
    return np.array(distances).T, indices


def _fit_gaussian_process(
    y: np.ndarray, linear_basis: np.ndarray, cross_kernel: np.ndarray, inducing_kernel: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the evidence and residuals of a Gaussian process, in the Nyström approximation.

    The process is projected onto the orthogonal complement of `linear_basis`.
    """
    cross_kernel = cross_kernel.astype(float)
    linear_part = linear_basis.T @ cross_kernel
    gram = cross_kernel.T @ cross_kernel - linear_part.T @ linear_part
    inducing_kernel = inducing_kernel + 1e-5 * np.eye(len(inducing_kernel))
    eigenvalues, axes = linalg.eigh(gram, inducing_kernel, check_finite=False)
    projections = y @ cross_kernel @ axes

    variance_ratios = 1 + _SIGNAL_TO_NOISE_GRID[:, None] * np.maximum(eigenvalues, 0)
    weights = _SIGNAL_TO_NOISE_GRID[:, None] * projections / variance_ratios
    noise_variances = np.maximum(y @ y - weights @ projections, 1e-12) / len(y)
    evidences = -(len(y) * np.log(noise_variances) + np.log(variance_ratios).sum(1)) / 2
    coefficients = axes @ weights[evidences.argmax()]
    residuals = y - cross_kernel @ coefficients + linear_basis @ (linear_part @ coefficients)
    return evidences.max(), residuals


def _estimate_noise_log_ratios(residuals: np.ndarray) -> np.ndarray:
    """Return each row's log ratio of a leave-one-out kernel density estimate to a Gaussian.

    The ratios include the penalty for non-Gaussian noise, and are all 0 unless they exceed it.
    """
    num_rows = len(residuals)
    num_bins = _SETTINGS.num_histogram_bins
    low, median, high = np.quantile(residuals, special.ndtr([-1, 0, 1]))
    scale = max(high - low, 1e-6)
    u = np.arcsinh((residuals - median) / scale)
    bin_width = max(np.ptp(u), 3.0) / (num_bins - 1)
    bins = ((u - u.min()) / bin_width).astype(int)
    counts = np.bincount(bins, minlength=num_bins).astype(float)
    normalizers = num_rows * bin_width * scale * np.cosh(u)
    log_gaussian_counts = np.log(normalizers / math.sqrt(2 * math.pi)) - residuals**2 / 2

    options = [np.zeros(num_rows)]
    for bandwidth in _SETTINGS.histogram_bandwidths_in_bins:
        smoothed = ndimage.gaussian_filter1d(counts, bandwidth, mode="constant")
        leave_one_out = np.maximum(smoothed - 1 / (bandwidth * math.sqrt(2 * math.pi)), 0)
        log_ratios = np.log(leave_one_out + 1 / num_bins)[bins] - log_gaussian_counts
        options.append(log_ratios - _SETTINGS.non_gaussian_penalty_nats / num_rows)
    return max(options, key=np.sum)
