"""Patterns of lists as bits, and their subsets, level by level."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.errors import InputError

Patterns = Int[np.ndarray, " cell"]

# Stands for every pattern that a lattice leaves out.
REST = -1
# Latent classes take as many lists as a pattern has bits. The other models go through every subset.
MAX_LISTS = 60


class Lattice(NamedTuple):
    """Sets of lists, smallest first, that include every subset of each.

    `parents` gives the position of each set without each list, or the number of sets if it lacks that list.
    """

    states: Patterns
    parents: Int[np.ndarray, "cell list"]


class Fitted(NamedTuple):
    """The patterns that a table could show, with their observed and expected counts."""

    lists: tuple[str, ...]
    patterns: Patterns
    observed: Float[np.ndarray, " cell"]
    expected: Float[np.ndarray, " cell"]

    @property
    def totals(self) -> Float[np.ndarray, " list"]:
        """The number on each list."""
        return self.observed @ members(self.patterns.clip(0), len(self.lists))


def members(patterns: Patterns, n_lists: int) -> Bool[np.ndarray, "cell list"]:
    """Whether each pattern holds each list."""
    return (patterns[:, None] >> np.arange(n_lists)) & 1 == 1


def contains(patterns: Patterns, sets: Int[np.ndarray, " set"]) -> Bool[np.ndarray, "cell set"]:
    """Whether each pattern holds all the lists of each set."""
    return sets & ~patterns[:, None] == 0


def positions(among: Patterns, patterns: Int[np.ndarray, "*shape"]) -> Int[np.ndarray, "*shape"]:
    """Where each pattern is `among` others. One that is not there gets a neighbour's place."""
    order = np.argsort(among)
    return order[np.searchsorted(among, patterns, sorter=order).clip(max=len(order) - 1)]


def keep_lists(patterns: Patterns, places: Sequence[int]) -> Patterns:
    """Patterns over only the lists at these positions, renumbered."""
    return sum((((patterns >> old) & 1) << new for new, old in enumerate(places)), 0 * patterns)


def pattern_names(patterns: Patterns, lists: Sequence[str]) -> list[str]:
    """Each pattern as users read it, such as `A + C`."""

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
    places = np.zeros(1 << n_lists, int)
    places[states] = np.arange(len(states))
    return Lattice(states, np.where(members(states, n_lists), places[states[:, None] ^ singles], len(states)))


def levels(states: Patterns) -> list[slice]:
    """The runs of sets of one size."""
    edges = np.append(0, np.cumsum(np.bincount(np.bitwise_count(states)))).tolist()
    return list(map(slice, edges[:-1], edges[1:]))


def check_list_count(count: int, where: str) -> None:
    """Refuse too few lists, or too many."""
    if not 2 <= count <= MAX_LISTS:
        remedy = "Merge the smallest lists, or choose some with --list."
        if count < 2:
            remedy = "Give each list its own column of 1 and 0, or name the columns with --list."
        raise InputError(
            f"{where} has {count} list{'s' * (count != 1)}; 2 to {MAX_LISTS} are needed. {remedy}"
        )
