"""Estimators that fit one Gaussian, a Gaussian mixture, or an ensemble of mixtures."""

import math

import numpy as np
from jaxtyping import PRNGKeyArray

from scorejax.fitting.estimator import AbstractEstimator, Candidate, Table
from scorejax.fitting.statistics import em
from scorejax.fitting.statistics.subspace import MixtureFit, MixtureSearch
from scorejax.priors.mixture import NormalizedMixture


class GaussianEstimator(AbstractEstimator):
    """Fits one Gaussian by maximum likelihood."""

    name: str = "gaussian"

    in_subspace = True

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate:
        fit = table.get_search().full_fits[0]
        return _make_candidate(table, [fit.mixture], fit.aic, "one Gaussian")


class MixtureEstimator(AbstractEstimator):
    """Fits a Gaussian mixture by EM, and selects its number of components by BIC.

    It also merges the components of a larger mixture, which escapes poor local optima.

    Attributes:
        max_merged: The largest number of components from which merging starts.
    """

    name: str = "mixture"
    max_merged: int = 32

    in_subspace = True

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate:
        search = table.get_search()
        fits = (
            self._select(search, search.full_fits),
            self._select(search, search.shared_noise_fits),
        )
        best = max(fits, key=MixtureFit.compute_score)
        description = _describe(search, f"a mixture of {len(best.mixture.weights)} Gaussians")
        return _make_candidate(table, [best.mixture], best.aic, description)

    def _select(self, search: MixtureSearch, fits: list[MixtureFit]) -> MixtureFit:
        """Return the best by BIC of `fits`, and of the mixtures from merging a larger one."""

        def compute_bic_score(fit: MixtureFit) -> float:
            return fit.compute_score(penalty=math.log(search.num_rows) / 2)

        index = int(np.argmax([compute_bic_score(fit) for fit in fits]))
        best = fits[index]
        mixture = fits[min(index + 2, len(fits) - 1)].mixture
        while max(len(best.mixture.weights) - 2, 1) < len(mixture.weights) <= self.max_merged:
            mixture = em.merge_closest_components(search.points, mixture)
            mixture = em.refine_mixture(search.points, mixture, max_steps=8)
            best = max(best, search.evaluate_mixture(mixture), key=compute_bic_score)
        max_steps = 200 if best.mixture.means.size <= 128 else 20
        return search.evaluate_mixture(em.refine_mixture(search.points, best.mixture, max_steps))


class EnsembleEstimator(AbstractEstimator):
    """Averages 4 to 20 Gaussian mixtures, each of whose components share a noise covariance.

    It suits data near a curve or a surface. One mixture partitions a surface arbitrarily, and the
    average removes the artifacts at the boundaries. EM stops early, which keeps the members
    diverse. The defaults were tuned on noisy helices and sheets.

    Attributes:
        budget: The product of the numbers of members, components and dimensions, which is the cost
            of evaluating one score.
        counts: The minimum and maximum number of components to try, as multiples of the best number
            for a single mixture.
        sharpness: The inverse temperature of EM's responsibilities. Below 1 the components overlap
            more, which smooths the Hessian.
    """

    name: str = "ensemble"
    budget: int = 3072
    counts: tuple[float, float] = (0.85, 2.4)
    sharpness: float = 0.85

    in_subspace = True

    def __call__(self, key: PRNGKeyArray, table: Table) -> Candidate | None:
        search = table.get_search()
        num_components = len(search.best_shared_noise_mixture.weights)
        if num_components == 1:
            return None
        num_members = int(np.clip(self.budget // (num_components * search.basis.rank), 4, 20))
        min_count, max_count = (num_components * ratio for ratio in self.counts)
        mixtures = [
            search.fit_mixture(count, 3, share_noise=True, inverse_temperature=self.sharpness)
            for count in np.geomspace(min_count, max_count, 9 * num_members // 5)
            .round()
            .astype(int)
        ]
        # The ensemble is the window of successive sizes that has the lowest AIC.
        starts = np.unique(np.linspace(0, len(mixtures) - num_members, 5).astype(int))
        windows = [mixtures[start : start + num_members] for start in starts]
        aics = [search.evaluate_mixture(em.average_mixtures(window)).aic for window in windows]
        description = f"an average of {num_members} mixtures of about {num_components} Gaussians"
        return _make_candidate(
            table,
            windows[np.argmin(aics)],
            min(aics),
            _describe(search, description),
            max_refit_steps=1,
            inverse_temperature=self.sharpness,
        )


def _make_candidate(
    table: Table,
    members: list[em.Mixture],
    aic: float,
    description: str,
    max_refit_steps: int = 20,
    inverse_temperature: float = 1.0,
) -> Candidate:
    """Return the average of `members` as a candidate, whose refit continues EM on all rows."""
    basis = table.get_search().basis

    def refit() -> NormalizedMixture:
        points = basis.whiten(table.rows)
        refined = [
            em.refine_mixture(points, member, max_refit_steps, inverse_temperature)
            for member in members
        ]
        return basis.make_prior(em.average_mixtures(refined))

    model = basis.make_prior(em.average_mixtures(members))
    return Candidate(model, refit, aic, description=description)


def _describe(search: MixtureSearch, model_description: str) -> str:
    """Append the dimension of the subspace to `model_description`, unless it is the whole space."""
    rank = search.basis.rank
    dim = len(search.basis.matrix)
    if rank == dim:
        return model_description
    return f"{model_description} in {rank} of the {dim} directions, the others being Gaussian"
