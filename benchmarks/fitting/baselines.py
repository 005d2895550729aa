"""The baselines of `fit`. Each selects its hyperparameters on the last 15% of the rows."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flowjax.bijections import RationalQuadraticSpline
from flowjax.distributions import Normal
from flowjax.flows import masked_autoregressive_flow
from flowjax.train import fit_to_data
from jax import Array
from scipy.spatial.distance import cdist
from sklearn.mixture import GaussianMixture

import scorejax as sj
from benchmarks.fitting.tasks import Function


class Estimate(NamedTuple):
    """A score, and the normalized log density if the method has one."""

    score: Function
    log_density: Function | None = None


# A function of a key, the training rows and the validation rows.
type Baseline = Callable[[Array, np.ndarray, np.ndarray], Estimate]


def run_baseline(baseline: Baseline, key: Array, rows: np.ndarray) -> Estimate:
    """Fit `baseline` to the standardized `rows`, and return it in the original units."""
    mean = rows.mean(0)
    std = rows.std(0)
    score, log_density = baseline(key, *np.split((rows - mean) / std, [round(0.85 * len(rows))]))
    return Estimate(
        lambda x: score((x - mean) / std) / std,
        log_density and (lambda x: log_density((x - mean) / std) - np.log(std).sum()),
    )


def fit_autoregressive_flow(key: Array, training: np.ndarray, validation: np.ndarray) -> Estimate:
    """Fit flowjax's masked autoregressive flow: affine or spline, with 2 or 5 layers."""
    base = Normal(jnp.zeros(training.shape[1]))
    train = partial(
        fit_to_data, learning_rate=2e-3, max_epochs=200, max_patience=10, show_progress=False
    )
    flows = []
    for transformer, depth in product((None, RationalQuadraticSpline(knots=8, interval=4)), (2, 5)):
        initial = masked_autoregressive_flow(
            key, base_dist=base, transformer=transformer, flow_layers=depth
        )
        flows.append(train(key, initial, training)[0])
    best = max(flows, key=lambda flow: float(flow.log_prob(validation).mean()))
    return Estimate(jax.grad(best.log_prob), best.log_prob)


def fit_mixture(key: Array, training: np.ndarray, validation: np.ndarray) -> Estimate:
    """Select scikit-learn's mixture by its validation likelihood, and refit it to all rows."""
    grid = product((1, 2, 3, 4, 6, 8, 12, 16, 24, 32), ("full", "tied"))
    models = (GaussianMixture(size, covariance_type=kind, random_state=0) for size, kind in grid)
    best = max(models, key=lambda model: model.fit(training).score(validation))
    best.fit(np.r_[training, validation])
    covariances = np.broadcast_to(best.covariances_, (*best.means_.shape, training.shape[1]))
    prior = sj.GaussianMixture(best.weights_, best.means_, covariances)
    return Estimate(prior.score, prior.log_density)


def fit_kernel_model(key: Array, training: np.ndarray, validation: np.ndarray) -> Estimate:
    """Fit a Gaussian log density, plus a Gaussian kernel at each row, by score matching."""
    dim = training.shape[1]
    precision = np.linalg.inv(np.cov(training.T))
    squared_distances = cdist(training, training, "sqeuclidean")
    base_scores = -training @ precision

    def score(weights: Array, width: Array, x: Array) -> Array:
        offsets = (training - x) / width
        return weights * jnp.exp(-jnp.sum(offsets**2, 1) / 2) @ offsets / width - precision @ x

    candidates = []
    for width in np.sqrt(np.median(squared_distances)) * np.array([0.2, 0.3, 0.45, 0.7, 1.0]):
        gram = np.exp(-squared_distances / (2 * width**2))
        gradients = [gram * (column - column[:, None]) / width**2 for column in training.T]
        linear = np.sum(gram * (squared_distances / width**2 - dim), 0) / width**2
        linear += sum(map(np.matmul, base_scores.T, gradients, strict=True))
        quadratic = sum(gradient.T @ gradient for gradient in gradients)
        penalty = gram + 1e-4 * np.eye(len(gram))
        for ridge in np.logspace(-3, 2, 6):
            weights = -np.linalg.solve(quadratic + ridge * penalty, linear)
            candidates.append(eqx.Partial(score, jnp.asarray(weights), jnp.asarray(width)))
    return select_by_ism_loss(candidates, validation)


def fit_dsm_network(key: Array, training: np.ndarray, validation: np.ndarray) -> Estimate:
    """Train a GELU network by DSM with early stopping, at the best of three noise levels."""
    dim = training.shape[1]
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, 4000))
    initial = eqx.nn.MLP(dim, dim, 128, 2, jax.nn.gelu, key=key)
    candidates = []
    for sigma in (0.05, 0.15, 0.4):
        loss = eqx.Partial(sj.dsm_loss, sigma=jnp.asarray(sigma))
        model, _ = sj.train_with_early_stopping(
            key, initial, loss, optimizer, training, validation, num_steps=4000
        )
        candidates.append(model)
    return select_by_ism_loss(candidates, validation)


def select_by_ism_loss(scores: list[Function], rows: np.ndarray) -> Estimate:
    return Estimate(min(scores, key=lambda score: float(eqx.filter_jit(sj.ism_loss)(score, rows))))


BASELINES: dict[str, Baseline] = {
    "flowjax": fit_autoregressive_flow,
    "mixture": fit_mixture,
    "kernel": fit_kernel_model,
    "DSM network": fit_dsm_network,
}
