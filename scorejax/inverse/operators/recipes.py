"""The short schedules that `restore` runs, as functions of the noise level.

They are tuned for the embedded image prior. `data/README.md` gives the source of each.
"""

import json
from functools import partial
from importlib import resources
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from scorejax._arrays import as_hyperparameter
from scorejax._checks import require_positive
from scorejax.inverse.schedule import Schedule

REFERENCE_NOISE_STD = 10 / 255


class Recipe(eqx.Module):
    """Annealed RED Prox or SNORE Prox, with settings interpolated between evenly spaced knots.

    Each step is `z = x - gain (x - D(x, sigma))`, then a proximal step of size
    `gain sigma^2 / alpha`. Pass a recipe to `restore` as `method`. Each setting is one number, or a
    sequence of knots.

    Attributes:
        num_steps: The number of calls of the denoiser.
        sigma: The prior's noise level when the observation's is 10/255. It, `alpha` and `gain` are
            interpolated geometrically.
        exponent: `sigma` is proportional to this power of the observation's noise level.
        alpha: The weight of the prior.
        gain: The fraction of the distance to the denoised image that each step moves.
        momentum: The momentum of each step, as in `Schedule`.
        stochastic: Whether to add SNORE's noise.
        average_last: The number of final steps to average, as in `Options`.
        output: Which iterate to return, as in `Options`.
        extrapolate: Whether to scale the score at the prior's lowest level down to a `sigma` below
            that level, instead of raising `sigma`.
        sigma_by_area: `sigma` is proportional to this power of the noise's `correlation_area`.
            Correlated noise resembles detail, so it needs stronger regularization.
        alpha_by_area: `alpha` is proportional to this power of the noise's `correlation_area`.
    """

    num_steps: int = eqx.field(static=True)
    sigma: ArrayLike = eqx.field(converter=as_hyperparameter)
    exponent: ArrayLike = eqx.field(converter=as_hyperparameter, default=0.0)
    alpha: ArrayLike = eqx.field(converter=as_hyperparameter, default=1.0)
    gain: ArrayLike = eqx.field(converter=as_hyperparameter, default=1.0)
    momentum: ArrayLike = eqx.field(converter=as_hyperparameter, default=0.0)
    stochastic: bool = eqx.field(static=True, default=False)
    average_last: int = eqx.field(static=True, default=1)
    output: Literal["x", "z"] = eqx.field(static=True, default="z")
    extrapolate: bool = eqx.field(static=True, default=False)
    sigma_by_area: ArrayLike = eqx.field(converter=as_hyperparameter, default=0.0)
    alpha_by_area: ArrayLike = eqx.field(converter=as_hyperparameter, default=0.0)

    def __check_init__(self) -> None:
        for name in ("num_steps", "sigma", "alpha", "gain"):
            require_positive(name, getattr(self, name))

    def schedule(
        self, noise_level: ArrayLike, sigma_range: tuple[float, float], area: ArrayLike = 1.0
    ) -> Schedule:
        """Return the settings of each step, with `sigma` within the prior's `sigma_range`.

        Args:
            noise_level: The standard deviation of the noise, on the prior's scale.
            sigma_range: The noise levels that the prior covers.
            area: The `correlation_area` of the noise.
        """
        level = jnp.asarray(noise_level) / REFERENCE_NOISE_STD
        knots = jax.tree.map(lambda x: jnp.asarray(x, level.dtype), self)
        area = jnp.asarray(area, level.dtype)
        linear = partial(_interpolate_linearly, num_steps=self.num_steps)
        geometric = partial(_interpolate_geometrically, num_steps=self.num_steps)
        sigma_factor = level ** linear(knots.exponent) * area ** linear(knots.sigma_by_area)
        target_sigma = geometric(knots.sigma) * sigma_factor
        alpha = geometric(knots.alpha) * area ** linear(knots.alpha_by_area)
        sigma = jnp.clip(target_sigma, *sigma_range)
        variance = (jnp.minimum(target_sigma, sigma) if self.extrapolate else sigma) ** 2
        step_size = geometric(knots.gain) * variance / alpha
        return Schedule(sigma, alpha, step_size, momentum=linear(knots.momentum))


def _interpolate_linearly(knots: Array, num_steps: int) -> Array:
    steps = np.linspace(0, 1, num_steps)
    positions = np.linspace(0, 1, knots.size)
    weights = np.array([np.interp(steps, positions, row) for row in np.eye(knots.size)])
    return (knots.reshape(-1, 1) * weights.astype(knots.dtype)).sum(0)


def _interpolate_geometrically(knots: Array, num_steps: int) -> Array:
    return jnp.exp(_interpolate_linearly(jnp.log(knots), num_steps))


class Recipes(NamedTuple):
    """The recipes for one task.

    Attributes:
        auto: The recipe for `method="auto"`.
        snore: The recipe for `method="snore"`.
        large: A shorter `auto` for large images. The time of a small image is mostly compilation.
    """

    auto: Recipe
    snore: Recipe
    large: Recipe | None = None


def _load_recipes(task: str) -> Recipes:
    """Return the embedded recipes of `task`, in the format that `scripts.tune_recipes` writes."""
    path = resources.files("scorejax") / "data" / "recipes" / f"{task}.json"
    return Recipes(*(Recipe(**settings) for settings in json.loads(path.read_bytes())))


DEBLURRING = _load_recipes("deblurring")
DENOISING = _load_recipes("denoising")
EXACT_INPAINTING = _load_recipes("exact_inpainting")
GENERAL = _load_recipes("general")
MRI = _load_recipes("mri")
SENSOR_DENOISING = _load_recipes("sensor_denoising")
SUPER_RESOLUTION = _load_recipes("super_resolution")
TOMOGRAPHY = _load_recipes("tomography")
VOLUMES = _load_recipes("volumes")
# One step at the noise level of the observation is Tweedie's formula.
GAUSSIAN_DENOISING = Recipes(Recipe(1, REFERENCE_NOISE_STD, 1.0, extrapolate=True), DENOISING.snore)
