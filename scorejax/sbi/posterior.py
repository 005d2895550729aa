"""The amortized posterior of a simulator's parameters, given one observation or several."""

import dataclasses
import warnings
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, forward_attribute, matmul, soft_clip
from scorejax._tracing import is_traced
from scorejax._types import TableLike
from scorejax.densities.bijectors import AbstractBijector, LinkBijector
from scorejax.densities.transformed import TransformedDensity
from scorejax.priors.base import AbstractEnergyPrior, AbstractPrior
from scorejax.priors.labels import align_columns
from scorejax.priors.named import NamedPrior, Site
from scorejax.sbi.features import FeatureMap, NoveltyDetector
from scorejax.sbi.mixture_density_network import ConditionalMixture
from scorejax.serialization.registry import serializable, serialized_field

_NUM_MOMENT_SAMPLES = 8192
_NUM_INITIAL_CANDIDATES = 256


@serializable("posterior", "core", "maps", "columns", "link", novelty="")
class Posterior(AbstractEnergyPrior):
    """The result of `Family.given` or `Family.given_all`, which is a prior on the parameters.

    Attributes:
        core: The distribution of the parameters after `maps`.
        maps: The bijectors that make the prior of each parameter standard normal.
        columns: The names of the parameters, or `None` if they have none.
        link: The map to a sampler's unconstrained coordinates, as in `FittedPrior`.
        novelty: An outlier score. Above 1, an observation is farther from the simulations than any
            of them is from the others, and this posterior is an extrapolation.
    """

    core: AbstractPrior
    maps: tuple[AbstractBijector, ...]
    columns: tuple[str, ...] | None = eqx.field(static=True)
    link: LinkBijector | None
    novelty: Float[Array, ""]

    sigma_range: ClassVar[tuple[float, float]] = (0.0, 0.0)
    shape = forward_attribute("core.shape")
    is_normalized = forward_attribute("core.is_normalized")
    can_sample = forward_attribute("core.can_sample")

    @property
    def mean(self) -> Float[Array, " dim"] | None:
        """The mean of 8192 samples, or `None` if the posterior cannot be sampled."""
        return self.moments()[0]

    @property
    def covariance(self) -> Float[Array, "dim dim"] | None:
        """The covariance of 8192 samples, or `None` if the posterior cannot be sampled."""
        return self.moments()[1]

    @property
    def model(self) -> TransformedDensity:
        """The density of the parameters, which is `core` under the inverse of `maps`."""
        return TransformedDensity(self.core, self.maps, self.shape or ())

    def moments(self) -> tuple[Array | None, Array | None]:
        return _estimate_moments(self) if self.can_sample else (None, None)

    def as_array(self, x: TableLike, ndim: int = 0) -> Array:
        return super().as_array(align_columns(x, self.columns, ndim) if self.columns else x)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return self.model.unchecked_log_density(x, sigma)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        return self.model.unchecked_sample(key, sigma)

    def initial_point(self, key: PRNGKeyArray, zero: Array, sigma: Array) -> Array:
        return self.model.from_base(self.core.initial_point(key, zero, sigma))


@eqx.filter_jit
def _estimate_moments(posterior: Posterior) -> tuple[Array, Array]:
    samples = jax.vmap(posterior.sample)(jax.random.split(jax.random.key(0), _NUM_MOMENT_SAMPLES))
    centered = samples - samples.mean(0)
    return samples.mean(0), matmul(centered.T, centered) / _NUM_MOMENT_SAMPLES


@serializable("pooled", "posteriors", "prior", limits="ED")
class PooledPosterior(AbstractEnergyPrior):
    """The product of `n` posteriors, divided by their prior to the power `n - 1`.

    Attributes:
        posteriors: The `n` posteriors, stacked along the first axis of each array.
        limits: The minimum and the maximum of each simulated parameter. The likelihood is unknown
            beyond them, and saturates there, so the product is always integrable.
    """

    posteriors: AbstractPrior
    prior: AbstractPrior
    limits: Float[Array, "2 dim"]

    sigma_range: ClassVar[tuple[float, float]] = (0.0, 0.0)
    shape = forward_attribute("prior.shape")

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        saturated = soft_clip(x, cast_floats(self.limits, x.dtype), 0.5)

        def evaluate(distribution: AbstractPrior) -> Array:
            return distribution.unchecked_log_density(saturated, sigma)

        log_likelihood_ratios = jax.vmap(evaluate)(self.posteriors) - evaluate(self.prior)
        return self.prior.unchecked_log_density(x, sigma) + log_likelihood_ratios.sum()

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        raise TypeError(
            "The posterior of several observations has no exact sampler. Use an MCMC kernel on "
            '`numpyro.sample("theta", ScorePrior(posterior))`.'
        )

    def initial_point(self, key: PRNGKeyArray, zero: Array, sigma: Array) -> Array:
        """Return the point of highest density among samples from the individual posteriors."""
        num_posteriors = len(jax.tree.leaves(self.posteriors)[0])

        def draw_sample(index: Array) -> Array:
            posterior = jax.tree.map(lambda array: array[index % num_posteriors], self.posteriors)
            return posterior.unchecked_sample(jax.random.fold_in(key, index), sigma)

        samples = jax.vmap(draw_sample)(jnp.arange(_NUM_INITIAL_CANDIDATES))
        return samples[jax.vmap(self.unchecked_log_density, (0, None))(samples, sigma).argmax()]


@serializable("family", "features", "neighbours", "conditional", "marginal", "sites", limits="ED")
class Family(eqx.Module):
    """The posterior of a simulator's parameters for any observation: `fit(key, theta, given=x)`.

    It is a linear regression with mixture density networks for its residual, trained by maximum
    likelihood (neural posterior estimation). Its methods are pure: jit them, or vmap them over
    observations. Each returns a `Posterior`, which is inside a `NamedPrior` if the parameters were
    fitted with `support` or `sites`.

    Examples:
        >>> theta, noise = jax.random.normal(key, (2, 2000, 1))
        >>> family, _ = sj.fit(key, theta, given=theta + noise)
        >>> round(float(family.given([2.0]).mean[0]), 1)
        1.0
    """

    feature_map: FeatureMap = serialized_field("features")
    novelty_detector: NoveltyDetector = serialized_field("neighbours")
    conditional: ConditionalMixture
    marginal: Posterior
    limits: Float[Array, "2 dim"]
    sites: tuple[Site, ...] | None

    __hash__ = AbstractPrior.__hash__
    __eq__ = AbstractPrior.__eq__

    @property
    def prior(self) -> Any:
        """The fitted distribution from which the simulations' parameters were sampled."""
        return self._attach_sites(self.marginal)

    def given(self, x: TableLike) -> Any:
        """Return the posterior for one observation `x`. It is normalized, and has exact samples.

        It warns if `x` is unlike any simulation. Under a JAX transformation it cannot warn, so read
        the posterior's `novelty`.
        """
        posterior = compute_posterior(self, self.feature_map(x))
        _warn_if_novel(posterior)
        return self._attach_sites(posterior)

    def given_all(self, observations: TableLike) -> Any:
        """Return the posterior for `n` independent `observations` of the same parameters, in rows.

        Its score is the sum of the scores of the `n` posteriors, minus `n - 1` times the prior's.
        Its density is unnormalized, so sample it with an MCMC kernel.
        """
        posterior = _compute_pooled_posterior(self, self.feature_map(observations, ndim=1))
        _warn_if_novel(posterior)
        return self._attach_sites(posterior)

    def _attach_sites(self, posterior: Posterior) -> Posterior | NamedPrior:
        return NamedPrior(posterior, self.sites) if self.sites else posterior


@eqx.filter_jit
def compute_posterior(family: Family, features: Float[Array, " features"]) -> Posterior:
    """Return the posterior of `family` for an observation with these `features`."""
    base = family.conditional(family.feature_map.saturate(features))
    novelty = family.novelty_detector.compute_novelty(features)
    return dataclasses.replace(family.marginal, core=base, novelty=novelty)


@eqx.filter_jit
def _compute_pooled_posterior(family: Family, features: Float[Array, "n features"]) -> Posterior:
    posteriors = jax.vmap(compute_posterior, (None, 0))(family, features)
    base = PooledPosterior(posteriors.core, family.marginal.core, family.limits)
    return dataclasses.replace(family.marginal, core=base, novelty=jnp.max(posteriors.novelty))


def _warn_if_novel(posterior: Posterior) -> None:
    if not is_traced(posterior.novelty) and posterior.novelty > 1:
        warnings.warn(
            f"An observation is unlike any simulation: its outlier score is "
            f"{float(posterior.novelty):.2f} times their maximum, so its posterior is an "
            "extrapolation. Check its units and the simulator, or widen the prior.",
            stacklevel=3,
        )
