"""What reading the data found: the rows of the data-quality table."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from popest_jax.register.data.steps import People


class Finding(NamedTuple):
    """A count of something. One with a `treatment` also becomes a note, unless the count is zero."""

    what: str
    number: int
    treatment: str = ""


class Reading(NamedTuple):
    """Checked data, with what is needed to report on them. `left_out` lists people, by id and rule."""

    people: People
    ids: pd.Index
    findings: list[Finding]
    notes: list[str]
    left_out: pd.DataFrame
    read: str = ""
    columns: Mapping[str, str] = {}
