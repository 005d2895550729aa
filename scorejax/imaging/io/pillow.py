"""The codec of BMP, PPM, APNG and MPO, which uses Pillow."""

import io
import re
from pathlib import Path

import numpy as np
import PIL.Image
from PIL import BmpImagePlugin, JpegImagePlugin, MpoImagePlugin, PngImagePlugin, PpmImagePlugin
from PIL.ExifTags import Base
from PIL.ImageFile import ImageFile

from scorejax.imaging.io import vips
from scorejax.imaging.io.image import Header, HeaderCheck, Metadata, StoredImage
from scorejax.imaging.io.metadata import (
    JPEG_QUALITY,
    MM_PER_INCH,
    apply_orientation,
    insert_png_metadata,
    parse_exif,
    read_png_metadata,
    set_apng_delays,
)
from scorejax.imaging.pixels import as_image_array, get_white_value

# `PIL.Image.open` would apply Pillow's size limit in addition to ours.
_OPENERS = {
    "APNG": PngImagePlugin.PngImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "MPO": JpegImagePlugin.jpeg_factory,
    "PPM": PpmImagePlugin.PpmImageFile,
}
_METADATA_KEYS = {"icc_profile": "icc-profile-data", "exif": "exif-data", "xmp": "xmp-data"}
_DEFAULT_DELAY_MS = 100
_MP_ENTRY_TAG = 0xB002


def decode(path: Path, format_name: str, check_header: HeaderCheck) -> StoredImage:
    """Decode the file `path`, after passing its header to `check_header`."""
    with path.open("rb") as file:
        image = _OPENERS[format_name](file)
        indices = _find_frame_indices(image)
        frames = (len(indices),) if len(indices) > 1 else ()
        dtype = np.dtype(np.uint16 if image.mode.startswith("I") else np.uint8)
        shape = (*frames, image.height, image.width, len(image.getbands()))
        check_header(Header(shape, len(frames), dtype))
        # Most MPO files are one photograph with previews. Only libvips detects missing JPEG data.
        primary = vips.decode(path, "JPEG", lambda _: None) if format_name == "MPO" else None
        if primary and not frames:
            return primary
        metadata = _read_metadata(image, has_resolution=not primary or "xres" in primary.metadata)
        orientation = image.getexif().get(Base.Orientation, 1)
        values, delays = _decode_frames(image, indices, dtype)

    if format_name == "APNG":
        metadata = read_png_metadata(path.read_bytes()) | metadata | {"delay": delays}
    elif format_name == "MPO":
        metadata["views"] = len(indices)
    elif "max-value" in metadata:
        # Pillow scales a PPM to the full range of the dtype.
        values = np.round(values * (metadata["max-value"] / get_white_value(dtype))).astype(dtype)
    stored = apply_orientation(StoredImage.from_bands(values, metadata), orientation)
    return stored._replace(noise_std=primary and primary.noise_std)


def encode(stored: StoredImage, format_name: str, zoom: int) -> bytes:
    """Return the contents of a file for `stored`, which was upscaled by `zoom`."""
    metadata = stored.metadata
    first, *others = map(PIL.Image.fromarray, stored.values if stored.axes else [stored.values])
    options = {name: metadata[key] for name, key in _METADATA_KEYS.items() if key in metadata}
    if "exif" in options:
        options["exif"] = parse_exif(metadata)
    if "xres" in metadata:
        options["dpi"] = MM_PER_INCH * metadata["xres"], MM_PER_INCH * metadata["yres"]
    elif format_name == "BMP":
        options["dpi"] = 0, 0  # This means unspecified. Pillow's default is 96.
    if format_name == "MPO":
        options.update(quality=JPEG_QUALITY, subsampling=0)
    has_cover = metadata.get("has-cover", False)
    options.update(loop=metadata.get("loop", 0), default_image=has_cover)
    buffer = io.BytesIO()
    pillow_format = "PNG" if format_name == "APNG" else format_name
    first.save(buffer, pillow_format, save_all=bool(others), append_images=others, **options)

    data = buffer.getvalue()
    if format_name == "APNG":
        delays = metadata.get("delay", [_DEFAULT_DELAY_MS] * len(stored.values))[has_cover:]
        return insert_png_metadata(set_apng_delays(data, delays), metadata, zoom)
    if format_name == "PPM" and "max-value" in metadata:
        return re.sub(rb"\n(255|65535)\n", b"\n%d\n" % metadata["max-value"], data, count=1)
    return data


def _find_frame_indices(image: ImageFile) -> list[int]:
    """Return the indices of the frames, excluding an MPO's previews, gain maps and depth maps."""
    if not isinstance(image, MpoImagePlugin.MpoImageFile):
        return list(range(getattr(image, "n_frames", 1)))
    indices = [0]
    primary_layout = image.size, image.mode
    for index, entry in enumerate((image.mpinfo or {})[_MP_ENTRY_TAG][1 : image.n_frames], 1):
        image_type = entry["Attribute"]["MPType"]
        try:
            image.seek(index)
        except SyntaxError, ValueError:
            # An editor may remove the auxiliary images of a photograph, and keep their index.
            if "Multi-Frame" in image_type:
                raise
            continue
        if (image.size, image.mode) == primary_layout and "Thumbnail" not in image_type:
            indices.append(index)
    image.seek(0)
    return indices


def _decode_frames(
    image: ImageFile, indices: list[int], dtype: np.dtype
) -> tuple[np.ndarray, list[int]]:
    """Return the values, `(H, W, C)` or `(T, H, W, C)`, and each frame's delay in milliseconds."""
    frames = []
    delays = []
    for index in indices:
        image.seek(index)
        frames.append(np.atleast_3d(as_image_array(image, with_alpha=True)).astype(dtype))
        delays.append(round(image.info.get("duration", _DEFAULT_DELAY_MS)))
    return (np.stack(frames) if len(frames) > 1 else frames[0]), delays


def _read_metadata(image: ImageFile, has_resolution: bool) -> Metadata:
    """Return the metadata of `image`, whose pixels must not have been loaded yet."""
    info = image.info
    metadata = {key: info[name] for name, key in _METADATA_KEYS.items() if info.get(name)}
    if has_resolution and all(info.get("dpi", [0])):
        metadata["xres"], metadata["yres"] = (float(dpi) / MM_PER_INCH for dpi in info["dpi"])
    if image.format == "PNG":
        metadata["loop"] = info.get("loop", 0)
        metadata["has-cover"] = info.get("default_image", False)
    elif image.format == "PPM":
        # Only the decoders that rescale take a tuple, which ends in the maxval.
        arguments = image.tile[0].args
        if isinstance(arguments, tuple) and arguments[-1] not in (255, 65535):
            metadata["max-value"] = arguments[-1]
    return metadata
