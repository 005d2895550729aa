"""Train the networks that estimate a blur kernel, and overwrite their file in `scorejax/data/`.

IMAGES must contain only training images. The script simulates their blur and noise. Each update of
the coarse-to-fine search is one training example, which starts from the previous update's kernel.

The package runs the networks in NumPy. `update_kernel` is the differentiable JAX version, and
`tests/imaging/blind/test_kernel_updates.py` checks that the two agree.
"""

import argparse
import itertools
import time
from collections.abc import Generator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from safetensors.numpy import load_file, save_file
from scipy import ndimage, signal
from scipy.fft import next_fast_len

import scorejax as sj
from benchmarks.simulation.degradations import LUMA, crop_center
from benchmarks.simulation.motion_blur import sample_blur_kernel
from benchmarks.simulation.noises import compress_jpeg, sample_log_uniform
from benchmarks.simulation.scenes import draw_text, read_photos, sample_photo_crop
from scorejax.imaging.blind.kernel_updates import (
    DILATIONS,
    NUM_NETWORK_ADMM_STEPS,
    WIENER_PENALTIES,
)
from scorejax.imaging.blind.multiscale import (
    SEARCH,
    center_kernel,
    downsample,
    make_delta_kernel,
    pad_periodic,
    run_l0_update,
)
from scorejax.imaging.blind.spectra import (
    make_frequency_grid,
    make_gradient_filters,
    make_laplacian_spectrum,
)
from scorejax.imaging.prior.convolution import pixel_shuffle, pixel_unshuffle

type Weights = dict[str, Array | np.ndarray]

WEIGHTS_PATH = Path(sj.__file__).parent / "data" / "kernel_network.safetensors"
CHANNELS = {"edges": (28, 32, 24), "kernel": (3, 16, 2)}  # Input, hidden and output channels.
IMAGE_SIDE = 180
IMAGE_MARGIN = 24
KERNEL_SIDES = (9, 13, 19, 29)  # One for each pyramid level.
LOSS_GRID = (48, 48)  # The FFT grid on which kernels are compared.
BATCH_SIZE = 4
NUM_SEARCHES = 32  # Each batch samples its examples from this many concurrent searches.


class Example(NamedTuple):
    """The inputs of `update_kernel`, the true transfer function, and the sharp image."""

    image: np.ndarray
    valid: np.ndarray
    kernel: np.ndarray
    true_transfer: np.ndarray
    sharp: np.ndarray


def update_kernel(
    weights: Weights, image: Array, valid: Array, kernel: Array
) -> tuple[Array, Array]:
    """Return the result of `kernel_updates.update_with_networks`, and the predicted sharp edges."""
    rfft = jnp.fft.rfft2
    irfft = partial(jnp.fft.irfft2, s=image.shape)
    transfer = compute_transfer(kernel, image.shape)
    laplacian = make_laplacian_spectrum(image.shape)
    observed = make_gradient_filters(image.shape) * rfft(image)
    inverses = [transfer.conj() / (abs(transfer) ** 2 + p * laplacian) for p in WIENER_PENALTIES]
    gradients = irfft(jnp.concatenate([*(inverse * observed for inverse in inverses), observed]))
    gradient_scale = 2 * jnp.sqrt((valid * gradients[2:4] ** 2).sum() / (valid.sum() + 1)) + 1e-12
    gradients /= gradient_scale
    fine, coarse, blurred = jnp.split(gradients, 3)

    features = jnp.moveaxis(jnp.concatenate([jnp.arcsinh(gradients), valid[None]]), 0, -1)
    outputs = pixel_shuffle(apply_network(weights, "edges", pixel_unshuffle(features)))
    outputs = jnp.moveaxis(outputs, -1, 0)
    edges = outputs[:2] + outputs[2] * fine + (0.5 + outputs[3]) * coarse
    texture = outputs[4] * fine + outputs[5] * coarse
    residual = rfft(valid * (blurred - irfft(transfer * rfft(edges + texture))))
    regressors = rfft(valid * edges)
    power = (regressors * regressors.conj()).real.sum(0)
    cross = power * transfer + (regressors.conj() * residual).sum(0)
    fitted, unconstrained = regress_kernel(power, cross, kernel, *jnp.exp(weights["fit"]))

    scale = jnp.sqrt((kernel**2).sum() * (fitted**2).sum()) / jnp.sqrt(fitted.sum() + 1e-6) + 1e-9
    features = jnp.arcsinh(3 * jnp.stack([fitted, unconstrained, kernel], -1) / scale)
    gate, offset = jnp.moveaxis(apply_network(weights, "kernel", features), -1, 0)
    updated = jnp.maximum(fitted * (1 + gate) + 0.1 * scale * offset, 0) + 1e-6 * kernel
    return updated / updated.sum(), edges * gradient_scale


def apply_network(weights: Weights, name: str, x: Array) -> Array:
    """Apply the residual ReLU network `name` to an `(H, W, C)` array."""

    def apply_layer(index: int, x: Array) -> Array:
        output = lax.conv_general_dilated(
            x[None],
            jnp.asarray(weights[f"{name}.{index}.weight"]),
            window_strides=(1, 1),
            padding="SAME",
            rhs_dilation=(DILATIONS[index],) * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        return output[0] + weights[f"{name}.{index}.bias"]

    x = jnp.maximum(apply_layer(0, x), 0)
    for index in range(1, len(DILATIONS) - 1):
        x = x + jnp.maximum(apply_layer(index, x), 0)
    return apply_layer(len(DILATIONS) - 1, x)


def regress_kernel(
    power: Array, cross: Array, kernel: Array, ridge: Array, admm_penalty: Array
) -> tuple[Array, Array]:
    """Return the result of `kernel_updates.regress_kernel`, computed in JAX."""
    lags = [2 * size - 1 for size in kernel.shape]
    shape = [next_fast_len(size) for size in lags]
    autocorrelation = compute_correlation(power, lags)
    energy = autocorrelation.max() + 1e-12
    target = compute_correlation(cross, kernel.shape) / energy
    gram = compute_transfer(autocorrelation / energy, shape).real + ridge
    taper = np.outer(*(np.bartlett(size + 2)[1:-1] for size in lags)).astype(np.float32)
    tapered_gram = compute_transfer(autocorrelation * taper / energy, shape).real + ridge
    preconditioner = 1 / (jnp.maximum(tapered_gram, gram) + admm_penalty)

    def apply_filter(values: Array, spectrum: Array) -> Array:
        filtered = jnp.fft.irfft2(spectrum * jnp.fft.rfft2(values, shape), shape)
        return filtered[: kernel.shape[0], : kernel.shape[1]]

    primal = kernel
    dual = jnp.zeros_like(kernel)
    for _ in range(NUM_NETWORK_ADMM_STEPS):
        residual = target - apply_filter(primal, gram) + admm_penalty * (kernel - dual - primal)
        primal = primal + apply_filter(residual, preconditioner)
        kernel = jnp.maximum(primal + dual, 0)
        dual = dual + primal - kernel
    return kernel, primal + dual


def compute_transfer(kernel: Array, shape: Sequence[int]) -> Array:
    """Return the transfer function of a centered `kernel`, on a periodic grid of `shape`."""
    padded = jnp.pad(kernel, [(0, n - size) for n, size in zip(shape, kernel.shape, strict=True)])
    return jnp.fft.rfft2(jnp.roll(padded, [-(size // 2) for size in kernel.shape], (0, 1)))


def compute_correlation(spectrum: Array, shape: Sequence[int]) -> Array:
    """Return the inverse FFT of `spectrum`, in a window of `shape` that is centered on lag 0."""
    return jnp.fft.irfft2(spectrum)[np.ix_(*(np.arange(size) - size // 2 for size in shape))]


def init_weights(rng: np.random.Generator) -> Weights:
    """Return random weights. `"fit"` is the log of the regression's ridge and ADMM penalty."""
    weights = {"fit": np.log([0.05, 0.5])}
    num_hidden = len(DILATIONS) - 1
    gains = [1.0, *[0.5] * (num_hidden - 1), 0.02]
    for name, (inputs, hidden, outputs) in CHANNELS.items():
        widths = [inputs, *[hidden] * num_hidden, outputs]
        for index, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
            weight = rng.normal(size=(3, 3, fan_in, fan_out))
            weights[f"{name}.{index}.weight"] = gains[index] * weight / (9 * fan_in) ** 0.5
            weights[f"{name}.{index}.bias"] = np.zeros(fan_out)
    return {name: value.astype(np.float32) for name, value in weights.items()}


def simulate_capture(
    rng: np.random.Generator, photos: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a sharp image, a kernel, and the blurred image as a camera might store it."""
    side = IMAGE_SIDE + 2 * IMAGE_MARGIN
    contrast = 0
    while contrast < 0.02:
        x = sample_photo_crop(rng, photos, side, sample_log_uniform(rng, 0.45, 1.5)) @ LUMA
        if rng.random() < 0.03:
            x = draw_text(rng, side)[..., 0]
        contrast = abs(x[4:] - x[:-4]).mean()
    x = ndimage.gaussian_filter(x.clip(0, 1), rng.uniform(0, 0.7))
    kernel = sample_blur_kernel(rng, 24 if rng.random() < 0.8 else 9)
    if rng.random() < 0.05:
        kernel = np.ones((1, 1))
    if rng.random() < 0.2:  # These highlights will be clipped.
        x = x + rng.uniform(3, 20) * (x - np.quantile(x, rng.uniform(0.9, 0.998))).clip(0)
    gamma = rng.uniform(1, 2.2) if rng.random() < 0.3 else 1
    y = signal.fftconvolve(x**gamma, kernel, "same").clip(0) ** (1 / gamma)
    noise = ndimage.gaussian_filter(rng.normal(size=y.shape), rng.uniform(0, 0.7))
    y = (y + sample_log_uniform(rng, 0.4, 5) / 255 * noise / noise.std()).clip(0, 1)
    y = np.round(255 * y) / 255
    if rng.random() < 0.25:
        y = compress_jpeg(y[..., None], int(rng.integers(65, 98)))[..., 0]
    return crop_center(x.clip(0, 1), IMAGE_SIDE), kernel, crop_center(y, IMAGE_SIDE)


def generate_examples(
    rng: np.random.Generator, photos: list[np.ndarray]
) -> Generator[Example, np.ndarray]:
    """Yield the examples of one search after another. `send` takes each updated kernel."""
    l0_weights = np.geomspace(*SEARCH.l0_weights, len(KERNEL_SIDES)).tolist()
    while True:
        x, true_kernel, y = simulate_capture(rng, photos)
        kernel = make_delta_kernel()
        for level, side in enumerate(KERNEL_SIDES):
            factor = SEARCH.scale_ratio ** (len(KERNEL_SIDES) - 1 - level)
            shape = (side, side)
            if level > 0:
                kernel = center_kernel(kernel, shape, zoom=SEARCH.scale_ratio)
            sharp, image, valid = (downsample(array, factor) for array in (x, y, y < 0.98))
            sharp, _ = pad_periodic(sharp, valid, shape)
            padded = pad_periodic(image, valid, shape)
            offsets = (np.arange(len(true_kernel)) - len(true_kernel) // 2) / factor
            basis = np.exp(-2j * np.pi * np.outer(np.fft.fftfreq(LOSS_GRID[0]), offsets))
            transfer = (basis @ true_kernel @ basis.T)[:, : LOSS_GRID[1] // 2 + 1]
            for _ in range(SEARCH.num_rounds):
                kernel = run_l0_update(image, valid, kernel, l0_weights[level])
                kernel = center_kernel(kernel, shape)
                kernel = yield Example(*padded, kernel, transfer.astype(np.complex64), sharp)
                kernel = center_kernel(kernel, shape)


def compute_loss(
    weights: Weights, edge_weight: float, example: Example
) -> tuple[Array, tuple[Array, Array]]:
    """Return the loss, with the updated kernel and its error as auxiliary values.

    The error is the log of the error that the kernel would cause in a Wiener filter, at its best
    shift. The loss adds `edge_weight` times the error of the edges, which guides early training.
    """
    image, valid, kernel, target, sharp = map(jnp.asarray, example)
    kernel, edges = update_kernel(weights, image, valid, kernel)
    transfer = compute_transfer(kernel, LOSS_GRID)
    laplacian = make_laplacian_spectrum(LOSS_GRID) + 0.01
    power = abs(target) ** 2
    # `rfft2` omits the conjugate half of the spectrum, so its first column counts half as much.
    column_weights = np.r_[0.5, np.ones(LOSS_GRID[1] // 2)]
    sensitivity = (power + 0.01 * laplacian) / (power + 0.02 * laplacian) ** 2 / laplacian
    sensitivity *= column_weights
    shift = find_best_shift(lax.stop_gradient(sensitivity * transfer * target.conj()))

    difference = transfer * make_phase_ramp(shift, LOSS_GRID) - target
    excess_error = (sensitivity * (difference * difference.conj()).real).mean()
    baseline_error = (0.01 / (power + 0.01 * laplacian)).mean()
    kernel_error = jnp.log1p(excess_error / (0.3 * baseline_error + 0.01))

    filters = make_gradient_filters(image.shape) * make_phase_ramp(shift, image.shape)
    true_edges = jnp.fft.irfft2(filters * jnp.fft.rfft2(sharp), image.shape)
    edge_error = (valid * abs(edges - true_edges)).sum() / ((valid * abs(true_edges)).sum() + 1e-3)
    return kernel_error + edge_weight * edge_error, (kernel, kernel_error)


def find_best_shift(cross_spectrum: Array) -> Array:
    """Return the shift that maximizes the correlation, to a sixth of a pixel and within 8."""
    shifts = np.arange(-8, 8, 1 / 6)
    vertical = np.exp(2j * np.pi * np.outer(shifts, np.fft.fftfreq(LOSS_GRID[0])))
    horizontal = np.exp(2j * np.pi * np.outer(shifts, np.fft.rfftfreq(LOSS_GRID[1])))
    correlation = (vertical @ cross_spectrum @ horizontal.T).real
    indices = jnp.unravel_index(correlation.argmax(), correlation.shape)
    return jnp.asarray(shifts)[jnp.array(indices)]


def make_phase_ramp(shift: Array, shape: Sequence[int]) -> Array:
    """Return the transfer function of a translation by `-shift`, on a grid of `shape`."""
    vertical, horizontal = make_frequency_grid(shape)
    return jnp.exp(2j * np.pi * (shift[0] * vertical + shift[1] * horizontal))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--updates", type=int, default=6000, help="the number of optimizer steps")
    parser.add_argument("--rate", type=float, default=2e-3, help="the peak learning rate")
    parser.add_argument("--resume", action="store_true", help="start from the file's weights")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    photos = read_photos(args.images)
    weights = load_file(WEIGHTS_PATH) if args.resume else init_weights(rng)
    schedule = optax.warmup_cosine_decay_schedule(0, args.rate, 50, args.updates, args.rate / 50)
    optimizer = optax.chain(
        optax.zero_nans(), optax.clip_by_global_norm(2), optax.adam(schedule, b2=0.99)
    )
    state = optimizer.init(weights)
    compute_gradient = jax.jit(jax.grad(compute_loss, has_aux=True))

    @jax.jit
    def apply_gradients(
        weights: Weights, state: optax.OptState, gradients: list[Weights]
    ) -> tuple[optax.Params, optax.OptState]:
        updates, state = optimizer.update(jax.tree.map(lambda *g: sum(g), *gradients), state)
        return optax.apply_updates(weights, updates), state

    searches = [generate_examples(rng, photos) for _ in range(NUM_SEARCHES)]
    examples = [next(search) for search in searches]
    errors = {side: [] for side in KERNEL_SIDES}
    start = time.time()
    for step in range(1, args.updates + 1):
        edge_weight = 0.2 if args.resume else 0.2 + 5 * 0.5 ** (step / 300)
        gradients = []
        for index in rng.integers(NUM_SEARCHES, size=BATCH_SIZE):
            gradient, (kernel, error) = compute_gradient(weights, edge_weight, examples[index])
            examples[index] = searches[index].send(np.asarray(kernel))
            gradients.append(gradient)
            errors[len(kernel)].append(float(error))
        weights, state = apply_gradients(weights, state, gradients)
        if step % 250 == 0 or step == args.updates:
            means = {side: round(float(np.mean(errors[side][-250:])), 3) for side in errors}
            print(f"{step}: {means} after {time.time() - start:.0f} s", flush=True)
            save_file(jax.device_get(weights), WEIGHTS_PATH)


if __name__ == "__main__":
    main()
