"""The one rule for columns: each has a role, or is named as unused, or gets a question.

A family says which roles it has given, and what an unassigned column must not look like. Nothing is guessed:
a column that could change the answer stops the run, with the option that settles it.
"""

import re
import shlex
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from popest_jax.errors import InputError
from popest_jax.tables.table import Table

UNUSED = "unused"


def _vocabulary(words: str) -> frozenset[str]:
    return frozenset(words.split())


_COUNT_WORDS = _vocabulary(
    "n nb num number count counts cnt freq frequency total totals sum tally cases people persons individuals "
    "animals birds victims records value obs observed incidence anzahl aantal antal nombre casos effectif"
)
_ID_WORDS = _vocabulary("id ids identifier key code pid uid row index ring tag band zip postcode fips")
_CLOCK_WORDS = _vocabulary(
    "date datum fecha time day days week wk month quarter year yr period occasion session onset epiweek"
)
_EVENT_WORDS = _vocabulary(
    "died dead death deaths deceased emigrated emigration emigrant immigrated immigration moved left "
    "departed departure exit exited returned return reentry deregistered struck removed removal censored "
    "lost event"
)
_TRAIT_WORDS = _vocabulary(
    "female females male males woman women man men girl boy sex gender adult child juvenile minor elderly "
    "young old married single widowed divorced pregnant foreign foreigner citizen native migrant urban rural "
    "smoker white black asian hispanic indigenous civilian combatant veteran disabled literate"
)
_MEASURE_WORDS = _vocabulary(
    "age aged born birth yob dob weight mass length height size wing fat score income salary education lat "
    "latitude lon long longitude population pop region district county state area site town stratum group"
)


def words_of(name: str) -> list[str]:
    """The words of a name, in lower case: `AnzahlFall` and `n_cases` have two each."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name))
    return re.findall(r"[^\W\d_]+", spaced.casefold())


class Doubt(NamedTuple):
    """What an unassigned column must not look like.

    Attributes:
        test: whether a column of the table does.
        what: what it could then be, such as "counts".
        remedy: what gives it that role, such as "give --count-column {column}".
    """

    test: Callable[[Table, str], bool]
    what: str
    remedy: str


def account(table: Table, roles: Mapping[str, str], doubts: Iterable[Doubt] = ()) -> dict[str, str]:
    """Every column's role, in the file's order, with `UNUSED` for those that have none.

    Args:
        roles: the role that the family has given to each column that it uses.
        doubts: put to every other column. The first that fits one is raised as a question.
    """
    given = {table.column(name): role for name, role in roles.items()}
    spare = [name for name in table.columns if name not in given]
    for doubt in doubts:
        if found := [name for name in spare if doubt.test(table, name)]:
            raise question(table, found, f"could be {doubt.what}", doubt.remedy)
    return {name: given.get(name, UNUSED) for name in (*table.columns, *table.unused)}


def question(table: Table, columns: list[str], problem: str, remedy: str) -> InputError:
    """The error that asks about these columns, and offers `--unused` beside the `remedy`."""
    quoted = [shlex.quote(name) for name in columns]
    subject = f"column{'s' * (len(columns) > 1)} {', '.join(map(repr, columns))}"
    return InputError(
        f"{table.name}: {subject} {problem}. If so, {remedy.replace('{column}', quoted[0])}. "
        f"If not, give {' '.join(f'--unused {name}' for name in quoted)}."
    )


def is_id(name: str) -> bool:
    """Whether the name says that the column identifies a row, a person or a place."""
    return not _ID_WORDS.isdisjoint(words_of(name))


def could_be_count(table: Table, name: str) -> bool:
    """Whether each row could stand for as many as this column says.

    It could if it holds whole numbers, and either its name says so or no two rows are otherwise alike, as in
    a table that has been added up. An ordinary covariate such as age could not.
    """
    words = set(words_of(name))
    is_named = bool(words & _COUNT_WORDS) and not is_id(name)
    if not is_named and words & (
        _MEASURE_WORDS | _ID_WORDS | _CLOCK_WORDS | _TRAIT_WORDS - {"females", "males"}
    ):
        return False
    if table.kind(name) == "date" or not _holds_counts(table, name, is_named):
        return False
    others = [other for other in table.columns if other != table.column(name) and not is_id(other)]
    # A few repeats do not make a table of people: it may have been added up by something that was left out.
    return is_named or not others or bool(table.frame.duplicated(others).mean() < 0.2)


def _holds_counts(table: Table, name: str, is_named: bool) -> bool:
    if table.frame[table.column(name)].dtype == "category" and is_named:
        # A count with a few marks for suppression, or with decimals, is still the count.
        spellings = table.spelt(name).spellings
        return spellings.str.contains(r"^\W*\d").mean() > 0.4 and not spellings.isin(["1", ""]).all()
    with suppress(InputError):
        values = table.numbers(name) if is_named else table.count_ranges(name)[1]
        known = values[~np.isnan(values)]
        return bool((known != 1).any() if is_named else (known > 1).any())
    return False


def could_be_clock(table: Table, name: str) -> bool:
    """Whether the column could say when each row happened: dates, or numbers under a name such as `week`."""
    words = set(words_of(name))
    if words & {"birth", "born", "dob", "yob", "age"} or table.frame[table.column(name)].nunique() < 2:
        return False
    return table.kind(name) == "date" or (bool(words & _CLOCK_WORDS) and table.kind(name) != "indicator")


def could_be_event(table: Table, name: str) -> bool:
    """Whether the column's name speaks of death, leaving or return, and it records any."""
    if _EVENT_WORDS.isdisjoint(words_of(name)):
        return False
    known = table.take(~table.missing(name))
    return len(known) > 0 and (known.kind(name) != "indicator" or bool(known.indicators(name).any()))


def describes_person(table: Table, name: str) -> bool:
    """Whether the column's name plainly says what someone is, as `female` and `is_adult` do."""
    words = words_of(name)
    rest = [
        word for word in words if word not in ("is", "was", "age", "aged", "born", "over", "under", "flag")
    ]
    return bool(words) and _TRAIT_WORDS.issuperset(rest)


def far_rows(
    times: Float[np.ndarray, " row"], *, least_gap: float, spans: float = 0.0
) -> Bool[np.ndarray, " row"]:
    """The few rows, at either end, that lie so far from the others in time that they look mistyped.

    Args:
        times: NaN where unknown.
        least_gap: a row must lie further than this from the rest,
        spans: and further than this many times the span of the rest.
    """
    ordered = np.sort(times[~np.isnan(times)])
    few = min(max(3, len(ordered) // 100), (len(ordered) - 1) // 3)
    if few < 1:
        return np.zeros(len(times), bool)
    gaps = np.diff(ordered)
    breaks = np.flatnonzero(gaps > least_gap)
    early, late = breaks[breaks < few], breaks[breaks >= len(gaps) - few]
    span = ordered[late.min(initial=len(gaps))] - ordered[early.max(initial=-1) + 1]
    early, late = (side[gaps[side] > spans * span] for side in (early, late))
    return (times < ordered[early.max(initial=-1) + 1]) | (times > ordered[late.min(initial=len(gaps))])
