"""Plots of one fit."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from popest_jax.results import Estimate, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PANELS = 9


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
    ax: "Axes", fitted: pd.DataFrame, forecast: pd.DataFrame | None, step: float, level: float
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
    ax.legend()


def draw_reproduction(ax: "Axes", table: pd.DataFrame, level: float) -> None:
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
        wide = high > 20 * low > 0 and name not in ("cv", "nu")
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
