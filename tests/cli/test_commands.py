"""The commands. Each restoration is 48x48 and grayscale, so that few programs are compiled."""

import os
import subprocess
import sys

import jax
import numpy as np
import PIL.Image
import pytest
import tifffile
from scipy import ndimage
from skimage import data

import scorejax as sj
from scorejax.cli import restore_files
from scorejax.cli.commands import main

CROP = np.s_[120:168, 230:278]
CLEAN = data.camera()[CROP] / 255
NOISE = np.random.default_rng(0).normal(size=CLEAN.shape)


def run_command(command):
    assert main(command.split()) == 0


def read_psnr(path, clean=CLEAN):
    return sj.psnr(sj.read_image(path).pixels, clean)


@pytest.mark.parametrize("name", ["in.png", "in.jpg"])
@pytest.mark.parametrize("command", ["denoise", "deblur"])
def test_clipped_and_compressed_files_improve_with_estimated_noise(name, command):
    full_image = (2 * data.camera().astype(float) / 255 - 0.4).clip(0, 1)
    degraded = ndimage.gaussian_filter(full_image, 1.5) if command == "deblur" else full_image
    clean = full_image[CROP]
    y = degraded[CROP] + 0.04 * NOISE
    assert np.mean((y < 0) | (y > 1)) > 0.1
    PIL.Image.fromarray((255 * y).round().clip(0, 255).astype(np.uint8)).save(name, quality=75)
    run_command(f"{command} {name} out.png" + " --kernel gaussian:1.5" * (command == "deblur"))
    # Compression has already removed most of the noise that denoising can remove.
    gain = 1 if (command, name) == ("denoise", "in.jpg") else 2
    assert read_psnr("out.png", clean) > read_psnr(name, clean) + gain


def test_estimated_noise_deblurs_jpeg_as_well_as_best_given_level():
    """`min_noise_std` is below the true noise, so without a margin the result has ringing."""
    full_image = data.astronaut()[100:196, 200:296] / 255
    y = ndimage.convolve(full_image, sj.motion_kernel(9, 30)[..., None])[16:80, 16:80]
    y += 20 / 255 * np.random.default_rng(0).normal(size=y.shape)
    PIL.Image.fromarray((255 * y).round().clip(0, 255).astype(np.uint8)).save("in.jpg", quality=75)
    results = []
    for option in ("", "--noise 20/255", "--noise 25/255", "--noise 30/255"):
        run_command(f"deblur in.jpg out.png --kernel motion:9,30 --overwrite {option}")
        results.append(read_psnr("out.png", full_image[16:80, 16:80]))
    assert results[0] > max(results) - 0.3


def test_inpainting_mask_applies_to_upright_image():
    is_missing = np.zeros(CLEAN.shape, bool)
    is_missing[10:12, 5:30] = True
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    rotated = np.rot90(np.where(is_missing, 255, 255 * CLEAN)).astype(np.uint8)
    PIL.Image.fromarray(rotated).save("in.png", exif=exif)
    PIL.Image.fromarray(is_missing).convert("RGB").save("mask.png")
    run_command("inpaint in.png out.png --mask mask.png")
    assert read_psnr("out.png") > read_psnr("in.png") + 12


def test_batch_keeps_formats_and_matches_restore(key):
    y = (CLEAN + 0.04 * NOISE).clip(0, 1)
    sj.write_image("a.png", y, like=sj.Image(y, CLEAN, np.dtype(np.uint16), 65535))
    np.save("b.npy", y)
    run_command("denoise a.png b.npy out --noise 10/255")
    expected = sj.restore(key, y, noise_std=10 / 255).x
    np.testing.assert_allclose(np.load("out/b.npy"), expected, atol=1e-6)
    result = sj.read_image("out/a.png")
    assert result.dtype == np.uint16
    np.testing.assert_allclose(result.pixels, expected, atol=1e-4)
    np.testing.assert_array_equal(result.alpha, sj.read_image("a.png").alpha)


def test_float_input_keeps_its_data_range():
    np.save("in.npy", 255 * (CLEAN + 0.04 * NOISE))
    run_command("denoise in.npy out.npy --data-range 255")
    assert np.std(np.load("out.npy") - 255 * CLEAN) < 0.03 * 255


@pytest.fixture
def restore_calls(monkeypatch):
    """Replace `restore` by nearest-neighbor upsampling, and record_call its arguments."""
    restore_calls = []

    def record_call(key, y, operator, **options):
        restore_calls.append({"key": key, "operator": operator, **options})
        zoom = getattr(operator, "factor", 1)
        return sj.Restoration(y.repeat(zoom, 0).repeat(zoom, 1), None, 0)

    monkeypatch.setattr(restore_files, "restore", record_call)
    sj.write_image("in.png", CLEAN)
    return restore_calls


def test_options_are_passed_to_restore(restore_calls, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    sj.save("prior", sj.ImagePrior(sj.image_prior().network, sigma_range=(0.1, 0.5)))
    run_command(
        "upscale in.png a.png --factor 3 --kernel disk:2 --seed 7 --method snore --prior prior"
    )
    run_command("despeckle in.png a.png --looks 4 --overwrite --quiet --no-data 51")
    first, second = restore_calls
    assert first["operator"].factor == 3
    assert first["key"] == jax.random.key(7)
    assert (first["method"], first["progress"]) == ("snore", True)
    assert first["prior"].sigma_range == (0.1, 0.5)
    assert (second["operator"], second["progress"]) == (sj.Speckle(4), False)
    assert second["no_data"] == pytest.approx(0.2)


def test_load_kernel_agrees_across_sources():
    kernel = np.arange(16).reshape(4, 4) * 17
    np.save("k.npy", kernel)
    PIL.Image.fromarray(kernel.astype(np.uint8)).convert("RGBA").save("k.png")
    for name in ("k.npy", "k.png"):
        np.testing.assert_allclose(
            restore_files.load_kernel(name)[0], kernel / kernel.sum(), rtol=1e-6
        )
    np.testing.assert_array_equal(
        restore_files.load_kernel("motion:9,-30")[0], sj.motion_kernel(9, -30)
    )
    np.testing.assert_array_equal(restore_files.load_kernel("disk:2.5")[0], sj.disk_kernel(2.5))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sharpen in.png out.png", "Unknown command"),
        ("denoise in.png", "IN OUT"),
        ("denoise absent.png out.png", "absent.png: No such file"),
        ("denoise text.png out.png", "text.png is corrupt"),
        ("denoise in.png in.png", "Pass --overwrite"),
        ("denoise in.png out.doc", "must end in"),
        ("denoise in.png absent/out.png", "no directory absent"),
        ("denoise in.png out.png --noise loud", "10/255"),
        ("denoise in.png out.png --seed -1", "--seed"),
        ("denoise in.png out.png --prior in.png", "not a safetensors file"),
        ("denoise in.png out.png --prior mixture", "not an image prior"),
        ("denoise in.png black.png out.png", "must be a directory"),
        ("denoise in.png in.png out", "would both be written"),
        ("denoise bytes.npy out.png", "PNG cannot store values from"),
        ("denoise stack.npy out.jpg", "JPEG cannot store 5 frames. Use .tif"),
        ("denoise wide.npy out.jpg", "a side of over 65500"),
        ("denoise empty out", "no images"),
        ("deblur in.png out.png --kernel gaussian", "gaussian:STD"),
        ("deblur in.png out.png --kernel disk:-1", "radius"),
        ("deblur in.png out.png --kernel black.png", "black.png: A blur kernel must have"),
        ("inpaint in.png out.png --mask in.png", "is not a mask"),
        ("inpaint in.png out.png --mask black.png", "a single color"),
        ("inpaint in.png out --mask dot.npy", "The mask has shape (2, 2)"),
        ("inpaint in.png out.png", "no transparent region"),
        ("upscale in.png out.png --factor 1.4", "Pass an integer"),
        ("upscale stack.npy out.tif --factor 400", "GB of memory"),
        ("upscale in.png out.png --factor 0", "--factor"),
        ("despeckle in.png out.png --looks 0", "looks"),
        ("train absent out.safetensors", "absent is not a directory"),
        ("train . in.png", "Pass --overwrite"),
        ("convert absent.pth out.safetensors", "absent.pth: No such file"),
        ("demo absent/figure.png", "no directory absent"),
    ],
)
def test_invalid_command_prints_one_line_before_restoring(
    restore_calls, capfd, tmp_path, command, message
):
    (tmp_path / "text.png").write_text("Not an image.")
    sj.write_image("black.png", 0 * CLEAN)
    sj.save("mixture", sj.GaussianMixture([1.0], [[0.0]], [[[1.0]]]))
    np.save("stack.npy", np.zeros((5, 300, 300), "u1"))
    np.save("wide.npy", np.zeros((1, 70_000), "u1"))
    os.mkdir("empty")
    np.save("bytes.npy", 255 * CLEAN)
    np.save("dot.npy", np.eye(2))
    before = set(tmp_path.rglob("*"))
    assert main(command.split()) != 0
    [line] = capfd.readouterr().err.splitlines()
    assert message in line
    assert not restore_calls
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nan.npy out", "nan.npy: y must be finite"),
        ("bytes.npy out --data-range 1", "--data-range is 1"),
        ("in.npy out --noise 25", "25/255"),
    ],
)
def test_error_from_restore_prints_one_line(capfd, arguments, message):
    np.save("in.npy", CLEAN)
    np.save("nan.npy", np.where(NOISE > 3, np.nan, CLEAN))
    np.save("bytes.npy", 255 * CLEAN)
    assert main(["denoise", *arguments.split()]) == 1
    [line] = capfd.readouterr().err.splitlines()
    assert message in line and not os.path.exists("out")


def test_inpainting_fills_transparent_region_and_makes_it_opaque():
    gray_alpha = np.dstack([255 * CLEAN, np.full(CLEAN.shape, 255)]).astype(np.uint8)
    gray_alpha[10:12, 5:30] = 0
    PIL.Image.fromarray(gray_alpha).save("in.png")
    run_command("inpaint in.png out.png")
    assert (
        read_psnr("out.png") > read_psnr("in.png") + 12
        and sj.read_image("out.png").alpha.min() == 1
    )


def test_denoising_stack_preserves_no_data_pixels():
    clean = np.stack([CLEAN, CLEAN.T, CLEAN[::-1], CLEAN], -1).reshape(48, 48, 2, 2)
    clean = np.moveaxis(8000 + 1000 * clean, 2, 0)
    y = np.int16(np.random.default_rng(0).normal(clean, 40))
    y[:, :6] = y[1, ..., 1] = -9999
    options = {"photometric": "minisblack", "planarconfig": "contig"}
    tifffile.imwrite("in.tif", y, extratags=[(42113, "s", 0, "-9999")], **options)
    run_command("denoise in.tif out.tif")
    x = tifffile.imread("out.tif")
    has_data = y != -9999
    np.testing.assert_array_equal(x != -9999, has_data)
    assert x.dtype == y.dtype and np.sqrt(np.mean((x - clean)[has_data] ** 2)) < 25


def test_help_does_not_import_heavy_modules(request):
    environment = {**os.environ, "PYTHONPATH": str(request.config.rootpath)}
    command = [sys.executable, "-X", "importtime", "-m", "scorejax", "deblur", "--help"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "--kernel" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "cyclopts" in imported
    assert not imported & {"jax", "numpy", "pyvips"}
