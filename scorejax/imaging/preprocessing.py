"""The second stage of `restore`: the noise model, the initial estimate and the normalization.

This module calls the hooks of the operator and of the noise model, so it is not compiled as a
whole. It calls `imaging.estimation` only for what the user omitted, and is otherwise traceable.
"""

import math
from typing import Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike

from scorejax._arrays import squared_norm, to_device
from scorejax._checks import require_positive_scalar
from scorejax._tracing import is_traced
from scorejax._types import Shape
from scorejax.imaging.corrections import remove_hot_pixels
from scorejax.imaging.estimation import scale
from scorejax.imaging.estimation.noise import estimate_noise_model, set_estimated_noise
from scorejax.imaging.normalization import (
    ComplexNormalization,
    Normalization,
    compute_knots,
    compute_smooth_phase,
    find_bounds,
)
from scorejax.imaging.observation import Observation, is_fully_observed
from scorejax.imaging.pixels import (
    MAX_UNTILED_PIXELS,
    check_pixel_count,
    require_restoration_memory,
)
from scorejax.inverse.noise.base import Scalar, get_image_hooks
from scorejax.inverse.noise.gaussian import SensorNoise, get_sensor_noise
from scorejax.inverse.operators.base import AbstractOperator, HookArray, as_image_operator
from scorejax.inverse.operators.filters import fill_missing
from scorejax.inverse.operators.solvers import is_affine

# Whether the initial estimate is the user's, the operator's, or a constant for lack of either.
type StartSource = Literal["x0", "operator", "constant"]


@jax.numpy_dtype_promotion("standard")
def preprocess(
    observation: Observation,
    *,
    min_noise_std: float | None = None,
    x0: ArrayLike | None = None,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    allow_outliers: bool = True,
    is_prior_local: bool = False,
) -> tuple[Observation, Array]:
    """Return the completed `observation`, and an initial estimate of the unknown.

    Args:
        observation: The result of `parse_observation`.
        min_noise_std: As in `restore`.
        x0: As in `restore`.
        shape: As in `restore`.
        dtype: As in `restore`.
        allow_outliers: Whether an estimated scale may exclude a few extreme values.
        is_prior_local: Whether the prior allows tiles, which need less memory.
    """
    require_positive_scalar("min_noise_std", min_noise_std, or_zero=True)
    operator = observation.operator
    noise_floor = None if min_noise_std is None else operator.noise_margin * min_noise_std
    _check_memory(observation, shape, is_prior_local)
    if observation.is_noise_given:
        noise = observation.noise.completed(lambda: estimate_noise_model(observation).model)
        observation = observation.with_noise(noise)
    else:
        observation, noise_floor = set_estimated_noise(observation, noise_floor or 0.0)
        _check_memory(observation, shape, is_prior_local)  # Noise that is not white needs more.
    observation = _clean_blurred_image(observation)

    signal = jax.device_get(observation.noise.unbiased(observation.y))
    guess = operator.initial_guess(signal) if x0 is None else x0
    start = _create_start(guess, shape, dtype, observation.white)
    has_image = operator.gives_image or operator.is_scan
    if not (observation.is_noise_given or has_image or signal.shape == start.shape):
        raise ValueError("Pass `noise_std`: it can be estimated only when `y` is an image.")

    source = "x0" if x0 is not None else "operator" if guess is not None else "constant"
    observation, start = _normalize(observation, signal, start, source, allow_outliers)
    return _apply_noise_floor(observation, noise_floor), start


def _check_memory(observation: Observation, shape: Shape | None, is_prior_local: bool) -> None:
    operator = observation.operator
    noise = observation.noise
    y_shape = observation.likelihood.y.shape
    size = math.prod(shape) if shape else math.prod(y_shape) * operator.zoom**2
    in_tiles = (
        is_prior_local
        and math.prod(y_shape[:2]) * operator.zoom**2 > MAX_UNTILED_PIXELS
        and operator.gives_image
        and as_image_operator(operator.on_scene()[0]).is_local
        and get_image_hooks(noise).is_local
    )
    name = f"An image of {size:,} values"
    require_restoration_memory(name, size, noise.white_std is not None, operator.spreads, in_tiles)


def _clean_blurred_image(observation: Observation) -> Observation:
    """Remove the hot pixels of a blurred image with Gaussian noise, which no blur can explain."""
    operator = observation.operator
    if observation.is_fixed or not (operator.spreads and operator.gives_image):
        return observation
    std = observation.noise.gaussian_std
    if std is None or _is_zero(std):
        return observation
    y = observation.likelihood.y
    noise = observation.noise
    stds = noise.local_std(y) if isinstance(noise, SensorNoise) else to_device(std, y.dtype)
    if is_fully_observed(observation.observed):
        cleaned = remove_hot_pixels(y, stds)
    else:
        filled = fill_missing(y, observation.observed)
        cleaned = jnp.where(observation.observed, remove_hot_pixels(filled, stds), 0)
    return observation._replace(likelihood=observation.likelihood.replace(y=cleaned))


def _create_start(
    guess: ArrayLike | None, shape: Shape | None, dtype: DTypeLike | None, white: Scalar
) -> Array:
    """Return `guess` as real or complex floats, or else a constant image of `shape`."""
    is_complex = dtype is not None and np.issubdtype(dtype, np.complexfloating)
    if guess is None:
        if shape is None:
            raise ValueError("With this operator, pass the image's `shape=`, or a start `x0=`.")
        check_pixel_count("x", tuple(shape))
        guess = jnp.full(shape, 0.0 if is_complex else white / 2, float)
    if shape is not None and tuple(shape) != np.shape(guess):
        raise ValueError(f"shape is {shape}, but the operator or `x0` makes it {np.shape(guess)}.")
    if dtype is not None and np.iscomplexobj(guess) and not is_complex:
        raise ValueError(f"dtype is {np.dtype(dtype)}, but the operator or `x0` makes x complex.")
    guess_dtype = guess.dtype if isinstance(guess, Array) else np.asarray(guess).dtype
    return to_device(guess, np.result_type(guess_dtype, "complex64" if is_complex else "float32"))


def _normalize(
    observation: Observation,
    signal: HookArray,
    start: Array,
    source: StartSource,
    allow_outliers: bool,
) -> tuple[Observation, Array]:
    """Set the normalization and the bounds. The `start` may be replaced."""
    operator = observation.operator
    noise = observation.noise
    data_range = observation.data_range
    default = Normalization(0.0, observation.white)
    observation = observation._replace(normalization=default, bounds=noise.bounds)
    image = jax.device_get(start) if operator.gives_image else np.ones((1, 1))
    value_range = get_image_hooks(noise).value_range(image, data_range)
    if value_range:
        low, high = value_range
        return observation._replace(normalization=Normalization(low, high - low)), start
    if operator.gives_image:
        return _normalize_image(observation, signal, allow_outliers), start
    if jnp.iscomplexobj(start) or (operator.is_scan and data_range is None):
        return _normalize_reconstruction(observation, signal, start, source)
    if data_range is None and not observation.likelihood.is_custom:
        return _normalize_unknown(observation, signal, start, source)
    return observation, start


def _normalize_image(
    observation: Observation, signal: HookArray, allow_outliers: bool
) -> Observation:
    """Normalize by the values of `signal`, which is an image of the unknown."""
    std = observation.compute_equivalent_std()
    if observation.data_range is not None and not is_traced((observation, signal, std)):
        scale.check_data_range(observation, np.asarray(signal), float(std))
    if observation.needs_estimation:
        observation = scale.set_estimated_scale(observation, np.asarray(signal), allow_outliers)
        std = observation.compute_equivalent_std()
    if observation.allows_nonlinear_scale:
        observation = _add_knots(observation, signal, std)
    if all(map(math.isinf, observation.bounds)):
        gaussian_std = observation.noise.gaussian_std
        std = std if gaussian_std is None else gaussian_std
        white = to_device(observation.white)
        bounds = find_bounds(signal, observation.observed, to_device(std), white)
        observation = observation._replace(bounds=bounds)
    return observation


def _add_knots(observation: Observation, signal: HookArray, noise_std: Scalar) -> Observation:
    """Make the normalization nonlinear if the noise is signal-dependent, or there are outliers."""
    sensor = get_sensor_noise(observation.noise, observation.y)
    curve = None if sensor is None or _is_zero(noise_std) else sensor.curve
    if curve is None and not observation.has_outliers:
        return observation
    linear = jax.tree.map(to_device, observation.normalization)
    knots = compute_knots(linear, signal, observation.observed, to_device(noise_std), curve)
    return observation._replace(normalization=observation.normalization._replace(knots=knots))


def _normalize_reconstruction(
    observation: Observation, signal: HookArray, start: Array, source: StartSource
) -> tuple[Observation, Array]:
    """Normalize a scan or a complex unknown, by an approximate reconstruction."""
    operator = observation.operator
    image = start
    if operator.is_scan:
        # The scale must also cover the margins that are reconstructed and then cropped.
        padded = operator.on_scene()[0].initial_guess(signal)
        if padded is not None:
            image = padded
        elif source == "x0":
            image = jnp.asarray(operator.initial_guess(signal))
    elif _is_affine(observation.likelihood.operator, start):
        image = _solve_damped_least_squares(observation.likelihood.operator, signal, start)
        start = image if source == "constant" else start

    if np.iscomplexobj(image):
        data_range = observation.data_range
        if data_range is None:
            data_range = scale.estimate_range(np.r_[0, abs(np.asarray(image)).ravel()]).scale
        normalization = ComplexNormalization(compute_smooth_phase(image), data_range)
        return observation._replace(normalization=normalization), start
    image = np.asarray(image)
    bounds = (0.0, math.inf) if image.min() >= 0 else observation.bounds
    return observation._replace(normalization=scale.estimate_range(image), bounds=bounds), start


def _normalize_unknown(
    observation: Observation, signal: HookArray, start: Array, source: StartSource
) -> tuple[Observation, Array]:
    """Normalize a real unknown whose observation is neither an image nor a scan."""
    operator = observation.likelihood.operator
    image = start
    if _is_affine(operator, start):
        image = _solve_damped_least_squares(operator, signal, start)
    elif source == "constant":
        return observation, start
    normalization = scale.estimate_nonstandard_range(np.asarray(image), float(observation.white))
    if normalization is None:
        return observation, start
    if source == "constant":
        start = jnp.full_like(start, normalization.offset + normalization.scale / 2)
    return observation._replace(normalization=normalization), start


def _apply_noise_floor(observation: Observation, noise_floor: Scalar | None) -> Observation:
    """Raise the noise to `noise_floor`, and if estimated to `quantization_std`. Set `is_exact`."""
    noise = observation.noise
    operator = observation.operator
    is_estimated = not (observation.is_noise_given or operator.is_scan)
    if is_estimated and (noise.gaussian_std or not operator.keeps_values):
        noise = noise.at_least(observation.quantization_std)
    if noise_floor is not None:
        noise = noise.at_least(noise_floor)
    is_exact = (
        observation.fitted_operator.keeps_values
        and noise.white_std is not None
        and noise.white_std <= observation.quantization_std
    )
    return observation.with_noise(noise)._replace(is_exact=is_exact)


def _is_zero(std: Scalar) -> bool:
    return not is_traced(std) and float(std) == 0


def _is_affine(operator: AbstractOperator, x: Array) -> bool:
    return operator.is_linear or is_affine(operator, x)


@eqx.filter_jit
def _solve_damped_least_squares(operator: AbstractOperator, y: HookArray, start: Array) -> Array:
    """Solve for an affine `operator`, damped towards the constant that explains `y` best."""
    offset = operator(0 * start)
    y = jnp.asarray(y, offset.dtype)
    # A chirp has a flat spectrum, so it measures the mean power gain.
    chirp = jnp.sin(jnp.arange(start.size, dtype=start.real.dtype) ** 2).astype(start.dtype)
    gain = 2 * squared_norm(operator(chirp.reshape(start.shape)) - offset) / start.size
    response = operator(jnp.ones_like(start)) - offset
    level = jnp.vdot(response, y - offset).real / (
        squared_norm(response) + 1e-4 * gain * start.size
    )
    constant = jnp.full_like(start, level)
    return operator.solve(y, constant, 0.1 * gain, constant).x
