"""Steps that are written for one table, and run for thousands in lockstep.

A task is a generator: it yields a list of requests, is sent the list of their answers, and returns its
result. Tasks that run `together` have their requests served in one batch.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Int

from popest_jax.multilist.solvers.batching import Request, joined, width_for
from popest_jax.multilist.solvers.maximum_likelihood import FLOOR, Fits, Models, PerModel, PerParameter
from popest_jax.multilist.solvers.model_space import Masks, ModelSpace, Tally

Outcome = TypeVar("Outcome")
Task = Generator[list[Any], list[Any], Outcome]
# The table to which each model is fitted.
Tables = Int[np.ndarray, " model"]

# Each is the last class's log factor and log odds: a small easy class, an even split, a large hard class.
_CLASS_STARTS = ((1.5, -2.0), (1.0, 0.0), (2.5, -1.0), (-1.5, -1.5))
_SAME_LIKELIHOOD = 1e-5
# The range from which a chain's level, lists and terms start. Beyond it the gradient is too faint to return.
_START_RANGES = np.array([(-np.inf, np.inf), (-25, 1.5), (-6, 6)])


def run(task: Task[Outcome], serve: Callable[[list[Any]], list[Any]]) -> Outcome:
    """Take a task to its end. `serve` answers a list of requests, in order."""
    try:
        requests = next(task)
        while True:
            requests = task.send(serve(requests))
    except StopIteration as stop:
        return stop.value


def together(tasks: Iterable[Task[Outcome]], most: int | None = None) -> Task[list[Outcome]]:
    """Run tasks in step, `most` at a time, and return their results in order."""
    waiting = enumerate(tasks)
    outcomes: dict[int, Outcome] = {}
    running: list[tuple[int, Task[Outcome], Any]] = []
    while True:
        room = None if most is None else most - len(running)
        running += [(position, task, None) for position, task in islice(waiting, room)]
        if not running:
            return [outcomes[position] for position in range(len(outcomes))]
        requests, asked = [], []
        for position, task, answers in running:
            try:
                wanted = task.send(answers)
            except StopIteration as stop:
                outcomes[position] = stop.value
                continue
            asked.append((position, task, slice(len(requests), len(requests) + len(wanted))))
            requests += wanted
        served = (yield requests) if requests else []
        running = [(position, task, served[share]) for position, task, share in asked]


def _models(space: ModelSpace, tally: Tally, tables: Tables, masks: Masks, starts: PerParameter) -> Models:
    """A model for each of these tables, with nothing probed or held. One mask or start serves them all."""
    low, none = tally.low[tables], np.zeros((len(tables), len(space.sets)), bool)
    span = tally.span[tables] if space.widest else np.broadcast_to(0.0, low.shape)
    complete, goals = np.full(len(low), tally.complete), np.full(len(low), -np.inf)
    return Models(low, span, complete, masks | none, np.broadcast_to(starts, none.shape), none, none, goals)


def fit_models(
    space: ModelSpace,
    tally: Tally,
    masks: Masks,
    starts: PerParameter | None = None,
    tables: Tables | None = None,
    scored: bool = False,
    goals: PerModel | None = None,
) -> Task[Fits]:
    """Fit each model to its table, from its start or from independent lists. By default a table has one."""
    tables = np.arange(len(tally.low)) if tables is None else tables
    if starts is None:
        starts = space.starts(tally)[tables]
    elif space.model.in_time:
        starts = starts.clip(*_START_RANGES[np.minimum(space.orders, 2)].T)
    models = _models(space, tally, tables, masks, starts)
    if space.model.classes > 1:
        return (yield from _fit_mixtures(space, models, space.starts(tally)[tables], scored))
    return (yield [Request(space, models if goals is None else models._replace(goals=goals), scored)])[0]


def _fit_mixtures(space: ModelSpace, models: Models, cold: PerParameter, scored: bool) -> Task[Fits]:
    """A mixture has several peaks, and the best may lie where a class vanishes: start near each."""
    classes, count, tries = space.model.classes, len(cold), []
    for live in range(1, classes + 1):
        for factor, odds in _CLASS_STARTS if live > 1 else _CLASS_STARTS[:1]:
            start, held = cold.copy(), models.held.copy()
            start[:, 1:live] = factor * np.arange(1, live) / max(live - 1, 1)
            start[:, classes : classes + live - 1] = odds
            start[:, space.orders == 1] -= np.log1p(np.exp(factor + odds)) - np.log1p(np.exp(odds))
            held[:, live:classes] = held[:, classes + live - 1 : 2 * classes - 1] = True
            start[:, classes + live - 1 : 2 * classes - 1] = FLOOR
            tries.append(models._replace(starts=start, held=held))
    tries += [models] * bool(models.starts[:, 1:classes].any())
    (fits,) = yield [Request(space, joined(tries), scored)]
    values = np.nan_to_num(fits.log_likelihood, nan=-np.inf, neginf=-np.inf).reshape(len(tries), count)
    # Among equals, a settled fit comes first, and then the one with fewest classes.
    is_best = values >= values.max(axis=0) - _SAME_LIKELIHOOD
    chosen = np.argmax(is_best * (1 + fits.valid.reshape(values.shape)), axis=0)
    return fits.take(chosen * count + np.arange(count))


def evaluated(space: ModelSpace, tally: Tally, mask: Masks, params: PerParameter) -> Task[Fits]:
    """One model's cells and information at these parameters."""
    models = _models(space, tally, np.zeros(1, int), mask, params)
    return (yield [Request(space, models._replace(held=models.masks), is_detailed=True)])[0].take(0)


def add_scores(space: ModelSpace, tally: Tally, fits: Fits, tables: Tables) -> Task[None]:
    """Complete the scores of these tables' fits with every term that could be added to them."""
    missing = space.addable(fits.mask[tables]) & np.isnan(fits.change[tables])
    if not missing.any():
        return
    # The terms that do not fit beside the model's own in one evaluation are shared out among several.
    own, counts = fits.mask[tables].sum(axis=1), missing.sum(axis=1)
    room = width_for(space, int(own.max() + min(counts.max(), max(own.max() // 2, 6))), scored=True) - own
    shares, (owners, terms) = -(-counts // room), np.nonzero(missing)
    rows = (np.cumsum(shares) - shares)[owners] + (np.cumsum(missing, axis=1) - 1)[missing] // room[owners]
    each = np.repeat(tables, shares)
    models = _models(space, tally, each, fits.mask[each], fits.params[each])
    probes, held = models.probes.copy(), models.masks & space.is_heterogeneity & (space.model.classes > 1)
    probes[rows, terms] = True
    (found,) = yield [Request(space, models._replace(probes=probes, held=held), is_scored=True)]
    fits.change[tables[owners], terms] = found.change[rows, terms]
    fits.guess[tables[owners], terms] = found.guess[rows, terms]
