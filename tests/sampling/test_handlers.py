"""Circular sites under `PeriodicHandler`. test_distribution.py covers `SurrogateHandler`."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special

import scorejax as sj
from scorejax.sampling.mcmc.potential import Potential, constrain_latents


@pytest.fixture(autouse=True, scope="module")
def standard_dtype_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def circular_model():
    with numpyro.plate("angles", 2):
        numpyro.sample("mu", dist.VonMises(3.1, 50.0))


def test_potential_of_circular_site_is_periodic(key):
    z = {"mu": np.array([3.0, 3.3], np.float32)}
    energy, _ = jax.jit(Potential(circular_model, None, (), {}).evaluate)(z, key)
    values = jax.jit(lambda z: constrain_latents(circular_model, (), {}, z))(z)["mu"]
    np.testing.assert_allclose(values, [3.0, 3.3 - 2 * np.pi], rtol=1e-6)
    expected = np.sum(np.log(2 * np.pi * special.i0(50)) - 50 * np.cos(z["mu"] - 3.1))
    assert float(energy) == pytest.approx(expected, abs=1e-3)


def test_chain_crosses_pi(run_mcmc):
    mcmc = run_mcmc(sj.MALA(circular_model, 0.01), num_warmup=300, num_samples=2000)
    np.testing.assert_allclose((mcmc.get_samples()["mu"] < 0).mean(0), 0.385, atol=0.08)
