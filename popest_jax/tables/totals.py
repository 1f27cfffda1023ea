"""Rows that cannot be data: remarks under a table, and totals of the other rows."""

import dataclasses
import re
from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from jaxtyping import Bool

from popest_jax.errors import InputError, first_few
from popest_jax.tables.table import Table

_LONGEST_FOOTER = 10
_REMARK = re.compile(r"(?i)#|\*|```|(sources?|notes?)\s*:")
_TOTAL = r"(?i)(grand |sub-? ?)?(totals?|sum|totaal|totale|totalt|gesamt|insgesamt|summe|合計)\W*"
_ALL = r"(?i)(all|both)( \w+)?|overall|everyone|persons"


def without_footer(table: Table) -> Table:
    """The table without the remarks and the total that end it, with a note of their rows."""
    length = len(table)
    while length > max(len(table) - _LONGEST_FOOTER, 1) and _ends_on_footer(table, length):
        length -= 1
    if length == len(table):
        return table
    note = f"Skipped the total or remark in row {first_few(table.frame.index[length:])} of {table.name}."
    return dataclasses.replace(table, frame=table.frame.iloc[:length], notes=(*table.notes, note))


def _ends_on_footer(table: Table, length: int) -> bool:
    above, row = table.frame.iloc[: length - 1], table.frame.iloc[length - 1]
    (column, first), *others = [(str(name), str(cell)) for name, cell in row.items() if cell]
    if re.fullmatch(_TOTAL, first):
        return not (above[column] == first).any() and _is_total(table, length, column)
    if _REMARK.match(first) and not str(above[column].iloc[0]).startswith(
        first[0] if first[0] in "#*" else first
    ):
        # Separators cut a remark into words, whereas an id such as `#40` has data beside it.
        return len(first.split()) > 2 or not any((above[name] == cell).any() for name, cell in others)
    after_gap = table.frame.index[length - 1] - above.index[-1] > 1
    return after_gap and not others and len(row) > 1 and len(first.split()) > 2


def _is_total(table: Table, length: int, label: str) -> bool:
    """Among names, `Total` could be one more. It is a total if it adds something up."""
    rows = table.take(np.arange(length))
    last = np.arange(length) == length - 1
    if rows.take(~last).kind(label) != "text" or any(_adds_up(rows, name, last) for name in rows.columns):
        return True
    raise rows.fault(
        label,
        last,
        "has a total that is not the sum of the rows above",
        "Delete that row or, if it is data, rename it.",
    )


def _adds_up(table: Table, name: str, totals: Bool[np.ndarray, " row"]) -> bool:
    with suppress(InputError):
        low, high = map(np.nan_to_num, table.count_ranges(name))
        overlap = low[totals].sum() <= high[~totals].sum() and low[~totals].sum() <= high[totals].sum()
        return bool(overlap and high[totals].any())
    return False


def without_totals(table: Table, count: str, keep: Iterable[str] = ()) -> Table:
    """The table without the rows, labelled `Total` or `All`, that repeat the others' counts.

    Args:
        count: the column of counts.
        keep: columns in which a total is a group like any other, since nothing is summed over them.

    Raises:
        InputError: rows are labelled `Total`, but their counts are not the sum of the rest.
    """
    kept = {table.column(name) for name in (count, *keep)}
    for name in (
        name for name in table.columns if name not in kept and table.frame[name].dtype == "category"
    ):
        codes, spellings = table.spelt(name)
        is_named = np.asarray(spellings.str.fullmatch(_TOTAL))[codes]
        totals = is_named if is_named.any() else np.asarray(spellings.str.fullmatch(_ALL))[codes]
        if totals.all() or not totals.any():
            continue
        if _adds_up(table, count, totals):
            rows = first_few(table.frame.index[totals])
            note = f"Skipped the totals over {name!r} in row {rows} of {table.name}: they repeat the rest."
            table = dataclasses.replace(table.take(~totals), notes=(*table.notes, note))
        elif is_named.any():
            remedy = (
                "Keep either the totals or their parts or, if those rows are a group of their own, rename it."
            )
            raise table.fault(name, totals, "has totals that are not the sum of the other rows", remedy)
    return table
