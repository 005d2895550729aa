import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj


@pytest.mark.parametrize("shape", [(3,), (10, 15)])
def test_derivatives_of_asymmetric_linear_score(shape):
    size = np.prod(shape)
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(size, size)).astype(np.float32)
    x, vector = rng.normal(size=(2, *shape)).astype(np.float32)

    def score(x):
        return (matrix @ x.ravel()).reshape(shape)

    @jax.jit
    def compute_derivatives(x):
        return (
            sj.hessian(score, x),
            sj.hessian(score, x, symmetrize=True),
            sj.hessian_diagonal(score, x),
            sj.divergence(score, x),
            sj.hessian_vector_product(score, x, vector),
        )

    expected = (
        matrix,
        (matrix + matrix.T) / 2,
        matrix.diagonal(),
        matrix.trace(),
        matrix @ vector.ravel(),
    )
    actual = compute_derivatives(x)
    assert [array.shape for array in actual] == [2 * shape, 2 * shape, shape, (), shape]
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array.ravel(), expected_array.ravel(), atol=1e-4)


def test_blocked_vmap_and_its_gradient_match_jacfwd(key):
    model = sj.ScoreMLP(3, 8, key=key)
    points = np.random.default_rng(0).normal(size=(1100, 3))

    def compute_blocked(model):
        return jax.vmap(sj.hessian, (None, 0))(model, points)

    def compute_reference(model):
        return jax.vmap(jax.jacfwd(lambda x: model.score(x)))(points)

    def compute_gradient(function):
        return jax.jit(jax.grad(lambda model: jnp.mean(function(model) ** 2)))(model)

    expected = jax.jit(compute_reference)(model)
    np.testing.assert_allclose(jax.jit(compute_blocked)(model), expected, atol=1e-5)
    expected = compute_gradient(compute_reference)
    assert eqx.tree_equal(compute_gradient(compute_blocked), expected, rtol=1e-4, atol=1e-5)


def test_matmuls_use_highest_precision(key):
    user_model = eqx.nn.MLP(3, 3, 8, 1, jnp.tanh, key=key)
    for model in (sj.ScoreMLP(3, 8, key=key), sj.EnergyMLP(3, 8, key=key), user_model):
        for function in (sj.hessian, sj.divergence):
            text = eqx.filter_jit(function).lower(model, jnp.ones(3)).as_text()
            matmuls = [line for line in text.splitlines() if "dot_general" in line]
            assert matmuls
            assert all("HIGHEST" in line for line in matmuls)


def test_invalid_arguments_raise():
    prior = sj.GaussianMixture([1], [[0, 0]], [np.eye(2)])
    x = np.ones(2)
    with pytest.raises(ValueError, match="vmap"):
        sj.hessian(prior, np.ones((5, 2)))
    with pytest.raises(TypeError, match="only to a prior"):
        sj.hessian(jnp.negative, x, 0.1)
    with pytest.raises(ValueError, match=r"jax\.grad"):
        sj.divergence(jnp.sum, x)
    with pytest.raises(ValueError, match="vector"):
        sj.hessian_vector_product(prior, x, np.ones(3))


def test_large_jacobian_with_batched_columns():
    x = np.random.default_rng(0).random((33, 32), "f")
    matrix = sj.hessian(lambda x: jnp.roll(x, 1) ** 2, x).reshape(x.size, x.size)
    np.testing.assert_array_equal(matrix, np.roll(np.diag(2 * x.ravel()), 1, 0))


def test_memory_error_suggests_hessian_vector_product():
    with pytest.raises(ValueError, match=r"GB of memory.*hessian_vector_product"):
        sj.hessian(jnp.negative, np.zeros((2048, 2048), "f"))
