"""Neural posterior estimation (Papamakarios and Murray, 2016): from simulations to a `Family`."""

import dataclasses
from collections.abc import Sequence
from itertools import chain

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import special
from tqdm.auto import tqdm

from scorejax._arrays import make_numpy_rng, to_device
from scorejax._loop import make_progress_bar, map_in_threads
from scorejax._types import TableLike
from scorejax.densities.transformed import StandardNormal, TransformedDensity
from scorejax.fitting.batching import map_rows
from scorejax.fitting.estimators.autoregressive import ConditionalsEstimator
from scorejax.fitting.estimators.mixtures import GaussianEstimator, MixtureEstimator
from scorejax.fitting.estimators.student import EllipticalEstimator
from scorejax.fitting.fit import FitHistory, fit_table
from scorejax.fitting.preprocessing import dequantize_ties
from scorejax.fitting.selection import (
    clip_log_density_deficits,
    compute_standard_error,
    select_average_weights,
)
from scorejax.fitting.statistics.marginals import fit_marginals, make_support_link
from scorejax.fitting.validation import Samples, format_column_values, read_observations, read_table
from scorejax.priors.base import AbstractPrior
from scorejax.priors.named import Site
from scorejax.sbi.features import fit_feature_map, fit_novelty_detector
from scorejax.sbi.mixture_density_network import (
    Architecture,
    ConditionalMixture,
    MixtureDensityNetwork,
    init_network,
)
from scorejax.sbi.posterior import Family, Posterior
from scorejax.sbi.training import (
    Pairs,
    TrainingConfig,
    compute_log_likelihoods,
    fit_ridge_regression,
    train_network,
)

type _Networks = list[MixtureDensityNetwork]

_MIN_SIMULATIONS = 100
_MAX_PARAMETERS = 100
_NO_DENSITY_REMEDY = "Parameters must be continuous and free. Omit any that is fixed or discrete."
_DESCRIPTIONS = {
    "linear": "a Gaussian whose mean is linear in the observation",
    "network": "mixture density networks, trained on the simulations",
    "taught network": "mixture density networks, pretrained on an emulator of the simulator",
}
# They fit the prior's dependence, after each parameter has been made standard normal.
_PRIOR_ESTIMATORS = (
    GaussianEstimator(),
    EllipticalEstimator(),
    MixtureEstimator(),
    ConditionalsEstimator(),
)


@dataclasses.dataclass(frozen=True)
class _EstimationConfig:
    """The settings, tuned by held-out likelihood on `benchmarks/sbi/simulators.py`.

    Attributes:
        linear: A network whose output is the standard normal, which leaves only the regression.
        posterior: The architecture of the posterior networks.
        emulators: The architectures of the likelihood's networks. Given its parameters, a
            simulator's output is often Gaussian, or has noise of nearly constant shape.
        direct_training: The training of a posterior network on the simulations alone.
        emulator_training: The training of the likelihood's networks.
        pretraining: The training of a posterior network on the emulator's samples.
        fine_tuning: Its subsequent training on the simulations.
        ensemble_size: The number of networks in a candidate.
        num_steps_range: The limits of the default `num_steps`, which is one for every 5 rows.
        max_held_out_rows: The maximum number of held-out simulations.
        nonlinearity_z: The standard errors by which the networks must beat the linear model.
        max_emulated_features: A simulator with larger observations is not emulated.
        max_emulated_rows: The maximum number of the emulator's samples.
    """

    linear: Architecture
    posterior: Architecture
    emulators: tuple[Architecture, ...]
    direct_training: TrainingConfig
    emulator_training: TrainingConfig
    pretraining: TrainingConfig
    fine_tuning: TrainingConfig
    ensemble_size: int = 2
    num_steps_range: tuple[int, int] = (3000, 30_000)
    max_held_out_rows: int = 4096
    nonlinearity_z: float = 3.0
    max_emulated_features: int = 64
    max_emulated_rows: int = 300_000


_CONFIG = _EstimationConfig(
    linear=Architecture(width=1, depth=0, max_components=1, max_outputs=0, output_gain=0),
    posterior=Architecture(width=64, depth=3, max_components=16, max_outputs=400, output_gain=0.3),
    emulators=(
        Architecture(width=32, depth=2, max_components=1, max_outputs=0, output_gain=0.15),
        *(
            Architecture(width=48, depth=2, max_components=16, max_outputs=300, output_gain=gain)
            for gain in (0, 0.03, 0.3)
        ),
    ),
    direct_training=TrainingConfig(6e-3, weight_decay=0.1, batch_size=512, max_stall_fraction=0.1),
    emulator_training=TrainingConfig(
        8e-3, weight_decay=0.1, batch_size=256, max_stall_fraction=0.15
    ),
    pretraining=TrainingConfig(8e-3, weight_decay=0.01, batch_size=512, max_stall_fraction=1.0),
    fine_tuning=TrainingConfig(1e-3, weight_decay=0.1, batch_size=512, max_stall_fraction=0.25),
)


def fit_family(
    key: PRNGKeyArray,
    theta: TableLike,
    given: TableLike,
    sites: tuple[Site, ...] | None,
    num_steps: int | None,
    mesh: Mesh | None,
    progress: bool,
) -> tuple[Family, FitHistory]:
    """Fit the posterior of the unconstrained parameters `theta`. `fit` documents the arguments."""
    samples = read_table(theta, 0, _NO_DENSITY_REMEDY)
    observations, shape, columns = read_observations(given)
    _check_simulations(samples, len(observations))
    num_rows, dim = samples.rows.shape
    rng = make_numpy_rng(key)
    order = rng.permutation(num_rows)
    rows = samples.rows[order]
    observations = np.delete(observations, samples.excluded_indices, 0)[order]
    dequantize_ties(rng, rows)
    num_held_out = min(max(num_rows // 10, min(num_rows // 4, 100)), _CONFIG.max_held_out_rows)
    num_steps = num_steps or int(np.clip(num_rows // 5, *_CONFIG.num_steps_range))
    trainer = _Trainer(rng, num_held_out, num_steps, mesh)

    with make_progress_bar(progress and "Fitting: the prior", total=3) as bar:
        marginals = fit_marginals(rows)
        gaussianized = TransformedDensity(StandardNormal((dim,)), marginals.bijectors, (dim,))
        z, log_determinants = map_rows(
            TransformedDensity.to_base, gaussianized, rows, batch_size=1024
        )
        base_prior = fit_table(key, z, _PRIOR_ESTIMATORS)[0].model
        feature_map, features = fit_feature_map(observations, shape, columns)
        conditional, weights, log_likelihoods = _fit_conditional(
            trainer, Pairs(features, z), base_prior, bar
        )

    link = make_support_link(marginals.column_fits, rows)
    prior = Posterior(base_prior, marginals.bijectors, samples.names, link, novelty=to_device(0.0))
    limits = to_device([z.min(0), z.max(0)])
    family = Family(feature_map, fit_novelty_detector(features), conditional, prior, limits, sites)
    losses = {
        name: -float(np.mean(values + log_determinants[:num_held_out]))
        for name, values in log_likelihoods.items()
    }
    return family, FitHistory(
        chosen=max(weights, key=weights.__getitem__),
        weights=dict.fromkeys(_DESCRIPTIONS, 0.0) | weights,
        held_out_losses=dict.fromkeys(_DESCRIPTIONS, np.inf) | losses,
        frame="none",
        rank=dim,
        training=None,
        descriptions={name: _DESCRIPTIONS[name] for name in weights},
        misplaced={},
        rejected=(),
        stray_rows=samples.excluded_indices,
        num_rows=num_rows + len(samples.excluded_indices),
        num_fitted=num_rows,
        loss="negative log likelihood",
    )


def _check_simulations(samples: Samples, num_observations: int) -> None:
    """Raise `ValueError` if the parameters have a point mass, or a size is invalid."""
    dim = samples.rows.shape[1]
    if samples.point_masses is not None:
        bounds = np.ndenumerate(samples.point_masses.bounds)
        bound_values = [(column, value) for (_, column), value in bounds if np.isfinite(value)]
        repeated_values = samples.point_masses.fill_values or bound_values
        if repeated_values:
            listed = format_column_values(repeated_values, samples.names or range(dim))
            raise ValueError(
                f"data has a point mass at {listed}, but parameters must be continuous. Sample "
                "them from a truncated distribution instead of clipping them, or drop those rows."
            )
    num_rows = len(samples.rows) + len(samples.excluded_indices)
    if num_observations != num_rows:
        raise ValueError(
            f"given must have one observation for each of the {num_rows} rows of data, but has "
            f"{num_observations}."
        )
    if num_rows < _MIN_SIMULATIONS or dim > _MAX_PARAMETERS:
        raise ValueError(
            f"With `given`, data needs at least {_MIN_SIMULATIONS} simulations of at most "
            f"{_MAX_PARAMETERS} parameters, but has {num_rows} of {dim}."
        )


@dataclasses.dataclass(frozen=True)
class _Trainer:
    """The random generator, the held-out split and the step budget that all networks share."""

    rng: np.random.Generator
    num_held_out: int
    num_steps: int
    mesh: Mesh | None

    def draw_key(self) -> PRNGKeyArray:
        """Return a new PRNG key."""
        return jax.random.key(self.rng.integers(2**31))

    def split(self, pairs: Pairs) -> tuple[Pairs, Pairs]:
        """Return the training rows and the held-out rows of the shuffled `pairs`."""
        training = pairs.select_rows(slice(self.num_held_out, None))
        return training, pairs.select_rows(slice(self.num_held_out))

    def init_networks(self, pairs: Pairs, architectures: Sequence[Architecture]) -> _Networks:
        """Return an untrained network for `pairs` with each of `architectures`."""
        dims = pairs.inputs.shape[1], pairs.targets.shape[1]
        return [init_network(self.rng, *dims, architecture) for architecture in architectures]

    def train(
        self,
        networks: _Networks,
        training: Pairs,
        held_out: Pairs,
        config: TrainingConfig,
        num_steps: int,
    ) -> _Networks:
        """Train each of `networks` independently, in parallel threads."""
        args = training, held_out, config, num_steps, self.mesh
        jobs = [(self.draw_key(), network, *args) for network in networks]
        return map_in_threads(train_network, jobs, self.mesh)


def _fit_conditional(
    trainer: _Trainer, simulations: Pairs, prior: AbstractPrior, bar: tqdm
) -> tuple[ConditionalMixture, dict[str, float], dict[str, np.ndarray]]:
    """Fit the distribution of the parameters given the features, as an average of the candidates.

    Returns:
        The distribution, each candidate's weight, and each candidate's held-out log likelihoods.
    """
    regression = fit_ridge_regression(simulations)
    training, held_out = trainer.split(regression.residuals)
    architectures = [_CONFIG.posterior] * _CONFIG.ensemble_size
    num_steps = trainer.num_steps
    candidates: dict[str, _Networks] = {}
    log_likelihoods: dict[str, np.ndarray] = {}

    def add_candidate(name: str, networks: _Networks) -> None:
        candidates[name] = networks
        log_means = special.logsumexp(_evaluate_networks(networks, held_out), 0, 1 / len(networks))
        log_likelihoods[name] = log_means + float(regression.whitening.log_determinant)

    add_candidate("linear", trainer.init_networks(training, [_CONFIG.linear]))
    bar.set_description("Fitting: network")
    bar.update()
    networks = trainer.init_networks(training, architectures)
    networks = trainer.train(networks, training, held_out, _CONFIG.direct_training, num_steps)
    add_candidate("network", networks)

    linear, nonlinear = clip_log_density_deficits(np.array(list(log_likelihoods.values())))
    gains = nonlinear - linear
    is_nonlinear = gains.mean() > _CONFIG.nonlinearity_z * compute_standard_error(gains)
    if is_nonlinear and simulations.inputs.shape[1] <= _CONFIG.max_emulated_features:
        bar.set_description("Fitting: taught network")
        bar.update()
        emulated = regression.compute_residuals(_emulate_simulations(trainer, simulations, prior))
        augmented = Pairs(*map(np.concatenate, zip(emulated, training, strict=True)))
        networks = trainer.init_networks(training, architectures)
        networks = trainer.train(
            networks, augmented, held_out, _CONFIG.pretraining, 3 * num_steps // 2
        )
        networks = trainer.train(
            networks, training, held_out, _CONFIG.fine_tuning, num_steps // 3 + 1
        )
        add_candidate("taught network", networks)

    weights = np.array([1.0, 0.0])
    if is_nonlinear:
        weights = select_average_weights(np.array(list(log_likelihoods.values())))
    sizes = list(map(len, candidates.values()))
    members = list(chain.from_iterable(candidates.values()))
    conditional = regression.build_conditional(members, np.repeat(weights / sizes, sizes))
    return conditional, dict(zip(candidates, weights.tolist(), strict=True)), log_likelihoods


def _evaluate_networks(networks: _Networks, pairs: Pairs) -> Float[np.ndarray, "networks rows"]:
    return np.array([compute_log_likelihoods(network, pairs) for network in networks])


def _emulate_simulations(trainer: _Trainer, simulations: Pairs, prior: AbstractPrior) -> Pairs:
    """Sample simulations from a fitted likelihood, which is often simpler than the posterior."""
    features, parameters = simulations
    inputs = np.asarray(_append_uniform_scores(to_device(parameters)), float)
    regression = fit_ridge_regression(Pairs(inputs, features))
    training, held_out = trainer.split(regression.residuals)
    networks = trainer.init_networks(training, _CONFIG.emulators)
    networks = trainer.train(
        networks, training, held_out, _CONFIG.emulator_training, trainer.num_steps
    )
    weights = select_average_weights(_evaluate_networks(networks, held_out))
    likelihood = regression.build_conditional(networks, weights)
    indices = np.arange(min(_CONFIG.max_emulated_rows, 100 * trainer.num_steps), dtype=np.uint32)
    x, theta = map_rows(
        _simulate, (prior, likelihood), indices, trainer.draw_key(), batch_size=4096
    )
    return Pairs(np.clip(x, features.min(0) - 1, features.max(0) + 1), theta)


def _simulate(
    models: tuple[AbstractPrior, ConditionalMixture], index: Array, key: PRNGKeyArray
) -> tuple[Array, Array]:
    """Return features and parameters that are sampled from a prior and a likelihood."""
    prior, likelihood = models
    prior_key, likelihood_key = jax.random.split(jax.random.fold_in(key, index))
    sigma = jnp.zeros(())
    theta = prior.unchecked_sample(prior_key, sigma)
    return likelihood(_append_uniform_scores(theta)).unchecked_sample(likelihood_key, sigma), theta


def _append_uniform_scores(z: Float[Array, "*batch dim"]) -> Float[Array, "*batch 2*dim"]:
    """Append uniform scores to the normal scores `z`, since either may suit a simulator."""
    return jnp.concatenate([z, 3**0.5 * jax.lax.erf(z * 0.5**0.5)], -1)
