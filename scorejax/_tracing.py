"""Conditionals on values that a JAX transformation may be tracing."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import Tracer, eval_context
from jax.extend.core import get_opaque_trace_state
from jaxtyping import Array, ArrayLike, Bool

from scorejax._types import PyTree

# On a CPU, the first two halve a small network's compilation, and the others its run time.
_SMALL_PROGRAM_OPTIONS = {
    "xla_backend_optimization_level": 1,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",
}


def is_tracing() -> bool:
    """Return whether the caller runs under any JAX transformation."""
    state = get_opaque_trace_state()
    with eval_context():
        return state != get_opaque_trace_state()


def is_traced(tree: PyTree) -> bool:
    """Return whether any leaf of `tree` is a tracer, which has no concrete value to check."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def jit_small[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Return `eqx.filter_jit(function)`, with XLA's options for a program of small arrays.

    JAX accepts options only at the top level, so they are omitted under another transformation.
    """
    nested = eqx.filter_jit(function)
    get_top_level = functools.cache(lambda: eqx.filter_jit(function, **_get_jit_options()))

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (nested if is_tracing() else get_top_level())(*args, **kwargs)

    return call


@functools.cache
def _get_jit_options() -> dict[str, Any]:
    """Return the keywords for `jit`. They are empty if this release of XLA lacks an option."""
    try:
        jax.jit(lambda: (), compiler_options=_SMALL_PROGRAM_OPTIONS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return {"compiler_options": _SMALL_PROGRAM_OPTIONS}


def select[Tree](condition: Bool[ArrayLike, ""], if_true: Tree, if_false: Tree) -> Tree:
    """Return one of two pytrees of the same structure, according to a scalar `condition`."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


@jax.custom_batching.custom_vmap
def _reduce_batch_any(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return whether a scalar `condition` is true in any element of the enclosing `vmap`s."""
    return condition


@_reduce_batch_any.def_vmap
def _reduce_batch_axis(
    axis_size: int, is_batched: list[bool], condition: Bool[Array, " batch"]
) -> tuple[Bool[Array, ""], bool]:
    return _reduce_batch_any(condition.any()), False


def update_if[Tree](
    condition: Bool[ArrayLike, ""], update: Callable[[], Tree], value: Tree
) -> Tree:
    """Return `update()` if the scalar `condition` is true, and otherwise `value`.

    Under `vmap`, `lax.cond` always evaluates both branches. This function calls `update` only if
    `condition` is true for some element of the batch.
    """
    if not is_traced(condition):
        return update() if condition else value
    is_needed = _reduce_batch_any(condition)
    return jax.lax.cond(is_needed, lambda: select(condition, update(), value), lambda: value)
