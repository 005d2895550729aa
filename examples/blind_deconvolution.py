"""Restore a photograph with motion blur of an unknown kernel."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from scipy import ndimage
from skimage import data

import scorejax as sj

args = parse_arguments(__doc__)
rng = np.random.default_rng(0)
photo = (
    data.astronaut()[::2, ::2, 1][:128, 60:188] if args.quick else data.astronaut()[:320, 80:400]
) / 255
size = 11 if args.quick else 25
times = np.linspace(-1, 1, 500)
path = 0.33 * size * np.array([np.sin(3 * times), times**3])
kernel = np.histogram2d(*path, size, [(-size / 2, size / 2)] * 2)[0]
kernel = ndimage.gaussian_filter(kernel / kernel.sum(), 0.5)
y = ndimage.convolve(photo, kernel, axes=(0, 1)) + 0.01 * rng.normal(size=photo.shape)

result = sj.restore(jax.random.key(0), y, sj.UnknownBlur())

figure, panels = plt.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
comparisons = ("Blurred", y, kernel), ("Restored", result.x, result.operator.kernel)
for axes, (name, x, blur) in zip(panels, comparisons, strict=True):
    axes.imshow(np.clip(x, 0, 1), cmap="gray")
    axes.set(title=f"{name}: {sj.psnr(x, photo):.1f} dB", xticks=[], yticks=[])
    inset = axes.inset_axes((0.75, 0, 0.25, 0.25), xticks=[], yticks=[])
    start = (len(blur) + size) // 2
    inset.imshow(np.pad(blur, size)[start : start + size, start : start + size], cmap="magma")
figure.savefig(args.output)
