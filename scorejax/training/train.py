"""The training loop, on arrays or on an iterator of batches, and on one device or a mesh."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P
from jax.sharding import Mesh, NamedSharding
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from scorejax._arrays import as_hyperparameter
from scorejax._checks import propagate_nan, raise_if, require, require_positive, require_shape
from scorejax._loop import Progress, iterate, make_progress_bar
from scorejax._tracing import is_tracing, select
from scorejax._types import PyTree

type Loss = Callable[[PyTree, PyTree, PRNGKeyArray], Array]
type _State = tuple[PyTree, PyTree]  # The returned parameters and the optimizer's state.
type _Output = tuple[Array, Array]  # The loss, and whether the loss and the update were finite.

_DEFAULT_CHUNK_SIZE = 100


class TrainHistory(NamedTuple):
    """The losses of a run of `train`, and the state from which it can resume.

    Attributes:
        losses: The loss at each step.
        diverged: Whether any loss or update was not finite. Such a step is skipped.
        optimizer_state: The optimizer's final state.
        step: The total number of steps, including those before `start_step`.
    """

    losses: Float[Array, " steps"]
    diverged: Bool[Array, ""]
    optimizer_state: optax.OptState
    step: Int[Array, ""]


class _AveragingState(NamedTuple):
    """The optimizer's state, and the parameters that it updates, whose average is the model."""

    inner_state: optax.OptState
    params: PyTree


def train[Model](
    key: PRNGKeyArray,
    model: Model,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    data: PyTree | Iterator[PyTree],
    *,
    num_steps: int,
    batch_size: int | None = 128,
    weights: Float[ArrayLike, " rows"] | None = None,
    project: Callable[[Model], Model] | None = None,
    ema_decay: Float[ArrayLike, ""] | None = None,
    callback: Callable[[int, Model, Array], object] | None = None,
    optimizer_state: optax.OptState | None = None,
    start_step: Int[ArrayLike, ""] = 0,
    mesh: Mesh | None = None,
    chunk_size: int | None = None,
    progress: Progress = None,
) -> tuple[Model, TrainHistory]:
    """Minimize `loss(model, batch, key)` over the floating-point arrays of `model`.

    On arrays this is a pure function: jit it, or vmap it over keys, models, data and weights.

    Args:
        key: The PRNG key for the batches, and for the key that `loss` receives at each step.
        model: An Equinox module, or any other pytree.
        loss: The mean loss of a batch, such as `ism_loss` or `eqx.Partial(dsm_loss, sigma=0.1)`.
        optimizer: An Optax optimizer.
        data: An array, or a pytree of arrays, with one sample in each row; or an iterator that
            yields one batch for each step. On several hosts, each iterator yields its local shard.
        num_steps: The number of steps that this call takes.
        batch_size: The number of rows that each step samples from `data`, with replacement. With
            `None`, each step uses all rows.
        weights: The weight of each row. Zeros exclude rows, and counts give a bootstrap resample.
        project: A projection of the model that is applied after each step, such as
            `project_weights`.
        ema_decay: With a decay such as 0.999, the result is the exponential moving average of the
            weights. Early in a run it is their plain mean, so the initial weights do not bias it.
        callback: A function `callback(step, model, loss)` that is called on the host after every
            `chunk_size` steps, or every 100, with their mean loss. It cannot run under `jit`.
        optimizer_state: To resume a run, the `optimizer_state` of its history.
        start_step: To resume a run, the `step` of its history. With the same `key`, the result is
            that of an uninterrupted run.
        mesh: The devices across which each batch is sharded. The result is that of one device.
        chunk_size: The number of steps between returns to the host. Use 1 for convolutions on a
            CPU.
        progress: Whether to show a progress bar. A string is also its label.

    Returns:
        The trained model and a `TrainHistory`.

    Examples:
        >>> data, model = jax.random.normal(key, (500, 2)), sj.ScoreMLP(2, 8, key=key)
        >>> model, history = sj.train(key, model, sj.ism_loss, optax.adam(0.01), data, num_steps=99)
        >>> bool(history.losses[-1] < history.losses[0])
        True
    """
    require_positive("num_steps", num_steps)
    params, static = eqx.partition(model, eqx.is_inexact_array)
    if ema_decay is not None:
        require("ema_decay", ema_decay, lambda v: (v >= 0) & (v < 1), "at least 0 and below 1")
    if callback is not None and is_tracing():
        raise TypeError("callback runs on the host, so not under jit or vmap. Use history.losses.")
    if optimizer_state is None:
        optimizer_state = init_optimizer(optimizer, params, ema_decay)
    state = params, optimizer_state
    batch_sharding = None
    if mesh is not None:
        # A mesh with explicit axes would require every model to state the sharding of its results.
        batch_sharding = NamedSharding(Mesh(mesh.devices, mesh.axis_names), P(mesh.axis_names))
    step = _TrainStep(
        key, static, loss, optimizer, project, as_hyperparameter(ema_decay), batch_sharding
    )
    indices = start_step + np.arange(num_steps, dtype=np.int32)
    if progress or callback or isinstance(data, Iterator):
        chunk_size = chunk_size or _DEFAULT_CHUNK_SIZE

    def report(count: int, state: _State, outputs: _Output) -> None:
        if callback is not None:
            callback(int(indices[count - 1]) + 1, eqx.combine(state[0], static), outputs[0].mean())

    if isinstance(data, Iterator):
        if weights is not None:
            raise ValueError(
                "weights need data in arrays, but data is an iterator. Weight the loss."
            )
        state, outputs = _train_on_iterator(
            step, state, np.asarray(indices), data, chunk_size, progress, report
        )
    else:
        require_positive("batch_size", batch_size)
        data = _as_row_arrays(data)
        if weights is not None:
            weights = _check_weights(weights, _count_rows(data))
            weights = weights if batch_size is None else jnp.cumsum(weights)
        array_step = eqx.Partial(_sample_batch_and_step, step, data, weights, batch_size)
        state, outputs = iterate(
            array_step, state, indices, chunk_size=chunk_size, progress=progress, callback=report
        )
    params, optimizer_state = state
    losses, is_finite = outputs
    final_step = jnp.asarray(start_step + num_steps)
    history = TrainHistory(losses, ~is_finite.all(), optimizer_state, final_step)
    return eqx.combine(params, static), history


def init_optimizer(
    optimizer: optax.GradientTransformation, params: PyTree, ema_decay: ArrayLike | None
) -> optax.OptState:
    """Return the `optimizer_state` with which `train` starts."""
    state = optimizer.init(params)
    return state if ema_decay is None else _AveragingState(state, params)


def compute_row_losses(
    loss: Loss, model: PyTree, data: PyTree, key: PRNGKeyArray
) -> Float[Array, " rows"]:
    """Evaluate `loss` on each row of `data`, as a batch of size 1."""
    batches = jax.tree.map(lambda x: x[:, None], data)
    keys = jax.random.split(key, _count_rows(data))
    return jax.vmap(lambda batch, key: loss(model, batch, key))(batches, keys)


class _TrainStep(eqx.Module):
    """One optimizer update on one batch."""

    key: PRNGKeyArray
    static: PyTree
    loss: Loss
    optimizer: optax.GradientTransformation
    project: Callable[[PyTree], PyTree] | None
    ema_decay: ArrayLike | None
    batch_sharding: NamedSharding | None

    def derive_keys(self, index: ArrayLike) -> PRNGKeyArray:
        """Return two keys for the step `index`: one for its batch, and one for its loss."""
        return jax.random.split(jax.random.fold_in(self.key, index))

    def __call__(
        self, state: _State, index: ArrayLike, batch: PyTree, weights: Array | None = None
    ) -> tuple[_State, _Output]:
        if self.ema_decay is None:
            return self._update(state, index, batch, weights)
        average, (optimizer_state, params) = state
        (params, optimizer_state), output = self._update(
            (params, optimizer_state), index, batch, weights
        )
        rate = jnp.maximum(
            1 - jnp.asarray(self.ema_decay, float), 1 / jnp.asarray(index + 1, float)
        )
        average = jax.tree.map(lambda a, p: a + rate.astype(a.dtype) * (p - a), average, params)
        return (average, _AveragingState(optimizer_state, params)), output

    def _update(
        self, state: _State, index: ArrayLike, batch: PyTree, weights: Array | None
    ) -> tuple[_State, _Output]:
        if self.batch_sharding is not None:
            batch = jax.lax.with_sharding_constraint(batch, self.batch_sharding)

        def objective(params: PyTree) -> Array:
            model = eqx.combine(params, self.static)
            _, loss_key = self.derive_keys(index)
            if weights is None:
                return self.loss(model, batch, loss_key)
            losses = compute_row_losses(self.loss, model, batch, loss_key)
            return jnp.average(losses, weights=weights.astype(losses.dtype))

        params, optimizer_state = state
        value, gradient = jax.value_and_grad(objective)(params)
        # Optax mixes integer step counts with floats, which strict dtype promotion rejects.
        with jax.numpy_dtype_promotion("standard"):
            updates, optimizer_state = optax.with_extra_args_support(self.optimizer).update(
                gradient, optimizer_state, params, value=value, grad=gradient, value_fn=objective
            )
            params = eqx.apply_updates(params, updates)
            is_finite = jnp.isfinite(value) & jnp.isfinite(optax.tree.sum(params))
        if self.project is not None:
            params = eqx.filter(
                self.project(eqx.combine(params, self.static)), eqx.is_inexact_array
            )
        return select(is_finite, (params, optimizer_state), state), (value, is_finite)


_jitted_step = eqx.filter_jit(_TrainStep.__call__)


def _sample_batch_and_step(
    step: _TrainStep,
    data: PyTree,
    weights: Array | None,
    batch_size: int | None,
    state: _State,
    index: Array,
) -> tuple[_State, _Output]:
    """Take a step on a random batch of `data`. `weights` are cumulative unless it is all rows."""
    if batch_size is None:
        return step(state, index, data, weights)
    batch_key, _ = step.derive_keys(index)
    if weights is None:
        row_indices = jax.random.randint(batch_key, (batch_size,), 0, _count_rows(data))
    else:
        quantiles = weights[-1] * (1 - jax.random.uniform(batch_key, (batch_size,), weights.dtype))
        row_indices = jnp.searchsorted(weights, quantiles)
    batch = jax.tree.map(lambda x: x[row_indices], data)
    return step(state, index, batch if weights is None else propagate_nan(batch, weights[-1]))


def _train_on_iterator(
    step: _TrainStep,
    state: _State,
    indices: np.ndarray,
    batches: Iterator,
    chunk_size: int | None,
    progress: Progress,
    report: Callable[[int, _State, _Output], None],
) -> tuple[_State, _Output]:
    """Take one step on the next of `batches` for each of `indices`, and stack the outputs."""
    outputs = []
    for index in make_progress_bar(progress, iterable=indices):
        batch = next(batches, None)
        if batch is None:
            raise ValueError(
                f"data ran out after {len(outputs)} batches, but num_steps is {len(indices)}. "
                "Repeat the data, or take fewer steps."
            )
        batch = jax.tree.map(_widen_integers, batch)
        if step.batch_sharding is not None:
            batch = jax.make_array_from_process_local_data(step.batch_sharding, batch)
        # Waiting for the previous step keeps at most two batches in memory.
        state, output = _jitted_step(step, jax.block_until_ready(state), np.asarray(index), batch)
        outputs.append(output)
        num_pending = (len(outputs) - 1) % (chunk_size or 1) + 1
        if num_pending == chunk_size or len(outputs) == len(indices):
            report(len(outputs), state, _stack_outputs(outputs[-num_pending:]))
    return state, _stack_outputs(outputs)


def _stack_outputs(outputs: list[_Output]) -> _Output:
    return jax.tree.map(lambda *leaves: jnp.asarray(np.stack(leaves)), *outputs)


def _widen_integers(x: ArrayLike) -> ArrayLike:
    """Convert integers that would overflow JAX's integer dtype to floats, and keep the others."""
    if isinstance(x, Array) or np.asarray(x).dtype.kind not in "iu":
        return x
    values = np.asarray(x)
    is_exact = np.array_equal(values, values.astype(jax.dtypes.canonicalize_dtype(values.dtype)))
    return x if is_exact else values.astype(float)


def _count_rows(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def _as_row_arrays(data: PyTree) -> PyTree:
    """Convert the leaves of `data` to JAX arrays, and check that their row counts are equal."""
    data = jax.tree.map(lambda x: jnp.asarray(_widen_integers(x)), data)
    shapes = [leaf.shape for leaf in jax.tree.leaves(data)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] in ((), (0,)):
        raise ValueError(
            "data must be an iterator, or arrays with the same positive number of rows, "
            f"but has shapes {shapes[:5]}."
        )
    return data


def _check_weights(weights: ArrayLike, num_rows: int) -> Float[Array, " rows"]:
    """Return `weights` as an array. Invalid weights raise, or become NaN if they are traced."""
    weights = jnp.asarray(weights, float)
    require_shape("weights", weights, (num_rows,))
    is_valid = jnp.all(weights >= 0) & (weights.sum() > 0) & jnp.isfinite(weights.sum())
    return raise_if(weights, ~is_valid, "weights must be finite, at least 0 and not all 0.")
