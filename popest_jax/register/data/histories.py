"""Capture histories, for the CJS and multistate models."""

import dataclasses
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import InputError, first_few
from popest_jax.formulas.parsing import Factor
from popest_jax.register.data.covariates import MISSING, Covariate, read_covariates, variable_at
from popest_jax.register.data.findings import Finding, Reading
from popest_jax.register.data.rows import MAX_OCCASIONS
from popest_jax.register.data.rules import offenders
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import Columns, Steps, spans
from popest_jax.tables import Table, name_key

MAX_STATES = 12
MISSED, NOT_SURVEYED = -1, -2


@dataclasses.dataclass(frozen=True)
class Histories:
    """`seen` holds the state of each capture, else `MISSED` or `NOT_SURVEYED`. The last state is death."""

    spec: Spec
    states: tuple[str, ...]
    seen: Int[np.ndarray, "animal occasion"]
    counts: Float[np.ndarray, " animal"]
    release: Int[np.ndarray, " animal"]
    lengths: Int[np.ndarray, " animal"]
    covariates: dict[str, Covariate]

    @property
    def traits(self) -> dict[str, Any]:
        return {"marks": self.states[:-1]}

    @property
    def times(self) -> range:
        return range(1, self.seen.shape[1] + 1)

    def under(self, spec: Spec) -> Self:
        return dataclasses.replace(self, spec=spec)

    def take(self, people: Int[np.ndarray, " member"]) -> Self:
        arrays = {name: getattr(self, name)[people] for name in ("seen", "counts", "release", "lengths")}
        covariates = {name: values.take(people).compact() for name, values in self.covariates.items()}
        return dataclasses.replace(self, **arrays, covariates=covariates)

    def steps(self) -> Steps:
        person, time = np.repeat(np.arange(len(self.counts)), self.lengths), spans(self.release, self.lengths)
        seen, release = self.seen[person, time], self.release[person]
        first = time == release
        variable = partial(variable_at, self.spec, self.covariates, person, time + 1, release + 1.0)
        events, marks = {"released": np.where(first, seen, 0)}, {"mark": np.where(first, NOT_SURVEYED, seen)}
        return Steps(person, time, first, events, marks, variable)

    def decoded(self, steps: Steps, columns: Columns) -> Columns:
        return columns


def read_histories(table: Table, spec: Spec, factors: list[Factor], leave_out: bool) -> Reading:
    notes: list[str] = []
    seen, states = _read_captures(table, spec)
    counts = _read_counts(table, spec, factors)
    covariates = read_covariates(table, spec, factors, notes)
    named = table.column(spec.id) if spec.id else table.find("id")
    ids = pd.Index(table.text(named) if named else table.frame.index).astype("str")
    caught = seen >= 0
    broken = {f"{table.column(key)!r} missing": codes == MISSING for key, (codes, _) in covariates.items()}
    broken["a history without a capture"] = ~caught.any(axis=1)
    left_out = offenders(
        {rule: np.flatnonzero(mask & (counts != 0)) for rule, mask in broken.items()},
        ids,
        table.name,
        leave_out,
    )
    kept = np.flatnonzero((counts != 0) & ~np.isin(np.arange(len(table)), left_out.index))
    if not len(kept):
        raise InputError(
            f"{table.name} holds no animal that can be used. Check the histories and the counts."
        )
    release, occasions = caught.argmax(axis=1), seen.shape[1]
    end = occasions - np.where(counts < 0, caught[:, ::-1].argmax(axis=1), 0)
    # A fixed order, so that the order of the rows does not move the resamples.
    keys = [
        *(
            np.asarray(column.at(kept)) if isinstance(column.values, np.ndarray) else column.codes[kept]
            for column in covariates.values()
        )
    ]
    kept = kept[np.lexsort([counts[kept], *keys, *seen[kept].T])]
    animals = Histories(
        spec, (*states, "dead"), seen, np.abs(counts), release, end - release, covariates
    ).take(kept)
    findings = [
        Finding("rows read", len(table)),
        *(
            Finding(f"rows with {rule}", count, "left out")
            for rule, count in left_out.groupby("rule").size().items()
        ),
        Finding("animals", int(animals.counts.sum())),
        Finding(
            "animals lost at their last capture", int(-counts[kept].clip(max=0).sum()), "followed no further"
        ),
        Finding(
            "animals first seen on the last occasion",
            int(animals.counts[animals.release == occasions - 1].sum()),
        ),
    ]
    if any(
        factor.is_variable and not factor.as_levels and name_key(factor.label) == "time" for factor in factors
    ):
        notes.append("'time' enters as a straight line. For one value on each occasion, write C(time).")
    return Reading(animals, ids[kept], findings, notes, left_out)


def _read_captures(table: Table, spec: Spec) -> tuple[Int[np.ndarray, "animal occasion"], list[str]]:
    name = spec.history or "ch"
    text = table.text(name)
    written = text.categories.str.replace(r"[\s,]", "", regex=True)
    lengths = written.str.len().to_numpy()
    occasions = int(lengths.max())
    if (lengths != occasions).any():
        usual = np.bincount(lengths[text.codes]).argmax()
        remedy = (
            "Every history needs one character per occasion: keep the column as text, so leading zeros stay."
        )
        raise table.fault(name, (lengths != usual)[text.codes], f"is not {usual} characters long", remedy)
    if not 2 <= occasions <= MAX_OCCASIONS:
        raise InputError(
            f"Histories need from 2 to {MAX_OCCASIONS:,} occasions, and those in {name!r} have {occasions}."
        )
    marks = written.to_numpy(f"U{occasions}").view("U1").reshape(len(written), occasions)
    states = [str(mark) for mark in np.unique(marks) if mark not in ("0", ".")]
    allowed = [mark for mark in states if (mark == "1" if spec.model == "cjs" else mark.isalnum())]
    if allowed != states:
        stray = np.isin(marks, list(set(states) - set(allowed))).any(axis=1)
        remedy = (
            'Write 0, 1 or . (not surveyed); with model = "multistate", a digit or letter for each state.'
        )
        raise table.fault(name, np.asarray(stray)[text.codes], "holds an unknown mark", remedy)
    if not 1 <= len(states) <= MAX_STATES:
        raise InputError(
            f"Histories need from 1 to {MAX_STATES} states, and {name!r} has: {first_few(states) or 'none'}."
        )
    seen = np.select([marks == "0", marks == "."], [MISSED, NOT_SURVEYED], np.searchsorted(states, marks))
    return seen.astype(np.int8)[text.codes], ["alive"] if spec.model == "cjs" else states


def _read_counts(table: Table, spec: Spec, factors: list[Factor]) -> Float[np.ndarray, " animal"]:
    if spec.count is None:
        is_covariate = any(name_key(name) == "freq" for factor in factors for name in factor.variables)
        if (name := table.find("freq")) and not is_covariate and list(table.text(name).categories) != ["1"]:
            raise InputError(
                f"{table.name} has a column {name!r} that the spec does not use. "
                f'Add count = "{name}" if it holds '
                "the number of animals in each row; otherwise rename it."
            )
        return np.ones(len(table))
    counts = table.counts(spec.count, negative=True)
    if np.isnan(counts).any():
        raise table.fault(spec.count, np.isnan(counts), "is empty", "Give every history a count.")
    return counts
