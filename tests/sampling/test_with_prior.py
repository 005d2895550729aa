"""`with_prior`: a fitted posterior as the prior of a later model."""

import arviz
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pandas as pd
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import biject_to, constraints
from numpyro.infer import MCMC, NUTS, SVI, DiscreteHMCGibbs, Predictive, Trace_ELBO, autoguide
from numpyro.infer.util import log_density, potential_energy
from scipy import special, stats

import scorejax as sj
from scorejax.densities.transformed import StandardNormal
from scorejax.fitting.mcmc_samples import read_named_samples
from scorejax.priors.named import NamedPrior, Site

OLD_DATA = jnp.array([9, 30]), jnp.array([3, 5, 12])
NEW_DATA = jnp.array([14, 26]), jnp.array([5, 5, 10])
# The marginal posteriors of `conjugate_model`, given both data sets.
RATE_POSTERIOR = stats.gamma([25, 58], scale=1 / 11)
PROBS_POSTERIOR = stats.beta([9, 11, 23], [34, 32, 20])


@pytest.fixture(autouse=True, scope="module")
def standard_dtype_promotion():
    with jax.numpy_dtype_promotion("standard"):
        yield


def fit_gaussian(data, **options):
    prior, _ = sj.fit(jax.random.key(0), data, estimators=[sj.GaussianEstimator()], **options)
    return prior


def assert_marginals(draws, expected, tolerance=0.15):
    standardized_error = (draws.mean(0) - expected.mean()) / expected.std()
    np.testing.assert_allclose(standardized_error, 0, atol=tolerance)
    np.testing.assert_allclose(draws.std(0) / expected.std(), 1, atol=tolerance)


def conjugate_model(counts, choices):
    with numpyro.plate("shops", 2):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
    probs = numpyro.sample("selection_probs", dist.Dirichlet(jnp.ones(3)))
    numpyro.deterministic("total", rate.sum())
    numpyro.sample("counts", dist.Poisson(5 * rate), obs=counts)
    numpyro.sample("choices", dist.Multinomial(20, probs), obs=choices)


def extended_model(counts, choices):
    numpyro.sample("other", dist.Normal(3.0, 0.5))
    conjugate_model(counts, choices)


@pytest.fixture(scope="module")
def conjugate_prior(run_mcmc):
    mcmc = run_mcmc(NUTS(conjugate_model), *OLD_DATA, num_samples=3000)
    return sj.fit(jax.random.key(0), mcmc)[0]


@pytest.mark.parametrize("kernel_class", [NUTS, sj.BAOAB, sj.MALA])
def test_mcmc_update_matches_posterior_of_all_data(conjugate_prior, kernel_class, run_mcmc):
    model = sj.with_prior(extended_model, conjugate_prior)
    mcmc = run_mcmc(kernel_class(model), *NEW_DATA, num_samples=6000)
    draws = mcmc.get_samples()
    assert draws.keys() == {"rate", "selection_probs", "other", "total"}
    assert_marginals(draws["rate"], RATE_POSTERIOR)
    assert_marginals(draws["selection_probs"], PROBS_POSTERIOR)
    assert_marginals(draws["other"], stats.norm(3, 0.5))
    data = arviz.from_numpyro(mcmc, log_likelihood=True)
    assert set(data.log_likelihood.data_vars) == {"counts", "choices"}
    assert data.posterior["rate"].shape == (1, 6000, 2)
    assert [site.kind for site in fit_gaussian(mcmc).sites] == ["real", "positive", "simplex"]


def test_svi_update_matches_posterior_of_all_data(key, conjugate_prior):
    model = sj.with_prior(extended_model, conjugate_prior)
    guide = autoguide.AutoNormal(model)
    svi = SVI(model, guide, optax.adam(optax.cosine_decay_schedule(0.05, 1500)), Trace_ELBO(8))
    params = svi.run(key, 1500, *NEW_DATA, progress_bar=False).params
    draws = guide.sample_posterior(key, params, sample_shape=(3000,))
    assert_marginals(draws["rate"], RATE_POSTERIOR, 0.2)


@pytest.fixture(scope="module")
def joint_prior():
    a, noise = np.random.default_rng(0).normal(size=(2, 2000))
    return fit_gaussian({"a": a, "b": np.c_[a + 0.3 * noise]})


def difference_model():
    b = numpyro.sample("b", dist.Normal(jnp.zeros(1), 50))
    a = numpyro.sample("a", dist.Cauchy())
    numpyro.sample("y", dist.Normal(a - b, 0.01))


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_samples_sites_jointly(key, joint_prior, parallel):
    model = sj.with_prior(difference_model, joint_prior)
    draws = Predictive(model, num_samples=2000, parallel=parallel)(key)
    assert_marginals(draws["a"], stats.norm())
    assert_marginals(draws["y"], stats.norm(0, 0.3))


def test_predictive_requires_draws_of_all_sites_or_none(key, joint_prior):
    model = sj.with_prior(difference_model, joint_prior)
    draws = {"a": jnp.full(9, 4.0), "b": jnp.ones((9, 1))}
    np.testing.assert_allclose(Predictive(model, draws)(key)["y"], 3, atol=0.1)
    with pytest.raises(ValueError, match=r"\['b'\] cannot be drawn while \['a'\] are fixed"):
        Predictive(model, {"a": draws["a"]})(key)


def test_nested_with_prior_counts_density_once(joint_prior):
    point = {"a": 0.5, "b": jnp.array([0.2])}
    model = sj.with_prior(handlers.scale(difference_model, 3.0), joint_prior)
    nested_model = sj.with_prior(model, joint_prior)
    actual, _ = log_density(nested_model, (), {}, point | {"y": jnp.array([0.3])})
    expected = joint_prior.log_density(point) + 3 * stats.norm.logpdf(0, 0, 0.01)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def scan_model():
    scan(lambda carry, _: (carry, numpyro.sample("b", dist.Normal())), 0.0, None, 1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: numpyro.sample("a", dist.Poisson(1.0)), "'a' is discrete"),
        (lambda: numpyro.sample("b", dist.Normal(jnp.zeros(4))), r"shape \(4,\) in the model"),
        (lambda: numpyro.sample("a", dist.Normal()), r"covers \['b'\], which the model does not"),
        (scan_model, "set inside the model"),
    ],
)
def test_incompatible_model_raises(joint_prior, model, message):
    with pytest.raises(ValueError, match=message):
        handlers.seed(sj.with_prior(model, joint_prior), 0)()


def test_invalid_draws_raise(key, run_mcmc):
    x = np.random.default_rng(0).normal(size=100)
    with pytest.raises(ValueError, match=r"\['k'\] are discrete.*sites=\['x'\]"):
        sj.fit(key, {"x": x, "k": np.arange(100)}, support={})
    with pytest.raises(ValueError, match="draws of 'x' are not strictly inside"):
        sj.fit(key, {"x": x}, support={"x": constraints.positive})
    with pytest.raises(ValueError, match=r"have \['y'\]"):
        sj.fit(key, {"x": x}, support={"y": constraints.positive})
    with pytest.raises(ValueError, match="must be one of NumPyro's constraints"):
        sj.fit(key, {"x": x}, support={"x": "positive"})
    with pytest.raises(ValueError, match="'x' has masked values"):
        sj.fit(key, {"x": np.ma.masked_less(x, 0)}, support={"x": constraints.positive})
    with pytest.raises(ValueError, match="no draws yet"):
        sj.fit(key, MCMC(NUTS(difference_model), num_warmup=1, num_samples=1))
    with pytest.raises(ValueError, match="has no names"):
        sj.with_prior(difference_model, sj.GaussianMixture([1], [[0.0]], [[[1.0]]]))

    def discrete_model():
        difference_model()
        numpyro.sample("k", dist.Bernoulli(0.5))

    with pytest.raises(ValueError, match=r"\['k'\] are discrete"):
        sj.fit(key, run_mcmc(DiscreteHMCGibbs(NUTS(discrete_model)), num_samples=20))


with jax.numpy_dtype_promotion("standard"):
    CONSTRAINED_DISTRIBUTIONS = {
        "interval": dist.TruncatedNormal(0, 1, low=jnp.array([-1.0, 0.5]), high=2.0),
        "greater_than": dist.Pareto(2.0, 3.0),
        "simplex": dist.Dirichlet(jnp.array([[4.0, 2, 3], [0.5, 0.5, 1]])),
        "ordered": dist.TransformedDistribution(
            dist.Normal(jnp.zeros(3), 0.5).to_event(), dist.transforms.OrderedTransform()
        ),
        "cholesky": dist.LKJCholesky(3, 4.0),
        "wishart": dist.WishartCholesky(8.0, jnp.eye(2)),
        "zero_sum": dist.ZeroSumNormal(1.0, (3,)),
    }


@pytest.mark.parametrize("name", CONSTRAINED_DISTRIBUTIONS)
def test_saved_constrained_prior_matches_numpyro_density(key, name, tmp_path):
    distribution = CONSTRAINED_DISTRIBUTIONS[name]
    draws = distribution.sample(key, (3000,))
    support = {name: distribution.support}
    prior, _ = sj.fit(key, {name: draws[500:]}, support=support, estimators=[sj.CopulaEstimator()])
    sj.save(tmp_path / "prior", prior)
    prior = sj.load(tmp_path / "prior")
    actual = jax.jit(jax.vmap(prior.log_density))({name: draws[:500]})
    expected = distribution.log_prob(draws[:500]).reshape(500, -1).sum(1)
    assert abs(np.mean(expected - actual)) < 0.12
    model = sj.with_prior(lambda: numpyro.sample(name, distribution), prior)
    assert distribution.support(Predictive(model, num_samples=50)(key)[name]).all()


def test_named_prior_score_is_in_constrained_coordinates(key):
    draws = pd.DataFrame({"tau": np.random.default_rng(0).lognormal(size=5000), "id": range(5000)})
    prior = fit_gaussian(draws, sites=["tau"], support={"tau": constraints.positive})
    assert float(prior.score({"tau": 2})["tau"]) == pytest.approx(-(1 + np.log(2)) / 2, abs=0.05)
    assert float(sj.hessian(prior.unconstrained, [0.0])[0, 0]) == pytest.approx(-1, abs=0.06)
    assert len(sj.plot_fit(key, prior, draws).axes) == 1
    with pytest.raises(TypeError, match="unconstrained"):
        sj.hessian(prior, {"tau": 2.0})


def test_module_with_unconstrained_field_is_not_named_prior():
    class Score(eqx.Module):
        unconstrained: float

        def __call__(self, x):
            return -self.unconstrained * x

    assert sj.hessian(Score(2.0), [1.0]).tolist() == [[-2.0]]


def test_rounded_long_simplex_is_inside_support():
    draws = {"p": np.random.default_rng(0).dirichlet(np.full(60, 5.0), 1000).round(6)}
    prior = fit_gaussian(draws, support={"p": constraints.simplex})
    assert np.isfinite(jax.vmap(prior.log_density)(draws)).all()
    assert prior.log_density({"p": 1.1 * draws["p"][0]}) == -np.inf


def test_bound_that_depends_on_another_site_is_kept(run_mcmc):
    def model():
        high = numpyro.sample("high", dist.Uniform(1, 2))
        numpyro.sample("low", dist.Uniform(0, high))

    prior = fit_gaussian(run_mcmc(NUTS(model), num_samples=1000))
    draws = run_mcmc(NUTS(sj.with_prior(model, prior)), num_samples=500).get_samples()
    assert (draws["low"] < draws["high"]).all()
    assert abs(draws["low"].mean() - 0.75) < 0.15


@pytest.mark.parametrize(
    ("support", "shape", "z"),
    [
        (constraints.simplex, (3,), [1.0, 25.0]),
        (constraints.unit_interval, (), 25.0),
        (constraints.greater_than(1e4), (), -25.0),
        (constraints.ordered_vector, (2,), [5.0, -25.0]),
        (constraints.corr_cholesky, (2, 2), [12.0]),
    ],
)
def test_potential_is_exact_where_value_rounds_to_bound(support, shape, z):
    z = np.float32(z)
    prior = NamedPrior(StandardNormal((z.size,)), (Site.from_constraint("x", shape, support),))
    model = sj.with_prior(
        lambda: numpyro.sample("x", dist.ImproperUniform(support, (), shape)), prior
    )
    energy = jax.jit(lambda z: potential_energy(model, (), {}, {"x": z}))(z)
    assert float(energy) == pytest.approx(np.sum(z**2 + np.log(2 * np.pi)) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("support", "shape"), [(constraints.simplex, (4,)), (constraints.corr_cholesky, (3, 3))]
)
def test_stable_bijections_equal_those_of_numpyro(support, shape):
    @jax.jit
    def evaluate(transform):
        z = jnp.array([0.3, -1.0, 0.7])
        value = transform(z)
        return value, transform.inv(value), transform.log_abs_det_jacobian(z, value)

    actual, expected = map(
        evaluate, (Site.from_constraint("x", shape, support).transform, biject_to(support))
    )
    assert eqx.tree_equal(actual, expected, rtol=1e-5, atol=1e-6)


def test_draws_near_bound_keep_precision():
    logits = np.linspace(10, 25, 20)
    simplex = special.expit(np.c_[logits, -logits]).astype(np.float32)
    draws = {"p": special.expit(logits), "q": simplex}
    supports = {"p": constraints.unit_interval, "q": constraints.simplex}
    for actual in read_named_samples(draws, supports, None)[0].values():
        np.testing.assert_allclose(actual.ravel(), logits, rtol=1e-5)


def model_with_factors(y, scale=1.0):
    mu = numpyro.sample("mu", dist.ImproperUniform(constraints.real, (), ()))
    numpyro.factor("prior", -((mu / scale) ** 2) / 2)
    numpyro.factor("likelihood", -((y - mu) ** 2) / 18)


@pytest.fixture(scope="module")
def factor_prior(run_mcmc):
    mcmc = run_mcmc(sj.ULA(model_with_factors, 0.5), 6.0, num_warmup=0, num_samples=300)
    return fit_gaussian(mcmc)


def get_log_density_at_one(model, *args):
    return float(log_density(model, args, {}, {"mu": 1.0})[0])


def test_unchanged_factor_raises_with_its_name(factor_prior, tmp_path):
    sj.save(tmp_path / "prior", factor_prior)
    model = sj.with_prior(model_with_factors, sj.load(tmp_path / "prior"))
    with pytest.raises(ValueError, match=r"prior_factors=\['prior'\]"):
        get_log_density_at_one(model, 4.0)
    with pytest.raises(ValueError, match=r"prior_factors=\['prior'\]"):
        sj.BAOAB(model).init(jax.random.key(0), 0, model_args=(4.0,))


def test_factor_without_data_raises_if_old_model_is_unknown(factor_prior):
    model = sj.with_prior(lambda y: model_with_factors(y), factor_prior.unconstrained)
    with pytest.raises(ValueError, match=r"prior_factors=\['prior'\]"):
        get_log_density_at_one(model, 4.0)


def test_prior_factor_can_be_masked_out(factor_prior):
    expected = float(factor_prior.log_density({"mu": 1.0})) - 0.5
    for model in (
        sj.with_prior(model_with_factors, factor_prior, prior_factors=["prior"]),
        sj.with_prior(handlers.block(model_with_factors, hide=["prior"]), factor_prior),
        handlers.block(sj.with_prior(model_with_factors, factor_prior), hide=["prior"]),
    ):
        assert get_log_density_at_one(model, 4.0) == pytest.approx(expected)
    with pytest.raises(ValueError, match=r"but has \['typo'\]"):
        get_log_density_at_one(
            sj.with_prior(model_with_factors, factor_prior, prior_factors="typo"), 4.0
        )


def test_likelihood_factors_are_kept(factor_prior):
    def model(y, num_terms):
        mu = numpyro.sample("mu", dist.Normal())
        for index in range(num_terms):
            numpyro.factor(f"likelihood_{index}", -((y - mu) ** 2) / 18)

    for prior in (factor_prior, factor_prior.unconstrained):
        for y, num_terms in ((np.array(4.0), 2), (6.0, 1)):
            expected = float(prior.log_density({"mu": 1.0})) - num_terms * (y - 1) ** 2 / 18
            actual = get_log_density_at_one(sj.with_prior(model, prior), y, num_terms)
            assert actual == pytest.approx(expected)
