"""Dense layers, and GELU networks with their first and second derivatives in closed form."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import einsum, matmul

# A weight matrix and a bias. It is a plain tuple, because that is how files store it.
type Layer = tuple[Float[Array, "outputs inputs"], Float[Array, " outputs"]]


def apply_layer(layer: Layer, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
    """Return `weight @ x + bias`, with a full-precision product."""
    weight, bias = layer
    return matmul(x, weight.T) + bias


def draw_normal_arrays(key: PRNGKeyArray, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Draw a standard normal array of each shape, in one call, which compiles faster."""
    sizes = [math.prod(shape) for shape in shapes]
    chunks = jax.lax.split(jax.random.normal(key, (sum(sizes),)), sizes)
    return [chunk.reshape(shape) for chunk, shape in zip(chunks, shapes, strict=True)]


@eqx.filter_jit
def init_layers(key: PRNGKeyArray, widths: tuple[int, ...]) -> tuple[Layer, ...]:
    """Return random layers for the `widths` of the input, the hidden layers and the output.

    Weights are normal with variance `1 / inputs`, and biases with a quarter of that variance.
    """
    shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(widths)]
    layers = []
    for normals in draw_normal_arrays(key, shapes):
        values = normals / math.sqrt(normals.shape[1] - 1)
        layers.append((values[:, :-1], values[:, -1] / 2))
    return tuple(layers)


def exact_gelu(z: Array) -> Array:
    """Return `GELU(z) = z Phi(z)`, by Hendrycks and Gimpel (2016)."""
    return z * _normal_cdf(z)


def gelu_with_derivatives(z: Array) -> tuple[Array, Array, Array]:
    """Return `exact_gelu(z)`, and its first and second derivatives."""
    cdf = _normal_cdf(z)
    pdf = jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return z * cdf, cdf + z * pdf, (2 - z**2) * pdf


def _normal_cdf(z: Array) -> Array:
    return (1 + jax.lax.erf(z * math.sqrt(0.5))) / 2


class ForwardPass(NamedTuple):
    """The output of a `GeluNetwork`, and `GELU'` and `GELU''` at each of its hidden layers."""

    output: Array
    first_derivatives: list[Array]
    second_derivatives: list[Array]


class GeluNetwork(eqx.Module):
    """The network `h(x) = A_L GELU(... GELU(A_1 x + b_1) ...) + b_L`.

    The methods compute derivatives of `h` from the `ForwardPass` that a call returns.

    Attributes:
        weights: The matrices `A_l`.
        biases: The vectors `b_l`.
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The pairs `(A_l, b_l)`."""
        return tuple(zip(self.weights, self.biases, strict=True))

    def __call__(self, x: Array) -> ForwardPass:
        first_derivatives = []
        second_derivatives = []
        for layer in self.layers[:-1]:
            x, first, second = gelu_with_derivatives(apply_layer(layer, x))
            first_derivatives.append(first)
            second_derivatives.append(second)
        return ForwardPass(apply_layer(self.layers[-1], x), first_derivatives, second_derivatives)

    def compute_jvp(self, forward: ForwardPass, vector: Array) -> Array:
        """Return the product of the Jacobian in the leading `len(vector)` inputs and `vector`."""
        tangent = matmul(vector, self.weights[0][:, : len(vector)].T)
        for weight, derivative in zip(self.weights[1:], forward.first_derivatives, strict=True):
            tangent = matmul(tangent * derivative, weight.T)
        return tangent

    def compute_divergence(self, forward: ForwardPass) -> Array:
        """Return the trace of the Jacobian in as many leading inputs as there are outputs.

        With two hidden layers it is `d_2' (A_2 * (A_1 A_3)') d_1`, where `d_l` is `GELU'` at layer
        `l` and `*` is elementwise. A batch shares the matrix, so the cost per point does not depend
        on the dimension.
        """
        derivatives = forward.first_derivatives
        last = self.weights[-1]
        first = self.weights[0][:, : len(last)]
        if len(derivatives) == 1:
            return matmul(derivatives[0], jnp.sum(first * last.T, 1))
        if len(derivatives) == 2:
            coupling = self.weights[1] * matmul(first, last).T
            return jnp.sum(derivatives[1] * matmul(derivatives[0], coupling.T))
        # The trace is cyclic, so propagate one tangent per input or per unit, whichever is fewer.
        if len(last) > len(first):
            tangents = matmul(first, last).T
            readout = jnp.eye(last.shape[1], dtype=last.dtype)
        else:
            tangents = first.T
            readout = last
        for weight, derivative in zip(self.weights[1:-1], derivatives[:-1], strict=True):
            tangents = matmul(tangents * derivative, weight.T)
        return jnp.sum(tangents * readout * derivatives[-1])

    def compute_gradient_and_laplacian(self, forward: ForwardPass, dim: int) -> tuple[Array, Array]:
        """Return the gradient and the Laplacian of a scalar network in its first `dim` inputs.

        The Hessian is `sum_l J_l' diag(adjoint_l GELU''_l) J_l`, where `J_l` is the Jacobian of
        layer `l`'s preactivation. Its trace needs only the norms of the rows of each `J_l`.
        """
        derivatives = forward.first_derivatives
        adjoint = self.weights[-1][0]
        curvatures = []
        for index in reversed(range(len(derivatives))):
            curvatures.insert(0, adjoint * forward.second_derivatives[index])
            adjoint = matmul(adjoint * derivatives[index], self.weights[index])
        tangents = self.weights[0][:, :dim].T
        laplacian = jnp.sum(curvatures[0] * jnp.sum(tangents**2, 0))
        hidden_layers = zip(self.weights[1:-1], derivatives[:-1], curvatures[1:], strict=True)
        for weight, derivative, curvature in hidden_layers:
            tangents = matmul(tangents * derivative, weight.T)
            laplacian += einsum("dw,dw,w->", tangents, tangents, curvature)
        return adjoint[:dim], laplacian
