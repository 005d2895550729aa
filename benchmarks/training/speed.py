"""Time the exact ISM step, Hessians and Laplacians against PyTorch and folx, on equal networks.

Run `python -m benchmarks.training.speed`. Each baseline's result is first checked against ours.
"""

from collections.abc import Callable, Iterator
from functools import partial

import equinox as eqx
import folx
import jax
import numpy as np
import torch

import scorejax as sj
from benchmarks.timing import measure_best_time

Row = tuple[str, str, float, float]
TorchScore = Callable[[torch.Tensor], torch.Tensor]

WIDTH = 128
BATCH_SIZE = 256
KEY = jax.random.key(0)


def time_jobs() -> Iterator[Row]:
    """Yield each job's name, its baseline's name, and the seconds of scorejax and the baseline."""
    yield from time_ism_step(64)
    yield from time_ism_step(256)
    yield time_deep_ism_step(64)
    yield time_hessians(64, 10_000)
    yield time_laplacians(64)


def time_ism_step(dim: int) -> Iterator[Row]:
    """Time the loss and its gradient with respect to every parameter."""
    model = sj.ScoreMLP(dim, WIDTH, key=KEY)
    batch = jax.random.normal(KEY, (BATCH_SIZE, dim))
    score, parameters = convert_to_torch(model)
    x = torch.tensor(np.asarray(batch))

    def compute_loop_loss() -> torch.Tensor:
        points = x.clone().requires_grad_()
        s = score(points)
        rows = (torch.autograd.grad(s[:, i].sum(), points, create_graph=True) for i in range(dim))
        return ((s**2).sum(1) / 2 + sum(row[:, i] for i, (row,) in enumerate(rows))).mean()

    def compute_func_loss() -> torch.Tensor:
        jacobians = torch.func.vmap(torch.func.jacfwd(score))(x)
        return ((score(x) ** 2).sum(1) / 2 + jacobians.diagonal(dim1=1, dim2=2).sum(1)).mean()

    exact = partial(jax.jit(jax.value_and_grad(sj.ism_loss)), model, batch)
    sliced = jax.jit(jax.value_and_grad(partial(sj.ism_loss, num_slices=1)))
    baseline_times = {}
    for name, loss in {
        "PyTorch's loop": compute_loop_loss,
        "torch.func": compute_func_loss,
    }.items():
        np.testing.assert_allclose(loss().item(), exact()[0], rtol=1e-3)
        baseline_times[name] = measure_best_time(
            lambda loss=loss: torch.autograd.grad(loss(), parameters), 5
        )
    job = f"Exact ISM step, D = {dim}"
    seconds = measure_best_time(exact, 5)
    fastest = min(baseline_times, key=lambda name: baseline_times[name])
    yield job, f"{fastest} (the faster of the two)", seconds, baseline_times[fastest]
    sliced_seconds = measure_best_time(partial(sliced, model, batch, KEY), 5)
    yield job, "one-probe Hutchinson", seconds, sliced_seconds


def time_deep_ism_step(dim: int) -> Row:
    """Time the ISM step with three hidden layers, against a divergence from `jax.jacfwd`."""
    model = sj.ScoreMLP(dim, WIDTH, 3, key=KEY)
    batch = jax.random.normal(KEY, (BATCH_SIZE, dim))

    def compute_jacfwd_loss(model: sj.ScoreMLP, batch: jax.Array) -> jax.Array:
        def compute_sample_loss(x: jax.Array) -> jax.Array:
            jacobian, score = jax.jacfwd(lambda x: (model.score(x),) * 2, has_aux=True)(x)
            return (score**2).sum() / 2 + jacobian.trace()

        return jax.vmap(compute_sample_loss)(batch).mean()

    run_scorejax, run_baseline = (
        partial(jax.jit(jax.value_and_grad(f)), model, batch)
        for f in (sj.ism_loss, compute_jacfwd_loss)
    )
    np.testing.assert_allclose(run_baseline()[0], run_scorejax()[0], rtol=1e-3)
    job = f"Exact ISM step at depth 3, D = {dim}"
    return (
        job,
        "jitted `jax.jacfwd`",
        measure_best_time(run_scorejax, 20),
        measure_best_time(run_baseline, 20),
    )


def time_hessians(dim: int, num_points: int) -> Row:
    """Time Hessians against PyTorch's fastest of forward and reverse mode, chunked or not."""
    model = sj.ScoreMLP(dim, WIDTH, key=KEY)
    points = jax.random.normal(KEY, (num_points, dim))
    score, _ = convert_to_torch(model)
    x = torch.tensor(np.asarray(points))
    run_scorejax = partial(eqx.filter_jit(jax.vmap(sj.hessian, (None, 0))), model, points)
    expected = run_scorejax()[:8]
    times = []
    with torch.no_grad():
        for mode in (torch.func.jacfwd, torch.func.jacrev):
            for chunk_size in (None, 128):
                run_baseline = torch.func.vmap(mode(score), chunk_size=chunk_size)
                np.testing.assert_allclose(run_baseline(x[:8]).cpu(), expected, atol=1e-3)
                times.append(measure_best_time(partial(run_baseline, x), 2))
    return (
        f"Hessians of {num_points:,} points, D = {dim}",
        "torch.func",
        measure_best_time(run_scorejax, 2),
        min(times),
    )


def time_laplacians(dim: int) -> Row:
    """Time the Laplacian of the log density at each point of a batch."""
    model = sj.EnergyMLP(dim, WIDTH, key=KEY)
    batch = jax.random.normal(KEY, (BATCH_SIZE, dim))

    def compute_folx_laplacian(model: sj.EnergyMLP, x: jax.Array) -> jax.Array:
        return folx.forward_laplacian(lambda x: model.log_density(x))(x).laplacian

    run_scorejax, run_baseline = (
        partial(jax.jit(jax.vmap(f, (None, 0))), model, batch)
        for f in (sj.divergence, compute_folx_laplacian)
    )
    np.testing.assert_allclose(run_baseline(), run_scorejax(), rtol=1e-3)
    return (
        f"Laplacian of an energy model, D = {dim}",
        "folx",
        measure_best_time(run_scorejax, 50),
        measure_best_time(run_baseline, 50),
    )


def convert_to_torch(model: sj.ScoreMLP) -> tuple[TorchScore, list[torch.Tensor]]:
    """Return the score function of `model` in PyTorch, and its parameters."""
    network, noise_std = jax.tree.map(
        lambda leaf: torch.tensor(np.asarray(leaf), requires_grad=True),
        ((model.network.weights, model.network.biases), model.noise_std),
    )
    *hidden, last = zip(*network, strict=True)

    def score(x: torch.Tensor) -> torch.Tensor:
        h = x
        for layer in hidden:
            h = torch.nn.functional.gelu(torch.nn.functional.linear(h, *layer))
        return (torch.nn.functional.linear(h, *last) - x) / noise_std**2

    return score, [*network[0], *network[1], noise_std]


if __name__ == "__main__":
    for job, baseline, seconds, baseline_seconds in time_jobs():
        print(
            f"{job}: {seconds * 1e3:.2f} ms; {baseline}: {baseline_seconds * 1e3:.2f} ms; "
            f"{baseline_seconds / seconds:.2f} times"
        )
