"""A register's person-years, checked and in order."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from popest_jax.formulas.parsing import Values
from popest_jax.register.data import events as kinds
from popest_jax.register.data.covariates import Covariate, variable_at
from popest_jax.register.data.events import among, is_listed
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import Columns, Steps, carried, spans
from popest_jax.tables import name_key

YEARS_ABROAD, MAX_YEARS_ABROAD = "years_abroad", 15
FOUND, NOT_FOUND = 1, 2

RowInts = Int[np.ndarray, " row"]


def register_mask(spec: Spec, names: Sequence[str]) -> int:
    """The pattern that holds just these registers."""
    return sum(1 << spec.registers.index(name) for name in names)


def running_registers(spec: Spec, times: range) -> Int[np.ndarray, " time"]:
    """For each year, the pattern of the registers that run."""
    return np.sum([spec.runs(name, times) << bit for bit, name in enumerate(spec.registers)], axis=0)


def silent_years(pattern: np.ndarray, kind: np.ndarray, first: np.ndarray) -> np.ndarray:
    """For how many years in a row, before each step, the person was listed and on no register."""
    steps = np.arange(len(first))
    silent = np.roll((pattern == 0) & is_listed(kind), 1) & ~first
    return (steps - carried(steps, ~silent)).astype(float)


@dataclasses.dataclass(frozen=True)
class Panel:
    """Rows in order of person and year; a year with nothing recorded may have none.

    Attributes:
        bounds: each person's first row, and then the number of rows.
        time: each row's year, as a position in `times`.
        kind: what was recorded, as one of the kinds in `events`.
        known: whether a survey or a census found the person, as `FOUND`, `NOT_FOUND` or 0.
        entry: the year from which each person's `years_since_entry` count.
        death: the time of a death that was recorded while the person was unlisted, else past the end.
        removes_at_once: some people are struck off in the year after a sure sign of life.
        has_arrival_records: the registers are filled in for the years of arrival.
    """

    spec: Spec
    times: range
    bounds: Int[np.ndarray, " person+1"]
    time: RowInts
    kind: RowInts
    pattern: RowInts
    known: RowInts
    covariates: dict[str, Covariate]
    entry: Float[np.ndarray, " person"]
    death: Int[np.ndarray, " person"]
    removes_at_once: bool = False
    has_arrival_records: bool = False

    @property
    def traits(self) -> dict[str, Any]:
        return {"removes_at_once": self.removes_at_once, "longest_absence": self._longest_absence()}

    def _longest_absence(self) -> int:
        """The number of years abroad from which on no formula tells absences apart."""
        # Only what is seen of the absent, or an opening stock, can depend on the longest that fits the data.
        is_seen = YEARS_ABROAD in self.spec.formulas.get("false_positives", "")
        whole = is_seen or self.spec.first_year == "stock"
        years, longest = np.arange(1.0, np.clip(len(self.times) - 2 + whole, 1, MAX_YEARS_ABROAD) + 1), 1
        for factor in self.spec.factors():
            if list(map(name_key, factor.variables)) == [name_key(YEARS_ABROAD)]:
                values = np.asarray(factor.evaluate(lambda _: years))
                longest = max(longest, 1 + int(np.count_nonzero(np.cumsum(values[::-1] != values[-1]))))
        return longest

    @property
    def counts(self) -> Float[np.ndarray, " person"]:
        return np.ones(len(self.entry))

    @property
    def lengths(self) -> Int[np.ndarray, " person"]:
        last = self.bounds[1:] - 1
        end = np.where(
            among(self.kind[last], kinds.DIED, kinds.DEAD_ON_ARRIVAL), self.time[last], len(self.times) - 1
        )
        return end.astype(np.int64) - self.time[self.bounds[:-1]] + 1

    def removals_at_once(self) -> int:
        rows = np.flatnonzero(self.kind == kinds.STRUCK_OFF)
        kind, spec = self.kind[rows - 1], self.spec
        telling = register_mask(spec, [name for name in spec.registers if name not in spec.false_positives])
        was_present = among(kind, kinds.ARRIVED, kinds.RETURNED)
        was_present |= is_listed(kind) & (
            (self.pattern[rows - 1] & telling != 0) | (self.known[rows - 1] == FOUND)
        )
        return int(np.count_nonzero(was_present & (self.time[rows] == self.time[rows - 1] + 1)))

    def under(self, spec: Spec) -> Self:
        """The same records under a spec that differs in its model, not in its columns."""
        panel = dataclasses.replace(self, spec=spec)
        return dataclasses.replace(panel, removes_at_once=panel.removals_at_once() > 0)

    def take(self, people: Int[np.ndarray, " member"]) -> Self:
        sizes = self.bounds[people + 1] - self.bounds[people]
        rows = spans(self.bounds[people], sizes)
        return dataclasses.replace(
            self,
            bounds=np.append(0, np.cumsum(sizes)),
            time=self.time[rows],
            kind=self.kind[rows],
            pattern=self.pattern[rows],
            known=self.known[rows],
            covariates={name: values.take(rows).compact() for name, values in self.covariates.items()},
            entry=self.entry[people],
            death=self.death[people],
        )

    def steps(self) -> Steps:
        lengths, opening = self.lengths, self.time[self.bounds[:-1]].astype(np.int64)
        starts = np.cumsum(lengths) - lengths
        person, time = np.repeat(np.arange(len(lengths)), lengths), spans(opening, lengths)
        first, recorded = np.zeros((2, len(person)), bool)
        first[starts] = True
        recorded[np.repeat(starts - opening, np.diff(self.bounds)) + self.time] = True
        row = np.cumsum(recorded) - 1
        latest = self.kind[row]
        away = kinds.UNLISTED if "reimmigration" in self.spec.events else kinds.LOST
        kind = np.where(recorded, latest, np.where(is_listed(latest), np.int8(kinds.LISTED), np.int8(away)))
        pattern = np.where(recorded & is_listed(kind), self.pattern[row], 0).astype(np.int32)
        scored = is_listed(kind) & (bool(self.spec.score_arrivals) or kind != kinds.ARRIVED)
        seen = {"pattern": pattern, "scored": scored}
        if self.spec.register_years:
            seen["running"] = running_registers(self.spec, self.times).astype(np.int32)[time]
        if self.spec.known_presence:
            seen["known"] = self.known[row] * recorded
        year, entry = time + self.times[0], self.entry[person]
        registers = {name_key(name): bit for bit, name in enumerate(self.spec.registers)}

        def variable(name: str) -> Values:
            if (key := name_key(name)) in registers:
                return (pattern >> registers[key] & 1).astype(np.int8)
            if key == name_key("newly_listed"):
                # With a formula of its own, the year of a return needs no other.
                is_back = (kind == kinds.RETURNED) & ("returning" not in self.spec.formulas)
                return (first | is_back).astype(np.int8)
            if key == name_key("years_silent"):
                return silent_years(pattern, kind, first)
            return variable_at(self.spec, self.covariates, row, year, entry, name)

        return Steps(person, time, first, {"kind": kind}, seen, variable)

    def decoded(self, steps: Steps, columns: Columns) -> Columns:
        # A death recorded while unlisted is no part of the likelihood, but it does settle the state.
        dead = steps.time >= self.death[steps.person]
        for name in ("p_present", "p_abroad", "p_dead"):
            columns[name][dead] = name == "p_dead"
        columns["state"][dead] = "dead"
        return {"listed": is_listed(steps.events["kind"]), **columns}
