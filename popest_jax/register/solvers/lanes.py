"""Lay steps out as the engine reads them: terms for what is known, and distinct stretches in lanes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from popest_jax.register.data.steps import UNKNOWN, Cells, Profiles, StepInts, Steps, distinct, spans
from popest_jax.register.solvers.recursion import Lanes
from popest_jax.register.solvers.stretches import CERTAIN, IMPOSSIBLE, Data, Symbols, Terms
from popest_jax.runtime import padded_size

_SHORTEST_LANE = 16
_FEWEST_ROWS = 32
# From this size on a pass costs more than compiling it again, so padding is kept tighter.
_LARGE = 2**14


class Layout(NamedTuple):
    """`slot` is each step's place in the lanes, and -1 where the states before and after it are known."""

    moves: Terms
    shows: Terms
    stretches: Terms
    lanes: Lanes
    symbols: Symbols
    slot: StepInts


def move_cells(
    cells: Cells, offsets: Int[np.ndarray, "row *cell"], profile: Int[np.ndarray, " row"]
) -> np.ndarray:
    """Turn entries of `cells.move` into cells of the table of moves."""
    first = 2 + cells.moves_per_profile * profile.reshape(-1, *[1] * (offsets.ndim - 1))
    return np.where(offsets < 0, -1 - offsets, first + offsets)


def known_cells(steps: Steps, cells: Cells, moving: Profiles) -> tuple[StepInts, StepInts]:
    """The cell of each move between known states, and of what each known state shows; elsewhere `CERTAIN`."""
    before, known = steps.before, steps.state != UNKNOWN
    move = move_cells(cells, cells.move[steps.kind, before, steps.state], moving.of_step)
    show = cells.show[np.arange(len(steps)), steps.state]
    return np.where(known & (before != UNKNOWN), move, CERTAIN), np.where(known, show, CERTAIN)


def lay_out(steps: Steps, cells: Cells, moving: Profiles, longest: int) -> Layout:
    before = steps.before
    doubtful = np.flatnonzero((steps.state == UNKNOWN) | (before == UNKNOWN))
    before, state, kind, profile = (
        values[doubtful] for values in (before, steps.state, steps.kind, moving.of_step)
    )
    # The pattern that ends a stretch is a term of its own. Without it, far more stretches are alike.
    ending = np.where(np.arange(cells.show.shape[1]) == state[:, None], CERTAIN, IMPOSSIBLE)
    show = np.where(state[:, None] == UNKNOWN, cells.show[doubtful], ending)
    symbol, typical = distinct(len(doubtful), before + 1, kind, profile, *(show - show.min(initial=0)).T)
    move = move_cells(cells, cells.move[kind[typical]], profile[typical])
    opening = np.flatnonzero(before[typical] != UNKNOWN)
    move[opening, 0] = move[opening, before[typical][opening]]
    symbols = Symbols(move.astype(np.int32), show[typical].astype(np.int32))  # pyright: ignore[reportArgumentType]

    starts = np.flatnonzero(before != UNKNOWN)
    lengths = np.diff(starts, append=len(doubtful))
    stretch, examples = _distinct_sequences(symbol, starts, lengths)
    lane_length = padded_size(longest, _SHORTEST_LANE)
    places, lane_count = _pack(lengths[examples], lane_length)
    lanes, filled = np.zeros((2, lane_count * lane_length), np.int32), spans(places, lengths[examples])
    lanes[0, filled] = np.repeat(1 + np.arange(len(examples)), lengths[examples])
    lanes[1, filled] = symbol[spans(starts[examples], lengths[examples])]
    slot = np.full(len(steps), -1)
    slot[doubtful] = spans(places[stretch], lengths)
    moves, shows = (_terms(steps.person, cell, cell != CERTAIN) for cell in known_cells(steps, cells, moving))
    stretches = _terms(steps.person[doubtful[starts]], 1 + stretch, np.ones(len(starts), bool))
    packed: Any = lanes.reshape(2, lane_count, lane_length)
    return Layout(moves, shows, stretches, Lanes(*packed), symbols, slot)


def _distinct_sequences(
    symbols: StepInts, starts: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like `distinct`, for sequences: those of one length share a code while their prefixes do."""
    prefix = np.zeros(len(starts), np.int64)
    active = np.arange(len(starts))
    for offset in range(lengths.max(initial=0)):
        active = active[lengths[active] > offset]
        prefix[active] = distinct(len(active), prefix[active], symbols[starts[active] + offset])[0]
    return distinct(len(starts), lengths, prefix)


def _pack(lengths: Int[np.ndarray, " stretch"], lane_length: int) -> tuple[Int[np.ndarray, " stretch"], int]:
    """Each stretch's first slot, and the number of lanes. A lane takes the longest that still fit."""
    waiting = {int(length): np.flatnonzero(lengths == length) for length in np.unique(lengths)[::-1]}
    places, lanes = np.zeros(len(lengths), np.int64), 0
    while waiting:
        used, recipe = 0, {}
        for length, members in waiting.items():
            if times := min(len(members), (lane_length - used) // length):
                recipe[length] = used + length * np.arange(times)
                used += times * length
        repeats = min(len(waiting[length]) // len(offsets) for length, offsets in recipe.items())
        for length, offsets in recipe.items():
            slots = ((lanes + np.arange(repeats))[:, None] * lane_length + offsets).ravel()
            places[waiting[length][: len(slots)]] = slots
            waiting[length] = waiting[length][len(slots) :]
        waiting = {length: members for length, members in waiting.items() if len(members)}
        lanes += repeats
    return places, lanes


def _terms(person: np.ndarray, cell: np.ndarray, wanted: Bool[np.ndarray, " step"]) -> Terms:
    """One term for each run of steps that use the same cell."""
    person, cell = person[wanted], cell[wanted]
    new = np.ones(len(cell), bool)
    new[1:] = (person[1:] != person[:-1]) | (cell[1:] != cell[:-1])
    runs = np.flatnonzero(new)
    times = np.diff(runs, append=len(cell))
    return Terms(person[runs].astype(np.int32), cell[runs].astype(np.int32), times.astype(np.int16))  # pyright: ignore


def room(size: int, smallest: int = 64) -> int:
    if size <= _LARGE:
        return padded_size(size, smallest)
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step


def common_sizes(chunks: Sequence[Data]) -> Data:
    """The length to which each array is padded, so that one compiled program serves all these chunks."""
    sizes = jax.tree.map(lambda *leaves: max(map(len, leaves)), *chunks)
    # Lists that are short beside the longest cost little, so they get a floor and seldom change the shape.
    floor = max(128, padded_size(max(jax.tree.leaves(sizes))) // 64)
    return jax.tree.map(
        lambda size, leaf: room(size, floor if leaf.ndim == 1 else _FEWEST_ROWS), sizes, chunks[0]
    )


def pad(values: np.ndarray, size: int) -> np.ndarray:
    padded = np.zeros((size, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def stack(chunks: Sequence[Data], sizes: Data) -> Data:
    return jax.tree.map(lambda size, *leaves: np.stack([pad(leaf, size) for leaf in leaves]), sizes, *chunks)
