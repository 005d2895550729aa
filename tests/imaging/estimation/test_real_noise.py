"""`restore` with its defaults on realistic noise. Most images share a shape, to compile less."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from skimage import data, restoration, transform

import scorejax as sj
from scorejax.imaging.observation import parse_observation
from scorejax.imaging.preprocessing import preprocess

PHOTO = data.camera()[110:206, 200:296] / 255
PSF = np.asarray(sj.gaussian_kernel(1.5))
BLUR = sj.Blur(PSF)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def restore(*args, **kwargs):
    return sj.restore(jax.random.key(0), *args, **kwargs)


def estimate_model(y, operator, **options):
    observation, _ = preprocess(parse_observation(y, operator), **options)
    return observation.noise


def psnr(x, truth, contrast=1.0):
    return 10 * np.log10(contrast**2 / np.mean((np.asarray(x, float) - truth) ** 2))


def apply_psf(x):
    return ndimage.convolve(x, PSF)


def sample_correlated_noise(rng, shape, std):
    noise = ndimage.gaussian_filter(rng.normal(size=shape), 0.9, axes=(0, 1))
    return std * noise / noise.std()


def test_estimates_spectrum_and_channel_correlation(rng):
    photo = ndimage.gaussian_filter(data.coffee()[:300, :300] / 255, (1, 1, 0)) * 0.7 + 0.15
    noise = sample_correlated_noise(rng, photo.shape, 0.02) + sample_correlated_noise(
        rng, (300, 300, 1), 0.02
    )
    model = estimate_model(photo + noise, None)
    assert model.gaussian_std == pytest.approx(noise.std(), rel=0.25)
    # White noise under a Gaussian filter of width w has the area 4 pi w^2 at frequency zero.
    assert 4 < model.correlation_area < 4 * np.pi * 0.9**2
    basis = np.asarray(model.basis)
    powers = np.asarray(model.spectrum).mean((0, 1))
    covariance = basis * powers @ basis.T
    assert covariance[0, 1] / covariance[0, 0] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_estimates_photon_noise_gain(seed):
    rng = np.random.default_rng(seed)
    scene = ndimage.zoom(apply_psf(PHOTO), 3, order=1)
    gain = rng.uniform(1, 8)
    offset = rng.uniform(0, 3000)
    y = offset + gain * rng.poisson(200 * scene) + rng.normal(size=scene.shape)
    counts = np.array([30.0, 140.0])
    stds = estimate_model(y, None).local_std(offset + gain * counts)
    np.testing.assert_allclose(stds, gain * counts**0.5, rtol=0.2)


def test_noise_below_floor_becomes_white(rng):
    y = apply_psf(PHOTO) + sample_correlated_noise(rng, PHOTO.shape, 0.01)
    low, high = (estimate_model(y, None, min_noise_std=std) for std in (0.002, 0.03))
    assert low.correlation_area > 3 and high.white_std == pytest.approx(0.03)


def test_estimate_ignores_compressed_shadows(rng):
    photo = ndimage.gaussian_filter(data.coffee()[:300, :300] / 255, (1, 1, 0)) * 0.7 + 0.15
    noise = sample_correlated_noise(rng, photo.shape, 0.02)
    y = photo + noise
    y[:70] = 0.02 + noise[:70] / 8
    std = estimate_model(y, None).local_std(photo[70:]).mean()
    assert std == pytest.approx(0.02, rel=0.3)


def test_deblurring_tolerates_locally_stronger_noise(rng):
    scene = apply_psf(PHOTO)
    kernel = np.pad(sj.disk_kernel(3), (len(PSF) - 7) // 2)
    noise = sample_correlated_noise(rng, PHOTO.shape, 0.012) + 0.004 * rng.normal(size=PHOTO.shape)
    noise[30:50, 30:50] *= 4
    y = ndimage.convolve(scene, kernel) + noise
    assert psnr(restore(y, sj.Blur(kernel)).x, scene) > psnr(y, scene) + 1


def test_deblurring_improves_dim_filaments(rng):
    field = ndimage.gaussian_filter(rng.normal(size=PHOTO.shape), 5)
    x = 0.01 + ndimage.gaussian_filter(np.exp(-((8 * field / field.std()) ** 2)), 1.2)
    y = rng.poisson(200 * apply_psf(x)) / 200
    assert psnr(restore(y, BLUR).x, x) > psnr(y, x) + 3


def test_kernel_error_raises_estimated_noise(rng):
    scene = data.camera()[100:356, 150:406] / 255
    kernel = np.asarray(sj.motion_kernel(15, 20))
    y = ndimage.convolve(scene, kernel) + 0.002 * rng.normal(size=scene.shape)
    exact_std, inexact_std = (
        estimate_model(y, sj.Blur(sj.motion_kernel(15, angle))).gaussian_std for angle in (20, 28)
    )
    assert exact_std < 0.003 and inexact_std > 2 * exact_std


@pytest.mark.parametrize(("operator", "std"), [(None, 0.03), (BLUR, 0.012)])
@pytest.mark.optimized
def test_correlated_noise_is_removed_and_model_is_reusable(rng, operator, std):
    y = (apply_psf(PHOTO) if operator else PHOTO) + sample_correlated_noise(rng, PHOTO.shape, std)
    result = restore(y, operator)
    assert psnr(result.x, PHOTO) > psnr(y, PHOTO) + 1
    assert 0.4 < result.misfit < 2  # Deblurring uses the upper estimate of the noise.
    np.testing.assert_array_equal(restore(y, operator, noise=result.noise).x, result.x)
    assert psnr(restore(y, operator, method="snore").x, PHOTO) > psnr(result.x, PHOTO) - 1


def test_fluorescence_outperforms_richardson_lucy(rng):
    y = (2 * rng.poisson(500 * apply_psf(PHOTO)) + rng.normal(100, 1.6, PHOTO.shape)).astype("u2")
    padded = np.pad(y - 100.0, 16, "symmetric")
    truth = 1000 * PHOTO + 100
    baselines = (restoration.richardson_lucy(padded, PSF, n, clip=False) + 100 for n in (5, 10, 20))
    best = max(psnr(x[16:-16, 16:-16], truth, 1000) for x in baselines)
    assert psnr(restore(y, BLUR).x, truth, 1000) > best + 1


@pytest.mark.parametrize("operator", [None, BLUR])
def test_psnr_is_robust_to_offset_sign_and_hot_pixel(rng, operator):
    y = (apply_psf(PHOTO) if operator else PHOTO) + 0.04 * rng.normal(size=PHOTO.shape)
    expected = psnr(restore(y, operator).x, PHOTO)
    for black, contrast in [(-0.2, 1), (0, 1.25), (5, -300)]:
        x = restore(black + contrast * y, operator).x
        assert psnr(x, black + contrast * PHOTO, contrast) > expected - 0.3
    counts = np.uint16(np.round(8000 + 1000 * y))
    truth = 8000 + 1000 * PHOTO
    result = restore(counts, operator, noise_std=40)
    assert result.noise_std == 40 and psnr(result.x, truth, 1000) > expected - 0.3
    counts[40, 40] = 65535
    is_valid = counts < 65535
    assert psnr(restore(counts, operator).x[is_valid], truth[is_valid], 1000) > expected - 0.7


@pytest.mark.parametrize("name", ["grass", "gravel", "text"])
def test_clean_texture_is_preserved(rng, name):
    x = getattr(data, name)()[:96, :96]
    observed = rng.random(PHOTO.shape) < 0.5
    assert psnr(restore(x).x, x, 255) > 45
    assert estimate_model(x * observed, sj.Mask(observed)).white_std == 0


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("is_given", "side"), [(False, 96), (True, 96), (True, 200)])
def test_deblurring_preserves_point_source_flux(is_given, side, seed):
    rng = np.random.default_rng(seed)
    x = np.full((side, side), 10.0)
    x[48, 48] += 50_000
    y = rng.poisson(apply_psf(x)).astype("u2")
    estimate = np.asarray(restore(y, BLUR, noise=sj.PoissonNoise(1) if is_given else None).x) - 10
    assert estimate[38:59, 38:59].sum() == pytest.approx(50_000, rel=0.05)
    assert estimate.max() > 0.42 * 50_000


@pytest.mark.parametrize("seed", [2, 3, 5])
def test_deblurring_preserves_point_source_on_dark_background(seed):
    x = np.full((200, 200), 2.0)
    x[48, 48] += 20_000
    y = np.random.default_rng(seed).poisson(apply_psf(x)).astype("u2")
    estimate = np.asarray(restore(y, BLUR, noise=sj.PoissonNoise(1)).x) - 2
    assert estimate[38:59, 38:59].sum() == pytest.approx(20_000, rel=0.05)


def test_upsampled_point_sources_outperform_bicubic(rng):
    stars = np.zeros(PHOTO.shape)
    stars[*rng.integers(96, size=(2, 40))] = rng.pareto(1.2, 40) + 0.3
    x = 0.1 + 0.85 * apply_psf(stars) / apply_psf(stars).max()
    y = rng.normal(sj.Downsample(2)(x), 0.004)
    bicubic = transform.resize(y, x.shape, order=3, mode="symmetric")
    assert psnr(restore(y, sj.Downsample(2)).x, x) > psnr(bicubic, x)


def test_denoising_preserves_point_source_flux(rng):
    stars = np.zeros(PHOTO.shape)
    stars[24::48, 24::48] = [[1e4, 3e4], [1e5, 2e6]]
    x = np.asarray(restore(np.float32(rng.normal(6850 + apply_psf(stars), 70))).x) - 6850
    assert x[40:56].std() < 20
    fluxes = x.reshape(2, 48, 2, 48)[:, 18:31, :, 18:31].sum((1, 3))
    np.testing.assert_allclose(fluxes, stars[24::48, 24::48], rtol=0.02, atol=2500)


def test_negative_counts_and_per_pixel_noise_std(rng):
    counts = rng.poisson(30 * PHOTO) + 2 * rng.normal(size=PHOTO.shape)
    assert counts.min() < 0
    assert psnr(restore(counts, sj.PoissonNoise(30)).x, PHOTO) > psnr(counts / 30, PHOTO) + 8
    stds = np.linspace(0.01, 0.15, 96) * np.ones((96, 1))
    y = rng.normal(PHOTO, stds)
    assert (
        psnr(restore(y, noise_std=stds).x, PHOTO) > psnr(restore(y, noise_std=0.087).x, PHOTO) + 1
    )


def test_custom_operator_accepts_any_scale(rng):
    rows = np.abs(np.fft.fftfreq(32)) < 0.3
    x = PHOTO[::3, ::3]

    def scan(x):
        return jnp.fft.fft2(x, norm="ortho")[rows]

    y = np.asarray(scan(x)) + rng.normal(0, 0.01, (rows.sum(), 32, 2)) @ [1, 1j]
    estimates = [
        restore(u * y, scan, noise_std=0.01 * u, shape=x.shape).x / u for u in (1, 0.04, 255)
    ]
    assert min(psnr(each, x) for each in estimates[1:]) > psnr(estimates[0], x) - 0.5


def add_speckle(rng, x, looks):
    fields = rng.normal(size=(2 * looks, *x.shape))
    power = np.mean(ndimage.gaussian_filter(fields, 0.6, mode="wrap", axes=(1, 2)) ** 2, 0)
    return x * power / power.mean()


@pytest.mark.parametrize("looks", [1, 4])
def test_despeckling_estimates_looks_and_keeps_point_target(rng, looks):
    x = np.where(np.arange(96) < 48, 1.0, 6.0) * np.ones((96, 1))
    y = add_speckle(rng, x, looks)
    y[70, 20] = 60
    result = restore(y, sj.Speckle())
    assert result.noise.looks == pytest.approx(looks, rel=0.3) and result.noise.area > 1.2
    estimate = np.asarray(result.x)
    assert estimate.mean() == pytest.approx(y.mean(), rel=0.01)
    flat_region = estimate[8:56, 4:40]
    assert flat_region.mean() ** 2 / flat_region.var() > 30
    assert estimate[70, 20] > 24


@pytest.mark.parametrize(
    ("fill_value", "no_data"), [(0, None), (np.nan, None), (-9999, None), (7, 7)]
)
def test_no_data_pixels_are_ignored_and_returned(rng, fill_value, no_data):
    y = add_speckle(rng, np.full(PHOTO.shape, 100.0), 4)
    y[:, :30] = fill_value
    x = np.asarray(restore(y, sj.Speckle(), no_data=no_data).x)
    np.testing.assert_array_equal(x[:, :30], y[:, :30])
    np.testing.assert_allclose([x[:, 30:34].mean(), x[:, 34:].mean()], 100, rtol=0.07)


def test_masked_array_is_no_data_unless_inpainted(rng, tmp_path):
    y = PHOTO + 0.05 * rng.normal(size=PHOTO.shape)
    y[40:44] = -9999
    masked = np.ma.masked_equal(y, -9999)
    np.testing.assert_array_equal(restore(masked).x, restore(y, no_data=-9999).x)
    assert psnr(restore(masked, sj.Mask(~masked.mask)).x, PHOTO) > 26
    with pytest.raises(ValueError, match="has masked values"):
        sj.write_image(tmp_path / "masked.tif", masked)


def test_given_noise_std_and_data_range_skip_estimation(rng):
    y = 0.01 * PHOTO + 0.001 * rng.normal(size=PHOTO.shape)
    x = restore(y, noise_std=0.1, data_range=1.0).x
    np.testing.assert_allclose(x, sj.image_prior().denoise(y, 0.1).clip(0, 1), atol=1e-5)


def test_posterior_std_follows_noise_curve(key, rng):
    x = np.where(np.arange(16) < 8, 0.2, 0.8) * np.ones((16, 1))
    noise = sj.SensorNoise(0.05, curve=[[0.2, 0.8], [0.25, 2.25]])
    prior = sj.from_score(lambda x, sigma: (0.5 - x) / (1 + sigma**2), sigma=(0.001, 1.0))
    std = sj.image_posterior(key, x, noise=noise, prior=prior, num_samples=3000).std
    np.testing.assert_allclose([std[:, :8].mean(), std[:, 8:].mean()], [0.025, 0.075], rtol=0.2)


def test_subsampling_covers_every_channel():
    # With 2.88 million values, every ninth is red.
    y = np.float32([0.9, 0.3, 0.1]) + np.random.default_rng(0).normal(0, 0.01, (800, 1200, 3))
    assert sj.estimate_noise(y) == pytest.approx(0.01, rel=0.05)
