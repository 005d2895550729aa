"""`with_prior`, which replaces the priors of some sites of a NumPyro model by one fitted prior."""

import contextlib
import math
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions import Distribution, MaskedDistribution, Unit, biject_to, constraints
from numpyro.distributions.transforms import IndependentTransform, Transform
from numpyro.infer import init_to_uniform
from numpyro.ops.provenance import eval_provenance
from numpyro.primitives import Messenger

from scorejax._arrays import to_device
from scorejax._checks import require_instance
from scorejax._tracing import is_traced
from scorejax._types import PyTree, Shape
from scorejax.priors.base import AbstractPrior
from scorejax.priors.named import NamedPrior, Site, get_base_constraint
from scorejax.sampling.handlers import Message, Model

_FINGERPRINT_RELATIVE_TOLERANCE = 1e-5


def with_prior[**P, Result](
    model: Callable[P, Result],
    prior: NamedPrior | AbstractPrior,
    *,
    prior_factors: Collection[str] | None = None,
) -> Callable[P, Result]:
    """Return a version of `model` in which the sites that `prior` names have it as a joint prior.

    Those sites keep their names, shapes and plates, and no site is added. All other sites keep
    their priors.

    Args:
        model: A NumPyro model.
        prior: The prior that `fit` returned for an MCMC run or for named draws.
        prior_factors: The names of the `numpyro.factor` sites that are part of the old prior. They
            are masked out, since `prior` contains them. By default all factors are kept, and one
            that appears to be part of the old prior raises an error.

    Raises:
        ValueError: When the model runs, if a site of `prior` is missing from it, is discrete, or
            has another shape; or if a factor would be counted twice.

    Examples:
        >>> def model():
        ...     return numpyro.sample("mu", dist.Normal(0, 100))
        >>> prior, _ = sj.fit(key, {"mu": 5 + 0.01 * jax.random.normal(key, (500,))})
        >>> round(float(numpyro.handlers.seed(sj.with_prior(model, prior), 0)()))
        5
    """
    if not isinstance(prior, NamedPrior):
        require_instance("prior", prior, AbstractPrior, "`fit` returns (prior, history).")
        prior = NamedPrior.of_columns(prior)
    if not prior.unconstrained.has_log_density:
        raise ValueError("prior must have a log density. Pass log_density=True to `fit`.")
    prior_factors = [prior_factors] if isinstance(prior_factors, str) else prior_factors
    return partial(_run_model, model, prior, prior_factors)


def _run_model[Result](
    model: Callable[..., Result],
    prior: NamedPrior,
    prior_factors: Collection[str] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Result:
    handler = _JointPriorHandler(prior, prior_factors or ())
    with handler:
        result = model(*args, **kwargs)
    handler.validate_run()
    if prior_factors is not None:
        return result
    active = {name: fn for name, fn in handler.observed.items() if not _is_masked_out(fn)}
    factors = [name for name, fn in active.items() if _is_factor(fn)]
    # A factor that is the model's only observed site is its likelihood.
    if factors and len(active) > 1:
        candidates = _find_prior_factors(model, args, kwargs, prior)
        if names := [name for name in factors if name in candidates]:
            raise ValueError(
                f"The numpyro.factor sites {names} do not appear to depend on new data, so the "
                "fitted prior contains them, and they would count twice. Pass "
                f"prior_factors={names} to `with_prior` to mask them out, or prior_factors=[] if "
                "they are likelihood terms."
            )
    return result


# These are compiled because NumPyro inspects a model by running it eagerly.
_sample_prior = eqx.filter_jit(NamedPrior.sample)
_compute_log_density = eqx.filter_jit(NamedPrior.compute_log_density)


class _JointPriorHandler(Messenger):
    """The handler for one run of a model.

    The sites of `prior` share one sample, and the last of them reports the whole log density.
    """

    def __init__(self, prior: NamedPrior, prior_factors: Collection[str]) -> None:
        super().__init__()
        self.prior = prior
        self.prior_factors = prior_factors
        self.sites = {site.name: site for site in prior.sites}
        self.observed: dict[str, Distribution] = {}
        self.values: dict[str, Array] = {}
        self.samples: dict[str, Array] = {}
        # The input and the output of the bijection that a sampler has applied at each site.
        self.transformed: dict[str, tuple[Array, Array]] = {}
        self.key: PRNGKeyArray | None = None

    def process_message(self, msg: Message) -> None:
        if msg["type"] != "sample":
            return
        if site := self.sites.get(msg["name"]):
            self._validate_site(site, msg)
            is_last = self.sites.keys() - self.values.keys() == {site.name}
            msg["fn"] = _SiteDistribution(self, site, msg["fn"], is_last)
            msg["scale"] = None
            msg["kwargs"]["sample_shape"] = ()
        elif msg["name"] in self.prior_factors:
            msg["fn"] = msg["fn"].mask(False)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] != "sample":
            return
        name = msg["name"]
        # NumPyro adds such a factor for the Jacobian of each constrained site.
        is_jacobian = name.startswith("_") and name.endswith("_log_det")
        if name in self.sites:
            self.values[name] = msg["value"]
        elif msg["is_observed"] and not is_jacobian:
            self.observed[name] = msg["fn"].mask(False) if msg.get("stop") else msg["fn"]

    def record_transform(self, name: str, preimage: Array, value: Array) -> None:
        """Record that a sampler mapped `preimage` to `value` at the site `name`."""
        self.transformed[name] = preimage, value

    def sample_site(self, name: str, key: PRNGKeyArray, shape: Shape) -> Array:
        """Return the site `name` of the joint sample, which the first site's `key` determines."""
        if not self.prior.unconstrained.can_sample:
            # NumPyro's init strategies catch this type and fall back.
            raise NotImplementedError(f"The prior of {name!r} has no exact sampler. Use MCMC.")
        if self.key is None:
            self.key = key
        sample = _vmap_repeatedly(partial(_sample_prior, self.prior), len(shape))
        self.samples[name] = sample(jax.random.split(self.key, shape))[name]
        return self.samples[name]

    def compute_log_density(self, last_name: str, last_value: ArrayLike) -> Array:
        """Return the joint log density given the last site's value, over the sites' batch shape."""
        given = self.values | {last_name: last_value}
        values = {name: jnp.asarray(x, float) for name, x in given.items()}
        shapes = {name: self.sites[name].shape for name in values}
        batch_shape = jnp.broadcast_shapes(
            *(x.shape[: x.ndim - len(shapes[name])] for name, x in values.items())
        )
        if not batch_shape:
            preimages = {name: z for name, (z, x) in self.transformed.items() if x is given[name]}
            return _compute_log_density(self.prior, values, preimages)
        values = {
            name: jnp.broadcast_to(x, batch_shape + shapes[name]) for name, x in values.items()
        }
        log_density = partial(_compute_log_density, self.prior, preimages={})
        return _vmap_repeatedly(log_density, len(batch_shape))(values)

    def validate_run(self) -> None:
        """Raise `ValueError` unless the model had every site, and sampled all or none of them."""
        if missing := [name for name in self.sites if name not in self.values]:
            raise ValueError(
                f"The prior covers {missing}, which the model does not sample. Fit only the "
                f"model's sites: `fit(key, draws, sites={list(self.values)})`."
            )
        sampled = [name for name, x in self.values.items() if x is self.samples.get(name)]
        fixed = [name for name in self.sites if name not in sampled]
        if sampled and fixed:
            raise ValueError(
                f"{sampled} cannot be drawn while {fixed} are fixed, since they have a joint "
                "prior. Fix all of them or none, or sample the model by MCMC."
            )
        if unknown := [name for name in self.prior_factors if name not in self.observed]:
            raise ValueError(
                f"prior_factors must be among the observed sites {list(self.observed)}, but has "
                f"{unknown}."
            )

    def _validate_site(self, site: Site, msg: Message) -> None:
        original = msg["fn"]
        label = f"The site {site.name!r}"
        if original.support.is_discrete:
            raise ValueError(f"{label} is discrete, so it cannot take a fitted prior.")
        shape = original.shape(msg["kwargs"].get("sample_shape", ()))
        if shape != site.shape:
            raise ValueError(
                f"{label} has shape {shape} in the model, but {site.shape} in the prior. If its "
                "plate now has other members, omit it from `sites` in `fit`."
            )
        if msg["value"] is not None and not msg["is_observed"]:
            raise ValueError(
                f"{label} is set inside the model, as by `scan` or `substitute`, so it cannot take "
                "a fitted prior. Omit it from `sites` in `fit`."
            )
        is_replaced = isinstance(original, _SiteDistribution)
        if is_replaced and not original.handler.sites.keys() <= self.sites.keys():
            raise ValueError(
                f"{label} already shares a fitted prior with {list(original.handler.sites)}. Apply "
                "`with_prior` to the original model."
            )


def _vmap_repeatedly(function: Callable, num_axes: int) -> Callable:
    for _ in range(num_axes):
        function = jax.vmap(function)
    return function


class _SiteDistribution(Distribution):
    """The distribution of one site of a joint prior, which delegates to its handler."""

    def __init__(
        self, handler: _JointPriorHandler, site: Site, original: Distribution, is_last: bool
    ) -> None:
        self.handler = handler
        self.site = site
        self.is_last = is_last
        # The model's support may depend on other sites, so it is kept if it differs from the
        # prior's. If the model leaves the site unconstrained, the prior's support applies.
        self._support = original.support
        num_batch_axes = original.event_dim - site.support.event_dim
        if site.kind != "real" and num_batch_axes >= 0 and _is_real_or_equal(self._support, site):
            record = partial(handler.record_transform, site.name)
            self._support = _RecordingSupport(site.support, num_batch_axes, site.transform, record)
        batch_ndim = len(site.shape) - original.event_dim
        super().__init__(site.shape[:batch_ndim], site.shape[batch_ndim:], validate_args=False)

    @property
    def support(self) -> constraints.Constraint | None:
        return self._support

    def sample(self, key: PRNGKeyArray | None, sample_shape: Shape = ()) -> Array:
        if key is None:
            raise ValueError(f"The site {self.site.name!r} requires a key. Use `handlers.seed`.")
        return self.handler.sample_site(self.site.name, key, sample_shape)

    def log_prob(self, value: ArrayLike, intermediates: list | None = None) -> Array:
        zeros = jnp.zeros(jnp.shape(value)[: jnp.ndim(value) - self.event_dim])
        if not self.is_last:
            return zeros
        # NumPyro sums over the batch shape, so divide the log density among its entries.
        term = self.handler.compute_log_density(self.site.name, value) / math.prod(self.batch_shape)
        return term.reshape(term.shape + (1,) * len(self.batch_shape)) + zeros


def _is_real_or_equal(support: constraints.Constraint | None, site: Site) -> bool:
    """Return whether a model's `support` is unconstrained, or known to be that of `site`."""
    base = get_base_constraint(support)
    if base is constraints.circular or is_traced(base):
        return False
    try:
        return base is constraints.real or bool(
            Site.from_constraint(site.name, site.shape, base) == site
        )
    except ValueError:
        return False


class _RecordingSupport(constraints.independent):
    """A constraint whose bijection is `transform`, and passes its input and output to `record`.

    A copy that JAX rebuilds from its leaves is an ordinary constraint.
    """

    transform: Transform | None = None
    record: Callable[[Array, Array], None] | None = None

    def __init__(
        self,
        base: constraints.Constraint,
        num_batch_axes: int,
        transform: Transform,
        record: Callable[[Array, Array], None],
    ) -> None:
        super().__init__(base, num_batch_axes)
        self.transform = transform
        self.record = record


class _RecordingTransform(IndependentTransform):
    """The bijection of a `_RecordingSupport`."""

    record: Callable[[Array, Array], None] | None = None

    def __init__(self, support: _RecordingSupport) -> None:
        transform = support.transform or biject_to(support.base_constraint)
        super().__init__(transform, support.reinterpreted_batch_ndims)
        self.record = support.record

    def __call__(self, x: PyTree) -> Array:
        value = jnp.asarray(super().__call__(x))
        if self.record is not None:
            self.record(x, value)
        return value


biject_to.register(_RecordingSupport, _RecordingTransform)


def compute_factor_fingerprints(model: Model, prior: NamedPrior, seed: int) -> dict[str, Array]:
    """Return the change in each factor of `model` between two points that depend on `prior` alone.

    Latent sites outside `prior` are drawn from `seed`. Saved files contain these numbers, so their
    definition must not change.
    """
    mean, covariance = prior.unconstrained.moments()
    assert mean is not None and covariance is not None
    first = _evaluate_factors(model, prior.constrain(mean), seed)
    if not first:
        return {}
    offset = jnp.sqrt(covariance.diagonal()) * jnp.linspace(0.3, 0.7, len(mean))
    second = _evaluate_factors(model, prior.constrain(mean + offset), seed)
    return {name: to_device(second[name] - first[name]) for name in first}


def _find_prior_factors(model: Model, args: tuple, kwargs: dict, prior: NamedPrior) -> list[str]:
    """Return the names of the factors of `model` that `prior` may already contain.

    If `fit` recorded the old model's fingerprints, these are the factors that have not changed.
    Otherwise they are the ones that depend only on the sites of `prior`, and not on the new data.
    """
    if prior.factor_fingerprints is None or is_traced((args, kwargs, prior)):
        return _find_constant_factors(model, args, kwargs, prior)
    old = np.array(list(prior.factor_fingerprints.values()))
    if not old.any():
        return []
    with jax.ensure_compile_time_eval():
        # The seed differs from that of `fit`, so a factor of any other latent site has changed.
        new = compute_factor_fingerprints(partial(model, *args, **kwargs), prior, seed=1)
    if is_traced(new):  # The model closes over a traced value.
        return []
    return [
        name
        for name, fingerprint in new.items()
        if np.isclose(fingerprint, old[old != 0], _FINGERPRINT_RELATIVE_TOLERANCE, 0).any()
    ]


def _find_constant_factors(model: Model, args: tuple, kwargs: dict, prior: NamedPrior) -> list[str]:
    """Return the factors that depend on neither the model's arguments nor another latent site."""

    def find_factors(is_input: Callable[[object], bool]) -> list[str]:
        def evaluate(values: dict[str, Array], inputs: PyTree, seed: Array) -> dict[str, Array]:
            new_args, new_kwargs = eqx.combine(inputs, constants)
            return _evaluate_factors(partial(model, *new_args, **new_kwargs), values, seed)

        inputs, constants = eqx.partition((args, kwargs), is_input)
        values = {site.name: np.zeros(site.shape) for site in prior.sites}
        sources = eval_provenance(evaluate, values=values, inputs=inputs, seed=jax.random.key(0))
        return [name for name, source in sources.items() if source == {"values"}]

    # A model cannot be traced in an argument that sets a size, or that it passes to NumPy.
    for is_input in (eqx.is_array_like, eqx.is_array):
        with contextlib.suppress(TypeError, IndexError, ValueError):
            return find_factors(is_input)
    return find_factors(lambda _: False)


def _evaluate_factors(
    model: Model, values: dict[str, Array], seed: PRNGKeyArray | int
) -> dict[str, Array]:
    """Evaluate the factors of `model` at `values`, hidden from any enclosing handler."""

    def get_value(site: Message) -> object:
        return values[site["name"]] if site["name"] in values else init_to_uniform(site)

    with handlers.block():
        substituted = handlers.substitute(handlers.seed(model, seed), substitute_fn=get_value)
        trace = handlers.trace(substituted).get_trace()
    factors = {}
    for name, site in trace.items():
        if site["type"] == "sample" and _is_factor(site["fn"]):
            # A masked-out factor belongs to an earlier prior, and so to all later ones.
            distribution = site["fn"].base_dist if _is_masked_out(site["fn"]) else site["fn"]
            factors[name] = jnp.sum(distribution.log_prob(site["value"]))
    return factors


def _is_factor(distribution: object) -> bool:
    """Return whether `distribution` is that of a `numpyro.factor`, perhaps expanded or masked."""
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return isinstance(distribution, Unit)


def _is_masked_out(distribution: Distribution) -> bool:
    """Return whether `distribution` is the result of `mask(False)`."""
    # NumPyro has no public accessor for the mask.
    return isinstance(distribution, MaskedDistribution) and distribution._mask is False
