"""The algorithms of the SNORE paper, each as a class and as a function that runs it.

`F` is the negative log likelihood, `R` the regularizer and `delta` the step size. Algorithm numbers
are those of Renaud et al. (2024).
"""

import abc
from typing import Unpack

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Inexact, PRNGKeyArray

from scorejax._arrays import as_hyperparameter, forward_attribute, squared_norm
from scorejax._checks import require_positive, require_positive_scalar, require_within
from scorejax._tracing import select, update_if
from scorejax.inverse.algorithms.base import (
    AbstractAlgorithm,
    AlgorithmState,
    Options,
    Result,
    StepInputs,
    run_algorithm,
)
from scorejax.inverse.algorithms.regularizer import (
    Form,
    snore_regularizer,
    unchecked_snore_gradient,
)
from scorejax.inverse.noise.likelihoods import AbstractLikelihood
from scorejax.inverse.operators.solvers import Solution
from scorejax.inverse.schedule import Schedule
from scorejax.priors.base import AbstractPrior

# The backtracking constants of the SNORE paper.
_SUFFICIENT_DECREASE = 0.1
_STEP_SIZE_DECAY = 0.9


class AbstractDescent(AbstractAlgorithm):
    """The step `z = x - delta alpha grad R(x)`, then `prox(z, delta)` or `z - delta grad F(x)`.

    The state's `memory` is the previous iterate, for momentum.
    """

    prox: eqx.AbstractVar[bool]

    @abc.abstractmethod
    def gradient(self, key: PRNGKeyArray, x: Array, inputs: StepInputs) -> Array:
        """Return the gradient of `R` at `x`, or an estimate of it."""

    def step_on_prior(self, key: PRNGKeyArray, x: Array, inputs: StepInputs) -> Array:
        """Return `z = x - delta alpha grad R(x)`."""
        return x - inputs.step_size * inputs.alpha * self.gradient(key, x, inputs)

    def init(self, key: PRNGKeyArray, x0: Array, schedule: Schedule) -> AlgorithmState:
        return AlgorithmState(x0, x0, memory=x0)

    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        x = state.x + inputs.momentum * (state.x - state.memory)
        z = self.step_on_prior(key, x, inputs)
        if not self.prox:
            return AlgorithmState(z - inputs.step_size * inputs.likelihood.gradient(x), z, state.x)
        x, solved = _step_on_likelihood(z, state, inputs)
        return AlgorithmState(x, z, state.x, solved)

    def check(self, likelihood: AbstractLikelihood, schedule: Schedule) -> None:
        if not self.prox:
            likelihood.check_smooth()


class RED(AbstractDescent):
    """Regularization by denoising (Romano et al., 2017): descent on `F - alpha log p_sigma`.

    It is Algorithm 1 of the SNORE paper, or with `prox=True` RED Prox (Algorithm 4).
    """

    prox: bool = False

    def gradient(self, key: PRNGKeyArray, x: Array, inputs: StepInputs) -> Array:
        return -inputs.prior.unchecked_score(x, inputs.sigma)


class SNORE(AbstractDescent):
    """Stochastic descent on `F + alpha R_sigma` (Renaud et al., 2024). See `snore`."""

    prox: bool = False
    form: Form = "x"
    num_draws: int = 1

    def gradient(self, key: PRNGKeyArray, x: Array, inputs: StepInputs) -> Array:
        prior = inputs.prior
        return unchecked_snore_gradient(prior, x, inputs.sigma, key, self.num_draws, self.form)

    def objective(self, key: PRNGKeyArray, x: Array, inputs: StepInputs) -> Array:
        penalty = snore_regularizer(inputs.prior, x, inputs.sigma, key, num_draws=self.num_draws)
        return inputs.likelihood(x) + inputs.alpha * penalty

    def check(self, likelihood: AbstractLikelihood, schedule: Schedule) -> None:
        require_positive("sigma", schedule.sigma)
        super().check(likelihood, schedule)


class PnPSGD(RED):
    """`RED`, with noise of standard deviation `beta * delta` added at each step (Algorithm 7)."""

    beta: Float[ArrayLike, ""] = eqx.field(converter=as_hyperparameter, kw_only=True)

    def __check_init__(self) -> None:
        require_positive_scalar("beta", self.beta, or_zero=True)

    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        state = super().step(key, state, inputs)
        noise_std = jnp.asarray(self.beta, state.x.dtype) * inputs.step_size
        return state._replace(x=state.x + noise_std * _sample_noise(key, state.x))


class DiffPIR(AbstractAlgorithm):
    """DiffPIR (Zhu et al., 2023): add noise of level `sigma`, denoise, and take a proximal step.

    Attributes:
        zeta: The fraction of the noise variance that is newly sampled. The rest is the noise that
            the previous step removed, which is the state's `memory`.
    """

    zeta: Float[ArrayLike, ""] = eqx.field(converter=as_hyperparameter, default=0.8)

    def __check_init__(self) -> None:
        require_within("zeta", self.zeta, 0, 1)

    def init(self, key: PRNGKeyArray, x0: Array, schedule: Schedule) -> AlgorithmState:
        return AlgorithmState(x0, x0, memory=_sample_noise(key, x0))

    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        zeta = jnp.asarray(self.zeta, state.x.dtype)
        noise = jnp.sqrt(1 - zeta) * state.memory + jnp.sqrt(zeta) * _sample_noise(key, state.x)
        noisy = state.x + inputs.sigma * noise
        z = inputs.prior.unchecked_denoise(noisy, inputs.sigma)
        x, solved = _step_on_likelihood(z, state, inputs)
        return AlgorithmState(x, z, (noisy - x) / inputs.sigma, solved)


class AbstractSafeguard(AbstractAlgorithm):
    """A wrapper that may reject the steps of `algorithm`.

    The state's `memory` is a tuple: the inner algorithm's `memory`, then the wrapper's values.
    """

    algorithm: AbstractAlgorithm

    objective = forward_attribute("algorithm.objective")
    check = forward_attribute("algorithm.check")


class Backtracking(AbstractSafeguard):
    """A wrapper that rejects a step unless the objective decreases by `0.1 |change|^2 / delta`.

    Each rejection multiplies all later step sizes by 0.9. The prior must have a log density.

    Attributes:
        algorithm: Any algorithm.
        tolerance: The run stops once a step at the final `sigma` decreases the objective by less
            than `tolerance * x.size`.
    """

    tolerance: Float[ArrayLike, ""] = eqx.field(converter=as_hyperparameter, default=0.0)

    def init(self, key: PRNGKeyArray, x0: Array, schedule: Schedule) -> AlgorithmState:
        state = self.algorithm.init(key, x0, schedule)
        final_sigma = schedule.sigma[-1].astype(x0.dtype)
        return state._replace(memory=(state.memory, jnp.ones((), x0.dtype), True, final_sigma))

    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        memory, scale, was_accepted, final_sigma = state.memory
        old = state._replace(memory=memory)
        # Momentum may have caused the last rejection, so the step after one has none.
        momentum = jnp.where(was_accepted, inputs.momentum, 0)
        inputs = inputs._replace(step_size=scale * inputs.step_size, momentum=momentum)
        new = self.algorithm.step(key, old, inputs)

        objective = self.objective(key, old.x, inputs)
        decrease = objective - self.objective(key, new.x, inputs)
        min_decrease = _SUFFICIENT_DECREASE * squared_norm(new.x - old.x) / inputs.step_size
        rounding_error = 8 * jnp.finfo(objective.dtype).eps * jnp.abs(objective)
        is_accepted = decrease + rounding_error >= min_decrease
        tolerance = jnp.asarray(self.tolerance, objective.dtype) * old.x.size
        new = new._replace(stopped=(jnp.abs(decrease) < tolerance) & (inputs.sigma == final_sigma))
        new, scale = select(is_accepted, (new, scale), (old, _STEP_SIZE_DECAY * scale))
        return new._replace(memory=(new.memory, scale, is_accepted, final_sigma))


class RandomProjection(AbstractSafeguard):
    """A wrapper that resets an iterate whose norm exceeds `radius` to `x0`, and doubles `radius`.

    Around `SNORE`, on a schedule with step sizes `delta / (k + 1)`, this is randomly projected
    SNORE (Algorithm 8).
    """

    radius: Float[ArrayLike, ""] = eqx.field(converter=as_hyperparameter)

    def __check_init__(self) -> None:
        require_positive_scalar("radius", self.radius)

    def init(self, key: PRNGKeyArray, x0: Array, schedule: Schedule) -> AlgorithmState:
        state = self.algorithm.init(key, x0, schedule)
        return state._replace(memory=(state.memory, state, jnp.asarray(self.radius, x0.dtype)))

    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        memory, initial, radius = state.memory
        new = self.algorithm.step(key, state._replace(memory=memory), inputs)
        is_inside = squared_norm(new.x) <= radius**2
        new, radius = select(is_inside, (new, radius), (initial, 2 * radius))
        return new._replace(memory=(new.memory, initial, radius))


class ProxFirst(AbstractAlgorithm):
    """RED Prox or SNORE Prox, with each proximal step moved to the start of the next step.

    `restore` begins with a proximal step, and usually ends without one. In this order the first one
    needs no separate program, which would compile the solver again, and no final solve is
    discarded. The schedule must come from `make_prox_first_schedule`.
    """

    descent: AbstractDescent

    def step(self, key: PRNGKeyArray, state: AlgorithmState, inputs: StepInputs) -> AlgorithmState:
        x, solved = _step_on_likelihood(state.z, state, inputs)
        point = x + inputs.momentum * (x - state.x)
        z = update_if(
            inputs.alpha > 0, lambda: self.descent.step_on_prior(key, point, inputs), point
        )
        return AlgorithmState(x, z, solved=solved)


@eqx.filter_jit
def make_prox_first_schedule(schedule: Schedule, ends_in_prox: bool) -> Schedule:
    """Return the schedule on which `ProxFirst` takes the same steps as its descent on `schedule`.

    With `ends_in_prox`, an extra entry with `alpha = 0` takes the final proximal step.
    """
    padding = (0, int(ends_in_prox))
    sigma = jnp.pad(schedule.sigma, padding, "edge")
    step_size = jnp.pad(schedule.step_size, (1, 0), "edge")[: len(sigma)]
    alpha = jnp.pad(schedule.alpha * schedule.step_size, padding) / step_size
    momentum = jnp.pad(schedule.momentum, padding).at[0].set(0)  # There is no previous iterate.
    return Schedule(sigma, alpha, step_size, momentum=momentum)


def snore(
    key: PRNGKeyArray,
    prior: AbstractPrior,
    likelihood: AbstractLikelihood,
    x0: Inexact[ArrayLike, "*shape"],
    schedule: Schedule,
    *,
    prox: bool = False,
    form: Form = "x",
    num_draws: int = 1,
    radius: Float[ArrayLike, ""] | None = None,
    **options: Unpack[Options],
) -> Result:
    """Minimize `F + alpha R_sigma` by stochastic denoising regularization (SNORE).

    Each step is `x - delta (grad F(x) + alpha snore_gradient(prior, x, sigma, key))`. The options
    cover Algorithms 2, 3, 5 and 8 of Renaud et al. (2024).

    Args:
        key: The PRNG key for the noise.
        prior: A prior that covers the noise levels of `schedule`.
        likelihood: The negative log likelihood `F`.
        x0: The initial point.
        schedule: The settings of each step. A decreasing `sigma` gives annealed SNORE.
        prox: Whether to take a proximal step on `F` instead of a gradient step (SNORE Prox).
        form: The gradient estimator, as in `snore_gradient`.
        num_draws: The number of noise samples that each step averages.
        radius: An iterate with a larger norm is reset to `x0`, and the radius doubles (randomly
            projected SNORE). Algorithm 8 also has the step size `delta / (k + 1)` at step `k`. For
            that, give the schedule `step_size=delta / np.arange(1, num_steps + 1)`.
        options: See `Options`.

    Examples:
        >>> prior = sj.GaussianMixture([1], [[0.0]], [[[1.0]]])
        >>> likelihood = sj.GaussianLikelihood([2.0], None, noise_std=1.0)
        >>> schedule = sj.Schedule.annealed(1.0, 0.01, step_size=0.1, num_steps=500)
        >>> round(float(sj.snore(key, prior, likelihood, [0.0], schedule, form="u").x[0]), 1)
        1.0
    """
    algorithm = SNORE(prox, form, num_draws)
    if radius is not None:
        algorithm = RandomProjection(algorithm, radius)
    return run_algorithm(key, algorithm, prior, likelihood, x0, schedule, **options)


def red(
    prior: AbstractPrior,
    likelihood: AbstractLikelihood,
    x0: Inexact[ArrayLike, "*shape"],
    schedule: Schedule,
    *,
    prox: bool = False,
    backtracking: bool = False,
    tolerance: Float[ArrayLike, ""] = 0.0,
    **options: Unpack[Options],
) -> Result:
    """Minimize `F - alpha log p_sigma` by running `RED`, which is `snore` without its noise.

    Args:
        prior: A prior that covers the noise levels of `schedule`.
        likelihood: The negative log likelihood `F`.
        x0: The initial point.
        schedule: The settings of each step.
        prox: Whether to take a proximal step on `F` instead of a gradient step (RED Prox).
        backtracking: Whether to reduce the step size until the objective decreases. The prior must
            then have a log density.
        tolerance: With `backtracking`, the run stops once a step at the final `sigma` decreases the
            objective by less than `tolerance * x0.size`.
        options: See `Options`.

    Examples:
        >>> prior = sj.GaussianMixture([1], [[0.0]], [[[1.0]]])
        >>> likelihood = sj.GaussianLikelihood([2.0], None, noise_std=1.0)
        >>> sj.red(prior, likelihood, [0.0], sj.Schedule(0.0, 1.0, 0.5, num_steps=9)).x.tolist()
        [1.0]
    """
    algorithm = Backtracking(RED(prox), tolerance) if backtracking else RED(prox)
    return run_algorithm(jax.random.key(0), algorithm, prior, likelihood, x0, schedule, **options)


def pnp_sgd(
    key: PRNGKeyArray,
    prior: AbstractPrior,
    likelihood: AbstractLikelihood,
    x0: Inexact[ArrayLike, "*shape"],
    schedule: Schedule,
    *,
    beta: Float[ArrayLike, ""],
    **options: Unpack[Options],
) -> Result:
    """Run `red`, with noise of standard deviation `beta * delta` added at each step.

    This is PnP-SGD (Laumont et al., 2023), which is Algorithm 7 of the SNORE paper.
    """
    return run_algorithm(key, PnPSGD(beta=beta), prior, likelihood, x0, schedule, **options)


def diffpir(
    key: PRNGKeyArray,
    prior: AbstractPrior,
    likelihood: AbstractLikelihood,
    x0: Inexact[ArrayLike, "*shape"],
    sigmas: Float[ArrayLike, " steps"],
    *,
    alpha: Float[ArrayLike, ""],
    zeta: Float[ArrayLike, ""] = 0.8,
    **options: Unpack[Options],
) -> Result:
    """Run `DiffPIR` (Algorithm 6) on `x_t / sqrt(alpha_bar_t)`, which has the noise level `sigma`.

    At each of `sigmas` it adds noise, of whose variance the fraction `zeta` is newly sampled;
    denoises; and takes a proximal step of size `sigma^2 / alpha`. For images in [0, 1], `alpha` is
    a quarter of the `lambda` of Zhu et al. (2023), whose images are in [-1, 1].
    """
    schedule = Schedule(sigmas, alpha, jnp.asarray(sigmas) ** 2 / alpha)
    return run_algorithm(key, DiffPIR(zeta), prior, likelihood, x0, schedule, **options)


def _step_on_likelihood(z: Array, state: AlgorithmState, inputs: StepInputs) -> Solution:
    """Return the proximal point of `F` at `z`, with the iterate of `state` as the initial guess."""
    return inputs.likelihood.solve(z, inputs.step_size, state.x)


def _sample_noise(key: PRNGKeyArray, x: Array) -> Array:
    return jax.random.normal(key, x.shape, x.dtype)
