"""Which columns of a table are the lists, the counts and the people's ids."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from popest_jax.errors import InputError, first_few
from popest_jax.tables import Table, name_key

_COUNT_NAMES = ("count", "counts", "freq", "frequency", "n")
_HISTORY_NAMES = ("history", "capture_history", "ch", "pattern")
_ID_NAMES = ("id", "person_id", "person", "pid", "individual", "case_id", "patient_id", "record_id")


class Roles(NamedTuple):
    """The lists are either columns, or the digits of one `history` column."""

    lists: tuple[str, ...]
    history: str | None
    count: str | None
    id: str | None
    notes: tuple[str, ...]


def find_roles(
    table: Table,
    lists: Sequence[str],
    count: str | None,
    id: str | None,
    history: str | None,
    by: Sequence[str],
) -> Roles:
    """Complete what the options name from the columns' names and contents."""
    if lists and history is not None:
        raise InputError("--list and --history-column both say where the lists are. Use one of them.")
    lists = [table.column(name) for name in lists]
    count, id, history = (None if name is None else table.column(name) for name in (count, id, history))
    named = [*lists, *by, *(name for name in (count, id, history) if name is not None)]
    if twice := [name for name in named if named.count(name) > 1]:
        raise InputError(f"The options name the column {twice[0]!r} twice. Give each column one role.")
    spare = [name for name in table.columns if name not in named]

    def claim(found: str | None) -> str | None:
        if found is not None:
            spare.remove(found)
        return found

    count = count or claim(_count_column(table, spare))
    id = id or claim(_id_column(table, spare))
    notes = []
    if not lists and history is None:
        kinds = {name: table.kind(name) for name in spare}
        history = claim(_history_column(table, kinds))
        if history is None:
            lists = [name for name in spare if kinds[name] == "indicator" or _is_flawed_list(table, name)]
        spare = [name for name in spare if name not in lists]
        numeric = [name for name in spare if kinds[name] == "number"]
        if numeric and count is None and id is None:
            raise InputError(
                f"{table.name}: the column {numeric[0]!r} holds numbers, and no column is named count, freq "
                "or id. If it holds counts, say so with --count-column; if each row is one person, name the "
                "ids with --id-column or the lists with --list."
            )
    if spare:
        notes.append(
            f"Not used as lists, and summed over: the columns {first_few(map(repr, spare), limit=10)}."
        )
    if count is None:
        notes.append("There is no column of counts, so each row is one person.")
    if count is None and lists and not set(lists) <= set(named):
        notes.append(
            f"Every column of yes and no is taken for a list: {first_few(lists, limit=20)}. If one "
            "describes the person instead, name the lists with --list."
        )
    return Roles(tuple(name for name in table.columns if name in lists), history, count, id, tuple(notes))


def _named(spare: Sequence[str], names: Sequence[str]) -> list[str]:
    return [column for name in names for column in spare if name_key(column) == name_key(name)]


def _count_column(table: Table, spare: Sequence[str]) -> str | None:
    found = _named(spare, _COUNT_NAMES)
    # The fourteenth of the lists A, B, C and so on is not a column of counts.
    found = [name for name in found if name_key(name) != "n" or not _has_yes_and_no(table, name)]
    if len(found) > 1:
        raise InputError(
            f"{table.name}: {first_few(found)} could each hold the counts. Choose with --count-column."
        )
    return found[0] if found else None


def _has_yes_and_no(table: Table, name: str) -> bool:
    return table.kind(name) == "indicator" and len(table.text(name).categories) > 1


def _id_column(table: Table, spare: Sequence[str]) -> str | None:
    found = _named(spare, _ID_NAMES)
    found = [name for name in found if len(table) < 3 or table.kind(name) != "indicator"]
    if found:
        return found[0]
    for name in spare:
        # With far more rows than patterns, values that never repeat are no counts.
        could_be = re.search(r"[\W_]id$|I[Dd]$", name) or len(table) > 2 ** (len(spare) + 2)
        if could_be and len(table.text(name).categories) == len(table) > 2:
            return name
    return None


def _history_column(table: Table, kinds: Mapping[str, str]) -> str | None:
    others = [name for name, kind in kinds.items() if kind != "indicator"]
    if named := _named(others, _HISTORY_NAMES):
        return named[0]
    if len(kinds) - len(others) >= 2:
        return None
    return next(
        (name for name in others if table.text(name).categories.str.fullmatch("[01]{2,}").all()), None
    )


def _is_flawed_list(table: Table, name: str) -> bool:
    """A column that is mostly yes and no is a list with a slip in it, which must not be passed over."""
    text = table.text(name)
    words = text.categories.str.lower()
    is_plain = np.asarray(words.isin(("0", "1", "yes", "no", "true", "false", "x")))
    filled = text.codes[np.asarray(words != "")[text.codes]]
    return is_plain[filled].mean() > 0.6
