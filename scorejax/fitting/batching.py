"""Evaluation of a model on any number of NumPy rows, with one compiled program per model type."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import to_device
from scorejax._tracing import jit_small
from scorejax._types import PyTree
from scorejax.densities.transformed import TransformedDensity
from scorejax.priors.base import AbstractPrior

_BATCH_SIZE = 256
_MIN_LOG_DENSITY = -1e30


def map_rows(
    function: Callable[..., PyTree],
    model: PyTree,
    rows: np.ndarray,
    *args: PyTree,
    batch_size: int = _BATCH_SIZE,
) -> PyTree:
    """Return `function(model, row, *args)` for each of `rows`, stacked in float64 NumPy arrays.

    The rows are padded to a multiple of `batch_size`, so that a new row count does not recompile.
    """
    num_batches = math.ceil(len(rows) / batch_size)
    batches = np.resize(rows, (num_batches, batch_size, *rows.shape[1:]))
    dtype = float if rows.dtype.kind == "f" else rows.dtype
    results = [_map_batch(function, model, to_device(batch, dtype), args) for batch in batches]
    return jax.tree.map(lambda *parts: np.concatenate(parts, dtype=float)[: len(rows)], *results)


def compute_log_densities(
    prior: AbstractPrior, rows: Float[np.ndarray, "rows dim"], batch_size: int = _BATCH_SIZE
) -> Float[np.ndarray, " rows"]:
    """Return the log density of `prior` at `sigma=0` for each of `rows`, as a finite number."""
    return floor_non_finite(map_rows(_evaluate_log_density, prior, rows, batch_size=batch_size))


def floor_non_finite(log_densities: np.ndarray) -> np.ndarray:
    """Replace each NaN or infinity in `log_densities` with a very large negative number."""
    return np.where(np.isfinite(log_densities), log_densities, _MIN_LOG_DENSITY)


def transform_to_base(
    model: TransformedDensity, rows: Float[np.ndarray, "rows dim"]
) -> Float[np.ndarray, "rows dim"]:
    """Apply the bijectors of `model` to `rows`. The leading columns are those of its base."""
    return map_rows(TransformedDensity.apply_bijectors, model, rows)[0]


def sample_prior(
    key: PRNGKeyArray, prior: AbstractPrior, num_samples: int, batch_size: int = _BATCH_SIZE
) -> Float[np.ndarray, "num_samples dim"]:
    """Draw `num_samples` samples from `prior` at `sigma=0`."""
    indices = np.arange(num_samples, dtype=np.uint32)
    return map_rows(_draw_sample, prior, indices, key, batch_size=batch_size)


@jit_small
def _map_batch(function: Callable[..., PyTree], model: PyTree, batch: Array, args: tuple) -> PyTree:
    return jax.vmap(lambda row: function(model, row, *args))(batch)


def _evaluate_log_density(prior: AbstractPrior, x: Array) -> Array:
    return prior.unchecked_log_density(x, jnp.zeros((), x.dtype))


def _draw_sample(prior: AbstractPrior, index: Array, key: PRNGKeyArray) -> Array:
    return prior.unchecked_sample(jax.random.fold_in(key, index), jnp.zeros(()))
