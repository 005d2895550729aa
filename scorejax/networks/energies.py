"""GELU networks whose output is a log density, each with a different inductive bias.

A layer is one matrix whose last row is the bias, so that Muon orthogonalizes both together.
"""

import abc
import math
from itertools import pairwise
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, matmul, replace_fields
from scorejax._checks import require_shape, require_within
from scorejax._types import Shape
from scorejax.networks.jet import Jet
from scorejax.networks.layers import draw_normal_arrays, gelu_with_derivatives
from scorejax.priors.base import AbstractEnergyPrior, TracedSigma, decode_sigma, encode_sigma
from scorejax.serialization.registry import serializable

type _Layer = Float[Array, "inputs+1 outputs"]

_PENALTY_START = 5.0  # In standard deviations.
_BIAS_STD = 0.6
_READOUT_GAIN = 0.1
_TERMS = "dim", "sigma_range", "traced_sigma", "skip", "layers"


class AbstractEnergyNetwork(AbstractEnergyPrior):
    """A network's log density `h(x)`, minus a quadratic penalty on coordinates beyond 5.

    Each `h` is a negative sum of squares plus a term that grows at most linearly. Whatever the
    weights, the density is therefore integrable, and far from the data its score points back.

    Attributes:
        skip: An affine map that starts as the identity, for a Gaussian factor of the density.
        layers: The other weights of `h`.
    """

    dim: int = eqx.field(static=True)
    sigma_range: tuple[float, float] = eqx.field(static=True)
    traced_sigma: TracedSigma | None
    skip: _Layer
    layers: tuple[Array, ...]

    def __init__(self, dim: int, sigma: ArrayLike, skip: _Layer, layers: list[Array]) -> None:
        require_shape("sigma", sigma, (), remedy="For a range of levels, use an EnergyMLP.")
        self.dim = dim
        self.sigma_range, self.traced_sigma = encode_sigma(sigma)
        self.skip = skip
        self.layers = tuple(layers)

    @property
    def shape(self) -> Shape:
        return (self.dim,)

    @property
    def sigma_bounds(self) -> tuple[ArrayLike, ArrayLike]:
        return decode_sigma(self.sigma_range, self.traced_sigma)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return cast_floats(self, x.dtype)._compute_log_density(Jet(x)).value

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        derivatives = cast_floats(self, x.dtype)._compute_log_density(Jet.from_point(x)).derivatives
        assert derivatives is not None
        return derivatives[:-1], derivatives[-1]

    def get_decayed_weights(self) -> Self:
        """Return a copy in which all that weight decay should not shrink is 0."""
        zeros = jax.tree.map(jnp.zeros_like, self)
        return replace_fields(zeros, layers=tuple(layer.at[-1].set(0) for layer in self.layers))

    @abc.abstractmethod
    def _apply_network(self, x: Jet) -> Jet:
        """Return the scalar `h(x)`."""

    def _compute_log_density(self, x: Jet) -> Jet:
        return self._apply_network(x) + x.apply_elementwise(_compute_penalty).sum()


@serializable("sum_of_squares_energy", *_TERMS, "num_components")
class SumOfSquaresEnergy(AbstractEnergyNetwork):
    """The log density `b(x) - |A x + c + r(x)|^2 / 2`, where a residual network gives `b` and `r`.

    Each square is a soft constraint, so it suits data near a curved surface, such as the posterior
    of a nonlinear model. The data should have about unit scale. Far from it, the score
    points back. The divergence has a closed form.

    Args:
        dim: The dimension of a point.
        width: The number of units in each hidden layer. The first has twice as many.
        depth: The number of hidden layers.
        key: The random key for the initial weights.
        num_components: With more than one, the density is a mixture of such terms, which share the
            hidden layers.
        sigma: The noise level of the model.

    Examples:
        >>> sj.SumOfSquaresEnergy(3, key=key).score(jnp.zeros(3)).shape
        (3,)
    """

    num_components: int = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        width: int = 32,
        depth: int = 4,
        *,
        key: PRNGKeyArray,
        num_components: int = 1,
        sigma: Float[ArrayLike, ""] = 0.0,
    ) -> None:
        sizes = dim, width, depth, num_components
        require_within("Each of dim, width, depth and num_components", min(sizes), 1)
        widths = dim, 2 * width, *[width] * (depth - 1), num_components * (dim + 1)
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(widths)]
        *hidden, readout, centers = draw_normal_arrays(key, [*shapes, (1, num_components * dim)])
        # The components start at different centers, so that they do not remain equal.
        center_std = _BIAS_STD if num_components > 1 else 0.0
        skip = jnp.concatenate([jnp.tile(jnp.eye(dim), num_components), center_std * centers])
        super().__init__(dim, sigma, skip, [*map(_scale_layer, hidden), _scale_readout(readout)])
        self.num_components = num_components

    def _apply_network(self, x: Jet) -> Jet:
        hidden = x
        for index, layer in enumerate(self.layers[:-1]):
            activations = hidden.apply_affine(layer).apply_elementwise(gelu_with_derivatives)
            hidden = hidden + activations if index > 1 else activations
        output = hidden.apply_affine(self.layers[-1])
        count = self.num_components
        # With these gains, the offsets learn faster than the constraints.
        offsets = output[:count] * 2.0
        residuals = x.apply_affine(self.skip) + output[count:] * 0.6
        residuals = residuals.apply_linear(lambda r: r.reshape(count, self.dim))
        return (offsets + _compute_gaussian_term(residuals)).logsumexp()


@serializable("gated_energy", *_TERMS, gating="")
class GatedEnergy(AbstractEnergyNetwork):
    """A Gaussian log density, plus a small network whose first layer saturates and has gates.

    A unit of the first layer is `(GELU(a + 1) - GELU(a - 1) - 1) (1 + gating b)`, for affine
    functions `a` and `b` of the point. It suits a smooth departure from a Gaussian, and few rows.
    The data should have about unit scale. Far from it, the score points back. The divergence has
    a closed form.

    Args:
        dim: The dimension of a point.
        width: The number of units in the first layer. The second has half as many.
        key: The random key for the initial weights.
        gating: A constant. With 0 the units suit plateaus, and with 1 also products of columns.
        sigma: The noise level of the model.

    Examples:
        >>> sj.GatedEnergy(3, key=key).score(jnp.zeros(3)).shape
        (3,)
    """

    gating: Float[Array, ""]

    def __init__(
        self,
        dim: int,
        width: int = 32,
        *,
        key: PRNGKeyArray,
        gating: Float[ArrayLike, ""] = 1.0,
        sigma: Float[ArrayLike, ""] = 0.0,
    ) -> None:
        require_within("dim", dim, 1)
        require_within("width", width, 2)
        shapes = [(dim + 1, width), (dim + 1, width), (width + 1, width // 2), (width // 2 + 1, 1)]
        first, gate, second, readout = draw_normal_arrays(key, shapes)
        layers = [
            _scale_layer(first),
            _scale_layer(gate, gain=0.5, bias_std=0.0),
            _scale_layer(second),
            _scale_readout(readout),
        ]
        super().__init__(dim, sigma, jnp.eye(dim + 1, dim), layers)
        self.gating = jnp.asarray(gating, float)

    def _apply_network(self, x: Jet) -> Jet:
        first, gate, second, readout = self.layers
        gates = x.apply_affine(gate) * jax.lax.stop_gradient(self.gating) + 1
        hidden = x.apply_affine(first).apply_elementwise(_subtract_shifted_gelus) * gates
        hidden = hidden.apply_affine(second).apply_elementwise(gelu_with_derivatives)
        return hidden.apply_affine(readout)[0] + _compute_gaussian_term(x.apply_affine(self.skip))


@serializable("product_of_experts", *_TERMS)
class ProductOfExperts(AbstractEnergyNetwork):
    """A Gaussian times a product of experts (Hinton, 2002), each on a learned projection.

    An expert adds `b(z) - r(z)^2 / 2` to the log density, where `z` is its projection of the point,
    and a network with one GELU layer gives `b` and `r`. It suits a sum of interactions that each
    involve a few directions, such as pair potentials. The data should have about unit scale. Far
    from it, the score points back. The divergence costs about as much as the score.

    Args:
        dim: The dimension of a point.
        num_experts: The number of experts.
        rank: The dimension of each projection.
        width: The number of hidden units of each expert.
        key: The random key for the initial weights.
        sigma: The noise level of the model.

    Examples:
        >>> sj.ProductOfExperts(3, key=key).score(jnp.zeros(3)).shape
        (3,)
    """

    def __init__(
        self,
        dim: int,
        num_experts: int = 16,
        rank: int = 2,
        width: int = 12,
        *,
        key: PRNGKeyArray,
        sigma: Float[ArrayLike, ""] = 0.0,
    ) -> None:
        sizes = dim, num_experts, rank, width
        require_within("Each of dim, num_experts, rank and width", min(sizes), 1)
        # The experts are on the last axis, along which a CPU vectorizes.
        shapes = [
            (dim + 1, rank * num_experts),
            (rank + 1, width, num_experts),
            (width + 1, 2, num_experts),
        ]
        projection, hidden, readout = draw_normal_arrays(key, shapes)
        layers = [
            _scale_layer(projection, bias_std=0.0),
            _scale_layer(hidden, bias_std=0.8),
            _scale_readout(readout),
        ]
        super().__init__(dim, sigma, jnp.eye(dim + 1, dim), layers)

    def _apply_network(self, x: Jet) -> Jet:
        projection, hidden, readout = self.layers
        rank = len(hidden) - 1
        z = x.apply_affine(projection).apply_linear(lambda z: z.reshape(rank, -1))
        preactivations = sum(z.value[i] * hidden[i] for i in range(rank)) + hidden[-1]
        activations, slopes, curvatures = gelu_with_derivatives(preactivations)
        offset_weights, residual_weights = readout[:-1].swapaxes(0, 1)
        offsets = jnp.sum(activations * offset_weights, 0) + readout[-1, 0]
        residuals = jnp.sum(activations * residual_weights, 0) + readout[-1, 1]
        value = jnp.sum(offsets - residuals**2 / 2)
        gaussian_term = _compute_gaussian_term(x.apply_affine(self.skip))
        if z.derivatives is None:
            return gaussian_term + value

        # An expert's derivatives in `z` cost `rank` passes, where those in `x` would cost `dim`.
        def compute_gradients(weights: Array) -> Float[Array, "rank experts"]:
            return jnp.stack([jnp.sum(slopes * (weights * hidden[i]), 0) for i in range(rank)])

        residual_gradients = compute_gradients(residual_weights)
        gradients = compute_gradients(offset_weights) - residuals * residual_gradients
        unit_curvatures = (offset_weights - residuals * residual_weights) * curvatures
        second_order_term = 0.0
        for i in range(rank):
            for j in range(i + 1):
                hessians = jnp.sum(unit_curvatures * (hidden[i] * hidden[j]), 0)
                hessians -= residual_gradients[i] * residual_gradients[j]
                metrics = jnp.sum(z.derivatives[:-1, i] * z.derivatives[:-1, j], 0)
                second_order_term += (1 if i == j else 2) * jnp.sum(hessians * metrics)
        derivatives = matmul(z.derivatives.reshape(self.dim + 1, -1), gradients.ravel())
        return gaussian_term + Jet(value, derivatives.at[-1].add(second_order_term))


def _scale_layer(normals: Array, gain: float = 1.0, bias_std: float = _BIAS_STD) -> Array:
    """Scale standard `normals` to weights of variance `gain^2 / inputs`, and a row of biases."""
    weights = normals[:-1] * gain / math.sqrt(len(normals) - 1)
    return jnp.concatenate([weights, bias_std * normals[-1:]])


def _scale_readout(normals: Array) -> Array:
    return _scale_layer(normals, _READOUT_GAIN, bias_std=0.0)


def _compute_gaussian_term(residuals: Jet) -> Jet:
    return (residuals * residuals).sum() * -0.5


def _subtract_shifted_gelus(a: Array) -> tuple[Array, Array, Array]:
    """Return `GELU(a + 1) - GELU(a - 1) - 1`, which is about `tanh(a)`, and two derivatives."""
    shifted = gelu_with_derivatives(a + 1), gelu_with_derivatives(a - 1)
    value, first, second = jax.tree.map(jnp.subtract, *shifted)
    return value - 1, first, second


def _compute_penalty(x: Array) -> tuple[Array, Array, Array]:
    """Return each coordinate's term of the log density, and its first and second derivatives."""
    excess = x - jnp.clip(x, -_PENALTY_START, _PENALTY_START)
    # The curvature rises smoothly from 0 to that of a standard normal.
    ramp = excess**2 / (1 + excess**2)
    value = (jnp.log1p(excess**2) - excess**2) / 2
    return value, -excess * ramp, -ramp * (3 - 2 * ramp)
