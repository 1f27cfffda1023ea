import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popest_jax import EstimationError, InputError, PopestError
from popest_jax.epidemic.reading import Layout, series_reader
from popest_jax.tables import read_table

COUNTS = [2, 7, 4, 1]
DATES = ["2020-02-27", "2020-02-28", "2020-02-29", "2020-03-01"]


def read(columns, **options):
    table = read_table(pd.DataFrame(columns))
    return series_reader(table, Layout(**options), ())(np.arange(len(table)))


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
        ({"day": [1, 2, 3, 1e9], "cases": COUNTS}, {"gaps": "zero"}, InputError, "limit"),
        ({"onset": [0.5, 2.5], "removal": [1, 2]}, {}, InputError, "before the onset"),
        ({"onset": ["#DIV/0!", "2.5", "3.1"]}, {}, InputError, "not a number in .*DIV"),
        ({"date": pd.date_range("2020-01-01", periods=9)}, {}, InputError, "no column named 'cases'"),
    ],
)
def test_refusals_name_the_cause(columns, options, kind, message):
    with pytest.raises(kind, match=message):
        read(columns, **options)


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
