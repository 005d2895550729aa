"""Image quality metrics. Their values equal those of scikit-image."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Real

from scorejax._arrays import as_inexact
from scorejax._checks import require_shape
from scorejax._tracing import is_traced
from scorejax.imaging.pixels import as_image_array, get_white_value

# The window size and the stabilizing constants of SSIM.
_WINDOW_SIZE = 7
_C1 = 0.01**2
_C2 = 0.03**2


def psnr(
    x: Real[ArrayLike, "*shape"],
    reference: Real[ArrayLike, "*shape"],
    data_range: Real[ArrayLike, ""] | None = None,
) -> Float[Array, ""]:
    """Return the peak signal-to-noise ratio of `x` in dB, over all pixels and channels.

    `data_range` defaults to 1, or to the largest value of `reference`'s dtype if it is unsigned.

    Examples:
        >>> round(float(sj.psnr(jnp.full(4, 0.6), jnp.full(4, 0.5))))
        20
    """
    x, reference = _normalize_pair(x, reference, data_range)
    return -10 * jnp.log10(jnp.mean((x - reference) ** 2))


def ssim(
    x: Real[ArrayLike, "height width *channels"],
    reference: Real[ArrayLike, "height width *channels"],
    data_range: Real[ArrayLike, ""] | None = None,
) -> Float[Array, ""]:
    """Return the structural similarity (Wang et al., 2004) of two images, in uniform 7x7 windows.

    `data_range` has the same default as in `psnr`.
    """
    x, y = _normalize_pair(x, reference, data_range)
    if x.ndim not in (2, 3) or min(x.shape[:2]) < _WINDOW_SIZE:
        raise ValueError(f"x must be an image of at least 7x7 pixels, but has shape {x.shape}.")
    window = (_WINDOW_SIZE, _WINDOW_SIZE, 1)[: x.ndim]
    pixel_count = _WINDOW_SIZE**2

    def mean(image: Array) -> Array:
        return lax.reduce_window(image, 0.0, lax.add, window) / pixel_count

    def covariance(a: Array, b: Array) -> Array:
        return (mean(a * b) - mean(a) * mean(b)) * (pixel_count / (pixel_count - 1))

    luminance = (2 * mean(x) * mean(y) + _C1) / (mean(x) ** 2 + mean(y) ** 2 + _C1)
    structure = (2 * covariance(x, y) + _C2) / (covariance(x, x) + covariance(y, y) + _C2)
    return jnp.mean(luminance * structure)


def _normalize_pair(
    x: ArrayLike, reference: ArrayLike, data_range: ArrayLike | None
) -> tuple[Array, Array]:
    """Return `x` and `reference` as float arrays of one dtype, divided by `data_range`."""
    x, reference = (
        image if is_traced(image) else as_image_array(image) for image in (x, reference)
    )
    x = as_inexact(x)
    reference = jnp.asarray(reference)
    require_shape("x", x, reference.shape, remedy="It must have the shape of `reference`.")
    if data_range is None:
        data_range = get_white_value(reference.dtype)
    return x / data_range, reference.astype(x.dtype) / data_range
