"""Functions that run a NumPyro model under each sampler, and metrics of the resulting chains."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PRNGKeyArray, PyTree
from numpyro.diagnostics import effective_sample_size
from numpyro.handlers import block
from numpyro.infer import MCMC, NUTS
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import initialize_model

import scorejax as sj

type Model = Callable[[], None]

NUM_WARMUP = 1000
TOLERANCE_IN_STDS = 0.1


class Chains(NamedTuple):
    """The results of a sampler. Each array has the leading axes `(chains, draws)`.

    Attributes:
        values: The model's site `values`.
        num_gradients: The cumulative number of gradient evaluations, warm-up included.
        diverging: Whether the draw diverged, for the samplers that report it.
    """

    values: np.ndarray
    num_gradients: np.ndarray
    diverging: np.ndarray | bool = False


class FlatModel(NamedTuple):
    """A model as functions of one vector of unconstrained latents."""

    initial_position: Array
    log_density: Callable[[Array], Array]
    get_values: Callable[[Array], Array]


def flatten_model(model: Model, seed: int = 0) -> FlatModel:
    with numpyro.validation_enabled(False):  # A random start may overflow, and is then redrawn.
        param_info, potential, constrain, _ = initialize_model(jax.random.key(seed), model)
    position, unravel = ravel_pytree(param_info.z)
    return FlatModel(
        position, lambda z: -potential(unravel(z)), lambda z: constrain(unravel(z))["values"]
    )


def make_score_only_model(model: Model) -> Model:
    """Return the posterior of `model` as one site that has a score but no log density."""
    position, log_density, get_values = flatten_model(model)
    prior = sj.from_score(block(jax.grad(log_density)), shape=position.shape)

    def score_only_model() -> None:
        z = numpyro.sample("z", sj.ScorePrior(prior))
        numpyro.deterministic("values", block(get_values)(z))

    return score_only_model


def run_kernel(
    make_kernel: Callable[[Model], MCMCKernel], model: Model, num_chains: int, num_samples: int
) -> Chains:
    @jax.jit
    def run_chain(key: PRNGKeyArray) -> tuple[Array, Array, Array]:
        kernel = make_kernel(model)
        mcmc = MCMC(kernel, num_warmup=NUM_WARMUP, num_samples=num_samples, progress_bar=False)
        # Collect the warm-up draws too, in order to count their gradients.
        num_draws = NUM_WARMUP + num_samples
        mcmc._set_collection_params(0, num_draws, num_draws, "sample")
        mcmc.run(key, extra_fields=("num_steps",))
        fields = mcmc.get_extra_fields()
        return mcmc.get_samples()["values"], fields["num_steps"].cumsum(), fields["diverging"]

    chains = [run_chain(jax.random.key(seed)) for seed in range(num_chains)]
    return Chains(*(np.array(field)[:, NUM_WARMUP:] for field in zip(*chains, strict=True)))


run_nuts = partial(run_kernel, NUTS)
run_baoab = partial(run_kernel, sj.BAOAB)


def run_mclmc(model: Model, num_chains: int, num_samples: int, thinning: int = 10) -> Chains:
    """Run BlackJAX's unadjusted MCLMC with its default tuning. A step takes two gradients."""
    _, log_density, get_values = flatten_model(model)
    kernel = blackjax.mcmc.mclmc.build_kernel(blackjax.mcmc.integrators.isokinetic_mclachlan)

    @jax.jit
    def run_chain(key: PRNGKeyArray, position: Array) -> tuple[Array, Array]:
        init_key, warmup_key, sample_key = jax.random.split(key, 3)
        state = blackjax.mcmc.mclmc.init(position, log_density, init_key)
        state, parameters, num_warmup_steps = blackjax.mclmc_find_L_and_step_size(
            kernel, thinning * NUM_WARMUP, state, warmup_key, log_density
        )
        step = blackjax.mclmc(log_density, **parameters._asdict()).step

        def take_draw(state: PyTree, keys: PRNGKeyArray) -> tuple[PyTree, Array]:
            state, _ = jax.lax.scan(lambda state, key: (step(key, state)[0], None), state, keys)
            return state, get_values(state.position)

        keys = jax.random.split(sample_key, (num_samples, thinning))
        _, values = jax.lax.scan(take_draw, state, keys)
        return values, 2 * (num_warmup_steps + thinning * (1 + jnp.arange(num_samples)))

    chains = [
        run_chain(jax.random.key(seed), flatten_model(model, seed).initial_position)
        for seed in range(num_chains)
    ]
    return Chains(*map(np.array, zip(*chains, strict=True)))


def run_nutpie(model: Model, num_chains: int, num_samples: int) -> Chains:
    """Run nutpie with its low-rank mass matrix and its default length of warm-up."""
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    position, log_density, get_values = flatten_model(model)
    value_and_grad = jax.jit(jax.value_and_grad(log_density))

    def evaluate(z: np.ndarray) -> tuple[float, np.ndarray]:
        with jax.enable_x64(position.dtype == np.float64):  # nutpie calls this in another thread.
            value, gradient = value_and_grad(z)
        return float(value), np.asarray(gradient, float)

    outputs = [np.dtype(float)], [position.shape], ["z"]
    compiled = from_pyfunc(position.size, lambda: evaluate, lambda *_: lambda z: {"z": z}, *outputs)
    trace = nutpie.sample(
        compiled,
        draws=num_samples,
        adaptation="low_rank",
        chains=num_chains,
        cores=1,
        seed=0,
        progress_bar=False,
    )
    num_warmup_steps = trace.warmup_sample_stats.n_steps.values.sum(1, keepdims=True)
    num_gradients = num_warmup_steps + trace.sample_stats.n_steps.values.cumsum(1)
    values = jax.jit(jax.vmap(jax.vmap(get_values)))(trace.posterior.z.values)
    return Chains(np.asarray(values), num_gradients)


def compute_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the means and standard deviations of `values`, pooled over chains and draws."""
    return values.mean((0, 1), float), values.std((0, 1), float)


def compute_max_errors(
    values: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> tuple[float, float]:
    """Return the largest errors of the pooled means and standard deviations, in units of `std`."""
    sample_mean, sample_std = compute_moments(values)
    return abs((sample_mean - mean) / std).max(), abs(sample_std / std - 1).max()


def count_gradients_to_tolerance(chains: Chains, mean: np.ndarray, std: np.ndarray) -> float:
    """Return the median number of gradients until all of a chain's moments are within tolerance."""
    counts = []
    for values, num_gradients in zip(chains.values, chains.num_gradients, strict=True):
        standardized = (values - mean) / std
        num_draws = np.arange(1, len(values) + 1)[:, None]
        means = standardized.cumsum(0) / num_draws
        stds = np.sqrt(abs((standardized**2).cumsum(0) / num_draws - means**2))
        max_errors = np.maximum(abs(means), abs(stds - 1)).max(1)
        counts.append(min(num_gradients[max_errors <= TOLERANCE_IN_STDS], default=math.inf))
    return float(np.median(counts))


def compute_min_ess(values: np.ndarray) -> float:
    """Return the smallest effective sample size among the coordinates of `values`."""
    return float(effective_sample_size(np.asarray(values, float)).min())
