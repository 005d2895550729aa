"""Compare SNORE's regularizer with -log p_sigma for a 1-D mixture, as in the paper's Figure 4."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments

import scorejax as sj

args = parse_arguments(__doc__)
prior = sj.GaussianMixture([0.3, 0.2, 0.5], [[-2.0], [0.0], [2.0]], [[[0.2]], [[0.05]], [[0.3]]])
grid = np.linspace(-4, 4, 200)[:, None]


@jax.jit
def compute_potentials(sigma: float) -> tuple[jax.Array, jax.Array]:
    def evaluate(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        key = jax.random.key(0)
        num_draws = 100 if args.quick else 10_000
        regularizer = sj.snore_regularizer(prior, x, sigma, key, num_draws=num_draws)
        return -prior.log_density(x, sigma), regularizer

    return jax.vmap(evaluate)(grid)


figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
for sigma in (0.0, 0.2, 0.4, 0.7, 1.0):
    for axes, values in zip((left, right), compute_potentials(sigma), strict=True):
        axes.plot(grid, values, label=f"$\\sigma$ = {sigma}")
left.set(title=r"$-\log p_\sigma$", xlabel="x", ylim=(0.5, 6))
right.set(title=r"SNORE's $R_\sigma$", xlabel="x")
right.legend(loc="upper left", bbox_to_anchor=(1, 1))
figure.savefig(args.output)
