import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj


@pytest.mark.parametrize(
    ("which", "size", "expected"),
    [("largest", 300, [0, 0, -1]), ("smallest", 300, [-100] * 3), ("largest", 6, [0, 0, -1])],
)
def test_eigenpairs_with_repeated_eigenvalues(key, which, size, expected):
    rng = np.random.default_rng(0)
    axes, _ = np.linalg.qr(rng.normal(size=(size, size)))
    matrix = (axes * np.r_[0, 0, -1, np.full(size - 3, -100)]) @ axes.T
    noise = rng.normal(size=(size, size))  # Its antisymmetric part must not change the result.
    score = eqx.Partial(jnp.matmul, jnp.asarray(matrix + noise - noise.T), precision="highest")
    pairs = sj.hessian_eigenpairs(score, np.zeros(size), key, count=3, which=which, num_steps=10)
    np.testing.assert_allclose(pairs.values, expected, atol=1e-3)
    values, vectors, _ = map(np.asarray, pairs)
    np.testing.assert_allclose(vectors @ matrix, values[:, None] * vectors, atol=1e-3)
    np.testing.assert_allclose(vectors @ vectors.T, np.eye(3), atol=1e-4)
    assert pairs.residuals.max() < 1e-2


def test_eigenpairs_do_not_materialize_hessian(key):
    curvatures = np.r_[1, np.linspace(10, 20, 99_999)].astype(np.float32)
    pairs = sj.hessian_eigenpairs(lambda x: -curvatures * x, np.zeros(100_000), key, num_steps=15)
    np.testing.assert_allclose(pairs.values, [-1], atol=1e-3)


def test_count_above_dimension_raises(key):
    prior = sj.GaussianMixture([1], [[0, 0]], [np.eye(2)])
    with pytest.raises(ValueError, match="count"):
        sj.hessian_eigenpairs(prior, np.ones(2), key, count=3)
