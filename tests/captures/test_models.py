"""The capture models against a likelihood that sums over every path, and on simulated failures."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from benchmarks.captures_study import SCENARIOS, SURVIVAL, simulate
from popest_jax import register
from popest_jax.errors import EstimationError, InputError


def by_enumeration(history, states, start, move, show):
    """`history` starts at the first capture; `move(t, a, b)` and `show(t, b)` are for its step t."""
    return sum(
        start(path[0])
        * np.prod([move(t, path[t - 1], path[t]) * show(t, path[t]) for t in range(1, len(path))])
        for path in itertools.product(states, repeat=len(history))
    )


def both_paths(data, spec, coefficients):
    found = []
    for plain in (True, False):
        model, _, arrays, names = register.build(data, spec, plain=plain)
        assert set(names) == set(coefficients)
        found.append(
            float(
                jax.jit(type(model).log_likelihood)(
                    model, np.array([coefficients[name] for name in names]), arrays
                )
            )
        )
    return found


def test_recovery_with_fidelity_unequal_intervals_and_a_fixed_value(float64):
    histories, gaps = ["100010", "101100", "100001", "110000", "001000", "000011", "100000"], [1, 2, 0.5]
    s, p, r, f = 0.7, 0.4, 0.2, 0.9
    total = 0
    for written in histories:
        first = written.index("1") // 2
        live, dead = (written[::2] + "0")[first:], ("0" + written[1::2])[first:]

        def move(t, a, b, first=first, dead=dead):
            lives, stays = s ** gaps[first + t - 1], f ** gaps[first + t - 1]
            reported = 0.5 if first + t - 1 == 1 else r
            table = {"hh": lives * stays, "ha": lives * (1 - stays), "aa": lives, "dd": 1}
            if dead[t] == "1":
                return (1 - lives) * reported * (a != "d" and b == "d")
            return (table | dict.fromkeys(("hd", "ad"), (1 - lives) * (1 - reported))).get(a + b, 0)

        def show(t, b, first=first, live=live):
            chance = p * (b == "h" and first + t < 3)
            return chance if live[t] == "1" else 1 - chance

        total += np.log(by_enumeration(live, "had", lambda b: b == "h", move, show))
    spec = {"model": "recovery", "time_intervals": gaps, "formulas": {"fidelity": "~ 1"}}
    spec["fixed"] = {"recovery": {"time == 2": 0.5}}
    values = {"survival": s, "detection": p, "recovery": r, "fidelity": f}
    coefficients = {f"{name}/Intercept": np.log(value / (1 - value)) for name, value in values.items()}
    assert both_paths(pd.DataFrame({"ch": histories}), spec, coefficients) == pytest.approx([total] * 2)


def test_unidentified_and_unobservable_states(float64):
    histories = ["U0A", "AUB", "UU0", "B0U", "0UB", "A00"]
    s, p, delta, pi = (
        expit(0.8),
        {"A": expit(0.3), "B": expit(-0.2), "X": 0},
        expit(1.1),
        np.exp([0, 0.4, -1]),
    )
    odds = {"A": [1, np.exp(-1), np.exp(-2)], "B": [np.exp(-0.5), 1, 0], "X": [0.3, 0, 0.7]}
    total = 0
    for history in (written.lstrip("0") for written in histories):

        def start(b, mark=history[0]):
            return b != "d" and (pi["ABX".index(b)] / pi.sum() if mark == "U" else b == mark)

        def move(t, a, b):
            if a == "d" or b == "d":
                return (b == "d") * (1 if a == "d" else 1 - s)
            return s * odds[a]["ABX".index(b)] / sum(odds[a])

        def show(t, b, history=history):
            seen = p.get(b, 0)
            return {"0": 1 - seen, "U": seen * (1 - delta), b: seen * delta}.get(history[t], 0)

        total += np.log(by_enumeration(history, "ABXd", start, move, show))
    fixed = {"detection/X": 0, "movement/B->X": 0, "movement/X->B": 0, "movement/X->A": 0.3}
    spec = {
        "model": "uncertain",
        "states": ["A", "B", "X"],
        "formulas": {"detection": "~ state"},
        "fixed": fixed,
    }
    coefficients = {
        "survival/Intercept": 0.8,
        "movement/A->B": -1,
        "movement/A->X": -2,
        "movement/B->A": -0.5,
        "detection/Intercept": 0.3,
        "detection/state[T.B]": -0.5,
        "identification/Intercept": 1.1,
        "first_state/B": 0.4,
        "first_state/X": -1,
    }
    assert both_paths(pd.DataFrame({"ch": histories}), spec, coefficients) == pytest.approx([total] * 2)


@pytest.mark.parametrize("model", ["recovery", "uncertain"])
def test_simulated_histories_have_no_slope_at_their_truth(model, float64):
    simulated = register.simulate(4000, model=model, years=4)
    statement, _, data, names = register.build(simulated.data, simulated.spec, plain=True)
    slope = jax.jit(jax.grad(statement.log_likelihood))(
        np.array([simulated.truth[name] for name in names]), data
    )
    assert max(map(abs, slope)) < 2 * 4000**0.5


@pytest.fixture(scope="module")
def failing():
    """Five populations with transients and trap-happy animals, as one."""
    return (
        pd.concat(simulate(SCENARIOS["both"], seed)[0] for seed in range(5))
        .value_counts()
        .reset_index(name="n")
    )


def test_the_headline_names_the_failures_and_corrects_survival(failing, tmp_path):
    result = register.fit(
        failing, {"model": "cjs", "count": "n"}, interval="wald", save_model=tmp_path / "m.json"
    )
    asked, corrected = result.tables["corrections"].to_dict("records")
    assert (
        asked["survival_upper"] < 0.7 and corrected["survival_lower"] < SURVIVAL < corrected["survival_upper"]
    )
    for words in ("transience", "trap dependence", "trap-happiness", f"{corrected['survival']:.3f}"[:4]):
        assert words in result.headline
    applied = register.apply(failing, tmp_path / "m.json", decode=tmp_path / "states.csv")
    assert applied.log_likelihood == pytest.approx(result.log_likelihood)
    assert applied.tables["abundance"]["abundance"].equals(result.tables["abundance"]["abundance"])
    for name in result.plots:
        assert result.plot(name).axes


def test_c_hat_widens_every_interval(failing):
    plain, wide = (
        register.fit(failing, {"model": "cjs", "count": "n", "c_hat": c}, interval="wald") for c in (1, 4)
    )
    np.testing.assert_allclose(wide.summary()["standard_error"], 2 * plain.summary()["standard_error"])
    for name, end in (("probabilities", ""), ("abundance", "abundance_"), ("corrections", "survival_")):
        widths = [one.tables[name][f"{end}upper"] - one.tables[name][f"{end}lower"] for one in (wide, plain)]
        np.testing.assert_allclose(widths[0] / widths[1], 2, rtol=0.05)
    assert "c-hat of 4" in wide.headline


def test_select_none_only_shows_the_tests(failing):
    result = register.fit(failing, {"model": "cjs", "count": "n"}, interval="wald", select="none")
    assert "corrections" not in result.tables and result.details["failures"] == [
        "transience",
        "trap dependence",
    ]


def test_no_abundance_where_a_level_has_no_detection(failing):
    late = failing["ch"].eq("00000001").map({True: "new site", False: "old site"})
    spec = {"model": "cjs", "count": "n", "formulas": {"detection": "~ site"}}
    table = register.fit(failing.assign(site=late), spec, interval="wald", select="none").tables["abundance"]
    assert list(table["abundance"].isna()) == [False] * 6 + [True]


def test_a_covariate_that_explains_a_failed_test():
    rng, time = np.random.default_rng(0), np.arange(6)
    x, release = rng.normal(size=(3000, 1)), rng.integers(5, size=(3000, 1))
    alive = ((rng.logistic(size=(3000, 6)) < 0.8 + 1.5 * x) | (time <= release)).cumprod(axis=1) == 1
    seen = (time == release) | (alive & (time > release) & (rng.random((3000, 6)) < 0.6))
    data = pd.DataFrame({"ch": ["".join(row) for row in np.where(seen, "1", "0")], "x": x[:, 0]})
    result = register.fit(data, {"model": "cjs", "formulas": {"survival": "~ x"}}, interval="wald")
    assert "transience" in result.details["failures"] and "transience" not in result.headline
    assert "fits no better" in " ".join(result.notes)


def test_small_catches_are_withheld(failing):
    result = register.fit(failing, {"model": "cjs", "count": "n"}, interval="wald", min_cell=350)
    caught, again = result.tables["abundance"], result.tables["goodness_of_fit"]["observed"]
    assert caught["caught"].isna().any() and caught["abundance"].isna().equals(caught["caught"].isna())
    assert not ((caught["caught"] - again) < 350).any() and "fit_test_components" not in result.tables


def test_histories_that_fixed_values_rule_out(failing):
    with pytest.raises(InputError, match="cannot happen"):
        register.fit(failing, {"model": "cjs", "count": "n", "fixed": {"detection": 1}})


def test_no_estimate_without_a_recapture():
    with pytest.raises(EstimationError, match="met twice"):
        register.fit(pd.DataFrame({"ch": ["100", "010"]}), {"model": "cjs"})
