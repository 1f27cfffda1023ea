"""What a result for a register says and shows, given its tables."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from popest_jax.errors import first_few
from popest_jax.register.data.checks import SURELY_SEEN
from popest_jax.register.models.parameters import Structure
from popest_jax.register.report.plots import plots_of
from popest_jax.register.report.tables import model_facts, population_entries
from popest_jax.results import Estimate, Result, describe

_SHOWN = ("population", "population_breakdown", "profiles", "models", "overcoverage_by_model")
TABLES = (
    *_SHOWN,
    "models_tried",
    "overcoverage_by_model_tried",
    "never_linked",
    "shrunk_effects",
    "flows",
    "flows_breakdown",
    "probabilities",
    "goodness_of_fit",
    "data_quality",
)
_POOR_RESIDUAL = 5


def as_result(structure: Structure, tables: dict[str, pd.DataFrame], **fields: Any) -> Result:
    """`fields` are further ones of `Result`."""
    details = {"population": population_entries(tables["population"]), **fields.pop("details", {})}
    return Result(
        family="register",
        headline=" ".join(
            [
                headline(tables, fields["level"]),
                *_about_choice(tables, details.get("selection"), bool(structure.spec.known_presence)),
            ]
        ),
        model=model_facts(structure)
        | ({"chosen": details["selection"]["chosen"]} if "selection" in details else {}),
        assumptions=structure.statement.assumptions(),
        tables=tables,
        shown=[name for name in _SHOWN if name in tables],
        plots=plots_of(tables),
        details=details,
        **fields,
    )


def _about_choice(
    tables: Mapping[str, pd.DataFrame], selection: Mapping[str, Any] | None, has_survey: bool
) -> list[str]:
    known = tables["population"].dropna(subset=["overcoverage"]).to_dict("records")
    if selection is None or not known:
        return []
    row, sentences = known[-1], []
    if not selection["fits"]:
        advice = "" if has_survey else ": a survey of who is present (known_presence) would test it"
        sentences.append(f"No model tried fits these data well, so the estimate is rough{advice}.")
    if pd.notna(row["overcoverage_model_lower"]):
        sampling, model = (
            " to ".join(f"{100 * row[f'overcoverage_{part}_{end}']:.2f}%" for end in ("lower", "upper"))
            for part in ("sampling", "model")
        )
        sentences.append(
            f"Sampling error alone gives {sampling}, and the doubt about the model alone {model}."
        )
    tried, chosen = len(tables["models_tried"]), selection["chosen"]
    return [
        *sentences,
        f"Of {tried} models tried, the best "
        f"{'is the spec as written' if chosen == 'as written' else f'has: {chosen}'}.",
    ]


def estimate_in(row: Mapping[Any, Any], names: tuple[str, ...]) -> Estimate:
    """The estimate and limits under these names in a table's row."""
    return Estimate(*(None if pd.isna(row[name]) else float(row[name]) for name in names))


def headline(tables: Mapping[str, pd.DataFrame], level: float) -> str:
    """The last year's count and overcoverage, in a sentence."""
    known = tables["population"].dropna(subset=["overcoverage"]).to_dict("records")
    if not known:
        return "No year has a count that can be published."
    row = known[-1]
    present = estimate_in(row, ("present", "present_lower", "present_upper"))
    limits = f" ({100 * row['overcoverage_lower']:.2f}% to {100 * row['overcoverage_upper']:.2f}%)"
    rule = row["signs_of_life_overcoverage"]
    beside = "" if pd.isna(rule) else f" The sign-of-life rule gives {100 * rule:.2f}%."
    return (
        f"In year {row['time']}, {describe(present, level)} of the {row['registered']:,.0f} registered "
        f"people were present: an overcoverage of {100 * row['overcoverage']:.2f}%"
        f"{'' if present.lower is None else limits}.{beside}"
    )


def fit_notes(goodness: pd.DataFrame) -> list[str]:
    """Notes on the largest misses in the goodness of fit."""
    notes = []
    registers = goodness[goodness["kind"] == "register"]
    silent = registers[(registers["observed"] == 0) & (registers["expected"] > SURELY_SEEN)]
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
