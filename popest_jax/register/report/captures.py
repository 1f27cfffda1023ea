"""What a result for capture histories says and shows, given its tables."""

from collections.abc import Mapping, Sequence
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

Tables = Mapping[str, pd.DataFrame]

_SHOWN_IF_SHORT = ("probabilities", "corrected_probabilities", "averaged", "abundance", "corrected_abundance")
_SHOWN = ("models", *_SHOWN_IF_SHORT, "profiles", "fit_tests")
TABLES = (*_SHOWN, "corrections", "fit_test_components", "goodness_of_fit", "data_quality")
SURVIVAL = ("survival", "survival_lower", "survival_upper")
_FIGURES = ("estimate", "lower", "upper")
_MOST_SHOWN = 30
_MOST_INTERVALS = 40
# Beyond this, lack of fit is more likely a wrong model than overdispersion (Lebreton et al. 1992).
_LARGE_C_HAT = 3


def as_result(structure: Structure, tables: dict[str, pd.DataFrame], **fields: Any) -> Result:
    """`fields` are further ones of `Result`."""
    level, details = fields["level"], fields.get("details", {})
    sentences = [
        _choice(tables),
        _fitted(structure, tables["probabilities"], level),
        _failures(tables, details.get("failures", ()), level),
    ]
    if (c_hat := details.get("c_hat", 1)) > 1.005:
        sentences.append(f"Intervals are widened for a c-hat of {c_hat:.2f}.")
    facts = model_facts(structure)
    if structure.spec.fixed:
        facts["fixed"] = [
            f"{label} = {value:g}{f' if {condition}' if condition else ''}"
            for label, values in structure.spec.fixed.items()
            for condition, value in (values.items() if isinstance(values, Mapping) else [("", values)])
        ]
    fields["notes"] = [*fields["notes"], *fit_notes(tables["goodness_of_fit"])]
    return Result(
        family="register",
        headline=" ".join(filter(None, sentences)),
        model=facts,
        assumptions=structure.statement.assumptions(),
        tables=tables,
        shown=[
            name
            for name in _SHOWN
            if name in tables
            and 0 < len(tables[name]) <= (_MOST_SHOWN if name in _SHOWN_IF_SHORT else np.inf)
        ],
        plots=_plots(tables, fields["estimates"]),
        **fields,
    )


def _choice(tables: Tables) -> str:
    if "weight" not in (table := tables.get("models", pd.DataFrame())):
        return ""
    criterion = "QAICc" if "qaicc" in table else "AICc"
    return (
        f"The best of {len(table)} models by {criterion}, with a weight of {table['weight'][0]:.2f}, has "
        f"{table['model'][0]}."
    )


def _fitted(structure: Structure, table: pd.DataFrame, level: float) -> str:
    parts = []
    for name in ("survival", "detection", "recovery"):
        every = table[table["probability"].str.startswith(name)]
        rows = every.dropna(subset=["estimate"])
        if len(rows) == 1:
            parts.append(f"{name} is {describe(estimate_in(rows.iloc[0].to_dict(), _FIGURES), level)}")
        elif len(rows):
            low, high = map(format_number, (rows["estimate"].min(), rows["estimate"].max()))
            parts.append(f"{name} runs from {low} to {high}")
        elif len(every):
            parts.append(f"{name} has no estimate")
        elif name in structure.bases:
            parts.append(f"{name} is given by the coefficients below")
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    spec = structure.spec
    per_unit = (
        set(spec.time_intervals) - {1} or spec.time or spec.period or not isinstance(spec.history, str | None)
    )
    opening = "For each unit of time" if per_unit else "From one occasion to the next"
    return f"{opening}, {listed}." if parts else "The coefficients are below."


def _failures(tables: Tables, failures: Sequence[str], level: float) -> str:
    if "corrections" not in tables:
        return ""
    asked, *corrected = tables["corrections"].to_dict("records")
    tests = tables["fit_tests"]
    shown = " and ".join(
        f"{row['detects']} ({_direction(row)}test {row['test']}, {_p_value(row)})"
        for row in tests.to_dict("records")
        if row["detects"] and row["detects"] in asked["failures"]
    )
    text = f"But the tests of fit show {shown}, which this model does not allow for."
    for row in corrected:
        if pd.notna(row["survival"]):
            whose = "the mean survival of residents" if "transience" in failures else "mean survival"
            here = "" if pd.isna(asked["survival"]) else f", against {format_number(asked['survival'])} here"
            text += f" In a model that does, {whose} is {describe(estimate_in(row, SURVIVAL), level)}{here}."
    return text


def _direction(test: Mapping[Any, Any]) -> str:
    return ("trap-happiness: " if test["z"] < 0 else "trap-shyness: ") * (test["test"] == "2.CT")


def _p_value(test: Mapping[Any, Any]) -> str:
    if test["p_value"] >= 0.05:
        return f"signed z = {test['z']:.1f}"
    return "p < 0.001" if test["p_value"] < 0.001 else f"p = {test['p_value']:.3f}"


def diagnosis_notes(tests: pd.DataFrame, caveat: str, c_hat: float, applied: float) -> list[str]:
    """What the reader must know about the tests of fit. `applied` is the c-hat that widened the intervals."""
    if caveat:
        return [f"The tests of fit are shown but not acted on, since {caveat}."]
    notes = []
    if (tests["p_value"][tests["test"] == "WBWA"] < 0.05).any():
        notes.append(
            "Test WBWA shows memory: where animals go depends on where they were before. The model does not "
            "allow for that, other than through c-hat."
        )
    if c_hat > _LARGE_C_HAT and tests["p_value"].iloc[-1] < 0.05:
        notes.append(
            f"A c-hat of {c_hat:.1f} points to something missing from the model, which wider intervals do "
            "not mend. The table fit_test_components shows where."
        )
    if c_hat > 1.5 and applied == 1:
        notes.append(
            f"The tests of fit give a c-hat of {c_hat:.2f}, and the intervals are not widened for it."
        )
    return notes


def _probabilities(ax: "Axes", table: pd.DataFrame) -> None:
    rows = table.head(_MOST_INTERVALS)[["probability", "profile", *_FIGURES]].itertuples(index=False)
    estimates = {
        f"{name} ({profile})" if profile else name: Estimate(*figures) for name, profile, *figures in rows
    }
    draw_intervals(ax, estimates, "Probability")
    ax.set_xlim(0, 1)


def _abundance(ax: "Axes", table: pd.DataFrame) -> None:
    for state, rows in table.groupby("state" if "state" in table else np.zeros(len(table)), sort=False):
        label = {0: "Estimated", "(all)": "All states"}.get(state, f"State {state}")
        (line,) = ax.plot(rows["time"], rows["abundance"], marker="o", markersize=3, label=label)
        limits = rows["abundance_lower"], rows["abundance_upper"]
        ax.fill_between(rows["time"], *limits, color=line.get_color(), alpha=0.2, linewidth=0)
        if state in (0, "(all)"):
            ax.plot(rows["time"], rows["caught"], "--", color="0.4", label="Caught")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="Occasion", ylabel="Animals", ylim=(0, None))
    ax.legend()


def _plots(tables: Tables, estimates: Mapping[str, Estimate]) -> dict[str, Draw]:
    found: dict[str, Draw] = {
        name: partial(_abundance if "abundance" in name else _probabilities, table=tables[name])
        for name in _SHOWN_IF_SHORT
        if name in tables and len(tables[name])
    }
    if estimates:
        known = {
            name: one for name, one in estimates.items() if one.lower is not None and np.isfinite(one.lower)
        }
        found["coefficients"] = partial(
            draw_intervals, estimates=known or dict(estimates), label="Logit scale"
        )
    return found | {"goodness_of_fit": partial(goodness, table=tables["goodness_of_fit"], unit="Occasion")}
