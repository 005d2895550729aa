"""The conventions for image arrays: their shapes, their value of white, and their size limits."""

from typing import Any

import numpy as np
import PIL.Image
from jaxtyping import Array
from numpy.typing import ArrayLike

from scorejax._checks import require_memory, require_unmasked
from scorejax._tracing import is_traced
from scorejax._types import Shape
from scorejax.inverse.operators.base import MAX_PIXELS, HookArray
from scorejax.inverse.operators.filters import fill_missing

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# A larger image is restored in tiles, if its operator, noise model and prior are local.
MAX_UNTILED_PIXELS = 2_000_000

_WHITE_VALUES = {np.dtype(np.uint8): 255, np.dtype(np.uint16): 65535}
# Rounding may make equal channels differ, by less than a 16-bit step.
_GRAYSCALE_TOLERANCE = 1e-5
# Below this fraction of the maximum alpha, a color is hardly visible, and is unreliable.
_MIN_VISIBLE_ALPHA = 0.03

# The bytes for each value of the unknown, by whether the noise is white and whether the operator
# blurs. They were measured on a 2000x2000 color image.
_BYTES_PER_VALUE = {(True, False): 40, (True, True): 80, (False, False): 140, (False, True): 190}
_TILED_BYTES_PER_VALUE = 60  # It was measured on 12 megapixels, and applies to any noise.
_NETWORK_BYTES_PER_VALUE = 700
_MAX_NETWORK_BYTES = 700_000_000  # The network evaluates one tile at a time.
_MAX_THREAD_BYTES = 1_100_000_000  # The address space that JAX's threads reserve but do not use.


def get_white_value(dtype: np.dtype) -> int:
    """Return the value that represents white in an array of `dtype`."""
    return _WHITE_VALUES.get(dtype, 1)


def as_image_array(image: ArrayLike | PIL.Image.Image, *, with_alpha: bool = False) -> np.ndarray:
    """Return `image` as an array in native byte order. A tracer is returned unchanged.

    A Pillow image is converted to grayscale or RGB. An opaque alpha channel is dropped, unless
    `with_alpha` is true.
    """
    if isinstance(image, PIL.Image.Image) and image.mode[0] not in "FI":
        has_alpha = image.has_transparency_data
        mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
        image = image.convert(mode + "A" * has_alpha)
        if has_alpha and not with_alpha and image.getchannel("A").getextrema()[0] == 255:
            image = image.convert(mode)
    require_unmasked("The image", image, "Fill them in, or give it to `restore` as `y`.")
    array: Any = image if is_traced(image) else np.asarray(image)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def find_transparent(alpha: np.ndarray) -> np.ndarray:
    """Return where `alpha` hides a pixel, whose stored color is then arbitrary."""
    return alpha < _MIN_VISIBLE_ALPHA * alpha.max()


def mask_transparent(image: PIL.Image.Image) -> np.ndarray:
    """Return `image` as an array, which is masked where its alpha channel hides the colors.

    The masked colors are extrapolated from the visible ones, since restoring the alpha channel may
    expose them.
    """
    values = as_image_array(image)
    if values.shape[2:] not in ((2,), (4,)):
        return values
    is_hidden = np.zeros(values.shape, bool)
    is_hidden[..., :-1] = find_transparent(values[..., -1:])
    filled = np.asarray(fill_missing(values.astype(np.float32), ~is_hidden))
    return np.ma.masked_array(filled.round().astype(values.dtype), is_hidden)


def has_equal_channels(image: HookArray) -> np.bool | Array:
    """Return whether an `(H, W, C)` image, on the scale 0 to 1, is grayscale."""
    return abs(image - image[..., :1]).max() <= _GRAYSCALE_TOLERANCE


def check_image_shape(name: object, shape: Shape, any_channels: bool = False) -> None:
    """Raise `ValueError` unless `shape` is that of one image with 1, 3 or `any_channels`."""
    is_standard = len(shape) >= 2 and shape[2:] in ((), (1,), (3,))
    # A short first axis, or two equal last axes, indicate a stack or a channels-first image.
    is_stack = len(shape) != 3 or shape[0] <= 4 < shape[2] or shape[0] != shape[1] == shape[2]
    if 0 in shape or not (is_standard or (any_channels and not is_stack)):
        rule = ". A volume needs a 3-D kernel" if any_channels else " with C in (1, 3), so no alpha"
        raise ValueError(
            f"{name} must be one image, channels last: (H, W), or (H, W, C){rule}. "
            f"It has shape {shape}."
        )
    check_pixel_count(name, shape)


def check_pixel_count(name: object, shape: Shape) -> None:
    """Raise `ValueError` if an image of `shape` has over `MAX_PIXELS` pixels."""
    if np.prod(shape[:2], dtype=float) > MAX_PIXELS:
        raise ValueError(
            f"{name} is {'x'.join(map(str, shape[1::-1]))}, over the limit of "
            f"{MAX_PIXELS / 1e6:.0f} megapixels. Crop it, or split it."
        )


def require_restoration_memory(
    name: str, num_values: int, is_white: bool, spreads: bool, in_tiles: bool, held: int = 0
) -> None:
    """Raise `ValueError` unless there is enough memory to restore an unknown of `num_values`.

    Args:
        name: The subject of the error message.
        num_values: The size of the unknown.
        is_white: Whether the noise is white and Gaussian.
        spreads: Whether the operator blurs.
        in_tiles: Whether a large image can be restored in tiles.
        held: The number of bytes that the caller needs in addition.
    """
    bytes_per_value = _BYTES_PER_VALUE[is_white, spreads]
    if in_tiles:
        bytes_per_value = min(bytes_per_value, _TILED_BYTES_PER_VALUE)
    network_bytes = min(_NETWORK_BYTES_PER_VALUE * num_values, _MAX_NETWORK_BYTES)
    num_bytes = held + bytes_per_value * num_values + network_bytes
    reserved = min(num_bytes // 2, _MAX_THREAD_BYTES)
    require_memory(name, num_bytes, "Crop it, or split it.", reserved=reserved)
