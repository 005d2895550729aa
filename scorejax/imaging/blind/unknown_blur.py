"""The operator that asks `restore` to estimate a blur kernel."""

import math

import equinox as eqx
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from scorejax._checks import require_choice
from scorejax._types import Shape
from scorejax.imaging.blind.multiscale import center_kernel, estimate_kernel, trim_kernel
from scorejax.imaging.blind.validation import measure_kernel_std, validate_kernel
from scorejax.imaging.pixels import LUMA
from scorejax.inverse.operators.base import (
    AbstractImageOperator,
    AbstractLinearOperator,
    HookArray,
    require_estimable,
)
from scorejax.inverse.operators.blur import Blur, Boundary

_MIN_IMAGE_SIDE = 32
_KERNEL_SIDE_MULTIPLE = 48
_CLIPPING_THRESHOLD = 0.98  # A fraction of the image's range.
_MAX_CLIPPED_FRACTION = 0.2
# These were chosen on the same images as the constants of the tile check in `validation`.
_MAX_SHARP_STD_PIXELS = 0.9  # A sharp photograph's own kernel is no wider than this.
_DOMINANT_PEAK_FRACTION = 1 / 3  # A fraction of the kernel's sum.
_TAIL_THRESHOLD = 0.2  # A fraction of such a peak.


class UnknownBlur(AbstractImageOperator, AbstractLinearOperator):
    """A spatially uniform motion blur or defocus, whose kernel `restore` estimates from the image.

    `result.operator` is then the estimated `Blur`. Its kernel is centered on its center of mass,
    and its side is at most about a sixth of the image's shorter side, and 255 pixels. A sharp image
    is returned unchanged, with the kernel `[[1]]`. Any region that the kernel does not fit is
    returned unchanged with a warning, as is an image that the kernel would probably degrade.

    Attributes:
        boundary: The boundary condition, as in `Blur`.

    Examples:
        >>> squares = np.kron(np.random.default_rng(0).random((8, 8)), np.ones((8, 8)))
        >>> sj.restore(key, squares, sj.UnknownBlur()).operator.kernel.tolist()
        [[1.0]]
    """

    boundary: Boundary = eqx.field(static=True, default="open")

    gives_image = True
    spreads = True
    least_noise = 2 / 255  # In simulations, the kernel's error causes ringing below this level.

    def __check_init__(self) -> None:
        require_choice("boundary", self.boundary, "open", "circular")

    def __call__(self, x: ArrayLike) -> Array:
        raise TypeError(
            "An `UnknownBlur` has no kernel yet. Pass it to `restore`, alone or under a `Mask`, "
            "and then use `result.operator`."
        )

    def check_observation(self, shape: Shape) -> None:
        if min(shape[:2]) < _MIN_IMAGE_SIDE:
            raise ValueError(
                f"An image of shape {shape} is too small to estimate its blur, which needs "
                f"{_MIN_IMAGE_SIDE} pixels on each side. Pass a known kernel instead."
            )

    def fitted_to(self, y: HookArray) -> Blur:
        require_estimable("a blur kernel", y)
        image, valid = convert_to_grayscale(np.asarray(y))
        kernel = estimate_kernel(image, valid) if np.ptp(image) else np.ones((1, 1))
        if _is_sharp(kernel):
            return Blur(np.ones((1, 1)), self.boundary)
        # Each kernel shape compiles a program, so kernels are padded to a few shapes.
        side = math.ceil(max(kernel.shape) / _KERNEL_SIDE_MULTIPLE) * _KERNEL_SIDE_MULTIPLE
        side = min(side, min(image.shape) // 5 + 4)
        return Blur(center_kernel(kernel, np.maximum(kernel.shape, side) | 1), self.boundary)

    def confidence(self, y: HookArray, fitted: Blur) -> Float[np.ndarray, "height width"] | None:
        if fitted.kernel.size == 1:
            return np.zeros(y.shape[:2], np.float32)
        image, valid = convert_to_grayscale(np.asarray(y))
        return validate_kernel(image, valid, trim_kernel(np.asarray(fitted.kernel)))


def convert_to_grayscale(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `y` in grayscale, scaled to [0, 1], and the mask of pixels with no clipped channel."""
    y = (np.atleast_3d(y - y.min()) / (np.ptp(y) or 1)).astype(np.float32)
    is_clipped = (y > _CLIPPING_THRESHOLD).any(2)
    # White paper is as bright as a clipped highlight, but its edges are blurred linearly.
    if is_clipped.mean() >= _MAX_CLIPPED_FRACTION:
        is_clipped = np.zeros_like(is_clipped)
    return (y @ LUMA if y.shape[2] == 3 else y.mean(2)), ~is_clipped


def _is_sharp(kernel: np.ndarray) -> bool:
    """Return whether `kernel` is that of a sharp photograph."""
    # Streaks in the scene, such as ripples, can add a weak tail to the peak of such a kernel.
    if kernel.max() > _DOMINANT_PEAK_FRACTION * kernel.sum():
        kernel = kernel * (kernel > _TAIL_THRESHOLD * kernel.max())
    return measure_kernel_std(kernel) <= _MAX_SHARP_STD_PIXELS
