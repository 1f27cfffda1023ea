"""Stepwise searches for a model. Each is a task for one table, so a bootstrap runs many side by side."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import pdtr, pdtrc, xlogy

from popest_jax.inference.tasks import Task
from popest_jax.multilist.engine import FLOOR, Fits, PerModel
from popest_jax.multilist.fitting import fit_models, with_scores
from popest_jax.multilist.lattice import contains
from popest_jax.multilist.problem import Masks, Problem, Tally

Moves = Int[np.ndarray, " move"]
PerParameter = Float[np.ndarray, " parameter"]

THRESHOLD = 0.02
# With fewer unseen people than this, a fit has ruled them out altogether.
NOBODY = 1e-3

_MOST_PROMISING = 3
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
        usable = fits.valid & ((fits.unseen > NOBODY * min(base.unseen, 20)) | (base.unseen <= NOBODY))
        values, size = (np.where(usable, part, np.inf) for part in (fits.criterion(criterion), fits.size))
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
    masks, starts = (np.repeat(part[None], len(moves), axis=0) for part in (fit.mask, fit.params))
    rows = np.arange(len(moves))
    masks[rows, moves] ^= True
    starts[rows, moves] = values[moves]
    return fit_models(problem, tally, masks, starts, scored)


def _descend(
    found: Found, tally: Tally, criterion: str, offers: Callable[[Fits], Iterator[Moves]], scored: bool
) -> Task[Found]:
    """Make the best move of the first offer that holds a good one, until none does."""
    problem, base = found.problem, found.steps[0].fit
    while True:
        fit = (yield from with_scores(problem, tally, found.fit)) if scored else found.fit
        values = _first_guesses(fit) if scored else np.zeros_like(fit.params)
        for moves in filter(len, offers(fit)):
            fits = yield from toggled(problem, tally, fit, moves, values, scored)
            found.visited.append(models := Models.of(fits, criterion, base))
            best = int(np.argmin(models.criterion))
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


def _first_guesses(fit: Fits) -> PerParameter:
    """The log of each term's observed over its expected count."""
    return np.log(np.clip(1 + fit.score / np.maximum(fit.weight, 1e-12), 0.02, 50))


def _poisson_deviance(observed: PerParameter, expected: PerParameter) -> PerParameter:
    return 2 * (xlogy(observed, observed / np.maximum(expected, 1e-12)) - observed + expected)


def accelerated(problem: Problem, tally: Tally, criterion: str) -> Task[Found]:
    """Fit only the terms with the best scores, and try the weakest terms' removal before stopping."""
    found = yield from starting(problem, tally, criterion, scored=True)
    if not found.fit.valid:
        return found

    def offers(fit: Fits) -> Iterator[Moves]:
        # A term's count is nearer Poisson than normal, so this foretells the gain in small cells too.
        score, variance = fit.score, fit.precision
        gains = _poisson_deviance(np.maximum(variance + score, 0), variance)
        gains = np.where(problem.addable(fit.mask) & (variance > 1e-8), gains, 0.0)
        ranked = np.argsort(-gains, kind="stable")
        penalty = fit.penalty(criterion)
        ranked = ranked[: np.count_nonzero(gains > 0.5 * penalty)]
        first = min(_MOST_PROMISING, np.count_nonzero(gains > max(0.85 * gains.max(), penalty)))
        yield ranked[:first]
        losses = _poisson_deviance(variance, variance * np.exp(-np.clip(fit.params, -20, 20)))
        is_weak = (losses < 2 * penalty) | (fit.params == FLOOR)
        yield np.append(ranked[first:], np.flatnonzero(problem.droppable(fit.mask) & is_weak))

    return (yield from _descend(found, tally, criterion, offers, scored=True))


def threshold(problem: Problem, tally: Tally, criterion: str) -> Task[Found]:
    """Add the pair whose overlap is least likely under the fit, while its tail is below the threshold."""
    found = yield from starting(problem, tally, criterion)
    base = found.fit
    while found.fit.valid:
        fit = found.fit
        seen, expected = np.stack([fit.filled, fit.means]) @ problem.overlap_columns
        seen = seen.round()
        tails = np.minimum(pdtr(seen, expected), np.where(seen > 0, pdtrc(seen - 1, expected), 1))
        values = np.log((seen + 0.01) / (expected + 0.01))
        # Tails that underflow to zero still have an order.
        ranked = np.lexsort((-_poisson_deviance(seen, expected), tails))
        for term in ranked[((tails < THRESHOLD) & ~fit.mask)[ranked]]:
            fits = yield from toggled(problem, tally, fit, term[None], values)
            found.visited.append(models := Models.of(fits, criterion, base))
            if models.criterion[0] < np.inf:
                found.steps.append(Step(term, fits.take(0), tails[term]))
                break
        else:
            break
    return found
