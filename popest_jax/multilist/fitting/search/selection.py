"""What a search has found in each of its tables, and the search of all models."""

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.multilist.fitting.search.lockstep import Tables, Task, fit_models
from popest_jax.multilist.solvers.batching import most_fits
from popest_jax.multilist.solvers.maximum_likelihood import Fits, PerModel
from popest_jax.multilist.solvers.model_space import Masks, ModelSpace, Tally

# With fewer unseen people than this, a fit has ruled them out altogether.
NOBODY = 1e-3
# Criteria as close as this are equal, and the earlier model wins, whatever the rounding errors.
TIE = 1e-7
MAX_MODELS = 200_000


class Visited(NamedTuple):
    """What is kept of the models that a search fitted. A `size` is infinite where one was passed over."""

    masks: Masks
    log_likelihood: PerModel
    n_parameters: Int[np.ndarray, " model"]
    criterion: PerModel
    size: PerModel


class Step(NamedTuple):
    """A term that entered or left, the fit after it, and the threshold search's tail probability."""

    term: int
    fit: Fits
    tail: float = np.nan


class Selection(NamedTuple):
    """Each table's chosen fit. A search of a single table also keeps its way there.

    Attributes:
        first_unseen: those of the simplest model.
        steps: the first is the starting model, with the term -1.
        averaged: N averaged over all models, or NaN.
    """

    space: ModelSpace
    criterion: str
    fits: Fits
    first_unseen: Float[np.ndarray, " table"]
    steps: list[Step]
    visited: list[Visited]
    averaged: Float[np.ndarray, " table"]

    @property
    def fit(self) -> Fits:
        return self.fits.take(0)

    @property
    def is_single(self) -> bool:
        return len(self.averaged) == 1

    def judge(self, fits: Fits, tables: Tables) -> Visited:
        """Note these fits as visited."""
        # A model that rules out the unseen is a freak of empty cells, unless the simplest does so too.
        unseen = self.first_unseen[tables]
        is_freak = (unseen > NOBODY) & (fits.unseen <= NOBODY * np.minimum(unseen, 20))
        values, size = (
            np.where(is_freak, np.inf, part) for part in (fits.criterion(self.criterion), fits.size)
        )
        models = Visited(fits.mask.copy(), fits.log_likelihood.copy(), fits.n_parameters.copy(), values, size)
        if self.is_single:
            self.visited.append(models)
        return models

    def restart(self) -> None:
        """Make the present fit the first step."""
        self.steps[:] = [Step(-1, self.fits.take([0]).take(0))] if self.is_single else []


def best_of(values: PerModel, tables: Tables) -> Int[np.ndarray, " best"]:
    """For each table among these, which are in order, the position of its lowest value."""
    is_first = np.append(True, tables[1:] != tables[:-1])
    firsts = np.flatnonzero(is_first)
    is_best = values <= np.minimum.reduceat(values, firsts)[np.cumsum(is_first) - 1] + TIE
    return np.minimum.reduceat(np.where(is_best, np.arange(len(values)), len(values)), firsts)


def starting(space: ModelSpace, tally: Tally, criterion: str, scored: bool = False) -> Task[Selection]:
    """The model with only the required terms."""
    tables = np.arange(len(tally.low))
    fits = yield from fit_models(space, tally, space.required, scored=scored)
    found = Selection(space, criterion, fits, fits.unseen.copy(), [], [], np.full(len(tables), np.nan))
    found.judge(fits, tables)
    found.restart()
    return found


@functools.lru_cache(64)
def hierarchical_models(space: ModelSpace) -> Masks:
    """Every model, each once."""
    masks = space.required[None]
    for term in np.flatnonzero(~space.required):
        can_take = masks[:, space.needs[term] > 0].all(axis=1)
        # Any two of A:B, A->B and B->A make the same model, which is kept as the first two.
        same_pair = np.flatnonzero((space.sets == space.sets[term])[:term])
        if len(same_pair) > 1:
            can_take &= ~masks[:, same_pair].any(axis=1)
        if len(masks) + can_take.sum() > MAX_MODELS:
            raise InputError(
                f"--select all would fit more than {MAX_MODELS:,} models, which is the limit. "
                "Lower --max-order, or use --select accelerated."
            )
        masks = np.concatenate([masks, masks[can_take] | (np.arange(masks.shape[1]) == term)])
    return masks


def weights(criterion: Float[np.ndarray, "*table model"]) -> Float[np.ndarray, "*table model"]:
    """Akaike or Schwarz weights."""
    relative = np.exp((criterion.min(axis=-1, keepdims=True) - criterion) / 2)
    return relative / relative.sum(axis=-1, keepdims=True)


def all_models(space: ModelSpace, tally: Tally, criterion: str) -> Task[Selection]:
    """Fit every hierarchical model, keep the best, and average N over them all."""
    found = yield from starting(space, tally, criterion)
    every, valid = hierarchical_models(space), np.flatnonzero(found.fits.valid)
    starts, block = found.fits.params.copy(), most_fits(space)
    values, sizes = np.zeros((2, len(valid), len(every)))
    found.visited.clear()
    for first in range(0, values.size, block):
        rows, models = np.divmod(np.arange(first, min(first + block, values.size)), len(every))
        tables = valid[rows]
        fits = yield from fit_models(space, tally, every[models], starts[tables], tables)
        judged = found.judge(fits, tables)
        values[rows, models], sizes[rows, models] = judged.criterion, judged.size
        best = best_of(judged.criterion, tables)
        best = best[judged.criterion[best] < found.fits.criterion(criterion)[tables[best]] - TIE]
        found.fits.put(tables[best], fits.take(best))
    found.averaged[valid] = np.sum(weights(values) * np.where(np.isfinite(sizes), sizes, 0), axis=1)
    found.restart()
    return found
