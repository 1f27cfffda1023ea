"""Covariates of capture histories: of the animal, of the occasion, or of both."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.errors import InputError, unknown
from popest_jax.formulas.parsing import Factor, lagged, parse_formula
from popest_jax.register.data.captures.histories import DERIVED
from popest_jax.register.data.captures.layouts import Encounters, numbered_runs
from popest_jax.register.data.covariates import MISSING, Covariate, from_numbers, read_covariates
from popest_jax.register.data.spec import Spec
from popest_jax.tables import Table, name_key

# The formulas that describe an occasion. The others describe the interval after it.
_AT_OCCASIONS = ("detection", "identification")


def read_capture_covariates(
    table: Table,
    found: Encounters,
    clock: Float[np.ndarray, " occasion"],
    spec: Spec,
    factors: Sequence[Factor],
    given: Mapping[str, Covariate],
    notes: list[str],
) -> tuple[dict[str, Covariate], dict[str, str]]:
    """The covariates that these factors need, with a row for each history; and the role of each column read.

    Args:
        given: those that the layout itself gives, by the key of their name.
    """
    wanted = [(name, factor) for factor in factors for name in factor.variables]
    wanted += [(spec.birth_time, parse_formula("~ x").factors[0])] if spec.birth_time else []
    by_occasion = {name_key(name): name for name in spec.occasions}
    runs = {name_key(stem): names for stem, names in numbered_runs(table).items()}
    own = {"time", "yearssinceentry", *(["age"] if spec.birth_time else [])}
    covariates, roles = dict(given), {}
    for written, factor in wanted:
        name = lagged(written) or written
        key, column = name_key(name), table.find(name)
        if key in covariates:
            continue
        if key in own or key in by_occasion:
            if column and column not in found.columns:
                source = "derived" if key in own else "given under [occasions]"
                notes.append(f"{name!r} is {source}, so the column of that name is not used.")
            if key not in own:
                values = _as_covariate(spec.occasions[by_occasion[key]])
                covariates[key] = _on_every_occasion(name, values, len(clock), spec)
        elif column:
            if column in found.columns:
                raise InputError(f"{column!r} is the {found.columns[column]}, so it cannot be a covariate.")
            lone = dataclasses.replace(factor, variables=(name,))
            values = read_covariates(table, dataclasses.replace(spec, birth_time=None), [lone], notes)[key]
            covariates[key], roles[column] = _of_animals(column, values, found, notes), "covariate"
        elif key in runs and not found.columns.keys() & runs[key] and found.animal is None:
            codes, values = from_numbers(np.column_stack([table.numbers(one) for one in runs[key]]).ravel())
            covariates[key] = _on_every_occasion(
                name, Covariate(codes.reshape(len(table), -1), values), len(clock), spec
            )
            roles |= dict.fromkeys(runs[key], "covariate")
        elif key not in map(name_key, DERIVED):
            raise unknown("column", name, [*table.columns, *given, *spec.occasions, *DERIVED], table.name)
    return covariates, roles


def _as_covariate(values: Sequence[float | str]) -> Covariate:
    if isinstance(values[0], str):
        text = pd.Categorical(np.array(values))
        return Covariate(text.codes[None], text.categories)
    codes, numbers = from_numbers(np.array(values, float))
    return Covariate(codes[None], numbers)


def _on_every_occasion(name: str, covariate: Covariate, occasions: int, spec: Spec) -> Covariate:
    """A list that is one short leaves out the occasion that its formulas do not read."""
    count = covariate.codes.shape[1]
    if count == occasions:
        return covariate
    texts = [*spec.formulas.items(), *((key, text) for key, some in spec.candidates.items() for text in some)]
    is_at_occasions = {
        formula in _AT_OCCASIONS
        for formula, text in texts
        for factor in parse_formula(text, shrunk=True).factors
        if name_key(name) in (name_key(lagged(one) or one) for one in factor.variables)
    }
    if count != occasions - 1 or len(is_at_occasions) > 1:
        raise InputError(
            f"{name} has {count} values, and the histories {occasions} occasions. Give one for each "
            "occasion. One fewer will do if it is used only for detection (occasions 2 on) or only for "
            "survival (the intervals)."
        )
    ends = (1, 0) if True in is_at_occasions else (0, 1)
    return Covariate(np.pad(covariate.codes, ((0, 0), ends), constant_values=MISSING), covariate.values)


def _of_animals(name: str, covariate: Covariate, found: Encounters, notes: list[str]) -> Covariate:
    """With a row for each detection, an animal has the value at its first capture, or else any it has."""
    codes, values = covariate
    own = codes[found.rows]
    if found.animal is not None:
        order = np.argsort(np.argsort(np.asarray(values), kind="stable"))
        known, any_value = np.flatnonzero(codes != MISSING), np.full(len(own), MISSING, codes.dtype)
        known = known[np.argsort(order[codes[known]], kind="stable")]
        any_value[found.animal[known]] = codes[known]
        own = np.where(own == MISSING, any_value, own)
        if (codes[known] != own[found.animal[known]]).any():
            notes.append(
                f"{name!r} differs between the rows of an animal. Its value at first capture is used."
            )
    return Covariate(own[:, None], values)
