"""`Ozaki` against `ULA`, on a prior fitted near a circle: `python -m benchmarks.sampling.ozaki`.

The table gives the standard deviation of the radius relative to that of the data, and the effective
sample size of a coordinate per second of CPU time.
"""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Array, PRNGKeyArray
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, init_to_value

import scorejax as sj

WIDTH = 0.05
NUM_CHAINS = 4
NUM_SAMPLES = 4000


def run_chain(
    kernel_class: type[sj.AbstractLangevin],
    prior: sj.AbstractPrior,
    key: PRNGKeyArray,
    step_size: Array,
) -> tuple[Array, Array]:
    """Return the samples of one chain, and whether each diverged."""
    start = init_to_value(values={"x": jnp.array([1.0, 0.0])})
    kernel = kernel_class(
        lambda: numpyro.sample("x", sj.ScorePrior(prior)), step_size, init_strategy=start
    )
    mcmc = MCMC(kernel, num_warmup=100, num_samples=NUM_SAMPLES, progress_bar=False)
    mcmc.run(key)
    return mcmc.get_samples()["x"], mcmc.get_extra_fields()["diverging"]


def main() -> None:
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 4000)
    data = np.c_[np.cos(angles), np.sin(angles)] + WIDTH * rng.normal(size=(4000, 2))
    prior, _ = sj.fit(jax.random.key(0), data)
    keys = jax.random.split(jax.random.key(1), NUM_CHAINS)

    print("| Kernel | Step size / width^2 | Relative std | Divergences | ESS per second |")
    print("|---" * 5 + "|")
    for kernel_class in (sj.ULA, sj.Ozaki):
        run_chains = jax.vmap(partial(run_chain, kernel_class, prior), (0, None))
        run_chains = jax.jit(run_chains).lower(keys, 0.0).compile()
        for ratio in (0.1, 0.3, 1.0, 3.0):
            start_time = time.process_time()
            x, diverging = map(np.asarray, run_chains(keys, ratio * WIDTH**2))
            rate = effective_sample_size(x).mean() / (time.process_time() - start_time)
            std = np.linalg.norm(x, axis=-1).std() / np.linalg.norm(data, axis=-1).std()
            name = kernel_class.__name__
            print(f"| {name} | {ratio} | {std:.2f} | {diverging.sum()} | {rate:.0f} |")


if __name__ == "__main__":
    main()
