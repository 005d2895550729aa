"""Loading of test photographs, and random noise, blur kernels and masks to degrade them."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.random import Generator
from scipy import ndimage
from skimage import draw, io

import scorejax as sj

LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class FourierSampling(sj.AbstractLinearOperator):
    """A subset of the orthonormal Fourier coefficients of a grayscale image, as in MRI."""

    sampled: Array

    def __call__(self, x: ArrayLike) -> Array:
        return jnp.where(self.sampled, jnp.fft.fft2(x, norm="ortho"), 0)


def read_photo(path: Path) -> np.ndarray:
    """Read an 8-bit photograph as floats in [0, 1]."""
    return io.imread(path) / np.float32(255)


def crop_center(image: np.ndarray, size: int) -> np.ndarray:
    """Return the central `size` by `size` pixels of `image`."""
    top = (image.shape[0] - size) // 2
    left = (image.shape[1] - size) // 2
    return image[top : top + size, left : left + size]


def add_noise(rng: Generator | np.random.RandomState, clean: ArrayLike, std: float) -> np.ndarray:
    """Return `clean` plus white Gaussian noise, neither clipped nor rounded."""
    return (np.asarray(clean) + std * rng.normal(size=np.shape(clean))).astype(np.float32)


def sample_motion_kernel(rng: Generator, size: int = 21) -> np.ndarray:
    """Return the `(size, size)` motion blur kernel of a smooth random trajectory."""
    path = ndimage.gaussian_filter1d(rng.normal(size=(2, 400)), 25).cumsum(1)
    path -= path.mean(1, keepdims=True)
    path *= rng.uniform(0.4, 0.9) * (size // 2) / np.abs(path).max()
    kernel, *_ = np.histogram2d(*path, bins=size, range=[(-size / 2, size / 2)] * 2)
    return ndimage.gaussian_filter(kernel, 0.5)


def sample_kernel(rng: Generator) -> np.ndarray:
    """Return a random Gaussian, disk or motion blur kernel of shape `(21, 21)`."""
    width = rng.uniform(0.6, 2.4)
    profile = np.exp(-(np.arange(-7, 8) ** 2) / (2 * width**2))
    disk = (2 * width + 0.5 - np.hypot(*np.mgrid[-7:8, -7:8])).clip(0, 1)
    kernel = (np.outer(profile, profile), disk, sample_motion_kernel(rng))[rng.integers(3)]
    return np.pad(kernel / kernel.sum(), (21 - len(kernel)) // 2)


def sample_scratch_mask(rng: Generator, size: int, count: int = 6) -> np.ndarray:
    """Return the observed pixels of an image with `count` straight scratches, 3 pixels wide."""
    is_missing = np.zeros((size, size), bool)
    for endpoints in rng.integers(size, size=(count, 4)):
        is_missing[draw.line(*endpoints)] = True
    return ~ndimage.binary_dilation(is_missing)


def sample_disk_mask(rng: Generator, size: int, count: int = 6) -> np.ndarray:
    """Return the observed pixels of an image with `count` missing disks, 8 to 20 pixels wide."""
    is_missing = np.zeros((size, size), bool)
    for center in rng.integers(size, size=(count, 2)):
        is_missing[draw.disk(center, rng.uniform(4, 10), shape=is_missing.shape)] = True
    return ~is_missing


def sample_fourier_mask(rng: Generator, size: int, fraction: float) -> np.ndarray:
    """Return a Cartesian mask with the lowest frequency rows, and `fraction` of the others."""
    rows = (np.abs(np.fft.fftfreq(size)) < 0.04) | (rng.random(size) < fraction)
    return np.broadcast_to(rows[:, None], (size, size))
