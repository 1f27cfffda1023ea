"""Checks of a fitted model that need further fits."""

import contextlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.errors import InputError
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.fitting.search.lockstep import Task, fit_models, together
from popest_jax.multilist.fitting.search.procedure import Procedure
from popest_jax.multilist.fitting.search.selection import MAX_MODELS, Selection, hierarchical_models
from popest_jax.multilist.solvers.batching import joined, most_fits
from popest_jax.multilist.solvers.maximum_likelihood import Fits
from popest_jax.multilist.solvers.model_space import ModelSpace, Tally
from popest_jax.multilist.solvers.poisson import poisson_deviance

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
    """The outcome of the test of fit."""

    p_value: float
    simulations: int


def cell_deviances(fits: Fits) -> Float[np.ndarray, "*model cell"]:
    """Each cell's share of the deviance; none for the unseen cell."""
    deviances = np.maximum(poisson_deviance(fits.filled, fits.means), 0)
    deviances[..., 0] = 0
    return deviances


def degrees_of_freedom(space: ModelSpace, fit: Fits) -> int | None:
    """The cells that could have been seen, less the parameters. Not counted on a sparse graph."""
    return None if space.kernel.is_sparse else int(space.possible.sum() - 1 - fit.n_parameters)


def goodness_of_fit(space: ModelSpace, tally: Tally, fit: Fits, seed: int) -> Task[Goodness | None]:
    """The share of tables drawn from the fit, and refitted, whose deviance reaches that of the data.

    The chi-squared law fails when most cells expect almost nobody; simulation does not.
    """
    if (freedom := degrees_of_freedom(space, fit)) is None or freedom <= 0:
        return None
    actual = cell_deviances(fit).sum()
    people, weights = round(float(fit.observed)), np.append(0.0, fit.means[1:])
    generator, values = np.random.default_rng(seed + 1), np.zeros(0)
    drawn, block = 0, min(32, most_fits(space))
    while drawn < _MOST_SIMULATIONS:
        count = min(max(block, drawn), most_fits(space), _MOST_SIMULATIONS - drawn)
        tables = tally.resampled(people, weights, count, generator)
        refits = yield from fit_models(space, tables, fit.mask, fit.params)
        # The data have an estimate, so only tables that have one are their peers.
        values, drawn = np.append(values, cell_deviances(refits).sum(axis=1)[refits.exists]), drawn + count
        worse = np.flatnonzero(values >= actual - 1e-7)
        if len(worse) >= _ENOUGH_WORSE:
            needed = int(worse[_ENOUGH_WORSE - 1]) + 1
            return Goodness(_ENOUGH_WORSE / needed, needed)
    return Goodness((1 + np.count_nonzero(values >= actual - 1e-7)) / (1 + len(values)), len(values))


def without_each_list(procedure: Procedure, found: Selection) -> Task[dict[str, Selection | None]]:
    """The same search on the table that would have been seen without one list."""
    model, patterns = found.space.model, found.space.patterns
    counts = found.fit.filled.round()

    def without(name: str) -> Task[Selection | None]:
        try:
            space = procedure.space(model.without([name]))
        except InputError:
            return None
        overlaps = Overlaps.summed(patterns & ~model.bits([name]), counts, 0 * counts)
        return (yield from procedure.search(space, space.tally(overlaps)))

    names = model.used if len(model.used) > 2 else ()
    return dict(zip(names, (yield from together(map(without, names))), strict=True))


def visit_close_models(procedure: Procedure, found: Selection, tally: Tally, is_wanted: bool) -> Task[bool]:
    """Fit the models that the search never met, and say whether that was all of them.

    Where they are too many, it spreads out from the chosen one through those that are nearly close.
    """
    space, criterion = found.space, found.fit.criterion(found.criterion)
    budget = int(_VISITING_SECONDS / procedure.fit_seconds()) if is_wanted else _ALWAYS_VISITED
    most = MAX_MODELS if procedure.options.diagnostics else max(budget, _ALWAYS_VISITED)
    every, tables = None, np.zeros(most_fits(space), int)
    with contextlib.suppress(InputError):  # There are far too many.
        if 2 ** int(space.addable(space.required).sum()) <= most and len(hierarchical_models(space)) <= most:
            every, budget = hierarchical_models(space), most

    while (is_wanted or every is not None) and budget > 0:
        met, wanted = joined(found.visited), every
        if wanted is None:
            near = met.masks[met.criterion <= criterion + ABOUT_AS_WELL + _NEARLY_CLOSE]
            rows, terms = np.nonzero(space.addable(near) | space.droppable(near))
            wanted = near[rows] ^ np.eye(len(space.sets), dtype=bool)[terms]
        known = {mask.tobytes() for mask in met.masks}
        new = list({key: mask for mask in wanted if (key := mask.tobytes()) not in known}.values())[:budget]
        for first in range(0, len(new), len(tables)):
            block = np.array(new[first : first + len(tables)])
            found.judge((yield from fit_models(space, tally, block, None, tables[: len(block)])), tables[:1])
        budget = budget - len(new) if new and every is None else 0
    return every is not None
