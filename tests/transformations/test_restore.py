"""With the noise and the range given, `restore` is unchanged by JAX transformations."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import scorejax as sj

rng = np.random.default_rng(0)
KEY = jax.random.key(0)
KERNEL = np.asarray(sj.gaussian_kernel(0.7))
OBSERVED = rng.random((16, 16)) < 0.7
MATRIX = rng.normal(size=(40, 64)).astype("f") / 8
CAMERA_SPECTRUM = np.exp(-np.add.outer(*[np.arange(8) ** 2] * 2) / 6)[..., None] + 0.02


class SmoothPrior(sj.AbstractImagePrior):
    """A nonlinear prior that compiles quickly."""

    sigma_range = (1 / 255, 1.0)
    shape = None
    is_mirror_symmetric = True

    def unchecked_score(self, x, sigma):
        mean = sum(jnp.roll(x, shift, axis) for shift in (1, -1) for axis in (0, 1)) / 4
        return jnp.tanh(mean - x) / (0.01 + 3 * sigma**2)


@pytest.fixture(autouse=True)
def reset_rng():
    rng.bit_generator.state = np.random.default_rng(1).bit_generator.state


def sample_images(*shape):
    smooth = ndimage.gaussian_filter(rng.normal(size=(4, *shape)), 1.5, axes=(1, 2))
    return (0.5 + 0.3 * smooth / abs(smooth).max()).astype("f")


def simulate_observations(operator, *shape, std=0.02):
    clean = np.stack([operator(x) if operator else x for x in sample_images(*shape)])
    return clean + rng.normal(0, std, clean.shape).astype("f")


def create_white_noise_case(operator, *shape, **options):
    return simulate_observations(operator, *shape), {
        "operator": operator,
        "noise_std": 0.02,
        **options,
    }


def create_grayscale_case():
    ys, options = create_white_noise_case(sj.Blur(KERNEL, "circular"), 16, 16, 3, method="snore")
    ys[1] = ys[1, ..., :1]
    return ys, options


def create_no_data_case():
    ys, options = create_white_noise_case(None, 16, 16, no_data=-1.0)
    ys[0, 2:5] = -1.0
    ys[1, :, 3] = np.nan
    return ys, options


def create_point_source_case():
    ys = rng.poisson(50 * sample_images(16, 16)).astype("f")
    ys[1, 8, 8] = 900
    return ys, {"noise": sj.PoissonNoise(50.0)}


def create_camera_case():
    curve = [[0.0, 1.0], [0.5, 2.0]]
    blur = sj.Blur(KERNEL)
    noise = sj.SensorNoise(
        0.02, CAMERA_SPECTRUM / CAMERA_SPECTRUM.mean(), curve=curve, clipped=[0.0, 0.75]
    )
    return simulate_observations(blur, 16, 16).clip(0, 0.75), {"operator": blur, "noise": noise}


def create_speckle_case():
    ys = sample_images(16, 16) * rng.gamma(4, 1 / 4, (4, 16, 16)).astype("f")
    return ys, {"noise": sj.Speckle(4.0, 1.0)}


def create_transmission_case():
    radon = sj.Radon(np.arange(0, 180, 15), (16, 16), pixel_size=0.1)
    ys = rng.poisson(1e4 * np.exp(-simulate_observations(radon, 16, 16, std=0))).astype("f")
    return ys, {"operator": radon, "noise": sj.TransmissionNoise(1e4)}


CASES = {
    "denoising": lambda: create_white_noise_case(None, 16, 16),
    "deblurring": lambda: create_white_noise_case(sj.Blur(KERNEL), 16, 16),
    "grayscale among color": create_grayscale_case,
    "inpainting": lambda: create_white_noise_case(sj.Mask(OBSERVED), 16, 16, noise_std=0.0),
    "super-resolution": lambda: create_white_noise_case(sj.Downsample(2, KERNEL), 16, 16),
    "mask after blur": lambda: create_white_noise_case(
        sj.Mask(OBSERVED) @ sj.Blur(KERNEL, "circular"), 16, 16
    ),
    "matrix": lambda: create_white_noise_case(sj.Matrix(MATRIX), 8, 8, shape=(8, 8)),
    "no data": create_no_data_case,
    "per-pixel level": lambda: create_white_noise_case(
        None, 16, 16, noise_std=0.02 + 0.02 * OBSERVED.astype("f")
    ),
    "photons": create_point_source_case,
    "camera": create_camera_case,
    "speckle": create_speckle_case,
    "volume": lambda: create_white_noise_case(sj.Blur(np.ones((3, 3, 3))), 6, 8, 8),
    "CT": create_transmission_case,
    "MRI": lambda: create_white_noise_case(sj.MRI(OBSERVED | (np.arange(16) == 8)), 16, 16),
}


def restore(key, y, options):
    return sj.restore(key, y, prior=SmoothPrior(), data_range=1.0, **options)


def assert_results_close(actual, results):
    for name in ("x", "misfit", "num_steps"):
        expected = [getattr(result, name) for result in results]
        np.testing.assert_allclose(getattr(actual, name), expected, atol=5e-4, rtol=2e-3)


@pytest.mark.parametrize("name", CASES)
def test_sharded_batch_equals_loop_and_is_traced_once(name, batch_sharding, on_cpu):
    ys, options = CASES[name]()
    keys = jax.random.split(KEY, 4)
    with on_cpu():
        expected = [restore(key, y, options) for key, y in zip(keys, ys, strict=True)]
    # The operator is traced too, and so is the noise, unless it is speckle.
    closed_over = {"noise": options.pop("noise")} if name == "speckle" else {}
    chex.clear_trace_counter()

    @eqx.filter_jit
    @chex.assert_max_traces(1)
    def run(keys, ys, options):
        return jax.vmap(lambda key, y: restore(key, y, options | closed_over))(keys, ys)

    for order in (np.s_[:], np.s_[::-1]):
        actual = run(*jax.device_put((keys[order], ys[order]), batch_sharding), options)
        assert_results_close(actual, expected[order])
    assert actual.x.sharding.is_equivalent_to(batch_sharding, actual.x.ndim)


@pytest.mark.parametrize("name", ["deblurring", "inpainting", "speckle", "MRI"])
def test_gradient_equals_finite_differences(name, x64):
    ys, options = CASES[name]()
    ys = ys.astype(np.result_type(ys, float))
    direction = ys[2] - ys[3]

    def error(step):
        y = ys[0] + jnp.asarray(step, direction.dtype) * direction
        return jnp.sum(abs(restore(KEY, y, options).x - 0.3) ** 2)

    derivative = jax.jit(jax.grad(error))(0.0)
    assert float(derivative) == pytest.approx(float(error(1e-6) - error(-1e-6)) / 2e-6, rel=1e-3)


def test_settings_support_vmap_and_grad():
    y = simulate_observations(None, 16, 16)[0]
    kernels = np.stack([KERNEL, np.eye(len(KERNEL), dtype="f")])

    def run(kernel, noise_std, alpha, data_range):
        options = {"noise_std": noise_std, "method": sj.Recipe(3, [0.3, 0.05], alpha=alpha)}
        blur = sj.Blur(kernel, "circular")
        return sj.restore(KEY, y, blur, prior=SmoothPrior(), data_range=data_range, **options)

    settings = kernels, *np.array([[0.02, 0.05], [1.0, 0.5], [1.0, 1.5]], "f")
    assert_results_close(
        jax.jit(jax.vmap(run))(*settings), [run(*row) for row in zip(*settings, strict=True)]
    )

    def compute_roughness(noise_std):
        return jnp.diff(run(KERNEL, noise_std, 1.0, 1.0).x).std()

    expected = float(compute_roughness(0.021) - compute_roughness(0.019)) / 0.002
    assert float(jax.jit(jax.grad(compute_roughness))(0.02)) == pytest.approx(expected, rel=0.05)


def test_traced_zero_noise_selects_exact_inpainting():
    y = simulate_observations(None, 16, 16)[0]
    levels = np.array([0.0, 0.03], "f")

    def run(noise_std):
        return restore(KEY, y, {"operator": sj.Mask(OBSERVED), "noise_std": noise_std})

    actual = jax.jit(jax.vmap(run))(levels)
    assert_results_close(actual, [*map(run, levels)])
    np.testing.assert_array_equal(actual.x[0][OBSERVED], y[OBSERVED])


@pytest.mark.parametrize("channels", [3, 5])
def test_embedded_prior_under_vmap_without_jit(channels):
    ys = (255 * simulate_observations(None, 16, 16, channels)[:2]).astype(np.uint8)

    def run(y):
        return sj.restore(KEY, y, noise_std=5.0, data_range=255).x

    np.testing.assert_allclose(jax.vmap(run)(ys), [*map(run, ys)], atol=0.1)


def test_failed_run_is_nan_and_does_not_affect_batch():
    ys, options = create_white_noise_case(None, 16, 16)
    ys[1] *= 255
    with pytest.raises(ValueError, match="data_range"):
        restore(KEY, ys[1], options)
    levels = jnp.array([0.02, 0.02, 0.02, -0.02])
    actual = jax.vmap(lambda y, std: restore(KEY, y, {"noise_std": std}).x)(ys, levels)
    assert np.isnan(actual).all((1, 2)).tolist() == [False, True, False, True]


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"noise_std": 0.1}, "data_range"),
        ({"data_range": 1.0}, "noise_std"),
        ({"operator": sj.UnknownBlur(), "noise_std": 0.1, "data_range": 1.0}, "earlier result"),
        ({"noise": sj.Speckle(), "data_range": 1.0}, "earlier result"),
    ],
)
def test_estimation_under_jit_raises(options, remedy):
    with pytest.raises(TypeError, match=remedy):
        jax.jit(lambda y: sj.restore(KEY, y, **options).x)(sample_images(32, 32)[0])
