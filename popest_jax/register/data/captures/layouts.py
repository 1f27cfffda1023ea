"""Find the capture histories in a table, however they are laid out.

A history is one cell such as `0110`, a column for each occasion, or a row for each detection. Its count is a
column, or one for each group as in MARK's files. E-SURGE's headings say which column is which.
"""

import dataclasses
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped

from popest_jax.errors import InputError, first_few
from popest_jax.formulas.parsing import level_name
from popest_jax.register.data.rows import MAX_OCCASIONS
from popest_jax.register.data.spec import Spec
from popest_jax.tables import Table, roles
from popest_jax.tables.dates import parse_dates
from popest_jax.tables.numbers import MISSING, narrowed, parse_numbers

MISSED_MARK, UNSURVEYED_MARK = "0", "."
_PERIODS = {"year": "Y", "month": "M", "week": "W", "day": "D"}
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


class Encounters(NamedTuple):
    """The histories as they are written.

    Attributes:
        rows: the row of the table that each history comes from; with a row for each detection, its first.
        columns: the role of each column that was read.
        clock: the year, or other number, of each occasion, where the file gives one.
        animal: with a row for each detection, the history that each row belongs to.
    """

    marks: Shaped[np.ndarray, "history occasion"]
    rows: Int[np.ndarray, " history"]
    columns: dict[str, str]
    clock: Float[np.ndarray, " occasion"] | None = None
    animal: Int[np.ndarray, " row"] | None = None
    notes: tuple[str, ...] = ()


def with_names(table: Table, spec: Spec) -> Table:
    """The table under the names in `columns`, and with E-SURGE's `$COV:sex` as `sex`."""
    names = [re.sub(r"^\$?COV:(?=.)", "", name) for name in table.columns]
    if spec.columns:
        if len(spec.columns) != len(names) - (names[0] == "ch" and names[-1] == "id" not in spec.columns):
            raise InputError(
                f"columns has {len(spec.columns)} names, and {table.name} has: {', '.join(names)}."
            )
        names[: len(spec.columns)] = spec.columns
    return dataclasses.replace(table, frame=table.frame.set_axis(names, axis=1))


def headed(table: Table, heading: str) -> list[str]:
    """The columns under one of E-SURGE's headings: H for history, S for size, RC for right censoring."""
    return [name for name in table.columns if name.upper().startswith(f"{heading}:")]


def find_encounters(table: Table, spec: Spec) -> Encounters:
    """Read the layout that the spec names or, where it names none, the only one that fits."""
    if spec.time is not None:
        return _from_detections(table, spec, table.column(spec.time))
    named = [spec.history] if isinstance(spec.history, str) else spec.history
    found = table.find("ch", "history", "capture_history", "encounter_history", "eh")
    names = [*map(table.column, named or ())] or (
        [found] if found else headed(table, "H") or _numbered(table) or _dated(table)
    )
    if len(names) == 1 and table.spelt(names[0]).spellings.str.len().max() == 1:
        names = []  # One mark a row is what a detection shows.
    elif not names and not table.has_header:
        single = [name for name in table.columns if (table.spelt(name).spellings.str.len() <= 1).all()]
        names = single if len(single) == len(table.columns) else list(table.columns[:1])
    if len(names) > 1 and not spec.time_intervals:
        _check_dates(table, names)
    if names:
        return _from_cells(table, names[0]) if len(names) == 1 else _from_columns(table, names)
    clocks = [name for name in table.columns if roles.could_be_clock(table, name)]
    if len(clocks) == 1 and id_column(table, spec):
        return _from_detections(table, spec, clocks[0])
    raise InputError(
        f"{table.name} has no column named ch, only {first_few(table.columns, limit=12)}. In the spec, "
        'name the column of histories with history = "...", one column for each occasion with '
        'history = ["...", "..."], or, for a row for each detection, the columns id = "..." and time = "...".'
    )


def id_column(table: Table, spec: Spec) -> str | None:
    """The column that names the animals, if there is one."""
    if spec.id:
        return table.column(spec.id)
    return table.find("id", "animal_id", "individual_id", "animal", "individual", "ring", "tag")


def _from_cells(table: Table, name: str) -> Encounters:
    codes, spellings = table.spelt(name)
    if (rounded := spellings.str.fullmatch(r"\d([.,]\d+)?[eE]\+\d+")).any():
        remedy = "A spreadsheet made it a number and lost digits. Import the column as text."
        raise table.fault(name, rounded[codes], "is not a history", remedy)
    written = narrowed(spellings).str.replace(r"[\s,;]", "", regex=True)
    lengths = written.str.len().to_numpy()
    occasions = int(lengths.max())
    if (lengths != occasions).any():
        usual = np.bincount(lengths[codes]).argmax()
        remedy = "Every history needs one character per occasion."
        if written.str.isdecimal().all() and not written.str.match("0.").any():
            usual = occasions
            remedy = (
                "A spreadsheet has dropped the leading zeros. Import the column as text or, in Excel, give "
                f"it the number format {'0' * min(occasions, 15)}, and save again."
            )
        raise table.fault(name, (lengths != usual)[codes], f"is not {usual} characters long", remedy)
    _check_occasions(occasions, repr(name))
    marks = written.to_numpy(f"U{occasions}").view("U1").reshape(len(written), occasions)
    return Encounters(marks[codes], np.arange(len(table)), {name: "history"})


def _check_occasions(count: int, where: str) -> None:
    if not 2 <= count <= MAX_OCCASIONS:
        raise InputError(
            f"Histories need from 2 to {MAX_OCCASIONS:,} occasions, and those in {where} have {count:,}."
        )


def _stem_and_number(name: str) -> tuple[str, float] | None:
    found = re.fullmatch(r"(\D*)(\d+)", name)
    return (found[1].casefold(), float(found[2])) if found else None


def numbered_runs(table: Table) -> dict[str, list[str]]:
    """Columns such as y2010, y2011, ... by their stem, in the order of their numbers."""
    runs: dict[str, dict[str, float]] = defaultdict(dict)
    for name in table.columns if table.has_header else ():
        if (parts := _stem_and_number(name)) and parts[0] != "column ":
            runs[parts[0]][name] = parts[1]
    return {stem: sorted(run, key=run.__getitem__) for stem, run in runs.items() if len(run) > 1}


def _numbered(table: Table) -> list[str]:
    """The one such run that holds marks."""
    found = [
        run
        for run in numbered_runs(table).values()
        if np.mean([np.char.str_len(_marks(table, name)) <= 1 for name in run]) > 0.9
    ]
    return found[0] if len(found) == 1 else []


def _marks(table: Table, name: str) -> Shaped[np.ndarray, " row"]:
    """One mark a cell, and "" where there is none."""
    codes, spellings = table.spelt(name)
    spellings = narrowed(spellings)
    numbers = np.fmin(parse_numbers(spellings, "."), parse_numbers(spellings, ","))
    words = [
        level_name(number) if np.isfinite(number) else _WORDS.get(text.lower()) or str(text)
        for text, number in zip(spellings, numbers, strict=True)
    ]
    return np.where(spellings.str.lower().isin(MISSING) & (spellings != "."), "", words)[codes]


def _dated(table: Table) -> list[str]:
    """The columns that are named by a date."""
    is_date = [~np.isnat(parse_dates(pd.Index(table.columns), order)) for order in ("dmy", "mdy")]
    names = [name for name, found in zip(table.columns, np.any(is_date, axis=0), strict=True) if found]
    return names if len(names) > 1 else []


def _check_dates(table: Table, names: list[str]) -> None:
    """Dates do not say in which unit of time survival is wanted, so unequal gaps get a question."""
    readings = (parse_dates(pd.Index(names), order) for order in ("dmy", "mdy"))
    gaps = [np.diff(dates) / np.timedelta64(1, "D") for dates in readings if not np.isnat(dates).any()]
    if gaps and not any(one.min() > 0 and one.max() < 1.15 * one.min() for one in gaps):
        raise InputError(
            f"{table.name}: the occasions {first_few(names)} are not equally far apart, or not in order. "
            f"List the {len(names) - 1} gaps in the spec, in the unit that survival should refer to, as in "
            "time_intervals = [1, 2, ...]."
        )


def _from_columns(table: Table, names: list[str]) -> Encounters:
    _check_occasions(len(names), table.name)
    marks, notes = np.column_stack([_marks(table, name) for name in names]), ()
    if set(np.unique(marks)) in ({"", "x"}, {"", "X"}):
        marks = np.where(marks == "", "", "1")
    if (marks == MISSED_MARK).any() and (marks == "").any():
        notes = ("Empty cells among the zeros are read as occasions on which the animal was not looked for.",)
    marks = np.where(marks == "", UNSURVEYED_MARK if notes else MISSED_MARK, marks)
    parts, clock = [_stem_and_number(name) for name in names], None
    numbers = np.array([part[1] for part in parts if part and part[0] not in ("h:", "column ")])
    if len(numbers) == len(names) and not _dated(table) and (np.diff(numbers) > 0).all():
        clock = numbers
    return Encounters(marks, np.arange(len(table)), dict.fromkeys(names, "occasion"), clock, notes=notes)


def _from_detections(table: Table, spec: Spec, time: str) -> Encounters:
    name = id_column(table, spec) or table.column("id")
    animal, ids = table.spelt(name)
    if (empty := ids == "").any():
        raise table.fault(name, empty[animal], "is empty", "Give every detection an animal's id.")
    table.categories(name, "give them ids that differ in more than letter case")
    clock, occasion = np.unique(_clock(table, spec, time), return_inverse=True)
    _check_occasions(len(clock), repr(time))
    columns, seen = {name: "id", time: "time"}, np.full(len(table), "1")
    if spec.history is not None:
        if not isinstance(spec.history, str):
            raise InputError("Beside time, history names the one column that says what was seen. Name one.")
        seen, columns[table.column(spec.history)] = _marks(table, spec.history), "history"
        if (seen == "").any():
            raise table.fault(
                spec.history, seen == "", "is empty", "Write the state, 1, 0, or . for not surveyed."
            )
    # A capture outweighs a miss on the same occasion, whatever the order of the rows.
    caught = ~np.isin(seen, (MISSED_MARK, UNSURVEYED_MARK))
    marks = np.full((len(ids), len(clock)), "0", seen.dtype)
    for rows in (seen == UNSURVEYED_MARK, seen == MISSED_MARK, caught):
        marks[animal[rows], occasion[rows]] = seen[rows]
    if (clash := caught & (marks[animal, occasion] != seen)).any():
        remedy = "Keep one state for each animal and occasion."
        raise table.fault(str(spec.history), clash, "gives an animal a second state on one occasion", remedy)
    order = np.lexsort([occasion, ~caught, animal])
    first = order[np.searchsorted(animal[order], np.arange(len(ids)))]
    return Encounters(marks, first, columns, clock, animal)


def _clock(table: Table, spec: Spec, name: str) -> Float[np.ndarray, " row"]:
    """Each detection's occasion, as a number in the unit that survival refers to."""
    if table.kind(name) == "date" or spec.period:
        if spec.period is None:
            raise InputError(
                f'{table.name}: {name!r} holds dates. Say how long an occasion lasts with period = "year", '
                '"month", "week" or "day" in the spec, or name a column that numbers the occasions with time.'
            )
        # NumPy's weeks start on a Thursday.
        dates = table.dates(name) + np.timedelta64(3 * (spec.period == "week"), "D")
        periods = dates.astype(f"datetime64[{_PERIODS[spec.period]}]").astype(np.int64)
        clock = np.where(np.isnat(dates), np.nan, periods + 1970 * (spec.period == "year"))
    else:
        clock = table.numbers(name)
    if np.isnan(clock).any():
        raise table.fault(name, np.isnan(clock), "is empty", "Give every detection its occasion.")
    gaps = np.diff(np.unique(clock))
    if len(gaps) and not spec.time_intervals:
        usual = pd.Series(np.diff(np.sort(clock))).replace(0, np.nan).quantile(0.5, "lower")
        if (far := roles.far_rows(clock, least_gap=2 * float(usual))).any():
            remedy = (
                "Correct it or, if it is right, list the gaps between all occasions under time_intervals."
            )
            raise table.fault(name, far, "lies far from the other occasions", remedy)
    return clock


def count_columns(table: Table, spec: Spec, taken: set[str]) -> list[str]:
    """The columns that say how many animals have each history: none, one, or one for each group."""
    if spec.count is not None:
        return [table.column(name) for name in ([spec.count] if isinstance(spec.count, str) else spec.count)]
    spare = [name for name in table.columns if name not in taken]
    if not spare or not all(re.fullmatch(r"column \d+", name) for name in spare):
        return headed(table, "S")
    # MARK's columns have no names: the counts come first, and any covariates follow.
    sizes = np.abs([table.numbers(name) for name in spare if table.kind(name) in ("indicator", "number")])
    if len(sizes) == len(spare):
        for groups in range(1, len(spare) + 1):
            if (sizes[:groups].sum(axis=0) == 1).all():  # One animal in each row.
                return spare[:groups]
        is_added_up = not table.frame.duplicated([name for name in table.columns if name in taken]).any()
        if (sizes % 1 == 0).all() and (is_added_up or len(spare) == 1):
            return spare
    raise InputError(
        f"{table.name} does not say which of {first_few(spare)} are counts and which are covariates. Name "
        f'them in the spec, as in count = ["{spare[0]}"], with one column for each group.'
    )
