"""Training of an ensemble in two rounds, which spends most of the time on the best settings.

The first round trains one pilot for each architecture and setting, all on the same split. Greedy
ensemble selection (Caruana et al., 2004) then picks pilots, with replacement, by their held-out
loss. The second round trains a new member for each pick, each on a different split.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from scorejax._loop import Progress, make_progress_bar, map_in_threads
from scorejax._tracing import is_tracing, jit_small, update_if
from scorejax._types import PyTree
from scorejax.ensembles.objectives import AbstractObjective
from scorejax.priors.base import AbstractPrior
from scorejax.priors.wrappers import EnsemblePrior
from scorejax.training.early_stopping import EarlyStoppingHistory, train_with_early_stopping
from scorejax.training.optimizers import create_cosine_optimizer

# The weights are averaged over about this fraction of the steps.
_AVERAGING_FRACTION = 0.05
# An average of members tolerates more overfitting than one does, so ties go to a later checkpoint.
_IMPROVEMENT_Z = -0.5
MAX_HELD_OUT_ROWS = 2048


class Architecture(eqx.Module):
    """A kind of model, how it is trained, and the settings among which held-out rows select.

    Attributes:
        init: Returns an initial prior from a key and one entry of `variants`.
        objective: The training objective. Checkpoints and pilots are compared by the task's.
        weight_decays: The weight decay of each setting.
        variants: An argument of `init` for each setting.
    """

    name: str
    init: Callable[[PRNGKeyArray, Array], AbstractPrior]
    objective: AbstractObjective
    preconditioner: Literal["adam", "muon"]
    learning_rate: Float[ArrayLike, ""]
    weight_decays: Float[Array, " settings"]
    variants: Float[Array, " settings"]
    num_steps: int
    batch_size: int


class Task(eqx.Module):
    """Shuffled rows of about unit scale, the models, and the objective that compares them.

    Attributes:
        data: An array, or a pytree of arrays, with one sample in each row.
        num_picks: The number of members in the second round.
        num_held_out: The number of rows that each member holds out. A pilot holds out the first.
        mesh: The devices across which each batch is sharded.
    """

    key: PRNGKeyArray
    data: PyTree
    architectures: tuple[Architecture, ...]
    objective: AbstractObjective
    num_picks: int
    num_held_out: int
    mesh: Mesh | None


class Member(NamedTuple):
    """A trained prior's arrays, its history, and its predictions on its held-out rows."""

    params: PyTree
    history: EarlyStoppingHistory
    predictions: PyTree


class Pilots(NamedTuple):
    """The result of the first round. Each list has an entry for each architecture.

    Attributes:
        members: The pilots, stacked along a leading axis of settings.
        held_out_losses: The loss of each pilot.
        weights: The fraction of the picks that each pilot received.
        picks: For each pick, the index of its setting, or -1 if it is of another architecture.
    """

    members: list[Member]
    held_out_losses: list[Float[Array, " settings"]]
    weights: list[Float[Array, " settings"]]
    picks: list[Int[Array, " picks"]]


def train_pilots(task: Task, progress: Progress = None) -> Pilots:
    """Train each setting of each architecture, and pick `task.num_picks` of them."""
    settings = [np.arange(len(each.variants), dtype=np.int32) for each in task.architectures]
    members = _train_members(task, settings, None, progress)
    predictions = [member.predictions for member in members]
    return Pilots(members, *_pick_pilots(task.objective, predictions, task.num_picks))


def average_pilots(task: Task, pilots: Pilots) -> EnsemblePrior:
    """Return the ensemble of the picked pilots, none of which has seen the first held-out rows."""
    return _assemble(task, [member.params for member in pilots.members], pilots.weights)


def complete_ensemble(task: Task, pilots: Pilots, progress: Progress = None) -> EnsemblePrior:
    """Train a member for each pick, and return the ensemble of those and the picked pilots."""
    members = _train_members(task, pilots.picks, pilots.members, progress)
    return _assemble(task, *_join_rounds(pilots, members))


def _train_members(
    task: Task, settings: Sequence[ArrayLike], pilots: list[Member] | None, progress: Progress
) -> list[Member]:
    """Train a member for each of each architecture's `settings`, and stack them.

    Without `pilots`, all use the first split. Otherwise the member at index `i` uses split `i + 1`,
    and for a setting of -1 it is a copy of a pilot.
    """

    def train(index: int, setting: ArrayLike, position: ArrayLike) -> Member:
        def run(split: ArrayLike) -> Member:
            arguments = task.architectures[index], task.objective, task.num_held_out, task.mesh
            return _train_member(task.key, task.data, setting, split, *arguments)

        if pilots is None:
            return run(np.zeros((), np.int32))
        placeholder = jax.tree.map(lambda leaf: leaf[0], pilots[index])
        return update_if(np.int32(0) <= setting, lambda: run(np.int32(1) + position), placeholder)

    if is_tracing():
        return [
            jax.lax.map(
                lambda job, index=index: train(index, *job),
                (jnp.asarray(each), jnp.arange(np.size(each), dtype=np.int32)),
            )
            for index, each in enumerate(settings)
        ]

    # The architectures alternate, so that the threads start by compiling different programs.
    jobs = sorted(
        (position, index, setting)
        for index, each in enumerate(settings)
        for position, setting in enumerate(np.asarray(each))
    )
    pilots = jax.device_get(pilots)
    with make_progress_bar(progress, total=len(jobs)) as bar:

        def run_job(position: int, index: int, setting: np.int32) -> tuple[int, Member]:
            member = jax.device_get(train(index, setting, np.int32(position)))
            bar.update()
            return index, member

        results = map_in_threads(run_job, jobs, task.mesh)
    groups = ([m for i, m in results if i == index] for index in range(len(settings)))
    return [jax.tree.map(lambda *leaves: np.stack(leaves), *group) for group in groups]


@jit_small
def _train_member(
    key: PRNGKeyArray,
    data: PyTree,
    setting: Int[ArrayLike, ""],
    split: Int[ArrayLike, ""],
    architecture: Architecture,
    objective: AbstractObjective,
    num_held_out: int,
    mesh: Mesh | None,
) -> Member:
    """Train one setting, with the block of rows number `split` held out for early stopping."""
    prediction_key, key = jax.random.split(key)
    model_key, train_key = jax.random.split(
        jax.random.fold_in(key, split * len(architecture.variants) + setting)
    )
    data = jax.tree.map(lambda rows: jnp.roll(rows, np.int32(-num_held_out) * split, 0), data)
    held_out = jax.tree.map(lambda rows: rows[: min(num_held_out, MAX_HELD_OUT_ROWS)], data)
    num_steps = architecture.num_steps
    optimizer = create_cosine_optimizer(
        architecture.preconditioner,
        architecture.learning_rate,
        architecture.weight_decays[setting],
        num_steps,
    )
    model, history = train_with_early_stopping(
        train_key,
        architecture.init(model_key, architecture.variants[setting]),
        architecture.objective,
        optimizer,
        jax.tree.map(lambda rows: rows[num_held_out:], data),
        held_out,
        num_steps=num_steps,
        batch_size=architecture.batch_size,
        ema_decay=max(1 - 1 / (_AVERAGING_FRACTION * num_steps), 0),
        held_out_loss=objective,
        improvement_z=_IMPROVEMENT_Z,
        mesh=mesh,
    )
    predictions = objective.predict(model, held_out, prediction_key)
    return Member(eqx.filter(model, eqx.is_array), history, predictions)


@jit_small
def _pick_pilots(
    objective: AbstractObjective, predictions: list[PyTree], num_picks: int
) -> tuple[list[Array], list[Array], list[Array]]:
    """Return the fields of `Pilots` after `members`, for each architecture's `predictions`."""
    sizes = [len(jax.tree.leaves(each)[0]) for each in predictions]
    stacked = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *predictions)

    def pick(average: PyTree, rate: Array) -> tuple[PyTree, tuple[Array, Array]]:
        trials = jax.tree.map(lambda old, new: old + rate * (new - old), average, stacked)
        losses = jax.vmap(objective.compute_losses)(trials).mean(1)
        index = jnp.argmin(jnp.nan_to_num(losses, nan=jnp.inf)).astype(np.int32)
        return jax.tree.map(lambda leaf: leaf[index], trials), (index, losses)

    zeros = jax.tree.map(lambda leaf: jnp.zeros_like(leaf[0]), stacked)
    rates = jnp.asarray(1 / np.arange(1, num_picks + 1), float)
    _, (indices, losses) = jax.lax.scan(pick, zeros, rates)
    weights = jax.nn.one_hot(indices, sum(sizes)).mean(0)
    starts = np.cumsum([0, *sizes]).tolist()
    picks = [
        jnp.where((start <= indices) & (indices < stop), indices - start, -1)
        for start, stop in pairwise(starts)
    ]
    return jnp.split(losses[0], starts[1:-1]), jnp.split(weights, starts[1:-1]), picks


@jit_small
def _join_rounds(pilots: Pilots, members: list[Member]) -> tuple[list[PyTree], list[Array]]:
    """Return each architecture's stacked arrays and weights, for the members of both rounds."""
    params = []
    weights = []
    for first, second, pilot_weights, picks in zip(
        pilots.members, members, pilots.weights, pilots.picks, strict=True
    ):
        params.append(
            jax.tree.map(lambda *leaves: jnp.concatenate(leaves), first.params, second.params)
        )
        # A setting that was picked `n` times divides its weight among `n + 1` members.
        shares = pilot_weights / (len(picks) * pilot_weights + 1)
        weights.append(jnp.concatenate([shares, jnp.where(picks < 0, 0, shares[picks])]))
    return params, weights


def _assemble(task: Task, params: list[PyTree], weights: list[Array]) -> EnsemblePrior:
    """Build the ensemble. Outside a JAX transformation, members with no weight are dropped."""
    groups = []
    for architecture, arrays, shares in zip(task.architectures, params, weights, strict=True):
        if not is_tracing():
            is_used = np.asarray(shares) > 0
            if not is_used.any():
                continue
            arrays, shares = jax.tree.map(
                lambda leaf, is_used=is_used: jax.device_put(np.asarray(leaf)[is_used]),
                (arrays, shares),
            )
        template = eqx.filter_eval_shape(architecture.init, task.key, np.zeros((), np.float32))
        groups.append((eqx.combine(arrays, template), shares))
    return EnsemblePrior(*zip(*groups, strict=True))
