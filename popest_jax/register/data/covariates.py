"""The variables that formulas use: columns of the table, and those derived from the year."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import InputError, unknown
from popest_jax.formulas.parsing import Factor, Values, lagged
from popest_jax.formulas.variables import read_variable
from popest_jax.register.data.spec import OWN_REGISTER, Spec
from popest_jax.tables import Table, name_key
from popest_jax.tables.roles import words_of

MISSING = -1
_PLACES = (
    "code id town city municipality commune kommun kommune gemeente gemeinde county district province region "
)
_PLACE_WORDS = set(f"{_PLACES} parish postcode zip fips nuts lau".split())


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
        return from_numbers(np.asarray(self.at(slice(None))))

    def at(self, rows: np.ndarray | slice) -> Values:
        if isinstance(self.values, pd.Index):
            return pd.Categorical.from_codes(self.codes[rows], self.values, validate=False)
        return np.append(self.values, np.nan)[self.codes[rows]]


def from_numbers(numbers: Float[np.ndarray, " row"]) -> Covariate:
    """Numbers as codes into their distinct values."""
    codes, values = pd.factorize(numbers)
    return Covariate(codes.astype(np.min_scalar_type(-len(values) - 1)), values)


def derived_variables(spec: Spec) -> dict[str, str]:
    """What each name that needs no column stands for, by its key."""
    names = {"years_since_entry": "years_since_entry", "time": "time"}
    if spec.is_register:
        names |= {spec.time or "year": "time", "newly_listed": "newly_listed", "years_silent": "years_silent"}
    if spec.birth_time is not None:
        names["age"] = "age"
    return {name_key(name): meaning for name, meaning in names.items()}


def variable_at(
    spec: Spec,
    covariates: Mapping[str, Covariate],
    rows: Int[np.ndarray, " step"],
    year: Int[np.ndarray, " step"],
    entry: Float[np.ndarray, " step"],
    name: str,
) -> Values:
    """A column's value, or a derived one, in steps that read these `rows`."""
    match derived_variables(spec).get(name_key(name)):
        case "time":
            return year.astype(float)
        case "years_since_entry":
            return year - entry
        case "age":
            return year - np.asarray(covariates[name_key(spec.birth_time)].at(rows))
    return covariates[name_key(name)].at(rows)


def read_covariates(
    table: Table, spec: Spec, factors: list[Factor], notes: list[str]
) -> dict[str, Covariate]:
    """The columns that these factors need, by the key of their name."""
    derived, found = derived_variables(spec), {}
    roles = {name_key(name) for name in (*spec.registers, *spec.events.values())}
    if spec.birth_time is not None:
        found[name_key(spec.birth_time)] = from_numbers(table.numbers(spec.birth_time))
    for factor in factors:
        for written in factor.variables:
            name = lagged(written) or written
            key = name_key(name)
            if name != written and key in map(name_key, (*spec.registers, OWN_REGISTER)):
                continue
            if key in roles:
                raise InputError(
                    f"{name!r} is a register or an event, so it cannot be a covariate. Remove it or, for "
                    f"last year's register, write lag({name})."
                )
            if key in derived:
                if table.find(name) and key != name_key(spec.time or "year"):
                    notes.append(f"{name!r} is derived, so the column of that name is not used.")
            elif table.find(name) is None:
                extra = ["years_since_entry", "time"]
                raise unknown("column", name, [*table.columns, *extra], table.name)
            elif key not in found:
                found[key] = _read(table, name, factor.as_levels)
            if (
                spec.is_register
                and factor.label in (one.label for one in spec.factors())
                and factor.is_variable
                and not factor.as_levels
                and key in found
            ):
                _refuse_codes(table, name, found[key])
    return found


def _refuse_codes(table: Table, name: str, covariate: Covariate) -> None:
    """Codes lose their leading zeros in many formats, and then only the name tells them from numbers."""
    values = covariate.values
    is_whole = isinstance(values, np.ndarray) and len(values) > 2 and (values % 1 == 0).all()
    if is_whole and set(words_of(name)) - {"of", "nr", "no", "number"} <= _PLACE_WORDS:
        raise InputError(
            f"{table.name}: column {name!r} looks like codes, which a formula would take as a straight line. "
            f"Write C({name}) for a level each, (1 | {name}) for shrunk levels, or I({name}) for the line."
        )


def _read(table: Table, name: str, as_levels: bool) -> Covariate:
    values = read_variable(table, name, as_levels)
    return (
        Covariate(values.codes, values.categories)
        if isinstance(values, pd.Categorical)
        else from_numbers(values)
    )
