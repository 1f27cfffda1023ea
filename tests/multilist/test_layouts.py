"""Files as people have them give the clean table's result, or a question whose answer does."""

import shlex

import numpy as np
import pandas as pd
import pytest

from popest_jax import InputError, multilist

LISTS = ["A", "B", "C"]
QUICK = ("--select", "none", "--interval", "none", "--no-diagnostics", "--json")


def people(three):
    rows = three.loc[three.index.repeat(three["count"]), LISTS].reset_index(drop=True)
    return rows.assign(id=rows.index + 101)


def records(three):
    return people(three).melt("id", var_name="source").query("value == 1").drop(columns="value")


def id_columns(three):
    return pd.DataFrame(
        {name: part["id"].reset_index(drop=True) for name, part in records(three).groupby("source")}
    ).astype("Int64")


def flagged(three):
    rows = people(three).rename(columns=lambda name: "match_id" if name == "id" else f"in_{name}")
    return rows.assign(conflict=rows.index % 2 == 0)


def histories(three):
    return three[LISTS].astype(str).agg("".join, axis=1)


# Each layout, the options that come with it, and the answer to the question that it gets, if any.
LAYOUTS = {
    "the number of lists": (lambda three: people(three).eval("n = A + B + C"), "", None),
    "another n of a person": (lambda three: people(three).eval("n = id % 4"), "", "--unused n"),
    "cases beside an id": (
        lambda three: three.rename(columns={"count": "cases"}).assign(id=range(7)),
        "",
        "--count-column cases",
    ),
    "a total beside --list": (
        lambda three: three.rename(columns={"count": "total"}),
        "--list A --list B --list C",
        "--count-column total",
    ),
    "a total beside histories": (
        lambda three: pd.DataFrame({"ch": histories(three), "total": three["count"]}),
        "--history-column ch",
        "--count-column total",
    ),
    "a flag among the in_ columns": (flagged, "", "--unused conflict"),
    "a trait": (lambda three: people(three).eval("female = id % 2"), "", "--unused female"),
    "1 and 2": (lambda three: people(three).replace({name: {0: 2} for name in LISTS}), "", "--listed 1"),
    "ja and nein": (
        lambda three: three.replace({name: {1: "ja", 0: "nein"} for name in LISTS}),
        "",
        "--listed ja",
    ),
    "dates": (lambda three: people(three).replace({"C": {1: "2020-03-14", 0: ""}}), "", "--listed any"),
    "times seen": (lambda three: people(three).eval("A = A * (1 + id % 2)"), "", "--listed any"),
    "records": (records, "", None),
    "records, some twice": (lambda three: pd.concat([records(three), records(three)[:50]]), "", None),
    "records by agency": (
        lambda three: records(three).rename(columns={"source": "agency"}),
        "",
        "--source-column agency",
    ),
    "a column of ids for each list": (id_columns, "", None),
    "ids that a spreadsheet respelt": (
        lambda three: id_columns(three).assign(A=lambda ids: ids["A"].map("{:06.1f}".format)),
        "",
        None,
    ),
    "the same, named": (lambda three: id_columns(three).add_suffix("_id"), "", None),
    "each list's own numbers": (
        lambda three: (
            people(three)
            .eval("A = A * id\nB = B * (id + 1000)\nC = C * (id + 2000)")
            .replace(0, "")
            .drop(columns="id")
        ),
        "",
        "--listed any",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_clean_result_or_a_question_whose_answer_does(name, three, popest, tmp_path):
    make, options, answer = LAYOUTS[name]
    make(three).to_csv(tmp_path / "data.csv", index=False)
    arguments = ["multilist", "fit", tmp_path / "data.csv", *QUICK, *shlex.split(options)]
    run = popest(*arguments)
    if answer:
        assert run.status == 2
        assert answer in run.err
        run = popest(*arguments, *answer.split())
    clean = multilist.fit(three, select="none", interval="none", diagnostics=False)
    assert run.status == 0, run.err
    assert run.json["estimates"]["N"]["estimate"] == pytest.approx(clean.estimates["N"].estimate)
    assert run.json["read"].startswith("369 people on 3 lists")


def test_a_word_among_the_ids_is_refused(three):
    data = records(three).astype(str)
    data.iloc[:5, 0] = "unknown"
    with pytest.raises(InputError, match="other than an id"):
        multilist.fit(data)


def test_histories_without_a_header(three, popest, tmp_path):
    (tmp_path / "data.txt").write_text("\n".join(np.repeat(histories(three), three["count"])))
    assert popest("multilist", "fit", tmp_path / "data.txt", *QUICK).json["observed"] == 369


def test_a_stratum_of_totals_is_not_counted_twice(three):
    parts = [
        three.assign(sex="F"),
        three.assign(sex="M"),
        three.assign(sex="Total", count=2 * three["count"]),
    ]
    for by in ("sex", None):
        found = multilist.fit(pd.concat(parts), by=by, select="none", interval="none", diagnostics=False)
        assert found.details["observed"] == 2 * 369


def test_a_suppressed_count_under_another_name_is_asked_about(three):
    data = three.astype(str).replace({"9": "<10"}).rename(columns={"count": "people"})
    with pytest.raises(InputError, match="--count-column people"):
        multilist.fit(data)
    assert multilist.fit(data, count_column="people").read.startswith("360 to 369 people")


def test_an_ordinary_covariate_passes_and_is_named_as_unused(three):
    found = multilist.fit(people(three).eval("age = 20 + id % 50"))
    assert found.columns == {"A": "list", "B": "list", "C": "list", "id": "id", "age": "unused"}
    assert "Read: 369 people on 3 lists" in str(found).split("\n\n")[0]


def test_a_persons_stratum_comes_from_any_record_and_must_agree(three):
    data = records(three).assign(sex=lambda rows: np.where(rows["id"] % 2, "f", "m"))
    gaps = data.assign(sex=data["sex"].where(~data.duplicated("id", keep="last"), ""))
    assert multilist.fit(gaps, by="sex").estimates == multilist.fit(data, by="sex").estimates
    with pytest.raises(InputError, match="differs between the records"):
        multilist.fit(data.assign(sex=data["source"]), by="sex")


def test_no_output_replaces_a_users_file(three, popest, tmp_path):
    three.to_csv(tmp_path / "data.csv", index=False)
    (tmp_path / "completeness.csv").write_text("mine")
    fit = ["multilist", "fit", tmp_path / "data.csv", "--out", tmp_path]
    assert popest(*fit).status == popest("multilist", "simulate", "--out", tmp_path).status == 2
    assert (tmp_path / "completeness.csv").read_text() == "mine"
    assert pd.read_csv(tmp_path / "data.csv").equals(three)
    assert popest(*fit, "--overwrite").status == popest(*fit).status == 0


@pytest.mark.parametrize("options", [{}, {"by": "region"}, {"covariates": "~ region"}, {"select": "none"}])
def test_more_lists_than_a_model_takes_can_be_joined(options):
    generator = np.random.default_rng(0)
    on = pd.DataFrame(generator.random((3000, 24)) < [0.01, 0.3, 0.2, *[0.01] * 21]).add_prefix("L")
    region = pd.Series(generator.choice(["north", "south", None], 3000, p=[0.5, 0.4, 0.1]))
    many = on.assign(region=region)[on.any(axis=1)]
    with pytest.raises(InputError, match="--most-lists"):
        multilist.fit(many, **options)
    by_hand = many[["L1", "L2", "region"]].assign(rest=on.drop(columns=["L1", "L2"]).any(axis=1))
    joined, expected = multilist.fit(many, most_lists=3, **options), multilist.fit(by_hand, **options)
    assert joined.summary().to_numpy() == pytest.approx(expected.summary().to_numpy(), nan_ok=True)
    assert joined.model["lists"] == ["L1", "L2", "22 smallest"] and "joins L0, L3" in " ".join(joined.notes)


def test_two_tiny_lists_may_hold_the_same_people(three):
    table = people(three)
    one = np.arange(len(table)) == 0
    assert multilist.fit(table.assign(D=one, E=one), select="none").estimates["N"].estimate > len(table)
    with pytest.raises(InputError, match="one list twice"):
        multilist.fit(table.assign(D=table["A"]))
