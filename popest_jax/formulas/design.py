"""Each formula's columns: which ones the data can estimate, and a scale on which they are easy to fit."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import EstimationError, InputError, first_few, unknown
from popest_jax.formulas.parsing import MAX_COLUMNS, Column, Formula, Values, lagged

# A column is redundant when the others reproduce it to this share of its length.
_REDUNDANT = 1e-10


class Scored(NamedTuple):
    """Factors' values in some profiles, and the number of steps with each on which a formula bears."""

    values: Mapping[str, Values]
    steps: Float[np.ndarray, " profile"]


@dataclasses.dataclass(frozen=True)
class Basis:
    """A formula's columns. Coefficients in the user's units are `scaling @` those that are fitted.

    Attributes:
        groups: the levels of each (1 | x).
        open_ended: factors, such as C(year), whose later values count as their last level.
    """

    name: str
    levels: dict[str, list[str]]
    columns: list[Column]
    scaling: Float[np.ndarray, "column column"]
    groups: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    open_ended: Sequence[str] = ()

    @property
    def labels(self) -> list[str]:
        return [self.label(column) for column in self.columns]

    @property
    def numeric(self) -> Int[np.ndarray, " number"]:
        """The columns that are scaled, because they are not 0/1."""
        return np.flatnonzero(np.any(self.scaling != np.eye(len(self.columns)), axis=0))

    def label(self, column: Column) -> str:
        def part(factor: str, level: str | None) -> str:
            if level is None:
                return factor
            # Without its baseline among the columns, a level is a contrast with it.
            full = tuple((name, self.levels[name][0] if name == factor else value) for name, value in column)
            return f"{factor}[{'' if full in self.columns else 'T.'}{level}]"

        return ":".join(part(*item) for item in column) or "Intercept"

    def matrix(self, scored: Scored) -> Float[np.ndarray, "profile column"]:
        """Rows on which the formula does not bear are zero, whatever their values."""
        used = scored.steps > 0
        values = {label: self._checked(label, scored.values[label][used]) for label in self._factors()}
        found = np.ones((len(self.columns), int(used.sum())))
        for row, column in zip(found, self.columns, strict=True):
            for factor, level in column:
                row *= values[factor] if level is None else values[factor] == self.levels[factor].index(level)
        matrix = np.zeros((len(used), len(self.columns)))
        matrix[used] = found.T @ self.scaling
        return matrix

    def members(self, group: str, scored: Scored) -> Int[np.ndarray, " profile"]:
        """Each profile's level in a (1 | x), from 1; and 0 for a level that the fit never met."""
        values = pd.Categorical(scored.values[group])
        return 1 + np.append(pd.Index(self.groups[group]).get_indexer(values.categories), -1)[values.codes]

    def _factors(self) -> set[str]:
        return {factor for column in self.columns for factor, _ in column} | set(self.levels)

    def _checked(self, label: str, values: Values) -> np.ndarray:
        """Numbers, or positions among the levels."""
        is_text = isinstance(values, pd.Categorical)
        if is_text != (label in self.levels):
            kinds = ("numbers", "categories")
            raise InputError(
                f"{label} holds {kinds[is_text]}, but the model was fitted to {kinds[not is_text]}."
            )
        if not isinstance(values, pd.Categorical):
            if not (np.abs(values) < 1e100).all():
                raise InputError(
                    f"In the formula for {self.name}, {label} is not a finite number for everyone. "
                    "Look for the logarithm of zero, a division by zero or a wrong value."
                )
            return values
        places = np.append(pd.Index(self.levels[label]).get_indexer(values.categories), -1)
        if label in self.open_ended:
            is_later = values.categories.astype(float) > float(self.levels[label][-1])
            places[:-1][is_later] = len(self.levels[label]) - 1
        places = places[values.codes]
        if (places < 0).any():
            raise InputError(
                f"{label} has the level {first_few(map(repr, values[places < 0].unique()))}, for which the "
                f"model of {self.name} has no coefficient. Its levels are "
                f"{first_few(self.levels[label], limit=20)}."
            )
        return places


def learn_basis(name: str, formula: Formula, parts: Sequence[Scored], notes: list[str]) -> Basis:
    """The columns of the formula for `name` that these data can estimate. `notes` gains what was dropped."""
    if not any(part.steps.any() for part in parts):
        raise EstimationError(
            f"No year in the data says anything about {name}. People must be followed for longer."
        )
    levels = {}
    for factor in formula.factors:
        if isinstance(parts[0].values[factor.label], pd.Categorical):
            scored, unscored = _levels(factor.label, parts)
            if factor.baseline is not None:
                if factor.baseline not in scored:
                    raise unknown("baseline", factor.baseline, scored, factor.label)
                scored.insert(0, scored.pop(scored.index(factor.baseline)))
            levels[factor.label] = scored
            if unscored or len(scored) == 1:
                why = f"never has the level {first_few(unscored)}" if unscored else "has one level"
                notes.append(
                    f"In the rows that score {name}, {factor.label} {why}, so that column is dropped."
                )
    try:
        columns = formula.columns(levels)
    except InputError as error:
        raise InputError(f"In the formula for {name}, {error}.") from error
    if len(columns) > MAX_COLUMNS:
        raise InputError(f"The formula for {name} has {len(columns):,} columns; the limit is {MAX_COLUMNS}.")
    full = Basis(name, levels, columns, np.eye(len(columns)))
    kept, scaling = _independent_columns(full, parts)
    if dropped := [full.label(column) for place, column in enumerate(columns) if place not in kept]:
        notes.append(
            f"Dropped from {name}, since the data cannot estimate them: {first_few(dropped, limit=12)}."
        )
    if not kept:
        raise InputError(f"The formula for {name} has no column that can be estimated. Give it an intercept.")
    # Some outputs may lack a lag's columns, which therefore mix with no others.
    apart = np.array([any(lagged(factor) for factor, _ in columns[place]) for place in kept])
    scaling = np.where((apart | apart[:, None]) & ~np.eye(len(kept), dtype=bool), 0.0, scaling)
    groups = {factor.label: _levels(factor.label, parts)[0] for factor in formula.groups}
    return Basis(name, levels, [columns[place] for place in kept], scaling, groups)


def _levels(label: str, parts: Sequence[Scored]) -> tuple[list[str], list[str]]:
    """The levels in the scored rows, and those that occur only elsewhere."""
    columns = [pd.Categorical(part.values[label]) for part in parts]
    order = list(columns[0].categories)
    if not all(column.categories.equals(columns[0].categories) for column in columns):
        # Only numbers turned into levels differ from part to part.
        order = sorted({level for column in columns for level in column.categories}, key=float)
    anywhere = {level for column in columns for level in column.unique()}
    scored = {
        level
        for column, part in zip(columns, parts, strict=True)
        for level in column[part.steps > 0].unique()
    }
    unscored = anywhere - scored
    return [level for level in order if level in scored], [level for level in order if level in unscored]


def _triangle(matrix: np.ndarray) -> np.ndarray:
    """A small matrix whose columns have the same lengths and angles."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def _independent_columns(basis: Basis, parts: Sequence[Scored]) -> tuple[list[int], np.ndarray]:
    """Keep each column that the earlier ones do not reproduce, then centre and scale those that are not 0/1.

    Indicators stay as they are, so that a probability of 0 or 1 shows in their own coefficients.
    """
    width = len(basis.columns)
    triangle, nonzero, binary = np.zeros((0, width)), np.zeros(width), np.ones(width, bool)
    for part in parts:
        matrix = basis.matrix(part)
        triangle = _triangle(np.vstack([triangle, matrix * np.sqrt(part.steps)[:, None]]))
        nonzero += part.steps @ (matrix != 0)
        binary &= ((matrix == 0) | (matrix == 1)).all(axis=0)
    kept, span = [], np.zeros((len(triangle), 0))
    for place, column in enumerate(triangle.T):
        rest = column - span @ (span.T @ column)
        rest -= span @ (span.T @ rest)
        if nonzero[place] and np.linalg.norm(rest) > _REDUNDANT * np.linalg.norm(column):
            kept.append(place)
            span = np.column_stack([span, rest / np.linalg.norm(rest)])
    order = np.argsort(~binary[kept], kind="stable")
    factor = _triangle(triangle[:, kept][:, order])
    whitening = np.linalg.inv(factor) * np.sign(np.diag(factor)) * np.sqrt(nonzero[kept][order])
    scaling = np.empty_like(whitening)
    scaling[np.ix_(order, order)] = np.where(binary[kept][order], np.eye(len(kept)), whitening)
    return kept, scaling
