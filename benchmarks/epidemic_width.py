"""The epidemic cases of `benchmarks.width`. Each writes its input, and gives the command's arguments."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import epidemic_renewal as renewal
from benchmarks.harness import data_file, fit_arguments
from popest_jax import epidemic

_KNOWN_PERIOD = ("--fix", "gamma=0.2")


def _outbreak(population: int, **options: object) -> pd.DataFrame:
    return epidemic.simulate(population=population, initial=population // 100, process="dsa", **options).data


def _regions(count: int) -> pd.DataFrame:
    """From 300 to 3 million people, watched for 30 to 120 days."""
    generator, parts = np.random.default_rng(0), []
    for region in range(count):
        size, days = int(300 * 1e4 ** generator.random()), int(generator.integers(30, 121))
        beta = 0.45 * generator.lognormal(0, 0.1)
        parts.append(_outbreak(size, intervals=days, beta=beta, cv=0.15, seed=region).assign(region=region))
    return pd.concat(parts)


def thousand_people(folder: Path) -> list[object]:
    return fit_arguments(folder, _outbreak(1000))


def hundred_million_people(folder: Path) -> list[object]:
    return fit_arguments(folder, _outbreak(10**8))


def forecast_and_report(folder: Path) -> list[object]:
    data = epidemic.simulate(intervals=40, reporting=0.5, cv=0.1).data
    return fit_arguments(folder, data, "--population", 10_000, "--forecast", 14, "--out", folder / "out")


def fifty_three_cities(folder: Path) -> list[object]:
    return ["fit", data_file("epidemic/covid_china_53_cities.csv"), "--by", "region"]


def thousand_intervals(folder: Path) -> list[object]:
    return fit_arguments(folder, _outbreak(10**6, intervals=1000, step=0.06), *_KNOWN_PERIOD)


def million_cases(folder: Path) -> list[object]:
    return fit_arguments(folder, _outbreak(1_250_000, times="exact"))


def hundred_days(folder: Path) -> list[object]:
    return fit_arguments(folder, pd.read_csv(data_file("epidemic/covid_italy.csv"))[:100])


def generation_time_and_backtest(folder: Path) -> list[object]:
    return [*hundred_days(folder), "--generation-time", "5,2", "--backtest", 8]


def five_hundred_nowcasts(folder: Path) -> list[object]:
    """Regions with 60 days of reports, which come four days late."""
    generator, parts = np.random.default_rng(0), []
    for region in range(500):
        rates = renewal.reproduction(renewal.COURSES[region % 3], np.arange(-40, 60), generator)
        counts = renewal.outbreak(rates, 10 * 30 ** generator.random(), generator)
        parts.append(renewal.late(counts, generator).assign(region=region))
    return fit_arguments(folder, pd.concat(parts), "--by", "region", "--no-cumulative")


def twelve_pooled(folder: Path) -> list[object]:
    return fit_arguments(folder, _regions(12), "--by", "region", "--pool", *_KNOWN_PERIOD)


def five_hundred_groups_by_mle(folder: Path) -> list[object]:
    return fit_arguments(folder, _regions(500), "--by", "region", "--method", "mle", *_KNOWN_PERIOD)


CASES = (
    thousand_people,
    hundred_million_people,
    forecast_and_report,
    fifty_three_cities,
    thousand_intervals,
    million_cases,
    hundred_days,
    generation_time_and_backtest,
    five_hundred_nowcasts,
    twelve_pooled,
    five_hundred_groups_by_mle,
)
