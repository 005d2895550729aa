"""Negative log likelihoods `F`, with their gradients and proximal maps."""

import abc
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact

from scorejax._arrays import as_inexact, forward_attribute
from scorejax._checks import require, require_instance
from scorejax._tracing import is_traced
from scorejax.inverse.noise.base import AbstractNoise
from scorejax.inverse.noise.gaussian import GaussianNoise
from scorejax.inverse.noise.poisson import PoissonNoise
from scorejax.inverse.noise.speckle import LogSpeckle
from scorejax.inverse.operators.base import AbstractOperator, as_operator
from scorejax.inverse.operators.solvers import (
    Operator,
    Solution,
    check_solve_override,
    solve_proximal_point,
)


class AbstractLikelihood(eqx.Module):
    """The negative log likelihood `F(x)` of an observation. A subclass needs only `__call__`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        check_solve_override(cls, "prox", "solve_with_status")

    @abc.abstractmethod
    def __call__(self, x: Inexact[ArrayLike, "..."]) -> Float[Array, ""]:
        """Return `F(x) = -log p(y | x)`."""

    def gradient(self, x: Inexact[ArrayLike, "*shape"]) -> Inexact[Array, "*shape"]:
        """Return the gradient of `F`. For a complex `x` too, it points to the steepest ascent."""
        return jnp.conj(jax.grad(self.__call__)(as_inexact(x)))

    def prox(
        self,
        z: Inexact[ArrayLike, "*shape"],
        step_size: Float[ArrayLike, ""],
        guess: Inexact[ArrayLike, "*shape"] | None = None,
    ) -> Inexact[Array, "*shape"]:
        """Return the `x` that minimizes `F(x) + |x - z|^2 / (2 step_size)`. `guess` is near it."""
        z = as_inexact(z)
        guess = z if guess is None else jnp.asarray(guess, z.dtype)
        return self.solve(z, jnp.asarray(step_size, z.real.dtype), guess).x

    def solve(
        self,
        z: Inexact[Array, "*shape"],
        step_size: Float[Array, ""],
        guess: Inexact[Array, "*shape"],
    ) -> Solution:
        """Return the result of `prox` and whether it converged, for arrays of one precision.

        The default is L-BFGS, so override it if there is a closed form.
        """
        return solve_proximal_point(self, z, step_size)

    def check_smooth(self) -> None:
        """Raise `ValueError` if `F` is a hard constraint, which has no gradient."""


class Likelihood(AbstractLikelihood):
    """The likelihood of any observation, operator and noise model.

    Args:
        y: The observation. Entries that the operator does not observe are ignored, NaN included.
        operator: Any differentiable function. `None` is the identity.
        noise: The distribution of `y` given `operator(x)`.

    Examples:
        >>> sj.Likelihood([4.0], None, sj.GaussianNoise(1.0)).prox([0.0], step_size=1.0).tolist()
        [2.0]
    """

    y: Inexact[Array, "..."]
    operator: AbstractOperator
    noise: AbstractNoise

    def __init__(
        self, y: Inexact[ArrayLike, "..."], operator: Operator | None, noise: AbstractNoise
    ) -> None:
        require_instance("noise", noise, AbstractNoise, "For a level, use `GaussianNoise(std)`.")
        self.operator = as_operator(operator)
        self.noise = noise
        self.y = as_inexact(noise.encode(self.operator.where_observed(as_inexact(y))))
        require("y", self.y, np.isfinite, "finite")

    def __call__(self, x: ArrayLike) -> Array:
        self.check_smooth()
        y, mean = self._get_observation_and_mean(as_inexact(x))
        return self.operator.where_observed(self.noise(y, mean)).sum()

    @property
    def is_custom(self) -> bool:
        """Whether a subclass has changed `F` or its proximal map from those of `noise`."""
        return self._has_custom_value or type(self).solve is not Likelihood.solve

    def solve(self, z: Array, step_size: Array, guess: Array) -> Solution:
        if not self._has_custom_value:
            y, _ = self._get_observation_and_mean(z)
            solution = self.noise.solve(y, self.operator, z, step_size, guess)
            if solution is not None:
                return solution
        return super().solve(z, step_size, guess)

    def check_smooth(self) -> None:
        if not is_traced(self.noise) and self.noise.white_std == 0:
            raise ValueError("noise_std must be positive, except with `prox=True`, but is 0.")

    def replace(self, **fields: Array | AbstractOperator | AbstractNoise) -> Self:
        """Return a copy of the same class with another `y`, `operator` or `noise`."""
        return eqx.tree_at(
            lambda likelihood: [getattr(likelihood, name) for name in fields],
            self,
            list(fields.values()),
        )

    @property
    def _has_custom_value(self) -> bool:
        return type(self).__call__ is not Likelihood.__call__

    def _get_observation_and_mean(self, x: Array) -> tuple[Array, Array]:
        """Return `y` and `operator(x)` in one dtype, or raise if they are not comparable."""
        y = self.y
        mean = self.operator(x)
        if mean.shape != y.shape or (jnp.iscomplexobj(y) and not jnp.iscomplexobj(mean)):
            raise ValueError(
                f"For x of shape {x.shape} the operator gives {mean.dtype}{list(mean.shape)}, "
                f"but the observation is {y.dtype}{list(y.shape)}."
            )
        return y.astype(mean.dtype), mean


class GaussianLikelihood(Likelihood):
    """The likelihood of `y = operator(x) + noise_std * eps`, with standard normal `eps`.

    It is `Likelihood(y, operator, GaussianNoise(noise_std))`, so
    `F = |operator(x) - y|^2 / (2 noise_std^2)` plus a constant.

    Examples:
        >>> sj.GaussianLikelihood([3.0], lambda x: 2 * x, noise_std=1.0).gradient([1.0]).tolist()
        [-2.0]
    """

    noise_std = forward_attribute("noise.std")

    def __init__(
        self,
        y: Inexact[ArrayLike, "..."],
        operator: Operator | None,
        noise_std: Float[ArrayLike, ""],
    ) -> None:
        super().__init__(y, operator, GaussianNoise(noise_std))


class PoissonLikelihood(Likelihood):
    """The likelihood of `counts ~ Poisson(peak * operator(x))`.

    It is `Likelihood(counts, operator, PoissonNoise(peak))`.
    """

    counts = forward_attribute("y")
    peak = forward_attribute("noise.peak")

    def __init__(
        self,
        counts: Float[ArrayLike, "..."],
        operator: Operator | None = None,
        peak: Float[ArrayLike, ""] = 1.0,
    ) -> None:
        super().__init__(counts, operator, PoissonNoise(peak))


class FisherTippettLikelihood(Likelihood):
    """The likelihood of speckle in the log domain: `y = x + log S`, for a gamma `S` of mean 1.

    Args:
        y: The logarithm of the measured intensity. `x` is the logarithm of the reflectivity.
        looks: The shape `L` of the gamma distribution. The gradient is `L (1 - exp(y - x))`.
    """

    looks = forward_attribute("noise.looks")

    def __init__(self, y: Float[ArrayLike, "..."], looks: Float[ArrayLike, ""]) -> None:
        super().__init__(y, None, LogSpeckle(looks))
