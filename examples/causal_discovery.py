"""Estimate a causal graph, and show that its leaf has a constant diagonal entry in the Hessian."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments

import scorejax as sj

args = parse_arguments(__doc__)
key = jax.random.key(0)
noise = np.random.default_rng(0).normal(size=(3, 500 if args.quick else 4000))
rain = 600 + 100 * noise[0]
harvest = 8 - ((rain - 650) / 100) ** 2 / 2 + noise[1] / 2
price = 200 - 60 * np.tanh(harvest - 7) + 15 * noise[2]
table = np.c_[price, rain, harvest]
names = "price", "rain", "harvest"

result = sj.causal_order(key, dict(zip(names, table.T, strict=True)))
print(result)
prior, _ = sj.fit(key, table, estimators=[sj.GaussianEstimator(), sj.ConditionalsEstimator()])
diagonals = jax.jit(jax.vmap(lambda row: sj.hessian_diagonal(prior, row)))(table[:500])
relative = np.asarray(diagonals / np.median(diagonals, 0))

figure, panels = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
for axes, name in zip(panels, result.order, strict=False):
    axes.scatter(table[:500, names.index(name)], relative[:, names.index(name)], s=5, lw=0)
    axes.set(xlabel=name, ylim=(-2, 6))
panels[0].set(ylabel="Hessian's entry, over its median")
positions = {name: (0.4, 0.9 - 0.4 * index) for index, name in enumerate(result.order)}
for name, position in positions.items():
    panels[3].text(*position, name, ha="center", va="center", size=12)
for cause, effect, confidence in result.edges:
    arrow = {"arrowstyle": "->", "shrinkA": 10, "shrinkB": 10}
    panels[3].annotate("", positions[effect], positions[cause], arrowprops=arrow)
    height = (positions[cause][1] + positions[effect][1]) / 2
    panels[3].text(0.45, height, f"{confidence:.0%} confidence")
panels[3].axis("off")
figure.savefig(args.output, dpi=100)
