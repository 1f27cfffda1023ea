"""The groups of `--by`, fitted apart or partially pooled, and one table of them all."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import numpy as np

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting.batches import Jobs, Scheduler, run_jobs
from popest_jax.epidemic.fitting.estimation import Job, estimate, prepare
from popest_jax.epidemic.fitting.parameters import Stated
from popest_jax.epidemic.fitting.pipeline import fit_series
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report import notes, tables
from popest_jax.errors import ConvergenceError, EstimationError, InputError, PopestError
from popest_jax.inference import diagnostics
from popest_jax.inference.groups import attempted
from popest_jax.results import Result, describe, grouped

MOST_GROUPS = 20_000


def fit_groups(groups: Mapping[str, Series | PopestError], options: Options, scheduler: Scheduler) -> Result:
    """Each group's result, and one table of them all."""
    options = dataclasses.replace(options, alone=False, leading=False)
    jobs = {name: attempted(partial(Job, options=options), series) for name, series in groups.items()}
    fields = {}
    if options.pool:
        jobs, fields = _pooled(jobs, options, scheduler)
    results = run_jobs(fit_series, jobs, "Fitting groups", scheduler)
    if all(isinstance(result, InputError) for result in results.values()):
        name, error = next(iter(results.items()))
        raise InputError(f"No group can be fitted. {name}: {error}")
    fits = {
        name: fit
        for name, fit in results.items()
        if isinstance(fit, Result) and "doubling_time" in fit.details
    }
    drifting = any(fit.model["transmission"] == "drifting" for fit in fits.values())
    kinds = [model.name for model in options.models]
    model = {
        "kind": kinds[0] if len(kinds) == 1 else kinds,
        "transmission": "drifting" if drifting else "constant",
    }
    fields |= {"tables": {"groups": tables.group_table(fits)} if fits else {}}
    if drifting:
        headline = (
            f"{notes.group_headline(fields['tables']['groups'], len(groups))} {fields.get('headline', '')}"
        )
        fields |= {"headline": headline.strip(), "shown": ["groups"], "summarised": True}
        fields["notes"] = [*fields.get("notes", ()), *notes.group_notes(fits)]
    return grouped(
        results,
        "growth_rate" if drifting else "R0",
        family="epidemic",
        read=notes.groups_read([series for series in groups.values() if isinstance(series, Series)]),
        model=model | {"method": options.method, "pooled": options.pool},
        level=options.level,
        **fields,
    )


def _apart(job: Job) -> tuple[np.ndarray, Stated]:
    """Draws of the logarithm of what is pooled, and the prior that they were drawn under."""
    parameters, reporting, _ = prepare(job, job.options.models[0])
    found = estimate(job, parameters, reporting)[0]
    if found.problem:
        raise ConvergenceError(found.problem)
    name, draws = "beta" if "beta" in parameters.priors else "R0", found.posterior
    values = draws[name] if name == "beta" or parameters.by_filter else draws["beta"] / draws["gamma"]
    stated = parameters.priors[name]
    assert stated is not None
    return np.log(values).ravel(), stated


def _pooled(jobs: Jobs, options: Options, scheduler: Scheduler) -> tuple[Jobs, dict]:
    """Each group with its prior from the others, and the fields of the result for them all."""
    from popest_jax.epidemic.fitting.pooling import SPREAD_PRIOR_SCALE, pooled  # NumPyro is slow to import.

    first = run_jobs(_apart, jobs, "Fitting groups apart", scheduler)
    errors = {group: error for group, error in first.items() if isinstance(error, PopestError)}
    fits = {group: found for group, found in first.items() if isinstance(found, tuple)}
    if len(fits) < 2:
        kind = (
            EstimationError
            if any(isinstance(error, EstimationError) for error in errors.values())
            else InputError
        )
        raise kind(
            "--pool needs two or more groups that can be fitted. "
            f"{next(iter(errors.values()), 'Leave it out.')}"
        )
    stated, generator = next(iter(fits.values()))[1], np.random.default_rng([options.seed, 3])
    together = pooled(
        {group: logs for group, (logs, _) in fits.items()}, stated, (options.chains, options.draws), generator
    )
    name, again = stated.name, {**jobs, **errors}
    for group, job in jobs.items():
        if isinstance(job, Job) and group in fits:
            priors = {**options.priors, name: together.priors[group]}
            texts = {**options.prior_texts, name: "from the other groups"}
            again[group] = job._replace(
                options=dataclasses.replace(options, priors=priors, prior_texts=texts)
            )
    draws = {name: together.typical, "spread": together.spread}
    estimates = {
        key: diagnostics.summarise(values, options.level, diagnostics.mixing(values))
        for key, values in draws.items()
    }
    note = (
        f"Pooled: log {name} is normal across groups, and `spread` is its standard deviation, with the prior "
        f"HalfNormal({SPREAD_PRIOR_SCALE}). Every other parameter is each group's own."
    )
    headline = (
        f"Pooled {len(fits)} of {len(jobs)} groups. In a typical one, {name} is "
        f"{describe(estimates[name], options.level)}."
    )
    return again, {"headline": headline, "estimates": estimates, "posterior": draws, "notes": [note]}
