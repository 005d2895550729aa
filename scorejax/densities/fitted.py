"""The prior that `fit` and `fit_score` return."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import forward_attribute
from scorejax._types import TableLike
from scorejax.densities.bijectors import LinkBijector
from scorejax.priors.adapters import as_prior
from scorejax.priors.base import AbstractPrior, TracedSigma, decode_sigma
from scorejax.priors.labels import align_columns
from scorejax.serialization.registry import serializable

_TERMS = "model", "sigma_range", "has_log_density", "columns", "link", "traced_sigma"


@serializable("fitted_prior", *_TERMS, version=4, mean="D", covariance="DD")
class FittedPrior(AbstractPrior):
    """A fitted model, with its data's moments. Only `fit`'s arguments set its capabilities.

    Attributes:
        model: The combination of the estimators' models, or the only model if there is just one.
        mean: The mean of the data.
        covariance: The covariance of the data, with no added noise.
        columns: The names of the data's columns, if it has any. The entries of a pandas row or a
            dictionary are then matched by name.
        link: If a column is bounded, the bijector to the coordinates that NumPyro's samplers and
            guides use.
        traced_sigma: The noise levels, if `fit_score` received a traced `sigma`.
    """

    model: Any
    mean: Float[Array, " dim"]
    covariance: Float[Array, "dim dim"]
    sigma_range: tuple[float, float] = eqx.field(static=True)
    has_log_density: bool = eqx.field(static=True, default=False)
    columns: tuple[str, ...] | None = eqx.field(static=True, default=None)
    link: LinkBijector | None = None
    traced_sigma: TracedSigma | None = None

    shape = forward_attribute("mean.shape")
    score_jacobian = forward_attribute("_prior.score_jacobian")
    score_and_divergence = forward_attribute("_prior.score_and_divergence")

    @property
    def sigma_bounds(self) -> tuple[ArrayLike, ArrayLike]:
        return decode_sigma(self.sigma_range, self.traced_sigma)

    @property
    def is_normalized(self) -> bool:
        return self.has_log_density and self._prior.is_normalized

    @property
    def can_sample(self) -> bool:
        return self.is_normalized and self._prior.can_sample

    def as_array(self, x: TableLike, ndim: int = 0) -> Array:
        return super().as_array(align_columns(x, self.columns, ndim) if self.columns else x)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        return (self._prior if self.can_sample else super()).unchecked_sample(key, sigma)

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return self._prior.unchecked_score(x, sigma)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return (self._prior if self.has_log_density else super()).unchecked_log_density(x, sigma)

    @property
    def _prior(self) -> AbstractPrior:
        return as_prior(self.model, self.sigma_range, is_log_density=self.has_log_density)
