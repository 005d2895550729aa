"""The part of a blurred image that its kernel cannot explain, which counts as noise."""

import numpy as np
from jaxtyping import Float
from scipy import fft, ndimage, optimize

from scorejax._types import Shape
from scorejax.inverse.noise.gaussian import create_interpolation_matrix
from scorejax.inverse.operators.base import AbstractImageOperator

_MAX_CROP_SIDE = 384
_MAX_FREQUENCIES = 12_000
_LOG_NOISE_TOLERANCE = 0.3  # The estimated noise may be this far too low with an exact kernel.
_MIN_EVIDENCE_NATS = 6.0  # What an error of the kernel must add to the log likelihood.
_MIN_ERROR_CYCLES_PER_PIXEL = 0.25  # Below this frequency, the error's power is constant.


def estimate_kernel_error(
    image: Float[np.ndarray, "height width"],
    operator: AbstractImageOperator,
    noise_power: Float[np.ndarray, "side side"],
) -> Float[np.ndarray, "side side"]:
    """Return the power that the error of a kernel adds, at the frequencies of `noise_power`.

    At the zeros of the kernel's transfer function `K`, only noise and that error remain. So
    Whittle's likelihood fits `S (|K|^2 + e^2) + g N` to the periodogram, with a smooth scene `S`.

    Args:
        image: One channel, with noise of constant variance.
        operator: The blur.
        noise_power: The estimated spectrum `N` of the noise.
    """
    side = _MAX_CROP_SIDE
    image = image[*(slice(max(size - side, 0) // 2, (size + side) // 2) for size in image.shape)]
    if min(image.shape) < 32 or not np.ptp(image):
        return 0 * noise_power
    window = np.outer(*map(np.hanning, image.shape))
    centered = window * (image - np.average(image, weights=window))
    periodogram = abs(np.asarray(fft.rfft2(centered))) ** 2 / np.sum(window**2)
    gains = compute_relative_power(operator, image.shape).astype(float)
    for axis, mode in enumerate(("wrap", "mirror")):  # The window mixes neighboring frequencies.
        gains = ndimage.correlate1d(gains, np.array([1, 4, 1]) / 6, axis, mode=mode)
    rows, columns = map(create_interpolation_matrix, image.shape, noise_power.shape, strict=True)
    noise = np.exp(rows @ np.log(noise_power) @ columns[: periodogram.shape[1]].T)
    frequencies = np.meshgrid(fft.fftfreq(len(image)), fft.rfftfreq(image.shape[1]), indexing="ij")
    indices = np.flatnonzero(np.hypot(*frequencies) > 0.02)
    indices = indices[:: len(indices) // _MAX_FREQUENCIES + 1]
    periodogram, gains, noise = (x.ravel()[indices] for x in (periodogram, gains, noise))
    basis = _create_scene_basis(*(axis.ravel()[indices] for axis in frequencies))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and its gradient in `log e^2`, `log g` and the coefficients of `S`."""
        error, noise_gain = np.exp(parameters[:2])
        scene = np.exp(parameters[2:] @ basis)
        total = scene * (gains + error) + noise_gain * noise
        derivatives = (1 - periodogram / total) / total
        gradient = np.r_[
            derivatives @ scene * error,
            derivatives @ noise * noise_gain,
            basis @ (derivatives * scene * (gains + error)),
        ]
        return np.mean(np.log(total) + periodogram / total), gradient / len(periodogram)

    is_low = basis[1] < np.quantile(basis[1], 0.05)
    level = np.log(
        np.median((periodogram / (gains + 0.01) * np.exp(2.3 * basis[1]))[is_low]) + 1e-30
    )
    scene_bounds = (level - 9, level + 9), (-4.5, -1), (-1, 0), *[(-2, 2)] * 3

    def fit(max_log_error: float, max_log_gain: float) -> optimize.OptimizeResult:
        start = min(max_log_error, -7), 0, level, -2.3, 0, 0, 0, 0
        bounds = (-30, max_log_error), (-3, max_log_gain), *scene_bounds
        return optimize.minimize(
            compute_loss, start, jac=True, bounds=bounds, options={"maxiter": 60}
        )

    exact = fit(-30, _LOG_NOISE_TOLERANCE)
    inexact = fit(0, 5)
    # Because of the window, about four frequencies equal one independent sample.
    if (exact.fun - inexact.fun) * min(len(periodogram), image.size / 8) < _MIN_EVIDENCE_NATS:
        return 0 * noise_power
    # A kernel sums to one, so its error vanishes at the lowest frequencies.
    grid = np.indices(noise_power.shape).reshape(2, -1) / (2 * len(noise_power)) + 1e-9
    grid *= np.maximum(_MIN_ERROR_CYCLES_PER_PIXEL / np.hypot(*grid), 1)
    scene = np.exp(inexact.x[2:5] @ _create_scene_basis(*grid)[:3]).reshape(noise_power.shape)
    error, noise_gain = np.exp(inexact.x[:2])
    return error * scene + max(noise_gain - 1, 0) * noise_power


def compute_relative_power(operator: AbstractImageOperator, shape: Shape) -> np.ndarray:
    """Return `operator.power(shape)`, divided by its value at the zero frequency."""
    power = np.asarray(operator.power(shape))
    return power / power[0, 0]


def _create_scene_basis(row_frequencies: np.ndarray, column_frequencies: np.ndarray) -> np.ndarray:
    """Return the basis of a scene's log spectrum: a curved power law, with angular harmonics."""
    log_radius = np.log(np.hypot(row_frequencies, column_frequencies) / 0.1)
    angle = np.arctan2(row_frequencies, column_frequencies)
    harmonics = np.cos(2 * angle), np.sin(2 * angle), np.cos(4 * angle)
    return np.array([np.ones_like(log_radius), log_radius, log_radius**2, *harmonics])
