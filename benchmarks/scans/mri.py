"""MRI from undersampled real k-space, against SigPy's L1-wavelet method at its best weight.

The file contains `kspace`, of shape `(coils, H, W)`. The reference is the root sum of squares of
all samples. Each method estimates the coil maps from the undersampled data, within its time.

Outside the head, the reference contains only the coils' noise, so a method that removes less noise
scores higher there. The second PSNR excludes that region.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import sigpy
import sigpy.mri
from scipy import ndimage

import scorejax as sj

WEIGHTS = 0.0005, 0.001, 0.002, 0.004  # These assume a reference with a peak of 1.


def make_poisson_disk_mask(shape: tuple[int, ...], acceleration: float) -> np.ndarray:
    """Return a variable-density mask with a fully sampled 24x24 center."""
    return sigpy.mri.poisson(shape, acceleration, calib=(24, 24), seed=0).real > 0


def reconstruct_sigpy(y: np.ndarray, weight: float, crop: float) -> np.ndarray:
    maps = sigpy.mri.app.EspiritCalib(y, crop=crop, show_pbar=False).run()
    return sigpy.mri.app.L1WaveletRecon(y, maps, weight, show_pbar=False).run()


def time_reconstruction(function: Callable, *arguments: object) -> tuple[np.ndarray, float]:
    """Return the magnitude image that `function` reconstructs, and the seconds that it takes."""
    start = time.perf_counter()
    return abs(np.asarray(function(*arguments))), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kspace", type=Path)
    kspace = np.load(parser.parse_args().kspace)["kspace"]
    truth = np.linalg.norm(sigpy.ifft(kspace, axes=(1, 2)), axis=0)
    kspace = kspace / truth.max()
    truth = truth / truth.max()
    is_head = ndimage.binary_fill_holes(ndimage.gaussian_filter(truth, 2) > 0.1)

    def reconstruct(sampled: np.ndarray, method: Literal["auto", "snore"]) -> jax.Array:
        return sj.restore(jax.random.key(0), kspace * sampled, sj.MRI(sampled), method=method).x

    for acceleration in (4, 8):
        sampled = make_poisson_disk_mask(truth.shape, acceleration)
        rows = {}
        for crop in (0.95, 0.0):  # SigPy's default, 0.95, zeros the regions without signal.
            runs = [
                time_reconstruction(reconstruct_sigpy, kspace * sampled, weight, crop)
                for weight in WEIGHTS
            ]
            images, times = zip(*runs, strict=True)
            best = np.argmax([sj.psnr(image, truth) for image in images])
            rows[f"SigPy at {WEIGHTS[best]}, crop {crop}"] = images[best], min(times)
        rows["first call"] = time_reconstruction(reconstruct, sampled, "auto")
        rows |= {
            method: time_reconstruction(reconstruct, sampled, method)
            for method in ("auto", "snore")
        }
        for name, (x, seconds) in rows.items():
            psnr = sj.psnr(x, truth)
            head_psnr = sj.psnr(x[is_head], truth[is_head])
            label = f"{acceleration}x, {name}"
            print(f"{label}: {psnr:.2f} dB, {head_psnr:.2f} in the head, {seconds:.1f} s")


if __name__ == "__main__":
    main()
