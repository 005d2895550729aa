"""The commands. Each imports the library only when it runs, so that `--help` is fast."""

import itertools
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from cyclopts import App, CycloptsError, Parameter

import scorejax as sj
from scorejax._files import check_writable
from scorejax.cli.console import (
    REPORTED_ERRORS,
    Count,
    Fraction,
    Noise,
    Options,
    Paths,
    Precision,
    Seed,
    has_progress_bars,
    report_error,
    report_warnings,
)

_MAX_CACHE_BYTES = 500_000_000
_DEFAULT_OPTIONS = Options()

app = App(
    name="scorejax",
    help="Restore images with a learned prior, or train a custom prior.",
    help_format="plaintext",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)


@app.command
def deblur(
    *paths: Paths,
    kernel: str | None = None,
    save_kernel: Path | None = None,
    noise: Noise = None,
    boundary: Literal["open", "circular"] = "open",
    options: Options = _DEFAULT_OPTIONS,
) -> None:
    """Remove motion blur or defocus from an image, or deconvolve a z-stack.

    Args:
        kernel: The point spread function. By default, it is estimated.
            Pass an image, a .npy, .csv or .txt file, or for a z-stack a stack.
            Or pass gaussian:STD, disk:RADIUS or motion:LENGTH,DEGREES.
        save_kernel: A .npy, .png or .tif file for the estimated kernel, to reuse as --kernel.
        boundary: Whether the image extends beyond its borders, like a photograph, or is periodic.
    """
    from scorejax.cli.restore_files import Task, load_kernel, restore_files

    if kernel is None:
        task = Task(sj.UnknownBlur(boundary), noise, kernel_path=save_kernel)
    elif save_kernel is None:
        weights, voxel_size = load_kernel(kernel)
        task = Task(sj.Blur(weights, boundary), noise, kernel_voxel_size=voxel_size)
    else:
        raise ValueError("Pass --kernel or --save-kernel, not both.")
    restore_files(paths, task, options)


@app.command
def inpaint(
    *paths: Paths,
    mask: Path | None = None,
    noise: Noise = None,
    options: Options = _DEFAULT_OPTIONS,
) -> None:
    """Fill in missing pixels.

    Args:
        mask: An image or .npy file of the same size, whose color or alpha marks the missing pixels.
            By default, they are the transparent pixels of the input.
    """
    from scorejax.cli.restore_files import Task, restore_files
    from scorejax.imaging.io.read import read_mask

    task = Task(noise_std=noise, is_inpainting=True, mask=read_mask(mask) if mask else None)
    restore_files(paths, task, options)


@app.command
def denoise(*paths: Paths, noise: Noise = None, options: Options = _DEFAULT_OPTIONS) -> None:
    """Remove noise."""
    from scorejax.cli.restore_files import Task, restore_files

    restore_files(paths, Task(noise_std=noise), options)


@app.command
def upscale(
    *paths: Paths,
    factor: Count = 2,
    kernel: str | None = None,
    noise: Noise = None,
    options: Options = _DEFAULT_OPTIONS,
) -> None:
    """Increase the resolution, and recover detail.

    Args:
        factor: The ratio of each output side to the input side.
        kernel: The blur that preceded downsampling, in output pixels, specified as for deblur.
    """
    from scorejax.cli.restore_files import Task, load_kernel, restore_files

    weights = None if kernel is None else load_kernel(kernel)[0]
    restore_files(paths, Task(sj.Downsample(factor, weights), noise), options)


@app.command
def despeckle(
    *paths: Paths, looks: float | None = None, options: Options = _DEFAULT_OPTIONS
) -> None:
    """Remove speckle from an intensity image, such as a radar image.

    Args:
        looks: The number of independent looks that were averaged. By default, it is estimated.
    """
    from scorejax.cli.restore_files import Task, restore_files

    restore_files(paths, Task(sj.Speckle(looks)), options)


@app.command
def train(
    directory: Path,
    output: Path,
    /,
    *,
    steps: Count = 300,
    start: Path | None = None,
    from_scratch: bool = False,
    batch_size: Count = 4,
    patch_size: Count = 64,
    precision: Precision = "float32",
    learning_rate: float | None = None,
    data_range: float | None = None,
    seed: Seed = 0,
    overwrite: bool = False,
    quiet: bool = False,
) -> None:
    """Train a prior on clean images, for --prior. The same command resumes an interrupted run.

    Args:
        directory: The directory of the images. Its subdirectories are searched too.
        output: The .safetensors file to write. During training, OUTPUT.resume is the checkpoint.
        steps: The number of updates.
        start: A saved prior to fine-tune, instead of the embedded one.
        from_scratch: Start from random weights.
        batch_size: The number of patches in each step. On an accelerator, use 32.
        patch_size: The side of a patch, in pixels. On an accelerator, use 128.
        precision: The precision of the network's products. On an accelerator, use bfloat16.
        learning_rate: The peak learning rate. The default is 0.00133.
        data_range: The stored value of white, if it is not 255 (8 bits), 65535 (16) or 1 (float).
        seed: The random seed.
        overwrite: Replace an existing file.
        quiet: Show no progress bar.
    """
    import jax

    from scorejax.cli.restore_files import load_image_prior

    if start is not None and from_scratch:
        raise ValueError("Pass --start or --from-scratch, not both.")
    check_writable(output, overwrite=overwrite)
    checkpoint = output.with_name(f"{output.name}.resume")
    prior, _ = sj.train_image_prior(
        jax.random.key(seed),
        directory,
        num_steps=steps,
        start=load_image_prior(start) if start else None,
        from_scratch=from_scratch,
        batch_size=batch_size,
        patch_size=patch_size,
        precision=precision,
        learning_rate=learning_rate,
        data_range=data_range,
        checkpoint=checkpoint,
        progress=has_progress_bars(quiet),
    )
    sj.save(output, prior)
    checkpoint.unlink(missing_ok=True)


@app.command
def convert(
    checkpoint: Path,
    output: Path,
    /,
    *,
    activation: Literal["relu", "elu", "softplus"] | None = None,
    max_sigma: Fraction = 50 / 255,
    overwrite: bool = False,
) -> None:
    """Convert a PyTorch DRUNet or GS-DRUNet to a file for --prior.

    Args:
        checkpoint: A .pth or .ckpt file. Reading it requires PyTorch.
        output: The .safetensors file to write.
        activation: By default relu for DRUNet and elu for GS-DRUNet. Prox-DRUNet needs softplus.
        max_sigma: The highest noise level that the network was trained on. The default is 50/255.
        overwrite: Replace an existing file.
    """
    check_writable(output, overwrite=overwrite)
    sj.save(output, sj.convert_drunet(checkpoint, activation=activation, max_sigma=max_sigma))


@app.command
def demo(output: Path | None = None, *, seed: Seed = 0, overwrite: bool = False) -> None:
    """Learn a score and its Hessian, restore a photograph, and plot both.

    Args:
        output: The figure to write. By default scorejax-demo.png, numbered if that exists.
        seed: The random seed.
        overwrite: Replace an existing file.
    """
    if output is None:
        numbered = (Path(f"scorejax-demo-{number}.png") for number in itertools.count(2))
        candidates = itertools.chain([Path("scorejax-demo.png")], numbered)
        output = next(path for path in candidates if overwrite or not path.exists())
    elif not (output.suffix or output.is_dir()):
        output = output.with_suffix(".png")
    check_writable(output, overwrite=overwrite)
    from scorejax.cli.demo import run_demo

    run_demo(output, seed=seed, overwrite=overwrite)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, and return the exit status. An error is printed in one line."""
    # Python's handler waits for compiled code, and a library's callback can discard its exception.
    if argv is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    _configure_compilation_cache()
    try:
        with report_warnings("scorejax"):
            app(sys.argv[1:] if argv is None else argv, exit_on_error=False, print_error=False)
    except (CycloptsError, *REPORTED_ERRORS) as error:
        report_error(error)
        return 2 if isinstance(error, CycloptsError) else 1
    return 0


def _configure_compilation_cache() -> None:
    """Enable a cache of bounded size, unless the user set one. This must precede `import jax`."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        os.environ["JAX_COMPILATION_CACHE_DIR"] = os.path.join(root, "scorejax")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
