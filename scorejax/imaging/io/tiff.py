"""The codec of TIFF, which uses tifffile and imagecodecs."""

import contextlib
import io
import itertools
import logging
import math
import operator
import re
import struct
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL.ExifTags import Base
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage, TiffPageSeries

from scorejax.imaging.io import tiff_metadata
from scorejax.imaging.io.image import (
    NUM_BANDS,
    ColorModel,
    Header,
    HeaderCheck,
    StoredImage,
    UnsupportedError,
    has_band_axis,
)
from scorejax.imaging.io.metadata import apply_orientation, undo_orientation
from scorejax.imaging.pixels import get_white_value

_COLOR_MODELS: dict[int, ColorModel] = {
    PHOTOMETRIC.MINISBLACK: "grey",
    PHOTOMETRIC.MINISWHITE: "grey",
    PHOTOMETRIC.PALETTE: "grey",
    PHOTOMETRIC.RGB: "rgb",
    PHOTOMETRIC.SEPARATED: "cmyk",
}
_PHOTOMETRIC_NAMES = {"grey": "minisblack", "rgb": "rgb", "cmyk": "separated"}
_MAX_CLASSIC_BYTES = 4 * 10**9  # A larger file needs BigTIFF.


class Layout(NamedTuple):
    """The storage layout of a TIFF, which is kept when the image is written again.

    Attributes:
        colormap: The lookup table with which a microscope's grayscale values are displayed.
    """

    is_planar: bool = False
    is_premultiplied: bool = False
    orientation: int = 1
    is_imagej: bool = False
    colormap: np.ndarray | None = None


def decode(path: Path, format_name: str, check_header: HeaderCheck) -> StoredImage:
    """Decode the file `path`, after passing its header to `check_header`."""
    # Micro-Manager's files are read as OME, because they are written back in OME's frame order.
    with _suppress_logging(), TiffFile(path, is_mmstack=False) as file:
        series = _find_full_resolution_series(path, file)
        page = series[0].keyframe
        shape = series[0].shape
        axes = series[0].axes
        if len(series) > 1:
            shape = (len(series), *shape)
            axes = "R" + axes
        is_planar = axes.endswith("SYX")
        has_bands = is_planar or not axes.endswith("YX") or ("Q" in axes and has_band_axis(shape))
        num_frame_axes = len(shape) - 2 - has_bands
        bands_last_shape = (*shape[:-3], *shape[-2:], shape[-3]) if is_planar else shape
        check_header(Header(bands_last_shape, num_frame_axes, np.dtype(page.dtype)))
        _check_headers_are_complete(file, series)
        _check_frames_are_complete(series)

        values = np.stack([entry.asarray() for entry in series]).reshape(shape)
        if is_planar:
            values = np.moveaxis(values, -3, -1)
        last_sample = page.extrasamples[-1] if page.extrasamples else None
        layout = Layout(
            is_planar=is_planar,
            is_premultiplied=last_sample == EXTRASAMPLE.ASSOCALPHA,
            orientation=int(page.tags.valueof("Orientation", 1)),
            is_imagej=file.is_imagej and not file.is_ome,
        )
        metadata = tiff_metadata.read_metadata(file, page) | {"tiff-layout": layout}
        has_alpha = last_sample in (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
        color_model = _get_color_model(path, page)
        stored = StoredImage(values, metadata, axes[:num_frame_axes], color_model, has_alpha)
        stored = _interpret_samples(stored, page, is_microscopy=file.is_imagej or file.is_ome)

    if layout.is_premultiplied:
        stored = _multiply_by_alpha(stored, exponent=-1)
    return apply_orientation(stored, layout.orientation)


def encode(stored: StoredImage, format_name: str, zoom: int) -> bytes:
    """Return the contents of a file for `stored`, which was upscaled by `zoom`."""
    layout = stored.metadata.get("tiff-layout", Layout())
    if layout.is_premultiplied:
        stored = _multiply_by_alpha(stored, exponent=1)
    row_axis = len(stored.axes)
    values = undo_orientation(stored.values, row_axis, layout.orientation)
    num_bands = math.prod(values.shape[row_axis + 2 :])
    image_axes = "YXS" if values.ndim > row_axis + 2 else "YX"
    planar_config = None
    extra_samples = []
    if num_bands > 1:
        extra_samples = _get_extra_samples(stored, layout, num_bands)
        planar_config = "contig"
        if layout.is_planar:
            planar_config = "separate"
            values = np.moveaxis(values, -1, -3)
            image_axes = "SYX"
    frame_axes = re.sub("[IQ]", "Z", stored.axes) if layout.is_imagej else stored.axes
    max_value = stored.metadata.get("max-value")

    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        values,
        photometric=_get_photometric(stored, layout),
        planarconfig=planar_config,
        extrasamples=extra_samples or None,
        colormap=layout.colormap,
        bitspersample=max_value and max_value.bit_length(),
        # ImageJ opens a large stack only if it is not compressed.
        compression=None if layout.is_imagej or max_value else "zlib",
        imagej=layout.is_imagej,
        bigtiff=not layout.is_imagej and values.nbytes > _MAX_CLASSIC_BYTES,
        **tiff_metadata.make_write_options(
            stored, frame_axes + image_axes, layout.orientation, zoom
        ),
    )
    tiff_metadata.append_exif_directories(buffer, stored.metadata)
    return buffer.getvalue()


def _find_full_resolution_series(path: Path, file: TiffFile) -> list[TiffPageSeries]:
    """Return the series of `file` without its thumbnails. They must have one shape and dtype."""
    for series in file.series:
        _get_color_model(path, series.keyframe)  # Raw camera data follows an ordinary preview.
    unreduced = [series for series in file.series if not series.keyframe.is_reduced]
    first, *others = unreduced or file.series

    def is_thumbnail(page: TiffPage) -> bool:
        scale = page.imagewidth / first.keyframe.imagewidth
        return scale <= 0.5 and abs(page.imagelength - scale * first.keyframe.imagelength) <= 1

    others = [series for series in others if file.is_ome or not is_thumbnail(series.keyframe)]
    if any((series.shape, series.dtype) != (first.shape, first.dtype) for series in others):
        raise UnsupportedError(
            f"{path} contains {len(others) + 1} images of different sizes or dtypes. "
            "Save each as a separate file."
        )
    return [first, *others]


def _get_color_model(path: Path, page: TiffPage) -> ColorModel:
    """Return the color model of `page`, or raise `UnsupportedError` if it cannot be decoded."""
    if page.is_mask or page.photometric == PHOTOMETRIC.MASK:
        raise UnsupportedError(
            f"{path} has an internal no-data mask, which is not supported. Convert the mask to an "
            "alpha band or a no-data value, as `gdalwarp -dstalpha` or `-dstnodata` does."
        )
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    if page.photometric == PHOTOMETRIC.YCBCR and is_jpeg:
        return "rgb"
    if page.photometric not in _COLOR_MODELS and not page.is_reduced:
        name = getattr(page.photometric, "name", page.photometric)
        raise UnsupportedError(
            f"{path} is a TIFF in {name}, which is not supported. Convert it to RGB."
        )
    if page.compression not in tifffile.TIFF.DECOMPRESSORS or page.dtype is None:
        name = f"{page.bitspersample}-bit {getattr(page.compression, 'name', page.compression)}"
        raise UnsupportedError(f"{path} has {name} compression, which is not supported.")
    return _COLOR_MODELS.get(page.photometric, "grey")


def _interpret_samples(stored: StoredImage, page: TiffPage, is_microscopy: bool) -> StoredImage:
    """Expand a palette or a bit depth under 8, and record the values of white and black."""
    values = stored.values
    metadata = dict(stored.metadata)
    is_palette = page.photometric == PHOTOMETRIC.PALETTE
    if is_palette and not is_microscopy:
        palette = np.asarray(page.colormap).T
        if palette.max() > 255:  # Some programs write 8-bit entries. libtiff has the same test.
            palette = palette >> 8
        values = palette.astype(np.uint8)[values.astype(np.uint16)]
        stored = stored._replace(color_model="rgb")
    elif page.bitspersample < 8:
        levels = np.linspace(0, 255, 2**page.bitspersample).round().astype(np.uint8)
        values = levels[values.astype(np.uint8)]
    elif is_palette:
        metadata["tiff-layout"] = metadata["tiff-layout"]._replace(colormap=page.colormap)
    if values.dtype == np.uint16 and page.bitspersample < 16:
        metadata["max-value"] = 2**page.bitspersample - 1
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        metadata["tiff-min-is-white"] = True
    return stored._replace(values=values, metadata=metadata)


def _get_photometric(stored: StoredImage, layout: Layout) -> str:
    if layout.colormap is not None:
        return "palette"
    if "tiff-min-is-white" in stored.metadata:
        return "miniswhite"
    return _PHOTOMETRIC_NAMES[stored.color_model]


def _get_extra_samples(stored: StoredImage, layout: Layout, num_bands: int) -> list[EXTRASAMPLE]:
    """Return the type of each band after those of the color model."""
    samples = [EXTRASAMPLE.UNSPECIFIED] * (num_bands - NUM_BANDS[stored.color_model])
    if stored.has_alpha:
        samples[-1] = EXTRASAMPLE.ASSOCALPHA if layout.is_premultiplied else EXTRASAMPLE.UNASSALPHA
    return samples


def _multiply_by_alpha(stored: StoredImage, exponent: int) -> StoredImage:
    """Premultiply the colors of `stored` by alpha, or undo that if `exponent` is -1."""
    values = stored.values.copy()
    white = stored.metadata.get("max-value", get_white_value(values.dtype))
    colors = values[..., :-1] if stored.has_alpha else values
    scaled = colors * np.where(values[..., -1:] > 0, values[..., -1:] / white, 1) ** exponent
    colors[...] = scaled.round().clip(0, white) if white > 1 else scaled
    return stored._replace(values=values)


def _check_headers_are_complete(file: TiffFile, series: list[TiffPageSeries]) -> None:
    """Raise `ValueError` if `file` lacks pages or its description, which tifffile would ignore."""
    handle = file.filehandle
    handle.seek(file.pages.next_page_offset or 0)
    if handle.read(file.tiff.offsetsize) != bytes(file.tiff.offsetsize):
        raise ValueError(f"it is truncated after page {len(file.pages)}")

    # OME's description comes last in the file, and without it a stack has no axes.
    first = series[0].keyframe
    handle.seek(first.offset)
    (tag_count,) = struct.unpack(file.tiff.tagnoformat, handle.read(file.tiff.tagnosize))
    entries = np.frombuffer(handle.read(tag_count * file.tiff.tagsize), f"{file.byteorder}u2")
    codes = entries[:: file.tiff.tagsize // 2]
    if Base.ImageDescription in codes and Base.ImageDescription not in first.tags:
        raise ValueError("its description is truncated")

    expected_size = 0
    if file.is_imagej and first.is_final and series[0].kind != "imagej":
        expected_size = (file.imagej_metadata or {}).get("images", 1) * first.size
    elif file.is_shaped and (shape := (file.shaped_metadata or [{}])[0].get("shape", ())):
        # An editor that crops the image may keep the old description.
        expected_size = math.prod(shape) if tuple(shape[-first.ndim :]) == first.shape else 0
    if expected_size > sum(entry.size for entry in series):
        raise ValueError("it has fewer frames than its description declares")


def _check_frames_are_complete(series: list[TiffPageSeries]) -> None:
    """Raise `ValueError` if a frame lacks data, which tifffile would fill with zeros."""
    for index, page in enumerate(itertools.chain.from_iterable(entry.pages for entry in series)):
        if (
            page is None
            or page.keyframe is None
            or len(page.dataoffsets) < math.prod(page.keyframe.chunked)
        ):
            raise ValueError(f"frame {index} is missing")
        end = max(map(operator.add, page.dataoffsets, page.databytecounts, strict=True))
        if end > page.parent.filehandle.size:
            raise ValueError(f"frame {index} is truncated")


@contextlib.contextmanager
def _suppress_logging() -> Generator[None]:
    """Discard tifffile's log records, so that a corrupt file is reported in one line."""

    def discard_record(_: logging.LogRecord) -> bool:
        return False

    tifffile.logger().addFilter(discard_record)
    try:
        yield
    finally:
        tifffile.logger().removeFilter(discard_record)
