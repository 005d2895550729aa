"""The corrections of a log density that files from before version 0.5 can contain."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, forward_attribute, matmul
from scorejax.networks.layers import Layer, apply_layer, exact_gelu, init_layers
from scorejax.priors.base import AbstractEnergyPrior, AbstractPrior
from scorejax.serialization.registry import serializable


@serializable("correction", "layers", quadratic="ED", pairing="", gating="")
class Correction(eqx.Module):
    """An additive term of a log density: a quadratic, plus a network with two GELU layers.

    A unit of the first layer is `(GELU(a + p) - p GELU(a - p) - p) (1 + g b)`, for affine functions
    `a` and `b` of the point. With `p = g = 0` it is a standard GELU unit, which suits oscillations.
    With `p = 1` it saturates on both sides, which suits plateaus. With `g = 1` it can represent
    products of columns.

    Attributes:
        layers: The matrix and the bias of `a`, of `b`, of the second layer and of the output.
        quadratic: A matrix `Q` with an additional row `l`, for the term `z' Q z + l' z`.
        pairing: The constant `p`, which is not trained.
        gating: The constant `g`, which is not trained.
    """

    layers: tuple[Layer, ...]
    quadratic: Float[Array, "dim+1 dim"]
    pairing: Float[Array, ""]
    gating: Float[Array, ""]

    def __init__(
        self, key: PRNGKeyArray, dim: int, width: int, pairing: ArrayLike, gating: ArrayLike
    ) -> None:
        (weight, bias), (second, second_bias) = init_layers(key, (dim, 2 * width, width // 2))
        self.layers = (
            (weight[:width], 1.4 * dim**0.5 * bias[:width]),
            (weight[width:] / 2, jnp.zeros(width)),
            (2**0.5 * second[:, :width], 4 * second_bias),
            (jnp.zeros((1, width // 2)), jnp.zeros(1)),
        )
        self.quadratic = jnp.zeros((dim + 1, dim))
        self.pairing = jnp.asarray(pairing, float)
        self.gating = jnp.asarray(gating, float)

    def __call__(self, z: Float[Array, " dim"]) -> Float[Array, ""]:
        first, gate, second, readout = self.layers
        pairing, gating = jax.lax.stop_gradient((self.pairing, self.gating))
        a = apply_layer(first, z)
        hidden = exact_gelu(a + pairing) - pairing * exact_gelu(a - pairing) - pairing
        hidden = exact_gelu(apply_layer(second, hidden * (1 + gating * apply_layer(gate, z))))
        quadratic = matmul(matmul(z, self.quadratic[:-1]) + self.quadratic[-1], z)
        return apply_layer(readout, hidden)[0] + quadratic


@serializable("corrected", "base", "members", origin="D", matrix="DD")
class CorrectedPrior(AbstractEnergyPrior):
    """The log density of `base`, plus the mean of stacked `members` at `matrix (x - origin)`."""

    base: AbstractPrior
    members: Correction
    origin: Float[Array, " dim"]
    matrix: Float[Array, "dim dim"]

    sigma_range = forward_attribute("base.sigma_range")
    shape = forward_attribute("origin.shape")

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        members, origin, matrix = cast_floats((self.members, self.origin, self.matrix), x.dtype)
        corrections = jax.vmap(Correction.__call__, (0, None))(members, matmul(matrix, x - origin))
        return self.base.unchecked_log_density(x, sigma) + corrections.mean()
