"""The state of a chain, and the result of one of its moves."""

from typing import NamedTuple

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from scorejax._types import PyTree
from scorejax.sampling.mcmc.mass_matrix import Scale


class WarmupState(NamedTuple):
    """The measurements of the potential that `CurvatureWarmup` keeps, in whitened coordinates.

    Attributes:
        curvature: The largest curvature.
        direction: The direction of the largest curvature.
        gradient_variance: The variance of a stochastic gradient, or `None` for an exact one.
    """

    curvature: Float[Array, ""]
    direction: Float[Array, " dim"]
    gradient_variance: Float[Array, ""] | None


class TrajectoryState(eqx.Module):
    """The parameters of `BAOAB`'s trajectories, and the data to which warm-up fits them.

    Attributes:
        trajectory_length: The mean integration time of a trajectory.
        max_steps: The limit of `trajectory_length`, in steps.
        is_burn_in: Whether the chain may be far from the typical set, so need not be reversible.
        num_trajectories: The number of trajectories per draw after warm-up.
        num_draws_since_fit: The number of draws since the mass matrix was last fitted.
        mass_matrix_sqrt: The inverse transpose of the chain's `scale`.
        history: A ring buffer of the latest positions and of their gradients, not whitened.
        has_density: Whether the value of the potential energy is known.
    """

    trajectory_length: Float[Array, ""]
    max_steps: Int[Array, ""]
    is_burn_in: Bool[Array, ""]
    num_trajectories: Int[Array, ""]
    num_draws_since_fit: Int[Array, ""]
    mass_matrix_sqrt: Scale
    history: Float[Array, "2 draws dim"]
    has_density: bool = eqx.field(static=True)


class LangevinState(NamedTuple):
    """The state of one chain. `MCMC.run` collects any of its fields through `extra_fields`.

    In whitened coordinates `u`, the flattened latents are `z + scale @ u`.

    Attributes:
        i: The number of draws so far, warm-up included.
        num_warmup: The number of draws in warm-up.
        z: The unconstrained latents.
        potential_energy: The negative log density at `z`, or NaN if a `ScorePrior` has none.
        gradient: The gradient of the potential energy, in whitened coordinates.
        momentum: `BAOAB`'s momentum, in whitened coordinates, or `None` for the other kernels.
        scale: A square root of the preconditioner (inverse mass matrix), `M = scale @ scale.T`.
            It is a matrix, a diagonal, or a diagonal with a low-rank correction.
        step_size: The step size.
        accept_prob: The acceptance probability of the last step or trajectory.
        diverging: Whether this draw reached a region in which the step size is unstable.
        bias: The relative error of a variance that the discretization causes, estimated from all
            draws since warm-up. It is 0 under an exact Metropolis test.
        num_steps: The number of integrator steps in this draw.
        num_rejections: The number of consecutive rejections of `MALA`, or `None` for the other
            kernels.
        num_moves: The number of trajectories or steps per draw, or `None` for one step.
        plan: The parameters of `BAOAB`'s trajectories, or `None` if it takes single steps.
        warmup: The curvature and the gradient noise that warm-up has measured.
        rng_key: The key from which, with `i`, the noise of each draw is derived.
    """

    i: Int[Array, ""]
    num_warmup: Int[Array, ""]
    z: PyTree
    potential_energy: Float[Array, ""]
    gradient: Float[Array, " dim"]
    momentum: Float[Array, " dim"] | None
    scale: Scale
    step_size: Float[Array, ""]
    accept_prob: Float[Array, ""]
    diverging: Bool[Array, ""]
    bias: Float[Array, ""]
    num_steps: Int[Array, ""]
    num_rejections: Int[Array, ""] | None
    num_moves: Int[Array, ""] | None
    plan: TrajectoryState | None
    warmup: WarmupState
    rng_key: PRNGKeyArray


class TrajectoryInfo(NamedTuple):
    """The statistics of a trajectory from which warm-up adapts the step size.

    Attributes:
        accept_statistic: A number from 0 to 1, whose mean is the fraction of trajectories that are
            accepted at the full step size.
        num_halvings: The number of times that the step size was halved.
        is_blocked: Whether it started stably, but met a barrier that no step size could cross.
    """

    accept_statistic: Float[Array, ""]
    num_halvings: Int[Array, ""]
    is_blocked: Bool[Array, ""]


class Proposal(NamedTuple):
    """The result of one step or trajectory.

    Attributes:
        state: The state of the chain after it.
        displacement: The change in position, in whitened coordinates.
        stiffness: The size of the equivalent Euler step times the curvature along it. The step was
            unstable if this exceeds 2.
        info: The statistics of a trajectory, or `None` for a single step.
    """

    state: LangevinState
    displacement: Float[Array, " dim"]
    stiffness: Float[Array, ""]
    info: TrajectoryInfo | None = None
