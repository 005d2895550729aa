"""The estimator that extends a noise-free density to every noise level, by distillation."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from scorejax._arrays import to_device
from scorejax.fitting.batching import sample_prior
from scorejax.fitting.estimator import AbstractEstimator, Candidate, EmbeddedCandidate, Table
from scorejax.fitting.estimators.network import ModelEstimator
from scorejax.fitting.preprocessing import prepare_rows
from scorejax.fitting.selection import select_model
from scorejax.fitting.validation import read_table
from scorejax.networks.mlp import AbstractMLP, EnergyMLP, ScoreMLP
from scorejax.priors.base import FULL_SIGMA_RANGE
from scorejax.priors.wrappers import AffinePrior


@dataclass(frozen=True)
class _Settings:
    """The settings of distillation."""

    num_teacher_samples: int = 32_768
    num_held_out_teacher_samples: int = 1024
    min_teacher_gain_nats: float = 0.02  # Per row, over the Gaussian mixtures.


_SETTINGS = _Settings()


class TaughtEstimator(AbstractEstimator):
    """Distills a density that is defined only at `sigma=0` into a network for all noise levels.

    The network is trained by score matching on samples from that teacher density. There is no
    candidate if the table has no density, or if a Gaussian mixture fits it, since a mixture is
    exact at every noise level.

    Attributes:
        teachers: Estimators of normalized densities, among which held-out rows select.
        width: The number of units in each of the network's two hidden layers.
        max_columns: The estimator returns no candidate for a table with more columns.
    """

    teachers: tuple[AbstractEstimator, ...]
    name: str = "taught network"
    width: int = 128
    max_columns: int = 64

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        num_rows, dim = table.training.shape
        is_small = dim <= self.max_columns and num_rows <= _SETTINGS.num_teacher_samples // 2
        if not (table.has_noise and is_small):
            return None
        try:
            rows, num_held_out = prepare_rows(
                table.new_rng(), read_table(table.training, 0).rows, 0
            )
        except ValueError:  # The table has no density at `sigma=0`.
            return None
        noiseless = replace(table, rows=rows, num_held_out=num_held_out, sigma_range=(0.0, 0.0))
        for teacher in self.teachers:
            noiseless.ask(key, teacher)
        margin = 2 * _SETTINGS.min_teacher_gain_nats * len(noiseless.training)
        best = min(
            noiseless.candidates.values(),
            key=lambda c: c.selection_score + (0 if isinstance(c, EmbeddedCandidate) else margin),
            default=None,
        )
        if best is None or isinstance(best, EmbeddedCandidate):
            return None

        num_held_out = _SETTINGS.num_held_out_teacher_samples
        num_samples = _SETTINGS.num_teacher_samples + num_held_out
        samples = sample_prior(key, select_model(key, noiseless).model, num_samples)
        # The most extreme samples from a heavy tail would destabilize the training.
        samples = samples[np.all(abs(samples - np.median(rows, 0)) < 2 * np.ptp(rows, axis=0), 1)]
        low, high = table.sigma_range
        origin = rows.mean(0)
        scale = np.sqrt(rows.var(0).mean() + low**2)
        synthetic = replace(
            table,
            rows=(samples - origin) / scale,
            num_held_out=num_held_out,
            sigma_range=(low / scale, high / scale),
        )
        model_key, key = jax.random.split(key)
        model_type = EnergyMLP if table.log_density else ScoreMLP
        network = _initialize_axis_aligned_network(model_key, model_type, dim, self.width)
        trained = ModelEstimator(model=network)(key, synthetic)
        affine_fields = map(to_device, (origin, np.eye(dim) / scale, scale))
        return Candidate(
            model=AffinePrior(synthetic.as_prior(trained.model), *affine_fields, None),
            selection_score=-np.inf,
            training=trained.training,
            description=f"{trained.description} on samples from {best.description}",
        )


@eqx.filter_jit
def _initialize_axis_aligned_network(
    key: PRNGKeyArray, model_type: Callable[..., AbstractMLP], dim: int, width: int
) -> AbstractMLP:
    """Return a model whose first-layer units each start on one column.

    From a random direction in many dimensions, few units would converge to a single column.
    """
    model_key, sign_key, bias_key = jax.random.split(key, 3)
    model = model_type(dim, width, key=model_key, sigma=FULL_SIGMA_RANGE)
    axes = jax.nn.one_hot(np.arange(width) % dim, dim + 2)
    weight = model.network.weights[0] / 2 + axes * jax.random.rademacher(
        sign_key, (width, 1), float
    )
    bias = jax.random.normal(bias_key, (width,)) / 2
    return eqx.tree_at(lambda m: (m.network.weights[0], m.network.biases[0]), model, (weight, bias))
