"""Array and pytree utilities that the whole library shares."""

import copy
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from scorejax._tracing import is_traced
from scorejax._types import PyTree

Precision = Literal["float32", "tensorfloat32", "bfloat16"]

# By default, float32 products are rounded to TF32 on GPUs and to bfloat16 on TPUs.
matmul = partial(jnp.matmul, precision="highest")
einsum = partial(jnp.einsum, precision="highest")


def forward_attribute(path: str) -> Any:
    """Return a property that reads the attribute at a dotted `path`, such as `"prior.shape"`."""
    return property(attrgetter(path))


def replace_fields[Module](module: Module, **fields: object) -> Module:
    """Return a copy of an Equinox `module` with new `fields`, without calling its constructor."""
    result = copy.copy(module)
    for name, value in fields.items():
        object.__setattr__(result, name, value)
    return result


def as_inexact(x: ArrayLike | Sequence) -> Array:
    """Convert `x` to an array. Integers and booleans become floats, and other dtypes are kept."""
    if not isinstance(x, Array) and not is_traced(x):
        values = np.asarray(x)
        if values.dtype.kind in "iuO":  # JAX would first wrap 64-bit integers to 32 bits.
            x = values.astype(float)
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def as_complex(x: ArrayLike) -> Array:
    """Convert `x` to the complex dtype of the same precision."""
    x = as_inexact(x)
    return x.astype(np.promote_types(x.dtype, np.complex64))


def as_hyperparameter(value: PyTree) -> PyTree:
    """Convert Python numbers and sequences to an array, so that a new value does not recompile."""
    return np.asarray(value, float) if isinstance(value, int | float | list | tuple) else value


def to_device(x: ArrayLike | Sequence, dtype: DTypeLike = float) -> Array:
    """Transfer `x` to the device without compiling. A concrete `x` stays concrete under `jit`."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if is_traced(x):
        return jnp.asarray(x, dtype)
    with jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(x, dtype, order="C"))


def make_numpy_rng(key: Array) -> np.random.Generator:
    """Return a NumPy generator that is seeded by the JAX `key`."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)).ravel())


def cast_floats[Tree](tree: Tree, dtype: DTypeLike) -> Tree:
    """Cast the floating-point and complex arrays of `tree` to `dtype`."""
    return jax.tree.map(lambda x: x.astype(dtype) if eqx.is_inexact_array(x) else x, tree)


def soft_clip(x: Array, limits: Array, margin: float) -> Array:
    """Return `x` within `limits`, and saturate beyond them by `margin`, with two derivatives."""
    low, high = limits
    clipped = jnp.where(x < low, low, jnp.where(x > high, high, x))
    return clipped + margin * jnp.tanh((x - clipped) / margin)


def squared_norm(x: Array) -> Array:
    """Return the sum of `|x|^2` for a real or complex array `x`."""
    return jnp.sum(jnp.real(x * jnp.conj(x)))
