from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj
from scorejax.imaging.prior.convolution import convolve

# Outputs of the reference implementation that the embedded weights were trained with.
with np.load(Path(__file__).parent / "data" / "denoised.npz") as file:
    REFERENCE = dict(file)


class TwoLayers(sj.AbstractImageNetwork):
    weight: jax.Array

    channels = 3
    multiple = 4
    halo = 4

    def residual(self, x, sigma, grey):
        return sigma * convolve(jnp.tanh(convolve(x, self.weight)), self.weight)


def make_small_prior(**options):
    weight = np.random.default_rng(0).normal(size=(3, 3, 3, 3)).astype("f") / 5
    return sj.ImagePrior(TwoLayers(weight), sigma_range=(0.01, 1.0), **options)


def make_image(*shape):
    return np.random.default_rng(1).random(shape, "f")


@pytest.mark.parametrize("level", range(3))
def test_embedded_prior_matches_reference(level):
    noisy, sigma, color, gray = (REFERENCE[k][level] for k in ("noisy", "sigma", "colour", "grey"))
    denoise = sj.image_prior().denoise
    np.testing.assert_allclose(denoise(noisy, sigma), color, atol=1e-5)
    np.testing.assert_allclose(denoise(noisy[..., 0], sigma), gray, atol=1e-5)
    in_three_channels = denoise(noisy[..., :1].repeat(3, 2), sigma)
    np.testing.assert_allclose(in_three_channels, np.dstack([gray] * 3), atol=1e-5)


def test_grayscale_detection_tolerates_rounding():
    gray = REFERENCE["noisy"][1][..., :1].repeat(3, 2)
    prior = sj.image_prior()
    perturbed = gray.copy()
    perturbed[3, 3, 0] += 1e-6
    np.testing.assert_allclose(prior.denoise(perturbed, 0.1), prior.denoise(gray, 0.1), atol=1e-4)


def test_algorithm_treats_equal_channels_as_color():
    prior = make_small_prior()
    x0 = np.full((8, 8, 3), 0.5, "f")
    problem = prior, sj.GaussianLikelihood(make_image(8, 8, 3), None, 1.0)
    schedule = sj.Schedule(0.5, 1.0, 0.1, num_steps=1)
    perturbed = x0 + np.float32(1e-4) * make_image(8, 8, 3)
    actual, expected = (sj.red(*problem, start, schedule).x for start in (x0, perturbed))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_network_may_contain_function():
    class WithActivation(TwoLayers):
        activation: eqx.nn.Lambda

        def residual(self, x, sigma, grey):
            return self.activation(x)

    network = WithActivation(jnp.zeros(1), eqx.nn.Lambda(jnp.tanh))
    prior = sj.ImagePrior(network, sigma_range=(0.1, 1.0))
    x = make_image(4, 4, 3)
    np.testing.assert_allclose(prior.log_density(x, 1.0), -np.sum(np.tanh(x) ** 2) / 2, 1e-5)
    np.testing.assert_allclose(prior.score(x, 1.0), -np.tanh(x) / np.cosh(x) ** 2, 1e-5)


def test_bfloat16_is_close_to_float32():
    result = sj.image_prior().with_precision("bfloat16").denoise(REFERENCE["noisy"][1], 0.1)
    assert result.dtype == np.float32
    assert 0 < np.std(result - REFERENCE["colour"][1]) < 0.5 / 255


@pytest.mark.parametrize("shape", [(1, 1), (7, 9, 1), (33, 47, 3), (65, 40, 3)])
def test_unet_accepts_any_size(shape):
    result = jax.eval_shape(sj.image_prior().denoise, make_image(*shape), 0.1)
    assert (result.shape, result.dtype) == (shape, np.float32)


@pytest.mark.parametrize("shape", [(1, 1), (7, 9, 1), (5, 6, 3)])
def test_score_is_gradient_of_log_density(shape):
    prior = make_small_prior()
    x = make_image(*shape)
    expected = jax.grad(prior.log_density)(x, 0.2)
    np.testing.assert_allclose(prior.score(x, 0.2), expected, atol=1e-5)


@pytest.mark.parametrize("gradient_step", [True, False])
@pytest.mark.parametrize("shape", [(33, 47, 3), (9, 41)])
def test_tiled_result_matches_untiled(shape, gradient_step):
    untiled, tiled = (make_small_prior(gradient_step=gradient_step, tile_size=s) for s in (64, 16))
    x = make_image(*shape)
    np.testing.assert_allclose(tiled.denoise(x, 0.5), untiled.denoise(x, 0.5), atol=1e-5)
    if gradient_step:
        np.testing.assert_allclose(tiled.log_density(x), untiled.log_density(x), rtol=1e-5)


def test_direct_denoiser_has_no_log_density():
    prior = make_small_prior(gradient_step=False)
    x = make_image(4, 8, 3)
    expected = x - prior.network.residual(x, 0.3, False)
    np.testing.assert_allclose(prior.denoise(x, 0.3), expected, atol=1e-6)
    with pytest.raises(TypeError, match="no log density"):
        prior.log_density(x)


@pytest.mark.parametrize(
    ("x", "sigma", "message"),
    [
        (make_image(3, 8, 8), 0.1, "channels last"),
        (make_image(5, 8, 8), 0.1, "3-D kernel"),
        (255 * make_image(8, 8), 0.1, "scale 0 to 1"),
        (np.full((8, 8), np.nan), 0.1, "finite"),
        (make_image(8, 8), 0.0, "covers sigma from 0.0039"),
        (make_image(8, 8), 25.0, "but got 25"),
    ],
)
def test_invalid_input_raises(x, sigma, message):
    with pytest.raises(ValueError, match=message):
        sj.image_prior().denoise(x, sigma)


def test_traced_sigma_out_of_range_gives_nan():
    scores = jax.vmap(make_small_prior().score, (None, 0))(make_image(4, 4), jnp.array([0.5, 2.0]))
    assert np.isfinite(scores[0]).all()
    assert np.isnan(scores[1]).all()
