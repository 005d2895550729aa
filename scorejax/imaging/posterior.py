"""The posterior mean and standard deviation of an image, by annealed Langevin dynamics.

At one low noise level, a chain needs millions of steps to mix inside a masked region. So the chain
runs in cycles: each raises the level, where it mixes fast, anneals it again, and gives one sample.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._checks import require_positive_scalar, require_within
from scorejax._loop import make_progress_bar
from scorejax._types import Shape
from scorejax.imaging.observation import Observation, parse_observation
from scorejax.imaging.preprocessing import preprocess
from scorejax.imaging.prior.denoiser import MAX_PIXEL_MAGNITUDE, ImagePrior, image_prior
from scorejax.imaging.problem import Problem
from scorejax.imaging.restore import DIVERGENCE_REMEDY, denormalize, restore_observation
from scorejax.inverse.algorithms.base import (
    AbstractAlgorithm,
    AlgorithmState,
    StepInputs,
    run_algorithm,
)
from scorejax.inverse.noise.base import AbstractNoise
from scorejax.inverse.noise.gaussian import SensorNoise, get_sensor_noise
from scorejax.inverse.operators.solvers import Operator
from scorejax.inverse.schedule import Schedule
from scorejax.priors.base import AbstractPrior
from scorejax.priors.image import is_mirror_symmetric
from scorejax.sampling.moments import WelfordState


@dataclasses.dataclass(frozen=True)
class _PosteriorConfig:
    """The settings of the chain. Those of its cycles were chosen on scikit-image's photographs."""

    default_sigma: float = 1 / 255
    steps_per_cycle: int = 36
    min_cycles: int = 4
    max_sigma: float = 1.0
    max_sigma_ratio_per_step: float = 1.35  # A short cycle therefore starts from a lower level.
    # An image network smooths texture more than an exact denoiser, so its samples vary less than
    # the error of their mean. This factor was chosen on photographs of BSDS500.
    image_prior_std_factor: float = 1.4


_CONFIG = _PosteriorConfig()


class ImagePosterior(NamedTuple):
    """The result of `image_posterior`, in the observation's field of view and units.

    Attributes:
        mean: The posterior mean.
        std: The posterior standard deviation of each pixel.
        start: The estimate of `restore`, from which the chain started.
    """

    mean: Float[Array, "height width *channels"]
    std: Float[Array, "height width *channels"]
    start: Float[Array, "height width *channels"]


def image_posterior(
    key: PRNGKeyArray,
    y: Float[ArrayLike, "..."],
    operator: Operator | None = None,
    *,
    noise: AbstractNoise | None = None,
    noise_std: Float[ArrayLike, "..."] | None = None,
    prior: AbstractPrior | None = None,
    sigma: float | None = None,
    num_warmup: int = 100,
    num_samples: int = 1000,
    data_range: float | None = None,
    x0: Float[ArrayLike, "..."] | None = None,
    shape: Shape | None = None,
    progress: bool = False,
) -> ImagePosterior:
    """Restore an image under Gaussian noise, then sample its posterior by annealed Langevin steps.

    The target is `p(y | x) p_sigma(x)`. Each step calls the denoiser once, and memory does not grow
    with their number. About every 36 steps give one independent sample. With an `ImagePrior`, `std`
    is 1.4 times the standard deviation of the samples, which matches the error on photographs.

    Args:
        key: The key for the chain's noise.
        y: The observation, as in `restore`.
        operator: The forward operator, as in `restore`.
        noise: The noise model, as in `restore`. It must be Gaussian, as estimated noise is.
        noise_std: The level of white Gaussian noise, as in `restore`.
        prior: A prior on images with values in [0, 1]. The default is `image_prior()`.
        sigma: The prior's final noise level, on that scale. The default is 1/255.
        num_warmup: The number of steps to discard.
        num_samples: The number of steps whose samples are averaged.
        data_range: The value of white, as in `restore`.
        x0: An initial estimate, as in `restore`.
        shape: The shape of the image, as in `restore`.
        progress: Whether to show progress bars.

    Raises:
        FloatingPointError: If the chain diverges.

    Examples:
        >>> prior = sj.from_score(lambda x, s: (0.5 - x) / (0.01 + s**2), sigma=(0.01, 1.0))
        >>> posterior = sj.image_posterior(key, np.full((8, 8), 0.5), noise_std=0.1, prior=prior)
        >>> round(float(posterior.mean.mean()), 1), round(float(posterior.std.mean()), 2)
        (0.5, 0.07)
    """
    observation = parse_observation(
        y, operator, noise=noise, noise_std=noise_std, data_range=data_range
    )
    # A chain would mix slowly where the scale is compressed, so the scale covers every value.
    observation, start = preprocess(observation, x0=x0, shape=shape, allow_outliers=False)
    _check_supported(observation, start)
    require_positive_scalar("sigma", sigma)
    require_within("num_warmup", num_warmup, 0)
    require_within("num_samples", num_samples, 2)
    prior = image_prior() if prior is None else prior
    restoration, problem, u = restore_observation(key, observation, start, prior, "auto", progress)

    if sigma is None:
        sigma = float(np.clip(_CONFIG.default_sigma, *prior.sigma_range))
    prior.check_sigma(sigma, u.dtype)
    num_cycles, schedule = _plan_cycles(num_samples, sigma, prior.sigma_range[1])
    num_warmup_cycles = round(num_warmup / len(schedule))
    keys = jax.random.split(jax.random.fold_in(key, 1), num_warmup_cycles + num_cycles)
    moments = _run_cycles(keys, problem, prior, u, schedule, num_warmup_cycles, progress)

    mean = jnp.broadcast_to(moments.mean, u.shape)
    std = problem.crop(problem.normalization.compute_derivative(mean) * moments.std)
    std = jnp.broadcast_to(std, restoration.x.shape)
    if observation.is_exact:
        std = jnp.where(observation.observed, 0, std)
    if isinstance(prior, ImagePrior):
        std *= _CONFIG.image_prior_std_factor
    return ImagePosterior(denormalize(observation, problem, mean), std, restoration.x)


class _ProximalLangevin(AbstractAlgorithm):
    """A step of RED Prox on a `Problem`, with noise added to the denoised image and to `y`.

    That is Langevin dynamics on `p(y | x) p_sigma(x)`, preconditioned by the likelihood. Each noise
    sample is shared by two steps, as in Leimkuhler and Matthews (2013), which at one level makes it
    exact for a Gaussian prior.

    Attributes:
        noise: The noise model of the observation.
        y_shape: The shape of the observation, with one channel if it has three equal ones.
        y_dtype: The dtype of the observation.
    """

    noise: SensorNoise
    y_shape: Shape = eqx.field(static=True)
    y_dtype: np.dtype = eqx.field(static=True)

    def init(self, key: PRNGKeyArray, x0: Array, schedule: Schedule) -> AlgorithmState:
        return AlgorithmState(x0, x0, memory=self._sample_noise(key, x0))

    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        problem = inputs.likelihood
        assert isinstance(problem, Problem)
        normals = self._sample_noise(key, state.x)
        x_noise, y_noise = jax.tree.map(lambda a, b: (a + b) / 2**0.5, state.memory, normals)
        y = problem.likelihood.y
        noisy_y = self.noise.perturbed(y, jnp.broadcast_to(y_noise, y.shape))
        problem = eqx.tree_at(lambda problem: problem.likelihood.y, problem, noisy_y)
        z = inputs.prior.unchecked_denoise(state.x, inputs.sigma)
        x, solved = problem.solve(z + inputs.step_size**0.5 * x_noise, inputs.step_size, state.x)
        return AlgorithmState(x, z, normals, solved)

    def _sample_noise(self, key: PRNGKeyArray, x: Array) -> tuple[Array, Array]:
        x_key, y_key = jax.random.split(key)
        x_noise = jax.random.normal(x_key, x.shape, x.dtype)
        return x_noise, jax.random.normal(y_key, self.y_shape, self.y_dtype)


def _check_supported(observation: Observation, start: Array) -> None:
    if observation.noise.gaussian_std is None:
        raise ValueError("`image_posterior` needs Gaussian noise. Use `PnPULA` on your own model.")
    if observation.operator.is_scan or jnp.iscomplexobj(start):
        raise ValueError("`image_posterior` is for real images: not for scans, nor for volumes.")
    if observation.confidence is not None:
        raise ValueError("`image_posterior` needs a kernel that explains the whole image.")


def _plan_cycles(num_steps: int, sigma: float, max_sigma: float) -> tuple[int, Schedule]:
    """Return the number of cycles in `num_steps`, and their schedule, which ends at `sigma`."""
    num_cycles = max(num_steps // _CONFIG.steps_per_cycle, min(_CONFIG.min_cycles, num_steps))
    length = num_steps // num_cycles
    first = min(_CONFIG.max_sigma, sigma * _CONFIG.max_sigma_ratio_per_step ** (length - 2))
    levels = np.r_[np.geomspace(np.clip(first, sigma, max_sigma), sigma, length - 1), sigma, sigma]
    return num_cycles, Schedule(levels[:-1], 1.0, levels[1:] ** 2)


def _run_cycles(
    keys: PRNGKeyArray,
    problem: Problem,
    prior: AbstractPrior,
    u: Array,
    schedule: Schedule,
    num_warmup_cycles: int,
    progress: bool,
) -> WelfordState:
    """Run one cycle for each of `keys` from `u`, and return the moments of those after warm-up."""
    y = problem.likelihood.y
    noise = problem.likelihood.noise
    sensor = get_sensor_noise(noise, np.asarray(y)) or SensorNoise(noise.gaussian_std or 0.0)
    if problem.is_grayscale:
        u = u[..., :1]
        y = y[..., :1]
    algorithm = _ProximalLangevin(sensor, y.shape, y.dtype)
    flip = is_mirror_symmetric(prior)
    moments = WelfordState.init(u)
    for index, key in enumerate(make_progress_bar(progress and "Sampling", iterable=list(keys))):
        u = run_algorithm(key, algorithm, prior, problem, u, schedule, flip=flip).x
        if not np.abs(u).max() < MAX_PIXEL_MAGNITUDE:
            raise FloatingPointError(f"The chain diverged. {DIVERGENCE_REMEDY}")
        if index >= num_warmup_cycles:
            moments = jax.jit(WelfordState.update)(moments, u)
    return moments
