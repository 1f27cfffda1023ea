"""Public data sets, against R's `marked` and an independent NumPy likelihood."""

import numpy as np
import pytest

from popest_jax import register


@pytest.fixture
def fitted(shared_data, popest, tmp_path):
    def run(name, **keys):
        (tmp_path / "spec.toml").write_text(register.Spec(**keys).to_toml())
        data = shared_data / "register" / f"{name}.csv"
        done = popest(
            "register", "fit", data, "--spec", tmp_path / "spec.toml", "--interval", "wald", "--json"
        )
        assert done.status == 0, done.err
        return done.json

    return run


def probabilities(result, name):
    return [
        row["estimate"] for row in result["tables"]["probabilities"] if row["probability"].startswith(name)
    ]


def test_dipper(fitted):
    result = fitted("dipper", model="cjs", history="ch")
    assert -2 * result["log_likelihood"] == pytest.approx(666.8377, abs=1e-4)
    assert probabilities(result, "") == pytest.approx([0.5602, 0.9026], abs=1e-4)
    assert [row["standard_error"] for row in result["estimates"].values()] == pytest.approx(
        [0.1020, 0.3251], abs=1e-4
    )
    assert "population" not in result


@pytest.mark.parametrize(("formula", "deviance"), [("~ C(time)", 659.7301), ("~ sex", 666.6762)])
def test_dipper_survival(fitted, formula, deviance):
    result = fitted("dipper", model="cjs", formulas={"survival": formula})
    assert -2 * result["log_likelihood"] == pytest.approx(deviance, abs=1e-4)


def test_dipper_by_time_names_what_cannot_be_estimated(fitted):
    result = fitted("dipper", model="cjs", formulas={"survival": "~ C(time)", "detection": "~ C(time)"})
    assert -2 * result["log_likelihood"] == pytest.approx(656.9502, abs=1e-4)
    assert result["n_parameters"] == 11
    open_ = [name for name, row in result["estimates"].items() if row["lower"] is None]
    assert open_ == ["survival/C(time)[T.6]", "detection/C(time)[T.7]"]
    assert all(part in result["notes"][0] for part in ("11 of 12", *open_))
    assert [value is None for value in probabilities(result, "survival")] == [False] * 5 + [True]


def test_wolf(fitted):
    assert -2 * fitted("wolf", model="cjs", count="freq")["log_likelihood"] == pytest.approx(
        1386.0738, abs=1e-4
    )
    result = fitted("wolf", model="cjs", count="freq", classes=2)
    assert -2 * result["log_likelihood"] == pytest.approx(1260.3423, abs=1e-4)
    assert probabilities(result, ("survival", "detection")) == pytest.approx([0.954, 0.066, 0.502], abs=6e-4)


def test_geese(fitted):
    result = fitted("geese", model="multistate", count="freq", formulas={"survival": "~ state"})
    assert -2 * result["log_likelihood"] == pytest.approx(73743.058, abs=1e-3)
    expected = [0.6727, 0.6834, 0.6381, 0.4167]
    assert probabilities(result, ("survival", "detection")) == pytest.approx(expected, abs=1e-4)


def test_simulated_small(fitted):
    result = fitted(
        "simulated_small",
        registers=["job", "studies", "family_income"],
        false_positives=["family_income"],
        pairs=["job:studies"],
        classes=2,
        class_registers=["job"],
        events={"death": "died", "emigration": "emigrated", "reimmigration": "returned"},
        formulas=dict.fromkeys(
            ("survival", "emigration", "reimmigration", "deregistration", "false_positives"), "~ female"
        ),
    )
    assert -2 * result["log_likelihood"] == pytest.approx(28817.2832, abs=1e-4)
    assert result["n_parameters"] == 16
    assert result["population"][9]["present"]["estimate"] == pytest.approx(1211.4, abs=0.05)


def test_german_panel(fitted):
    keys = {"registers": ["doctor", "hospital", "working"], "pairs": "all", "class_registers": ["working"]}
    result = fitted("german_health", first_year="arrivals", classes=2, **keys)
    assert -2 * result["log_likelihood"] == pytest.approx(52561.607, abs=1e-3)
    years = result["tables"]["population"][1:]
    np.testing.assert_allclose(
        [year["present"] for year in years], [3812.5, 3769.0, 3677.2, 4390.7], atol=0.06
    )
    assert [year["registered"] for year in years] == [4839, 5362, 5676, 6127]
    assert [year["signs_of_life"] for year in years] == [3528, 3490, 3340, 4140]
