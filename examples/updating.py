"""Update a growth curve's posterior sequentially, and compare it with the full-data posterior."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from options import parse_arguments

import scorejax as sj

args = parse_arguments(__doc__)


def model(days: np.ndarray, heights: np.ndarray) -> None:
    limit = numpyro.sample("limit", dist.LogNormal(1.0, 0.7))
    rate = numpyro.sample("rate", dist.Gamma(2.0, 4.0))
    numpyro.sample("height", dist.Normal(-limit * jnp.expm1(-rate * days), 0.25), obs=heights)


def run_nuts(seed: int, model: Callable, rows: slice | np.ndarray) -> MCMC:
    num_samples = 1000 if args.quick else 4000
    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=num_samples, progress_bar=False)
    mcmc.run(jax.random.key(seed), days[rows], heights[rows])
    return mcmc


days = np.linspace(0.5, 8, 16)
heights = np.random.default_rng(0).normal(-3 * np.expm1(-0.3 * days), 0.25)
first, *later = np.split(np.arange(16), 2 if args.quick else 4)
runs = [run_nuts(0, model, first)]
for seed, rows in enumerate(later, 1):
    prior, _ = sj.fit(jax.random.key(seed), runs[-1])
    runs.append(run_nuts(seed, sj.with_prior(model, prior), rows))
updated = runs[-1].get_samples()
full_data = run_nuts(9, model, slice(None)).get_samples()

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
for index, run in enumerate(runs, 1):
    draws = run.get_samples()
    left.scatter(draws["limit"], draws["rate"], s=3, lw=0, label=f"After part {index}")
left.set(xlabel="Limit", ylabel="Rate", xlim=(0, 8), ylim=(0, 1.2))
left.legend(markerscale=4)
for label, draws in {"Updated in parts": updated, "All the data at once": full_data}.items():
    right.hist(draws["limit"], np.linspace(2, 4.5, 50), histtype="step", label=label)
right.set(xlabel="Limit", yticks=[])
right.legend()
figure.savefig(args.output, dpi=100)
