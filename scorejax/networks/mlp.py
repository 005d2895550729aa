"""`ScoreMLP`, the trainable model of the score-matching paper, and its energy-based variant."""

import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import as_inexact, cast_floats, forward_attribute, matmul
from scorejax._checks import (
    require,
    require_choice,
    require_positive_scalar,
    require_shape,
    require_within,
)
from scorejax._types import Shape
from scorejax.networks.layers import GeluNetwork, Layer, init_layers
from scorejax.priors.base import (
    AbstractEnergyPrior,
    AbstractPrior,
    Sigma,
    TracedSigma,
    decode_sigma,
    encode_sigma,
)
from scorejax.priors.blocks import vmap_in_blocks
from scorejax.serialization.registry import serializable

_TERMS = "dim", "layers", "raw_noise_std", "noise_bounds", "sigma_range", "traced_sigma"


class AbstractMLP(AbstractPrior):
    """The score `s(x) = a (f(x) - x)`, with a network `f` and a learned precision `a`."""

    network: GeluNetwork
    raw_noise_std: Float[Array, ""]
    noise_bounds: tuple[float, float] = eqx.field(static=True)
    sigma_range: tuple[float, float] = eqx.field(static=True)
    dim: int = eqx.field(static=True)
    bound: float | None = eqx.field(static=True, default=None)
    traced_sigma: TracedSigma | None = None

    layers = forward_attribute("network.layers")
    _num_outputs = forward_attribute("dim")

    def __init__(
        self,
        dim: int,
        width: int = 128,
        depth: int = 2,
        *,
        key: PRNGKeyArray,
        sigma: Sigma = 0.0,
        noise_std: Float[ArrayLike, ""] = 0.5,
        noise_bounds: tuple[float, float] = (0.0, math.inf),
        bound: float | None = None,
        context_dim: int = 0,
    ) -> None:
        require_within("context_dim", context_dim, 0)
        require_positive_scalar("bound", bound)
        require_within("Each of dim, width and depth", min(dim, width, depth), 1)
        low, high = map(float, noise_bounds)
        std = jnp.asarray(noise_std, float)
        require_positive_scalar("noise_std", std)
        require("noise_std", std, lambda v: 0 <= low < v < high, f"in noise_bounds={low, high}")
        self.raw_noise_std = jnp.log((std - low) / (1 if math.isinf(high) else high - std))
        self.noise_bounds = low, high
        self.sigma_range, self.traced_sigma = encode_sigma(sigma)
        self.dim = dim
        self.bound = bound
        widths = self._num_inputs + context_dim, *[width] * depth, self._num_outputs
        self.network = GeluNetwork(*zip(*init_layers(key, widths), strict=True))

    @staticmethod
    def fields_from_terms(layers: tuple[Layer, ...], **terms: object) -> dict[str, object]:
        """Return the fields of the model that a file describes by `layers` and `terms`."""
        return {"network": GeluNetwork(*zip(*layers, strict=True)), **terms}

    @property
    def shape(self) -> Shape:
        return (self.dim,)

    @property
    def sigma_bounds(self) -> tuple[ArrayLike, ArrayLike]:
        return decode_sigma(self.sigma_range, self.traced_sigma)

    @property
    def context_dim(self) -> int:
        """The length of the context that `condition` takes."""
        return self.network.weights[0].shape[-1] - self._num_inputs

    def condition(self, context: Float[ArrayLike, " context_dim"]) -> Self:
        """Return the prior given `context`, which moves into the first layer's bias."""
        require_shape("context", context, (self.context_dim,), remedy="Use `jax.vmap` for a batch.")
        weight, bias = self.layers[0]
        weight, context_weight = jnp.split(weight, [self._num_inputs], 1)
        bias += matmul(context_weight, as_inexact(context).astype(bias.dtype))
        return eqx.tree_at(
            lambda model: (model.network.weights[0], model.network.biases[0]), self, (weight, bias)
        )

    @property
    def noise_std(self) -> Float[Array, ""]:
        """The learned standard deviation of the data's noise: `a = 1 / (noise_std^2 + sigma^2)`."""
        low, high = self.noise_bounds
        if math.isinf(high):
            return low + jnp.exp(self.raw_noise_std)
        return low + (high - low) * jax.nn.sigmoid(self.raw_noise_std)

    def __call__(
        self, x: Float[ArrayLike, " dim"], sigma: Float[ArrayLike, ""] | None = None
    ) -> Float[Array, " dim"]:
        """Return `score(x, sigma)`."""
        return self.score(x, sigma)

    def f(
        self, x: Float[ArrayLike, " dim"], sigma: Float[ArrayLike, ""] | None = None
    ) -> Float[Array, " dim"]:
        """Return the nonlinear term `x + score / a`, which estimates `E[g(U) | x]`."""
        x = self.check_point(x)
        sigma = self.check_sigma(sigma, x.dtype)
        precision, _, _ = cast_floats(self, x.dtype)._precondition(x, sigma)
        return x + self.unchecked_score(x, sigma) / precision

    @vmap_in_blocks
    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        return jax.jacfwd(self.unchecked_score)(x, sigma)

    @property
    def _num_inputs(self) -> int:
        """The number of inputs for the point, and for two features of a noise level in a range."""
        low, high = self.sigma_range
        return self.dim + (2 if low < high else 0)

    def _precondition(self, x: Array, sigma: Array) -> tuple[Array, Array, Array | float]:
        """Return the precision `a`, the network's input, and the scale of `x` in that input."""
        if self.context_dim:
            raise ValueError(
                f"This {type(self).__name__} has context_dim={self.context_dim}. Call "
                "`model.condition(context)` first, or give a loss the batch `(points, contexts)`."
            )
        low, high = self.sigma_range
        if low == high:
            level = jnp.asarray(self.sigma_bounds[0], x.dtype)
            return 1 / (self.noise_std**2 + level**2), x, 1.0
        variance = self.noise_std**2 + sigma**2
        input_scale = jax.lax.rsqrt(1 + sigma**2)
        sigma_features = jnp.stack([jnp.log(variance) / 4, sigma * input_scale])
        return 1 / variance, jnp.concatenate([input_scale * x, sigma_features]), input_scale


@serializable("score_mlp", *_TERMS, "bound", version=3)
class ScoreMLP(AbstractMLP):
    """The score `s(x) = -a x + a f(x)`, where `f` is a GELU network.

    This is the class of Definitions 3.3 and 3.6 of the score-matching paper. The precision is
    `a = 1 / (noise_std^2 + sigma^2)`, and `noise_std` is learned. As in the paper, the data should
    have about unit scale. The divergence has a closed form, which `ism_loss` uses.

    Args:
        dim: The dimension `D` of a point.
        width: The number of units in each hidden layer.
        depth: The number of hidden layers.
        key: The random key for the initial weights.
        sigma: The noise level of the model, or a range `(low, high)`. With a range, the network
            takes the level as an input. It may be traced.
        noise_std: The initial standard deviation of the noise in the data.
        noise_bounds: The bounds on `noise_std`. Definition 3.3 has `(sigma_min, 1)`, and
            Definition 3.6 has `(0, 1)`.
        bound: The upper bound on `|f|`, by `f = h / sqrt(1 + |h|^2 / bound^2)` for a network `h`.
        context_dim: The length of a further input, such as a label or an observation. The prior
            for one value of it is `condition(context)`.

    Examples:
        >>> sj.ScoreMLP(3, width=16, key=key).score(jnp.zeros(3)).shape
        (3,)
    """

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        model = cast_floats(self, x.dtype)
        precision, inputs, _ = model._precondition(x, sigma)
        h = model.network(inputs).output
        return precision * (self._compute_shrinkage(h) * h - x)

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        model = cast_floats(self, x.dtype)
        precision, inputs, input_scale = model._precondition(x, sigma)
        forward = model.network(inputs)
        h = forward.output
        trace = model.network.compute_divergence(forward)
        shrinkage = self._compute_shrinkage(h)
        if self.bound is not None:
            quadratic_form = jnp.sum(h * model.network.compute_jvp(forward, h))
            trace = shrinkage * trace - shrinkage**3 * quadratic_form / self.bound**2
        return precision * (shrinkage * h - x), precision * (input_scale * trace - x.size)

    def _compute_shrinkage(self, h: Array) -> Array | float:
        """Return the factor `f / h`, which keeps `|f|` below `bound`."""
        return 1.0 if self.bound is None else jax.lax.rsqrt(1 + jnp.sum(h**2) / self.bound**2)


@serializable("energy_mlp", *_TERMS, version=3)
class EnergyMLP(AbstractMLP, AbstractEnergyPrior):
    """The unnormalized log density `a (h(x) - |x|^2 / 2)`, where `h` is a scalar GELU network.

    This is `ScoreMLP` with `f` the gradient of `h`, so its Hessian is symmetric. As `h` grows at
    most linearly, the density is integrable. It takes the arguments of `ScoreMLP`, except `bound`.

    Examples:
        >>> sj.EnergyMLP(3, width=16, key=key).log_density(jnp.zeros(3)).shape
        ()
    """

    _num_outputs = 1

    def __check_init__(self) -> None:
        require_choice("An EnergyMLP's bound", self.bound, None)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        model = cast_floats(self, x.dtype)
        precision, inputs, input_scale = model._precondition(x, sigma)
        return precision * (model.network(inputs).output[0] / input_scale - jnp.sum(x**2) / 2)

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        model = cast_floats(self, x.dtype)
        precision, inputs, input_scale = model._precondition(x, sigma)
        f, laplacian = model.network.compute_gradient_and_laplacian(model.network(inputs), x.size)
        return precision * (f - x), precision * (input_scale * laplacian - x.size)
