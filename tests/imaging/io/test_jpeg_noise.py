"""The estimate of the noise that JPEG compression masks."""

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from skimage import data

import scorejax as sj


def estimate_after_compression(path, pixels, **options):
    PIL.Image.fromarray(pixels.round().clip(0, 255).astype(np.uint8)).save(path, **options)
    return sj.read_image(path).min_noise_std * 255


@pytest.fixture(scope="module")
def photo():
    return ndimage.gaussian_filter(data.astronaut()[:256, 100:356].astype(float), (1, 1, 0))


@pytest.mark.parametrize("is_grayscale", [False, True])
@pytest.mark.parametrize("quality", [75, 95])
@pytest.mark.parametrize("noise", [8, 20])
def test_estimate_matches_noise_before_compression(tmp_path, photo, is_grayscale, quality, noise):
    clean = photo[..., 1] if is_grayscale else photo
    noisy = clean + noise * np.random.default_rng(0).normal(size=clean.shape)
    assert (
        0.8 < estimate_after_compression(tmp_path / "a.jpg", noisy, quality=quality) / noise < 1.4
    )


def test_estimate_for_clean_image_follows_quantization_error(tmp_path, photo):
    levels = [
        estimate_after_compression(tmp_path / "a.jpg", photo, quality=q) for q in (30, 50, 75, 95)
    ]
    assert levels == sorted(levels, reverse=True)
    assert 3 < levels[2] < 6
    assert levels[3] < 2


def test_thumbnail_quantization_table_is_ignored(tmp_path, photo):
    expected = estimate_after_compression(tmp_path / "a.jpg", photo, quality=50)
    thumbnail_table = b"\xff\xdb\x00\x43\x00" + bytes([1] * 64)
    result = estimate_after_compression(
        tmp_path / "b.jpg", photo, quality=50, comment=thumbnail_table, progressive=True
    )
    assert result == pytest.approx(expected)


@pytest.mark.parametrize("pixels", [np.zeros((3, 5)), np.zeros((16, 16)), np.full((9, 9, 3), 255)])
def test_estimate_is_finite_for_tiny_and_constant_images(tmp_path, pixels):
    assert 0 < estimate_after_compression(tmp_path / "a.jpg", pixels) < 6


def test_lossless_file_has_no_min_noise_std(tmp_path):
    sj.write_image(tmp_path / "a.png", np.zeros((8, 8)))
    assert sj.read_image(tmp_path / "a.png").min_noise_std is None
