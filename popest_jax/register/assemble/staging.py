"""Put each source's records into the database, and link them to the population."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd

from popest_jax.errors import InputError, first_few
from popest_jax.register.assemble import records
from popest_jax.register.assemble.linking import Links
from popest_jax.register.assemble.records import Numbers, Piece
from popest_jax.register.assemble.sources import EVENTS, Source, Sources
from popest_jax.register.assemble.summary import Tally

# The events that stand in the population's own columns.
OWN_EVENTS = "population events"


def stage(sources: Sources, links: Links, tally: Tally) -> int:
    """Read and link every source, and return the number of people."""
    population = sources.population
    has_moves = any(sources.records(event) for event in ("arrival", "departure"))
    named_by_year = len({records.year_in_name(path) for path in population.paths} - {None}) > 1
    tally.is_snapshots = "year" in population.columns or (named_by_year and not has_moves)
    people = 0
    for source in sources.every:
        counts = tally.by_source[source.section]
        with _within(source):
            for piece in records.pieces(source):
                tally.notes += piece.table.notes
                if source is population:
                    _add_people(source, piece, links, tally)
                elif (event := source.section.removeprefix("events.")) in EVENTS:
                    day = records.days(piece.table, source.columns["date"][0])
                    counts["undated_rows"] += int(np.isnan(day).sum())
                    links.add(source.section, _events(piece, event, day))
                else:
                    links.add(source.section, _activity(source, piece, tally))
            if source.section not in links:
                raise InputError("No row is left. Check its file, and the values under where.")
            if source is population:
                people = links.number_people(source.section)
                if OWN_EVENTS in links:
                    links.link(OWN_EVENTS)
            counts.update(links.link(source.section))
            if counts["unlinked_rows"] == counts["rows"]:
                theirs, ours = next(links.unlinked([source.section])), links.block(None, range(3))
                raise InputError(
                    f"None of its ids ({first_few(theirs['id'][:3])}) is in the population "
                    f"({first_few(ours['id'])}). Name the right column with id."
                )
    return people


@contextmanager
def _within(source: Source) -> Iterator[None]:
    """Say which section an error is about, and name its keys where the reader names options."""
    try:
        yield
    except InputError as error:
        keys = r"--(date-order|decimal|encoding|sheet)"
        message = re.sub(keys, lambda option: f"the key {option[1].replace('-', '_')}", str(error))
        raise type(error)(f"[{source.section}] {message}") from error


def _add_people(source: Source, piece: Piece, links: Links, tally: Tally) -> None:
    """One row for each stay or snapshot, with the year from which its covariates hold."""
    table = piece.table
    if (empty := (piece.ids == "").to_numpy()).any():
        raise table.fault(source.columns["id"][0], empty, "is empty", "Give every row a person's id.")
    dates = {
        event: np.stack([records.days(table, name) for name in source.columns[event]])
        for event in EVENTS
        if source.columns.get(event)
    }
    if "birth" in dates:
        limits = [*dates.get("arrival", ()), *dates.get("death", ())]
        today = np.full(len(table), np.datetime64("today").astype(float))
        # By years, since a date may be known only to its year.
        late = records.year_of(dates["birth"][0]) > records.year_of(np.fmin.reduce([today, *limits]))
        if late.mean() > 0.01:
            remedy = "Check the column, and write years with four digits."
            raise table.fault(source.columns["birth"][0], late, "is after arrival, death or today", remedy)
        tally.odd["dates of birth after arrival, death or today"] += int(late.sum())
        dates["birth"][0, late] = np.nan
    arrivals = dates.get("arrival", np.full((1, len(table)), np.nan))
    for event, columns in dates.items():
        for day in columns:
            opened = np.fmax.reduce(np.where(arrivals <= day, arrivals, np.nan))
            links.add(OWN_EVENTS, _events(piece, event, day, opened))
    if tally.is_snapshots:
        since = records.years(source, piece)[0]
        if np.isnan(since).any():
            raise table.fault(
                source.columns["year"][0], np.isnan(since), "is empty", "Give every row a year."
            )
        years = tally.sources.years
        tally.by_source[source.section]["rows_outside_years"] += int(
            ((since < years[0]) | (since > years[-1])).sum()
        )
        since = since + 0.5
    else:
        since = np.nan_to_num(1970 + np.fmin.reduce(arrivals) / 365.2425)
        since = np.clip(
            since, (year := np.nan_to_num(records.year_of(np.fmin.reduce(arrivals)))), year + 0.999
        )
    covariates = {
        f"covariate_{place}": pd.Series(table.text(name)).astype("str")
        for place, name in enumerate(source.columns.get("covariates", ()))
    }
    links.add(source.section, pd.DataFrame({"id": piece.ids, "since": since, **covariates}))


def _events(piece: Piece, event: str, day: Numbers, opened: Numbers | float = np.nan) -> pd.DataFrame:
    rows = pd.DataFrame({"id": piece.ids, "kind": np.int8(EVENTS.index(event)), "day": day, "opened": opened})
    return rows[~np.isnan(day)]


def _activity(source: Source, piece: Piece, tally: Tally) -> pd.DataFrame:
    """Each row's amount, and its first year and number of years within the panel."""
    years, counts = tally.sources.years, tally.by_source[source.section]
    first, last = records.years(source, piece)
    undated = np.isnan(first)
    first, last = np.fmax(first - years[0], 0), np.fmin(last - years[0], len(years) - 1)
    length = np.where(undated, 0, last - first + 1).clip(min=0)
    counts.update(undated_rows=int(undated.sum()), rows_outside_years=int(((length == 0) & ~undated).sum()))
    name = source.column("amount") or source.column("present")
    amount = records.amounts(piece.table, name) if name else np.float32(1)
    if (
        name
        and "present" in source.columns
        and (odd := (amount != 0) & (amount != 1) & ~np.isnan(amount)).any()
    ):
        raise piece.table.fault(name, odd, "is neither yes nor no", "Write 1 or 0, or leave it empty.")
    if "amount" in source.columns:
        tally.odd[f"rows of [{source.section}] with no amount"] += int(np.isnan(amount).sum())
    first = np.where(length > 0, first, 0)
    return pd.DataFrame(
        {
            "id": piece.ids,
            "first": first.astype(np.int16),
            "length": length.astype(np.int16),
            "amount": amount,
        }
    )
