"""The pipeline from a table of samples to a prior, and the history that it reports."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Int, PRNGKeyArray
from threadpoolctl import threadpool_limits

from scorejax._arrays import make_numpy_rng, to_device
from scorejax._loop import make_progress_bar
from scorejax._types import TableLike
from scorejax.densities.fitted import FittedPrior
from scorejax.fitting.estimator import AbstractEstimator, EmbeddedCandidate, KnownScores, Table
from scorejax.fitting.point_masses import smooth_point_masses, truncate_model
from scorejax.fitting.preprocessing import prepare_rows
from scorejax.fitting.selection import Selection, select_model
from scorejax.fitting.two_sample import SampleComparison
from scorejax.fitting.validation import Samples, read_table
from scorejax.priors.base import AbstractPrior
from scorejax.training.early_stopping import EarlyStoppingHistory
from scorejax.training.metrics import Estimate, held_out_loss

# With fewer columns, the threads of BLAS only wait for each other and for other processes.
_MIN_COLUMNS_FOR_BLAS_THREADS = 200
_MAX_PRINTED_ROWS = 10


@dataclasses.dataclass(frozen=True, repr=False)
class FitHistory:
    """The candidates that `fit` compared, and its selection. Print it for a summary.

    Attributes:
        chosen: The name of the candidate with the largest weight.
        weights: Each candidate's weight, by the name of its estimator. Over a range of noise
            levels it is the mean weight. An estimator with no candidate has the weight 0, and an
            infinite loss.
        held_out_losses: Each candidate's mean negative log likelihood on the held-out rows, if all
            are normalized. Otherwise it is the ISM loss at the lowest noise level: in the subspace
            if all candidates were fitted there, and else on standardized columns. For a single
            trained model, it is the minimum held-out loss of its training.
        frame: The name of the method that selected the subspace of the Gaussian mixtures.
        rank: The dimension of that subspace.
        training: The history of the network's training, if a network was trained.
        descriptions: A description of each candidate.
        misplaced: If a fast test tells a selection's samples from the data, the fraction of each of
            its candidates' samples that a classifier finds less like the data than every held-out
            row.
        rejected: The candidates for which that fraction was too large.
        stray_rows: The indices of the rows that were excluded, because they are outliers or contain
            one of the `fill_values`.
        num_rows: The number of rows in the data.
        num_fitted: The number of rows after that exclusion, and after thinning duplicate rows or a
            Markov chain.
        loss: The name of the loss in `held_out_losses`.
        fill_values: The column and value of each point mass that was treated as imputed, because it
            is far more frequent than the neighboring values.
    """

    chosen: str
    weights: dict[str, float]
    held_out_losses: dict[str, float]
    frame: str
    rank: int
    training: EarlyStoppingHistory | None
    descriptions: dict[str, str]
    misplaced: dict[str, float]
    rejected: tuple[str, ...]
    stray_rows: Int[np.ndarray, " excluded"]
    num_rows: int
    num_fitted: int
    loss: str
    fill_values: tuple[tuple[str | int, float], ...] = ()
    _comparison: SampleComparison | None = None
    _estimate_ism_losses: Callable[[], dict[str, Estimate]] = dict

    @functools.cached_property
    def classifier_accuracy(self) -> float | None:
        """The held-out accuracy of a network that tells the prior's samples from the data.

        It is about 0.5 for a perfect fit, and `None` if the prior cannot be sampled. The network is
        trained on first use.
        """
        return self._comparison.compute_accuracy() if self._comparison else None

    @functools.cached_property
    def ism_losses(self) -> dict[str, Estimate]:
        """Each candidate's exact ISM loss on the held-out rows, at the lowest noise level.

        It is computed on first use, because each candidate's Hessian must be compiled.
        """
        return self._estimate_ism_losses()

    def __repr__(self) -> str:
        lines = *self._describe_rows(), *self._describe_selection(), *self._describe_sample_check()
        return "\n".join(lines)

    def _describe_rows(self) -> Iterator[str]:
        yield f"Fitted {self.num_fitted} of the {self.num_rows} rows."
        num_excluded = len(self.stray_rows)
        if num_excluded:
            reason = "outliers or imputed" if self.fill_values else "outliers"
            indices = ", ".join(map(str, self.stray_rows[:_MAX_PRINTED_ROWS]))
            ellipsis = ", ..." if num_excluded > _MAX_PRINTED_ROWS else ""
            yield f"Excluded {num_excluded} as {reason}: {indices}{ellipsis}."
        for name, value in self.fill_values:
            yield f"Column {name!r} repeats {value:.6g}, which was treated as an imputed value."
        if self.num_fitted < self.num_rows - num_excluded:
            yield "The rows are duplicated or autocorrelated, so they were thinned."

    def _describe_selection(self) -> Iterator[str]:
        for name, weight in sorted(self.weights.items(), key=lambda item: -item[1]):
            if weight:
                description = f": {self.descriptions[name]}" if self.descriptions[name] else ""
                yield f"Chose {name!r}, with {weight:.0%} of the weight{description}."
        loss = self.held_out_losses[self.chosen]
        others = sorted(
            self.descriptions.keys() - {self.chosen}, key=self.held_out_losses.__getitem__
        )
        gaps = {name: self.held_out_losses[name] - loss for name in others}
        if gaps:
            listed = ", ".join(f"{name} {gap:+.3g}" for name, gap in gaps.items())
            yield f"Its held-out {self.loss} is {loss:.4g}. The other losses differ by: {listed}."
        if any(gap < 0 and name not in self.rejected for name, gap in gaps.items()):
            yield "The lower losses are not significant, and the training rows favor the selection."

    def _describe_sample_check(self) -> Iterator[str]:
        if self.classifier_accuracy is not None:
            yield (
                f"A classifier tells the samples from held-out rows with an accuracy of "
                f"{self.classifier_accuracy:.0%}, where a perfect fit has about 50%."
            )
        for name in self.rejected:
            result = f"{self.misplaced[name]:.1%} of the samples of {name!r} are unlike all rows"
            if self.weights[name]:
                yield f"{result}. That exceeds the limit, but the next candidate was no better."
            else:
                yield f"{result}, so it was rejected."


def fit_table(
    key: PRNGKeyArray,
    data: TableLike,
    estimators: Sequence[AbstractEstimator],
    *,
    known_scores: KnownScores | None = None,
    objective: str = "ism",
    sigma_range: tuple[float, float] = (0.0, 0.0),
    log_density: bool = False,
    num_steps: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = False,
    is_transformed: Bool[np.ndarray, " dim"] | bool = False,
) -> tuple[FittedPrior, FitHistory]:
    """Validate and preprocess `data`, run each of `estimators`, and select among the candidates.

    `is_transformed` marks the columns that a bijection has already mapped to the real line. A point
    mass at an extreme of such a column comes from floating-point saturation, and does not truncate
    the prior. `fit` documents the other arguments.
    """
    min_sigma, max_sigma = sigma_range
    samples = read_table(data, min_sigma)
    rng = make_numpy_rng(key)
    rows = samples.rows
    truncation = None
    if samples.point_masses and np.isfinite(samples.point_masses.bounds).any():
        rows, truncation = smooth_point_masses(
            rng, rows, samples.point_masses.bounds, is_transformed
        )
    rows, num_held_out = prepare_rows(rng, rows, min_sigma)
    table = Table(
        rows=rows,
        num_held_out=num_held_out,
        sigma_range=sigma_range,
        log_density=log_density,
        objective=objective,
        num_steps=num_steps,
        mesh=mesh,
        progress=progress,
        names=list(samples.names or range(rows.shape[1])),
        rng=rng,
        known_scores=None if truncation else known_scores,
    )

    max_threads = 1 if rows.shape[1] < _MIN_COLUMNS_FOR_BLAS_THREADS else None
    with (
        threadpool_limits(max_threads, "blas"),
        make_progress_bar(progress, total=len(estimators) + 1) as bar,
    ):
        for estimator in estimators:
            bar.set_description(f"Fitting: {estimator.name}")
            table.ask(key, estimator)
            bar.update()
        bar.set_description("Fitting: model selection")
        selection = select_model(key, table)
        model = selection.model
        link = selection.link
        if truncation and len(table.densities) == len(table.candidates):
            model, link = truncate_model(key, model, table, truncation)

    has_log_density = log_density or (max_sigma == 0 and table.as_prior(model).is_normalized)
    moments = to_device(samples.mean), to_device(samples.covariance)
    prior = FittedPrior(model, *moments, sigma_range, has_log_density, samples.names, link)
    return prior, _build_history(key, selection, table, samples, estimators)


def _build_history(
    key: PRNGKeyArray,
    selection: Selection,
    table: Table,
    samples: Samples,
    estimators: Sequence[AbstractEstimator],
) -> FitHistory:
    names = [estimator.name for estimator in estimators]
    candidates = table.candidates.values()
    priors = {name: table.as_prior(each.model) for name, each in table.candidates.items()}
    uses_subspace = any(isinstance(candidate, EmbeddedCandidate) for candidate in candidates)
    basis = table.subspace.get_search().basis if uses_subspace else None
    fill_values = samples.point_masses.fill_values if samples.point_masses else []
    return FitHistory(
        chosen=max(selection.weights, key=selection.weights.__getitem__),
        weights=dict.fromkeys(names, 0.0) | selection.weights,
        held_out_losses=dict.fromkeys(names, math.inf) | selection.held_out_losses,
        frame=basis.name if basis else "none",
        rank=basis.rank if basis else len(table.names),
        training=next((candidate.training for candidate in candidates if candidate.training), None),
        descriptions={name: candidate.description for name, candidate in table.candidates.items()},
        misplaced=selection.outlier_fractions,
        _comparison=selection.comparison,
        rejected=selection.rejected,
        stray_rows=samples.excluded_indices,
        num_rows=len(samples.rows) + len(samples.excluded_indices),
        num_fitted=len(table.rows),
        loss=selection.loss_name,
        fill_values=tuple((table.names[index], value) for index, value in fill_values),
        _estimate_ism_losses=functools.partial(
            _estimate_ism_losses, key, priors, table.held_out.copy(), table.sigma_range[0]
        ),
    )


def _estimate_ism_losses(
    key: PRNGKeyArray, priors: dict[str, AbstractPrior], rows: np.ndarray, sigma: float
) -> dict[str, Estimate]:
    return {
        name: held_out_loss(prior, to_device(rows), key, sigma if prior.sigma_range[1] else None)
        for name, prior in priors.items()
    }
