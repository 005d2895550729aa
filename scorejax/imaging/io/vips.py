"""The codec of PNG, JPEG, GIF, WebP and AVIF, which uses libvips."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import pyvips

from scorejax.imaging.io.image import ColorModel, Header, HeaderCheck, Metadata, StoredImage
from scorejax.imaging.io.jpeg_noise import estimate_jpeg_noise_std
from scorejax.imaging.io.metadata import (
    JPEG_QUALITY,
    MM_PER_INCH,
    apply_orientation,
    describe_cicp,
    insert_png_metadata,
    read_png_metadata,
)

# pyvips creates its operations at run time, so they have no static types.
type VipsImage = Any

_SAVE_OPTIONS = {
    "PNG": {},
    "JPEG": {"Q": JPEG_QUALITY, "subsample_mode": "off"},
    "GIF": {"keep_duplicate_frames": True, "dither": 0},
    "WebP": {"lossless": True, "exact": True},
    "AVIF": {"Q": JPEG_QUALITY, "subsample_mode": "off"},
}
# The interpretations of 8-bit and of 16-bit values.
_INTERPRETATIONS = {"grey": ("b-w", "grey16"), "rgb": ("srgb", "rgb16"), "cmyk": ("cmyk", "cmyk")}
_FIELD_TYPES = {
    bytes: pyvips.GValue.blob_type,
    str: pyvips.GValue.gstr_type,
    int: pyvips.GValue.gint_type,
    list: pyvips.GValue.array_int_type,
}
_KEPT_FIELDS = re.compile(r"(icc-profile|exif|xmp|iptc)-data|exif-ifd[02-4]-.*|[xy]res|delay|loop")
_DEFAULT_PIXELS_PER_MM = 72 / MM_PER_INCH  # EXIF requires a resolution, and this is its default.
_PNG_RESOLUTION_CHUNK = re.compile(rb"\0\0\0\x09pHYs.{8}\x01", re.DOTALL)
_AVIF_COLOR_BOX = re.compile(rb"\0\0\0\x13colrnclx\0(.)\0(.)", re.DOTALL)
# libjpeg reports missing data as a warning. These warnings also occur for valid camera files.
_BENIGN_WARNINGS = re.compile(r"Invalid SOS|unknown JFIF|bytes before marker 0x(c.|d[ab]|e.|fe)")


def decode(path: Path, format_name: str, check_header: HeaderCheck) -> StoredImage:
    """Decode the file `path`, after passing its header to `check_header`."""
    data = path.read_bytes()
    fail_on = "warning" if format_name == "JPEG" else "error"
    try:
        return _decode_bytes(data, format_name, check_header, fail_on)
    except pyvips.Error as error:
        if not _BENIGN_WARNINGS.search(error.detail):
            raise ValueError(error.detail.strip() or error.message) from None
        return _decode_bytes(data, format_name, check_header, "error")


def encode(stored: StoredImage, format_name: str, zoom: int) -> bytes:
    """Return the contents of a file for `stored`, which was upscaled by `zoom`."""
    metadata = dict(stored.metadata)
    row_axis = len(stored.axes)
    # libvips stacks the frames vertically.
    values = stored.values.reshape(-1, *stored.values.shape[row_axis + 1 :])
    resolution = {key: metadata.pop(key, _DEFAULT_PIXELS_PER_MM) for key in ("xres", "yres")}
    image = _to_vips(values, stored.color_model).copy(**resolution)

    fields = {key: value for key, value in metadata.items() if _KEPT_FIELDS.fullmatch(key)}
    if "exif-data" in fields:
        if not any(key.startswith("exif-ifd") for key in metadata):
            fields |= _parse_exif_fields(fields["exif-data"])
        # An empty thumbnail replaces the old one.
        fields |= {"jpeg-thumbnail-data": b"", "orientation": 1}
    fields["page-height"] = stored.values.shape[row_axis]
    for key, value in fields.items():
        image.set_type(_FIELD_TYPES[type(value)], key, value)

    # Only PNG stores the resolution outside EXIF. `insert_png_metadata` writes its XMP.
    is_png = format_name == "PNG"
    keep = pyvips.ForeignKeep.ICC
    if not is_png:
        keep |= pyvips.ForeignKeep.XMP | pyvips.ForeignKeep.IPTC
    if "exif-data" in fields or ("xres" in stored.metadata and not is_png):
        keep |= pyvips.ForeignKeep.EXIF
    data = image.write_to_buffer(f".{format_name.lower()}", keep=keep, **_SAVE_OPTIONS[format_name])
    return insert_png_metadata(data, stored.metadata, zoom) if is_png else data


def resize_lanczos(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Resize `(H, W, C)` `pixels` by the factor `scale`, with a Lanczos filter."""
    image: VipsImage = pyvips.Image.new_from_array(pixels)
    return _to_array(image.resize(scale))


def cmyk_to_rgb(cmyk: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Convert `(..., W, 4)` values in [0, 1] to sRGB by an ICC `profile`, or else as ideal inks."""
    if profile is None:
        return (1 - cmyk[..., :3]) * (1 - cmyk[..., 3:])
    values = (65535 * cmyk.clip(0, 1)).round().astype(np.uint16)
    image = _to_vips(values.reshape(-1, *cmyk.shape[-2:]), "cmyk")
    image.set_type(pyvips.GValue.blob_type, "icc-profile-data", profile)
    rgb = _to_array(image.icc_transform("srgb", embedded=True, depth=16))
    return rgb.reshape(*cmyk.shape[:-1], 3) / np.float32(65535)


def _decode_bytes(
    data: bytes, format_name: str, check_header: HeaderCheck, fail_on: str
) -> StoredImage:
    all_pages = {"n": -1} if format_name in ("GIF", "WebP", "AVIF") else {}
    source = pyvips.Source.new_from_memory(data)
    image: VipsImage = pyvips.Image.new_from_source(source, "", fail_on=fail_on, **all_pages)
    height = image.get_page_height()
    frames = (image.height // height,) if image.height > height else ()
    shape = (*frames, height, image.width, image.bands)
    dtype = np.dtype(np.uint16 if image.format == "ushort" else np.uint8)
    check_header(Header(shape, len(frames), dtype))

    values = _to_array(image).reshape(shape)
    is_cmyk = image.interpretation == "cmyk"
    stored = StoredImage.from_bands(values, _read_metadata(image, data, format_name), is_cmyk)
    if format_name == "JPEG" and not is_cmyk:
        stored = stored._replace(noise_std=estimate_jpeg_noise_std(data, values))
    orientation = image.get("orientation") if "orientation" in image.get_fields() else 1
    return apply_orientation(stored, orientation)


def _read_metadata(image: VipsImage, data: bytes, format_name: str) -> Metadata:
    """Return the metadata of `image`, which was decoded from `data`."""
    fields = image.get_fields()
    metadata = {key: image.get(key) for key in fields if _KEPT_FIELDS.fullmatch(key)}
    has_resolution = "resolution-unit" in fields
    if format_name == "PNG":
        metadata = read_png_metadata(data) | metadata
        has_resolution |= bool(_PNG_RESOLUTION_CHUNK.search(data))
    elif format_name == "AVIF" and (box := _AVIF_COLOR_BOX.search(data)):
        # libvips drops this box. PNG records the same code points, here for full-range RGB.
        tagged = metadata | {"png-chunks": [(b"cICP", box[1] + box[2] + b"\0\1")]}
        if describe_cicp(tagged):
            metadata = tagged
    # libvips reports a default for a file that declares no resolution.
    if not has_resolution and image.xres == image.yres:
        del metadata["xres"], metadata["yres"]
    return metadata


def _parse_exif_fields(exif: bytes) -> Metadata:
    """Parse `exif` through a dummy PNG, since libvips writes only tags that it read from a file."""
    buffer = io.BytesIO()
    PIL.Image.new("L", (1, 1)).save(buffer, "PNG", exif=exif)
    image: VipsImage = pyvips.Image.new_from_buffer(buffer.getvalue(), "")
    return {key: image.get(key) for key in image.get_fields() if key.startswith("exif-ifd")}


def _to_vips(values: np.ndarray, color_model: ColorModel) -> VipsImage:
    image: VipsImage = pyvips.Image.new_from_array(values)
    return image.copy(interpretation=_INTERPRETATIONS[color_model][values.itemsize - 1])


def _to_array(image: VipsImage) -> np.ndarray:
    return image.numpy().reshape(image.height, image.width, image.bands)
