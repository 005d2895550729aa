import importlib
from pathlib import Path

import jax
import numpy as np
from scipy import ndimage, optimize
from skimage import data

import scorejax as sj
from scorejax.imaging.blind.kernel_updates import (
    load_network_weights,
    regress_kernel,
    update_with_networks,
)
from scorejax.imaging.blind.multiscale import make_delta_kernel, pad_periodic


def test_regression_matches_scipy_nnls():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 16, 18))
    y += ndimage.convolve(x, rng.random((3, 5)), mode="wrap")
    columns = [np.roll(x, (i - 1, j - 2), (0, 1)).ravel() for i, j in np.ndindex(3, 5)]
    design = np.vstack([np.transpose(columns), (0.1 * np.sum(x**2)) ** 0.5 * np.eye(15)])
    expected, _ = optimize.nnls(design, np.r_[y.ravel(), np.zeros(15)])
    sharp, blurred = np.fft.rfft2([x, y])
    kernel, _ = regress_kernel(
        abs(sharp) ** 2, sharp.conj() * blurred, np.zeros((3, 5)), 0.1, 0.5, num_steps=200
    )
    np.testing.assert_allclose(kernel.ravel(), expected, atol=1e-5)


def test_numpy_networks_match_training_script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3])
    script = importlib.import_module("scripts.train_kernel_network")
    sharp = data.astronaut()[:80:2, 180:280:2, 1] / np.float32(255)
    noise = np.random.default_rng(0).standard_normal(sharp.shape, "f")
    y = ndimage.convolve(sharp, sj.motion_kernel(9, 30)) + 0.01 * noise
    inputs = (*pad_periodic(y, np.ones_like(y), (9, 9)), make_delta_kernel())
    with jax.numpy_dtype_promotion("standard"):
        expected, _ = jax.jit(script.update_kernel)(load_network_weights(), *inputs)
    np.testing.assert_allclose(update_with_networks(*inputs), expected, atol=1e-4)
