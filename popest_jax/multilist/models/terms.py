"""Terms, orders and windows as users write them. A list's name may hold any character."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations, pairwise
from typing import Any, NamedTuple

from popest_jax.errors import InputError, unknown
from popest_jax.options import repeated
from popest_jax.tables import name_key

_MOST_CROSSED = 10
_LONGEST_TEXT = 2000


class Term(NamedTuple):
    """Dependence among lists. A directed term changes only the rate of joining its second list."""

    lists: tuple[str, ...]
    directed: bool = False

    def __str__(self) -> str:
        return ("->" if self.directed else ":").join(self.lists)


class Window(NamedTuple):
    """The part of the period, from 0 to 1, in which a list can be joined."""

    name: str
    start: float
    end: float


def find_list(name: object, lists: Sequence[str], where: str) -> str:
    """The list that `name` stands for, in any letter case and spacing."""
    if (found := _match(str(name), lists)) is None:
        raise unknown("list", str(name).strip(), lists, where)
    return found


def _match(name: str, lists: Sequence[str]) -> str | None:
    if name.strip() in lists:
        return name.strip()
    close = [candidate for candidate in lists if name_key(candidate) == name_key(name) != ""]
    return close[0] if len(close) == 1 else None


def _readings(text: str, separator: str, lists: Sequence[str]) -> list[tuple[str, ...]]:
    """Up to two ways to cut `text` into the names of lists, which may themselves hold the separator."""
    pieces = text.split(separator)
    longest = 1 + max(name.count(separator) for name in lists)
    ways: list[list[tuple[str, ...]]] = [[()]]
    for end in range(1, len(pieces) + 1):
        starts = range(max(end - longest, 0), end)
        names = {start: _match(separator.join(pieces[start:end]), lists) for start in starts}
        ways.append([(*way, name) for start, name in names.items() if name for way in ways[start]][:2])
    return [way for way in ways[-1] if len(way) > 1]


def _split(
    value: Any, separators: Sequence[str], lists: Sequence[str], option: str, example: str
) -> tuple[tuple[str, ...], str]:
    """Two or more different lists, from text or a sequence of names, and the separator between them."""
    where = f"{option} {str(value)[:80]}"
    if not isinstance(value, str):
        found = [(tuple(find_list(name, lists, where) for name in repeated(value)), separators[0])]
    elif len(value) > _LONGEST_TEXT:
        raise InputError(f"{where}... is too long. Write it as {example}.")
    else:
        found = [(way, mark) for mark in separators for way in _readings(value, mark, lists)]
        marks = [mark for mark in separators if mark in value]
        if not found and any(sign in value and sign not in "".join(lists) for sign in "~+"):
            raise InputError(f"{where} is a formula. Write it as {example}.")
        for piece in value.split(marks[0]) if len(marks) == 1 and not found else ():
            find_list(piece, lists, where)
    if len(found) > 1:
        raise InputError(f"{where} can be read in two ways, as the lists' names hold its mark. Rename them.")
    if not found or len(set(found[0][0])) < max(len(found[0][0]), 2):
        raise InputError(f"{where} must name two or more different lists. Write it as {example}.")
    return found[0]


def _term(value: Any, separators: Sequence[str], lists: Sequence[str]) -> tuple[Term, str]:
    names, separator = _split(value, separators, lists, "--term", "A:B, A:B:C or 'A->B', one per --term")
    if separator != "->":
        return Term(tuple(sorted(names, key=lists.index))), separator
    if len(names) > 2:
        raise InputError(f"--term {value}: a directed term joins two lists. Give each arrow its own --term.")
    return Term(names, directed=True), separator


def parse_term(value: Any, lists: Sequence[str]) -> Term:
    """`A:B`, `A:B:C` or `A->B`; a sequence of names is a symmetric term."""
    return _term(value, (":", "->"), lists)[0]


def parse_terms(values: Any, lists: Sequence[str]) -> tuple[Term, ...]:
    """As in R, `A*B*C` is `A:B:C` with all the terms below it."""
    terms = []
    for value in repeated(values):
        term, separator = _term(value, (":", "->", "*"), lists)
        if separator == "*" and len(term.lists) > _MOST_CROSSED:
            raise InputError(f"--term {value} crosses over {_MOST_CROSSED} lists, which is too many terms.")
        orders = range(2, len(term.lists)) if separator == "*" else ()
        terms += [*(Term(names) for order in orders for names in combinations(term.lists, order)), term]
    return tuple(dict.fromkeys(terms))


def parse_orders(values: Any, lists: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """Each (earlier, later) pair that `A,B`, `A,B,C` or sequences of names imply."""
    values = repeated(values)
    if len(values) > 1 and all(isinstance(value, str) and _match(value, lists) for value in values):
        values = (values,)  # `ordered=("A", "B")` is one order, not two.
    pairs = set()
    for value in values:
        names, _ = _split(value, (",",), lists, "--ordered", "A,B")
        pairs.update(pairwise(names))
    for middle in lists:
        pairs |= {(a, d) for a, b in pairs if b == middle for c, d in pairs if c == middle}
    if circular := [earlier for earlier, later in sorted(pairs) if earlier == later]:
        raise InputError(f"--ordered makes {circular[0]!r} come before itself. Remove one of the orders.")
    return tuple(sorted(pairs, key=lambda pair: [lists.index(name) for name in pair]))


def assignments(values: Any, option: str, example: str) -> list[tuple[Any, tuple[float, ...]]]:
    """Names with their numbers, from a mapping or from texts such as `NAME=1,2`."""
    found = []
    for item in values.items() if isinstance(values, Mapping) else repeated(values):
        try:
            name, numbers = item.rsplit("=", 1) if isinstance(item, str) else item
            numbers = tuple(map(float, numbers.split(",") if isinstance(numbers, str) else repeated(numbers)))
        except (TypeError, ValueError, OverflowError):
            name, numbers = "", ()
        if len(numbers) != example.count(",") + 1 or not all(map(math.isfinite, numbers)):
            raise InputError(f"Cannot read {option} {item!r}. Write it as {example}.")
        found.append((name, numbers))
    return found


def parse_windows(values: Any, lists: Sequence[str]) -> tuple[Window, ...]:
    """`LIST=START,END`, or a mapping from names to pairs. A list may have several windows."""
    windows = []
    for name, (start, end) in assignments(values, "--window", "LIST=0,0.5"):
        if not 0 <= start < end <= 1:
            raise InputError(
                f"--window {name}={start:g},{end:g}: the period runs from 0 to 1, so give START and END as "
                "fractions of it, with START before END."
            )
        windows.append(Window(find_list(name, lists, "--window"), start, end))
    return tuple(dict.fromkeys(windows))
