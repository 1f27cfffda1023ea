"""From a table of person-years to a result."""

from collections.abc import Sequence
from typing import Any

from popest_jax.errors import EstimationError, InputError
from popest_jax.register.data.findings import Reading
from popest_jax.register.data.read_panel import read_panel
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting import confidential, counts, probabilities
from popest_jax.register.fitting.comparison import compare_models, reduced_specs
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.job import Job, Reader
from popest_jax.register.fitting.tallies import groups_of
from popest_jax.register.models.base import Model
from popest_jax.register.report import population, tables
from popest_jax.register.solvers.encoding import covariates_of
from popest_jax.register.solvers.partitions import Prepared, prepare
from popest_jax.results import Result

TABLES = population.TABLES


def reader(model: Model) -> Reader:
    return read_panel


def fit(job: Job, candidates: Sequence[tuple[Model, Spec]]) -> Result:
    if len(candidates) > 1:
        raise InputError("Several specs are compared only for capture histories. Give --spec once.")
    ((model, spec),) = candidates
    simpler = reduced_specs(spec) if job.options.compare else {}
    reading = job.read(read_panel, spec, covariates_of(model, spec))
    checkpoints = job.checkpoints(spec.to_dict(), reading)
    prepared = _prepared(job, prepare(reading.people, model, reading.notes))
    fitted = job.fit(prepared, checkpoints)
    try:
        found, notes, _ = _tabulate(job, prepared, reading, fitted.inference.model, fitted.is_sound)
    except EstimationError as error:
        raise EstimationError(" ".join([str(error), *fitted.inference.notes[:1]])) from error
    found |= compare_models(job, fitted, simpler, checkpoints, found["population"])
    notes = [*fitted.inference.notes, *notes, *reading.notes]
    return fitted.checked(
        _result(job, prepared, reading, fitted.inference.model, found, notes=notes, **fitted.fields())
    )


def apply(job: Job, fitted: FittedModel) -> Result:
    model = fitted.structure.statement
    reading = job.read(read_panel, fitted.spec, covariates_of(model, fitted.spec))
    if reading.people.traits["removes_at_once"] and "struck_off_at_once" not in fitted.structure.positions:
        raise InputError(
            "These data have removals in the year after a sure sign of life, which the model never met. "
            "Fit it again."
        )
    prepared = _prepared(job, prepare(reading.people, fitted.structure, reading.notes))
    found, notes, value = _tabulate(job, prepared, reading, fitted, True)
    notes = ["The model was applied as it was fitted, not fitted to these data.", *notes, *reading.notes]
    origin = fitted.provenance | job.origin | {"fitted_to": fitted.provenance.get("input")}
    fields = {"estimates": {}, "log_likelihood": value, "notes": notes, "provenance": origin}
    return _result(job, prepared, reading, fitted, found, **fields)


def _prepared(job: Job, prepared: Prepared) -> Prepared:
    """Meet a bad profile or breakdown before the fit, not after it."""
    job.check_profiles(prepared)
    if job.outputs.breakdowns:
        groups_of(prepared.people.take(prepared.members[0]).steps(), job.outputs.breakdowns)
    return prepared


def _tabulate(
    job: Job, prepared: Prepared, reading: Reading, model: FittedModel, decode: bool
) -> tuple[dict[str, Any], list[str], float]:
    """The tables, their notes and the log-likelihood."""
    outputs, times = job.outputs, prepared.people.times
    totals = counts.totals(prepared, model.params, job, reading.ids if decode else None)
    frame = counts.with_intervals(prepared, totals, model, job)
    found = tables.count_tables(frame, times, outputs.breakdowns)
    found |= probabilities.tables(model, prepared.examples, outputs.profiles, job.options.level)
    found["goodness_of_fit"] = totals.goodness
    found["data_quality"], notes = tables.data_quality(reading.findings, outputs.disclosure)
    notes = [*population.fit_notes(found["goodness_of_fit"]), *notes, *counts.undetermined(frame, times)]
    return found, notes, totals.log_likelihood


def _result(
    job: Job, prepared: Prepared, reading: Reading, model: FittedModel, found: dict[str, Any], **fields: Any
) -> Result:
    shared = {"level": job.options.level, "provenance": model.provenance, "fitted": model}
    found, fields = confidential.publishable(job, prepared, found, shared | fields)
    return population.as_result(model.structure, found, **fields)
