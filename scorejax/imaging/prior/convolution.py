"""The layers of the image networks. Each takes one `(H, W, C)` array.

On a CPU, a 3x3 convolution is a matrix product if it is small, and otherwise uses the Winograd
algorithm of Lavin and Gray (2016). Other platforms use XLA's convolution.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from scorejax._arrays import Precision, matmul


def _make_evaluation_matrix(num_coefficients: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial at five points and at infinity."""
    points = [0, 2 / 3, -2 / 3, 3 / 2, -3 / 2]  # These round less than the usual 0, ±1 and ±2.
    vandermonde = np.vander(points, num_coefficients, increasing=True)
    return np.vstack([vandermonde, np.eye(num_coefficients)[-1]])


# Winograd's F(4x4, 3x3) takes 36 products for 16 outputs, instead of 144.
_INPUT_TRANSFORM = np.linalg.inv(_make_evaluation_matrix(6)).T.round(15).tolist()
_WEIGHT_TRANSFORM = np.kron(_make_evaluation_matrix(3), _make_evaluation_matrix(3))
_OUTPUT_TRANSFORM = _make_evaluation_matrix(4).T.tolist()
# Below these sizes, the transforms and their compilation cost more than they save.
_MIN_WINOGRAD_CHANNELS = 32
_MIN_WINOGRAD_PRODUCTS = 2**24  # For each of the nine taps.

# XLA compiles such a function once for each shape, however many layers call it.
_jit_without_inlining = partial(jax.jit, inline=jax.Inline.XLA_LATE)


def convolve(
    x: Float[Array, "height width inputs"],
    weight: Float[Array, "3 3 inputs outputs"],
    precision: Precision = "float32",
) -> Float[Array, "height width outputs"]:
    """Cross-correlate `x` with `weight`, with zero padding, in the dtype of `x`."""
    weight = weight.astype(x.dtype)
    inputs, outputs = weight.shape[2:]
    if min(inputs, outputs) < _MIN_WINOGRAD_CHANNELS or x.size * outputs < _MIN_WINOGRAD_PRODUCTS:
        return _convolve_by_platform(matmul_convolve, precision, x, weight)
    return _convolve_large(precision, x, weight)


def pointwise_convolve(
    x: Float[Array, "height width inputs"],
    weight: Float[Array, "inputs outputs"],
    precision: Precision = "float32",
) -> Float[Array, "height width outputs"]:
    """Apply the 1x1 convolution `weight` to `x`, in the dtype of `x`."""
    return jnp.matmul(x, weight.astype(x.dtype), precision=precision)


def pixel_unshuffle(x: Array) -> Array:
    """Move each 2x2 block of pixels into the channels: `(H, W, C)` becomes `(H/2, W/2, 4C)`."""
    h, w, c = x.shape
    return x.reshape(h // 2, 2, w // 2, 2, c).swapaxes(1, 2).reshape(h // 2, w // 2, 4 * c)


def pixel_shuffle(x: Array) -> Array:
    """Invert `pixel_unshuffle`: `(H, W, 4C)` becomes `(2H, 2W, C)`."""
    h, w, c = x.shape
    return x.reshape(h, w, 2, 2, c // 4).swapaxes(1, 2).reshape(2 * h, 2 * w, c // 4)


def xla_convolve(x: Array, weight: Array, precision: Precision = "float32") -> Array:
    """Compute `convolve` with XLA's convolution."""
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x[None], weight, (1, 1), "SAME", dimension_numbers=layout, precision=precision
    )[0]


@_jit_without_inlining
def matmul_convolve(x: Array, weight: Array) -> Array:
    """Compute `convolve` as one matrix product. Unlike XLA's, its gradient is fast in a loop."""
    height, width, _ = x.shape
    inputs, outputs = weight.shape[2:]
    windows = [np.s_[i : i + height, j : j + width] for i, j in np.ndindex(3, 3)]
    if inputs <= outputs:
        padded = jnp.pad(x, ((1, 1), (1, 1), (0, 0)))
        taps = jnp.dstack([padded[window] for window in windows])
        return pointwise_convolve(taps, weight.reshape(-1, outputs))
    terms = pointwise_convolve(x, jnp.moveaxis(weight, 2, 0).reshape(inputs, -1))
    terms = jnp.pad(terms.reshape(height, width, 9, -1), ((1, 1), (1, 1), (0, 0), (0, 0)))
    return reduce(jnp.add, (terms[*window, tap] for tap, window in enumerate(windows)))


@_jit_without_inlining
def winograd_convolve(x: Array, weight: Array) -> Array:
    """Compute `convolve` with a quarter of the multiplications, which limit a CPU's speed."""
    output_dtype = x.dtype
    # The transforms amplify rounding errors too much for bfloat16.
    x = x.astype(jnp.float32 if x.dtype == jnp.bfloat16 else x.dtype)
    weight = weight.astype(x.dtype).swapaxes(0, 1).reshape(9, -1)
    height, width, channels = x.shape
    rows = math.ceil(height / 4)
    columns = math.ceil(width / 4)
    x = jnp.pad(x, ((1, 1 + 4 * rows - height), (1, 1 + 4 * columns - width), (0, 0)))
    weight = matmul(_WEIGHT_TRANSFORM.astype(x.dtype), weight).reshape(36, channels, -1)

    # The barriers keep XLA from fusing the two passes, which would repeat the first many times.
    x = _transform(_INPUT_TRANSFORM, [x[i : i + 4 * rows - 3 : 4] for i in range(6)])
    x = lax.optimization_barrier(x)
    x = _transform(_INPUT_TRANSFORM, [x[:, :, j : j + 4 * columns - 3 : 4] for j in range(6)])
    x = matmul(x.reshape(36, rows * columns, channels), weight).reshape(6, 6, rows, columns, -1)
    x = lax.optimization_barrier(_transform(_OUTPUT_TRANSFORM, list(x), axis=3))
    x = _transform(_OUTPUT_TRANSFORM, list(x), axis=1)
    return x.reshape(4 * rows, 4 * columns, -1)[:height, :width].astype(output_dtype)


def _transform(matrix: Sequence[Sequence[float]], parts: Sequence[Array], axis: int = 0) -> Array:
    """Return the product of a small sparse `matrix` with `parts`, stacked along `axis`."""
    rows = [sum(c * part for c, part in zip(row, parts, strict=True) if c) for row in matrix]
    return jnp.stack(rows, axis)


@partial(jax.jit, static_argnums=(0, 1))
def _convolve_by_platform(
    cpu_convolve: Callable[[Array, Array], Array], precision: Precision, x: Array, weight: Array
) -> Array:
    default = partial(xla_convolve, precision=precision)
    return lax.platform_dependent(x, weight, cpu=cpu_convolve, default=default)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _convolve_large(precision: Precision, x: Array, weight: Array) -> Array:
    return _convolve_by_platform(winograd_convolve, precision, x, weight)


@partial(_convolve_large.defjvp, symbolic_zeros=True)
def _convolve_large_jvp(
    precision: Precision, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    x, weight = primals
    x_tangent, weight_tangent = tangents
    output = _convolve_large(precision, x, weight)
    terms = []
    if not isinstance(x_tangent, SymbolicZero):
        # This is the transpose of the adjoint, so that reverse mode runs that adjoint as written.
        # The adjoint that JAX derives is slower on a CPU: over twice as slow inside a loop.
        flipped = weight[::-1, ::-1].swapaxes(2, 3)
        adjoint = partial(_convolve_by_platform, winograd_convolve, precision, weight=flipped)
        terms += jax.linear_transpose(adjoint, output)(x_tangent)
    if not isinstance(weight_tangent, SymbolicZero):
        terms.append(xla_convolve(x, weight_tangent, precision))
    return output, reduce(jnp.add, terms)
