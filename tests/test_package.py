import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import scorejax as sj
from scorejax.cli.commands import main


def test_public_names_import_no_heavy_dependency():
    program = """
import sys
from scorejax import *
from jax._src import xla_bridge
assert not {"matplotlib", "pyvips", "cyclopts", "torch"} & set(sys.modules)
assert not xla_bridge.backends_are_initialized()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_reference_lists_all_public_names():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text("utf-8")
    assert sorted(re.findall(r"^::: scorejax\.(\w+)", reference, re.MULTILINE)) == sorted(
        sj.__all__
    )


@pytest.mark.docs
@pytest.mark.optimized
def test_demo_fits_score_and_restores_image(tmp_path, capsys):
    assert main(["demo", str(tmp_path / "demo.png")]) == 0
    printed = capsys.readouterr().out
    score_error, hessian_error = map(float, re.findall(r"([\d.]+)%", printed))
    blurred, default, snore = map(float, re.findall(r"([\d.]+) dB", printed))
    assert score_error < 10 and hessian_error < 20
    assert min(default, snore) > blurred + 4
    assert sj.read_image(tmp_path / "demo.png").pixels.std() > 0.1


@pytest.mark.parametrize("name", ["plot_fit", "Calibration"])
def test_signature_with_figure_type_is_inspectable(name):
    assert "Figure" in str(inspect.signature(getattr(sj, name)))
