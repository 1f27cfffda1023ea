"""What `fit` and `apply` share: what to report, and the way from a model and people to the tables."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from popest_jax.errors import EstimationError, InputError, first_few
from popest_jax.files import PathLike
from popest_jax.formulas.parsing import Factor, parse_factor
from popest_jax.inference.workers import Workers
from popest_jax.options import repeated
from popest_jax.register.data.findings import Reading
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting import counts, probabilities
from popest_jax.register.fitting.decoding import survey
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.probabilities import Profile
from popest_jax.register.fitting.tallies import HIDDEN, groups_of
from popest_jax.register.report import notes as wording
from popest_jax.register.report import tables as publish
from popest_jax.register.report.disclosure import Disclosure
from popest_jax.register.report.plots import plots_of
from popest_jax.register.solvers.partitions import Prepared, read_people
from popest_jax.results import Estimate, Result
from popest_jax.tables import Table, write_table

_MOST_SHOWN = 30


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The outputs that were asked for."""

    breakdowns: Sequence[Factor]
    profiles: Sequence[dict[str, Any]]
    decode: PathLike | None
    leave_out: PathLike | None
    disclosure: Disclosure

    def to_dict(self) -> dict[str, Any]:
        named = {"breakdown": [factor.label for factor in self.breakdowns], "profile": self.profiles}
        return {name: value for name, value in (named | vars(self.disclosure)).items() if value} | {
            "leave_out": self.leave_out is not None
        }


class Tables(NamedTuple):
    tables: dict[str, pd.DataFrame]
    notes: list[str]
    log_likelihood: float


def wanted_outputs(
    spec: Spec,
    breakdown: str | Sequence[str] | None,
    profile: Profile | Sequence[Profile] | None,
    decode: PathLike | None,
    leave_out: PathLike | None,
    disclosure: Disclosure,
) -> Wanted:
    factors = {factor.label: factor for factor in (parse_factor(str(text)) for text in repeated(breakdown))}
    if factors and not spec.is_register:
        raise InputError(
            f"--breakdown is for yearly counts, which a {spec.model} model has none of. Use --profile."
        )
    return Wanted(
        list(factors.values()), probabilities.parse_profiles(profile), decode, leave_out, disclosure
    )


def read(table: Table, spec: Spec, wanted: Wanted) -> Reading:
    reading = read_people(table, spec, wanted.breakdowns, wanted.leave_out is not None)
    if wanted.leave_out is not None:
        write_table(reading.left_out, wanted.leave_out)
    return reading._replace(notes=[*table.notes, *reading.notes])


def check_early(prepared: Prepared, wanted: Wanted) -> None:
    """Meet a bad profile or breakdown before the fit, not after it."""
    for given in wanted.profiles:
        probabilities.profile_values(prepared.structure, given)
    if wanted.breakdowns:
        groups_of(prepared.people.take(prepared.members[0]).steps(), wanted.breakdowns)


def tabulate(
    prepared: Prepared,
    reading: Reading,
    model: FittedModel,
    wanted: Wanted,
    level: float,
    seed: int,
    workers: Workers,
) -> Tables:
    decode = None if wanted.decode is None else (wanted.decode, reading.ids)
    found = survey(prepared, model.params, workers, wanted.breakdowns, decode)
    quality, notes = publish.data_quality(reading.findings, wanted.disclosure)
    tables = {}
    if found.tally is not None:
        frame = counts.with_intervals(prepared, found, model, wanted.breakdowns, level, seed, workers)
        notes += _undetermined_counts(frame, prepared.people.times)
        tables = publish.count_tables(frame, prepared.people.times, wanted.breakdowns, wanted.disclosure)
    tables["probabilities"] = probabilities.at_examples(model, prepared.examples, level)
    if wanted.profiles:
        tables["profiles"] = probabilities.predict(model, wanted.profiles, level=level)
    tables["goodness_of_fit"] = publish.goodness_of_fit(found.goodness, wanted.disclosure)
    tables["data_quality"] = quality
    return Tables(
        tables,
        [*wording.fit_notes(tables["goodness_of_fit"]), *notes, *wanted.disclosure.note()],
        found.value,
    )


def _undetermined_counts(frame: pd.DataFrame, times: range) -> list[str]:
    open_ = frame["present"].xs(0, level="breakdown").isna()
    years = first_few((times[time] for time in open_.index.get_level_values("time")[open_]), limit=12)
    if open_.mean() >= 0.5:
        raise EstimationError(
            f"The data cannot tell absence from silence, so the number present has no estimate in {years}. "
            "Add registers, years or recorded events, or simplify the formulas."
        )
    notes = [f"The data cannot determine the number present in {years}, so none is given."] * bool(
        open_.any()
    )
    others = frame[[*HIDDEN]].isna().to_numpy().any()
    return notes or ["Flows and counts that the data cannot determine are left empty."] * bool(others)


def assemble(
    model: FittedModel,
    tables: dict[str, pd.DataFrame],
    estimates: dict[str, Estimate],
    level: float,
    **fields: Any,
) -> Result:
    """`fields` are further ones of `Result`."""
    details = fields.pop("details", {})
    if "population" in tables:
        details = {"population": publish.population_entries(tables["population"]), **details}
    shown = ["population", "population_breakdown", "profiles", "models", "overcoverage_by_model"]
    if "population" not in tables and 0 < len(tables["probabilities"]) <= _MOST_SHOWN:
        shown.insert(0, "probabilities")
    return Result(
        family="register",
        headline=wording.headline(tables, level),
        model=wording.model_facts(model.spec),
        estimates=estimates,
        level=level,
        assumptions=wording.assumptions(model.spec),
        tables=tables,
        shown=[name for name in shown if name in tables],
        plots=plots_of(tables, estimates),
        details=details,
        provenance=model.provenance | fields.pop("provenance", {}),
        fitted=model,
        **fields,
    )
