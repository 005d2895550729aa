"""A greedy search for the order of the columns, and their parents, with the highest evidence."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from scipy import special, stats

from scorejax.causal.regression import Mechanism, fit_mechanism

type Parents = frozenset[int]
type Graph = dict[int, Parents]  # The keys are in causal order.


@dataclass(frozen=True)
class _Settings:
    """The settings of the search, tuned on benchmarks/causal/order.py with seeds from 100."""

    # The negative log p-values above which a new parent, or a nonlinear function, is fitted.
    parent_threshold_nats: float = 7.0
    nonlinearity_threshold_nats: float = 4.0
    num_rank_features: int = 6
    max_trial_parents: int = 3  # At each step of the forward selection.
    max_parents: int = 10
    # A larger set of parents is updated in place of being reselected, and ends a chain of edges.
    max_reselected_parents: int = 3
    max_fits_per_column: int = 150  # After these, each reversal tries only one order.
    max_detour_loss_nats: float = 12.0  # The search passes through a graph that is this much worse.
    min_gain_nats: float = 1e-3


_SETTINGS = _Settings()


class _NodeScore(NamedTuple):
    """A mechanism's penalized evidence, and the further parents to try, by increasing p-value."""

    evidence: float
    candidate_parents: list[int]


class GraphSearch:
    """The moves between causal graphs on standardized `rows`, with a cache of fitted mechanisms."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows
        self._dim = rows.shape[1]
        self._features = np.array([_make_rank_features(column) for column in rows.T], np.float32)
        self._score_node = cache(self._compute_node_score)
        self._select_parents = cache(self._run_stepwise_selection)

    def fit_column(self, column: int, parents: Parents) -> Mechanism:
        """Regress `column` on `parents`."""

        def detect_nonlinearity(residuals: np.ndarray) -> bool:
            significances = self.test_dependence(residuals, parents)[list(parents)]
            threshold = _SETTINGS.nonlinearity_threshold_nats + math.log(len(parents))
            return significances.max() > threshold

        y = self.rows[:, column]
        return fit_mechanism(y, self.rows[:, sorted(parents)], detect_nonlinearity)

    def compute_evidence(self, graph: Graph) -> float:
        """Return the log marginal likelihood of `graph`, less the penalties of its edges."""
        return math.fsum(self._score_node(*node).evidence for node in graph.items())

    def find_initial_order(self) -> list[int]:
        """Return a topological order of a graph that grows by the best edge that makes no cycle."""
        graph: Graph = dict.fromkeys(range(self._dim), frozenset())
        has_path = np.eye(self._dim, dtype=bool)
        while True:
            additions = []
            for column, parents in graph.items():
                allowed = frozenset(np.flatnonzero(~has_path[column]).tolist())
                for gain, parent in self._evaluate_new_parents(column, parents, allowed):
                    additions.append((gain, parent, column))
            if not additions:
                return np.argsort(has_path.sum(0), kind="stable").tolist()
            _, parent, column = max(additions)
            graph[column] |= {parent}
            has_path |= np.outer(has_path[:, parent], has_path[column])

    def build_graph(self, order: list[int], previous: Graph | None = None) -> Graph:
        """Select parents that agree with `order`. Large parent sets start from `previous`."""
        graph: Graph = {}
        for column in order:
            allowed = frozenset(graph)
            initial = frozenset()
            if previous and len(previous[column]) > _SETTINGS.max_reselected_parents:
                initial = previous[column] & allowed
            graph[column] = self._select_parents(column, allowed, initial)
        return graph

    def optimize_graph(self, graph: Graph) -> Graph:
        """Reverse edges of `graph` while that raises the evidence."""
        has_improved = True
        while has_improved:
            has_improved = False
            for cause, effect in list_edges(graph):
                if cause not in graph[effect]:
                    continue
                trial = self._reverse_with_lookahead(graph, cause, effect)
                gain = self.compute_evidence(trial) - self.compute_evidence(graph)
                if gain > _SETTINGS.min_gain_nats:
                    graph = trial
                    has_improved = True
        return graph

    def reverse_edge(self, graph: Graph, cause: int, effect: int) -> Graph:
        """Return the best graph found near `graph` in which `effect` precedes `cause`."""
        # In a chain that fits in both directions, the edges into `cause` must be reversed first.
        chain = [effect, cause]
        while len(graph[chain[-1]]) <= _SETTINGS.max_reselected_parents:
            unshared_parents = graph[chain[-1]] - graph[chain[-2]]
            if not unshared_parents:
                break
            chain.append(max(unshared_parents, key=list(graph).index))
        min_evidence = self.compute_evidence(graph) - _SETTINGS.max_detour_loss_nats
        reversed_chain = graph
        for parent, child in pairwise(reversed(chain)):
            trial = self._reorder(reversed_chain, parent, child)
            if child == effect or self.compute_evidence(trial) > min_evidence:
                reversed_chain = trial
        return max(self._reorder(graph, cause, effect), reversed_chain, key=self.compute_evidence)

    def test_dependence(self, values: np.ndarray, interacting: Iterable[int] = ()) -> np.ndarray:
        """Return the negative log p-value that `values` are uncorrelated with each column's ranks.

        It is the most significant of three score tests: for a monotonic effect, for a smooth
        effect, and for an interaction with the `interacting` columns.
        """
        factors = np.vstack([np.ones(len(values)), *self._features[list(interacting), :2]])
        products = np.clip((values - values.mean()) / values.std(), -4, 4) * factors
        products = (products / products.std(1, keepdims=True)).astype(np.float32)
        squares = (self._features.reshape(-1, len(values)) @ products.T).astype(float) ** 2
        squares = squares.reshape(self._dim, _SETTINGS.num_rank_features, -1)
        # Wilson-Hilferty normal scores stay finite where a chi-squared tail would underflow.
        z_scores = []
        for terms in (squares[:, :1, :1], squares[:, :, :1], squares[:, :3]):
            variance = 2 / (9 * terms[0].size)
            z_scores.append((np.cbrt(terms.mean((1, 2))) - 1 + variance) / math.sqrt(variance))
        return -special.log_ndtr(-np.stack(z_scores).max(0))

    @property
    def _is_within_budget(self) -> bool:
        return self._score_node.cache_info().currsize < _SETTINGS.max_fits_per_column * self._dim

    def _reverse_with_lookahead(self, graph: Graph, cause: int, effect: int) -> Graph:
        """Reverse an edge, and if the result nearly ties with `graph`, an adjacent edge too."""
        trial = self.reverse_edge(graph, cause, effect)
        gain = self.compute_evidence(trial) - self.compute_evidence(graph)
        is_near_tie = -_SETTINGS.max_detour_loss_nats < gain < _SETTINGS.min_gain_nats
        if not (is_near_tie and self._is_within_budget):
            return trial
        adjacent = [edge for edge in list_edges(trial) if (cause in edge) != (effect in edge)]
        successors = (self.reverse_edge(trial, *edge) for edge in adjacent)
        return max(successors, key=self.compute_evidence, default=trial)

    def _reorder(self, graph: Graph, cause: int, effect: int) -> Graph:
        """Return the best graph among a few orders in which `effect` precedes `cause`."""
        if list(graph).index(effect) < list(graph).index(cause):
            return graph
        max_orders = None if self._is_within_budget else 1
        orders = islice(_generate_reversed_orders(graph, cause, effect), max_orders)
        return max((self.build_graph(order, graph) for order in orders), key=self.compute_evidence)

    def _run_stepwise_selection(self, column: int, allowed: Parents, parents: Parents) -> Parents:
        """Add the best `allowed` parent while one raises the evidence, then eliminate backwards."""
        while additions := self._evaluate_new_parents(column, parents, allowed):
            _, parent = max(additions)
            parents |= {parent}
        while True:
            options = [parents, *(parents - {parent} for parent in parents)]
            best = max(options, key=lambda option: self._score_node(column, option).evidence)
            if best == parents:
                return parents
            parents = best

    def _evaluate_new_parents(
        self, column: int, parents: Parents, allowed: Parents
    ) -> list[tuple[float, int]]:
        """Return `(gain, parent)` for the screened new parents that raise the evidence."""
        evidence, candidates = self._score_node(column, parents)
        candidates = [parent for parent in candidates if parent in allowed]
        additions = [
            (self._score_node(column, parents | {parent}).evidence - evidence, parent)
            for parent in candidates[: _SETTINGS.max_trial_parents]
        ]
        return [(gain, parent) for gain, parent in additions if gain > 0]

    def _compute_node_score(self, column: int, parents: Parents) -> _NodeScore:
        mechanism = self.fit_column(column, parents)
        # Prior odds of `dim` to 1 against an edge keep spurious edges rare among many columns.
        evidence = mechanism.evidence - math.log(self._dim) * len(parents)
        if len(parents) >= _SETTINGS.max_parents:
            return _NodeScore(evidence, [])
        significances = self.test_dependence(mechanism.residuals, parents)
        significances[[column, *parents]] = 0
        num_candidates = np.sum(significances > _SETTINGS.parent_threshold_nats)
        return _NodeScore(evidence, np.argsort(-significances)[:num_candidates].tolist())


def list_edges(graph: Graph) -> list[tuple[int, int]]:
    """Return each edge of `graph` as `(cause, effect)`, in causal order."""
    return [(cause, effect) for cause in graph for effect in graph if cause in graph[effect]]


def _generate_reversed_orders(graph: Graph, cause: int, effect: int) -> Iterator[list[int]]:
    """Yield orders close to that of `graph` in which `effect` immediately precedes `cause`."""
    order = list(graph)
    start = order.index(cause)
    end = order.index(effect)
    between = order[start + 1 : end]
    ancestors = {effect}
    for column in reversed(between):
        if any(column in graph[ancestor] for ancestor in ancestors):
            ancestors.add(column)
    descendants = {cause}
    for column in between:
        if graph[column] & descendants:
            descendants.add(column)
    # Move the effect earlier with its ancestors, or alone. Then move the cause later alone, or with
    # its descendants.
    for preceding in (ancestors, set(), set(between), set(between) - descendants):
        before = [column for column in between if column in preceding]
        after = [column for column in between if column not in preceding]
        yield [*order[:start], *before, effect, cause, *after, *order[end + 1 :]]


def _make_rank_features(column: np.ndarray) -> np.ndarray:
    """Return orthonormal, centered functions of the ranks: the normal scores, then cosines."""
    ranks = stats.rankdata(column) / (len(column) + 1)
    cosines = np.cos(np.pi * ranks[:, None] * np.arange(2, _SETTINGS.num_rank_features + 1))
    return np.linalg.qr(np.c_[np.ones(len(ranks)), special.ndtri(ranks), cosines])[0].T[1:]
