"""Run every snippet of the manual and every example at a small size, and check their results."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import scorejax as sj

pytestmark = pytest.mark.docs

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p
    for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if SNIPPET.search(p.read_text("utf-8"))
]
EXAMPLES = [path for path in sorted(ROOT.glob("examples/*.py")) if path.name != "options.py"]


@pytest.fixture(autouse=True)
def user_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    with jax.numpy_dtype_promotion("standard"):
        yield
    plt.close("all")


def is_close(actual, expected, tolerance):
    return np.abs(np.asarray(actual) - expected).max() < tolerance


def compute_gain(x, y, truth):
    return sj.psnr(x, truth) - sj.psnr(y, truth)


def check_four_tasks(names):
    """Compare each estimate with its observation, which for super-resolution is repeated."""
    gains = []
    for task, (truth, _, y) in names.tasks.items():
        factor = len(truth) // len(y)
        gains.append(
            compute_gain(
                names.estimates[task], np.repeat(np.repeat(y, factor, 0), factor, 1), truth
            )
        )
    return np.greater(gains, [1, 5, 0.3, 5]).all()


# Predicates on the names that a page's snippets define, by the index of the snippet.
CLAIMS = {
    "README.md": {
        # The score of Gamma(5) is 4 / x - 1. The best Gaussian has a relative error of 0.4.
        0: lambda n: sj.fisher_divergence(n.prior, lambda x: 4 / x - 1, n.data, relative=True) < 0.2
    },
    "index.md": {
        0: lambda n: is_close(n.prior.denoise(n.x, sigma=0.3), [0, 1], 0.1),
        2: lambda n: is_close(n.mcmc.get_samples()["x"].mean(0), [0.6, 0.8], 0.1),
    },
    "scores.md": {
        0: lambda n: sj.fisher_divergence(n.prior, n.truth, n.test, relative=True) < 0.05,
    },
    "training.md": {
        0: lambda n: is_close(n.scores[1], -1 / np.r_[2, 2, 1.25], 0.15),
        1: lambda n: is_close(n.conditional.denoise([3.0], 1.0), 2, 0.2),
        2: lambda n: (n.histories.losses[:, -20:].mean(1) < n.histories.losses[:, 0] - 5).all(),
    },
    "updating.md": {
        0: lambda n: is_close(n.tuesday.get_samples()["rate"].mean(0) / np.r_[2, 10], 1, 0.08),
        1: lambda n: np.isfinite(n.prior.log_density(n.point)),
    },
    "simulators.md": {
        0: lambda n: is_close(n.posterior.mean, np.r_[20, -16] / 29, 0.05),
        1: lambda n: n.calibration.is_calibrated,
        2: lambda n: is_close(n.mcmc.get_samples()["theta"].mean(0), [1, -1], 0.4),
    },
    "causal-discovery.md": {
        0: lambda n: [e[:2] for e in n.result.edges] == [("rain", "harvest"), ("harvest", "price")]
    },
    "restoration.md": {
        0: lambda n: (
            compute_gain(n.result.x, n.y, n.photo) > 5 and is_close(n.result.noise_std, 0.02, 0.005)
        ),
        1: lambda n: sj.psnr(n.result.x, n.photo) > 35,
        2: lambda n: is_close(n.result.x, [0.9, 1.0], 0.1),
    },
    "blind-deconvolution.md": {0: lambda n: compute_gain(n.result.x, n.y, n.photo) > 4},
    "scans.md": {
        0: lambda n: np.std(n.volume - n.cell) < 0.6 * np.std(n.stack - n.cell),
        1: lambda n: (
            is_close(n.hounsfield[20:28, 20:28], 40, 40) and is_close(n.hounsfield[0], -1000, 60)
        ),
        2: lambda n: np.std(abs(n.result.x) - n.disk) < 0.03,
        3: lambda n: np.std(n.x - n.image) < 0.05,
    },
    "noise.md": {
        0: lambda n: np.std(n.again.x - 2 * n.scene) < np.std(n.second - 2 * n.scene) / 3,
    },
    "image-prior.md": {0: lambda n: is_close(n.clean, 0.5, 0.05)},
    "numpyro.md": {
        0: lambda n: is_close(n.mcmc.get_samples()["x"].mean(0), n.y / 1.14, 0.1),
        1: lambda n: is_close(n.sgld.get_samples()["mean"].mean(), n.data.mean(), 0.01),
        3: lambda n: is_close(n.moments.std["x"], (0.14 / 1.14) ** 0.5, 0.04),
        4: lambda n: (
            is_close(n.mean, np.linspace(0.2, 0.8, 16), 0.05) and is_close(n.std, 0.02, 0.02)
        ),
        5: lambda n: is_close(n.guide.median(n.result.params)["x"], n.y / 1.14, 0.2),
        6: lambda n: is_close(n.draws.std(), 1, 0.15),
    },
    "files.md": {
        0: lambda n: is_close(
            sj.read_image("restored.png").pixels, np.linspace(0.2, 0.8, 48), 0.05
        ),
        1: lambda n: is_close(n.prior.covariance, 1.15, 1e-5),
        2: lambda n: is_close(
            n.prior.score([1, 2]), n.eqx.nn.MLP(2, 2, 16, 1, key=n.key)(np.r_[1, 2]), 1e-5
        ),
    },
    "scale.md": {
        0: lambda n: (np.diff(np.std(n.estimates - n.photo.astype("f"), (1, 2))) > 0).all(),
        1: lambda n: is_close(n.result.x, n.photo, 0.02),
        4: lambda n: (n.histories.losses[:, -9:].mean(1) < n.histories.losses[:, 0]).all(),
    },
    "extending.md": {
        1: lambda n: compute_gain(n.unbinned, n.Binning().initial_guess(n.y), n.photo) > 5,
        2: lambda n: (
            compute_gain(n.destriped, sj.restore(n.key, n.y, noise_std=0.054).x, n.photo) > 2
        ),
        3: lambda n: is_close(n.result.x, [1, 0.5], 1e-3),
        4: lambda n: n.history.chosen == "logistic",
        5: lambda n: (
            is_close(n.moments.state.step_size, 0.05, 1e-3) and is_close(n.moments.std, 1, 0.1)
        ),
    },
    "adam.py": lambda n: min(curve[-1] for curve in n.curves.values()) > sj.psnr(n.y, n.photo),
    "causal_discovery.py": lambda n: (
        n.result.order[-1] == n.names[n.relative.std(0).argmin()] == "price"
    ),
    "coils.py": lambda n: compute_gain(abs(n.result.x), abs(n.zero_filled), n.truth) > 3,
    "denoise_without_clean_data.py": lambda n: compute_gain(n.means, n.noisy, n.clean) > 1.5,
    "four_tasks.py": check_four_tasks,
    "lesions.py": lambda n: n.contrast_fractions[0] < 0.5 < n.contrast_fractions[-1] < 1.1,
    "local_dimension.py": lambda n: 1 < n.table[0].mean() > n.table[-1].mean(),
    "mri.py": lambda n: (
        compute_gain(n.estimates["restore"], n.estimates["Zero-filled"], n.truth) > 1
    ),
    "overview.py": lambda n: (
        compute_gain(n.denoised, n.noisy, n.cat) > 3
        and is_close(
            n.updated.get_samples()["slope"].mean(),
            np.mean(n.body_mass_index * n.progression),
            0.03,
        )
    ),
    "posterior.py": lambda n: is_close((n.samples.mean(1) - n.mean) / n.std, 0, 0.5),
    "rates.py": lambda n: all((slopes < -0.2).all() for slopes in n.all_slopes.values()),
    # By Jensen's inequality, smoothing again can only raise the minimum.
    "regularizer.py": lambda n: (
        n.compute_potentials(0.4)[1].min() > n.compute_potentials(0.4)[0].min()
    ),
    "ridges.py": lambda n: n.ridge.converged.mean() > 0.9 and 2 <= len(n.unique_modes) <= 5,
    "seeds.py": lambda n: (
        compute_gain(n.results[0], n.y, n.photo) > 1 and n.results.std(0).min() > 0
    ),
    "blind_deconvolution.py": lambda n: compute_gain(n.result.x, n.y, n.photo) > 1,
    "stack.py": lambda n: n.scores["restore"] > n.scores["Richardson-Lucy"] > n.scores["Stack"],
    "simulator.py": lambda n: np.median(abs(n.compute_joints(n.draws)[:, -1] - (2.4 + 0.4j))) < 0.2,
    "updating.py": lambda n: is_close(n.updated["limit"].mean(), n.full_data["limit"].mean(), 0.1),
    "uncertainty.py": lambda n: compute_gain(n.mean, n.y, n.photo) > 10,
}


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_page_snippets_satisfy_claims(page):
    names = {}
    claims = dict(CLAIMS[page.name])
    for index, snippet in enumerate(SNIPPET.findall(page.read_text("utf-8"))):
        exec(compile(snippet, page.name, "exec"), names)
        assert index not in claims or claims.pop(index)(SimpleNamespace(**names)), snippet
    assert not claims, "A claim has no snippet."


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example_satisfies_claim_and_saves_figure(example, monkeypatch):
    monkeypatch.syspath_prepend(example.parent)
    monkeypatch.setattr(sys, "argv", [example.name, "--quick", "--output", "figure.png"])
    exec(compile(example.read_text("utf-8"), example.name, "exec"), names := {})
    assert CLAIMS[example.name](SimpleNamespace(**names))
    assert plt.imread("figure.png").std() > 0
    assert all(axes.has_data() for axes in names["figure"].axes if axes.axison)
