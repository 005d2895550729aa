"""Random motion blur and defocus kernels of variable size, for blind deconvolution."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

import scorejax as sj


def sample_trajectory_kernel(rng: Generator, extent: float) -> np.ndarray:
    """Return the kernel of a random camera trajectory of varying speed over `extent` pixels."""
    path = ndimage.gaussian_filter1d(rng.normal(size=(2, 2000)), rng.uniform(60, 250)).cumsum(1)
    path = (path - path.mean(1, keepdims=True)) * extent / np.ptp(path, axis=1).max()
    radius = int(abs(path).max()) + 3
    limits = [(-radius - 0.5, radius + 0.5)] * 2
    kernel, *_ = np.histogram2d(*path, bins=2 * radius + 1, range=limits)
    return ndimage.gaussian_filter(kernel, rng.uniform(0.4, 0.8)) / path.shape[1]


def sample_blur_kernel(rng: Generator, max_extent: float = 26) -> np.ndarray:
    """Return a trajectory kernel with probability 0.7, and otherwise a disk or a straight line."""
    kind = rng.choice(3, p=[0.7, 0.15, 0.15])
    if kind == 0:
        return sample_trajectory_kernel(rng, rng.uniform(max_extent / 3, max_extent))
    if kind == 1:
        return sj.disk_kernel(rng.uniform(1.2, max_extent / 4))
    return sj.motion_kernel(rng.uniform(max_extent / 4, 0.8 * max_extent), rng.uniform(0, 180))
