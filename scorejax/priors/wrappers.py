"""Priors and scores that are derived from other priors, by blending or by a change of variables."""

from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import as_inexact, cast_floats, einsum, forward_attribute, matmul
from scorejax._checks import require_positive
from scorejax._types import Shape
from scorejax.priors.base import FULL_SIGMA_RANGE, AbstractPrior
from scorejax.serialization.registry import serializable, serialized_field


@serializable("blend", "parts", weights="ML", levels="L")
class BlendedPrior(AbstractPrior):
    """The score `sum_m w_m(sigma) s_m(x, sigma)`, of a weighted product of the parts' densities.

    Attributes:
        parts: Priors of the same shape. Their `sigma_range` is not checked.
        levels: Increasing noise levels.
        weights: The weight of each part at each of `levels`, which is interpolated between them.
    """

    parts: tuple[AbstractPrior, ...]
    levels: Float[Array, " levels"]
    weights: Float[Array, "parts levels"]

    sigma_range: ClassVar[tuple[float, float]] = FULL_SIGMA_RANGE

    @property
    def shape(self) -> Shape | None:
        return self.parts[0].shape

    @property
    def has_log_density(self) -> bool:
        return all(part.has_log_density for part in self.parts)

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return self._blend([part.unchecked_score(x, sigma) for part in self.parts], sigma)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return self._blend([part.unchecked_log_density(x, sigma) for part in self.parts], sigma)

    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        return self._blend([part.score_jacobian(x, sigma) for part in self.parts], sigma)

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        return self._blend([part.score_and_divergence(x, sigma) for part in self.parts], sigma)

    def _blend[Tree](self, terms: list[Tree], sigma: Array) -> Tree:
        """Return the sum of `terms`, one for each part, with the weights at `sigma`."""
        levels, table = cast_floats((self.levels, self.weights), sigma.dtype)
        weights = jax.vmap(lambda row: jnp.interp(sigma, levels, row))(table)
        return jax.tree.map(lambda *leaves: matmul(jnp.stack(leaves, -1), weights), *terms)


@serializable("ensemble", "groups", "weights")
class EnsemblePrior(AbstractPrior):
    """The weighted mean of the scores, and of the log densities, of many networks.

    Attributes:
        groups: For each architecture, a prior whose arrays have a leading axis of members. Their
            `sigma_range` is not checked.
        weights: For each group, the weight of each member. All weights together sum to 1.
    """

    groups: tuple[AbstractPrior, ...]
    weights: tuple[Float[Array, " members"], ...]

    sigma_range: ClassVar[tuple[float, float]] = FULL_SIGMA_RANGE
    shape = None

    @property
    def has_log_density(self) -> bool:
        return all(group.has_log_density for group in self.groups)

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return self._average(lambda member: member.unchecked_score(x, sigma), x)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return self._average(lambda member: member.unchecked_log_density(x, sigma), x)

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        return self._average(lambda member: member.score_and_divergence(x, sigma), x)

    def _average[Tree](self, evaluate: Callable[[AbstractPrior], Tree], x: Array) -> Tree:
        terms = [eqx.filter_vmap(evaluate)(group) for group in self.groups]
        weights = jnp.concatenate(self.weights).astype(x.dtype)
        return jax.tree.map(
            lambda *leaves: einsum("m,m...->...", weights, jnp.concatenate(leaves)), *terms
        )


@serializable("affine", "prior", "variances", origin="D", matrix="DD", unit="")
class AffinePrior(AbstractPrior):
    """A prior on the leading coordinates of `z = matrix (x - origin)`. The others are Gaussian.

    Attributes:
        prior: The prior on the leading coordinates. Its `sigma_range` is not checked.
        matrix: If `prior` has noise levels, an orthogonal matrix divided by `noise_scale`.
        noise_scale: The noise level in `x` that corresponds to a level of 1 in `z`.
        variances: The variances of the trailing coordinates, or `None` if there are none.
    """

    prior: AbstractPrior
    origin: Float[Array, " dim"]
    matrix: Float[Array, "dim dim"]
    noise_scale: Float[Array, ""] = serialized_field("unit")
    variances: Float[Array, " trailing"] | None

    sigma_range: ClassVar[tuple[float, float]] = FULL_SIGMA_RANGE
    shape = forward_attribute("origin.shape")
    has_log_density = forward_attribute("prior.has_log_density")

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        leading, z_sigma, trailing, variances = self._split_point(x, sigma)
        scores = self.prior.unchecked_score(leading, z_sigma), -trailing / variances
        return matmul(jnp.concatenate(scores), self.matrix.astype(x.dtype))

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        leading, z_sigma, trailing, variances = self._split_point(x, sigma)
        log_density = self.prior.unchecked_log_density(leading, z_sigma)
        return log_density - jnp.sum(trailing**2 / variances) / 2

    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        leading, z_sigma, _, variances = self._split_point(x, sigma)
        leading_rows, trailing_rows = jnp.split(self.matrix.astype(x.dtype), [len(leading)])
        hessian = self.prior.score_jacobian(leading, z_sigma)
        leading_term = matmul(leading_rows.T, matmul(hessian, leading_rows))
        return leading_term - matmul(trailing_rows.T / variances, trailing_rows)

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        leading, z_sigma, _, variances = self._split_point(x, sigma)
        leading_rows, trailing_rows = jnp.split(self.matrix.astype(x.dtype), [len(leading)])
        hessian = self.prior.score_jacobian(leading, z_sigma)
        trace = jnp.sum(hessian * matmul(leading_rows, leading_rows.T))
        return self.unchecked_score(x, sigma), trace - jnp.sum(trailing_rows.T**2 / variances)

    def _split_point(self, x: Array, sigma: Array) -> tuple[Array, Array, Array, Array]:
        """Return the leading `z` and its noise level, and the trailing `z` and its variances."""
        origin, matrix, scale = cast_floats((self.origin, self.matrix, self.noise_scale), x.dtype)
        variances = jnp.zeros(0, x.dtype) if self.variances is None else self.variances
        leading, trailing = jnp.split(matmul(matrix, x - origin), [x.size - len(variances)])
        z_sigma = sigma / scale
        return leading, z_sigma, trailing, variances.astype(x.dtype) + z_sigma**2


def ou_sigma(t: Float[ArrayLike, "*batch"]) -> Float[Array, "*batch"]:
    """Return the noise level that corresponds to time `t` of the Ornstein-Uhlenbeck process.

    The process is `X_t = m_t X_0 + sigma_t eps`, with `m_t = exp(-t)` and `sigma_t^2 = 1 - m_t^2`,
    so `X_t / m_t` has the level `sigma_t / m_t`. DSM at that level equals DSM at time `t`.
    """
    require_positive("t", t, or_zero=True)
    return jnp.sqrt(jnp.expm1(2 * as_inexact(t)))


def ou_score(
    prior: AbstractPrior, x: Float[ArrayLike, "*shape"], t: Float[ArrayLike, ""]
) -> Float[Array, "*shape"]:
    """Return the score at time `t` of the Ornstein-Uhlenbeck process that starts from `prior`.

    It is `s(x / m_t, sigma_t / m_t) / m_t`, in the notation of `ou_sigma` (eq. 16 of the
    score-matching paper).
    """
    x = prior.check_point(x)
    inverse_decay = jnp.exp(jnp.asarray(t, x.dtype))
    return inverse_decay * prior.score(inverse_decay * x, ou_sigma(t))
