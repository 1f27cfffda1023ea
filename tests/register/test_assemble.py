"""From an office's files to a panel."""

import gzip
import stat
import sys
from importlib import import_module

import numpy as np
import pandas as pd
import pytest

from popest_jax import register
from popest_jax.errors import InputError
from popest_jax.register.assemble import assemble, write_office_files

PEOPLE = """pid,born,came,left,died,town
007,1970-02-01,2003-05-01,,,0180
012,1980-03-15,2010-02-01,2011-06-30,,0180
012,1980-03-15,2013-01-20,,,1480
020,1940-12-13,,2012-04-14,2012-04-14,2580
"""
JOB = "pid,year,wage\n007,2010,100\n007,2012,50\n012,2013,70\n020,2011,5\n"
POPULATION = {"file": "people.csv", "birth": "born", "arrival": "came", "departure": "left", "death": "died"}


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Write these files beside the usual two, assemble them, and keep the panel as `.panel`."""
    monkeypatch.chdir(tmp_path)

    def run(files=(), job=(), **sources):
        for name, content in {"people.csv": PEOPLE, "job.csv": JOB, **dict(files)}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        usual = {
            "years": [2010, 2013],
            "id": "pid",
            "population": POPULATION | {"covariates": ["town"]},
            "registers": {"job": dict(job) or {"file": "job.csv", "year": "year"}},
        }
        found = assemble(usual | sources, "out")
        vars(found)["panel"] = pd.read_parquet(found.data)
        return found

    return run


def marked(found, column):
    rows = found.panel[found.panel[column] == 1]
    return list(zip(rows["id"], rows["year"], strict=True))


def listed_years(found):
    stays = found.panel[(found.panel.filter(["died", "emigrated", "removed"]) == 0).all(axis=1)]
    return stays.groupby("id")["year"].agg(list).to_dict()


WORKED = [("007", 2010), ("007", 2012), ("012", 2013), ("020", 2011)]


def test_a_small_office(build):
    found = build()
    assert listed_years(found) == {"007": [2010, 2011, 2012, 2013], "012": [2010, 2013], "020": [2010, 2011]}
    assert marked(found, "job") == WORKED
    assert marked(found, "emigrated") == [("012", 2011)]
    assert marked(found, "returned") == [("012", 2013)]
    assert marked(found, "died") == [("020", 2012)]
    assert list(found.panel.query("id == '012'")["town"]) == ["0180", "0180", "1480"]
    assert found.panel.groupby("id")["entry_year"].first().tolist() == [2003, 2010, 1940]
    assert (found.spec.first_year, found.spec.birth_time) == ("stock", "birth_year")
    assert register.Spec.from_toml("out/spec.toml") == found.spec


@pytest.mark.parametrize("stock_year", [None, 3])
def test_a_simulation_comes_back_whole(tmp_path, monkeypatch, stock_year):
    monkeypatch.setattr(import_module("popest_jax.register.assemble.panel"), "BLOCK_ROWS", 4000)
    simulated = register.simulate(1500, years=7, registers=5, struck_off=True, stock_year=stock_year, seed=2)
    found = assemble(write_office_files(simulated.data, simulated.spec, tmp_path), tmp_path / "out")
    panel = pd.read_parquet(found.data).astype({"id": int, "female": int})
    expected = simulated.data.copy()
    # The file cannot know that someone's first stay in it is a return.
    expected.loc[~expected["id"].duplicated(), "returned"] = 0
    expected = expected.drop(columns="arrival_year", errors="ignore").astype({"region": "str"})
    pd.testing.assert_frame_equal(panel[expected.columns], expected, check_dtype=False)
    assert found.years["listed"].tolist() == [year["registered"] for year in simulated.truth["population"]]
    for key in ("registers", "events", "false_positives", "first_year"):
        assert getattr(found.spec, key) == getattr(simulated.spec, key)
    strangers = pd.read_csv(tmp_path / "out" / "unlinked.csv")
    assert strangers["id"].str.startswith("X").all()
    assert strangers["rows"].sum() == found.linkage["unlinked_rows"].sum() > 0


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("pid;on\n007;31.12.2010\n007;01.01.2012\n012;13.05.2013\n020;02.02.2011\n", {"date": "on"}),
        ("pid,on\n007,201012\n007,201201\n007,201202\n012,201305\n020,201100\n", {"date": "on"}),
        ("pid,on\n007,2010-Q4\n007,2012M01\n012,20130500\n020,2011-02\n", {"year": "on"}),
        ("Report\n\nPID, Year\n007 ,2010\n007,2012\n012,2013\n020,2011\n007,1999\n", {"year": "year"}),
        (
            "pid,a,b\n007,2001-01-01,2010-01-01\n007,2012-03-01,2012-04-01\n012,2013-12-31,9999-12-31\n"
            "020,2011-01-01,2011-12-31\n",
            {"start": "a", "end": "b"},
        ),
        (
            "pid;year;pay\n007;2010;600,5\n007;2010;600\n007;2011;900\n007;2012;1 200\n007;2013;2000\n"
            "007;2013;-2000\n012;2013;5000\n020;2011;1000,01\n020;2010;\n",
            {"year": "year", "amount": "pay", "above": 1000},
        ),
        (
            "pid,year,on\n007,2010,yes\n007,2011,no\n007,2012,yes\n012,2013,yes\n020,2011,yes\n",
            {"year": "year", "amount": "on"},
        ),
        (
            "pid,year,kind\n007,2010,1\n007,2011,3\n007,2012,2\n012,2013,1\n020,2011,1\n",
            {"year": "year", "where": {"kind": [1, 2]}},
        ),
    ],
)
@pytest.mark.parametrize("streamed", [False, True])
def test_layouts_of_a_register(build, monkeypatch, text, keys, streamed):
    if streamed:
        monkeypatch.setattr(import_module("popest_jax.register.assemble.records"), "WHOLE_BYTES", 0)
    assert marked(build({"job.csv": text}, {"file": "job.csv", **keys}), "job") == WORKED


def test_formats_of_a_register(build, tmp_path):
    frame = pd.DataFrame(WORKED, columns=["pid", "year"])
    frame.to_parquet(tmp_path / "hive", partition_cols=["year"])
    (tmp_path / "hive" / "_SUCCESS").touch()
    frame.to_excel(tmp_path / "job.xlsx", index=False)
    frame.to_stata(tmp_path / "job.dta", write_index=False)
    files = {"job.csv.gz": gzip.compress(JOB.encode()), "wide.csv": JOB.encode("utf-16")}
    for name in ("hive", "job.xlsx", "job.dta", *files):
        assert marked(build(files, {"file": name, "year": "year"}), "job") == WORKED, name
    yearly = {f"pay/pay_{year}.csv": f"pid,wage\n{pid},1\n" for pid, year in WORKED}
    for name in ("pay", "pay/pay_*.csv", "hive"):
        assert marked(build(yearly, {"file": name}), "job") == WORKED, name


@pytest.mark.parametrize(
    ("stays", "years"),
    [
        (["2005-01-01,2011-12-31,", "2012-01-01,,"], [2010, 2011, 2012, 2013]),  # A new address.
        (["2005-01-01,2011-06-01,", "2011-03-01,,"], [2010, 2011, 2012, 2013]),  # Overlapping.
        (["2005-01-01,2011-02-01,", "2011-09-01,2013-01-05,"], [2010, 2011, 2012]),
        (["2005-01-01,,", "2011-09-01,2012-05-05,"], [2010, 2011]),  # Came back without having left.
        (["2013-02-01,2011-03-01,"], [2010, 2013]),  # Born here, left and came back.
        (["2001-01-01,2005-01-01,", "2012-01-01,,"], [2012, 2013]),
        (["2011,2011,"], None),
        (["2005,2011,", "2011,2013,"], [2010, 2011, 2012]),
        (["2005-01-01,,2011-05-05", "2013-01-01,,"], [2010]),
        (["0,99991231,0"], [2010, 2011, 2012, 2013]),
    ],
)
def test_who_is_listed(build, stays, years):
    people = PEOPLE + "".join(f"9,1960-01-01,{stay},0180\n" for stay in stays)
    assert listed_years(build({"people.csv": people})).get("9") == years


def test_events_in_files_of_their_own(build):
    files = {
        "moves.csv": "pid,on,way\n007,2003-05-01,in\n"
        "012,2010-02-01,in\n012,2011-06-30,out\n012,2013-01-20,in\n",
        "deaths.csv": "pid,on\n020,2012-04-14\n",
    }
    events = {
        "arrival": {"file": "moves.csv", "date": "on", "where": {"way": "in"}},
        "departure": {"file": "moves.csv", "date": "on", "where": {"way": "out"}},
        "death": {"file": "deaths.csv", "date": "on"},
    }
    found = build(files, population={"file": "people.csv", "birth": "born"}, events=events)
    pd.testing.assert_frame_equal(found.panel, build().panel.drop(columns="town"))


def test_leaving_a_snapshot_is_an_event(build):
    years = {2010: "007 012 020", 2011: "007 020", 2012: "007", 2013: "007 012 099"}
    files = {
        f"lists/list_{year}.csv": "pid,town\n" + "".join(f"{pid},T{year}\n" for pid in ids.split())
        for year, ids in years.items()
    }
    files["all.csv"] = "pid,t\n" + "".join(f"{pid},{year}\n" for year in years for pid in years[year].split())
    for population in ({"file": "all.csv", "year": "t"}, {"file": "lists", "covariates": "town"}):
        found = build(files, population=population)
        assert marked(found, "emigrated") == [("012", 2011), ("020", 2012)]
        assert marked(found, "returned") == [("012", 2013)]
        assert any("counts as an emigrant" in note for note in found.notes)
    assert list(found.panel.query("id == '020'")["town"]) == ["T2010", "T2011", "T2011"]
    deaths = {"death": {"file": "people.csv", "date": "died"}}
    found = build(population={"file": "lists"}, events=deaths)
    assert (marked(found, "emigrated"), marked(found, "died")) == ([("012", 2011)], [("020", 2012)])
    with pytest.raises(InputError, match="Nobody is listed at the end of 2014"):
        build(population={"file": "lists"}, years=[2010, 2014])


def test_what_could_not_be_used_is_counted(build):
    found = build({"job.csv": JOB + "555,2010,1\n555,2011,1\n,2011,1\n007,,1\n007,1990,1\n012,2012,1\n"})
    assert found.linkage.iloc[1].tolist() == ["registers.job", 10, 3, 2, 1, 1, 1]
    assert "30.0% of the rows of [registers.job]" in found.notes[0]
    assert pd.read_csv("out/unlinked.csv", dtype=str).iloc[-1].tolist() == ["registers.job", "555", "2"]
    assert "555" not in str(found) + str(found.to_dict())


def test_a_register_that_starts_late(build):
    found = build({"job.csv": "pid,year\n007,2012\n007,2013\n"})
    assert found.spec.register_years == {"job": (2012, 2013)}


def test_ids_that_lost_their_zeros_get_a_question(build):
    files = {"job.csv": JOB.replace("007", "7")}
    with pytest.raises(InputError, match=r"'7' and '007'.*match_ids"):
        build(files)
    assert marked(build(files, match_ids="loosely"), "job") == WORKED
    assert marked(build(files, match_ids="exactly"), "job") == WORKED[2:]


def test_ambiguous_dates_name_the_key(build):
    files = {"job.csv": "pid,on\n007,01/02/2010\n007,03/04/2012\n012,05/06/2013\n020,07/08/2011\n"}
    with pytest.raises(InputError, match=r"\[registers.job\].*the key date_order"):
        build(files, {"file": "job.csv", "date": "on"})
    assert marked(build(files, {"file": "job.csv", "date": "on", "date_order": "dmy"}), "job") == WORKED


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"population": POPULATION | {"emigration": "left"}}, "Unknown key 'emigration'.*arrival, departure"),
        ({"population": POPULATION | {"years": [1, 2]}}, "Move it above"),
        ({"population": POPULATION | {"birth": "dob"}}, "Unknown column 'dob'.*born"),
        ({"population": POPULATION | {"covariates": ["died"]}}, "two columns named 'died'"),
        (
            {"population": {"file": "people.csv", "covariates": ["town"]}},
            "'012' has rows that start together",
        ),
        ({"years": 2010}, r"years = \[2005, 2016\]"),
        ({"register": {}}, "Did you mean 'registers'"),
        ({"registers": {"file": "job.csv"}}, r"\[registers.job\]"),
        ({"job": {"file": "nowhere.csv"}}, "there is no file"),
        ({"job": {"file": "job.csv"}}, "Nothing says which year"),
        ({"job": {"file": "job.csv", "start": "year"}}, "start with end"),
        ({"job": {"file": "job.csv", "year": "wage"}}, "'wage' is not a date in rows 2"),
        ({"job": {"file": "job.csv", "year": "year", "id": "year"}}, "None of its ids"),
        ({"job": {"file": "job.csv", "year": "year", "where": {"wage": 3}}}, "No row is left"),
        ({"files": {"people.csv": PEOPLE.replace("1940-12-13", "13/12/40")}}, "four digits"),
        ({"files": {"people.csv": PEOPLE + ",1960-01-01,,,,\n"}}, "'pid' is empty in row 6"),
    ],
)
def test_mistakes_name_their_remedy(build, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        build(**change)
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
def test_outputs_are_private_and_spare_an_edited_spec(build, tmp_path):
    build()
    for name in ("panel.parquet", "unlinked.csv"):
        assert stat.S_IMODE((tmp_path / "out" / name).stat().st_mode) == 0o600
    build()
    (tmp_path / "out" / "spec.toml").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        build()
    assert (tmp_path / "out" / "spec.toml").read_text() == "mine"


def test_the_command_leads_to_the_same_fit(popest, small, small_fit, tmp_path):
    sources = write_office_files(small.data, small.spec, tmp_path)
    done = popest("register", "assemble", sources, "--out", tmp_path / "out", "--json")
    assert done.status == 0, done.err
    fit = register.fit(done.json["data"], small.spec, select="none", interval="wald", unused="entry_year")
    assert fit.log_likelihood == pytest.approx(small_fit.log_likelihood, abs=1e-4)
    np.testing.assert_array_equal(*(one.tables["population"]["registered"] for one in (fit, small_fit)))
