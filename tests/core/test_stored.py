"""Written results open again. Those in `format_1` were written by release 0.1.0, from simulated data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import popest_jax
from popest_jax import EstimationError, InputError, multilist
from popest_jax.results import Estimate, Result, grouped

RELEASED = Path(__file__).parent / "format_1"


def holds(whole, part):
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    return whole == part


@pytest.mark.parametrize("family", ["multilist", "epidemic", "register"])
def test_released_results_open_whole(family, tmp_path):
    stored = json.loads((RELEASED / f"{family}.json").read_text())
    del stored["files"]
    result = popest_jax.load(RELEASED / f"{family}.json")
    assert holds(result.to_dict(), stored) and stored["headline"].split()[0] in str(result)
    assert holds(popest_jax.load(result.write(tmp_path) and tmp_path).to_dict(), stored)


def test_a_truth_keeps_its_released_form(tmp_path):
    multilist.simulate(500, rate={"A": 0.4, "B": 0.3, "C": 0.2}, out=tmp_path)
    assert holds(*(json.loads((folder / "truth.json").read_text()) for folder in (tmp_path, RELEASED)))


def test_a_result_comes_back_as_it_was_written(tmp_path):
    weeks = pd.DataFrame(
        {"town": ["0180", "=1"], "date": pd.to_datetime(["2020-03-01", None]), "upper": [np.inf, np.nan]}
    ).set_index("town")
    north = Result(
        family="multilist", headline="Some.", read="5 people", columns={"age": "unused"}, model={"kind": "a"},
        estimates={"N": Estimate(7.0, 6.0, np.inf, 1.0)}, level=0.9, notes=["A note."], details={"seen": 5},
        tables={"weeks": weeks, "empty": weeks.iloc[:0]}, shown=["weeks"],
    )  # fmt: skip
    groups = {"north": north, "south": EstimationError("No overlap.")}
    whole = grouped(groups, "N", family="multilist", model={}, level=0.9).write(tmp_path)
    loaded = popest_jax.load(tmp_path)
    assert (loaded.to_dict(), str(loaded)) == (whole.to_dict(), str(whole))
    assert (str(loaded.groups["north"]), loaded.groups["north"].estimates) == (str(north), north.estimates)
    pd.testing.assert_frame_equal(loaded.groups["north"].tables["weeks"], weeks)
    assert str(north).startswith("Some.\nRead: 5 people. Not used: age.\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "Cannot read"), ("{", "not a whole result"), ('{"format": 99}', "later release")],
)
def test_other_folders_are_refused(content, cause, tmp_path):
    if content:
        (tmp_path / "result.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        popest_jax.load(tmp_path)
