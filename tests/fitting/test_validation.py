import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.datasets import load_breast_cancer, load_digits, load_wine

import scorejax as sj
from scorejax.fitting.validation import as_float_table, read_table

VALUES = np.random.default_rng(0).normal(size=(200, 3))
NOISE = np.random.default_rng(0).normal(size=(4000, 2))


def make_frame(**columns):
    return pd.DataFrame(VALUES, columns=["a", "b", "c"]).assign(**columns)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (make_frame(d=0.1), r"constant in column 'd'.*sigma > 0"),
        (make_frame(d=VALUES[:, 1]), r"duplicates .* in columns 'b', 'd'.*sigma > 0"),
        (make_frame(d=VALUES[:, 0] - 2 * VALUES[:, 2]), "combinations in columns 'a', 'c', 'd'"),
        (make_frame(d=np.arange(200) % 4), r"tied in column 'd'.*sigma > 0"),
        (make_frame(d=np.arange(200) > 3), "tied in column 'd'"),
        (VALUES.reshape(20, 30), r"20 rows for its 30 columns.*sigma > 0"),
        (load_digits().data, r"columns 0, 32, 39.*sigma > 0"),
        (make_frame(d=np.r_[np.nan, VALUES[1:, 0]]), "NaN or Inf in column 'd'"),
        (make_frame(d=np.inf), "NaN or Inf in column 'd'"),
        (make_frame(d="1.5"), "text or other values in column 'd'"),
        (make_frame(d=pd.date_range("2020", periods=200)), "other values in column 'd'"),
        (np.ma.masked_greater(VALUES, 3), "masked values in column"),
        ({"a": VALUES[:, 0], "b": VALUES[1:]}, "one row for each sample"),
        (np.broadcast_to(1.0, (50, 9000)), r"need \d+\.\d GB.*limit is 8192 columns"),
        (np.broadcast_to(1.0, (10**11, 100)), r"needs about \d+\.\d GB"),
        (VALUES * 1j, "real numbers"),
        (VALUES[:, 0], r"data\[:, None\]"),
        (VALUES[:5], r"shape \(5, 3\)"),
        (VALUES[None], "shape"),
        (make_frame(b=VALUES[:, 1] + 1e7), "float32 cannot resolve in column 'b'.*x64"),
        ((VALUES + 1e7).astype(np.float32), "float32 cannot resolve"),
        (VALUES * 1e25, "rescale"),
    ],
)
def test_invalid_table_raises_with_columns_and_remedy(key, data, message):
    with pytest.raises(ValueError, match=message):
        sj.fit(key, data)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.array([None, *NOISE[1:, 1]], "Float64"), "(?=.*missing values).* in column 't'"),
        (np.array([None, *NOISE[1:, 1]]), "(?=.*missing values).* in column 't'"),
        (np.arange(4000).astype("datetime64[ns]"), "other values in column 't'"),
        (np.where(NOISE[:, 1] > 0, "x", "y"), "other values in column 't'"),
    ],
)
@pytest.mark.parametrize("convert", [dict, pd.DataFrame])
def test_errors_name_invalid_column(key, column, message, convert):
    with pytest.raises(ValueError, match=message):
        sj.fit(key, convert({"a": NOISE[:, 0], "t": column}))


@pytest.mark.parametrize("num_chains", [4, 20])
def test_unmerged_chains_raise_with_remedy(key, num_chains):
    with pytest.raises(ValueError, match=r"\(chain, draw\), merge them"):
        sj.fit(key, {"a": NOISE[:, 0].reshape(num_chains, -1)})


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer])
def test_read_table_accepts_real_data_with_few_ties(load):
    data = load(as_frame=True).data
    np.testing.assert_allclose(read_table(data, 0.0).covariance, data.cov(ddof=0))


def test_arviz_draws_and_nested_dictionaries_are_tables():
    draws = xr.Dataset({"x": (("chain", "draw", "k"), NOISE.reshape(4, -1, 2))})
    stacked = draws.stack(sample=("chain", "draw"))
    for data in (draws, draws.x, stacked, xr.DataTree.from_dict({"posterior": draws})):
        rows, names = as_float_table(data)
        np.testing.assert_array_equal(rows, NOISE)
        assert names == ["x[0]", "x[1]"]
    assert as_float_table({"layer": {"w": NOISE}})[1] == ["layer.w[0]", "layer.w[1]"]


def test_fit_raises_under_transformations(key):
    with pytest.raises(TypeError, match="train"):
        jax.jit(sj.fit)(key, VALUES)
    with pytest.raises(TypeError, match="vmap"):
        jax.vmap(sj.fit, (0, None))(jax.random.split(key), VALUES)


def test_causal_order_raises_under_jit(key):
    with pytest.raises(TypeError, match="causal_order runs on the host"):
        jax.jit(sj.causal_order)(key, NOISE)
