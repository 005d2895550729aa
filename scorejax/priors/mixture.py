"""Gaussian mixtures, which are exact at every noise level."""

import math
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import as_inexact, cast_floats, einsum, matmul
from scorejax._checks import require, require_shape
from scorejax._tracing import is_traced
from scorejax._types import Shape
from scorejax.priors.base import FULL_SIGMA_RANGE, AbstractEnergyPrior
from scorejax.priors.blocks import vmap_in_blocks
from scorejax.serialization.registry import serializable, serialized_field

_SYMMETRY_TOLERANCE = 1e-3  # In units of correlation.


class AbstractExactPrior(AbstractEnergyPrior):
    """A prior with a normalized density and exact samples at every noise level."""

    sigma_range: ClassVar[tuple[float, float]] = FULL_SIGMA_RANGE
    is_normalized = True
    can_sample = True


@serializable("gaussian_mixture", version=2, weights="K", means="KD", factors="KDD")
class GaussianMixture(AbstractExactPrior):
    """A mixture of `K` Gaussians in `D` dimensions. Noise adds `sigma^2 I` to each covariance.

    It stores Cholesky factors, whose accuracy does not depend on the scales of the columns, and
    whose gradients exist at every covariance. It remains a valid mixture under `train`: only the
    lower triangle of each factor is used, and the absolute values of the weights are normalized.

    Args:
        weights: Shape `(K,)`. They are normalized to sum to one.
        means: Shape `(K, D)`.
        covariances: Shape `(K, D, D)`, symmetric and positive definite.

    Examples:
        >>> prior = sj.GaussianMixture([1, 1], [[-2.0], [2.0]], [[[1.0]], [[1.0]]])
        >>> prior.score([0.0]).tolist(), prior.covariance.tolist()
        ([0.0], [[5.0]])
    """

    weights: Float[Array, " components"]
    means: Float[Array, "components dim"]
    factors: Float[Array, "components dim dim"]

    def __init__(
        self,
        weights: Float[ArrayLike, " components"] | Sequence,
        means: Float[ArrayLike, "components dim"] | Sequence,
        covariances: Float[ArrayLike, "components dim dim"] | Sequence,
    ) -> None:
        self.means = as_inexact(means)
        weights = jnp.asarray(weights, self.means.dtype)
        covariances = jnp.asarray(covariances, self.means.dtype)
        require_shape("means", self.means, (None, None), remedy="Pass one row for each component.")
        require_shape("weights", weights, self.means.shape[:1])
        require_shape("covariances", covariances, (*self.means.shape, *self.shape))
        require("means", self.means, np.isfinite, "finite")
        self.weights = weights / weights.sum()
        self.factors = jnp.linalg.cholesky(covariances)
        if not is_traced((self.weights, self.means, self.factors)):
            _check_parameters(*map(np.asarray, (weights, covariances, self.factors)))

    @property
    def shape(self) -> Shape:
        return self.means.shape[-1:]

    @property
    def covariances(self) -> Float[Array, "components dim dim"]:
        """The covariance of each component."""
        return matmul(jnp.tril(self.factors), jnp.tril(self.factors).mT)

    @property
    def mean(self) -> Float[Array, " dim"]:
        """The mean of the mixture."""
        return matmul(self._probabilities, self.means)

    @property
    def covariance(self) -> Float[Array, "dim dim"]:
        """The covariance of the mixture, at `sigma = 0`."""
        offsets = self.means - self.mean
        moments = self.covariances + offsets[:, :, None] * offsets[:, None, :]
        return einsum("k,kij->ij", self._probabilities, moments)

    @property
    def _probabilities(self) -> Array:
        return jnp.abs(self.weights) / jnp.abs(self.weights).sum()

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        model = cast_floats(self, x.dtype)
        noisy = model.covariances + sigma**2 * jnp.eye(x.size, dtype=x.dtype)
        factors = jax.lax.cond(sigma > 0, lambda: jnp.linalg.cholesky(noisy), lambda: model.factors)
        whitened = solve_triangular(factors, (x - model.means)[..., None], lower=True)[..., 0]
        terms = whitened**2 + 2 * jnp.log(jnp.abs(jnp.diagonal(factors, axis1=1, axis2=2)))
        logits = jnp.log(model._probabilities) - terms.sum(-1) / 2
        return jax.nn.logsumexp(logits) - x.size * math.log(2 * math.pi) / 2

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        component_key, noise_key = jax.random.split(key)
        index = jax.random.categorical(component_key, jnp.log(self._probabilities))
        whitened, noise = jax.random.normal(noise_key, (2, *self.shape), self.means.dtype)
        clean = self.means[index] + matmul(jnp.tril(self.factors[index]), whitened)
        return clean + sigma.astype(noise.dtype) * noise


@serializable("principal_mixture", weights="K", axes="DDK", centres="DK", variances="DK")
class PrincipalMixture(AbstractEnergyPrior):
    """An unnormalized Gaussian mixture that stores the eigendecomposition of each covariance.

    Unlike `GaussianMixture`, it needs no factorization when the noise level changes, which suits
    hundreds of components, but it has no gradient in a covariance. Components are on the last axis.

    Attributes:
        axes: `axes[:, j, k]` is eigenvector `j` of component `k`.
        centers: The mean of each component, in the basis of its eigenvectors.
        variances: The eigenvalues of each component.
    """

    weights: Float[Array, " components"]
    axes: Float[Array, "dim dim components"]
    centers: Float[Array, "dim components"] = serialized_field("centres")
    variances: Float[Array, "dim components"]

    sigma_range: ClassVar[tuple[float, float]] = FULL_SIGMA_RANGE

    @property
    def shape(self) -> Shape:
        return self.axes.shape[:1]

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        logits, _, _ = self._evaluate_components(x, sigma)
        return jax.nn.logsumexp(logits)

    @vmap_in_blocks
    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return self.score_and_divergence(x, sigma)[0]

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        logits, scores, precisions = self._evaluate_components(x, sigma)
        responsibilities = jax.nn.softmax(logits)
        score = einsum("ijk,jk->i", self.axes.astype(x.dtype), responsibilities * scores)
        return score, jnp.sum(responsibilities * (scores**2 - precisions)) - jnp.sum(score**2)

    @vmap_in_blocks
    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        """Return the covariance of the components' scores, minus their mean precision matrix."""
        logits, scores, precisions = self._evaluate_components(x, sigma)
        responsibilities = jax.nn.softmax(logits)
        axes = self.axes.astype(x.dtype)
        scores = einsum("ijk,jk->ik", axes, scores)
        offsets = scores - matmul(scores, responsibilities)[:, None]
        mean_precision = matmul(einsum("ijk,ljk->ilk", axes * precisions, axes), responsibilities)
        return matmul(offsets * responsibilities, offsets.T) - mean_precision

    def _evaluate_components(self, x: Array, sigma: Array) -> tuple[Array, Array, Array]:
        """Return each component's weighted log density, and its score and precisions by axis."""
        model = cast_floats(self, x.dtype)
        offsets = model.centers - einsum("i,ijk->jk", x, model.axes)
        precisions = 1 / (model.variances + sigma**2)
        log_peaks = jnp.log(model.weights) + jnp.log(precisions).sum(0) / 2
        scores = precisions * offsets
        return log_peaks - jnp.sum(scores * offsets, 0) / 2, scores, precisions


@serializable("normalized_mixture", weights="K", axes="DDK", centres="DK", variances="DK")
class NormalizedMixture(PrincipalMixture, AbstractExactPrior):
    """A `PrincipalMixture` whose weights sum to one, with a normalized density and samples."""

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return super().unchecked_log_density(x, sigma) - x.size * math.log(2 * math.pi) / 2

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        model = cast_floats(self, sigma.dtype)
        component_key, noise_key = jax.random.split(key)
        index = jax.random.choice(component_key, len(model.weights), p=model.weights)
        noise = jax.random.normal(noise_key, self.shape, sigma.dtype)
        stds = jnp.sqrt(model.variances[:, index] + sigma**2)
        return matmul(model.axes[..., index], model.centers[:, index] + stds * noise)


def _check_parameters(weights: np.ndarray, covariances: np.ndarray, factors: np.ndarray) -> None:
    """Raise `ValueError` unless `weights` and `covariances`, with Cholesky `factors`, are valid."""
    if not (np.isfinite(weights).all() and (weights >= 0).all() and weights.any()):
        raise ValueError(f"weights must be finite, at least 0 and not all 0, but are {weights}.")
    for index, (covariance, factor) in enumerate(zip(covariances, factors, strict=True)):
        if not np.isfinite(factor).all():
            raise ValueError(
                f"covariances[{index}] must be finite and positive definite, but is not, in "
                f"{factor.dtype}. If it is singular, add a small multiple of the identity."
            )
        stds = np.sqrt(covariance.diagonal())
        asymmetry = np.abs(covariance - covariance.T)
        if (asymmetry > _SYMMETRY_TOLERANCE * np.outer(stds, stds)).any():
            raise ValueError(
                f"covariances[{index}] must be symmetric, but differs from its transpose by "
                f"{asymmetry.max():g}. For a factor L, pass L @ L.T."
            )
