"""The estimator interface: an `AbstractEstimator` receives a `Table` and returns a `Candidate`."""

import abc
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Float, PRNGKeyArray

from scorejax.fitting.batching import compute_log_densities
from scorejax.fitting.statistics.marginals import Marginals, fit_marginals
from scorejax.fitting.statistics.subspace import MixtureSearch, find_subspace
from scorejax.priors.adapters import as_prior
from scorejax.priors.base import AbstractPrior
from scorejax.training.early_stopping import EarlyStoppingHistory

# A prior, or a user's module that `Table.as_prior` accepts.
type Model = Any


class KnownScores(NamedTuple):
    """Points in a table's coordinates, and the true score at each."""

    points: Float[np.ndarray, "points dim"]
    scores: Float[np.ndarray, "points dim"]


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Validated and shuffled samples in float64, with the arguments of `fit` that estimators use.

    Attributes:
        rows: All samples. The first `num_held_out` are held out from training.
        num_held_out: The number of held-out rows.
        sigma_range: The noise levels that a model must cover, in the units of `rows`.
        log_density: Whether a model must have a log density.
        objective: The training objective of a network, "ism" or "dsm".
        num_steps: The number of training steps of a network, or `None` for its default.
        mesh: The devices across which a network's batches are sharded.
        progress: Whether to show progress bars.
        names: The name of each column, or its index if the data has no names.
        rng: The generator that `new_rng` copies.
        known_scores: The true score at some points, which need not be among `rows`, or `None`.
        search: For a table that `subspace` returned, the mixture search that selected the subspace.
        candidates: The candidates of the preceding estimators, by name, in the data's coordinates.
    """

    rows: Float[np.ndarray, "rows dim"]
    num_held_out: int
    sigma_range: tuple[float, float]
    log_density: bool
    objective: str
    num_steps: int | None
    mesh: Mesh | None
    progress: bool
    names: list[str | int]
    rng: np.random.Generator
    known_scores: KnownScores | None = None
    search: MixtureSearch | None = None
    candidates: dict[str, Candidate] = dataclasses.field(default_factory=dict, init=False)
    _cache: dict = dataclasses.field(default_factory=dict, init=False)

    @property
    def training(self) -> Float[np.ndarray, "training_rows dim"]:
        """The rows to which an estimator fits its model."""
        return self.rows[self.num_held_out :]

    @property
    def held_out(self) -> Float[np.ndarray, "held_out_rows dim"]:
        """The rows on which `fit` compares the candidates."""
        return self.rows[: self.num_held_out]

    @property
    def has_noise(self) -> bool:
        """Whether any level of `sigma_range` is above 0."""
        return self.sigma_range[1] > 0

    @property
    def densities(self) -> list[str]:
        """The names of the `candidates` that are normalized and can be sampled at `sigma=0`."""
        return [
            name
            for name, candidate in self.candidates.items()
            if self._is_density(self.as_prior(candidate.model, name))
        ]

    @property
    def marginals(self) -> Marginals:
        """The univariate distributions that are fitted to the columns of the training rows."""
        return self.shared(_fit_training_marginals)

    @functools.cached_property
    def subspace(self) -> Table:
        """The projection of this table onto the directions in which it is not Gaussian."""
        low, high = self.sigma_range
        search = find_subspace(self.new_rng(), self.rows, self.num_held_out, low)
        basis = search.basis
        return dataclasses.replace(
            self,
            rows=basis.project(self.rows - search.mean),
            names=list(range(basis.rank)),
            sigma_range=(low / basis.noise_scale, high / basis.noise_scale),
            known_scores=None,
            search=search,
        )

    def get_search(self) -> MixtureSearch:
        """Return `search`. Raise `ValueError` unless this table is the `subspace` of another."""
        if self.search is None:
            raise ValueError("table.search is None. Pass `table.subspace` to this estimator.")
        return self.search

    def ask(self, key: PRNGKeyArray, estimator: AbstractEstimator) -> None:
        """Run `estimator`, and add its candidate to `candidates` if it returns one."""
        candidate = estimator.propose(key, self)
        if candidate is not None:
            self.candidates[estimator.name] = candidate

    def lift(self, model: Model) -> AbstractPrior:
        """Convert a `model` of this subspace to a prior in the data's coordinates."""
        prior = self.as_prior(model)
        search = self.get_search()
        if self._is_density(prior):
            return search.basis.embed_density(prior, search.mean)
        return search.basis.embed_prior(prior, search.mean)

    def embed(self, candidate: Candidate) -> EmbeddedCandidate:
        """Convert a `candidate` for `subspace` to the coordinates of this table."""
        search = self.subspace.get_search()
        embedded = candidate.wrapped(self.subspace.lift, search.basis_aic)
        # The search scores a subset of a large table, so the score is scaled to all training rows.
        return EmbeddedCandidate(
            model=embedded.model,
            refit=embedded.refit,
            selection_score=embedded.selection_score * len(self.training) / search.num_rows,
            training=candidate.training,
            description=candidate.description,
            refit_gain_nats=candidate.refit_gain_nats,
            subspace_candidate=candidate,
        )

    def with_rows(self, rows: Float[np.ndarray, "rows new_dim"], names: list[str | int]) -> Table:
        """Return a table of the same samples with other columns, and with no candidates."""
        return dataclasses.replace(self, rows=rows, names=names, known_scores=None)

    def new_rng(self) -> np.random.Generator:
        """Return a copy of `rng`, so that an estimator's draws do not depend on the others."""
        return copy.deepcopy(self.rng)

    def shared[Result](self, function: Callable[..., Result], *args: Hashable) -> Result:
        """Return `function(self, *args)`, which is cached for all the estimators."""
        if (function, args) not in self._cache:
            self._cache[function, args] = function(self, *args)
        return self._cache[function, args]

    def held_out_log_densities(self, name: str) -> Float[np.ndarray, " held_out_rows"]:
        """Return the log density of the candidate `name` at `sigma=0` for each held-out row."""
        return self.shared(_compute_held_out_log_densities, name)

    def as_prior(self, model: Model, name: str = "model") -> AbstractPrior:
        """Convert a candidate's `model` to a prior. Error messages refer to it as `name`.

        Raises:
            ValueError: If `model` does not match the shape of a row, `log_density` or
                `sigma_range`.
        """
        prior = as_prior(model, self.sigma_range, is_log_density=self.log_density)
        shape = self.rows.shape[1:]
        if prior.shape not in (None, shape):
            raise ValueError(f"{name} takes points of shape {prior.shape}, not the data's {shape}.")
        if self.log_density and not prior.has_log_density:
            raise ValueError(
                f"log_density=True, but {name} has no log density. Use an EnergyMLP, for example."
            )
        low, high = self.sigma_range
        model_low, model_high = prior.sigma_range
        is_single_level = low == high and model_low == model_high
        if not (is_single_level or model_low <= low <= high <= model_high):
            raise ValueError(
                f"{name} covers sigma from {model_low:g} to {model_high:g}, but sigma is "
                f"{low, high}. Build it with sigma={low, high}."
            )
        return prior

    def _is_density(self, prior: AbstractPrior) -> bool:
        return not self.has_noise and prior.is_normalized and prior.can_sample


def _fit_training_marginals(table: Table) -> Marginals:
    return fit_marginals(table.training)


def _compute_held_out_log_densities(table: Table, name: str) -> np.ndarray:
    return compute_log_densities(table.candidates[name].model, table.held_out)


@dataclasses.dataclass(frozen=True, eq=False)
class Candidate:
    """A model that an estimator proposes.

    Attributes:
        model: A prior, or a module that maps a point to its score. If `Table.log_density` is true,
            the module returns a log density instead. Over a range of noise levels, it is called as
            `model(x, sigma)`.
        refit: Returns the model fitted to the held-out rows too. It is called if the candidate is
            selected.
        selection_score: Among the candidates that the held-out rows cannot distinguish, the one
            with the lowest score is preferred. The scale is that of the Akaike information
            criterion on the training rows.
        training: The history of a network's training.
        description: A short description of the model, for `FitHistory`.
        refit_gain_nats: The expected gain per row if `refit` improves the model beyond the effect
            of the additional rows. Selection adds it to the held-out log densities.
    """

    model: Model
    refit: Callable[[], Model] | None = None
    selection_score: float = math.inf
    training: EarlyStoppingHistory | None = None
    description: str = ""
    refit_gain_nats: float = 0.0

    def refitted(self) -> Model:
        """Return the result of `refit`, or `model` if there is no `refit`."""
        return self.refit() if self.refit else self.model

    def wrapped(self, wrap: Callable[[Model], Model], added_aic: float) -> Candidate:
        """Apply `wrap` to the model and its refit, and add `added_aic` to `selection_score`."""
        return Candidate(
            model=wrap(self.model),
            refit=(lambda: wrap(self.refitted())) if self.refit else None,
            selection_score=self.selection_score + added_aic,
            training=self.training,
            description=self.description,
            refit_gain_nats=self.refit_gain_nats,
        )


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class EmbeddedCandidate(Candidate):
    """A candidate that was fitted to `Table.subspace`, and embedded in the data's coordinates.

    Attributes:
        subspace_candidate: The same candidate in the coordinates of the subspace.
    """

    subspace_candidate: Candidate


class AbstractEstimator(eqx.Module):
    """A method that learns a score from a table. Pass a list of them to `fit` as `estimators`.

    Attributes:
        name: The estimator's name in `FitHistory`.
        in_subspace: Whether the estimator receives `Table.subspace`, whose rows are centered and of
            about unit scale. Otherwise it receives the data's columns.
        takes_noise: Whether the estimator also runs when `sigma` is above 0.

    Examples:
        >>> class Independent(sj.AbstractEstimator):
        ...     name = "independent"
        ...
        ...     def __call__(self, key, table):
        ...         mean, variances = table.training.mean(0), table.training.var(0)
        ...         return sj.Candidate(sj.GaussianMixture([1], [mean], [np.diag(variances)]))
        >>> sj.fit(key, jax.random.normal(key, (99, 2)), estimators=[Independent()])[1].weights
        {'independent': 1.0}
    """

    name: eqx.AbstractVar[str]
    in_subspace = False
    takes_noise = True

    @abc.abstractmethod
    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        """Fit a model to `table.training`, or return `None` if the method does not apply."""

    def propose(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        """Run the estimator, and return its candidate in the coordinates of `table`."""
        if table.has_noise and not self.takes_noise:
            return None
        if not self.in_subspace:
            return self(key, table)
        candidate = self(key, table.subspace)
        return None if candidate is None else table.embed(candidate)
