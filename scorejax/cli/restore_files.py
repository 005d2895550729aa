"""The restoration commands' work: read each file, `restore` its planes or volumes, and write it."""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from scorejax._files import check_writable
from scorejax._loop import make_progress_bar
from scorejax.cli import stacks
from scorejax.cli.console import (
    REPORTED_ERRORS,
    Options,
    StoredUnits,
    has_progress_bars,
    print_message,
    report_error,
    report_warnings,
)
from scorejax.imaging.blind.unknown_blur import UnknownBlur
from scorejax.imaging.io.formats import SUFFIXES, find_image_files
from scorejax.imaging.io.image import Header, Image
from scorejax.imaging.io.psf import read_psf, resample_psf
from scorejax.imaging.io.read import read_checked_image
from scorejax.imaging.io.tiff_metadata import get_voxel_size
from scorejax.imaging.io.write import check_format, write_image
from scorejax.imaging.pixels import require_restoration_memory
from scorejax.imaging.prior.denoiser import ImagePrior, image_prior
from scorejax.imaging.restore import restore
from scorejax.inverse.noise.speckle import Speckle
from scorejax.inverse.operators.base import AbstractImageOperator
from scorejax.inverse.operators.blur import Blur, Downsample
from scorejax.inverse.operators.blur_kernels import (
    disk_kernel,
    gaussian_kernel,
    motion_kernel,
    normalize_kernel,
)
from scorejax.inverse.operators.elementary import Mask

type Degradation = AbstractImageOperator | Speckle | None

_KERNEL_FUNCTIONS = {"gaussian": gaussian_kernel, "disk": disk_kernel, "motion": motion_kernel}
_KERNEL_PATTERN = "(gaussian|disk):[^,]+|motion:[^,]+(,[^,]+)?"
_KERNEL_SUFFIXES = ".npy", ".png", ".tif", ".tiff"
_WRITE_BYTES_PER_VALUE = 20


class Task(NamedTuple):
    """The restoration that a command applies to each image.

    Attributes:
        is_inpainting: Whether to fill in the pixels of `mask`, or else the transparent pixels.
        kernel_voxel_size: The voxel size of a 3-D kernel in microns, if its file declares one.
        kernel_path: The file for the kernel that an `UnknownBlur` estimates.
    """

    operator: Degradation = None
    noise_std: float | None = None
    is_inpainting: bool = False
    mask: Image | None = None
    kernel_voxel_size: list[float] | None = None
    kernel_path: Path | None = None

    @property
    def zoom(self) -> int:
        """The ratio of each output side to the input side."""
        return self.operator.factor if isinstance(self.operator, Downsample) else 1

    @property
    def volume_blur(self) -> Blur | None:
        """The operator if it is a 3-D blur, and otherwise `None`."""
        if isinstance(self.operator, Blur) and self.operator.kernel.ndim == 3:
            return self.operator
        return None


def restore_files(paths: Sequence[str], task: Task, options: Options) -> None:
    """Restore the files or directories `paths[:-1]` to the file or directory `paths[-1]`."""
    if len(paths) < 2:
        raise ValueError("Pass an input and an output path: IN OUT.")
    sources = [Path(path) for path in paths[:-1]]
    output = Path(paths[-1])
    prior = None if options.prior is None else load_image_prior(options.prior)
    if _is_output_directory(sources, paths[-1]):
        _restore_batch(sources, output, task, prior, options)
    else:
        check_writable(output, overwrite=options.overwrite)
        _restore_file(sources[0], output, task, prior, options)


def load_image_prior(path: Path) -> ImagePrior:
    """Load a saved prior, and raise `ValueError` unless it is an `ImagePrior`."""
    from scorejax._saving import load  # This imports every prior class, and with them NumPyro.

    prior = load(path)
    if not isinstance(prior, ImagePrior):
        raise ValueError(f"{path} contains a {type(prior).__name__}, not an image prior.")
    return prior


def load_kernel(argument: str) -> tuple[np.ndarray, list[float] | None]:
    """Return the kernel and its voxel size, for a path or a string such as `motion:15,30`."""
    if Path(argument).exists():
        kernel, corrections, voxel_size = read_psf(Path(argument))
        if corrections:
            print_message(f"Corrected the kernel {argument}: {', '.join(corrections)}.")
        with _prefix_errors(argument):
            return np.asarray(normalize_kernel(kernel)), voxel_size
    if not re.fullmatch(_KERNEL_PATTERN, argument):
        raise ValueError(
            "--kernel must be a file, gaussian:STD, disk:RADIUS or motion:LENGTH,DEGREES, "
            f"but is {argument}."
        )
    name, *numbers = re.split("[:,]", argument)
    with _prefix_errors(argument):
        return _KERNEL_FUNCTIONS[name](*map(float, numbers)), None


def _is_output_directory(sources: Sequence[Path], output: str) -> bool:
    """Return whether `output`, which need not exist, names a directory."""
    path = Path(output)
    if output.endswith(("/", os.sep)) or path.is_dir():
        return True
    has_several_images = len(sources) > 1 or sources[0].is_dir()
    is_file = path.is_file() or path.suffix.lower() in SUFFIXES
    if has_several_images and is_file:
        raise ValueError(f"With several images, the output must be a directory, but is {output}.")
    return has_several_images or not (is_file or path.suffix[1:2].isalpha())


def _restore_batch(
    sources: Sequence[Path], directory: Path, task: Task, prior: ImagePrior | None, options: Options
) -> None:
    """Restore `sources` into `directory`. Skip existing outputs, and continue after an error."""
    if task.kernel_path is not None:
        raise ValueError("--save-kernel takes one image, since each image has a different kernel.")
    if not directory.is_dir():
        check_writable(directory, overwrite=False)
    pairs = list(_pair_with_outputs(sources, directory))
    _check_distinct_outputs(pairs)
    num_failed = 0
    for source, output in pairs:
        if output.is_file() and not options.overwrite:
            print_message(f"Skipped {source}: {output} exists. Pass --overwrite to replace it.")
            continue
        try:
            if output.parent.is_dir():
                check_writable(output, overwrite=options.overwrite)
            _restore_file(source, output, task, prior, options)
        except REPORTED_ERRORS as error:
            if len(pairs) == 1:
                raise
            report_error(error)
            num_failed += 1
    if num_failed:
        raise ValueError(f"{num_failed} of {len(pairs)} files could not be restored.")


def _pair_with_outputs(sources: Sequence[Path], directory: Path) -> Iterator[tuple[Path, Path]]:
    """Yield each image with its output path in `directory`, which mirrors a source directory."""
    for source in sources:
        if not source.is_dir():
            has_image_suffix = source.suffix.lower() in SUFFIXES
            yield source, directory / (source.name if has_image_suffix else f"{source.stem}.png")
            continue
        paths = find_image_files(source)
        # An output directory within the source contains the outputs of earlier runs.
        if source.resolve() in directory.resolve().parents:
            paths = [path for path in paths if directory.resolve() not in path.resolve().parents]
        if not paths:
            raise ValueError(f"There are no images ({', '.join(SUFFIXES)}) in {source}.")
        yield from ((path, directory / path.relative_to(source)) for path in paths)


def _check_distinct_outputs(pairs: list[tuple[Path, Path]]) -> None:
    sources: dict[str, Path] = {}
    for source, output in pairs:
        key = str(output).casefold()  # Many file systems ignore case.
        if key in sources:
            raise ValueError(f"{sources[key]} and {source} would both be written to {output}.")
        sources[key] = source


def _restore_file(
    source: Path, output: Path, task: Task, prior: ImagePrior | None, options: Options
) -> None:
    """Restore the image `source`, and write it to `output`. All checks precede the restoration."""
    if task.kernel_path is not None:
        _check_kernel_path(task.kernel_path, output, options.overwrite)
    image, is_missing = _read_input(source, task, options)
    check_format(output, image, task.zoom, options.strip)
    noise_std = task.noise_std
    label = str(source)
    if isinstance(noise_std, StoredUnits) and image.data_range != 1:
        with _prefix_errors(source):
            noise_std = noise_std.to_fraction(image.data_range)
        label += f" (levels are fractions of white, {image.data_range:g})"

    prior = (prior or image_prior()).with_precision(options.precision)
    restorer = _Restorer(image, noise_std, prior, options)
    with _prefix_errors(label), report_warnings(source):
        if task.volume_blur is None:
            pixels = restorer.restore_planes(task, is_missing)
        else:
            pixels = restorer.restore_volumes(task.volume_blur, task.kernel_voxel_size)

    output.parent.mkdir(parents=True, exist_ok=True)
    write_image(output, pixels, like=image, strip=options.strip, overwrite=options.overwrite)
    if task.kernel_path is not None:
        kernel = restorer.estimated_kernel
        like = Image(kernel, dtype=np.dtype(np.float32), data_range=1)
        write_image(task.kernel_path, kernel / kernel.max(), like=like, overwrite=options.overwrite)
    if not options.quiet:
        print_message(f"Wrote {output}{restorer.format_summary()}")


def _check_kernel_path(path: Path, output: Path, overwrite: bool) -> None:
    if path.resolve() == output.resolve() or path.suffix.lower() not in _KERNEL_SUFFIXES:
        raise ValueError(
            f"--save-kernel must be a separate file that ends in {', '.join(_KERNEL_SUFFIXES)}, "
            f"but is {path}."
        )
    check_writable(path, overwrite=overwrite)


def _read_input(source: Path, task: Task, options: Options) -> tuple[Image, np.ndarray | None]:
    """Return the image `source` as `task` needs it, and for inpainting its missing values."""
    image = read_checked_image(source, options.data_range, partial(_check_memory, task))
    if options.no_data is not None:
        image = dataclasses.replace(image, metadata=image.metadata | {"no-data": options.no_data})
    if task.kernel_path is not None and len(image.planes) > 1:
        raise ValueError(
            f"--save-kernel takes one image, but {source} contains {len(image.planes)}."
        )
    if task.volume_blur is not None:
        image = stacks.as_float_image(image)
    if not task.is_inpainting:
        return image, None
    with _prefix_errors(source):
        is_missing = find_missing_values(image, task.mask)
    return _unmask_missing_values(image, is_missing), is_missing


def _check_memory(task: Task, description: str, header: Header) -> None:
    """Check a lower bound on the memory. `restore` checks again once it knows the noise."""
    height, width, *bands = header.shape[header.num_frame_axes :]
    plane_size = task.zoom**2 * height * width * min(math.prod(bands), 3)
    bytes_per_value = header.dtype.itemsize + 4 + _WRITE_BYTES_PER_VALUE * task.zoom**2
    file_bytes = bytes_per_value * math.prod(header.shape)
    is_blur = isinstance(task.operator, Blur | Downsample | UnknownBlur) and task.operator.spreads
    require_restoration_memory(description, plane_size, True, is_blur, True, file_bytes)


def find_missing_values(image: Image, mask: Image | None) -> np.ndarray:
    """Return which values of `image` to inpaint: those in `mask`, or else the transparent ones."""
    if mask is None:
        if image.alpha is None or not np.ptp(image.alpha):
            raise ValueError("It has no transparent region. Mark the missing pixels with --mask.")
        mask = Image(image.alpha < image.alpha.max(), axes=image.axes)
    shape = image.pixels.shape
    has_same_frames = mask.pixels.shape[: len(mask.axes)] in ((), shape[: len(image.axes)])
    if not (mask.size == image.size and has_same_frames and mask.num_bands in (1, image.num_bands)):
        raise ValueError(
            f"The mask has shape {mask.pixels.shape}, but the image has shape {shape}."
        )
    lacks_band_axis = len(shape) - len(image.axes) > mask.pixels.ndim - len(mask.axes)
    return np.broadcast_to(mask.pixels[..., None] if lacks_band_axis else mask.pixels, shape)


def _unmask_missing_values(image: Image, is_missing: np.ndarray) -> Image:
    """Make the values to inpaint opaque and valid, since `restore` skips all others."""
    observed = image.pixels[~(is_missing | image.blanks)]
    if not observed.size:
        raise ValueError("The mask covers every valid pixel of the image.")
    alpha = image.alpha
    if alpha is not None:
        alpha = np.where(is_missing.reshape(*alpha.shape, -1).all(-1), alpha.max() or 1, alpha)
    pixels = np.where(is_missing, observed[0], image.pixels)
    return dataclasses.replace(image, pixels=pixels, alpha=alpha)


class _Restorer:
    """Calls `restore` on the planes or volumes of one image, and records what it estimates."""

    def __init__(
        self, image: Image, noise_std: float | None, prior: ImagePrior, options: Options
    ) -> None:
        self.image = image
        self.noise_std = noise_std
        self.prior = prior
        self.options = options
        self.noise_levels: list[float] = []
        self.estimated_kernel = np.ones((1, 1), np.float32)
        self.is_unchanged = True

    def format_summary(self) -> str:
        """Return the median noise level, or that the image is unchanged, in parentheses."""
        if self.is_unchanged:
            return " (unchanged)"
        if not self.noise_levels:
            return ""
        white = self.image.data_range if self.image.data_range > 1 else 255
        return f" (noise {white * np.median(self.noise_levels):.3g}/{white:g})"

    def restore_planes(self, task: Task, is_missing: np.ndarray | None) -> np.ndarray:
        """Return the pixels with each plane restored independently."""
        row_axis = len(self.image.axes)
        pixels = self.image.pixels.repeat(task.zoom, row_axis).repeat(task.zoom, row_axis + 1)
        observed = self.image.masked_pixels
        planes = [plane for plane in self.image.planes if self._has_data(observed[plane])]
        with self._make_progress_bar(len(planes)) as bar:
            for plane in planes:
                operator = task.operator if is_missing is None else Mask(~is_missing[plane])
                pixels[plane] = self._restore(operator, bar, observed[plane])
        return pixels

    def restore_volumes(self, blur: Blur, kernel_voxel_size: list[float] | None) -> np.ndarray:
        """Return the pixels with each z-stack deconvolved independently, in tiles."""
        image = self.image
        volumes = stacks.get_volume_indices(image)
        kernel = _match_voxel_size(np.asarray(blur.kernel), kernel_voxel_size, image)
        tiles = stacks.split_into_tiles(image.pixels[volumes[0]].shape, kernel.shape)
        blur = Blur(kernel, "open" if len(tiles) > 1 else blur.boundary)
        pixels = image.pixels.copy()
        observed = image.masked_pixels
        with self._make_progress_bar(len(volumes) * len(tiles)) as bar:
            restore_tile = partial(self._restore, blur, bar)
            for volume in volumes:
                pixels[volume] = stacks.map_tiles(restore_tile, observed[volume], tiles)
        return pixels if image.no_data is None else np.where(image.blanks, image.pixels, pixels)

    def _make_progress_bar(self, total: int) -> tqdm:
        """Return a bar over `total` calls of `restore`. A single call shows its steps instead."""
        is_shown = has_progress_bars(self.options.quiet) and total > 1
        return make_progress_bar(is_shown and "Restoring", total=total)

    def _has_data(self, y: np.ndarray) -> bool:
        is_no_data = dataclasses.replace(self.image, pixels=np.asarray(y)).blanks
        return not np.all(is_no_data | np.ma.getmask(y))

    def _restore(self, operator: Degradation, bar: tqdm, y: np.ndarray) -> np.ndarray:
        if self._has_data(y):
            result = restore(
                jax.random.key(self.options.seed),
                y,
                operator,
                noise_std=self.noise_std,
                min_noise_std=self.image.min_noise_std if self.noise_std is None else None,
                data_range=None if self.options.data_range is None else 1.0,
                no_data=self.image.no_data,
                prior=self.prior,
                method=self.options.method,
                progress=has_progress_bars(self.options.quiet) and bar.total == 1,
            )
            y = np.asarray(result.x)
            if result.noise_std:
                self.noise_levels.append(float(result.noise_std))
            if isinstance(result.operator, Blur):
                self.estimated_kernel = np.asarray(result.operator.kernel)
            self.is_unchanged &= not result.num_steps
        bar.update()
        return y


def _match_voxel_size(
    kernel: np.ndarray, voxel_size: list[float] | None, image: Image
) -> np.ndarray:
    """Resample `kernel` from `voxel_size` to that of `image`, if both are known and they differ."""
    image_voxel_size = get_voxel_size(image.metadata)
    if voxel_size is None or image_voxel_size is None:
        return kernel
    for name, size in (("kernel", voxel_size), ("image", image_voxel_size)):
        if np.isnan(size).any():
            raise ValueError(f"The {name}'s voxel size has an unknown unit. Use um, nm or mm.")
    if np.allclose(voxel_size, image_voxel_size, rtol=0.01):
        return kernel
    sizes = f"{np.round(voxel_size, 4)} to {np.round(image_voxel_size, 4)}"
    print_message(f"Resampled the kernel from voxels of {sizes} microns.")
    return resample_psf(kernel, voxel_size, image_voxel_size)


@contextlib.contextmanager
def _prefix_errors(prefix: Path | str) -> Generator[None]:
    """Start the message of an error with `prefix`, which names the input that caused it."""
    try:
        yield
    except (FloatingPointError, ValueError) as error:
        raise ValueError(f"{prefix}: {error}") from error
