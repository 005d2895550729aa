"""The default `restore` against the best method of scikit-image, outside the paper's settings.

The photographs are scikit-image's, on which no recipe was tuned. The parameter of each baseline is
chosen for each image by its PSNR against the ground truth.
"""

import argparse
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from numpy.random import Generator
from scipy import special
from skimage import data, restoration, transform

import scorejax as sj
from benchmarks.simulation import degradations

restore = functools.partial(sj.restore, jax.random.key(0))


class Comparison(NamedTuple):
    """The result of `restore` on one task, and a baseline's estimate at each of its settings."""

    task: str
    result: sj.Restoration
    baseline_name: str
    baseline_estimates: Iterable[np.ndarray]


def denoise_non_local_means(y: np.ndarray, std: float) -> list[np.ndarray]:
    """Return the non-local means estimates at four filter strengths."""
    axis = 2 if y.ndim == 3 else None
    return [
        restoration.denoise_nl_means(y, 5, 6, h=strength * std, sigma=std, channel_axis=axis)
        for strength in (0.4, 0.6, 0.8, 1.0)
    ]


def deconvolve_wiener(y: np.ndarray, kernel: np.ndarray, balance: float) -> np.ndarray:
    """Apply a Wiener filter to each channel of `y`."""
    channels = np.atleast_3d(y).transpose(2, 0, 1)
    return np.dstack([restoration.wiener(c, kernel, balance) for c in channels]).reshape(y.shape)


def inpaint_biharmonic(y: np.ndarray, is_observed: np.ndarray) -> np.ndarray:
    return restoration.inpaint_biharmonic(y, ~is_observed, channel_axis=2 if y.ndim == 3 else None)


def compare_deblurring_and_denoising(rng: Generator, x: np.ndarray) -> Iterator[Comparison]:
    blur = sj.Blur(degradations.sample_motion_kernel(rng), "circular")
    for level in (0.3, 2.55, 10, 40):
        # The lowest level is below the photograph's noise, so it needs `data_range` to be accepted.
        restore_known = functools.partial(restore, noise_std=level / 255, data_range=1.0)
        y = degradations.add_noise(rng, blur(x), level / 255)
        wiener = [deconvolve_wiener(y, np.asarray(blur.kernel), b) for b in np.logspace(-5, 1, 19)]
        yield Comparison(f"deblur, noise {level}", restore_known(y, blur), "Wiener", wiener)
        if level == 10:
            yield Comparison("deblur, noise 10, estimated", restore(y, blur), "Wiener", wiener)
        y = degradations.add_noise(rng, x, level / 255)
        baselines = denoise_non_local_means(y, level / 255)
        yield Comparison(f"denoise, noise {level}", restore_known(y), "non-local means", baselines)


def compare_inpainting(rng: Generator, x: np.ndarray) -> Iterator[Comparison]:
    size = len(x)
    masks = {f"{p:.0%} observed": rng.random((size, size)) < p for p in (0.2, 0.5, 0.8)}
    masks["scratches"] = degradations.sample_scratch_mask(rng, size)
    masks["disks"] = degradations.sample_disk_mask(rng, size)
    for name, is_observed in masks.items():
        mask = sj.Mask(is_observed)
        y = np.asarray(mask(x))
        baseline = inpaint_biharmonic(y, is_observed)
        yield Comparison(f"inpaint, {name}", restore(y, mask), "biharmonic", [baseline])
    is_observed = masks["50% observed"]
    y = degradations.add_noise(rng, x, 20 / 255)
    yield Comparison(
        "inpaint, 50% observed, noise 20",
        restore(y, sj.Mask(is_observed)),
        "biharmonic, then non-local means",
        denoise_non_local_means(inpaint_biharmonic(y, is_observed), 20 / 255),
    )


def compare_upscaling(x: np.ndarray) -> Iterator[Comparison]:
    for factor in (2, 3, 4):
        downsample = sj.Downsample(factor)
        y = np.asarray(downsample(x))
        baseline = transform.resize(y, x.shape, order=3, mode="symmetric")
        yield Comparison(f"upscale {factor} times", restore(y, downsample), "bicubic", [baseline])


def compare_non_gaussian_denoising(rng: Generator, x: np.ndarray) -> Iterator[Comparison]:
    for looks in (1, 4, 20):
        y = x * rng.gamma(looks, 1 / looks, x.shape)
        log_y = np.log(y + 1e-3) - special.digamma(looks) + np.log(looks)
        baselines = np.exp(denoise_non_local_means(log_y, special.polygamma(1, looks) ** 0.5))
        result = restore(y, sj.Speckle(looks))
        yield Comparison(f"despeckle, {looks} looks", result, "non-local means of log", baselines)

    counts = rng.poisson(20 * x)
    stabilized = denoise_non_local_means(2 * np.sqrt(counts + 3 / 8), 1.0)
    baselines = [(estimate**2 / 4 - 1 / 8) / 20 for estimate in stabilized]
    result = restore(sj.PoissonLikelihood(counts, peak=20))
    yield Comparison("Poisson, peak 20", result, "Anscombe, non-local means", baselines)


def compare_all_tasks(rng: Generator, x: np.ndarray) -> Iterator[Comparison]:
    """Yield the comparison on each task, for the square grayscale or color image `x`."""
    yield from compare_deblurring_and_denoising(rng, x)
    yield from compare_inpainting(rng, x)
    yield from compare_upscaling(x)
    yield from compare_non_gaussian_denoising(rng, x)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=120, help="the crop size, a multiple of 12")
    size = parser.parse_args().size
    photos = {
        "color": [data.astronaut()[30:, 130:], data.chelsea()[80:, 120:]],
        "gray": [data.camera()[80:, 200:], data.coins()[90:, 20:]],
    }
    rng = np.random.default_rng(0)
    rows = {}
    for kind, images in photos.items():
        for x in (image[:size, :size] / np.float32(255) for image in images):
            for task, result, baseline_name, estimates in compare_all_tasks(rng, x):
                baseline_psnr = max(sj.psnr(estimate.clip(0, 1), x) for estimate in estimates)
                psnrs = sj.psnr(np.clip(result.x, 0, 1), x), baseline_psnr
                rows.setdefault((task, baseline_name), {}).setdefault(kind, []).append(psnrs)
    print("| Task | Baseline | Color: ours | baseline | Gray: ours | baseline |")
    print("|---" * 6 + "|")
    for (task, baseline_name), psnrs_by_kind in rows.items():
        means = np.mean(list(psnrs_by_kind.values()), axis=1).ravel()
        print(f"| {task} | {baseline_name} | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()
