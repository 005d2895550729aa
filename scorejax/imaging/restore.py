"""`restore`, which estimates an image from a degraded observation, with no settings to tune.

Its stages are `parse_observation`, `preprocess`, `build_problem` and `solve_problem`. The functions
here turn the statuses of the last into errors and retries, and map its result back.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Literal, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, Inexact, PRNGKeyArray, Shaped

from scorejax._arrays import to_device
from scorejax._checks import raise_if, require_choice, warn
from scorejax._tracing import is_traced, update_if
from scorejax._types import PyTree, Shape
from scorejax.imaging.corrections import CORRECTIONS
from scorejax.imaging.normalization import Normalization
from scorejax.imaging.observation import Observation, parse_observation
from scorejax.imaging.preprocessing import preprocess
from scorejax.imaging.prior.denoiser import image_prior
from scorejax.imaging.problem import Problem, adapt_prior, build_problem, select_recipe
from scorejax.imaging.solver import Estimate, create_schedule, solve_problem
from scorejax.inverse.noise.base import AbstractNoise, Scalar
from scorejax.inverse.noise.likelihoods import Likelihood
from scorejax.inverse.operators.base import AbstractOperator, HookArray
from scorejax.inverse.operators.recipes import Recipe
from scorejax.inverse.operators.solvers import Operator
from scorejax.priors.base import AbstractPrior
from scorejax.priors.image import is_local_prior

Method = Literal["auto", "snore"]

DIVERGENCE_REMEDY = "Check the operator, the noise level and the image's scale."
# The error of a scan's geometry, however low its noise, as a fraction of its mean deviation.
_SCAN_MODEL_ERROR = 0.01


class Restoration(eqx.Module):
    """The result of `restore`.

    Attributes:
        x: The estimate, as real or complex floats, in the observation's field of view and units.
        noise_std: The typical standard deviation of Gaussian noise, or `None` for other noise.
        num_steps: The number of calls of the denoiser.
        noise: The noise model that was used. `restore` accepts it as `noise`.
        misfit: The mean square of the residual, divided by that of `noise`. It is about 1 if they
            match, and somewhat less if the estimate fits the noise in fine detail.
        operator: The operator that was used, with what was estimated: the `kernel` of an
            `UnknownBlur`, or the `coil_maps` of `MRI`. `restore` accepts it as `operator`.
        confidence: If an `UnknownBlur` was removed only in part or not at all, the weight from 0 to
            1 of the estimate against the observation at each pixel of `x`. Otherwise `None`.
        solved: Whether every proximal solve reached its tolerance. It does not cover those that
            take a bounded number of steps by design: for an open boundary, for a scan, and on a
            variance-stabilized scale.
    """

    x: Inexact[Array, "..."]
    noise_std: float | None
    num_steps: int
    noise: AbstractNoise | None = None
    misfit: float | None = None
    operator: AbstractOperator | None = None
    confidence: Float[np.ndarray, "height width"] | None = None
    solved: bool = True


def restore(
    key: PRNGKeyArray,
    y: Shaped[ArrayLike, "..."] | Likelihood,
    operator: Operator | AbstractNoise | None = None,
    *,
    noise: AbstractNoise | None = None,
    noise_std: Float[ArrayLike, "..."] | None = None,
    min_noise_std: float | None = None,
    prior: AbstractPrior | None = None,
    method: Method | Recipe = "auto",
    data_range: float | None = None,
    no_data: float | None = None,
    x0: Inexact[ArrayLike, "..."] | None = None,
    shape: Shape | None = None,
    dtype: DTypeLike | None = None,
    progress: bool = False,
) -> Restoration:
    """Estimate the image `x` from the observation `y = operator(x) + noise`.

    Given the noise and `data_range`, it is pure: `jit`, `vmap` or differentiate it in any array.
    A traced run cannot raise, so if it diverges or no image fits, its `x` is NaN.

    Args:
        key: The key for SNORE's noise, and for estimating the norm of a user's operator.
        y: The observation: an `(H, W)` or `(H, W, C)` image, or any output of the operator. It may
            also be a `Likelihood`, which then supplies the operator and the noise.
        operator: `Blur`, `UnknownBlur`, `Mask`, `Downsample`, `Radon`, `MRI`, `Matrix`, any other
            operator or differentiable function, or `None` to denoise. A noise model here, such as
            `Speckle`, denoises too.
        noise: Any noise model, such as an earlier `result.noise`. If omitted, it is estimated.
        noise_std: The level of white Gaussian noise in `y`'s units: one number, or one for each
            pixel. With `data_range` too, nothing is estimated, rescaled or retried.
        min_noise_std: A lower bound on the level of Gaussian noise, at every frequency. Deblurring
            and super-resolution multiply it by 1.25, as a margin.
        prior: A prior on images with values in [0, 1]. The default is `image_prior()`.
        method: `"auto"` is the most accurate and the fastest: annealed RED Prox, or for white
            noise alone one call of the denoiser. `"snore"` is annealed SNORE Prox, from Renaud et
            al. (2024). It may also be a `Recipe`.
        data_range: The value of white, with black at 0. If omitted, the scale is estimated.
        no_data: Pixels with this value, or NaN, are ignored and returned unchanged. So are those
            that a masked array hides.
        x0: An initial estimate, instead of the operator's.
        shape: The shape of `x`, if the operator has no initial estimate and `x0` is omitted.
        dtype: `complex`, if `x` is complex and neither the operator nor `x0` implies it.
        progress: Whether to show a progress bar.

    Raises:
        ValueError: If an argument is invalid, or no image fits. The message names the cause.
        FloatingPointError: If the iteration diverges.

    Examples:
        >>> image, blur = np.tri(32), sj.Blur(sj.gaussian_kernel(1.0))
        >>> y = blur(image) + 0.02 * jax.random.normal(key, image.shape)
        >>> bool(sj.psnr(sj.restore(key, y, blur).x, image) > sj.psnr(y, image) + 5)
        True
    """
    if not isinstance(method, Recipe):
        require_choice("method", method, *get_args(Method))
    prior = image_prior() if prior is None else prior
    arrays = key, y, operator, noise, noise_std, min_noise_std, data_range, no_data, x0
    if is_traced((arrays, prior, method)):
        has_noise = noise is not None or noise_std is not None
        has_noise |= isinstance(y, Likelihood) or isinstance(operator, AbstractNoise)
        if data_range is None or not has_noise:
            raise TypeError(
                "Under `jit`, `vmap` or `grad`, `restore` cannot estimate the noise or the scale. "
                "Pass `data_range`, and `noise_std` or `noise`."
            )

    parsed = parse_observation(
        y, operator, noise=noise, noise_std=noise_std, data_range=data_range, no_data=no_data
    )
    observation, start = preprocess(
        parsed,
        min_noise_std=min_noise_std,
        x0=x0,
        shape=shape,
        dtype=dtype,
        is_prior_local=is_local_prior(prior),
    )

    def restore_case(is_exact: bool) -> Restoration:
        case = observation._replace(is_exact=is_exact)
        return restore_observation(key, case, start, prior, method, progress)[0]

    if parsed.confidence is not None:
        run = partial(restore_case, bool(observation.is_exact))
        return _blend_by_confidence(parsed, observation.noise, run)
    if not is_traced(observation.is_exact):
        return restore_case(bool(observation.is_exact))
    return _restore_both_cases(observation, restore_case)


def restore_observation(
    key: PRNGKeyArray,
    observation: Observation,
    start: Array,
    prior: AbstractPrior,
    method: Method | Recipe,
    progress: bool,
) -> tuple[Restoration, Problem, Array]:
    """Restore the results of `preprocess`. Also return the final problem, and its solution `u`.

    If deblurring leaves too large a residual, estimated noise is raised and the solve is repeated.
    """
    if prior.sigma_range[1] == 0:
        prior.check_range("Restoring")
    is_default_recipe = not isinstance(method, Recipe)
    may_retry = (
        is_default_recipe and observation.operator.spreads and not observation.is_noise_given
    )
    retries_left = CORRECTIONS.max_retries if may_retry else 0
    num_steps = 0
    while True:
        problem = build_problem(key, observation, start)
        adapted_prior = adapt_prior(observation, problem, prior)
        recipe = select_recipe(observation, problem, adapted_prior, method)
        # JAX caches the transfer of a NumPy argument, in whichever precision was enabled first.
        recipe = jax.tree.map(partial(to_device, dtype=problem.start.dtype), recipe)
        estimate = solve_problem(key, problem, adapted_prior, recipe, progress)
        num_steps += recipe.num_steps
        misfit = CORRECTIONS.max_misfit
        if not (retries_left and estimate.is_infeasible):
            u = _check_estimate(estimate)
            misfit = _compute_misfit(observation, problem, u)
            if not retries_left or misfit < CORRECTIONS.max_misfit_without_retry:
                break
        std = float(observation.noise.gaussian_std or 0) * CORRECTIONS.retry_factor * misfit**0.5
        observation = observation.with_noise(observation.noise.at_least(std))
        retries_left -= 1

    solved = _to_python(estimate.solved)
    if solved is False:
        warn(
            "A proximal solve stopped short of its tolerance, so x may be inexact. "
            "Override `solve`, or pass `x0`."
        )
    if is_default_recipe and not (observation.is_fixed or observation.likelihood.is_custom):
        project = partial(_project, observation, problem, adapted_prior, recipe, u)
        u, misfit = update_if(misfit > CORRECTIONS.max_misfit, project, (u, misfit))
    result = Restoration(
        denormalize(observation, problem, u),
        _to_python(observation.noise.gaussian_std),
        num_steps,
        observation.noise,
        _to_python(misfit),
        observation.fitted_operator,
        solved=solved,
    )
    return result, problem, u


@jax.numpy_dtype_promotion("standard")
def denormalize(observation: Observation, problem: Problem, u: Array) -> Array:
    """Return the solution `u` of `problem` in the observation's field of view and units."""
    y = observation.likelihood.y
    bounds = jax.tree.map(lambda bound: to_device(bound, u.dtype), observation.bounds)
    x, y_or_nan = _prepare_decoding(problem, u, bounds, y, observation.observed)
    x = jnp.asarray(observation.noise.decode(*jax.device_get((x, y_or_nan))))
    if observation.is_exact:
        x = jnp.where(observation.observed, y, x)
    operator = observation.operator
    if observation.no_data is not None and (operator.gives_image or operator.num_axes > 2):
        x = _insert_no_data(x, *observation.no_data)
    return x


@eqx.filter_jit
def _prepare_decoding(
    problem: Problem, u: Array, bounds: tuple[Array, Array], y: Array, observed: HookArray
) -> tuple[Array, Array]:
    """Return the arguments of `AbstractNoise.decode`."""
    x = problem.normalization.from_prior(problem.crop(u))
    return x if jnp.iscomplexobj(x) else jnp.clip(x, *bounds), jnp.where(observed, y, jnp.nan)


@jax.jit
def _insert_no_data(x: Array, is_missing: Array, values: Array) -> Array:
    """Return `x` with the user's `values` where there is no data, repeated if `x` is upsampled."""
    for axis in (0, 1):
        factor = x.shape[axis] // values.shape[axis]
        is_missing = is_missing.repeat(factor, axis)
        values = values.repeat(factor, axis)
    return jnp.where(is_missing, values, x)


def _check_estimate(estimate: Estimate) -> Array:
    """Return `estimate.u`, or raise for a failure status. If it is traced, a failure is NaN."""
    message = (
        "No image on this scale fits the observation. The blur may be weaker than the kernel, the "
        "noise stronger than `noise_std`, or white not at `data_range`."
    )
    u = raise_if(estimate.u, estimate.is_infeasible, message)
    message = f"The restoration diverged. {DIVERGENCE_REMEDY}"
    return raise_if(u, estimate.diverged, message, FloatingPointError)


@jax.numpy_dtype_promotion("standard")
def _compute_misfit(observation: Observation, problem: Problem, u: Array) -> Scalar:
    """Return `Restoration.misfit`, for noise that is at least the error of the model."""
    if observation.is_exact:
        return 1.0
    quantization_std = to_device(observation.quantization_std, u.dtype)
    mean, min_std = _predict(problem, u, quantization_std, observation.operator.is_scan)
    noise = problem.likelihood.noise.at_least(min_std)
    y, mean = jax.device_get((problem.likelihood.y, mean))
    return _to_python(noise.misfit(y, mean, observation.observed))


@eqx.filter_jit
def _predict(
    problem: Problem, u: Array, quantization_std: Array, is_scan: bool
) -> tuple[Array, Array]:
    """Return the noise-free observation of `u`, and the level of the error of the model."""
    y = problem.likelihood.y
    error_std = quantization_std * problem.gain
    if is_scan:
        error_std = jnp.maximum(error_std, _SCAN_MODEL_ERROR * abs(y - y.mean()).mean())
    return problem.likelihood.operator(problem.normalization.from_prior(u)), error_std


def _project(
    observation: Observation, problem: Problem, prior: AbstractPrior, recipe: Recipe, u: Array
) -> tuple[Array, Scalar]:
    """Return `u` after one more proximal step, and its misfit. Raise if that is still too high."""
    step_size = create_schedule(problem, recipe, prior.sigma_range).step_size[-1]
    u = eqx.filter_jit(Problem.prox)(problem, u, step_size)
    misfit = _compute_misfit(observation, problem, u)
    message = "No image fits the observation: the smallest residual is several times the noise. "
    message += DIVERGENCE_REMEDY
    if jnp.iscomplexobj(problem.likelihood.y) and isinstance(problem.normalization, Normalization):
        message += " If the image is complex, pass `dtype=complex`."
    return raise_if(u, misfit > CORRECTIONS.max_misfit, message), misfit


def _restore_both_cases(
    observation: Observation, restore_case: Callable[[bool], Restoration]
) -> Restoration:
    """Return `restore_case(is_exact)` for a traced `is_exact`. Each case has its own recipe."""

    def run(is_exact: bool) -> Restoration:
        # A user's operator may have leaves that are not arrays, which a branch cannot return.
        return dataclasses.replace(restore_case(is_exact), operator=None)

    result = jax.tree.map(jnp.zeros_like, jax.eval_shape(partial(run, False)))
    result = update_if(observation.is_exact, partial(run, True), result)
    result = update_if(jnp.logical_not(observation.is_exact), partial(run, False), result)
    return dataclasses.replace(result, operator=observation.fitted_operator)


def _blend_by_confidence(
    observation: Observation, noise: AbstractNoise, run: Callable[[], Restoration]
) -> Restoration:
    """Return `run()` where the fitted operator is valid, and the observation elsewhere."""
    y = np.asarray(observation.noise.unbiased(observation.y))
    confidence = np.asarray(observation.confidence).reshape(*y.shape[:2], *[1] * (y.ndim - 2))
    weights = np.where(observation.observed, confidence, 1)
    if weights.any():
        result = run()
    else:
        noise_std = _to_python(noise.gaussian_std)
        result = Restoration(jnp.asarray(y), noise_std, 0, noise, None, observation.fitted_operator)
    x = np.asarray(result.x)
    x = jnp.asarray(np.where(weights < 1, y + weights * (x - y), x))
    return dataclasses.replace(result, x=x, confidence=observation.confidence)


def _to_python(scalar: PyTree) -> PyTree:
    """Return a concrete `scalar` as a Python value. `None` and tracers are returned unchanged."""
    return scalar if is_traced(scalar) else np.asarray(scalar).item()
