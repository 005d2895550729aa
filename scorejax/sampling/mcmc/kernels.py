"""The Langevin and Hamiltonian kernels. All but `MALA` require only gradients."""

from dataclasses import KW_ONLY
from typing import ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtr
from jaxtyping import Array, ArrayLike, Float

from scorejax._arrays import as_hyperparameter
from scorejax._checks import require_positive_scalar, require_within
from scorejax._tracing import select
from scorejax.sampling.mcmc import integrators
from scorejax.sampling.mcmc.adaptation import AbstractAdaptation, AcceptanceWarmup, Annealing
from scorejax.sampling.mcmc.base import AbstractLangevin
from scorejax.sampling.mcmc.mass_matrix import Preconditioner
from scorejax.sampling.mcmc.potential import LocalPotential
from scorejax.sampling.mcmc.state import LangevinState, Proposal
from scorejax.sampling.mcmc.trajectory import run_trajectory
from scorejax.sampling.mcmc.trajectory_warmup import TrajectoryWarmup

_MAX_STABLE_STIFFNESS = 2.0
# At MALA's target acceptance rate, this many consecutive rejections have a probability of 1e-37.
_MALA_MAX_REJECTIONS = 100
# BAOAB's friction times its step size, when warm-up chooses the step size.
_BAOAB_DAMPING = 0.4
# PnP-ULA's step size over its Moreau parameter: the fraction of an overshoot that a step removes.
_MOREAU_RATIO = 0.25
_OZAKI_MAX_DIM = 2000


class MALA(AbstractLangevin):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie, 1996).

    A Metropolis test removes the bias of `ULA`'s step, and requires a true log density. By default
    the step size starts from the curvature, and adapts in warm-up until 57% of the proposals are
    accepted. It takes the arguments of `AbstractLangevin`.

    Examples:
        >>> kernel = sj.MALA(lambda: numpyro.sample("x", dist.Exponential(0.5)))
        >>> moments = sj.running_moments(key, kernel, num_warmup=500, num_samples=9999)
        >>> round(float(moments.mean["x"]))
        2
    """

    adaptation: AbstractAdaptation = eqx.field(default=AcceptanceWarmup(), kw_only=True)

    is_adjusted: ClassVar[bool] = True

    def move(self, state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
        proposal = integrators.euler_step(state, local, noise[:-2])
        accept_prob = jnp.exp(jnp.minimum(integrators.compute_log_accept_ratio(state, proposal), 0))
        is_accepted = ndtr(noise[-1]) < accept_prob
        num_rejections = jnp.where(is_accepted, 0, jnp.asarray(state.num_rejections) + 1)
        state = select(is_accepted, proposal.state, state)._replace(
            accept_prob=accept_prob,
            diverging=num_rejections >= _MALA_MAX_REJECTIONS,
            bias=jnp.zeros_like(accept_prob),
            num_rejections=num_rejections,
        )
        return proposal._replace(state=state)


class AbstractUnadjusted(AbstractLangevin):
    """A kernel that accepts every stable step.

    An unstable step sets `diverging`. With a given step size it is still accepted, so the chain
    diverges. With an adapted step size it is rejected, and in warm-up the step size decreases.
    """

    def move(self, state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
        moved, displacement, stiffness, _ = self._propose(state, local, noise[:-2])
        diverging = ~(stiffness <= _MAX_STABLE_STIFFNESS)  # It is also true for NaN.
        if self.step_size is None:
            rejected = state if state.momentum is None else state._replace(momentum=noise[:-2])
            moved = select(diverging, rejected, moved)
            moved = moved._replace(accept_prob=(~diverging).astype(stiffness.dtype))
        return Proposal(moved._replace(diverging=diverging), displacement, stiffness)

    def _propose(self, state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
        return integrators.euler_step(state, local, noise)


class ULA(AbstractUnadjusted):
    """The unadjusted Langevin algorithm: `z <- z - h M grad U(z) + sqrt(2 h M) eps`.

    With a subsampled plate, or a model that calls `numpyro.prng_key`, the gradient is stochastic
    and this is SGLD (Welling and Teh, 2011). On a Gaussian of curvature `L` the variance is too
    large by the factor `1 / (1 - h L / 2)`. The adapted step size, `h = 0.1 / L`, keeps that error
    near 5%.

    It takes the arguments of `AbstractLangevin`.

    Examples:
        >>> kernel = sj.ULA(potential_fn=lambda x: (x - 3) ** 2 / 2, step_size=0.1)
        >>> moments = sj.running_moments(key, kernel, num_warmup=99, num_samples=999, init_params=0)
        >>> round(float(moments.mean))
        3
    """


class AnnealedLangevin(AbstractUnadjusted):
    """`ULA` with the adaptation `Annealing`, to which it passes `sigma` and `temperature`.

    After warm-up it samples the model as written. A chain then stays near one mode, so run many.
    Omit `step_size`, so that warm-up adapts it to each noise level.
    """

    _: KW_ONLY
    sigma: Float[ArrayLike, ""] | None = eqx.field(default=None, converter=as_hyperparameter)
    temperature: Float[ArrayLike, ""] = eqx.field(default=1.0, converter=as_hyperparameter)
    adaptation: AbstractAdaptation = Annealing.adaptation

    @property
    def _adaptation(self) -> AbstractAdaptation:
        return Annealing(self.sigma, self.temperature, self.adaptation)


class PnPULA(AbstractUnadjusted):
    """Plug-and-play ULA for images (Laumont et al., 2022): `ULA` with a drift towards a box.

    The step is `x <- x - h grad U(x) + (h / lambda) (clip(x) - x) + sqrt(2 h) eps`, with
    `lambda = 4 h`. The drift keeps the chain in the range on which the denoiser was trained. The
    adapted step size is `h = 1 / (3 L)`, which inflates the variance of the best-determined
    directions by up to 20%. There is no preconditioner.

    Attributes:
        bounds: The box, which should be well outside the images' range: `(-1, 2)` for `[0, 1]`.
        site: The name of the image's site, if the model has several latent sites.
    """

    stiffness: ClassVar[float] = 1 / 3
    _: KW_ONLY
    bounds: tuple[float, float]
    site: str | None = None

    def __check_init__(self) -> None:
        if not self.bounds[0] < self.bounds[1]:
            raise ValueError(f"bounds must be (low, high) with low < high, but is {self.bounds}.")
        if self.preconditioner is not None:
            raise ValueError("PnPULA takes no preconditioner. Omit it, or use `ULA`.")

    @property
    def _preconditioner(self) -> Preconditioner:
        return "identity"

    def _propose(self, state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
        latents: dict[str | None, Array] = state.z if isinstance(state.z, dict) else {None: state.z}
        site = next(iter(latents)) if self.site is None and len(latents) == 1 else self.site
        if site not in latents:
            raise ValueError(f"site must name one of the latents {list(latents)}, but is {site!r}.")
        overshoot = {name: jnp.zeros_like(value) for name, value in latents.items()}
        overshoot[site] = latents[site] - jnp.clip(latents[site], *self.bounds)
        drift = -_MOREAU_RATIO * ravel_pytree(overshoot)[0]
        return integrators.euler_step(state, local, noise, drift)


class BAOAB(AbstractUnadjusted):
    """Hamiltonian Monte Carlo by default, or else underdamped Langevin dynamics. Try this first.

    Both integrate `dz = M p dt`, `dp = -grad U(z) dt - friction p dt + sqrt(2 friction / M) dB` by
    the BAOAB splitting (Leimkuhler and Matthews, 2013), which is leapfrog without friction.

    Without a `step_size`, each draw is the end of a trajectory of random length with a Metropolis
    test (Duane et al., 1987). If there is no log density, the test integrates the score along the
    trajectory. With a stochastic gradient there is no test.

    With a `step_size`, or `adaptation=CurvatureWarmup()`, every step is a draw and there is no
    test. That samples a Gaussian without bias at any stable step size, `h^2 L < 4`.

    Attributes:
        friction: The friction coefficient. The default is 0 in Hamiltonian Monte Carlo, 1 with a
            given step size, and otherwise `0.4 / h`.

    Examples:
        >>> kernel = sj.BAOAB(lambda: numpyro.sample("x", dist.Normal(3.0, 1.0)))
        >>> mcmc = numpyro.infer.MCMC(kernel, num_warmup=200, num_samples=999, progress_bar=False)
        >>> mcmc.run(key)
        >>> round(float(mcmc.get_samples()["x"].mean()))
        3
    """

    stiffness: ClassVar[float] = 0.08
    has_momentum: ClassVar[bool] = True
    _: KW_ONLY
    friction: Float[ArrayLike, ""] | None = eqx.field(default=None, converter=as_hyperparameter)
    adaptation: AbstractAdaptation = TrajectoryWarmup()

    def __check_init__(self) -> None:
        require_positive_scalar("friction", self.friction)

    def move(self, state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
        if state.plan is None:
            return super().move(state, local, noise)
        return run_trajectory(state, local, noise, self.friction)

    def steps_to_forget(self, step_size: Array) -> Array:
        """Return the decorrelation time of a whitened chain, in steps of size `step_size`."""
        return (1.5 + 2 * self._get_damping(step_size) / step_size) / step_size

    def step_size_for(self, stiffness: Array, curvature: Array, noise: Array | float) -> Array:
        # Gradient noise inflates variances by the fraction `h variance / (2 friction)`.
        max_step_per_friction = 2 / jnp.asarray(noise, curvature.dtype)
        if self.friction is None:
            max_step_size = jnp.sqrt(max_step_per_friction * _BAOAB_DAMPING)
        else:
            max_step_size = max_step_per_friction * jnp.asarray(self.friction, curvature.dtype)
        return jnp.minimum(jnp.sqrt(2 * stiffness / curvature), max_step_size)

    def _propose(self, state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
        return integrators.baoab_step(state, local, noise, self._get_damping(state.step_size))

    def _get_damping(self, step_size: Array) -> Array:
        """Return the friction times `step_size`."""
        if self.friction is not None:
            return step_size * jnp.asarray(self.friction, step_size.dtype)
        return jnp.full_like(step_size, _BAOAB_DAMPING) if self.step_size is None else step_size


class Ozaki(AbstractUnadjusted):
    """Langevin dynamics with the local linearization of Ozaki (1992), which uses the Hessian `H`.

    The step is `z <- z - H^-1 (I - exp(-h H)) grad U(z) + sqrt(H^-1 (I - exp(-2 h H))) eps`. It is
    exact for a Gaussian at any step size. A `ScorePrior` contributes the symmetrized Jacobian of
    its score. Each step decomposes `H`, so it suits tens of latents, and raises above 2000.
    """

    stiffness: ClassVar[float] = 0.25

    def _propose(self, state: LangevinState, local: LocalPotential, noise: Array) -> Proposal:
        require_within("The number of latents for Ozaki", noise.size, 1, _OZAKI_MAX_DIM)
        return integrators.ozaki_step(state, local, noise)
