"""The standardization of observations, and the detection of those unlike any simulation."""

from collections.abc import Sequence

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import stats
from scipy.spatial.distance import cdist

from scorejax._arrays import as_inexact, cast_floats, matmul, replace_fields, soft_clip, to_device
from scorejax._checks import raise_if, require_shape, require_within
from scorejax._types import Shape, TableLike
from scorejax.fitting.batching import map_rows
from scorejax.fitting.statistics.marginals import estimate_location_scale
from scorejax.priors.labels import align_columns
from scorejax.serialization.registry import serializable, serialized_field

_LINEAR_RANGE_STDS = 4.0  # Beyond this distance from the median, a feature is logarithmic.
_MIN_LOG_SKEWNESS = 1.0  # A non-negative column with more skewness is logarithmic throughout.
_MAX_REFERENCE_POINTS = 2048
_MAX_CALIBRATION_POINTS = 8192
_NEIGHBOR_RANK = 8  # The distance to the neighbor of this rank is the local spacing.
_MIN_VARIANCE = 1e-3  # It is added in every direction before distances are measured.


@serializable(
    "features", "shape", "columns", origin="P", softness="P", centre="P", scale="P", limits="EP"
)
class FeatureMap(eqx.Module):
    """The map `(asinh((x - origin) / smoothing_width) - center) / scale`, which compresses tails.

    Attributes:
        shape: The shape of one observation.
        columns: The names of its entries, or `None` if it has none.
        limits: The minimum and the maximum of each feature in the simulations.
    """

    shape: Shape = eqx.field(static=True)
    columns: tuple[str, ...] | None = eqx.field(static=True)
    origin: Float[Array, " features"]
    smoothing_width: Float[Array, " features"] = serialized_field("softness")
    center: Float[Array, " features"] = serialized_field("centre")
    scale: Float[Array, " features"]
    limits: Float[Array, "2 features"]

    def __call__(self, x: TableLike, ndim: int = 0) -> Float[Array, "*batch features"]:
        """Validate one observation `x`, or several with `ndim=1`, and return the features."""
        x = as_inexact(align_columns(x, self.columns, ndim) if self.columns else x)
        if ndim:
            shapes = {(None, *self.shape), (None, *self.origin.shape)}
            require_shape("The observations", x, *shapes)
            require_within("The number of observations", len(x), 1)
        else:
            remedy = (
                "For several, use `given_all` if they share their parameters, or else `jax.vmap`."
            )
            require_shape("One observation", x, *{self.shape, self.origin.shape}, remedy=remedy)
        x = raise_if(x, ~jnp.isfinite(x), "An observation must be finite, but has NaN or Inf.")
        x = x.reshape(*x.shape[:ndim], -1).astype(self.origin.dtype)
        return (jnp.arcsinh((x - self.origin) / self.smoothing_width) - self.center) / self.scale

    def saturate(self, features: Float[Array, " features"]) -> Float[Array, " features"]:
        """Saturate `features` beyond `limits`, so that a network's output stays finite."""
        return soft_clip(features, self.limits, 1.0)


def fit_feature_map(
    observations: Float[np.ndarray, "rows features"], shape: Shape, columns: Sequence[str] | None
) -> tuple[FeatureMap, Float[np.ndarray, "rows features"]]:
    """Return the map that standardizes the flattened `observations`, and their features."""
    origin, stds = estimate_location_scale(observations)
    widths = _LINEAR_RANGE_STDS * stds
    is_varying = np.ptp(observations, axis=0) > 0
    for index in np.flatnonzero(is_varying & (observations.min(0) >= 0)):
        column = observations[:, index]
        if stats.skew(column - origin[index]) > _MIN_LOG_SKEWNESS:
            origin[index] = 0
            widths[index] = np.quantile(column[column > 0], 0.02)
    compressed = np.arcsinh((observations - origin) / widths)
    center = compressed.mean(0)
    scale = np.where(is_varying, compressed.std(0), 1)
    features = (compressed - center) / scale
    arrays = map(to_device, (origin, widths, center, scale, [features.min(0), features.max(0)]))
    return FeatureMap(shape, tuple(columns) if columns else None, *arrays), features


@serializable("neighbours", matrix="PP", points="NP", spacings="N", limits="EP", records="M")
class NoveltyDetector(eqx.Module):
    """A nearest-neighbor outlier detector on the features of a subset of the simulations.

    Attributes:
        whitening: The matrix that whitens the features.
        points: The whitened features of the subset.
        spacings: The local distance between the points, at each of them.
        limits: The minimum and the maximum of each feature in the subset.
        max_scores: The maximum of each outlier score over the other simulations.
    """

    whitening: Float[Array, "features features"] = serialized_field("matrix")
    points: Float[Array, "points features"]
    spacings: Float[Array, " points"]
    limits: Float[Array, "2 features"]
    max_scores: Float[Array, " 3"] = serialized_field("records")

    def compute_novelty(self, features: Float[Array, " features"]) -> Float[Array, ""]:
        """Return a number that is above 1 if `features` are more outlying than any simulation."""
        return jnp.max(self.compute_outlier_scores(features) / self.max_scores)

    def compute_outlier_scores(self, features: Float[Array, " features"]) -> Float[Array, " 3"]:
        """Return the absolute and relative distance to the nearest point, and that to `limits`."""
        detector = cast_floats(self, features.dtype)
        x = matmul(features, detector.whitening)
        nearest = jnp.argmin(jnp.sum(detector.points**2, 1) - 2 * matmul(detector.points, x))
        distance = jnp.linalg.norm(x - detector.points[nearest])
        excess = jnp.abs(features - jnp.clip(features, *detector.limits)).max()
        return jnp.stack([distance, distance / detector.spacings[nearest], excess])


def fit_novelty_detector(features: Float[np.ndarray, "rows features"]) -> NoveltyDetector:
    """Build a detector on the first rows of shuffled `features`, and calibrate it on the next."""
    variances, axes = np.linalg.eigh(features.T @ features / len(features))
    whitening = axes / np.sqrt(np.maximum(variances, 0) + _MIN_VARIANCE)
    reference, others = np.split(features, [min(len(features) // 2, _MAX_REFERENCE_POINTS)])
    points = reference @ whitening
    min_distance = _MIN_VARIANCE**0.5
    sorted_distances = np.sort(cdist(points, points), 1)
    spacings = sorted_distances[:, min(_NEIGHBOR_RANK, len(points) - 1)] + min_distance
    limits = [reference.min(0), reference.max(0)]
    detector = NoveltyDetector(*map(to_device, (whitening, points, spacings, limits, np.ones(3))))
    calibration_rows = others[:_MAX_CALIBRATION_POINTS]
    scores = map_rows(NoveltyDetector.compute_outlier_scores, detector, calibration_rows)
    return replace_fields(detector, max_scores=to_device(np.maximum(scores.max(0), min_distance)))
