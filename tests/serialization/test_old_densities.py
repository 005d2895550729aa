"""Fitted densities that earlier releases saved keep their values. Never rewrite the files."""

import json
from pathlib import Path

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj

DIRECTORY = Path(__file__).parent / "densities"
VALUES = json.loads((DIRECTORY / "values.json").read_text())


@pytest.mark.parametrize("name", VALUES)
def test_load_preserves_density_values(name):
    prior = sj.load(DIRECTORY / f"{name}.safetensors")
    expected = VALUES[name]
    for method in ("score", "log_density"):
        actual = eqx.filter_jit(getattr(prior, method))(jnp.array(expected["x"]))
        np.testing.assert_allclose(actual, expected[method], rtol=1e-3, atol=1e-3)


def test_load_preserves_truncated_density():
    prior = sj.load(DIRECTORY.parent / "bounded/truncated.safetensors")
    x = jnp.array([0.3, -0.5])
    np.testing.assert_allclose(prior.score(x), [-0.28554374, 0.5016383], rtol=1e-5)
    np.testing.assert_allclose(prior.log_density(x), -1.9443209, rtol=1e-5)


def test_load_preserves_named_posteriors():
    family = sj.load(DIRECTORY / "family.safetensors")
    expected = json.loads((DIRECTORY / "family.json").read_text())
    point = {name: jnp.array(value) for name, value in expected["point"].items()}
    posterior = family.given(expected["observation"])
    for prior in (posterior, sj.load(DIRECTORY / "named_prior.safetensors")):
        assert float(prior.log_density(point)) == pytest.approx(expected["log_density"], abs=1e-3)
        assert float(prior.unconstrained.novelty) == pytest.approx(expected["novelty"], abs=1e-3)
