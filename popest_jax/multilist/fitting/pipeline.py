"""Runs the analyses of all groups side by side, and gathers their results."""

import math
from collections.abc import Callable, Sequence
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


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{10 * math.ceil(seconds / 10)} seconds"


def _weigh(plans: Sequence[Plan], n_groups: int) -> tuple[bool, list[str]]:
    """Announce a long wait, and decide whether the diagnostics are run."""
    options, efforts = plans[0].options, [Effort.of(plan) for plan in plans]
    checking, fitting = (
        n_groups * efforts[0].diagnostics,
        n_groups * sum(effort.estimate for effort in efforts),
    )
    is_quick = checking < max(_QUICK_DIAGNOSTICS, fitting / 4)
    wanted = is_quick if options.diagnostics is None else options.diagnostics
    seconds = (fitting + wanted * checking) / core_count()
    if seconds > _LONG_WAIT:
        is_bootstrap = options.interval == "bootstrap"
        quicker = "--interval profile, fewer --replicates" if is_bootstrap else "--select none"
        announce(
            f"Expected time: roughly {_duration(seconds)}. For a quicker answer use {quicker} or fewer lists."
        )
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


def run_plans(
    plans: Sequence[Plan], observed: Observed
) -> tuple[dict[str, Outcome | PopestError], list[str]]:
    """Each group's outcome, and the notes that they share."""
    options, n_groups = plans[0].options, len(observed.groups)
    with_diagnostics, skipped = _weigh(plans, n_groups)
    outcomes = dict(zip(observed.groups, _analyse_groups(plans, observed, with_diagnostics), strict=True))
    if options.method == "nuts":
        from popest_jax.multilist.fitting.posterior import sample

        # The groups' draws are added up, so each needs its own random numbers.
        seeds = np.random.SeedSequence(options.seed).generate_state(n_groups).tolist()
        seeds = dict(zip(outcomes, seeds if n_groups > 1 else [options.seed], strict=True))

        def sampled(name: str) -> Outcome:
            if isinstance(outcome := outcomes[name], PopestError):
                raise outcome
            return outcome._replace(
                posterior=sample(outcome.analyses[0], seeds[name], parallel=n_groups == 1)
            )

        outcomes = run_groups(sampled, {name: name for name in outcomes}, label="Sampling")
    return outcomes, [*observed.notes, *skipped]
