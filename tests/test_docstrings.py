"""Run the examples in the public docstrings."""

import doctest

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest

import scorejax as sj

pytestmark = pytest.mark.docs

NAMES = {
    "jax": jax,
    "jnp": jnp,
    "np": np,
    "numpyro": numpyro,
    "dist": dist,
    "optax": optax,
    "sj": sj,
}
MAIN = """fit train ism_loss dsm_loss hessian restore snore red run_algorithm image_prior
image_posterior ScorePrior BAOAB running_moments reverse_sde save load read_image write_image"""
DOCUMENTED = [name for name in sj.__all__ if ">>>" in (getattr(sj, name).__doc__ or "")]


@pytest.mark.parametrize("name", sorted({*DOCUMENTED, *MAIN.split()}))
def test_docstring_example_passes(name, key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {**NAMES, "key": key}
    example = doctest.DocTestParser().get_doctest(getattr(sj, name).__doc__, names, name, None, 0)
    with jax.numpy_dtype_promotion("standard"):
        failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
