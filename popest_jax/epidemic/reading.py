"""Which columns of a table hold what, and each group's rows as a series."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.intervals import GAPS, series_from_counts
from popest_jax.epidemic.linelist import series_from_cases
from popest_jax.epidemic.series import DAY, EPOCH, Series
from popest_jax.errors import InputError, first_few
from popest_jax.options import check_choice
from popest_jax.tables import Table, name_key, read_table

Rows = np.ndarray
Reader = Callable[[Rows], Series]

MOST_POPULATION = 1e11

_ONSETS = ("onset", "onset_date", "date_onset", "date_of_onset", "onset_time", "infection_time", "infection")
_TIMES = ("date", "day", "time", "dates", "days", "week", "month", "t", "report_date", "date_reported")
_NEW_CASES = ("new_cases", "daily_cases", "weekly_cases", "incidence")
_CASES = ("cases", "count", "counts", "case_count", "n", "confirm", "confirmed", "reports", "i")
_RUNNING = re.compile(r"^cum|cumul|cum$|^totalcases$|runningtotal")
_REMOVALS = ("removal", "removal_date", "date_removal", "removal_time", "recovery")
_PERSONAL = re.compile(r"id$|^age|^case$|^person$")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The options that say how to read a table. Each is described under `fit`."""

    population: float | str | None = None
    times: str | None = None
    gaps: str | None = None
    cumulative: bool | None = None
    start: Any = None
    end: Any = None
    time_column: str | None = None
    cases_column: str | None = None
    start_column: str | None = None
    removal_column: str | None = None


def series_reader(table: Table, layout: Layout, by: Sequence[str]) -> Reader:
    """Parse the whole table's columns, and return what makes a checked series from some of its rows."""
    populations, others = _populations(table, layout.population), [table.column(name) for name in by]
    if isinstance(layout.population, str) and (column := table.find(layout.population)):
        others.append(column)
    cases = _cases_column(table, layout, others)
    read = _counts_reader(table, layout, cases, others) if cases else _cases_reader(table, layout, others)

    def reader(rows: Rows) -> Series:
        if populations is None:
            return read(rows).checked()
        sizes = np.unique(populations[rows][np.isfinite(populations[rows])])
        if len(sizes) != 1:
            found = first_few(f"{size:,.0f}" for size in sizes) or "none"
            raise InputError(f"A series needs one population, and its rows have {found}. Correct the column.")
        return dataclasses.replace(read(rows), population=float(sizes[0])).checked()

    return reader


def clock_time(value: object, option: str, dated: bool, date_order: str | None) -> float:
    """An option's time on the data's clock."""
    table = read_table(pd.DataFrame({option: [value], "row": [1]}), date_order=date_order)
    if (
        table.kind(option) not in (("date",) if dated else ("number", "indicator"))
        or table.missing(option)[0]
    ):
        wanted = "a date, such as 2020-03-31" if dated else "a number"
        raise InputError(f"{option} must be {wanted}, like the times in the data, not {value!r}.")
    return float(_clock(dataclasses.replace(table, name="The options"), option, dated)[0])


def _clock(table: Table, column: str, dated: bool) -> Float[np.ndarray, " row"]:
    return (table.dates(column) - EPOCH) / DAY if dated else table.numbers(column)


def _is_dated(table: Table, column: str) -> bool:
    kind = table.kind(column)
    if kind in ("number", "indicator"):
        # 20200131 is a date, and 20200201 is the day after it.
        values = table.numbers(column)
        known = values[np.isfinite(values)]
        return bool(len(known) and ((known % 1 == 0) & (known > 1.5e7) & (known < 2.2e7)).all())
    if kind == "date" or "date" in name_key(column):
        return True
    # The column has a fault. What most of it looks like decides which message names that fault.
    return bool(np.mean(table.text(column).categories.str.contains(r"\w[-/]\w")) > 0.5)


def _populations(table: Table, population: float | str | None) -> Float[np.ndarray, " row"] | None:
    if population is None:
        return None
    if isinstance(population, str) and (table.find(population) or re.search(r"[^\d\s.,_eE+-]", population)):
        sizes = table.counts(population)
    else:
        try:
            sizes = np.full(len(table), float(re.sub(r"[, ](?=\d{3}\b)", "", str(population))))
        except ValueError:
            sizes = np.array([-1.0])
    if ((sizes < 1) | (sizes > MOST_POPULATION) | (sizes % 1 > 0)).any() or np.isnan(sizes).all():
        raise InputError(
            f"--population must be a whole number from 1 to {MOST_POPULATION:,.0f}, or a column of them, "
            f"not {population!r}."
        )
    return sizes


def _named(table: Table, chosen: str | None, usual: Sequence[str], others: Sequence[str]) -> str | None:
    if chosen is not None:
        return table.column(chosen)
    return next((found for name in usual if (found := table.find(name)) and found not in others), None)


def _cases_column(table: Table, layout: Layout, others: Sequence[str]) -> str | None:
    running = [column for column in table.columns if _RUNNING.search(name_key(column))]
    usual = (*running, *_CASES) if layout.cumulative else (_CASES[0], *_NEW_CASES, *_CASES[1:], *running)
    return _named(table, layout.cases_column, usual, others)


def _time_column(table: Table, layout: Layout, usual: Sequence[str], others: Sequence[str]) -> str:
    if column := _named(table, layout.time_column, usual, others):
        return column
    dates = [column for column in table.columns if column not in others and table.kind(column) == "date"]
    if len(dates) == 1:
        return dates[0]
    raise InputError(
        f"{table.name} has no column named date, day, time or onset; its columns are "
        f"{first_few(table.columns, limit=12)}. Name the one that holds the times with --time-column."
    )


def _refuse(layout: Layout, names: Sequence[str], reason: str) -> None:
    if given := [name for name in names if getattr(layout, name) is not None]:
        raise InputError(f"--{given[0].replace('_', '-')} does not apply, because {reason}. Leave it out.")


def _counts_reader(table: Table, layout: Layout, cases: str, others: Sequence[str]) -> Reader:
    reason = f"{table.name} holds counts, in the column {cases!r}, and not one row per case"
    _refuse(layout, ("start", "end", "removal_column", *(["times"] * (layout.times != "counts"))), reason)
    start = _named(table, layout.start_column, ("start", "start_date", "date_start", "from"), others)
    ends = ("end", "end_date", "date_end", "to")
    if start and not layout.start_column and not (layout.time_column or table.find(*ends)):
        raise InputError(f"{table.name} has the column {start!r} but no 'end'. Name it with --time-column.")
    time = _time_column(
        table, layout, (*ends, *_TIMES) if start else (*_TIMES, *_ONSETS, *ends), [*others, cases]
    )
    dated = _is_dated(table, time)
    clocks = {column: _clock(table, column, dated) for column in (start, time) if column}
    for column, values in clocks.items():
        if np.isnan(values).any():
            raise table.fault(column, np.isnan(values), "is empty", "Give every count its time.")
    counts, cumulative = table.counts(cases, negative=True), layout.cumulative
    if cumulative is None and _RUNNING.search(name_key(cases)):
        cumulative = True
    elif cumulative is None and name_key(cases) in map(name_key, _NEW_CASES):
        cumulative = False
    gaps = None if layout.gaps is None else check_choice("--gaps", layout.gaps, GAPS)
    build = partial(series_from_counts, dated=dated, gaps=gaps, cumulative=cumulative)
    return lambda rows: build(clocks[start][rows] if start else None, clocks[time][rows], counts[rows])


def _cases_reader(table: Table, layout: Layout, others: Sequence[str]) -> Reader:
    onset = _time_column(table, layout, (*_ONSETS, *_TIMES), others)
    removal = _named(table, layout.removal_column, _REMOVALS, others)
    _refuse(
        layout, ("gaps", "cumulative", "start_column"), f"{table.name} has one row per case, and no counts"
    )
    dated = _is_dated(table, onset)
    onsets = _seen_times(table, onset, dated)
    if layout.times is None and not removal and name_key(onset) not in map(name_key, _ONSETS):
        _check_not_counts(table, onsets, [onset, *others])
    removals = _seen_times(table, removal, dated) if removal else np.full(len(table), np.nan)
    flag = table.find("still_infectious", "censored")
    ongoing = table.indicators(flag) if flag else np.zeros(len(table), bool)
    if removal:
        removals = np.where(ongoing, _clock(table, removal, dated), removals)
    exact = not dated and bool((onsets % 1 > 0).any())
    if layout.times is not None:
        exact = check_choice("--times", layout.times, ("counts", "exact")) == "exact"
    if exact and removal and (early := removals < onsets).any():
        raise table.fault(removal, early, "is before the onset", "Correct it, or leave it empty.")
    start, end = (
        None if value is None else clock_time(value, option, dated, table.date_order)
        for option, value in (("--start", layout.start), ("--end", layout.end))
    )
    build = partial(series_from_cases, dated=dated, exact=exact, start=start, end=end)
    return lambda rows: build(onsets[rows], removals[rows], ongoing[rows])


def _check_not_counts(table: Table, times: Float[np.ndarray, " row"], used: Sequence[str]) -> None:
    """Refuse what looks like a table of counts whose column of counts was not found."""
    rest = [name for name in table.columns if name not in used and not _PERSONAL.search(name_key(name))]
    numeric = [name for name in rest if table.kind(name) == "number"]
    steps = np.diff(np.sort(times))
    if numeric or (len(steps) > 3 and steps[0] > 0 and np.allclose(steps, steps[0])):
        holder = first_few(map(repr, numeric or rest)) or "another column"
        raise InputError(
            f"{table.name} has no column named 'cases'. If {holder} holds the counts, name it with "
            "--cases-column. If each row is one case, give --times counts or --times exact."
        )


def _seen_times(table: Table, column: str, dated: bool) -> Float[np.ndarray, " row"]:
    times, flag = _clock(table, column, dated), table.find(f"{column}_observed")
    return np.where(table.indicators(flag), times, np.nan) if flag else times
