"""Tune a recipe of `restore` by gradient ascent on PSNR, starting from the embedded recipe.

Pass only training images. The script samples its kernels and masks, and rewrites the task's file in
`scorejax/data/recipes/`.
"""

import argparse
import dataclasses
import json
import re
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from numpy.random import Generator
from scipy import ndimage
from tqdm import trange

import scorejax as sj
from benchmarks.imaging import real_noise
from benchmarks.simulation import degradations, noises, scenes

RECIPE_DIRECTORY = Path(sj.__file__).parent / "data" / "recipes"
METHODS = "auto", "snore", "large"  # A file lists its recipes in this order.
LOG_FIELDS = "sigma", "alpha", "gain"
LINEAR_FIELDS = "exponent", "momentum"
AREA_FIELDS = "sigma_by_area", "alpha_by_area"
LINEAR_SCALE = 0.3  # The step of every other field, relative to that of a logarithm.
NOISE_ESTIMATION_SIZE = 256
KERNEL_SIZE = 21


class Example(NamedTuple):
    """A ground truth `x`, and the arguments of `restore` for an observation of it."""

    x: np.ndarray
    y: np.ndarray | Array | sj.Likelihood
    operator: sj.AbstractOperator | None = None
    noise_std: np.ndarray | None = None
    noise: sj.AbstractNoise | None = None
    is_speckled: bool = False


def pad_kernel(kernel: np.ndarray) -> np.ndarray:
    """Pad `kernel` to `KERNEL_SIZE`, so that all examples share one compilation."""
    return np.pad(kernel, (KERNEL_SIZE - len(kernel)) // 2)


def sample_non_gaussian_example(rng: Generator, x: np.ndarray) -> Example:
    """Return a denoising example with Poisson noise or with speckle."""
    if rng.random() < 0.5:
        peak = noises.sample_log_uniform(rng, 3, 300)
        return Example(x, sj.PoissonLikelihood(rng.poisson(peak * x), peak=np.asarray(peak)))
    x = 2 * np.log(0.05 + x @ degradations.LUMA)
    looks = np.exp(rng.uniform(0, 3))
    y = x + np.log(rng.gamma(looks, 1 / looks, x.shape))
    # The correlation of the speckle is estimated on the host, outside the differentiated loss.
    result = sj.restore(jax.random.key(0), sj.FisherTippettLikelihood(y, looks), data_range=1.0)
    return Example(x, y, noise=result.noise, is_speckled=True)


def sample_example(rng: Generator, task: str, photos: list[np.ndarray], size: int) -> Example:
    """Return an example of `task` with a known noise model, on a crop of one of the `photos`."""
    photo = photos[rng.integers(len(photos))] / np.float32(255)
    top, left = rng.integers(np.array(photo.shape[:2]) - size)
    x = photo[top : top + size, left : left + size]
    noise_std = noises.sample_log_uniform(rng, 0.3 if rng.random() < 0.4 else 3, 45) / 255
    if task == "denoising":
        return sample_non_gaussian_example(rng, x)

    gaussian = pad_kernel(sj.gaussian_kernel(rng.uniform(0.7, 2.4)))
    disk = pad_kernel(sj.disk_kernel(rng.uniform(1.5, 5)))
    random_mask = rng.random((size, size)) < rng.uniform(0.2, 0.8)
    if task == "deblurring":
        if rng.random() < 0.7:
            kernel = degradations.sample_motion_kernel(rng)
        else:
            kernel = (gaussian, disk)[rng.integers(2)]
        operator = sj.Blur(kernel, "circular")
    elif task == "super_resolution":
        factor = int(rng.integers(2, 5))
        bicubic = pad_kernel(np.asarray(sj.Downsample(factor).kernel))
        operator = sj.Downsample(factor, bicubic if rng.random() < 0.5 else gaussian, "circular")
    elif task == "general" and rng.random() < 0.4:
        x = x @ degradations.LUMA
        sampled = degradations.sample_fourier_mask(rng, size, rng.uniform(0.1, 0.4))
        operator = degradations.FourierSampling(jnp.asarray(sampled))
        y = operator(x) + operator(degradations.add_noise(rng, 0 * x, noise_std * 2**0.5))
        return Example(x, y, operator, np.asarray(noise_std))
    else:
        scratches = degradations.sample_scratch_mask(rng, size)
        masks = random_mask, scratches, degradations.sample_disk_mask(rng, size)
        operator = sj.Mask(masks[rng.choice(3, p=[0.8, 0.1, 0.1])])
        noise_std = 0.0 if task == "exact_inpainting" else max(noise_std, 1 / 255)
    y = degradations.add_noise(rng, operator(x), noise_std)
    return Example(x, y, operator, np.asarray(noise_std))


def sample_sensor_example(
    rng: Generator, task: str, photos: list[np.ndarray], pairs: list[np.ndarray]
) -> Example:
    """Return an example of `task` with simulated or real sensor noise, whose model is unknown."""
    kind = rng.choice(["pair", "real", "correlated", "photons", "camera", "camera"])
    real_y, real_x = real_noise.sample_pair_crop(rng, pairs, NOISE_ESTIMATION_SIZE)
    x = scenes.sample_photo_crop(rng, photos, NOISE_ESTIMATION_SIZE, scenes.sample_zoom(rng, kind))
    if kind == "pair":
        x = real_x
    elif kind == "photons" and rng.random() < 0.7:
        x = scenes.draw_cells(rng, len(x)) if rng.random() < 0.5 else x
        x = scenes.simulate_fluorescence(rng, x)
    y = x
    operator = None
    if task == "deblurring":
        kernel = degradations.sample_kernel(rng)
        y = ndimage.convolve(x, kernel[..., None])
        if kind == "photons":  # A microscope's kernel is measured, and its error exceeds the noise.
            kernel = kernel * np.exp(rng.uniform(0, 0.5) * rng.normal(size=kernel.shape))
            kernel /= kernel.sum()
        operator = sj.Blur(kernel)
    if kind == "pair":
        y = y + (real_y - real_x)
    elif kind == "real":
        y = noises.add_real_noise(rng, y, real_y - real_x)
    else:
        low, high = (1, 10) if operator else (3, 25 if kind == "photons" else 14)
        y = noises.NOISE_FUNCTIONS[kind](rng, y, noises.sample_log_uniform(rng, low, high) / 255)
    if kind == "camera" and not operator and rng.random() < 0.5:
        y = noises.compress_jpeg(y, rng.integers(93, 100), 1)
    return Example(x.astype(np.float32), y.astype(np.float32), operator)


def estimate_noise_and_crop(key: Array, example: Example, size: int) -> Example:
    """Estimate the noise model on the whole `example`, and return its central crop."""
    noise = sj.restore(key, example.y, example.operator, data_range=1.0).noise
    x, y = (degradations.crop_center(image, size) for image in (example.x, example.y))
    return Example(x, y, example.operator, noise=noise)


def to_parameters(recipe: sj.Recipe, names: tuple[str, ...]) -> dict[str, Array]:
    """Return the unconstrained parameters of the fields `names` of `recipe`."""
    knots = {name: getattr(recipe, name) for name in names}
    return {k: jnp.log(v) if k in LOG_FIELDS else v / LINEAR_SCALE for k, v in knots.items()}


def to_knots(parameters: dict[str, Array]) -> dict[str, Array]:
    """Return the fields of a recipe for its unconstrained `parameters`."""
    return {k: jnp.exp(v) if k in LOG_FIELDS else LINEAR_SCALE * v for k, v in parameters.items()}


@eqx.filter_value_and_grad
def compute_loss_and_gradient(
    parameters: dict[str, Array],
    recipe: sj.Recipe,
    key: Array,
    example: Example,
    prior: sj.ImagePrior,
) -> Array:
    """Return the negative PSNR of `recipe` with `parameters` on `example`, and its gradient."""
    result = sj.restore(
        key,
        example.y,
        example.operator,
        noise=example.noise,
        noise_std=example.noise_std,
        prior=prior,
        method=dataclasses.replace(recipe, **to_knots(parameters)),
        data_range=1.0,
        shape=example.x.shape,
    )
    estimate = result.x
    if example.is_speckled:  # A constant gain, which is an offset in the logarithm, is ignored.
        estimate += jnp.mean(example.x - estimate)
    return -sj.psnr(estimate, example.x)


def format_recipes(recipes: list[dict]) -> str:
    """Return `recipes` as JSON, with one line for each list of knots."""
    text = re.sub(r"(?<=\[)\n {6}|\n {4}(?=])", "", json.dumps(recipes, indent=2))
    return text.replace("\n" + " " * 6, " ") + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("task", choices=[path.stem for path in RECIPE_DIRECTORY.iterdir()])
    parser.add_argument("--polyu", type=Path, help="real image pairs, to tune for sensor noise")
    parser.add_argument("--method", choices=METHODS, default="auto")
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--rate", type=float, default=0.05, help="the peak learning rate")
    parser.add_argument("--size", type=int, default=96, help="the crop size, a multiple of 12")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    rng = np.random.default_rng(args.seed)
    photos = scenes.read_photos(args.images)
    pairs = real_noise.load_uint8_pairs(args.polyu) if args.polyu else []
    path = RECIPE_DIRECTORY / f"{args.task}.json"
    recipes = json.loads(path.read_text())
    fields = recipes[METHODS.index(args.method)]
    recipe = sj.Recipe(**fields)
    names = LOG_FIELDS + LINEAR_FIELDS
    if args.polyu:  # The fields that white noise also uses must not change.
        names = AREA_FIELDS + names if args.task == "sensor_denoising" else AREA_FIELDS
    parameters = to_parameters(recipe, names)
    rate = optax.cosine_decay_schedule(args.rate, args.updates, 0.05)
    optimizer = optax.chain(optax.zero_nans(), optax.clip_by_global_norm(2), optax.adam(rate, 0.8))
    state = optimizer.init(parameters)
    compute_updates = jax.jit(optimizer.update)
    jitted_loss = eqx.filter_jit(compute_loss_and_gradient)

    for step in trange(args.updates):
        key = jax.random.key(step)
        if args.polyu:
            example = sample_sensor_example(rng, args.task, photos, pairs)
            example = estimate_noise_and_crop(key, example, args.size)
            if example.noise.white_std is not None:
                continue
        else:
            example = sample_example(rng, args.task, photos, args.size)
        # Under `jit`, the parameters of speckle would be traced, which `restore` does not support.
        differentiate = compute_loss_and_gradient if example.is_speckled else jitted_loss
        _, gradient = differentiate(parameters, recipe, key, example, sj.image_prior())
        updates, state = compute_updates(gradient, state)
        parameters = optax.apply_updates(parameters, updates)

    for name, knots in to_knots(parameters).items():
        fields[name] = [float(f"{knot:.3g}") for knot in knots]
    path.write_text(format_recipes(recipes))


if __name__ == "__main__":
    main()
