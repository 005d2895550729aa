"""The estimator of multivariate Student distributions and their mixtures, by EM in NumPy."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy import optimize, special

from scorejax._arrays import to_device
from scorejax.densities.bijectors import AffineBijector
from scorejax.densities.student import StudentMixture
from scorejax.densities.transformed import TransformedDensity
from scorejax.fitting.estimator import AbstractEstimator, Candidate, Table
from scorejax.fitting.statistics.em import compute_precision_bias, run_em, run_k_means
from scorejax.fitting.statistics.marginals import estimate_location_scale


@dataclass(frozen=True)
class _Settings:
    """The settings of EM for Student mixtures. `dof` stands for degrees of freedom."""

    dof_range: tuple[float, float] = (0.5, 1000.0)
    max_useful_dof: float = 100.0  # Above this, a Gaussian mixture fits as well.
    max_rows: int = 32_768
    max_refit_rows: int = 131_072
    max_steps: int = 60
    max_flops: float = 3e10  # Steps times rows times `dim**2`. A wide table needs few steps.
    tolerance_nats: float = 0.1  # On the change in the total log likelihood.


_SETTINGS = _Settings()


class _Components(NamedTuple):
    """The result of an M step: the first four fields of a `StudentMixture`."""

    weights: np.ndarray
    means: np.ndarray
    axes: np.ndarray
    scales: np.ndarray


class _Fit(NamedTuple):
    """The result of an E step.

    Attributes:
        log_peaks: The log density of each weighted component at its mean.
        responsibilities: Of shape `(num_components, rows)`.
        precisions: The expected latent precision of each row under each component.
    """

    components: _Components
    log_peaks: np.ndarray
    dof: float
    responsibilities: np.ndarray
    precisions: np.ndarray
    log_likelihood: float

    @property
    def num_parameters(self) -> float:
        dim = self.components.means.shape[1]
        bias = compute_precision_bias(self.responsibilities.sum(1), dim)
        return np.sum(1 + dim + dim * (dim + 1) / 2 * bias)


class EllipticalEstimator(AbstractEstimator):
    """Fits a multivariate Student distribution, or a mixture of a few that BIC selects.

    It suits heavy tails that all columns share.

    Attributes:
        counts: The numbers of components to try, until one does not improve the BIC.
    """

    name: str = "elliptical"
    counts: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 8)

    takes_noise = False

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        rows = table.training[: _SETTINGS.max_rows]
        num_rows, dim = rows.shape
        if num_rows < 3 * dim + 10:
            return None
        medians, scales = estimate_location_scale(rows)
        best = self._select_mixture(table.new_rng(), (rows - medians) / scales)
        # Mardia's kurtosis parameter, `2 / dof`, must be three standard errors above a Gaussian's.
        standard_error = math.sqrt(8 / (num_rows * dim * (dim + 2)))
        if best.dof > min(_SETTINGS.max_useful_dof, 2 / (3 * standard_error)):
            return None

        def make_model(fit: _Fit) -> TransformedDensity:
            base = StudentMixture(*map(to_device, (*fit.components, fit.log_peaks, fit.dof)))
            return TransformedDensity(
                base, (AffineBijector.from_matrix(medians, np.diag(1 / scales)),), (dim,)
            )

        def refit() -> TransformedDensity:
            z = (table.rows[: _SETTINGS.max_refit_rows] - medians) / scales
            start = _run_e_step(z, best.components)
            return make_model(_fit_mixture(z, start.responsibilities, start.precisions))

        mean_log_likelihood = best.log_likelihood / num_rows - np.log(scales).sum()
        aic = 2 * len(table.training) * (best.num_parameters / num_rows - mean_log_likelihood)
        num_components = len(best.log_peaks)
        description = "a multivariate Student distribution"
        if num_components > 1:
            description = f"a mixture of {num_components} Student distributions"
        description += f", with {best.dof:.1f} degrees of freedom"
        return Candidate(make_model(best), refit, aic, description=description)

    def _select_mixture(self, rng: np.random.Generator, z: np.ndarray) -> _Fit:
        """Fit mixtures of increasing size to standardized rows `z`, and return the best by BIC."""
        num_rows, dim = z.shape
        fits = []
        bics = []
        for count in self.counts:
            if fits and num_rows < count * dim * max(dim / 2, 10):
                break
            memberships = run_k_means(rng, np.arcsinh(z / 2), count)
            fit = _fit_mixture(z, memberships, memberships / (1 + np.mean(z**2, 1)))
            fits.append(fit)
            bics.append(fit.num_parameters * math.log(num_rows) - 2 * fit.log_likelihood)
            if bics[-1] > min(bics) or (count > 1 and fit.dof > _SETTINGS.max_useful_dof):
                break
        return fits[np.argmin(bics)]


def _fit_mixture(z: np.ndarray, responsibilities: np.ndarray, precisions: np.ndarray) -> _Fit:
    """Run EM on `z` from the given `responsibilities` and `precisions`."""

    def has_converged(previous: _Fit, current: _Fit) -> bool:
        is_gaussian = min(previous.dof, current.dof) > 5 * _SETTINGS.max_useful_dof
        change = abs(current.log_likelihood - previous.log_likelihood)
        return is_gaussian or change < _SETTINGS.tolerance_nats

    max_steps = int(np.clip(_SETTINGS.max_flops / (z.size * z.shape[1]), 4, _SETTINGS.max_steps))
    _, fit = run_em(
        _run_m_step(z, responsibilities, precisions),
        e_step=partial(_run_e_step, z),
        m_step=lambda fit: _run_m_step(z, fit.responsibilities, fit.precisions),
        has_converged=has_converged,
        max_steps=max_steps + 1,
    )
    return fit


def _run_m_step(z: np.ndarray, responsibilities: np.ndarray, precisions: np.ndarray) -> _Components:
    """Update the components as in Kent et al. (1994), and drop those that have few points."""
    dim = z.shape[1]
    counts = responsibilities.sum(1)
    is_kept = counts >= min(2 * dim + 4, counts.max())
    counts = counts[is_kept]
    weights = (responsibilities * precisions)[is_kept]
    weights /= weights.sum(1, keepdims=True)
    means = weights @ z
    deviations = ((z - mean) * np.sqrt(w)[:, None] for mean, w in zip(means, weights, strict=True))
    variances, axes = np.linalg.eigh([deviation.T @ deviation for deviation in deviations])
    inflation = np.minimum(compute_precision_bias(counts, dim), 2)[:, None] ** 0.5
    scales = np.sqrt(np.maximum(variances, 1e-12) * inflation)
    return _Components(counts / counts.sum(), means, axes, scales)


def _run_e_step(z: np.ndarray, components: _Components) -> _Fit:
    """Estimate the degrees of freedom for `components`, and then the rows' latent variables."""
    weights, means, axes, scales = components
    dim = z.shape[1]
    log_determinants = np.log(scales).sum(1)
    squared_distances = np.sum(((z - means[:, None]) @ (axes / scales[:, None])) ** 2, 2)

    def compute_log_constant(dof: float) -> float:
        log_gamma_ratio = special.gammaln((dof + dim) / 2) - special.gammaln(dof / 2)
        return log_gamma_ratio - dim * math.log(math.pi * dof) / 2

    def compute_log_kernel(squared_distances: np.ndarray, dof: float) -> np.ndarray:
        return -(dof + dim) / 2 * np.log1p(squared_distances / dof)

    # The degrees of freedom maximize the likelihood of each row under its nearest component.
    labels = np.argmin(squared_distances / 2 + log_determinants[:, None], 0)
    nearest = squared_distances[labels, np.arange(len(z))]

    def compute_loss(log_dof: float) -> float:
        dof = math.exp(log_dof)
        return -compute_log_constant(dof) - compute_log_kernel(nearest, dof).mean()

    dof = np.exp(optimize.fminbound(compute_loss, *np.log(_SETTINGS.dof_range), xtol=0.01)).item()
    log_peaks = np.log(weights) - log_determinants + compute_log_constant(dof)
    logits = log_peaks[:, None] + compute_log_kernel(squared_distances, dof)
    max_logits = logits.max(0)
    densities = np.exp(np.maximum(logits - max_logits, -99))
    return _Fit(
        components=components,
        log_peaks=log_peaks,
        dof=dof,
        responsibilities=densities / densities.sum(0),
        precisions=(dof + dim) / (dof + squared_distances),
        log_likelihood=np.sum(max_logits + np.log(densities.sum(0))),
    )
