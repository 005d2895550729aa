"""The solvers run FFTs concurrently, which deadlocks XLA's thread pool in JAX 0.11 on 2 cores."""

import os
import subprocess
import sys

PROGRAM = """
import jax, jax.numpy as jnp

def filter_all(_, images):
    return [jnp.fft.irfft2(0.9 * jnp.fft.rfft2(image)) for image in images]

run = jax.jit(lambda images: jax.lax.fori_loop(0, 10, filter_all, images))
for size, count in (256, 2), (512, 4), (1024, 3):
    images = [jnp.full((size, size), index + 1.0) for index in range(count)]
    for _ in range(3):
        print(run(images)[0][0, 0])
"""


def test_concurrent_ffts_finish_with_default_threads():
    """The other tests ask for several devices, which gives XLA more threads."""
    clean = {name: value for name, value in os.environ.items() if name[:4] not in ("XLA_", "JAX_")}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=clean, timeout=120)
    assert [round(float(value), 3) for value in printed.split()] == [0.349] * 9
