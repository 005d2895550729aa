"""Samples and log likelihoods by reverse diffusion, as in Song et al. (2021).

These functions reverse the Ornstein-Uhlenbeck process `dX = -X dt + sqrt(2) dB`. They use the
variables `x = X e^t` and `sigma^2 = e^(2t) - 1`, in which its score is `prior.score(x, sigma)`.
"""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from scorejax._arrays import cast_floats, matmul
from scorejax._checks import raise_if, require_shape, require_within
from scorejax._tracing import is_traced
from scorejax.derivatives.hessian import draw_slices, estimate_divergence
from scorejax.priors.base import AbstractPrior
from scorejax.priors.labels import get_labels

# The preferred initial noise level, as a multiple of the data's largest standard deviation.
_MAX_SIGMA_RATIO = 10.0
# Time is logarithmic in sigma down to this multiple of the smallest standard deviation.
_CROSSOVER_RATIO = 1e-3


def reverse_sde(
    key: PRNGKeyArray,
    prior: AbstractPrior,
    *,
    sigma: Float[ArrayLike, ""] | None = None,
    num_steps: int = 200,
    mean: Float[ArrayLike, " *shape"] | None = None,
    covariance: Float[ArrayLike, "..."] | None = None,
) -> Float[Array, " *shape"]:
    """Draw one sample by the reverse SDE, `dZ = (Z + 2 s(Z)) dt + sqrt(2) dB`.

    It starts from a Gaussian with the noised data's mean and covariance. The integrator is exact
    in the linear part and of second order in the denoiser, which it calls once per step. Use
    `jax.vmap` for a batch.

    Args:
        key: The PRNG key.
        prior: A prior whose highest noise level is at least the data's largest standard deviation.
        sigma: The final noise level. The default is the prior's lowest.
        num_steps: The number of denoiser calls.
        mean: The data's mean, with the shape of one point. Required if the prior has no `mean`.
        covariance: The data's covariance, of shape `(dim, dim)`, or a variance that broadcasts to
            one point. Required if the prior has no `covariance`.

    Returns:
        A sample from `p_sigma`.

    Examples:
        >>> round(float(sj.reverse_sde(key, sj.GaussianMixture([1], [[5.0]], [[[0.01]]]))[0]))
        5
    """
    require_within("num_steps", num_steps, 2)
    return _solve_sde(key, prior, _make_process(prior, sigma, mean, covariance), num_steps)


def probability_flow(
    key: PRNGKeyArray,
    prior: AbstractPrior,
    *,
    sigma: Float[ArrayLike, ""] | None = None,
    tolerance: float = 1e-5,
    mean: Float[ArrayLike, " *shape"] | None = None,
    covariance: Float[ArrayLike, "..."] | None = None,
) -> Float[Array, " *shape"]:
    """Draw one sample by the probability-flow ODE, `dx = -sigma s(x, sigma) dsigma`, with Diffrax.

    It takes the arguments of `reverse_sde`, with the solver's `tolerance` instead of `num_steps`.
    `key` determines only the initial point. The result is NaN if the solver fails.
    """
    process = _make_process(prior, sigma, mean, covariance)
    x, _ = _solve_ode(
        prior,
        process,
        process.sample_gaussian(key),
        jnp.asarray(tolerance, process.mean.dtype),
        is_forward=False,
    )
    return x


def flow_log_likelihood(
    prior: AbstractPrior,
    x: Float[ArrayLike, " *shape"],
    key: PRNGKeyArray | None = None,
    *,
    num_slices: int | None = None,
    sigma: Float[ArrayLike, ""] | None = None,
    tolerance: float = 1e-5,
    mean: Float[ArrayLike, " *shape"] | None = None,
    covariance: Float[ArrayLike, "..."] | None = None,
) -> Float[Array, ""]:
    """Return the normalized log density of the samples of `probability_flow` at one point `x`.

    The ODE transports `x` to the highest noise level, and integrates the exact divergence of the
    score along the way. The result is NaN if the solver fails.

    The exact divergence costs up to one pass for each dimension. With a `key` and `num_slices`,
    the unbiased estimator of Hutchinson (1990) replaces it, at that number of passes.

    Examples:
        >>> prior = sj.GaussianMixture([1], [[0.0]], [[[1.0]]])
        >>> round(float(sj.flow_log_likelihood(prior, [0.0])), 2)
        -0.92
    """
    x = prior.check_point(x)
    process = cast_floats(_make_process(prior, sigma, mean, covariance), x.dtype)
    require_shape("x", x, process.mean.shape, remedy="That is the shape of `mean`.")
    noised, log_det = _solve_ode(
        prior,
        process,
        x,
        jnp.asarray(tolerance, x.dtype),
        is_forward=True,
        slices=draw_slices(key, num_slices, x),
    )
    return process.evaluate_gaussian(noised) + log_det


class _DiffusionProcess(NamedTuple):
    """The noise schedule `sigma = crossover sinh(time)`, and the Gaussian at `max_sigma`.

    `variances` and `eigenvectors` decompose the data's covariance. The latter is `None` if the
    covariance is diagonal.
    """

    mean: Array
    variances: Float[Array, " dim"]
    eigenvectors: Float[Array, "dim dim"] | None
    max_sigma: Array
    min_sigma: Array
    crossover: Array

    def to_time(self, sigma: Array) -> Array:
        return jnp.arcsinh(sigma / self.crossover)

    def to_sigma(self, time: Array) -> Array:
        return jnp.clip(self.crossover * jnp.sinh(time), self.min_sigma, self.max_sigma)

    def sample_gaussian(self, key: PRNGKeyArray) -> Array:
        """Draw one sample from the Gaussian at `max_sigma`."""
        noise = jax.random.normal(key, self.variances.shape, self.mean.dtype)
        offset = jnp.sqrt(self.variances + self.max_sigma**2) * noise
        if self.eigenvectors is not None:
            offset = matmul(self.eigenvectors, offset)
        return self.mean + offset.reshape(self.mean.shape)

    def evaluate_gaussian(self, x: Array) -> Array:
        """Return the log density at `x` of the Gaussian at `max_sigma`."""
        offset = (x - self.mean).ravel()
        if self.eigenvectors is not None:
            offset = matmul(offset, self.eigenvectors)
        variances = self.variances + self.max_sigma**2
        return -jnp.sum(offset**2 / variances + jnp.log(2 * math.pi * variances)) / 2


def _make_process(
    prior: AbstractPrior,
    sigma: ArrayLike | None,
    mean: ArrayLike | None,
    covariance: ArrayLike | None,
) -> _DiffusionProcess:
    prior.check_range("Generation")
    _, sigma_limit = prior.sigma_range
    # A concrete prior is validated immediately, even under `jit`.
    with jax.ensure_compile_time_eval():
        mean, variances, eigenvectors = _resolve_data_moments(prior, mean, covariance)
        max_std = jnp.sqrt(variances.max())
        detail = "" if is_traced(max_std) else f", {float(max_std):g}"
        message = (
            f"Generation starts from a Gaussian, so the highest noise level, {sigma_limit:g}, must "
            f"be at least the data's largest standard deviation{detail}. Fit with "
            'objective="dsm" up to that level.'
        )
        max_std = raise_if(max_std, ~(max_std <= sigma_limit), message)
    min_sigma = prior.check_sigma(sigma, mean.dtype)
    max_sigma = jnp.minimum(_MAX_SIGMA_RATIO * jnp.maximum(max_std, min_sigma), sigma_limit)
    crossover = _CROSSOVER_RATIO * jnp.maximum(jnp.sqrt(variances.min()), 1e-6 * max_sigma)
    return _DiffusionProcess(mean, variances, eigenvectors, max_sigma, min_sigma, crossover)


def _resolve_data_moments(
    prior: AbstractPrior, mean: ArrayLike | None, covariance: ArrayLike | None
) -> tuple[Array, Array, Array | None]:
    """Return the data's mean, and the eigenvalues and eigenvectors of its covariance.

    `mean` and `covariance` default to those of `prior`. The eigenvectors are `None` if the
    covariance is given as variances.
    """
    prior_mean, prior_covariance = prior.moments()
    mean = prior_mean if mean is None else mean
    covariance = prior_covariance if covariance is None else covariance
    if mean is None or covariance is None:
        raise ValueError(
            f"Generation starts from the data's mean and covariance, which this "
            f"{type(prior).__name__} does not have: pass `mean` and `covariance`."
        )
    mean = prior.check_point(mean)
    names = get_labels(covariance) if np.ndim(covariance) == 2 else None
    covariance = prior.as_array(covariance, 1).astype(mean.dtype)
    if names and getattr(prior, "columns", None):  # `as_array` has reordered only the columns.
        covariance = prior.as_array(dict(zip(names, covariance, strict=True)), 1)
    if covariance.shape == (mean.size, mean.size):
        variances, eigenvectors = jnp.linalg.eigh(covariance)
        return mean, jnp.maximum(variances, 0), eigenvectors
    broadcastable_shapes = (mean.shape[axis:] for axis in range(mean.ndim + 1))
    require_shape("covariance", covariance, (mean.size, mean.size), *broadcastable_shapes)
    return mean, jnp.broadcast_to(covariance, mean.shape).ravel(), None


@eqx.filter_jit
def _solve_sde(
    key: PRNGKeyArray, prior: AbstractPrior, process: _DiffusionProcess, num_steps: int
) -> Array:
    start_time = process.to_time(process.max_sigma)
    end_time = process.to_time(process.min_sigma)
    sigmas = process.to_sigma(jnp.linspace(start_time, end_time, num_steps + 1))
    # In every step but the first, the denoiser is extrapolated to the step's midpoint.
    extrapolations = jnp.full(num_steps, 0.5, sigmas.dtype).at[0].set(0)
    keys = jax.random.split(key, num_steps + 1)

    def step(carry: tuple[Array, Array], inputs: tuple[Array, ...]) -> tuple[tuple, None]:
        x, previous_denoised = carry
        sigma, next_sigma, extrapolation, key = inputs
        denoised = prior.unchecked_denoise(x, sigma)
        fraction = jnp.maximum(1 - (next_sigma / sigma) ** 2, 0)
        noise = next_sigma * jnp.sqrt(fraction) * jax.random.normal(key, x.shape, x.dtype)
        target = denoised + extrapolation * (denoised - previous_denoised)
        return (x + fraction * (target - x) + noise, denoised), None

    x = process.sample_gaussian(keys[0])
    (x, _), _ = jax.lax.scan(step, (x, x), (sigmas[:-1], sigmas[1:], extrapolations, keys[1:]))
    return x


@eqx.filter_jit
def _solve_ode(
    prior: AbstractPrior,
    process: _DiffusionProcess,
    x: Array,
    tolerance: Array,
    is_forward: bool,
    slices: Array | None = None,
) -> tuple[Array, Array]:
    """Transport `x` between the two noise levels, and return it with a log determinant.

    The forward direction adds noise. Only there is the log determinant of the flow's Jacobian
    computed; in reverse it is 0.
    """
    import diffrax

    # Standardizing the state makes `tolerance` independent of the data's scale.
    data_scale = jnp.sqrt(process.variances.mean() + process.min_sigma**2)

    def vector_field(time: ArrayLike, state: tuple[Array, Array], _: None) -> tuple[Array, Array]:
        time = jnp.asarray(time, x.dtype)
        sigma = process.to_sigma(time)
        point = process.mean + data_scale * state[0]
        score = prior.unchecked_score(point, sigma)
        divergence = estimate_divergence(prior, point, sigma, slices)[1] if is_forward else 0
        rate = -sigma * process.crossover * jnp.cosh(time)
        return rate * score / data_scale, rate * divergence

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(vector_field),
        diffrax.Tsit5(),
        t0=process.to_time(process.min_sigma if is_forward else process.max_sigma),
        t1=process.to_time(process.max_sigma if is_forward else process.min_sigma),
        dt0=None,
        y0=((x - process.mean) / data_scale, jnp.zeros_like(data_scale)),
        stepsize_controller=diffrax.PIDController(tolerance, tolerance, dtmax=1.0),
        throw=False,
    )
    is_solved = solution.result == diffrax.RESULTS.successful
    offset, log_det = jax.tree.map(lambda y: jnp.where(is_solved, y[0], jnp.nan), solution.ys)
    return process.mean + data_scale * offset, log_det
