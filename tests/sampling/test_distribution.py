"""`ScorePrior` at each kind of site and under each kind of inference, and its errors."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer import (
    ESS,
    HMC,
    NUTS,
    SA,
    SVI,
    BarkerMH,
    Predictive,
    Trace_ELBO,
    TraceMeanField_ELBO,
)
from numpyro.infer.autoguide import AutoDelta, AutoNormal
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import log_density

import scorejax as sj

Y = jnp.array([2.0, -1.0])


def make_model_with_all_site_types(make_normal):
    """Return a model whose sites wrap `make_normal()`, a standard normal of event shape (2,)."""

    def add_sample(total, _):
        return total + numpyro.sample("in_scan", make_normal()), None

    def model():
        scale = numpyro.sample("scale", dist.LogNormal())
        with numpyro.plate("rows", 3):
            rows = numpyro.sample("in_plate", make_normal())
        numpyro.sample("expanded", make_normal().expand([4, 1]))
        numpyro.sample("as_event", make_normal().expand([3]).to_event(1))
        numpyro.sample("masked", make_normal().expand([2]).mask(jnp.array([True, False])))
        affine = dist.transforms.AffineTransform(1.0, scale)
        numpyro.sample("transformed", dist.TransformedDistribution(make_normal(), affine))
        numpyro.sample("observed", make_normal(), obs=scale * Y)
        with numpyro.handlers.scale(scale=3.0):
            numpyro.sample("scaled", make_normal())
        scan(add_sample, Y, None, length=5)
        numpyro.sample("y", dist.Normal(rows.sum(), scale), obs=1.0)

    return model


def make_conjugate_model(prior, **options):
    def model():
        x = numpyro.sample("x", sj.ScorePrior(prior, **options))
        numpyro.sample("y", dist.Normal(x, 1.0).to_event(1), obs=Y)

    return model


@pytest.mark.parametrize("kind", ["log density", "score", "network"])
def test_gradient_equals_that_of_numpyro_normal(kind, key, normal_prior, score_only_prior):
    network = eqx.nn.MLP(2, 2, 2, 0, use_final_bias=False, key=key)
    network = eqx.tree_at(lambda mlp: mlp.layers[0].weight, network, -jnp.eye(2))
    priors = {
        "log density": normal_prior,
        "score": score_only_prior,
        "network": sj.from_score(network),
    }
    model = make_model_with_all_site_types(lambda: sj.ScorePrior(priors[kind], (2,)))
    reference = make_model_with_all_site_types(lambda: dist.Normal(jnp.zeros(2)).to_event(1))
    expected = jax.jit(lambda: sj.ULA(reference, 0.1).init(key, 0))()
    actual = jax.jit(lambda: sj.ULA(model, 0.1).init(key, 0, expected.z))()
    np.testing.assert_allclose(actual.gradient, expected.gradient, rtol=1e-4, atol=1e-5)
    expected_energy = expected.potential_energy if kind == "log density" else np.nan
    np.testing.assert_allclose(actual.potential_energy, expected_energy, rtol=1e-5)


def test_nuts_infers_latent_sigma(normal_prior, run_mcmc, assert_moments):
    def model():
        sigma = numpyro.sample("sigma", dist.Uniform(0.0, 3.0))
        numpyro.sample("x", sj.ScorePrior(normal_prior, sigma=sigma), obs=Y)

    with jax.numpy_dtype_promotion("standard"):
        mcmc = run_mcmc(NUTS(model), num_samples=3000)
    sigma = mcmc.get_samples(group_by_chain=True)["sigma"]
    grid = np.linspace(0, 3, 3001)
    weights = np.exp(-2.5 / (1 + grid**2)) / (1 + grid**2)
    mean = np.average(grid, weights=weights)
    assert_moments(sigma, mean, np.average((grid - mean) ** 2, weights=weights))


@pytest.mark.parametrize("kernel_class", [NUTS, HMC, BarkerMH, SA, sj.MALA])
def test_metropolis_kernel_raises_without_log_density(kernel_class, score_only_prior, run_mcmc):
    site = "site 'x'" if kernel_class is sj.MALA else r"\(ScoreFunction, \(2,\)\)"
    with pytest.raises(TypeError, match=f"{site} has a gradient but no log density.*ULA"):
        run_mcmc(kernel_class(make_conjugate_model(score_only_prior)))


def test_parallel_ensemble_and_snore_runs_raise_without_log_density(
    score_only_prior, normal_prior, run_mcmc
):
    model = make_conjugate_model(score_only_prior)
    with pytest.raises(TypeError, match="no log density"):
        run_mcmc(NUTS(model), num_chains=2)
    with pytest.raises(TypeError, match="no log density"):
        run_mcmc(ESS(model), num_chains=4, chain_method="vectorized")
    with pytest.raises(TypeError, match="no log density"):
        run_mcmc(NUTS(make_conjugate_model(normal_prior, sigma=0.5, gradient="snore")))


def test_mixture_raises_without_log_density(score_only_prior, run_mcmc):
    def model():
        components = [sj.ScorePrior(score_only_prior), sj.ScorePrior(score_only_prior, sigma=2.0)]
        numpyro.sample("x", dist.MixtureGeneral(dist.Categorical(jnp.ones(2) / 2), components))

    with pytest.raises(TypeError, match="no log density"):
        run_mcmc(sj.ULA(model))


def test_model_graph_is_traced_without_log_density(score_only_prior):
    """`numpyro.render_model` plots these relations."""

    def model():
        noise = numpyro.sample("noise", dist.Uniform(0.5, 2.0))
        x = numpyro.sample("x", sj.ScorePrior(score_only_prior))
        numpyro.sample("y", dist.Normal(x, noise).to_event(1), obs=Y)

    parents = get_model_relations(model)["sample_sample"]
    assert set(parents["y"]) == {"x", "noise"}
    assert not parents["x"]


@pytest.mark.parametrize("kernel_class", [NUTS, BarkerMH, sj.ULA])
@pytest.mark.parametrize("latent", ["sigma", "weights"])
def test_unnormalized_prior_raises_for_latent_parameter(
    kernel_class, latent, normal_prior, run_mcmc
):
    energy = sj.EnergyMLP(2, width=4, depth=1, key=jax.random.key(1))

    def model():
        value = numpyro.sample("value", dist.Uniform(0.5, 1.0))
        if latent == "sigma":
            numpyro.sample("x", sj.ScorePrior(normal_prior, sigma=value, alpha=2.0))
        else:
            numpyro.sample("x", sj.ScorePrior(jax.tree.map(lambda w: w * value, energy)))

    with pytest.raises(TypeError, match="has no normalizing constant"):
        run_mcmc(kernel_class(model), num_warmup=1, num_samples=1)


def test_unnormalized_prior_accepts_traced_constant_sigma(key, normal_prior):
    def model(sigma):
        numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("x", sj.ScorePrior(normal_prior, sigma=sigma, alpha=2.0))

    state = jax.jit(lambda sigma: sj.MALA(model).init(key, 0, {"x": Y}, (sigma,)))(1.0)
    np.testing.assert_allclose(state.gradient[1:], Y, rtol=1e-5)


def test_two_sites_share_traced_unnormalized_prior(key):
    def model(prior):
        numpyro.sample("a", sj.ScorePrior(prior))
        numpyro.sample("b", sj.ScorePrior(prior))

    prior = sj.EnergyMLP(2, width=4, key=key)
    evaluate = jax.jit(lambda prior, z: log_density(model, (prior,), {}, z)[0])
    expected = float(prior.log_density(Y) + prior.log_density(-Y))
    assert evaluate(prior, {"a": Y, "b": -Y}) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kernel_class", [sj.ULA, sj.Ozaki])
def test_score_that_closes_over_latent_raises(kernel_class, run_mcmc):
    def model():
        scale = numpyro.sample("scale", dist.LogNormal())
        numpyro.sample("x", sj.ScorePrior(sj.from_score(lambda x: -x / scale**2), (2,)))

    with pytest.raises(TypeError, match="site 'x' has no normalizing constant"):
        run_mcmc(kernel_class(model))


def test_score_elbo_fits_map_and_normal_guides(key, score_only_prior):
    model = make_conjugate_model(score_only_prior)
    masked = numpyro.handlers.mask(model, mask=False)
    optimizer = numpyro.optim.Adam(lambda i: 0.05 * 0.997 ** jnp.asarray(i, float))

    def fit_guide(guide, loss):
        return SVI(model, guide, optimizer, loss).run(key, 2000, progress_bar=False).params

    params = fit_guide(AutoDelta(masked), sj.ScoreELBO())
    np.testing.assert_allclose(params["x_auto_loc"], Y / 2, atol=1e-3)
    params = fit_guide(AutoNormal(masked), sj.ScoreELBO(num_particles=32))
    np.testing.assert_allclose(params["x_auto_loc"], Y / 2, atol=0.03)
    np.testing.assert_allclose(params["x_auto_scale"], np.sqrt(0.5), atol=0.03)

    for guide, loss in [(masked, Trace_ELBO), (masked, TraceMeanField_ELBO), (model, sj.ScoreELBO)]:
        with pytest.raises(TypeError, match=r"ScoreELBO.*mask=False"):
            fit_guide(AutoNormal(guide), loss())


def test_trace_elbo_fits_map_with_log_density(key, normal_prior):
    model = make_conjugate_model(normal_prior, alpha=3.0)
    svi = SVI(model, AutoDelta(model), numpyro.optim.SGD(0.1), Trace_ELBO())
    params = svi.run(key, 100, progress_bar=False).params
    np.testing.assert_allclose(params["x_auto_loc"], Y / 4, atol=1e-4)


class NormalWithMoments(sj.AbstractPrior):
    """The standard normal, with known moments but no exact sampler."""

    sigma_range = (0.0, 5.0)
    shape = (2,)
    mean = property(lambda _: jnp.zeros(2))
    covariance = property(lambda _: jnp.eye(2))

    def unchecked_score(self, x, sigma):
        return -x / (1 + sigma**2)


def test_sample_is_exact_or_uses_reverse_sde(key, normal_prior, assert_moments):
    for prior in (normal_prior, NormalWithMoments()):
        samples = sj.ScorePrior(prior, sigma=0.5).expand([2]).sample(key, (2000,))
        assert samples.shape == (2000, 2, 2)
        assert_moments(samples[None], 0, 1.25)
    predictive = Predictive(make_conjugate_model(NormalWithMoments()), num_samples=3)
    assert predictive(key)["x"].shape == (3, 2)


def test_sample_raises_without_sampler(key, normal_prior, score_only_prior):
    for distribution in [
        sj.ScorePrior(score_only_prior),
        sj.ScorePrior(sj.from_score(jnp.negative), (2,)),
        sj.ScorePrior(normal_prior, alpha=2.0),
        sj.ScorePrior(normal_prior, sigma=0.5, gradient="snore"),
    ]:
        with pytest.raises(NotImplementedError, match="cannot be sampled"):
            distribution.sample(key)


def test_invalid_arguments_raise(normal_prior, score_only_prior):
    for arguments, options, message in [
        ((normal_prior, (3,)), {}, "shape must be that of one point"),
        ((sj.from_score(jnp.negative),), {}, "pass `shape`"),
        ((score_only_prior,), {"sigma": 11.0}, "covers sigma from 0 to 10"),
        ((normal_prior,), {"alpha": -1.0}, "alpha must be"),
        ((normal_prior,), {"gradient": "red"}, "gradient must be"),
        ((normal_prior,), {"gradient": "snore"}, "sigma must be finite and positive"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.ScorePrior(*arguments, **options)
    with pytest.raises(TypeError, match="from_score"):
        sj.ScorePrior(jnp.negative, (2,))
    with pytest.raises(ValueError, match=r"must have shape \(\.\.\., 2\)"):
        sj.ScorePrior(normal_prior).log_prob(jnp.zeros(3))


def test_mean_is_prior_mean_or_raises(bimodal_prior, score_only_prior):
    distribution = sj.ScorePrior(bimodal_prior, sigma=0.5)
    np.testing.assert_allclose(distribution.expand([3]).mean, [[1.0, 0.75]] * 3)
    for distribution in (sj.ScorePrior(score_only_prior), sj.ScorePrior(bimodal_prior, alpha=2.0)):
        with pytest.raises(NotImplementedError, match="no known mean"):
            _ = distribution.mean


def test_validate_args_checks_support(normal_prior):
    with pytest.warns(UserWarning, match="Out-of-support"):
        value = sj.ScorePrior(normal_prior, validate_args=True).log_prob(np.array([np.nan, 0], "f"))
    assert value == -np.inf


def test_equal_priors_give_equal_treedefs(normal_prior):
    first, second = (jax.tree.structure(sj.ScorePrior(normal_prior)) for _ in range(2))
    assert first == second
