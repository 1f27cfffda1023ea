"""Yearly counts and flows in one part of a register, overall and by covariate."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.parsing import Factor, as_levels
from popest_jax.register.data import events as kinds
from popest_jax.register.data.events import among, is_listed
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import Steps, distinct
from popest_jax.register.models.base import Model, Params, total
from popest_jax.register.report.tables import HIDDEN
from popest_jax.register.solvers.encoding import Encoded
from popest_jax.register.solvers.states import Moves, Posterior, over_classes, posterior
from popest_jax.register.solvers.stretches import Data
from popest_jax.register.solvers.tables import take, with_effects

MAX_LEVELS = 5000
# Breakdown 0 is everyone. `rank` sorts the levels.
KEYS = ["breakdown", "rank", "level", "time"]


def counted_moves(model: Model) -> tuple[Moves, ...]:
    """The moves that count towards each of `HIDDEN`."""
    present, abroad, dead = (
        [k for k, one in enumerate(model.states) if one == name] for name in ("present", "abroad", "dead")
    )
    ends = ((present + abroad, present), (present, abroad), (abroad, present), (abroad, dead))
    return tuple(tuple(itertools.product(*pair)) for pair in ends)


class Groups(NamedTuple):
    """The rows of the output, and the one that each step falls in under each breakdown."""

    index: pd.MultiIndex
    of_step: Int[np.ndarray, "step breakdown"]


class Places(NamedTuple):
    """The steps in doubt, each with its weight towards each hidden count."""

    slot: Int[ArrayLike, " doubtful"]
    person: Int[ArrayLike, " doubtful"]
    group: Int[ArrayLike, "doubtful breakdown"]
    weights: Float[ArrayLike, "doubtful hidden"]


def groups_of(steps: Steps, factors: Sequence[Factor]) -> Groups:
    """Each year for everyone, and for each level of each of these factors."""
    frames, columns = [], []
    for number, factor in enumerate([None, *factors]):
        if factor is None:
            values = pd.Categorical.from_codes(np.zeros(len(steps), np.int8), pd.Index([""]))
            ranks = np.zeros(1)
        else:
            values, ranks = _levels(factor, steps)
        codes, examples = distinct(len(steps), values.codes, steps.time)
        columns.append(codes + sum(map(len, frames)))
        level = values.codes[examples]
        keys = (number, ranks[level], values.categories[level], steps.time[examples])
        frames.append(pd.DataFrame(dict(zip(KEYS, keys, strict=True))))
    return Groups(pd.MultiIndex.from_frame(pd.concat(frames)), np.stack(columns, axis=1))


def _levels(factor: Factor, steps: Steps) -> tuple[pd.Categorical, np.ndarray]:
    values = factor.evaluate(steps.value)
    values = values if isinstance(values, pd.Categorical) else as_levels(values)
    if len(values.categories) > MAX_LEVELS or (values.codes < 0).any():
        raise InputError(
            f"--breakdown {factor.label} has an undefined value or more than {MAX_LEVELS:,} levels. "
            "Group its values, as in bands(age, [36, 61])."
        )
    is_number = not factor.cuts and not isinstance(steps.value(factor.variables[0]), pd.Categorical)
    return values, values.categories.astype(float).to_numpy() if is_number else np.arange(
        len(values.categories), dtype=float
    )


def _is_silent(kind: Int[np.ndarray, " step"]) -> Bool[np.ndarray, " step"]:
    """A change of state is an unrecorded flow only in a listed person's year without the matching event."""
    return among(kind, kinds.LISTED, kinds.STRUCK_OFF)


def _hidden_masks(encoded: Encoded) -> Float[np.ndarray, "doubtful hidden"]:
    silent = _is_silent(encoded.steps.events["kind"][encoded.packed.slot >= 0])
    return np.stack([np.ones_like(silent), silent, silent, silent], axis=1).astype(float)


def hidden_probabilities(encoded: Encoded, found: Posterior) -> Float[np.ndarray, "doubtful hidden"]:
    """The chance that each step in doubt counts towards each of `HIDDEN`."""
    chances = over_classes(encoded, found, found.moved, encoded.packed.slot >= 0)
    return chances.clip(0, 1) * _hidden_masks(encoded)


def tally(
    spec: Spec, model: Model, encoded: Encoded, groups: Groups, hidden: Float[np.ndarray, "doubtful hidden"]
) -> pd.DataFrame:
    """Counts by group, and for each hidden one its variance given the parameters."""
    steps, doubtful = encoded.steps, encoded.packed.slot >= 0
    kind = steps.events["kind"]
    in_stock_year = (steps.time == 0) & (spec.first_year == "stock")
    recorded = {
        "registered": is_listed(kind),
        "signs_of_life": among(kind, kinds.ARRIVED, kinds.RETURNED)
        | (is_listed(kind) & (steps.seen["pattern"] != 0)),
        "entries": steps.first & ((kind == kinds.ARRIVED) | ~in_stock_year),
        "recorded_exits": among(kind, kinds.EMIGRATED, kinds.GONE),
        "recorded_returns": kind == kinds.RETURNED,
        "recorded_deaths": among(kind, kinds.DIED, kinds.DEAD_ON_ARRIVAL),
        "struck_off": kind == kinds.STRUCK_OFF,
    }

    def by_group(rows: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return np.sum(
            [np.bincount(column[rows], weights, len(groups.index)) for column in groups.of_step.T], axis=0
        )

    columns = {name: by_group(rows) for name, rows in recorded.items()}
    before, after, silent = encoded.path.before, encoded.path.state, _is_silent(kind)
    for name, probability, moves in zip(HIDDEN, hidden.T, counted_moves(model), strict=True):
        counts = np.zeros((len(model.states),) * 2, bool)
        counts[tuple(np.transpose(moves))] = True
        sure = ~doubtful & (silent | (name == "present")) & counts[before, after]
        columns[name] = by_group(doubtful, probability) + by_group(sure)
        columns[f"{name}_variance"] = by_group(doubtful, probability * (1 - probability))
    return pd.DataFrame(columns, groups.index)


def sampling_chances(
    encoded: Encoded, groups: Groups, hidden: Float[np.ndarray, "doubtful hidden"], wanted: float
) -> Float[np.ndarray, " person"]:
    """How likely each person should be to join the sample on which counts are redone for each parameter draw.

    Only people in doubt move a count, so each group takes about `wanted`, in proportion to their doubt.
    A breakdown's groups take fewer, since most of their uncertainty is that of the states.
    """
    doubtful = encoded.packed.slot >= 0
    doubt, chances = (hidden * (1 - hidden)).sum(axis=1), np.zeros(len(encoded.steps))
    for breakdown, column in enumerate(groups.of_step[doubtful].T):
        share = doubt / np.maximum(np.bincount(column, doubt)[column], 1e-300)
        levels = groups.index.to_frame(index=False).query(f"breakdown == {breakdown}")["level"].nunique()
        fewer = np.clip(levels / 4, 5, 40) if breakdown else 1
        chances[doubtful] = np.maximum(chances[doubtful], share * wanted / fewer)
    by_person = np.maximum.reduceat(chances, np.flatnonzero(encoded.steps.first))
    return np.clip(by_person, min(1.0, 2 * wanted / len(by_person)), 1.0)


def places_of(
    encoded: Encoded, group: Int[np.ndarray, "step breakdown"], weights: Float[np.ndarray, " person"]
) -> Places:
    """The steps in doubt, given each step's groups and each person's weight."""
    steps, rows = encoded.steps, encoded.packed.slot >= 0
    masks = _hidden_masks(encoded) * weights[steps.person[rows], None]
    return Places(encoded.packed.slot[rows], steps.person[rows], group[rows], masks)


@jax.jit(static_argnums=0)
def hidden_counts(
    groups: int, params: Params, sample: tuple[Model, Data, Places]
) -> Float[Array, "group hidden"]:
    """The part of each hidden count that depends on the parameters, which the shrunk effects follow."""
    model, data, places = sample
    found = posterior(*with_effects(model, params), data, counted_moves(model))
    values = total(take(found.moved, places.slot) * take(found.classes, places.person)[:, None])
    blank = jnp.zeros((groups, len(HIDDEN)), values.dtype)
    return blank.at[places.group].add((values * places.weights)[:, None])
