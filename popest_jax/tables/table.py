"""A table whose cells stay as written until a family asks for a column as a certain kind of value."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float, Int, Shaped

from popest_jax.errors import InputError, first_few, unknown
from popest_jax.tables.dates import DATE_ORDERS, parse_dates
from popest_jax.tables.numbers import MISSING, narrowed, parse_numbers, parse_ranges

_YES = ("1", "yes", "y", "true", "t", "x", "\u2713", "\u2714")
_NO = ("0", "no", "n", "false", "f")


def name_key(name: object) -> str:
    """What is left of a name without its letter case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", str(name))).casefold()


class Spelt(NamedTuple):
    """A column as codes into its distinct spellings."""

    codes: Int[np.ndarray, " row"]
    spellings: pd.Index


def _spell(values: pd.Series) -> Spelt:
    if values.dtype == "category":
        codes, distinct = values.cat.codes.to_numpy(), values.cat.categories
    else:
        codes, distinct = pd.factorize(values)
    if distinct.dtype.kind in "iu":
        spellings = pd.Index(pa.array(distinct).cast(pa.large_string()), dtype="str")
    elif distinct.dtype.kind == "f":
        spellings = distinct.astype("str").str.removesuffix(".0")
    else:
        spellings = distinct.astype("str").str.strip()
        if not spellings.str.isascii().all():
            spellings = spellings.str.normalize("NFC")
    # The code of a missing value is -1, which picks the "" added last.
    recode, spellings = pd.factorize(spellings.append(pd.Index([""], dtype="str")))
    return Spelt(recode.astype(np.min_scalar_type(-len(recode)))[codes], spellings)


def as_text(values: pd.Series) -> pd.Categorical:
    """Any column as trimmed text, in categories, with "" where a cell is empty."""
    return pd.Categorical.from_codes(*_spell(values))


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """A file's rows. Columns may be named in any letter case.

    Attributes:
        frame: the cells, indexed by the file's row numbers.
        digest: the SHA-256 of the input.
        notes: what reading left out, and why.
        decimal: the mark that the user named. `usual_decimal` is the one that the format implies.
        has_header: if not, the columns are `column 1`, `column 2` and so on.
        unused: the columns that the user set aside, which `frame` no longer holds.
    """

    frame: pd.DataFrame
    name: str
    digest: str
    notes: tuple[str, ...] = ()
    decimal: str | None = None
    usual_decimal: str | None = None
    date_order: str | None = None
    has_header: bool = True
    unused: tuple[str, ...] = ()
    _parsed: dict[tuple[str, str], np.ndarray] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.frame.columns)

    def find(self, *names: str) -> str | None:
        """The column that the first matching name stands for, if any."""
        for name in names:
            if name in self.columns:
                return name
            matches = [column for column in self.columns if name_key(column) == name_key(name)]
            if len(matches) > 1:
                raise InputError(
                    f"{self.name}: {name!r} could mean {first_few(matches)}. Rename all but one."
                )
            if matches:
                return matches[0]
        return None

    def column(self, name: str) -> str:
        """The column that `name` stands for, or an error with the nearest name."""
        if (found := self.find(name)) is None:
            raise unknown("column", name, self.columns, self.name)
        return found

    def take(self, rows: Shaped[np.ndarray, " row"]) -> "Table":
        """The rows at these positions, or under this mask."""
        return dataclasses.replace(self, frame=self.frame.iloc[rows])

    def group_rows(self, by: Sequence[str]) -> dict[str, Shaped[np.ndarray, " member"]]:
        """Each group's name and row positions, in order of first appearance.

        Parse a column on the whole table and then index it: one group may not show its date order.
        """
        labels = pd.DataFrame(
            {position: self.categories(name, "rename one") for position, name in enumerate(by)}
        )
        for position, name in enumerate(by):
            if (blank := (labels[position] == "").to_numpy()).any():
                raise self.fault(name, blank, "is empty", "Give every row a group.")
        groups = sorted(labels.groupby(list(labels)).indices.values(), key=lambda rows: rows[0])
        firsts = labels.iloc[[rows[0] for rows in groups]].itertuples(index=False)
        named = {"/".join(label): np.asarray(rows) for label, rows in zip(firsts, groups, strict=True)}
        if len(named) < len(groups):
            raise InputError(f"{self.name}: two groups get one name when joined by '/'. Rename one of them.")
        return named

    def fault(self, name: str, rows: Bool[np.ndarray, " row"], problem: str, remedy: str) -> InputError:
        """The error for the cells of one column under a mask, with their row numbers and contents."""
        cells = self._values(name).iloc[np.flatnonzero(rows)[:5]]
        shown = (f"{row} ({str(cell)[:40]!r})" if str(cell) else row for row, cell in cells.items())
        where = f"row{'s' * (len(cells) > 1)} {first_few(shown, int(np.count_nonzero(rows)))}"
        return InputError(f"{self.name}: column {self.column(name)!r} {problem} in {where}. {remedy}")

    def spelt(self, name: str) -> Spelt:
        """Cells as written: `012` keeps its zero, `NA` is a name, and an empty cell is ""."""
        values = self._values(name)
        is_text = values.dtype == "category"  # Reading has trimmed these already.
        codes, spellings = (values.cat.codes.to_numpy(), values.cat.categories) if is_text else _spell(values)
        used = np.zeros(len(spellings), bool)
        used[codes] = True
        count = np.count_nonzero(used)
        if not used[:count].all():
            codes = (np.cumsum(used) - 1).astype(codes.dtype)[codes]
        return Spelt(codes, spellings[used])

    def text(self, name: str) -> pd.Categorical:
        return pd.Categorical.from_codes(*self.spelt(name))

    def categories(self, name: str, otherwise: str) -> pd.Categorical:
        """Text in which `North` and `north.` may not both stand, since one is probably a slip."""
        text = self.text(name)
        folded = text.categories.str.normalize("NFKC").str.casefold().str.rstrip(".")
        if folded.has_duplicates:
            alike = first_few(map(repr, text.categories[folded.duplicated(keep=False)]))
            raise InputError(
                f"{self.name}: column {self.column(name)!r} has values that look like one category: {alike}. "
                f"Spell them alike or, if they do differ, {otherwise}."
            )
        return text

    def missing(self, name: str) -> Bool[np.ndarray, " row"]:
        """Where a number or a date is absent: an empty cell, `NA` and the like."""
        values = self._values(name)
        if values.dtype != "category":
            return values.isna().to_numpy()
        return _is_missing(values.cat.categories)[values.cat.codes]

    def kind(self, name: str) -> Literal["indicator", "number", "date", "text"]:
        """What all the column's values look like. Only 0/1, yes/no and the like make an indicator."""
        values = self._values(name)
        if values.dtype.kind == "M":
            return "date"
        if values.dtype != "category":
            return "indicator" if np.any(_flags(values), axis=0).all() else "number"
        spellings = self.spelt(name).spellings
        spellings = spellings[~_is_missing(spellings)]
        if all(_indicator_words(some).isin(_YES + _NO).all() for some in (spellings[:100], spellings)):
            return "indicator"
        if any(self._is_number(name, mark) for mark in ".,"):
            return "number"
        is_date = any(not np.isnat(parse_dates(spellings[:100], order)).any() for order in DATE_ORDERS)
        return "date" if is_date else "text"

    def is_code(self, name: str) -> bool:
        """Whether some cell is digits with a leading zero, such as `0180`, which no measurement has."""
        is_text = self._values(name).dtype == "category"
        return is_text and bool(self.spelt(name).spellings.str.fullmatch(r"0[0-9]+").any())

    def indicators(self, name: str) -> Bool[np.ndarray, " row"]:
        """1/0, yes/no, TRUE/FALSE or x/empty. An empty cell means no only where no cell says no."""
        values = self._values(name)
        if values.dtype.kind in "biuf":
            codes, (yes, no, empty) = slice(None), _flags(values)
        else:
            codes, spellings = self.spelt(name)
            words = _indicator_words(spellings)
            yes, no, empty = words.isin(_YES), words.isin(_NO), words == ""
        valid = yes | no | (empty & ~no.any())
        if not valid.all():
            raise self.fault(name, ~valid[codes], "is neither yes nor no", "Write 1 or 0.")
        return yes[codes].copy()

    def numbers(self, name: str) -> Float[np.ndarray, " row"]:
        """Finite numbers, with NaN where one is missing."""
        return self._numbers(name, whole=False)

    def counts(self, name: str, *, negative: bool = False) -> Float[np.ndarray, " row"]:
        """Whole numbers, with NaN where one is missing."""
        values = self._numbers(name, whole=True)
        if (fractional := values > np.floor(values)).any():
            remedy = (
                "Counts must be whole. If the mark separates thousands, name the other one with --decimal."
            )
            raise self.fault(name, fractional, "is not a whole number", remedy)
        if (huge := np.abs(values) > 2.0**53).any():
            raise self.fault(name, huge, "is too large to be a count", "Correct the value.")
        if not negative and (values < 0).any():
            raise self.fault(name, values < 0, "is negative", "Counts must be zero or more.")
        return values

    def count_ranges(self, name: str) -> tuple[Float[np.ndarray, " row"], Float[np.ndarray, " row"]]:
        """The least and the most that each count can be. They differ where it is suppressed, as in `<5`."""
        if self._values(name).dtype != "category":
            return self.counts(name), self.counts(name)
        codes, spellings = self.spelt(name)
        low, high = (limit[codes] for limit in parse_ranges(spellings))
        exact = np.isnan(high)
        low[exact] = high[exact] = self.take(exact).counts(name)
        return low, high

    def dates(self, name: str) -> Shaped[np.ndarray, " row"]:
        """datetime64 values, with NaT where one is missing, read by the one order that fits them all."""
        values = self._values(name)
        if values.dtype.kind == "M":
            return values.dt.tz_localize(None).to_numpy().astype("datetime64[s]")
        text = self.spelt(name)
        orders = [self.date_order] if self.date_order else DATE_ORDERS
        readings = self._readings(
            name, text, {key: parse_dates(text.spellings, key) for key in orders}, "date"
        )
        if len(readings) > 1:
            first, second = list(readings.values())[:2]
            remedy = f"Set --date-order to {' or '.join(readings)}."
            differs = (first != second) & ~np.isnat(first)
            raise self.fault(name, differs[text.codes], "can be read as more than one date", remedy)
        return next(iter(readings.values()))[text.codes]

    def _values(self, name: str) -> pd.Series:
        return self.frame[self.column(name)]

    def _parse(self, name: str, mark: str) -> Float[np.ndarray, " spelling"]:
        """Remembered, since a column of measurements has about as many spellings as rows."""
        if (key := (self.column(name), mark)) not in self._parsed:
            self._parsed[key] = parse_numbers(self.spelt(name).spellings, mark)
        return self._parsed[key]

    def _is_number(self, name: str, mark: str) -> bool:
        return bool(_is_missing(self.spelt(name).spellings[np.isnan(self._parse(name, mark))]).all())

    def _numbers(self, name: str, whole: bool) -> Float[np.ndarray, " row"]:
        values = self._values(name)
        if values.dtype.kind in "biuf":
            numbers = values.to_numpy(dtype=float, na_value=np.nan, copy=True)
            if np.isinf(numbers).any():
                raise self.fault(name, np.isinf(numbers), "is infinite", "Correct the value.")
            return numbers
        text = self.spelt(name)
        if (mark := self.decimal or self.usual_decimal) and self._is_number(name, mark):
            return self._parse(name, mark)[text.codes]
        parsed = {mark: self._parse(name, mark) for mark in self.decimal or ".,"}
        readings = self._readings(name, text, parsed, "number")
        if len(readings) == 1:
            return next(iter(readings.values()))[text.codes]
        differs = np.abs(readings["."] - readings[","]) > 0
        mark = self._decimal_in_other_columns(name)
        if mark is None and whole and not (differs | _is_missing(text.spellings)).all():
            # Beside counts such as 54, the mark in 1.234 can only be there to separate thousands.
            fits = [key for key, reading in readings.items() if not (reading % 1 > 0).any()]
            mark = fits[0] if len(fits) == 1 else None
        if mark is None:
            remedy = "Name the decimal mark with --decimal . or --decimal ,"
            raise self.fault(name, differs[text.codes], "could hold decimals or thousands", remedy)
        return readings[mark][text.codes]

    def _decimal_in_other_columns(self, name: str) -> str | None:
        marks = set()
        for column in set(self.columns) - {self.column(name)}:
            fits = [mark for mark in ".," if self._is_number(column, mark)]
            marks.update(fits if len(fits) == 1 else [])
        return marks.pop() if len(marks) == 1 else None

    def _readings(
        self, name: str, text: Spelt, parsed: dict[str, Any], kind: str
    ) -> dict[str, Shaped[np.ndarray, " spelling"]]:
        """The distinct readings that fit every cell. Fails on the cells that the best one cannot read."""
        present = ~_is_missing(text.spellings)
        failed = {key: pd.isna(values) & present for key, values in parsed.items()}
        readings: dict[str, np.ndarray] = {}
        for key, values in parsed.items():
            repeats = any((values == other)[present].all() for other in readings.values())
            if not failed[key].any() and not repeats:
                readings[key] = values
        if not readings:
            rows = min((mask[text.codes] for mask in failed.values()), key=np.count_nonzero)
            remedy = f"Write every {kind} in the column one way, such as {_EXAMPLES[kind]}."
            raise self.fault(name, rows, f"is not a {kind}", remedy)
        return readings


_EXAMPLES = {"number": "1234.5", "date": "2020-03-31"}


def _flags(values: pd.Series) -> list[Bool[np.ndarray, " row"]]:
    """Where a column of numbers is 1, is 0 and is missing."""
    numbers = values.to_numpy(None if isinstance(values.dtype, np.dtype) else float)
    return [numbers == 1, numbers == 0, np.isnan(numbers)]


def _is_missing(spellings: pd.Index) -> Bool[np.ndarray, " spelling"]:
    return spellings.str.lower().isin(MISSING)


def _indicator_words(spellings: pd.Index) -> pd.Index:
    return narrowed(spellings).str.lower().str.replace(r"^([01])(?:[.,]0*)?(?:e[-+]?0+)?$", r"\1", regex=True)
