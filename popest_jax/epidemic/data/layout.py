"""The options that say how to read a table, and the reshaping of one that has a column for each date."""

import dataclasses
import re

import numpy as np
import pandas as pd

from popest_jax.errors import InputError, first_few
from popest_jax.tables import Table
from popest_jax.tables.dates import DATE_ORDERS, parse_dates
from popest_jax.tables.table import as_text

MOST_POPULATION = 1e11


@dataclasses.dataclass(frozen=True)
class Layout:
    """Each is described under `fit`, but for these two.

    Attributes:
        streams: the columns of further streams.
        states_rates: whether some option gives a rate or a period, so that the unit of time matters.
    """

    population: float | str | None = None
    times: str | None = None
    gaps: str | None = None
    cumulative: bool | None = None
    start: object = None
    end: object = None
    as_of: object = None
    time_unit: str | None = None
    missing: float | str | None = None
    far_rows: str | None = None
    sum_rows: bool = False
    prevalence: bool = False
    time_column: str | None = None
    cases_column: str | None = None
    start_column: str | None = None
    removal_column: str | None = None
    report_column: str | None = None
    imported_column: str | None = None
    streams: tuple[str, ...] = ()
    states_rates: bool = False


def lengthened(table: Table) -> Table:
    """A table with a column for each date, as one with `date` and `cases`. Others stay as they are."""
    # R writes 3/16/20 as X3.16.20.
    names = pd.Index([re.sub(r"^[Xx](?=\d)", "", name) for name in table.columns])
    dated = np.any([~np.isnat(parse_dates(names, order)) for order in DATE_ORDERS], 0)
    dated |= names.str.fullmatch(r"\d{4}(-\d\d|[- ]?[Ww]\d\d?)")
    if dated.sum() < 3:
        return table
    wide = table.frame.loc[:, dated]
    frame = table.frame.loc[:, ~dated].drop(columns=["date", "cases"], errors="ignore")
    frame = frame.iloc[np.repeat(np.arange(len(frame)), dated.sum())]
    cells = np.column_stack([np.asarray(table.text(name)) for name in wide.columns]).ravel()
    frame = frame.assign(
        date=as_text(pd.Series(np.tile(names[dated], len(wide)))), cases=as_text(pd.Series(cells))
    )
    note = (
        f"The {dated.sum():,} columns from {wide.columns[0]!r} on were read as dates, with a count in each."
    )
    return dataclasses.replace(table, frame=frame, notes=(*table.notes, note))


def populations(table: Table, population: float | str | None) -> np.ndarray | None:
    """Each row's population, from a number or from the column that it names."""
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


def one_population(sizes: np.ndarray) -> float:
    """The population that all of a series' rows give."""
    sizes = np.unique(sizes[np.isfinite(sizes)])
    if len(sizes) != 1:
        found = first_few(f"{size:,.0f}" for size in sizes) or "none"
        raise InputError(f"A series needs one population, and its rows have {found}. Correct the column.")
    return float(sizes[0])
