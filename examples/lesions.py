"""Measure the fraction of a small lesion's contrast that the prior preserves in low-dose CT."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from skimage import transform

import scorejax as sj

args = parse_arguments(__doc__)
rng = np.random.default_rng(0)
size = 48 if args.quick else 192
photons = 30_000
water = 0.0192
pixel_size = 192 / size
angles = np.linspace(0, 180, size, endpoint=False)
positions = pixel_size * np.tensordot([1j, 1], np.indices((size, size)) - size // 2, 1)
truth = np.select([abs(positions) < 80, abs(positions) < 87], [40.0, 1000.0], -1000.0)
diameters = (4, 8, 16)  # In millimeters.
contrasts = (20, 60, 200)  # In Hounsfield units.
lesions = {
    (diameter, contrast): abs(positions - 36 * (j - 1 + 1j * (i - 1))) <= diameter / 2
    for i, diameter in enumerate(diameters)
    for j, contrast in enumerate(contrasts)
}
truth += sum(contrast * mask for (_, contrast), mask in lesions.items())
integrals = water * pixel_size * transform.radon(1 + truth / 1000, angles)
counts = rng.poisson(photons * np.exp(-integrals))

radon = sj.Radon(angles, truth.shape, pixel_size=pixel_size, water=water)
estimates = {
    "Filtered back projection": radon.filtered_back_projection(np.log(photons / counts)),
    "restore": sj.restore(jax.random.key(0), counts, radon, noise=sj.TransmissionNoise(photons)).x,
}

figure, panels = plt.subplots(1, 3, figsize=(10, 3.6), layout="constrained")
for axes, (name, x) in zip(panels, {"Truth": truth, **estimates}.items(), strict=True):
    axes.imshow(x, cmap="gray", vmin=-40, vmax=200)
    axes.set(title=name, xticks=[], yticks=[])
    contrast_fractions = [
        (x[mask].mean() - 40) / contrast for (_, contrast), mask in lesions.items()
    ]
    print(
        f"{name} keeps, for each diameter and contrast:",
        np.reshape(contrast_fractions, (3, 3)).round(2),
        sep="\n",
    )
figure.savefig(args.output)
