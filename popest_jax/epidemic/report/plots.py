"""Plots of one fit."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.report.findings import Estimation
from popest_jax.results import Draw, Estimate, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 9


def drawings(
    tables: Mapping[str, pd.DataFrame], series: Series, found: Estimation, level: float
) -> dict[str, Draw]:
    """The plots that these tables allow. The first is the default."""
    step = series.step / series.scale
    fit = partial(
        draw_fit,
        fitted=tables["fitted"],
        forecast=None,
        nowcast=tables.get("nowcast"),
        step=step,
        level=level,
    )
    made: dict[str, Draw] = (
        {"forecast": partial(fit, forecast=tables["forecast"])} if "forecast" in tables else {}
    )
    made |= {
        "fit": fit,
        "reproduction": partial(draw_reproduction, table=tables["reproduction"], level=level),
    }
    if "nowcast" in tables:
        recent = tables["fitted"].tail(len(tables["nowcast"]) + 14)
        made["nowcast"] = partial(draw_nowcast, fitted=recent, nowcast=tables["nowcast"], level=level)
    if "streams" in tables:
        made["streams"] = partial(draw_streams, table=tables["streams"], level=level)
    if draws := {name: values for name, values in found.posterior.items() if name in found.estimates}:
        made["posterior"] = partial(draw_posterior, draws=draws, estimates=found.estimates)
    return made


def _band(
    ax: "Axes",
    times: Any,
    table: pd.DataFrame,
    label: str,
    color: str = "C0",
    alpha: float = 0.22,
    prefix: str = "",
) -> None:
    lower, upper = table[f"{prefix}lower"], table[f"{prefix}upper"]
    ax.fill_between(times, lower, upper, color=color, alpha=alpha, lw=0, label=label)


def draw_fit(
    ax: "Axes",
    fitted: pd.DataFrame,
    forecast: pd.DataFrame | None,
    nowcast: pd.DataFrame | None,
    step: float,
    level: float,
) -> None:
    """Counts over longer or shorter intervals than usual are scaled to the usual one."""
    clock, share = str(fitted.columns[1]), f"{100 * level:g}%"
    lengths: Any = fitted[clock] - fitted["start"]
    scale = step / (lengths / pd.Timedelta(days=1) if clock == "date" else lengths)
    times, shown = fitted[clock] - lengths * (1 - scale) / 2, fitted.iloc[:, 2:].mul(scale, axis=0)
    _band(ax, times, shown, f"{share} of counts", alpha=0.13, prefix="predicted_")
    _band(ax, times, shown, f"{share} for the curve", alpha=0.35)
    ax.plot(times, shown["estimate"], color="C0", label="Fitted curve")
    ax.plot(times, shown["cases"], "o", color="0.15", markersize=3, label="Reported")
    if nowcast is not None:
        _band(ax, nowcast[clock], nowcast, f"{share} nowcast", color="C2")
        ax.plot(nowcast[clock], nowcast["estimate"], color="C2", label="Nowcast")
    if forecast is not None:
        _band(ax, forecast[clock], forecast, f"{share} forecast", color="C1")
        marker = "." * (len(forecast) < 4)
        ax.plot(forecast[clock], forecast["estimate"], color="C1", marker=marker, label="Forecast")
    unit = "day" if step == 1 else f"{step:.3g} days"
    ax.set(
        xlabel=clock.capitalize(),
        ylabel=f"Cases per {unit}" if clock == "date" else "Cases per interval",
    )
    ax.set_ylim(bottom=0)
    if forecast is not None:  # The far end of a forecast's band must not flatten the counts.
        highest = np.nanmax([*shown["cases"], *shown["estimate"], *forecast["estimate"]])
        ax.set_ylim(top=min(ax.get_ylim()[1], 2 * highest + 5))
    ax.legend()


def draw_nowcast(ax: "Axes", fitted: pd.DataFrame, nowcast: pd.DataFrame, level: float) -> None:
    """The latest counts, under what they will come to."""
    clock = str(nowcast.columns[0])
    ax.bar(
        fitted[clock],
        fitted["cases"],
        0.8 * (fitted[clock] - fitted["start"]),
        color="0.7",
        label="Reported so far",
    )
    _band(ax, nowcast[clock], nowcast, f"{100 * level:g}% interval", color="C2")
    ax.plot(nowcast[clock], nowcast["estimate"], ".-", color="C2", label="Once all are reported")
    ax.set(xlabel=clock.capitalize(), ylabel="Cases")
    ax.legend()


def draw_streams(ax: "Axes", table: pd.DataFrame, level: float) -> None:
    """A panel for each further stream, with its forecast."""
    clock, streams = str(table.columns[1]), table.groupby("stream", sort=False)
    for panel, (name, rows) in zip(panels(ax, len(streams), sharex=True), streams, strict=True):
        _band(panel, rows[clock], rows, f"{100 * level:g}% of counts, and the forecast")
        panel.plot(rows[clock], rows["estimate"], color="C0")
        panel.plot(rows[clock], rows["count"], "o", color="0.15", markersize=3, label="Reported")
        panel.set(ylabel=str(name), ylim=(0, None))
        panel.legend()


def draw_backtest(ax: "Axes", fitted: pd.DataFrame, bands: pd.DataFrame, level: float) -> None:
    """Each earlier forecast over the counts that followed it."""
    clock = str(bands.columns[1])
    recent = fitted[fitted[clock] >= bands["origin"].min() - 2 * (bands[clock] - bands["origin"]).max()]
    for index, (_, rows) in enumerate(bands.groupby("origin")):
        hidden, color = "_" * bool(index), f"C{index % 2}"
        _band(ax, rows[clock], rows, f"{hidden}{100 * level:g}% forecasts", color=color, alpha=0.15)
        ax.plot(
            rows[clock],
            rows["estimate"],
            color=color,
            marker="." * (len(rows) < 4),
            label=f"{hidden}Forecasts",
        )
    ax.plot(recent[clock], recent["cases"], "o", color="0.15", markersize=3, label="Reported")
    top = min(bands["upper"].max(), 2 * max(recent["cases"].max(), bands["estimate"].max()))
    ax.set(xlabel=clock.capitalize(), ylabel="Cases", ylim=(0, 1.05 * max(top, recent["cases"].max(), 1)))
    ax.legend()


def draw_reproduction(ax: "Axes", table: pd.DataFrame, level: float) -> None:
    """R over time."""
    clock = str(table.columns[0])
    _band(ax, table[clock], table, f"{100 * level:g}% interval")
    ax.plot(table[clock], table["estimate"], color="C0", label="Estimate")
    ax.axhline(1, color="0.4", linestyle=":")
    ax.set(xlabel=clock.capitalize(), ylabel="Effective reproduction number")
    ax.set_ylim(bottom=0)
    ax.legend()


def draw_posterior(ax: "Axes", draws: Mapping[str, np.ndarray], estimates: Mapping[str, Estimate]) -> None:
    """A histogram of each free quantity, with its median and interval."""
    from matplotlib.ticker import LogLocator, NullFormatter

    names = [name for name, values in draws.items() if np.ptp(values) > 0][:_MOST_PANELS]
    columns = min(len(names), 3)
    grid = panels(ax, -(-len(names) // columns), columns)
    for panel, name in zip(grid, names, strict=False):
        low, high = np.quantile(draws[name], [0.002, 0.998])
        wide = high > 20 * low > 0 and bool(np.median(draws[name]) < high / 4)
        panel.hist(
            draws[name].ravel(),
            (np.geomspace if wide else np.linspace)(low, high * (1 + 1e-9), 40).tolist(),
            color="C0",
            alpha=0.6,
        )
        for value, style in zip(
            (estimates[name].estimate, estimates[name].lower, estimates[name].upper), "-::", strict=True
        ):
            panel.axvline(value or 0.0, color="0.15", linestyle=style, linewidth=1)
        panel.set(xlabel=name, yticks=[], xscale="log" if wide else "linear")
        if wide:
            panel.xaxis.set(
                major_locator=LogLocator(numticks=4), major_formatter="{x:g}", minor_formatter=NullFormatter()
            )
        else:
            panel.locator_params("x", nbins=4)
        panel.spines["left"].set_visible(False)
    for panel in grid[len(names) :]:
        panel.remove()
