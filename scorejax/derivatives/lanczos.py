"""Extreme eigenpairs of the Hessian, from Hessian-vector products."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import matmul
from scorejax._checks import require_choice, require_within
from scorejax._loop import iterate
from scorejax.derivatives.hessian import check_arguments
from scorejax.priors.adapters import Score
from scorejax.priors.base import AbstractPrior, make_score_function


class Eigenpairs(NamedTuple):
    """Eigenpairs of a symmetrized Hessian, the most extreme first.

    Attributes:
        values: The eigenvalues, of shape `(count,)`.
        vectors: The unit eigenvectors, of shape `(count, *x.shape)`.
        residuals: The norms `|H v - value v|`. Each bounds the distance to a true eigenvalue.
    """

    values: Float[Array, " count"]
    vectors: Float[Array, " count *shape"]
    residuals: Float[Array, " count"]


def hessian_eigenpairs(
    prior: Score,
    x: Float[ArrayLike, "*shape"],
    key: PRNGKeyArray,
    sigma: Float[ArrayLike, ""] | None = None,
    *,
    count: int = 1,
    which: Literal["largest", "smallest"] = "largest",
    num_steps: int = 40,
) -> Eigenpairs:
    """Return the largest or smallest eigenvalues of the symmetrized Hessian, and their vectors.

    This is the block Lanczos method (Golub and Underwood, 1977) on Hessian-vector products, so it
    resolves repeated eigenvalues, and stores `2 * count * num_steps` vectors. Near a surface, the
    largest eigenvalues are near zero, and their vectors span the tangent plane. The smallest
    eigenvalue is minus the maximum curvature.

    Args:
        prior: A prior, or any function from a point to its score.
        x: One point, of any shape.
        key: The random key for the initial vectors.
        sigma: The noise level. It defaults to the prior's lowest.
        count: The number of eigenpairs.
        which: The end of the spectrum, by signed value.
        num_steps: The number of Lanczos steps. Increase it if the residuals are too large.

    Examples:
        >>> pairs = sj.hessian_eigenpairs(lambda x: -(x**3), [1.0, 2.0], key, which="smallest")
        >>> round(float(pairs.values[0]), 3)
        -12.0
    """
    prior, x, sigma = check_arguments(prior, x, sigma)
    require_choice("which", which, "largest", "smallest")
    require_within("count", count, 1, x.size)
    require_within("num_steps", num_steps, 1)
    return _run_lanczos(prior, x, key, sigma, count, which, num_steps)


@eqx.filter_jit
def _run_lanczos(
    prior: AbstractPrior, x: Array, key: Array, sigma: Array, count: int, which: str, num_steps: int
) -> Eigenpairs:
    """Return the Ritz pairs of the symmetrized Hessian in a block Krylov subspace."""
    _, jvp = jax.linearize(make_score_function(prior, sigma), x)
    vjp = jax.linear_transpose(jvp, x)

    @jax.vmap
    def multiply(row: Array) -> Array:
        vector = row.reshape(x.shape)
        return (jvp(vector) + vjp(vector)[0]).ravel() / 2

    if count * num_steps >= x.size:
        basis = jnp.eye(x.size, dtype=x.dtype)
        products = multiply(basis)
    else:
        zeros = jnp.zeros((num_steps, count, x.size), x.dtype)
        basis, products = _build_krylov_basis(multiply, key, zeros)
    values, coefficients = jnp.linalg.eigh(matmul(basis, products.T))
    order = slice(None, None, -1 if which == "largest" else 1)
    values = values[order][:count]
    coefficients = coefficients.T[order][:count]
    vectors = matmul(coefficients, basis)
    residuals = jnp.linalg.norm(matmul(coefficients, products) - values[:, None] * vectors, axis=1)
    return Eigenpairs(values, vectors.reshape(count, *x.shape), residuals)


def _build_krylov_basis(
    multiply: Callable[[Array], Array], key: PRNGKeyArray, zeros: Float[Array, "steps count size"]
) -> tuple[Array, Array]:
    """Return orthonormal rows that span a block Krylov subspace, and `multiply` of each."""
    size = zeros.shape[-1]
    relative_noise = 10 * jnp.finfo(zeros.dtype).eps / size**0.5

    def step(state: tuple[Array, Array], index: Array) -> tuple[tuple[Array, Array], Array]:
        blocks, block = state
        basis = blocks.reshape(-1, size)
        # The noise initializes the subspace, and restarts the iteration at an invariant subspace.
        noise = jax.random.normal(jax.random.fold_in(key, index), block.shape, block.dtype)
        norm = jnp.linalg.norm(block)
        block += noise * jnp.where(norm > 0, norm, 1) * relative_noise
        for _ in range(2):  # The second pass restores the orthogonality that rounding loses.
            block = jnp.linalg.qr((block - matmul(matmul(block, basis.T), basis)).T)[0].T
        product = multiply(block)
        return (blocks.at[index].set(block), product), product

    (blocks, _), products = iterate(step, (zeros, zeros[0]), jnp.arange(len(zeros)))
    return blocks.reshape(-1, size), products.reshape(-1, size)
