"""The spectra of kernels and images, and the likelihood of Whittle (1953) that compares them.

A blur leaves near-zeros in an image's spectrum, where the spectrum of a sharp image is smooth. The
periodogram has no phase, so it cannot determine a kernel, but it can rank kernels and refine one.
All spectra are on the grid of `rfft2`.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import ndimage, optimize
from scipy.fft import next_fast_len
from scipy.signal import windows


@dataclasses.dataclass(frozen=True)
class WhittleConfig:
    """The settings of `WhittleModel`, tuned on simulated blurs of the prior's training set.

    Attributes:
        num_directions: The sharp image's spectrum has a factor for each of this many directions.
        num_octaves: It also has a factor for each of this many octaves.
        power_floor: The power that is added to a kernel's spectrum, so that it has no zeros.
        proximity_weight: The weight of the squared distance from the initial kernel, in `refine`.
        num_lbfgs_steps: The number of L-BFGS steps in each of the two passes of `refine`.
    """

    num_directions: int = 16
    num_octaves: int = 5
    power_floor: float = 1e-3
    proximity_weight: float = 0.2
    num_lbfgs_steps: int = 8


WHITTLE = WhittleConfig()


def make_frequency_grid(shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertical and horizontal frequencies in cycles per pixel, of equal shape."""
    return np.meshgrid(np.fft.fftfreq(shape[0]), np.fft.rfftfreq(shape[1]), indexing="ij")


def compute_transfer(kernel: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the transfer function of a centered `kernel`, on a periodic grid of `shape`."""
    padded = np.pad(kernel, [(0, n - size) for n, size in zip(shape, kernel.shape, strict=True)])
    return np.fft.rfft2(np.roll(padded, [-(size // 2) for size in kernel.shape], (0, 1)))


def crop_at_origin(values: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the window of `shape` that is centered on the origin of the periodic `values`."""
    return values[np.ix_(*(np.arange(size) - size // 2 for size in shape))]


def make_gradient_filters(shape: Sequence[int]) -> np.ndarray:
    """Return the stacked transfer functions of the vertical and horizontal forward differences."""
    frequencies = np.fft.fftfreq(shape[0])[:, None], np.fft.rfftfreq(shape[1])
    filters = [(np.exp(2j * np.pi * f) - 1).astype(np.complex64) for f in frequencies]
    return np.stack(np.broadcast_arrays(*filters))


def make_laplacian_spectrum(shape: Sequence[int]) -> np.ndarray:
    """Return the spectrum of the negative Laplacian, which is the gradient filters' total power."""
    return (abs(make_gradient_filters(shape)) ** 2).sum(0)


def make_wiener_filter(transfer: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Return the inverse of `transfer`, regularized by `penalty` at each frequency."""
    return transfer.conj() / (abs(transfer) ** 2 + penalty)


def compute_periodogram(image: np.ndarray, weights: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Return the periodogram of the weighted gradients in the last two axes, on a `shape` grid."""
    taper = np.outer(*(windows.cosine(size) for size in image.shape[-2:]))
    window = weights * taper.astype(np.float32)
    gradients = [np.diff(image, axis=axis, append=image.take([-1], axis)) for axis in (-2, -1)]
    power = (abs(np.fft.rfft2(np.stack(gradients) * window, shape)) ** 2).sum(0)
    return power / ((window**2).sum((-2, -1), keepdims=True) + 1) + 1e-12


def smooth_mask(valid: np.ndarray) -> np.ndarray:
    """Return weights that decay to 0 before any invalid pixel, so that they add no sharp edge."""
    return ndimage.uniform_filter(ndimage.minimum_filter((valid > 0.9).astype(np.float32), 7), 5)


def whittle_loss(
    periodogram: np.ndarray, spectrum: np.ndarray, axis: int | None = None
) -> np.ndarray:
    """Return the negative log likelihood of `periodogram` under `spectrum`, per frequency."""
    return np.mean(np.log(spectrum) + periodogram / spectrum, axis, dtype=float)


class WhittleModel:
    """A model of the periodogram of `image`: a smooth spectrum, blurred, plus white noise."""

    def __init__(self, image: np.ndarray, valid: np.ndarray) -> None:
        self.shape = tuple(next_fast_len(size, real=True) for size in image.shape)
        self.periodogram = compute_periodogram(image, smooth_mask(valid), self.shape)
        vertical, horizontal = make_frequency_grid(self.shape)
        directions = np.round(np.arctan2(vertical, horizontal) / np.pi * WHITTLE.num_directions)
        octaves = np.round(-np.log2(np.hypot(vertical, horizontal) / 0.5**0.5 + 1e-9))
        # Each partition assigns every frequency to a bin, which has one factor of the spectrum.
        self._partitions = (
            (directions % WHITTLE.num_directions).astype(int),
            octaves.clip(0, WHITTLE.num_octaves - 1).astype(int),
        )

    def compute_power(self, kernel: np.ndarray) -> np.ndarray:
        """Return the power spectrum of `kernel`, on the grid of the periodogram."""
        return abs(compute_transfer(kernel, self.shape)) ** 2

    def compute_loss(self, power: np.ndarray) -> float:
        """Return the `whittle_loss` of a blur with the power spectrum `power`."""
        sharp, noise = self._fit_spectra(power)
        return float(whittle_loss(self.periodogram, sharp * power + noise))

    def compute_kernel_loss(self, kernel: np.ndarray) -> float:
        """Return the `whittle_loss` of the blur `kernel`."""
        return self.compute_loss(self.compute_power(kernel))

    def refine(self, kernel: np.ndarray) -> np.ndarray:
        """Return a kernel near `kernel` with a lower loss, and one more pixel on each side."""
        kernel = np.pad(kernel, 1)
        support = ndimage.binary_dilation(kernel > 0, iterations=2)
        # The parameters are square roots, so that the kernel stays non-negative.
        initial_roots = np.sqrt(kernel + 1e-3 * kernel.max() * support).ravel()

        def to_kernel(roots: np.ndarray) -> np.ndarray:
            return (roots**2 / (roots @ roots)).reshape(kernel.shape).astype(np.float32)

        def compute_loss_and_gradient(
            roots: np.ndarray, sharp: np.ndarray, noise: np.ndarray
        ) -> tuple[float, np.ndarray]:
            weights = to_kernel(roots)
            transfer = compute_transfer(weights, self.shape)
            spectrum = sharp * abs(transfer) ** 2 + noise
            gradient = 2 * sharp * (1 - self.periodogram / spectrum) / spectrum * transfer
            gradient = crop_at_origin(np.fft.irfft2(gradient, self.shape), kernel.shape)
            gradient = roots * (gradient - np.sum(gradient * weights)).ravel() / (roots @ roots)
            change = roots - initial_roots
            penalty = WHITTLE.proximity_weight * np.sum(change**2)
            loss = float(whittle_loss(self.periodogram, spectrum)) + penalty
            return loss, 2 * (gradient + WHITTLE.proximity_weight * change)

        roots = initial_roots
        for _ in range(2):
            roots = optimize.minimize(
                compute_loss_and_gradient,
                roots,
                args=self._fit_spectra(self.compute_power(to_kernel(roots))),
                method="L-BFGS-B",
                jac=True,
                options={"maxiter": WHITTLE.num_lbfgs_steps},
            ).x
        return to_kernel(roots)

    def _fit_spectra(self, power: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Fit `sharp * power + noise` by multiplicative updates, and return `sharp` and `noise`."""
        power = power + WHITTLE.power_floor
        sharp = np.full_like(power, self.periodogram.sum() / power.sum())
        noise = make_laplacian_spectrum(self.shape) + 1e-4
        noise *= np.median(self.periodogram / noise)
        for bins in self._partitions * 3:
            spectrum = power * sharp + noise
            weights = power * sharp / spectrum
            observed = np.bincount(bins.ravel(), (weights * (self.periodogram / spectrum)).ravel())
            expected = np.bincount(bins.ravel(), weights.ravel())
            sharp *= ((observed + 1) / (expected + 1)).astype(np.float32)[bins]

            spectrum = power * sharp + noise
            weights = noise / spectrum
            noise *= ((weights * self.periodogram / spectrum).sum() + 1) / (weights.sum() + 1)
        return sharp, noise + WHITTLE.power_floor * sharp
