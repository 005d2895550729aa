"""Simulated CT slices, MRI coil images and microscope stacks, for tuning."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage, signal
from skimage import transform

from benchmarks.simulation import degradations, noises, scenes


def draw_phantom(
    rng: Generator, photos: list[np.ndarray], size: int, texture_contrast: float
) -> np.ndarray:
    """Draw a body slice of about 1 in air of 0, with bone, cavities and photographic texture."""
    fine_size = 2 * size
    offsets = np.indices((fine_size, fine_size)) / fine_size - 0.5
    radii = np.hypot(*(offsets / rng.uniform(0.32, 0.45, (2, 1, 1))))
    texture, regions = (
        scenes.sample_photo_crop(rng, photos, fine_size, rng.uniform(1.5, 3)) @ degradations.LUMA
        for _ in range(2)
    )
    x = 1 + texture_contrast * (texture - texture.mean())
    low, high = np.quantile(regions, [0.08, 0.9])
    x = np.where(regions > high, 1.3 + texture, np.where(regions < low, 0.2 * texture, x))
    x = np.where(abs(radii - 0.9) < rng.uniform(0, 0.04), 1.6 + 0.6 * regions, x) * (radii < 1)
    x = ndimage.gaussian_filter(x, rng.uniform(0.5, 2))
    return transform.downscale_local_mean(x, 2).astype(np.float32)


def simulate_coil_images(rng: Generator, x: np.ndarray, num_coils: int = 8) -> np.ndarray:
    """Return the `(num_coils, H, W)` complex images of `x`, with a random phase, in a coil ring."""
    offsets = np.indices(x.shape) / np.reshape(x.shape, (2, 1, 1)) - 0.5
    positions = np.tensordot([1j, 1], offsets, 1)
    coil_positions = 0.75 * np.exp(2j * np.pi * np.arange(num_coils) / num_coils)
    maps = 1 / (positions - coil_positions[:, None, None]) ** 2
    coarse, fine = (ndimage.gaussian_filter(rng.normal(size=x.shape), width) for width in (25, 3))
    phase = coarse / coarse.std() + 0.1 * fine / fine.std() + 0.3 * (x > 1.3)
    return maps / np.linalg.norm(maps, axis=0) * x * np.exp(1j * phase)


def compute_widefield_psf(shape: tuple[int, ...], aperture: float, z_step: float) -> np.ndarray:
    """Return a point spread function of `shape` `(Z, H, W)`, by scalar diffraction.

    `aperture` is in cycles per pixel, and `z_step` in wavelengths.
    """
    size = 2 * max(shape[1:])
    radii = np.hypot(*np.meshgrid(*[np.fft.fftfreq(size)] * 2)) / aperture
    depths = z_step * (np.arange(shape[0]) - shape[0] // 2)[:, None, None]
    pupil = (radii < 1) * np.exp(2j * np.pi * depths * np.sqrt(np.maximum(1 - 0.8 * radii**2, 0)))
    kernel = np.fft.fftshift(abs(np.fft.ifft2(pupil)) ** 2, (1, 2))
    kernel = kernel[:, *(slice(size // 2 - n // 2, size // 2 - n // 2 + n) for n in shape[1:])]
    return kernel / kernel.sum()


def draw_specimen(rng: Generator, shape: tuple[int, ...], kind: str) -> np.ndarray:
    """Draw a fluorescent volume of `kind` `"fibers"`, hollow `"shells"` or solid `"cells"`."""
    x = np.zeros(shape)
    positions = np.moveaxis(np.indices(shape), 0, -1)
    for _ in range(12 if kind == "fibers" else 6):
        center = rng.uniform(0.2, 0.8, 3) * shape
        intensity = rng.uniform(0.3, 1)
        if kind == "fibers":
            path = ndimage.gaussian_filter1d(rng.normal(size=(600, 3)), 80, 0).cumsum(0) * [2, 5, 5]
            counts, _ = np.histogramdd(path - path.mean(0) + center, shape, [(0, n) for n in shape])
            x += intensity * counts**0.3
            continue
        radii = np.linalg.norm((positions - center) / (rng.uniform(0.06, 0.18, 3) * shape), axis=-1)
        texture = 1 + 4 * ndimage.gaussian_filter(rng.normal(size=shape), 2.5)
        inner_radius = 0.7 if kind == "shells" else 0
        x = np.where(radii < 1, intensity * texture * (radii > inner_radius), x)
    return ndimage.gaussian_filter(x.clip(0), 0.8)


def simulate_stack(
    rng: Generator, shape: tuple[int, ...], kind: str, peak: float, binning: int = 2
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a volume, a point spread function and a noisy stack with `peak` photons.

    All are binned from a finer grid, so that the discrete model is inexact, as for real data.
    """
    fine_shape = tuple(binning * n for n in shape)
    x = draw_specimen(rng, fine_shape, kind) + rng.choice([0, 0.01])
    aperture = rng.uniform(0.12, 0.25)
    kernel = compute_widefield_psf(fine_shape, aperture, noises.sample_log_uniform(rng, 0.15, 0.5))
    padded = np.pad(x, [(n // 2 - 1, n // 2) for n in fine_shape], "edge")
    y = transform.downscale_local_mean(signal.fftconvolve(padded, kernel, "valid"), binning)
    x = transform.downscale_local_mean(x, binning) * peak / y.max()
    y = rng.poisson((y * peak / y.max()).clip(0)) + rng.normal(size=shape)
    for axis in range(3):
        kernel = ndimage.correlate1d(kernel, np.bartlett(2 * binning + 1), axis)
    kernel = kernel[::binning, ::binning, ::binning]
    return x.astype(np.float32), kernel.astype(np.float32), y.astype(np.float32)
