"""Fits one batch of models: packs it for the device, climbs it, and judges the answers."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool
from scipy.special import gammaln

from popest_jax.inference.maximize import Evaluation, Settings
from popest_jax.inference.queue import maximize_many
from popest_jax.multilist import cost, scores
from popest_jax.multilist.columns import NO_SET, Columns
from popest_jax.multilist.existence import have_estimates, support_of
from popest_jax.multilist.fits import FLOOR, Fits, PerCell, PerModel, PerParameter
from popest_jax.multilist.poisson import Counts
from popest_jax.multilist.problem import Kernel, Masks, Problem, Tally

# Past this standard error of log N, the likelihood is flat or still rising as N grows without end.
_LARGEST_ERROR = 10.0
# The same holds past this multiple of the square of the number seen. A single overlap gives a quarter.
_RUNAWAY = 100.0


class Batch(NamedTuple):
    """One row per model. Each gets `width` slots on the device."""

    problem: Problem
    width: int
    scored: bool
    tallies: list[Tally]
    masks: Masks
    starts: PerParameter
    probes: Masks
    held: Masks


class _Job(NamedTuple):
    start: Any
    columns: Columns
    counts: Counts
    free: Any
    lower: Any
    complete: Any
    ceiling: Any


class _End(NamedTuple):
    params: Any
    value: Any
    converged: Any
    information: Any
    score: Any
    means: Any
    filled: Any


@functools.partial(jax.jit, static_argnames="lanes")
def _climb(kernel: Kernel, jobs: _Job, count: Array, lanes: int) -> _End:
    def objective(params: Array, job: _Job) -> Evaluation:
        scored = kernel.possible & (job.complete | (kernel.patterns != 0))
        found = kernel.evaluate(params, job.columns, job.counts, scored)
        filled = (found.extra.slope + found.extra.means) * scored if job.counts.widest else None
        extra = found.gradient, found.extra.means * kernel.possible, filled
        # With no slope, a fit that has run away ends here.
        return found._replace(gradient=found.gradient * (params[0] < job.ceiling), extra=extra)

    def settings(job: _Job) -> Settings:
        return Settings(free=job.free, lower=job.lower)

    ends = maximize_many(objective, settings, jobs.start, jobs, count, lanes)
    return _End(ends.params, ends.value, ends.converged, ends.evaluation.information, *ends.evaluation.extra)


class _Slots:
    """Each model's own parameters come first, then its probes, then other terms and padding, held at zero."""

    def __init__(self, batch: Batch) -> None:
        self._count, self._width = batch.masks.shape[1], batch.width
        rank = self._padded(2 - batch.masks - (batch.masks | batch.probes), 3)
        self._rows = np.arange(len(rank))[:, None]
        self._order = np.argsort(rank, axis=1, kind="stable")[:, : batch.width]

    def _padded(self, values: np.ndarray, padding: Any) -> np.ndarray:
        extra = np.full((*values.shape[:-1], max(self._width - self._count, 0)), padding, values.dtype)
        return np.concatenate([values, extra], axis=-1)

    def pack(self, values: np.ndarray, padding: Any) -> np.ndarray:
        values = self._padded(values, padding)
        return values[self._order] if values.ndim == 1 else values[self._rows, self._order]

    def unpack(self, values: np.ndarray | float, absent: float) -> PerParameter:
        whole = np.full((len(self._rows), max(self._count, self._width)), absent)
        whole[self._rows, self._order] = values
        return whole[:, : self._count]


def _jobs(batch: Batch, slots: _Slots) -> tuple[_Job, Bool[np.ndarray, " model"]]:
    """The jobs, and whether the cells that hold someone allow each an estimate."""
    problem, masks = batch.problem, batch.masks
    supports = [support_of(problem, tally) for tally in batch.tallies]
    complete = np.array([tally.complete for tally in batch.tallies])
    exists = complete | have_estimates(problem, supports, masks)
    floored = masks & np.array([support.empty for support in supports])
    low, span = (np.array([getattr(tally, part) for tally in batch.tallies]) for part in ("low", "span"))
    ceiling = np.log(_RUNAWAY * (10 + (low + span).sum(axis=1)) ** 2)
    jobs = _Job(
        slots.pack(np.where(floored, FLOOR, np.where(masks, batch.starts, 0.0)), 0.0),
        Columns(slots.pack(problem.sets, NO_SET), slots.pack(problem.targets, 0)),
        Counts(low, span, problem.widest),
        # A model without an estimate is not climbed: with nothing free, it ends at once.
        slots.pack(masks & ~floored & ~batch.held & exists[:, None], False),
        slots.pack(problem.lower, -np.inf),
        complete,
        np.where(complete | problem.model.is_linear, np.inf, ceiling),
    )
    return jobs, exists


def _run(batch: Batch, jobs: _Job) -> _End:
    count, (lanes, capacity) = len(batch.masks), cost.batch_shape(batch.problem, batch.width)

    def to_capacity(values: np.ndarray) -> np.ndarray:
        return np.concatenate([values, np.zeros((capacity - count, *values.shape[1:]), values.dtype)])

    ends = _climb(batch.problem.kernel, jax.tree.map(to_capacity, jobs), count, lanes)
    return jax.tree.map(lambda part: np.array(np.asarray(part)[:count]), ends)


def _log_factorials(counts: PerCell) -> PerModel:
    rows, cells = np.nonzero(counts > 1)
    return np.bincount(rows, gammaln(counts[rows, cells] + 1), len(counts))


def fit_batch(batch: Batch) -> Fits:
    problem, slots = batch.problem, _Slots(batch)
    jobs, exists = _jobs(batch, slots)
    end, low = _run(batch, jobs), np.asarray(jobs.counts.low)
    filled = low if end.filled is None else end.filled
    observed, change, guess = filled[:, 1:].sum(axis=1), np.nan, 0.0
    size = observed + end.means[:, 0]
    if batch.scored or not problem.model.is_linear:
        precision = scores.precisions(end.information, jobs.free & (end.params > jobs.lower))
        change = scores.foretold_changes(end.params, end.score, precision, slots.pack(batch.masks, False))
        guess = scores.first_guesses(end.score, end.information)
        if not problem.model.is_linear:
            # The level is log N in the chain, and the log of only the unseen share in the other model.
            share = 1.0 if problem.model.is_chain else end.means[:, 0] / np.maximum(size, 1e-300)
            is_fixed = (precision[:, 0] * _LARGEST_ERROR**2 > share**2) & (end.params[:, 0] < jobs.ceiling)
            exists &= jobs.complete | is_fixed
    params, value = slots.unpack(end.params, 0.0), end.value - _log_factorials(low)
    n_parameters = (batch.masks & (params > problem.lower + 1e-8)).sum(axis=1)
    deviance = np.where(exists & end.converged, -2 * value, np.inf)
    return Fits(
        mask=batch.masks,
        params=params,
        log_likelihood=value,
        n_parameters=n_parameters,
        exists=exists,
        converged=end.converged,
        size=np.where(exists & end.converged, size, np.inf),
        observed=observed,
        aic=deviance + 2 * n_parameters,
        bic=deviance + np.log(np.fmax(observed, 1)) * n_parameters,
        means=end.means,
        filled=filled,
        change=slots.unpack(change, np.nan),
        guess=slots.unpack(guess, 0.0),
        information=end.information,
    )
