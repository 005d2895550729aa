"""Wrappers that apply a prior on images to volumes, and to images with many channels."""

import dataclasses
import math
from functools import partial
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import forward_attribute, matmul
from scorejax._checks import require_shape
from scorejax.inverse.operators._fft import map_channels
from scorejax.inverse.operators.base import Margins
from scorejax.priors.base import AbstractPrior
from scorejax.priors.image import AbstractImagePrior, is_mirror_symmetric
from scorejax.serialization.registry import serialized_field

# Small slices are concatenated into images of this height, on which a network is twice as fast.
_MOSAIC_HEIGHT = 768
_MAX_PCA_PIXELS = 100_000


class SlicedPrior(AbstractImagePrior):
    """A prior on `(D, H, W)` and `(D, H, W, C)` volumes, from a prior on their slices.

    Its score is the mean over the three slicing axes. An algorithm with `flip=True` uses one axis
    at each step instead, for a third of the cost.

    Attributes:
        prior: A prior on images of any size, such as `image_prior()`.
        thickness: The number of adjacent slices that become the channels of one image. 3 costs a
            third as much as 1, which a grayscale prior needs.
        margins: For each axis, the number of voxels at each end whose score is zero.
        index: The index of the step, from `at_step`.
    """

    prior: AbstractPrior
    thickness: int = eqx.field(static=True, default=3)
    margins: Margins = eqx.field(static=True, default=((0, 0),) * 3)
    index: Array | None = eqx.field(default=None, kw_only=True, repr=False)

    shape: ClassVar[None] = None
    sigma_range = forward_attribute("prior.sigma_range")

    @property
    def is_mirror_symmetric(self) -> bool:
        return is_mirror_symmetric(self.prior)

    def check_point(self, x: ArrayLike) -> Array:
        x = super().check_point(x)
        require_shape("The volume x", x, (None,) * 3, (None,) * 4)
        return x

    def at_step(self, index: Array) -> Self:
        return dataclasses.replace(self, index=index)

    @eqx.filter_jit
    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        def compute_score(volume: Array) -> Array:
            interior = volume[*(slice(before, -after or None) for before, after in self.margins)]
            branches = [partial(self._score_slices, axis, interior, sigma) for axis in (1, 2, 0)]
            if self.index is None:
                return jnp.pad(sum(branch() for branch in branches) / 3, self.margins)
            return jnp.pad(lax.switch(self.index % 3, branches), self.margins)

        return map_channels(compute_score, 3, x)

    def _score_slices(self, axis: int, volume: Array, sigma: Array) -> Array:
        """Return the score of `volume` under `prior` on its slices along `axis`."""
        slices = jnp.moveaxis(volume, axis, 0)
        depth, height, width = slices.shape
        # The grouping of the slices shifts between steps, so no seam persists between two groups.
        shift = 0 if self.index is None else self.index // 3 % self.thickness
        num_groups = math.ceil((depth + self.thickness - 1) / self.thickness)
        num_mosaics = math.ceil(num_groups / max(_MOSAIC_HEIGHT // height, 1))
        layout = (num_mosaics, math.ceil(num_groups / num_mosaics), self.thickness)
        indices = (jnp.arange(math.prod(layout)).reshape(layout) - shift).clip(0, depth - 1)
        images = jnp.moveaxis(_flip_odd_groups(slices[indices]), 2, -1)
        mosaics = images.reshape(num_mosaics, -1, width, self.thickness)
        scores = lax.map(lambda mosaic: self.prior.unchecked_score(mosaic, sigma), mosaics)
        scores = _flip_odd_groups(jnp.moveaxis(scores.reshape(images.shape), -1, 2))
        scores = lax.dynamic_slice_in_dim(scores.reshape(-1, height, width), shift, depth)
        return jnp.moveaxis(scores, 0, axis)


def _flip_odd_groups(groups: Float[Array, "mosaics groups thickness height width"]) -> Array:
    """Flip every other group vertically, so that each adjoins the next like its mirror image."""
    return groups.at[:, 1::2].set(groups[:, 1::2, :, ::-1])


class PrincipalChannelPrior(AbstractImagePrior):
    """A prior that applies `prior` to each principal component of the channels, in grayscale.

    If the channels are correlated, a few components contain the signal, and the rest only noise.

    Attributes:
        prior: A prior on grayscale images in [0, 1].
        basis: The matrix whose columns are the components.
        centers: The midpoint of each component's values.
        ranges: The range of each component's values, and at least 1.
    """

    prior: AbstractPrior
    basis: Float[Array, "channels channels"]
    centers: Float[Array, " channels"] = serialized_field("middles")
    ranges: Float[Array, " channels"]

    shape: ClassVar[None] = None
    sigma_range = forward_attribute("prior.sigma_range")

    @property
    def is_mirror_symmetric(self) -> bool:
        return is_mirror_symmetric(self.prior)

    @classmethod
    def from_image(cls, prior: AbstractPrior, image: Float[Array, "height width channels"]) -> Self:
        """Return the wrapper of `prior` with the principal components of `image`."""
        return cls(prior, *_fit_components(image))

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        components = jnp.moveaxis((matmul(x, self.basis) - self.centers) / self.ranges + 0.5, 2, 0)
        sigmas = jnp.maximum(sigma / self.ranges, self.sigma_range[0])
        scores = lax.map(lambda args: self.prior.unchecked_score(*args), (components, sigmas))
        return matmul(jnp.moveaxis(scores, 0, 2) / self.ranges, self.basis.T)


@jax.jit
def _fit_components(image: Array) -> tuple[Array, Array, Array]:
    """Return the `basis`, `centers` and `ranges` of `PrincipalChannelPrior` for `image`."""
    pixels = image.reshape(-1, image.shape[2])
    # The gradient of the eigenvectors is unbounded where two eigenvalues are equal.
    pixels = lax.stop_gradient(pixels[:: len(pixels) // _MAX_PCA_PIXELS | 1])
    deviations = pixels - pixels.mean(0)
    basis = jnp.linalg.eigh(matmul(deviations.T, deviations))[1]
    basis *= jnp.sign(basis[abs(basis).argmax(0), jnp.arange(len(basis))])
    quantiles = jnp.array([0.001, 0.999], image.dtype)
    low, high = jnp.quantile(matmul(pixels, basis), quantiles, axis=0)
    return basis, (low + high) / 2, jnp.maximum(high - low, 1)
