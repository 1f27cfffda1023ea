"""Intervals for the real yearly counts: the uncertainty of the parameters, and that of the hidden states."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.formulas.parsing import Factor
from popest_jax.inference.spread import central_quantiles
from popest_jax.inference.workers import Workers
from popest_jax.progress import progress
from popest_jax.register.fitting import tallies
from popest_jax.register.fitting.decoding import Survey
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.tallies import HIDDEN
from popest_jax.register.solvers.encoding import encode, piece_of, with_design
from popest_jax.register.solvers.lanes import common_sizes, pad, room, stack
from popest_jax.register.solvers.partitions import Prepared, chunk_steps

_DRAWS_PER_TASK = 64
# Each parameter draw is paired with this many draws of the states, which cost next to nothing.
_STATE_DRAWS = 8


def _changes(
    prepared: Prepared,
    found: Survey,
    points: Float[np.ndarray, "point parameter"],
    breakdowns: Sequence[Factor],
    seed: int,
    workers: Workers,
) -> Float[np.ndarray, "point group hidden"]:
    """How each count differs at each point from its value at the first, from a weighted sample of people."""
    assert found.tally is not None and found.chances is not None
    people, structure = prepared.people, prepared.structure
    chosen = np.flatnonzero(np.random.default_rng([seed, 6]).random(len(found.chances)) < found.chances)
    pieces = []
    for some in np.array_split(chosen, -(-people.lengths[chosen].sum() // chunk_steps(people))):
        part = people.take(some)
        encoded = encode(part)
        groups = tallies.groups_of(encoded.steps, breakdowns)
        places = tallies.places_of(encoded, groups, 1 / found.chances[some])
        pieces.append(
            (
                with_design(piece_of(part, encoded), structure),
                places,
                found.tally.index.get_indexer(groups.index),
            )
        )
    sizes = common_sizes([chunk for chunk, _, _ in pieces])
    doubtful = room(max(len(places.slot) for _, places, _ in pieces))
    groups = room(max(len(rows) for _, _, rows in pieces))
    firsts = range(0, len(points), _DRAWS_PER_TASK)

    def tasks() -> Iterator[partial]:
        for chunk, places, _ in pieces:
            data, padded = stack([chunk], sizes), jax.tree.map(lambda leaf: pad(leaf, doubtful), places)
            for first in firsts:
                draws = np.resize(points[first : first + _DRAWS_PER_TASK], (_DRAWS_PER_TASK, points.shape[1]))
                yield partial(tallies.hidden_counts, structure.model, draws, data, padded, groups=groups)

    counts = np.zeros((len(firsts) * _DRAWS_PER_TASK, len(found.tally), len(HIDDEN)))
    places = [(rows, first) for _, _, rows in pieces for first in firsts]
    with progress("Counts", len(places)) as advance:
        for (rows, first), values in zip(places, workers.run(tasks()), strict=True):
            counts[first : first + _DRAWS_PER_TASK, rows] += values[:, : len(rows)]
            advance(1)
    return counts[1 : len(points)] - counts[0]


def with_intervals(
    prepared: Prepared,
    found: Survey,
    model: FittedModel,
    breakdowns: Sequence[Factor],
    level: float,
    seed: int,
    workers: Workers,
) -> pd.DataFrame:
    """The tally, with limits for each hidden count. A count that the data cannot determine becomes NaN."""
    assert found.tally is not None
    frame, points = found.tally.copy(), model.points()
    centre = frame[list(HIDDEN)].to_numpy(float)
    noise = np.sqrt(frame[[f"{name}_variance" for name in HIDDEN]].to_numpy(float))
    limits = np.full((2, *centre.shape), np.nan)
    if len(points) > 1:
        along_flat, drawn = model.split(_changes(prepared, found, points, breakdowns, seed, workers))
        if len(drawn):
            rng = np.random.default_rng([seed, 7])
            # One set of normal draws serves every count, and each comes with both signs.
            normal = np.kron([[1], [-1]], rng.standard_normal((_STATE_DRAWS // 2, len(drawn))))
            for row in range(len(centre)):
                values = drawn[:, row] + normal[..., None] * noise[row]
                limits[:, row] = centre[row] + central_quantiles(values.reshape(-1, len(HIDDEN)), level)
            if model.drawn_from == "posterior":
                centre = np.maximum(centre + np.median(drawn, axis=0), 0)
            limits = np.stack([np.minimum(limits[0], centre), np.maximum(limits[1], centre)]).clip(min=0)
            limits[1, :, 0] = np.minimum(limits[1, :, 0], frame["registered"])
        material = np.maximum(noise / 2, 1e-3 * np.maximum(frame[["registered"]].to_numpy(float), 1))
        undetermined = (np.abs(along_flat) > material).any(axis=0)
        centre, limits = np.where(undetermined, np.nan, centre), np.where(undetermined, np.nan, limits)
    for place, name in enumerate(HIDDEN):
        frame[name], frame[f"{name}_lower"], frame[f"{name}_upper"] = centre[:, place], *limits[:, :, place]
    return frame.drop(columns=[f"{name}_variance" for name in HIDDEN])
