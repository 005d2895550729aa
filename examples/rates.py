"""Measure the convergence rates of the score and Hessian errors in n and D, for ISM and DSM.

Every sample size and seed of one objective and one D is trained in a single vmap. Each estimate is
compared with its own target: ISM with the data's score, DSM with the score at time t.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from jax import Array
from options import parse_arguments

import scorejax as sj

args = parse_arguments(__doc__)
d = 1
beta = 1.0
noise_std = 0.1
t = 0.005
dims, num_seeds, num_steps = ([4], 1, 1000) if args.quick else ([4, 32], 2, 3000)
sizes = np.array([100, 2000] if args.quick else [250, 1000, 4000, 16000])
levels = {"ISM": 0.0, "DSM": float(sj.ou_sigma(t))}
optimizer = optax.adam(optax.cosine_decay_schedule(5e-3, num_steps))
curve = sj.smooth_map(jax.random.key(0), d, 4, beta)


def measure_errors(truth: sj.NoisyManifold, sigma: float, key: Array, n: Array) -> Array:
    """Train on the first `n` samples, with 2000 held-out samples for early stopping."""
    data_key, noise_key, model_key, train_key = jax.random.split(key, 4)
    data = jax.vmap(truth.sample)(jax.random.split(data_key, sizes[-1] + 2500))
    test, held_out, data = jnp.split(data, [500, 2500])
    model = sj.ScoreMLP(data.shape[1], 64, key=model_key, sigma=sigma, noise_std=0.15)
    model = eqx.tree_at(lambda m: m.network.weights[-1], model, replace_fn=lambda w: w / 100)
    loss = eqx.Partial(sj.dsm_loss, sigma=sigma) if sigma else sj.ism_loss
    weights = jnp.arange(len(data)) < n
    model, _ = sj.train_with_early_stopping(
        train_key, model, loss, optimizer, data, held_out, num_steps=num_steps, weights=weights
    )
    test += sigma * jax.random.normal(noise_key, test.shape)
    return jnp.array(
        [sj.fisher_divergence(model, truth, test), sj.hessian_error(model, truth, test)]
    )


sweep = eqx.filter_jit(jax.vmap(measure_errors, (None, None, 0, 0)))
keys = jax.random.split(jax.random.key(1), len(sizes) * num_seeds)
figure, panels = plt.subplots(2, 2, figsize=(9, 6.5), layout="constrained")
all_slopes = {}
theoretical_slope = -2 * beta / (2 * beta + d)
for (name, sigma), style in zip(levels.items(), ("o-", "s--"), strict=True):
    table = []
    for dim in dims:
        truth = sj.NoisyManifold(lambda u, dim=dim: jnp.pad(curve(u), (0, dim - 4)), d, noise_std)
        runs = sweep(truth, sigma, keys, np.repeat(sizes, num_seeds))
        table.append(np.reshape(runs, (len(sizes), num_seeds, 2)).mean(1))
        slopes = all_slopes[name, dim] = np.polyfit(np.log(sizes), np.log(table[-1]), 1)[0]
        print(f"{name}, D = {dim}: slopes {slopes.round(2)}, last errors {table[-1][-1].round(1)}")
    for (by_n, by_dim), values in zip(panels, np.transpose(table, (2, 0, 1)), strict=True):
        for index, dim in enumerate(dims):
            by_n.loglog(sizes, values[index], style, color=f"C{index}", label=f"{name}, D = {dim}")
        by_dim.loglog(dims, values[:, -1], style, color="black", label=f"{name}, n = {sizes[-1]}")

for (by_n, by_dim), quantity in zip(panels, ("Score", "Hessian"), strict=True):
    guide = 0.6 * by_n.lines[0].get_ydata()[0] * (sizes / sizes[0]) ** theoretical_slope
    by_n.loglog(
        sizes, guide, ":", color="gray", label=f"The theorem's slope, {theoretical_slope:.2f}"
    )
    by_n.set(xlabel="n", ylabel=f"{quantity}: squared error")
    by_dim.set(xlabel="D")
for axes in panels[0]:
    axes.legend(fontsize=7)
figure.savefig(args.output, dpi=100)
