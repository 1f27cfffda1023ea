"""Open a sheet of an Excel workbook."""

import datetime
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd

from popest_jax.errors import InputError, first_few, unknown
from popest_jax.tables import layout, limits
from popest_jax.tables.layout import Grid, Unreadable

SUFFIXES = (".xlsx", ".xlsm")


def read_sheet(path: Path, sheet: str | None, decimal: str | None) -> Grid:
    """The cells as text. Numbers are written with the `decimal` mark, so that it cannot change them."""
    content = path.read_bytes()
    has_merges, has_formulas = _features(content)
    page = _page(content, sheet, path.name, data_only=True, read_only=not has_merges)
    rows = [[_cell_text(cell, decimal or ".") for cell in row] for row in page.iter_rows()] or [[]]
    width = max(len(row) for row in rows)
    limits.check_width(path.name, width)
    rows = [row + [""] * (width - len(row)) for row in rows]
    header, first = layout.find_header(rows[: layout.SAMPLE_ROWS])
    unreadable = _unmerge(page, rows, first) if has_merges else []
    if has_formulas:
        unreadable += _uncalculated(
            page, _page(content, page.title, path.name, data_only=False, read_only=True)
        )
    body = pd.DataFrame(rows[first:], pd.RangeIndex(first + 1, len(rows) + 1), range(width), dtype="category")
    return Grid(body, header, ".", unreadable)


def _features(content: bytes) -> tuple[bool, bool]:
    """Whether any sheet has merged cells, and formulas. openpyxl shows each only in a slower mode."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = [part for part in archive.infolist() if "worksheets/" in part.filename]
        limits.check_size("The workbook", sum(part.file_size for part in parts))
        tags = {tag for part in parts for tag in re.findall(rb"[<:](mergeCell|f)[ >]", archive.read(part))}
    return b"mergeCell" in tags, b"f" in tags


def _page(content: bytes, sheet: str | None, name: str, *, data_only: bool, read_only: bool) -> Any:
    import openpyxl

    book: Any = openpyxl.load_workbook(io.BytesIO(content), read_only=read_only, data_only=data_only)
    for page in book.worksheets if read_only else ():
        page.reset_dimensions()
    if sheet is None:
        used = [page.title for page in book.worksheets if any(any(row) for row in page.values)]
        if not used:
            raise InputError(f"{name} is empty. It needs a header and at least one row.")
        if len(used) > 1:
            raise InputError(f"{name} has several sheets ({first_few(used)}). Name one with --sheet.")
        sheet = used[0]
    if sheet not in book.sheetnames:
        raise unknown("sheet", sheet, book.sheetnames, name)
    return book[sheet]


def _cell_text(cell: Any, decimal: str) -> str:
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "" if value is None else str(value).strip()
    if value != int(value):
        return str(value).replace(".", decimal)
    # A format such as 0000 is how Excel shows the leading zeros of a history or an id.
    return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)


def _unmerge(page: Any, rows: list[list[str]], first: int) -> list[Unreadable]:
    """Repeat a label down the rows that it spans. A number might be each row's or their sum."""
    unreadable = []
    for span in page.merged_cells.ranges:
        value = page.cell(span.min_row, span.min_col).value
        if span.min_row <= first or value is None:
            continue
        if span.min_col < span.max_col or isinstance(value, int | float):
            cause = f"has the merged cells {span.coord}. Unmerge them, and fill in each"
            unreadable.append(Unreadable(span.min_row, span.min_col - 1, cause))
        else:
            for row in rows[span.min_row : span.max_row]:
                row[span.min_col - 1] = rows[span.min_row - 1][span.min_col - 1]
    return unreadable


def _uncalculated(values: Any, formulas: Any) -> list[Unreadable]:
    """A program that writes a formula stores no result for it, and the cell would pass for empty."""
    cause = "has a formula with no stored value in {}. Open the workbook in a spreadsheet and save it"
    return [
        Unreadable(formula.row, formula.column - 1, cause.format(formula.coordinate))
        for row in zip(values.iter_rows(), formulas.iter_rows(), strict=False)
        for value, formula in zip(*row, strict=False)
        if formula.data_type == "f" and value.value is None and value.data_type == "n"
    ]
