"""From a table of person-years to a result."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from popest_jax.errors import EstimationError, InputError
from popest_jax.inference.checkpoints import Checkpoints, digest
from popest_jax.register.data.findings import Reading
from popest_jax.register.data.panel import NOT_FOUND, Panel
from popest_jax.register.data.read_panel import read_panel
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import People
from popest_jax.register.fitting import confidential, counts, linkage, probabilities, shrinkage
from popest_jax.register.fitting.comparison import compare_models, reduced_specs
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.job import Fit, Job, Reader
from popest_jax.register.fitting.selection import doubt
from popest_jax.register.fitting.selection.breakdowns import breakdown_terms
from popest_jax.register.fitting.selection.search import Choice, choose
from popest_jax.register.fitting.selection.terms import returner_terms, with_terms
from popest_jax.register.fitting.tallies import groups_of
from popest_jax.register.models.base import Model
from popest_jax.register.models.register import RegisterModel
from popest_jax.register.report import population, tables
from popest_jax.register.solvers.encoding import covariates_of
from popest_jax.register.solvers.partitions import Prepared, prepare
from popest_jax.results import Result

TABLES = population.TABLES
# How many of the chosen models may fail on the whole of the data before the spec is fitted as it is written.
_ATTEMPTS = 3


class Report(NamedTuple):
    """What a result is made from. `fields` are those of `Result`."""

    model: FittedModel
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    fields: dict[str, Any]


def reader(model: Model) -> Reader:
    """What reads a table for this model."""
    if not isinstance(model, RegisterModel):
        raise InputError("A model of person-years must be a subclass of register.RegisterModel.")
    return read_panel


def fit(job: Job, candidates: Sequence[tuple[Model, Spec]]) -> Result:
    """Read the panel, choose what the spec leaves unsaid, fit, count and report."""
    if len(candidates) > 1:
        raise InputError("Several specs are compared only for capture histories. Give --spec once.")
    ((model, spec),) = candidates
    if job.options.compare:
        reduced_specs(spec, required=job.options.select == "none" or spec.classes is not None)
    reading = job.read(reader(model), spec, covariates_of(model, spec))
    checkpoints = job.checkpoints(spec.as_written().to_dict(), reading)
    if job.options.select == "none":
        fitted, report = _fit_spec(job, reading, model, spec.as_written(), checkpoints)
    else:
        fitted, report = _fit_chosen(job, reading, model, checkpoints)
    simpler = reduced_specs(report.model.spec, required=False) if job.options.compare else {}
    report.tables.update(compare_models(job, fitted, simpler, checkpoints, report.tables["population"]))
    return fitted.checked(_result(job, fitted.prepared, reading, report))


def apply(job: Job, fitted: FittedModel) -> Result:
    """Read the panel, and count and report under a model that was fitted before."""
    model, spec = fitted.structure.statement, dataclasses.replace(fitted.spec, years=None)
    reading = job.read(reader(model), spec, covariates_of(model, spec))
    if reading.people.traits["removes_at_once"] and "struck_off_at_once" not in fitted.structure.positions:
        raise InputError(
            "These data have removals in the year after a sure sign of life, which the model never met. "
            "Fit it again."
        )
    prepared = _checked(job, prepare(reading.people, fitted.structure, reading.notes))
    report = _report(job, prepared, reading, fitted, counts.totals(prepared, fitted.params, job, reading.ids))
    report.notes.insert(0, "The model was applied as it was fitted, not fitted to these data.")
    origin = fitted.provenance | job.origin | {"fitted_to": fitted.provenance.get("input")}
    report.fields.update(estimates={}, provenance=origin)
    return _result(job, prepared, reading, report)


def _fit_chosen(job: Job, reading: Reading, model: Model, checkpoints: Checkpoints) -> tuple[Fit, Report]:
    panel, written = reading.people, reading.people.spec
    assert isinstance(panel, Panel)
    job.options.for_data(panel, None)
    _check_breakdowns(job, panel.take(np.arange(min(len(panel.counts), 10_000))))
    fixed, shrunk = breakdown_terms(panel, model, job.outputs.breakdowns)
    choice = choose(panel.under(with_terms(written, fixed)), model, job, checkpoints)

    failure = None
    for spec, own_choice in _fallbacks(choice):
        spec = with_terms(spec, shrunk)
        own = checkpoints if spec == written.as_written() else checkpoints.within(digest(spec.to_dict()))
        try:
            fitted, report = _fit_spec(job, reading, model, spec, own, own_choice)
        except EstimationError as error:
            failure = error
            continue
        if failure:
            report.notes.append(
                "A model that fits better was passed over, since the data do not determine it."
            )
        return fitted, report
    assert failure
    raise failure


def _fallbacks(choice: Choice) -> Iterator[tuple[Spec, Choice]]:
    """The chosen spec, and then simpler ones, for data that do not determine it."""
    if returners := returner_terms(choice.specs[0]):
        yield with_terms(choice.specs[0], returners), choice
    yield choice.specs[0], choice
    for attempt in range(1, _ATTEMPTS + 1):
        if (simpler := choice.simpler(plainest=attempt == _ATTEMPTS)) is None:
            return
        choice = simpler
        yield choice.specs[0], choice


def _fit_spec(
    job: Job,
    reading: Reading,
    model: Model,
    spec: Spec,
    checkpoints: Checkpoints,
    choice: Choice | None = None,
) -> tuple[Fit, Report]:
    notes: list[str] = []
    prepared = prepare(reading.people.under(spec), model, notes)
    if choice is not None:
        prepared = prepared._replace(structure=prepared.structure.beyond(reading.people.spec))
        # The user need not hear about columns that they never asked for.
        notes = [note for note in notes if not any(label in note for label in prepared.structure.unasked)]
        # Few people leave some of a chosen model's many coefficients too thin to resample.
        if choice.models["model"][0] != "as written" and job.options.is_bootstrap_by_default(prepared.people):
            job = dataclasses.replace(job, options=dataclasses.replace(job.options, interval="wald"))
    fitted = job.fit(_checked(job, prepared), checkpoints)
    prepared, found = fitted.prepared, fitted.inference.model
    totals = counts.totals(prepared, found.params, job, reading.ids if fitted.is_sound else None)
    panel = reading.people
    assert isinstance(panel, Panel)
    surveyed = int(np.count_nonzero(panel.known == NOT_FOUND))
    weighed = choice and doubt.doubt_of(choice, totals.tally, totals.goodness, len(panel.counts), surveyed)
    found = dataclasses.replace(found, doubt=weighed.ratios if weighed else None)
    try:
        report = _report(job, prepared, reading, found, totals)
    except EstimationError as error:
        raise EstimationError(" ".join([str(error), *fitted.inference.notes[:1]])) from error
    report.fields.update(fitted.fields())
    if choice and weighed:
        report.tables.update(
            doubt.tables(choice, weighed, report.tables["population"], prepared.people.times)
        )
        report.fields["details"]["selection"] = {
            "chosen": choice.models["model"][0],
            "people": choice.people,
            "fits": weighed.fits,
        }
    return fitted, report._replace(notes=[*fitted.inference.notes, *report.notes, *notes])


def _checked(job: Job, prepared: Prepared) -> Prepared:
    """Meet a bad profile or breakdown before the fit, not after it."""
    job.check_profiles(prepared)
    _check_breakdowns(job, prepared.people.take(prepared.members[0]))
    return prepared


def _check_breakdowns(job: Job, people: People) -> None:
    if job.outputs.breakdowns:
        groups_of(people.steps(), job.outputs.breakdowns)


def _report(
    job: Job, prepared: Prepared, reading: Reading, model: FittedModel, totals: counts.Totals
) -> Report:
    outputs, times = job.outputs, prepared.people.times
    frame = counts.with_intervals(prepared, totals, model, job)
    found = tables.count_tables(frame, times, outputs.breakdowns)
    found |= probabilities.tables(model, prepared.examples, outputs.profiles, job.options.level)
    found |= shrinkage.effects_table(model, job.options.level)
    found["never_linked"] = linkage.never_linked(totals.cohorts, found["population"], times)
    found["goodness_of_fit"] = totals.goodness
    found["data_quality"], notes = tables.data_quality(reading.findings, outputs.disclosure)
    notes = [*population.fit_notes(totals.goodness), *notes, *counts.undetermined(frame, times)]
    return Report(model, found, notes, {"log_likelihood": totals.log_likelihood})


def _result(job: Job, prepared: Prepared, reading: Reading, report: Report) -> Result:
    fields = {"level": job.options.level, "provenance": report.model.provenance, "fitted": report.model}
    fields |= {"notes": [*report.notes, *reading.notes], "read": reading.read, "columns": reading.columns}
    found, fields = confidential.publishable(job, prepared, report.tables, fields | report.fields)
    return population.as_result(report.model.structure, found, **fields)
