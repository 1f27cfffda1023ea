"""Which columns of a table hold what. Each gets a role, or is named as unused, or gets a question."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from popest_jax.epidemic.data.clock import Clock, is_calendar, read_clock, unit_named
from popest_jax.epidemic.data.layout import Layout
from popest_jax.errors import InputError, first_few
from popest_jax.options import refuse
from popest_jax.tables import Table, name_key
from popest_jax.tables.roles import Doubt, account, could_be_count, is_id, words_of

_ONSETS = ("onset", "onset_date", "date_onset", "date_of_onset", "onset_time", "infection_time", "infection")
_TIMES = ("date", "day", "time", "dates", "days", "week", "month", "t", "reference_date")
_STARTS = ("start", "start_date", "date_start", "from", "week_start", "period_start")
_ENDS = ("end", "end_date", "date_end", "to", "week_end", "week_ending", "period_end")
_REPORTS = ("report", "report_date", "date_report", "date_reported", "date_of_report", "reported_on")
_REMOVALS = ("removal", "removal_date", "date_removal", "removal_time", "recovery")
_NEW_CASES = ("new_cases", "daily_cases", "weekly_cases", "incidence")
_CASES = ("cases", "count", "counts", "case_count", "n", "confirm", "confirmed", "reports", "i")
_RUNNING = re.compile(r"^cum|cumul|cum$|^totalcases$|runningtotal")


class Columns(NamedTuple):
    """The columns with a role, by name. `cases` is None for a table with one row per case."""

    clock: Clock
    cases: str | None
    start: str | None
    report: str | None
    removal: str | None
    imported: str | None
    streams: tuple[str, ...]
    roles: Mapping[str, str]

    @property
    def are_running_totals(self) -> bool | None:
        """What the name of the column of counts says, if anything."""
        key = name_key(self.cases)
        return True if _RUNNING.search(key) else False if key in map(name_key, _NEW_CASES) else None


def find_columns(table: Table, layout: Layout, by: Sequence[str]) -> Columns:
    """Give every column its role.

    Raises:
        InputError: a column without a role could change the answer.
    """
    roles = {table.column(name): "group" for name in by}
    if isinstance(layout.population, str) and (column := table.find(layout.population)):
        roles[column] = "population"
    streams = tuple(map(table.column, layout.streams))
    roles |= dict.fromkeys(streams, "stream")
    named = ("time", "cases", "start", "removal", "report", "imported")
    chosen = {role: table.column(name) for role in named if (name := getattr(layout, f"{role}_column"))}
    for role, column in chosen.items():
        if roles.setdefault(column, role) != role:
            raise InputError(
                f"The column {column!r} is named both for {roles[column]} and for {role}. Choose."
            )

    def take(role: str, usual: Sequence[str]) -> str | None:
        found = chosen.get(role) or next(iter(_present(table, usual, roles)), None)
        roles.update({found: role} if found else {})
        return found

    cases = take("cases", _count_names(table, layout, roles))
    ends = _present(table, _ENDS, roles)
    start = take("start", _STARTS if ends or layout.time_column else ()) if cases else None
    usual = (*_ENDS, *_TIMES) if start else (*_TIMES, *_ONSETS, *_ENDS) if cases else (*_ONSETS, *_TIMES)
    clock = read_clock(table, chosen.get("time") or _time_column(table, usual, roles), list(roles))
    roles |= dict.fromkeys(clock.columns, "time")
    alike = [name for name in _present(table, _REPORTS, roles) if is_calendar(table, name) == clock.dated]
    report = take("report", [name for name in alike if clock.dated or table.kind(name) == "number"])
    removal = None if cases else take("removal", _REMOVALS)
    if cases:
        options = {"--start": layout.start, "--end": layout.end, "--removal-column": layout.removal_column}
        options["--times"] = layout.times if layout.times != "counts" else None
        refuse(
            options, f"does not apply, because {table.name} holds counts, in {cases!r}, and not single cases"
        )
        doubts = [] if "time" in chosen else [_rival_clock(clock)]
    else:
        options = {"--gaps": layout.gaps, "--cumulative": layout.cumulative, "--stream": layout.streams}
        options |= {"--start-column": layout.start_column, "--prevalence": layout.prevalence}
        flags = (f"{column}_observed" for column in (clock.columns[0], removal) if column)
        roles |= dict.fromkeys(_present(table, [*flags, "still_infectious", "censored"], roles), "flag")
        doubts = [_hidden_counts(table, clock, by), *([] if "time" in chosen else [_rival_clock(clock)])]
        account(table, roles, doubts)
        refuse(options, f"does not apply, because {table.name} has one row per case, and no counts")
        _check_not_calendar(table, clock, layout)
    return Columns(
        clock, cases, start, report, removal, chosen.get("imported"), streams, account(table, roles, doubts)
    )


def _present(table: Table, names: Sequence[str], taken: Mapping[str, str]) -> list[str]:
    return [found for name in names if (found := table.find(name)) and found not in taken]


def _count_names(table: Table, layout: Layout, roles: Mapping[str, str]) -> list[str]:
    running = [column for column in table.columns if _RUNNING.search(name_key(column))]
    # Of several running totals, that of cases comes before that of deaths or tests.
    running = sorted(running, key=lambda column: not re.search("case|confirm", name_key(column)))
    usual = (*running, *_CASES) if layout.cumulative else (_CASES[0], *_NEW_CASES, *_CASES[1:], *running)
    has_ids = any(is_id(name) and table.frame[name].is_unique for name in table.columns)

    def holds_counts(name: str) -> bool:
        # In a list of cases, `confirmed` says yes or no of each.
        if table.kind(name) != "indicator":
            return True
        in_words = table.text(name).categories.str.contains("[a-zA-Z]").any()
        return name_key(name) == "cases" or not (
            in_words or (has_ids and name_key(name).startswith("confirm"))
        )

    return [name for name in _present(table, usual, roles) if holds_counts(name)]


def _time_column(table: Table, usual: Sequence[str], roles: Mapping[str, str]) -> str:
    """Dates come before numbers: beside `dateRep`, a column `day` is the day of the month."""
    named = _present(table, usual, roles)
    reports = _present(table, _REPORTS, roles)
    spare = [name for name in table.columns if name not in roles and name not in reports]
    dates = [
        name for name in spare if not {"birth", "dob"} & set(words_of(name)) and is_calendar(table, name)
    ]
    if found := next(
        (name for name in named if name in dates or (table.kind(name) == "text" and "date" in name)), None
    ):
        return found
    if len(dates) == 1 and not (named and name_key(named[0]) in map(name_key, _ONSETS)):
        return dates[0]
    units = [name for unit in ("day", "week", "month", "year") for name in spare if unit_named(name) == unit]
    if found := next(
        iter([*named, *([] if dates else [*reports, *units, *_present(table, _STARTS, roles)])]), None
    ):
        return found
    raise InputError(
        f"{table.name} has no column named date, day, time or onset; its columns are "
        f"{first_few(table.columns, limit=12)}. Name the one that holds the times with --time-column"
        f"{f' {dates[0]}' if dates else ''}."
    )


def _rival_clock(clock: Clock) -> Doubt:
    """Dates that were not chosen matter if the times are bare numbers, or if they look like report dates."""

    def test(table: Table, name: str) -> bool:
        words = set(words_of(name))
        if words & {"birth", "dob"} or table.frame[name].nunique() < 3 or not is_calendar(table, name):
            return False
        return not clock.dated or any(word.startswith(("report", "notif", "melde")) for word in words)

    if clock.dated:
        return Doubt(test, "the date on which each case became known", "give --report-column {column}")
    return Doubt(test, "the time of each row", "give --time-column {column}")


def _hidden_counts(table: Table, clock: Clock, by: Sequence[str]) -> Doubt:
    """In what would be read as one row per case, a column that could say how many each row stands for."""
    binned = not (clock.ends % 1 > 0).any() or clock.dated
    one_row_each = table.frame.duplicated([*clock.columns, *map(table.column, by)]).mean() < 0.1

    def test(table: Table, name: str) -> bool:
        if table.frame[name].nunique() < 2 and (
            not binned or not {"n", "count", "freq"} & set(words_of(name))
        ):
            return False
        if not binned:
            return bool({"n", "count", "freq", "cases"} & set(words_of(name))) and could_be_count(table, name)
        # With one row for each date, even a column named `onset` or `deaths` is likely to be a count.
        lone = one_row_each and len(table) > 4 and not is_id(name) and "age" not in words_of(name)
        return could_be_count(table, name) or (lone and table.kind(name) == "number")

    return Doubt(test, "the number of cases in each row", "give --cases-column {column}")


def _check_not_calendar(table: Table, clock: Clock, layout: Layout) -> None:
    steps = np.diff(np.sort(clock.ends))
    if layout.times is None and len(steps) > 3 and steps[0] > 0 and np.allclose(steps, steps[0]):
        raise InputError(
            f"{table.name} has one row for each time, and no column named 'cases'. Name the counts with "
            "--cases-column or, if each row is one case, give --times counts."
        )
