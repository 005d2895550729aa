"""A pairwise Markov random field: a potential for each column, and a coupling for each pair."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from scorejax._arrays import cast_floats, forward_attribute, matmul, soft_clip
from scorejax.priors.base import AbstractDensity, AbstractEnergyPrior
from scorejax.serialization.registry import serializable, serialized_field

# The distance past `PairwiseMarkovField.limits`, in standardized units, over which it saturates.
SATURATION_MARGIN = 1.5


@serializable(
    "pairwise", origin="D", unit="D", limits="ED", slopes="D", couplings="DD", atoms="FDK"
)
class PairwiseMarkovField(AbstractEnergyPrior):
    """The log density `linear_weights' u + u' couplings u / 2`, plus basis functions of each `u_i`.

    Attributes:
        origin: Subtracted from `x`, which is then divided by `scale` to give `u`.
        limits: The bounds beyond which `u` saturates and a quadratic penalty applies.
        basis: The kinds, centers, inverse widths and weights of the basis functions.
    """

    origin: Float[Array, " dim"]
    scale: Float[Array, " dim"] = serialized_field("unit")
    limits: Float[Array, "2 dim"]
    linear_weights: Float[Array, " dim"] = serialized_field("slopes")
    couplings: Float[Array, "dim dim"]
    basis: Float[Array, "4 dim functions"] = serialized_field("atoms")

    sigma_range = AbstractDensity.sigma_range
    shape = forward_attribute("origin.shape")

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        model = cast_floats(self, x.dtype)
        kinds, centers, inverse_widths, weights = model.basis
        unclipped = (x - model.origin) / model.scale
        u = soft_clip(unclipped, model.limits, SATURATION_MARGIN)
        features = _evaluate_basis(kinds, inverse_widths * (u[:, None] - centers))
        quadratic = u * (model.linear_weights + matmul(u, model.couplings) / 2)
        return matmul(features.ravel(), weights.ravel()) + jnp.sum(quadratic - (unclipped - u) ** 2)


def _evaluate_basis(kinds: Array, v: Array) -> Array:
    """Return `log(2 cosh v)`, `log(1 + v^2)`, `v^4` or `exp v` for the `kinds` 0 to 3.

    These are the potentials of the logistic distribution, of Student's t, of a double well, and of
    the log rate of a Poisson count.
    """
    # The inner `where` keeps an unused exponential, and so the gradient, finite.
    values = jnp.exp(jnp.where(kinds == 3, v, 0))
    values = jnp.where(kinds == 2, v**2 * v**2, values)
    values = jnp.where(kinds == 1, jnp.log1p(v**2), values)
    return jnp.where(kinds == 0, jnp.logaddexp(v, -v), values)
