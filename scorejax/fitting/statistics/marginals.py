"""Selection of a distribution for each column, and the bijectors that make it standard normal."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special, stats
from scipy.interpolate import CubicSpline

from scorejax._arrays import to_device
from scorejax.densities.bijectors import (
    NUM_QUADRATURE_NODES,
    AbstractBijector,
    LinkBijector,
    SplineBijector,
)
from scorejax.fitting.statistics.distributions import (
    GENERAL_FAMILIES,
    MIXTURE_STAGES,
    NATURAL_BOUNDS,
    NORMAL,
    POSITIVE_FAMILIES,
    AbstractFamily,
    Distribution,
    OrderStatistics,
)

# A normal column passes each of these tests with probability 0.95.
_JARQUE_BERA_THRESHOLD = 6.0
_ANDERSON_DARLING_THRESHOLD = 0.75
_LINEAR_WIDTH = 1e4  # A link with this smoothing width, in scales, is linear over the data.


@dataclass(frozen=True)
class _Settings:
    """The settings of the family selection, and of the bijectors that represent its result."""

    max_order_statistics: int = 2**16  # Over all columns. Each one gets from 96 to 1024.
    max_steps: int = 60
    tolerance_nats: float = 0.01
    # The prior weight of a family. Each other column that selects the family adds 1.
    family_pseudocount: float = 0.2
    num_knots: int = 96
    max_knot_normal_score: float = 7.0
    # The smoothing width of a link, as a fraction of the gap between the data and the bound.
    fixed_bound_width_fraction: float = 1e-4
    estimated_bound_width_fraction: float = 0.1
    heavy_tail_mass: float = 1e-8  # A link compresses tails with more mass beyond 30 scales.


_SETTINGS = _Settings()


class ColumnFit(NamedTuple):
    """The fitted distribution of one column `x`, as a distribution of `(x - median) / scale`.

    Attributes:
        statistics: The order statistics of this column alone.
        scale: The column's robust scale, negated if the family was fitted to `-x`.
        log_likelihood: The total over the rows, in the units of `x`.
    """

    family: AbstractFamily
    parameters: np.ndarray
    statistics: OrderStatistics
    median: float
    scale: float
    log_likelihood: float

    @property
    def distribution(self) -> Distribution:
        """The distribution of the standardized column. Its methods take shape `(1, num_points)`."""
        return self.family.make_distribution(self.parameters[None], self.statistics)


class Marginals(NamedTuple):
    """The distribution of each column, and the bijectors that make each column standard normal."""

    column_fits: list[ColumnFit]
    bijectors: tuple[AbstractBijector, ...]

    @property
    def aic(self) -> float:
        """Akaike's information criterion for independent columns."""
        return 2 * sum(len(fit.parameters) - fit.log_likelihood for fit in self.column_fits)

    @property
    def num_normal(self) -> int:
        """The number of columns that have a normal distribution."""
        return sum(fit.family is NORMAL for fit in self.column_fits)

    def describe(self) -> str:
        """Return the number of columns in each family, such as "gamma (3), normal (2)"."""
        counts = Counter(fit.family.name for fit in self.column_fits).most_common()
        return ", ".join(f"{name} ({count})" for name, count in counts)


def estimate_location_scale(
    rows: Float[np.ndarray, "rows dim"],
) -> tuple[Float[np.ndarray, " dim"], Float[np.ndarray, " dim"]]:
    """Return each column's median, and a robust scale: the standard deviation, if it is normal."""
    sample = rows[:20_000]
    low, median, high = np.quantile(sample, special.ndtr([-1, 0, 1]), axis=0)
    is_constant = np.ptp(rows, axis=0) == 0
    return median, np.where(high > low, (high - low) / 2, sample.std(0) + is_constant)


def fit_marginals(rows: Float[np.ndarray, "rows dim"], *, allow_bounds: bool = True) -> Marginals:
    """Select a distribution for each column as `fit_columns` does, and build the bijectors."""
    fits = fit_columns(rows, allow_bounds=allow_bounds)
    if all(fit.family is NORMAL for fit in fits):
        means = rows.mean(0)
        stds = rows.std(0)
        link = _make_standardizing_link(np.array([means, means, _LINEAR_WIDTH * stds, stds]), rows)
        return Marginals(fits, (link,))
    with np.errstate(all="ignore"):
        link_fields, spline_fields = zip(*map(_tabulate_normal_scores, fits), strict=True)
    link = LinkBijector(*map(to_device, zip(*link_fields, strict=True)))
    spline = SplineBijector(*map(to_device, zip(*spline_fields, strict=True)))
    return Marginals(fits, (link, spline))


def fit_columns(
    rows: Float[np.ndarray, "rows dim"], *, allow_bounds: bool = True
) -> list[ColumnFit]:
    """Select each column's family by BIC, with a prior that favors the other columns' families.

    Args:
        rows: The samples.
        allow_bounds: Whether to try families of bounded support. Disable it for estimated sources
            and residuals: new rows would fall outside their bounds, where the score is very large.
    """
    medians, scales = estimate_location_scale(rows)
    statistics = _compute_order_statistics(rows, medians, scales)
    points = statistics.points
    tail_asymmetry = points[:, -6:].mean(1) + points[:, :6].mean(1)  # This only breaks ties.
    skewness = np.tanh(points / 3) @ statistics.counts + 1e-9 * tail_asymmetry
    skewness_signs = np.where(skewness < 0, -1, 1)

    search = _FamilySearch(statistics)
    search.fit_family(NORMAL, np.ones(len(medians), bool))
    is_active = ~_passes_normality_tests(statistics)
    for family in GENERAL_FAMILIES:
        if allow_bounds or not family.num_bounds:
            search.fit_family(family, is_active, 1 if family.fixed_bounds else skewness_signs)
    if allow_bounds:
        for family in POSITIVE_FAMILIES:
            search.fit_family(family, is_active, np.where(medians < 0, -1, 1))
    for stage in MIXTURE_STAGES:
        first_index = len(search.fits)
        for family in stage:
            search.fit_family(family, is_active)
        is_active &= search.scores.argmax(0) > first_index

    fits = []
    for column, index in enumerate(search.select_families()):
        family, signs, parameters, log_likelihoods = search.fits[index]
        fit = ColumnFit(
            family=family,
            parameters=parameters[column],
            statistics=statistics.select_columns([column]).apply_signs(signs[[column]]),
            median=medians[column],
            scale=signs[column] * scales[column],
            log_likelihood=log_likelihoods[column] - len(rows) * math.log(scales[column]),
        )
        fits.append(fit)
    return fits


class _FamilySearch:
    """The families that have been fitted to some columns so far.

    Attributes:
        fits: Each family, with the sign, the parameters and the log likelihood of each column.
        scores: The log likelihoods less the BIC penalties, of shape `(len(fits), dim)`.
    """

    def __init__(self, statistics: OrderStatistics) -> None:
        self.statistics = statistics
        self.fits: list[tuple[AbstractFamily, np.ndarray, np.ndarray, np.ndarray]] = []
        self.scores = np.zeros((0, len(statistics.points)))

    def fit_family(
        self, family: AbstractFamily, is_active: np.ndarray, signs: np.ndarray | int = 1
    ) -> None:
        """Fit `family` to each active column, after multiplying the column by its sign."""
        signs = np.broadcast_to(signs, is_active.shape)
        statistics = self.statistics.apply_signs(signs)
        columns = np.flatnonzero(is_active & family.is_applicable(statistics))
        log_likelihoods = np.full(len(is_active), -np.inf)
        with np.errstate(all="ignore"):
            parameters = family.initialize(statistics)
            penalty = parameters.shape[1] * math.log(statistics.counts.sum()) / 2
            thresholds = self.scores.max(0, initial=-np.inf)[columns] + penalty
            parameters[columns], log_likelihoods[columns] = _maximize_likelihood(
                family, parameters[columns], statistics.select_columns(columns), thresholds
            )
        self.fits.append((family, signs, parameters, log_likelihoods))
        self.scores = np.vstack([self.scores, log_likelihoods - penalty + family.log_odds])

    def select_families(self) -> np.ndarray:
        """Return each column's index into `fits`, with the others' selections as its prior."""
        posterior = special.softmax(self.scores, 0)
        for _ in range(5):
            other_counts = posterior.sum(1, keepdims=True) - posterior
            log_prior = np.log(other_counts + _SETTINGS.family_pseudocount)
            posterior = special.softmax(self.scores + log_prior, 0)
        return posterior.argmax(0)


def _maximize_likelihood(
    family: AbstractFamily,
    parameters: np.ndarray,
    statistics: OrderStatistics,
    thresholds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's parameters and log likelihood, by damped BHHH steps.

    See Berndt et al. (1974). A column stops early if its log likelihood is not expected to reach
    its entry of `thresholds`.
    """
    identity = np.eye(parameters.shape[1])
    counts = np.append(statistics.counts, 1)  # The last term is the log prior.
    offsets = np.vstack([np.zeros(len(identity)), 1e-6 * identity])[:, None]
    # The outer product overestimates the curvature far from the maximum, so one trial is longer.
    trial_lengths = np.reshape([4, 1, 0.3, 1, 1], (-1, 1, 1))
    trial_dampings = np.reshape([1e-6, 1e-6, 1e-6, 1e-2, 3], (-1, 1, 1, 1))

    def compute_terms(parameters: np.ndarray, statistics: OrderStatistics) -> np.ndarray:
        terms = np.empty((*parameters.shape[:-1], len(counts)))
        terms[..., :-1] = family.make_distribution(parameters, statistics).logpdf(statistics.points)
        terms[..., -1] = family.compute_log_prior(parameters)
        return np.where(terms < np.inf, np.maximum(terms, -1e6), -1e6)

    objectives = np.full(len(parameters), -np.inf)
    active = np.arange(len(parameters))
    for step in range(_SETTINGS.max_steps):
        if not len(active):
            break
        active_statistics = statistics.select_columns(active)
        terms = compute_terms(parameters[active] + offsets, active_statistics)
        objectives[active] = terms[0] @ counts
        gradients = (terms[1:] - terms[0]).swapaxes(0, 1) / 1e-6
        information = (gradients * counts) @ gradients.mT
        damped = information + (trial_dampings * information + 1e-6) * identity
        updates = np.linalg.solve(damped, (gradients @ counts)[..., None])[..., 0]
        max_updates = np.abs(updates).max(-1, keepdims=True, initial=1)
        trials = parameters[active] + trial_lengths * updates / max_updates

        trial_objectives = compute_terms(trials, active_statistics) @ counts
        gains = np.maximum(trial_objectives.max(0) - objectives[active], 0)
        best_trials = trials[trial_objectives.argmax(0), np.arange(len(active))]
        parameters[active[gains > 0]] = best_trials[gains > 0]
        objectives[active] += gains
        is_pruned = (step > 3) & (objectives[active] + 30 * gains + 10 < thresholds[active])
        active = active[(gains > _SETTINGS.tolerance_nats) & ~is_pruned]
    return parameters, objectives - family.compute_log_prior(parameters)


def _compute_order_statistics(
    rows: np.ndarray, medians: np.ndarray, scales: np.ndarray
) -> OrderStatistics:
    """Bin each sorted column evenly in the normal score, so that each extreme row has a bin."""
    num_rows, dim = rows.shape
    num_bins = int(np.clip(min(_SETTINGS.max_order_statistics // dim, num_rows // 8), 96, 1024))
    min_score = special.ndtri(1 / num_rows)
    edges = np.round(num_rows * special.ndtr(np.linspace(min_score, -min_score, num_bins)))
    edges = np.r_[0:7, edges].clip(0, num_rows).astype(int)
    edges = np.union1d(edges, num_rows - edges)
    midpoints = (edges[:-1] + edges[1:] - np.arange(len(edges) - 1) % 2) // 2
    points = np.array([np.sort(column)[midpoints] for column in rows.T])
    return OrderStatistics(
        points=(points - medians[:, None]) / scales[:, None],
        counts=np.diff(edges),
        natural_bounds=(NATURAL_BOUNDS - medians[:, None]) / scales[:, None],
    )


def _passes_normality_tests(statistics: OrderStatistics) -> np.ndarray:
    """Return whether each column passes both the Jarque-Bera and the Anderson-Darling test."""
    num_rows = statistics.counts.sum()
    weights = statistics.counts / num_rows
    z = statistics.points - (statistics.points @ weights)[:, None]
    z /= np.sqrt(z**2 @ weights)[:, None]
    jarque_bera = num_rows * ((z**3 @ weights) ** 2 / 6 + (z**4 @ weights - 3) ** 2 / 24)
    cdf = np.cumsum(weights) - weights / 2
    anderson_darling = num_rows * ((special.ndtr(z) - cdf) ** 2 / (cdf * (1 - cdf))) @ weights
    return (jarque_bera < _JARQUE_BERA_THRESHOLD) & (anderson_darling < _ANDERSON_DARLING_THRESHOLD)


def make_support_link(
    column_fits: list[ColumnFit],
    rows: Float[np.ndarray, "rows dim"],
    truncation: tuple[Float[np.ndarray, "2 dim"], Float[np.ndarray, " dim"]] | None = None,
    *,
    estimated_bounds: bool = True,
) -> LinkBijector | None:
    """Return a link that maps the bounded columns to the real line and standardizes `rows`.

    The result is `None` if no column is bounded.

    Args:
        column_fits: The distributions. One counts as bounded if all `rows` are within its bounds.
        rows: The samples.
        truncation: Lower and upper bounds, and their smoothing widths. Finite ones replace the
            bounds of the fitted distributions.
        estimated_bounds: Whether a bound counts if it was estimated, and is not 0, 1 or -1.
    """
    fields = []
    num_bounded = 0
    for fit, column in zip(column_fits, rows.T, strict=True):
        lower, upper = fit.distribution.support()
        u = (column - fit.median) / fit.scale
        is_bounded = np.all((-np.inf < lower) & (lower < u.min()) & (u.max() < upper))
        is_bounded &= estimated_bounds or lower in fit.statistics.natural_bounds
        link_bounds = _choose_link_bounds(fit) if is_bounded else (0, 0, _LINEAR_WIDTH)
        fields.append(_to_data_units(fit, *link_bounds))
        num_bounded += is_bounded
    if truncation is not None:
        bounds, widths = truncation
        for index in np.flatnonzero(np.isfinite(bounds).any(0)):
            finite_bounds = bounds[np.isfinite(bounds[:, index]), index]
            fields[index][:3] = finite_bounds[0], finite_bounds[-1], widths[index]
            num_bounded += 1
    return _make_standardizing_link(np.transpose(fields), rows) if num_bounded else None


def _make_standardizing_link(fields: np.ndarray, rows: np.ndarray) -> LinkBijector:
    """Return the `LinkBijector` with these first four `fields` that standardizes `rows`."""
    lower, upper, width, _ = fields
    y = np.arcsinh((rows - lower) / width) + np.arcsinh((rows - upper) / width)
    return LinkBijector(*map(to_device, (*fields, y.mean(0), y.std(0))))


def _choose_link_bounds(fit: ColumnFit) -> tuple[float, float, float]:
    """Return the two bounds and the smoothing width of a column's link, in standardized units."""
    distribution = fit.distribution
    lower, upper = (float(np.squeeze(bound)) for bound in distribution.support())
    if lower == -np.inf:
        tail_mass = distribution.cdf(np.array([[-30.0]])) + distribution.sf(np.array([[30.0]]))
        return 0.0, 0.0, 1.0 if tail_mass.item() > _SETTINGS.heavy_tail_mass else _LINEAR_WIDTH
    gap = min(fit.statistics.points[0, 0] - lower, upper - fit.statistics.points[0, -1])
    if lower in fit.statistics.natural_bounds:
        width = _SETTINGS.fixed_bound_width_fraction * gap
    else:
        width = _SETTINGS.estimated_bound_width_fraction * gap
    return lower, upper if upper < np.inf else lower, max(width, 1e-14)


def _to_data_units(fit: ColumnFit, lower: float, upper: float, width: float) -> list[float]:
    """Return the first four fields of a column's `LinkBijector`. A bound at zero stays exact."""
    zero = fit.statistics.natural_bounds[0, 0]
    bounds = sorted((bound - zero) * fit.scale for bound in (lower, upper))
    return [*bounds, width * abs(fit.scale), abs(fit.scale)]


def _tabulate_normal_scores(fit: ColumnFit) -> tuple[list[float], tuple[np.ndarray, ...]]:
    """Return one column's fields of the link, and of the spline from there to normal scores."""
    lower, upper, width = _choose_link_bounds(fit)
    length = upper - lower
    distribution = fit.distribution
    is_bounded = np.isfinite(distribution.support()[0]).all()

    # The spline of a bounded column follows the exact logarithm or logit, which the link smooths.
    def apply_link(x: np.ndarray) -> np.ndarray:
        if not is_bounded:
            return 2 * np.arcsinh(x / width)
        if length:
            return np.log((x - lower) / (upper - x))
        return 2 * np.log(2 * (x - lower) / width)

    def invert_link(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return `x` and `dx/dy`."""
        if not is_bounded:
            return width * np.sinh(y / 2), width * np.cosh(y / 2) / 2
        if length:
            return lower + length * special.expit(y), length * special.expit(y) * special.expit(-y)
        return lower + width * np.exp(y / 2) / 2, width * np.exp(y / 2) / 4

    observed = apply_link(fit.statistics.points[0])
    center = np.median(observed)
    scale = np.subtract(*np.quantile(observed, [0.75, 0.25])) / 3

    def compute_normal_scores(t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the normal score `z` and `log(dz/dt)` at the link's standardized outputs `t`."""
        x, derivative = invert_link(center + scale * t[None])
        cdf = distribution.cdf(x)[0]
        z = np.where(cdf < 0.5, special.ndtri(cdf), -special.ndtri(distribution.sf(x)[0]))
        log_density = distribution.logpdf(x)[0] + np.log(derivative[0] * scale)
        return z, log_density - stats.norm.logpdf(z)

    data_grid = ((observed - center) / scale).round(3) + 1e-4
    grid = np.union1d(np.sinh(np.linspace(-6, 6, 601)), data_grid)
    z, log_derivatives = compute_normal_scores(grid)
    is_valid = (np.abs(z) < _SETTINGS.max_knot_normal_score) & np.isfinite(log_derivatives)
    knots = _choose_knots(grid[is_valid], z[is_valid], log_derivatives[is_valid])
    z, log_derivatives = compute_normal_scores(knots)
    link_fields = _to_data_units(fit, lower, upper, width)
    if fit.scale < 0:
        spline_fields = _fit_spline(-knots[::-1], -z[::-1], log_derivatives[::-1])
        return [*link_fields, -center, scale], spline_fields
    return [*link_fields, center, scale], _fit_spline(knots, z, log_derivatives)


def _choose_knots(grid: np.ndarray, z: np.ndarray, log_derivatives: np.ndarray) -> np.ndarray:
    """Space half of the knots evenly in `z`, and half by the curvature of `log_derivatives`."""
    density = np.abs(np.gradient(np.gradient(log_derivatives, grid), grid)) ** 0.5
    masses = (density[1:] + density[:-1]) * np.diff(grid)
    masses = np.abs(np.diff(z)) / np.ptp(z) + masses / (masses.sum() + 1) + 1e-6
    cumulative = np.r_[0, np.cumsum(masses)]
    return np.interp(np.linspace(0, cumulative[-1], _SETTINGS.num_knots), cumulative, grid)


def _fit_spline(
    knots: np.ndarray, z: np.ndarray, log_derivatives: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the fields of a `SplineBijector`, which equals `z` at the knot nearest the median."""
    spline = CubicSpline(knots, log_derivatives, bc_type="clamped")
    # `SplineBijector` uses the same Gauss-Legendre rule, so it is continuous at the knots.
    nodes, weights = np.polynomial.legendre.leggauss(NUM_QUADRATURE_NODES)
    lengths = np.diff(knots)
    derivatives = np.exp(spline(knots[:-1, None] + lengths[:, None] * (nodes + 1) / 2))
    values = np.r_[0, np.cumsum(lengths * (derivatives @ weights) / 2)]
    values += (z - values)[np.abs(z).argmin()]
    return knots, values, np.r_[spline.c.T, [[0, 0, 0, log_derivatives[-1]]]]
