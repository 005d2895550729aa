"""The z-stacks of an image file as volumes, in tiles that bound the memory."""

import dataclasses
import itertools
from collections.abc import Callable
from types import EllipsisType

import numpy as np
from jaxtyping import ArrayLike

from scorejax._types import Shape
from scorejax.imaging.io.image import Image
from scorejax.imaging.tiling import TileGrid, create_blend_window
from scorejax.inverse.operators.volume import count_padded_voxels

_MAX_TILE_VOXELS = 8_000_000  # Including the margins. It keeps a command within 4 GB.
_OVERLAP_VOXELS = 12


def as_float_image(image: Image) -> Image:
    """Return `image` with a float dtype for its file, since deconvolved values far exceed white."""
    if image.dtype.kind == "f":
        return image
    return dataclasses.replace(image, dtype=np.dtype(np.float32))


def get_volume_indices(image: Image) -> list[tuple[int | slice | EllipsisType, ...]]:
    """Return the index in `image.pixels` of the `(Z, H, W)` volume of each time and channel."""
    if image.depth_axis is None:
        raise ValueError("The kernel is a stack, but this image has no axis of depth.")
    num_axes = len(image.axes)
    frames = [
        [slice(None)] if axis == image.depth_axis else range(size)
        for axis, size in enumerate(image.pixels.shape[:num_axes])
    ]
    has_bands = image.pixels.ndim > num_axes + 2
    bands = [(..., band) for band in range(image.num_bands)] if has_bands else [()]
    return [(*frame, *band) for frame in itertools.product(*frames) for band in bands]


def split_into_tiles(shape: Shape, kernel_shape: Shape) -> list[tuple[slice, ...]]:
    """Return the fewest overlapping tiles of a volume of `shape` that fit the memory limit."""
    counts = [1] * len(shape)
    grid = TileGrid(shape, tuple(counts), _OVERLAP_VOXELS)
    while count_padded_voxels(grid.tile_shape, kernel_shape) > _MAX_TILE_VOXELS:
        counts[np.argmax(grid.tile_shape)] += 1
        grid = grid._replace(counts=tuple(counts))
    return [
        tuple(map(slice, corner, corner + grid.tile_shape, strict=True)) for corner in grid.corners
    ]


def map_tiles(
    function: Callable[[np.ndarray], ArrayLike], volume: np.ndarray, tiles: list[tuple[slice, ...]]
) -> np.ndarray:
    """Apply `function` to each of the `tiles` of `volume`, and blend the results."""
    total = np.zeros(volume.shape, volume.dtype)
    weights = np.zeros_like(total)
    window = create_blend_window(volume[tiles[0]].shape, _OVERLAP_VOXELS)
    for tile in tiles:
        total[tile] += window * np.asarray(function(volume[tile]))
        weights[tile] += window
    total /= weights
    return total
