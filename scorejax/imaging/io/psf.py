"""Reading of measured point spread functions (PSFs), from images, stacks and delimited text."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from scorejax.imaging.io.image import Image
from scorejax.imaging.io.read import read_image
from scorejax.imaging.io.tiff_metadata import get_voxel_size
from scorejax.inverse.operators.blur_kernels import centered_kernel

_TEXT_SUFFIXES = ".csv", ".tsv", ".txt", ".dat", ".asc"
_COMMENT = re.compile(r" *#(?!N/A|[A-Z/0]+[!?]|#+[,;\t])")  # Not a spreadsheet's `#DIV/0!`.
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})+")
_FFT_ORDER_CORRECTION = "converted from FFT order"
_OFFSET_CORRECTION = "subtracted the background offset"


@dataclasses.dataclass(frozen=True)
class _Settings:
    """The thresholds of the corrections. `tests/imaging/io/test_psf.py` has their test cases.

    Attributes:
        min_side_pixels: The side below which a PSF has too little background to correct.
        foreground_peak_fraction: The level above which a value belongs to the blur.
        background_border_fraction: The fraction of the border that must be background.
        max_offset_variation: The relative variation of a uniform offset. A background that
            decreases by more towards the border is the tail of the PSF.
        z_score: The significance threshold, in standard deviations of the background noise.
        max_shifted_border_ratio: A PSF is in FFT order only if `fftshift` reduces the foreground
            on its border to this fraction.
        max_color_peak_fraction: The largest deviation of the channels from a single tint.
    """

    min_side_pixels: int = 7
    foreground_peak_fraction: float = 0.1
    background_border_fraction: float = 0.8
    max_offset_variation: float = 0.15
    z_score: float = 4.0
    max_shifted_border_ratio: float = 0.25
    max_color_peak_fraction: float = 0.02


_SETTINGS = _Settings()


class PointSpreadFunction(NamedTuple):
    """A PSF as it was read from a file.

    Attributes:
        kernel: The weights, `(H, W)` or `(Z, H, W)`, on a background of zero.
        corrections: A description of each correction that was applied.
        voxel_size: The depth, height and width of a voxel in microns, if a stack declares them.
    """

    kernel: np.ndarray
    corrections: list[str]
    voxel_size: list[float] | None = None


def read_psf(path: Path) -> PointSpreadFunction:
    """Read a PSF, and correct its polarity, its FFT order and its background offset."""
    is_text = path.suffix.lower() in _TEXT_SUFFIXES
    image = Image(_read_matrix(path)) if is_text else read_image(path)
    if image.colour != "grey":
        _reject_color_map(path, image)
    if image.num_frames == 1:
        return _correct_image(path, image)
    if image.depth_axis is None or image.pixels.shape[image.depth_axis] != image.num_frames:
        raise ValueError(
            f"{path} has axes {image.axes}, but a point spread function must be one image or one "
            "z-stack."
        )
    return _correct_stack(image)


def resample_psf(
    kernel: np.ndarray, voxel_size: list[float], new_voxel_size: list[float]
) -> np.ndarray:
    """Resample `kernel` from `voxel_size` to `new_voxel_size`, keeping its center."""
    steps = np.divide(new_voxel_size, voxel_size)
    # A larger voxel integrates the light of several smaller ones.
    kernel = ndimage.gaussian_filter(kernel, np.sqrt(np.maximum(steps**2 - 1, 0) / 12))
    center = np.array(kernel.shape) // 2
    radii = center // steps
    offset = (center - radii * steps).tolist()
    shape = tuple(2 * radii.astype(int) + 1)
    return ndimage.affine_transform(kernel, steps, offset, shape, order=1, mode="nearest")


def _reject_color_map(path: Path, image: Image) -> None:
    """Raise unless the channels are multiples of one kernel, apart from an offset and noise."""
    colors = image.pixels if image.alpha is None else image.pixels * image.alpha[..., None]
    colors = np.nan_to_num(colors.reshape(-1, image.num_bands).astype(float))
    colors -= np.median(colors, 0)
    peak = colors[np.linalg.norm(colors, axis=1).argmax()]
    if not peak.any():
        return
    # A tint changes all channels in the same direction.
    tint = abs(peak) / np.linalg.norm(peak)
    residuals = colors - np.outer(colors @ tint, tint)
    # Most neighbors in a row differ only by noise. The factor makes that about 6 deviations.
    noise = 6 * np.median(abs(np.diff(residuals, axis=0)), 0).max()
    if abs(residuals).max() > _SETTINGS.max_color_peak_fraction * abs(peak).max() + noise:
        raise ValueError(
            f"{path} has a color map, or a different kernel in each channel, so its colors are not "
            "weights. Save the weights as .npy or .csv, or as a grayscale image (cmap='gray')."
        )


def _correct_stack(image: Image) -> PointSpreadFunction:
    """Return the 3-D PSF in `image`, centered and without its offset."""
    kernel = image.pixels.reshape(image.num_frames, *image.size, -1).mean(3, float)
    corrections = []
    shape = np.array(kernel.shape)
    if (abs(np.unravel_index(kernel.argmax(), kernel.shape) - shape // 2) > 0.4 * shape).all():
        kernel = np.fft.fftshift(kernel)
        corrections.append(_FFT_ORDER_CORRECTION)

    # Defocused light reaches the border of every slice but the focal plane.
    focal_plane = kernel[np.unravel_index(kernel.argmax(), kernel.shape)[0]]
    border = _get_border(focal_plane)
    offset = np.median(border)
    lower_bound = (1 - _SETTINGS.max_offset_variation) * offset - _SETTINGS.z_score * border.std()
    is_large = min(focal_plane.shape) >= _SETTINGS.min_side_pixels
    is_uniform = np.quantile(kernel, 0.01) > lower_bound
    if is_large and is_uniform and 2 * border.std() < offset < kernel.max() / 2:
        kernel = kernel - offset
        corrections.append(_OFFSET_CORRECTION)

    centered = centered_kernel(kernel)
    if not np.allclose(centered, kernel / kernel.sum(), rtol=1e-4):
        corrections.append("centered")
    return PointSpreadFunction(centered, corrections, get_voxel_size(image.metadata))


def _correct_image(path: Path, image: Image) -> PointSpreadFunction:
    """Return the 2-D PSF in `image`. It is not centered, since a shift may be intended."""
    kernel = image.pixels.reshape(*image.size, -1).mean(2, float)
    if image.alpha is not None and np.ptp(image.alpha):
        alpha = image.alpha.reshape(image.size)
        kernel = alpha * (kernel if kernel[alpha > 0].any() else 1)
    corrections = []
    if max(kernel.shape) < 3 or not (np.isfinite(kernel).all() and np.ptp(kernel)):
        return PointSpreadFunction(kernel, corrections)

    is_large = min(kernel.shape) >= _SETTINGS.min_side_pixels
    if is_large and _has_white_background(kernel):
        kernel = kernel.max() - kernel
        corrections.append("inverted the white background")
    if _is_in_fft_order(path, kernel):
        kernel = np.fft.fftshift(kernel)
        corrections.append(_FFT_ORDER_CORRECTION)
    if is_large and (corrected := _subtract_background(path, kernel)) is not None:
        kernel = corrected
        corrections.append(_OFFSET_CORRECTION)
    return PointSpreadFunction(kernel, corrections)


def _get_border(values: np.ndarray) -> np.ndarray:
    """Return the outermost entries of the matrix `values`, as a vector."""
    return np.r_[values[0], values[-1], values[1:-1, 0], values[1:-1, -1]]


def _has_white_background(kernel: np.ndarray) -> bool:
    is_white = kernel > kernel.max() - 2 * _SETTINGS.foreground_peak_fraction * np.ptp(kernel)
    border_fraction = _get_border(is_white).mean()
    return bool(is_white.mean() > 0.5 and border_fraction > _SETTINGS.background_border_fraction)


def _is_in_fft_order(path: Path, kernel: np.ndarray) -> bool:
    """Return whether the blur wraps around the borders, and is contiguous after `fftshift`."""
    if max(kernel.shape) < _SETTINGS.min_side_pixels or min(kernel.shape) < 3:
        return False
    background = np.quantile(kernel, 0.25)
    threshold = _SETTINGS.foreground_peak_fraction * (kernel.max() - background)
    foreground = (kernel - background - threshold).clip(0)
    shifted_border_sum = _get_border(np.fft.fftshift(foreground)).sum()
    if shifted_border_sum >= _SETTINGS.max_shifted_border_ratio * _get_border(foreground).sum():
        return False
    wraps_rows = foreground[0].any() and foreground[-1].any()
    wraps_columns = foreground[:, 0].any() and foreground[:, -1].any()
    if wraps_rows or wraps_columns:
        return True
    if kernel.argmax() == 0:
        raise ValueError(
            f"{path} peaks at its first pixel. That may be FFT order, or a shift by half its size. "
            "Save it with its center at size // 2, and a border of zeros."
        )
    return False


def _subtract_background(path: Path, kernel: np.ndarray) -> np.ndarray | None:
    """Return `kernel` without its uniform offset and background noise, or `None` if it has none."""
    border = _get_border(kernel)
    offset = np.median(border)
    quantile = _SETTINGS.background_border_fraction
    noise_std = np.quantile(abs(border - offset), quantile) / special.ndtri((1 + quantile) / 2)
    variation = abs(np.median(kernel) - offset)
    is_uniform = variation + noise_std <= _SETTINGS.max_offset_variation * abs(offset)
    is_white_noise = variation <= noise_std / 2 < abs(np.diff(border)).mean()
    is_negligible = (abs(offset) + noise_std) * kernel.size < 1e-3 * abs(kernel).sum()
    if is_negligible or not (is_uniform or is_white_noise):
        return None
    weights = kernel - offset
    threshold = _SETTINGS.z_score * noise_std
    if weights.max() < 2 * threshold or weights.max() < -2 * weights.min():
        raise ValueError(
            f"{path} has values from {kernel.min():.3g} to {kernel.max():.3g}, with no significant "
            f"peak above its background of {offset:.3g}. Subtract the background first."
        )
    # A mean of nine pixels has a third of their noise.
    return weights * (ndimage.uniform_filter(weights, 3) > threshold / 3)


def _read_matrix(path: Path) -> np.ndarray:
    """Read a 2-D array whose columns are separated by semicolons, tabs, commas or spaces."""
    try:
        matrix = _parse_matrix(path.read_text("utf-8-sig"))
        # These are the labels that pandas, R and spreadsheets write.
        for name, labels in (("row", matrix[0]), ("column", matrix[:, 0])):
            if min(matrix.shape) > 2 and labels[0] in (0, 1) and np.all(np.diff(labels) == 1):
                raise ValueError(f"its first {name} counts up by 1, like a header or an index")
    except ValueError as error:
        cause = str(error).partition("; use `usecols`")[0].rstrip(".")
        raise ValueError(
            f"Cannot read {path} as a matrix: {cause}. Save only the numbers, one row of pixels on "
            "each line, as UTF-8 text with decimal points, or save a .npy file."
        ) from None
    return matrix


def _parse_matrix(text: str) -> np.ndarray:
    # Spreadsheets pad rows with delimiters, and write empty rows as delimiters alone.
    lines = [line.rstrip(",;\t ") for line in text.splitlines() if not _COMMENT.match(line)]
    text = "\n".join(filter(None, lines))
    if not text:
        raise ValueError("it is empty")
    delimiter = next((character for character in ";\t," if character in text), None)
    _reject_ambiguous_separators(text, delimiter)
    if delimiter != "," and "." not in text:
        text = text.replace(",", ".")
    return np.loadtxt(text.splitlines(), comments=None, delimiter=delimiter, quotechar='"', ndmin=2)


def _reject_ambiguous_separators(text: str, delimiter: str | None) -> None:
    """Raise `ValueError` if the commas or points in `text` have more than one interpretation."""
    if delimiter == "," and re.fullmatch(r"(\d+,\d+([eE][-+]?\d+)?\n)+", text + "\n"):
        raise ValueError(f"{text.split()[0]!r} may be two columns, or have a decimal comma")
    cells = re.findall(r'[^\s",]+' if delimiter == "," else r'[^\s";]+', text)
    fractions = [cell for cell in cells if "." in cell or "," in cell]
    has_integers = any(cell.isdigit() and int(cell) for cell in cells)
    if has_integers and fractions and all(map(_THOUSANDS.fullmatch, fractions)):
        raise ValueError(f"the separator in {fractions[0]!r} may mark decimals or thousands")
