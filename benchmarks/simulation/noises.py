"""Simulated noise of sensors and camera pipelines. Images are `(H, W, C)` floats in [0, 1]."""

import io
from typing import SupportsIndex

import numpy as np
from numpy.random import Generator
from PIL import Image
from scipy import ndimage

from benchmarks.simulation.degradations import LUMA

# The response of each of a sensor's channels to red, green and blue light.
_CROSSTALK = np.array([[0.2, 0.2, 0.05], [0.7, 0.55, 0.6], [0.1, 0.25, 0.35]])


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    """Return a number from `low` to `high` whose logarithm is uniformly distributed."""
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def smooth_channels(x: np.ndarray, width: float) -> np.ndarray:
    """Filter each channel of `x` with a Gaussian whose standard deviation is `width` pixels."""
    return ndimage.gaussian_filter(x, (width, width, 0))


def add_white_noise(rng: Generator, x: np.ndarray, std: float) -> np.ndarray:
    """Add white Gaussian noise to `x`."""
    return x + std * rng.standard_normal(x.shape, np.float32)


def add_correlated_noise(rng: Generator, x: np.ndarray, std: float) -> np.ndarray:
    """Add Gaussian noise that is correlated between channels and in space, maybe anisotropic."""
    width = rng.uniform(0.4, 1.3)
    anisotropy = rng.uniform(0.2, 1.2, 2) if rng.random() < 0.3 else np.ones(2)
    noise = ndimage.gaussian_filter(add_white_noise(rng, 0 * x, 1), (*(width * anisotropy), 0))
    noise += rng.choice([0, 0.5, 1.5]) * smooth_channels(add_white_noise(rng, 0 * x, 1), 2.5)
    noise += rng.choice([0, 0.5, 2]) * noise.mean(2, keepdims=True)
    noise = add_white_noise(rng, noise / noise.std(), rng.choice([0, 0.2, 0.6]))
    return x + std * noise / noise.std()


def add_photon_noise(rng: Generator, x: np.ndarray, std: float) -> np.ndarray:
    """Add shot and read noise, with a photomultiplier's random gain and correlation along rows."""
    gain = std**2 / max(x.mean(), 0.01)
    counts = rng.poisson(x.clip(0) / gain)
    gamma_shape = rng.choice([1.5, 4, 1e6])
    noise = gain * rng.gamma(gamma_shape * counts, 1 / gamma_shape) - x.clip(0)
    noise = add_white_noise(rng, noise, std * sample_log_uniform(rng, 0.01, 0.7))
    if rng.random() < 0.5:
        noise += rng.uniform(0, 0.3) * np.roll(noise, 1, 1)
    return x + noise


def add_camera_noise(rng: Generator, x: np.ndarray, std: float) -> np.ndarray:
    """Add Bayer shot noise after demosaicing, color correction, tone mapping and denoising."""
    linear, tone_derivative = _invert_tone_curve(rng, np.broadcast_to(x, (*x.shape[:2], 3)))
    saturation = rng.uniform(1, 2)
    color_matrix = saturation * np.eye(3) + (1 - saturation) * _CROSSTALK
    white_balance = np.array([rng.uniform(1.3, 2.4), 1, rng.uniform(1.3, 2.4)])
    read_noise = white_balance * sample_log_uniform(rng, 0.002, 0.1)
    signal = (linear @ np.linalg.inv(color_matrix)).clip(0) + read_noise
    bayer_mask = (np.indices(x.shape[:2]) % 2).sum(0)[..., None] == np.arange(3)
    raw = add_white_noise(rng, 0 * linear, 1) * np.sqrt(white_balance * signal) * bayer_mask
    noise = ndimage.convolve(raw, np.outer([1, 2, 1], [1, 2, 1])[..., None] / 4) * [1, 0.5, 1]

    luma = (noise @ LUMA)[..., None]
    chroma = rng.uniform(0.7, 2) * smooth_channels(noise - luma, sample_log_uniform(rng, 0.5, 4))
    luma += rng.uniform(0, 0.7) * (raw.sum(2, keepdims=True) - luma)
    luma = smooth_channels(luma, rng.uniform(0, 1))
    luma += rng.choice([0, rng.uniform(0, 1)]) * (luma - smooth_channels(luma, 1.2))
    luma += rng.uniform(0, 1.5) * smooth_channels(luma, 2)  # Smoothing leaves low frequencies.
    noise = (luma + chroma) @ color_matrix * tone_derivative
    noise = noise if x.shape[2] == 3 else (noise @ LUMA)[..., None]
    if rng.random() < 0.6:
        noise = _apply_noise_reduction(rng, x, std * noise / noise.std())
    return x + std * noise / noise.std()


def _invert_tone_curve(rng: Generator, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the linear intensity of `x` under a random tone curve, and the curve's derivative."""
    linear = np.linspace(0, 1, 256) ** 2.2
    tone = (linear + sample_log_uniform(rng, 0.002, 0.03)) ** (1 / 2.2)
    tone = (tone - tone[0]) / np.ptp(tone)
    tone += rng.uniform(0, 0.9) * tone * (1 - tone) * (2 * tone - 0.7) / 2
    return np.interp(x, tone, linear), np.interp(x, tone, np.gradient(tone, linear))


def _apply_noise_reduction(rng: Generator, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Return the `noise` that remains after a camera's edge-preserving noise reduction."""
    width = rng.uniform(1, 3)
    detail = x + noise - smooth_channels(x + noise, width)
    fine_noise = noise - smooth_channels(noise, width)
    activity = smooth_channels((detail**2).mean(2, keepdims=True), rng.uniform(0.3, 1.2))
    threshold = sample_log_uniform(rng, 0.3, 3) * fine_noise.var()
    return noise - rng.uniform(0.5, 0.95) * fine_noise * threshold**2 / (threshold**2 + activity**2)


def add_real_noise(rng: Generator, x: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Add the `noise` of a real photograph, with a random gain, saturation and sharpening."""
    luma = (noise @ LUMA)[..., None]
    noise = luma + sample_log_uniform(rng, 0.6, 2) * (noise - luma) if x.shape[2] == 3 else luma
    noise = noise + rng.choice([0, rng.uniform(-0.6, 1)]) * (noise - smooth_channels(noise, 1))
    return x + sample_log_uniform(rng, 0.8, 3) * noise


def sample_speckle(
    rng: Generator, shape: tuple[int, ...], looks: SupportsIndex, bandwidth: float = 1.0
) -> np.ndarray:
    """Return speckle of mean 1, from a radar with a relative `bandwidth` and a tapered window."""
    frequencies = [np.fft.fftfreq(size) / bandwidth for size in shape[:2]]
    taper = 0.0 if bandwidth == 1 else rng.uniform(0.1, 0.46)
    windows = [(abs(f) <= 0.5) * (1 - taper + taper * np.cos(2 * np.pi * f)) for f in frequencies]
    spectra = rng.normal(size=(looks, *shape[:2])) + 1j * rng.normal(size=(looks, *shape[:2]))
    power = np.mean(abs(np.fft.ifft2(spectra * np.outer(*windows))) ** 2, 0)
    return (power / power.mean()).reshape(shape)


def compress_jpeg(
    x: np.ndarray, quality: SupportsIndex, subsampling: SupportsIndex = 2
) -> np.ndarray:
    """Return `x` after JPEG encoding and decoding."""
    buffer = io.BytesIO()
    pixels = (255 * x).round().clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels if x.shape[2] == 3 else pixels[..., 0])
    image.save(buffer, "JPEG", quality=int(quality), subsampling=int(subsampling))
    return np.asarray(Image.open(buffer), np.float32).reshape(x.shape) / 255


NOISE_FUNCTIONS = {
    "white": add_white_noise,
    "correlated": add_correlated_noise,
    "photons": add_photon_noise,
    "camera": add_camera_noise,
}
