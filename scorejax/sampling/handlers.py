"""NumPyro effect handlers that prepare a model for gradient-based inference, and `ScoreELBO`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.lax import stop_gradient
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import ParameterFreeTransform
from numpyro.infer import Trace_ELBO
from numpyro.infer.elbo import LossWithMutableState
from numpyro.primitives import Messenger

from scorejax._types import PyTree, Shape
from scorejax.inverse.algorithms.regularizer import unchecked_snore_gradient
from scorejax.priors.base import AbstractPrior
from scorejax.priors.named import get_base_constraint
from scorejax.sampling.distribution import ScorePrior

type Model = Callable[..., object]
# NumPyro's description of one site, as a handler receives it and a trace stores it.
type Message = dict[str, Any]
# A map from a site's prior and noise level to the noise level to use.
type SigmaMap = Callable[[AbstractPrior, Array], Array]


def is_latent(site: Message) -> bool:
    """Return whether `site` is a sample site that is not observed."""
    return site["type"] == "sample" and not site["is_observed"]


def find_score_prior(distribution: object, *, transformed: bool = True) -> ScorePrior | None:
    """Return the `ScorePrior` that `distribution` is or wraps, or `None`.

    Only wrappers that are linear in the log density of their base are searched, since they need
    only its gradient. A mixture is not linear. `transformed` includes `TransformedDistribution`.
    """
    wrappers = dist.ExpandedDistribution | dist.Independent | dist.MaskedDistribution
    if transformed:
        wrappers |= dist.TransformedDistribution
    while isinstance(distribution, wrappers):
        distribution = distribution.base_dist
    return distribution if isinstance(distribution, ScorePrior) else None


class SurrogateHandler(Messenger):
    """A handler that gives each `ScorePrior` without a log density a surrogate `log_prob`.

    The surrogate's value is 0 and its gradient is the score. This handler must stay private,
    because a Metropolis kernel would be silently wrong under it.

    Args:
        model: A NumPyro model.
        exact: Whether to omit the surrogates, as a Metropolis test requires. The error that such a
            site then raises names it.
        second_order: Whether the surrogate's Hessian is the symmetrized Jacobian of the score.
        map_sigma: A function that replaces the noise level of every `ScorePrior`.

    Attributes:
        has_surrogates: Whether a run of the model has used a surrogate.
    """

    def __init__(
        self,
        model: Model,
        exact: bool = False,
        second_order: bool = False,
        map_sigma: SigmaMap | None = None,
    ) -> None:
        super().__init__(model)
        self.exact = exact
        self.second_order = second_order
        self.map_sigma = map_sigma
        self.has_surrogates = False

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample" or find_score_prior(msg["fn"]) is None:
            return
        # The model may reuse its distribution, so modify a copy of it and of each wrapper.
        msg["fn"] = distribution = copy.copy(msg["fn"])
        while not isinstance(distribution, ScorePrior):
            distribution.base_dist = copy.copy(distribution.base_dist)
            distribution = distribution.base_dist
        distribution.site_name = msg["name"]
        if self.map_sigma is not None:
            distribution.sigma = self.map_sigma(distribution.prior, distribution.sigma)
        if not (distribution.has_log_density or self.exact):
            self.has_surrogates = True
            key = numpyro.prng_key() if distribution.gradient == "snore" else None
            surrogate = partial(self._evaluate_surrogate, distribution)
            distribution.surrogate_log_prob = partial(distribution.map_points, surrogate, key=key)

    def _evaluate_surrogate(
        self,
        distribution: ScorePrior,
        prior: AbstractPrior,
        sigma: Array,
        alpha: Array,
        x: Array,
        key: PRNGKeyArray | None,
    ) -> Array:
        offset = x - stop_gradient(x)
        point = stop_gradient(x) + offset / 2 if self.second_order else stop_gradient(x)
        if key is None:
            score = alpha * prior.unchecked_score(point, sigma)
        else:
            num_draws = distribution.num_draws
            score = -alpha * unchecked_snore_gradient(prior, point, sigma, key, num_draws)
        if not self.second_order:
            score = distribution.hold_fixed(score)
        return jnp.sum(score * offset)


class ScoreELBO(Trace_ELBO):
    """`Trace_ELBO` for models in which a `ScorePrior` has no log density.

    Its gradient is that of the ELBO, but its value omits those sites. So it cannot compare models
    or signal convergence, and an optimizer with a line search, such as `Minimize`, does not work.
    An autoguide evaluates the model's density during its setup, so build it on
    `numpyro.handlers.mask(model, mask=False)`. `AutoDelta` gives the MAP estimate.

    It takes the arguments of `Trace_ELBO`.
    """

    def loss_with_mutable_state(
        self,
        rng_key: PRNGKeyArray,
        param_map: dict[str, Array],
        model: Model,
        *args: Any,
        **kwargs: Any,
    ) -> LossWithMutableState:
        model = SurrogateHandler(model)
        return super().loss_with_mutable_state(rng_key, param_map, model, *args, **kwargs)


class RandomnessHandler(Messenger):
    """A handler that derives a model's `numpyro.prng_key` values and minibatches from `key`.

    Minibatches are drawn with replacement. That is unbiased, and unlike NumPyro's shuffle its cost
    does not grow with the data. If `key` is `None`, the model's keys are constant, as they are
    under NUTS, and a subsampled plate raises `ValueError`.

    Attributes:
        num_requests: The number of keys and minibatches that the model has requested.
    """

    def __init__(self, model: Model, key: PRNGKeyArray | None) -> None:
        super().__init__(model)
        self.key = key
        self.num_requests = 0

    def process_message(self, msg: Message) -> None:
        if msg["type"] not in ("prng_key", "plate") or msg["value"] is not None:
            return
        if self.key is None and msg["type"] == "plate":
            raise ValueError(
                f"The plate {msg['name']!r} is subsampled, but a Metropolis test requires all of "
                "the data. Use `ULA` or `BAOAB`, or omit `subsample_size`."
            )
        key = jax.random.key(0) if self.key is None else self.key
        # The first request gets `key` itself and may `split` it, which is `fold_in` of 0, 1, ...
        # To avoid those keys, later requests count down from the largest integer.
        if self.num_requests:
            key = jax.random.fold_in(key, np.uint32(2**32 - self.num_requests))
        self.num_requests += 1
        if msg["type"] == "plate":
            size, subsample_size = msg["args"]
            msg["value"] = jax.random.randint(key, (subsample_size,), 0, size)
        else:
            msg["value"] = key


class PeriodicHandler(Messenger):
    """A handler that gives each circular latent site a periodic coordinate, so chains cross pi.

    NumPyro treats the circle as the interval from -pi to pi, whose two ends are infinitely far
    apart in unconstrained coordinates.
    """

    def process_message(self, msg: Message) -> None:
        is_unset = msg["type"] == "sample" and msg["value"] is None
        if is_unset and get_base_constraint(msg["fn"].support) is constraints.circular:
            msg["fn"] = _PeriodicDistribution(msg["fn"])


class _PeriodicDistribution(Distribution):
    """The circular distribution `base_dist`, with `_PeriodicInterval` as its support."""

    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: Distribution) -> None:
        self.base_dist = base_dist
        super().__init__(base_dist.batch_shape, base_dist.event_shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(_PeriodicInterval(-jnp.pi, jnp.pi), self.event_dim)

    @property
    def mean(self) -> Array:
        return self.base_dist.mean

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> ArrayLike:
        return self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: ArrayLike, intermediates: list | None = None) -> ArrayLike:
        return self.base_dist.log_prob(value)


class _PeriodicInterval(constraints.interval):
    """The angles from -pi to pi, for which `biject_to` returns `_WrapAngleTransform`."""


class _WrapAngleTransform(ParameterFreeTransform):
    """The map from a real number to the equivalent angle between -pi and pi."""

    codomain = constraints.circular

    def __call__(self, x: Array) -> Array:
        return jnp.remainder(x + jnp.pi, 2 * jnp.pi) - jnp.pi

    def _inverse(self, y: Array) -> Array:
        return y

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: PyTree = None) -> Array:
        return jnp.zeros_like(x)


biject_to.register(_PeriodicInterval, lambda _: _WrapAngleTransform())
