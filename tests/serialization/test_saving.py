import dataclasses
import inspect
import json
import signal
import subprocess
import sys
from importlib import resources

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import safetensors.numpy

import scorejax as sj
from scorejax.imaging.prior.adapters import PrincipalChannelPrior, SlicedPrior
from scorejax.priors.image import MirroredPrior
from scorejax.serialization import migrations, registry
from scorejax.serialization.container import read_arrays, write_arrays

TABLE = np.random.default_rng(0).normal(size=(64, 2))


class UserPrior(sj.AbstractPrior):
    mlp: eqx.nn.MLP
    gain: float

    sigma_range = (0.0, 0.0)
    shape = (2,)

    def __init__(self, seed, width=4, depth=1):
        self.mlp = eqx.nn.MLP(2, 2, width, depth, jnp.tanh, key=jax.random.key(seed))
        self.gain = 1.0 + seed

    def unchecked_score(self, x, sigma):
        return self.gain * self.mlp(x)


def assert_identical(loaded, original):
    assert jax.tree.structure(loaded) == jax.tree.structure(original)
    for a, b in zip(jax.tree.leaves(loaded), jax.tree.leaves(original), strict=True):
        assert type(a) is type(b)
        if eqx.is_array(a):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        else:
            assert a == b


@pytest.fixture
def path(tmp_path):
    return tmp_path / "prior.safetensors"


@pytest.fixture
def saved(path, key):
    sj.save(path, sj.ScoreMLP(2, width=4, key=key))
    return path


@pytest.mark.parametrize(
    "make",
    [
        lambda key: sj.GaussianMixture([1, 2], [[0, 1], [2, 3]], [[[2, 1], [1, 3]], np.eye(2)]),
        lambda key: sj.NoisyManifold(lambda u: jnp.append(u, u**2), 1, 0.2),
        lambda key: sj.ScoreMLP(3, width=4, depth=3, key=key),
        lambda key: sj.EnergyMLP(3, width=4, key=key),
        lambda key: sj.image_prior(),
        lambda key: jax.vmap(lambda key: sj.ScoreMLP(3, 4, key=key))(jax.random.split(key)),
        lambda key: sj.fit(jax.random.key(0), TABLE, num_steps=2)[0],
        lambda key: sj.ImagePrior(
            sj.DRUNet(1, (2, 2, 2, 2), 1, "softplus", key=key),
            sigma_range=(0.01, 0.2),
            gradient_step=False,
        ),
    ],
)
def test_round_trip_is_bit_exact(path, key, make):
    prior = make(key)
    sj.save(path, prior)
    assert_identical(sj.load(path), prior)
    assert_identical(sj.load(path, like=make(jax.random.key(1))), prior)


def test_all_priors_and_networks_are_registered():
    def get_descendants(cls):
        return {cls}.union(*map(get_descendants, cls.__subclasses__()))

    for name in dir(sj):
        getattr(sj, name)  # A class exists only once its module is imported.
    classes = get_descendants(sj.AbstractPrior) | get_descendants(sj.AbstractImageNetwork)
    library_classes = {cls for cls in classes if cls.__module__.startswith("scorejax.")}
    concrete = {
        cls
        for cls in library_classes
        if not (inspect.isabstract(cls) or "Abstract" in cls.__name__)
    }
    assert sj.ScoreMLP in concrete
    transient_classes = {PrincipalChannelPrior, MirroredPrior, SlicedPrior}
    assert concrete - {kind.cls for kind in registry.KINDS.values()} == transient_classes


@pytest.mark.parametrize(
    ("part", "wrap"),
    [
        (lambda seed: UserPrior(seed).mlp, sj.from_score),
        (lambda seed: jnp.tanh, lambda f: sj.from_denoiser(f, sigma=0.1, shape=(2,))),
        (lambda seed: dist.Normal(jnp.full(2, 1.0 + seed), 2.0 + seed), sj.from_distribution),
        (UserPrior, lambda m: sj.fit(jax.random.key(0), TABLE, model=m, num_steps=2)[0]),
    ],
)
def test_load_accepts_wrapped_object_as_template(path, part, wrap):
    prior = wrap(part(0))
    sj.save(path, prior)
    for like in (part(1), prior):
        assert_identical(sj.load(path, like=like), prior)


def test_save_names_distribution_parameters(path):
    def make(shift):
        return dist.StudentT(*(jnp.full(2, shift + i) for i in range(3))).to_event(1)

    sj.save(path, sj.from_distribution(make(1.0)))
    arrays, _ = read_arrays(path)
    assert [arrays[f"distribution.base_dist.{n}"][0] for n in ("df", "loc", "scale")] == [1, 2, 3]
    assert_identical(sj.load(path, like=make(5.0)).distribution, make(1.0))


def test_importing_load_registers_all_kinds():
    program = "from scorejax import _saving as s; s._register_kinds(); print(*s.codec.KINDS)"
    known = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    for name in dir(sj):
        getattr(sj, name)
    assert set(known.split()) == set(registry.KINDS)


def test_load_accepts_diffusion_prior_as_template(path):
    def make(seed):
        predictor = eqx.Partial(lambda mlp, x, t: mlp(x), UserPrior(seed).mlp)
        return sj.from_noise_predictor(predictor, [0.9, 0.5, 0.1])

    sj.save(path, make(0))
    x = jnp.ones(2)
    np.testing.assert_array_equal(sj.load(path, like=make(1)).score(x), make(0).score(x))


def test_load_requires_x64_for_float64(path):
    with jax.enable_x64():
        prior = sj.GaussianMixture([1.0], [[1e6 + 1e-6]], [[[1.0]]])
        sj.save(path, prior)
        assert_identical(sj.load(path), prior)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        sj.load(path)


def test_transposed_and_scalar_arrays_round_trip(path):
    arrays = {"matrix": np.arange(6.0).reshape(2, 3).T, "scalar": np.array(2), "none": np.ones(0)}
    write_arrays(path, arrays, {})
    for name, array in read_arrays(path)[0].items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)


def test_load_fills_user_module_template(path):
    sj.save(path, UserPrior(0))
    assert_identical(sj.load(path, like=UserPrior(1)), UserPrior(0))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (lambda: None, r"your own `UserPrior`.*like="),
        (lambda: UserPrior(0, depth=1), r"mlp\.layers\.2\.weight is unexpected"),
        (lambda: UserPrior(0, depth=3), r"mlp\.layers\.3\.weight is missing"),
        (
            lambda: UserPrior(0, 5, depth=2),
            r"mlp\.layers\.0\.weight has shape \(4, 2\), not \(5, 2\)",
        ),
    ],
)
def test_load_checks_template_paths_and_shapes(path, like, message):
    sj.save(path, UserPrior(0, depth=2))
    with pytest.raises(ValueError, match=message):
        sj.load(path, like=like())


def test_load_checks_unneeded_template(saved, key):
    with pytest.raises(ValueError, match="does not match"):
        sj.load(saved, like=sj.ScoreMLP(2, width=5, key=key))
    with pytest.raises(ValueError, match="no counterpart of the UserPrior"):
        sj.load(saved, like=UserPrior(0))


def test_load_rejects_truncated_file(saved):
    data = saved.read_bytes()
    for size in np.linspace(0, len(data) - 1, 20, dtype=int):
        saved.write_bytes(data[:size])
        with pytest.raises(ValueError, match="truncated"):
            sj.load(saved)


def test_load_rejects_flipped_bit(saved):
    data = saved.read_bytes()
    settings = [data.index(b"sigma_range") + 16, data.index(b"noise_bounds") + 17]
    for index in [*settings, *np.linspace(8, len(data) - 1, 200, dtype=int)]:
        saved.write_bytes(data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :])
        with pytest.raises(ValueError, match="Cannot load"):
            sj.load(saved)


def test_header_is_strict_json_with_infinite_bound(saved):
    with safetensors.safe_open(saved, "numpy") as file:
        header = json.loads(file.metadata()["scorejax"], parse_constant=pytest.fail)
    assert header["content"]["terms"]["noise_bounds"] == [0, {"float": "inf"}]


def test_load_reports_newer_format(path):
    safetensors.numpy.save_file({}, path, {"scorejax": '{"format": 3}'})
    with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
        sj.load(path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda arrays, node: node.pop("kind"), "corrupt"),
        (lambda arrays, node: node.update(kind="os.system"), "no 'os.system'"),
        (lambda arrays, node: node.update(version=9), "version 9.*Upgrade"),
        (lambda arrays, node: node["terms"].pop("bound"), "has the terms"),
        (lambda arrays, node: arrays.popitem(), "is missing"),
        (lambda arrays, node: arrays.update(extra=np.ones(1)), "extra"),
        (lambda arrays, node: arrays.update({min(arrays): np.ones(9)}), r"float64\[9\], not"),
    ],
)
def test_load_rejects_inconsistent_header(saved, corrupt, message):
    arrays, header = read_arrays(saved)
    corrupt(arrays, header["content"])
    write_arrays(saved, arrays, header["content"])
    with pytest.raises(ValueError, match=message):
        sj.load(saved)


def test_load_rejects_inconsistent_shapes(path):
    mixture = sj.GaussianMixture([1], [[0]], [[[1]]])
    sj.save(path, eqx.tree_at(lambda prior: prior.means, mixture, jnp.zeros((2, 1))))
    with pytest.raises(ValueError, match="means must have shape"):
        sj.load(path)


def test_load_chains_migrations(path, monkeypatch):
    """A new field takes its default, and migrations are chained."""
    monkeypatch.setitem(registry.KINDS, "ball", None)

    @registry.serializable("ball", "diameter")
    class Old(eqx.Module):
        diameter: float

    sj.save(path, Old(4.0))

    @registry.serializable("ball", "squared_radius", version=3)
    class New(eqx.Module):
        squared_radius: float
        color: str = dataclasses.field(default="red")

    steps = {
        ("ball", 1): lambda kind, diameter: registry.Record(kind, 2, {"radius": diameter / 2}),
        ("ball", 2): lambda kind, radius: registry.Record(kind, 3, {"squared_radius": radius**2}),
    }
    monkeypatch.setattr(migrations, "MIGRATIONS", steps)
    assert sj.load(path) == New(4.0, "red")


def test_serialized_field_keeps_term_and_path_after_rename(path, monkeypatch):
    monkeypatch.setitem(registry.KINDS, "ball", None)

    @registry.serializable("ball", centre="D")
    class Old(eqx.Module):
        centre: jax.Array

    class Container(eqx.Module):
        ball: eqx.Module

    container_path = path.with_name("container")
    sj.save(path, Old(jnp.ones(2)))
    sj.save(container_path, Container(Old(jnp.ones(2))))

    @registry.serializable("ball", centre="D")
    class New(eqx.Module):
        center: jax.Array = registry.serialized_field("centre")

    assert_identical(sj.load(path), New(jnp.ones(2)))
    container = sj.load(container_path, like=Container(New(jnp.zeros(2))))
    assert_identical(container.ball, New(jnp.ones(2)))
    sj.save(path, container.ball)
    assert list(read_arrays(path)[0]) == ["centre"]


def test_load_reads_embedded_weights():
    with resources.as_file(
        resources.files("scorejax") / "data" / "image_prior.safetensors"
    ) as file:
        loaded = sj.load(file)
    assert_identical(jax.tree.map(lambda a: a.astype("f"), loaded), sj.image_prior())


def test_load_rejects_foreign_safetensors_file(path):
    safetensors.numpy.save_file({"weight": np.ones(2)}, path)
    with pytest.raises(ValueError, match="scorejax did not write it"):
        sj.load(path)


def test_interrupted_save_keeps_old_file(saved):
    before = saved.read_bytes()
    program = (
        "import os, signal, sys, scorejax as sj\n"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGTERM)\n"
        "sj.save(sys.argv[1], sj.image_prior())"
    )
    assert subprocess.run([sys.executable, "-c", program, saved]).returncode == -signal.SIGTERM
    assert saved.read_bytes() == before


@pytest.mark.parametrize("dtype", ["complex128", "float8_e4m3fn", "float8_e5m2", "int4"])
@pytest.mark.parametrize("shape", [(), (3, 2)])
def test_any_numeric_dtype_round_trips(path, dtype, shape):
    array = np.asarray(np.arange(1, 1 + np.prod(shape)).reshape(shape).T, jnp.dtype(dtype))
    prior = sj.from_score(eqx.Partial(jnp.multiply, array))
    sj.save(path, prior)
    assert_identical(sj.load(path, like=prior), prior)


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg"])
def test_typed_prng_key_round_trips(path, implementation):
    def make_prior(seed):
        return sj.from_score(eqx.Partial(jnp.add, jax.random.key(seed, impl=implementation)))

    sj.save(path, make_prior(7))
    (key,) = filter(eqx.is_array, jax.tree.leaves(sj.load(path, like=make_prior(0))))
    assert key == jax.random.key(7, impl=implementation)


def test_save_rejects_string_array(path):
    with pytest.raises(ValueError, match="not numeric"):
        sj.save(path, sj.from_score(eqx.Partial(jnp.add, np.array(["a"]))))
    assert not path.exists()
