"""Independent component analysis (ICA): independent sources under a linear map."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import PRNGKeyArray

from scorejax.densities.bijectors import AffineBijector
from scorejax.densities.transformed import StandardNormal, TransformedDensity
from scorejax.fitting.estimator import AbstractEstimator, Candidate, Table
from scorejax.fitting.statistics.distributions import NORMAL
from scorejax.fitting.statistics.marginals import (
    ColumnFit,
    estimate_location_scale,
    fit_columns,
    fit_marginals,
)

# Maps sources of shape `(dim, rows)` to their negative scores, and each one's Fisher information.
type _ScoreEstimator = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class _Settings:
    """The settings of ICA. Lengths are in units of a source's scale."""

    max_entries: int = 400_000  # Rows times columns from which the unmixing matrix is estimated.
    max_steps: int = 80
    tolerance_nats: float = 0.5
    # A floor on the curvature of the likelihood, which is 0 in a rotation of two normal sources.
    min_curvature: float = 0.1
    max_update: float = 0.3
    finite_difference_step: float = 0.05  # Of a fitted distribution's score. It smooths a cusp.
    sigmoid_centers: tuple[float, ...] = (-1.8, -0.8, 0.0, 0.8, 1.8)  # Of the score's features.


_SETTINGS = _Settings()


class SourcesEstimator(AbstractEstimator):
    """Performs independent component analysis, and fits a distribution to each source.

    Attributes:
        max_columns: The estimator returns no candidate for a table with more columns.
    """

    name: str = "sources"
    max_columns: int = 64

    takes_noise = False

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        num_rows, dim = table.training.shape
        if not 2 <= dim <= min(self.max_columns, num_rows // 20):
            return None
        max_rows = _SETTINGS.max_entries // dim
        medians, scales = estimate_location_scale(table.training)
        centered = table.training[:max_rows] - medians
        z = centered / scales
        z /= np.sqrt(1 + np.mean(z**2, 1, keepdims=True) / 9)  # Outliers would dominate `np.cov`.
        variances, axes = np.linalg.eigh(np.cov(z.T))
        whitening = axes.T / np.sqrt(variances)[:, None] / scales
        initial_matrix = _fit_unmixing_matrix(centered, whitening, _estimate_scores)
        source_fits = fit_columns(centered @ initial_matrix.T, allow_bounds=False)
        if all(fit.family is NORMAL for fit in source_fits):
            return None
        evaluate_scores = partial(_evaluate_fitted_scores, source_fits)

        def fit_model(rows: np.ndarray) -> Candidate:
            centered = rows - medians
            matrix = _fit_unmixing_matrix(centered[:max_rows], initial_matrix, evaluate_scores)
            marginals = fit_marginals(centered @ matrix.T, allow_bounds=False)
            bijectors = AffineBijector.from_matrix(medians, matrix), *marginals.bijectors
            # The density is invariant to rotations of the normal sources, so those are not counted.
            num_parameters = dim * (dim - 1) - math.comb(marginals.num_normal, 2)
            log_determinant = np.linalg.slogdet(matrix)[1]
            return Candidate(
                model=TransformedDensity(StandardNormal((dim,)), bijectors, (dim,)),
                refit=lambda: fit_model(table.rows).model,
                selection_score=marginals.aic + 2 * (num_parameters - len(rows) * log_determinant),
                description=f"a linear mix of independent sources: {marginals.describe()}",
            )

        return fit_model(table.training)


def _fit_unmixing_matrix(
    x: np.ndarray, matrix: np.ndarray, estimate_scores: _ScoreEstimator
) -> np.ndarray:
    """Maximize the likelihood of the sources `x @ matrix.T` by quasi-Newton steps from `matrix`.

    The Hessian is approximated by its value for independent sources.
    """
    identity = np.eye(len(matrix))
    step_size = 1.0
    previous_update = 0.0
    for _ in range(_SETTINGS.max_steps):
        sources = x @ matrix.T
        medians, scales = estimate_location_scale(sources)
        matrix = matrix / scales[:, None]
        sources = ((sources - medians) / scales).T
        negative_scores, information = estimate_scores(sources)
        sources = 8 * np.tanh(sources / 8)  # With infinite variance, the updates would be noise.
        sources -= sources.mean(1, keepdims=True)
        gradient = negative_scores @ sources.T / len(x) * (1 - identity)

        # The pair of sources (i, j) has the Hessian [[curvature[i, j], 1], [1, curvature[j, i]]].
        curvature = np.outer(information, sources.var(1))
        min_eigenvalues = (curvature + curvature.T - np.hypot(curvature - curvature.T, 2)) / 2
        curvature += np.maximum(_SETTINGS.min_curvature - min_eigenvalues, 0)
        update = (gradient.T - curvature.T * gradient) / (curvature * curvature.T - 1)
        is_oscillating = np.sum(update * previous_update) < 0
        step_size = step_size / 2 if is_oscillating else min(1.3 * step_size, 1)
        clipped_update = np.clip(update, -_SETTINGS.max_update, _SETTINGS.max_update)
        matrix = (identity + step_size * clipped_update) @ matrix
        previous_update = update
        if -np.sum(update * gradient) * len(x) < _SETTINGS.tolerance_nats:
            break
    return matrix


def _estimate_scores(sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the negative scores and Fisher information by score matching on fixed features."""
    dim, num_rows = sources.shape
    sources = sources[:, None]
    centers = np.array(_SETTINGS.sigmoid_centers, np.float32)[:, None]
    sigmoids = np.tanh(1.5 * (sources.astype(np.float32) - centers))
    attenuation = 1 / (1 + (sources / 5) ** 2)
    features = np.concatenate([np.ones_like(sources), sources * np.sqrt(attenuation), sigmoids], 1)
    mean_derivatives = np.c_[
        np.zeros(dim), np.mean(attenuation**1.5, 2), 1.5 - 1.5 * np.mean(sigmoids**2, 2)
    ]
    ridge = np.diag(np.r_[0, 0, np.ones(len(centers))] / num_rows + 1e-9)
    gram = features @ features.mT / num_rows + ridge
    weights = np.linalg.solve(gram, mean_derivatives[..., None])
    return (weights.mT @ features)[:, 0], np.sum(weights[..., 0] * mean_derivatives, 1)


def _evaluate_fitted_scores(
    source_fits: list[ColumnFit], sources: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the negative scores and Fisher information of `sources` under `source_fits`."""
    step = _SETTINGS.finite_difference_step
    offsets = np.array([[-step], [step]])
    with np.errstate(all="ignore"):
        log_densities = [
            fit.distribution.logpdf(np.sign(fit.scale) * (source + offsets))
            for fit, source in zip(source_fits, sources, strict=True)
        ]
        scores = np.diff(log_densities, axis=1)[:, 0] / (2 * step)
    negative_scores = -np.clip(np.nan_to_num(scores), -50, 50)
    return negative_scores, np.mean(negative_scores**2, 1)
