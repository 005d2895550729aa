"""Plot the local dimension of handwritten digits by noise level, and their tangent directions.

The digits are scikit-learn's copy of the UCI set of E. Alpaydin and C. Kaynak.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from sklearn.datasets import load_digits

import scorejax as sj

args = parse_arguments(__doc__)
digits, labels = (part[: 60 if args.quick else None] for part in load_digits(return_X_y=True))
key = jax.random.key(0)
sigmas = np.geomspace(2, 16, 7)
prior, _ = sj.fit(key, digits, sigma=(2.0, 16.0), num_steps=20 if args.quick else None)


@jax.jit
def compute_dimensions(sigma: float) -> jax.Array:
    return jax.lax.map(lambda x: sj.local_dimension(prior, x, sigma, noise_std=sigma), digits[:500])


table = np.array([compute_dimensions(sigma) for sigma in sigmas])
figure = plt.figure(figsize=(9, 3.8), layout="constrained")
left, right = figure.subfigures(1, 2)
axes = left.subplots()
for label in range(10):
    means = table[:, labels[:500] == label].mean(1)
    axes.semilogx(sigmas, means, label=str(label), base=2)
    print(f"digit {label}: {means.round(1)}")
axes.set(xlabel="sigma (pixels run from 0 to 16)", ylabel="Mean local dimension, of 64")
axes.legend(ncols=2, fontsize=8)

right.suptitle("A digit, and its flattest directions at sigma = 4", fontsize=10)
for row, x in zip(right.subplots(4, 5), digits[[2, 3, 4, 6]], strict=True):
    row[0].imshow(x.reshape(8, 8), cmap="gray_r")
    for axes, tangent in zip(
        row[1:], sj.hessian_eigenpairs(prior, x, key, 4.0, count=4).vectors, strict=True
    ):
        axes.imshow(tangent.reshape(8, 8), cmap="RdBu", vmin=-0.5, vmax=0.5)
    for axes in row:
        axes.set(xticks=[], yticks=[])
figure.savefig(args.output, dpi=100)
