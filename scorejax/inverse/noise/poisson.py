"""Photon counts: of emitted light, and of X-rays that are transmitted through an object."""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix as optx
from jax.scipy.special import gammaln, xlogy
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import as_inexact
from scorejax._checks import require, require_positive
from scorejax._types import PyTree
from scorejax.inverse.noise.base import AbstractImageNoise, AbstractNoise, compute_misfit
from scorejax.inverse.noise.gaussian import SensorNoise
from scorejax.inverse.operators.base import (
    AbstractOperator,
    HookArray,
    Identity,
    positive_scalar,
)
from scorejax.inverse.operators.solvers import Solution, get_tolerance, run_solver

ANSCOMBE_OFFSET = 3 / 8  # The variance that Anscombe's transform assigns to a count of rate 0.
_MIN_RATE = 1e-8
_COUNT_OFFSET = 0.5  # Added to a count, it makes the logarithm finite and nearly unbiased.


class PoissonNoise(AbstractImageNoise):
    """Counts of photons, `y ~ Poisson(peak * mean)`.

    Rates below 1e-8 are raised to it, so the likelihood stays finite and has no gradient there.
    Prefer proximal steps, which respect that bound. Negative counts are treated as read noise about
    a subtracted offset. Their mean square is then added to both the counts and the rates.

    Attributes:
        peak: The expected count where the operator gives 1.
    """

    peak: Float[Array, ""] = eqx.field(converter=positive_scalar("peak"))

    bounds = (0.0, math.inf)

    def __call__(self, y: Array, mean: Array) -> Array:
        y, shift = _shift_counts(y)
        rate = jnp.maximum(self.peak.astype(mean.dtype) * mean + shift, _MIN_RATE)
        return rate - xlogy(y, rate) + gammaln(y + 1)

    @eqx.filter_jit
    def equivalent_std(self, y: HookArray) -> Array:
        counts, _ = _shift_counts(as_inexact(y))
        return counts.mean() ** 0.5 / self.peak.astype(counts.dtype)

    def solve(
        self, y: Array, operator: AbstractOperator, z: Array, step_size: Array, guess: Array
    ) -> Solution:
        peak = self.peak.astype(z.dtype)
        y, shift = _shift_counts(y)

        def apply_prox(v: Array, step_size: Array) -> Array:
            """Return the positive root of a quadratic, in the form that avoids cancellation."""
            shifted = v + shift / peak - step_size * peak
            large_root = (jnp.abs(shifted) + jnp.sqrt(shifted**2 + 4 * step_size * y)) / 2
            small_root = step_size * y / jnp.where(large_root > 0, large_root, 1)
            return jnp.where(shifted >= 0, large_root, small_root) - shift / peak

        if operator == Identity():
            return Solution(apply_prox(z, step_size))
        variance = (y.mean() + 0.1) / peak**2
        return _solve_by_admm(apply_prox, variance, operator, z, step_size, guess)

    def as_sensor(self, y: HookArray) -> SensorNoise:
        std, curve = self._tabulate_variance(y)
        return SensorNoise(std, curve=curve)

    @eqx.filter_jit
    def unbiased(self, y: HookArray) -> Array:
        counts = as_inexact(y)
        return counts / self.peak.astype(counts.dtype)

    @eqx.filter_jit
    def _tabulate_variance(self, y: HookArray) -> tuple[Array, Array]:
        """Return the `std` and the `curve` of the equivalent `SensorNoise`."""
        y = jnp.asarray(y, self.peak.dtype)
        min_variance = _shift_counts(y)[1] + ANSCOMBE_OFFSET
        counts = jnp.geomspace(0.1, 100 * jnp.maximum(y.max(), 1), 63, dtype=y.dtype)
        counts = jnp.pad(counts, (1, 0))
        return 1 / self.peak, jnp.stack([counts / self.peak, counts + min_variance])


def _shift_counts(y: Array) -> tuple[Array, Array]:
    """Return the counts `y` plus the variance of their read noise, and that variance."""
    negatives = jnp.minimum(y, 0)
    shift = jnp.sum(negatives**2) / jnp.maximum(jnp.sum(jnp.sign(-negatives)), 1)
    return jnp.maximum(y + shift, 0), shift


def _solve_by_admm(
    apply_prox: Callable[[Array, Array], Array],
    variance: Array,
    operator: AbstractOperator,
    z: Array,
    step_size: Array,
    guess: Array,
) -> Solution:
    """Minimize `f(A x) + |x - z|^2 / (2 step_size)`, where `apply_prox` is the proximal map of `f`.

    ADMM splits off `v = A x`, with the penalty `1 / variance` matched to the noise.
    """
    std = jnp.sqrt(variance)

    def step(state: PyTree) -> tuple[tuple[Array, ...], Array | bool]:
        # `A x` and the dual are stored in units of `std`, to which the tolerances refer.
        x, scaled_mean, scaled_dual = state
        dual = std * scaled_dual
        v = apply_prox(std * scaled_mean + dual, variance)
        x, converged = operator.solve(v - dual, z, variance / step_size, x)
        mean = operator(x)
        return (x, mean / std, (dual + mean - v) / std), converged

    solver = optx.FixedPointIteration(
        get_tolerance(z, 0.85), 7 * get_tolerance(z), lambda change: optx.rms_norm(change[1:])
    )
    scaled_mean = operator(guess) / std
    end, converged = run_solver(
        optx.fixed_point,
        lambda state, _: step(state)[0],
        solver,
        (guess, scaled_mean, jnp.zeros_like(scaled_mean)),
        lambda state: jax.tree.map(jnp.subtract, step(state)[0], state),
    )
    return Solution(end[0], converged & step(end)[1])


class TransmissionNoise(AbstractNoise):
    """Counts of transmitted photons, `y ~ Poisson(photons * exp(-mean))`, as in CT.

    The proximal map is that of weighted least squares on `log(photons / y)`.

    Attributes:
        photons: The expected count with no object: one number, or an array that broadcasts to the
            counts, such as `(detectors, 1)`.

    Examples:
        >>> sj.TransmissionNoise(1000).unbiased(np.array([135.0])).round(2).tolist()
        [2.0]
    """

    photons: Float[Array, "..."]

    def __init__(self, photons: Float[ArrayLike, "..."]) -> None:
        self.photons = as_inexact(photons)
        require_positive("photons", self.photons)

    def __call__(self, y: Array, mean: Array) -> Array:
        log_rate = jnp.log(self.photons.astype(mean.dtype)) - mean
        return jnp.exp(log_rate) - y * log_rate + gammaln(y + 1)

    def encode(self, y: ArrayLike) -> ArrayLike:
        require("y", y, lambda counts: ~(counts < 0), "counts of photons, so not negative")
        return y

    @eqx.filter_jit
    def unbiased(self, y: HookArray) -> Array:
        counts = as_inexact(y)
        return jnp.log(self.photons.astype(counts.dtype) / (counts + _COUNT_OFFSET))

    @eqx.filter_jit
    def equivalent_std(self, y: HookArray) -> Array:
        return jnp.sqrt(jnp.mean(1 / (as_inexact(y) + 1)))

    @eqx.filter_jit
    def misfit(self, y: HookArray, mean: HookArray, observed: HookArray) -> Array:
        rates = self.photons.astype(mean.dtype) * jnp.exp(-mean)
        return compute_misfit(y, rates, jnp.sqrt(rates + _COUNT_OFFSET), observed)

    def solve(
        self, y: Array, operator: AbstractOperator, z: Array, step_size: Array, guess: Array
    ) -> Solution:
        # Weights from the counts alone would be biased towards rays with positive noise.
        rates = self.photons.astype(y.dtype) * jnp.exp(-operator(guess))
        rates = jnp.clip(rates, y / 2 + _COUNT_OFFSET, 2 * (y + 1))
        damping = 1 / (rates.mean() * step_size)
        return operator.solve(self.unbiased(y), z, damping, guess, rates / rates.mean())
