"""Read an office's files piece by piece, as ids with days, years and amounts."""

import csv
import dataclasses
import functools
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Float

from popest_jax.errors import InputError
from popest_jax.register.assemble.sources import Source
from popest_jax.tables import Table, layout, read_table, typed
from popest_jax.tables.table import as_text

Numbers = Float[np.ndarray, " row"]

_PIECE_ROWS = 2**20
# Larger text files are streamed, and must be regular. Smaller ones go through the one reader of tables.
WHOLE_BYTES = 2**24
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".psv", ".gz")
_YEAR = r"1[89]\d\d|2[01]\d\d"
# A year, a month or a quarter, and the zeros that offices write for an unknown month or day.
_PERIOD = re.compile(rf"({_YEAR})(?:[-/. ]?(?:Q([1-4])|M?(\d\d?)(?:-?00)?))?", re.IGNORECASE)
_NO_DATE = re.compile(r"0[-0]*|9999[-9]*")


class Piece(NamedTuple):
    """Some rows of one file: their ids as text, and their other columns."""

    ids: pd.Series
    table: Table
    path: Path


def pieces(source: Source) -> Iterator[Piece]:
    """The rows of every file of a source that meet its `where`."""
    for path in source.paths:
        for table in _tables(source, path):
            # Folders named like year=2020 stand for a column.
            for name, _, value in (step.partition("=") for step in path.parts[:-1]):
                if value and table.find(name) is None:
                    table.frame[name] = pd.Categorical.from_codes(
                        np.zeros(len(table), np.int8), pd.Index([value])
                    )
            for name, values in source.where.items():
                table = table.take(np.asarray(table.text(name).isin(values)))
            if len(table):
                yield Piece(_ids(table, source.columns["id"][0]), table, path)


def _ids(table: Table, name: str) -> pd.Series:
    values = table.frame[table.column(name)]
    if (
        values.dtype.kind == "f"
        and (values.abs() >= 2.0 ** (np.finfo(values.to_numpy().dtype).nmant + 1)).any()
    ):
        raise InputError(
            f"{table.name}: {name!r} is stored as numbers that have lost digits. Export it as text."
        )
    if values.dtype.kind in "iu":
        return pd.Series(pa.array(values).cast(pa.large_string()), dtype="str").fillna("")
    text = values if values.dtype == "str" else pd.Series(table.text(name)).astype("str")
    return text.str.strip().fillna("").reset_index(drop=True)


def _tables(source: Source, path: Path) -> Iterator[Table]:
    suffix, options = path.suffix.lower(), dict(source.reading)
    if suffix not in (".xlsx", ".xlsm"):
        options.pop("sheet", None)
    try:
        size = path.stat().st_size * (8 if suffix == ".gz" else 1)
        if suffix in (".parquet", ".pq", ""):
            yield from _streamed(source, path, *_parquet_batches(source, path))
        elif suffix in _TEXT_SUFFIXES and size > WHOLE_BYTES:
            yield from _streamed(source, path, *_text_batches(source, path))
        else:
            yield read_table(path, **options)
    except (pa.ArrowException, OSError, UnicodeError, LookupError, csv.Error) as error:
        raise InputError(
            f"{path} cannot be read as a regular table ({str(error)[:200]}). Save it again or, if it is text "
            "and not UTF-8, give its --encoding."
        ) from error


def _wanted(source: Source, path: Path, header: list[str]) -> list[str]:
    """The columns of the file that the source names. If one is lacking, all, for the error to choose from."""
    empty = Table(pd.DataFrame(columns=header), path.name, "")
    names = [*source.where, *(name for names in source.columns.values() for name in names)]
    found = [empty.find(name) for name in names if f"{name}=" not in str(path.parent) or empty.find(name)]
    return header if None in found else [name for name in header if name in found]


def _parquet_batches(source: Source, path: Path) -> tuple[Iterator[pa.RecordBatch], int, str | None]:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(path, pre_buffer=False)
    return file.iter_batches(_PIECE_ROWS, columns=_wanted(source, path, file.schema_arrow.names)), 1, "."


def _text_batches(source: Source, path: Path) -> tuple[Iterator[pa.RecordBatch], int, str | None]:
    """The batches, the number of the first row, and the decimal mark that the separator implies."""
    from pyarrow import csv as arrow_csv

    encoding = source.reading.get("encoding", "utf-8")
    with io.TextIOWrapper(pa.input_stream(str(path)), encoding, errors="replace") as stream:
        start = stream.read(2**20).removeprefix("\ufeff")
    separator = layout.find_separator(start)
    header, first = layout.find_header(layout.split_sample(start, separator))
    if header is None:
        raise InputError(f"{path.name} has no header. Put the columns' names in its first line.")
    reader = arrow_csv.open_csv(
        str(path),
        arrow_csv.ReadOptions(column_names=header, skip_rows=first, encoding=encoding, block_size=2**24),
        arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(header, pa.string()), include_columns=_wanted(source, path, header)
        ),
    )
    return iter(reader), first + 1, "." if separator == "," else None


def _streamed(
    source: Source, path: Path, batches: Iterator[pa.RecordBatch], row: int, usual_decimal: str | None
) -> Iterator[Table]:
    options = {key: source.reading.get(key) for key in ("decimal", "date_order")}
    for batch in batches:
        frame = typed.from_arrow_stream(batch).set_axis(pd.RangeIndex(row, row + len(batch)))
        table = Table(frame, path.name, "", (), options["decimal"], usual_decimal, options["date_order"])
        ids = table.column(source.columns["id"][0])
        for name, values in frame.items():
            # Ids hardly repeat, so there is nothing to gain from their distinct spellings.
            if name != ids or values.dtype != "str":
                frame[name] = typed.plain_column(values)
        row += len(batch)
        yield table


def days(table: Table, name: str) -> Numbers:
    """Days since 1970, or NaN. A year, a quarter or a month stands for its middle."""
    if table.frame[table.column(name)].dtype.kind != "M":
        codes, spellings = table.spelt(name)
        text = as_text(pd.Series([_as_date(spelling) for spelling in spellings]))[codes]
        table = dataclasses.replace(table, frame=pd.DataFrame({name: text}, table.frame.index))
    dates = table.dates(name).astype("datetime64[D]")
    return np.where(np.isnat(dates), np.nan, dates.astype(np.int64))


@functools.lru_cache(2**17)
def _as_date(spelling: str) -> str:
    if not (period := _PERIOD.fullmatch(spelling.removesuffix(".0"))):
        return "" if _NO_DATE.fullmatch(spelling) else spelling
    year, quarter, month = (int(part or 0) for part in period.groups())
    month = 3 * quarter - 1 if quarter else month
    return spelling if month > 12 else f"{year}-{month:02}-15" if month else f"{year}-07-01"


def year_of(day: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """The calendar year of each day, or NaN."""
    codes, distinct = pd.factorize(day.ravel())
    years = distinct.astype(np.int64).astype("datetime64[D]").astype("datetime64[Y]").astype(np.int64) + 1970
    return np.append(years, np.nan)[codes].reshape(day.shape)


def year_in_name(path: Path) -> int | None:
    """The one year that a file's name, or else its folder's, holds."""
    for step in (path.name, path.parent.name):
        found = set(re.findall(rf"(?<!\d)(?:{_YEAR})(?!\d)", step))
        if len(found) == 1 and not step.startswith("part-"):
            return int(found.pop())
    return None


def years(source: Source, piece: Piece) -> tuple[Numbers, Numbers]:
    """Each row's first and last year. A spell without an end runs on; one that ends too soon has none."""
    if name := source.column("year") or source.column("date"):
        return (found := year_of(days(piece.table, name))), found
    if name := source.column("start"):
        start, end = days(piece.table, name), days(piece.table, source.columns["end"][0])
        first, last = year_of(start), np.nan_to_num(year_of(end), nan=9999)
        return np.where(last < first, np.nan, first), last
    if (year := year_in_name(piece.path)) is None:
        raise InputError(
            f"Nothing says which year the rows of {piece.path.name} belong to. Name a column, as in "
            f'year = "year", or put the year in the name of each file. Its columns are '
            f"{', '.join(piece.table.columns)}."
        )
    return (found := np.full(len(piece.table), float(year))), found


def amounts(table: Table, name: str) -> Numbers:
    """Numbers, or 1 and 0 for yes and no, with NaN where a cell is empty."""
    if table.kind(name) != "indicator":
        return table.numbers(name)
    given, found = ~table.missing(name), np.full(len(table), np.nan)
    found[given] = table.take(given).indicators(name)
    return found
