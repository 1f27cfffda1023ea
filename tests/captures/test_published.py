"""Public data sets, against R's `marked` 1.2.8 and published values."""

import numpy as np
import pandas as pd
import pytest

from popest_jax import register

BY_TIME = {"survival": "~ C(time)", "detection": "~ C(time)"}
UNEQUAL = {"time_intervals": [1, 2, 0.5, 1, 1.5, 3]}


@pytest.fixture
def fitted(shared_data):
    def run(name, **keys):
        count = {} if name == "dipper" else {"count": "freq"}
        spec = {"model": "cjs", **count, **keys}
        return register.fit(shared_data / "register" / f"{name}.csv", spec, interval="wald")

    return run


def probabilities(result, names="", table="probabilities"):
    rows = result.tables[table]
    return list(rows["estimate"][rows["probability"].str.startswith(names)])


def test_dipper_through_the_command(shared_data, popest, tmp_path):
    (tmp_path / "spec.toml").write_text('model = "cjs"')
    data, options = shared_data / "register" / "dipper.csv", ["--interval", "wald", "--out", tmp_path / "out"]
    result = popest("register", "fit", data, "--spec", tmp_path / "spec.toml", *options, "--json").json
    assert -2 * result["log_likelihood"] == pytest.approx(666.8377, abs=1e-4)
    assert [row["standard_error"] for row in result["estimates"].values()] == pytest.approx(
        [0.1020, 0.3251], abs=1e-4
    )
    assert (result["read"], result["columns"]["sex"]) == ("294 animals on 7 occasions", "unused")
    assert (result["c_hat"], result["failures"]) == (1, [])
    # With one detection for all, abundance is the catch over it.
    for row in result["tables"]["abundance"]:
        assert row["abundance"] == pytest.approx(row["caught"] / 0.9026, rel=1e-4)
    assert (tmp_path / "out" / "fit_tests.csv").exists()


def test_dipper_by_time_names_what_cannot_be_estimated(fitted):
    result = fitted("dipper", formulas=BY_TIME)
    assert -2 * result.log_likelihood == pytest.approx(656.9502, abs=1e-4)
    open_ = [name for name, one in result.estimates.items() if one.lower is None]
    assert open_ == ["survival/C(time)[T.6]", "detection/C(time)[T.7]"] and result.n_parameters == 11
    assert all(part in result.notes[0] for part in ("11 of 12", *open_))


def test_unequal_intervals(fitted):
    result = fitted("dipper", **UNEQUAL)
    assert -2 * result.log_likelihood == pytest.approx(730.1959, abs=1e-4)
    expected = [[0.834962, 0.093134], [1.958046, 0.323244]]
    np.testing.assert_allclose(result.summary()[["estimate", "standard_error"]], expected, atol=1e-4)


def deviance(data, spec, coefficients):
    """At marked's estimates. The plain path compiles soonest."""
    model, _, arrays, _ = register.build(data, spec, plain=True)
    return -2 * float(model.log_likelihood(np.array(coefficients), arrays))


@pytest.mark.parametrize(
    ("survival", "detection", "keys", "coefficients", "expected"),
    [
        ("elapsed", "I(elapsed - 1)", {}, [0.001909, 0.073628, 1.618057, 0.237421], 663.6564),
        ("elapsed", "I(elapsed - 1)", UNEQUAL, [0.037451, 0.193367, 1.054962, 0.286374], 704.5031),
        (
            "years_since_entry",
            "years_since_entry",
            UNEQUAL,
            [0.781185, 0.039238, 0.495821, 0.801896],
            719.4353,
        ),
        (
            *["I(initial_age + years_since_entry)"] * 2,
            {},
            [0.245914, -0.004726, 1.319319, 0.384682],
            665.1740,
        ),
        (
            "flood",
            "1",
            {"occasions": {"flood": [0, 1, 1, 0, 0, 0]}, "fixed": {"detection": {"time == 7": 1}}},
            [0.339567, -0.466392, 2.283039],
            661.9304,
        ),
    ],
    ids=["Time", "Time, unequal", "Age, unequal", "initial.age", "fix"],
)
def test_the_calls_that_the_guide_matches_with_marked(
    shared_data, float64, survival, detection, keys, coefficients, expected
):
    data = pd.read_csv(shared_data / "register" / "dipper.csv", dtype={"ch": str})
    spec = {"model": "cjs", "formulas": {"survival": survival, "detection": detection}, **keys}
    found = deviance(data.assign(initial_age=2 * (data["sex"] == "Male")), spec, coefficients)
    assert found == pytest.approx(expected, abs=1e-4)


def test_unidentified_geese(shared_data, float64):
    data = pd.read_csv(shared_data / "register" / "geese.csv", dtype={"ch": str})
    marks = np.array([list(history) for history in data["ch"]])
    rows, columns = np.indices(marks.shape)
    marks[(marks != "0") & (np.cumsum(marks != "0", axis=1) > 1) & ((rows + columns + 2) % 4 == 0)] = "U"
    moves = [-1.196275, -4.985996, -2.231708, -3.787461, -2.530016, -0.787732]
    data, spec = data.assign(ch=["".join(row) for row in marks]), {"model": "uncertain", "count": "freq"}
    assert deviance(data, spec, [0.728578, *moves, -0.340946, 1.306242]) == pytest.approx(83149.334, abs=1e-3)


def test_shelduck(fitted):
    formulas = {
        "survival": "~ sex + C(time) + state",
        "detection": "~ state * C(time)",
        "recovery": "~ C(time) + sex + state",
    }
    fixed = {"detection": {"time == 6": 0}, "survival": {"time == 6": 0.5}}
    result = fitted("shelduck", model="recovery", formulas=formulas, fixed=fixed)
    assert -2 * result.log_likelihood == pytest.approx(14214.5683, abs=1e-3)
    found = [
        result.estimates[name] for name in ("survival/state[T.B]", "recovery/state[T.C]", "movement/B->A")
    ]
    expected = [[-0.34656, 0.17239], [-0.39375, 0.12785], [-3.07980, 0.28428]]
    np.testing.assert_allclose([[one.estimate, one.standard_error] for one in found], expected, atol=1e-3)


def test_shearwater(fitted):
    """Pradel and Sanz-Aguilar (2012), without and with trap dependence."""
    result = fitted("corys_shearwater", formulas={"survival": "~ newly_marked", "detection": "~ C(time)"})
    assert probabilities(result, "survival") == pytest.approx([0.84, 0.74], abs=0.01)
    assert probabilities(result, "survival", "corrected_probabilities") == pytest.approx(
        [0.87, 0.77], abs=0.01
    )
    assert "trap dependence" in result.headline and "transience" not in result.headline


def test_a_ridge_that_ends_at_the_edge_gets_no_interval(fitted):
    result = fitted("swift_poor", formulas=BY_TIME)
    assert result.n_parameters == 13 and "13 of 14" in result.notes[0]
    assert list(np.isnan(probabilities(result))) == ([False] * 6 + [True]) * 2
    assert result.estimates["survival/C(time)[T.7]"].lower is None
    assert np.isnan(result.tables["abundance"]["abundance"].iloc[-1])


def test_candidates(fitted):
    result = fitted("dipper", candidates={"survival": ["~ 1", "~ sex", "~ I(time == 2 | time == 3)"]})
    models = result.tables["models"]
    assert list(-2 * models["log_likelihood"]) == pytest.approx([660.1028, 666.8377, 666.6762], abs=1e-4)
    assert models["aicc"][0] == pytest.approx(660.1028 + 6 + 24 / (426 - 4), abs=1e-4)
    assert result.log_likelihood == pytest.approx(models["log_likelihood"][0])
    row = result.tables["averaged"].iloc[2]
    assert row["profile"] == "I(time==2|time==3)=1, sex=Female"
    estimates, errors = np.array([0.4688, 0.5602, 0.5507]), np.array([0.0432, 0.0251, 0.0346])
    mean = models["weight"] @ estimates
    assert row["estimate"] == pytest.approx(mean, abs=1e-4)
    variance = models["weight"] @ (errors**2 + (estimates - mean) ** 2)
    assert row["standard_error"] == pytest.approx(variance**0.5, abs=2e-4)
    # R2ucare's totals for the two sexes.
    assert list(result.tables["fit_tests"].iloc[-1][["statistic", "df"]]) == pytest.approx(
        [21.34, 21], abs=0.01
    )


def test_wolf(fitted):
    result = fitted("wolf", classes=2)
    assert -2 * result.log_likelihood == pytest.approx(1260.3423, abs=1e-4)
    assert probabilities(result, ("survival", "detection")) == pytest.approx([0.954, 0.066, 0.502], abs=6e-4)


def test_geese(fitted):
    result = fitted("geese", model="multistate", formulas={"survival": "~ state"})
    assert -2 * result.log_likelihood == pytest.approx(73743.058, abs=1e-3)
    expected = [0.6727, 0.6834, 0.6381, 0.4167]
    assert probabilities(result, ("survival", "detection")) == pytest.approx(expected, abs=1e-4)
    assert result.details["c_hat"] == pytest.approx((302.769 + 472.855 + 20.989) / (119 + 20 + 19), abs=1e-4)
    assert any("memory" in note for note in result.notes)
