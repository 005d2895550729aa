"""Large integers and labeled rows, in the functions that receive data or points."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import scorejax as sj
from scorejax._arrays import as_inexact
from scorejax.densities.fitted import FittedPrior
from scorejax.priors.named import NamedPrior
from scorejax.sampling.diffusion import _resolve_data_moments
from scorejax.sbi.features import fit_feature_map
from scorejax.training.train import _as_row_arrays

REVERSED = pd.DataFrame({"b": [8.0], "a": [1.0]})


@pytest.mark.parametrize(
    "convert",
    [np.array, list, pd.Series, lambda x: np.array(x, np.uint64), lambda x: np.array(x, object)],
)
def test_large_integers_do_not_overflow(convert):
    np.testing.assert_allclose(as_inexact(convert([1_700_000_000_000, 3])), [1.7e12, 3])


def test_large_integers_do_not_overflow_in_observations_or_training_data(rng):
    rows = (5e9 + 5e8 * rng.normal(size=(4000, 2))).astype(np.int64)
    feature_map, expected = fit_feature_map(rows.astype(float), (2,), None)
    np.testing.assert_allclose(feature_map(rows[0]), expected[0], atol=1e-4)
    points, labels = _as_row_arrays((rows, np.arange(len(rows))))
    np.testing.assert_allclose(points, rows, rtol=1e-6)
    assert labels.dtype == jnp.int32


@pytest.fixture(scope="module")
def labeled_prior():
    covariance = jnp.diag(jnp.array([1.0, 4.0]))
    model = sj.GaussianMixture([1], [[0.0, 0.0]], covariance[None])
    return FittedPrior(model, jnp.zeros(2), covariance, (0.0, 0.0), True, ("a", "b"))


@pytest.mark.parametrize(
    "row",
    [
        REVERSED.iloc[0],
        next(REVERSED.itertuples()),
        next(REVERSED.itertuples(index=False)),
        REVERSED.to_records(index=False)[0],
        xr.DataArray(REVERSED)[0],
        REVERSED.to_xarray().isel(index=0),
    ],
    ids=["Series", "tuple with index", "tuple", "record", "DataArray", "Dataset"],
)
def test_labeled_row_is_aligned_by_name(labeled_prior, row):
    np.testing.assert_allclose(labeled_prior.score(row), [-1, -2], rtol=1e-5)
    np.testing.assert_allclose(sj.hessian_vector_product(labeled_prior, row, row), [-1, -2], 1e-5)
    log_prob = sj.ScorePrior(labeled_prior).log_prob(row)
    np.testing.assert_allclose(log_prob, -8.5 - np.log(4 * np.pi), rtol=1e-5)
    np.testing.assert_allclose(NamedPrior.of_columns(labeled_prior).unconstrain(row), [1, 8])


def test_labeled_covariance_is_aligned_by_name(labeled_prior):
    covariance = pd.DataFrame(np.diag([4.0, 1.0]), index=["b", "a"], columns=["b", "a"])
    _, variances, axes = _resolve_data_moments(labeled_prior, None, covariance)
    np.testing.assert_allclose(axes * variances @ axes.T, np.diag([1, 4]))
