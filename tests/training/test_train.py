import itertools
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scorejax as sj

DATA = (np.random.default_rng(0).normal(size=(400, 2)) * [1, 0.5] + 1).astype(np.float32)
ADAM = optax.adam(optax.cosine_decay_schedule(0.1, 400))
INITIAL_CENTER = np.zeros(2, np.float32)


def distance_loss(center, batch, key):
    return jnp.mean((batch - center + 0.01 * jax.random.normal(key, (2,))) ** 2)


def train_center(key, center=INITIAL_CENTER, data=DATA, **options):
    return sj.train(key, center, distance_loss, ADAM, data, **{"num_steps": 400} | options)


def test_full_batch_ism_of_linear_module_recovers_gaussian(key):
    model = eqx.nn.Linear(2, 2, key=key)
    model, history = sj.train(
        key, model, sj.ism_loss, optax.lbfgs(), DATA, num_steps=30, batch_size=None
    )
    precision = np.linalg.inv(np.cov(DATA.T, ddof=0))
    np.testing.assert_allclose(model.weight, -precision, atol=5e-3)
    np.testing.assert_allclose(model.bias, precision @ DATA.mean(0), atol=5e-3)
    assert history.losses.shape == (30,)


@pytest.mark.parametrize("batch_size", [64, None])
def test_train_vmaps_over_weights(key, batch_size):
    weights = np.stack([DATA[:, 0] > 1, np.arange(400) == 399, np.exp(-DATA[:, 1])]).astype(float)
    centers = jax.vmap(lambda w: train_center(key, weights=w, batch_size=batch_size)[0])(weights)
    np.testing.assert_allclose(centers, weights @ DATA / weights.sum(1, keepdims=True), atol=0.04)


def test_divergence_is_isolated_under_vmap(key):
    data = np.stack([DATA, np.where(DATA > 3, np.nan, DATA)])
    centers, history = jax.vmap(lambda data: train_center(key, data=data))(data)
    assert history.diverged.tolist() == [False, True]
    assert np.isfinite(centers).all()
    np.testing.assert_allclose(centers[0], train_center(key)[0], atol=1e-5)


def test_resumed_run_matches_single_scan(key):
    uninterrupted, expected = train_center(key, num_steps=10)
    center, first = train_center(key, num_steps=5, chunk_size=1)
    resumed = {"optimizer_state": first.optimizer_state, "start_step": first.step}
    center, second = train_center(key, center, num_steps=5, chunk_size=1, **resumed)
    np.testing.assert_allclose(center, uninterrupted, rtol=1e-6)
    np.testing.assert_allclose(second.losses, expected.losses[5:], rtol=1e-6)
    assert second.step == 10


def test_iterator_is_consumed_once_per_step(key):
    batches = iter([DATA] * 11)
    streamed = train_center(key, data=batches, num_steps=10)[0]
    np.testing.assert_allclose(
        streamed, train_center(key, num_steps=10, batch_size=None)[0], rtol=1e-5
    )
    with pytest.raises(ValueError, match="ran out after 1 batches"):
        train_center(key, data=batches)


def test_new_values_do_not_recompile(key, compilations):
    other = jax.random.key(1)
    train_center(key)
    train_center(key, data=itertools.repeat(DATA), num_steps=2)
    compilations.clear()
    train_center(other, INITIAL_CENTER + 1, 2 * DATA, start_step=7)
    train_center(other, data=itertools.repeat(2 * DATA), num_steps=2)
    assert not compilations


def test_early_stopping_returns_checkpoint_before_overfitting(key):
    """The path to the training mean passes through the held-out mean."""
    options = {"num_steps": 100, "batch_size": None}
    center, history = sj.train_with_early_stopping(
        key, INITIAL_CENTER, distance_loss, optax.sgd(0.02), DATA, DATA / 2, **options
    )
    np.testing.assert_allclose(center, DATA.mean(0) / 2, atol=0.06)
    assert history.best_step in (30, 35)
    assert len(history.held_out_losses) < 20


@pytest.mark.parametrize(("num_steps", "num_evaluations"), [(7, 7), (41, 20), (60, 20)])
def test_early_stopping_takes_exactly_num_steps(key, num_steps, num_evaluations):
    _, history = sj.train_with_early_stopping(
        key, INITIAL_CENTER, distance_loss, optax.sgd(0.01), DATA, DATA, num_steps=num_steps
    )
    assert (len(history.losses), len(history.held_out_losses)) == (num_steps, num_evaluations)
    assert history.best_step == num_steps


def test_early_stopping_selects_same_checkpoint_under_jit(key):
    """The held-out loss rises for six evaluations, and only then falls below its initial value."""

    def loss(x, batch, key):
        return batch.mean() + jnp.where(len(batch) == 1, x[0] * (6.5 - x[0]), -x[0])

    def get_best_step(key):
        problem = INITIAL_CENTER, loss, optax.sgd(1.0), DATA, DATA
        return sj.train_with_early_stopping(key, *problem, num_steps=20)[1].best_step

    assert get_best_step(key) == jax.jit(get_best_step)(key) == 0


def test_early_stopping_replaces_model_with_infinite_loss(key):
    def loss(center, batch, key):
        penalty = jnp.inf if len(batch) == 1 else 0.0  # Held-out batches have size 1.
        return distance_loss(center, batch, key) + jnp.where(center[0] == 0, penalty, 0.0)

    center, _ = sj.train_with_early_stopping(
        key, INITIAL_CENTER, loss, optax.sgd(0.1), DATA, DATA, num_steps=60
    )
    np.testing.assert_allclose(center, DATA.mean(0), atol=0.2)


@pytest.mark.parametrize(
    "options",
    [
        {"num_steps": 0},
        {"batch_size": 0},
        {"weights": np.ones(3)},
        {"weights": np.zeros(400)},
        {"data": (DATA, DATA[:5])},
    ],
)
def test_invalid_arguments_raise(key, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        train_center(key, **options)


def compute_linear_loss(weight, batch, key):
    """With `optax.sgd(1)`, the weight after step `i` is `i`."""
    return -weight


def test_ema_matches_closed_form_and_resumes(key):
    train = partial(sj.train, key, loss=compute_linear_loss, optimizer=optax.sgd(1.0), data=DATA)
    average, history = train(jnp.zeros(()), num_steps=4, ema_decay=0.75)
    assert average == pytest.approx(2.5)
    options = {"optimizer_state": history.optimizer_state, "start_step": history.step}
    average, _ = train(average, num_steps=1, ema_decay=0.75, **options)
    assert average == pytest.approx(0.75 * 2.5 + 0.25 * 5)


@pytest.mark.parametrize("is_iterator", [False, True])
def test_callback_receives_step_model_and_mean_loss(key, is_iterator):
    calls = []
    train = partial(sj.train, key, loss=compute_linear_loss, optimizer=optax.sgd(1.0), num_steps=5)
    train(
        jnp.zeros(()),
        data=iter(DATA[:, None]) if is_iterator else DATA,
        chunk_size=2,
        callback=lambda *values: calls.append(tuple(map(float, values))),
    )
    assert calls == [(2, 2, -0.5), (4, 4, -2.5), (5, 5, -4)]
    with pytest.raises(TypeError, match="callback runs on the host"):
        jax.jit(partial(train, data=DATA, callback=print))(jnp.zeros(()))
