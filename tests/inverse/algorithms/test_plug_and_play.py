import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from scipy import optimize

import scorejax as sj

MEAN = np.array([0.5, -1.0], "f")
COVARIANCE = np.array([[1.0, 0.6], [0.6, 0.8]], "f")
A = np.array([[1.0, 0.5]], "f")
Y = np.array([1.5], "f")
NOISE_STD = 0.5
X0 = np.zeros(2, "f")


@pytest.fixture(scope="module")
def gaussian():
    prior = sj.GaussianMixture(np.ones(1), MEAN[None], COVARIANCE[None])
    return prior, sj.GaussianLikelihood(Y, sj.Matrix(A), NOISE_STD)


@pytest.fixture(scope="module")
def mixture():
    means = np.array([[-2.0], [0.0], [2.0]])
    variances = np.array([0.2, 0.1, 0.3])
    prior = sj.GaussianMixture(np.array([0.3, 0.2, 0.5]), means, variances[:, None, None])
    return prior, sj.GaussianLikelihood(np.array([1.2]), None, 1.0)


def compute_precision(sigma):
    return np.linalg.inv(COVARIANCE + sigma**2 * np.eye(2))


def compute_minimizer(sigma, alpha):
    """Return the minimizer that SNORE and RED share under a Gaussian prior (appendix C.1)."""
    p = alpha * compute_precision(sigma)
    return np.linalg.solve(A.T @ A / NOISE_STD**2 + p, A.T @ Y / NOISE_STD**2 + p @ MEAN)


def compute_exact_gradient(prior, x, sigma):
    """Return the gradient of `R_sigma` in one dimension, by Gauss-Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(80)
    scores = jax.jit(jax.vmap(prior.score, (0, None)))((x + sigma * nodes)[:, None], sigma)
    return -weights @ np.asarray(scores)[:, 0] / weights.sum()


@pytest.mark.parametrize("form", ["x", "u"])
def test_snore_gradient_is_unbiased(key, mixture, form):
    prior, _ = mixture
    keys = jax.random.split(key, 20_000)
    estimates = jax.vmap(lambda k: sj.snore_gradient(prior, [0.7], 0.6, k, form=form))(keys)
    error = estimates.mean() - compute_exact_gradient(prior, 0.7, 0.6)
    assert abs(error) < 4 * estimates.std() / len(keys) ** 0.5


def test_snore_gradient_matches_paper_formula(key, gaussian):
    prior, _ = gaussian
    u = X0 + 0.3 * jax.random.normal(key, (2,))
    for form, point in (("x", X0), ("u", u)):
        expected = (point - prior.denoise(u, 0.3)) / 0.09
        np.testing.assert_allclose(
            sj.snore_gradient(prior, X0, 0.3, key, form=form), expected, 1e-4
        )


def test_snore_objective_matches_closed_form(key, gaussian):
    prior, likelihood = gaussian
    regularizer = -prior.log_density(X0, 0.5) + 0.25 * np.trace(compute_precision(0.5)) / 2
    estimate = sj.snore_objective(prior, likelihood, X0, 0.5, key, alpha=2.0, num_draws=100_000)
    assert estimate == pytest.approx(float(likelihood(X0) + 2 * regularizer), abs=0.04)


def test_proposition_3_1_gradient_converges_to_negative_score(key, mixture):
    prior, _ = mixture
    grid = np.linspace(-3, 3, 61, dtype="f")[:, None]

    @jax.jit
    def compute_max_error(sigma):
        def error(x):
            gradient = sj.snore_gradient(prior, x, sigma, key, form="u", num_draws=20_000)
            return jnp.abs(gradient + prior.score(x))

        return jax.vmap(error)(grid).max()

    errors = np.array([compute_max_error(sigma) for sigma in (0.2, 0.05, 0.0125)])
    assert np.all(errors[1:] < errors[:-1] / 2)
    assert errors[-1] < 0.1


def test_proposition_3_3_decreasing_steps_reach_critical_point(key, mixture):
    prior, likelihood = mixture
    schedule = sj.Schedule(0.5, 1.0, lambda k: 0.5 / (k + 5) ** 0.9, num_steps=20_000)
    x = float(sj.snore(key, prior, likelihood, [1.0], schedule).x[0])
    assert abs(x - 1.2 + compute_exact_gradient(prior, x, 0.5)) < 0.08


def test_annealing_reaches_posterior_mode(key, mixture):
    prior, likelihood = mixture
    schedule = sj.Schedule.annealed(2.0, 0.01, step_size=0.05, num_steps=2000)
    result = sj.snore(key, prior, likelihood, [-2.0], schedule, form="u", average_last=100)
    mode = optimize.brentq(lambda x: x - 1.2 - prior.score([x])[0], 1.2, 2.5)
    assert result.x[0] == pytest.approx(mode, abs=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"prox": True}, {"form": "u", "num_draws": 4}, {"radius": 0.1}]
)
def test_snore_reaches_closed_form_minimizer(key, gaussian, options):
    schedule = sj.Schedule(0.7, 0.8, 0.1, num_steps=40_000)
    result = sj.snore(key, *gaussian, X0, schedule, average_last=39_000, **options)
    assert not result.diverged
    np.testing.assert_allclose(result.x, compute_minimizer(0.7, 0.8), atol=0.04)


def test_projected_snore_converges_with_algorithm_8_step_sizes(key, gaussian):
    schedule = sj.Schedule(0.7, 0.8, 2 / np.arange(1, 40_001))
    result = sj.snore(key, *gaussian, X0, schedule, radius=0.1)
    np.testing.assert_allclose(result.x, compute_minimizer(0.7, 0.8), atol=0.04)


@pytest.mark.parametrize(
    ("step_size", "momentum", "options"),
    [
        (0.1, 0.0, {}),
        (0.01, 0.9, {}),
        (1.0, 0.0, {"prox": True}),
        (5.0, 0.0, {"backtracking": True}),
    ],
)
def test_red_reaches_closed_form_minimizer(gaussian, step_size, momentum, options):
    schedule = sj.Schedule(0.7, 0.8, step_size, momentum=momentum, num_steps=400)
    result = sj.red(*gaussian, X0, schedule, trace=True, **options)
    np.testing.assert_allclose(result.x, compute_minimizer(0.7, 0.8), atol=2e-3)
    if not momentum:
        assert np.diff(result.trace.objective).max() < 1e-5


def test_pnp_sgd_has_expected_stationary_variance(key):
    prior = sj.GaussianMixture(np.ones(1), np.zeros((1, 1)), np.ones((1, 1, 1)))
    likelihood = sj.GaussianLikelihood([0.0], None, 1.0)
    schedule = sj.Schedule(0.0, 1.0, 0.25, num_steps=20_000)
    result = sj.pnp_sgd(key, prior, likelihood, [0.0], schedule, beta=2.0, trace=lambda x: x[0])
    assert result.x[0] == pytest.approx(float(result.trace[-1]), abs=1e-6)
    assert result.trace.var() == pytest.approx(0.5**2 / (1 - 0.5**2), rel=0.05)


def test_diffpir_without_data_samples_prior(key, gaussian):
    prior, _ = gaussian
    flat_likelihood = sj.GaussianLikelihood(X0, None, 1e6)
    sigmas = np.geomspace(50, 0.01, 200)

    def run(key):
        return sj.diffpir(key, prior, flat_likelihood, MEAN, sigmas, alpha=1.0, zeta=0.0).x

    x = jax.vmap(run)(jax.random.split(key, 3000))
    np.testing.assert_allclose(np.cov(x.T), COVARIANCE, atol=0.08)


def test_diffpir_with_zeta_one_matches_recursion(key):
    prior = sj.GaussianMixture(np.ones(1), np.zeros((1, 1)), np.ones((1, 1, 1)))
    likelihood = sj.GaussianLikelihood([2.0], None, 0.5)
    sigmas = np.array([1.0, 0.5])
    mean = variance = 0.0
    for sigma in sigmas:
        data_weight = sigma**2 / 3 / (sigma**2 / 3 + 0.25)
        gain = (1 - data_weight) / (1 + sigma**2)
        mean = gain * mean + data_weight * 2
        variance = gain**2 * (variance + sigma**2)

    def run(key):
        return sj.diffpir(key, prior, likelihood, [0.0], sigmas, alpha=3.0, zeta=1.0).x

    x = jax.vmap(run)(jax.random.split(key, 10_000))
    assert (x.mean(), x.var()) == pytest.approx((mean, variance), rel=0.05)


def test_snore_matches_optax_sgd(key, gaussian):
    prior, likelihood = gaussian
    optimizer = optax.sgd(0.05)
    x = jnp.asarray(X0)
    state = optimizer.init(x)
    for step in range(5):
        noise_key = jax.random.split(jax.random.fold_in(key, step), 3)[0]
        gradient = likelihood.gradient(x) + 0.8 * sj.snore_gradient(prior, x, 0.7, noise_key)
        updates, state = optimizer.update(gradient, state)
        x = optax.apply_updates(x, updates)
    schedule = sj.Schedule(0.7, 0.8, optax.constant_schedule(0.05), num_steps=5)
    for progress in (None, "On the host"):
        np.testing.assert_allclose(
            sj.snore(key, *gaussian, X0, schedule, progress=progress).x, x, 1e-5
        )


def test_sharded_sweep_reports_divergence_per_run(key, gaussian):
    @jax.jit
    @jax.vmap
    def run(step_size):
        return sj.snore(key, *gaussian, X0, sj.Schedule(0.7, 1.0, step_size, num_steps=50))

    step_sizes = np.array([0.05, 0.1, 0.5, 100.0], "f")
    mesh = jax.make_mesh((4,), ("runs",), axis_types=(AxisType.Auto,))
    sharded = run(jax.device_put(step_sizes, NamedSharding(mesh, PartitionSpec("runs"))))
    assert sharded.diverged.tolist() == [False, False, True, True]
    assert len(sharded.x.sharding.device_set) == 4
    np.testing.assert_allclose(sharded.x[:2], run(step_sizes).x[:2], 1e-5)


def test_result_keeps_dtype_of_x0(x64, key, gaussian):
    schedule = sj.Schedule(0.7, 1.0, 0.1, num_steps=2)
    for dtype in (np.float32, np.float64):
        assert sj.snore(key, *gaussian, X0.astype(dtype), schedule, prox=True).x.dtype == dtype


def test_manual_loop_matches_run_algorithm(key, gaussian):
    schedule = sj.Schedule(0.7, 0.8, 0.1, momentum=0.5, num_steps=5)
    algorithm = sj.RED(prox=True)
    inputs = sj.StepInputs(*gaussian, *jnp.array([0.7, 0.8, 0.1, 0.5]))
    state = algorithm.init(key, jnp.asarray(X0), schedule)
    for _ in range(5):
        state = algorithm.step(key, state, inputs)
    result = sj.red(*gaussian, X0, schedule, prox=True)
    np.testing.assert_allclose(state.x, result.x, 1e-5)
    assert (result.diverged, result.trace) == (False, None)


@pytest.mark.parametrize(
    "algorithm",
    [
        sj.RED(),
        sj.SNORE(prox=True),
        sj.PnPSGD(beta=0.1),
        sj.DiffPIR(),
        sj.Backtracking(sj.RandomProjection(sj.SNORE(form="u"), 0.1)),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_vmap_matches_loop_and_jit_traces_once(key, gaussian, algorithm):
    def run(key, step_size):
        schedule = sj.Schedule(0.7, 0.8, step_size, num_steps=8)
        return sj.run_algorithm(key, algorithm, *gaussian, X0, schedule).x

    chex.clear_trace_counter()
    keys = jax.random.split(key, 3)
    step_sizes = np.array([0.05, 0.1, 0.2], "f")
    jitted_run = jax.jit(chex.assert_max_traces(run, n=1))
    expected = list(map(jitted_run, keys, step_sizes, strict=True))
    np.testing.assert_allclose(jax.vmap(run)(keys, step_sizes), expected, atol=1e-5)


def test_projection_composes_with_backtracking(key, gaussian):
    algorithm = sj.RandomProjection(sj.Backtracking(sj.SNORE(form="u")), radius=0.1)
    schedule = sj.Schedule(0.1, 0.8, 5.0, num_steps=4000)
    result = sj.run_algorithm(key, algorithm, *gaussian, X0, schedule, average_last=3000)
    np.testing.assert_allclose(result.x, compute_minimizer(0.1, 0.8), atol=0.02)


def test_early_stop_on_host_matches_scan(gaussian):
    schedule = sj.Schedule(0.7, 0.8, 0.1, num_steps=400)
    options = {"backtracking": True, "tolerance": 1e-3, "average_last": 5, "output": "z"}
    scanned = sj.red(*gaussian, X0, schedule, **options)
    stepped = sj.red(*gaussian, X0, schedule, progress=True, **options)
    np.testing.assert_allclose(stepped.x, scanned.x, 1e-5)


@pytest.mark.parametrize("size", [4095, 4096])
def test_vmap_over_operator_closure(size):
    prior = sj.from_score(jnp.negative)
    schedule = sj.Schedule(0.0, 1.0, 0.1, num_steps=200)

    def run(gain):
        likelihood = sj.GaussianLikelihood(np.ones(size), lambda x: gain * x, 1.0)
        return sj.red(prior, likelihood, np.zeros(size), schedule, trace=lambda x: x[0]).trace[-1]

    np.testing.assert_allclose(jax.vmap(run)(jnp.array([1.0, 2.0])), [0.5, 0.4], 1e-4)


def test_invalid_settings_raise(key, gaussian):
    with pytest.raises(ValueError, match="one positive length"):
        sj.Schedule(np.ones(3), np.ones(4), 0.1)
    with pytest.raises(ValueError, match="sigma must be finite and positive"):
        sj.snore(key, *gaussian, X0, sj.Schedule(0.0, 1.0, 0.1, num_steps=2))
    single_level_prior = sj.ScoreMLP(2, key=key)
    with pytest.raises(ValueError, match=r'fit\(key, data, objective="dsm"'):
        sj.snore(key, single_level_prior, gaussian[1], X0, sj.Schedule(0.5, 1.0, 0.1, num_steps=2))
