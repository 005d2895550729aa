"""Find the modes and the density ridge of R. A. Fisher's iris data, from scikit-learn's copy."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from sklearn.datasets import load_iris

import scorejax as sj

args = parse_arguments(__doc__)
iris = load_iris()
# The measurements are rounded to 1 mm, so they have a density only once noise is added.
prior, _ = sj.fit(jax.random.key(0), iris.data, sigma=0.1, num_steps=20 if args.quick else None)
ridge = jax.vmap(lambda x: sj.find_ridge(prior, x, dim=1))(iris.data)
modes = jax.vmap(lambda x: sj.find_mode(prior, x))(iris.data)
unique_modes = np.unique(np.round(modes.x[modes.converged], 1), axis=0)
print(f"{ridge.converged.sum()} of {len(iris.data)} points converge to a ridge.")
print(f"The modes:\n{unique_modes}")

figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), layout="constrained")
for axes, columns in zip(panels, ([2, 3], [0, 1]), strict=True):
    axes.scatter(
        *iris.data[:, columns].T, c=iris.target, s=14, alpha=0.4, label="Flowers, by species"
    )
    axes.plot(*ridge.x[ridge.converged][:, columns].T, ".", color="black", ms=4, label="Ridge")
    axes.plot(*unique_modes[:, columns].T, "*", color="red", ms=14, label="Modes")
    axes.set(xlabel=iris.feature_names[columns[0]], ylabel=iris.feature_names[columns[1]])
panels[0].legend()
figure.savefig(args.output, dpi=100)
