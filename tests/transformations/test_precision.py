"""Tests that an image prior's `precision` applies on every device."""

import jax
import numpy as np
import pytest
from skimage import data

import scorejax as sj

# At this size, a CPU uses Winograd convolution.
CLEAN = data.chelsea()[60:252, 100:292] / np.float32(255)
NOISY = CLEAN + np.random.default_rng(0).normal(0, 0.1, CLEAN.shape).astype("f")


@pytest.mark.parametrize(
    ("precision", "max_error"), [("float32", 0.01), ("tensorfloat32", 0.1), ("bfloat16", 0.5)]
)
def test_default_device_matches_cpu_float32(precision, max_error, on_cpu):
    with on_cpu():
        expected = np.asarray(jax.tree.map(np.asarray, sj.image_prior()).denoise(NOISY, 0.1))
    actual = np.asarray(sj.image_prior().with_precision(precision).denoise(NOISY, 0.1))
    assert np.std(actual - expected) < max_error / 255
    assert abs(sj.psnr(actual, CLEAN) - sj.psnr(expected, CLEAN)) < 0.02


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    ("precision", "marker"),
    [("float32", "HIGHEST>"), ("tensorfloat32", "HIGH>"), ("bfloat16", "xbf16>")],
)
def test_exported_convolutions_use_precision(key, platform, precision, marker):
    prior = sj.image_prior().with_precision(precision)

    @jax.jit
    def restore_image(prior, y):
        return sj.restore(key, y[..., 0], prior=prior, noise_std=0.1, data_range=1.0).x

    text = jax.export.export(restore_image, platforms=[platform])(prior, NOISY).mlir_module()
    convolutions = [line for line in text.splitlines() if "stablehlo.convolution" in line]
    assert convolutions and all(marker in line for line in convolutions)


def test_unknown_precision_raises():
    with pytest.raises(ValueError, match="precision must be one of"):
        sj.image_prior().with_precision("half")
