"""The contents of an image file: as stored values, and as normalized pixels."""

import dataclasses
import math
from collections.abc import Callable, Container
from types import EllipsisType
from typing import Any, Literal, NamedTuple

import numpy as np

from scorejax._types import Shape
from scorejax.imaging.pixels import find_transparent

type ColorModel = Literal["grey", "rgb", "cmyk"]
type Index = tuple[int | slice | EllipsisType, ...]
type Metadata = dict[str, Any]
# A decoder calls this before it allocates the values.
type HeaderCheck = Callable[[Header], None]

NUM_BANDS: dict[ColorModel, int] = {"grey": 1, "rgb": 3, "cmyk": 4}
_MAX_INFERRED_BANDS = 16


class UnsupportedError(ValueError):
    """A valid file that cannot be used. Any other error from a decoder means a corrupt file."""


class Header(NamedTuple):
    """The shape, `(*frames, H, W)` or `(*frames, H, W, C)`, and the dtype that a file declares."""

    shape: Shape
    num_frame_axes: int
    dtype: np.dtype


class StoredImage(NamedTuple):
    """The upright values that a decoder returns and an encoder takes.

    Attributes:
        values: `(*frames, H, W)` or `(*frames, H, W, C)`. Any alpha is the last band.
        axes: One letter for each frame axis.
        noise_std: The noise that lossy compression added or masked, in stored units.
    """

    values: np.ndarray
    metadata: Metadata
    axes: str = ""
    color_model: ColorModel = "grey"
    has_alpha: bool = False
    noise_std: float | None = None

    @classmethod
    def from_bands(
        cls, values: np.ndarray, metadata: Metadata, is_cmyk: bool = False
    ) -> StoredImage:
        """Wrap `(H, W, C)` or `(T, H, W, C)` values, in which a band after the colors is alpha."""
        num_bands = values.shape[-1]
        axes = "T" if values.ndim == 4 else ""
        color_model: ColorModel = "grey" if num_bands < 3 else "rgb"
        if is_cmyk:
            color_model = "cmyk"
        if num_bands == 1:
            values = values[..., 0]
        return cls(values, metadata, axes, color_model, num_bands > NUM_BANDS[color_model])


@dataclasses.dataclass(frozen=True, eq=False)
class Image:
    """The pixels of a file, with the properties that `write_image` needs to write a similar file.

    Attributes:
        pixels: Upright float32 pixels, `(H, W)` or `(H, W, C)`, with black at 0 and white at 1.
            In a stack or an animation, the frame axes come first.
        alpha: The opacity from 0 to 1, with no band axis, or `None`.
        dtype: The dtype that the file stores.
        data_range: The stored value that represents white.
        metadata: The color profile, EXIF tags, XMP and resolution, under their names in libvips,
            and entries that are specific to the format.
        min_noise_std: For a JPEG, the noise that compression added or masked from the usual
            estimators, and otherwise `None`. Pass it to `restore`.
        axes: One letter for each frame axis, such as `"TZC"`.
        colour: `"grey"`, or `"rgb"` or `"cmyk"` for the first bands. By default, three bands are
            RGB. CMYK values are amounts of ink.

    Examples:
        >>> stack = sj.Image(np.zeros((5, 8, 8, 2)), axes="Z")
        >>> len(stack.planes), stack.pixels[stack.planes[0]].shape
        (10, (8, 8))
    """

    pixels: np.ndarray
    alpha: np.ndarray | None = None
    dtype: np.dtype = dataclasses.field(default=np.dtype(np.uint8))
    data_range: float = 255
    metadata: Metadata = dataclasses.field(default_factory=dict, repr=False)
    min_noise_std: float | None = None
    axes: str = ""
    colour: ColorModel | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "colour", self.colour or infer_color_model(self.num_bands))

    @property
    def size(self) -> Shape:
        """The height and the width."""
        return np.shape(self.pixels)[len(self.axes) :][:2]

    @property
    def num_frames(self) -> int:
        """The number of frames, over all frame axes."""
        return math.prod(np.shape(self.pixels)[: len(self.axes)])

    @property
    def num_bands(self) -> int:
        """The number of bands, excluding alpha."""
        return math.prod(np.shape(self.pixels)[len(self.axes) + 2 :])

    @property
    def masked_pixels(self) -> np.ndarray:
        """`pixels`, as a masked array if any is transparent, so that `restore` ignores those."""
        if self.alpha is None or not (is_transparent := find_transparent(self.alpha)).any():
            return self.pixels
        mask = is_transparent[..., None].repeat(self.num_bands, -1).reshape(self.pixels.shape)
        return np.ma.masked_array(self.pixels, mask)

    @property
    def planes(self) -> list[Index]:
        """The index into `pixels` of each grayscale or color image that `restore` can take."""
        shape = np.shape(self.pixels)
        bands: list[Index] = [()]
        if len(shape) > len(self.axes) + 2:
            bands = [(..., band) for band in range(shape[-1])]
            if self.colour != "grey":
                bands[:3] = [(..., slice(3))]
        return [(*frame, *band) for frame in np.ndindex(shape[: len(self.axes)]) for band in bands]

    @property
    def depth_axis(self) -> int | None:
        """The index of a z-stack's depth axis: `Z`, or else the last unnamed frame axis."""
        index = self.axes.find("Z") if "Z" in self.axes else max(map(self.axes.rfind, "IQ"))
        return index if index >= 0 else None

    @property
    def no_data(self) -> float | None:
        """The value in `pixels` that marks missing data, or `None`. Pass it to `restore`."""
        value = self.metadata.get("no-data")
        if value is None:
            return None
        return float(to_pixels(np.asarray(value), self.data_range, self.metadata))

    @property
    def blanks(self) -> np.ndarray:
        """The boolean mask of the no-data values in `pixels`."""
        if self.no_data is None:
            return np.zeros(np.shape(self.pixels), bool)
        return np.isnan(self.pixels) | (self.pixels == np.float32(self.no_data))


def to_pixels(values: np.ndarray, data_range: float, metadata: Container[str] = ()) -> np.ndarray:
    """Convert stored `values` to float32 with white at 1, inverting a min-is-white TIFF."""
    with np.errstate(over="ignore"):
        pixels = np.array(values, np.float32)
        pixels /= np.float32(data_range)
    return 1 - pixels if "tiff-min-is-white" in metadata else pixels


def infer_color_model(num_bands: int) -> ColorModel:
    """Return the color model of an image that declares none."""
    return "rgb" if num_bands == 3 else "grey"


def has_band_axis(shape: Shape) -> bool:
    """Return whether the last axis of an array with unnamed axes is short enough to be bands."""
    if len(shape) <= 2:
        return False
    return shape[-1] <= max(4, min(_MAX_INFERRED_BANDS, min(shape[-3:-1]) - 1))
