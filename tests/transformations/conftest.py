import jax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec


@pytest.fixture
def batch_sharding():
    """Return a sharding of the leading axis over four devices, or over one if there are fewer."""
    devices = jax.devices()[: 4 if jax.device_count() >= 4 else 1]
    return NamedSharding(Mesh(devices, ("run",)), PartitionSpec("run"))


@pytest.fixture
def on_cpu():
    """Return a function that creates a context in which the CPU is the default device."""
    return lambda: jax.default_device(jax.devices("cpu")[0])
