"""Find the table inside a text file or a sheet: its separator, its header and its last row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np
import pandas as pd

from popest_jax.tables.dates import parse_dates

SAMPLE_ROWS = 200

# The comma comes late because it also serves as a decimal mark.
_SEPARATORS = ("\t", ";", "|", ",")
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_FOOTER = re.compile(r"(?i)(#|\*|```|(grand )?(totals?|sum)\W*$|(sources?|notes?)\s*:)")


def split_sample(text: str, separator: str) -> list[list[str]]:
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


def find_header(rows: Sequence[Sequence[str]]) -> int:
    """The index of the first row that names every column in common use. Rows above it are titles."""
    filled = [{column for column, cell in enumerate(row) if cell} for row in rows]
    usage = Counter(column for columns in filled for column in columns)
    most = max(usage.values(), default=0)
    common = {column for column, count in usage.items() if 3 * count > most}
    if len(common) > 2:
        common.discard(min(common))  # R and pandas leave their row labels unnamed.
    for index, columns in enumerate(filled):
        first = rows[index][min(columns)] if columns else ""
        if not columns or first.endswith(":") or (first.startswith("#") and len(columns) == 1):
            continue
        # With one column, only the gap below it tells a title from the header.
        below = rows[index + 2] if index + 2 < len(rows) and not filled[index + 1] else []
        is_title = len(usage) == 1 and any(
            cell[:1].isalpha() and not re.search(r"\d", cell) for cell in below
        )
        if columns >= common and not is_title:
            return index
    return next((index for index, columns in enumerate(filled) if columns), 0)


def footer_length(body: pd.DataFrame) -> int:
    """How many of the last rows are a total or a remark. The index of `body` is the file's row numbers."""
    length = 0
    for position in range(len(body) - 1, max(len(body) - 10, 0), -1):
        cells = [str(cell) for cell in body.iloc[position]]
        texts = [cell for cell in cells if cell]
        column = body.iloc[:, cells.index(texts[0])]
        after_gap = body.index[position] - body.index[position - 1] > 1
        is_remark = after_gap and len(texts) == 1 < len(cells) and len(texts[0].split()) > 2
        if not (is_remark or _FOOTER.match(texts[0])) or np.count_nonzero(column == texts[0]) > 1:
            break
        length += 1
    return length
