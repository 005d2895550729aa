"""A seeded sweep over images, tasks, noise models, offsets and dtypes.

    python -m benchmarks.imaging.gain_sweep

It prints the PSNR gain of `restore` over a baseline, with no argument but the operator. The
baseline is bicubic interpolation for upscaling, biharmonic inpainting for inpainting, and otherwise
the input.
"""

import argparse
from collections import defaultdict
from typing import NamedTuple

import jax
import numpy as np
from numpy.random import Generator
from scipy import ndimage
from skimage import data, restoration, transform

import scorejax as sj
from benchmarks.simulation import degradations, noises, scenes

SIZE = 96
MARGIN = 8
# A case with a better baseline is excluded, since the noise of its ground truth dominates.
MAX_BASELINE_PSNR = 45.0
SUBJECTS = "text", "texture", "sky", "cells", "faces"
TASKS = "denoise", "deblur", "inpaint", "upscale"
# Each is a dtype, the value of black, and the difference between white and black.
ENCODINGS = (
    ("float32", 0, 1),
    ("uint8", 0, 255),
    ("uint16", 0, 65535),
    ("uint16", 100, 3900),
    ("uint16", 8000, 1000),
    ("int16", -1000, 2000),
    ("float64", -0.2, 1),
    ("float32", 0, 1e-3),
)


class Case(NamedTuple):
    """An observation `y`, with the ground truth and the baseline on its scale."""

    label: str
    task: str
    y: np.ndarray
    operator: sj.AbstractOperator | None
    truth: np.ndarray
    baseline: np.ndarray
    contrast: float

    def compute_psnr(self, estimate: np.ndarray) -> float:
        """Return the PSNR of `estimate`, with `contrast` as the peak."""
        error = np.mean((estimate - self.truth) ** 2) / self.contrast**2
        return -10 * np.log10(max(error, 1e-10))


def sample_image(rng: Generator, subject: str) -> np.ndarray:
    """Return an image of `subject`, with `MARGIN` extra pixels on each side."""
    size = SIZE + 2 * MARGIN
    if subject == "text":
        image = data.page() if rng.random() < 0.5 else data.text()
    elif subject == "texture":
        image = (data.grass, data.gravel, data.brick)[rng.integers(3)]()
    elif subject == "cells":
        image = (data.cell, data.immunohistochemistry)[rng.integers(2)]()
    elif subject == "faces":
        is_color = rng.random() < 0.5
        image = data.astronaut()[40:200, 150:310] if is_color else data.camera()[60:220, 160:320]
    elif rng.random() < 0.5:
        image = data.hubble_deep_field()
    else:
        return scenes.draw_point_sources(rng, size)
    top, left = rng.integers(np.array(image.shape[:2]) - size)
    return np.atleast_3d(image[top : top + size, left : left + size]) / np.float32(255)


def sample_case(seed: int) -> Case:
    """Return the case that `seed` determines."""
    rng = np.random.default_rng(seed)
    subject = SUBJECTS[seed % 5]
    task = TASKS[seed // 5 % 4]
    interior = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]
    padded = sample_image(rng, subject)
    x = y = padded[interior]
    operator = None
    if task == "deblur":
        motion_kernel = degradations.sample_motion_kernel(rng, 13)
        kernels = sj.gaussian_kernel(1.3), sj.disk_kernel(3), motion_kernel
        kernel = np.asarray(kernels[rng.integers(3)])
        y = ndimage.convolve(padded, (kernel / kernel.sum())[..., None])[interior]
        operator = sj.Blur(np.pad(kernel, (13 - len(kernel)) // 2))
    elif task == "upscale":
        operator = sj.Downsample(2)
        y = np.asarray(operator(x))

    noise_kind = rng.choice([*noises.NOISE_FUNCTIONS, "jpeg", "none"])
    level = rng.choice([2, 5, 10, 20])
    if noise_kind == "jpeg":
        y = noises.add_white_noise(rng, y, level / 510)
        y = noises.compress_jpeg(y, rng.choice([60, 75, 90]))
    elif noise_kind != "none":
        y = noises.NOISE_FUNCTIONS[noise_kind](rng, y, level / 255)

    dtype, black, contrast = ENCODINGS[rng.integers(len(ENCODINGS))]
    x = black + contrast * x.astype(float)
    y = black + contrast * y.astype(float)
    if np.dtype(dtype).kind != "f":
        y = y.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)

    baseline = y
    if task == "inpaint":
        if rng.random() < 0.5:
            is_observed = rng.random(x.shape[:2]) < 0.5
        else:
            is_observed = degradations.sample_scratch_mask(rng, SIZE)
        y = y * is_observed[..., None]
        operator = sj.Mask(is_observed)
        baseline = restoration.inpaint_biharmonic(y, ~is_observed, channel_axis=2)
    elif task == "upscale":
        baseline = transform.resize(y, x.shape, order=3, mode="symmetric")
    label = f"{seed}: {task} {subject}, {noise_kind} noise of {level}/255, {dtype} from {black}"
    return Case(label, task, y.astype(dtype), operator, x, baseline, contrast)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="seeds from 1000 were used for tuning")
    parser.add_argument("--count", type=int, default=200)
    args = parser.parse_args()
    gains_by_task = defaultdict(list)
    results = []
    for seed in range(args.first, args.first + args.count):
        case = sample_case(seed)
        before = case.compute_psnr(case.baseline)
        after = case.compute_psnr(
            np.asarray(sj.restore(jax.random.key(0), case.y, case.operator).x)
        )
        if before < MAX_BASELINE_PSNR:
            gains_by_task[case.task].append(after - before)
            results.append((after - before, f"{case.label}: {before:.2f} to {after:.2f} dB"))
    for task, gains in gains_by_task.items():
        print(f"{task}: median gain {np.median(gains):+.2f} dB, minimum {min(gains):+.2f}")
    num_losses = sum(gain < -0.5 for gain, _ in results)
    print(f"{num_losses} of {len(results)} lose over 0.5 dB. The worst:")
    print(*(label for _, label in sorted(results)[:8]), sep="\n")


if __name__ == "__main__":
    main()
