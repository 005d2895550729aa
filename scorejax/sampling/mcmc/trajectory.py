"""Hamiltonian Monte Carlo: a trajectory of random length, and a Metropolis test of its end.

The steps are those of BAOAB, which without friction is the leapfrog integrator. If there is no log
density, the change in potential energy is the line integral of the gradient. A trajectory with a
large energy error, as in the neck of a funnel, is repeated with half the step size.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtr
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from scorejax._tracing import select
from scorejax.sampling.mcmc.integrators import apply_friction
from scorejax.sampling.mcmc.potential import LocalPotential
from scorejax.sampling.mcmc.state import LangevinState, Proposal, TrajectoryInfo, TrajectoryState


@dataclasses.dataclass(frozen=True)
class _TrajectoryConfig:
    """The tuned settings of a trajectory. `benchmarks.sampling.samplers` measures them."""

    # A trajectory is unstable once the range of its total energy reaches this.
    max_energy_range_nats: float = 3.0
    max_halvings: int = 7
    max_steps_after_halving: int = 4096
    # In burn-in, energy errors are relative to this fraction of the decrease in potential energy.
    burn_in_error_fraction: float = 0.1
    # If the energy is rounded more coarsely than this, the line integral is more accurate.
    max_energy_resolution_nats: float = 0.05


_CONFIG = _TrajectoryConfig()


class _PhasePoint(NamedTuple):
    """A point of a trajectory, in whitened coordinates centered at the chain's position."""

    displacement: Array
    momentum: Array
    potential_energy: Array
    gradient: Array


class _Trajectory(NamedTuple):
    """The last point of a trajectory, and its running statistics.

    Attributes:
        energy_error: The change in total energy, excluding the heat exchanged by friction.
        min_energy_error: The minimum of `energy_error` along the trajectory.
        max_energy_error: The maximum of `energy_error` along the trajectory.
        potential_decrease: The decrease in potential energy.
        quadrature_variance: A bound on the variance of the error of the line integral.
    """

    end: _PhasePoint
    num_steps: Array
    energy_error: Array
    min_energy_error: Array
    max_energy_error: Array
    potential_decrease: Array
    quadrature_variance: Array


class _Integrator(NamedTuple):
    """The BAOAB integrator of a potential, which stops when a trajectory becomes unstable."""

    local: LocalPotential
    plan: TrajectoryState
    friction: ArrayLike | None

    def integrate(
        self, key: PRNGKeyArray, start: _PhasePoint, step_size: Array, num_steps: Array
    ) -> _Trajectory:
        """Take up to `num_steps` steps from `start`. `key` is for the noise of the friction."""
        zero = jnp.zeros_like(step_size)
        return jax.lax.while_loop(
            lambda trajectory: (trajectory.num_steps < num_steps) & self.is_stable(trajectory),
            lambda trajectory: self._take_step(key, trajectory, step_size),
            _Trajectory(start, jnp.zeros_like(num_steps), zero, zero, zero, zero, zero),
        )

    def is_stable(self, trajectory: _Trajectory) -> Array:
        """Return whether the total energy of `trajectory` has stayed within its tolerance."""
        energy_range = trajectory.max_energy_error - trajectory.min_energy_error
        return energy_range < _CONFIG.max_energy_range_nats * self.get_error_scale(trajectory)

    def get_error_scale(self, trajectory: _Trajectory) -> Array:
        """Return the divisor of the energy errors of `trajectory`, which is 1 after burn-in."""
        # A decrease of the order of the dimension also occurs within the typical set.
        excess = jnp.maximum(trajectory.potential_decrease - (trajectory.end.gradient.size + 2), 0)
        return 1 + jnp.where(self.plan.is_burn_in, _CONFIG.burn_in_error_fraction * excess, 0)

    def _take_step(self, key: PRNGKeyArray, trajectory: _Trajectory, h: Array) -> _Trajectory:
        start = trajectory.end
        kicked = refreshed = start.momentum - h / 2 * start.gradient
        if self.friction is not None:
            key = jax.random.fold_in(key, trajectory.num_steps)
            noise = jax.random.normal(key, kicked.shape, h.dtype)
            refreshed = apply_friction(kicked, noise, h * jnp.asarray(self.friction, h.dtype))
        shift = h / 2 * (kicked + refreshed)
        energy, gradient, potential_change, variance = self._evaluate_shift(start, shift)
        end = _PhasePoint(
            start.displacement + shift, refreshed - h / 2 * gradient, energy, gradient
        )
        # Only the kinetic energy of the two kicks counts, and not the heat that friction exchanges.
        kicks = start.gradient * (start.momentum + kicked) + gradient * (refreshed + end.momentum)
        energy_error = trajectory.energy_error + potential_change - h / 4 * jnp.sum(kicks)
        return _Trajectory(
            end=end,
            num_steps=trajectory.num_steps + 1,
            energy_error=energy_error,
            min_energy_error=jnp.minimum(trajectory.min_energy_error, energy_error),
            max_energy_error=jnp.maximum(trajectory.max_energy_error, energy_error),
            potential_decrease=trajectory.potential_decrease - potential_change,
            quadrature_variance=trajectory.quadrature_variance + variance,
        )

    def _evaluate_shift(
        self, start: _PhasePoint, shift: Array
    ) -> tuple[Array, Array, Array, Array | int]:
        """Return the energy and gradient after `shift`, the change in energy, and its variance."""
        displacement = start.displacement + shift
        if self.plan.has_density:
            _, energy, gradient = self.local.at(displacement)
            trapezoid = jnp.sum((start.gradient + gradient) * shift) / 2
            resolution = abs(start.potential_energy) * jnp.finfo(shift.dtype).eps
            is_resolved = resolution < _CONFIG.max_energy_resolution_nats
            change = jnp.where(is_resolved, energy - start.potential_energy, trapezoid)
            return energy, gradient, change, 0
        end_and_midpoint = jnp.stack([displacement, displacement - shift / 2])
        gradient, midpoint_gradient = jax.vmap(self.local.at)(end_and_midpoint).gradient
        trapezoid = jnp.sum((start.gradient + gradient) * shift) / 2
        # Simpson's rule adds this to the trapezoid rule. At a kink, its error is half of this term.
        correction = jnp.sum((2 * midpoint_gradient - start.gradient - gradient) * shift) / 3
        return start.potential_energy, gradient, trapezoid + correction, correction**2 / 4


class _SearchState(NamedTuple):
    """The state of the search for the largest stable step size.

    The search halves the step size until a trajectory is stable. The move is reversible only if
    each larger step size is also unstable from the end of that trajectory, so it then tries those.

    Attributes:
        start: The start of the next trajectory: the chain's position, or once `is_found`, the end
            of the stable trajectory with its momentum negated.
        energy_error: The energy error of the stable trajectory. It is infinite if there is none, or
            if the move is not reversible.
        quadrature_variance: The variance of the error of that trajectory's line integral.
        num_halvings: The number of halvings of the next trajectory's step size.
        max_halvings: The maximum of `num_halvings` over the trajectories so far.
        last_num_steps: The number of steps of the last trajectory.
        total_num_steps: The number of steps of all trajectories.
    """

    start: _PhasePoint
    energy_error: Array
    quadrature_variance: Array
    num_halvings: Array
    max_halvings: Array
    last_num_steps: Array
    total_num_steps: Array
    is_found: Array
    is_done: Array


def _search_step_size(
    integrator: _Integrator, start: _PhasePoint, length: Array, base_num_steps: Array
) -> _SearchState:
    """Integrate for the time `length` in `base_num_steps * 2^k` steps, for the least stable `k`."""
    is_burn_in = integrator.plan.is_burn_in
    rejection = (jnp.full_like(length, jnp.inf), jnp.zeros_like(length))

    def attempt(search: _SearchState) -> _SearchState:
        num_steps = base_num_steps << search.num_halvings
        step_size = length / num_steps.astype(length.dtype)
        # Burn-in shortens the trajectory instead of adding steps.
        num_steps = jnp.where(is_burn_in, base_num_steps, num_steps)
        key = jax.random.fold_in(integrator.local.key, search.num_halvings)
        trajectory = integrator.integrate(key, search.start, step_size, num_steps)

        is_stable = integrator.is_stable(trajectory)
        is_proposal = is_stable & ~search.is_found
        is_irreversible = is_stable & search.is_found
        is_found = search.is_found | is_stable
        scale = integrator.get_error_scale(trajectory)
        errors = (trajectory.energy_error / scale, trajectory.quadrature_variance / scale / scale)
        errors = select(is_proposal, errors, (search.energy_error, search.quadrature_variance))
        energy_error, quadrature_variance = select(is_irreversible, rejection, errors)
        reversed_end = trajectory.end._replace(momentum=-trajectory.end.momentum)
        is_checked = (search.num_halvings == 0) | is_irreversible | is_burn_in
        is_exhausted = search.num_halvings == _CONFIG.max_halvings
        is_exhausted |= 2 * num_steps > _CONFIG.max_steps_after_halving
        return _SearchState(
            start=select(is_proposal, reversed_end, search.start),
            energy_error=energy_error,
            quadrature_variance=quadrature_variance,
            num_halvings=search.num_halvings + jnp.where(is_found, -1, 1),
            max_halvings=jnp.maximum(search.max_halvings, search.num_halvings),
            last_num_steps=trajectory.num_steps,
            total_num_steps=search.total_num_steps + trajectory.num_steps,
            is_found=is_found,
            is_done=jnp.where(is_found, is_checked, is_exhausted),
        )

    zero = jnp.zeros_like(base_num_steps)
    false = jnp.array(False)
    search = _SearchState(start, *rejection, zero, zero, zero, zero, is_found=false, is_done=false)
    return jax.lax.while_loop(lambda search: ~search.is_done, attempt, search)


def run_trajectory(
    state: LangevinState, local: LocalPotential, noise: Array, friction: ArrayLike | None
) -> Proposal:
    """Take one transition of Hamiltonian Monte Carlo.

    `noise` has `dim + 2` standard normals: the momentum, and one each for the Metropolis test and
    the jitter of the trajectory length.
    """
    plan = state.plan
    assert plan is not None
    accept_threshold, jitter = ndtr(noise[-2:])
    max_length = plan.max_steps.astype(noise.dtype) * state.step_size
    length = (0.5 + jitter) * jnp.minimum(plan.trajectory_length, max_length)
    num_steps = jnp.ceil(length / state.step_size).astype(int)
    start = _PhasePoint(local.origin, noise[:-2], state.potential_energy, state.gradient)
    search = _search_step_size(_Integrator(local, plan, friction), start, length, num_steps)

    accept_prob = jnp.exp(-jnp.maximum(search.energy_error, 0))
    end = select(accept_threshold < accept_prob, search.start, start)
    state = state._replace(
        z=local.displace_latents(end.displacement),
        potential_energy=end.potential_energy,
        gradient=end.gradient,
        accept_prob=accept_prob,
        diverging=~search.is_found,
        bias=accept_prob * search.quadrature_variance,
        num_steps=search.total_num_steps,
    )
    accept_statistic = 2 * jax.nn.sigmoid(-abs(search.energy_error))
    info = TrajectoryInfo(
        accept_statistic=jnp.where(search.max_halvings == 0, accept_statistic, 0),
        num_halvings=search.max_halvings,
        # The last trajectory was stable for longer than one step of the full size.
        is_blocked=~search.is_found & (search.last_num_steps > 1 << search.max_halvings),
    )
    return Proposal(state, end.displacement, jnp.zeros_like(accept_prob), info)
