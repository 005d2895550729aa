import gc
import os
from pathlib import Path

import jax
import pytest

MEMORY_MAPS = Path("/proc/self/maps")

# Most programs here run for less time than LLVM takes to optimize them. Subprocesses inherit this.
os.environ["XLA_FLAGS"] = " ".join(
    [
        "--xla_backend_optimization_level=1",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_cpu_parallel_codegen_split_count=1",
        os.environ.get("XLA_FLAGS", ""),
    ]
)
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # The workers already fill the cores.
gc.set_threshold(100_000)  # Tracing allocates many short-lived objects.
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")


def pytest_configure(config):
    """Share compiled programs between workers and runs. `pytest --cache-clear` deletes them."""
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("programs")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_collection_finish():
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_optimized = item.get_closest_marker("optimized") or jax.default_backend() != "cpu"
    jax.config.update("jax_disable_most_optimizations", not is_optimized)


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path_factory):
    """Isolate the environment variables and the cache that the command line writes."""
    cache = tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setattr(os, "environ", {**os.environ, "XDG_CACHE_HOME": str(cache)})


@pytest.fixture(autouse=True, scope="module")
def limit_memory_maps():
    """Each compiled program holds memory maps, and Linux gives a process only 65,530."""
    yield
    if MEMORY_MAPS.exists() and MEMORY_MAPS.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """Return a list that gains an entry each time that XLA compiles a program."""
    events = []

    def record_event(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    yield events
    jax.monitoring.unregister_event_duration_listener(record_event)
