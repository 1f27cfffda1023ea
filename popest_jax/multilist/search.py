"""Stepwise searches for a model. Each is a task for one table, so a bootstrap runs many side by side."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import pdtr, pdtrc

from popest_jax.inference.tasks import Task
from popest_jax.multilist.fits import Fits, PerModel
from popest_jax.multilist.fitting import fit_models, with_scores
from popest_jax.multilist.lattice import contains
from popest_jax.multilist.problem import Masks, Problem, Tally
from popest_jax.multilist.scores import poisson_deviance

Moves = Int[np.ndarray, " move"]
PerParameter = Float[np.ndarray, " parameter"]

THRESHOLD = 0.02
# With fewer unseen people than this, a fit has ruled them out altogether.
NOBODY = 1e-3

_MOST_PROMISING = 3
_MOST_DOUBTFUL = 6
_SMALLEST_GAIN = 1e-7


class Models(NamedTuple):
    """What is kept of the models that a search fitted. A `size` is infinite where one was passed over."""

    masks: Masks
    log_likelihood: PerModel
    n_parameters: Int[np.ndarray, " model"]
    criterion: PerModel
    size: PerModel

    @classmethod
    def of(cls, fits: Fits, criterion: str, base: Fits) -> "Models":
        # A model that rules out the unseen is a freak of empty cells, unless the simplest does so too.
        values, size = fits.criterion(criterion), fits.size
        unseen = float(base.unseen)
        if unseen > NOBODY and (is_freak := fits.unseen <= NOBODY * min(unseen, 20)).any():
            values, size = np.where(is_freak, np.inf, values), np.where(is_freak, np.inf, size)
        return cls(fits.mask, fits.log_likelihood, fits.n_parameters, values, size)

    @classmethod
    def joined(cls, parts: "list[Models]") -> "Models":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Step(NamedTuple):
    """A term that entered or left, the fit after it, and the threshold search's tail probability."""

    term: int
    fit: Fits
    tail: float = np.nan


class Found(NamedTuple):
    """The end of a search. The first step is the starting model, with the term -1."""

    problem: Problem
    steps: list[Step]
    visited: list[Models]
    averaged: float = np.nan

    @property
    def fit(self) -> Fits:
        return self.steps[-1].fit


def starting(problem: Problem, tally: Tally, criterion: str, scored: bool = False) -> Task[Found]:
    """The model with only the required terms."""
    fits = yield from fit_models(problem, tally, problem.required[None], scored=scored)
    base = fits.take(0)
    return Found(problem, [Step(-1, base)], [Models.of(fits, criterion, base)])


def toggled(
    problem: Problem, tally: Tally, fit: Fits, moves: Moves, values: PerParameter, scored: bool = False
) -> Task[Fits]:
    """Fit the models that differ from `fit` in one term each. An added term starts from `values`."""
    is_moved = moves[:, None] == np.arange(len(fit.mask))
    masks, starts = fit.mask ^ is_moved, np.where(is_moved, values, fit.params)
    return fit_models(problem, tally, masks, starts, scored)


def _descend(
    found: Found, tally: Tally, criterion: str, offers: Callable[[Fits], Iterator[Moves]], scored: bool
) -> Task[Found]:
    """Make the best move of the first offer that holds a good one, until none does."""
    problem, base = found.problem, found.steps[0].fit
    while True:
        fit = (yield from with_scores(problem, tally, found.fit)) if scored else found.fit
        for moves in filter(len, offers(fit)):
            fits = yield from toggled(problem, tally, fit, moves, fit.guess, scored)
            found.visited.append(models := Models.of(fits, criterion, base))
            best = models.criterion.argmin()
            if models.criterion[best] < fit.criterion(criterion) - _SMALLEST_GAIN:
                found.steps.append(Step(moves[best], fits.take(best)))
                break
        else:
            return found


def stepwise(problem: Problem, tally: Tally, criterion: str, direction: str) -> Task[Found]:
    """`forward`, `backward` or `both`, fitting every candidate at every step."""
    found = yield from starting(problem, tally, criterion)
    if not found.fit.valid:
        return found
    if direction == "backward":
        found = yield from _largest_model(found, tally, criterion)

    def offers(fit: Fits) -> Iterator[Moves]:
        adds = problem.addable(fit.mask) & (direction != "backward")
        yield np.flatnonzero(adds | problem.droppable(fit.mask) & (direction != "forward"))

    return (yield from _descend(found, tally, criterion, offers, scored=False))


def _largest_model(simplest: Found, tally: Tally, criterion: str) -> Task[Found]:
    """Where a backward search starts: with every term or, if that has no estimate, as many as leave one."""
    problem, base = simplest.problem, simplest.fit
    masks = problem.independent(np.ones_like(problem.required))[None]
    while len(masks):
        fits = yield from fit_models(problem, tally, masks)
        models = Models.of(fits, criterion, base)
        if np.isfinite(models.criterion).any():
            return Found(problem, [Step(-1, fits.take(np.argmin(models.criterion)))], [models])
        # The term that fewest people have is the likeliest cause, and the first to go.
        mask = masks[0]
        moves = np.flatnonzero(problem.droppable(mask))
        people = tally.low @ contains(problem.patterns, problem.sets[moves])
        masks = mask ^ np.eye(len(mask), dtype=bool)[moves[np.argsort(people, kind="stable")]]
    return simplest


def accelerated(problem: Problem, tally: Tally, criterion: str) -> Task[Found]:
    """Fit only the terms with the best scores, and try the weakest terms' removal before stopping."""
    found = yield from starting(problem, tally, criterion, scored=True)
    if not found.fit.valid:
        return found

    def offers(fit: Fits) -> Iterator[Moves]:
        penalty = 2.0 if criterion == "aic" else math.log(max(fit.observed, 1))
        gains = np.where(problem.addable(fit.mask), fit.change, 0.0)
        ranked = (-gains).argsort(kind="stable")
        first = min(_MOST_PROMISING, np.count_nonzero(gains > max(0.85 * gains[ranked[0]], penalty)))
        yield ranked[:first]
        weak = (problem.droppable(fit.mask) & (fit.change < 2 * penalty)).nonzero()[0]
        rest = np.concatenate([ranked[first : np.count_nonzero(gains > 0.5 * penalty)], weak])
        if len(rest) > _MOST_DOUBTFUL:
            rest = rest[
                np.where(fit.mask, fit.change - penalty, penalty - gains)[rest].argsort(kind="stable")
            ]
        for start in range(0, len(rest), _MOST_DOUBTFUL):
            yield rest[start : start + _MOST_DOUBTFUL]

    return (yield from _descend(found, tally, criterion, offers, scored=True))


def threshold(problem: Problem, tally: Tally, criterion: str) -> Task[Found]:
    """Add the pair whose overlap is least likely under the fit, while its tail is below the threshold."""
    found = yield from starting(problem, tally, criterion)
    base = found.fit
    while found.fit.valid:
        fit = found.fit
        seen, expected = (fit.filled @ problem.overlap_columns).round(), fit.means @ problem.overlap_columns
        tails = np.fmin(pdtr(seen, expected), pdtrc(seen - 1, expected))  # The upper is NaN for nobody.
        ranked = ((tails < THRESHOLD) & ~fit.mask).nonzero()[0]
        if len(ranked) > 1:
            # Tails that underflow to zero still have an order.
            ranked = ranked[np.lexsort((-poisson_deviance(seen, expected)[ranked], tails[ranked]))]
        for term in ranked:
            values = np.log((seen + 0.01) / (expected + 0.01))
            fits = yield from toggled(problem, tally, fit, term[None], values)
            found.visited.append(models := Models.of(fits, criterion, base))
            if models.criterion[0] < np.inf:
                found.steps.append(Step(term, fits.take(0), tails[term]))
                break
        else:
            break
    return found
