"""Maximum-likelihood training of a ridge regression, and of networks for its residuals."""

import dataclasses
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import make_numpy_rng, to_device
from scorejax._types import PyTree
from scorejax.densities.bijectors import AffineBijector
from scorejax.fitting.batching import floor_non_finite, map_rows
from scorejax.sbi.mixture_density_network import ConditionalMixture, MixtureDensityNetwork
from scorejax.training.early_stopping import StoppingCriterion
from scorejax.training.optimizers import (
    create_adamw,
    create_trapezoidal_schedule,
    track_parameter_average,
)
from scorejax.training.train import train

_STEPS_PER_EVALUATION = 50  # This is also the length of the warm-up.
_MAX_GRADIENT_NORM = 5.0
_PARAMETER_AVERAGE_DECAY = 0.98
_RIDGE_PENALTIES_PER_ROW = np.geomspace(1e-8, 1e3, 23)
# A likelihood is less noisy than the ISM loss, so every change in it counts.
_CRITERION = StoppingCriterion(improvement_z=0.0, stall_z=0.0)
_update_stopping = jax.jit(_CRITERION.update)


class Pairs(NamedTuple):
    """The inputs and the targets of a regression."""

    inputs: Float[np.ndarray, "rows input_dim"]
    targets: Float[np.ndarray, "rows dim"]

    def select_rows(self, indices: slice | np.ndarray) -> Pairs:
        """Return the pairs at `indices`."""
        return Pairs(self.inputs[indices], self.targets[indices])


class RidgeRegression(NamedTuple):
    """A linear regression, whose whitened residuals the networks model.

    Attributes:
        residuals: The inputs of the regression, with their whitened leave-one-out residuals.
    """

    coefficients: Float[np.ndarray, "dim input_dim"]
    whitening: AffineBijector
    residuals: Pairs

    def compute_residuals(self, pairs: Pairs) -> Pairs:
        """Return the inputs of new `pairs`, with their whitened residuals."""
        offsets = (
            pairs.targets - pairs.inputs @ self.coefficients.T - np.asarray(self.whitening.origin)
        )
        return Pairs(pairs.inputs, offsets @ np.asarray(self.whitening.matrix).T)

    def build_conditional(
        self, networks: Sequence[MixtureDensityNetwork], weights: Float[np.ndarray, " networks"]
    ) -> ConditionalMixture:
        """Return the distribution of the targets, with the weighted `networks` as its residual."""
        is_used = weights > 0
        used_networks = tuple(compress(networks, is_used))
        coefficients = to_device(self.coefficients)
        return ConditionalMixture(
            coefficients, self.whitening, used_networks, to_device(weights[is_used])
        )


def fit_ridge_regression(pairs: Pairs) -> RidgeRegression:
    """Fit a ridge regression, with the penalty that minimizes the leave-one-out residuals.

    Their size is the determinant of their covariance.
    """
    inputs, targets = pairs
    num_rows, dim = targets.shape
    centered = targets - targets.mean(0)
    left, singular_values, right = np.linalg.svd(inputs - inputs.mean(0), full_matrices=False)
    projections = left.T @ centered
    left_squared = left**2

    def solve(penalty: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        gains = singular_values / (singular_values**2 + penalty * num_rows)
        shrinkage = gains * singular_values
        one_minus_leverages = np.maximum(1 - 1 / num_rows - left_squared @ shrinkage, 1e-9)
        residuals = centered - left @ (shrinkage[:, None] * projections)
        residuals /= one_minus_leverages[:, None]
        covariance = residuals.T @ residuals / num_rows + 1e-8 * np.eye(dim)
        return covariance, (projections.T * gains) @ right, residuals

    covariance, coefficients, residuals = min(
        map(solve, _RIDGE_PENALTIES_PER_ROW), key=lambda solution: np.linalg.slogdet(solution[0])[1]
    )
    matrix = np.linalg.inv(np.linalg.cholesky(covariance))
    whitening = AffineBijector.from_matrix(targets.mean(0) - coefficients @ inputs.mean(0), matrix)
    return RidgeRegression(coefficients, whitening, Pairs(inputs, residuals @ matrix.T))


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The settings of one run of `train_network`.

    Attributes:
        max_stall_fraction: Training ends once this fraction of its steps has passed with no
            improvement on the held-out rows.
    """

    learning_rate: float
    weight_decay: float
    batch_size: int
    max_stall_fraction: float


def train_network(
    key: PRNGKeyArray,
    network: MixtureDensityNetwork,
    training: Pairs,
    held_out: Pairs,
    config: TrainingConfig,
    num_steps: int,
    mesh: Mesh | None,
) -> MixtureDensityNetwork:
    """Train `network`, and return the average of its parameters with the lowest held-out loss.

    If no average improves on `network`, it is returned unchanged. Unlike in
    `train_with_early_stopping`, the rows are sampled on the host and `num_steps` is traced, so that
    one compiled program serves every stage of a fit and every number of simulations.
    """

    def evaluate(network: MixtureDensityNetwork) -> Array:
        return to_device(-compute_log_likelihoods(network, held_out))

    rng = make_numpy_rng(key)
    hyperparameters = to_device([num_steps, config.learning_rate, config.weight_decay])
    optimizer_state = init_optimizer(hyperparameters, network)
    stopping = _CRITERION.init(evaluate(network))
    best_network = network
    max_stall_steps = config.max_stall_fraction * num_steps
    rows_per_interval = 2 * _STEPS_PER_EVALUATION * config.batch_size
    for step in range(0, num_steps, _STEPS_PER_EVALUATION):
        rows = training.select_rows(rng.integers(len(training.inputs), size=rows_per_interval))
        network, optimizer_state = train_interval(
            key,
            hyperparameters,
            network,
            optimizer_state,
            jax.tree.map(to_device, rows),
            to_device(step, int),
            config.batch_size,
            mesh,
        )
        average_network = optimizer_state[-1]
        stopping, is_best = _update_stopping(stopping, evaluate(average_network))
        if is_best:
            best_network = average_network
        if min(step, _STEPS_PER_EVALUATION * int(stopping.stall_count)) > max_stall_steps:
            break
    return best_network


def compute_log_likelihoods(
    network: MixtureDensityNetwork, pairs: Pairs
) -> Float[np.ndarray, " rows"]:
    """Return `log p(target | input)` under `network` for each row of `pairs`."""
    rows = np.hstack(pairs)
    return floor_non_finite(map_rows(_compute_row_log_likelihood, network, rows, batch_size=1024))


@eqx.filter_jit
def init_optimizer(hyperparameters: Float[Array, " 3"], network: PyTree) -> PyTree:
    """Return the optimizer's initial state, whose last element is the average of the parameters.

    `hyperparameters` are the number of steps, the learning rate and the weight decay.
    """
    return _create_optimizer(hyperparameters).init(network)


@eqx.filter_jit
def train_interval(
    key: PRNGKeyArray,
    hyperparameters: Float[Array, " 3"],
    network: MixtureDensityNetwork,
    optimizer_state: PyTree,
    data: Pairs,
    start_step: Array,
    batch_size: int,
    mesh: Mesh | None,
) -> tuple[MixtureDensityNetwork, PyTree]:
    """Train `network` on `data` until the next evaluation, and return it with `optimizer_state`."""
    network, history = train(
        key,
        network,
        _compute_loss,
        _create_optimizer(hyperparameters),
        data,
        num_steps=_STEPS_PER_EVALUATION,
        batch_size=batch_size,
        optimizer_state=optimizer_state,
        start_step=start_step,
        mesh=mesh,
    )
    return network, history.optimizer_state


def _create_optimizer(hyperparameters: Array) -> optax.GradientTransformation:
    num_steps, learning_rate, weight_decay = hyperparameters
    schedule = create_trapezoidal_schedule(learning_rate, num_steps, _STEPS_PER_EVALUATION)
    return optax.chain(
        create_adamw(schedule, weight_decay, max_gradient_norm=_MAX_GRADIENT_NORM),
        track_parameter_average(_PARAMETER_AVERAGE_DECAY),
    )


def _compute_log_likelihood(network: MixtureDensityNetwork, x: Array, y: Array) -> Array:
    return network(x).unchecked_log_density(y, jnp.zeros((), y.dtype))


def _compute_row_log_likelihood(network: MixtureDensityNetwork, row: Array) -> Array:
    return _compute_log_likelihood(network, *jnp.split(row, [network.input_dim]))


def _compute_loss(network: MixtureDensityNetwork, batch: PyTree, key: PRNGKeyArray) -> Array:
    return -jax.vmap(_compute_log_likelihood, (None, 0, 0))(network, *batch).mean()
