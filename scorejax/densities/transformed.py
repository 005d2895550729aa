"""Densities that are defined by a change of variables of a base density."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, forward_attribute, matmul
from scorejax._types import Shape
from scorejax.densities.bijectors import AbstractBijector
from scorejax.priors.base import AbstractDensity, AbstractPrior
from scorejax.priors.blocks import vmap_in_blocks
from scorejax.serialization.registry import serializable, serialized_field

_MAX_PROPOSALS = 1000


@serializable("standard_normal", "shape")
class StandardNormal(AbstractDensity):
    """The density of independent normal coordinates with mean 0 and variance 1."""

    shape: Shape = eqx.field(static=True)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return _normal_log_density(x)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        return jax.random.normal(key, self.shape, sigma.dtype)


@serializable("transformed", "core", "maps", "shape")
class TransformedDensity(AbstractDensity):
    """The density of a point that `bijectors`, applied in order, map to a sample of `base`.

    Attributes:
        base: A normalized prior on the leading coordinates. The others are standard normal.
    """

    base: AbstractPrior = serialized_field("core")
    bijectors: tuple[AbstractBijector, ...] = serialized_field("maps")
    shape: Shape = eqx.field(static=True)

    def apply_bijectors(self, x: Float[Array, " dim"]) -> tuple[Array, Float[Array, ""]]:
        """Return the image of `x` under all `bijectors`, and the total log determinant."""
        total = jnp.zeros((), x.dtype)
        for bijector in cast_floats(self.bijectors, x.dtype):
            x, log_determinant = bijector(x)
            total += log_determinant
        return x, total

    def to_base(self, x: Float[Array, " dim"]) -> tuple[Float[Array, " base"], Float[Array, ""]]:
        """Return the point `z` of `base` for `x`, and the difference `log p(x) - log p_base(z)`."""
        x, log_ratio = self.apply_bijectors(x)
        if self._base_dim == len(x):
            return x, log_ratio
        return x[: self._base_dim], log_ratio + _normal_log_density(x[self._base_dim :])

    def from_base(self, z: Float[Array, " dim"]) -> Float[Array, " dim"]:
        """Return the point that `bijectors` map to `z`."""
        for bijector in reversed(cast_floats(self.bijectors, z.dtype)):
            z = bijector.invert(z)
        return z

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        z, log_ratio = self.to_base(x)
        return self.base.unchecked_log_density(z, sigma) + log_ratio

    @vmap_in_blocks
    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        (z, log_ratio), vjp = jax.vjp(self.to_base, x)
        return vjp((self.base.unchecked_score(z, sigma), jnp.ones_like(log_ratio)))[0]

    @vmap_in_blocks
    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        """Return the Hessian, through a Taylor expansion of `base` that uses its closed forms."""
        center, _ = self.to_base(x)
        score = self.base.unchecked_score(center, sigma)
        hessian = self.base.score_jacobian(center, sigma)

        def approximate_log_density(x: Array) -> Array:
            z, log_ratio = self.to_base(x)
            return jnp.sum((z - center) * (score + matmul(hessian, z - center) / 2)) + log_ratio

        return jax.hessian(approximate_log_density)(x)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        base_key, trailing_key = jax.random.split(key)
        z = self.base.unchecked_sample(base_key, sigma)
        num_trailing = self.shape[0] - self._base_dim
        if num_trailing > 0:
            z = jnp.append(z, jax.random.normal(trailing_key, (num_trailing,), z.dtype))
        return self.from_base(z)

    @property
    def _base_dim(self) -> int:
        return (self.base.shape or self.shape)[0]


@serializable(
    "truncated", "base", bounds="SD", knots="SD", slopes="SD", decay_length="D", log_mass=""
)
class TruncatedDensity(AbstractDensity):
    """The density of `x` within `bounds`, where a piecewise linear function of `x` follows `base`.

    The function has the derivative `slopes` beyond `knots`, and 1 between them. A large slope turns
    a smooth tail of `base` into a narrow peak, which represents a point mass at the bound.

    Attributes:
        bounds: The lower and the upper bounds. `knots` and `slopes` have the same layout.
        decay_length: Beyond a bound, the density decreases by a factor of `e` over this distance,
            so that it stays positive and the score points back to the support.
        log_mass: The log probability of the region within `bounds`, before truncation.
    """

    base: AbstractPrior
    bounds: Float[Array, "2 dim"]
    knots: Float[Array, "2 dim"]
    slopes: Float[Array, "2 dim"]
    decay_length: Float[Array, " dim"]
    log_mass: Float[Array, ""]

    shape = forward_attribute("decay_length.shape")

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        fields = self.bounds, self.knots, self.slopes, self.decay_length, self.log_mass
        bounds, knots, slopes, decay_length, log_mass = cast_floats(fields, x.dtype)
        is_stretched = jnp.stack([x < knots[0], x > knots[1]])
        log_jacobian = jnp.log(slopes).sum(where=is_stretched)
        log_density = self.base.unchecked_log_density(_stretch_tails(x, knots, slopes), sigma)
        distances = jax.nn.relu(bounds[0] - x) + jax.nn.relu(x - bounds[1])
        return log_density + log_jacobian - log_mass - jnp.sum(distances / decay_length)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        bounds, knots, slopes = cast_floats((self.bounds, self.knots, self.slopes), sigma.dtype)

        def propose(index: Array) -> Array:
            stretched = self.base.unchecked_sample(jax.random.fold_in(key, index), sigma)
            return _stretch_tails(stretched, knots, 1 / slopes)

        def is_rejected(index: Array) -> Array:
            x = propose(index)
            return (index < _MAX_PROPOSALS) & jnp.any((x < bounds[0]) | (x > bounds[1]))

        # The loop carries only the index, so that the sample has a reverse-mode derivative.
        index = jax.lax.while_loop(is_rejected, lambda index: index + 1, jnp.array(0))
        return jnp.clip(propose(index), bounds[0], bounds[1])


def _stretch_tails(x: Array, knots: Array, slopes: Array) -> Array:
    """Scale the distance of `x` beyond `knots` by `slopes`. The slopes `1 / slopes` invert this."""
    below = jnp.clip(x - knots[0], max=0)
    above = jnp.clip(x - knots[1], min=0)
    return x + (slopes[0] - 1) * below + (slopes[1] - 1) * above


def _normal_log_density(z: Array) -> Array:
    return -(jnp.sum(z**2) + z.size * math.log(2 * math.pi)) / 2
