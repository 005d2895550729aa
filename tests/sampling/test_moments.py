"""`WelfordState`, and `running_moments` under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import scorejax as sj
from scorejax.sampling.moments import WelfordState

PRIOR = sj.from_score(jnp.negative, shape=(2,))
Y = np.array([2.0, -1.0], np.float32)


def model(y):
    noise = numpyro.sample("noise", dist.Uniform(0.5, 2.0))
    x = numpyro.sample("x", sj.ScorePrior(PRIOR))
    numpyro.deterministic("total", x.sum())
    numpyro.sample("y", dist.Normal(x, noise).to_event(1), obs=y)


def test_welford_state_is_precise_at_large_mean():
    samples = np.random.default_rng(0).normal([0, 1e6], size=(1000, 2)).astype(np.float32)
    welford = WelfordState.init(samples[0])
    welford, _ = jax.lax.scan(lambda state, x: (state.update(x), None), welford, samples)
    np.testing.assert_allclose(welford.mean, samples.mean(0, float), rtol=1e-7, atol=1e-6)
    np.testing.assert_allclose(welford.std, samples.std(0, float, ddof=1), rtol=1e-5)


def test_moments_equal_those_of_resumed_mcmc(key):
    kernel = sj.BAOAB(model, 0.1)
    mcmc = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=10, progress_bar=True)
    mcmc.run(key, Y)
    first_draws = mcmc.get_samples()["x"]
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(mcmc.last_state.rng_key, Y)
    draws = np.concatenate([first_draws, mcmc.get_samples()["x"]])

    moments = sj.running_moments(key, kernel, Y, num_warmup=5, num_samples=15, chunk_size=5)
    np.testing.assert_allclose(moments.state.z["x"], draws[-1], atol=1e-5)
    np.testing.assert_allclose(moments.mean["x"], draws[5:].mean(0), atol=1e-5)
    np.testing.assert_allclose(moments.std["total"], draws[5:].sum(1).std(ddof=1), atol=1e-5)


def test_new_values_do_not_retrace_model(key):
    def counting_model(y, prior):
        traces.append(y)
        x = numpyro.sample("x", sj.ScorePrior(prior))
        numpyro.sample("y", dist.Normal(x), obs=y)

    for value in (1.0, 5.0):
        traces = []
        kernel = sj.ULA(counting_model, 0.1 + value / 100)
        prior = sj.GaussianMixture(jnp.ones(1), jnp.full((1, 2), value), jnp.eye(2)[None])
        y = jnp.full(2, value)
        moments = sj.running_moments(key, kernel, y, prior, num_warmup=50, num_samples=2000)
        np.testing.assert_allclose(moments.mean["x"], value, atol=0.25)
        assert bool(traces) == (value == 1)


def test_pmap_matches_closed_form(key):
    kernel = sj.BAOAB(potential_fn=lambda x: jnp.sum((x - Y) ** 2) / 0.5)

    @jax.pmap
    def run_chains(key):
        moments = sj.running_moments(
            key, kernel, num_warmup=200, num_samples=2000, init_params=0 * Y
        )
        return moments.mean, moments.std

    means, stds = run_chains(jax.random.split(key, 2))
    assert np.ptp(means, axis=0).all()
    np.testing.assert_allclose(means, [Y, Y], atol=0.06)
    np.testing.assert_allclose(stds, 0.5, rtol=0.1)


def test_sharded_chains_equal_unsharded(key):
    @jax.jit
    @jax.vmap
    def run_chains(key):
        moments = sj.running_moments(key, sj.BAOAB(model, 0.2), Y, num_warmup=40, num_samples=40)
        return moments.mean["x"]

    keys = jax.random.split(key, 8)
    mesh = jax.make_mesh((4,), ("chains",), (AxisType.Auto,))
    sharded = run_chains(jax.device_put(keys, NamedSharding(mesh, PartitionSpec("chains"))))
    assert len(sharded.sharding.device_set) == 4
    assert not sharded.is_fully_replicated
    np.testing.assert_allclose(sharded, run_chains(keys), atol=1e-5)


def test_vmap_does_not_batch_step_counter(key):
    """With a batched counter, warm-up's `cond` would measure the curvature at every step."""

    def get_counter(key):
        return sj.running_moments(key, sj.ULA(model), Y, num_warmup=20, num_samples=2).state.i

    counter = jax.eval_shape(jax.vmap(get_counter, out_axes=None), jax.random.split(key, 2))
    assert counter.shape == ()


def test_divergent_chain_does_not_abort_batch(key):
    @jax.vmap
    def count_divergences(step_size):
        kernel = sj.ULA(potential_fn=lambda x: x**2 / 2, step_size=step_size)
        moments = sj.running_moments(key, kernel, num_warmup=100, num_samples=500, init_params=0.0)
        return moments.num_divergences

    np.testing.assert_array_equal(count_divergences(jnp.array([0.1, 5.0])), [0, 500])


def test_memory_is_independent_of_chain_length(key):
    def measure_memory(num_samples):
        kernel = sj.ULA(potential_fn=lambda x: x @ x / 2, step_size=0.1)
        options = {"num_warmup": 0, "num_samples": num_samples, "init_params": jnp.zeros(100)}
        run_chain = jax.jit(lambda key: sj.running_moments(key, kernel, **options))
        return run_chain.lower(key).compile().memory_analysis().temp_size_in_bytes

    assert measure_memory(10**7) == measure_memory(10**3)
