"""Reading of measured point spread functions, through the loader of `--kernel`."""

from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from scipy import ndimage

import scorejax as sj
from scorejax.cli.restore_files import load_kernel

KERNEL = ndimage.gaussian_filter(np.pad(np.tri(3, 4), 7), 0.7)
RADII = np.hypot(*np.mgrid[-15:16, -15:16])


def sample_motion_kernel(seed):
    """Return an off-center motion blur kernel with a maximum of 1."""
    steps = np.random.default_rng(seed).normal(size=(2, 300))
    path = ndimage.gaussian_filter1d(steps, 20).cumsum(1)
    path -= path.mean(1, keepdims=True)
    counts = np.histogram2d(*(6 * path / abs(path).max() + 1), 25, [(-12.5, 12.5)] * 2)[0]
    kernel = ndimage.gaussian_filter(counts, 0.7)
    return kernel / kernel.max()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("offset", [0, 0.02, 0.1])
@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("order", [np.asarray, np.fft.ifftshift])
def test_measured_psf_is_corrected_without_shift(seed, offset, is_inverted, order):
    kernel = sample_motion_kernel(seed)
    measured = kernel + offset * (1 + 0.1 * np.random.default_rng(0).normal(size=kernel.shape))
    measured = order(measured / measured.max())
    sj.write_image("k.png", 1 - measured if is_inverted else measured)
    assert abs(load_kernel("k.png")[0] - kernel / kernel.sum()).sum() < 0.03 + offset


@pytest.mark.parametrize(
    "kernel",
    [
        np.ones((9, 9)),
        RADII < 15.5,
        (RADII < 15.5) & (RADII > 9),
        np.exp(-((RADII / 9) ** 2)),
        np.exp(-((RADII / 30) ** 2)),
        (1 + (RADII / 3) ** 2) ** -1.5,
        np.sinc(RADII / 4) * np.exp(-RADII / 3),
        np.eye(9),
        np.pad([[1, 0, 0, 0, 0, 0, 1]], ((3, 3), (0, 0))),
        np.pad(np.ones((3, 3)), ((1, 11), (2, 10))),
        sj.disk_kernel(3),
        sj.motion_kernel(15, 30),
    ],
)
def test_valid_psf_is_unchanged(kernel):
    np.save("k.npy", kernel)
    np.testing.assert_allclose(load_kernel("k.npy")[0], kernel / kernel.sum(), atol=1e-7)


def test_ambiguous_psf_is_rejected():
    np.save("corner.npy", np.pad([[4, 2], [2, 1]], (0, 9)))
    np.save("low_contrast.npy", np.random.default_rng(0).normal(100 + 3 * (RADII < 2)))
    messages = {"corner.npy": "FFT order, or a shift", "low_contrast.npy": "no significant peak"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            load_kernel(name)


def format_kernel(delimiter, line_end="\n"):
    return "".join(delimiter.join(map(str, row)) + line_end for row in KERNEL)


@pytest.mark.parametrize(
    "text",
    [
        *map(format_kernel, [",", ", ", ";", "\t", " ", "   "]),
        "\N{ZERO WIDTH NO-BREAK SPACE}" + format_kernel(",", "\r\n"),
        "# PSF; measured, 0.1 um\n" + format_kernel(" "),
        format_kernel(",", ",\n") + ",,,\n",
        format_kernel(";").replace(".", ","),
        format_kernel("\t").replace(".", ","),
    ],
    ids=range(11),
)
def test_text_kernel_is_read(text):
    Path("kernel.csv").write_bytes(text.encode())
    np.testing.assert_allclose(load_kernel("kernel.csv")[0], KERNEL / KERNEL.sum(), atol=1e-7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0,1,2\n1,2,1\n2,4,2\n1,2,1", "first row counts up"),
        ("0,1,2,1\n1,2,4,2\n2,1,2,1", "first column counts up"),
        ("a,b,c\n1,2,1", "'a'"),
        ("0,25\n0,5\n0,25", "decimal comma"),
        ("0,25 0,5 0,25", "'25 0'"),
        ("500;1,000;500", "decimals or thousands"),
        ("500\t1.000\t500", "decimals or thousands"),
        ("#DIV/0!,2,1\n2,4,2\n1,2,1", "#DIV/0!"),
        ("1\t\t\n\t1\t\n\t\t1", "number of columns"),
        ("1,,1\n1,2,1", "''"),
        ("", "empty"),
    ],
)
def test_ambiguous_text_kernel_is_rejected(text, message):
    Path("kernel.txt").write_text(text)
    with pytest.raises(ValueError, match=rf"kernel\.txt.*{message}.*\.npy"):
        load_kernel("kernel.txt")


@pytest.mark.parametrize("color_map", ["jet", "viridis", "hot", "Blues", "coolwarm"])
def test_color_mapped_kernel_is_rejected(color_map):
    matplotlib.image.imsave("kernel.png", KERNEL, cmap=color_map)
    with pytest.raises(ValueError, match="color map"):
        load_kernel("kernel.png")


@pytest.mark.parametrize("noise_std", [0, 0.01])
def test_tinted_kernel_is_accepted(noise_std):
    colors = 0.05 + KERNEL[..., None] * [0.3, 0.9, 0.1]
    sj.write_image("kernel.png", np.random.default_rng(0).normal(colors, noise_std))
    assert abs(load_kernel("kernel.png")[0] - KERNEL / KERNEL.sum()).sum() < 0.03 + 10 * noise_std
