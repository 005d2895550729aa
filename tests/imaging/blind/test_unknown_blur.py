"""Blind deconvolution: the estimation of a kernel, and its validation."""

import io

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage, signal
from skimage import data

import scorejax as sj
from scorejax.imaging.blind import unknown_blur, validation
from scorejax.imaging.blind.multiscale import trim_kernel

PHOTO = data.astronaut()[::2, ::2, 1] / np.float32(255)
TRAJECTORY = np.zeros((15, 15))
TRAJECTORY[3, 3:12] = TRAJECTORY[3:12, 11] = TRAJECTORY[11, 8:11] = 1
MOTION_KERNEL = ndimage.gaussian_filter(TRAJECTORY, 0.5) / TRAJECTORY.sum()


def blur_image(x, kernel, noise_std=0.01):
    noise = np.random.default_rng(0).standard_normal(x.shape, "f")
    return ndimage.convolve(x, kernel) + noise_std * noise


def compress_as_jpeg(y):
    file = io.BytesIO()
    PIL.Image.fromarray(np.uint8(255 * y.clip(0, 1))).save(file, "JPEG", quality=85)
    return np.asarray(PIL.Image.open(file))


def compute_correlation(a, b):
    """Return the normalized correlation of two kernels, at the best shift."""
    return signal.correlate(np.asarray(a), b).max() / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(
    ("kernel", "degrade"),
    [
        (MOTION_KERNEL, lambda k: blur_image(PHOTO, k)),
        (MOTION_KERNEL, lambda k: compress_as_jpeg(blur_image(PHOTO, k))),
        (MOTION_KERNEL, lambda k: blur_image(PHOTO + 15 * (PHOTO > 0.95), k).clip(0, 1)),
        (MOTION_KERNEL, lambda k: 4e4 + 300 * blur_image(PHOTO, k, 0.02)),
        (sj.disk_kernel(4), lambda k: blur_image(PHOTO, k)),
        (sj.motion_kernel(25, 60), lambda k: blur_image(PHOTO, k)),
    ],
    ids=["motion", "jpeg", "clipped", "offset", "defocus", "long"],
)
def test_estimated_kernel_is_accurate_and_accepted(kernel, degrade):
    y = degrade(kernel).astype("f")
    blur = sj.UnknownBlur().fitted_to(y)
    assert compute_correlation(blur.kernel, kernel) > 0.8
    assert sj.UnknownBlur().confidence(y, blur) is None


def test_restore_deblurs_and_returns_reusable_operator(key):
    clean = PHOTO[:128, 60:188]
    # A kernel is identifiable only up to a shift, so this one is symmetric.
    y = blur_image(clean, sj.motion_kernel(11, 35))
    result = sj.restore(key, y, sj.UnknownBlur())
    assert sj.psnr(result.x, clean) > sj.psnr(y, clean) + 2.5
    assert result.confidence is None
    repeated = sj.restore(key, y, result.operator, noise=result.noise)
    assert sj.psnr(repeated.x, result.x) > 40


@pytest.mark.parametrize(
    "y", [data.astronaut()[:200, 100:300], data.camera()[::2, ::2], np.ones((40, 40))]
)
def test_restore_returns_sharp_image_unchanged(key, y):
    result = sj.restore(key, y, sj.UnknownBlur())
    np.testing.assert_array_equal(result.x, y)
    assert result.operator.kernel.shape == (1, 1)
    assert result.num_steps == 0


@pytest.mark.parametrize(
    ("row", "is_sharp"),
    [([1] * 10 + [4, 12], True), ([1] * 30 + [4, 12], False), ([8] + [0] * 10 + [12], False)],
    ids=["weak_tail", "paused_motion", "double_image"],
)
def test_peak_with_weak_tail_counts_as_sharp(monkeypatch, row, is_sharp):
    kernel = np.pad([row], 2) / sum(row)
    monkeypatch.setattr(unknown_blur, "estimate_kernel", lambda *_: kernel)
    assert (sj.UnknownBlur().fitted_to(PHOTO).kernel.size == 1) == is_sharp


def test_sharp_region_has_low_confidence():
    is_blurred = np.arange(256) < 190
    y = np.where(is_blurred, blur_image(PHOTO, MOTION_KERNEL), blur_image(PHOTO, np.ones((1, 1))))
    with pytest.warns(RuntimeWarning, match="returned unchanged"):
        confidence = sj.UnknownBlur().confidence(y, sj.Blur(MOTION_KERNEL))
    assert confidence[:, 200:].mean() < 0.1


def test_one_rejected_tile_stays_local_under_weak_evidence(monkeypatch):
    evidence = np.pad([[-1.0]], (0, 15))
    monkeypatch.setattr(validation, "compute_tile_evidence", lambda *_: (evidence, evidence))
    y = blur_image(PHOTO, MOTION_KERNEL)
    with pytest.warns(RuntimeWarning, match="a part of the image"):
        confidence = sj.UnknownBlur().confidence(y, sj.Blur(MOTION_KERNEL))
    assert confidence[0, 0] == 0
    assert confidence.mean() > 0.85


def test_nonuniform_blur_is_rejected():
    kernels = sj.motion_kernel(11, 0), sj.motion_kernel(11, 40)
    y = np.where(np.arange(256) < 128, *(blur_image(PHOTO, kernel) for kernel in kernels))
    assert validation.detect_nonuniform_blur(y, np.ones_like(y), np.asarray(kernels[0]))
    with pytest.warns(RuntimeWarning, match="failed validation"):
        assert not sj.UnknownBlur().confidence(y, sj.Blur(kernels[0])).any()


@pytest.mark.parametrize("load_texture", [data.brick, data.checkerboard])
def test_restore_returns_input_for_periodic_texture(key, load_texture):
    clean = load_texture()[:176, :176] / np.float32(255)
    y = blur_image(clean, sj.disk_kernel(5))
    with pytest.warns(RuntimeWarning, match="returned unchanged"):
        result = sj.restore(key, y, sj.UnknownBlur())
    assert sj.psnr(result.x, clean) >= sj.psnr(y, clean)


@pytest.mark.parametrize("seed", range(3))
def test_true_kernel_has_higher_odds_than_flipped_or_random_kernel(seed):
    rng = np.random.default_rng(seed)
    y = blur_image(np.roll(PHOTO, rng.integers(256, size=2), (0, 1)), MOTION_KERNEL)
    random_kernel = sj.disk_kernel(10) * rng.random((21, 21)) ** 4
    true_odds, flipped_odds, random_odds = (
        validation.compute_log_odds(y, np.ones_like(y), trim_kernel(kernel / kernel.sum()))
        for kernel in (MOTION_KERNEL, np.flip(MOTION_KERNEL), random_kernel)
    )
    assert true_odds > max(flipped_odds, 1)
    assert random_odds < 0


def test_low_confidence_kernel_is_accepted_with_warning(monkeypatch):
    monkeypatch.setattr(validation, "compute_log_odds", lambda *_: 0.5)
    y = blur_image(PHOTO, MOTION_KERNEL)
    with pytest.warns(RuntimeWarning, match="low confidence"):
        assert sj.UnknownBlur().confidence(y, sj.Blur(MOTION_KERNEL)) is None


def test_restore_rejects_small_image(key):
    with pytest.raises(ValueError, match="too small"):
        sj.restore(key, PHOTO[:20], sj.UnknownBlur())
