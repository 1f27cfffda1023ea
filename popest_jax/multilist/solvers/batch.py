"""Serves requests for fits: sorts them into batches, climbs those on all the cores, and judges the ends."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import gammaln

from popest_jax.inference.directions import DAMPED_NEWTON, FISHER_SCORING
from popest_jax.inference.maximize import Evaluation, Settings
from popest_jax.multilist.solvers import cost
from popest_jax.multilist.solvers.existence import Support
from popest_jax.multilist.solvers.fits import (
    FLOOR,
    Fits,
    PerCell,
    PerModel,
    PerParameter,
    Request,
    first_guesses,
    precisions,
    score_tests,
)
from popest_jax.multilist.solvers.poisson import NO_SET, Columns, Counts
from popest_jax.multilist.solvers.problem import Kernel, Masks, Problem
from popest_jax.multilist.solvers.queue import maximize_many
from popest_jax.runtime import core_count, platform, thread_map

# Past this standard error of log N, the likelihood is flat or still rising as N grows without end.
_LARGEST_ERROR = 10.0
# The same holds past this multiple of the square of the number seen. A single overlap gives a quarter.
_RUNAWAY = 100.0


class Batch(NamedTuple):
    """Requests of one kind. Each model gets `width` slots on the device."""

    width: int
    requests: list[Request]

    def gathered(self, part: Callable[[Request], np.ndarray]) -> np.ndarray:
        return np.concatenate([part(request) for request in self.requests])


class _Job(NamedTuple):
    start: Any
    columns: Columns
    counts: Counts
    free: Any
    lower: Any
    complete: Any
    ceiling: Any
    goal: Any


class _End(NamedTuple):
    params: Any
    value: Any
    converged: Any
    information: Any
    score: Any
    means: Any
    filled: Any


def _climb(kernel: Kernel, jobs: _Job, count: Array, lanes: int) -> _End:
    def objective(params: Array, job: _Job) -> Evaluation:
        found = kernel.evaluate(params, job.columns, job.counts, job.complete)
        means = jnp.where(kernel.possible, found.extra.means, 0.0)
        filled = None
        if job.counts.widest:
            filled = jnp.where(jnp.greater(job.counts.span, 0), found.extra.slope + means, job.counts.low)
        # With no slope, a fit that has run away ends here.
        gradient = found.gradient * (params[0] < job.ceiling)
        return found._replace(gradient=gradient, extra=(found.extra.expected, found.gradient, means, filled))

    def settings(job: _Job) -> Settings:
        direction = DAMPED_NEWTON if kernel.uses_hessian else FISHER_SCORING
        return Settings(direction, job.free, job.lower, goal=job.goal)

    ends = maximize_many(objective, settings, jobs.start, jobs, count, lanes)
    expected, *rest = ends.evaluation.extra
    information = ends.evaluation.information if expected is None else expected
    return _End(ends.params, ends.value, ends.converged, information, *rest)


def compiled(climb: Callable[..., Any]) -> Callable[..., Any]:
    """A function of `lanes`, compiled for the device in use."""
    return _compiled(climb, platform())


@functools.cache
def _compiled(climb: Callable[..., Any], device: str) -> Callable[..., Any]:
    # The arrays are small and the cores already busy. Higher levels unroll short loops, which are then not
    # vectorised: this one both compiles and runs faster.
    options = {"xla_backend_optimization_level": 1, "xla_cpu_multi_thread_eigen": False}
    return jax.jit(climb, static_argnames="lanes", compiler_options=options if device == "cpu" else None)


class _Slots:
    """Each model's own parameters come first, then its probes, then other terms and padding, held at zero."""

    def __init__(self, masks: Masks, probes: Masks, width: int) -> None:
        self._count, self._width = masks.shape[1], width
        rank = self._padded(np.int8(2) - masks - (masks | probes), 3)
        self._order = np.argsort(rank, axis=1, kind="stable")[:, :width]
        self._places = self._order + rank.shape[1] * np.arange(len(rank))[:, None]

    def _padded(self, values: np.ndarray, padding: Any) -> np.ndarray:
        extra = np.full((*values.shape[:-1], max(self._width - self._count, 0)), padding, values.dtype)
        return np.concatenate([values, extra], axis=-1)

    def pack(self, values: np.ndarray, padding: Any) -> np.ndarray:
        return self._padded(values, padding).take(self._order if values.ndim == 1 else self._places)

    def unpack(self, values: np.ndarray, absent: float) -> PerParameter:
        whole = np.full((len(values), max(self._count, self._width)), absent)
        whole.put(self._places, values)
        return whole[:, : self._count]


def _run(problem: Problem, width: int, jobs: _Job) -> _End:
    count, (lanes, capacity) = len(jobs.start), cost.batch_shape(problem, width)

    def to_capacity(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros((capacity - count, *values.shape[1:]), values.dtype)])

    ends = compiled(_climb)(problem.kernel, jax.tree.map(to_capacity, jobs), count, lanes)
    return jax.tree.map(lambda part: np.array(np.asarray(part)[:count]), ends)


def _log_factorials(counts: PerCell) -> PerModel:
    return gammaln(counts[:, counts.max(axis=0) > 1] + 1).sum(axis=1)


def fit_batch(batch: Batch) -> Fits:
    first, gathered = batch.requests[0], batch.gathered
    problem, masks = first.problem, gathered(lambda ask: ask.masks)
    slots = _Slots(masks, gathered(lambda ask: ask.masks if ask.probes is None else ask.probes), batch.width)
    low, span = (
        gathered(lambda ask: ask.tally.low[ask.tables]),
        gathered(lambda ask: ask.tally.span[ask.tables]),
    )
    complete = gathered(lambda ask: np.full(len(ask.masks), ask.tally.complete))
    held = gathered(lambda ask: ask.masks & False if ask.held is None else ask.held)
    goals = gathered(lambda ask: np.full(len(ask.masks), -np.inf) if ask.goals is None else ask.goals)

    support, constant = Support.of(problem, low), _log_factorials(low)
    exists, floored = support.have_estimates(masks, complete), masks & support.empty_terms()
    ceiling = np.log(_RUNAWAY * (10 + low.sum(axis=1) + span.sum(axis=1)) ** 2)
    jobs = _Job(
        slots.pack(np.where(floored, FLOOR, np.where(masks, gathered(lambda ask: ask.starts), 0.0)), 0.0),
        Columns(slots.pack(problem.sets, NO_SET), slots.pack(problem.targets, 0)),
        Counts(low, span, problem.widest),
        # A model without an estimate is not climbed: with nothing free, it ends at once.
        slots.pack(masks & ~floored & ~held & exists[:, None], False),
        slots.pack(problem.lower, -np.inf),
        complete,
        np.where(complete | problem.model.is_linear, np.inf, ceiling),
        goals + constant,
    )
    end = _run(problem, batch.width, jobs)
    end = end._replace(filled=low if end.filled is None else end.filled)
    observed = end.filled[:, 1:].sum(axis=1)
    size, is_useful = observed + end.means[:, 0], end.value >= jobs.goal
    converged, kept = end.converged & is_useful, exists & is_useful

    change, guess = np.full_like(end.params, np.nan), np.zeros_like(end.params)
    if (first.probes is not None or not problem.model.is_linear) and kept.any():
        params, score, information = end.params[kept], end.score[kept], end.information[kept]
        precision = precisions(information, jobs.free[kept] & (params > jobs.lower[kept]))
        change[kept] = score_tests(params, score, precision, slots.pack(masks, False)[kept])
        guess[kept] = first_guesses(score, information)
        if not problem.model.is_linear:
            # The level is log N in the chain, and the log of only the unseen share in the other model.
            share = 1.0 if problem.model.in_time else (end.means[:, 0] / np.maximum(size, 1e-300))[kept]
            is_fixed = (precision[:, 0] * _LARGEST_ERROR**2 > share**2) & (params[:, 0] < jobs.ceiling[kept])
            exists[kept] = complete[kept] | is_fixed
    params, value = slots.unpack(end.params, 0.0), end.value - constant
    n_parameters = (masks & (params > problem.lower + 1e-8)).sum(axis=1)
    deviance = np.where(exists & converged, -2 * value, np.inf)
    return Fits(
        mask=masks,
        params=params,
        log_likelihood=value,
        n_parameters=n_parameters,
        exists=exists,
        converged=converged,
        size=np.where(exists & converged, size, np.inf),
        observed=observed,
        aic=deviance + 2 * n_parameters,
        bic=deviance + np.log(np.fmax(observed, 1)) * n_parameters,
        means=end.means,
        filled=end.filled,
        change=slots.unpack(change, np.nan),
        guess=slots.unpack(guess, 0.0),
        information=end.information if first.detailed else np.zeros((len(masks), 0, 0)),
    )


def serve(requests: Sequence[Request]) -> list[Fits]:
    """Answer every request. Those that share a problem are fitted together."""
    kinds: dict[tuple[Problem, int, bool, bool], list[int]] = defaultdict(list)
    for position, request in enumerate(requests):
        is_scored = request.probes is not None
        wanted = request.masks if request.probes is None else request.masks | request.probes
        width = cost.width_for(request.problem, int(wanted.sum(axis=1).max()), is_scored)
        kinds[request.problem, width, is_scored, request.detailed].append(position)
    batches = {
        key: _batches(*key[:2], [requests[at] for at in positions]) for key, positions in kinds.items()
    }
    flat = [batch for group in batches.values() for batch in group]
    in_parallel = len(flat) > 1 and not any(cost.fills_memory(*key[:2]) for key in kinds)
    fitted = iter(list((thread_map if in_parallel else map)(fit_batch, flat)))
    answers: list[Any] = [None] * len(requests)
    for key, positions in kinds.items():
        fits, start = Fits.joined([next(fitted) for _ in batches[key]]), 0
        for position in positions:
            stop = start + len(requests[position].masks)
            answers[position], start = fits.take(slice(start, stop)), stop
    return answers


def _batches(problem: Problem, width: int, requests: list[Request]) -> list[Batch]:
    ends = np.cumsum([0, *(len(request.masks) for request in requests)])
    lanes, capacity = cost.batch_shape(problem, width)
    # As few batches as will do, but a like number for each core while each can fill its lanes.
    count = -(-ends[-1] // capacity)
    count = max(count, min(-(-count // core_count()) * core_count(), ends[-1] // lanes))

    def between(start: int, stop: int) -> Batch:
        within = range(np.searchsorted(ends, start, "right") - 1, np.searchsorted(ends, stop))
        return Batch(
            width, [requests[at].take(slice(max(start - ends[at], 0), stop - ends[at])) for at in within]
        )

    return [between(*edges) for edges in pairwise(np.linspace(0, ends[-1], count + 1).round().astype(int))]
