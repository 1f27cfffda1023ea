"""Redraw the README's picture from the demo: `python docs/draw_overview.py`."""

import importlib
from pathlib import Path

from matplotlib.figure import Figure

from popest_jax.options import SEED

PANELS = {
    "multilist": ("posterior", "A hidden population"),
    "epidemic": ("forecast", "An outbreak"),
    "register": ("overcoverage", "Listed, but no longer resident"),
}

figure = Figure(figsize=(14, 3.8), layout="constrained")
for part, (family, (kind, title)) in zip(figure.subfigures(1, 3), PANELS.items(), strict=True):
    _, result, _ = importlib.import_module(f"popest_jax.{family}.demo").run(SEED)
    result.plot(kind, part.add_subplot())
    part.suptitle(title)
for ax in figure.axes:
    ax.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).with_name("overview.png"), dpi=100)
