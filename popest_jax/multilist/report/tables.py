"""The tables of a result."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from popest_jax.inference.wald import normal_quantile, uncertainty
from popest_jax.multilist.data.patterns import REST, pattern_names
from popest_jax.multilist.fitting.analysis import Analysis
from popest_jax.multilist.fitting.selection import Models, Selection, weights
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.solvers.fits import FLOOR, poisson_deviance
from popest_jax.results import Estimate

_MOST_CELLS = 1024
_UNSEEN_FACTORS = np.array([1 / 4, 1 / 2, 2 / 3, 1, 3 / 2, 2, 4])


def _terms(found: Selection) -> str:
    return ", ".join(found.problem.term_names(found.fit.mask)) or "none"


def _size(found: Selection | None) -> float:
    return float(found.fit.size) if found and found.fit.valid else np.nan


def coefficients(analysis: Analysis) -> pd.DataFrame:
    """On the log scale. One that the data cannot determine has no value; one that nobody has is -inf."""
    problem, fit = analysis.problem, analysis.fit
    own = np.flatnonzero(fit.mask)
    values, errors = fit.params[own], np.full(len(own), np.nan)
    # A model's own parameters fill the first slots, in order.
    is_free = np.flatnonzero((values != FLOOR) & (values > problem.lower[own]))
    errors[is_free] = uncertainty(fit.information[np.ix_(is_free, is_free)]).standard_errors()
    values[is_free[np.isnan(errors[is_free])]] = np.nan
    values[values == FLOOR] = -np.inf
    reach = normal_quantile(analysis.plan.options.level) * errors
    columns = {"estimate": values, "lower": values - reach, "upper": values + reach, "standard_error": errors}
    return pd.DataFrame({"parameter": [problem.names[index] for index in own], **columns})


def shown_cells(analysis: Analysis) -> np.ndarray:
    """Every cell that can be seen or, of very many, those that hold or expect someone."""
    is_shown = analysis.problem.possible & (analysis.problem.patterns != 0)
    if is_shown.sum() > _MOST_CELLS:
        is_shown &= (analysis.fit.filled > 0) | (analysis.fit.means > 0.5)
    return np.flatnonzero(is_shown)


def residuals(
    lists: Sequence[str], patterns: np.ndarray, observed: np.ndarray, expected: np.ndarray
) -> pd.DataFrame:
    """With the deviance residual. Patterns that were put together, being empty, test nothing."""
    residual = np.sign(observed - expected) * np.sqrt(poisson_deviance(observed, expected).clip(0))
    columns = {
        "observed": observed,
        "expected": expected,
        "residual": np.where(patterns == REST, np.nan, residual),
    }
    return pd.DataFrame({"pattern": pattern_names(patterns, lists), **columns})


def completeness(lists: Sequence[str], totals: np.ndarray, size: Estimate) -> pd.DataFrame:
    """Each list's share of N."""
    point, upper, lower = totals / np.array([size.estimate, size.lower, size.upper], float)[:, None].clip(
        1e-300
    )
    return pd.DataFrame(
        {"list": list(lists), "seen": totals, "estimate": point, "lower": lower, "upper": upper}
    )


def trace(analysis: Analysis) -> pd.DataFrame:
    found, options = analysis.found, analysis.plan.options
    rows = []
    for number, (term, fit, tail) in enumerate(found.steps):
        if number == 0:
            count = len(found.problem.term_names(fit.mask))
            change = f"start with {count or 'no'} term{'s' * (count != 1)}"
        else:
            change = f"{'add' if fit.mask[term] else 'drop'} {found.problem.names[term]}"
        row = {"step": number, "change": change, options.criterion: fit.criterion(options.criterion)}
        rows.append(row | {"N": fit.size} | ({"tail": tail} if options.select == "threshold" else {}))
    return pd.DataFrame(rows)


def models(analysis: Analysis) -> pd.DataFrame:
    """Every model that was fitted, best first. One without an estimate has no N."""
    found, options = analysis.found, analysis.plan.options
    fitted = Models.joined(found.visited)
    if options.select != "all":
        fitted = Models(*(part[np.unique(fitted.masks, axis=0, return_index=True)[1]] for part in fitted))
    fitted = Models(*(part[np.argsort(fitted.criterion, kind="stable")] for part in fitted))
    has_estimate = np.isfinite(fitted.size)
    criterion = np.where(has_estimate, fitted.criterion, np.nan)
    is_term = found.problem.orders > 1
    names = np.array(found.problem.names, object)[is_term]
    columns = {
        "terms": [", ".join(names[mask]) or "none" for mask in fitted.masks[:, is_term]],
        "N": np.where(has_estimate, fitted.size, np.nan),
        options.criterion: criterion,
        "difference": (criterion - found.fit.criterion(options.criterion)).round(6),
        "n_parameters": fitted.n_parameters,
    }
    return pd.DataFrame(columns | ({"weight": weights(fitted.criterion)} if options.select == "all" else {}))


def absorbing_evidence(analysis: Analysis) -> pd.DataFrame:
    rivals = sorted(analysis.rivals, key=lambda found: (found is not analysis.found, float(found.fit.bic)))
    values = np.array([float(found.fit.bic) for found in rivals])
    known = np.where(np.isfinite(values), values, np.nan)
    columns = {
        "absorbing": [", ".join(found.problem.model.absorbing) or "(none)" for found in rivals],
        "bic": known,
        "difference": (known - known[0]).round(6),
        "weight": weights(values).round(6),
        "N": [_size(found) for found in rivals],
        "terms": [_terms(found) for found in rivals],
    }
    return pd.DataFrame(columns)


def left_out(analysis: Analysis) -> pd.DataFrame:
    rows = [
        (name, _size(found), _terms(found) if found and found.fit.valid else "no estimate")
        for name, found in analysis.left_out.items()
    ]
    return pd.DataFrame(rows, columns=["without", "N", "terms"])


def sensitivity(seen: float, n_lists: int, size: Estimate) -> pd.DataFrame:
    """N under a top-order odds ratio other than the model's. No cell that can be seen changes with it."""
    sign = (-1) ** n_lists
    factors = _UNSEEN_FACTORS[::sign]
    values = np.array([size.estimate, size.lower, size.upper], float)
    point, lower, upper = seen + (values[:, None] - seen) * factors
    columns = {"odds_ratio": factors**sign, "unseen_factor": factors, "N": point}
    return pd.DataFrame(columns | {"lower": lower, "upper": upper})


def label(model: Specification) -> str:
    """A model's name in a comparison."""
    return (model.equations.label or model.equations.name) + ", forced" * (
        bool(model.absorbing) and not model.in_time
    )


def comparison(analyses: list[Analysis]) -> pd.DataFrame:
    rows = []
    for analysis in analyses:
        model, fit, size = analysis.problem.model, analysis.fit, analysis.estimates()["N"]
        rows.append(
            {"model": label(model), "N": size.estimate, "lower": size.lower, "upper": size.upper}
            | {criterion: fit.criterion(criterion) for criterion in ("aic", "bic")}
            | {"n_parameters": int(fit.n_parameters), "terms": _terms(analysis.found)}
        )
    return pd.DataFrame(rows).astype({"lower": float, "upper": float})
