"""Deconvolve a z-stack of hollow cells, and compare with Richardson-Lucy at its best iteration."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from scipy import ndimage, signal
from skimage import restoration

import scorejax as sj

args = parse_arguments(__doc__)
rng = np.random.default_rng(0)
shape = (16, 24, 24) if args.quick else (40, 64, 64)
positions = np.moveaxis(np.indices(shape), 0, -1) / shape
cells = np.zeros(shape)
for center, radius in [((0.5, 0.5, 0.3), 0.17), ((0.4, 0.5, 0.7), 0.12), ((0.5, 0.2, 0.6), 0.1)]:
    cells += 300 * (abs(np.linalg.norm(positions - center, axis=-1) / radius - 0.9) < 0.15)
cells = ndimage.gaussian_filter(cells, 0.5)
kernel = sj.gaussian_kernel([2.5, 1.2, 1.2])
# A rate of exactly 0 takes no random number, so the FFT's rounding errors would change the noise.
rates = signal.fftconvolve(cells, kernel, "same").round(3).clip(0)
y = rng.poisson(rates).astype(np.float32)

baselines = [
    restoration.richardson_lucy(y, kernel, count, clip=False) for count in (10, 20, 40, 80)
]
volumes = {
    "Stack": y,
    "Richardson-Lucy": min(baselines, key=lambda x: np.linalg.norm(x - cells)),
    "restore": sj.restore(jax.random.key(0), y, sj.Blur(kernel)).x,
}
scores = {name: sj.psnr(x / cells.max(), cells / cells.max()) for name, x in volumes.items()}

figure, panels = plt.subplots(
    2, 4, figsize=(9, 4), height_ratios=shape[1::-1], layout="constrained"
)
titles = ["Cells", *(f"{name}: {score:.1f} dB" for name, score in scores.items())]
for column, x, title in zip(panels.T, [cells, *volumes.values()], titles, strict=True):
    for axes, plane in zip(column, (x[shape[0] // 2], x[:, shape[1] // 2]), strict=True):
        axes.imshow(plane, cmap="magma", vmin=0, vmax=cells.max())
        axes.set(xticks=[], yticks=[])
    column[0].set_title(title, fontsize=10)
figure.savefig(args.output)
