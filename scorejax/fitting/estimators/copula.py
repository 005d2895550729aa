"""The Gaussian copula estimator, and the cached test of dependence between a table's columns."""

import numpy as np
from jaxtyping import PRNGKeyArray

from scorejax.densities.bijectors import AffineBijector
from scorejax.densities.transformed import StandardNormal, TransformedDensity
from scorejax.fitting.batching import transform_to_base
from scorejax.fitting.estimator import AbstractEstimator, Candidate, Table
from scorejax.fitting.statistics.independence import Dependence, find_dependence
from scorejax.fitting.statistics.marginals import Marginals, fit_marginals

_SHRINKAGE_GRID = np.r_[0, np.geomspace(1e-5, 1, 26)]  # The last value gives the identity matrix.
_MAX_CORRELATION_ROWS = 50_000


class CopulaEstimator(AbstractEstimator):
    """Fits a univariate distribution to each column, and joins them by a Gaussian copula.

    Each distribution is selected from about forty families: skewed, positive, bounded, heavy-tailed
    or multimodal. Only columns that are significantly dependent are correlated.
    """

    name: str = "copula"

    takes_noise = False

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate:
        groups = [group for group in get_dependence(table).groups if len(group) > 1]
        model, aic = _fit_copula(table.marginals, table.training, groups)
        structure = "joined by a Gaussian copula" if groups else "all independent"
        description = f"a distribution for each column, {structure}: {table.marginals.describe()}"

        def refit() -> TransformedDensity:
            return _fit_copula(fit_marginals(table.rows), table.rows, groups)[0]

        return Candidate(model, refit, aic, description=description)


def get_dependence(table: Table) -> Dependence:
    """Return the dependence between the columns of `table.training`, which is computed once."""
    return table.shared(_find_training_dependence)


def _find_training_dependence(table: Table) -> Dependence:
    return find_dependence(table.training)


def _fit_copula(
    marginals: Marginals, rows: np.ndarray, groups: list[np.ndarray]
) -> tuple[TransformedDensity, float]:
    """Return the model that correlates the columns within each of `groups`, and its AIC."""
    dim = rows.shape[1]
    model = TransformedDensity(StandardNormal((dim,)), marginals.bijectors, (dim,))
    aic = marginals.aic
    if not groups:
        return model, aic
    z = transform_to_base(model, rows[:_MAX_CORRELATION_ROWS])
    whitening = np.eye(dim)
    for group in groups:
        whitening[np.ix_(group, group)], gain = _estimate_whitening(z[:, group])
        aic -= 2 * len(rows) * gain
    bijectors = *marginals.bijectors, AffineBijector.from_matrix(np.zeros(dim), whitening)
    return TransformedDensity(StandardNormal((dim,)), bijectors, (dim,)), aic


def _estimate_whitening(z: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the inverse square root of the correlation matrix of `z`, and its gain in nats a row.

    The matrix is shrunk towards the identity by an amount that cross-validation selects.
    """
    scatter = z.T @ z
    losses = np.zeros(len(_SHRINKAGE_GRID))
    for fold in np.array_split(z, 5):
        variances, axes = np.linalg.eigh((scatter - fold.T @ fold) / (len(z) - len(fold)))
        shrunk = np.maximum(variances + _SHRINKAGE_GRID[:, None] * (1 - variances), 1e-12)
        losses += np.sum(np.sum((fold @ axes) ** 2, 0) / shrunk + len(fold) * np.log(shrunk), 1)
    variances, axes = np.linalg.eigh(scatter / len(z))
    shrunk = np.maximum(variances + _SHRINKAGE_GRID[losses.argmin()] * (1 - variances), 1e-12)
    return axes / np.sqrt(shrunk) @ axes.T, (losses[-1] - losses.min()) / (2 * len(z))
