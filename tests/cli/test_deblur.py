"""`scorejax deblur` with no kernel, and on z-stacks."""

import warnings

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from skimage import data

import scorejax as sj
from scorejax.cli import restore_files, stacks
from scorejax.cli.commands import main
from scorejax.cli.restore_files import load_kernel

KERNEL = sj.gaussian_kernel([1.5, 1, 1])


@pytest.fixture
def restore_calls(monkeypatch):
    """Replace `restore` by a multiplication by 3, and record its arguments."""
    calls = []

    def record_call(key, y, operator, **_):
        calls.append((y, operator))
        return sj.Restoration(3 * y, None, 1, operator=operator)

    monkeypatch.setattr(restore_files, "restore", record_call)
    return calls


def test_saved_kernel_matches_estimate(monkeypatch, capsys):
    def estimate_kernel(key, y, operator, **_):
        warnings.warn("A region is unchanged.", RuntimeWarning, stacklevel=1)
        operators.append(operator.fitted_to(y))
        return sj.Restoration(y, None, 6, operator=operators[-1])

    monkeypatch.setattr(restore_files, "restore", estimate_kernel)
    sj.write_image("in.png", ndimage.convolve(data.camera()[::4, ::4], sj.motion_kernel(9, 20)))
    for name in ("k.npy", "k.png"):
        operators = []
        assert main(["deblur", "in.png", "out.png", "--save-kernel", name, "--overwrite"]) == 0
        np.testing.assert_allclose(load_kernel(name)[0], operators[0].kernel, atol=1e-5)
    assert "in.png: A region is unchanged." in capsys.readouterr().err


def test_sharp_image_is_unchanged(capsys):
    photo = data.astronaut()[::4, ::4]
    sj.write_image("in.png", photo)
    assert main(["deblur", "in.png", "out.png"]) == 0
    np.testing.assert_allclose(255 * sj.read_image("out.png").pixels, photo, atol=1e-3)
    assert "unchanged" in capsys.readouterr().err


@pytest.mark.parametrize("flavor", ["imagej", "ome"])
def test_stack_is_restored_in_tiles_without_clipping(flavor, restore_calls, monkeypatch):
    monkeypatch.setattr(stacks, "_MAX_TILE_VOXELS", 20_000)
    values = np.random.default_rng(0).integers(65535, size=(2, 9, 2, 40, 50), dtype=np.uint16)
    tifffile.imwrite("in.tif", values, metadata={"axes": "TZCYX"}, **{flavor: True})
    np.save("k.npy", np.pad(KERNEL, [(0, 0), (5, 5), (5, 5)]))
    assert main(["deblur", "in.tif", "out.tif", "--kernel", "k.npy"]) == 0
    np.testing.assert_allclose(tifffile.imread("out.tif"), 3.0 * values, rtol=1e-5)
    assert (
        len(restore_calls) > 4
        and len({y.shape for y, _ in restore_calls}) == 1
        and len(restore_calls[0][0]) == 9
    )


def test_kernel_is_resampled_and_its_offset_subtracted(restore_calls):
    def write_stack(name, values, depth, side):
        metadata = {"axes": "ZYX", "spacing": depth, "unit": "um"}
        tifffile.imwrite(
            name, np.float32(values), imagej=True, resolution=[1 / side] * 2, metadata=metadata
        )

    write_stack("in.tif", np.ones((6, 20, 20)), 0.3, 0.1)
    write_stack("k.tif", 100 + 1e6 * np.pad(sj.gaussian_kernel([4.5, 2, 2]), 3), 0.1, 0.05)
    assert main(["deblur", "in.tif", "out.tif", "--kernel", "k.tif"]) == 0
    kernel = np.asarray(restore_calls[0][1].kernel)
    offsets = np.indices(kernel.shape).reshape(3, -1).T - np.array(kernel.shape) // 2
    np.testing.assert_allclose(np.sqrt(kernel.ravel() @ offsets**2), [1.5, 1, 1], rtol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.png out.png --kernel disk:2 --save-kernel k.png", "not both"),
        ("in.png out.png --save-kernel out.png", "a separate file"),
        ("in.png out.png --save-kernel k.jpg", "a separate file"),
        ("in.png out/ --save-kernel k.png", "one image"),
        ("stack.tif out.tif --save-kernel k.png", "takes one image, but stack.tif contains"),
        ("in.png out.tif --kernel stack.tif", "no axis of depth"),
    ],
)
def test_invalid_deblur_command_prints_error(arguments, message, capsys):
    sj.write_image("in.png", np.eye(40))
    tifffile.imwrite("stack.tif", KERNEL.astype("f"), metadata={"axes": "ZYX"})
    assert main(["deblur", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


def test_unknown_voxel_unit_is_rejected(restore_calls, capsys):
    for name, unit in [("in.tif", "mils"), ("kernel.tif", "um")]:
        values = np.float32(sj.gaussian_kernel([1, 1, 1]))
        tifffile.imwrite(name, values, imagej=True, metadata={"axes": "ZYX", "unit": unit})
    assert main(["deblur", "in.tif", "out.tif", "--kernel", "kernel.tif"]) == 1
    assert "image's voxel size has an unknown unit" in capsys.readouterr().err
