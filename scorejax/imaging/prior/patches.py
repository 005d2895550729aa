"""Random training patches from a set of clean images."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from scorejax._types import StrPath
from scorejax.imaging.io.formats import SUFFIXES, find_image_files
from scorejax.imaging.io.read import read_image
from scorejax.imaging.pixels import (
    LUMA,
    as_image_array,
    check_image_shape,
    get_white_value,
    has_equal_channels,
)

_SCALES = (1.0, 0.8, 0.6)
# A color network also denoises grayscale images, so at least this fraction of batches are those.
_MIN_GRAYSCALE_FRACTION = 0.15


@dataclasses.dataclass(frozen=True, eq=False)
class PatchDataset:
    """Images of shape `(H, W, 1)` or `(H, W, 3)`, each with sides of at least `patch_size`."""

    images: list[np.ndarray]
    patch_size: int

    def sample_batch(self, rng: np.random.Generator, size: int, max_channels: int) -> np.ndarray:
        """Return `size` augmented patches, which are all grayscale or all in color."""
        areas = np.array([image.shape[0] * image.shape[1] for image in self.images], float)
        color_areas = areas * [image.shape[2] == 3 for image in self.images]
        color_probability = (1 - _MIN_GRAYSCALE_FRACTION) * color_areas.sum() / areas.sum()
        grayscale = max_channels == 1 or rng.random() > color_probability
        weights = areas if grayscale else color_areas
        indices = rng.choice(len(weights), size, p=weights / weights.sum())
        return np.stack([self._sample_patch(rng, self.images[i], grayscale) for i in indices])

    def _sample_patch(
        self, rng: np.random.Generator, image: np.ndarray, grayscale: bool
    ) -> np.ndarray:
        size = self.patch_size
        top, left = rng.integers(np.subtract(image.shape[:2], size - 1))
        patch = image[top : top + size, left : left + size].astype(np.float32)
        patch = np.rot90(patch if rng.random() < 0.5 else patch[::-1], int(rng.integers(4)))
        if rng.random() < 0.1:
            patch = patch[..., ::-1]
        if rng.random() < 0.25:
            patch = patch * rng.uniform(0.4, 1)
        return patch @ LUMA[:, None] if grayscale and patch.shape[2] == 3 else patch


def load_patch_dataset(
    images: StrPath | Iterable[ArrayLike], patch_size: int, data_range: float | None
) -> PatchDataset:
    """Validate the images of a directory tree or a list, and return them at three scales."""
    from scorejax.imaging.io.vips import resize_lanczos

    scaled_images = []
    for name, image in _iterate_images(images, data_range):
        check_image_shape(name, image.shape)
        if min(image.shape[:2]) < patch_size:
            raise ValueError(
                f"{name} is {image.shape[1]}x{image.shape[0]}, smaller than a patch. "
                f"Remove it, or lower patch_size from {patch_size}."
            )
        if not -0.5 <= image.min() <= image.max() <= 1.5:
            raise ValueError(
                f"{name} must have finite values from 0 to 1, but they range from {image.min():g} "
                f"to {image.max():g}. Pass the value of white as data_range."
            )
        image = np.atleast_3d(image)
        if has_equal_channels(image):
            image = image[..., :1]
        for scale in _SCALES:
            scaled = resize_lanczos(image, scale).astype(np.float16)
            if min(scaled.shape[:2]) >= patch_size:
                scaled_images.append(scaled)
    if not scaled_images:
        raise ValueError(f"There are no images ({', '.join(SUFFIXES)}) in {images}.")
    return PatchDataset(scaled_images, patch_size)


def _iterate_images(
    images: StrPath | Iterable[ArrayLike], data_range: float | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each image, divided by its value of white, after its name for error messages."""
    if not isinstance(images, str | os.PathLike):
        for i, pixels in enumerate(map(as_image_array, images)):
            yield (
                f"images[{i}]",
                pixels.astype(np.float32) / (data_range or get_white_value(pixels.dtype)),
            )
        return
    if not Path(images).is_dir():
        raise NotADirectoryError(f"{images} is not a directory.")
    for path in find_image_files(Path(images)):
        image = read_image(path, data_range=data_range)
        yield from ((str(path), image.pixels[plane]) for plane in image.planes)
