"""Filtering, circular convolution and non-uniform Fourier transforms, by FFT."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Complex, Float
from scipy.fft import next_fast_len

from scorejax._arrays import matmul
from scorejax._types import Shape

# Up to this side, two matrix products give the spectrum of a 2-D kernel faster than an FFT.
_MAX_DIRECT_KERNEL_SIDE = 128
# The gridding window is the exponential of a semicircle, from Barnett et al. (2019). With twofold
# oversampling, this width has a relative error of about 1e-4.
_WINDOW_WIDTH = 5
_WINDOW_BETA = 2.3 * _WINDOW_WIDTH


def get_fast_length(size: int) -> int:
    """Return the smallest length from `size` up for which a real FFT is fast."""
    return next_fast_len(size, real=True) or size


def filter_by_fft(x: Array, spectrum: Array, shape: Shape | None = None) -> Array:
    """Multiply the real FFT of `x` by `spectrum`, and return an array of the shape of `x`.

    If `shape` is given, only the last `len(shape)` axes are transformed, zero-padded to `shape`.
    """
    shape = shape or x.shape
    axes = range(-len(shape), 0)
    transformed = jnp.fft.rfftn(x, shape, axes)
    filtered = jnp.fft.irfftn(transformed * spectrum.astype(transformed.dtype), shape, axes)
    return filtered[*map(slice, x.shape)]


def map_channels(function: Callable[..., Array], num_axes: int, *images: Array) -> Array:
    """Apply `function` to each channel of `images` in turn, which bounds its memory.

    The images have `num_axes` spatial axes, which a channel axis may follow.
    """
    if images[0].ndim == num_axes:
        return function(*images)
    channels = [jnp.moveaxis(image, -1, 0) for image in images]
    return jnp.moveaxis(lax.map(lambda planes: function(*planes), channels), 0, -1)


class CircularConvolution:
    """The operator `A` that pads one channel with zeros, convolves it circularly and subsamples it.

    Args:
        kernel: The kernel, with one axis for each entry of `shape`.
        shape: The shape of the periodic grid.
        factor: The subsampling factor. Above 1, the grid must be two-dimensional.
        center: The index in `kernel` of the zero offset. The default is `size // 2`.
    """

    def __init__(
        self, kernel: Array, shape: Shape, factor: int = 1, center: Shape | None = None
    ) -> None:
        center = center or tuple(size // 2 for size in kernel.shape)
        self.transfer = _compute_transfer_function(kernel, center, shape)
        self.shape = shape
        self.factor = factor

    def apply(self, x: Array) -> Array:
        """Return `A x`."""
        x = jnp.pad(x, [(0, total - size) for total, size in zip(self.shape, x.shape, strict=True)])
        return filter_by_fft(x, self.transfer)[(np.s_[:: self.factor],) * x.ndim]

    def compute_power(self, damping: Array | float) -> Array:
        """Return the spectrum of `A A' + damping`, which is a convolution on the coarse grid."""
        factor = self.factor
        power = abs(self.transfer) ** 2
        if factor > 1:
            height, width = self.shape
            # Hermitian symmetry gives the half of the spectrum that a real FFT omits.
            other_half = jnp.roll(power[::-1], 1, 0)[:, (width - 1) // 2 : 0 : -1]
            aliases = jnp.hstack([power, other_half]).reshape(factor, height // factor, factor, -1)
            power = aliases.mean((0, 2))[:, : width // factor // 2 + 1]
        return jnp.maximum(power + damping, 100 * jnp.finfo(power.dtype).eps ** 2)

    def apply_inverse(self, residual: Array, damping: Array) -> Array:
        """Return `A' (A A' + damping)^-1 residual`."""
        gain = 1 / self.compute_power(damping)
        if self.factor == 1:
            return filter_by_fft(residual, self.transfer.conj() * gain.astype(self.transfer.dtype))
        upsampled = jnp.zeros(self.shape, residual.dtype)
        upsampled = upsampled.at[:: self.factor, :: self.factor].set(filter_by_fft(residual, gain))
        return filter_by_fft(upsampled, self.transfer.conj())


def _compute_transfer_function(kernel: Array, center: Shape, shape: Shape) -> Array:
    """Return the real FFT of `kernel` on a periodic grid of `shape`, with `center` at index 0."""
    offsets = [np.arange(size) - index for size, index in zip(kernel.shape, center, strict=True)]
    if kernel.ndim != 2 or max(kernel.shape) > _MAX_DIRECT_KERNEL_SIDE:
        indices = np.ix_(*(offset % size for offset, size in zip(offsets, shape, strict=True)))
        return jnp.fft.rfftn(jnp.zeros(shape, kernel.dtype).at[indices].add(kernel))

    dtype = np.promote_types(kernel.dtype, np.complex64)

    def create_dft_matrix(axis: int, num_frequencies: int) -> np.ndarray:
        products = np.outer(np.arange(num_frequencies), offsets[axis])
        return np.exp(-2j * np.pi / shape[axis] * products).astype(dtype)

    row_transform = matmul(kernel.astype(dtype), create_dft_matrix(1, shape[1] // 2 + 1).T)
    return matmul(create_dft_matrix(0, shape[0]), row_transform)


def compute_nufft(
    x: Float[Array, "height width"],
    row_frequencies: Float[Array, "*points"],
    column_frequencies: Float[Array, "*points"],
) -> Complex[Array, "*points"]:
    """Return the Fourier transform of `x` about `size // 2`, at frequencies in cycles per pixel.

    It interpolates in an FFT that is oversampled twofold.
    """
    height, width = x.shape
    num_rows, num_columns = (get_fast_length(2 * max(size, _WINDOW_WIDTH)) for size in x.shape)
    taper = jnp.outer(_compute_taper(height, num_rows), _compute_taper(width, num_columns))
    padded = jnp.pad(x / taper.astype(x.dtype), [(0, num_rows - height), (0, num_columns - width)])
    grid = jnp.fft.fft2(jnp.roll(padded, (-(height // 2), -(width // 2)), (0, 1)))
    rows, row_weights = _compute_taps(row_frequencies, num_rows)
    columns, column_weights = _compute_taps(column_frequencies, num_columns)
    # The adjoint of a gather of whole patches is twice as fast as that of single values.
    patches = lax.gather(
        jnp.pad(grid, (0, _WINDOW_WIDTH), "wrap"),
        jnp.stack([rows, columns], -1),
        lax.GatherDimensionNumbers((rows.ndim, rows.ndim + 1), (), (0, 1)),
        (_WINDOW_WIDTH, _WINDOW_WIDTH),
        mode="promise_in_bounds",
    )
    weights = row_weights[..., None] * column_weights[..., None, :]
    return (patches * weights.astype(patches.dtype)).sum((-2, -1))


def _compute_taps(frequencies: Array, grid_size: int) -> tuple[Array, Array]:
    """Return the first grid index in the window about each frequency, and the window's weights."""
    positions = grid_size * frequencies
    first = jnp.ceil(positions - _WINDOW_WIDTH / 2)
    offsets = (first - positions)[..., None] + jnp.arange(_WINDOW_WIDTH, dtype=positions.dtype)
    return first.astype(np.int32) % grid_size, _evaluate_window(offsets)


def _evaluate_window(offsets: Array) -> Array:
    semicircle = jnp.sqrt(jnp.maximum(1 - (2 * offsets / _WINDOW_WIDTH) ** 2, 1e-9))
    return jnp.exp(_WINDOW_BETA * (semicircle - 1))


def _compute_taper(length: int, grid_size: int) -> Array:
    """Return the Fourier transform of the window at each of `length` pixels, by quadrature."""
    nodes, weights = (
        _WINDOW_WIDTH / 2 * np.array(np.polynomial.legendre.leggauss(4 * _WINDOW_WIDTH))
    )
    cosines = np.cos(2 * np.pi * np.outer(np.arange(length) - length // 2, nodes) / grid_size)
    return (jnp.asarray(cosines * weights) * _evaluate_window(jnp.asarray(nodes))).sum(1)
