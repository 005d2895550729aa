from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj

DIM = 4
MODELS = {
    "squares": partial(sj.SumOfSquaresEnergy, DIM, 6, 3),
    "mixture of squares": partial(sj.SumOfSquaresEnergy, DIM, 6, 1, num_components=3),
    "experts": partial(sj.ProductOfExperts, DIM, 5, 3, 4),
    "gated": partial(sj.GatedEnergy, DIM, 6, gating=1.5),
}


def create_model(name, key, weight_std):
    """Return a model whose weights are perturbed, so that no term is negligible."""
    rng = np.random.default_rng(0)
    model = jax.jit(MODELS[name])(key=key)
    return jax.tree.map(lambda w: np.float32(rng.normal(w, weight_std, w.shape)), model)


@pytest.mark.parametrize("name", MODELS)
def test_score_and_divergence_match_autodiff(name, key):
    model = create_model(name, key, 0.3)
    points = np.random.default_rng(1).normal(size=(6, DIM)).astype("f")
    points[0] = [5.5, -7, 0, 1]  # The penalty applies here.

    @jax.jit
    @jax.vmap
    def compare(x):
        expected = jax.grad(model.log_density)(x), jnp.trace(jax.hessian(model.log_density)(x))
        return model.score_and_divergence(x, jnp.zeros(())), expected

    chex.assert_trees_all_close(*compare(points), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_score_points_back_far_from_the_data(name, key):
    model = create_model(name, key, 1.0)
    points = 1e4 * np.random.default_rng(1).normal(size=(500, DIM)).astype("f")
    scores = np.asarray(jax.jit(jax.vmap(model.score))(points))
    assert np.all(np.sum(scores * points, 1) < -0.5 * np.sum(points**2, 1))


@pytest.mark.parametrize("name", MODELS)
def test_saved_model_loads_unchanged(name, key, tmp_path):
    model = jax.jit(MODELS[name])(key=key)
    sj.save(tmp_path / "model", model)
    chex.assert_trees_all_equal(sj.load(tmp_path / "model"), model)


def test_range_of_levels_raises(key):
    with pytest.raises(ValueError, match="EnergyMLP"):
        sj.SumOfSquaresEnergy(2, key=key, sigma=(0.1, 1.0))
