"""The time to a fixed error in the posterior moments, with warm-up, against BlackJAX and NUTS.

The error is the larger of two root mean squares over the coordinates and three seeds: of the error
in the mean, and in the standard deviation, both in posterior standard deviations. BlackJAX uses the
best of a grid of step sizes and starts at the posterior mean, at no cost in time, and discards a
tenth of its chain. `BAOAB` uses its defaults and starts at random.

Run it without a persistent compilation cache, which would shorten the first calls.
"""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.infer import MCMC, NUTS
from numpyro.infer.mcmc import MCMCKernel
from sklearn.datasets import load_breast_cancer

import scorejax as sj
from benchmarks.timing import measure_best_time, measure_first_and_best_time, measure_time

# The job, the baseline, our time and the baseline's time, in seconds.
type Row = tuple[str, str, float, float]
# A map from a state, a key and a step size to the next state and its position.
type Step = Callable[[PyTree, PRNGKeyArray, Array], tuple[PyTree, Array]]
# The mean and the standard deviation of each coordinate.
type Moments = tuple[np.ndarray, np.ndarray]

TOLERANCE_IN_STDS = 0.1
NUM_WARMUP = 500
BATCH_SIZE = 64
# BlackJAX's step sizes, times the largest curvature at the posterior mean. Minibatch SGLD uses a
# quarter of these.
RELATIVE_STEP_SIZES = np.array([0.25, 0.5, 1.0, 1.5, 1.95, 3.0])
STEPS_PER_BLOCK = 500
MAX_BLOCKS = 1000
KEY, *CHAIN_KEYS = jax.random.split(jax.random.key(0), 4)


class Target(NamedTuple):
    """A posterior as a model and as a log density. Both can subsample its data, if it has any."""

    name: str
    dim: int
    model: Callable[..., None]
    log_density: Callable[..., Array]
    moments: Moments | None


def make_gaussian_target() -> Target:
    """Return a randomly rotated Gaussian in 100 dimensions, with condition number 1000."""
    rng = np.random.default_rng(0)
    axes, _ = np.linalg.qr(rng.normal(size=(100, 100)))
    variances = np.geomspace(1e-3, 1, 100)
    mean = rng.normal(size=100)
    precision = jnp.asarray(axes / variances @ axes.T)

    def log_density(w: Array, batch_key: PRNGKeyArray | None = None) -> Array:
        return -(w - mean) @ precision @ (w - mean) / 2

    def model(batch_size: int | None = None) -> None:
        w = numpyro.sample("w", dist.ImproperUniform(dist.constraints.real, (), (100,)))
        numpyro.factor("gaussian", log_density(w))

    return Target("Gaussian", 100, model, log_density, (mean, np.sqrt(axes**2 @ variances)))


def make_logistic_target() -> Target:
    """Return a logistic regression on the standardized breast cancer data, with normal priors."""
    features, labels = load_breast_cancer(return_X_y=True)
    x = jnp.asarray(np.c_[(features - features.mean(0)) / features.std(0), np.ones(len(features))])
    y = jnp.asarray(labels, float)

    def log_density(w: Array, batch_key: PRNGKeyArray | None = None) -> Array:
        rows = ... if batch_key is None else jax.random.randint(batch_key, (BATCH_SIZE,), 0, len(y))
        logits = x[rows] @ w
        return len(y) * jnp.mean(y[rows] * logits - jax.nn.softplus(logits)) - w @ w / 2

    def model(batch_size: int | None = None) -> None:
        w = numpyro.sample("w", dist.Normal(jnp.zeros(31)).to_event(1))
        with numpyro.plate("rows", len(y), subsample_size=batch_size):
            logits = numpyro.subsample(x, 1) @ w
            numpyro.sample("y", dist.Bernoulli(logits=logits), obs=numpyro.subsample(y, 0))

    return Target("logistic regression", 31, model, log_density, None)


def init_blackjax_mala(target: Target, position: Array) -> tuple[PyTree, Step]:
    kernel = blackjax.mala.build_kernel()

    def step(state: PyTree, key: PRNGKeyArray, step_size: Array) -> tuple[PyTree, Array]:
        state, _ = kernel(key, state, target.log_density, step_size)
        return state, state.position

    return blackjax.mala.init(position, target.log_density), step


def init_blackjax_sgld(target: Target, position: Array) -> tuple[PyTree, Step]:
    sgld = blackjax.sgld(jax.grad(target.log_density))

    def step(w: Array, key: PRNGKeyArray, step_size: Array) -> tuple[Array, Array]:
        key, batch_key = (key, None) if target.moments else jax.random.split(key)
        w = sgld.step(key, w, batch_key, step_size)
        return w, w

    return position, step


def run_blackjax(
    step: Step, num_steps: int, state: PyTree, key: PRNGKeyArray, step_size: Array
) -> tuple[PyTree, Array]:
    keys = jax.random.split(key, num_steps)
    return jax.lax.scan(lambda state, key: step(state, key, step_size), state, keys)


def run_numpyro(
    kernel: MCMCKernel, num_warmup: int, num_samples: int, key: PRNGKeyArray, *args: int | None
) -> Array:
    mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples, progress_bar=False)
    mcmc.run(key, *args)
    return mcmc.get_samples()["w"]


def compute_error(raw_moments: np.ndarray, reference: Moments) -> np.ndarray:
    """Return the error, given the means of `w` and `w^2` with shape `(..., seeds, 2, dim)`."""
    mean, std = reference
    first, second = np.moveaxis(raw_moments, -2, 0)
    with np.errstate(all="ignore"):
        errors = np.stack([first - mean, np.sqrt(second - first**2) - std]) / std
        return np.nan_to_num(np.sqrt(np.mean(errors**2, axis=(-2, -1))).max(0), nan=np.inf)


def tune_blackjax(
    state: PyTree, step: Step, step_sizes: Array, reference: Moments
) -> tuple[int, int]:
    """Return the fewest steps in which any of `step_sizes` reaches the tolerance, and its index."""

    @jax.jit
    @partial(jax.vmap, in_axes=(0, None, 0, None))
    @partial(jax.vmap, in_axes=(0, 0, None, None))
    def run_block(state: PyTree, key: PRNGKeyArray, step_size: Array, index: int) -> tuple:
        key = jax.random.fold_in(key, index)
        state, w = run_blackjax(step, STEPS_PER_BLOCK, state, key, step_size)
        return state, jnp.stack([w.mean(0), (w**2).mean(0)])

    batch_shape = (len(step_sizes), len(CHAIN_KEYS))
    states = jax.tree.map(lambda x: jnp.broadcast_to(x, batch_shape + x.shape), state)
    cumulative_sums = [0.0]
    for num_blocks in range(1, MAX_BLOCKS):
        states, raw_moments = run_block(states, jnp.stack(CHAIN_KEYS), step_sizes, num_blocks)
        num_discarded = num_blocks // 10
        with np.errstate(all="ignore"):
            cumulative_sums.append(cumulative_sums[-1] + np.asarray(raw_moments, float))
            kept_sum = cumulative_sums[-1] - cumulative_sums[num_discarded]
            errors = compute_error(kept_sum / (num_blocks - num_discarded), reference)
        if errors.min() <= TOLERANCE_IN_STDS:
            return num_blocks * STEPS_PER_BLOCK, int(errors.argmin())
    raise RuntimeError(f"No step size reached an error of {TOLERANCE_IN_STDS}.")


def count_required_samples(run_chain: Callable[[PRNGKeyArray], Array], reference: Moments) -> int:
    """Return the smallest multiple of ten samples with which the chains reach the tolerance."""
    chains = np.stack([run_chain(key) for key in CHAIN_KEYS])
    for num_samples in range(10, chains.shape[1] + 1, 10):
        w = chains[:, :num_samples].astype(float)
        raw_moments = np.stack([w.mean(1), (w**2).mean(1)], axis=1)
        if compute_error(raw_moments, reference) <= TOLERANCE_IN_STDS:
            return num_samples
    raise RuntimeError(f"The chains did not reach an error of {TOLERANCE_IN_STDS}.")


def time_blackjax(target: Target, reference: Moments) -> dict[str, tuple[float, float]]:
    """Return the times of the first and of the best call of each tuned BlackJAX sampler."""
    mean, _ = reference
    max_curvature = np.linalg.eigvalsh(-jax.jit(jax.hessian(target.log_density))(mean))[-1]
    times = {}
    for name, init in [
        ("BlackJAX MALA", init_blackjax_mala),
        ("BlackJAX SGLD", init_blackjax_sgld),
    ]:
        state, step = init(target, jnp.asarray(mean))
        uses_minibatches = init is init_blackjax_sgld and target.moments is None
        grid = RELATIVE_STEP_SIZES / 4 if uses_minibatches else RELATIVE_STEP_SIZES
        num_steps, best = tune_blackjax(state, step, jnp.asarray(grid / max_curvature), reference)
        print(f"{target.name}, {name}: {num_steps} steps of {grid[best]} / L", file=sys.stderr)
        run = jax.jit(partial(run_blackjax, step, num_steps))
        step_size = grid[best] / max_curvature
        times[name] = measure_first_and_best_time(partial(run, state, KEY, step_size))
    return times


def time_to_fixed_error(target: Target) -> Iterator[Row]:
    run_nuts = jax.jit(partial(run_numpyro, NUTS(target.model), NUM_WARMUP, 1000))
    reference = target.moments
    if reference is None:
        samples = np.concatenate([run_nuts(key) for key in jax.random.split(KEY, 6)])
        reference = samples.mean(0), samples.std(0)

    blackjax_times = time_blackjax(target, reference)
    num_samples = count_required_samples(run_nuts, reference)
    run_nuts = jax.jit(partial(run_numpyro, NUTS(target.model), NUM_WARMUP, num_samples))
    times = blackjax_times | {"NumPyro NUTS": measure_first_and_best_time(partial(run_nuts, KEY))}

    kernel = sj.BAOAB(target.model)
    run_long_chain = jax.jit(partial(run_numpyro, kernel, NUM_WARMUP, 5000))
    num_samples = count_required_samples(run_long_chain, reference)
    print(f"{target.name}, BAOAB: {NUM_WARMUP} + {num_samples} draws", file=sys.stderr)
    run_baoab = partial(run_numpyro, kernel, NUM_WARMUP, num_samples, KEY)
    first_time, best_time = measure_first_and_best_time(jax.jit(run_baoab))
    job = f"Langevin to a fixed error, {target.name}"
    for name, (baseline_first_time, baseline_best_time) in times.items():
        yield job, name, best_time, baseline_best_time
        yield f"{job}, first call", name, first_time, baseline_first_time

    mcmc = MCMC(kernel, num_warmup=NUM_WARMUP, num_samples=num_samples)
    with contextlib.redirect_stderr(io.StringIO()):
        progress_bar_time = measure_best_time(lambda: (mcmc.run(KEY), mcmc.get_samples()), 2)
    baseline_time, name = min((best, name) for name, (_, best) in blackjax_times.items())
    yield f"{job}, `MCMC.run` with its progress bar", name, progress_bar_time, baseline_time
    eager_time = measure_time(run_baoab)
    yield f"{job}, `MCMC.run` without it, which recompiles", name, eager_time, baseline_time


def time_fixed_steps(
    target: Target, num_steps: int = 20_000, step_size: float = 1e-4
) -> Iterator[Row]:
    """Time the same algorithm in both libraries, for the same number of steps."""
    for name, init, kernel_class, batch_size in [
        ("MALA", init_blackjax_mala, sj.MALA, None),
        ("SGLD", init_blackjax_sgld, sj.ULA, BATCH_SIZE),
    ]:
        kernel = kernel_class(target.model, step_size)
        run = jax.jit(partial(run_numpyro, kernel, 0, num_steps), static_argnums=1)
        seconds = measure_best_time(partial(run, KEY, batch_size), 3)
        state, step = init(target, jnp.zeros(target.dim))
        run_baseline = jax.jit(partial(run_blackjax, step, num_steps))
        baseline_seconds = measure_best_time(partial(run_baseline, state, KEY, step_size), 3)
        job = f"{num_steps} steps of {name}, {target.name}"
        yield job, f"BlackJAX {name}", seconds, baseline_seconds


def time_jobs() -> Iterator[Row]:
    """Yield the rows of the speed table."""
    for target in (make_gaussian_target(), make_logistic_target()):
        yield from time_to_fixed_error(target)
        yield from time_fixed_steps(target)


if __name__ == "__main__":
    for job, baseline, seconds, baseline_seconds in time_jobs():
        cells = f"{seconds:.3g} | {baseline_seconds:.3g} | {baseline_seconds / seconds:.2f}"
        print(f"| {job} | {baseline} | {cells} |", flush=True)
