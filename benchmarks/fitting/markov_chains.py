"""Samples from an unnormalized density, for the tasks that have no direct sampler."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator

from benchmarks.fitting.tasks import Function, Samples

_NUM_TRAJECTORIES = 150
_NUM_LEAPFROG_STEPS = 20


def sample_by_hmc(
    log_density: Function, dim: int, max_step_size: float, rng: Generator, num_rows: int
) -> Samples:
    """Return the final states of `num_rows` independent chains of Hamiltonian Monte Carlo."""

    def compute_hamiltonian(x: Array, momentum: Array) -> Array:
        return momentum @ momentum / 2 - log_density(x)

    def transition(x: Array, key: Array) -> tuple[Array, None]:
        momentum_key, uniform_key = jax.random.split(key)
        step_fraction, threshold = jax.random.uniform(uniform_key, (2,))
        step_size = max_step_size * step_fraction

        def leapfrog(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
            position, momentum = state
            position += step_size / 2 * momentum
            momentum += step_size * jax.grad(log_density)(position)
            return position + step_size / 2 * momentum, momentum

        start = x, jax.random.normal(momentum_key, (dim,))
        end = jax.lax.fori_loop(0, _NUM_LEAPFROG_STEPS, leapfrog, start)
        is_accepted = jnp.log(threshold) < compute_hamiltonian(*start) - compute_hamiltonian(*end)
        return jnp.where(is_accepted, end[0], x), None

    def run_chain(x: Array, key: Array) -> Array:
        return jax.lax.scan(transition, x, jax.random.split(key, _NUM_TRAJECTORIES))[0]

    keys = jax.random.split(jax.random.key(rng.integers(2**31)), num_rows)
    initial = jnp.asarray(0.3 * rng.normal(size=(num_rows, dim)), float)
    return np.asarray(jax.jit(jax.vmap(run_chain))(initial, keys), float), log_density
