"""Many fits at once: on the cores, on a cluster, or on an accelerator as one program under `vmap`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.epidemic.fitting import outlook, posterior
from popest_jax.epidemic.fitting.estimation import Batched, Job, prepare
from popest_jax.epidemic.fitting.outlook import Followed
from popest_jax.epidemic.fitting.posterior import REPEATS, Problem, Randomness
from popest_jax.epidemic.solvers import filtering, smoothing, state_space
from popest_jax.epidemic.solvers.filtering import Course
from popest_jax.epidemic.solvers.importance import BATCH
from popest_jax.errors import PopestError
from popest_jax.inference.groups import attempted, run_groups
from popest_jax.runtime import batch_size

Output = TypeVar("Output")
Jobs = Mapping[str, Job | PopestError]
Scheduler = str | Executor | None

_LEAST_FOR_ACCELERATOR = 64
_LARGEST_BATCH = 256
_LONGEST_FORECAST = 128


class Posed(NamedTuple):
    """One fit as arrays: its posterior, and the intervals of its forecast."""

    problem: Problem
    future: Course


def run_jobs(
    function: Callable[[Job], Output], jobs: Jobs, label: str, scheduler: Scheduler = None
) -> dict[str, Output | PopestError]:
    """Each job's output or error. An accelerator does their filtering, if they are enough to fill it."""
    ready = {name: job for name, job in jobs.items() if isinstance(job, Job)}
    # One series of each padded length goes first, alone, or every thread would compile the same programs.
    first = {max((len(job.series.counts) - 1).bit_length(), 6): name for name, job in ready.items()}.values()
    for name in first:
        ready[name] = ready[name]._replace(options=dataclasses.replace(ready[name].options, leading=True))
    accelerator = next((job.options.accelerator for job in ready.values()), None)
    if scheduler is not None or accelerator is None or len(ready) < _LEAST_FOR_ACCELERATOR:
        return run_groups(function, {**jobs, **ready}, label=label, first=list(first), scheduler=scheduler)
    outputs, names = {name: job for name, job in jobs.items() if isinstance(job, PopestError)}, list(ready)
    for start in range(0, len(names), _LARGEST_BATCH):  # In turns, since each fit's draws take megabytes.
        some = {name: ready[name] for name in names[start : start + _LARGEST_BATCH]}
        with jax.default_device(accelerator):
            some |= {name: some[name]._replace(batched=found) for name, found in _batched(some).items()}
        outputs |= run_groups(function, some, label=label, first=[name for name in first if name in some])
    return {name: outputs[name] for name in jobs}


def pose(job: Job) -> Posed | None:
    """None for a job that the batched program cannot serve."""
    parameters, reporting, edges = prepare(job, job.options.models[0])
    if not parameters.by_filter or len(job.options.models) > 1 or len(edges) > _LONGEST_FORECAST:
        return None
    future = reporting.future(edges)
    track = jax.tree.map(lambda column: column[: max(len(edges) - 1, 1)], future.track)
    return Posed(posterior.pose(parameters, reporting, job.options), future._replace(track=track))


def arguments(posed: Sequence[Posed], job: Job) -> tuple[Posed, Randomness, np.ndarray]:
    """For `fit_batch`: fits of one shape, stacked, and the randomness that each would have had alone."""
    randomness, streams = posterior.randomness(posed[0].problem, job.options), posed[0].future.track.counts
    shape = (len(randomness.places) // BATCH * REPEATS, *streams.shape, 3, BATCH)
    shocks = outlook.forecast_generator(job.options.seed).standard_normal(shape)
    return jax.tree.map(lambda *parts: np.stack(parts), *posed), randomness, shocks


@jax.jit
def fit_batch(
    stacked: Posed, randomness: Randomness, shocks: Float[Array, "batch interval stream 3 draw"]
) -> Batched:
    """Sample, resample, filter, forecast and smooth each series, with no return to the host."""

    def one(posed: Posed) -> Batched:
        (system, course), future = (posed.problem.system, posed.problem.course), posed.future
        draws = posterior.resample(posterior.sample(posed.problem, randomness), randomness, jnp)
        values = posterior.values_at(posed.problem, draws.normals, jnp)
        batches, still = jax.tree.map(_split, values), jnp.zeros((*course.track.counts.shape, 3, BATCH))
        beliefs, predictions = jax.lax.map(
            lambda p: filtering.follow(system, p, course, state_space.first_belief(system, p), still, False),
            batches,
        )
        starts = jax.tree.map(lambda part: jnp.concatenate([part] * REPEATS), (batches, beliefs))
        ahead = jax.lax.map(
            lambda part: filtering.follow(system, part[0], future, *part[1:], True), (*starts, shocks)
        )
        return Batched(
            draws,
            Followed(values, *jax.tree.map(_joined, (beliefs, predictions))),
            Followed(*jax.tree.map(_joined, (starts[0], *ahead))),
            smoothing.smooth(system, outlook.smoothing_batch(system, values), course)[:2],
        )

    return jax.vmap(one)(stacked)


def _split(values: Array) -> Array:
    return values.reshape(-1, BATCH)


def _joined(batches: Array) -> Array:
    return jnp.moveaxis(batches, 0, -2).reshape(*batches.shape[1:-1], -1)


def _batched(jobs: Mapping[str, Job]) -> dict[str, Batched]:
    kinds: dict[object, dict[str, Posed]] = {}
    for name, job in jobs.items():
        if isinstance(posed := attempted(pose, job), Posed):
            leaves, structure = jax.tree.flatten(posed)
            kinds.setdefault((structure, *map(np.shape, leaves)), {})[name] = posed
    found = {}
    for members in kinds.values():
        names, (problem, _) = list(members), next(iter(members.values()))
        # The smoother's transitions, and the predictions of the past.
        numbers = len(problem.course.track.lengths) * (len(problem.system.rows) ** 2 + 40) * BATCH
        size = batch_size(16 * numbers, len(names))
        for start in range(0, len(names), size):
            chosen = np.resize(names[start : start + size], size)  # Repeats fill the last batch.
            given = arguments([members[name] for name in chosen], jobs[names[0]])
            batch = jax.device_get(fit_batch(*given))
            for place, name in enumerate(map(str, chosen)):
                one, posed = jax.tree.map(partial(np.take, indices=place, axis=0), batch), members[name]
                past, future = one.past.until(posed.problem.course), one.future.until(posed.future)
                if not one.draws.fall_short(given[1]):  # Such a series is tried again alone.
                    found[name] = one._replace(past=past, future=future)
    return found
