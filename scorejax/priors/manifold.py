"""Noisy curves and surfaces, the data model of the score-matching paper, with exact scores."""

import math
from collections.abc import Callable
from functools import reduce

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from scipy.special import roots_legendre

from scorejax._arrays import as_inexact, cast_floats, einsum, matmul
from scorejax._checks import (
    require,
    require_positive,
    require_positive_scalar,
    require_shape,
    require_within,
)
from scorejax._tracing import is_traced
from scorejax._types import Shape
from scorejax.priors.blocks import vmap_in_blocks
from scorejax.priors.mixture import AbstractExactPrior
from scorejax.serialization.registry import serializable

type Embedding = Callable[[Float[Array, " d"]], Float[Array, " dim"]]

_MAX_NODES_PER_AXIS = 2**14
_MAX_ENTRIES = 2**26
_NUM_PROBE_POINTS = 2048  # The size of the grid on which the derivative of `g` is estimated.
_NUM_EXTRA_NODES = 8  # Added to each axis, for noise that is wide relative to the surface.


@serializable("noisy_manifold", points="ND", weights="N", noise_std="")
class NoisyManifold(AbstractExactPrior):
    """The distribution of `g(U) + noise_std * xi`, for a uniform `U` on `[0, 1]^d`.

    This is Assumption 3.1 of the score-matching paper. The integrals over `U` in its eqs. 13 and 16
    use Gauss-Legendre quadrature, with nodes at most `noise_std` apart on the surface. For a smooth
    `g` that is exact up to rounding. Samples use the same nodes, so they always match the density.

    Args:
        g: A function from shape `(d,)` to shape `(D,)`. See `smooth_map`.
        d: The intrinsic dimension.
        noise_std: The standard deviation of the noise. Without noise there would be no density.
        num_nodes: The number of nodes along each axis. By default it is derived from the
            derivative of `g`. It is required under a JAX transformation.
    """

    points: Float[Array, "nodes dim"]
    weights: Float[Array, " nodes"]
    noise_std: Float[Array, ""]

    def __init__(
        self, g: Embedding, d: int, noise_std: Float[ArrayLike, ""], *, num_nodes: int | None = None
    ) -> None:
        require_within("d", d, 1)
        require_positive_scalar("noise_std", noise_std)
        point = jax.eval_shape(lambda u: jnp.asarray(g(u)), np.zeros(d))
        require_shape("The output of g", point, (None,))
        counts = _count_nodes(g, d, noise_std) if num_nodes is None else [num_nodes] * d
        if max(counts) > _MAX_NODES_PER_AXIS or math.prod(counts) * point.size > _MAX_ENTRIES:
            raise ValueError(
                f"The quadrature needs {counts} nodes in {point.size} dimensions, which exceeds "
                f"the limit of {_MAX_NODES_PER_AXIS} per axis or {_MAX_ENTRIES} numbers in total. "
                "Increase noise_std or decrease d."
            )
        nodes, weights = zip(*map(roots_legendre, counts), strict=True)
        self.points = as_inexact(_embed_nodes(g, _make_grid([(axis + 1) / 2 for axis in nodes])))
        self.weights = jnp.asarray(reduce(np.kron, weights) / 2**d, self.points.dtype)
        self.noise_std = jnp.asarray(noise_std, self.points.dtype)

    @property
    def shape(self) -> Shape:
        return self.points.shape[-1:]

    @property
    def mean(self) -> Float[Array, " dim"]:
        """The mean of the distribution."""
        return matmul(self.weights, self.points)

    @property
    def covariance(self) -> Float[Array, "dim dim"]:
        """The covariance of the distribution, at `sigma = 0`."""
        offsets = self.points - self.mean
        noise = self.noise_std**2 * jnp.eye(self.shape[0], dtype=offsets.dtype)
        return einsum("n,ni,nj->ij", self.weights, offsets, offsets) + noise

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        logits, variance = self._compute_logits(x, sigma)
        return jax.nn.logsumexp(logits) - x.size * jnp.log(2 * math.pi * variance) / 2

    @vmap_in_blocks
    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        logits, variance = self._compute_logits(x, sigma)
        return (matmul(jax.nn.softmax(logits), self.points.astype(x.dtype)) - x) / variance

    @vmap_in_blocks
    def score_jacobian(self, x: Array, sigma: Array) -> Array:
        """Return the Hessian, from the covariance of `g(U)` given `x`."""
        logits, variance = self._compute_logits(x, sigma)
        posterior = jax.nn.softmax(logits)
        points = self.points.astype(x.dtype)
        offsets = points - matmul(posterior, points)
        covariance = matmul(posterior * offsets.T, offsets)
        return (covariance / variance - jnp.eye(x.size, dtype=x.dtype)) / variance

    def unchecked_sample(self, key: PRNGKeyArray, sigma: Array) -> Array:
        node_key, noise_key = jax.random.split(key)
        point = jax.random.choice(node_key, self.points, p=self.weights)
        std = jnp.hypot(self.noise_std, sigma.astype(point.dtype))
        return point + std * jax.random.normal(noise_key, point.shape, point.dtype)

    def _compute_logits(self, x: Array, sigma: Array) -> tuple[Array, Array]:
        """Return the unnormalized log posterior of each node given `x`, and the noise variance."""
        model = cast_floats(self, x.dtype)
        variance = model.noise_std**2 + sigma**2
        squared_distances = jnp.sum((x - model.points) ** 2, 1)
        return jnp.log(model.weights) - squared_distances / (2 * variance), variance


def smooth_map(
    key: PRNGKeyArray, d: int, dim: int, beta: float, *, num_frequencies: int = 16
) -> Embedding:
    """Draw a function of smoothness `beta` from `[0, 1]^d` into the unit ball of `dim` dimensions.

    It is the series `sum_k c_k cos(pi k . u + phase_k)`, with Gaussian coefficients of scale
    `|k|^-(beta + d / 2)`. The infinite series is Hoelder continuous of every order below `beta`.

    Args:
        key: The random key for the coefficients and phases.
        d: The intrinsic dimension.
        dim: The ambient dimension `D`.
        beta: The smoothness.
        num_frequencies: The highest frequency along each axis, at which the series is truncated.
    """
    require_positive("Each of d, dim, beta and num_frequencies", min(d, dim, beta, num_frequencies))
    frequencies = _make_grid([np.arange(num_frequencies + 1.0)] * d)[1:]
    scales = np.linalg.norm(frequencies, axis=1, keepdims=True) ** -(beta + d / 2)
    coefficient_key, phase_key = jax.random.split(key)
    coefficients = scales * jax.random.normal(coefficient_key, (len(scales), dim))
    phases = jax.random.uniform(phase_key, (len(scales),), maxval=2 * math.pi)
    # By the triangle inequality, the norm of the series is then at most 1.
    coefficients /= jnp.linalg.norm(coefficients, axis=1).sum()
    return eqx.Partial(_sum_cosines, jnp.asarray(math.pi * frequencies), phases, coefficients)


def _sum_cosines(frequencies: Array, phases: Array, coefficients: Array, u: Array) -> Array:
    return matmul(jnp.cos(matmul(frequencies, u) + phases), coefficients)


def _make_grid(axes: list[np.ndarray]) -> Float[np.ndarray, "nodes d"]:
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


@eqx.filter_jit
def _embed_nodes(g: Embedding, nodes: Float[np.ndarray, "nodes d"]) -> Float[Array, "nodes dim"]:
    return jax.vmap(lambda u: jnp.asarray(g(u)))(nodes)


def _count_nodes(g: Embedding, d: int, noise_std: ArrayLike) -> list[int]:
    """Return the number of nodes along each axis that keeps neighbors within `noise_std`."""
    grid_size = max(round(_NUM_PROBE_POINTS ** (1 / d)), 2)
    points = _embed_nodes(g, _make_grid([np.linspace(0, 1, grid_size)] * d))
    if is_traced((points, noise_std)):
        raise ValueError("Under a JAX transformation, NoisyManifold needs num_nodes=.")
    points = np.asarray(points, float).reshape(*[grid_size] * d, -1)
    require("g, on [0, 1]^d,", points, np.isfinite, "finite")
    max_steps = [np.linalg.norm(np.diff(points, axis=axis), axis=-1).max() for axis in range(d)]
    # The widest gap between m Gauss-Legendre nodes on [0, 1] is pi / (2 m).
    counts = math.pi / 2 * np.array(max_steps) * (grid_size - 1) / np.asarray(noise_std)
    return [math.ceil(count) + _NUM_EXTRA_NODES for count in counts]
