"""The variables that formulas use: columns of the table, and those derived from the year."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.errors import InputError, unknown
from popest_jax.formulas.parsing import Factor, Values
from popest_jax.register.data.spec import Spec
from popest_jax.tables import Table, name_key
from popest_jax.tables.numbers import parse_numbers

MISSING = -1


class Covariate(NamedTuple):
    """Each row's code into `values`, which are numbers or, for text, an index of labels."""

    codes: Int[np.ndarray, " row"]
    values: Float[np.ndarray, " value"] | pd.Index

    def take(self, rows: np.ndarray | slice) -> "Covariate":
        return Covariate(self.codes[rows], self.values)

    def compact(self) -> "Covariate":
        """Without the numbers that no row has, so that a part of the data does not carry the whole."""
        if isinstance(self.values, pd.Index) or len(self.values) < len(self.codes) // 8:
            return self
        return from_numbers(self.at(slice(None)))  # pyright: ignore[reportArgumentType]

    def at(self, rows: np.ndarray | slice) -> Values:
        if isinstance(self.values, pd.Index):
            return pd.Categorical.from_codes(self.codes[rows], self.values, validate=False)
        return np.append(self.values, np.nan)[self.codes[rows]]


def from_numbers(numbers: Float[np.ndarray, " row"]) -> Covariate:
    codes, values = pd.factorize(numbers)
    return Covariate(codes.astype(np.min_scalar_type(-len(values) - 1)), values)


def derived_variables(spec: Spec) -> dict[str, str]:
    """What each name that needs no column stands for, by its key."""
    names = {"years_since_entry": "years_since_entry", "time": "time"}
    if spec.is_register:
        names[spec.time or "year"] = "time"
    else:
        names["state"] = "state"
    if spec.birth_time is not None:
        names["age"] = "age"
    return {name_key(name): meaning for name, meaning in names.items()}


def variable_at(
    spec: Spec,
    name: str,
    covariates: Mapping[str, Covariate],
    rows: Int[np.ndarray, " step"],
    year: Int[np.ndarray, " step"],
    entry: Float[np.ndarray, " step"],
) -> Values:
    match derived_variables(spec).get(name_key(name)):
        case "time":
            return year.astype(float)
        case "years_since_entry":
            return year - entry
        case "age":
            return year - np.asarray(covariates[name_key(spec.birth_time)].at(rows))
    return covariates[name_key(name)].at(rows)


def read_flags(table: Table, name: str) -> tuple[Bool[np.ndarray, " row"], Bool[np.ndarray, " row"]]:
    """A yes/no column, and where it is blank although other cells say no, so that blank cannot mean no."""
    blank = table.missing(name)
    if not blank.any():
        return table.indicators(name), blank
    flags = np.zeros(len(table), bool)
    flags[~blank] = dataclasses.replace(
        table, frame=table.frame.loc[~blank, [table.column(name)]]
    ).indicators(name)
    return flags, blank if not flags[~blank].all() else np.zeros_like(blank)


def read_covariates(
    table: Table, spec: Spec, factors: list[Factor], notes: list[str]
) -> dict[str, Covariate]:
    """The columns that these factors need, by the key of their name."""
    derived, found = derived_variables(spec), {}
    roles = {name_key(name) for name in (*spec.registers, *spec.events.values())}
    if spec.birth_time is not None:
        found[name_key(spec.birth_time)] = from_numbers(table.numbers(spec.birth_time))
    for factor in factors:
        for name in factor.variables:
            key = name_key(name)
            if key in roles:
                raise InputError(
                    f"{name!r} is a register or an event, so it cannot be a covariate. Remove it."
                )
            if key in derived:
                if table.find(name) and key != name_key(spec.time or "year"):
                    notes.append(f"{name!r} is derived, so the column of that name is not used.")
            elif table.find(name) is None:
                extra = ["years_since_entry", "time"]
                raise unknown("column", name, [*table.columns, *extra], table.name)
            elif key not in found:
                found[key] = _read(table, name, factor.as_levels)
    return found


def _read(table: Table, name: str, as_levels: bool) -> Covariate:
    kind = table.kind(name)
    if kind == "indicator" and not table.missing(name).all():
        flags, blank = read_flags(table, name)
        return Covariate(np.where(blank, np.int8(MISSING), flags.view(np.int8)), np.array([0.0, 1.0]))
    if kind in ("indicator", "number"):
        return from_numbers(table.numbers(name))
    text = table.text(name) if as_levels else table.categories(name, f"write C({name})")
    if not as_levels and np.isfinite(parse_numbers(text.categories, ".")).mean() > 0.6:
        # Mostly numbers: a stray word must not turn them into dozens of categories.
        try:
            table.numbers(name)
        except InputError as error:
            raise InputError(f"{error} If they are categories, write C({name}).") from error
    text = text.set_categories(text.categories[text.categories != ""].sort_values())
    return Covariate(text.codes, text.categories)
