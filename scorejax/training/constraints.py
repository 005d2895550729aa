"""Projections and penalties for the network classes of the paper in docs/papers.md."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import matmul
from scorejax._checks import require_positive, require_shape, require_within
from scorejax.networks.mlp import ScoreMLP
from scorejax.priors.adapters import as_prior
from scorejax.priors.base import make_score_function
from scorejax.training.losses import check_batch

_GELU_LIPSCHITZ_CONSTANT = 1.129  # The derivative at sqrt(2), rounded up.
_MAX_DERIVATIVE_ENTRIES = 2**20


def project_weights(
    model: ScoreMLP,
    *,
    max_weight: Float[ArrayLike, ""] | None = None,
    num_nonzero: int | None = None,
    max_slope: Float[ArrayLike, ""] | None = None,
) -> ScoreMLP:
    """Project `model` into the class `NN(L, W, S, B)` of eq. 4, so that each bound holds exactly.

    To project after each step, pass `project=eqx.Partial(project_weights, ...)` to `train`.

    Args:
        model: The model to project.
        max_weight: The bound `B`, to which the magnitudes of the weights and biases are clipped.
        num_nonzero: The sparsity `S`. All but this many of the largest weights and biases become 0.
        max_slope: A global bound on every first derivative of `f`, which is `C_1 / sigma_min^2` in
            Definition 3.3. The last layer is scaled so that a product of spectral norms meets it.
    """
    require_positive("max_weight", max_weight)
    require_positive("num_nonzero", num_nonzero)
    require_positive("max_slope", max_slope)
    params, unravel = ravel_pytree(model.network)
    if num_nonzero is not None:
        params = params.at[jnp.argsort(-jnp.abs(params))[num_nonzero:]].set(0)
    if max_weight is not None:
        params = jnp.clip(params, -jnp.asarray(max_weight), max_weight)
    network = unravel(params)
    if max_slope is not None:
        depth = len(network.weights) - 1
        norm_product = math.prod(jnp.linalg.norm(weight, 2) for weight in network.weights)
        lipschitz_bound = _GELU_LIPSCHITZ_CONSTANT**depth * norm_product
        output_weight = network.weights[-1] * jnp.minimum(1, max_slope / lipschitz_bound)
        network = eqx.tree_at(lambda network: network.weights[-1], network, output_weight)
    return eqx.tree_at(lambda model: model.network, model, network)


def sobolev_seminorms(
    function: Callable[[Float[Array, " dim"]], Float[Array, " dim"]],
    batch: Float[ArrayLike, "batch dim"],
    order: int,
) -> Float[Array, " dim"]:
    """Return the squared seminorm `|f_l|^2` in `W^{order, 2}(p)` of each output `l` of `function`.

    That is the mean, over `batch`, of the sum of squares of the distinct partial derivatives of
    this order. The cost grows as `dim^order`.

    Args:
        function: The vector field `f`, such as `ScoreMLP.f`.
        batch: Samples from `p`.
        order: The order of the derivatives, which is at least 0.
    """
    field = as_prior(function)
    batch = check_batch(field, batch)
    dim = batch.shape[-1]
    require_shape("batch", batch, (None, None))
    require_within("order", order, 0)
    require_within("D^(order + 1)", dim ** (order + 1.0), 1, _MAX_DERIVATIVE_ENTRIES)
    derivative = make_score_function(field, jnp.zeros((), batch.dtype))
    for _ in range(order):
        derivative = jax.jacfwd(derivative)
    # A mixed derivative appears once for each ordering of its indices. Only the sorted one counts.
    indices = np.indices((dim,) * order).reshape(order, dim**order)
    is_sorted = (np.diff(indices, axis=0) >= 0).all(0).astype(batch.dtype)
    return matmul(jnp.mean(jax.vmap(derivative)(batch) ** 2, 0).reshape(dim, -1), is_sorted)


def sobolev_penalty(
    model: ScoreMLP, batch: Float[ArrayLike, "batch dim"], order: int, limit: Float[ArrayLike, ""]
) -> Float[Array, ""]:
    """Return a penalty on the outputs `f_l` of `model.f` that exceed `limit` in `W^{order, 2}(p)`.

    The penalty is `sum_l max(|f_l|^2 / limit^2 - 1, 0)`, estimated on a `batch` from `p`. Add a
    multiple of it to the loss.

    In the paper, `order = alpha`. Definition 3.3 (ISM) has `limit = C_alpha / sigma_min^(2 alpha)`,
    on a batch of the data. Definition 3.6 (DSM) has `limit = C_alpha / sigma_t^(2 alpha)`, on a
    batch from `p_t`, the data after the Ornstein-Uhlenbeck process has run for time `t`.
    """
    seminorms = sobolev_seminorms(model.f, batch, order)
    return jnp.sum(jax.nn.relu(seminorms / jnp.asarray(limit, seminorms.dtype) ** 2 - 1))
