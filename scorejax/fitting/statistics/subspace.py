"""The search for a subspace outside which the data is Gaussian, and for the mixtures within it.

No basis suits all data, so several are compared by the penalized likelihood of their mixtures.
"""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import isotonic_regression

from scorejax._arrays import to_device
from scorejax.densities.bijectors import AffineBijector
from scorejax.densities.transformed import TransformedDensity
from scorejax.fitting.statistics import em
from scorejax.priors.base import AbstractPrior
from scorejax.priors.mixture import NormalizedMixture
from scorejax.priors.wrappers import AffinePrior

_JARQUE_BERA_THRESHOLD = 25  # A Gaussian column exceeds this with probability 1 / 270,000.


@dataclass(frozen=True)
class _Settings:
    """The settings of the search for a basis and for its mixtures."""

    max_rank: int = 128
    min_rows_per_direction: int = 6  # Any further direction is modeled as Gaussian.
    # Mixtures are fitted to data that is smoothed by this fraction of the lowest noise variance.
    smoothing_fraction: float = 0.25
    # Akaike's penalty of 1 is too small when the ranks of the components are selected too.
    penalty_nats_per_parameter: float = 1.5
    component_counts: tuple[int, ...] = (1, 2, 3, 4, 6, 8, 11, 15, 20, 27, 36, 48, 64, 90, 128)
    max_stall_count: int = 3  # Successive component counts with no improvement.
    min_rows_per_component: int = 16
    max_covariance_entries: int = 2**18  # Over all components of one mixture.
    max_rows: int = 32_768  # For the comparison. The selected mixtures are refitted to all rows.


_SETTINGS = _Settings()


class Basis(NamedTuple):
    """Uncorrelated coordinates `z = matrix @ x` of a centered `x`, whose largest variance is 1.

    Attributes:
        name: The method that found the basis.
        matrix: The transformation, of shape `(dim, dim)`.
        variances: The variance of each coordinate.
        rank: The number of leading coordinates, which span the subspace. The others are Gaussian.
        cluster_matrix: Maps `x` to the coordinates in which k-means runs.
        noise_scale: The noise level in `x` that becomes 1 in `z`, if `matrix` keeps it isotropic.
        smoothing_variance: The variance in `z` of the noise that prevents components collapsing.
        num_parameters: The number of parameters of the basis and of the Gaussian coordinates.
    """

    name: str
    matrix: np.ndarray
    variances: np.ndarray
    rank: int
    cluster_matrix: np.ndarray
    noise_scale: float
    smoothing_variance: float
    num_parameters: float

    @property
    def stds(self) -> np.ndarray:
        """The standard deviation of each coordinate of the subspace, after smoothing."""
        return np.sqrt(self.variances[: self.rank] + self.smoothing_variance)

    def project(self, rows: Float[np.ndarray, "rows dim"]) -> Float[np.ndarray, "rows rank"]:
        """Return the coordinates of the centered `rows` in the subspace."""
        return rows @ self.matrix[: self.rank].T

    def whiten(self, projected: Float[np.ndarray, "rows rank"]) -> em.SmoothedPoints:
        """Convert the result of `project` to whitened points for EM."""
        return em.SmoothedPoints(projected / self.stds, self.smoothing_variance / self.stds**2)

    def make_prior(self, mixture: em.Mixture) -> NormalizedMixture:
        """Convert a `mixture` of whitened points to a prior on the subspace, without smoothing."""
        variances, axes = np.linalg.eigh(mixture.covariances * np.outer(self.stds, self.stds))
        centers = np.einsum("ki,kij->jk", mixture.means * self.stds, axes)
        variances = np.maximum(variances - self.smoothing_variance, 1e-16 * variances[:, -1:])
        fields = mixture.weights, axes.transpose(1, 2, 0), centers, variances.T
        return NormalizedMixture(*map(to_device, fields))

    def embed_prior(self, prior: AbstractPrior, mean: np.ndarray) -> AffinePrior:
        """Convert a `prior` on the subspace to a prior on data with the given `mean`."""
        other_variances = to_device(self.variances[self.rank :]) if self.rank < len(mean) else None
        fields = map(to_device, (mean, self.matrix, self.noise_scale))
        return AffinePrior(prior, *fields, other_variances)

    def embed_density(self, prior: AbstractPrior, mean: np.ndarray) -> TransformedDensity:
        """Convert a normalized density on the subspace to one on data with the given `mean`."""
        scales = np.r_[np.ones(self.rank), np.sqrt(self.variances[self.rank :])]
        return TransformedDensity(
            prior, (AffineBijector.from_matrix(mean, self.matrix / scales[:, None]),), mean.shape
        )

    def compute_log_likelihood_offset(self, rows: Float[np.ndarray, "rows dim"]) -> float:
        """Return what the Gaussian coordinates and the Jacobian add to a mixture's likelihood."""
        variances = self.variances[self.rank :] + self.smoothing_variance
        squares = np.mean((rows @ self.matrix[self.rank :].T) ** 2, 0) + self.smoothing_variance
        log_determinant = np.linalg.slogdet(self.matrix)[1] - np.log(self.stds).sum()
        terms = squares / variances + np.log(2 * math.pi * variances)
        return len(rows) * (log_determinant - terms.sum() / 2)


class MixtureFit(NamedTuple):
    """A mixture, and its total log likelihood on the training points."""

    mixture: em.Mixture
    log_likelihood: float

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return -2 * self.compute_score(1.0)

    def compute_score(self, penalty: float = _SETTINGS.penalty_nats_per_parameter) -> float:
        """Return the log likelihood, less `penalty` for each parameter."""
        return self.log_likelihood - penalty * self.mixture.num_parameters


class MixtureSearch:
    """Gaussian mixtures of increasing size that are fitted to centered `rows` in one `basis`.

    Attributes:
        mean: The mean that was subtracted from the rows.
        full_fits: The mixtures with unconstrained covariances.
        shared_noise_fits: The mixtures whose components share a noise covariance.
        score: The penalized log likelihood of the best mixture, with that of the basis.
        basis_aic: What the basis adds to the AIC of a mixture.
    """

    def __init__(
        self,
        rng: np.random.Generator,
        basis: Basis,
        rows: np.ndarray,
        mean: np.ndarray | None = None,
    ) -> None:
        self.basis = basis
        self.mean = np.zeros(rows.shape[1]) if mean is None else mean
        self.num_rows = len(rows)
        self.points = basis.whiten(basis.project(rows))
        self._rng = rng
        self._cluster_points = rows @ basis.cluster_matrix.T
        self.full_fits = self._fit_increasing_sizes(share_noise=False)
        self.shared_noise_fits = self._fit_increasing_sizes(share_noise=True)

        best_score = max(fit.compute_score() for fit in self.full_fits + self.shared_noise_fits)
        offset = basis.compute_log_likelihood_offset(rows)
        basis_penalty = _SETTINGS.penalty_nats_per_parameter * basis.num_parameters
        self.score = best_score + offset - basis_penalty
        self.basis_aic = 2 * (basis.num_parameters - offset)

    @property
    def best_shared_noise_mixture(self) -> em.Mixture:
        """The mixture of `shared_noise_fits` that has the highest penalized likelihood."""
        return max(self.shared_noise_fits, key=MixtureFit.compute_score).mixture

    def estimate_noise_std(self) -> float:
        """Return the median over the components of their smallest standard deviation in `z`."""
        scales = np.outer(self.basis.stds, self.basis.stds)
        variances = np.linalg.eigvalsh(self.best_shared_noise_mixture.covariances * scales)
        return math.sqrt(max(np.median(variances[:, 0]), 1e-12))

    def fit_mixture(
        self, max_components: int, max_steps: int, share_noise: bool, inverse_temperature: float = 1
    ) -> em.Mixture:
        """Fit a mixture by k-means, followed by up to `max_steps` of EM."""
        memberships = em.run_k_means(self._rng, self._cluster_points, max_components)
        mixture = em.initialize_mixture(self.points, memberships, share_noise=share_noise)
        return em.refine_mixture(self.points, mixture, max_steps, inverse_temperature)

    def evaluate_mixture(self, mixture: em.Mixture) -> MixtureFit:
        """Return `mixture` with its log likelihood."""
        return MixtureFit(mixture, self.points.run_e_step(mixture).log_likelihood)

    def _fit_increasing_sizes(self, *, share_noise: bool) -> list[MixtureFit]:
        max_components = min(
            self.num_rows // _SETTINGS.min_rows_per_component,
            _SETTINGS.max_covariance_entries // self.basis.rank**2,
        )
        fits = []
        for num_components in _SETTINGS.component_counts:
            if num_components > max(max_components, 1):
                break
            mixture = self.fit_mixture(num_components, 8 if share_noise else 12, share_noise)
            fits.append(self.evaluate_mixture(mixture))
            best_index = np.argmax([fit.compute_score() for fit in fits])
            if len(fits) - 1 - best_index == _SETTINGS.max_stall_count:
                break
        return fits


def find_subspace(
    rng: np.random.Generator, rows: Float[np.ndarray, "rows dim"], num_held_out: int, sigma: float
) -> MixtureSearch:
    """Return the search in the best basis, for use at noise levels of at least `sigma`."""
    mean = rows.mean(0)
    centered = rows - mean
    training = centered[num_held_out:][: _SETTINGS.max_rows]
    # Each basis gets a copy of `rng`, so that its result does not depend on the other bases.
    searches = (
        MixtureSearch(copy.deepcopy(rng), basis, training, mean)
        for basis in propose_bases(centered, sigma)
    )
    return max(searches, key=lambda search: search.score)


def propose_bases(rows: Float[np.ndarray, "rows dim"], sigma: float) -> list[Basis]:
    """Return the bases to compare for centered `rows`, at noise levels of at least `sigma`."""
    num_rows, dim = rows.shape
    covariance = rows.T @ rows / num_rows
    stds = np.sqrt(covariance.diagonal() + sigma**2)
    make_basis = partial(_make_principal_basis, rows, covariance, sigma)
    principal = make_basis("principal components", np.ones(dim), pool_noise=True)
    if sigma > 0:
        # The added noise stays isotropic only under a rotation, so the columns are not rescaled.
        full = make_basis("all directions", np.ones(dim), pool_noise=False)
        if full.rank == dim:
            full = full._replace(cluster_matrix=np.diag(1 / stds))
        return [principal, full]

    correlation = covariance / np.outer(stds, stds)
    noise_stds = stds * np.sqrt(_estimate_unique_variances(correlation, num_rows))
    factors = make_basis("factor analysis", noise_stds, pool_noise=True)
    factors = factors._replace(num_parameters=factors.num_parameters + dim)
    bases = [
        basis
        for basis in (principal, factors)
        if basis.rank < dim and basis.variances.min() > 1e-12
    ]
    is_non_gaussian = _detect_non_gaussian_columns(rows[:100_000] / stds)
    has_enough_rows = num_rows >= _SETTINGS.min_rows_per_direction * dim
    if has_enough_rows and 0 < is_non_gaussian.sum() <= min(dim // 2, _SETTINGS.max_rank):
        bases.append(_make_column_basis(correlation, stds, is_non_gaussian))
    return [*bases, make_basis("all directions", stds, pool_noise=False)]


def _make_principal_basis(
    rows: np.ndarray,
    covariance: np.ndarray,
    sigma: float,
    name: str,
    scales: np.ndarray,
    pool_noise: bool,
) -> Basis:
    """Return the principal components of `rows / scales`.

    With `pool_noise`, the eigenvalues that are consistent with isotropic noise are replaced by
    their mean, and their directions are excluded from the subspace.
    """
    num_rows, dim = rows.shape
    variances, axes = _compute_principal_axes(covariance / np.outer(scales, scales))
    num_signals = dim
    if pool_noise:
        tail_sizes = np.arange(dim, 0, -1)
        tail_means = np.cumsum(variances[::-1])[::-1] / tail_sizes
        is_noise = variances <= tail_means * _compute_noise_edge(tail_sizes, num_rows)
        num_signals = max(int(is_noise.argmax()), 1)
        variances[num_signals:] = tail_means[min(num_signals, dim - 1)]
    rank = min(num_signals, _SETTINGS.max_rank, num_rows // _SETTINGS.min_rows_per_direction)
    if rank < num_signals and num_rows < 100 * dim:
        variances[rank:] = _cross_validate_variances(rows / scales)[rank:]
    noise_scale = math.sqrt(variances[0] + sigma**2)
    matrix = axes.T / scales / noise_scale
    return Basis(
        name=name,
        matrix=matrix,
        variances=variances / noise_scale**2,
        rank=rank,
        cluster_matrix=matrix[:rank],
        noise_scale=noise_scale,
        smoothing_variance=_SETTINGS.smoothing_fraction * (sigma / noise_scale) ** 2,
        num_parameters=num_signals * (dim - (num_signals - 1) / 2) + dim - rank * (rank + 3) / 2,
    )


def _make_column_basis(correlation: np.ndarray, stds: np.ndarray, is_selected: np.ndarray) -> Basis:
    """Return a basis of the selected columns, followed by the others' regression residuals."""
    dim = len(stds)
    rank = int(is_selected.sum())
    order = np.argsort(~is_selected, kind="stable")
    cholesky = np.linalg.cholesky(correlation[np.ix_(order, order)])
    scaled_permutation = np.diag(1 / stds)[order]
    return Basis(
        name="columns",
        matrix=np.linalg.solve(cholesky, scaled_permutation),
        variances=np.ones(dim),
        rank=rank,
        cluster_matrix=scaled_permutation[:rank],
        noise_scale=1.0,
        smoothing_variance=0.0,
        num_parameters=(dim * (dim + 3) - rank * (rank + 3)) / 2,
    )


def _cross_validate_variances(rows: np.ndarray) -> np.ndarray:
    """Return the held-out variance on each principal axis, which small eigenvalues understate."""
    scatter = rows.T @ rows
    squares = np.zeros(rows.shape[1])
    for fold in np.array_split(rows, 5):
        _, axes = _compute_principal_axes(scatter - fold.T @ fold)
        squares += np.sum((fold @ axes) ** 2, 0)
    return isotonic_regression(squares / len(rows), increasing=False).x


def _compute_principal_axes(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return decreasing eigenvalues, and eigenvectors whose signs do not depend on rounding."""
    variances, axes = np.linalg.eigh(matrix)
    signs = np.where(np.sqrt(np.arange(2, len(axes) + 2)) @ axes < 0, -1, 1)
    return np.maximum(variances[::-1], 0), (axes * signs)[:, ::-1]


def _compute_noise_edge(dim: np.ndarray | int, num_rows: int) -> np.ndarray:
    """Return the Marchenko-Pastur edge of unit noise, plus twice its Tracy-Widom scale."""
    singular_value = math.sqrt(num_rows) + np.sqrt(dim)
    fluctuation = singular_value * (1 / math.sqrt(num_rows) + 1 / np.sqrt(dim)) ** (1 / 3)
    return (singular_value**2 + 2 * fluctuation) / num_rows


def _estimate_unique_variances(correlation: np.ndarray, num_rows: int) -> np.ndarray:
    """Return the fraction of each column's variance that is noise, by factor analysis."""
    dim = len(correlation)
    precisions = np.linalg.inv(correlation).diagonal()
    noise = np.minimum(num_rows / (num_rows - dim + 1) / precisions, 1)
    min_noise = noise / 100
    for _ in range(30):
        variances, axes = np.linalg.eigh(correlation / np.sqrt(np.outer(noise, noise)))
        is_noise = variances <= max(_compute_noise_edge(dim, num_rows), variances[0])
        loadings = axes[:, is_noise] ** 2 + 1e-12
        ratios = loadings @ variances[is_noise] / loadings.sum(1)
        noise = np.clip(noise * ratios, min_noise, 1)
        if np.abs(ratios - 1).max() < 1e-3:
            break
    return noise


def _detect_non_gaussian_columns(standardized: np.ndarray) -> np.ndarray:
    """Return whether each column fails the Jarque-Bera test of skewness and kurtosis."""
    squares = standardized**2
    skewness = np.mean(squares * standardized, 0)
    kurtosis = np.mean(squares**2, 0) - 3
    return len(standardized) * (skewness**2 / 6 + kurtosis**2 / 24) > _JARQUE_BERA_THRESHOLD
