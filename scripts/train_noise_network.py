"""Train the network that distinguishes noise from texture, and rewrite it in `scorejax/data/`.

    python -m scripts.train_noise_network IMAGES POLYU

IMAGES is a directory of clean training photographs. POLYU has PolyU's noisy and averaged pairs.
"""

import argparse
import itertools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.random import Generator
from safetensors.numpy import save_file
from scipy import fft, ndimage

import scorejax as sj
from benchmarks.imaging import real_noise
from benchmarks.simulation import degradations, noises, scenes
from scorejax.imaging.estimation.blocks import (
    BLOCK_SIDE,
    compute_dct_power,
    estimate_variance_curve,
    extract_blocks,
    stabilize_variance,
)
from scorejax.imaging.estimation.spectrum import (
    MIN_NOISE_FRACTION,
    NUM_BANDS,
    QUANTILES,
    average_bands,
    compute_block_features,
)
from scorejax.inverse.operators.filters import fill_missing

OUTPUT_PATH = Path(sj.__file__).parent / "data" / "noise_network.safetensors"
# This fraction of the compression error is lost detail, which no denoiser can remove.
LOST_DETAIL_FRACTION = 0.8
HIDDEN_WIDTH = 160
NOISE_PROBABILITIES = {
    "none": 0.11,
    "speckle": 0.04,
    "real": 0.11,
    "white": 0.2,
    "correlated": 0.09,
    "photons": 0.17,
    "camera": 0.28,
}
SIZE_PROBABILITIES = {12: 0.02, 24: 0.07, 40: 0.16, 64: 0.27, 96: 0.24, 128: 0.17, 200: 0.07}
SYNTHETIC_IMAGES = (
    scenes.draw_text,
    scenes.draw_dead_leaves,
    scenes.draw_dead_leaves,
    scenes.draw_cells,
    scenes.draw_point_sources,
)


class Observation(NamedTuple):
    """A noisy image `y` and its noise-free version `x`.

    Attributes:
        is_white: Whether the noise is spatially uncorrelated.
        compression_error: The change that JPEG compression makes to `x`, if `y` is compressed.
    """

    y: np.ndarray
    x: np.ndarray
    is_white: bool
    compression_error: np.ndarray | None = None


def sample_key[Key](rng: Generator, probabilities: dict[Key, float]) -> Key:
    """Return a key of `probabilities`, with the probability that is its value."""
    return rng.choice(list(probabilities), p=list(probabilities.values()))


def sample_image(rng: Generator, photos: list[np.ndarray], size: int, kind: str) -> np.ndarray:
    """Return a clean `(size, size, C)` image that is typical for noise of this `kind`."""
    if kind == "camera" and rng.random() < 0.05:
        return scenes.draw_color_chart(rng, size)
    if rng.random() < 0.22:
        x = SYNTHETIC_IMAGES[rng.integers(len(SYNTHETIC_IMAGES))](rng, size)
        return x * rng.uniform(0.6, 1, 3).astype(np.float32) if rng.random() < 0.25 else x
    x = scenes.sample_photo_crop(rng, photos, size, scenes.sample_zoom(rng, kind))
    is_color = rng.random() < (0.8 if kind in ("camera", "real") else 0.5)
    return x if is_color else (x @ degradations.LUMA)[..., None]


def sample_observation(
    rng: Generator, kind: str, x: np.ndarray, real_pair: np.ndarray
) -> Observation:
    """Add noise of this `kind` to `x`, and maybe compress or quantize the result."""
    if kind == "speckle":
        bandwidth = rng.choice([1, rng.uniform(0.5, 0.95)])
        log_x = rng.uniform(1, 2) * np.log(x[..., :1].clip(0) + 0.05)
        speckle = noises.sample_speckle(rng, log_x.shape, rng.choice([1, 1, 2, 4, 10]), bandwidth)
        return Observation(log_x + np.log(speckle), log_x, is_white=bandwidth == 1)
    if kind == "photons" and rng.random() < 0.5:
        x = scenes.simulate_fluorescence(rng, x)
    std = noises.sample_log_uniform(rng, 0.7, 20 if kind in ("camera", "correlated") else 60) / 255
    if rng.random() < 0.1:
        x = x * rng.uniform(1, 1.6) - rng.uniform(0, 0.2)
    if kind == "real":
        y = noises.add_real_noise(rng, x, real_pair[0] - real_pair[1])
    else:
        y = x if kind == "none" else noises.NOISE_FUNCTIONS[kind](rng, x, std)
    if rng.random() < {"camera": 0.5, "real": 0}.get(kind, 0.12):
        quality = rng.integers(88, 100) if kind == "camera" else rng.integers(40, 97)
        y = noises.compress_jpeg(y, quality, quality % 3)
        compression_error = noises.compress_jpeg(x, quality, quality % 3) - x.clip(0, 1)
        return Observation(y, x.clip(0, 1), False, compression_error)
    if rng.random() < 0.6:
        y = (255 * y).round().clip(0, 255) / 255
        x = x.clip(0, 1)
    is_white = kind == "photons" and np.diff(y - x, axis=1).var() > 1.85 * (y - x).var()
    return Observation(y, x, is_white or kind in ("none", "white"))


def blur_image(x: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Convolve the square image `x` with a `(21, 21)` `kernel`, with symmetric padding."""
    size = len(x)
    transfer = fft.rfft2(kernel, (size + 42,) * 2)[..., None]
    spectrum = fft.rfft2(np.pad(x, ((21, 21), (21, 21), (0, 0)), "symmetric"), axes=(0, 1))
    return fft.irfft2(spectrum * transfer, axes=(0, 1))[-size - 11 : -11, -size - 11 : -11]


def compute_band_powers(noise: np.ndarray) -> np.ndarray:
    """Return the mean power of the `(H, W, C)` `noise` in each frequency band."""
    return average_bands(
        compute_dct_power(extract_blocks(noise, noise == noise, np.full(2, np.nan)).pixels).mean(0)
    )


def sample_example(
    rng: Generator, photos: list[np.ndarray], pairs: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the network's features and targets for each channel of one random observation."""
    size = sample_key(rng, SIZE_PROBABILITIES)
    real_pair = real_noise.sample_pair_crop(rng, pairs, size)
    kind = sample_key(rng, NOISE_PROBABILITIES)
    x = real_pair[1] if rng.random() < 0.08 else sample_image(rng, photos, size, kind)
    gains = np.ones((BLOCK_SIDE, BLOCK_SIDE))
    is_blurred = rng.random() < 0.3
    if is_blurred:
        kernel = degradations.sample_kernel(rng)
        x = blur_image(x, kernel)
        gains = abs(fft.fft2(kernel, (2 * BLOCK_SIDE,) * 2))[:BLOCK_SIDE, :BLOCK_SIDE] ** 2
    observation = sample_observation(rng, kind, x, real_pair)
    if is_blurred:
        observation = observation._replace(compression_error=None)
    elif rng.random() < 0.04:
        observation = Observation(*real_pair, is_white=False)
    y = observation.y.astype(np.float32)
    observation = observation._replace(y=y, x=observation.x.astype(np.float32))

    observed = np.ones(y.shape, bool)
    if rng.random() < 0.12 and size > 12:
        observed &= rng.random((size, size, 1)) < rng.uniform(0.15, 0.95)
        y = np.asarray(fill_missing(y, observed))
    elif rng.random() < 0.04:
        y = np.pad(y, ((size // 2,) * 2, (0, 0), (0, 0)), constant_values=rng.random())
        observed = np.ones(y.shape, bool)

    blocks = extract_blocks(y, observed, np.array([0.0, 1.0]))
    curve = estimate_variance_curve(blocks.pixels, np.array([y.min(), y.max()]))
    blocks = blocks._replace(pixels=stabilize_variance(blocks.pixels, curve))
    basis, features, flat_block_power, floor = compute_block_features(blocks, gains)
    ratios = compute_noise_power(observation, curve, basis) / (
        average_bands(flat_block_power) + floor
    )
    targets = np.c_[
        np.full(len(basis), observation.is_white), np.log(ratios.clip(MIN_NOISE_FRACTION, 1000))
    ]
    return features, targets.astype(np.float32)


def compute_noise_power(
    observation: Observation, curve: np.ndarray | None, basis: np.ndarray
) -> np.ndarray:
    """Return the true noise power in each band, stabilized by `curve`, in the color `basis`."""
    y, x, is_white, compression_error = observation
    # The level matters most where the noise is strongest.
    weights = np.ones_like(x) if curve is None else np.interp(x, *curve).astype(np.float32)
    noise = (
        (stabilize_variance(y, curve) - stabilize_variance(x, curve))
        * np.sqrt(weights / weights.mean())
        @ basis
    )
    power = compute_band_powers(noise)
    if compression_error is not None:
        error = (
            stabilize_variance(x + compression_error, curve) - stabilize_variance(x, curve)
        ) @ basis
        lost_power = LOST_DETAIL_FRACTION * compute_band_powers(error)
        power = np.maximum(power - lost_power, (1 - LOST_DETAIL_FRACTION) * power)
    if is_white:
        power = power.mean(1, keepdims=True)
    # Clipping reduces the noise, but the blocks that are measured are mostly unclipped.
    is_unclipped = ~ndimage.maximum_filter(((y == 0) | (y == 1)).any(2), 3)
    if is_unclipped.mean() <= 0.3:
        return power
    correction = noise[is_unclipped].var(0) / (noise.var((0, 1)) + 1e-30)
    return power * np.maximum(correction, 1)[:, None]


def apply_network(layers: list[tuple[Array, Array]], x: Array) -> Array:
    """Apply the network that `scorejax.imaging.estimation.spectrum` evaluates in NumPy."""
    for matrix, bias in layers[:-1]:
        x = x @ matrix + bias
        x = x * (1 + jnp.tanh(0.85 * x)) / 2
    return x @ layers[-1][0] + layers[-1][1]


def compute_loss(
    layers: list[tuple[Array, Array]], batch: tuple[Array, Array], key: Array
) -> Array:
    """Return the pinball loss of the quantiles plus the logistic loss of whiteness."""
    features, targets = batch
    outputs = apply_network(layers, features + 0.15 * jax.random.normal(key, features.shape))
    errors = targets[:, None, 1:] - outputs[:, 1:].reshape(len(outputs), -1, NUM_BANDS)
    pinball = errors * (jnp.array(QUANTILES)[:, None] - (errors < 0))
    logistic = optax.sigmoid_binary_cross_entropy(outputs[:, 0], targets[:, 0])
    return pinball.mean() + logistic.mean() / 6


def train_network(features: np.ndarray, targets: np.ndarray, num_steps: int) -> None:
    """Train on standardized `features`, and save the equivalent network for the raw ones."""
    key = jax.random.key(0)
    mean = features.mean(0)
    std = features.std(0) + 0.1
    sizes = features.shape[1], HIDDEN_WIDTH, HIDDEN_WIDTH, 1 + len(QUANTILES) * NUM_BANDS
    layers = [
        (jax.random.normal(jax.random.key(m + n), (m, n)) / m**0.5, jnp.zeros(n))
        for m, n in itertools.pairwise(sizes)
    ]
    standardized = (features - mean) / std
    num_held_out = len(targets) // 20
    held_out = standardized[:num_held_out], targets[:num_held_out]
    training = standardized[num_held_out:], targets[num_held_out:]
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, num_steps), weight_decay=0.3)
    layers, _ = sj.train(
        key, layers, compute_loss, optimizer, training, num_steps=num_steps, batch_size=256
    )
    losses = (compute_loss(layers, split, key) for split in (training, held_out))
    print("Training and held-out loss:", *losses)

    input_matrix = layers[0][0] / std[:, None]
    layers[0] = input_matrix, layers[0][1] - mean @ input_matrix
    arrays = {}
    for index, (matrix, bias) in enumerate(layers):
        arrays[f"matrix_{index}"] = np.asarray(matrix, np.float16)
        arrays[f"bias_{index}"] = np.asarray(bias)
    save_file(arrays, OUTPUT_PATH)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("polyu", type=Path)
    parser.add_argument("--examples", type=int, default=50_000)
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()
    photos = scenes.read_photos(args.images)
    pairs = real_noise.load_uint8_pairs(args.polyu)
    examples = [
        sample_example(np.random.default_rng(i), photos, pairs) for i in range(args.examples)
    ]
    features, targets = map(np.concatenate, zip(*examples, strict=True))
    train_network(features, targets, args.steps)


if __name__ == "__main__":
    main()
