"""Metadata that the codecs share: orientation, resolution, EXIF, XMP, IPTC and PNG chunks."""

import re
import struct
import zlib
from collections.abc import Iterator

import numpy as np
import PIL.Image
from PIL.ExifTags import IFD, Base

from scorejax.imaging.io.image import Metadata, StoredImage

JPEG_QUALITY = 95
MM_PER_INCH = 25.4

# These entries are needed to interpret the values, so they are never stripped.
_STRUCTURAL_KEYS = re.compile(
    "no-data|max-value|delay|loop|has-cover|views|tiff-(layout|min-is-white)"
)
# The axes that each EXIF orientation flips. Orientations 5 to 8 also transpose the image.
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (0,), 7: (0, 1), 8: (1,)}
_JPEG_SIGNATURE = b"\xff\xd8\xff"
_FOCAL_PLANE_TAGS = Base.FocalPlaneXResolution, Base.FocalPlaneYResolution
_XMP_SUBSTITUTIONS = (
    # Thumbnails, and the index of the gain map or video that follows a phone's photograph.
    (rb"<((xmp|xap):Thumbnails|G?Container:Directory)[\s>].*?</\1>", b""),
    (rb"""(?<=["'>])\s*(/9j/|iVBORw0KGgo)[^"'<]*""", b""),  # Any JPEG or PNG in Base64.
    (rb"""(tiff:Orientation(?:=["']|>))\d""", rb"\g<1>1"),
)

_PNG_HEADER_BYTES = 33  # The signature and the IHDR chunk.
# These chunks remain valid for new pixels, although they are not marked as safe to copy.
_KEPT_CHUNKS = re.compile(rb"gAMA|cHRM|sRGB|cICP|mDCV|cLLI|pCAL|sCAL|tIME")
# The codecs write the first two of these. The others contain previews and layers.
_DROPPED_CHUNKS = re.compile(rb"pHYs|eXIf|prVW|mk..|thMb")
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
_RAW_PROFILE_KEYWORD = b"Raw profile type "
_EXIF_KEYWORDS = _RAW_PROFILE_KEYWORD + b"exif\0", _RAW_PROFILE_KEYWORD + b"APP1\0"
# The code points of ITU-T H.273 that viewers show as sRGB: unspecified, BT.709, BT.601 and sRGB.
_SRGB_PRIMARIES = 0, 1, 2, 5, 6
_SRGB_TRANSFERS = 0, 1, 2, 4, 6, 13


def apply_orientation(stored: StoredImage, orientation: int) -> StoredImage:
    """Return `stored`, with its resolution, as a viewer displays it under an EXIF `orientation`."""
    row_axis = len(stored.axes)
    metadata = dict(stored.metadata)
    values = np.flip(stored.values, _get_flipped_axes(row_axis, orientation))
    if 5 <= orientation <= 8:
        values = values.swapaxes(row_axis, row_axis + 1)
        if "xres" in metadata:
            metadata.update(xres=metadata["yres"], yres=metadata["xres"])
    return stored._replace(values=values, metadata=metadata)


def undo_orientation(values: np.ndarray, row_axis: int, orientation: int) -> np.ndarray:
    """Return upright `values` as a file with an EXIF `orientation` stores them."""
    if 5 <= orientation <= 8:
        values = values.swapaxes(row_axis, row_axis + 1)
    return np.flip(values, _get_flipped_axes(row_axis, orientation))


def _get_flipped_axes(row_axis: int, orientation: int) -> tuple[int, ...]:
    return tuple(row_axis + axis for axis in _FLIPPED_AXES.get(orientation, ()))


def strip_metadata(metadata: Metadata) -> Metadata:
    """Return only the entries of `metadata` that are needed to interpret the values."""
    return {key: value for key, value in metadata.items() if _STRUCTURAL_KEYS.fullmatch(key)}


def update_metadata(metadata: Metadata, zoom: int) -> Metadata:
    """Return `metadata` for new pixels at `zoom` times the resolution, without any preview."""
    metadata = dict(metadata)
    for key in metadata.keys() & {"xres", "yres"}:
        metadata[key] *= zoom
    if "xmp-data" in metadata:
        for pattern, replacement in _XMP_SUBSTITUTIONS:
            metadata["xmp-data"] = re.sub(
                pattern, replacement, metadata["xmp-data"], flags=re.DOTALL
            )
    # Photoshop's resources include a thumbnail. Keep only the one with the captions and credits.
    resources = metadata.pop("iptc-data", b"")
    if match := re.search(rb"8BIM\x04\x04\0\0(....)", resources, re.DOTALL):
        size = int.from_bytes(match[1])
        resource = resources[match.start() : match.end() + size] + bytes(size % 2)
        metadata["iptc-data"] = b"Photoshop 3.0\0" + resource
    return _update_exif(metadata, zoom) if "exif-data" in metadata else metadata


def _update_exif(metadata: Metadata, zoom: int) -> Metadata:
    """Scale the focal plane resolution by `zoom`, and drop a maker note that has a preview."""
    exif = parse_exif(metadata)
    camera_tags = exif.get_ifd(IFD.Exif)
    maker_note = camera_tags.get(Base.MakerNote)
    has_preview = isinstance(maker_note, bytes) and _JPEG_SIGNATURE in maker_note
    scaled_codes = [code for code in _FOCAL_PLANE_TAGS if code in camera_tags and zoom > 1]
    # libvips preserves the offsets within a maker note, so rewrite the tags only if necessary.
    if not (has_preview or scaled_codes):
        return metadata
    if has_preview:
        del camera_tags[Base.MakerNote]
    for code in scaled_codes:
        camera_tags[code] = float(camera_tags[code]) * zoom
    others = {key: value for key, value in metadata.items() if not key.startswith("exif-")}
    return others | {"exif-data": exif.tobytes()}


def parse_exif(metadata: Metadata) -> PIL.Image.Exif:
    """Return the EXIF tags, without the thumbnail and the tags that describe the old pixels."""
    exif = PIL.Image.Exif()
    try:
        exif.load(metadata.get("exif-data", b""))
    except SyntaxError, struct.error:  # Viewers display such an image, and ignore its tags.
        exif = PIL.Image.Exif()
    for code in Base.Orientation, Base.XResolution, Base.YResolution, Base.ResolutionUnit:
        exif.pop(code, None)
    for code in Base.ExifImageWidth, Base.ExifImageHeight:
        exif.get_ifd(IFD.Exif).pop(code, None)
    encode_exif_text(exif)
    return exif


def encode_exif_text(exif: PIL.Image.Exif) -> None:
    """Convert the non-ASCII text of `exif` back to its stored bytes, in place.

    Pillow decodes text as Latin-1, but encodes a `str` as ASCII with replacement.
    """
    for directory in (exif, exif.get_ifd(IFD.Exif), exif.get_ifd(IFD.GPSInfo)):
        for code, value in list(directory.items()):
            if isinstance(value, str) and not value.isascii():
                directory[code] = value.encode("latin-1")


def read_png_metadata(data: bytes) -> Metadata:
    """Return the ancillary chunks, XMP and textual EXIF of the PNG `data`, which codecs drop."""
    metadata: Metadata = {"png-chunks": []}
    for chunk_type, body in _iterate_chunks(data):
        if body.startswith(_EXIF_KEYWORDS) and chunk_type in (b"tEXt", b"zTXt"):
            text = body.partition(b"\0")[2]
            lines = (zlib.decompress(text[1:]) if chunk_type == b"zTXt" else text).split()
            metadata["exif-data"] = bytes.fromhex(b"".join(lines[2:]).decode())
        elif body.startswith(_XMP_KEYWORD) and chunk_type == b"iTXt":
            is_compressed = body[len(_XMP_KEYWORD)]
            text = body[len(_XMP_KEYWORD) + 2 :].split(b"\0", 2)[2]
            metadata["xmp-data"] = zlib.decompress(text) if is_compressed else text
        is_safe_to_copy = chunk_type[3:].islower() and not _DROPPED_CHUNKS.fullmatch(chunk_type)
        is_profile = body.startswith((_XMP_KEYWORD, _RAW_PROFILE_KEYWORD))
        if (is_safe_to_copy or _KEPT_CHUNKS.fullmatch(chunk_type)) and not is_profile:
            metadata["png-chunks"].append((chunk_type, body))
    return metadata


def insert_png_metadata(data: bytes, metadata: Metadata, zoom: int) -> bytes:
    """Add the chunks and XMP of `metadata` to the PNG `data`, at `zoom` times the resolution."""
    chunks = []
    for chunk_type, body in metadata.get("png-chunks", []):
        if chunk_type == b"sCAL" and zoom > 1:
            sizes = (b"%.10g" % (float(size) / zoom) for size in body[1:].split(b"\0"))
            body = body[:1] + b"\0".join(sizes)
        chunks.append((chunk_type, body))
    if "xmp-data" in metadata:
        chunks.append((b"iTXt", _XMP_KEYWORD + bytes(4) + metadata["xmp-data"]))
    # libvips writes a resolution even if there is none.
    chunks += [item for item in _iterate_chunks(data) if item[0] != b"pHYs" or "xres" in metadata]
    return _replace_chunks(data, chunks)


def set_apng_delays(data: bytes, delays_ms: list[int]) -> bytes:
    """Set the frame delays of the APNG `data`. Pillow's own option would merge equal frames."""
    chunks = []
    delays = iter(delays_ms)
    for chunk_type, body in _iterate_chunks(data):
        if chunk_type == b"fcTL":
            delay = next(delays)
            fraction = (delay, 1000) if delay < 2**16 else (round(delay / 1000), 1)
            body = body[:20] + struct.pack(">HH", *fraction) + body[24:]
        chunks.append((chunk_type, body))
    return _replace_chunks(data, chunks)


def describe_cicp(metadata: Metadata) -> str | None:
    """Describe a color space other than sRGB that only the `cICP` chunk of `metadata` records."""
    code_points = dict(metadata.get("png-chunks", [])).get(b"cICP")
    if not code_points or "icc-profile-data" in metadata:
        return None
    primaries, transfer = code_points[:2]
    is_srgb = primaries in _SRGB_PRIMARIES and transfer in _SRGB_TRANSFERS
    return None if is_srgb else f"CICP primaries {primaries}, transfer function {transfer}"


def _iterate_chunks(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the body of each chunk between IHDR and IEND in the PNG `data`."""
    start = _PNG_HEADER_BYTES
    while (chunk_type := data[start + 4 : start + 8]) not in (b"IEND", b""):
        end = start + 8 + int.from_bytes(data[start : start + 4])
        yield chunk_type, data[start + 8 : end]
        start = end + 4


def _replace_chunks(data: bytes, chunks: list[tuple[bytes, bytes]]) -> bytes:
    """Return the PNG `data` with `chunks` between IHDR and IEND."""
    parts = [data[:_PNG_HEADER_BYTES]]
    for chunk_type, body in [*chunks, (b"IEND", b"")]:
        checksum = zlib.crc32(chunk_type + body)
        parts += [len(body).to_bytes(4), chunk_type, body, checksum.to_bytes(4)]
    return b"".join(parts)
