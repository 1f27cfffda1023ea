"""Build the panel: read and link the sources, then write the person-years, a block of people at a time."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax import files
from popest_jax.errors import InputError
from popest_jax.options import check_flag
from popest_jax.progress import progress
from popest_jax.register.assemble.linking import Links, open_links
from popest_jax.register.assemble.residence import Yearly, follow, yearly_events
from popest_jax.register.assemble.sources import Sources, read_sources
from popest_jax.register.assemble.staging import OWN_EVENTS, stage
from popest_jax.register.assemble.summary import Assembly, Tally
from popest_jax.register.data.steps import spans
from popest_jax.tables import table_writer, write_table

OUTPUTS = ("panel.parquet", "spec.toml", "linkage.csv", "years.csv", "unlinked.csv")
# A block of people has about this many person-years, and this many records in its largest source.
BLOCK_ROWS = 2**22


def assemble(
    sources: files.PathLike | Mapping[str, Any], out: files.PathLike, *, overwrite: bool = False
) -> Assembly:
    """Build a panel of person-years, and a spec for it, from an office's own files.

    The files may be larger than memory. A person is listed in a year if they are listed on its 31 December.

    Args:
        sources: the path of a TOML file that names the files and their columns, or a dict with the same keys.
        out: the folder for `panel.parquet`, `spec.toml`, `linkage.csv`, `years.csv` and `unlinked.csv`. The
            first and the last are about single people, so only their owner may read them.
        overwrite: replace files there that this product did not write, or that have changed since.

    Returns:
        The panel's path, its spec, and an account of what did not link.
    """
    given = read_sources(sources)
    overwrite = check_flag("--overwrite", overwrite)
    folder = Path(out).expanduser()
    inputs = [sources, *(path for source in given.every for path in source.paths)]
    files.check_folder(folder, OUTPUTS, overwrite=overwrite, inputs=inputs)
    tally = Tally(given)
    with open_links(folder, given.match_ids) as links:
        people = stage(given, links, tally)
        rows = max(people * len(given.years), *(counts["rows"] for counts in tally.by_source.values()))
        size = max(BLOCK_ROWS * people // rows, 1)
        with (
            table_writer(folder / "panel.parquet", overwrite=overwrite, private=True) as append,
            progress("People", people) as advance,
        ):
            for first in range(0, people, size):
                block = range(first, min(first + size, people))
                append(_person_years(given, links, block, tally))
                advance(len(block))
            tally.check()
        with table_writer(folder / "unlinked.csv", overwrite=overwrite, private=True) as append:
            append(pd.DataFrame({"source": [""], "id": [""], "rows": [0]})[:0])
            for ids in links.unlinked(source.section for source in given.every[1:]):
                append(ids)
    assembly = tally.assembly(folder / "panel.parquet")
    files.write_text(folder / "spec.toml", assembly.spec.to_toml(), overwrite=overwrite)
    for name, table in {"linkage": assembly.linkage, "years": assembly.years}.items():
        write_table(table, folder / f"{name}.csv", overwrite=overwrite)
    return assembly


def _person_years(sources: Sources, links: Links, people: range, tally: Tally) -> pd.DataFrame:
    years, shape = sources.years, (len(people), len(sources.years))
    ids, stays = links.block(None, people)["id"], links.block("population", people)
    dated = [
        name
        for name in (OWN_EVENTS, *(source.section for source in sources.events.values()))
        if name in links
    ]
    none = pd.DataFrame({"person": [0], "kind": [0], "day": [0.0], "opened": [0.0]})[:0]
    residence = follow(pd.concat([none, *(links.block(name, people) for name in dated)]), len(people), years)
    stays = stays.sort_values(list(stays.columns), ignore_index=True).drop_duplicates(ignore_index=True)
    _refuse_twins(stays, ids, sources)
    on_list = _on_snapshots(stays, shape, years) if tally.is_snapshots else residence.listed
    has_row, events = yearly_events(residence, on_list)
    listed, (person, time) = on_list & ~residence.dead, np.nonzero(has_row)

    first, in_panel = listed.argmax(axis=1), listed.any(axis=1)
    since = residence.since[np.arange(len(people)), first]
    if tally.is_snapshots and not sources.records("arrival"):
        since = np.full(len(people), np.nan)
    in_stock = listed[:, 0] & (since != years[0])
    entry = np.where(in_stock, np.nan_to_num(since, nan=years[0] - 1), years[0] + first)
    columns: dict[str, Any] = {"id": ids.array[person], "year": (years[0] + time).astype(np.int16)}
    if sources.records("birth"):
        columns["birth_year"] = pd.array(residence.birth_year, "Int16")[person]
        tally.people["no birth"] += int(np.isnan(residence.birth_year[in_panel]).sum())
    if sources.records("arrival"):
        columns["entry_year"] = entry.astype(np.int16)[person]
        tally.people["no entry"] += int(np.isnan(since[in_stock]).sum())
    in_force = _row_in_force(stays, person, years[0] + time)
    for place, name in enumerate(sources.covariates):
        columns[name] = stays[f"covariate_{place}"].array[in_force]

    tally.by_year["listed"] += listed.sum(axis=0)
    flags = {name: happened for name, happened in events.items() if _is_recorded(name, sources, tally)}
    for name, happened in flags.items():
        tally.by_year[name] += happened.sum(axis=0)
    for name, source in sources.registers.items():
        # Rounded, so that a payment and its reversal leave nothing.
        active = flags[name] = (
            _yearly_sums(links.block(source.section, people), shape).round(6) > source.above
        )
        tally.by_year[name] += (active & listed).sum(axis=0)
        tally.by_source[source.section]["years_while_unlisted"] += int((active & ~listed).sum())
    columns |= {name: flag[has_row].view(np.int8) for name, flag in flags.items()}
    if sources.known_presence:
        # Someone who was found on any visit of a year was present.
        known = _yearly_sums(links.block("known_presence", people), shape).clip(max=1)
        tally.by_source["known_presence"]["years_while_unlisted"] += int((~np.isnan(known) & ~listed).sum())
        columns["known_present"] = pd.array(np.where(listed, known, np.nan)[has_row], "Int8")

    tally.odd.update(residence.odd)
    totals = {"rows": has_row, "in the panel": in_panel, "never listed": ~in_panel, "in the stock": in_stock}
    tally.people.update({name: int(mask.sum()) for name, mask in totals.items()})
    return pd.DataFrame(columns, copy=False)


def _is_recorded(event: str, sources: Sources, tally: Tally) -> bool:
    if event in ("died", "removed"):
        return sources.records("death" if event == "died" else "struck_off")
    leaves = tally.is_snapshots or sources.records("departure")
    return leaves or (event == "returned" and sources.records("struck_off"))


def _refuse_twins(stays: pd.DataFrame, ids: pd.Series, sources: Sources) -> None:
    if (twins := stays.duplicated(["person", "since"])).any():
        raise InputError(
            f"[population] The id {ids[stays['person'][twins].iloc[0]]!r} has rows that start together but "
            f"differ in {' or '.join(sources.covariates)}. If each row is a yearly snapshot, name its column "
            'with year = "..."; otherwise correct the rows, or pick among them with where.'
        )


def _on_snapshots(stays: pd.DataFrame, shape: tuple[int, int], years: range) -> Yearly:
    time, found = stays["since"].to_numpy().astype(int) - years[0], np.zeros(shape, bool)
    inside = (time >= 0) & (time < len(years))
    found[stays["person"].to_numpy()[inside], time[inside]] = True
    return found


def _row_in_force(stays: pd.DataFrame, person: np.ndarray, year: np.ndarray) -> np.ndarray:
    """Each person's latest row that starts by the end of the year, or else their first."""
    keys = stays["person"].to_numpy() * 1e4 + stays["since"].to_numpy()
    return np.maximum(np.searchsorted(keys, person * 1e4 + year + 1) - 1, np.searchsorted(keys, person * 1e4))


def _yearly_sums(records: pd.DataFrame, shape: tuple[int, int]) -> Float[np.ndarray, "person year"]:
    """The amounts of each person and year, added up, and NaN where there is none."""
    person, first, length, amount = (
        records[name].to_numpy() for name in ("person", "first", "length", "amount")
    )
    length, size = np.where(np.isnan(amount), 0, length).astype(np.int64), shape[0] * shape[1]
    cells = spans(person.astype(np.int64) * shape[1] + first, length)
    sums = np.bincount(cells, np.repeat(amount, length), size)
    return np.where(np.bincount(cells, minlength=size) > 0, sums, np.nan).reshape(shape)
