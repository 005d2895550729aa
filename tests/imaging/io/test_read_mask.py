"""Reading of painted inpainting masks."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from scipy import ndimage
from skimage import draw

import scorejax as sj
from scorejax.cli.restore_files import find_missing_values
from scorejax.imaging.io.read import read_mask

IS_MISSING = np.zeros((64, 80), bool)
IS_MISSING[draw.disk((20, 50), 9)] = IS_MISSING[40:44, 8:70] = True
PHOTO = sj.Image(np.zeros((*IS_MISSING.shape, 3)))


def read_missing_values(name, image=PHOTO):
    return find_missing_values(image, read_mask(Path(name)))


@pytest.mark.parametrize("edge_std", [0, 0.7])
@pytest.mark.parametrize(
    ("name", "background", "foreground"),
    [
        *(
            (name, "black", foreground)
            for name in ("m.png", "m.jpg")
            for foreground in ("white", "red", "blue")
        ),
        ("m.png", "white", "red"),
        ("m.jpg", "white", "lime"),
        ("m.png", "#101010", "#808080"),
        ("m.png", "white", "#ffffff00"),
        ("m.png", "#00000000", "black"),
        ("m.tif", "#00000000", "#ff000080"),
    ],
)
def test_painted_mask_marks_every_channel(name, background, foreground, edge_std):
    layers = (
        PIL.Image.new("RGBA", IS_MISSING.shape[::-1], color) for color in (foreground, background)
    )
    opacity = PIL.Image.fromarray(np.uint8(ndimage.gaussian_filter(255.0 * IS_MISSING, edge_std)))
    image = PIL.Image.composite(*layers, opacity)
    (image.convert("RGB") if name == "m.jpg" else image).save(name)
    result = read_missing_values(name)
    assert (
        result[IS_MISSING].all()
        and not result[~ndimage.binary_dilation(IS_MISSING, np.ones((3, 3)))].any()
    )
    assert (result == result[..., :1]).all() and result[..., 0].sum() < 1.25 * IS_MISSING.sum()


def test_white_is_foreground_for_every_dtype_and_mode():
    for dtype, white in [(bool, 1), ("u1", 1), ("u1", 255), ("u2", 65535), (int, 1), (float, 255)]:
        np.save("m.npy", (white * ~IS_MISSING).astype(dtype))
        np.testing.assert_array_equal(read_missing_values("m.npy")[..., 0], ~IS_MISSING)
    for mode in ("1", "P", "RGB", "RGBA"):
        PIL.Image.fromarray(~IS_MISSING).convert(mode).save("m.png")
        np.testing.assert_array_equal(read_missing_values("m.png")[..., 0], ~IS_MISSING)


def test_scattered_mask_is_recovered_from_jpeg():
    is_missing = np.random.default_rng(0).random(IS_MISSING.shape) < 0.5
    PIL.Image.fromarray(np.uint8(255 * is_missing)).save("m.jpg")
    np.testing.assert_array_equal(read_missing_values("m.jpg")[..., 0], is_missing)


def test_array_mask_marks_individual_channels_and_frames():
    is_missing = np.random.default_rng(0).random((5, *IS_MISSING.shape, 3)) < 0.3
    stack = sj.Image(np.zeros(is_missing.shape), axes="Z")
    for mask, expected in [
        (is_missing, is_missing),
        (is_missing[0], is_missing[0]),
        (is_missing[..., 0], is_missing[..., :1]),
    ]:
        np.save("m.npy", mask)
        np.testing.assert_array_equal(
            *np.broadcast_arrays(read_missing_values("m.npy", stack), expected)
        )
