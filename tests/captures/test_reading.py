"""Every layout of the same histories reads alike, and what is ambiguous gets a question."""

import numpy as np
import pandas as pd
import pytest

from popest_jax import register
from popest_jax.errors import InputError
from popest_jax.register.fitting.captures.pipeline import reader
from popest_jax.register.models import model_and_spec
from popest_jax.register.solvers.encoding import covariates_of
from popest_jax.tables import read_table

ANIMALS = [("0110", "F"), ("0110", "F"), ("0110", "M"), ("1001", "M"), ("1000", "F"), ("0011", "M")]
CLEAN = "ch,sex\n" + "".join(f"{ch},{sex}\n" for ch, sex in ANIMALS)
WIDE = "".join(f"{','.join(ch)},{sex}\n" for ch, sex in ANIMALS)
LONG = [(i, t, sex) for i, (ch, sex) in enumerate(ANIMALS) for t, mark in enumerate(ch) if mark == "1"]
BY_SEX, BY_GROUP = ({"formulas": {"survival": f"~ {name}"}} for name in ("sex", "group"))


@pytest.fixture
def read(tmp_path):
    def run(text, name="data.csv", unused=None, **keys):
        (tmp_path / name).write_text(text)
        model, spec = model_and_spec({"model": "cjs"} | keys)
        return reader(model)(
            read_table(tmp_path / name, unused=unused), spec, covariates_of(model, spec), False
        )

    return run


def animals_in(reading, covariate=None):
    found = reading.people
    values = found.variable(np.arange(len(found.counts)), found.release, covariate or "time")
    return sorted(
        ("".join({-1: "0", -2: "."}.get(mark, str(mark + 1)) for mark in row), value if covariate else "")
        for row, value, count in zip(found.seen, values, found.counts, strict=True)
        for _ in range(int(count))
    )


@pytest.mark.parametrize(
    ("name", "text", "keys"),
    [
        ("a.csv", CLEAN, {}),
        (
            "a.csv",
            "ch,sex,count\n0110,F,2\n0110,M,1\n1001,M,1\n1000,F,1\n0011,M,1\n1111,M,0\n",
            {"count": "count"},
        ),
        ("a.csv", "y2010,y2011,y2012,y2013,sex\n" + WIDE, {}),
        ("a.csv", "1/5/2020,1/6/2020,1/7/2020,1/8/2020,sex\n" + WIDE.replace("1", "1.0E+00"), {}),
        ("a.csv", "2010,2011,2012,2013,sex\n" + WIDE, {}),
        ("a.csv", "t1,t2,t3,t4,sex\n" + WIDE.replace("0", "").replace("1", "x"), {}),
        ("a.csv", "may,jun,jul,aug,sex\n" + WIDE, {"history": ["may", "jun", "jul", "aug"]}),
        ("a.csv", "ring,year,sex\n" + "".join(f"R{i},{2010 + t},{s}\n" for i, t, s in LONG[::-1] * 2), {}),
        (
            "a.csv",
            "id,on,sex\n" + "".join(f"{i},{2010 + t}-05-{i + 10},{s}\n" for i, t, s in LONG),
            {"period": "year"},
        ),
        (
            "a.csv",
            "b,k,seen,sex\n"
            + "".join(f"{i},{t},{ch[t]},{s}\n" for i, (ch, s) in enumerate(ANIMALS) for t in range(4)),
            {"id": "b", "time": "k", "history": "seen"},
        ),
        ("a.txt", "H: S: $COV:sex\n" + "".join(f"{ch} 1 {sex}\n" for ch, sex in ANIMALS), {}),
        (
            "a.txt",
            "H:a H: H: H:d S: $COV:sex\n" + "".join(f"{' '.join(ch)} 1 {s}\n" for ch, s in ANIMALS),
            {},
        ),
    ],
)
def test_layouts_with_a_covariate(read, name, text, keys):
    reading = read(text, name, **keys, **BY_SEX)
    assert animals_in(reading, "sex") == sorted(ANIMALS)
    assert reading.read.startswith("6 animals on 4 occasions")
    assert "unused" not in reading.columns.values() and set(np.diff(reading.people.clock)) == {1}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "ch,F,M\n0110,2,1\n1001,0,1\n1000,1,\n0011,0,1\n"),
        ("a.inp", "/* two\ngroups */\n0110 2 1;\n1001 0 1;\n1000 1 0;\n0011 0 1;\n"),
        (
            "a.inp",
            "".join(
                f"/* {i} */ {ch} {int(s == 'F')} {int(s == 'M')};\n" for i, (ch, s) in enumerate(ANIMALS)
            ),
        ),
    ],
)
def test_a_count_for_each_group(read, name, text):
    named = {"columns": ["ch", "F", "M"]} if name == "a.inp" else {}
    assert animals_in(read(text, name, count=["F", "M"], **named, **BY_GROUP), "group") == sorted(ANIMALS)
    if named:
        assert animals_in(read(text, name)) == animals_in(read(CLEAN))


def test_covariates_of_a_mark_file(read):
    text = "".join(f"{ch} {int(s == 'F')} {int(s == 'M')} {20 + i};\n" for i, (ch, s) in enumerate(ANIMALS))
    assert animals_in(read(text, "a.inp")) == animals_in(read(CLEAN))
    keys = {"columns": ["ch", "F", "M", "mass"], "count": ["F", "M"], "formulas": {"survival": "~ mass"}}
    assert animals_in(read(text, "a.inp", **keys), "mass")[0] == ("0011", 25)
    with pytest.raises(InputError, match="which are covariates"):
        read("0110 2 20;\n0110 1 23;\n1001 1 20;\n", "a.inp")


@pytest.mark.parametrize(
    ("text", "message", "answer"),
    [
        ("ch,count\n0110,3\n1001,1\n1000,1\n0011,1\n", 'count = "count"', {"count": "count"}),
        ("ch,Anzahl\n0110,3\n1001,1\n1000,1\n0011,1\n", 'count = "Anzahl"', {"count": "Anzahl"}),
        (
            "ch,hens,cocks\n0110,2,1\n1001,0,1\n1000,1,0\n0011,0,1\n",
            "hens",
            {"count": ["hens"], "unused": "cocks"},
        ),
        (
            "id,ch\n" + "".join(f"{i % 4},{ch}\n" for i, (ch, _) in enumerate(ANIMALS)),
            "ids 0, 1 ",
            {"unused": "id"},
        ),
        (
            "ch,dead\n" + "".join(f"{ch},{int(s == 'M')}\n" for ch, s in ANIMALS),
            'lost = "dead"',
            {"lost": "dead"},
        ),
        ("id,on\n" + "".join(f"{i},{2010 + t}-05-11\n" for i, t, _ in LONG), "period", {"period": "year"}),
        (
            "id,year,seen\n"
            + "".join(f"{i},{t},{ch[t]}\n" for i, (ch, _) in enumerate(ANIMALS) for t in range(4)),
            'history = "seen"',
            {"history": "seen"},
        ),
    ],
)
def test_a_question_names_what_answers_it(read, text, message, answer):
    with pytest.raises(InputError, match=message):
        read(text)
    found = animals_in(read(text, **answer))
    assert found == animals_in(read(CLEAN)) or (answer.get("unused"), len(found)) == ("cocks", 3)


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("ch\n110\n1001\n11\n", {}, "spreadsheet has dropped the leading zeros"),
        ("ch\n1.1E+16\n1E+15\n", {}, "lost digits"),
        ("ch\n0110\n011\n0011\n", {}, "not 4 characters long in row 3"),
        ("ch\n110\n120\n", {}, "multistate"),
        ("ch\n110\n000\n", {}, "without a capture"),
        ("ch\nAB0\n0aA\n", {"model": "multistate"}, "A and a both stand"),
        ("ch\n" + "101100\n100010\n001001\n" * 10, {}, 'model = "recovery"'),
        ("ch\n101100\n110010\n", {"model": "recovery"}, "not live and dead pairs in row 3"),
        ("id,year\n" + "".join(f"{i},{2010 + t}\n" for i, t, _ in LONG) + "1,2103\n", {}, "lies far from"),
        (
            "id,t,at\n1,1,A\n1,2,A\n1,2,B\n",
            {"model": "multistate", "time": "t", "history": "at"},
            "second state",
        ),
        ("2020-05-01,2020-05-08,2020-06-30\n1,0,1\n", {}, "not equally far apart"),
        ("id,year,site\n1,1,A\n1,2,B\n", {"model": "multistate"}, 'history = "site"'),
        ("who,what\na,b\n", {}, "no column named ch"),
        (CLEAN, {"time_intervals": [1, 2]}, "needs 3"),
        (CLEAN, {"occasions": {"rain": [1, 2]}, "formulas": {"survival": "~ rain"}}, "2 values"),
        (CLEAN, {"formulas": {"survival": "~ sax"}}, "Did you mean 'sex'"),
        (CLEAN, {"fixed": {"detektion": 1}}, "Did you mean 'detection'"),
        (CLEAN, {"fixed": {"detection/B": 1}}, "Unknown state 'B'"),
        (CLEAN, {"fixed": {"detection": 2}}, "must be a probability"),
    ],
)
def test_bad_histories_get_a_message(read, text, keys, message):
    with pytest.raises(InputError, match=message):
        read(text, **keys)


def test_a_year_without_detections_lengthens_its_interval(read):
    reading = read("id,year\n" + "".join(f"{i},{2010 + t + (t > 1)}\n" for i, t, _ in LONG))
    assert list(np.diff(reading.people.clock)) == [1, 2, 1]
    assert "from 2010 to 2014" in reading.read and "1, 2, 1 apart" in reading.notes[0]


def test_losses_and_gaps(read):
    found = read("t1,t2,t3,n\n1,1,0,-2\n1,NA,1,1\n", count="n").people
    assert sorted(zip(found.counts, found.lengths, found.seen[:, 1], strict=True)) == [(1, 3, -2), (2, 2, 0)]


def test_covariates_by_occasion(read):
    formulas = {"survival": "~ rain + mass", "detection": "~ effort + trap_aware"}
    occasions = {"rain": np.array([5, 6]), "effort": ["low", "high"]}
    found = read("ch,mass1,mass2\n110,20,21\n", formulas=formulas, occasions=occasions).people.steps()
    assert list(found.variable("rain")[:2]) == [5, 6] and list(found.variable("mass")[:2]) == [20, 21]
    assert list(found.variable("effort")[1:]) == ["low", "high"]
    assert list(found.variable("trap_aware")) == [0, 1, 1]


def test_a_spec_survives_its_toml(tmp_path):
    spec = register.Spec(
        model="multistate",
        history=["a", "b", "c"],
        time_intervals=np.array([1, 0.5]),
        occasions=pd.DataFrame({"rain": [1.5, 2.0, 0.0]}),
        fixed={"detection/A": {"time == 2": 0}, "movement/A->B": 0},
        candidates={"survival": ["~ 1", "~ rain"]},
    )
    (tmp_path / "spec.toml").write_text(spec.to_toml())
    assert register.Spec.from_toml(tmp_path / "spec.toml") == spec
