"""What the results of every route say alike."""

from collections.abc import Sequence
from typing import Any

from popest_jax.multilist.models.priors import FAR
from popest_jax.multilist.models.specification import Specification
from popest_jax.results import Estimate, describe, format_number

FAMILY = "multilist"
# Every table that a result can have, and of them those that are printed.
SHOWN = (
    "comparison",
    "absorbing_evidence",
    "strata",
    "subtotals",
    "uncertainty",
    "completeness",
    "search",
    "left_out",
)
TABLES = (*SHOWN, "models", "coefficients", "residuals", "sensitivity", "between_strata")


def model_facts(model: Specification, terms: Sequence[str], select: str) -> dict[str, Any]:
    return {
        "kind": model.equations.name,
        "lists": list(model.used),
        "terms": list(terms),
        "absorbing": list(model.absorbing),
        "ordered": [",".join(pair) for pair in model.ordered],
        "exposure": model.exposure if model.in_time else None,
        "windows": [f"{name}={start:g},{end:g}" for name, start, end in model.windows],
        "heterogeneity": model.heterogeneity,
        "classes": model.classes if model.classes > 1 else None,
        "select": select,
    }


def is_far(size: Estimate, seen: float) -> bool:
    """Whether so many are unseen for each person seen that the estimate rests on the model, not the data."""
    return (size.estimate or 0.0) - seen > FAR * max(seen, 1)


def headline(
    size: Estimate, seen: float, level: float, is_shrunk: bool, subject: str = "The population"
) -> str:
    sentence = f"{subject} is estimated at {describe(size, level)}, of whom {format_number(seen)} were seen."
    if not is_far(size, seen):
        return sentence
    handling = "so it has been shrunk, and is still weak" if is_shrunk else "which the data cannot check"
    odds = (size.estimate or 0) / seen - 1
    return f"{sentence} That is a huge extrapolation, {odds:,.0f} unseen for each one seen, {handling}."
