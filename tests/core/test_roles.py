import numpy as np
import pandas as pd
import pytest

from popest_jax import InputError
from popest_jax.tables import read_table, roles, without_totals

PATTERNS = {"A": [1, 0, 1], "B": [0, 1, 1]}
PEOPLE = {name: values * 10 for name, values in PATTERNS.items()}
COUNT = roles.Doubt(roles.could_be_count, "counts", "give --count-column {column}")


def table(columns, **more):
    return read_table(pd.DataFrame(columns | more))


@pytest.mark.parametrize(
    ("rows", "name", "values", "could"),
    [
        (PATTERNS, "Häufigkeit", [50, 40, 10], True),
        (PATTERNS | {"id": [1, 2, 3]}, "zzz", [50, 40, 10], True),
        (PATTERNS, "people", ["50", "40", "<5"], True),
        (PATTERNS, "people", ["50", "40", "*"], True),
        (PATTERNS, "age", [50, 40, 10], False),
        (PATTERNS, "record_id", [50, 40, 10], False),
        (PEOPLE, "AnzahlFall", [1, 2, 3] * 10, True),
        (PEOPLE, "n", [1] * 30, False),
        (PEOPLE, "visits", [1, 2, 3] * 10, False),
        (PEOPLE, "remark", ["a", "b", "c"] * 10, False),
    ],
)
def test_what_could_be_a_count(rows, name, values, could):
    assert roles.could_be_count(table(rows, **{name: values}), name) == could


def test_clocks_events_and_traits():
    found = table(
        PATTERNS, seen=["2020-03-01", "2020-03-02", ""], week=[1, 2, 3], birth_year=[1970, 1980, 1990],
        died=[0, 0, 1], emigrated=[0, 0, 0], is_female=[1, 0, 0], womens_shelter=[1, 0, 0],
    )  # fmt: skip

    def passing(test):
        return [name for name in found.columns if test(found, name)]

    assert passing(roles.could_be_clock) == ["seen", "week"]
    assert passing(roles.could_be_event) == ["died"]
    assert passing(roles.describes_person) == ["is_female"]


def test_a_question_names_the_options_that_settle_it():
    frame = pd.DataFrame(PATTERNS | {"how many": [50, 40, 10], "age": [3, 4, 5]})
    lists = {"a": "list", "b": "list"}
    with pytest.raises(InputError, match=r"--count-column 'how many'\. If not, give --unused 'how many'"):
        roles.account(read_table(frame), lists, [COUNT])
    found = roles.account(read_table(frame, unused="How_Many"), lists, [COUNT])
    assert found == {"A": "list", "B": "list", "age": "unused", "how many": "unused"}


@pytest.mark.parametrize(("extra", "far"), [([86], 0), ([400], 1), ([-365, 400, 401], 3), ([np.nan], 0)])
def test_far_rows(extra, far):
    times = np.append(np.linspace(0, 46, 180), extra)
    assert roles.far_rows(times, least_gap=60, spans=2).sum() == far


def test_totals_over_two_columns_are_left_out_only_where_they_would_be_summed():
    frame = pd.DataFrame(
        {"sex": ["F", "M", "Total"] * 3, "age": np.repeat(["young", "old", "All ages"], 3)}
        | {"n": [1, 2, 3, 10, 20, 30, 11, 22, 33]}
    )
    parts = without_totals(read_table(frame), "n")
    assert parts.counts("n").tolist() == [1, 2, 10, 20] and len(parts.notes) == 2
    assert without_totals(read_table(frame), "n", keep=["sex"]).counts("n").sum() == 66
    with pytest.raises(InputError, match="not the sum"):
        without_totals(read_table(frame.iloc[1:]), "n")
