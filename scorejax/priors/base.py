"""`AbstractPrior`, the interface that every algorithm uses."""

import abc
import annotationlib
import math
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from scorejax._arrays import as_inexact
from scorejax._checks import propagate_nan, raise_if, require_shape
from scorejax._tracing import is_traced
from scorejax._types import Shape, TableLike
from scorejax.priors.pytrees import is_structured, ravel_points

if TYPE_CHECKING:  # A type checker would treat Equinox's abstract attributes as fields.
    from typing import ClassVar as AbstractVar
else:
    from equinox import AbstractVar

# One noise level, or the bounds of a range.
type Sigma = float | tuple[float, float]
# The bits of two float32 bounds. They are integers, so that an optimizer does not train them.
type TracedSigma = UInt32[Array, " 2"]

FULL_SIGMA_RANGE = (0.0, math.inf)
_RANGE_REMEDY = 'For a table, `fit(key, data, objective="dsm", sigma=(low, high))` learns a range.'
# Each column of a Jacobian stores a copy of the model's activations, so large ones are batched.
_COLUMN_BATCH_SIZE = 128
_MAX_UNBATCHED_COLUMNS = 1024
# The bounds of `sigma_range` must remain valid after they are rounded to float32.
_RANGE_RELATIVE_TOLERANCE = 1e-5


class AbstractPrior(eqx.Module):
    """A distribution that is defined by its score, at one or more levels of added Gaussian noise.

    `p_sigma` is the density of `x + sigma * eps`, where `x` follows the prior and `eps` is standard
    normal. Methods take one point; batch them with `jax.vmap`. `sigma` defaults to the prior's
    lowest noise level.

    A subclass defines `sigma_range`, `shape` and `unchecked_score`. To add a capability, it sets
    the flag and overrides the matching `unchecked_` method. Those methods receive a valid point,
    and a `sigma` that is in range and has the point's dtype. An algorithm calls them inside its
    loop, after one call of `check_sigma` on its whole schedule. The other methods have generic
    implementations, which a subclass can replace with closed forms. See also `AbstractImagePrior`.

    Attributes:
        sigma_range: The lowest and the highest noise level at which the score is defined.
        shape: The shape of one point, or `None` if several shapes are accepted.
        has_log_density: Whether `log_density` is implemented, with the score as its gradient.
        is_normalized: Whether `log_density` includes its normalizing constant.
        can_sample: Whether `sample` draws exact samples.

    Examples:
        >>> class Normal(sj.AbstractPrior):
        ...     sigma_range = (0.0, 10.0)
        ...     shape = (2,)
        ...
        ...     def unchecked_score(self, x, sigma):
        ...         return -x / (1 + sigma**2)
        >>> Normal().denoise([4.0, 2.0], sigma=1.0).tolist()
        [2.0, 1.0]
    """

    sigma_range: AbstractVar[tuple[float, float]]
    shape: AbstractVar[Shape | None]
    # With annotations, these would come first among the fields of a subclass that declares them.
    has_log_density = False
    is_normalized = False
    can_sample = False
    # Only an `AbstractImagePrior` may define these, since they are ignored on any other prior.
    _rejected_hooks = ("is_mirror_symmetric", "is_local", "at_step", "for_volumes", "for_channels")

    # Equinox hashes the fields, and arrays are unhashable, so `jax.jit(prior.score)` would fail.
    # Priors hash and compare by identity. `eqx.tree_equal` compares their values.
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        names = set(dir(cls))
        for base in cls.__mro__:  # A field without a default is only an annotation.
            names.update(annotationlib.get_annotations(base, format=annotationlib.Format.STRING))
        if hooks := [name for name in cls._rejected_hooks if name in names]:
            raise TypeError(
                f"{cls.__name__} defines {', '.join(hooks)}, which only an AbstractImagePrior can "
                f"have. Derive {cls.__name__} from `scorejax.AbstractImagePrior`."
            )

    def score(
        self, x: Float[ArrayLike, "*shape"], sigma: Float[ArrayLike, ""] | None = None
    ) -> Float[Array, "*shape"]:
        """Return the gradient of `log p_sigma` at `x`."""
        return self._call_checked(self.unchecked_score, x, sigma)

    def denoise(
        self, x: Float[ArrayLike, "*shape"], sigma: Float[ArrayLike, ""] | None = None
    ) -> Float[Array, "*shape"]:
        """Return the posterior mean of the clean point by Tweedie's `x + sigma^2 score(x)`."""
        return self._call_checked(self.unchecked_denoise, x, sigma)

    def log_density(
        self, x: Float[ArrayLike, "*shape"], sigma: Float[ArrayLike, ""] | None = None
    ) -> Float[Array, ""]:
        """Return `log p_sigma(x)`, up to a function of `sigma` unless `is_normalized`."""
        return self._call_checked(self.unchecked_log_density, x, sigma)

    def sample(
        self, key: PRNGKeyArray, sigma: Float[ArrayLike, ""] | None = None
    ) -> Float[Array, "*shape"]:
        """Draw one exact sample of `p_sigma`."""
        sigma = self.check_sigma(sigma, float)
        return propagate_nan(self.unchecked_sample(key, sigma), sigma)

    @property
    def sigma_bounds(self) -> tuple[ArrayLike, ArrayLike]:
        """`sigma_range`, or the bounds as arrays if the prior was built with a traced `sigma`."""
        return self.sigma_range

    def moments(self) -> tuple[Array | None, Array | None]:
        """Return the mean and the covariance at `sigma = 0`, or `None` for one that is unknown.

        By default these are the attributes `mean` and `covariance`.
        """
        return getattr(self, "mean", None), getattr(self, "covariance", None)

    def initial_point(self, key: PRNGKeyArray, zero: Array, sigma: Array) -> Array:
        """Return a chain's initial point: an exact sample, or else the mean, or else `zero`."""
        if self.can_sample:
            return self.unchecked_sample(key, sigma).astype(zero.dtype)
        mean, _ = self.moments()
        return zero if mean is None else zero + jnp.asarray(mean, zero.dtype)

    @abc.abstractmethod
    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        """Return `score(x, sigma)` without validating the arguments."""

    def unchecked_denoise(self, x: Array, sigma: Array) -> Array:
        """Return `denoise(x, sigma)` without validating the arguments."""
        return x + sigma**2 * self.unchecked_score(x, sigma)

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        """Return `log_density(x, sigma)` without validating the arguments."""
        raise TypeError(
            f"This {type(self).__name__} has a score but no log density. "
            "For a table, `fit(key, data, log_density=True)` returns a prior that has both."
        )

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        """Return `sample(key, sigma)` without validating the arguments."""
        low, high = self.sigma_range
        sampler = "`reverse_sde(key, prior)`" if low < high else "a Langevin kernel on `ScorePrior`"
        raise TypeError(f"This {type(self).__name__} cannot be sampled exactly. Use {sampler}.")

    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        """Return the score's Jacobian, of shape `x.shape + x.shape`, for valid arguments."""
        score = make_score_function(self, sigma)
        if x.size <= _MAX_UNBATCHED_COLUMNS:
            return jax.jacfwd(score)(x)
        _, columns = _map_jacobian_columns(score, x, lambda column, _: column)
        return columns.T.reshape(x.shape * 2)

    def score_and_divergence(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        """Return the score and the exact trace of its Jacobian, for valid arguments."""
        score, diagonal = self.score_and_diagonal(x, sigma)
        return score, diagonal.sum()

    def score_and_diagonal(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        """Return the score and the diagonal of its Jacobian, for valid arguments."""
        score = make_score_function(self, sigma)
        if x.size <= _COLUMN_BATCH_SIZE:
            diagonal = jnp.diagonal(self.score_jacobian(x, sigma).reshape(x.size, x.size))
            return score(x), diagonal.reshape(x.shape)
        value, diagonal = _map_jacobian_columns(score, x, jnp.take)
        return value, diagonal.reshape(x.shape)

    def as_array(self, x: TableLike, ndim: int = 0) -> Array:
        """Convert `x`, which has `ndim` leading batch axes, to a floating-point array."""
        return as_inexact(ravel_points(x, ndim) if is_structured(x) else x)

    def check_point(self, x: ArrayLike) -> Array:
        """Convert `x` to an array. Raise `ValueError` unless it has the shape of one point."""
        x = self.as_array(x)
        if self.shape is not None:
            require_shape("One point x", x, self.shape, remedy="Use `jax.vmap` for a batch.")
        return x

    def check_sigma(self, sigma: ArrayLike | None, dtype: DTypeLike, *, ndim: int = 0) -> Array:
        """Convert `sigma` to an array of `ndim` axes, and check that it is within `sigma_range`.

        A concrete value out of range raises `ValueError`. A traced one fills the result with NaN.
        """
        low, high = self.sigma_bounds
        sigma = low if sigma is None else sigma
        require_shape("sigma", sigma, (None,) * ndim, remedy="Use `jax.vmap` for several levels.")
        min_sigma = low * (1 - _RANGE_RELATIVE_TOLERANCE)
        max_sigma = high * (1 + _RANGE_RELATIVE_TOLERANCE)
        if is_traced((sigma, low)):
            sigma, min_sigma, max_sigma = (
                jnp.asarray(value, dtype) for value in (sigma, min_sigma, max_sigma)
            )
            return raise_if(sigma, ~((sigma >= min_sigma) & (sigma <= max_sigma)), "")
        values = np.asarray(sigma)
        invalid = values[~((values >= min_sigma) & (values <= max_sigma))]
        if invalid.size:
            raise ValueError(
                f"This {type(self).__name__} covers sigma from {low:g} to {high:g}, but got "
                f"{invalid[0]:g}. {_RANGE_REMEDY}"
            )
        return jnp.asarray(values, dtype)

    def check_range(self, purpose: str) -> None:
        """Raise `ValueError`, starting with `purpose`, if the prior has only one noise level."""
        low, high = self.sigma_range
        if low == high:
            raise ValueError(
                f"{purpose} needs a range of noise levels, but this {type(self).__name__} has only "
                f"{low:g}. {_RANGE_REMEDY}"
            )

    def _call_checked(self, method: MethodType, x: ArrayLike, sigma: ArrayLike | None) -> Array:
        """Validate `x` and `sigma`, and return `method(x, sigma)`."""
        x = self.check_point(x)
        sigma = self.check_sigma(sigma, x.dtype)
        return propagate_nan(method(x, sigma), sigma)


class AbstractEnergyPrior(AbstractPrior):
    """A prior whose score is the gradient of its `unchecked_log_density`."""

    has_log_density = True

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return jax.grad(self.unchecked_log_density)(x, sigma)


class AbstractDensity(AbstractEnergyPrior):
    """A prior with a normalized density and exact samples, at `sigma = 0`."""

    sigma_range: ClassVar[tuple[float, float]] = (0.0, 0.0)
    is_normalized = True
    can_sample = True


def as_sigma_range(sigma: Sigma | ArrayLike) -> tuple[float, float]:
    """Convert one noise level, or the bounds of a range, to a validated `(low, high)`."""
    if np.shape(sigma) in ((), (2,)):
        low, high = np.broadcast_to(np.asarray(sigma, float), 2).tolist()
        if 0 <= low <= high and low < math.inf:
            return low, high
    raise ValueError(
        f"sigma must be one level, or (low, high) with 0 <= low <= high, but is {sigma}."
    )


def encode_sigma(sigma: Sigma | ArrayLike) -> tuple[tuple[float, float], TracedSigma | None]:
    """Return a static `sigma_range` for `sigma`, and also its values if they are traced.

    The static range of a traced `sigma` states only whether it is one level or a range.
    """
    if not is_traced(sigma):
        return as_sigma_range(sigma), None
    bounds = jnp.asarray(sigma, jnp.float32)
    require_shape("sigma", bounds, (), (2,), remedy="Give one level, or (low, high).")
    bits = jax.lax.bitcast_convert_type(jnp.broadcast_to(bounds, (2,)), jnp.uint32)
    return FULL_SIGMA_RANGE if bounds.ndim else (0.0, 0.0), bits


def decode_sigma(
    sigma_range: tuple[float, float], traced_sigma: TracedSigma | None
) -> tuple[ArrayLike, ArrayLike]:
    """Return the lowest and the highest noise level that `encode_sigma` received."""
    if traced_sigma is None:
        return sigma_range
    low, high = jax.lax.bitcast_convert_type(traced_sigma, jnp.float32)
    return low, high


def make_score_function(prior: AbstractPrior, sigma: Array) -> Callable[[Array], Array]:
    """Return the function from a valid point to its score, with full-precision products."""

    def score(x: Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return check_output(prior.unchecked_score(x, sigma), x)

    return score


def check_output(output: ArrayLike, x: Array) -> Array:
    """Cast the `output` of a user's function to the dtype of `x`, and check that shapes match."""
    remedy = "It must return the shape of its input. For a log density, pass `jax.grad` of it."
    require_shape("The output of a score or a denoiser", output, x.shape, remedy=remedy)
    return jnp.asarray(output, x.dtype)


def _map_jacobian_columns(
    score: Callable[[Array], Array], x: Array, function: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """Return `score(x)`, and `function(column, index)` for each flat column of its Jacobian."""
    value, jvp = jax.linearize(score, x)

    def apply_to_column(index: Array) -> Array:
        column = jvp(jax.nn.one_hot(index, x.size, dtype=x.dtype).reshape(x.shape))
        return function(column.ravel(), index)

    return value, jax.lax.map(apply_to_column, jnp.arange(x.size), batch_size=_COLUMN_BATCH_SIZE)
