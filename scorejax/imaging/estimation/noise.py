"""A model of an image's noise, estimated from the image alone."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Bool, Real
from scipy import ndimage

from scorejax._checks import require, require_positive_scalar
from scorejax.imaging.corrections import CORRECTIONS
from scorejax.imaging.estimation.blocks import (
    BLOCK_SIDE,
    NUM_CURVE_LEVELS,
    Blocks,
    estimate_variance_curve,
    extract_blocks,
    stabilize_variance,
)
from scorejax.imaging.estimation.operator_error import compute_relative_power, estimate_kernel_error
from scorejax.imaging.estimation.spectrum import estimate_spectrum
from scorejax.imaging.observation import Observation
from scorejax.imaging.pixels import (
    as_image_array,
    check_image_shape,
    get_white_value,
    has_equal_channels,
)
from scorejax.inverse.noise.base import AbstractNoise, get_image_hooks
from scorejax.inverse.noise.gaussian import GaussianNoise, SensorNoise, compute_correlation_area
from scorejax.inverse.noise.poisson import ANSCOMBE_OFFSET
from scorejax.inverse.operators.base import AbstractImageOperator, Identity, require_estimable
from scorejax.inverse.operators.elementary import Mask
from scorejax.inverse.operators.filters import fill_missing
from scorejax.inverse.operators.scan import ScanNoise

_MAX_SUBSAMPLE_SIZE = 300_000
_MIN_CLIPPED_FRACTION = 0.01  # This many values at an end of their range indicate clipping.
_OUTLIER_FRACTION = 0.005  # These values at each end may be point sources or hot pixels.
_MIN_DISTINCT_VALUES = 24  # An image with fewer has few photons, and many zeros without clipping.
_PRIOR_AREA_BLOCKS = 2.0  # An estimate from this area is halfway to its lower bound.
_MIN_RELATIVE_STD = 1e-6  # Of the image's range. Less is float32's rounding error.
# How far the lowest frequencies may exceed a floor in white noise. It was chosen on JPEG files.
_MAX_PEAK_OVER_FLOOR = 2.0
# These were chosen on simulations and on PolyU's photographs.
_SHADOW_LEVEL = 0.08  # As a fraction of white.
_MIN_LIT_FRACTION = 0.2  # Shadows are excluded if this many blocks are brighter.
_MAX_UPSAMPLING_VARIANCE_RATIO = 2.0  # Under a steeper curve, upsampled point sources overshoot.
_MAX_STOPBAND_GAIN = 1 / 30  # A blur whose power stays above it neither shows nor amplifies errors.
_MIN_OBSERVED_FRACTION = 0.9  # Of the pixels, to estimate the error of a kernel.
_CHROMA_ERROR_FRACTION = 0.1  # Of that error's power in the luminance, as in a natural scene.
_MIN_RELATIVE_POWER = 0.02  # Of the mean, at any frequency. A lower estimate is unreliable.


class NoiseEstimate(NamedTuple):
    """An estimated noise model, and a lower confidence bound on its standard deviation."""

    model: AbstractNoise
    std_lower_bound: float


class _FieldEstimate(NamedTuple):
    """The `curve`, `basis` and unnormalized spectrum of a `SensorNoise`, for a scaled image."""

    curve: np.ndarray | None
    basis: np.ndarray
    power: np.ndarray
    power_lower_bound: np.ndarray
    is_white: bool


def estimate_noise(
    image: Real[ArrayLike, "height width *channels"],
    *,
    observed: Bool[ArrayLike, "..."] | None = None,
    data_range: float | None = None,
) -> float:
    """Return the standard deviation of the noise in an `(H, W)` or `(H, W, C)` image.

    The noise may be correlated, or vary with the brightness. Texture does not count. `restore`
    makes the same estimate, and returns the whole model as `result.noise`.

    Args:
        image: The noisy image.
        observed: Which pixels to use, as booleans of shape `(H, W)` or shaped like `image`.
        data_range: The value of white, at which the image may have been clipped.

    Examples:
        >>> round(sj.estimate_noise(0.5 + 0.1 * jax.random.normal(key, (99, 99))), 2)
        0.1
    """
    image = as_image_array(image)
    check_image_shape("image", image.shape, any_channels=True)
    if image.dtype.kind not in "buif":
        raise ValueError(f"image must contain real numbers, not {image.dtype}.")
    require_positive_scalar("data_range", data_range)
    mask = np.ones(image.shape, bool)
    if observed is not None:
        mask = Mask(np.asarray(observed, bool)).observed_in(image.shape)
    expected = "finite wherever `observed` is true"
    require("image", image, lambda values: np.isfinite(values) | ~mask, expected)
    white = data_range or get_white_value(image.dtype)
    y = image.astype(np.result_type(image, np.float32))
    return float(_estimate_image_noise(y, mask, white, Identity(), True).model.gaussian_std or 0)


def estimate_noise_model(observation: Observation, with_kernel_error: bool = True) -> NoiseEstimate:
    """Estimate the noise of an image or a scan, and `with_kernel_error` that of its blur."""
    require_estimable("the noise", observation)
    operator = observation.operator
    y = np.asarray(observation.y)
    observed = np.asarray(observation.observed)
    if not operator.is_scan:
        return _estimate_image_noise(
            y, observed, float(observation.white), operator, with_kernel_error
        )
    noise = operator.measure_noise(y, observed)
    if isinstance(noise, ScanNoise):
        std, curve = noise
        noise = GaussianNoise(std) if curve is None else SensorNoise(std, curve=curve)
    return NoiseEstimate(noise, 0.0)


def set_estimated_noise(observation: Observation, noise_floor: float) -> tuple[Observation, float]:
    """Return `observation` with estimated noise, and `noise_floor` raised to the model error."""
    noise, std_lower_bound = estimate_noise_model(observation)
    if observation.min_relative_std:
        values = subsample_values(np.asarray(observation.y)[observation.observed])
        noise_floor = max(noise_floor, observation.min_relative_std * float(np.ptp(values)))
    std = float(noise.gaussian_std or 0)
    if noise_floor > std:  # A floor above most of the spectrum makes the noise nearly white.
        peak_std = std * float(get_image_hooks(noise).correlation_area) ** 0.5
        noise = GaussianNoise(std) if noise_floor > peak_std / _MAX_PEAK_OVER_FLOOR else noise
    return observation.with_noise(noise)._replace(std_lower_bound=std_lower_bound), noise_floor


def subsample_values(values: np.ndarray) -> np.ndarray:
    """Return enough of `values` to estimate their quantiles."""
    # A stride that shares a factor with the size could select one channel, or a few columns.
    strides = itertools.count(values.size // _MAX_SUBSAMPLE_SIZE | 1, 2)
    return values.ravel()[:: next(n for n in strides if math.gcd(n, values.size or 1) == 1)]


def find_quantization_step(values: np.ndarray) -> float:
    """Return the step to which `values` were rounded, or about 0."""
    gaps = np.diff(np.unique(subsample_values(values)))
    return float(gaps.min()) if gaps.size > 2 else 0.0


def _estimate_image_noise(
    y: np.ndarray,
    observed: np.ndarray,
    white: float,
    operator: AbstractImageOperator,
    with_kernel_error: bool,
) -> NoiseEstimate:
    if not observed.all():
        y = np.asarray(fill_missing(y, observed))
    y, observed = np.atleast_3d(y, observed)
    span = float(np.ptp(y))
    if not span:
        return NoiseEstimate(GaussianNoise(0.0), 0.0)
    if has_equal_channels(y / span):
        y = y[..., :1]
        observed = observed[..., :1]
    # With a large offset, float32 would have few digits left for the statistics of the blocks.
    origin = float(np.median(y[::7, ::7]))

    def rescale(x: ArrayLike | list[float]) -> np.ndarray:
        return (np.asarray(x, np.float32) - np.float32(origin)) / np.float32(span)

    low, high = np.quantile(subsample_values(y), [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION])
    winsorized = y.clip(2 * low - high, 2 * high - low) if high > low else y
    limits, possible_limits = _find_clipping(y, white)
    blocks = extract_blocks(rescale(winsorized), observed, rescale(possible_limits))
    value_range = rescale([y.min(), y.max()])
    get_image = (lambda: rescale(y)) if with_kernel_error else None
    field = _estimate_field(blocks, value_range, get_image, operator)

    # A camera compresses its shadows, so their low noise is not representative.
    is_lit = blocks.pixels.mean((1, 2, 3)) > rescale(_SHADOW_LEVEL * white)
    has_shadows = y.min() > -_SHADOW_LEVEL * white and _MIN_LIT_FRACTION < is_lit.mean() < 1
    if y.shape[2] == 3 and has_shadows and _is_processed(field.power):
        field = _estimate_field(blocks.select(is_lit), value_range, get_image, operator)

    std = span * math.sqrt(field.power.mean())
    curve = (
        None if field.curve is None else np.array([origin + span * field.curve[0], field.curve[1]])
    )
    has_point_sources = 0 < high < winsorized.max() < y.max()
    model = _create_model(
        y, std, field._replace(curve=curve), limits, (low, high), has_point_sources, operator.zoom
    )
    return NoiseEstimate(model, span * math.sqrt(field.power_lower_bound.mean()))


def _is_processed(power: np.ndarray) -> bool:
    return float(compute_correlation_area(power)) > CORRECTIONS.min_processed_area_pixels


def _estimate_field(
    blocks: Blocks,
    value_range: np.ndarray,
    get_image: Callable[[], np.ndarray] | None,
    operator: AbstractImageOperator,
) -> _FieldEstimate:
    """Estimate the noise in `blocks`. With `get_image`, add the error of the operator's kernel."""
    curve = estimate_variance_curve(blocks.pixels, value_range)
    blocks = blocks._replace(pixels=stabilize_variance(blocks.pixels, curve))
    gains = np.ones((BLOCK_SIDE, BLOCK_SIDE))
    is_blurred = False
    if operator.spreads:
        fine_gains = compute_relative_power(operator, (4 * BLOCK_SIDE, 4 * BLOCK_SIDE))
        is_blurred = fine_gains.min() < _MAX_STOPBAND_GAIN
        # These are the frequencies of a block's DCT.
        gains = fine_gains[: 2 * BLOCK_SIDE : 2, : 2 * BLOCK_SIDE : 2] if is_blurred else gains
    basis, (lower, central, upper), is_white = estimate_spectrum(blocks, gains)
    # In deblurring, too low a level causes ringing, and too high a level only smoothing. Otherwise
    # too high a level removes detail, so an estimate from few blocks is shrunk to its lower bound.
    if is_blurred:
        power = central if is_white else upper
    else:
        weight = blocks.area / (blocks.area + _PRIOR_AREA_BLOCKS * blocks.kept_fraction)
        power = central**weight * lower ** (1 - weight)
    if get_image is None or not is_blurred or blocks.observed_fraction < _MIN_OBSERVED_FRACTION:
        return _FieldEstimate(curve, basis, power, lower, is_white)

    index = abs(basis.sum(0)).argmax()
    luminance = stabilize_variance(get_image(), curve) @ basis[:, index]
    luminance = _remove_hot_pixels(luminance, power[..., index].max() ** 0.5)
    error = estimate_kernel_error(luminance, operator, power[..., index])
    power = power + error[..., None] * np.where(
        np.arange(len(basis)) == index, 1, _CHROMA_ERROR_FRACTION
    )
    return _FieldEstimate(curve, basis, power, lower, is_white and not error.any())


def _remove_hot_pixels(image: np.ndarray, noise_std: float) -> np.ndarray:
    """Return `corrections.remove_hot_pixels` for one channel, without compiling a program."""
    neighbors = np.arange(9).reshape(3, 3) != 4
    low = ndimage.minimum_filter(image, footprint=neighbors, mode="mirror")
    high = ndimage.maximum_filter(image, footprint=neighbors, mode="mirror")
    midrange = (low + high) / 2
    threshold = CORRECTIONS.hot_pixel_ranges * (high - low) + CORRECTIONS.hot_pixel_stds * noise_std
    return np.where(abs(image - midrange) > threshold, midrange, image)


def _create_model(
    y: np.ndarray,
    std: float,
    field: _FieldEstimate,
    limits: np.ndarray,
    percentiles: tuple[float, float],
    has_point_sources: bool,
    zoom: int,
) -> AbstractNoise:
    """Return white noise if it describes `y`, and otherwise a `SensorNoise` with every part."""
    low, high = percentiles
    if field.curve is None:
        if field.is_white and np.isinf(limits).all() and not has_point_sources:
            return GaussianNoise(std)
        # With every part present, no other image of this shape recompiles.
        curve = np.array(
            [np.linspace(y.min(), y.max(), NUM_CURVE_LEVELS), np.ones(NUM_CURVE_LEVELS)]
        )
    elif std < _MIN_RELATIVE_STD * (high - low):
        # Flat colors show no noise, and a curve relative to such a `std` would be unbounded.
        return GaussianNoise(std)
    else:
        # A prior cannot distinguish less noise than that of rounding to 8 bits.
        step = max(find_quantization_step(y), (high - low) / 255)
        min_variance = ANSCOMBE_OFFSET * (step / std) ** 2
        curve = np.array([field.curve[0], np.maximum(field.curve[1], min_variance)])
    if curve[1, 0] < curve[1, -1] / 2:  # Zeros are then photon counts, and were not clipped.
        limits = np.array([-np.inf, limits[1]])
    if has_point_sources:
        curve = _add_shot_noise(curve, high, float(y.max()))
    if zoom > 1:
        curve[1] = curve[1].clip(1 / _MAX_UPSAMPLING_VARIANCE_RATIO, _MAX_UPSAMPLING_VARIANCE_RATIO)
    power = np.maximum(field.power / field.power.mean(), _MIN_RELATIVE_POWER)
    return SensorNoise(std, power / power.mean(), field.basis, curve, limits)


def _find_clipping(y: np.ndarray, white: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the two values at which `y` is clipped, or infinities; and those, or 0 and `white`."""
    limits = np.array([-np.inf, np.inf])
    values, counts = np.unique(subsample_values(y), return_counts=True)
    if len(values) < _MIN_DISTINCT_VALUES:
        return limits, limits
    for end, neighbor in ((0, 1), (-1, -2)):
        if counts[end] > max(_MIN_CLIPPED_FRACTION * counts.sum(), 2 * counts[neighbor], 4):
            limits[end] = values[end]
    return limits, np.where(np.isinf(limits), [0, white], limits)


def _add_shot_noise(curve: np.ndarray, threshold: float, maximum: float) -> np.ndarray:
    """Return `curve`, raised to photon noise above `threshold`, where data is scarce."""
    upper = np.geomspace(threshold, maximum, NUM_CURVE_LEVELS // 4)
    fractions = np.linspace(0, 1, NUM_CURVE_LEVELS - len(upper)) ** 2
    levels = np.r_[curve[0, 0] + fractions * (threshold - curve[0, 0]), upper]
    shot_variances = np.interp(threshold, *curve) * levels / threshold * (levels > threshold)
    return np.array([levels, np.maximum(np.interp(levels, curve[0], curve[1]), shot_variances)])
