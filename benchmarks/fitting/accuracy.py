"""Benchmarks of the accuracy, the robustness and the cost of `fit` on manifolds and mixtures.

Run `python -m benchmarks.fitting.accuracy [PART ...]`, with any keys of `PARTS`. Errors are
relative squared errors in percent, of the score and of the Hessian, at test points.
"""

import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np
from jax import Array

import scorejax as sj
from benchmarks.fitting.score_tasks import (
    MANIFOLD_TASKS,
    TASKS,
    ExactPrior,
    estimate_by_mixture,
    estimate_by_pca_and_mixture,
    helix,
    make_manifold,
    make_mixture,
    sample_rows,
)
from benchmarks.fitting.tasks import NUM_TEST_POINTS, Derivatives, compute_percent_errors

# A function of a seed, the training rows and the test points.
type Method = Callable[[int, np.ndarray, np.ndarray], Derivatives]

NUM_ROWS = 8000
SEEDS = 101, 102, 103
TEST_SEED = 999


def evaluate_tasks(label: str, method: Method, tasks: dict[str, Callable[[], ExactPrior]]) -> None:
    """Print the errors of `method` on each of `tasks`, as means over `SEEDS`."""
    for name, make_prior in tasks.items():
        truth = make_prior()
        points = sample_rows(truth, NUM_TEST_POINTS, TEST_SEED)
        exact = compute_derivatives(truth, points)
        estimates = (method(seed, sample_rows(truth, NUM_ROWS, seed), points) for seed in SEEDS)
        score, hessian = np.mean([compute_percent_errors(x, exact) for x in estimates], 0)
        print(f"{label}, {name}: {score:.3f} / {hessian:.3f}", flush=True)
        jax.clear_caches()


def estimate_by_fit(seed: int, data: np.ndarray, points: np.ndarray) -> Derivatives:
    prior, history = sj.fit(jax.random.key(seed), data)
    print(history.chosen, end=", ")
    return compute_derivatives(prior, points)


def evaluate_baselines() -> None:
    """Evaluate scikit-learn's mixture on all tasks, and with PCA on the manifolds."""
    evaluate_tasks("mixture by BIC", lambda _, *arrays: estimate_by_mixture(*arrays), TASKS)
    evaluate_tasks(
        "PCA, then mixture", lambda _, *arrays: estimate_by_pca_and_mixture(*arrays), MANIFOLD_TASKS
    )


def evaluate_column_scales() -> None:
    """Fit the helix with column scales from 1e-3 to 1e3, and print errors in the original units."""
    truth = make_manifold(helix, 1, 16)
    scales = np.logspace(-3, 3, 16)
    points = sample_rows(truth, NUM_TEST_POINTS, TEST_SEED)
    errors = []
    for seed in SEEDS:
        prior, _ = sj.fit(jax.random.key(seed), sample_rows(truth, NUM_ROWS, seed) * scales)
        scores, hessians = compute_derivatives(prior, points * scales)
        estimate = scores * scales, hessians * np.outer(scales, scales)
        errors.append(compute_percent_errors(estimate, compute_derivatives(truth, points)))
    print("helix, D = 16, column scales 1e-3 to 1e3:", np.mean(errors, 0).round(3))


def evaluate_small_tables() -> None:
    """Print the ratio of the score errors of `fit` and of one Gaussian, for 48 sets of 500 rows."""
    truths = {"helix": make_manifold(helix, 1, 16), "Gaussian": make_mixture(1, 16, 1.0)}
    for name, truth in truths.items():
        points = sample_rows(truth, NUM_TEST_POINTS, TEST_SEED)
        exact = np.asarray(_compute_scores(truth, points))
        ratios = []
        for seed in range(48):
            data = sample_rows(truth, 500, seed)
            prior, _ = sj.fit(jax.random.key(seed), data)
            gaussian = sj.GaussianMixture([1], [data.mean(0)], [np.cov(data.T)])
            error = np.sum((_compute_scores(prior, points) - exact) ** 2)
            ratios.append(error / np.sum((_compute_scores(gaussian, points) - exact) ** 2))
        summary = f"median {np.median(ratios):.2f}, worst {max(ratios):.2f}"
        print(f"{name}, D = 16: {summary}", flush=True)


def measure_cost() -> None:
    """Print time and peak memory. The first line includes compilation, without a disk cache."""
    for num_rows, dim in ((2000, 10), (8000, 16), (100_000, 16), (8000, 1000), (1_000_000, 16)):
        truth = make_manifold(helix, 1, dim)
        data = sample_rows(truth, num_rows, 0)
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        prior = jax.block_until_ready(sj.fit(jax.random.key(0), data)[0])
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
        peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        points = sample_rows(truth, NUM_TEST_POINTS, TEST_SEED)
        error = sj.fisher_divergence(prior, truth, points, relative=True)
        print(
            f"n = {num_rows}, D = {dim}: {wall_seconds:.1f} s ({cpu_seconds:.1f} core-seconds), "
            f"peak so far {peak_gigabytes:.1f} GB, score error {100 * error:.3f}%",
            flush=True,
        )


def compute_derivatives(prior: sj.AbstractPrior, points: np.ndarray) -> Derivatives:
    """Return the scores and the Hessians of `prior` at `points`, in float64."""
    scores, hessians = _compute_derivatives(prior, points)
    return np.asarray(scores, float), np.asarray(hessians, float)


@jax.jit
def _compute_derivatives(prior: sj.AbstractPrior, points: np.ndarray) -> tuple[Array, Array]:
    return jax.lax.map(lambda x: (prior.score(x), sj.hessian(prior, x)), points, batch_size=50)


@jax.jit
def _compute_scores(prior: sj.AbstractPrior, points: np.ndarray) -> Array:
    return jax.vmap(lambda x: prior.score(x))(points)


PARTS = {
    "cost": measure_cost,
    "accuracy": partial(evaluate_tasks, "fit", estimate_by_fit, TASKS),
    "baselines": evaluate_baselines,
    "scales": evaluate_column_scales,
    "small": evaluate_small_tables,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
