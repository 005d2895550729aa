"""The adaptations, with default settings, on difficult targets."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, init_to_value
from scipy import stats

import scorejax as sj

RNG = np.random.default_rng(0)
DATA = (50 + 0.01 * RNG.normal(size=200)).astype(np.float32)
AXES = np.linalg.qr(RNG.normal(size=(10, 10)))[0].astype(np.float32)
SCALES = np.geomspace(1e-2, 1e2, 10, dtype=np.float32)


def ill_conditioned_model():
    """Rotated scales over four decades, a kink, a skewed site, and a scale far from its start."""
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (10,)))
    whitened = numpyro.deterministic("whitened", x @ AXES / SCALES)
    numpyro.factor("gaussian", -jnp.sum(whitened**2) / 2)
    numpyro.sample("kink", dist.Laplace(0.0, 1.0))
    numpyro.sample("skew", dist.Gamma(4.0, 2.0))
    noise = numpyro.sample("noise", dist.ImproperUniform(dist.constraints.positive, (), ()))
    numpyro.sample("data", dist.Normal(50.0, noise), obs=DATA)


def standard_normal_model():
    numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("kernel_class", "bias"), [(sj.ULA, 0.06), (sj.MALA, 0.0), (sj.BAOAB, 0.0)]
)
def test_defaults_sample_ill_conditioned_model(kernel_class, bias, run_mcmc, assert_moments):
    num_samples = 4000 if kernel_class is sj.BAOAB else 40_000
    kernel = kernel_class(ill_conditioned_model)
    mcmc = run_mcmc(kernel, num_samples=num_samples, extra_fields=("accept_prob",))
    samples = mcmc.get_samples(group_by_chain=True)
    assert_moments(samples["whitened"], 0, 1, bias)
    assert_moments(samples["kink"], 0, 2, bias)
    assert_moments(samples["skew"], 2, 1, bias)
    precision = stats.gamma((len(DATA) - 1) / 2, scale=2 / np.sum((DATA - 50.0) ** 2))
    assert_moments(samples["noise"] ** -2, precision.mean(), precision.var(), bias)
    assert mcmc.get_extra_fields()["diverging"].mean() < 1e-3
    if kernel_class is sj.MALA:
        assert abs(mcmc.get_extra_fields()["accept_prob"].mean() - 0.574) < 0.12


def test_step_size_follows_largest_curvature(run_mcmc):
    scales = jnp.ones(1000).at[7].set(0.01)

    def model():
        numpyro.sample("x", dist.Normal(0.0, scales))

    state = run_mcmc(sj.ULA(model, preconditioner="identity"), num_samples=1).last_state
    np.testing.assert_allclose(state.step_size, 0.1 * 0.01**2, rtol=0.05)
    state = run_mcmc(sj.ULA(model), num_samples=1).last_state
    np.testing.assert_allclose(state.scale, scales, rtol=1e-3)
    np.testing.assert_allclose(state.step_size, 0.1, rtol=0.05)


@pytest.mark.parametrize("kernel_class", [sj.ULA, sj.BAOAB])
@pytest.mark.optimized
def test_step_size_bounds_minibatch_bias(kernel_class, run_mcmc, assert_moments):
    data = jnp.asarray(np.random.default_rng(1).normal(3.0, size=1000))

    def model():
        x = numpyro.sample("x", dist.Normal(0.0, 1.0))
        with numpyro.plate("rows", len(data), subsample_size=100):
            numpyro.sample("y", dist.Normal(x, 1.0), obs=numpyro.subsample(data, 0))

    num_samples = 4000 if kernel_class is sj.BAOAB else 60_000
    x = run_mcmc(kernel_class(model), num_samples=num_samples).get_samples(group_by_chain=True)["x"]
    assert_moments(np.sqrt(1001.0) * (np.asarray(x) - np.sum(np.asarray(data)) / 1001), 0, 1, 0.07)


def quadratic_potential(x):
    return (x / 0.01) ** 2 / 2


@eqx.filter_jit
def record_chain(key, kernel, num_warmup):
    def step(state, _):
        state = kernel.sample(state)
        return state, (state.step_size, state.potential_energy, state.z, state.scale)

    return jax.lax.scan(step, kernel.init(key, num_warmup, 0.01), length=60)[1]


@pytest.mark.parametrize("num_warmup", [0, 1, 5, 19, 39])
@pytest.mark.parametrize("kernel_class", [sj.ULA, sj.MALA, sj.AnnealedLangevin])
def test_adaptation_stops_after_short_warmup(key, kernel_class, num_warmup):
    options = {"temperature": 9.0} if kernel_class is sj.AnnealedLangevin else {}
    kernel = kernel_class(potential_fn=quadratic_potential, **options)
    step_sizes, energies, z, scales = record_chain(key, kernel, jnp.array(num_warmup))
    assert np.ptp(step_sizes[num_warmup:]) == 0
    expected_energies = quadratic_potential(z[num_warmup:])
    np.testing.assert_allclose(energies[num_warmup:], expected_energies, rtol=1e-5)
    if kernel_class is not sj.MALA:
        assert step_sizes[-1] * (scales[-1, 0, 0] / 0.01) ** 2 == pytest.approx(0.1, rel=0.3)


def test_custom_adaptation_sets_step_size(run_mcmc):
    class UnitStepSize(sj.AbstractAdaptation):
        def before_step(self, kernel, state, local):
            return state._replace(step_size=jnp.full_like(state.step_size, 1.0))

    mcmc = run_mcmc(sj.ULA(standard_normal_model, adaptation=UnitStepSize()))
    assert mcmc.get_samples()["x"].var() == pytest.approx(1 / (1 - 1.0 / 2), rel=0.05)


def test_baoab_with_curvature_warmup_takes_single_steps(run_mcmc):
    kernel = sj.BAOAB(standard_normal_model, adaptation=sj.CurvatureWarmup())
    mcmc = run_mcmc(kernel, num_samples=100, extra_fields=("num_steps",))
    np.testing.assert_array_equal(mcmc.get_extra_fields()["num_steps"], 1)


@pytest.mark.parametrize(
    "make_kernel",
    [
        sj.AnnealedLangevin,
        partial(sj.BAOAB, adaptation=sj.Annealing()),
        partial(sj.MALA, adaptation=sj.Annealing()),
    ],
)
def test_annealing_recovers_weights_of_separated_modes(make_kernel, bimodal_prior, run_mcmc):
    def model():
        numpyro.sample("x", sj.ScorePrior(bimodal_prior))

    kernel = make_kernel(model, init_strategy=init_to_value(values={"x": bimodal_prior.means[0]}))
    mcmc = run_mcmc(
        kernel, num_warmup=2000, num_samples=1, num_chains=500, chain_method="vectorized"
    )
    x = mcmc.get_samples()["x"]
    assert abs(np.mean(x[:, 0] > 0) - 0.75) < 4 * np.sqrt(0.25 * 0.75 / 500)


def test_tempering_crosses_barrier_without_score_prior(key):
    kernel = sj.AnnealedLangevin(
        potential_fn=lambda x: 30 * (x**2 - 1) ** 2, step_size=2e-3, temperature=100.0
    )
    mcmc = MCMC(
        kernel,
        num_warmup=10_000,
        num_samples=1,
        num_chains=200,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(key, init_params=jnp.ones(200))
    assert abs(np.mean(mcmc.get_samples() > 0) - 0.5) < 4 * np.sqrt(0.25 / 200)
    assert abs(jnp.abs(mcmc.get_samples()).mean() - 1) < 0.05


@pytest.mark.optimized
def test_trajectory_length_is_not_overestimated_in_high_dimensions(key):
    kernel = sj.BAOAB(potential_fn=lambda x: x @ x / 2)
    z = jnp.ones(10_000)
    moments = sj.running_moments(key, kernel, num_warmup=150, num_samples=2, init_params=z)
    assert moments.state.plan.trajectory_length < 6


@pytest.mark.parametrize(("name", "value"), [("target_accept_prob", 1.0), ("max_bias", 0.0)])
def test_invalid_trajectory_settings_raise(name, value):
    with pytest.raises(ValueError, match=name):
        sj.TrajectoryWarmup(**{name: value})
