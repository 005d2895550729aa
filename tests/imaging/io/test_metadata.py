"""The metadata that files declare, checked against independent readers and writers."""

import logging
import re
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from PIL.ExifTags import GPS, IFD, Base

import scorejax as sj
from scorejax.imaging.io.tiff_metadata import get_voxel_size

RGB = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
RAMP_12_BIT = np.linspace(0, 4095, 64).round().astype(np.uint16).reshape(8, 8)


def copy_image(source, target, zoom=1, data_range=None, **options):
    image = sj.read_image(source, data_range=data_range)
    axis = len(image.axes)
    pixels = image.pixels.repeat(zoom, axis).repeat(zoom, axis + 1)
    sj.write_image(target, pixels, like=image, **options)
    return target


@pytest.mark.parametrize(
    ("unit", "microns"),
    [("um", 1), ("microns", 1), ("\\u00B5m", 1), ("\\u03BCm", 1), ("cm", 1e4), ("inch", 25400)],
)
def test_imagej_spacing_defaults_to_one(unit, microns):
    options = {"resolution": (4, 2), "metadata": {"axes": "ZYX", "unit": unit}}
    tifffile.imwrite("in.tif", np.zeros((5, 8, 8), "u1"), imagej=True, **options)
    size = get_voxel_size(sj.read_image("in.tif").metadata)
    assert size == pytest.approx([microns, microns / 2, microns / 4])


@pytest.mark.parametrize("unit", ["\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m"])
def test_ome_accepts_either_mu(unit):
    metadata = {f"PhysicalSize{axis}": 2 for axis in "ZYX"}
    metadata |= {"axes": "ZYX", "PhysicalSizeZUnit": unit}
    tifffile.imwrite("in.tif", np.zeros((5, 8, 8), "u1"), ome=True, metadata=metadata)
    assert get_voxel_size(sj.read_image("in.tif").metadata) == [2, 2, 2]


@pytest.mark.parametrize("metadata", [{}, {"unit": "pixel"}])
def test_uncalibrated_imagej_stack_has_no_voxel_size(metadata):
    tifffile.imwrite("in.tif", np.zeros((5, 8, 8), "u1"), imagej=True, metadata=metadata)
    assert get_voxel_size(sj.read_image("in.tif").metadata) is None


@pytest.mark.parametrize("source", ["in.jpg", "in.tif", "in.png"])
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp", ".apng", ".mpo"])
@pytest.mark.parametrize("zoom", [1, 2])
def test_non_ascii_exif_text_is_kept(source, suffix, zoom):
    text = "© Zoë 山田".encode()
    exif = PIL.Image.Exif()
    exif[Base.Copyright] = text
    exif[IFD.Exif] = {Base.CameraOwnerName: text, Base.FocalPlaneXResolution: 4000.0}
    exif[IFD.GPSInfo] = {GPS.GPSMapDatum: text}
    if source == "in.tif":
        PIL.Image.fromarray(RGB).save("original.jpg", exif=exif)
        copy_image("original.jpg", source)
    else:
        PIL.Image.fromarray(RGB).save(source, exif=exif)
    assert Path(source).read_bytes().count(text) == 3
    assert Path(copy_image(source, f"out{suffix}", zoom)).read_bytes().count(text) == 3


@pytest.mark.parametrize(
    "options",
    [{"metadata": None}, {}, {"ome": True}, {"imagej": True}, {"imagej": True, "truncate": True}],
)
def test_truncated_tiff_is_rejected_when_logging_is_disabled(options):
    stack = np.random.default_rng(0).integers(1, 256, size=(6, 16, 16), dtype=np.uint8)
    tifffile.imwrite("in.tif", stack, **options)
    data = Path("in.tif").read_bytes()
    logging.disable(logging.CRITICAL)
    try:
        for fraction in (0.3, 0.5, 0.7, 0.9):
            Path("in.tif").write_bytes(data[: int(fraction * len(data))])
            with pytest.raises(ValueError, match="is corrupt"):
                sj.read_image("in.tif")
    finally:
        logging.disable(logging.NOTSET)


def test_internal_tiff_mask_is_named_in_the_error():
    with tifffile.TiffWriter("in.tif") as writer:
        writer.write(RGB, metadata=None)
        writer.write(np.ones((16, 16), bool), photometric="mask", subfiletype=4, metadata=None)
    with pytest.raises(ValueError, match=r"internal no-data mask.*alpha band"):
        sj.read_image("in.tif")


def test_palette_with_8_bit_entries_is_not_black():
    palette = RGB.reshape(256, 3)
    indices = np.arange(256, dtype="u1").reshape(16, 16)
    tifffile.imwrite("in.tif", indices, colormap=palette.T.astype("u2"))
    np.testing.assert_allclose(255 * sj.read_image("in.tif").pixels, RGB, atol=1e-4)


def test_hdr_avif_keeps_its_color_space_or_is_rejected():
    options = {"bitspersample": 10, "primaries": 9, "transfer": 16, "matrix": 9, "speed": 10}
    Path("in.avif").write_bytes(imagecodecs.avif_encode(4 * RGB.astype("u2"), **options))
    assert b"cICP\x09\x10\x00\x01" in Path(copy_image("in.avif", "out.png")).read_bytes()
    for source, target in [("in.avif", "out.avif"), ("out.png", "out.jpg")]:
        with pytest.raises(ValueError, match=r"not sRGB.*Use \.png"):
            copy_image(source, target)
    copy_image("in.avif", "out.jpg", strip=True)


def test_avif_is_identified_by_its_compatible_brands():
    image = PIL.Image.fromarray(RGB)
    image.save("in.avif", speed=10)
    data = Path("in.avif").read_bytes()
    Path("generic.avif").write_bytes(data[:8] + b"mif1" + data[12:])
    expected = sj.read_image("in.avif").pixels
    np.testing.assert_array_equal(sj.read_image("generic.avif").pixels, expected)
    copy_image("generic.avif", "out.jpg")
    image.save("animated.avif", save_all=True, append_images=[image.rotate(90)], speed=10)
    with pytest.raises(ValueError, match="not supported: animated AVIF"):
        sj.read_image("animated.avif")


@pytest.mark.parametrize("max_value", [15, 100, 1000, 4095])
@pytest.mark.parametrize("has_data_range", [False, True])
def test_pgm_keeps_its_maxval(max_value, has_data_range):
    values = np.linspace(0, max_value, 64).astype(">u2" if max_value > 255 else "u1").reshape(8, 8)
    data = b"P5\n8 8\n%d\n" % max_value + values.tobytes()
    Path("in.pgm").write_bytes(data)
    data_range = max_value if has_data_range else None
    pixels = sj.read_image("in.pgm", data_range=data_range).pixels
    np.testing.assert_allclose(pixels, values / max_value, atol=1e-6)
    assert Path(copy_image("in.pgm", "out.pgm", data_range=data_range)).read_bytes() == data
    for target in ("out.png", "out.tif"):
        copy_image("in.pgm", target, data_range=data_range)
        np.testing.assert_allclose(sj.read_image(target).pixels, pixels, atol=0.002)


def test_12_bit_tiff_has_white_at_4095():
    tifffile.imwrite("in.tif", RAMP_12_BIT, bitspersample=12)
    image = sj.read_image("in.tif")
    np.testing.assert_allclose(image.pixels, RAMP_12_BIT / 4095, atol=1e-6)
    sj.write_image("out.tif", 1.01 * image.pixels, like=image, strip=True)
    with tifffile.TiffFile("out.tif") as file:
        assert file.pages.first.bitspersample == 12
        np.testing.assert_allclose(file.asarray(), (1.01 * RAMP_12_BIT).clip(0, 4095), atol=0.51)
    assert imagecodecs.imread(copy_image("in.tif", "out.png")).max() == 65535
    np.testing.assert_array_equal(np.load(copy_image("in.tif", "out.npy")), RAMP_12_BIT)


def test_min_is_white_is_inverted_about_data_range():
    values = RAMP_12_BIT + np.uint16(5)
    no_data = (42113, "s", 0, "5")
    tifffile.imwrite("in.tif", values, photometric="miniswhite", extratags=[no_data])
    image = sj.read_image("in.tif", data_range=4095)
    np.testing.assert_allclose(image.pixels, 1 - values / 4095, atol=1e-6)
    np.testing.assert_array_equal(image.blanks, values == 5)
    copy_image("in.tif", "out.tif", data_range=4095)
    np.testing.assert_array_equal(tifffile.imread("out.tif"), values)


@pytest.mark.parametrize("source", ["in.png", "in.jpg", "in.webp", "in.gif", "in.tif"])
def test_absent_resolution_is_not_written(source):
    PIL.Image.fromarray(RGB).save(source)
    for target in ("out.png", "out.tif", "out.jpg", "out.bmp"):
        with PIL.Image.open(copy_image(source, target, 2)) as image:
            assert not any(image.info.get("dpi", ())), target


def test_upscaled_ome_file_has_a_new_uuid_and_no_stale_regions():
    tifffile.imwrite("in.tif", RGB[..., 0], ome=True)
    xml = tifffile.tiffcomment("in.tif").replace("</Image>", '<ROIRef ID="ROI:0"/></Image>')
    region = '<ROI ID="ROI:0"><Union><Point ID="Shape:0" X="3" Y="4"/></Union></ROI>'
    tifffile.tiffcomment("in.tif", xml.replace("</OME>", f"{region}</OME>"))
    assert region in tifffile.tiffcomment(copy_image("in.tif", "same.tif"))
    upscaled = tifffile.tiffcomment(copy_image("in.tif", "out.tif", 2))
    assert "ROI" not in upscaled
    assert re.findall('urn:uuid:[^"]+', xml)[0] not in upscaled
    assert sj.read_image("out.tif").pixels.shape == (32, 32)
