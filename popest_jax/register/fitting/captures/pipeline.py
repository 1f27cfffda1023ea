"""From a table of capture histories to a result."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd

from popest_jax.errors import EstimationError, InputError
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.options import refuse
from popest_jax.register.data.captures.histories import CERTAIN, RECOVERED, Histories, Notation, is_caught
from popest_jax.register.data.captures.reading import read_histories
from popest_jax.register.data.findings import Reading
from popest_jax.register.fitting import confidential, probabilities
from popest_jax.register.fitting.captures import abundance, candidates, ridges
from popest_jax.register.fitting.captures.candidates import Candidate
from popest_jax.register.fitting.captures.diagnosis import (
    CORRECTIONS,
    Diagnosis,
    allowing_for,
    diagnose,
    is_lacking,
)
from popest_jax.register.fitting.captures.fit_tests import TRANSIENCE, p_value
from popest_jax.register.fitting.captures.recaptures import recaptures
from popest_jax.register.fitting.comparison import compare_models, reduced_specs
from popest_jax.register.fitting.decoding import smooth_everyone
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.job import Fit, Job, Reader
from popest_jax.register.models.base import Model
from popest_jax.register.report import captures, tables
from popest_jax.register.report.goodness import goodness_table
from popest_jax.register.solvers.encoding import covariates_of
from popest_jax.register.solvers.partitions import Prepared, prepare
from popest_jax.register.solvers.spare import in_one_shape
from popest_jax.results import Result

TABLES = captures.TABLES

# No interval starts on the last occasion, nobody is caught again on the first, and so on.
_GOES_WITHOUT_SAYING = re.compile(
    r"C\((time|year|years_since_entry)\) never has the level|bears on first_state"
)

Tables = dict[str, pd.DataFrame]


def reader(model: Model) -> Reader:
    """What reads a table of histories in this model's notation."""
    return partial(read_histories, notation=getattr(model, "notation", Notation()))


def fit(job: Job, given: Sequence[Candidate]) -> Result:
    """Test the histories' fit, choose among any candidates, fit, and allow for what the tests found."""
    models = candidates.expand(given)
    model, spec = next(iter(models.values()))
    if len(models) > 1:
        refuse({"--compare": job.options.compare}, "does not apply to several candidates")
    simpler = reduced_specs(spec) if job.options.compare else {}
    candidates.check_profiles(list(models.values()), job.outputs.profiles)
    reading = _read(job, list(models.values()))
    animals = cast(Histories, reading.people)
    if not ((is_caught(animals.seen) | (animals.seen == RECOVERED)).sum(axis=1) > 1).any():
        raise EstimationError("No animal was met twice, so survival and detection have no estimate.")
    subject = [one.to_dict() for _, one in models.values()]
    checkpoints = job.checkpoints(subject if len(models) > 1 else subject[0], reading)

    # The tests of fit need no model, and their c-hat goes into the choice of one.
    factors = [factor for _, one in models.values() for factor in one.factors()]
    by_state = any(name.casefold() == "state" for factor in factors for name in factor.variables)
    diagnosis = diagnose(animals, factors, by_state)
    heeded = job.options.select != "none" and not diagnosis.caveat
    c_hat = spec.c_hat or (diagnosis.dispersion if heeded and job.options.method == "mle" else 1.0)
    found: Tables = {"fit_tests": diagnosis.tests, "fit_test_components": diagnosis.components}
    notes = captures.diagnosis_notes(diagnosis.tests, diagnosis.caveat, diagnosis.c_hat, c_hat)

    if len(models) > 1:
        found |= _compare(job, animals, models, checkpoints, c_hat)
        model, spec = models[found["models"]["model"][0]]
        profiles = [one for one in candidates.own_profiles((model, spec), job.outputs.profiles) if one]
        job = dataclasses.replace(job, outputs=dataclasses.replace(job.outputs, profiles=profiles))
    prepared = _prepare(job, animals, (model, spec), reading.notes)
    job.check_profiles(prepared)
    fitted = _fit(job, prepared, checkpoints, c_hat)
    found |= compare_models(job, fitted, simpler, checkpoints)
    fields = fitted.fields()
    fields["details"] |= {"c_hat": c_hat, "failures": diagnosis.failures}
    if heeded and diagnosis.failures:
        corrected, more = _correct(job, fitted, diagnosis, checkpoints, c_hat)
        found, notes = found | corrected, [*more, *notes]
    notes = [*(note.replace("few people", "few animals") for note in fitted.inference.notes), *notes]
    result = _result(job, prepared, reading, fitted.inference.model, found, notes, fitted.is_sound, **fields)
    return fitted.checked(result)


def apply(job: Job, fitted: FittedModel) -> Result:
    """The tables for other histories, under a model as it was fitted."""
    model, spec = fitted.structure.statement, fitted.spec
    marks = model.traits.get("marks", ())
    reading = _read(job, [(model, spec if marks == ("alive",) else dataclasses.replace(spec, states=marks))])
    prepared = prepare(reading.people, fitted.structure, reading.notes)
    job.check_profiles(prepared)
    origin = fitted.provenance | job.origin | {"fitted_to": fitted.provenance.get("input")}
    notes = ["The model was applied as it was fitted, not fitted to these data."]
    return _result(job, prepared, reading, fitted, {}, notes, True, estimates={}, provenance=origin)


def _read(job: Job, models: Sequence[Candidate]) -> Reading:
    refuse(
        {"--breakdown": job.outputs.breakdowns}, "is for yearly counts of people; for animals, use --profile"
    )
    factors = [factor for one in models for factor in covariates_of(*one)]
    factors += [fixed.condition for _, spec in models for fixed in spec.fixed_values() if fixed.condition]
    return job.read(reader(models[0][0]), models[0][1], factors)


def _prepare(job: Job, animals: Histories, candidate: Candidate, notes: list[str]) -> Prepared:
    model, spec = candidate
    learnt: list[str] = []
    prepared = prepare(animals.under(spec), model, learnt)
    notes += [note for note in learnt if not _GOES_WITHOUT_SAYING.search(note)]
    if not prepared.structure.names:
        raise InputError(
            "Everything is fixed, so there is nothing to estimate. Remove an entry from [fixed]."
        )
    if spec.fixed:
        value = prepared.on(job.workers).value_and_gradient(prepared.structure.starting_point())[0]
        if not value > -np.sqrt(CERTAIN):
            raise InputError(
                "Some histories cannot happen with the values under [fixed], as when an animal is seen where "
                "detection is 0. Correct those values, or the histories."
            )
    return prepared


def _fit(job: Job, prepared: Prepared, checkpoints: Checkpoints, c_hat: float) -> Fit:
    fitted = job.fit(prepared, checkpoints, c_hat, ridges.off_the_edge)
    count, inference = ridges.estimable(prepared, fitted.maximum.optimum), fitted.inference
    if count == inference.n_parameters:
        return fitted
    notes = [note for note in inference.notes if "parameters can be estimated" not in note]
    if count < (size := len(prepared.structure.names)):
        notes.insert(
            0,
            f"Only {count} of {size} parameters can be estimated. Probabilities that cannot are left empty.",
        )
    return fitted._replace(inference=inference._replace(n_parameters=count, notes=notes))


def _by_curvature(job: Job) -> Job:
    """Further models are many, or stand beside the one asked for, so they get Wald intervals."""
    unset: dict[str, Any] = dict.fromkeys(("subsets", "replicates", "chains", "draws"))
    return dataclasses.replace(
        job, options=dataclasses.replace(job.options, method="mle", interval="wald", **unset)
    )


def _compare(
    job: Job, animals: Histories, models: Mapping[str, Candidate], checkpoints: Checkpoints, c_hat: float
) -> Tables:
    fits: dict[str, Fit | None] = {}
    ready = in_one_shape([_prepare(job, animals, candidate, []) for candidate in models.values()])
    for name, prepared in zip(models, ready, strict=True):
        try:
            fits[name] = _fit(_by_curvature(job), prepared, checkpoints.within(name), c_hat)
        except EstimationError as error:
            fits[name] = None
            if len(fits) == len(models) and not any(fits.values()):
                raise EstimationError(f"No candidate could be fitted. For the last: {error}") from error
    table = candidates.ranking(fits, animals, c_hat)
    kept = [
        (fit, weight)
        for name, weight in table[["model", "weight"]].to_numpy()
        if (fit := fits[name]) and weight > 1e-4
    ]
    fitted, weights = [fit.inference.model for fit, _ in kept], [weight for _, weight in kept]
    return {
        "models": table,
        "averaged": candidates.averaged(fitted, weights, animals, job.outputs.profiles, job.options.level),
    }


def _correct(
    job: Job, asked: Fit, diagnosis: Diagnosis, checkpoints: Checkpoints, c_hat: float
) -> tuple[Tables, list[str]]:
    """Fit the model again with a term for each failure that it does not yet allow for."""
    animals, structure = cast(Histories, asked.prepared.people), asked.prepared.structure
    model, level = structure.statement, job.options.level
    if structure.spec.class_count > 1:
        return {}, [
            f"The tests of fit show {' and '.join(diagnosis.failures)}, which the classes may explain."
        ]
    if not (lacking := [one for one in diagnosis.failures if is_lacking(one, asked.prepared)]):
        return {}, []
    wider, named = allowing_for(lacking, model, structure.spec), " and ".join(lacking)
    formulas = ", ".join(
        f'{name} = "{wider.formulas[name]}"' for name, _ in (CORRECTIONS[one] for one in lacking)
    )
    fits, found, notes = {"as asked": asked}, {}, [f"The model that allows for {named} has {formulas}."]
    try:
        prepared = prepare(animals.under(wider), model, [])
        better = _fit(_by_curvature(job), prepared, checkpoints.within("corrected"), c_hat)
    except EstimationError as error:
        notes.append(f"It could not be fitted. {error}")
    else:
        gain = 2 * (better.maximum.optimum.value - asked.maximum.optimum.value) / c_hat
        if diagnosis.is_coarse and p_value(np.array(gain), np.array(len(lacking))) > 0.05:
            return {}, [
                f"The tests of fit show {named}, but they do not know all of the model's covariates, which "
                f"explain it: {formulas} fits no better."
            ]
        fits["corrected"], corrected = better, better.inference.model
        shown = probabilities.tables(corrected, prepared.examples, (), level)
        found["corrected_probabilities"] = shown["probabilities"]
        if not abundance.why_no_abundance(corrected):
            found["corrected_abundance"] = abundance.abundance(
                animals, corrected, c_hat, level, job.options.seed
            )
    residents = TRANSIENCE in diagnosis.failures
    return found | {"corrections": _mean_survivals(animals, fits, named, residents, level)}, notes


def _mean_survivals(
    animals: Histories, fits: Mapping[str, Fit], failures: str, residents: bool, level: float
) -> pd.DataFrame:
    rows = []
    for name, one in fits.items():
        mean = abundance.mean_survival(animals, one.inference.model, residents, level)
        fit_of = one.maximum.optimum.value, one.inference.n_parameters
        rows.append((name, failures, *fit_of, mean.estimate, mean.lower, mean.upper))
    columns = ["model", "failures", "log_likelihood", "n_parameters", *captures.SURVIVAL]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(captures.SURVIVAL, float))


def _result(
    job: Job,
    prepared: Prepared,
    reading: Reading,
    model: FittedModel,
    more: Tables,
    notes: list[str],
    decode: bool,
    **fields: Any,
) -> Result:
    level, animals = job.options.level, cast(Histories, prepared.people)
    value, rows = smooth_everyone(prepared, model.params, job, recaptures, reading.ids if decode else None)
    found = probabilities.tables(model, prepared.examples, job.outputs.profiles, level) | more
    if why := abundance.why_no_abundance(model):
        notes = [*notes, f"There is no estimate of abundance, since {why}."]
    else:
        c_hat = fields.get("details", {}).get("c_hat", 1.0)
        found["abundance"] = abundance.abundance(animals, model, c_hat, level, job.options.seed)
    found["goodness_of_fit"] = goodness_table([row for part in rows for row in part], animals.times)
    found["data_quality"], findings = tables.data_quality(reading.findings, job.outputs.disclosure)
    shared = {
        "level": level,
        "read": reading.read,
        "columns": reading.columns,
        "notes": [*notes, *findings, *reading.notes],
        "provenance": model.provenance,
        "fitted": model,
        "log_likelihood": value,
    }
    found, fields = confidential.publishable(job, prepared, found, shared | fields)
    return captures.as_result(model.structure, found, **fields)
