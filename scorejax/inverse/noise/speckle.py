"""Speckle: the multiplicative noise of radar, sonar and ultrasound."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float
from scipy import optimize, special

from scorejax._arrays import as_inexact
from scorejax._checks import require_positive
from scorejax._tracing import is_traced
from scorejax.inverse.noise.base import AbstractImageNoise, AbstractNoise, Scalar, get_image_hooks
from scorejax.inverse.operators.base import (
    AbstractOperator,
    HookArray,
    Identity,
    optional,
    positive_scalar,
)
from scorejax.inverse.operators.filters import box_filter, maximum_filter
from scorejax.inverse.operators.solvers import Solution


@dataclasses.dataclass(frozen=True)
class _SpeckleConfig:
    """The settings of despeckling."""

    num_newton_steps: int = 12  # From its upper bound, the root is then exact to rounding.
    smoothing_side_pixels: int = 5  # Of the mean that separates an image's range from its noise.
    max_contrast_gain: float = 0.1
    looks_range: tuple[float, float] = (0.3, 1e4)  # Of an estimate.
    # With few looks the logarithm has a long dark tail, which a denoiser turns into line artifacts.
    # An estimated area is raised by this fraction over the number of looks, as simulations favor.
    area_gain_looks: float = 0.25
    point_side_pixels: int = 9  # A bright structure narrower than this is not background.
    # A pixel is a point target if its ratio to the estimate has a p-value below the first. It may
    # be one if that is below the second, and its ratio to the background is below the third.
    point_p_values: tuple[float, float, float] = (1e-8, 0.03, 1e-6)


_CONFIG = _SpeckleConfig()


class LogSpeckle(AbstractImageNoise):
    """The logarithm of speckle, `y = x + log S`, which has the Fisher-Tippett distribution.

    Attributes:
        looks: The shape `L` of the gamma distribution of `S`, whose mean is 1.
        area: The number of pixels that equal one independent sample. It divides the likelihood.
    """

    looks: Float[Array, ""] | None = eqx.field(
        converter=optional(positive_scalar("looks")), default=None
    )
    area: Float[Array, ""] | None = eqx.field(
        converter=optional(positive_scalar("area")), default=None
    )

    is_local = True

    def __call__(self, y: Array, mean: Array) -> Array:
        looks, area = self._get_parameters(mean.dtype)
        return (looks * (mean - y + jnp.exp(y - mean) - jnp.log(looks)) + gammaln(looks)) / area

    def equivalent_std(self, y: HookArray) -> float:
        looks, area = self._get_concrete_parameters()
        return math.sqrt(special.polygamma(1, looks) * area)

    def misfit(self, y: HookArray, mean: HookArray, observed: HookArray) -> Scalar:
        return AbstractNoise.misfit(dataclasses.replace(self, area=None), y, mean, observed)

    def completed(self, measure: Callable[[], AbstractNoise]) -> AbstractNoise:
        if self.looks is not None and self.area is not None:
            return self
        gaussian = measure()
        max_variance, min_variance = special.polygamma(1, _CONFIG.looks_range)
        variance = np.clip(float(gaussian.gaussian_std or 0) ** 2, min_variance, max_variance)
        looks = self.looks or optimize.brentq(
            lambda n: special.polygamma(1, n) - variance, 0.1, 1e5
        )
        area = max(float(get_image_hooks(gaussian).correlation_area), 1)
        area *= 1 + _CONFIG.area_gain_looks / float(looks)
        return dataclasses.replace(self, looks=float(looks), area=self.area or area)

    def solve(
        self, y: Array, operator: AbstractOperator, z: Array, step_size: Array, guess: Array
    ) -> Solution:
        if operator != Identity() and not operator.keeps_values:
            raise ValueError("Speckle takes no operator but a mask: its unknown is a logarithm.")
        # v = y - x is the root of the convex function a (exp(v) - 1) + v - residual. Newton's
        # method converges to it monotonically from any upper bound.
        looks, area = self._get_parameters(z.dtype)
        residual = y - z
        a = step_size * looks / area
        v = jnp.minimum(residual / (1 + a), jnp.log1p(jnp.maximum(residual, 0) / a))
        for _ in range(_CONFIG.num_newton_steps):
            v -= (a * jnp.expm1(v) + v - residual) / (a * jnp.exp(v) + 1)
        return Solution(z + operator.where_observed(residual - v))

    def decode(self, x: HookArray, y: HookArray) -> Array:
        looks, _ = self._get_concrete_parameters()
        thresholds = np.log(special.gammainccinv(looks, _CONFIG.point_p_values) / looks)
        return _correct_radiometry(x, y, thresholds.astype(x.dtype))

    def unbiased(self, y: HookArray) -> Array:
        looks, _ = self._get_concrete_parameters()
        return jnp.subtract(y, float(special.digamma(looks) - math.log(looks)))

    def value_range(self, start: HookArray, data_range: Scalar | None) -> tuple[Array, Array]:
        return _find_value_range(start, max(3 * self.equivalent_std(start), 1.0))

    def _get_parameters(self, dtype: DTypeLike) -> tuple[Array, Array | int]:
        if self.looks is None:
            raise ValueError(
                "looks is None. Pass the number of looks: only `restore` estimates it."
            )
        return self.looks.astype(dtype), 1 if self.area is None else self.area.astype(dtype)

    def _get_concrete_parameters(self) -> tuple[float, float]:
        """Return `looks` and `area` for SciPy, which has the inverse of the gamma distribution."""
        if self.looks is None or is_traced(self):
            raise TypeError(
                "The `looks` and `area` of speckle must be concrete numbers. Close over the "
                "`noise` of an earlier result, instead of passing it through `jit` or `vmap`."
            )
        return float(self.looks), 1.0 if self.area is None else float(self.area)


@jax.jit
def _find_value_range(image: Array, min_width: float) -> tuple[Array, Array]:
    smoothed = box_filter(image, _CONFIG.smoothing_side_pixels)
    low, high = jnp.quantile(smoothed, jnp.array([0.002, 0.998], image.dtype))
    width = jnp.maximum(high - low, min_width)
    return (low + high - width) / 2, (low + high + width) / 2


@jax.jit
def _correct_radiometry(x: Array, y: Array, thresholds: Float[Array, "3"]) -> Array:
    """Remove the bias of a log-domain estimate `x`, and restore the point targets of `y`.

    `thresholds` are the log ratios that speckle exceeds with the probabilities `point_p_values`.
    """
    point_threshold, weak_threshold, background_threshold = thresholds
    is_observed = jnp.isfinite(y)
    y = jnp.where(is_observed, y, x)
    mean = partial(jnp.mean, where=is_observed)

    def compute_ratios(x: Array) -> Array:
        return jnp.exp(jnp.minimum(y - x, point_threshold))

    # Smoothing the logarithm darkens the image, most where it is bright. A small contrast gain
    # makes the ratios independent of the brightness.
    x = x + jnp.log(mean(compute_ratios(x)))
    centered = x - mean(x)
    gain = mean(centered * compute_ratios(x)) / (mean(centered**2) + 1e-9)
    x = x + jnp.clip(gain, 0, _CONFIG.max_contrast_gain) * (x - jnp.median(x))

    # A point target has no speckle, so it keeps its value. A possible one gets the mean intensity.
    filled = jnp.where(is_observed, y, x)
    side = _CONFIG.point_side_pixels
    background = maximum_filter(-maximum_filter(-x, side), side)
    may_be_point = (filled - background > background_threshold) & (filled - x > weak_threshold)
    averaged = jnp.where(may_be_point, jnp.logaddexp(x, filled) - math.log(2), x)
    x = jnp.where(filled - x > point_threshold, filled, averaged)

    # An offset preserves the total intensity.
    return x + (jnp.log(mean(jnp.exp(y - y.max()))) - jnp.log(mean(jnp.exp(x - y.max()))))


class Speckle(LogSpeckle):
    """Speckle in an intensity image, such as radar: `x` times gamma noise of mean 1.

    The image is restored through its logarithm, so the result does not depend on its unit.
    `restore` estimates any attribute that is omitted. It treats NaN, zeros and one repeated
    negative value as pixels with no data, and returns those unchanged.

    Attributes:
        looks: The number of looks, which is the shape of that gamma distribution.
        area: The number of correlated pixels that equal one independent sample.
    """

    @eqx.filter_jit
    def no_data(self, y: HookArray) -> Array:
        # In a quantized image, about as many values round to zero as to the first level above it.
        num_smallest = jnp.sum(y == jnp.min(y, where=y > 0, initial=np.inf))
        is_quantized = (num_smallest > 1) & (jnp.sum(y == 0) < 3 * num_smallest)
        is_sentinel = (y < 0) & jnp.all(y == jnp.min(y, where=y < 0, initial=0), where=y < 0)
        return jnp.any(y > 0) & (jnp.isnan(y) | is_sentinel | ((y == 0) & ~is_quantized))

    def encode(self, y: ArrayLike) -> Array:
        require_positive("The intensity", y, or_zero=True)
        y = as_inexact(y)
        # A zero was rounded down from below the smallest positive value of the image.
        smallest = jnp.where(y.any(), jnp.min(y, where=y > 0, initial=jnp.inf), 1e-30)
        return jnp.log(jnp.maximum(y, smallest / 2))

    def decode(self, x: HookArray, y: HookArray) -> Array:
        return jnp.exp(super().decode(x, y))
