"""The simulators against the limit, and the linear noise approximation against the simulators."""

import io

import numpy as np
import pandas as pd
import pytest

from popest_jax import InputError, epidemic
from popest_jax.epidemic.models import MODELS
from popest_jax.epidemic.solvers import filtering, state_space
from popest_jax.epidemic.solvers.processes import gillespie

MODEL_OPTIONS = {"sir": {}, "frailty": {"nu": 0.8}, "seir": {"sigma": 0.7}, "network": {"degree": 3.0}}


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_large_exact_epidemics_follow_the_limit(model):
    options = {
        "beta": 0.7,
        "gamma": 0.3,
        "intervals": 8,
        "step": 3,
        "change": "10=0.6",
        **MODEL_OPTIONS[model],
    }
    exact = epidemic.simulate(model, population=40_000, initial=2000, **options).data["cases"] / 4e4
    limit = (
        epidemic.simulate(model, population=10**10, initial=5 * 10**8, process="dsa", **options).data["cases"]
        / 1e10
    )
    assert exact.to_numpy() == pytest.approx(limit.to_numpy(), abs=0.007)


@pytest.mark.parametrize("model", MODEL_OPTIONS)
def test_the_linear_noise_has_the_variance_of_the_exact_process(model, float64):
    options = {"beta": 0.6, "gamma": 0.3, **MODEL_OPTIONS[model]}
    runs = [
        epidemic.simulate(model, population=1000, initial=50, intervals=1, step=8, seed=seed, **options)
        for seed in range(600)
    ]
    totals = np.array([run.truth["infections"] for run in runs])
    numbers = options | {
        "rho": 0.05,
        "size": 1e3,
        "reporting": 1,
        "randomness": 1,
        "introductions": 0,
        "timescale": 1,
    }
    p = {name: np.array([value], float) for name, value in numbers.items()}
    system = state_space.System(MODELS[model].with_degree(options.get("degree")))
    row = state_space.Track(0.0, 8.0, *[0.0] * 9)
    belief, _ = filtering.predict(system, state_space.first_belief(system, p), p, row, np.zeros(0), 2.0, None)
    assert 1e3 * belief.mean[-1, 0] == pytest.approx(totals.mean(), rel=0.05)
    assert 1e6 * belief.covariance[-1, -1, 0] == pytest.approx(totals.var(), rel=0.2)
    assert totals.var() > 3 * totals.mean() * (1 - totals.mean() / 1000)


def test_any_flows_are_simulated_as_the_built_in_process_is():
    params, generator = {"beta": 0.7, "gamma": 0.3, "rho": 0.05, "nu": 0.8}, np.random.default_rng(0)
    cases = gillespie(MODELS["frailty"], 20_000, params, [(10.0, 0.6)], 24.0, generator)
    options = {"beta": 0.7, "gamma": 0.3, "nu": 0.8, "intervals": 8, "step": 3, "change": "10=0.6"}
    expected = epidemic.simulate("frailty", population=200_000, initial=10_000, **options).data["cases"] / 2e5
    assert np.histogram(cases.onsets, np.arange(9) * 3)[0] / 2e4 == pytest.approx(expected, abs=0.008)
    early = cases.onsets < 3
    assert np.median((cases.removals - cases.onsets)[early]) == pytest.approx(np.log(2) / 0.3, rel=0.1)


def test_a_simulation_does_not_replace_a_users_file(tmp_path):
    (tmp_path / "data.csv").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        epidemic.simulate(population=100, out=tmp_path)
    assert (tmp_path / "data.csv").read_text() == "mine"
    epidemic.simulate(population=100, out=tmp_path, overwrite=True)
    assert list(pd.read_csv(tmp_path / "data.csv")) == ["day", "cases"]


def test_a_line_list_holds_the_same_outbreak_as_its_counts():
    counts, cases = (
        epidemic.simulate(population=800, intervals=25, times=times).data for times in ("counts", "exact")
    )
    assert list(np.histogram(cases["onset"], np.arange(26))[0]) == list(counts["cases"])
    assert (cases["removal"] - cases["onset"]).sum() / (
        cases["still_infectious"] == 0
    ).sum() == pytest.approx(5, rel=0.15)


def test_the_command_prints_the_same_data(popest):
    run = popest("epidemic", "simulate", "--seed", 3, "--reporting", 0.5, "--cv", 0.2, "--change", "20=0.5")
    expected = epidemic.simulate(seed=3, reporting=0.5, cv=0.2, change={20: 0.5}).data
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(run.out)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"nu": 1},
        {"beta": -1},
        {"population": 10**9},
        {"model": "network", "degree": 1.5},
        {"change": "5"},
        {"reporting": 2},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError):
        epidemic.simulate(**options)
