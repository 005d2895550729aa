"""The maps between an unknown `x` in the user's units, and an image `u` on a prior's scale."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from scorejax.inverse.noise.base import Scalar
from scorejax.inverse.operators.filters import box_filter, gaussian_filter

# These are on the prior's scale, where black is 0 and white is 1.
RANGE_MARGIN = 0.05  # Between an estimated range of values, and black and white.
OUTLIER_DISTANCE = 0.5  # Beyond black or white, for an image with no noise.
# Compression starts this far beyond black and white. Each further factor of e adds as much.
_COMPRESSION_THRESHOLD = 0.1
_NUM_KNOTS = 256
_CHROMA_GAIN = math.sqrt(1.5)  # It gives both parts of a complex value the same weight.
_PHASE_SMOOTHING_PIXELS = 3.0  # It was chosen on simulations.


class Normalization(NamedTuple):
    """The map `u = f((x - offset) / scale)`, where `f` is piecewise linear or the identity.

    `f` stabilizes the variance of the noise, and compresses outliers such as point sources.

    Attributes:
        knots: The arguments of `f` and its values at them, or `None` for the identity.
    """

    offset: Scalar
    scale: Scalar
    knots: Float[Array, "2 knots"] | None = None

    def to_prior(self, x: Array) -> Array:
        """Return `u`."""
        scaled = (x - self.offset) / self.scale
        return scaled if self.knots is None else _interpolate(scaled, *self.knots)

    def from_prior(self, u: Array) -> Array:
        """Return `x`."""
        scaled = u if self.knots is None else _interpolate(u, self.knots[1], self.knots[0])
        return self.offset + self.scale * scaled

    def compute_derivative(self, u: Array) -> Array:
        """Return the derivative of `x` with respect to `u`, smoothed between the knots."""
        if self.knots is None:
            return jnp.asarray(self.scale)
        arguments, values = self.knots
        midpoints = (values[1:] + values[:-1]) / 2
        derivatives = jnp.diff(arguments) / jnp.diff(values)
        return self.scale * jnp.interp(u, midpoints, derivatives).astype(u.dtype)


class ComplexNormalization(NamedTuple):
    """The map of a complex `x` to a color image, so that one call of a prior covers both parts.

    After a smooth `phase` is removed, the real part is the luminance. The imaginary part is then
    small and has the same edges, like the chroma of a photograph, so it becomes blue minus red.
    """

    phase: Float[Array, "height width"]
    scale: Scalar
    knots: None = None

    def to_prior(self, x: Complex[Array, "height width"]) -> Float[Array, "height width 3"]:
        """Return `u`."""
        real, imaginary = _rotate(x.real / self.scale, x.imag / self.scale, -self.phase)
        chroma = _CHROMA_GAIN * imaginary
        return RANGE_MARGIN + jnp.stack([real - chroma, real, real + chroma], -1)

    def from_prior(self, u: Float[Array, "height width 3"]) -> Complex[Array, "height width"]:
        """Return `x`."""
        imaginary = (u[..., 2] - u[..., 0]) / (2 * _CHROMA_GAIN)
        real, imaginary = _rotate(u.mean(-1) - RANGE_MARGIN, imaginary, self.phase)
        return jax.lax.complex(self.scale * real, self.scale * imaginary)

    def compute_derivative(self, u: Array) -> Array:
        """Return the ratio of a distance in `x` to the corresponding distance in `u`."""
        return jnp.asarray(self.scale) / math.sqrt(3)


@jax.jit
def compute_smooth_phase(image: Complex[Array, "height width"]) -> Float[Array, "height width"]:
    """Return the `phase` of a `ComplexNormalization` for an approximate `image`."""
    return jnp.angle(gaussian_filter(image, _PHASE_SMOOTHING_PIXELS))


def is_compressed(u: Array) -> Array:
    """Return where `u` is in the range that a `Normalization` with knots may compress."""
    return abs(u - 0.5) > 0.5 + _COMPRESSION_THRESHOLD


def get_outlier_distance(normalization: Normalization, noise_std: Scalar) -> Scalar:
    """Return how far a value must be beyond the prior's black or white to cause compression."""
    return OUTLIER_DISTANCE + 6 * noise_std / normalization.scale


@jax.jit
def compute_knots(
    normalization: Normalization,
    signal: Array,
    observed: Array,
    noise_std: Array,
    curve: Float[Array, "2 levels"] | None,
) -> Float[Array, "2 knots"]:
    """Return knots that stabilize the variance `curve`, and compress the outliers of `signal`."""
    minimum = signal.min(where=observed, initial=jnp.inf)
    maximum = signal.max(where=observed, initial=-jnp.inf)
    extremes = normalization.to_prior(jnp.stack([minimum, maximum]))
    is_outlier = jnp.stack([-extremes[0], extremes[1] - 1]) > get_outlier_distance(
        normalization, noise_std
    )
    # Deblurring makes a point source far brighter than it is in the observation.
    max_distances = 100 * jnp.maximum(abs(extremes), 1)
    below, above = jnp.geomspace(0.02, max_distances, _NUM_KNOTS // 4, axis=1)
    arguments = jnp.concatenate([-below[::-1], jnp.linspace(0, 1, _NUM_KNOTS // 2), 1 + above])
    values = arguments
    if curve is not None:
        # The stabilizing transform is the integral of the reciprocal standard deviation.
        levels = normalization.to_prior(curve[0])
        stds = jnp.sqrt(curve[1])
        integrals = jnp.pad(jnp.cumsum(2 * jnp.diff(levels) / (stds[1:] + stds[:-1])), (1, 0))
        excess = arguments - jnp.clip(arguments, levels[0], levels[-1])
        values = jnp.interp(arguments, levels, integrals)
        values += excess / jnp.where(excess < 0, stds[0], stds[-1])
        black, white = values[len(below)], values[-len(above) - 1]
        values = (values - black) / (white - black)
    threshold = _COMPRESSION_THRESHOLD
    low = jnp.where(is_outlier[0], -threshold, -jnp.inf)
    clipped = jnp.clip(values, low, jnp.where(is_outlier[1], 1 + threshold, jnp.inf))
    return jnp.stack([arguments, clipped + threshold * jnp.arcsinh((values - clipped) / threshold)])


@jax.jit
def find_bounds(
    signal: Array, observed: Array, noise_std: Scalar, white: Scalar
) -> tuple[Array, Array]:
    """Return 0 and `white` if `signal` is between them except for noise, or else infinities."""

    def compute_excess(values: Array) -> Array:
        return jnp.maximum(-values, values - white)

    signal = jnp.where(observed, signal, 0)
    # Each term is an estimate of the noise level that would explain the excess.
    excess = jnp.maximum(compute_excess(signal) / 6, compute_excess(box_filter(signal, 5)) / 1.3)
    margin = jnp.where(excess.max() > noise_std + 1e-5 * white, jnp.inf, 0.0)
    return 0 - margin, white + margin


def _interpolate(x: Array, arguments: Array, values: Array) -> Array:
    """Interpolate linearly, and extrapolate with the slopes of the first and last segments."""
    excess = x - jnp.clip(x, arguments[0], arguments[-1])
    slopes = jnp.diff(values) / jnp.diff(arguments)
    extrapolation = excess * jnp.where(excess < 0, slopes[0], slopes[-1])
    return (jnp.interp(x, arguments, values) + extrapolation).astype(x.dtype)


def _rotate(real: Array, imaginary: Array, angle: Array) -> tuple[Array, Array]:
    cos = jnp.cos(angle)
    sin = jnp.sin(angle)
    return cos * real - sin * imaginary, sin * real + cos * imaginary
