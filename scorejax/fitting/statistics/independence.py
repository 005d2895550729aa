"""Hypothesis tests: the independence of pairs of columns, and the equality of two distributions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import stats
from scipy.sparse.csgraph import connected_components


@dataclass(frozen=True)
class _Settings:
    """The settings of `find_dependence`, and then those of `samples_differ`."""

    polynomial_degree: int = 4
    max_entries: int = 4_000_000  # Rows times columns.
    familywise_error_rate: float = 0.002

    max_compared_rows: int = 16_384
    num_fourier_features: int = 200
    feature_ridge: float = 0.01
    min_z_score: float = 4.0
    min_divergence_nats: float = 0.002  # Per row. A smaller difference is not worth correcting.


_SETTINGS = _Settings()


class Dependence(NamedTuple):
    """The result of an independence test on each pair of columns.

    Attributes:
        statistics: The chi-squared statistics, of shape `(dim, dim)`, with a zero diagonal.
        groups: The column indices of each connected component of the dependent pairs.
    """

    statistics: np.ndarray
    groups: list[np.ndarray]

    @property
    def is_absent(self) -> bool:
        """Whether no pair of columns is significantly dependent."""
        return len(self.groups) == len(self.statistics)


def find_dependence(rows: Float[np.ndarray, "rows dim"]) -> Dependence:
    """Apply Neyman's smooth test to each pair of columns, on Legendre polynomials of the ranks."""
    dim = rows.shape[1]
    degree = _SETTINGS.polynomial_degree
    rows = rows[: np.clip(_SETTINGS.max_entries // dim, 500, 50_000)]
    ranks = (2 * stats.rankdata(rows, axis=0) - 1) / len(rows) - 1
    polynomials = np.polynomial.legendre.legvander(ranks.astype(np.float32), degree)[..., 1:]
    features = np.moveaxis(polynomials - polynomials.mean(0), -1, 0)
    norms = np.linalg.norm(features, axis=1, keepdims=True)
    features = np.ascontiguousarray(features / (norms + 1e-9))

    linear_statistics = len(rows) * (features[0].T @ features[0]) ** 2
    statistics = len(rows) * sum((a.T @ b) ** 2 for a in features for b in features)
    significance = _SETTINGS.familywise_error_rate / dim**2
    is_dependent = linear_statistics > stats.chi2.isf(significance, 1)
    is_dependent |= statistics > stats.chi2.isf(significance, degree**2)
    num_groups, labels = connected_components(is_dependent, directed=False)
    groups = [np.flatnonzero(labels == label) for label in range(num_groups)]
    return Dependence(statistics * (1 - np.eye(dim)), groups)


def samples_differ(
    rng: np.random.Generator,
    rows: Float[np.ndarray, "rows dim"],
    samples: Float[np.ndarray, "samples dim"],
) -> bool:
    """Return whether whitened `rows` and `samples` differ, by Hotelling's test on Fourier features.

    Half of the random features depend on only two columns, where the others dilute a difference.
    """
    rows = rows[: _SETTINGS.max_compared_rows]
    samples = samples[: _SETTINGS.max_compared_rows]
    dim = rows.shape[1]
    num_features = _SETTINGS.num_fourier_features
    frequencies = rng.normal(size=(dim, num_features))
    frequencies[:, ::2] *= rng.random((dim, num_features // 2)).argsort(0) < 2
    frequencies *= rng.uniform(0.7, 3, num_features) / np.linalg.norm(frequencies, axis=0)
    phases = rng.uniform(0, np.pi, num_features)
    observed = np.cos((rows @ frequencies + phases).astype(np.float32))
    expected = np.cos((samples @ frequencies + phases).astype(np.float32))

    variances, axes = np.linalg.eigh(np.cov(expected.T))
    regularized = variances + _SETTINGS.feature_ridge
    statistic = np.sum(((observed.mean(0) - expected.mean(0)) @ axes) ** 2 / regularized)
    null_weights = (1 / len(rows) + 1 / len(samples)) * variances / regularized
    null_std = np.sqrt(2 * np.sum(null_weights**2))
    threshold = max(_SETTINGS.min_z_score * null_std, 2 * _SETTINGS.min_divergence_nats)
    return statistic - null_weights.sum() > threshold
