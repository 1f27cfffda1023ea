"""Open each file format. Text and sheets come back as a grid of text, indexed by row number."""

import csv
import datetime
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any, cast

import pandas as pd

from popest_jax.errors import InputError, first_few, unknown
from popest_jax.files import decode
from popest_jax.tables import layout

MAX_FILE_BYTES = 8 * 2**30
MAX_COLUMNS = 2000

_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\s*?[\r\n]', re.IGNORECASE)


def check_size(name: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{name} holds more than the limit of {MAX_FILE_BYTES // 2**30} GiB. "
            "Save it as Parquet, with only the columns that the model uses."
        )


def check_width(name: str, width: int) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{name} has {width:,} columns; the limit is {MAX_COLUMNS:,}. Keep those you need.")


def _content(path: Path) -> bytes:
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as stream:
            # Measured before it is held, since a small archive can expand past any memory.
            check_size(path.name, stream.seek(MAX_FILE_BYTES + 1))
            stream.seek(0)
            return stream.read()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path.name} is not a complete gzip file ({error}). Save it again.") from error


def read_text(path: Path) -> tuple[pd.DataFrame, list[str], str]:
    """The rows below the header, the header, and the separator."""
    text = decode(_content(path))
    if "\0" in text:
        raise InputError(f"{path.name} is not text. Save it as CSV, .xlsx, .parquet, .dta or .sas7bdat.")
    start = text[: 2**20]
    hint = _SEPARATOR_HINT.match(start)
    try:
        separator = hint[1] if hint else layout.find_separator(start)
        rows = layout.split_sample(start, separator)
        if hint:
            rows[0] = []
        if not any(any(row) for row in rows):
            raise InputError(f"{path.name} is empty. It needs a header and at least one row.")
        header = layout.find_header(rows)
        width = max(len(row) for row in rows[header:])
        check_width(path.name, width)
        # pandas turns categories into numbers when it can, and `012` must stay text: end on a row of words.
        text += "\n" + separator.join(["end"] * width)
        stream = io.BytesIO(text.encode())
        del text
        # Categories keep a register of millions of rows small, and let each spelling be parsed once.
        body = pd.read_csv(
            stream,
            sep=separator,
            header=None,
            names=range(width),
            skiprows=header + 1,
            index_col=False,
            dtype="category",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            # Reading in pieces saves memory, but joining their categories can double the time.
            low_memory=stream.getbuffer().nbytes > 2**26,
        ).iloc[:-1]
    except (csv.Error, pd.errors.ParserError) as error:
        raise InputError(
            f"{path.name} is not a regular table ({str(error).split('error: ')[-1].strip()}). "
            "Look for a stray separator or quotation mark."
        ) from error
    body.index = pd.RangeIndex(header + 2, header + 2 + len(body))
    return body, rows[header] + [""] * (width - len(rows[header])), separator


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        # A format such as 0000 is how Excel shows the leading zeros of a history or an id.
        digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(digits)
    return "" if value is None else str(value).strip()


def read_sheet(path: Path, sheet: str | None) -> tuple[pd.DataFrame, list[str]]:
    """The rows below the header, and the header."""
    import openpyxl

    with path.open("rb") as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        for page in book.worksheets:
            page.reset_dimensions()  # pyright: ignore[reportAttributeAccessIssue]
        if sheet is None:
            used = [page.title for page in book.worksheets if any(any(row) for row in page.values)]
            if not used:
                raise InputError(f"{path.name} is empty. It needs a header and at least one row.")
            if len(used) > 1:
                raise InputError(
                    f"{path.name} has several sheets ({first_few(used)}). Name one with --sheet."
                )
            sheet = used[0]
        if sheet not in book.sheetnames:
            raise unknown("sheet", sheet, book.sheetnames, path.name)
        rows = [[_cell_text(cell) for cell in row] for row in book[sheet].iter_rows()] or [[]]
    width = max(len(row) for row in rows)
    check_width(path.name, width)
    rows = [row + [""] * (width - len(row)) for row in rows]
    header = layout.find_header(rows[: layout.SAMPLE_ROWS])
    index = pd.RangeIndex(header + 2, len(rows) + 1)
    return pd.DataFrame(rows[header + 1 :], index, range(width), dtype="category"), rows[header]


def read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        labels = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        names = [name for name in file.schema_arrow.names if not (name in labels and name.startswith("__"))]
        columns = file.read(names).columns
    # Each column is let go as it is converted, so that a large register is never held twice.
    return pd.DataFrame({name: columns.pop(0).to_pandas(date_as_object=False) for name in names}, copy=False)


def read_stata(path: Path) -> pd.DataFrame:
    # Value labels such as 1 "Registered" would hide the indicators that they describe.
    frame = pd.read_stata(path)
    codes = pd.read_stata(path, convert_categoricals=False)
    for name in frame.select_dtypes("category").columns:
        if codes[name].dropna().isin((0, 1)).all():
            frame[name] = codes[name]
    return frame


def read_sas(path: Path) -> pd.DataFrame:
    import pyreadstat

    read = pyreadstat.read_xport if path.suffix.lower() == ".xpt" else pyreadstat.read_sas7bdat
    return cast(pd.DataFrame, read(path, dates_as_pandas_datetime=True)[0])


TYPED_READERS = {
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".dta": read_stata,
    ".sas7bdat": read_sas,
    ".xpt": read_sas,
}
SHEET_SUFFIXES = (".xlsx", ".xlsm")
