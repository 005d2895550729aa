"""Normalization and sampling of any energy, by sequential Monte Carlo (Del Moral et al., 2006).

The energy is a prior with a log density, in coordinates in which it has about unit covariance.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, forward_attribute
from scorejax._tracing import jit_small, select
from scorejax._types import Shape
from scorejax.densities.transformed import StandardNormal
from scorejax.networks.layers import GeluNetwork, Layer
from scorejax.priors.base import AbstractDensity, AbstractEnergyPrior, AbstractPrior
from scorejax.serialization.registry import serializable


@dataclasses.dataclass(frozen=True)
class _SamplerConfig:
    """The settings of the sampler.

    Attributes:
        num_particles: The log constant has a standard error of about `sqrt(stages / 4 / this)`.
        min_effective_fraction: Each stage's weights retain this fraction of the sample size.
        max_stages: The limit on the number of stages. The last one reaches the energy in any case.
        num_final_stages: The number of further moves of the particles under the energy itself.
        num_leapfrog_steps: The length of a trajectory of Hamiltonian Monte Carlo.
        target_acceptance: The acceptance rate to which the step size adapts.
        num_sample_moves: The number of trajectories between a stored particle and a sample.
    """

    num_particles: int = 2048
    min_effective_fraction: float = 0.8
    max_stages: int = 100
    num_final_stages: int = 3
    num_leapfrog_steps: int = 8
    target_acceptance: float = 0.75
    num_sample_moves: int = 2


_CONFIG = _SamplerConfig()


@serializable("log_ratio", "layers")
class LogRatio(AbstractEnergyPrior):
    """A GELU network that is added to a log density. It grows at most linearly."""

    layers: tuple[Layer, ...]

    sigma_range = AbstractDensity.sigma_range
    shape = None

    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch"]:
        layers = cast_floats(self.layers, x.dtype)
        return GeluNetwork(*zip(*layers, strict=True))(x).output[..., 0]

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return self(x)


@serializable("normalized_energy", "energy", particles="ND", step_size="", log_constant="")
class NormalizedEnergy(AbstractDensity):
    """An energy with an estimate of its constant, and particles from which samples start.

    A sample is a random particle after a short run of Hamiltonian Monte Carlo.
    """

    energy: AbstractPrior
    particles: Float[Array, "particles dim"]
    step_size: Float[Array, ""]
    log_constant: Float[Array, ""]

    unchecked_score = forward_attribute("energy.unchecked_score")
    score_and_divergence = forward_attribute("energy.score_and_divergence")

    @property
    def shape(self) -> Shape:
        return self.particles.shape[-1:]

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return self.energy.unchecked_log_density(x, sigma) - self.log_constant.astype(x.dtype)

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        particles, step_size = cast_floats((self.particles, self.step_size), sigma.dtype)
        keys = jax.random.split(key, _CONFIG.num_sample_moves + 1)

        def evaluate(x: Array) -> tuple[Array, None]:
            return self.unchecked_log_density(x, sigma), None

        def move(x: Array, key: PRNGKeyArray) -> tuple[Array, None]:
            x, _, _ = _move(key, evaluate, x, step_size)
            return x, None

        return jax.lax.scan(move, jax.random.choice(keys[0], particles), keys[1:])[0]


class _State(NamedTuple):
    particles: Float[Array, "particles dim"]
    inverse_temperature: Array
    step_size: Array
    log_constant: Array
    stage: Array
    num_final_stages: Array


@jit_small
def normalize_energy(key: PRNGKeyArray, energy: AbstractPrior, dim: int) -> NormalizedEnergy:
    """Temper particles from a standard normal to `energy`, which gives its normalizing constant."""
    num_particles = _CONFIG.num_particles
    zero = jnp.zeros(())

    def run_stage(state: _State) -> _State:
        keys = jax.random.split(jax.random.fold_in(key, state.stage + 1), num_particles + 1)

        def evaluate(x: Array) -> tuple[Array, Array]:
            log_normal = StandardNormal((dim,)).unchecked_log_density(x, zero)
            log_ratio = energy.unchecked_log_density(x, zero) - log_normal
            return log_normal + state.inverse_temperature * log_ratio, log_ratio

        move = jax.vmap(lambda key, x: _move(key, evaluate, x, state.step_size))
        particles, log_ratios, acceptances = move(keys[1:], state.particles)
        remaining = 1 - state.inverse_temperature
        is_last = state.stage >= _CONFIG.max_stages
        increment = jnp.where(is_last, remaining, _find_increment(log_ratios, remaining))
        log_weights = increment * log_ratios
        return _State(
            particles=particles[_resample(keys[0], log_weights)],
            inverse_temperature=jnp.where(
                increment < remaining, state.inverse_temperature + increment, 1
            ),
            step_size=state.step_size * jnp.exp(acceptances.mean() - _CONFIG.target_acceptance),
            log_constant=state.log_constant
            + jax.nn.logsumexp(log_weights)
            - math.log(num_particles),
            stage=state.stage + 1,
            num_final_stages=state.num_final_stages + (remaining == 0).astype(int),
        )

    particles = jax.random.normal(jax.random.fold_in(key, 0), (num_particles, dim))
    state = _State(particles, zero, zero + dim**-0.25, zero, jnp.zeros((), int), jnp.zeros((), int))
    state = jax.lax.while_loop(
        lambda state: state.num_final_stages < _CONFIG.num_final_stages, run_stage, state
    )
    return NormalizedEnergy(energy, state.particles, state.step_size, state.log_constant)


def _find_increment(log_ratios: Float[Array, " particles"], remaining: Array) -> Array:
    """Return the largest step of the inverse temperature whose weights are even enough."""
    increments = remaining * jnp.asarray(np.geomspace(1, 1e-6, 64), remaining.dtype)
    weights = jax.nn.softmax(increments[:, None] * log_ratios)
    is_even = _CONFIG.min_effective_fraction * len(log_ratios) * jnp.sum(weights**2, 1) <= 1
    return increments[is_even.argmax()]


def _resample(key: PRNGKeyArray, log_weights: Float[Array, " particles"]) -> Array:
    """Return the indices of a systematic resample."""
    size = len(log_weights)
    offset = jax.random.uniform(key, (), log_weights.dtype)
    quantiles = (jnp.arange(size, dtype=log_weights.dtype) + offset) / size
    return jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights))[:-1], quantiles)


def _move[Extra](
    key: PRNGKeyArray, evaluate: Callable[[Array], tuple[Array, Extra]], x: Array, step_size: Array
) -> tuple[Array, Extra, Array]:
    """Take one Metropolis-adjusted trajectory, for the log density that `evaluate` returns first.

    Returns:
        The new point, the second result of `evaluate` there, and the acceptance probability.
    """
    normals = jax.random.normal(key, (len(x) + 2,), x.dtype)
    momentum = normals[2:]
    jitter, threshold = jax.scipy.special.ndtr(normals[:2])
    # The first step has size 0 and evaluates the start, so that the network is compiled once.
    is_moving = (np.arange(_CONFIG.num_leapfrog_steps + 1) > 0).astype(x.dtype)

    def leapfrog(carry: tuple[Array, Array, Array], size: Array) -> tuple[tuple, tuple]:
        x, momentum, gradient = carry
        momentum += size / 2 * gradient
        x += size * momentum
        (log_density, extra), gradient = jax.value_and_grad(evaluate, has_aux=True)(x)
        momentum += size / 2 * gradient
        return (x, momentum, gradient), (log_density - jnp.sum(momentum**2) / 2, extra)

    sizes = step_size * (0.2 + jitter) * is_moving
    (proposal, _, _), (log_joints, extras) = jax.lax.scan(leapfrog, (x, momentum, 0 * x), sizes)
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(log_joints[-1] - log_joints[0], 0)))
    is_accepted = threshold < acceptance
    extra = jax.tree.map(lambda values: select(is_accepted, values[-1], values[0]), extras)
    return select(is_accepted, proposal, x), extra, acceptance
