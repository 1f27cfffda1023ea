"""Intervals, tables, saved models and the command."""

import json

import numpy as np
import pandas as pd
import pytest

from popest_jax import InputError, register
from popest_jax.register import demo
from popest_jax.register.fitting import search as estimate


def widths(table, name=""):
    return table[f"{name}upper"] - table[f"{name}lower"]


def test_the_fit_recovers_the_truth(small, small_fit):
    summary, population = small_fit.summary(), small_fit.tables["population"]
    truth = pd.Series(small.truth).drop("population").astype(float)
    assert sorted(summary.index) == sorted(truth.index)
    assert (((summary["estimate"] - truth) / summary["standard_error"]).abs() < 3.5).all()
    real = pd.DataFrame(small.truth["population"])
    assert list(population["registered"]) == list(real["registered"])
    assert ((population["present"] - real["present"]).abs() <= widths(population, "present_")).all()


def test_flows_add_up_to_the_change_in_people_present(small_fit):
    flows, present = small_fit.tables["flows"], small_fit.tables["population"]["present"]
    gained = flows["entries"] + flows["recorded_returns"] + flows["unrecorded_returns"]
    lost = flows["recorded_exits"] + flows["unrecorded_exits"] + flows["recorded_deaths"]
    np.testing.assert_allclose((gained - lost).cumsum(), present)


def test_goodness_of_fit_adds_up_and_accepts_the_true_model(small, small_fit):
    table = small_fit.tables["goodness_of_fit"]
    totals = table[table["kind"] == "pattern"].groupby("time")[["observed", "expected"]].sum()
    np.testing.assert_allclose(totals["expected"], totals["observed"])
    assert table.query("name == 'death'")["observed"].sum() == small.data["died"].sum()
    assert table["residual"].abs().max() < 4


@pytest.mark.parametrize("options", [{"replicates": 200}, {"interval": "blb", "subsets": 4}, None])
def test_every_kind_of_interval_is_close_to_walds(small, small_fit, small_posterior, options):
    result = register.fit(small.data, small.spec, select="none", **options) if options else small_posterior
    ratio = widths(result.summary()) / widths(small_fit.summary())
    assert ratio.between(0.6, 1.6).all()
    assert ratio.median() == pytest.approx(1, abs=0.1)
    last = [widths(fit.tables["population"], "present_").iloc[-1] for fit in (result, small_fit)]
    assert last[0] == pytest.approx(last[1], rel=0.3)


def test_the_route_for_large_data_gives_the_same_fit(small, small_fit, monkeypatch):
    monkeypatch.setattr(estimate, "_HESSIAN_WORK", 0)
    monkeypatch.setattr(estimate, "_SUBSAMPLE_STEPS", 9900)
    result = register.fit(small.data, small.spec, select="none", interval="none")
    np.testing.assert_allclose(result.summary()["estimate"], small_fit.summary()["estimate"], atol=1e-3)
    assert result.summary()["lower"].isna().all()
    assert result.to_dict()["population"][-1]["present"]["lower"] is None


def test_breakdowns_add_up(small, small_fit):
    result = register.apply(small.data, small_fit, breakdown=["female", "bands(years_since_entry, [2])"])
    groups = result.tables["population_breakdown"]
    assert list(groups["level"].unique()) == ["0", "1", "<2", ">=2"]
    for _, rows in groups.groupby("covariate"):
        np.testing.assert_allclose(
            rows.groupby("time")["present"].sum(), small_fit.tables["population"]["present"]
        )
    assert (groups["present_lower"] <= groups["present"]).all()
    assert (groups["present_upper"] <= groups["registered"]).all()
    assert len(result.plot("breakdown_1").axes[0].lines) == 2


def test_small_cells_are_withheld_and_counts_rounded(small, small_fit):
    group = np.where(small.data["id"] <= 4, "tiny", np.where(small.data["id"] % 3, "large", "middle"))
    result = register.apply(
        small.data.assign(group=group), small_fit, breakdown="group", min_cell=10, round_to=5
    )
    for name in (
        "population",
        "flows",
        "population_breakdown",
        "flows_breakdown",
        "goodness_of_fit",
        "data_quality",
    ):
        counts = result.tables[name].select_dtypes("number").filter(regex="^(?!time|residual|.*overcoverage)")
        assert (counts.fillna(0) % 5 == 0).all().all()
    last = result.tables["population_breakdown"].query("time == 2008").set_index("level")
    assert last.loc[["tiny", "middle"]].drop(columns=["covariate", "time"]).isna().all().all()
    assert last.loc["large", "overcoverage"] == pytest.approx(
        1 - last.loc["large", "present"] / last.loc["large", "registered"]
    )
    assert all(year["registered"] % 5 == 0 for year in result.to_dict()["population"])


def test_predictions_follow_the_coefficients(small_fit):
    table = register.predict(small_fit, ["female=1", {"female": 0}]).set_index(["probability", "profile"])
    logit = sum(small_fit.estimates[f"emigration/{name}"].estimate for name in ("Intercept", "female"))
    assert table.loc[("emigration", "female=1"), "estimate"] == pytest.approx(1 / (1 + np.exp(-logit)))
    lower = small_fit.estimates["emigration/Intercept"].lower
    assert table.loc[("emigration", "female=0"), "lower"] == pytest.approx(1 / (1 + np.exp(-lower)))
    assert ((table["lower"] < table["estimate"]) & (table["estimate"] < table["upper"])).all()
    with pytest.raises(InputError, match="Did you mean 'female'"):
        register.predict(small_fit, "femal=1")
    with pytest.raises(InputError, match="needs a value for female"):
        register.predict(small_fit)


def test_a_saved_model_applies_to_the_next_year(small, small_fit, tmp_path, popest, small_files):
    earlier = register.fit(
        small.data.query("year < 2008"),
        small.spec,
        select="none",
        interval="wald",
        save_model=tmp_path / "m.json",
    )
    assert register.load(tmp_path / "m.json").coefficients == pytest.approx(
        dict(earlier.summary()["estimate"])
    )
    applied = popest("register", "apply", small_files[0], "--fitted", tmp_path / "m.json", "--json").json
    present = applied["population"][-1]["present"]
    assert present["lower"] < small_fit.tables["population"]["present"].iloc[-1] < present["upper"]
    assert applied["provenance"]["fitted_to"] != applied["provenance"]["input"]
    content = json.loads((tmp_path / "m.json").read_text())
    for change in (
        {"format": 2},
        {"params": [1.0]},
        {"coefficients": dict.fromkeys(content["coefficients"], 0)},
    ):
        (tmp_path / "bad.json").write_text(json.dumps(content | change))
        with pytest.raises(InputError, match="not a saved register model"):
            register.load(tmp_path / "bad.json")


def test_leaving_out_false_positives_fits_worse_and_hides_absence(small):
    tables = register.fit(small.data, small.spec, select="none", interval="none", compare=True).tables
    assert list(tables["models"]["model"]) == ["full", "no false positives"]
    assert tables["models"]["log_likelihood"].is_monotonic_decreasing
    assert list(tables["models"]["n_parameters"].diff().dropna()) == [-2]
    last = tables["overcoverage_by_model"].iloc[-1]
    assert last["no_false_positives"] < last["full"]


def test_out_holds_the_result_and_no_person(popest, small_files, small_fit, tmp_path):
    done = popest(
        "register", "fit", *small_files, "--select", "none", "--interval", "wald", "--out", tmp_path
    )
    assert done.out.startswith("In year 2008,")
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["log_likelihood"] == pytest.approx(small_fit.log_likelihood)
    assert set(result["population"][0]) == {"time", "registered", "present", "overcoverage"}
    assert {"spec", "input", "options", "versions"} <= set(result["provenance"])
    assert all("id" not in pd.read_csv(path) for path in tmp_path.glob("*.csv"))
    for path in tmp_path.glob("checkpoints/*.npz"):
        with np.load(path) as stored:
            assert all(max(array.shape, default=0) <= result["n_parameters"] for array in stored.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--interval", "wald", "--replicates", 10], "does not apply"),
        (["--interval", "bootstrap", "--subsets", 10], "does not apply"),
        (["--method", "nuts", "--interval", "blb"], "does not apply"),
        (["--chains", 2], "does not apply"),
        (["--subsets", 900], "too few"),
        (["--replicates", 10**9], "whole number"),
        (["--decode", "states.txt"], "needs the ending"),
        (["--breakdown", "femal"], "Did you mean 'female'"),
        (["--profile", "female"], "must look like"),
        (["--overwrite"], "only with --out"),
        (["--precision", "half"], "float32"),
    ],
)
def test_bad_options_exit_with_2(popest, small_files, options, message):
    done = popest("register", "fit", *small_files, "--select", "none", *options)
    assert (done.status, done.out) == (2, "")
    assert message in done.err


def test_decoding_never_replaces_the_data(popest, small_files):
    assert (
        "another file of this run" in popest("register", "fit", *small_files, "--decode", small_files[0]).err
    )


@pytest.mark.parametrize("option", ["--decode", "--leave-out", "--save-model", "--out", "simulate"])
def test_a_users_file_is_replaced_only_on_request(option, popest, small_files, tmp_path):
    own = tmp_path / {"--out": "flows.csv", "simulate": "spec.toml"}.get(option, "mine.csv")
    own.write_text("mine")
    arguments = [
        "fit",
        *small_files,
        "--select",
        "none",
        "--interval",
        "none",
        option,
        tmp_path if option == "--out" else own,
    ]
    arguments = ["simulate", "--people", 9, "--out", tmp_path] if option == "simulate" else arguments
    refused = popest("register", *arguments)
    assert (refused.status, refused.out, own.read_text()) == (2, "", "mine")
    assert [path.name for path in tmp_path.iterdir()] == [own.name]
    assert popest("register", *arguments, "--overwrite").status == 0
    assert own.read_text() != "mine"


def test_files_about_people_are_private_and_a_failed_write_still_prints(
    popest, small_files, tmp_path, monkeypatch
):
    states, left = tmp_path / "states.csv", tmp_path / "left.csv"
    arguments = ["fit", *small_files, "--select", "none", "--interval", "none", "--decode", states]
    assert popest("register", *arguments, "--leave-out", left).status == 0
    assert [path.stat().st_mode & 0o777 for path in (states, left)] == [0o600, 0o600]

    def edited_meanwhile(*given):
        states.write_text("mine")
        return estimate.estimate(*given)

    monkeypatch.setattr("popest_jax.register.fitting.job.estimate", edited_meanwhile)
    done = popest("register", *arguments, "--out", tmp_path / "run")
    assert (done.status, done.out[:13], states.read_text()) == (2, "In year 2008,", "mine")
    assert (tmp_path / "run" / "result.json").exists()


def test_the_simulator_writes_what_it_holds(popest, tmp_path):
    assert (
        popest("register", "simulate", "--people", 3000, "--format", "parquet", "--out", tmp_path).status == 0
    )
    simulated = register.simulate(3000)
    pd.testing.assert_frame_equal(
        pd.read_parquet(tmp_path / "data.parquet"), simulated.data, check_categorical=False
    )
    truth = json.loads((tmp_path / "truth.json").read_text())["truth"]
    assert 0.08 < truth.pop("population")[-1]["overcoverage"] < 0.13
    names = register.build(simulated.data, tmp_path / "spec.toml").names
    assert (len(names), sorted(names)) == (170, sorted(truth))


def test_the_demo_finds_the_classes():
    _, result, comparison = demo.run(0)
    assert ((comparison["estimate"] - comparison["truth"]).abs() <= widths(comparison)).all()
    assert (
        result.estimates["registers/job[class 1]"].upper
        < 0
        < result.estimates["registers/job[class 2]"].lower
    )
