"""Pack steps as the fast path reads them: terms for what is known, and distinct stretches in lanes."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from popest_jax.register.data.steps import StepInts, distinct, spans
from popest_jax.register.solvers.recursion import Lanes
from popest_jax.register.solvers.stretches import Data, Terms
from popest_jax.runtime import padded_size

UNKNOWN = -1
_SHORTEST_LANE = 16
_FEWEST_ROWS, _FEWEST_RECORDS = 32, 512
# From this size on a pass costs more than compiling it again, so padding is kept tighter.
_LARGE = 2**14


class Path(NamedTuple):
    """What is known of each step.

    Attributes:
        before, state: the states before and after it, or `UNKNOWN`.
        move, emission: its rows in the table of moves, and in that of emissions for the stretches.
        cells: its cell among the known moves, the usual emissions and the other known emissions, or -1.
    """

    before: StepInts
    state: StepInts
    move: StepInts
    emission: StepInts
    cells: tuple[StepInts, ...]


class Packed(NamedTuple):
    """`slot` is each step's place in the lanes, and -1 where the states before and after it are known."""

    terms: tuple[Terms, ...]
    lanes: Lanes
    slot: StepInts


def pack(person: StepInts, path: Path, longest: int) -> Packed:
    """Steps in order of person, of whom none has more than `longest`."""
    doubtful = np.flatnonzero((path.state == UNKNOWN) | (path.before == UNKNOWN))
    before, move, emission = (values[doubtful] for values in (path.before, path.move, path.emission))
    starts = np.flatnonzero(before != UNKNOWN)
    lengths = np.diff(starts, append=len(doubtful))
    stretch, examples = _distinct_sequences(
        distinct(len(before), before + 1, move, emission)[0], starts, lengths
    )
    lane_length = padded_size(longest, _SHORTEST_LANE)
    places, lane_count = _fill_lanes(lengths[examples], lane_length)
    lanes, filled = np.zeros((4, lane_count * lane_length), np.int32), spans(places, lengths[examples])
    lanes[0, filled] = np.repeat(1 + np.arange(len(examples)), lengths[examples])
    lanes[1:, filled] = np.stack([move, emission, before])[:, spans(starts[examples], lengths[examples])]
    slot = np.full(len(person), -1)
    slot[doubtful] = spans(places[stretch], lengths)
    terms = (*(_terms(person, cell) for cell in path.cells), _terms(person[doubtful[starts]], 1 + stretch))
    return Packed(terms, Lanes(*lanes.reshape(4, lane_count, lane_length)), slot)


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


def _fill_lanes(
    lengths: Int[np.ndarray, " stretch"], lane_length: int
) -> tuple[Int[np.ndarray, " stretch"], int]:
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


def _terms(person: StepInts, cell: StepInts) -> Terms:
    """One term for each run of steps that use the same cell. A cell of -1 stands for none."""
    person, cell = person[cell >= 0], cell[cell >= 0]
    new = np.ones(len(cell), bool)
    new[1:] = (person[1:] != person[:-1]) | (cell[1:] != cell[:-1])
    runs = np.flatnonzero(new)
    times = np.diff(runs, append=len(cell))
    return Terms(person[runs].astype(np.int32), cell[runs].astype(np.int32), times.astype(np.int16))


def room(size: int, smallest: int = 64, large: int = _LARGE) -> int:
    """The length to which an array is padded: by up to a half, or by an eighth if it is `large`."""
    if size <= max(large, smallest):
        return padded_size(size, smallest)
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step


def common_sizes(chunks: Sequence[Data]) -> Data:
    """The length to which each array is padded, so that one compiled program serves all these chunks."""
    sizes = jax.tree.map(lambda *leaves: max(map(len, leaves)), *chunks)
    longest = max(jax.tree.leaves(sizes))
    padded = partial(room, large=_FEWEST_RECORDS if longest > 2 * _LARGE else _LARGE)
    # Lists that are short beside the longest cost little, so they get a floor and seldom change the shape.
    floor = max(1024, padded_size(longest) // 64)
    found = jax.tree.map(
        lambda size, leaf: padded(size, floor if leaf.ndim == 1 else _FEWEST_ROWS), sizes, chunks[0]
    )
    # A record of the moves or of the doubtful emissions costs a whole table.
    moves, _, others = jax.tree.map(partial(padded, smallest=_FEWEST_RECORDS), sizes.records)
    return found._replace(records=(moves, found.records[1], others))


def pad(values: np.ndarray, size: int) -> np.ndarray:
    """The values, followed by zeros up to this length."""
    padded = np.zeros((size, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def stack(chunks: Sequence[Data], sizes: Data) -> Data:
    """Chunks padded to the `sizes`, along a new first axis."""
    return jax.tree.map(lambda size, *leaves: np.stack([pad(leaf, size) for leaf in leaves]), sizes, *chunks)
