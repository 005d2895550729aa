"""The conversion of PyTorch checkpoints of DRUNet and GS-DRUNet, the SNORE paper's denoiser."""

import math
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from scorejax._types import StrPath
from scorejax.imaging.prior.denoiser import ImagePrior
from scorejax.imaging.prior.networks import Activation, DRUNet
from scorejax.serialization.templates import check_leaf_shapes

_GRADIENT_STEP_PREFIX = "student_grad.model."
_LEVELS = (1, 2, 3)
_INVALID_CHECKPOINT = "checkpoint is not a DRUNet or GS-DRUNet"


def convert_drunet(
    checkpoint: StrPath | Mapping[str, Any],
    *,
    activation: Activation | None = None,
    max_sigma: float = 50 / 255,
) -> ImagePrior:
    """Convert a PyTorch DRUNet or GS-DRUNet to a prior. Once saved, it no longer needs PyTorch.

    The names of the tensors determine which of the two it is, and their shapes determine its size.
    A missing or unexpected tensor raises `ValueError`.

    Args:
        checkpoint: A state dictionary, or a file to read with `torch.load(weights_only=True)`.
        activation: The nonlinearity, which a checkpoint does not record. The default is that of the
            published weights: ReLU for DRUNet and ELU for GS-DRUNet. Prox-DRUNet has `"softplus"`.
        max_sigma: The highest noise level that the network was trained on.
    """
    if not 1 / 255 < max_sigma < math.inf:
        raise ValueError(f"max_sigma must be finite and over 1/255, but is {max_sigma}.")
    is_path = isinstance(checkpoint, str | os.PathLike)
    state = _extract_state_dict(_load_with_torch(checkpoint) if is_path else checkpoint)
    gradient_step = any(name.startswith(_GRADIENT_STEP_PREFIX) for name in state)
    tensors = {
        name.removeprefix(_GRADIENT_STEP_PREFIX).removesuffix(".weight"): tensor
        for name, tensor in state.items()
    }
    network = _build_network(tensors, activation or ("elu" if gradient_step else "relu"))
    return ImagePrior(network, sigma_range=(1 / 255, max_sigma), gradient_step=gradient_step)


def _load_with_torch(path: StrPath) -> Any:
    Path(path).open("rb").close()  # Python's own errors name the file and the cause.
    try:
        import torch  # ty: ignore[import-not-found]
    except ImportError:
        raise ImportError("Reading a checkpoint needs PyTorch: install scorejax[torch].") from None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError:
        raise ValueError(
            f"{path} is corrupt, is not a PyTorch checkpoint, or contains objects other than "
            "tensors, which are unsafe to load. If you trust it, save only its `state_dict` from "
            "PyTorch."
        ) from None


def _extract_state_dict(checkpoint: Any) -> dict[str, Any]:
    """Return the tensors of `checkpoint` by name. The result is empty if it is not a mapping."""
    for container in ("state_dict", "ema"):
        if isinstance(checkpoint, Mapping) and container in checkpoint:
            checkpoint = checkpoint[container]
    if not isinstance(checkpoint, Mapping):
        return {}
    return {str(name): tensor for name, tensor in checkpoint.items()}


def _build_network(tensors: dict[str, Any], activation: Activation) -> DRUNet:
    """Return the `DRUNet` with the weights `tensors`, after validating their names and shapes."""
    num_blocks = sum(name.startswith("m_body.") for name in tensors) // 2
    downs = [f"m_down{level}.{num_blocks}" for level in _LEVELS]
    for name in ("m_tail", *downs):
        if np.ndim(tensors.get(name, 0)) != 4:
            raise ValueError(f"{_INVALID_CHECKPOINT}: it has no convolution {name}.")
    channels, first_width = np.shape(tensors["m_tail"])[:2]
    widths = (first_width, *(len(tensors[name]) for name in downs))
    key = jax.random.key(0)
    template = eqx.filter_eval_shape(DRUNet, channels, widths, num_blocks, activation, key=key)

    leaves, structure = jax.tree.flatten(template)
    permutations = _get_permutations(num_blocks)
    expected = {
        name: np.broadcast_to(0, leaf.shape).transpose(*np.argsort(axes))
        for (name, axes), leaf in zip(permutations.items(), leaves, strict=True)
    }
    check_leaf_shapes(tensors, expected, _INVALID_CHECKPOINT)
    weights = [
        jnp.asarray(np.asarray(tensors[name], np.float32).transpose(axes))
        for name, axes in permutations.items()
    ]
    return jax.tree.unflatten(structure, weights)


def _get_permutations(num_blocks: int) -> dict[str, tuple[int, ...]]:
    """Return PyTorch's name for each leaf of `DRUNet` in order, with the axes that convert it."""

    def get_stage_names(prefix: str, first: int = 0) -> list[str]:
        return [f"{prefix}.{first + i}.res.{j}" for i in range(num_blocks) for j in (0, 2)]

    ups = [f"m_up{level}.0" for level in _LEVELS]
    names = [
        "m_head",
        *(name for level in _LEVELS for name in get_stage_names(f"m_down{level}")),
        *(f"m_down{level}.{num_blocks}" for level in _LEVELS),
        *get_stage_names("m_body"),
        *ups,
        *(name for level in _LEVELS for name in get_stage_names(f"m_up{level}", first=1)),
        "m_tail",
    ]
    # PyTorch stores a transposed convolution as (in, out, h, w), and others as (out, in, h, w).
    return {name: (0, 2, 3, 1) if name in ups else (2, 3, 1, 0) for name in names}
