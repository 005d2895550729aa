"""The hooks that `restore` reads from a prior on images."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from scorejax._arrays import forward_attribute
from scorejax.priors.base import AbstractPrior


class AbstractImagePrior(AbstractPrior):
    """A prior on images or volumes, with hooks that `restore` uses.

    `restore` accepts any `AbstractPrior`. Subclass this one to override one of the hooks.

    Attributes:
        is_mirror_symmetric: Whether the distribution is invariant to flips of its first two axes.
            `restore` then evaluates the prior on a different flip at each step.
        is_local: Whether the prior also applies to any crop of an image. `restore` then processes
            a large image in tiles.

    Examples:
        >>> class WhiteNoise(sj.AbstractImagePrior):
        ...     sigma_range = (0.0, 1.0)
        ...     shape = None
        ...     is_local = True
        ...
        ...     def unchecked_score(self, x, sigma):
        ...         return -x / (1 + sigma**2)
        >>> WhiteNoise().is_local, WhiteNoise().is_mirror_symmetric
        (True, False)
    """

    is_mirror_symmetric = False
    is_local = False
    _rejected_hooks = ()

    def at_step(self, index: Int[Array, ""]) -> Self:
        """Return a cheaper prior for step `index`, whose mean over the steps is this prior."""
        return self

    def for_volumes(self, margins: tuple[tuple[int, int], ...]) -> AbstractPrior:
        """Return the prior for a volume. It may skip `margins` voxels at the ends of each axis."""
        return self

    def for_channels(self, image: Float[ArrayLike, "height width channels"]) -> AbstractPrior:
        """Return the prior for arrays that resemble `image`, which is neither grayscale nor RGB."""
        return self


def is_local_prior(prior: AbstractPrior) -> bool:
    """Return whether `prior` is valid for any crop of an image."""
    return isinstance(prior, AbstractImagePrior) and prior.is_local


def is_mirror_symmetric(prior: AbstractPrior) -> bool:
    """Return whether `prior` is invariant to mirroring an image."""
    return isinstance(prior, AbstractImagePrior) and prior.is_mirror_symmetric


class MirroredPrior(AbstractPrior):
    """A prior that is evaluated on `x` flipped along axis `i` if bit `i` of `index` is set."""

    prior: AbstractPrior
    index: Int[Array, ""]

    sigma_range = forward_attribute("prior.sigma_range")
    shape = forward_attribute("prior.shape")
    has_log_density = forward_attribute("prior.has_log_density")

    def unchecked_score(self, x: Array, sigma: Array) -> Array:
        return self._flip(self.prior.unchecked_score(self._flip(x), sigma))

    def unchecked_log_density(self, x: Array, sigma: Array) -> Array:
        return self.prior.unchecked_log_density(self._flip(x), sigma)

    def _flip(self, x: Array) -> Array:
        for axis in (0, 1):
            x = jnp.where((self.index >> axis) & 1, jnp.flip(x, axis), x)
        return x
