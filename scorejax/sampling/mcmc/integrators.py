"""One step of each discretization of Langevin dynamics, in whitened coordinates.

`h` is the step size, and each `noise` is a standard normal vector with one entry per latent.
"""

import jax.numpy as jnp
from jaxtyping import Array

from scorejax._arrays import matmul
from scorejax.sampling.mcmc.potential import LocalPotential, Point
from scorejax.sampling.mcmc.state import LangevinState, Proposal

# The error of Ozaki's quadratic model along one eigenvector that counts as a stiffness of 1.
_OZAKI_ENERGY_ERROR_NATS = 5.0


def euler_step(
    state: LangevinState, local: LocalPotential, noise: Array, drift: Array | int = 0
) -> Proposal:
    """Take the Euler-Maruyama step `u <- u - h grad U + sqrt(2 h) noise + drift`."""
    h = state.step_size
    displacement = jnp.sqrt(2 * h) * noise - h * state.gradient + drift
    point = local.at(displacement)
    state = state._replace(bias=h / 2 * jnp.mean(state.gradient**2))
    return _make_proposal(state, point, displacement, h * (point.gradient - state.gradient), h)


def compute_log_accept_ratio(state: LangevinState, proposal: Proposal) -> Array:
    """Return the log Metropolis-Hastings ratio of an `euler_step` from `state`."""
    proposed = proposal.state
    shift = proposal.displacement / 2 + state.step_size * (state.gradient - proposed.gradient) / 4
    log_proposal_ratio = jnp.sum((state.gradient + proposed.gradient) * shift)
    log_ratio = state.potential_energy - proposed.potential_energy + log_proposal_ratio
    return jnp.where(jnp.isnan(log_ratio), -jnp.inf, log_ratio)


def baoab_step(
    state: LangevinState, local: LocalPotential, noise: Array, damping: Array
) -> Proposal:
    """Take a BAOAB step: half a kick, half a drift, friction, half a drift and half a kick."""
    assert state.momentum is not None
    half_step = state.step_size / 2
    kicked = state.momentum - half_step * state.gradient
    refreshed = apply_friction(kicked, noise, damping)
    displacement = half_step * (kicked + refreshed)
    point = local.at(displacement)
    bias = (1 + jnp.exp(-damping)) ** 2 / 4 * (jnp.mean(kicked**2) - 1)
    state = state._replace(momentum=refreshed - half_step * point.gradient, bias=bias)
    h = state.step_size * half_step  # An Euler step of this size is as stable and as long.
    return _make_proposal(state, point, displacement, h * (point.gradient - state.gradient), h)


def apply_friction(momentum: Array, noise: Array, damping: Array) -> Array:
    """Take the exact Ornstein-Uhlenbeck step of `momentum`. `damping` is friction times time."""
    return jnp.exp(-damping) * momentum + jnp.sqrt(-jnp.expm1(-2 * damping)) * noise


def ozaki_step(state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
    """Take the overdamped step that is exact for the potential's local quadratic model."""
    hessian = local.hessian()
    curvatures, axes = jnp.linalg.eigh(hessian)

    def scale_along_axes(factors: Array, vector: Array) -> Array:
        return matmul(axes, factors * matmul(vector, axes))

    drift_factors = _integrate_decay(curvatures, state.step_size)
    variances = _integrate_decay(curvatures, 2 * state.step_size)
    diffusion = scale_along_axes(jnp.sqrt(variances), noise)
    displacement = diffusion - scale_along_axes(drift_factors, state.gradient)
    point = local.at(displacement)
    gradient_error = point.gradient - state.gradient - matmul(hessian, displacement)
    drift_error = scale_along_axes(drift_factors, gradient_error)
    proposal = _make_proposal(state, point, displacement, drift_error, variances.mean() / 2)
    # The drift is bounded, so a stable step may still end far above the quadratic model's energy.
    energy_errors = abs(matmul(gradient_error, axes) * matmul(displacement, axes)) / 3
    stiffness = jnp.maximum(proposal.stiffness, energy_errors.max() / _OZAKI_ENERGY_ERROR_NATS)
    return Proposal(proposal.state._replace(bias=proposal.stiffness / 2), displacement, stiffness)


def _integrate_decay(rates: Array, time: Array) -> Array:
    """Return `(1 - exp(-rates time)) / rates`, whose limit at a rate of 0 is `time`."""
    return jnp.where(rates * time == 0, time, -jnp.expm1(-rates * time) / rates)


def _make_proposal(
    state: LangevinState, point: Point, displacement: Array, drift_error: Array, h: Array
) -> Proposal:
    """Move `state` to `point`, and estimate the stiffness as `|drift_error| / |displacement|`."""
    # A step that is short by chance gives a noisy ratio, so its expected length is a lower bound.
    squared_length = jnp.maximum(jnp.sum(displacement**2), 2 * h * displacement.size)
    stiffness = jnp.sqrt(jnp.sum(drift_error**2) / squared_length)
    return Proposal(state._replace(**point._asdict()), displacement, stiffness)
