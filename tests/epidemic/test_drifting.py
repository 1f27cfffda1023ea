"""The default fit, on outbreaks from a renewal equation that shares no code with the model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import popest_jax
from benchmarks import epidemic_renewal as renewal
from popest_jax import InputError, epidemic
from popest_jax.epidemic import api
from popest_jax.epidemic.fitting import batches

DAYS = np.arange(-40, 84)
RATES = 2.2 - 1.45 / (1 + np.exp((25 - DAYS) / 1.5))
COUNTS = renewal.outbreak(RATES, 30, np.random.default_rng(0))
LOCKDOWN = pd.DataFrame({"date": pd.date_range("2024-01-01", periods=84), "cases": COUNTS})


def covers(estimate, truth):
    return estimate.lower < truth < estimate.upper


def holds(bands, counts):
    return ((bands["lower"].to_numpy() <= counts) & (counts <= bands["upper"].to_numpy())).mean()


@pytest.fixture(scope="module")
def fitted():
    return epidemic.fit(LOCKDOWN[:70], backtest=3)


def test_the_headline_says_what_the_data_can_tell(fitted):
    assert fitted.headline.startswith("Infections are halving") and "The next 14 days" in fitted.headline
    # Without a generation time the prior decides R, though not which side of 1 it is on.
    assert "R_now" in fitted.details["decided_by_prior"] and "R now is" not in fitted.headline
    assert fitted.details["chance_R_above_1"] < 0.1 and covers(fitted.estimates["growth_rate"], -0.056)
    assert (
        fitted.read
        == f"{COUNTS[:70].sum():,} cases in 70 days, from 2024-01-01 to 2024-03-10. Rates are per day"
    )
    factors = [fitted.estimates[f"weekday_{day}"].estimate for day in range(1, 8)]
    assert factors == pytest.approx(renewal.WEEK, abs=0.12)


def test_forecasts_by_day_by_week_and_as_hub_quantiles(fitted):
    draws, hub = fitted.fitted.forecasts, fitted.tables["forecast_quantiles"]
    # Sound 95% intervals miss four or more of 14 counts once in 250 times.
    assert draws.shape[1] == 14 and holds(fitted.tables["forecast"], COUNTS[70:]) >= 11 / 14
    weekly = np.quantile(draws.reshape(-1, 2, 7).sum(2), [0.5, 0.025, 0.975], axis=0).T
    assert fitted.tables["forecast_weekly"][["estimate", "lower", "upper"]].to_numpy() == pytest.approx(
        weekly, abs=1
    )
    assert len(hub) == 23 * 14 and hub["output_type_id"].nunique() == 23
    medians = hub[hub["output_type_id"] == 0.5]
    assert list(medians["target_end_date"]) == list(LOCKDOWN["date"][70:])
    assert list(medians["value"]) == pytest.approx(np.median(draws, 0), abs=0.5)


def test_weekly_totals_are_covered_over_many_outbreaks():
    counts = [renewal.outbreak(RATES, 30, np.random.default_rng(seed)) for seed in range(20)]
    data = pd.concat(LOCKDOWN.assign(cases=one, town=f"t{k}")[:70] for k, one in enumerate(counts))
    towns = epidemic.fit(data, by="town").groups
    held = [
        holds(towns[f"t{k}"].tables["forecast_weekly"], one[70:].reshape(2, 7).sum(1))
        for k, one in enumerate(counts)
    ]
    assert np.mean(held) >= 0.9


def test_a_backtest_uses_only_what_was_known(fitted):
    scores = fitted.tables["backtest"]
    assert list(scores["origin"]) == list(LOCKDOWN["date"][[41, 48, 55]])
    assert list(scores["observed"]) == [COUNTS[day : day + 14].sum() for day in (42, 49, 56)]
    then = epidemic.fit(LOCKDOWN, as_of=scores["origin"][1]).details["forecast_total"]
    assert scores["estimate"][1] == pytest.approx(then["estimate"], rel=0.03)
    assert fitted.details["backtest"]["relative_wis"] < 0.6
    with pytest.raises(InputError, match="Lower --backtest"):
        epidemic.fit(LOCKDOWN[:20], backtest=5, cumulative=False)


def test_what_is_written_holds_numbers_opens_again_and_spares_other_files(fitted, tmp_path):
    fitted.write(tmp_path)
    for name in ("outlook", "backtest", "forecast", "forecast_weekly"):
        assert pd.read_csv(tmp_path / f"{name}.csv")["estimate"].dtype.kind in "if"
    assert popest_jax.load(tmp_path).estimates["R_now"].estimate == fitted.estimates["R_now"].estimate
    (tmp_path / "nowcast.csv").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        epidemic.fit(LOCKDOWN, out=tmp_path)


def test_arviz_takes_the_draws(fitted):
    import arviz_plots
    import arviz_stats

    tree = fitted.to_datatree()
    arviz_plots.plot_ppc_dist(tree, backend="matplotlib", num_samples=5)
    pyplot.close("all")
    shares = arviz_stats.loo_pit(tree)["cases"].to_numpy()
    assert shares.shape == (70,) and stats.kstest(shares, "uniform").pvalue > 0.01


def test_a_generation_time_gives_r_itself():
    result = epidemic.fit(LOCKDOWN[:60], generation_time="5,2")
    assert covers(result.estimates["R_now"], 0.75) and "R now is" in result.headline
    course = result.tables["reproduction"]["estimate"]
    assert course[12] == pytest.approx(2.2, rel=0.1) and course[48] == pytest.approx(0.75, rel=0.1)
    # An exponential generation time would put this R0 at 2.2.
    counts = renewal.outbreak(np.full(65, 3.0), 50, np.random.default_rng(0))
    steady = epidemic.fit(
        pd.DataFrame({"day": range(25), "cases": counts}), generation_time=(5, 2), cumulative=False
    )
    assert covers(steady.estimates["R0"], 3) and steady.tables["reproduction"]["estimate"][10] > 2.7


@pytest.mark.parametrize("share", [0.2, 5])
def test_a_sudden_change_in_testing_is_no_lasting_change_in_transmission(share):
    generator = np.random.default_rng(1)
    counts = renewal.outbreak(np.full(110, 1.1), 2000, generator)
    counts[:50] = generator.poisson(share * counts[:50])
    result = epidemic.fit(pd.DataFrame({"day": range(70), "cases": counts}))
    assert covers(result.estimates["R_now"], 1.1) and covers(result.estimates["growth_rate"], 0.019)


def test_stray_cases_before_reporting_began_do_not_decide_the_generation_time():
    generator = np.random.default_rng(1)
    counts = renewal.outbreak(np.full(110, 1.1), 2000, generator)
    counts[:15] = generator.poisson(0.02 * counts[:15])
    result = epidemic.fit(pd.DataFrame({"day": range(70), "cases": counts}))
    assert covers(result.estimates["R_now"], 1.1) and result.estimates["infectious_period"].upper > 5


def test_late_reports_are_not_taken_for_a_decline():
    counts = renewal.outbreak(np.full(90, 1.2), 300, np.random.default_rng(0))
    data = renewal.late(counts, np.random.default_rng(0))
    result = epidemic.fit(data)
    assert covers(result.estimates["growth_rate"], 0.037) and result.estimates["growth_rate"].estimate > 0
    assert holds(result.tables["nowcast"].tail(7), counts[-7:]) >= 6 / 7
    assert result.details["mean_report_delay"] == pytest.approx(4, abs=0.3)
    blind = epidemic.fit(data, unused="report", sum_rows=True, gaps="zero")
    assert blind.estimates["growth_rate"].estimate < 0


@pytest.mark.parametrize("pace", renewal.PACES)
def test_a_change_in_the_pace_of_reporting_is_not_taken_for_one_in_transmission(pace):
    generator = np.random.default_rng(0)
    counts = renewal.outbreak(np.full(80, 1.2), 100, generator)
    data = renewal.paced(counts, renewal.PACES[pace], generator)
    result = epidemic.fit(data, as_of=40, cumulative=False, forecast=0)
    lower, median, upper = np.quantile(result.fitted.nowcasts[:, -7:].sum(1), [0.025, 0.5, 0.975])
    assert lower < counts[-7:].sum() < upper and 0.5 < median / counts[-7:].sum() < 2
    assert covers(result.estimates["growth_rate"], 0.037)


def test_monthly_counts_with_report_dates():
    generator = np.random.default_rng(0)
    onsets = generator.integers(0, 730, 6000)
    days = onsets, onsets + generator.gamma(2, 25, 6000).astype(int)
    onset, report = (pd.to_datetime(day, unit="D", origin="2022-01-01") for day in days)
    rows = pd.DataFrame({"month": onset.strftime("%Y-%m"), "report": report})[report < "2024-01-01"]
    result = epidemic.fit(rows.value_counts().rename("cases").reset_index(), cumulative=False)
    lower, upper = np.quantile(result.fitted.nowcasts.sum(1), [0.025, 0.975])
    assert lower < 6000 < upper and covers(result.estimates["growth_rate"], 0)


def test_a_delay_a_further_stream_and_imported_cases():
    generator, days = np.random.default_rng(0), np.arange(130)
    weights, infections = stats.geom(1 - np.exp(-1 / 4.5)).pmf(days), np.zeros(130)
    imported = generator.poisson(200, 130)
    for day in days[1:]:
        rate = 0.8 if day < 85 else 0.4
        infections[day] = generator.poisson(rate * (infections + imported)[:day][::-1] @ weights[1 : day + 1])

    def delayed(mean, share):
        return generator.poisson(
            share * np.convolve(infections, np.diff(stats.gamma(2, scale=mean / 2).cdf(days - 0.5)))[:130]
        )

    data = pd.DataFrame(
        {"day": days, "cases": delayed(6, 1), "deaths": delayed(14, 0.05), "abroad": imported}
    )[40:]
    options = {
        "delay": (6, 4.3),
        "stream": "deaths=14,10",
        "imported_column": "abroad",
        "fix": "infectious_period=5",
    }
    result = epidemic.fit(data, **options)
    course = result.tables["reproduction"].set_index("time")["estimate"]
    # Without the imports R would be 1 at both ends, and without the delay it would fall six days late.
    assert course[65] == pytest.approx(0.8, abs=0.06) and course[115] == pytest.approx(0.4, abs=0.08)
    assert abs(course[course < 0.6].index[0] - 85) <= 2
    assert result.estimates["deaths_per_case"].estimate == pytest.approx(0.05, rel=0.3)
    assert holds(result.tables["streams"][:90], data["deaths"].to_numpy()) > 0.9


def test_one_backlog_moves_neither_the_trend_nor_the_forecast():
    spiked = LOCKDOWN[:70].assign(cases=COUNTS[:70] * np.where(np.arange(70) == 69, 5, 1))
    totals = [epidemic.fit(data).details["forecast_total"]["estimate"] for data in (LOCKDOWN[:70], spiked)]
    assert totals[1] < 1.5 * totals[0]


def test_groups_give_their_own_answers_on_an_executor_and_in_a_batch(monkeypatch):
    data = pd.concat(LOCKDOWN[:days].assign(region=f"day {days}") for days in (60, 20, 33))
    options = {"by": "region", "cumulative": False}
    result = epidemic.fit(data, **options)
    table = result.tables["groups"]
    assert table.index[0] == "day 20" and table["growth_rate"].is_monotonic_decreasing
    assert result.groups["day 60"].estimates == epidemic.fit(LOCKDOWN[:60]).estimates
    assert result.groups["day 60"].fitted.forecasts.shape[1] == 14
    with ThreadPoolExecutor(1) as executor:
        pd.testing.assert_frame_equal(
            epidemic.fit(data, scheduler=executor, **options).tables["groups"], result.tables["groups"]
        )
    # The CPU stands in for an accelerator.
    alone, sizes, original = epidemic.fit(LOCKDOWN[:70], backtest=2), [], batches.fit_batch
    monkeypatch.setattr(batches, "_LEAST_FOR_ACCELERATOR", 2)
    monkeypatch.setattr(batches, "batch_size", lambda *_: 2)
    monkeypatch.setattr(
        batches, "fit_batch", lambda *given: sizes.append(len(given[0].future.used)) or original(*given)
    )
    monkeypatch.setattr(api, "accelerator", lambda: "cpu")
    batched, close = epidemic.fit(data, **options), {"rtol": 1e-3, "atol": 1e-3}
    pd.testing.assert_frame_equal(batched.tables["groups"], table, **close)
    own, expected = (each.groups["day 33"].tables for each in (batched, result))
    # The outlook is simulated on the host either way, for so long that rounding sends a few draws apart.
    for name in expected.keys() - {"outlook"}:
        pd.testing.assert_frame_equal(own[name], expected[name], **close)
    scores = epidemic.fit(LOCKDOWN[:70], backtest=2).tables["backtest"]
    pd.testing.assert_frame_equal(scores, alone.tables["backtest"], **close)
    assert sizes == [2, 2, 2]
