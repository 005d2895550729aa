"""Reconstruct parallel MRI from a fifth of k-space, with estimated coil sensitivity maps."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from skimage import data, transform

import scorejax as sj

args = parse_arguments(__doc__)
rng = np.random.default_rng(0)
size = 48 if args.quick else 192
positions = np.tensordot([1j, 1], np.indices((size, size)) / size - 0.5, 1)
truth = transform.resize(data.immunohistochemistry()[:384, :384, 2], (size, size))
truth = (1.1 - truth) * (abs(positions) < 0.45)
maps = 1 / (positions - 0.8 * np.exp(2j * np.pi * np.arange(8) / 8)[:, None, None])
maps /= np.linalg.norm(maps, axis=0)
radii = abs(positions)
sampled = (radii < 12 / size) | (rng.random((size, size)) < 0.06 / (radii + 0.01))
y = np.asarray(sj.MRI(sampled, maps)(truth * np.exp(3j * positions.real)))
y = y + sampled * (0.005 * rng.normal(size=(*y.shape, 2)) @ [1, 1j])

result = sj.restore(jax.random.key(0), y, sj.MRI(sampled))

zero_filled = sj.adjoint(result.operator, result.x)(y)
images = {"Truth": truth, "Sampled": sampled, "A coil's map": abs(result.operator.coil_maps[0])}
for name, x in {"Zero-filled": zero_filled, "restore": result.x}.items():
    images[f"{name}: {sj.psnr(abs(x), truth):.1f} dB"] = abs(x)
figure, panels = plt.subplots(1, 5, figsize=(11, 2.5), layout="constrained")
for axes, (title, image) in zip(panels, images.items(), strict=True):
    axes.imshow(image, cmap="gray", vmin=0, vmax=1)
    axes.set(title=title, xticks=[], yticks=[])
figure.savefig(args.output)
