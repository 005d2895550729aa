"""The speed of `restore` against DeepInverse, whose networks have random weights here.

Run it without a persistent compilation cache, which would shorten the first calls.
"""

from collections.abc import Callable, Iterator
from functools import partial

import deepinv
import jax
import numpy as np
import torch
from skimage import data

import scorejax as sj
from benchmarks.simulation import degradations
from benchmarks.timing import measure_best_time, measure_first_and_best_time

NOISE_STD = 10 / 255
PAPER_STEPS = 1500
ACCELERATOR_BATCH_SIZE = 16
ACCELERATOR_STEPS = 100
KEY = jax.random.key(0)
DPIR = "DeepInverse's DPIR"

# The name of a job, that of its baseline, and the seconds that each takes.
type Row = tuple[str, str, float, float]


def time_jobs() -> Iterator[Row]:
    """Yield the timing of each job."""
    rng = np.random.default_rng(0)
    x = data.coffee()[:321, :481] / np.float32(255)
    blur = sj.Blur(degradations.sample_motion_kernel(rng), "circular")
    y = degradations.add_noise(rng, blur(x), NOISE_STD)
    restore = partial(sj.restore, KEY, y, noise_std=NOISE_STD)
    first_seconds, seconds = measure_first_and_best_time(partial(restore, blur))

    tensor = torch.tensor(y).permute(2, 0, 1)[None]
    kernel = torch.tensor(np.asarray(blur.kernel))[None, None]
    physics = deepinv.physics.BlurFFT(tensor.shape[1:], kernel, device=tensor.device)
    drunet = deepinv.models.DRUNet(pretrained=None, device=tensor.device).eval()
    dpir = deepinv.optim.DPIR(NOISE_STD, drunet, device=tensor.device)
    dpir = torch.no_grad()(partial(dpir, physics=physics))
    dpir_first_seconds, dpir_seconds = measure_first_and_best_time(partial(dpir, tensor))
    yield "Deblur 481x321", DPIR, seconds, dpir_seconds
    yield "Deblur, first call", DPIR, first_seconds, dpir_first_seconds

    jitted = jax.jit(partial(deblur, blur))
    first_seconds, seconds = measure_first_and_best_time(partial(jitted, sj.image_prior(), y))
    yield "Deblur under `jit`", DPIR, seconds, dpir_seconds
    yield "Deblur under `jit`, first call", DPIR, first_seconds, dpir_first_seconds
    yield "Open boundary", DPIR, measure_warm_time(restore, sj.Blur(blur.kernel)), dpir_seconds
    yield "Noise estimated", DPIR, measure_warm_time(sj.restore, KEY, y, blur), dpir_seconds

    gs_drunet = deepinv.models.GSDRUNet(pretrained=None, device=tensor.device).eval()
    call_seconds = measure_best_time(partial(gs_drunet, tensor, NOISE_STD), 1)
    snore_seconds = measure_best_time(partial(restore, blur, method="snore"), 1)
    baseline = f"{PAPER_STEPS} times one GS-DRUNet call"
    yield 'Deblur 481x321, `method="snore"`', baseline, snore_seconds, PAPER_STEPS * call_seconds
    if tensor.is_cuda:
        batch_seconds = measure_warm_time(dpir, tensor.repeat(ACCELERATOR_BATCH_SIZE, 1, 1, 1))
        yield from time_precisions(blur, y, dpir_seconds, batch_seconds, call_seconds)


def time_precisions(
    blur: sj.Blur, y: np.ndarray, dpir_seconds: float, batch_seconds: float, call_seconds: float
) -> Iterator[Row]:
    """Yield the accelerator's timings at each precision. PyTorch's convolutions default to TF32."""
    y, batch = jax.device_put((y, np.stack([y] * ACCELERATOR_BATCH_SIZE)))
    likelihood = sj.GaussianLikelihood(y, blur, NOISE_STD)
    schedule = sj.Schedule(NOISE_STD, 0.5, NOISE_STD**2, num_steps=ACCELERATOR_STEPS)
    deblur_image = jax.jit(partial(deblur, blur))
    deblur_batch = jax.jit(jax.vmap(partial(deblur, blur), (None, 0)))
    for precision in ("float32", "tensorfloat32", "bfloat16"):
        prior = sj.image_prior().with_precision(precision)
        seconds = measure_warm_time(deblur_image, prior, y)
        yield f"Deblur under `jit`, {precision}", DPIR, seconds, dpir_seconds
        seconds = measure_warm_time(deblur_batch, prior, batch)
        yield f"{ACCELERATOR_BATCH_SIZE} under `vmap`, {precision}", DPIR, seconds, batch_seconds
        seconds = measure_warm_time(
            partial(sj.snore, prox=True), KEY, prior, likelihood, y, schedule
        )
        step_seconds = seconds / ACCELERATOR_STEPS
        yield f"A step of SNORE Prox, {precision}", "one GS-DRUNet call", step_seconds, call_seconds


def deblur(blur: sj.Blur, prior: sj.ImagePrior, y: jax.Array) -> jax.Array:
    return sj.restore(KEY, y, blur, noise_std=NOISE_STD, data_range=1.0, prior=prior).x


def measure_warm_time(function: Callable[..., object], *arguments: object) -> float:
    """Return the minimum time of two calls, after one that compiles."""
    return measure_best_time(partial(function, *arguments), 2)
