"""People's histories as one step for each person and year: what both kinds of data turn into."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from popest_jax.errors import InputError
from popest_jax.formulas.parsing import Factor, Values, lagged
from popest_jax.register.data.spec import Spec

_BINS = 14

StepInts = Int[np.ndarray, " step"]
StepMask = Bool[np.ndarray, " step"]
Columns = Mapping[str, Shaped[np.ndarray, " step"]]


class Profiles(NamedTuple):
    """The distinct combinations of some factors, and which of them each step has."""

    of_step: StepInts
    values: dict[str, Values]
    size: int


@dataclasses.dataclass(frozen=True)
class Steps:
    """Steps in order of person and time. A person's first step leads to their starting state.

    Attributes:
        time: the step's year or occasion, counted from 0.
        events: what a model's `initial` and `transition` read about each step.
        seen: what its `emission` reads.
        variable: a covariate's value in each step's own year.
    """

    person: StepInts
    time: StepInts
    first: StepMask
    events: Columns
    seen: Columns
    variable: Callable[[str], Values]

    def __len__(self) -> int:
        return len(self.person)

    def value(self, name: str, year_before: bool = False) -> Values:
        """A variable, or lag(x), which is 0 in a first step. The `year_before` is lagged already."""
        if (inner := lagged(name)) is None:
            return self.variable(name)
        values = self.variable(inner)
        if isinstance(values, pd.Categorical):
            raise InputError(f"{name} needs numbers, and {inner!r} holds text.")
        return values if year_before else np.roll(values, 1) * ~self.first

    def profiles(
        self, factors: Sequence[Factor], *, year_before: bool = False, rounded: bool = False
    ) -> Profiles:
        """The distinct values of these factors, in each step's own year or in the `year_before`.

        Args:
            rounded: a factor with many numbers keeps only a few, which serves to start a search.
        """
        read = partial(self.value, year_before=year_before)
        unique = {factor.label: factor for factor in factors}
        values = {
            label: _rounded(one, read) if rounded else one.evaluate(read) for label, one in unique.items()
        }
        codes, examples = distinct_rows(len(self), values.values())
        if year_before:
            codes = np.where(self.first, codes, np.roll(codes, 1))
        return Profiles(
            codes,
            {
                label: value[examples] if isinstance(value, pd.Categorical) else value[examples].astype(float)
                for label, value in values.items()
            },
            len(examples),
        )


def _rounded(factor: Factor, read: Callable[[str], Values]) -> Values:
    """Its variables are rounded, not its values, so that x and I(x ** 2) stay in step."""

    def binned(name: str) -> Values:
        if isinstance(numbers := read(name), pd.Categorical) or len(pd.unique(numbers)) <= _BINS:
            return numbers
        bins = np.digitize(numbers, np.nanquantile(numbers, np.arange(1, _BINS) / _BINS))
        return pd.Series(numbers).groupby(bins).transform("mean").to_numpy()

    exact = factor.evaluate(read)
    if isinstance(exact, pd.Categorical) or len(pd.unique(exact)) <= _BINS:
        return exact
    values = np.asarray(factor.evaluate(binned))
    return np.where(np.isfinite(values), values, exact)


class People(Protocol):
    """Checked data: a register's person-years, or capture histories.

    `traits` are facts about the whole of the data, which become the model's fields of those names.
    `decoded` may add to, or correct, the columns that `--decode` writes.
    """

    @property
    def spec(self) -> Spec: ...
    @property
    def traits(self) -> dict[str, Any]: ...
    @property
    def counts(self) -> Float[np.ndarray, " person"]: ...
    @property
    def lengths(self) -> Int[np.ndarray, " person"]: ...
    @property
    def times(self) -> range: ...

    def under(self, spec: Spec) -> Self: ...
    def take(self, people: Int[np.ndarray, " member"]) -> Self: ...
    def steps(self) -> Steps: ...
    def decoded(self, steps: Steps, columns: Columns) -> Columns: ...


def distinct_rows(size: int, columns: Iterable[Values]) -> tuple[StepInts, Int[np.ndarray, " code"]]:
    """`distinct` for columns of any kind."""

    def codes(values: Values) -> StepInts:
        if isinstance(values, pd.Categorical):
            return values.codes.astype(np.int64) + 1
        is_code = values.dtype.kind in "biu" and values.min(initial=0) >= 0
        return values if is_code else pd.factorize(values, use_na_sentinel=False)[0]

    return distinct(size, *map(codes, columns))


def distinct(
    size: int, *columns: Int[np.ndarray, " row"]
) -> tuple[Int[np.ndarray, " row"], Int[np.ndarray, " code"]]:
    """A code for each row's combination of non-negative integers, and one example row for each code."""
    key, bound = np.zeros(size, np.int64), 1
    for column in columns:
        width = int(column.max(initial=0)) + 1
        if bound * width >= 2**62:
            key, bound = pd.factorize(key)[0], size
        key, bound = key * width + column, bound * width
    codes, found = pd.factorize(key)
    examples = np.empty(len(found), np.int64)
    examples[codes] = np.arange(size)
    return codes, examples


def spans(
    starts: Int[np.ndarray, " span"], lengths: Int[np.ndarray, " span"]
) -> Int[np.ndarray, " position"]:
    """The ranges `start, start + 1, ...` of the given lengths, one after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def carried(values: Shaped[np.ndarray, " row"], given: Bool[np.ndarray, " row"]) -> Any:
    """Each row's value from the latest row at which `given` holds, as it must at the first."""
    rows = np.arange(len(given), dtype=np.min_scalar_type(len(given)))
    rows *= given
    return values[np.maximum.accumulate(rows, out=rows)]
