"""The tables of a fit, and its entries in the JSON."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.report.findings import Estimation, Outlook, Paths
from popest_jax.epidemic.report.scores import HUB_LEVELS
from popest_jax.inference.diagnostics import summarise
from popest_jax.inference.quantiles import quantiles
from popest_jax.results import Estimate, Result

Edges = Float[np.ndarray, " edge"]

TABLES = (
    *("fitted", "reproduction", "nowcast", "forecast", "forecast_quantiles", "forecast_weekly"),
    *("forecast_weekly_quantiles", "streams", "outlook", "checks", "comparison", "backtest"),
    *("backtest_forecasts", "groups"),
)
_KEYS = ("estimate", "lower", "upper")
_UNSETTLED = 0.995


def limits(draws: Paths, level: float, whole: bool = True) -> dict[str, np.ndarray]:
    """The median and the central interval of each column. Those of counts are `whole` numbers."""
    found = quantiles(draws, np.array([1, 1 - level, 1 + level]) / 2)
    return dict(zip(_KEYS, found.round() if whole else found, strict=True))


def outlook_tables(
    series: Series, ahead: Outlook, totals: Mapping[str, Estimate], level: float
) -> dict[str, pd.DataFrame]:
    """The tables of the outbreak's past, present and future, by name."""
    times = {series.clock: series.labels(series.edges[1:])}
    made = {
        "fitted": _fitted(series, series.typical, ahead, 0, level),
        "reproduction": pd.DataFrame(times | limits(ahead.reproduction, level, whole=False)),
    }
    if ahead.nowcast is not None and ahead.completeness is not None:
        first = min(int(np.argmax(np.append(ahead.completeness < _UNSETTLED, True))), len(series.counts) - 1)
        columns = {"reported": series.counts, "completeness": ahead.completeness}
        columns |= limits(ahead.nowcast, level)
        made["nowcast"] = pd.DataFrame(times | columns)[first:].reset_index(drop=True)
    if len(ahead.edges) > 1:
        made |= _forecast_tables(series, ahead, level)
    if series.streams:
        made["streams"] = pd.concat(
            [_stream(series, ahead, stream, level) for stream in range(len(series.streams))],
            ignore_index=True,
        )
    rows = {name: {key: getattr(total, key) for key in _KEYS} for name, total in totals.items()}
    peak = np.array(list(rows["peak_time"].values()), float)
    if not series.dated:
        rows["peak_time"] = dict(zip(_KEYS, series.labels(peak), strict=True))
    made["outlook"] = pd.DataFrame.from_dict(rows, orient="index").rename_axis("quantity")
    for name, time in zip(("date", "earliest", "latest"), peak, strict=True) if series.dated else ():
        made["outlook"][name] = np.array(
            [series.spelled(time) if np.isfinite(time) else "NaT", "NaT", "NaT"], "M8[s]"
        )
    return made


def _fitted(series: Series, counts: np.ndarray, ahead: Outlook, stream: int, level: float) -> pd.DataFrame:
    predicted = limits(ahead.scattered[stream], level)
    columns = {"start": series.labels(series.edges[:-1]), series.clock: series.labels(series.edges[1:])}
    bands = {"predicted_lower": predicted["lower"], "predicted_upper": predicted["upper"]}
    return pd.DataFrame(
        columns | {"cases": counts, **limits(ahead.expected[stream], level, whole=False), **bands}
    )


def _stream(series: Series, ahead: Outlook, index: int, level: float) -> pd.DataFrame:
    """A further stream's counts beside their predictive intervals, and then its forecast."""
    name, counts = list(series.streams.items())[index]
    parts = (limits(draws[index + 1], level) for draws in (ahead.scattered, ahead.forecasts))
    times = {series.clock: series.labels(np.append(series.edges[1:], ahead.edges[1:]))}
    known = pd.DataFrame({"stream": name, **times, "count": np.append(counts, np.nan * ahead.edges[1:])})
    return known.join(pd.concat(map(pd.DataFrame, parts), ignore_index=True))


def _forecast_tables(series: Series, ahead: Outlook, level: float) -> dict[str, pd.DataFrame]:
    draws, edges = ahead.forecasts[0], ahead.edges
    sets = {"forecast": (draws, edges)}
    if series.unit == "day" and series.step == 1 and not series.prevalence and (weeks := draws.shape[1] // 7):
        sets["forecast_weekly"] = (
            draws[:, : 7 * weeks].reshape(-1, weeks, 7).sum(2),
            edges[: 7 * weeks + 1 : 7],
        )
    made = {}
    for name, (draws, edges) in sets.items():
        made[name] = pd.DataFrame(
            {series.clock: series.labels(edges[1:]), **limits(draws, level), "mean": draws.mean(0)}
        )
        made[f"{name}_quantiles"] = _hub_table(
            series, draws, edges, "weekly cases" if "weekly" in name else "cases"
        )
    return made


def _hub_table(series: Series, draws: Paths, edges: Edges, target: str) -> pd.DataFrame:
    horizons = np.repeat(np.arange(1, len(edges)), len(HUB_LEVELS))
    return pd.DataFrame(
        {
            "reference_date": series.labels(edges[0] + 0 * horizons),
            "target": target,
            "horizon": horizons,
            "target_end_date": series.labels(edges[horizons]),
            "output_type": "quantile",
            "output_type_id": np.tile(HUB_LEVELS, len(edges) - 1),
            "value": quantiles(draws, HUB_LEVELS).T.ravel().round(),
        }
    )


def summarised_totals(ahead: Outlook, found: Estimation, level: float) -> dict[str, Estimate]:
    """No more cases can be reported than N counts, so the final size keeps within N's own limits."""
    totals = {name: summarise(draws, level) for name, draws in ahead.totals.items()}
    if not found.drifting and (size := found.estimates.get("N")) and size.upper is not None:
        least = float(ahead.totals["final_size"].min())
        cut = {key: min(getattr(totals["final_size"], key), max(getattr(size, key), least)) for key in _KEYS}
        totals["final_size"] = dataclasses.replace(totals["final_size"], **cut)
    return totals


def outlook_entries(series: Series, totals: Mapping[str, Estimate]) -> dict[str, dict[str, object]]:
    """The peak, the final size and the attack rate, for the JSON."""
    entries = {name: {key: getattr(total, key) for key in _KEYS} for name, total in totals.items()}
    for key, time in entries["peak_time"].items():
        known = series.spelled(time) if series.dated else float(series.labels(time))
        entries["peak_time"][key] = known if np.isfinite(time) else None
    return entries


def present_entries(ahead: Outlook, level: float) -> Mapping[str, object]:
    """The chance that R is above 1, the doubling time (negative for halving), and the forecast's total."""
    growth = float(np.median(ahead.now["growth_rate"]))
    entries = {
        "chance_R_above_1": float(np.mean(ahead.now["R_now"] > 1)),
        "doubling_time": np.log(2) / (growth or 1e-300),
    }
    if len(ahead.edges) > 1:
        total = limits(ahead.forecasts[0].sum(1, keepdims=True), level)
        return entries | {"forecast_total": {key: float(value[0]) for key, value in total.items()}}
    return entries


def backtest_summary(scores: pd.DataFrame) -> dict[str, float]:
    """The geometric mean of each forecast's score over the naive one's, and how often the intervals held."""
    ratios = (scores["wis"] + 1e-3) / (scores["naive_wis"] + 1e-3)
    totals = scores["observed"].between(scores["lower"], scores["upper"])
    relative = float(np.exp(np.log(ratios).mean()))
    return {
        "forecasts": len(scores),
        "relative_wis": relative,
        "coverage": float(scores["coverage"].mean()),
        "coverage_of_totals": float(totals.mean()),
    }


def group_table(fits: Mapping[str, Result]) -> pd.DataFrame:
    """One row for each group, the fastest growing first."""

    def row(fit: Result) -> dict[str, object]:
        def spread(name: str, values: Mapping[str, object]) -> dict[str, object]:
            return {f"{name}_{key}".removesuffix("_estimate"): values[key] for key in _KEYS if values}

        return {
            "cases": fit.details["cases"],
            **spread("growth_rate", fit.estimates["growth_rate"].to_dict()),
            "doubling_time": fit.details["doubling_time"],
            **spread("R_now", fit.estimates["R_now"].to_dict()),
            "chance_R_above_1": fit.details["chance_R_above_1"],
            **spread("forecast", fit.details.get("forecast_total", {})),
            **(
                {"relative_wis": fit.details["backtest"]["relative_wis"]} if "backtest" in fit.details else {}
            ),
        }

    table = pd.DataFrame.from_dict({name: row(fit) for name, fit in fits.items()}, orient="index")
    return table.sort_values("growth_rate", ascending=False, kind="stable").rename_axis("group")
