"""Heuristics for real images that depart from their model. Each is a pure JAX function."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from scorejax._arrays import matmul, replace_fields
from scorejax._tracing import is_traced
from scorejax.imaging.normalization import OUTLIER_DISTANCE, Normalization, is_compressed
from scorejax.imaging.observation import Observation, is_fully_observed
from scorejax.inverse.noise.base import Scalar
from scorejax.inverse.noise.gaussian import SensorNoise, create_interpolation_matrix
from scorejax.inverse.noise.likelihoods import Likelihood
from scorejax.inverse.operators._fft import filter_by_fft, get_fast_length
from scorejax.inverse.operators.base import AbstractImageOperator
from scorejax.inverse.operators.filters import (
    compute_neighbor_maximum,
    fill_missing,
    gaussian_filter,
    maximum_filter,
)


@dataclasses.dataclass(frozen=True)
class _CorrectionConfig:
    """The settings of the corrections, which were chosen on simulations and on PolyU's noise."""

    # A hot pixel differs from the midrange of its neighbors by the sum of these two.
    hot_pixel_ranges: float = 2.5
    hot_pixel_stds: float = 6.0
    # Noise with a larger correlation area has been processed by a camera.
    min_processed_area_pixels: float = 3.0
    # `scale_noise_locally` uses these.
    edge_amplitude: float = 0.1  # The amplitude spectrum of a strong edge, times the frequency.
    edge_chroma_fraction: float = 0.3
    window_std_pixels: float = 2.5
    max_chance_ratio: float = 1.4  # By chance, a local level may exceed the median by this factor.
    min_median_ratio: float = 0.5  # Of the model's level.
    excess_exponent: float = 1.5  # Such noise has heavy tails, so its level understates it.
    padding_pixels: int = 16
    # Noise below this level resembles the grain of a scene, so `discount_grain` lowers it.
    grain_std: float = 3.5 / 255
    min_grain_factor: float = 0.4
    pilot_std_pixels: float = 1.2
    # The pilot replaces an iterate over this range of relative noise, so rounding cannot flip it.
    pilot_transition_width: float = 0.01
    num_highlight_refits: int = 3
    # After deblurring, a misfit above this raises the estimated noise, and the solve is repeated.
    max_misfit_without_retry: float = 2.0
    max_retries: int = 3
    retry_factor: float = 1.25  # Each retry exceeds the level of the residual by this factor.
    # Above this misfit an estimate is moved towards the observation. If it stays above, none fits.
    max_misfit: float = 9.0


CORRECTIONS = _CorrectionConfig()


@jax.jit
def remove_hot_pixels(y: Array, noise_stds: Scalar) -> Array:
    """Return the blurred image `y`, with each isolated outlier set between its neighbors."""
    low = -compute_neighbor_maximum(-y)
    high = compute_neighbor_maximum(y)
    midrange = (low + high) / 2
    threshold = (
        CORRECTIONS.hot_pixel_ranges * (high - low) + CORRECTIONS.hot_pixel_stds * noise_stds
    )
    return jnp.where(abs(y - midrange) > threshold, midrange, y)


@jax.jit
def discount_grain(noise_level: Array) -> Array:
    """Return the level at which to denoise a sensor's noise of `noise_level`."""
    factor = jnp.clip(noise_level / CORRECTIONS.grain_std, CORRECTIONS.min_grain_factor, 1)
    return noise_level * factor


def scale_noise_locally(observation: Observation, noise: SensorNoise) -> SensorNoise:
    """Raise a camera's `noise` at each pixel where a blurred image has more than the model.

    A camera's noise reduction preserves what resembles detail, and its sharpening amplifies it.
    Deblurring would turn each such region into a pattern of artifacts.
    """
    operator = observation.operator
    if noise.spectrum is None or not (operator.spreads and operator.gives_image):
        return noise
    area = noise.correlation_area
    if not is_traced(area) and float(area) < CORRECTIONS.min_processed_area_pixels:
        return noise
    y = observation.likelihood.y
    filled = y if is_fully_observed(observation.observed) else fill_missing(y, observation.observed)
    scale = jnp.asarray(observation.normalization.scale, y.dtype)
    return _scale_noise_locally(y, filled, operator, noise, scale)


@eqx.filter_jit
def _scale_noise_locally(
    y: Array, filled: Array, operator: AbstractImageOperator, noise: SensorNoise, scale: Array
) -> SensorNoise:
    """Measure the noise at the frequencies where the kernel suppresses even a strong edge."""
    assert noise.spectrum is not None
    config = CORRECTIONS
    padding = config.padding_pixels
    height, width = y.shape[:2]
    shape = get_fast_length(height + 2 * padding), get_fast_length(width + 2 * padding)
    rows, columns = map(create_interpolation_matrix, shape, noise.spectrum.shape[:2], strict=True)
    squared_frequencies = np.fft.fftfreq(shape[0])[:, None] ** 2 + np.fft.rfftfreq(shape[1]) ** 2
    squared_frequencies = squared_frequencies.astype(np.float32)
    gains = operator.power(shape)
    edge_power = config.edge_amplitude**2 * gains / gains[0, 0]
    relative_std = jnp.atleast_3d(noise.local_std(y)).mean(2) / noise.gaussian_std
    centered = jnp.atleast_3d(filled - filled.mean()) / scale
    contrast = jnp.maximum(maximum_filter(abs(centered).max(2), padding), 1)

    def compute_excess(mix: Array, spectrum: Array) -> Array:
        """Return the ratio of the local noise level to the model's, in one channel of the basis."""
        power = jnp.exp(matmul(matmul(rows, jnp.log(spectrum)), columns[: shape[1] // 2 + 1].T))
        power *= (noise.gaussian_std / scale) ** 2
        edge_fraction = jnp.maximum(abs(mix.sum()), config.edge_chroma_fraction) ** 2
        weights = power * squared_frequencies
        weights /= weights + edge_fraction * edge_power
        widths = (padding, shape[0] - height - padding), (padding, shape[1] - width - padding)
        plane = jnp.pad(matmul(centered[..., : len(mix)], mix), widths, "symmetric")
        whitened = filter_by_fft(plane, weights / jnp.sqrt(power))
        whitened = whitened[padding : padding + height, padding : padding + width]
        variance = gaussian_filter(whitened**2, config.window_std_pixels)
        # An edge leaks through the filter, and a point source beyond the scale leaks more.
        leakage = jnp.mean(weights * (1 - weights)) * contrast**2
        ratios = jnp.sqrt(variance / (jnp.mean(weights**2) * relative_std**2 + leakage))
        return ratios / jnp.clip(jnp.median(ratios[::3, ::3]), config.min_median_ratio, 1)

    spectra = jnp.moveaxis(noise.spectrum, 2, 0)
    basis = jnp.eye(len(spectra), dtype=y.dtype) if noise.basis is None else noise.basis
    excess = lax.map(lambda channel: compute_excess(*channel), (basis.T, spectra)).max(0)
    factors = jnp.maximum(excess / config.max_chance_ratio, 1) ** config.excess_exponent
    factors = jnp.where(noise.correlation_area < config.min_processed_area_pixels, 1, factors)
    std = noise.std * (factors[..., None] if noise.std.ndim == 3 else factors)
    return replace_fields(noise, std=std.astype(y.dtype))


def create_pilot(start: Array) -> Array:
    """Return a smooth version of `start`, from which `apply_pilot` reads the noise level."""
    return gaussian_filter(start, CORRECTIONS.pilot_std_pixels)


def apply_pilot(
    normalization: Normalization, pilot: Array, center: Array, z: Array
) -> tuple[Array, Array]:
    """Return the point at which to linearize `normalization`, and that at which to read the noise.

    Both are `center`, except where `pilot` has more noise. There they are `z` and `pilot`, because
    the first steps of deblurring leave regions too dark, where the noise would be underestimated.
    """
    ratios = normalization.compute_derivative(pilot) / normalization.compute_derivative(center)
    fractions = jnp.clip((ratios - 1) / CORRECTIONS.pilot_transition_width, 0, 1)
    return center + fractions * (z - center), center + fractions * (pilot - center)


def limit_undershoot(normalization: Normalization, start: Array, u: Array) -> Array:
    """Return `u` without the negative ringing of a point source, if `start` contains one.

    The solve around a point source does not converge in its limited steps. `normalization`
    compresses the positive errors, but the negative ones would grow with each iteration.
    """
    has_point_source = _is_bright_outlier(normalization, start.max())
    zero = normalization.to_prior(jnp.zeros((), u.dtype))
    lower_bound = jnp.clip(zero, start.min() - OUTLIER_DISTANCE, start.min())
    return jnp.where(has_point_source, jnp.maximum(u, lower_bound), u)


def reinsert_point_sources(normalization: Normalization, start: Array, u: Array) -> Array:
    """Return `u`, with each bright peak of the blurred `start` that the prior has erased.

    A deblurred point source resembles noise. `refit_highlights` then recovers its flux.
    """
    is_peak = (start >= compute_neighbor_maximum(start)) & _is_bright_outlier(normalization, start)
    is_erased = is_peak & ~is_compressed(maximum_filter(u, 3))
    return jnp.where(is_erased, start, u)


def _is_bright_outlier(normalization: Normalization, u: Array) -> Array:
    max_inlier = normalization.offset + (1 + OUTLIER_DISTANCE) * normalization.scale
    return normalization.from_prior(u) > max_inlier


@eqx.filter_jit
def refit_highlights(
    likelihood: Likelihood, normalization: Normalization, start: Array, u: Array
) -> Array:
    """Return `u`, with the values that `normalization` compresses fitted to the observation again.

    There, a small change by the prior is a large one in the flux of a point source. Each value may
    move by about its distance from the linear range.
    """
    noise = likelihood.noise
    assert isinstance(noise, SensorNoise)
    # Without this bound a dark ring would balance a point source, and clipping would remove it.
    lower_bound = normalization.from_prior(start).min()

    def refit(_: Array, u: Array) -> Array:
        x = jnp.maximum(normalization.from_prior(u), lower_bound)
        is_free = is_compressed(u)
        stds = jnp.where(is_free, abs(x - normalization.from_prior(u.clip(0, 1))), 0)
        x = noise.refit(likelihood.y, likelihood.operator, x, stds)
        return jnp.where(is_free, normalization.to_prior(jnp.maximum(x, lower_bound)), u)

    return lax.fori_loop(0, CORRECTIONS.num_highlight_refits, refit, u)
