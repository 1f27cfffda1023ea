"""One pass over everyone at the estimate: counts, goodness of fit and, on request, each person's states."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.files import PathLike
from popest_jax.formulas.parsing import Factor
from popest_jax.inference.workers import Workers
from popest_jax.progress import progress
from popest_jax.register.data.histories import Histories
from popest_jax.register.data.panel import Panel, is_listed
from popest_jax.register.data.steps import UNKNOWN, People
from popest_jax.register.data.transitions import DEAD
from popest_jax.register.fitting import tallies
from popest_jax.register.models.parameters import Structure, Vector
from popest_jax.register.report import goodness
from popest_jax.register.solvers import states
from popest_jax.register.solvers.encoding import Encoded, encode, piece_of, with_design
from popest_jax.register.solvers.lanes import stack
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import Data
from popest_jax.tables import table_writer

# People in doubt in each year on whom the counts are redone for every parameter draw.
_SAMPLED_IN_DOUBT = 1500


class Part(NamedTuple):
    value: float
    goodness: list[goodness.Row]
    tally: pd.DataFrame | None
    chances: Float[np.ndarray, " person"] | None
    decoded: pd.DataFrame | None


class Survey(NamedTuple):
    """`tally` and `chances` are None for capture histories."""

    value: float
    goodness: pd.DataFrame
    tally: pd.DataFrame | None
    chances: Float[np.ndarray, " person"] | None


@dataclasses.dataclass(frozen=True)
class _Task:
    structure: Structure
    sizes: Data
    params: Vector
    breakdowns: Sequence[Factor]
    patterns: Int[np.ndarray, " pattern"]
    population: int
    decode: bool

    def __call__(self, people: People) -> Part:
        encoded, model = encode(people), self.structure.model
        chunk = with_design(piece_of(people, encoded), self.structure)
        data = stack([chunk], self.sizes)
        found, patterns = jax.device_get(states.posterior(model, self.params, data))
        pairs, tally, chances = states.doubtful_pairs(encoded, found), None, None
        if isinstance(people, Panel):
            groups = tallies.groups_of(encoded.steps, self.breakdowns)
            hidden = tallies.hidden_probabilities(encoded, pairs)
            tally = tallies.tally(people.spec, encoded, groups, hidden)
            wanted = _SAMPLED_IN_DOUBT * len(people.counts) / self.population
            chances = tallies.sampling_chances(encoded, groups, hidden, wanted)
            rows = goodness.register_rows(people, encoded, found, patterns[0], patterns[1], self.patterns)
        else:
            assert isinstance(people, Histories)
            rows = goodness.capture_rows(people, encoded, found)
        decoded = None
        if self.decode:
            best = jax.device_get(states.viterbi(model, self.params, data))
            decoded = _decoded(people, encoded, states.smoothed(encoded, pairs), found.classes, *best)
        return Part(float(found.value), list(rows), tally, chances, decoded)


def _decoded(
    people: People,
    encoded: Encoded,
    smoothed: np.ndarray,
    classes: np.ndarray,
    best: np.ndarray,
    paths: np.ndarray,
) -> pd.DataFrame:
    steps, path = encoded.steps, encoded.steps.state.copy()
    unsure = path == UNKNOWN
    path[unsure] = paths[encoded.layout.slot[unsure], best[steps.person[unsure]]]
    columns = {"id": steps.person, "time": steps.time + people.times[0]}
    if isinstance(people, Panel):
        # A death recorded while unlisted is no part of the likelihood, but it does settle the state.
        dead = steps.time >= people.death[steps.person]
        path[dead], smoothed[dead] = DEAD, np.eye(3)[DEAD]
        columns["listed"] = is_listed(steps.kind)
    columns |= {f"p_{name}": column for name, column in zip(people.states, smoothed.T, strict=True)}
    columns["state"] = path
    if people.spec.classes > 1:
        columns |= {
            f"p_class_{c + 1}": column[steps.person].astype(float) for c, column in enumerate(classes.T)
        }
    return pd.DataFrame(columns, copy=False)


def _write(
    append: Callable[[pd.DataFrame], None], people: People, ids: pd.Index, frame: pd.DataFrame
) -> None:
    frame = frame.assign(id=ids[frame["id"]], state=pd.Index(people.states)[frame["state"]])
    spec = people.spec
    names = {"id": spec.id or "id", "time": spec.time or ("year" if spec.is_register else "time")}
    append(frame.rename(columns={old: new for old, new in names.items() if new not in frame}))


def survey(
    prepared: Prepared,
    params: Vector,
    workers: Workers,
    breakdowns: Sequence[Factor] = (),
    decode: tuple[PathLike, pd.Index] | None = None,
) -> Survey:
    """`decode` is the file for each person's states, and the ids, which never leave this process."""
    people, members = prepared.people, prepared.members
    patterns = goodness.common_patterns(people) if isinstance(people, Panel) else np.zeros(0, int)
    task = _Task(
        prepared.structure, prepared.sizes, params, breakdowns, patterns, len(people.counts), bool(decode)
    )
    parts = []
    with (
        table_writer(decode[0]) if decode else nullcontext() as append,
        progress("States", len(members)) as advance,
    ):
        for some, part in zip(
            members, workers.run(partial(task, people.take(some)) for some in members), strict=True
        ):
            if decode and append and part.decoded is not None:
                _write(append, people, decode[1][some], part.decoded)
            parts.append(part._replace(decoded=None))
            advance(1)
    value = sum(part.value for part in parts)
    table = goodness.goodness_table([row for part in parts for row in part.goodness], people.times)
    if not isinstance(people, Panel):
        return Survey(value, table, None, None)
    tally = pd.concat([part.tally for part in parts]).groupby(tallies.KEYS).sum()
    return Survey(value, table, tally, np.concatenate([part.chances for part in parts]))
