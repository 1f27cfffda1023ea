"""Who is listed at the end of each year, and why each of the others is not."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.register.assemble.records import year_of
from popest_jax.register.assemble.sources import EVENTS

BIRTH, ARRIVAL, DEPARTURE, STRUCK_OFF, DEATH = range(len(EVENTS))
Yearly = Bool[np.ndarray, "person year"]

# A person and a day make one sortable number. Days run from before the year 1 to after 9999.
_DAYS, _EARLIEST = 2**23, -(2**20)


class Residence(NamedTuple):
    """The state of each person on 31 December of each year.

    Attributes:
        struck_off: the last move was the office's removal, and not a departure.
        since: the year in which the latest stay began, or NaN if it began before anything recorded.
        odd: how many records contradict the others, by kind.
    """

    listed: Yearly
    dead: Yearly
    struck_off: Yearly
    since: Float[np.ndarray, "person year"]
    birth_year: Float[np.ndarray, " person"]
    odd: dict[str, int]


def follow(events: pd.DataFrame, people: int, years: range) -> Residence:
    """Follow the dated events.

    Args:
        events: `person`, `kind`, `day` and, for a departure whose row also has an arrival, the day `opened`.
    """
    events = events.drop_duplicates()
    person, kind, day, opened = (events[name].to_numpy() for name in ("person", "kind", "day", "opened"))

    def earliest(rows: np.ndarray) -> Float[np.ndarray, " person"]:
        found = np.full(people, np.nan)
        np.fmin.at(found, person[rows], day[rows])
        return found

    birth, death, arrives = earliest(kind == BIRTH), earliest(kind == DEATH), kind == ARRIVAL
    leaves = (kind == DEPARTURE) | (kind == STRUCK_OFF)
    # Someone with no arrival, or who left before the first one, has been listed since birth.
    first_arrival = earliest(arrives)
    natives = np.flatnonzero(np.isnan(first_arrival) | (earliest(leaves & np.isnan(opened)) <= first_arrival))
    # A stay that a newer one overlaps, or follows the next day, ends in a change of address.
    arrivals = np.sort(np.append(_keys(person[arrives], day[arrives]), -1))
    latest = arrivals[np.searchsorted(arrivals, _keys(person, day + 1), side="right") - 1]
    leaves &= latest <= _keys(person, np.where(np.isnan(opened), day - 1, opened))
    # Offices close a stay on the day of death.
    moves = (arrives | leaves) & ~(day >= death[person])
    odd = {
        "arrivals after death": int((arrives & (day > death[person])).sum()),
        "later dates of death": int(((kind == DEATH) & (day > death[person])).sum()),
    }

    starts = np.where(birth < earliest(moves), birth, np.where(np.isnan(earliest(moves)), birth, np.nan))
    person = np.concatenate([np.arange(people), natives, person[moves]])
    kind = np.concatenate([np.full(people, DEPARTURE), np.full(len(natives), ARRIVAL), kind[moves]])
    day = np.concatenate([np.full(people, np.nan), starts[natives], day[moves]])
    keys = _keys(person, np.nan_to_num(day, nan=_EARLIEST))
    order = np.argsort(2 * keys + (~np.isnan(day) & (kind != ARRIVAL)), kind="stable")
    opens, inside = order < people, kind[order] == ARRIVAL
    repeats = ~opens & (inside == np.roll(inside, 1))
    odd["departures of people who were not listed"] = int((repeats & ~inside).sum())
    order = order[~repeats]

    new_years = (
        (np.arange(years.start, years.stop) + 1 - 1970).astype("datetime64[Y]").astype("datetime64[D]")
    )
    asked = _keys(np.arange(people)[:, None], new_years.astype(np.int64) - 1)
    last = order[np.searchsorted(keys[order], asked, side="right") - 1]
    dead = year_of(death)[:, None] <= np.array(years)
    listed = kind[last] == ARRIVAL
    since = np.where(listed, year_of(day)[last], np.nan)
    return Residence(listed, dead, kind[last] == STRUCK_OFF, since, year_of(birth), odd)


def _keys(person: np.ndarray, day: np.ndarray) -> Int[np.ndarray, "..."]:
    return person.astype(np.int64) * _DAYS + (day.astype(np.int64) - _EARLIEST)


def yearly_events(residence: Residence, on_list: Yearly) -> tuple[Yearly, dict[str, Yearly]]:
    """The person-years that get a row, and their events. Only the net change over a year is one."""
    listed = on_list & ~residence.dead
    was_listed, was_dead, entered = (
        np.pad(state[:, :-1], ((0, 0), (1, 0)))
        for state in (listed, residence.dead, listed.cumsum(axis=1) > 0)
    )
    died = entered & residence.dead & ~was_dead
    # Someone who is missing from a list because they died has not also left.
    left = was_listed & ~listed & ~(died & residence.listed)
    events = {
        "died": died,
        "emigrated": left & ~residence.struck_off,
        "returned": listed & ~was_listed & entered,
        "removed": left & residence.struck_off,
    }
    return listed | left | died, events
