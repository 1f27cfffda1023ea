"""From what was read to what was found, by each of the three routes."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from popest_jax.errors import InputError, PopestError
from popest_jax.inference.groups import run_groups
from popest_jax.inference.workers import open_workers
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.fitting.laplace.regression import Regression, build_regression
from popest_jax.multilist.fitting.laplace.sizes import Sizes, estimate, with_simpler_models, without_each_list
from popest_jax.multilist.fitting.search.chosen import Chosen, choose_for_each, expected_seconds
from popest_jax.multilist.fitting.search.procedure import Procedure
from popest_jax.multilist.models import LogLinearModel
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.models.structure import check_overlap
from popest_jax.multilist.options import Options, Scheduler
from popest_jax.progress import announce, progress
from popest_jax.runtime import core_count, preferring_cpu

if TYPE_CHECKING:  # Importing NumPyro would slow every other fit.
    from popest_jax.multilist.fitting.sampling import Sampled, SampledClasses

Item = TypeVar("Item")

# From so many strata, an accelerator's lanes repay its launches.
_STRATA_FOR_AN_ACCELERATOR = 1000
# In seconds of one core.
_QUICK_LEAVING_OUT = 3
_QUICK_DIAGNOSTICS = 10
_LONGEST_DEFAULT_CHAIN = 40
_LONG_WAIT = 60


def _announce_wait(seconds: float, remedy: str) -> None:
    if seconds > _LONG_WAIT:
        units = (("days", 86400), ("hours", 3600), ("minutes", 60))
        spans = (f"{seconds / length:,.0f} {unit}" for unit, length in units if seconds >= 2 * length)
        wait = next(spans, f"{10 * math.ceil(seconds / 10)} seconds")
        announce(f"Expected time: roughly {wait}. For a quicker answer use {remedy} or fewer lists.")


def laplace(
    models: Sequence[Specification], observed: Observed, options: Options, scheduler: Scheduler
) -> tuple[list[Sizes], Chosen | None]:
    """N under each model, by Laplace's method, and any search that chose the absorbing list."""
    check_overlap(observed.whole)
    choice = _choose_absorbing(models[0], observed, options) if options.choose_absorbing else None
    if choice is not None:
        models = [dataclasses.replace(model, absorbing=choice.space.model.absorbing) for model in models]
    device = nullcontext() if len(observed.absent) >= _STRATA_FOR_AN_ACCELERATOR else preferring_cpu()
    with device, open_workers(scheduler) as workers:
        regressions = [_affordable(model, observed, options) for model in models]
        seconds = [_laplace_seconds(each, observed, options) for each in regressions]
        _announce_wait(sum(seconds) / core_count(), "--model loglinear, fewer strata")
        with progress("Fitting") as advance:
            found, *compared = (estimate(each, observed, options, workers, advance) for each in regressions)
        if not observed.is_grouped:
            if found.regression.is_auto and (options.diagnostics or seconds[0] < _QUICK_DIAGNOSTICS):
                found = with_simpler_models(found, workers)
            is_quick = len(observed.lists) * seconds[0] < _QUICK_LEAVING_OUT
            if len(observed.lists) > 2 and (is_quick if options.diagnostics is None else options.diagnostics):
                found = without_each_list(found, workers)
    return [found, *compared], choice


def _laplace_seconds(regression: Regression, observed: Observed, options: Options) -> float:
    """A guess at one core's time, from the usual number of evaluations that a stratum takes."""
    each = 6 if observed.profiles.is_exact else 40
    evaluations = 30 if options.pool else 3 + len(regression.scenarios) * each
    return len(observed.absent) * evaluations * regression.seconds


def _affordable(model: Specification, observed: Observed, options: Options) -> Regression:
    """Unless the options need the chain, one that would be slow gives way to the log-linear model."""
    is_auto = options.select == "auto"
    build = partial(build_regression, observed=observed, is_auto=is_auto, is_pooled=options.pool)
    if not options.is_any_model or len(model.lists) <= 7:
        return build(model)
    other = dataclasses.replace(model, equations=LogLinearModel())
    try:
        chain = build(model)
    except InputError:  # It has too many states.
        return build(other)
    is_slow = _laplace_seconds(chain, observed, options) > _LONGEST_DEFAULT_CHAIN
    return min(chain, build(other), key=lambda each: each.seconds) if is_slow else chain


def _choose_absorbing(model: Specification, observed: Observed, options: Options) -> Chosen:
    """BIC chooses the absorbing list from the whole table, with a search under each."""
    quick = dataclasses.replace(options, interval="none", diagnostics=False)
    quick = dataclasses.replace(quick, select="accelerated", max_order=2)
    if isinstance(chosen := search([model], observed.merged(), quick, None)[0][""], PopestError):
        raise chosen
    return chosen


@preferring_cpu()
def search(
    models: Sequence[Specification], observed: Observed, options: Options, scheduler: Scheduler
) -> tuple[dict[str, Chosen | PopestError], bool]:
    """Maximum likelihood under a given or a chosen model, and whether the diagnostics were run."""
    procedures = [Procedure(model, options, observed) for model in models]
    fitting, checking = len(observed.groups) * np.array([expected_seconds(each) for each in procedures]).T
    is_quick = bool(checking[0] < max(_QUICK_DIAGNOSTICS, fitting.sum() / 4))
    is_checked = is_quick if options.diagnostics is None else options.diagnostics
    quicker = "--interval profile, fewer --replicates" if options.interval == "bootstrap" else "--select none"
    _announce_wait((fitting.sum() + is_checked * checking[0]) / core_count(), quicker)
    return choose_for_each(procedures, observed, is_checked, scheduler), is_checked


@preferring_cpu()
def sample_models(
    chosen: Mapping[str, Chosen | PopestError], options: Options, scheduler: Scheduler
) -> "dict[str, Sampled | PopestError]":
    """Each stratum's posterior under its given model."""
    from popest_jax.multilist.fitting.sampling import sample_model

    sample = partial(sample_model, len(chosen) == 1)
    return run_groups(sample, _seeded(chosen, options), label="Sampling", scheduler=scheduler)


@preferring_cpu()
def latent_classes(
    observed: Observed, options: Options, scheduler: Scheduler
) -> "dict[str, SampledClasses | PopestError]":
    """Each stratum's posterior under the latent classes."""
    from popest_jax.multilist.fitting.sampling import sample_classes, seconds_for_classes

    seconds = sum(
        seconds_for_classes(len(observed.lists), part, options) for part in observed.groups.values()
    )
    threads = len(observed.groups) if observed.is_grouped else options.chains
    _announce_wait(seconds / min(threads, core_count()), "fewer --classes, fewer --draws")
    sample = partial(sample_classes, observed.lists, options, not observed.is_grouped)
    return run_groups(sample, _seeded(observed.groups, options), label="Sampling", scheduler=scheduler)


def _seeded(
    groups: Mapping[str, Item | PopestError], options: Options
) -> dict[str, tuple[Item, int] | PopestError]:
    """The groups' draws are added up, so each needs its own random numbers."""
    seeds = np.random.SeedSequence(options.seed).generate_state(len(groups)).tolist()
    return {
        name: group if isinstance(group, PopestError) else (group, seed if len(groups) > 1 else options.seed)
        for (name, group), seed in zip(groups.items(), seeds, strict=True)
    }
