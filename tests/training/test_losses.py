from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import scorejax as sj

NUM_ROWS = 40_000
MATRIX = np.array([[-2.0, 1.0], [0.5, -1.0]], np.float32)
NORMAL = np.random.default_rng(0).normal(size=(NUM_ROWS, 2)).astype(np.float32)


def linear_score(x):
    return MATRIX @ x


class StandardNormal(sj.AbstractPrior):
    """A standard normal prior on points of any shape."""

    sigma_range: tuple = (0.0, np.inf)
    shape: None = None

    def unchecked_score(self, x, sigma):
        return -x / (1 + sigma**2)


def test_ism_exact_weighted_and_sliced(key):
    row_losses = np.sum((NORMAL @ MATRIX.T) ** 2, 1) / 2 + MATRIX.trace()
    loss = eqx.filter_jit(sj.ism_loss)
    weights = np.linspace(0, 2, NUM_ROWS)
    assert loss(linear_score, NORMAL) == pytest.approx(row_losses.mean(), abs=1e-4)
    assert loss(linear_score, NORMAL, weights=weights) == pytest.approx(
        weights @ row_losses / NUM_ROWS, abs=1e-4
    )
    error = abs(MATRIX[0, 1] + MATRIX[1, 0]) / np.sqrt(3 * NUM_ROWS)
    assert loss(linear_score, NORMAL, key, num_slices=3) == pytest.approx(
        row_losses.mean(), abs=4 * error
    )


@pytest.mark.parametrize("antithetic", [True, False])
def test_dsm_on_images_with_per_sample_sigma(key, antithetic):
    images = NORMAL.reshape(-1, 2, 2, 2)
    sigma = np.linspace(0.3, 2, NUM_ROWS // 4)
    loss = jax.jit(partial(sj.dsm_loss, StandardNormal(), antithetic=antithetic))
    expected = 8 / (1 + sigma**2)
    error = np.sqrt(np.mean(expected**2) / 4 / len(sigma))
    assert loss(images, key, sigma, weights=sigma**2) == pytest.approx(
        expected.mean(), abs=4 * error
    )


def test_antithetic_noise_reduces_gradient_variance_at_small_sigma(key):
    @eqx.filter_jit
    def compute_gradient_std(antithetic):
        def loss(a, key):
            return sj.dsm_loss(lambda x: -a * x, NORMAL[:64], key, 0.01, antithetic=antithetic)

        return jax.vmap(jax.grad(loss), (None, 0))(1.0, jax.random.split(key, 100)).std()

    assert compute_gradient_std(True) < compute_gradient_std(False) / 30


def test_dsm_matches_ornstein_uhlenbeck_loss(key):
    t = 0.3
    batch = NORMAL[:100]
    m = np.exp(-t)
    noise = np.asarray(jax.random.normal(key, batch.shape))
    std = np.sqrt(1 - m**2)
    noisy = (m * batch + std * noise).astype(np.float32)
    scores = np.asarray(jax.vmap(lambda x: sj.ou_score(StandardNormal(), x, t))(noisy))
    loss = sj.dsm_loss(StandardNormal(), batch, key, sj.ou_sigma(t), antithetic=False)
    assert float(loss) / m**2 == pytest.approx(np.sum((scores + noise / std) ** 2) / 100, rel=1e-4)


def test_score_and_hessian_errors_match_closed_form():
    difference = MATRIX + np.eye(2)
    squares = np.sum((NORMAL @ difference.T) ** 2)
    assert sj.fisher_divergence(linear_score, StandardNormal(), NORMAL) == pytest.approx(
        squares / NUM_ROWS, rel=1e-4
    )
    relative = sj.hessian_error(linear_score, StandardNormal(), NORMAL, relative=True)
    assert relative == pytest.approx(np.sum(difference**2) / 2, rel=1e-4)


def test_held_out_loss_estimates_half_fisher_divergence(key):
    gap = sj.held_out_loss(linear_score, NORMAL, baseline=StandardNormal())
    assert abs(gap.value - np.sum((MATRIX + np.eye(2)) ** 2) / 2) < 4 * gap.standard_error
    noisy = sj.held_out_loss(StandardNormal(), NORMAL, key, 1.0)
    assert abs(noisy.value + 0.5) < 4 * noisy.standard_error
    assert noisy.standard_error == pytest.approx(0.5 / np.sqrt(NUM_ROWS), rel=0.05)


@pytest.mark.parametrize(
    "loss", [sj.dsm_loss, lambda m, b, k, s: sj.ism_loss(m, b, sigma=s, add_noise=False)]
)
def test_sigma_outside_model_range_raises(key, loss):
    single, ranged = (sj.ScoreMLP(2, 4, key=key, sigma=s) for s in (0.5, (0.1, 1.0)))
    levels = np.array([0.1, 1.0, 5.0], "f")
    with pytest.raises(ValueError, match="one noise level"):
        loss(single, NORMAL[:3], key, levels)
    assert np.isnan(jax.jit(loss)(single, NORMAL[:3], key, levels))
    with pytest.raises(ValueError, match=r"covers sigma from 0\.1 to 1, but got 5"):
        loss(ranged, NORMAL[:3], key, levels)
    repeated_level_loss = loss(single, NORMAL[:3], key, np.full(3, 0.5))
    assert repeated_level_loss == pytest.approx(float(loss(single, NORMAL[:3], key, 0.5)))


def test_invalid_arguments_raise(key):
    with pytest.raises(ValueError, match=r"x\[None\]"):
        sj.ism_loss(sj.ScoreMLP(3, 8, key=key), np.ones(3))
    with pytest.raises(ValueError, match="needs a key"):
        sj.ism_loss(linear_score, NORMAL, num_slices=1)
    with pytest.raises(ValueError, match="positive"):
        sj.dsm_loss(linear_score, NORMAL, key, 0.0)
    with pytest.raises(ValueError, match="one for each sample"):
        sj.dsm_loss(linear_score, NORMAL, key, jnp.ones(2))
    with pytest.raises(ValueError, match="needs a key"):
        sj.held_out_loss(StandardNormal(), NORMAL, sigma=0.5)


def test_ism_requires_add_noise_above_level_zero(key):
    with pytest.raises(ValueError, match="add_noise"):
        sj.ism_loss(StandardNormal(), NORMAL, key, sigma=1.0)
    with pytest.raises(ValueError, match="add_noise"):
        sj.ism_loss(sj.ScoreMLP(2, 4, key=key, sigma=1.0), NORMAL)
    loss = sj.ism_loss(StandardNormal(), NORMAL, key, sigma=1.0, add_noise=True)
    assert loss == pytest.approx(-0.5, abs=0.01)


def test_dsm_rejects_a_model_of_another_level(key):
    with pytest.raises(ValueError, match="build it with that `sigma`"):
        sj.dsm_loss(sj.ScoreMLP(2, 4, key=key, sigma=0.1), NORMAL, key, 1.0)


def test_function_of_point_and_level_equals_prior(key):
    def score(variance, x, sigma):
        return -x / (variance + sigma**2)

    sigma = np.linspace(0.3, 2, 100)
    expected = sj.dsm_loss(StandardNormal(), NORMAL[:100], key, sigma)
    for model in (partial(score, 1.0), eqx.Partial(score, 1.0), jax.jit(partial(score, 1.0))):
        assert sj.dsm_loss(model, NORMAL[:100], key, sigma) == pytest.approx(float(expected))


def test_dictionary_points_equal_their_flat_vectors(key):
    def score(point):
        a, b = linear_score(jnp.append(point["a"], point["b"]))
        return {"a": a, "b": b[None]}

    rows = NORMAL[:50]
    batch = {"b": rows[:, 1:], "a": rows[:, 0]}
    for loss in (sj.ism_loss, partial(sj.dsm_loss, sigma=0.5)):
        assert loss(score, batch, key) == pytest.approx(float(loss(linear_score, rows, key)))
    assert sj.esm_loss(score, (batch, jax.vmap(score)(batch))) == pytest.approx(0, abs=1e-10)
    point = {"a": 1.0, "b": [2.0]}
    assert sj.from_score(score).score(point)["b"].tolist() == [-1.5]
    hessian = sj.hessian(score, point)
    assert (hessian["a"]["b"].tolist(), hessian["b"]["a"].tolist()) == ([1.0], [0.5])
    assert sj.hessian_vector_product(score, point, point)["b"].tolist() == [-1.5]


def test_multiscale_loss_is_the_squared_error_of_an_edm_network(key):
    """For normal data, the network's target is independent of its input, and has unit variance."""

    def compute_loss(slope):
        model = sj.from_edm_network(lambda x, c: slope * x, sigma=(0.01, 50.0), data_std=3.0)
        return sj.multiscale_dsm_loss(model, 3 * NORMAL, key)

    losses = jax.jit(jax.vmap(compute_loss))(jnp.array([0.0, 1.0]))
    np.testing.assert_allclose(losses, [2, 4], rtol=0.02)
    with pytest.raises(ValueError, match="finite range of positive"):
        sj.multiscale_dsm_loss(StandardNormal(), NORMAL, key)


def test_model_with_context_learns_the_conditional_score(key):
    points, contexts = NORMAL[:4000, :1], NORMAL[:4000, 1:]
    model = sj.ScoreMLP(1, 16, key=key, context_dim=1)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 400))
    data = contexts + points / 2, contexts
    model, _ = sj.train(key, model, sj.ism_loss, optimizer, data, num_steps=400)
    for context in (-1.0, 0.5):
        assert model.condition([context]).score([context + 0.5])[0] == pytest.approx(-2, abs=0.3)
    with pytest.raises(ValueError, match=r"condition\(context\)"):
        model.score([0.0])


def test_traced_sigma_matches_concrete_sigma_and_is_not_trained(key):
    def train(sigma):
        loss = eqx.Partial(sj.dsm_loss, sigma=sigma)
        model = sj.ScoreMLP(2, 4, key=key, sigma=sigma)
        model, _ = sj.train(
            key, model, loss, optax.adamw(0.01, weight_decay=1), NORMAL, num_steps=9
        )
        return model.denoise(NORMAL[0])

    np.testing.assert_allclose(jax.vmap(train)(jnp.array([0.3, 1.0]))[1], train(1.0), rtol=1e-4)
