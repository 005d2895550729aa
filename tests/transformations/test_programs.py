"""Tests of the pure functions under `jit`, `vmap`, `grad`, sharding and export.

Each program takes a key and one scalar parameter near 0.3.
"""

from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
import pytest
from numpyro.infer import MCMC

import scorejax as sj
from scorejax.sbi import training
from scorejax.sbi.mixture_density_network import Architecture, init_network

rng = np.random.default_rng(0)
ROWS, NOISE = rng.normal(size=(2, 128, 2)).astype("f")
IMAGE = (0.4 + np.tri(16) / 5).astype("f")
Y = np.array([0.8, -0.3], "f")
KEYS = jax.random.split(jax.random.key(0), 4)
PARAMETERS = np.array([0.2, 0.3, 0.4, 0.5], "f")


def make_mixture():
    return sj.GaussianMixture([0.4, 0.6], [[-0.5, 0.0], [0.5, 0.5]], [np.eye(2), np.eye(2) / 2])


def run_algorithm(algorithm, key, sigma):
    likelihood = sj.GaussianLikelihood(Y, sj.Matrix([[1.0, 0.5], [0.0, 1.0]]), 0.5)
    schedule = sj.Schedule(sigma, 1.0, 0.05, momentum=0.1, num_steps=8)
    return sj.run_algorithm(key, algorithm, make_mixture(), likelihood, 0 * Y, schedule).x


def run_proximal_snore(make_likelihood, key, sigma):
    schedule = sj.Schedule(sigma, 1.0, 0.1, num_steps=2)
    return sj.snore(key, make_mixture(), make_likelihood(), 1 + 0 * Y, schedule, prox=True).x


def run_mcmc(make_kernel, key, sigma):
    def model():
        x = numpyro.sample("x", sj.ScorePrior(make_mixture(), sigma=sigma))
        numpyro.sample("y", dist.Normal(x, 0.5).to_event(1), obs=Y)

    mcmc = MCMC(make_kernel(model), num_warmup=4, num_samples=4, progress_bar=False)
    mcmc.run(key)
    return mcmc.get_samples()["x"]


def train_score(model_class, use_dsm, key, sigma):
    def loss(model, batch, key):
        if use_dsm:
            return sj.dsm_loss(model, batch, key, sigma)
        return sj.ism_loss(model, batch, key, sigma=sigma, add_noise=True)

    model = model_class(2, 8, 3, key=key, sigma=(0.1, 1.0))
    model, _ = sj.train(key, model, loss, optax.sgd(1e-3), ROWS, num_steps=3, batch_size=16)
    return sj.hessian(model, Y, sigma)


def train_with_early_stopping(key, scale):
    model = sj.ScoreMLP(2, 8, key=key)
    model, _ = sj.train_with_early_stopping(
        key, model, sj.ism_loss, optax.sgd(1e-3), scale * ROWS, scale * NOISE, num_steps=4
    )
    return model.score(Y)


def fit_score(key, sigma):
    prior, _ = sj.fit_score(key, ROWS, sigma=sigma, num_steps=20, num_members=1)
    return prior.score(Y)


def train_conditional(key, slope):
    y = jnp.sin(slope * ROWS[:, 0]) + NOISE[:, 0]
    networks = sj.train_conditional(key, y, ROWS[:, :1], num_steps=2).networks
    return jnp.asarray(jax.vmap(lambda network: network(Y[:1]))(networks))


def train_posterior(key, rate):
    network = init_network(np.random.default_rng(0), 2, 2, Architecture(4, 1, 2, 0, 0.3))
    settings = jnp.array([50, rate / 100, 0.0])
    pairs = training.Pairs(ROWS + NOISE, ROWS)
    state = training.init_optimizer(settings, network)
    network, _ = training.train_interval(
        key, settings, network, state, pairs, jnp.array(0), 16, None
    )
    return network(jnp.asarray(Y)).score(Y)


def deblur_image(key, noise_level):
    blur = sj.Blur(sj.gaussian_kernel(0.7), "circular")
    return sj.restore(key, IMAGE, blur, noise_std=noise_level / 5, data_range=1.0).x


DIFFERENTIABLE = {
    "SNORE": partial(run_algorithm, sj.SNORE()),
    "SNORE Prox": partial(run_algorithm, sj.SNORE(prox=True, form="u", num_draws=2)),
    "RED": partial(run_algorithm, sj.RED()),
    "RED Prox, backtracking": partial(run_algorithm, sj.Backtracking(sj.RED(prox=True), 1e-9)),
    "projected SNORE": partial(run_algorithm, sj.RandomProjection(sj.SNORE(), 9.0)),
    "PnP SGD": partial(run_algorithm, sj.PnPSGD(beta=0.5)),
    "DiffPIR": partial(run_algorithm, sj.DiffPIR()),
    "LSMR": partial(run_proximal_snore, lambda: sj.GaussianLikelihood(Y, jnp.cumsum, 0.5)),
    "restore": deblur_image,
    "ULA": partial(run_mcmc, partial(sj.ULA, step_size=0.05)),
    "MALA": partial(run_mcmc, partial(sj.MALA, step_size=0.01)),
    "BAOAB": partial(run_mcmc, partial(sj.BAOAB, step_size=0.05)),
    "Ozaki": partial(run_mcmc, partial(sj.Ozaki, step_size=0.05)),
    "PnP-ULA": partial(run_mcmc, partial(sj.PnPULA, step_size=0.05, bounds=(-9.0, 9.0))),
    "annealed": partial(run_mcmc, partial(sj.AnnealedLangevin, step_size=0.05, temperature=2.0)),
    "reverse SDE": lambda key, sigma: sj.reverse_sde(key, make_mixture(), sigma=sigma, num_steps=9),
    "ISM": partial(train_score, sj.ScoreMLP, False),
    "DSM of an energy": partial(train_score, sj.EnergyMLP, True),
    "early stopping": train_with_early_stopping,
}
PROGRAMS = DIFFERENTIABLE | {
    "ADMM": partial(run_proximal_snore, lambda: sj.PoissonLikelihood([3.0, 5.0], jnp.cumsum)),
    "Levenberg-Marquardt": partial(
        run_proximal_snore, lambda: sj.GaussianLikelihood(Y, jnp.tanh, 0.5)
    ),
    "BAOAB's trajectories": partial(run_mcmc, sj.BAOAB),
    "ULA's warm-up": partial(run_mcmc, sj.ULA),
    "flow": lambda key, sigma: sj.probability_flow(key, make_mixture(), sigma=sigma),
    "mode": lambda key, sigma: sj.find_mode(make_mixture(), Y, sigma).x,
    "eigenvalues": lambda key, sigma: sj.hessian_eigenpairs(make_mixture(), Y, key, sigma).values,
    "fit_score": fit_score,
    "conditional": train_conditional,
    "simulator's posterior": train_posterior,
}
# These use `update_if`, which skips a branch unless an element of the batch needs it.
BRANCHING = {"RED Prox, backtracking", "early stopping", "ULA's warm-up"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_transformations_preserve_results(name, batch_sharding, on_cpu):
    def compute_projection(key, parameter):
        result = PROGRAMS[name](key, parameter)
        return jnp.vdot(np.cos(np.arange(result.size, dtype="f")), result), result

    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def program(key, parameter):
        if name in DIFFERENTIABLE:
            return jax.value_and_grad(compute_projection, 1, has_aux=True)(key, parameter)
        return compute_projection(key, parameter), None

    # On a CPU, this is the only program that compiles, unless the unbatched one must be compared.
    batched = jax.jit(jax.vmap(program))

    def run_batch(keys, parameters):
        return batched(*jax.device_put((keys, parameters), batch_sharding))

    (_, results), derivatives = run_batch(KEYS, PARAMETERS)
    assert results.sharding.is_equivalent_to(batch_sharding, results.ndim)
    results = np.asarray(results)
    assert np.isfinite(results).all() and np.ptp(results, axis=0).any()

    # A run depends neither on its index in the batch nor on the other runs.
    indices = np.array([3, 3, 0, 1])
    (_, regrouped), _ = run_batch(KEYS[indices], PARAMETERS[indices])
    np.testing.assert_allclose(regrouped, results[indices], rtol=2e-3, atol=2e-4)

    if name in DIFFERENTIABLE:
        (above, _), _ = run_batch(KEYS, PARAMETERS + 0.01)
        (below, _), _ = run_batch(KEYS, PARAMETERS - 0.01)
        expected = (np.asarray(above) - np.asarray(below))[1] / 0.02
        np.testing.assert_allclose(np.asarray(derivatives)[1], expected, rtol=0.05, atol=2e-3)

    # Exporting rejects any program that calls back to the host.
    chex.clear_trace_counter()
    exported = jax.export.export(program, platforms=("cuda", "tpu"))(KEYS[0], PARAMETERS[0])
    assert exported.out_avals[1].shape == results.shape[1:]

    if name in BRANCHING or jax.default_backend() != "cpu":
        unbatched = jax.jit(PROGRAMS[name])
        with on_cpu():
            expected = [unbatched(*pair) for pair in zip(KEYS, PARAMETERS, strict=True)]
        np.testing.assert_allclose(results, expected, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("progress", [False, True])
def test_stopped_run_does_not_call_prior(progress):
    calls = []

    class CountingPrior(sj.AbstractPrior):
        sigma_range = (0.0, 1.0)
        shape = None
        has_log_density = True

        def unchecked_score(self, x, sigma):
            jax.debug.callback(lambda: calls.append(1))
            return -x

        def unchecked_log_density(self, x, sigma):
            return -jnp.sum(x**2) / 2

    problem = CountingPrior(), sj.GaussianLikelihood(Y, None, 1.0), 0 * Y
    schedule = sj.Schedule(0.0, 1.0, 0.4, num_steps=400)
    x = sj.red(*problem, schedule, backtracking=True, tolerance=1e-6, progress=progress).x
    np.testing.assert_allclose(x, Y / 2, atol=1e-3)
    jax.effects_barrier()
    assert 0 < len(calls) < 10


def test_traced_sigma_out_of_range_returns_nan(key):
    model = sj.ScoreMLP(2, 4, key=key, sigma=0.5)  # With one level, the network ignores sigma.
    likelihood = sj.GaussianLikelihood(Y, None, 1.0)

    @jax.jit
    @jax.vmap
    def evaluate(sigma):
        result = sj.red(model, likelihood, Y, sj.Schedule(sigma, 1.0, 0.01, num_steps=2))
        return model.score(Y, sigma), sj.hessian(model, Y, sigma), result.x

    for values in evaluate(jnp.array([0.5, 0.6])):
        assert np.isfinite(values[0]).all() and np.isnan(values[1]).all()


def test_invalid_traced_weights_set_diverged(key):
    @jax.vmap
    def has_diverged(weights):
        options = {"num_steps": 2, "batch_size": 8, "weights": weights}
        model = sj.ScoreMLP(2, 4, key=key)
        return sj.train(key, model, sj.ism_loss, optax.sgd(1e-3), ROWS, **options)[1].diverged

    assert has_diverged(np.stack([abs(ROWS[:, 0]), ROWS[:, 0]])).tolist() == [False, True]
