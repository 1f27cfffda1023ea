"""A register's person-years, checked and in order."""

import dataclasses
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from popest_jax.register.data import transitions as kinds
from popest_jax.register.data.covariates import Covariate, variable_at
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import UNKNOWN, Cells, Profiles, Steps, distinct, spans
from popest_jax.register.data.transitions import ABROAD, DEAD, PRESENT
from popest_jax.register.solvers.stretches import CERTAIN, IMPOSSIBLE

RowInts = Int[np.ndarray, " row"]

_STATE_AFTER = np.full(len(kinds.MOVES), UNKNOWN, np.int8)
_STATE_AFTER[[kinds.ARRIVED, kinds.RETURNED]] = PRESENT
_STATE_AFTER[[kinds.EMIGRATED, kinds.GONE]] = ABROAD
_STATE_AFTER[[kinds.DIED, kinds.DEAD_ON_ARRIVAL]] = DEAD


def among(kind: np.ndarray, *wanted: int) -> np.ndarray:
    return np.isin(np.arange(len(kinds.MOVES)), wanted)[kind]


def is_listed(kind: np.ndarray) -> np.ndarray:
    return kind <= kinds.RETURNED


def register_mask(spec: Spec, names: tuple[str, ...] | list[str]) -> int:
    return sum(1 << spec.registers.index(name) for name in names)


def running_registers(spec: Spec, times: range) -> Int[np.ndarray, " time"]:
    """For each year, the pattern of the registers that run."""
    spans_ = [spec.register_years.get(name, (times[0], times[-1])) for name in spec.registers]
    return np.array(
        [sum(1 << k for k, (low, high) in enumerate(spans_) if low <= year <= high) for year in times]
    )


def certain_state(spec: Spec, kind: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    telling = register_mask(spec, [name for name in spec.registers if name not in spec.false_positives])
    seen = among(kind, kinds.LISTED, kinds.STOCK) & (pattern & telling != 0)
    return np.where(seen, np.int8(PRESENT), _STATE_AFTER[kind])


@dataclasses.dataclass(frozen=True)
class Panel:
    """Rows in order of person and year; a year with nothing recorded may have none.

    Attributes:
        bounds: each person's first row, and then the number of rows.
        time: each row's year, as a position in `times`.
        kind: what was recorded, as one of the kinds in `transitions`.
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
    states: tuple[str, ...] = kinds.STATES

    @property
    def counts(self) -> Float[np.ndarray, " person"]:
        return np.ones(len(self.entry))

    @property
    def lengths(self) -> Int[np.ndarray, " person"]:
        last = self.bounds[1:] - 1
        end = np.where(_STATE_AFTER[self.kind[last]] == DEAD, self.time[last], len(self.times) - 1)
        return end.astype(np.int64) - self.time[self.bounds[:-1]] + 1

    def removals_at_once(self) -> int:
        rows = np.flatnonzero(self.kind == kinds.STRUCK_OFF)
        was_present = certain_state(self.spec, self.kind[rows - 1], self.pattern[rows - 1]) == PRESENT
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
        pattern = np.where(recorded, self.pattern[row], 0).astype(np.int32)
        year, entry = time + self.times[0], self.entry[person]
        return Steps(
            person,
            time,
            first,
            certain_state(self.spec, kind, pattern),
            kind,
            pattern,
            self._scored(kind, first),
            lambda name: variable_at(self.spec, name, self.covariates, row, year, entry),
        )

    def _scored(self, kind: np.ndarray, first: np.ndarray) -> dict[str, np.ndarray]:
        was_listed = among(kind, kinds.LISTED, kinds.EMIGRATED, kinds.DIED, kinds.STRUCK_OFF)
        # Nobody is abroad in the year of arriving, so no return or late removal can follow it.
        settled = np.roll(kind, 1) != kinds.ARRIVED
        stays_listed = among(kind, kinds.LISTED, kinds.STOCK)
        return {
            "survival": ~first & (kind != kinds.LOST),
            "emigration": was_listed,
            "reimmigration": ~first & settled & (kind != kinds.LOST),
            "deregistration": was_listed,
            "struck_off": was_listed & (settled | self.removes_at_once),
            "initially_absent": kind == kinds.STOCK,
            "registers": stays_listed | (kind == kinds.RETURNED),
            "false_positives": stays_listed,
            "false_positives_after_death": kind == kinds.LISTED,
        }

    def cells(self, steps: Steps, observed: Profiles) -> Cells:
        spec = self.spec
        running = running_registers(spec, self.times)[steps.time]
        show = np.full((len(steps), 3), CERTAIN, np.int32)
        rows = np.flatnonzero(steps.scored["registers"])
        codes, examples = distinct(len(rows), observed.of_step[rows], steps.seen[rows], running[rows])
        examples = rows[examples]
        records = {"pattern_profile": observed.of_step[examples], "pattern": steps.seen[examples]}
        if spec.register_years:
            records = _completed(records, running[examples] ^ (2 ** len(spec.registers) - 1))
            codes += 1
        show[rows, PRESENT] = 2 + codes

        rows = np.flatnonzero(steps.scored["false_positives"] & (steps.state == UNKNOWN))
        show[rows, DEAD] = np.where(steps.seen[rows] == 0, CERTAIN, IMPOSSIBLE)
        records = {name: values.astype(np.int32) for name, values in records.items()}
        if spec.false_positives:
            codes, examples = distinct(len(rows), observed.of_step[rows], steps.seen[rows], running[rows])
            examples, places = rows[examples], [spec.registers.index(name) for name in spec.false_positives]
            seen, runs = (values[examples, None] >> np.array(places) & 1 for values in (steps.seen, running))
            records["absent_profile"] = observed.of_step[examples, None].astype(np.int32)
            records["absent_sign"] = ((2 * seen - 1) * runs).astype(np.int32)
            states = 2 if "false_positives_after_death" in spec.parsed_formulas() else 1
            show[rows, ABROAD : ABROAD + states] = -1 - (states * codes[:, None] + np.arange(states))
        return Cells(kinds.MOVES, kinds.MOVES_PER_PROFILE, show, records)


def _completed(records: dict[str, np.ndarray], stopped: np.ndarray) -> dict[str, np.ndarray]:
    """Every full pattern that each record may stand for. Owner 0 is a dummy, where padding gathers."""
    owner, pattern = np.arange(len(stopped)), records["pattern"]
    for register in range(int(stopped.max(initial=0)).bit_length()):
        open_ = (stopped[owner] >> register & 1).astype(bool)
        owner, pattern = np.append(owner, owner[open_]), np.append(pattern, pattern[open_] | 1 << register)
    found = {
        "pattern_profile": records["pattern_profile"][owner],
        "pattern": pattern,
        "pattern_owner": owner + 1,
    }
    return {name: np.pad(values, (1, 0)) for name, values in found.items()}
