"""What the results of every route have alike."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from popest_jax.errors import first_few
from popest_jax.multilist.data.patterns import REST, Fitted, pattern_names
from popest_jax.multilist.models.priors import FAR
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.options import Options
from popest_jax.multilist.report import plots
from popest_jax.multilist.solvers.poisson import poisson_deviance
from popest_jax.results import Draw, Estimate, Result, describe, format_number

FAMILY = "multilist"
# Every table that a result can have, and of them those that are printed.
SHOWN = ("comparison", "absorbing_evidence", "strata", "subtotals", "uncertainty", "completeness")
SHOWN += ("search", "left_out")
TABLES = (*SHOWN, "models", "coefficients", "residuals", "sensitivity", "between_strata")

LINKED = "Records are linked without error: a person is recognised on every list that holds them."
NOBODY_UNSEEN = "The best fit leaves nobody unseen, so the estimate is the number seen."
INDEPENDENT_STRATA = (
    "The total's interval takes the strata's errors as independent, and so is too narrow if the model errs "
    "alike in all. --select auto allows for that."
)
TWO_LISTS = "With two lists, independence cannot be tested. If one leads to the other, N is too low."

_EXPOSURES = {
    "fixed": "Everyone is at risk of joining the lists for the whole period.",
    "uniform": "People enter the population evenly through the period, and stay to its end.",
    "exponential": "People stay at risk for an exponentially distributed time.",
}
_UNSEEN_FACTORS = np.array([1 / 4, 1 / 2, 2 / 3, 1, 3 / 2, 2, 4])


def table_result(
    size: Estimate,
    cells: Fitted,
    used: Sequence[str],
    options: Options,
    tables: Mapping[str, pd.DataFrame],
    drawn: Mapping[str, Draw],
    details: Mapping[str, Any],
    **fields: Any,
) -> Result:
    """One table's result, with the tables and plots that every route gives. `fields` override the rest."""
    seen, totals = float(cells.observed.sum().round(6)), cells.totals[np.isin(cells.lists, used)]
    common = {"completeness": completeness(used, totals, size), "residuals": residuals(cells)}
    tables = {**common, **tables, "sensitivity": _sensitivity(seen, len(used), size)}
    drawn = {"overlaps": partial(plots.overlaps, cells=cells), **drawn}
    fields = {"shown": [name for name in SHOWN if name in tables], "tables": tables} | fields
    fields["plots"] = drawn | {"sensitivity": partial(plots.sensitivity, table=tables["sensitivity"])}
    return bare_result(size, seen, options, details, **fields)


def bare_result(
    size: Estimate, seen: float, options: Options, details: Mapping[str, Any], **fields: Any
) -> Result:
    """An estimate with its headline. `fields` are further ones of the `Result`, and override these."""
    own: dict[str, Any] = {"headline": headline(size, seen, options), "estimates": {"N": size}}
    details = {"observed": seen, "interval": options.interval, **details}
    return Result(family=FAMILY, level=options.level, details=details, **own | fields)


def headline(size: Estimate, seen: float, options: Options, subject: str = "The population") -> str:
    """The answer in a sentence, and another if it is a huge extrapolation."""
    sentence = (
        f"{subject} is estimated at {describe(size, options.level)}, of whom {format_number(seen)} were seen."
    )
    if not is_far(size, seen):
        return sentence
    handling = (
        "so it has been shrunk, and is still weak"
        if options.select == "auto"
        else "which the data cannot check"
    )
    odds = (size.estimate or 0) / seen - 1
    return f"{sentence} That is a huge extrapolation, {odds:,.0f} unseen for each one seen, {handling}."


def is_far(size: Estimate, seen: float) -> bool:
    """Whether so many are unseen for each person seen that the estimate rests on the model, not the data."""
    return (size.estimate or 0.0) - seen > FAR * max(seen, 1)


def model_facts(model: Specification, terms: Sequence[str], select: str) -> dict[str, Any]:
    """For `Result.model`."""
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


def assumptions(model: Specification, is_auto: bool = False, has_covariates: bool = False) -> Iterator[str]:
    """What must hold for the estimate to be right."""
    yield LINKED
    yield _EXPOSURES[model.exposure] if model.in_time else "The population is the same for all the lists."
    if is_auto:
        yield "Everyone has some chance of being listed. People whom no list could reach are not counted."
        yield "The dependence that no table can show is no stronger than on real tables with known totals."
    elif model.classes > 1 or model.heterogeneity or has_covariates:
        yield "People differ in how readily they are listed only as the model allows."
    else:
        yield "People are equally likely to be listed, apart from the dependence that the terms describe."
    if not is_auto:
        yield "Lists depend on each other only through the terms. No data can test that for all at once."
    for name in model.absorbing if model.in_time else ():
        yield f"Nobody joins another list after {name}."
    for earlier, later in model.ordered:
        yield f"Nobody joins {later} without being on {earlier}."


def empty_list_notes(empty: Sequence[str]) -> list[str]:
    """That these lists hold nobody, if there are any."""
    if not empty:
        return []
    names, pronoun = first_few(map(repr, empty), limit=20), "it" if len(empty) == 1 else "them"
    return [
        f"Nobody is on {names}, so the fit is without {pronoun}, and without any term that names {pronoun}."
    ]


def goodness_of_fit(
    deviance: float, freedom: int | None = None, simulated: tuple[float, int] | None = None
) -> dict[str, Any]:
    """For `Result.details`. `simulated` is the p-value, with the number of simulations behind it."""
    p_value, simulations = simulated or (None, 0)
    test = {
        "deviance": deviance,
        "degrees_of_freedom": freedom,
        "p_value": p_value,
        "simulations": simulations,
    }
    return {"deviance": deviance, "goodness_of_fit": test}


def deviance_of(cells: Fitted) -> float:
    """The deviance of a fit to those seen, with the empty patterns that have no cell."""
    left_out = max(cells.observed.sum() - cells.expected.sum(), 0)
    return float(poisson_deviance(cells.observed, cells.expected).sum() + 2 * left_out)


def residuals(cells: Fitted) -> pd.DataFrame:
    """With the deviance residual. Patterns that were put together, being empty, test nothing."""
    lists, patterns, observed, expected = cells
    residual = np.sign(observed - expected) * np.sqrt(poisson_deviance(observed, expected).clip(0))
    columns = {"pattern": pattern_names(patterns, lists), "observed": observed, "expected": expected}
    return pd.DataFrame(columns | {"residual": np.where(patterns == REST, np.nan, residual)})


def completeness(lists: Sequence[str], totals: np.ndarray, size: Estimate) -> pd.DataFrame:
    """Each list's share of N."""
    shares = totals / np.array([[size.estimate], [size.upper], [size.lower]], float).clip(1e-300)
    return pd.DataFrame({"list": list(lists), "seen": totals, **with_limits("estimate", shares)})


def _sensitivity(seen: float, n_lists: int, size: Estimate) -> pd.DataFrame:
    """N under a top-order odds ratio other than the model's. No cell that can be seen changes with it."""
    sign = (-1) ** n_lists
    factors = _UNSEEN_FACTORS[::sign]
    sizes = seen + (np.array([[size.estimate], [size.lower], [size.upper]], float) - seen) * factors
    return pd.DataFrame({"odds_ratio": factors**sign, "unseen_factor": factors, **with_limits("N", sizes)})


def comparison(rows: Sequence[tuple[Specification, Estimate, float, float, int, str]]) -> pd.DataFrame:
    """From each model's N, AIC, BIC, number of parameters and terms."""

    def label(model: Specification) -> str:
        is_forced = bool(model.absorbing) and not model.in_time
        return (model.equations.label or model.equations.name) + ", forced" * is_forced

    sizes = "N", "lower", "upper"
    flat = [(label(model), size.estimate, size.lower, size.upper, *rest) for model, size, *rest in rows]
    table = pd.DataFrame(flat, columns=["model", *sizes, "aic", "bic", "n_parameters", "terms"])
    return table.astype(dict.fromkeys(sizes, float))


def with_limits(name: str, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Three rows as the columns of a value and its limits."""
    return dict(zip((name, "lower", "upper"), rows, strict=True))
