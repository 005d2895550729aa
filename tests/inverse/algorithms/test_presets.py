"""The paper's settings, against closed forms for independent Gaussian pixels."""

import jax
import numpy as np
import pytest
from scipy import optimize

import scorejax as sj
from scorejax.inverse.algorithms.presets import PRESETS
from scorejax.priors.base import AbstractEnergyPrior

MEAN = 0.3
VARIANCE = 0.1**2
Y = 0.6
NOISE_STD = 10 / 255
LOOKS = 20
SIZE = 512  # The mean over this many pixels averages out an algorithm's noise.


class IndependentPixels(AbstractEnergyPrior):
    sigma_range = (0.001, 1.0)
    shape = None

    def unchecked_log_density(self, x, sigma):
        return -((x - MEAN) ** 2).sum() / (2 * (VARIANCE + sigma**2))


PRIOR = IndependentPixels()


def run_preset(name, **options):
    """Return the mean result. In inpainting, it is that of the missing half of the pixels."""
    y = np.full(SIZE, Y, "f")
    is_observed = np.arange(SIZE) < SIZE // 2
    if name.startswith("inpaint"):
        likelihood = sj.GaussianLikelihood(y, sj.Mask(is_observed), 0.0)
    elif name.startswith("despeckle"):
        likelihood = sj.FisherTippettLikelihood(y, LOOKS)
    else:
        likelihood = sj.GaussianLikelihood(y, None, NOISE_STD)
    result = sj.preset(name)(jax.random.key(0), PRIOR, likelihood, y, **options)
    return np.asarray(result.x)[~is_observed].mean()


@pytest.mark.parametrize("name", [name for name in PRESETS if "diffpir" not in name])
def test_preset_reaches_minimizer_of_final_objective(name):
    preset = PRESETS[name]
    noise_std = NOISE_STD if preset.data == "noisy" else 1
    sigma = preset.sigma[1] * noise_std
    curvature = preset.weight[1] * (sigma / noise_std) ** 2 / (VARIANCE + sigma**2)
    likelihood_gradient = {
        "noisy": lambda x: (x - Y) / NOISE_STD**2,
        "exact": lambda x: 0,
        "speckled": lambda x: LOOKS * (1 - np.exp(Y - x)),
    }[preset.data]

    def gradient(x):
        return likelihood_gradient(x) + curvature * (x - MEAN)

    expected = optimize.brentq(gradient, 0, 1)
    if preset.data == "exact":  # The steps are too small to converge, so follow the mean.
        schedule = jax.device_get(preset.schedule())
        rates = schedule.step_size * schedule.alpha / (VARIANCE + schedule.sigma**2)
        expected += (Y - MEAN) * np.prod(1 - rates)
    assert run_preset(name, output="x") == pytest.approx(expected, abs=0.004)
    # By default RED returns the point after the prior's step. With noisy data, backtracking
    # changes the size of that step.
    if preset.algorithm == "red" and preset.data != "noisy":
        expected -= preset.tau * curvature * (expected - MEAN)
        assert run_preset(name) == pytest.approx(expected, abs=0.004)


@pytest.mark.parametrize("name", ["deblur/diffpir", "inpaint/diffpir"])
def test_diffpir_preset_matches_mean_recursion(name):
    expected = Y
    for sigma in np.clip(PRESETS[name]._get_diffusion_sigmas(), *PRIOR.sigma_range):
        expected = MEAN + (expected - MEAN) * VARIANCE / (VARIANCE + sigma**2)
        weight = sigma**2 / (7 / 4) / NOISE_STD**2 if name == "deblur/diffpir" else 0
        expected = (expected + weight * Y) / (1 + weight)
    assert run_preset(name) == pytest.approx(expected, abs=0.015)


def test_schedules_match_paper():
    schedule = sj.preset("deblur/snore").schedule(10 / 255)
    assert (len(schedule), len(np.unique(schedule.sigma))) == (1500, 17)
    np.testing.assert_allclose(np.asarray(schedule.alpha)[[0, -1]], [0.324, 0.25], 1e-5)
    _, counts = np.unique(sj.preset("inpaint/snore").schedule().sigma, return_counts=True)
    assert counts.tolist() == [300, 8, *[12] * 16]
    with pytest.raises(ValueError, match="deblur/snore_prox"):
        sj.preset("deblur")


def test_preset_accepts_any_likelihood_with_gaussian_noise(key):
    prior = sj.GaussianMixture([1], [[0.0]], [[[1.0]]])
    preset = sj.preset("deblur/red")
    expected = preset(key, prior, sj.GaussianLikelihood([2.0], None, 0.5), [0.0]).x
    general = sj.Likelihood([2.0], None, sj.GaussianNoise(0.5))
    assert preset(key, prior, general, [0.0]).x == expected
    with pytest.raises(TypeError, match="GaussianNoise, not PoissonNoise"):
        preset(key, prior, sj.PoissonLikelihood([2]), [0.0])


def test_despeckling_presets_run_named_algorithm():
    prior = sj.GaussianMixture([1], [[0.0]], [[[1.0]]])
    likelihood = sj.FisherTippettLikelihood([0.5], 20)
    for name, is_stochastic in [("despeckle/red", False), ("despeckle/snore", True)]:
        first, second = (
            sj.preset(name)(jax.random.key(i), prior, likelihood, [0.5]) for i in (0, 1)
        )
        assert (first.x != second.x) == is_stochastic
    unsupported = sj.Preset("diffpir", 10, (1, 1), data="speckled")
    with pytest.raises(ValueError, match="algorithm must be one of"):
        unsupported(jax.random.key(0), prior, likelihood, [0.5])
