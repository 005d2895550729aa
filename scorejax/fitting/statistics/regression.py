"""Heteroscedastic regression by two small GELU networks, for a location and a log scale."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray

from scorejax._arrays import einsum, matmul
from scorejax._tracing import select
from scorejax.densities.bijectors import RegressionNetwork

_WEAK_PRECISION = 1e-3  # The prior precision of a linear term, and the minimum of any other.
_FROZEN_PRECISION = 1e12  # A prior precision that keeps a weight at its initial value.


class ConditionalFit(NamedTuple):
    """The result of `train_conditional`.

    Attributes:
        networks: The networks of the location and of the log scale, stacked. Use `jax.vmap` to
            call them.
        residuals: The standardized residual of each row.
        log_scales: The log scale of each row.
        size: The effective number of parameters.
    """

    networks: RegressionNetwork
    residuals: Float[Array, " rows"]
    log_scales: Float[Array, " rows"]
    size: Float[Array, ""]


class _Iterate(NamedTuple):
    """The flattened parameters of both networks, and their outputs on the training rows."""

    parameters: Float[Array, "2 parameters"]
    residuals: Float[Array, " rows"]
    log_scales: Float[Array, " rows"]


class _State(NamedTuple):
    """The state of the Levenberg-Marquardt iteration."""

    iterate: _Iterate
    group_precisions: Float[Array, "2 groups"]
    damping: Float[Array, ""]


def train_conditional(
    key: PRNGKeyArray,
    y: Float[ArrayLike, " rows"],
    inputs: Float[ArrayLike, "rows inputs"] | Float[ArrayLike, "2 rows inputs"],
    *,
    is_curved: Bool[ArrayLike, ""] | Bool[ArrayLike, "2"] = True,
    weights: Float[ArrayLike, ""] | Float[ArrayLike, " rows"] = 1.0,
    degrees: Float[ArrayLike, ""] = 30.0,
    num_curved: int = 4,
    width: int = 14,
    num_steps: int = 50,
) -> ConditionalFit:
    """Fit `y = location(inputs) + exp(log_scale(inputs)) * noise` with two small GELU networks.

    Levenberg-Marquardt steps maximize the likelihood for Student noise. Between steps, the weight
    decay of each network is updated by the evidence framework of MacKay (1992), so that unneeded
    units decay to zero. This is a pure function: jit it, vmap it over any array, or shard its rows.

    Args:
        key: The key that initializes the hidden units.
        y: The targets, of about unit scale.
        inputs: The inputs of both networks, or of each one. A column of zeros is ignored.
        is_curved: Whether each network has nonlinear terms. Otherwise it is linear.
        weights: The weight of each row.
        degrees: The degrees of freedom of the noise.
        num_curved: The number of leading inputs that the nonlinear terms depend on.
        width: The number of hidden units.
        num_steps: The number of steps.

    Examples:
        >>> x, noise = jax.random.normal(key, (2, 500))
        >>> fitted = sj.train_conditional(key, x**2 + 0.1 * noise, x[:, None])
        >>> jax.vmap(lambda network: network(jnp.ones(1)))(fitted.networks).round().tolist()
        [1.0, -2.0]
    """
    y = jnp.asarray(y, float)
    weights = jnp.asarray(weights, float)
    dof = jnp.asarray(degrees, float)
    inputs = jnp.asarray(inputs, float)
    inputs = jnp.broadcast_to(inputs, (2, *inputs.shape[-2:]))

    networks = _initialize_networks(key, width, inputs[..., :num_curved], inputs.shape[-1])
    _, unravel = ravel_pytree(jax.tree.map(lambda leaf: leaf[0], networks))
    prior_mean = jax.vmap(_flatten)(networks)
    fixed_precisions, group_masks = jax.vmap(_partition_parameters)(networks)
    is_curved = jnp.broadcast_to(jnp.asarray(is_curved), (2,))
    min_precisions = jnp.where(is_curved, _WEAK_PRECISION, _FROZEN_PRECISION)[:, None]

    def map_rows(function: Callable[[RegressionNetwork, Array], Array], parameters: Array) -> Array:
        return jax.vmap(jax.vmap(function, (None, 0)))(jax.vmap(unravel)(parameters), inputs)

    def evaluate(parameters: Array) -> _Iterate:
        locations, log_scales = map_rows(RegressionNetwork.__call__, parameters)
        return _Iterate(parameters, (y - locations) * jnp.exp(-log_scales), log_scales)

    def compute_loss(iterate: _Iterate, precisions: Array, scale_weights: Array) -> Array:
        parameters, residuals, log_scales = iterate
        terms = scale_weights * log_scales + (dof + 1) / 2 * jnp.log1p(residuals**2 / dof)
        return jnp.sum(weights * terms) + jnp.sum(precisions * (parameters - prior_mean) ** 2) / 2

    # In `einsum`, r indexes the networks, n the rows, p and q the parameters, and g their groups.
    def step(state: _State, step_index: Array) -> tuple[_State, Array]:
        (parameters, residuals, log_scales), group_precisions, damping = state
        precisions = fixed_precisions + einsum("rg,rgp->rp", group_precisions, group_masks)
        jacobian = map_rows(_compute_parameter_gradient, parameters)
        jacobian *= jnp.stack([jnp.exp(-log_scales), jnp.ones_like(y)])[..., None]
        robust_weights = (dof + 1) / (dof + residuals**2)
        information = weights * jnp.stack([robust_weights, jnp.full_like(y, 2 * dof / (dof + 3))])
        curvature = einsum("rnp,rnq->rpq", jacobian * information[..., None], jacobian)
        # A batched inverse waits for threads that concurrent programs may hold, so this is a loop.
        inverse, determined = jax.lax.map(
            lambda pair: _invert_curvature(pair[0], pair[1], damping), (curvature, precisions)
        )

        # The location overfits rows of high leverage, so their residuals understate the scale.
        leverages = information[0] * jnp.sum(matmul(jacobian[0], inverse[0]) * jacobian[0], 1)
        scale_weights = jnp.clip(1 - leverages, 0.1, 1) ** 2
        output_gradients = robust_weights * residuals, robust_weights * residuals**2 - scale_weights
        gradient = einsum("rnp,rn->rp", jacobian, weights * jnp.stack(output_gradients))
        gradient -= precisions * (parameters - prior_mean)
        trial = evaluate(parameters + einsum("rpq,rq->rp", inverse, gradient))
        trial_loss = compute_loss(trial, precisions, scale_weights)
        is_accepted = trial_loss < compute_loss(state.iterate, precisions, scale_weights)
        iterate = select(is_accepted, trial, state.iterate)

        # MacKay's update: a group's number of well-determined parameters, over its squared norm.
        summands = jnp.stack([determined, iterate.parameters**2])
        num_determined, squared_norms = einsum("krp,rgp->krg", summands, group_masks)
        updated = jnp.minimum(num_determined / (squared_norms + 1e-12), 10 * group_precisions)
        should_update = is_accepted & (step_index >= num_steps // 5) & (damping < 1)
        group_precisions = jnp.where(should_update, updated, group_precisions)
        damping = jnp.clip(damping * jnp.where(is_accepted, 0.3, 5.0), 1e-4, 1e6)
        state = _State(iterate, jnp.maximum(group_precisions, min_precisions), damping)
        return state, determined.sum()

    group_precisions = jnp.maximum(min_precisions, jnp.ones(group_masks.shape[1]))
    state = _State(evaluate(prior_mean), group_precisions, damping=jnp.asarray(10.0))
    state, sizes = jax.lax.scan(step, state, jnp.arange(num_steps))
    parameters, residuals, log_scales = state.iterate
    size = sizes[num_steps // 2 :].max()
    return ConditionalFit(jax.vmap(unravel)(parameters), residuals, log_scales, size)


def _flatten(network: RegressionNetwork) -> Array:
    return ravel_pytree(network)[0]


def _compute_parameter_gradient(network: RegressionNetwork, x: Array) -> Array:
    return _flatten(jax.grad(RegressionNetwork.__call__)(network, x))


def _partition_parameters(network: RegressionNetwork) -> tuple[Array, Array]:
    """Return the fixed prior precisions of a new `network`, and masks of the adaptive groups.

    A hidden unit initially depends on one input. The three groups are the units' weights on the
    other inputs, the output weights, and the quadratic weights.
    """
    zeros = jax.tree.map(jnp.zeros_like, network)

    def fill(**values: ArrayLike) -> Array:
        fields = {name: getattr(zeros, name) + value for name, value in values.items()}
        return _flatten(dataclasses.replace(zeros, **fields))

    is_cross_weight = (network.hidden_weights == 0).astype(float)
    fixed_precisions = fill(
        hidden_weights=1 - is_cross_weight,
        hidden_biases=1,
        linear_weights=_WEAK_PRECISION,
        intercept=_WEAK_PRECISION,
    )
    masks = fill(hidden_weights=is_cross_weight), fill(output_weights=1), fill(quadratic_weights=1)
    return fixed_precisions, jnp.stack(masks)


def _invert_curvature(curvature: Array, precisions: Array, damping: Array) -> tuple[Array, Array]:
    """Return the damped inverse, and how well the data determines each weight, from 0 to 1."""
    ridge = precisions + damping * (1 + curvature.diagonal() / 100)
    scale = jax.lax.rsqrt(curvature.diagonal() + ridge)
    scales = jnp.outer(scale, scale)
    inverse = jnp.linalg.inv((curvature + jnp.diag(ridge)) * scales) * scales
    return inverse, jnp.clip(1 - ridge * inverse.diagonal(), 0, 1)


def _initialize_networks(
    key: PRNGKeyArray, width: int, nonlinear_inputs: Array, num_inputs: int
) -> RegressionNetwork:
    """Return two stacked networks with zero output, whose units cycle over the nonzero inputs."""
    is_used = jnp.any(nonlinear_inputs != 0, 1)
    assignments = jnp.arange(width) % jnp.maximum(is_used.sum(1, keepdims=True), 1)
    is_assigned = is_used[:, None] & (jnp.cumsum(is_used, 1)[:, None] == assignments[..., None] + 1)
    signs = jax.random.rademacher(key, (2, width), float)
    return RegressionNetwork(
        hidden_weights=jnp.where(is_assigned, signs[..., None], 0),
        hidden_biases=signs * jnp.linspace(-2.0, 2.0, width),
        output_weights=jnp.zeros((2, width)),
        quadratic_weights=jnp.zeros((2, nonlinear_inputs.shape[-1])),
        linear_weights=jnp.zeros((2, num_inputs)),
        intercept=jnp.zeros(2),
    )
