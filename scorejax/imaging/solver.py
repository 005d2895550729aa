"""The fourth stage of `restore`: a pure function that solves a problem, and returns statuses."""

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, PRNGKeyArray

from scorejax._arrays import to_device
from scorejax._loop import make_progress_bar
from scorejax._tracing import is_traced, update_if
from scorejax._types import Shape
from scorejax.imaging.corrections import refit_highlights, reinsert_point_sources
from scorejax.imaging.normalization import Normalization, is_compressed
from scorejax.imaging.pixels import MAX_UNTILED_PIXELS
from scorejax.imaging.prior.denoiser import MAX_PIXEL_MAGNITUDE
from scorejax.imaging.problem import Problem
from scorejax.imaging.tiling import TileGrid, add_tile, create_blend_window
from scorejax.inverse.algorithms.base import Result, max_abs, run_algorithm
from scorejax.inverse.algorithms.plug_and_play import (
    RED,
    SNORE,
    ProxFirst,
    make_prox_first_schedule,
)
from scorejax.inverse.noise.base import get_image_hooks
from scorejax.inverse.operators.base import as_image_operator
from scorejax.inverse.operators.recipes import Recipe
from scorejax.inverse.schedule import Schedule
from scorejax.priors.base import AbstractPrior
from scorejax.priors.image import is_local_prior, is_mirror_symmetric

_TILE_OVERLAP_PIXELS = 32  # In addition to the kernel's side. In simulations it left no seam.
_MAX_TILE_SIDE = 768  # That of the embedded prior's tiles.
_MIN_TILE_SIDE_OVERLAPS = 6


class Estimate(NamedTuple):
    """The solution of a `Problem`, and its statuses.

    Attributes:
        u: The estimate on the prior's scale.
        solved: Whether every proximal solve reached its tolerance.
        is_infeasible: Whether the first proximal step left the prior's range of values.
        diverged: Whether `u` is outside that range, or not finite.
    """

    u: Array
    solved: bool | Bool[Array, ""] = True
    is_infeasible: bool | Bool[Array, ""] = False
    diverged: bool | Bool[Array, ""] = False


def solve_problem(
    key: PRNGKeyArray, problem: Problem, prior: AbstractPrior, recipe: Recipe, progress: bool
) -> Estimate:
    """Run `recipe` on `problem`, in tiles if it is large and all of its parts are local."""
    prior.check_point(problem.start)
    likelihood = problem.likelihood
    in_tiles = (
        math.prod(problem.start.shape[:2]) > MAX_UNTILED_PIXELS
        and is_local_prior(prior)
        and not likelihood.is_custom
        and as_image_operator(likelihood.operator).is_local
        and get_image_hooks(likelihood.noise).is_local
    )
    solve = _solve_in_tiles if in_tiles else _solve_whole
    return solve(key, problem, prior, recipe, progress)


def run_recipe(
    key: PRNGKeyArray,
    problem: Problem,
    prior: AbstractPrior,
    recipe: Recipe,
    progress: bool = False,
) -> Estimate:
    """Run the steps of `recipe` from `problem.start`, on one channel if it is grayscale.

    It is pure, and is compiled as one program unless `progress` is true.
    """
    schedule = create_schedule(problem, recipe, prior.sigma_range)

    def run(start: Array) -> Estimate:
        result = run_algorithm(
            key,
            ProxFirst(SNORE() if recipe.stochastic else RED()),
            prior,
            problem,
            start,
            schedule,
            output=recipe.output,
            average_last=recipe.average_last,
            flip=is_mirror_symmetric(prior),
            trace=max_abs,
            progress=progress and "Restoring",
        )
        return _create_estimate(result, problem.start.shape)

    is_color = problem.is_grayscale ^ True  # Unlike `not` and `~`, it negates bools and tracers.
    estimate = Estimate(problem.start)
    estimate = update_if(problem.is_grayscale, lambda: run(problem.start[..., :1]), estimate)
    return update_if(is_color, lambda: run(problem.start), estimate)


_run_compiled_recipe = eqx.filter_jit(run_recipe)


@eqx.filter_jit
def create_schedule(problem: Problem, recipe: Recipe, sigma_range: tuple[float, float]) -> Schedule:
    """Return the schedule of `ProxFirst` for `recipe`, with `sigma` within `sigma_range`."""
    area = jnp.maximum(problem.correlation_area, 1)
    schedule = recipe.schedule(problem.noise_level, sigma_range, area)
    return make_prox_first_schedule(schedule, recipe.output == "x")


@eqx.filter_jit
def _create_estimate(result: Result, shape: Shape) -> Estimate:
    is_infeasible = result.trace[0] > MAX_PIXEL_MAGNITUDE
    diverged = ~(max_abs(result.x) < MAX_PIXEL_MAGNITUDE)
    return Estimate(jnp.broadcast_to(result.x, shape), result.solved, is_infeasible, diverged)


def _solve_whole(
    key: PRNGKeyArray, problem: Problem, prior: AbstractPrior, recipe: Recipe, progress: bool
) -> Estimate:
    # A progress bar returns to the host after each step, so only the step is compiled.
    run = run_recipe if progress else _run_compiled_recipe
    estimate = run(key, problem, prior, recipe, progress)
    if problem.normalization.knots is None:
        return estimate
    # This is a separate program, so that an image with no highlights does not compile it.
    refit = partial(refit_highlights, problem.likelihood, problem.normalization, problem.start)
    u, needs_refit = _prepare_refit(problem, estimate)
    return estimate._replace(u=update_if(needs_refit, lambda: refit(u), u))


@eqx.filter_jit
def _prepare_refit(problem: Problem, estimate: Estimate) -> tuple[Array, Array]:
    """Return the start of `refit_highlights`, and whether it has any highlight to fit."""
    u = estimate.u
    if problem.pilot is not None and isinstance(problem.normalization, Normalization):
        u = reinsert_point_sources(problem.normalization, problem.start, u)
    has_failed = jnp.logical_or(estimate.is_infeasible, estimate.diverged)
    return u, is_compressed(u).any() & ~has_failed


def _solve_in_tiles(
    key: PRNGKeyArray, problem: Problem, prior: AbstractPrior, recipe: Recipe, progress: bool
) -> Estimate:
    """Solve overlapping tiles separately and blend them, so the prior needs no tiles itself."""
    start = problem.start
    y_shape = problem.likelihood.y.shape[:2]
    zoom = as_image_operator(problem.likelihood.operator).zoom
    padding = np.subtract(start.shape[:2], np.multiply(zoom, y_shape))
    max_padding = int(padding.max())
    overlap = math.ceil((_TILE_OVERLAP_PIXELS + max_padding) / zoom)
    max_side = max((_MAX_TILE_SIDE - max_padding) // zoom, _MIN_TILE_SIDE_OVERLAPS * overlap)
    grid = TileGrid.from_max_side(y_shape, max_side, overlap)
    # The margins of a tile are hardly observed, so the window is squared to decay faster.
    window_shape = np.multiply(zoom, grid.tile_shape) + padding
    window = create_blend_window(window_shape.tolist(), zoom * overlap + max_padding) ** 2
    window = to_device(window.reshape(*window.shape, *[1] * (start.ndim - 2)), start.dtype)

    def accumulate(
        sums: tuple[Estimate, Array], key: Array, corner: Array
    ) -> tuple[Estimate, Array]:
        tile = _crop_problem(problem, corner, grid.tile_shape)
        estimate = _solve_whole(key, tile, prior, recipe, False)
        return _add_estimate(sums, estimate, window, zoom * corner)

    keys = jax.random.split(key, len(grid.corners))
    weights = jnp.zeros((*start.shape[:2], *window.shape[2:]), start.dtype)
    sums = Estimate(jnp.zeros_like(start)), weights
    if is_traced((key, problem, prior, recipe, sums)):
        tiles = keys, jnp.asarray(grid.corners)
        sums, _ = lax.scan(lambda sums, tile: (accumulate(sums, *tile), None), sums, tiles)
    else:
        tiles = list(zip(keys, grid.corners, strict=True))
        for tile in make_progress_bar(progress and "Restoring", iterable=tiles):
            sums = accumulate(sums, *tile)
            if sums[0].is_infeasible or sums[0].diverged:
                break
    total, weights = sums
    return total._replace(u=total.u / weights)


@eqx.filter_jit
def _crop_problem(problem: Problem, corner: Array, tile_shape: Shape) -> Problem:
    """Return the problem of one tile of the observation, with its own margins."""
    y_shape = problem.likelihood.y.shape[:2]

    def crop(array: Array, zoom: int = 1) -> Array:
        for axis in (0, 1):
            size = array.shape[axis] - zoom * (y_shape[axis] - tile_shape[axis])
            array = lax.dynamic_slice_in_dim(array, zoom * corner[axis], size, axis)
        return array

    likelihood = jax.tree.map(
        lambda leaf: crop(leaf) if np.shape(leaf)[:2] == y_shape else leaf, problem.likelihood
    )
    zoom = as_image_operator(likelihood.operator).zoom
    start, pilot = jax.tree.map(partial(crop, zoom=zoom), (problem.start, problem.pilot))
    return dataclasses.replace(problem, likelihood=likelihood, start=start, pilot=pilot)


@partial(jax.jit, donate_argnums=0)
def _add_estimate(
    sums: tuple[Estimate, Array], estimate: Estimate, window: Array, corner: Array
) -> tuple[Estimate, Array]:
    """Add one tile to the weighted sum of the estimates, and to the sum of their weights."""
    total, weights = sums
    total = Estimate(
        add_tile(total.u, window * estimate.u, corner),
        total.solved & estimate.solved,
        total.is_infeasible | estimate.is_infeasible,
        total.diverged | estimate.diverged,
    )
    return total, add_tile(weights, window, corner)
