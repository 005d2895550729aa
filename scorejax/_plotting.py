"""A pair plot of a prior's samples against the data."""

import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from numpyro.infer import MCMC

from scorejax._types import Figure
from scorejax.priors.base import AbstractPrior
from scorejax.priors.labels import get_column_names
from scorejax.priors.named import NamedPrior
from scorejax.sampling.distribution import ScorePrior
from scorejax.training.losses import check_batch

type Rows = Float[np.ndarray, "rows dim"]

_MAX_POINTS = 2000
_DEFAULT_NUM_COLUMNS = 5
_COLORS = {"data": "0.25", "draws": "tab:orange"}


def plot_fit(
    key: PRNGKeyArray,
    prior: AbstractPrior | NamedPrior,
    data: Any,
    *,
    columns: Sequence[int | str] | None = None,
) -> Figure:
    """Plot samples of `prior` against `data`, as histograms and pairwise scatter plots.

    Below the diagonal are the scatter plots of the data, and above it those of the samples, with
    the same axes.

    Args:
        key: The random key for the samples. A prior with a range of noise levels is sampled by
            `reverse_sde`.
        prior: The result of `fit`, or any other prior on vectors that can be sampled.
        data: The table, in any form that `fit` accepts.
        columns: The names or indices of the columns to plot. The default is the first five.

    Examples:
        >>> prior = sj.GaussianMixture([1], [[0.0, 0.0]], [np.eye(2)])
        >>> len(sj.plot_fit(key, prior, jax.random.normal(key, (99, 2))).axes)
        4
    """
    names, rows = _read_rows(prior, data)
    if unknown := [
        column for column in columns or () if column not in (*names, *range(len(names)))
    ]:
        raise ValueError(f"columns must be among {names} or their indices, but has {unknown}.")
    columns = columns or names[:_DEFAULT_NUM_COLUMNS]
    indices = [names.index(column) if isinstance(column, str) else column for column in columns]
    rows = rows[:: math.ceil(len(rows) / _MAX_POINTS)]
    samples = _sample_rows(key, prior, len(rows))
    tables = {"data": rows[:, indices], "draws": samples[:, indices]}
    return _plot_pairs(tables, [names[index] for index in indices])


def _read_rows(prior: AbstractPrior | NamedPrior, data: Any) -> tuple[list[str], Rows]:
    """Return the names of the columns of `prior`, and those columns of `data`."""
    if not isinstance(prior, NamedPrior):
        rows = np.asarray(check_batch(prior, data))
        return list(getattr(prior, "columns", None) or map(str, range(rows.shape[1]))), rows
    values = prior.select(data.get_samples() if isinstance(data, MCMC) else data)
    names = get_column_names({name: np.shape(value) for name, value in values.items()}, ndim=1)
    blocks = [np.asarray(value) for value in values.values()]
    return names, np.hstack([block.reshape(len(block), -1) for block in blocks])


def _sample_rows(key: PRNGKeyArray, prior: AbstractPrior | NamedPrior, num_rows: int) -> Rows:
    """Draw `num_rows` samples of `prior`, with the columns that `_read_rows` returns."""
    if not isinstance(prior, NamedPrior):
        return np.asarray(eqx.filter_jit(ScorePrior.sample)(ScorePrior(prior), key, (num_rows,)))
    values = jax.vmap(prior.constrain)(_sample_rows(key, prior.unconstrained, num_rows))
    return _read_rows(prior, values)[1]


def _plot_pairs(tables: dict[str, Rows], names: list[str]) -> Figure:
    """Plot the `"data"` and the `"draws"` in `tables`, whose columns have these `names`."""
    import matplotlib.pyplot as plt  # Matplotlib is slow to import.

    # These limits include a spurious mode of either table, and exclude a heavy tail.
    quantiles = np.vstack([np.nanquantile(x, [0.005, 0.995], axis=0) for x in tables.values()])
    margins = 0.1 * np.ptp(quantiles, axis=0)
    limits = np.c_[quantiles.min(0) - margins, quantiles.max(0) + margins]

    size = len(names)
    inches = 1.5 + 1.7 * size
    figure = plt.figure(figsize=(inches, inches), layout="constrained")
    for row, column in np.ndindex(size, size):
        axes = figure.add_subplot(size, size, row * size + column + 1)
        if row == column:
            bins = np.linspace(limits[row, 0], limits[row, 1], 40).tolist()
            for label, table in tables.items():
                axes.hist(table[:, row], bins, histtype="step", color=_COLORS[label], label=label)
            axes.set(xlim=limits[row], yticks=[])
            axes.set_title(names[row], fontsize=10, parse_math=False)
        else:
            label = "data" if row > column else "draws"
            x, y = sorted((row, column))
            axes.scatter(*tables[label].T[[x, y]], s=3, alpha=0.4, lw=0, color=_COLORS[label])
            axes.set(xlim=limits[x], ylim=limits[y])
        axes.tick_params(labelsize=7)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure
