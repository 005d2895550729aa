"""The time and peak memory of deblurring one large photograph, with an open boundary."""

import argparse
import resource
import time

import jax
import numpy as np
from skimage import data

import scorejax as sj
from benchmarks.simulation import degradations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--height", type=int, default=3000)
    parser.add_argument("--width", type=int, default=4000)
    args = parser.parse_args()
    blur = sj.Blur(sj.gaussian_kernel(1.5))
    rng = np.random.default_rng(0)
    tile = degradations.add_noise(rng, blur(data.coffee()), 3.0)[: args.height, : args.width]
    padding = (0, args.height - tile.shape[0]), (0, args.width - tile.shape[1]), (0, 0)
    y = np.pad(tile.round().clip(0, 255).astype(np.uint8), padding, "symmetric")
    start = time.process_time()
    sj.restore(jax.random.key(0), y, blur, progress=True)
    seconds = time.process_time() - start
    megapixels = args.height * args.width / 1e6
    gigabytes = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    )  # Linux reports KiB.
    print(f"{megapixels:.1f} MP: {seconds / megapixels:.1f} core-s per MP, {gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
