"""Many series in one call, spread over the cores, apart or partially pooled."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np

from popest_jax.epidemic.estimation import estimate
from popest_jax.epidemic.likelihood import padded_length
from popest_jax.epidemic.pooling import SPREAD_PRIOR_SCALE, pooled
from popest_jax.epidemic.priors import Prior
from popest_jax.epidemic.series import Series
from popest_jax.epidemic.settings import Settings
from popest_jax.epidemic.single import fit_series
from popest_jax.epidemic.specification import build_target
from popest_jax.errors import ConvergenceError, EstimationError, InputError, PopestError
from popest_jax.inference import diagnostics
from popest_jax.progress import progress
from popest_jax.results import Result, describe, grouped
from popest_jax.runtime import thread_map

Item = TypeVar("Item")
Output = TypeVar("Output")
Job = tuple[Series, Settings]

MOST_GROUPS = 20_000


def attempted(function: Callable[[Item], Output], item: Item | PopestError) -> Output | PopestError:
    """A group's error is its result, and stops no other group."""
    try:
        return item if isinstance(item, PopestError) else function(item)
    except PopestError as error:
        return error.with_traceback(None)


def fit_groups(
    groups: Mapping[str, Series | PopestError], settings: Settings, common: Mapping[str, Any], pool: bool
) -> Result:
    settings = dataclasses.replace(settings, alone=False)
    jobs = {name: attempted(lambda series: (series, settings), series) for name, series in groups.items()}
    fields: dict[str, Any] = {"notes": common["notes"]}
    if pool:
        jobs, fields = _pooled_jobs(groups, jobs, settings, common)
    results = _each("Fitting groups", partial(fit_series, common={"notes": (), "provenance": {}}), jobs)
    if all(isinstance(result, InputError) for result in results.values()):
        name, error = next(iter(results.items()))
        raise InputError(f"No group can be fitted. {name}: {error}")
    kinds = [model.name for model in settings.models]
    model = {"kind": kinds[0] if len(kinds) == 1 else kinds, "method": settings.method, "pooled": pool}
    return grouped(
        results,
        "R0",
        family="epidemic",
        model=model,
        level=settings.level,
        provenance=common["provenance"],
        **fields,
    )


def _each(
    label: str, function: Callable[[Series, Settings], Output], jobs: Mapping[str, Job | PopestError]
) -> dict[str, Output | PopestError]:
    """One series of each padded length goes first, alone, or every thread would compile the same programs."""
    leaders = {
        padded_length(len(job[0].counts)): name
        for name, job in jobs.items()
        if not isinstance(job, PopestError)
    }.values()
    followers = [name for name in jobs if name not in leaders]
    with progress(label, len(jobs)) as advance:

        def one(name: str) -> tuple[str, Output | PopestError]:
            output = attempted(
                lambda job: function(job[0], dataclasses.replace(job[1], leading=name in leaders)), jobs[name]
            )
            advance(1)
            return name, output

        outputs = dict([*map(one, leaders), *thread_map(one, followers)])
    return {name: outputs[name] for name in jobs}


def _pooled_jobs(
    groups: Mapping[str, Series | PopestError],
    apart: Mapping[str, Job | PopestError],
    settings: Settings,
    common: Mapping[str, Any],
) -> tuple[dict[str, Job | PopestError], dict[str, Any]]:
    """Each group with its prior from the others, and the fields of the result for them all."""

    def separately(series: Series, settings: Settings) -> tuple[np.ndarray, Prior]:
        found = estimate(build_target(series, settings.models[0], settings)[0], series, settings)
        if found.problem or found.posterior is None:
            raise ConvergenceError(found.problem or "")
        values, priors = found.posterior.values, found.target.coordinates.priors
        draws = values["beta"] if "beta" in priors else values["beta"] / values["gamma"]
        return np.log(draws).ravel(), priors["beta" if "beta" in priors else "R0"]

    name = "beta" if "beta" in settings.priors else "R0"
    first = _each("Fitting groups apart", separately, apart)
    fits = {group: found for group, found in first.items() if not isinstance(found, PopestError)}
    if len(fits) < 2:
        errors = [error for error in first.values() if isinstance(error, PopestError)]
        kind = EstimationError if any(isinstance(error, EstimationError) for error in errors) else InputError
        raise kind(
            f"--pool needs two or more groups that can be fitted. {errors[0] if errors else 'Leave it out.'}"
        )
    logs, generator = (
        {group: draws for group, (draws, _) in fits.items()},
        np.random.default_rng([settings.seed, 3]),
    )
    together = pooled(logs, next(iter(fits.values()))[1], (settings.chains, settings.draws), generator)
    texts = {**settings.prior_texts, name: "from the other groups"}
    jobs: dict[str, Any] = dict(first)
    for group, prior in together.priors.items():
        jobs[group] = (
            groups[group],
            dataclasses.replace(settings, priors={**settings.priors, name: prior}, prior_texts=texts),
        )
    draws = {
        name if name == "beta" or settings.models[0].built_in else "beta_over_gamma": together.typical,
        "spread": together.spread,
    }
    estimates = {
        key: diagnostics.summarise(values, settings.level, diagnostics.mixing(values))
        for key, values in draws.items()
    }
    typical = next(iter(draws))
    note = (
        f"Pooled: log {typical} is normal across groups, and `spread` is "
        "its standard deviation, with the prior "
        f"HalfNormal({SPREAD_PRIOR_SCALE}). Every other parameter is each group's own."
    )
    answer = describe(estimates[typical], settings.level)
    headline = f"Pooled {len(fits)} of {len(groups)} groups. In a typical one, {typical} is {answer}."
    return jobs, {
        "headline": headline,
        "estimates": estimates,
        "posterior": draws,
        "notes": [*common["notes"], note],
    }
