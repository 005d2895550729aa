"""Estimation of the noise that JPEG compression masks.

Compression removes the high frequencies that noise estimators rely on. It leaves the noise at lower
frequencies, and adds quantization error.
"""

import math

import numpy as np
from scipy import fft, special

from scorejax.imaging.pixels import LUMA

_COEFFICIENTS_PER_BAND = 12
_FLAT_BLOCK_QUANTILE = 0.02
_MAX_BLOCKS = 20_000
_ZIGZAG = sorted(range(64), key=lambda i: (i // 8 + i % 8, i // 8 if (i // 8 + i) % 2 else i % 8))


def estimate_jpeg_noise_std(data: bytes, pixels: np.ndarray) -> float:
    """Return the standard deviation of white noise equivalent to a JPEG's error, in 8-bit units.

    Each band of DCT frequencies gives an upper bound on the noise: its power in the flattest
    blocks, plus the power that the band's quantization could have removed. The lowest bound is the
    one that texture inflates least.

    Args:
        data: The contents of the file.
        pixels: Its decoded `uint8` values of shape `(H, W, 1 or 3)`, before any rotation.
    """
    luma = LUMA if pixels.shape[-1] == 3 else np.ones(1)
    num_rows = pixels.shape[0] // 8
    num_columns = pixels.shape[1] // 8
    blocks = pixels[: 8 * num_rows, : 8 * num_columns]
    blocks = blocks.reshape(num_rows, 8, num_columns, 8, len(luma))
    stride = 1 + math.isqrt(num_rows * num_columns // _MAX_BLOCKS)
    blocks = blocks[::stride, :, ::stride].swapaxes(1, 2) @ luma
    # A clipped block is flat at any noise level.
    blocks = blocks[abs(blocks.mean((-2, -1)) - 127.5) < 115]

    bounds = _compute_band_power(_read_luma_quantization_table(data) / 3)
    if len(blocks):
        spectra = np.asarray(fft.dctn(blocks, axes=(1, 2), norm="ortho"))
        power = _compute_band_power(spectra.reshape(-1, 64)[:, _ZIGZAG])
        chi_squared = special.chdtri(_COEFFICIENTS_PER_BAND, 1 - _FLAT_BLOCK_QUANTILE)
        expected = chi_squared / _COEFFICIENTS_PER_BAND
        bounds += np.quantile(power, _FLAT_BLOCK_QUANTILE, axis=0) / expected
    return float(np.sqrt(bounds.min()) / np.linalg.norm(luma))


def _compute_band_power(coefficients: np.ndarray) -> np.ndarray:
    """Return the mean square in five bands of the `(..., 64)` `coefficients`, in zigzag order."""
    bands = coefficients[..., 3:63].reshape(*coefficients.shape[:-1], 5, _COEFFICIENTS_PER_BAND)
    return np.mean(bands**2, -1)


def _read_luma_quantization_table(data: bytes) -> np.ndarray:
    """Return the first quantization table of the JPEG `data`, in zigzag order."""
    start = 2
    # Skip whole segments, since the EXIF thumbnail has tables too.
    while data[(start := data.index(b"\xff", start)) + 1] != 0xDB:
        is_padding = data[start + 1] == 0xFF
        start += 1 if is_padding else 2 + int.from_bytes(data[start + 2 : start + 4])
    dtype = ">u2" if data[start + 4] >> 4 else "u1"
    return np.frombuffer(data, dtype, 64, start + 5).astype(float)
