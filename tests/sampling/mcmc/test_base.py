"""The kernels under NumPyro's `MCMC` and `Gibbs`, and their initial states."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import NUTS, CustomGibbs, Gibbs, Predictive, init_to_median, init_to_value

import scorejax as sj

PRIOR = sj.from_score(jnp.negative, shape=(2,))
Y = np.array([2.0, -1.0], np.float32)


def model(y=None):
    noise = numpyro.sample("noise", dist.Uniform(0.5, 2.0))
    x = numpyro.sample("x", sj.ScorePrior(PRIOR))
    numpyro.deterministic("total", x.sum())
    numpyro.sample("y", dist.Normal(x, noise).to_event(1), obs=y)


def test_constrained_latent_works_with_mcmc_utilities(key, run_mcmc, assert_moments, capsys):
    fields = ("step_size", "accept_prob", "z.noise")
    kernel = sj.BAOAB(model, init_strategy=init_to_median)
    mcmc = run_mcmc(
        kernel, Y, extra_fields=fields, num_chains=2, chain_method="vectorized", thinning=2
    )
    samples = mcmc.get_samples(group_by_chain=True)
    assert samples["total"].shape == (2, 10_000)
    assert set(mcmc.get_extra_fields()) == {"diverging", "bias", *fields}

    grid = np.linspace(0.5, 2.0, 1501)
    weights = np.exp(-2.5 / (1 + grid**2)) / (1 + grid**2)
    mean = np.average(grid, weights=weights)
    assert_moments(samples["noise"], mean, np.average((grid - mean) ** 2, weights=weights), 0.02)

    mcmc.print_summary()
    assert "x[1]" in capsys.readouterr().out
    assert Predictive(model, mcmc.get_samples())(key)["y"].shape == (20_000, 2)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        arviz = pytest.importorskip("arviz")
    data = arviz.from_numpyro(mcmc)
    assert data.posterior["x"].shape == (2, 10_000, 2)
    assert not data.sample_stats["diverging"].any()
    assert abs(data.sample_stats["bias"]).max() < 0.05


@pytest.mark.parametrize("kernel_class", [sj.BAOAB, sj.ULA])
def test_kernel_works_as_gibbs_block(kernel_class, run_mcmc, assert_moments):
    def hierarchical_model():
        x = numpyro.sample("x", sj.ScorePrior(PRIOR))
        w = numpyro.sample("w", dist.Normal(x, 1.0))
        numpyro.sample("y", dist.Normal(w, 1.0), obs=Y)

    def sample_conditional(rng_key, gibbs_sites, hmc_sites):
        return {"w": dist.Normal((hmc_sites["x"] + Y) / 2, 0.5**0.5).sample(rng_key)}

    field = "block_states.1.diverging"
    blocks = [(CustomGibbs(sample_conditional), ["w"]), (kernel_class(hierarchical_model), None)]
    mcmc = run_mcmc(Gibbs(blocks), extra_fields=(field,))
    assert mcmc.get_extra_fields()[field].tolist() == [False] * 20_000
    assert_moments(mcmc.get_samples(True)["x"], Y / 3, 2 / 3, 0.06 * (kernel_class is sj.ULA))


@pytest.mark.parametrize("kernel_class", [sj.BAOAB, NUTS])
def test_parallel_chains_sample_full_rank_fit(key, run_mcmc, kernel_class):
    """The Gaussian complement of such a prior is an empty array, which `pmap` must accept."""
    rows = np.random.default_rng(0).normal(size=(500, 1))
    prior, history = sj.fit(
        key, rows, estimators=[sj.GaussianEstimator()], sigma=0.1, log_density=True
    )
    assert history.rank == 1

    kernel = kernel_class(lambda: numpyro.sample("x", sj.ScorePrior(prior)))
    with jax.numpy_dtype_promotion("standard"):
        x = run_mcmc(kernel, num_samples=2000, num_chains=2).get_samples()["x"]
    np.testing.assert_allclose(x.std(0), rows.std(0), rtol=0.15)


def test_init_follows_strategy_and_params(key):
    values = {"x": jnp.array([3.0, 4.0]), "noise": 1.25}
    state = sj.ULA(model, init_strategy=init_to_value(values=values)).init(key, 0, None, (Y,))
    np.testing.assert_allclose([*state.z["x"], state.z["noise"]], [3, 4, 0], atol=1e-6)
    state = sj.ULA(model).init(key, 0, {"noise": 0.5}, (Y,))
    np.testing.assert_allclose([*state.z["x"], state.z["noise"]], [0, 0, 0.5])
    with pytest.raises(ValueError, match=r"has 'x' with shape \(3,\)"):
        sj.ULA(model).init(key, 0, {"x": jnp.zeros(3)}, (Y,))


def test_init_retries_until_energy_is_finite(key):
    def positive_model():
        numpyro.factor("barrier", jnp.log(numpyro.sample("x", dist.Normal())))

    assert (sj.ULA(positive_model).init(jax.random.split(key, 8), 0).z["x"] > 0).all()


def test_second_init_does_not_compile_and_reads_new_data(key, compilations):
    data = {"y": Y}
    kernel = sj.BAOAB(lambda: numpyro.sample("x", dist.Normal(data["y"])))
    energy = float(kernel.init(key, 0, {"x": 0 * Y}).potential_energy)
    compilations.clear()
    assert float(kernel.init(key, 0, {"x": 0 * Y}).potential_energy) == energy
    assert not compilations
    data["y"] = 2 * Y
    assert kernel.init(key, 0, {"x": 0 * Y}).potential_energy == pytest.approx(energy + 7.5)


@pytest.mark.parametrize("captured_by", ["callback", "jit"])
def test_init_distinguishes_models_by_captured_data(key, captured_by):
    def get_initial_energy(offset):
        # A constant of over 256 floats is omitted from the text of a lowered program.
        data = np.linspace(offset - 1, offset + 1, 300, dtype="f")

        def model():
            x = numpyro.sample("x", dist.Normal())
            if captured_by == "jit":
                numpyro.factor("c", -jax.jit(lambda x: jnp.mean(data + x))(x))
            else:
                numpyro.factor("c", -jax.pure_callback(data.mean, jax.ShapeDtypeStruct((), "f")))

        return sj.MALA(model).init(key, 0, {"x": 0.0}).potential_energy

    assert get_initial_energy(50.0) - get_initial_energy(0.0) == pytest.approx(50)


def discrete_model():
    numpyro.sample("count", dist.Poisson(0.5))


def subsampled_latent_model():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("row", dist.Normal())


def minibatch_model():
    x = numpyro.sample("x", dist.Normal())
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("y", dist.Normal(x), obs=jnp.zeros(2))


def nan_model():
    numpyro.factor("y", numpyro.sample("x", dist.Normal()) * jnp.nan)


@pytest.mark.parametrize(
    ("make_kernel", "message"),
    [
        (lambda: sj.ULA(), "exactly one"),
        (lambda: sj.ULA(minibatch_model, -1.0), "step_size must be finite and positive"),
        (lambda: sj.BAOAB(minibatch_model, friction=0), "friction must be finite and positive"),
        (lambda: sj.ULA(minibatch_model, preconditioner="full"), "one of"),
        (lambda: sj.ULA(minibatch_model, preconditioner=np.ones(3)), r"shape \(1,\)"),
        (lambda: sj.ULA(minibatch_model, preconditioner=[-1.0]), "positive definite"),
        (lambda: sj.ULA(minibatch_model, preconditioner={"w": 1.0}), "each latent site"),
        (lambda: sj.ULA(discrete_model), "'count' is discrete"),
        (lambda: sj.ULA(subsampled_latent_model), "'row' is in the subsampled plate"),
        (lambda: sj.MALA(minibatch_model), "'rows' is subsampled"),
        (lambda: sj.ULA(potential_fn=jnp.sum), "requires `init_params`"),
    ],
)
def test_invalid_arguments_raise(key, make_kernel, message):
    with pytest.raises(ValueError, match=message):
        make_kernel().init(key, 10)


def test_init_raises_if_energy_is_never_finite(key):
    with pytest.raises(RuntimeError, match="not finite at the initial position"):
        sj.ULA(nan_model).init(key, 10)
