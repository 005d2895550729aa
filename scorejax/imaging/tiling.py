"""Overlapping tiles of one shape, which bound the memory that a large image needs."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from scorejax._types import Shape


class TileGrid(NamedTuple):
    """Evenly spaced tiles of one shape that cover an array.

    Attributes:
        shape: The shape of the array's tiled axes.
        counts: The number of tiles along each axis.
        overlap: The minimum overlap of adjacent tiles.
        multiple: A divisor of `shape` and of `overlap`, to which the tiles are aligned.
    """

    shape: Shape
    counts: Shape
    overlap: int
    multiple: int = 1

    @classmethod
    def from_max_side(cls, shape: Shape, max_side: int, overlap: int, multiple: int = 1) -> Self:
        """Return the grid with the fewest tiles whose sides are at most `max_side`."""
        counts = tuple(max(math.ceil((size - overlap) / (max_side - overlap)), 1) for size in shape)
        return cls(shape, counts, overlap, multiple)

    @property
    def tile_shape(self) -> Shape:
        """The shape of each tile."""
        return tuple(
            math.ceil((size + self.overlap * (count - 1)) / (count * self.multiple)) * self.multiple
            for size, count in zip(self.shape, self.counts, strict=True)
        )

    @property
    def corners(self) -> Int[np.ndarray, "tiles axes"]:
        """The index of the first entry of each tile."""
        starts = map(self.get_starts, range(len(self.shape)))
        return np.array(list(itertools.product(*starts)))

    def get_starts(self, axis: int) -> Int[np.ndarray, " count"]:
        """Return the index at which each tile starts along `axis`."""
        last = (self.shape[axis] - self.tile_shape[axis]) // self.multiple
        return np.linspace(0, last, self.counts[axis]).round().astype(np.int32) * self.multiple


def create_blend_window(shape: Sequence[int], overlap: int) -> Float[np.ndarray, "..."]:
    """Return weights for a tile of `shape`, which decay within `overlap` of its borders."""
    distances = (np.minimum(np.arange(size, 0, -1), np.arange(size) + 1) for size in shape)
    ramps = (np.minimum(distance / overlap, 1).astype(np.float32) ** 2 for distance in distances)
    return functools.reduce(np.multiply.outer, ramps)


def add_tile(total: Array, tile: Array, corner: Int[Array, "2"]) -> Array:
    """Return `total` with `tile` added at the row and column `corner`."""
    start = (*corner, *[np.int32(0)] * (tile.ndim - 2))
    return lax.dynamic_update_slice(
        total, lax.dynamic_slice(total, start, tile.shape) + tile, start
    )


def sum_over_tiles(
    function: Callable[[Array, Array], tuple[Array, Array]],
    image: Float[Array, "height width channels"],
    extent: tuple[int, int],
    size: int,
    halo: int,
    multiple: int,
) -> tuple[Float[Array, ""], Float[Array, "height width channels"]]:
    """Sum `value, field = function(tile, owned)` over tiles of `image` that are up to `size` wide.

    Each pixel within `extent`, the height and width before padding, is `owned` by exactly one tile,
    in which it has `halo` pixels of context. Each `field` is added at the position of its tile. So
    if `field` is the gradient of `value`, its sum is exactly the gradient of the total. The tiles
    are aligned to `multiple`.
    """
    grid = TileGrid.from_max_side(image.shape[:2], size, 2 * halo, multiple)
    tile_shape = (*grid.tile_shape, image.shape[2])

    def get_ranges(axis: int) -> np.ndarray:
        """Return each tile's start along `axis`, and the range in the tile that it owns."""
        starts = grid.get_starts(axis)
        edges = np.r_[0, starts[1:] + halo, extent[axis]]
        return np.c_[starts, edges[:-1] - starts, edges[1:] - starts].astype(np.int32)

    def get_owned(ranges: Array | np.ndarray) -> Array:
        (_, top, bottom), (_, left, right) = ranges
        rows, columns, _ = jnp.indices((*grid.tile_shape, 1), np.int32, sparse=True)
        return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)

    all_ranges = np.array(list(itertools.product(get_ranges(0), get_ranges(1))))
    if len(all_ranges) == 1:
        return function(image, get_owned(all_ranges[0]))

    @jax.checkpoint
    def accumulate(total: Array, ranges: Array) -> tuple[Array, Array]:
        corner = ranges[:, 0]
        tile = lax.dynamic_slice(image, (*corner, np.int32(0)), tile_shape)
        value, field = function(tile, get_owned(ranges))
        return add_tile(total, field, corner), value

    total, values = lax.scan(accumulate, jnp.zeros_like(image), jnp.asarray(all_ranges))
    return values.sum(), total
