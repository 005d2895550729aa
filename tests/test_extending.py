"""Custom noise models, operators, estimators and algorithms that use only public names."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats
from skimage import data

import scorejax as sj

PHOTO = data.camera()[120:152, 230:262] / np.float32(255)


class StripedNoise(sj.AbstractNoise):
    """White noise, plus an offset for each row, as some sensors have."""

    std: float
    row_std: float

    def __call__(self, y, mean):
        offsets = (y - mean).mean(1, keepdims=True)
        offset_variance = self.std**2 + y.shape[1] * self.row_std**2
        return ((y - mean - offsets) ** 2 / self.std**2 + offsets**2 / offset_variance) / 2

    def equivalent_std(self, y):
        return np.hypot(self.std, self.row_std)


@pytest.mark.parametrize("operator", [None, sj.Blur(sj.gaussian_kernel(0.8))])
def test_restore_accepts_custom_noise(key, operator):
    rng = np.random.default_rng(0)
    noise = StripedNoise(0.02, 0.05)
    y = (operator(PHOTO) if operator else PHOTO) + 0.02 * rng.standard_normal((32, 32), "f")
    y += 0.05 * rng.standard_normal((32, 1), "f")
    result = sj.restore(key, y, operator, noise=noise)
    as_white = sj.restore(key, y, operator, noise_std=noise.equivalent_std(y))
    assert sj.psnr(result.x, PHOTO) > sj.psnr(as_white.x, PHOTO) + 2
    assert (result.noise, result.noise_std) == (noise, None)


class Binning(sj.AbstractLinearOperator):
    """The sum of each pair of columns."""

    def __call__(self, x):
        return x[:, ::2] + x[:, 1::2]

    def initial_guess(self, y):
        return y.repeat(2, axis=1) / 2


@pytest.mark.parametrize("operator", [Binning(), Binning() @ sj.Blur(sj.gaussian_kernel(0.8))])
def test_restore_accepts_custom_linear_operator(key, operator):
    y = operator(PHOTO) + 0.01 * jax.random.normal(key, (32, 16))
    result = sj.restore(key, y, operator, noise_std=0.01)
    assert operator.is_linear
    assert sj.psnr(result.x, PHOTO) > sj.psnr(Binning().initial_guess(y), PHOTO) + 3


class LogisticColumns(sj.AbstractEstimator):
    """Independent logistic columns, by maximum likelihood."""

    name = "logistic"

    def __call__(self, key, table):
        location, scale = jnp.array([stats.logistic.fit(column) for column in table.training.T]).T
        return sj.Candidate(sj.from_distribution(dist.Logistic(location, scale)))


def test_fit_accepts_custom_estimator(key):
    truth = sj.from_distribution(dist.Logistic(jnp.arange(8.0), jnp.logspace(-1, 1, 8)))
    rows = jax.vmap(truth.sample)(jax.random.split(key, 3000))
    others = [sj.GaussianEstimator(), sj.MixtureEstimator(), sj.EllipticalEstimator()]
    lists = others, [*others, LogisticColumns()]
    (default, _), (prior, history) = (sj.fit(key, rows[:2000], estimators=each) for each in lists)
    assert history.chosen == "logistic"
    errors = [sj.fisher_divergence(model, truth, rows[2000:]) for model in (prior, default)]
    assert errors[0] < errors[1] / 3


class ADMM(sj.AbstractAlgorithm):
    """Plug-and-play ADMM, whose memory is the dual variable."""

    def init(self, key, x0, schedule):
        return sj.AlgorithmState(x0, x0, memory=jnp.zeros_like(x0))

    def step(self, key, state, inputs):
        z = inputs.prior.unchecked_denoise(state.x + state.memory, inputs.sigma)
        x = inputs.likelihood.prox(z - state.memory, inputs.sigma**2 / inputs.alpha, state.x)
        return sj.AlgorithmState(x, z, state.memory + x - z)


def test_run_algorithm_accepts_custom_algorithm(key):
    """A Gaussian's denoiser is its proximal map, so ADMM finds the posterior mean."""
    prior = sj.GaussianMixture([1], [[0.0, 0.0]], [[[1.0, 0.5], [0.5, 1.0]]])
    likelihood = sj.GaussianLikelihood([2.0], sj.Matrix([[1.0, 0.0]]), noise_std=1.0)
    schedule = sj.Schedule(sigma=0.7, alpha=1.0, step_size=1.0, num_steps=100)
    result = sj.run_algorithm(key, ADMM(), prior, likelihood, [0, 0], schedule, trace=True)
    np.testing.assert_allclose(result.x, [1.0, 0.5], atol=1e-4)
    assert result.trace.change[-1] < 1e-5 and result.solved and not result.diverged


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda key: sj.restore(key, PHOTO, noise=0.1), r"AbstractNoise, not float.*GaussianNoise"),
        (lambda key: sj.restore(key, PHOTO, method=None), "method must be one of"),
        (lambda key: sj.Recipe(3, sigma=[0.2, -0.1]), "sigma must be finite and positive"),
        (lambda key: np.eye(2) @ Binning(), "Wrap an array"),
        (lambda key: sj.fit(key, PHOTO, estimators=LogisticColumns()), "Pass a list"),
        (lambda key: sj.fit(key, PHOTO, estimators=[LogisticColumns]), "the class LogisticColumns"),
        (lambda key: sj.run_algorithm(key, ADMM, jnp.negative, None, 0, [0]), "the class ADMM"),
        (lambda key: sj.ULA(potential_fn=jnp.square, adaptation="dense"), "AbstractAdaptation"),
    ],
)
def test_error_names_invalid_argument(key, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(key)
