"""Estimators that apply other estimators to groups of columns, or to transformed columns."""

from dataclasses import replace
from typing import NamedTuple

from jaxtyping import PRNGKeyArray

from scorejax.densities.bijectors import LinkBijector
from scorejax.densities.combined import ProductDensity
from scorejax.densities.transformed import TransformedDensity
from scorejax.fitting.batching import map_rows
from scorejax.fitting.estimator import AbstractEstimator, Candidate, Table
from scorejax.fitting.estimators.copula import CopulaEstimator, get_dependence
from scorejax.fitting.estimators.ica import SourcesEstimator
from scorejax.fitting.estimators.mixtures import (
    EnsembleEstimator,
    GaussianEstimator,
    MixtureEstimator,
)
from scorejax.fitting.estimators.student import EllipticalEstimator
from scorejax.fitting.statistics.marginals import make_support_link
from scorejax.priors.base import AbstractPrior

BASIC_ESTIMATORS = (
    GaussianEstimator(),
    CopulaEstimator(),
    EllipticalEstimator(),
    SourcesEstimator(),
    MixtureEstimator(),
    EnsembleEstimator(),
)


class GroupsEstimator(AbstractEstimator):
    """Splits the columns into independent groups, and selects each group's model by its AIC.

    Attributes:
        estimators: The estimators that are tried on each group.
        max_groups: The estimator returns no candidate for a table with more groups. All columns
            that are independent of every other count as one group.
        max_columns: It also returns none if a group has more columns, since fitting that group
            would repeat the work on the whole table.
    """

    name: str = "groups"
    estimators: tuple[AbstractEstimator, ...] = BASIC_ESTIMATORS
    max_groups: int = 16
    max_columns: int = 200

    takes_noise = False

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        components = get_dependence(table).groups
        groups = [tuple(columns.tolist()) for columns in components if len(columns) > 1]
        singletons = tuple(columns.item() for columns in components if len(columns) == 1)
        if singletons:
            groups.append(singletons)
        if not 2 <= len(groups) <= self.max_groups or max(map(len, components)) > self.max_columns:
            return None
        selected = []
        for group in groups:
            candidate = self._fit_group(key, table, group)
            if candidate is None:
                return None
            selected.append(candidate)

        def refit() -> ProductDensity:
            return ProductDensity(tuple(part.refitted() for part in selected), tuple(groups))

        sizes = ", ".join(str(len(group)) for group in groups)
        return Candidate(
            model=ProductDensity(tuple(part.model for part in selected), tuple(groups)),
            refit=refit,
            selection_score=sum(part.selection_score for part in selected),
            description=f"independent groups of {sizes} columns, each with a separate model",
        )

    def _fit_group(
        self, key: PRNGKeyArray, table: Table, columns: tuple[int, ...]
    ) -> Candidate | None:
        """Return the best candidate of `estimators` for these `columns` of `table`, if any."""
        group_table = table.with_rows(table.rows[:, columns], [table.names[i] for i in columns])
        candidates = (estimator.propose(key, group_table) for estimator in self.estimators)
        return min(filter(None, candidates), key=lambda c: c.selection_score, default=None)


class UnconstrainedEstimator(AbstractEstimator):
    """Applies an estimator to the logarithms of positive columns and the logits of bounded ones.

    It returns no candidate if no column is bounded, or if the columns are independent.

    Attributes:
        estimator: An estimator whose models are normalized.
    """

    estimator: AbstractEstimator
    name: str

    takes_noise = False

    def __init__(self, estimator: AbstractEstimator) -> None:
        self.estimator = estimator
        self.name = f"unconstrained {estimator.name}"

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        unconstrained = table.shared(unconstrain_table)
        if unconstrained is None:
            return None
        # An estimator stops early if it cannot beat these scores, so they are converted for it.
        for name, other in table.candidates.items():
            score = other.selection_score + 2 * unconstrained.log_determinant
            unconstrained.table.candidates[name] = replace(other, selection_score=score)
        candidate = self.estimator.propose(key, unconstrained.table)
        return None if candidate is None else unconstrained.embed(candidate)


class UnconstrainedTable(NamedTuple):
    """A table after `link`, and the total log determinant of `link` at the training rows."""

    table: Table
    link: LinkBijector
    log_determinant: float

    def embed(self, candidate: Candidate) -> Candidate:
        """Convert a `candidate` for `table` to the original columns."""

        def prepend_link(model: AbstractPrior) -> TransformedDensity:
            shape = self.table.rows.shape[1:]
            if isinstance(model, TransformedDensity):
                return TransformedDensity(model.base, (self.link, *model.bijectors), shape)
            return TransformedDensity(model, (self.link,), shape)

        candidate = candidate.wrapped(prepend_link, -2 * self.log_determinant)
        description = f"{candidate.description}; on the logarithms or logits of bounded columns"
        return replace(candidate, description=description)


def unconstrain_table(table: Table) -> UnconstrainedTable | None:
    """Map the bounded columns to the real line, unless there are none or all are independent."""
    if get_dependence(table).is_absent:
        return None
    # A skewed column is often fitted with a spurious bound, near which a joint model is far off.
    link = make_support_link(table.marginals.column_fits, table.training, estimated_bounds=False)
    if link is None:
        return None
    rows, log_determinants = map_rows(LinkBijector.__call__, link, table.rows, batch_size=1024)
    log_determinant = log_determinants[table.num_held_out :].sum()
    return UnconstrainedTable(table.with_rows(rows, table.names), link, log_determinant)
