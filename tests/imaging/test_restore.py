import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from skimage import data, restoration, transform

import scorejax as sj
from scorejax import _checks as checks
from scorejax.imaging import problem, solver
from scorejax.imaging.observation import parse_observation
from scorejax.imaging.preprocessing import preprocess
from scorejax.inverse.operators.filters import fill_missing
from scorejax.inverse.operators.recipes import DEBLURRING

SCENE = data.astronaut()[60:140, 180:260] / np.float32(255)
PHOTO = SCENE[20:60, 20:60]
GRAY = PHOTO[..., 1]
KERNEL = sj.motion_kernel(7, 30)
OBSERVED = np.random.default_rng(0).random(GRAY.shape) < 0.5


class SmoothPrior(sj.AbstractPrior):
    """A stationary Gaussian: a fast prior for tests that are not about image quality."""

    sigma_range: tuple = (0.01, 0.2)
    strength: float = 1.0
    shape = None

    def unchecked_score(self, x, sigma):
        i, j = np.meshgrid(*map(np.fft.fftfreq, x.shape[:2]), indexing="ij")
        variance = (3e-4 / (i**2 + j**2 + 1e-6)).astype("f").reshape(*i.shape, *[1] * (x.ndim - 2))
        spectrum = jnp.fft.fft2(x - 0.5, axes=(0, 1)) / (variance + sigma**2).astype("F")
        return -self.strength * jnp.fft.ifft2(spectrum, axes=(0, 1)).real


def restore_smooth(*args, **kwargs):
    return sj.restore(jax.random.key(0), *args, **{"prior": SmoothPrior(), **kwargs})


def add_noise(clean, std):
    return np.asarray(clean) + std * np.random.default_rng(1).standard_normal(clean.shape, "f")


def test_open_boundary_deblurring_outperforms_wiener(key):
    y = add_noise(ndimage.convolve(SCENE[..., 1], KERNEL)[20:60, 20:60], 0.01)
    circular = add_noise(ndimage.convolve(GRAY, KERNEL, mode="wrap"), 0.01)
    wiener = max(
        sj.psnr(restoration.wiener(circular, KERNEL, b), GRAY) for b in (0.003, 0.01, 0.03)
    )
    result = sj.restore(key, y, sj.Blur(KERNEL), noise_std=0.01)
    assert sj.psnr(result.x, GRAY) > wiener + 1.5


@pytest.mark.parametrize("method", ["auto", "snore"])
@pytest.mark.optimized
def test_inpainting_outperforms_biharmonic_and_keeps_observed(key, method):
    y = np.where(OBSERVED[..., None], PHOTO, np.nan)
    x = np.asarray(sj.restore(key, y, sj.Mask(OBSERVED), method=method).x)
    baseline = restoration.inpaint_biharmonic(np.nan_to_num(y), ~OBSERVED, channel_axis=2)
    assert sj.psnr(x, PHOTO) > sj.psnr(baseline, PHOTO)
    np.testing.assert_array_equal(x[OBSERVED], PHOTO[OBSERVED])


def test_super_resolution_outperforms_bicubic(key):
    y = np.asarray(sj.Downsample(2)(GRAY))
    bicubic = transform.resize(y, GRAY.shape, order=3, mode="symmetric")
    assert sj.psnr(sj.restore(key, y, sj.Downsample(2)).x, GRAY) > sj.psnr(bicubic, GRAY)


def test_despeckling_preserves_mean_at_any_scale(key):
    y = GRAY * np.random.default_rng(0).gamma(4, 1 / 4, GRAY.shape)
    x = np.asarray(sj.restore(key, y, sj.Speckle(4)).x)
    assert sj.psnr(x, GRAY) > sj.psnr(y, GRAY) + 10
    assert x.mean() == pytest.approx(GRAY.mean(), rel=0.05)
    np.testing.assert_allclose(sj.restore(key, 1e4 * y, sj.Speckle(4)).x / 1e4, x, atol=1e-3)


@pytest.mark.parametrize("operator", [None, sj.Blur(KERNEL, "circular"), sj.Mask(OBSERVED)])
def test_poisson_counts_are_restored(operator):
    counts = np.random.default_rng(0).poisson(30 * np.asarray(operator(GRAY) if operator else GRAY))
    x = restore_smooth(sj.PoissonLikelihood(counts, operator, peak=30)).x
    assert sj.psnr(x, GRAY) > sj.psnr(counts / 30, GRAY) + 4


def test_denoising_equals_tweedie_formula():
    y = add_noise(PHOTO, 0.05)
    np.testing.assert_allclose(
        restore_smooth(y, noise_std=0.05).x, SmoothPrior().denoise(y, 0.05).clip(0, 1), atol=1e-5
    )


def test_result_is_invariant_to_operator_scale():
    rows = np.abs(np.fft.fftfreq(40)) < 0.2
    noise = add_noise(np.zeros((2, rows.sum(), 40), "f"), 0.01)
    y = np.fft.fft2(GRAY, norm="ortho")[rows] + noise[0] + 1j * noise[1]

    def scan(scale, x):
        return scale * jnp.fft.fft2(x, norm="ortho")[rows]

    def solve(scale):
        operator = jax.tree_util.Partial(scan, np.complex64(scale))
        return restore_smooth(scale * y, operator, noise_std=scale * 0.01, shape=GRAY.shape).x

    assert sj.psnr(solve(1), GRAY) > 24
    np.testing.assert_allclose(solve(100), solve(1), atol=1e-3)


def test_matrix_function_and_likelihood_agree():
    matrix = np.random.default_rng(0).standard_normal((40, 64), "f")
    x = GRAY[:8, :8]
    y = matrix @ x.ravel()
    expected = restore_smooth(
        y, lambda x: matrix @ x.ravel(), noise_std=0.1, x0=np.full((8, 8), 0.5)
    ).x
    result = restore_smooth(sj.GaussianLikelihood(y, sj.Matrix(matrix), 0.1), shape=(8, 8)).x
    np.testing.assert_allclose(result, expected, atol=2e-3)


@pytest.mark.parametrize("brightness", [1.0, 0.1])
def test_result_is_invariant_to_dtype_and_range(brightness):
    blur = sj.Blur(KERNEL, "circular")
    y = np.round(255 * add_noise(blur(brightness * PHOTO), 0.02 * brightness).clip(0, 1)).astype(
        np.uint8
    )
    expected = restore_smooth(y / 255, blur).x
    np.testing.assert_allclose(restore_smooth(y, blur).x / 255, expected, atol=1e-4)
    np.testing.assert_allclose(
        restore_smooth(257 * y.astype(np.uint16), blur).x / 65535, expected, atol=1e-4
    )
    if brightness == 1:
        np.testing.assert_allclose(
            restore_smooth(1.0 * y, blur, data_range=255).x / 255, expected, atol=1e-4
        )


def test_grayscale_layouts_agree():
    y = add_noise(GRAY, 0.02)
    blur = sj.Blur(KERNEL, "circular")
    expected = np.asarray(restore_smooth(y, blur, method="snore").x)[..., None]
    for channels in (1, 3):
        result = restore_smooth(y[..., None].repeat(channels, 2), blur, method="snore").x
        np.testing.assert_allclose(result, expected.repeat(channels, 2), atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (17, 19, 3)])
@pytest.mark.parametrize("operator", [None, sj.Blur(np.ones((3, 3))), sj.Speckle(1)])
def test_black_image_stays_black(shape, operator):
    np.testing.assert_allclose(
        restore_smooth(np.zeros(shape), operator).x, np.zeros(shape), atol=0.01
    )


def test_min_noise_std_raises_only_lower_estimate():
    y = add_noise(GRAY, 0.05)
    assert restore_smooth(y, min_noise_std=0.08).noise_std == 0.08
    assert restore_smooth(y, min_noise_std=0.01).noise_std == restore_smooth(y).noise_std


def test_returned_noise_reproduces_result():
    blur = sj.Blur(KERNEL, "circular")
    y = add_noise(blur(GRAY), 0.05)
    first = restore_smooth(y, blur)
    assert (first.noise_std, first.num_steps) == (pytest.approx(0.05, rel=0.1), 6)
    np.testing.assert_array_equal(restore_smooth(y, blur, noise=first.noise).x, first.x)


def test_custom_recipe_is_used():
    y = add_noise(GRAY, 0.05)
    recipe = sj.Recipe(1, sigma=0.1, gain=0.5)
    expected = (y + SmoothPrior().denoise(y, 0.1)) / 2
    np.testing.assert_allclose(restore_smooth(y, method=recipe).x, expected.clip(0, 1), atol=1e-5)


class OffsetInValue(sj.GaussianLikelihood):
    """The likelihood of an observation with an offset of 0.1."""

    def __call__(self, x):
        return super().__call__(x + 0.1)


class OffsetInSolve(sj.GaussianLikelihood):
    def solve(self, z, step_size, guess):
        x, converged = super().solve(z + 0.1, step_size, guess + 0.1)
        return sj.Solution(x - 0.1, converged)


@pytest.mark.parametrize("operator", [None, sj.Blur(KERNEL)])
@pytest.mark.parametrize("kind", [OffsetInValue, OffsetInSolve])
def test_likelihood_subclass_overrides_are_used(kind, operator):
    y = add_noise(operator(GRAY) if operator else GRAY, 0.02) + 0.1
    assert restore_smooth(kind(y, operator, 0.02)).x.mean() == pytest.approx(GRAY.mean(), abs=0.01)


def test_uint8_with_custom_operator_has_range_255():
    y = np.round(255 * add_noise(GRAY, 0.02).clip(0, 1)).astype(np.uint8)[::-1]
    options = {"noise_std": 5, "shape": GRAY.shape}
    expected = restore_smooth(1.0 * y, jnp.flipud, data_range=255, **options).x
    np.testing.assert_allclose(restore_smooth(y, jnp.flipud, **options).x, expected, atol=1e-3)
    assert sj.psnr(expected / 255, GRAY) > 30


def test_masked_blur_with_open_boundary(key):
    blurred = add_noise(ndimage.convolve(SCENE[..., 1], KERNEL)[20:60, 20:60], 0.01)
    result = sj.restore(
        key, np.where(OBSERVED, blurred, np.nan), sj.Mask(OBSERVED) @ sj.Blur(KERNEL)
    )
    assert sj.psnr(result.x, GRAY) > sj.psnr(blurred, GRAY) + 3


def test_custom_operator_and_prior_on_volume():
    volume = np.stack([GRAY] * 5, -1)
    y = add_noise(volume, 0.05)
    x = restore_smooth(y, jnp.positive, noise_std=0.05, shape=volume.shape).x
    assert sj.psnr(x, volume) > sj.psnr(y, volume) + 3


def test_traced_grayscale_flag_selects_channels(key):
    blur = sj.Blur(KERNEL, "circular")
    gray = GRAY[..., None].repeat(3, 2)
    observations = [add_noise(GRAY, 0.02)[..., None].repeat(3, 2), add_noise(gray, 0.02)]
    problems = [
        problem.build_problem(key, *preprocess(parse_observation(y, blur, noise_std=0.02)))
        for y in observations
    ]

    @eqx.filter_vmap
    def solve(batched_problem):
        return solver.run_recipe(key, batched_problem, SmoothPrior(), DEBLURRING.snore).u

    batch = jax.tree.map(lambda *leaves: jnp.array(leaves), *problems)
    for x, y, is_grayscale in zip(solve(batch), observations, [True, False], strict=True):
        expected = restore_smooth(y, blur, noise_std=0.02, method="snore").x
        np.testing.assert_allclose(x.clip(0, 1), expected, atol=1e-4)
        assert (np.ptp(x, axis=2).max() == 0) == is_grayscale


def test_three_equal_channels_are_inpainted_as_grayscale(key):
    y = np.where(OBSERVED, GRAY, 0)[..., None]
    expected = sj.restore(key, y, sj.Mask(OBSERVED)).x
    result = sj.restore(key, y.repeat(3, 2), sj.Mask(OBSERVED[..., None].repeat(3, 2))).x
    np.testing.assert_allclose(result, expected.repeat(3, 2), atol=1e-4)


def test_large_image_uses_shorter_recipe(key, monkeypatch):
    blur = sj.Blur(KERNEL, "circular")
    y = add_noise(blur(PHOTO), 0.03)
    small = sj.restore(key, y, blur, noise_std=0.03)
    monkeypatch.setattr(problem, "_MIN_LARGE_PIXELS", 0)
    large = sj.restore(key, y, blur, noise_std=0.03)
    assert (small.num_steps, large.num_steps) == (6, 4)
    assert sj.psnr(large.x, PHOTO) > sj.psnr(small.x, PHOTO) - 0.3


class LocalSmoothPrior(SmoothPrior, sj.AbstractImagePrior):
    is_local = True


@pytest.mark.parametrize(
    "operator",
    [None, sj.Blur(KERNEL), sj.Downsample(2), sj.Mask(np.tri(300, 90, 70)) @ sj.Blur(KERNEL)],
)
def test_tiled_result_matches_untiled(monkeypatch, operator):
    scene = ndimage.gaussian_filter(np.random.default_rng(0).random((300, 90, 1), "f"), 2)
    y = add_noise(operator(scene) if operator else scene, 0.02)
    levels = np.linspace(0.02, 0.03, len(y), dtype="f")[:, None] * np.ones(y.shape[1], "f")

    def run(y):
        return restore_smooth(
            y, operator, noise_std=levels, data_range=1.0, prior=LocalSmoothPrior()
        ).x

    untiled = run(y)
    monkeypatch.setattr(solver, "MAX_UNTILED_PIXELS", 0)
    monkeypatch.setattr(solver, "_MAX_TILE_SIDE", 0)
    tiled = run(y)
    # The prior is periodic, so in a tile it couples the top rows to other bottom rows.
    np.testing.assert_allclose(tiled[20:-20], untiled[20:-20], atol=1 / 255)
    assert not np.array_equal(tiled, untiled)
    if isinstance(operator, sj.Downsample):  # Its tiles differ between `x` and `y`.
        np.testing.assert_allclose(jax.jit(run)(y), tiled, atol=2e-4)


def test_values_above_white_are_not_clipped():
    assert restore_smooth(1.5 * GRAY, noise_std=0.01).x.max() == pytest.approx(
        1.5 * GRAY.max(), abs=0.05
    )


def test_new_values_do_not_recompile(compilations):
    def run(seed, noise_std, angle):
        blur = sj.Blur(sj.motion_kernel(7, angle))
        y = add_noise(blur(GRAY), noise_std)
        sj.restore(jax.random.key(seed), y, blur, prior=SmoothPrior(), method="snore")

    run(0, 0.02, 30)
    compilations.clear()
    run(1, 0.05, 70)
    assert not compilations


def test_divergence_raises():
    with pytest.raises(FloatingPointError, match="diverged"):
        restore_smooth(GRAY, sj.Mask(OBSERVED), prior=SmoothPrior(strength=-1e3))


WITH_NAN = np.where(np.arange(40)[:, None] == 3, np.nan, GRAY)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((WITH_NAN,), {}, r"finite, but is nan at index \(3, 0\)"),
        ((255 * PHOTO,), {"data_range": 1}, "data_range is 1"),
        ((add_noise(PHOTO, 0.05), sj.Blur(KERNEL)), {"noise_std": 0}, r"noise of about 0.0[45]"),
        ((PHOTO / 16,), {"noise_std": 0.04}, "its standard deviation"),
        ((np.full((9, 9), 7.0),), {"no_data": 7}, "no data at all"),
        (
            (np.ones(4), sj.Matrix(np.ones((4, 9)) * [[1], [1], [-1], [-1]])),
            {"noise_std": 0.01, "shape": (3, 3)},
            "No image fits",
        ),
        ((PHOTO,), {"noise_std": 25}, "25/255"),
        (((255 * PHOTO).astype(np.uint8),), {"noise_std": 0.02}, "own units"),
        ((PHOTO,), {"noise_std": -1}, "not negative"),
        ((PHOTO.transpose(2, 0, 1),), {}, "channels last"),
        ((np.broadcast_to(0.5, (30_000, 30_000)),), {}, "over the limit"),
        ((PHOTO, sj.Downsample(1000, [[1]])), {}, "over the limit"),
        ((PHOTO, sj.Blur(np.ones((200, 200)))), {}, "kernel"),
        ((PHOTO, sj.Mask(OBSERVED[:5])), {}, "mask has shape"),
        ((-GRAY, sj.Speckle(1)), {}, "intensity"),
        ((GRAY, jnp.sin), {"noise_std": 0.1}, "shape="),
        ((GRAY.ravel(), jnp.ravel), {"shape": (40, 40)}, "Pass `noise_std`"),
        (
            (1.0 * OBSERVED, sj.Blur(sj.gaussian_kernel(1.5))),
            {"noise_std": 0, "data_range": 1, "prior": SmoothPrior((0.1, 1))},
            "fits",
        ),
        ((GRAY, sj.Speckle(1)), {"noise_std": 0.1}, "noise once"),
        ((GRAY, sj.Blur(KERNEL)), {"noise": sj.Speckle(1)}, "no operator"),
        ((GRAY, sj.Blur(KERNEL)), {"shape": (4, 4)}, "shape is"),
        ((GRAY,), {"method": "red"}, "method"),
    ],
)
def test_invalid_input_raises(arguments, keywords, message):
    with pytest.raises(ValueError, match=message):
        restore_smooth(*arguments, **keywords)


@pytest.mark.parametrize("std", [10 / 255, 40 / 255])
@pytest.mark.parametrize("kind", ["unmodified", "clipped", "letterboxed", "masked"])
def test_estimate_noise_is_accurate(std, kind):
    photo = data.astronaut()[:256, 128:384] / np.float32(255)
    y = add_noise(photo, std)
    observed = None
    if kind == "clipped":
        y = add_noise(photo + 0.25, std).clip(0, 1)
    elif kind == "letterboxed":
        y = np.pad(y, ((200, 200), (0, 0), (0, 0)), constant_values=0.3)
    elif kind == "masked":
        observed = np.random.default_rng(0).random((256, 256, 1)) < 0.5
    assert sj.estimate_noise(y, observed=observed) == pytest.approx(std, rel=0.1)


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.ones(100), "image must be one image"),
        (PHOTO.transpose(2, 0, 1), "channels last"),
        (WITH_NAN, r"image must be finite.*index \(3, 0\)"),
        (1j * GRAY, "real numbers"),
    ],
)
def test_estimate_noise_validates_image(image, message):
    with pytest.raises(ValueError, match=message):
        sj.estimate_noise(image)


def test_estimate_noise_ignores_unobserved_nan():
    observed = np.isfinite(WITH_NAN)
    y = np.where(observed[..., None], add_noise(PHOTO, 0.1), np.nan)
    assert sj.estimate_noise(y, observed=observed) == pytest.approx(0.1, rel=0.15)


def test_memory_is_checked_before_conversion(monkeypatch, tmp_path):
    limit = tmp_path / "memory.max"
    limit.write_text("1000000000")
    monkeypatch.setattr(checks, "_CGROUP_LIMIT_FILES", [limit])
    y = np.broadcast_to(np.uint8(1), (20_000, 20_000))
    with pytest.raises(ValueError, match=r"400,000,000 values needs about [\d.]+ GB"):
        parse_observation(y)


def test_initial_guesses_reproduce_smooth_images():
    ramp = np.add.outer(np.arange(24), np.arange(24)).astype("f")
    downsample = sj.Downsample(3)
    upsampled = downsample.initial_guess(np.asarray(downsample(ramp)))
    np.testing.assert_allclose(upsampled[7:-7, 7:-7], ramp[7:-7, 7:-7], atol=1e-3)
    one_pixel = ramp == 0
    np.testing.assert_allclose(fill_missing(ramp + 0.7, one_pixel), 0.7, 1e-5)


def test_numpy_hooks_receive_numpy_arrays():
    argument_types = []

    class Flip(sj.AbstractLinearOperator):
        def __call__(self, x):
            return x[::-1]

        def initial_guess(self, y):
            argument_types.append(type(y))
            return y[::-1]

    class CustomNoise(sj.GaussianNoise):
        def equivalent_std(self, y):
            argument_types.append(type(y))
            return 0.02

    y = (GRAY * OBSERVED)[::-1]
    restore_smooth(y, Flip() @ sj.Mask(OBSERVED), noise=CustomNoise(0.02), data_range=1.0)
    assert set(argument_types) == {np.ndarray}


def test_image_hook_on_base_class_raises():
    class Operator(sj.AbstractLinearOperator):
        gives_image = True

        def __call__(self, x):
            return x

    class Noise(sj.TransmissionNoise):
        is_local = True

    with pytest.raises(TypeError, match=r"`gives_image`.*scorejax.AbstractImageOperator"):
        restore_smooth(GRAY, Operator())
    with pytest.raises(TypeError, match=r"`is_local`.*scorejax.AbstractImageNoise"):
        restore_smooth(GRAY, noise=Noise(100))
