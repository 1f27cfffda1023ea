"""Read a table of person-years into arrays, in order of person and year."""

import dataclasses
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Int

from popest_jax.errors import InputError
from popest_jax.formulas.parsing import Factor
from popest_jax.formulas.variables import read_flags
from popest_jax.register.data.covariates import Covariate, from_numbers, read_covariates
from popest_jax.register.data.panel import RowInts, running_registers
from popest_jax.register.data.spec import EVENTS, Spec
from popest_jax.runtime import thread_map
from popest_jax.tables import Table

MAX_OCCASIONS = 1000
# Where `covariates` keeps the true entry year. No column's key holds a space.
ENTRY = "entry time"

RowMask = Bool[np.ndarray, " row"]


@dataclasses.dataclass(frozen=True)
class Rows:
    """`pattern` has a bit for each register and `events` one for each of `EVENTS`.

    `blank` has the registers' bits and then the events', for cells that say neither yes nor no. `place` is
    the row's position in the table.
    """

    person: RowInts
    time: RowInts
    pattern: RowInts
    events: RowInts
    blank: RowInts
    place: RowInts
    covariates: dict[str, Covariate]

    def __len__(self) -> int:
        return len(self.person)

    @property
    def first(self) -> RowMask:
        return np.append(True, self.person[1:] != self.person[:-1])[: len(self)]

    def event(self, name: str) -> RowMask:
        return self.events & (1 << EVENTS.index(name)) != 0

    def take(self, rows: np.ndarray) -> Self:
        if rows.dtype == bool and rows.all():
            return self
        arrays = {name: values[rows] for name, values in vars(self).items() if name != "covariates"}
        return type(self)(
            **arrays, covariates={key: column.take(rows) for key, column in self.covariates.items()}
        )


def read_rows(
    table: Table, spec: Spec, factors: list[Factor], notes: list[str]
) -> tuple[Rows, pd.Index, range]:
    """The rows, the people's ids and the years."""
    for name in (spec.id or "id", spec.time or "year", *spec.registers, *spec.events.values()):
        table.column(name)
    person, ids = _read_ids(table, spec.id or "id")
    time, times = _read_times(table, spec.time or "year")
    count = len(spec.registers)
    pattern = np.zeros(len(table), np.min_scalar_type(2**count - 1))
    events = np.zeros(len(table), np.uint8)
    blank = np.zeros(len(table), np.min_scalar_type(2 ** (count + len(EVENTS)) - 1))
    columns = [(pattern, bit, bit, name) for bit, name in enumerate(spec.registers)]
    columns += [
        (events, bit, count + bit, spec.events[name])
        for bit, name in enumerate(EVENTS)
        if name in spec.events
    ]
    read = thread_map(partial(read_flags, table), [name for *_, name in columns])
    for (target, bit, blank_bit, _), (flags, unclear) in zip(columns, read, strict=True):
        target |= flags.astype(target.dtype) << bit
        if unclear.any():
            blank |= unclear.astype(blank.dtype) << blank_bit
    covariates = read_covariates(table, spec, factors, notes)
    if spec.entry_time is not None:
        covariates[ENTRY] = from_numbers(table.counts(spec.entry_time, negative=True))
    for name, (low, high) in spec.register_years.items():
        if high < times[0] or low > times[-1]:
            raise InputError(
                f"By [register_years], {name!r} does not run from {times[0]} to {times[-1]}, the years of "
                f"{table.name}. Correct its years, or leave it out."
            )
    if spec.register_years:
        stopped = (2**count - 1) ^ running_registers(spec, times)
        blank &= ~stopped.astype(blank.dtype)[time]
    rows = Rows(person, time, pattern, events, blank, np.arange(len(table), dtype=np.uint32), covariates)
    in_order = (person[1:] > person[:-1]) | ((person[1:] == person[:-1]) & (time[1:] >= time[:-1]))
    if not in_order.all():
        rows = rows.take(np.argsort(person.astype(np.int64) * len(times) + time))
    return rows, ids, times


def _read_ids(table: Table, name: str) -> tuple[Int[np.ndarray, " row"], pd.Index]:
    """People are numbered in the order of their ids, so that the order of the rows changes nothing."""
    codes, ids = table.spelt(name)
    if (empty := ids == "").any():
        raise table.fault(name, empty[codes], "is empty", "Give every row a person's id.")
    keys = pa.table(pd.DataFrame({"length": ids.str.len(), "id": ids}))
    order = pc.sort_indices(keys, [("length", "ascending"), ("id", "ascending")]).to_numpy()  # pyright: ignore[reportAttributeAccessIssue]
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    return rank[codes], ids[order]


def _read_times(table: Table, name: str) -> tuple[Int[np.ndarray, " row"], range]:
    years = table.counts(name, negative=True)
    if np.isnan(years).any():
        raise table.fault(name, np.isnan(years), "is empty", "Give every row a year.")
    times = range(int(years.min()), int(years.max()) + 1)
    if len(times) > MAX_OCCASIONS:
        far = np.abs(years - np.median(years)) >= MAX_OCCASIONS / 2
        remedy = (
            f"At most {MAX_OCCASIONS:,} years are followed: correct it, or number the periods 1, 2, 3, ..."
        )
        raise table.fault(name, far, "lies far from the other years", remedy)
    years -= times[0]
    return years.astype(np.int16), times
