"""Benchmarks of `fit` on posteriors and tables.

Run `python -m benchmarks.fitting.distributions [PART ...]`, with any keys of `PARTS`. Errors are
relative squared errors in percent, of the score and of the Hessian, at test points.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array
from sklearn import datasets

import scorejax as sj
from benchmarks.fitting.baselines import BASELINES, Estimate, run_baseline
from benchmarks.fitting.blind_tasks import BLIND_TASKS
from benchmarks.fitting.dense_tasks import LARGE_DENSE_TASKS, ROW_COUNTS
from benchmarks.fitting.held_out_tasks import HELD_OUT_TASKS
from benchmarks.fitting.tasks import (
    Dataset,
    Function,
    Task,
    compute_percent_errors,
    differentiate_score,
    generate_datasets,
)
from benchmarks.fitting.tuning_tasks import SOURCE_AND_FIELD_TASKS, TUNING_TASKS

type Method = Callable[[Array, np.ndarray], Estimate]

SEEDS = 0, 1, 2


def run_fit(key: Array, rows: np.ndarray, **options: object) -> Estimate:
    prior, _ = sj.fit(key, rows, **options)
    return Estimate(prior.score, prior.log_density)


def evaluate_tasks(
    label: str, method: Method, tasks: dict[str, Task], seeds: Sequence[int] = SEEDS
) -> None:
    """Print the errors and the log likelihood of `method` on each task, as means over `seeds`."""
    results = defaultdict(list)
    for seed in seeds:
        for dataset in generate_datasets(tasks, seed, ROW_COUNTS):
            estimate = method(jax.random.key(seed), dataset.rows)
            likelihood = compute_log_likelihood(estimate, dataset.points)
            results[dataset.name].append((*compute_errors(estimate.score, dataset), likelihood))
        jax.clear_caches()
    means = np.mean(list(results.values()), 1)
    for name, (score, hessian, likelihood) in zip(results, means, strict=True):
        print(f"{label}, {name}: {score:.2f} / {hessian:.2f}, log likelihood {likelihood:.3f}")
    score, hessian = np.exp(np.log(means[:, :2]).mean(0))
    print(f"{label}, geometric mean: {score:.2f} / {hessian:.2f}", flush=True)


def compute_errors(score: Function, dataset: Dataset) -> list[float]:
    """Return the errors of `score` and of its Jacobian at the test points of `dataset`."""
    exact = differentiate_score(jax.grad(dataset.log_density), dataset.points)
    return compute_percent_errors(differentiate_score(score, dataset.points), exact)


def evaluate_known_scores() -> None:
    """Evaluate `fit` on the particle system, given the true score at each row."""
    tasks = {"particle_system": LARGE_DENSE_TASKS["particle_system"]}
    errors = []
    for seed in SEEDS:
        (dataset,) = generate_datasets(tasks, seed, ROW_COUNTS)
        scores = jax.vmap(jax.grad(dataset.log_density))(dataset.rows)
        estimate = run_fit(jax.random.key(seed), dataset.rows, scores=scores)
        errors.append(compute_errors(estimate.score, dataset))
    print("fit with known scores, particle_system:", np.mean(errors, 0).round(3), flush=True)


def evaluate_ablation() -> None:
    """Remove each estimator on the tasks that select it, until one's error grows by a fifth."""
    key = jax.random.key(0)
    necessary = set()
    for tasks in (HELD_OUT_TASKS, SOURCE_AND_FIELD_TASKS, TUNING_TASKS):
        for dataset in generate_datasets(tasks, 0):
            prior, history = sj.fit(key, dataset.rows)
            if history.chosen in necessary:
                continue
            others = [each for each in sj.DEFAULT_ESTIMATORS if each.name != history.chosen]
            error, _ = compute_errors(prior.score, dataset)
            ablated, _ = compute_errors(
                run_fit(key, dataset.rows, estimators=others).score, dataset
            )
            print(
                f"{dataset.name}: {error:.2f}, without {history.chosen} {ablated:.2f}", flush=True
            )
            if ablated > 1.2 * error:
                necessary.add(history.chosen)


def evaluate_baselines(tasks: dict[str, Task], seeds: Sequence[int] = SEEDS) -> None:
    """Evaluate each baseline on `tasks`."""
    for label, baseline in BASELINES.items():
        evaluate_tasks(label, partial(run_baseline, baseline), tasks, seeds)


def evaluate_tables(label: str, method: Method) -> None:
    """Print the mean log likelihood of a held-out quarter of each of scikit-learn's tables."""
    for name, rows in load_tables():
        means = []
        for seed in SEEDS:
            shuffled = np.random.default_rng(seed).permutation(rows)
            training, points = np.split(shuffled, [-len(rows) // 4])
            means.append(compute_log_likelihood(method(jax.random.key(seed), training), points))
        print(f"{label}, {name}: {np.mean(means):.2f}", np.round(means, 2), flush=True)


def load_tables() -> Iterator[tuple[str, np.ndarray]]:
    """Yield each table's continuous columns. Those of iris are coarse, and are dequantized."""
    iris = datasets.load_iris().data
    yield "iris", iris + np.random.default_rng(0).uniform(-0.05, 0.05, iris.shape)
    yield "wine", datasets.load_wine().data
    yield "breast cancer", datasets.load_breast_cancer().data
    yield "diabetes", np.delete(datasets.load_diabetes(scaled=False).data, [1, 7], axis=1)


def compute_log_likelihood(estimate: Estimate, points: np.ndarray) -> float:
    """Return the mean log density of `points`, or NaN if `estimate` has no log density."""
    if estimate.log_density is None:
        return np.nan
    return float(jax.jit(jax.vmap(estimate.log_density))(points).mean())


PARTS = {
    "tuning": partial(evaluate_tasks, "fit", run_fit, TUNING_TASKS),
    "sources_and_fields": partial(evaluate_tasks, "fit", run_fit, SOURCE_AND_FIELD_TASKS),
    "ablation": evaluate_ablation,
    "held_out": partial(evaluate_tasks, "fit", run_fit, HELD_OUT_TASKS),
    "baselines": partial(evaluate_baselines, HELD_OUT_TASKS),
    "dense": partial(evaluate_tasks, "fit", run_fit, LARGE_DENSE_TASKS),
    "known_scores": evaluate_known_scores,
    "blind": partial(evaluate_tasks, "fit", run_fit, BLIND_TASKS, [0]),
    "blind_baselines": partial(evaluate_baselines, BLIND_TASKS, [0]),
    "tables": partial(evaluate_tables, "fit", run_fit),
    "flow_tables": partial(evaluate_tables, "flowjax", partial(run_baseline, BASELINES["flowjax"])),
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
