"""How good are the default forecasts? `python -m benchmarks.epidemic_forecasts [daily] [hub] [flusight]`

Every date is fixed beforehand, and each forecast is scored by the weighted interval score (WIS). With
`--tuning`, `daily` and `flusight` score the dates on which the constants were chosen, and otherwise others.
"""

import sys
from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from scipy.stats import nbinom

from benchmarks.epidemic_real import read
from popest_jax import Result, epidemic
from popest_jax.cli.common import use_compilation_cache
from popest_jax.epidemic.report.scores import naive_forecast, weighted_interval_score
from popest_jax.results.text import render_table

HORIZON = 14
TUNING = "--tuning" in sys.argv


def _forecasts(pasts: Mapping[tuple, np.ndarray], step: int, ahead: int) -> dict[tuple, np.ndarray]:
    parts = (
        pd.DataFrame({"cut": number, "day": step * np.arange(len(past)), "cases": past})
        for number, past in enumerate(pasts.values())
    )
    result = epidemic.fit(pd.concat(parts), by="cut", forecast=ahead, cumulative=False)
    print(f"{len(result.failures)} of {len(pasts)} fits failed", *result.failures.items(), sep="\n")
    fits = zip(pasts, result.groups.values(), strict=True)
    return {key: fit.fitted.forecasts for key, fit in fits if isinstance(fit, Result)}


def _tuning_series() -> Iterator[tuple[str, np.ndarray, range]]:
    """Each series on which the constants were chosen, and after how many days its forecasts were made."""
    for country, rows in read("covid_europe_2020").groupby("country"):
        yield str(country), rows["cases"].to_numpy(float), range(74, 167, 13)
        yield str(country), rows["deaths"].to_numpy(float), range(90, 167, 19)
    yield "covid_italy", read("covid_italy")["confirm"].to_numpy(float), range(20, 117, 12)
    yield "covid_england", read("covid_england")["cases"].to_numpy(float), range(60, 470, 31)
    names = ("flu_baltimore_1918", "h1n1_wsu_2009", "sars_hong_kong_2003")
    others = {name: read(name)["cases"] for name in (*names, "zika_girardot_2015", "zika_san_andres_2015")}
    waves = read("ebola_drc_2018").groupby("wave")["cases"]
    others |= {f"ebola wave {wave}": waves.get_group(wave) for wave in (2, 3)}
    for name, counts in others.items():
        yield name, counts.to_numpy(float), range(21, len(counts) - HORIZON, len(counts) // 6)
    cities = read("covid_china_53_cities").groupby("region")["cases"]
    for city in cities.sum().nlargest(10).index:
        yield str(city), cities.get_group(city).to_numpy(float), range(12, 27, 10)


def _other_dates() -> Iterator[tuple[str, np.ndarray, range]]:
    """The same series, halfway between those dates."""
    for name, counts, days in _tuning_series():
        yield name, counts, range(days.start + days.step // 2, days.stop, days.step)


def _other_series() -> Iterator[tuple[str, np.ndarray, range]]:
    """Those that played no part."""
    cities = read("covid_china_53_cities").groupby("region")["cases"]
    for city in cities.sum().index.difference(cities.sum().nlargest(10).index):
        yield str(city), cities.get_group(city).to_numpy(float), range(14, 27, 7)
    others = {name: read(name)["cases"] for name in ("ebola_kikwit_1995", "smallpox_abakaliki_1967")}
    others["sars_canada_2003"] = read("sars_canada_2003").filter(like="cases").sum(axis=1)
    others["ebola wave 1"] = read("ebola_drc_2018").query("wave == 1")["cases"]
    for name in ("measles_hagelloch_1861_linelist", "mers_korea_2015_linelist"):
        others[name] = (
            pd.to_datetime(read(name)["onset"]).value_counts().sort_index().asfreq("D", fill_value=0)
        )
    for name, counts in others.items():
        yield name, counts.to_numpy(float), range(14, len(counts) - HORIZON + 1, 7)


def trend_filter(counts: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A simple rival: a Kalman filter on log incidence, a damped growth rate and weekday factors.

    Counts are negative binomial, by a Laplace update, and the three variances are averaged over a grid.
    """
    counts = counts[np.argmax(counts > 0) :]
    grid = np.meshgrid([0.01, 0.04, 0.1], [0.003, 0.006, 0.012, 0.025, 0.05], [0.05, 0.1, 0.2, 0.35, 0.6])
    *spreads, cv = np.reshape(grid, (3, -1))
    shape, step, fit = cv**-2, np.eye(9), np.zeros(len(cv))
    step[:2, 1] = 1, 0.92
    mean, (covariance, noise) = np.zeros((len(cv), 9)), np.zeros((2, len(cv), 9, 9))
    mean[:, 0] = np.log(np.nanmean(counts[:3].clip(0)) + 0.5)
    noise[:, [0, 1], [0, 1]] = np.transpose(spreads) ** 2
    covariance[:, [0, 1], [0, 1]], covariance[:, 2:, 2:] = (1, 0.04), 0.1 * (np.eye(7) - 1 / 7)
    for day, count in enumerate(counts):
        mean, covariance = mean @ step.T, step @ covariance @ step.T + noise
        if not count >= 0:
            continue
        seen = np.eye(9)[[0, 2 + day % 7]].sum(0)
        prior, gain = mean @ seen, covariance @ seen
        variance, mode, information = gain @ seen, prior, 0.0
        for _ in range(8):
            rate = np.exp(mode)
            information = (count + shape) * shape * rate / (shape + rate) ** 2
            slope = shape * (count - rate) / (shape + rate) - (mode - prior) / variance
            mode = mode + np.clip(slope / (information + 1 / variance), -1, 1)
        fit += nbinom.logpmf(count, shape, shape / (shape + np.exp(mode))) - (mode - prior) ** 2 / (
            2 * variance
        )
        fit -= np.log1p(variance * information) / 2
        mean = mean + gain * ((mode - prior) / variance)[:, None]
        covariance = (
            covariance
            - gain[:, :, None] * gain[:, None] * (information / (1 + variance * information))[:, None, None]
        )
    weights, paths = np.exp(fit - fit.max()), []
    chosen = generator.choice(len(cv), 2000, p=weights / weights.sum())
    factors = np.linalg.cholesky(covariance + 1e-9 * np.eye(9))[chosen]
    state = mean[chosen] + (factors @ generator.standard_normal((2000, 9, 1)))[..., 0]
    for day in range(len(counts), len(counts) + HORIZON):
        state = state @ step.T
        state[:, :2] += np.transpose(spreads)[chosen] * generator.standard_normal((2000, 2))
        rates = np.exp(np.minimum(state[:, 0] + state[:, 2 + day % 7], 25))
        paths.append(generator.poisson(generator.gamma(shape[chosen], rates / shape[chosen])))
    return np.transpose(paths)


def daily() -> pd.DataFrame:
    """Forecasts of 14 days from the 70 before, where the last fortnight had at least 14 cases."""
    sets = (
        {"tuning": _tuning_series} if TUNING else {"other dates": _other_dates, "other series": _other_series}
    )
    cuts = {
        (part, name, number, cut): (counts[max(cut - 70, 0) : cut], counts[cut : cut + HORIZON])
        for part, series in sets.items()
        for number, (name, counts, days) in enumerate(series())
        for cut in days
        if np.nansum(counts[max(cut - 14, 0) : cut]) >= 14
    }
    rows, generator = [], np.random.default_rng(0)
    for key, draws in _forecasts({key: past for key, (past, _) in cuts.items()}, 1, HORIZON).items():
        past, future = cuts[key]
        naive, known = [naive_forecast(past.clip(0), lag, HORIZON, generator) for lag in (1, 7)], future >= 0
        day, week = (weighted_interval_score(paths[:, known], future[known]).mean() for paths in naive)
        for method, paths in (("popest", draws), ("trend filter", trend_filter(past, generator))):
            paths, truth = paths[:, known], future[known]
            score = weighted_interval_score(paths, truth).mean()
            low, high = np.quantile(paths, [0.025, 0.975], 0)
            total = np.quantile(paths.sum(1), [0.025, 0.975])
            covered = {
                "days_covered": np.mean((low <= truth) & (truth <= high)),
                "totals_covered": total[0] <= truth.sum() <= total[1],
            }
            ratios = {"over_last_day": np.log(score / day), "over_last_week": np.log(score / week)}
            rising = past[-7:].sum() > past[-14:-7].sum()
            for part in ("all", key[0], "rising" if rising else "falling"):
                rows.append({"series": part, "method": method} | ratios | covered)
    groups = pd.DataFrame(rows).groupby(["series", "method"])
    table = groups.mean().assign(forecasts=groups.size())
    return table.assign(**{name: np.exp(table[name]) for name in ("over_last_day", "over_last_week")})


def hub() -> pd.DataFrame:
    """One and two weeks ahead on the European hub's dates, but for those near France's negative week."""
    cases, sent = read("hub_cases"), read("hub_forecasts")
    series = {
        location: rows.set_index("date")["cases"].astype(float)
        for location, rows in cases.groupby("location")
    }
    sent = sent[(sent["location"] != "FR") | (sent["forecast_date"] == "2021-05-03")]
    keys = list(sent.groupby(["location", "forecast_date"]).groups)
    forecasts = _forecasts({key: series[key[0]][: key[1]].to_numpy() for key in keys}, 7, 2)
    futures = {key: series[key[0]][key[1] :].to_numpy()[:2] for key in keys}
    ours = np.mean([weighted_interval_score(draws, futures[key]) for key, draws in forecasts.items()])
    bands = {key: np.quantile(draws, [0.025, 0.975], 0) for key, draws in forecasts.items()}
    covered = np.mean([(low <= futures[key]) & (futures[key] <= high) for key, (low, high) in bands.items()])
    print(f"The default's 95% intervals held {covered:.0%} of the counts")
    misses = cases.set_index(["location", "date"])["cases"][
        list(zip(sent["location"], sent["target_end_date"], strict=True))
    ]
    misses, levels = misses.to_numpy() - sent["predicted"], sent["quantile_level"]
    theirs = (2 * np.maximum(levels * misses, (levels - 1) * misses)).groupby(sent["model"]).mean()
    return pd.DataFrame({"mean_wis": {"popest": ours, **theirs}, "dates": len(forecasts)}).rename_axis(
        "model"
    )


def flusight() -> pd.DataFrame:
    """One to four weeks ahead for every state, from every third week, beside a flat baseline."""
    table = read("flusight_2022_23").sort_values("target_end_date")
    cuts = {}
    generator = np.random.default_rng(0)
    for number, (state, rows) in enumerate(table[table["location_name"] != "US"].groupby("location_name")):
        counts = rows["value_inc"].to_numpy(float)
        cuts |= {
            (state, cut): (counts[:cut], counts[cut : cut + 4])
            for cut in range(4 + (number + (not TUNING)) % 3, 31, 3)
            if counts[:cut].any()
        }
    rows = []
    for key, draws in _forecasts({key: past for key, (past, _) in cuts.items()}, 7, 4).items():
        (past, future), (low, high) = cuts[key], np.quantile(draws, [0.025, 0.975], 0)
        scores = (
            weighted_interval_score(paths, future).mean()
            for paths in (draws, naive_forecast(past, 1, 4, generator))
        )
        rows.append([*scores, np.mean((low <= future) & (future <= high))])
    ours, flat, covered = np.mean(rows, 0)
    return pd.DataFrame(
        [
            {
                "forecasts": len(rows),
                "mean_wis": ours,
                "baseline": flat,
                "ratio": ours / flat,
                "covered": covered,
            }
        ]
    )


if __name__ == "__main__":
    use_compilation_cache()
    for job in (daily, hub, flusight):
        if job.__name__ in (set(sys.argv[1:]) - {"--tuning"} or [job.__name__]):
            print(f"{job.__name__}\n{render_table(job())}\n", flush=True)
