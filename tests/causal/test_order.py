"""Tests of `causal_order` on data from known graphs."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import scorejax as sj
from scorejax.causal.regression import fit_mechanism

DIAMOND_EDGES = {("a", "b"), ("a", "c"), ("b", "d"), ("c", "d"), ("d", "e")}


def sample_diamond(seed, num_rows=800, noise="normal"):
    """Return a table with `DIAMOND_EDGES`. `noise` names a method of NumPy's generator."""
    a, b, c, d, e, f = 0.5 * getattr(np.random.default_rng(seed), noise)(size=(6, num_rows))
    b += np.sin(4 * a)
    c += 2 * np.tanh(a**2)
    d += 2 * np.tanh(b * c)
    e += abs(d)
    return pd.DataFrame({"d": d, "f": f, "e": e, "c": c, "a": a, "b": b})


def get_confidences(result):
    return {(edge.cause, edge.effect): edge.confidence for edge in result.edges}


def get_edge_set(result):
    return set(get_confidences(result))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", ["normal", "laplace"])
def test_recovers_nonlinear_graph(key, seed, noise):
    data = sample_diamond(seed, noise=noise)
    result = sj.causal_order(key, data)
    assert get_edge_set(result) == DIAMOND_EDGES
    assert not result.undecided
    assert result.confidence.min() > 0.95
    for cause, effect in DIAMOND_EDGES:
        assert result.order.index(cause) < result.order.index(effect)
    matrix_edges = {(data.columns[i], data.columns[j]) for i, j in np.argwhere(result.graph)}
    assert matrix_edges == DIAMOND_EDGES
    assert "a -> b" in str(result)


def test_invariant_to_column_scale_offset_and_order(key):
    data = sample_diamond(0, 300)
    transformed = (data * [1e-9, -3, 1e12, 1, -0.01, 5] + [0, 1e7, 0, -9, 2, 0])[list("abcdef")]
    expected = get_confidences(sj.causal_order(key, data))
    assert get_confidences(sj.causal_order(key, transformed)) == pytest.approx(expected, abs=0.02)


def test_recovers_graph_from_long_rounded_table(key):
    result = sj.causal_order(key, sample_diamond(0, 3000).round(2).to_numpy())
    assert get_edge_set(result) == {(4, 5), (4, 3), (5, 0), (3, 0), (0, 2)}


def test_linear_gaussian_chain_is_undecided(key):
    chain = np.random.default_rng(0).normal(size=(1000, 4)).cumsum(1)
    result = sj.causal_order(key, chain)
    assert result.is_linear_gaussian
    assert len(result.undecided) == len(result.edges) == 3
    assert result.confidence.max() < 0.6
    assert "does not identify the direction" in str(result)


def test_collider_or_non_gaussian_noise_orients_linear_edges(key):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 1000))
    result = sj.causal_order(key, {"sum": a + b + noise, "a": a, "b": b})
    assert get_edge_set(result) == {("a", "sum"), ("b", "sum")}
    assert result.confidence.min() > 0.8

    result = sj.causal_order(key, rng.uniform(size=(1000, 3)).cumsum(1)[:, ::-1])
    assert get_edge_set(result) == {(2, 1), (1, 0)}
    assert not result.undecided


def test_independent_columns_have_no_edges(key):
    result = sj.causal_order(key, np.random.default_rng(0).standard_t(3, (500, 15)))
    assert not result.graph.any()
    assert "every order is valid" in str(result)


def test_reports_non_additive_noise(key):
    confounder, a, b = np.random.default_rng(0).normal(size=(3, 2000))
    result = sj.causal_order(key, np.exp(confounder / 2)[:, None] * (1 + 0.3 * np.c_[a, b]))
    assert result.not_additive
    assert result.undecided == result.edges
    assert "not additive" in str(result)


def test_root_evidence_equals_negentropy():
    y = np.random.default_rng(0).gamma(3, size=20_000)
    mechanism = fit_mechanism((y - y.mean()) / y.std(), np.zeros((len(y), 0)), any)
    expected = stats.norm(0, 3**0.5).entropy() - stats.gamma(3).entropy()
    assert mechanism.evidence / len(y) == pytest.approx(expected, abs=0.01)


def test_invalid_tables_raise(key):
    data = sample_diamond(0, 200)
    for invalid_data, message in [
        (data.assign(sex=data.a > 0), "column 'sex'.*continuous"),
        (data.assign(total=data.a + data.b), "linear combinations"),
        (data.mask(data > 2), "NaN"),
        (data[:20], "at least 50 rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.causal_order(key, invalid_data)
