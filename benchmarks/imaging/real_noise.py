"""The PSNR of `restore` on real noise, with no argument but the kernel.

    python -m benchmarks.imaging.real_noise DATA [PART ...] [--snore]

`docs/figures.md` describes the directory `DATA`. Only PolyU's photographs may be used for tuning.
"""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from numpy.random import Generator
from scipy import ndimage

import scorejax as sj
from benchmarks.simulation import degradations

KEY = jax.random.key(0)
HOMOGENEOUS_REGION = np.s_[181:213, 31:63]  # This part of the radar image is sea.
POLYU_SIZE = 512

type Method = Literal["auto", "snore"]
# An observation, its ground truth and its operator.
type Case = tuple[np.ndarray, np.ndarray, sj.Blur | None]


def load_pairs(
    directory: Path, observed_tag: str = "_real.", truth_tag: str = "_mean."
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each observation in `directory` with its ground truth, matched by file name."""
    for path in sorted(directory.glob(f"*{observed_tag}*")):
        truth_path = path.with_name(path.name.replace(observed_tag, truth_tag))
        yield degradations.read_photo(path), degradations.read_photo(truth_path)


def load_uint8_pairs(directory: Path) -> list[np.ndarray]:
    """Return each noisy photograph and its ground truth as one `(2, H, W, 3)` array of `uint8`."""
    return [np.uint8(np.round(255 * np.array(pair))) for pair in load_pairs(directory)]


def sample_pair_crop(rng: Generator, pairs: list[np.ndarray], size: int) -> np.ndarray:
    """Return a randomly rotated `(2, size, size, 3)` crop of one of the `pairs`, in [0, 1]."""
    pair = pairs[rng.integers(len(pairs))]
    top, left = rng.integers(POLYU_SIZE - size, size=2)
    return np.rot90(pair[:, top : top + size, left : left + size], rng.integers(4), (1, 2)) / 255


def compute_aligned_psnr(x: np.ndarray, truth: np.ndarray) -> float:
    """Return the PSNR at the best quarter-pixel shift, without a 15-pixel border, as Levin does."""

    def compute_error(shift: np.ndarray) -> float:
        return np.mean((ndimage.shift(x, shift, order=1) - truth)[15:-15, 15:-15] ** 2)

    integer_shift = min(np.mgrid[-5:6, -5:6].reshape(2, -1).T, key=compute_error)
    shifts = integer_shift + np.mgrid[-3:4, -3:4].reshape(2, -1).T / 4
    return -10 * np.log10(min(map(compute_error, shifts)))


def report_psnr(
    name: str, cases: Iterable[Case], methods: list[Method], metric: Callable = sj.psnr
) -> None:
    """Print the mean PSNR of the input and of each method, and the first method's minimum gain."""
    rows = []
    for y, x, operator in cases:
        estimates = [sj.restore(KEY, y, operator, method=method).x for method in methods]
        rows.append([float(metric(np.asarray(image), x)) for image in (y, *estimates)])
    before, *after = np.transpose(rows)
    means = ", ".join(f"{m} {psnr.mean():.2f}" for m, psnr in zip(methods, after, strict=True))
    min_gain = min(after[0] - before)
    print(f"{name}: input {before.mean():.2f}, {means}; minimum gain {min_gain:+.2f}", flush=True)


def run_polyu(data: Path, methods: list[Method]) -> None:
    report_psnr("PolyU", ((y, x, None) for y, x in load_pairs(data / "polyu")), methods)


def run_cc15(data: Path, methods: list[Method]) -> None:
    report_psnr("CC15", ((y, x, None) for y, x in load_pairs(data / "cc15")), methods)


def run_blurred(data: Path, methods: list[Method]) -> None:
    """Deblur the ground truths of CC15, after blurring them and adding their real noise."""
    blur = sj.Blur(sj.disk_kernel(3))
    cases = ((np.clip(blur(x) + y - x, 0, 1), x, blur) for y, x in load_pairs(data / "cc15"))
    report_psnr("CC15, blurred", cases, methods)


def run_confocal(data: Path, methods: list[Method]) -> None:
    pairs = load_pairs(data / "confocal", "_noisy.", "_clean.")
    report_psnr("Confocal", ((y, x, None) for y, x in pairs), methods)


def run_levin(data: Path, methods: list[Method]) -> None:
    """Deblur the real motion blur of Levin et al. (2009), with the measured kernels."""
    kernels = list(np.load(data / "levin" / "kernels.npz").values())
    cases = []
    for index, (y, x) in enumerate(load_pairs(data / "levin", "_blurred.", "_sharp.")):
        kernel = kernels[index % 8][::-1, ::-1]
        cases.append((y, x, sj.Blur(np.pad(kernel, (31 - len(kernel)) // 2))))
    report_psnr("Levin", cases, methods, compute_aligned_psnr)


def run_sar(data: Path, methods: list[Method]) -> None:
    """Despeckle a radar image without ground truth, and compare its statistics to MERLIN's."""
    y = np.sum(np.load(data / "sar" / "test_image_data.npy") ** 2, 2)
    estimates = {method: sj.restore(KEY, y, sj.Speckle(), method=method).x for method in methods}
    estimates["MERLIN"] = np.load(data / "sar" / "denoised_test_image_data.npy") ** 2
    brightest = np.argsort(y, None)[-20:]
    for name, estimate in estimates.items():
        x = np.asarray(estimate)
        looks = x[HOMOGENEOUS_REGION].mean() ** 2 / x[HOMOGENEOUS_REGION].var()
        print(
            f"Radar, {name}: {looks:.1f} looks, bias of the mean {x.mean() / y.mean() - 1:+.1%}, "
            f"variance of the ratio {np.var(y / x):.2f}, "
            f"flux of the brightest pixels {x.flat[brightest].sum() / y.flat[brightest].sum():.0%}"
        )


def run_cbsd10(data: Path, methods: list[Method]) -> None:
    """Deblur ten whole images, each with one circular blur and noise of 10/255."""
    rng = np.random.default_rng(0)
    cases = []
    for index, path in enumerate(sorted((data / "CBSD68").iterdir())[:10]):
        x = degradations.read_photo(path)
        blur = sj.Blur(np.load(data / "kernels" / f"{index}.npy"), "circular")
        cases.append((degradations.add_noise(rng, blur(x), 10 / 255), x, blur))
    report_psnr("CBSD10", cases, methods)


def run_bm3d(data: Path, methods: list[Method]) -> None:
    """Compare the default method to BM3D, at its best level on each central 256x256 crop."""
    import bm3d

    def denoise(y: np.ndarray, level: float) -> np.ndarray:
        return (bm3d.bm3d_rgb if y.ndim == 3 else bm3d.bm3d)(y, level).clip(0, 1)

    data_sets = {
        "CC15": load_pairs(data / "cc15"),
        "Confocal": load_pairs(data / "confocal", "_noisy.", "_clean."),
    }
    for name, pairs in data_sets.items():
        rows = []
        for y, x in pairs:
            y_crop = degradations.crop_center(y, 256)
            x_crop = degradations.crop_center(x, 256)
            factors = np.array([2.5, 3.5, 5, 7] if y.ndim == 3 else [1.2, 1.7, 2.4, 3.4])
            levels = np.std(y - x) * factors
            level = max(levels, key=lambda level: sj.psnr(denoise(y_crop, level), x_crop))
            start = time.perf_counter()
            baseline = denoise(y, level)
            baseline_end = time.perf_counter()
            estimate = np.asarray(sj.restore(KEY, y).x)
            seconds = baseline_end - start, time.perf_counter() - baseline_end
            rows.append([float(sj.psnr(baseline, x)), float(sj.psnr(estimate, x)), *seconds])
            print(np.round(rows[-1], 2), "at a level of", round(255 * level, 1), flush=True)
        print(f"{name}, BM3D and ours: dB", np.mean(rows, 0)[:2], "seconds", np.median(rows, 0)[2:])


PARTS = {
    "polyu": run_polyu,
    "cc15": run_cc15,
    "blurred": run_blurred,
    "confocal": run_confocal,
    "levin": run_levin,
    "sar": run_sar,
    "cbsd10": run_cbsd10,
    "bm3d": run_bm3d,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="the default is all of them")
    parser.add_argument("--snore", action="store_true", help='also run method="snore"')
    args = parser.parse_intermixed_args()
    for name in args.parts or PARTS:
        PARTS[name](args.data, ["auto", "snore"] if args.snore else ["auto"])


if __name__ == "__main__":
    main()
