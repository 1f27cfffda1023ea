"""One series, from its data to its result."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting import backtest, estimation, outlook
from popest_jax.epidemic.fitting.comparison import preferred
from popest_jax.epidemic.fitting.outlook import Followed
from popest_jax.epidemic.fitting.parameters import Parameters, choose_parameters, is_drifting
from popest_jax.epidemic.fitting.reporting import Reporting, describe_reporting
from popest_jax.epidemic.models.base import Dynamics
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report import checks, notes, plots, tables
from popest_jax.epidemic.report.findings import Estimation, Outlook, Values
from popest_jax.epidemic.solvers.importance import Sample
from popest_jax.errors import ConvergenceError, EstimationError
from popest_jax.inference.diagnostics import summarise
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


class Job(NamedTuple):
    """A series to fit, with the sample of its parameters if that was taken in a batch with others."""

    series: Series
    options: Options
    sample: Sample | None = None


def prepare(series: Series, dynamics: Dynamics, options: Options) -> tuple[Parameters, Reporting]:
    """The model's parameters, and how the series was reported."""
    if (options.calibration or is_drifting(series, options)) and not options.changes:
        series = series.from_first_case()
    parameters = choose_parameters(series, dynamics, options)
    return parameters, describe_reporting(series, parameters, options)


def fit_series(job: Job) -> Result:
    """Fit each model, and give the result of the one that the data prefer."""
    fits = {model.name: _fit_model(job, model) for model in job.options.models}
    return next(iter(fits.values()))[1] if len(fits) == 1 else preferred(fits)


def estimate(
    parameters: Parameters, reporting: Reporting, options: Options, sample: Sample | None = None
) -> tuple[Estimation, Followed | None, Values]:
    """The parameters, the filter's pass through the series under them, and R and the growth rate now."""
    if parameters.by_filter:
        return estimation.estimate(parameters, reporting, options, sample)
    from popest_jax.epidemic.fitting.curve import (
        estimation as curve,
    )  # NumPyro and diffrax are slow to import.

    found = curve.estimate(parameters, reporting, options)
    if found.problem or found.values is None:
        return found, None, {}
    past = outlook.follow_past(reporting, found.values)
    if (sound := np.asarray(np.isfinite(past.belief.covariance).all((0, 1)))).mean() < 0.95:
        return found, None, {}
    past = past.take(sound)
    now = outlook.now(reporting, past, np.random.default_rng([options.seed, 5]))
    estimates = {**found.estimates, **{name: summarise(draws, options.level) for name, draws in now.items()}}
    return dataclasses.replace(found, estimates=estimates), past, now


def _fit_model(job: Job, dynamics: Dynamics) -> tuple[Estimation, Result]:
    options, generator = job.options, np.random.default_rng([job.options.seed, 1])
    parameters, reporting = prepare(job.series, dynamics, options)
    series = reporting.series
    found, past, now = estimate(parameters, reporting, options, job.sample)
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
    ahead = _horizon(series, options, parameters.drifting)
    if past is None:
        if ahead:
            raise EstimationError(
                "The data leave the rates too open for a forecast. Fix the infectious period with "
                "--fix, or use --method nuts."
            )
        note = "The rates are too open to project the peak, the final size or the reproduction number."
        return found, dataclasses.replace(
            result, notes=[*result.notes, note], fitted=Fitted(series, np.zeros((0, 0)))
        )
    result = _completed(
        result, found, series, outlook.outlook(reporting, past, now, ahead, generator), options
    )
    if reporting.delay:
        result = dataclasses.replace(
            result, details={**result.details, "mean_report_delay": reporting.delay.mean}
        )
    if options.backtest:
        result = _backtested(result, reporting, dynamics, options, ahead or _horizon(series, options, True))
    return found, result


def _horizon(series: Series, options: Options, drifting: bool) -> int:
    if options.forecast is not None:
        return options.forecast
    return drifting * (
        14 if series.step < 2 and (series.unit == "day" or (series.unit is None and series.step == 1)) else 4
    )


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
    options = dataclasses.replace(
        options, transmission=result.model["transmission"], alone=False, leading=False
    )
    scores, bands, failures = backtest.backtest(
        reporting, options, ahead, partial(prepare, dynamics=dynamics), estimate
    )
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
