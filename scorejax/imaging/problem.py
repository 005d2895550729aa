"""The third stage of `restore`: an observation as a likelihood on the prior's scale."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from scorejax._arrays import replace_fields, to_device
from scorejax._tracing import is_traced
from scorejax.imaging import corrections
from scorejax.imaging.normalization import ComplexNormalization, Normalization, is_compressed
from scorejax.imaging.observation import Observation
from scorejax.imaging.pixels import MAX_UNTILED_PIXELS, has_equal_channels
from scorejax.inverse.noise.base import get_image_hooks
from scorejax.inverse.noise.gaussian import GaussianNoise, get_sensor_noise
from scorejax.inverse.noise.likelihoods import AbstractLikelihood, Likelihood
from scorejax.inverse.operators.base import HookArray, Identity, Margins, as_image_operator
from scorejax.inverse.operators.recipes import SENSOR_DENOISING, Recipe
from scorejax.inverse.operators.solvers import Solution
from scorejax.priors.base import AbstractPrior
from scorejax.priors.image import AbstractImagePrior

# For stability, a positive noise level is raised to this fraction of the quantization noise.
_MIN_NOISE_FRACTION = 0.1
# From this size, white noise uses the shorter recipe, which loses nothing in simulations. Other
# noise loses 0.1 dB, so it uses that recipe only for an image that is large enough for tiles.
_MIN_LARGE_PIXELS = 100_000
_PRIOR_CONTEXT_VOXELS = 2  # How far the prior on a volume extends into its margins.
# A linearized solve is approximate and its step sizes span orders of magnitude, so it is bounded.
_MAX_LINEARIZED_SOLVER_STEPS = 30
_MAX_OVERSHOOT_STDS = 1.5  # How far a linearized step may pass the exact image of its solution.


class Problem(AbstractLikelihood):
    """The likelihood of the unknown `u` on the prior's scale, on the padded domain.

    If `u` has one channel and `start` has three, `u` represents each of them.

    Attributes:
        likelihood: The likelihood of `x`, the unknown in the user's units.
        normalization: The map between `x` and `u`.
        start: The initial estimate of `u`.
        pilot: A smooth estimate of `u`, for deblurring with a nonlinear normalization.
        noise_level: The level of the white noise in `u` that is most like the observation's noise.
        correlation_area: The `correlation_area` of that noise.
        gain: The operator's `typical_gain`.
        is_grayscale: Whether the observation has three equal channels. Unless it is traced, it is
            a Python `bool`, so that only one case is compiled.
        margins: The padding of `u` beyond the field of view.
    """

    likelihood: Likelihood
    normalization: Normalization | ComplexNormalization
    start: Array
    pilot: Array | None
    noise_level: Float[Array, ""]
    correlation_area: Float[Array, ""]
    gain: Float[Array, ""]
    is_grayscale: bool | Bool[Array, ""]
    margins: Margins = eqx.field(static=True)

    def __call__(self, x: ArrayLike) -> Array:
        return self.likelihood(self._from_prior(x)) * (jnp.size(x) / self.start.size)

    def solve(self, z: Array, step_size: Array, guess: Array) -> Solution:
        normalization = self.normalization
        if isinstance(normalization, Normalization) and normalization.knots is not None:
            solution = Solution(self._solve_linearized(normalization, z, step_size, guess))
        else:
            step_size *= normalization.compute_derivative(z) ** 2
            x, solved = self.likelihood.solve(
                self._from_prior(z), step_size, self._from_prior(guess)
            )
            solution = Solution(normalization.to_prior(x), solved)
        if solution.x.shape != z.shape:
            return solution._replace(x=solution.x.mean(-1, keepdims=True))
        return solution

    def crop(self, u: Array) -> Array:
        """Return the field of view of `u`."""
        return u[*(slice(before, -after or None) for before, after in self.margins)]

    def _solve_linearized(
        self, normalization: Normalization, z: Array, step_size: Array, guess: Array
    ) -> Array:
        # The normalization is linearized at `z`, which is free of noise. But a prior may erase a
        # point source, so there it is linearized at the last iterate.
        center = jnp.broadcast_to(jnp.where(is_compressed(guess), guess, z), self.start.shape)
        level = center
        if self.pilot is not None:
            center, level = corrections.apply_pilot(normalization, self.pilot, center, z)
        origin = normalization.from_prior(center)
        derivative = normalization.compute_derivative(level)
        x, _ = self.likelihood.solve(
            origin + derivative * (z - center),
            step_size * derivative**2,
            normalization.from_prior(level),
        )
        exact = normalization.to_prior(x)
        overshoot = jnp.where(is_compressed(exact), 0, _MAX_OVERSHOOT_STDS * self.noise_level)
        low = jnp.minimum(exact, center) - overshoot
        high = jnp.maximum(exact, center) + overshoot
        u = jnp.clip(center + (x - origin) / derivative, low, high)
        return corrections.limit_undershoot(normalization, self.start, u)

    def _from_prior(self, u: ArrayLike) -> Array:
        return self.normalization.from_prior(jnp.broadcast_to(u, self.start.shape))


@jax.numpy_dtype_promotion("standard")
def build_problem(key: PRNGKeyArray, observation: Observation, start: Array) -> Problem:
    """Return the problem for the results of `preprocess`. `key` is for the operator's norm."""
    operator = observation.operator
    dtype = jnp.finfo(start.dtype).dtype
    gain = to_device(operator.typical_gain(key, start), dtype)
    if not (is_traced(gain) or 0 < float(gain) < math.inf):
        raise ValueError("The operator's Jacobian is zero or not finite at the start. Pass `x0`.")
    normalization = jax.tree.map(lambda x: to_device(x, dtype), observation.normalization)
    likelihood, noise_level = _stabilize_likelihood(observation, normalization, gain)

    area = 1.0
    if _has_sensor_noise(likelihood):
        area = get_image_hooks(likelihood.noise).correlation_area
        sensor = get_sensor_noise(likelihood.noise, observation.y)
        if isinstance(observation.fitted_operator, Identity):
            noise_level = corrections.discount_grain(noise_level)
        elif sensor is not None:
            likelihood = likelihood.replace(
                noise=corrections.scale_noise_locally(observation, sensor)
            )

    padded_operator, margins = operator.on_scene()
    padded_guess = None
    if operator.is_scan and np.any(margins):
        signal = jax.device_get(observation.noise.unbiased(observation.y))
        padded_guess = padded_operator.initial_guess(signal)
    mode = "edge" if operator.is_scan else "symmetric"
    needs_pilot = operator.spreads and operator.zoom == 1 and normalization.knots is not None
    start, pilot = _initialize(normalization, start, margins, mode, padded_guess, needs_pilot)
    return Problem(
        likelihood.replace(operator=padded_operator),
        normalization,
        start,
        pilot,
        noise_level,
        to_device(area, dtype),
        gain,
        _detect_grayscale(observation),
        tuple(map(tuple, margins)),
    )


def select_recipe(
    observation: Observation, problem: Problem, prior: AbstractPrior, method: str | Recipe
) -> Recipe:
    """Return the recipe that the `method` of `restore` names."""
    if isinstance(method, Recipe):
        return method
    operator = observation.fitted_operator
    if isinstance(operator, Identity) and _has_sensor_noise(problem.likelihood):
        recipes = SENSOR_DENOISING
    else:
        std = 0.0 if observation.is_exact else observation.noise.white_std
        recipes = as_image_operator(operator).recipes(None if problem.likelihood.is_custom else std)
    is_white = problem.likelihood.noise.white_std is not None
    min_large_pixels = _MIN_LARGE_PIXELS if is_white else MAX_UNTILED_PIXELS
    is_large = math.prod(problem.start.shape[:2]) >= min_large_pixels
    # Fewer steps need higher noise levels than DRUNet was trained on.
    if method == "auto" and is_large and prior.sigma_range[1] >= 1:
        return recipes.large or recipes.auto
    return getattr(recipes, method)


def adapt_prior(observation: Observation, problem: Problem, prior: AbstractPrior) -> AbstractPrior:
    """Return `prior` for the unknown of `problem`, which may be a volume or have many channels."""
    if not isinstance(prior, AbstractImagePrior):
        return prior
    if observation.operator.num_axes == 3:
        # The prior is applied to mirrored volumes too, so it excludes as much at both ends.
        widths = (max(min(margin) - _PRIOR_CONTEXT_VOXELS, 0) for margin in problem.margins)
        return prior.for_volumes(tuple((width, width) for width in widths))
    if problem.start.ndim == 3 and problem.start.shape[2] not in (1, 3):
        return prior.for_channels(jax.device_get(problem.start))
    return prior


def _has_sensor_noise(likelihood: Likelihood) -> bool:
    """Return whether `likelihood` has Gaussian noise that is not white, and is not overridden."""
    noise = likelihood.noise
    return noise.gaussian_std is not None and noise.white_std is None and not likelihood.is_custom


def _stabilize_likelihood(
    observation: Observation, normalization: Normalization | ComplexNormalization, gain: Array
) -> tuple[Likelihood, Array]:
    """Return a likelihood whose solves are well conditioned, and the `noise_level` of `Problem`.

    Its noise has a positive level. It is a `SensorNoise` if the normalization is nonlinear, and
    for a scan whose noise has that form.
    """
    likelihood = observation.likelihood
    y = observation.y
    is_nonlinear = normalization.knots is not None
    floor, positive_floor, noise_level = _compute_noise_levels(
        normalization,
        to_device(observation.compute_equivalent_std(), gain.dtype),
        to_device(observation.quantization_std, gain.dtype),
        gain,
        (observation.noise.unbiased(y), observation.observed) if is_nonlinear else None,
    )
    noise = GaussianNoise(0.0) if observation.is_exact else observation.noise.at_least(floor)
    if is_nonlinear or (observation.operator.is_scan and noise.white_std is None):
        sensor = get_sensor_noise(noise.at_least(positive_floor), y)
        if sensor is not None:
            if is_nonlinear:
                sensor = replace_fields(sensor, max_solver_steps=_MAX_LINEARIZED_SOLVER_STEPS)
            unbiased = to_device(noise.unbiased(y), y.dtype)
            return likelihood.replace(y=unbiased, noise=sensor), noise_level
    return likelihood.replace(noise=noise), noise_level


@jax.jit
def _compute_noise_levels(
    normalization: Normalization | ComplexNormalization,
    noise_std: Array,
    quantization_std: Array,
    gain: Array,
    masked_signal: tuple[Array, Array] | None,
) -> tuple[Array, Array, Array]:
    """Return the floor for `noise_std`, the floor for any positive level, and the level in `u`.

    A nonlinear `normalization` is differentiated at the mean of `masked_signal`, a pair of the
    unbiased observation and where it is observed.
    """
    min_std = quantization_std * gain
    positive_floor = _MIN_NOISE_FRACTION * min_std
    derivative = normalization.scale
    if masked_signal is not None:
        signal, observed = masked_signal
        mean = normalization.to_prior(signal.mean(where=observed))
        derivative = normalization.compute_derivative(mean)
    noise_level = (jnp.maximum(noise_std, min_std) / gain / derivative).astype(gain.dtype)
    return jnp.where(noise_std > 0, positive_floor, min_std), positive_floor, noise_level


@eqx.filter_jit
def _initialize(
    normalization: Normalization | ComplexNormalization,
    start: Array,
    margins: Margins,
    mode: str,
    padded_guess: HookArray | None,
    needs_pilot: bool,
) -> tuple[Array, Array | None]:
    """Return the `start` and `pilot` of `Problem`. The margins are `padded_guess`, or `mode`."""
    widths = [*margins, *[(0, 0)] * (start.ndim - len(margins))]
    padded = jnp.pad(start, widths, mode)
    if padded_guess is not None:
        is_inside = jnp.pad(jnp.ones(start.shape, bool), widths)
        padded = jnp.where(is_inside, padded, padded_guess.astype(start.dtype))
    u = normalization.to_prior(padded)
    return u, corrections.create_pilot(u) if needs_pilot else None


def _detect_grayscale(observation: Observation) -> bool | Array:
    y = observation.likelihood.y
    if not observation.operator.gives_image or y.shape[2:] != (3,):
        return False
    is_grayscale = _has_equal_channels(y, to_device(observation.normalization.scale, y.dtype))
    return is_grayscale if is_traced(is_grayscale) else bool(is_grayscale)


@jax.jit
def _has_equal_channels(y: Array, scale: Array) -> Array:
    return jnp.asarray(has_equal_channels(y / scale))
