"""The loops under the library's algorithms: one scan, chunks from the host, or a thread pool."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from tqdm.auto import tqdm

from scorejax._tracing import is_traced
from scorejax._types import PyTree

type Step[State] = Callable[[State, PyTree], tuple[State, PyTree]]
Progress = bool | str | None

_MAX_THREADS = 4


def make_progress_bar(
    progress: Progress, iterable: Iterable | None = None, total: int | None = None, initial: int = 0
) -> tqdm:
    """Return a progress bar that is shown if `progress` is true. A string is also its label."""
    label = progress if isinstance(progress, str) else None
    return tqdm(iterable, label, total, leave=False, initial=initial, disable=not progress)


def iterate[State](
    step: Step[State],
    state: State,
    inputs: PyTree,
    *,
    chunk_size: int | None = None,
    progress: Progress = None,
    stop: Callable[[State], ArrayLike] | None = None,
    callback: Callable[[int, State, PyTree], object] | None = None,
) -> tuple[State, PyTree]:
    """Apply `state, output = step(state, input)` along the leading axis of `inputs`.

    The result is that of `jax.lax.scan`. Under a JAX transformation the loop is always one scan.

    Args:
        step: A callable pytree, such as `eqx.Partial(function, ...)`, so that new values of its
            arrays do not recompile it.
        state: A pytree of arrays.
        inputs: A pytree of arrays with one row for each step, or the number of steps.
        chunk_size: The number of steps between returns to the host. With 1, no scan is compiled.
        progress: Whether to show a progress bar, which advances after each chunk.
        stop: A predicate that is called after each chunk, and ends the loop when it is true. A scan
            cannot end early, so `step` must return such a state unchanged.
        callback: A function that is called after each chunk, with the number of completed steps,
            the state, and the chunk's outputs.

    Returns:
        The final state, and the stacked outputs of the steps that ran.
    """
    if isinstance(inputs, int):
        num_steps = inputs
        inputs = None
    else:
        num_steps = len(jax.tree.leaves(inputs)[0])
    if chunk_size is None or is_traced((step, state, inputs)):
        return _scan(step, state, inputs, num_steps)

    outputs = []
    with make_progress_bar(progress, total=num_steps) as bar:
        for start in range(0, num_steps, chunk_size):
            size = min(chunk_size, num_steps - start)
            result = _chunk(step, state, inputs, np.asarray(start), size)
            if is_traced(result):  # The first chunk reveals that `step` closes over a tracer.
                return _scan(step, state, inputs, num_steps)
            state, output = jax.block_until_ready(result) if progress else result
            outputs.append(output)
            bar.update(size)
            if callback is not None:
                callback(start + size, state, output)
            if stop is not None and stop(state):
                break
    # Concatenating on the host avoids compiling a program for each number of chunks.
    return state, jax.tree.map(lambda *leaves: jnp.asarray(np.concatenate(leaves)), *outputs)


def map_in_threads[Result](
    function: Callable[..., Result], jobs: Iterable[tuple], mesh: Mesh | None = None
) -> list[Result]:
    """Return `function(*job)` for each of `jobs`, computed in a thread pool.

    XLA trains a small network on one core, so only concurrent jobs use the other cores. With a
    `mesh` the jobs run sequentially, because two programs that share devices can deadlock.
    """
    is_x64_enabled = jax.enable_x64.value  # A new thread does not inherit this setting.

    def run_job(job: tuple) -> Result:
        with jax.enable_x64(is_x64_enabled):
            return jax.block_until_ready(function(*job))

    num_threads = 1 if mesh else min(os.cpu_count() or 1, _MAX_THREADS)
    with ThreadPoolExecutor(num_threads) as pool:
        return list(pool.map(run_job, jobs))


@eqx.filter_jit
def _scan[State](
    step: Step[State], state: State, inputs: PyTree, length: int
) -> tuple[State, PyTree]:
    return jax.lax.scan(lambda state, row: step(state, row), state, inputs, length)


@eqx.filter_jit
def _chunk[State](
    step: Step[State], state: State, inputs: PyTree, start: np.ndarray, size: int
) -> tuple[State, PyTree]:
    rows = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), inputs)
    if size > 1:
        return _scan(step, state, rows, size)
    state, output = step(state, jax.tree.map(lambda x: x[0], rows))
    return state, jax.tree.map(lambda x: x[None], output)
