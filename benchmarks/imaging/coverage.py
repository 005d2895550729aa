"""The coverage of the intervals of `image_posterior`, with its default arguments.

The images are the central 64x64 pixels of the first photographs in a directory, and of
scikit-image's three textures. For inpainting, only the missing pixels count. The width is the ratio
of the root mean square of the posterior standard deviation to that of the error.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from numpy.random import Generator
from skimage import data

import scorejax as sj
from benchmarks.simulation import degradations

SIZE = 64


def generate_tasks(rng: Generator) -> Iterator[tuple[str, sj.AbstractOperator | None, float]]:
    """Yield the name, the operator and the noise level of each task."""
    is_observed = np.pad(np.zeros((20, 20), bool), 22, constant_values=True)
    yield "A missing 20x20 square", sj.Mask(is_observed), 0.0
    yield "40% of the pixels, noise 5", sj.Mask(rng.random((SIZE, SIZE)) < 0.4), 5 / 255
    yield "Gaussian blur, noise 2.55", sj.Blur(sj.gaussian_kernel(1.6)), 0.01
    yield "Noise 25", None, 25 / 255


def measure_coverage(
    rng: Generator, image: np.ndarray, operator: sj.AbstractOperator | None, noise_std: float
) -> list[float]:
    """Return the coverage in percent, the width, and the PSNR gain of the mean over `restore`."""
    x = degradations.crop_center(image, SIZE)
    y = degradations.add_noise(rng, operator(x) if operator else x, noise_std)
    mean, std, restored = sj.image_posterior(jax.random.key(0), y, operator, noise_std=noise_std)
    region = np.asarray(operator(np.ones_like(x))) == 0 if isinstance(operator, sj.Mask) else ...
    error = np.asarray(mean - x)[region]
    std = np.asarray(std)[region]
    width = np.sqrt(np.mean(std**2) / np.mean(error**2))
    gain = sj.psnr(mean, x) - sj.psnr(restored, x)
    return [100 * np.mean(abs(error) < 2 * std), width, float(gain)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("count", type=int, nargs="?", default=3, help="the number of photographs")
    args = parser.parse_args()
    paths = sorted(args.directory.iterdir())[: args.count]
    image_sets = {
        "photographs": [degradations.read_photo(path) for path in paths],
        "textures": [read() / np.float32(255) for read in (data.brick, data.grass, data.gravel)],
    }
    rng = np.random.default_rng(0)
    print("| Task | Images | Covered, % | Width | Gain of the mean over `restore`, dB |")
    for name, operator, noise_std in generate_tasks(rng):
        for set_name, images in image_sets.items():
            rows = np.array([measure_coverage(rng, x, operator, noise_std) for x in images])
            cells = (f"{x.mean():.3g} ({x.min():.3g} to {x.max():.3g})" for x in rows.T[:2])
            gain = rows[:, 2].mean()
            print(f"| {name} | {set_name} | {' | '.join(cells)} | {gain:+.2f} |", flush=True)


if __name__ == "__main__":
    main()
