"""Each kernel and its diagnostics against closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import MCMC

import scorejax as sj

Y = np.array([2.0, -1.0], np.float32)
STEP_SIZE = 0.2
ULA_VARIANCE = 0.5 / (1 - STEP_SIZE)


def make_conjugate_model(prior, **options):
    """Return a model whose posterior is `N(y / 2, I / 2)` if `prior` is a standard normal."""

    def model(y):
        x = numpyro.sample("x", sj.ScorePrior(prior, **options))
        numpyro.sample("y", dist.Normal(x, 1.0).to_event(1), obs=y)

    return model


# The kernels share the code that batches chains, so each is tested with one `chain_method`.
@pytest.mark.parametrize(
    ("kernel_class", "options", "variance", "chain_method"),
    [
        (sj.ULA, {}, ULA_VARIANCE, "sequential"),
        (sj.MALA, {}, 0.5, "vectorized"),
        (sj.BAOAB, {}, 0.5, "parallel"),
        (sj.AnnealedLangevin, {"sigma": 3.0}, ULA_VARIANCE, "sequential"),
        (sj.PnPULA, {"bounds": (-9, 9)}, ULA_VARIANCE, "vectorized"),
        (sj.Ozaki, {}, 0.5, "parallel"),
    ],
)
def test_stationary_moments_match_discretized_posterior(
    kernel_class,
    options,
    variance,
    chain_method,
    normal_prior,
    score_only_prior,
    run_mcmc,
    assert_moments,
):
    model = make_conjugate_model(normal_prior if kernel_class is sj.MALA else score_only_prior)
    kernel = kernel_class(model, step_size=STEP_SIZE, **options)
    mcmc = run_mcmc(kernel, Y, num_chains=2, chain_method=chain_method)
    x = mcmc.get_samples(group_by_chain=True)["x"]
    assert_moments(x, Y / 2, variance)
    assert not np.allclose(x[0], x[1])
    assert not mcmc.get_extra_fields()["diverging"].any()


def test_snore_gradient_targets_smoothed_posterior(score_only_prior, run_mcmc, assert_moments):
    h = 0.1
    sigma = 0.5
    alpha = 2.0
    model = make_conjugate_model(score_only_prior, sigma=sigma, alpha=alpha, gradient="snore")
    x = run_mcmc(sj.ULA(model, h), Y).get_samples(group_by_chain=True)["x"]
    precision = 1 + alpha / (1 + sigma**2)
    gradient_variance = (alpha / (sigma * (1 + sigma**2))) ** 2
    variance = (2 * h + h**2 * gradient_variance) / (1 - (1 - h * precision) ** 2)
    assert_moments(x, Y / precision, variance)


def test_matrix_preconditioner_whitens_target(key, assert_moments):
    covariance = np.array([[100.0, 0.9], [0.9, 0.01]], np.float32)
    target = dist.MultivariateNormal(jnp.zeros(2), covariance)
    kernel = sj.ULA(
        potential_fn=lambda x: -target.log_prob(x), step_size=0.5, preconditioner=covariance
    )
    mcmc = MCMC(kernel, num_warmup=100, num_samples=10_000, progress_bar=False)
    mcmc.run(key, init_params=jnp.zeros(2))
    assert_moments(mcmc.get_samples()[None] / np.sqrt(np.diag(covariance)), 0, 1 / (1 - 0.25))


def test_step_size_schedule_and_site_preconditioner(score_only_prior, run_mcmc, assert_moments):
    schedule = optax.linear_schedule(0.01, 0.1, 100)
    model = make_conjugate_model(score_only_prior)
    kernel = sj.ULA(model, schedule, preconditioner={"x": jnp.array([1.0, 4.0])})
    mcmc = run_mcmc(kernel, Y, num_warmup=50, extra_fields=("step_size",))
    step_sizes = mcmc.get_extra_fields()["step_size"]
    np.testing.assert_allclose(step_sizes[:60], schedule(np.arange(50.0, 110.0)), rtol=1e-5)
    assert_moments(mcmc.get_samples()["x"][None], Y / 2, 0.5 / (1 - np.array([0.1, 0.4])))


def test_ozaki_is_exact_where_ula_diverges(score_only_prior, run_mcmc, assert_moments, capsys):
    model = make_conjugate_model(score_only_prior)
    ozaki = run_mcmc(sj.Ozaki(model, 5.0), Y, num_samples=2000)
    assert_moments(ozaki.get_samples()["x"][None], Y / 2, 0.5)
    assert not ozaki.get_extra_fields()["diverging"].any()

    # Just above the stability limit, `diverging` is set long before the chain overflows.
    ula = run_mcmc(sj.ULA(model, 1.01), Y, num_samples=100)
    assert np.isfinite(ula.get_samples()["x"]).all()
    ula.print_summary()
    assert "Number of divergences: 100" in capsys.readouterr().out


def test_pnp_ula_bounds_only_its_site(run_mcmc):
    def model():
        numpyro.sample("image", dist.Normal(5.0, 1.0).expand([3]))
        numpyro.sample("other", dist.Normal(5.0, 1.0))

    samples = run_mcmc(sj.PnPULA(model, 0.01, bounds=(-1, 2), site="image")).get_samples()
    assert 1.5 < samples["image"].mean() < 2.2
    assert samples["other"].mean() > 4.5
    with pytest.raises(ValueError, match="site must name one of"):
        run_mcmc(sj.PnPULA(model, 0.01, bounds=(-1, 2)))


def test_float64_samples_and_noise(x64, key, score_only_prior, run_mcmc):
    kernel = sj.BAOAB(make_conjugate_model(score_only_prior))
    mcmc = run_mcmc(kernel, Y.astype(float), num_samples=10)
    assert mcmc.get_samples()["x"].dtype == jnp.float64
    # With a constant potential and this step size, the first draw equals the noise.
    kernel = sj.ULA(potential_fn=lambda x: 0 * x.sum(), step_size=0.5)
    noise = np.asarray(kernel.sample(kernel.init(key, 0, np.zeros(9))).z)
    assert np.abs(noise - noise.astype(np.float32)).min() > 1e-13


@pytest.mark.parametrize(
    ("kernel_class", "step_size"), [(sj.ULA, 0.2), (sj.MALA, 0.2), (sj.BAOAB, 1.0), (sj.Ozaki, 2.0)]
)
def test_bias_equals_excess_variance(kernel_class, step_size, run_mcmc):
    def model():
        numpyro.sample("x", dist.Normal(jnp.zeros(10), 1.0))

    mcmc = run_mcmc(kernel_class(model, step_size))
    excess_variance = float(mcmc.get_samples()["x"].var()) - 1
    assert mcmc.get_extra_fields()["bias"][-1] == pytest.approx(excess_variance, abs=0.025)
    assert (excess_variance > 0.08) == (kernel_class is sj.ULA)


@pytest.mark.parametrize("is_centered", [False, True])
@pytest.mark.optimized
def test_mala_diverges_after_100_rejections(is_centered, run_mcmc):
    effects = np.array([28, 8, -3, 7, -1, 1, 18, 12], np.float32)
    errors = np.array([15, 10, 16, 11, 9, 11, 10, 18], np.float32)

    def eight_schools():
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        x = numpyro.sample("x", dist.Normal(jnp.zeros(8), tau if is_centered else 1.0))
        numpyro.sample("y", dist.Normal(mu + (x if is_centered else tau * x), errors), obs=effects)

    kernel = sj.MALA(eight_schools)
    mcmc = run_mcmc(kernel, num_chains=16, num_samples=10_000, chain_method="vectorized")
    diverging = np.asarray(mcmc.get_extra_fields(group_by_chain=True)["diverging"])
    has_moved = np.diff(mcmc.get_samples(group_by_chain=True)["mu"]) != 0
    is_stalled = ~np.lib.stride_tricks.sliding_window_view(has_moved, 100, 1).any(2)
    np.testing.assert_array_equal(diverging[:, 100:], is_stalled)
    # One non-centered chain in ten also stalls briefly, in the tail of `tau`.
    assert diverging.any() if is_centered else diverging.mean() < 0.01


@pytest.mark.parametrize(("step_size", "is_accurate"), [(0.3, True), (30.0, False)])
def test_ozaki_diverges_only_if_inaccurate(step_size, is_accurate, run_mcmc):
    def ring_model():
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        residual = numpyro.deterministic("residual", (jnp.linalg.norm(x) - 1) / 0.05)
        numpyro.factor("ring", -(residual**2) / 2)

    mcmc = run_mcmc(sj.Ozaki(ring_model, step_size * 0.05**2), num_samples=3000)
    assert (abs(mcmc.get_samples()["residual"].std() - 1) < 0.1) == is_accurate
    assert mcmc.get_extra_fields()["diverging"].any() != is_accurate
