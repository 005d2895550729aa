"""Deconvolution of widefield z-stacks, against Richardson-Lucy at its best iteration.

The directory contains `bars_actual.tif`, `bars_data.tif`, `bars_kernel.tif`, `bead_data.tif` and
`bead_kernel.tif`. The bars' data is scaled to have the flux of its ground truth.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
import tifffile
from scipy import fft

import scorejax as sj

NUM_ITERATIONS = 6000


def run_richardson_lucy(y: np.ndarray, kernel: np.ndarray, truth: np.ndarray) -> tuple[float, int]:
    """Return the best PSNR and its iteration. The blur is circular, as in the bars' simulation."""
    transfer = fft.rfftn(fft.ifftshift(np.float32(kernel / kernel.sum())))
    x = y * 0 + y.mean()
    psnrs = []
    for _ in range(NUM_ITERATIONS):
        ratios = y / fft.irfftn(transfer * fft.rfftn(x), y.shape).clip(1e-9)
        x = x * fft.irfftn(transfer.conj() * fft.rfftn(ratios), y.shape)
        psnrs.append(-10 * np.log10(np.mean((x - truth) ** 2)))
    return max(psnrs), int(np.argmax(psnrs)) + 1


def compute_center_ratio(bead: np.ndarray, center: tuple[int, ...]) -> float:
    """Return the ratio of the intensity at `center` to that of the brightest ring around it."""
    plane = bead[center[0]]
    radii = np.hypot(*(np.indices(plane.shape) - np.reshape(center[1:], (2, 1, 1)))).round()
    return plane[radii <= 1].mean() / max(plane[radii == r].mean() for r in range(2, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--methods", nargs="+", default=["rl", "auto", "snore"])
    args = parser.parse_args()
    stacks = {path.stem: tifffile.imread(path) for path in args.directory.glob("*.tif")}
    truth = stacks["bars_actual"] / stacks["bars_actual"].max()
    bead = stacks["bead_data"]
    y = stacks["bars_data"] * (truth.sum() / stacks["bars_data"].sum())
    center = tuple(np.argwhere(bead > 0.7 * bead.max()).mean(0).round().astype(int))
    print(f"The bars' data: {sj.psnr(y, truth):.2f} dB")
    print(f"The bead's data: its center is {compute_center_ratio(bead, center):.2f} of its shell")
    kernels = {
        "as supplied": stacks["bars_kernel"],
        "centered": sj.centered_kernel(stacks["bars_kernel"]),
    }
    for method in args.methods:
        for name, kernel in kernels.items():
            start = time.perf_counter()
            if method == "rl":
                psnr, num_iterations = run_richardson_lucy(y, kernel, truth)
                seconds = (time.perf_counter() - start) * num_iterations / NUM_ITERATIONS
                details = f"iteration {num_iterations}"
            else:
                x = np.asarray(sj.restore(jax.random.key(0), y, sj.Blur(kernel), method=method).x)
                psnr = sj.psnr(x, truth)
                seconds = time.perf_counter() - start
                details = f"flux {x.sum() / y.sum():.3f}"
            print(
                f"{method}, kernel {name}: {psnr:.2f} dB in {seconds:.0f} s, {details}", flush=True
            )
        if method != "rl":
            blur = sj.Blur(sj.centered_kernel(stacks["bead_kernel"]))
            x = np.asarray(sj.restore(jax.random.key(0), bead, blur, method=method).x)
            print(
                f"{method}: the bead's center is {compute_center_ratio(x, center):.2f} of its shell"
            )


if __name__ == "__main__":
    main()
