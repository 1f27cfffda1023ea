import csv
import dataclasses
import json
import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from popest_jax import EstimationError, InputError
from popest_jax.results import Estimate, Result, describe, grouped
from popest_jax.results.plotting import draw_intervals

ESTIMATES = {"N": Estimate(1234.56, 1000.0, np.inf), "<b>$x^": Estimate(np.nan)}


def make(**changes):
    fields = {
        "family": "multilist",
        "headline": "About 1,235 people.",
        "model": {"terms": ("=1+1",)},
        "estimates": ESTIMATES,
        "level": 0.95,
        "log_likelihood": np.float64(-10),
        "n_parameters": np.int64(3),
        "notes": ["<script>alert(1)</script>\x1b[2J"],
        "tables": {"cells": pd.DataFrame({"@list": ["=1+1", "012"], "residual": [-1.5, np.nan]})},
        "plots": {"estimates": partial(draw_intervals, estimates=ESTIMATES, label="$a^")},
    }
    return Result(**fields | changes)


def test_json_is_strict():
    content = json.loads(json.dumps(make().to_dict(), allow_nan=False))
    assert content["estimates"]["N"] == {"estimate": 1234.56, "lower": 1000.0, "upper": None}
    assert (content["format"], content["aic"], content["tables"]["cells"][1]["residual"]) == (1, 26, None)


def test_results_are_immutable_and_cross_processes():
    result = make()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.converged = False
    with pytest.raises(TypeError):
        result.estimates["N"] = None
    cells = result.tables["cells"]
    cells.loc[0, "residual"] = 9
    assert result.tables["cells"].loc[0, "residual"] == -1.5
    assert pickle.loads(pickle.dumps(result)).to_dict() == result.to_dict()


def test_printing():
    assert str(make()).startswith("About 1,235 people.") and "\x1b" not in str(make())
    assert str(make(converged=False)).startswith("NOT CONVERGED")
    assert "NOT CONVERGED" in make(converged=False)._repr_html_()
    assert describe(ESTIMATES["N"], 0.9) == "1,235 (90% interval from 1,000, with no upper limit)"


def test_many_coefficients_follow_the_tables_that_hold_the_answer():
    table = pd.DataFrame({"present": [5], "present_lower": [4], "other_upper": [6]})
    many = {f"b{place}": Estimate(1.0) for place in range(30)}
    for estimates, leads in ((ESTIMATES, True), (many, False)):
        result = make(estimates=estimates, tables={"years": table}, shown=["years"])
        for page in (str(result), result._repr_html_()):
            assert (page.index("quantity") < page.index("Years")) == leads
    assert "present  lower  other_upper" in str(result)


def test_users_text_stays_text(tmp_path):
    make().write(tmp_path)
    for page in ((tmp_path / "report.html").read_text(), make()._repr_html_()):
        assert "<script" not in page and "<b>" not in page and "&lt;b&gt;" in page
    rows = list(csv.reader((tmp_path / "cells.csv").read_text().splitlines()))
    assert rows == [["'@list", "residual"], ["'=1+1", "-1.5"], ["012", ""]]


def test_a_failed_group_does_not_hide_the_others(tmp_path):
    groups = {"north": make(), "south": EstimationError("No overlap.")}
    result = grouped(groups, "N", family="multilist", model={}, level=0.95)
    assert result.to_dict()["groups"]["south"] == {"error": "No overlap."} and not result.converged
    assert result.summary().loc[("north", "N"), "lower"] == 1000
    assert "south: No result. No overlap." in str(result)
    brief = str(dataclasses.replace(result, summarised=True))
    assert "south: No result" in brief and "north" not in brief
    result.write(tmp_path)
    assert pd.read_csv(tmp_path / "cells_by_group.csv")["group"].tolist() == ["north", "north"]


def test_plots_accept_and_return_matplotlib_objects():
    figure, ax = pyplot.subplots()
    assert make().plot(ax=ax) is figure and ax.lines
    figure.canvas.draw()
    pyplot.close(figure)
    with pytest.raises(InputError, match="Did you mean 'estimates'"):
        make().plot("estimate")


def test_draws_go_to_arviz_groups():
    draws = {"survival/Intercept": np.ones((2, 5)), "log_likelihood/cases": np.ones((2, 5, 3))}
    tree = make(posterior=draws).to_datatree()
    assert tree["posterior"]["survival.Intercept"].dims == ("chain", "draw")
    assert tree["log_likelihood"]["cases"].shape == (2, 5, 3)
