"""`read_image` and `write_image`, checked against Pillow and tifffile."""

import os
import struct
import zlib

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from PIL import ImageCms, ImageOps

import scorejax as sj


def make_values(shape, dtype=np.uint8):
    values = np.random.default_rng(0).random(shape)
    return (values * np.iinfo(dtype).max if np.dtype(dtype).kind == "u" else values).astype(dtype)


def copy_image(source, target):
    image = sj.read_image(source)
    sj.write_image(target, image.pixels, like=image)
    return target


@pytest.mark.parametrize("channels", [(), (2,), (3,), (4,)])
@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [(suffix, dtype) for suffix in (".png", ".tif", ".npy") for dtype in (np.uint8, np.uint16)]
    + [(".tif", np.float32), (".npy", np.float32)],
)
def test_bit_depth_and_alpha_round_trip_exactly(tmp_path, suffix, dtype, channels):
    stored = make_values((17, 19, *channels), dtype)
    options = {"planarconfig": "contig", "extrasamples": [2]} if channels in [(2,), (4,)] else {}
    photometric = "rgb" if channels > (2,) else "minisblack"
    tifffile.imwrite(tmp_path / "in.tif", stored, photometric=photometric, **options)
    middle = copy_image(tmp_path / "in.tif", tmp_path / f"middle{suffix}")
    if suffix == ".tif":
        np.testing.assert_array_equal(tifffile.imread(middle), stored, strict=True)
    np.testing.assert_array_equal(
        np.load(copy_image(middle, tmp_path / "out.npy")), stored, strict=True
    )


def test_pixels_do_not_depend_on_dtype(tmp_path):
    stored = make_values((7, 9, 3))
    PIL.Image.fromarray(stored).save(tmp_path / "8.png")
    tifffile.imwrite(tmp_path / "16.tif", stored.astype(np.uint16) * 257)
    tifffile.imwrite(tmp_path / "float.tif", stored / np.float32(255), photometric="rgb")
    np.save(tmp_path / "double.npy", np.asfortranarray(stored / 255))
    np.save(tmp_path / "big-endian.npy", (stored.astype(np.uint16) * 257).astype(">u2"))
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(sj.read_image(path).pixels, stored / 255, atol=1e-7)


@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 3), (1, 5), (5, 1, 3)])
def test_singleton_axes_are_kept(tmp_path, shape):
    sj.write_image(tmp_path / "thin.png", make_values(shape))
    np.testing.assert_allclose(
        sj.read_image(tmp_path / "thin.png").pixels * 255, make_values(shape), 1e-6
    )


@pytest.mark.parametrize("mode", ["P", "1", "LA"])
def test_palette_and_transparency_round_trip(tmp_path, mode):
    options = {"transparency": 0} if mode == "P" else {}
    PIL.Image.fromarray(make_values((9, 9, 4))).convert(mode).save(tmp_path / "in.png", **options)
    copy_image(tmp_path / "in.png", tmp_path / "out.png")
    before, after = (PIL.Image.open(tmp_path / n).convert("RGBA") for n in ("in.png", "out.png"))
    np.testing.assert_array_equal(after, before)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    exif = PIL.Image.Exif()
    exif.update({0x0112: orientation, 0x010F: "A camera maker"})
    ramp = np.add.outer(4 * np.arange(16), 7 * np.arange(24)).astype(np.uint8)
    source = tmp_path / f"in{suffix}"
    PIL.Image.fromarray(ramp).save(source, exif=exif, quality=100)
    upright = np.asarray(ImageOps.exif_transpose(PIL.Image.open(source)), float)
    np.testing.assert_allclose(sj.read_image(source).pixels * 255, upright, atol=1.01)
    written = PIL.Image.open(copy_image(source, tmp_path / f"out{suffix}"))
    np.testing.assert_allclose(ImageOps.exif_transpose(written), upright, atol=3)
    assert written.getexif()[0x010F] == "A camera maker"


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
def test_color_profile_and_resolution_are_kept(tmp_path, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    source = tmp_path / f"in{suffix}"
    PIL.Image.fromarray(make_values((8, 8, 3))).save(source, icc_profile=profile, dpi=(300, 300))
    with PIL.Image.open(copy_image(source, tmp_path / f"out{suffix}")) as written:
        assert written.info["icc_profile"] == profile
        assert float(written.info["dpi"][0]) == pytest.approx(300, abs=0.5)


def test_data_range_round_trips(tmp_path):
    stored = make_values((5, 6), np.uint16) // 16
    tifffile.imwrite(tmp_path / "12-bit.tif", stored)
    image = sj.read_image(tmp_path / "12-bit.tif", data_range=4095)
    np.testing.assert_allclose(image.pixels, stored / 4095, rtol=1e-6)
    sj.write_image(tmp_path / "out.tif", image.pixels, like=image)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "out.tif"), stored)


def test_floats_are_rounded_and_clipped(tmp_path):
    sj.write_image(tmp_path / "out.png", [[-0.1, 0.999, 1.2]])
    np.testing.assert_array_equal(PIL.Image.open(tmp_path / "out.png"), [[0, 255, 255]])


def test_alpha_is_upscaled_with_pixels(tmp_path):
    like = sj.Image(np.zeros((1, 2)), alpha=np.array([[0.0, 1.0]]))
    sj.write_image(tmp_path / "out.png", np.zeros((2, 4)), like=like)
    np.testing.assert_allclose(
        sj.read_image(tmp_path / "out.png").alpha, [[0, 0.25, 0.75, 1]] * 2, atol=0.5 / 255
    )


def test_overwritten_file_is_not_cached(tmp_path):
    path = tmp_path / "été [1].PNG"
    for value in (0.0, 1.0):
        sj.write_image(path, np.full((4, 4), value), overwrite=True)
        assert (sj.read_image(path).pixels == value).all()


@pytest.mark.parametrize(
    "suffix", [".png", ".jpg", ".tif", ".npy", ".bmp", ".ppm", ".gif", ".webp"]
)
@pytest.mark.parametrize("kept", [0, 0.02, 0.6])
def test_truncated_file_raises_one_line_error(tmp_path, suffix, kept):
    path = tmp_path / f"truncated{suffix}"
    sj.write_image(path, make_values((64, 64, 3)))
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(ValueError, match=r"^[^\n]*truncated\.\w+ is (corrupt|truncated)[^\n]*$"):
        sj.read_image(path)


def test_oversized_image_is_rejected_from_header(tmp_path):
    path = tmp_path / "huge.png"
    sj.write_image(path, make_values((4, 4)))
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 60_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(ValueError, match="60000x50000, over the limit"):
        sj.read_image(path)


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"SIMPLE  =  T", "FITS.*astropy"),
        (bytes(128) + b"DICM", "DICOM.*pydicom"),
        (b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (b"P6\n# A comment\n1 1\n65535\n" + bytes(6), "16-bit color PPM"),
        (imagecodecs.apng_encode(make_values((2, 4, 4, 3), np.uint16)), "16-bit APNG"),
    ],
    ids=range(6),
)
def test_unsupported_format_is_named_in_error(tmp_path, start, message):
    path = tmp_path / "image.png"
    path.write_bytes(start)
    with pytest.raises(ValueError, match=f"not supported: {message}"):
        sj.read_image(path)


def test_unusable_valid_file_is_not_reported_as_corrupt(tmp_path):
    tifffile.imwrite(tmp_path / "lab.tif", make_values((8, 8, 3)), photometric="cielab")
    tifffile.imwrite(tmp_path / "pages.tif", make_values((8, 8)))
    tifffile.imwrite(tmp_path / "pages.tif", make_values((8, 6)), append=True)
    arrays = {"complex": np.zeros((8, 8), complex), "objects": [[None]], "row": [1.0]}
    arrays |= {"cube": make_values((30, 30, 20)), "large_offset": 1e12 + make_values((8, 8), float)}
    for name, array in arrays.items():
        np.save(tmp_path / name, array)
    for name, message in {
        "lab.tif": "CIELAB",
        "pages.tif": "2 images of different sizes",
        "complex.npy": "real numbers",
        "objects.npy": "real numbers",
        "row.npy": "must contain an image",
        "cube.npy": "frames first or bands last",
        "large_offset.npy": "float32 cannot distinguish",
    }.items():
        with pytest.raises(ValueError, match=f"^(?!.*is corrupt).*{message}"):
            sj.read_image(tmp_path / name)


def test_jpeg_missing_data_is_rejected_but_benign_warning_is_not(tmp_path):
    path = tmp_path / "in.jpg"
    sj.write_image(path, make_values((128, 128, 3)))
    data = path.read_bytes()
    expected = sj.read_image(path).pixels
    path.write_bytes(data[:10_000] + data[14_000:])
    with pytest.raises(ValueError, match="is corrupt"):
        sj.read_image(path)
    # This byte ends the scan's spectral selection. Some cameras write 0 there.
    start = data.index(b"\xff\xda") + 12
    path.write_bytes(data[:start] + b"\0" + data[start + 1 :])
    np.testing.assert_array_equal(sj.read_image(path).pixels, expected)


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {"metadata": None}, {}])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_truncated_stack_is_rejected(tmp_path, options, compression):
    path = tmp_path / "in.tif"
    tifffile.imwrite(path, make_values((6, 32, 32)), compression=compression, **options)
    os.truncate(path, int(0.6 * path.stat().st_size))
    with pytest.raises(ValueError, match="is corrupt"):
        sj.read_image(path)


@pytest.mark.parametrize("suffix", [".bmp", ".ppm", ".webp", ".gif", ".avif", ".tif", ".npy"])
def test_formats_round_trip_with_non_utf8_names(tmp_path, suffix):
    x = np.uint8([[[200, 30, 30], [10, 90, 250]]]).repeat(16, 0).repeat(16, 1)
    path = tmp_path / os.fsdecode(b"caf\xe9" + suffix.encode())
    sj.write_image(path, x)
    np.testing.assert_allclose(
        sj.read_image(path).pixels * 255, x, atol=4 * (suffix == ".avif") + 1e-4
    )


def test_pillow_images_and_big_endian_arrays_are_accepted(key):
    x = make_values((8, 8, 3))
    prior = sj.from_score(lambda x, s: 0.5 - x, sigma=(0.001, 1.0))
    image = PIL.Image.fromarray(x).quantize(16)
    for argument, equivalent in [
        (image, np.asarray(image.convert("RGB"))),
        (PIL.Image.fromarray(x).convert("RGBA"), x),
        ((257 * x.astype("u2")).astype(">u2"), 257 * x.astype("u2")),
    ]:
        np.testing.assert_array_equal(
            *(sj.restore(key, y, prior=prior).x for y in (argument, equivalent))
        )
        assert sj.psnr(argument, equivalent) == np.inf


def test_write_rejects_data_loss(tmp_path):
    pixels = np.zeros((4, 4))
    path = tmp_path / "old.png"
    path.write_bytes(b"old")
    with pytest.raises(FileExistsError, match="overwrite"):
        sj.write_image(path, pixels)
    with pytest.raises(ValueError, match="NaN"):
        sj.write_image(path, pixels + np.nan, overwrite=True)
    with pytest.raises(ValueError, match="cannot store values from 200"):
        sj.write_image(path, pixels + 200, overwrite=True)
    with pytest.raises(ValueError, match="transparency"):
        sj.write_image(tmp_path / "new.jpg", pixels, like=sj.Image(pixels, alpha=pixels))
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]


def test_failed_write_keeps_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    path = tmp_path / "old.png"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        sj.write_image(path, np.zeros((4, 4)), overwrite=True)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [b"old"]
