"""The conversion of a user's table to an array, and the checks that it has a density."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from scorejax._checks import require_memory
from scorejax._types import Shape, TableLike
from scorejax.fitting.point_masses import PointMasses, find_point_masses
from scorejax.fitting.preprocessing import Rows, find_outliers
from scorejax.fitting.statistics.marginals import estimate_location_scale
from scorejax.priors.labels import as_mapping, get_column_names, get_labels

type ColumnNames = Sequence[str | int]

_MIN_ROWS = 10
_MAX_COLUMNS = 8192
_MAX_TIED_FRACTION = 0.1  # The limit for one value in a column, apart from sampling error.
_MAX_FILLED_FRACTION = 0.5  # The limit on the rows that are excluded for having a fill value.
_PEAK_TABLE_COPIES = 8  # The memory that a fit needs, with the matrices below.
_PEAK_SQUARE_MATRICES = 16
_COVARIANCE_BATCH_SIZE = 4096
_MAX_LISTED_COLUMNS = 12

MISSING_VALUES_REMEDY = "Drop those rows, or impute a different random value for each cell."
_MERGE_CHAINS_REMEDY = (
    "If the first two axes are (chain, draw), merge them: `x.reshape(-1, *x.shape[2:])`."
)
_NO_DENSITY_REMEDY = (
    "Such data has no density, and so no score. Pass sigma > 0, as in `fit(key, data, sigma=0.1)` "
    "with sigma in the data's units, to learn the score of the data plus that much noise. For "
    "a named simplex or Cholesky factor, pass its `support`."
)


class Samples(NamedTuple):
    """A validated table in float64, without its outliers and imputed rows.

    Attributes:
        names: The names of the columns, or `None` if the data has none.
        excluded_indices: The indices of the rows that are outliers or contain a fill value.
        point_masses: The point masses of the columns, or `None` if `sigma` is above 0.
    """

    rows: Rows
    mean: Float[np.ndarray, " dim"]
    covariance: Float[np.ndarray, "dim dim"]
    names: tuple[str, ...] | None
    excluded_indices: Int[np.ndarray, " excluded"]
    point_masses: PointMasses | None


def read_table(
    data: TableLike, sigma: float, remedy: str = _NO_DENSITY_REMEDY, *, is_host_only: bool = False
) -> Samples:
    """Validate `data`, and exclude its outliers and imputed rows.

    Args:
        data: A table with one sample in each row.
        sigma: The lowest level of the noise that will be added.
        remedy: The end of the error message for data that has no density.
        is_host_only: Whether to skip the check that JAX's float dtype resolves the data.

    Raises:
        ValueError: If `data` is malformed, or has no density at `sigma`.
    """
    rows, labels = as_float_table(data)
    names = labels or range(rows.shape[1])
    is_excluded = find_outliers(rows, sigma)
    rows = inliers = rows[~is_excluded]
    point_masses = None
    if sigma == 0:
        point_masses = find_point_masses(inliers)
        _check_fill_values(point_masses, names)
        is_excluded[~is_excluded] = point_masses.is_filled
        rows = inliers[~point_masses.is_filled]
        _check_variation(rows, names, remedy)

    mean, covariance = _compute_moments(rows)
    if not is_host_only:
        _check_precision(mean, np.sqrt(covariance.diagonal() + sigma**2), names)
    if sigma == 0:
        _check_ties(inliers, names, remedy)
        conditional_stds = _compute_conditional_stds(covariance, names, remedy)
        if not is_host_only:
            _check_precision(mean, conditional_stds, names)
    columns = tuple(labels) if labels else None
    return Samples(rows, mean, covariance, columns, np.flatnonzero(is_excluded), point_masses)


def read_observations(given: TableLike) -> tuple[Rows, Shape, list[str] | None]:
    """Return the flattened observations `given`, the shape of one, and the names of its entries.

    Observations are validated like a table, but need not have a density.
    """
    shape = None
    if as_mapping(given) is None and np.ndim(given) not in (0, 2):
        shape = np.shape(given)[1:]
        given = np.asanyarray(given).reshape(len(given), -1)
    try:
        rows, labels = as_float_table(given)
        scales = np.where(
            np.ptp(rows, axis=0) > 0, estimate_location_scale(rows)[1], 1 + abs(rows[0])
        )
        _check_precision(np.median(rows, 0), scales, labels or range(rows.shape[1]))
    except ValueError as error:
        raise ValueError(f"In `given`: {error}") from None
    return rows, rows.shape[1:] if shape is None else shape, labels


def as_float_table(data: TableLike) -> tuple[Rows, list[str] | None]:
    """Return `data` as a finite float64 array, and the names of its columns if it has any."""
    arrays = as_mapping(data)
    if arrays is None:
        array = np.asanyarray(data)
        labels = get_labels(data)
    else:
        arrays = {name: _as_column(values) for name, values in arrays.items()}
        labels = get_column_names({name: values.shape for name, values in arrays.items()}, ndim=1)
        array = np.ma.concatenate(
            [values.reshape(len(values), -1) for values in arrays.values()], 1
        )
    if array.ndim != 2 or len(array) < _MIN_ROWS or not array.shape[1]:
        raise ValueError(
            f"data must have shape (n, D), with n >= {_MIN_ROWS} samples in its rows, but has "
            f"shape {array.shape}. For one variable, pass data[:, None]. {_MERGE_CHAINS_REMEDY}"
        )
    _check_size(*array.shape)
    names = labels or range(array.shape[1])
    is_masked = np.ma.getmaskarray(array).any(0)
    _raise_for_columns(names, is_masked, "has masked values", MISSING_VALUES_REMEDY)
    array = np.asarray(array)
    is_missing = map(_has_missing_values, array.T)
    _raise_for_columns(names, is_missing, "has missing values", MISSING_VALUES_REMEDY)
    is_not_real = [not _is_real(column) for column in array.T]
    _raise_for_columns(
        names, is_not_real, "has text or other values", "Encode them as real numbers."
    )
    array = np.asarray(array, float)
    remedy = f"A table must have no missing values. {MISSING_VALUES_REMEDY}"
    _raise_for_columns(names, ~np.isfinite(array).all(0), "has NaN or Inf", remedy)
    return array, labels


def format_column_values(values: list[tuple[int, float]], names: ColumnNames) -> str:
    """Format pairs of a column index and a value, as in "0.5 in column 'a'"."""
    return _format_list([f"{value:.6g} in column {names[index]!r}" for index, value in values])


def _as_column(values: TableLike) -> np.ndarray:
    """Convert `values` to an array whose dtype does not propagate to the other columns."""
    array = np.asanyarray(values)
    if array.dtype == object or _is_real(array.ravel()):
        return array
    return array.astype(str).astype(object)


def _has_missing_values(column: np.ndarray) -> bool:
    """Return whether `column` contains `None` or `pandas.NA`."""
    types = set(map(type, column)) if column.dtype == object else ()
    return any(value_type.__name__ in ("NoneType", "NAType") for value_type in types)


def _is_real(column: np.ndarray) -> bool:
    if column.dtype == object:
        column = np.array(column.tolist())
    return column.ndim == 1 and np.can_cast(column.dtype, np.longdouble)


def _compute_moments(rows: Rows) -> tuple[Float[np.ndarray, " dim"], Float[np.ndarray, "dim dim"]]:
    """Return the mean and the covariance of `rows`, without allocating a centered copy."""
    mean = rows.mean(0)
    scatter = np.zeros((len(mean), len(mean)))
    for start in range(0, len(rows), _COVARIANCE_BATCH_SIZE):
        centered = rows[start : start + _COVARIANCE_BATCH_SIZE] - mean
        scatter += centered.T @ centered
    return mean, scatter / len(rows)


def _compute_conditional_stds(
    covariance: Float[np.ndarray, "dim dim"], names: ColumnNames, remedy: str
) -> Float[np.ndarray, " dim"]:
    """Return each column's standard deviation given the others, or raise if they determine it."""
    stds = np.sqrt(covariance.diagonal())
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(stds, stds))
    is_dependent = np.sum(eigenvectors[:, eigenvalues < 1e-10] ** 2, 1) > 1e-6
    _raise_for_columns(names, is_dependent, "has duplicates or linear combinations", remedy)
    return stds / np.sqrt(eigenvectors**2 @ (1 / eigenvalues))


def _check_size(num_rows: int, dim: int) -> None:
    num_bytes = 8 * (_PEAK_TABLE_COPIES * num_rows * dim + _PEAK_SQUARE_MATRICES * dim**2)
    task = f"A fit of data with the shape {num_rows, dim}"
    remedy = "Pass fewer rows or columns, or use `train`, which takes batches."
    if dim > _MAX_COLUMNS:
        raise ValueError(
            f"{task} would need {num_bytes / 1e9:.1f} GB of memory. "
            f"The limit is {_MAX_COLUMNS} columns. {remedy}"
        )
    require_memory(task, num_bytes, remedy)


def _check_fill_values(point_masses: PointMasses, names: ColumnNames) -> None:
    filled_fraction = point_masses.is_filled.mean()
    if filled_fraction > _MAX_FILLED_FRACTION:
        raise ValueError(
            f"data repeats {format_column_values(point_masses.fill_values, names)}, as if imputed, "
            f"in {filled_fraction:.0%} of its rows. {MISSING_VALUES_REMEDY}"
        )


def _check_variation(rows: Rows, names: ColumnNames, remedy: str) -> None:
    """Raise `ValueError` if `rows` are too few to span their columns, or a column is constant."""
    num_rows, dim = rows.shape
    if num_rows <= dim + 1:
        problem = f"data has only {num_rows} rows for its {dim} columns."
        raise ValueError(f"{problem} {_MERGE_CHAINS_REMEDY} Otherwise: {remedy}")
    _raise_for_columns(names, np.ptp(rows, axis=0) == 0, "is constant", remedy)


def _check_precision(means: np.ndarray, scales: np.ndarray, names: ColumnNames) -> None:
    """Raise `ValueError` unless JAX's float dtype, which a prior uses, resolves `scales`."""
    info = np.finfo(jax.dtypes.canonicalize_dtype(float))
    is_in_range = abs(np.log2(scales)) < info.maxexp / 3
    is_invalid = (info.eps * abs(means) > 0.05 * scales) | ~is_in_range
    index = is_invalid.argmax()
    remedy = (
        f"Column {names[index]!r} has a scale of {scales[index]:.3g} about {means[index]:.3g}. "
        'Center and rescale the data, or call `jax.config.update("jax_enable_x64", True)`.'
    )
    _raise_for_columns(names, is_invalid, f"has detail that {info.dtype} cannot resolve", remedy)


def _check_ties(rows: Rows, names: ColumnNames, remedy: str) -> None:
    results = [stats.mode(column) for column in rows.T]
    counts = np.array([result.count for result in results])
    mode, max_count = results[counts.argmax()]
    limit = _MAX_TIED_FRACTION * len(rows)
    remedy = (
        f"The value {mode:.6g} fills {max_count / len(rows):.0%} of the "
        f"rows. If it represents missing data, drop those rows. Otherwise: {remedy}"
    )
    _raise_for_columns(names, counts > limit + 3 * limit**0.5, "is heavily tied", remedy)


def _raise_for_columns(names: ColumnNames, is_invalid: Iterable, problem: str, remedy: str) -> None:
    """Raise a `ValueError` that names the columns for which `is_invalid` is true, if any is."""
    invalid_names = [repr(name) for name in compress(names, is_invalid)]
    if invalid_names:
        noun = "columns" if len(invalid_names) > 1 else "column"
        raise ValueError(f"data {problem} in {noun} {_format_list(invalid_names)}. {remedy}")


def _format_list(items: list[str]) -> str:
    """Join the first few `items` with commas, and state how many were omitted."""
    num_omitted = len(items) - _MAX_LISTED_COLUMNS
    listed = ", ".join(items[:_MAX_LISTED_COLUMNS])
    return f"{listed} and {num_omitted} more" if num_omitted > 0 else listed
