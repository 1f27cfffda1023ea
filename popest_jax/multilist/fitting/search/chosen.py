"""Each table's chosen model with its interval and diagnostics, for all the strata side by side."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from popest_jax.errors import ConvergenceError, EstimationError, PopestError
from popest_jax.inference.groups import run_groups
from popest_jax.inference.quantiles import central_limits
from popest_jax.multilist.data.overlaps import Observed, Overlaps
from popest_jax.multilist.fitting.search import diagnostics
from popest_jax.multilist.fitting.search.lockstep import Task, evaluated, run, together
from popest_jax.multilist.fitting.search.procedure import Procedure
from popest_jax.multilist.fitting.search.profile import Profile, profile_interval
from popest_jax.multilist.fitting.search.selection import Selection
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import check_lists, check_overlap
from popest_jax.multilist.options import Options, Scheduler
from popest_jax.multilist.solvers.batching import serve
from popest_jax.multilist.solvers.kernels import MAX_STATES
from popest_jax.multilist.solvers.maximum_likelihood import Fits
from popest_jax.multilist.solvers.model_space import ModelSpace, Tally
from popest_jax.progress import progress
from popest_jax.results import Estimate

Advance = Callable[[int], None]

_FITS_PER_PROFILE = 16
# Up to this many patterns, a result shows every cell even if the search had no need of them.
_ALWAYS_SHOWN = 1024


@dataclasses.dataclass(frozen=True, eq=False)
class Chosen:
    """One table's model. What was not asked for, or would have taken too long, is None or empty.

    Attributes:
        rivals: the search under each assumption about absorbing lists, of which `found` won.
        fit: that of the chosen model once more, with its information, in the cells of `space`.
        compared: the same under each further `--model`, or why it has no estimate.
    """

    options: Options
    overlaps: Overlaps
    found: Selection
    rivals: list[Selection]
    space: ModelSpace
    tally: Tally
    fit: Fits
    profile: Profile | None = None
    replicates: Float[np.ndarray, "replicate 2"] | None = None
    goodness: diagnostics.Goodness | None = None
    has_every_model: bool = True
    left_out: dict[str, Selection | None] = dataclasses.field(default_factory=dict)
    compared: tuple["Chosen | str", ...] = ()

    @property
    def is_nearly_complete(self) -> bool:
        """With under one person unseen, a resample misses nobody, and shows too little spread."""
        return bool(self.fit.unseen < 1)

    def estimates(self) -> dict[str, Estimate]:
        """N and, after `--select all`, its average over the models."""
        sizes = {"N": float(self.fit.size), "N_averaged": float(self.found.averaged[0])}
        return {
            name: Estimate(size, *self.limits(column))
            for column, (name, size) in enumerate(sizes.items())
            if not np.isnan(size)
        }

    def limits(self, column: int = 0) -> tuple[float, ...]:
        """Those of N or of its average, if there are any."""
        if self.replicates is None:
            is_wanted = self.options.interval == "profile" and column == 0
            return self.profile[:2] if self.profile and is_wanted else ()
        lower, upper = central_limits(self.replicates[:, column], self.options.level).tolist()
        if self.is_nearly_complete and self.profile:
            lower, upper = min(lower, self.profile.lower), max(upper, self.profile.upper)
        return max(lower, float(self.fit.observed)), max(upper, float(self.fit.observed))


def expected_seconds(procedure: Procedure) -> tuple[float, float]:
    """Guesses at one core's time for one table's estimate, and for its diagnostics."""
    options, search, fit = procedure.options, procedure.search_seconds(), procedure.fit_seconds()
    estimate = search * (1 + options.replicates * (options.interval == "bootstrap"))
    estimate += fit * _FITS_PER_PROFILE * (options.interval == "profile")
    checks = fit * (_FITS_PER_PROFILE + int((~procedure.space(procedure.model).required).sum()))
    if _shows_every_cell(procedure):
        checks += diagnostics.USUAL_SIMULATIONS * procedure.fit_seconds(whole=True)
    lists = len(procedure.model.used)
    return estimate, checks + search * lists / (1 + options.choose_absorbing * lists)


def choose_for_each(
    procedures: Sequence[Procedure], observed: Observed, is_checked: bool, scheduler: Scheduler
) -> dict[str, Chosen | PopestError]:
    """Each stratum's model under the first procedure, with the others beside it and perhaps diagnostics."""
    if scheduler is not None:
        return run_groups(partial(_alone, procedures, is_checked), observed.groups, scheduler=scheduler)
    options, n_groups = procedures[0].options, len(observed.groups)
    is_bootstrap = options.interval == "bootstrap"
    total = n_groups * len(procedures) * options.replicates if is_bootstrap else n_groups
    at_once = max(1, 2 * procedures[0].most_tables() // (min(options.replicates, 512) if is_bootstrap else 8))
    with progress("Bootstrap" if is_bootstrap else "Fitting", total if total > 1 else None) as advance:
        tasks = (_compare(procedures, part, is_checked, advance) for part in observed.groups.values())
        return dict(zip(observed.groups, run(together(tasks, at_once), serve), strict=True))


def _alone(procedures: Sequence[Procedure], is_checked: bool, overlaps: Overlaps) -> Chosen | PopestError:
    return run(_compare(procedures, overlaps, is_checked, lambda _: None), serve)


def _compare(
    procedures: Sequence[Procedure], overlaps: Overlaps, is_checked: bool, advance: Advance
) -> Task[Chosen | PopestError]:
    """A failure is returned, so that the other strata go on."""
    try:
        first, compared = (yield from _with_interval(procedures[0], overlaps, is_checked, advance)), []
    except PopestError as error:
        return error
    for other in procedures[1:]:
        try:
            compared.append((yield from _with_interval(other, overlaps, False, advance)))
        except EstimationError as error:
            compared.append(f"Missing from the comparison: a {other.model.equations.name} model. {error}")
    advance(first.options.interval != "bootstrap")
    return dataclasses.replace(first, compared=tuple(compared))


def _with_interval(
    procedure: Procedure, overlaps: Overlaps, is_checked: bool, advance: Advance
) -> Task[Chosen]:
    options, model = procedure.options, procedure.model.without(overlaps.empty_lists(procedure.model.lists))
    check_lists(overlaps, model.lists)
    check_overlap(overlaps)
    chosen = yield from _choose(procedure, model, overlaps)
    found, tasks = chosen.found, dict[str, Task[Any]]()
    tally, fit = found.space.tally(overlaps), found.fit._replace(information=chosen.fit.information)
    if options.interval == "bootstrap":
        tasks["replicates"] = procedure.bootstrap([each.space for each in chosen.rivals], tally, fit, advance)
    widens = options.interval == "bootstrap" and chosen.is_nearly_complete
    if options.interval == "profile" or widens or is_checked:
        tasks["profile"] = profile_interval(found.space, tally, fit, options.level)
    if is_checked:
        tasks["goodness"] = diagnostics.goodness_of_fit(chosen.space, chosen.tally, chosen.fit, options.seed)
        tasks["left_out"] = diagnostics.without_each_list(procedure, found)
    if options.select not in ("none", "all"):
        tasks["has_every_model"] = diagnostics.visit_close_models(procedure, found, tally, is_checked)
    outcomes = yield from together(tasks.values())
    chosen = dataclasses.replace(chosen, **dict(zip(tasks, outcomes, strict=True)))
    if options.interval == "profile" and chosen.profile and not chosen.profile.settled:
        raise ConvergenceError(
            "Some fits along the profile likelihood did not converge, so its limits cannot be trusted. "
            "Use --interval bootstrap, or a simpler model."
        )
    return chosen


def _shows_every_cell(procedure: Procedure) -> bool:
    most = MAX_STATES if procedure.options.diagnostics else _ALWAYS_SHOWN
    return procedure.grid.sets is None or 2 ** len(procedure.model.lists) <= most


def _choose(procedure: Procedure, model: Specification, overlaps: Overlaps) -> Task[Chosen]:
    """The search, and the chosen fit in full."""
    spaces, whole = procedure.rivals(model, overlaps), _shows_every_cell(procedure)
    tasks: list[Task[Any]] = [procedure.choose(spaces, spaces[0].tally(overlaps))]
    if whole and spaces[0].kernel.is_sparse:
        # This compiles the whole graph's program on another core, while the search waits for its own.
        space = procedure.space(model, whole)
        tally = space.tally(overlaps)
        tasks.append(evaluated(space, tally, space.required, space.starts(tally)))
    (rivals, (best,)), *_ = yield from together(tasks)
    found, fit = rivals[best], rivals[best].fit
    if not fit.valid and model.classes > 1 and not model.is_penalised:
        # A class that is ever larger and harder to list often fits ever better (Link, Biometrics, 2003).
        return (yield from _choose(procedure, dataclasses.replace(model, is_penalised=True), overlaps))
    if not fit.valid:
        raise _no_estimate(found)
    space = procedure.space(found.space.model, whole)
    tally = space.tally(overlaps)
    again = yield from evaluated(space, tally, fit.mask, fit.params)
    fit = fit._replace(means=again.means, filled=again.filled, information=again.information)
    return Chosen(procedure.options, overlaps, found, rivals, space, tally, fit)


def _no_estimate(found: Selection) -> EstimationError:
    model, terms = found.space.model, found.space.term_names(found.fit.mask)
    parts = [f"the term{'s' * (len(terms) > 1)} {', '.join(terms)}"] * bool(terms)
    parts += [f"--heterogeneity {model.heterogeneity}"] * bool(model.heterogeneity)
    parts += [f"--classes {model.classes}"] * (model.classes > 1)
    subject = f"the model with {' and '.join(parts)}" if parts else "even the model with no terms"
    remedy = (
        "Use a simpler model, or let --select choose one." if parts else "Add a list that overlaps these."
    )
    if found.fit.exists:
        return ConvergenceError(f"The fit of {subject} did not converge. {remedy}")
    return EstimationError(
        f"There is no finite, unique estimate of N under {subject}: the overlaps that would fix it are "
        f"empty, or are used up by other parameters. {remedy}"
    )
