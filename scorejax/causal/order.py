"""`causal_order`, and the confidence in the direction of each edge."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, PRNGKeyArray
from scipy import special, stats
from threadpoolctl import threadpool_limits

from scorejax._arrays import make_numpy_rng
from scorejax._checks import require_concrete
from scorejax._types import TableLike
from scorejax.causal.regression import Mechanism
from scorejax.causal.search import Graph, GraphSearch, Parents, list_edges
from scorejax.fitting.preprocessing import dequantize_ties, resolve_repeats
from scorejax.fitting.validation import as_float_table, read_table

_NO_DENSITY_REMEDY = (
    "causal_order needs continuous columns, each with independent noise. Remove these from data."
)


@dataclass(frozen=True)
class _Settings:
    """The limits and thresholds of `causal_order`."""

    min_rows: int = 50
    max_rows: int = 50_000
    max_columns: int = 200
    max_initial_rows: int = 2000  # A first search on these gives the start for a longer table.
    min_decided_confidence: float = 0.95
    # This accounts for the selection of bandwidths, which the variance over the rows does not.
    min_standard_error_nats: float = 2.0
    heteroscedasticity_threshold_nats: float = 9.0  # A negative log p-value.


_SETTINGS = _Settings()


class Edge(NamedTuple):
    """A direct effect, and the confidence in its direction, from 0.5 for no preference to 1."""

    cause: Hashable
    effect: Hashable
    confidence: float


@dataclass(frozen=True, repr=False)
class CausalOrder:
    """The result of `causal_order`. Print it for a summary.

    Attributes:
        names: The name of each column, or its index if the data has no names.
        order: The `names`, with each cause before its effects. The relative order of columns that
            no path connects is arbitrary.
        confidence: For each entry of `order`, the minimum confidence of that column's edges.
        graph: `graph[i, j]` is whether column `i` has a direct effect on column `j`.
        edges: The direct effects, by column name.
        undecided: The `edges` whose confidence is below 0.95, so that their direction is unknown.
        not_additive: The columns whose noise scale depends on their causes, which violates the
            assumptions. Their edges have a confidence of 0.5.
        is_linear_gaussian: Whether every effect is linear and all noise is Gaussian. Then only the
            directions that follow from a common effect are identifiable.
    """

    names: tuple[Hashable, ...]
    order: tuple[Hashable, ...]
    confidence: Float[np.ndarray, " dim"]
    graph: Bool[np.ndarray, "dim dim"]
    edges: tuple[Edge, ...]
    undecided: tuple[Edge, ...]
    not_additive: tuple[Hashable, ...]
    is_linear_gaussian: bool

    def __repr__(self) -> str:
        if not self.edges:
            return "No column depends on another, so every order is valid."
        lines = [f"Causes first: {', '.join(map(str, self.order))}."]
        for edge in self.edges:
            arrow = "--" if edge in self.undecided else "->"
            lines.append(f"  {edge.cause} {arrow} {edge.effect} (confidence {edge.confidence:.0%})")
        if self.undecided:
            reason = ", because it is linear and Gaussian" if self.is_linear_gaussian else ""
            lines.append(f"The data does not identify the direction of edges marked --{reason}.")
        if self.not_additive:
            lines.append(
                f"The noise of {', '.join(map(str, self.not_additive))} is not additive. Look for "
                "a hidden cause, or take logarithms of positive columns."
            )
        lines.append(
            "This assumes no hidden common cause, no cycle and no selection of rows. None of these "
            "is tested, and each can give a confident edge that is wrong."
        )
        return "\n".join(lines)


def causal_order(key: PRNGKeyArray, data: TableLike) -> CausalOrder:
    """Order the columns of a table from causes to effects, and estimate their causal graph.

    The model is an additive noise model (Peters et al., 2014): each column is a function of its
    causes plus independent noise, with no cycle and no hidden common cause. The method is
    Gaussian-process regression of each column on its parents, with a greedy search for the order
    that has the highest marginal likelihood. It runs in NumPy, and estimates neither the score nor
    the Hessian of the density. The result does not depend on the columns' units or origins.

    Args:
        key: The key that shuffles the rows.
        data: A table in any form that `fit` takes, with at most 200 columns and at least 50 rows.
            At most 50,000 rows are used.

    Raises:
        TypeError: Under `jit` or `vmap`.
        ValueError: If a column is discrete, or is a linear function of the others.

    Examples:
        >>> rain, noise = jax.random.normal(key, (2, 500))
        >>> sj.causal_order(key, {"harvest": noise - rain**2, "rain": rain}).order
        ('rain', 'harvest')
    """
    require_concrete("causal_order", (key, data))
    values, labels = as_float_table(data)
    if len(values) < _SETTINGS.min_rows or values.shape[1] > _SETTINGS.max_columns:
        raise ValueError(
            f"causal_order takes at least {_SETTINGS.min_rows} rows and at most "
            f"{_SETTINGS.max_columns} columns, but data has shape {values.shape}."
        )
    rows = read_table(data, 0, _NO_DENSITY_REMEDY, is_host_only=True).rows
    rng = make_numpy_rng(key)
    rows = rng.permutation(resolve_repeats(rng, rows))[: _SETTINGS.max_rows]
    dequantize_ties(rng, rows)
    rows = (rows - rows.mean(0)) / rows.std(0)

    with threadpool_limits(1, "blas"):  # On small matrices, more threads only add synchronization.
        search = GraphSearch(rows[: _SETTINGS.max_initial_rows])
        graph = search.optimize_graph(search.build_graph(search.find_initial_order()))
        if len(rows) > _SETTINGS.max_initial_rows:
            search = GraphSearch(rows)
            graph = search.optimize_graph(search.build_graph(list(graph)))
        return _summarize_graph(search, graph, tuple(labels or range(rows.shape[1])))


def _summarize_graph(search: GraphSearch, graph: Graph, names: tuple[Hashable, ...]) -> CausalOrder:
    """Test the noise of each column and the direction of each edge of `graph`."""
    mechanisms = {column: search.fit_column(column, parents) for column, parents in graph.items()}
    not_additive = [
        column
        for column, parents in graph.items()
        if _is_heteroscedastic(search, mechanisms[column].residuals, parents)
    ]
    edges = []
    adjacency = np.zeros((len(names), len(names)), bool)
    min_confidences = np.ones(len(names))
    for cause, effect in list_edges(graph):
        confidence = 0.5
        if cause not in not_additive and effect not in not_additive:
            confidence = _compute_confidence(search, graph, mechanisms, cause, effect)
        edges.append(Edge(names[cause], names[effect], confidence))
        adjacency[cause, effect] = True
        np.minimum.at(min_confidences, [cause, effect], confidence)
    return CausalOrder(
        names=names,
        order=tuple(names[column] for column in graph),
        confidence=min_confidences[list(graph)],
        graph=adjacency,
        edges=tuple(edges),
        undecided=tuple(e for e in edges if e.confidence < _SETTINGS.min_decided_confidence),
        not_additive=tuple(names[column] for column in not_additive),
        is_linear_gaussian=all(mechanism.is_linear_gaussian for mechanism in mechanisms.values()),
    )


def _compute_confidence(
    search: GraphSearch, graph: Graph, mechanisms: dict[int, Mechanism], cause: int, effect: int
) -> float:
    """Apply the test of Vuong (1989) against the best graph in which `effect` precedes `cause`."""
    alternative = search.reverse_edge(graph, cause, effect)
    log_ratios = np.zeros(len(search.rows))
    for column in graph:
        if graph[column] != alternative[column]:
            other = search.fit_column(column, alternative[column])
            log_ratios += mechanisms[column].log_likelihoods - other.log_likelihoods
    sampling_error = math.sqrt(len(log_ratios)) * log_ratios.std()
    standard_error = math.hypot(sampling_error, _SETTINGS.min_standard_error_nats)
    advantage = search.compute_evidence(graph) - search.compute_evidence(alternative)
    return float(special.ndtr(max(advantage, 0) / standard_error))


def _is_heteroscedastic(search: GraphSearch, residuals: np.ndarray, parents: Parents) -> bool:
    """Return whether the magnitude of `residuals` depends significantly on any of `parents`."""
    magnitude_ranks = stats.rankdata(abs(residuals - np.median(residuals)))
    significances = search.test_dependence(magnitude_ranks)[list(parents)]
    return significances.max(initial=0) > _SETTINGS.heteroscedasticity_threshold_nats
