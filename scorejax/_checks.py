"""Argument validation. Each error names the argument, the expected value and the received one."""

import contextlib
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import EllipsisType

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from scorejax._tracing import is_traced
from scorejax._types import PyTree

# Allocation succeeds in a container, which then kills a process that exceeds its limit.
_CGROUP_LIMIT_FILES = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def raise_if[Tree](
    value: Tree, is_invalid: ArrayLike, message: str, error_type: type[Exception] = ValueError
) -> Tree:
    """Return `value`, or raise if any entry of `is_invalid` is true.

    If `is_invalid` is traced, the arrays of an invalid `value` are filled with NaN instead. Raising
    from a compiled program needs a host callback, which cannot be exported or cached.
    """
    if is_traced(is_invalid):
        fill_with_nan = partial(jnp.where, jnp.any(is_invalid), jnp.nan)
        arrays, static = eqx.partition(value, eqx.is_inexact_array)
        return eqx.combine(jax.tree.map(fill_with_nan, arrays), static)
    if np.any(np.asarray(is_invalid)):
        raise error_type(message)
    return value


def propagate_nan[Tree](result: Tree, checked: Array) -> Tree:
    """Fill `result` with NaN if `raise_if` filled the traced array `checked` with NaN."""
    return raise_if(result, jnp.isnan(checked), "") if is_traced(checked) else result


def warn(message: str) -> None:
    """Emit a `RuntimeWarning` that is attributed to the user's line."""
    library_paths = str(Path(__file__).parent), str(Path(eqx.__file__).parent)
    warnings.warn(message, RuntimeWarning, skip_file_prefixes=library_paths)


def require_concrete(function_name: str, arguments: PyTree, remedy: str = "") -> None:
    """Raise `TypeError` if any of the `arguments` of a function that runs on the host is traced."""
    if is_traced(arguments):
        problem = f"{function_name} runs on the host, so not under jit or vmap."
        raise TypeError(f"{problem} Call it in a loop. {remedy}".strip())


def require_unmasked(name: str, value: PyTree, remedy: str) -> None:
    """Raise `ValueError` if `value` has masked entries, which a conversion would expose."""
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked values. {remedy}")


def require(
    name: str, value: ArrayLike, predicate: Callable[[np.ndarray], ArrayLike], expected: str
) -> None:
    """Raise `ValueError` for the first entry of a concrete `value` that fails `predicate`."""
    if is_traced(value):
        return
    value = np.asarray(value)
    is_invalid = ~np.asarray(predicate(value))
    if is_invalid.any():
        index = tuple(map(int, np.unravel_index(is_invalid.argmax(), is_invalid.shape)))
        location = f" at index {index}" if index else ""
        raise ValueError(f"{name} must be {expected}, but is {value[index]:g}{location}.")


def require_positive(name: str, value: ArrayLike | None, *, or_zero: bool = False) -> None:
    """Raise `ValueError` unless `value` is `None`, or all its entries are finite and positive."""
    if value is None:
        return
    compare = np.greater_equal if or_zero else np.greater
    expected = "finite and not negative" if or_zero else "finite and positive"
    require(name, value, lambda v: np.isfinite(v) & compare(v, 0), expected)


def require_positive_scalar(name: str, value: ArrayLike | None, *, or_zero: bool = False) -> None:
    """Raise `ValueError` unless `value` is `None`, or a finite and positive scalar."""
    require_shape(name, value, ())
    require_positive(name, value, or_zero=or_zero)


def require_within(name: str, value: ArrayLike, low: float, high: float = np.inf) -> None:
    """Raise `ValueError` unless all entries of `value` are in the interval `[low, high]`."""
    expected = f"at least {low:g}" if high == np.inf else f"from {low:g} to {high:g}"
    require(name, value, lambda v: (low <= v) & (v <= high), expected)


def require_choice(name: str, value: object, *choices: object) -> None:
    """Raise `ValueError` unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, but is {value!r}.")


def require_instance(name: str, value: object, expected: type, remedy: str = "") -> None:
    """Raise `TypeError` unless `value` is an instance of the class `expected`."""
    if not isinstance(value, expected):
        actual = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        message = f"{name} must be an instance of {expected.__name__}, not {actual}. {remedy}"
        raise TypeError(message.strip())


def require_shape(
    name: str,
    value: PyTree,
    *allowed: tuple[int | set[int] | EllipsisType | None, ...],
    remedy: str = "",
) -> None:
    """Raise `ValueError` unless `value` has one of the `allowed` shapes, in Chex's notation."""
    for shape in allowed:
        with contextlib.suppress(AssertionError):
            return chex.assert_shape(jax.ShapeDtypeStruct(np.shape(value), bool), shape)
    expected = " or ".join(map(str, allowed)).replace("None", "any").replace("Ellipsis", "...")
    message = f"{name} must have shape {expected}, but has shape {np.shape(value)}. {remedy}"
    raise ValueError(message.strip())


def require_memory(task: str, num_bytes: int, remedy: str, reserved: int = 0) -> None:
    """Raise `ValueError` unless `num_bytes` are available, with `reserved` more address space."""
    try:
        # The pages are never written, so the allocation takes no time.
        _ = [np.empty(min(size, sys.maxsize), np.uint8) for size in (num_bytes, reserved)]
        limits = [path.read_text().strip() for path in _CGROUP_LIMIT_FILES if path.exists()]
        if any(limit.isdigit() and int(limit) < num_bytes for limit in limits):
            raise MemoryError
    except MemoryError:
        problem = f"{task} needs about {num_bytes / 1e9:.1f} GB of memory"
        raise ValueError(f"{problem}, which is more than is available. {remedy}") from None
