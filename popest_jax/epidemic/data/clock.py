"""The time of each row: dates, weeks, months, or numbers.

Dates count days from 1970, and the day named d runs from d - 1 to d.
"""

import calendar
import dataclasses
import datetime
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.data.series import DAY, DAYS_IN, EPOCH, MONTH
from popest_jax.errors import InputError
from popest_jax.tables import Table, read_table
from popest_jax.tables.dates import MONTHS
from popest_jax.tables.roles import words_of

Column = Float[np.ndarray, " row"]

_UNITS = {
    "day": ("day", "days"),
    "week": (
        "week",
        "weeks",
        "wk",
        "epiweek",
        "isoweek",
        "mmwrweek",
        "yearweek",
        "woche",
        "semaine",
        "semana",
    ),
    "month": ("month", "months", "yearmonth", "monat", "mois", "mes"),
    "year": ("year", "years", "yr", "isoyear", "epiyear", "mmwryear", "jahr", "annee"),
}
_STARTING = {"start", "starting", "begin", "beginning", "commencing", "from", "of"}
_WEEK = re.compile(r"(?P<year>\d{4})[-_/ ]*(?:w|wk|week|kw|ew)[- ]?(?P<part>\d\d?)")
_WEEK_FIRST = re.compile(r"(?:w|wk|week|kw|ew)[- ]?(?P<part>\d\d?)[-_/, ]+(?P<year>\d{4})")
_QUARTER = re.compile(r"(?P<year>\d{4})[- ]?q(?P<part>[1-4])")
_YEAR_FIRST = re.compile(r"(?P<year>\d{4})(?:[-_/ ]|m)(?P<part>\d\d?|[a-z]+)")
_YEAR_LAST = re.compile(r"(?P<part>\d\d?|[a-z]+)[-_/., ]+(?P<year>\d{4})")
_SHORT_YEAR = re.compile(r"(?P<part>[a-z]+)[- ](?P<year>\d\d)")
_JOINED = re.compile(r"(?P<year>(?:1[6-9]|20)\d\d)(?P<part>\d\d)")
_EXCEL_1970, _EXCEL_DAYS = 25_569, (29_000, 60_000)
_EVENTS = {"date", "dates", "onset", "infection", "report", "removal", "recovery"}
_LATE_EVENING = 21 / 24


class Clock(NamedTuple):
    """Where each row's time ends and, if it names a period, where that starts.

    Attributes:
        unit: of the numbers, if their column's name tells it. Dates count days.
        columns: those that were read.
    """

    ends: Column
    starts: Column | None
    dated: bool
    unit: str | None
    columns: tuple[str, ...]
    notes: tuple[str, ...] = ()


def unit_named(column: str) -> str | None:
    """The unit of time that a column's name speaks of. Of `year_week` it is the week."""
    return next((unit for unit, words in _UNITS.items() if set(words) & set(words_of(column))), None)


def is_calendar(table: Table, column: str) -> bool:
    """Whether the column alone holds dates, or names weeks or months with their years."""
    return (
        _periods(table, column) is not None
        or _is_dated(table, column, plainly=True)
        or _is_excel(table, column)
    )


def read_clock(table: Table, column: str, others: Sequence[str] = ()) -> Clock:
    """The times in a column, with the help of a column of years, or of years and months, if it needs them."""
    if (periods := _periods(table, column)) is not None:
        return _period_clock(table, *periods, (column,))
    unit = unit_named(column)
    if _is_dated(table, column):
        return _date_clock(table, column)
    parts = {unit_named(name): name for name in reversed(table.columns) if name not in (column, *others)}
    if unit in ("week", "month") and "year" in parts:
        numbers = _months(table, column) if unit == "month" else table.numbers(column)
        if np.nanmax(numbers) <= 53:
            return _period_clock(table, unit, table.numbers(parts["year"]), numbers, (column, parts["year"]))
    numbers = table.numbers(column)
    if _is_excel(table, column):
        note = f"The numbers in {column!r} were read as Excel's dates."
        return Clock(numbers - _EXCEL_1970, None, True, "day", (column,), (note,))
    if unit == "day" and "year" in parts and "month" in parts and np.nanmax(numbers) <= 31:
        fields = {
            "year": table.numbers(parts["year"]),
            "month": _months(table, parts["month"]),
            "day": numbers,
        }
        days = (pd.to_datetime(pd.DataFrame(fields), errors="coerce").to_numpy() - EPOCH) / DAY
        if (wrong := np.isnan(days) & ~np.isnan(numbers)).any():
            raise table.fault(column, wrong, "is not a day of its month", "Correct it.")
        return Clock(days, None, True, "day", (column, parts["month"], parts["year"]))
    last = {"week": 52, "month": 12}.get(unit or "", np.inf)
    if ((numbers[:-1] >= last) & (numbers[1:] == 1)).any() and numbers[0] > 1:
        note = f"The {unit}s from 1 on were read as those of the next year."
        return Clock(
            numbers + np.nanmax(numbers) * (numbers < numbers[0]), None, False, unit, (column,), (note,)
        )
    return Clock(numbers, None, False, unit, (column,))


def as_starts(clock: Clock) -> Clock:
    """The clock of a table of counts, in which a date may stand for the week or month that it starts."""
    days = np.unique(clock.ends[np.isfinite(clock.ends)])
    if clock.starts is not None or len(days) < 2:
        return clock
    words, step = set(words_of(clock.columns[0])), float(np.diff(days).min())
    if clock.dated and step >= 28:
        dates = pd.DatetimeIndex(EPOCH + np.nan_to_num(clock.ends, nan=days[0]).astype("timedelta64[D]"))
        if (first := dates.is_month_start.all()) or dates.is_month_end.all():
            months, length = dates.to_numpy().astype("datetime64[M]"), round(step / DAYS_IN["month"]) * MONTH
            bounds = (months, months + length) if first else (months + MONTH - length, months + MONTH)
            starts, ends = (np.subtract(bound, EPOCH) / DAY - 1 + 0 * clock.ends for bound in bounds)
            notes = ("Each date was read as the first day of its period.",) * bool(first)
            return clock._replace(ends=ends, starts=starts, notes=clock.notes + notes)
    mondays = clock.dated and unit_named(clock.columns[0]) == "week" and ((days + 3) % 7 == 0).all()
    named = words & (_STARTING if "week" in words else _STARTING - {"of"})
    if not (mondays or named) or (clock.dated and step <= 1):
        return clock
    starts, note = clock.ends - clock.dated, "Each time was read as the start of its period."
    return clock._replace(ends=starts + step, starts=starts, notes=(*clock.notes, note))


def clock_time(value: object, option: str, dated: bool, date_order: str | None) -> float:
    """An option's time on the data's clock."""
    table = read_table(pd.DataFrame({option: [value], "row": [1]}), date_order=date_order)
    fits = is_calendar(table, option) if dated else table.kind(option) in ("number", "indicator")
    if not fits or table.missing(option)[0]:
        wanted = "a date, such as 2020-03-31" if dated else "a number"
        raise InputError(f"{option} must be {wanted}, like the times in the data, not {value!r}.")
    return float(read_clock(dataclasses.replace(table, name="The options"), option).ends[0])


def _is_excel(table: Table, column: str) -> bool:
    """Whether a column named like a date or an event holds days since 1900, as Excel counts them."""
    words = set(words_of(column))
    if not (_EVENTS & words or words == {"reported", "on"}) or table.kind(column) != "number":
        return False
    numbers = table.numbers(column)
    return bool(_EXCEL_DAYS[0] < np.nanmin(numbers) <= np.nanmax(numbers) < _EXCEL_DAYS[1])


def _is_dated(table: Table, column: str, plainly: bool = False) -> bool:
    kind = table.kind(column)
    if kind in ("number", "indicator"):
        # 20200131 is a date, and 20200201 is the day after it.
        known = table.text(column).categories
        known = known[known != ""]
        return bool(len(known) and known.str.fullmatch(r"(1[5-9]|2[01])\d\d[01]\d[0-3]\d").all())
    if kind == "date" or plainly:
        return kind == "date"
    # The column has a fault. What most of it looks like decides which message names that fault.
    return "date" in column.lower() or bool(
        table.text(column).categories.str.contains(r"\w[-/]\w").mean() > 0.5
    )


def _date_clock(table: Table, column: str) -> Clock:
    days, values = (table.dates(column) - EPOCH) / DAY, table.frame[column]
    hours = np.unique(np.round(days[np.isfinite(days)] % 1 * 24, 6))
    if len(hours) and hours[0] >= 24 * _LATE_EVENING and not (hours % 1).any():
        zone = str(getattr(values.dtype, "tz", "")) == "UTC"
        if zone or table.text(column).categories.str.lower().str.contains(r"(?:z|utc|\+00:?0*)$").any():
            note = (
                "Times late in the evening in UTC were read as midnight of the next day, in a zone to the "
                "east."
            )
            return Clock(np.ceil(days), None, True, "day", (column,), (note,))
    return Clock(days, None, True, "day", (column,))


def _months(table: Table, column: str) -> Column:
    if table.kind(column) != "text":
        return table.numbers(column)
    codes, spellings = table.spelt(column)
    numbers = np.array([MONTHS.get(text.lower().rstrip("."), np.nan) for text in spellings], float)[codes]
    if (wrong := np.isnan(numbers) & ~table.missing(column)).any():
        raise table.fault(column, wrong, "is not a month", "Write its number, or its name in English.")
    return numbers


def _periods(table: Table, column: str) -> tuple[str, Column, Column] | None:
    """For cells such as `2020-W12`, `Mar 2020` or `202012`: the unit, and each one's year and number."""
    if table.frame[column].dtype.kind == "M":
        return None
    named, (codes, spellings) = unit_named(column), table.spelt(column)
    texts = [text.lower() for text in spellings[np.unique(codes[~table.missing(column)])]]
    layouts = [("week", _WEEK), ("week", _WEEK_FIRST), ("quarter", _QUARTER)]
    layouts += [(None, _YEAR_FIRST), (None, _YEAR_LAST), ("month", _SHORT_YEAR)]
    layouts += [(None, _JOINED)] * (named in ("week", "month") or "date" in column.lower())
    for unit, pattern in layouts:
        if not texts or not all(pattern.fullmatch(text) for text in texts):
            continue
        found = [pattern.fullmatch(text.lower()) for text in spellings]
        years = np.array([int(match["year"]) if match else np.nan for match in found])
        words = [match["part"] if match else "" for match in found]
        parts = np.array([int(word) if word.isdigit() else MONTHS.get(word, np.nan) for word in words], float)
        if np.isfinite(parts).sum() >= len(texts):
            unit = unit or ("week" if named == "week" or np.nanmax(parts) > 12 else "month")
            return unit, np.where(years < 100, years + 1900 + 100 * (years < 69), years)[codes], parts[codes]
    return None


def _period_clock(table: Table, unit: str, years: Column, parts: Column, columns: tuple[str, ...]) -> Clock:
    known, most = np.isfinite(years + parts), {"week": 53, "month": 12, "quarter": 4}[unit]
    if (
        wrong := known & ((parts < 1) | (parts > most) | (parts % 1 > 0) | (years < 1000) | (years > 9000))
    ).any():
        raise table.fault(columns[0], wrong, f"is not a {unit} of its year", "Correct it.")
    years, parts, blank = np.where(known, years, 1970), np.where(known, parts, 1), np.where(known, 0, np.nan)
    if unit != "week":
        length = 12 // most
        months = ((years - 1970) * 12 + (parts - 1) * length).astype(int).astype("datetime64[M]")
        starts, ends = (
            np.subtract(bound, EPOCH) / DAY - 1 + blank for bound in (months, months + length * MONTH)
        )
        return Clock(ends, starts, True, "day", columns)
    # The two calendars give a 53rd week to different years, so the data often show which one they follow.
    order = ["ISO", "MMWR"]
    if re.search("mmwr|epi|cdc", columns[0].lower()):
        order.reverse()
    readings = {name: _week_ends(years, parts, name) + blank for name in order}
    valid = {name: ends for name, ends in readings.items() if np.isfinite(ends[known]).all()}
    if not valid:
        wrong = known & np.isnan(readings[order[0]])
        raise table.fault(columns[0], wrong, "is a 53rd week in a year that has none", "Correct it.")
    name = min(valid, key=lambda name: np.sum(np.diff(np.unique(valid[name][known])) > 7))
    note = f"The weeks were read as {name} weeks, which end on {'Sunday' if name == 'ISO' else 'Saturday'}."
    return Clock(valid[name], valid[name] - 7, True, "day", columns, (note,))


def _week_ends(years: Column, weeks: Column, kind: str) -> Column:
    """NaN for a week that the year lacks. In both calendars, week 1 is the one that holds 4 January."""
    last_day = calendar.SUNDAY if kind == "ISO" else calendar.SATURDAY

    def first_end(year: float) -> int:
        fourth = datetime.date(int(year), 1, 4)
        return (fourth - datetime.date(1970, 1, 1)).days + (last_day - fourth.weekday()) % 7

    distinct, places = np.unique(years, return_inverse=True)
    firsts, nexts = (np.array([first_end(year + later) for year in distinct])[places] for later in (0, 1))
    ends = firsts + 7 * (weeks - 1)
    return np.where(ends < nexts, ends, np.nan)
