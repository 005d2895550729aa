import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

import scorejax as sj


@pytest.fixture(scope="session")
def normal_prior():
    """The standard normal in two dimensions, with a log density."""
    return sj.GaussianMixture(jnp.ones(1), jnp.zeros((1, 2)), jnp.eye(2)[None])


@pytest.fixture(scope="session")
def score_only_prior():
    """The standard normal in two dimensions, without a log density."""
    return sj.from_score(lambda x, sigma: -x / (1 + sigma**2), sigma=(0.0, 10.0), shape=(2,))


@pytest.fixture(scope="session")
def bimodal_prior():
    covariances = jnp.array([[[0.09, 0.03], [0.03, 0.04]], [[0.04, 0.0], [0.0, 0.16]]])
    means = jnp.array([[-2.0, 0.0], [2.0, 1.0]])
    return sj.GaussianMixture(jnp.array([0.25, 0.75]), means, covariances)


@pytest.fixture(scope="session")
def run_mcmc():
    """A function that runs a kernel under NumPyro's `MCMC`, and returns the `MCMC` object."""

    def run(kernel, *args, num_warmup=500, num_samples=20_000, extra_fields=(), **options):
        mcmc = MCMC(
            kernel, num_warmup=num_warmup, num_samples=num_samples, progress_bar=False, **options
        )
        mcmc.run(jax.random.key(0), *args, extra_fields=extra_fields)
        return mcmc

    return run


@pytest.fixture(scope="session")
def assert_moments():
    """A function that checks the mean and variance of samples of shape `(chains, draws, ...)`.

    The tolerance is four standard errors, plus a known relative `bias` of the variance.
    """

    def check(samples, mean, variance, bias=0.0):
        samples = np.asarray(samples, float)
        mean = np.asarray(mean)
        variance = np.asarray(variance)
        for values, expected, tolerance in [
            (samples, mean, bias * np.sqrt(variance) / 2),
            ((samples - mean) ** 2, variance, bias * variance),
        ]:
            standard_error = values.std((0, 1)) / np.sqrt(effective_sample_size(values))
            max_standard_error = 0.1 * np.maximum(variance, np.sqrt(variance))
            assert np.all(standard_error < max_standard_error), "poor mixing"
            error = np.abs(values.mean((0, 1)) - expected)
            np.testing.assert_array_less(error, 4 * standard_error + tolerance)

    return check
