"""The score-matching objectives. Equation numbers refer to the paper in docs/papers.md."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._checks import (
    propagate_nan,
    raise_if,
    require_positive,
    require_shape,
    require_within,
)
from scorejax._tracing import is_traced
from scorejax._types import PyTree
from scorejax.derivatives.hessian import draw_slices, estimate_divergence
from scorejax.priors.adapters import Score, flatten_prior, infer_prior
from scorejax.priors.base import AbstractPrior, make_score_function


def ism_loss(
    model: Score,
    batch: Float[ArrayLike, " batch *shape"] | PyTree,
    key: PRNGKeyArray | None = None,
    *,
    sigma: Float[ArrayLike, "*#batch"] | None = None,
    add_noise: bool | None = None,
    num_slices: int | None = None,
    weights: Float[ArrayLike, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """Return the implicit score matching loss of Hyvärinen (2005) on `batch`.

    It is the mean of `|s(x)|^2 / 2 + div s(x)` (eq. 7). Up to a constant, its expectation is half
    the squared error of the score.

    Args:
        model: A prior, or a function `model(x)` or `model(x, sigma)` that returns the score.
        batch: One point in each row, as an array or a pytree such as a dictionary. For a model with
            a `context_dim`, it is the pair `(points, contexts)`.
        key: The PRNG key for the noise and the slices. Without either, it is ignored.
        sigma: The noise level, or one for each sample. The default is the model's lowest level.
        add_noise: Whether to add noise of the level `sigma` to `batch`, as `dsm_loss` does. Pass
            `False` if `batch` is already noisy. It is required if `sigma` is above 0.
        num_slices: The number of random sign vectors `v` over which `v' H v` is averaged, as an
            unbiased estimate of the divergence (Song et al., 2019). By default the divergence is
            exact. For a `ScoreMLP` of depth 1 or 2 that costs about as much as one slice, and for
            other models up to `D` passes.
        weights: A factor for each sample's loss.

    Examples:
        >>> float(sj.ism_loss(lambda x: -x, [[1.0], [-1.0]]))
        -0.5
    """
    samples = _read_batch(model, batch)
    sigma = samples.sigma if sigma is None else sigma
    samples = samples.at_levels(sigma)
    if add_noise is None and may_be_positive(sigma):
        raise ValueError(
            "At sigma above 0, ism_loss needs add_noise=True if batch is clean data, or "
            "add_noise=False if batch already contains noise of that level."
        )
    noise = None
    if add_noise:
        if key is None:
            raise ValueError("With add_noise=True, ism_loss needs a key, but key is None.")
        key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, samples.points.shape, samples.points.dtype)
    slices = draw_slices(key, num_slices, samples.points)

    def compute_loss(
        prior: AbstractPrior, x: Array, sigma: Array, noise: Array | None, slices: Array | None
    ) -> Array:
        x = x if noise is None else x + sigma * noise
        score, divergence = estimate_divergence(prior, x, sigma, slices)
        return jnp.sum(score**2) / 2 + divergence

    slices = None if slices is None else slices.swapaxes(0, 1)
    return samples.average(compute_loss, weights, noise, slices)


def dsm_loss(
    model: Score,
    batch: Float[ArrayLike, " batch *shape"] | PyTree,
    key: PRNGKeyArray,
    sigma: Float[ArrayLike, "*#batch"],
    *,
    antithetic: bool = True,
    weights: Float[ArrayLike, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """Return the denoising score matching loss of Vincent (2011) on `batch`.

    It is the mean of `|s(x + sigma eps, sigma) + eps / sigma|^2` (eq. 12). Up to a constant, its
    expectation is the squared error of the score of `p_sigma`.

    Args:
        model: A prior that covers `sigma`, or a function `model(x)` or `model(x, sigma)` that
            returns the score.
        batch: Clean points, in any of the forms that `ism_loss` takes.
        key: The PRNG key for the noise.
        sigma: A positive noise level, or one for each sample.
        antithetic: Whether to average over `eps` and `-eps`. That doubles the cost, and cancels the
            part of the gradient's variance that grows as `1 / sigma^2`.
        weights: A factor for each sample's loss, such as `sigma**2` to balance the levels.

    Examples:
        >>> data = jax.random.normal(jax.random.key(1), (1000, 1))
        >>> right, wrong = (sj.dsm_loss(lambda x: -a * x, data, key, 1.0) for a in (0.5, 1.0))
        >>> bool(right < wrong)
        True
    """
    require_positive("sigma", sigma)
    samples = _read_batch(model, batch).at_levels(sigma)

    def compute_loss(prior: AbstractPrior, x: Array, sigma: Array, noise: Array) -> Array:
        residuals = compute_dsm_residuals(prior, x, sigma, noise, antithetic)
        return jnp.sum(residuals**2) / len(residuals)

    noise = jax.random.normal(key, samples.points.shape, samples.points.dtype)
    return samples.average(compute_loss, weights, noise)


def multiscale_dsm_loss(
    model: Score,
    batch: Float[ArrayLike, " batch *shape"] | PyTree,
    key: PRNGKeyArray,
    *,
    sigma: tuple[ArrayLike, ArrayLike] | None = None,
    data_std: Float[ArrayLike, ""] | None = None,
    antithetic: bool = True,
) -> Float[Array, ""]:
    """Return `dsm_loss` at log-uniform noise levels, weighted as by Karras et al. (2022).

    The weight is `sigma^2 (sigma^2 + data_std^2) / data_std^2`. For a `from_edm_network` prior, the
    loss is then the network's own squared error, which starts at about 1 for each coordinate.

    Args:
        model: A prior with a range of noise levels, or a function `model(x, sigma)`.
        batch: Clean points, in any of the forms that `ism_loss` takes.
        key: The PRNG key for the levels and the noise.
        sigma: The range `(low, high)` of the levels. The default is `model.sigma_range`.
        data_std: The data's standard deviation. The default is `model.data_std`, or else 1.
        antithetic: As in `dsm_loss`.

    Examples:
        >>> model = sj.from_edm_network(lambda x, c: 0 * x, sigma=(0.01, 10.0))
        >>> round(float(sj.multiscale_dsm_loss(model, jax.random.normal(key, (9999, 1)), key)), 1)
        1.0
    """
    samples = _read_batch(model, batch)
    low, high = samples.prior.sigma_bounds if sigma is None else sigma
    if not is_traced((low, high)) and not 0 < np.asarray(low) <= np.asarray(high) < np.inf:
        raise ValueError(
            f"multiscale_dsm_loss needs a finite range of positive noise levels, but has ({low}, "
            f"{high}). Build the model with sigma=(low, high), or pass that here."
        )
    dtype = samples.points.dtype
    level_key, noise_key = jax.random.split(key)
    levels = draw_levels(level_key, jnp.array([low, high], dtype), samples.points.shape[:1])
    if sigma is not None and samples.checks_sigma:
        samples.prior.check_sigma(sigma, dtype, ndim=1)
    data_std = getattr(model, "data_std", 1.0) if data_std is None else data_std
    weights = levels**2 * (1 + (levels / jnp.asarray(data_std, dtype)) ** 2)
    return dsm_loss(model, batch, noise_key, levels, antithetic=antithetic, weights=weights)


def esm_loss(
    model: Score,
    batch: tuple[PyTree, PyTree],
    key: PRNGKeyArray | None = None,
    *,
    sigma: Float[ArrayLike, "*#batch"] | None = None,
    weights: Float[ArrayLike, "*#batch"] | None = None,
) -> Float[Array, ""]:
    """Return the explicit score matching loss: the mean of `|s(x) - s*(x)|^2` for known scores.

    Args:
        model: A prior, or a function that returns the score.
        batch: The pair `(points, scores)`. The points have any of the forms that `ism_loss` takes.
        key: Ignored. With it, the function has the signature that `train` expects.
        sigma: The noise level of the scores. The default is the model's lowest level.
        weights: A factor for each sample's loss.

    Examples:
        >>> float(sj.esm_loss(lambda x: -x, ([[1.0], [2.0]], [[-1.0], [0.0]])))
        2.0
    """
    points, scores = _split_pair(batch, "esm_loss takes the batch (points, scores)")
    samples = _read_batch(model, points)
    samples = samples.at_levels(samples.sigma if sigma is None else sigma)
    scores = samples.prior.as_array(scores, 1).astype(samples.points.dtype)
    require_shape("scores", scores, samples.points.shape)

    def compute_loss(prior: AbstractPrior, x: Array, sigma: Array, score: Array) -> Array:
        return jnp.sum((make_score_function(prior, sigma)(x) - score) ** 2)

    return samples.average(compute_loss, weights, scores)


def compute_dsm_residuals(
    prior: AbstractPrior, x: Array, sigma: Array, noise: Array, antithetic: bool = True
) -> Float[Array, " copies *shape"]:
    """Return `s(x + sigma eps) + eps / sigma` for `eps = noise`, and `-noise` if `antithetic`."""
    score = make_score_function(prior, sigma)

    def compute_residual(noise: Array) -> Array:
        return score(x + sigma * noise) + noise / sigma

    if antithetic:
        return jax.vmap(compute_residual)(jnp.stack([noise, -noise]))
    return compute_residual(noise)[None]


def draw_levels(
    key: PRNGKeyArray, bounds: Float[Array, " 2"], shape: tuple[int, ...] = ()
) -> Float[Array, "*shape"]:
    """Draw noise levels log-uniformly between the positive `bounds`."""
    low, high = bounds
    return low * (high / low) ** jax.random.uniform(key, shape, bounds.dtype)


def may_be_positive(sigma: ArrayLike) -> bool:
    """Return whether `sigma` is traced, or has an entry that is not 0."""
    return is_traced(sigma) or bool(np.any(np.asarray(sigma)))


def check_batch(prior: AbstractPrior, batch: ArrayLike) -> Float[Array, " batch *shape"]:
    """Return `batch` as a float array, after checking that each row is a point of `prior`."""
    batch = prior.as_array(batch, 1)
    point_shape = (...,) if prior.shape is None else prior.shape
    require_shape("batch", batch, (None, *point_shape), remedy="For a single point, pass x[None].")
    require_within("The number of rows in batch", len(batch), 1)
    return batch


class _Samples(NamedTuple):
    """A validated batch, and the prior that is evaluated on it.

    Attributes:
        checks_sigma: Whether the model declares its noise levels. A plain `model(x)` does not.
        sigma: One noise level, or one for each point. It is initially the prior's lowest.
    """

    prior: Any
    points: Float[Array, " batch *shape"]
    contexts: Float[Array, "batch context_dim"] | None
    checks_sigma: bool
    sigma: ArrayLike

    def at_levels(self, sigma: ArrayLike) -> _Samples:
        """Return the samples with a validated `sigma`."""
        points = self.points
        remedy = "Give one, or one for each sample."
        require_shape("sigma", sigma, (), points.shape[:1], remedy=remedy)
        low, high = self.prior.sigma_range
        if low == high and np.ndim(sigma):
            with jax.ensure_compile_time_eval():  # A concrete `sigma` then raises under `jit` too.
                levels = jnp.asarray(sigma)
                is_different = levels != levels[0]
            problem = "model has one noise level, but sigma has several different values."
            points = raise_if(points, is_different, f"{problem} Build it with sigma=(low, high).")
        if self.checks_sigma:
            try:
                sigma = self.prior.check_sigma(sigma, points.dtype, ndim=np.ndim(sigma))
            except ValueError as error:
                error.add_note("To train a model at a noise level, build it with that `sigma`.")
                raise
            points = propagate_nan(points, sigma)
        return self._replace(points=points, sigma=jnp.asarray(sigma, points.dtype))

    def average(
        self, compute_loss: Callable[..., Array], weights: ArrayLike | None, *rows: Array | None
    ) -> Array:
        """Return the weighted mean of `compute_loss(prior, x, sigma, *row)` over the samples."""

        def compute_sample_loss(context: Array | None, *args: ArrayLike | None) -> Array:
            prior = self.prior if context is None else self.prior.condition(context)
            return compute_loss(prior, *args)

        in_axes = 0, 0, 0 if np.ndim(self.sigma) else None, *[0] * len(rows)
        losses = jax.vmap(compute_sample_loss, in_axes)(
            self.contexts, self.points, self.sigma, *rows
        )
        weights = jnp.asarray(1 if weights is None else weights, losses.dtype)
        require_shape("weights", weights, (), losses.shape)
        return jnp.mean(weights * losses)


def _read_batch(model: Score, batch: PyTree) -> _Samples:
    prior = infer_prior(model)
    checks_sigma = prior is model or prior.sigma_range[1] > 0
    contexts = None
    if context_dim := getattr(prior, "context_dim", 0):
        batch, contexts = _split_pair(batch, "A model with a context_dim takes (points, contexts)")
        contexts = prior.as_array(contexts, 1)
    prior, _ = flatten_prior(prior, batch, 1)
    points = check_batch(prior, batch)
    if context_dim:
        require_shape("contexts", contexts, (len(points), context_dim))
    return _Samples(prior, points, contexts, checks_sigma, prior.sigma_bounds[0])


def _split_pair(batch: PyTree, requirement: str) -> tuple[PyTree, PyTree]:
    if not (isinstance(batch, tuple | list) and len(batch) == 2):
        raise ValueError(f"{requirement}, but batch is a {type(batch).__name__}, and not a pair.")
    return batch[0], batch[1]
