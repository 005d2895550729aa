"""Measure SNORE's dependence on the seed in one `vmap`, as in the paper's Figure 10."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from skimage import data

import scorejax as sj

args = parse_arguments(__doc__)
size, num_seeds = (16, 2) if args.quick else (80, 6)
photo = data.astronaut()[70 : 70 + size, 185 : 185 + size] / 255
noise_std = 5 / 255
blur = sj.Blur(sj.motion_kernel(9, angle=30), boundary="circular")
y = blur(photo) + noise_std * np.random.default_rng(0).normal(size=photo.shape)
likelihood = sj.GaussianLikelihood(y, blur, noise_std)
sigma = np.geomspace(60, 5, 30) / 255
schedule = sj.Schedule(sigma, alpha=0.8, step_size=0.7 * sigma**2)


def run(key: jax.Array) -> jax.Array:
    options = {"prox": True, "output": "z", "average_last": 8}
    return sj.snore(key, sj.image_prior(), likelihood, y, schedule, **options).x


results = jax.vmap(run)(jax.random.split(jax.random.key(0), num_seeds))

figure, panels = plt.subplots(1, 3, figsize=(9, 3), layout="constrained")
panels[0].imshow(y.clip(0, 1))
panels[1].imshow(results[0].clip(0, 1))
figure.colorbar(panels[2].imshow(results.std(0, ddof=1).mean(-1), vmin=0))
titles = "Observed", f"One seed: {sj.psnr(results[0], photo):.1f} dB", "Standard deviation"
for axes, title in zip(panels, titles, strict=True):
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(args.output)
