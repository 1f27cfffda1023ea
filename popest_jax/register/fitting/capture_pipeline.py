"""From a table of capture histories to a result."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from popest_jax.errors import InputError
from popest_jax.options import refuse
from popest_jax.register.data.findings import Reading
from popest_jax.register.data.histories import NOT_SURVEYED, read_histories
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting import confidential, probabilities
from popest_jax.register.fitting.comparison import compare_models, reduced_specs
from popest_jax.register.fitting.decoding import Smoothed, smooth_everyone
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.job import Job
from popest_jax.register.models.base import Model, Params, Record
from popest_jax.register.report import captures, tables
from popest_jax.register.report.goodness import Row, goodness_table
from popest_jax.register.solvers.encoding import covariates_of
from popest_jax.register.solvers.partitions import Prepared, prepare
from popest_jax.register.solvers.states import forecast
from popest_jax.register.solvers.stretches import Data, only_chunk
from popest_jax.register.solvers.tables import log_emissions, predictors
from popest_jax.results import Result

READER = read_histories
TABLES = captures.TABLES


def fit(job: Job, candidates: Sequence[tuple[Model, Spec]]) -> Result:
    if len(candidates) > 1:
        raise InputError("Give --spec once.")
    ((model, spec),) = candidates
    simpler = reduced_specs(spec) if job.options.compare else {}
    reading = _read(job, model, spec)
    checkpoints = job.checkpoints(spec.to_dict(), reading)
    prepared = prepare(reading.people, model, reading.notes)
    job.check_profiles(prepared)
    fitted = job.fit(prepared, checkpoints)
    result = _result(
        job,
        prepared,
        reading,
        fitted.inference.model,
        fitted.inference.notes,
        fitted.is_sound,
        **fitted.fields(),
    )
    compared = compare_models(job, fitted, simpler, checkpoints)
    return fitted.checked(
        dataclasses.replace(result, tables={**result.tables, **compared}, shown=[*result.shown, *compared])
    )


def apply(job: Job, fitted: FittedModel) -> Result:
    model = fitted.structure.statement
    reading = _read(job, model, fitted.spec)
    if (found := model.given(**reading.people.traits).states) != model.states:
        raise InputError(
            f"The model has the states {', '.join(model.states)}, and these data {', '.join(found)}."
        )
    prepared = prepare(reading.people, fitted.structure, reading.notes)
    job.check_profiles(prepared)
    origin = fitted.provenance | job.origin | {"fitted_to": fitted.provenance.get("input")}
    notes = ["The model was applied as it was fitted, not fitted to these data."]
    return _result(job, prepared, reading, fitted, notes, True, estimates={}, provenance=origin)


def _read(job: Job, model: Model, spec: Spec) -> Reading:
    refuse(
        {"--breakdown": job.outputs.breakdowns}, "is for yearly counts of people; for animals, use --profile"
    )
    return job.read(read_histories, spec, covariates_of(model, spec))


def _result(
    job: Job,
    prepared: Prepared,
    reading: Reading,
    model: FittedModel,
    notes: list[str],
    decode: bool,
    **fields: Any,
) -> Result:
    level, disclosure = job.options.level, job.outputs.disclosure
    value, rows = smooth_everyone(prepared, model.params, job, _recaptures, reading.ids if decode else None)
    goodness = goodness_table([row for part in rows for row in part], prepared.people.times)
    found = probabilities.tables(model, prepared.examples, job.outputs.profiles, level)
    found["goodness_of_fit"] = goodness
    found["data_quality"], findings = tables.data_quality(reading.findings, disclosure)
    notes = [*notes, *findings, *reading.notes]
    shared = {
        "level": level,
        "notes": notes,
        "provenance": model.provenance,
        "fitted": model,
        "log_likelihood": value,
    }
    found, fields = confidential.publishable(job, prepared, found, shared | fields)
    return captures.as_result(model.structure, found, **fields)


@jax.jit
def _chances(
    model: Model, params: Params, data: Data, seen: Record
) -> Float[Array, "mark profile state class"]:
    observed = predictors(model, params, only_chunk(data).design, "emission")
    return jax.numpy.exp(jax.vmap(lambda one: observed.over(partial(log_emissions, model, seen=one)))(seen))


def _recaptures(part: Smoothed) -> list[Row]:
    """The observed and expected recaptures in each state, on each occasion."""
    steps, counts, occasions = part.encoded.steps, part.people.counts, len(part.people.times)
    marks, mark = part.people.traits["marks"], steps.seen["mark"]
    step, _, after = forecast(part.encoded, part.posterior, counts, [mark != NOT_SURVEYED])
    chances = np.asarray(_chances(part.model, part.params, part.data, {"mark": np.arange(len(marks))}))
    rows = []
    for state, name in enumerate(marks):
        seen = np.einsum("gsc,gsc->g", after, chances[state, part.encoded.observed.of_step[step]])
        expected = np.bincount(steps.time[step], seen * (mark[step] != NOT_SURVEYED), occasions)
        observed = np.bincount(steps.time, counts[steps.person] * (mark == state), occasions)
        label = "recaptures" if len(marks) == 1 else f"recaptures in {name}"
        rows += [("event", label, time, observed[time], expected[time]) for time in range(1, occasions)]
    return rows
