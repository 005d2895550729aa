"""The base classes of noise models: distributions of an observation given its noise-free value."""

import abc
import math
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact

from scorejax._tracing import is_traced
from scorejax.inverse.operators.base import AbstractOperator, HookArray, reject_subclass_hooks
from scorejax.inverse.operators.solvers import Solution

# A Python float, or a scalar array if it was computed by JAX.
type Scalar = float | Float[Array, ""]

_MAX_Z_SCORE = 5.0


class AbstractNoise(eqx.Module):
    """A distribution of the observation `y` given its noise-free value, for `restore(noise=...)`.

    A subclass implements `__call__` and `equivalent_std`. The other methods have general defaults.
    Except in `__call__`, `solve` and `encode`, `restore` passes them NumPy arrays, or tracers under
    `jit`, `vmap` or `grad`.

    Attributes:
        bounds: The lowest and highest possible values of the unknown.

    Examples:
        >>> class Logistic(sj.AbstractNoise):
        ...     def __call__(self, y, mean):
        ...         return -jax.scipy.stats.logistic.logpdf(y, mean, 0.02)
        ...
        ...     def equivalent_std(self, y):
        ...         return 0.02 * np.pi / 3**0.5
        >>> round(float(sj.Likelihood([0.0], None, Logistic())([0.0])), 3)
        -2.526
    """

    bounds = (-math.inf, math.inf)

    @abc.abstractmethod
    def __call__(
        self, y: Inexact[Array, "*shape"], mean: Inexact[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        """Return real terms, one for each entry of `y`, whose sum is `-log p(y | mean)`."""

    @abc.abstractmethod
    def equivalent_std(self, y: HookArray) -> Scalar:
        """Return the level of the most similar white Gaussian noise, given observed values `y`."""

    @property
    def white_std(self) -> Scalar | None:
        """The standard deviation if the noise is white and Gaussian, and otherwise `None`."""
        return None

    @property
    def gaussian_std(self) -> Scalar | None:
        """The typical standard deviation if the noise is Gaussian, and otherwise `None`."""
        return self.white_std

    def solve(
        self, y: Array, operator: AbstractOperator, z: Array, step_size: Array, guess: Array
    ) -> Solution | None:
        """Return the likelihood's proximal point at `z`, or `None` to use a general minimizer."""
        return None

    def misfit(self, y: HookArray, mean: HookArray, observed: HookArray) -> Scalar:
        """Return the mean square of the `observed` residuals, divided by its expected value."""
        std = self.equivalent_std(select_observed(y, observed))
        return compute_misfit(self.unbiased(y), mean, std, observed)

    def completed(self, measure: Callable[[], AbstractNoise]) -> AbstractNoise:
        """Return the model with its unset parameters estimated from the Gaussian `measure()`."""
        return self

    def at_least(self, std: Scalar) -> Self:
        """Return the model with its level raised to at least `std`, if it has a level."""
        return self

    def no_data(self, y: HookArray) -> HookArray | bool:
        """Return which entries of the user's data `y` cannot be measurements."""
        return False

    def encode(self, y: ArrayLike) -> ArrayLike:
        """Transform the user's data `y` to the observation that this model describes."""
        return y

    def decode(self, x: HookArray, y: HookArray) -> HookArray:
        """Transform an estimate `x` to the user's units. `y` is encoded, and NaN if unobserved."""
        return x

    def unbiased(self, y: HookArray) -> HookArray:
        """Return an unbiased estimate of the noise-free observation."""
        return y


class AbstractImageNoise(AbstractNoise):
    """A noise model that tells `restore` how it applies to an image.

    Attributes:
        is_local: Whether the model is valid for any crop of the image, once its per-pixel arrays
            are cropped too. `restore` may then work in tiles.
    """

    is_local = False

    @property
    def correlation_area(self) -> Scalar:
        """The number of pixels that equal one independent sample, in the mean of a region."""
        return 1.0

    def as_sensor(self, y: HookArray) -> AbstractNoise | None:
        """Return a `SensorNoise` for `unbiased(y)` that has the same gradient, or `None`."""
        return None

    def value_range(self, start: HookArray, data_range: Scalar | None) -> tuple[Scalar, ...] | None:
        """Return the values that map to a prior's 0 and 1, or `None` for black and white."""
        return None


class _ImageDefaults(AbstractImageNoise):
    """A view of any noise model, with the defaults of `AbstractImageNoise`."""

    noise: AbstractNoise

    def __call__(self, y: Array, mean: Array) -> Array:
        return self.noise(y, mean)

    def equivalent_std(self, y: HookArray) -> Scalar:
        return self.noise.equivalent_std(y)


def get_image_hooks(noise: AbstractNoise) -> AbstractImageNoise:
    """Return `noise` if it has the image hooks, and otherwise a view that has their defaults."""
    if isinstance(noise, AbstractImageNoise):
        return noise
    reject_subclass_hooks(noise, AbstractNoise, AbstractImageNoise)
    return _ImageDefaults(noise)


def select_observed(y: HookArray, observed: HookArray) -> HookArray:
    """Return the `observed` entries of `y` as a vector, the argument of `equivalent_std`.

    A traced array must have a static size, so there their mean replaces the unobserved entries.
    """
    if not is_traced(observed) and observed.all():
        return y.ravel()
    if is_traced((y, observed)):
        return jnp.where(observed, y, jnp.mean(y, where=observed)).ravel()
    return y[observed]


@jax.jit
def compute_misfit(y: Array, mean: Array, std: ArrayLike, observed: Array) -> Array:
    """Return the mean of `|y - mean|^2 / std^2` over the `observed` entries, or 1 if none is.

    Each term is capped, so that a few outliers cannot dominate. For a complex `y`, `std` is that of
    each of its two parts.
    """
    errors = abs(y - mean)
    squares = (errors / jnp.asarray(std, errors.dtype)) ** 2 / (1 + np.iscomplexobj(y))
    count = jnp.broadcast_to(observed, squares.shape).sum().astype(squares.dtype)
    total = jnp.where(observed, jnp.minimum(squares, _MAX_Z_SCORE**2), 0).sum()
    return jnp.where(count > 0, total / jnp.maximum(count, 1), 1.0)
