import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import scorejax as sj

X = jnp.array([0.5, -1.0])
ALPHAS = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))


def test_adapters_recover_score_and_denoiser(mixture):
    def predict_noise(x_t, t):
        alpha = jnp.asarray(ALPHAS)[jnp.round(t).astype(int)]
        sigma = jnp.sqrt((1 - alpha) / alpha)
        return -sigma * mixture.score(x_t / jnp.sqrt(alpha), sigma)

    sigma = np.sqrt((1 - ALPHAS[200]) / ALPHAS[200])
    for prior in [
        sj.from_score(mixture.score, sigma=(0.0, 5.0)),
        sj.from_score(lambda x: mixture.score(x, sigma), sigma=sigma),
        sj.from_denoiser(mixture.denoise, sigma=(0.1, 5.0)),
        sj.from_denoiser(lambda x: mixture.denoise(x, sigma), sigma=sigma, shape=(2,)),
        sj.from_noise_predictor(predict_noise, ALPHAS),
    ]:
        np.testing.assert_allclose(prior.score(X, sigma), mixture.score(X, sigma), rtol=1e-4)
        np.testing.assert_allclose(prior.denoise(X, sigma), mixture.denoise(X, sigma), atol=1e-4)
        assert not prior.has_log_density
        with pytest.raises(ValueError, match="covers sigma"):
            prior.score(X, 1000.0)


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_noise_predictor_with_zero_terminal_snr(prediction_type, mixture):
    alphas = np.linspace(1, 0, 21) ** 2

    def predict(x_t, t):
        alpha = jnp.asarray(alphas)[jnp.round(t).astype(int)]
        x = mixture.denoise(x_t / alpha**0.5, (1 / alpha - 1) ** 0.5)
        eps = (x_t - alpha**0.5 * x) / (1 - alpha) ** 0.5
        v = alpha**0.5 * eps - (1 - alpha) ** 0.5 * x
        return {"epsilon": eps, "v_prediction": v, "sample": x}[prediction_type]

    prior = sj.from_noise_predictor(predict, alphas, prediction_type=prediction_type)
    sigmas = (1 / alphas[1:-1] - 1) ** 0.5
    np.testing.assert_allclose(prior.sigma_range, sigmas[[0, -1]], rtol=1e-6)
    for sigma in sigmas[[0, 7, -1]]:
        np.testing.assert_allclose(prior.score(X, sigma), mixture.score(X, sigma), rtol=1e-3)


def test_flow_prediction_recovers_score(mixture):
    times = np.linspace(0, 1, 21)

    def predict_flow(x_t, t):
        time = jnp.asarray(times)[jnp.round(t).astype(int)]
        return (x_t - mixture.denoise(x_t / (1 - time), time / (1 - time))) / time

    alphas = (1 - times) ** 2 / ((1 - times) ** 2 + times**2)
    prior = sj.from_noise_predictor(predict_flow, alphas, prediction_type="flow_prediction")
    np.testing.assert_allclose(prior.score(X, 1.5), mixture.score(X, 1.5), rtol=1e-4)


def test_value_range_rescales_to_unit_interval():
    def predict_v(x_t, t):  # The model of a standard normal, which is N(0.5, 0.25) on [0, 1].
        return 0 * x_t

    options = {"prediction_type": "v_prediction"}
    original = sj.from_noise_predictor(predict_v, ALPHAS, **options)
    prior = sj.from_noise_predictor(predict_v, ALPHAS, value_range=(-1, 1), **options)
    np.testing.assert_allclose(prior.score(X, 0.3), (0.5 - X) / (0.25 + 0.09), rtol=1e-5)
    np.testing.assert_allclose(prior.sigma_range, np.divide(original.sigma_range, 2))
    with pytest.raises(ValueError, match="value_range must be finite and positive"):
        sj.from_noise_predictor(predict_v, ALPHAS, value_range=(1, -1))


def test_from_distribution_matches_numpyro(key):
    student = dist.StudentT(3.0, jnp.zeros(2))
    prior = sj.from_distribution(student)
    assert prior.shape == (2,) and prior.is_normalized and prior.can_sample
    np.testing.assert_allclose(jax.jit(prior.score)(X), -4 * X / (3 + X**2), rtol=1e-5)
    np.testing.assert_allclose(prior.log_density(X), student.log_prob(X).sum())
    np.testing.assert_array_equal(prior.sample(key), student.sample(key))
    improper = sj.from_distribution(dist.ImproperUniform(dist.constraints.real, (), (2,)))
    assert not improper.is_normalized and not improper.can_sample


@pytest.mark.parametrize(
    ("call_adapter", "message"),
    [
        (lambda: sj.from_score(jnp.negative, sigma=(2.0, 1.0)), "low <= high"),
        (lambda: sj.from_score(jnp.sum).score(X), "must return the shape"),
        (lambda: sj.from_denoiser(jnp.negative, sigma=0.0), "must be positive"),
        (lambda: sj.from_noise_predictor(jnp.add, ALPHAS[::-1]), "decreases strictly"),
        (lambda: sj.from_noise_predictor(jnp.add, ALPHAS, prediction_type="v"), "v_prediction"),
        (lambda: sj.from_distribution(dist.Gamma(2.0)), "all of the reals"),
    ],
)
def test_invalid_arguments_raise(call_adapter, message):
    with pytest.raises(ValueError, match=message):
        call_adapter()
