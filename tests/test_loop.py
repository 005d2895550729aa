import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scorejax._loop import iterate


def accumulate(weight, total, value):
    return total + weight * value, total


def run(weight, **options):
    return iterate(eqx.Partial(accumulate, weight), jnp.zeros(()), jnp.arange(7.0), **options)


@pytest.mark.parametrize("chunk_size", [None, 1, 3, 100])
def test_iterate_matches_cumulative_sum(chunk_size):
    total, partial_sums = run(jnp.array(2.0), chunk_size=chunk_size)
    assert total == 42
    np.testing.assert_array_equal(partial_sums, [0, 0, 2, 6, 12, 20, 30])


def test_stop_ends_the_loop_after_a_chunk():
    total, outputs = run(jnp.array(1.0), chunk_size=2, stop=lambda total: total > 2)
    assert (total, len(outputs)) == (6, 4)


def test_iterate_scans_under_vmap():
    totals, _ = jax.vmap(lambda weight: run(weight, chunk_size=1))(jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(totals, [21, 42])


def test_iterate_scans_if_step_closes_over_tracer():
    def total(weight):
        @chex.assert_max_traces(n=2)
        def step(total, value):
            return total + weight * value, total

        return iterate(step, np.zeros((), "f"), np.arange(7.0), chunk_size=1, stop=lambda t: t > 99)

    np.testing.assert_array_equal(jax.vmap(total)(jnp.array([1.0, 2.0]))[0], [21, 42])


def test_new_values_do_not_recompile(compilations):
    first = jnp.array(1.0)
    second = jnp.array(3.0)
    jax.clear_caches()
    run(first, chunk_size=1)
    assert compilations
    compilations.clear()
    run(second, chunk_size=1)
    assert not compilations
