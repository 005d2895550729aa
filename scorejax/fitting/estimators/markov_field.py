"""The estimator of pairwise Markov random fields, by the pseudolikelihood of Besag (1975).

A column's potential is a quadratic plus a few atoms: basis functions that are selected from a
dictionary. An array of atoms has three rows, for their kinds, centers and scales.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy import special

from scorejax._arrays import to_device
from scorejax.densities.combined import EnvelopedDensity
from scorejax.densities.markov_field import SATURATION_MARGIN, PairwiseMarkovField
from scorejax.fitting.batching import compute_log_densities, sample_prior
from scorejax.fitting.envelope import BATCH_SIZE, Envelope
from scorejax.fitting.estimator import AbstractEstimator, Candidate, Table
from scorejax.fitting.estimators.copula import get_dependence
from scorejax.fitting.statistics.marginals import estimate_location_scale

_LOG_COSH, _LOG_STUDENT, _QUARTIC, _EXPONENTIAL = range(4)  # The saved codes of the atoms' kinds.


@dataclass(frozen=True)
class _Settings:
    """The settings of `FieldEstimator` that are not its attributes."""

    max_rows: int = 16_384
    max_refit_rows: int = 32_768
    max_range_in_scales: float = 20.0  # The grid could not resolve a column with heavier tails.
    num_screening_samples: int = 2048
    max_atoms: int = 5  # For each column.
    # By kind. The first two kinds have both a center and a scale to select.
    atom_penalties_nats: tuple[float, ...] = (5.0, 5.0, 3.5, 3.5)
    grid_size: int = 128  # Of the quadrature for a conditional's normalizing constant.
    num_field_bins: int = 64  # Rows are binned by the local field that the other columns exert.
    max_newton_steps: int = 20
    tolerance_nats: float = 0.02
    ridge: float = 1e-4


_SETTINGS = _Settings()


class FieldEstimator(AbstractEstimator):
    """Fits a Gaussian times a smooth function of each column, by pseudolikelihood.

    The posterior of a linear model with independent priors has this form. The best preceding
    candidate is the envelope that bounds the density, normalizes it and proposes its samples.

    Attributes:
        max_columns: The estimator returns no candidate for a table with more columns.
    """

    name: str = "field"
    max_columns: int = 24

    takes_noise = False

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        num_rows, dim = table.training.shape
        if not table.densities or not 2 <= dim <= min(self.max_columns, num_rows // 50):
            return None
        rows = table.training[: _SETTINGS.max_rows]
        _, scales = estimate_location_scale(rows)
        is_heavy_tailed = np.any(np.ptp(rows, axis=0) > _SETTINGS.max_range_in_scales * scales)
        if is_heavy_tailed or get_dependence(table).is_absent:
            return None
        densities = (table.candidates[name] for name in table.densities)
        baseline = min(densities, key=lambda candidate: candidate.selection_score)
        field, num_parameters = _fit_field(rows)

        def compute_aic(log_densities: np.ndarray) -> float:
            return 2 * num_rows * (num_parameters / len(rows) - log_densities.mean())

        # Importance sampling with few samples tends to underestimate the normalizing constant, so
        # this screening errs in favor of the field.
        samples = sample_prior(key, baseline.model, _SETTINGS.num_screening_samples)
        log_ratios = compute_log_densities(field, samples, BATCH_SIZE)
        log_ratios -= compute_log_densities(baseline.model, samples)
        log_constant = special.logsumexp(log_ratios - np.log(len(samples)))
        log_densities = compute_log_densities(field, rows, BATCH_SIZE) - log_constant
        if not compute_aic(log_densities) < baseline.selection_score:
            return None

        envelope = Envelope(key, table.new_rng(), baseline.model, rows)
        log_field = envelope.evaluate(field)
        aic = compute_aic(envelope.compute_gains(log_field) + envelope.log_base[: len(rows)])

        def refit() -> EnvelopedDensity:
            field, _ = _fit_field(table.rows[: _SETTINGS.max_refit_rows])
            return envelope.make_density(field, envelope.evaluate(field))

        model = envelope.make_density(field, log_field)
        description = "a Gaussian, times a smooth function of each column"
        return Candidate(model, refit, aic, description=description)


def _fit_field(rows: np.ndarray) -> tuple[PairwiseMarkovField, float]:
    """Return the field that is fitted to `rows`, and its effective number of parameters."""
    dim = rows.shape[1]
    origin, scales = estimate_location_scale(rows)
    u = (rows - origin) / scales
    couplings = np.zeros((dim, dim))
    for i, is_other in enumerate(~np.eye(dim, dtype=bool)):
        couplings[i, is_other] = _fit_couplings(u[:, i], u[:, is_other])
    couplings = (couplings + couplings.T) / 2  # Each pair has been estimated from both sides.

    linear_weights = np.zeros(dim)
    weighted_atoms = np.zeros((4, dim, _SETTINGS.max_atoms))
    for i in range(dim):
        atoms, (linear_weights[i], couplings[i, i]) = _fit_potential(u[:, i], u @ couplings[i])
        weighted_atoms[:, i, : atoms.shape[1]] = atoms
    kinds, _, _, weights = weighted_atoms
    num_atom_parameters = np.sum((weights != 0) * np.where(kinds < _QUARTIC, 3, 2))
    fields = origin, scales, [u.min(0), u.max(0)], linear_weights, couplings, weighted_atoms
    return PairwiseMarkovField(*map(to_device, fields)), dim * (dim + 3) / 2 + num_atom_parameters


def _fit_couplings(u: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return `c` in `p(u | others) ~ exp(f(u) + u * (others @ c))`, with fixed atoms in `f`."""
    log_coshes = [(_LOG_COSH, center, 2.0) for center in np.quantile(u, np.linspace(0.1, 0.9, 7))]
    atoms = np.array([*log_coshes, (_QUARTIC, -1.0, 0.5), (_QUARTIC, 1.0, 0.5)]).T
    likelihood = _ConditionalLikelihood(u, atoms, others, np.zeros(len(u)), np.ones(len(u)))
    weights, _ = likelihood.maximize(likelihood.initial_weights, list(range(atoms.shape[1])))
    return weights[-others.shape[1] :]


class _Selection(NamedTuple):
    """Indices into a dictionary of atoms, all weights, and the penalized log likelihood."""

    indices: list[int]
    weights: np.ndarray
    score: float


def _fit_potential(u: np.ndarray, local_fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit `f` in `p(u | local_field) ~ exp(f(u) + u * local_field)` by greedy selection of atoms.

    Returns:
        The selected atoms with a fourth row for their weights, and those of `u` and `u**2 / 2`.
    """
    counts, edges = np.histogram(local_fields, _SETTINGS.num_field_bins)
    sums, _ = np.histogram(local_fields, edges, weights=local_fields)
    bin_means = sums[counts > 0] / counts[counts > 0]
    atoms = _make_dictionary(u)
    no_others = np.zeros((len(bin_means), 0))
    likelihood = _ConditionalLikelihood(u, atoms, no_others, bin_means, counts[counts > 0])
    kinds = atoms[0].astype(int)
    penalties = np.array(_SETTINGS.atom_penalties_nats)[kinds]

    def fit_weights(indices: list[int], initial_weights: np.ndarray) -> _Selection:
        weights, log_likelihood = likelihood.maximize(initial_weights, indices)
        return _Selection(indices, weights, log_likelihood - penalties[indices].sum())

    def add_atom(selection: _Selection) -> _Selection:
        """Try the atom of each kind that Rao's score test favors, and keep the best."""
        gains = likelihood.predict_gains(selection.weights, selection.indices)
        favored = (int(np.argmax(np.where(kinds == kind, gains, -1))) for kind in range(4))
        trials = (fit_weights([*selection.indices, i], selection.weights) for i in favored)
        return max(trials, key=lambda trial: trial.score)

    def exchange_oldest_atom(selection: _Selection) -> _Selection:
        """Replace the first atom if that raises the score, and otherwise move it to the end."""
        oldest, *others = selection.indices
        best_index = int(np.argmax(likelihood.predict_gains(selection.weights, others) - penalties))
        trial = fit_weights([*others, best_index], likelihood.initial_weights)
        if trial.score > selection.score:
            return trial
        return selection._replace(indices=[*others, oldest])

    best = fit_weights([], likelihood.initial_weights)
    while len(best.indices) < _SETTINGS.max_atoms:
        trial = add_atom(best)
        for _ in range(2 * len(trial.indices)):
            trial = exchange_oldest_atom(trial)
        if not trial.score > best.score:
            break
        best = trial
    return np.vstack([atoms[:, best.indices], best.weights[best.indices]]), best.weights[-2:]


class _ConditionalLikelihood:
    """The log likelihood of the column `u` given the others, as a function of a weight vector.

    The weights are those of the `atoms`, of `u`, of `u**2 / 2`, and of `u` times each column of
    `others`. There is one normalizing constant, a sum over a grid, for each entry of `local_fields`
    and row of `others`. It applies to as many rows as the same entry of `counts`.
    """

    def __init__(
        self,
        u: np.ndarray,
        atoms: np.ndarray,
        others: np.ndarray,
        local_fields: np.ndarray,
        counts: np.ndarray,
    ) -> None:
        self._others = others
        self._local_fields = local_fields
        self._counts = counts
        self._grid = _make_grid(u)
        self._features = _compute_features(self._grid, atoms)
        histogram, edges = np.histogram(u, 4 * _SETTINGS.grid_size)
        self._observed = histogram @ _compute_features((edges[1:] + edges[:-1]) / 2, atoms)
        if others.size:
            self._observed = np.r_[self._observed, u @ others]
        self._num_atoms = atoms.shape[1]
        self._always_active = list(range(self._num_atoms, len(self._observed)))
        self.initial_weights = np.zeros(len(self._observed))
        self.initial_weights[self._num_atoms + 1] = -1  # The standard normal distribution.

    def maximize(self, weights: np.ndarray, atom_indices: list[int]) -> tuple[np.ndarray, float]:
        """Return the weights and the log likelihood after Newton steps, with other atoms fixed."""
        active = np.array(atom_indices + self._always_active)
        log_likelihood, probabilities = self._evaluate(weights)
        for _ in range(_SETTINGS.max_newton_steps):
            gradient, information = self._differentiate(probabilities, active)
            update = np.zeros_like(weights)
            np.add.at(update, active, _solve_with_ridge(information, gradient))
            if update[active] @ gradient < 2 * _SETTINGS.tolerance_nats:
                break
            for trial in weights + np.outer(0.5 ** np.arange(12), update):
                trial_log_likelihood, trial_probabilities = self._evaluate(trial)
                if trial_log_likelihood > log_likelihood:
                    weights = trial
                    log_likelihood = trial_log_likelihood
                    probabilities = trial_probabilities
                    break
        return weights, log_likelihood

    def predict_gains(self, weights: np.ndarray, atom_indices: list[int]) -> np.ndarray:
        """Return each atom's gain if added to `atom_indices`, to second order about `weights`."""
        active = atom_indices + self._always_active
        _, probabilities = self._evaluate(weights)
        grid_counts = self._counts @ probabilities
        grid_covariance = np.diag(grid_counts) - (probabilities.T * self._counts) @ probabilities
        products = grid_covariance @ self._features
        # This is the gradient of the quadratic expansion at zero weights.
        gradient = weights @ self._features.T @ products + self._observed
        gradient -= grid_counts @ self._features
        covariances = self._features[:, active].T @ products
        variances = np.sum(self._features * products, 0)
        coefficients = _solve_with_ridge(covariances[:, active], covariances)
        residual_variances = np.maximum(variances - np.sum(covariances * coefficients, 0), 0)
        residual_variances += 1e-7 * variances + _SETTINGS.ridge
        gains = (gradient - gradient[active] @ coefficients) ** 2 / (2 * residual_variances)
        return gains[: self._num_atoms]

    def _evaluate(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log likelihood, and the distribution on the grid for each local field."""
        feature_weights, couplings = np.split(weights, [self._features.shape[1]])
        local_fields = self._others @ couplings + self._local_fields
        logits = self._features @ feature_weights + np.outer(local_fields, self._grid)
        max_logits = logits.max(1)
        logits -= max_logits[:, None]
        densities = np.exp(np.maximum(logits, -60, dtype=np.float32)).astype(float)
        totals = densities.sum(1)
        log_likelihood = self._observed @ weights - self._counts @ (max_logits + np.log(totals))
        return log_likelihood, densities / totals[:, None]

    def _differentiate(
        self, probabilities: np.ndarray, active: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradient and the Fisher information in the `active` weights."""
        features = self._features[:, active[active < self._features.shape[1]]]
        feature_means = probabilities @ features
        means = probabilities @ self._grid
        variances = probabilities @ self._grid**2 - means**2
        expected = np.r_[self._counts @ feature_means, means @ self._others]

        feature_block = (features.T * (self._counts @ probabilities)) @ features
        feature_block -= (feature_means.T * self._counts) @ feature_means
        cross_moments = probabilities @ (features * self._grid[:, None])
        cross_block = (cross_moments - feature_means * means[:, None]).T @ self._others
        coupling_block = (self._others.T * variances) @ self._others
        information = np.block([[feature_block, cross_block], [cross_block.T, coupling_block]])
        return self._observed[active] - expected, information


def _compute_features(u: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """Return the values of `atoms`, `u` and `u**2 / 2`, of shape `(len(u), num_atoms + 2)`."""
    kinds, centers, scales = atoms
    v = scales * (u[:, None] - centers)
    exponentials = np.exp(np.where(kinds == _EXPONENTIAL, v, 0))
    values = np.choose(
        kinds.astype(int), [np.logaddexp(v, -v), np.log1p(v**2), v**2 * v**2, exponentials]
    )
    return np.c_[values, u, u**2 / 2]


def _make_grid(u: np.ndarray) -> np.ndarray:
    return np.linspace(
        u.min() - SATURATION_MARGIN, u.max() + SATURATION_MARGIN, _SETTINGS.grid_size
    )


def _make_dictionary(u: np.ndarray) -> np.ndarray:
    """Return the atoms to select from for the column `u`, all of which the grid can resolve."""
    low, high = np.quantile(u, [0.02, 0.98])
    centers = np.linspace(low, high, 41)
    scales = np.geomspace(0.6, 7, 8)
    scales = scales[scales * np.diff(_make_grid(u))[0] < 1]
    rates = np.geomspace(0.25, 2.5, 9)
    atoms = [
        *itertools.product([_LOG_COSH, _LOG_STUDENT], centers, scales),
        *itertools.product([_QUARTIC], centers, [0.5]),
        *itertools.product([_EXPONENTIAL], [u.min()], -rates),
        *itertools.product([_EXPONENTIAL], [u.max()], rates),
    ]
    return np.array(atoms).T


def _solve_with_ridge(matrix: np.ndarray, right_side: np.ndarray) -> np.ndarray:
    ridge = 1e-9 * matrix.diagonal() + _SETTINGS.ridge
    return np.linalg.solve(matrix + np.diag(ridge), right_side)
