"""What the data say about hidden states: smoothing, filtering and the most likely path."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from popest_jax.register.data.steps import UNKNOWN
from popest_jax.register.models.register import RegisterModel
from popest_jax.register.solvers import recursion
from popest_jax.register.solvers.encoding import Encoded
from popest_jax.register.solvers.lanes import known_cells
from popest_jax.register.solvers.stretches import (
    Data,
    Model,
    Params,
    Tables,
    by_class,
    log_matrices,
    only_chunk,
)


class Posterior(NamedTuple):
    """Given all of a person's data: their class, and for each class the states before and after each slot."""

    tables: Tables
    classes: Float[Array, "person class"]
    pairs: Float[Array, "slot class state state"]
    filtered: Float[Array, "slot class state"]
    log_scale: Float[Array, "slot class"]
    value: Float[Array, ""]


def _by_slot(values: Float[Array, "step lane *rest"]) -> Float[Array, "slot *rest"]:
    return values.swapaxes(0, 1).reshape(-1, *values.shape[2:])


def smooth(model: Model, params: Params, chunk: Data) -> Posterior:
    tables = model.tables(params, chunk.design)
    found = recursion.smooth(log_matrices(tables, chunk.symbols), chunk.lanes)
    joint = by_class(tables, found.totals, chunk)
    value = jnp.sum(chunk.weights * jax.nn.logsumexp(joint, axis=1))
    return Posterior(tables, jax.nn.softmax(joint), *map(_by_slot, found[:3]), value)  # pyright: ignore


@jax.jit
def posterior(model: Model, params: Params, data: Data) -> tuple[Posterior, Any]:
    """With it, for a register, the probabilities of all patterns: of the present, and of the absent."""
    chunk, patterns = only_chunk(data), None
    if isinstance(model, RegisterModel):
        patterns = (
            model.patterns(params, chunk.design).every_pattern(),
            model.absent_logits(params, chunk.design),
        )
    return smooth(model, params, chunk), patterns


@jax.jit
def viterbi(
    model: Model, params: Params, data: Data
) -> tuple[Int[Array, " person"], Int[Array, "slot class"]]:
    """The class of each person's most likely class and path together, and each class's best path."""
    chunk = only_chunk(data)
    tables = model.tables(params, chunk.design)
    paths, totals = recursion.best_paths(log_matrices(tables, chunk.symbols), chunk.lanes)
    return by_class(tables, totals, chunk).argmax(axis=1), _by_slot(paths)


def doubtful_pairs(encoded: Encoded, found: Posterior) -> Float[np.ndarray, "doubtful state state"]:
    """The joint probabilities of the states before and after each step that has a slot.

    A known state before the step stands as state 0.
    """
    rows = encoded.layout.slot >= 0
    classes, pairs = found.classes[encoded.steps.person[rows]], found.pairs[encoded.layout.slot[rows]]
    return np.einsum("nc,ncab->nab", classes, pairs).astype(float)


def smoothed(
    encoded: Encoded, pairs: Float[np.ndarray, "doubtful state state"]
) -> Float[np.ndarray, "step state"]:
    state, slot = encoded.steps.state, encoded.layout.slot
    probabilities = np.eye(pairs.shape[-1])[state]
    after = pairs.sum(axis=1)[state[slot >= 0] == UNKNOWN]
    probabilities[state == UNKNOWN] = after / after.sum(axis=1, keepdims=True)
    return probabilities


def filtered_before(encoded: Encoded, found: Posterior) -> Float[np.ndarray, "step class state"]:
    """The joint distribution of class and state before each step, given only the earlier steps."""
    steps, slot = encoded.steps, encoded.layout.slot
    tables = Tables(*(np.asarray(table, float) for table in found.tables))  # pyright: ignore[reportArgumentType]
    move, show = known_cells(steps, encoded.cells, encoded.moving)
    gains = np.take(tables.shows, show, axis=0) + tables.moves[move][:, None]
    gains[slot >= 0] += found.log_scale[slot[slot >= 0]]
    # Only differences between classes matter, and small terms keep the running sum exact.
    gains = np.clip(gains - gains[:, :1], -700, 700)
    earlier = np.cumsum(gains, axis=0) - gains
    logs = np.asarray(tables.classes) + earlier - np.take(earlier[steps.first], steps.person, axis=0)
    classes = np.exp(logs - np.maximum.reduce([*logs.T])[:, None])
    classes /= (classes @ np.ones(classes.shape[1]))[:, None]
    before = steps.before
    joint = classes[:, :, None] * np.take(np.eye(found.filtered.shape[-1]), before, axis=0)[:, None]
    unsure = np.flatnonzero(before == UNKNOWN)
    joint[unsure] = classes[unsure, :, None] * found.filtered[slot[unsure - 1]]
    return joint
