"""From a table to the number of people with each pattern of lists."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.errors import InputError, first_few
from popest_jax.multilist.data.columns import Roles, find_roles
from popest_jax.multilist.data.patterns import Patterns, check_list_count, keep_lists
from popest_jax.tables import Table

Values = Float[np.ndarray, " cell"]

MAX_RANGE = 500
MAX_PEOPLE = 1e12

_BELOW = "^(?P<sign><=?|\u2264) *(?P<bound>[0-9]{1,9})$"
_BETWEEN = "^(?P<low>[0-9]{1,9}) *(?:-|\u2013|to) *(?P<high>[0-9]{1,9})$"


class Overlaps(NamedTuple):
    """The count of each pattern lies from `low` to `low + span`. Bit j of a pattern stands for list j."""

    patterns: Patterns
    low: Values
    span: Values

    @classmethod
    def summed(cls, patterns: Patterns, low: Values, span: Values) -> "Overlaps":
        """Add up repeated patterns, and leave out the empty one and those with nobody."""
        keep = (patterns != 0) & (low + span > 0)
        distinct, which = np.unique(patterns[keep], return_inverse=True)
        return cls(distinct, *(np.bincount(which, part[keep], len(distinct)) for part in (low, span)))

    def over(self, positions: Sequence[int]) -> "Overlaps":
        return Overlaps.summed(keep_lists(self.patterns, positions), self.low, self.span)

    def empty_lists(self, lists: Sequence[str]) -> list[str]:
        anyone = np.bitwise_or.reduce(self.patterns)
        return [name for bit, name in enumerate(lists) if not anyone >> bit & 1]


class Observed(NamedTuple):
    lists: tuple[str, ...]
    groups: dict[str, Overlaps]
    notes: tuple[str, ...]

    @property
    def whole(self) -> Overlaps:
        return Overlaps.summed(*(np.concatenate(part) for part in zip(*self.groups.values(), strict=True)))


def read_overlaps(
    table: Table,
    lists: Sequence[str] = (),
    count_column: str | None = None,
    id_column: str | None = None,
    history_column: str | None = None,
    by: Sequence[str] = (),
) -> Observed:
    """Read one row per person or per pattern. Without `by` there is one group, named ""."""
    by = [table.column(name) for name in by]
    layout = find_roles(table, lists, count_column, id_column, history_column, by)
    names, patterns = _patterns(table, layout)
    low, span = _counts(table, layout, patterns)
    groups = table.group_rows(by) if by else {"": np.arange(len(table))}
    if layout.id is not None and layout.count is None:
        _check_ids(table, layout.id, by)
    overlaps = {name: Overlaps.summed(patterns[rows], low[rows], span[rows]) for name, rows in groups.items()}
    notes = [*table.notes, *layout.notes]
    if layout.history is not None:
        notes.append(f"The digits of {layout.history!r} are the lists {names[0]} to {names[-1]}, in order.")
    if (patterns == 0).any():
        notes.append("The row of people on no list has no count, and was ignored: that is what is estimated.")
    if any(np.count_nonzero(part.span) for part in overlaps.values()):
        notes.append("A suppressed cell enters the likelihood as the probability of its whole range.")
    if any(_merges(patterns[rows], span[rows]) for rows in groups.values()):
        notes.append("Where a suppressed count was added to another, only the range of their sum is used.")
    if (widest := max(part.span.max(initial=0) for part in overlaps.values())) > MAX_RANGE:
        raise InputError(
            f"{table.name}: a suppressed count ranges over {widest:,.0f} values, and the limit is "
            f"{MAX_RANGE}. Narrow the range, or fit the strata apart with --by."
        )
    if low.sum() > MAX_PEOPLE:
        raise InputError(f"{table.name} counts more than {MAX_PEOPLE:,.0f} people. Check the counts.")
    return Observed(names, overlaps, tuple(notes))


def _merges(patterns: Patterns, span: Values) -> bool:
    return int(np.count_nonzero(span)) > len(np.unique(patterns[span > 0]))


def _patterns(table: Table, layout: Roles) -> tuple[tuple[str, ...], Patterns]:
    if layout.history is None:
        check_list_count(len(layout.lists), table.name)
        bits = (table.indicators(name).astype(int) << bit for bit, name in enumerate(layout.lists))
        return layout.lists, sum(bits, np.zeros(len(table), int))
    text = table.text(layout.history)
    length = int(text.categories.str.len().max())
    if (wrong := ~np.asarray(text.categories.str.fullmatch(f"[01]{{{min(length, 999)}}}"))).any():
        remedy = "Write one digit for each list, and keep the column as text so that leading zeros stay."
        raise table.fault(layout.history, wrong[text.codes], f"is not {length} digits of 0 or 1", remedy)
    check_list_count(length, table.name)
    patterns = np.array([int(history[::-1], 2) for history in text.categories])
    return tuple(f"L{number + 1}" for number in range(length)), patterns[text.codes]


def _counts(table: Table, layout: Roles, patterns: Patterns) -> tuple[Values, Values]:
    unseen = patterns == 0
    if layout.count is None:
        if unseen.any():
            rows = first_few(table.frame.index[unseen], int(unseen.sum()))
            raise InputError(
                f"{table.name}: the person in row {rows} is on no list. Such people are what is estimated: "
                "remove the rows, or correct them."
            )
        return np.ones(len(table)), np.zeros(len(table))
    low, high = _ranges(table, layout.count)
    exact = np.isnan(low)
    low[exact] = high[exact] = table.take(exact).counts(layout.count) if exact.any() else 0
    if (blank := np.isnan(low) & ~unseen).any():
        remedy = "Write the count, 0 for nobody, or a range such as <5 for a suppressed cell."
        raise table.fault(layout.count, blank, "is empty", remedy)
    if (counted := unseen & (high > 0)).any():
        remedy = "People on no list are what is estimated: remove the row, or leave its count empty."
        raise table.fault(layout.count, counted, "counts people who are on no list", remedy)
    return np.nan_to_num(low), np.nan_to_num(high - low)


def _ranges(table: Table, name: str) -> tuple[Values, Values]:
    """The ends of counts written as `<5`, `<=4` or `1-4`, and NaN elsewhere."""
    text = table.text(name)
    spellings = pd.Series(text.categories)
    below = spellings.str.extract(_BELOW)
    between = spellings.str.extract(_BETWEEN).to_numpy(float, na_value=np.nan)
    bound = below["bound"].to_numpy(float, na_value=np.nan) - (below["sign"] == "<").to_numpy()
    low = np.where(np.isnan(bound), between[:, 0], 0)[text.codes]
    high = np.where(np.isnan(bound), between[:, 1], bound)[text.codes]
    if (high < low).any():
        raise table.fault(name, high < low, "is a range that holds no count", "Write it as <5 or 1-4.")
    return low, high


def _check_ids(table: Table, name: str, by: Sequence[str]) -> None:
    ids = table.text(name)
    keys = pd.DataFrame({position: table.text(column).codes for position, column in enumerate([name, *by])})
    if (again := keys.duplicated().to_numpy() & np.asarray(ids != "")).any():
        remedy = "Give each person one row, with a 1 for every list that they are on."
        raise table.fault(name, again, "repeats an earlier person", remedy)
