"""Round trips through the commands, with `restore` mocked, checked by independent readers."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from PIL import ImageCms, ImageOps, ImageSequence, PngImagePlugin
from PIL.ExifTags import GPS, IFD, Base

import scorejax as sj
from scorejax.cli import restore_files
from scorejax.cli.commands import main

PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><dc:title>A title</dc:title>%b</x:xmpmeta>'
GEO_KEYS = (34735, "H", 12, (1, 1, 0, 2, 1025, 0, 1, 1, 3072, 0, 1, 32633))
SIZE = 18, 22


@pytest.fixture(autouse=True)
def mock_restore(monkeypatch):
    """Replace `restore` by a horizontal flip, so that a skipped plane is detected."""

    def restore(key, y, operator, **options):
        assert y.shape[2:] in ((), (3,))
        zoom = getattr(operator, "factor", 1)
        return sj.Restoration(y[:, ::-1].repeat(zoom, 0).repeat(zoom, 1), None, 0)

    monkeypatch.setattr(restore_files, "restore", restore)


def run_command(command):
    assert main([*command.split(), "--quiet", "--overwrite"]) == 0


def make_values(shape, dtype="u1", seed=0):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return (rng.integers(256, size=shape) * rng.choice([1 / 256, 8])).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(max(limits.min, -(2**20)), min(limits.max, 2**20), shape).astype(dtype)


def make_camera_exif(orientation=1):
    exif = PIL.Image.Exif()
    exif.update({Base.Make: "A maker", Base.Orientation: orientation})
    exif[IFD.Exif] = {Base.ISOSpeedRatings: 3200, Base.FocalPlaneXResolution: 4000.0}
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48.0, 51.0, 30.0)}
    return exif


def read_frames(path):
    with PIL.Image.open(path) as image:
        return np.stack([ImageOps.exif_transpose(frame) for frame in ImageSequence.Iterator(image)])


def read_array(path):
    if path.endswith(".npy"):
        return np.load(path)
    if path.endswith(".tif"):
        return tifffile.imread(path)
    if path.endswith(".png"):
        return imagecodecs.png_decode(Path(path).read_bytes())
    return read_frames(path)


@pytest.mark.parametrize("seed", range(150))
def test_array_round_trips_or_is_rejected(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dtype = rng.choice(["u1", "u1", "u2", "u2", "i2", "i4", "f2", "f4", "f4", "f8"])
    frames = [(), (), (5,), (2, 6)][rng.integers(4)]
    bands = [(), (), (2,), (3,), (3,), (4,), (10,)][rng.integers(7)]
    x = make_values((*frames, *SIZE, *bands), dtype, seed)
    source = rng.choice(["in.tif", "in.npy"])
    if source == "in.npy":
        np.save(source, x.astype(x.dtype.newbyteorder(rng.choice(["<", ">"]))))
    else:
        options = {"photometric": "rgb" if bands in [(3,), (4,)] else "minisblack"}
        options |= {"planarconfig": "contig" if bands else None, "resolution": (300, 150)}
        options |= {"extrasamples": ["unspecified"] if bands == (4,) else None}
        options |= {"compression": rng.choice([None, "lzw", "zstd"]), "bigtiff": seed % 5 == 0}
        tifffile.imwrite(source, x, byteorder=rng.choice(["<", ">"]), **options)
    target = "out" + rng.choice([".tif", ".npy", ".png", ".png", ".apng", ".bmp", ".ppm", ".pgm"])
    zoom = int(rng.integers(1, 3))
    if main(["upscale", source, target, "--factor", str(zoom)]):
        assert not target.endswith((".tif", ".npy"))
        assert frames or bands not in [(), (3,)] or dtype not in ("u1", "u2")
        assert [path.name for path in tmp_path.iterdir()] == [source]
        return

    expected = np.flip(x, len(frames) + 1).repeat(zoom, len(frames)).repeat(zoom, len(frames) + 1)
    result = read_array(target)
    if target.endswith((".tif", ".npy")) or (target == "out.png" and x.dtype.kind == "u"):
        np.testing.assert_array_equal(result, expected, strict=True)
    else:
        white = np.iinfo(x.dtype).max if x.dtype.kind == "u" else 1
        result_white = np.iinfo(result.dtype).max if result.dtype.kind == "u" else 1
        result_white = 65535 if result.dtype == np.int32 else result_white
        np.testing.assert_allclose(
            result.reshape(expected.shape) / result_white, expected / white, atol=0.003
        )
    if (source, target) == ("in.tif", "out.tif"):
        with tifffile.TiffFile(target) as file:
            assert file.pages.first.resolution == (300 * zoom, 150 * zoom)


@pytest.mark.parametrize("source", [".jpg", ".png", ".tif", ".webp", ".apng", ".mpo"])
@pytest.mark.parametrize("target", [".jpg", ".png", ".tif", ".webp", ".apng", ".mpo"])
def test_metadata_is_converted_between_formats_unless_stripped(source, target):
    source = f"in{source}"
    target = f"out{target}"
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", XMP % b"")
    exif = make_camera_exif(1 if source == "in.tif" else 6)
    options = {"exif": exif, "icc_profile": PROFILE, "xmp": XMP % b"", "pnginfo": chunks}
    if source == "in.tif":
        exif[Base.XMLPacket] = XMP % b""
        options["exif"] = exif.tobytes()
    PIL.Image.fromarray(make_values((*SIZE, 3))).save(source, **options)
    run_command(f"upscale {source} {target}")
    with PIL.Image.open(target) as image:
        exif = image.getexif()
        assert (image.info["icc_profile"], exif[Base.Make]) == (PROFILE, "A maker")
        assert b"A title" in image.info["xmp"]
        assert exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (48, 51, 30)
        assert exif.get_ifd(IFD.Exif)[Base.FocalPlaneXResolution] == 8000
    assert read_frames(target).shape[1:3] == tuple(
        2 * side for side in read_frames(source).shape[1:3]
    )
    run_command(f"denoise {source} {target} --strip")
    with PIL.Image.open(target) as image:
        assert not image.getexif().get_ifd(IFD.GPSInfo) and not image.info.get("icc_profile")
    assert not any(text in Path(target).read_bytes() for text in (b"A maker", b"A title"))


@pytest.mark.parametrize("target", ["out.jpg", "out.png", "out.tif", "out.webp", "out.mpo"])
@pytest.mark.parametrize("has_maker_note", [False, True])
def test_previews_are_removed(target, has_maker_note):
    buffer = io.BytesIO()
    PIL.Image.new("RGB", (8, 8), "red").save(buffer, "JPEG")
    thumbnail = buffer.getvalue()

    def pack_ifd(next_offset, *entries):
        packed = b"".join(struct.pack("<HHII", *entry) for entry in entries)
        return struct.pack("<H", len(entries)) + packed + struct.pack("<I", next_offset)

    exif = b"Exif\0\0II*\0\x08\0\0\0" + pack_ifd(38, (271, 2, 4, 0x636261), (34665, 4, 1, 68))
    exif += pack_ifd(0, (513, 4, 1, 86), (514, 4, 1, len(thumbnail)))
    exif += pack_ifd(0, (37500, 7, len(thumbnail) if has_maker_note else 4, 86)) + thumbnail
    xmp = XMP % b'<xmp:Thumbnails><rdf:li>old</rdf:li></xmp:Thumbnails><a GImage:Data="/9j/old"/>'
    resources = b"Photoshop 3.0\0" + b"8BIM\x04\x0c\0\0" + len(thumbnail).to_bytes(4) + thumbnail
    resources += bytes(len(thumbnail) % 2) + b"8BIM\x04\x04\0\0\0\0\0\x0c\x1c\x02\x78\0\x07Caption"
    extra = b"\xff\xed" + (len(resources) + 2).to_bytes(2) + resources
    PIL.Image.fromarray(make_values((*SIZE, 3))).save("in.jpg", exif=exif, xmp=xmp, extra=extra)
    run_command(f"denoise in.jpg {target}")
    data = Path(target).read_bytes()
    assert thumbnail not in data and b"old" not in data and b"A title" in data and b"abc" in data
    assert target != "out.jpg" or b"Caption" in data


def test_png_gamma_text_and_scale_are_kept():
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"gAMA", (100_000).to_bytes(4))
    chunks.add_text("Note", "\N{MICRO SIGN}m; 試料", zip=True)
    PIL.Image.fromarray(make_values(SIZE)).save("in.png", pnginfo=chunks, dpi=(100, 200))
    with open("in.png", "r+b") as file:
        file.seek(-12, io.SEEK_END)
        PngImagePlugin.putchunk(file, b"sCAL", b"\x01" + b"4e-06\x008e-06")
        PngImagePlugin.putchunk(file, b"IEND")
    run_command("upscale in.png out.png")
    with PIL.Image.open("out.png") as image:
        assert (image.info["gamma"], image.info["Note"]) == (1, "\N{MICRO SIGN}m; 試料")
        assert image.info["dpi"] == pytest.approx((200, 400), abs=0.1)
    assert b"sCAL\x012e-06\x004e-06" in Path("out.png").read_bytes()


@pytest.mark.parametrize("truncate", [False, True])
def test_imagej_hyperstack_keeps_axes_and_calibration(truncate):
    x = make_values((2, 3, 2, *SIZE), "u2")
    metadata = {"unit": "um", "spacing": 2.5, "finterval": 30}
    metadata |= {"Info": "Two dyes", "mode": "composite"}
    options = {"resolution": (1 / 0.65,) * 2, "metadata": metadata | {"axes": "TZCYX"}}
    tifffile.imwrite("in.tif", x, imagej=True, truncate=truncate, **options)
    run_command("upscale in.tif out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert file.series[0].axes == "TZCYX" and metadata.items() <= file.imagej_metadata.items()
        assert 1 / file.pages.first.resolution[0] == pytest.approx(0.325)
        np.testing.assert_array_equal(file.asarray()[..., ::2, ::2], x[..., ::-1])


def test_ome_keeps_positions_channels_and_pixel_size():
    x = make_values((2, 3, 2, *SIZE), "u2")
    metadata = {"axes": "ZCYX", "PhysicalSizeZ": 2.0}
    metadata |= {
        "PhysicalSizeX": 0.65,
        "Channel": {"Name": ["DAPI", "\N{GREEK SMALL LETTER BETA}-actin"]},
    }
    with tifffile.TiffWriter("in.ome.tif") as writer:
        for position in x:
            writer.write(position, photometric="minisblack", metadata=metadata, subifds=1)
            writer.write(position[..., ::2, ::2], photometric="minisblack", subfiletype=1)
    run_command("upscale in.ome.tif out.tif")
    with tifffile.TiffFile("out.tif") as file:
        assert [(series.axes, len(series.levels)) for series in file.series] == [("ZCYX", 1)] * 2
        np.testing.assert_array_equal(file.series[1].asarray()[..., ::2, ::2], x[1, ..., ::-1])
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"][1]["Pixels"]
    assert (pixels["PhysicalSizeX"], pixels["PhysicalSizeZ"]) == (0.325, 2)
    assert pixels["Channel"][1]["Name"] == metadata["Channel"]["Name"][1]


@pytest.mark.parametrize("is_point", [False, True])
@pytest.mark.parametrize("has_matrix", [False, True])
def test_upscaled_geotiff_keeps_its_extent(is_point, has_matrix):
    keys = (*GEO_KEYS[:3], (*GEO_KEYS[3][:7], 1 + is_point, *GEO_KEYS[3][8:]))
    matrix = np.array([[30, 2, 0, 5e5], [3, -30, 0, 4e6], [0, 0, 0, 0], [0, 0, 0, 1]])
    georeference = [(33550, "d", 3, (30, 30, 0)), (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0))]
    georeference = [(34264, "d", 16, matrix.ravel())] if has_matrix else georeference
    x = make_values((5, *SIZE), "f4")
    x[..., :3] = x[..., -3:] = x[2] = -9999
    options = {"photometric": "minisblack", "planarconfig": "separate", "metadata": None}
    tifffile.imwrite(
        "in.tif", x, extratags=[keys, *georeference, (42113, "s", 0, "-9999")], **options
    )
    run_command("upscale in.tif out.tif --factor 3")

    def read_corners(path):
        with tifffile.TiffFile(path) as file:
            tags = file.geotiff_metadata
            page = file.pages.first
            assert (tags["ProjectedCSTypeGeoKey"], page.nodata) == (32633, -9999)
        corners = np.array([[0, 0], [page.imagewidth, page.imagelength]]) - is_point / 2
        if has_matrix:
            return np.c_[corners, [0, 0], [1, 1]] @ np.transpose(tags["ModelTransformation"])
        tie_point = np.array(tags["ModelTiepoint"])
        scale = tags["ModelPixelScale"]
        return tie_point[3:5] + (corners - tie_point[:2]) * scale[:2] * [1, -1]

    np.testing.assert_allclose(read_corners("out.tif"), read_corners("in.tif"), atol=1e-6, rtol=0)
    np.testing.assert_array_equal(tifffile.imread("out.tif")[:, ::3, ::3], x[..., ::-1])
    run_command("denoise in.tif out.tif --strip")
    with tifffile.TiffFile("out.tif") as file:
        assert not file.is_geotiff and file.pages.first.nodata == -9999


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp", "a.mpo", "a.tif"])
def test_animation_keeps_every_frame(name):
    x = np.zeros((5, 16, 32, 3), np.uint8)
    for index, frame in enumerate(x):
        frame[:, :16] = 50 * index + 20
    first, *others = map(PIL.Image.fromarray, x)
    first.save(name, save_all=True, append_images=others, duration=70, loop=2, lossless=True)
    run_command(f"denoise {name} out")
    with PIL.Image.open(f"out/{name}") as image:
        result = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
        assert name in ("a.mpo", "a.tif") or (image.info["duration"], image.info["loop"]) == (70, 2)
    np.testing.assert_allclose(result, x[:, :, ::-1].astype(int), atol=3)


def test_equal_frames_are_not_merged():
    np.save("in.npy", np.stack([make_values(SIZE)] * 5))
    run_command("denoise in.npy out.apng")
    np.testing.assert_array_equal(read_frames("out.apng"), np.load("in.npy")[..., ::-1])


def test_preview_is_not_read_as_frame():
    for name, file_format in [("in.jpg", "MPO"), ("in.tif", "TIFF")]:
        large, thumbnail = (PIL.Image.new("RGB", (side, side), "blue") for side in (32, 8))
        large.save(name, file_format, save_all=True, append_images=[thumbnail])
        run_command(f"denoise {name} out.jpg")
        assert read_frames("out.jpg").shape == (1, 32, 32, 3)
    data = Path("in.jpg").read_bytes()
    Path("truncated.jpg").write_bytes(data[: data.rindex(b"\xff\xd8\xff")])
    assert sj.read_image("truncated.jpg").pixels.shape == (32, 32, 3)


@pytest.mark.parametrize("source", ["in.jpg", "in.tif"])
@pytest.mark.parametrize("target", ["out.jpg", "out.tif", "out.png"])
def test_cmyk_is_kept_if_format_supports_it(source, target):
    image = PIL.Image.fromarray(make_values((2, 2, 4)).repeat(16, 0).repeat(16, 1), "CMYK")
    image.save(source, quality=100) if source == "in.jpg" else image.save(source)
    run_command(f"denoise {source} {target}")
    expected = np.asarray(image.convert("RGB") if target == "out.png" else image, int)
    np.testing.assert_allclose(read_frames(target)[0], expected[:, ::-1], atol=3)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_tiff_orientation_and_polarity_round_trip(dtype, orientation):
    x = make_values(SIZE, dtype)
    tag = (274, "H", 1, orientation)
    tifffile.imwrite("in.tif", x, photometric="miniswhite", extratags=[tag])
    image = sj.read_image("in.tif")
    upright = np.rot90(x, {1: 0, 3: 2, 6: -1}[orientation])
    np.testing.assert_allclose(image.pixels, 1 - upright / image.data_range, atol=1e-6)
    sj.write_image("out.tif", image.pixels, like=image)
    with tifffile.TiffFile("out.tif") as file:
        page = file.pages.first
        assert (page.photometric, page.tags.valueof(274, 1)) == (0, orientation)
        np.testing.assert_array_equal(file.asarray(), x)


def test_palette_is_expanded_except_for_microscopy():
    PIL.Image.fromarray(make_values((*SIZE, 3))).quantize(40).save("in.tif")
    with PIL.Image.open("in.tif") as image:
        np.testing.assert_allclose(sj.read_image("in.tif").pixels * 255, image.convert("RGB"), 1e-6)
    green = np.outer([0, 257, 0], range(256)).astype("u2")
    tifffile.imwrite("in.tif", make_values(SIZE), imagej=True, colormap=green)
    run_command("denoise in.tif out.tif")
    with tifffile.TiffFile("out.tif") as file:
        np.testing.assert_array_equal(file.pages.first.colormap, green)
        np.testing.assert_array_equal(file.asarray(), make_values(SIZE)[:, ::-1])


def test_premultiplied_alpha_round_trips():
    x = np.uint8([[[50, 20, 100, 102], [0, 0, 0, 0]]])
    tifffile.imwrite("in.tif", x, photometric="rgb", extrasamples=["assocalpha"])
    image = sj.read_image("in.tif")
    np.testing.assert_allclose(image.pixels[0, 0] * 255, [125, 50, 250], 1e-6)
    sj.write_image("out.tif", image.pixels, like=image)
    np.testing.assert_array_equal(tifffile.imread("out.tif"), x)
