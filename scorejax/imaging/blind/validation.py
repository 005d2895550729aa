"""Three checks that an estimated kernel is safe to deconvolve with.

1. The Whittle likelihood of each tile must not prefer a sharp image or a directional blur.
2. No half of the image may prefer a kernel of its own.
3. A logistic regression must predict that deconvolution improves the image.

Throughout, `image` is grayscale and in [0, 1], and `valid` marks its usable pixels.
"""

import functools
import json
import math
from importlib import resources

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, signal

from scorejax._checks import warn
from scorejax._types import Shape
from scorejax.imaging.blind.multiscale import (
    SEARCH,
    alternate_updates,
    center_kernel,
    crop_to_edges,
    downsample,
    measure_radii,
    pad_periodic,
    run_network_update,
)
from scorejax.imaging.blind.spectra import (
    WHITTLE,
    WhittleModel,
    compute_periodogram,
    compute_transfer,
    make_frequency_grid,
    make_laplacian_spectrum,
    make_wiener_filter,
    smooth_mask,
    whittle_loss,
)

# Check 1. These were chosen on blurred, partly blurred and sharp images of the prior's training set
# and of scikit-image, and on one real photograph with motion blur.
_MIN_TILE_PIXELS = 48
_MAX_TILES_PER_AXIS = 20
_TILE_TO_KERNEL_RATIO = 3
_SPECTRAL_EXPONENTS = (0.0, 0.4)  # Sharp gradients may decay as these powers of the Laplacian.
_SHARP_BLUR_PIXELS = 0.6  # The blur that a sharp photograph has.
_NUM_DIRECTIONS = 6
_MAX_ANISOTROPY = 8.0  # How much weaker the spectrum of a sharp image may be in one direction.
_MIN_VALID_FRACTION = 0.9
_MAX_CYCLES_PER_PIXEL = 0.25  # Above this, JPEG compression and the camera shape the spectrum.
_MAX_NOISE_RATIO = 2.0  # The limit on a tile's noise, relative to that of the low-noise tiles.
# The kernel is rejected if this fraction of the tiles have evidence below this value.
_REJECTION_FRACTION = 0.2
_REJECTION_EVIDENCE = -0.07
# Otherwise, tiles below the first value are masked, with connected tiles below the second.
_SEED_EVIDENCE = -0.3
_STRONG_EVIDENCE = 0.15
_MAX_MASK_GROWTH_STEPS = 2  # Tiles overlap by half, so this is one tile's width.

# Check 2. These were chosen on 30 simulated images of the prior's training set, half of them with
# two kernels. With one kernel, no half gained a third of `_MIN_GAIN_NATS`.
_MIN_GAIN_NATS = 0.015  # Per frequency.
_MAX_KERNEL_RADIUS = 12  # Checks 2 and 3 downsample to this. Their sizes are in the new pixels.
_MIN_HALF_SIDE = 80
_HALF_CROP_SIDE = 160

# Check 3. These define the features that `scripts/train_blur_check.py` fitted the weights to.
_MIN_FEATURE_SIDE = 96
_FEATURE_CROP_SIDE = 240
_WIENER_PENALTY = 0.01
_KERNEL_SMOOTHING_PIXELS = 0.8
_IMAGE_SMOOTHING_PIXELS = 1.2
# In that script's simulations, a quarter of the kernels between these two lose over 1 dB.
_MIN_LOG_ODDS = 0.0
_CONFIDENT_LOG_ODDS = 1.0


def validate_kernel(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> np.ndarray | None:
    """Return the confidence in `kernel` at each pixel, from 0 to 1, or `None` if it is all 1.

    A warning is emitted if `kernel` is rejected in whole or in part, or has low log odds.
    """

    def reject(reason: str) -> np.ndarray:
        warn(f"The estimated kernel failed validation: {reason}. The image is returned unchanged.")
        return np.zeros(image.shape, np.float32)

    evidence_over_sharp, evidence_over_all = compute_tile_evidence(image, valid, kernel)
    if np.quantile(evidence_over_all, _REJECTION_FRACTION) < _REJECTION_EVIDENCE:
        return reject(f"it does not fit at least {_REJECTION_FRACTION:.0%} of the image")
    if detect_nonuniform_blur(image, valid, kernel):
        return reject("another kernel fits one half of the image better")
    log_odds = compute_log_odds(image, valid, kernel)
    if not log_odds > _MIN_LOG_ODDS:
        return reject(f"its log odds are {log_odds:.1f}, and must exceed {_MIN_LOG_ODDS:g}")
    confidence = _make_confidence_map(evidence_over_sharp, image.shape)
    if confidence is not None:
        warn("The estimated kernel does not fit a part of the image, which is returned unchanged.")
    elif log_odds < _CONFIDENT_LOG_ODDS:
        warn(
            f"The estimated kernel has low confidence: its log odds are {log_odds:.1f}, below "
            f"{_CONFIDENT_LOG_ODDS:g}. Compare the result with the input."
        )
    return confidence


def measure_kernel_std(kernel: np.ndarray) -> float:
    """Return the standard deviation of `kernel` along its principal axis, in pixels."""
    positions = np.indices(kernel.shape).reshape(2, -1)
    return float(np.linalg.eigvalsh(np.cov(positions, aweights=kernel.ravel(), ddof=0))[1] ** 0.5)


def measure_similarity(a: np.ndarray, b: np.ndarray) -> float:
    """Return the maximum of the normalized cross-correlation of the kernels `a` and `b`."""
    return signal.correlate(a, b).max() / np.linalg.norm(a) / np.linalg.norm(b)


def compute_tile_evidence(
    image: np.ndarray, valid: np.ndarray, kernel: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return two grids of log likelihood ratios of `kernel`, per frequency, for overlapping tiles.

    In the first, the alternative is a sharp image. In the second, it is the best of that and of
    directional blurs that are as long as `kernel`.
    """
    side = min(max(_MIN_TILE_PIXELS, _TILE_TO_KERNEL_RATIO * max(kernel.shape)), *image.shape)
    shape = tuple(np.maximum(side, kernel.shape))
    frequencies = make_frequency_grid(shape)
    band = np.hypot(*frequencies) < _MAX_CYCLES_PER_PIXEL
    vertical, horizontal = 2 * np.pi * np.array(frequencies)[:, band]
    masks = _extract_tiles(smooth_mask(valid), side)
    periodograms = compute_periodogram(_extract_tiles(image, side), masks, shape)[..., band]
    laplacian = make_laplacian_spectrum(shape)[band] + (2 * np.pi / side) ** 2
    compute_min_loss = functools.partial(_compute_min_tile_loss, periodograms, laplacian)

    squared_radii = vertical**2 + horizontal**2
    angles = np.linspace(0, np.pi, _NUM_DIRECTIONS, endpoint=False)
    projections = (np.outer(np.sin(angles), vertical) + np.outer(np.cos(angles), horizontal)) ** 2
    sharp = np.exp(-(_SHARP_BLUR_PIXELS**2) * squared_radii)
    anisotropic = sharp / (1 + _MAX_ANISOTROPY * projections / (squared_radii + 1e-9))
    directional = 1 / (1 + measure_kernel_std(kernel) ** 2 * projections)
    power = abs(compute_transfer(kernel, shape)[band]) ** 2
    # A straight edge resembles a blur along itself, so `kernel` may have a directional one on top.
    kernel_loss = compute_min_loss(power, *(power * directional))
    sharp_loss = compute_min_loss(np.ones_like(sharp), sharp, *anisotropic)
    alternative_loss = np.minimum(sharp_loss, compute_min_loss(*(sharp * directional)))
    # Masking clipped highlights fills in a tile's spectral zeros, so such a tile cannot reject.
    floor = np.where(masks.mean((2, 3)) < _MIN_VALID_FRACTION, 0, -np.inf)
    return (
        np.maximum(sharp_loss - kernel_loss, floor),
        np.maximum(alternative_loss - kernel_loss, floor),
    )


def _extract_tiles(image: np.ndarray, side: int) -> np.ndarray:
    """Return square tiles that overlap by about half, of shape `(rows, columns, side, side)`."""
    starts = []
    for size in image.shape:
        count = min(math.ceil(2 * (size - side) / side) + 1, _MAX_TILES_PER_AXIS)
        starts.append(np.linspace(0, size - side, count, dtype=int))
    return sliding_window_view(image, (side, side))[np.ix_(*starts)]


def _compute_min_tile_loss(
    periodograms: np.ndarray, laplacian: np.ndarray, *powers: np.ndarray
) -> np.ndarray:
    """Return each tile's lowest Whittle loss over the blurs with the power spectra `powers`."""
    initial_noise = np.median(periodograms / laplacian, -1, keepdims=True)
    low_noise = float(np.quantile(initial_noise, 0.1))

    def average(ratios: np.ndarray, weights: np.ndarray) -> np.ndarray:
        total = (weights * ratios).sum(-1, keepdims=True)
        return (total + 1) / (weights.sum(-1, keepdims=True) + 1)

    def fit_loss(blurred: np.ndarray) -> np.ndarray:
        scale = periodograms.sum(-1, keepdims=True) / blurred.sum()
        noise = np.minimum(initial_noise, low_noise)
        for _ in range(4):
            spectrum = scale * blurred + noise * laplacian
            weights = scale * blurred / spectrum
            ratios = periodograms / spectrum
            scale = scale * average(ratios, weights)
            noise = noise * average(ratios, 1 - weights)
            noise = noise.clip(low_noise / _MAX_NOISE_RATIO, _MAX_NOISE_RATIO * low_noise)
        return whittle_loss(periodograms, scale * blurred + noise * laplacian, axis=-1)

    floored = [(power + WHITTLE.power_floor).astype(np.float32) for power in powers]
    return np.min([fit_loss(p / laplacian**e) for p in floored for e in _SPECTRAL_EXPONENTS], 0)


def _make_confidence_map(evidence: np.ndarray, shape: Shape) -> np.ndarray | None:
    """Return a map that is 0 in tiles that prefer a sharp image, or `None` if there are none."""
    # If most tiles have weak evidence, weakness is uninformative, so the mask must not grow far.
    is_mostly_strong = np.median(evidence) > _STRONG_EVIDENCE
    is_rejected = ndimage.binary_dilation(
        evidence < _SEED_EVIDENCE,
        np.ones((3, 3)),
        iterations=0 if is_mostly_strong else _MAX_MASK_GROWTH_STEPS,  # 0 means no limit.
        mask=evidence < _STRONG_EVIDENCE,
    )
    if not is_rejected.any():
        return None
    # Tiles overlap by half, so a grid point is kept only if all adjacent tiles accept the kernel.
    grid = np.pad(np.logical_not(is_rejected).astype(np.float32), 1, "edge")
    grid = ndimage.minimum_filter(grid, 3)
    return ndimage.zoom(grid, np.divide(shape, grid.shape), order=1, mode="nearest")


def detect_nonuniform_blur(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> bool:
    """Return whether another kernel fits some half of `image` significantly better."""
    factor = max(SEARCH.scale_ratio, measure_radii(kernel).max() / _MAX_KERNEL_RADIUS)
    if min(image.shape) < 2 * _MIN_HALF_SIDE * factor:
        return False
    kernel = _downsample_kernel(kernel, factor)
    l0_weight = SEARCH.scale_ratio * SEARCH.l0_weights[1]

    # The whole image is estimated again too, so that the procedure itself gives a half no gain.
    crop = _crop_and_downsample(image, valid, _HALF_CROP_SIDE, factor)
    global_kernel = alternate_updates(*crop, kernel, l0_weight)
    for half in _split_into_halves(image.shape):
        crop = _crop_and_downsample(image[half], valid[half], _HALF_CROP_SIDE, factor)
        model = WhittleModel(*crop)
        candidates = (alternate_updates(*crop, kernel, l0_weight), kernel, global_kernel)
        local_loss, *losses = (model.compute_kernel_loss(model.refine(k)) for k in candidates)
        if min(losses) - local_loss > _MIN_GAIN_NATS:
            return True
    return False


def _split_into_halves(shape: Shape, min_side: int = 0) -> list[tuple[slice, slice]]:
    """Return the top, bottom, left and right halves. They overlap if `min_side` requires it."""
    height, width = (max(size // 2, min_side) for size in shape)
    return [np.s_[:height, :], np.s_[-height:, :], np.s_[:, :width], np.s_[:, -width:]]


def _downsample_kernel(kernel: np.ndarray, factor: float) -> np.ndarray:
    shape = 2 * np.ceil(measure_radii(kernel) / factor).astype(int) + 5
    return center_kernel(ndimage.gaussian_filter(np.pad(kernel, 3), factor / 4), shape, 1 / factor)


def _crop_and_downsample(
    image: np.ndarray, valid: np.ndarray, side: int, factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return both arrays, cropped and then downsampled by `factor` to about `side` pixels."""
    image, valid = crop_to_edges(image, valid, round(side * factor))
    return downsample(image, factor), downsample(valid, factor)


def compute_log_odds(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> float:
    """Return the log odds that deconvolution by `kernel` gains PSNR, against an equal loss."""
    file = resources.files("scorejax") / "data" / "blur_check.json"
    weights = np.array(json.loads(file.read_bytes()))
    return float(np.append(compute_features(image, valid, kernel), 1) @ weights)


def compute_features(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Return the features of `compute_log_odds`, in the order of `blur_check.json`.

    A wrong kernel can still fit the spectrum. But it drifts when it is estimated again, its
    spectral zeros are not those of `image`, and deconvolution by it causes ringing. The features
    are the minimum, maximum and mean of those measures over the four halves, then three log sizes.
    """
    factor = max(1.0, measure_radii(kernel).max() / _MAX_KERNEL_RADIUS)
    small_kernel = _downsample_kernel(kernel, factor).astype(np.float32)
    rows = []
    for half in _split_into_halves(image.shape, round(_MIN_FEATURE_SIDE * factor)):
        crop = _crop_and_downsample(image[half], valid[half], _FEATURE_CROP_SIDE, factor)
        drift = _measure_drift(*crop, small_kernel)
        zero_evidence = _measure_zero_evidence(*crop, small_kernel)
        rows.append((drift, zero_evidence, *_measure_ringing(*crop, small_kernel)))
    area = min(image.size / factor**2, _FEATURE_CROP_SIDE**2)
    sizes = (measure_kernel_std(kernel), np.sum(kernel**2), area)
    return np.r_[np.min(rows, 0), np.max(rows, 0), np.mean(rows, 0), np.log(sizes)]


def _measure_drift(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> float:
    """Return the log dissimilarity between `kernel` and the result of one more update."""
    kernels = (kernel, run_network_update(image, valid, np.pad(kernel, 2)))
    old, new = (ndimage.gaussian_filter(np.pad(k, 3), _KERNEL_SMOOTHING_PIXELS) for k in kernels)
    return np.log(1.002 - measure_similarity(old, new))


def _measure_zero_evidence(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> float:
    """Return the compressed log likelihood ratio of `kernel` to its spectrum without the zeros."""
    model = WhittleModel(image, valid)
    power = model.compute_power(kernel)
    row_lags, column_lags = (size * np.fft.fftfreq(size) for size in model.shape)
    squared_lags = row_lags[:, None] ** 2 + column_lags**2
    taper = np.exp(-squared_lags / (2 * measure_kernel_std(kernel) ** 2))
    smoothed = np.fft.rfft2(taper * np.fft.irfft2(power, model.shape)).real.clip(0)
    return np.arcsinh(100 * (model.compute_loss(smoothed) - model.compute_loss(power)))


def _measure_ringing(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Return the log ratios of mean gradient, kurtosis and contrast that deconvolution causes."""
    padded, _ = pad_periodic(image, valid, kernel.shape)
    penalty = _WIENER_PENALTY * make_laplacian_spectrum(padded.shape)
    inverse = make_wiener_filter(compute_transfer(kernel, padded.shape), penalty)
    deconvolved = np.fft.irfft2(inverse * np.fft.rfft2(padded), padded.shape)
    margin = int(measure_radii(kernel).max()) + 1
    interior = tuple(slice(margin, size - margin) for size in image.shape)

    def compute_statistics(values: np.ndarray) -> np.ndarray:
        smoothed = ndimage.gaussian_filter(values, _IMAGE_SMOOTHING_PIXELS)
        magnitudes = np.linalg.norm(np.gradient(smoothed), axis=0)[interior] + 1e-6
        kurtosis_root = np.mean(magnitudes**4) ** 0.25 / np.mean(magnitudes**2) ** 0.5
        return np.log([magnitudes.mean(), kurtosis_root, values[interior].std() + 1e-6])

    return compute_statistics(deconvolved) - compute_statistics(image)
