"""The objectives of `fit_score`, in a form that also scores any average of trained models."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._types import PyTree
from scorejax.priors.base import AbstractPrior, make_score_function
from scorejax.training.losses import compute_dsm_residuals, draw_levels


class AbstractObjective(eqx.Module):
    """A loss that is a convex function of predictions, which are affine in the log density.

    The predictions of an average of models are therefore the average of their predictions.
    """

    @abc.abstractmethod
    def predict(self, prior: AbstractPrior, batch: PyTree, key: PRNGKeyArray) -> PyTree:
        """Return the predictions for `batch`, as arrays with one row for each sample."""

    @abc.abstractmethod
    def compute_losses(self, predictions: PyTree) -> Float[Array, " batch"]:
        """Return the loss of each sample."""

    def __call__(self, prior: AbstractPrior, batch: PyTree, key: PRNGKeyArray) -> Array:
        return self.compute_losses(self.predict(prior, batch, key)).mean()


class ContrastiveObjective(AbstractObjective):
    """ISM by finite differences: conditional noise-contrastive estimation of an energy.

    A sample and several neighbors are drawn around a common center, and the loss is the cross
    entropy of identifying the sample by its log density (Ceylan and Gutmann, 2018). As the step
    tends to 0, the loss tends to the ISM loss, up to a constant and a factor. At any step it is
    consistent, unlike DSM. It also has a lower bound, unlike ISM, so it overfits less, and it needs
    no derivative of the energy.

    Attributes:
        step: The standard deviation of the points around the center, in whitened units.
        long_step: The step for a fraction of the samples. It compares the masses of nearby modes,
            and lowers the density between them.
        long_fraction: That fraction.
        num_neighbors: The number of neighbors. Their mirror images in the sample are a second set.
    """

    step: float = 0.22
    long_step: float = 1.0
    long_fraction: float = 0.125
    num_neighbors: int = 5

    def predict(self, prior: AbstractPrior, batch: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        size, dim = batch.shape
        normals = jax.random.normal(key, (self.num_neighbors + 2, size, dim), batch.dtype)
        is_long = jax.scipy.special.ndtr(normals[0, :, 0]) < self.long_fraction
        steps = jnp.where(is_long, self.long_step, self.step).astype(batch.dtype)
        offsets = steps[:, None] * (normals[1] + normals[2:])
        points = jnp.concatenate([batch[None], batch + offsets, batch - offsets]).reshape(-1, dim)
        zero = jnp.zeros((), batch.dtype)
        values = jax.vmap(prior.unchecked_log_density, (0, None))(points, zero).reshape(-1, size)
        return (values[1:] - values[0]).T.reshape(size, 2, -1), 1 / (steps * self.step)

    def compute_losses(self, predictions: tuple[Array, Array]) -> Array:
        log_ratios, weights = predictions
        log_ratios = jnp.pad(log_ratios, ((0, 0), (0, 0), (0, 1)))  # The sample's own ratio is 1.
        return weights * jax.nn.logsumexp(log_ratios, 2).mean(1)


class NoiseLevels(eqx.Module):
    """The log-uniform distribution of the noise level between `bounds`.

    Attributes:
        data_noise_std: The data's smallest standard deviation. A score has about the magnitude
            `1 / hypot(sigma, data_noise_std)`, whose inverse therefore balances the levels.
    """

    bounds: Float[Array, " 2"]
    data_noise_std: Float[Array, ""]

    def draw(self, key: PRNGKeyArray, batch: Array) -> tuple[Array, Array, Array]:
        """Return a level, standard normal noise and a factor on the score for each sample."""
        level_key, noise_key = jax.random.split(key)
        levels = draw_levels(level_key, self.bounds.astype(batch.dtype), batch.shape[:1])
        noise = jax.random.normal(noise_key, batch.shape, batch.dtype)
        return levels, noise, jnp.hypot(levels, self.data_noise_std.astype(batch.dtype))


class ImplicitObjective(AbstractObjective):
    """ISM with the exact divergence, on the data plus noise of the given `levels`, if any."""

    levels: NoiseLevels | None = None

    def predict(self, prior: AbstractPrior, batch: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
        evaluate = jax.vmap(prior.score_and_divergence)
        if self.levels is None:
            return evaluate(batch, jnp.zeros(len(batch), batch.dtype))
        sigmas, noise, factors = self.levels.draw(key, batch)
        scores, divergences = evaluate(batch + sigmas[:, None] * noise, sigmas)
        return factors[:, None] * scores, factors**2 * divergences

    def compute_losses(self, predictions: tuple[Array, Array]) -> Array:
        scores, divergences = predictions
        return jnp.sum(scores**2, 1) / 2 + divergences


class DenoisingObjective(AbstractObjective):
    """DSM with antithetic noise."""

    levels: NoiseLevels

    def predict(self, prior: AbstractPrior, batch: Array, key: PRNGKeyArray) -> Array:
        sigmas, noise, factors = self.levels.draw(key, batch)
        residuals = jax.vmap(eqx.Partial(compute_dsm_residuals, prior))(batch, sigmas, noise)
        return factors[:, None, None] * residuals

    def compute_losses(self, predictions: Array) -> Array:
        return jnp.sum(predictions**2, 2).mean(1)


class ExplicitObjective(AbstractObjective):
    """Regression on known scores. A batch is a pair of points and their scores."""

    def predict(self, prior: AbstractPrior, batch: tuple[Array, Array], key: PRNGKeyArray) -> Array:
        points, scores = batch
        return jax.vmap(make_score_function(prior, jnp.zeros((), points.dtype)))(points) - scores

    def compute_losses(self, predictions: Array) -> Array:
        return jnp.sum(predictions**2, 1)


def make_noisy_objective(name: str, levels: NoiseLevels) -> AbstractObjective:
    """Return the objective "ism" or "dsm" at these noise `levels`."""
    return ImplicitObjective(levels) if name == "ism" else DenoisingObjective(levels)
