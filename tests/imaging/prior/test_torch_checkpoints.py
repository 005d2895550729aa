"""DRUNet against the stored weights, inputs and outputs of DeepInverse's classes.

`make_drunet_fixtures.py` writes those files, and needs PyTorch. These tests do not.
"""

import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import scorejax as sj

DATA_DIRECTORY = Path(__file__).parent / "data"
SIGMA = 0.1


def load_fixture(name):
    with np.load(DATA_DIRECTORY / f"deepinv_{name}.npz") as file:
        state = dict(file)
    return state, state.pop("x"), state.pop("y")


def mock_torch_load(monkeypatch, load):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(load=load))


@pytest.mark.parametrize(
    ("name", "container", "activation"),
    [
        ("DRUNet", None, None),
        ("GSDRUNet", "state_dict", None),
        ("DRUNet_gray", None, None),
        ("GSDRUNet_gray_softplus", "ema", "softplus"),
    ],
)
def test_converted_checkpoint_matches_deepinv(monkeypatch, tmp_path, name, container, activation):
    state, x, y = load_fixture(name)

    def load(path, *, map_location, weights_only):
        assert (path.name, map_location, weights_only) == ("model.pth", "cpu", True)
        return {container: state} if container else state

    mock_torch_load(monkeypatch, load)
    (tmp_path / "model.pth").touch()
    prior = sj.convert_drunet(tmp_path / "model.pth", activation=activation)
    np.testing.assert_allclose(prior.denoise(x, SIGMA), y, atol=1e-4)
    assert prior.has_log_density == name.startswith("GSDRUNet")


@pytest.mark.parametrize("error", [pickle.UnpicklingError, RuntimeError])
def test_torch_load_error_names_file(monkeypatch, tmp_path, error):
    """PyTorch raises these for a pickled module and for a truncated archive."""

    def load(path, **options):
        raise error

    mock_torch_load(monkeypatch, load)
    (tmp_path / "model.pth").touch()
    with pytest.raises(ValueError, match=r"model\.pth is corrupt, is not a PyTorch checkpoint"):
        sj.convert_drunet(tmp_path / "model.pth")


def test_invalid_tensors_are_named():
    state, _, _ = load_fixture("DRUNet")
    for invalid_state, message in [
        ({k: v for k, v in state.items() if k != "m_up2.0.weight"}, r"m_up2\.0 is missing"),
        ({**state, "m_head.bias": np.zeros(3)}, r"m_head\.bias is unexpected"),
        ({**state, "m_head.weight": np.zeros((3, 3, 3, 3))}, r"m_head has shape \(3, 3, 3, 3\)"),
        ({"conv.weight": np.zeros(3)}, "no convolution m_tail"),
    ]:
        with pytest.raises(ValueError, match=message):
            sj.convert_drunet(invalid_state)


def test_color_network_accepts_odd_sized_grayscale_image():
    state, x, _ = load_fixture("GSDRUNet")
    denoised = sj.convert_drunet(state).denoise(x[:7, :9, 0], SIGMA)
    assert denoised.shape == (7, 9)
    assert np.isfinite(denoised).all()
