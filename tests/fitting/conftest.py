import jax
import numpy as np
import pytest

import scorejax as sj
from scorejax.fitting.batching import sample_prior


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def draw():
    """A function that draws samples from a prior at `sigma=0`."""
    return lambda prior, num_samples: sample_prior(jax.random.key(1), prior, num_samples, 2048)


@pytest.fixture
def error():
    """A function that returns the relative squared error of a prior's score."""

    def compute_error(prior, log_density, points):
        return sj.fisher_divergence(prior, jax.grad(log_density), points, relative=True)

    return compute_error
