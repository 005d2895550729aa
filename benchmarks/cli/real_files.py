"""The PSNR gain of the commands on JPEGs and clipped photographs, with the noise level estimated.

Each file goes through the command line. Blur is applied before cropping, so it is not circular.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage

import scorejax as sj
from scorejax.cli import commands

# Each is a noise level out of 255, a JPEG quality or `None` for PNG, and a contrast gain. A gain
# above 1 clips both ends.
CASES = [(0, 50, 1), (0, 75, 1), (0, 95, 1), (10, 75, 1), (15, None, 2)]
SIZE = 128


def measure_psnr(
    clean: np.ndarray, command: str, noise_std: float, quality: int | None, directory: Path
) -> tuple[float, float]:
    """Return the PSNR of the degraded file and of the restored one."""
    # An odd offset keeps the crop off the block grid of any earlier compression.
    top, left = ((side - SIZE) // 2 | 1 for side in clean.shape[:2])
    crop = np.s_[top : top + SIZE, left : left + SIZE]
    degraded = clean
    options = ["--overwrite", "--quiet"]
    if command == "deblur":
        degraded = ndimage.convolve(clean, sj.motion_kernel(9, 30)[..., None])
        options.append("--kernel=motion:9,30")
    y = 255 * degraded[crop] + noise_std * np.random.default_rng(0).normal(size=(SIZE, SIZE, 3))
    source = directory / ("in.jpg" if quality else "in.png")
    output = directory / "out.png"
    PIL.Image.fromarray(y.round().clip(0, 255).astype(np.uint8)).save(source, quality=quality)
    if status := commands.main([command, str(source), str(output), *options]):
        raise SystemExit(status)
    before, after = (sj.psnr(sj.read_image(path).pixels, clean[crop]) for path in (source, output))
    return float(before), float(after)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="color photographs, such as CBSD68")
    parser.add_argument("--count", type=int, default=8)
    args = parser.parse_args()
    photos = [sj.read_image(path).pixels for path in sorted(args.directory.iterdir())[: args.count]]

    print("| Command | File | Noise | PSNR in | PSNR out | Minimum gain |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as directory:
        for command, (noise_std, quality, gain) in itertools.product(("denoise", "deblur"), CASES):
            images = [(0.5 + gain * (photo - 0.5)).clip(0, 1) for photo in photos]
            rows = [measure_psnr(x, command, noise_std, quality, Path(directory)) for x in images]
            before, after = np.transpose(rows)
            file = f"JPEG, quality {quality}" if quality else "PNG, clipped"
            figures = f"{before.mean():.2f} | {after.mean():.2f} | {min(after - before):+.2f}"
            print(f"| {command} | {file} | {noise_std} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
