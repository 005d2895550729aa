"""Sequential updates by `with_prior`: `python -m benchmarks.sampling.updating POSTERIORDB`.

The observations are split into four consecutive parts. NUTS samples the first under the model's
prior, and each later one under a prior fitted to the previous draws. The final draws are compared
with posteriordb's reference moments for all the data.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from numpyro.infer import MCMC, NUTS
from numpyro.primitives import Messenger

import scorejax as sj
from benchmarks.fitting.baselines import fit_autoregressive_flow, run_baseline
from benchmarks.sampling.posteriordb import Posterior, load_posteriors

POSTERIOR_NAMES = (
    "arK",
    "eight_schools_noncentered",
    "garch11",
    "gp_pois_regr",
    "kidscore_interaction",
    "low_dim_gauss_mix",
)
NUM_PARTS = 4
NUM_DRAWS = 8000


class PartitionHandler(Messenger):
    """A handler that keeps part `index` of the likelihood. Prior factors count only in part 0."""

    def __init__(self, model: Callable, index: int) -> None:
        super().__init__(model)
        self.index = index

    def process_message(self, msg: dict) -> None:
        if msg["name"] == "y":
            num_terms = msg["fn"].batch_shape[0]
            msg["fn"] = msg["fn"].mask(np.arange(num_terms) * NUM_PARTS // num_terms == self.index)
        elif msg["name"] in ("jacobian", "mu_prior") and self.index:
            msg["fn"] = msg["fn"].mask(False)


class LogDensityPrior(sj.AbstractPrior):
    """The log density of a baseline, as a prior."""

    function: Callable[[Array], Array]
    sigma_range = (0.0, 0.0)
    shape = None
    has_log_density = True

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return self.function(x)

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return jax.grad(self.function)(x)


def fit_default(key: PRNGKeyArray, mcmc: MCMC) -> sj.NamedPrior:
    return sj.fit(key, mcmc)[0]


def fit_gaussian(key: PRNGKeyArray, mcmc: MCMC) -> sj.NamedPrior:
    """Fit a Gaussian in the unconstrained coordinates."""
    return sj.fit(key, mcmc, estimators=[sj.GaussianEstimator()])[0]


def fit_flow_prior(key: PRNGKeyArray, mcmc: MCMC) -> sj.NamedPrior:
    """Fit a FlowJAX flow in the unconstrained coordinates."""
    gaussian = fit_gaussian(key, mcmc)
    rows = np.asarray(jax.vmap(gaussian.unconstrain)(mcmc.get_samples()))
    log_density = run_baseline(
        fit_autoregressive_flow, key, np.random.default_rng(0).permutation(rows)
    ).log_density
    return sj.NamedPrior(LogDensityPrior(lambda x: log_density(x)), gaussian.sites)


METHODS = {"ours": fit_default, "gaussian": fit_gaussian, "flowjax": fit_flow_prior}


def run_updates(posterior: Posterior, fit_prior: Callable, seed: int) -> str:
    """Describe the largest errors of the final moments, and the total time of the three fits."""
    mcmc = None
    fit_seconds = 0.0
    for index in range(NUM_PARTS):
        key = jax.random.key(NUM_PARTS * seed + index)
        model = PartitionHandler(posterior.model, index)
        if mcmc is not None:
            start_time = time.perf_counter()
            model = sj.with_prior(model, fit_prior(key, mcmc))
            fit_seconds += time.perf_counter() - start_time
        kernel = NUTS(model, dense_mass=True, target_accept_prob=0.9)
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=NUM_DRAWS, progress_bar=False)
        mcmc.run(key)
        values = jnp.asarray(mcmc.get_samples()["values"]).block_until_ready()
    mean, std = posterior.moments
    mean_error = np.max(abs(values.mean(0) - mean) / std)
    std_error = np.max(abs(values.std(0) / std - 1))
    return f"mean error {mean_error:.2f}, std error {std_error:.0%}, fits {fit_seconds:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--names", nargs="+", default=POSTERIOR_NAMES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for posterior in load_posteriors(args.directory):
        if posterior.name not in args.names:
            continue
        for method in args.methods:
            with jax.enable_x64(posterior.needs_float64):
                summary = run_updates(posterior, METHODS[method], args.seed)
            print(f"{posterior.name}, {method}: {summary}", flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main()
