"""Densities that combine several priors: a mixture, a product, and a target within an envelope."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import einsum, forward_attribute, matmul, soft_clip
from scorejax._types import Shape
from scorejax.priors.base import AbstractDensity, AbstractPrior
from scorejax.serialization.registry import serializable

# The amount by which the log ratio of an `EnvelopedDensity` can exceed its `limits`.
LOG_RATIO_MARGIN = 0.5
_PROPOSAL_BATCH_SIZE = 16


@serializable("average", "parts", weights="M")
class MixtureDensity(AbstractDensity):
    """A mixture of the normalized densities `parts`."""

    parts: tuple[AbstractPrior, ...]
    weights: Float[Array, " parts"]

    @property
    def shape(self) -> Shape | None:
        return self.parts[0].shape

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return jax.nn.logsumexp(self._compute_logits(x, sigma))

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return matmul(*self._evaluate_parts(x, sigma))

    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        responsibilities, scores = self._evaluate_parts(x, sigma)
        offsets = scores - matmul(responsibilities, scores)
        hessians = jnp.stack([part.score_jacobian(x, sigma) for part in self.parts])
        terms = hessians + offsets[:, :, None] * offsets[:, None]
        terms = jnp.where(responsibilities[:, None, None] > 0, terms, 0)
        return einsum("m,mij->ij", responsibilities, terms)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        part_key, key = jax.random.split(key)
        samples = [part.unchecked_sample(key, sigma).astype(sigma.dtype) for part in self.parts]
        return jnp.stack(samples)[jax.random.categorical(part_key, jnp.log(self.weights))]

    def _compute_logits(self, x: Array, sigma: Array) -> Array:
        log_densities = jnp.stack([part.unchecked_log_density(x, sigma) for part in self.parts])
        return jnp.log(self.weights.astype(x.dtype)) + log_densities

    def _evaluate_parts(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        """Return the responsibility and the score of each part at `x`."""
        responsibilities = jax.nn.softmax(self._compute_logits(x, sigma))
        scores = jnp.stack([part.unchecked_score(x, sigma) for part in self.parts])
        # Where the density of a part underflows, its score can overflow.
        return responsibilities, jnp.where(responsibilities[:, None] > 0, scores, 0)


@serializable("product", "parts", "columns")
class ProductDensity(AbstractDensity):
    """A product of the normalized densities `parts`, each on its own group of `columns`."""

    parts: tuple[AbstractPrior, ...]
    columns: tuple[tuple[int, ...], ...] = eqx.field(static=True)

    @property
    def shape(self) -> Shape:
        return (sum(map(len, self.columns)),)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        pairs = zip(self.parts, map(np.array, self.columns), strict=True)
        terms = [part.unchecked_log_density(x[columns], sigma) for part, columns in pairs]
        return jnp.stack(terms).sum()

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        pairs = zip(self.parts, jax.random.split(key, len(self.parts)), strict=True)
        sample = jnp.concatenate([part.unchecked_sample(key, sigma) for part, key in pairs])
        return sample[np.argsort(np.concatenate(self.columns))]


@serializable("enveloped", "target", "envelope", limits="E", log_constant="")
class EnvelopedDensity(AbstractDensity):
    """A density that is proportional to `target` where its ratio to `envelope` is within bounds.

    However a network in `target` extrapolates, there is no mode where `envelope` has no mass.
    Rejection sampling from `envelope` gives exact samples.

    Attributes:
        target: A prior with a log density, which need not be normalized.
        envelope: A normalized prior that can be sampled.
        limits: The lower and the upper value at which the log ratio starts to saturate.
        log_constant: The logarithm of the mean of the bounded ratio under `envelope`.
    """

    target: AbstractPrior
    envelope: AbstractPrior
    limits: Float[Array, " 2"]
    log_constant: Float[Array, ""]

    shape = forward_attribute("envelope.shape")

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        log_envelope, log_ratio = self._compute_log_factors(x, sigma)
        return log_envelope - self.log_constant.astype(x.dtype) + log_ratio

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        max_log_ratio = self.limits[1].astype(sigma.dtype) + LOG_RATIO_MARGIN

        def propose(key: PRNGKeyArray) -> tuple[Array, Array]:
            sample_key, acceptance_key = jax.random.split(key)
            x = self.envelope.unchecked_sample(sample_key, sigma)
            _, log_ratio = self._compute_log_factors(x, sigma)
            threshold = max_log_ratio - jax.random.exponential(acceptance_key, (), x.dtype)
            return x, ~(log_ratio < threshold)  # NaN is accepted, so that the loop terminates.

        def propose_batch(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            keys = jax.random.split(state[0], _PROPOSAL_BATCH_SIZE + 1)
            proposals, is_accepted = jax.vmap(propose)(keys[1:])
            return keys[0], proposals[is_accepted.argmax()], is_accepted.any()

        initial_state = key, jnp.zeros(self.shape, sigma.dtype), jnp.zeros((), bool)
        _, sample, _ = jax.lax.while_loop(lambda state: ~state[2], propose_batch, initial_state)
        return sample

    def _compute_log_factors(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        """Return the log density of `envelope`, and the bounded log ratio of `target` to it."""
        log_envelope = self.envelope.unchecked_log_density(x, sigma)
        log_ratio = self.target.unchecked_log_density(x, sigma) - log_envelope
        return log_envelope, soft_clip(log_ratio, self.limits.astype(x.dtype), LOG_RATIO_MARGIN)
