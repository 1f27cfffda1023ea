"""What a register result says in words."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from popest_jax.errors import first_few
from popest_jax.register.data.read_panel import SURELY_SEEN
from popest_jax.register.data.spec import Spec
from popest_jax.results import Estimate, describe, format_number

# A register that is expected on this many people and shows nobody was surely not running.
_POOR_RESIDUAL = 5


def _estimate(row: Mapping[Any, Any], names: tuple[str, ...]) -> Estimate:
    return Estimate(*(None if pd.isna(row[name]) else float(row[name]) for name in names))


def headline(tables: Mapping[str, pd.DataFrame], level: float) -> str:
    if "population" not in tables:
        return _capture_headline(tables["probabilities"], level)
    known = tables["population"].dropna(subset=["overcoverage"]).to_dict("records")
    if not known:
        return "No year has a count that can be published."
    row = known[-1]
    present = _estimate(row, ("present", "present_lower", "present_upper"))
    limits = f" ({100 * row['overcoverage_lower']:.2f}% to {100 * row['overcoverage_upper']:.2f}%)"
    rule = row["signs_of_life_overcoverage"]
    beside = "" if pd.isna(rule) else f" The sign-of-life rule gives {100 * rule:.2f}%."
    return (
        f"In year {row['time']}, {describe(present, level)} of the {row['registered']:,.0f} registered "
        f"people were present: an overcoverage of {100 * row['overcoverage']:.2f}%"
        f"{'' if present.lower is None else limits}.{beside}"
    )


def _capture_headline(table: pd.DataFrame, level: float) -> str:
    parts = []
    for name in ("survival", "detection"):
        rows = table[table["probability"].str.startswith(name)].dropna(subset=["estimate"])
        if len(rows) == 1:
            parts.append(
                f"{name} is "
                f"{describe(_estimate(rows.iloc[0].to_dict(), ('estimate', 'lower', 'upper')), level)}"
            )
        elif len(rows):
            parts.append(
                f"{name} runs from {format_number(rows['estimate'].min())} to "
                f"{format_number(rows['estimate'].max())}"
            )
        else:
            parts.append(f"{name} is given by the coefficients below")
    return f"From one occasion to the next, {' and '.join(parts)}."


def model_facts(spec: Spec) -> dict[str, Any]:
    formulas = {name: spec.formulas.get(name, "~ 1") for name in spec.parsed_formulas()}
    facts: dict[str, Any] = {"kind": spec.model, "classes": spec.classes, "formulas": formulas}
    if spec.is_register:
        facts |= {
            name: getattr(spec, name) for name in ("registers", "false_positives", "pairs", "class_registers")
        }
        facts["first_year"] = spec.first_year or "arrivals"
    return facts


def assumptions(spec: Spec) -> list[str]:
    if not spec.is_register:
        return [
            "Animals behave independently, and marks are neither lost nor misread.",
            "Survival is apparent survival: leaving for good cannot be told from death.",
            "Animals with the same covariates, state and class share their probabilities, and occasions "
            "are equally far apart.",
        ]
    absent = f"only on {', '.join(spec.false_positives)}" if spec.false_positives else "on no register"
    return [
        "Records are linked to the right person, and people behave independently.",
        f"A person who is abroad appears {absent}.",
        "Given the covariates and the class, a present person's registers are independent from year to year. "
        "People who are present but stay off every register for years would be taken for absent.",
        "People who leave without saying so return at the same rate as those who de-register.",
        "Every death in the country is recorded." if "death" in spec.events else "Nobody dies.",
    ]


def fit_notes(goodness: pd.DataFrame) -> list[str]:
    notes = []
    silent = goodness[
        (goodness["kind"] == "register") & (goodness["observed"] == 0) & (goodness["expected"] > SURELY_SEEN)
    ]
    for name, rows in silent.groupby("name", sort=False):
        notes.append(
            f"Nobody is on {name!r} in {first_few(rows['time'], limit=12)}. If it did not run then, say so "
            "under [register_years]: scoring those years biases every estimate."
        )
    if poor := int((goodness["residual"].abs() > _POOR_RESIDUAL).sum()):
        worst = goodness.iloc[int(goodness["residual"].abs().argmax())]
        notes.append(
            f"{poor:,} of {len(goodness):,} yearly counts lie more than {_POOR_RESIDUAL} standard "
            f"deviations from what the model expects, furthest {worst['name']} in {worst['time']}. See the "
            "table goodness_of_fit."
        )
    return notes
