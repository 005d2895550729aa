"""The whitened training task for a table, and the map of its result back to the data."""

import dataclasses
import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import matmul, to_device
from scorejax._checks import (
    raise_if,
    require_shape,
)
from scorejax._tracing import jit_small, update_if
from scorejax._types import PyTree
from scorejax.densities.bijectors import AffineBijector
from scorejax.densities.normalized import NormalizedEnergy, normalize_energy
from scorejax.densities.transformed import TransformedDensity
from scorejax.ensembles import architectures
from scorejax.ensembles.architectures import NetworkSize
from scorejax.ensembles.classifier import init_classifier, train_classifier
from scorejax.ensembles.objectives import (
    ContrastiveObjective,
    ExplicitObjective,
    ImplicitObjective,
    NoiseLevels,
    make_noisy_objective,
)
from scorejax.ensembles.rounds import (
    Architecture,
    Task,
)
from scorejax.priors.base import AbstractPrior
from scorejax.priors.wrappers import AffinePrior, BlendedPrior

# float32 resolves a direction whose standard deviation is this fraction of the largest.
_MIN_RELATIVE_STD = 1e-5


class Whitening(NamedTuple):
    """The data's moments, and the map to the coordinates in which the networks are trained.

    Attributes:
        noise_scale: With added noise, the map is a division by this, so the noise stays isotropic.
    """

    mean: Float[Array, " dim"]
    covariance: Float[Array, "dim dim"]
    bijector: AffineBijector
    noise_scale: Float[Array, ""]

    def wrap(self, prior: AbstractPrior) -> AffinePrior:
        """Convert a `prior` on whitened points to the data's coordinates."""
        return AffinePrior(prior, self.mean, self.bijector.matrix, self.noise_scale, None)

    def normalize(
        self, key: PRNGKeyArray, energy: AbstractPrior, rows: Float[Array, "rows dim"]
    ) -> TransformedDensity:
        """Convert an `energy` on whitened points to a normalized density of the shuffled `rows`.

        A score barely depends on the masses of separated modes. So if a classifier tells the
        energy's samples from `rows`, its logit is added to the energy, which corrects those masses.
        """
        sampler_key, classifier_key = jax.random.split(key)
        dim = len(self.mean)

        def normalize(classifier: AbstractPrior) -> NormalizedEnergy:
            product = BlendedPrior(
                (energy, classifier), to_device([0.0]), to_device([[1.0], [1.0]])
            )
            return normalize_energy(sampler_key, product, dim)

        density = normalize(init_classifier(classifier_key, dim))
        points = matmul(rows - self.mean, self.bijector.matrix.T)
        classifier, is_significant = train_classifier(classifier_key, points, density.particles)
        arrays, static = eqx.partition(density, eqx.is_array)
        arrays = update_if(
            is_significant, lambda: eqx.filter(normalize(classifier), eqx.is_array), arrays
        )
        return TransformedDensity(eqx.combine(arrays, static), (self.bijector,), self.mean.shape)


def make_task(
    key: PRNGKeyArray,
    rows: Float[Array, "rows dim"],
    num_held_out: int,
    *,
    scores: Float[Array, "rows dim"] | None = None,
    bounds: Float[Array, " 2"] | None = None,
    objective: str = "ism",
    log_density: bool = False,
    model: AbstractPrior | None = None,
    size: NetworkSize = NetworkSize(),  # noqa: B008
    noise_std: float | None = None,
    mesh: Mesh | None = None,
) -> tuple[Task, Whitening]:
    """Whiten the shuffled `rows`, and choose the architectures and the objective for them.

    `bounds` are the lowest and highest level of the added noise, if there is any. `noise_std` is
    the data's own noise, and defaults to its smallest standard deviation in any direction.
    """
    num_rows, dim = rows.shape
    whitening, data, levels, is_singular = _whiten(rows, scores, bounds)
    data = raise_if(
        data,
        is_singular,
        "data has no density, because a column is constant or a linear function of the others. "
        "Drop that column, or pass a sigma above 0.",
    )
    if levels is not None:
        if noise_std is not None:
            levels = NoiseLevels(levels.bounds, noise_std / whitening.noise_scale)
        comparison = make_noisy_objective(objective, levels)
        arguments = comparison, log_density, levels.data_noise_std
        defaults = (architectures.make_mlp_architecture(num_rows, dim, size, *arguments),)
    elif scores is not None:
        comparison = ExplicitObjective()
        defaults = architectures.make_regression_architectures(num_rows, dim, size)
    else:
        is_energy = model is None or model.has_log_density
        comparison = ContrastiveObjective() if is_energy else ImplicitObjective()
        defaults = architectures.make_energy_architectures(num_rows, dim, size)
    if model is not None:
        defaults = (architectures.make_user_architecture(num_rows, model, comparison),)
    # Added noise and known scores overfit little, so they gain little from more members.
    num_picks = 8 if levels is None and scores is None and model is None else 2
    return Task(key, data, defaults, comparison, num_picks, num_held_out, mesh), whitening


def override_settings(
    task: Task,
    num_steps: int | None,
    learning_rate: ArrayLike | None = None,
    weight_decay: ArrayLike | None = None,
    num_picks: int | None = None,
) -> Task:
    """Return `task` with each of these settings that is not `None`."""

    def override(architecture: Architecture) -> Architecture:
        settings = {"num_steps": num_steps or architecture.num_steps}
        if learning_rate is not None:
            require_shape("learning_rate", learning_rate, ())
            settings["learning_rate"] = to_device(learning_rate)
        if weight_decay is not None:
            require_shape("weight_decay", weight_decay, (), (None,))
            decays = to_device(weight_decay).reshape(-1)
            settings["weight_decays"] = decays
            # The last variant is the most general, so a single weight decay is paired with it.
            settings["variants"] = jnp.resize(architecture.variants[::-1], decays.shape)
        return dataclasses.replace(architecture, **settings)

    overridden = tuple(map(override, task.architectures))
    return dataclasses.replace(
        task, architectures=overridden, num_picks=num_picks or task.num_picks
    )


@jit_small
def _whiten(
    rows: Array, scores: Array | None, bounds: Array | None
) -> tuple[Whitening, PyTree, NoiseLevels | None, Array]:
    """Return the whitening, the whitened data and levels, and whether the data has no density."""
    num_rows, dim = rows.shape
    mean = rows.mean(0)
    centered = rows - mean
    covariance = matmul(centered.T, centered) / (num_rows - 1)
    stds = jnp.sqrt(jnp.diag(covariance))
    if bounds is None:
        # The symmetric root of the correlation matrix keeps each coordinate close to its column.
        # An SVD of the rows resolves thinner directions than the covariance would.
        _, singular_values, axes = jnp.linalg.svd(centered / stds, full_matrices=False)
        roots = singular_values / math.sqrt(num_rows - 1)
        matrix = matmul(axes.T / roots, axes) / stds
        inverse = stds[:, None] * matmul(axes.T * roots, axes)
        log_determinant = -jnp.log(roots).sum() - jnp.log(stds).sum()
        scale = jnp.ones(())
        levels = None
        is_singular = ~(roots.min() > _MIN_RELATIVE_STD * roots.max()) | (num_rows <= dim)
    else:
        scale = jnp.sqrt(jnp.mean(stds**2) + bounds[0] ** 2)
        matrix = jnp.eye(dim) / scale
        inverse = jnp.eye(dim) * scale
        log_determinant = -dim * jnp.log(scale)
        min_variance = jnp.maximum(jnp.linalg.eigvalsh(covariance)[0], bounds[0] ** 2)
        levels = NoiseLevels(bounds / scale, jnp.sqrt(min_variance) / scale)
        is_singular = jnp.array(False)
    bijector = AffineBijector(mean, matrix, inverse, log_determinant)
    points = matmul(centered, matrix.T)
    data = points if scores is None else (points, matmul(scores, inverse))
    return Whitening(mean, covariance, bijector, scale), data, levels, is_singular
