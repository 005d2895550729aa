"""Files of every released format load, and keep their values.

Never rewrite them: add a migration. `scores.json` stores each prior's score at one point, from
the release of format 1. The files of format 2 are the same priors, as that format first wrote them.
"""

import json
import shutil
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import scorejax as sj
from scorejax.imaging.prior import training


class Sum(sj.AbstractPrior):
    """A user's module that contains the library's priors."""

    parts: tuple

    sigma_range = (0.0, 0.0)
    shape = (2,)

    def unchecked_score(self, x, sigma):
        return sum(part.unchecked_score(x, sigma) for part in self.parts)


def create_zeroed_sum(directory):
    key = jax.random.key(1)
    user_prior = sj.from_score(eqx.nn.Linear(2, 2, key=key))
    stored = [sj.load(directory / f"{name}.safetensors") for name in ("fit", "fit_model")]
    return jax.tree.map(np.zeros_like, Sum((user_prior, *stored)))


TEMPLATES = {
    "from_score": lambda _: eqx.nn.Linear(2, 2, key=jax.random.key(1)),
    "from_score_over_levels": lambda _: jnp.multiply,
    "from_denoiser": lambda _: jnp.tanh,
    "from_distribution": lambda _: dist.Normal(jnp.zeros(2), 1.0),
    "from_noise_predictor": lambda _: sj.from_noise_predictor(jnp.multiply, [0.8, 0.4, 0.2]),
    "fit_module": lambda _: eqx.nn.Linear(3, 3, key=jax.random.key(1)),
    "fit_energy_module": lambda _: eqx.nn.MLP(3, "scalar", 4, 1, jnp.tanh, key=jax.random.key(1)),
    "own_module": create_zeroed_sum,
}
DATA = Path(__file__).parent / "data"
SCORES = json.loads((DATA / "format_1" / "scores.json").read_text())
# The losses of the run that wrote `run.resume`, when it was not interrupted.
LOSSES = [8.72613, 13.9713, 5.37436, 10.7365, 21.1613, 4.22861, 13.4085, 7.63981, 12.2452, 12.465]

pytestmark = pytest.mark.parametrize(
    "directory", sorted(DATA.iterdir()), ids=lambda path: path.name
)


@pytest.mark.parametrize("name", SCORES)
def test_load_preserves_score_and_round_trips(tmp_path, directory, name):
    like = TEMPLATES.get(name, lambda _: None)(directory)
    expected = SCORES[name]
    prior = sj.load(directory / f"{name}.safetensors", like=like)
    for method in expected.keys() & {"score", "log_density"}:
        actual = eqx.filter_jit(getattr(prior, method))(jnp.array(expected["x"]), expected["sigma"])
        tolerance = 0.05 if "bfloat16" in name else 1e-3
        np.testing.assert_allclose(actual, expected[method], rtol=tolerance, atol=tolerance)

    sj.save(tmp_path / "again", prior)
    chex.assert_trees_all_equal(sj.load(tmp_path / "again", like=like), prior)


def test_training_resumes_from_old_checkpoint(key, tmp_path, directory, monkeypatch):
    checkpoint = shutil.copy(directory / "run.resume", tmp_path)
    steps = []
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(training, "save_run", lambda *arguments: steps.append(len(arguments[-1])))
    start = sj.load(directory / "run_start.safetensors")
    images = [np.tile(np.linspace(0, 1, 16), (16, 1))]
    settings = {"num_steps": 10, "batch_size": 2, "patch_size": 8, "learning_rate": 0.02}
    _, losses = sj.train_image_prior(key, images, start=start, checkpoint=checkpoint, **settings)
    np.testing.assert_allclose(losses, LOSSES, rtol=1e-3)
    assert steps == [10], "The first five steps must not be repeated."
