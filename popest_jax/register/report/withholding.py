"""A result's tables as they may be published."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from popest_jax.register.report.disclosure import Disclosure
from popest_jax.register.report.margins import COUNTS, Partition, cells_to_withhold

Tables = dict[str, pd.DataFrame]
# A level of a breakdown, after its covariate.
Level = tuple[str, str]

_EVERYONE: Level = ("", "")
_KEYS = ["covariate", "level", "time"]
_YEARLY = ("population", "flows", "population_breakdown", "flows_breakdown")


def publishable_tables(
    tables: Mapping[str, pd.DataFrame],
    disclosure: Disclosure,
    nested: Sequence[tuple[Sequence[Level], Sequence[Level]]] = (),
) -> Tables:
    """The tables with counts withheld and rounded, and with every figure that rests on a withheld one.

    A table that is not known here loses the figures of each row whose year, or level and year, is withheld.

    Args:
        nested: levels of one breakdown that hold the same people as some levels of another.
    """
    counts, goodness = _yearly_counts(tables), tables["goodness_of_fit"]
    groups = list(dict.fromkeys(key[:2] for key in counts.index))
    years = list(counts.index.unique("time"))
    hidden, hidden_rows = pd.DataFrame(False, counts.index, counts.columns), np.zeros(len(goodness), bool)
    if disclosure.min_cell:
        values = counts.to_numpy(float).reshape(len(groups), len(years), len(COUNTS))
        cells, hidden_rows = cells_to_withhold(
            values, years, _partitions(groups, nested), goodness, disclosure.min_cell
        )
        hidden[:] = cells.reshape(hidden.shape)
    found = dict(tables)
    for name, table in tables.items():
        if name in _YEARLY:
            found[name] = _yearly_table(table, hidden, disclosure)
        elif name != "goodness_of_fit" and len(counts):
            found[name] = _other_table(table, hidden)
        elif "caught" in table:
            found[name] = _abundance(table, goodness.assign(hidden=hidden_rows), disclosure)
    if disclosure.min_cell:  # Each of these statistics comes from a small table of counts.
        found.pop("fit_test_components", None)
    found["goodness_of_fit"] = _goodness(goodness, hidden_rows, hidden, disclosure)
    return found


def _keyed(table: pd.DataFrame) -> pd.DataFrame:
    whole = {} if "level" in table else dict(zip(_KEYS, _EVERYONE, strict=False))
    return table.assign(**whole).astype({"covariate": "str", "level": "str"}).set_index(_KEYS)


def _of_everyone(counts: pd.DataFrame) -> pd.DataFrame:
    return counts.query("covariate == ''").droplevel([0, 1])


def _yearly_counts(tables: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Every level in every year, everyone first."""
    if "population" not in tables:
        return pd.DataFrame(index=pd.MultiIndex.from_tuples([], names=_KEYS), columns=list(COUNTS))
    both = pd.concat(
        _keyed(tables[f"population{suffix}"]).join(_keyed(tables[f"flows{suffix}"]))
        for suffix in ("", "_breakdown")
        if f"population{suffix}" in tables
    )
    years = tables["population"]["time"]
    grid = [(*group, year) for group in dict.fromkeys(key[:2] for key in both.index) for year in years]
    both = both.assign(silent=both["registered"] - both["signs_of_life"])
    return both[list(COUNTS)].reindex(pd.MultiIndex.from_tuples(grid, names=_KEYS)).fillna(0)


def _partitions(
    groups: list[Level], nested: Sequence[tuple[Sequence[Level], Sequence[Level]]]
) -> list[Partition]:
    place = {group: number for number, group in enumerate(groups)}
    covariates = dict.fromkeys(covariate for covariate, _ in groups[1:])
    whole = [([_EVERYONE], [group for group in groups[1:] if group[0] == name]) for name in covariates]
    return [
        ([place[one] for one in left], [place[one] for one in right]) for left, right in (*whole, *nested)
    ]


def _yearly_table(table: pd.DataFrame, hidden: pd.DataFrame, disclosure: Disclosure) -> pd.DataFrame:
    frame = _keyed(table)
    if "level" in table and disclosure.min_cell:
        # The years in which a level has a row would tell when its few members came and went.
        levels = hidden.query("covariate != ''").drop(columns="silent")
        frame = frame.reindex(levels.index[levels.any(axis=1) | levels.index.isin(frame.index)])
    hidden, exact = hidden.loc[frame.index], frame.copy()
    for column in frame.select_dtypes("number").columns:
        count = max((name for name in COUNTS if column.startswith(name)), key=len, default="present")
        is_count = column.removeprefix(count) in ("", "_lower", "_upper") or "overcoverage" not in column
        frame[column] = disclosure.publish(frame[column], hidden[count], rounded=is_count)
    if "registered" in frame and disclosure.round_to:
        registered = frame["registered"].where(frame["registered"] > 0)
        for column in frame.filter(like="overcoverage"):
            # Exact shares would give the counts back.
            present = disclosure.publish((1 - exact[column]) * exact["registered"], frame[column].isna())
            frame[column] = (1 - present / registered).clip(lower=0)
    return frame.reset_index()[table.columns]


def _other_table(table: pd.DataFrame, hidden: pd.DataFrame) -> pd.DataFrame:
    keys = [key for key in _KEYS if key in table]
    if not {"level", "time"} & set(keys):
        return table
    gone = hidden["present"] if "level" in keys else _of_everyone(hidden)["present"]
    labels = table[keys].astype({key: "str" for key in keys if key != "time"})
    rows = labels.join(gone.groupby(keys).all(), on=keys)["present"].fillna(False).astype(bool)
    figures = table.select_dtypes("number").columns.difference(keys)
    return table.assign(**{name: table[name].mask(rows) for name in figures}) if rows.any() else table


def _abundance(table: pd.DataFrame, goodness: pd.DataFrame, disclosure: Disclosure) -> pd.DataFrame:
    """The animals caught are the recaptures and the newly marked, so an occasion goes if either are few."""
    by_state = table[table["state"] != "(all)"] if "state" in table else table
    names = "recaptures in " + by_state["state"] if "state" in table else pd.Series("recaptures", table.index)
    again = goodness.set_index(["time", "name"]).reindex(list(zip(by_state["time"], names, strict=True)))
    new = by_state["caught"] - again["observed"].fillna(0).to_numpy()
    is_few = (
        disclosure.is_small(new)
        | disclosure.is_small(by_state["caught"])
        | again["hidden"].eq(True).to_numpy()
    )
    rows = table["time"].isin(by_state["time"][is_few])
    return table.assign(
        **{
            name: disclosure.publish(table[name], rows)
            for name in table.filter(regex="caught|abundance").columns
        }
    )


def _goodness(
    table: pd.DataFrame, rows: np.ndarray, hidden: pd.DataFrame, disclosure: Disclosure
) -> pd.DataFrame:
    withheld = unexpected = pd.Series(rows, table.index)
    if len(hidden):
        # What is expected of the registers is a share of those listed, less the new arrivals.
        in_doubt = _of_everyone(hidden)[["registered", "entries"]].any(axis=1)
        unexpected = withheld | (table["time"].map(in_doubt) & (table["kind"] != "event"))
    observed = disclosure.publish(table["observed"], withheld)
    expected = disclosure.publish(table["expected"], unexpected)
    residual = (observed - expected) / np.sqrt(expected.where(expected > 0))
    return table.assign(observed=observed, expected=expected, residual=residual)


def rough_totals(quality: pd.DataFrame, published: Tables, disclosure: Disclosure) -> pd.DataFrame:
    """`data_quality`. Its totals are sums of the yearly flows, so they are rough if one is withheld."""
    counts = disclosure.publish(quality["count"])
    if disclosure.min_cell and "flows" in published and published["flows"].isna().any(axis=None):
        step = 10 * disclosure.min_cell
        rough = Disclosure(step, step * (disclosure.round_to or 1) // np.gcd(step, disclosure.round_to or 1))
        counts = counts.where(quality["treatment"] != "", rough.publish(quality["count"]))
    return quality.assign(count=counts)
