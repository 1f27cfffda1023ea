"""Stepwise searches for a model. Each takes all its tables through their steps side by side."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import pdtr, pdtrc

from popest_jax.multilist.data.patterns import contains
from popest_jax.multilist.fitting.selection import TIE, Selection, Step, best_of, starting
from popest_jax.multilist.fitting.tasks import Task, add_scores, fit_models
from popest_jax.multilist.solvers.fits import FLOOR, Fits, PerModel, Tables, poisson_deviance
from popest_jax.multilist.solvers.problem import Problem, Tally

Moves = Int[np.ndarray, " model"]
PerTerm = Float[np.ndarray, "table parameter"]

THRESHOLD = 0.02

_MOST_PROMISING = 3
_MOST_DOUBTFUL = 6
# A term on its way to infinity is near 23 when its fit ends. No finite one has an odds ratio of 160,000.
_RUNAWAY_TERM = 12.0


class _Offers(NamedTuple):
    """The turn in which each term is to be added or dropped (infinite for never), and its starting value."""

    turns: PerTerm
    guesses: PerTerm
    tails: PerTerm | None = None


def toggled(
    found: Selection,
    tally: Tally,
    tables: Tables,
    terms: Moves,
    guesses: PerTerm,
    scored: bool = False,
    goals: PerModel | None = None,
) -> Task[Fits]:
    """Fit the models that differ from their table's chosen one in one term each."""
    is_moved = terms[:, None] == np.arange(len(found.problem.sets))
    masks = found.fits.mask[tables] ^ is_moved
    starts = np.where(is_moved, guesses[tables], found.fits.params[tables])
    probes = masks if scored else None
    return fit_models(found.problem, tally, masks, starts, tables, probes=probes, goals=goals)


def _goals(found: Selection, tables: Tables, terms: Moves) -> PerModel | None:
    """The log-likelihood that each move must reach. A single table's models are shown, so all are fitted."""
    if found.is_single or found.problem.widest or found.problem.model.heterogeneity == "chao":
        return None  # In the last two cases the penalty is not known ahead.
    fits = found.fits
    signs = np.where(fits.mask[tables, terms], -1, 1)
    return fits.log_likelihood[tables] + signs * fits.penalty(found.criterion)[tables] / 2


def _has_finite_terms(problem: Problem, fits: Fits) -> Bool[np.ndarray, " model"]:
    """SparseMSE's condition. It fails, though N has an estimate, when all of one list are on another."""
    is_runaway = (np.abs(fits.params) > _RUNAWAY_TERM) & (fits.params != FLOOR)
    return ~(is_runaway & ~problem.required).any(axis=1)


def _descend(
    found: Selection,
    tally: Tally,
    offer: Callable[[Fits], _Offers],
    scored: bool = False,
    by_criterion: bool = True,
) -> Task[Selection]:
    """Make the best move of the first turn that holds a good one, until none does.

    A good move improves the criterion or, without `by_criterion`, merely has an estimate.
    """
    fits = found.fits
    turns, guesses, tails = np.full(fits.mask.shape, np.inf), np.zeros(fits.mask.shape), None
    moved = np.flatnonzero(fits.valid)
    while True:
        if len(moved):
            if scored:
                yield from add_scores(found.problem, tally, fits, moved)
            turns[moved], guesses[moved], tails = offer(fits.take(moved))
        tables, terms = np.nonzero((turns == turns.min(axis=1, keepdims=True)) & (turns < np.inf))
        if not len(tables):
            return found
        turns[tables, terms] = np.inf
        goals = _goals(found, tables, terms) if by_criterion else None
        tried = yield from toggled(found, tally, tables, terms, guesses, scored, goals)
        values = found.judge(tried, tables).criterion
        best = best_of(values, tables)
        if by_criterion:
            best = best[values[best] < fits.criterion(found.criterion)[tables[best]] - TIE]
        else:
            best = best[(values[best] < np.inf) & _has_finite_terms(found.problem, tried)[best]]
        moved = tables[best]
        fits.put(moved, tried.take(best))
        for row in best.tolist() if found.is_single else ():
            tail = np.nan if tails is None else float(tails[0, terms[row]])
            found.steps.append(Step(int(terms[row]), tried.take(row), tail))


def _ranks(*keys: PerTerm) -> Int[np.ndarray, "table parameter"]:
    """Each term's place by the keys, the last first. Keys that differ only by rounding errors are equal."""
    return np.lexsort([key.astype(np.float32) for key in keys]).argsort(axis=1)


def stepwise(problem: Problem, tally: Tally, criterion: str, direction: str) -> Task[Selection]:
    """`forward`, `backward` or `both`, fitting every candidate at every step."""
    found = yield from starting(problem, tally, criterion)
    if direction == "backward":
        yield from _move_to_largest_model(found, tally)

    def offer(fits: Fits) -> _Offers:
        adds = problem.addable(fits.mask) & (direction != "backward")
        moves = adds | problem.droppable(fits.mask) & (direction != "forward")
        return _Offers(np.where(moves, 0, np.inf), fits.guess)

    return (yield from _descend(found, tally, offer))


def _move_to_largest_model(found: Selection, tally: Tally) -> Task[None]:
    """Where a backward search starts: with every term or, if that has no estimate, as many as leave one."""
    problem, tables = found.problem, np.flatnonzero(found.fits.valid)
    masks = np.tile(problem.independent(np.ones_like(problem.required)), (len(tables), 1))
    cells = np.flatnonzero(tally.low.any(axis=0))
    people = tally.low[:, cells] @ contains(problem.patterns[cells], problem.sets)
    terms = np.zeros_like(tables)
    while len(tables):
        fits = yield from fit_models(problem, tally, masks, tables=tables)
        values = found.judge(fits, tables).criterion
        best = best_of(values, tables)
        settled = best[values[best] < np.inf]
        found.fits.put(tables[settled], fits.take(settled))
        # The term that fewest people have is the likeliest cause, and the first to go.
        going = best_of(people[tables, terms], tables)[values[best] == np.inf]
        rows, terms = np.nonzero(problem.droppable(masks[going]))
        tables = tables[going][rows]
        masks = masks[going][rows] ^ (terms[:, None] == np.arange(len(problem.sets)))
    found.restart()


def accelerated(problem: Problem, tally: Tally, criterion: str) -> Task[Selection]:
    """Fit only the terms with the best scores, and try the weakest terms' removal before stopping."""

    def offer(fits: Fits) -> _Offers:
        penalty = fits.penalty(criterion)[:, None]
        gains = np.where(problem.addable(fits.mask), fits.change, 0.0)
        is_first = gains > np.maximum(0.85 * gains.max(axis=1, keepdims=True), penalty)
        is_first &= _ranks(-gains) < _MOST_PROMISING
        is_weak = problem.droppable(fits.mask) & (fits.change < 2 * penalty)
        is_doubtful = is_weak | (gains > 0.5 * penalty) & ~is_first
        odds = np.where(is_doubtful, np.where(fits.mask, fits.change - penalty, penalty - gains), np.inf)
        turns = np.where(is_doubtful, 1 + _ranks(odds) // _MOST_DOUBTFUL, np.inf)
        return _Offers(np.where(is_first, 0, turns), fits.guess)

    found = yield from starting(problem, tally, criterion, scored=True)
    return (yield from _descend(found, tally, offer, scored=True))


def threshold(problem: Problem, tally: Tally, criterion: str) -> Task[Selection]:
    """Add the pair whose overlap is least likely under the fit, while its tail is below the threshold."""

    def offer(fits: Fits) -> _Offers:
        seen, expected = (fits.filled @ problem.overlap_columns).round(), fits.means @ problem.overlap_columns
        # The median of a Poisson count is within one of its mean, so the other tail is above a third.
        is_low, is_high = ~fits.mask & (seen < expected), ~fits.mask & (seen > expected)
        tails = np.ones_like(seen)
        tails[is_low] = pdtr(seen[is_low], expected[is_low])
        tails[is_high] = pdtrc(seen[is_high] - 1, expected[is_high])
        # Tails that underflow to zero still have an order.
        ranks = _ranks(-poisson_deviance(seen, expected), np.log(np.maximum(tails, 1e-320)))
        guesses = np.log((seen + 0.01) / (expected + 0.01))
        return _Offers(np.where(tails < THRESHOLD, ranks, np.inf), guesses, tails)

    found = yield from starting(problem, tally, criterion)
    return (yield from _descend(found, tally, offer, by_criterion=False))
