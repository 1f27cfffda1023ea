"""The aggregate tables of a result."""

import itertools
from collections.abc import Sequence

import pandas as pd

from popest_jax.formulas.parsing import Factor
from popest_jax.register.data.findings import Finding
from popest_jax.register.models.parameters import Structure
from popest_jax.register.report.disclosure import Disclosure

HIDDEN = ("present", "unrecorded_exits", "unrecorded_returns", "unrecorded_deaths")
RECORDED = ("entries", "recorded_exits", "recorded_returns", "recorded_deaths", "struck_off")
_ENDS = ("", "_lower", "_upper")
_POPULATION = [
    "time",
    "registered",
    *(f"{name}{end}" for name in ("present", "overcoverage") for end in _ENDS),
    "signs_of_life",
    "signs_of_life_overcoverage",
]
_FLOWS = ["time", *RECORDED, *(f"{name}{end}" for name in HIDDEN[1:] for end in _ENDS)]


def count_tables(counts: pd.DataFrame, times: range, breakdowns: Sequence[Factor]) -> dict[str, pd.DataFrame]:
    """The tables of the population and its flows, overall and by breakdown."""
    frame = counts.reset_index()
    frame["time"] += times[0]
    registered = frame["registered"].where(frame["registered"] > 0)
    for share, count in zip(_ENDS, ("", "_upper", "_lower"), strict=True):
        frame[f"overcoverage{share}"] = (1 - frame[f"present{count}"] / registered).clip(lower=0)
    parts = [part for part in ("_sampling", "_model") if f"present{part}_lower" in frame]
    for part, (share, count) in itertools.product(parts, itertools.permutations(_ENDS[1:])):
        frame[f"overcoverage{part}{share}"] = (1 - frame[f"present{part}{count}"] / registered).clip(lower=0)
    frame["signs_of_life_overcoverage"] = 1 - frame["signs_of_life"] / registered
    overall, groups = frame[frame["breakdown"] == 0], frame[frame["breakdown"] > 0]
    apart = [f"overcoverage{part}{end}" for part in parts for end in _ENDS[1:]]
    tables = {"population": overall[_POPULATION + apart], "flows": overall[_FLOWS]}
    if breakdowns:
        groups = groups.assign(covariate=[breakdowns[number - 1].label for number in groups["breakdown"]])
        tables |= {
            f"{name}_breakdown": groups[["covariate", "level", *table]] for name, table in tables.items()
        }
    return {name: table.reset_index(drop=True) for name, table in tables.items()}


def data_quality(findings: Sequence[Finding], disclosure: Disclosure) -> tuple[pd.DataFrame, list[str]]:
    """The table, and a note for each finding that changed what is scored."""
    table = pd.DataFrame(findings, columns=["finding", "count", "treatment"])
    notes = [
        f"{what[0].upper()}{what[1:]}: {disclosure.spell(number)} ({treatment})."
        for what, number, treatment in findings
        if number and treatment
    ]
    return table, notes


def population_entries(population: pd.DataFrame) -> list[dict[str, object]]:
    """The `population` of the JSON result."""
    return [
        {
            "time": row["time"],
            "registered": row["registered"] if pd.isna(row["registered"]) else int(row["registered"]),
            **{
                name: {
                    key: row[f"{name}{end}"]
                    for key, end in zip(("estimate", "lower", "upper"), _ENDS, strict=True)
                }
                for name in ("present", "overcoverage")
            },
        }
        for row in population.to_dict("records")
    ]


def model_facts(structure: Structure) -> dict[str, object]:
    """The `model` of the result."""
    spec = structure.spec
    formulas = {
        name: spec.formulas.get(name, one.default) for name, one in structure.statement.regressions().items()
    }
    facts: dict[str, object] = {"kind": spec.model, "classes": spec.class_count, "formulas": formulas}
    if spec.is_register:
        facts |= {
            name: getattr(spec, name) for name in ("registers", "false_positives", "pairs", "class_registers")
        }
        facts["pairs"] = () if spec.pairs in (None, "none") else spec.pairs
        facts |= {
            key: vars(spec)[key]
            for key in ("heterogeneity", "never_linked", "score_arrivals")
            if vars(spec)[key]
        }
        facts["first_year"] = spec.first_year or "arrivals"
    return facts
