"""Clean images for training and tuning. Each is `(size, size, C)` floats in [0, 1]."""

import string
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

from benchmarks.simulation.noises import sample_log_uniform, smooth_channels


def read_photos(directory: Path) -> list[np.ndarray]:
    """Read every file in `directory` as an 8-bit RGB array."""
    return [np.asarray(Image.open(path).convert("RGB")) for path in sorted(directory.iterdir())]


def sample_photo_crop(
    rng: Generator, photos: list[np.ndarray], size: int, zoom: float
) -> np.ndarray:
    """Return a crop of one of the 8-bit `photos`. Half the time, it is the most textured of 8."""
    photo = photos[rng.integers(len(photos))]
    side = min(round(size / zoom), *photo.shape[:2])
    corners = rng.integers(np.array(photo.shape[:2]) - side + 1, size=(rng.choice([1, 8]), 2))
    crops = (photo[top : top + side, left : left + side] for top, left in corners)
    crop = max(crops, key=lambda x: np.quantile(abs(np.diff(x[::3, :, 1].astype(int))), 0.3))
    resized = Image.fromarray(crop).resize((size, size), Image.Resampling.BICUBIC)
    return np.asarray(resized, np.float32) / 255


def sample_zoom(rng: Generator, noise_kind: str) -> float:
    """Return a magnification. Camera output is smoother than the downsampled training photos."""
    if noise_kind in ("camera", "real") and rng.random() < 0.7:
        return sample_log_uniform(rng, 1.3, 4)
    return rng.choice([1, 1, 1, 0.6, 0.8, 1.5, 2.5])


def draw_color_chart(rng: Generator, size: int) -> np.ndarray:
    """Draw uniform color patches, separated by a dark grid."""
    side = int(rng.integers(40, 200))
    positions = np.arange(size) + rng.integers(side, size=(2, 1))
    colors = 0.05 + 0.85 * rng.random((size // side + 2,) * 2 + (3,)) ** 1.3
    x = colors[np.ix_(*positions // side)]
    is_grid = positions % side < side // 6
    x[is_grid[0]] = x[:, is_grid[1]] = rng.uniform(0.04, 0.2)
    return smooth_channels(x, 1.2).astype(np.float32)


def draw_text(rng: Generator, size: int) -> np.ndarray:
    """Draw lines of random letters, dark on a light background."""
    background = rng.choice([255, rng.integers(150, 250)])
    foreground = rng.integers(0, 90)
    font_size = int(rng.integers(14, 50))
    image = Image.new("L", (2 * size, 2 * size), int(background))
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(font_size)
    for top in range(0, 2 * size, round(font_size * rng.uniform(1, 1.6))):
        line = "".join(rng.choice(list(string.ascii_letters + 9 * " "), 5 * size // font_size))
        canvas.text((0, top), line, int(foreground), font)
    return _downsample(image, size)


def draw_dead_leaves(rng: Generator, size: int) -> np.ndarray:
    """Draw a fine texture from a dead leaves model, whose shapes are overlapping line segments."""
    image = Image.new("L", (2 * size, 2 * size), 100)
    canvas = ImageDraw.Draw(image)
    scale = sample_log_uniform(rng, 2.5, 14)
    aspect_ratio = rng.choice([0.6, 2, 5])
    for _ in range(min(int(14 * size**2 / scale**2 / aspect_ratio), 5000)):
        start = rng.uniform(0, 2 * size, 2)
        width = scale * sample_log_uniform(rng, 0.4, 1.6)
        end = start + aspect_ratio * width * rng.normal(size=2)
        canvas.line([*start, *end], int(rng.integers(20, 235)), round(width))
    return _downsample(image, size)


def draw_cells(rng: Generator, size: int) -> np.ndarray:
    """Draw textured nuclei and filaments on a dark background."""

    def sample_field(width: float) -> np.ndarray:
        values = ndimage.gaussian_filter(rng.normal(size=(size, size)), width)
        return values / values.std()

    is_nucleus = sample_field(rng.uniform(4, 10)) > rng.uniform(0.3, 1.3)
    nuclei = is_nucleus * np.exp(0.3 * sample_field(1.5))
    filaments = np.exp(-((sample_field(rng.uniform(3, 9)) / 0.1) ** 2) + sample_field(9) / 2)
    x = ndimage.gaussian_filter(nuclei + rng.uniform(0, 1) * filaments, rng.uniform(0.7, 1.6))
    return (0.02 + 0.9 * x / (x.max() + 1e-9))[..., None].astype(np.float32)


def draw_point_sources(rng: Generator, size: int) -> np.ndarray:
    """Draw blurred point sources with Pareto-distributed fluxes, as in an astronomical image."""
    x = np.zeros((size, size))
    count = 1 + int(size**2 * sample_log_uniform(rng, 3e-4, 1e-2))
    x[*rng.integers(size, size=(2, count))] = rng.pareto(1.2, count) + 0.3
    x = ndimage.gaussian_filter(x, rng.uniform(0.8, 2))
    return (0.1 + 0.85 * x / x.max())[..., None].astype(np.float32)


def simulate_fluorescence(rng: Generator, x: np.ndarray) -> np.ndarray:
    """Convert `x` to a smooth, mostly dark grayscale image with a few bright regions."""
    support = ndimage.gaussian_filter(rng.normal(size=x.shape[:2]), 9) > rng.uniform(-0.05, 0.02)
    x = (x[..., :1] - x.min()) ** rng.uniform(1, 3) * support[..., None]
    x = ndimage.gaussian_filter(x, rng.uniform(0.6, 1.3))
    x = rng.uniform(0.2, 1) * x / (x.max() + 1e-9) + sample_log_uniform(rng, 1e-4, 0.02)
    return x.astype(np.float32)


def _downsample(image: Image.Image, size: int) -> np.ndarray:
    resized = image.resize((size, size), Image.Resampling.LANCZOS)
    return np.asarray(resized, np.float32)[..., None] / 255
