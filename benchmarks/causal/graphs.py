"""Random causal graphs with additive noise, and the kernel Stein estimator of their order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.spatial.distance import pdist, squareform


def sample_gaussian_process(rng: Generator, parents: np.ndarray) -> np.ndarray:
    """Evaluate a Gaussian process of bandwidth 1 at `parents`, by random Fourier features."""
    angles = parents @ rng.normal(size=(parents.shape[1], 200)) + rng.uniform(0, 2 * np.pi, 200)
    return 0.1 * np.cos(angles) @ rng.normal(size=200)


def sample_tanh_network(rng: Generator, parents: np.ndarray) -> np.ndarray:
    """Evaluate a random network with one hidden layer at `parents`."""
    return np.tanh(parents @ rng.normal(size=(parents.shape[1], 10))) @ rng.normal(0, 0.4, 10)


def sample_linear_function(rng: Generator, parents: np.ndarray) -> np.ndarray:
    """Evaluate a random linear function, whose coefficients are not near zero, at `parents`."""
    num_parents = parents.shape[1]
    return parents @ (rng.uniform(0.4, 1.2, num_parents) * rng.choice([-1, 1], num_parents))


FUNCTION_SAMPLERS = {
    "Gaussian process": sample_gaussian_process,
    "tanh network": sample_tanh_network,
    "linear": sample_linear_function,
}
NOISE_SAMPLERS: dict[str, Callable[[Generator, tuple[int, int]], np.ndarray]] = {
    "Gaussian": lambda rng, shape: rng.normal(size=shape),
    "uniform": lambda rng, shape: rng.uniform(-(3**0.5), 3**0.5, shape),
    "Student": lambda rng, shape: rng.standard_t(3, shape) / 3**0.5,
    "Gumbel": lambda rng, shape: rng.gumbel(size=shape) / 1.28,
}


class Task(NamedTuple):
    """A distribution over causal graphs and their data."""

    num_nodes: int
    num_rows: int
    function: str = "Gaussian process"
    noise: str = "Gaussian"
    edges_per_node: float = 1


def simulate_graph(rng: Generator, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Return standardized rows, and the adjacency matrix `graph[cause, effect]`."""
    dim = task.num_nodes
    graph = np.triu(rng.uniform(size=(dim, dim)) < 2 * task.edges_per_node / (dim - 1), 1)
    x = rng.uniform(0.4, 0.8, dim) * NOISE_SAMPLERS[task.noise](rng, (task.num_rows, dim))
    for effect in np.flatnonzero(graph.any(0)):
        x[:, effect] += FUNCTION_SAMPLERS[task.function](rng, x[:, graph[:, effect]])
    order = rng.permutation(dim)
    return standardize_columns(x)[:, order], graph[order][:, order]


def standardize_columns(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / x.std(0)


def estimate_stein_order(x: np.ndarray, ridge: float = 1e-3) -> list[int]:
    """Return the order of SCORE (Rolland et al., 2022).

    It repeatedly removes the column whose diagonal entry of the Hessian has the lowest variance.
    """
    remaining = list(range(x.shape[1]))
    leaves = []
    while remaining:
        rows = x[:, remaining]
        distances = pdist(rows)
        bandwidth = np.median(distances)
        kernel = np.exp(-squareform(distances**2) / (2 * bandwidth**2)) / bandwidth
        totals = kernel.sum(1)[:, None]
        first_moments = kernel @ rows
        squared_offsets = rows**2 * totals - 2 * rows * first_moments + kernel @ rows**2
        gradients = (rows * totals - first_moments) / bandwidth**2
        second_derivatives = squared_offsets / bandwidth**4 - totals / bandwidth**2
        solution = np.linalg.solve(
            kernel + ridge * np.eye(len(x)), np.c_[second_derivatives, gradients]
        )
        second_order_terms, scores = np.split(solution, 2, axis=1)
        hessian_diagonals = second_order_terms - scores**2
        leaves.append(remaining.pop(int(hessian_diagonals.var(0).argmin())))
    return leaves[::-1]


def count_reversed_edges(order: list[int], graph: np.ndarray) -> int:
    """Return the number of edges of `graph` whose effect precedes their cause in `order`."""
    return int(np.tril(graph[np.ix_(order, order)]).sum())


def compute_hamming_distance(estimate: np.ndarray, graph: np.ndarray) -> int:
    """Return the number of edges of `estimate` that are missing, extra or reversed."""
    return int(np.triu((estimate != graph) | (estimate != graph).T).sum())
