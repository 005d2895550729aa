"""The range of an image's values, and checks of a given range or noise level against the image."""

import numpy as np

from scorejax.imaging.estimation.noise import (
    estimate_noise_model,
    find_quantization_step,
    subsample_values,
)
from scorejax.imaging.normalization import (
    OUTLIER_DISTANCE,
    RANGE_MARGIN,
    Normalization,
    get_outlier_distance,
)
from scorejax.imaging.observation import QUANTIZATION_STD, Observation
from scorejax.inverse.noise.base import select_observed
from scorejax.inverse.noise.gaussian import GaussianNoise

_OUTLIER_FRACTION = 0.002  # These values at each end may be left outside the range.
# A prior hardly responds to an image with less contrast and less noise than these, on its scale.
_MIN_CONTRAST = 0.25
_MIN_VISIBLE_STD = 3 / 255
_MAX_STD_RATIO = 1.5  # By chance, the level of noise may exceed the deviation of its own samples.


def set_estimated_scale(
    observation: Observation, signal: np.ndarray, allow_outliers: bool
) -> Observation:
    """Return `observation` with its normalization and quantization estimated from an image.

    Args:
        observation: An observation whose noise or `data_range` was not given.
        signal: Its unbiased values.
        allow_outliers: Whether the range may exclude a few values, which are then compressed.
    """
    values = np.asarray(select_observed(signal, observation.observed))
    std = float(observation.compute_equivalent_std())
    white = float(observation.white)
    normalization = Normalization(0.0, white)
    if observation.data_range is None:
        allow_outliers = allow_outliers and observation.allows_nonlinear_scale
        normalization = _estimate_image_range(values, std, white, allow_outliers)
        observation = observation._replace(normalization=normalization)
    scale = float(normalization.scale)
    # Inpainting keeps the observed pixels, unless their noise is confidently visible.
    is_noise_invisible = observation.std_lower_bound < _MIN_VISIBLE_STD * scale
    if observation.fitted_operator.keeps_values and is_noise_invisible:
        observation = observation.with_noise(GaussianNoise(0.0))
        std = 0.0
    step = 0.0 if observation.noise.gaussian_std is None else find_quantization_step(values)
    if observation.is_std_given and (std or not observation.operator.keeps_values):
        _check_noise_std(observation, values, std, step)
    excess = max(normalization.offset - values.min(), values.max() - normalization.offset - scale)
    has_outliers = bool(excess / scale > get_outlier_distance(normalization, std))
    return observation._replace(quantization_step=max(step, scale / 255), has_outliers=has_outliers)


def estimate_range(image: np.ndarray) -> Normalization:
    """Return the linear normalization of an unknown, given an approximate `image` of it."""
    low, high = _find_bulk_range(image, _OUTLIER_FRACTION)
    # Nothing is compressed, so even an isolated bright point must be near the range.
    span = max(high - low, float(np.ptp(image)) / (1 + OUTLIER_DISTANCE))
    scale = span / (1 - 2 * RANGE_MARGIN) or abs(low) or 1.0
    return Normalization(low - RANGE_MARGIN * scale, scale)


def estimate_nonstandard_range(image: np.ndarray, white: float) -> Normalization | None:
    """Return a normalization for a least-squares `image`, or `None` if it spans 0 to `white`."""
    low, high = _find_bulk_range(image, 0.005)
    # Such an image is inaccurate, so the test is lenient.
    is_standard = -0.5 * white < low and high < 1.6 * white and high - low > 0.15 * white
    if is_standard or not high > low:
        return None
    return Normalization(low - (high - low) / 8, 1.25 * (high - low))


def check_data_range(observation: Observation, signal: np.ndarray, noise_std: float) -> None:
    """Raise `ValueError` if the values of `signal` are far outside the given `data_range`."""
    values = np.asarray(select_observed(signal, observation.observed))
    white = float(observation.white)
    low, high = _find_bulk_range(values, 0.01)
    tolerance = 6 * min(noise_std, white) + 0.02 * white
    if high - tolerance > 2 * white or low + tolerance < -white / 2:
        raise ValueError(
            f"The image's values run from {values.min():g} to {values.max():g}, but data_range is "
            f"{white:g}. It must be the value of white. Omit it to have the scale estimated."
        )


def _check_noise_std(
    observation: Observation, values: np.ndarray, noise_std: float, quantization_step: float
) -> None:
    """Raise `ValueError` if the given `noise_std` is far from that of the observed `values`."""
    # The kernel's error could only raise the level, and is slow to estimate.
    estimate = estimate_noise_model(observation, with_kernel_error=False)
    rounding_std = QUANTIZATION_STD * quantization_step if quantization_step >= 1 else 0
    level = max(float(estimate.model.gaussian_std or 0), rounding_std)
    problem = f"noise_std is {noise_std:g}, but the image shows noise of about {level:.3g}"
    remedy = (
        "Give it in the image's own units, or omit it. To skip this check, pass data_range too."
    )
    total_std = float(values.std(dtype=float))
    if np.ptp(values) and noise_std > _MAX_STD_RATIO * total_std:
        hint = f" Did you mean {noise_std:g}/255?" if noise_std >= 1 > total_std else ""
        raise ValueError(
            f"{problem}, and its standard deviation is {total_std:.3g}.{hint} {remedy}"
        )
    lower_bound = max(estimate.std_lower_bound, rounding_std)
    is_visible = lower_bound > 0.9 * QUANTIZATION_STD * observation.normalization.scale / 255
    if is_visible and noise_std < lower_bound / 2:
        raise ValueError(f"{problem}. {remedy}")


def _estimate_image_range(
    values: np.ndarray, noise_std: float, white: float, allow_outliers: bool
) -> Normalization:
    """Return the range from 0 to `white` if it suits the observed `values`, or else their own."""
    low = float(values.min())
    high = float(values.max())
    bulk_low, bulk_high = _find_bulk_range(values, _OUTLIER_FRACTION)
    is_noise_invisible = noise_std < _MIN_VISIBLE_STD / 2 * (high - low)
    is_bulk_narrow = 0 < bulk_high - bulk_low < _MIN_CONTRAST * (high - low)
    if allow_outliers and is_noise_invisible and is_bulk_narrow:
        low = bulk_low
        high = bulk_high
    tolerance = 3 * noise_std + RANGE_MARGIN * white
    is_within = -tolerance < bulk_low and bulk_high < white + tolerance
    is_within &= high - low < 2 * (white + tolerance) and noise_std < white
    is_visible = high - low > _MIN_CONTRAST * white or noise_std > _MIN_VISIBLE_STD * white
    if is_within and (is_visible or low == high):
        return Normalization(0.0, white)
    scale = max(high - low, 4 * noise_std) / (1 - 2 * RANGE_MARGIN) or max(abs(low), white)
    return Normalization((low + high - scale) / 2, scale)


def _find_bulk_range(values: np.ndarray, tail_fraction: float) -> list[float]:
    return np.quantile(subsample_values(values), [tail_fraction, 1 - tail_fraction]).tolist()
