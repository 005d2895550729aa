"""Points that are pytrees of arrays, such as dictionaries, and their flat vectors."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from scorejax._arrays import as_inexact
from scorejax._types import PyTree

type Unravel = Callable[[Array], PyTree]


def is_structured(x: object) -> bool:
    """Return whether `x` is a pytree with named parts. A plain list or tuple denotes an array."""
    return type(x) not in (list, tuple) and not jax.tree_util.all_leaves([x])


def ravel_points(points: PyTree, ndim: int = 0) -> Float[Array, "*batch dim"]:
    """Concatenate the flattened leaves of `points`, which have `ndim` leading batch axes."""
    leaves = jax.tree.leaves(_convert_leaves(points))
    return jnp.concatenate([leaf.reshape(*leaf.shape[:ndim], -1) for leaf in leaves], -1)


def make_unravel(points: PyTree, ndim: int = 0) -> Unravel:
    """Return the inverse of `ravel_points` for one point with the structure of `points`."""
    point = jax.tree.map(lambda leaf: leaf[(0,) * ndim], _convert_leaves(points))
    return ravel_pytree(point)[1]


def _convert_leaves(points: PyTree) -> PyTree:
    """Convert the leaves of `points` to arrays. A list of numbers is one leaf."""

    def is_number_list(node: object) -> bool:
        return isinstance(node, list) and all(map(_is_number, jax.tree.leaves(node)))

    return jax.tree.map(as_inexact, points, is_leaf=is_number_list)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
