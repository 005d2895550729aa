"""`scorejax demo`: score estimation and image restoration, in one figure."""

import io
from importlib import resources
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import scorejax as sj
from scorejax._files import write_atomically
from scorejax.cli.console import has_progress_bars

_NUM_SAMPLES = 4000
_NOISE_STD = 0.02


def run_demo(output: Path, *, seed: int = 0, overwrite: bool = False) -> None:
    """Learn a score, restore a photograph, print the errors, and plot both to `output`."""
    score_key, photo_key = jax.random.split(jax.random.key(seed))
    figure = Figure(figsize=(13, 7.2), layout="constrained")
    file_format = output.suffix[1:].lower()
    if file_format not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"Cannot write a figure to {output}. Use a .png, .jpg, .pdf or .svg name.")
    top, bottom = figure.subplots(2, 4)
    _plot_learned_score(score_key, list(top))
    _plot_restoration(photo_key, list(bottom))
    for axes in figure.axes:
        axes.set(xticks=[], yticks=[], box_aspect=1)
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=110)
    write_atomically(output, buffer.getvalue(), overwrite=overwrite)
    print(f"Wrote {output}")


def _embed_spiral(u: Float[Array, " 1"]) -> Float[Array, " 2"]:
    angle = 2.5 * jnp.pi * u[0]
    return (0.25 + 0.75 * u[0]) * jnp.stack([jnp.cos(angle), jnp.sin(angle)])


def _plot_learned_score(key: PRNGKeyArray, panels: list[Axes]) -> None:
    print(f"1. Learning a score from {_NUM_SAMPLES} samples near a spiral")
    data_key, fit_key, test_key = jax.random.split(key, 3)
    truth = sj.NoisyManifold(_embed_spiral, d=1, noise_std=0.08)
    sample = jax.jit(jax.vmap(truth.sample))
    data = np.asarray(sample(jax.random.split(data_key, _NUM_SAMPLES)))
    prior, _ = sj.fit(fit_key, data, progress=has_progress_bars())

    test_points = sample(jax.random.split(test_key, _NUM_SAMPLES))
    score, hessian = _compute_derivatives(prior, test_points)
    true_score, true_hessian = _compute_derivatives(truth, test_points)
    for name, estimate, exact in (("score", score, true_score), ("Hessian", hessian, true_hessian)):
        error = np.sum((estimate - exact) ** 2) / np.sum(exact**2)
        print(f"   relative squared error of the {name}: {error:.1%}")

    points = np.asarray(test_points).T
    panels[0].scatter(*data.T, s=2, color="black", alpha=0.4)
    panels[1].quiver(*points[:, :500], *score[:500].T, color="tab:blue")
    for axes, matrices in zip(panels[2:], (hessian, true_hessian), strict=True):
        axes.scatter(*points, c=-np.trace(matrices, axis1=1, axis2=2), s=4, vmin=0, vmax=300)
    titles = "Samples", "Learned score", "Learned Hessian (trace)", "Exact Hessian (trace)"
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlim=(-1.2, 1.1), ylim=(-1.0, 1.3))


def _compute_derivatives(
    prior: sj.AbstractPrior, points: Float[Array, "rows dim"]
) -> tuple[Float[np.ndarray, "rows dim"], Float[np.ndarray, "rows dim dim"]]:
    """Return the score and the Hessian of `prior` at each of the `points`."""
    differentiate = jax.jit(jax.vmap(lambda x: (prior.score(x), sj.hessian(prior, x))))
    return jax.device_get(differentiate(points))


def _plot_restoration(key: PRNGKeyArray, panels: list[Axes]) -> None:
    print("2. Restoring a blurred, noisy photograph (by Rachel Michetti, CC0)")
    with resources.as_file(resources.files("scorejax") / "data" / "coffee.png") as path:
        photo = sj.read_image(path).pixels
    noise_key, key = jax.random.split(key)
    blur = sj.Blur(sj.motion_kernel(15, angle=30))
    y = blur(photo) + _NOISE_STD * jax.random.normal(noise_key, photo.shape)

    def plot_image(axes: Axes, name: str, image: Array) -> None:
        title = f"{name}: {sj.psnr(image, photo):.2f} dB"
        print(f"   {title}")
        axes.imshow(np.clip(image, 0, 1))
        axes.set_title(title)

    panels[0].imshow(photo)
    panels[0].set_title("Original")
    plot_image(panels[1], "Blurred", y)
    progress = has_progress_bars()
    for axes, name, method in ((panels[2], "Default", "auto"), (panels[3], "SNORE", "snore")):
        result = sj.restore(key, y, blur, noise_std=_NOISE_STD, method=method, progress=progress)
        plot_image(axes, f"{name}, {result.num_steps} steps", result.x)
