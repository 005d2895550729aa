"""Gaussian noise: white, or as in a real sensor, correlated, signal-dependent and clipped."""

import dataclasses
import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.stats import norm
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import einsum, matmul, replace_fields, squared_norm, to_device
from scorejax._checks import require, require_positive, require_shape
from scorejax._tracing import is_traced, select
from scorejax._types import Shape
from scorejax.inverse.noise.base import (
    AbstractImageNoise,
    AbstractNoise,
    Scalar,
    compute_misfit,
    get_image_hooks,
)
from scorejax.inverse.operators._fft import filter_by_fft, get_fast_length
from scorejax.inverse.operators.base import (
    AbstractImageOperator,
    AbstractOperator,
    Function,
    HookArray,
    as_image_operator,
    optional,
    positive_scalar,
)
from scorejax.inverse.operators.solvers import MAX_SOLVER_STEPS, Solution, solve_cg


@dataclasses.dataclass(frozen=True)
class _SensorSolverConfig:
    """The settings of the solves of `SensorNoise`."""

    tolerance_stds: float = 0.01  # The residual at which a solve ends.
    # Of the initial residual, since the flux of a point source far exceeds the noise.
    refit_relative_tolerance: float = 1e-6
    # Of a clipped pixel whose estimate is already beyond the limit.
    min_censored_weight: float = 0.03
    padding_pixels: int = 16  # Keeps the preconditioner from coupling opposite borders.


_CONFIG = _SensorSolverConfig()


class GaussianNoise(AbstractImageNoise):
    """White Gaussian noise. In a complex observation, the real and imaginary parts each have it.

    Attributes:
        std: The standard deviation. At zero the likelihood has no gradient, and its proximal map
            projects onto `A(x) = y`.
    """

    std: Float[Array, ""] = eqx.field(converter=positive_scalar("noise_std", or_zero=True))

    is_local = True

    def __call__(self, y: Array, mean: Array) -> Array:
        squares = jnp.real((y - mean) * jnp.conj(y - mean))
        variance = self.std.astype(squares.dtype) ** 2
        num_parts = 1 + jnp.iscomplexobj(y)
        return (squares / variance + num_parts * jnp.log(2 * math.pi * variance)) / 2

    def equivalent_std(self, y: HookArray) -> Scalar:
        return self.white_std

    @property
    def white_std(self) -> Scalar:
        # The string is the shortest decimal of a float32: 0.1, and not 0.100000001.
        return self.std if is_traced(self.std) else float(str(np.asarray(self.std)))

    def solve(
        self, y: Array, operator: AbstractOperator, z: Array, step_size: Array, guess: Array
    ) -> Solution:
        return operator.solve(y, z, self.std.astype(z.real.dtype) ** 2 / step_size, guess)

    def at_least(self, std: Scalar) -> Self:
        return replace_fields(self, std=jnp.maximum(self.std, to_device(std, self.std.dtype)))

    def as_sensor(self, y: HookArray) -> SensorNoise:
        return SensorNoise(self.at_least(1e-30).std)


class SensorNoise(AbstractImageNoise):
    """The Gaussian noise of a sensor. `restore` estimates one, and returns it as `result.noise`.

    The noise is a stationary field, times `std`, times a factor that depends on the brightness.
    Gradients treat that factor as constant, which for photon noise gives the Poisson gradient.

    Attributes:
        std: One number, or one for each entry of the observation or each of its pixels.
        spectrum: Shape `(B, B, C)`, with a mean of 1: the field's power in each channel of `basis`.
            Entry `(i, j)` is at `i / 2B` and `j / 2B` cycles per pixel. With `C = 1` it applies to
            every channel. If omitted, the field is white.
        basis: An orthogonal `(C, C)` matrix whose columns are the combinations of channels that
            have independent noise. The default is the identity.
        curve: Shape `(2, K)`: increasing brightnesses, and the factor on the variance at each.
        clipped: The low and the high value at which the observation was clipped.
        max_solver_steps: The limit on conjugate-gradient steps in a proximal solve for an image.

    Examples:
        >>> noise = sj.SensorNoise(0.1, curve=[[0.0, 1.0], [1.0, 9.0]])
        >>> [round(std, 3) for std in noise.local_std(jnp.array([0.0, 1.0])).tolist()]
        [0.1, 0.3]
    """

    std: Array = eqx.field(converter=to_device)
    spectrum: Array | None = eqx.field(converter=optional(to_device), default=None)
    basis: Array | None = eqx.field(converter=optional(to_device), default=None)
    curve: Array | None = eqx.field(converter=optional(to_device), default=None)
    clipped: Array | None = eqx.field(converter=optional(to_device), default=None)
    max_solver_steps: int = eqx.field(static=True, default=MAX_SOLVER_STEPS, kw_only=True)

    is_local = True

    def __check_init__(self) -> None:
        require_positive("noise_std", self.std)
        shapes = {
            "spectrum": (None, None, None),
            "basis": (None, None),
            "curve": (2, None),
            "clipped": (2,),
        }
        for name, shape in shapes.items():
            if getattr(self, name) is not None:
                require_shape(name, getattr(self, name), shape)
        require_positive("spectrum", self.spectrum)
        if self.curve is not None and not is_traced(self.curve):
            levels, variances = np.asarray(self.curve)
            is_sorted = np.diff(levels, prepend=-np.inf) >= 0
            require("The brightnesses `curve[0]`", levels, lambda _: is_sorted, "non-decreasing")
            require_positive("The variances `curve[1]`", variances)

    def __call__(self, y: Array, mean: Array) -> Array:
        std = self.local_std(lax.stop_gradient(mean).real)
        side = self._get_clipped_side(y)
        errors = self._filter(jnp.where(side == 0, (y - mean) / std.astype(y.dtype), 0), -0.5)
        log_power = (
            jnp.log(self._interpolate_power(y.shape, is_real=False)).mean().astype(std.dtype)
        )
        constant = (1 + jnp.iscomplexobj(y)) * (jnp.log(2 * math.pi * std**2) + log_power)
        terms = (jnp.real(errors * jnp.conj(errors)) + jnp.where(side == 0, constant, 0)) / 2
        if self.clipped is None:
            return terms
        return terms - jnp.where(side == 0, 0, norm.logcdf(side * (mean - y) / std))

    @property
    def gaussian_std(self) -> Array:
        return self.std if self.std.ndim == 0 else _compute_root_mean_square(self.std)

    @property
    def correlation_area(self) -> Scalar:
        return 1.0 if self.spectrum is None else compute_correlation_area(self.spectrum)

    def equivalent_std(self, y: HookArray) -> Array:
        return self._get_std_at(y.real.mean())

    @eqx.filter_jit
    def local_std(self, mean: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
        """Return the standard deviation of each entry, given its noise-free value `mean`."""
        mean = jnp.asarray(mean)
        std = self.std.astype(mean.dtype)
        if std.ndim and std.shape == mean.shape[:-1]:
            std = std[..., None]
        require_shape("noise_std", std, (), mean.shape, (*mean.shape[:-1], 1))
        if self.curve is not None:
            std = std * jnp.sqrt(jnp.interp(mean, *self.curve.astype(mean.dtype)))
        return jnp.broadcast_to(std, mean.shape)

    def perturbed(self, y: Array, normal: Array) -> Array:
        """Return `y` plus noise made from the standard `normal` samples, except where clipped."""
        field = self._filter(normal, 0.5) * (1 + jnp.iscomplexobj(y)) ** 0.5
        noisy = y + self.local_std(y.real).astype(y.dtype) * field
        return jnp.where(self._get_clipped_side(y) == 0, noisy, y)

    @eqx.filter_jit
    def misfit(self, y: HookArray, mean: HookArray, observed: HookArray) -> Array:
        is_unclipped = self._get_clipped_side(jnp.asarray(y)) == 0
        return compute_misfit(y, mean, self.local_std(mean.real), observed & is_unclipped)

    def at_least(self, std: Scalar) -> Self:
        """Return the model with a standard deviation of at least `std` at each frequency."""
        return self._raise_level(to_device(std, self.std.dtype))

    def as_sensor(self, y: HookArray) -> Self:
        return self

    def solve(
        self, y: Array, operator: AbstractOperator, z: Array, step_size: Array, guess: Array
    ) -> Solution:
        """Return the proximal point at `z`, with the variance evaluated at `guess`.

        If the observation is an image, `step_size` may have one entry for each entry of `z`.
        """
        image_operator = as_image_operator(operator)
        std = self.local_std(operator(guess).real)
        if image_operator.gives_image and operator.is_linear:
            return self._solve_dual(y, image_operator, z, step_size, std)
        if self.spectrum is None and self.clipped is None:
            scale = std.mean()
            return operator.solve(y, z, scale**2 / step_size, guess, (scale / std) ** 2)
        y, std = self._uncensor(y, operator(z), std)
        scale = std.mean()

        def whiten(v: Array) -> Array:
            return self._filter(v * (scale / std).astype(v.dtype), -0.5)

        whitened = Function(lambda x: whiten(operator(x)))
        return whitened.solve(whiten(y), z, scale**2 / step_size, guess)

    def _solve_dual(
        self, y: Array, operator: AbstractImageOperator, z: Array, step_size: Array, std: Array
    ) -> Solution:
        """Return `z + S A' (A S A' + N)^-1 (y - A z)`, for step sizes `S` and covariance `N`."""
        mean = operator(z)
        y, std = self._uncensor(y, mean, std)
        step_sizes = jnp.broadcast_to(step_size, z.shape)
        transpose = jax.linear_transpose(operator, z)

        def system(v: Array) -> Array:
            signal = operator(step_sizes * transpose(v / std)[0]) / std
            return operator.where_observed(signal + self._filter(v, 1))

        # The preconditioner is exact if the step sizes are proportional to the noise's variance.
        ratios = abs(operator(step_sizes)) / std**2
        mean_ratio = jnp.exp(jnp.log(step_sizes).mean() - 2 * jnp.log(std).mean())
        shape = y.shape[:2]
        gains = jnp.ones(())
        if operator.spreads:
            shape = tuple(get_fast_length(size + _CONFIG.padding_pixels) for size in shape)
            gains = operator.power(shape)
        scales = lax.rsqrt((1 + ratios * gains.mean()) / (1 + mean_ratio * gains.mean()))

        def precondition(v: Array) -> Array:
            filtered = self._filter(scales * v, -1, shape, mean_ratio * gains)
            return operator.where_observed(scales * filtered)

        target = operator.where_observed((y - mean) / std)
        mean_square = squared_norm(target) / y.size + jnp.finfo(y.dtype).tiny
        tolerance = _CONFIG.tolerance_stds * lax.rsqrt(lax.stop_gradient(mean_square))
        duals, converged = solve_cg(system, target, tolerance, precondition, self.max_solver_steps)
        return Solution(z + step_sizes * transpose(duals / std)[0], converged)

    def refit(self, y: Array, operator: AbstractOperator, x: Array, prior_stds: Array) -> Array:
        """Fit `x` to `y` under a Gaussian prior about `x`, whose `prior_stds` are mostly zero.

        `solve` works in the space of observations, where such uneven steps converge too slowly.
        This works in the space of unknowns, so the flux converges first. It treats the noise as
        white.
        """
        mean, jacobian = jax.linearize(operator, x)
        y, std = self._uncensor(y, mean, self.local_std(mean))
        transpose = jax.linear_transpose(jacobian, x)

        def back_project(v: Array) -> Array:
            return prior_stds * transpose(operator.where_observed(v / std**2))[0]

        target = back_project(y - mean)
        diagonal = 1 + prior_stds * abs(back_project(jnp.ones_like(y)))
        update, _ = solve_cg(
            lambda v: v + back_project(jacobian(prior_stds * v)),
            target,
            _CONFIG.refit_relative_tolerance,
            lambda v: v / diagonal,
            self.max_solver_steps,
        )
        return x + prior_stds * update

    @eqx.filter_jit
    def _get_std_at(self, brightness: Array) -> Array:
        if self.curve is None:
            return self.gaussian_std
        factor = jnp.interp(brightness.astype(self.curve.dtype), *self.curve)
        return self.gaussian_std * jnp.sqrt(factor)

    @eqx.filter_jit
    def _raise_level(self, min_std: Array) -> Self:
        if self.spectrum is None:
            return replace_fields(self, std=jnp.maximum(self.std, min_std))
        min_power = (min_std / self.gaussian_std) ** 2
        power = jnp.maximum(self.spectrum, min_power)
        std = self.std * power.mean() ** 0.5
        raised = replace_fields(self, std=std, spectrum=power / power.mean())
        # The tolerance makes a second call with the same `min_std` change no bit.
        return select(self.spectrum.min() >= (1 - 1e-4) * min_power, self, raised)

    def _get_clipped_side(self, y: Array) -> Array:
        """Return -1 where `y` was clipped below, 1 where above, and 0 elsewhere."""
        if self.clipped is None:
            return jnp.zeros((), y.real.dtype)
        low, high = self.clipped.astype(y.dtype)
        return (y >= high).astype(y.dtype) - (y <= low).astype(y.dtype)

    def _uncensor(self, y: Array, mean: Array, std: Array) -> tuple[Array, Array]:
        """Return `y` and `std`, with the tail of each clipped entry matched by a Gaussian."""
        if self.clipped is None:
            return y, std
        side = self._get_clipped_side(y)
        z_score = jnp.clip(side * (y - mean) / std, -5, 5)
        hazard = jnp.exp(norm.logpdf(z_score) - norm.logcdf(-z_score))
        curvature = jnp.clip(hazard * (hazard - z_score), _CONFIG.min_censored_weight, 1)
        weight = jnp.where(side == 0, 1, curvature)
        offset = side * jnp.maximum(side * (y - mean), std * hazard / weight)
        return jnp.where(side == 0, y, mean + offset), std * lax.rsqrt(weight)

    def _filter(
        self, v: Array, exponent: float, shape: Shape | None = None, offset: Scalar = 0.0
    ) -> Array:
        """Filter `v` by `(spectrum + offset)^exponent`, on an FFT grid of `shape`."""
        if self.spectrum is None and not jnp.ndim(offset):
            return v * (1 + offset) ** exponent
        shape = shape or v.shape[:2]
        planes = jnp.moveaxis(jnp.atleast_3d(v), 2, 0)
        basis = jnp.eye(len(planes)) if self.basis is None or len(self.basis) == 1 else self.basis
        if len(basis) != len(planes):
            raise ValueError(f"This noise has {len(basis)} channels, but y has shape {v.shape}.")
        basis = basis.astype(v.dtype)
        gains = (self._interpolate_power(shape).astype(v.dtype) + offset) ** exponent
        planes = filter_by_fft(einsum("cd,chw->dhw", basis, planes), gains, shape)
        return einsum("cd,dhw->hwc", basis, planes).reshape(v.shape)

    def _interpolate_power(self, shape: Shape, is_real: bool = True) -> Array:
        """Return the spectrum of each channel on the grid of a real or complex FFT of `shape`."""
        if self.spectrum is None:
            return jnp.ones(())
        rows, columns = map(
            create_interpolation_matrix, shape[:2], self.spectrum.shape[:2], strict=True
        )
        columns = columns[: shape[1] // 2 + 1] if is_real else columns
        log_power = jnp.moveaxis(jnp.log(self.spectrum), 2, 0)
        return jnp.exp(matmul(matmul(rows, log_power), columns.T))


def get_sensor_noise(noise: AbstractNoise, y: HookArray) -> SensorNoise | None:
    """Return the `SensorNoise` that approximates `noise` for the observation `y`, if it has one."""
    sensor = get_image_hooks(noise).as_sensor(y)
    return sensor if isinstance(sensor, SensorNoise) else None


@jax.jit
def _compute_root_mean_square(stds: Array) -> Array:
    # The squares of the unscaled values may overflow or underflow float32.
    return stds.max() * ((stds / stds.max()) ** 2).mean() ** 0.5


@jax.jit
def compute_correlation_area(spectrum: Float[Array, "bins bins channels"]) -> Float[Array, ""]:
    """Return the mean of `spectrum` at the lowest frequencies, divided by its overall mean."""
    num_low = max(len(spectrum) // 4, 1)
    return spectrum[:num_low, :num_low].mean() / spectrum.mean()


def create_interpolation_matrix(size: int, num_knots: int) -> Float[np.ndarray, "size num_knots"]:
    """Return the matrix from one axis of `SensorNoise.spectrum` to the frequencies of an FFT."""
    positions = 2 * num_knots * abs(np.fft.fftfreq(size))
    columns = [np.interp(positions, range(num_knots), row) for row in np.eye(num_knots)]
    return np.array(columns, np.float32).T
