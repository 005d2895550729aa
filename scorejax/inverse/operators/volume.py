"""Deconvolution of microscopy stacks.

The kernel is often as large as the stack, and removes some frequencies entirely. Only the
constraint that intensities are not negative recovers those, so each solve enforces it.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from scorejax._arrays import as_inexact, forward_attribute
from scorejax._checks import require_memory
from scorejax._types import Shape
from scorejax.inverse.operators import recipes
from scorejax.inverse.operators._fft import (
    CircularConvolution,
    filter_by_fft,
    get_fast_length,
    map_channels,
)
from scorejax.inverse.operators.base import (
    AbstractImageOperator,
    AbstractOperator,
    HookArray,
    Margins,
)
from scorejax.inverse.operators.recipes import Recipes
from scorejax.inverse.operators.scan import (
    AbstractScan,
    ApproximateScan,
    ScanNoise,
    compute_clipped_std,
    compute_geometric_mean,
    estimate_row_noise,
    extract_row_noise,
)


@dataclasses.dataclass(frozen=True)
class _DeconvolutionConfig:
    """The settings of the ADMM solve, which were chosen on simulated stacks."""

    num_steps: int = 30
    num_initial_steps: int = 60
    data_penalty: float = 0.1
    bound_penalty: float = 2.0
    relaxation: float = 1.6
    min_relative_noise_std: float = 1e-3  # Of the data's range, for the initial estimate.
    # The initial estimate fits the data more closely than a restoration should.
    residual_factor: float = 1.2
    # Data whose minimum is below minus this fraction of its maximum is signed, so has no bound.
    max_negative_fraction: float = 0.25
    bytes_per_voxel: int = 160


_CONFIG = _DeconvolutionConfig()


class VolumeBlur(AbstractImageOperator):
    """A `Blur` of three or more axes, for volumes of one `shape`."""

    blur: Any  # A `Blur` or a user's subclass. Its module imports this one.
    shape: Shape = eqx.field(static=True)

    is_linear = True
    is_scan = True
    kernel = forward_attribute("blur.kernel")
    num_axes = forward_attribute("blur.num_axes")

    def __check_init__(self) -> None:
        size = math.prod(self.shape)
        if self.blur.boundary == "open":
            size = count_padded_voxels(self.shape, self.kernel.shape)
        task = f"A volume of {size:,} voxels with its margins"
        remedy = "Split it, or use `scorejax deblur`, which works in tiles."
        require_memory(task, _CONFIG.bytes_per_voxel * size, remedy)

    def __call__(self, x: ArrayLike) -> Array:
        return self.blur(x)

    def fitted_to(self, y: HookArray) -> AbstractOperator:
        return self.blur.fitted_to(y)

    def on_scene(self) -> tuple[AbstractOperator, Margins]:
        padded = self._pad_domain()
        return ApproximateScan(padded), padded.margins

    def initial_guess(self, y: HookArray) -> Array:
        return self._deconvolve(as_inexact(y))[0]

    def measure_noise(self, y: np.ndarray, observed: np.ndarray) -> ScanNoise:
        # The residual of a close fit contains the error of the kernel, which also counts as noise.
        residuals = (y - np.asarray(self._deconvolve(as_inexact(y))[1]))[observed]
        total_std = _CONFIG.residual_factor * float(residuals.std(dtype=float))
        y, observed = (np.moveaxis(array, self.num_axes - 1, -1) for array in (y, observed))
        return estimate_row_noise(y, observed, total_std)

    def typical_gain(self, key: PRNGKeyArray, x: Array) -> Array:
        return jnp.linalg.vector_norm(self.kernel)

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        return recipes.VOLUMES

    @eqx.filter_jit
    def _deconvolve(self, y: Array) -> tuple[Array, Array]:
        """Return a lightly damped, non-negative deconvolution of `y`, and its blurred version."""
        span = jnp.ptp(y)
        rows = jnp.moveaxis(y, self.num_axes - 1, -1) / jnp.where(span > 0, span, 1)
        noise_std = compute_clipped_std(extract_row_noise(rows))
        damping = jnp.maximum(noise_std, _CONFIG.min_relative_noise_std) ** 2
        padded = dataclasses.replace(self._pad_domain(), num_steps=_CONFIG.num_initial_steps)
        z = jnp.pad(0 * y, (*padded.margins, (0, 0))[: y.ndim])
        x = padded.solve_approximately(y, z, damping, jnp.ones((), y.dtype))
        return x[padded.field_of_view], padded(x)

    def _pad_domain(self) -> _PaddedBlur:
        if self.blur.boundary == "circular":
            return _PaddedBlur(self.kernel, ((0, 0),) * self.num_axes)
        margins = _get_margins(self.shape, self.kernel.shape)
        # Offsets beyond the margins cannot connect two voxels of the field of view.
        support = (
            slice(max(size // 2 - sum(margin), 0), size // 2 + sum(margin) + 1)
            for size, margin in zip(self.kernel.shape, margins, strict=True)
        )
        return _PaddedBlur(self.kernel[*support], margins)


def count_padded_voxels(shape: Shape, kernel_shape: Shape) -> int:
    """Return the size of a volume of `shape` with the margins of an open boundary."""
    margins = _get_margins(shape, kernel_shape)
    return math.prod(size + sum(margin) for size, margin in zip(shape, margins, strict=True))


def _get_margins(shape: Shape, kernel_shape: Shape) -> Margins:
    """Return the smallest margins on a periodic grid for which the blur does not wrap around."""
    sizes = zip(shape, kernel_shape, strict=True)
    widths = (get_fast_length(size + min(side // 2, size)) - size for size, side in sizes)
    return tuple((width // 2, width - width // 2) for width in widths)


class _PaddedBlur(AbstractScan):
    """A circular blur of a volume and its `margins`, cropped to the field of view."""

    kernel: Array
    margins: Margins = eqx.field(static=True)
    num_steps: int = eqx.field(static=True, default=_CONFIG.num_steps)

    is_linear = True

    @property
    def field_of_view(self) -> tuple[slice, ...]:
        return tuple(slice(before, -after or None) for before, after in self.margins)

    def __call__(self, x: ArrayLike) -> Array:
        x = as_inexact(x)
        blurred = map_channels(self._create_convolution(x).apply, self.kernel.ndim, x)
        return blurred[self.field_of_view]

    def solve_approximately(self, y: Array, z: Array, damping: Array, weights: Array) -> Array:
        """Run over-relaxed ADMM, with one split for the observed values and one for the bound."""
        transfer = self._create_convolution(z).transfer
        power = abs(transfer) ** 2

        def solve_channel(y: Array, weights: Array, z: Array) -> Array:
            # A subtracted background may leave whole slices below zero.
            lower_bound = jnp.minimum(y.reshape(len(y), -1).mean(1).min(), 0)
            is_signed = y.min() < -_CONFIG.max_negative_fraction * y.max()
            lower_bound = jnp.where(is_signed, -jnp.inf, lower_bound)
            data_penalty = _CONFIG.data_penalty * compute_geometric_mean(weights)
            bound_penalty = _CONFIG.bound_penalty * (damping + 2 * data_penalty * power.mean())
            y = jnp.pad(y, self.margins)
            weights = jnp.pad(weights, self.margins)
            gain = (1 / (data_penalty * power + bound_penalty)).astype(transfer.dtype)

            def apply_prox(blurred: Array, x: Array) -> tuple[Array, Array]:
                fitted = (weights * y + data_penalty * blurred) / (weights + data_penalty)
                damped = (damping * z + bound_penalty * x) / (damping + bound_penalty)
                return fitted, jnp.maximum(damped, lower_bound)

            def step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                blurred, x = state
                fitted, bounded = apply_prox(blurred, x)
                data_term = jnp.fft.rfftn(data_penalty * (2 * fitted - blurred))
                bound_term = jnp.fft.rfftn(bound_penalty * (2 * bounded - x))
                spectrum = gain * (transfer.conj() * data_term + bound_term)
                x_update = jnp.fft.irfftn(spectrum, z.shape) - bounded
                blurred_update = jnp.fft.irfftn(spectrum * transfer, z.shape) - fitted
                relaxation = _CONFIG.relaxation
                return blurred + relaxation * blurred_update, x + relaxation * x_update

            start = filter_by_fft(z, transfer), z
            return apply_prox(*lax.fori_loop(0, self.num_steps, step, start))[1]

        weights = jnp.broadcast_to(weights, y.shape)
        return map_channels(solve_channel, self.kernel.ndim, y, weights, z)

    def _create_convolution(self, x: Array) -> CircularConvolution:
        return CircularConvolution(self.kernel.astype(x.dtype), x.shape[: self.kernel.ndim])
