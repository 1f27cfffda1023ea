"""Several models on one series, compared by marginal likelihood and by leaving out one interval at a time."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import softmax

from popest_jax.epidemic.fitting import evidence
from popest_jax.epidemic.report.findings import Estimation
from popest_jax.results import Result


def preferred(fits: Mapping[str, tuple[Estimation, Result]]) -> Result:
    """The result of the best model, with the comparison and the others' results."""
    results = {name: fit[1] for name, fit in fits.items()}
    found = {name: fit[0] for name, fit in fits.items()}
    table, notes = (
        _by_evidence(found) if all(fit.evidence for fit in found.values()) else (_by_aic(results), [])
    )
    table = table.assign(
        R0=np.array([found[name].estimates["R0"].estimate for name in table.index])
    ).rename_axis("model")
    best, second = results[table.index[0]], table.index[1]
    if "aic" in table:
        margin = f"an AIC lower by {table['aic'].iloc[1] - table['aic'].iloc[0]:.1f}"
    else:
        factor = 1 / max(table["bayes_factor"].iloc[1], 1e-300)
        margin = f"a Bayes factor of {'over 1,000' if factor > 1000 else f'{factor:.3g}'}"
        margin += ", which is weak evidence" * bool(factor < 3)
        if not best.model["calibrated"]:
            notes.append(
                "Without calibration the comparison overstates the evidence when an outbreak began "
                "with few cases."
            )
    each = {name: {"estimates": fit.estimates, "notes": fit.notes} for name, fit in results.items()}
    return dataclasses.replace(
        best,
        headline=f"The data prefer {table.index[0]} to {second}, by {margin}. Under it: {best.headline}",
        tables={"comparison": table, **best.tables},
        shown=["comparison", *best.shown],
        notes=[*best.notes, *notes],
        details={**best.details, "models": each},
        fitted=dataclasses.replace(best.fitted, models=results),
    )


def _by_aic(results: Mapping[str, Result]) -> pd.DataFrame:
    rows = {name: {"log_likelihood": fit.log_likelihood, "aic": fit.aic} for name, fit in results.items()}
    table = pd.DataFrame.from_dict(rows, orient="index")
    return table.assign(weight=softmax(-table["aic"].to_numpy() / 2)).sort_values("aic", kind="stable")


def _by_evidence(fits: Mapping[str, Estimation]) -> tuple[pd.DataFrame, list[str]]:
    columns = ["log_evidence", "log_evidence_error"]
    table = pd.DataFrame([fit.evidence for fit in fits.values()], list(fits), columns)
    table = table.sort_values("log_evidence", ascending=False, kind="stable")
    left_out = {name: evidence.leave_one_out(np.asarray(fits[name].terms)) for name in table.index}
    terms = np.array([found.terms for found in left_out.values()])
    table["bayes_factor"] = np.exp(table["log_evidence"] - table["log_evidence"].iloc[0])
    table["elpd_loo"] = terms.sum(1)
    table["elpd_difference_error"] = np.sqrt(terms.shape[1]) * np.std(terms - terms[0], 1)
    notes = [
        f"Leave-one-out for {name} is unreliable in {doubtful} intervals, which sway the fit (Pareto k "
        "above 0.7)."
        for name, found in left_out.items()
        if (doubtful := int((found.shapes > evidence.UNRELIABLE_SHAPE).sum()))
    ]
    return table, notes
