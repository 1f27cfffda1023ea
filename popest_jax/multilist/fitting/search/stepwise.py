"""Stepwise searches for a model. Each takes all its tables through their steps side by side."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import pdtr, pdtrc

from popest_jax.multilist.data.patterns import contains
from popest_jax.multilist.fitting.search.lockstep import Tables, Task, add_scores, fit_models
from popest_jax.multilist.fitting.search.selection import TIE, Selection, Step, best_of, starting
from popest_jax.multilist.solvers.maximum_likelihood import FLOOR, Fits, PerModel
from popest_jax.multilist.solvers.model_space import ModelSpace, Tally
from popest_jax.multilist.solvers.poisson import poisson_deviance

Moves = Int[np.ndarray, " model"]
PerTerm = Float[np.ndarray, "table parameter"]

_THRESHOLD = 0.02
_MOST_PROMISING = 3
_MOST_DOUBTFUL = 6
# A term on its way to infinity is near 23 when its fit ends. No finite one has an odds ratio of 160,000.
_RUNAWAY_TERM = 12.0


class _Offers(NamedTuple):
    """The turn in which each term is to be added or dropped (infinite for never), and its starting value."""

    turns: PerTerm
    guesses: PerTerm
    tails: PerTerm | None = None


def _goals(found: Selection, tables: Tables, terms: Moves) -> PerModel | None:
    """The log-likelihood that each move must reach. A single table's models are shown, so all are fitted."""
    if found.is_single or found.space.widest or found.space.model.heterogeneity == "chao":
        return None  # In the last two cases the penalty is not known ahead.
    fits = found.fits
    signs = np.where(fits.mask[tables, terms], -1, 1)
    return fits.log_likelihood[tables] + signs * fits.penalty(found.criterion)[tables] / 2


def _has_finite_terms(space: ModelSpace, fits: Fits) -> Bool[np.ndarray, " model"]:
    """SparseMSE's condition. It fails, though N has an estimate, when all of one list are on another."""
    is_runaway = (np.abs(fits.params) > _RUNAWAY_TERM) & (fits.params != FLOOR)
    return ~(is_runaway & ~space.required).any(axis=1)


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
    space, fits = found.space, found.fits
    turns, guesses, tails = np.full(fits.mask.shape, np.inf), np.zeros(fits.mask.shape), None
    moved = np.flatnonzero(fits.valid)
    while True:
        if len(moved):
            if scored:
                yield from add_scores(space, tally, fits, moved)
            turns[moved], guesses[moved], tails = offer(fits.take(moved))
        tables, terms = np.nonzero((turns == turns.min(axis=1, keepdims=True)) & (turns < np.inf))
        if not len(tables):
            return found
        turns[tables, terms] = np.inf
        goals = _goals(found, tables, terms) if by_criterion else None
        is_moved = terms[:, None] == np.arange(len(space.sets))
        masks, starts = fits.mask[tables] ^ is_moved, np.where(is_moved, guesses[tables], fits.params[tables])
        tried = yield from fit_models(space, tally, masks, starts, tables, scored, goals)
        values = found.judge(tried, tables).criterion
        best = best_of(values, tables)
        if by_criterion:
            best = best[values[best] < fits.criterion(found.criterion)[tables[best]] - TIE]
        else:
            best = best[(values[best] < np.inf) & _has_finite_terms(space, tried)[best]]
        moved = tables[best]
        fits.put(moved, tried.take(best))
        for row in best.tolist() if found.is_single else ():
            tail = np.nan if tails is None else float(tails[0, terms[row]])
            found.steps.append(Step(int(terms[row]), tried.take(row), tail))


def _ranks(*keys: PerTerm) -> Int[np.ndarray, "table parameter"]:
    """Each term's place by the keys, the last first. Keys that differ only by rounding errors are equal."""
    return np.lexsort([key.astype(np.float32) for key in keys]).argsort(axis=1)


def stepwise(space: ModelSpace, tally: Tally, criterion: str, direction: str) -> Task[Selection]:
    """`forward`, `backward` or `both`, fitting every candidate at every step."""
    found = yield from starting(space, tally, criterion)
    if direction == "backward":
        yield from _move_to_largest_model(found, tally)

    def offer(fits: Fits) -> _Offers:
        adds = space.addable(fits.mask) & (direction != "backward")
        moves = adds | space.droppable(fits.mask) & (direction != "forward")
        return _Offers(np.where(moves, 0, np.inf), fits.guess)

    return (yield from _descend(found, tally, offer))


def _move_to_largest_model(found: Selection, tally: Tally) -> Task[None]:
    """Where a backward search starts: with every term or, if that has no estimate, as many as leave one."""
    space, tables = found.space, np.flatnonzero(found.fits.valid)
    masks = np.tile(space.largest(), (len(tables), 1))
    cells = np.flatnonzero(tally.low.any(axis=0))
    people = tally.low[:, cells] @ contains(space.patterns[cells], space.sets)
    terms = np.zeros_like(tables)
    while len(tables):
        fits = yield from fit_models(space, tally, masks, tables=tables)
        values = found.judge(fits, tables).criterion
        best = best_of(values, tables)
        settled = best[values[best] < np.inf]
        found.fits.put(tables[settled], fits.take(settled))
        # The term that fewest people have is the likeliest cause, and the first to go.
        going = best_of(people[tables, terms], tables)[values[best] == np.inf]
        rows, terms = np.nonzero(space.droppable(masks[going]))
        tables = tables[going][rows]
        masks = masks[going][rows] ^ (terms[:, None] == np.arange(len(space.sets)))
    found.restart()


def accelerated(space: ModelSpace, tally: Tally, criterion: str) -> Task[Selection]:
    """Fit only the terms with the best scores, and try the weakest terms' removal before stopping."""

    def offer(fits: Fits) -> _Offers:
        penalty = fits.penalty(criterion)[:, None]
        gains = np.where(space.addable(fits.mask), fits.change, 0.0)
        is_first = gains > np.maximum(0.85 * gains.max(axis=1, keepdims=True), penalty)
        is_first &= _ranks(-gains) < _MOST_PROMISING
        is_weak = space.droppable(fits.mask) & (fits.change < 2 * penalty)
        is_doubtful = is_weak | (gains > 0.5 * penalty) & ~is_first
        odds = np.where(is_doubtful, np.where(fits.mask, fits.change - penalty, penalty - gains), np.inf)
        turns = np.where(is_doubtful, 1 + _ranks(odds) // _MOST_DOUBTFUL, np.inf)
        return _Offers(np.where(is_first, 0, turns), fits.guess)

    found = yield from starting(space, tally, criterion, scored=True)
    return (yield from _descend(found, tally, offer, scored=True))


def threshold(space: ModelSpace, tally: Tally, criterion: str) -> Task[Selection]:
    """Add the pair whose overlap is least likely under the fit, while its tail is below the threshold."""

    def offer(fits: Fits) -> _Offers:
        seen, expected = (fits.filled @ space.overlap_columns).round(), fits.means @ space.overlap_columns
        # The median of a Poisson count is within one of its mean, so the other tail is above a third.
        is_low, is_high = ~fits.mask & (seen < expected), ~fits.mask & (seen > expected)
        tails = np.ones_like(seen)
        tails[is_low] = pdtr(seen[is_low], expected[is_low])
        tails[is_high] = pdtrc(seen[is_high] - 1, expected[is_high])
        # Tails that underflow to zero still have an order.
        ranks = _ranks(-poisson_deviance(seen, expected), np.log(np.maximum(tails, 1e-320)))
        guesses = np.log((seen + 0.01) / (expected + 0.01))
        return _Offers(np.where(tails < _THRESHOLD, ranks, np.inf), guesses, tails)

    found = yield from starting(space, tally, criterion)
    return (yield from _descend(found, tally, offer, by_criterion=False))
