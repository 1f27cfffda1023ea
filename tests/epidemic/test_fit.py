"""Whole fits under constant transmission. Each new set of options compiles, so the tests share a few."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import optimize

from popest_jax import ConvergenceError, epidemic

KNOWN_PERIOD = {"fix": {"gamma": 0.2}, "transmission": "constant"}


def covers(estimate, truth):
    return estimate.lower < truth < estimate.upper


def width(estimate):
    return estimate.upper - estimate.lower


@pytest.fixture(scope="module")
def outbreak():
    data = epidemic.simulate(intervals=120, cv=0.1).data
    return data.assign(date=pd.date_range("2024-01-01", periods=120))[["date", "cases"]]


@pytest.fixture(scope="module")
def fitted(outbreak):
    return epidemic.fit(outbreak[:36], forecast=14, level=0.99, **KNOWN_PERIOD)


def test_recovers_the_truth_and_the_future(fitted, outbreak):
    assert covers(fitted.estimates["R0"], 2) and width(fitted.estimates["R0"]) < 0.5
    assert covers(fitted.estimates["N"], 10_000)
    assert fitted.details["decided_by_prior"] == [] and not fitted.details["misfit"]
    forecast, future = fitted.tables["forecast"], outbreak[36:50].reset_index()
    assert list(forecast["date"]) == list(future["date"])
    assert future["cases"].between(forecast["lower"], forecast["upper"]).sum() >= 13
    final = fitted.details["outlook"]["final_size"]
    assert final["lower"] < outbreak["cases"].sum() < final["upper"]
    assert final["estimate"] == pytest.approx(outbreak["cases"].sum(), rel=0.1)
    peak = outbreak["date"][outbreak["cases"].rolling(7, center=True).mean().idxmax()]
    assert abs(pd.Timestamp(fitted.details["outlook"]["peak_time"]["estimate"]) - peak).days <= 3
    share = optimize.brentq(lambda share: 1 - share - np.exp(-2 * share), 0.1, 1)
    assert fitted.details["outlook"]["attack_rate"]["estimate"] == pytest.approx(share, abs=0.06)
    reproduction = fitted.tables["reproduction"]["estimate"]
    assert (
        reproduction.iloc[0] == pytest.approx(fitted.estimates["R0"].estimate, rel=0.02)
        and reproduction.iloc[-1] < 1
    )


def test_every_form_of_the_result(fitted, tmp_path):
    content = json.loads(json.dumps(fitted.to_dict(), allow_nan=False))
    assert set(content["estimates"]["R0"]) == {"estimate", "lower", "upper", "mean", "ess", "r_hat"}
    tree = fitted.to_datatree()
    assert tree["posterior"]["R0"].shape == (4, 1000) and tree["log_likelihood"]["cases"].shape == (
        4,
        1000,
        36,
    )
    assert list(fitted.plots) == ["forecast", "fit", "reproduction", "posterior"]
    pyplot.close(fitted.plot())
    pickle.loads(pickle.dumps(fitted)).write(tmp_path)
    assert {"report.html", "forecast.csv", "checks.csv"} <= {path.name for path in tmp_path.iterdir()}


def test_the_command_agrees_and_nothing_compiles_again(fitted, outbreak, popest, tmp_path, compilations):
    outbreak[:36].to_csv(tmp_path / "cases.csv", index=False)
    with compilations() as compiled:
        run = popest(
            "epidemic",
            "fit",
            tmp_path / "cases.csv",
            "--fix",
            "infectious_period=5",
            "--transmission=constant",
            "--forecast",
            14,
            "--level",
            0.99,
            "--json",
        )
    assert (run.status, compiled) == (0, [])
    assert run.json["estimates"] == fitted.to_dict()["estimates"]


COUNT_MISSES = """
import sys, jax
from popest_jax import cli
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
assert cli.main(sys.argv[1:]) == 0
print(events.count("cache_hits"), events.count("cache_misses"))
"""


def test_a_second_process_finds_every_program_in_the_cache(outbreak, tmp_path):
    outbreak[:36].to_csv(tmp_path / "cases.csv", index=False)
    command = [
        sys.executable,
        "-c",
        COUNT_MISSES,
        "epidemic",
        "fit",
        tmp_path / "cases.csv",
        "--fix=gamma=0.2",
        "--transmission=constant",
    ]
    outputs = [
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}, text=True).splitlines()
        for seed in ("1", "6")  # On CPython 3.11 these put a set of "loc" and "scale" in opposite orders.
    ]
    hits, misses = map(int, outputs[1][-1].split())
    assert hits >= 3 and misses == 0
    assert outputs[0][:-1] == outputs[1][:-1]


def test_a_fit_that_does_not_converge_says_so(outbreak, popest, tmp_path):
    with pytest.raises(ConvergenceError, match="--draws") as caught:
        epidemic.fit(outbreak[:36], draws=20, **KNOWN_PERIOD)
    assert "NOT CONVERGED" in repr(caught.value.result)
    outbreak[:36].to_csv(tmp_path / "cases.csv", index=False)
    run = popest(
        "epidemic",
        "fit",
        tmp_path / "cases.csv",
        "--fix",
        "gamma=0.2",
        "--transmission=constant",
        "--draws",
        20,
    )
    assert (run.status, run.out) == (3, "")


def test_millions_of_cases_compile_nothing_new(fitted, compilations):
    data = epidemic.simulate(population=10**8, initial=200_000, process="dsa").data
    with compilations() as compiled:
        result = epidemic.fit(data, **KNOWN_PERIOD)
    assert compiled == [] and result.estimates["R0"].estimate == pytest.approx(2, rel=2e-3)
    noisy = epidemic.simulate(population=10**8, initial=200_000, process="dsa", intervals=36, cv=0.1).data
    work = epidemic.fit(noisy, **KNOWN_PERIOD).details["sampler"]["evaluations"]
    assert work < 1.5 * fitted.details["sampler"]["evaluations"]


@pytest.mark.parametrize("population", [10**5, 10**8])
def test_a_large_clean_outbreak_gives_both_rates(population):
    data = epidemic.simulate(population=population, initial=population // 500, process="dsa").data
    found = epidemic.fit(data, transmission="constant").estimates
    assert covers(found["R0"], 2) and covers(found["gamma"], 0.2)


def test_before_the_peak_the_prior_decides_the_population(outbreak):
    # The priors' share in R0 is 0.16, which the usual draws cannot tell from the threshold of 0.2.
    result = epidemic.fit(outbreak[:12], cumulative=False, draws=9000, **KNOWN_PERIOD)
    assert "N" in result.details["decided_by_prior"] and "R0" not in result.details["decided_by_prior"]
    assert any(note.startswith("The prior") for note in result.notes) and "population" not in result.headline


def test_a_given_population_covers_complete_and_partial_reporting():
    runs = {"all": 1.0, "also all": 1.0, "half": 0.5}
    data = pd.concat(
        epidemic.simulate(reporting=share, seed=seed).data.assign(run=name)
        for seed, (name, share) in enumerate(runs.items())
    )
    fits = epidemic.fit(data, by="run", population=10_000, transmission="constant").groups
    # This outbreak's luck makes the plain likelihood prefer R0 = 9 by 14 units. The truth lies near the
    # upper limit, whose Monte Carlo error must therefore be small.
    lucky = epidemic.simulate(intervals=50, step=1.2, seed=53_000).data
    found = epidemic.fit(lucky, population=10_000, transmission="constant", draws=9000).estimates["R0"]
    assert covers(found, 2)
    for name, share in runs.items():
        assert covers(fits[name].estimates["R0"], 2)
        assert fits[name].estimates["reporting"].lower <= share <= fits[name].estimates["reporting"].upper


def test_a_long_series_at_the_edge_of_complete_reporting():
    data = epidemic.simulate(population=10**6, initial=500, intervals=1000, step=0.08, process="dsa").data
    # Ten cases in a thousand more than the curve can give put the share reported at its bound.
    data["cases"] = np.round(1.01 * data["cases"])
    result = epidemic.fit(data, population=10**6, method="mle", calibration=False, **KNOWN_PERIOD)
    assert result.estimates["R0"].estimate == pytest.approx(2, rel=0.02)
    assert result.estimates["reporting"].lower is None and "fixed at 1" not in result.headline
    assert any("edge of its range" in note for note in result.notes)


def test_two_waves_plainly_do_not_fit():
    wave = epidemic.simulate(beta=0.8, intervals=30).data["cases"]
    result = epidemic.fit(pd.DataFrame({"day": range(60), "cases": [*wave, *wave]}), **KNOWN_PERIOD)
    assert result.details["misfit"] and "does not fit" in result.headline


@pytest.fixture(scope="module")
def regions():
    parts = [
        epidemic.simulate(population=size, initial=size // 100, intervals=45, seed=index).data.assign(
            region=f"r{index}"
        )
        for index, size in enumerate([20_000, 20_000, 10_000, 10_000, 300])
    ]
    return pd.concat([*parts, pd.DataFrame({"day": range(5), "cases": 0, "region": "NA"})])


def test_groups_match_their_own_fits_and_pooling_narrows_the_smallest(regions):
    apart = epidemic.fit(regions, by="region", **KNOWN_PERIOD)
    assert list(apart.failures) == ["NA"] and "error" in apart.to_dict()["groups"]["NA"]
    assert (
        apart.groups["r4"].estimates
        == epidemic.fit(regions[regions["region"] == "r4"], **KNOWN_PERIOD).estimates
    )
    pooled = epidemic.fit(regions, by="region", pool=True, **KNOWN_PERIOD)
    assert covers(pooled.estimates["R0"], 2) and pooled.estimates["spread"].estimate < 0.1
    assert width(pooled.groups["r4"].estimates["R0"]) < 0.6 * width(apart.groups["r4"].estimates["R0"])


def test_the_final_size_stays_below_n_after_a_run_of_zeros(outbreak):
    late = pd.DataFrame({"day": range(120), "cases": [0] * 70 + list(outbreak["cases"][:50])})
    result, plain = (epidemic.fit(data, method="mle", **KNOWN_PERIOD) for data in (late, outbreak[:50]))
    final = result.details["outlook"]["final_size"]
    assert final["upper"] <= result.estimates["N"].upper
    assert final["estimate"] == pytest.approx(plain.details["outlook"]["final_size"]["estimate"], rel=0.02)


def test_calibration_restores_the_coverage():
    options = {"population": 5000, "noise": "multinomial", "method": "mle"}
    runs = [
        epidemic.simulate(population=5000, beta=2, gamma=1, intervals=50, step=0.3, seed=seed)
        for seed in range(60)
    ]
    data = pd.concat([run.data.assign(run=index) for index, run in enumerate(runs)])
    plain, calibrated = (
        epidemic.fit(data, by="run", calibration=calibration, **options)
        .summary()
        .xs("beta", level="quantity")
        for calibration in (False, True)
    )
    assert ((plain["lower"] < 2) & (plain["upper"] > 2)).mean() < 0.7
    assert ((calibrated["lower"] < 2) & (calibrated["upper"] > 2)).mean() > 0.85
    assert calibrated["standard_error"].mean() == pytest.approx(calibrated["estimate"].std(), rel=0.25)


def test_seir_with_a_step_weekdays_and_partial_reporting():
    options = {"beta": 0.7, "sigma": 0.5, "change": {25: 0.4}, "reporting": 0.5, "process": "dsa"}
    cases = epidemic.simulate("seir", population=10**7, initial=20_000, **options).data["cases"]
    factors = np.array([1.4, 1.2, 1.1, 1.1, 1.0, 0.7, 0.5])
    data = pd.DataFrame(
        {"date": pd.date_range("2024-01-01", periods=60), "cases": np.round(cases * np.resize(factors, 60))}
    )
    result = epidemic.fit(
        data,
        model="seir",
        population=10**7,
        fix=["gamma=0.2", "latent_period=2"],
        change="2024-01-25",
        weekday=True,
        method="mle",
        forecast=7,
    )
    found = result.summary()["estimate"]
    assert list(found[["beta", "change_1", "reporting"]]) == pytest.approx([0.7, 0.4, 0.5], rel=0.02)
    assert list(found.filter(like="weekday")) == pytest.approx(factors, rel=0.01)
    assert result.tables["forecast"].set_index("date")["estimate"].idxmin().day_name() == "Sunday"
