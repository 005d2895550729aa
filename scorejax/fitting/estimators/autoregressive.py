"""The estimator of sparse autoregressive densities, in which each column has a few parents."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from scipy import stats

from scorejax._arrays import to_device
from scorejax._loop import map_in_threads
from scorejax.densities.bijectors import AutoregressiveBijector
from scorejax.densities.transformed import StandardNormal, TransformedDensity
from scorejax.fitting.estimator import AbstractEstimator, Candidate, Table
from scorejax.fitting.estimators.copula import get_dependence
from scorejax.fitting.statistics.dag_search import LOCATION, LOG_SCALE, Graph, Node, find_graph
from scorejax.fitting.statistics.marginals import estimate_location_scale, fit_marginals
from scorejax.fitting.statistics.regression import ConditionalFit, train_conditional

_MAX_DESCRIBED_COLUMNS = 8


@dataclass(frozen=True)
class _Settings:
    """The settings of `ConditionalsEstimator` that are not its attributes."""

    min_rows: int = 50
    max_search_rows: int = 4000
    max_training_entries: int = 400_000  # Rows times columns.
    # The networks rarely gain more per row over the search's additive models than this, times the
    # square root of the number of columns that have parents.
    max_network_gain_nats: float = 0.1


_SETTINGS = _Settings()

_train_conditional = eqx.filter_jit(train_conditional)


class _Inputs(NamedTuple):
    """The input columns of a node's two networks, and whether each network is nonlinear."""

    columns: tuple[list[int], list[int]]
    is_nonlinear: tuple[bool, bool]


class ConditionalsEstimator(AbstractEstimator):
    """Models each column given a few earlier ones. It suits funnels, chains and hierarchies.

    A greedy search selects the order and the parents. Two small GELU networks predict the location
    and the scale of each column, and a univariate distribution is fitted to its residuals.

    Attributes:
        width: The number of hidden units in each network.
        max_columns: The estimator returns no candidate for a table with more columns.
    """

    name: str = "conditionals"
    width: int = 14
    max_columns: int = 200

    takes_noise = False

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        num_rows, dim = table.training.shape
        if dim > self.max_columns or num_rows < _SETTINGS.min_rows:
            return None
        dependence = get_dependence(table)
        if dependence.is_absent:
            return None
        origin, scales = estimate_location_scale(table.training)
        log_scale_sum = np.log(scales).sum()
        u = (table.rows[-(_SETTINGS.max_training_entries // dim) :] - origin) / scales
        is_training = np.arange(len(u)) >= len(u) - num_rows
        search_rows = u[is_training][: _SETTINGS.max_search_rows]
        graph = find_graph(search_rows, dependence.statistics)

        # Skip the training if its best expected result would still lose to another candidate.
        num_children = sum(bool(node.terms) for node in graph.nodes)
        mean_log_likelihood = graph.log_likelihood / len(search_rows) - log_scale_sum
        max_gain = _SETTINGS.max_network_gain_nats * num_children**0.5
        min_aic = -2 * num_rows * (mean_log_likelihood + max_gain)
        if not num_children or any(c.selection_score < min_aic for c in table.candidates.values()):
            return None
        inputs = [_select_inputs(node) for node in graph.nodes]
        parents = _pad_parents(inputs)

        def fit_model(is_used: np.ndarray) -> tuple[TransformedDensity, float]:
            """Return the model of the rows in the mask `is_used`, and its AIC per row."""
            fits = self._train_networks(key, graph, inputs, u, is_used, -origin / scales)
            residuals = np.asarray(fits.residuals).T[is_used]
            marginals = fit_marginals(residuals, allow_bounds=False)
            limits = u[is_used].min(0), u[is_used].max(0)
            bijector = AutoregressiveBijector(
                jax.tree.map(to_device, fits.networks),
                to_device(parents, int),
                to_device(graph.order, int),
                *map(to_device, (origin, scales, limits)),
            )
            model = TransformedDensity(
                StandardNormal((dim,)), (bijector, *marginals.bijectors), (dim,)
            )
            # `marginals.aic` already counts the two intercepts of each column.
            num_parameters = fits.size.sum() - 2 * num_children
            aic = marginals.aic + 2 * num_parameters + 2 * np.sum(fits.log_scales @ is_used)
            return model, float(aic / is_used.sum() + 2 * log_scale_sum)

        model, aic_per_row = fit_model(is_training)
        structure = _describe_graph(graph, table.names)
        return Candidate(
            model=model,
            refit=lambda: fit_model(np.ones_like(is_training))[0],
            selection_score=aic_per_row * num_rows,
            description=f"each column given a few others, by GELU networks: {structure}",
        )

    def _train_networks(
        self,
        key: PRNGKeyArray,
        graph: Graph,
        inputs: list[_Inputs],
        u: np.ndarray,
        is_used: np.ndarray,
        data_zeros: np.ndarray,
    ) -> ConditionalFit:
        """Return the fits of all columns of `u`, stacked in float64 NumPy arrays.

        `data_zeros` contains the value of `u` at which each column of the data is zero.
        """
        parents = _pad_parents(inputs)
        padded = np.c_[u, np.zeros(len(u))]

        def train_column(column: int) -> ConditionalFit:
            # These degrees of freedom approximately match the kurtosis of the search's residuals.
            kurtosis = stats.kurtosis(graph.nodes[column].residuals.astype(float))
            fit = _train_conditional(
                key,
                to_device(u[:, column]),
                to_device(padded[:, parents[column]].swapaxes(0, 1)),
                is_curved=to_device(inputs[column].is_nonlinear, bool),
                weights=to_device(is_used),
                degrees=to_device(3 + 6 / max(kurtosis, 0.06)),
                width=self.width,
            )
            fit = jax.device_get(fit)
            if inputs[column].columns[LOCATION]:
                return fit
            return _snap_location(fit, data_zeros[column], is_used)

        children = [column for column, node in enumerate(graph.nodes) if node.terms]
        child_fits = map_in_threads(train_column, [(column,) for column in children])
        zero_fit = jax.tree.map(np.zeros_like, child_fits[0])
        fits = [zero_fit._replace(residuals=values) for values in u.T]
        for column, fit in zip(children, child_fits, strict=True):
            fits[column] = fit
        return jax.tree.map(lambda *leaves: np.array(leaves, float), *fits)


def _snap_location(fit: ConditionalFit, value: float, is_used: np.ndarray) -> ConditionalFit:
    """Set the constant location of `fit` to `value`, if BIC prefers that to estimating it.

    In the neck of a funnel, a tiny error in the location dominates the error of the score.
    """
    location, log_scale = fit.networks.intercept
    shifts = (location - value) * np.exp(-np.asarray(fit.log_scales, float))
    if shifts**2 @ is_used > np.log(is_used.sum()):
        return fit
    networks = replace(fit.networks, intercept=np.r_[value, log_scale])
    return fit._replace(networks=networks, residuals=fit.residuals + shifts)


def _select_inputs(node: Node) -> _Inputs:
    """Return the inputs of the networks of `node`, with those of nonlinear terms first.

    The search cannot detect interactions, but in a hierarchical model the scale determines the
    shrinkage of the location. So if both have parents, the location is a nonlinear function of all.
    """
    terms = sorted(node.terms, key=lambda t: (not t.is_nonlinear, -t.parameter, t.parent))
    location_terms = [term for term in terms if term.parameter == LOCATION]
    scale_terms = [term for term in terms if term.parameter == LOG_SCALE]
    all_parents = list(dict.fromkeys(term.parent for term in terms))
    scale_parents = list(dict.fromkeys(term.parent for term in scale_terms))
    is_scale_nonlinear = any(term.is_nonlinear for term in scale_terms)
    if not location_terms:
        return _Inputs(([], scale_parents), (False, is_scale_nonlinear))
    is_location_nonlinear = bool(scale_terms) or any(term.is_nonlinear for term in location_terms)
    return _Inputs((all_parents, scale_parents), (is_location_nonlinear, is_scale_nonlinear))


def _pad_parents(inputs: list[_Inputs]) -> np.ndarray:
    """Return the input columns in an array of shape `(dim, 2, length)`, padded with `dim`."""
    dim = len(inputs)
    lists = [columns for node_inputs in inputs for columns in node_inputs.columns]
    length = max(map(len, lists))
    padded = [columns + [dim] * (length - len(columns)) for columns in lists]
    return np.reshape(padded, (dim, 2, length))


def _describe_graph(graph: Graph, names: list[str | int]) -> str:
    """Return the parents of each column, such as "b given a; c given a, b"."""
    clauses = []
    for child in graph.order:
        parents = sorted({term.parent for term in graph.nodes[child].terms})
        if parents:
            clauses.append(f"{names[child]} given {', '.join(str(names[i]) for i in parents)}")
    if len(clauses) > _MAX_DESCRIBED_COLUMNS:
        clauses[_MAX_DESCRIBED_COLUMNS:] = [f"and {len(clauses) - _MAX_DESCRIBED_COLUMNS} more"]
    return "; ".join(clauses)
