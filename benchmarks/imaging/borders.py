"""The cost of an open boundary: a photograph that is blurred and cropped, against circular blur."""

import functools
import itertools

import jax
import numpy as np
from skimage import data

import scorejax as sj
from benchmarks.simulation import degradations

SIZE = 128


def main() -> None:
    rng = np.random.default_rng(0)
    restore = functools.partial(sj.restore, jax.random.key(0))
    photos = [read() / np.float32(255) for read in (data.astronaut, data.chelsea, data.coffee)]
    kernels = {
        "motion": degradations.sample_motion_kernel(rng),
        "Gaussian": sj.gaussian_kernel(2.4),
    }
    print("| Blur | Noise | Interior: open | circular | Whole image: open | circular |")
    print("|---" * 6 + "|")
    for (name, kernel), noise_std in itertools.product(kernels.items(), (1 / 255, 10 / 255)):
        open_blur = sj.Blur(kernel)
        circular_blur = sj.Blur(kernel, "circular")
        interior = np.s_[len(kernel) : -len(kernel), len(kernel) : -len(kernel)]
        rows = []
        for photo in photos:
            x = degradations.crop_center(photo, SIZE)
            noise = degradations.add_noise(rng, 0 * x, noise_std)
            cropped = degradations.crop_center(np.asarray(open_blur(photo)), SIZE)
            estimates = (
                restore(cropped + noise, open_blur, noise_std=noise_std).x,
                restore(circular_blur(x) + noise, circular_blur, noise_std=noise_std).x,
            )
            pairs = itertools.product((interior, ...), estimates)
            rows.append([sj.psnr(estimate[region], x[region]) for region, estimate in pairs])
        means = " | ".join(f"{mean:.2f}" for mean in np.mean(rows, axis=0))
        print(f"| {name} | {255 * noise_std:g} | {means} |", flush=True)


if __name__ == "__main__":
    main()
