"""Local dimension, modes, ridges and posterior moments, from a score and its Jacobian."""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from scorejax._arrays import matmul
from scorejax._checks import require_positive, require_positive_scalar, require_within
from scorejax._loop import iterate
from scorejax.derivatives.hessian import check_arguments
from scorejax.priors.adapters import Score
from scorejax.priors.base import AbstractPrior, make_score_function


@dataclasses.dataclass(frozen=True)
class _TrustRegionConfig:
    """The settings of `find_ridge`. Distances are in standard deviations of the local Gaussian.

    A step is accepted if the error of the quadratic model is below `max_error_nats`, plus
    `max_relative_error` times the first-order increase in the log density.
    """

    initial_radius_stds: float = 0.5
    max_radius_stds: float = 1e6
    growth_factor: float = 1.5
    shrink_factor: float = 0.25
    max_error_nats: float = 0.3
    max_relative_error: float = 0.1
    tolerance_stds: float = 1e-2


_CONFIG = _TrustRegionConfig()


class Ascent(NamedTuple):
    """The result of `find_mode` or `find_ridge`.

    Attributes:
        x: The final point.
        converged: Whether `x` is a local maximum along the directions that were optimized.
    """

    x: Float[Array, "*shape"]
    converged: Bool[Array, ""]


def local_dimension(
    prior: Score,
    x: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    noise_std: Float[ArrayLike, ""] | None = None,
) -> Int[Array, ""]:
    """Estimate the intrinsic dimension of the data at `x`.

    The log density has curvature `1 / noise_std^2` normal to a noisy surface, and almost none along
    it. This counts the directions with less than half that curvature.

    Args:
        prior: A prior, or any function from a point to its score.
        x: One point.
        sigma: The noise level. It defaults to the prior's lowest.
        noise_std: The total noise at that level, including the data's own. By default it is
            estimated from the maximum curvature, so at least one direction counts as noise.

    Examples:
        >>> plane = sj.GaussianMixture([1], [[0, 0, 0]], [np.diag([1, 1, 0.01])])
        >>> int(sj.local_dimension(plane, jnp.zeros(3)))
        2
    """
    curvatures, _ = _decompose_hessian(*check_arguments(prior, x, sigma))
    if noise_std is None:
        return jnp.sum(curvatures < curvatures[-1] / 2)
    require_positive("noise_std", noise_std)
    return jnp.sum(curvatures * jnp.asarray(noise_std, curvatures.dtype) ** 2 < 0.5)


def denoised_moments(
    prior: Score,
    y: Float[ArrayLike, "*shape"],
    noise_std: Float[ArrayLike, ""],
    sigma: Float[ArrayLike, ""] | None = None,
) -> tuple[Float[Array, "*shape"], Float[Array, "..."]]:
    """Return the posterior mean and covariance of the clean point, given the noisy point `y`.

    By Tweedie's formulas (Efron, 2011) they are `y + v s(y)` and `v I + v^2 H(y)`, with
    `v = noise_std^2`. They depend only on the density of the *noisy* data, so no clean sample is
    needed. Negative eigenvalues of the covariance, which an estimated `H` can cause, are set to 0.

    Args:
        prior: The distribution of `y`, such as `fit` learns from noisy samples.
        y: One noisy point.
        noise_std: The standard deviation of the Gaussian noise in `y`.
        sigma: The noise level of `prior`. For a prior on clean data, pass `sigma=noise_std`.

    Returns:
        The mean, of shape `y.shape`, and the covariance, of shape `y.shape + y.shape`.
    """
    prior, y, sigma = check_arguments(prior, y, sigma)
    require_positive_scalar("noise_std", noise_std, or_zero=True)
    variance = jnp.asarray(noise_std, y.dtype) ** 2
    curvatures, axes = _decompose_hessian(prior, y, sigma)
    covariance = matmul(axes * jnp.maximum(variance - variance**2 * curvatures, 0), axes.T)
    return y + variance * make_score_function(prior, sigma)(y), covariance.reshape(2 * y.shape)


def find_mode(
    prior: Score,
    x: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    num_steps: int = 60,
) -> Ascent:
    """Find a local maximum of the density, starting at `x`. This is `find_ridge` with `dim=0`.

    Examples:
        >>> ascent = sj.find_mode(lambda x: 3 - x, [0.0])
        >>> round(float(ascent.x[0]), 3), bool(ascent.converged)
        (3.0, True)
    """
    return find_ridge(prior, x, sigma, dim=0, num_steps=num_steps)


def find_ridge(
    prior: Score,
    x: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    dim: int = 1,
    num_steps: int = 60,
) -> Ascent:
    """Find a point on a density ridge: a maximum along all but the `dim` least curved directions.

    It takes Newton steps within a trust region, and needs no log density and no step size.

    Args:
        prior: A prior, or any function from a point to its score.
        x: The initial point. Use `jax.vmap` for a batch.
        sigma: The noise level. It defaults to the prior's lowest. A higher one smooths the ridge.
        dim: The dimension of the ridge: 1 for a curve, 2 for a surface.
        num_steps: The number of steps, each of which evaluates a Hessian.
    """
    prior, x, sigma = check_arguments(prior, x, sigma)
    require_within("dim", dim, 0, x.size - 1)
    require_within("num_steps", num_steps, 1)
    step = eqx.Partial(_take_newton_step, prior, sigma, dim)
    radius = jnp.full((), _CONFIG.initial_radius_stds, x.dtype)
    (x, _), converged = iterate(step, (x, radius), int(num_steps))
    return Ascent(x, converged[-1])


def _take_newton_step(
    prior: AbstractPrior, sigma: Array, dim: int, state: tuple[Array, Array], _: None
) -> tuple[tuple[Array, Array], Array]:
    """Update `state`, which is a point and a trust radius, and return whether it had converged.

    The step is at most the radius times the smallest standard deviation of the local Gaussian.
    """
    x, radius = state
    score = make_score_function(prior, sigma)
    curvatures, axes = (array[..., dim:] for array in _decompose_hessian(prior, x, sigma))
    gradient = matmul(score(x).ravel(), axes)
    precisions = jnp.abs(curvatures)
    damping = jnp.linalg.norm(gradient) * jnp.sqrt(precisions.max()) / radius
    step = gradient / (precisions + damping)
    proposal = x + matmul(axes, step).reshape(x.shape)

    gradient_error = matmul(score(proposal).ravel(), axes) - (gradient - curvatures * step)
    max_error = _CONFIG.max_error_nats + _CONFIG.max_relative_error * jnp.sum(step * gradient)
    is_accepted = jnp.sum(jnp.abs(step * gradient_error)) < max_error
    larger_radius = jnp.minimum(_CONFIG.growth_factor * radius, _CONFIG.max_radius_stds)
    radius = jnp.where(is_accepted, larger_radius, _CONFIG.shrink_factor * radius)
    converged = (curvatures[0] > 0) & (
        jnp.sum(gradient**2 / precisions) < _CONFIG.tolerance_stds**2
    )
    return (jnp.where(is_accepted, proposal, x), radius), converged


def _decompose_hessian(prior: AbstractPrior, x: Array, sigma: Array) -> tuple[Array, Array]:
    """Return the increasing eigenvalues of minus the symmetrized Hessian, and its eigenvectors."""
    return jnp.linalg.eigh(-prior.score_jacobian(x, sigma).reshape(x.size, x.size))
