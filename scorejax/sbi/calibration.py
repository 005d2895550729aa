"""Simulation-based calibration (Talts et al., 2018): the ranks of true parameters among samples."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from scipy import stats

from scorejax._arrays import as_inexact, make_numpy_rng
from scorejax._checks import require_instance
from scorejax._types import Figure, TableLike
from scorejax.fitting.batching import map_rows
from scorejax.sbi.posterior import Family, compute_posterior
from scorejax.training.losses import check_batch

_NUM_POSTERIOR_SAMPLES = 255
_FAMILY_WISE_ERROR_RATE = 0.01
_MAX_LEGEND_ENTRIES = 10


@dataclasses.dataclass(frozen=True, repr=False)
class Calibration:
    """The result of `check_calibration`. Print it for a summary.

    Attributes:
        ranks: For each parameter and simulation, the fraction of the posterior samples below the
            true value. The entry `"log density"` has the fraction with a lower density than the
            true value. For a calibrated posterior, all are uniformly distributed.
        p_values: For each entry of `ranks`, the p-value of a Kolmogorov-Smirnov test of uniformity.
        is_calibrated: Whether all those tests pass, at a family-wise level of 1%.
        information: The mean log ratio of the posterior to the prior at the true values, in nats.
            The prior is also calibrated, and this number distinguishes a posterior from it.
        figure: A plot of the difference between each empirical distribution function of `ranks` and
            the uniform one, with the band in which the tests pass.
    """

    ranks: dict[str, Float[np.ndarray, " simulations"]]
    p_values: dict[str, float]
    is_calibrated: bool
    information: float
    figure: Figure

    def __repr__(self) -> str:
        worst = min(self.p_values, key=self.p_values.__getitem__)
        outcome = "look calibrated" if self.is_calibrated else "are not calibrated"
        return (
            f"The posteriors {outcome} on {len(self.ranks[worst])} simulations. The least uniform "
            f"ranks are those of {worst}, with p = {self.p_values[worst]:.2g}. An observation adds "
            f"{self.information:.2f} nats to the prior."
        )


def check_calibration(
    key: PRNGKeyArray, family: Family, theta: TableLike, given: TableLike
) -> Calibration:
    """Test whether true parameters are distributed like samples from their posteriors, and plot it.

    This is the simulation-based calibration of Talts et al. (2018).

    Args:
        key: The PRNG key for the 255 samples from each posterior.
        family: The result of `fit(key, theta, given=x)`.
        theta: The parameters of a few hundred new simulations, which the fit did not use.
        given: The observations of those simulations.

    Examples:
        >>> theta, noise = jax.random.normal(key, (2, 2000, 1))
        >>> family, _ = sj.fit(key, theta[200:], given=(theta + noise)[200:])
        >>> sj.check_calibration(key, family, theta[:200], (theta + noise)[:200]).is_calibrated
        True
    """
    require_instance("family", family, Family, "It comes from `fit(key, theta, given=x)`.")
    if family.sites:
        named_values = {name: as_inexact(x) for name, x in family.prior.select(theta).items()}
        theta = jax.vmap(family.prior.unconstrain)(named_values)
    theta = check_batch(family.marginal, theta)
    features = family.feature_map(given, ndim=1)
    if len(theta) != len(features):
        raise ValueError(
            f"theta has {len(theta)} rows, but given has {len(features)}. Pass one row of each for "
            "every simulation."
        )
    rows = np.c_[np.arange(len(theta)), theta, features]
    counts, log_ratios = map_rows(_rank_simulation, family, rows, key, batch_size=64)
    # Uniform noise makes the discrete ranks continuous, as the Kolmogorov-Smirnov test assumes.
    fractions = (counts + make_numpy_rng(key).random(counts.shape)) / (_NUM_POSTERIOR_SAMPLES + 1)
    names = family.marginal.columns or [f"theta[{index}]" for index in range(theta.shape[1])]
    ranks = dict(zip([*names, "log density"], fractions.T, strict=True))
    p_values = {
        name: float(stats.ks_1samp(x, stats.uniform.cdf).pvalue) for name, x in ranks.items()
    }
    is_calibrated = min(p_values.values()) > _FAMILY_WISE_ERROR_RATE / len(ranks)
    figure = _plot_ranks(ranks, p_values)
    return Calibration(ranks, p_values, is_calibrated, float(log_ratios.mean()), figure)


def _rank_simulation(family: Family, row: Array, key: PRNGKeyArray) -> tuple[Array, Array]:
    """Return the ranks of one simulation's parameters, and their log ratio of posterior to prior.

    `row` concatenates the simulation's index, parameters and features. The parameters' bijectors
    are increasing, so the ranks are computed in the base coordinates, where sampling is cheap.
    """
    index, theta, features = jnp.split(row, [1, 1 + family.limits.shape[1]])
    posterior = compute_posterior(family, features).core
    z, _ = family.marginal.model.to_base(theta)
    keys = jax.random.split(jax.random.fold_in(key, index[0].astype(int)), _NUM_POSTERIOR_SAMPLES)
    samples = jax.vmap(posterior.sample)(keys)
    log_density = posterior.log_density(z)
    density_rank = jnp.sum(jax.vmap(posterior.log_density)(samples) < log_density)
    ranks = jnp.append(jnp.sum(samples < z, 0), density_rank)
    return ranks, log_density - family.marginal.core.log_density(z)


def _plot_ranks(ranks: dict[str, np.ndarray], p_values: dict[str, float]) -> Figure:
    import matplotlib.pyplot as plt  # Matplotlib is slow to import.

    num_simulations = len(ranks["log density"])
    grid = np.linspace(0, 1, 201)
    critical_value = float(stats.kstwo.isf(_FAMILY_WISE_ERROR_RATE / len(ranks), num_simulations))
    figure, axes = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    axes.axhspan(-critical_value, critical_value, color="0.92")
    labeled_names = sorted(ranks, key=p_values.__getitem__)[:_MAX_LEGEND_ENTRIES]
    for name, values in ranks.items():
        differences = np.searchsorted(np.sort(values), grid) / num_simulations - grid
        if name in labeled_names:
            axes.plot(grid, differences, label=name.replace("$", r"\$"))
        else:
            axes.plot(grid, differences, color="0.7")
    axes.set(
        xlabel="Rank of the true value among the samples", ylabel="Empirical CDF minus uniform"
    )
    figure.legend(loc="outside right upper")
    return figure
