"""Plots of a register, CJS or multistate fit. Each draws one of the result's tables."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from popest_jax.results import Draw, Estimate, panels
from popest_jax.results.plotting import draw_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LINES = 10
_MOST_INTERVALS = 40


def _years(ax: "Axes", label: str, unit: str = "Year") -> None:
    ax.xaxis.get_major_locator().set_params(integer=True)  # pyright: ignore[reportCallIssue]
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


def probabilities(ax: "Axes", table: pd.DataFrame) -> None:
    rows = table.head(_MOST_INTERVALS).itertuples(index=False)
    estimates = {
        f"{name} ({profile})" if profile else name: Estimate(*figures) for name, profile, *figures in rows
    }
    draw_intervals(ax, estimates, "Probability")
    ax.set_xlim(0, 1)


def plots_of(tables: Mapping[str, pd.DataFrame], estimates: Mapping[str, Estimate]) -> dict[str, Draw]:
    found: dict[str, Draw] = {}
    if "population" in tables:
        found["overcoverage"] = partial(overcoverage, population=tables["population"])
        found["population"] = partial(people, population=tables["population"])
        found["flows"] = partial(flows, table=tables["flows"])
        groups = (
            tables["population_breakdown"].groupby("covariate", sort=False)
            if "population_breakdown" in tables
            else ()
        )
        for number, (_, rows) in enumerate(groups, start=1):
            found[f"breakdown_{number}"] = partial(breakdown, table=rows)
    elif len(tables["probabilities"]):
        found["probabilities"] = partial(probabilities, table=tables["probabilities"])
    if "population" not in tables and estimates:
        known = {
            name: value
            for name, value in estimates.items()
            if value.lower is not None and np.isfinite(value.lower)
        }
        found["coefficients"] = partial(
            draw_intervals, estimates=known or dict(estimates), label="Logit scale"
        )
    unit = "Year" if "population" in tables else "Occasion"
    return found | {"goodness_of_fit": partial(goodness, table=tables["goodness_of_fit"], unit=unit)}
