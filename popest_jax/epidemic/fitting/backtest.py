"""Forecasts from earlier dates, made from what was known then, and scored against what followed."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting import outlook, posterior
from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report.scores import naive_forecast, weighted_interval_score
from popest_jax.epidemic.report.tables import limits
from popest_jax.errors import ConvergenceError, EstimationError, InputError, PopestError
from popest_jax.inference.groups import attempted, run_groups

_LEAST_HISTORY = 6
_SETTLED = 0.95  # A count is scored only once this share of it has been reported.


def origins(reporting: Reporting, count: int, ahead: int) -> list[int]:
    """After how many intervals each forecast is made: the latest that can be scored, up to a week apart."""
    series, delay = reporting.series, reporting.delay
    settled = (
        len(series.counts)
        if delay is None
        else int(np.max(np.flatnonzero(delay.completeness >= _SETTLED), initial=-1) + 1)
    )
    last, first = (
        settled - ahead,
        _LEAST_HISTORY * (2 if series.step < 2 and settled - ahead - count > 11 else 1),
    )
    if last - first + 1 < count:
        raise InputError(
            f"--backtest {count} needs {first + count - 1 + ahead} complete intervals for forecasts of "
            f"{ahead}, and "
            f"the series has {settled}. Lower --backtest or --forecast."
        )
    spacing = min(7 if series.step < 2 else 1, (last - first) // max(count - 1, 1))
    return [last - spacing * back for back in reversed(range(count))]


def backtest(
    reporting: Reporting,
    options: Options,
    ahead: int,
    prepare: Callable[..., tuple[Parameters, Reporting]],
    estimate: Callable,
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """One row of scores for each forecast, the forecasts themselves, and a note for each that failed."""
    series = reporting.series

    def prepared(origin: int) -> tuple[int, Parameters, Reporting, Options]:
        known = series.as_known_after(origin).checked()
        steps = zip(options.changes, reporting.changes, strict=True)
        then = dataclasses.replace(
            options, changes=tuple(given for given, time in steps if time < known.edges[-1])
        )
        return origin, *prepare(known, options=then), then

    cuts = {
        series.spelled(series.edges[origin]): attempted(prepared, origin)
        for origin in origins(reporting, options.backtest, ahead)
    }
    samples = posterior.sample_on_accelerator(
        {name: cut[1:] for name, cut in cuts.items() if isinstance(cut, tuple)}
    )
    jobs = {name: (*cut, samples.get(name)) if isinstance(cut, tuple) else cut for name, cut in cuts.items()}
    found = run_groups(partial(_scored, series, ahead, estimate), jobs, label="Backtesting")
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


def _scored(series: Series, ahead: int, estimate: Callable, job: tuple) -> tuple[pd.DataFrame, pd.DataFrame]:
    origin, parameters, reporting, options, sample = job
    found, past, _ = estimate(parameters, reporting, options, sample)
    if found.problem or past is None:
        raise ConvergenceError(found.problem or "The data leave the rates too open.")
    edges, truth = series.edges[origin : origin + ahead + 1], series.typical[origin : origin + ahead]
    if not (known := np.isfinite(truth)).any():
        raise EstimationError("No count was reported in the intervals that followed.")
    generator, shift = np.random.default_rng([options.seed, 6]), series.origin - reporting.series.origin
    draws = np.asarray(outlook.forecast(reporting, past, edges + shift, generator).predictions.count)[:, 0].T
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
