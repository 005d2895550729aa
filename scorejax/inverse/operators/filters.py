"""Small spatial filters and interpolation, along the first two axes of an image."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from scorejax._types import Shape

_GAUSSIAN_RADIUS_STDS = 4


def box_filter(image: Array, side: int) -> Array:
    """Return the mean of `image` in a square of `side` pixels about each pixel."""
    widths = [(side // 2, (side - 1) // 2) if axis < 2 else (0, 0) for axis in range(image.ndim)]
    window = [side if axis < 2 else 1 for axis in range(image.ndim)]
    return lax.reduce_window(jnp.pad(image, widths, "symmetric"), 0.0, lax.add, window) / math.prod(
        window
    )


def gaussian_filter(image: Array, std: float) -> Array:
    """Return `image` convolved with a Gaussian whose standard deviation is `std` pixels."""
    radius = int(_GAUSSIAN_RADIUS_STDS * std + 0.5)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / std) ** 2)
    return _correlate(image, (weights / weights.sum()).tolist())


def maximum_filter(image: Array, side: int) -> Array:
    """Return the maximum of `image` in a square of `side` pixels about each pixel."""
    for axis in range(min(image.ndim, 2)):
        image = functools.reduce(jnp.maximum, _get_shifts(image, side, axis))
    return image


def compute_neighbor_maximum(image: Array) -> Array:
    """Return the maximum of the eight neighbors of each pixel."""
    left, _, right = _get_shifts(image, 3, 1, "reflect")
    horizontal = jnp.maximum(left, right)
    above, _, below = _get_shifts(jnp.maximum(horizontal, image), 3, 0, "reflect")
    return jnp.maximum(horizontal, jnp.maximum(above, below))


def interpolate_axis(image: Array, positions: Float[Array, " points"], axis: int) -> Array:
    """Interpolate `image` linearly at `positions` along `axis`, clamped to its ends."""
    positions = jnp.clip(positions, 0, image.shape[axis] - 1)
    indices = positions.astype(int)
    fractions = (positions % 1).astype(image.dtype).reshape(-1, *[1] * (image.ndim - axis - 1))
    first, second = (jnp.take(image, indices + offset, axis, mode="clip") for offset in (0, 1))
    return (1 - fractions) * first + fractions * second


@jax.jit
def fill_missing(
    image: Float[ArrayLike, "*shape"], observed: Bool[ArrayLike, "*shape"]
) -> Float[Array, "*shape"]:
    """Fill the pixels that are not `observed` from a pyramid of means of those that are.

    This is the pull-push algorithm of Gortler et al. (1996). An unrolled pyramid takes seconds to
    compile, so the levels after the first are loop steps, each in a corner of one buffer.
    """
    image = jnp.where(observed, image, 0)
    # The last axis of a level has its weighted values, and their weights.
    finest = jnp.stack([image, jnp.asarray(observed, image.dtype)], -1)
    num_levels = max((max(image.shape[:2]) - 1).bit_length(), 1) + 1
    sizes = np.ceil(image.shape[:2] / 2.0 ** np.arange(num_levels)[:, None]).astype(np.int32)
    buffer_shape = tuple(sizes[1].tolist())

    def pull(level: Array, size: Array) -> tuple[Array, Array]:
        level = level / jnp.maximum(level[..., 1:], 1)
        return _downsample(level, size, buffer_shape), level

    def push(coarse: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        level, coarse_size = inputs
        for axis, length in enumerate(level.shape[:2]):
            positions = jnp.minimum(jnp.arange(length, dtype=np.int32), 2 * coarse_size[axis] - 2)
            coarse = interpolate_axis(coarse, positions.astype(coarse.dtype) / 2, axis)
        return level[..., 0] + (1 - level[..., 1]) * coarse, None

    coarsest, levels = lax.scan(
        pull, _downsample(finest, sizes[0], buffer_shape), jnp.asarray(sizes[1:-1])
    )
    mean = coarsest[..., 0] / jnp.where(coarsest[..., 1] > 0, coarsest[..., 1], 1)
    filled, _ = lax.scan(push, mean, (levels, jnp.asarray(sizes[2:])), reverse=True)
    return push(filled, (finest, jnp.asarray(sizes[1])))[0]


def _downsample(image: Array, size: Array | np.ndarray, shape: Shape) -> Array:
    """Halve the first `size` rows and columns of `image`, into an array that has `shape`."""
    for axis, length in enumerate(shape):
        centers = 2 * jnp.arange(length, dtype=np.int32)
        before, center, after = (
            jnp.take(image, jnp.minimum(centers + offset, size[axis] - 1), axis, mode="clip")
            for offset in (-1, 0, 1)
        )
        image = before / 2 + center + after / 2
    return image


def _correlate(image: Array, weights: Sequence[float]) -> Array:
    """Correlate `image` with `weights` along each axis, with mirrored borders."""
    for axis in range(min(image.ndim, 2)):
        shifts = _get_shifts(image, len(weights), axis)
        terms = (weight * shift for weight, shift in zip(weights, shifts, strict=True))
        image = functools.reduce(jnp.add, terms)
    return image


def _get_shifts(image: Array, count: int, axis: int, mode: str = "symmetric") -> list[Array]:
    """Return `count` copies of `image`, shifted along `axis` by consecutive offsets about zero."""
    widths = [(0, 0)] * image.ndim
    widths[axis] = (count // 2, (count - 1) // 2)
    padded = jnp.pad(image, widths, mode)
    size = image.shape[axis]
    return [lax.slice_in_dim(padded, start, start + size, axis=axis) for start in range(count)]
