"""The one way that the benchmarks read the clock."""

import sys
import time
from collections.abc import Callable

import jax


def measure_time(function: Callable[[], object]) -> float:
    """The seconds that one call takes, until its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(function())
    if "torch" in sys.modules and jax.default_backend() == "gpu":
        sys.modules["torch"].cuda.synchronize()
    return time.perf_counter() - start


def measure_best_time(function: Callable[[], object], repeats: int = 5) -> float:
    """The least time of `repeats` calls, after one that compiles and warms up."""
    measure_time(function)
    return min(measure_time(function) for _ in range(repeats))


def measure_first_and_best_time(function: Callable[[], object]) -> tuple[float, float]:
    """The time of a first call, and the least of two more."""
    return measure_time(function), min(measure_time(function) for _ in range(2))
