"""The optimizers and schedules with which the library trains its networks."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from scorejax._types import PyTree

_SECOND_MOMENT_DECAY = 0.99
_MAX_GRADIENT_NORM = 10.0


def create_adamw(
    schedule: optax.Schedule, weight_decay: float | Array, max_gradient_norm: float
) -> optax.GradientTransformation:
    """Return the AdamW of Loshchilov and Hutter (2019), with gradient clipping.

    `weight_decay` may be traced, and applies only to matrices. Each call creates new functions, and
    so a new cache key for `jit`. Call it inside the jitted function, or cache its result.
    """
    mask = partial(jax.tree.map, lambda leaf: leaf.ndim > 1)
    adamw = optax.adamw(schedule, b2=_SECOND_MOMENT_DECAY, weight_decay=weight_decay, mask=mask)
    return optax.chain(optax.clip_by_global_norm(max_gradient_norm), adamw)


def create_cosine_optimizer(
    preconditioner: Literal["adam", "muon"],
    learning_rate: ArrayLike,
    weight_decay: ArrayLike,
    num_steps: int,
) -> optax.GradientTransformation:
    """Return Adam, or the Muon of Jordan et al. (2024), with weight decay and a cosine schedule.

    Muon requires that all parameters be matrices. The decay applies to a model's
    `get_decayed_weights()` if it has that method, and otherwise to its matrices. `learning_rate`
    and `weight_decay` may be traced.
    """
    schedule = optax.warmup_cosine_decay_schedule(0.0, 1.0, num_steps // 30, num_steps, 0.05)

    def add_decay(updates: PyTree, params: PyTree) -> PyTree:
        if hasattr(params, "get_decayed_weights"):
            decayed = params.get_decayed_weights()
        else:
            decayed = jax.tree.map(lambda leaf: leaf * float(leaf.ndim > 1), params)
        return optax.tree.add_scale(updates, weight_decay, decayed)

    return optax.chain(
        optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
        _scale_by_muon()
        if preconditioner == "muon"
        else optax.scale_by_adam(b2=_SECOND_MOMENT_DECAY),
        optax.stateless(add_decay),
        optax.scale_by_learning_rate(lambda step: learning_rate * schedule(step)),
    )


def _scale_by_muon() -> optax.GradientTransformation:
    """Return Muon's orthogonalization, scaled to a root mean square of 0.2, which Adam's has."""
    axes = partial(jax.tree.map, lambda _: optax.contrib.MuonDimensionNumbers())
    return optax.chain(
        optax.contrib.scale_by_muon(weight_dimension_numbers=axes),
        optax.stateless_with_tree_map(
            lambda update, _: 0.2 * max(jnp.shape(update)) ** 0.5 * update
        ),
    )


def create_trapezoidal_schedule(
    learning_rate: ArrayLike, num_steps: ArrayLike, num_warmup_steps: int
) -> optax.Schedule:
    """Return a schedule with a linear warm-up, a plateau at `learning_rate`, and a linear decay.

    The decay takes the last five eighths of the steps, and ends at 2% of `learning_rate`. Unlike
    in Optax's schedules, `learning_rate` and `num_steps` may be traced.
    """

    def schedule(step: ArrayLike) -> ArrayLike:
        warmup = (step + 1) / num_warmup_steps
        decay = 1.6 * (1 - step / num_steps)
        return learning_rate * jnp.clip(jnp.minimum(warmup, decay), 0.02, 1)

    return schedule


def track_parameter_average(decay: float) -> optax.GradientTransformation:
    """Return a transformation whose state is an exponential moving average of the parameters.

    It leaves the updates unchanged. `optax.ema` averages the updates instead.
    """

    def update(updates: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        return updates, optax.incremental_update(params, state, 1 - decay)

    return optax.GradientTransformation(lambda params: params, update)
