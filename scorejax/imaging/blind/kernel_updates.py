"""Two ways to improve a kernel estimate: by an L0-smoothed image, and by a pair of networks.

Each predicts the gradients of the sharp image, and then fits the kernel that maps them to the
blurred gradients. Both take a periodic grayscale `image` with even sides; `valid`, which is 1 where
its gradients are reliable and otherwise 0; and a `kernel` with odd sides, whose shape they keep.
"""

import dataclasses
import functools
from importlib import resources

import numpy as np
import safetensors.numpy
from scipy import ndimage
from scipy.fft import next_fast_len

from scorejax.imaging.blind.spectra import (
    compute_transfer,
    crop_at_origin,
    make_gradient_filters,
    make_laplacian_spectrum,
    make_wiener_filter,
)

# The weights were trained for these values, by `scripts/train_kernel_network.py`.
DILATIONS = (1, 1, 2, 4, 1, 1)  # One for each layer of either network.
WIENER_PENALTIES = (0.004, 0.05)  # On the gradients, in the edge network's two deconvolved inputs.
NUM_NETWORK_ADMM_STEPS = 6


@dataclasses.dataclass(frozen=True)
class L0Config:
    """The settings of `update_with_l0`, tuned on simulated blurs of the prior's training set.

    Attributes:
        coupling_growth: The factor on the half-quadratic splitting weight at each iteration.
        max_coupling: The splitting weight at which the iteration ends.
        edges_per_kernel_pixel: The number of edge pixels to keep in each of four directions, for
            each pixel of the kernel's side.
        edge_blur_pixels: The blur of a sharp photograph's edges, relative to L0-smoothed ones.
        whitening_exponent: The power of the Laplacian's spectrum that weights each frequency.
        ridge: As in `regress_kernel`, as are `admm_penalty` and `num_admm_steps`.
    """

    coupling_growth: float = 3.0
    max_coupling: float = 30.0
    edges_per_kernel_pixel: int = 24
    edge_blur_pixels: float = 0.5
    whitening_exponent: float = 0.3
    ridge: float = 0.1
    admm_penalty: float = 0.5
    num_admm_steps: int = 12


_L0 = L0Config()


def regress_kernel(
    power: np.ndarray,
    cross: np.ndarray,
    kernel: np.ndarray,
    ridge: float,
    admm_penalty: float,
    num_steps: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the kernel from sharp to blurred gradients, by non-negative ridge regression with ADMM.

    Args:
        power: The power spectrum of the sharp gradients, on a periodic grid with even sides.
        cross: Their cross spectrum with the blurred gradients.
        kernel: The initial estimate.
        ridge: The weight of the kernel's squared norm, relative to the gradients' energy.
        admm_penalty: The weight of the augmented Lagrangian term, on the same scale.
        num_steps: The number of ADMM steps.

    Returns:
        The kernel, and the unconstrained estimate that the next step would project.
    """
    lags = [2 * size - 1 for size in kernel.shape]
    shape = [next_fast_len(size) for size in lags]
    autocorrelation = crop_at_origin(np.fft.irfft2(power), lags)
    energy = autocorrelation.max() + 1e-12
    target = crop_at_origin(np.fft.irfft2(cross), kernel.shape) / energy
    gram = compute_transfer(autocorrelation / energy, shape).real + ridge
    # The taper keeps the spectrum positive. A step is stable if it divides by the larger spectrum.
    taper = np.outer(*(np.bartlett(size + 2)[1:-1] for size in lags)).astype(np.float32)
    tapered_gram = compute_transfer(autocorrelation * taper / energy, shape).real + ridge
    preconditioner = 1 / (np.maximum(tapered_gram, gram) + admm_penalty)

    def apply_filter(values: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
        filtered = np.fft.irfft2(spectrum * np.fft.rfft2(values, shape), shape)
        return filtered[: kernel.shape[0], : kernel.shape[1]]

    primal = kernel
    dual = np.zeros_like(kernel)
    for _ in range(num_steps):
        residual = target - apply_filter(primal, gram) + admm_penalty * (kernel - dual - primal)
        primal = primal + apply_filter(residual, preconditioner)
        kernel = np.maximum(primal + dual, 0)
        dual = dual + primal - kernel
    return kernel, primal + dual


def update_with_l0(
    image: np.ndarray, valid: np.ndarray, kernel: np.ndarray, l0_weight: float
) -> np.ndarray:
    """Return the kernel that fits the edges of the L0-deconvolved `image` (Xu et al., 2013).

    `l0_weight` is the cost of each non-zero gradient. The result is not normalized.
    """
    laplacian = make_laplacian_spectrum(image.shape)
    transfer = compute_transfer(kernel, image.shape)
    observed = np.fft.rfft2(image)
    latent = image
    coupling = 2 * l0_weight
    while coupling < _L0.max_coupling:
        edges = _compute_gradients(latent)
        edges *= (edges**2).sum(0) > l0_weight / coupling
        adjoint = np.roll(edges[0], 1, 0) + np.roll(edges[1], 1, 1) - edges.sum(0)
        numerator = transfer.conj() * observed + coupling * np.fft.rfft2(adjoint)
        latent = np.fft.irfft2(numerator / (abs(transfer) ** 2 + coupling * laplacian), image.shape)
        coupling *= _L0.coupling_growth

    edges = _compute_gradients(latent) * ndimage.minimum_filter(valid, kernel.shape, mode="wrap")
    edges = _keep_strongest(edges, int(_L0.edges_per_kernel_pixel * kernel.size**0.5))
    sharp = np.fft.rfft2(ndimage.gaussian_filter(edges, _L0.edge_blur_pixels, axes=(1, 2)))
    blurred = make_gradient_filters(image.shape) * observed
    weights = (laplacian + 1e-3) ** _L0.whitening_exponent
    power = weights * (sharp.conj() * sharp).sum(0).real
    cross = weights * (sharp.conj() * blurred).sum(0)
    return regress_kernel(power, cross, kernel, _L0.ridge, _L0.admm_penalty, _L0.num_admm_steps)[0]


def _compute_gradients(image: np.ndarray) -> np.ndarray:
    return np.stack([np.roll(image, -1, axis) - image for axis in (0, 1)])


def _keep_strongest(edges: np.ndarray, count: int) -> np.ndarray:
    """Zero the `edges` below the highest threshold that keeps `count` in all four directions."""
    strengths = (edges**2).sum(0)
    directions = np.floor(np.arctan2(*edges) * (4 / np.pi)) % 4
    groups = (strengths[directions == direction] for direction in range(4))
    thresholds = [np.partition(g, -count)[-count] if g.size > count else 0 for g in groups]
    return edges * (strengths >= min(thresholds))


@functools.cache
def load_network_weights() -> dict[str, np.ndarray]:
    """Return the embedded weights of the networks `"edges"` and `"kernel"`."""
    file = resources.files("scorejax") / "data" / "kernel_network.safetensors"
    return safetensors.numpy.load(file.read_bytes())


def update_with_networks(image: np.ndarray, valid: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Return the normalized kernel that the embedded networks estimate from `kernel`.

    One network extracts the sharp edges from Wiener deconvolutions of `image`. Regression fits a
    kernel to them, and a second network denoises it. `scripts/train_kernel_network.py` has the same
    computation in JAX, and must change with it.
    """
    irfft = functools.partial(np.fft.irfft2, s=image.shape)
    transfer = compute_transfer(kernel, image.shape)
    laplacian = make_laplacian_spectrum(image.shape)
    observed = make_gradient_filters(image.shape) * np.fft.rfft2(image)
    deconvolved = [make_wiener_filter(transfer, p * laplacian) * observed for p in WIENER_PENALTIES]
    gradients = irfft(np.concatenate([*deconvolved, observed]))
    gradients /= 2 * np.sqrt((valid * gradients[2:4] ** 2).sum() / (valid.sum() + 1)) + 1e-12
    fine, coarse, blurred = np.split(gradients, 3)

    outputs = _apply_edge_network(np.concatenate([np.arcsinh(gradients), valid[None]]))
    edges = outputs[:2] + outputs[2] * fine + (0.5 + outputs[3]) * coarse
    # The remaining gradients are subtracted too, or they would be noise in the regression.
    texture = outputs[4] * fine + outputs[5] * coarse
    residual = np.fft.rfft2(valid * (blurred - irfft(transfer * np.fft.rfft2(edges + texture))))
    regressors = np.fft.rfft2(valid * edges)
    power = (regressors * regressors.conj()).real.sum(0)
    cross = power * transfer + (regressors.conj() * residual).sum(0)
    ridge, admm_penalty = np.exp(load_network_weights()["fit"])
    fitted, unconstrained = regress_kernel(
        power, cross, kernel, ridge, admm_penalty, NUM_NETWORK_ADMM_STEPS
    )

    scale = np.sqrt((kernel**2).sum() * (fitted**2).sum()) / np.sqrt(fitted.sum() + 1e-6) + 1e-9
    features = np.arcsinh(3 * np.stack([fitted, unconstrained, kernel], -1) / scale)
    gate, offset = np.moveaxis(_apply_network("kernel", features), -1, 0)
    updated = np.maximum(fitted * (1 + gate) + 0.1 * scale * offset, 0) + 1e-6 * kernel
    return updated / updated.sum()


def _apply_edge_network(features: np.ndarray) -> np.ndarray:
    """Apply the edge network to `(C, H, W)` features, between a pixel unshuffle and shuffle."""
    _, height, width = features.shape
    blocks = features.reshape(-1, height // 2, 2, width // 2, 2).transpose(1, 3, 2, 4, 0)
    outputs = _apply_network("edges", blocks.reshape(height // 2, width // 2, -1))
    outputs = outputs.reshape(height // 2, width // 2, 2, 2, -1).swapaxes(1, 2)
    return np.moveaxis(outputs.reshape(height, width, -1), -1, 0)


def _apply_network(name: str, x: np.ndarray) -> np.ndarray:
    """Apply the residual ReLU network `name` to an `(H, W, C)` array."""
    weights = load_network_weights()

    def apply_layer(index: int, x: np.ndarray) -> np.ndarray:
        output = _convolve(x, weights[f"{name}.{index}.weight"], DILATIONS[index])
        return output + weights[f"{name}.{index}.bias"]

    x = np.maximum(apply_layer(0, x), 0)
    for index in range(1, len(DILATIONS) - 1):
        x = x + np.maximum(apply_layer(index, x), 0)
    return apply_layer(len(DILATIONS) - 1, x)


def _convolve(x: np.ndarray, weight: np.ndarray, dilation: int) -> np.ndarray:
    """Cross-correlate an `(H, W, C)` array with a `(3, 3, C, out)` weight, with zero padding."""
    height, width, _ = x.shape
    padded = np.pad(x, ((dilation, dilation), (dilation, dilation), (0, 0)))
    offsets = (0, dilation, 2 * dilation)
    taps = [padded[i : i + height, j : j + width] for i in offsets for j in offsets]
    rows = np.concatenate(taps, -1).reshape(height * width, -1)
    return (rows @ weight.reshape(-1, weight.shape[-1])).reshape(height, width, -1)
