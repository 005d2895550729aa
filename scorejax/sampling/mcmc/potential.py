"""The potential energy of a NumPyro model's unconstrained latents, and estimates of its curvature.

The estimates are differences of gradients about one standard deviation apart. Unlike the Hessian
at one point, they detect kinks and nearby bounds, and require no derivative of the score.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.infer import init_to_feasible
from numpyro.infer.util import constrain_fn, potential_energy

from scorejax._arrays import matmul
from scorejax._types import PyTree
from scorejax.sampling.handlers import (
    Message,
    Model,
    PeriodicHandler,
    RandomnessHandler,
    SigmaMap,
    SurrogateHandler,
    is_latent,
)
from scorejax.sampling.mcmc.mass_matrix import Scale, apply_scale


class Potential(NamedTuple):
    """The negative log density of `model(*args, **kwargs)`, or else a user's `potential_fn`.

    Attributes:
        exact: Whether its values must be correct, as a Metropolis test requires, and not only its
            gradients.
        second_order: Whether its Hessian must be correct too.
        map_sigma: A function that replaces the noise level of every `ScorePrior`.
        temperature: The divisor of the energy.
    """

    model: Model | None
    potential_fn: Callable[[PyTree], Array] | None
    args: tuple
    kwargs: dict
    exact: bool = False
    second_order: bool = False
    map_sigma: SigmaMap | None = None
    temperature: Array | float = 1.0

    def evaluate(self, z: PyTree, key: PRNGKeyArray) -> tuple[Array, bool]:
        """Return the energy at `z`, and whether its value includes every site."""
        if self.model is None:
            assert self.potential_fn is not None
            energy = self.potential_fn(z)
            is_complete = True
        else:
            handler = SurrogateHandler(self.model, self.exact, self.second_order, self.map_sigma)
            model = RandomnessHandler(PeriodicHandler(handler), None if self.exact else key)
            energy = potential_energy(model, self.args, self.kwargs, z)
            is_complete = not handler.has_surrogates
        return energy / jnp.asarray(self.temperature, jnp.result_type(energy)), is_complete


def constrain_latents(
    model: Model, args: tuple, kwargs: dict, z: dict[str, Array]
) -> dict[str, Array]:
    """Return the constrained values of the latents `z`, and those of the deterministic sites."""

    def fill_missing_latent(site: Message) -> object:
        # A block of NumPyro's `Gibbs` does not receive the latents of the other blocks.
        return init_to_feasible(site) if is_latent(site) and site["value"] is None else None

    def seeded_model(*args: Any, **kwargs: Any) -> None:
        with handlers.seed(rng_seed=key):
            RandomnessHandler(PeriodicHandler(model), key)(*args, **kwargs)

    key = jax.random.key(0)
    with handlers.substitute(substitute_fn=fill_missing_latent):
        return constrain_fn(seeded_model, args, kwargs, z, return_deterministic=True)


class Point(NamedTuple):
    """The fields of a `LangevinState` that depend only on its position."""

    z: PyTree
    potential_energy: Float[Array, ""]
    gradient: Float[Array, " dim"]


class LocalPotential(NamedTuple):
    """The potential at `z + scale @ displacement`, as a function of the whitened displacement.

    Attributes:
        scale: A square root of the inverse mass matrix.
        key: The source of the model's randomness, which is thus equal at every displacement.
    """

    potential: Potential
    z: PyTree
    scale: Scale
    key: PRNGKeyArray

    @property
    def origin(self) -> Float[Array, " dim"]:
        """The zero displacement."""
        return jnp.zeros_like(ravel_pytree(self.z)[0])

    def at(self, displacement: Float[Array, " dim"]) -> Point:
        """Evaluate the energy and its gradient, which is NaN if the energy is not finite."""
        evaluate = jax.value_and_grad(self._compute_energy, has_aux=True)
        (energy, (z, is_complete)), gradient = evaluate(displacement)
        gradient = jnp.where(jnp.isfinite(energy), gradient, jnp.nan)
        return Point(z, jnp.where(is_complete, energy, jnp.nan).astype(gradient.dtype), gradient)

    def hessian(self) -> Float[Array, "dim dim"]:
        """Return the Hessian of the potential at `z`."""
        local = self._replace(potential=self.potential._replace(second_order=True))
        return jax.hessian(lambda u: local._compute_energy(u)[0])(self.origin)

    def displace_latents(self, displacement: Float[Array, " dim"]) -> PyTree:
        """Return the latents `z + scale @ displacement`."""
        flat, unravel = ravel_pytree(self.z)
        return unravel(flat + apply_scale(self.scale, displacement))

    def _compute_energy(self, displacement: Array) -> tuple[Array, tuple[PyTree, bool]]:
        z = self.displace_latents(displacement)
        energy, is_complete = self.potential.evaluate(z, self.key)
        return energy, (z, is_complete)


@dataclasses.dataclass(frozen=True)
class _CurvatureConfig:
    """The tuned settings of the estimates. Curvatures are relative to the current scale."""

    num_random_probes: int = 8
    max_probe_batch_size: int = 16
    max_whitening_rounds: int = 8
    num_power_iterations: int = 6
    num_gradient_samples: int = 16
    # Probes of the wrong length are unreliable, so each measurement is clipped to this range.
    min_curvature: float = 1e-2
    max_curvature: float = 1e4
    # The curvature of a probe whose gradient is not finite, and the limit of a term of an average.
    barrier_curvature: float = 1e2
    # Whitening has converged when every curvature is within this factor of 1.
    whitening_tolerance: float = 8.0


_CONFIG = _CurvatureConfig()


class _WhiteningState(NamedTuple):
    scale: Array
    gradient: Array
    max_curvature: Array
    should_repeat: Array | bool
    num_rounds: Array | int


def whiten_potential(
    local: LocalPotential, gradient: Array, weight: Array
) -> tuple[Array, Array, Array]:
    """Multiply the dense or diagonal `local.scale` by `((1 - weight) I + weight |H|)^(-1/2)`.

    Successive weights of 1/2, 1/3, ... whiten the mean Hessian `H` of several positions. A weight
    of 1 whitens it at this position, and repeats until the probes match the resulting scale.

    Returns:
        The new scale; `gradient` in its coordinates; and the largest curvature along its axes,
        which is at least 1.
    """

    def refine(state: _WhiteningState) -> _WhiteningState:
        curvatures, axes = _estimate_curvatures(local._replace(scale=state.scale))
        upper_limit = jnp.where(weight < 1, _CONFIG.barrier_curvature, _CONFIG.max_curvature)
        curvatures = jnp.clip(curvatures, _CONFIG.min_curvature, upper_limit)
        factors = jax.lax.rsqrt(1 - weight + weight * curvatures)
        update = factors if axes is None else matmul(axes * factors, axes.T)
        is_inaccurate = jnp.maximum(curvatures, 1 / curvatures).max() > _CONFIG.whitening_tolerance
        may_repeat = (weight == 1) & (state.num_rounds < _CONFIG.max_whitening_rounds)
        return _WhiteningState(
            scale=apply_scale(update, state.scale),
            gradient=apply_scale(update, state.gradient),
            max_curvature=jnp.maximum(jnp.max(curvatures * factors**2), 1),
            should_repeat=is_inaccurate & may_repeat,
            num_rounds=state.num_rounds + 1,
        )

    state = _WhiteningState(jnp.asarray(local.scale), gradient, weight, True, 1)
    state = jax.lax.while_loop(lambda state: state.should_repeat, refine, state)
    return state.scale, state.gradient, state.max_curvature


def estimate_max_curvature(
    local: LocalPotential, curvature: Array, direction: Array
) -> tuple[Array, Array]:
    """Refine an estimate of the largest `curvature` and its `direction` by power iteration."""
    noise = jax.random.normal(jax.random.fold_in(local.key, 2), direction.shape, direction.dtype)
    direction = direction + noise / (2 * jnp.linalg.norm(noise))

    def refine(_: Array, estimate: tuple[Array, Array]) -> tuple[Array, Array]:
        curvature, direction = estimate
        probe_length = jax.lax.rsqrt(curvature)
        product = probe_length * _estimate_hessian_product(local, probe_length * direction)
        ratio = jnp.linalg.norm(product)
        direction = jnp.where(jnp.isfinite(ratio) & (ratio > 0), product / ratio, direction)
        ratio = jnp.where(jnp.isfinite(ratio), ratio, _CONFIG.barrier_curvature)
        # The square root damps the update, since the curvature sets the next probe's length.
        ratio = jnp.sqrt(jnp.clip(ratio, _CONFIG.min_curvature, _CONFIG.max_curvature))
        return curvature * ratio, direction

    estimate = (curvature, direction / jnp.linalg.norm(direction))
    return jax.lax.fori_loop(0, _CONFIG.num_power_iterations, refine, estimate)


def estimate_gradient_variance(local: LocalPotential) -> Array:
    """Return the largest variance among the coordinates of a stochastic gradient."""
    keys = jax.random.split(local.key, _CONFIG.num_gradient_samples)
    gradients = jax.lax.map(lambda key: local._replace(key=key).at(local.origin).gradient, keys)
    return jnp.var(gradients, axis=0, ddof=1).max()


def _estimate_curvatures(local: LocalPotential) -> tuple[Array, Array | None]:
    """Return the absolute eigenvalues of the Hessian, and its eigenvectors.

    If `local.scale` is diagonal, return the norms of the Hessian's rows and `None`.
    """
    origin = local.origin
    is_dense = np.ndim(local.scale) == 2
    if is_dense:
        # Pad to whole batches, since a remainder would compile the model again.
        num_batches = math.ceil(origin.size / _CONFIG.max_probe_batch_size)
        batch_size = math.ceil(origin.size / num_batches)
        probes = jnp.eye(num_batches * batch_size, origin.size, dtype=origin.dtype)
    else:
        batch_size = None
        shape = (_CONFIG.num_random_probes, origin.size)
        probes = jax.random.rademacher(jax.random.fold_in(local.key, 1), shape, origin.dtype)
    products = jax.lax.map(partial(_estimate_hessian_product, local), probes, batch_size=batch_size)
    is_finite = jnp.isfinite(jnp.sum(products**2, axis=1, keepdims=True))
    products = jnp.where(is_finite, products, _CONFIG.barrier_curvature * probes)
    if not is_dense:
        return jnp.sqrt(jnp.mean(products**2, axis=0)), None
    curvatures, axes = jnp.linalg.eigh(products[: origin.size])
    return jnp.abs(curvatures), axes


def _estimate_hessian_product(local: LocalPotential, displacement: Array) -> Array:
    """Approximate `H @ displacement` by a central difference of gradients.

    The two gradients share a key, so most of their noise cancels.
    """
    displacements = jnp.stack([displacement, -displacement])
    forward, backward = jax.vmap(lambda u: local.at(u).gradient)(displacements)
    return (forward - backward) / 2
