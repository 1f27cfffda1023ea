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


def fifty_backtests(folder: Path) -> list[object]:
    return ["fit", data_file("epidemic/covid_england.csv"), "--backtest", 50]


def _waves(days: int, first: float) -> np.ndarray:
    rates = np.exp(0.25 * np.sin(np.arange(-40, days) / 12) - 0.01)
    return renewal.outbreak(rates, first, np.random.default_rng(0))


def thousand_days_of_waves(folder: Path) -> list[object]:
    return fit_arguments(folder, pd.DataFrame({"day": range(1000), "cases": _waves(1000, 500)}))


def constant_among_a_million(folder: Path) -> list[object]:
    return fit_arguments(folder, _outbreak(10**6), "--transmission", "constant")


def small_nowcast(folder: Path) -> list[object]:
    return ["fit", data_file("epidemic/mers_korea_2015_linelist.csv"), "--as-of", "2015-06-12"]


def nowcast_of_a_million_rows(folder: Path) -> list[object]:
    reports = renewal.late(_waves(200, 5000), np.random.default_rng(0))
    rows = reports.loc[reports.index.repeat(reports["cases"]), ["day", "report"]].rename(
        columns={"day": "onset"}
    )
    return fit_arguments(folder, rows.apply(pd.to_datetime, unit="D", origin="2024-01-01"))


def _delay_stream_and_imports(folder: Path, days: int) -> list[object]:
    generator, counts = np.random.default_rng(0), _waves(days + 12, 300)
    columns = {"cases": counts[12:], "deaths": generator.poisson(counts[:-12] / 30)}
    data = pd.DataFrame({"day": range(days), "abroad": generator.poisson(2, days), **columns})
    return fit_arguments(folder, data, "--delay=5,3", "--stream=deaths=17,9", "--imported-column=abroad")


def further_data_for_40_days(folder: Path) -> list[object]:
    return _delay_stream_and_imports(folder, 40)


def further_data_for_400_days(folder: Path) -> list[object]:
    return _delay_stream_and_imports(folder, 400)


def prevalence_in_a_school(folder: Path) -> list[object]:
    return [
        "fit",
        data_file("epidemic/flu_boarding_school_1978.csv"),
        "--cases-column=in_bed",
        "--prevalence",
    ]


def prevalence_for_500_days(folder: Path) -> list[object]:
    ill = np.convolve(_waves(530, 500), np.exp(-np.arange(30) / 5), "valid")[:500].round()
    return fit_arguments(folder, pd.DataFrame({"day": range(500), "cases": ill}), "--prevalence")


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
    fifty_backtests,
    thousand_days_of_waves,
    constant_among_a_million,
    small_nowcast,
    nowcast_of_a_million_rows,
    further_data_for_40_days,
    further_data_for_400_days,
    prevalence_in_a_school,
    prevalence_for_500_days,
    five_hundred_nowcasts,
    twelve_pooled,
    five_hundred_groups_by_mle,
)
