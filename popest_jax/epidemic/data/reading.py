"""Each group's rows as a series. Columns are parsed once, on the whole table."""

import dataclasses
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.epidemic.data import layout as layouts
from popest_jax.epidemic.data.clock import Clock, as_starts, clock_time, read_clock
from popest_jax.epidemic.data.columns import Columns, find_columns
from popest_jax.epidemic.data.intervals import Rows, series_from_counts
from popest_jax.epidemic.data.layout import Layout
from popest_jax.epidemic.data.linelist import Cases, series_from_cases, with_reports
from popest_jax.epidemic.data.series import DAYS_IN, Series
from popest_jax.errors import InputError
from popest_jax.tables import Table, without_totals
from popest_jax.tables.roles import UNUSED, far_rows, words_of

Positions = Int[np.ndarray, " member"]
Column = Float[np.ndarray, " row"]

_FAR_DAYS = 120.0
_CODES = (-77, -88, -98, -99, -999, -9999, -99999)
_PERSONAL = {"sex", "gender", "age", "agegroup", "geschlecht", "altersgruppe", "sexe", "sexo", "edad"}


class Reader(NamedTuple):
    """The table as it is read, each column's role, and what makes a checked series from some of its rows."""

    table: Table
    roles: Mapping[str, str]
    series: Callable[[Positions], Series]


def series_reader(table: Table, layout: Layout, by: Sequence[str] = ()) -> Reader:
    """Find what a table holds: counts, or one row per case."""
    table = layouts.lengthened(table)
    columns = find_columns(table, layout, by)
    if columns.cases and len(kept := without_totals(table, columns.cases, keep=by)) < len(table):
        table, columns = kept, find_columns(kept, layout, by)
    clock = as_starts(columns.clock) if columns.cases and not columns.start else columns.clock
    scale, sizes = _scale(clock, layout), layouts.populations(table, layout.population)
    reports = read_clock(table, columns.report).ends if columns.report else None
    reports = np.floor(reports) if reports is not None and clock.dated else reports
    as_of = (
        None if layout.as_of is None else clock_time(layout.as_of, "--as-of", clock.dated, table.date_order)
    )
    build = (_counts_reader if columns.cases else _cases_reader)(table, layout, columns, clock, reports)

    def series(rows: Positions) -> Series:
        notes = list(clock.notes)
        if as_of is not None:
            times = np.floor(clock.ends) if clock.dated else clock.ends
            rows = rows[~((times if reports is None else np.fmax(reports, times))[rows] > as_of)]
            if not len(rows):
                raise InputError(f"Nothing was known by --as-of {layout.as_of}. Give a later time.")
        for name, times in ((clock.columns[0], clock.ends), (columns.report, reports)):
            if name and times is not None:
                rows = _without_far_rows(table, name, times, rows, clock.dated, layout, notes)
        found = build(rows, as_of)
        unit = "day" if scale != 1 else clock.unit
        population = None if sizes is None else layouts.one_population(sizes[rows])
        found = dataclasses.replace(found, population=population, unit=unit, notes=(*notes, *found.notes))
        return found.rescaled(scale).checked()

    return Reader(table, columns.roles, series)


def _scale(clock: Clock, layout: Layout) -> float:
    """How many of the rates' units of time make one of the column's."""
    unit, wanted = clock.unit, layout.time_unit
    if wanted not in (None, unit) and (unit is None or wanted != "day"):
        raise InputError(
            f"--time-unit {wanted} does not suit the times in {clock.columns[0]!r}. Leave it out."
        )
    if unit not in (None, "day") and wanted is None and layout.states_rates and not layout.time_column:
        raise InputError(
            f"The column {clock.columns[0]!r} counts {unit}s. If the periods and rates in the options are in "
            f"days, give --time-unit day. If they are in {unit}s, give --time-unit {unit}."
        )
    return DAYS_IN[unit] if unit and wanted == "day" else 1.0


def _without_far_rows(
    table: Table, name: str, times: Column, rows: Positions, dated: bool, layout: Layout, notes: list[str]
) -> Positions:
    steps = np.diff(np.unique(times[rows][np.isfinite(times[rows])]))
    usual = float(np.median(steps)) if len(steps) else 1.0
    least, spans = (max(_FAR_DAYS, 8 * usual), 0.25) if dated else (60 * usual, 1.5)
    if layout.far_rows == "keep" or not (far := far_rows(times[rows], least_gap=least, spans=spans)).any():
        return rows
    if layout.far_rows is None:
        remedy = "Correct it, or give --far-rows drop to leave it out, or --far-rows keep if it is right."
        problem = "is so far from the other times that it looks mistyped"
        raise table.fault(name, np.isin(np.arange(len(table)), rows[far]), problem, remedy)
    notes.append(f"Left out {far.sum():,} of the rows, whose times are far from the rest.")
    return rows[~far]


def _count_ranges(table: Table, name: str, missing: float | str | None) -> tuple[Column, Column]:
    """The least and the most that each count can be, with NaN where it was not reported."""
    below_zero = np.asarray(table.text(name).categories.str.match("[-\u2212] *[0-9]"))[table.text(name).codes]
    low, high = np.zeros((2, len(table)))
    low[~below_zero], high[~below_zero] = table.take(~below_zero).count_ranges(name)
    if below_zero.any():
        low[below_zero] = high[below_zero] = table.take(below_zero).counts(name, negative=True)
    if missing is None:
        nines = np.isin(low, (999, 9999, 99999, 999999))
        usual = np.isin(low, _CODES)
        coded = usual & ((usual.sum() > 1) | (low < -np.median(np.nan_to_num(high))))
        coded |= nines & (low > 10 * np.nanmax(low[~nines], initial=0))
        coded |= (low == -9) & (np.sum(low == -9) > 2)
        if coded.any():
            remedy = (
                f"If it means that there was no report, give --missing={low[coded][0]:.0f}. If not, give "
                "--missing none."
            )
            raise table.fault(name, coded, "holds what looks like a code", remedy)
    elif not isinstance(missing, str):
        low, high = (np.where(low == missing, np.nan, limit) for limit in (low, high))
    return low, high


def _counts_reader(
    table: Table, layout: Layout, columns: Columns, clock: Clock, reports: Column | None
) -> Callable[[Positions, float | None], Series]:
    assert columns.cases is not None
    starts, ends = (read_clock(table, columns.start).ends if columns.start else clock.starts), clock.ends
    for column, values in ((clock.columns[0], ends), (columns.start, starts)):
        if column and values is not None and np.isnan(values).any() and reports is None:
            raise table.fault(column, np.isnan(values), "is empty", "Give every count its time.")
    if (
        clock.dated
        and starts is None
        and len(days := np.unique(ends)) > 1
        and np.nanmedian(np.diff(days)) > 0.75
    ):
        ends = np.floor(ends)  # The hour at which a day's count came out is not part of its date.
    low, high = _count_ranges(table, columns.cases, layout.missing)
    others = [name for name in (columns.imported, *columns.streams) if name]
    more = [np.mean(_count_ranges(table, name, layout.missing), 0) for name in others]
    values = np.column_stack([low, high, *more])
    cumulative = columns.are_running_totals if layout.cumulative is None else layout.cumulative
    cumulative = bool(cumulative) if layout.prevalence else cumulative
    spare = [name for name, role in columns.roles.items() if role == UNUSED and name in table.columns]

    def build(rows: Positions, as_of: float | None) -> Series:
        notes: list[str] = []
        keys = pd.DataFrame({"end": ends[rows], "report": 0 if reports is None else reports[rows]})
        if (repeats := keys.duplicated(keep=False).to_numpy()).any() and not layout.sum_rows:
            _check_parts(table.take(rows), keys, repeats, spare, clock.columns[0], notes)
        chosen = Rows(None if starts is None else starts[rows], ends[rows], values[rows])
        shared = {"dated": clock.dated, "names": others, "imported": bool(columns.imported), "notes": notes}
        if reports is not None:
            return with_reports(chosen, reports[rows], as_of, cumulative=cumulative, **shared)
        periods = clock.starts is not None and not columns.start
        found = series_from_counts(chosen, gaps=layout.gaps, cumulative=cumulative, periods=periods, **shared)
        return dataclasses.replace(found, prevalence=layout.prevalence)

    return build


def _check_parts(
    table: Table,
    keys: pd.DataFrame,
    repeats: Bool[np.ndarray, " row"],
    spare: list[str],
    time: str,
    notes: list[str],
) -> None:
    """Rows with one time are added up if they differ by sex or age. Otherwise the user must say."""
    frame = table.frame[spare].reset_index(drop=True).join(keys.add_prefix("\0"))
    by = [f"\0{name}" for name in keys]
    varying = [
        name for name in spare if len(frame.drop_duplicates([*by, name])) > len(keys.drop_duplicates())
    ]
    personal = [name for name in varying if _PERSONAL & set(words_of(name))]
    if personal and not frame.duplicated([*by, *personal]).any():
        notes.append(f"Rows with the same time were added up, over {' and '.join(personal)}.")
        return
    labels = sorted(
        varying, key=lambda name: (table.kind(name) != "text", frame.duplicated([*by, name]).any())
    )
    option = f"--by {shlex.quote(labels[0])}" if labels else "--by COLUMN"
    remedy = (
        f"If the rows belong to separate series, give {option}. If they are parts of one count, give "
        "--sum-rows."
    )
    raise table.fault(time, repeats, "has the same time more than once", remedy)


def _cases_reader(
    table: Table, layout: Layout, columns: Columns, clock: Clock, reports: Column | None
) -> Callable[[Positions, float | None], Series]:
    def seen(column: str, times: Column) -> Column:
        flag = table.find(f"{column}_observed")
        return np.where(table.indicators(flag), times, np.nan) if flag else times

    onsets, removals = seen(clock.columns[0], clock.ends), np.full(len(table), np.nan)
    flag = table.find("still_infectious", "censored")
    ongoing = table.indicators(flag) if flag else np.zeros(len(table), bool)
    if columns.removal:
        removals = read_clock(table, columns.removal).ends
        removals = np.where(ongoing, removals, seen(columns.removal, removals))
    fractional = not clock.dated and bool((onsets % 1 > 0).any())
    exact = layout.times == "exact" or (layout.times is None and fractional and reports is None)
    if exact and columns.removal and (early := removals < onsets).any():
        raise table.fault(columns.removal, early, "is before the onset", "Correct it, or leave it empty.")
    if exact and (reports is not None or columns.imported):
        raise InputError("Report dates and imported cases need counts. Give --times counts, or --unused.")
    imported = table.indicators(columns.imported) if columns.imported else None
    start, end = (
        None if value is None else clock_time(value, option, clock.dated, table.date_order)
        for option, value in (("--start", layout.start), ("--end", layout.end))
    )
    cases = Cases(onsets, removals, ongoing, clock.starts, reports, imported)

    def build(rows: Positions, as_of: float | None) -> Series:
        chosen = Cases._make(None if column is None else column[rows] for column in cases)
        return series_from_cases(chosen, dated=clock.dated, exact=exact, start=start, end=end, as_of=as_of)

    return build
