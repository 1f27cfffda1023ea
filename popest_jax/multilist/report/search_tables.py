"""The tables of a given or a chosen model."""

import numpy as np
import pandas as pd

from popest_jax.inference.wald import normal_quantile, uncertainty
from popest_jax.multilist.fitting.search.chosen import Chosen
from popest_jax.multilist.fitting.search.selection import Selection, Visited, weights
from popest_jax.multilist.report import common
from popest_jax.multilist.solvers.batching import joined
from popest_jax.multilist.solvers.maximum_likelihood import FLOOR


def tables(chosen: Chosen) -> dict[str, pd.DataFrame]:
    """Those that apply to this fit."""
    has_search = (~chosen.space.required).any()
    wanted = {
        "comparison": (_comparison, any(isinstance(other, Chosen) for other in chosen.compared)),
        "absorbing_evidence": (absorbing_evidence, len(chosen.rivals) > 1),
        "search": (_trace, has_search and chosen.options.select != "all"),
        "models": (_models, has_search),
        "coefficients": (_coefficients, True),
        "left_out": (_left_out, chosen.left_out),
    }
    return {name: table(chosen) for name, (table, applies) in wanted.items() if applies}


def _terms(found: Selection) -> str:
    return ", ".join(found.space.term_names(found.fit.mask)) or "none"


def _size(found: Selection | None) -> float:
    return float(found.fit.size) if found and found.fit.valid else np.nan


def _coefficients(chosen: Chosen) -> pd.DataFrame:
    """On the log scale. One that the data cannot determine has no value; one that nobody has is -inf."""
    space, fit = chosen.space, chosen.fit
    own = np.flatnonzero(fit.mask)
    values, errors = fit.params[own], np.full(len(own), np.nan)
    # A model's own parameters fill the first slots, in order.
    is_free = np.flatnonzero((values != FLOOR) & (values > space.lower[own]))
    errors[is_free] = uncertainty(fit.information[np.ix_(is_free, is_free)]).standard_errors()
    values[is_free[np.isnan(errors[is_free])]] = np.nan
    values[values == FLOOR] = -np.inf
    reach = normal_quantile(chosen.options.level) * errors
    columns = {"estimate": values, "lower": values - reach, "upper": values + reach, "standard_error": errors}
    return pd.DataFrame({"parameter": [space.names[index] for index in own], **columns})


def _trace(chosen: Chosen) -> pd.DataFrame:
    found, options = chosen.found, chosen.options
    rows = []
    for number, (term, fit, tail) in enumerate(found.steps):
        if number == 0:
            count = len(found.space.term_names(fit.mask))
            change = f"start with {count or 'no'} term{'s' * (count != 1)}"
        else:
            change = f"{'add' if fit.mask[term] else 'drop'} {found.space.names[term]}"
        row = {"step": number, "change": change, options.criterion: fit.criterion(options.criterion)}
        rows.append(row | {"N": fit.size} | ({"tail": tail} if options.select == "threshold" else {}))
    return pd.DataFrame(rows)


def _models(chosen: Chosen) -> pd.DataFrame:
    """Every model that was fitted, best first. One without an estimate has no N."""
    found, options = chosen.found, chosen.options
    fitted = joined(found.visited)
    if options.select != "all":
        fitted = Visited(*(part[np.unique(fitted.masks, axis=0, return_index=True)[1]] for part in fitted))
    fitted = Visited(*(part[np.argsort(fitted.criterion, kind="stable")] for part in fitted))
    has_estimate = np.isfinite(fitted.size)
    criterion = np.where(has_estimate, fitted.criterion, np.nan)
    is_term = found.space.orders > 1
    names = np.array(found.space.names, object)[is_term]
    columns = {
        "terms": [", ".join(names[mask]) or "none" for mask in fitted.masks[:, is_term]],
        "N": np.where(has_estimate, fitted.size, np.nan),
        options.criterion: criterion,
        "difference": (criterion - found.fit.criterion(options.criterion)).round(6),
        "n_parameters": fitted.n_parameters,
    }
    return pd.DataFrame(columns | ({"weight": weights(fitted.criterion)} if options.select == "all" else {}))


def absorbing_evidence(chosen: Chosen) -> pd.DataFrame:
    """BIC and N under each absorbing list, the chosen one first."""
    rivals = sorted(chosen.rivals, key=lambda found: (found is not chosen.found, float(found.fit.bic)))
    values = np.array([float(found.fit.bic) for found in rivals])
    known = np.where(np.isfinite(values), values, np.nan)
    columns = {
        "absorbing": [", ".join(found.space.model.absorbing) or "(none)" for found in rivals],
        "bic": known,
        "difference": (known - known[0]).round(6),
        "weight": weights(values).round(6),
        "N": [_size(found) for found in rivals],
        "terms": [_terms(found) for found in rivals],
    }
    return pd.DataFrame(columns)


def _left_out(chosen: Chosen) -> pd.DataFrame:
    rows = [
        (name, _size(found), _terms(found) if found and found.fit.valid else "no estimate")
        for name, found in chosen.left_out.items()
    ]
    return pd.DataFrame(rows, columns=["without", "N", "terms"])


def _comparison(first: Chosen) -> pd.DataFrame:
    rows = [
        (
            each.space.model,
            each.estimates()["N"],
            float(fit.aic),
            float(fit.bic),
            int(fit.n_parameters),
            _terms(each.found),
        )
        for each in (first, *first.compared)
        if isinstance(each, Chosen) and (fit := each.fit)
    ]
    return common.comparison(rows)
