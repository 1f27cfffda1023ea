"""Checks of a fitted model that need further fits."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.errors import InputError
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.fitting.intervals import resampled
from popest_jax.multilist.fitting.plan import Plan
from popest_jax.multilist.fitting.selection import (
    MAX_MODELS,
    Models,
    Selection,
    count_models,
    hierarchical_models,
)
from popest_jax.multilist.fitting.tasks import Task, fit_models, together
from popest_jax.multilist.solvers import cost
from popest_jax.multilist.solvers.fits import Fits, poisson_deviance
from popest_jax.multilist.solvers.problem import Masks, Problem, Tally

# Besag and Clifford's sequential test: simulate until this many tables fit worse than the data, or stop.
_ENOUGH_WORSE = 20
_MOST_SIMULATIONS = 499
USUAL_SIMULATIONS = 80

# Models within this many units of the chosen one's criterion fit about as well.
ABOUT_AS_WELL = 4.0
_NEARLY_CLOSE = 2.0
_ALWAYS_VISITED = 128
_VISITING_SECONDS = 1.0


class Goodness(NamedTuple):
    p_value: float
    simulations: int


def cell_deviances(fits: Fits) -> Float[np.ndarray, "*model cell"]:
    """Each cell's share of the deviance; none for the unseen cell."""
    deviances = np.maximum(poisson_deviance(fits.filled, fits.means), 0)
    deviances[..., 0] = 0
    return deviances


def degrees_of_freedom(problem: Problem, fit: Fits) -> int | None:
    """The cells that could have been seen, less the parameters. Not counted on a sparse graph."""
    return None if problem.kernel.is_sparse else int(problem.possible.sum() - 1 - fit.n_parameters)


def goodness_of_fit(problem: Problem, tally: Tally, fit: Fits, seed: int) -> Task[Goodness | None]:
    """The share of tables drawn from the fit, and refitted, whose deviance reaches that of the data.

    The chi-squared law fails when most cells expect almost nobody; simulation does not.
    """
    if (freedom := degrees_of_freedom(problem, fit)) is None or freedom <= 0:
        return None
    actual = cell_deviances(fit).sum()
    people, weights = round(float(fit.observed)), np.append(0.0, fit.means[1:])
    generator, values = np.random.default_rng(seed + 1), np.zeros(0)
    drawn, block = 0, min(32, cost.fits_in_hand(problem))
    while drawn < _MOST_SIMULATIONS:
        count = min(max(block, drawn), cost.fits_in_hand(problem), _MOST_SIMULATIONS - drawn)
        refits = yield from fit_models(
            problem, resampled(tally, people, weights, count, generator), fit.mask, fit.params
        )
        # The data have an estimate, so only tables that have one are their peers.
        values, drawn = np.append(values, cell_deviances(refits).sum(axis=1)[refits.exists]), drawn + count
        worse = np.flatnonzero(values >= actual - 1e-7)
        if len(worse) >= _ENOUGH_WORSE:
            needed = int(worse[_ENOUGH_WORSE - 1]) + 1
            return Goodness(_ENOUGH_WORSE / needed, needed)
    return Goodness((1 + np.count_nonzero(values >= actual - 1e-7)) / (1 + len(values)), len(values))


def without_each_list(plan: Plan, found: Selection) -> Task[dict[str, Selection | None]]:
    """The same search on the table that would have been seen without one list."""
    model, patterns = found.problem.model, found.problem.patterns
    counts = found.fit.filled.round()

    def without(name: str) -> Task[Selection | None]:
        try:
            problem = plan.problem(model.without([name]))
        except InputError:
            return None
        overlaps = Overlaps.summed(patterns & ~model.bits([name]), counts, 0 * counts)
        return (yield from plan.search(problem, problem.tally(overlaps)))

    names = model.used if len(model.used) > 2 else ()
    return dict(zip(names, (yield from together(map(without, names))), strict=True))


def visit_close_models(plan: Plan, found: Selection, tally: Tally, is_wanted: bool) -> Task[bool]:
    """Fit the models that the search never met, and say whether that was all of them.

    Where they are too many, it spreads out from the chosen one through those that are nearly close.
    """
    problem, criterion = found.problem, found.fit.criterion(found.criterion)
    budget = int(_VISITING_SECONDS / plan.fit_seconds()) if is_wanted else _ALWAYS_VISITED
    most = MAX_MODELS if plan.options.diagnostics else max(budget, _ALWAYS_VISITED)
    every = count_models(problem, most) <= most

    def visit(masks: Masks) -> Task[None]:
        for block in np.split(
            masks, range(cost.fits_in_hand(problem), len(masks), cost.fits_in_hand(problem))
        ):
            tables = np.zeros(len(block), int)
            found.judge((yield from fit_models(problem, tally, block, tables=tables)), tables)

    while is_wanted or every:
        met = Models.joined(found.visited)
        near = met.masks[met.criterion <= criterion + ABOUT_AS_WELL + _NEARLY_CLOSE]
        rows, terms = np.nonzero(problem.addable(near) | problem.droppable(near))
        wanted = (
            hierarchical_models(problem)
            if every
            else near[rows] ^ np.eye(len(problem.sets), dtype=bool)[terms]
        )
        known = {mask.tobytes() for mask in met.masks}
        new = list({key: mask for mask in wanted if (key := mask.tobytes()) not in known}.values())
        if new := new if every else new[:budget]:
            yield from visit(np.array(new))
        budget -= len(new)
        if every or not new or budget <= 0:
            break
    return every
