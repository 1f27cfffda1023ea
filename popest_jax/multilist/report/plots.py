"""The plots of a multi-list result."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.inference.wald import normal_quantile
from popest_jax.multilist.data.patterns import REST, Fitted, members
from popest_jax.multilist.fitting.search.diagnostics import ABOUT_AS_WELL
from popest_jax.multilist.fitting.search.profile import Profile
from popest_jax.results import Estimate, panels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Values = Float[np.ndarray, " item"]

_MOST_PATTERNS = 32
_MOST_LABELS = 60
_WIDEST_DIFFERENCE = 12
_SIZE_LABEL = "Population size N"
_ABOVE = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}


def _whole_numbers(ax: "Axes", axis: str, values: Values) -> None:
    """Sizes with separators, and on a log scale when they span too much for a linear one."""
    from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

    values = values[np.isfinite(values)]
    if values.max() > 12 * values.min():
        ax.set(**{f"{axis}scale": "log"})
        steps = (1, 2, 5) if values.max() < 300 * values.min() else (1,)
        getattr(ax, f"{axis}axis").set(major_locator=LogLocator(subs=steps), minor_formatter=NullFormatter())
    else:
        getattr(ax, f"{axis}axis").set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    getattr(ax, f"{axis}axis").set_major_formatter("{x:,.10g}")


def overlaps(ax: "Axes", cells: Fitted) -> None:
    """An UpSet plot of the commonest patterns, with the counts that the model expects."""
    lists, patterns, observed, expected = cells
    order = np.lexsort((-expected, -observed.round()))[:_MOST_PATTERNS]
    order = order[(np.maximum(observed, expected)[order] >= 0.5) & (patterns[order] != REST)]
    on, places = members(patterns[order], len(lists)), np.arange(len(order))
    bars, dots = panels(ax, 2, heights=[3, np.clip(0.27 * len(lists), 0.8, 3)], sharex=True)
    bars.bar(places, observed[order], color="C0", alpha=0.75, label="Observed")
    bars.plot(places, expected[order], "D", color="C1", markersize=4, label="Expected")
    if observed.max() > 50 * max(observed[order].min(), 1):
        bars.set_yscale("symlog", linthresh=1, linscale=0.4)
    bars.yaxis.set_major_formatter("{x:,.10g}")
    bars.set_ylabel("People")
    bars.tick_params(bottom=False, labelbottom=False)
    bars.legend()
    columns, rows = np.indices(on.shape)
    dots.scatter(columns, rows, s=min(36, 280 / len(lists)), c=np.where(on, "0.15", "0.88").ravel(), zorder=2)
    first, last = on.argmax(axis=1), len(lists) - 1 - on[:, ::-1].argmax(axis=1)
    dots.vlines(places, first, last, color="0.15", zorder=3)
    dots.set_yticks(range(len(lists)), lists, fontsize=min(10, 130 / len(lists)))
    dots.set(ylim=(len(lists) - 0.5, -0.5), xticks=[])
    dots.spines[["left", "bottom"]].set_visible(False)
    dots.tick_params(left=False)
    if hidden := np.count_nonzero(np.delete(observed, order) >= 0.5):
        dots.set_xlabel(f"The {len(order)} commonest patterns; {hidden:,} more are not shown")


def profile(ax: "Axes", curve: Profile, level: float) -> None:
    """The profile log-likelihood of N, with its limits."""
    from scipy.interpolate import PchipInterpolator

    cut, sizes, drops = -(normal_quantile(level) ** 2) / 2, curve.points, curve.drops
    keep = (drops > 6 * cut) & np.append(True, np.diff(sizes) > 0)
    sizes, drops = sizes[keep], drops[keep]
    if len(sizes) > 1:
        # The signed root of the deviance is nearly straight, so few points draw a true curve.
        roots = np.sign(sizes - sizes[drops.argmax()]) * np.sqrt(-drops)
        grid = np.geomspace(sizes[0], sizes[-1], 300)
        ax.plot(grid, -(PchipInterpolator(np.log(sizes), roots)(np.log(grid)) ** 2))
    ax.axhline(cut, color="0.5", linestyle=":", label=f"{100 * level:g}% cut")
    finite = [limit for limit in curve[:2] if np.isfinite(limit)]
    ax.vlines(finite, 2.2 * cut, cut, color="C1", label="Profile limits")
    ax.set(xlabel=_SIZE_LABEL, ylabel="Log-likelihood, relative to its peak", ylim=(2.2 * cut, -0.1 * cut))
    _whole_numbers(ax, "x", sizes)
    ax.legend(loc="upper right")


def models(ax: "Axes", table: pd.DataFrame, chosen: float) -> None:
    """N under each competing model, against how much worse it fits."""
    table, criterion = table[table["difference"] <= _WIDEST_DIFFERENCE], "AIC" if "aic" in table else "BIC"
    is_close = (table["difference"] <= ABOUT_AS_WELL).to_numpy()
    size = 24 if len(table) < 200 else 7
    for rows, colour, label in ((is_close, "C0", "Fits about as well"), (~is_close, "0.7", "Fits worse")):
        if rows.any():
            ax.scatter(table["N"][rows], table["difference"][rows], size, colour, linewidths=0, label=label)
    ax.plot(chosen, 0, "*", color="C1", markersize=14, label="Chosen")
    ax.set(xlabel=_SIZE_LABEL, ylabel=f"{criterion} above the chosen model's")
    _whole_numbers(ax, "x", table["N"].to_numpy())
    ax.legend(ncols=3, **_ABOVE)


def spread(ax: "Axes", sizes: Values, size: Estimate, what: str) -> None:
    """The bootstrap's replicates, or the posterior's draws."""
    finite = sizes[np.isfinite(sizes)]
    marks = np.array([size.estimate, size.lower, size.upper], float)
    marks = marks[np.isfinite(marks)]
    ends = np.append(np.quantile(finite, [0.002, 0.995]) if len(finite) else [], marks)
    low, high = ends.min() * 0.99, ends.max() * 1.01
    bins = (np.geomspace if high > 12 * low else np.linspace)(low, high, 50)
    ax.hist(finite, bins.tolist(), color="C0", alpha=0.75)
    ax.axvline(marks[0], color="C1", label="Estimate")
    for number, limit in enumerate(marks[1:]):
        ax.axvline(limit, color="C1", linestyle="--", label=None if number else "Limits")
    beyond = int(np.count_nonzero((sizes < low) | (sizes > high)))
    ax.set(xlabel=_SIZE_LABEL + f" ({beyond:,} of {sizes.size:,} lie outside)" * (beyond > 0), ylabel=what)
    _whole_numbers(ax, "x", np.array([low, high]))
    ax.legend()


def sensitivity(ax: "Axes", table: pd.DataFrame) -> None:
    """N if the odds ratio of all the lists together were not the model's."""
    ratios = table["odds_ratio"].to_numpy()
    ax.plot(ratios, table["N"], "o-", label="Estimate")
    if np.isfinite(table["upper"]).all():
        ax.fill_between(ratios, table["lower"], table["upper"], alpha=0.2, linewidth=0, label="Interval")
    ax.axvline(1, color="0.5", linestyle=":", label="What the model assumes")
    ax.set(xscale="log", xlabel="Odds ratio of all lists together, over the model's", ylabel=_SIZE_LABEL)
    ax.set_xticks(ratios, [f"{ratio:.2g}" for ratio in ratios])
    ax.set_xticks([], minor=True)
    ax.yaxis.set_major_formatter("{x:,.10g}")
    ax.legend()


def strata(ax: "Axes", table: pd.DataFrame) -> None:
    """The strata in order of size, on a log scale, so that one wide interval cannot flatten the others."""
    rows, is_named = np.arange(len(table)), len(table) <= _MOST_LABELS
    ends = table[["seen", "N", "upper"]].to_numpy().ravel()
    ends = ends[np.isfinite(ends) & (ends > 0)]
    is_open, size = np.isinf(table["upper"].to_numpy()), 4 if len(table) < 30 else 2
    uppers = table["upper"].clip(upper=1.2 * ends.max())
    ax.hlines(rows, table["lower"], uppers, color="C0", linewidth=1.2 if is_named else 0.3)
    ax.plot(np.full(is_open.sum(), 1.2 * ends.max()), rows[is_open], ">", color="C0", markersize=4)
    ax.plot(table["N"], rows, "o", color="C0", markersize=size, label="Estimate and interval")
    ax.plot(table["seen"], rows, "|", color="C1", markersize=1.5 * size, label="Seen")
    if is_named:
        ax.set_yticks(rows, table["stratum"], fontsize=min(10, 250 / len(rows)))
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=_SIZE_LABEL, ylabel="" if is_named else "Strata, by size")
    _whole_numbers(ax, "x", ends)
    ax.legend(ncols=2, **_ABOVE)


def scenarios(ax: "Axes", table: pd.DataFrame, size: Estimate) -> None:
    """N under each scenario of the default, with its weight."""
    rows = np.arange(len(table))
    ax.hlines(rows, table["lower"], table["upper"], color="C0", linewidth=1.2)
    ax.scatter(table["N"], rows, 10 + 250 * table["weight"], "C0", zorder=3, label="Area shows the weight")
    ax.axvline(size.estimate or 0.0, color="C1", label="Averaged")
    ax.set_yticks(
        rows, [f"{name} ({weight:.0%})" for name, weight in zip(table["terms"], table["weight"], strict=True)]
    )
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlabel=f"{_SIZE_LABEL}, before the allowance")
    _whole_numbers(ax, "x", table[["lower", "upper"]].to_numpy().ravel())
    ax.legend(ncols=2, **_ABOVE)
