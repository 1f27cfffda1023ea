"""Everything that is computed for one table: the search, the interval and the diagnostics."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.errors import ConvergenceError, EstimationError
from popest_jax.inference.quantiles import central_limits
from popest_jax.multilist.data.overlaps import Overlaps
from popest_jax.multilist.fitting import diagnostics
from popest_jax.multilist.fitting.diagnostics import Goodness
from popest_jax.multilist.fitting.intervals import ProfileInterval, bootstrap, profile_interval
from popest_jax.multilist.fitting.plan import Plan
from popest_jax.multilist.fitting.selection import Selection
from popest_jax.multilist.fitting.tasks import Task, together
from popest_jax.multilist.models.structure import check_lists, check_overlap
from popest_jax.multilist.solvers.fits import Fits, Request
from popest_jax.multilist.solvers.problem import MAX_STATES, Mask, Problem, Tally
from popest_jax.results import Estimate

_FITS_PER_PROFILE = 16
# Up to this many patterns, a result shows every cell even if the search had no need of them.
_ALWAYS_SHOWN = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Analysis:
    """What was not asked for, or would have taken too long, is None or empty.

    `fit` is that of the chosen model once more, with its information, in the cells of `problem`.
    """

    plan: Plan
    overlaps: Overlaps
    found: Selection
    rivals: list[Selection]
    problem: Problem
    tally: Tally
    fit: Fits
    profile: ProfileInterval | None = None
    replicates: Float[np.ndarray, "replicate 2"] | None = None
    goodness: Goodness | None = None
    has_every_model: bool = True
    left_out: dict[str, Selection | None] = dataclasses.field(default_factory=dict)

    @property
    def is_nearly_complete(self) -> bool:
        """With under one person unseen, a resample misses nobody, and shows too little spread."""
        return bool(self.fit.unseen < 1)

    def estimates(self) -> dict[str, Estimate]:
        sizes = {"N": float(self.fit.size), "N_averaged": float(self.found.averaged[0])}
        return {
            name: Estimate(size, *self.limits(column))
            for column, (name, size) in enumerate(sizes.items())
            if not np.isnan(size)
        }

    def limits(self, column: int = 0) -> tuple[float, ...]:
        options = self.plan.options
        if self.replicates is None:
            return self.profile[:2] if self.profile and options.interval == "profile" and column == 0 else ()
        lower, upper = central_limits(self.replicates[:, column], options.level).tolist()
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
        lists, checks = len(plan.model.used), fit * (_FITS_PER_PROFILE + int((~problem.required).sum()))
        if _shows_every_cell(plan):
            checks += diagnostics.USUAL_SIMULATIONS * plan.fit_seconds(whole=True)
        return cls(estimate, checks + search * lists / (1 + options.choose_absorbing * lists))


def _shows_every_cell(plan: Plan) -> bool:
    most = MAX_STATES if plan.options.diagnostics else _ALWAYS_SHOWN
    return plan.extent.grid is None or 2 ** len(plan.model.lists) <= most


def _detailed(
    problem: Problem, tally: Tally, mask: Mask, params: Float[np.ndarray, " parameter"]
) -> Task[Fits]:
    """A fit's cells and information. With every parameter held, that takes one evaluation."""
    masks = mask[None]
    request = Request(problem, tally, np.zeros(1, int), masks, params[None], held=masks, detailed=True)
    return (yield [request])[0].take(0)


def _choose(plan: Plan, problems: list[Problem], overlaps: Overlaps) -> Task[Analysis]:
    """The search, and the chosen fit in full."""
    whole = _shows_every_cell(plan)
    tasks: list[Task[Any]] = [plan.select(problems, problems[0].tally(overlaps))]
    if whole and problems[0].kernel.is_sparse:
        # This compiles the whole graph's program on another core, while the search waits for its own.
        problem = plan.problem(problems[0].model, whole)
        tally = problem.tally(overlaps)
        tasks.append(_detailed(problem, tally, problem.required, problem.starts(tally)[0]))
    (rivals, (chosen,)), *_ = yield from together(tasks)
    found = rivals[chosen]
    _check_estimate(found, overlaps)
    problem, fit = plan.problem(found.problem.model, whole), found.fit
    tally = problem.tally(overlaps)
    again = yield from _detailed(problem, tally, fit.mask, fit.params)
    fit = fit._replace(means=again.means, filled=again.filled, information=again.information)
    return Analysis(plan, overlaps, found, rivals if len(rivals) > 1 else [], problem, tally, fit)


def analyse(
    plan: Plan, overlaps: Overlaps, with_diagnostics: bool, advance: Callable[[int], None]
) -> Task[Analysis]:
    options = plan.options
    model = plan.model.without(overlaps.empty_lists(plan.model.lists))
    check_lists(overlaps, model.lists)
    problems = plan.problems(model, overlaps)
    analysis = yield from _choose(plan, problems, overlaps)
    found, tally = analysis.found, analysis.found.problem.tally(overlaps)
    problem, fit = found.problem, found.fit._replace(information=analysis.fit.information)

    tasks: dict[str, Task[Any]] = {}
    if options.interval == "bootstrap":
        tasks["replicates"] = bootstrap(plan, problems, tally, fit, advance)
    widens = options.interval == "bootstrap" and analysis.is_nearly_complete
    if options.interval == "profile" or widens or with_diagnostics:
        tasks["profile"] = profile_interval(problem, tally, fit, options.level)
    if with_diagnostics:
        shown = analysis.problem, analysis.tally, analysis.fit
        tasks["goodness"] = diagnostics.goodness_of_fit(*shown, options.seed)
        tasks["left_out"] = diagnostics.without_each_list(plan, found)
    if options.select not in ("none", "all"):
        tasks["has_every_model"] = diagnostics.visit_close_models(plan, found, tally, with_diagnostics)
    outcomes = yield from together(tasks.values())
    analysis = dataclasses.replace(analysis, **dict(zip(tasks, outcomes, strict=True)))
    if options.interval == "profile" and analysis.profile and not analysis.profile.settled:
        raise ConvergenceError(
            "Some fits along the profile likelihood did not converge, so its limits cannot be trusted. "
            "Use --interval bootstrap, or a simpler model."
        )
    return analysis


def _check_estimate(found: Selection, overlaps: Overlaps) -> None:
    problem, fit = found.problem, found.fit
    if fit.valid:
        return
    model, terms = problem.model, problem.term_names(fit.mask)
    check_overlap(overlaps)
    parts = [f"the term{'s' * (len(terms) > 1)} {', '.join(terms)}"] * bool(terms)
    parts += [f"--heterogeneity {model.heterogeneity}"] * bool(model.heterogeneity)
    parts += [f"--classes {model.classes}"] * (model.classes > 1)
    subject = f"the model with {' and '.join(parts)}" if parts else "even the model with no terms"
    remedy = (
        "Use a simpler model, or let --select choose one." if parts else "Add a list that overlaps these."
    )
    if model.classes > 1:
        remedy = f"Give --classes {model.classes} alone, for classes with priors, or use a simpler model."
    if not fit.exists:
        raise EstimationError(
            f"There is no finite, unique estimate of N under {subject}: the overlaps that would fix it are "
            f"empty, or are used up by other parameters. {remedy}"
        )
    raise ConvergenceError(f"The fit of {subject} did not converge. {remedy}")
