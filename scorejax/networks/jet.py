"""Forward propagation of a gradient and a Laplacian, as in Li et al. (2024).

It costs `dim + 2` forward passes, where differentiating the gradient costs about `4 dim`.
"""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from scorejax._arrays import matmul

# An elementwise function that returns its value, and its first and second derivatives.
type Elementwise = Callable[[Array], tuple[Array, Array, Array]]


class Jet(eqx.Module):
    """An array that is a function of a point, with its derivatives in that point.

    Attributes:
        derivatives: The partial derivative in each coordinate, followed by the Laplacian. With
            `None`, only `value` is computed.
    """

    value: Float[Array, "*shape"]
    derivatives: Float[Array, " dim_plus_1 *shape"] | None = None

    @classmethod
    def from_point(cls, x: Float[Array, " dim"]) -> Self:
        """Return the identity function at `x`."""
        return cls(x, jnp.eye(len(x) + 1, len(x), dtype=x.dtype))

    def apply_linear(self, function: Callable[[Array], Array]) -> Jet:
        """Apply a linear `function`."""
        return Jet(function(self.value), jax.tree.map(jax.vmap(function), self.derivatives))

    def apply_affine(self, layer: Float[Array, "inputs+1 outputs"]) -> Jet:
        """Multiply a vector by the leading rows of `layer`, and add its last row."""
        return self.apply_linear(lambda x: matmul(x, layer[:-1])) + layer[-1]

    def apply_elementwise(self, function: Elementwise) -> Jet:
        """Apply an elementwise `function`."""
        value, first, second = function(self.value)
        if self.derivatives is None:
            return Jet(value)
        curvature = second * jnp.sum(self.derivatives[:-1] ** 2, 0)
        return Jet(value, (first * self.derivatives).at[-1].add(curvature))

    def sum(self) -> Jet:
        """Sum along the last axis."""
        return self.apply_linear(lambda x: x.sum(-1))

    def logsumexp(self) -> Jet:
        """Return the logarithm of the sum of the exponentials of a vector."""
        if self.value.size == 1:
            return self.sum()
        shift = jax.lax.stop_gradient(self.value.max())
        total = (
            (self + -shift).apply_elementwise(lambda x: (jnp.exp(x), jnp.exp(x), jnp.exp(x))).sum()
        )
        return total.apply_elementwise(lambda x: (jnp.log(x), 1 / x, -1 / x**2)) + shift

    def __getitem__(self, index: int | slice) -> Jet:
        return self.apply_linear(lambda x: x[index])

    def __add__(self, other: Jet | Array | float) -> Jet:
        if isinstance(other, Jet):
            return jax.tree.map(jnp.add, self, other)
        return Jet(self.value + other, self.derivatives)

    def __mul__(self, other: Jet | Array | float) -> Jet:
        if not isinstance(other, Jet):
            return self.apply_linear(lambda x: x * other)
        if self.derivatives is None or other.derivatives is None:
            return Jet(self.value * other.value)
        derivatives = self.derivatives * other.value + self.value * other.derivatives
        cross_term = 2 * jnp.sum(self.derivatives[:-1] * other.derivatives[:-1], 0)
        return Jet(self.value * other.value, derivatives.at[-1].add(cross_term))
