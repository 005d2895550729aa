"""Model selection: the weights of the estimators' candidates, from their loss on held-out rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from itertools import compress

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from scorejax._arrays import to_device
from scorejax.densities.bijectors import LinkBijector
from scorejax.densities.combined import MixtureDensity
from scorejax.fitting.batching import map_rows, sample_prior
from scorejax.fitting.estimator import (
    Candidate,
    EmbeddedCandidate,
    Model,
    Table,
)
from scorejax.fitting.statistics.marginals import make_support_link
from scorejax.fitting.two_sample import NUM_CLASSIFIER_SAMPLES, SampleComparison
from scorejax.priors.base import AbstractPrior
from scorejax.priors.wrappers import BlendedPrior


@dataclasses.dataclass(frozen=True)
class _SelectionConfig:
    """The settings of model selection.

    Attributes:
        z_threshold: The number of standard errors at which a held-out difference is significant.
        max_deficit_nats: The most by which a candidate can trail the best one at a single row.
        max_averaged: The maximum number of densities in an average.
        index_penalty: Added to a selection score for each preceding candidate, so that the earlier
            and simpler of two equivalent models is preferred.
        num_blend_levels: The number of noise levels in a range at which a blend is selected.
        blend_resolution: The weights of a blend are multiples of its reciprocal.
    """

    z_threshold: float = 2.0
    max_deficit_nats: float = 20.0
    max_averaged: int = 3
    index_penalty: float = 0.1
    num_blend_levels: int = 5
    blend_resolution: int = 10


_CONFIG = _SelectionConfig()


@dataclasses.dataclass(frozen=True)
class Selection:
    """The selected model, its `FittedPrior.link`, and the statistics that `FitHistory` reports."""

    model: Model
    weights: dict[str, float]
    held_out_losses: dict[str, float]
    loss_name: str = "score-matching loss"
    outlier_fractions: dict[str, float] = dataclasses.field(default_factory=dict)
    rejected: tuple[str, ...] = ()
    comparison: SampleComparison | None = None
    link: LinkBijector | None = None


def select_model(key: PRNGKeyArray, table: Table) -> Selection:
    """Average the candidates' densities if all are normalized, and otherwise blend their scores."""
    if not table.candidates:
        raise ValueError(
            "None of the estimators returned a candidate for this data. Add one that always does, "
            "such as GaussianEstimator(), to `estimators`."
        )
    if len(table.densities) == len(table.candidates):
        return _average_densities(key, table)
    subspace_candidates = {
        name: candidate.subspace_candidate
        for name, candidate in table.candidates.items()
        if isinstance(candidate, EmbeddedCandidate)
    }
    if len(subspace_candidates) == len(table.candidates):
        selection = _blend_scores(subspace_candidates, table.subspace, scales=None)
        return dataclasses.replace(selection, model=table.subspace.lift(selection.model))
    scales = np.hypot(table.rows.std(0), table.sigma_range[0])
    return _blend_scores(table.candidates, table, scales)


def compute_standard_error(values: Float[np.ndarray, "*batch rows"]) -> Float[np.ndarray, "*batch"]:
    """Return the standard error of the mean of `values` along their last axis."""
    return values.std(-1) / np.sqrt(values.shape[-1])


def clip_log_density_deficits(
    log_densities: Float[np.ndarray, "models rows"],
) -> Float[np.ndarray, "models rows"]:
    """Limit how far a model trails the best one at each row, so that no single row dominates.

    A model that is accurate almost everywhere needs only a small weight on another to cover such a
    row.
    """
    return np.maximum(log_densities, log_densities.max(0) - _CONFIG.max_deficit_nats)


def select_average_weights(
    log_densities: Float[np.ndarray, "models rows"],
    selection_scores: Float[np.ndarray, " models"] | None = None,
) -> Float[np.ndarray, " models"]:
    """Return sparse weights for an average of densities, by greedy forward selection.

    Most of the evidence is in the training rows, so the first model has the lowest selection score
    among those whose held-out `log_densities` are not significantly below the best. If the best has
    no finite selection score, it is the first. Another model is added only if it raises the
    held-out likelihood significantly.
    """
    clipped = clip_log_density_deficits(log_densities)
    first = clipped.mean(1).argmax()
    if selection_scores is not None and not np.isinf(selection_scores[first]):
        differences = clipped - clipped[first]
        margins = _CONFIG.z_threshold * compute_standard_error(differences)
        plausible = np.flatnonzero(differences.mean(1) + margins >= 0)
        first = plausible[
            np.argmin(selection_scores[plausible] + _CONFIG.index_penalty * plausible)
        ]

    weights = np.eye(len(log_densities))[first]
    log_average = log_densities[first]
    fractions = np.r_[0.01, np.arange(1, 21) / 20]
    with np.errstate(divide="ignore"):
        log_retained = np.log(1 - fractions)[:, None]
    for _ in range(_CONFIG.max_averaged - 1):
        log_added = np.log(fractions)[:, None] + (log_densities - log_average)[:, None]
        gains = np.logaddexp(log_retained, log_added)  # Of shape (models, fractions, rows).
        errors = compute_standard_error(np.minimum(gains, _CONFIG.max_deficit_nats / 4))
        lower_bounds = gains.mean(2) - _CONFIG.z_threshold * errors
        if lower_bounds.max() <= 1e-6:
            break
        model_index, fraction_index = np.unravel_index(lower_bounds.argmax(), lower_bounds.shape)
        weights *= 1 - fractions[fraction_index]
        weights[model_index] += fractions[fraction_index]
        log_average = log_average + gains[model_index, fraction_index]
    return weights


def _average_densities(key: PRNGKeyArray, table: Table) -> Selection:
    """Select and refit an average of densities, and test its samples against the held-out rows.

    If too many samples are outliers, the candidate that contributes most of them is rejected and
    the selection is repeated, for as long as that lowers their number.
    """
    # The true distribution has an outlier fraction of about 1 / num_held_out.
    max_outlier_fraction = 0.02 + 5 / table.num_held_out
    refit = functools.cache(lambda name: table.candidates[name].refitted())
    sample = functools.cache(lambda name: sample_prior(key, refit(name), NUM_CLASSIFIER_SAMPLES))
    outlier_fractions = {}
    rejected = []
    attempts = []
    while len(rejected) < len(table.candidates):
        weights = weigh_candidates(
            table, [name for name in table.candidates if name not in rejected]
        )
        shares = list(weights.values())
        comparison = SampleComparison(key, table, list(map(sample, weights)), shares)
        contributions = np.zeros(len(weights))
        if comparison.is_different:
            fractions = comparison.compute_outlier_fractions()
            outlier_fractions = (
                dict(zip(weights, fractions.tolist(), strict=True)) | outlier_fractions
            )
            contributions = fractions * shares
        if attempts and contributions.sum() >= attempts[-1][0]:
            break
        attempts.append((contributions.sum(), weights, comparison))
        if contributions.sum() <= max_outlier_fraction:
            break
        rejected.append(list(weights)[contributions.argmax()])

    _, weights, comparison = attempts[-1]
    parts = tuple(map(refit, weights))
    dominant_name = max(weights, key=weights.__getitem__)
    return Selection(
        model=MixtureDensity(parts, to_device(list(weights.values())))
        if len(parts) > 1
        else parts[0],
        weights={name: round(weights.get(name, 0.0), 6) for name in table.candidates},
        held_out_losses={
            name: -float(table.held_out_log_densities(name).mean()) for name in table.candidates
        },
        loss_name="negative log likelihood",
        outlier_fractions=outlier_fractions,
        rejected=tuple(rejected),
        comparison=comparison,
        link=make_support_link(table.marginals.column_fits, sample(dominant_name)),
    )


def weigh_candidates(table: Table, names: list[str]) -> dict[str, float]:
    """Return the nonzero weights of an average of the candidates with these `names`."""
    log_densities = []
    selection_scores = []
    for name in names:
        candidate = table.candidates[name]
        log_densities.append(table.held_out_log_densities(name) + candidate.refit_gain_nats)
        selection_scores.append(candidate.selection_score)
    weights = select_average_weights(np.array(log_densities), np.array(selection_scores))
    return {name: weight for name, weight in zip(names, weights.tolist(), strict=True) if weight}


def select_blend_weights(
    rng: np.random.Generator,
    priors: Sequence[AbstractPrior],
    preferred_index: int,
    held_out: Float[np.ndarray, "rows dim"],
    sigma: float,
    scales: Float[np.ndarray, " dim"] | None,
) -> tuple[Float[np.ndarray, " priors"], Float[np.ndarray, " priors"]]:
    """Return convex weights for the scores of `priors` at the level `sigma`, and each ISM loss.

    The weights minimize the held-out loss plus the standard error of its difference from that of a
    baseline, so another prior gets weight only in proportion to the evidence for it. The baseline
    is `priors[preferred_index]`, or the first and most robust prior if its loss is lower. With
    `scales`, the loss is that of the columns divided by them.
    """
    noise = sigma * rng.normal(size=held_out.shape)
    points = np.stack([held_out + noise, held_out - noise]) if sigma else held_out[None]
    args = np.concatenate(points), to_device(sigma), None if scales is None else to_device(scales)
    results = [map_rows(_compute_score_and_divergence, prior, *args) for prior in priors]
    scores, divergences = map(np.array, zip(*results, strict=True))
    is_finite = np.isfinite(scores.sum((1, 2)) + divergences.sum(1))
    if not is_finite.any():
        raise ValueError(
            "No candidate has a finite score on the held-out rows. Standardize the data, or add "
            "GaussianEstimator() to `estimators`."
        )
    scores = scores[is_finite].reshape(-1, *points.shape)
    divergences = divergences[is_finite].reshape(-1, *points.shape[:2]).mean(1)
    products = np.einsum("acni,bcni->abn", scores, scores) / len(points)

    def compute_row_losses(weights: Float[np.ndarray, "trials priors"]) -> np.ndarray:
        pair_weights = (weights[:, :, None] * weights[:, None]).reshape(len(weights), -1)
        return pair_weights @ products.reshape(-1, len(held_out)) / 2 + weights @ divergences

    row_losses = compute_row_losses(np.eye(len(scores)))
    preferred = is_finite[:preferred_index].sum() if is_finite[preferred_index] else 0
    baseline = min(row_losses[preferred], row_losses[0], key=np.mean)

    def compute_upper_bounds(weights: Float[np.ndarray, "trials priors"]) -> np.ndarray:
        differences = compute_row_losses(weights) - baseline
        return differences.mean(1) + compute_standard_error(differences)

    weights = np.zeros(len(priors))
    weights[is_finite] = _minimize_on_simplex_grid(compute_upper_bounds, len(scores))
    losses = np.full(len(priors), np.inf)
    losses[is_finite] = row_losses.mean(1)
    return weights, losses


def _minimize_on_simplex_grid(
    objective: Callable[[np.ndarray], np.ndarray], size: int
) -> Float[np.ndarray, " size"]:
    """Minimize a batched `objective` by descent from each vertex, changing two weights a step."""
    resolution = _CONFIG.blend_resolution
    vertices = np.eye(size)
    amounts = np.arange(resolution + 1)[:, None, None, None]
    moves = np.unique((amounts * (vertices[:, None] - vertices)).reshape(-1, size), axis=0)
    grid_points = resolution * vertices
    for point in grid_points:
        for _ in range(resolution):
            neighbors = point + moves[(point + moves >= 0).all(1)]
            best = neighbors[objective(neighbors / resolution).argmin()]
            if (best == point).all():
                break
            point[:] = best
    return grid_points[objective(grid_points / resolution).argmin()] / resolution


def _compute_score_and_divergence(
    prior: AbstractPrior, x: Array, sigma: Array, scales: Array | None
) -> tuple[Array, Array]:
    if scales is None:
        return prior.score_and_divergence(x, sigma)
    score, diagonal = prior.score_and_diagonal(x, sigma)
    return score * scales, jnp.sum(diagonal * scales**2)


def _blend_scores(
    candidates: dict[str, Candidate], table: Table, scales: Float[np.ndarray, " dim"] | None
) -> Selection:
    """Select a convex combination of the scores of `candidates` at each of several noise levels."""
    priors = [table.as_prior(candidate.model, name) for name, candidate in candidates.items()]
    (name, first), *others = candidates.items()
    if first.training and not others:  # The exact ISM loss of a large model is slow to compute.
        loss = float(np.nanmin(first.training.held_out_losses))
        return Selection(first.model, {name: 1.0}, {name: loss})

    low, high = table.sigma_range
    sigmas = np.geomspace(low, high, _CONFIG.num_blend_levels) if low < high else np.array([low])
    preferred = int(np.argmin([candidate.selection_score for candidate in candidates.values()]))
    rng = table.new_rng()
    blends = [
        select_blend_weights(rng, priors, preferred, table.held_out, s, scales) for s in sigmas
    ]
    weights, losses = np.stack(blends, -1)  # Each has shape (candidates, levels).
    is_used = weights.any(1)
    models = [candidate.refitted() for candidate in compress(candidates.values(), is_used)]
    blend = BlendedPrior(
        tuple(map(table.as_prior, models)), to_device(sigmas), to_device(weights[is_used])
    )
    return Selection(
        model=blend if others else models[0],
        weights=dict(zip(candidates, weights.mean(1).round(6).tolist(), strict=True)),
        held_out_losses=dict(zip(candidates, losses[:, 0].tolist(), strict=True)),
    )
