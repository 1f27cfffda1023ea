"""One series, from its data to its result."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic import checks, plots, wording
from popest_jax.epidemic.comparison import compared, pointwise_terms
from popest_jax.epidemic.dynamics import Dynamics
from popest_jax.epidemic.estimation import Estimation, estimate
from popest_jax.epidemic.outlook import Outlook, outlook
from popest_jax.epidemic.series import Series
from popest_jax.epidemic.settings import Settings
from popest_jax.epidemic.specification import build_target
from popest_jax.errors import ConvergenceError, EstimationError
from popest_jax.results import Result, format_number


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """`Result.fitted`: the series as it was read, draws of the forecast, and each compared model's result."""

    series: Series
    forecasts: Float[np.ndarray, "draw interval"]
    models: Mapping[str, Result] = dataclasses.field(default_factory=dict)


def fit_series(series: Series, settings: Settings, common: Mapping[str, Any]) -> Result:
    """`common` holds the table's notes and the provenance."""
    fits = {model.name: _fit_model(series, model, settings, common) for model in settings.models}
    results = {name: result for name, (_, result) in fits.items()}
    if len(fits) == 1:
        return next(iter(results.values()))
    table, notes = compared({name: found for name, (found, _) in fits.items()}, series, settings)
    best, second = results[table.index[0]], table.index[1]
    if settings.method == "nuts":
        factor = np.exp(min(table["log_evidence"].iloc[0] - table["log_evidence"].iloc[1], 700))
        size = "over 1,000" if factor > 1000 else f"{factor:.3g}"
        margin = f"a Bayes factor of {size}{', which is weak evidence' * bool(factor < 3)}"
    else:
        margin = f"an AIC lower by {table['aic'].iloc[1] - table['aic'].iloc[0]:.1f}"
    return dataclasses.replace(
        best,
        headline=f"The data prefer {table.index[0]} to {second}, by {margin}. Under it, {best.headline}",
        tables={"comparison": table, **best.tables},
        shown=["comparison", *best.shown],
        notes=[*best.notes, *notes],
        details={
            **best.details,
            "models": {
                name: {"estimates": fit.estimates, "notes": fit.notes} for name, fit in results.items()
            },
        },
        fitted=dataclasses.replace(best.fitted, models=results),
    )


def _fit_model(
    series: Series, dynamics: Dynamics, settings: Settings, common: Mapping[str, Any]
) -> tuple[Estimation, Result]:
    target, priors = build_target(series, dynamics, settings)
    found = estimate(target, series, settings)
    result = Result(
        family="epidemic",
        headline=wording.headline(found, series, {}, settings.level),
        model=_model_facts(found, series, settings, priors),
        estimates=found.estimates,
        level=settings.level,
        converged=found.problem is None,
        log_likelihood=found.log_likelihood,
        n_parameters=target.coordinates.size,
        notes=[*common["notes"], *series.notes, *(found.posterior.notes() if found.posterior else ())],
        assumptions=wording.assumptions(found, series),
        details={
            "cases": int(series.cases),
            **({"decided_by_prior": found.vague} | found.posterior.details() if found.posterior else {}),
        },
        provenance=common["provenance"],
        posterior=found.posterior.draws() if found.posterior else {},
    )
    if found.problem:
        raise ConvergenceError(f"{dynamics.name}: " * (len(settings.models) > 1) + found.problem, result)
    return found, _completed(result, found, series, settings)


def _model_facts(
    found: Estimation, series: Series, settings: Settings, priors: Mapping[str, str]
) -> dict[str, Any]:
    target = found.target
    return {
        "kind": target.model.dynamics.name,
        "method": settings.method,
        "times": "counts" if series.times is None else "exact",
        "noise": target.model.noise,
        "calibrated": settings.calibration,
        "population": series.population and int(series.population),
        "degree": target.degree,
        "fixed": target.coordinates.fixed_values,
        "changes": list(series.labels(target.counted.grid.changes)),
        "min_r0": settings.min_r0,
        "priors": priors,
    }


def _completed(result: Result, found: Estimation, series: Series, settings: Settings) -> Result:
    """Add what only a converged fit deserves: its checks, its outlook and its plots."""
    generator, level = np.random.default_rng([settings.seed, 1]), settings.level
    ahead = outlook(found, series, settings, generator)
    if settings.forecast and not ahead.totals:
        raise EstimationError(
            "The data leave the rates too open for a forecast. "
            "Fix the infectious period with --fix, or use --method nuts."
        )
    replicated = checks.replicates(found, series, generator)
    tables = {"fitted": checks.fitted_table(found, series, replicated, level), **ahead.tables}
    tables["checks"] = checks.check_table(found, series, settings, replicated, generator)
    misfits, notes = checks.misfit_notes(tables["checks"], found), wording.notes(found, series, settings)
    drawings = {
        "fit": partial(plots.draw_fit, fitted=tables["fitted"], forecast=None, step=series.step, level=level)
    }
    if settings.forecast:
        drawings = {"forecast": partial(drawings["fit"], forecast=tables["forecast"]), **drawings}
    details: dict[str, Any] = {"misfit": any(note.startswith(checks.MISFIT) for note in misfits)}
    if ahead.totals:
        details["outlook"], tables["outlook"] = _outlook_entries(ahead, series)
        drawings["reproduction"] = partial(plots.draw_reproduction, table=tables["reproduction"], level=level)
    else:
        notes.append("The rates are too open to project the peak, the final size or the reproduction number.")
    posterior = dict(result.posterior)
    if found.posterior:
        drawings["posterior"] = partial(
            plots.draw_posterior, draws=found.posterior.values, estimates=found.estimates
        )
    if found.posterior and settings.alone:
        by_chain = (settings.chains, -1, int(series.reported.sum()))
        posterior["log_likelihood/cases"] = pointwise_terms(found, series, generator).reshape(by_chain)
        posterior["posterior_predictive/cases"] = replicated[:, series.reported].reshape(by_chain)
    return dataclasses.replace(
        result,
        headline=wording.headline(found, series, ahead.totals, level)
        + " But the model does not fit this series: see the notes." * details["misfit"],
        notes=[*misfits, *result.notes, *notes],
        tables=tables,
        shown=[name for name in ("outlook", "forecast") if name in tables],
        plots=drawings,
        details={**result.details, **details},
        posterior=posterior,
        fitted=Fitted(series, ahead.forecasts),
    )


def _outlook_entries(ahead: Outlook, series: Series) -> tuple[dict[str, Any], pd.DataFrame]:
    """The totals as values, and as text: one column of a table cannot hold both dates and numbers."""
    keys = ("estimate", "lower", "upper")
    values = {name: {key: getattr(total, key) for key in keys} for name, total in ahead.totals.items()}
    texts = {name: {key: format_number(value) for key, value in row.items()} for name, row in values.items()}
    texts["peak_time"] = wording.timed(ahead.totals["peak_time"], series)
    if series.dated:
        values["peak_time"] = {
            key: text if np.isfinite(values["peak_time"][key]) else None
            for key, text in texts["peak_time"].items()
        }
    return values, pd.DataFrame.from_dict(texts, orient="index").rename_axis("quantity")
