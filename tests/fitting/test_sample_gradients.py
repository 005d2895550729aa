"""The derivatives of a fitted prior's samples, against finite differences."""

import jax
import numpy as np
import pytest

import scorejax as sj
from scorejax.fitting.statistics.marginals import fit_marginals


def test_spline_inverse_gradient_matches_finite_differences(x64, rng):
    _, spline = fit_marginals(rng.uniform(size=(300, 1))).bijectors

    @jax.jit
    @jax.value_and_grad
    def invert(parameters):
        shifted = type(spline)(spline.knots + parameters[1], spline.values, spline.cubics)
        return shifted.invert(parameters[:1])[0]

    point = np.array([0.4, 0.0])
    expected = [(invert(point + h)[0] - invert(point - h)[0]) / 2e-5 for h in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(invert(point)[1], expected, rtol=1e-5)


def test_copula_sample_gradient_matches_finite_differences(key, rng):
    prior, _ = sj.fit(key, rng.gamma(2, size=(300, 1)), estimators=[sj.CopulaEstimator()])
    sample = jax.jit(jax.value_and_grad(lambda z: prior.model.from_base(z[None])[0]))
    expected = (sample(0.51)[0] - sample(0.49)[0]) / 0.02
    assert float(sample(0.5)[1]) == pytest.approx(float(expected), rel=0.01)
