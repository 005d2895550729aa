import jax
import numpy as np
import pytest

import scorejax as sj
from scorejax.fitting.validation import read_table

GAUSSIAN = [sj.GaussianEstimator()]
NOISE = np.random.default_rng(0).normal(size=(4000, 2))
AGES = (45 + 10 * NOISE[:, 0]).round()


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (NOISE[:, 0], 0.0123),
        (15 + 5 * np.tanh(NOISE[:, 0]), 8.0),
        (np.exp(NOISE[:, 0]), -0.01),
        (AGES, 45.37),
        (AGES, 45.0),
    ],
    ids=["mean", "sentinel", "negative sentinel", "mean off the grid", "median on the grid"],
)
def test_imputed_rows_are_excluded(column, value):
    samples = read_table({"a": np.r_[np.full(200, value), column[200:]], "b": NOISE[:, 1]}, 0)
    assert samples.point_masses.fill_values == [(0, value)]
    assert len(samples.excluded_indices) == pytest.approx(200, abs=30)


def test_history_reports_imputed_value(key):
    data = {"a": np.r_[np.full(320, 0.25), NOISE[320:, 0]], "b": NOISE[:, 1]}
    _, history = sj.fit(key, data, estimators=GAUSSIAN)
    assert history.fill_values == (("a", 0.25),)
    assert "Column 'a' repeats 0.25" in str(history)


def test_errors_name_repeated_value(key, rng):
    with pytest.raises(ValueError, match=r"value 0\.25 fills 25%"):
        sj.fit(key, np.r_[np.full((1000, 1), 0.25), NOISE[1000:, :1]])
    with pytest.raises(ValueError, match=r"point mass at 1\.5 in column 0"):
        sj.fit(key, np.minimum(NOISE[:, :1], 1.5), given=NOISE)
    with pytest.raises(ValueError, match=r"repeats 0\.25 in column 0"):
        sj.fit(key, np.where(rng.random((500, 12)) < 0.08, 0.25, rng.normal(size=(500, 12))))


def test_point_masses_at_extremes_truncate_prior(key, draw, tmp_path):
    lower = np.array([-1.5, -np.inf])
    upper = np.array([1.5, 1.4])
    fitted, history = sj.fit(key, NOISE.clip(lower, upper), estimators=GAUSSIAN)
    sj.save(tmp_path / "prior", fitted)
    prior = sj.load(tmp_path / "prior")
    samples = draw(prior, 2048)
    assert history.num_fitted == len(NOISE)
    assert ((lower < samples) & (samples < upper)).all()
    np.testing.assert_allclose(prior.link.upper, upper)
    step = 0.002  # The peaks at the bounds are 0.02 wide.
    corners = np.stack(np.meshgrid(np.arange(-1.6, 1.6, step), np.arange(-4, 1.5, step)), -1)
    densities = np.exp(jax.jit(jax.vmap(prior.log_density))(corners.reshape(-1, 2) + step / 2))
    assert densities.sum() * step**2 == pytest.approx(1, abs=0.01)
    assert jax.jit(prior.score)(np.array([1.6, 0.0]))[0] < -100
