"""The engine against the enumeration of hidden paths, and as a pure function."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax

from popest_jax import register
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.models.patterns import PatternLogit, bits
from popest_jax.register.solvers import encoding, tables
from popest_jax.register.solvers import partitions as prepare
from tests.register.conftest import structure_of
from tests.register.oracle import LastingOracle, RegisterOracle, animal

REGISTERS = ["a", "b", "c"]
EVENTS = {"death": "died", "emigration": "emigrated", "reimmigration": "returned", "struck_off": "removed"}
EVERYTHING = register.Spec(
    registers=REGISTERS,
    false_positives=["b", "c"],
    pairs="all",
    classes=2,
    class_registers=["a", "c"],
    first_year="stock",
    events=EVENTS,
    register_years={"a": [1, 4], "c": [3, 5]},
    formulas=dict.fromkeys(
        [
            "survival",
            "emigration",
            "reimmigration",
            "deregistration",
            "struck_off",
            "initially_absent",
            "registers",
            "false_positives",
            "false_positives_after_death",
        ],
        "~ female + x",
    ),
)
# Without events, survival is 1 and several transitions have probability zero.
BARE = register.Spec(registers=REGISTERS, first_year="arrivals", formulas={"registers": "~ x"})
LASTING = register.Spec(
    registers=REGISTERS,
    false_positives=["c"],
    pairs=["a:c"],
    heterogeneity="flexible",
    never_linked=True,
    score_arrivals=True,
    known_presence="found",
    first_year="arrivals",
    events=EVENTS,
    formulas={
        "emigration": "~ lag(a)",
        "reimmigration": "~ years_abroad",
        "registers": "~ lag(register) + newly_listed",
        "spread": "~ 0 + lag(register)",
        "silence": "~ years_silent",
        "returning": "~ 1",
    },
)


def random_panel(spec, people=45, years=5):
    rng, rows = np.random.default_rng(3), []
    for person in range(people):
        listed, female, entry = True, rng.integers(2), rng.choice(years, p=[0.5, 0.2, 0.1, 0.1, 0.1]) + 1
        for year in range(entry, years + 1):
            row = {
                "id": person,
                "year": year,
                "female": female,
                "x": rng.normal(),
                **dict.fromkeys(EVENTS.values(), 0),
            }
            if year > entry and spec.events and rng.random() < (0.25 if listed else 0.4):
                row[rng.choice(["died", "emigrated", "removed"]) if listed else "returned"] = 1
                listed = not listed
            rows.append(row | {name: int(rng.random() < 0.3) for name in REGISTERS})
            if row["died"]:
                break
    frame = pd.DataFrame(rows)
    if not spec.events:
        return frame.drop(columns=list(EVENTS.values()))
    # Answers that no event rules out: silent years of people who never have an event.
    asked = (frame[[*REGISTERS[:2]]].sum(axis=1) == 0) & frame["id"].duplicated() & (frame.index % 2 == 0)
    asked &= frame[list(EVENTS.values())].sum(axis=1).groupby(frame["id"]).transform("sum") == 0
    return frame.assign(found=pd.Series(rng.integers(2, size=len(frame))).where(asked))


def random_histories():
    rng = np.random.default_rng(4)
    marks = rng.choice(list("00.AB"), (40, 5))
    marks[np.arange(40), rng.integers(4, size=40)] = "A"
    return pd.DataFrame(
        {"ch": map("".join, marks), "n": rng.choice([1, 3, -2], 40), "x": rng.normal(size=40)}
    )


MULTISTATE = register.Spec(
    model="multistate",
    count="n",
    classes=2,
    formulas={"survival": "~ state + x", "movement": "~ x", "detection": "~ time"},
)


def enumerated(spec, frame, coefficients):
    if spec.is_register:
        return (LastingOracle if spec == LASTING else RegisterOracle)(spec, coefficients).people(
            frame
        ), np.ones(frame["id"].nunique())
    rows = frame.itertuples()
    return [animal(coefficients, "AB", 2, row.ch, row.x, row.n < 0) for row in rows], frame[
        "n"
    ].abs().to_numpy()


@pytest.fixture(
    scope="module", params=[EVERYTHING, LASTING, MULTISTATE], ids=["everything", "lasting", "multistate"]
)
def case(request):
    spec = request.param
    return spec, random_panel(spec) if spec.is_register else random_histories()


@pytest.mark.parametrize("scale", [1.0, 4.0], ids=["mild", "near 0 and 1"])
def test_value_and_gradient_of_both_paths_match_enumeration(case, scale, float64):
    spec, frame = case
    fast, plain = (register.build(frame, spec, plain=plain) for plain in (False, True))
    rng = np.random.default_rng(5)
    params = rng.uniform(-scale, scale, len(fast.names))

    def slow(point):
        people, counts = enumerated(spec, frame, dict(zip(fast.names, point, strict=True)))
        return counts @ [person.log_likelihood for person in people]

    expected, directions = slow(params), rng.normal(size=(2, len(params)))
    slopes = [(slow(params + 1e-4 * one) - slow(params - 1e-4 * one)) / 2e-4 for one in directions]
    for model, _, data, _ in (fast, plain):
        value, gradient = value_and_gradient(model, params, data)
        assert value == pytest.approx(expected, rel=1e-9)
        assert directions @ np.asarray(gradient) == pytest.approx(slopes, rel=2e-5, abs=1e-4)


@jax.jit
def value_and_gradient(model, params, data):
    return jax.value_and_grad(model.log_likelihood)(params, data)


def test_smoothing_viterbi_and_flows_match_enumeration(case, tmp_path):
    spec, frame = case
    structure = structure_of(frame, spec).unscaled()
    params = np.random.default_rng(6).normal(size=len(structure.names))
    none = np.zeros((0, len(params)))
    result = register.apply(
        frame, FittedModel(structure, params, none, none), decode=tmp_path / "states.parquet"
    )
    decoded = pd.read_parquet(tmp_path / "states.parquet")
    decoded = decoded.sort_values("id", key=lambda ids: ids.astype(int), kind="stable")
    people, _ = enumerated(spec, frame, dict(zip(structure.names, params, strict=True)))
    states = list(dict.fromkeys(structure.statement.states))
    smoothed = np.concatenate([person.smoothed for person in people])
    np.testing.assert_allclose(decoded[[f"p_{state}" for state in states]], smoothed, atol=1e-10)
    assert list(decoded["state"]) == [states[state] for person in people for state in person.best]
    if spec.is_register:
        pairs = np.concatenate([person.pairs for person in people])
        expected = frame.assign(
            present=smoothed[:, 0],
            exits=pairs[:, 0, 1] * (1 - frame["emigrated"]),
            returns=pairs[:, 1, 0] * (1 - frame["returned"]),
        )
        expected = expected.groupby("year").sum()
        np.testing.assert_allclose(result.tables["population"]["present"], expected["present"], atol=1e-9)
        for flow in ("exits", "returns"):
            np.testing.assert_allclose(
                result.tables["flows"][f"unrecorded_{flow}"], expected[flow], atol=1e-9
            )


@pytest.mark.parametrize("paired", [(), (1, 3), (0, 2, 4), (0, 1, 2, 3, 4)])
def test_pattern_probabilities_match_the_plain_sum(paired, float64):
    rng = np.random.default_rng(8)
    main, shifts, pairs = (20 * rng.normal(size=(rows, 5)) for rows in (4, 2, 5))
    is_paired = np.isin(np.arange(5), paired)
    pairs, holds = np.triu(pairs, 1) * np.outer(is_paired, is_paired), bits(5)
    expected = log_softmax((main[:, None] + shifts) @ holds.T + (holds @ pairs * holds).sum(axis=1), axis=-1)

    @jax.jit
    def both(main, shifts, pairs):
        def at(main):
            logit = PatternLogit(main, shifts, pairs, paired)
            return jax.vmap(logit.log_weight)(
                np.arange(32)
            ) - logit.log_normaliser(), logit.on_each_register()

        return jax.vmap(at)(main)

    logs, on_each = jax.device_get(both(main, shifts, pairs))
    np.testing.assert_allclose(logs.swapaxes(1, 2), expected, atol=1e-11)
    np.testing.assert_allclose(on_each, np.exp(expected) @ holds, atol=1e-11)


def test_works_under_vmap_and_second_derivatives(float64):
    model, params, data, _ = register.build(random_panel(BARE), BARE)
    points = params + 1e-5 * np.concatenate([np.eye(len(params)), -np.eye(len(params))])
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(model.log_likelihood), (0, None)))(points, data)
    assert values[1] == pytest.approx(float(value_and_gradient(model, points[1], data)[0]), rel=1e-12)
    hessian = jax.jit(jax.hessian(model.log_likelihood))(params, data)
    np.testing.assert_allclose(hessian, np.subtract(*np.split(np.asarray(gradients), 2)) / 2e-5, atol=1e-6)


def test_chunks_do_not_change_the_likelihood(float64, monkeypatch):
    frame = random_panel(BARE)
    model, params, data, _ = register.build(frame, BARE)
    whole = value_and_gradient(model, params, data)
    monkeypatch.setattr(prepare, "_MOST_STEPS", 30)
    model, params, data, _ = register.build(frame, BARE)
    assert len(data.weights) > 4
    for found, expected in zip(value_and_gradient(model, params, data), whole, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-11)


def test_200_occasions_give_no_nan(tmp_path, float64):
    rng = np.random.default_rng(7)
    histories = ["1" + "0" * 198 + "1", "1" * 200, "1" + "0" * 199]
    histories += ["1" + "".join(rng.choice(list("0111"), 199)) for _ in range(20)]
    frame, spec = pd.DataFrame({"ch": histories}), register.Spec(model="cjs")
    result = register.fit(frame, spec, select="none", interval="wald", decode=tmp_path / "states.csv")
    decoded = pd.read_csv(tmp_path / "states.csv")
    assert np.isfinite(result.summary().to_numpy()).all()
    np.testing.assert_allclose(decoded["p_alive"] + decoded["p_dead"], 1)
    assert (decoded.loc[decoded["id"] == 1, "state"] != "dead").all()
    model, _, data, _ = register.build(frame, spec)
    for params in ([40.0, 40.0], [-40.0, -40.0], [800.0, 0.0]):
        assert all(np.isfinite(part).all() for part in value_and_gradient(model, np.array(params), data))


def test_shared_normalisers_do_not_change_the_likelihood(small, float64, monkeypatch):
    formulas = {"registers": "~ female", "false_positives": "~ bands(years_since_entry, [2, 4])"}
    spec, found = dataclasses.replace(small.spec, formulas=formulas), []
    for few in (20, 0):
        monkeypatch.setattr(encoding, "_FEW_REGISTERS", few)
        model, params, data, _ = register.build(small.data, spec)
        found.append(jax.jit(model.log_likelihood)(params + np.sin(np.arange(len(params))), data))
    assert tables.NORMALISED in data.design
    assert float(found[1]) == pytest.approx(float(found[0]), rel=1e-13)


def test_float32_is_within_a_tenth_of_a_standard_error(small, small_fit):
    single = register.fit(
        small.data, small.spec, select="none", interval="wald", precision="float32"
    ).summary()
    double = small_fit.summary()
    assert ((single["estimate"] - double["estimate"]).abs() < 0.1 * double["standard_error"]).all()
    np.testing.assert_allclose(single["standard_error"], double["standard_error"], rtol=0.02)


def test_similar_data_do_not_compile_again(small, compilations):
    register.fit(small.data, small.spec, select="none", interval="wald")
    other = register.simulate(2950, years=6, registers=3, classes=1, covariates=False, seed=2)
    renamed = other.data.rename(columns={"female": "sex"})
    spec = dataclasses.replace(small.spec, formulas=dict.fromkeys(small.spec.formulas, "~ sex"))
    with compilations() as compiled:
        register.fit(renamed, spec, select="none", interval="wald")
    assert compiled == []
