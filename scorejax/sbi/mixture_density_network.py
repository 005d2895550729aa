"""Mixture density networks (Bishop, 1994), whose output is a Gaussian mixture."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, matmul, replace_fields, to_device
from scorejax._types import Shape
from scorejax.densities.bijectors import AffineBijector
from scorejax.densities.transformed import TransformedDensity
from scorejax.networks.layers import apply_layer
from scorejax.priors.base import AbstractDensity
from scorejax.serialization.registry import serializable, serialized_field

# Saved networks depend on these two constants.
_SHARED_GAIN = 0.3  # It makes `shared_weights` learn more slowly than the hidden layers.
_MAX_LOG_SCALE = 10.0


@serializable("precision_mixture", logits="K", means="DK", log_sharpness="DK", couplings="DDK")
class PrecisionMixture(AbstractDensity):
    """A Gaussian mixture that is parameterized by Cholesky factors of its precision matrices.

    In each component, `exp(log_inverse_scales) * (I + couplings) @ (x - mean)` is standard normal.

    Attributes:
        logits: The logarithms of the weights, which sum to 1.
        couplings: A strictly lower triangular matrix for each component.
    """

    logits: Float[Array, " components"]
    means: Float[Array, "dim components"]
    log_inverse_scales: Float[Array, "dim components"] = serialized_field("log_sharpness")
    couplings: Float[Array, "dim dim components"]

    @property
    def shape(self) -> Shape:
        return self.means.shape[:1]

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        mixture = cast_floats(self, x.dtype)
        offsets = x[:, None] - mixture.means
        z = (offsets + jnp.sum(mixture.couplings * offsets, 1)) * jnp.exp(
            mixture.log_inverse_scales
        )
        logits = mixture.logits + jnp.sum(mixture.log_inverse_scales - z**2 / 2, 0)
        return jax.nn.logsumexp(logits) - x.size * math.log(2 * math.pi) / 2

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        component_key, noise_key = jax.random.split(key)
        index = jax.random.categorical(component_key, self.logits)
        component = jax.tree.map(lambda array: array[..., index], cast_floats(self, sigma.dtype))
        noise = jax.random.normal(noise_key, self.shape, sigma.dtype)
        noise *= jnp.exp(-component.log_inverse_scales)
        offset = solve_triangular(component.couplings, noise, lower=True, unit_diagonal=True)
        return component.means + offset


@serializable("mixture_network", "layers", "gates", shared="SF", freedom="")
class MixtureDensityNetwork(eqx.Module):
    """A gated residual GELU network from an input vector to a `PrecisionMixture`.

    Attributes:
        layers: Each layer's weights, of shape `(inputs, outputs)`, and its biases.
        gates: For each hidden layer, the weights with which the network's input gates its units.
        shared_weights: The linear map from the input and the last hidden layer to a shift and a log
            scale that all components share.
        output_gain: The factor on the last layer's weights, which sets how much the individual
            components depend on the input. It is not trained.
    """

    layers: tuple[tuple[Array, Array], ...]
    gates: tuple[Float[Array, "input_dim width"], ...]
    shared_weights: Float[Array, "input_dim+width 2*dim"] = serialized_field("shared")
    output_gain: Float[Array, ""] = serialized_field("freedom")

    @property
    def input_dim(self) -> int:
        """The length of the input vector."""
        return len(self.layers[0][0])

    def __call__(self, x: Float[Array, " input_dim"]) -> PrecisionMixture:
        input_layer, *hidden_layers, (output_weights, output_biases) = [
            (weights.T, biases) for weights, biases in self.layers
        ]
        hidden = jax.nn.gelu(apply_layer(input_layer, x))
        for layer, gate in zip(hidden_layers, self.gates, strict=True):
            hidden += jax.nn.gelu(apply_layer(layer, hidden)) * (1 + jnp.tanh(matmul(x, gate)))

        dim = self.shared_weights.shape[1] // 2
        gain = jax.lax.stop_gradient(self.output_gain)
        outputs = gain * matmul(hidden, output_weights.T) + output_biases
        outputs = outputs.reshape(_count_component_parameters(dim), -1)
        logits, means, log_inverse_scales, couplings = jnp.split(outputs, [1, 1 + dim, 1 + 2 * dim])
        shared = _SHARED_GAIN * matmul(jnp.append(x, hidden), self.shared_weights)
        shift, log_scale = shared.reshape(2, dim, 1)
        return PrecisionMixture(
            jax.nn.log_softmax(logits[0]),
            shift + means * jnp.exp(_saturate(log_scale)),
            _saturate(log_inverse_scales - log_scale),
            _fill_strictly_lower_triangles(couplings, dim),
        )


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The size of a `MixtureDensityNetwork`.

    Attributes:
        width: The number of units in each hidden layer.
        depth: The number of residual layers.
        max_components: The maximum number of mixture components.
        max_outputs: The limit on the size of the last layer, unless two components exceed it.
        output_gain: The network's `output_gain`.
    """

    width: int
    depth: int
    max_components: int
    max_outputs: int
    output_gain: float


def init_network(
    rng: np.random.Generator, input_dim: int, dim: int, architecture: Architecture
) -> MixtureDensityNetwork:
    """Return a network whose components are near the standard normal in `dim` dimensions.

    The weights are sampled with NumPy, so that no program is compiled.
    """
    width = architecture.width
    num_parameters = _count_component_parameters(dim)
    num_components = max(architecture.max_outputs // num_parameters, 2)
    num_components = min(num_components, architecture.max_components)

    def sample_weights(fan_in: int) -> np.ndarray:
        return rng.normal(size=(fan_in, width)) / math.sqrt(fan_in)

    output_biases = np.zeros((num_parameters, num_components))
    mean_scale = 0.5 if num_components > 1 else 0.0
    output_biases[1 : 1 + dim] = mean_scale * rng.normal(size=(dim, num_components))
    layers = (
        (sample_weights(input_dim), 0.5 * rng.normal(size=width)),
        *((sample_weights(width), np.zeros(width)) for _ in range(architecture.depth)),
        (np.zeros((width, output_biases.size)), output_biases.ravel()),
    )
    gates = tuple(sample_weights(input_dim) / 2 for _ in range(architecture.depth))
    fields = layers, gates, np.zeros((input_dim + width, 2 * dim)), architecture.output_gain
    return MixtureDensityNetwork(*jax.tree.map(to_device, fields))


@serializable("conditional_mixture", "whitening", "networks", slopes="DP", weights="M")
class ConditionalMixture(eqx.Module):
    """A distribution of `y` given `x`: a linear regression, and an ensemble for its residual.

    `whitening(y - coefficients @ x)` follows the weighted average of the mixtures of `networks`.
    """

    coefficients: Float[Array, "dim input_dim"] = serialized_field("slopes")
    whitening: AffineBijector
    networks: tuple[MixtureDensityNetwork, ...]
    weights: Float[Array, " networks"]

    def __call__(self, x: Float[Array, " input_dim"]) -> TransformedDensity:
        model = cast_floats(self, x.dtype)
        mixtures = []
        for network, weight in zip(model.networks, model.weights, strict=True):
            mixture = network(x)
            mixtures.append(replace_fields(mixture, logits=mixture.logits + jnp.log(weight)))
        average = jax.tree.map(lambda *arrays: jnp.concatenate(arrays, -1), *mixtures)
        origin = model.whitening.origin + matmul(model.coefficients, x)
        return TransformedDensity(
            average, (replace_fields(model.whitening, origin=origin),), average.shape
        )


def _count_component_parameters(dim: int) -> int:
    """Return the number of entries in one component's logit, mean and Cholesky factor."""
    return (dim + 1) * (dim + 2) // 2


def _saturate(log_scale: Array) -> Array:
    return _MAX_LOG_SCALE * jnp.tanh(log_scale / _MAX_LOG_SCALE)


def _fill_strictly_lower_triangles(
    entries: Float[Array, "entries components"], dim: int
) -> Float[Array, "dim dim components"]:
    """Arrange `entries` below the diagonal without a scatter, whose gradient is slow on a CPU."""
    if dim == 1:
        return jnp.zeros((1, 1, entries.shape[1]), entries.dtype)
    square = jnp.concatenate([entries[dim - 1 :], entries[::-1]]).reshape(dim - 1, dim - 1, -1)
    triangle = jnp.where(np.tri(dim - 1, dtype=bool)[..., None], square, 0)
    return jnp.pad(triangle, ((1, 0), (0, 1), (0, 0)))
