"""`restore` on CT, MRI, volumes and many channels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from skimage import data, restoration, transform

import scorejax as sj
from scorejax.imaging.prior.adapters import SlicedPrior

SIZE = 48
COORDINATES = np.tensordot([1j, 1], np.indices((SIZE, SIZE)) / SIZE - 0.5, 1)
SLICE = ndimage.zoom(ndimage.gaussian_filter(data.shepp_logan_phantom(), 5), SIZE / 400, order=1)
SLICE *= abs(COORDINATES) < 0.49
MAPS = 1 / (COORDINATES - 0.9 * 1j ** np.arange(4)[:, None, None])
MAPS /= np.linalg.norm(MAPS, axis=0)
SAMPLED = (np.random.default_rng(0).random(SLICE.shape) < 0.3) | (abs(COORDINATES) < 0.23)
IMAGE = SLICE * np.exp(4j * COORDINATES.real + 2j)
NOISE = 0.005 * np.random.default_rng(1).normal(size=(*MAPS.shape, 2)) @ [1, 1j]


def relative_error(x, truth):
    return np.linalg.norm(np.asarray(x) - truth) / np.linalg.norm(truth)


def test_sparse_views_outperform_sart_at_any_scale(key):
    angles = np.arange(0, 180, 12.0)
    y = transform.radon(SLICE, angles)
    baseline = None
    for _ in range(10):
        baseline = transform.iradon_sart(y, angles, image=baseline, clip=(0, 1))
    x = sj.restore(key, y, sj.Radon(angles, SLICE.shape)).x
    assert relative_error(x, SLICE) < 0.9 * relative_error(baseline, SLICE)
    scaled = sj.restore(key, 3000 * y, sj.Radon(angles, SLICE.shape)).x
    assert relative_error(scaled / 3000, np.asarray(x)) < 0.01


def test_dead_detector_is_ignored(key):
    angles = np.arange(0, 180, 12.0)
    y = transform.radon(SLICE, angles)
    radon = sj.Radon(angles, SLICE.shape)
    complete = sj.restore(key, y, radon).x
    y[20] = -1.0
    assert relative_error(sj.restore(key, y, radon, no_data=-1.0).x, SLICE) < 1.5 * relative_error(
        complete, SLICE
    )


def test_truncated_sinogram_outperforms_padded_fbp(key):
    angles = np.arange(0, 180, 6.0)
    scene = SLICE + 0.5 * (abs(COORDINATES) < 0.4)
    inside = np.s_[10:38, 10:38]
    y = 0.05 * transform.radon(scene, angles)[10:38]
    baseline = transform.iradon(np.pad(y, ((14, 14), (0, 0)), "linear_ramp"), angles) / 0.05
    counts = np.random.default_rng(0).poisson(1e6 * np.exp(-y))
    radon = sj.Radon(angles, (28, 28), pixel_size=0.05)
    result = sj.restore(key, counts, radon, noise=sj.TransmissionNoise(1e6))
    is_measured = abs(COORDINATES[inside]) < 0.26
    expected = scene[inside][is_measured]
    assert relative_error(result.x[is_measured], expected) < relative_error(
        baseline[14:42, 14:42][is_measured], expected
    )
    # The object extends about 10 pixels beyond the slice.
    assert result.operator.margin == radon.fitted_to(y).margin == 16


def test_complete_sinogram_has_no_margin():
    radon = sj.Radon(np.arange(0, 180, 12.0), SLICE.shape)
    assert radon.fitted_to(np.asarray(radon(1 + SLICE))).margin == 0


def test_photon_counts_give_hounsfield_units(key):
    angles = np.arange(0, 180, 3.0)
    hounsfield = 3000 * SLICE - 1000
    counts = np.random.default_rng(0).poisson(
        500 * np.exp(-0.08 * transform.radon(3 * SLICE, angles))
    )
    radon = sj.Radon(angles, SLICE.shape, pixel_size=4.0, water=0.02)
    noise = sj.TransmissionNoise(500)
    result = sj.restore(key, counts, radon, noise=noise)
    baseline = radon.filtered_back_projection(noise.unbiased(1.0 * counts))
    assert relative_error(result.x, hounsfield) < 0.6 * relative_error(baseline, hounsfield)
    assert abs(np.mean(result.x - hounsfield)) < 15 and 0.6 < result.misfit < 1.6


def test_coil_maps_and_noise_are_estimated_at_any_scale(key):
    y = np.asarray(sj.MRI(SAMPLED, MAPS)(IMAGE)) + NOISE
    result = sj.restore(key, np.where(SAMPLED, y, np.nan), sj.MRI(SAMPLED))
    overlap = abs((np.asarray(result.operator.coil_maps).conj() * MAPS).sum(0))
    assert overlap[SLICE > 0.1].min() > 0.99 and 0.004 < result.noise_std < 0.01
    zero_filled = abs(sj.adjoint(result.operator, IMAGE)(jnp.asarray(SAMPLED * y)))
    assert relative_error(abs(result.x), SLICE) < 0.4 * relative_error(zero_filled, SLICE)
    assert (
        relative_error(sj.restore(key, 1e-9 * y, sj.MRI(SAMPLED)).x * 1e9, np.asarray(result.x))
        < 0.01
    )


@pytest.mark.parametrize(
    "options", [{"dtype": complex, "shape": SLICE.shape}, {"x0": 0 * IMAGE + 0.1}]
)
def test_custom_operator_with_complex_unknown(key, options):
    def scan(x):
        return jnp.fft.fft2(x, norm="ortho")[np.fft.ifftshift(SAMPLED)]

    y = np.asarray(scan(IMAGE)) + NOISE[0][SAMPLED]
    x = sj.restore(key, y, scan, noise_std=0.005, **options).x
    assert relative_error(x, IMAGE) < 0.6 * relative_error(
        sj.adjoint(scan, IMAGE)(jnp.asarray(y)), IMAGE
    )


def test_volume_outperforms_richardson_lucy_and_preserves_flux(key):
    radii = np.linalg.norm(np.indices((16, 24, 24)).T - [8, 11, 12], axis=-1).T
    shell = 500.0 * (abs(radii - 4) < 1)
    kernel = sj.gaussian_kernel([1.5, 1, 1])
    y = np.random.default_rng(0).poisson(ndimage.convolve(shell, kernel, mode="constant"))
    baselines = (restoration.richardson_lucy(1.0 * y, kernel, n, clip=False) for n in (10, 30, 100))
    x = sj.restore(key, y.astype(np.uint16), sj.Blur(kernel)).x
    assert relative_error(x, shell) < 0.9 * min(
        relative_error(baseline, shell) for baseline in baselines
    )
    assert float(x.sum()) == pytest.approx(y.sum(), rel=0.03) and x.min() >= 0


def test_sliced_prior_preserves_voxel_order():
    prior = sj.from_score(lambda x, sigma: -(x**3), sigma=(0.0, 1.0))
    volume = np.random.default_rng(0).random((5, 400, 7, 2), "f")
    sliced = SlicedPrior(prior)
    for view in (sliced, *(sliced.at_step(jnp.array(i)) for i in (0, 4, 8))):
        np.testing.assert_allclose(view.score(volume, 0.1), -(volume**3), atol=1e-6)


def test_multispectral_image_is_restored(key):
    photo = data.astronaut()[100:148, 200:248] / 255
    bands = photo @ np.random.default_rng(0).dirichlet(np.ones(3), 5).T
    y = bands + 0.05 * np.random.default_rng(1).normal(size=bands.shape)
    result = sj.restore(key, y)
    assert relative_error(result.x, bands) < 0.4 * relative_error(y, bands)
    assert result.noise_std == pytest.approx(0.05, rel=0.15)


@pytest.mark.parametrize(
    ("y", "operator", "message"),
    [
        (np.ones((7, 30)), sj.Radon(np.arange(7) * 20, (21, 21)), "Transpose"),
        (np.full((30, 7), np.nan), sj.Radon(np.arange(7) * 20, (21, 21)), "finite"),
        (NOISE, sj.MRI(abs(COORDINATES) > 0.3), "middle of k-space"),
        (np.fft.fft2(IMAGE), sj.MRI(SLICE >= 0), "fftshift"),
        (NOISE[:2], sj.MRI(SAMPLED, MAPS), "coil maps have shape"),
        (NOISE.T, sj.MRI(SAMPLED), "coils, H, W"),
        (SLICE, sj.MRI(SAMPLED), "complex"),
        (SLICE, sj.Blur(np.ones((3, 3, 3))), "blurs 3 axes"),
        (np.ones((9, 20, 20)), sj.Blur(np.ones((3, 3))), "3-D kernel"),
    ],
)
def test_invalid_input_raises(y, operator, message):
    with pytest.raises(ValueError, match=message):
        sj.restore(jax.random.key(0), y, operator)
