"""Forecasts from earlier dates, made from what was known then, and scored against what followed."""

import dataclasses
from functools import partial

import numpy as np
import pandas as pd

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting import outlook
from popest_jax.epidemic.fitting.batches import run_jobs
from popest_jax.epidemic.fitting.estimation import Job, estimate, prepare
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report.scores import naive_forecast, weighted_interval_score
from popest_jax.epidemic.report.tables import limits
from popest_jax.errors import ConvergenceError, EstimationError, InputError, PopestError
from popest_jax.inference.groups import attempted

_LEAST_HISTORY = 6
_SETTLED = 0.95  # A count is scored only once this share of it has been reported.


def _origins(reporting: Reporting, count: int, ahead: int) -> list[int]:
    """After how many intervals each forecast is made: the latest that can be scored, up to a week apart."""
    series, delay = reporting.series, reporting.delay
    settled = len(series.counts)
    if delay is not None:
        settled = int(np.max(np.flatnonzero(delay.completeness >= _SETTLED), initial=-1) + 1)
    last = settled - ahead
    first = _LEAST_HISTORY * (2 if series.step < 2 and last - count > 11 else 1)
    if last - first + 1 < count:
        raise InputError(
            f"--backtest {count} needs {first + count - 1 + ahead} complete intervals for forecasts of "
            f"{ahead}, and the series has {settled}. Lower --backtest or --forecast."
        )
    spacing = min(7 if series.step < 2 else 1, (last - first) // max(count - 1, 1))
    return [last - spacing * back for back in reversed(range(count))]


def backtest(
    reporting: Reporting, options: Options, ahead: int
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """One row of scores for each forecast, the forecasts themselves, and a note for each that failed."""
    series = reporting.series

    def job(origin: int) -> Job:
        known, edges = series.as_known_after(origin).checked(), series.edges[origin : origin + ahead + 1]
        steps = zip(options.changes, reporting.changes, strict=True)
        changes = tuple(given for given, time in steps if time < known.edges[-1])
        return Job(known, dataclasses.replace(options, changes=changes), edges - edges[0])

    origins = _origins(reporting, options.backtest, ahead)
    jobs = {series.spelled(series.edges[origin]): attempted(job, origin) for origin in origins}
    found = run_jobs(partial(_scored, series), jobs, "Backtesting")
    failures = [
        f"No forecast could be made on {name}. {error}"
        for name, error in found.items()
        if isinstance(error, PopestError)
    ]
    if not (scored := [pair for pair in found.values() if isinstance(pair, tuple)]):
        raise EstimationError(failures[0])
    return (
        pd.concat([row for row, _ in scored], ignore_index=True),
        pd.concat([bands for _, bands in scored], ignore_index=True),
        failures,
    )


def _scored(series: Series, job: Job) -> tuple[pd.DataFrame, pd.DataFrame]:
    options, origin = job.options, len(job.series.counts)
    parameters, reporting, own_edges = prepare(job, options.models[0])
    found, past, _ = estimate(job, parameters, reporting)
    ahead = len(own_edges) - 1
    if found.problem or past is None:
        raise ConvergenceError(found.problem or "The data leave the rates too open.")
    edges, truth = series.edges[origin : origin + ahead + 1], series.typical[origin : origin + ahead]
    if not (known := np.isfinite(truth)).any():
        raise EstimationError("No count was reported in the intervals that followed.")
    future = job.batched.future if job.batched else outlook.forecast(reporting, past, own_edges, options.seed)
    draws, generator = outlook.counts_ahead(reporting, future)[0], np.random.default_rng([options.seed, 7])
    history, made = reporting.series, series.labels(edges[0])
    rates, bands = history.typical / history.lengths, limits(draws, options.level)
    naive = {"naive_wis": 1} | (
        {"last_week_wis": 7} if series.step == 1 and series.has_weekdays and len(rates) > 8 else {}
    )
    forecasts = {"wis": draws} | {
        name: naive_forecast(rates, lag, ahead, generator) * np.diff(edges) for name, lag in naive.items()
    }
    scores = {
        name: float(weighted_interval_score(paths[:, known], truth[known]).mean())
        for name, paths in forecasts.items()
    }
    total = {
        name: value[0] for name, value in limits(draws[:, known].sum(1, keepdims=True), options.level).items()
    }
    covered = float(np.mean(((bands["lower"] <= truth) & (truth <= bands["upper"]))[known]))
    row = {"origin": made, "observed": truth[known].sum(), **total, "coverage": covered, **scores}
    return pd.DataFrame([row]), pd.DataFrame(
        {"origin": made, series.clock: series.labels(edges[1:]), "observed": truth, **bands}
    )
