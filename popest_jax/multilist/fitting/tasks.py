"""Procedures that are written for one data set and run for thousands at once.

A task is a generator: it yields a list of requests, is sent the list of their answers, and returns its
result. Tasks that run `together` have their requests served in one batch.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from popest_jax.multilist.solvers import cost
from popest_jax.multilist.solvers.fits import FLOOR, Fits, PerParameter, Request, Tables
from popest_jax.multilist.solvers.problem import Masks, Problem, Tally

Outcome = TypeVar("Outcome")
Task = Generator[list[Any], list[Any], Outcome]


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


# Each is the last class's log factor and log odds: a small easy class, an even split, a large hard class.
_CLASS_STARTS = ((1.5, -2.0), (1.0, 0.0), (2.5, -1.0), (-1.5, -1.5))
_SAME_LIKELIHOOD = 1e-5


def fit_models(
    problem: Problem,
    tally: Tally,
    masks: Masks,
    starts: PerParameter | None = None,
    tables: Tables | None = None,
    **wishes: Any,
) -> Task[Fits]:
    """Fit each model to its table, from its start or from independent lists.

    By default each table has one model; one mask or start serves them all. `wishes` complete the `Request`.
    """
    tables = np.arange(len(tally.low)) if tables is None else tables
    if starts is None:
        starts = problem.starts(tally)[tables]
    elif problem.model.in_time:
        starts = np.minimum(np.maximum(starts, problem.start_range[0]), problem.start_range[1])
    shape = len(tables), len(problem.sets)
    masks, starts = np.broadcast_to(masks, shape), np.broadcast_to(starts, shape)
    request = Request(problem, tally, tables, masks, starts, **wishes)
    if problem.model.classes > 1:
        return (yield from _fit_mixtures(request._replace(goals=None)))
    return (yield [request])[0]


def _fit_mixtures(request: Request) -> Task[Fits]:
    """A mixture has several peaks, and the best may lie where a class vanishes: start near each."""
    problem, classes, count = request.problem, request.problem.model.classes, len(request.tables)
    cold = problem.starts(request.tally)[request.tables]
    starts, holds = [], []
    for live in range(1, classes + 1):
        for factor, odds in _CLASS_STARTS if live > 1 else _CLASS_STARTS[:1]:
            start, held = cold.copy(), np.zeros_like(problem.required)
            start[:, 1:live] = factor * np.arange(1, live) / max(live - 1, 1)
            start[:, classes : classes + live - 1] = odds
            start[:, problem.orders == 1] -= np.log1p(np.exp(factor + odds)) - np.log1p(np.exp(odds))
            held[live:classes] = held[classes + live - 1 : 2 * classes - 1] = True
            start[:, classes + live - 1 : 2 * classes - 1] = FLOOR
            starts.append(start)
            holds.append(held)
    if (request.starts[:, 1:classes] != 0).any():
        starts.append(request.starts)
        holds.append(np.zeros_like(problem.required))
    tries = request.take(np.tile(np.arange(count), len(starts)))
    (fits,) = yield [tries._replace(starts=np.concatenate(starts), held=np.repeat(holds, count, axis=0))]
    values = np.nan_to_num(fits.log_likelihood, nan=-np.inf, neginf=-np.inf).reshape(len(starts), count)
    # Among equals, a settled fit comes first, and then the one with fewest classes.
    is_best = values >= values.max(axis=0) - _SAME_LIKELIHOOD
    chosen = np.argmax(is_best * (1 + fits.valid.reshape(values.shape)), axis=0)
    return fits.take(chosen * count + np.arange(count))


def add_scores(problem: Problem, tally: Tally, fits: Fits, tables: Tables) -> Task[None]:
    """Complete the scores of these tables' fits with every term that could be added to them."""
    masks = fits.mask[tables]
    missing = problem.addable(masks) & np.isnan(fits.change[tables])
    if not missing.any():
        return
    # The terms that do not fit beside the model's own in one evaluation are shared out among several.
    own, counts = masks.sum(axis=1), missing.sum(axis=1)
    room = cost.scoring_width(problem, int(own.max()), int(counts.max())) - own
    shares = -(-counts // room)
    owners, terms = np.nonzero(missing)
    rows = (np.cumsum(shares) - shares)[owners] + (np.cumsum(missing, axis=1) - 1)[missing] // room[owners]
    probes = np.zeros((shares.sum(), masks.shape[1]), bool)
    probes[rows, terms] = True
    each = np.repeat(tables, shares)
    masks = fits.mask[each]
    held = masks & problem.is_heterogeneity if problem.model.classes > 1 else None
    (found,) = yield [Request(problem, tally, each, masks, fits.params[each], probes, held)]
    fits.change[tables[owners], terms] = found.change[rows, terms]
    fits.guess[tables[owners], terms] = found.guess[rows, terms]
