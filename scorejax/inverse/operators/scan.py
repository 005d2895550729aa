"""What CT, MRI and microscopy stacks share: an approximate solve, and a noise estimate."""

import abc
import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from numpy.lib.stride_tricks import sliding_window_view

from scorejax._arrays import forward_attribute
from scorejax.inverse.operators.base import (
    AbstractImageOperator,
    AbstractOperator,
    HookArray,
    Margins,
)
from scorejax.inverse.operators.solvers import Solution


@dataclasses.dataclass(frozen=True)
class _RowNoiseConfig:
    """The settings of `estimate_row_noise`."""

    difference_order: int = 4  # Such differences keep the noise, and little of a smooth signal.
    max_bins: int = 12
    min_values_per_bin: int = 200
    max_values: int = 1_000_000
    min_relative_variance: float = 0.01


_CONFIG = _RowNoiseConfig()


class AbstractScan(AbstractImageOperator):
    """An operator whose observation is not an image, and that `restore` solves approximately."""

    is_scan = True

    @abc.abstractmethod
    def solve_approximately(self, y: Array, z: Array, damping: Array, weights: Array) -> Array:
        """Take a few steps from `z` to minimize `sum(weights |A x - y|^2) + damping |x - z|^2`."""

    def on_scene(self) -> tuple[AbstractOperator, Margins]:
        return ApproximateScan(self), ()


class ApproximateScan(AbstractOperator):
    """A `scan` whose `solve` is approximate. The prior's next step would undo a more exact one.

    Attributes:
        is_padded: Whether `scan.initial_guess` also initializes the margins of a padded domain.
    """

    scan: AbstractScan
    is_padded: bool = False

    is_linear = forward_attribute("scan.is_linear")
    where_observed = forward_attribute("scan.where_observed")

    def __call__(self, x: ArrayLike) -> Array:
        return self.scan(x)

    def solve(
        self, y: Array, z: Array, damping: Array, guess: Array, weights: Array | None = None
    ) -> Solution:
        weights = jnp.ones_like(damping) if weights is None else weights
        return Solution(self.scan.solve_approximately(y, z, damping, weights))

    def initial_guess(self, y: HookArray) -> HookArray | None:
        return self.scan.initial_guess(y) if self.is_padded else None


class ScanNoise(NamedTuple):
    """The `std` and `curve` of a `SensorNoise`, as the built-in scans estimate them.

    `restore` builds the model, because noise models depend on operators and not the reverse.
    """

    std: float
    curve: Float[np.ndarray, "2 knots"] | None = None


def compute_geometric_mean(weights: Array) -> Array:
    """Return the geometric mean of the positive `weights`."""
    return jnp.exp(jnp.log(jnp.where(weights > 0, weights, 1)).mean(where=weights > 0))


@jax.jit
def extract_row_noise(y: Array) -> Array:
    """Return differences along the last axis of `y`, scaled to the level of its white noise."""
    order = _CONFIG.difference_order
    return jnp.diff(y, order) / math.comb(2 * order, order) ** 0.5


@jax.jit
def compute_clipped_std(errors: Array, where: Array | bool = True) -> Array:
    """Return the root mean square of `errors[where]`, after iterated three-sigma clipping."""
    squares = errors**2

    def clip(_: int, variance: Array) -> Array:
        is_kept = where & (squares <= 9 * variance)
        return squares.sum(where=is_kept) / jnp.maximum(is_kept.sum(dtype=squares.dtype), 1)

    return jnp.sqrt(jax.lax.fori_loop(0, 6, clip, jnp.array(jnp.inf, squares.dtype)))


def estimate_row_noise(y: np.ndarray, observed: np.ndarray, total_std: float = 0.0) -> ScanNoise:
    """Estimate white, signal-dependent noise in a `y` that is smooth along its last axis.

    If the estimate is below `total_std`, the missing variance is added at every signal level.
    """
    order = _CONFIG.difference_order
    if y.shape[-1] <= order:
        raise ValueError(
            f"Pass `noise_std`: it cannot be estimated from rows of only {y.shape[-1]} values."
        )
    stride = y.size // _CONFIG.max_values + 1
    rows = np.where(observed, y, np.nan).reshape(-1, y.shape[-1])[::stride]
    errors = np.asarray(extract_row_noise(rows))
    levels = sliding_window_view(rows, order + 1, 1).mean(2, dtype=float)
    # Padding and clipped values are constant, so they carry no information on the noise.
    is_valid = abs(errors) > 0
    if not is_valid.any():
        return ScanNoise(total_std)
    num_bins = int(np.clip(is_valid.sum() // _CONFIG.min_values_per_bin, 1, _CONFIG.max_bins))
    indices = np.flatnonzero(is_valid)[np.argsort(levels[is_valid])]
    # Squares in a scanner's units may overflow or underflow float32.
    scale = abs(errors[is_valid]).max()
    variances = np.zeros(num_bins)
    centers = np.zeros(num_bins)
    for index, members in enumerate(np.array_split(indices, num_bins)):
        is_member = np.zeros(errors.shape, bool)
        is_member.flat[members] = True
        # With few photons many differences are 0, so a median would be biased.
        variances[index] = (
            float(scale) * float(compute_clipped_std(errors / scale, is_member))
        ) ** 2
        centers[index] = levels.flat[members].mean()
    variances += max(total_std**2 - variances.mean(), 0)
    # The highest values are too few for a bin, so their variance is extrapolated as photon noise.
    max_level = levels[is_valid].max()
    slope = max(np.polyfit(centers, variances, 1)[0], 0) if np.ptp(centers) else 0
    relative = (
        np.r_[variances, variances[-1] + slope * (max_level - centers[-1])] / variances.mean()
    )
    curve = [np.r_[centers, max_level], np.maximum(relative, _CONFIG.min_relative_variance)]
    return ScanNoise(variances.mean() ** 0.5, np.array(curve))
