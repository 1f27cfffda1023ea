"""The one way that data come in."""

import codecs
import dataclasses
import functools
import hashlib
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from popest_jax.errors import InputError, PopestError, first_few
from popest_jax.files import PathLike, digest_of
from popest_jax.options import check_choice, refuse, repeated
from popest_jax.tables import layout, limits, sheets, text, typed
from popest_jax.tables.dates import DATE_ORDERS
from popest_jax.tables.layout import Grid
from popest_jax.tables.table import Table, as_text
from popest_jax.tables.totals import without_footer


class ArrowFrame(Protocol):
    """A frame of polars, Arrow or DuckDB."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Data = pd.DataFrame | ArrowFrame | Table | PathLike


def read_table(
    data: Data,
    *,
    sheet: str | None = None,
    decimal: str | None = None,
    date_order: str | None = None,
    encoding: str | None = None,
    unused: str | Iterable[str] | None = None,
) -> Table:
    """Read a frame, a Parquet folder, or a delimited text, gzip, Excel, Parquet, Stata, SAS or MARK file.

    Args:
        sheet: a workbook's sheet, if it has several.
        decimal: "." or ",", where the file leaves it open.
        date_order: "dmy", "mdy" or "ymd", likewise.
        encoding: that of a text file which is not in UTF-8, UTF-16 or Windows-1252.
        unused: columns to set aside.
    """
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be '.' or ',', not {decimal!r}.")
    if date_order is not None:
        date_order = check_choice("--date-order", date_order, DATE_ORDERS)
    if isinstance(data, Table):
        return _without(data, repeated(unused))
    if isinstance(data, str | os.PathLike):
        table = _from_file(Path(data).expanduser(), sheet, decimal, _codec(encoding), repeated(unused))
    elif hasattr(data, "__arrow_c_stream__"):
        frame = _from_typed(
            data if isinstance(data, pd.DataFrame) else typed.from_arrow_stream(data), "the table"
        )
        hashed = pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes()
        digest = hashlib.sha256(repr(list(frame.columns)).encode() + hashed).hexdigest()
        table = _without(Table(frame, "the table", digest, usual_decimal="."), repeated(unused))
    else:
        raise InputError(f"Data must be a path, or a pandas or polars DataFrame, not {type(data).__name__}.")
    if table.frame.empty:
        raise InputError(f"{table.name} has a header and no rows. It needs at least one row of data.")
    return dataclasses.replace(table, decimal=decimal, date_order=date_order)


def _codec(encoding: str | None) -> str | None:
    try:
        return encoding and codecs.lookup(encoding).name
    except (LookupError, TypeError) as error:
        raise InputError(
            f"--encoding {encoding} is not known. Give a name such as utf-8 or cp1251."
        ) from error


def _without(table: Table, unused: tuple[str, ...]) -> Table:
    if not unused:
        return table
    names = tuple(dict.fromkeys(map(table.column, unused)))
    return dataclasses.replace(
        table, frame=table.frame.drop(columns=list(names)), unused=table.unused + names
    )


def _from_file(
    path: Path, sheet: str | None, decimal: str | None, encoding: str | None, unused: tuple[str, ...]
) -> Table:
    name, suffix = path.name, path.suffix.lower()
    if suffix not in sheets.SUFFIXES:
        refuse({"--sheet": sheet}, f"is for Excel workbooks, and {name} is not one")
    if suffix in (".xls", ".ods", ".sav", ".rds", ".rdata", ".zip"):
        raise InputError(f"{name}: {suffix} files are not read. Save the table as CSV or .xlsx.")
    try:
        suffix = ".parquet" if path.is_dir() else suffix
        digest = _digest(path)
        if suffix in typed.READERS:
            table = Table(_from_typed(typed.READERS[suffix](path), name), name, digest, usual_decimal=".")
            return _without(table, unused)
        if suffix in sheets.SUFFIXES:
            grid = sheets.read_sheet(path, sheet, decimal)
        else:
            grid = (text.read_mark if suffix == ".inp" else text.read_delimited)(path, encoding)
    except PopestError:
        raise
    except MemoryError as error:
        raise InputError(
            f"There is too little memory to read {name}. Save it as Parquet, with only the columns that the "
            "model uses, or use a larger machine."
        ) from error
    except Exception as error:  # Each library has its own errors for a damaged file.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        raise InputError(f"{name} is not a readable {suffix} file ({error}). Save it again.") from error
    return _from_grid(grid, name, digest, unused)


def _digest(path: Path) -> str:
    parts = typed.parquet_files(path) if path.is_dir() else [path]
    limits.check_size(path.name, sum(part.stat().st_size for part in parts))
    if not path.is_dir():
        return digest_of(path)
    listing = [(part.relative_to(path).as_posix(), digest_of(part)) for part in parts]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _from_typed(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    if any(label is not None for label in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif isinstance(frame.index, pd.DatetimeIndex | pd.PeriodIndex) and "date" not in frame.columns:
        frame = frame.reset_index(names="date")
    limits.check_width(name, frame.shape[1])
    header = _checked_names([str(label).strip() for label in frame.columns], name)
    frame = frame.set_axis(header, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    columns = {column: typed.plain_column(frame[column]) for column in header}
    return _without_empty_rows(pd.DataFrame(columns, frame.index, copy=False))


def _from_grid(grid: Grid, name: str, digest: str, unused: tuple[str, ...]) -> Table:
    body, width = grid.body, grid.body.shape[1]
    frame = _without_empty_rows(
        pd.DataFrame({key: as_text(body[key]) for key in body}, body.index, copy=False)
    )
    numbered = frame.set_axis(layout.numbered(width), axis=1)
    table = without_footer(Table(numbered, name, digest, usual_decimal=grid.decimal))
    notes, frame = list(table.notes), table.frame
    if width == 1 and len(frame) and (gaps := frame.index[-1] - frame.index[0] + 1 - len(frame)):
        notes.append(f"Skipped {gaps:,} empty rows in the only column of {name}.")
    names = _column_names(table, grid.header, notes)
    frame = frame.iloc[:, list(names)].set_axis(_checked_names(list(names.values()), name), axis=1)
    table = dataclasses.replace(table, frame=frame, notes=tuple(notes), has_header=grid.header is not None)
    table = _without(table, unused)
    for row, column, cause in grid.unreadable:
        if row in frame.index and (label := names.get(column)) in table.columns:
            raise InputError(f"{name}: column {label!r} {cause}, or give --unused {label!r}.")
    return table


def _column_names(table: Table, header: list[str] | None, notes: list[str]) -> dict[int, str]:
    """The name of each column that is kept, by its place."""
    names = {}
    for place, stand_in in enumerate(table.columns):
        if header is not None and place < len(header) and header[place]:
            names[place] = header[place]
        elif not (filled := table.frame[stand_in] != "").any():
            continue
        elif header is None:
            names[place] = stand_in
        elif place == 0 and table.kind(stand_in) == "date":
            names[place] = stand_in if "date" in map(str.lower, header) else "date"
        elif place == 0 and not table.frame[stand_in].duplicated().any():
            notes.append(f"Skipped the unnamed first column of {table.name}, which holds row labels.")
        elif place == 0 or (place < len(header) and table.kind(stand_in) == "text"):
            names[place] = stand_in
        else:  # A number out here is more likely the tail of a row that a separator has split.
            raise InputError(
                f"{table.name}: column {place + 1} has no name in the header, but row {filled.idxmax()} has "
                "a value there. Name the column, or look for a stray separator in that row."
            )
    return names


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    blanks = (
        (values == "" if values.dtype == "category" else values.isna()).to_numpy()
        for _, values in frame.items()
    )
    empty = functools.reduce(np.logical_and, blanks, np.ones(len(frame), bool))
    return frame.loc[~empty] if empty.any() else frame


def _checked_names(header: list[str], name: str) -> list[str]:
    header = [" ".join(label.split()) for label in header]
    if twice := [repr(label) for label, count in Counter(header).items() if count > 1]:
        raise InputError(
            f"{name} has more than one column named {first_few(twice)}. "
            "The first row must be a header that gives each column its own name."
        )
    return header
