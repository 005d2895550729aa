"""Restore an image from a third of its Fourier rows, with a function as the operator."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from options import parse_arguments
from skimage import data, restoration, transform

import scorejax as sj

args = parse_arguments(__doc__)
size = 24 if args.quick else 128
noise_std = 0.01
rng = np.random.default_rng(0)
rows = (np.abs(np.fft.fftfreq(size)) < 0.06) | (rng.random(size) < 0.25)


def scan(x: jax.Array) -> jax.Array:
    return jnp.fft.fft2(x, norm="ortho")[rows]


def solve_total_variation(y: np.ndarray, weight: float) -> np.ndarray:
    """Minimize `|scan(x) - y|^2 / 2 + weight TV(x)` by FISTA."""
    x = extrapolated = np.zeros((size, size), np.float32)
    for k in range(3 if args.quick else 150):
        descended = np.asarray(extrapolated - adjoint(scan(extrapolated) - y))
        previous = x
        x = restoration.denoise_tv_chambolle(descended, weight, eps=1e-5)
        extrapolated = x + k / (k + 3) * (x - previous)
    return x


adjoint = jax.jit(sj.adjoint(scan, np.zeros((size, size))))
images = {
    "Phantom": data.shepp_logan_phantom(),
    "Tissue": data.immunohistochemistry()[:256, :256, 1],
}
figure, panels = plt.subplots(2, 4, figsize=(9, 5), layout="constrained")
for (name, image), row in zip(images.items(), panels, strict=True):
    truth = transform.resize(image, (size, size))
    real, imaginary = noise_std * rng.normal(size=(2, rows.sum(), size))
    y = scan(truth) + (real + 1j * imaginary)
    baselines = [solve_total_variation(y, weight) for weight in (0.001, 0.002, 0.004, 0.008)]
    estimates = {
        "Zero-filled": adjoint(y),
        "Best TV": max(baselines, key=lambda x: sj.psnr(x, truth)),
        "restore": sj.restore(jax.random.key(0), y, scan, noise_std=noise_std, shape=truth.shape).x,
    }
    titles = [name] + [f"{k}: {sj.psnr(x, truth):.1f} dB" for k, x in estimates.items()]
    print(", ".join(titles))
    for axes, x, title in zip(row, [truth, *estimates.values()], titles, strict=True):
        axes.imshow(x, cmap="gray", vmin=0, vmax=1)
        axes.set(title=title, xticks=[], yticks=[])
figure.savefig(args.output)
