"""The initial position of a chain."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Delta, biject_to
from numpyro.infer import init_to_uniform

from scorejax._tracing import is_traced
from scorejax._types import PyTree
from scorejax.priors.base import AbstractPrior
from scorejax.sampling.handlers import (
    Message,
    PeriodicHandler,
    RandomnessHandler,
    find_score_prior,
    is_latent,
)
from scorejax.sampling.mcmc.potential import Potential
from scorejax.sampling.mcmc.state import LangevinState

_MAX_ATTEMPTS = 100

type _StateSampler = Callable[[PRNGKeyArray], LangevinState]


def init_to_prior(site: Message | None = None) -> object:
    """Initialize a `ScorePrior` at its prior's `initial_point`, and other sites uniformly."""
    if site is None:
        return partial(init_to_prior)
    distribution = find_score_prior(site["fn"], transformed=False) if is_latent(site) else None
    if distribution is None:
        return init_to_uniform(site)

    def initialize(prior: AbstractPrior, sigma: Array, _: Array, x: Array, key: Array) -> Array:
        return prior.initial_point(key, x, sigma)

    zeros = jnp.zeros(site["fn"].shape(site["kwargs"]["sample_shape"]))
    return distribution.map_points(initialize, zeros, site["kwargs"]["rng_key"])


class ModelInfo(NamedTuple):
    """The initial unconstrained latents of a model, and the properties of its potential."""

    z: PyTree
    has_stochastic_gradient: bool
    has_density: bool


def initialize_model(
    key: PRNGKeyArray, potential: Potential, init_strategy: Callable, init_params: PyTree
) -> ModelInfo:
    """Run the model once, and draw the latents that `init_params` omits from `init_strategy`."""
    if potential.model is None:
        if init_params is None:
            raise ValueError("A kernel with a `potential_fn` requires `init_params`.")
        return ModelInfo(init_params, has_stochastic_gradient=False, has_density=True)
    strategy = init_strategy if isinstance(init_strategy, partial) else init_strategy()
    randomness = RandomnessHandler(PeriodicHandler(potential.model), key)
    model = handlers.substitute(handlers.seed(randomness, key), substitute_fn=strategy)
    sites = handlers.trace(model).get_trace(*potential.args, **potential.kwargs)
    z = _unconstrain_latents(sites)
    for name, value in (init_params or {}).items():
        if name not in z or jnp.shape(value) != jnp.shape(z[name]):
            raise ValueError(
                f"init_params must contain unconstrained latents, {jax.tree.map(jnp.shape, z)}, "
                f"but has {name!r} with shape {jnp.shape(value)}."
            )
        z[name] = value
    priors = [prior for site in sites.values() if (prior := find_score_prior(site.get("fn")))]
    uses_snore = any(prior.gradient == "snore" for prior in priors)
    has_density = all(prior.has_log_density for prior in priors)
    return ModelInfo(z, randomness.num_requests > 0 or uses_snore, has_density)


def _unconstrain_latents(sites: dict[str, Message]) -> dict[str, Array]:
    z = {}
    for name, site in sites.items():
        if not is_latent(site):
            continue
        if site["fn"].support.is_discrete or isinstance(site["fn"], Delta):
            raise ValueError(
                f"Langevin kernels require continuous latents, but site {name!r} is discrete or a "
                "Delta. Observe it, marginalize it, or use `numpyro.deterministic`."
            )
        for frame in site["cond_indep_stack"]:
            if frame.name in sites and frame.size != sites[frame.name]["args"][0]:
                raise ValueError(
                    f"The latent site {name!r} is in the subsampled plate {frame.name!r}, but only "
                    "observations can be subsampled. Sample it in a full plate, and index it."
                )
        z[name] = biject_to(site["fn"].support).inv(site["value"])
    if not z:
        raise ValueError("The model has no latent site to sample.")
    return z


def find_finite_state(sample_state: _StateSampler, key: PRNGKeyArray) -> LangevinState:
    """Call `sample_state` until its result is not `diverging`, at most `_MAX_ATTEMPTS` times."""
    # A model may close over data that has changed, so the loop is compiled at each call. Outside
    # `jit`, an eager first attempt usually avoids that, since it reuses JAX's compiled primitives.
    if not is_traced(key):
        state = sample_state(key)
        if not is_traced(state.diverging) and not state.diverging:
            return state
    _, state = _retry_until_finite(eqx.filter_closure_convert(sample_state, key), key)
    return state


@eqx.filter_custom_jvp
def _retry_until_finite(
    sample_state: _StateSampler, key: PRNGKeyArray
) -> tuple[PRNGKeyArray, LangevinState]:
    """Return the key of the last attempt, and its state."""

    def should_retry(carry: tuple) -> Array:
        num_attempts, _, state = carry
        return state.diverging & (num_attempts < _MAX_ATTEMPTS)

    def retry(carry: tuple) -> tuple:
        num_attempts, _, state = carry
        return num_attempts + 1, state.rng_key, sample_state(state.rng_key)

    state = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample_state, key))
    state = state._replace(diverging=jnp.array(True), rng_key=key)
    _, key, state = jax.lax.while_loop(should_retry, retry, (0, key, state))
    return key, state


@_retry_until_finite.def_jvp
def _differentiate_last_attempt(primals: tuple, tangents: tuple) -> tuple:
    # A `while_loop` has no reverse mode, but the result depends only on the last attempt.
    key, _ = _retry_until_finite(*primals)
    return eqx.filter_jvp(lambda sample_state: (key, sample_state(key)), primals[:1], tangents[:1])
