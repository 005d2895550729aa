"""CT of real slices, against total variation and svmbir, each at its best weight.

The file contains slices in Hounsfield units. Their sinograms are simulated by scikit-image, on a
grid twice as fine, so no method has the true projector. PSNR is over the circle in every view.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import svmbir
from jax import Array
from scipy import ndimage
from skimage import transform

import scorejax as sj

PIXEL_SIZES = {"head": 0.479, "abdomen": 0.859, "skull_base": 0.431}  # In millimeters.
WATER_ATTENUATION = 0.0192  # Per millimeter.
NUM_STEPS = 150
# The number of views, and the photon count of each ray.
SCANS = {"60 views": (60, None), "360 views": (360, 10_000)}
# The level at which the search starts, for each baseline and scan.
INITIAL_LEVELS = {
    ("svmbir", "60 views"): 2,
    ("svmbir", "360 views"): 0,
    ("tv", "60 views"): -6,
    ("tv", "360 views"): 3,
}


def simulate_sinogram(x: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Return the line integrals of `x` in pixels, each averaged over its detector."""
    fine = ndimage.affine_transform(x, [0.5, 0.5], output_shape=2 * np.array(x.shape), order=3)
    fine *= np.hypot(*(np.indices(fine.shape) - len(x))) < len(x)
    return ndimage.correlate1d(transform.radon(fine, angles), [0.25, 0.5, 0.25], 0)[::2] / 2


def reconstruct_svmbir(
    y: np.ndarray, weights: np.ndarray, angles: np.ndarray, cache_directory: str, level: int
) -> np.ndarray:
    """Run svmbir with one more row, column and detector, since its axes lie between pixels."""
    sinogram, weights = (np.pad(a.T[:, None], ((0, 0), (0, 0), (0, 1))) for a in (y, weights))
    x = svmbir.recon(
        sinogram,
        -np.radians(angles) - np.pi / 2,
        weights=weights,
        sharpness=level,
        snr_db=30 if np.ptp(weights[..., :-1]) else 40,
        stop_threshold=0.005,
        svmbir_lib_path=cache_directory,
        verbose=0,
    )
    return x[0, :-1, :-1]


@jax.jit
def reconstruct_total_variation(y: Array, weights: Array, radon: sj.Radon, level: int) -> Array:
    """Solve weighted least squares with total variation and positivity, by primal-dual steps.

    The weight of the total variation is `2**level`. A ramp filter preconditions the dual variable
    of the data term. Without it, thousands of steps would be needed.
    """
    size, num_views = y.shape
    ramp = np.pi / num_views * (jnp.fft.rfftfreq(2 * size) + 0.5 / size)
    ramp = ramp.clip(max=1 / size)[:, None]
    back_project = sj.adjoint(radon, jnp.zeros(radon.shape))
    weight = 2.0**level
    tau = 0.02 / weight

    def differentiate(x: Array) -> Array:
        return jnp.stack(
            [jnp.diff(x, axis=a, append=jnp.take(x, jnp.array([-1]), a)) for a in (0, 1)]
        )

    def step(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, extrapolated, data_dual, gradient_dual = state
        scales = jnp.minimum(jnp.sqrt(weights * tau * size), 1)
        residual = scales * (radon(extrapolated) - y - data_dual / weights)
        spectrum = 0.4 / tau * ramp * jnp.fft.rfft(residual, 2 * size, 0)
        data_dual += scales * jnp.fft.irfft(spectrum, axis=0)[:size]
        gradient_dual += differentiate(extrapolated) / (16 * tau)
        gradient_dual /= jnp.maximum(jnp.linalg.norm(gradient_dual, axis=0) / weight, 1)
        update = back_project(data_dual) + sj.adjoint(differentiate, x)(gradient_dual)
        new_x = jnp.maximum(x - tau * update, 0)
        return new_x, 2 * new_x - x, data_dual, gradient_dual

    x = radon.filtered_back_projection(y).clip(0)
    return jax.lax.fori_loop(0, NUM_STEPS, step, (x, x, 0 * y, 0 * differentiate(x)))[0]


def compute_psnr(truth: np.ndarray, region: np.ndarray, x: Array | np.ndarray) -> float:
    """Return the PSNR of `x` within the boolean mask `region`."""
    return 10 * np.log10(truth.max() ** 2 / np.mean((np.asarray(x) - truth)[region] ** 2))


def search_level(reconstruct: Callable, evaluate: Callable, level: int) -> tuple[float, float, int]:
    """Return the best PSNR, its seconds and its integer level, by hill climbing from `level`."""
    results = {}
    while candidates := [n for n in (level, level + 1, level - 1) if n not in results]:
        candidate = candidates[0]
        start = time.perf_counter()
        psnr = evaluate(reconstruct(candidate))
        results[candidate] = psnr, time.perf_counter() - start, candidate
        best = max(results, key=results.get)
        if results[best][0] > results[level][0] + 0.01:
            level = best
    return results[level]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("slices", type=Path)
    parser.add_argument("--methods", nargs="+", default=["auto", "snore", "svmbir", "tv"])
    parser.add_argument("--names", nargs="+", default=PIXEL_SIZES)
    args = parser.parse_args()
    cache = tempfile.TemporaryDirectory()
    levels = dict(INITIAL_LEVELS)
    for name in args.names:
        hounsfield = np.load(args.slices)[name]
        pixel_size = PIXEL_SIZES[name]
        gain = pixel_size * WATER_ATTENUATION
        size = len(hounsfield)
        circle = np.hypot(*(np.indices(hounsfield.shape) - size // 2)) < size // 2 - 2
        truth = (1 + hounsfield / 1000).clip(0) * circle
        evaluate = partial(compute_psnr, truth, circle)

        for scan, (num_views, photons) in SCANS.items():
            angles = np.linspace(0, 180, num_views, endpoint=False)
            observed = gain * simulate_sinogram(truth, angles)
            noise = None
            y = observed / gain
            weights = np.ones_like(observed)
            if photons:
                noise = sj.TransmissionNoise(photons)
                observed = np.random.default_rng(0).poisson(photons * np.exp(-observed))
                y = noise.unbiased(observed.astype(float)) / gain
                weights = (observed + 0.5) * gain**2
            unit_radon = sj.Radon(angles, truth.shape, num_detectors=size)
            radon = sj.Radon(angles, truth.shape, pixel_size=pixel_size, water=WATER_ATTENUATION)
            print(f"{name}, {scan}, FBP: {evaluate(unit_radon.filtered_back_projection(y)):.2f} dB")
            baselines = {
                "svmbir": partial(
                    reconstruct_svmbir, y, weights / weights.max(), angles, cache.name
                ),
                "tv": partial(reconstruct_total_variation, y, weights, unit_radon),
            }
            for method in args.methods:
                label = method
                if method in baselines:
                    psnr, seconds, level = search_level(
                        baselines[method], evaluate, levels[method, scan]
                    )
                    levels[method, scan] = level
                    label += f" at level {level}"
                else:
                    start = time.perf_counter()
                    x = sj.restore(jax.random.key(0), observed, radon, noise=noise, method=method).x
                    psnr = evaluate(1 + x / 1000)
                    seconds = time.perf_counter() - start
                print(f"{name}, {scan}, {label}: {psnr:.2f} dB in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
