"""The inverse mass matrix, which the kernels call the preconditioner: its forms and its estimate.

It is stored as a square root, `M = scale @ scale.T`. The estimate minimizes the Fisher divergence
from the whitened posterior to a standard normal (Seyboldt et al., 2026). At the minimum, positions
and gradients have equal covariances. For a Gaussian it is exact with more draws than dimensions.
"""

import dataclasses
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from scorejax._arrays import matmul
from scorejax._checks import require_choice, require_shape
from scorejax._tracing import is_traced
from scorejax._types import PyTree


@dataclasses.dataclass(frozen=True)
class _MassMatrixConfig:
    """The tuned settings of the estimate. `benchmarks.sampling.samplers` measures them."""

    # Above this dimension, the default form is not a dense matrix.
    max_dense_dim: int = 200
    # The rank of a low-rank correction gives it this many entries, within the two limits.
    num_low_rank_entries: int = 2**19
    min_rank: int = 8
    max_rank: int = 32
    # The candidate ridges of both covariances, relative to their mean variances.
    relative_ridges: tuple[float, ...] = (1e-9, 1e-4, 1e-2, 0.1, 1.0, 1e3)
    # These two limit the scale of a coordinate during burn-in, so that the chain cannot overshoot.
    max_scale_in_stds: float = 100.0
    mean_gradient_weight: float = 0.1


_CONFIG = _MassMatrixConfig()


class LowRankScale(NamedTuple):
    """The matrix `diag(diagonal) (I + axes.T diag(factors - 1) axes)`, for orthonormal `axes`."""

    diagonal: Float[Array, " dim"]
    axes: Float[Array, "rank dim"]
    factors: Float[Array, " rank"]


# A vector represents a diagonal matrix.
type Scale = Float[Array, " dim"] | Float[Array, "dim dim"] | LowRankScale
type Preconditioner = (
    Literal["auto", "dense", "diagonal", "identity"] | ArrayLike | dict[str, ArrayLike]
)
# Centered draws, scaled so that `draws.T @ draws` is their covariance.
type _Draws = Float[Array, "draws dim"]


def is_high_dimensional(dim: int) -> bool:
    """Return whether `dim` latents are too many for a dense matrix to be the default."""
    return dim > _CONFIG.max_dense_dim


def apply_scale(scale: Scale, u: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Return `scale @ u` for each vector along the last axis of `u`."""
    if isinstance(scale, LowRankScale):
        return scale.diagonal * _apply_correction(scale, u)
    return scale * u if scale.ndim == 1 else matmul(u, scale.T)


def apply_transpose(scale: Scale, u: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """Return `scale.T @ u` for each vector along the last axis of `u`."""
    if isinstance(scale, LowRankScale):
        return _apply_correction(scale, scale.diagonal * u)
    return apply_scale(scale.T, u)


def invert_transpose(scale: Scale) -> Scale:
    """Return the inverse of `scale.T`, which is a square root of the mass matrix."""
    if isinstance(scale, LowRankScale):
        return LowRankScale(1 / scale.diagonal, scale.axes, 1 / scale.factors)
    return 1 / scale if scale.ndim == 1 else jnp.linalg.inv(scale).T


def _apply_correction(scale: LowRankScale, u: Array) -> Array:
    return u + matmul((scale.factors - 1) * matmul(u, scale.axes.T), scale.axes)


def make_low_rank_identity(dim: int, dtype: DTypeLike) -> LowRankScale:
    """Return the identity matrix in low-rank form."""
    rank = min(max(_CONFIG.num_low_rank_entries // dim, _CONFIG.min_rank), _CONFIG.max_rank)
    return LowRankScale(jnp.ones(dim, dtype), jnp.zeros((rank, dim), dtype), jnp.ones(rank, dtype))


def make_initial_scale(preconditioner: Preconditioner, z: PyTree, dtype: DTypeLike) -> Array:
    """Return a square root of `preconditioner` for the latents `z`; for a name, the identity."""
    dim = ravel_pytree(z)[0].size
    if isinstance(preconditioner, str):
        if preconditioner == "dense" or (preconditioner == "auto" and not is_high_dimensional(dim)):
            return jnp.eye(dim, dtype=dtype)
        return jnp.ones(dim, dtype)
    if isinstance(preconditioner, dict):
        if set(preconditioner) != set(z):
            raise ValueError(
                f"preconditioner must have an entry for each latent site, {sorted(z)}, but has "
                f"{sorted(preconditioner)}."
            )
        entries = [jnp.broadcast_to(preconditioner[name], z[name].shape) for name in sorted(z)]
        preconditioner = jnp.concatenate([entry.astype(dtype).ravel() for entry in entries])
    matrix = jnp.asarray(preconditioner, dtype)
    remedy = f"The model has {dim} unconstrained latents."
    require_shape("preconditioner", matrix, (dim,), (dim, dim), remedy=remedy)
    return jnp.sqrt(matrix) if matrix.ndim == 1 else jnp.linalg.cholesky(matrix)


def validate_preconditioner(preconditioner: Preconditioner | None) -> None:
    """Raise `ValueError` unless `preconditioner` is `None`, a known name or positive definite."""
    if isinstance(preconditioner, str):
        require_choice("preconditioner", preconditioner, "auto", "dense", "diagonal", "identity")
    elif not is_traced(preconditioner):
        for values in map(np.asarray, jax.tree.leaves(preconditioner)):
            is_square = values.ndim == 2 and len(values) == values.shape[1]
            if is_square and not isinstance(preconditioner, dict):
                values = np.linalg.eigvalsh(values.astype(float))
            invalid = values[~(np.isfinite(values) & (values > 0))]
            if invalid.size:
                raise ValueError(
                    "preconditioner must be positive definite, like a covariance, but has the "
                    f"eigenvalue {invalid[0]:g}."
                )


def fit_scale(
    previous: Scale,
    positions: _Draws,
    gradients: _Draws,
    mean_gradient: Float[Array, " dim"],
    is_held_out: Bool[Array, "draws 1"],
) -> tuple[Scale, Scale]:
    """Return a scale of the same form as `previous`, and its inverse transpose.

    Args:
        previous: The current scale.
        positions: Centered draws, scaled so that `positions.T @ positions` is their covariance.
        gradients: The gradients at those draws, centered and scaled in the same way.
        mean_gradient: The mean of the gradients before centering.
        is_held_out: A mask of the draws that are reserved for validation.
    """
    if isinstance(previous, LowRankScale):
        # Fit the diagonal to what the previous axes do not explain, so the two improve alternately.
        diagonal = previous.diagonal * _fit_diagonal(
            apply_transpose(invert_transpose(previous), positions),
            apply_transpose(previous, gradients),
            apply_transpose(previous, mean_gradient),
        )
        rank = len(previous.axes)
        axes, factors = _fit_low_rank(positions / diagonal, gradients * diagonal, is_held_out, rank)
        scale = LowRankScale(diagonal, axes, factors)
        return scale, invert_transpose(scale)
    diagonal = _fit_diagonal(positions, gradients, mean_gradient)
    if previous.ndim == 1:
        return diagonal, invert_transpose(diagonal)
    matrix, inverse_transpose = _fit_dense(positions / diagonal, gradients * diagonal, is_held_out)
    return matrix * diagonal[:, None], inverse_transpose / diagonal[:, None]


def _fit_diagonal(positions: _Draws, gradients: _Draws, mean_gradient: Array) -> Array:
    position_std = jnp.linalg.norm(positions, axis=0)
    gradient_std = jnp.linalg.norm(gradients, axis=0)
    gradient_scale = jnp.hypot(gradient_std, _CONFIG.mean_gradient_weight * mean_gradient)
    max_scale = _CONFIG.max_scale_in_stds * position_std
    scale = jnp.minimum(jnp.sqrt(position_std / gradient_scale), max_scale)
    # A coordinate whose steps were lost to rounding takes its scale from its gradient alone.
    return jnp.where(position_std > 0, scale, 1 / jnp.hypot(gradient_std, mean_gradient))


def _fit_low_rank(
    positions: _Draws, gradients: _Draws, is_held_out: Array, rank: int
) -> tuple[Array, Array]:
    """Return the axes along which `positions` and `gradients` differ most, and a scale for each.

    In the directions where the diagonal is correct, a position equals its gradient. So a few draws
    reveal the other directions in any dimension. The scales come from the held-out draws, since
    the training draws overestimate them.
    """
    differences = jnp.where(is_held_out, 0, positions - gradients)
    _, _, basis = jnp.linalg.svd(differences, full_matrices=False)
    basis = basis[:rank]
    projected = matmul(jnp.stack([positions, gradients]), basis.T)
    positions, gradients = jnp.where(is_held_out, 0, projected)
    _, rotation = jnp.linalg.eigh(matmul(positions.T, positions) - matmul(gradients.T, gradients))
    held_out = matmul(jnp.where(is_held_out, projected, 0), rotation)
    position_std, gradient_std = jnp.linalg.norm(held_out, axis=1)
    return matmul(rotation.T, basis), jnp.sqrt(position_std / gradient_std)


def _fit_dense(
    positions: _Draws, gradients: _Draws, is_held_out: Array
) -> Float[Array, "2 dim dim"]:
    """Return `S` and `S^-T` such that `positions @ S^-T` and `gradients @ S` have one covariance.

    It works on square roots, since the covariances may be too ill-conditioned for float32. The
    held-out draws select the ridge.
    """
    num_draws, dim = positions.shape
    draws = jnp.stack([positions, gradients])
    padding = (0, 0), (0, max(dim - num_draws, 0)), (0, 0)
    training = jnp.pad(jnp.where(is_held_out, 0, draws), padding)
    _, stds, axes = jnp.linalg.svd(training, full_matrices=False)
    held_out = jnp.where(is_held_out, draws[::-1], 0)

    def fit_with_ridge(ridge: Array) -> tuple[Array, Array]:
        roots = jnp.sqrt(stds**2 + ridge * jnp.mean(stds**2))[..., None] * axes
        left, singular_values, right = jnp.linalg.svd(matmul(roots[0], roots[1].T))
        # This rotation keeps each whitened coordinate close to the latent of the same index.
        rotation = matmul(left.T, axes[0])
        weights = matmul(jnp.stack([left, right.T]) / jnp.sqrt(singular_values), rotation)
        candidate = matmul(roots.mT, weights)
        return candidate, jnp.sum(matmul(held_out, candidate) ** 2)

    candidates, losses = jax.vmap(fit_with_ridge)(jnp.array(_CONFIG.relative_ridges, draws.dtype))
    return candidates[jnp.argmin(losses)]
