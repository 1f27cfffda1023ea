"""The real yearly counts, with the uncertainty of the parameters and that of the hidden states."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.errors import EstimationError, first_few
from popest_jax.formulas.parsing import Factor
from popest_jax.inference.partitioned import at_points
from popest_jax.inference.spread import central_quantiles
from popest_jax.inference.wald import normal_quantile
from popest_jax.progress import progress
from popest_jax.register.data.panel import Panel
from popest_jax.register.fitting import expected, linkage, shrinkage, tallies
from popest_jax.register.fitting.decoding import Smoothed, smooth_everyone
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.job import Job
from popest_jax.register.models.parameters import Vector
from popest_jax.register.report.goodness import Row, goodness_table
from popest_jax.register.report.tables import HIDDEN
from popest_jax.register.solvers.encoding import design_of, encode
from popest_jax.register.solvers.packing import common_sizes, pad, room, stack
from popest_jax.register.solvers.partitions import Prepared

# People in doubt in each year on whom the counts are redone for every parameter draw.
_SAMPLED_IN_DOUBT = 1500
_DRAWS_PER_TASK = 64
# A large sample is worked out at fewer draws.
_DRAWN_STEPS, _FEWEST_DRAWS = 2**25, 192
_ROWS_AT_ONCE = 256
_SIDES = np.array([-1, 1])[:, None, None]
# Each parameter draw is paired with this many draws of the states, which cost next to nothing.
_STATE_DRAWS = 8


class Totals(NamedTuple):
    """At the estimate. `chances` are those of each person to be in the sample for the parameter draws."""

    log_likelihood: float
    goodness: pd.DataFrame
    tally: pd.DataFrame
    chances: Float[np.ndarray, " person"]
    cohorts: linkage.Cohorts


def totals(prepared: Prepared, params: Vector, job: Job, ids: pd.Index | None = None) -> Totals:
    """Smooth everyone at `params` and add up. With the `ids`, also write the file of --decode."""
    people = prepared.people
    assert isinstance(people, Panel)
    summarise = partial(
        _summary, job.outputs.breakdowns, expected.common_patterns(people), len(people.counts)
    )
    counted = tallies.counted_moves(prepared.structure.statement)
    value, parts = smooth_everyone(prepared, params, job, summarise, ids, counted)
    rows, tally, chances, cohorts = zip(*parts, strict=True)
    goodness = goodness_table([row for part in rows for row in part], people.times)
    return Totals(
        value,
        goodness,
        pd.concat(tally).groupby(tallies.KEYS).sum(),
        np.concatenate(chances),
        np.sum(cohorts, axis=0),
    )


def _summary(
    breakdowns: Sequence[Factor], patterns: np.ndarray, population: int, part: Smoothed
) -> tuple[list[Row], pd.DataFrame, np.ndarray, linkage.Cohorts]:
    encoded, wanted = part.encoded, _SAMPLED_IN_DOUBT * len(part.people.counts) / population
    groups = tallies.groups_of(encoded.steps, breakdowns)
    hidden = tallies.hidden_probabilities(encoded, part.posterior)
    tally = tallies.tally(part.people.spec, part.model, encoded, groups, hidden)
    return (
        list(expected.register_rows(part, patterns)),
        tally,
        tallies.sampling_chances(encoded, groups, hidden, wanted),
        linkage.cohorts(encoded, part.model, hidden[:, 0], len(part.people.times)),
    )


def _changes(
    prepared: Prepared, found: Totals, model: FittedModel, job: Job
) -> Float[np.ndarray, "point group hidden"]:
    """How each count changes along each flat direction and in each draw, from a weighted sample of people."""
    people, structure = prepared.people, prepared.structure
    chosen = np.flatnonzero(
        np.random.default_rng([job.options.seed, 6]).random(len(found.chances)) < found.chances
    )
    affordable = max(
        _FEWEST_DRAWS, _DRAWN_STEPS // int(people.lengths[chosen].sum() * len(structure.model.classes) ** 0.5)
    )
    kept = np.unique(np.linspace(0, len(model.draws) - 1, min(affordable, len(model.draws))).astype(int))
    points = shrinkage.drawn_points(dataclasses.replace(model, draws=model.draws[kept]), job.options.seed)
    pieces = []
    for some in np.array_split(chosen, -(-people.lengths[chosen].sum() // prepared.chunk_steps)):
        encoded = encode(people.take(some), structure.statement)
        groups = tallies.groups_of(encoded.steps, job.outputs.breakdowns)
        chunk = encoded.data(np.ones(len(some)), design_of(structure, encoded.scored))
        places = tallies.places_of(encoded, groups.of_step, 1 / found.chances[some])
        pieces.append((chunk, places, found.tally.index.get_indexer(groups.index)))
    sizes = common_sizes([chunk for chunk, _, _ in pieces])
    doubtful = room(max(np.size(places.slot) for _, places, _ in pieces))
    groups = room(max(len(rows) for _, _, rows in pieces))
    firsts = range(0, len(points), _DRAWS_PER_TASK)

    def tasks() -> Iterator[partial]:
        for chunk, places, _ in pieces:
            data, padded = stack([chunk], sizes), jax.tree.map(lambda leaf: pad(leaf, doubtful), places)
            for first in firsts:
                draws = points[first : first + _DRAWS_PER_TASK]
                yield partial(
                    at_points, tallies.hidden_counts, groups, draws, (structure.model, data, padded)
                )

    counts = np.zeros(
        (len(points), len(found.tally), len(HIDDEN)), np.float32 if len(found.tally) > 10_000 else float
    )
    places = [(rows, first) for _, _, rows in pieces for first in firsts]
    with progress("Counts", len(places)) as advance:
        for (rows, first), values in zip(places, job.workers.run(tasks()), strict=True):
            counts[first : first + _DRAWS_PER_TASK, rows] += values[:, : len(rows)]
            advance(1)
    return counts[1:] - counts[0]


def with_intervals(prepared: Prepared, found: Totals, model: FittedModel, job: Job) -> pd.DataFrame:
    """The tally, with limits for each hidden count. A count that the data cannot determine becomes NaN."""
    frame, level = found.tally.copy(), job.options.level
    centre = frame[list(HIDDEN)].to_numpy(float)
    in_doubt = frame[[f"{name}_variance" for name in HIDDEN]].to_numpy(float)
    reach, registered = np.full((2, *centre.shape), np.nan), frame[["registered"]].to_numpy(float)
    if len(model.flat) or len(model.draws):
        along_flat, drawn = model.split(_changes(prepared, found, model, job))
        if len(drawn):
            reach = _sampling_limits(drawn, np.sqrt(in_doubt), level, job.options.seed)
            shift = np.maximum(np.median(drawn, axis=0), -centre) if model.drawn_from == "posterior" else 0
            centre, reach = centre + shift, ((reach - shift) * _SIDES).clip(min=0)
        material = np.maximum(np.sqrt(in_doubt) / 2, 1e-3 * np.maximum(registered, 1))
        centre = np.where((np.abs(along_flat) > material).any(axis=0), np.nan, centre)
    reaches = {"": reach}
    if model.doubt is not None:
        ratios = model.doubt[np.minimum(frame.index.get_level_values("time"), len(model.doubt) - 1)]
        own = np.where(np.isnan(reach), np.nan, normal_quantile(level) * ratios * in_doubt)
        reaches = {"": np.hypot(reach, own), "_sampling": reach, "_model": own}
    for part, distances in reaches.items():
        limits = (centre + _SIDES * distances).clip(min=0)
        limits[1, :, :1] = np.minimum(limits[1, :, :1], registered)
        for place, name in enumerate(HIDDEN):
            frame[name], frame[f"{name}{part}_lower"], frame[f"{name}{part}_upper"] = (
                centre[:, place],
                *limits[:, :, place],
            )
    return frame.drop(columns=[f"{name}_variance" for name in HIDDEN])


def _sampling_limits(
    drawn: Float[np.ndarray, "draw group hidden"],
    noise: Float[np.ndarray, "group hidden"],
    level: float,
    seed: int,
) -> Float[np.ndarray, "2 group hidden"]:
    # One set of normal draws serves every count, and each comes with both signs.
    normal = np.random.default_rng([seed, 7]).standard_normal((_STATE_DRAWS // 2, len(drawn), 1, 1))
    blocks = (slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(noise), _ROWS_AT_ONCE))
    values = (
        np.vstack([drawn[:, rows] + one * noise[rows] for one in (*normal, *-normal)]) for rows in blocks
    )
    return np.hstack([central_quantiles(block, level) for block in values])


def undetermined(frame: pd.DataFrame, times: range) -> list[str]:
    """A note on the counts that have no estimate, or an error if those are most."""
    open_ = frame["present"].xs(0, level="breakdown").isna()
    years = first_few((times[time] for time in open_.index.get_level_values("time")[open_]), limit=12)
    if open_.mean() >= 0.5:
        raise EstimationError(
            f"The data cannot tell absence from silence, so the number present has no estimate in {years}. "
            "Add registers, years or recorded events, or simplify the formulas."
        )
    if open_.any():
        return [f"The data cannot determine the number present in {years}, so none is given."]
    others = frame[[*HIDDEN]].isna().to_numpy().any()
    return ["Flows and counts that the data cannot determine are left empty."] * bool(others)
