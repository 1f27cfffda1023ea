"""Runs the searches of all strata side by side, so that their fits share batches."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from popest_jax.errors import EstimationError, PopestError
from popest_jax.inference.groups import run_groups
from popest_jax.multilist.data.overlaps import Observed, Overlaps
from popest_jax.multilist.fitting.analysis import Analysis, Effort, analyse
from popest_jax.multilist.fitting.intervals import tables_in_hand
from popest_jax.multilist.fitting.plan import Plan
from popest_jax.multilist.fitting.tasks import Task, run, together
from popest_jax.multilist.solvers.batch import serve
from popest_jax.progress import announce, progress
from popest_jax.runtime import core_count

if TYPE_CHECKING:
    from popest_jax.inference.nuts import Posterior

# In seconds of one core.
_QUICK_DIAGNOSTICS = 10
_LONG_WAIT = 60


class Outcome(NamedTuple):
    """One table's analysis under each model, the reported one first."""

    analyses: list[Analysis]
    notes: list[str]
    posterior: "Posterior | None" = None
    groups: dict[str, np.ndarray] | None = None


def announce_wait(core_seconds: float, remedy: str) -> None:
    """Say how long a long job will take on all the cores, and what would be quicker."""
    if (seconds := core_seconds / core_count()) > _LONG_WAIT:
        units = (("days", 86400), ("hours", 3600), ("minutes", 60))
        spans = (f"{seconds / length:,.0f} {unit}" for unit, length in units if seconds >= 2 * length)
        wait = next(spans, f"{10 * math.ceil(seconds / 10)} seconds")
        announce(f"Expected time: roughly {wait}. For a quicker answer use {remedy} or fewer lists.")


def _weigh(plans: Sequence[Plan], n_groups: int) -> tuple[bool, list[str]]:
    """Announce a long wait, and decide whether the diagnostics are run."""
    options, efforts = plans[0].options, [Effort.of(plan) for plan in plans]
    checking, fitting = (
        n_groups * efforts[0].diagnostics,
        n_groups * sum(effort.estimate for effort in efforts),
    )
    is_quick = checking < max(_QUICK_DIAGNOSTICS, fitting / 4)
    wanted = is_quick if options.diagnostics is None else options.diagnostics
    quicker = "--interval profile, fewer --replicates" if options.interval == "bootstrap" else "--select none"
    announce_wait(fitting + wanted * checking, quicker)
    if wanted or options.diagnostics is False:
        return wanted, []
    return False, [
        "The goodness-of-fit test and the fits without each list would be slow here, and were not run. "
        "Ask for them with --diagnostics."
    ]


def _group_task(
    plans: Sequence[Plan], overlaps: Overlaps, with_diagnostics: bool, advance: Callable[[int], None]
) -> Task[Outcome | PopestError]:
    """The first plan's analysis, then those to set beside it. A failure is returned, so the others go on."""
    try:
        analyses, notes = [(yield from analyse(plans[0], overlaps, with_diagnostics, advance))], []
    except PopestError as error:
        return error
    for plan in plans[1:]:
        try:
            analyses.append((yield from analyse(plan, overlaps, False, advance)))
        except EstimationError as error:
            notes.append(f"Missing from the comparison: a {plan.model.equations.name} model. {error}")
    advance(plans[0].options.interval != "bootstrap")
    return Outcome(analyses, notes)


def _analyse_groups(
    plans: Sequence[Plan], observed: Observed, with_diagnostics: bool
) -> list[Outcome | PopestError]:
    options, n_groups = plans[0].options, len(observed.groups)
    is_bootstrap = options.interval == "bootstrap"
    total = n_groups * len(plans) * options.replicates if is_bootstrap else n_groups if n_groups > 1 else None
    at_once = max(1, 2 * tables_in_hand(plans[0]) // (min(options.replicates, 512) if is_bootstrap else 8))
    with progress("Bootstrap" if is_bootstrap else "Fitting", total) as advance:
        tasks = (_group_task(plans, part, with_diagnostics, advance) for part in observed.groups.values())
        return run(together(tasks, at_once), serve)


def _analyse_alone(
    plans: Sequence[Plan], with_diagnostics: bool, overlaps: Overlaps
) -> Outcome | PopestError:
    return run(_group_task(plans, overlaps, with_diagnostics, lambda _: None), serve)


def run_searches(
    plans: Sequence[Plan], observed: Observed
) -> tuple[dict[str, Outcome | PopestError], list[str]]:
    """Each group's outcome, and the notes that they share."""
    with_diagnostics, notes = _weigh(plans, len(observed.groups))
    if (scheduler := plans[0].options.scheduler) is None:
        return dict(
            zip(observed.groups, _analyse_groups(plans, observed, with_diagnostics), strict=True)
        ), notes
    sent = [
        dataclasses.replace(plan, options=dataclasses.replace(plan.options, scheduler=None)) for plan in plans
    ]
    return run_groups(
        partial(_analyse_alone, sent, with_diagnostics), observed.groups, scheduler=scheduler
    ), notes
