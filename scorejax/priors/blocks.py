"""Evaluation of a large `jax.vmap` in blocks, whose intermediate arrays fit in a CPU's cache."""

import math
from collections.abc import Callable
from functools import partial, wraps

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from scorejax._types import PyTree

type Method[Prior] = Callable[[Prior, Array, Array], Array]

_BLOCK_SIZE = 128
_MAX_UNBLOCKED_SIZE = 1024  # Smaller batches gain too little to justify compiling a loop.


def vmap_in_blocks[Prior](method: Method[Prior]) -> Method[Prior]:
    """Decorate a method `(self, x, sigma)` whose intermediate arrays far exceed its result.

    Values and derivatives do not change. On 10,000 Hessians of a network it saves 40% of the time.
    """
    blocked = custom_vmap(method)

    @blocked.def_vmap
    def batch_method(
        size: int, is_batched: PyTree, prior: Prior, x: Array, sigma: Array
    ) -> tuple[Array, bool]:
        in_axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))

        def evaluate(x: Array) -> Array:
            return jax.vmap(method, in_axes)(prior, x, sigma)

        is_only_x_batched = is_batched[1] and sum(jax.tree.leaves(is_batched)) == 1
        is_sharded = not jax.typeof(x).sharding.mesh.empty
        if is_sharded or not is_only_x_batched or size <= _MAX_UNBLOCKED_SIZE:
            return evaluate(x), True
        return lax.platform_dependent(x, cpu=partial(_map_blocks, evaluate), default=evaluate), True

    # `custom_vmap` has no reverse mode, so derivatives use the undecorated method.
    differentiable = eqx.filter_custom_jvp(lambda *arguments: blocked(*arguments))
    differentiable.def_jvp(lambda primals, tangents: eqx.filter_jvp(method, primals, tangents))
    return wraps(method)(lambda self, x, sigma: differentiable(self, x, sigma))


def _map_blocks(function: Callable[[Array], Array], rows: Array) -> Array:
    """Apply the batched `function` to each block of `rows`.

    The last block overlaps the previous one. `lax.map` would copy the result to append a remainder.
    """

    def write_block(index: Array, result: Array) -> Array:
        start = jnp.minimum(index * _BLOCK_SIZE, len(rows) - _BLOCK_SIZE)
        block = function(lax.dynamic_slice_in_dim(rows, start, _BLOCK_SIZE))
        return lax.dynamic_update_slice_in_dim(result, block, start, 0)

    output = jax.eval_shape(function, rows)
    num_blocks = math.ceil(len(rows) / _BLOCK_SIZE)
    return lax.fori_loop(0, num_blocks, write_block, jnp.zeros(output.shape, output.dtype))
