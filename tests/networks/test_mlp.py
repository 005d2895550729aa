import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import scorejax as sj

X = np.linspace(-1, 1, 5, dtype=np.float32)


def test_score_mlp_matches_definition_with_exact_gelu(key):
    model = sj.ScoreMLP(5, 8, key=key, sigma=0.3, noise_std=0.4)
    h = X
    for index, (weight, bias) in enumerate(model.network.layers):
        h = np.asarray(weight) @ (h * norm.cdf(h) if index else h) + np.asarray(bias)
    np.testing.assert_allclose(jax.jit(model.f)(X), h, atol=1e-6)
    np.testing.assert_allclose(jax.jit(model.score)(X), (h - X) / 0.25, atol=1e-5)


@pytest.mark.parametrize(
    ("model_class", "width", "depth", "options"),
    [
        (sj.ScoreMLP, 8, 1, {}),
        (sj.ScoreMLP, 8, 2, {"bound": 0.7, "sigma": (0.5, 2.0)}),
        (sj.ScoreMLP, 8, 3, {}),
        (sj.ScoreMLP, 3, 3, {}),
        (sj.EnergyMLP, 8, 3, {"sigma": (0.5, 2.0)}),
    ],
)
def test_divergence_and_its_gradient_match_autodiff(key, model_class, width, depth, options):
    model = eqx.filter_jit(model_class)(5, width, depth, key=key, **options)

    def compute_jacobian_trace(model):
        return jnp.trace(jax.jacfwd(lambda x: model.score(x))(X))

    actual = jax.jit(jax.value_and_grad(lambda model: sj.divergence(model, X)))(model)
    expected = jax.jit(jax.value_and_grad(compute_jacobian_trace))(model)
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)


def test_energy_hessian_matches_log_density(key):
    model = sj.EnergyMLP(5, 8, key=key)
    expected = jax.jit(jax.hessian(model.log_density))(X)
    np.testing.assert_allclose(jax.jit(sj.hessian)(model, X), expected, atol=1e-5)


@pytest.mark.parametrize("shift", [-30.0, 30.0])
def test_bounds_apply_to_extreme_parameters(key, shift):
    model = sj.ScoreMLP(5, 8, key=key, bound=0.5, noise_bounds=(0.1, 1.0))
    shifted = jax.tree.map(lambda leaf: np.asarray(leaf) + np.float32(shift), model)
    assert 0.1 - 1e-7 <= shifted.noise_std <= 1
    assert np.linalg.norm(jax.jit(sj.ScoreMLP.f)(shifted, X)) <= 0.5 + 1e-5


@pytest.mark.parametrize(
    "options",
    [{"depth": 0}, {"bound": 0.0}, {"sigma": (2, 1)}, {"sigma": -1}, {"noise_bounds": (0.6, 1)}],
)
def test_invalid_arguments_raise(key, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sj.ScoreMLP(2, key=key, **options)
