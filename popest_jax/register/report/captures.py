"""What a result for capture histories says and shows, given its tables."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from popest_jax.register.models.parameters import Structure
from popest_jax.register.report.plots import goodness
from popest_jax.register.report.population import estimate_in, fit_notes
from popest_jax.register.report.tables import model_facts
from popest_jax.results import Draw, Estimate, Result, describe, format_number
from popest_jax.results.plotting import draw_intervals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TABLES = ("probabilities", "profiles", "goodness_of_fit", "data_quality", "models")
_MOST_SHOWN = 30
_MOST_INTERVALS = 40


def as_result(structure: Structure, tables: dict[str, pd.DataFrame], **fields: Any) -> Result:
    """`fields` are further ones of `Result`."""
    shown = ["probabilities"] * (0 < len(tables["probabilities"]) <= _MOST_SHOWN) + ["profiles", "models"]
    return Result(
        family="register",
        headline=_headline(tables["probabilities"], fields["level"]),
        model=model_facts(structure),
        assumptions=structure.statement.assumptions(),
        tables=tables,
        shown=[name for name in shown if name in tables],
        plots=_plots(tables, fields["estimates"]),
        notes=[*fields.pop("notes"), *fit_notes(tables["goodness_of_fit"])],
        **fields,
    )


def _headline(table: pd.DataFrame, level: float) -> str:
    parts = []
    for name in ("survival", "detection"):
        rows = table[table["probability"].str.startswith(name)].dropna(subset=["estimate"])
        if len(rows) == 1:
            estimate = estimate_in(rows.iloc[0].to_dict(), ("estimate", "lower", "upper"))
            parts.append(f"{name} is {describe(estimate, level)}")
        elif len(rows):
            low, high = map(format_number, (rows["estimate"].min(), rows["estimate"].max()))
            parts.append(f"{name} runs from {low} to {high}")
        else:
            parts.append(f"{name} is given by the coefficients below")
    return f"From one occasion to the next, {' and '.join(parts)}."


def _probabilities(ax: "Axes", table: pd.DataFrame) -> None:
    rows = table.head(_MOST_INTERVALS).itertuples(index=False)
    estimates = {
        f"{name} ({profile})" if profile else name: Estimate(*figures) for name, profile, *figures in rows
    }
    draw_intervals(ax, estimates, "Probability")
    ax.set_xlim(0, 1)


def _plots(tables: Mapping[str, pd.DataFrame], estimates: Mapping[str, Estimate]) -> dict[str, Draw]:
    found: dict[str, Draw] = {}
    if len(tables["probabilities"]):
        found["probabilities"] = partial(_probabilities, table=tables["probabilities"])
    if estimates:
        known = {
            name: one for name, one in estimates.items() if one.lower is not None and np.isfinite(one.lower)
        }
        found["coefficients"] = partial(
            draw_intervals, estimates=known or dict(estimates), label="Logit scale"
        )
    return found | {"goodness_of_fit": partial(goodness, table=tables["goodness_of_fit"], unit="Occasion")}
