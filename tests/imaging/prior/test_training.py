import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import scorejax as sj
from scorejax.cli.commands import main
from scorejax.imaging.prior import training
from scorejax.imaging.prior.patches import load_patch_dataset

OPTIONS = {"batch_size": 4, "patch_size": 8, "learning_rate": 0.02}


@pytest.fixture(scope="module")
def start():
    network = sj.DRUNet(1, (4, 4, 4, 4), 0, key=jax.random.key(0))
    return sj.ImagePrior(network, sigma_range=(0.05, 0.2), gradient_step=False)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flat")
    (directory / "more").mkdir()
    for name, level in [("a.png", 0.3), ("b.TIF", 0.5), ("more/c.npy", 0.8)]:
        sj.write_image(directory / name, np.full((12, 16), level))
    (directory / "notes.txt").write_text("Not an image.")
    (directory / "._a.png").write_text("Not an image either.")
    return directory


def test_training_learns_to_denoise(key, start, directory):
    prior, losses = sj.train_image_prior(key, directory, start=start, num_steps=300, **OPTIONS)
    noisy = 0.5 + 0.1 * jax.random.normal(key, (8, 8))
    assert jnp.mean((prior.denoise(noisy, 0.1) - 0.5) ** 2) < 0.1**2 / 3
    assert losses.shape == (300,)
    assert losses[-50:].mean() < losses[:10].mean() / 10


def test_divergence_raises(key, start, directory):
    with pytest.raises(FloatingPointError, match="diverged"):
        sj.train_image_prior(
            key, directory, start=start, num_steps=5, **OPTIONS | {"learning_rate": 10}
        )


def test_new_length_or_learning_rate_does_not_recompile(key, start, directory, compilations):
    sj.train_image_prior(key, directory, start=start, num_steps=5, **OPTIONS)
    compilations.clear()
    sj.train_image_prior(
        key, directory, start=start, num_steps=10, **OPTIONS | {"learning_rate": 0.01}
    )
    assert not compilations


@pytest.mark.parametrize("num_checkpoints", [1, 3, 4])
def test_interrupted_run_resumes_exactly(
    key, start, directory, tmp_path, monkeypatch, num_checkpoints
):
    """The interruption is in the first of the two phases, between them, or in the second."""
    start = sj.ImagePrior(start.network, sigma_range=start.sigma_range)
    settings = {"start": start, "from_scratch": True, "num_steps": 24, **OPTIONS}
    settings["batch_size"] = 2
    expected = sj.train_image_prior(key, directory, **settings)

    save_run = training.save_run
    saves = []

    def save_then_interrupt(*arguments):
        saves.append(save_run(*arguments))
        if len(saves) == num_checkpoints:
            raise KeyboardInterrupt

    monkeypatch.setattr(training, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(training, "save_run", save_then_interrupt)
    settings["checkpoint"] = tmp_path / "run"
    with pytest.raises(KeyboardInterrupt):
        sj.train_image_prior(key, directory, **settings)
    with pytest.raises(ValueError, match="other images or settings"):
        sj.train_image_prior(key, directory, **settings | {"num_steps": 25})
    resumed = sj.train_image_prior(key, directory, **settings)

    assert len(saves) == 6, "No step should be repeated."
    assert eqx.tree_equal(resumed, expected)
    assert resumed[0].gradient_step


def test_cli_matches_train_image_prior(key, start, directory, tmp_path):
    sj.save(tmp_path / "start", start)
    options = ["--steps=5", "--batch-size=4", "--patch-size=8", "--learning-rate=0.02"]
    paths = [str(directory), str(tmp_path / "out"), "--start", str(tmp_path / "start")]
    assert main(["train", *paths, *options]) == 0
    expected, _ = sj.train_image_prior(key, directory, start=start, num_steps=5, **OPTIONS)
    assert eqx.tree_equal(sj.load(tmp_path / "out"), expected)
    assert {path.name for path in tmp_path.iterdir()} == {"start", "out"}


def test_muon_orthogonalizes_each_hidden_convolution(key):
    rng = np.random.default_rng(0)
    shapes = eqx.filter_eval_shape(sj.UNet, (4, 4, 4), key=key)
    gradient = jax.tree.map(lambda leaf: rng.standard_normal(leaf.shape, np.float32), shapes)

    @jax.jit
    def compute_first_update(gradient):
        zeros = jax.tree.map(jnp.zeros_like, gradient)
        updates, _ = training._update_optimizer(
            1.0, 10.0, gradient, training._init_optimizer(zeros), zeros
        )
        return {name: updates.weights[name] for name in ("mid.conv", "tail")}

    with jax.numpy_dtype_promotion("standard"):  # As `train` does around Optax.
        updates = compute_first_update(gradient)
    singular_values = np.linalg.svd(updates["mid.conv"].reshape(4, 36, 4), compute_uv=False)
    np.testing.assert_allclose(singular_values, 0.9, atol=0.3)
    np.testing.assert_allclose(abs(updates["tail"]).max(), 0.2, rtol=1e-3)


def test_color_images_also_give_grayscale_batches():
    rng = np.random.default_rng(0)
    dataset = load_patch_dataset([rng.random((20, 30, 3))], 8, None)
    batches = [dataset.sample_batch(rng, 2, 3) for _ in range(400)]
    assert {batch.shape for batch in batches} == {(2, 8, 8, 1), (2, 8, 8, 3)}
    assert np.mean([batch.shape[-1] == 1 for batch in batches]) == pytest.approx(0.15, abs=0.06)
    assert dataset.sample_batch(rng, 2, 1).shape == (2, 8, 8, 1)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "no images"),
        ([np.zeros((4, 40))], r"images\[0\] is 40x4.*patch_size"),
        ([np.zeros((9, 9)), np.full((9, 9), 200.0)], r"images\[1\].*data_range"),
        ([np.full((9, 9), np.nan)], "finite"),
        ([np.zeros((3, 9, 9))], "channels last"),
    ],
)
def test_invalid_images_are_named(key, images, message):
    with pytest.raises(ValueError, match=message):
        sj.train_image_prior(key, images, **OPTIONS)
