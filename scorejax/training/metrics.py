"""The accuracy of an estimated score, against a known score or on held-out data.

Equation numbers refer to the score-matching paper in docs/papers.md.
"""

from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._tracing import is_traced
from scorejax.priors.adapters import Score, as_prior
from scorejax.priors.base import AbstractPrior, make_score_function
from scorejax.training.losses import check_batch, ism_loss, may_be_positive

type _Priors = tuple[AbstractPrior, ...]

_BATCH_SIZE = 128


class Estimate(NamedTuple):
    """A sample mean and its standard error."""

    value: Float[Array, ""]
    standard_error: Float[Array, ""]


def fisher_divergence(
    prior: Score,
    truth: Score,
    points: Float[ArrayLike, " points *shape"],
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    relative: bool = False,
) -> Float[Array, ""]:
    """Return the mean of `|s(x) - s*(x)|^2` over `points`, which is the error that eq. 14 bounds.

    Args:
        prior: The estimated score `s`, as a prior or a function from a point to its score.
        truth: The true score `s*`, in either of those forms.
        points: Samples of the true distribution at the noise level `sigma`, one in each row.
        sigma: The noise level of the comparison. The default is the lowest that both priors cover.
        relative: Whether to divide by the mean of `|s*(x)|^2`.

    Examples:
        >>> float(sj.fisher_divergence(lambda x: -x / 2, lambda x: -x, [[2.0]], relative=True))
        0.25
    """
    priors, points, sigma = _check_arguments(points, sigma, prior, truth)
    return _compute_mean_squared_error(_evaluate_score, priors, points, sigma, relative)


def hessian_error(
    prior: Score,
    truth: Score,
    points: Float[ArrayLike, " points *shape"],
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    relative: bool = False,
) -> Float[Array, ""]:
    """Return the mean of `|H(x) - H*(x)|_F^2` over `points` (eq. 15).

    `H` and `H*` are the Hessians of `prior` and `truth`. `fisher_divergence` documents the
    arguments.
    """
    priors, points, sigma = _check_arguments(points, sigma, prior, truth)
    return _compute_mean_squared_error(_evaluate_hessian, priors, points, sigma, relative)


def held_out_loss(
    prior: Score,
    data: Float[ArrayLike, " points *shape"],
    key: PRNGKeyArray | None = None,
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    baseline: Score | None = None,
) -> Estimate:
    """Return the ISM loss of `prior` on held-out `data`, with its standard error. Lower is better.

    The loss is half the Fisher divergence, minus a constant that depends only on the data (eq. 6).

    Args:
        prior: A prior, or a function from a point to its score.
        data: Samples with no added noise, one in each row.
        key: The PRNG key for the noise that is added to `data`. It is needed if `sigma` is above 0.
        sigma: The noise level. The default is the prior's lowest.
        baseline: A score whose loss is subtracted from each sample's. Use it to compare two
            priors: the constant cancels, and the standard error is that of the paired difference.
    """
    scores = [prior] if baseline is None else [prior, baseline]
    priors, data, level = _check_arguments(data, sigma, *scores)
    if key is not None:
        data += level * jax.random.normal(key, data.shape, data.dtype)
    elif may_be_positive(_get_min_sigma(priors) if sigma is None else sigma):
        raise ValueError("At sigma above 0, held_out_loss needs a key, to add noise to the data.")
    return _estimate_loss(priors, data, level)


@eqx.filter_jit
def _estimate_loss(priors: _Priors, data: Array, sigma: Array) -> Estimate:
    """Estimate the ISM loss of the first of `priors`, minus that of the second if there is one."""

    def compute_sample_loss(x: Array) -> Array:
        loss, *baseline_losses = (
            ism_loss(prior, x[None], sigma=sigma, add_noise=False) for prior in priors
        )
        return loss - sum(baseline_losses)

    losses = jax.lax.map(compute_sample_loss, data, batch_size=_BATCH_SIZE)
    return Estimate(losses.mean(), losses.std(ddof=1) / len(losses) ** 0.5)


@eqx.filter_jit
def _compute_mean_squared_error(
    evaluate: Callable[..., Array], priors: _Priors, points: Array, sigma: Array, relative: bool
) -> Array:
    """Compare `evaluate(prior, x, sigma)` between two `priors`, of which the second is exact."""

    def compute_squared_norms(x: Array) -> tuple[Array, Array]:
        estimate, exact = (evaluate(prior, x, sigma) for prior in priors)
        return jnp.sum((estimate - exact) ** 2), jnp.sum(exact**2)

    errors, norms = jax.lax.map(compute_squared_norms, points, batch_size=_BATCH_SIZE)
    return errors.mean() / norms.mean() if relative else errors.mean()


def _evaluate_score(prior: AbstractPrior, x: Array, sigma: Array) -> Array:
    return make_score_function(prior, sigma)(x)


def _evaluate_hessian(prior: AbstractPrior, x: Array, sigma: Array) -> Array:
    return prior.score_jacobian(x, sigma)


def _get_min_sigma(priors: _Priors) -> ArrayLike:
    """Return the lowest noise level that all `priors` cover."""
    levels = [prior.sigma_bounds[0] for prior in priors]
    return jnp.max(jnp.array(levels)) if is_traced(levels) else np.array(levels).max()


def _check_arguments(
    points: ArrayLike, sigma: ArrayLike | None, *scores: Score
) -> tuple[_Priors, Array, Array]:
    """Return `scores` as priors, and `points` and `sigma` as arrays that are valid for all of them.

    A score that is a function is accepted at any `sigma`.
    """
    priors = tuple(map(as_prior, scores))
    sigma = _get_min_sigma(priors) if sigma is None else sigma
    for prior, score in zip(priors, scores, strict=True):
        points = check_batch(prior, points)
        if prior is score:
            sigma = prior.check_sigma(sigma, points.dtype)
    points = jnp.asarray(points)
    return priors, points, jnp.asarray(sigma, points.dtype)
