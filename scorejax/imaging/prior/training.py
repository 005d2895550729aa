"""Training an image prior by denoising score matching, with a resumable checkpoint."""

import dataclasses
import itertools
import re
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpy.typing import ArrayLike as NumpyArrayLike

from scorejax._arrays import Precision
from scorejax._checks import require_instance, require_positive
from scorejax._files import check_writable
from scorejax._loop import make_progress_bar
from scorejax._types import PyTree, StrPath
from scorejax.imaging.prior.denoiser import ImagePrior, image_prior
from scorejax.imaging.prior.networks import AbstractImageNetwork, UNet
from scorejax.imaging.prior.patches import PatchDataset, load_patch_dataset
from scorejax.serialization import codec
from scorejax.serialization.container import compute_digest
from scorejax.serialization.registry import serializable
from scorejax.training.losses import dsm_loss
from scorejax.training.train import train

type _Batch = tuple[np.ndarray, np.ndarray]  # Clean patches, and a noise level for each.

_DEFAULT_LEARNING_RATE = 0.004 / 3
_MAX_LOSS_GROWTH = 2.0  # A run has diverged if the loss of its first batch grows by more.
_STEPS_BETWEEN_REPORTS = 5
_SECONDS_BETWEEN_CHECKPOINTS = 20
_PRETRAINING_FRACTION = 0.55
# As in the embedded prior's training, 80% of the noise levels are `(1 + 6.75 u)^2 / 255` for a
# uniform `u`, which is under 60/255. The others are log-uniform from 1/255 to 1.
_LOW_NOISE_FRACTION = 0.8
_LOW_NOISE_COEFFICIENT = 6.75
# That training's loss weights: a good denoiser's error is about `0.27 sigma (sigma / 0.1)^-0.42`.
_ERROR_COEFFICIENT = 0.27
_ERROR_EXPONENT = -0.42
_ADAM_LAYERS = re.compile("head|tail|embed|film")
_SAVED_ARRAYS = ("weights", "adam_means", "adam_squares", "muon_means")


class _Phase(NamedTuple):
    first_step: int
    num_steps: int
    gradient_step: bool
    batch_size: int
    learning_rate: float


def train_image_prior(
    key: PRNGKeyArray,
    images: StrPath | Iterable[NumpyArrayLike],
    *,
    num_steps: int = 300,
    start: ImagePrior | None = None,
    from_scratch: bool = False,
    batch_size: int = 4,
    patch_size: int = 64,
    learning_rate: float | None = None,
    precision: Precision | None = None,
    data_range: float | None = None,
    checkpoint: StrPath | None = None,
    progress: bool = False,
) -> tuple[ImagePrior, Float[np.ndarray, " num_steps"]]:
    """Fine-tune an image prior on clean images, or train one from scratch.

    This is `train` on `dsm_loss`, with each noise level weighted so that a good denoiser of
    photographs has a loss of about 1. Muon updates the hidden layers and Adam the others, at a
    learning rate that warms up and then decays linearly to zero.

    Args:
        key: The PRNG key for the patches, the noise and any initial weights.
        images: A directory, or a list of `(H, W)` or `(H, W, C)` arrays. All are kept in memory.
        num_steps: The number of updates.
        start: The prior to fine-tune. The default is the embedded one.
        from_scratch: Whether to start from a random `UNet`, or to treat the weights of `start` as
            random. A gradient-step network is then pretrained as a direct denoiser for 55% of the
            steps, which costs far less, at twice the batch size and three times the learning rate.
        batch_size: The number of patches in each step. On an accelerator, use 32.
        patch_size: The side of a patch in pixels. On an accelerator, use 128.
        learning_rate: The peak learning rate. The default is 0.004 / 3.
        precision: As in `ImagePrior.with_precision`. The default is that of `start`.
        data_range: The stored value of white, as in `read_image`.
        checkpoint: A file that stores the state of the run. After an interruption, the same call
            resumes from it, and gives the weights of an uninterrupted run.
        progress: Whether to show a progress bar.

    Returns:
        The trained prior, and the loss at each step.

    Examples:
        >>> network = sj.DRUNet(channels=1, widths=(4, 4, 4, 4), num_blocks=0, key=key)
        >>> start = sj.ImagePrior(network, sigma_range=(0.01, 0.2), gradient_step=False)
        >>> options = {"start": start, "num_steps": 5, "patch_size": 64}
        >>> prior, losses = sj.train_image_prior(key, [np.eye(64)], **options)
        >>> losses.shape
        (5,)
    """
    if learning_rate is None:
        learning_rate = _DEFAULT_LEARNING_RATE
    require_positive("num_steps", num_steps)
    require_positive("batch_size", batch_size)
    require_positive("patch_size", patch_size)
    require_positive("learning_rate", learning_rate)
    if checkpoint is not None:
        check_writable(checkpoint, overwrite=True)
    dataset = load_patch_dataset(images, patch_size, data_range)
    init_key, patch_key, noise_key = jax.random.split(key, 3)
    prior = image_prior() if start is None else start
    require_instance("start", prior, ImagePrior)
    if from_scratch and start is None:
        prior = dataclasses.replace(prior, network=UNet(key=init_key))
    if precision is not None:
        prior = prior.with_precision(precision)
    seed = np.asarray(jax.random.bits(patch_key, (4,), jnp.uint32)).tolist()

    boundary = int(_PRETRAINING_FRACTION * num_steps) if from_scratch and prior.gradient_step else 0
    phases = (
        _Phase(0, boundary, False, 2 * batch_size, 3 * learning_rate),
        _Phase(boundary, num_steps - boundary, prior.gradient_step, batch_size, learning_rate),
    )
    network, losses = _run_phases(noise_key, prior, dataset, seed, phases, checkpoint, progress)

    batch = next(_iterate_batches(dataset, prior, batch_size, seed, 0))
    compute_loss = partial(eqx.filter_jit(_compute_loss), prior.sigma_range, prior.gradient_step)
    initial_loss = float(compute_loss(prior.network, batch, noise_key))
    final_loss = float(compute_loss(network, batch, noise_key))
    if not final_loss <= _MAX_LOSS_GROWTH * initial_loss:
        if checkpoint is not None:
            Path(checkpoint).unlink(missing_ok=True)
        raise FloatingPointError(
            f"Training diverged: the loss of the first batch rose from {initial_loss:.3g} to "
            f"{final_loss:.3g}. Lower learning_rate."
        )
    return dataclasses.replace(prior, network=network), losses


def _run_phases(
    key: PRNGKeyArray,
    prior: ImagePrior,
    dataset: PatchDataset,
    seed: list[int],
    phases: tuple[_Phase, _Phase],
    checkpoint: StrPath | None,
    progress: bool,
) -> tuple[AbstractImageNetwork, np.ndarray]:
    """Train the network of `prior`, resuming from any `checkpoint`. Return it and the losses."""
    network = prior.network
    state = _init_optimizer(eqx.filter(network, eqx.is_inexact_array))
    losses = np.zeros(0, np.float32)
    fingerprint = _compute_fingerprint(network, dataset, seed, phases)
    if checkpoint is not None and Path(checkpoint).exists():
        network, state, losses = load_run(checkpoint, fingerprint, network, state)

    num_steps = sum(phase.num_steps for phase in phases)
    saved_at = time.monotonic()
    with make_progress_bar(progress and "Training", total=num_steps, initial=len(losses)) as bar:
        while len(losses) < num_steps:
            step = len(losses)
            phase = phases[0] if step < phases[1].first_step else phases[1]
            network, history = train(
                key,
                network,
                eqx.Partial(_compute_loss, prior.sigma_range, phase.gradient_step),
                _make_optimizer(phase),
                _iterate_batches(dataset, prior, phase.batch_size, seed, step),
                num_steps=min(_STEPS_BETWEEN_REPORTS, phase.first_step + phase.num_steps - step),
                optimizer_state=None if step == phase.first_step else state,
                start_step=step,
            )
            if not np.isfinite(np.asarray(history.losses)).any():
                raise FloatingPointError(f"Training diverged by step {step}. Lower learning_rate.")
            state = history.optimizer_state
            losses = np.append(losses, history.losses)
            bar.set_postfix(loss=f"{np.nanmean(losses[-50:]):.3f}", refresh=False)
            bar.update(len(history.losses))
            is_due = time.monotonic() - saved_at >= _SECONDS_BETWEEN_CHECKPOINTS
            if checkpoint is not None and is_due:
                save_run(checkpoint, fingerprint, network, state, losses)
                saved_at = time.monotonic()
    return network, losses


def _iterate_batches(
    dataset: PatchDataset, prior: ImagePrior, size: int, seed: list[int], first_step: int
) -> Iterator[_Batch]:
    """Yield the batches from `first_step` on. Each depends only on `seed` and its step."""
    for step in itertools.count(first_step):
        rng = np.random.default_rng([*seed, step])
        u = rng.random(size)
        is_low = rng.random(size) < _LOW_NOISE_FRACTION
        sigma = np.where(is_low, (1 + _LOW_NOISE_COEFFICIENT * u) ** 2, 255**u) / 255
        clean = dataset.sample_batch(rng, size, prior.network.channels)
        yield clean, sigma.clip(*prior.sigma_range).astype(np.float32)


def _compute_loss(
    sigma_range: tuple[float, float],
    gradient_step: bool,
    network: AbstractImageNetwork,
    batch: _Batch,
    key: PRNGKeyArray,
) -> Array:
    clean, sigma = batch
    prior = ImagePrior(network, sigma_range=sigma_range, gradient_step=gradient_step)
    typical_error = _ERROR_COEFFICIENT * sigma * (sigma / 0.1) ** _ERROR_EXPONENT
    weights = (sigma**2 / typical_error) ** 2 / clean[0].size
    return dsm_loss(prior, clean, key, sigma, antithetic=False, weights=weights)


def _make_optimizer(phase: _Phase) -> optax.GradientTransformation:
    """Return the optimizer as a pytree, so that a new rate or length compiles nothing."""
    settings = np.asarray(phase.learning_rate, np.float32), np.asarray(phase.num_steps, np.float32)
    return optax.GradientTransformation(_init_optimizer, eqx.Partial(_update_optimizer, *settings))


def _init_optimizer(params: PyTree) -> optax.OptState:
    return _build_muon_adam(0.0, 1.0).init(params)


def _update_optimizer(
    learning_rate: Array, num_steps: Array, gradients: PyTree, state: optax.OptState, params: PyTree
) -> tuple[PyTree, optax.OptState]:
    return _build_muon_adam(learning_rate, num_steps).update(gradients, state, params)


def _build_muon_adam(
    learning_rate: ArrayLike, num_steps: ArrayLike
) -> optax.GradientTransformation:
    def schedule(count: ArrayLike) -> Array:
        step = jnp.asarray(count, jnp.float32)
        warm_up = (step + 1) / jnp.minimum(200, num_steps / 10)
        return jnp.minimum(1, warm_up) * learning_rate * (1 - step / num_steps)

    def get_label(path: jax.tree_util.KeyPath, weight: Array) -> str:
        uses_adam = weight.ndim < 2 or _ADAM_LAYERS.search(jax.tree_util.keystr(path))
        return "adam" if uses_adam else "muon"

    def get_axes(weight: Array) -> optax.contrib.MuonDimensionNumbers:
        # A convolution has four axes. Any leading axes stack several convolutions.
        inputs = tuple(range(max(weight.ndim - 4, 0), weight.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(inputs, weight.ndim - 1)

    muon = optax.contrib.scale_by_muon(weight_dimension_numbers=partial(jax.tree.map, get_axes))
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.partition(
            {
                "muon": optax.chain(muon, optax.add_decayed_weights(0.02)),
                "adam": optax.chain(optax.scale_by_adam(0.9, 0.99), optax.scale(0.2)),
            },
            partial(jax.tree.map_with_path, get_label),
        ),
        optax.scale_by_learning_rate(schedule),
    )


@serializable("training_run", "fingerprint", *_SAVED_ARRAYS, count="", losses="N")
class TrainingRun(eqx.Module):
    """A checkpoint: a network's weights, the optimizer's moments and step count, and the losses."""

    fingerprint: str
    count: Array
    losses: np.ndarray
    weights: tuple[Array, ...]
    adam_means: tuple[Array, ...]
    adam_squares: tuple[Array, ...]
    muon_means: tuple[Array, ...]


def _compute_fingerprint(
    network: AbstractImageNetwork, dataset: PatchDataset, seed: list[int], phases: Iterable[_Phase]
) -> str:
    """Return the digest of a run's inputs. The hashed text is part of the saved format."""
    template = (
        "_Phase(first_step={!r}, num_steps={!r}, gradient_step={!r}, batch_size={!r}, "
        "learning_rate={!r})"
    )
    formatted_phases = ", ".join(template.format(*phase) for phase in phases)
    text = f"({seed}, ({formatted_phases}), {dataset.patch_size!r})"
    weights = jax.tree.leaves(eqx.filter(network, eqx.is_array_like))
    return compute_digest(text, [*dataset.images, *weights])


def save_run(
    path: StrPath,
    fingerprint: str,
    network: AbstractImageNetwork,
    state: optax.OptState,
    losses: np.ndarray,
) -> None:
    """Write `network`, the optimizer's `state` and `losses` to `path`, as a `TrainingRun`."""
    count = optax.tree.get(state, "MuonState").count
    arrays = _get_saved_leaves(eqx.filter(network, eqx.is_inexact_array), state)
    codec.write_object(path, TrainingRun(fingerprint, count, losses, *arrays))


def load_run(
    path: StrPath, fingerprint: str, network: AbstractImageNetwork, state: optax.OptState
) -> tuple[AbstractImageNetwork, optax.OptState, np.ndarray]:
    """Return `network` and `state` with the arrays that are saved at `path`, and the losses."""
    run = codec.read_object(path)
    if getattr(run, "fingerprint", None) != fingerprint:
        raise ValueError(
            f"{path} is from a run with other images or settings. "
            "Repeat those to resume it, or delete it to start again."
        )
    params, static = eqx.partition(network, eqx.is_inexact_array)
    # Each array is located by its leaf index, whatever else Optax stores in the state.
    leaves, structure = jax.tree.flatten((params, state))
    index_groups = _get_saved_leaves(*jax.tree.unflatten(structure, range(len(leaves))))
    for name, indices in zip(_SAVED_ARRAYS, index_groups, strict=True):
        for index, array in zip(indices, getattr(run, name), strict=True):
            leaves[index] = array
    params, state = jax.tree.unflatten(structure, leaves)
    return eqx.combine(params, static), optax.tree.set(state, count=run.count), run.losses


def _get_saved_leaves(params: PyTree, state: optax.OptState) -> list[tuple[PyTree, ...]]:
    """Return the leaves for each name in `_SAVED_ARRAYS`."""
    adam = optax.tree.get(state, "ScaleByAdamState")
    muon = optax.tree.get(state, "MuonState")
    return [tuple(jax.tree.leaves(tree)) for tree in (params, adam.mu, adam.nu, muon.mu)]
