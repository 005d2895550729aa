"""Adaptations, which choose a kernel's step size and inverse mass matrix during warm-up.

The stiffness of a step is its size times the largest curvature. docs/methods.md derives the rules.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import as_hyperparameter
from scorejax._checks import require_positive_scalar
from scorejax.priors.base import AbstractPrior
from scorejax.sampling.mcmc.potential import (
    LocalPotential,
    Potential,
    estimate_gradient_variance,
    estimate_max_curvature,
    whiten_potential,
)
from scorejax.sampling.mcmc.state import LangevinState, Proposal, WarmupState


class Kernel(Protocol):
    """The members of `AbstractLangevin` that an adaptation reads."""

    stiffness: ClassVar[float]
    has_momentum: ClassVar[bool]

    @property
    def step_size(self) -> object: ...
    @property
    def learns_preconditioner(self) -> bool: ...
    def wants_low_rank(self, size: int) -> bool: ...
    def step_size_for(self, stiffness: Array, curvature: Array, noise: Array | float) -> Array: ...
    def steps_to_forget(self, step_size: Array) -> Array: ...


class AbstractAdaptation(eqx.Module):
    """The hooks that a kernel calls around each step. Pass an instance as `adaptation`.

    The hooks are pure. They must change nothing once the chain has kept a sample, which is when
    `state.i > state.num_warmup`.
    """

    def start(self, kernel: Kernel, state: LangevinState, has_density: bool) -> LangevinState:
        """Return the initial state of a chain, with any fields that this adaptation uses."""
        return state

    def temper(self, potential: Potential, i: Array, num_warmup: Array) -> Potential:
        """Return the potential that step `i` uses."""
        return potential

    def before_step(
        self, kernel: Kernel, state: LangevinState, local: LocalPotential
    ) -> LangevinState:
        """Return `state` with any new `scale` and `step_size`. A given step size overrides it."""
        return state

    def after_step(self, kernel: Kernel, step: Proposal) -> LangevinState:
        """Return `step.state` with any new `step_size`. It is not called if one was given."""
        return step.state


@dataclass(frozen=True)
class _WindowConfig:
    """The tuned schedule of `CurvatureWarmup` and its relatives, in equal windows of warm-up."""

    num_windows: int = 20
    # Burn-in and annealing end at this window, from which the kernel's stiffness applies.
    first_stationary_window: int = 10
    # After this window the step size can only decrease.
    first_shrinking_window: int = 12
    # The weight of each window's measurement in the inverse mass matrix.
    weights: tuple = (1,) * 7 + (1 / 2,) * 3 + tuple(1 / n for n in range(3, 9)) + (0,) * 4
    # A step that exceeds the kernel's stiffness by this ratio counts as stiff.
    max_stiffness_ratio: float = 2.5
    stiff_step_factor: float = 0.8
    divergent_step_factor: float = 0.5


_WINDOWS = _WindowConfig()


class CurvatureWarmup(AbstractAdaptation):
    """An adaptation that sets the preconditioner and the step size from differences of gradients.

    Warm-up has 20 equal windows, each of which begins with a measurement of the curvature.

    Attributes:
        initial_stiffness: The stiffness of the steps in the first half of warm-up. A step is
            stable below 2.
        noise_bias: The fraction by which the noise of the gradient may inflate a variance.
    """

    initial_stiffness: float = 0.5
    noise_bias: float = 0.05

    def before_step(
        self, kernel: Kernel, state: LangevinState, local: LocalPotential
    ) -> LangevinState:
        def adapt(state: LangevinState) -> LangevinState:
            state = _measure_curvature(state, local, kernel.learns_preconditioner)
            return state._replace(step_size=self.step_size(kernel, state))

        if kernel.step_size is not None and not kernel.learns_preconditioner:
            return state
        return jax.lax.cond(_is_window_start(state), adapt, lambda state: state, state)

    def step_size(self, kernel: Kernel, state: LangevinState) -> Float[Array, ""]:
        """Return the step size for a window, given its measurement in `state.warmup`."""
        curvature, _, variance = state.warmup
        window = _get_window(state.i, state.num_warmup)
        is_burn_in = window < _WINDOWS.first_stationary_window
        stiffness = jnp.where(is_burn_in, self.initial_stiffness, kernel.stiffness)
        noise = 0.0 if variance is None else variance / jnp.where(is_burn_in, 1, self.noise_bias)
        is_shrinking = (window > _WINDOWS.first_shrinking_window) & (state.i > 0)
        max_step_size = jnp.where(is_shrinking, state.step_size, jnp.inf)
        return jnp.minimum(kernel.step_size_for(stiffness, curvature, noise), max_step_size)

    def after_step(self, kernel: Kernel, step: Proposal) -> LangevinState:
        state = step.state
        # Between measurements, the chain may pass through regions of much higher curvature.
        is_stiff = step.stiffness > _WINDOWS.max_stiffness_ratio * kernel.stiffness
        is_stiff &= _get_window(state.i, state.num_warmup) >= _WINDOWS.first_shrinking_window
        is_stiff &= state.warmup.gradient_variance is None
        factor = jnp.where(is_stiff, _WINDOWS.stiff_step_factor, 1)
        factor = jnp.where(state.diverging, _WINDOWS.divergent_step_factor, factor)
        return _scale_step_size(state, factor)


class AcceptanceWarmup(CurvatureWarmup):
    """`MALA`'s default adaptation, which tunes the step size to an acceptance probability.

    The step size starts from the curvature, and then follows a Robbins-Monro recursion.

    Attributes:
        target_accept_prob: The target. The default is optimal in high dimensions (Roberts and
            Rosenthal, 1998).
    """

    target_accept_prob: float = 0.574

    def step_size(self, kernel: Kernel, state: LangevinState) -> Float[Array, ""]:
        window = _get_window(state.i, state.num_warmup)
        is_early = (window <= _WINDOWS.first_stationary_window) | (state.i == 0)
        return jnp.where(is_early, self.initial_stiffness / state.warmup.curvature, state.step_size)

    def after_step(self, kernel: Kernel, step: Proposal) -> LangevinState:
        state = step.state
        decay_start = _WINDOWS.first_shrinking_window * state.num_warmup // _WINDOWS.num_windows
        gain = 3 / (jnp.maximum(state.i - decay_start, 0) + 6).astype(state.step_size.dtype)
        factor = jnp.exp(gain * (state.accept_prob - self.target_accept_prob))
        return _scale_step_size(state, factor)


class Annealing(AbstractAdaptation):
    """An adaptation that anneals the target in ten stages over the first half of warm-up.

    Each `ScorePrior` starts at a high noise level, where its modes merge, and ends at its `sigma`.

    Attributes:
        sigma: The initial noise level. By default it is twice the root of the trace of the prior's
            covariance, or the prior's highest noise level.
        temperature: The initial temperature, which divides the whole energy. It decreases
            geometrically to 1, and so anneals models that have no `ScorePrior`.
        adaptation: The adaptation of the step size and the preconditioner. Its first steps should
            be small: a large step acts as a higher temperature, and equalizes the modes' weights.
    """

    sigma: Float[ArrayLike, ""] | None = eqx.field(default=None, converter=as_hyperparameter)
    temperature: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_hyperparameter)
    adaptation: AbstractAdaptation = CurvatureWarmup(initial_stiffness=0.1)

    def __check_init__(self) -> None:
        require_positive_scalar("sigma", self.sigma)
        require_positive_scalar("temperature", self.temperature)

    def start(self, kernel: Kernel, state: LangevinState, has_density: bool) -> LangevinState:
        return self.adaptation.start(kernel, state, has_density)

    def temper(self, potential: Potential, i: Array, num_warmup: Array) -> Potential:
        progress = _get_window(i, num_warmup).astype(float) / _WINDOWS.first_stationary_window
        remaining = jnp.maximum(1 - progress, 0)
        return self.adaptation.temper(potential, i, num_warmup)._replace(
            map_sigma=partial(self._anneal_sigma, remaining),
            temperature=jnp.asarray(self.temperature, float) ** remaining,
        )

    def before_step(
        self, kernel: Kernel, state: LangevinState, local: LocalPotential
    ) -> LangevinState:
        def reevaluate(state: LangevinState) -> LangevinState:
            return state._replace(**local.at(local.origin)._asdict())

        state = jax.lax.cond(_is_window_start(state), reevaluate, lambda state: state, state)
        return self.adaptation.before_step(kernel, state, local)

    def after_step(self, kernel: Kernel, step: Proposal) -> LangevinState:
        return self.adaptation.after_step(kernel, step)

    def _anneal_sigma(self, remaining: Array, prior: AbstractPrior, sigma: Array) -> Array:
        """Interpolate from the initial noise level, at `remaining = 1`, to `sigma`, at 0."""
        prior.check_range("Annealing")
        _, initial_sigma = prior.sigma_range
        if self.sigma is not None:
            initial_sigma = prior.check_sigma(self.sigma, sigma.dtype)
        elif (covariance := prior.moments()[1]) is not None:
            total_variance = jnp.trace(covariance, axis1=-2, axis2=-1).max()
            initial_sigma = jnp.minimum(initial_sigma, 2 * jnp.sqrt(total_variance))
        elif initial_sigma == math.inf:
            name = type(prior).__name__
            raise ValueError(f"This {name} has no highest noise level: pass `sigma`.")
        gap = jnp.maximum(jnp.asarray(initial_sigma, sigma.dtype) - sigma, 0)
        return sigma + jax.lax.stop_gradient(gap) * remaining.astype(sigma.dtype) ** 3


def _get_window(i: Array, num_warmup: Array) -> Array:
    """Return the window of step `i`. A short warm-up skips some, and starts the last as it ends."""
    window = jnp.minimum(i, num_warmup) * _WINDOWS.num_windows // jnp.maximum(num_warmup, 1)
    return jnp.where(i < num_warmup, window, _WINDOWS.num_windows - 1)


def _is_window_start(state: LangevinState) -> Array:
    return _get_window(state.i, state.num_warmup) != _get_window(state.i - 1, state.num_warmup)


def _scale_step_size(state: LangevinState, factor: Array) -> LangevinState:
    """Multiply the step size by `factor`, if the chain is in warm-up."""
    factor = jnp.where(state.i < state.num_warmup, factor, 1)
    return state._replace(step_size=state.step_size * factor)


def _measure_curvature(
    state: LangevinState, local: LocalPotential, learns_scale: bool
) -> LangevinState:
    """Update `state.scale` if `learns_scale`, and then `state.warmup` in its coordinates."""
    curvature, direction, variance = state.warmup
    is_dense = False
    if learns_scale:
        window = jnp.where(state.i == 0, 0, _get_window(state.i, state.num_warmup))
        weight = jnp.asarray(_WINDOWS.weights, curvature.dtype)[window]
        scale, gradient, curvature = whiten_potential(local, state.gradient, weight)
        state = state._replace(scale=scale, gradient=gradient)
        local = local._replace(scale=scale)
        is_dense = scale.ndim == 2
    if not is_dense:
        curvature, direction = estimate_max_curvature(local, curvature, direction)
    if variance is not None:
        variance = estimate_gradient_variance(local)
    return state._replace(warmup=WarmupState(curvature, direction, variance))
