"""`fit`, which dispatches on its input: a table, named samples, or simulations."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray
from numpyro.distributions.constraints import Constraint
from numpyro.infer import HMC, MCMC

from scorejax._arrays import make_numpy_rng
from scorejax._checks import require_concrete, require_instance, require_positive, require_shape
from scorejax._types import TableLike
from scorejax.densities.fitted import FittedPrior
from scorejax.ensembles.fit_score import resolve_objective
from scorejax.fitting.estimator import AbstractEstimator, KnownScores, Model
from scorejax.fitting.estimators.autoregressive import ConditionalsEstimator
from scorejax.fitting.estimators.composite import (
    BASIC_ESTIMATORS,
    GroupsEstimator,
    UnconstrainedEstimator,
)
from scorejax.fitting.estimators.distillation import TaughtEstimator
from scorejax.fitting.estimators.markov_field import FieldEstimator
from scorejax.fitting.estimators.mixtures import EnsembleEstimator, MixtureEstimator
from scorejax.fitting.estimators.network import ModelEstimator, NetworkEstimator
from scorejax.fitting.estimators.student import EllipticalEstimator
from scorejax.fitting.fit import FitHistory, fit_table
from scorejax.fitting.mcmc_samples import bind_model, compute_model_scores, read_named_samples
from scorejax.fitting.validation import as_float_table
from scorejax.priors.base import Sigma, as_sigma_range
from scorejax.priors.named import NamedPrior, Site
from scorejax.sampling.mcmc.base import AbstractLangevin
from scorejax.sampling.with_prior import compute_factor_fingerprints
from scorejax.sbi.fit import fit_family

_DENSITY_ESTIMATORS = (
    *BASIC_ESTIMATORS,
    ConditionalsEstimator(),
    GroupsEstimator(),
    UnconstrainedEstimator(EllipticalEstimator()),
    UnconstrainedEstimator(MixtureEstimator()),
    UnconstrainedEstimator(EnsembleEstimator()),
    UnconstrainedEstimator(ConditionalsEstimator()),
    FieldEstimator(),
)
DEFAULT_ESTIMATORS = (
    *_DENSITY_ESTIMATORS,
    NetworkEstimator(),
    TaughtEstimator(teachers=_DENSITY_ESTIMATORS),
)


def fit(
    key: PRNGKeyArray,
    data: TableLike | MCMC,
    *,
    scores: TableLike | None = None,
    given: TableLike | None = None,
    support: Mapping[str, Constraint] | None = None,
    sites: Sequence[str] | None = None,
    objective: Literal["ism", "dsm"] | None = None,
    sigma: Sigma = 0.0,
    log_density: bool = False,
    estimators: Sequence[AbstractEstimator] | None = None,
    model: Model | None = None,
    num_steps: int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> tuple[Any, FitHistory]:
    """Learn the distribution of a table of samples, with no hyperparameters to tune.

    Each estimator proposes a model, such as a copula, an autoregressive model or a mixture. If the
    samples of the best differ from the data, the GELU networks of `fit_score` compete with it. The
    held-out loss selects among them, and a classifier checks the samples of the result.
    At `sigma=0` the prior has a normalized `log_density`, and `sample`.

    With `given`, the method is neural posterior estimation (Papamakarios and Murray, 2016): a
    mixture density network is trained by maximum likelihood, and not by score matching.

    Args:
        key: The PRNG key for the held-out split, the initial models and the batches.
        data: A JAX array, a NumPy array or a DataFrame of shape `(n, D)`; a dictionary of arrays
            with `n` rows each; ArviZ's draws; or a NumPyro `MCMC` that has run, whose model gives
            the latent sites and their supports.
        scores: The true score at each row of `data`, if it is known. The networks then regress on
            it, which is far more accurate. For an `MCMC` it is computed from the model.
        given: A simulator's output for each row of `data`, in any of those forms except an `MCMC`,
            or as an array with more axes. `fit` then learns the distribution of `data` given an
            observation.
        support: The NumPyro constraint of each named value that is not unconstrained.
        sites: The names to fit. The default is all of them.
        objective: The network's training objective. The default is "ism" at `sigma=0`, and "dsm"
            otherwise.
        sigma: The standard deviation, in the data's units, of the Gaussian noise that is added to
            the data; or a range `(low, high)`, to learn the score at every level in it.
        log_density: Whether a prior with noise, or one from `model`, must also have an unnormalized
            log density, and so symmetric Hessians.
        estimators: The estimators that propose candidates, with the most robust first. The default
            is `DEFAULT_ESTIMATORS`.
        model: The only model to train. It is short for `estimators=[ModelEstimator(model)]`.
        num_steps: The number of the network's training steps. The default grows with `n`.
        mesh: The devices across which the network's batches are sharded.
        progress: Whether to show a progress bar. By default it is shown in a terminal.

    Returns:
        The prior and a `FitHistory`. The prior is a `FittedPrior`; or a `NamedPrior` for an `MCMC`,
        or with `support` or `sites`; or a `Family` with `given`.

    Raises:
        ValueError: If `data` is malformed, or has no density at `sigma=0`.

    Examples:
        >>> prior, history = sj.fit(key, 3 + 2 * jax.random.normal(key, (1000, 1)))
        >>> round(float(prior.score([5.0])[0]), 1)
        -0.5
    """
    require_concrete(
        "fit",
        (key, data, scores, given, sigma),
        "Or transform the pure functions `fit_score` and `train`.",
    )
    require_positive("num_steps", num_steps)
    progress = bool(sys.stderr.isatty() if progress is None else progress)
    sigma_range = as_sigma_range(sigma)
    noise = sigma if any(sigma_range) else None
    table = data
    named_sites = None
    if isinstance(data, MCMC) or support is not None or sites is not None:
        table, named_sites = read_named_samples(data, support, sites)

    if scores is not None:
        _reject_arguments(
            "scores are those of a plain table with no noise; for your own model, use `fit_score`.",
            given=given,
            support=support,
            sites=sites,
            sigma=noise,
            model=model,
        )
    if given is not None:
        _reject_arguments(
            "With `given`, fit trains mixture density networks by maximum likelihood and adds no "
            "noise.",
            sigma=noise,
            objective=objective,
            estimators=estimators,
            model=model,
        )
        return fit_family(key, table, given, named_sites, num_steps, mesh, progress)

    known_scores = None if scores is None else _read_scores(data, scores)
    # The score of some of the sites, or of noisy draws, is not that of the model.
    if named_sites and all(argument is None for argument in (sites, noise, model)):
        known_scores = _compute_run_scores(key, data, table, named_sites)
    prior, history = fit_table(
        key,
        table,
        objective=resolve_objective(objective, sigma_range),
        known_scores=known_scores,
        estimators=_resolve_estimators(estimators, model),
        sigma_range=sigma_range,
        log_density=log_density or getattr(model, "has_log_density", False),
        num_steps=num_steps,
        mesh=mesh,
        progress=progress,
        is_transformed=_mark_transformed_columns(named_sites) if named_sites else False,
    )
    return (_name_sites(prior, named_sites, data) if named_sites else prior), history


def _name_sites(prior: FittedPrior, sites: tuple[Site, ...], data: TableLike | MCMC) -> NamedPrior:
    """Return `prior` on named `sites`, with the fingerprints of the factors of a run's model."""
    named = NamedPrior(prior, sites)
    if not isinstance(data, MCMC):
        return named
    return NamedPrior(prior, sites, compute_factor_fingerprints(bind_model(data), named, 0))


def _reject_arguments(reason: str, **arguments: object) -> None:
    """Raise `ValueError`, starting with `reason`, unless all `arguments` are `None`."""
    names = [name for name, value in arguments.items() if value is not None]
    if names:
        raise ValueError(f"{reason} Omit {' and '.join(names)}.")


def _read_scores(data: TableLike, scores: TableLike) -> KnownScores:
    """Validate the user's `scores`, and match their columns to those of `data` by name."""
    if isinstance(data, MCMC):
        raise ValueError("data is an MCMC, whose scores fit computes from its model. Omit scores.")
    points, names = as_float_table(data)
    try:
        values, score_names = as_float_table(scores)
    except ValueError as error:
        raise ValueError(f"In `scores`: {error}") from None
    require_shape("scores", values, points.shape, remedy="Give the score at each row of data.")
    if names and score_names:
        if sorted(names) != sorted(score_names):
            raise ValueError(f"scores must have the columns {names}, but has {score_names}.")
        values = values[:, [score_names.index(name) for name in names]]
    return KnownScores(points, values)


def _compute_run_scores(
    key: PRNGKeyArray, data: TableLike | MCMC, table: TableLike, sites: tuple[Site, ...]
) -> KnownScores | None:
    """Return the scores of the model, if `data` is a run of a kernel that differentiates it."""
    if not (isinstance(data, MCMC) and isinstance(data.sampler, HMC | AbstractLangevin)):
        return None
    return compute_model_scores(data, sites, as_float_table(table)[0], make_numpy_rng(key))


def _resolve_estimators(
    estimators: Sequence[AbstractEstimator] | None, model: Model | None
) -> Sequence[AbstractEstimator]:
    """Validate `estimators`, and return them or their default for `model`."""
    if estimators is None:
        return DEFAULT_ESTIMATORS if model is None else [ModelEstimator(model=model)]
    if model is not None:
        raise ValueError(
            "Pass `model` or `estimators`, not both. Add `ModelEstimator(model)` to `estimators`."
        )
    require_instance("estimators", estimators, Sequence, "Pass a list.")
    for estimator in estimators:
        require_instance("Each estimator", estimator, AbstractEstimator)
    names = [estimator.name for estimator in estimators]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"estimators must be one or more, with distinct names, but are {names}.")
    return estimators


def _mark_transformed_columns(sites: tuple[Site, ...]) -> np.ndarray:
    """Return whether each unconstrained coordinate belongs to a site that has a constraint."""
    sizes = [math.prod(site.unconstrained_shape) for site in sites]
    return np.repeat([site.kind != "real" for site in sites], sizes)
