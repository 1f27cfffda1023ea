"""Read a table of person-years into arrays, in order of person and year."""

import dataclasses
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.parsing import Factor
from popest_jax.formulas.variables import read_flags
from popest_jax.register.data.covariates import Covariate, from_numbers, read_covariates
from popest_jax.register.data.panel import FOUND, NOT_FOUND, RowInts, running_registers
from popest_jax.register.data.spec import EVENTS, Spec
from popest_jax.runtime import thread_map
from popest_jax.tables import Table

MAX_OCCASIONS = 1000
# Shares of the rows of a full year, below which a year at either end is taken for a slip.
_THIN_START, _THIN_END, _MANY_ROWS = 0.01, 0.25, 50
# Where `covariates` keeps the true entry year. No column's key holds a space.
ENTRY = "entry time"

RowMask = Bool[np.ndarray, " row"]


@dataclasses.dataclass(frozen=True)
class Rows:
    """`pattern` has a bit for each register and `events` one for each of `EVENTS`.

    `blank` has the registers' bits and then the events', for cells that say neither yes nor no. `known` is
    `FOUND`, `NOT_FOUND` or 0, and `place` the row's position in the table.
    """

    person: RowInts
    time: RowInts
    pattern: RowInts
    events: RowInts
    blank: RowInts
    known: RowInts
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
        if table.take(np.arange(1)).missing(name).all() and table.missing(name).all():
            raise InputError(
                f"{table.name}: column {table.column(name)!r} is empty in every row. Fill it in, with 0 for "
                "no, or take it out of the spec."
            )
    person, ids = _read_ids(table, spec)
    time, times = _read_times(table, spec, person)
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
    for name in spec.register_years:
        if not spec.runs(name, times).any():
            raise InputError(
                f"By [register_years], {name!r} does not run from {times[0]} to {times[-1]}, the years of "
                f"{table.name}. Correct its years, or leave it out."
            )
    if spec.register_years:
        stopped = (2**count - 1) ^ running_registers(spec, times)
        blank &= ~stopped.astype(blank.dtype)[time]
    known = np.zeros(len(table), np.int8)
    if spec.known_presence is not None and (answered := ~table.missing(spec.known_presence)).any():
        known[answered] = np.where(table.take(answered).indicators(spec.known_presence), FOUND, NOT_FOUND)
    rows = Rows(
        person, time, pattern, events, blank, known, np.arange(len(table), dtype=np.uint32), covariates
    )
    in_order = (person[1:] > person[:-1]) | ((person[1:] == person[:-1]) & (time[1:] >= time[:-1]))
    if not in_order.all():
        rows = rows.take(np.argsort(person.astype(np.int64) * len(times) + time))
    return rows, ids, times


def _read_ids(table: Table, spec: Spec) -> tuple[Int[np.ndarray, " row"], pd.Index]:
    """People are numbered in the order of their ids, so that the order of the rows changes nothing."""
    name = spec.id or "id"
    codes, ids = table.spelt(name)
    if (empty := ids == "").any():
        raise table.fault(name, empty[codes], "is empty", "Give every row a person's id.")
    if spec.match_ids != "exactly" and ids.str.contains(r"^0.|[^0-9]").any():
        loose, alike = pd.factorize(
            ids.str.lower().str.replace(r"^0+(.)", r"\1", regex=True).str.removesuffix(".0")
        )
        if len(alike) < len(ids) and spec.match_ids is None:
            pair = ids[loose == np.bincount(loose).argmax()]
            raise InputError(
                f"{table.name} has {len(ids) - len(alike):,} ids that differ from another only in their "
                f"zeros or letter case, such as {pair[0]!r} and {pair[1]!r}. If they are one person, add "
                'match_ids = "loosely" to the spec; if not, match_ids = "exactly".'
            )
        codes, ids = loose[codes], ids[np.unique(loose, return_index=True)[1]]
    keys = pa.table(pd.DataFrame({"length": ids.str.len(), "id": ids, "place": np.arange(len(ids))}))
    order = keys.sort_by([("length", "ascending"), ("id", "ascending")])["place"].to_numpy()
    rank = np.empty(len(order), np.int32)
    rank[order] = np.arange(len(order))
    return rank[codes], ids[order]


def _years_of_dates(table: Table, name: str, person: RowInts) -> Float[np.ndarray, " row"]:
    try:
        dates = table.dates(name)
    except InputError:  # Whether 01/07 is in January or July, its year is the same.
        dates = dataclasses.replace(table, date_order="dmy").dates(name)
    years = np.where(np.isnat(dates), np.nan, dates.astype("datetime64[Y]").astype(int) + 1970)
    frame = pd.DataFrame({"person": person, "year": years, "date": dates})
    if (again := (frame.duplicated(["person", "year"]) & ~frame.duplicated()).to_numpy()).any():
        raise table.fault(
            name,
            again,
            "gives a person a second date in one year",
            "Give each year one row, or number equally long periods 1, 2, 3, ...",
        )
    return years


def _read_times(table: Table, spec: Spec, person: RowInts) -> tuple[Int[np.ndarray, " row"], range]:
    name = spec.time or "year"
    years = (
        _years_of_dates(table, name, person)
        if table.kind(name) == "date"
        else table.counts(name, negative=True)
    )
    if np.isnan(years).any():
        raise table.fault(name, np.isnan(years), "is empty", "Give every row a year.")
    times = range(int(years.min()), int(years.max()) + 1)
    if len(times) > MAX_OCCASIONS:
        far = np.abs(years - np.median(years)) >= MAX_OCCASIONS / 2
        remedy = (
            f"At most {MAX_OCCASIONS:,} years are followed: correct it, or number the periods 1, 2, 3, ..."
        )
        raise table.fault(name, far, "lies far from the other years", remedy)
    time = (years - times[0]).astype(np.int16)
    if spec.years is None:
        _refuse_thin_ends(table, name, time, times)
    return time, times


def _refuse_thin_ends(table: Table, name: str, time: RowInts, times: range) -> None:
    """Everyone is followed to the last year, so stray rows there would make all the others look absent."""
    rows = np.bincount(time)
    first, last = np.flatnonzero(rows >= _THIN_START * rows.max())[[0, -1]]
    # A register may grow from a small start, but not jump from a handful of rows.
    early = rows[:first].sum()
    first = first if 0 < early <= max(3, _THIN_START * rows[first]) and rows[first] >= _MANY_ROWS else 0
    thin = [
        year
        for year in range(1, len(rows))
        if rows[year:].max() < _THIN_END * rows[year - 1] and rows[year - 1] >= _MANY_ROWS
    ]
    last = thin[0] - 1 if thin else len(rows) - 1
    if (stray := (time < first) | (time > last)).any():
        remedy = (
            f"Correct {'it' if stray.sum() == 1 else 'them'}, or add years = [{times[first]}, "
            f"{times[last]}] to the spec, which leaves out the rest. If every "
            f"year is complete, add years = [{times[0]}, {times[-1]}]."
        )
        raise table.fault(name, stray, "has a year that hardly any other row has", remedy)
