"""Early stopping: training that returns the checkpoint with the lowest held-out loss."""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from scorejax._arrays import as_hyperparameter
from scorejax._checks import require_positive
from scorejax._loop import Progress, iterate
from scorejax._tracing import select, update_if
from scorejax._types import PyTree
from scorejax.training.train import Loss, compute_row_losses, init_optimizer, train

_NUM_EVALUATIONS = 20


class StoppingState(NamedTuple):
    """The held-out losses of the best checkpoint, and the number of consecutive stalls."""

    best_losses: Float[Array, " rows"]
    stall_count: Int[Array, ""]


class StoppingCriterion(eqx.Module):
    """A paired comparison of a checkpoint's held-out losses with those of the best checkpoint.

    Attributes:
        improvement_z: A checkpoint becomes the best if its mean loss is lower by this many standard
            errors of the paired difference.
        stall_z: A checkpoint is a stall if its mean loss is higher by this many standard errors.
    """

    improvement_z: ArrayLike = 1.0
    stall_z: float = 6.0

    def init(self, losses: Float[Array, " rows"]) -> StoppingState:
        """Return the state for an initial model that has these held-out `losses`."""
        return StoppingState(losses, jnp.asarray(np.int32(0)))

    def update(
        self, state: StoppingState, losses: Float[Array, " rows"]
    ) -> tuple[StoppingState, Bool[Array, ""]]:
        """Return the state after a checkpoint with these `losses`, and whether it is the best."""
        differences = losses - state.best_losses
        standard_error = differences.std() / len(differences) ** 0.5
        is_first_finite = jnp.isfinite(losses.sum()) & ~jnp.isfinite(state.best_losses.sum())
        is_best = is_first_finite | (differences.mean() + self.improvement_z * standard_error < 0)
        is_competitive = is_best | (differences.mean() < self.stall_z * standard_error)
        stall_count = jnp.where(is_competitive, 0, state.stall_count + 1)
        return StoppingState(jnp.where(is_best, losses, state.best_losses), stall_count), is_best


_MAX_STALL_COUNT = 4


class EarlyStoppingHistory(NamedTuple):
    """The losses of a run of `train_with_early_stopping`, and the checkpoint that it returned.

    Attributes:
        losses: The training loss at each step.
        held_out_losses: The held-out loss at each of the evenly spaced evaluations.
        best_step: The step of the returned checkpoint, or 0 if none improved on the initial model.
    """

    losses: Float[Array, " steps"]
    held_out_losses: Float[Array, " evaluations"]
    best_step: Int[Array, ""]


class _LoopState(NamedTuple):
    params: PyTree
    optimizer_state: optax.OptState
    best_params: PyTree
    best_step: Array
    stopping: StoppingState


def train_with_early_stopping[Model](
    key: PRNGKeyArray,
    model: Model,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    data: PyTree,
    held_out: PyTree,
    *,
    num_steps: int,
    batch_size: int | None = 128,
    weights: Float[ArrayLike, " rows"] | None = None,
    project: Callable[[Model], Model] | None = None,
    ema_decay: Float[ArrayLike, ""] | None = None,
    held_out_loss: Loss | None = None,
    improvement_z: Float[ArrayLike, ""] = 1.0,
    mesh: Mesh | None = None,
    progress: Progress = None,
) -> tuple[Model, EarlyStoppingHistory]:
    """Run `train`, evaluate the loss on `held_out` up to 20 times, and return the best model.

    ISM needs early stopping, because its empirical loss has no lower bound. The held-out loss is
    noisy, so a checkpoint must improve on the best by `improvement_z` standard errors of their
    paired difference. Training ends after four consecutive evaluations that are far above the best.
    Under a JAX transformation the history has NaN for the steps that were skipped.

    The function is pure. `held_out_loss` defaults to `loss`, and `train` documents the other
    arguments.
    """
    require_positive("num_steps", num_steps)
    train_key, evaluation_key = jax.random.split(key)
    params, static = eqx.partition(model, eqx.is_inexact_array)
    train_model = eqx.Partial(
        train,
        train_key,
        loss=loss,
        optimizer=optimizer,
        data=data,
        batch_size=batch_size,
        weights=weights,
        project=project,
        ema_decay=as_hyperparameter(ema_decay),
        mesh=mesh,
    )
    criterion = StoppingCriterion(improvement_z)
    evaluate = eqx.Partial(
        compute_row_losses, held_out_loss or loss, data=held_out, key=evaluation_key
    )
    state = _init_loop(criterion, evaluate, optimizer, params, static, ema_decay)

    # The steps that do not divide evenly lengthen the first intervals by one step each.
    interval, remainder = divmod(num_steps, _NUM_EVALUATIONS)
    boundary = remainder * (interval + 1)
    outputs = []
    for start, stop, length in ((0, boundary, interval + 1), (boundary, num_steps, interval)):
        if start < stop:
            step = eqx.Partial(
                _train_and_evaluate, criterion, train_model, length, evaluate, static
            )
            start_steps = np.arange(start, stop, length, dtype=np.int32)
            state, (losses, held_out_losses) = iterate(
                step, state, start_steps, chunk_size=1, progress=progress, stop=_should_stop
            )
            outputs.append((losses.ravel(), held_out_losses))
    losses, held_out_losses = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *outputs)
    history = EarlyStoppingHistory(losses, held_out_losses, state.best_step)
    return eqx.combine(state.best_params, static), history


@eqx.filter_jit
def _init_loop(
    criterion: StoppingCriterion,
    evaluate: Callable,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    static: PyTree,
    ema_decay: ArrayLike | None,
) -> _LoopState:
    stopping = criterion.init(evaluate(eqx.combine(params, static)))
    optimizer_state = init_optimizer(optimizer, params, ema_decay)
    return _LoopState(params, optimizer_state, params, jnp.zeros((), jnp.int32), stopping)


def _train_and_evaluate(
    criterion: StoppingCriterion,
    train_model: Callable,
    num_steps: int,
    evaluate: Callable,
    static: PyTree,
    state: _LoopState,
    start_step: Array,
) -> tuple[_LoopState, tuple[Array, Array]]:
    """Train for `num_steps`. Output the loss of each step, and the mean held-out loss after it."""

    def run_interval() -> tuple[_LoopState, tuple[Array, Array]]:
        model, history = train_model(
            eqx.combine(state.params, static),
            num_steps=num_steps,
            optimizer_state=state.optimizer_state,
            start_step=start_step,
        )
        params = eqx.filter(model, eqx.is_inexact_array)
        held_out_losses = evaluate(model)
        stopping, is_best = criterion.update(state.stopping, held_out_losses)
        best = select(is_best, (params, history.step), (state.best_params, state.best_step))
        new_state = _LoopState(params, history.optimizer_state, *best, stopping)
        return new_state, (history.losses.astype(dtype), held_out_losses.mean())

    dtype = state.stopping.best_losses.dtype
    skipped = jnp.full(num_steps, jnp.nan, dtype), jnp.full((), jnp.nan, dtype)
    return update_if(~_should_stop(state), run_interval, (state, skipped))


def _should_stop(state: _LoopState) -> Array:
    return state.stopping.stall_count >= _MAX_STALL_COUNT
