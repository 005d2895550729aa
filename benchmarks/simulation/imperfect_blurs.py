"""Simulated photographs whose blur is uniform, nearly uniform, or spatially varying."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

import scorejax as sj
from benchmarks.simulation import degradations, motion_blur, noises

_PROBABILITIES = {"uniform": 0.4, "two motions": 0.35, "two depths": 0.1, "rotation": 0.15}


def simulate_blurred_photo(rng: Generator, x: np.ndarray, max_extent: float) -> np.ndarray:
    """Blur the `(H, W)` image `x` by up to `max_extent` pixels, with noise and optional JPEG."""
    kind = rng.choice(list(_PROBABILITIES), p=list(_PROBABILITIES.values()))
    extent = rng.uniform(9, max_extent)
    angle = rng.choice(8) * np.pi / 4
    rows, columns = np.indices(x.shape) / np.reshape(x.shape, (2, 1, 1))
    signed_distance = np.cos(angle) * (rows - 0.5) + np.sin(angle) * (columns - 0.5)
    is_first_region = signed_distance < rng.uniform(-0.12, 0.12)
    if kind == "uniform":
        y = ndimage.convolve(x, motion_blur.sample_blur_kernel(rng, max_extent))
    elif kind == "rotation":
        y = _blur_with_rotation(rng, x, extent)
    else:
        if kind == "two motions":
            second = motion_blur.sample_trajectory_kernel(rng, extent)
        else:
            second = sj.disk_kernel(rng.uniform(1.5, 6))
        first = motion_blur.sample_trajectory_kernel(rng, extent)
        y = np.where(is_first_region, ndimage.convolve(x, first), ndimage.convolve(x, second))
    y = degradations.add_noise(rng, y, noises.sample_log_uniform(rng, 0.002, 0.02)).clip(0, 1)
    return noises.compress_jpeg(y[..., None], 85)[..., 0] if rng.random() < 0.25 else y


def _blur_with_rotation(rng: Generator, x: np.ndarray, extent: float) -> np.ndarray:
    """Average `x` along a trajectory on which the camera also rolls by up to 3 degrees."""
    path = ndimage.gaussian_filter1d(rng.normal(size=(3, 60)), 4).cumsum(1)
    path -= path.mean(1, keepdims=True)
    shifts = path[:2] * extent / np.ptp(path[:2], axis=1).max()
    rolls = np.radians(rng.uniform(0, 3) * (path[2] / np.ptp(path[2])))
    center = np.array(x.shape) / 2
    views = []
    for shift, roll in zip(shifts.T, rolls, strict=True):
        matrix = np.array([[np.cos(roll), -np.sin(roll)], [np.sin(roll), np.cos(roll)]])
        offset = center - matrix @ center + shift
        views.append(ndimage.affine_transform(x, matrix, offset, order=1, mode="mirror"))
    return np.mean(views, 0)
