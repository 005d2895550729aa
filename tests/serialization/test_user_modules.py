"""A user's module is saved by the paths of its leaves, including those of library objects in it.

The files in `user_modules/` were written by earlier releases, and must never be written again.
"""

from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import scorejax as sj

TEST_DIRECTORY = Path(__file__).parent
FORMAT_2_NAMES = ["fit", "gaussian_mixture", "noisy_manifold", "score_mlp", "unet", "drunet"]


class Container(eqx.Module):
    parts: dict


def create_priors():
    paths = sorted((TEST_DIRECTORY / "densities").glob("*.safetensors"))
    paths += [TEST_DIRECTORY / f"data/format_2/{name}.safetensors" for name in FORMAT_2_NAMES]
    return Container({path.stem: sj.load(path) for path in paths})


def create_inverse_problem_parts():
    y = jnp.arange(1, 65).reshape(8, 8).astype(float) / 64
    blur = sj.Blur(sj.gaussian_kernel(0.5))
    mask = sj.Mask(np.tri(8, dtype=bool))
    operators = (
        blur,
        mask @ blur,
        sj.Downsample(2),
        sj.Matrix(np.diag([2.0, 1.0])),
        sj.Radon(np.linspace(0, 170, 5), (8, 8)),
        sj.MRI(np.tri(8, dtype=bool)),
    )
    noise_models = (
        sj.GaussianNoise(0.1),
        sj.PoissonNoise(20.0),
        sj.SensorNoise(0.1),
        sj.Speckle(2.0),
        sj.TransmissionNoise(1000.0),
    )
    likelihoods = (sj.GaussianLikelihood(y, blur, 0.1), sj.Likelihood(y, mask, noise_models[0]))
    schedule = sj.Schedule(sigma=0.5, alpha=1.0, step_size=0.25, num_steps=3)
    return Container(
        {
            "operators": operators,
            "noise_models": noise_models,
            "likelihoods": likelihoods,
            "schedule": schedule,
        }
    )


def load_into_zeros(name, template):
    zeros = jax.tree.map(lambda x: np.zeros_like(x) if eqx.is_array(x) else x, template)
    return sj.load(TEST_DIRECTORY / "user_modules" / f"{name}.safetensors", like=zeros)


def test_load_restores_priors_in_user_module():
    expected = create_priors()
    chex.assert_trees_all_equal(load_into_zeros("priors", expected), expected)


def test_load_restores_inverse_problem_parts_in_user_module():
    expected = create_inverse_problem_parts()
    loaded = load_into_zeros("inverse_problem_parts", expected)
    chex.assert_trees_all_close(loaded, expected, atol=1e-6)


def test_load_restores_log_density_function():
    template = eqx.nn.Linear(2, "scalar", key=jax.random.key(0))
    prior = sj.load(TEST_DIRECTORY / "user_modules/log_density.safetensors", like=template)
    assert prior.log_density([1.0, 2.0]) == -3.5
    assert prior.score([1.0, 2.0]).tolist() == [2.0, -3.0]
