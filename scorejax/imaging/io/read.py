"""`read_image` and `read_mask`: from the stored values of a file to pixels."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from scorejax._checks import require_memory, require_positive_scalar
from scorejax._types import StrPath
from scorejax.imaging.io.formats import convert_codec_errors, detect_format
from scorejax.imaging.io.image import (
    Header,
    HeaderCheck,
    Image,
    StoredImage,
    UnsupportedError,
    has_band_axis,
    infer_color_model,
    to_pixels,
)
from scorejax.imaging.pixels import LUMA, check_pixel_count, get_white_value

# The values of a wider dtype must span this many float32 steps.
_MIN_FLOAT32_STEPS = 256
# A mask marks a pixel from this fraction of its contrast, which is above JPEG's ringing.
_MASK_THRESHOLD = 1 / 3


def read_image(path: StrPath, *, data_range: float | None = None) -> Image:
    """Read every frame and band of an image, in the orientation that a viewer displays.

    Args:
        path: A PNG, JPEG, TIFF, GIF, WebP, AVIF, BMP, PPM or `.npy` file.
        data_range: The stored value that represents white. By default it is the maximum that a
            PGM or a 12-bit TIFF declares, 255 for `uint8`, 65535 for `uint16`, and otherwise 1.

    Raises:
        ValueError: If the file is corrupt, is not supported, or is too large. The size is checked
            from the header.

    Examples:
        >>> sj.write_image("ramp.png", np.array([[0, 255]], np.uint8))
        >>> sj.read_image("ramp.png").pixels.tolist()
        [[0.0, 1.0]]
    """
    return read_checked_image(Path(path), data_range, _check_memory_to_read)


def read_checked_image(
    path: Path, data_range: float | None, check_memory: Callable[[str, Header], None]
) -> Image:
    """Read an image, unless `check_memory(description, header)` raises `ValueError` first."""
    require_positive_scalar("data_range", data_range)

    def check_header(header: Header) -> None:
        if header.dtype.kind not in "buif":
            raise UnsupportedError(f"{path} must contain real numbers, but has {header.dtype}.")
        if len(header.shape) < 2 or 0 in header.shape:
            raise UnsupportedError(f"{path} must contain an image, but has shape {header.shape}.")
        height, width, *_ = header.shape[header.num_frame_axes :]
        try:
            check_pixel_count(path, (height, width))
            check_memory(f"{path}, at {width}x{height},", header)
        except ValueError as error:
            raise UnsupportedError(error) from None

    file_format = detect_format(path)
    with convert_codec_errors(f"{path} is corrupt"):
        if file_format.name == "NumPy":
            stored = _decode_npy(path, check_header)
        else:
            stored = file_format.import_codec().decode(path, file_format.name, check_header)
    return _to_image(path, stored, data_range)


def _check_memory_to_read(description: str, header: Header) -> None:
    num_bytes = math.prod(header.shape) * (2 * header.dtype.itemsize + 4)
    require_memory(description, num_bytes, "Crop it, or split it.")


def _decode_npy(path: Path, check_header: HeaderCheck) -> StoredImage:
    """Decode a `.npy` file, and infer from its shape which axes are frames and bands."""
    with path.open("rb") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    has_bands = has_band_axis(shape)
    if len(shape) == 3 and not has_bands:
        first, middle, last = shape
        if middle != last and (first == middle or last < min(first, middle)):
            raise UnsupportedError(
                f"{path} has shape {shape}, so it may be frames first or bands last. "
                "Save it as (N, H, W, 1), with the frames or the bands first."
            )
    num_frame_axes = len(shape) - 2 - has_bands
    check_header(Header(shape, num_frame_axes, dtype))
    color_model = infer_color_model(shape[-1] if has_bands else 1)
    return StoredImage(np.load(path), {}, "Q" * num_frame_axes, color_model)


def _to_image(path: Path, stored: StoredImage, data_range: float | None) -> Image:
    """Separate the alpha band of `stored`, and normalize its values."""
    values = stored.values
    dtype = values.dtype.newbyteorder("=")
    white = stored.metadata.get("max-value", get_white_value(dtype))
    alpha = None
    if stored.has_alpha:
        alpha = to_pixels(values[..., -1], white)
        values = values[..., 0] if values.shape[-1] == 2 else values[..., :-1]
    data_range = data_range or white
    pixels = to_pixels(values, data_range, stored.metadata)
    min_noise_std = stored.noise_std and stored.noise_std / data_range
    image = Image(
        pixels,
        alpha,
        dtype,
        data_range,
        stored.metadata,
        min_noise_std,
        stored.axes,
        stored.color_model,
    )
    if not np.can_cast(dtype, np.float32):
        _check_precision(path, values[np.isfinite(values) & ~image.blanks], data_range)
    return image


def _check_precision(path: Path, values: np.ndarray, data_range: float) -> None:
    """Raise `UnsupportedError` unless float32 can represent the finite `values`."""
    if not values.size:
        return
    low = float(values.min())
    high = float(values.max())
    magnitude = max(-low, high)
    max_pixel = magnitude / data_range
    limits = np.finfo(np.float32)
    min_range = _MIN_FLOAT32_STEPS * float(limits.eps) * magnitude
    is_unresolved = 0 < high - low < min_range and max_pixel > 2
    if is_unresolved or max_pixel > float(limits.max) or 0 < max_pixel < 1e6 * float(limits.tiny):
        raise UnsupportedError(
            f"{path} has values from {low!r} to {high!r}, which float32 cannot distinguish. "
            "Subtract their offset, or change their unit."
        )


def read_mask(path: Path) -> Image:
    """Read a painted mask as a boolean image. Only a `.npy` file keeps its band axis."""
    image = read_image(path)
    pixels = image.pixels
    if not np.isfinite(pixels).all():
        raise ValueError(
            f"{path} contains NaN or Inf. Mark pixels to inpaint with 1, others with 0."
        )
    if image.alpha is not None and np.ptp(image.alpha):
        opacity = (image.alpha - image.alpha.min()) / np.ptp(image.alpha)
        # The smaller of the opaque and the transparent region is the marked one.
        mask = (opacity if np.mean(opacity > 0.5) < 0.5 else 1 - opacity) > _MASK_THRESHOLD
    elif image.num_bands > 1 and path.suffix.lower() != ".npy":
        mask = _find_foreground(path, 1 - pixels if image.colour == "cmyk" else pixels)
    else:
        mask = _find_foreground(path, pixels[..., None])
        if mask.shape[len(image.axes) + 2 :] == (1,):
            mask = mask[..., 0]
    return Image(mask, axes=image.axes)


def _find_foreground(path: Path, colors: np.ndarray) -> np.ndarray:
    """Return where the `(..., C)` `colors` of a mask differ from their background.

    The background is the darkest color, unless that is not black and most pixels are light.
    """
    brightness = colors @ LUMA if colors.shape[-1] == 3 else colors.mean(-1)
    if not np.ptp(brightness):
        raise ValueError(f"{path} has a single color. Paint the pixels to inpaint, on black.")
    is_dark = brightness <= brightness.min() + 0.1 * np.ptp(brightness)
    is_light = brightness >= brightness.max() - 0.1 * np.ptp(brightness)
    background = np.median(colors[is_dark], 0)
    is_black = background.max() <= 0.25 * colors.max()
    if not is_black and is_light.mean() > 0.5:
        background = np.median(colors[is_light], 0)

    contrast = abs(colors - background).max(-1)
    is_foreground = contrast > _MASK_THRESHOLD * contrast.max()
    # A mask has a uniform background, or else few intermediate values.
    is_uniform = np.median(contrast[~is_foreground]) <= 0.02 * contrast.max()
    is_intermediate = abs(contrast / contrast.max() - 0.5) < 0.5 - _MASK_THRESHOLD
    if not is_uniform and is_intermediate.mean() > 0.02:
        raise ValueError(
            f"{path} has continuous tones, so it is not a mask. Paint the pixels to inpaint on a "
            "uniform black background, or erase them."
        )
    return is_foreground
