"""Estimators that train the networks of `fit_score`, or a user's model, by score matching."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from scorejax._arrays import to_device
from scorejax.densities.bijectors import LinkBijector
from scorejax.densities.student import StudentMixture
from scorejax.densities.transformed import TransformedDensity
from scorejax.ensembles.architectures import NetworkSize, choose_mlp_decay, count_mlp_steps
from scorejax.ensembles.fit_score import require_trainable
from scorejax.ensembles.objectives import (
    AbstractObjective,
    ImplicitObjective,
    NoiseLevels,
    make_noisy_objective,
)
from scorejax.ensembles.rounds import Pilots, Task, average_pilots, complete_ensemble, train_pilots
from scorejax.ensembles.task import make_task, override_settings
from scorejax.fitting.batching import compute_log_densities, map_rows
from scorejax.fitting.estimator import (
    AbstractEstimator,
    Candidate,
    KnownScores,
    Model,
    Table,
)
from scorejax.fitting.estimators.composite import unconstrain_table
from scorejax.fitting.selection import weigh_candidates
from scorejax.fitting.two_sample import differs_from_rows
from scorejax.priors.adapters import as_prior
from scorejax.priors.base import FULL_SIGMA_RANGE, AbstractPrior
from scorejax.priors.mixture import NormalizedMixture
from scorejax.training.early_stopping import EarlyStoppingHistory, train_with_early_stopping
from scorejax.training.optimizers import create_cosine_optimizer


@dataclass(frozen=True)
class _Settings:
    """When the networks are trained, and how they are compared. Tuned on benchmarks/fitting.

    Attributes:
        min_rows: The fewest rows on which the networks are trained.
        min_dim: Up to this many directions, `min_rows` suffice.
        max_dim: The most directions in which they are trained.
        rows_per_squared_dim: In `d` directions above `min_dim`, they need this times `d^2` rows.
        max_full_dim: A wider table is reduced to the subspace in which it is not Gaussian. So is
            one in which that subspace has at most half of the directions.
        max_condition: So is a table whose correlation matrix has a larger condition number.
        max_parameters_per_row: They compete with a mixture that has more, beyond one Gaussian's.
        max_compared_rows: The most rows from which that number is estimated.
        max_known_error: With known scores, a density with this relative squared error suffices.
        refit_gain_nats: The expected gain per row from the second round of the ensemble.
    """

    min_rows: int = 200
    min_dim: int = 8
    max_dim: int = 64
    rows_per_squared_dim: float = 4.0
    max_full_dim: int = 32
    max_condition: float = 1e8
    max_parameters_per_row: float = 0.03
    max_compared_rows: int = 2**16
    max_known_error: float = 0.02
    refit_gain_nats: float = 0.03
    max_validation_rows: int = 4096


_SETTINGS = _Settings()


class NetworkEstimator(AbstractEstimator):
    """Trains the GELU networks of `fit_score`.

    At `sigma=0` it returns no candidate if the best of the preceding densities already fits: if a
    two-sample test cannot tell its samples from the rows, or if it matches the known scores. The
    second round of the ensemble is trained only if the first is selected.

    Attributes:
        width: The width of the `SumOfSquaresEnergy`, or with added noise of the `ScoreMLP` or the
            `EnergyMLP`. The default grows with the dimension.
        depth: The number of its hidden layers.
        learning_rate: The peak learning rate. The default depends on the architecture.
    """

    name: str = "network"
    width: int | None = None
    depth: int | None = None
    learning_rate: float | None = None

    def propose(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        if table.has_noise:
            return table.embed(self(key, table.subspace))
        if not table.densities:
            return self(key, table)
        best_name = _find_best_density(table)
        best = table.candidates[best_name].model
        num_rows, dim = table.rows.shape
        can_use_all = dim <= _SETTINGS.max_dim and _is_well_conditioned(table.rows)
        if table.known_scores is not None and can_use_all:
            return self._improve_on_known_scores(key, table, table.known_scores, best)

        subspace_rank = table.subspace.rows.shape[1]
        is_reduced = not can_use_all or dim > _SETTINGS.max_full_dim or 2 * subspace_rank <= dim
        rank = subspace_rank if is_reduced else dim
        max_rank = math.sqrt(num_rows / _SETTINGS.rows_per_squared_dim)
        is_feasible = rank <= np.clip(max_rank, _SETTINGS.min_dim, _SETTINGS.max_dim)
        if num_rows < _SETTINGS.min_rows or not is_feasible:
            return None
        if not (_is_large_mixture(table, best_name) or differs_from_rows(key, table, best, rank)):
            return None
        if is_reduced:
            return table.embed(self(key, table.subspace))
        unconstrained = table.shared(unconstrain_table)
        if unconstrained is not None and _starts_with_link(best):
            return unconstrained.embed(self(key, unconstrained.table))
        return self(key, table)

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate:
        rows = to_device(table.rows)
        points, scores, num_held_out = rows, None, table.num_held_out
        if table.known_scores is not None:
            order = table.new_rng().permutation(len(table.known_scores.points))
            points, scores = (to_device(array[order]) for array in table.known_scores)
            num_held_out = len(points) // 8
        task, whitening = make_task(
            key,
            points,
            num_held_out,
            scores=scores,
            bounds=to_device(table.sigma_range) if table.has_noise else None,
            objective=table.objective,
            log_density=table.log_density,
            size=NetworkSize(self.width, self.depth),
            noise_std=table.search.estimate_noise_std() if table.search else None,
            mesh=table.mesh,
        )
        task = override_settings(task, table.num_steps, self.learning_rate)
        progress = table.progress and "Training networks"
        pilots = train_pilots(task, progress)
        history, description = _describe_pilots(task, pilots, table)
        if table.has_noise:
            model = whitening.wrap(average_pilots(task, pilots))
            return Candidate(model, training=history, description=description)
        return Candidate(
            model=whitening.normalize(key, average_pilots(task, pilots), to_device(table.training)),
            refit=lambda: whitening.normalize(key, complete_ensemble(task, pilots, progress), rows),
            training=history,
            description=description,
            refit_gain_nats=_SETTINGS.refit_gain_nats,
        )

    def _improve_on_known_scores(
        self, key: PRNGKeyArray, table: Table, known: KnownScores, best: AbstractPrior
    ) -> Candidate | None:
        """Return the networks as the preferred candidate, if their score beats that of `best`."""
        if len(known.points) < _SETTINGS.min_rows:
            return None
        cholesky = np.linalg.cholesky(np.atleast_2d(np.cov(table.rows.T)))
        points, scores = (array[: _SETTINGS.max_validation_rows // 4] for array in known)

        def compute_error(prior: AbstractPrior) -> float:
            errors = map_rows(_evaluate_score, prior, points) - scores
            return np.sum((errors @ cholesky) ** 2) / np.sum((scores @ cholesky) ** 2)

        best_error = compute_error(best)
        if best_error < _SETTINGS.max_known_error:
            return None
        candidate = self(key, table)
        if compute_error(candidate.model) > best_error:
            return None
        # Regression overfits little, so a second round would gain little.
        return replace(candidate, refit=None, refit_gain_nats=0.0, selection_score=-math.inf)


class ModelEstimator(AbstractEstimator):
    """Trains a given model by score matching on the unscaled data, with early stopping.

    Attributes:
        model: A `ScoreMLP`, any other prior, or an Equinox module as described in `Candidate`.
        learning_rate: The peak learning rate.
    """

    model: Model
    name: str = "model"
    learning_rate: float = 1e-2

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate:
        require_trainable(self.model)
        table.as_prior(self.model)  # This raises if the model does not match the table.
        objective = ImplicitObjective()
        if table.has_noise:
            min_variance = np.linalg.eigvalsh(np.atleast_2d(np.cov(table.rows.T)))[0]
            levels = NoiseLevels(*map(to_device, (table.sigma_range, max(min_variance, 0) ** 0.5)))
            objective = make_noisy_objective(table.objective, levels)
        low, high = table.sigma_range
        num_rows = len(table.training)
        num_steps = table.num_steps or count_mlp_steps(num_rows)
        weight_decay = choose_mlp_decay(num_rows)
        model, history = train_with_early_stopping(
            key,
            self.model,
            eqx.Partial(_compute_model_loss, objective, bool(low < high), table.log_density),
            _get_optimizer("adam", self.learning_rate, weight_decay, num_steps),
            to_device(table.training),
            to_device(table.held_out[: _SETTINGS.max_validation_rows]),
            num_steps=num_steps,
            mesh=table.mesh,
            progress=table.progress and "Training a network",
        )
        if not np.isfinite(np.asarray(history.losses)).any():
            raise ValueError(
                "The training loss of model was never finite. Check that its output is finite, or "
                "standardize the data."
            )
        description = f"a {type(model).__name__}, trained by {table.objective.upper()}"
        return Candidate(model, training=history, description=description)


# A new optimizer would cause a recompilation.
_get_optimizer = lru_cache(maxsize=16)(create_cosine_optimizer)


def _compute_model_loss(
    objective: AbstractObjective,
    is_range: bool,
    is_log_density: bool,
    model: Model,
    batch: Array,
    key: PRNGKeyArray,
) -> Array:
    prior = as_prior(model, FULL_SIGMA_RANGE if is_range else 0.0, is_log_density=is_log_density)
    return objective(prior, batch, key)


def _find_best_density(table: Table) -> str:
    """Return the name of the density that selection would weight most."""
    weights = weigh_candidates(table, table.densities)
    return max(weights, key=weights.__getitem__)


def _is_large_mixture(table: Table, name: str) -> bool:
    """Return whether the candidate `name` is a mixture with many parameters for each row.

    Such a mixture passes a two-sample test on its own rows, but has an inaccurate score.
    """

    def count_parameters(candidate: Candidate) -> float:
        """Return the effective number of parameters per row that the AIC implies."""
        rows = table.training[: _SETTINGS.max_compared_rows]
        log_likelihood = compute_log_densities(candidate.model, rows).mean()
        return candidate.selection_score / (2 * len(table.training)) + log_likelihood

    candidate = table.candidates[name]
    if not isinstance(getattr(candidate.model, "base", None), NormalizedMixture | StudentMixture):
        return False
    simplest = table.candidates[table.densities[0]]
    return (
        count_parameters(candidate) - count_parameters(simplest) > _SETTINGS.max_parameters_per_row
    )


def _is_well_conditioned(rows: np.ndarray) -> bool:
    """Return whether float32 can whiten `rows`. A table's subspace is whitened in float64."""
    return np.linalg.cond(np.atleast_2d(np.corrcoef(rows.T))) < _SETTINGS.max_condition


def _starts_with_link(model: AbstractPrior) -> bool:
    """Return whether `model` maps bounded columns to the real line before anything else."""
    return isinstance(model, TransformedDensity) and isinstance(model.bijectors[0], LinkBijector)


def _describe_pilots(task: Task, pilots: Pilots, table: Table) -> tuple[EarlyStoppingHistory, str]:
    """Return the history of the pilot with the most weight, and a description of the ensemble."""
    weights = [np.asarray(each) for each in pilots.weights]
    index = int(np.argmax([each.max() for each in weights]))
    history = jax.tree.map(
        lambda leaf: jax.device_put(leaf[weights[index].argmax()]), pilots.members[index].history
    )
    if table.has_noise:
        model_name = "an EnergyMLP" if table.log_density else "a ScoreMLP"
        return history, f"{model_name}, trained by {table.objective.upper()}"
    shares = zip(task.architectures, map(np.sum, weights), strict=True)
    listed = ", ".join(f"{each.name} {share:.0%}" for each, share in shares if share)
    method = "ISM" if table.known_scores is None else "regression on the known scores"
    return history, f"an ensemble of GELU energies ({listed}), trained by {method}"


def _evaluate_score(prior: AbstractPrior, x: Array) -> Array:
    return prior.unchecked_score(x, 0 * x[0])
