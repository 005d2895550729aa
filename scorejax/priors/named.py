"""A prior on named values, each with its own shape and support."""

import math
import re
from collections.abc import Mapping
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray
from numpyro.distributions import biject_to, constraints
from numpyro.distributions.transforms import (
    CorrCholeskyTransform,
    StickBreakingTransform,
    Transform,
)

from scorejax._arrays import as_inexact
from scorejax._checks import require_choice, require_shape
from scorejax._types import Shape
from scorejax.priors.base import AbstractPrior
from scorejax.priors.labels import as_mapping, get_column_names, get_labels
from scorejax.serialization.registry import serializable, serialized_field

# A number, or an array as nested tuples, which a static field can store.
type StaticArray = float | tuple[StaticArray, ...]

# Values that were read from a text file are rounded, and must still count as inside their support.
_SUPPORT_TOLERANCE = 1e-3
# The NumPyro constraints that a file can name, with the arguments of their constructors.
_SUPPORTS = {
    "real": (),
    "positive": (),
    "simplex": (),
    "ordered_vector": (),
    "positive_ordered_vector": (),
    "corr_cholesky": (),
    "corr_matrix": (),
    "scaled_unit_lower_cholesky": (),
    "lower_cholesky": (),
    "positive_definite": (),
    "l1_ball": (),
    "interval": ("lower_bound", "upper_bound"),
    "greater_than": ("lower_bound",),
    "less_than": ("upper_bound",),
    "zero_sum": ("event_dim",),
}


class StableStickBreaking(StickBreakingTransform):
    """The bijection to the simplex. NumPyro's loses small entries by subtracting from 1."""

    def __call__(self, x: ArrayLike) -> Array:
        x = jnp.asarray(x)
        x = x - _get_centering_shift(x)
        zero = jnp.zeros_like(x, shape=(*x.shape[:-1], 1))
        log_fractions = jnp.concatenate([jax.nn.log_sigmoid(x), zero], -1)
        log_remainders = jnp.concatenate([zero, jax.nn.log_sigmoid(-x).cumsum(-1)], -1)
        return jnp.maximum(jax.nn.softmax(log_fractions + log_remainders), jnp.finfo(x.dtype).tiny)

    def _inverse(self, y: ArrayLike) -> Array:
        y = jnp.asarray(y)
        x = jnp.log(y[..., :-1]) - jnp.log(_sum_following(y))
        return x + _get_centering_shift(x)


class StableCorrCholesky(CorrCholeskyTransform):
    """The bijection to Cholesky factors of correlation matrices, precise near singular ones."""

    def _inverse(self, y: ArrayLike) -> Array:
        y = jnp.asarray(y)
        rows, columns = np.tril_indices(y.shape[-1], -1)
        remainders = _sum_following(y**2)[..., rows, columns]
        return jnp.arcsinh(y[..., rows, columns] / jnp.sqrt(remainders))

    def log_abs_det_jacobian(
        self, x: ArrayLike, y: ArrayLike, intermediates: object = None
    ) -> Array:
        x = jnp.asarray(x)
        rows, columns = np.tril_indices(jnp.shape(y)[-1], -1)
        log_cosh = jnp.logaddexp(x, -x) - jnp.log(2.0)
        return -jnp.sum(jnp.asarray(rows - columns + 1, x.dtype) * log_cosh, -1)


_STABLE_TRANSFORMS = {"simplex": StableStickBreaking(), "corr_cholesky": StableCorrCholesky()}


@serializable("site", "name", "shape", "kind", "terms")
class Site(eqx.Module):
    """One named value, whose support is the NumPyro constraint `kind`, built from `arguments`."""

    name: str = eqx.field(static=True)
    shape: Shape = eqx.field(static=True)
    kind: str = eqx.field(static=True, default="real")
    arguments: tuple[StaticArray, ...] = serialized_field("terms", static=True, default=())

    def __check_init__(self) -> None:
        require_choice(f"The support of {self.name!r}", self.kind, *_SUPPORTS)

    @classmethod
    def from_constraint(cls, name: str, shape: Shape, support: constraints.Constraint) -> Self:
        """Return the site with this `support`. Raise `ValueError` if it is not in `_SUPPORTS`."""
        support = get_base_constraint(support)
        for kind, attributes in _SUPPORTS.items():
            # NumPyro exports a class if the constraint has arguments, and otherwise an instance.
            constraint = getattr(constraints, kind)
            if isinstance(support, constraint if attributes else type(constraint)):
                if support.event_dim > len(shape):
                    raise ValueError(f"{name!r} has shape {shape}, which cannot be a {kind}.")
                arguments = (_as_static(getattr(support, attribute)) for attribute in attributes)
                return cls(name, shape, kind, tuple(arguments))
        raise ValueError(
            f"The support of {name!r} must be one of NumPyro's constraints {list(_SUPPORTS)}, but "
            f"is {support!r}."
        )

    @property
    def support(self) -> constraints.Constraint:
        """The NumPyro constraint on the value."""
        constraint = getattr(constraints, self.kind)
        arguments = [jnp.asarray(x) if isinstance(x, tuple) else x for x in self.arguments]
        return constraint(*arguments) if arguments else constraint

    @property
    def transform(self) -> Transform:
        """The bijection from unconstrained coordinates to the support."""
        return _STABLE_TRANSFORMS.get(self.kind) or biject_to(self.support)

    @property
    def unconstrained_shape(self) -> Shape:
        """The shape of the unconstrained coordinates."""
        return self.transform.inverse_shape(self.shape)

    def contains(self, value: Array) -> Bool[Array, ""]:
        """Return whether `value` is in the interior of the support, up to rounding.

        NumPyro's own check is too strict for a long simplex in float32.
        """
        preimage = self.transform.inv(value)
        round_trip_error = jnp.abs(self.transform(preimage) - value).max()
        tolerance = _SUPPORT_TOLERANCE * (1 + jnp.abs(value).max())
        return jnp.isfinite(preimage).all() & (round_trip_error <= tolerance)


@serializable("named_prior", "unconstrained", "sites", "factor_fingerprints", version=2)
class NamedPrior(eqx.Module):
    """A prior on a dictionary of named values, each with its own support.

    `fit` returns one for an `MCMC` run, or if `support` is given. `with_prior` uses it in a model.

    Attributes:
        unconstrained: An `AbstractPrior` on one vector of unconstrained coordinates, by NumPyro's
            `biject_to`: the logarithm of a positive value, for example. Use it for Hessians and
            for added noise.
        sites: The `name`, `shape` and `support` of each value, in the order of that vector.
        factor_fingerprints: If the prior was fitted to an `MCMC` run, one number for each
            `numpyro.factor` of that model, by which `with_prior` detects a repeated factor.

    Examples:
        >>> samples = {"tau": jnp.exp(jax.random.normal(key, (500,)))}
        >>> prior, _ = sj.fit(key, samples, support={"tau": dist.constraints.positive})
        >>> bool(prior.sample(key)["tau"] > 0), float(prior.log_density({"tau": -1.0}))
        (True, -inf)
    """

    unconstrained: AbstractPrior
    sites: tuple[Site, ...]
    factor_fingerprints: dict[str, Array] | None = None

    __hash__ = AbstractPrior.__hash__
    __eq__ = AbstractPrior.__eq__

    @classmethod
    def of_columns(cls, prior: AbstractPrior) -> Self:
        """Group the columns of `prior`, such as `theta[0]`, into real sites such as `theta`."""
        columns = getattr(prior, "columns", None)
        if not columns:
            raise ValueError(
                f"This {type(prior).__name__} has no names. Fit an MCMC run or a dictionary of "
                'samples, or use the prior as one site: `numpyro.sample("x", ScorePrior(prior))`.'
            )
        shapes = {}
        for column in columns:  # The last column of each array determines its shape.
            name, index = re.findall(r"(?s)^(.*?)(?:\[(\d+(?:, \d+)*)\])?$", column)[0]
            shapes[name] = tuple(int(i) + 1 for i in index.split(", ") if i)
        if get_column_names(shapes) != list(columns):
            raise ValueError(f"The columns {columns} must list all entries of each array in order.")
        return cls(prior, tuple(Site(name, shape) for name, shape in shapes.items()))

    def sample(self, key: PRNGKeyArray) -> dict[str, Array]:
        """Draw one sample of all the sites."""
        return self.constrain(self.unconstrained.sample(key))

    def log_density(self, values: Mapping[str, ArrayLike]) -> Float[Array, ""]:
        """Return the log density of the constrained `values`, as NumPyro's `log_prob` does."""
        return self.compute_log_density(values, {})

    def compute_log_density(
        self, values: Mapping[str, ArrayLike], preimages: Mapping[str, Array]
    ) -> Float[Array, ""]:
        """Compute `log_density`, given the unconstrained `preimages` of some of the `values`.

        Near a bound, a rounded value no longer determines its preimage.
        """
        values = {name: as_inexact(value) for name, value in self.select(values).items()}
        z = self._unconstrain(values, preimages)
        log_density = self.unconstrained.log_density(z)
        is_in_support = jnp.asarray(True)
        for site, preimage in self._split_by_site(z):
            value = jnp.asarray(values[site.name], z.dtype)
            log_density -= jnp.sum(site.transform.log_abs_det_jacobian(preimage, value))
            if site.name not in preimages:
                is_in_support &= site.contains(value)
        return jnp.where(is_in_support, log_density, -jnp.inf)

    def score(self, values: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Return the gradient of `log_density` at `values`."""
        arrays = {name: as_inexact(value) for name, value in _as_dict(values).items()}
        return jax.grad(self.log_density)(arrays)

    def constrain(self, z: Float[ArrayLike, " dim"]) -> dict[str, Array]:
        """Return the named values at the point `z` of `unconstrained`."""
        pairs = self._split_by_site(self.unconstrained.check_point(z))
        return {site.name: jnp.asarray(site.transform(preimage)) for site, preimage in pairs}

    def unconstrain(self, values: Mapping[str, ArrayLike]) -> Float[Array, " dim"]:
        """Return the point of `unconstrained` that has these `values`. Other names are ignored."""
        return self._unconstrain(self.select(values), {})

    def select(self, values: Any) -> dict[str, ArrayLike]:
        """Return the entry of each site in `values`: a dictionary, or a labeled row or table."""
        named = _as_dict(values)
        if missing := [site.name for site in self.sites if site.name not in named]:
            raise ValueError(f"The values must be a dictionary that has {missing}.")
        return {site.name: named[site.name] for site in self.sites}

    def _unconstrain(
        self, values: Mapping[str, ArrayLike], preimages: Mapping[str, Array]
    ) -> Array:
        """Concatenate the preimages of `values`, computing those that are not in `preimages`."""
        parts = []
        for site in self.sites:
            value = as_inexact(values[site.name])
            require_shape(repr(site.name), value, site.shape, remedy="Use `jax.vmap` for a batch.")
            part = preimages[site.name] if site.name in preimages else site.transform.inv(value)
            parts.append(jnp.ravel(part))
        return jnp.concatenate(parts)

    def _split_by_site(self, z: Array) -> list[tuple[Site, Array]]:
        """Return each site with its slice of `z`, in its `unconstrained_shape`."""
        sizes = [math.prod(site.unconstrained_shape) for site in self.sites]
        pairs = zip(self.sites, jnp.split(z, np.cumsum(sizes)[:-1]), strict=True)
        return [(site, part.reshape(site.unconstrained_shape)) for site, part in pairs]


def get_base_constraint(support: Any) -> constraints.Constraint:
    """Return `support` without its `independent` wrappers, which only set the event dimension."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _as_dict(values: Any) -> dict[str, ArrayLike]:
    """Return the entries of `values` by name, or an empty dictionary if they have no names."""
    if (named := as_mapping(values)) is not None:
        return named
    if hasattr(values, "keys"):
        return dict(values)
    return {name: np.asarray(values)[..., i] for i, name in enumerate(get_labels(values) or ())}


def _as_static(value: ArrayLike) -> StaticArray:
    array = np.asarray(value)
    return tuple(map(_as_static, array)) if array.ndim else array.item()


def _get_centering_shift(x: Array) -> Array:
    """Return the shift by which `x = 0` maps to the center of the simplex."""
    return jnp.log(jnp.arange(x.shape[-1], 0, -1, dtype=x.dtype))


def _sum_following(x: Array) -> Array:
    """Sum the entries after each of `x[..., :-1]`."""
    return jax.lax.cumsum(x[..., 1:], x.ndim - 1, reverse=True)
