"""What every table of one call shares: the options, the shapes of the programs, and the search."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from popest_jax.errors import InputError
from popest_jax.multilist.data.overlaps import Observed, Overlaps
from popest_jax.multilist.data.patterns import lattice, members
from popest_jax.multilist.fitting import search
from popest_jax.multilist.fitting.selection import Selection, all_models, hierarchical_models, starting
from popest_jax.multilist.fitting.tasks import Task, together
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import contradiction
from popest_jax.multilist.options import Options
from popest_jax.multilist.solvers import cost
from popest_jax.multilist.solvers.chain import ChainKernel
from popest_jax.multilist.solvers.contour import STEP_RATE
from popest_jax.multilist.solvers.problem import Extent, Problem, Tally, build_problem, rough_fit, solver_of
from popest_jax.runtime import padded_size

_ALWAYS_WHOLE = 6
_WORTH_LEAVING_OUT = 0.75
_TIE = 1e-4


class Choice(NamedTuple):
    """The search under each assumption about absorbing lists, and the one that each table chose."""

    rivals: list[Selection]
    chosen: Int[np.ndarray, " table"]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    model: Specification
    options: Options
    extent: Extent
    _problems: dict[tuple[Specification, bool], Problem] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: Specification, options: Options, observed: Observed) -> "Plan":
        """Check that the data can occur under the model."""
        whole = observed.whole
        widest = int(max(part.span.max(initial=0) for part in observed.groups.values()))
        plan = cls(
            model, options, _extent(model, options, whole)._replace(widest=widest and padded_size(widest))
        )
        problem = plan.problem(model)
        if reason := contradiction(whole, model, problem.patterns[problem.possible]):
            raise InputError(reason)
        return plan

    def problem(self, model: Specification, whole: bool = False) -> Problem:
        """With `whole`, it has a cell for every pattern, and not only for those that the data need."""
        key = model, whole or self.extent.grid is None
        if key not in self._problems:
            extent = self.extent._replace(grid=None) if whole else self.extent
            self._problems[key] = build_problem(model, self.options.scope, extent)
        return self._problems[key]

    def problems(self, model: Specification, overlaps: Overlaps) -> list[Problem]:
        """The model's problem and, with `auto`, one for each list that the data allow to be absorbing."""
        found = [self.problem(model)]
        for name in model.used if self.options.choose_absorbing else ():
            variant = dataclasses.replace(model, absorbing=(name,))
            try:
                problem = self.problem(variant)
            except InputError:  # Another list has to come after this one.
                continue
            is_prerequisite = any(earlier == name for earlier, _ in model.ordered)
            if not is_prerequisite and not contradiction(
                overlaps, variant, problem.patterns[problem.possible]
            ):
                found.append(problem)
        return found

    def search(self, problem: Problem, tally: Tally) -> Task[Selection]:
        method, criterion = self.options.select, self.options.criterion
        if method in ("forward", "backward", "both"):
            return search.stepwise(problem, tally, criterion, method)
        searches = {"none": starting, "accelerated": search.accelerated, "threshold": search.threshold}
        return searches.get(method, all_models)(problem, tally, criterion)

    def select(self, problems: list[Problem], tally: Tally) -> Task[Choice]:
        """Search under each assumption about absorbing lists, and keep the best by BIC."""
        rivals = yield from together(self.search(problem, tally) for problem in problems)
        values = np.array([found.fits.bic for found in rivals])
        return Choice(rivals, np.argmax(values <= values.min(axis=0) + _TIE, axis=0))

    def fit_seconds(self, whole: bool = False) -> float:
        problem = self.problem(self.model, whole)
        return cost.fit_seconds(problem, int((~problem.required).sum() // 4))

    def search_seconds(self) -> float:
        """A guess at one core's time for one search. In a bootstrap, AIC takes a quarter of the terms."""
        problem, method = self.problem(self.model), self.options.select
        candidates = int((~problem.required).sum())
        steps = candidates / (4 if self.options.criterion == "aic" and method != "threshold" else 12)
        fits = {
            "none": 0,
            "threshold": steps,
            "accelerated": 2.5 * steps + candidates**2 / 200,
            "forward": candidates * (steps + 1),
            "both": candidates * (steps + 1),
            "backward": candidates**2 / 2,
        }
        count = len(hierarchical_models(problem)) if method == "all" else 1 + fits[method]
        return count * self.fit_seconds() * (1 + self.options.choose_absorbing * len(self.model.used))


def _extent(model: Specification, options: Options, overlaps: Overlaps) -> Extent:
    """A chain on many lists needs only the patterns that people have, and their subsets."""
    if solver_of(model) is not ChainKernel:
        return Extent()
    n_lists, grid = len(model.lists), None
    # The threshold search needs each pair's whole overlap.
    if n_lists > _ALWAYS_WHOLE and options.select != "threshold":
        grid = lattice(n_lists, overlaps.patterns)
        grid = (
            grid if padded_size(len(grid.states) + n_lists + 2) <= _WORTH_LEAVING_OUT * 2**n_lists else None
        )
    if grid is None and model.classes == 1:
        return Extent()
    return Extent(grid, steps_in_time(overlaps, n_lists))


def steps_in_time(overlaps: Overlaps, n_lists: int) -> int:
    """For the chain's passes that cannot choose their own, with room for terms that raise the rates."""
    _, shares = rough_fit((overlaps.low + overlaps.span / 2)[None], members(overlaps.patterns, n_lists))
    return math.ceil(-np.log1p(-shares).sum() / (0.75 * STEP_RATE))
