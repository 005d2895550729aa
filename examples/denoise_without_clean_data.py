"""Denoise handwritten digits, with error bars, using only noisy training data.

The digits are scikit-learn's copy of the UCI set of E. Alpaydin and C. Kaynak.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from sklearn.datasets import load_digits

import scorejax as sj

args = parse_arguments(__doc__)
clean = load_digits().data[: 100 if args.quick else None]
noise_std = 4.0
noisy = clean + noise_std * np.random.default_rng(0).normal(size=clean.shape)

prior, _ = sj.fit(jax.random.key(0), noisy, num_steps=20 if args.quick else None)
means, covariances = jax.lax.map(lambda y: sj.denoised_moments(prior, y, noise_std), noisy)
variances = np.diagonal(covariances, axis1=1, axis2=2)
print(f"Mean squared error: noisy {np.mean((noisy - clean) ** 2):.2f}, ", end="")
print(f"denoised {np.mean((means - clean) ** 2):.2f}, predicted {variances.mean():.2f}")

rows = {"Noisy": noisy, "Mean": means, "Std": np.sqrt(variances), "Clean": clean}
figure, panels = plt.subplots(4, 10, figsize=(9, 3.8), layout="constrained")
for row, (name, images) in zip(panels, rows.items(), strict=True):
    for axes, image in zip(row, images[:10], strict=True):
        color_options = (
            {"cmap": "magma", "vmax": 4} if name == "Std" else {"cmap": "gray_r", "vmax": 16}
        )
        axes.imshow(image.reshape(8, 8), vmin=0, **color_options)
        axes.set(xticks=[], yticks=[])
    row[0].set_ylabel(name)
figure.savefig(args.output, dpi=100)
