"""Blur kernels. Each sums to one, and is centered at index `size // 2`."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy import ndimage

from scorejax._arrays import as_inexact
from scorejax._checks import require, require_positive
from scorejax._tracing import is_traced

_MAX_RADIUS_PIXELS = 1024
# Values below this fraction of the peak are background, which would bias the center of mass.
_BACKGROUND_FRACTION = 0.1
_MIN_SHIFT_PIXELS = 0.05


def gaussian_kernel(std: float | Sequence[float]) -> Float[np.ndarray, "..."]:
    """Return a Gaussian kernel of standard deviation `std` pixels, truncated at `4 * std`.

    A sequence gives one axis for each entry, as for a volume whose voxels have unequal sides.

    Examples:
        >>> sj.gaussian_kernel(1.0).shape, sj.gaussian_kernel([0.5, 1.0, 1.0]).shape
        ((9, 9), (5, 9, 9))
    """
    stds = np.asarray(std, float)
    require_positive("std", stds)
    stds = stds.ravel() if stds.ndim else stds.repeat(2)
    profiles = [np.exp(-((_get_offsets(4 * width) / width) ** 2) / 2) for width in stds]
    return functools.reduce(np.multiply.outer, [profile / profile.sum() for profile in profiles])


def disk_kernel(radius: float) -> Float[np.ndarray, "size size"]:
    """Return the kernel of a defocused lens: a disk of `radius` pixels."""
    require_positive("radius", radius)
    offsets = _get_offsets(radius - 0.5)
    coverage = np.clip(radius + 0.5 - np.hypot(offsets[:, None], offsets), 0, 1)
    return coverage / coverage.sum()


def motion_kernel(length: float, angle: float = 0.0) -> Float[np.ndarray, "size size"]:
    """Return the kernel of uniform motion over `length` pixels.

    `angle` is in degrees, counterclockwise from horizontal.
    """
    require_positive("length", length)
    require("angle", angle, np.isfinite, "finite")
    cos = math.cos(math.radians(angle))
    sin = math.sin(math.radians(angle))
    right = _get_offsets((length - 1) / 2)
    up = -right[:, None]
    along = np.clip(length / 2 + 0.5 - abs(right * cos + up * sin), 0, 1)
    coverage = along * np.clip(1 - abs(up * cos - right * sin), 0, 1)
    return coverage / coverage.sum()


def bicubic_kernel(factor: int) -> Float[np.ndarray, "size size"]:
    """Return the kernel of bicubic downsampling, centered on each block of `factor` pixels."""
    t = abs(_get_offsets(2.5 * factor - 1) + (factor - 1) / 2) / factor
    row = np.where(t < 1, 1.5 * t**3 - 2.5 * t**2 + 1, -0.5 * (t - 1) * np.maximum(2 - t, 0) ** 2)
    return np.outer(row, row) / row.sum() ** 2


def centered_kernel(kernel: Float[ArrayLike, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Shift a measured `kernel` so that the center of mass of its peak is at `size // 2`.

    A calibration bead is never exactly in the middle of its stack, and an off-center kernel shifts
    the result. A kernel that is centered to within 0.05 pixels is only normalized.

    Examples:
        >>> sj.centered_kernel([0.0, 1.0, 1.0, 0.0, 0.0]).round(2).tolist()
        [0.0, 0.25, 0.5, 0.25, 0.0]
    """
    kernel = np.asarray(normalize_kernel(kernel), float)
    peak = (kernel - _BACKGROUND_FRACTION * kernel.max()).clip(0)
    shift = np.array(kernel.shape) // 2 - np.array(ndimage.center_of_mass(peak))
    if abs(shift).max() < _MIN_SHIFT_PIXELS:
        return kernel
    shifted = ndimage.shift(kernel, shift, order=1, mode="nearest")
    return shifted / shifted.sum()


def normalize_kernel(kernel: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """Validate `kernel`, and scale it to sum to one so that blurring preserves brightness."""
    kernel = as_inexact(kernel)
    if not kernel.ndim or jnp.iscomplexobj(kernel):
        raise ValueError(
            f"kernel must be a real array, but is {kernel.dtype} of shape {kernel.shape}."
        )
    if is_traced(kernel):
        return kernel / kernel.sum()
    values = np.asarray(kernel)
    require("The kernel", values, np.isfinite, "finite")
    if values.sum() <= 1e-3 * np.abs(values).sum():
        raise ValueError(f"A blur kernel must have a positive sum, but this has {values.sum():g}.")
    return as_inexact(values / values.sum())


def _get_offsets(radius: float) -> np.ndarray:
    """Return the integers from `-ceil(radius)` to `ceil(radius)`, as floats."""
    if radius > _MAX_RADIUS_PIXELS:
        raise ValueError(
            f"A kernel's radius must be at most {_MAX_RADIUS_PIXELS} pixels, but is {radius:g}."
        )
    return np.arange(-math.ceil(radius), math.ceil(radius) + 1.0)
