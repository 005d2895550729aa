"""The denoising networks that an `ImagePrior` wraps: their interface, `UNet` and `DRUNet`."""

import abc
import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import ClassVar, Literal, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from scorejax._arrays import Precision, matmul, replace_fields
from scorejax._checks import require_choice
from scorejax.imaging.prior.convolution import (
    convolve,
    pixel_shuffle,
    pixel_unshuffle,
    pointwise_convolve,
)
from scorejax.networks.layers import exact_gelu
from scorejax.serialization.registry import serializable

Activation = Literal["relu", "elu", "softplus"]
# The two convolution weights of each residual block at one resolution of a `DRUNet`.
Stage = tuple[tuple[Array, Array], ...]

_ACTIVATIONS = {"relu": jax.nn.relu, "elu": jax.nn.elu, "softplus": jax.nn.softplus}
_UNET_STAGE_LEVELS = {"enc0": 0, "enc1": 1, "mid": 2, "dec1": 1, "dec0": 0}
_UNET_BLOCKS_PER_STAGE = 2
_UNET_EMBEDDING_SIZE = 32


class AbstractImageNetwork(eqx.Module):
    """A convolutional network `N(x, sigma)` on images with values in [0, 1].

    Attributes:
        channels: 1 for a grayscale network, and 3 for a color one.
        multiple: The number that must divide the height and the width of an input.
        halo: The pixels of context that a tile needs on each side, a multiple of `multiple`.
    """

    channels: eqx.AbstractVar[int]
    multiple: eqx.AbstractVar[int]
    halo: eqx.AbstractVar[int]

    @abc.abstractmethod
    def residual(
        self,
        x: Float[Array, "height width channels"],
        sigma: Float[Array, ""],
        grey: Bool[Array, ""],
    ) -> Float[Array, "height width channels"]:
        """Return `x - N(x, sigma)`. `grey` is true if `x` is grayscale, with equal channels."""

    def with_precision(self, precision: Precision) -> Self:
        """Return the network with products that may round to `precision`. By default none does."""
        return self


@serializable("unet", "weights")
class UNet(AbstractImageNetwork):
    """A three-level GELU U-Net, conditioned on the noise level and on whether `x` is grayscale.

    The conditioning is by FiLM (Perez et al., 2018). This is the network of `image_prior()`.

    Args:
        widths: The number of channels at 1/2, 1/4 and 1/8 of the resolution.
        key: The PRNG key for the initial weights.

    Attributes:
        weights: The arrays by name. Those of a stage's two residual blocks are stacked.
    """

    weights: dict[str, Array]
    precision: Precision = eqx.field(static=True, default="float32")

    channels: ClassVar[int] = 3
    multiple: ClassVar[int] = 8
    halo: ClassVar[int] = 64

    def __init__(self, widths: tuple[int, int, int] = (64, 128, 192), *, key: PRNGKeyArray) -> None:
        keys = iter(jax.random.split(key, 8 + len(_UNET_STAGE_LEVELS)))

        def init_weight(*shape: int, fan_in: int, gain: float = 1.0) -> Array:
            return jax.random.normal(next(keys), shape) * (gain / math.sqrt(fan_in))

        c0, c1, c2 = widths
        weights = {
            "embed.w": init_weight(2, _UNET_EMBEDDING_SIZE, fan_in=2),
            "embed.b": init_weight(_UNET_EMBEDDING_SIZE, fan_in=1),
            "head": init_weight(3, 3, 12, c0, fan_in=9 * 12),
            "down0": init_weight(4 * c0, c1, fan_in=4 * c0),
            "down1": init_weight(4 * c1, c2, fan_in=4 * c1),
            "up1": init_weight(c2, 4 * c1, fan_in=c2, gain=0.5),
            "up0": init_weight(c1, 4 * c0, fan_in=c1, gain=0.5),
            "tail": init_weight(3, 3, c0, 12, fan_in=9 * c0, gain=0.1),
        }
        num_blocks = _UNET_BLOCKS_PER_STAGE
        for stage, level in _UNET_STAGE_LEVELS.items():
            width = widths[level]
            convolutions = init_weight(num_blocks, 2, 3, 3, width, width, fan_in=9 * width)
            weights[f"{stage}.conv"] = convolutions.at[:, 1].multiply(0.3)
            weights[f"{stage}.film.w"] = jnp.zeros((num_blocks, _UNET_EMBEDDING_SIZE, 2 * width))
            weights[f"{stage}.film.b"] = jnp.zeros((num_blocks, 2 * width))
        self.weights = weights
        self.precision = "float32"

    def with_weights(self, weights: Mapping[str, Array]) -> Self:
        """Return a copy in which the arrays that `weights` names are replaced."""
        return replace_fields(self, weights={**self.weights, **weights})

    def with_precision(self, precision: Precision) -> Self:
        return replace_fields(self, precision=precision)

    def residual(self, x: Array, sigma: Array, grey: Array) -> Array:
        weights = {name: weight.astype(x.dtype) for name, weight in self.weights.items()}
        condition = jnp.stack([jnp.log(sigma / 0.06), grey.astype(x.dtype)])
        embedding = exact_gelu(matmul(condition, weights["embed.w"]) + weights["embed.b"])

        def apply_stage(name: str, h: Array) -> Array:
            films = matmul(embedding, weights[f"{name}.film.w"]) + weights[f"{name}.film.b"]
            for convolutions, film in zip(weights[f"{name}.conv"], films, strict=True):
                h = _apply_film_block(self.precision, h, convolutions, film)
            return h

        def downsample(name: str, h: Array) -> Array:
            return pointwise_convolve(pixel_unshuffle(h), weights[name], self.precision)

        def upsample(name: str, h: Array) -> Array:
            return pixel_shuffle(pointwise_convolve(h, weights[name], self.precision))

        h = (x - 0.5) * lax.rsqrt(sigma**2 + 0.01)
        h = h.astype(jnp.bfloat16 if self.precision == "bfloat16" else x.dtype)
        fine = apply_stage("enc0", convolve(pixel_unshuffle(h), weights["head"], self.precision))
        coarse = apply_stage("enc1", downsample("down0", fine))
        h = apply_stage("mid", downsample("down1", coarse))
        h = apply_stage("dec1", coarse + upsample("up1", h))
        h = apply_stage("dec0", fine + upsample("up0", h))
        noise = pixel_shuffle(convolve(h, weights["tail"], self.precision)).astype(x.dtype)
        return sigma * jnp.where(grey, noise.mean(-1, keepdims=True), noise)


@partial(jax.jit, static_argnums=0)  # With `jit`, it is traced only once for each resolution.
def _apply_film_block(precision: Precision, h: Array, convolutions: Array, film: Array) -> Array:
    scale, shift = jnp.split(film[None, None], 2, axis=-1)
    hidden = convolve(h, convolutions[0], precision).astype(film.dtype)
    hidden = exact_gelu(hidden * (1 + scale) + shift)
    return h + convolve(hidden.astype(h.dtype), convolutions[1], precision)


@serializable(
    "drunet", "head", "encoders", "downs", "body", "ups", "decoders", "tail", "activation"
)
class DRUNet(AbstractImageNetwork):
    """The residual U-Net of Zhang et al. (2021), which takes the noise level as an extra channel.

    With `num_blocks=2` and `activation="elu"`, it is the network inside the gradient-step denoiser
    GS-DRUNet of Hurault et al. (2022). Wrap it in `ImagePrior`, or see `convert_drunet`.

    Args:
        channels: 3 for color, or 1 for grayscale.
        widths: The number of features at each of the four resolutions.
        num_blocks: The number of residual blocks in each stage.
        activation: The nonlinearity inside a block.
        key: The PRNG key for the initial weights.
    """

    head: Array
    encoders: tuple[Stage, ...]
    downs: tuple[Array, ...]
    body: Stage
    ups: tuple[Array, ...]
    decoders: tuple[Stage, ...]
    tail: Array
    activation: Activation = eqx.field(static=True)
    precision: Precision = eqx.field(static=True, default="float32")

    multiple: ClassVar[int] = 8
    halo: ClassVar[int] = 64

    def __init__(
        self,
        channels: int = 3,
        widths: Sequence[int] = (64, 128, 256, 512),
        num_blocks: int = 4,
        activation: Activation = "relu",
        *,
        key: PRNGKeyArray,
    ) -> None:
        require_choice("activation", activation, *_ACTIVATIONS)
        require_choice("channels", channels, 1, 3)
        if len(widths) != 4:
            raise ValueError(f"widths must have 4 entries, but is {widths}.")
        keys = (jax.random.fold_in(key, i) for i in itertools.count())

        def init_weight(*shape: int) -> Array:
            return jax.random.normal(next(keys), shape) / math.sqrt(3 * math.prod(shape[:-1]))

        def init_stage(width: int) -> Stage:
            shape = (3, 3, width, width)
            return tuple((init_weight(*shape), init_weight(*shape)) for _ in range(num_blocks))

        levels = list(itertools.pairwise(widths))
        self.head = init_weight(3, 3, channels + 1, widths[0])
        self.encoders = tuple(init_stage(fine) for fine, _ in levels)
        self.downs = tuple(init_weight(2, 2, fine, coarse) for fine, coarse in levels)
        self.body = init_stage(widths[-1])
        self.ups = tuple(init_weight(coarse, 2, 2, fine) for fine, coarse in levels)
        self.decoders = tuple(init_stage(fine) for fine, _ in levels)
        self.tail = init_weight(3, 3, widths[0], channels)
        self.activation = activation
        self.precision = "float32"

    @property
    def channels(self) -> int:
        return self.tail.shape[-1]

    def with_precision(self, precision: Precision) -> Self:
        # The network predicts the image and not the noise, and bfloat16 would round it to 8 bits.
        return replace_fields(self, precision=precision.replace("bfloat16", "tensorfloat32"))

    def residual(self, x: Array, sigma: Array, grey: Array) -> Array:
        precision = self.precision
        activation = _ACTIVATIONS[self.activation]

        def apply_stage(stage: Stage, h: Array) -> Array:
            for first, second in stage:
                h = h + convolve(activation(convolve(h, first, precision)), second, precision)
            return h

        # The channels of a grayscale image share their noise, so averaging does not reduce it.
        sigma = jnp.where(grey, math.sqrt(self.channels) * sigma, sigma)
        h = convolve(jnp.dstack([x, jnp.full(x.shape[:2], sigma, x.dtype)]), self.head, precision)
        skips = [h]
        for stage, down in zip(self.encoders, self.downs, strict=True):
            h = pixel_unshuffle(apply_stage(stage, h))
            h = pointwise_convolve(h, down.reshape(-1, down.shape[-1]), precision)
            skips.append(h)
        h = apply_stage(self.body, h)
        for up, stage in zip(self.ups[::-1], self.decoders[::-1], strict=True):
            h = pointwise_convolve(h + skips.pop(), up.reshape(len(up), -1), precision)
            h = apply_stage(stage, pixel_shuffle(h))
        return x - convolve(h + skips.pop(), self.tail, precision)
