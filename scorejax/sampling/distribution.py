"""`ScorePrior`, which makes a prior a NumPyro distribution."""

from collections.abc import Callable
from typing import ClassVar, Literal, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import validate_sample

from scorejax._arrays import as_inexact, cast_floats
from scorejax._checks import (
    require_choice,
    require_instance,
    require_positive_scalar,
    require_shape,
)
from scorejax._tracing import is_traced
from scorejax._types import PyTree, Shape
from scorejax.densities.bijectors import LinkBijector
from scorejax.priors.base import AbstractPrior
from scorejax.sampling.diffusion import reverse_sde


class ScorePrior(Distribution):
    """A prior as the distribution of a site in a NumPyro model.

    The site's density is proportional to `p_sigma(x)^alpha`. With `gradient="snore"` it is
    `exp(alpha E log p_sigma(x + sigma eps))`, of which only SNORE's stochastic gradient is known.

    `log_prob` returns the true log density or raises. A site without a log density still works
    under `BAOAB`, `ULA`, `AnnealedLangevin`, `PnPULA`, `Ozaki` and `ScoreELBO`. Unless the density
    is normalized, `prior`, `sigma` and `alpha` may not depend on a latent site.

    Args:
        prior: Any prior.
        shape: The shape of one point, which is the event shape. It is required only if the prior
            accepts several shapes, as the image prior does. Use a plate or `.expand` for a batch.
        sigma: The noise level. The default is the prior's lowest.
        alpha: The exponent of the prior's density.
        gradient: `"score"`, or `"snore"` for `snore_gradient` with new noise at each step.
        num_draws: The number of noise samples in each SNORE gradient.
        validate_args: If true, `log_prob` warns and returns `-inf` for a value outside the
            support, as in NumPyro. The other arguments are always validated.

    Examples:
        >>> site = sj.ScorePrior(sj.GaussianMixture([1], [[0.0]], [[[1.0]]]))
        >>> bool(jnp.isclose(site.log_prob(jnp.ones(1)), dist.Normal().log_prob(1.0)))
        True
    """

    # NumPyro's `scan` stacks every data field, and infers the new batch shape from `sigma`.
    arg_constraints: ClassVar = {"sigma": constraints.nonnegative}
    pytree_data_fields = ("sigma", "alpha", "_prior_arrays")
    pytree_aux_fields = ("gradient", "num_draws", "_prior_structure", "_is_weighted")
    # `SurrogateHandler` sets these two on its copy of the distribution.
    site_name: str | None = None
    surrogate_log_prob: Callable[[ArrayLike], Array] | None = None

    def __init__(
        self,
        prior: AbstractPrior,
        shape: Shape | int | None = None,
        *,
        sigma: Float[ArrayLike, ""] | None = None,
        alpha: Float[ArrayLike, ""] = 1.0,
        gradient: Literal["score", "snore"] = "score",
        num_draws: int = 1,
        validate_args: bool | None = None,
    ) -> None:
        event_shape = _resolve_event_shape(prior, shape)
        require_choice("gradient", gradient, "score", "snore")
        require_positive_scalar("alpha", alpha)
        sigma = prior.sigma_bounds[0] if sigma is None else sigma
        if gradient == "snore":
            require_positive_scalar('With gradient="snore", sigma', sigma)

        self._prior_arrays, static = eqx.partition(prior, eqx.is_array)
        # JAX compares auxiliary data with `==`, and priors compare by identity.
        leaves, treedef = jax.tree.flatten(static)
        self._prior_structure = treedef, tuple(leaves)
        self.sigma = prior.check_sigma(sigma, float)
        self.alpha = as_inexact(alpha)
        self.gradient = gradient
        self.num_draws = num_draws
        self._is_weighted = is_traced(alpha) or bool(np.asarray(alpha) != 1)
        super().__init__(batch_shape=(), event_shape=event_shape, validate_args=bool(validate_args))

    @property
    def prior(self) -> AbstractPrior:
        """The prior that was passed to the constructor."""
        return eqx.combine(self._prior_arrays, jax.tree.unflatten(*self._prior_structure))

    @property
    def mean(self) -> Float[Array, "..."]:
        """The prior's mean, which is the same at every `sigma`.

        Raises:
            NotImplementedError: If the prior has no mean, or the site's density is not `p_sigma`.
        """

        def get_mean(prior: AbstractPrior, sigma: Array, alpha: Array, x: Array, _: None) -> Array:
            mean, _covariance = prior.moments()
            if mean is None or self.gradient == "snore" or self._is_weighted:
                raise NotImplementedError(f"{self._label} has no known mean.")
            return x + jnp.asarray(mean, x.dtype)

        return self.map_points(get_mean, jnp.zeros(self.shape()))

    @property
    def support(self) -> constraints.Constraint:
        if (link := getattr(self.prior, "link", None)) is not None:
            return _LinkedSupport(link)
        return constraints.independent(constraints.real, self.event_dim)

    @property
    def has_log_density(self) -> bool:
        """Whether `log_prob` is available, as NUTS, `MALA` and `Trace_ELBO` require."""
        return self.gradient == "score" and self.prior.has_log_density

    @property
    def is_normalized(self) -> bool:
        """Whether `log_prob` includes its normalizing constant."""
        return self.has_log_density and self.prior.is_normalized and not self._is_weighted

    @validate_sample
    def log_prob(
        self, value: Float[ArrayLike, "..."], intermediates: list | None = None
    ) -> Float[Array, " *batch"]:
        """Return `alpha log p_sigma(value)`, for a `value` of shape `(*batch, *event_shape)`.

        Raises:
            TypeError: If the site has no log density.
        """
        if self.surrogate_log_prob is not None:
            return self.surrogate_log_prob(value)

        def evaluate(prior: AbstractPrior, sigma: Array, alpha: Array, x: Array, _: None) -> Array:
            if not self.has_log_density:
                return self._raise_on_evaluation(x)
            if not self.is_normalized:
                prior, sigma, alpha = self.hold_fixed((prior, sigma, alpha))
            return alpha * prior.unchecked_log_density(x, sigma)

        return self.map_points(evaluate, value)

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Float[Array, "..."]:
        """Draw exact samples if the prior can, and otherwise samples from `reverse_sde`.

        Raises:
            NotImplementedError: If neither is possible.
        """

        def sample_point(
            prior: AbstractPrior, sigma: Array, alpha: Array, x: Array, key: PRNGKeyArray
        ) -> Array:
            if self.gradient == "snore" or self._is_weighted:
                raise ValueError('Sampling requires gradient="score" and alpha=1.')
            if prior.can_sample:
                return prior.unchecked_sample(key, sigma)
            return reverse_sde(key, prior, sigma=sigma)

        if key is None:
            raise ValueError("ScorePrior.sample requires a key. Use `numpyro.handlers.seed`.")
        try:
            return self.map_points(sample_point, jnp.zeros(self.shape(sample_shape)), key)
        except ValueError as error:
            # NumPyro's init strategies, which ArviZ also uses, catch this type and fall back.
            raise NotImplementedError(f"{self._label} cannot be sampled. {error}") from None

    def map_points(
        self, function: Callable[..., Array], value: ArrayLike, key: PRNGKeyArray | None = None
    ) -> Array:
        """Apply `function(prior, sigma, alpha, x, key)` to each point `x` in the batch `value`."""
        value = self.prior.as_array(value)
        require_shape(f"{self._label}: its value", value, (..., *self.event_shape))
        stack_shape = jnp.shape(self.sigma)  # It has the axes that NumPyro's `scan` has added.
        batch_shape = jnp.broadcast_shapes(stack_shape, value.shape[: value.ndim - self.event_dim])

        def apply(x: Array, key: PRNGKeyArray | None, index: tuple[Array, ...]) -> Array:
            fields = (self._prior_arrays, self.sigma, self.alpha)
            arrays, sigma, alpha = jax.tree.map(lambda a: a[index], fields) if index else fields
            prior = eqx.combine(arrays, jax.tree.unflatten(*self._prior_structure))
            return function(prior, sigma.astype(x.dtype), alpha.astype(x.dtype), x, key)

        value = jnp.broadcast_to(value, batch_shape + self.event_shape)
        indices = tuple(jnp.broadcast_to(i, batch_shape) for i in jnp.indices(stack_shape))
        keys = None if key is None else jax.random.split(key, batch_shape)
        for _ in batch_shape:
            apply = jax.vmap(apply)
        return apply(value, keys, indices)

    def hold_fixed[Tree](self, tree: Tree) -> Tree:
        """Return `tree`, and raise `TypeError` if it is differentiated.

        Such a derivative would omit that of the site's unknown normalizing constant.
        """

        def raise_error(primals: PyTree, tangents: PyTree) -> NoReturn:
            raise TypeError(
                f"{self._label} has no normalizing constant, so its prior's weights, its sigma and "
                "its alpha may not depend on a latent site or a learned parameter. Make them "
                "constant, or use a normalized prior such as `GaussianMixture`."
            )

        identity = jax.custom_jvp(lambda arrays: arrays)
        identity.defjvp(raise_error)
        arrays, static = eqx.partition(tree, eqx.is_inexact_array)
        return eqx.combine(identity(arrays), static)

    def _raise_on_evaluation(self, x: Array) -> Array:
        """Return a placeholder for the log density at `x`, which can be traced but not computed."""
        message = (
            f"{self._label} has a gradient but no log density, which NUTS, HMC, MALA, "
            "every other Metropolis kernel and Trace_ELBO require. Sample with "
            "`scorejax.BAOAB`, `ULA`, `AnnealedLangevin`, `PnPULA` or `Ozaki`. For SVI, use "
            "`scorejax.ScoreELBO`, and build an autoguide on "
            "`numpyro.handlers.mask(model, mask=False)`. A log density comes from "
            '`fit(key, data, log_density=True)`, with gradient="score".'
        )
        inputs = jax.tree.leaves((self._prior_arrays, self.sigma, self.alpha))
        return _deferred_error_p.bind(*inputs, x, message=message)

    @property
    def _label(self) -> str:
        if self.site_name is None:
            return f"The ScorePrior({type(self.prior).__name__}, {self.event_shape})"
        return f"The ScorePrior at site {self.site_name!r}"


def _resolve_event_shape(prior: AbstractPrior, shape: Shape | int | None) -> Shape:
    """Return `shape`, validated against `prior`, or the prior's shape if it is `None`."""
    adapters = "`from_score`, `from_denoiser`, `from_noise_predictor` or `from_distribution`"
    remedy = f"Wrap it with {adapters}. For a NamedPrior, use `with_prior`."
    require_instance("prior", prior, AbstractPrior, remedy)
    if shape is None:
        if prior.shape is None:
            raise ValueError(f"This {type(prior).__name__} accepts several shapes: pass `shape`.")
        return prior.shape
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if prior.shape not in (None, shape):
        raise ValueError(
            f"shape must be that of one point, {prior.shape}, but is {shape}. Use a plate or "
            "`.expand` for a batch."
        )
    jax.eval_shape(lambda: prior.check_point(jnp.zeros(shape)))
    return shape


class _LinkedSupport(constraints.Constraint):
    """The real vectors, parametrized by the inverse of a fitted prior's `link`.

    At the bound of a positive column the density decays so abruptly that NUTS would stall in the
    original coordinates.
    """

    event_dim = 1

    def __init__(self, link: LinkBijector) -> None:
        self.link = link

    def __call__(self, x: ArrayLike) -> ArrayLike:
        return constraints.real_vector(jnp.asarray(x))

    def feasible_like(self, prototype: ArrayLike) -> Array:
        return _InverseLinkTransform(self.link)(jnp.zeros_like(prototype))

    def tree_flatten(self) -> tuple:
        return (self.link,), (("link",), {})


class _InverseLinkTransform(Transform):
    """The bijection from unconstrained vectors to a `_LinkedSupport`."""

    domain = constraints.real_vector

    def __init__(self, link: LinkBijector) -> None:
        self.link = link

    @property
    def codomain(self) -> _LinkedSupport:
        return _LinkedSupport(self.link)

    def __call__(self, x: Array) -> Array:
        return cast_floats(self.link, jnp.result_type(x)).invert(x)

    def _inverse(self, y: Array) -> Array:
        x, _ = self._apply_link(y)
        return x

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: PyTree = None) -> Array:
        _, log_det = self._apply_link(y)
        return -log_det

    def tree_flatten(self) -> tuple:
        return (self.link,), (("link",), {})

    def _apply_link(self, y: Array) -> tuple[Array, Array]:
        link = cast_floats(self.link, jnp.result_type(y))
        return jnp.vectorize(link.__call__, signature="(d)->(d),()")(y)


biject_to.register(_LinkedSupport, lambda support: _InverseLinkTransform(support.link))


def _raise_type_error(*args: object, message: str) -> NoReturn:
    raise TypeError(message)


# `numpyro.render_model` traces the `log_prob` of every site to find its parents, and computes
# nothing. So a missing log density is this primitive, a scalar with the dtype of its last input. It
# can be traced and batched, and raises when it is evaluated, compiled or differentiated.
_deferred_error_p = Primitive("deferred_error")
_deferred_error_p.def_abstract_eval(lambda *inputs, message: ShapedArray((), inputs[-1].dtype))
_deferred_error_p.def_impl(_raise_type_error)
mlir.register_lowering(_deferred_error_p, _raise_type_error)
ad.primitive_jvps[_deferred_error_p] = _raise_type_error
batching.primitive_batchers[_deferred_error_p] = lambda inputs, batch_axes, message: (
    _deferred_error_p.bind(*inputs, message=message),
    None,
)
