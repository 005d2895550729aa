"""The coarse-to-fine search for a blur kernel and its size.

Throughout, `image` is grayscale, `valid` marks its usable pixels, and a kernel has odd sides.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from scipy import ndimage
from scipy.fft import next_fast_len

from scorejax._types import Shape
from scorejax.imaging.blind.kernel_updates import update_with_l0, update_with_networks
from scorejax.imaging.blind.spectra import WhittleModel
from scorejax.imaging.estimation.noise import subsample_values

type Symmetry = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class SearchConfig:
    """The settings of `estimate_kernel`, tuned on simulated blurs of the prior's training set.

    Attributes:
        scale_ratio: The ratio of the image sides at consecutive pyramid levels.
        coarsest_side_pixels: The shorter side of the coarsest level.
        selection_side_pixels: The shorter side from which only the best candidate continues.
        crop_side_pixels: The side to which a larger level is cropped, unless the kernel needs more.
        num_rounds: The number of updates at each level by each of the two methods.
        l0_weights: The `l0_weight` at the coarsest and the finest level, for an image in [0, 1].
        initial_window_pixels: The side of the kernel array at the coarsest level, and its minimum.
        window_margin_pixels: The margin around a kernel's support, into which it can grow.
        min_image_to_kernel_ratio: The smallest ratio of the image's side to the kernel's.
        max_radius_pixels: The largest radius of a kernel.
        support_threshold: Entries below this fraction of the peak are outside a kernel's support.
        min_component_mass: Connected components below this fraction of a kernel's sum are pruned.
    """

    scale_ratio: float = 1.5
    coarsest_side_pixels: int = 54
    selection_side_pixels: int = 160
    crop_side_pixels: int = 512
    num_rounds: int = 3
    l0_weights: tuple[float, float] = (3e-3, 4e-4)
    initial_window_pixels: int = 9
    window_margin_pixels: int = 2
    min_image_to_kernel_ratio: int = 6
    max_radius_pixels: int = 127
    support_threshold: float = 0.05
    min_component_mass: float = 0.03


SEARCH = SearchConfig()
# The networks are not equivariant, so each of these involutions gives another estimate.
_SYMMETRIES: tuple[Symmetry, ...] = (np.asarray, np.transpose, np.flip, lambda x: np.flip(x).T)


def estimate_kernel(image: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Return the blur kernel of `image`.

    Two candidates start at the coarsest level and a third at the next, each under its own symmetry.
    The Whittle likelihood refines them at each level, and selects one.
    """
    low, high = np.quantile(
        subsample_values(image)[subsample_values(valid) > 0], [0.001, 0.999]
    ).tolist()
    image = (image - low) / (high - low or 1)
    ratio = SEARCH.scale_ratio
    coarsest = max(round(math.log(min(image.shape) / SEARCH.coarsest_side_pixels, ratio)), 0)
    l0_weights = np.geomspace(*SEARCH.l0_weights, coarsest + 1).tolist()
    kernels = [make_delta_kernel()] * 2
    for level, l0_weight in zip(range(coarsest, -1, -1), l0_weights, strict=True):
        min_side = SEARCH.min_image_to_kernel_ratio * max(kernels[0].shape)
        crop_side = round(ratio**level * max(SEARCH.crop_side_pixels, min_side))
        image, valid = crop_to_edges(image, valid, crop_side)
        level_image = downsample(image, ratio**level)
        level_valid = downsample(valid, ratio**level)
        model = WhittleModel(level_image, level_valid)
        if level == coarsest - 1:
            kernels.append(make_delta_kernel())
        kernels = [
            model.refine(alternate_updates(level_image, level_valid, kernel, l0_weight, symmetry))
            for kernel, symmetry in zip(kernels, _SYMMETRIES, strict=False)
        ]
        side = min(level_image.shape)
        if side >= SEARCH.selection_side_pixels or level == 0:
            kernels = [min(kernels, key=model.compute_kernel_loss)]
        if level > 0:
            kernels = [_fit_window(kernel, side, zoom=ratio) for kernel in kernels]

    # The mean over the symmetries has a lower error than any one of them.
    estimates = [run_network_update(level_image, level_valid, kernels[0], s) for s in _SYMMETRIES]
    return trim_kernel(model.refine(_prune_kernel(np.mean(estimates, 0), keep_border=True)))


def alternate_updates(
    image: np.ndarray,
    valid: np.ndarray,
    kernel: np.ndarray,
    l0_weight: float,
    symmetry: Symmetry = np.asarray,
) -> np.ndarray:
    """Return `kernel` after alternating L0 and network updates, which make different errors."""
    for _ in range(SEARCH.num_rounds):
        kernel = run_l0_update(image, valid, kernel, l0_weight)
        kernel = _fit_window(kernel, min(image.shape))
        kernel = run_network_update(image, valid, kernel, symmetry)
        kernel = _fit_window(_prune_kernel(kernel, keep_border=True), min(image.shape))
    return kernel


def run_l0_update(
    image: np.ndarray, valid: np.ndarray, kernel: np.ndarray, l0_weight: float
) -> np.ndarray:
    """Return the pruned result of `update_with_l0`, or `kernel` if `image` has no edges."""
    updated = update_with_l0(*pad_periodic(image, valid, kernel.shape), kernel, l0_weight)
    return _prune_kernel(updated, keep_border=False) if updated.any() else kernel


def run_network_update(
    image: np.ndarray, valid: np.ndarray, kernel: np.ndarray, symmetry: Symmetry = np.asarray
) -> np.ndarray:
    """Return the result of `update_with_networks`, computed on inputs transformed by `symmetry`."""
    kernel = symmetry(kernel)
    image, valid = pad_periodic(symmetry(image), symmetry(valid), kernel.shape)
    return symmetry(update_with_networks(image, valid, kernel))


def downsample(image: np.ndarray, factor: float) -> np.ndarray:
    """Return `image` resampled to pixels that are exactly `factor` times as large."""
    size = [int(side / factor + 1e-6) for side in image.shape[::-1]]
    box = (0, 0, *np.minimum(factor * np.array(size), image.shape[::-1]))
    source = Image.fromarray(image.astype(np.float32))
    return np.asarray(source.resize(size, Image.Resampling.LANCZOS, box))


def crop_to_edges(image: np.ndarray, valid: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Crop both arrays to the square whose gradients are strongest along their weaker axis."""
    if image.size <= 1.5 * side**2:
        return image, valid
    stride = max(side // 64, 1)
    shape = np.minimum(side, image.shape)
    grid = np.s_[::stride, ::stride]
    energies = [
        ndimage.uniform_filter(valid[grid] * gradient**2, shape // stride, mode="constant")
        for gradient in np.gradient(image[grid])
    ]
    strengths = np.minimum(*energies)
    center = stride * np.array(np.unravel_index(strengths.argmax(), strengths.shape))
    top, left = np.clip(center - shape // 2, 0, image.shape - shape)
    crop = np.s_[top : top + shape[0], left : left + shape[1]]
    return image[crop], valid[crop]


def pad_periodic(
    image: np.ndarray, valid: np.ndarray, margins: Shape
) -> tuple[np.ndarray, np.ndarray]:
    """Pad `image` to even sides, with linear ramps of at least `margins` between opposite borders.

    The second result is 1 where the gradients of the padded image are valid, and otherwise 0.
    """
    valid = ndimage.minimum_filter(valid > 0.9, 3, mode="constant")
    for margin in margins:  # Each pass pads the rows, and transposes.
        padding = 2 * next_fast_len(math.ceil((len(image) + margin) / 2), real=True) - len(image)
        ramp = np.linspace(image[-1], image[0], padding + 2, dtype=np.float32)[1:-1]
        image = np.vstack([image, ramp]).T
        valid = np.pad(valid, ((0, padding), (0, 0))).T
    return np.ascontiguousarray(image), valid.astype(np.float32, order="C")


def make_delta_kernel() -> np.ndarray:
    """Return the identity kernel, in the initial window."""
    return np.pad(np.ones((1, 1), np.float32), SEARCH.initial_window_pixels // 2)


def measure_radii(kernel: np.ndarray, threshold: float = SEARCH.support_threshold) -> np.ndarray:
    """Return the radius along each axis of the entries above `threshold` times the peak."""
    return abs(np.argwhere(kernel >= threshold * kernel.max()) - _find_center(kernel)).max(0)


def center_kernel(kernel: np.ndarray, shape: ArrayLike, zoom: float = 1.0) -> np.ndarray:
    """Return `kernel` magnified by `zoom` and normalized, in an array of the odd `shape`.

    The pixel nearest its center of mass moves to the center of the array.
    """
    shape = np.asarray(shape)
    offset = _find_center(kernel) - shape // 2 / zoom
    moved = ndimage.affine_transform(
        kernel, [1 / zoom] * 2, offset, tuple(shape), order=1, mode="grid-constant"
    )
    return moved / moved.sum() if moved.any() else center_kernel(make_delta_kernel(), shape)


def trim_kernel(kernel: np.ndarray) -> np.ndarray:
    """Return `kernel` centered in the smallest array that contains it with a one-pixel border."""
    return center_kernel(kernel, 2 * measure_radii(kernel, SEARCH.support_threshold / 10) + 3)


def _fit_window(kernel: np.ndarray, image_side: int, zoom: float = 1.0) -> np.ndarray:
    """Return `center_kernel`, in an array with a margin but within the limits for `image_side`."""
    max_radius = zoom * image_side // (2 * SEARCH.min_image_to_kernel_ratio)
    radii = np.ceil(zoom * measure_radii(kernel)) + SEARCH.window_margin_pixels
    radii = np.minimum(radii, min(max_radius, SEARCH.max_radius_pixels))
    radii = np.maximum(radii, SEARCH.initial_window_pixels // 2)
    return center_kernel(kernel, 2 * radii.astype(int) + 1, zoom)


def _prune_kernel(kernel: np.ndarray, keep_border: bool) -> np.ndarray:
    """Zero `kernel` outside its large connected components, dilated by a pixel if `keep_border`."""
    labels, _ = ndimage.label(kernel > SEARCH.support_threshold * kernel.max(), np.ones((3, 3)))
    masses = np.r_[0, np.bincount(labels.ravel(), kernel.ravel())[1:]]
    is_kept = (masses >= min(SEARCH.min_component_mass * masses.sum(), masses.max()))[labels]
    return kernel * (ndimage.binary_dilation(is_kept) if keep_border else is_kept)


def _find_center(kernel: np.ndarray) -> np.ndarray:
    return np.round(ndimage.center_of_mass(kernel)).astype(int)
