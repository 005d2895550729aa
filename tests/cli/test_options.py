"""Noise units, progress bars, transparency and the cache. No test compiles the image prior."""

import json
import os
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import pytest

import scorejax as sj
from scorejax.cli import demo, restore_files
from scorejax.cli.commands import main

COLOR = np.array([250, 220, 120])


@pytest.fixture
def restore_calls(monkeypatch):
    """Replace `restore` by nearest-neighbor upsampling, and record its arguments."""
    calls = []

    def record_call(key, y, operator, **options):
        calls.append({"y": y, **options})
        zoom = getattr(operator, "factor", 1)
        return sj.Restoration(
            np.asarray(y).repeat(zoom, 0).repeat(zoom, 1), options["noise_std"], 1
        )

    monkeypatch.setattr(restore_files, "restore", record_call)
    return calls


@pytest.fixture
def empty_demo(monkeypatch):
    monkeypatch.setattr(demo, "_plot_learned_score", lambda *_: None)
    monkeypatch.setattr(demo, "_plot_restoration", lambda *_: None)


@pytest.mark.parametrize("name", ["photo.png", "photo"])
def test_demo_does_not_replace_a_named_file(empty_demo, capsys, name):
    Path("photo.png").write_text("original")
    assert main(["demo", name]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert Path("photo.png").read_text() == "original"


def test_demo_numbers_its_default_output_without_overwrite(empty_demo):
    path = Path("scorejax-demo.png")
    path.write_text("original")
    assert main(["demo"]) == 0
    assert path.read_text() == "original"
    assert main(["demo", "--overwrite"]) == 0
    assert path.read_bytes() == Path("scorejax-demo-2.png").read_bytes()


@pytest.mark.parametrize(
    ("dtype", "options", "expected"),
    [
        ("u2", "--noise 120", 120 / 65535),
        ("u2", "--noise 120 --data-range 4095", 120 / 4095),
        ("u2", "--noise 10/255", 10 / 255),
        ("u2", "--noise 0.04", 0.04),
        ("u1", "--noise 25", 25 / 255),
        ("u1", "--noise 300/255", 300 / 255),
        ("i2", "--noise 120", 120),
        ("f4", "--noise 10 --data-range 255", 10 / 255),
    ],
)
def test_noise_is_a_fraction_of_white_or_in_stored_units(restore_calls, dtype, options, expected):
    np.save("in.npy", np.eye(8, dtype=dtype))
    assert main(f"denoise in.npy out.npy {options}".split()) == 0
    assert restore_calls[0]["noise_std"] == pytest.approx(expected)


def test_noise_above_white_is_rejected(restore_calls, capsys):
    np.save("in.npy", np.eye(8, dtype="u1"))
    assert main(["denoise", "in.npy", "out.npy", "--noise", "300"]) == 1
    assert "--noise is 300 in stored units, but white is 255" in capsys.readouterr().err


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bars_need_a_terminal(restore_calls, monkeypatch, capsys, is_terminal):
    def record_training(key, images, **options):
        restore_calls.append(options)
        raise ValueError

    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sj, "train_image_prior", record_training)
    np.save("image.npy", np.eye(8))
    np.save("stack.npy", np.ones((5, 8, 8)))
    main(["denoise", "image.npy", "out"])
    main(["train", ".", "prior.safetensors"])
    assert [call["progress"] for call in restore_calls] == [is_terminal] * 2
    main(["denoise", "stack.npy", "out"])
    assert ("Restoring" in capsys.readouterr().err) == is_terminal


def test_demo_shows_no_progress_bars_in_a_log(monkeypatch):
    def record_call(*_, progress, **__):
        received.append(progress)
        raise ValueError

    received = []
    monkeypatch.setattr(sj, "fit", record_call)
    monkeypatch.setattr(sj, "restore", record_call)
    main(["demo"])
    monkeypatch.setattr(demo, "_plot_learned_score", lambda *_: None)
    main(["demo"])
    assert received == [False, False]


def make_cutout(hidden_color, hidden_alpha=0):
    """Return an RGBA disk of `COLOR`, on a transparent background of `hidden_color`."""
    is_visible = np.hypot(*(np.indices((16, 16)) - 8)) < 5
    values = np.where(is_visible[..., None], [*COLOR, 255], [*hidden_color, hidden_alpha])
    return PIL.Image.fromarray(values.astype(np.uint8))


@pytest.mark.parametrize("hidden_alpha", [0, 2])
@pytest.mark.parametrize("factor", [1, 2, 3, 4])
def test_hidden_color_is_masked_and_stays_hidden(restore_calls, factor, hidden_alpha):
    image = make_cutout((0, 0, 255), hidden_alpha)
    image.save("in.png")
    assert main(f"upscale in.png out.png --factor {factor}".split()) == 0
    np.testing.assert_array_equal(restore_calls[0]["y"].mask[..., 0], np.array(image)[..., 3] < 255)
    result = imagecodecs.imread("out.png")
    assert (abs(result[..., :3] - COLOR) * (result[..., 3:] / 255)).max() < 5
    assert result[0, 0].tolist() == [0, 0, 255, hidden_alpha]


def test_restoration_of_a_pillow_image_ignores_its_hidden_color(key):
    prior = sj.from_score(lambda x, sigma: 0.5 - x, sigma=(0.001, 1.0))
    results = [
        sj.restore(key, make_cutout(color), prior=prior, noise_std=20, data_range=255).x
        for color in [(0, 0, 0), (0, 255, 255)]
    ]
    np.testing.assert_array_equal(*results)


def test_denoising_keeps_the_flat_color_of_a_cutout(key):
    prior = sj.from_score(lambda x, sigma: 0.5 - x, sigma=(0.001, 1.0))
    is_visible = np.hypot(*(np.indices((64, 64)) - 32)) < 24
    image = sj.Image(np.float32(is_visible[..., None] * COLOR / 255), np.float32(is_visible))
    result = np.asarray(sj.restore(key, image.masked_pixels, prior=prior).x)
    assert abs(255 * result[image.alpha > 0] - COLOR).max() < 1


CACHE_PROGRAM = """
import json, os, pathlib
from scorejax.cli.commands import main

main(["denoise"])  # This configures the cache before JAX is imported.
import jax
import scorejax as sj
from scorejax.cli import restore_files

restore_files.restore = lambda key, y, *_, **__: sj.Restoration(jax.jit(jax.numpy.sin)(y), None, 1)
sizes = []
for truncated_size in (10, 0, 0):
    jax.clear_caches()
    assert main("denoise in.npy out.npy --overwrite --quiet".split()) == 0
    [entry] = pathlib.Path("cache/scorejax").glob("*sin*-cache")
    sizes.append(entry.stat().st_size)
    os.truncate(entry, truncated_size)
print(json.dumps([sizes, jax.config.jax_compilation_cache_max_size]))
"""


def test_command_repairs_a_truncated_entry_of_its_bounded_cache(request):
    np.save("in.npy", np.eye(8))
    environment = {key: value for key, value in os.environ.items() if not key.startswith("JAX_")}
    environment["PYTHONPATH"] = str(request.config.rootpath)
    environment["XDG_CACHE_HOME"] = "cache"
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-c", CACHE_PROGRAM]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    sizes, max_size = json.loads(result.stdout)
    assert min(sizes) > 100
    assert max_size == 500_000_000
    assert "cache" not in result.stderr
