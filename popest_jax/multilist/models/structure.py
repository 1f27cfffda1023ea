"""Which steps and patterns the absorbing lists, orders and windows allow, and whether the data agree."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.errors import EstimationError, InputError, first_few
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.data.patterns import (
    Lattice,
    Patterns,
    contains,
    lattice,
    levels,
    members,
    pattern_names,
)
from popest_jax.multilist.models.specification import Specification


def prerequisites(model: Specification) -> Int[np.ndarray, " list"]:
    """For each list, the pattern of those that must be joined before it."""
    return np.array([model.bits([a for a, b in model.ordered if b == name]) for name in model.lists])


def allowed_steps(model: Specification, states: Patterns) -> Bool[np.ndarray, "cell list"]:
    """Whether someone in each state may join each list, windows aside."""
    is_free = states & model.bits(model.absorbing) == 0
    is_outside = ~members(states | model.bits(model.unused), len(model.lists))
    return is_free[:, None] & is_outside & contains(states, prerequisites(model))


def segments(model: Specification) -> tuple[Float[np.ndarray, " segment"], Bool[np.ndarray, "segment list"]]:
    """The lengths of the stretches between window edges, and the lists that are open in each."""
    edges = np.unique([0.0, 1.0, *(time for window in model.windows for time in window[1:])])
    limited = {window.name for window in model.windows}
    is_open = np.tile([name not in limited for name in model.lists], (len(edges) - 1, 1))
    for name, start, end in model.windows:
        is_open[(edges[:-1] >= start) & (edges[1:] <= end), model.lists.index(name)] = True
    return np.diff(edges), is_open


def reach(
    model: Specification, grid: Lattice
) -> tuple[Bool[np.ndarray, " cell"], Bool[np.ndarray, "state list"]]:
    """The cells that the chain can end in, and the steps that it can ever take."""
    allowed, lists = allowed_steps(model, grid.states), np.arange(len(model.lists))
    reached = grid.states == 0
    taken = np.zeros((len(reached) + 1, len(lists)), bool)  # The last row is that of no parent.
    for is_open in segments(model)[1]:
        moves = np.zeros_like(taken)
        for level in levels(grid.states):
            reached[level] |= moves[grid.parents[level], lists].any(axis=1)
            moves[level] = reached[level, None] & allowed[level] & is_open
        taken |= moves
    return reached, taken[:-1]


def possible_patterns(model: Specification) -> Bool[np.ndarray, " cell"]:
    """Whether anyone can have each pattern, from 0 to 2^k - 1."""
    patterns = np.arange(1 << len(model.lists))
    if model.in_time:
        grid = lattice(len(model.lists))
        return reach(model, grid)[0][np.argsort(grid.states)]
    possible = patterns & model.bits(model.unused) == 0
    for earlier, later in model.ordered:
        possible &= patterns & model.bits([earlier, later]) != model.bits([later])
    return possible


_BY_CHANCE = 10  # Two tiny lists among large ones can hold the same people by chance, if fewer than this.
NO_OVERLAP = (
    "There is no finite estimate of N: nobody is known to be on more than one list, and any larger "
    "population would explain that better. Check the record linkage, or add a list that overlaps."
)


def check_overlap(overlaps: Overlaps) -> None:
    """Refuse a table in which nobody is on two lists."""
    if not (np.bitwise_count(overlaps.patterns[overlaps.low > 0]) > 1).any():
        raise EstimationError(NO_OVERLAP)


def check_lists(overlaps: Overlaps, lists: Sequence[str]) -> None:
    """Refuse lists from which no model could estimate anything."""
    used = overlaps.without_empty_lists(lists)[0]
    if len(used) < 2:
        found = f"Only {used[0]!r} has anyone on it" if used else "Nobody is on any list"
        raise EstimationError(f"{found}. An estimate needs at least two lists that overlap.")
    on = dict(zip(lists, members(overlaps.patterns, len(lists)).T, strict=True))
    few = min(_BY_CHANCE, overlaps.low.sum() / 20)
    for first, second in combinations(used, 2):
        if (on[first] == on[second]).all() and overlaps.low @ on[first] >= few:
            raise InputError(
                f"The lists {first!r} and {second!r} hold exactly the same people, so they are one list "
                "twice. Remove one, or choose the lists with --list."
            )


def check_possible(overlaps: Overlaps, model: Specification, possible: Patterns) -> None:
    """Refuse a model that rules out a pattern that people have."""
    seen = overlaps.patterns[overlaps.low > 0]

    def blame(wrong: Bool[np.ndarray, " pattern"], problem: str, option: str) -> None:
        if wrong.any():
            shown = first_few(map(repr, pattern_names(seen[wrong][:5], model.lists)), int(wrong.sum()))
            raise InputError(f"People have the pattern {shown}, {problem}. Correct the data or {option}.")

    twice = np.bitwise_count(seen & model.bits(model.absorbing)) > 1
    blame(twice, "with two absorbing lists, yet nobody joins a list after one", "--absorbing")
    for earlier, later in model.ordered:
        early = seen & model.bits([earlier, later]) == model.bits([later])
        blame(early, f"yet nobody joins {later!r} without being on {earlier!r}", "--ordered")
    problem = "which the windows, with the absorbing and ordered lists, make impossible"
    blame(~np.isin(seen, possible), problem, "--window")
