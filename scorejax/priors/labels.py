"""Column names of dictionaries, structured arrays, and pandas, xarray and ArviZ objects.

These objects are recognized by their attributes, so that none of the libraries is a dependency.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from scorejax._arrays import as_inexact
from scorejax._types import Shape

# The sample dimensions of ArviZ. `arviz.extract` merges the first two into the last.
_SAMPLE_DIMS = "chain", "draw", "sample"


def as_mapping(x: Any) -> dict[str, Any] | None:
    """Return the arrays of `x` by name, or `None` if `x` is not a collection of named arrays.

    Nested names are joined with dots. For ArviZ, this returns the posterior with merged chains.
    """
    entries = _get_entries(x)
    if entries is None:
        return None
    arrays = {}
    for name, value in entries.items():
        if sample_dims := _get_sample_dims(value):
            samples = np.asarray(value.transpose(*sample_dims, ...))
            arrays[name] = samples.reshape(-1, *samples.shape[len(sample_dims) :])
        elif isinstance(value, Mapping):
            arrays |= {f"{name}.{key}": leaf for key, leaf in (as_mapping(value) or {}).items()}
        else:
            arrays[name] = value
    return arrays


def get_labels(x: Any) -> list[str] | None:
    """Return the labels of the last axis of a pandas or xarray object `x`.

    Return `None` if there are no labels, if they repeat, or if they are the default `0, 1, ...`.
    """
    if _is_data_array(x) and x.dims:
        index = x.indexes.get(x.dims[-1])
    elif np.ndim(x) > 1:
        index = getattr(x, "columns", None)
    else:
        index = x.keys() if hasattr(x, "keys") else None
    labels = [] if index is None else list(map(str, index))
    is_default = labels == list(map(str, range(len(labels))))
    return None if is_default or len(set(labels)) < len(labels) else labels


def get_column_names(shapes: Mapping[str, Shape], ndim: int = 0) -> list[str]:
    """Return a name such as `theta[0]` for each column of arrays with these names and `shapes`.

    The first `ndim` axes are batch axes. Raise `ValueError` unless all arrays share them.
    """
    batch_shapes = {shape[:ndim] for shape in shapes.values()}
    if [len(shape) for shape in batch_shapes] != [ndim]:
        raise ValueError(
            f"Each array must have one row for each sample, but their shapes are {dict(shapes)}."
        )
    return [
        f"{name}{list(index) or ''}"
        for name, shape in shapes.items()
        for index in np.ndindex(shape[ndim:])
    ]


def align_columns(x: Any, columns: Sequence[str], ndim: int) -> ArrayLike:
    """Return the values of `x`, which has `ndim` batch axes, in the order of `columns`.

    An `x` without names is returned unchanged.
    """
    if (named := as_mapping(x)) is not None:
        if isinstance(x, tuple) and "Index" not in columns:  # `DataFrame.itertuples` adds it.
            named.pop("Index", None)
        arrays = {name: as_inexact(value).astype(float) for name, value in named.items()}
        names = get_column_names({name: array.shape for name, array in arrays.items()}, ndim)
        blocks = [array.reshape(*array.shape[:ndim], -1) for array in arrays.values()]
        values = jnp.concatenate(blocks, -1)
    elif (names := get_labels(x)) is not None:
        values = np.asarray(x, float)
    else:
        return x
    if sorted(names) != sorted(columns):
        missing = sorted(set(columns) - set(names))
        unexpected = sorted(set(names) - set(columns))
        raise ValueError(
            f"The prior was fitted to the columns {list(columns)}, but the input lacks {missing} "
            f"and has {unexpected} in addition. To match columns by position, pass an array."
        )
    return values[..., np.array([names.index(column) for column in columns])]


def _get_entries(x: Any) -> Mapping[str, Any] | None:
    """Return the top-level entries of `x` by name, or `None` if they have no names."""
    if isinstance(x, Mapping) and hasattr(x, "groups") and hasattr(x, "posterior"):
        x = x.posterior
    if hasattr(x, "data_vars"):
        return x.data_vars
    if isinstance(x, tuple) and (fields := getattr(x, "_fields", None)):
        return dict(zip(fields, x, strict=True))
    if isinstance(x, np.ndarray | np.void) and x.dtype.names:
        return {name: x[name] for name in x.dtype.names}
    if _get_sample_dims(x):
        return {x.name or "x": x}
    return x if isinstance(x, Mapping) else None


def _get_sample_dims(x: Any) -> list[str]:
    """Return the sample dimensions of `x`, if it is an xarray object in ArviZ's layout."""
    has_samples = _is_data_array(x) and "draw" in (*x.dims, *x.coords)
    return [dim for dim in _SAMPLE_DIMS if dim in x.dims] if has_samples else []


def _is_data_array(x: object) -> bool:
    return isinstance(getattr(x, "dims", None), tuple) and hasattr(x, "coords")
