"""The interface of an iterative algorithm, and the driver that runs any of them."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple, TypedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Inexact, PRNGKeyArray

from scorejax._arrays import squared_norm
from scorejax._checks import propagate_nan, require_choice, require_instance, require_within
from scorejax._loop import Progress, iterate
from scorejax._tracing import update_if
from scorejax._types import PyTree
from scorejax.inverse.noise.likelihoods import AbstractLikelihood
from scorejax.inverse.schedule import Schedule
from scorejax.priors.adapters import as_prior
from scorejax.priors.base import AbstractPrior
from scorejax.priors.image import AbstractImagePrior, MirroredPrior

# A run has diverged if its estimate exceeds `_DriverState.initial_scale` by this factor.
_DIVERGENCE_FACTOR = 1e6


class Options(TypedDict, total=False):
    """The keyword arguments that `run_algorithm`, `snore`, `red`, `pnp_sgd` and `diffpir` share.

    Attributes:
        output: Whether to return the iterate `"x"` (the default), or `"z"`, the point between the
            step on the prior and the step on the likelihood.
        average_last: The number of final steps to average the output over. The default is 1.
        flip: Whether to flip the first two axes differently for each call of the prior.
        trace: `True` to record a `Trace`, or a function whose value is recorded at each iterate.
        progress: Whether to show a progress bar. A string is also its label.
    """

    output: Literal["x", "z"]
    average_last: int
    flip: bool
    trace: bool | Callable[[Array], PyTree]
    progress: Progress


class Result(eqx.Module):
    """The result of `run_algorithm`.

    Attributes:
        x: The estimate.
        diverged: Whether the iterates grew without bound or became non-finite, so `x` is invalid.
        trace: The values that the option `trace` requested, stacked over the steps.
        solved: Whether every proximal solve reached its tolerance.
    """

    x: Inexact[Array, "*shape"]
    diverged: Bool[Array, ""]
    trace: PyTree
    solved: Bool[Array, ""]


class Trace(NamedTuple):
    """The convergence diagnostics of a run, with one entry for each step.

    Attributes:
        change: The Euclidean distance between consecutive iterates.
        objective: `F + alpha R` at the new iterate and that step's settings, from one noise sample
            for SNORE. It is `None` if the prior has no log density.
    """

    change: Float[Array, " steps"]
    objective: Float[Array, " steps"] | None


class StepInputs(NamedTuple):
    """The inputs of one step: the problem, and that step's entry of the `Schedule`."""

    prior: AbstractPrior
    likelihood: AbstractLikelihood
    sigma: Float[Array, ""]
    alpha: Float[Array, ""]
    step_size: Float[Array, ""]
    momentum: Float[Array, ""]


class AlgorithmState(NamedTuple):
    """The state that an algorithm carries between steps.

    Attributes:
        x: The iterate.
        z: The point after the last step on the prior, before the step on the likelihood.
        memory: Any further state of the algorithm, as a pytree of arrays.
        solved: Whether the last step's proximal solve reached its tolerance.
        stopped: Whether to skip all remaining steps.
    """

    x: Inexact[Array, "*shape"]
    z: Inexact[Array, "*shape"]
    memory: PyTree = None
    solved: Bool[Array, ""] | bool = True
    stopped: Bool[Array, ""] | bool = False


class AbstractAlgorithm(eqx.Module):
    """An iterative algorithm, as pure `init` and `step` methods that `run_algorithm` calls.

    A subclass needs only `step`. The methods can also be called from a custom loop.
    """

    def init(
        self, key: PRNGKeyArray, x0: Inexact[Array, "*shape"], schedule: Schedule
    ) -> AlgorithmState:
        """Return the state before the first step."""
        return AlgorithmState(x0, x0)

    @abc.abstractmethod
    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        """Return the state after one step."""

    def objective(
        self, key: PRNGKeyArray, x: Inexact[Array, "*shape"], inputs: StepInputs
    ) -> Float[Array, ""]:
        """Return the objective at `x`, or an estimate of it: by default `F - alpha log p_sigma`."""
        log_density = inputs.prior.unchecked_log_density(x, inputs.sigma)
        return inputs.likelihood(x) - inputs.alpha * log_density

    def check(self, likelihood: AbstractLikelihood, schedule: Schedule) -> None:
        """Raise `ValueError` unless the algorithm supports `likelihood` and `schedule`."""


def run_algorithm(
    key: PRNGKeyArray,
    algorithm: AbstractAlgorithm,
    prior: AbstractPrior,
    likelihood: AbstractLikelihood,
    x0: Inexact[ArrayLike, "*shape"],
    schedule: Schedule,
    *,
    output: Literal["x", "z"] = "x",
    average_last: int = 1,
    flip: bool = False,
    trace: bool | Callable[[Array], PyTree] = False,
    progress: Progress = None,
) -> Result:
    """Take one step of `algorithm` for each entry of `schedule`.

    The function is pure, so it runs under `jit` and `vmap`. `Options` documents its keyword
    arguments.

    Args:
        key: The PRNG key for the algorithm's noise.
        algorithm: `SNORE`, `RED`, `PnPSGD`, `DiffPIR`, a wrapper of one, or a custom algorithm.
        prior: A prior that covers the noise levels of `schedule`.
        likelihood: The negative log likelihood `F`.
        x0: The initial point.
        schedule: The settings of each step.

    Examples:
        >>> prior = sj.GaussianMixture([1], [[0.0]], [[[1.0]]])
        >>> likelihood = sj.GaussianLikelihood([2.0], None, noise_std=1.0)
        >>> schedule = sj.Schedule(sigma=0.0, alpha=1.0, step_size=9.0, num_steps=99)
        >>> algorithm = sj.Backtracking(sj.RED())
        >>> result = sj.run_algorithm(key, algorithm, prior, likelihood, [0.0], schedule)
        >>> round(float(result.x[0]), 2)
        1.0
    """
    prior = as_prior(prior)
    require_instance("algorithm", algorithm, AbstractAlgorithm)
    require_choice("output", output, "x", "z")
    require_within("average_last", average_last, 1, len(schedule))
    algorithm.check(likelihood, schedule)
    x0 = prior.check_point(x0)
    x0 = jnp.asarray(x0, x0.dtype)  # A weak dtype would compile the step twice.
    sigmas = prior.check_sigma(schedule.sigma, x0.dtype, ndim=1)
    x0 = propagate_nan(x0, sigmas)

    average_from = np.int32(len(schedule) - average_last)
    final, outputs = iterate(
        _DriverStep(key, algorithm, prior, likelihood, average_from, output, flip, trace),
        _init_driver(key, algorithm, x0, schedule),  # A variable would keep its arrays in memory.
        (np.arange(len(schedule), dtype=np.int32), sigmas, schedule),
        chunk_size=1 if progress else None,
        progress=progress,
        stop=None if trace else lambda carry: carry.state.stopped,
    )
    return Result(final.estimate, _has_diverged(final), outputs, final.solved)


def max_abs(x: Array) -> Array:
    """Return the largest absolute value in `x`."""
    return jnp.abs(x).max()


class _DriverState(NamedTuple):
    state: AlgorithmState
    estimate: Array
    initial_scale: Array  # The sum of the magnitudes of `x0`, the first iterate and its `sigma`.
    solved: Array


class _DriverStep(eqx.Module):
    """One step of `algorithm`, followed by the update of the running mean and of the trace."""

    key: PRNGKeyArray
    algorithm: AbstractAlgorithm
    prior: AbstractPrior
    likelihood: AbstractLikelihood
    average_from: np.int32  # The index of the first step that the estimate averages.
    output: Literal["x", "z"]
    flip: bool
    trace: bool | Callable[[Array], PyTree]

    def __call__(
        self, carry: _DriverState, row: tuple[Array, Array, Schedule]
    ) -> tuple[_DriverState, PyTree]:
        index, sigma, entry = row
        step_key, trace_key = jax.random.split(jax.random.fold_in(self.key, index))
        settings = (s.astype(sigma.dtype) for s in (entry.alpha, entry.step_size, entry.momentum))
        inputs = StepInputs(self.prior, self.likelihood, sigma, *settings)
        step_inputs = inputs._replace(prior=_flip_prior(self.prior, index)) if self.flip else inputs
        old = carry.state
        advance = partial(self.algorithm.step, step_key, old, step_inputs)
        new = update_if(jnp.logical_not(old.stopped), advance, old)

        num_averaged = jnp.maximum(index + 1 - self.average_from, 1).astype(sigma.dtype)
        weight = jnp.where(new.stopped, 1, 1 / num_averaged)
        estimate = (1 - weight) * carry.estimate + weight * getattr(new, self.output)
        scale = jnp.where(index == 0, max_abs(old.x) + max_abs(new.x) + sigma, carry.initial_scale)
        carry = _DriverState(new, estimate, scale, carry.solved & new.solved)
        if self.trace is not True:
            return carry, self.trace(new.x) if self.trace else None
        has_objective = self.prior.has_log_density
        objective = self.algorithm.objective(trace_key, new.x, inputs) if has_objective else None
        return carry, Trace(jnp.sqrt(squared_norm(new.x - old.x)), objective)


def _flip_prior(prior: AbstractPrior, index: Array) -> AbstractPrior:
    """Return the prior that step `index` uses with `flip=True`."""
    if isinstance(prior, AbstractImagePrior):
        prior = prior.at_step(index)
    return MirroredPrior(prior, index)


@eqx.filter_jit
def _init_driver(
    key: PRNGKeyArray, algorithm: AbstractAlgorithm, x0: Array, schedule: Schedule
) -> _DriverState:
    state = algorithm.init(jax.random.fold_in(key, len(schedule)), x0, schedule)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), state)
    return _DriverState(state, x0, jnp.zeros((), x0.dtype), jnp.array(True))


@jax.jit
def _has_diverged(final: _DriverState) -> Array:
    is_bounded = max_abs(final.estimate) <= _DIVERGENCE_FACTOR * final.initial_scale
    return ~(jnp.isfinite(final.estimate).all() & is_bounded)
