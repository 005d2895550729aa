"""`fit_score`, the pure function from samples to an ensemble of score networks."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from scorejax._arrays import as_inexact
from scorejax._checks import (
    raise_if,
    require_choice,
    require_positive,
    require_shape,
    require_unmasked,
    require_within,
)
from scorejax._loop import Progress
from scorejax._tracing import is_traced, jit_small
from scorejax._types import PyTree, TableLike
from scorejax.densities.fitted import FittedPrior
from scorejax.ensembles.rounds import (
    MAX_HELD_OUT_ROWS,
    Pilots,
    Task,
    complete_ensemble,
    train_pilots,
)
from scorejax.ensembles.task import make_task, override_settings
from scorejax.priors.adapters import Score, infer_prior
from scorejax.priors.base import AbstractPrior, Sigma, as_sigma_range, encode_sigma
from scorejax.priors.labels import align_columns, as_mapping, get_column_names, get_labels
from scorejax.training.early_stopping import EarlyStoppingHistory

_MIN_ROWS = 16


class ScoreHistory(NamedTuple):
    """The models that `fit_score` compared. Each dictionary has an entry for each architecture.

    Attributes:
        weights: The weight of each setting in the ensemble.
        weight_decays: The weight decay of each setting.
        held_out_losses: The loss of each setting's first network on the held-out rows.
        training: The `EarlyStoppingHistory` of those networks, stacked.
        diverged: Whether the input was invalid, or no network had a finite held-out loss.
    """

    weights: dict[str, Float[Array, " settings"]]
    weight_decays: dict[str, Float[Array, " settings"]]
    held_out_losses: dict[str, Float[Array, " settings"]]
    training: dict[str, EarlyStoppingHistory]
    diverged: Bool[Array, ""]


def fit_score(
    key: PRNGKeyArray,
    data: Float[ArrayLike, "rows dim"] | TableLike,
    *,
    scores: Float[ArrayLike, "rows dim"] | TableLike | None = None,
    sigma: Sigma = 0.0,
    objective: Literal["ism", "dsm"] | None = None,
    log_density: bool = False,
    model: Score | None = None,
    num_members: int | None = None,
    num_steps: int | None = None,
    learning_rate: Float[ArrayLike, ""] | None = None,
    weight_decay: Float[ArrayLike, "*#settings"] | None = None,
    normalize: bool = True,
    mesh: Mesh | None = None,
    progress: Progress = None,
) -> tuple[FittedPrior, ScoreHistory]:
    """Learn the score of independent samples with an ensemble of GELU networks.

    It whitens the data, and trains one network for each architecture and weight decay, with weight
    averaging and early stopping. Held-out rows select among them, and the selected settings are
    trained again on other splits. At `sigma=0` the architectures are `SumOfSquaresEnergy`,
    `ProductOfExperts` and `GatedEnergy`. With added noise it is `ScoreMLP`.

    This is a pure function: jit it, or vmap it over `key`, `data`, `scores`, `sigma`,
    `learning_rate` and `weight_decay`. A traced `sigma` must be positive. Unlike `fit`, it does not
    handle outliers, ties, bounds or autocorrelation, and it tries no closed-form density.

    Args:
        key: The PRNG key for the splits, the initial weights and the batches.
        data: At least 16 samples, as an array of shape `(n, D)`, a DataFrame or a dictionary.
        scores: The true score at each row, if it is known. The networks then regress on it.
        sigma: The standard deviation, in the data's units, of the Gaussian noise that is added to
            the data; or a range `(low, high)`, to learn the score at every level in it.
        objective: The default is "ism" at `sigma=0`, and "dsm" otherwise.
        log_density: Whether a prior with added noise must have an unnormalized log density.
        model: A prior, or a module `model(x)` or `model(x, sigma)` that returns a score, to train
            instead of the default architectures. It receives whitened points and levels.
        num_members: The number of networks in the second round. The default is 8 for the default
            energies, and otherwise 2.
        num_steps: The number of each network's training steps. The default grows with `n`.
        learning_rate: The peak learning rate. The default depends on the architecture.
        weight_decay: One weight decay, or several to select from. The default falls with `n`.
        normalize: Whether to normalize an energy at `sigma=0`, so that it can also be sampled.
        mesh: The devices across which each batch is sharded.
        progress: Whether to show a progress bar. A string is also its label.

    Returns:
        The prior and a `ScoreHistory`.

    Raises:
        ValueError: If `data` is not finite, or has no density at `sigma=0`. For traced data, the
            result is NaN instead, and `history.diverged` is true.

    Examples:
        >>> data = 3 + 2 * jax.random.normal(key, (1000, 1))
        >>> prior, history = sj.fit_score(key, data, sigma=1.0)
        >>> round(float(prior.score([8.0])[0]))
        -1
    """
    sigma_range, traced_sigma = encode_sigma(sigma)
    objective_name = resolve_objective(objective, sigma)
    require_positive("num_members", num_members)
    require_positive("num_steps", num_steps)
    require_positive("learning_rate", learning_rate)
    require_positive("weight_decay", weight_decay, or_zero=True)
    rows, scores, columns = _read_data(data, scores)
    bounds = None
    if traced_sigma is not None or sigma_range[1] > 0:
        bounds = jnp.broadcast_to(jnp.asarray(sigma, float), (2,))
        bounds = raise_if(
            bounds, ~((bounds[0] > 0) & (bounds[0] <= bounds[1])), "sigma must be positive."
        )
        if scores is not None:
            raise ValueError("scores are those of the data with no added noise. Omit sigma.")
    prior = None if model is None else _check_model(model, rows.shape[1], sigma_range, log_density)

    key, rows, scores = _shuffle(key, rows, scores)
    task, whitening = make_task(
        key,
        rows,
        min(len(rows) // 8, MAX_HELD_OUT_ROWS),
        scores=scores,
        bounds=bounds,
        objective=objective_name,
        log_density=log_density,
        model=prior,
        mesh=mesh,
    )
    task = override_settings(task, num_steps, learning_rate, weight_decay, num_members)
    pilots = train_pilots(task, progress)
    ensemble = complete_ensemble(task, pilots, progress)
    is_normalized = normalize and bounds is None and ensemble.has_log_density
    fitted = FittedPrior(
        model=whitening.normalize(key, ensemble, rows)
        if is_normalized
        else whitening.wrap(ensemble),
        mean=whitening.mean,
        covariance=whitening.covariance,
        sigma_range=sigma_range,
        has_log_density=ensemble.has_log_density,
        columns=columns,
        traced_sigma=traced_sigma,
    )
    return fitted, _build_history(task, pilots)


def resolve_objective(objective: str | None, sigma: Sigma) -> str:
    """Validate `objective` against `sigma`, and return it or its default."""
    require_choice("objective", objective, None, "ism", "dsm")
    if is_traced(sigma):
        return objective or "dsm"
    low, high = as_sigma_range(sigma)
    if high == math.inf or (low == 0 and (high > 0 or objective == "dsm")):
        raise ValueError(
            "DSM, and any range of noise levels, needs a finite sigma above 0, such as sigma=0.1 "
            f"or sigma=(0.01, 2.0), but sigma ranges from {low} to {high}."
        )
    return objective or ("dsm" if low else "ism")


def _read_data(
    data: TableLike, scores: TableLike | None
) -> tuple[Array, Array | None, tuple[str, ...] | None]:
    """Return `data` and `scores` as validated matrices, and the names of the columns."""
    if (named := as_mapping(data)) is not None:
        columns = get_column_names({name: np.shape(array) for name, array in named.items()}, 1)
    else:
        columns = None if is_traced(data) else get_labels(data)

    def read_matrix(name: str, table: TableLike, shape: tuple[int | None, ...]) -> Array:
        require_unmasked(name, table, "Drop those rows.")
        matrix = as_inexact(align_columns(table, columns, 1) if columns else table).astype(float)
        require_shape(name, matrix, shape, remedy="Each row is one sample.")
        return raise_if(matrix, ~jnp.isfinite(matrix), f"{name} has NaN or Inf. Drop those rows.")

    rows = read_matrix("data", data, (None, None))
    require_within("The number of rows in data", len(rows), _MIN_ROWS)
    scores = None if scores is None else read_matrix("scores", scores, rows.shape)
    return rows, scores, tuple(columns) if columns else None


def _check_model(
    model: Score, dim: int, sigma_range: tuple[float, float], log_density: bool
) -> AbstractPrior:
    """Return a user's `model` as a prior, after checking that it can be trained on the data."""
    require_trainable(model)
    prior = infer_prior(model)
    if prior.shape not in (None, (dim,)):
        raise ValueError(f"model takes points of shape {prior.shape}, not the data's {(dim,)}.")
    if log_density and not prior.has_log_density:
        raise ValueError("log_density=True, but model has no log density. Use an EnergyMLP.")
    if sigma_range[0] < sigma_range[1]:
        prior.check_range("A model for a range of sigma")
    return prior


def require_trainable(model: PyTree) -> None:
    """Raise `TypeError` unless `model` has floating-point arrays."""
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(model))):
        raise TypeError(f"model must be a module with arrays to train, but is {model!r}.")


@jit_small
def _shuffle(
    key: PRNGKeyArray, rows: Array, scores: Array | None
) -> tuple[PRNGKeyArray, Array, Array | None]:
    order_key, key = jax.random.split(key)
    order = jax.random.permutation(order_key, len(rows))
    return key, *jax.tree.map(lambda matrix: matrix[order], (rows, scores))


def _build_history(task: Task, pilots: Pilots) -> ScoreHistory:
    def by_name[Value](values: Iterable[Value]) -> dict[str, Value]:
        return dict(zip((each.name for each in task.architectures), values, strict=True))

    return ScoreHistory(
        weights=by_name(pilots.weights),
        weight_decays=by_name(each.weight_decays for each in task.architectures),
        held_out_losses=by_name(pilots.held_out_losses),
        training=by_name(jax.device_put(member.history) for member in pilots.members),
        diverged=~jnp.isfinite(jnp.concatenate(pilots.held_out_losses)).any(),
    )
