"""Solve the SNORE paper's four tasks, each with one call of `restore`."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from skimage import data

import scorejax as sj

args = parse_arguments(__doc__)
size = 16 if args.quick else 160
rng = np.random.default_rng(0)
photo = data.astronaut()[30 : 30 + size, 140 : 140 + size] / 255
gray = data.camera()[80 : 80 + size, 180 : 180 + size] / 255

blur = sj.Blur(sj.motion_kernel(13, angle=30))
downsample = sj.Downsample(4)
mask = sj.Mask(rng.random((size, size)) < 0.2)
tasks = {
    "Deblur": (photo, blur, blur(photo) + 0.02 * rng.normal(size=photo.shape)),
    "Inpaint": (photo, mask, mask(photo)),
    "Super-resolution": (photo, downsample, downsample(photo)),
    "Despeckle": (gray, sj.Speckle(looks=4), gray * rng.gamma(4, 1 / 4, gray.shape)),
}

estimates = {}
figure, panels = plt.subplots(2, 4, figsize=(9, 5), layout="constrained")
for (name, (truth, operator, y)), column in zip(tasks.items(), panels.T, strict=True):
    x = estimates[name] = sj.restore(jax.random.key(0), y, operator).x
    titles = name, f"{sj.psnr(x, truth):.1f} dB"
    for axes, image, title in zip(column, (y, x), titles, strict=True):
        axes.imshow(np.clip(image, 0, 1), cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
figure.savefig(args.output)
