import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from skimage import transform

import scorejax as sj
from scorejax.inverse.operators.blur import ValidBlur

rng = np.random.default_rng(0)
KERNEL = rng.random((4, 3))
MATRIX = rng.normal(size=(9, 35))
SAMPLED = rng.random((7, 5)) < 0.4

OPERATORS = {
    "identity": (lambda: None, (7, 5)),
    "circular blur": (lambda: sj.Blur(KERNEL, "circular"), (7, 5, 3)),
    "kernel wider than image": (lambda: sj.Blur(rng.random((6, 9)), "circular"), (4, 5)),
    "open blur": (lambda: sj.Blur(KERNEL), (17, 19)),
    "circular downsample": (lambda: sj.Downsample(3, KERNEL, "circular"), (9, 12, 1)),
    "ragged downsample": (lambda: sj.Downsample(2, KERNEL, "circular"), (7, 5)),
    "open downsample": (lambda: sj.Downsample(2), (7, 6)),
    "valid blur": (lambda: ValidBlur(jnp.asarray(KERNEL), 1, num_steps=200), (11, 7, 3)),
    "valid downsample": (lambda: ValidBlur(jnp.asarray(KERNEL), 2, num_steps=200), (11, 8)),
    "mask": (lambda: sj.Mask(SAMPLED), (7, 5, 3)),
    "matrix": (lambda: sj.Matrix(MATRIX), (7, 5)),
    "complex matrix": (lambda: sj.Matrix(MATRIX + 1j * MATRIX[::-1]), (35,)),
    "composition": (lambda: sj.Mask(SAMPLED) @ sj.Blur(KERNEL), (7, 5, 3)),
    "function after operator": (lambda: jnp.fft.rfft2 @ sj.Mask(SAMPLED), (7, 5)),
    "function": (lambda: lambda x: jnp.fft.fft2(x)[SAMPLED], (7, 5)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_adjoint_norm_gradient_and_prox_equal_dense_algebra(x64, key, name):
    make, shape = OPERATORS[name]
    operator = make()
    apply = operator or (lambda x: x)
    z, guess = rng.normal(size=(2, *shape))
    basis = np.eye(z.size).reshape(-1, *shape)
    columns = np.asarray(jax.jit(jax.vmap(apply))(basis))
    y = np.tensordot(rng.normal(size=z.size), columns, 1)
    y = y + 0.1 * rng.normal(size=y.shape) * (y != 0)
    dense = columns.reshape(z.size, -1).T
    likelihood = sj.GaussianLikelihood(y, operator, 0.3)

    @jax.jit
    def compute_all(likelihood):
        norm = sj.operator_norm(key, apply, z, num_steps=500)
        return sj.adjoint(apply, z)(y), norm, likelihood.gradient(z), likelihood.prox(z, 2.0, guess)

    adjoint, norm, gradient, prox = compute_all(likelihood)
    gram = (dense.conj().T @ dense).real
    back_projection = (dense.conj().T @ y.ravel()).real
    np.testing.assert_allclose(adjoint.ravel(), back_projection, atol=1e-10)
    np.testing.assert_allclose(norm**2, np.linalg.eigvalsh(gram)[-1], rtol=1e-3)
    np.testing.assert_allclose(
        gradient.ravel(), (gram @ z.ravel() - back_projection) / 0.09, atol=1e-8
    )
    expected = np.linalg.solve(
        gram / 0.09 + np.eye(z.size) / 2, back_projection / 0.09 + z.ravel() / 2
    )
    np.testing.assert_allclose(prox.ravel(), expected, atol=1e-4 if "valid" in name else 1e-7)


@pytest.mark.parametrize(("boundary", "mode"), [("open", "reflect"), ("circular", "wrap")])
def test_blur_equals_scipy(boundary, mode):
    x = rng.random((17, 19, 3), "f")
    kernel = rng.random((4, 4))
    expected = ndimage.convolve(x, kernel[..., None] / kernel.sum(), mode=mode)
    np.testing.assert_allclose(sj.Blur(255 * kernel, boundary)(x), expected, atol=1e-5)
    downsampled = sj.Downsample(2, kernel, boundary)(x)
    np.testing.assert_allclose(downsampled, expected[::2, ::2], atol=1e-5)


@pytest.mark.parametrize("factor", [2, 3])
def test_default_downsampling_is_centered_on_blocks(factor):
    ramp = np.add.outer(np.arange(24), 2 * np.arange(24)).astype("f")
    expected = transform.downscale_local_mean(ramp, factor)
    np.testing.assert_allclose(sj.Downsample(factor)(ramp)[2:-2, 2:-2], expected[2:-2, 2:-2], 1e-5)


def test_kernels_have_expected_covariance():
    def covariance(kernel):
        assert kernel.sum() == pytest.approx(1)
        offsets = np.indices(kernel.shape).reshape(2, -1) - len(kernel) // 2
        return (offsets * kernel.ravel()) @ offsets.T

    np.testing.assert_allclose(covariance(sj.gaussian_kernel(2)), 4 * np.eye(2), atol=0.01)
    np.testing.assert_allclose(covariance(sj.disk_kernel(8)), 16 * np.eye(2), atol=0.2)
    np.testing.assert_allclose(sj.motion_kernel(5)[2], 0.2)
    diagonal_covariance = 400 / 24 * np.array([[1, -1], [-1, 1]])
    np.testing.assert_allclose(covariance(sj.motion_kernel(20, 45)), diagonal_covariance, atol=0.3)


@pytest.mark.parametrize("scale", [True, 1, 1.0, np.uint8(255)])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_mask_accepts_all_encodings(scale, channels):
    mask = np.broadcast_to(SAMPLED.reshape(7, 5, *[1] * len(channels)), (7, 5, *channels))
    x = rng.random((7, 5, 3), "f")
    np.testing.assert_array_equal(sj.Mask(mask * scale)(x), x * SAMPLED[..., None])


@pytest.mark.parametrize(
    ("function", "expected"), [(lambda x: x + 1, [2.99, 7.99]), (lambda x: x**2, [2.0, 3.0])]
)
def test_subclass_is_not_assumed_linear(function, expected):
    class CustomOperator(sj.AbstractOperator):
        def __call__(self, x):
            return function(x)

    for operator in (CustomOperator(), function):
        x = sj.GaussianLikelihood([4.0, 9.0], operator, 0.01).prox([1.0, 1.0], 0.05)
        np.testing.assert_allclose(x, expected, atol=0.01)


def test_composition_multiplies_zoom():
    assert (sj.Downsample(2) @ sj.Downsample(3)).zoom == 6


def test_unconverged_solve_is_reported():
    gains = np.geomspace(1e-9, 1, 4000)
    with jax.enable_x64():
        prior = sj.from_score(jnp.zeros_like)
        y = np.ones(4000)
        schedule = sj.Schedule(0.0, 1.0, 1.0, num_steps=1)
        for noise_std, solved in [(1.0, True), (1e-8, False)]:
            likelihood = sj.GaussianLikelihood(y, lambda x: gains * x, noise_std)
            assert sj.red(prior, likelihood, y, schedule, prox=True).solved == solved


def test_custom_solve_is_used():
    class OffsetSolve(sj.AbstractOperator):
        def __call__(self, x):
            return x

        def solve(self, y, z, damping, guess, weights=None):
            return sj.Solution(super().solve(y, z, damping, guess, weights).x + 10)

    assert sj.GaussianLikelihood([4.0], OffsetSolve(), 1.0).prox([0.0], 1.0) == pytest.approx(12)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sj.Blur([[1, -1]]), "positive sum"),
        (lambda: sj.Blur(1.0), "shape"),
        (lambda: sj.Blur([[1, np.nan]]), r"finite.*\(0, 1\)"),
        (lambda: sj.Blur(KERNEL, "wrap"), "boundary"),
        (lambda: sj.Downsample(1.5), "integer"),
        (lambda: sj.gaussian_kernel(1e9), "radius must be at most"),
        (lambda: sj.Mask(np.zeros((3, 3))), "empty"),
        (lambda: sj.Mask([[0, 0.5, 1]]), r"0 or 1.*0\.5 at index \(0, 1\)"),
        (lambda: sj.Mask(SAMPLED)(np.ones((5, 7))), "mask has shape"),
        (lambda: sj.GaussianLikelihood(np.ones(3), None, -1), "noise_std"),
        (lambda: sj.GaussianLikelihood(np.ones(3), None, 1)(np.ones((3, 1))), "observation is"),
    ],
)
def test_invalid_arguments_raise(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"solve": lambda self, y, z, damping, guess: z}, "weights=None"),
        ({"solve_weighted": lambda self, y, weights, z, damping, guess: z}, "solve_weighted"),
        ({"solve": lambda self, y, z, damping, guess, weights=None: z}, "must return a Solution"),
    ],
)
def test_outdated_solve_raises(methods, message):
    with pytest.raises(TypeError, match=message):
        cls = type("Outdated", (sj.AbstractOperator,), {"__call__": lambda self, x: x, **methods})
        sj.GaussianLikelihood([4.0, 4.0], cls(), 1.0).prox([0.0, 0.0], 1.0)
