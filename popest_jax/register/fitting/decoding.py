"""One pass over everyone at the estimate: what a pipeline adds up and, on request, each person's states."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
import pandas as pd

from popest_jax.errors import WriteError
from popest_jax.progress import progress
from popest_jax.register.data.steps import People
from popest_jax.register.fitting.job import Job
from popest_jax.register.models.base import Model
from popest_jax.register.models.parameters import Structure, Vector
from popest_jax.register.solvers import states
from popest_jax.register.solvers.encoding import Encoded, design_of, encode
from popest_jax.register.solvers.packing import UNKNOWN, stack
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import Data
from popest_jax.tables import table_writer

Summary = TypeVar("Summary")


class Smoothed(NamedTuple):
    """One partition, with what the model makes of it."""

    people: People
    encoded: Encoded
    model: Model
    params: Vector
    data: Data
    posterior: states.Posterior


class Pass(NamedTuple, Generic[Summary]):
    """The log-likelihood of everyone, and the summary of each partition."""

    log_likelihood: float
    summaries: list[Summary]


def smooth_everyone(
    prepared: Prepared,
    params: Vector,
    job: Job,
    summarise: Callable[[Smoothed], Summary],
    ids: pd.Index | None = None,
    counted: tuple[states.Moves, ...] = (),
) -> Pass[Summary]:
    """`summarise` runs on the workers. The `ids`, for --decode, never leave this process."""
    people, path = prepared.people, None if ids is None else job.outputs.decode
    task = partial(
        _partition, prepared.structure, prepared.sizes, params, counted, summarise, path is not None
    )
    parts = job.workers.run(partial(task, people.take(some)) for some in prepared.members)
    spec, total, summaries = people.spec, 0.0, []
    names = {"id": spec.id or "id", "time": spec.time or ("year" if spec.is_register else "time")}
    writer = table_writer(path, overwrite=job.outputs.overwrite, private=True) if path else nullcontext()
    try:
        with writer as append, progress("States", len(prepared.members)) as advance:
            for some, (value, summary, frame) in zip(prepared.members, parts, strict=True):
                if append and frame is not None and ids is not None:
                    state = frame["state"].cat
                    frame = frame.assign(
                        id=ids.take(some[frame["id"]]),
                        state=state.categories.take(np.asarray(state.codes)),
                    )
                    append(frame.rename(columns={old: new for old, new in names.items() if new not in frame}))
                total += value
                summaries.append(summary)
                advance(1)
    except WriteError as error:
        job.failed_writes.append(error)
        return smooth_everyone(prepared, params, job, summarise, None, counted)
    return Pass(total, summaries)


def _partition(
    structure: Structure,
    sizes: Data,
    params: Vector,
    counted: tuple[states.Moves, ...],
    summarise: Callable[[Smoothed], Summary],
    decode: bool,
    people: People,
) -> tuple[float, Summary, pd.DataFrame | None]:
    model = structure.model
    encoded = encode(people, model)
    data = stack([encoded.data(people.counts, design_of(structure, encoded.scored))], sizes)
    found = jax.device_get(states.posterior(model, params, data, counted))
    part = Smoothed(people, encoded, model, params, data, found)
    return float(found.value), summarise(part), _decoded(part) if decode else None


def _decoded(part: Smoothed) -> pd.DataFrame:
    people, encoded, model, params, data, found = part
    steps, state = encoded.steps, encoded.path.state
    (codes, names), (class_codes, class_names) = (
        pd.factorize(pd.Index(one)) for one in (model.states, model.classes)
    )
    merged = np.eye(len(names))[codes]
    smoothed, unsure = merged.T[:, state], np.flatnonzero(state == UNKNOWN)
    chances = states.over_classes(encoded, found, found.smoothed, unsure) @ merged
    smoothed[:, unsure] = chances.T / chances.sum(axis=1)
    columns = {f"p_{name}": column for name, column in zip(names, smoothed, strict=True)}
    path = codes[states.most_likely_path(encoded, model, params, data)]
    columns["state"] = pd.Categorical.from_codes(path, names, validate=False)
    if len(class_names) > 1:
        by_person = (np.asarray(found.classes, float) @ np.eye(len(class_names))[class_codes]).T
        columns |= {
            f"p_{name.replace(' ', '_')}": one[steps.person]
            for name, one in zip(class_names, by_person, strict=True)
        }
    keys = {"id": steps.person, "time": steps.time + people.times[0]}
    return pd.DataFrame({**keys, **people.decoded(steps, columns)}, copy=False)
