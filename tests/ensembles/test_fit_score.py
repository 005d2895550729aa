import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import scorejax as sj

pytestmark = pytest.mark.optimized

RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=(2000, 2)).astype("f")


def compute_log_density(x):
    """Two separated parabolas with the weights 0.8 and 0.2."""
    u = x[0] - jnp.array([-5.0, 5.0])
    terms = -(u**2) / 2 - (x[1] - u**2 / 2) ** 2 / 0.18 - np.log(2 * np.pi * 0.3).item()
    return jax.nn.logsumexp(terms + jnp.log(jnp.array([0.8, 0.2])))


def sample_parabolas(num_rows):
    u, noise = RNG.normal(size=(2, num_rows))
    return np.c_[u + RNG.choice([-5, 5], num_rows, p=[0.8, 0.2]), u**2 / 2 + 0.3 * noise].astype(
        "f"
    )


class GaussianScore(eqx.Module):
    log_variance: jax.Array

    def __call__(self, x, sigma):
        return -x / (jnp.exp(self.log_variance) + sigma**2)


def test_default_ensemble_learns_score_density_and_mode_weights(key, tmp_path):
    prior, history = sj.fit_score(key, sample_parabolas(3000), num_members=3)
    points = sample_parabolas(1000)
    assert sj.fisher_divergence(prior, jax.grad(compute_log_density), points, relative=True) < 0.1
    log_ratios = jax.jit(jax.vmap(lambda x: compute_log_density(x) - prior.log_density(x)))(points)
    assert -0.05 < log_ratios.mean() < 0.1
    samples = np.asarray(jax.jit(jax.vmap(prior.sample))(jax.random.split(key, 2000)))
    assert np.mean(samples[:, 0] > 0) == pytest.approx(0.2, abs=0.06)
    assert sum(np.sum(weights) for weights in history.weights.values()) == pytest.approx(1)
    assert not history.diverged
    sj.save(tmp_path / "prior", prior)
    chex.assert_trees_all_equal(sj.load(tmp_path / "prior"), prior)


def test_vmap_over_keys_data_sigma_and_settings_matches_single_runs(key):
    def fit(key, std, sigma, learning_rate):
        options = {"num_steps": 400, "num_members": 1, "learning_rate": learning_rate}
        return sj.fit_score(key, std * NORMAL, sigma=sigma, weight_decay=learning_rate, **options)

    inputs = (
        jax.random.split(key, 3),
        *np.float32([[1, 3, np.nan], [0.5, 2, 1], [0.01, 0.02, 0.01]]),
    )
    priors, histories = jax.jit(jax.vmap(fit))(*inputs)
    assert histories.diverged.tolist() == [False, False, True]
    x = np.float32([1, -1])
    scores = jax.jit(jax.vmap(lambda prior: prior.score(x)))(priors)
    np.testing.assert_allclose(scores[:2], -x / np.c_[[1.25, 13]], rtol=0.15)

    single, _ = fit(inputs[0][1], 3.0, 2.0, 0.02)
    np.testing.assert_allclose(scores[1], single.score(x), rtol=0.02)
    second = jax.tree.map(lambda leaf: leaf[1], priors)
    np.testing.assert_allclose(second.denoise(x), single.denoise(x), rtol=0.02)
    with pytest.raises(ValueError, match="covers sigma from 2 to 2"):
        second.score(x, 1.0)


def test_normalized_energy_under_jit_and_sharding(key):
    mesh = jax.make_mesh((4,), ("batch",))
    model = sj.GatedEnergy(2, 4, key=key)

    @jax.jit
    def evaluate(data):
        prior, _ = sj.fit_score(key, data, model=model, num_steps=200, num_members=1, mesh=mesh)
        return prior.log_density(jnp.array([3.0, 3.0]))

    assert evaluate(3 + 2 * NORMAL) == pytest.approx(-np.log(8 * np.pi), abs=0.15)


def test_known_scores_are_matched_by_column_name(key):
    data = pd.DataFrame(NORMAL[:400] * [1, 30], columns=["a", "b"])
    scores = -data / [1, 900]
    options = {"model": sj.GatedEnergy(2, 4, key=key), "num_steps": 500, "normalize": False}
    prior, _ = sj.fit_score(key, data, scores=scores[["b", "a"]], **options)
    np.testing.assert_allclose(prior.score({"b": 30, "a": -1}), [1, -1 / 30], rtol=0.01)


def test_user_module_of_point_and_level(key):
    model = GaussianScore(jnp.ones(2))
    prior, _ = sj.fit_score(key, NORMAL * [1, 2], sigma=(0.2, 2.0), model=model, num_steps=600)
    np.testing.assert_allclose(prior.score([1, 1], 1.0), [-1 / 2, -1 / 5], rtol=0.1)
    with pytest.raises(TypeError, match="reverse_sde"):
        prior.sample(key)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (NORMAL[:5], {}, "at least 16"),
        (NORMAL[:, 0], {}, "Each row is one sample"),
        (np.r_[NORMAL, [[np.nan, 0]]], {}, "NaN"),
        (NORMAL[:, [0, 1, 0]], {}, "no density"),
        (NORMAL * [1, 0], {}, "no density"),
        (NORMAL, {"objective": "dsm"}, "sigma above 0"),
        (NORMAL, {"scores": NORMAL[:99]}, "scores must have shape"),
        (NORMAL, {"scores": NORMAL, "sigma": 0.1}, "Omit sigma"),
        (NORMAL, {"learning_rate": -1.0}, "learning_rate"),
    ],
)
def test_invalid_arguments_raise(key, data, options, message):
    with pytest.raises(ValueError, match=message):
        sj.fit_score(key, data, **options)
