"""Blind deconvolution: 32 real motion blurs, inputs that must not be degraded, and 12 megapixels.

For `levin`, the directory contains `imII_kerKK_blurred.png` and `imII_kerKK_sharp.png`, from Levin
et al. (2009). For `harm` and `large`, it contains sharp photographs.
"""

import argparse
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from PIL import Image
from scipy import ndimage, signal

import scorejax as sj
from benchmarks.simulation.degradations import LUMA, add_noise, crop_center, read_photo
from benchmarks.simulation.motion_blur import sample_trajectory_kernel
from benchmarks.simulation.noises import compress_jpeg
from scorejax.imaging.blind.validation import measure_similarity

type Method = Literal["auto", "snore"]


def compute_aligned_psnr(x: np.ndarray, reference: np.ndarray, max_shift: int = 5) -> float:
    """Return the PSNR at the best quarter-pixel shift, inside a 15-pixel border, as Levin does."""

    def compute_error(shift: np.ndarray) -> float:
        integer, fraction = np.divmod(shift, 1)
        shifted = np.roll(x, integer.astype(int), (0, 1))
        for axis in np.flatnonzero(fraction):
            shifted = shifted + fraction[axis] * (np.roll(shifted, 1, axis) - shifted)
        return np.mean((shifted - reference)[15:-15, 15:-15] ** 2)

    integer_shifts = np.array([*np.ndindex(2 * max_shift + 1, 2 * max_shift + 1)]) - max_shift
    best_shift = min(integer_shifts, key=compute_error)
    shifts = (best_shift + np.array([*np.ndindex(7, 7)]) / 4 - 0.75).clip(-max_shift, max_shift)
    return -10 * np.log10(min(map(compute_error, shifts)))


def deblur(y: np.ndarray, method: Method = "auto") -> tuple[sj.Restoration, bool, float]:
    """Return the blind restoration of `y`, whether it warned, and its duration in seconds."""
    start = time.perf_counter()
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = sj.restore(jax.random.key(0), y, sj.UnknownBlur(), method=method)
    return result, bool(caught), time.perf_counter() - start


def run_levin(directory: Path, method: Method) -> None:
    """Print the PSNR before and after deblurring each image of Levin et al. (2009)."""
    rows = []
    for path in sorted(directory.glob("*_blurred.png")):
        y = read_photo(path)
        sharp = read_photo(path.with_name(path.name.replace("blurred", "sharp")))
        result, has_warned, seconds = deblur(y, method)
        psnrs = [compute_aligned_psnr(np.asarray(x), sharp) for x in (y, result.x)]
        rows.append((*psnrs, seconds))
        print(path.stem, np.round(rows[-1], 2), "with a warning" * has_warned, flush=True)
    before, after, seconds = np.transpose(rows)
    print(f"{before.mean():.2f} dB to {after.mean():.2f}; minimum gain {min(after - before):.2f}")
    print(f"{seconds[0]:.1f} s for the first call, then a median of {np.median(seconds):.1f} s")


def make_harm_cases(rng: np.random.Generator, sharp: np.ndarray) -> dict[str, np.ndarray]:
    """Return noisy versions of the 256x256 image `sharp`, most of which fit no single kernel."""
    first, second = (ndimage.convolve(sharp, sample_trajectory_kernel(rng, 15)) for _ in range(2))
    compressed = compress_jpeg(add_noise(rng, first, 0.01)[..., None], 85)[..., 0]
    is_left = np.arange(256) < 128
    rotations = [
        ndimage.rotate(sharp, angle, reshape=False, order=1, mode="mirror")
        for angle in np.linspace(-2, 2, 15)
    ]
    cases = {
        "sharp": sharp,
        "half sharp": np.where(is_left, first, sharp),
        "two motion blurs": np.where(is_left, first, second),
        "rotational blur": np.mean(rotations, 0),
    }
    noisy_cases = {name: add_noise(rng, y, 0.005) for name, y in cases.items()}
    return noisy_cases | {"motion blur, as a JPEG": compressed}


def run_harm(directory: Path, method: Method) -> None:
    """Print the PSNR gains on the cases of `make_harm_cases`, over eight photographs."""
    rng = np.random.default_rng(0)
    rows_by_case = defaultdict(list)
    for path in sorted(directory.iterdir())[:8]:
        sharp = crop_center(read_photo(path), 256) @ LUMA
        for name, y in make_harm_cases(rng, sharp).items():
            result, has_warned, _ = deblur(y, method)
            before, after = (compute_aligned_psnr(np.asarray(x), sharp) for x in (y, result.x))
            rows_by_case[name].append((after - before, has_warned, not result.num_steps))
    for name, rows in rows_by_case.items():
        gains, has_warned, is_unchanged = np.transpose(rows)
        print(
            f"{name}: mean gain {gains.mean():.2f} dB, minimum {gains.min():.2f}; "
            f"{is_unchanged.sum():.0f} unchanged and {has_warned.sum():.0f} warnings in {len(rows)}"
        )


def run_large(directory: Path, method: Method) -> None:
    """Time the estimation and validation of a kernel, on a mosaic of 48 photographs."""
    rng = np.random.default_rng(0)
    paths = sorted(directory.iterdir())[:48]
    tiles = [np.asarray(Image.open(path).convert("RGB").resize((500, 500))) for path in paths]
    sharp = np.vstack([np.hstack(tiles[i : i + 8]) for i in range(0, 48, 8)]) / np.float32(255)
    kernel = sample_trajectory_kernel(rng, 45)
    y = add_noise(rng, signal.fftconvolve(sharp, kernel[..., None], "same"), 0.01)
    start = time.perf_counter()
    operator = sj.UnknownBlur()
    blur = operator.fitted_to(y)
    confidence = operator.confidence(y, blur)
    seconds = time.perf_counter() - start
    correlation = measure_similarity(np.asarray(blur.kernel), kernel)
    print(f"A kernel in {seconds:.0f} s, with a correlation of {correlation:.2f} to the true one")
    print(f"It is valid in {1 if confidence is None else confidence.mean():.0%} of the image")


def main() -> None:
    tasks = {"levin": run_levin, "harm": run_harm, "large": run_large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--method", default="auto")
    args = parser.parse_args()
    tasks[args.task](args.directory, args.method)


if __name__ == "__main__":
    main()
