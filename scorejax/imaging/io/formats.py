"""The table of file formats: their signatures, their codecs, and what each can store."""

import contextlib
import importlib
import re
import warnings
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import numpy as np

from scorejax.imaging.io.image import NUM_BANDS, Image, UnsupportedError

_SIGNATURE_SEARCH_BYTES = 2**20
_UINT8 = np.dtype(np.uint8)
_UINT16 = np.dtype(np.uint16)


class Format(NamedTuple):
    """An image file format.

    Attributes:
        signature: A regular expression that matches the start of its files.
        suffixes: Its file name suffixes, separated by spaces.
        codec: The module of this package that has its `decode` and `encode`. `.npy` needs none.
        dtypes: The dtypes that it stores, the widest last. If empty, it stores any dtype, and any
            number of bands and axes.
        features: Those that it supports of `alpha`, `frames`, `cmyk` and `deep-color`, which is
            color in the widest dtype.
    """

    name: str
    signature: bytes
    suffixes: str
    codec: str
    dtypes: tuple[np.dtype, ...] = ()
    features: str = ""
    max_side: int = 2**31 - 1

    def import_codec(self) -> ModuleType:
        """Import the codec on first use, so that `import scorejax` does not load libvips."""
        return importlib.import_module(f"{__package__}.{self.codec}")

    def choose_dtype(self, image: Image) -> np.dtype:
        """Return the supported dtype that is closest to that of `image`."""
        if not self.dtypes:
            return np.dtype(np.float32) if image.dtype.kind == "b" else image.dtype
        dtypes = self.dtypes if image.num_bands == 1 or "deep-color" in self.features else (_UINT8,)
        return image.dtype if image.dtype in dtypes else dtypes[-1]

    def supports_max_value(self, max_value: int) -> bool:
        """Return whether values with white at `max_value` can be stored without rescaling."""
        is_bit_depth = max_value > 255 and (max_value + 1).bit_count() == 1
        return self.name in ("PPM", "NumPy") or (self.name == "TIFF" and is_bit_depth)

    def find_unsupported_feature(self, image: Image, zoom: int) -> str | None:
        """Describe what cannot be stored of `image`, upscaled by `zoom`, or return `None`."""
        if zoom * max(image.size) > self.max_side:
            return f"a side of over {self.max_side} pixels"
        if not self.dtypes:
            return None
        if image.num_frames > 1 and len(image.axes) > 1:
            return f"{image.num_frames} frames along {image.axes}"
        if image.num_frames > 1 and "frames" not in self.features:
            return f"{image.num_frames} frames"
        if image.num_bands not in (3, NUM_BANDS[image.colour or "grey"]):
            return f"{image.num_bands} bands"
        if image.alpha is not None and "alpha" not in self.features and image.alpha.min() < 1:
            return "transparency"
        is_clipped = self.choose_dtype(image) != image.dtype and not 0 <= (image.no_data or 0) <= 1
        return "no-data pixels" if is_clipped and image.blanks.any() else None


_PNG = rb"\x89PNG"
_JPEG = rb"\xff\xd8\xff"
_MPO = _JPEG + rb".*?\xff\xe2..MPF\0"
_ANIMATION_CHUNK = rb"(?:(?!IDAT).)*?\0\0\0\x08acTL"
# The major brand, or any of the compatible brands that precede the next box.
_BRAND = rb"....ftyp(?:(?!meta|moov|mdat|free)....){0,16}"
_AVIF = _BRAND + b"avif"
_JPEG_SUFFIXES = ".jpg .jpeg .jpe .jfif"
# A variant precedes the format whose signature and suffixes it shares.
FORMATS = (
    Format("APNG", _PNG + _ANIMATION_CHUNK, ".apng .png", "pillow", (_UINT8,), "alpha frames"),
    Format("PNG", _PNG, ".png", "vips", (_UINT8, _UINT16), "alpha deep-color"),
    Format("MPO", _MPO, f".mpo {_JPEG_SUFFIXES}", "pillow", (_UINT8,), "frames", 65500),
    Format("JPEG", _JPEG, _JPEG_SUFFIXES, "vips", (_UINT8,), "cmyk", 65500),
    Format("TIFF", rb"II[*+]\0|MM\0[*+]", ".tif .tiff .btf", "tiff", (), "alpha cmyk"),
    Format("GIF", rb"GIF8", ".gif", "vips", (_UINT8,), "alpha frames", 65535),
    Format("WebP", rb"RIFF....WEBP", ".webp", "vips", (_UINT8,), "alpha frames", 16383),
    Format("AVIF", _AVIF, ".avif", "vips", (_UINT8, _UINT16), "alpha deep-color", 16384),
    Format("BMP", rb"BM", ".bmp", "pillow", (_UINT8,)),
    Format("PPM", rb"P[1-6]\s", ".ppm .pgm .pbm .pnm", "pillow", (_UINT8, _UINT16)),
    Format("NumPy", rb"\x93NUMPY", ".npy", "", (), "alpha"),
)
SUFFIXES = tuple(dict.fromkeys(suffix for entry in FORMATS for suffix in entry.suffixes.split()))

_PPM_SEPARATOR = rb"(?:\s|#[^\n]*\n)+"
_OVER_255 = rb"(\d{4,}|[3-9]\d\d|2[6-9]\d|25[6-9])\s"
_TO_ARRAY = "Read it with {}, and save the array as .npy."
_TO_IMAGE = "Convert it to TIFF or PNG."
_TO_STACK = "Convert it to a TIFF stack."
# Each entry is a name, a signature and a remedy.
_UNSUPPORTED_FORMATS = (
    ("FITS", rb"SIMPLE  =", _TO_ARRAY.format("astropy.io.fits.getdata")),
    ("DICOM", rb".{128}DICM", _TO_ARRAY.format("pydicom.dcmread")),
    ("NIfTI", rb".{344}n[+i]1\0|....n\+2\0", _TO_ARRAY.format("nibabel.load")),
    ("HDF5", rb"\x89HDF", _TO_ARRAY.format("h5py")),
    ("MATLAB", rb"MATLAB", _TO_ARRAY.format("scipy.io.loadmat")),
    ("MRC", rb".{208}MAP ", _TO_ARRAY.format("mrcfile.read")),
    ("CZI", rb"ZISRAW", _TO_ARRAY.format("czifile.imread")),
    ("ND2", rb"\xda\xce\xbe\x0a", _TO_ARRAY.format("nd2.imread")),
    ("ZIP or .npz", rb"PK\x03\x04", _TO_ARRAY.format("numpy.load")),
    ("OpenEXR or Radiance", rb"v/1\x01|#\?R|P[Ff]\s", "Convert it to a floating-point TIFF."),
    ("camera raw", rb"II\*\0....CR|II(RO|U\0)|FUJIFILM|....ftypcrx", "Develop it to TIFF."),
    ("animated AVIF", _BRAND + b"avis", "Convert it to an animated WebP or PNG."),
    ("HEIC", rb"(?!%b)....ftyp(hei|hev|mif1|msf1)" % _AVIF, _TO_IMAGE),
    ("video", rb"(?!%b)....ftyp|RIFF....AVI |\x1aE\xdf\xa3" % _AVIF, _TO_STACK),
    ("JPEG 2000 or JPEG XL", rb"\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51|\xff\x0a", _TO_IMAGE),
    ("Photoshop or GIMP", rb"8BPS|gimp xcf", _TO_IMAGE),
    ("PDF or PostScript", rb"%PDF|%!PS", _TO_IMAGE),
    ("SVG", rb"(\xef\xbb\xbf)?\s*(<[?!].{0,2000}?)?<svg", "Rasterize it to PNG."),
    ("16-bit APNG", _PNG + rb".{20}\x10" + _ANIMATION_CHUNK, _TO_STACK),
    (
        "16-bit color PPM",
        rb"P[36](%b\d+){2}" % _PPM_SEPARATOR + _PPM_SEPARATOR + _OVER_255,
        _TO_IMAGE,
    ),
)


def detect_format(path: Path) -> Format:
    """Return the format of the existing file `path`, according to its contents."""
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_SEARCH_BYTES)
    for name, signature, remedy in _UNSUPPORTED_FORMATS:
        if re.match(signature, head, re.DOTALL):
            raise UnsupportedError(f"{path} is in a format that is not supported: {name}. {remedy}")
    for file_format in FORMATS:
        if re.match(file_format.signature, head, re.DOTALL):
            return file_format
    if not head or path.suffix.lower() in SUFFIXES:
        raise ValueError(f"{path} is corrupt: it does not start with an image signature.")
    names = ", ".join(entry.name for entry in FORMATS)
    raise UnsupportedError(f"{path} is in a format that is not supported. Use one of {names}.")


def choose_format(path: Path, image: Image) -> Format:
    """Return the format in which to write `image`, according to the suffix of `path`.

    A `.png` or `.jpg` suffix selects APNG or MPO only for frames of an animation or of an MPO.
    """
    candidates = [entry for entry in FORMATS if path.suffix.lower() in entry.suffixes.split()]
    if not candidates:
        raise ValueError(f"Cannot write {path}: its name must end in {', '.join(SUFFIXES)}.")
    variant_key = "delay" if candidates[0].name == "APNG" else "views"
    is_variant = image.num_frames > 1 and variant_key in image.metadata
    return candidates[0] if is_variant else candidates[-1]


@contextlib.contextmanager
def convert_codec_errors(prefix: str) -> Generator[None]:
    """Raise a codec's error as a one-line `ValueError` after `prefix`, and ignore its warnings."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnsupportedError, ImportError, MemoryError:
        raise
    except Exception as error:
        lines = str(error).strip().splitlines() or [type(error).__name__]
        raise ValueError(f"{prefix} ({lines[0].rstrip('.')}).") from None


def find_image_files(directory: Path) -> list[Path]:
    """Return the sorted files under `directory` that have an image suffix and are not hidden."""
    paths = []
    for path in directory.rglob("*"):
        is_hidden = any(part.startswith(".") for part in path.relative_to(directory).parts)
        if path.suffix.lower() in SUFFIXES and not is_hidden and path.is_file():
            paths.append(path)
    return sorted(paths)
