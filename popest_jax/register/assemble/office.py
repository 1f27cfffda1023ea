"""Write a simulated panel as the files that an office would hold, so that `assemble` gives it back."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from popest_jax import files
from popest_jax.options import SEED
from popest_jax.register.data.spec import Spec
from popest_jax.tables import table_writer

# The registers take these layouts in turn.
_LAYOUTS: tuple[dict[str, str], ...] = (
    {"file": "{}", "year": "year", "amount": "amount"},
    {"file": "{}.csv", "year": "year"},
    {"file": "{}.csv", "start": "start_date", "end": "end_date"},
    {"file": "{}.csv", "date": "date"},
)
_DATES = {"emigration": "departure", "struck_off": "struck_off", "death": "death"}
# This share of each register's rows is repeated under an id that the population lacks.
_STRANGERS = 0.001


def write_office_files(
    panel: pd.DataFrame | Iterable[pd.DataFrame],
    spec: Spec,
    folder: files.PathLike,
    *,
    seed: int = SEED,
    overwrite: bool = False,
) -> Path:
    """Write a population file with a row for each stay, a file for each register, and their sources.

    Args:
        panel: person-years in order of person and year, whole or in batches of whole people. A covariate
            keeps the value that it has when a stay begins.
        spec: names the panel's columns.
        seed: for the days, the amounts, and a few records that will not link.

    Returns:
        The path of `sources.toml`.
    """
    import tomli_w

    folder, rng, years = Path(folder).expanduser(), np.random.default_rng([seed, 15]), set()
    files.check_folder(folder, ["sources.toml", "population.csv"], overwrite=overwrite)
    writers: dict[str, Callable[[pd.DataFrame], None]] = {}
    covariates: list[str] = []
    with ExitStack() as stack:
        for batch in [panel] if isinstance(panel, pd.DataFrame) else panel:
            covariates = [name for name in batch.columns if name not in _roles(spec)]
            ids = batch[spec.id or "id"].astype("str").str.zfill(9)
            batch = batch.assign(person_id=ids, year=batch[spec.time or "year"].astype(int))
            years.update(batch["year"].unique().tolist())
            for name, rows in [
                ("population.csv", _stays(batch, spec, covariates, rng)),
                *_records(batch, spec, rng),
            ]:
                if name not in writers:
                    writers[name] = stack.enter_context(table_writer(folder / name, overwrite=overwrite))
                writers[name](rows)
    sources = {"years": [min(years), max(years)], "id": "person_id", **_sections(spec, covariates)}
    files.write_text(folder / "sources.toml", tomli_w.dumps(sources), overwrite=overwrite)
    return folder / "sources.toml"


def _roles(spec: Spec) -> set[str | None]:
    clocks = (spec.id or "id", spec.time or "year", spec.birth_time, spec.entry_time)
    return {*clocks, *spec.registers, *spec.events.values(), spec.known_presence}


def _sections(spec: Spec, covariates: list[str]) -> dict[str, Any]:
    events = (
        ["birth"] * bool(spec.birth_time)
        + ["arrival"]
        + [_DATES[key] for key in _DATES if key in spec.events]
    )
    sections: dict[str, Any] = {
        "population": {
            "file": "population.csv",
            **{key: f"{key}_date" for key in events},
            "covariates": covariates,
        },
        "registers": {
            name: {key: value.format(name) for key, value in _LAYOUTS[place % len(_LAYOUTS)].items()}
            | ({"false_positives": True} if name in spec.false_positives else {})
            for place, name in enumerate(spec.registers)
        },
    }
    survey = {"known_presence": {"file": "survey.csv", "year": "year", "present": "found"}}
    return sections | (survey if spec.known_presence else {})


def _day_in(years: pd.Series, rng: np.random.Generator, days: tuple[int, int] = (1, 363)) -> np.ndarray:
    """A day in each year, as text, or "" where there is no year."""
    first = (years.fillna(1970).to_numpy(np.int64) - 1970).astype("datetime64[Y]").astype("datetime64[D]")
    codes, distinct = pd.factorize(first + rng.integers(*days, size=len(years)).astype("timedelta64[D]"))
    return np.append(distinct.astype(str), "").astype(object)[np.where(years.isna(), -1, codes)]


def _stays(panel: pd.DataFrame, spec: Spec, covariates: list[str], rng: np.random.Generator) -> pd.DataFrame:
    is_first = panel["person_id"] != panel["person_id"].shift()
    returns = panel[spec.events["reimmigration"]] == 1 if "reimmigration" in spec.events else is_first & False
    opens = is_first | returns
    stay, rows = opens.cumsum(), panel[opens]
    arrival = rows[spec.entry_time].where(~returns[opens], rows["year"]) if spec.entry_time else rows["year"]
    found = {"person_id": rows["person_id"], "arrival_date": _day_in(arrival, rng, (1, 180))}
    if spec.birth_time:
        days = _day_in(panel.loc[is_first, spec.birth_time], rng)
        found["birth_date"] = days[is_first[opens].cumsum() - 1]
    for event, key in _DATES.items():
        if event in spec.events:
            year = panel["year"].where(panel[spec.events[event]] == 1).groupby(stay).min()
            found[f"{key}_date"] = _day_in(year, rng, (300, 363) if event == "death" else (181, 300))
    return pd.DataFrame(found | {name: rows[name] for name in covariates})


def _records(panel: pd.DataFrame, spec: Spec, rng: np.random.Generator) -> Iterator[tuple[str, pd.DataFrame]]:
    for place, name in enumerate(spec.registers):
        layout, rows = _LAYOUTS[place % len(_LAYOUTS)], panel.loc[panel[name] == 1, ["person_id", "year"]]
        strangers = rows[rng.random(len(rows)) < _STRANGERS]
        rows = pd.concat([rows, strangers.assign(person_id="X" + strangers["person_id"])], ignore_index=True)
        if "amount" in layout:
            rows["amount"] = rng.lognormal(10, 1, len(rows)).round(2) + 1
            yield from ((f"{name}/{name}_{year}.parquet", part) for year, part in rows.groupby("year"))
            continue
        if "start" in layout:
            opens = (rows["person_id"] != rows["person_id"].shift()) | (rows["year"].diff() != 1)
            end = rows["year"].groupby(opens.cumsum()).max()
            rows = rows[opens].assign(start_date=_day_in(rows["year"][opens], rng, (1, 180)))
            rows = rows.assign(end_date=_day_in(end, rng, (181, 363))).drop(columns="year")
        elif "date" in layout:
            rows = rows.assign(date=_day_in(rows["year"], rng)).drop(columns="year")
        yield f"{name}.csv", rows
    if survey := spec.known_presence:
        rows = panel[panel[survey].notna()]
        yield "survey.csv", rows[["person_id", "year"]].assign(found=rows[survey].astype(int))
