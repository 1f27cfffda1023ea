"""Plots of a register fit. Each draws one of the result's tables."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import pandas as pd

from popest_jax.results import Draw, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LINES = 10


def _years(ax: "Axes", label: str, unit: str = "Year") -> None:
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel=unit, ylabel=label)


def _band(ax: "Axes", table: pd.DataFrame, name: str, label: str, scale: float = 1.0) -> None:
    (line,) = ax.plot(table["time"], scale * table[name], marker="o", markersize=3, label=label)
    lower, upper = (scale * table[f"{name}_{end}"] for end in ("lower", "upper"))
    ax.fill_between(table["time"], lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)


def overcoverage(ax: "Axes", population: pd.DataFrame) -> None:
    _band(ax, population, "overcoverage", "Model", 100)
    ax.plot(
        population["time"], 100 * population["signs_of_life_overcoverage"], "--", label="Sign-of-life rule"
    )
    _years(ax, "Registered people who are not present (%)")
    ax.set_ylim(bottom=0)
    ax.legend()


def people(ax: "Axes", population: pd.DataFrame) -> None:
    _band(ax, population, "present", "Present")
    ax.plot(population["time"], population["signs_of_life"], "--", label="With a sign of life")
    ax.plot(population["time"], population["registered"], label="Registered")
    _years(ax, "People")
    ax.legend()


def flows(ax: "Axes", table: pd.DataFrame) -> None:
    for panel, name in zip(panels(ax, 1, 3), ("exits", "returns", "deaths"), strict=True):
        _band(panel, table, f"unrecorded_{name}", "Unrecorded")
        panel.plot(table["time"], table[f"recorded_{name}"], label="Recorded")
        _years(panel, "")
        panel.set_title(name.capitalize())
        if name == "exits":
            panel.set_ylabel("People")
            panel.legend()


def breakdown(ax: "Axes", table: pd.DataFrame) -> None:
    largest = table.groupby("level", sort=False)["registered"].sum().nlargest(_MOST_LINES).index
    for level, rows in table[table["level"].isin(largest)].groupby("level", sort=False):
        _band(ax, rows, "overcoverage", f" {level}", 100)
    _years(ax, "Registered people who are not present (%)")
    ax.legend(title=table["covariate"].iloc[0], fontsize=8)


def goodness(ax: "Axes", table: pd.DataFrame, unit: str) -> None:
    for place, (kind, rows) in enumerate(table.groupby("kind")):
        shift = 0.15 * (place - (table["kind"].nunique() - 1) / 2)
        ax.plot(
            rows["time"] + shift,
            rows["residual"],
            "o",
            markersize=3,
            alpha=0.7,
            label=f"{kind}s".capitalize(),
        )
    ax.axhspan(-2, 2, color="0.92", zorder=0)
    _years(ax, "(observed - expected) / \N{SQUARE ROOT}expected", unit)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3)


def plots_of(tables: Mapping[str, pd.DataFrame]) -> dict[str, Draw]:
    found: dict[str, Draw] = {
        "overcoverage": partial(overcoverage, population=tables["population"]),
        "population": partial(people, population=tables["population"]),
        "flows": partial(flows, table=tables["flows"]),
    }
    if "population_breakdown" in tables:
        for number, (_, rows) in enumerate(
            tables["population_breakdown"].groupby("covariate", sort=False), start=1
        ):
            found[f"breakdown_{number}"] = partial(breakdown, table=rows)
    return found | {"goodness_of_fit": partial(goodness, table=tables["goodness_of_fit"], unit="Year")}
