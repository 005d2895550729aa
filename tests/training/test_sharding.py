import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import scorejax as sj

SCRIPT = str(Path(__file__).with_name("host.py"))
HOST = runpy.run_path(SCRIPT)
BATCHES = HOST["BATCHES"]
train_model = HOST["train_model"]


@pytest.fixture(scope="module")
def single_device_results():
    return train_model(iter(BATCHES)), train_model(BATCHES.reshape(-1, 3))


@pytest.fixture
def mesh():
    return jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices("cpu"))


def test_four_devices_match_single_device(single_device_results, mesh):
    results = train_model(iter(BATCHES), mesh), train_model(BATCHES.reshape(-1, 3), mesh)
    np.testing.assert_allclose(results, single_device_results, rtol=1e-4, atol=1e-6)


def test_batch_is_sharded_evenly(key, mesh):
    shapes = []

    def loss(center, batch, key):
        jax.debug.inspect_array_sharding(
            batch, callback=lambda s: shapes.append(s.shard_shape((16, 3)))
        )
        return ((batch - center) ** 2).mean()

    sj.train(
        key, np.zeros(3), loss, optax.sgd(0.1), BATCHES[0], num_steps=2, batch_size=16, mesh=mesh
    )
    assert set(shapes) == {(4, 3)}


def test_sharded_seeds_match_unsharded(key):
    @jax.jit
    @jax.vmap
    def compute_losses(key):
        model = sj.ScoreMLP(3, 8, 1, key=key)
        return sj.train(key, model, sj.ism_loss, optax.sgd(0.01), BATCHES[0], num_steps=5)[1].losses

    keys = jax.random.split(key, 4)
    seeds = NamedSharding(Mesh(jax.devices("cpu"), ("seed",)), PartitionSpec("seed"))
    losses = compute_losses(jax.device_put(keys, seeds))
    assert losses.sharding.shard_shape(losses.shape) == (1, 5)
    np.testing.assert_allclose(losses, compute_losses(keys), rtol=1e-4)


def test_two_processes_match_single_device(single_device_results, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    outputs = [tmp_path / f"{index}.npy" for index in range(2)]
    hosts = [
        subprocess.Popen([sys.executable, SCRIPT, str(port), str(index), output], env=environment)
        for index, output in enumerate(outputs)
    ]
    try:
        assert [host.wait(timeout=240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
            host.wait()
    for output in outputs:
        np.testing.assert_allclose(np.load(output), single_device_results, rtol=1e-4, atol=1e-6)
