"""Five tasks of sbibm (Lueckmann et al., 2021), compared with the spline flow of the sbi package.

Run `python -m benchmarks.sbi.sbibm TASKS`, where `TASKS` is the directory `sbibm/tasks` of the
wheel that `pip download --no-deps sbibm` fetches. It contains the observations and the reference
samples. Both methods receive the same 10,000 simulations. Times are of training, with compilation.
"""

import argparse
import contextlib
import io
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import torch
from numpy.random import Generator
from sbi.inference import NPE
from sbi.neural_nets import NSFConfig
from sbi.utils import BoxUniform
from sbi.utils.metrics import c2st
from scipy import linalg, special

import scorejax as sj
from benchmarks.sbi.simulators import Simulations

NUM_SIMULATIONS = NUM_SAMPLES = 10_000

type Sampler = Callable[[np.ndarray], np.ndarray]


def simulate_two_moons(rng: Generator, num_rows: int) -> Simulations:
    theta = rng.uniform(-1, 1, (num_rows, 2))
    a, b = theta.T
    angle = rng.uniform(-np.pi / 2, np.pi / 2, num_rows)
    radius = rng.normal(0.1, 0.01, num_rows)
    moon = np.c_[radius * np.cos(angle) + 0.25, radius * np.sin(angle)]
    return theta, moon + np.c_[-abs(a + b), b - a] / 2**0.5


def simulate_gaussian_mixture(rng: Generator, num_rows: int) -> Simulations:
    theta = rng.uniform(-10, 10, (num_rows, 2))
    return theta, rng.normal(theta, rng.choice([1, 0.1], (num_rows, 1)))


def simulate_gaussian_linear(rng: Generator, num_rows: int) -> Simulations:
    theta = rng.normal(0, 0.1**0.5, (num_rows, 10))
    return theta, rng.normal(theta, 0.1**0.5)


def simulate_bernoulli_glm(rng: Generator, num_rows: int) -> Simulations:
    stimulus = np.random.RandomState(42).randn(100)
    design = np.c_[np.ones(100), linalg.toeplitz(stimulus, np.zeros(9))]
    differences = np.eye(9) - np.eye(9, k=-1)
    precision_root = np.diag(np.full(10, 0.5**0.5))
    precision_root[1:, 1:] = differences @ differences + np.diag(np.arange(9) / 9) ** 0.5
    theta = np.linalg.solve(precision_root, rng.normal(size=(10, num_rows))).T
    return theta, rng.binomial(1, special.expit(theta @ design.T)) @ design


def simulate_slcp(rng: Generator, num_rows: int) -> Simulations:
    theta = rng.uniform(-3, 3, (num_rows, 5))
    first, second, jitter = rng.normal(size=(3, num_rows, 4, 2))
    rho = np.tanh(theta[:, 4, None])
    first[..., 1] = rho * first[..., 0] + np.sqrt(1 - rho**2) * second[..., 0]
    x = theta[:, None, :2] + theta[:, None, 2:4] ** 2 * first + 1e-3 * jitter
    return theta, x.reshape(num_rows, 8)


# Each task's simulator, and the bound of its prior if that is uniform.
TASKS = {
    "two_moons": (simulate_two_moons, 1),
    "gaussian_mixture": (simulate_gaussian_mixture, 10),
    "gaussian_linear": (simulate_gaussian_linear, None),
    "bernoulli_glm": (simulate_bernoulli_glm, None),
    "slcp": (simulate_slcp, 3),
}


def fit_scorejax(theta: np.ndarray, x: np.ndarray, bound: float | None) -> Sampler:
    """Train `fit(key, theta, given=x)`, which is not given the prior's `bound`."""
    key = jax.random.key(0)
    family, _ = sj.fit(key, theta, given=x)
    sample = jax.jit(lambda x: jax.vmap(family.given(x).sample)(jax.random.split(key, NUM_SAMPLES)))
    return lambda observation: np.array(sample(observation))


def fit_sbi_npe(theta: np.ndarray, x: np.ndarray, bound: float | None) -> Sampler:
    """Train sbi's NPE with its defaults. It rejects samples beyond a uniform prior's `bound`."""
    torch.manual_seed(0)
    prior = None
    if bound is not None:
        upper = torch.full(theta.shape[1:], float(bound))
        prior = BoxUniform(-upper, upper)
    with TemporaryDirectory() as log_directory, contextlib.chdir(log_directory):
        method = NPE(prior, NSFConfig(), show_progress_bars=False)
        with contextlib.redirect_stdout(io.StringIO()):
            method.append_simulations(torch.Tensor(theta), torch.Tensor(x)).train()
    posterior = method.build_posterior()

    def sample(observation: np.ndarray) -> np.ndarray:
        x = torch.Tensor(observation)
        return posterior.sample((NUM_SAMPLES,), x, show_progress_bars=False).numpy()

    return sample


METHODS = {"ours": fit_scorejax, "npe": fit_sbi_npe}


def compute_c2st(sampler: Sampler, directory: Path) -> float:
    """Return the accuracy of sbi's classifier two-sample test, a random forest. The best is 0.5."""
    observation, reference = (
        np.loadtxt(directory / name, delimiter=",", skiprows=1)
        for name in ("observation.csv", "reference_posterior_samples.csv.bz2")
    )
    samples = torch.Tensor(sampler(observation))
    return float(c2st(torch.Tensor(reference), samples, classifier_kwargs={"n_jobs": -1}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--score", nargs="*", default=list(METHODS), help="methods to score")
    args = parser.parse_args()

    samplers: dict[str, dict[str, Sampler]] = {method: {} for method in args.methods}
    for task in args.tasks:
        simulate, bound = TASKS[task]
        theta, x = simulate(np.random.default_rng(0), NUM_SIMULATIONS)
        for method in args.methods:
            jax.clear_caches()
            start = time.perf_counter()
            samplers[method][task] = METHODS[method](theta, x, bound)
            print(f"{task}, {method}: {time.perf_counter() - start:.0f} s", flush=True)
    for method in args.score:
        for task, sampler in samplers.get(method, {}).items():
            directories = sorted((args.directory / task).glob("files/num_observation_*"))
            scores = [compute_c2st(sampler, directory) for directory in directories]
            score_range = f"{min(scores):.3f} to {max(scores):.3f}"
            print(f"{task}, {method}: C2ST {np.mean(scores):.3f} ({score_range})", flush=True)


if __name__ == "__main__":
    main()
