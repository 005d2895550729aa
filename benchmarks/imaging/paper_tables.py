"""Tables 1 and 2 of the SNORE paper, with the embedded denoiser and extra rows for `restore`.

DATA contains `CBSD68/`, the test images, and `kernels/0.npy` to `9.npy`, the paper's ten kernels.
`--subset` is small enough for a CPU: central crops of ten images, one kernel each, noise 10/255.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, SupportsFloat

import jax
import numpy as np

import scorejax as sj
from benchmarks.simulation import degradations

DEBLUR_ROWS = (
    "default",
    "short_snore",
    "red",
    "red_prox",
    "snore",
    "snore_prox",
    "diffpir",
    "pnp_sgd",
)
type Metric = Callable[[np.ndarray, np.ndarray], SupportsFloat]


class Case(NamedTuple):
    """A ground truth `x` and its observation `y`."""

    x: np.ndarray
    y: np.ndarray
    operator: sj.Blur | sj.Mask
    noise_std: float
    is_static_blur: bool = False


def generate_paper_cases(
    images: list[np.ndarray], kernels: list[np.ndarray], noise: int
) -> Iterator[Case]:
    """Yield the cases of the paper's protocol, with its seeds. `noise=0` selects inpainting."""
    if noise == 0:
        for x in images:
            mask = sj.Mask(np.random.RandomState(0).binomial(1, 0.5, x.shape[:2]))
            yield Case(x, np.asarray(mask(x)), mask, 0.0)
        return
    for x, (i, kernel) in itertools.product(images[:10], enumerate(kernels)):
        blur = sj.Blur(kernel, "circular")
        y = degradations.add_noise(np.random.RandomState(0), blur(x), noise / 255)
        yield Case(x, y, blur, noise / 255, is_static_blur=i >= 8)


def generate_subset_cases(
    images: list[np.ndarray], kernels: list[np.ndarray], noise: int
) -> Iterator[Case]:
    """Yield image `i` with kernel `i` and seed `i`. `noise=0` selects inpainting."""
    for i, (x, kernel) in enumerate(zip(images, kernels, strict=False)):
        rng = np.random.default_rng(i)
        blur = sj.Blur(kernel, "circular")
        y = degradations.add_noise(rng, blur(x), noise / 255)
        mask = sj.Mask(rng.random(x.shape[:2]) < 0.5)
        if noise == 0:
            yield Case(x, np.asarray(mask(x)), mask, 0.0)
        else:
            yield Case(x, y, blur, noise / 255, is_static_blur=i >= 8)


def restore_case(row: str, case: Case) -> np.ndarray:
    """Return the estimate of the method in `row` of the table."""
    key = jax.random.key(0)
    _, y, operator, noise_std, is_static_blur = case
    if row in ("default", "short_snore"):
        method = "auto" if row == "default" else "snore"
        return np.asarray(sj.restore(key, y, operator, noise_std=noise_std, method=method).x)
    name = f"deblur/{row}"
    start = y
    if noise_std == 0:
        name = f"inpaint/{row}"
        start = y + 0.5 - operator(np.full_like(y, 0.5))
    elif row == "red" and noise_std > 15 / 255:
        name += "_high_noise"
    elif row == "red_prox" and is_static_blur:
        name += "_static"
    likelihood = sj.GaussianLikelihood(y, operator, noise_std)
    return np.asarray(sj.preset(name)(key, sj.image_prior(), likelihood, start).x)


def load_kernels(directory: Path) -> list[np.ndarray]:
    """Load the ten kernels, padded about their centers to one size to share one compilation."""
    kernels = [np.load(directory / f"{i}.npy") for i in range(10)]
    radius = max(max(kernel.shape) for kernel in kernels) // 2
    return [
        np.pad(kernel, [(radius - n // 2, radius - (n - 1) // 2) for n in kernel.shape])
        for kernel in kernels
    ]


def load_metrics(with_brisque: bool, with_lpips: bool) -> dict[str, Metric]:
    """Return the columns of the table, as functions of the estimate and the ground truth."""
    metrics: dict[str, Metric] = {"PSNR": sj.psnr, "SSIM": sj.ssim}
    if with_brisque:
        from brisque import BRISQUE

        class Brisque(BRISQUE):
            """BRISQUE 0.2 calls `float` on one-element vectors, which NumPy 2.4 rejects."""

            def scale_features(self, features: np.ndarray) -> np.ndarray:
                return super().scale_features(np.hstack(list(features)))

        brisque = Brisque()
        metrics["BRISQUE"] = lambda x, _: brisque.score(x.clip(0, 1))
    if with_lpips:
        import lpips
        import torch

        network = lpips.LPIPS(net="alex", verbose=False).requires_grad_(False)
        # As in the paper, the images are not rescaled to [-1, 1].
        metrics["LPIPS"] = lambda *pair: network(*(torch.tensor(a).permute(2, 0, 1) for a in pair))
    return metrics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--subset", action="store_true")
    parser.add_argument("--size", type=int, default=192, help="the crop size of the subset")
    parser.add_argument("--images", type=int, help="the maximum number of images")
    parser.add_argument("--rows", nargs="+", choices=DEBLUR_ROWS, default=DEBLUR_ROWS)
    parser.add_argument("--noise", nargs="+", type=int, help="out of 255; 0 selects inpainting")
    parser.add_argument("--brisque", action="store_true")
    parser.add_argument("--lpips", action="store_true", help="downloads AlexNet's weights")
    args = parser.parse_args()

    images = [
        degradations.read_photo(path)
        for path in sorted((args.data / "CBSD68").iterdir())[: args.images]
    ]
    kernels = load_kernels(args.data / "kernels")
    generate_cases = generate_paper_cases
    levels = (5, 10, 20, 0)
    if args.subset:
        generate_cases = generate_subset_cases
        levels = (10, 0)
        images = [degradations.crop_center(x, args.size) for x in images]
    metrics = load_metrics(args.brisque, args.lpips)
    print(f"| Task | Method | {' | '.join(metrics)} |\n{'|---' * (2 + len(metrics))}|")
    for noise, row in itertools.product(args.noise or levels, args.rows):
        if noise == 0 and row == "pnp_sgd":
            continue
        pairs = (
            (restore_case(row, case), case.x) for case in generate_cases(images, kernels, noise)
        )
        means = np.mean(
            [[float(metric(*pair)) for metric in metrics.values()] for pair in pairs], axis=0
        )
        task = f"deblur, noise {noise}" if noise else "inpaint"
        print(f"| {task} | {row} | {' | '.join(f'{mean:.3f}' for mean in means)} |", flush=True)


if __name__ == "__main__":
    main()
