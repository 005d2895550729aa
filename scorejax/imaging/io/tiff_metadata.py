"""The metadata of a TIFF: its tags, EXIF, GeoTIFF, and the descriptions of ImageJ and OME."""

import html
import io
import itertools
import math
import re
import struct
import uuid
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
from PIL.ExifTags import IFD, Base
from PIL.TiffImagePlugin import ImageFileDirectory_v2
from tifffile import DATATYPE, RESUNIT, TiffFile, TiffPage

from scorejax.imaging.io.image import Metadata, StoredImage
from scorejax.imaging.io.metadata import MM_PER_INCH, encode_exif_text, parse_exif

# The type and the value, bytes or a list of numbers, of each tag code.
type Tags = dict[int, tuple[DATATYPE, Any]]

_PIXEL_SCALE = 33550
_TIE_POINTS = 33922
_TRANSFORMATION = 34264
_GEO_KEYS = 34735
_GEO_DOUBLES = 34736
_GDAL_METADATA = 42112
_GDAL_NO_DATA = 42113
_RPC = 50844
_IPTC = 33723
_POSITION = 286, 287
_PIXEL_IS_POINT_KEY = [1025, 0, 1, 2]
_GEOREFERENCE_TAGS = _PIXEL_SCALE, _TIE_POINTS, _TRANSFORMATION, _RPC
# These tags and all text are kept. Other tags may point into the old file, or contain a preview.
_KEPT_TAGS = *_GEOREFERENCE_TAGS, _GEO_KEYS, _GEO_DOUBLES, *_POSITION, _IPTC
_METADATA_KEYS = {Base.InterColorProfile: "icc-profile-data", Base.XMLPacket: "xmp-data"}
_EXIF_TEXT_TAGS = Base.Make, Base.Model, Base.DateTime, Base.Artist, Base.Copyright
_EXIF_DIRECTORIES = IFD.Exif, IFD.GPSInfo
_MM_PER_UNIT: dict[int, float] = {RESUNIT.INCH: MM_PER_INCH, RESUNIT.CENTIMETER: 10.0}

# tifffile regenerates these entries of a description from the array.
_SHAPE_PROPERTIES = "ImageJ", "images", "channels", "slices", "frames", "shape", "truncated"
# Each pattern matches the case-folded names of one unit.
_MICRONS_PER_UNIT = {
    "pm|picomet(er|re)s?": 1e-6,
    r"å|\\u00c5|angstroms?": 1e-4,
    "nm|nanomet(er|re)s?": 1e-3,
    r"(u|\N{GREEK SMALL LETTER MU}|\\u00b5|\\u03bc)m|microns?|micromet(er|re)s?": 1.0,
    "mm|millimet(er|re)s?": 1e3,
    "cm|centimet(er|re)s?": 1e4,
    "in|inch(es)?": 25400.0,
    "m|met(er|re)s?": 1e6,
    "(pixels?|px)?": 0.0,
}


class TiffMetadata(NamedTuple):
    """The metadata that only another TIFF can store. It is the `"tiff"` entry of `Metadata`.

    Attributes:
        properties: The entries of an ImageJ description, or of tifffile's JSON description.
    """

    tags: Tags
    properties: Metadata
    resolution: tuple[float, float]
    resolution_unit: int
    ome_xml: str | None


def read_metadata(file: TiffFile, page: TiffPage) -> Metadata:
    """Return the metadata of `file`, whose first full-resolution page is `page`."""
    tags = _read_tags(page)
    metadata = {key: tags.pop(code)[1] for code, key in _METADATA_KEYS.items() if code in tags}
    if _GDAL_NO_DATA in tags:
        metadata["no-data"] = float(tags.pop(_GDAL_NO_DATA)[1])
    has_resolution = Base.XResolution in page.tags and min(page.resolution) > 0
    unit = page.resolutionunit if has_resolution else RESUNIT.NONE
    if unit in _MM_PER_UNIT:
        metadata["xres"], metadata["yres"] = np.divide(page.resolution, _MM_PER_UNIT[unit]).tolist()

    properties = {}
    if not file.is_ome and (file.is_imagej or file.is_shaped):
        properties = file.imagej_metadata or (file.shaped_metadata or [{}])[0]
    if file.is_ome or page.description.startswith(("ImageJ=", '{"shape"')):
        tags.pop(Base.ImageDescription, None)
    metadata["tiff"] = TiffMetadata(tags, properties, page.resolution, unit, file.ome_metadata)
    if any(code in page.tags for code in (*_EXIF_TEXT_TAGS, *_EXIF_DIRECTORIES)):
        metadata["exif-data"] = _read_exif(page)
    return metadata


def make_write_options(stored: StoredImage, axes: str, orientation: int, zoom: int) -> Metadata:
    """Return the metadata arguments of `tifffile.imwrite`, at `zoom` times the resolution."""
    metadata = stored.metadata
    source: TiffMetadata | None = metadata.get("tiff")
    tags = _make_shared_tags(metadata)
    options: Metadata = {"metadata": {"axes": axes}}
    if source:
        tags |= _update_geotiff_tags(source.tags, zoom)
        options["metadata"] = _update_properties(source.properties, zoom) | {"axes": axes}
        options["resolution"] = np.multiply(source.resolution, zoom)
        options["resolutionunit"] = source.resolution_unit
    elif "xres" in metadata:
        options["resolution"] = MM_PER_INCH * metadata["xres"], MM_PER_INCH * metadata["yres"]
    if orientation != 1:
        tags[Base.Orientation] = DATATYPE.SHORT, [orientation]

    if source and source.ome_xml:
        options["description"] = _update_ome_xml(source.ome_xml, stored, zoom)
        options["metadata"] = None
    elif Base.ImageDescription in tags:
        options["description"] = tags.pop(Base.ImageDescription)[1]
    if Base.Software in tags:
        options["software"] = tags.pop(Base.Software)[1]
    options["extratags"] = []
    for code, (datatype, value) in tags.items():
        count = len(value) // 2 if datatype == DATATYPE.RATIONAL else len(value)
        options["extratags"].append((int(code), datatype, count, value, True))
    return options


def _read_tags(page: TiffPage) -> Tags:
    """Return the tags of `page` that are copied to a new file."""
    handle = page.parent.filehandle
    tags: Tags = {}
    for tag in page.tags.values():
        is_text = tag.dtype == DATATYPE.ASCII
        if tag.code in tags or not (is_text or tag.code in (*_KEPT_TAGS, *_METADATA_KEYS)):
            continue
        if tag.dtype in (DATATYPE.DOUBLE, DATATYPE.SHORT, DATATYPE.RATIONAL):
            tags[tag.code] = DATATYPE(tag.dtype), np.ravel(tag.value).tolist()
            continue
        handle.seek(tag.valueoffset)
        data = handle.read(tag.valuebytecount)
        tags[tag.code] = (
            (DATATYPE.ASCII, data.rstrip(b"\0")) if is_text else (DATATYPE.UNDEFINED, data)
        )
    return tags


def _make_shared_tags(metadata: Metadata) -> Tags:
    """Return the tags for EXIF, XMP, the color profile and the no-data value of `metadata`."""
    exif = parse_exif(metadata)
    # tifffile does not write EXIF directories. These are placeholders for their pointers.
    tags: Tags = {code - 1: (DATATYPE.LONG, [0]) for code in _get_exif_directories(exif)}
    for code in _EXIF_TEXT_TAGS:
        if code in exif:
            text = exif[code]
            tags[code] = DATATYPE.ASCII, text if isinstance(text, bytes) else str(text).encode()
    for code, key in _METADATA_KEYS.items():
        if key in metadata:
            tags[code] = DATATYPE.BYTE, metadata[key]
    if "no-data" in metadata:
        tags[_GDAL_NO_DATA] = DATATYPE.ASCII, b"%.17g" % metadata["no-data"]
    return tags


def append_exif_directories(buffer: io.BytesIO, metadata: Metadata) -> None:
    """Append the EXIF directories to the TIFF in `buffer`, and point its placeholders to them."""
    for code, entries in _get_exif_directories(parse_exif(metadata)).items():
        buffer.seek(0)
        with TiffFile(buffer) as file:
            placeholder = file.pages.first.tags[code - 1]
            buffer.seek(0)
            directory = ImageFileDirectory_v2(buffer.read(16 if file.is_bigtiff else 8), group=code)
        directory.update(entries)
        buffer.write(
            bytes(buffer.seek(0, io.SEEK_END) % 2)
        )  # A directory starts at an even offset.
        offset = buffer.tell()
        buffer.write(directory.tobytes(offset))
        buffer.seek(placeholder.offset)
        buffer.write(struct.pack(f"{file.byteorder}H", code))
        buffer.seek(placeholder.valueoffset)
        buffer.write(struct.pack(f"{file.byteorder}I", offset))


def _read_exif(page: TiffPage) -> bytes:
    """Return the EXIF tags of `page`, serialized as other formats store them."""
    source = PIL.Image.Exif()
    source.bigtiff = page.parent.is_bigtiff
    source.endian = page.parent.byteorder
    handle: Any = page.parent.filehandle  # It is file-like, but not declared as `IO[bytes]`.
    source.load_from_fp(handle, page.offset)
    encode_exif_text(source)
    exif = PIL.Image.Exif()
    exif.update({code: source[code] for code in _EXIF_TEXT_TAGS if code in source})
    exif.update(_get_exif_directories(source))
    return exif.tobytes()


def _get_exif_directories(exif: PIL.Image.Exif) -> dict[int, dict]:
    """Return the nonempty directories of `exif`, without the interoperability pointer."""
    directories = {code: dict(exif.get_ifd(code)) for code in _EXIF_DIRECTORIES}
    directories[IFD.Exif].pop(IFD.Interop, None)
    return {code: entries for code, entries in directories.items() if entries}


def _update_geotiff_tags(tags: Tags, zoom: int) -> Tags:
    """Return `tags` for the same extent at `zoom` times the resolution, without old statistics."""
    tags = dict(tags)
    if _GDAL_METADATA in tags:
        pattern = rb'\s*<Item name="STATISTICS_.*?</Item>'
        tags[_GDAL_METADATA] = DATATYPE.ASCII, re.sub(pattern, b"", tags[_GDAL_METADATA][1])
    # The origin moves if integer coordinates refer to pixel centers rather than corners.
    geo_keys = np.reshape(tags[_GEO_KEYS][1], (-1, 4)).tolist() if _GEO_KEYS in tags else []
    center_offset = (zoom - 1) / 2
    origin_offset = center_offset if _PIXEL_IS_POINT_KEY in geo_keys else 0
    for code in tags.keys() & _GEOREFERENCE_TAGS:
        values = np.array(tags[code][1], float)
        if code == _PIXEL_SCALE:
            values[:2] /= zoom
        elif code == _TIE_POINTS:
            points = values.reshape(-1, 6)
            points[:, :2] = zoom * points[:, :2] + origin_offset
        elif code == _TRANSFORMATION:
            matrix = values.reshape(4, 4)
            matrix[:, :2] /= zoom
            matrix[:, 3] -= origin_offset * matrix[:, :2].sum(1)
        else:
            values[[2, 3]] = zoom * values[[2, 3]] + center_offset  # The line and sample offsets.
            values[[7, 8]] *= zoom  # The line and sample scales.
        tags[code] = DATATYPE.DOUBLE, values.tolist()
    return tags


def get_voxel_size(metadata: Metadata) -> list[float] | None:
    """Return the depth, height and width of a voxel in microns, or `None` if uncalibrated.

    A length in an unknown unit is NaN.
    """
    source: TiffMetadata | None = metadata.get("tiff")
    if source is None:
        return None
    properties = source.properties
    if source.ome_xml:
        # With the matches reversed, those of the first image take precedence.
        sizes = dict(re.findall(r"""\bPhysicalSize(\w+)=["']([^"']+)""", source.ome_xml)[::-1])
        lengths = [sizes.get(axis, 0) for axis in "ZYX"]
        units = [sizes.get(f"{axis}Unit", "µm") for axis in "ZYX"]
    elif properties.keys() & {"spacing", "ImageJ"} and all(source.resolution):
        # ImageJ omits a spacing of 1.
        lengths = [properties.get("spacing", 1), 1 / source.resolution[1], 1 / source.resolution[0]]
        units = [properties.get(f"{axis}unit", properties.get("unit", "")) for axis in "zyx"]
    else:
        return None
    microns = list(map(_convert_to_microns, lengths, units, strict=True))
    return None if 0 in microns else microns


def _convert_to_microns(length: float | str, unit: object) -> float:
    name = html.unescape(str(unit)).strip().casefold()
    for pattern, microns in _MICRONS_PER_UNIT.items():
        if re.fullmatch(pattern, name):
            return abs(float(length)) * microns
    return math.nan


def _update_properties(properties: Metadata, zoom: int) -> Metadata:
    """Return the `properties` of ImageJ or tifffile at `zoom` times the resolution."""
    # ImageJ's origin and regions are in pixels. Only the origin can be rescaled.
    dropped = (*_SHAPE_PROPERTIES, "ROI", "Overlays") if zoom > 1 else _SHAPE_PROPERTIES
    updated = {key: value for key, value in properties.items() if key not in dropped}
    if "ImageJ" not in properties:
        return updated
    for key, value in updated.items():
        if key in ("xorigin", "yorigin"):
            updated[key] = zoom * value
        elif key.islower() and isinstance(value, str):  # The description must be ASCII.
            updated[key] = re.sub("[^\0-\x7f]", lambda match: f"\\u{ord(match[0]):04X}", value)
    return updated


def _update_ome_xml(xml: str, stored: StoredImage, zoom: int) -> bytes:
    """Return the OME `xml` for a new file that contains the frames of `stored` in order."""
    pixels_element = re.compile(r"<((?:\w+:)?)Pixels\b.*?</\1Pixels>", re.DOTALL)
    num_pages = math.prod(stored.values.shape[: len(stored.axes)])
    pages_per_image = num_pages // max(len(pixels_element.findall(xml)), 1)
    first_pages = itertools.count(0, pages_per_image)

    def rescale_size(match: re.Match) -> str:
        prefix, is_physical, size = match.groups()
        return f"{prefix}{float(size) / zoom if is_physical else int(size) * zoom}"

    def update_pixels_element(match: re.Match) -> str:
        location = f'<{match[1]}TiffData IFD="{next(first_pages)}" PlaneCount="{pages_per_image}"/>'
        text = _replace_elements(match[0], "TiffData", location)
        if stored.values.dtype == np.float32:
            text = re.sub(r"""\b(Type=["'])u?int\d+""", r"\1float", text, count=1)
            text = re.sub(r"""\sSignificantBits=["']\d+["']""", "", text)
        if zoom > 1:
            text = re.sub(r"""\b((Physical)?Size[XY]=["'])([^"']+)""", rescale_size, text)
        return text

    # Regions of interest are in the coordinates of the old pixels.
    for name in ("Thumbnail", "ROI", "ROIRef") if zoom > 1 else ("Thumbnail",):
        xml = _replace_elements(xml, name, "")
    xml = re.sub(r"""(\sUUID=["'])[^"']*""", rf"\g<1>{uuid.uuid4().urn}", xml, count=1)
    return pixels_element.sub(update_pixels_element, xml).encode()


def _replace_elements(xml: str, name: str, replacement: str) -> str:
    """Replace the first element called `name` by `replacement`, and delete the others."""
    replacements = iter([replacement])
    pattern = rf"<((?:\w+:)?{name})\b(?:[^>]*/>|.*?</\1>)"
    return re.sub(pattern, lambda _: next(replacements, ""), xml, flags=re.DOTALL)
