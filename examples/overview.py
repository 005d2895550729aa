"""Denoise, deblur and update a posterior, all with default settings."""

from collections.abc import Callable

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from options import parse_arguments
from scipy import ndimage
from skimage import data
from sklearn.datasets import load_diabetes

import scorejax as sj

args = parse_arguments(__doc__)
key = jax.random.key(0)
rng = np.random.default_rng(0)
crop = np.s_[:64, :64] if args.quick else np.s_[:240, :300]
cat = data.chelsea()[50:, 90:][crop] / 255
person = data.astronaut()[10:, 80:][crop] / 255

# As in a camera, the noise is spatially correlated and its variance grows with the intensity.
field = ndimage.gaussian_filter(rng.normal(size=cat.shape), 0.6)
noisy = cat + 0.12 * np.sqrt(cat) * field / field.std()
denoised = sj.restore(key, noisy).x

size = 7 if args.quick else 21
times = np.linspace(-1, 1, 500)
path = 0.33 * size * np.array([np.sin(3 * times), times**3])
kernel = ndimage.gaussian_filter(np.histogram2d(*path, size, [(-size / 2, size / 2)] * 2)[0], 0.5)
blurred = sj.Blur(kernel)(person) + 0.01 * rng.normal(size=person.shape)
sharp = sj.restore(key, blurred, sj.UnknownBlur()).x

table, progression = load_diabetes(return_X_y=True)
body_mass_index, progression = (
    (each - each.mean()) / each.std() for each in (table[:, 2], progression)
)


def model(rows: slice) -> None:
    slope = numpyro.sample("slope", dist.Normal())
    scatter = numpyro.sample("scatter", dist.HalfNormal())
    numpyro.sample(
        "progression", dist.Normal(slope * body_mass_index[rows], scatter), obs=progression[rows]
    )


def run_nuts(model: Callable, rows: slice) -> MCMC:
    num_samples = 500 if args.quick else 4000
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=num_samples, progress_bar=False)
    mcmc.run(key, rows)
    return mcmc


first = run_nuts(model, np.s_[:100])
prior, _ = sj.fit(key, first)
updated = run_nuts(sj.with_prior(model, prior), np.s_[100:])

figure, panels = plt.subplots(2, 3, figsize=(10.5, 5.8), layout="constrained")
images = noisy, blurred, denoised, sharp
titles = (
    "Simulated camera noise",
    "Simulated motion blur",
    "restore(key, y)",
    "restore(key, y, UnknownBlur())",
)
for axes, image, title in zip(panels[:, :2].flat, images, titles, strict=True):
    axes.imshow(np.clip(image, 0, 1))
    axes.set(title=title, xticks=[], yticks=[])
titles = "The posterior of 100 patients", "with_prior, and 342 more"
for axes, run, title in zip(panels[:, 2], (first, updated), titles, strict=True):
    axes.scatter(*map(run.get_samples().get, ("slope", "scatter")), s=2, lw=0)
    axes.set(title=title, xlim=(0.1, 0.8), ylim=(0.6, 1.05), xlabel="Slope", ylabel="Scatter")
figure.savefig(args.output, dpi=100)
