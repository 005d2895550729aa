import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.mixture import GaussianMixture

import scorejax as sj
from scorejax.fitting.statistics.subspace import MixtureSearch, propose_bases
from scorejax.priors.mixture import PrincipalMixture

pytestmark = pytest.mark.optimized

KEY = jax.random.key(0)
NUM_ROWS = 2000
DIM = 8
MIXTURES = [sj.GaussianEstimator(), sj.MixtureEstimator(), sj.EnsembleEstimator()]
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(DIM, DIM)))[0]


def draw_samples(prior, num_samples, seed, sigma=0.0):
    keys = jax.random.split(jax.random.key(seed), num_samples)
    return np.asarray(_sample_with_keys(prior, keys, sigma), float)


@jax.jit
def _sample_with_keys(prior, keys, sigma):
    return jax.vmap(lambda key: prior.sample(key, sigma))(keys)


def fit_gaussian(data):
    return sj.GaussianMixture([1], [data.mean(0)], [np.cov(data.T)])


@jax.jit
def compute_scores(prior, points):
    return jax.vmap(prior.score)(points)


@pytest.fixture(scope="module")
def arc():
    axes = ROTATION[:2].astype(np.float32)
    return sj.NoisyManifold(
        lambda u: jnp.cos(5 * u[0]) * axes[0] + jnp.sin(5 * u[0]) * axes[1], 1, 0.1
    )


@pytest.fixture(scope="module")
def data(arc):
    return draw_samples(arc, NUM_ROWS, 0)


@pytest.fixture(scope="module")
def points(arc):
    return draw_samples(arc, NUM_ROWS, 1)[:256]


@pytest.fixture(scope="module")
def fitted(data):
    return sj.fit(KEY, data)


def test_fit_learns_score_and_hessian_of_noisy_curve(fitted, arc, data, points):
    prior, history = fitted
    assert sj.fisher_divergence(prior, arc, points, relative=True) < 0.01
    assert sj.hessian_error(prior, arc, points, relative=True) < 0.01
    assert history.rank == 2
    assert history.held_out_losses[history.chosen] < min(history.held_out_losses.values()) + 0.01
    assert history.weights["gaussian"] < 0.01
    assert sum(history.weights.values()) == pytest.approx(1)
    assert history.held_out_losses[history.chosen] < history.held_out_losses["gaussian"] - 1
    np.testing.assert_allclose(prior.mean, data.mean(0), atol=1e-6)
    np.testing.assert_allclose(prior.covariance, np.cov(data.T, ddof=0), atol=1e-6)


def test_prior_declares_only_requested_capabilities(fitted, data):
    prior, _ = fitted
    x = np.zeros(DIM)
    assert (prior.sigma_range, prior.is_normalized, prior.can_sample) == ((0, 0), True, True)
    with pytest.raises(ValueError, match="dsm"):
        prior.score(x, 0.1)
    noisy, _ = sj.fit(KEY, data, sigma=0.1, estimators=[sj.GaussianEstimator()])
    assert (noisy.has_log_density, noisy.can_sample) == (False, False)
    with pytest.raises(TypeError, match="log_density=True"):
        noisy.log_density(x)


def test_network_estimator_alone_trains_energies(arc, data, points):
    prior, history = sj.fit(KEY, data, estimators=[sj.NetworkEstimator()])
    assert "GELU energies" in str(history)
    assert sj.fisher_divergence(prior, arc, points, relative=True) < 0.02


def test_fit_is_shift_and_scale_equivariant_without_recompiling(fitted, data, points, compilations):
    expected = compute_scores(fitted[0], points)
    compilations.clear()
    transformed, _ = sj.fit(KEY, 370 * data - 1000)
    assert not compilations
    np.testing.assert_allclose(
        370 * compute_scores(transformed, 370 * points - 1000), expected, atol=0.02
    )


def test_fit_handles_column_scales_over_six_decades(arc, data, points):
    scales = np.logspace(-3, 3, DIM)
    prior, history = sj.fit(KEY, data * scales, estimators=MIXTURES)
    expected = np.asarray(compute_scores(arc, points))
    errors = np.asarray(compute_scores(prior, points * scales)) * scales - expected
    assert np.sum(errors**2) < 0.012 * np.sum(expected**2)
    assert history.frame == "factor analysis"


def test_subspace_search_selects_non_gaussian_columns(data):
    table = (data - data.mean(0)) @ ROTATION.T * np.logspace(-3, 3, DIM)
    searches = [
        MixtureSearch(np.random.default_rng(0), basis, table) for basis in propose_bases(table, 0.0)
    ]
    basis = max(searches, key=lambda search: search.score).basis
    assert (basis.name, basis.rank) == ("columns", 2)


def test_fit_matches_scikit_learn_on_gaussian_mixture():
    """The baseline gets the true component count. Errors are summed, as one data set is noisy."""
    covariances = [np.eye(2), [[1, 0.8], [0.8, 1]], np.diag([0.01, 0.02])]
    truth = sj.GaussianMixture([3, 2, 1], [[0, 0], [5, 0], [0, 4]], covariances)
    points = draw_samples(truth, NUM_ROWS, 99)
    errors = []
    for seed in range(10):
        data = draw_samples(truth, NUM_ROWS, seed)
        em = GaussianMixture(3, random_state=0, tol=1e-6).fit(data)
        baseline = sj.GaussianMixture(em.weights_, em.means_, em.covariances_)
        priors = sj.fit(KEY, data, estimators=MIXTURES)[0], baseline
        errors.append(
            [
                np.sum((compute_scores(p, points) - compute_scores(truth, points)) ** 2)
                for p in priors
            ]
        )
    error, baseline_error = np.sum(errors, 0)
    assert error < 1.05 * baseline_error


def test_energy_model_covers_sigma_range(arc, data):
    prior, _ = sj.fit(KEY, data, objective="dsm", sigma=(0.02, 2.0), log_density=True)
    assert prior.sigma_range == (0.02, 2)
    assert (prior.has_log_density, prior.is_normalized) == (True, False)
    # At the lowest level, the error is 0.005 to 0.011 across keys, and 0.13 for one Gaussian.
    for sigma, limit in ((0.02, 0.02), (0.3, 0.002), (2.0, 1e-4)):
        points = draw_samples(arc, NUM_ROWS, 1, sigma)[:256]
        assert sj.fisher_divergence(prior, arc, points, sigma, relative=True) < limit

    @jax.jit
    def compute_actual_and_expected(x):
        actual = prior.score(x, 0.1), sj.hessian(prior, x, 0.1), sj.divergence(prior, x, 0.1)
        exact = jax.hessian(prior.log_density)(x, 0.1)
        return actual, (jax.grad(prior.log_density)(x, 0.1), exact, jnp.trace(exact))

    for actual, expected in zip(*compute_actual_and_expected(data[0]), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-3)


def test_fit_with_noise_accepts_fewer_rows_than_columns():
    digits = np.random.default_rng(0).permutation(load_digits().data)
    prior, _ = sj.fit(KEY, digits[:60], sigma=4.0, num_steps=100)
    noisy = digits[-200:] + 4 * np.random.default_rng(1).normal(size=(200, 64))
    assert np.mean((jax.jit(jax.vmap(prior.denoise))(noisy) - digits[-200:]) ** 2) < 0.6 * 16


def test_fit_resolves_large_offset_under_x64(fitted, data, points):
    expected = np.asarray(compute_scores(fitted[0], points))
    with jax.enable_x64():
        prior, _ = sj.fit(KEY, data + 1e8, num_steps=20)
        errors = np.asarray(compute_scores(prior, points + 1e8)) - expected
    assert np.sum(errors**2) < 0.005 * np.sum(expected**2)


def test_fit_trains_only_given_model(arc, data, points):
    prior, history = sj.fit(KEY, data, model=sj.ScoreMLP(DIM, 32, key=KEY, noise_std=0.2))
    assert isinstance(prior.model, sj.ScoreMLP)
    assert history.weights == {"model": 1}
    error = sj.fisher_divergence(prior, arc, points)
    assert error < sj.fisher_divergence(fit_gaussian(data), arc, points) / 2


class QuadraticEnergy(eqx.Module):
    variance: jax.Array

    def __call__(self, x, sigma):
        return -jnp.sum(x**2) / (self.variance + sigma**2) / 2


def test_fit_trains_custom_energy_by_ism_over_sigma_range():
    data = 1.5 * np.random.default_rng(0).normal(size=(NUM_ROWS, 4))
    options = {"objective": "ism", "sigma": (0.1, 1.0), "log_density": True}
    prior, _ = sj.fit(KEY, data, model=QuadraticEnergy(jnp.ones(())), **options)
    assert prior.model.variance == pytest.approx(2.25, rel=0.15)


def test_model_estimator_competes_with_other_estimators(arc, data, points):
    model = sj.ModelEstimator(sj.ScoreMLP(DIM, 32, key=KEY, noise_std=0.2))
    prior, history = sj.fit(KEY, data, estimators=[sj.GaussianEstimator(), model])
    assert list(history.weights) == ["gaussian", "model"]
    assert history.chosen == "model"
    error = sj.fisher_divergence(prior, arc, points)
    assert error < sj.fisher_divergence(fit_gaussian(data), arc, points) / 2


def test_gaussian_estimator_matches_sample_moments(data, points):
    prior, _ = sj.fit(KEY, data[:, :2], estimators=[sj.GaussianEstimator()], sigma=(0.1, 1.0))
    error = sj.fisher_divergence(
        prior, fit_gaussian(data[:, :2]), points[:, :2], 0.3, relative=True
    )
    assert error < 1e-4


def test_numpy_pair_is_accepted_as_sigma_range():
    levels = np.array([0.1, 1.0])
    priors = sj.ScoreMLP(2, 4, key=KEY, sigma=levels), sj.from_score(jnp.add, sigma=levels)
    assert [prior.sigma_range for prior in priors] == [(0.1, 1.0)] * 2


def test_principal_mixture_matches_cholesky_mixture():
    rng = np.random.default_rng(0)
    axes = np.linalg.qr(rng.normal(size=(4, 3, 3)))[0]
    means = rng.normal(size=(4, 3))
    variances = 0.2 + rng.random((4, 3))
    weights = np.full(4, 0.25)
    cholesky_mixture = sj.GaussianMixture(weights, means, axes * variances[:, None] @ axes.mT)
    fields = weights, axes.transpose(1, 2, 0), np.einsum("ki,kij->jk", means, axes), variances.T

    @jax.jit
    def compute_derivatives(p, x):
        return p.score(x, 0.3), sj.divergence(p, x, 0.3), sj.hessian(p, x, 0.3)

    for x in rng.normal(size=(5, 3)):
        actual = compute_derivatives(PrincipalMixture(*map(jnp.asarray, fields)), x)
        chex.assert_trees_all_close(actual, compute_derivatives(cholesky_mixture, x), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "ssm"}, "objective"),
        ({"objective": "dsm"}, "sigma above 0"),
        ({"sigma": (0, 1)}, "sigma above 0"),
        ({"sigma": np.nan}, "sigma must"),
        ({"sigma": (0.1, np.inf)}, "finite sigma"),
        ({"num_steps": 0}, "num_steps"),
        ({"estimators": []}, "one or more"),
        ({"estimators": [sj.GaussianEstimator()] * 2}, "distinct names"),
        ({"estimators": [sj.GaussianEstimator()], "model": DIM}, "not both"),
        ({"model": 3}, "shape"),
        ({"model": DIM, "log_density": True}, "EnergyMLP"),
        ({"model": DIM, "sigma": (0.1, 1)}, "Build it with"),
    ],
)
def test_invalid_arguments_raise(data, options, message):
    if "model" in options:
        options = options | {"model": sj.ScoreMLP(options["model"], 32, key=KEY)}
    with pytest.raises(ValueError, match=message):
        sj.fit(KEY, data, **options)
