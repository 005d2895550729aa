"""The settings of an iterative algorithm at each step."""

from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import to_device
from scorejax._checks import require_positive

type Setting = ArrayLike | Callable[[Array], ArrayLike]


class Schedule(eqx.Module):
    """The noise level, the regularization weight, the step size and the momentum at each step.

    Each setting is a number, an array with one entry for each step, or a function of the step
    index, such as an Optax schedule.

    Args:
        sigma: The noise level of the prior.
        alpha: The weight of the regularizer in `F + alpha R`.
        step_size: The step size, which Renaud et al. (2024) call `delta`.
        momentum: Each step starts from `x + momentum * (x - previous x)`.
        num_steps: The number of steps. It is required if no setting is an array.

    Examples:
        >>> sj.Schedule([2.0, 1.0], alpha=1.0, step_size=lambda k: 1 / (k + 1)).step_size.tolist()
        [1.0, 0.5]
    """

    sigma: Float[Array, " steps"]
    alpha: Float[Array, " steps"]
    step_size: Float[Array, " steps"]
    momentum: Float[Array, " steps"]

    def __init__(
        self,
        sigma: Setting,
        alpha: Setting,
        step_size: Setting,
        *,
        momentum: Setting = 0.0,
        num_steps: int | None = None,
    ) -> None:
        settings = (sigma, alpha, step_size, momentum)
        shapes = {np.shape(setting) for setting in settings if not callable(setting)} - {()}
        if num_steps is not None:
            shapes.add((num_steps,))
        shape = min(shapes, default=())
        if len(shapes) != 1 or len(shape) != 1 or shape[0] < 1:
            raise ValueError(
                "A schedule needs one positive length, from `num_steps` or from its arrays, "
                f"but got shapes {sorted(shapes)}."
            )

        def expand(setting: Setting) -> Array:
            if callable(setting):
                setting = _evaluate_at_steps(setting, shape[0])
            return jnp.broadcast_to(to_device(setting), shape)

        self.sigma, self.alpha, self.step_size, self.momentum = map(expand, settings)
        require_positive("alpha", self.alpha, or_zero=True)
        require_positive("step_size", self.step_size)

    def __len__(self) -> int:
        return self.sigma.shape[-1]

    @classmethod
    def annealed(
        cls,
        first: Float[ArrayLike, ""],
        last: Float[ArrayLike, ""],
        *,
        step_size: Setting,
        num_steps: int,
        alpha: Setting = 1.0,
        num_levels: int = 16,
    ) -> Self:
        """Return `num_levels` equal stages, with `sigma` geometric from `first` to `last`."""
        require_positive("first", first)
        require_positive("last", last)
        num_levels = min(num_levels, num_steps)
        level = np.arange(num_steps) * num_levels // num_steps
        fraction = 1 - (num_levels - 1 - level) / max(num_levels - 1, 1)
        return cls(first ** (1 - fraction) * last**fraction, alpha, step_size)


def _evaluate_at_steps(function: Callable, num_steps: int) -> Array:
    return jax.vmap(function)(jnp.arange(num_steps, dtype=float))
