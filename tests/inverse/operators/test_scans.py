"""The operators of volumes, MRI and CT: their common contract, then the specifics of each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import fft, ndimage, stats
from skimage import transform

import scorejax as sj
from scorejax.inverse.operators._fft import compute_nufft

rng = np.random.default_rng(0)
ANGLES = rng.uniform(0, 360, 7)
SAMPLED = rng.random((9, 8)) < 0.6
MAPS = rng.normal(size=(3, 9, 8, 2)) @ [1, 1j]
KERNELS = {count: rng.random((3, 4, 2, 3)[:count]) for count in (1, 3, 4)}


def create_convolution(count, mode):
    def reference(x):
        kernel = KERNELS[count].reshape(KERNELS[count].shape + (1,) * (x.ndim - count))
        return ndimage.convolve(x, kernel / kernel.sum(), mode=mode)

    return reference


def simulate_kspace(x, maps=MAPS):
    return SAMPLED * fft.fftshift(
        fft.fft2(fft.ifftshift(maps * x, (-2, -1)), norm="ortho"), (-2, -1)
    )


def create_smooth_image(shape, seed=1):
    """Return a smooth random image that is nearly zero at its border."""
    noise = np.random.default_rng(seed).random(shape) * np.outer(*map(np.hanning, shape))
    return ndimage.gaussian_filter(noise, 1.0, mode="constant")


# The operator, an unknown, the same map from another library, and the relative tolerance.
CASES = {
    "line": (lambda: sj.Blur(KERNELS[1]), rng.random(11), create_convolution(1, "reflect"), 1e-9),
    "volume": (
        lambda: sj.Blur(KERNELS[3]),
        rng.random((4, 6, 5)),
        create_convolution(3, "reflect"),
        1e-9,
    ),
    "volume with channels": (
        lambda: sj.Blur(KERNELS[3], "circular"),
        rng.random((3, 5, 4, 2)),
        create_convolution(3, "wrap"),
        1e-9,
    ),
    "four axes": (
        lambda: sj.Blur(KERNELS[4], "circular"),
        rng.random((3, 4, 3, 3)),
        create_convolution(4, "wrap"),
        1e-9,
    ),
    "coils": (lambda: sj.MRI(SAMPLED, MAPS), MAPS[0] ** 2, simulate_kspace, 1e-9),
    "one coil": (lambda: sj.MRI(SAMPLED), MAPS[0], lambda x: simulate_kspace(x, 1), 1e-9),
    "radon": (
        lambda: sj.Radon(ANGLES, (13, 10)),
        create_smooth_image((13, 10)),
        lambda x: transform.radon(x, ANGLES, circle=False),
        0.02,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_operator_matches_reference_and_dense_algebra(x64, key, name):
    make, x, reference, tolerance = CASES[name]
    operator = make()
    expected = reference(x)
    np.testing.assert_allclose(operator(x), expected, atol=tolerance * abs(expected).max())

    basis = np.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
    dense = np.asarray(jax.jit(jax.vmap(lambda v: operator(v)))(basis)).reshape(x.size, -1).T
    y = operator(x[::-1])
    observed = rng.random(expected.shape) < 0.7

    @jax.jit
    def compute_all(operator):
        likelihood, masked = (
            sj.GaussianLikelihood(y, each, 0.5) for each in (operator, sj.Mask(observed) @ operator)
        )
        norm = sj.operator_norm(key, operator, x, num_steps=400)
        back_projection = sj.adjoint(operator, x)(y)
        return (
            back_projection,
            norm,
            likelihood.gradient(x),
            likelihood.prox(x, 2.0),
            masked.prox(x, 2.0),
        )

    back_projection, norm, gradient, *steps = compute_all(operator)
    y = np.ravel(y)
    adjoint = dense.conj().T
    np.testing.assert_allclose(back_projection.ravel(), adjoint @ y, atol=1e-9)
    np.testing.assert_allclose(norm, np.linalg.norm(dense, 2), rtol=1e-3)
    np.testing.assert_allclose(gradient.ravel(), 4 * adjoint @ (dense @ x.ravel() - y), atol=1e-8)
    for step, rows in zip(steps, (4 * adjoint, 4 * adjoint * observed.ravel()), strict=True):
        exact = np.linalg.solve(rows @ dense + np.eye(x.size) / 2, rows @ y + x.ravel() / 2)
        np.testing.assert_allclose(step.ravel(), exact, atol=1e-6)


def test_nufft_equals_direct_sum():
    x = rng.normal(size=(11, 14))
    row_frequencies, column_frequencies = rng.uniform(-1, 1, (2, 3, 20))
    i, j = np.indices(x.shape) - np.reshape([5, 7], (2, 1, 1))
    exponentials = np.exp(
        -2j
        * np.pi
        * (np.multiply.outer(row_frequencies, i) + np.multiply.outer(column_frequencies, j))
    )
    actual = compute_nufft(*map(jnp.asarray, (x, row_frequencies, column_frequencies)))
    np.testing.assert_allclose(actual, (exponentials * x).sum((2, 3)), atol=5e-3)


def test_gaussian_projections_in_hounsfield_units():
    offsets = np.indices((41, 48)) - np.reshape([20 + 5, 24 - 3], (2, 1, 1))
    hounsfield = 1000 * np.exp(-(offsets**2).sum(0) / 32) - 1000
    radon = sj.Radon(ANGLES, (41, 48), num_detectors=50, pixel_size=0.5, water=0.02)
    centers = 25 - 3 * np.cos(np.radians(ANGLES)) - 5 * np.sin(np.radians(ANGLES))
    expected = 0.01 * 32 * np.pi * stats.norm(centers, 4).pdf(np.arange(50)[:, None])
    np.testing.assert_allclose(radon(hounsfield), expected, atol=1e-3)


@pytest.mark.parametrize(
    "angles", [np.arange(90) * 2, np.arange(0, 360, 3), 180 * np.linspace(0, 1, 99) ** 1.5]
)
def test_filtered_back_projection_inverts_complete_views(angles):
    x = create_smooth_image((32, 32))
    radon = sj.Radon(angles, (32, 32))
    actual = radon.filtered_back_projection(transform.radon(x, angles, circle=False))
    uniform_angles = np.arange(180)
    expected = transform.iradon(
        transform.radon(x, uniform_angles, circle=False), uniform_angles, 32, circle=False
    )
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_radon_is_differentiable_in_angles(x64):
    def value(rotation):
        return jnp.sum(sj.Radon(ANGLES + rotation, (16, 16))(create_smooth_image((16, 16)))[9] ** 2)

    assert float(jax.grad(value)(0.0)) == pytest.approx(float(value(0.5) - value(-0.5)), rel=0.05)


def test_transmission_noise_equals_poisson_pmf(x64):
    means = rng.uniform(0, 6, (5, 4))
    counts = rng.poisson(3, (5, 4))
    photons = rng.uniform(50, 90, (5, 1))
    expected = -stats.poisson(photons * np.exp(-means)).logpmf(counts).sum()
    assert float(
        sj.Likelihood(counts, None, sj.TransmissionNoise(photons))(means)
    ) == pytest.approx(expected)


def test_gaussian_kernel_accepts_std_per_axis():
    impulse = np.pad(np.ones((1, 1, 1)), [(2, 2), (8, 8), (4, 4)])
    expected = ndimage.gaussian_filter(impulse, [0.5, 2, 1], mode="constant")
    np.testing.assert_allclose(sj.gaussian_kernel([0.5, 2, 1]), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sj.Radon(np.linspace(0, np.pi, 30), (8, 8)), "radians"),
        (lambda: sj.Radon(ANGLES, (8, 8, 8)), "two positive"),
        (lambda: sj.Radon(ANGLES, (8, 8), pixel_size=0), "pixel_size"),
        (lambda: sj.Radon(ANGLES, (8, 8)).filtered_back_projection(np.ones((7, 12))), "Transpose"),
        (lambda: sj.MRI(SAMPLED, MAPS[:, :5]), "coil_maps"),
        (lambda: sj.MRI(0 * SAMPLED), "empty"),
        (lambda: sj.Likelihood([-0.2], None, sj.TransmissionNoise(9)), "not negative"),
        (lambda: sj.Blur(KERNELS[3])(np.ones((8, 8))), "shape"),
        (lambda: sj.Downsample(2, KERNELS[3]), "shape"),
        (lambda: sj.UnknownBlur()(np.ones((40, 40))), "no kernel yet"),
    ],
)
def test_invalid_arguments_raise(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
