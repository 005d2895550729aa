"""`write_image`: from pixels to the stored values of a file, if its format can store them."""

import dataclasses
import io
import math
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from scorejax._files import write_atomically
from scorejax._types import StrPath
from scorejax.imaging.io.formats import Format, choose_format, convert_codec_errors
from scorejax.imaging.io.image import Image, StoredImage, infer_color_model, to_pixels
from scorejax.imaging.io.metadata import describe_cicp, strip_metadata, update_metadata
from scorejax.imaging.pixels import as_image_array, check_image_shape, get_white_value

_MIN_LEVELS = 8  # The values of a file must span this many levels of a narrower dtype.
_ALPHA_TOLERANCE = 1e-5  # This is less than one step of a 16-bit alpha channel.


class _Quantization(NamedTuple):
    """The mapping from pixels to stored values.

    Attributes:
        scale: The factor from pixels to stored values.
        max_value: The maximum that the file declares, if it is lower than that of `dtype`.
        no_data: The stored no-data value, if there is one and the original units are kept.
    """

    dtype: np.dtype
    scale: float
    max_value: int | None = None
    no_data: float | None = None

    @property
    def white(self) -> int:
        return self.max_value or get_white_value(self.dtype)


def write_image(
    path: StrPath,
    pixels: ArrayLike,
    *,
    like: Image | None = None,
    strip: bool = False,
    overwrite: bool = False,
) -> None:
    """Write an image atomically, in the format that the suffix of `path` specifies.

    Args:
        path: A name that ends in `.png`, `.jpg`, `.tif`, `.npy`, or the suffix of any other format
            that `read_image` supports.
        pixels: `(H, W)` or `(H, W, 1 or 3)`, or else with the frames and bands of `like`. They are
            floats with white at 1, `uint8` or `uint16`. An integer format clips values outside its
            range, but raises if so many are far outside it that the scale must be wrong.
        like: An image whose dtype, units, alpha and metadata are kept, if the format supports them.
            Alpha is resized to fit. If both sides are longer by the same integer factor, the
            calibration is scaled too. Without `like`, floats become 8 bits, except in TIFF and
            `.npy`.
        strip: Whether to omit all metadata that is not needed to interpret the values.
        overwrite: Whether to replace an existing file.

    Examples:
        >>> sj.write_image("gray.tif", np.full((4, 6), 0.5, np.float32))
        >>> sj.read_image("gray.tif").dtype
        dtype('float32')
    """
    path = Path(path)
    pixels = as_image_array(pixels)
    white = get_white_value(pixels.dtype)
    like = like or _make_default_template(path, pixels)
    image = _replace_pixels(like, pixels if white == 1 else to_pixels(pixels, white))
    zoom = image.size[0] // like.size[0]
    if image.size != tuple(zoom * side for side in like.size):
        zoom = 1
    file_format = _choose_capable_format(path, image, 1, strip)
    stored = _to_stored(path, image, file_format)
    with convert_codec_errors(f"Cannot write {path}"):
        metadata = strip_metadata(stored.metadata) if strip else stored.metadata
        stored = stored._replace(metadata=update_metadata(metadata, zoom))
        if file_format.name == "NumPy":
            data = _encode_npy(stored)
        else:
            data = file_format.import_codec().encode(stored, file_format.name, zoom)
    write_atomically(path, data, overwrite=overwrite)


def check_format(path: Path, image: Image, zoom: int, strip: bool = False) -> None:
    """Raise `ValueError` unless `path` can store `image` once it is restored and upscaled."""
    file_format = _choose_capable_format(path, image, zoom, strip)
    dtype = file_format.choose_dtype(image)
    if dtype == image.dtype or dtype.kind == "f":
        return
    values = image.pixels[np.isfinite(image.pixels) & ~image.blanks]
    has_few_levels = values.size and 0 < np.ptp(values) * get_white_value(dtype) < _MIN_LEVELS
    # Noise may exceed the range, so the test is on local means.
    row_axis = len(image.axes)
    means = ndimage.uniform_filter(np.nan_to_num(image.pixels), 5, axes=(row_axis, row_axis + 1))
    is_clipped = _get_fraction_outside(means, 0.25) > 0 or _get_fraction_outside(means, 0.05) > 0.01
    if has_few_levels or is_clipped:
        raise _make_range_error(path, file_format, values * image.data_range)


def _choose_capable_format(path: Path, image: Image, zoom: int, strip: bool) -> Format:
    """Return the format of `path`, or raise `ValueError` if it would lose part of `image`."""
    file_format = choose_format(path, image)
    if feature := file_format.find_unsupported_feature(image, zoom):
        raise ValueError(
            f"Cannot write {path}: {file_format.name} cannot store {feature}. Use .tif or .npy."
        )
    drops_cicp = not strip and file_format.name not in ("PNG", "APNG", "NumPy")
    if drops_cicp and (color_space := describe_cicp(image.metadata)):
        raise ValueError(
            f"Cannot write {path}: its colors are not sRGB ({color_space}), and that tag can be "
            "kept only in .png. Use .png, or pass `strip=True` to discard the tag."
        )
    return file_format


def _get_fraction_outside(pixels: np.ndarray, margin: float) -> float:
    """Return the fraction of `pixels` outside the interval `[-margin, 1 + margin]`."""
    return float(np.mean((pixels < -margin) | (pixels > 1 + margin)))


def _make_range_error(path: Path, file_format: Format, values: np.ndarray) -> ValueError:
    return ValueError(
        f"Cannot write {path}: {file_format.name} cannot store values from {values.min():g} to "
        f"{values.max():g} on this scale. Use floats in .tif or .npy, or scale them to have white "
        "at 1, as data_range does."
    )


def _make_default_template(path: Path, pixels: np.ndarray) -> Image:
    """Return the default of `like`, for writing `pixels` to `path`."""
    check_image_shape("pixels", pixels.shape)
    white = get_white_value(pixels.dtype)
    if white > 1:
        return Image(pixels, dtype=pixels.dtype, data_range=white)
    if choose_format(path, Image(pixels)).dtypes:
        return Image(pixels)
    dtype = pixels.dtype if pixels.dtype.kind == "f" else np.dtype(np.float32)
    return Image(pixels, dtype=dtype, data_range=1)


def _replace_pixels(like: Image, pixels: np.ndarray) -> Image:
    """Return `like` with new `pixels`, and with its alpha resized to fit them."""
    image = dataclasses.replace(like, pixels=pixels)
    row_axis = len(like.axes)
    has_same_frames = pixels.shape[:row_axis] == np.shape(like.pixels)[:row_axis]
    if not (has_same_frames and len(image.size) == 2 and image.num_bands == like.num_bands):
        if like.axes:
            raise ValueError(
                f"pixels must have the frames and bands of `like`, whose shape is "
                f"{like.pixels.shape}, but have shape {pixels.shape}."
            )
        check_image_shape("pixels", pixels.shape)
        # The color profile and the TIFF entries describe the old bands.
        keys = [key for key in like.metadata if not key.startswith(("icc-", "tiff"))]
        metadata = {key: like.metadata[key] for key in keys}
        image = dataclasses.replace(image, metadata=metadata, colour=None)
    if like.alpha is None or like.alpha.shape == pixels.shape[: row_axis + 2]:
        return image
    return _resize_alpha(image, like.alpha)


def _resize_alpha(image: Image, alpha: np.ndarray) -> Image:
    """Return `image` with `alpha` interpolated to its size.

    Interpolation moves opacity into more transparent pixels. That opacity takes the color of the
    pixels that it came from, as with premultiplied alpha, so no hidden color becomes visible.
    """
    shape = image.pixels.shape[: alpha.ndim]
    factors = np.divide(shape, alpha.shape)
    resize = partial(ndimage.zoom, alpha, factors, mode="nearest", grid_mode=True)
    nearest = np.asarray(resize(order=0))
    linear = np.asarray(resize(order=1))
    window = np.where(factors == 1, 1, 2 * np.ceil(factors / 2).astype(int) + 1)
    smooth = partial(ndimage.uniform_filter, size=window)
    has_data = (np.isfinite(image.pixels) & ~image.blanks).reshape(*shape, -1).all(-1)
    weights = nearest * has_data
    total_weights = smooth(weights)
    is_exposed = has_data & (np.minimum(linear - nearest, total_weights) > _ALPHA_TOLERANCE)
    gain = 1 - nearest[is_exposed] / linear[is_exposed]
    bands = image.pixels.reshape(*shape, -1).astype(np.result_type(image.pixels, "f"))
    for band in np.moveaxis(bands, -1, 0) if gain.size else ():
        totals = smooth(weights * np.where(has_data, band, 0))
        neighbors = totals[is_exposed] / total_weights[is_exposed]
        band[is_exposed] += gain * (neighbors - band[is_exposed])
    return dataclasses.replace(image, pixels=bands.reshape(image.pixels.shape), alpha=linear)


def _to_stored(path: Path, image: Image, file_format: Format) -> StoredImage:
    """Convert `image` to the layout, dtype and units in which `file_format` stores it."""
    quantization = _choose_quantization(image, file_format)
    if file_format.dtypes:
        image = _convert_to_raster(image, file_format)
    values = _quantize(path, image, file_format, quantization)
    alpha = image.alpha if "alpha" in file_format.features else None
    if alpha is not None:
        alpha_band = _cast(quantization.white * alpha[..., None], quantization.dtype)
        values = np.concatenate([values.reshape(*alpha.shape, -1), alpha_band], -1)
    metadata = dict(image.metadata)
    if quantization.max_value is None:
        metadata.pop("max-value", None)
    if quantization.no_data is None:
        metadata.pop("no-data", None)
    return StoredImage(values, metadata, image.axes, image.colour or "grey", alpha is not None)


def _choose_quantization(image: Image, file_format: Format) -> _Quantization:
    """Keep the units of `image` if `file_format` can, and otherwise use its full range."""
    dtype = file_format.choose_dtype(image)
    white = get_white_value(dtype)
    if dtype != image.dtype and dtype.kind != "f":
        return _Quantization(dtype, white)
    max_value = image.metadata.get("max-value") if white > 1 else None
    if max_value and not file_format.supports_max_value(max_value):
        return _Quantization(dtype, image.data_range * (white / max_value))
    return _Quantization(dtype, image.data_range, max_value, image.metadata.get("no-data"))


def _quantize(
    path: Path, image: Image, file_format: Format, quantization: _Quantization
) -> np.ndarray:
    """Return the pixels of `image` as stored values."""
    dtype, scale, max_value, no_data = quantization
    is_no_data = image.blanks & (no_data is not None)
    values = np.where(is_no_data, 0, image.pixels).astype(np.result_type(image.pixels, dtype, "f"))
    if file_format.name == "TIFF" and "tiff-min-is-white" in image.metadata:
        values = 1 - values
    values *= scale
    if dtype.kind != "f" and not np.isfinite(values).all():
        raise ValueError(f"Cannot write {path}: pixels contain NaN or Inf, but {dtype} cannot.")
    if quantization.white > 1 and _get_fraction_outside(values / quantization.white, 1.0) > 0.1:
        raise _make_range_error(path, file_format, image.pixels)
    values = _cast(values.clip(None, max_value) if max_value else values, dtype)
    if no_data is not None and dtype.kind != "f":
        # A valid pixel must not be rounded or clipped to the no-data value.
        step = 1 if no_data < (max_value or np.iinfo(dtype).max) else -1
        values[values == no_data] += np.array(step).astype(dtype)
    if is_no_data.any():
        values[is_no_data] = no_data
    return values


def _convert_to_raster(image: Image, file_format: Format) -> Image:
    """Squeeze the frame and band axes of `image`, and convert CMYK if `file_format` lacks it."""
    pixels = image.pixels
    metadata = dict(image.metadata)
    color_model = "cmyk" if image.colour == "cmyk" else infer_color_model(image.num_bands)
    if color_model == "cmyk" and "cmyk" not in file_format.features:
        from scorejax.imaging.io.vips import cmyk_to_rgb  # libvips loads on first use.

        pixels = cmyk_to_rgb(pixels, metadata.pop("icc-profile-data", None))
        color_model = "rgb"
    shape = (image.num_frames, *image.size) if image.num_frames > 1 else image.size
    num_bands = pixels.size // math.prod(shape)
    return dataclasses.replace(
        image,
        pixels=pixels.reshape((*shape, num_bands) if num_bands > 1 else shape),
        alpha=None if image.alpha is None else image.alpha.reshape(shape),
        metadata=metadata,
        axes=image.axes[: len(shape) - 2],
        colour=color_model,
    )


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert `values` to `dtype`, with rounding and clipping if it is an integer dtype."""
    if dtype.kind != "f":
        values = values.round().clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def _encode_npy(stored: StoredImage) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, stored.values)
    return buffer.getvalue()
