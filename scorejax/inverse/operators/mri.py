"""Magnetic resonance imaging on a Cartesian grid, with one coil or several."""

import dataclasses
from collections.abc import Callable
from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Complex, PRNGKeyArray
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg

from scorejax._arrays import as_complex
from scorejax._checks import require, require_shape
from scorejax._tracing import is_traced
from scorejax._types import Shape
from scorejax.inverse.operators import recipes
from scorejax.inverse.operators.base import HookArray, require_estimable
from scorejax.inverse.operators.elementary import Mask
from scorejax.inverse.operators.recipes import Recipes
from scorejax.inverse.operators.scan import AbstractScan, ScanNoise
from scorejax.inverse.operators.solvers import run_cg_steps


@dataclasses.dataclass(frozen=True)
class _MRIConfig:
    """The settings of the reconstruction, and of ESPIRiT, whose first three are the paper's."""

    max_calibration_side: int = 24
    max_patch_side: int = 6
    min_relative_singular_value: float = 0.02
    min_calibration_side: int = 8
    num_power_iterations: int = 8
    num_cg_steps: int = 4  # In simulations, more steps gained nothing.
    initial_damping: float = 0.01
    noise_sample_fraction: float = 0.1  # The noise is estimated from these outermost samples.
    max_peak_offset: float = 0.4  # Of each side. A peak farther from the center is in FFT order.


_CONFIG = _MRIConfig()


class MRI(AbstractScan):
    """The operator of MRI: samples of the spectrum of a complex `(H, W)` image, for each coil.

    The transform is orthonormal and centered, as in BART, SigPy and fastMRI. The observation is
    `(coils, H, W)`, or `(H, W)` for one coil, with the zero frequency at `size // 2`. Values that
    were not sampled are ignored.

    Args:
        sampled: Shape `(H, W)`: true where k-space was measured.
        coil_maps: Shape `(coils, H, W)`. If omitted, a call simulates one uniform coil, and
            `restore` estimates the maps by ESPIRiT, from Uecker et al. (2014). It returns them as
            `result.operator.coil_maps`.

    Examples:
        >>> abs(sj.MRI(np.eye(2))(np.ones((2, 2)))).tolist()
        [[0.0, 0.0], [0.0, 2.0]]
    """

    sampled: Bool[Array, "height width"]
    coil_maps: Complex[Array, "coils height width"] | None

    is_linear = True

    def __init__(
        self,
        sampled: Bool[ArrayLike, "height width"],
        coil_maps: Complex[ArrayLike, "coils height width"] | None = None,
    ) -> None:
        require_shape("sampled", sampled, (None, None))
        self.sampled = Mask(sampled).observed
        self.coil_maps = None if coil_maps is None else as_complex(coil_maps)
        if self.coil_maps is not None:
            require_shape("coil_maps", self.coil_maps, (None, *self.sampled.shape))
            require("coil_maps", self.coil_maps, np.isfinite, "finite")

    def __call__(self, x: ArrayLike) -> Array:
        x = as_complex(x)
        require_shape("x", x, self.sampled.shape)
        return self.where_observed(_transform_centered(jnp.fft.fft2, self._get_maps(x.dtype) * x))

    def where_observed(self, y: HookArray) -> Array:
        self._check_grid(jnp.shape(y))
        return jnp.where(self.sampled, y, 0)

    def check_observation(self, shape: Shape) -> None:
        self._check_grid(shape)
        if self.coil_maps is not None and shape != self.coil_maps.shape:
            raise ValueError(f"The coil maps have shape {self.coil_maps.shape}, but y has {shape}.")

    def fitted_to(self, y: HookArray) -> Self:
        if not np.iscomplexobj(y):
            raise ValueError(f"k-space must contain complex numbers, not {y.dtype}.")
        if not is_traced(y):
            _check_centered(np.asarray(y))
        if self.coil_maps is not None or y.ndim == 2:
            return self
        if len(y) == 1:
            return type(self)(self.sampled, np.ones(y.shape, y.dtype))
        require_estimable("`coil_maps`", (y, self.sampled))
        return type(self)(self.sampled, estimate_coil_maps(np.asarray(y), np.asarray(self.sampled)))

    @eqx.filter_jit
    def initial_guess(self, y: HookArray) -> Array:
        y = as_complex(y)
        damping = _CONFIG.initial_damping * self._coil_power
        zeros = jnp.zeros(self.sampled.shape, y.dtype)
        return self.solve_approximately(y, zeros, damping, jnp.ones(()))

    def measure_noise(self, y: np.ndarray, observed: np.ndarray) -> ScanNoise:
        coils = y.reshape(-1, *self.sampled.shape)
        # Scanners pad k-space with zeros.
        is_measured = (observed & (y != 0)).reshape(coils.shape).any(0)
        coordinates = (np.linspace(-1, 1, size) for size in y.shape[-2:])
        radii = np.hypot(*np.meshgrid(*coordinates, indexing="ij"))[is_measured]
        if not radii.size:
            return ScanNoise(0.0)
        is_outer = radii >= np.quantile(radii, 1 - _CONFIG.noise_sample_fraction)
        samples = coils[:, is_measured][:, is_outer].astype(complex)
        # The remaining signal has a low rank across the coils, so the median excludes it.
        powers = np.linalg.svd(samples, compute_uv=False) ** 2 / samples.shape[1]
        return ScanNoise(np.sqrt(np.median(powers) / 2))

    def typical_gain(self, key: PRNGKeyArray, x: Array) -> Array:
        return jnp.sqrt(self._coil_power)

    def recipes(self, noise_std: ArrayLike | None) -> Recipes:
        return recipes.MRI

    def solve_approximately(self, y: Array, z: Array, damping: Array, weights: Array) -> Array:
        maps = self._get_maps(z.dtype)
        weights = self.where_observed(jnp.broadcast_to(weights, y.shape)).astype(z.dtype)
        # For each coil `A' W A` is a convolution, so its transforms need no centering.
        spectrum = jnp.fft.ifftshift(weights, (-2, -1))

        def combine_coils(images: Array) -> Array:
            return (maps.conj() * images).reshape(-1, *z.shape).sum(0)

        def system(x: Array) -> Array:
            filtered = jnp.fft.ifft2(spectrum * jnp.fft.fft2(maps * x))
            return combine_coils(filtered) + damping.astype(z.dtype) * x

        residual = weights * (y.astype(z.dtype) - self(z))
        target = combine_coils(_transform_centered(jnp.fft.ifft2, residual))
        return z + run_cg_steps(system, target, _CONFIG.num_cg_steps)

    @property
    def _coil_power(self) -> Array:
        """The summed power of the coil maps, averaged over their support."""
        power = (abs(self._get_maps(as_complex(0.0).dtype)) ** 2).sum(0)
        return (power**2).sum() / power.sum()

    def _get_maps(self, dtype: DTypeLike) -> Array:
        return jnp.ones((1, 1), dtype) if self.coil_maps is None else self.coil_maps.astype(dtype)

    def _check_grid(self, shape: Shape) -> None:
        if len(shape) > 3 or shape[-2:] != self.sampled.shape:
            raise ValueError(
                f"k-space must have shape (H, W) or (coils, H, W), with (H, W) = "
                f"{self.sampled.shape} as in `sampled`, but has {shape}."
            )


def _transform_centered(transform: Callable[..., Array], x: Array) -> Array:
    """Apply an orthonormal 2-D FFT whose input and output have their origins at `size // 2`."""
    return jnp.fft.fftshift(transform(jnp.fft.ifftshift(x, (-2, -1)), norm="ortho"), (-2, -1))


def _check_centered(kspace: np.ndarray) -> None:
    """Raise `ValueError` if the power of `kspace` peaks in a corner."""
    power = (abs(kspace) ** 2).reshape(-1, *kspace.shape[-2:]).sum(0)
    peak = np.divide(np.unravel_index(power.argmax(), power.shape), power.shape)
    if power.any() and (abs(peak - 0.5) > _CONFIG.max_peak_offset).all():
        raise ValueError(
            "k-space peaks in a corner, but its zero frequency must be in the middle. Apply "
            "`np.fft.fftshift` to its last two axes, and to `sampled`."
        )


def estimate_coil_maps(
    kspace: Complex[np.ndarray, "coils height width"], sampled: Bool[np.ndarray, "height width"]
) -> Complex[np.ndarray, "coils height width"]:
    """Return coil maps whose squared magnitudes sum to one, by ESPIRiT."""
    calibration = kspace[:, *_find_calibration_region(sampled)].astype(np.complex64)
    if not calibration.any():
        raise ValueError("The center of k-space is all zeros. Pass `coil_maps`.")
    calibration /= abs(calibration).max()
    num_coils = len(calibration)
    side = min(_CONFIG.max_patch_side, min(calibration.shape[1:]) // 3 + 1)
    patches = np.moveaxis(sliding_window_view(calibration, (side, side), (1, 2)), 0, 2)
    _, values, kernels = linalg.svd(patches.reshape(-1, num_coils * side**2), full_matrices=False)
    is_signal = values > _CONFIG.min_relative_singular_value * values[0]
    kernels = kernels[is_signal].reshape(-1, num_coils, side, side)

    # At each pixel, the maps are the leading eigenvector of the kernels' Gram matrix. Its entries
    # are band-limited, so a coarse grid represents them exactly.
    coarse_side = 2 * side - 1
    coarse = np.fft.ifft2(kernels, (coarse_side, coarse_side))
    spectra = np.fft.fft2(np.einsum("pcij,pdij->cdij", coarse, coarse.conj()))
    frequencies = np.fft.fftfreq(coarse_side) * coarse_side
    row_basis, column_basis = (_create_fourier_basis(size, frequencies) for size in sampled.shape)
    gram = row_basis @ spectra @ column_basis.T

    # Starting from a low-resolution image of each coil makes the maps absorb the object's phase.
    row_basis, column_basis = (
        _create_fourier_basis(size, np.arange(count) - count // 2)
        * np.hanning(count + 2)[1:-1].astype(np.float32)
        for size, count in zip(sampled.shape, calibration.shape[1:], strict=True)
    )
    maps = row_basis @ calibration @ column_basis.T
    for _ in range(_CONFIG.num_power_iterations):
        maps = np.einsum("cdij,dij->cij", gram, maps)
        maps /= np.maximum(np.linalg.norm(maps, axis=0), np.finfo(np.float32).tiny)
    return maps


def _create_fourier_basis(size: int, frequencies: np.ndarray) -> np.ndarray:
    """Return a complex exponential about `size // 2` for each of `frequencies`, as columns."""
    cycles = np.outer(np.arange(size) - size // 2, frequencies) / size
    return np.exp(2j * np.pi * cycles).astype(np.complex64)


def _find_calibration_region(sampled: np.ndarray) -> tuple[slice, ...]:
    """Return the largest fully sampled rectangle about the zero frequency."""

    def get_region(sides: Shape) -> tuple[slice, ...]:
        starts = np.array(sampled.shape) // 2 - np.array(sides) // 2
        return tuple(map(slice, starts, starts + sides, strict=True))

    min_side = _CONFIG.min_calibration_side
    shapes = np.ndindex(*np.minimum(sampled.shape, _CONFIG.max_calibration_side) + 1)
    shapes = [
        sides for sides in shapes if min(sides) >= min_side and sampled[get_region(sides)].all()
    ]
    if not shapes:
        raise ValueError(
            f"To estimate the coil maps, at least {min_side}x{min_side} points in the middle "
            "of k-space must be sampled. Pass `coil_maps`; or, if the zero frequency is in a "
            "corner, apply `np.fft.fftshift` to the data and to `sampled`."
        )
    return get_region(max(shapes, key=np.prod))
