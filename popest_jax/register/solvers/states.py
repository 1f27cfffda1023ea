"""What the data say about hidden states: smoothing, forecasts a step ahead, and the most likely path."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from popest_jax.register.data.steps import StepInts, distinct
from popest_jax.register.models.base import Model, Params, log
from popest_jax.register.solvers import recursion
from popest_jax.register.solvers.encoding import Encoded
from popest_jax.register.solvers.packing import UNKNOWN
from popest_jax.register.solvers.stretches import Data, Tables, by_class, log_total, only_chunk, tables_of

# Moves from one state to another, to be counted together.
Moves = tuple[tuple[int, int], ...]


class Posterior(NamedTuple):
    """Given all of a person's data: their class; and in each class, the state after each slot and the chance
    that the slot made one of some moves. `filtered` and `log_scale` are given only the past."""

    tables: Tables
    classes: Float[Array, "person class"]
    smoothed: Float[Array, "slot state class"]
    moved: Float[Array, "slot counted class"]
    filtered: Float[Array, "slot state class"]
    log_scale: Float[Array, "slot class"]
    value: Float[Array, ""]


class Forecast(NamedTuple):
    """For groups of like steps, of which `step` is one: the expected numbers in each state and class, given
    only the earlier steps. `after` is also given the step's own events, but not what was seen."""

    step: Int[np.ndarray, " group"]
    before: Float[np.ndarray, "group state class"]
    after: Float[np.ndarray, "group state class"]


def _by_slot(values: Float[Array, "step *rest lane"]) -> Float[Array, "slot *rest"]:
    return jax.lax.collapse(jnp.moveaxis(values, -1, 0), 0, 2)


@jax.jit(static_argnames="counted")
def posterior(model: Model, params: Params, data: Data, counted: tuple[Moves, ...] = ()) -> Posterior:
    """Smooth one chunk. `counted` lists the sets of moves whose chances are wanted."""
    chunk = only_chunk(data)
    tables = tables_of(model, params, chunk)
    found = recursion.smooth(tables.moves, tables.emissions, chunk.lanes)
    joint = by_class(tables, found.totals, chunk)
    onward, moves, blank = found.slots.emissions * found.later, found.slots.moves, jnp.zeros_like(found.scale)
    moved = [
        sum((found.before[:, a] * moves[:, a, b] * onward[:, b] for a, b in pairs), blank)
        for pairs in counted
    ]
    by_step = (found.arriving * onward, jnp.stack(moved or [blank], axis=1), found.filtered, log(found.scale))
    each = log_total(joint)
    by_slot = map(_by_slot, by_step)
    return Posterior(tables, jnp.exp(joint - each[:, None]), *by_slot, value=jnp.sum(chunk.weights * each))


@jax.jit
def _viterbi(
    model: Model, params: Params, data: Data
) -> tuple[Int[Array, " person"], Int[Array, "slot class"]]:
    chunk = only_chunk(data)
    tables = tables_of(model, params, chunk)
    paths, totals = recursion.best_paths(tables.moves, tables.emissions, chunk.lanes)
    return by_class(tables, totals, chunk).argmax(axis=1), _by_slot(paths)


def most_likely_path(encoded: Encoded, model: Model, params: np.ndarray, data: Data) -> StepInts:
    """That of each person's most likely class and path together."""
    best, paths = jax.device_get(_viterbi(model, params, data))
    path = encoded.path.state.copy()
    unsure = path == UNKNOWN
    path[unsure] = paths[encoded.packed.slot[unsure], best[encoded.steps.person[unsure]]]
    return path


def over_classes(
    encoded: Encoded, found: Posterior, values: Float[Array, "slot item class"], rows: np.ndarray
) -> Float[np.ndarray, "row item"]:
    """Values of the slots, for some steps that have one, with each person's class averaged out."""
    classes = np.asarray(found.classes, float)[encoded.steps.person[rows]]
    return np.einsum("nc,nic->ni", classes, np.asarray(values, float)[encoded.packed.slot[rows]])


def forecast(
    encoded: Encoded, found: Posterior, counts: np.ndarray, apart: Sequence[StepInts] = ()
) -> Forecast:
    """The steps of a group share their time, events and covariates, and whatever is to be kept `apart`."""
    steps, path, slot, tables = encoded.steps, encoded.path, encoded.packed.slot, found.tables
    moves, classes = np.asarray(tables.moves, float), len(tables.log_shares)
    shares = (
        _classes_so_far(encoded, found) * counts[steps.person, None]
        if classes > 1
        else counts[steps.person, None]
    )
    unsure = path.before == UNKNOWN
    keys = (steps.time, path.before + 1, path.move, encoded.observed.of_step, np.cumsum(unsure) * unsure)
    group, step = distinct(len(steps), *keys, *apart)
    before = np.eye(moves.shape[1])[path.before[step], :, None].repeat(classes, axis=2)
    before[unsure[step]] = np.asarray(found.filtered)[slot[step[unsure[step]] - 1]]
    before *= np.stack([np.bincount(group, column) for column in shares.T], axis=1)[:, None]
    own = moves[path.move[step]]
    after = (
        np.einsum("gac,gabc->gbc", before, own) if own.shape[3] > 1 else own[..., 0].swapaxes(1, 2) @ before
    )
    size, total = (np.einsum("gsc->g", one) for one in (before, after))
    return Forecast(step, before, after * (size / np.maximum(total, 1e-300))[:, None, None])


def _classes_so_far(encoded: Encoded, found: Posterior) -> Float[np.ndarray, "step class"]:
    steps, slot, tables = encoded.steps, encoded.packed.slot, found.tables
    gains = np.zeros((len(steps), len(tables.log_shares)))
    logs = (
        np.log(np.maximum(np.asarray(tables.moves, float), 1e-300)),
        tables.usual,
        tables.others,
        found.log_scale,
    )
    for table, cell in zip(logs, (*encoded.path.cells, slot), strict=True):
        if table.shape[-1] > 1:
            table = np.asarray(table, float).reshape(-1, table.shape[-1])
            # Only differences between classes matter, and small terms keep the running sum exact.
            table = np.maximum(table - table.max(axis=1, keepdims=True), -700)
            gains += np.take(np.vstack([table, np.zeros_like(table[0])]), cell, axis=0)
    earlier = np.cumsum(gains, axis=0) - gains
    logs = np.asarray(tables.log_shares) + earlier - np.take(earlier[steps.first], steps.person, axis=0)
    shares = np.exp(logs - np.maximum.reduce([*logs.T])[:, None])
    return shares / (shares @ np.ones(shares.shape[1]))[:, None]
