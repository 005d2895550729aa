"""The base classes of forward operators, and the operators that wrap or combine others."""

import abc
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Inexact, PRNGKeyArray

from scorejax._arrays import as_inexact, forward_attribute, to_device
from scorejax._checks import require_positive_scalar
from scorejax._tracing import is_traced
from scorejax._types import PyTree, Shape
from scorejax.inverse.operators import recipes, solvers
from scorejax.inverse.operators.recipes import Recipes
from scorejax.inverse.operators.solvers import Operator, Solution

# The number of pixels before and after an image, for each spatial axis.
Margins = tuple[tuple[int, int], ...]
# What `restore` passes to a hook: a NumPy array, or a tracer under a JAX transformation.
type HookArray = np.ndarray | Array

MAX_PIXELS = 500_000_000


class AbstractOperator(eqx.Module):
    """A differentiable map `A` from the unknown to the noise-free observation.

    A subclass needs only `__call__`. The other methods have general defaults. `outer @ inner`
    composes two operators, or an operator and a function. `restore` passes the observation to these
    methods as a NumPy array, or under `jit`, `vmap` or `grad` as a tracer.

    Attributes:
        is_linear: Whether `A` is linear. The solves rely on it without checking.
        keeps_values: Whether `A` only masks the unknown, so that each observed entry equals that of
            the unknown. With little noise, `restore` then returns those entries unchanged.
    """

    is_linear = False
    keeps_values = False
    __array_ufunc__ = None  # Makes NumPy leave `array @ operator` to `__rmatmul__`.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        solvers.check_solve_override(cls, "solve_weighted", "solve_with_status")
        try:
            inspect.signature(cls.solve).bind("self", "y", "z", "damping", "guess", "weights")
        except TypeError:
            raise TypeError(
                f"{cls.__name__}.solve must take `(y, z, damping, guess, weights=None)` and return "
                "`scorejax.Solution(x)`. If it has no closed form with weights, return "
                "`super().solve(y, z, damping, guess, weights)` when they are not None."
            ) from None

    @abc.abstractmethod
    def __call__(self, x: Inexact[ArrayLike, "..."]) -> Inexact[Array, "..."]:
        """Return `A(x)`."""

    def __matmul__(self, inner: Operator) -> Composition:
        return Composition(self, as_operator(inner))

    def __rmatmul__(self, outer: Operator) -> Composition:
        return Composition(as_operator(outer), self)

    def solve(
        self,
        y: Inexact[Array, "*observation"],
        z: Inexact[Array, "*unknown"],
        damping: Float[Array, ""],
        guess: Inexact[Array, "*unknown"],
        weights: Float[Array, "*#observation"] | None = None,
    ) -> Solution:
        """Minimize `sum(weights |A(x) - y|^2) + damping |x - z|^2` over `x`.

        `guess` is near the minimizer, and `weights=None` means ones. The default is iterative, so
        override it if there is a closed form.
        """
        if weights is not None:
            roots = jnp.sqrt(weights).astype(y.dtype)
            return Function(lambda x: roots * self(x)).solve(roots * y, z, damping, guess)
        if jnp.iscomplexobj(z):  # Solving for the two parts supports any real-linear map.
            on_parts = Function(lambda parts: self(jax.lax.complex(*parts)))
            z, guess = (jnp.stack([x.real, x.imag]) for x in (z, guess))
            parts, converged = on_parts.solve(y, z, damping, guess)
            return Solution(jax.lax.complex(*parts), converged)
        if self.is_linear or solvers.is_affine(self, z):
            return solvers.solve_linear_least_squares(self, y, z, damping)
        return solvers.solve_nonlinear_least_squares(self, y, z, damping, guess)

    def where_observed[Values: HookArray](self, y: Values) -> Values | Array:
        """Return `y` with zeros in the entries that contain no measurement."""
        return y

    def observed_in(self, shape: Shape) -> Bool[np.ndarray, "..."]:
        """Return which entries of an observation of `shape` contain a measurement."""
        return jax.device_get(self.where_observed(np.ones(shape, np.uint8))).astype(bool)

    def check_observation(self, shape: Shape) -> None:
        """Raise `ValueError` if the operator cannot produce an observation of `shape`."""

    def fitted_to(self, y: HookArray) -> AbstractOperator:
        """Return the operator with its unknown parameters estimated from the observation `y`."""
        return self

    def initial_guess(self, y: HookArray) -> HookArray | None:
        """Return an initial estimate of the unknown, or `None` if the user must give its shape."""
        return None

    def spectral_norm(self, key: PRNGKeyArray, x: Inexact[Array, "..."]) -> Float[ArrayLike, ""]:
        """Return the largest singular value of the Jacobian at `x`."""
        return eqx.filter_jit(solvers.operator_norm)(key, self, x)


class AbstractLinearOperator(AbstractOperator):
    """A linear operator. `adjoint` derives its adjoint by automatic differentiation.

    Examples:
        >>> class Differences(sj.AbstractLinearOperator):
        ...     def __call__(self, x):
        ...         return jnp.diff(x)
        >>> (sj.Mask([1, 0]) @ Differences())(jnp.array([1.0, 3.0, 9.0])).tolist()
        [2.0, 0.0]
    """

    is_linear = True


class AbstractImageOperator(AbstractOperator):
    """An operator that tells `restore` how its observation relates to an image or a volume.

    For a linear one, derive from `AbstractLinearOperator` too.

    Attributes:
        gives_image: Whether the observation is an image of the unknown, in its units, and is formed
            channel by channel. `restore` can then estimate the noise and the scale from it.
        is_scan: Whether the observation is not such an image, but `initial_guess` is. `restore`
            then estimates the scale from `initial_guess`, and the noise by `measure_noise`.
        is_local: Whether the operator maps any crop of the unknown to that crop of the observation,
            once its per-pixel arrays are cropped too. `restore` may then work in tiles.
        spreads: Whether the observed image is blurred, with the spectrum that `power` returns.
        least_noise: A lower bound on estimated noise, as a fraction of the observation's range. It
            represents the error of the operator.
        noise_margin: The factor by which `restore` multiplies its `min_noise_std`.
        num_axes: The number of spatial axes of the unknown. A channel axis may follow them.
        zoom: The ratio of each side of the unknown to that of the observed image.
    """

    gives_image = False
    is_scan = False
    is_local = False
    spreads = False
    least_noise = 0.0
    noise_margin = 1.0
    num_axes = 2
    zoom = 1

    def initial_guess(self, y: HookArray) -> HookArray | None:
        return y if self.gives_image else None

    def spectral_norm(self, key: PRNGKeyArray, x: Array) -> ArrayLike:
        return 1.0 if self.gives_image else super().spectral_norm(key, x)

    def confidence(self, y: HookArray, fitted: Any) -> Float[np.ndarray, "height width"] | None:
        """Return how well `fitted_to`'s result explains each pixel, from 0 to 1. `None` means 1."""

    def measure_noise(self, y: np.ndarray, observed: np.ndarray) -> PyTree:
        """Return an `AbstractNoise` for the `observed` entries of `y`, if `is_scan` is true."""

    def typical_gain(self, key: PRNGKeyArray, x: Inexact[Array, "..."]) -> Float[ArrayLike, ""]:
        """Return the gain on image detail near `x`. With the noise level, it sets the schedule."""
        return self.spectral_norm(key, x)

    def power(self, shape: Shape) -> Float[Array, "..."]:
        """Return the spectrum of `A A'` on the grid of a real FFT of `shape`, if it `spreads`."""
        return to_device(1.0)

    def on_scene(self) -> tuple[AbstractOperator, Margins]:
        """Return the operator on the padded domain that affects `y`, and its margins."""
        return self, ()

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        """Return the schedules for white Gaussian noise of `noise_std`, or else for `None`."""
        return recipes.GENERAL


class _ImageDefaults(AbstractImageOperator):
    """A view of any operator, with the defaults of `AbstractImageOperator`."""

    operator: AbstractOperator

    is_linear = forward_attribute("operator.is_linear")
    keeps_values = forward_attribute("operator.keeps_values")
    where_observed = forward_attribute("operator.where_observed")
    observed_in = forward_attribute("operator.observed_in")
    initial_guess = forward_attribute("operator.initial_guess")
    spectral_norm = forward_attribute("operator.spectral_norm")

    def __call__(self, x: ArrayLike) -> Array:
        return self.operator(x)

    def on_scene(self) -> tuple[AbstractOperator, Margins]:
        return self.operator, ()


def as_image_operator(operator: AbstractOperator) -> AbstractImageOperator:
    """Return `operator` if it has the image hooks, and otherwise a view that has their defaults."""
    if isinstance(operator, AbstractImageOperator):
        return operator
    reject_subclass_hooks(operator, AbstractOperator, AbstractImageOperator)
    return _ImageDefaults(operator)


def reject_subclass_hooks(value: object, base: type, subclass: type) -> None:
    """Raise `TypeError` if `value` defines a hook that `subclass` adds to `base`."""
    for name in vars(subclass):
        if not name.startswith("_") and not hasattr(base, name) and hasattr(value, name):
            raise TypeError(
                f"{type(value).__name__} defines `{name}`, which only an {subclass.__name__} can "
                f"have. Add `scorejax.{subclass.__name__}` to its base classes."
            )


class Identity(AbstractImageOperator, AbstractLinearOperator):
    """The operator of denoising."""

    gives_image = True
    is_local = True

    def __call__(self, x: ArrayLike) -> Array:
        return as_inexact(x)

    def solve(
        self, y: Array, z: Array, damping: Array, guess: Array, weights: Array | None = None
    ) -> Solution:
        if weights is not None:
            return super().solve(y, z, damping, guess, weights)
        return Solution(y + (z - y) * (damping / (1 + damping)))

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        return recipes.DENOISING if noise_std is None else recipes.GAUSSIAN_DENOISING


class Composition(AbstractImageOperator):
    """The operator `outer @ inner`, which computes `outer(inner(x))`."""

    outer: AbstractOperator
    inner: AbstractOperator

    _outer = property(lambda self: as_image_operator(self.outer))
    _inner = property(lambda self: as_image_operator(self.inner))

    is_linear = property(lambda self: self.outer.is_linear and self.inner.is_linear)
    gives_image = property(lambda self: self._outer.gives_image and self._inner.gives_image)
    is_scan = property(lambda self: self.outer.keeps_values and self._inner.is_scan)
    is_local = property(lambda self: self.outer.keeps_values and self._inner.is_local)
    spreads = property(lambda self: self._outer.spreads or self._inner.spreads)
    least_noise = property(lambda self: max(self._outer.least_noise, self._inner.least_noise))
    noise_margin = property(lambda self: max(self._outer.noise_margin, self._inner.noise_margin))
    zoom = property(lambda self: self._outer.zoom * self._inner.zoom)
    num_axes = forward_attribute("_inner.num_axes")
    where_observed = forward_attribute("outer.where_observed")
    measure_noise = forward_attribute("_inner.measure_noise")

    def __call__(self, x: ArrayLike) -> Array:
        return self.outer(self.inner(x))

    def solve(
        self, y: Array, z: Array, damping: Array, guess: Array, weights: Array | None = None
    ) -> Solution:
        if not self.outer.keeps_values:
            return super().solve(y, z, damping, guess, weights)
        weights = jnp.ones_like(damping) if weights is None else weights
        weights = self.outer.where_observed(jnp.broadcast_to(weights, y.shape))
        return self.inner.solve(y, z, damping, guess, weights)

    def check_observation(self, shape: Shape) -> None:
        self.outer.check_observation(shape)
        if self._outer.gives_image:
            self.inner.check_observation(shape)

    def fitted_to(self, y: HookArray) -> Composition:
        outer = self.outer.fitted_to(y)
        filled = _fill_masked(outer, y)
        return Composition(outer, self.inner if filled is None else self.inner.fitted_to(filled))

    def confidence(self, y: HookArray, fitted: Composition) -> np.ndarray | None:
        filled = _fill_masked(self.outer, y)
        return None if filled is None else self._inner.confidence(filled, fitted.inner)

    def initial_guess(self, y: HookArray) -> HookArray | None:
        intermediate = jax.device_get(self.outer.initial_guess(y))
        return None if intermediate is None else self.inner.initial_guess(intermediate)

    def typical_gain(self, key: PRNGKeyArray, x: Array) -> ArrayLike:
        return self._inner.typical_gain(key, x) if self.is_scan else self.spectral_norm(key, x)

    def power(self, shape: Shape) -> Array:
        return self._outer.power(shape) * self._inner.power(shape)

    def on_scene(self) -> tuple[AbstractOperator, Margins]:
        inner, margins = self._inner.on_scene()
        return Composition(self.outer, inner), margins

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        return self._inner.recipes(noise_std) if self.is_scan else super().recipes(noise_std)


def _fill_masked(outer: AbstractOperator, y: HookArray) -> HookArray | None:
    """Return `y` with its masked entries filled, or `None` if `outer` is not a mask."""
    return jax.device_get(outer.initial_guess(y)) if outer.keeps_values else None


class Function(AbstractOperator):
    """A user's differentiable function, linear or not, as an operator."""

    function: Operator

    def __call__(self, x: ArrayLike) -> Array:
        return self.function(as_inexact(x))


def as_operator(operator: Operator | None) -> AbstractOperator:
    """Wrap a function as an operator that can be passed through `jit`. `None` is the identity."""
    if operator is None:
        return Identity()
    if isinstance(operator, AbstractOperator):
        return operator
    if not callable(operator):
        raise TypeError(
            f"operator must be a function, not {type(operator).__name__}. "
            "Wrap an array in `Blur`, `Mask` or `Matrix`."
        )
    is_leaf = jax.tree_util.all_leaves([operator])
    return Function(jax.tree_util.Partial(operator) if is_leaf else operator)


def require_estimable(quantity: str, values: PyTree) -> None:
    """Raise `TypeError` if `quantity` would have to be estimated from traced `values`."""
    if is_traced(values):
        raise TypeError(
            f"Under `jit`, `vmap` or `grad`, `restore` cannot estimate {quantity}. "
            "Pass the `operator` and the `noise` of an earlier result."
        )


def positive_scalar(name: str, *, or_zero: bool = False) -> Callable[[ArrayLike | None], Array]:
    """Return the converter of a field that is a positive scalar, which errors call `name`.

    The value becomes an array, so that a new one does not recompile. A negative tracer becomes NaN.
    """

    def convert(value: ArrayLike | None) -> Array:
        value = np.nan if value is None else value
        require_positive_scalar(name, value, or_zero=or_zero)
        dtype = getattr(value, "dtype", float)
        value = to_device(value, dtype if jnp.issubdtype(dtype, jnp.inexact) else float)
        return jnp.where(value < 0, jnp.nan, value) if is_traced(value) else value

    return convert


def optional(convert: Callable[[ArrayLike], Array]) -> Callable[[ArrayLike | None], Array | None]:
    """Return the converter of a field that keeps `None`, and otherwise calls `convert`."""
    return lambda value: None if value is None else convert(value)
