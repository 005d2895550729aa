"""SNORE's regularizer, `R_sigma(x) = -E log p_sigma(x + sigma eps)`, and its gradient.

Equation numbers are those of Renaud et al. (2024).
"""

from collections.abc import Callable
from typing import Literal

import jax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._checks import require, require_choice, require_positive
from scorejax.inverse.noise.likelihoods import AbstractLikelihood
from scorejax.priors.base import AbstractPrior

Form = Literal["x", "u"]


def snore_gradient(
    prior: AbstractPrior,
    x: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""],
    key: PRNGKeyArray,
    *,
    num_draws: int = 1,
    form: Form = "x",
) -> Float[Array, "*shape"]:
    """Return an unbiased estimate of the gradient of `R_sigma`, for any optimizer or sampler.

    Args:
        prior: A prior that covers `sigma`. `D` is its denoiser.
        x: One point.
        sigma: The noise level, which must be positive.
        key: The PRNG key for the noisy point `u = x + sigma eps`.
        num_draws: The number of samples of `eps` to average.
        form: `"x"` gives `(x - D(u, sigma)) / sigma^2`, as in Renaud et al. (2024), and `"u"` gives
            `(u - D(u, sigma)) / sigma^2`. The first has the lower variance where the prior is
            narrower than `sigma` in most directions, as for images, and the second elsewhere.

    Examples:
        >>> prior = sj.GaussianMixture([1], [[0.0]], [[[1.0]]])
        >>> round(float(sj.snore_gradient(prior, [2.0], 1.0, key, num_draws=10_000)[0]), 1)
        1.0
    """
    x = prior.check_point(x)
    require("sigma", sigma, lambda value: value > 0, "positive")
    sigma = prior.check_sigma(sigma, x.dtype)
    return unchecked_snore_gradient(prior, x, sigma, key, num_draws, form)


def unchecked_snore_gradient(
    prior: AbstractPrior,
    x: Array,
    sigma: Array,
    key: PRNGKeyArray,
    num_draws: int,
    form: Form = "x",
) -> Array:
    """Return `snore_gradient`, without validating `x` and `sigma`."""
    require_choice("form", form, "x", "u")

    def compute_gradient(eps: Array) -> Array:
        score = prior.unchecked_score(x + sigma * eps, sigma)
        return -score - eps / sigma if form == "x" else -score

    return _average_over_noise(compute_gradient, key, x, num_draws)


def snore_regularizer(
    prior: AbstractPrior,
    x: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""],
    key: PRNGKeyArray,
    *,
    num_draws: int = 1,
) -> Float[Array, ""]:
    """Return an unbiased estimate of `R_sigma(x)` (eq. 5). `prior` must have a log density."""
    x = prior.check_point(x)
    sigma = prior.check_sigma(sigma, x.dtype)
    log_density = prior.unchecked_log_density
    return -_average_over_noise(lambda eps: log_density(x + sigma * eps, sigma), key, x, num_draws)


def snore_objective(
    prior: AbstractPrior,
    likelihood: AbstractLikelihood,
    x: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""],
    key: PRNGKeyArray,
    *,
    alpha: Float[ArrayLike, ""] = 1.0,
    num_draws: int = 1,
) -> Float[Array, ""]:
    """Return an unbiased estimate of SNORE's objective, `F(x) + alpha R_sigma(x)` (eq. 16)."""
    return likelihood(x) + alpha * snore_regularizer(prior, x, sigma, key, num_draws=num_draws)


def _average_over_noise(
    function: Callable[[Array], Array], key: PRNGKeyArray, x: Array, num_draws: int
) -> Array:
    """Return the mean of `function` over `num_draws` standard normal arrays shaped like `x`."""
    require_positive("num_draws", num_draws)
    if num_draws == 1:
        return function(jax.random.normal(key, x.shape, x.dtype))
    return jax.vmap(function)(jax.random.normal(key, (num_draws, *x.shape), x.dtype)).mean(0)
