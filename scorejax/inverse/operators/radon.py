"""Parallel-beam computed tomography."""

import dataclasses
import math
from functools import partial
from numbers import Integral
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import as_inexact, replace_fields
from scorejax._checks import require, require_shape, require_within
from scorejax._tracing import is_traced
from scorejax._types import Shape
from scorejax.inverse.operators import recipes
from scorejax.inverse.operators._fft import compute_nufft, filter_by_fft, get_fast_length
from scorejax.inverse.operators.base import (
    AbstractOperator,
    HookArray,
    Margins,
    optional,
    positive_scalar,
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
from scorejax.inverse.operators.solvers import run_cg_steps

_AIR_HOUNSFIELD = -1000.0


@dataclasses.dataclass(frozen=True)
class _TomographyConfig:
    """The settings of the reconstruction, and of the margin for a truncated object."""

    num_cg_steps: int = 6  # In simulations, fewer steps left noise.
    detail_cycles_per_pixel: float = 0.15  # The gain at this frequency sets the schedule.
    max_relative_view_gap: float = 3.0  # Of the median gap. A wider one is a missing wedge.
    # Of the largest line integral. A smaller value may be a calibration offset.
    min_object_fraction: float = 0.1
    min_object_z_score: float = 5.0
    footprint_pixels: int = 2  # How far interpolation widens the projection of a pixel.
    margin_multiple: int = 8  # Limits the number of shapes that compile.


_CONFIG = _TomographyConfig()


class Radon(AbstractScan):
    """The operator of CT: line integrals through an `(H, W)` slice, as `(detectors, views)`.

    It follows `skimage.transform.radon`. The detectors are one pixel apart, and the slice rotates
    about `size // 2`. `restore` takes their number from the sinogram, and starts from filtered back
    projection.

    Attributes:
        angles: The angle of each view, in degrees. At 0 the rays run down the columns.
        shape: The shape of the slice.
        num_detectors: The number of detectors. The default covers the diagonal of the slice.
        pixel_size: The side of a pixel, in the attenuation's unit of length.
        water: The attenuation of water in that unit: about 0.0192 for millimeters, at 70 keV. If it
            is given, the slice is in Hounsfield units.
        margin: How many pixels the object extends beyond the slice, on each side. `restore`
            reconstructs those too, and crops them. Outside `jit`, it estimates the margin.

    Examples:
        >>> sinogram = sj.Radon([0, 45, 90], (32, 32))(np.ones((32, 32)))
        >>> sinogram.shape, round(float(sinogram[23, 0]))
        ((46, 3), 32)
    """

    angles: Float[Array, " views"]
    shape: Shape = eqx.field(static=True)
    num_detectors: int | None = eqx.field(static=True, default=None, kw_only=True)
    pixel_size: Array = eqx.field(
        converter=positive_scalar("pixel_size"), default=1.0, kw_only=True
    )
    water: Array | None = eqx.field(
        converter=optional(positive_scalar("water")), default=None, kw_only=True
    )
    margin: int = eqx.field(static=True, default=0, kw_only=True)

    def __post_init__(self) -> None:
        self.angles = as_inexact(self.angles)
        self.shape = tuple(self.shape)
        require_shape("angles", self.angles, (None,))
        require("angles", self.angles, np.isfinite, "finite")
        require_within("margin", self.margin, 0)
        sizes = *self.shape, self.num_detectors or 1, self.angles.size
        if len(self.shape) != 2 or not all(isinstance(n, Integral) and n > 0 for n in sizes):
            raise ValueError(
                "Radon needs a shape of two positive integers, and at least one angle and one "
                f"detector, but has shape={self.shape}, {self.angles.size} angles and "
                f"num_detectors={self.num_detectors}."
            )
        if self.angles.size > 3 and not is_traced(self.angles) and np.ptp(self.angles) <= 6.3:
            raise ValueError(
                f"The angles span {np.ptp(self.angles):.3g} degrees. If they are in radians, pass "
                "`np.degrees(angles)`."
            )

    @property
    def is_linear(self) -> bool:
        return self.water is None

    def __call__(self, x: ArrayLike) -> Array:
        x = as_inexact(x)
        require_shape("x", x, self.shape)
        return self._gain.astype(x.dtype) * self._project(x - self._air_value).T

    def filtered_back_projection(
        self, sinogram: Float[ArrayLike, "detectors views"]
    ) -> Float[Array, "height width"]:
        """Return the filtered back projection of `sinogram`, with a ramp filter."""
        self.check_observation(np.shape(sinogram))
        return self._back_project(as_inexact(sinogram))

    def check_observation(self, shape: Shape) -> None:
        if len(shape) != 2 or shape != (self.num_detectors or shape[0], self.angles.size):
            hint = " Transpose it." if shape[:1] == self.angles.shape else ""
            raise ValueError(
                f"The sinogram must have shape ({self.num_detectors or 'detectors'}, "
                f"{self.angles.size}), with a column for each view, but has {shape}.{hint}"
            )

    def fitted_to(self, y: HookArray) -> Self:
        margin = self.margin
        if not is_traced((y, self.angles)):
            estimate = _estimate_margin(np.asarray(y), np.asarray(self.angles), self.shape)
            margin = max(margin, estimate)
        return replace_fields(self, num_detectors=len(y), margin=margin)

    def initial_guess(self, y: HookArray) -> Array:
        if not self.margin and len(y) >= max(self.shape):
            return self.filtered_back_projection(y)
        # The ramp filter's negative tails must reach the corners of the slice.
        padding = max(math.ceil((self._diagonal - len(y)) / 2), len(y) // 2)
        return self._back_project(_extrapolate_sinogram(as_inexact(y), padding))

    def on_scene(self) -> tuple[AbstractOperator, Margins]:
        if not self.margin:
            return super().on_scene()
        shape = tuple(size + 2 * self.margin for size in self.shape)
        padded = replace_fields(self, shape=shape, margin=0)
        # In the margins, the initial estimate determines the low frequencies.
        return ApproximateScan(padded, is_padded=True), ((self.margin, self.margin),) * 2

    def measure_noise(self, y: np.ndarray, observed: np.ndarray) -> ScanNoise:
        return estimate_row_noise(y.T, observed.T)

    def typical_gain(self, key: PRNGKeyArray, x: Array) -> Array:
        frequency = _CONFIG.detail_cycles_per_pixel
        return self._gain * math.sqrt(self.angles.size / (math.pi * frequency))

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        return recipes.TOMOGRAPHY

    def solve_approximately(self, y: Array, z: Array, damping: Array, weights: Array) -> Array:
        """Approximate `z + A' (A A' + damping / weights)^-1 (y - A z)` by conjugate gradients."""
        gain = self._gain.astype(z.dtype)
        mean, project = jax.linearize(self._project, z - self._air_value)
        back_project = jax.linear_transpose(project, z)
        damping = damping / gain**2
        weights = jnp.broadcast_to(weights, y.shape).T
        roots = jnp.sqrt(weights)

        # Along each view `A A'` is nearly a convolution, which gives the preconditioner. Its two
        # terms are the overlap of a ray with those of other views, and with itself.
        period = self._period
        frequencies = jnp.fft.rfftfreq(period, dtype=z.dtype)
        power = self.angles.size / (np.pi * (frequencies + 0.5 / period)) + max(z.shape) / 2
        power *= jnp.sinc(frequencies) ** 3
        detail_power = jnp.interp(_CONFIG.detail_cycles_per_pixel, frequencies, power)
        mean_damping = damping / compute_geometric_mean(weights)
        scales = lax.rsqrt(weights * detail_power + damping)
        spectrum = (detail_power + mean_damping) / (power + mean_damping)

        duals = run_cg_steps(
            lambda v: roots * project(back_project(roots * v)[0]) + damping * v,
            roots * (y.T / gain - mean),
            _CONFIG.num_cg_steps,
            lambda v: scales * filter_by_fft(scales * v, spectrum, (period,)),
        )
        return z + back_project(roots * duals)[0]

    @property
    def _gain(self) -> Array:
        """The line integral of a unit value of the slice over one pixel."""
        return self.pixel_size * (1 if self.water is None else self.water / -_AIR_HOUNSFIELD)

    @property
    def _air_value(self) -> float:
        return 0.0 if self.water is None else _AIR_HOUNSFIELD

    @property
    def _diagonal(self) -> int:
        return math.ceil(math.sqrt(2) * max(self.shape))

    @property
    def _period(self) -> int:
        """An even FFT length for a view, at which no projection wraps onto a detector."""
        length = max(self._diagonal, self.num_detectors or 0) + 4
        return 2 * get_fast_length(math.ceil(length / 2))

    @eqx.filter_jit
    def _project(self, x: Float[Array, "height width"]) -> Float[Array, "views detectors"]:
        """Return the line integrals for unit pixels, by the Fourier slice theorem.

        The slice is interpolated linearly, so it has frequencies above the detectors' Nyquist
        limit. Those up to twice the limit are aliased.
        """
        num_detectors = self.num_detectors or self._diagonal
        angles = jnp.radians(self.angles.astype(x.dtype))[:, None]
        frequencies = jnp.arange(self._period, dtype=x.dtype) / self._period
        row_frequencies = -jnp.sin(angles) * frequencies
        column_frequencies = jnp.cos(angles) * frequencies
        slices = compute_nufft(x, row_frequencies, column_frequencies)
        response = (jnp.sinc(row_frequencies) * jnp.sinc(column_frequencies)) ** 2
        response *= jnp.where(frequencies > 0, 2, 1.0)
        views = jnp.fft.ifft(slices * response.astype(slices.dtype)).real
        return jnp.roll(views, num_detectors // 2, 1)[:, :num_detectors]

    @eqx.filter_jit
    def _back_project(self, sinogram: Array) -> Array:
        radon = replace_fields(self, num_detectors=len(sinogram))
        dtype = sinogram.dtype
        # The ramp filter of Kak and Slaney (1988) is sampled in space, so it preserves the mean.
        length = 2 * radon._period
        offsets = abs(np.fft.fftfreq(length, 1 / length).round())[1:]
        ramp = np.fft.rfft(np.r_[0.25, -(offsets % 2) / (np.pi * offsets) ** 2]).real
        # The weight of a view is the angle that it covers.
        angles = jnp.radians(self.angles.astype(dtype)) % np.pi
        order = jnp.argsort(angles)
        gaps = jnp.diff(angles[order], append=angles.min() + np.pi)
        typical_gap = jnp.maximum(jnp.median(gaps), np.pi / len(gaps))
        gaps = jnp.minimum(gaps, _CONFIG.max_relative_view_gap * typical_gap)
        weights = jnp.zeros_like(gaps).at[order].set((gaps + jnp.roll(gaps, 1)) / 2)
        views = weights[:, None] * filter_by_fft(sinogram.T, jnp.asarray(ramp), (length,))
        transpose = jax.linear_transpose(radon._project, jnp.zeros(self.shape, dtype))
        return transpose(views)[0] / self._gain.astype(dtype) + self._air_value


@partial(jax.jit, static_argnames="padding")
def _extrapolate_sinogram(sinogram: Float[Array, "detectors views"], padding: int) -> Array:
    """Pad `sinogram` with `padding` detectors at each end.

    Each end of a view continues as the projection of a uniform disk, at most twice as wide as the
    detector, that has the view's central and end values. A view that ends near zero gets zeros.
    """
    half_width = max(len(sinogram) - 1, 1) / 2
    offsets = 1 + jnp.arange(1, padding + 1, dtype=sinogram.dtype)[:, None] / half_width
    central = jnp.quantile(abs(sinogram), 0.9, axis=0)

    def extrapolate_end(end: Array) -> Array:
        # The disk's radius R, in half widths, has (end / central)^2 = 1 - 1 / R^2.
        squared_ratio = jnp.clip((end / jnp.where(central > 0, central, 1)) ** 2, 1e-6, 0.75)
        squared_profile = (1 - (1 - squared_ratio) * offsets**2) / squared_ratio
        return end * lax.stop_gradient(jnp.sqrt(jnp.maximum(squared_profile, 0)))

    before = extrapolate_end(sinogram[0])[::-1]
    return jnp.concatenate([before, sinogram, extrapolate_end(sinogram[-1])])


def _estimate_margin(sinogram: np.ndarray, angles: np.ndarray, shape: Shape) -> int:
    """Return how many pixels the object extends beyond a slice of `shape`, on each side."""
    noise_std = float(compute_clipped_std(extract_row_noise(sinogram.T)))
    threshold = max(
        _CONFIG.min_object_fraction * abs(sinogram).max(), _CONFIG.min_object_z_score * noise_std
    )
    in_object = abs(np.asarray(_extrapolate_sinogram(sinogram, len(sinogram) // 2))) > threshold
    distances = abs(np.arange(len(in_object)) - len(in_object) // 2)
    extents = (in_object * distances[:, None]).max(0)
    sines = abs(np.sin(np.radians(angles)))
    cosines = abs(np.cos(np.radians(angles)))
    slice_extents = (shape[0] * sines + shape[1] * cosines) / 2 + _CONFIG.footprint_pixels
    margin = np.max((extents - slice_extents) / (sines + cosines))
    if margin <= 0:
        return 0
    multiple = _CONFIG.margin_multiple
    return multiple * math.ceil((margin + _CONFIG.footprint_pixels) / multiple)
