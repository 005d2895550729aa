"""The warm-up of Hamiltonian trajectories: their step size, duration and inverse mass matrix."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from scorejax._arrays import matmul
from scorejax._checks import require, require_positive_scalar
from scorejax._tracing import select
from scorejax.sampling.mcmc import mass_matrix
from scorejax.sampling.mcmc.adaptation import CurvatureWarmup, Kernel
from scorejax.sampling.mcmc.potential import (
    LocalPotential,
)
from scorejax.sampling.mcmc.state import LangevinState, Proposal, TrajectoryState


@dataclass(frozen=True)
class _TrajectoryWarmupConfig:
    """The settings of `TrajectoryWarmup`, tuned on `benchmarks.sampling.posteriors`."""

    # Burn-in ends, and the last fit takes place, after these fractions of warm-up.
    burn_in_fraction: float = 0.15
    last_fit_fraction: float = 0.8
    # The first fit follows this many draws, and each later one a growth of the chain by the ratio.
    first_fit_draws: int = 4
    fit_growth_ratio: float = 1.25
    # The newest fraction of a fit's draws is held out.
    held_out_fraction: float = 0.25
    # The trajectory length over the largest standard deviation. At pi / 2, the draws of a Gaussian
    # are independent.
    length_in_stds: float = 1.4
    max_steps: int = 512
    max_trajectories_per_draw: int = 8
    max_stochastic_steps_per_draw: int = 256
    # The history has `max_history_entries` numbers, within these limits on its number of draws.
    max_history_entries: int = 2**22
    min_history_draws: int = 48
    max_history_draws: int = 256
    max_high_dimensional_history_draws: int = 128
    # In burn-in, each trajectory multiplies the step size by the first, or by at most the second.
    burn_in_growth_factor: float = 1.5
    burn_in_shrink_factor: float = 0.8


_TRAJECTORIES = _TrajectoryWarmupConfig()


class TrajectoryWarmup(CurvatureWarmup):
    """`BAOAB`'s default adaptation, which makes it Hamiltonian Monte Carlo.

    Each draw is the end of one or more trajectories. The preconditioner and the trajectory length
    are fitted to the draws and their gradients. The step size follows a Robbins-Monro recursion on
    the energy error. With a stochastic gradient or a given step size, it acts as `CurvatureWarmup`.

    Attributes:
        target_accept_prob: The target fraction of trajectories accepted at the full step size.
        max_bias: Without a log density, the step size also decreases while the `bias` of most
            trajectories exceeds this. A few large values can leave the mean higher.
    """

    noise_bias: float = 0.04
    target_accept_prob: float = 0.85
    max_bias: float = 0.005

    def __check_init__(self) -> None:
        require_positive_scalar("max_bias", self.max_bias)
        target = self.target_accept_prob
        require("target_accept_prob", target, lambda p: (p > 0) & (p < 1), "between 0 and 1")

    def start(self, kernel: Kernel, state: LangevinState, has_density: bool) -> LangevinState:
        if kernel.step_size is not None or not kernel.has_momentum:
            return state
        one = jnp.ones_like(state.i)
        if state.warmup.gradient_variance is not None:
            return state._replace(num_moves=one)
        dim = state.gradient.size
        dtype = state.gradient.dtype
        scale = state.scale
        if kernel.wants_low_rank(dim):
            scale = mass_matrix.make_low_rank_identity(dim, dtype)
        # A scale that is to be learned starts as the identity, which is its own inverse.
        inverse = scale if kernel.learns_preconditioner else mass_matrix.invert_transpose(scale)
        plan = TrajectoryState(
            trajectory_length=jnp.ones((), dtype),
            max_steps=one,
            is_burn_in=jnp.array(True),
            num_trajectories=one,
            num_draws_since_fit=one,
            mass_matrix_sqrt=inverse,
            history=jnp.zeros((2, _get_history_size(dim), dim), dtype),
            has_density=has_density,
        )
        step_size = jax.lax.rsqrt(jnp.maximum(abs(state.gradient).max(), 1))
        return state._replace(step_size=step_size, scale=scale, num_moves=one, plan=plan)

    def before_step(
        self, kernel: Kernel, state: LangevinState, local: LocalPotential
    ) -> LangevinState:
        plan = state.plan
        if plan is None:
            state = super().before_step(kernel, state, local)
            if state.num_moves is None:
                return state
            num_steps = jnp.ceil(kernel.steps_to_forget(state.step_size))
            num_steps = jnp.clip(num_steps, 1, _TRAJECTORIES.max_stochastic_steps_per_draw)
            return state._replace(num_moves=num_steps.astype(int))

        is_warmup = state.i < state.num_warmup
        position, _ = ravel_pytree(state.z)
        gradient = mass_matrix.apply_scale(plan.mass_matrix_sqrt, state.gradient)
        index = state.i % plan.history.shape[1]
        # Early trajectories are short, since the mass matrix is still inaccurate.
        warmup_max_steps = jnp.minimum(8 + state.i // 4, _TRAJECTORIES.max_steps)
        plan = replace(
            plan,
            history=plan.history.at[:, index].set(jnp.stack([position, gradient])),
            max_steps=jnp.where(is_warmup, warmup_max_steps, _TRAJECTORIES.max_steps),
            is_burn_in=state.i < _scale_count(state.num_warmup, _TRAJECTORIES.burn_in_fraction),
            num_draws_since_fit=plan.num_draws_since_fit + 1,
        )
        state = state._replace(plan=plan, num_moves=jnp.where(is_warmup, 1, plan.num_trajectories))
        refit = partial(_fit_trajectories, learns_scale=kernel.learns_preconditioner)
        return jax.lax.cond(_is_fit_due(state), refit, lambda state: state, state)

    def after_step(self, kernel: Kernel, step: Proposal) -> LangevinState:
        state, _, _, info = step
        plan = state.plan
        if plan is None or info is None:
            return super().after_step(kernel, step)
        dtype = state.step_size.dtype
        # The step size decreases if either the energy error or the quadrature error is too large.
        target_rejection = 1 - self.target_accept_prob
        relative_bias = jnp.minimum(state.bias / self.max_bias, 1 / target_rejection)
        rejection = jnp.maximum(1 - info.accept_statistic, target_rejection * relative_bias)
        num_draws = (plan.num_draws_since_fit + 8).astype(dtype)
        factor = jnp.exp(4 * (target_rejection - rejection) / num_draws)
        burn_in_factor = jnp.where(
            info.accept_statistic > self.target_accept_prob,
            _TRAJECTORIES.burn_in_growth_factor,
            jnp.minimum(
                jnp.exp2(-info.num_halvings.astype(dtype)), _TRAJECTORIES.burn_in_shrink_factor
            ),
        )
        factor = jnp.where(plan.is_burn_in, burn_in_factor, factor)
        step_size = jnp.minimum(state.step_size * factor, plan.trajectory_length)
        is_adapting = (state.i < state.num_warmup) & ~info.is_blocked
        return state._replace(step_size=jnp.where(is_adapting, step_size, state.step_size))


def _get_history_size(dim: int) -> int:
    max_draws = _TRAJECTORIES.max_history_draws
    if mass_matrix.is_high_dimensional(dim):
        max_draws = _TRAJECTORIES.max_high_dimensional_history_draws
    num_draws = min(_TRAJECTORIES.max_history_entries // dim, max_draws)
    return max(num_draws, _TRAJECTORIES.min_history_draws)


def _scale_count(count: Array, fraction: float) -> Array:
    return (fraction * count.astype(float)).astype(int)


def _is_fit_due(state: LangevinState) -> Array:
    """Return whether draw `state.i` is on the geometric schedule of fits."""
    ratio = _TRAJECTORIES.fit_growth_ratio

    def get_stage(i: Array) -> Array:
        return jnp.floor(jnp.log(i.astype(float)) / math.log(ratio))

    last_fit = _scale_count(state.num_warmup, _TRAJECTORIES.last_fit_fraction)
    is_stage_start = get_stage(state.i) > get_stage(state.i - 1)
    is_due = is_stage_start & (state.i < _scale_count(last_fit, 1 / ratio)) | (state.i == last_fit)
    return is_due & (state.i >= _TRAJECTORIES.first_fit_draws)


def _fit_trajectories(state: LangevinState, learns_scale: bool) -> LangevinState:
    """Fit the mass matrix and the trajectories' length and number to the chain's second half."""
    plan = state.plan
    assert plan is not None
    _, history_size, dim = plan.history.shape
    lags = (state.i - jnp.arange(history_size))[:, None] % history_size
    num_draws = jnp.minimum(state.i // 2 + 2, history_size)
    weight = 1 / num_draws.astype(plan.history.dtype)
    # Offsets from the newest draw keep their precision if the mean is large.
    newest = plan.history[:, state.i % history_size, None]
    offsets = jnp.where(lags < num_draws, plan.history - newest, 0)
    mean_offset = weight * offsets.sum(1, keepdims=True)
    positions, gradients = jnp.where(lags < num_draws, offsets - mean_offset, 0) * jnp.sqrt(weight)

    scale = state.scale
    mass_matrix_sqrt = plan.mass_matrix_sqrt
    step_size = state.step_size
    if learns_scale:
        mean_gradient = (newest + mean_offset)[1, 0]
        is_held_out = lags < _scale_count(num_draws, _TRAJECTORIES.held_out_fraction)
        fitted = mass_matrix.fit_scale(scale, positions, gradients, mean_gradient, is_held_out)
        is_finite = jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves(fitted)))
        scale, mass_matrix_sqrt = select(is_finite, fitted, (scale, mass_matrix_sqrt))
        # The optimal step size for a standard normal is proportional to `dim^(-1/4)`.
        step_size = jnp.where(plan.is_burn_in, 0.5 * dim**-0.25, step_size)

    whitened = mass_matrix.apply_transpose(mass_matrix_sqrt, positions)
    # A posterior that was whitened by this fit has a standard deviation of at least 1.
    min_std = 1 if learns_scale else step_size
    max_std = jnp.fmax(_estimate_max_std(whitened, lags, num_draws), min_std)
    plan = replace(
        plan,
        trajectory_length=_TRAJECTORIES.length_in_stds * max_std,
        num_trajectories=_estimate_num_trajectories(positions, weight),
        num_draws_since_fit=jnp.zeros_like(plan.num_draws_since_fit),
        mass_matrix_sqrt=mass_matrix_sqrt,
    )
    gradient = mass_matrix.apply_transpose(scale, newest[1, 0])
    return state._replace(scale=scale, gradient=gradient, step_size=step_size, plan=plan)


def _estimate_max_std(positions: Array, lags: Array, num_draws: Array) -> Array:
    """Return the largest standard deviation along a coordinate or the first principal axis.

    In high dimensions, a few draws have a large variance along some axis by chance. So the axis is
    found from the older draws, and its variance from the newer. To make the two independent, a gap
    separates them, and the older draws are centered again.
    """
    is_newer = 2 * lags < num_draws
    is_older = (8 * lags >= 5 * num_draws) & (lags < num_draws)
    older = jnp.where(is_older, positions - positions.mean(0, where=is_older), 0)
    _, _, axes = jnp.linalg.svd(older, full_matrices=False)
    axis_variance = 2 * jnp.sum(jnp.where(is_newer[:, 0], matmul(positions, axes[0]), 0) ** 2)
    return jnp.sqrt(jnp.maximum(axis_variance, jnp.sum(positions**2, 0).max()))


def _estimate_num_trajectories(positions: Array, weight: Array) -> Array:
    """Return the largest autocorrelation time of a latent or its magnitude, in trajectories.

    `positions` are centered, with zeros in the unused rows. `weight` is 1 over the number of draws.
    """
    magnitudes = jnp.where(positions == 0, 0, abs(positions) - weight * abs(positions).sum(0))
    series = jnp.stack([positions, magnitudes])
    correlations = jnp.sum(series * jnp.roll(series, 1, 1), 1) / jnp.sum(series**2, 1)
    chance_level = jnp.sqrt(weight * math.log(positions.shape[1]))
    correlation = jnp.max(jnp.where(correlations > 0, correlations, 0)) - chance_level
    time = jnp.round((1 + correlation) / (1 - correlation) + 0.3)
    return jnp.clip(time, 1, _TRAJECTORIES.max_trajectories_per_draw).astype(int)
