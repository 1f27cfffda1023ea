"""What every table of one call shares: the options, the shapes of the programs, and the search."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from popest_jax.errors import InputError
from popest_jax.inference.tasks import Task, together
from popest_jax.multilist import cost, search
from popest_jax.multilist.all_models import all_models, hierarchical_models
from popest_jax.multilist.data import Observed, Overlaps, contradiction
from popest_jax.multilist.options import Options
from popest_jax.multilist.problem import MAX_STATES, Problem, Tally, build_problem
from popest_jax.multilist.search import Found
from popest_jax.multilist.specification import Specification
from popest_jax.runtime import padded_size

_ALWAYS_WHOLE = 6
_TIE = 1e-4


class Selection(NamedTuple):
    """The chosen search, and with `--absorbing auto` that under each assumption."""

    found: Found
    rivals: list[Found]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    model: Specification
    options: Options
    depth: int
    widest: int
    _problems: dict[Specification, Problem] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, model: Specification, options: Options, observed: Observed) -> "Plan":
        """Check that the data can occur under the model."""
        whole = observed.whole
        widest = int(max(part.span.max(initial=0) for part in observed.groups.values()))
        plan = cls(model, options, _depth(model, options, whole), widest and padded_size(widest))
        problem = plan.problem(model)
        if reason := contradiction(whole, model, problem.patterns[problem.possible]):
            raise InputError(reason)
        return plan

    def problem(self, model: Specification) -> Problem:
        if model not in self._problems:
            self._problems[model] = build_problem(model, self.options.scope, self.depth, self.widest)
        return self._problems[model]

    def problems(self, model: Specification, overlaps: Overlaps) -> list[Problem]:
        """The model's problem and, with `auto`, one for each list that the data allow to be absorbing."""
        found = [self.problem(model)]
        for name in model.used if self.options.auto else ():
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

    def search(self, problem: Problem, tally: Tally) -> Task[Found]:
        method, criterion = self.options.select, self.options.criterion
        if method in ("forward", "backward", "both"):
            return search.stepwise(problem, tally, criterion, method)
        searches = {"none": search.starting, "accelerated": search.accelerated, "threshold": search.threshold}
        return searches.get(method, all_models)(problem, tally, criterion)

    def select(self, problems: list[Problem], tally: Tally) -> Task[Selection]:
        """Search under each assumption about absorbing lists, and keep the best by BIC."""
        if len(problems) == 1:
            return Selection((yield from self.search(problems[0], tally)), [])
        rivals = yield from together(self.search(problem, tally) for problem in problems)
        values = np.array([found.fit.bic for found in rivals])
        return Selection(rivals[np.argmax(values <= values.min() + _TIE)], rivals)

    def fit_seconds(self) -> float:
        problem = self.problem(self.model)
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
        return count * self.fit_seconds() * (1 + self.options.auto * len(self.model.used))


def _depth(model: Specification, options: Options, overlaps: Overlaps) -> int:
    """How deep the chain's lattice must go. Cells deeper than anyone seen matter only through their sum."""
    n_lists = len(model.lists)

    def states(depth: int) -> int:
        return sum(math.comb(n_lists, size) for size in range(depth + 1))

    # The threshold search needs each pair's whole overlap, and an ordered term may first act deep down.
    if n_lists <= _ALWAYS_WHOLE or options.select == "threshold" or model.ordered:
        return n_lists
    orders = [options.scope.max_order, *(len(term.lists) for term in model.terms)]
    needed = min(max(int(np.bitwise_count(overlaps.patterns).max()), *orders), n_lists)
    padded = min(padded_size(needed, 3), n_lists)
    choices = [n_lists] * (states(padded) > 0.8 * 2**n_lists) + [padded]
    return next((depth for depth in choices if states(depth) <= MAX_STATES), needed)
