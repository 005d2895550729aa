"""One of two hosts, each with two devices: `python host.py PORT INDEX OUTPUT`."""

import sys

import jax
import numpy as np
import optax

import scorejax as sj

BATCHES = np.random.default_rng(0).normal(size=(6, 16, 3)).astype(np.float32)


def train_model(data, mesh=None):
    """Return the trained parameters and the losses, concatenated into one vector."""

    def loss(model, batch, key):
        return sj.ism_loss(model, batch, add_noise=False) + sj.dsm_loss(model, batch, key, 0.5)

    key = jax.random.key(0)
    model = sj.ScoreMLP(3, 8, 1, key=key, sigma=0.5)
    model, history = sj.train(
        key, model, loss, optax.sgd(1e-3), data, num_steps=6, batch_size=16, mesh=mesh
    )
    return np.concatenate(
        [np.ravel(np.asarray(x)) for x in jax.tree.leaves((model, history.losses))]
    )


if __name__ == "__main__":
    address = f"127.0.0.1:{sys.argv[1]}"
    index = int(sys.argv[2])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.make_mesh((4,), ("batch",))
    streamed = train_model(iter(np.split(BATCHES, 2, axis=1)[index]), mesh)
    np.save(sys.argv[3], [streamed, train_model(BATCHES.reshape(-1, 3), mesh)])
