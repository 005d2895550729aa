"""Tests of `train_conditional`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

import scorejax as sj


def test_train_conditional_supports_vmap_and_sharding(key):
    x, noise = jax.random.normal(key, (2, 1000))
    y = jnp.sin(2 * x) + 0.2 * jnp.exp(x / 2) * noise
    grid = jnp.linspace(-1.5, 1.5, 7)

    def fit_and_predict(key, degrees, x, y):
        networks = sj.train_conditional(key, y, x[:, None], degrees=degrees).networks
        return jax.vmap(lambda network: jax.vmap(network)(grid[:, None]))(networks)

    data = jax.device_put((x, y), NamedSharding(Mesh(jax.devices(), "rows"), jax.P("rows")))
    batched = jax.jit(jax.vmap(fit_and_predict, (0, 0, None, None)))
    expected = [jnp.sin(2 * grid), np.log(0.2) + grid / 2]
    for actual in batched(jax.random.split(key, 2), jnp.array([20.0, 200.0]), *data):
        np.testing.assert_allclose(actual, expected, atol=0.15)
