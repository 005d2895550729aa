"""Map the posterior standard deviation of a photograph with most of its pixels missing."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from skimage import data

import scorejax as sj

args = parse_arguments(__doc__)
size, num_warmup, num_samples = (16, 2, 10) if args.quick else (64, 100, 1000)
photo = data.camera()[110:238:2, 200:328:2][:size, :size] / 255
noise_std = 5 / 255
rng = np.random.default_rng(0)
observed = rng.random(photo.shape) < 0.4
y = observed * (photo + noise_std * rng.normal(size=photo.shape))

mean, std, start = sj.image_posterior(
    jax.random.key(0),
    y,
    sj.Mask(observed),
    noise_std=noise_std,
    num_warmup=num_warmup,
    num_samples=num_samples,
    progress=True,
)
error = np.abs(mean - photo)
print(f"restore: {sj.psnr(start, photo):.2f} dB; posterior mean: {sj.psnr(mean, photo):.2f} dB")
print(f"Missing pixels within two standard deviations: {np.mean((error < 2 * std)[~observed]):.1%}")
print(
    f"Correlation of error and std there: {np.corrcoef(error[~observed], std[~observed])[0, 1]:.2f}"
)

gray = {"cmap": "gray", "vmin": 0, "vmax": 1}
heat = {"cmap": "magma", "vmin": 0, "vmax": 0.15}
panels = [
    ("Truth", photo, gray),
    ("Observed", y, gray),
    ("Posterior mean", mean, gray),
    ("Standard deviation", std, heat),
    ("Actual error", error, heat),
]
figure, axes = plt.subplots(1, 5, figsize=(11, 2.4), layout="constrained")
for ax, (title, image, style) in zip(axes, panels, strict=True):
    ax.imshow(image, **style)
    ax.set(title=title, xticks=[], yticks=[])
figure.colorbar(axes[-1].images[0])
figure.savefig(args.output)
