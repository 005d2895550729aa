"""The families of univariate distributions from which `fit` selects one for each column.

Every method is vectorized over columns. Columns are on the second last axis of an array, and their
points or parameters are on the last.
"""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special, stats

_QUARTILES = np.array([0.25, 0.5, 0.75])
_MAX_EXPONENT = 700  # Beyond about this, `exp(-x)` underflows in float64.
NATURAL_BOUNDS = np.array([0.0, 1.0, -1.0])
_ZERO, _ONE, _MINUS_ONE = range(3)  # Indices into `NATURAL_BOUNDS`.


@dataclass(frozen=True)
class _Settings:
    """The prior over the families. Lengths are in units of a column's scale."""

    # A bound that is further from the median has no visible effect on the data.
    max_bound_distance: float = 30.0
    # Without this preference, one of the many other families would often win by chance.
    normal_log_odds: float = 2.0
    # A false cusp or bound costs little likelihood, but causes a large error in the Hessian.
    nonsmooth_log_odds: float = -3.0
    # A mixture component with this standard deviation is penalized by one nat.
    min_component_std: float = 0.01


_SETTINGS = _Settings()


class OrderStatistics(NamedTuple):
    """Selected order statistics of each column, standardized by its median and scale.

    Attributes:
        points: The statistics from the minimum to the maximum, of shape `(dim, num_points)`.
        counts: The number of rows that each point represents, of shape `(num_points,)`.
        natural_bounds: `NATURAL_BOUNDS` in the same standardized units, of shape `(dim, 3)`.
    """

    points: np.ndarray
    counts: np.ndarray
    natural_bounds: np.ndarray

    def select_columns(self, columns: np.ndarray | list[int]) -> OrderStatistics:
        """Return the statistics of the columns with the given indices."""
        return OrderStatistics(self.points[columns], self.counts, self.natural_bounds[columns])

    def apply_signs(self, signs: np.ndarray) -> OrderStatistics:
        """Return the statistics after multiplying each column by its entry of `signs`, 1 or -1."""
        points = np.where(signs[:, None] < 0, -self.points[:, ::-1], self.points)
        return OrderStatistics(points, self.counts, signs[:, None] * self.natural_bounds)

    def get_quantiles(self, levels: np.ndarray) -> np.ndarray:
        """Return the quantiles of each column, of shape `(dim, len(levels))`."""
        ranks = np.cumsum(self.counts)
        return self.points[:, np.searchsorted(ranks, levels * ranks[-1])]


class NormalMixture(NamedTuple):
    """A univariate normal mixture with SciPy's method names. Components are on the first axis."""

    log_weights: np.ndarray
    means: np.ndarray
    stds: np.ndarray

    def logpdf(self, x: np.ndarray) -> np.ndarray:
        log_peaks = self.log_weights - np.log(self.stds * np.sqrt(2 * np.pi))
        logits = log_peaks - ((x - self.means) / self.stds) ** 2 / 2
        max_logit = logits.max(0)
        return max_logit + np.log(np.exp(np.maximum(logits - max_logit, -99)).sum(0))

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return np.sum(np.exp(self.log_weights) * special.ndtr((x - self.means) / self.stds), 0)

    def sf(self, x: np.ndarray) -> np.ndarray:
        return self._replace(means=-self.means).cdf(-x)

    def support(self) -> tuple[float, float]:
        return -np.inf, np.inf


class FrozenDistribution(NamedTuple):
    """A SciPy distribution bound to its arguments. SciPy's `freeze` takes a millisecond a call."""

    distribution: stats.rv_continuous
    arguments: tuple[np.ndarray, ...]

    def logpdf(self, x: np.ndarray) -> np.ndarray:
        return self.distribution.logpdf(x, *self.arguments)

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return self.distribution.cdf(x, *self.arguments)

    def sf(self, x: np.ndarray) -> np.ndarray:
        return self.distribution.sf(x, *self.arguments)

    def support(self) -> tuple[np.ndarray, np.ndarray]:
        return self.distribution.support(*self.arguments)


type Distribution = NormalMixture | FrozenDistribution


class AbstractFamily(abc.ABC):
    """A family of distributions with a few unconstrained parameters.

    Attributes:
        log_odds: The prior log odds of the family, in nats.
    """

    name: str
    log_odds: float = 0.0

    def is_applicable(self, statistics: OrderStatistics) -> np.ndarray:
        """Return whether each column is compatible with the family's support."""
        return np.ones(len(statistics.points), bool)

    @abc.abstractmethod
    def compute_log_prior(self, parameters: np.ndarray) -> np.ndarray:
        """Return the term that is added to the log likelihood so that its maximum exists."""

    @abc.abstractmethod
    def initialize(self, statistics: OrderStatistics) -> np.ndarray:
        """Return initial parameters, of shape `(dim, num_parameters)`."""

    @abc.abstractmethod
    def make_distribution(
        self, parameters: np.ndarray, statistics: OrderStatistics
    ) -> Distribution:
        """Return the distributions of the standardized columns for the given `parameters`."""


@dataclass(frozen=True)
class ScipyFamily(AbstractFamily):
    """A continuous family of SciPy.

    The parameters are, in order: the log gap between the data and each estimated bound; the
    location and the log scale, unless the bounds determine them; and the shape parameters.

    Attributes:
        shapes: The initial shape parameters. A positive one is optimized as its logarithm.
        fixed_bounds: The bounds of the support, as indices into `NATURAL_BOUNDS`. If this is empty,
            any finite bounds are estimated.
    """

    name: str
    distribution: stats.rv_continuous
    shapes: tuple[float, ...] = ()
    fixed_bounds: tuple[int, ...] = ()
    log_odds: float = 0.0

    @property
    def num_bounds(self) -> int:
        """The number of finite bounds of the support."""
        return int(np.isfinite(self.distribution.support(*self.shapes)).sum())

    def is_applicable(self, statistics: OrderStatistics) -> np.ndarray:
        lower, upper = np.split(statistics.natural_bounds[:, self.fixed_bounds], [1], axis=1)
        is_below = (lower < statistics.points[:, :1]) & (lower > -_SETTINGS.max_bound_distance)
        is_above = upper > statistics.points[:, -1:]
        return np.all(np.c_[is_below, is_above], axis=1)

    def compute_log_prior(self, parameters: np.ndarray) -> np.ndarray:
        """Count the gap between an estimated bound and the data as one more sample spacing."""
        log_gaps = parameters[..., : self.num_bounds - len(self.fixed_bounds)]
        return -np.logaddexp(0, -log_gaps).sum(-1)

    def initialize(self, statistics: OrderStatistics) -> np.ndarray:
        points = statistics.points
        first, median, third = statistics.get_quantiles(_QUARTILES).T
        reference = self.distribution.ppf(_QUARTILES, *self.shapes)
        log_gap = np.log((points[:, 5] - points[:, 0]) / 2 + 1e-9)
        if self.num_bounds == 0:
            scale = (third - first) / (reference[2] - reference[0])
            parameters = [median - scale * reference[1], np.log(scale)]
        elif self.num_bounds == 2:
            parameters = [] if self.fixed_bounds else [log_gap, log_gap]
        elif self.fixed_bounds:
            parameters = [np.log((median - statistics.natural_bounds[:, _ZERO]) / reference[1])]
        else:
            lower = points[:, 0] - np.exp(log_gap)
            parameters = [log_gap, np.log((median - lower) / reference[1])]
        parameters += [np.full(len(points), np.log(shape or 1)) for shape in self.shapes]
        return np.reshape(parameters, (-1, len(points))).T

    def make_distribution(
        self, parameters: np.ndarray, statistics: OrderStatistics
    ) -> FrozenDistribution:
        unread = iter(np.moveaxis(parameters[..., None], -2, 0))
        if self.fixed_bounds:
            bounds = [statistics.natural_bounds[:, [index]] for index in self.fixed_bounds]
        else:
            extremes = [(-1, statistics.points[:, :1]), (1, statistics.points[:, -1:])]
            bounds = [x + sign * np.exp(next(unread)) for sign, x in extremes[: self.num_bounds]]
        location = bounds[0] if bounds else next(unread)
        scale = bounds[1] - bounds[0] if len(bounds) == 2 else np.exp(next(unread))
        shapes = [
            np.exp(np.minimum(value, 9)) if initial else value
            for initial, value in zip(self.shapes, unread, strict=True)
        ]
        return FrozenDistribution(self.distribution, (*shapes, location, scale))


@dataclass(frozen=True)
class MixtureFamily(AbstractFamily):
    """Normal mixtures whose components may share one mean or one standard deviation.

    The parameters are the logits of all components but the first, the means, and the log standard
    deviations.
    """

    num_components: int
    num_means: int
    num_stds: int

    @property
    def name(self) -> str:
        return f"a mixture of {self.num_components} normals"

    def compute_log_prior(self, parameters: np.ndarray) -> np.ndarray:
        """Prevent a component from collapsing onto one point."""
        log_stds = parameters[..., -self.num_stds :]
        return -np.sum(_SETTINGS.min_component_std * np.exp(-log_stds), -1)

    def initialize(self, statistics: OrderStatistics) -> np.ndarray:
        points = statistics.points[:, None]
        means = statistics.get_quantiles((np.arange(self.num_means) + 0.5) / self.num_means)
        if self.num_means == 1:
            log_stds = np.tile(np.linspace(-0.7, 0.5, self.num_components), (len(means), 1))
            return np.c_[np.zeros((len(means), self.num_components - 1)), means, log_stds]

        def assign_points(means: np.ndarray) -> np.ndarray:
            labels = np.abs(points - means[..., None]).argmin(1)[:, None]
            return statistics.counts * ((labels == np.arange(self.num_components)[:, None]) + 1e-9)

        # Lloyd's algorithm. SciPy's version has neither weights nor a batch axis.
        weights = assign_points(means)
        for _ in range(10):
            means = np.average(np.broadcast_to(points, weights.shape), 2, weights)
            weights = assign_points(means)
        sizes = weights.sum(2)
        squared_errors = np.sum(weights * (points - means[..., None]) ** 2, (1, 2))
        variances = squared_errors / statistics.counts.sum()
        log_stds = np.log(1.2 * variances[:, None] + np.full(self.num_stds, 1e-6)) / 2
        return np.c_[np.log((sizes[:, 1:] + 1) / (sizes[:, :1] + 1)), means, log_stds]

    def make_distribution(
        self, parameters: np.ndarray, statistics: OrderStatistics
    ) -> NormalMixture:
        stacked = np.moveaxis(parameters[..., None], -2, 0)
        logits, means, log_stds = np.split(stacked, [self.num_components - 1, -self.num_stds])
        logits = np.concatenate([np.zeros_like(stacked[:1]), logits])
        return NormalMixture(logits - np.logaddexp.reduce(logits), means, np.exp(log_stds))


class _NegatedLogGamma(stats.rv_continuous):
    """The right-skewed distribution of `-log(x)` for a gamma variable `x`."""

    def _logpdf(self, x: np.ndarray, *shapes: ArrayLike) -> np.ndarray:
        return -x * shapes[0] - np.exp(-x) - special.gammaln(shapes[0])

    def _cdf(self, x: np.ndarray, *shapes: ArrayLike) -> np.ndarray:
        cdf = special.gammaincc(shapes[0], np.exp(-x))
        return np.where(x < _MAX_EXPONENT, cdf, 1 - self._sf(x, *shapes))

    def _sf(self, x: np.ndarray, *shapes: ArrayLike) -> np.ndarray:
        # With a tiny shape, most of the mass lies where `exp(-x)` underflows.
        asymptote = np.exp(-x * shapes[0] - special.gammaln(np.add(shapes[0], 1)))
        return np.where(x < _MAX_EXPONENT, special.gammainc(shapes[0], np.exp(-x)), asymptote)


_NONSMOOTH = _SETTINGS.nonsmooth_log_odds
NORMAL = ScipyFamily("normal", stats.norm, log_odds=_SETTINGS.normal_log_odds)
# The asymmetric families are right-skewed, so a left-skewed column is negated before the fit.
GENERAL_FAMILIES = (
    ScipyFamily("logistic", stats.logistic),
    ScipyFamily("Laplace", stats.laplace, log_odds=_NONSMOOTH),
    ScipyFamily("Gumbel", stats.gumbel_r),
    ScipyFamily("Student", stats.t, (4.0,)),
    ScipyFamily("skew normal", stats.skewnorm, (2.0,)),
    ScipyFamily("generalized normal", stats.gennorm, (3.0,), log_odds=_NONSMOOTH),
    ScipyFamily("generalized logistic", stats.genlogistic, (2.0,)),
    ScipyFamily("log-gamma", _NegatedLogGamma(shapes="a"), (2.0,)),
    ScipyFamily("Johnson's SU", stats.johnsonsu, (0.0, 1.5)),
    ScipyFamily("shifted exponential", stats.expon, log_odds=_NONSMOOTH),
    ScipyFamily("shifted half-normal", stats.halfnorm, log_odds=_NONSMOOTH),
    ScipyFamily("shifted gamma", stats.gamma, (3.0,), log_odds=_NONSMOOTH),
    ScipyFamily("shifted log-normal", stats.lognorm, (0.6,), log_odds=_NONSMOOTH),
    ScipyFamily("uniform", stats.uniform, log_odds=_NONSMOOTH),
    ScipyFamily("scaled beta", stats.beta, (2.0, 2.0), log_odds=_NONSMOOTH),
    ScipyFamily("uniform", stats.uniform, (), (_ZERO, _ONE)),
    ScipyFamily("uniform", stats.uniform, (), (_MINUS_ONE, _ONE)),
    ScipyFamily("beta", stats.beta, (2.0, 2.0), (_ZERO, _ONE)),
    ScipyFamily("logit-normal", stats.johnsonsb, (0.0, 1.0), (_ZERO, _ONE)),
)
POSITIVE_FAMILIES = (
    ScipyFamily("exponential", stats.expon, (), (_ZERO,)),
    ScipyFamily("half-normal", stats.halfnorm, (), (_ZERO,)),
    ScipyFamily("half-Cauchy", stats.halfcauchy, (), (_ZERO,)),
    ScipyFamily("log-normal", stats.lognorm, (0.6,), (_ZERO,)),
    ScipyFamily("gamma", stats.gamma, (3.0,), (_ZERO,)),
    ScipyFamily("inverse gamma", stats.invgamma, (3.0,), (_ZERO,)),
    ScipyFamily("Weibull", stats.weibull_min, (2.0,), (_ZERO,)),
    ScipyFamily("Lomax", stats.lomax, (4.0,), (_ZERO,)),
    ScipyFamily("folded normal", stats.foldnorm, (1.0,), (_ZERO,)),
    ScipyFamily("generalized gamma", stats.gengamma, (2.0, 1.5), (_ZERO,)),
    ScipyFamily("Burr", stats.burr12, (2.0, 2.0), (_ZERO,)),
    ScipyFamily("beta prime", stats.betaprime, (4.0, 4.0), (_ZERO,)),
)
# A stage is tried on the columns whose best family is in the previous stage, and is not its first.
MIXTURE_STAGES = tuple(
    tuple(MixtureFamily(*sizes) for sizes in stage)
    for stage in (
        [(2, 2, 1), (2, 1, 2), (2, 2, 2), (3, 3, 1), (3, 3, 3)],
        [(4, 4, 1), (4, 4, 4), (5, 5, 1), (5, 5, 5)],
        [(7, 7, 1), (7, 7, 7), (10, 10, 1)],
    )
)
