"""The preprocessing of a table's rows: outliers, ties, thinning and the held-out split."""

import dataclasses
import math

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import ndimage
from scipy.spatial import KDTree

from scorejax.fitting.statistics.marginals import estimate_location_scale

type Rows = Float[np.ndarray, "rows dim"]


@dataclasses.dataclass(frozen=True)
class _PreprocessingConfig:
    """The settings of preprocessing.

    Attributes:
        max_outlier_values: More distinct values than this, far from the rest, are a cluster.
        num_tail_values: The number of extreme values from which a tail's index is estimated.
        min_gap_ratio: An outlier lies beyond a gap of this multiple of the expected size. In a
            Pareto tail, such a gap has a probability of 1 in 3000.
        max_dominant_rows: In the test for rounding, this many of the most frequent rows count no
            more than the next.
        max_grid_queries: The number of rows whose neighbors on the rounding grid are counted.
        grid_window: The smallest of this many consecutive gaps is the local step of that grid.
        max_increment_growth: A chain is thinned until doubling the lag multiplies the mean squared
            increment by less than this. For an AR(1) process, that leaves a correlation of 0.4.
        max_sign_persistence: The fraction of increments with the sign of the preceding one above
            which a column is smooth. In a reversible chain it is at most a half.
        max_sign_imbalance: The limit on the mean sign of the increments of a stationary chain.
        max_long_lag_correlation: A column with a larger autocorrelation has not mixed.
        held_out_fraction: The fraction of the rows to hold out from a large table.
        max_held_out_rows: The maximum number of held-out rows.
        chain_block_rows: The number of neighbors in a thinned chain that are held out together.
    """

    max_outlier_values: int = 6
    num_tail_values: int = 40
    min_gap_ratio: float = 8.0
    max_dominant_rows: int = 6
    max_grid_queries: int = 8192
    grid_window: int = 11
    max_increment_growth: float = 1.4
    max_sign_persistence: float = 0.8
    max_sign_imbalance: float = 0.7
    max_long_lag_correlation: float = 0.7
    held_out_fraction: float = 0.15
    max_held_out_rows: int = 20_000
    chain_block_rows: int = 8


_CONFIG = _PreprocessingConfig()


def prepare_rows(rng: np.random.Generator, rows: Rows, sigma: float) -> tuple[Rows, int]:
    """Return `rows` shuffled, and the number of leading rows to hold out.

    At `sigma=0` the rows are also thinned and dequantized.
    """
    if sigma > 0:
        order, num_held_out = split_rows(rng, rows, sigma, estimate_chain_stride(rows))
        return rows[order], num_held_out
    rows = resolve_repeats(rng, rows)
    stride = estimate_chain_stride(rows)
    rows = rows[::stride]
    order, num_held_out = split_rows(rng, rows, sigma, stride)
    rows = rows[order]
    dequantize_ties(rng, rows)
    return rows, num_held_out


def standardize_asinh(values: Rows, reference: Rows, linear_range: float = 1.0) -> Rows:
    """Standardize `values` by the robust moments of `reference`, and compress their tails.

    The map is nearly linear within `linear_range` robust standard deviations of the median.
    """
    medians, scales = estimate_location_scale(reference)
    return np.arcsinh((values - medians) / (linear_range * scales))


def find_outliers(rows: Rows, sigma: float) -> Bool[np.ndarray, " rows"]:
    """Mark the rows that lie far beyond the tails of the others, as a code such as -9999 does.

    The test is applied to each column, and then to the leave-one-out Mahalanobis distance. A heavy
    tail has no outliers, because its gaps grow steadily.
    """
    medians, _ = estimate_location_scale(rows)
    is_outlier = np.zeros(len(rows), bool)
    for column, median in zip(rows.T, medians, strict=True):
        is_outlier |= _is_beyond_tail_gap(np.hypot(column - median, sigma))
    inliers = rows[~is_outlier]
    num_inliers, dim = inliers.shape
    if dim > 1 and num_inliers > 10 * dim:
        inliers -= inliers.mean(0)
        scales = np.where(np.ptp(inliers, axis=0) > 0, np.hypot(inliers.std(0), sigma), 1)
        inliers /= scales
        noise_covariance = np.diag(1e-12 + (sigma / scales) ** 2)
        cholesky = np.linalg.cholesky(inliers.T @ inliers / num_inliers + noise_covariance)
        leverages = np.sum((inliers @ np.linalg.inv(cholesky).T) ** 2, 1) / num_inliers
        distances = np.sqrt(leverages / np.maximum(1 - leverages, 1e-9))
        is_outlier[~is_outlier] = _is_beyond_tail_gap(distances)
    return is_outlier


def _is_beyond_tail_gap(distances: Float[np.ndarray, " rows"]) -> Bool[np.ndarray, " rows"]:
    """Mark the largest `distances` if an improbable gap separates them from the rest."""
    max_outliers = _CONFIG.max_outlier_values
    largest = np.unique(distances)[::-1][: max_outliers + _CONFIG.num_tail_values + 1]
    if len(largest) > 4 * max_outliers:
        log_gaps = -np.diff(np.log(largest[largest > 0]))
        for count in range(max_outliers, 0, -1):
            # This is the estimator of Hill (1975), on the values that would remain.
            tail_index = np.mean(np.arange(1, len(log_gaps) - count + 1) * log_gaps[count:])
            min_log_gap = max(_CONFIG.min_gap_ratio * tail_index, np.log(2))
            is_beyond = distances > largest[count]
            if log_gaps[count - 1] > min_log_gap and is_beyond.mean() < 0.1:
                return is_beyond
    return np.zeros(len(distances), bool)


def resolve_repeats(rng: np.random.Generator, rows: Rows) -> Rows:
    """Dequantize `rows` if rounding made some of them equal, and otherwise thin the duplicates."""
    _, first_indices, counts = np.unique(_hash_rows(rows), return_index=True, return_counts=True)
    if counts.max() == 1 or not _are_repeats_from_rounding(rows[first_indices], counts):
        return rows[thin_duplicates(rows)]
    rows = rows.copy()
    dequantize_ties(rng, rows)
    return rows


def _are_repeats_from_rounding(unique_rows: Rows, counts: Int[np.ndarray, " rows"]) -> bool:
    """Return whether rounding explains why `unique_rows` occur `counts` times each.

    Independent rows fall into adjacent cells of a grid at least twice as often as into the same
    cell. Duplicates, as after resampling or in a Metropolis chain, fall only into the same cell.
    """
    max_count = max(np.sort(counts)[-_CONFIG.max_dominant_rows - 1 :][0], 2)
    counts = np.minimum(counts, max_count).astype(float)
    # If rows were rounded to several grids, the frequent rows are those of the coarsest.
    is_frequent = 3 * counts >= counts @ counts / counts.sum()
    counts = counts[is_frequent]
    cells = np.column_stack([_get_grid_indices(column) for column in unique_rows[is_frequent].T])
    stride = math.ceil(len(cells) / _CONFIG.max_grid_queries)
    weights = counts[::stride].copy(), counts
    num_near_pairs = KDTree(cells[::stride]).count_neighbors(KDTree(cells), 1, np.inf, weights)
    num_adjacent_pairs = (num_near_pairs - np.sum(counts[::stride] ** 2)) * stride
    return bool(num_adjacent_pairs > counts @ (counts - 1))


def _get_grid_indices(column: Float[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Number the values so that those one grid step apart differ by 1, and all others by more."""
    values, inverse = np.unique(column, return_inverse=True)
    gaps = np.diff(values)
    skips_a_step = gaps > 1.5 * ndimage.minimum_filter1d(gaps, _CONFIG.grid_window)
    return np.r_[0, np.cumsum(1 + skips_a_step)][inverse]


def dequantize_ties(rng: np.random.Generator, rows: Rows) -> None:
    """Add uniform noise to the tied values in each column, over their rounding interval, in place.

    Otherwise the maximum-likelihood fit has a spike at each tied value.
    """
    for column, noise_rng in zip(rows.T, rng.spawn(rows.shape[1]), strict=True):
        ordered = np.sort(column)
        values, starts, counts = np.unique(ordered, return_index=True, return_counts=True)
        if counts.max() < 4:
            continue
        radii = (counts + 1) // 2
        above = ordered[np.minimum(starts + counts - 1 + radii, len(column) - 1)] - values
        below = values - ordered[np.maximum(starts - radii, 0)]
        # The nearer side sets the width, so that a gap between clusters is not filled.
        widths = np.where(above * below > 0, np.minimum(above, below), above + below) * (counts > 2)
        noise = noise_rng.uniform(-0.5, 0.5, len(column))
        column += widths[np.searchsorted(values, column)] * noise


def thin_duplicates(rows: Rows) -> Int[np.ndarray, " retained"]:
    """Return the indices of a systematic resample of `rows` at their effective sample size.

    The count of a duplicated row is its weight, as after resampling or in a Metropolis chain. If
    the duplicates were treated as independent, they would be evidence of a spike. The counts are
    clipped at their 99.5th percentile, so that one stuck row does not displace all the others.
    """
    _, first_indices, counts = np.unique(_hash_rows(rows), return_index=True, return_counts=True)
    order = np.argsort(first_indices)
    first_indices = first_indices[order]
    min_rows = _get_min_thinned_rows(rows)
    if len(first_indices) < min_rows:
        return first_indices
    counts = np.minimum(counts[order], np.ceil(np.quantile(counts, 0.995)))
    stride = min(np.sum(counts**2) / np.sum(counts), np.sum(counts) / min_rows)
    ends = np.floor(np.cumsum(counts) / (stride if stride > 1.2 else 1) + 0.5).astype(int)
    return np.repeat(first_indices, np.diff(ends, prepend=0))


def estimate_chain_stride(rows: Rows) -> int:
    """Return the lag at which the `rows` of a Markov chain are nearly independent, or else 1.

    The mean squared increment of a chain grows with the lag until the chain has mixed.
    """
    chain = rows[:50_000, :100]
    increments = np.diff(chain, axis=0)
    if ((increments >= 0).all(0) | (increments <= 0).all(0)).any():  # A column is sorted.
        return 1
    chain = standardize_asinh(chain, chain)

    def compute_variogram(lag: int) -> np.ndarray:
        return np.mean((chain[lag:] - chain[:-lag]) ** 2, 0)

    stride = 1
    while len(chain) >= 2 * _get_min_thinned_rows(rows) * stride:
        growth = np.median(compute_variogram(2 * stride) / compute_variogram(stride))
        if not growth > _CONFIG.max_increment_growth:
            break
        stride += max(stride // 3, 1)
    return stride if stride > 1 and _is_markov_chain(chain) else 1


def _is_markov_chain(rows: Rows) -> bool:
    """Distinguish a chain from independent `rows` in an order that makes neighbors similar.

    In sorted clusters, only the few increments between clusters grow with the lag. In a column that
    is sorted within groups, most increments have one sign. Along a sorted curve, their sign
    persists. It also does in a chain with momentum, but that chain mixes.
    """

    def compute_trimmed_variogram(lag: int) -> np.ndarray:
        squares = np.sort((rows[lag:] - rows[:-lag]) ** 2, 0)
        return squares[: int(0.95 * len(squares))].mean(0)

    min_growth = np.sqrt(_CONFIG.max_increment_growth)
    if np.mean(compute_trimmed_variogram(2) >= min_growth * compute_trimmed_variogram(1)) < 0.5:
        return False
    num_rows, dim = rows.shape
    is_persistent = np.zeros(dim, bool)
    for lag in 2 ** np.arange(max(num_rows // 32, 8).bit_length()):
        signs = np.sign(rows[lag:] - rows[:-lag])
        if np.any(abs(signs.sum(0)) > _CONFIG.max_sign_imbalance * abs(signs).sum(0)):
            return False
        products = signs[lag:] * signs[:-lag]
        is_persistent |= (products > 0).sum(0) > _CONFIG.max_sign_persistence * (products != 0).sum(
            0
        )
    spectra = np.fft.rfft((rows - rows.mean(0))[:, is_persistent], 2 * num_rows, axis=0)
    autocovariances = np.fft.irfft(abs(spectra) ** 2, axis=0)
    limits = _CONFIG.max_long_lag_correlation * autocovariances[0]
    return not np.any(autocovariances[num_rows // 50 : num_rows] > limits)


def split_rows(
    rng: np.random.Generator, rows: Rows, sigma: float, stride: int = 1
) -> tuple[Int[np.ndarray, " rows"], int]:
    """Return a random permutation of the indices of `rows`, and how many leading ones to hold out.

    Samples of a density are never equal, so at `sigma=0` duplicates stay together: one on each side
    of the split would reward overfitting. With added noise, duplicates are part of the
    distribution. A `stride` above 1 means that the rows are a chain, whose neighbors stay together.
    """
    num_rows = len(rows)
    num_held_out = max(round(_CONFIG.held_out_fraction * num_rows), min(num_rows // 3, 100))
    num_held_out = min(num_held_out, _CONFIG.max_held_out_rows)
    if sigma > 0 and stride == 1:
        return rng.permutation(num_rows), num_held_out
    groups = np.arange(num_rows)
    if sigma == 0:
        hashes = _hash_rows(rows, rng)
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        groups = first_indices[inverse]
    if stride > 1:
        block_size = _CONFIG.chain_block_rows * (stride if sigma else 1)
        groups //= min(block_size, max(num_held_out // 5, 1))
    return np.argsort(rng.random(num_rows)[groups], kind="stable"), num_held_out


def _get_min_thinned_rows(rows: Rows) -> int:
    """Return the number of rows that thinning must retain, so that a covariance can be fitted."""
    return max(50, 2 * rows.shape[1])


def _hash_rows(rows: Rows, rng: np.random.Generator | None = None) -> Float[np.ndarray, " rows"]:
    """Project `rows` onto a random direction, so that only equal rows have equal values."""
    direction = (rng or np.random.default_rng(0)).normal(size=rows.shape[1])
    return np.einsum("ij,j->i", rows, direction / np.maximum(np.ptp(rows, 0), 1e-300))
