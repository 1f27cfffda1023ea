"""How good are the forecasts? `python -m benchmarks.epidemic_forecasts [real] [simulated]`"""

import sys
from collections.abc import Iterator

import numpy as np
import pandas as pd

from benchmarks.epidemic_real import GROUPED, SERIES, read
from popest_jax import epidemic
from popest_jax.cli.common import use_compilation_cache
from popest_jax.results.text import render_table

HORIZON = 7
OUTBREAKS = 50


def _daily_series() -> Iterator[tuple[str, str, np.ndarray]]:
    """Every daily series of at least 250 cases."""
    for name in (*SERIES[1:5], SERIES[6], "ebola_drc_2018", "covid_china_53_cities"):
        table = read(name)
        for group, rows in table.groupby(GROUPED[name]) if name in GROUPED else [("", table)]:
            if rows["cases"].sum() >= 250:
                yield (
                    "COVID-19 cities" if name.startswith("covid") else "other outbreaks",
                    f"{name} {group}",
                    rows["cases"].to_numpy(float),
                )


def _crps(draws: np.ndarray, observed: np.ndarray) -> np.ndarray:
    ranks = (2 * np.arange(1, len(draws) + 1) - len(draws) - 1)[:, None]
    return np.abs(draws - observed).mean(0) - (ranks * np.sort(draws, 0)).sum(0) / len(draws) ** 2


def _naive(past: np.ndarray) -> np.ndarray:
    """The last value, spread by a random walk of the changes so far, of either sign."""
    known = np.maximum(past[np.isfinite(past)], 0)
    changes = np.random.default_rng(0).choice(np.append(np.diff(known), -np.diff(known)), (4000, HORIZON))
    return np.maximum(known[-1] + changes.cumsum(1), 0)


def real() -> Iterator[pd.DataFrame]:
    """Default forecasts of a week, made 3 days before and 7 days after the peak of the weekly mean."""
    cuts = {}
    for kind, name, counts in _daily_series():
        peak = int(pd.Series(counts).rolling(7, center=True, min_periods=4).mean().idxmax()) + 1
        for when, cut in (("before the peak", peak - 3), ("after the peak", peak + 7)):
            if 5 <= cut <= len(counts) - HORIZON:
                cuts[f"{name}, {when}"] = (when, kind, counts[:cut], counts[cut : cut + HORIZON])
    data = pd.concat(
        pd.DataFrame({"cut": key, "day": range(len(past)), "cases": past})
        for key, (_, _, past, _) in cuts.items()
    )
    result = epidemic.fit(data, by="cut", forecast=HORIZON, cumulative=False)
    print(f"{len(result.failures)} of {len(cuts)} fits failed", *result.failures.items(), sep="\n")
    rows = []
    for key in cuts.keys() - result.failures.keys():
        when, kind, past, future = cuts[key]
        row, scored = {"when": when, "series": kind}, future >= 0
        for label, draws in (("model", result.groups[key].fitted.forecasts), ("naive", _naive(past))):
            lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
            row[f"{label}_coverage"] = 100 * ((lower <= future) & (future <= upper))[scored].mean()
            row[f"{label}_crps"] = _crps(draws, future)[scored].mean()
        rows.append(row | {"model_better": row["model_crps"] < row["naive_crps"], "forecasts": 1})
    totals = {"forecasts": "sum", "model_better": "sum"}
    means = dict.fromkeys(("model_coverage", "naive_coverage", "model_crps", "naive_crps"), "mean")
    yield pd.DataFrame(rows).groupby(["when", "series"]).agg(totals | means)


def simulated() -> Iterator[pd.DataFrame]:
    """Exact epidemics that peak near day 29, with the infectious period known and N not."""
    whole = {seed: epidemic.simulate(intervals=150, seed=seed).data for seed in range(OUTBREAKS)}
    rows = []
    for cut in (22, 36):
        data = pd.concat(counts[:cut].assign(seed=seed) for seed, counts in whole.items())
        result = epidemic.fit(data, by="seed", fix={"gamma": 0.2}, forecast=HORIZON, cumulative=False)
        for seed, fit in result.groups.items():
            cases = whole[int(seed)]["cases"].to_numpy()
            row = {"cut_at_day": cut, "fits": str(seed) not in result.failures}
            if row["fits"]:
                forecast, final = fit.tables["forecast"], fit.details["outlook"]["final_size"]
                future = cases[cut : cut + HORIZON]
                row["forecast_coverage"] = (
                    100 * ((forecast["lower"] <= future) & (future <= forecast["upper"])).mean()
                )
                row["final_size_coverage"] = 100 * (final["lower"] <= cases.sum() <= final["upper"])
                row["final_size_ratio"] = final["estimate"] / cases.sum()
            rows.append(row)
    coverages = dict.fromkeys(("forecast_coverage", "final_size_coverage"), "mean")
    yield (
        pd.DataFrame(rows)
        .groupby("cut_at_day")
        .agg({"fits": "sum", **coverages, "final_size_ratio": "median"})
    )


if __name__ == "__main__":
    use_compilation_cache()
    for job in (real, simulated):
        if job.__name__ in (sys.argv[1:] or [job.__name__]):
            for table in job():
                print(f"{job.__name__}\n{render_table(table)}\n", flush=True)
