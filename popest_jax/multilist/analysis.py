"""Everything that is computed for one table: the search, the interval and the diagnostics."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.errors import ConvergenceError, EstimationError
from popest_jax.inference.bootstrap import percentile_limits
from popest_jax.inference.tasks import Task, together
from popest_jax.multilist import diagnostics
from popest_jax.multilist.data import Overlaps, check_lists
from popest_jax.multilist.diagnostics import Goodness
from popest_jax.multilist.fits import Fits
from popest_jax.multilist.intervals import ProfileInterval, bootstrap, profile_interval
from popest_jax.multilist.plan import Plan
from popest_jax.multilist.problem import Problem, Tally
from popest_jax.multilist.search import Found, Models
from popest_jax.results import Estimate

_FITS_PER_PROFILE = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """What was not asked for, or would have taken too long, is None or empty."""

    plan: Plan
    tally: Tally
    found: Found
    rivals: list[Found]
    profile: ProfileInterval | None = None
    replicates: Float[np.ndarray, "replicate 2"] | None = None
    goodness: Goodness | None = None
    left_out: dict[str, Found | None] = dataclasses.field(default_factory=dict)
    neighbours: list[Models] = dataclasses.field(default_factory=list)

    @property
    def problem(self) -> Problem:
        return self.found.problem

    @property
    def fit(self) -> Fits:
        return self.found.fit

    @property
    def is_nearly_complete(self) -> bool:
        """With under one person unseen, a resample misses nobody, and shows too little spread."""
        return bool(self.fit.unseen < 1)

    def estimates(self) -> dict[str, Estimate]:
        sizes = {"N": float(self.fit.size), "N_averaged": self.found.averaged}
        return {
            name: Estimate(size, *self._limits(column))
            for column, (name, size) in enumerate(sizes.items())
            if not np.isnan(size)
        }

    def _limits(self, column: int) -> tuple[float, ...]:
        options = self.plan.options
        if self.replicates is None:
            return self.profile[:2] if self.profile and options.interval == "profile" and column == 0 else ()
        lower, upper = percentile_limits(self.replicates[:, column], options.level)
        if self.is_nearly_complete and self.profile:
            lower, upper = min(lower, self.profile.lower), max(upper, self.profile.upper)
        seen = float(self.fit.observed)
        return max(lower, seen), max(upper, seen)


class Effort(NamedTuple):
    """Guesses at one core's seconds for one table."""

    estimate: float
    diagnostics: float

    @classmethod
    def of(cls, plan: Plan) -> "Effort":
        options, problem = plan.options, plan.problem(plan.model)
        search, fit = plan.search_seconds(), plan.fit_seconds()
        estimate = search * (1 + options.replicates * (options.interval == "bootstrap"))
        estimate += fit * _FITS_PER_PROFILE * (options.interval == "profile")
        fits = diagnostics.USUAL_SIMULATIONS + _FITS_PER_PROFILE + int((~problem.required).sum())
        return cls(
            estimate, fit * fits + search * len(plan.model.used) / (1 + options.auto * len(plan.model.used))
        )


def analyse(
    plan: Plan, overlaps: Overlaps, with_diagnostics: bool, advance: Callable[[int], None]
) -> Task[Analysis]:
    options = plan.options
    model = plan.model.without(overlaps.empty_lists(plan.model.lists))
    check_lists(overlaps, model)
    problems = plan.problems(model, overlaps)
    tally = problems[0].tally(overlaps)
    found, rivals = yield from plan.select(problems, tally)
    _check_estimate(found, overlaps)
    analysis = Analysis(plan, tally, found, rivals)
    problem, fit = found.problem, found.fit

    tasks: dict[str, Task[Any]] = {}
    if options.interval == "bootstrap":
        tasks["replicates"] = bootstrap(plan, problems, tally, fit, advance)
    widens = options.interval == "bootstrap" and analysis.is_nearly_complete
    if options.interval == "profile" or widens or with_diagnostics:
        tasks["profile"] = profile_interval(problem, tally, fit, options.level)
    if with_diagnostics:
        tasks["goodness"] = diagnostics.goodness_of_fit(problem, tally, fit, options.seed)
        tasks["left_out"] = diagnostics.without_each_list(plan, found)
        if options.select in ("accelerated", "threshold", "forward", "backward"):
            tasks["neighbours"] = diagnostics.neighbours(found, tally, options.criterion)
    outcomes = yield from together(tasks.values())
    analysis = dataclasses.replace(analysis, **dict(zip(tasks, outcomes, strict=True)))
    if options.interval == "profile" and analysis.profile and not analysis.profile.settled:
        raise ConvergenceError(
            "Some fits along the profile likelihood did not converge, so its limits cannot be trusted. "
            "Use --interval bootstrap, or a simpler model."
        )
    return analysis


def _check_estimate(found: Found, overlaps: Overlaps) -> None:
    problem, fit = found.problem, found.fit
    if fit.valid:
        return
    model, terms = problem.model, problem.term_names(fit.mask)
    if not (np.bitwise_count(overlaps.patterns[overlaps.low > 0]) > 1).any():
        raise EstimationError(
            "There is no finite estimate of N: nobody is known to be on more than one list, and any larger "
            "population would explain that better. Check the record linkage, or add a list that overlaps."
        )
    parts = [f"the term{'s' * (len(terms) > 1)} {', '.join(terms)}"] * bool(terms)
    parts += [f"--heterogeneity {model.heterogeneity}"] * bool(model.heterogeneity)
    parts += [f"--classes {model.classes}"] * (model.classes > 1)
    subject = f"the model with {' and '.join(parts)}" if parts else "even the model with no terms"
    remedy = (
        "Use a simpler model, or let --select choose one." if parts else "Add a list that overlaps these."
    )
    if not fit.exists:
        raise EstimationError(
            f"There is no finite, unique estimate of N under {subject}: the overlaps that would fix it are "
            f"empty, or are used up by other parameters. {remedy}"
        )
    raise ConvergenceError(f"The fit of {subject} did not converge. {remedy}")
