"""The types that describe a task with an exact log density, and the errors of a fit to it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from numpy.random import Generator

type Function = Callable[[Array], Array]
# Samples, and their unnormalized log density.
type Samples = tuple[np.ndarray, Function]
# A function of a generator and a number of rows.
type Task = Callable[[Generator, int], Samples]
# The scores and the Hessians at a batch of points.
type Derivatives = tuple[np.ndarray, np.ndarray]

NUM_TRAINING_ROWS = 2000
NUM_TEST_POINTS = 1000


class Dataset(NamedTuple):
    """Training rows, test points, and the unnormalized log density of both."""

    name: str
    rows: np.ndarray
    points: np.ndarray
    log_density: Function


def generate_datasets(
    tasks: dict[str, Task], seed: int, row_counts: dict[str, int] | None = None
) -> Iterator[Dataset]:
    """Yield one data set for each of `tasks`, with shuffled columns. They share one generator."""
    rng = np.random.default_rng(seed)
    for name, task in tasks.items():
        num_rows = (row_counts or {}).get(name, NUM_TRAINING_ROWS)
        x, log_density = task(rng, num_rows + NUM_TEST_POINTS)
        order = rng.permutation(x.shape[1])
        shuffled = partial(lambda f, indices, x: f(x[indices]), log_density, np.argsort(order))
        points = x[num_rows:, order].astype(np.float32)
        yield Dataset(name, x[:num_rows, order], points, shuffled)


def differentiate_score(score: Function, points: np.ndarray) -> Derivatives:
    """Return the value and the Jacobian of `score` at `points`, in float64."""
    evaluate = partial(jax.lax.map, lambda x: (score(x), jax.jacfwd(score)(x)), batch_size=100)
    scores, hessians = jax.jit(evaluate)(points)
    return np.asarray(scores, float), np.asarray(hessians, float)


def compute_percent_errors(estimate: Derivatives, exact: Derivatives) -> list[float]:
    """Return the relative squared errors of the scores and of the Hessians, in percent."""
    return [100 * np.sum((a - b) ** 2) / np.sum(b**2) for a, b in zip(estimate, exact, strict=True)]
