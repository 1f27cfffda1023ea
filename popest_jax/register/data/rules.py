"""What the recorded events say about who is listed, and the rules that a person's rows must keep."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from popest_jax.errors import InputError, first_few
from popest_jax.register.data import events as kinds
from popest_jax.register.data.panel import RowInts
from popest_jax.register.data.rows import RowMask, Rows
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import carried


class Listing(NamedTuple):
    """Each row's kind, whether a death lies before it, and the rows that break each rule."""

    kind: RowInts
    after_death: RowMask
    broken: dict[str, RowMask]


def _previous(values: RowMask, first: RowMask, at_entry: bool) -> RowMask:
    return np.where(first, at_entry, np.roll(values, 1))


def follow_listing(rows: Rows, spec: Spec, in_stock: RowMask) -> Listing:
    """Follow each person on and off the register, by their recorded events."""
    first = rows.first
    died, emigrated, returned = (rows.event(name) for name in ("death", "emigration", "reimmigration"))
    left = emigrated | rows.event("struck_off")
    after_death = _previous(carried(died, died | first), first, False)
    # Leaving and returning within one year cancel, in whichever order they came.
    listed = carried(~died & (returned | ~left), first | died | (left != returned))
    was_listed = _previous(listed, first, True)
    broken = {
        "a return without an emigration": returned
        & ~left
        & was_listed
        & ~(first & (spec.first_year == "stock")),
        "an emigration or removal while not listed": left & ~returned & ~was_listed & ~died & ~after_death,
        "an event after death": after_death & (rows.events != 0),
    }
    away = kinds.UNLISTED if "reimmigration" in spec.events else kinds.LOST
    cases = [
        (first & listed & in_stock & ~returned, kinds.STOCK),
        (first & listed, kinds.ARRIVED),
        (first & died, kinds.DEAD_ON_ARRIVAL),
        (first, kinds.GONE),
        (was_listed & listed, kinds.LISTED),
        (listed, kinds.RETURNED),
        (~was_listed, away),
        (emigrated & ~returned, kinds.EMIGRATED),
        (died, kinds.DIED),
    ]
    kind = np.select(
        [case for case, _ in cases], [np.int8(kind) for _, kind in cases], np.int8(kinds.STRUCK_OFF)
    )
    return Listing(kind, after_death, broken)


def disagreeing_repeats(rows: Rows) -> tuple[RowMask, RowMask]:
    """The rows that repeat a person's year, and those of them that say something else."""
    repeat = ~rows.first & (rows.time == np.roll(rows.time, 1))
    later, differs = np.flatnonzero(repeat), np.zeros_like(repeat)
    for values in (
        rows.pattern,
        rows.events,
        rows.blank,
        rows.known,
        *(column.codes for column in rows.covariates.values()),
    ):
        differs[later] |= values[later] != values[later - 1]
    return repeat, differs


def offenders(broken: dict[str, np.ndarray], ids: pd.Index, name: str, leave_out: bool) -> pd.DataFrame:
    """Who breaks each rule, by position. The data are refused unless those people are to be left out."""
    broken = {rule: np.unique(people) for rule, people in broken.items() if len(people)}
    if broken and not leave_out:
        faults = (
            f"{rule}: {len(people):,} (id {first_few(ids[people[:5]], len(people))})"
            for rule, people in broken.items()
        )
        raise InputError(
            f"{name} holds records that cannot be right. People with {'; with '.join(faults)}. "
            "Correct them, or leave these people out and list them with --leave-out FILE."
        )
    people = np.concatenate([np.zeros(0, int), *broken.values()])
    rules = (
        np.repeat(np.array(list(broken), str), [len(members) for members in broken.values()])
        if broken
        else []
    )
    return pd.DataFrame({"id": ids[people], "rule": pd.array(rules, "str")}, people)
