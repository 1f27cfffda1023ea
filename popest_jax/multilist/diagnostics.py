"""Checks of a fitted model that need further fits."""

from typing import NamedTuple

import numpy as np

from popest_jax.errors import InputError
from popest_jax.inference.tasks import Task, together
from popest_jax.multilist import cost
from popest_jax.multilist.data import Overlaps
from popest_jax.multilist.fits import Fits
from popest_jax.multilist.fitting import fit_models
from popest_jax.multilist.intervals import resampled
from popest_jax.multilist.lattice import REST
from popest_jax.multilist.plan import Plan
from popest_jax.multilist.problem import Problem, Tally, Values
from popest_jax.multilist.scores import poisson_deviance
from popest_jax.multilist.search import Found, Models, toggled

# Besag and Clifford's sequential test: simulate until this many tables fit worse than the data, or stop.
_ENOUGH_WORSE = 20
_MOST_SIMULATIONS = 499
USUAL_SIMULATIONS = 80


class Goodness(NamedTuple):
    p_value: float
    simulations: int


def cell_deviances(fit: Fits) -> Values:
    """Each cell's share of the deviance; none for the unseen cell."""
    return np.append(0.0, np.maximum(poisson_deviance(fit.filled[1:], fit.means[1:]), 0))


def degrees_of_freedom(problem: Problem, fit: Fits) -> int | None:
    """The cells that could have been seen, less the parameters. Not counted where the lattice is cut."""
    return None if problem.patterns[-1] == REST else int(problem.possible.sum() - 1 - fit.n_parameters)


def goodness_of_fit(problem: Problem, tally: Tally, fit: Fits, seed: int) -> Task[Goodness | None]:
    """The share of tables drawn from the fit, and refitted, whose deviance reaches that of the data.

    The chi-squared law fails when most cells expect almost nobody; simulation does not.
    """
    if (freedom := degrees_of_freedom(problem, fit)) is not None and freedom <= 0:
        return None
    actual = cell_deviances(fit).sum()
    people, weights = round(float(fit.observed)), np.append(0.0, fit.means[1:])
    tables = resampled(tally, people, weights, _MOST_SIMULATIONS, seed + 1)

    def deviance_of(table: Tally) -> Task[float]:
        refit = (yield from fit_models(problem, table, fit.mask[None], fit.params[None])).take(0)
        return cell_deviances(refit).sum() if refit.exists else np.nan

    values = np.zeros(0)
    for size in (32, 32, 64, 128, _MOST_SIMULATIONS - 256):
        tasks = (deviance_of(next(tables)) for _ in range(size))
        values = np.append(values, (yield from together(tasks, cost.table_capacity(problem))))
        # The data have an estimate, so only tables that have one are their peers.
        values = values[~np.isnan(values)]
        worse = np.flatnonzero(values >= actual - 1e-7)
        if len(worse) >= _ENOUGH_WORSE:
            needed = int(worse[_ENOUGH_WORSE - 1]) + 1
            return Goodness(_ENOUGH_WORSE / needed, needed)
    return Goodness((1 + np.count_nonzero(values >= actual - 1e-7)) / (1 + len(values)), len(values))


def without_each_list(plan: Plan, found: Found) -> Task[dict[str, Found | None]]:
    """The same search on the table that would have been seen without one list."""
    model, patterns = found.problem.model, found.problem.patterns
    counts = found.fit.filled.round()

    def without(name: str) -> Task[Found | None]:
        try:
            problem = plan.problem(model.without([name]))
        except InputError:
            return None
        overlaps = Overlaps.summed(patterns & ~model.bits([name]), counts, 0 * counts)
        return (yield from plan.search(problem, problem.tally(overlaps)))

    names = model.used if len(model.used) > 2 else ()
    return dict(zip(names, (yield from together(map(without, names))), strict=True))


def neighbours(found: Found, tally: Tally, criterion: str) -> Task[list[Models]]:
    """The models one term away from the chosen one, which a quick search never fitted."""
    problem, fit = found.problem, found.fit
    moves = np.flatnonzero(problem.addable(fit.mask) | problem.droppable(fit.mask))
    if not len(moves):
        return []
    fits = yield from toggled(problem, tally, fit, moves, fit.guess)
    return [Models.of(fits, criterion, found.steps[0].fit)]
