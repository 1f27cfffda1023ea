"""Which columns of a table are the lists, the counts and the people's ids, and which layout they are in."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from popest_jax.errors import InputError, first_few
from popest_jax.formulas.variables import read_flags
from popest_jax.tables import Table, name_key
from popest_jax.tables.numbers import parse_numbers
from popest_jax.tables.roles import (
    UNUSED,
    Doubt,
    account,
    could_be_count,
    describes_person,
    is_id,
    words_of,
)

ANY = "any"

_COUNT_NAMES = ("count", "counts", "freq", "frequency", "n")
_HISTORY_NAMES = ("history", "capture_history", "ch", "pattern")
_ID_NAMES = ("id", "person_id", "person", "pid", "individual", "case_id", "patient_id", "record_id")
_SOURCE_NAMES = (
    "source",
    "list",
    "register",
    "registry",
    "dataset",
    "data_source",
    "source_name",
    "list_name",
)
_LIST_PREFIXES = ("in", "on", "list", "source", "seen")
_PLAIN = ("0", "1", "yes", "no", "true", "false", "x")


class Roles(NamedTuple):
    """The columns that the options name or, from `find_roles`, those that are used.

    The lists are columns of yes and no, columns that `hold_ids`, the digits of a `history`, or the values of
    a `source`. `listed` are the values that mean yes, where they are not the usual ones.
    """

    lists: tuple[str, ...] = ()
    count: str | None = None
    id: str | None = None
    history: str | None = None
    source: str | None = None
    by: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    listed: tuple[str, ...] = ()
    hold_ids: bool = False

    def by_column(self) -> list[tuple[str, str]]:
        """Each column that has a role, with that role."""
        several = {"list": self.lists, "stratum": self.by, "covariate": self.covariates}
        single = {"count": self.count, "id": self.id, "history": self.history, "source": self.source}
        found = [(name, role) for role, names in several.items() for name in names]
        return found + [(name, role) for role, name in single.items() if name is not None]


def find_roles(table: Table, named: Roles) -> tuple[Roles, dict[str, str]]:
    """Complete what the options name, and account for every other column. What is doubtful is a question."""
    places = {"--list": named.lists, "--history-column": named.history, "--source-column": named.source}
    if len(given := [option for option, value in places.items() if value]) > 1:
        raise InputError(f"{given[0]} and {given[1]} both say where the lists are. Use one of them.")
    lists, by, covariates = (
        tuple(map(table.column, part)) for part in (named.lists, named.by, named.covariates)
    )
    count, id, history, source = (name and table.column(name) for name in named[1:5])
    roles = Roles(lists, count, id, history, source, by, covariates, named.listed)
    if twice := [name for name, times in Counter(name for name, _ in roles.by_column()).items() if times > 1]:
        raise InputError(f"The options name the column {twice[0]!r} twice. Give each column one role.")

    def spare() -> list[str]:
        return [name for name in table.columns if name not in dict(roles.by_column())]

    roles = roles._replace(count=count or _count_column(table, spare()))
    roles = roles._replace(id=id or _id_column(table, spare()))
    if not given:
        roles = _with_lists(table, roles, spare())
    roles = roles._replace(lists=tuple(name for name in table.columns if name in roles.lists))
    if roles.lists and not (roles.count or roles.id or roles.listed):
        roles = roles._replace(hold_ids=_hold_ids(table, roles.lists))
    idle = {}
    if count is None and roles.count and roles.lists and table.frame.duplicated([*roles.lists, *by]).any():
        # In a table of people, a column such as `n` often counts something else, like their lists.
        idle = {roles.count: UNUSED} if _counts_lists(table, roles.count, roles.lists) else {}
        if idle or (roles.id and name_key(roles.count) == "n"):
            roles = roles._replace(count=None)

    doubts = []
    if roles.lists and not given and not roles.hold_ids:
        every = " ".join(f"--list {shlex.quote(name)}" for name in roles.lists)
        remedy = f"give --listed {ANY}" if not roles.listed else f"give {every} --list {{column}}"
        doubts.append(Doubt(_marks_some_rows, "a list that marks its members with a date", remedy))
    if roles.count is None and not roles.hold_ids:
        remedy = "give --count-column {column}"
        doubts.append(Doubt(could_be_count, "the number of people in each row", remedy))
    return roles, account(table, dict(roles.by_column()) | idle, doubts)


def _with_lists(table: Table, roles: Roles, spare: list[str]) -> Roles:
    """Find the lists, when no option says where they are."""
    flags = [name for name in spare if table.kind(name) == "indicator"]
    others = [name for name in spare if name not in flags]
    if history := _history_column(table, others, len(flags)):
        return roles._replace(history=history)
    if roles.id and (source := _source_column(table, roles.id, others)):
        return roles._replace(source=source)
    lists = flags + [name for name in others if _is_coded_list(table, name, roles.listed)]
    if len(lists) < 2:
        # Two values in each of several columns are yes and no in some other code, which reading asks about.
        values = {name: frozenset(table.spelt(name).spellings) - {""} for name in others if name not in lists}
        shared = Counter(values.values())
        lists += [name for name, own in values.items() if len(own) <= 2 and shared[own] > 1]
    if len(lists) < 2 and not roles.count:
        marking = [name for name in spare if _never_repeats(table, name) or _marks_some_rows(table, name)]
        lists = [name for name in spare if name in marking or name in lists]
    _check_traits(table, lists)
    return roles._replace(lists=tuple(lists))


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


def _counts_lists(table: Table, name: str, lists: Sequence[str]) -> bool:
    if table.kind(name) != "number" or any(table.kind(each) != "indicator" for each in lists):
        return False
    return bool((table.count_ranges(name)[0] == sum(read_flags(table, each)[0] for each in lists)).all())


def _id_column(table: Table, spare: Sequence[str]) -> str | None:
    found = [name for name in _named(spare, _ID_NAMES) if len(table) < 3 or table.kind(name) != "indicator"]
    if found:
        return found[0]
    distinct = [name for name in spare if is_id(name) and _never_repeats(table, name)]
    # Several columns of ids are those of the lists.
    if len(distinct) == 1 and len(table.text(distinct[0]).categories) == len(table) > 2:
        return distinct[0]
    repeating = [name for name in spare if is_id(name) and table.kind(name) != "indicator"]
    return repeating[0] if len(repeating) == 1 and _named(spare, _SOURCE_NAMES) and not distinct else None


def _history_column(table: Table, others: Sequence[str], n_flags: int) -> str | None:
    if named := _named(others, _HISTORY_NAMES):
        return named[0]
    found = (name for name in others if table.text(name).categories.str.fullmatch("[01]{2,}").all())
    return next(found, None) if n_flags < 2 else None


def _source_column(table: Table, id: str, others: Sequence[str]) -> str | None:
    """With a row for each record, people's ids repeat, and a column says which list each is from."""
    if _never_repeats(table, id):
        return None
    if named := _named(others, _SOURCE_NAMES):
        return named[0]
    telling = [
        name
        for name in others
        if not table.frame.duplicated([id, name]).mean() > 0.5 * table.frame.duplicated(id).mean()
    ]
    if len(table.columns) - len(others) < 4 and telling:
        best = min(telling, key=lambda name: len(table.spelt(name).spellings))
        raise InputError(
            f"{table.name}: the ids in {id!r} repeat, as they do with a row for each record. If {best!r} "
            f"says which list each is from, give --source-column {shlex.quote(best)}."
        )
    return None


def _never_repeats(table: Table, name: str) -> bool:
    """Whether the filled cells differ, as ids do. A list may hold a few people twice."""
    codes, spellings = table.spelt(name)
    filled = np.count_nonzero(np.asarray(spellings != "")[codes])
    return bool(np.count_nonzero(spellings != "") > max(0.97 * filled, 1))


def _hold_ids(table: Table, lists: Sequence[str]) -> bool:
    """Whether each column is a list of ids, which are the same in every list that holds the person."""
    lists = [name for name in lists if not table.missing(name).all()]
    if len(lists) < 2 or any(table.kind(name) in ("indicator", "date") for name in lists):
        return False
    values = [set(person_ids(table, name)) for name in lists]
    if min(map(len, values)) <= 2 or len(set.union(*values)) == sum(map(len, values)):
        return False
    filled = [np.count_nonzero(~table.missing(name)) for name in lists]
    return bool(sum(map(len, values)) > 0.7 * sum(filled))


def _marks_some_rows(table: Table, name: str) -> bool:
    """A date for some people and nothing for the rest is how many registers record who is on them."""
    is_birth = bool({"birth", "born", "dob"} & set(words_of(name)))
    return table.kind(name) == "date" and bool(table.missing(name).mean() > 0.05) and not is_birth


def _is_coded_list(table: Table, name: str, listed: Sequence[str]) -> bool:
    """A list under `--listed` or else, when it is mostly yes and no, one with a slip that must be seen."""
    codes, spellings = table.spelt(name)
    words = spellings.str.lower()
    if listed and ANY not in listed:
        return len(spellings) <= len(listed) + 2 and bool(words.isin(listed).any())
    if listed and _marks_some_rows(table, name):
        return True
    return np.asarray(words.isin(_PLAIN))[codes[np.asarray(words != "")[codes]]].mean() > 0.6


def _check_traits(table: Table, lists: Sequence[str]) -> None:
    """Ask about a yes/no column whose name describes the person, or is not named as the lists are."""
    stems = {name: (words_of(name) or [""])[0] for name in lists}
    numbered = Counter(stems[name] for name in lists if re.fullmatch(r"[^\W\d_]*[\W_]?\d+", name))
    marked = Counter(stem for stem in stems.values() if stem in _LIST_PREFIXES)
    usual = [
        stem
        for stem, times in (marked | numbered).items()
        if times >= max(2 + (stem not in marked), 0.6 * len(lists))
    ]
    odd = [name for name in lists if usual and stems[name] not in usual]
    stated = [name for name in lists if stems[name] in ("is", "has", "was", "had")]
    traits = [
        name
        for name in lists
        if describes_person(table, name) or name in odd or name in stated != list(lists)
    ]
    if traits:
        aside, every = (
            " ".join(f"{option} {shlex.quote(name)}" for name in names)
            for option, names in (("--unused", traits), ("--list", lists))
        )
        raise InputError(
            f"{table.name}: {first_few(map(repr, traits))} seems to describe the person, not a list. "
            f"If so, give {aside}, or use it as a stratum or a covariate. If it is a list, give {every}."
        )


def person_ids(table: Table, name: str) -> np.ndarray:
    """The filled cells of a column of ids, in which 101, 101.0 and 0101 are alike, as are A7 and a7."""
    (codes, spellings), is_filled = table.spelt(name), ~table.missing(name)
    numbers = parse_numbers(spellings, ".")
    is_whole = (np.abs(numbers) < 2**53) & (numbers % 1 == 0)
    digits = np.where(is_whole, numbers, 0).astype(int).astype(str)
    return np.where(is_whole, digits, spellings.str.casefold())[codes][is_filled]
