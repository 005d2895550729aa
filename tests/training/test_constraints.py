import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scorejax as sj

POINTS = np.random.default_rng(0).normal(size=(500, 3)).astype(np.float32)


def test_projected_training_satisfies_bounds(key):
    project = eqx.Partial(sj.project_weights, max_weight=0.8, num_nonzero=60, max_slope=0.05)
    model = sj.ScoreMLP(3, 8, key=key)
    model, _ = sj.train(
        key, model, sj.ism_loss, optax.sgd(0.1), POINTS, num_steps=20, project=project
    )
    params = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(model.network)])
    assert np.count_nonzero(params) == 60
    assert np.abs(params).max() <= np.float32(0.8)
    assert 0 < np.abs(jax.jit(jax.vmap(jax.jacfwd(model.f)))(3 * POINTS)).max() <= 0.05


def test_seminorms_count_each_mixed_derivative_once():
    def function(x):
        return jnp.array([3 * x[0] * x[1], x[0] ** 2 + x[2] ** 2, x[1]])

    seminorms = eqx.filter_jit(sj.sobolev_seminorms)(function, POINTS, 2)
    np.testing.assert_allclose(seminorms, [9, 8, 0], rtol=1e-5)


def test_penalty_is_zero_below_limit(key):
    model = sj.ScoreMLP(3, 8, key=key)
    penalty = jax.jit(lambda limit: sj.sobolev_penalty(model, POINTS, 1, limit))
    squares = np.mean(np.sum(np.square(jax.jit(jax.vmap(jax.jacfwd(model.f)))(POINTS)), 2), 0)
    assert penalty(1.01 * np.sqrt(squares.max())) == 0
    assert penalty(np.sqrt(squares.min())) == pytest.approx(
        np.sum(squares / squares.min() - 1), rel=1e-3
    )
