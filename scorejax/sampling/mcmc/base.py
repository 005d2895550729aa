"""The base class of the kernels, which implements NumPyro's `MCMCKernel` interface."""

import abc
import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.infer import init_to_value
from numpyro.infer.gibbs import GIBBS_SITES_KWARG
from numpyro.infer.mcmc import MCMCKernel
from numpyro.util import is_prng_key

from scorejax._arrays import as_hyperparameter, as_inexact
from scorejax._checks import require_instance, require_positive_scalar
from scorejax._tracing import is_traced
from scorejax._types import PyTree
from scorejax.sampling.handlers import Model
from scorejax.sampling.mcmc.adaptation import AbstractAdaptation, CurvatureWarmup
from scorejax.sampling.mcmc.initialization import find_finite_state, init_to_prior, initialize_model
from scorejax.sampling.mcmc.mass_matrix import (
    Preconditioner,
    is_high_dimensional,
    make_initial_scale,
    validate_preconditioner,
)
from scorejax.sampling.mcmc.potential import LocalPotential, Potential, constrain_latents
from scorejax.sampling.mcmc.state import LangevinState, Proposal, WarmupState


class AbstractLangevin(eqx.Module, MCMCKernel):
    """A gradient-based kernel for `numpyro.infer.MCMC`. It is immutable, and its methods are pure.

    Attributes:
        model: A NumPyro model with continuous latents.
        step_size: A number, or a schedule of the step's index, such as one of Optax's. Either is
            used as given. By default warm-up chooses the step size.
        preconditioner: The inverse mass matrix `M`, ideally the posterior covariance of the
            unconstrained latents. `"dense"` and `"diagonal"` learn it in warm-up, and `"auto"`
            selects a form by the dimension. It may also be `"identity"`; a matrix or its diagonal,
            over the sites in sorted order; or a dictionary of diagonals by site. The default is
            `"identity"` with a `step_size`, and `"auto"` without.
        init_strategy: One of NumPyro's init strategies. By default a `ScorePrior` starts at an
            exact sample, its mean or zero, and other sites follow `init_to_uniform`.
        potential_fn: The negative log density, instead of a model. It requires `init_params`.
        adaptation: The rule that chooses the step size and the preconditioner in warm-up.
        stiffness: The target of the adapted step size times the largest curvature, for the
            equivalent step of `ULA`.
        is_adjusted: Whether the kernel has a Metropolis test that requires the true log density.
        has_momentum: Whether the kernel's state has a momentum.
    """

    model: Model | None = None
    step_size: Float[ArrayLike, ""] | Callable[[Array], ArrayLike] | None = eqx.field(
        default=None, converter=as_hyperparameter
    )
    _: KW_ONLY
    preconditioner: Preconditioner | None = eqx.field(default=None, converter=as_hyperparameter)
    init_strategy: Callable = init_to_prior
    potential_fn: Callable[[PyTree], Array] | None = None
    adaptation: AbstractAdaptation = CurvatureWarmup()

    stiffness: ClassVar[float] = 0.1
    is_adjusted: ClassVar[bool] = False
    has_momentum: ClassVar[bool] = False
    sample_field: ClassVar[str] = "z"
    default_fields: ClassVar[tuple[str, ...]] = ("z", "diverging", "bias")

    def __check_init__(self) -> None:
        if (self.model is None) == (self.potential_fn is None):
            raise ValueError("Pass exactly one of `model` and `potential_fn`.")
        if not callable(self.step_size):
            require_positive_scalar("step_size", self.step_size)
        validate_preconditioner(self.preconditioner)
        require_instance("adaptation", self._adaptation, AbstractAdaptation)

    @abc.abstractmethod
    def move(
        self, state: LangevinState, local: LocalPotential, noise: Float[Array, " dim+2"]
    ) -> Proposal:
        """Take one step or trajectory. `noise` has a standard normal per latent, and two more."""

    def step_size_for(self, stiffness: Array, curvature: Array, noise: Array | float) -> Array:
        """Return the step size that has this `stiffness` at this `curvature`.

        `noise` is the variance of the gradient, divided by the relative bias that it may cause.
        """
        return 1 / (curvature / stiffness + noise / 2)

    def steps_to_forget(self, step_size: Array) -> Array:
        """Return the decorrelation time in steps. A kernel that `has_momentum` defines it."""
        raise NotImplementedError

    @property
    def learns_preconditioner(self) -> bool:
        """Whether warm-up estimates the preconditioner."""
        return isinstance(self._preconditioner, str) and self._preconditioner != "identity"

    def wants_low_rank(self, size: int) -> bool:
        """Return whether the preconditioner is `"auto"`, and `size` too large for a dense one."""
        is_auto = isinstance(self._preconditioner, str) and self._preconditioner == "auto"
        return is_auto and is_high_dimensional(size)

    def wrap_model(self, wrapper: Callable[[Model], Model]) -> Self:
        """Return this kernel for `wrapper(model)`, as NumPyro's `Gibbs` requires."""
        return self if self.model is None else dataclasses.replace(self, model=wrapper(self.model))

    def refresh(self, state: PyTree, model_args: tuple, model_kwargs: dict | None) -> PyTree:
        """Reevaluate `state` for new model arguments, as NumPyro's `Gibbs` requires."""
        potential = self._make_potential(model_args, model_kwargs, state.i, state.num_warmup)
        _, model_key, _ = _derive_keys(state.rng_key, state.i - 1)
        local = LocalPotential(potential, state.z, state.scale, model_key)
        return state._replace(**local.at(local.origin)._asdict())

    def get_diagnostics_str(self, state: LangevinState) -> str:
        status = ", diverging" if np.asarray(state.diverging) else ""
        return f"step size {np.asarray(state.step_size):.2e}{status}"

    def postprocess_fn(
        self, model_args: tuple, model_kwargs: dict | None
    ) -> Callable[[PyTree], PyTree]:
        if self.model is None:
            return lambda z: z
        return partial(constrain_latents, self.model, model_args, model_kwargs or {})

    def init(
        self,
        rng_key: PRNGKeyArray,
        num_warmup: ArrayLike,
        init_params: PyTree = None,
        model_args: tuple = (),
        model_kwargs: dict | None = None,
    ) -> LangevinState:
        """Return the initial state of a chain, or of one chain for each of a batch of keys."""
        if GIBBS_SITES_KWARG in (model_kwargs or {}) and init_params:
            # NumPyro's `Gibbs` passes constrained values.
            kernel = dataclasses.replace(self, init_strategy=init_to_value(values=init_params))
            return kernel.init(rng_key, num_warmup, None, model_args, model_kwargs)

        def init_chain(key: PRNGKeyArray, z: PyTree) -> LangevinState:
            i = jnp.zeros((), int)
            warmup_length = jnp.asarray(num_warmup, int)
            potential = self._make_potential(model_args, model_kwargs, i, warmup_length)
            sample_state = partial(self._sample_initial_state, potential, z, warmup_length)
            # Under `vmap`, the retry loop would batch the two counters. See `sample`.
            return find_finite_state(sample_state, key)._replace(i=i, num_warmup=warmup_length)

        init_chains = init_chain if is_prng_key(rng_key) else jax.jit(jax.vmap(init_chain))
        state = init_chains(rng_key, init_params)
        if not is_traced(state.diverging) and np.any(np.asarray(state.diverging)):
            raise RuntimeError(
                "The potential energy or its gradient is not finite at the initial position. Check "
                "the model and its data for NaN, or choose another `init_strategy`."
            )
        return state

    def sample(
        self, state: LangevinState, model_args: tuple = (), model_kwargs: dict | None = None
    ) -> LangevinState:
        """Return the next draw of a chain, or of a batch of chains."""
        if state.i.ndim == 0:
            potential = self._make_potential(model_args, model_kwargs, state.i, state.num_warmup)
            return self._sample_chain(state, potential)

        # With batched counters, `vmap` would run both branches of warm-up's `cond` at every step.
        def sample_chain(chain: LangevinState) -> LangevinState:
            chain = chain._replace(i=state.i[0], num_warmup=state.num_warmup[0])
            return AbstractLangevin.sample(self, chain, model_args, model_kwargs)

        return jax.vmap(sample_chain)(state)

    @property
    def _adaptation(self) -> AbstractAdaptation:
        """The adaptation in effect, which a subclass may derive from `adaptation`."""
        return self.adaptation

    @property
    def _preconditioner(self) -> Preconditioner:
        """The preconditioner in effect, with its default resolved."""
        if self.preconditioner is not None:
            return self.preconditioner
        return "auto" if self.step_size is None else "identity"

    def _make_potential(
        self, args: tuple, kwargs: dict | None, i: Array, num_warmup: Array
    ) -> Potential:
        """Return the potential of draw `i`, as tempered by the adaptation."""
        potential = Potential(self.model, self.potential_fn, args, kwargs or {}, self.is_adjusted)
        return self._adaptation.temper(potential, i, num_warmup)

    def _sample_initial_state(
        self, potential: Potential, init_params: PyTree, num_warmup: Array, key: PRNGKeyArray
    ) -> LangevinState:
        key, latent_key, model_key = jax.random.split(key, 3)
        info = initialize_model(latent_key, potential, self.init_strategy, init_params)
        flat, unravel = ravel_pytree(jax.tree.map(as_inexact, info.z))
        z = unravel(flat)
        zeros = jnp.zeros_like(flat)
        one = jnp.ones((), flat.dtype)
        i = jnp.zeros((), int)
        scale = make_initial_scale(self._preconditioner, z, flat.dtype)
        point = LocalPotential(potential, z, scale, model_key).at(zeros)
        state = LangevinState(
            i=i,
            num_warmup=num_warmup,
            **point._asdict(),
            momentum=zeros if self.has_momentum else None,
            scale=scale,
            step_size=one,
            accept_prob=one,
            diverging=~jnp.isfinite(point.gradient).all(),
            bias=0 * one,
            num_steps=i + 1,
            num_rejections=i if self.is_adjusted else None,
            num_moves=None,
            plan=None,
            warmup=WarmupState(one, zeros, one if info.has_stochastic_gradient else None),
            rng_key=key,
        )
        return self._adaptation.start(self, state, info.has_density)

    def _sample_chain(self, state: LangevinState, potential: Potential) -> LangevinState:
        dtype = state.gradient.dtype
        mean_bias = state.bias
        noise_key, model_key, warmup_key = _derive_keys(state.rng_key, state.i)
        local = LocalPotential(potential, state.z, state.scale, warmup_key)
        state = self._adaptation.before_step(self, state, local)
        if self.step_size is not None:
            step_size = self.step_size(state.i) if callable(self.step_size) else self.step_size
            state = state._replace(step_size=jnp.asarray(step_size, dtype))

        def move(state: LangevinState, noise_key: Array, model_key: Array) -> LangevinState:
            local = LocalPotential(potential, state.z, state.scale, model_key)
            noise = jax.random.normal(noise_key, (state.gradient.size + 2,), dtype)
            step = self.move(state, local, noise)
            return self._adaptation.after_step(self, step) if self.step_size is None else step.state

        state = _repeat_move(move, state, noise_key, model_key)
        num_samples = jnp.maximum(state.i + 1 - state.num_warmup, 1).astype(dtype)
        mean_bias = mean_bias + (state.bias - mean_bias) / num_samples
        return state._replace(i=state.i + 1, bias=jnp.where(num_samples > 1, mean_bias, state.bias))


def _derive_keys(key: PRNGKeyArray, i: Array) -> list[PRNGKeyArray]:
    """Return the keys of draw `i`: for the kernel's noise, for the model, and for warm-up."""
    return [jax.random.fold_in(key, 3 * i + offset) for offset in range(3)]


def _repeat_move(
    move: Callable[..., LangevinState], state: LangevinState, *keys: PRNGKeyArray
) -> LangevinState:
    """Apply `move(state, *keys)` `state.num_moves` times, and accumulate its diagnostics."""
    num_moves = state.num_moves
    if num_moves is None:
        return move(state, *keys)

    def add_move(index: Array, total: LangevinState) -> LangevinState:
        move_keys = (jax.random.fold_in(key, index) for key in keys)
        moved = move(total._replace(num_steps=jnp.ones_like(total.num_steps)), *move_keys)
        return moved._replace(
            diverging=total.diverging | moved.diverging,
            bias=total.bias + moved.bias / jnp.asarray(num_moves, total.bias.dtype),
            num_steps=total.num_steps + moved.num_steps,
        )

    state = state._replace(
        diverging=jnp.zeros_like(state.diverging),
        bias=jnp.zeros_like(state.bias),
        num_steps=jnp.zeros_like(state.num_steps),
    )
    return jax.lax.fori_loop(0, num_moves, add_move, state)
