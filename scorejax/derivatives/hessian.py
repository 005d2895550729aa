"""The Jacobian of a score, which is the Hessian of the log density, and its trace."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._checks import propagate_nan, require_memory, require_shape
from scorejax._types import PyTree
from scorejax.priors.adapters import Score, as_prior, flatten_prior
from scorejax.priors.base import AbstractPrior, make_score_function
from scorejax.priors.pytrees import Unravel

_NUM_MATRIX_COPIES = 3  # The columns, their transpose, and the checked or symmetrized result.


def hessian(
    prior: Score,
    x: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    symmetrize: bool = False,
) -> Float[Array, "..."]:
    """Return the Jacobian of the score at one point: `H[i, j] = d s_i / d x_j`.

    If the prior has a log density, this is its Hessian.

    Args:
        prior: A prior, or any function from a point to its score.
        x: One point. Use `jax.vmap` for a batch. For a function, it may be a pytree.
        sigma: The noise level. It defaults to the prior's lowest.
        symmetrize: Whether to return `(H + H') / 2`, which is never further from the true Hessian.

    Returns:
        An array of shape `x.shape + x.shape`, or nested pytrees of blocks, as from `jax.hessian`.

    Raises:
        ValueError: If the result does not fit in memory.

    Examples:
        >>> sj.hessian(lambda x: -(x**3), [1.0, 2.0]).diagonal().tolist()
        [-3.0, -12.0]
    """
    unravel = _get_unravel(prior, x)
    prior, x, sigma = check_arguments(prior, x, sigma)
    remedy = "Use `hessian_vector_product`, `hessian_eigenpairs` or `hessian_diagonal`."
    num_bytes = _NUM_MATRIX_COPIES * x.size**2 * x.dtype.itemsize
    require_memory(f"The Hessian at x of shape {x.shape}", num_bytes, remedy)
    matrix = prior.score_jacobian(x, sigma)
    if symmetrize:
        square = matrix.reshape(x.size, x.size)
        matrix = ((square + square.T) / 2).reshape(matrix.shape)
    return _unravel_matrix(unravel, propagate_nan(matrix, sigma))


def divergence(
    prior: Score, x: Float[ArrayLike, "*shape"], sigma: Float[ArrayLike, ""] | None = None
) -> Float[Array, ""]:
    """Return the exact trace of `hessian`, in closed form for the library's networks.

    Examples:
        >>> float(sj.divergence(lambda x: -(x**3), [1.0, 2.0]))
        -15.0
    """
    prior, x, sigma = check_arguments(prior, x, sigma)
    return propagate_nan(prior.score_and_divergence(x, sigma)[1], sigma)


def hessian_diagonal(
    prior: Score, x: Float[ArrayLike, "*shape"], sigma: Float[ArrayLike, ""] | None = None
) -> Float[Array, "*shape"]:
    """Return the exact diagonal of `hessian`, using memory that is linear in `x.size`."""
    unravel = _get_unravel(prior, x)
    prior, x, sigma = check_arguments(prior, x, sigma)
    return unravel(propagate_nan(prior.score_and_diagonal(x, sigma)[1], sigma))


def hessian_vector_product(
    prior: Score,
    x: Float[ArrayLike, "*shape"],
    vector: Float[ArrayLike, "*shape"],
    sigma: Float[ArrayLike, ""] | None = None,
) -> Float[Array, "*shape"]:
    """Return the product of `hessian` and `vector`, at about twice the cost of the score."""
    unravel = _get_unravel(prior, x)
    prior, x, sigma = check_arguments(prior, x, sigma)
    vector = prior.as_array(vector).astype(x.dtype)
    require_shape("vector", vector, x.shape)
    _, product = jax.jvp(make_score_function(prior, sigma), (x,), (vector,))
    return unravel(propagate_nan(product, sigma))


def draw_slices(
    key: PRNGKeyArray | None, num_slices: int | None, x: Array
) -> Float[Array, " num_slices *shape"] | None:
    """Draw random signs with the shape of `x` for each slice, or `None` without `num_slices`."""
    if num_slices is None:
        return None
    if key is None or num_slices < 1:
        raise ValueError(
            f"A sliced divergence needs a key and num_slices >= 1, but num_slices is {num_slices} "
            f"and key is {'None' if key is None else 'given'}."
        )
    return jax.random.rademacher(key, (num_slices, *x.shape), x.dtype)


def estimate_divergence(
    prior: AbstractPrior, x: Array, sigma: Array, slices: Array | None
) -> tuple[Array, Array]:
    """Return the score and the mean of `v' H v` over `slices`, or else the exact divergence."""
    if slices is None:
        return prior.score_and_divergence(x, sigma)
    score, jvp = jax.linearize(make_score_function(prior, sigma), x)
    return score, jnp.sum(slices * jax.vmap(jvp)(slices)) / len(slices)


def check_arguments(
    score: Score, x: ArrayLike, sigma: ArrayLike | None
) -> tuple[AbstractPrior, Array, Array]:
    """Convert `score` to a prior, and return it with the validated `x` and `sigma`."""
    prior = as_prior(score)
    if prior is not score and sigma is not None:
        raise TypeError(
            "sigma applies only to a prior. For a function, pass `lambda x: score(x, sigma)`."
        )
    prior, _ = flatten_prior(prior, x)
    x = prior.check_point(x)
    sigma = prior.check_sigma(sigma, x.dtype)
    return prior, propagate_nan(x, sigma), sigma


def _get_unravel(score: Score, x: PyTree) -> Unravel:
    return flatten_prior(as_prior(score), x)[1]


def _unravel_matrix(unravel: Unravel, matrix: Array) -> PyTree:
    """Split the rows of `matrix` by `unravel`, and then the columns of each block."""

    def unravel_columns(block: Array) -> PyTree:
        function = unravel
        for _ in block.shape[:-1]:
            function = jax.vmap(function)
        return function(block)

    return jax.tree.map(unravel_columns, jax.vmap(unravel, -1, -1)(matrix))
