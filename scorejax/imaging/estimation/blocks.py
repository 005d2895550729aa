"""The small blocks from which noise is estimated, and its variance as a function of brightness."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

BLOCK_SIDE = 16
NUM_CURVE_LEVELS = 64

_MAX_BLOCKS = 4000
_MIN_PREFERRED_BLOCKS = 6  # This many unclipped blocks are used instead of all the others.
_MAX_CLIPPED_FRACTION = 0.04  # Of the pixels of a block.
_NUM_BINS = 12
_MIN_BLOCKS_PER_BIN = 12
_SMOOTH_FRACTION = 0.4  # The noise of a bin is estimated in these blocks with the least detail.
# These were chosen by the likelihood of the true noise, on simulations and on PolyU's photographs.
_MAX_TEXTURE_LOG_VARIANCE = 0.8
_LOG_VARIANCE_SCATTER = 0.15  # Of a bin, about the true curve.
# What a curve must gain over a constant, in nats per bin.
_LINEAR_PENALTY = 0.3
_UNIMODAL_PENALTY = 0.7
# A camera's compression exaggerates the unimodal curve of the fine detail, which is measured.
_UNIMODAL_SHRINKAGE = 0.5


class Blocks(NamedTuple):
    """The blocks of an image in which noise is measurable.

    Attributes:
        pixels: The values of each block.
        corners: The row and the column at which each block starts.
        observed_fraction: The fraction of their pixels that were observed, and not filled in.
        kept_fraction: Their fraction of all blocks. The others were constant or clipped.
        area: The area of the image that they cover, in blocks.
    """

    pixels: Float[np.ndarray, "blocks channels side side"]
    corners: Int[np.ndarray, "blocks 2"]
    observed_fraction: float
    kept_fraction: float
    area: float

    def select(self, is_selected: Bool[np.ndarray, " blocks"]) -> Blocks:
        """Return the blocks for which `is_selected` is true."""
        area = self.area * float(is_selected.mean())
        return self._replace(
            pixels=self.pixels[is_selected], corners=self.corners[is_selected], area=area
        )


def extract_blocks(image: np.ndarray, observed: np.ndarray, clip_values: np.ndarray) -> Blocks:
    """Return the usable blocks of an `(H, W, C)` image that is clipped at the two `clip_values`."""
    padding = [(0, max(BLOCK_SIDE - size, 0)) for size in image.shape[:2]] + [(0, 0)]
    if np.any(padding):
        image = np.pad(image, padding, "symmetric")
        observed = np.pad(observed, padding, "symmetric")
    height, width = image.shape[:2]
    # An odd stride does not align with JPEG's blocks or with a sensor's color filter array.
    stride = max(math.ceil((height * width / _MAX_BLOCKS) ** 0.5), 5) | 1
    starts = (np.arange(0, size - BLOCK_SIDE + 1, stride) for size in (height, width))
    corners = np.stack(np.meshgrid(*starts, indexing="ij"), -1).reshape(-1, 2)

    def gather(array: np.ndarray) -> np.ndarray:
        windows = sliding_window_view(array, (BLOCK_SIDE, BLOCK_SIDE), (0, 1))
        return np.ascontiguousarray(windows[*corners.T])

    pixels = gather(image)
    fractions = gather(observed).mean((1, 2, 3))
    high_fraction = np.quantile(fractions[fractions >= fractions.max() / 4], 0.8)
    is_observed = fractions >= high_fraction - 0.1 * fractions.std()
    spans = np.ptp(pixels, axis=(2, 3))
    is_varying = is_observed & (spans.max(1) > 1e-6 * abs(pixels[:, 0, 0, 0]))
    is_clipped = (pixels == clip_values[0]) | (pixels == clip_values[1])
    num_clipped = is_clipped[:, spans.any(0)].sum((1, 2, 3))
    low_count = np.quantile(num_clipped[is_varying], 0.25) if is_varying.any() else 0
    max_clipped = max(_MAX_CLIPPED_FRACTION * pixels[0].size, low_count)
    subsets = is_varying & (num_clipped <= max_clipped), is_varying
    is_used = next((mask for mask in subsets if mask.sum() >= _MIN_PREFERRED_BLOCKS), is_observed)
    area = height * width / BLOCK_SIDE**2 * is_used.mean()
    kept_fraction = is_used.sum() / is_observed.sum()
    return Blocks(pixels[is_used], corners[is_used], fractions[is_used].mean(), kept_fraction, area)


def compute_dct_power(pixels: np.ndarray) -> np.ndarray:
    """Return the squared orthonormal DCT of the last two axes of `pixels`, less their mean."""
    matrix = np.asarray(fft.dct(np.eye(pixels.shape[-1], dtype=pixels.dtype), norm="ortho"))
    centered = pixels - pixels.mean((-2, -1), keepdims=True)
    rows = centered.reshape(-1, matrix.size)  # One large product is faster than many small ones.
    return (rows @ np.kron(matrix, matrix)).reshape(pixels.shape) ** 2


def get_dct_radii(side: int) -> np.ndarray:
    """Return the distance of each DCT coefficient of a block from the zero frequency."""
    return np.hypot(*np.indices((side, side)))


def estimate_variance_curve(
    pixels: np.ndarray, value_range: np.ndarray
) -> Float[np.ndarray, "2 levels"] | None:
    """Return brightnesses that span `value_range`, and the noise's relative variance at each.

    The result is `None` if the variance is constant. Photon noise gives an increasing line, which
    a camera's tone curve makes unimodal.
    """
    bins = _bin_by_brightness(pixels)
    if bins is None:
        return None
    means, variances, weights, coarseness, heterogeneity = bins
    # Most levels cover the bins, and the rest extend to the brightest value.
    low, high = value_range
    upper = means[-1] + np.geomspace(1e-3, 1, NUM_CURVE_LEVELS // 4) * (high - means[-1])
    lower = low + np.linspace(0, 1, NUM_CURVE_LEVELS - len(upper)) ** 2 * (means[-1] - low)
    levels = np.r_[lower, upper]

    # The candidates are log variances, at the bins and then at the levels.
    t = (np.r_[means, levels] - means[0]) / (means[-1] - means[0])
    linear = np.log(np.maximum(1 + np.geomspace(0.3, 1000, 60)[:, None] * t, 0.5))
    s = 2 * np.sqrt(t.clip(0, 1)) - 1
    slopes, curvatures = np.mgrid[-1.5:1.5:21j, 0:2:9j].reshape(2, -1, 1)
    unimodal = slopes * s - curvatures * s**2
    curves = np.r_[np.zeros((1, len(t))), linear, unimodal]
    penalties = np.r_[0, [_LINEAR_PENALTY] * len(linear), [_UNIMODAL_PENALTY] * len(unimodal)]

    # Each curve is shifted to pass through each bin in turn.
    offsets = np.log(variances) - curves[:, : len(means)]
    errors = offsets[:, None] - offsets[:, :, None]
    # Texture adds to a bin's variance, and appears as coarse detail and as heterogeneous blocks.
    texture = coarseness - coarseness.min() + 2 * (heterogeneity - heterogeneity.min())
    errors -= errors.clip(0, np.minimum(texture, _MAX_TEXTURE_LOG_VARIANCE))
    losses = (np.hypot(1, errors / _LOG_VARIANCE_SCATTER) - 1) @ weights
    best = np.argmin(losses.min(1) + penalties)
    if best == 0:
        return None
    curves[1 + len(linear) :] *= _UNIMODAL_SHRINKAGE
    log_mean = np.log(np.exp(curves[best, : len(means)]) @ weights)
    return np.array([levels, np.exp(curves[best, len(means) :] - log_mean)])


def stabilize_variance(x: np.ndarray, curve: np.ndarray | None) -> np.ndarray:
    """Return the transform of `x` that makes noise with the variance `curve` stationary."""
    if curve is None:
        return x
    levels = curve[0]
    stds = curve[1] ** 0.5
    integrals = np.append(0, np.cumsum(2 * np.diff(levels) / (stds[1:] + stds[:-1])))
    excess = x - np.clip(x, levels[0], levels[-1])
    stabilized = np.interp(x, levels, integrals) + excess / np.where(excess < 0, stds[0], stds[-1])
    return stabilized.astype(x.dtype)


def _bin_by_brightness(pixels: np.ndarray) -> Float[np.ndarray, "5 bins"] | None:
    """Return each bin's mean, fine-detail power, weight and two measures of texture, if any."""
    side = BLOCK_SIDE // 2
    blocks = pixels.reshape(-1, 2, side, 2, side).swapaxes(2, 3).reshape(-1, side, side)
    is_fine = get_dct_radii(side).ravel() >= 3.5
    coarse, fine = (compute_dct_power(blocks).reshape(len(blocks), -1) @ np.c_[~is_fine, is_fine]).T
    means, coarse, fine = (x[fine > 0] for x in (blocks.mean((1, 2), float), coarse, fine))
    if len(means) < 4 * _MIN_BLOCKS_PER_BIN or not np.ptp(means):
        return None
    # Equal steps in rank would miss a few bright cells, and equal steps in value a dark background.
    order = np.argsort(means)
    low, high = means[order[[0, -_MIN_BLOCKS_PER_BIN]]]
    scaled = ((means[order] - low) / (high - low + 1e-30)).clip(0, 1)
    positions = np.linspace(0, 1, len(order)) + np.sqrt(scaled)
    edges = np.searchsorted(positions, np.arange(1, _NUM_BINS) * 2 / _NUM_BINS)
    rows = []
    for members in np.split(order, edges):
        if len(members) >= _MIN_BLOCKS_PER_BIN:
            smooth = members[np.argsort(coarse[members])[: round(_SMOOTH_FRACTION * len(members))]]
            variance = np.median(fine[smooth])
            coarseness = np.log(np.median(coarse[smooth]) / variance + 1e-9)
            weight = min(len(smooth), 60)
            rows.append(
                (means[smooth].mean(), variance, weight, coarseness, np.log(fine[smooth]).std())
            )
    bins = np.reshape(rows, (-1, 5)).T
    # Means that differ only by their noise carry no information on brightness.
    if len(rows) < 4 or np.ptp(bins[0]) ** 2 < 2 * np.median(bins[1]) / is_fine.sum():
        return None
    bins[2] /= bins[2].sum()
    return bins
