"""Tests of whether a candidate's samples differ from the data."""

import functools

import numpy as np
from jaxtyping import Float, PRNGKeyArray
from scipy import linalg

from scorejax._arrays import to_device
from scorejax.densities.normalized import LogRatio
from scorejax.densities.transformed import TransformedDensity
from scorejax.ensembles.classifier import train_classifier
from scorejax.fitting.batching import map_rows, sample_prior, transform_to_base
from scorejax.fitting.estimator import Table
from scorejax.fitting.preprocessing import Rows, standardize_asinh
from scorejax.fitting.statistics.independence import samples_differ
from scorejax.priors.base import AbstractPrior

_NUM_TEST_SAMPLES = 1024
_MAX_CLASSIFIER_ROWS = 8192
_NUM_FEATURE_TEST_SAMPLES = 8192
NUM_CLASSIFIER_SAMPLES = 4 * _NUM_TEST_SAMPLES


class SampleComparison:
    """Compares a table with a mixture, whose parts have the given `samples` and `weights`.

    The classifier two-sample test of Lopez-Paz and Oquab (2017) is run on first use.

    Attributes:
        is_different: The result of a faster and weaker test, on random Fourier features.
    """

    def __init__(
        self, key: PRNGKeyArray, table: Table, samples: list[Rows], weights: list[float]
    ) -> None:
        rng = table.new_rng()
        rows = table.rows[: table.num_held_out + _MAX_CLASSIFIER_ROWS]
        features = _compute_features(np.concatenate([rows, *samples]), rows)
        self._key = key
        self._held_out, self._training = np.split(features[: len(rows)], [table.num_held_out])
        self._part_samples = features[len(rows) :].reshape(len(samples), NUM_CLASSIFIER_SAMPLES, -1)
        parts = rng.choice(len(weights), NUM_CLASSIFIER_SAMPLES, p=np.divide(weights, sum(weights)))
        self._samples = self._part_samples[parts, np.arange(NUM_CLASSIFIER_SAMPLES)]
        self.is_different = samples_differ(rng, features[: len(rows)], self._samples)

    def compute_accuracy(self) -> float:
        """Return the classifier's balanced accuracy on the held-out rows and on new samples."""
        row_logits = self._classify(self._held_out)
        sample_logits = self._classify(self._samples[:_NUM_TEST_SAMPLES])
        return float(np.mean(row_logits > 0) + np.mean(sample_logits <= 0)) / 2

    def compute_outlier_fractions(self) -> Float[np.ndarray, " parts"]:
        """Return the fraction of each part's samples with a lower logit than all held-out rows."""
        logits = np.array([self._classify(x[:_NUM_TEST_SAMPLES]) for x in self._part_samples])
        return np.mean(logits < self._classify(self._held_out).min(), 1)

    @functools.cached_property
    def _classifier(self) -> LogRatio:
        samples = self._samples[_NUM_TEST_SAMPLES:]
        return train_classifier(self._key, to_device(self._training), to_device(samples))[0]

    def _classify(self, points: Rows) -> Float[np.ndarray, " points"]:
        return map_rows(LogRatio.__call__, self._classifier, points)


def differs_from_rows(key: PRNGKeyArray, table: Table, density: AbstractPrior, rank: int) -> bool:
    """Return whether a fast test on all rows tells them from the samples of `density`.

    A transformed density is tested in the leading `rank` of its base's coordinates, where the
    structure that it models no longer hides a small difference.
    """
    rng = table.new_rng()
    rows = table.rows[: 2 * _NUM_FEATURE_TEST_SAMPLES]
    if isinstance(density, TransformedDensity):
        rows = transform_to_base(density, rows)
        samples = sample_prior(key, density.base, _NUM_FEATURE_TEST_SAMPLES)
        rank = max(rank, samples.shape[1])
        samples = np.c_[samples, rng.normal(size=(len(samples), rank - samples.shape[1]))]
        rows = rows[:, :rank]
    else:
        samples = sample_prior(key, density, _NUM_FEATURE_TEST_SAMPLES)
    features = _compute_features(np.concatenate([rows, samples]), rows)
    return samples_differ(rng, features[: len(rows)], features[len(rows) :])


def _compute_features(points: Rows, reference: Rows) -> Rows:
    """Whiten `points` as `reference`, and compress their tails."""
    mean = reference.mean(0)
    cholesky = np.linalg.cholesky(np.atleast_2d(np.cov(reference.T)))

    def whiten(x: Rows) -> Rows:
        x = np.nan_to_num(x, nan=1e30, posinf=1e30, neginf=-1e30)
        return linalg.solve_triangular(cholesky, (x - mean).T, lower=True).T

    return 3 * standardize_asinh(whiten(points), whiten(reference), linear_range=3)
