import numpy as np
import pytest
from scipy.signal import lfilter
from sklearn.datasets import load_iris, make_blobs

import scorejax as sj
from scorejax.fitting.preprocessing import (
    dequantize_ties,
    estimate_chain_stride,
    find_outliers,
    prepare_rows,
    split_rows,
    thin_duplicates,
)
from scorejax.fitting.validation import read_table

NOISE = np.random.default_rng(0).normal(size=(4000, 2))
AGES = 45 + 10 * NOISE[:, :1]


def sample_autoregression(rng, num_rows, correlation):
    x = rng.normal(size=(num_rows, 3))
    for index in range(1, num_rows):
        x[index] = correlation * x[index - 1] + (1 - correlation**2) ** 0.5 * x[index]
    return x


@pytest.mark.parametrize("code", [999, -9999])
@pytest.mark.parametrize("num_outliers", [1, 30])
def test_fit_excludes_missing_value_code(key, rng, error, code, num_outliers):
    rows = rng.normal(size=(1000, 4))
    rows[7 : 7 + num_outliers, 2] = code
    prior, history = sj.fit(key, rows)
    assert history.stray_rows.tolist() == list(range(7, 7 + num_outliers))
    assert f"Excluded {num_outliers} as outliers" in str(history)
    assert error(prior, lambda x: -x @ x / 2, rng.normal(size=(500, 4))) < 0.01


def test_find_outliers_detects_row_off_ring_or_line(rng):
    angles = rng.uniform(0, 2 * np.pi, 1000)
    ring = rng.normal(np.c_[np.cos(angles), np.sin(angles)], 0.1)
    line = rng.normal(size=(1000, 1)) + 0.01 * rng.normal(size=(1000, 2))
    ring[5] = 21, 21
    line[5] = 1, -1
    for rows in (ring, line):
        assert np.flatnonzero(find_outliers(rows, 0.0)).tolist() == [5]


def test_find_outliers_ignores_heavy_tails_and_small_cluster(rng):
    cluster = rng.normal(size=(2000, 1)) + 500 * (np.arange(2000) < 12)[:, None]
    for rows in (rng.standard_cauchy((2000, 5)), rng.lognormal(0, 2.5, (2000, 5)), cluster):
        assert not find_outliers(rows, 0.0).any()


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_fit_thins_duplicate_rows(key, rng, error, is_shuffled):
    rows = np.repeat(rng.normal(size=(100, 4)), 10, 0)
    prior, history = sj.fit(key, rng.permutation(rows) if is_shuffled else rows)
    assert history.num_fitted == 100
    assert error(prior, lambda x: -x @ x / 2, rng.normal(size=(500, 4))) < 0.1


def test_thin_duplicates_preserves_resampled_distribution(rng):
    proposals = 2 * rng.normal(size=(4000, 1))
    weights = np.exp(-3 * proposals[:, 0] ** 2 / 8)
    rows = rng.choice(proposals, 40_000, p=weights / weights.sum())
    thinned = rows[thin_duplicates(rows)]
    assert len(thinned) < 4000
    assert thinned.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    "rows",
    [
        AGES.round(),
        AGES.round(2),
        np.sort(AGES.round(), 0),
        np.log(2.5 * (AGES / 2.5).round()),
        np.where(NOISE[:, 1:] > 0, AGES.round(), AGES),
        np.where(NOISE[:, 1:] > 1, 5 * (AGES / 5).round(), AGES.round()),
        (AGES + [0, 0.2] * NOISE).round(),
    ],
    ids=["integers", "fine", "sorted", "nonuniform", "partial", "two grids", "correlated"],
)
def test_prepare_rows_retains_rounded_rows(rng, rows):
    prepared, num_held_out = prepare_rows(rng, read_table(rows, 0).rows, 0)
    assert len(prepared) == len(rows)
    assert prepared[:num_held_out].std() == pytest.approx(rows.std(), rel=0.1)


def test_prepare_rows_thins_duplicates_of_rounded_rows(rng):
    prepared, _ = prepare_rows(rng, np.repeat(NOISE[:200].round(2), 10, 0), 0)
    assert len(prepared) == 200


def test_dequantize_ties_stays_within_rounding_interval(rng):
    rows = np.c_[rng.integers(20, size=4000) + 100 * rng.integers(2, size=4000), rng.random(4000)]
    dequantized = rows.copy()
    dequantize_ties(rng, dequantized)
    assert len(np.unique(dequantized[:, 0])) == 4000
    assert 0.49 < np.abs(dequantized - rows)[:, 0].max() <= 0.5
    np.testing.assert_array_equal(dequantized[:, 1], rows[:, 1])


def test_causal_order_directs_edge_between_integer_columns(key):
    age = 45 + 6 * NOISE[:, 0]
    pressure = 120 + 8 * np.tanh((age - 45) / 4) + 4 * NOISE[:, 1]
    result = sj.causal_order(key, {"pressure": pressure.round(), "age": age.round()})
    assert result.order == ("age", "pressure")
    assert not result.undecided
    assert "assumes no hidden common cause" in str(result)


def test_chain_stride_exceeds_one_only_for_chain(rng):
    assert 10 <= estimate_chain_stride(sample_autoregression(rng, 8000, 0.95)) <= 30
    independent = rng.normal(size=(2000, 3))
    ordered = np.sort(rng.normal(size=(2000, 1)), 0)
    for rows in (independent, ordered, load_iris().data):
        assert estimate_chain_stride(rows) == 1


def test_chain_stride_is_one_for_ordered_rows():
    angles = np.linspace(0, 2 * np.pi, 4000)[:, None]
    groups = np.split(NOISE, [300, 1100, 1500, 1750, 2600, 3000, 3700])
    tables = (
        np.cos(angles + np.array([0, 1.5])) + 0.001 * NOISE,
        np.cos(20 * angles + np.array([0, 1.5])) + 0.005 * NOISE,
        np.concatenate([np.sort(group, 0) for group in groups]),
        make_blobs(1000, cluster_std=0.05, centers=8, shuffle=False, random_state=0)[0],
    )
    assert [estimate_chain_stride(rows) for rows in tables] == [1, 1, 1, 1]


@pytest.mark.parametrize("coefficients", [[1, -0.999], [1, -1.95, 0.952]])
def test_chain_stride_is_large_for_slow_or_underdamped_chain(coefficients):
    assert estimate_chain_stride(lfilter([1], coefficients, NOISE, axis=0)) > 20


@pytest.mark.parametrize("sigma", [0.0, 0.1])
def test_split_keeps_chain_neighbors_together(rng, sigma):
    order, num_held_out = split_rows(rng, sample_autoregression(rng, 2000, 0.5), sigma, stride=2)
    held_out = order[:num_held_out]
    assert np.isin(held_out + 1, held_out).mean() > 0.85


def test_split_keeps_duplicates_together(rng):
    rows = np.tile(np.random.default_rng(0).normal(size=(200, 3)), (3, 1))
    order, num_held_out = split_rows(rng, rows, 0.0)
    assert sorted(order) == list(range(600))
    assert len(set(order[:num_held_out] % 200) & set(order[num_held_out:] % 200)) <= 1


def test_split_separates_duplicates_with_added_noise(rng):
    corners = np.random.default_rng(0).integers(2, size=(600, 4))
    order, num_held_out = split_rows(rng, corners, 0.1)
    assert len(np.unique(corners[order[num_held_out:]], axis=0)) == 16
