"""The subsets of the lists, level by level, and which of them a model can reach."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.multilist.specification import Specification

Patterns = Int[np.ndarray, " cell"]

# Stands for every pattern that a lattice leaves out.
REST = -1


class Lattice(NamedTuple):
    """Sets of lists, smallest first, that include every subset of each.

    `parents` gives the position of each set without each list, or the number of sets if it lacks that list.
    """

    states: Patterns
    parents: Int[np.ndarray, "cell list"]


def members(patterns: Patterns, n_lists: int) -> Bool[np.ndarray, "cell list"]:
    return (patterns[:, None] >> np.arange(n_lists)) & 1 == 1


def contains(patterns: Patterns, sets: Int[np.ndarray, " set"]) -> Bool[np.ndarray, "cell set"]:
    return sets & ~patterns[:, None] == 0


def keep_lists(patterns: Patterns, positions: Sequence[int]) -> Patterns:
    """Patterns over only the lists at these positions, renumbered."""
    return sum((((patterns >> old) & 1) << new for new, old in enumerate(positions)), 0 * patterns)


def pattern_names(patterns: Patterns, lists: Sequence[str]) -> list[str]:
    def name(pattern: int) -> str:
        return " + ".join(label for bit, label in enumerate(lists) if pattern >> bit & 1)

    return ["(any other pattern)" if cell == REST else name(cell) for cell in patterns.tolist()]


def lattice(n_lists: int, patterns: Patterns | None = None) -> Lattice:
    """These patterns with all their subsets and each single list or, by default, every pattern."""
    singles = 1 << np.arange(n_lists)
    is_state = np.full(1 << n_lists, patterns is None)
    if patterns is not None:
        is_state[np.append(patterns, singles)] = True
        for single in singles:
            halves = is_state.reshape(-1, 2, single)
            halves[:, 0] |= halves[:, 1]
    states = np.flatnonzero(is_state)
    states = states[np.argsort(np.bitwise_count(states), kind="stable")]
    positions = np.zeros(1 << n_lists, int)
    positions[states] = np.arange(len(states))
    return Lattice(
        states, np.where(members(states, n_lists), positions[states[:, None] ^ singles], len(states))
    )


def levels(states: Patterns) -> list[slice]:
    """The runs of sets of one size."""
    edges = np.append(0, np.cumsum(np.bincount(np.bitwise_count(states)))).tolist()
    return list(map(slice, edges[:-1], edges[1:]))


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
