import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj
from scorejax.fitting.selection import select_blend_weights


@pytest.mark.parametrize(
    ("precisions", "expected"),
    [((0.4, 2.4, np.nan), [0.7, 0.3, 0]), ((np.nan, 2.4, 0.4), [0, 0.3, 0.7])],
)
def test_blend_interpolates_true_score_and_ignores_nan(rng, precisions, expected):
    priors = [sj.from_score(eqx.Partial(jnp.multiply, -jnp.float32(p))) for p in precisions]
    weights, _ = select_blend_weights(rng, priors, 0, rng.normal(size=(5000, 2)), 0.0, None)
    np.testing.assert_allclose(weights, expected)


def test_estimator_without_candidate_has_zero_weight(key, rng):
    data = np.c_[np.random.default_rng(0).normal(size=(4000, 2)).cumsum(1), rng.normal(size=4000)]
    estimators = [sj.GaussianEstimator(), sj.GroupsEstimator(estimators=())]
    _, history = sj.fit(key, data, estimators=estimators)
    assert history.weights["groups"] == 0


def test_history_reports_a_missed_thin_constraint(key, rng):
    rows = rng.normal(size=(3000, 6))
    _, history = sj.fit(key, rows, estimators=[sj.GaussianEstimator()])
    assert history.classifier_accuracy == pytest.approx(0.5, abs=0.05)
    assert not history.rejected
    loss = history.ism_losses["gaussian"]
    assert loss.value == pytest.approx(-3, abs=4 * float(loss.standard_error))

    rows[:, 0] = rows[:, 1] * rows[:, 2] + 0.05 * rows[:, 0]
    _, history = sj.fit(key, rows, estimators=[sj.GaussianEstimator()])
    assert history.classifier_accuracy > 0.8
    assert history.misplaced["gaussian"] > 0.3
    assert "exceeds the limit" in str(history)
