"""From what was read to what was found, by each of the three routes."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from popest_jax.errors import InputError, PopestError
from popest_jax.inference.groups import run_groups
from popest_jax.inference.workers import open_workers
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.fitting.analysis import Analysis
from popest_jax.multilist.fitting.estimation import (
    Estimation,
    estimate,
    with_simpler_models,
    without_each_list,
)
from popest_jax.multilist.fitting.plan import Plan
from popest_jax.multilist.fitting.regression import Regression, build_regression
from popest_jax.multilist.fitting.searching import Outcome, announce_wait, run_searches
from popest_jax.multilist.models import LogLinearModel
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import check_overlap, contradiction
from popest_jax.multilist.options import Options
from popest_jax.multilist.solvers.problem import Scope
from popest_jax.progress import progress
from popest_jax.runtime import preferring_cpu

if TYPE_CHECKING:
    from popest_jax.multilist.fitting.classes import Sampled

Item = TypeVar("Item")

# From so many strata, an accelerator's lanes repay its launches.
STRATA_FOR_AN_ACCELERATOR = 1000

# In seconds of one core.
_QUICK_DIAGNOSTICS = 3
_LONGEST_DEFAULT_CHAIN = 40


class Averages(NamedTuple):
    """Each model's estimation, the reported one first. `choice` is the search for an absorbing list."""

    estimations: list[Estimation]
    choice: Analysis | None
    notes: list[str]


def average(
    models: Sequence[Specification], observed: Observed, options: Options, may_switch: bool
) -> Averages:
    """Laplace's method. With `may_switch`, a chain that would be slow gives way to the log-linear model."""
    check_overlap(observed.whole)
    choice = _choose_absorbing(models[0], observed, options) if options.choose_absorbing else None
    if choice is not None:
        models = [dataclasses.replace(model, absorbing=choice.problem.model.absorbing) for model in models]
    with nullcontext() if len(observed.absent) >= STRATA_FOR_AN_ACCELERATOR else preferring_cpu():
        first, notes = _affordable(models[0], observed, options, may_switch)
        others = [build_regression(model, observed, options.select == "auto") for model in models[1:]]
        return Averages(_estimations([first, *others], observed, options), choice, notes)


def _estimations(regressions: Sequence[Regression], observed: Observed, options: Options) -> list[Estimation]:
    for each in regressions:
        if reason := contradiction(observed.whole, each.model, each.patterns[each.possible]):
            raise InputError(reason)
    seconds = [_seconds(each, observed, options) for each in regressions]
    announce_wait(sum(seconds), "--model loglinear, fewer strata")
    with open_workers(options.scheduler) as workers, progress("Fitting") as advance:
        found, *compared = (estimate(each, observed, options, workers, advance) for each in regressions)
        if not observed.is_grouped:
            found = with_simpler_models(found, workers) if found.regression.is_auto else found
            is_quick = len(observed.lists) * seconds[0] < _QUICK_DIAGNOSTICS
            wanted = is_quick if options.diagnostics is None else options.diagnostics
            found = without_each_list(found, workers) if wanted and len(observed.lists) > 2 else found
    return [found, *compared]


def _seconds(regression: Regression, observed: Observed, options: Options) -> float:
    """A guess at one core's time, from the usual number of evaluations that a stratum takes."""
    is_exact = observed.profiles.is_complete.all() and not observed.profiles.span.any()
    evaluations = 30 if options.pool else 3 + len(regression.scenarios) * (6 if is_exact else 40)
    return len(observed.absent) * evaluations * regression.seconds


def _affordable(
    model: Specification, observed: Observed, options: Options, may_switch: bool
) -> tuple[Regression, list[str]]:
    build = partial(build_regression, observed=observed, is_auto=options.select == "auto")
    if not may_switch:
        return build(model), []
    note = "With so many lists the chain would be slow, so the model is log-linear. See --model."
    other = dataclasses.replace(model, equations=LogLinearModel())
    try:
        regression = build(model)
    except InputError:  # It has too many states.
        return build(other), [note]
    is_slow = _seconds(regression, observed, options) > _LONGEST_DEFAULT_CHAIN and len(model.lists) > 7
    if is_slow and (quicker := build(other)).seconds < regression.seconds:
        return quicker, [note]
    return regression, []


def _choose_absorbing(model: Specification, observed: Observed, options: Options) -> Analysis:
    """BIC chooses the absorbing list from the whole table, with a search under each."""
    quick = {
        "select": "accelerated",
        "scope": Scope(2),
        "interval": "none",
        "diagnostics": False,
        "scheduler": None,
    }
    outcome = search([model], observed.merged(), dataclasses.replace(options, **quick))[0][""]
    if isinstance(outcome, PopestError):
        raise outcome
    return outcome.analyses[0]


@preferring_cpu()
def search(
    models: Sequence[Specification], observed: Observed, options: Options
) -> tuple[dict[str, Outcome | PopestError], list[str]]:
    """Maximum likelihood under a given or a chosen model, and then any sampling. Also the shared notes."""
    undirected = dataclasses.replace(options, scope=options.scope._replace(directed=False))
    plans = [Plan.of(model, options if model.in_time else undirected, observed) for model in models]
    outcomes, notes = run_searches(plans, observed)
    if options.method == "nuts":
        sampled = partial(_with_posterior, len(outcomes) == 1)
        outcomes = run_groups(
            sampled, _seeded(outcomes, options), label="Sampling", scheduler=options.scheduler
        )
    return outcomes, notes


def _with_posterior(parallel: bool, group: tuple[Outcome, int]) -> Outcome:
    from popest_jax.multilist.fitting.posterior import sample

    posterior, groups = sample(group[0].analyses[0], group[1], parallel)
    return group[0]._replace(posterior=posterior, groups=groups)


def _seeded(
    groups: Mapping[str, Item | PopestError], options: Options
) -> dict[str, tuple[Item, int] | PopestError]:
    """The groups' draws are added up, so each needs its own random numbers."""
    seeds = np.random.SeedSequence(options.seed).generate_state(len(groups)).tolist()
    return {
        name: group if isinstance(group, PopestError) else (group, seed if len(groups) > 1 else options.seed)
        for (name, group), seed in zip(groups.items(), seeds, strict=True)
    }


@preferring_cpu()
def sample_latent_classes(observed: Observed, options: Options) -> "dict[str, Sampled | PopestError]":
    """Each stratum's posterior under the latent classes."""
    from popest_jax.multilist.fitting.classes import sample_classes

    sent = dataclasses.replace(options, scheduler=None)
    sample = partial(sample_classes, observed.lists, sent, not observed.is_grouped)
    return run_groups(
        sample, _seeded(observed.groups, options), label="Sampling", scheduler=options.scheduler
    )
