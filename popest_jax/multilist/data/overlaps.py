"""From a table to the number of people with each pattern of lists."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.errors import EstimationError, InputError, first_few
from popest_jax.formulas.parsing import Values as ColumnValues
from popest_jax.formulas.parsing import parse_formula
from popest_jax.multilist.data.columns import Roles, find_roles
from popest_jax.multilist.data.lists import read_memberships
from popest_jax.multilist.data.patterns import Patterns, keep_lists, members
from popest_jax.multilist.data.profiles import Profiles, build_profiles, coded_unknown, read_values
from popest_jax.tables import Table, without_totals

Values = Float[np.ndarray, " cell"]

MAX_RANGE = 500
MAX_PEOPLE = 1e12
# A list that would be expected to hold this many in a stratum, and holds nobody, does not cover it.
_SURELY_SOME = 5.0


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
        """The table that these lists alone would have shown."""
        return Overlaps.summed(keep_lists(self.patterns, positions), self.low, self.span)

    def without_empty_lists(self, lists: Sequence[str]) -> tuple[tuple[str, ...], "Overlaps"]:
        """The lists that hold someone, and the table over them."""
        used = tuple(name for name in lists if name not in self.empty_lists(lists))
        return used, self.over([list(lists).index(name) for name in used])

    def totals(self, n_lists: int) -> Float[np.ndarray, " list"]:
        """The number on each list, with a suppressed count at the middle of its range."""
        return (self.low + self.span / 2) @ members(self.patterns, n_lists)

    def empty_lists(self, lists: Sequence[str]) -> list[str]:
        """The lists that hold nobody."""
        anyone = np.bitwise_or.reduce(self.patterns)
        return [name for bit, name in enumerate(lists) if not anyone >> bit & 1]


@dataclasses.dataclass(frozen=True, eq=False)
class Observed:
    """All that was read. `absent` gives the lists whose cells are empty throughout each stratum."""

    lists: tuple[str, ...]
    profiles: Profiles
    absent: Int[np.ndarray, " stratum"]
    read: str
    columns: dict[str, str]
    notes: tuple[str, ...]

    @functools.cached_property
    def whole(self) -> Overlaps:
        return Overlaps.summed(self.profiles.patterns, self.profiles.low, self.profiles.span)

    @functools.cached_property
    def groups(self) -> dict[str, Overlaps]:
        """Those who are surely in each stratum. Without strata there is one, named ""."""
        people = self.profiles
        pairs = pd.DataFrame({"record": people.record, "stratum": people.stratum[people.profile]})
        pairs = pairs.drop_duplicates().drop_duplicates("record", keep=False).sort_values("stratum")
        edges = np.searchsorted(pairs["stratum"], np.arange(1, len(people.strata)))
        records = np.split(pairs["record"].to_numpy(), edges)
        return {
            name: Overlaps.summed(people.patterns[rows], people.low[rows], people.span[rows])
            for name, rows in zip(people.strata.index, records, strict=True)
        }

    @property
    def is_grouped(self) -> bool:
        return not self.profiles.strata.columns.empty

    def absent_lists(self, is_pooled: bool) -> Bool[np.ndarray, "stratum list"]:
        """The lists that each stratum goes without. When pooled, an empty one may be empty by chance."""
        people, on = self.profiles, members(self.profiles.patterns, len(self.lists))
        known = ((people.low + people.span / 2) * people.is_complete)[people.record]
        stratum, totals = people.stratum[people.profile], np.zeros((len(self.absent), len(self.lists)))
        np.add.at(totals, stratum, on[people.record] * known[:, None])
        seen, anyone = np.bincount(stratum, known, len(totals)), totals > 0
        is_sure = seen[:, None] * totals.sum(axis=0) / np.maximum(seen @ anyone, 1) > _SURELY_SOME
        is_sure |= ((people.low * ~people.is_complete) @ on == 0) & (not is_pooled)
        # A list that records nobody's stratum could hold people of any.
        return members(self.absent, len(self.lists)) | ~anyone & anyone.any(axis=0) & is_sure

    def merged(self) -> "Observed":
        """The same people in one stratum."""
        people = self.profiles
        profiles = people._replace(strata=pd.DataFrame(index=[""]), stratum=0 * people.stratum)
        return dataclasses.replace(self, profiles=profiles, absent=np.zeros(1, int))

    def with_at_most(self, count: int) -> "Observed":
        """The same people on so many lists, of which the last joins the smallest ones."""
        if len(self.lists) <= count:
            return self
        order = np.argsort(-self.whole.totals(len(self.lists)), kind="stable").tolist()
        kept, joined = sorted(order[: count - 1]), sorted(order[count - 1 :])
        name, bits = f"{len(joined)} smallest", sum(1 << place for place in joined)
        on, absent = self.profiles.patterns & bits != 0, self.absent & bits == bits
        profiles = self.profiles._replace(patterns=keep_lists(self.profiles.patterns, kept) | on << count - 1)
        note = f"The list {name!r} joins {', '.join(self.lists[place] for place in joined)}."
        return dataclasses.replace(
            self,
            lists=(*(self.lists[place] for place in kept), name),
            profiles=profiles,
            absent=keep_lists(self.absent, kept) | absent << count - 1,
            notes=(*self.notes, note),
        )

    def over(self, lists: Sequence[str]) -> "Observed":
        """The same people with only these lists, which must hold them all."""
        positions = [self.lists.index(name) for name in lists]
        profiles = self.profiles._replace(patterns=keep_lists(self.profiles.patterns, positions))
        absent = keep_lists(self.absent, positions)
        return dataclasses.replace(self, lists=tuple(lists), profiles=profiles, absent=absent)


def read_overlaps(
    table: Table,
    named: Roles,
    covariates: str | None = None,
    unknown: Sequence[str] = (),
    words: Sequence[str] = (),
) -> Observed:
    """Read any layout.

    Args:
        named: the columns that the options name.
        covariates: a formula.
        unknown: codes for a value that is not known, each of which must occur. `words` need not.
    """
    formula = None if covariates is None else parse_formula(covariates)
    variables = dict.fromkeys(name for part in formula.factors for name in part.variables) if formula else {}
    roles, columns = find_roles(table, named._replace(covariates=tuple(variables)))
    table = without_totals(table, roles.count) if roles.count else table
    table, lists, patterns, blanks, layout = read_memberships(table, roles)
    described = (*roles.by, *roles.covariates)
    if unfound := [
        code
        for code in unknown
        if code and not any(coded_unknown(table, name, [code]).any() for name in described)
    ]:
        raise InputError(f"--unknown {unfound[0]}: no --by column or covariate has that value. Correct it.")
    by = {name: read_values(table, name, [*unknown, *words], None) for name in roles.by}
    values = {name: read_values(table, name, [*unknown, *words], formula) for name in roles.covariates}
    absent = _absent_lists(table, lists, blanks, by)
    low, span = _counts(table, roles.count, patterns)
    if roles.id is not None and roles.count is None:
        _check_ids(table, roles.id, roles.by)

    notes, is_seen = list(table.notes), patterns != 0
    if not is_seen.any():
        raise EstimationError("Nobody is on any list. An estimate needs at least two lists that overlap.")
    if not is_seen.all():
        notes.append("The row of people on no list has no count, and was ignored: that is what is estimated.")
    rows = pd.DataFrame({"pattern": patterns, "low": low, "span": span})[is_seen]
    by, values = ({name: part[is_seen] for name, part in each.items()} for each in (by, values))
    profiles = build_profiles(table, rows, by, values, formula, notes)
    if span.any():
        notes.append("A suppressed cell enters the likelihood as the probability of its whole range.")
    if np.count_nonzero(rows["span"]) > np.count_nonzero(profiles.span):
        notes.append("Where a suppressed count was added to another, only the range of their sum is used.")
    if (widest := profiles.span.max()) > MAX_RANGE:
        raise InputError(
            f"{table.name}: a suppressed count ranges over {widest:,.0f} values, and the limit is "
            f"{MAX_RANGE}. Narrow the range, or fit the strata apart with --by."
        )
    if low.sum() > MAX_PEOPLE:
        raise InputError(f"{table.name} counts more than {MAX_PEOPLE:,.0f} people. Check the counts.")

    people = f"{low.sum():,.0f}" + f" to {(low + span).sum():,.0f}" * bool(span.any())
    read = [f"{people} people on {len(lists)} lists ({first_few(lists, limit=8)})", layout]
    read.append(f"in {len(profiles.strata):,} strata" * bool(by))
    for name, part in (by | values).items():
        if (gap := pd.isna(part)).any():
            read.append(f"{rows['low'][gap].sum():,.0f} with {name} unknown")
    absent = np.array([absent.get(name, 0) for name in profiles.strata.index])
    return Observed(lists, profiles, absent, ", ".join(filter(None, read)), columns, tuple(notes))


def _absent_lists(
    table: Table, lists: Sequence[str], blanks: Patterns, by: Mapping[str, ColumnValues]
) -> dict[str, int]:
    """A list whose cells are empty in the whole of a stratum did not cover it. Any other gap is a fault."""
    if not blanks.any():
        return {}
    values = pd.DataFrame(dict(by), index=range(len(table))).astype(object)
    names, is_placed = values.fillna("").agg("/".join, axis=1), values.notna().all(axis=1).to_numpy()
    throughout = pd.Series(blanks).groupby(names).transform(np.bitwise_and.reduce).to_numpy() * bool(by)
    # Someone whose stratum is unknown may be from any that a list did not cover.
    throughout = np.where(is_placed, throughout, np.bitwise_or.reduce(throughout[is_placed]))
    for bit, name in enumerate(lists):
        if (wrong := (blanks & ~throughout) >> bit & 1 == 1).any():
            remedy = "Write 1 or 0. Leave a list empty only throughout a --by stratum that it does not cover."
            raise table.fault(name, wrong, "is neither yes nor no", remedy)
    return dict(zip(names, throughout.tolist(), strict=True))


def _counts(table: Table, count: str | None, patterns: Patterns) -> tuple[Values, Values]:
    unseen = patterns == 0
    if count is None:
        if unseen.any():
            rows = first_few(table.frame.index[unseen], int(unseen.sum()))
            raise InputError(
                f"{table.name}: the person in row {rows} is on no list. Such people are what is estimated: "
                "remove the rows, or name every list with --list."
            )
        return np.ones(len(table)), np.zeros(len(table))
    low, high = table.count_ranges(count)
    if (blank := np.isnan(low) & ~unseen).any():
        remedy = "Write the count, 0 for nobody, or a range such as <5 for a suppressed cell."
        raise table.fault(count, blank, "is empty", remedy)
    if (counted := unseen & (high > 0)).any():
        remedy = "People on no list are what is estimated: remove the row, or leave its count empty."
        raise table.fault(count, counted, "counts people who are on no list", remedy)
    return np.nan_to_num(low), np.nan_to_num(high - low)


def _check_ids(table: Table, name: str, by: Sequence[str]) -> None:
    ids = table.text(name)
    keys = pd.DataFrame({position: table.text(column).codes for position, column in enumerate([name, *by])})
    if (again := keys.duplicated().to_numpy() & np.asarray(ids != "")).any():
        remedy = (
            "Give each person one row, with a 1 for every list that they are on. For a row for each record, "
            "name the column of lists with --source-column."
        )
        raise table.fault(name, again, "repeats an earlier person", remedy)
