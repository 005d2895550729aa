"""Convolution and downsampling, of arrays that may end in a channel axis."""

import math
from functools import partial
from numbers import Integral
from typing import ClassVar, Literal

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import as_inexact, forward_attribute
from scorejax._checks import require_choice, require_shape
from scorejax._types import Shape
from scorejax.inverse.operators import recipes
from scorejax.inverse.operators._fft import (
    CircularConvolution,
    filter_by_fft,
    get_fast_length,
    map_channels,
)
from scorejax.inverse.operators.base import (
    MAX_PIXELS,
    AbstractImageOperator,
    AbstractLinearOperator,
    AbstractOperator,
    HookArray,
    Margins,
)
from scorejax.inverse.operators.blur_kernels import bicubic_kernel, normalize_kernel
from scorejax.inverse.operators.filters import interpolate_axis
from scorejax.inverse.operators.recipes import Recipes
from scorejax.inverse.operators.solvers import Solution, run_cg_steps
from scorejax.inverse.operators.volume import VolumeBlur

Boundary = Literal["open", "circular"]

_SMALL_KERNEL_SIDE = 64  # A kernel up to this side is cheap, so it is allowed for any image.


class AbstractConvolution(AbstractImageOperator, AbstractLinearOperator):
    """A convolution of each channel with `kernel` that keeps every `factor`-th row and column."""

    kernel: eqx.AbstractVar[Array]
    factor: eqx.AbstractVar[int]

    zoom = forward_attribute("factor")
    num_axes = forward_attribute("kernel.ndim")
    gives_image = spreads = property(lambda self: self.num_axes == 2)

    @eqx.filter_jit
    def power(self, shape: Shape) -> Array:
        fine_shape = tuple(self.factor * size for size in shape)
        return CircularConvolution(self.kernel, fine_shape, self.factor, (0, 0)).compute_power(0.0)


class AbstractBlur(AbstractConvolution):
    """A convolution of an image, with a boundary condition."""

    boundary: eqx.AbstractVar[Boundary]

    # `min_noise_std` is approximate. Too low a value causes ringing, and too high only smoothing.
    noise_margin = 1.25

    def __check_init__(self) -> None:
        require_choice("boundary", self.boundary, "open", "circular")

    def __call__(self, x: ArrayLike) -> Array:
        return self._apply(as_inexact(x))

    def solve(
        self, y: Array, z: Array, damping: Array, guess: Array, weights: Array | None = None
    ) -> Solution:
        is_divisible = not any(size % self.factor for size in z.shape[:2])
        if weights is not None or self.boundary == "open" or not is_divisible:
            return super().solve(y, z, damping, guess, weights)
        convolution = self._create_convolution(z)

        def solve_channel(y: Array, z: Array) -> Array:
            return z + convolution.apply_inverse(y - convolution.apply(z), damping)

        return Solution(map_channels(solve_channel, self.num_axes, y, z))

    def check_observation(self, shape: Shape) -> None:
        num_axes = self.num_axes
        if len(shape) not in (num_axes, num_axes + 1):
            raise ValueError(
                f"The kernel, {self.kernel.shape}, blurs {num_axes} axes, which one channel axis "
                f"may follow, but the image has shape {shape}."
            )
        num_pixels = math.prod(shape[:num_axes]) * self.factor**2
        if num_pixels > MAX_PIXELS:
            raise ValueError(
                f"The result has {num_pixels:,} pixels, over the limit of {MAX_PIXELS:,}."
            )
        max_sides = self.factor * np.maximum(2 * np.array(shape[:num_axes]), _SMALL_KERNEL_SIDE)
        if num_axes == 2 and (self.kernel.shape > max_sides).any():
            raise ValueError(
                f"The kernel, {self.kernel.shape}, is over twice as large as the image, {shape}."
            )

    def fitted_to(self, y: HookArray) -> AbstractOperator:
        return self if self.num_axes < 3 else VolumeBlur(self, y.shape[: self.num_axes])

    def initial_guess(self, y: HookArray) -> HookArray:
        return y if self.factor == 1 else self._upsample(y)

    def on_scene(self) -> tuple[AbstractOperator, Margins]:
        if self.boundary == "circular":
            return self, ()
        margins = tuple(((size - 1) // 2, size // 2) for size in self.kernel.shape)
        return ValidBlur(self.kernel, self.factor), margins

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        return recipes.DEBLURRING if self.factor == 1 else recipes.SUPER_RESOLUTION

    @eqx.filter_jit  # Otherwise each call would recompile the loop over channels.
    def _apply(self, x: Array) -> Array:
        require_shape("x", x, (None,) * self.num_axes, (None,) * (self.num_axes + 1))
        if self.boundary == "circular":
            return map_channels(self._create_convolution(x).apply, self.num_axes, x)
        valid_blur, margins = self.on_scene()
        return valid_blur(jnp.pad(x, (*margins, (0, 0))[: x.ndim], "symmetric"))

    @eqx.filter_jit
    def _upsample(self, y: HookArray) -> Array:
        """Interpolate linearly between the samples `y`, each at its kernel's center of mass."""
        y = jnp.asarray(y)
        dtype = self.kernel.dtype
        for axis, side in enumerate(self.kernel.shape):
            shift = (self.kernel.sum(1 - axis) * (side // 2 - jnp.arange(side, dtype=dtype))).sum()
            positions = jnp.arange(y.shape[axis] * self.factor, dtype=dtype) - shift
            y = interpolate_axis(y, positions / self.factor, axis)
        return y

    def _create_convolution(self, x: Array) -> CircularConvolution:
        shape = x.shape[: self.num_axes]
        return CircularConvolution(self.kernel.astype(x.dtype), shape, self.factor)


class Blur(AbstractBlur):
    """The operator of deblurring. It equals `scipy.ndimage.convolve` on each channel.

    Attributes:
        kernel: Shape `(height, width)`, `(depth, height, width)` for a volume, or of any other
            dimension. It is sampled on the image's pixels or voxels, whatever their sides, and is
            centered at `size // 2`. It is scaled to sum to one.
        boundary: With `"open"` the scene continues beyond the image: `restore` estimates it there,
            and a call mirrors the image. With `"circular"` the image wraps around.

    Examples:
        >>> sj.Blur([[1, 2, 1]])([[0, 4, 0]]).round(3).tolist()
        [[1.0, 2.0, 1.0]]
    """

    kernel: Float[Array, "..."] = eqx.field(converter=normalize_kernel)
    boundary: Boundary = eqx.field(static=True, default="open")

    factor: ClassVar[int] = 1


class Downsample(AbstractBlur):
    """The operator of super-resolution: `Blur(kernel, boundary)(x)[::factor, ::factor]`.

    Args:
        factor: A positive integer.
        kernel: A 2-D kernel, as for `Blur`. The default is the bicubic filter of image editors.
        boundary: The boundary condition, as for `Blur`.

    Examples:
        >>> sj.Downsample(2)(jnp.ones((6, 8, 3))).shape
        (3, 4, 3)
    """

    factor: int = eqx.field(static=True)
    kernel: Float[Array, "height width"]
    boundary: Boundary = eqx.field(static=True)

    def __init__(
        self,
        factor: int,
        kernel: Float[ArrayLike, "height width"] | None = None,
        boundary: Boundary = "open",
    ) -> None:
        if not isinstance(factor, Integral) or factor < 1:
            raise ValueError(f"factor must be a positive integer, not {factor!r}.")
        self.factor = int(factor)
        self.kernel = normalize_kernel(bicubic_kernel(factor) if kernel is None else kernel)
        require_shape("The kernel", self.kernel, (None, None))
        self.boundary = boundary


class ValidBlur(AbstractConvolution):
    """A convolution in "valid" mode, whose input is larger than its output by the kernel's extent.

    If the output were known on the whole periodic grid, `solve` would be a division in Fourier
    space. So it solves only for the unobserved outputs, by `num_steps` preconditioned
    conjugate-gradient steps from the values that `guess` implies.
    """

    kernel: Array
    factor: int = eqx.field(static=True)
    num_steps: int = eqx.field(static=True, default=10)

    is_local = forward_attribute("gives_image")

    def __call__(self, x: ArrayLike) -> Array:
        x = as_inexact(x)
        sizes = zip(x.shape, self.kernel.shape, strict=False)
        valid = tuple(slice(math.ceil((size - side + 1) / self.factor)) for size, side in sizes)
        return map_channels(self._create_convolution(x).apply, self.num_axes, x)[valid]

    def solve(
        self, y: Array, z: Array, damping: Array, guess: Array, weights: Array | None = None
    ) -> Solution:
        if weights is not None:
            return super().solve(y, z, damping, guess, weights)
        convolution = self._create_convolution(z)
        power = convolution.compute_power(damping)
        valid = tuple(map(slice, y.shape[: self.num_axes]))

        def filter_unobserved(spectrum: Array, residual: Array) -> Array:
            return filter_by_fft(residual, spectrum).at[valid].set(0)

        system = partial(filter_unobserved, 1 / power)
        precondition = partial(filter_unobserved, power)

        def solve_channel(y: Array, z: Array, guess: Array) -> Array:
            blurred = convolution.apply(z)
            residual = (convolution.apply(guess) - blurred).at[valid].set(y - blurred[valid])
            residual += run_cg_steps(system, -system(residual), self.num_steps, precondition)
            return z + convolution.apply_inverse(residual, damping)[*map(slice, z.shape)]

        return Solution(map_channels(solve_channel, self.num_axes, y, z, guess))

    def _create_convolution(self, x: Array) -> CircularConvolution:
        coarse_sizes = (math.ceil(size / self.factor) for size in x.shape[: self.num_axes])
        shape = tuple(self.factor * get_fast_length(size) for size in coarse_sizes)
        corner = tuple(size - 1 for size in self.kernel.shape)
        return CircularConvolution(self.kernel.astype(x.dtype), shape, self.factor, corner)
