"""The look that all plots share. A plot is a function that draws on the axes that it is given."""

import io
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from popest_jax.results.estimate import Estimate

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Draw = Callable[["Axes"], object]

_SIZE = (7.5, 4.5)
_MOST_LABELS = 60
# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#CC79A7", "#56B4E9", "#555555")


def _style() -> AbstractContextManager[Any]:
    import matplotlib
    from matplotlib.rcsetup import cycler

    return matplotlib.rc_context(
        {
            "axes.prop_cycle": cycler(color=_COLOURS),
            "axes.spines.top": False,
            "axes.spines.right": False,
            "axes.formatter.useoffset": False,
            "date.converter": "concise",
            "legend.frameon": False,
            "text.parse_math": False,  # A dollar sign in a list's name is not a formula.
        }
    )


def draw(plot: Draw, ax: "Axes | None") -> "Figure":
    """Draw on `ax`, or on a new figure, and return the figure."""
    with _style():
        if ax is None:
            from matplotlib import pyplot

            ax = pyplot.figure(figsize=_SIZE, layout="constrained").add_subplot()
        figure = ax.get_figure(root=True)
        plot(ax)
    assert figure is not None
    return figure


def to_png(plot: Draw) -> bytes:
    """Draw without pyplot, so that no window opens and no figure lingers."""
    from matplotlib.figure import Figure

    with _style(), io.BytesIO() as image:
        figure = Figure(figsize=_SIZE, layout="constrained")
        plot(figure.add_subplot())
        figure.savefig(image, format="png", dpi=130, metadata={"Software": None})
        return image.getvalue()


def panels(
    ax: "Axes", rows: int, columns: int = 1, *, heights: Sequence[float] | None = None, sharex: bool = False
) -> list["Axes"]:
    """Replace `ax` by a grid of smaller axes in the same place, in reading order."""
    figure, place = ax.figure, ax.get_subplotspec()
    assert place is not None, "plots with several panels need axes made by subplots()"
    ax.remove()
    made: list[Axes] = []
    grid = place.subgridspec(rows, columns, height_ratios=heights)
    for cell in range(rows * columns):
        made.append(figure.add_subplot(grid[cell], sharex=made[0] if sharex and made else None))
    return made


def draw_intervals(ax: "Axes", estimates: Mapping[str, Estimate], label: str) -> None:
    """One row per name: a dot on its interval. An arrow marks an interval with no upper limit."""
    triples = [(value.estimate, value.lower, value.upper) for value in estimates.values()]
    point, lower, upper = np.array(triples, dtype=float).reshape(-1, 3).T
    rows = np.arange(len(estimates))
    unbounded = np.isfinite(lower) & ~np.isfinite(upper)
    ends = np.concatenate([point, upper])
    edge = 1.05 * np.max(ends, initial=0, where=np.isfinite(ends))
    ax.hlines(rows, lower, np.where(unbounded, edge, upper), color="C0", linewidth=1.2)
    ax.plot(np.full(unbounded.sum(), edge), rows[unbounded], ">", color="C0", markersize=4)
    ax.plot(point, rows, "o", color="C0", markersize=4 if len(rows) < 30 else 2)
    if len(rows) <= _MOST_LABELS:
        ax.set_yticks(rows, list(estimates), fontsize=min(10, 290 / max(len(rows), 1)))
    ax.set_ylim(max(len(rows), 1) - 0.5, -0.5)
    ax.set_xlabel(label)
