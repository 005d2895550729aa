"""The first stage of `restore`: validation of its arguments, in any of their forms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
from jaxtyping import Array, ArrayLike

from scorejax._checks import require, require_instance, require_positive_scalar
from scorejax._tracing import is_traced
from scorejax.imaging.normalization import ComplexNormalization, Normalization
from scorejax.imaging.pixels import (
    as_image_array,
    check_image_shape,
    check_pixel_count,
    get_white_value,
    mask_transparent,
    require_restoration_memory,
)
from scorejax.inverse.noise.base import AbstractNoise, Scalar, select_observed
from scorejax.inverse.noise.gaussian import GaussianNoise, SensorNoise, get_sensor_noise
from scorejax.inverse.noise.likelihoods import Likelihood
from scorejax.inverse.operators.base import (
    AbstractImageOperator,
    AbstractOperator,
    HookArray,
    Identity,
    as_image_operator,
    as_operator,
)
from scorejax.inverse.operators.elementary import Mask
from scorejax.inverse.operators.filters import fill_missing
from scorejax.inverse.operators.solvers import Operator

QUANTIZATION_STD = 0.3  # The standard deviation of rounding to a grid with unit spacing.


class Observation(NamedTuple):
    """What is known about an observation. `preprocess` completes the fields that have defaults.

    Attributes:
        likelihood: The likelihood, whose operator also masks the entries with no data.
        observed: Which entries of `y` contain a measurement.
        fitted_operator: The user's operator, with its unknown parameters estimated.
        confidence: How well `fitted_operator` explains each pixel, or `None` for everywhere.
        no_data: Where there is no data, and the user's values to return there; or `None`.
        is_noise_given: Whether the user gave a noise model or `noise_std`.
        is_std_given: Whether the user gave `noise_std`.
        data_range: The user's `data_range`.
        white: `data_range`, or else the value of white for the dtype of the user's array.
        min_relative_std: A lower bound on estimated noise, as a fraction of the range of `y`.
        normalization: The map from the unknown to the prior's scale.
        bounds: The interval to which the result is clipped.
        quantization_step: The resolution of the unknown's values, or `None` for 8 bits.
        std_lower_bound: A lower confidence bound on the level of estimated noise.
        has_outliers: Whether estimation found values far outside the normalization's range.
        is_exact: Whether the observed values are those of the unknown, with no noise.
    """

    likelihood: Likelihood
    observed: HookArray
    fitted_operator: AbstractOperator
    confidence: np.ndarray | None
    no_data: tuple[HookArray, HookArray] | None
    is_noise_given: bool
    is_std_given: bool
    data_range: Scalar | None
    white: Scalar
    min_relative_std: float
    normalization: Normalization | ComplexNormalization = Normalization(0.0, 1.0)
    bounds: tuple[Scalar, Scalar] = (-np.inf, np.inf)
    quantization_step: float | None = None
    std_lower_bound: float = np.inf
    has_outliers: bool = False
    is_exact: bool | Array = False

    @property
    def y(self) -> HookArray:
        """The encoded observation, as the hooks of operators and noise models receive it."""
        return jax.device_get(self.likelihood.y)

    @property
    def operator(self) -> AbstractImageOperator:
        """The likelihood's operator, with the image hooks."""
        return as_image_operator(self.likelihood.operator)

    @property
    def noise(self) -> AbstractNoise:
        """The likelihood's noise model."""
        return self.likelihood.noise

    @property
    def needs_estimation(self) -> bool:
        """Whether the noise or the scale must be estimated, which is impossible under `jit`."""
        return not self.is_noise_given or self.data_range is None

    @property
    def is_fixed(self) -> bool:
        """Whether the user gave `noise_std` and `data_range`, which disables all corrections."""
        return self.is_std_given and self.data_range is not None

    @property
    def allows_nonlinear_scale(self) -> bool:
        """Whether the normalization may stabilize the variance and compress outliers."""
        if self.likelihood.is_custom or self.is_fixed:
            return False
        return get_sensor_noise(self.noise, self.y) is not None

    @property
    def quantization_std(self) -> Scalar:
        """The lowest noise level that a prior distinguishes from zero, in the unknown's units."""
        return QUANTIZATION_STD * (self.quantization_step or self.normalization.scale / 255)

    def compute_equivalent_std(self) -> Scalar:
        """Return the level of the white Gaussian noise that is most similar to `noise`."""
        return self.noise.equivalent_std(select_observed(self.y, self.observed))

    def with_noise(self, noise: AbstractNoise) -> Observation:
        """Return the observation with another `noise` model."""
        return self._replace(likelihood=self.likelihood.replace(noise=noise))


def parse_observation(
    y: ArrayLike | PIL.Image.Image | Likelihood,
    operator: Operator | AbstractNoise | None = None,
    *,
    noise: AbstractNoise | None = None,
    noise_std: ArrayLike | None = None,
    data_range: Scalar | None = None,
    no_data: float | None = None,
) -> Observation:
    """Validate these arguments of `restore`, and estimate the operator's unknown parameters."""
    require_positive_scalar("data_range", data_range)
    if isinstance(y, Likelihood):
        if not (operator is noise is noise_std is no_data is None):
            raise ValueError(
                "A likelihood contains its own operator and noise, so pass no operator, noise, "
                "noise_std or no_data with it."
            )
        return _parse_likelihood(y, data_range)

    noise = _select_noise(operator, noise, noise_std)
    is_noise_given = noise is not None
    noise = GaussianNoise(0.0) if noise is None else noise
    operator = as_operator(None if isinstance(operator, AbstractNoise) else operator)
    array, is_masked = _read_array(y, as_image_operator(operator).spreads)
    values = array.astype(np.result_type(array.dtype, np.float32), copy=False)
    is_missing = _find_missing(values, is_masked, operator, noise, no_data)
    fitted, confidence = _fit_operator(operator, values, noise, is_missing)
    is_real_image = np.isrealobj(values) and values.ndim in (2, 3)
    if not (is_noise_given or is_real_image or as_image_operator(fitted).is_scan):
        raise ValueError("Pass `noise_std`: it can be estimated only when `y` is an image.")
    likelihood = Likelihood(values, _mask_operator(fitted, is_missing), noise)
    return Observation(
        likelihood,
        observed=likelihood.operator.observed_in(values.shape),
        fitted_operator=fitted,
        confidence=confidence,
        no_data=None if is_missing is None else (is_missing, values),
        is_noise_given=is_noise_given,
        is_std_given=noise_std is not None,
        data_range=data_range,
        white=get_white_value(array.dtype) if data_range is None else data_range,
        min_relative_std=as_image_operator(operator).least_noise,
    )


def is_fully_observed(observed: HookArray) -> bool:
    """Return whether the mask `observed` is concrete, and true everywhere."""
    return not is_traced(observed) and bool(np.all(observed))


def _parse_likelihood(likelihood: Likelihood, data_range: Scalar | None) -> Observation:
    y = jax.device_get(likelihood.y)
    fitted, confidence = _fit_operator(likelihood.operator, y, likelihood.noise, None)
    return Observation(
        likelihood.replace(operator=fitted),
        observed=fitted.observed_in(y.shape),
        fitted_operator=fitted,
        confidence=confidence,
        no_data=None,
        is_noise_given=True,
        is_std_given=False,
        data_range=data_range,
        white=1 if data_range is None else data_range,
        min_relative_std=0.0,
    )


def _select_noise(
    operator: object, noise: AbstractNoise | None, noise_std: ArrayLike | None
) -> AbstractNoise | None:
    """Return the noise model that one of these arguments gives, if any does."""
    models = [] if noise is None else [noise]
    if noise_std is not None:
        models.append(SensorNoise(noise_std) if np.ndim(noise_std) else GaussianNoise(noise_std))
    if isinstance(operator, AbstractNoise):
        models.append(operator)
    if len(models) > 1:
        raise ValueError("Give the noise once: as `noise_std`, as `noise`, or as `Speckle`.")
    if not models:
        return None
    remedy = "For a level, use `noise_std` or `GaussianNoise`."
    require_instance("noise", models[0], AbstractNoise, remedy)
    return models[0]


def _read_array(y: ArrayLike | PIL.Image.Image, spreads: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `y` as an array, and where a masked array or an alpha channel hides it."""
    if isinstance(y, PIL.Image.Image):
        y = mask_transparent(y)
    is_masked = np.array(False)
    if isinstance(y, np.ma.MaskedArray):
        is_masked = np.ma.getmaskarray(y)
        y = y.data
    array = as_image_array(y)
    check_pixel_count("y", array.shape)
    if array.dtype.kind not in "buifc":
        raise ValueError(
            f"y must be numbers or a `Likelihood`, not {array.dtype}. For a likelihood of your "
            "own, pass an `AbstractNoise` as `noise`, or use `snore` or `red`."
        )
    # The conversion to floats may itself exhaust memory, so the smallest requirement comes first.
    name = f"An image of {array.size:,} values"
    require_restoration_memory(name, array.size, is_white=True, spreads=spreads, in_tiles=True)
    return array, is_masked


def _find_missing(
    y: HookArray,
    is_masked: np.ndarray,
    operator: AbstractOperator,
    noise: AbstractNoise,
    no_data: float | None,
) -> HookArray | None:
    """Return which entries of `y` have no data, or `None` if it is known that all have."""
    is_missing = jax.device_get(noise.no_data(y))
    if is_masked.any():  # An entry that the operator also masks is to be inpainted.
        operator.check_observation(y.shape)
        is_missing = is_missing | (is_masked & operator.observed_in(y.shape))
    if no_data is not None:
        is_nan = y != y
        is_missing = is_missing | is_nan | (y == y.dtype.type(no_data))
    if is_traced(is_missing):
        return is_missing
    if np.all(is_missing):
        raise ValueError("The observation contains no data at all.")
    return is_missing if np.any(is_missing) else None


def _fit_operator(
    operator: AbstractOperator, y: HookArray, noise: AbstractNoise, is_missing: HookArray | None
) -> tuple[AbstractOperator, np.ndarray | None]:
    """Check `y` against `operator`. Return the operator fitted to it, and its confidence."""
    hooks = as_image_operator(operator)
    if hooks.gives_image:
        check_image_shape("y", y.shape, any_channels=True)
    operator.check_observation(y.shape)
    if np.iscomplexobj(y) and (hooks.gives_image or hooks.num_axes > 2):
        raise ValueError(f"y must contain real numbers, not {y.dtype}.")
    observed = operator.observed_in(y.shape)
    if is_missing is not None:
        observed = observed & ~is_missing
    # An operator fills the entries that it masks, but is unaware of those with no data.
    if is_missing is not None and hooks.gives_image:
        y = fill_missing(y, observed)
    elif not is_fully_observed(observed):
        y = operator.where_observed(y) if is_missing is None else jnp.where(observed, y, 0)
    require("y", y, np.isfinite, "finite")
    if hooks.is_scan:  # Photon counts become line integrals.
        y = jnp.where(observed, noise.unbiased(jax.device_get(noise.encode(y))), 0)
    y = jax.device_get(y)
    fitted = operator.fitted_to(y)
    return fitted, hooks.confidence(y, fitted)


def _mask_operator(operator: AbstractOperator, is_missing: HookArray | None) -> AbstractOperator:
    """Return `operator`, followed by a mask that excludes the entries with no data."""
    if is_missing is None:
        return operator
    mask = Mask(~is_missing & operator.observed_in(is_missing.shape))
    return mask if operator.keeps_values or isinstance(operator, Identity) else mask @ operator
