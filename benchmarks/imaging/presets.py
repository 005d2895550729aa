"""The PSNR of each preset of the SNORE paper on one photograph, compared with that of `restore`."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from skimage import data

import scorejax as sj
from scorejax.inverse.algorithms.presets import PRESETS

PHOTO = data.astronaut()[88:120, 196:228] / np.float32(255)
NOISE_STD = 10 / 255
LOOKS = 20


class Problem(NamedTuple):
    """A clean image, its likelihood, the paper's initial point, and the estimate of `restore`."""

    clean: np.ndarray
    likelihood: sj.Likelihood
    x0: np.ndarray
    restored: jax.Array


@functools.cache
def make_problem(task: str) -> Problem:
    """Return the problem for `task`, the first part of a preset's name."""
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    if task == "despeckle":
        # As in the paper, the photograph represents the logarithm of an amplitude.
        clean = PHOTO[..., 1]
        x0 = clean + np.log(rng.gamma(LOOKS, 1 / LOOKS, clean.shape)).astype("f") / 2
        restored = sj.restore(key, sj.FisherTippettLikelihood(2 * x0, LOOKS)).x / 2
        return Problem(clean, sj.FisherTippettLikelihood(x0, LOOKS), x0, restored)
    if task == "inpaint":
        is_observed = rng.random((32, 32, 1)) < 0.5
        x0 = np.where(is_observed, PHOTO, np.float32(0.5))
        likelihood = sj.GaussianLikelihood(x0, sj.Mask(is_observed), 0.0)
    else:
        factor = 2 if task == "enlarge" else 1
        operator = sj.Downsample(factor, sj.motion_kernel(7, 30), "circular")
        y = np.asarray(operator(PHOTO))
        y = y + NOISE_STD * rng.standard_normal(y.shape, "f")
        x0 = y.repeat(factor, 0).repeat(factor, 1)
        likelihood = sj.GaussianLikelihood(y, operator, NOISE_STD)
    return Problem(PHOTO, likelihood, x0, sj.restore(key, likelihood).x)


def main() -> None:
    print("Preset | Start, dB | Result, dB | restore, dB")
    for name, preset in PRESETS.items():
        clean, likelihood, x0, restored = make_problem(name.split("/")[0])
        result = preset(jax.random.key(0), sj.image_prior(), likelihood, x0)
        psnrs = (f"{sj.psnr(x, clean):.2f}" for x in (x0, result.x, restored))
        print(name, *psnrs, sep=" | ", flush=True)


if __name__ == "__main__":
    main()
