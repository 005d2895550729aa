import numpy as np
import pytest
from skimage import data

import scorejax as sj

PRIOR_STD = 0.05
# Independent pixels around mid-gray, for which the posterior has a closed form.
PRIOR = sj.from_score(lambda x, sigma: (0.5 - x) / (PRIOR_STD**2 + sigma**2), sigma=(0.001, 1.0))


@pytest.mark.parametrize(("white", "noise"), [(1.0, 0.04), (255.0, 0.0)])
def test_inpainting_matches_closed_form(white, noise, key):
    observed = np.arange(256).reshape(16, 16) % 3 > 0
    y = np.full((16, 16), 0.6 * white, np.float32)
    sigma = 0.04
    options = {"prior": PRIOR, "sigma": sigma, "num_samples": 2000, "data_range": white}
    result = sj.image_posterior(key, y, sj.Mask(observed), noise_std=noise * white, **options)
    for where, weight in [(observed, sigma**-2), (~observed, 0)]:
        precision = weight + 1 / (PRIOR_STD**2 + sigma**2)
        variance = 1 / precision
        mean = 0.5 + 0.1 * weight / precision
        if weight and not noise:
            mean = 0.6
            variance = 0.0
        np.testing.assert_allclose(result.mean[where].mean() / white, mean, atol=0.004)
        np.testing.assert_allclose(np.mean((result.std[where] / white) ** 2), variance, rtol=0.06)


def test_embedded_prior_with_open_boundary(key):
    image = np.where(np.arange(16) < 8, 0.2, 0.8) * np.ones((16, 1))
    blur = sj.Blur(np.ones((3, 3)) / 9)
    y = np.asarray(blur(image)) + 0.03 * np.random.default_rng(0).normal(size=(16, 16))
    result = sj.image_posterior(key, y, blur, noise_std=0.03, num_warmup=10, num_samples=60)
    assert sj.psnr(result.mean, image) > sj.psnr(y, image) + 3
    assert np.mean(abs(result.mean - image) < 2 * result.std) > 0.8
    assert result.std.mean() < 0.03


def test_annealing_cycle_preserves_variance(key):
    observed = np.indices((32, 32)).sum(0) % 2 > 0
    y = np.full((32, 32), 0.5)
    std = sj.image_posterior(key, y, sj.Mask(observed), noise_std=0, prior=PRIOR, data_range=1).std
    assert np.sqrt(np.mean(std[~observed] ** 2)) == pytest.approx(PRIOR_STD, rel=0.06)


@pytest.mark.optimized
def test_intervals_cover_masked_regions(key):
    """The errors within a masked region are correlated, so several regions are pooled."""
    depth = 7.5 - np.maximum(*abs(np.indices((32, 32)) - 15.5))
    covered = []
    options = {"noise_std": 0, "num_warmup": 0, "num_samples": 400}
    for image in data.gravel()[:32, :128].reshape(32, 4, 32).swapaxes(0, 1) / 255:
        mean, std, _ = sj.image_posterior(key, image, sj.Mask(depth < 0), **options)
        assert std[depth > 3].mean() > std[depth == 0].mean()
        covered.append((abs(mean - image) < 2 * std)[depth >= 0])
    # Eleven independent samples give a nominal coverage of 93%. One region may miss entirely.
    assert np.mean(covered) > 0.8
    assert 0.9 < np.median(np.mean(covered, 1)) < 0.98


@pytest.mark.parametrize("operator", [None, sj.Blur(np.ones((3, 3))), sj.Mask(np.tri(16))])
def test_start_equals_restore_estimate(key, operator):
    y = 0.5 + 0.04 * np.random.default_rng(0).normal(size=(16, 16))
    options = {"noise_std": 0.04, "prior": PRIOR}
    start = sj.image_posterior(key, y, operator, num_warmup=0, num_samples=2, **options).start
    np.testing.assert_array_equal(start, sj.restore(key, y, operator, **options).x)


def test_three_equal_channels_match_grayscale(key):
    y = 0.5 + 0.04 * np.random.default_rng(0).normal(size=(8, 8, 1))
    options = {"noise_std": 0.04, "prior": PRIOR, "num_samples": 50}
    one, three = (sj.image_posterior(key, y.repeat(n, 2), **options) for n in (1, 3))
    np.testing.assert_allclose(three, np.repeat(one, 3, -1), atol=1e-5)


def test_diverging_chain_raises(key):
    stiff = sj.from_score(lambda x, sigma: 30 * (0.5 - x) / sigma**2, sigma=(0.001, 1.0))
    with pytest.raises(FloatingPointError, match="diverged"):
        sj.image_posterior(key, np.full((8, 8), 0.5), noise_std=0.1, prior=stiff, num_samples=10)
