"""The settings of the tables of Renaud et al. (2024), as their published code runs them."""

import dataclasses
from typing import Literal, Unpack

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import to_device
from scorejax._checks import require_choice
from scorejax.inverse.algorithms.base import Options, Result
from scorejax.inverse.algorithms.plug_and_play import diffpir, pnp_sgd, red, snore
from scorejax.inverse.noise.gaussian import GaussianNoise
from scorejax.inverse.noise.likelihoods import AbstractLikelihood, Likelihood
from scorejax.inverse.schedule import Schedule
from scorejax.priors.base import AbstractPrior

_DataKind = Literal["noisy", "exact", "speckled"]

_NUM_STAGES = 16
_WARM_UP_SIGMA = 50 / 255
# The 20 of the 1000 diffusion steps at which the published code calls DiffPIR's denoiser.
_DIFFUSION_STEPS = np.r_[199, 154, 135, 120, 108, 97, 87, 78, 70, 62, 54, 47, 41, 34:4:-6, 5, 0]


@dataclasses.dataclass(frozen=True)
class Preset:
    """An algorithm with the SNORE paper's settings, called as `preset(key, prior, likelihood, x0)`.

    The paper's tables give `lambda = alpha noise_std^2 / sigma^2` and `tau = delta / noise_std^2`,
    under the names alpha and delta. Without Gaussian noise, `noise_std` counts as 1.

    Attributes:
        algorithm: The name of the function to run.
        num_steps: The maximum number of steps.
        weight: The first and last `lambda`.
        sigma: The first and last noise level.
        tau: The step size.
        prox: Whether the step on the likelihood is proximal.
        data: `"noisy"` if `sigma` is a multiple of the likelihood's `noise_std`, `"exact"` if the
            observation has no noise, and `"speckled"` if the likelihood is Fisher-Tippett.
        num_final: The number of final steps that keep the last `weight` and `sigma`.
        num_warm_up: The number of initial steps that use `sigma = 50/255`.
    """

    algorithm: Literal["snore", "red", "pnp_sgd", "diffpir"]
    num_steps: int
    weight: tuple[float, float]
    sigma: tuple[float, float] = (1, 1)
    tau: float = 1.0
    prox: bool = False
    data: _DataKind = "noisy"
    num_final: int = 300
    num_warm_up: int = 0

    def __post_init__(self) -> None:
        require_choice("algorithm", self.algorithm, "snore", "red", "pnp_sgd", "diffpir")
        require_choice("data", self.data, "noisy", "exact", "speckled")

    def __call__(
        self,
        key: PRNGKeyArray,
        prior: AbstractPrior,
        likelihood: AbstractLikelihood,
        x0: Float[ArrayLike, "*shape"],
        **options: Unpack[Options],
    ) -> Result:
        if self.data == "speckled":
            require_choice('With data="speckled", algorithm', self.algorithm, "snore", "red")
            return self._run_descent(key, prior, likelihood, x0, self.schedule(), options)
        if not (isinstance(likelihood, Likelihood) and isinstance(likelihood.noise, GaussianNoise)):
            actual = type(getattr(likelihood, "noise", likelihood)).__name__
            raise TypeError(f"likelihood must be a Likelihood with GaussianNoise, not {actual}.")
        noise_std = likelihood.noise.std if self.data == "noisy" else 1.0
        if self.data == "exact":
            likelihood = likelihood.replace(noise=GaussianNoise(0.0))
        if self.algorithm == "diffpir":
            sigmas = np.clip(self._get_diffusion_sigmas(), *prior.sigma_range)
            alpha = self.weight[0]
            return diffpir(key, prior, likelihood, x0, sigmas, alpha=alpha, zeta=1.0, **options)

        schedule = self.schedule(noise_std)
        x0 = likelihood.prox(x0, schedule.step_size[0])
        if self.data == "exact" and not self.prox:
            likelihood = likelihood.replace(noise=GaussianNoise(0.5**0.5))  # So F = |Ax - y|^2.
        return self._run_descent(key, prior, likelihood, x0, schedule, options)

    def schedule(self, noise_std: Float[ArrayLike, ""] = 1.0) -> Schedule:
        """Return the `Schedule` for `noise_std`, with `sigma` and `lambda` linear in 16 stages."""
        steps = np.arange(self.num_steps)
        num_annealed = max(self.num_steps - self.num_final, 0)
        stage_length = max(num_annealed // _NUM_STAGES, 1)
        stage_starts = steps // stage_length * stage_length
        fraction = np.where(steps < num_annealed, stage_starts / max(num_annealed, 1), 1)
        sigma = to_device(np.interp(fraction, (0, 1), self.sigma))
        weight = to_device(np.interp(fraction, (0, 1), self.weight))
        noise_std = jnp.asarray(noise_std, sigma.dtype)
        sigma = jnp.where(steps < self.num_warm_up, _WARM_UP_SIGMA, sigma * noise_std)
        return Schedule(sigma, weight * (sigma / noise_std) ** 2, self.tau * noise_std**2)

    def _run_descent(
        self,
        key: PRNGKeyArray,
        prior: AbstractPrior,
        likelihood: AbstractLikelihood,
        x0: ArrayLike,
        schedule: Schedule,
        options: Options,
    ) -> Result:
        problem = prior, likelihood, x0, schedule
        if self.algorithm == "snore":
            return snore(key, *problem, prox=self.prox, form="u", **options)
        if self.algorithm == "pnp_sgd":
            # In the published code, beta multiplies tau. In `pnp_sgd`, it multiplies delta.
            return pnp_sgd(key, *problem, beta=0.01 * self.tau / schedule.step_size[0], **options)
        options.setdefault("output", "z")
        backtracking = self.data == "noisy"
        return red(*problem, prox=self.prox, backtracking=backtracking, tolerance=1e-5, **options)

    def _get_diffusion_sigmas(self) -> np.ndarray:
        if self.data == "exact":  # The first level must cover the error of `x0` in masked regions.
            return np.geomspace(*self.sigma, self.num_steps)
        alpha_bar = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[_DIFFUSION_STEPS]
        return np.sqrt(1 / alpha_bar - 1) / 2  # The diffusion is on images in [-1, 1].


def _make_red(
    num_steps: int,
    weight: float,
    sigma: float,
    tau: float | None = None,
    prox: bool = False,
    data: _DataKind = "noisy",
    num_warm_up: int = 0,
) -> Preset:
    """Return a RED preset with constant `weight` and `sigma`. `tau` defaults to `1 / weight`."""
    settings = (weight, weight), (sigma, sigma), tau or 1 / weight
    return Preset("red", num_steps, *settings, prox, data, num_warm_up=num_warm_up)


_ANNEALED = (50 / 255, 5 / 255)
_CONSTANT = (10 / 255, 10 / 255)
PRESETS = {
    "deblur/snore": Preset("snore", 1500, (0.1, 1), (1.8, 0.5), tau=0.1),
    "deblur/snore_prox": Preset("snore", 1500, (0.1, 1), (1.8, 0.5), tau=0.1, prox=True),
    "deblur/red": _make_red(100, 0.2, 1.4),
    "deblur/red_high_noise": _make_red(100, 0.3, 1.8, num_warm_up=10),
    "deblur/red_prox": _make_red(400, 0.1, 1.8, prox=True),
    "deblur/red_prox_static": _make_red(400, 0.075, 1.8, prox=True),
    "deblur/pnp_sgd": Preset("pnp_sgd", 1000, (0.5, 0.5), tau=0.1),
    # The paper's lambda of 0.13 offsets errors in its DiffPIR. This is Zhu et al.'s 7, rescaled.
    "deblur/diffpir": Preset("diffpir", 20, (7 / 4, 7 / 4)),
    "inpaint/snore": Preset("snore", 500, (0.15, 0.4), _ANNEALED, tau=0.5, data="exact"),
    "inpaint/snore_prox": Preset("snore", 500, (0.15, 0.15), _ANNEALED, prox=True, data="exact"),
    "inpaint/red": _make_red(500, 0.15, 10 / 255, tau=0.5, data="exact", num_warm_up=100),
    "inpaint/red_prox": _make_red(500, 0.15, 10 / 255, prox=True, data="exact", num_warm_up=10),
    "inpaint/diffpir": Preset("diffpir", 20, (7 / 4, 7 / 4), (1, 2 / 255), data="exact"),
    "enlarge/snore_prox": Preset("snore", 400, (0.02, 0.3), (4, 2), prox=True, num_final=100),
    "enlarge/red_prox": _make_red(400, 0.065, 2, prox=True),
    "despeckle/snore": Preset("snore", 100, (80, 80), _CONSTANT, tau=0.01, data="speckled"),
    "despeckle/red": _make_red(100, 80, 10 / 255, tau=0.01, data="speckled"),
}


def preset(name: str) -> Preset:
    """Return the SNORE paper's settings for a task and an algorithm, such as `"deblur/red"`.

    Examples:
        >>> sj.preset("deblur/snore_prox").num_steps
        1500
    """
    require_choice("name", name, *PRESETS)
    return PRESETS[name]
