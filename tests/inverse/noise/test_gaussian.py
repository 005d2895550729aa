"""`SensorNoise`, against dense matrices and SciPy's distributions."""

import jax
import numpy as np
import pytest
from scipy import optimize, stats

import scorejax as sj
from scorejax.inverse.operators.solvers import solve_cg

SHAPE = 8, 6, 3
RNG = np.random.default_rng(0)
BASIS = np.linalg.qr(RNG.normal(size=(3, 3)))[0]
# Its logarithm is linear in the frequencies, so interpolation is exact.
SLOPES = np.array([-1.0, -4.0, 2.0])
SPECTRUM = np.exp(np.add.outer(*[np.arange(24) / 48] * 2)[..., None] * SLOPES)
CURVE = np.array([[-5.0, 0.0, 5.0], [0.5, 0.5, 8.0]])
Y, Z = RNG.random((2, *SHAPE))


def compute_covariance(shape, mean):
    rows, columns = (np.minimum(abs(np.fft.fftfreq(size)), 23 / 48) for size in shape[:2])
    power = np.exp(np.add.outer(rows, columns)[..., None] * SLOPES)
    impulses = np.eye(np.prod(shape)).reshape(-1, *shape) @ BASIS
    field = np.fft.ifft2(np.fft.fft2(impulses, axes=(1, 2)) * power, axes=(1, 2)).real @ BASIS.T
    stds = 0.1 * np.sqrt(np.interp(mean.ravel(), *CURVE))
    return field.reshape(len(stds), -1) * np.outer(stds, stds)


def test_value_equals_multivariate_normal():
    likelihood = sj.Likelihood(Y, None, sj.SensorNoise(0.1, SPECTRUM, BASIS, CURVE))
    expected = stats.multivariate_normal(Z.ravel(), compute_covariance(SHAPE, Z)).logpdf(Y.ravel())
    assert jax.jit(likelihood.__call__)(Z) == pytest.approx(-expected, rel=1e-3)


@pytest.mark.parametrize(
    "operator",
    [
        sj.Mask(RNG.random(SHAPE[:2]) < 0.6),
        sj.Blur(RNG.random((3, 3))),
        sj.Downsample(2, boundary="circular"),
        lambda x: 2 * x[::-1] + 0.1,
    ],
    ids=["mask", "blur", "downsample", "function"],
)
def test_prox_equals_dense_solution(operator):
    mean = np.asarray(operator(Z))
    y = mean + 0.3 * Y[: len(mean), : mean.shape[1]]
    likelihood = sj.Likelihood(y, operator, sj.SensorNoise(0.1, SPECTRUM, BASIS, CURVE))
    observed = likelihood.operator.observed_in(y.shape).ravel()
    matrix = np.asarray(jax.jit(jax.jacfwd(lambda x: operator(x)))(Z)).reshape(y.size, -1)[observed]
    total = 0.05 * matrix @ matrix.T + compute_covariance(y.shape, mean)[np.ix_(observed, observed)]
    update = 0.05 * matrix.T @ np.linalg.solve(total, (y - mean).ravel()[observed])
    actual = jax.jit(lambda z: likelihood.prox(z, 0.05))(Z)
    np.testing.assert_allclose(actual, Z + update.reshape(SHAPE), atol=5e-3)


def test_prox_converges_for_heteroscedastic_noise():
    rng = np.random.default_rng(0)
    blur = sj.Blur(sj.gaussian_kernel(1.5), "circular")
    stds = np.exp(rng.uniform(np.log(0.001), np.log(0.03), (32, 32))).astype("f")
    x, z = rng.random((2, 32, 32), "f")
    matrix = np.asarray(jax.vmap(blur)(np.eye(x.size, dtype="f").reshape(-1, 32, 32)), float)
    matrix = matrix.reshape(x.size, -1).T
    y = matrix @ x.ravel() + stds.ravel() * rng.normal(size=x.size)
    gram = 0.1 * matrix @ matrix.T + np.diag(stds.ravel() ** 2)
    expected = 0.1 * matrix.T @ np.linalg.solve(gram, y - matrix @ z.ravel())

    likelihood = sj.Likelihood(y.reshape(x.shape), blur, sj.SensorNoise(stds))
    result, converged = jax.jit(lambda z: likelihood.solve(z, np.float32(0.1), z))(z)
    assert converged
    assert np.linalg.norm((result - z).ravel() - expected) < 0.01 * np.linalg.norm(expected)


def test_solve_cg_reports_step_limit():
    gains = np.geomspace(1e-3, 1, 50, dtype="f")
    for max_steps, expected in [(5, False), (500, True)]:
        solution = solve_cg(lambda x: gains * x, np.ones(50, "f"), 1e-3, max_steps=max_steps)
        assert solution.converged == expected


def test_clipped_pixel_uses_tail_probability():
    y = np.array([[1.0, 0.0, 0.5]])
    z = np.array([[0.97, 0.05, 0.4]])
    likelihood = sj.Likelihood(y, None, sj.SensorNoise(0.1, clipped=[0, 1]))

    def exact(x):
        high, low, unclipped = (stats.norm(each, 0.1) for each in x)
        return -(high.logsf(1) + low.logcdf(0) + unclipped.logpdf(0.5))

    assert likelihood(z) == pytest.approx(exact(z[0]), rel=1e-5)
    best = optimize.minimize(lambda x: exact(x) + np.sum((x - z) ** 2) / 0.02, z[0]).x
    np.testing.assert_allclose(likelihood.prox(z, 0.01)[0], best, atol=0.005)


def test_linear_curve_gives_poisson_gradient():
    counts = RNG.poisson(40, (4, 4))
    poisson = sj.PoissonNoise(40)
    sensor = sj.SensorNoise(1 / 40, curve=[[0.1, 10], [4, 400]])
    x = RNG.uniform(0.5, 1.5, (4, 4))
    expected = sj.Likelihood(counts, None, poisson).gradient(x)
    np.testing.assert_allclose(sj.Likelihood(counts / 40, None, sensor).gradient(x), expected, 1e-3)


def test_negative_counts_are_shifted_by_read_noise():
    likelihood = sj.PoissonLikelihood([-2.0, 6.0])
    assert likelihood([1.0, 3.0]) == pytest.approx(-stats.poisson([5, 7]).logpmf([2, 10]).sum())
    x = likelihood.prox([1.0, 3.0], 2.0)
    np.testing.assert_allclose(likelihood.gradient(x), (np.array([1.0, 3.0]) - x) / 2, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1,), "noise_std"),
        ((1, np.ones((4, 4))), "spectrum must have shape"),
        ((1, None, None, [[1, 0], [1, 1]]), "brightnesses"),
        ((np.ones(5),), "noise_std must have shape"),
        ((1, np.ones((4, 4, 2)), np.eye(2)), "2 channels"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        sj.Likelihood(Y, None, sj.SensorNoise(*arguments))(Z)
