import jax
import numpy as np
import pytest
from scipy import signal

from scorejax.imaging.prior import convolution
from scorejax.imaging.prior.convolution import (
    convolve,
    matmul_convolve,
    pixel_shuffle,
    pixel_unshuffle,
    winograd_convolve,
    xla_convolve,
)

rng = np.random.default_rng(0)


@pytest.mark.parametrize("function", [xla_convolve, winograd_convolve, matmul_convolve])
@pytest.mark.parametrize("size", [(1, 1), (8, 12), (7, 10)])
@pytest.mark.parametrize("outputs", [2, 4])
def test_convolution_matches_scipy(x64, function, size, outputs):
    x = rng.normal(size=(*size, 3))
    weight = rng.normal(size=(3, 3, 3, outputs))
    padded = np.pad(x, ((1, 1), (1, 1), (0, 0)))
    expected = [signal.correlate(padded, weight[..., o], "valid") for o in range(outputs)]
    np.testing.assert_allclose(function(x, weight), np.concatenate(expected, 2), atol=1e-12)


def test_winograd_derivatives_match_xla(x64, monkeypatch):
    monkeypatch.setattr(convolution, "_MIN_WINOGRAD_PRODUCTS", 0)
    monkeypatch.setattr(convolution, "_MIN_WINOGRAD_CHANNELS", 0)
    x = rng.normal(size=(5, 6, 3))
    weight = rng.normal(size=(3, 3, 3, 2))

    def compute_derivatives(layer):
        def energy(x, weight):
            return jax.numpy.sin(layer(x, weight)).sum()

        second_order = jax.grad(lambda weight: (jax.grad(energy)(x, weight) ** 2).sum())(weight)
        return second_order, jax.jvp(layer, (x, weight), (x[::-1], weight[::-1]))[1]

    compute = jax.jit(compute_derivatives, static_argnums=0)
    for actual, expected in zip(compute(convolve), compute(xla_convolve), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_pixel_shuffle_inverts_unshuffle():
    x = rng.normal(size=(4, 6, 3)).astype("f")
    np.testing.assert_array_equal(pixel_unshuffle(x)[0, 0], x[:2, :2].ravel())
    np.testing.assert_array_equal(pixel_shuffle(pixel_unshuffle(x)), x)
