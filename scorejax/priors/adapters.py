"""Priors that wrap a user's function, diffusion model or NumPyro distribution.

A function may be an Equinox module, whose weights are then leaves of the prior.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, ClassVar, Literal, Self, get_args

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import forward_attribute, replace_fields
from scorejax._checks import (
    require_choice,
    require_positive,
    require_positive_scalar,
    require_shape,
)
from scorejax._types import PyTree, Shape
from scorejax.priors.base import (
    FULL_SIGMA_RANGE,
    AbstractEnergyPrior,
    AbstractPrior,
    Sigma,
    as_sigma_range,
    check_output,
)
from scorejax.priors.pytrees import Unravel, is_structured, make_unravel, ravel_points
from scorejax.serialization.registry import serializable

if TYPE_CHECKING:  # NumPyro is slow to import.
    import numpyro.distributions

type Distribution = numpyro.distributions.Distribution
type Score = AbstractPrior | Callable[..., PyTree]
PredictionType = Literal["epsilon", "v_prediction", "sample", "flow_prediction"]

_LOG_EPSILON = 1e-300  # Keeps `log(sigma)` finite at the ends of a diffusion schedule.
_FUNCTION_TERMS = "function", "takes_sigma", "sigma_range", "shape"


def as_prior(
    model: AbstractPrior | Callable[..., Array], sigma: Sigma = 0.0, *, is_log_density: bool = False
) -> AbstractPrior:
    """Wrap a score function or a log density as a prior at `sigma`. A prior is returned unchanged.

    If `sigma` is a range, the function is called as `model(x, sigma)`.
    """
    if isinstance(model, AbstractPrior):
        return model
    if not callable(model) and hasattr(model, "unconstrained"):
        raise TypeError("Expected a prior on arrays. For a NamedPrior, pass its `unconstrained`.")
    low, high = as_sigma_range(sigma)
    prior_class = LogDensityFunction if is_log_density else ScoreFunction
    return prior_class.wrap(model, sigma if low < high else low)


def infer_prior(model: Score) -> AbstractPrior:
    """Wrap `model` as `as_prior` does, with a range of noise levels if it is `model(x, sigma)`.

    The range is the attribute `model.sigma_range`, or else all levels.
    """
    if isinstance(model, AbstractPrior) or not callable(model) or not _requires_sigma(model):
        return as_prior(model)
    return as_prior(model, getattr(model, "sigma_range", FULL_SIGMA_RANGE))


def flatten_prior(
    prior: AbstractPrior, points: PyTree, ndim: int = 0
) -> tuple[AbstractPrior, Unravel]:
    """Adapt a prior whose function takes pytrees like `points` to flat vectors.

    The second result maps a flat vector back to a pytree. For any other prior, or for `points` in
    an array, the results are `prior` and the identity.
    """
    if not (isinstance(prior, AbstractFunctionPrior) and is_structured(points)):
        return prior, lambda vector: vector
    unravel = make_unravel(points, ndim)
    function = eqx.Partial(_call_on_pytree, prior.function, unravel)
    return replace_fields(prior, function=function), unravel


def from_score(
    score: Callable[..., Array], *, sigma: Sigma = 0.0, shape: Shape | None = None
) -> AbstractPrior:
    """Create a prior from the gradient of a log density.

    Args:
        score: `score(x)` if `sigma` is one level, and `score(x, sigma)` if it is a range.
        sigma: The noise level at which `score` is defined, or a range `(low, high)`.
        shape: The shape of one point. By default, any shape is accepted.

    Examples:
        >>> sj.from_score(lambda x: -x / 4).score([2.0]).tolist()
        [-0.5]
    """
    return ScoreFunction.wrap(score, sigma, shape)


def from_denoiser(
    denoiser: Callable[..., Array], *, sigma: Sigma, shape: Shape | None = None
) -> AbstractPrior:
    """Create a prior from a Gaussian denoiser `D`, by Tweedie's `s = (D(x) - x) / sigma^2`.

    Args:
        denoiser: `denoiser(x)` if `sigma` is one level, and `denoiser(x, sigma)` if it is a range.
        sigma: The positive noise level that `denoiser` was trained for, or a range `(low, high)`.
        shape: The shape of one point. By default, any shape is accepted.

    Examples:
        >>> sj.from_denoiser(lambda x: x / 2, sigma=1.0).score([2.0]).tolist()
        [-1.0]
    """
    if as_sigma_range(sigma)[0] == 0:
        raise ValueError(f"A denoiser's sigma must be positive, but is {sigma}.")
    return DenoiserFunction.wrap(denoiser, sigma, shape)


def from_edm_network(
    network: Callable[[Array, Array], Array],
    *,
    sigma: tuple[float, float],
    data_std: float = 1.0,
    shape: Shape | None = None,
) -> AbstractPrior:
    """Create a prior from a network `F`, with the preconditioning of Karras et al. (2022).

    With `v = sigma^2 + data_std^2`, the denoiser is
    `x data_std^2 / v + F(x / sqrt(v), log(sigma) / 4) sigma data_std / sqrt(v)`. The input and the
    target of `F` then have unit variance at every level. Train it with `multiscale_dsm_loss`.

    Args:
        network: The function or Equinox module `F`, of one point and a scalar.
        sigma: The range `(low, high)` of positive noise levels.
        data_std: The standard deviation of the data, whose mean should be about 0.
        shape: The shape of one point. By default, any shape is accepted.

    Examples:
        >>> sj.from_edm_network(lambda x, c: 0 * x, sigma=(0.1, 10.0)).score([2.0], 1.0).tolist()
        [-1.0]
    """
    require_shape("sigma", sigma, (2,), remedy="Give the range (low, high).")
    require_positive("sigma", np.asarray(sigma))
    require_positive_scalar("data_std", data_std)
    return EDMPrior(network, True, as_sigma_range(sigma), shape and tuple(shape), float(data_std))


def from_noise_predictor(
    predictor: Callable[..., Array],
    alphas_cumprod: Float[ArrayLike, " steps"],
    *,
    prediction_type: PredictionType = "epsilon",
    value_range: tuple[float, float] | None = None,
    shape: Shape | None = None,
) -> AbstractPrior:
    """Create a prior from a diffusion model with `x_t = sqrt(a_t) x + sqrt(1 - a_t) eps`.

    This is the forward process of Ho et al. (2020). Step `t` is the noise level
    `sigma_t = sqrt((1 - a_t) / a_t)`, and the score is `-eps / sigma`. The prior is in the model's
    units, unless `value_range` is given.

    Args:
        predictor: `predictor(x_t, t)` for one point. `t` is a float, which is interpolated in
            `log sigma` between steps.
        alphas_cumprod: `a_t` for `t = 0, 1, ...`, which decreases from at most 1 to at least 0.
            A step with no noise or no signal is excluded from the prior's `sigma_range`.
        prediction_type: Whether it predicts `eps`, `v = sqrt(a_t) eps - sqrt(1 - a_t) x`, or `x`.
            These are the names in a Diffusers scheduler's configuration. A `"flow_prediction"`
            model predicts `eps - x` from `x_t = (1 - s_t) x + s_t eps`; for it, pass
            `a_t = (1 - s_t)^2 / ((1 - s_t)^2 + s_t^2)`.
        value_range: The model's values for black and white, usually `(-1, 1)`. The prior and its
            `sigma` are then on the scale 0 to 1, which `restore` requires.
        shape: The shape of one point. By default, any shape is accepted.

    Examples:
        >>> alphas = np.linspace(1, 0, 11)
        >>> predict_v = lambda x_t, t: 0 * x_t  # The model of a standard normal.
        >>> prior = sj.from_noise_predictor(predict_v, alphas, prediction_type="v_prediction")
        >>> round(float(prior.score([2.0], 1.0)[0]), 4)
        -1.0
    """
    require_choice("prediction_type", prediction_type, *get_args(PredictionType))
    alphas = np.asarray(alphas_cumprod, float)
    is_interior = (alphas > 0) & (alphas < 1)
    is_decreasing = alphas.ndim == 1 and np.all(np.diff(alphas) < 0)
    if not (is_decreasing and is_interior.sum() >= 2 and alphas[0] <= 1 and alphas[-1] >= 0):
        raise ValueError(
            "alphas_cumprod must be a vector that decreases strictly between 1 and 0, such as "
            f"`np.cumprod(1 - betas)`, but is {np.array2string(alphas, threshold=6)}."
        )
    log_sigmas = (np.log(1 - alphas + _LOG_EPSILON) - np.log(alphas + _LOG_EPSILON)) / 2
    score = eqx.Partial(_predict_score, predictor, log_sigmas, prediction_type)
    sigma_range = np.exp(log_sigmas[is_interior][[0, -1]])
    if value_range is not None:
        require_shape("value_range", value_range, (2,))
        black, white = map(float, value_range)
        require_positive("The width of value_range", white - black)
        score = eqx.Partial(_rescale_score, score, black, white - black)
        sigma_range /= white - black
    return from_score(score, sigma=tuple(sigma_range), shape=shape)


def from_distribution(distribution: Distribution) -> AbstractPrior:
    """Create a prior at `sigma = 0` from a NumPyro distribution with unconstrained support.

    One point has the distribution's batch and event shape. The prior has a log density. It is
    normalized and can be sampled, unless the distribution is improper or masked.
    """
    from numpyro.distributions import constraints

    from scorejax.priors.named import get_base_constraint

    support = get_base_constraint(distribution.support)
    if not isinstance(support, type(constraints.real)):
        raise ValueError(
            f"distribution must be supported on all of the reals, but its support is {support}. "
            "Wrap it in `TransformedDistribution(d, biject_to(d.support).inv)`."
        )
    return DistributionPrior(distribution)


class AbstractFunctionPrior(AbstractPrior):
    """A prior that wraps a user's function of `x`, or of `(x, sigma)` if `takes_sigma`."""

    function: Callable[..., Array]
    takes_sigma: bool = eqx.field(static=True)
    sigma_range: tuple[float, float] = eqx.field(static=True)
    shape: Shape | None = eqx.field(static=True)

    @classmethod
    def wrap(cls, function: Callable[..., Array], sigma: Sigma, shape: Shape | None = None) -> Self:
        """Wrap `function`, which receives the noise level only if `sigma` is a range."""
        if not callable(function):
            raise TypeError(f"Expected a function, but got a {type(function).__name__}.")
        return cls(function, np.ndim(sigma) == 1, as_sigma_range(sigma), shape and tuple(shape))

    def _call_checked(self, method: MethodType, x: PyTree, sigma: ArrayLike | None) -> PyTree:
        flat_prior, unravel = flatten_prior(self, x)
        if flat_prior is self:
            return super()._call_checked(method, x, sigma)
        result = flat_prior._call_checked(
            getattr(flat_prior, method.__name__), ravel_points(x), sigma
        )
        return unravel(result) if result.ndim else result

    def _call_function(self, x: Array, sigma: Array) -> Array:
        return self.function(x, sigma) if self.takes_sigma else self.function(x)


@serializable("from_score", *_FUNCTION_TERMS, version=2)
class ScoreFunction(AbstractFunctionPrior):
    """A prior whose `function` returns the score."""

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return check_output(self._call_function(x, sigma), x)


@serializable("from_denoiser", *_FUNCTION_TERMS, version=2)
class DenoiserFunction(AbstractFunctionPrior):
    """A prior whose `function` returns the denoised point."""

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return (self.unchecked_denoise(x, sigma) - x) / sigma**2

    def unchecked_denoise(self, x: Array, sigma: Array) -> Array:
        return check_output(self._call_function(x, sigma), x)


@serializable("from_edm_network", *_FUNCTION_TERMS, "data_std")
class EDMPrior(AbstractFunctionPrior):
    """A prior whose `function` is the network that `from_edm_network` describes."""

    data_std: float = eqx.field(static=True)

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        variance = sigma**2 + self.data_std**2
        std = jnp.sqrt(variance)
        output = check_output(self.function(x / std, jnp.log(sigma) / 4), x)
        return output * self.data_std / (sigma * std) - x / variance


@serializable("from_log_density", *_FUNCTION_TERMS)
class LogDensityFunction(AbstractFunctionPrior, AbstractEnergyPrior):
    """A prior whose `function` returns an unnormalized log density."""

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        value = self._call_function(x, sigma)
        if value.size != 1:
            raise ValueError(f"A log density must be one number, but has shape {value.shape}.")
        return value.reshape(())


@serializable("from_distribution", "distribution")
class DistributionPrior(AbstractEnergyPrior):
    """A prior that wraps a NumPyro distribution."""

    distribution: Distribution

    sigma_range: ClassVar[tuple[float, float]] = (0.0, 0.0)
    can_sample = forward_attribute("is_normalized")

    @property
    def shape(self) -> Shape:
        return tuple(self.distribution.shape())

    @property
    def is_normalized(self) -> bool:
        from numpyro.distributions import ImproperUniform, MaskedDistribution

        inner = self.distribution
        while not isinstance(inner, ImproperUniform | MaskedDistribution | None):
            inner = getattr(inner, "base_dist", None)
        return inner is None

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return jnp.sum(self.distribution.log_prob(x))

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        if not self.can_sample:
            return super().unchecked_sample(key, sigma)
        return jnp.asarray(self.distribution.sample(key))


def _requires_sigma(function: Callable) -> bool:
    """Return whether `function` cannot be called with a point alone."""
    if isinstance(function, eqx.Partial):  # Its own signature accepts any arguments.
        function = functools.partial(function.func, *function.args, **function.keywords)
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return True
    return False


def _call_on_pytree(function: Callable, unravel: Unravel, x: Array, *args: Array) -> Array:
    """Call `function` on the pytree of the flat vector `x`, and flatten its output."""
    return ravel_points(function(unravel(x), *args))


def _predict_score(
    predictor: Callable[..., Array],
    log_sigmas: Array,
    prediction_type: PredictionType,
    x: Array,
    sigma: Array,
) -> Array:
    """Return the score at `x` of a diffusion model whose steps have the levels `log_sigmas`."""
    steps = jnp.arange(len(log_sigmas), dtype=x.dtype)
    t = jnp.interp(jnp.log(sigma), jnp.asarray(log_sigmas, x.dtype), steps)
    is_flow = prediction_type == "flow_prediction"
    input_scale = 1 / (1 + sigma) if is_flow else 1 / jnp.sqrt(1 + sigma**2)
    prediction = check_output(predictor(input_scale * x, t), x)
    match prediction_type:
        case "epsilon":
            return -prediction / sigma
        case "v_prediction":
            return -input_scale * (prediction / sigma + input_scale * x)
        case "sample":
            return (prediction - x) / sigma**2
        case "flow_prediction":
            return -input_scale * (prediction + x) / sigma


def _rescale_score(
    score: Callable[..., Array], offset: float, scale: float, x: Array, sigma: Array
) -> Array:
    """Return the score of `x`, given the `score` function of `offset + scale * x`."""
    return scale * score(offset + scale * x, scale * sigma)
