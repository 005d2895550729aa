"""Point masses in a table's columns: imputed values, and bounds such as exact zeros or a cap."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray
from scipy import ndimage, special

from scorejax._arrays import to_device
from scorejax.densities.bijectors import LinkBijector
from scorejax.densities.transformed import TruncatedDensity
from scorejax.fitting.batching import sample_prior
from scorejax.fitting.estimator import Table
from scorejax.fitting.preprocessing import Rows
from scorejax.fitting.statistics.marginals import estimate_location_scale, make_support_link
from scorejax.priors.base import AbstractPrior


@dataclasses.dataclass(frozen=True)
class _PointMassConfig:
    """The settings with which point masses are detected and modeled.

    Attributes:
        max_count_ratio: A value's count is tested against a Poisson distribution whose mean is this
            multiple of the neighboring values' count.
        point_mass_p_value: The significance level of that test. Among otherwise distinct values, a
            point mass needs 10 rows to reach it.
        periodic_p_value: The level at which peaks are tested for even spacing.
        min_peak_mass: A smaller mass at a bound is only dequantized. Truncation then loses half of
            it, which costs less than a peak does on the breast cancer table of
            `benchmarks.fitting.distributions tables`.
        max_peak_width_stds: The width of the peak that represents a point mass.
        overhang_fraction: The fraction of that peak that lies beyond the bound. With none, a model
            could end its support there, and so have no density at the most frequent value.
        decay_length_stds: The decay length of the density beyond a bound.
        num_mass_samples: The number of samples that estimate the mass within the bounds, to about
            0.1%.
    """

    max_count_ratio: float = 1.25
    point_mass_p_value: float = 1e-6
    periodic_p_value: float = 0.05
    min_peak_mass: float = 0.04
    max_peak_width_stds: float = 0.02
    overhang_fraction: float = 0.1
    decay_length_stds: float = 1e-4
    num_mass_samples: int = 16_384


_CONFIG = _PointMassConfig()


class PointMasses(NamedTuple):
    """The values that a table repeats far more often than the neighboring values.

    Attributes:
        bounds: The lower and upper bound of each column. A bound is infinite unless there is a
            point mass at it.
        fill_values: The column index and value of each point mass that is not at the boundary of
            the other values, such as an imputed mean or a code for missing data.
        is_filled: Whether each row is among the excess rows of a fill value.
    """

    bounds: Float[np.ndarray, "2 dim"]
    fill_values: list[tuple[int, float]]
    is_filled: Bool[np.ndarray, " rows"]


class Truncation(NamedTuple):
    """The bounds of each column, and the knots and slopes of the map that stretches its ends."""

    bounds: Float[np.ndarray, "2 dim"]
    knots: Float[np.ndarray, "2 dim"]
    slopes: Float[np.ndarray, "2 dim"]


def find_point_masses(rows: Rows) -> PointMasses:
    """Find the point masses in each column of `rows`. Duplicates of a whole row do not count."""
    bounds = np.tile([[-np.inf], [np.inf]], rows.shape[1])
    fill_values = []
    is_filled = np.zeros(len(rows), bool)
    for column_index, column in enumerate(rows.T):
        values, counts = np.unique(column, return_counts=True)
        for index, expected_count in _find_excess_counts(values, counts).items():
            tied = np.flatnonzero(column == values[index])
            if rows.shape[1] > 1 and not np.ptp(rows[tied], axis=0).any():
                continue
            if index in (0, len(values) - 1):
                is_sentinel = _is_sentinel(column, values[index])
                if not is_sentinel or values[index] == 0:
                    bounds[min(index, 1), column_index] = values[index]
                if not is_sentinel:
                    continue
            fill_values.append((column_index, float(values[index])))
            retained = np.linspace(0, len(tied) - 1, expected_count).astype(int)
            is_filled[np.delete(tied, retained)] = True
    return PointMasses(bounds, fill_values, is_filled)


def _find_excess_counts(
    values: Float[np.ndarray, " values"], counts: Int[np.ndarray, " values"]
) -> dict[int, int]:
    """Map the index of each point mass among sorted `values` to the count that rounding gives."""
    if counts.max() == 1 or len(values) < 5:
        return {}
    radius = int(np.clip(len(values) // 50, 2, 50))
    footprint = np.arange(-radius, radius + 1) != 0
    baseline = ndimage.percentile_filter(counts, 90, footprint=footprint, mode="mirror")
    expected = ndimage.convolve1d(counts.astype(float), [0.5, 0, 0.5], mode="mirror")
    # The mean of a rounded column splits one step of its grid in two.
    gaps = np.diff(values)
    steps = np.stack([gaps[:-3], gaps[3:]])
    is_off_grid = np.isclose(gaps[1:-2] + gaps[2:-1], steps, rtol=1e-3, atol=0).all(0)
    baseline[2:-2][is_off_grid] = 1
    expected[2:-2][is_off_grid] = 0
    expected[[0, -1]] = 0
    p_values = special.pdtrc(counts - 1, _CONFIG.max_count_ratio * baseline)
    is_excess = p_values < _CONFIG.point_mass_p_value
    # Evenly spaced peaks come from rows that were rounded to a coarser grid than the others.
    for level in (_CONFIG.point_mass_p_value, _CONFIG.periodic_p_value):
        spacings = np.diff(values[1:-1][p_values[1:-1] < level])
        if len(spacings) > 1 and np.isclose(spacings[1:], spacings[:-1], 1e-3, 0).mean() >= 0.5:
            is_excess[1:-1] = False
    return {int(index): round(expected[index]) for index in np.flatnonzero(is_excess)}


def _is_sentinel(column: Float[np.ndarray, " rows"], extreme: float) -> bool:
    """Return whether `extreme` is the only negative value, or is detached from the other values.

    It is detached if its gap to them exceeds the extent of the nearest twentieth of them.
    """
    others = column[column != extreme]
    distances = np.sort(abs(others - extreme))
    index = max(len(others) // 20, np.sum(distances == distances[0]))
    return extreme < 0 <= others.min() or distances[0] > 1.01 * (distances[index] - distances[0])


def smooth_point_masses(
    rng: np.random.Generator,
    rows: Rows,
    bounds: Float[np.ndarray, "2 dim"],
    is_transformed: Bool[np.ndarray, " dim"] | bool,
) -> tuple[Rows, Truncation | None]:
    """Return `rows` with each point mass at `bounds` turned into a tail, and the map that did so.

    The tail is as wide as an equal number of the nearest other values, so a smooth model fits it.
    A column that `is_transformed` is neither stretched nor bounded. If that leaves no bound, the
    map is `None`.
    """
    rows = rows.copy()
    _, stds = estimate_location_scale(rows)
    knots = np.stack([rows.min(0), rows.max(0)])
    slopes = np.ones_like(knots)
    for side, index in np.argwhere(np.isfinite(bounds)):
        column = rows[:, index]
        is_tied = column == bounds[side, index]
        if is_tied.mean() < _CONFIG.min_peak_mass:
            continue
        tail_width = np.sort(abs(column[~is_tied] - bounds[side, index]))[is_tied.sum()]
        peak_width = min(tail_width, _CONFIG.max_peak_width_stds * stds[index])
        offset = -peak_width if side else peak_width
        column[is_tied] += offset * (rng.random(is_tied.sum()) - _CONFIG.overhang_fraction)
        knots[side, index] = bounds[side, index] + offset * (1 - _CONFIG.overhang_fraction)
        slopes[side, index] = tail_width / peak_width
    slopes = np.where(is_transformed, 1, slopes)
    bounds = np.where(is_transformed, [[-np.inf], [np.inf]], bounds)
    truncation = Truncation(bounds, knots, slopes) if np.isfinite(bounds).any() else None
    return _stretch_rows(rows, knots, slopes), truncation


def truncate_model(
    key: PRNGKeyArray, model: AbstractPrior, table: Table, truncation: Truncation
) -> tuple[TruncatedDensity, LinkBijector | None]:
    """Invert `smooth_point_masses` on `model` and truncate it. Return it with its link."""
    bounds, knots, slopes = truncation
    lower, upper = bounds
    samples = _stretch_rows(sample_prior(key, model, _CONFIG.num_mass_samples), knots, 1 / slopes)
    mass = np.mean(np.all((lower <= samples) & (samples <= upper), 1))
    log_mass = np.log(max(mass, 1 / _CONFIG.num_mass_samples))
    decay_length = _CONFIG.decay_length_stds * table.rows.std(0)
    interior_rows = table.rows[np.all((lower < table.rows) & (table.rows < upper), 1)]
    link = make_support_link(table.marginals.column_fits, interior_rows, (bounds, decay_length))
    return TruncatedDensity(model, *map(to_device, (*truncation, decay_length, log_mass))), link


def _stretch_rows(
    rows: Rows, knots: Float[np.ndarray, "2 dim"], slopes: Float[np.ndarray, "2 dim"]
) -> Rows:
    """Apply the continuous map whose slope is `slopes` beyond `knots`, and 1 between them."""
    below = np.minimum(rows - knots[0], 0)
    above = np.maximum(rows - knots[1], 0)
    return rows + (slopes[0] - 1) * below + (slopes[1] - 1) * above
