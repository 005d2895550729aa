"""Running means and standard deviations, which do not store the samples."""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from scorejax._arrays import as_inexact
from scorejax._checks import require_within
from scorejax._loop import iterate
from scorejax._tracing import select
from scorejax._types import PyTree
from scorejax.sampling.mcmc.base import AbstractLangevin
from scorejax.sampling.mcmc.state import LangevinState

_NUM_PROGRESS_UPDATES = 100


class WelfordState(eqx.Module):
    """The running mean and variance of a sequence of pytrees, by the update of Welford (1962).

    The sums are of offsets from the first sample, so that a large mean costs no precision.

    Attributes:
        count: The number of samples.
        origin: The first sample.
        mean_offset: The mean of the samples minus `origin`.
        sum_of_squares: The sum of the squared deviations from the mean.
    """

    count: Array
    origin: PyTree
    mean_offset: PyTree
    sum_of_squares: PyTree

    @classmethod
    def init(cls, example: PyTree) -> WelfordState:
        """Return the state of no samples, for samples with the shapes and dtypes of `example`."""
        zeros = jax.tree.map(jnp.zeros_like, example)
        return cls(jnp.zeros((), int), zeros, zeros, zeros)

    def update(self, sample: PyTree) -> WelfordState:
        """Return the state with `sample` added."""
        count = self.count + 1
        origin = select(count == 1, sample, self.origin)
        deviations = jax.tree.map(lambda x, o, m: x - o - m, sample, origin, self.mean_offset)
        shifts = jax.tree.map(lambda d: d / count.astype(d.dtype), deviations)
        mean_offset = jax.tree.map(jnp.add, self.mean_offset, shifts)
        sum_of_squares = jax.tree.map(
            lambda total, d, shift: total + d * (d - shift), self.sum_of_squares, deviations, shifts
        )
        return WelfordState(count, origin, mean_offset, sum_of_squares)

    @property
    def mean(self) -> PyTree:
        """The mean of the samples."""
        return jax.tree.map(jnp.add, self.origin, self.mean_offset)

    @property
    def std(self) -> PyTree:
        """The standard deviation of the samples, with `ddof=1`."""
        return jax.tree.map(
            lambda total: jnp.sqrt(total / (self.count - 1).astype(total.dtype)),
            self.sum_of_squares,
        )


class Moments(NamedTuple):
    """The result of `running_moments`.

    Attributes:
        mean: The mean of each site, deterministic sites included.
        std: The standard deviation of each site.
        num_divergences: The number of divergent draws after warm-up. The moments are reliable only
            if it is 0.
        state: The last state of the chain.
    """

    mean: PyTree
    std: PyTree
    num_divergences: Int[Array, ""]
    state: LangevinState


def running_moments(
    key: PRNGKeyArray,
    kernel: AbstractLangevin,
    *args: Any,
    num_warmup: int,
    num_samples: int,
    init_params: PyTree = None,
    chunk_size: int | None = None,
    progress: bool = False,
    **kwargs: Any,
) -> Moments:
    """Run one chain and return its moments, in memory that does not grow with its length.

    It is pure, so it can be jitted, and vmapped or sharded over keys, data and settings. The model
    is compiled as by `jax.jit`, so any value that changes between calls must be an argument of it.

    Args:
        key: The PRNG key of the chain.
        kernel: Any of the library's kernels.
        *args: The model's arguments. Arrays among them are traced.
        num_warmup: The number of draws to discard.
        num_samples: The number of draws to average.
        init_params: The unconstrained initial value of each site.
        chunk_size: The number of draws between returns to the host. By default the chain is one
            compiled loop, or 100 chunks with `progress`.
        progress: Whether to show a progress bar.
        **kwargs: The model's keyword arguments.

    Examples:
        >>> kernel = sj.BAOAB(lambda: numpyro.sample("x", dist.Normal(3.0, 2.0)))
        >>> moments = sj.running_moments(key, kernel, num_warmup=200, num_samples=9999)
        >>> round(float(moments.mean["x"])), round(float(moments.std["x"]))
        (3, 2)
    """
    require_within("num_warmup", num_warmup, 0)
    require_within("num_samples", num_samples, 2)
    num_steps = int(num_warmup + num_samples)
    if progress and not chunk_size:
        chunk_size = math.ceil(num_steps / _NUM_PROGRESS_UPDATES)
    chain = _Chain(kernel, args, kwargs)
    carry = chain.init(key, np.asarray(num_warmup), jax.tree.map(as_inexact, init_params))
    (state, welford, num_divergences), _ = iterate(
        chain, carry, num_steps, chunk_size=chunk_size or None, progress=progress and "Sampling"
    )
    return Moments(welford.mean, welford.std, num_divergences, state)


# The state of a chain, its moments, and its number of divergences.
type _Carry = tuple[LangevinState, WelfordState, Array]


class _Chain(eqx.Module):
    """A kernel with its model's arguments, as a step function for `iterate`."""

    kernel: AbstractLangevin
    args: tuple
    kwargs: dict

    @eqx.filter_jit
    def init(self, key: PRNGKeyArray, num_warmup: np.ndarray, init_params: PyTree) -> _Carry:
        state = self.kernel.init(key, num_warmup, init_params, self.args, self.kwargs)
        return state, WelfordState.init(self._get_sample(state)), jnp.zeros((), int)

    def __call__(self, carry: _Carry, _: None) -> tuple[_Carry, None]:
        state, welford, num_divergences = carry
        state = self.kernel.sample(state, self.args, self.kwargs)
        is_kept = state.i > state.num_warmup
        welford = select(is_kept, welford.update(self._get_sample(state)), welford)
        return (state, welford, num_divergences + (state.diverging & is_kept).astype(int)), None

    def _get_sample(self, state: LangevinState) -> PyTree:
        return jax.tree.map(as_inexact, self.kernel.postprocess_fn(self.args, self.kwargs)(state.z))
