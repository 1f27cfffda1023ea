"""People's histories as one step for each person and year: what both kinds of data turn into."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from popest_jax.formulas.parsing import Factor, Values
from popest_jax.register.data.spec import Spec

UNKNOWN = -1
# The formulas that describe what is seen in a year. The others describe the step into it.
OBSERVATION_FORMULAS = ("registers", "false_positives", "false_positives_after_death", "detection")

StepInts = Int[np.ndarray, " step"]


class Profiles(NamedTuple):
    """The distinct combinations of some factors, and which of them each step has."""

    of_step: StepInts
    values: dict[str, Values]
    size: int


@dataclasses.dataclass(frozen=True)
class Steps:
    """Steps in order of person and time. A person's first step leads from nowhere to their starting state.

    Attributes:
        state: the state after the step, where the records leave no doubt, else `UNKNOWN`.
        kind: which of the model's transition matrices applies.
        seen: the pattern of registers, or the state that an animal was seen in.
        scored: the steps on which each formula bears.
        variable: a covariate's value in each step's own year.
    """

    person: StepInts
    time: StepInts
    first: Bool[np.ndarray, " step"]
    state: StepInts
    kind: StepInts
    seen: StepInts
    scored: Mapping[str, Bool[np.ndarray, " step"]]
    variable: Callable[[str], Values]

    def __len__(self) -> int:
        return len(self.person)

    @property
    def before(self) -> StepInts:
        return np.where(self.first, 0, np.roll(self.state, 1))

    def profiles(self, factors: Sequence[Factor], *, year_before: bool = False) -> Profiles:
        unique = {factor.label: factor for factor in factors}
        values = {label: factor.evaluate(self.variable) for label, factor in unique.items()}
        codes, examples = distinct(len(self), *(_codes(value) for value in values.values()))
        if year_before:
            codes = np.where(self.first, codes, np.roll(codes, 1))
        return Profiles(codes, {label: value[examples] for label, value in values.items()}, len(examples))


class Cells(NamedTuple):
    """Where a model's tables hold the log-probabilities of some steps.

    `move[kind]` counts from a profile's first cell; negative entries are -1 - a fixed cell. `records` are the
    arrays that the model needs beside its design matrices.
    """

    move: Int[np.ndarray, "kind state state"]
    moves_per_profile: int
    show: Int[np.ndarray, "step state"]
    records: dict[str, np.ndarray]


class People(Protocol):
    """Checked data: a register's person-years, or capture histories."""

    @property
    def spec(self) -> Spec: ...
    @property
    def states(self) -> tuple[str, ...]: ...
    @property
    def counts(self) -> Float[np.ndarray, " person"]: ...
    @property
    def lengths(self) -> Int[np.ndarray, " person"]: ...
    @property
    def times(self) -> range: ...

    def under(self, spec: Spec) -> Self: ...
    def take(self, people: Int[np.ndarray, " member"]) -> Self: ...
    def steps(self) -> Steps: ...
    def cells(self, steps: Steps, observed: Profiles) -> Cells: ...


def _codes(values: Values) -> StepInts:
    if isinstance(values, pd.Categorical):
        return values.codes.astype(np.int64) + 1
    return pd.factorize(values, use_na_sentinel=False)[0]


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
