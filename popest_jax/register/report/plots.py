"""Plots of a register fit. Each draws one of the result's tables."""

import textwrap
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from popest_jax.results import Draw, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LINES, _MOST_NAMES = 10, 50


def _years(ax: "Axes", label: str, unit: str = "Year") -> None:
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel=unit, ylabel=label)


def _band(ax: "Axes", table: pd.DataFrame, name: str, label: str, scale: float = 1.0) -> None:
    (line,) = ax.plot(table["time"], scale * table[name], marker="o", markersize=3, label=label)
    lower, upper = (scale * table[f"{name}_{end}"] for end in ("lower", "upper"))
    ax.fill_between(table["time"], lower, upper, color=line.get_color(), alpha=0.2, linewidth=0)


def overcoverage(ax: "Axes", population: pd.DataFrame) -> None:
    """Yearly overcoverage, with its interval, beside the sign-of-life rule."""
    _band(ax, population, "overcoverage", "Model", 100)
    ax.plot(
        population["time"], 100 * population["signs_of_life_overcoverage"], "--", label="Sign-of-life rule"
    )
    _years(ax, "Registered people who are not present (%)")
    ax.set_ylim(bottom=0)
    ax.legend()


def people(ax: "Axes", population: pd.DataFrame) -> None:
    """The numbers registered and present in each year."""
    _band(ax, population, "present", "Present")
    ax.plot(population["time"], population["signs_of_life"], "--", label="With a sign of life")
    ax.plot(population["time"], population["registered"], label="Registered")
    _years(ax, "People")
    ax.legend()


def flows(ax: "Axes", table: pd.DataFrame) -> None:
    """The yearly exits, returns and deaths, recorded and not."""
    for panel, name in zip(panels(ax, 1, 3), ("exits", "returns", "deaths"), strict=True):
        _band(panel, table, f"unrecorded_{name}", "Unrecorded")
        panel.plot(table["time"], table[f"recorded_{name}"], label="Recorded")
        _years(panel, "")
        panel.set_title(name.capitalize())
        if name == "exits":
            panel.set_ylabel("People")
            panel.legend()


def models(ax: "Axes", yearly: pd.DataFrame, tried: pd.DataFrame, population: pd.DataFrame) -> None:
    """Each model tried: through the years, and by name in the last year."""
    over_time, by_name = panels(ax, 1, 2)
    _band(over_time, population, "overcoverage", "Chosen, with its interval", 100)
    shades = 0.25 + 0.75 * (2 * tried["weight"]).clip(upper=1).mask(tried.index == 0, 1)
    for (_, rows), shade in zip(yearly.groupby("model", sort=False), shades, strict=False):
        over_time.plot(
            rows["time"], 100 * rows["overcoverage"], color="0.2", alpha=shade, linewidth=0.6, zorder=1
        )
    over_time.plot([], color="0.2", linewidth=0.6, label="Others tried")
    _years(over_time, "Registered people who are not present (%)")
    over_time.legend(fontsize=8)
    last, year = population.iloc[-1], population["time"].iloc[-1]
    by_name.axvspan(
        100 * last["overcoverage_lower"], 100 * last["overcoverage_upper"], alpha=0.2, linewidth=0
    )
    by_name.scatter(
        100 * yearly.loc[yearly["time"] == year, "overcoverage"], tried.index, s=12, color="0.2", alpha=shades
    )
    names = ["chosen", *(textwrap.shorten(name, 45, placeholder="...") for name in tried["model"][1:])]
    by_name.set_yticks(tried.index, names, fontsize=min(8, 170 / len(names)))
    by_name.set(xlabel=f"In {year} (%), best fit first", ylim=(len(names) - 0.5, -0.5))
    by_name.yaxis.tick_right()


def sorted_levels(ax: "Axes", table: pd.DataFrame) -> None:
    """Every level in the last year, from low to high."""
    year = table["time"].max()
    rows = table[table["time"] == year].dropna(subset="overcoverage").sort_values("overcoverage")
    places, is_named = np.arange(1, len(rows) + 1), len(rows) <= _MOST_NAMES
    ax.vlines(
        places, 100 * rows["overcoverage_lower"], 100 * rows["overcoverage_upper"], alpha=0.35, linewidth=1
    )
    ax.plot(places, 100 * rows["overcoverage"], "o", markersize=3 if is_named else 1.5)
    if is_named:
        ax.set_xticks(places, [name.replace("$", r"\$") for name in rows["level"]], rotation=90, fontsize=7)
    ax.set(
        xlabel=f"{table['covariate'].iloc[0]}: {len(rows):,} levels, sorted",
        ylabel=f"Not present in {year} (%)",
    )
    ax.set_ylim(bottom=0)


def breakdown(ax: "Axes", table: pd.DataFrame) -> None:
    """Overcoverage by the levels of one covariate."""
    if table["level"].nunique() > _MOST_LINES:
        return sorted_levels(ax, table)
    for level, rows in table.groupby("level", sort=False):
        _band(ax, rows, "overcoverage", f" {level}", 100)
    _years(ax, "Registered people who are not present (%)")
    ax.legend(title=table["covariate"].iloc[0], fontsize=8)


def goodness(ax: "Axes", table: pd.DataFrame, unit: str) -> None:
    """The residuals of the goodness of fit."""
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
    """The plots that these tables allow, by name."""
    found: dict[str, Draw] = {
        "overcoverage": partial(overcoverage, population=tables["population"]),
        "population": partial(people, population=tables["population"]),
        "flows": partial(flows, table=tables["flows"]),
    }
    if "models_tried" in tables:
        found["models"] = partial(
            models,
            yearly=tables["overcoverage_by_model_tried"],
            tried=tables["models_tried"],
            population=tables["population"],
        )
    if "population_breakdown" in tables:
        for number, (_, rows) in enumerate(
            tables["population_breakdown"].groupby("covariate", sort=False), start=1
        ):
            found[f"breakdown_{number}"] = partial(breakdown, table=rows)
    return found | {"goodness_of_fit": partial(goodness, table=tables["goodness_of_fit"], unit="Year")}
