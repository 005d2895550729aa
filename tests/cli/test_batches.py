"""Batches, and the commands' behavior after a signal or with insufficient memory."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import scorejax as sj
from scorejax.cli import restore_files
from scorejax.cli.commands import main

requires_linux = pytest.mark.skipif(
    sys.platform != "linux", reason="Requires Linux signals and resource limits."
)
GRAY = np.full((8, 8), 0.5)


@pytest.fixture(autouse=True)
def isolate_commands(tmp_path, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setattr(
        restore_files, "restore", lambda key, y, *_, **__: sj.Restoration(y, None, 0)
    )
    monkeypatch.setattr(os, "environ", dict(os.environ))


def run_python(program, *arguments):
    command = [sys.executable, "-c", program, *arguments]
    return subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=300)


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*.*"))


def test_batch_mirrors_directory_and_continues_after_corrupt_file(capfd):
    os.makedirs("in/night")
    for name in ("a.png", "night/a.tif", "z.bmp", ".hidden.png"):
        sj.write_image(f"in/{name}", GRAY)
    for name in ("b.png", "notes.txt"):
        Path("in", name).write_text("Not an image.")
    assert main(["denoise", "in", "in/2024.01.05"]) == 1
    assert list_files("in/2024.01.05") == ["a.png", "night/a.tif", "z.bmp"]
    stderr = capfd.readouterr().err
    assert "b.png is corrupt" in stderr and "1 of 4 files" in stderr

    sj.write_image("in/b.png", GRAY, overwrite=True)
    Path("in/2024.01.05/a.png").write_text("An earlier result.")
    assert main(["denoise", "in", "in/2024.01.05"]) == 0
    assert list_files("in/2024.01.05") == ["a.png", "b.png", "night/a.tif", "z.bmp"]
    assert capfd.readouterr().err.count("Skipped") == 3
    assert Path("in/2024.01.05/a.png").read_text() == "An earlier result."


@pytest.mark.parametrize("directory", ["out", "2024.01.05", "v1.final/"])
def test_output_without_file_suffix_is_directory(directory):
    sj.write_image("a.png", GRAY)
    assert main(["denoise", "a.png", directory]) == 0 and list_files(directory) == ["a.png"]


@requires_linux
@pytest.mark.parametrize("signal_number", [signal.SIGINT, getattr(signal, "SIGKILL", 9)])
def test_signal_during_write_leaves_no_file(signal_number):
    sj.write_image("a.png", GRAY)
    program = f"""
import contextlib, os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import scorejax as sj
from scorejax.cli import commands, restore_files
def send_signal(_):
    with contextlib.suppress(BaseException):
        os.kill(os.getpid(), {int(signal_number)})
restore_files.restore = lambda key, y, *_, **__: sj.Restoration(y, None, 0)
os.fsync = send_signal
commands.main()
"""
    assert run_python(program, "denoise", "a.png", "out").returncode == -signal_number
    assert not os.listdir("out")


@requires_linux
def test_insufficient_memory_error_states_requirement():
    PIL.Image.new("1", (20_000, 20_000)).save("large.png")
    sj.write_image("small.png", np.zeros((64, 64, 3)))
    program = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2)
from scorejax.cli.commands import main
print(main(["denoise", "large.png", "out.png"]))
print(main(["upscale", "small.png", "out.png", "--factor", "200"]))
"""
    result = run_python(program)
    assert result.stdout.split() == ["1", "1"]
    assert [" GB of memory" in line for line in result.stderr.splitlines()] == [True, True]
