"""The image prior that a denoising network defines, and the embedded instance of it."""

import dataclasses
import functools
from importlib import resources
from typing import ClassVar, Self, get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import Precision, forward_attribute, to_device
from scorejax._checks import require_choice, require_within
from scorejax._tracing import is_traced
from scorejax.imaging.pixels import check_image_shape, has_equal_channels
from scorejax.imaging.prior.adapters import PrincipalChannelPrior, SlicedPrior
from scorejax.imaging.prior.networks import AbstractImageNetwork
from scorejax.imaging.tiling import sum_over_tiles
from scorejax.inverse.operators.base import Margins
from scorejax.priors.base import AbstractPrior
from scorejax.priors.image import AbstractImagePrior
from scorejax.serialization import codec
from scorejax.serialization.registry import serializable

# This is well beyond [0, 1] plus noise of standard deviation 1.
MAX_PIXEL_MAGNITUDE = 10.0


@serializable("image_prior", "network", "sigma_range", "gradient_step", "tile_size")
class ImagePrior(AbstractImagePrior):
    """A prior on `(H, W)` and `(H, W, C)` images of any size, with values in [0, 1].

    A gradient-step network `N` (Hurault et al., 2022) defines the energy
    `g = |x - N(x, sigma)|^2 / 2`, the denoiser `x - grad g` and the log density `-g / sigma^2`. Any
    other network is itself the denoiser.

    An image with one channel is grayscale. `score`, `denoise` and `log_density` also treat three
    equal channels as grayscale. Algorithms always treat three channels as color, so that the prior
    cannot change during a run. With any other number, each channel is a separate grayscale image.

    Attributes:
        network: The network `N`.
        sigma_range: The lowest and highest noise level that `network` was trained on.
        gradient_step: Whether `network` was trained in gradient-step form.
        tile_size: Images with a longer side are processed in overlapping tiles, to bound memory.
    """

    network: AbstractImageNetwork
    sigma_range: tuple[float, float] = eqx.field(static=True, kw_only=True)
    gradient_step: bool = eqx.field(static=True, kw_only=True, default=True)
    tile_size: int = eqx.field(static=True, kw_only=True, default=768)

    shape: ClassVar[None] = None
    has_log_density = forward_attribute("gradient_step")
    is_mirror_symmetric = True
    is_local = True

    def __check_init__(self) -> None:
        if not 0 < self.sigma_range[0] <= self.sigma_range[1]:
            raise ValueError(f"sigma_range must be positive and ascending, not {self.sigma_range}.")
        require_within("tile_size", self.tile_size, 3 * self.network.halo)

    def with_precision(self, precision: Precision) -> Self:
        """Return the prior with faster, less precise products in its network. It is not saved.

        Args:
            precision: `"float32"`, the default; `"tensorfloat32"`, which rounds only on an
                accelerator; or `"bfloat16"`, which rounds on any device.
        """
        require_choice("precision", precision, *get_args(Precision))
        return dataclasses.replace(self, network=self.network.with_precision(precision))

    def for_volumes(self, margins: Margins) -> AbstractPrior:
        return SlicedPrior(self, self.network.channels, margins)

    def for_channels(self, image: ArrayLike) -> AbstractPrior:
        return PrincipalChannelPrior.from_image(self, self.check_point(image))

    def score(
        self, x: Float[ArrayLike, "height width *channels"], sigma: ArrayLike | None = None
    ) -> Float[Array, "height width *channels"]:
        x = self.check_point(x)
        return _compute_score(self, x, self.check_sigma(sigma, x.dtype), None)

    def denoise(
        self, x: Float[ArrayLike, "height width *channels"], sigma: ArrayLike | None = None
    ) -> Float[Array, "height width *channels"]:
        x = self.check_point(x)
        return x + self.check_sigma(sigma, x.dtype) ** 2 * self.score(x, sigma)

    def log_density(
        self, x: Float[ArrayLike, "height width *channels"], sigma: ArrayLike | None = None
    ) -> Float[Array, ""]:
        x = self.check_point(x)
        return self.unchecked_log_density(x, self.check_sigma(sigma, x.dtype), None)

    def check_point(self, x: ArrayLike) -> Array:
        x = super().check_point(x)
        check_image_shape("x", x.shape, any_channels=True)
        if x.shape[2:] == (3,) and self.network.channels == 1:
            raise ValueError(f"This prior is for grayscale images, but x has shape {x.shape}.")
        if is_traced(x):
            return x
        magnitude = np.abs(x).max()
        if not magnitude <= MAX_PIXEL_MAGNITUDE:
            raise ValueError(
                f"x must have finite values on the scale 0 to 1, but contains {magnitude:g}. "
                "Divide an 8-bit image, and sigma, by 255."
            )
        return x

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return _compute_score(self, x, sigma, False)

    def unchecked_log_density(self, x: Array, sigma: Array, grey: bool | None = False) -> Array:
        if not self.gradient_step:
            return super().unchecked_log_density(x, sigma)
        return _compute_log_density(self, x, sigma, grey)

    def log_density_and_score(
        self, x: Array, sigma: Array, as_grey: bool | None = False
    ) -> tuple[Array, Array]:
        """Return the log density and the score at `x`, without validating the arguments.

        `as_grey` is whether three channels are grayscale. With `None`, they are if they are equal.
        """
        if x.shape[2:] not in ((), (1,), (3,)):
            evaluate = functools.partial(self.log_density_and_score, sigma=sigma)
            log_densities, scores = jax.lax.map(evaluate, jnp.moveaxis(x, 2, 0))
            return log_densities.sum(), jnp.moveaxis(scores, 0, 2)
        network = self.network
        height, width = x.shape[:2]
        image = x.reshape(height, width, -1)
        channels = image.shape[2]
        is_grayscale = jnp.asarray(
            has_equal_channels(image) if as_grey is None else as_grey or channels == 1
        )

        def to_network_input(image: Array) -> Array:
            image = jnp.where(is_grayscale, image.mean(-1, keepdims=True), image)
            image = jnp.broadcast_to(image, (height, width, network.channels))
            padding = (0, -height % network.multiple), (0, -width % network.multiple), (0, 0)
            return jnp.pad(image, padding, "symmetric")

        def compute_energy_and_residual(tile: Array, mask: Array) -> tuple[Array, Array]:
            residual = jnp.where(mask, network.residual(tile, sigma, is_grayscale), 0)
            return jnp.sum(residual**2) / 2, residual

        def compute_energy_and_noise(tile: Array, mask: Array) -> tuple[Array, Array]:
            if not self.gradient_step:
                return compute_energy_and_residual(tile, mask)
            return jax.value_and_grad(lambda t: compute_energy_and_residual(t, mask)[0])(tile)

        padded, vjp = jax.vjp(to_network_input, image)
        tiling = self.tile_size, network.halo, network.multiple
        energy, noise = sum_over_tiles(compute_energy_and_noise, padded, (height, width), *tiling)
        scale = -channels / network.channels / sigma**2
        return scale * energy, scale * vjp(noise)[0].reshape(x.shape)


# The compiler removes the computation of whichever result is unused.
_compute_log_density = eqx.filter_jit(lambda prior, *args: prior.log_density_and_score(*args)[0])
_compute_score = eqx.filter_jit(lambda prior, *args: prior.log_density_and_score(*args)[1])


@functools.cache
def image_prior() -> ImagePrior:
    """Return the embedded prior on photographs, for `sigma` from 1/255 to 1.

    It is a gradient-step `UNet` with 3.15 million parameters, so it has a log density.

    Examples:
        >>> noisy = 0.5 + 0.1 * jax.random.normal(key, (16, 16))
        >>> bool(sj.image_prior().denoise(noisy, sigma=0.1).std() < 0.02)
        True
    """
    file = resources.files("scorejax") / "data" / "image_prior.safetensors"
    # The first call may come from inside `jit`, and the cache must not keep tracers.
    with resources.as_file(file) as path, jax.ensure_compile_time_eval():
        return jax.tree.map(lambda weight: to_device(weight, np.float32), codec.read_object(path))
