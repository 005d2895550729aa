"""The spectrum of an image's noise, and its correlation between channels.

The smoothest blocks give the power in each frequency band, some of which is texture. A small
network predicts how much, from how the power varies between blocks, bands and channels, and from
how far those blocks are from Gaussian. `scripts/train_noise_network.py` trains it.
"""

import functools
import math
from importlib import resources
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from safetensors.numpy import load
from scipy import ndimage

from scorejax.imaging.estimation.blocks import BLOCK_SIDE, Blocks, compute_dct_power, get_dct_radii

# The network predicts these quantiles of the noise in each band: a lower bound, a central estimate
# and an upper estimate.
QUANTILES = 0.03, 0.45, 0.75
MIN_NOISE_FRACTION = 0.01  # Of a band's power. The network predicts it for any less noise, or none.
_RADII = get_dct_radii(BLOCK_SIDE)
_BAND_INDICES = np.digitize(_RADII, [0.5, 2, 3, 4.5, 6.5, 9, 12, 15.5]) - 1
NUM_BANDS = _BAND_INDICES.max() + 1
_BAND_MEMBERS = (_BAND_INDICES.ravel()[:, None] == np.arange(NUM_BANDS)).astype(np.float32)
_SMOOTH_FRACTION = 0.1  # Of the blocks.
_BRIGHTNESS_STRATA = (0.0, 0.3), (0.3, 0.7), (0.7, 0.92), (0.92, 1.0)  # As quantiles of the blocks.
_MIN_RELATIVE_POWER = 1e-7  # Of a band, relative to the mean of all.


class NoiseSpectrum(NamedTuple):
    """An estimate of the spectrum of noise.

    Attributes:
        basis: Its columns are the combinations of channels whose noise is uncorrelated.
        powers: For each of `QUANTILES`, the power at a block's DCT frequencies in each column.
        is_white: Whether the noise is white.
    """

    basis: Float[np.ndarray, "channels channels"]
    powers: Float[np.ndarray, "3 side side channels"]
    is_white: bool


class BlockFeatures(NamedTuple):
    """The statistics of an image's blocks, in each column of `basis`.

    Attributes:
        basis: As in `NoiseSpectrum`.
        features: The inputs of the network.
        smooth_power: The mean DCT power of the smoothest blocks.
        min_power: The constant that is added to a power before its logarithm.
    """

    basis: Float[np.ndarray, "channels channels"]
    features: Float[np.ndarray, "channels features"]
    smooth_power: Float[np.ndarray, "channels side side"]
    min_power: float


def estimate_spectrum(blocks: Blocks, gains: Float[np.ndarray, "side side"]) -> NoiseSpectrum:
    """Estimate the noise in `blocks` of constant variance, given the operator's power `gains`."""
    basis, features, smooth_power, min_power = compute_block_features(blocks, gains)
    outputs = _apply_network(features)
    log_fractions = np.sort(outputs[:, 1:].reshape(len(basis), -1, NUM_BANDS), 1).swapaxes(0, 1)
    fractions = np.exp(log_fractions) - 1.5 * MIN_NOISE_FRACTION
    fractions = np.maximum(fractions, MIN_NOISE_FRACTION / 10)
    band_power = average_bands(smooth_power) + min_power
    log_noise = np.log(fractions * band_power)
    if outputs[:, 0].mean() > 0:
        levels = np.exp(log_noise[..., NUM_BANDS // 2 :].mean((1, 2)))
        powers = np.multiply.outer(levels, np.ones((BLOCK_SIDE, BLOCK_SIDE, len(basis))))
        return NoiseSpectrum(basis, powers, True)

    centers = average_bands(_RADII)
    weights = np.array([np.interp(_RADII, centers, row) for row in np.eye(NUM_BANDS)])
    # If the smooth blocks are many and are nearly all noise, they also show its anisotropy.
    anisotropy = (smooth_power + min_power) / band_power[:, _BAND_INDICES]
    anisotropy = ndimage.gaussian_filter(anisotropy, 1.5, axes=(1, 2))
    reliability = np.minimum(fractions[1], 1) ** 2 * blocks.area / (blocks.area + 100)
    log_powers = np.tensordot(log_noise, weights, 1)
    log_powers = log_powers + np.tensordot(reliability, weights, 1) * np.log(anisotropy)
    return NoiseSpectrum(basis, np.moveaxis(np.exp(log_powers), 1, -1), False)


def average_bands(power: Float[np.ndarray, "... side side"]) -> Float[np.ndarray, "... bands"]:
    """Return the mean of `power` in each frequency band."""
    return power.reshape(*power.shape[:-2], -1) @ _BAND_MEMBERS / _BAND_MEMBERS.sum(0)


def compute_block_features(blocks: Blocks, gains: Float[np.ndarray, "side side"]) -> BlockFeatures:
    """Return the scale-free statistics by which the network distinguishes noise from texture."""
    pixels = blocks.pixels - blocks.pixels.mean((2, 3), keepdims=True)
    coarse_power = average_bands(compute_dct_power(pixels))[..., :3].sum((1, 2))
    smooth = np.argsort(coarse_power)[: max(round(_SMOOTH_FRACTION * len(pixels)), 4)]
    differences = np.moveaxis(np.diff(pixels[smooth]), 1, 0).reshape(pixels.shape[1], -1)
    basis = np.linalg.eigh(differences @ differences.T)[1]
    num_channels = len(basis)
    pixels = np.moveaxis(np.tensordot(basis.T, pixels, (1, 1)), 0, 1)
    power = compute_dct_power(pixels)
    min_power = _MIN_RELATIVE_POWER * float(power.mean()) + 1e-36
    log_power = np.log(average_bands(power) + min_power)
    smooth_power = power[smooth].mean(0)

    baseline = np.log(average_bands(smooth_power) + min_power)
    level = baseline[:, 2:].mean(1, keepdims=True)
    # If the variance curve is inexact, all the smooth blocks come from one end of it.
    order = np.argsort(blocks.pixels.mean((1, 2, 3)))
    strata = [
        order[int(low * len(order)) : math.ceil(high * len(order))]
        for low, high in _BRIGHTNESS_STRATA
    ]
    channel_features = np.hstack(
        [
            baseline - level,
            *(np.quantile(log_power, [0.02, 0.1, 0.3, 0.6, 0.9], axis=0) - baseline),
            log_power[smooth].std(0),
            _measure_tails(pixels[smooth]),
            *(np.quantile(log_power[stratum], 0.25, axis=0) - baseline for stratum in strata),
            _measure_tails(pixels[strata[-1]]),
            _measure_tails(pixels[::4]),
            _measure_blockiness(pixels, blocks.corners),
        ]
    )
    mean_of_others = (1 - np.eye(num_channels)) / max(num_channels - 1, 1)
    image_features = np.r_[
        num_channels > 1,
        np.log(np.clip(blocks.area, 1, 100)),
        blocks.observed_fraction,
        blocks.kept_fraction,
        np.log(average_bands(gains) + 1e-4) / 3,
    ]
    features = np.hstack(
        [
            channel_features,
            mean_of_others @ channel_features,
            np.clip(mean_of_others @ level - mean_of_others.sum(1)[:, None] * level, -8, 8),
            abs(basis.sum(0))[:, None],
            np.tile(image_features, (num_channels, 1)),
        ]
    )
    return BlockFeatures(basis, np.arcsinh(features).astype(np.float32), smooth_power, min_power)


def _measure_tails(pixels: np.ndarray) -> np.ndarray:
    """Return, for each channel, how far differences at two scales are from Gaussian."""
    row_sums = pixels[..., ::2, :] + pixels[..., 1::2, :]
    moments = []
    for x in (pixels, row_sums[..., ::2] + row_sums[..., 1::2]):
        horizontal = np.diff(x)
        vertical = np.diff(x, axis=2)
        for detail in (
            horizontal[:, :, 1:] + vertical[..., 1:],
            np.diff(np.diff(horizontal, 2, 2)),
        ):
            detail = np.moveaxis(abs(detail), 1, 0).reshape(x.shape[1], -1)
            squares = (detail / (detail.mean(1, keepdims=True) + 1e-30)) ** 2 + 1e-3
            moments += [squares.mean(1) * 2 / np.pi, (squares**2).mean(1) * 4 / (3 * np.pi**2)]
    return np.log(moments).T * [4, 1, 4, 1, 4, 1, 4, 1]


def _measure_blockiness(pixels: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return, for each channel and axis, how far differences across JPEG's grid exceed others."""
    excesses = []
    for axis in (0, 1):
        differences = abs(np.diff(pixels, axis=2 + axis)).mean(3 - axis)[..., :8]
        differences = differences / (differences.mean(2, keepdims=True) + 1e-30)
        phases = (np.arange(8) - corners[:, axis, None, None]) % 8
        profile = np.take_along_axis(differences, phases, 2).mean(0)
        excesses.append(profile.max(1) - np.median(profile, 1))
    return 10 * np.transpose(excesses)


def _apply_network(x: np.ndarray) -> np.ndarray:
    """Return the log odds that the noise is white, then its log fraction of each band's power."""
    *hidden_layers, (last_matrix, last_bias) = _load_layers()
    for matrix, bias in hidden_layers:
        x = x @ matrix + bias
        x = x * (1 + np.tanh(0.85 * x)) / 2
    return x @ last_matrix + last_bias


@functools.cache
def _load_layers() -> list[tuple[np.ndarray, np.ndarray]]:
    arrays = load((resources.files("scorejax") / "data" / "noise_network.safetensors").read_bytes())
    return [
        (arrays[f"matrix_{index}"].astype(float), arrays[f"bias_{index}"].astype(float))
        for index in range(len(arrays) // 2)
    ]
