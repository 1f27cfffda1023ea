import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popest_jax import EstimationError, InputError, PopestError
from popest_jax.epidemic.data.layout import Layout
from popest_jax.epidemic.data.reading import series_reader
from popest_jax.tables import read_table

COUNTS = [2, 7, 4, 1]
DATES = ["2020-02-27", "2020-02-28", "2020-02-29", "2020-03-01"]


def read(columns, **options):
    table = read_table(pd.DataFrame(columns))
    found = series_reader(table, Layout(**options))
    return found.series(np.arange(len(found.table)))


def assert_series(series, edges, counts, note=""):
    np.testing.assert_allclose(series.edges, edges)
    np.testing.assert_array_equal(series.counts, counts)
    assert note in " ".join(series.notes)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"date": DATES, "cases": COUNTS}, {}),
        ({"Date": pd.to_datetime(DATES), "New Cases": COUNTS}, {}),
        ({"date": [20200227, 20200228, 20200229, 20200301], "cases": COUNTS}, {}),
        ({"day": [1, 2, 3, 4], "cases": COUNTS}, {}),
        ({"time": [0, 1, 2, 3], "cases": COUNTS, "deaths": [0, 1, 1, 0]}, {}),
        ({"start": [5, 6, 7, 8], "end": [6, 7, 8, 9], "cases": COUNTS}, {}),
        ({"start": DATES, "end": DATES, "cases": COUNTS}, {}),
        ({"dag": [1, 2, 3, 4], "antal": COUNTS}, {"time_column": "dag", "cases_column": "antal"}),
        ({"date": np.repeat(DATES, COUNTS), "id": range(14), "age": range(14)}, {}),
        ({"onset": np.repeat([0.5, 1.2, 2.9, 3.1], COUNTS)}, {"times": "counts"}),
    ],
)
def test_layouts_in_any_row_order(columns, options):
    assert_series(read(pd.DataFrame(columns).sample(frac=1, random_state=0), **options), range(5), COUNTS)


def test_weekly_totals_are_seven_day_intervals():
    series = read({"date": pd.date_range("2021-01-03", periods=4, freq="7D"), "cases": COUNTS})
    assert_series(series, [0, 7, 14, 21, 28], COUNTS)
    assert series.labels(7.0) == np.datetime64("2021-01-03")


def test_months_need_no_option():
    series = read({"date": pd.date_range("2021-01-31", periods=4, freq="ME"), "cases": COUNTS})
    assert list(np.diff(series.edges)[1:]) == [28, 31, 30]


def test_weekdays_follow_the_calendar():
    series = read({"date": DATES, "cases": COUNTS})
    assert list(series.weekdays(series.edges).argmax(1)) == list(pd.to_datetime(DATES).day_of_week)


def test_gaps_are_ambiguous_until_an_option_says_what_they_mean():
    columns = {"day": [3, 6, 10, 13], "cases": COUNTS}
    with pytest.raises(InputError, match=r"--gaps zero.*--gaps unreported.*--gaps accumulated"):
        read(columns)
    assert_series(read(columns, gaps="accumulated"), [0, 3, 6, 10, 13], COUNTS, "since the row before")
    zeros = np.array([2, 0, 0, 7, 0, 0, 0, 4, 0, 0, 1])
    assert_series(read(columns, gaps="zero"), range(12), zeros, "7 intervals")
    assert_series(read(columns, gaps="unreported"), range(12), np.where(zeros, zeros, np.nan), "unreported")


def test_a_week_left_out_is_one_interval():
    assert_series(
        read({"day": [7, 14, 28, 35], "cases": COUNTS}, gaps="zero"), 7 * np.arange(6), [2, 7, 0, 4, 1]
    )


def test_an_empty_count_is_unreported():
    assert_series(
        read({"day": range(5), "cases": [2, None, 4, 0, 1]}), range(6), [2, np.nan, 4, 0, 1], "no report"
    )


def test_a_correction_is_merged_backwards_and_the_total_kept():
    series = read({"day": range(1, 8), "cases": [3, 9, 4, 2, -7, 5, 1]})
    assert_series(series, [0, 1, 5, 6, 7], [3, 8, 5, 1], "correction")
    with pytest.raises(InputError, match="takes back more"):
        read({"day": range(4), "cases": [1, -2, 4, 1]})


def test_running_totals():
    totals, new = [1, 3, 7, 12, 12], [1, 2, 4, 5, 0]
    assert_series(read({"day": range(5), "cumulative cases": totals}), range(6), new, "running totals")
    assert_series(read({"day": range(5), "cases": totals}, cumulative=True), range(6), new)
    assert_series(read({"day": range(5), "cases": totals}), range(6), totals, "--cumulative")
    assert_series(read({"day": range(5), "total_cases": [1, 3, None, 12, 12]}), [0, 1, 2, 4, 5], [1, 2, 9, 0])
    rising = {"day": range(20), "cases": np.arange(20) ** 2}
    with pytest.raises(InputError, match=r"--cumulative.*--no-cumulative"):
        read(rising)
    assert read(rising, cumulative=False).cases == 2470


def test_a_case_with_no_date_is_left_out_with_a_note():
    series = read({"id": range(16), "onset": [*np.repeat(DATES, COUNTS), None, ""]})
    assert_series(series, range(5), COUNTS, "Left out 2 of the 16")


def test_only_the_known_infectious_are_censored():
    columns = {
        "onset": [0.5, 1.5, 2.5, 3.5, 4.5, 9.9],
        "removal": [2.5, 1.5, 4.0, None, None, 9.9],
        "onset_observed": [1, 1, 1, 1, 1, 0],
        "removal_observed": [1, 0, 0, 0, 0, 1],
        "still_infectious": [0, 0, 1, 1, 0, 0],
    }
    series = read(columns)
    assert series.edges[-1] == 4.5 and series.cases == 5
    assert list(series.times.periods) == [2] and list(series.times.censored) == [1.5, 1]


@pytest.mark.parametrize(
    ("columns", "options", "kind", "message"),
    [
        ({"day": range(4), "cases": [0] * 4}, {}, EstimationError, "zero"),
        ({"day": range(4), "cases": COUNTS}, {"population": 13}, InputError, "14 cases, more than"),
        ({"day": range(4), "cases": COUNTS}, {"population": -5}, InputError, "--population"),
        (
            {"day": range(4), "cases": COUNTS, "pop": [50, 50, 60, 50]},
            {"population": "pop"},
            InputError,
            "one population",
        ),
        ({"day": [1, 1, 2, 2], "cases": COUNTS}, {}, InputError, "--by"),
        ({"day": range(4), "antal": COUNTS}, {}, InputError, "--cases-column"),
        ({"dag": range(4), "cases": COUNTS}, {}, InputError, "--time-column"),
        ({"day": range(4), "cases": [1.5, 2, 1, 1]}, {}, InputError, "whole"),
        ({"day": range(4), "cases": COUNTS}, {"times": "exact"}, InputError, "--times does not apply"),
        ({"start": [0, 1, 1.5, 3], "end": [1, 2, 3, 4], "cases": COUNTS}, {}, InputError, "overlaps"),
        ({"day": [1, 2, 3, 1e9], "cases": COUNTS}, {"gaps": "zero", "far_rows": "keep"}, InputError, "limit"),
        ({"onset": [0.5, 2.5], "removal": [1, 2]}, {}, InputError, "before the onset"),
        ({"onset": ["#DIV/0!", "2.5", "3.1"]}, {}, InputError, "not a number in .*DIV"),
        ({"date": pd.date_range("2020-01-01", periods=9)}, {}, InputError, "no column named 'cases'"),
    ],
)
def test_refusals_name_the_cause(columns, options, kind, message):
    with pytest.raises(kind, match=message):
        read(columns, **options)


DAYS = pd.date_range("2020-03-16", periods=28)
DAILY = np.array(
    [1, 1, 2, 3, 2, 5, 6, 8, 6, 12, 15, 11, 19, 24, 22, 31, 28, 35, 30, 27, 29, 21, 24, 15, 17, 9, 11, 6]
)
WEEKLY, SUNDAYS = DAILY.reshape(4, 7).sum(1), DAYS[6::7]
ON_SUNDAYS = np.where(DAYS.day_of_week == 6, np.repeat(WEEKLY, 7), 0)
CASES = np.repeat(DAYS, DAILY)
MONTHS = pd.date_range("2019-11-01", periods=4, freq="MS")


def assert_same(series, dates, counts):
    assert list(series.labels(series.edges[1:])) == list(dates) and list(series.counts) == list(counts)
    assert series.edges[1] == pytest.approx(series.step, abs=1)


def texts(dates, layout):
    return list(dates.strftime(layout))


def answered(columns, question, **answer):
    with pytest.raises(InputError, match=question):
        read(columns)
    return read(columns, **answer)


@pytest.mark.parametrize(
    "columns",
    [
        {"date": texts(DAYS, "%Y/%m/%d 00:00:00+00"), "cases": DAILY},
        {"date": texts(DAYS[:9], "%Y-%m-%dT18:00:00") + texts(DAYS[9:], "%Y-%m-%dT17:00:00"), "cases": DAILY},
        {
            "date": texts(DAYS.tz_localize("Europe/Rome").tz_convert("UTC"), "%Y-%m-%dT%H:%M:%SZ"),
            "cases": DAILY,
        },
        {"date": DAYS.tz_localize("Asia/Tokyo"), "cases": DAILY},
        {"date": 43906 + np.arange(28), "cases": DAILY},
        {
            "dateRep": texts(DAYS, "%d/%m/%Y"),
            "day": DAYS.day,
            "month": DAYS.month,
            "year": 2020,
            "cases": DAILY,
        },
        {"year": 2020, "month": texts(DAYS, "%B"), "day": DAYS.day, "cases": DAILY},
        {"report_date": DAYS, "cases": DAILY},
        {"id": range(len(CASES)), "onset": CASES, "confirmed": np.resize(["yes", "no"], len(CASES))},
        {
            "onset": [
                *texts(CASES[:50], "%Y-%m-%d"),
                f"{CASES[50]:%Y-%m-%d} 14:30",
                *texts(CASES[51:], "%Y-%m-%d"),
            ]
        },
        {"date": [*DAYS, *DAYS], "sex": np.repeat(["f", "m"], 28), "cases": [*DAILY // 2, *(DAILY + 1) // 2]},
        {"place": ["A"], **{day: [count] for day, count in zip(texts(DAYS, "%m/%d/%y"), DAILY, strict=True)}},
    ],
)
def test_days_as_people_write_them(columns):
    assert_same(read(columns), DAYS, DAILY)


@pytest.mark.parametrize(
    "columns",
    [
        {"week": ["2020-W12", "2020-W13", "2020-W14", "2020-W15"], "cases": WEEKLY},
        {"week": ["2020 W12", "2020 W13", "2020 W14", "2020 W15"], "cases": WEEKLY},
        {"year_week": ["2020-12", "2020-13", "2020-14", "2020-15"], "cases": WEEKLY},
        {"week": 202012 + np.arange(4), "cases": WEEKLY},
        {"year": 2020, "week": [12, 13, 14, 15], "cases": WEEKLY},
        {"week_start": DAYS[::7], "cases": WEEKLY},
        {"week": DAYS[::7], "cases": WEEKLY},
        {"date": DAYS, "cases": ON_SUNDAYS},
        {"id": range(len(CASES)), "onset": texts(CASES, "%G-W%V")},
    ],
)
def test_weeks_as_people_write_them(columns):
    assert_same(read(columns), SUNDAYS, WEEKLY)


@pytest.mark.parametrize(
    "columns",
    [
        *(
            {"month": texts(MONTHS, layout)}
            for layout in ("%Y-%m-%d", "%Y-%m", "%b %Y", "%Y%m", "%m/%Y", "%b-%y")
        ),
        {"year": MONTHS.year, "month": MONTHS.month},
    ],
)
def test_months_as_people_write_them(columns):
    series = read(columns | {"cases": COUNTS})
    assert_same(series, MONTHS + pd.offsets.MonthEnd(), COUNTS)
    assert list(np.diff(series.future_edges(2))) == [31, 30]


def test_a_53rd_week_shows_the_calendar():
    mmwr = read({"week": ["2014-W52", "2014-W53", "2015-W01", "2015-W02"], "cases": COUNTS})
    assert_same(mmwr, pd.date_range("2014-12-27", periods=4, freq="7D"), COUNTS)
    iso = read({"year": [2020, 2020, 2021, 2021], "week": [52, 53, 1, 2], "cases": COUNTS})
    assert_same(iso, pd.date_range("2020-12-27", periods=4, freq="7D"), COUNTS)


def test_week_numbers_need_the_unit_of_the_rates():
    columns = {"week": [51, 52, 1, 2], "cases": COUNTS}
    with pytest.raises(InputError, match=r"--time-unit day.*--time-unit week"):
        read(columns, states_rates=True)
    assert_series(read(columns, states_rates=True, time_unit="day"), 7 * np.arange(5), COUNTS)
    assert_series(read(columns, states_rates=True, time_unit="week"), range(5), COUNTS)


@pytest.mark.parametrize(
    ("time", "count"), [("onset_date", "value"), ("date", "onset"), ("Meldedatum", "AnzahlFall")]
)
def test_a_column_that_could_be_a_count_gets_a_question_whatever_the_options(time, count):
    with pytest.raises(InputError, match=f"--cases-column {count}"):
        read({time: DAYS, count: DAILY}, times="counts")
    assert_same(read({time: DAYS, count: DAILY}, cases_column=count), DAYS, DAILY)


def test_questions_and_their_answers():
    totals = np.cumsum(DAILY) - 30 * (np.arange(28) == 20)
    assert answered({"date": DAYS, "cases": totals}, "running totals", cumulative=True).cases == DAILY.sum()
    blank = {"date": DAYS, "new_cases": np.where(ON_SUNDAYS, ON_SUNDAYS, np.nan)}
    assert_same(answered(blank, "--gaps accumulated", gaps="accumulated"), SUNDAYS, WEEKLY)
    coded = answered({"date": DAYS, "cases": np.where(DAILY == 24, -99, DAILY)}, "--missing=-99", missing=-99)
    np.testing.assert_array_equal(coded.counts, np.where(DAILY == 24, np.nan, DAILY))
    typo = {"onset": [*CASES, pd.Timestamp("2019-04-01")]}
    assert_same(answered(typo, f"mistyped in row {len(CASES) + 1}", far_rows="drop"), DAYS, DAILY)
    parts = {"date": [*DAYS, *DAYS], "town": np.repeat(["a", "b"], 28), "cases": [*DAILY, *DAILY]}
    assert_same(answered(parts, "--by town.*--sum-rows", sum_rows=True), DAYS, 2 * DAILY)
    notified = {"onset": CASES, "notified": CASES + pd.to_timedelta(np.arange(len(CASES)) % 3, "D")}
    assert answered(notified, "--report-column notified", report_column="notified").reports is not None


def test_a_last_case_weeks_after_the_rest_is_real():
    assert read({"onset": [*CASES, CASES[-1] + pd.Timedelta(days=40)]}).cases == len(CASES) + 1


def test_a_first_total_is_not_one_days_cases():
    assert_same(read({"date": DAYS[12:], "cumulative_cases": np.cumsum(DAILY)[12:]}), DAYS[13:], DAILY[13:])


def test_empty_cells_accumulate_too():
    assert_series(
        read({"day": range(5), "cases": [2, None, 9, 4, 1]}, gaps="accumulated"),
        [0, 1, 3, 4, 5],
        [2, 9, 4, 1],
    )


def test_a_suppressed_count_keeps_its_range():
    series = read({"date": DATES, "cases": ["<5", "7", "1-4", "12"]})
    assert (list(series.counts), list(series.highs)) == ([0, 7, 1, 12], [4, 7, 4, 12])


def test_report_dates_in_a_line_list_in_counts_and_in_snapshots():
    cases = pd.DataFrame({"onset": CASES, "report": CASES + pd.to_timedelta(np.arange(len(CASES)) % 4, "D")})
    counts = cases.value_counts().sort_index().rename("cases").reset_index()
    snapshots = counts.assign(cases=counts.groupby("onset")["cases"].cumsum())
    expected = cases[cases["report"] <= DAYS[20]]["onset"].value_counts().reindex(DAYS[:21], fill_value=0)
    for columns, options in ((cases, {}), (counts, {"cumulative": False}), (snapshots, {"cumulative": True})):
        assert_same(read(columns, as_of=DAYS[20], **options), DAYS[:21], expected)
        assert_same(read(columns, **options).as_known_after(21), DAYS[:21], expected)
    with pytest.raises(InputError, match="--cumulative"):
        read(snapshots)


@given(
    st.lists(
        st.tuples(st.integers(0, 40).map(lambda half: half / 2), st.none() | st.integers(-3, 30)),
        min_size=1,
        max_size=12,
    ),
    st.sampled_from([None, "zero", "unreported", "accumulated"]),
)
def test_any_counts_give_a_sound_series_or_our_own_error(rows, gaps):
    try:
        series = read(pd.DataFrame(rows, columns=["day", "cases"]), gaps=gaps, cumulative=False)
    except PopestError:
        return
    assert series.cases == sum(count or 0 for _, count in rows)
    assert (np.diff(series.edges) > 0).all() and not (series.counts < 0).any()


@pytest.mark.parametrize("names", [("onset", "report"), ("date_onset", "reported_on")])
def test_excels_day_numbers_in_a_line_list_are_dates(names):
    onsets = pd.to_datetime(np.repeat(DATES, COUNTS))
    dates = dict(zip(names, (onsets, onsets + pd.to_timedelta(np.arange(14) % 3, "D")), strict=True))
    numbers = {name: (days - pd.Timestamp("1899-12-30")).days for name, days in dates.items()}
    expected = read(dates, as_of="2020-03-02")
    for columns in (numbers, dates | {names[1]: numbers[names[1]]}):
        series = read(columns, as_of="2020-03-02")
        assert_series(series, expected.edges, expected.counts)
        assert series.dated and series.origin == expected.origin
        np.testing.assert_array_equal(series.reports.known, expected.reports.known)
