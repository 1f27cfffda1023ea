"""A column of a table as the variable of a formula."""

import dataclasses

import numpy as np
from jaxtyping import Bool

from popest_jax.errors import InputError
from popest_jax.formulas.parsing import Values
from popest_jax.tables import Table
from popest_jax.tables.numbers import parse_numbers


def read_flags(table: Table, name: str) -> tuple[Bool[np.ndarray, " row"], Bool[np.ndarray, " row"]]:
    """A yes/no column, and where it is blank although other cells say no, so that blank cannot mean no."""
    blank = table.missing(name)
    if not blank.any():
        return table.indicators(name), blank
    flags = np.zeros(len(table), bool)
    known = dataclasses.replace(table, frame=table.frame.loc[~blank, [table.column(name)]])
    flags[~blank] = known.indicators(name)
    return flags, blank if not flags[~blank].all() else np.zeros_like(blank)


def read_variable(table: Table, name: str, as_levels: bool = False) -> Values:
    """Numbers, with yes and no as 1 and 0, or else sorted categories. What is unknown is NaN.

    Args:
        as_levels: the formula says `C(name)`, so that words need not be distinct from slips or numbers.
    """
    kind = table.kind(name)
    if kind == "indicator" and not table.missing(name).all():
        flags, blank = read_flags(table, name)
        return np.where(blank, np.nan, flags)
    if kind in ("indicator", "number") and not table.is_code(name):
        return table.numbers(name)
    text = table.text(name) if as_levels else table.categories(name, f"write C({name})")
    if kind != "number" and not as_levels and np.isfinite(parse_numbers(text.categories, ".")).mean() > 0.6:
        # Mostly numbers: a stray word must not turn them into dozens of categories.
        try:
            table.numbers(name)
        except InputError as error:
            raise InputError(f"{error} If they are categories, write C({name}).") from error
    return text.set_categories(text.categories[text.categories != ""].sort_values())
