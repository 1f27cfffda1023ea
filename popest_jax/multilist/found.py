"""What a search has found, in each of its tables."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from popest_jax.inference.tasks import Task
from popest_jax.multilist.fits import Fits, PerModel, Tables
from popest_jax.multilist.fitting import fit_models
from popest_jax.multilist.problem import Masks, Problem, Tally

# With fewer unseen people than this, a fit has ruled them out altogether.
NOBODY = 1e-3
# Criteria as close as this are equal, and the earlier model wins, whatever the rounding errors.
TIE = 1e-7


class Models(NamedTuple):
    """What is kept of the models that a search fitted. A `size` is infinite where one was passed over."""

    masks: Masks
    log_likelihood: PerModel
    n_parameters: Int[np.ndarray, " model"]
    criterion: PerModel
    size: PerModel

    @classmethod
    def joined(cls, parts: "list[Models]") -> "Models":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Step(NamedTuple):
    """A term that entered or left, the fit after it, and the threshold search's tail probability."""

    term: int
    fit: Fits
    tail: float = np.nan


class Found(NamedTuple):
    """Each table's chosen fit. A search of a single table also keeps its way there.

    Attributes:
        first_unseen: those of the simplest model.
        steps: the first is the starting model, with the term -1.
        averaged: N averaged over all models, or NaN.
    """

    problem: Problem
    criterion: str
    fits: Fits
    first_unseen: Float[np.ndarray, " table"]
    steps: list[Step]
    visited: list[Models]
    averaged: Float[np.ndarray, " table"]

    @property
    def fit(self) -> Fits:
        return self.fits.take(0)

    @property
    def is_single(self) -> bool:
        return len(self.averaged) == 1

    def judge(self, fits: Fits, tables: Tables) -> Models:
        """Note these fits as visited."""
        # A model that rules out the unseen is a freak of empty cells, unless the simplest does so too.
        unseen = self.first_unseen[tables]
        is_freak = (unseen > NOBODY) & (fits.unseen <= NOBODY * np.minimum(unseen, 20))
        values, size = (
            np.where(is_freak, np.inf, part) for part in (fits.criterion(self.criterion), fits.size)
        )
        models = Models(fits.mask.copy(), fits.log_likelihood.copy(), fits.n_parameters.copy(), values, size)
        if self.is_single:
            self.visited.append(models)
        return models

    def restart(self) -> None:
        """Make the present fit the first step."""
        self.steps[:] = [Step(-1, self.fits.copy().take(0))] if self.is_single else []


def best_of(values: PerModel, tables: Tables) -> Int[np.ndarray, " best"]:
    """For each table among these, which are in order, the position of its lowest value."""
    is_first = np.append(True, tables[1:] != tables[:-1])
    firsts = np.flatnonzero(is_first)
    is_best = values <= np.minimum.reduceat(values, firsts)[np.cumsum(is_first) - 1] + TIE
    return np.minimum.reduceat(np.where(is_best, np.arange(len(values)), len(values)), firsts)


def starting(problem: Problem, tally: Tally, criterion: str, scored: bool = False) -> Task[Found]:
    """The model with only the required terms."""
    tables = np.arange(len(tally.low))
    masks = np.tile(problem.required, (len(tables), 1))
    fits = (yield from fit_models(problem, tally, masks, probes=masks if scored else None)).copy()
    found = Found(problem, criterion, fits, fits.unseen.copy(), [], [], np.full(len(tables), np.nan))
    found.judge(fits, tables)
    found.restart()
    return found
