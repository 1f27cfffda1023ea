"""A register's person-years, checked and in order."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int

from popest_jax.register.data import events as kinds
from popest_jax.register.data.covariates import Covariate, variable_at
from popest_jax.register.data.events import among, is_listed
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import Columns, Steps, spans

RowInts = Int[np.ndarray, " row"]


def register_mask(spec: Spec, names: Sequence[str]) -> int:
    return sum(1 << spec.registers.index(name) for name in names)


def running_registers(spec: Spec, times: range) -> Int[np.ndarray, " time"]:
    """For each year, the pattern of the registers that run."""
    spans_ = [spec.register_years.get(name, (times[0], times[-1])) for name in spec.registers]
    return np.array(
        [sum(1 << k for k, (low, high) in enumerate(spans_) if low <= year <= high) for year in times]
    )


@dataclasses.dataclass(frozen=True)
class Panel:
    """Rows in order of person and year; a year with nothing recorded may have none.

    Attributes:
        bounds: each person's first row, and then the number of rows.
        time: each row's year, as a position in `times`.
        kind: what was recorded, as one of the kinds in `events`.
        entry: the year from which each person's `years_since_entry` count.
        death: the time of a death that was recorded while the person was unlisted, else past the end.
        removes_at_once: some people are struck off in the year after a sure sign of life.
    """

    spec: Spec
    times: range
    bounds: Int[np.ndarray, " person+1"]
    time: RowInts
    kind: RowInts
    pattern: RowInts
    covariates: dict[str, Covariate]
    entry: Float[np.ndarray, " person"]
    death: Int[np.ndarray, " person"]
    removes_at_once: bool = False

    @property
    def traits(self) -> dict[str, Any]:
        return {"removes_at_once": self.removes_at_once}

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
        was_present |= is_listed(kind) & (self.pattern[rows - 1] & telling != 0)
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
        scored = among(kind, kinds.STOCK, kinds.LISTED, kinds.RETURNED)
        seen = {
            "pattern": np.where(recorded & scored, self.pattern[row], 0).astype(np.int32),
            "scored": scored,
        }
        if self.spec.register_years:
            seen["running"] = running_registers(self.spec, self.times).astype(np.int32)[time]
        year, entry = time + self.times[0], self.entry[person]
        variable = partial(variable_at, self.spec, self.covariates, row, year, entry)
        return Steps(person, time, first, {"kind": kind}, seen, variable)

    def decoded(self, steps: Steps, columns: Columns) -> Columns:
        # A death recorded while unlisted is no part of the likelihood, but it does settle the state.
        dead = steps.time >= self.death[steps.person]
        for name in ("p_present", "p_abroad", "p_dead"):
            columns[name][dead] = name == "p_dead"
        columns["state"][dead] = "dead"
        return {"listed": is_listed(steps.events["kind"]), **columns}
