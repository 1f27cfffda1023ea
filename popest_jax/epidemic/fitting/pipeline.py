"""One series, from its data to its result."""

import dataclasses
from collections.abc import Mapping
from functools import partial

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting import backtest, outlook
from popest_jax.epidemic.fitting.comparison import preferred
from popest_jax.epidemic.fitting.estimation import Job, estimate, prepare
from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.models.base import Dynamics
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report import checks, notes, plots, tables
from popest_jax.epidemic.report.findings import Estimation, Outlook
from popest_jax.errors import ConvergenceError, EstimationError
from popest_jax.results import Result


@dataclasses.dataclass(frozen=True, eq=False)
class Fitted:
    """`Result.fitted`.

    Attributes:
        series: as it was read.
        forecasts: draws of the counts to come.
        nowcasts: with report dates, draws of each interval's count once all its reports are in.
        models: each compared model's result.
    """

    series: Series
    forecasts: Float[np.ndarray, "draw interval"]
    nowcasts: Float[np.ndarray, "draw interval"] | None = None
    models: Mapping[str, Result] = dataclasses.field(default_factory=dict)


def fit_series(job: Job) -> Result:
    """Fit each model, and give the result of the one that the data prefer."""
    fits = {model.name: _fit_model(job, model) for model in job.options.models}
    return next(iter(fits.values()))[1] if len(fits) == 1 else preferred(fits)


def _fit_model(job: Job, dynamics: Dynamics) -> tuple[Estimation, Result]:
    options, generator = job.options, np.random.default_rng([job.options.seed, 1])
    parameters, reporting, edges = prepare(job, dynamics)
    series = reporting.series
    found, past, now = estimate(job, parameters, reporting)
    result = Result(
        family="epidemic",
        headline=notes.headline(found, series, None, options.level),
        read=notes.what_was_read(job.series),
        model=_model_facts(parameters, series, options),
        estimates=found.estimates,
        level=options.level,
        converged=found.problem is None,
        log_likelihood=found.log_likelihood,
        n_parameters=found.size,
        notes=[*series.notes, *notes.doubts(found), *notes.explanations(found, series, options)],
        assumptions=notes.assumptions(found, series, options),
        details={
            "cases": int(series.cases),
            **({"decided_by_prior": found.vague} if found.posterior else {}),
            **found.details,
        },
        posterior=found.posterior,
    )
    if found.problem:
        raise ConvergenceError(f"{dynamics.name}: " * (len(options.models) > 1) + found.problem, result)
    if past is None:
        if len(edges) > 1:
            raise EstimationError(
                "The data leave the rates too open for a forecast. Fix the infectious period with "
                "--fix, or use --method nuts."
            )
        note = "The rates are too open to project the peak, the final size or the reproduction number."
        return found, dataclasses.replace(
            result, notes=[*result.notes, note], fitted=Fitted(series, np.zeros((0, 0)))
        )
    if job.batched:
        future, smooth = job.batched.future, job.batched.smooth
    else:
        future = outlook.forecast(reporting, past, edges, options.seed)
        smooth = outlook.smoothed(reporting.system, past.values, reporting.past())[:2]
    ahead = outlook.outlook(reporting, past, future, edges, smooth, now, generator)
    result = _completed(result, found, series, ahead, options)
    if reporting.delay:
        result = dataclasses.replace(
            result, details={**result.details, "mean_report_delay": reporting.delay.mean}
        )
    if options.backtest:
        result = _backtested(result, reporting, dynamics, options, len(edges) - 1 or series.usual_horizon)
    return found, result


def _model_facts(parameters: Parameters, series: Series, options: Options) -> dict[str, object]:
    shown = {name: text for name, text in parameters.texts.items() if name not in ("lateness", "level")}
    return {
        "kind": parameters.dynamics.name,
        "transmission": "drifting" if parameters.drifting else "constant",
        "method": options.method,
        "sampler": "importance" if parameters.by_filter else "nuts" if options.method == "nuts" else None,
        "times": "counts" if series.times is None else "exact",
        "noise": parameters.noise,
        "calibrated": options.calibration,
        "population": series.population and int(series.population),
        "degree": options.degree if np.isfinite(parameters.dynamics.largest_r0) else None,
        "generation_time": options.generation_time,
        "delay": options.delay,
        "streams": dict(options.streams),
        "fixed": {name: value for name, value in parameters.fixed.items() if name != "stage_rate"},
        "changes": list(series.labels(parameters.changes)),
        "min_r0": options.min_r0,
        "priors": shown if options.method == "nuts" else {},
    }


def _completed(result: Result, found: Estimation, series: Series, ahead: Outlook, options: Options) -> Result:
    """Add what only a converged fit deserves: its outlook, its checks and its plots."""
    level, totals = options.level, tables.summarised_totals(ahead, found, options.level)
    made = tables.outlook_tables(series, ahead, totals, level)
    made["checks"] = checks.check_table(series, ahead.replicates, level)
    misfits = checks.misfit_notes(made["checks"], found)
    misfit, posterior = any(note.startswith(checks.MISFIT) for note in misfits), dict(result.posterior)
    if options.alone and found.terms is not None and found.replicates is not None:
        by_chain = (options.chains, -1, int(series.reported.sum()))
        posterior["log_likelihood/cases"] = found.terms.reshape(by_chain)
        posterior["posterior_predictive/cases"] = found.replicates.reshape(by_chain)
        posterior["observed_data/cases"] = series.typical[series.reported]
    details = {
        "misfit": misfit,
        "outlook": tables.outlook_entries(series, totals),
        **tables.present_entries(ahead, level),
    }
    shown = (
        ("forecast_weekly" if "forecast_weekly" in made else "forecast",)
        if found.drifting
        else ("outlook", "forecast")
    )
    return dataclasses.replace(
        result,
        headline=notes.headline(found, series, (ahead, totals), level)
        + " But the model does not fit this series: see the notes." * misfit,
        notes=[*misfits, *result.notes, *notes.outlook_notes(ahead)],
        tables=made,
        shown=[name for name in shown if name in made],
        plots=plots.drawings(made, series, found, level),
        details={**result.details, **details},
        posterior=posterior,
        thinning=dict.fromkeys(("log_likelihood", "posterior_predictive"), found.thinning),
        fitted=Fitted(series, ahead.forecasts[0], ahead.nowcast),
    )


def _backtested(
    result: Result, reporting: Reporting, dynamics: Dynamics, options: Options, ahead: int
) -> Result:
    chosen = {"models": (dynamics,), "transmission": result.model["transmission"]}
    options = dataclasses.replace(options, alone=False, leading=False, **chosen)
    scores, bands, failures = backtest.backtest(reporting, options, ahead)
    summary = tables.backtest_summary(scores)
    return dataclasses.replace(
        result,
        headline=f"{result.headline} {notes.backtest_sentence(summary, options.level)}",
        notes=[*result.notes, *failures],
        tables={**result.tables, "backtest": scores, "backtest_forecasts": bands},
        shown=[*result.shown, "backtest"],
        plots={
            **result.plots,
            "backtest": partial(
                plots.draw_backtest, fitted=result.tables["fitted"], bands=bands, level=options.level
            ),
        },
        details={**result.details, "backtest": summary},
    )
