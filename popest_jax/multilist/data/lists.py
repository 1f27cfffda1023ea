"""Who is on which list, from each of the layouts that people have."""

import dataclasses
import shlex
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from popest_jax.errors import InputError
from popest_jax.formulas.variables import read_flags
from popest_jax.multilist.data.columns import ANY, Roles, person_ids
from popest_jax.multilist.data.patterns import Patterns, check_list_count
from popest_jax.tables import Table

Rows = Bool[np.ndarray, " row"]


class Memberships(NamedTuple):
    """A `table` with one row per person or per pattern, and each row's lists.

    `blanks` are the lists whose cell is empty though others in the column say no.
    """

    table: Table
    lists: tuple[str, ...]
    patterns: Patterns
    blanks: Patterns
    layout: str


def read_memberships(table: Table, roles: Roles) -> Memberships:
    """Read the layout that the roles describe."""
    if roles.history is not None:
        return _from_histories(table, roles.history)
    if roles.source is not None:
        return _from_records(table, roles, roles.source)
    check_list_count(len(roles.lists), table.name)
    if roles.hold_ids:
        return _from_ids(table, roles)
    patterns, blanks = np.zeros((2, len(table)), int)
    for bit, name in enumerate(roles.lists):
        on, blank = _read_list(table, name, roles)
        patterns |= on.astype(int) << bit
        blanks |= blank.astype(int) << bit
    return Memberships(table, roles.lists, patterns, blanks, "" if roles.count else "one in each row")


def _read_list(table: Table, name: str, roles: Roles) -> tuple[Rows, Rows]:
    """Who is on a list, and whose cell is empty though others say no."""
    if not roles.listed and table.kind(name) == "indicator":
        return read_flags(table, name)
    codes, spellings = table.spelt(name)
    words = spellings.str.lower()
    if ANY in roles.listed:
        is_no = np.asarray(words.isin(("0", "0.0", "no", "n", "false", "f", "-", ".")))[codes]
        return ~table.missing(name) & ~is_no, np.zeros(len(table), bool)
    if words.isin(roles.listed).any():
        if len(others := spellings[~words.isin((*roles.listed, ""))]) > 1:
            remedy = "Give --listed for each value that means yes, and write no in one way."
            raise table.fault(
                name, np.asarray(spellings.isin(others))[codes], "has several values for no", remedy
            )
        return np.asarray(words.isin(roles.listed))[codes], np.asarray(words == "")[codes] & bool(len(others))
    if table.kind(name) == "indicator":
        return read_flags(table, name)
    values = spellings[spellings != ""].sort_values()
    remedy = f"Write 1 or 0 or, if any value but 0 and nothing means on the list, give --listed {ANY}."
    if len(values) <= 2 and table.kind(name) != "date":
        choices = " or ".join(f"--listed {shlex.quote(value)}" for value in values)
        remedy = f"Write 1 or 0, or say which value means on the list: {choices}."
    is_odd = ~np.asarray(words.isin(("", "0", "1", "yes", "no", "true", "false", "x")))[codes]
    raise table.fault(name, is_odd, "is neither yes nor no", remedy)


def _from_histories(table: Table, column: str) -> Memberships:
    text = table.text(column)
    length = int(text.categories.str.len().max())
    if (wrong := ~np.asarray(text.categories.str.fullmatch(f"[01]{{{min(length, 999)}}}"))).any():
        remedy = "Write one digit for each list, and keep the column as text so that leading zeros stay."
        raise table.fault(column, wrong[text.codes], f"is not {length} digits of 0 or 1", remedy)
    check_list_count(length, table.name)
    patterns = np.array([int(history[::-1], 2) for history in text.categories])[text.codes]
    lists = tuple(f"L{number + 1}" for number in range(length))
    return Memberships(table, lists, patterns, 0 * patterns, f"from the digits of {column!r}, in order")


def _ids(table: Table, name: str) -> np.ndarray:
    """A word such as `unknown` among the ids would make one person of many."""
    (codes, spellings), is_filled = table.spelt(name), ~table.missing(name)
    has_digit = np.asarray(spellings.str.contains(r"\d"))[codes]
    if (is_word := is_filled & ~has_digit).any() and has_digit[is_filled].mean() > 0.8:
        raise table.fault(
            name, is_word, "holds something other than an id", "Give the person's id, or remove it."
        )
    return person_ids(table, name)


def _patterns_of(people: np.ndarray, lists: np.ndarray) -> Patterns:
    patterns = np.zeros(people.max() + 1, int)
    np.bitwise_or.at(patterns, people, 1 << lists.astype(int))
    return patterns


def _from_records(table: Table, roles: Roles, source: str) -> Memberships:
    """A row for each record. A person's covariates come from any record that has them."""
    if roles.id is None or roles.count is not None:
        raise InputError(
            "--source-column needs a row for each record, with the person's id and no count. "
            "Give --id-column, and --unused for any count."
        )
    sources = table.categories(source, "rename one")
    for name, blank in ((roles.id, table.missing(roles.id)), (source, np.asarray(sources == ""))):
        if blank.any():
            raise table.fault(name, blank, "is empty", "Give every record its person's id and its list.")
    bits, lists = pd.factorize(np.asarray(sources))
    check_list_count(len(lists), table.name)
    people = pd.factorize(_ids(table, roles.id))[0]
    firsts = ~pd.Index(people).duplicated()
    frame = table.frame[firsts].copy()
    for name in (*roles.by, *roles.covariates):
        text, rows = table.text(name), np.flatnonzero(firsts)
        known = np.flatnonzero(text != "")
        rows[people[known]] = known
        if (differs := (text.codes != text.codes[rows][people]) & np.asarray(text != "")).any():
            remedy = "Make a person's records agree, or leave the doubtful cells empty."
            raise table.fault(name, differs, "differs between the records of one person", remedy)
        frame[name] = table.frame[name].iloc[rows].array
    patterns, layout = _patterns_of(people, bits), f"from {len(table):,} records by {source!r}"
    return Memberships(dataclasses.replace(table, frame=frame), tuple(lists), patterns, 0 * patterns, layout)


def _from_ids(table: Table, roles: Roles) -> Memberships:
    """A column of ids for each list, in which rows mean nothing."""
    if roles.by or roles.covariates:
        raise InputError(
            f"{table.name} has a column of ids for each list, so its rows are not people. For --by or "
            "--covariates, give each record a row with its id and source."
        )
    ids = [_ids(table, name) for name in roles.lists]
    people = pd.factorize(np.concatenate(ids))[0]
    patterns = _patterns_of(people, np.repeat(np.arange(len(ids)), list(map(len, ids))))
    rowless = dataclasses.replace(table, frame=pd.DataFrame(index=pd.RangeIndex(len(patterns))))
    return Memberships(rowless, roles.lists, patterns, 0 * patterns, "from a column of ids for each list")
