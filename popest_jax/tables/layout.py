"""Find the table inside a text file or a sheet: its separator and its header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd

from popest_jax.tables.dates import parse_dates

SAMPLE_ROWS = 200

# The comma comes late because it also serves as a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
_NUMBER = re.compile(r"[-+]?[\d.,]+")


class Unreadable(NamedTuple):
    """A cell whose value cannot be told, with the cause and the remedy."""

    row: int
    column: int
    cause: str


class Grid(NamedTuple):
    """Cells as text, indexed by row number; their header, if any; and the decimal mark of the format."""

    body: pd.DataFrame
    header: list[str] | None
    decimal: str | None
    unreadable: Sequence[Unreadable] = ()


def numbered(width: int) -> list[str]:
    """Names for columns that have none."""
    return [f"column {place + 1}" for place in range(width)]


def split_sample(text: str, separator: str) -> list[list[str]]:
    """The first rows, as trimmed cells."""
    rows = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in islice(rows, SAMPLE_ROWS)]


def find_separator(text: str) -> str:
    """The separator that splits most lines alike, under a header that is not all numbers."""
    # A file of one column needs a separator that it does not contain.
    best, best_score = "\x1f", 0
    for separator in (*_SEPARATORS, " "):
        rows = [row for row in split_sample(text, separator) if any(row)]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        if not widths:
            continue
        score = max(widths.values())
        first = next(row for row in rows if len(row) > 1)
        headless = first is not rows[0] and _NUMBER.fullmatch(first[0]) is not None
        if separator == " ":
            # Names, dates and times hold spaces too, so this is believed only when nothing else fits.
            is_date = not np.isnat(parse_dates(pd.Index([" ".join(rows[-1])]), "dmy")[0])
            usable = best_score == 0 and score == len(rows) and not is_date
        else:
            usable = not headless and 2 * widths.total() >= min(len(rows), 4) + 1 - (len(rows) < 3)
        if usable and score > best_score and 4 * widths.total() >= len(rows):
            best, best_score = separator, score
    return best


def find_header(rows: Sequence[list[str]]) -> tuple[list[str] | None, int]:
    """The columns' names, or None if the table starts with data, and the index of the first row of data."""
    top = _first_full_row(rows)
    if _is_data(rows[top], [row for row in rows[top + 1 :] if any(row)]):
        return None, top
    has_colons = all(cell.endswith(":") for cell in rows[top] if cell)
    return [cell.removesuffix(":").strip() if has_colons else cell for cell in rows[top]], top + 1


def _first_full_row(rows: Sequence[list[str]]) -> int:
    """The first row that fills every column in common use. Rows above it are titles."""
    filled = [{column for column, cell in enumerate(row) if cell} for row in rows]
    usage = Counter(column for columns in filled for column in columns)
    most = max(usage.values(), default=0)
    common = {column for column, count in usage.items() if 3 * count > most}
    for index, columns in enumerate(filled):
        cells = [cell for cell in rows[index] if cell]
        if not cells or _is_remark(cells):
            continue
        # With one column, only the gap below it tells a title from the header.
        below = rows[index + 2] if index + 2 < len(rows) and not filled[index + 1] else []
        is_title = len(usage) == 1 and any(
            cell[:1].isalpha() and not re.search(r"\d", cell) for cell in below
        )
        # R and pandas leave their row labels unnamed, and people their columns of remarks.
        unnamed = common - columns
        following = next((row for row in rows[index + 1 :] if any(row)), [])
        is_wide = 2 * len(columns) >= len(common)
        is_over_data = is_wide and any(_kind(cell) != "text" for cell in following if cell)
        is_header = not unnamed or (len(common) > 2 and unnamed == {min(common)}) or is_over_data
        if is_header and not is_title:
            return index
    return next((index for index, columns in enumerate(filled) if columns), 0)


def _is_remark(cells: list[str]) -> bool:
    """Such as `# comment`, `Notes:` or `Exported:, 2020-05-01`."""
    if len(cells) == 1:
        return cells[0].endswith(":") or cells[0].startswith("#")
    return len(cells) == 2 and cells[0].endswith(":") and not cells[1].endswith(":")


def _kind(cell: str) -> str:
    if any(not np.isnat(parse_dates(pd.Index([cell]), order)[0]) for order in ("dmy", "mdy")):
        return "date"
    return "number" if _NUMBER.fullmatch(cell) else "text"


def _is_data(top: list[str], below: list[list[str]]) -> bool:
    """Whether each cell of the top row is like those under it. Lists may be named 1, 2 and 3."""
    if not below or not any(re.search(r"\d", cell) for cell in top):
        return False
    if len(top) > 2 and all(map(str.isdecimal, top)) and (np.diff(np.array(top, float)) == 1).all():
        return False
    for place, cell in enumerate(top):
        column = [row[place] for row in below if place < len(row)]
        is_history = "0" in cell and len(cell) > 2 and {len(other) for other in column} == {len(cell)}
        is_alike = (
            bool(column) and not set(column) <= {"0", "1", ""} and _kind(cell) == _kind(column[0]) != "text"
        )
        if not (cell in ("0", "1", "") or cell in column or is_history or is_alike):
            return False
    return True
