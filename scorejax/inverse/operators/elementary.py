"""Masks and dense matrices as operators."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Inexact, Shaped

from scorejax._arrays import as_inexact, matmul
from scorejax._checks import require, require_shape
from scorejax._tracing import is_traced
from scorejax._types import Shape
from scorejax.inverse.operators import recipes
from scorejax.inverse.operators.base import (
    AbstractImageOperator,
    AbstractLinearOperator,
    HookArray,
    Identity,
)
from scorejax.inverse.operators.filters import fill_missing
from scorejax.inverse.operators.recipes import Recipes
from scorejax.inverse.operators.solvers import Solution, as_real


class Mask(AbstractImageOperator, AbstractLinearOperator):
    """The operator of inpainting: it keeps the observed entries and sets the others to zero.

    Args:
        observed: True, 1 or 255 where `x` is observed, and 0 elsewhere. It has the shape of `x`,
            or is `(H, W)` for all the channels of an image.

    Examples:
        >>> sj.Mask([True, False])([3.0, 4.0]).tolist()
        [3.0, 0.0]
    """

    observed: Bool[Array, "..."]

    gives_image = True
    keeps_values = True

    def __init__(self, observed: Shaped[ArrayLike, "..."]) -> None:
        if not is_traced(observed):
            observed = np.asarray(observed)
            maximum = observed.max(initial=0)
            if maximum == 0:
                raise ValueError("The mask is empty: it marks no entry as observed.")
            on_value = maximum if maximum in (255, 65535) else 1
            expected = f"0 or {on_value} throughout"
            require("The mask", observed, lambda v: (v == 0) | (v == on_value), expected)
        self.observed = jnp.asarray(observed, bool)

    def __call__(self, x: ArrayLike) -> Array:
        return self.where_observed(as_inexact(x))

    def solve(
        self, y: Array, z: Array, damping: Array, guess: Array, weights: Array | None = None
    ) -> Solution:
        if weights is not None:
            return super().solve(y, z, damping, guess, weights)
        denoised = Identity().solve(y, z, damping, guess).x
        return Solution(jnp.where(self.broadcast_to(z.shape), denoised, z))

    @eqx.filter_jit
    def where_observed(self, y: HookArray) -> Array:
        return jnp.where(self.broadcast_to(jnp.shape(y)), y, 0)

    def initial_guess(self, y: HookArray) -> Array:
        return fill_missing(y, self.observed_in(y.shape))

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        is_exact = not is_traced(noise_std) and noise_std == 0
        return recipes.EXACT_INPAINTING if is_exact else recipes.GENERAL

    def broadcast_to(self, shape: Shape) -> Bool[Array, "..."]:
        """Return the mask for an array of `shape`."""
        mask_shape = self.observed.shape
        if mask_shape not in (shape, shape[:-1], (*shape[:-1], 1), (*shape, 1)):
            raise ValueError(f"The mask has shape {mask_shape}, but the image has shape {shape}.")
        return jnp.broadcast_to(self.observed.reshape(*shape[:-1], -1), shape)


class Matrix(AbstractLinearOperator):
    """A dense `(M, N)` matrix, real or complex, applied to a real `x` of `N` entries."""

    matrix: Inexact[Array, "rows columns"]
    # The singular value decomposition of `as_real(matrix)`.
    left: Float[Array, "real_rows rank"]
    values: Float[Array, " rank"]
    right: Float[Array, "rank columns"]

    def __init__(self, matrix: Inexact[ArrayLike, "rows columns"]) -> None:
        self.matrix = as_inexact(matrix)
        require_shape("matrix", self.matrix, (None, None))
        require("matrix", self.matrix, np.isfinite, "finite")
        self.left, self.values, self.right = jnp.linalg.svd(as_real(self.matrix), False)

    def __call__(self, x: ArrayLike) -> Array:
        x = as_inexact(x)
        if x.size != self.matrix.shape[1]:
            raise ValueError(f"A {self.matrix.shape} matrix cannot act on x of shape {x.shape}.")
        dtype = np.promote_types(x.dtype, "complex64") if jnp.iscomplexobj(self.matrix) else x.dtype
        return matmul(self.matrix.astype(dtype), x.ravel().astype(dtype))

    def solve(
        self, y: Array, z: Array, damping: Array, guess: Array, weights: Array | None = None
    ) -> Solution:
        if weights is not None:
            return super().solve(y, z, damping, guess, weights)
        values = self.values.astype(z.dtype)
        cutoff = values[0] * float(jnp.finfo(self.values.dtype).eps) * len(values) ** 0.5
        is_nonzero = values > cutoff
        gains = jnp.where(is_nonzero, values, 0) / jnp.where(is_nonzero, values**2 + damping, 1)
        coefficients = gains * matmul(as_real(y - self(z)), self.left.astype(z.dtype))
        return Solution(z + matmul(coefficients, self.right.astype(z.dtype)).reshape(z.shape))
