"""The one way that data come in."""

import functools
import hashlib
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from popest_jax.errors import InputError, PopestError, first_few
from popest_jax.files import PathLike
from popest_jax.options import check_choice
from popest_jax.tables import formats, layout
from popest_jax.tables.dates import DATE_ORDERS
from popest_jax.tables.table import Table, as_text

Data = pd.DataFrame | Table | PathLike


def read_table(
    data: Data, *, sheet: str | None = None, decimal: str | None = None, date_order: str | None = None
) -> Table:
    """Read a DataFrame, or a delimited text, gzip, Excel, Parquet, Stata or SAS file.

    `sheet`, `decimal` ("." or ",") and `date_order` ("dmy", "mdy" or "ymd") settle what the file leaves open.
    """
    if isinstance(data, Table):
        return data
    if decimal not in (None, ".", ","):
        raise InputError(f"--decimal must be '.' or ',', not {decimal!r}.")
    if date_order is not None:
        date_order = check_choice("--date-order", date_order, DATE_ORDERS)
    notes: list[str] = []
    if isinstance(data, pd.DataFrame):
        name, usual_decimal = "the table", "."
        frame = _from_typed(data, name)
        hashed = pd.util.hash_pandas_object(frame, index=False).to_numpy().tobytes()
        digest = hashlib.sha256(repr(list(frame.columns)).encode() + hashed).hexdigest()
    elif isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        name = path.name
        frame, usual_decimal, digest = _from_file(path, sheet, notes)
    else:
        raise InputError(f"Data must be a pandas DataFrame or a path, not {type(data).__name__}.")
    if frame.empty:
        raise InputError(f"{name} has a header and no rows. It needs at least one row of data.")
    return Table(frame, name, digest, tuple(notes), decimal, usual_decimal, date_order)


def _from_file(path: Path, sheet: str | None, notes: list[str]) -> tuple[pd.DataFrame, str | None, str]:
    """The file's rows, the decimal mark that its format implies, if any, and its digest."""
    suffix = path.suffix.lower()
    if sheet is not None and suffix not in formats.SHEET_SUFFIXES:
        raise InputError(f"--sheet is for Excel workbooks, and {path.name} is not one. Leave it out.")
    if suffix in (".xls", ".ods", ".sav", ".rds", ".rdata", ".zip"):
        raise InputError(f"{path.name}: {suffix} files are not read. Save the table as CSV or .xlsx.")
    try:
        formats.check_size(path.name, path.stat().st_size)
        with path.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    try:
        if suffix in formats.TYPED_READERS:
            return _from_typed(formats.TYPED_READERS[suffix](path), path.name), ".", digest
        if suffix in formats.SHEET_SUFFIXES:
            return _from_grid(*formats.read_sheet(path, sheet), path.name, notes), ".", digest
    except (PopestError, MemoryError):
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise InputError(f"{path.name} is not a readable {suffix} file ({error}). Save it again.") from error
    body, header, separator = formats.read_text(path)
    return _from_grid(body, header, path.name, notes), "." if separator == "," else None, digest


def _from_typed(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    if any(label is not None for label in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif isinstance(frame.index, pd.DatetimeIndex) and "date" not in frame.columns:
        frame = frame.reset_index(names="date")
    formats.check_width(name, frame.shape[1])
    header = _checked_names([str(label).strip() for label in frame.columns], name)
    frame = frame.set_axis(header, axis=1).set_axis(pd.RangeIndex(1, len(frame) + 1))
    for column in header:
        if frame[column].dtype == object:
            frame[column] = frame[column].infer_objects()
        if frame[column].dtype.kind not in "biufM":
            frame[column] = as_text(frame[column])
    return _without_empty_rows(frame)


def _from_grid(body: pd.DataFrame, header: list[str], name: str, notes: list[str]) -> pd.DataFrame:
    cells = pd.DataFrame({column: as_text(body[column]) for column in body}, body.index, copy=False)
    frame = _without_empty_rows(cells)
    if len(header) == 1 and len(frame) and (gaps := frame.index[-1] - frame.index[0] + 1 - len(frame)):
        notes.append(f"Skipped {gaps:,} empty rows in the only column of {name}.")
    if footer := layout.footer_length(frame):
        notes.append(f"Skipped the total or remark in row {first_few(frame.index[-footer:])} of {name}.")
        frame = frame.iloc[:-footer]
    for column, label in enumerate(header):
        if label or (used := frame[column] != "").sum() == 0:
            continue
        if column > 0 or frame[column].duplicated().any():
            raise InputError(
                f"{name}: column {column + 1} has no name in the header, but row {used.idxmax()} has a value "
                "there. Name the column, or look for a stray separator in that row."
            )
        notes.append(f"Skipped the unnamed first column of {name}, which holds row labels.")
    named = [column for column, label in enumerate(header) if label]
    return frame[named].set_axis(_checked_names([header[column] for column in named], name), axis=1)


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
