"""Six distributions on which the settings of `fit_score` were chosen, each with its row count."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.random import Generator
from numpyro.infer import MCMC, NUTS
from scipy import special

from benchmarks.fitting.markov_chains import sample_by_hmc
from benchmarks.fitting.tasks import Samples, Task


def particle_log_density(x: Array) -> Array:
    """Return the log density of four particles in a planar trap, which repel each other."""
    positions = x.reshape(4, 2)
    differences = (positions[:, None] - positions)[np.triu_indices(4, 1)]
    return -x @ x / 2 - 5 * jnp.sum(jnp.exp(-jnp.sum(differences**2, 1)))


def rosenbrock_log_density(x: Array) -> Array:
    return -2 * jnp.sum((x[1:] - x[:-1] ** 2) ** 2) - jnp.sum((1 - x[:-1]) ** 2) / 4


def sample_curved_mixture(rng: Generator, num_rows: int) -> Samples:
    """Sample three rotated Gaussians in six dimensions, each sheared by three curves."""
    parameter_rng = np.random.default_rng(103)
    means = 1.5 * parameter_rng.normal(size=(3, 6))
    rotations, _ = np.linalg.qr(parameter_rng.normal(size=(3, 6, 6)))
    weights = np.array([0.5, 0.3, 0.2])
    stds = np.array([1, 1, 0.6, 0.3, 0.3, 0.3])

    def compute_shears(z: Array) -> Array:
        curves = 0.7 * (z[:, 0] ** 2 - 1), jnp.sin(2 * z[:, 1]), 0.6 * z[:, 0] * z[:, 1]
        return jnp.column_stack([jnp.zeros((len(z), 3)), *curves])

    def log_density(x: Array) -> Array:
        z = jnp.einsum("kij,ki->kj", rotations, x - means)
        return jax.nn.logsumexp(-jnp.sum(((z - compute_shears(z)) / stds) ** 2, 1) / 2, b=weights)

    labels = rng.choice(3, num_rows, p=weights)
    z = rng.normal(0, stds, (num_rows, 6))
    z += np.asarray(compute_shears(z))
    return means[labels] + np.einsum("nij,nj->ni", rotations[labels], z), log_density


def sample_network_posterior(rng: Generator, num_rows: int) -> Samples:
    """Sample the posterior of a tanh network with three hidden units, given 20 observations."""
    parameter_rng = np.random.default_rng(104)
    inputs = parameter_rng.uniform(-2, 2, 20)
    targets = parameter_rng.normal(np.sin(1.5 * inputs), 0.3)

    def log_density(x: Array) -> Array:
        slopes, biases, readout, offset = jnp.split(x, [3, 6, 9])
        predictions = jnp.tanh(jnp.outer(inputs, slopes) + biases) @ readout + offset
        return -(x @ x + jnp.sum((predictions - targets) ** 2) / 0.09) / 2

    kernel = NUTS(potential_fn=lambda x: -log_density(x), target_accept_prob=0.9)
    mcmc = MCMC(kernel, num_warmup=500, num_samples=5 * num_rows, thinning=5, progress_bar=False)
    mcmc.run(jax.random.key(rng.integers(2**31)), init_params=jnp.full(10, 0.1))
    return np.asarray(mcmc.get_samples(), float), log_density


def sample_coupling_flow(rng: Generator, num_rows: int) -> Samples:
    """Sample a normal in 16 dimensions, after three affine couplings and rotations."""
    normal = np.random.default_rng(101).normal
    layers = []
    for _ in range(3):
        hidden = normal(size=(8, 16)) / 8**0.5, normal(size=16)
        readouts = 0.375 * normal(size=(16, 8)), 0.1 * normal(size=(16, 8))
        layers.append((*hidden, *readouts, np.linalg.qr(normal(size=(16, 16))).Q))

    def log_density(x: Array) -> Array:
        log_determinant = 0.0
        for weight, bias, shift, log_scale, rotation in layers[::-1]:
            fixed, moved = jnp.split(rotation @ x, 2)
            features = jnp.tanh(fixed @ weight + bias)
            x = jnp.append(fixed, (moved - features @ shift) / jnp.exp(features @ log_scale))
            log_determinant += jnp.sum(features @ log_scale)
        return -x @ x / 2 - log_determinant

    x = rng.normal(size=(num_rows, 16))
    for weight, bias, shift, log_scale, rotation in layers:
        features = np.tanh(x[:, :8] @ weight + bias)
        x[:, 8:] = x[:, 8:] * np.exp(features @ log_scale) + features @ shift
        x = x @ rotation
    return x, log_density


def sample_boltzmann_machine(rng: Generator, num_rows: int) -> Samples:
    """Sample the 12 Gaussian units of a restricted Boltzmann machine with 10 binary units."""
    normal = np.random.default_rng(105).normal
    weight = 2 * np.linalg.qr(normal(size=(12, 10))).Q + 0.08 * normal(size=(12, 10))
    bias = 0.2 * normal(size=10)
    states = 2 * np.array(list(np.ndindex(*[2] * 10))) - 1
    means = states @ weight.T
    probabilities = special.softmax(states @ bias + np.sum(means**2, 1) / 2)

    def log_density(x: Array) -> Array:
        fields = x @ weight + bias
        return jnp.sum(jnp.logaddexp(fields, -fields)) - x @ x / 2

    return rng.normal(rng.choice(means, num_rows, p=probabilities)), log_density


LARGE_DENSE_TASKS: dict[str, Task] = {
    "particle_system": partial(sample_by_hmc, particle_log_density, 8, 0.25),
    "curved_mixture": sample_curved_mixture,
    "neural_network_posterior": sample_network_posterior,
    "coupling_flow": sample_coupling_flow,
    "rosenbrock_chain": partial(sample_by_hmc, rosenbrock_log_density, 12, 0.1),
    "boltzmann_machine": sample_boltzmann_machine,
}
ROW_COUNTS = dict(zip(LARGE_DENSE_TASKS, (4000, 3000, 4000, 5000, 3000, 50_000), strict=True))
