"""`BAOAB` with its defaults, compared with NUTS, MCLMC and nutpie.

    python -m benchmarks.sampling.samplers PART [POSTERIORDB]

The parts are accuracy, gradients, seconds, large, hard and tails. The first three use the
posteriors in the directory POSTERIORDB, or without it those on which the settings were tuned. Run
`seconds` without a persistent compilation cache.
"""

import argparse
import contextlib
import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array
from numpyro.diagnostics import split_gelman_rubin
from numpyro.infer import MCMC, NUTS
from numpyro.infer.mcmc import MCMCKernel

import scorejax as sj
from benchmarks.sampling import runners
from benchmarks.sampling.posteriordb import Posterior, load_posteriors, record_values
from benchmarks.sampling.posteriors import (
    make_hard_posteriors,
    make_large_posteriors,
    make_tuning_posteriors,
)
from benchmarks.sampling.runners import make_score_only_model, run_baoab, run_nuts
from benchmarks.timing import measure_time


def print_row(*cells: object) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float | np.floating) else cell for cell in cells)
    print("|", " | ".join(map(str, texts)), "|", flush=True)


def iterate_posteriors(posteriors: list[Posterior]) -> Iterator[Posterior]:
    """Yield each posterior with JAX's caches cleared, and in the precision that it requires."""
    for posterior in posteriors:
        jax.clear_caches()
        with jax.enable_x64(posterior.needs_float64):
            yield posterior


def get_reference_moments(posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """Return the known moments of `posterior`, or else those of a long run of NUTS."""
    return posterior.moments or runners.compute_moments(run_nuts(posterior.model, 2, 8000).values)


def report_accuracy(posteriors: list[Posterior]) -> None:
    """Print the errors of four chains of 1000 draws, with and without the log density."""
    print_row("Posterior", *["Max mean error", "Max std error", "Divergences"] * 2)
    for posterior in iterate_posteriors(posteriors):
        moments = get_reference_moments(posterior)
        cells = []
        for model in (posterior.model, make_score_only_model(posterior.model)):
            chains = run_baoab(model, 4, 1000)
            cells += *runners.compute_max_errors(chains.values, *moments), np.sum(chains.diverging)
        print_row(posterior.name, *cells)


def report_gradients(posteriors: list[Posterior], num_samples: int) -> None:
    """Print the gradients until all moments are within tolerance, as the median of three chains."""
    print_row("Posterior", "BAOAB", "NUTS", "MCLMC", "nutpie")
    samplers = run_baoab, run_nuts, runners.run_mclmc, runners.run_nutpie
    rows = []
    for posterior in iterate_posteriors(posteriors):
        moments = get_reference_moments(posterior)
        results = (run(posterior.model, 3, num_samples) for run in samplers)
        rows.append([runners.count_gradients_to_tolerance(chains, *moments) for chains in results])
        print_row(posterior.name, *rows[-1])
    columns = np.transpose(rows)
    nuts_counts = columns[1]
    cells = []
    for counts in columns:
        is_reached = np.isfinite(counts) & np.isfinite(nuts_counts)
        ratios = counts[is_reached] / nuts_counts[is_reached]
        cells.append(f"{np.exp(np.log(ratios).mean()):.2f} on {len(ratios)}")
    print_row("Ratio to NUTS", *cells)


def report_seconds(posteriors: list[Posterior]) -> None:
    """Print the ratio to NUTS of effective draws per second, for 1000 + 1000 draws."""
    print_row("Posterior", "First call", "Later call", "Later, with no progress bar")
    rows = []
    for posterior in iterate_posteriors(posteriors):
        baoab_rates = measure_ess_rates(sj.BAOAB(posterior.model))
        rows.append(baoab_rates / measure_ess_rates(NUTS(posterior.model)))
        print_row(posterior.name, *rows[-1])
    print_row("Geometric mean", *np.exp(np.log(rows).mean(0)))


def measure_ess_rates(kernel: MCMCKernel) -> np.ndarray:
    """Return the minimum effective sample size per second of three calls of `MCMC.run`."""
    jax.clear_caches()
    mcmc = MCMC(kernel, num_warmup=runners.NUM_WARMUP, num_samples=1000)

    def run_chain(seed: int) -> dict[str, Array]:
        mcmc.run(jax.random.key(seed))
        return mcmc.get_samples()

    rates = []
    for seed, has_progress_bar in enumerate([True, True, False]):
        mcmc.progress_bar = has_progress_bar
        with contextlib.redirect_stderr(io.StringIO()):
            seconds = measure_time(partial(run_chain, seed))
        rates.append(runners.compute_min_ess(mcmc.get_samples(True)["values"]) / seconds)
    return np.array(rates)


def report_funnels() -> None:
    """Print the diagnostics of four chains of 2000 draws of hierarchical models."""
    print_row("Posterior", "Sampler", "Median scale", "R-hat", "Min ESS", "Divergences")
    for posterior in iterate_posteriors(make_hard_posteriors()):
        for label, run, model in [
            ("BAOAB", run_baoab, posterior.model),
            ("BAOAB, score only", run_baoab, make_score_only_model(posterior.model)),
            ("NUTS", run_nuts, posterior.model),
        ]:
            values, _, diverging = run(model, 4, 2000)
            scale = np.exp(np.median(values[..., 0]))
            r_hat = f"{split_gelman_rubin(values).max():.3f}"
            min_ess = runners.compute_min_ess(values)
            print_row(posterior.name, label, scale, r_hat, min_ess, np.sum(diverging))


def univariate_model(distribution: dist.Distribution) -> None:
    record_values(numpyro.sample("x", distribution))


def report_tails() -> None:
    """Print the range of the standard deviations of eight chains, relative to the true one."""
    print_row("Target", "Draws", "With the density", "Score only")
    targets = dist.Laplace(), dist.AsymmetricLaplace(0, 1, 0.4), dist.Gamma(0.7), dist.StudentT(5)
    for target in targets:
        model = partial(univariate_model, target)
        models = model, make_score_only_model(model)
        results = [run_baoab(model, 8, 200_000).values for model in models]
        for num_draws in (20_000, 200_000):
            stds = [values[:, :num_draws].std(1) / np.sqrt(target.variance) for values in results]
            cells = (f"{std.min():.3f} to {std.max():.3f}" for std in stds)
            print_row(type(target).__name__, num_draws, *cells)


def main() -> None:
    def get_posteriors() -> list[Posterior]:
        return list(load_posteriors(args.directory)) if args.directory else make_tuning_posteriors()

    parts = {
        "accuracy": lambda: report_accuracy(get_posteriors()),
        "gradients": lambda: report_gradients(get_posteriors(), num_samples=3000),
        "seconds": lambda: report_seconds(get_posteriors()),
        "large": lambda: report_gradients(make_large_posteriors(), num_samples=4000),
        "hard": report_funnels,
        "tails": report_tails,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("directory", type=Path, nargs="?")
    args = parser.parse_args()
    parts[args.part]()


if __name__ == "__main__":
    main()
