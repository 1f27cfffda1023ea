"""The share of each count that has been reported, from its report dates."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from popest_jax.epidemic.data.layout import Layout
from popest_jax.epidemic.data.reading import series_reader
from popest_jax.epidemic.fitting import report_hazard
from popest_jax.epidemic.fitting.delays import estimate_delay
from popest_jax.tables import read_table

SHARES = np.diff(stats.gamma(3, scale=2).cdf(np.arange(41) - 0.5))


def triangle(days, shares=SHARES, cases=300):
    reports = np.random.default_rng(0).multinomial(cases, shares / shares.sum(), days)
    onset, delay = np.nonzero(reports)
    table = pd.DataFrame({"onset": onset, "report": onset + delay, "cases": reports[onset, delay]})
    return table[table["report"] < days]


def delay_of(table, **options):
    table = table.groupby(["onset", "report"], as_index=False).sum()
    dates = {name: pd.to_datetime(table[name], unit="D", origin="2024-01-01") for name in ("onset", "report")}
    reader = series_reader(read_table(table.assign(**dates)), Layout(cumulative=False, **options))
    return estimate_delay(reader.series(np.arange(len(table))))


def test_the_slopes_are_those_of_the_log_shares():
    basis, delays = report_hazard._shape(30, 1.0)[0], np.arange(4, 12) - np.arange(12)[:, None]
    mode = np.random.default_rng(0).normal(0, 0.3, basis.shape[1] + 8)
    hazard = report_hazard.Hazard(basis, -2.0, mode, np.eye(0))

    batches, possible = np.array([0, 1, 4, 5, 7]), delays[:, [0, 3, 4, 6, 7]] >= 0

    def logs(point):
        return np.log(report_hazard._shares(hazard._replace(mode=point), delays, batches)[0][possible])

    expected = [(logs(mode + step) - logs(mode - step)) / 2e-6 for step in 1e-6 * np.eye(len(mode))]
    found = report_hazard._shares(hazard, delays, batches)[1][possible]
    assert found == pytest.approx(np.transpose(expected), abs=1e-7)


@pytest.mark.parametrize("days", [40, 400])
def test_a_steady_delay_is_recovered(days):
    found = delay_of(triangle(days))
    assert found.completeness[:-31:-1] == pytest.approx(SHARES.cumsum()[:30], abs=0.04)
    assert found.completeness[:-30].min() > 0.995 and found.mean == pytest.approx(6, abs=0.4)


def test_cases_that_are_all_reported_at_once_leave_none_to_come():
    found = delay_of(triangle(30, np.array([1.0])))
    assert found.completeness.min() > 0.99 and found.mean < 0.1


HELD_BACK = {
    "a first snapshot with the whole past": lambda day: day.clip(lower=85),
    "weekly snapshots": lambda day: (day + 5) // 7 * 7 + 1,
    "weekly snapshots, four days old": lambda day: (day + 2) // 7 * 7 + 4,
    "weekends": lambda day: day + np.array([0, 0, 0, 0, 0, 2, 1])[day % 7],
    "a first closure, not yet over": lambda day: day.mask(day >= 96, 100),
    "a closure of ten days": lambda day: day.mask(day.between(88, 98), 98),
}


@pytest.mark.parametrize("cases", [300, 30_000])
@pytest.mark.parametrize("kind", HELD_BACK)
def test_reports_that_are_held_back_and_released_together(kind, cases):
    table = triangle(100, cases=cases)
    table = table.assign(report=HELD_BACK[kind](table["report"])).query("report < 100")
    truth = table.groupby("onset")["cases"].sum().reindex(range(100), fill_value=0) / cases
    found = delay_of(table, as_of="2024-04-09")
    assert found.completeness[-14:].mean() == pytest.approx(truth[-14:].mean(), abs=0.03)
    assert found.completeness[:-30].min() > 0.99


def test_weekly_counts_with_daily_reports_as_known_in_midweek():
    table = triangle(143)
    table = table[table["onset"] < 140].assign(onset=lambda rows: rows["onset"] // 7 * 7 + 6)
    found = delay_of(table)
    truth = table.groupby("onset")["cases"].sum() / 2100
    assert found.completeness == pytest.approx(truth.to_numpy(), abs=0.03)


def test_a_long_silence_after_a_short_outbreak_is_news():
    table = triangle(9, np.array([0.3, 0.5, 0.2]), cases=30)
    found = delay_of(table[table["onset"] < 6], as_of="2024-02-10")
    assert found.completeness[:-14].min() > 0.9


def test_an_outbreak_that_ended_long_ago_is_complete():
    table = triangle(60)
    found = delay_of(table[table["onset"] < 20], as_of="2024-12-01")
    assert found.completeness[:20].min() > 0.999
