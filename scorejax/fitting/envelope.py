"""Normalization and exact sampling of an energy that is close to a normalized density."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import PRNGKeyArray
from scipy import special

from scorejax._arrays import to_device
from scorejax.densities.bijectors import AffineBijector
from scorejax.densities.combined import LOG_RATIO_MARGIN, EnvelopedDensity, MixtureDensity
from scorejax.densities.transformed import StandardNormal, TransformedDensity
from scorejax.fitting.batching import compute_log_densities, sample_prior
from scorejax.priors.base import AbstractPrior

BATCH_SIZE = 2048  # For evaluating a model at an envelope's points.


@dataclass(frozen=True)
class _Settings:
    """The settings of the envelope."""

    # From each component of the envelope. They give the log constant to about 0.01 or better.
    num_envelope_samples: int = 2**15
    # About the log of the mean ratio to the envelope. The upper limit sets the cost of a sample.
    log_ratio_limits_nats: tuple[float, float] = (-10.0, 4.0)
    headroom_nats: float = 0.7  # The upper limit is at most this far above 99.9% of the rows.


_SETTINGS = _Settings()


class Envelope:
    """Bounds and normalizes a density, by an equal mixture of a `base` and a wide Gaussian.

    The Gaussian is as wide as the `rows` that have the lowest density under `base`.

    Attributes:
        points: The rows, then samples from `base`, then equally many from the Gaussian.
        log_base: The log density of `base` at `points`.
    """

    def __init__(
        self, key: PRNGKeyArray, rng: np.random.Generator, base: AbstractPrior, rows: np.ndarray
    ) -> None:
        self._num_rows, dim = rows.shape
        num_samples = _SETTINGS.num_envelope_samples
        points = np.r_[rows, sample_prior(key, base, num_samples, BATCH_SIZE)]
        log_base = compute_log_densities(base, points, BATCH_SIZE)

        mean = rows.mean(0)
        tail = rows[np.argsort(log_base[: len(rows)])[: max(len(rows) // 20, 2 * dim)]] - mean
        cholesky = np.linalg.cholesky(tail.T @ tail / len(tail) + np.atleast_2d(np.cov(rows.T)) / 2)
        whitening = AffineBijector.from_matrix(mean, np.linalg.inv(cholesky))
        wide = TransformedDensity(StandardNormal((dim,)), (whitening,), (dim,))
        wide_samples = mean + rng.normal(size=(num_samples, dim)) @ cholesky.T

        self.points = np.r_[points, wide_samples]
        self.log_base = np.r_[log_base, compute_log_densities(base, wide_samples, BATCH_SIZE)]
        self._prior = MixtureDensity((base, wide), to_device([0.5, 0.5]))
        self._log_envelope = np.logaddexp(self.log_base, self.evaluate(wide)) - np.log(2)

    def evaluate(self, target: AbstractPrior) -> np.ndarray:
        """Return the log density of `target` at `points`."""
        return compute_log_densities(target, self.points, BATCH_SIZE)

    def make_density(self, target: AbstractPrior, log_target: np.ndarray) -> EnvelopedDensity:
        """Return `target` bounded and normalized, given its log density at `points`."""
        _, limits, log_constant = self._normalize(log_target)
        return EnvelopedDensity(target, self._prior, to_device(limits), to_device(log_constant))

    def compute_gains(self, log_target: np.ndarray) -> np.ndarray:
        """Return the log ratio of the result of `make_density` to the base, at each row."""
        log_ratios, _, _ = self._normalize(log_target)
        gains = log_ratios + self._log_envelope - self.log_base
        return np.nan_to_num(gains[: self._num_rows], nan=-99)

    def _normalize(self, log_target: np.ndarray) -> tuple[np.ndarray, tuple[float, float], float]:
        """Return the normalized log ratio to the envelope, its limits, and the log constant."""
        log_ratios = log_target - self._log_envelope
        row_ratios, sample_ratios = np.split(log_ratios, [self._num_rows])
        ceiling = np.quantile(row_ratios, 0.999) + _SETTINGS.headroom_nats
        center = special.logsumexp(np.minimum(sample_ratios, ceiling)) - np.log(len(sample_ratios))
        lower, upper = np.add(center, _SETTINGS.log_ratio_limits_nats)
        upper = np.clip(ceiling, center, upper)
        # This must match the saturation that `EnvelopedDensity` applies.
        clipped = np.clip(log_ratios, lower, upper)
        log_ratios = clipped + LOG_RATIO_MARGIN * np.tanh((log_ratios - clipped) / LOG_RATIO_MARGIN)
        log_constant = center + np.log(np.mean(np.exp(log_ratios[self._num_rows :] - center)))
        return log_ratios - log_constant, (lower, upper), log_constant
