"""Is R now right? `python -m benchmarks.epidemic_renewal [REPLICATES]`

The outbreaks come from a renewal equation that shares no code with the model: a gamma generation time,
Poisson infections, half of them reported, weekday factors and gamma noise. R follows a lockdown, waves or a
random walk. The fit is told the generation time, except in the rows called untold. A second table has
reporting whose pace changes shortly before the end.
"""

import itertools
import sys

import numpy as np
import pandas as pd
from scipy import stats

from popest_jax import PopestError, epidemic
from popest_jax.cli.common import use_compilation_cache
from popest_jax.results.text import render_table

GENERATION_TIME = (5.0, 2.0)
COURSES = ("lockdown", "waves", "random walk")
WEEK = (1.25, 1.15, 1.1, 1.05, 1.0, 0.8, 0.65)

_DAYS = np.arange(40)
PACES = {
    "steady": np.ones(40),
    "began six days ago": 1.0 * (_DAYS >= 34),
    "trebled a week ago": np.where(_DAYS >= 33, 1.5, 0.5),
    "fell to a third a week ago": np.where(_DAYS >= 33, 0.4, 1.2),
    "nearly stopped three days ago": np.where(_DAYS >= 37, 0.05, 1.0),
    "once a week": 7.0 * (_DAYS % 7 == 1),
}

_BEFORE = 40
_LONGEST = 24


def reproduction(course: str, days: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    if course == "lockdown":
        after, when = generator.uniform(0.6, 0.9), generator.uniform(20, 30)
        return 2.2 - (2.2 - after) / (1 + np.exp((when - days) / 1.5))
    if course == "waves":
        return np.exp(0.35 * np.sin(2 * np.pi * (days / generator.uniform(50, 90) + generator.random())))
    return np.exp(0.15 + np.cumsum(generator.normal(0, 0.025, len(days)) * (days > 0)))


def outbreak(rates: np.ndarray, first: float, generator: np.random.Generator) -> np.ndarray:
    """Reported counts. The first `_BEFORE` values of R come before them, and end with `first` infections."""
    mean, spread = GENERATION_TIME
    weights = np.diff(
        stats.gamma((mean / spread) ** 2, scale=spread**2 / mean).cdf(np.arange(_LONGEST + 1) + 0.5)
    )
    infections = np.ones(len(rates))
    for day in range(_LONGEST, len(rates)):
        expected = rates[day] * infections[day - _LONGEST : day][::-1] @ weights / weights.sum()
        infections[day] = expected if day < _BEFORE else generator.poisson(expected)
        infections *= first / expected if day == _BEFORE - 1 else 1
    days = len(rates) - _BEFORE
    return generator.poisson(
        0.5 * infections[_BEFORE:] * np.resize(WEEK, days) * generator.gamma(44, 1 / 44, days)
    )


def late(counts: np.ndarray, generator: np.random.Generator) -> pd.DataFrame:
    """By day and day of report, after a log-normal delay with a mean of 4 days, as known on the last day."""
    shares = np.diff(stats.lognorm(0.6, scale=3.35).cdf(np.arange(31) - 0.5))
    reports = generator.multinomial(counts, shares / shares.sum())
    days, delays = np.nonzero(reports)
    table = pd.DataFrame({"day": days + 1, "report": days + 1 + delays, "cases": reports[days, delays]})
    return table[table["report"] <= len(counts)]


def paced(counts: np.ndarray, pace: np.ndarray, generator: np.random.Generator) -> pd.DataFrame:
    """The same, when each day's `pace` sets how many of the cases that still wait are reported."""
    waiting, rows = counts.copy(), []
    for day, speed in enumerate(pace):
        waited = day - np.arange(day + 1)
        reported = generator.binomial(waiting[: day + 1], 1 - 0.78 ** (speed * (waited + 1) / (waited + 3)))
        waiting[: day + 1] -= reported
        rows += [(onset + 1, day + 1, reported[onset]) for onset in np.flatnonzero(reported)]
    return pd.DataFrame(rows, columns=["day", "report", "cases"])


def changes_of_pace(replicates: int) -> pd.DataFrame:
    """R is 1.2 throughout. The nowcast is of the last seven days' total."""
    rows = []
    for (name, pace), seed in itertools.product(PACES.items(), range(replicates)):
        generator = np.random.default_rng([2, seed])
        counts = outbreak(np.full(_BEFORE + len(pace), 1.2), 100, generator)
        options = {"cumulative": False, "forecast": 0, "generation_time": GENERATION_TIME}
        fit = epidemic.fit(paced(counts, pace, generator), as_of=len(pace), **options)
        ratios = np.quantile(fit.fitted.nowcasts[:, -7:].sum(1), [0.025, 0.5, 0.975]) / counts[-7:].sum()
        now = fit.estimates["R_now"]
        rows.append(
            [name, ratios[1], ratios[0] <= 1 <= ratios[2], now.estimate, now.lower <= 1.2 <= now.upper]
        )
    columns = ["reporting", "nowcast_over_truth", "nowcast_covered", "R_now", "R_covered"]
    return pd.DataFrame(rows, columns=columns).groupby("reporting", sort=False).mean()


def main(replicates: int) -> pd.DataFrame:
    rows = []
    for seed in range(replicates):
        generator, course = np.random.default_rng([1, seed]), COURSES[seed % 3]
        rates = reproduction(course, np.arange(-_BEFORE, generator.integers(35, 90)), generator)
        counts = outbreak(rates, 15 if course == "lockdown" else 200, generator)
        prompt = pd.DataFrame({"day": np.arange(len(counts)) + 1, "cases": counts})
        known = {"generation_time": GENERATION_TIME}
        arms = {
            "prompt": (prompt, known),
            "late": (late(counts, generator), known),
            "prompt, untold": (prompt, {}),
        }
        mean, spread = GENERATION_TIME
        growth = (rates[-1] ** (spread / mean) ** 2 - 1) * mean / spread**2  # By Euler and Lotka's equation.
        for reports, (data, options) in arms.items():
            try:
                fit = epidemic.fit(data, cumulative=False, forecast=0, **options)
            except PopestError as error:
                print(seed, reports, error)
                continue
            now, rate = fit.estimates["R_now"], fit.estimates["growth_rate"]
            row = {
                "reports": reports,
                "covered": now.lower <= rates[-1] <= now.upper,
                "error": abs(now.estimate / rates[-1] - 1),
                "growth_covered": rate.lower <= growth <= rate.upper,
            }
            if reports == "late":
                nowcast = fit.tables["nowcast"].tail(7)
                row["nowcast_covered"] = (
                    (nowcast["lower"] <= counts[-7:]) & (counts[-7:] <= nowcast["upper"])
                ).mean()
            rows += [row | {"course": course}, row | {"course": "all"}]
    summaries = {
        "fits": ("error", "size"),
        "covered": ("covered", "mean"),
        "median_error": ("error", "median"),
        "growth_covered": ("growth_covered", "mean"),
    }
    return (
        pd.DataFrame(rows)
        .groupby(["reports", "course"])
        .agg(**summaries, nowcast_covered=("nowcast_covered", "mean"))
    )


if __name__ == "__main__":
    use_compilation_cache()
    count = int(sys.argv[1]) if sys.argv[1:] else 300
    print(render_table(main(count)), render_table(changes_of_pace(count // 3)), sep="\n\n")
