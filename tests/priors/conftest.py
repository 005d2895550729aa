import jax.numpy as jnp
import pytest

import scorejax as sj


@pytest.fixture(scope="session")
def mixture():
    covariances = jnp.array([[[0.09, 0.03], [0.03, 0.04]], [[0.04, 0.0], [0.0, 0.16]]])
    means = jnp.array([[-2.0, 0.0], [2.0, 1.0]])
    return sj.GaussianMixture(jnp.array([0.25, 0.75]), means, covariances)
