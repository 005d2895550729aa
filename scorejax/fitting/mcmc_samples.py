"""The conversion of named samples, from an MCMC run or a mapping, to unconstrained coordinates."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.constraints import Constraint
from numpyro.infer import MCMC
from numpyro.infer.util import log_density

from scorejax._checks import require_instance, require_unmasked
from scorejax._types import TableLike
from scorejax.fitting.batching import map_rows
from scorejax.fitting.estimator import KnownScores
from scorejax.fitting.validation import MISSING_VALUES_REMEDY, as_float_table
from scorejax.priors.labels import as_mapping
from scorejax.priors.named import Site, get_base_constraint

type NamedSamples = dict[str, np.ndarray]

# The model is traced at this many samples, to detect a support that depends on other sites.
_NUM_TRACES = 3
_MAX_SCORED_DRAWS = 3000
# Points in the tails are draws that are moved away from the mean by up to this factor, and that are
# at most this far below the least probable draw.
_MAX_TAIL_FACTOR = 2.5
_TAIL_DEPTH_NATS = 15.0


def read_named_samples(
    data: MCMC | TableLike, support: Mapping[str, Constraint] | None, names: Sequence[str] | None
) -> tuple[NamedSamples, tuple[Site, ...]]:
    """Return the unconstrained samples of the sites `names`, or of all sites, and those sites.

    An entry of `support` overrides the constraint of an MCMC run's model. The default is real.
    """
    if isinstance(data, MCMC):
        samples, supports = _read_mcmc(data)
    else:
        samples = _as_named_samples(data)
        supports = dict.fromkeys(samples, constraints.real)
    support = support or {}
    require_instance("support", support, Mapping, "Give it by name: {'tau': positive}.")
    if isinstance(names, str):
        names = [names]
    names = list(supports if names is None else names)
    unknown_names = [name for name in (*names, *support) if name not in supports]
    if unknown_names:
        raise ValueError(
            f"sites and support must name some of {list(supports)}, but have {unknown_names}."
        )
    supports = {**supports, **support}
    _check_sites(samples, supports, names)
    sites = tuple(
        Site.from_constraint(name, np.shape(samples[name])[1:], supports[name]) for name in names
    )
    return {site.name: _unconstrain(site, samples[site.name]) for site in sites}, sites


def bind_model(mcmc: MCMC) -> Callable[[], object]:
    """Return the model of a finished run, with the arguments of that run."""
    # NumPyro has no public accessor for a run's arguments. ArviZ reads these attributes too.
    return partial(mcmc.sampler.model, *mcmc._args, **mcmc._kwargs)


def compute_model_scores(
    mcmc: MCMC, sites: tuple[Site, ...], rows: np.ndarray, rng: np.random.Generator
) -> KnownScores:
    """Return the score of the run's model at its unconstrained draws `rows`, and in their tails.

    `sites` must be all of the model's latent sites.
    """
    sizes = [math.prod(site.unconstrained_shape) for site in sites]

    def compute_log_density(z: Array) -> Array:
        values = {}
        log_determinant = jnp.zeros((), z.dtype)
        for site, block in zip(sites, jnp.split(z, np.cumsum(sizes)[:-1]), strict=True):
            preimage = block.reshape(site.unconstrained_shape)
            values[site.name] = site.transform(preimage)
            terms = site.transform.log_abs_det_jacobian(preimage, values[site.name])
            log_determinant += jnp.sum(terms)
        log_joint, _ = log_density(handlers.seed(bind_model(mcmc), 0), (), {}, values)
        return log_joint + log_determinant

    is_forward = getattr(mcmc.sampler, "_forward_mode_differentiation", False)
    score = (jax.jacfwd if is_forward else jax.grad)(compute_log_density)
    draws = rows[rng.permutation(len(rows))[:_MAX_SCORED_DRAWS]]
    mean = rows.mean(0)
    factors = rng.uniform(1, _MAX_TAIL_FACTOR, (len(draws) // 2, 1))
    points = np.r_[draws, mean + factors * (draws[: len(factors)] - mean)]
    with jax.numpy_dtype_promotion("standard"):
        log_densities, scores = map_rows(
            lambda _, z: (compute_log_density(z), score(z)), None, points
        )
    # A point off a thin surface would dominate the regression with its large score.
    is_kept = (
        log_densities >= np.nanmin(log_densities[: len(draws)], initial=np.inf) - _TAIL_DEPTH_NATS
    )
    is_kept &= np.isfinite(scores).all(1)
    return KnownScores(points[is_kept], scores[is_kept])


def _as_named_samples(data: TableLike) -> NamedSamples:
    data = as_mapping(data) or data
    if not hasattr(data, "keys"):
        raise ValueError(
            f"support and sites need named samples, but data is a {type(data).__name__}. Pass an "
            "MCMC run, a dictionary or a DataFrame."
        )
    return {name: np.asanyarray(data[name]) for name in data}


def _read_mcmc(mcmc: MCMC) -> tuple[NamedSamples, dict[str, Constraint]]:
    """Return the samples of a run, and the support of each latent site of its model."""
    if mcmc.last_state is None:
        raise ValueError("data is an MCMC with no draws yet. Call its `run` first.")
    if getattr(mcmc.sampler, "model", None) is None:
        raise ValueError(
            "data is an MCMC with no model from which to read the sites. Pass `mcmc.get_samples()`."
        )
    samples = _as_named_samples(mcmc.get_samples())
    num_samples = len(next(iter(samples.values())))
    traced_supports: dict[str, list[Constraint]] = {}
    for index in np.linspace(0, num_samples - 1, _NUM_TRACES).astype(int):
        sample = {name: jnp.asarray(values[index]) for name, values in samples.items()}
        model = handlers.substitute(handlers.seed(bind_model(mcmc), 0), sample)
        for name, site in handlers.trace(model).get_trace().items():
            if site["type"] == "sample" and not site["is_observed"]:
                traced_supports.setdefault(name, []).append(site["fn"].support)
    return samples, {name: _merge_supports(supports) for name, supports in traced_supports.items()}


def _merge_supports(supports: list[Constraint]) -> Constraint:
    """Return the common support of a site at several samples, or the real line if it varies."""
    first, *others = map(jax.tree.leaves, supports)
    is_constant = all(all(map(np.array_equal, first, other, strict=True)) for other in others)
    # The site of a `ScorePrior` is real, whichever coordinates it provides to a sampler.
    is_real = not is_constant or hasattr(get_base_constraint(supports[0]), "link")
    return constraints.real if is_real and not supports[0].is_discrete else supports[0]


def _check_sites(samples: NamedSamples, supports: dict[str, Constraint], names: list[str]) -> None:
    """Raise `ValueError` unless the sites `names` are continuous and form a valid table."""

    def is_discrete(name: str) -> bool:
        is_enumerated = name not in samples
        has_discrete_support = getattr(supports[name], "is_discrete", False)
        return is_enumerated or has_discrete_support or samples[name].dtype.kind in "biu"

    discrete_names = list(filter(is_discrete, names))
    if discrete_names:
        continuous_names = [name for name in names if name not in discrete_names]
        raise ValueError(
            f"The sites {discrete_names} are discrete, so they have no score. To fit only the "
            f"others, pass sites={continuous_names}."
        )
    for name in names:
        require_unmasked(repr(name), samples[name], MISSING_VALUES_REMEDY)
    as_float_table({name: samples[name] for name in names})  # Checks the lengths and the dtypes.


def _unconstrain(site: Site, samples: np.ndarray) -> np.ndarray:
    """Map the `samples` of `site` to unconstrained coordinates, or raise if any is outside."""
    samples = np.asarray(samples)
    if site.kind == "real":
        return samples
    # Rounding to float32 would move a sample that is near a bound onto it.
    with jax.enable_x64(jax.enable_x64.value or samples.dtype != np.float32):
        invert = jax.jit(jax.vmap(lambda x: (site.transform.inv(x), site.contains(x))))
        unconstrained, is_valid = map(np.asarray, invert(samples.astype(float)))
    if not is_valid.all():
        index = is_valid.argmin()
        raise ValueError(
            f"{np.sum(~is_valid)} draws of {site.name!r} are not strictly inside its support, "
            f"{site.kind}. The first is {samples[index]}, in row {index}. Drop those rows, or "
            "correct `support`."
        )
    return unconstrained
