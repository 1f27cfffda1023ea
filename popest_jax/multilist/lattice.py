"""The subsets of the lists, level by level, and which of them a model can reach."""

import functools
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.multilist.specification import Specification

Patterns = Int[np.ndarray, " cell"]

# The pattern of the one cell that holds everyone deeper than a lattice goes.
REST = -1


class Level(NamedTuple):
    """The subsets of one size. Each has one parent in the level before for each list that it holds."""

    cells: slice
    parents: Int[np.ndarray, "cell parent"]
    joined: Int[np.ndarray, "cell parent"]


class Lattice(NamedTuple):
    """The subsets of at most `depth` lists, smallest first."""

    states: Patterns
    levels: tuple[Level, ...]
    is_cut: bool

    @property
    def patterns(self) -> Patterns:
        return np.append(self.states, REST) if self.is_cut else self.states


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

    return ["(on more lists than anyone seen)" if cell == REST else name(cell) for cell in patterns.tolist()]


@functools.lru_cache(16)
def lattice(n_lists: int, depth: int) -> Lattice:
    sizes = np.bitwise_count(np.arange(1 << n_lists))
    rows = [np.flatnonzero(sizes == size) for size in range(depth + 1)]
    levels = [Level(slice(0, 1), np.zeros((1, 0), int), np.zeros((1, 0), int))]
    for before, row in pairwise(rows):
        joined = np.nonzero(members(row, n_lists))[1].reshape(len(row), -1)
        start = levels[-1].cells.stop
        parents = np.searchsorted(before, row[:, None] ^ (1 << joined))
        levels.append(Level(slice(start, start + len(row)), parents, joined))
    return Lattice(np.concatenate(rows), tuple(levels), depth < n_lists)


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
    allowed = allowed_steps(model, grid.states)
    reached, taken = grid.states == 0, np.zeros_like(allowed)
    for is_open in segments(model)[1]:
        for before, level in pairwise(grid.levels):
            parents = before.cells.start + level.parents
            steps = reached[parents] & allowed[parents, level.joined] & is_open[level.joined]
            reached[level.cells] |= steps.any(axis=1)
        taken |= reached[:, None] & allowed & is_open
    return (np.append(reached, taken[grid.levels[-1].cells].any()) if grid.is_cut else reached), taken
