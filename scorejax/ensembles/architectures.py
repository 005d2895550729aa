"""The models that `fit_score` trains by default, and their settings.

The settings were tuned on the dense tasks in benchmarks/fitting, for 4000 rows.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray

from scorejax._arrays import to_device
from scorejax.ensembles.objectives import (
    AbstractObjective,
    ContrastiveObjective,
    ExplicitObjective,
    ImplicitObjective,
)
from scorejax.ensembles.rounds import Architecture
from scorejax.networks.energies import GatedEnergy, ProductOfExperts, SumOfSquaresEnergy
from scorejax.networks.mlp import AbstractMLP, EnergyMLP, ScoreMLP
from scorejax.priors.base import FULL_SIGMA_RANGE, AbstractPrior

_REFERENCE_ROWS = 4000
_DECAY_EXPONENT = 0.6  # The weight decay falls with this power of the number of rows.


class NetworkSize(NamedTuple):
    """The width and the depth of a `SumOfSquaresEnergy` or an MLP, or `None` for the default."""

    width: int | None = None
    depth: int | None = None

    def resolve(self, dim: int, min_width: int, default_depth: int) -> tuple[int, int]:
        """Return the width and the depth. The default width grows with `dim`."""
        return self.width or int(np.clip(2 * dim, min_width, 128)), self.depth or default_depth


def make_energy_architectures(
    num_rows: int, dim: int, size: NetworkSize
) -> tuple[Architecture, ...]:
    """Return the three energies that compete on samples with no added noise."""
    contrastive = ContrastiveObjective()
    squares = Architecture(
        name="sum of squares",
        init=eqx.Partial(_init_squares, dim, size.resolve(dim, 32, 4)),
        objective=contrastive,
        preconditioner="muon",
        learning_rate=to_device(0.02),
        weight_decays=_scale_decays([0.1, 0.2, 0.4], num_rows),
        variants=to_device(np.zeros(3)),
        num_steps=_scale_steps(3000, num_rows),
        batch_size=64,
    )
    experts = Architecture(
        name="experts",
        init=eqx.Partial(_init_experts, dim),
        objective=ImplicitObjective(),
        preconditioner="adam",
        learning_rate=to_device(0.05),
        weight_decays=_scale_decays([0.05, 0.1], num_rows),
        variants=to_device(np.zeros(2)),
        num_steps=_scale_steps(2000, num_rows),
        batch_size=128,
    )
    gated = Architecture(
        name="gated",
        init=eqx.Partial(_init_gated, dim),
        objective=contrastive,
        preconditioner="adam",
        learning_rate=to_device(0.04),
        weight_decays=_scale_decays([0.14, 0.22], num_rows),
        variants=to_device([0.0, 1.0]),
        num_steps=_scale_steps(3000, num_rows),
        batch_size=64,
    )
    return squares, experts, gated


def make_regression_architectures(
    num_rows: int, dim: int, size: NetworkSize
) -> tuple[Architecture, ...]:
    """Return the two energies that compete on known scores, which need little regularization."""
    squares = Architecture(
        name="sum of squares",
        init=eqx.Partial(_init_squares, dim, size.resolve(dim, 48, 4)),
        objective=ExplicitObjective(),
        preconditioner="muon",
        learning_rate=to_device(0.02),
        weight_decays=_scale_decays([0.02], num_rows),
        variants=to_device([0.0]),
        num_steps=_scale_steps(5000, num_rows),
        batch_size=128,
    )
    experts = Architecture(
        name="experts",
        init=eqx.Partial(_init_experts, dim),
        objective=ExplicitObjective(),
        preconditioner="adam",
        learning_rate=to_device(0.03),
        weight_decays=_scale_decays([0.01], num_rows),
        variants=to_device([0.0]),
        num_steps=_scale_steps(4000, num_rows),
        batch_size=128,
    )
    return squares, experts


def make_mlp_architecture(
    num_rows: int,
    dim: int,
    size: NetworkSize,
    objective: AbstractObjective,
    log_density: bool,
    noise_std: ArrayLike,
) -> Architecture:
    """Return the paper's network for data with added noise, whose own noise is `noise_std`."""
    model_type = EnergyMLP if log_density else ScoreMLP
    return Architecture(
        name="mlp",
        init=eqx.Partial(_init_mlp, dim, size.resolve(dim, 64, 2), model_type, noise_std),
        objective=objective,
        preconditioner="adam",
        learning_rate=to_device(0.01),
        weight_decays=to_device([choose_mlp_decay(num_rows)]),
        variants=to_device([0.0]),
        num_steps=count_mlp_steps(num_rows),
        batch_size=128,
    )


def make_user_architecture(
    num_rows: int, model: AbstractPrior, objective: AbstractObjective
) -> Architecture:
    """Return the settings for a user's `model`, from whose weights every member starts."""
    return Architecture(
        name="model",
        init=eqx.Partial(_get_model, model),
        objective=objective,
        preconditioner="adam",
        learning_rate=to_device(0.01),
        weight_decays=_scale_decays([0.03, 0.3], num_rows),
        variants=to_device(np.zeros(2)),
        num_steps=_scale_steps(3000, num_rows),
        batch_size=128,
    )


def count_mlp_steps(num_rows: int) -> int:
    """Return the default number of training steps of a `ScoreMLP`."""
    return 1000 * int(np.clip(round(num_rows**0.5 / 20), 1, 40))


def choose_mlp_decay(num_rows: int) -> float:
    """Return the default weight decay of a `ScoreMLP`."""
    return min(500 / num_rows, 1.0)


def _scale_decays(decays: list[float], num_rows: int) -> Array:
    return to_device(np.multiply(decays, (_REFERENCE_ROWS / num_rows) ** _DECAY_EXPONENT))


def _scale_steps(num_steps: int, num_rows: int) -> int:
    """Scale `num_steps` by the root of the number of rows, to a multiple of 500."""
    return 500 * round(num_steps / 500 * np.clip(math.sqrt(num_rows / _REFERENCE_ROWS), 0.5, 3))


def _init_squares(dim: int, size: tuple[int, int], key: PRNGKeyArray, _: Array) -> AbstractPrior:
    return SumOfSquaresEnergy(dim, *size, key=key)


def _init_experts(dim: int, key: PRNGKeyArray, _: Array) -> AbstractPrior:
    return ProductOfExperts(dim, 16 * math.ceil(dim / 16), key=key)


def _init_gated(dim: int, key: PRNGKeyArray, gating: Array) -> AbstractPrior:
    return GatedEnergy(dim, key=key, gating=gating)


def _init_mlp(
    dim: int,
    size: tuple[int, int],
    model_type: Callable[..., AbstractMLP],
    noise_std: Array,
    key: PRNGKeyArray,
    _: Array,
) -> AbstractPrior:
    """Return a network that accepts every noise level, and starts as a Gaussian."""
    model = model_type(dim, *size, key=key, sigma=FULL_SIGMA_RANGE, noise_std=noise_std)
    return eqx.tree_at(lambda model: model.network.weights[-1], model, replace_fn=jnp.zeros_like)


def _get_model(model: AbstractPrior, key: PRNGKeyArray, _: Array) -> AbstractPrior:
    return model
