"""A greedy search for an order of the columns, and for a few parents of each among earlier ones.

Each column has additive models of its location and its log scale, which are fast to fit.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from graphlib import TopologicalSorter
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

LOCATION, LOG_SCALE = range(2)  # The parameters of a column on which a parent can act.


@dataclass(frozen=True)
class _Settings:
    """The settings of the search."""

    max_candidate_parents: int = 40
    max_terms: int = 12  # Of one column's model.
    max_scoring_steps: int = 12
    max_reversal_cost: int = 3_000_000  # Rows times fits, after which no more edges are reversed.
    # The models are fitted with Student noise, so that they are robust to outliers.
    degrees_of_freedom: float = 8.0
    # The knots of a nonlinear term of the location, and of the log scale.
    knot_quantiles: tuple[tuple[float, ...], ...] = (
        (0.04, 0.2, 0.4, 0.6, 0.8, 0.96),
        (0.15, 0.5, 0.85),
    )
    knot_penalty_nats: float = 2.5  # One spurious nonlinear term in 500 gains this much per knot.


_SETTINGS = _Settings()


class Term(NamedTuple):
    """The additive effect of a `parent` on a column's `parameter`, `LOCATION` or `LOG_SCALE`."""

    parent: int
    parameter: int
    is_nonlinear: bool

    def linearize(self) -> Term:
        """Return the linear term with the same parent and parameter."""
        return self._replace(is_nonlinear=False)


type Terms = frozenset[Term]


class Node(NamedTuple):
    """The fitted model of one column.

    Attributes:
        score: The log likelihood with Student noise, less the penalties of `terms`.
        residuals: The standardized residual of each row.
    """

    terms: Terms
    score: float
    residuals: np.ndarray
    log_scales: np.ndarray


class Graph(NamedTuple):
    """A topological order, the model of each column, and their total penalized log likelihood."""

    order: list[int]
    nodes: list[Node]
    log_likelihood: float


def find_graph(
    rows: Float[np.ndarray, "rows dim"], dependence: Float[np.ndarray, "dim dim"]
) -> Graph:
    """Start from the better of two orders, and reverse edges while that raises the likelihood.

    Args:
        rows: The standardized samples.
        dependence: A test statistic for each pair of columns, which ranks the candidate parents.
    """
    models = _NodeModels(rows, dependence)
    orders = _order_by_spanning_tree(models), _order_hubs_first(models)
    starts = [(order, models.select_nodes(order, range(len(order)))) for order in orders]
    order, nodes = max(starts, key=lambda start: models.sum_scores(start[1]))

    max_fits = models.num_fits + _SETTINGS.max_reversal_cost // len(rows)
    has_improved = True
    while has_improved:
        has_improved = False
        for child, parent in _sort_edges(order, nodes):
            start = order.index(parent)
            stop = order.index(child) + 1
            # Move the child before the parent, or the parent after the child. These coincide if
            # the two are adjacent, and neither applies if the edge has been reversed already.
            for shift in (1, -1)[: max(stop - start - 1, 0)]:
                if models.num_fits > max_fits:
                    break
                trial = [*order[:start], *np.roll(order[start:stop], shift).tolist(), *order[stop:]]
                new_nodes = models.select_nodes(trial, range(start, stop))
                old_nodes = {column: nodes[column] for column in new_nodes}
                if models.sum_scores(new_nodes) > models.sum_scores(old_nodes) + 1:
                    order = trial
                    nodes |= new_nodes
                    has_improved = True
                    break
    return Graph(order, [nodes[column] for column in sorted(nodes)], models.sum_scores(nodes))


def _sort_edges(order: list[int], nodes: dict[int, Node]) -> list[tuple[int, int]]:
    """Return each `(child, parent)`, starting with children that may be hubs ordered too late."""
    edges = {(child, term.parent) for child, node in nodes.items() for term in node.terms}
    degrees = Counter(column for edge in edges for column in edge)
    return sorted(edges, key=lambda edge: (-degrees[edge[0]], edge[0], order.index(edge[1])))


def _order_by_spanning_tree(models: _NodeModels) -> list[int]:
    """Order each column after its most informative single parent that creates no cycle."""
    columns = range(models.dim)
    gains = {}
    for column in columns:
        for _, term in models.screen_terms(column, frozenset())[:6]:
            for child, parent in ((column, term.parent), (term.parent, column)):
                score = models.compute_score(child, models.select_node(child, [parent]).terms)
                gains[child, parent] = score - models.compute_score(child, frozenset())

    parents: dict[int, list[int]] = {column: [] for column in columns}
    for child, parent in sorted(gains, key=lambda edge: (-gains[edge], edge)):
        root = parent
        while parents[root]:
            root = parents[root][0]
        if not parents[child] and root != child and gains[child, parent] > 0:
            parents[child].append(parent)
    return list(TopologicalSorter(parents).static_order())


def _order_hubs_first(models: _NodeModels) -> list[int]:
    """Repeatedly append the column with the largest predicted gain for all remaining columns."""
    order = []
    remaining: dict[int, Terms] = dict.fromkeys(range(models.dim), frozenset())
    while remaining:
        total_gains = dict.fromkeys(remaining, 0.0)
        for child, terms in remaining.items():
            screened = models.screen_terms(child, terms)
            best_gains = {term.parent: gain for gain, term in reversed(screened)}
            for parent in best_gains.keys() & remaining:
                total_gains[parent] += max(best_gains[parent], 0)
        order.append(max(total_gains, key=total_gains.__getitem__))
        del remaining[order[-1]]
        remaining = {child: models.select_node(child, order).terms for child in remaining}
    return order


class _NodeModels:
    """The additive models of each column, which are fitted on demand and cached."""

    def __init__(self, rows: np.ndarray, dependence: np.ndarray) -> None:
        num_rows, self.dim = rows.shape
        self.num_fits = 0
        self._columns = np.ascontiguousarray(rows.T)
        num_candidates = min(_SETTINGS.max_candidate_parents, self.dim - 1)
        self._candidate_parents = np.argsort(np.eye(self.dim) - dependence, 1)[:, :num_candidates]
        self._edge_penalty = math.log(num_rows) / 2 + 2 * math.log(self.dim)
        clipped = np.clip(self._columns, -3.5, 3.5)
        saturated = clipped + 2 * np.tanh((self._columns - clipped) / 2)
        self._features = (
            _make_spline_basis(self._columns, _SETTINGS.knot_quantiles[LOCATION]),
            _make_spline_basis(saturated, _SETTINGS.knot_quantiles[LOG_SCALE]),
        )
        self.fit_node = cache(self._fit_node)
        self.compute_score = cache(self._compute_score)
        self.screen_terms = cache(self._screen_terms)

    def sum_scores(self, nodes: dict[int, Node]) -> float:
        """Return the sum of `compute_score` over `nodes`, whose keys are their columns."""
        return sum(self.compute_score(column, node.terms) for column, node in nodes.items())

    def select_nodes(self, order: list[int], indices: Iterable[int]) -> dict[int, Node]:
        """Select a model for the columns at these `indices` of `order`, given the earlier ones."""
        return {order[i]: self.select_node(order[i], order[:i]) for i in indices}

    def select_node(self, column: int, allowed_parents: Iterable[int]) -> Node:
        """Select the terms of `column` stepwise: add a screened term, or else simplify one."""
        allowed_parents = set(allowed_parents)
        node = self.fit_node(column, frozenset())
        while True:
            terms = node.terms
            screened = self.screen_terms(column, terms)
            additions = [term for _, term in screened if term.parent in allowed_parents]
            additions = additions[:2] if len(terms) < _SETTINGS.max_terms else []
            larger = [(terms - {term.linearize()}) | {term} for term in additions]
            best = self._select_best(column, [terms, *larger])
            if best is node:
                smaller = [terms - {term} for term in sorted(terms)]
                linearized = [(terms - {term}) | {term.linearize()} for term in sorted(terms)]
                best = self._select_best(column, [terms, *smaller, *linearized])
            if best is node:
                return node
            node = best

    def _select_best(self, column: int, options: list[Terms]) -> Node:
        return max((self.fit_node(column, terms) for terms in options), key=lambda node: node.score)

    def _get_penalty(self, term: Term) -> float:
        num_knots = len(_SETTINGS.knot_quantiles[term.parameter]) if term.is_nonlinear else 0
        return self._edge_penalty + _SETTINGS.knot_penalty_nats * num_knots

    def _make_design_matrix(self, terms: Terms, parameter: int) -> np.ndarray:
        """Return an intercept and the features of `parameter`, of shape `(features, rows)`."""
        blocks = [
            self._features[parameter][term.parent, : None if term.is_nonlinear else 1]
            for term in sorted(terms)
            if term.parameter == parameter
        ]
        return np.concatenate([np.ones_like(self._columns[:1]), *blocks])

    def _fit_node(self, column: int, terms: Terms) -> Node:
        """Fit `column` by Fisher scoring, alternating between the location and the log scale."""
        self.num_fits += 1
        dof = _SETTINGS.degrees_of_freedom
        y = self._columns[column]
        location_design = self._make_design_matrix(terms, LOCATION)
        scale_design = self._make_design_matrix(terms, LOG_SCALE)

        errors = y
        weights = 1 / (1 + y**2 / dof)
        log_scales = np.zeros(len(y))
        for step in range(_SETTINGS.max_scoring_steps):
            errors = y - _fit_least_squares(location_design, y, weights * np.exp(-2 * log_scales))
            if step == 0:  # The mean of `log |e|` is -0.6 for errors `e` of unit scale.
                log_errors = np.log(np.abs(errors) + 1e-3 * np.median(np.abs(errors)) + 1e-12)
                log_scales = _fit_least_squares(scale_design, log_errors + 0.6)
            squares = errors**2 * np.exp(-2 * log_scales)
            weights = (dof + 1) / (dof + squares)
            natural_gradients = (weights * squares - 1) * (dof + 3) / (2 * dof)
            update = _fit_least_squares(scale_design, natural_gradients)
            log_scales += update
            if step and update @ update < 0.5:  # The left side approximates the gain in nats.
                break
        residuals = errors * np.exp(-log_scales)
        log_likelihood = -np.sum(log_scales + (dof + 1) / 2 * np.log1p(residuals**2 / dof))
        score = log_likelihood - sum(map(self._get_penalty, terms))
        return Node(terms, score, residuals.astype(np.float32), log_scales.astype(np.float32))

    def _compute_score(self, column: int, terms: Terms) -> float:
        """Return the penalized log likelihood with any noise distribution, to compare orders.

        The entropy of the residuals is estimated from their spacings, as in Vasicek (1976).
        """
        node = self.fit_node(column, terms)
        residuals = np.sort(node.residuals.astype(float))
        num_rows = len(residuals)
        radius = round(num_rows**0.5 / 2)
        lower = np.maximum(np.arange(num_rows) - radius, 0)
        upper = np.minimum(np.arange(num_rows) + radius, num_rows - 1)
        spacings = (residuals[upper] - residuals[lower]) * num_rows / (upper - lower)
        log_likelihood = -np.log(spacings + 1e-12).sum() - node.log_scales.sum(dtype=float)
        return log_likelihood - sum(map(self._get_penalty, terms))

    def _screen_terms(self, column: int, terms: Terms) -> list[tuple[float, Term]]:
        """Return the new terms that Rao's score test predicts to gain over half their penalty.

        Each item is a predicted gain net of the penalty and its term, in decreasing order.
        """
        dof = _SETTINGS.degrees_of_freedom
        node = self.fit_node(column, terms)
        parents = self._candidate_parents[column]
        influences = (dof + 1) / (dof + node.residuals**2) * node.residuals
        gradients = influences, influences * node.residuals - 1
        sensitivities = np.exp(node.log_scales.min() - node.log_scales), np.ones_like(influences)
        screened = []
        for parameter in (LOCATION, LOG_SCALE):
            features = self._features[parameter][parents]
            gains = _predict_gains(features, gradients[parameter], sensitivities[parameter])
            for parent, (linear_gain, nonlinear_gain) in zip(parents.tolist(), gains, strict=True):
                nonlinear = Term(parent, parameter, is_nonlinear=True)
                for gain, term in (linear_gain, nonlinear.linearize()), (nonlinear_gain, nonlinear):
                    penalty = self._get_penalty(term)
                    if gain > penalty / 2 and terms.isdisjoint({term, nonlinear}):
                        screened.append((gain - penalty, term))
        return sorted(screened, reverse=True)


def _predict_gains(
    features: np.ndarray, gradients: np.ndarray, sensitivities: np.ndarray
) -> np.ndarray:
    """Return the score test's gain in nats from each parent's linear feature, and from all of them.

    Args:
        features: Of shape `(parents, features, rows)`.
        gradients: The derivative of each row's log likelihood by its standardized parameter.
        sensitivities: The derivative of that standardized parameter by the modeled one.
    """
    features = features * sensitivities
    intercepts = features @ sensitivities / (sensitivities @ sensitivities)
    features -= intercepts[..., None] * sensitivities
    information = (features @ features.mT).astype(float)
    information += (1e-5 * information + 1e-20) * np.eye(information.shape[1])
    whitened = np.linalg.solve(np.linalg.cholesky(information), (features @ gradients)[..., None])
    return np.cumsum(whitened[..., 0] ** 2, 1)[:, [0, -1]] / (2 * gradients.var())


def _make_spline_basis(columns: np.ndarray, knot_quantiles: tuple[float, ...]) -> np.ndarray:
    """Return orthogonal features of each column: itself, then a multiquadric at each knot."""
    knots = np.quantile(columns, knot_quantiles, axis=1).T[..., None]
    features = np.concatenate([columns[:, None], np.hypot(columns[:, None] - knots, 0.7)], 1)
    features = np.linalg.qr((features - features.mean(2, keepdims=True)).mT)[0].mT
    return np.ascontiguousarray(features * columns.shape[1] ** 0.5, np.float32)


def _fit_least_squares(
    design: np.ndarray, target: np.ndarray, weights: np.ndarray | int = 1
) -> np.ndarray:
    """Return the fitted values of `target`, for a `design` of shape `(features, rows)`."""
    weighted = design * weights
    gram = weighted @ design.T
    gram[np.diag_indices(len(gram))] *= 1 + 1e-9
    return np.linalg.solve(gram, weighted @ target) @ design
