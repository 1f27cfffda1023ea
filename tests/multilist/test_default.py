"""`--select auto`, covariates, and the solver behind them."""

import pickle

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.linalg import expm
from scipy.special import expit, polygamma

from benchmarks import multilist_known, multilist_study
from popest_jax import multilist
from popest_jax.multilist.data.columns import Roles
from popest_jax.multilist.data.overlaps import read_overlaps
from popest_jax.multilist.fitting.laplace import regression
from popest_jax.multilist.fitting.laplace.regression import build_regression
from popest_jax.multilist.fitting.laplace.unknown import fill
from popest_jax.multilist.models.heterogeneity import FRAILTY_LOG_WEIGHTS, frailty
from popest_jax.multilist.models.specification import specify
from popest_jax.tables import read_table
from tests.multilist import dense


def test_the_known_totals_are_covered(shared_data, monkeypatch):
    monkeypatch.setenv("POPEST_DATA", str(shared_data))
    problems = multilist_known.known_problems()
    found = multilist_known.scores(
        multilist_known.estimates(problems), np.array([each.truth for each in problems])
    )
    assert (found["problems"], found["unbounded"]) == (41, 0)
    assert found["coverage"] >= 0.92
    assert found["log_width"] <= 1
    assert found["error_of_log"] <= 0.44


@pytest.mark.parametrize(
    "law", ["logit-normal, sd 1", "gamma, shape 2", "three classes", "nested", "absorbing"]
)
def test_simulated_people_are_covered_and_so_is_their_total(law):
    generator, study = np.random.default_rng(0), multilist_study
    own = getattr(study, law, None)
    data = study.stacked([own(generator) if own else study.unequal(law, 3, generator) for _ in range(60)])
    found = multilist.fit(data, by="stratum", absorbing="L3" if law == "absorbing" else None)
    (point, lower, upper), total = study.by_stratum(found, 60), found.estimates["N"]
    assert np.mean((lower <= study.SIZE) & (upper >= study.SIZE)) >= 0.9
    assert np.median(point) == pytest.approx(study.SIZE, rel=0.03 if law == "absorbing" else 0.1)
    assert total.lower < 60 * study.SIZE < total.upper


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_a_few_overlaps_leave_a_wide_interval(table, model):
    size = multilist.fit(table(A=341, AB=4, AC=1, ABC=1), model=model).estimates["N"]
    assert 347 <= size.lower < size.estimate < 450
    assert 640 < size.upper < 2000  # An exact binomial bound allows about 640.


def test_a_huge_extrapolation_is_shrunk_and_the_headline_says_so(table):
    data = table(A=900, B=800, C=700, AB=2, AC=1)
    plain, found = multilist.fit(data, select="none"), multilist.fit(data)
    assert found.estimates["N"].estimate < plain.estimates["N"].estimate / 3
    assert "shrunk" in found.headline
    assert "huge extrapolation" in plain.headline


def test_the_result_shows_where_the_width_comes_from(three):
    found = pickle.loads(pickle.dumps(multilist.fit(three)))
    size, parts = found.estimates["N"], found.tables["uncertainty"].set_index("source")
    assert list(parts.index) == ["sampling", "model", "allowance"]
    assert parts["upper"].is_monotonic_increasing
    assert parts["share_of_width"].sum() == pytest.approx(1)
    assert tuple(parts.loc["allowance", ["lower", "upper"]]) == (size.lower, size.upper)
    larger = multilist.fit(three.assign(count=1000 * three["count"])).tables["uncertainty"]
    assert larger["share_of_width"][0] < 0.05 < parts.loc["sampling", "share_of_width"]
    share = found.tables["completeness"].set_index("list").loc["A"]
    assert tuple(share[["estimate", "lower", "upper"]]) == pytest.approx(
        191 / np.array([size.estimate, size.upper, size.lower])
    )
    assert found.tables["models"]["weight"].sum() == pytest.approx(1)
    independent = multilist.fit(three, select="none").estimates["N"].estimate
    assert found.tables["search"]["N"][0] == pytest.approx(independent, rel=0.005)
    alone = multilist.fit(three.drop(columns="C").query("A + B > 0")).estimates["N"].estimate
    assert found.tables["left_out"].set_index("without")["N"]["C"] == pytest.approx(alone, rel=1e-3)
    for kind in found.plots:
        pyplot.close(found.plot(kind))


def test_suppressed_cells_lie_between_their_ends(table):
    sizes = [
        multilist.fit(table(A=40, B=30, C=20, AB=9, AC=6, BC=cell, ABC=1)).estimates["N"]
        for cell in (4, "<5", 0)
    ]
    assert sizes[0].estimate < sizes[1].estimate < sizes[2].estimate


def test_both_models_are_compared_and_the_data_choose_the_absorbing_list():
    data = multilist.simulate(5000, rate=[0.6, 0.5, 0.5], absorbing="C").data
    found = multilist.fit(data, model=["ctmc", "loglinear"], absorbing="C")
    assert found.tables["comparison"]["model"].tolist() == ["chain", "log-linear, forced", "log-linear"]
    chosen = multilist.fit(data, absorbing="auto")
    assert (chosen.model["absorbing"], chosen.estimates) == (["C"], found.estimates)


def test_the_frailty_has_the_log_moments_of_a_gamma_factor(float64):
    log_factors, left = frailty(jax.numpy.array(0.3))
    weights = np.exp(FRAILTY_LOG_WEIGHTS)
    centred = log_factors - weights @ log_factors
    exact = [*polygamma([0, 1, 2], 1 / 0.3) + np.array([np.log(0.3), 0, 0]), 0]
    assert (weights @ log_factors, weights @ centred**2, weights @ centred**3, left) == pytest.approx(
        exact, abs=0.035
    )


def people_with_age(count, effects, seed=0):
    generator = np.random.default_rng(seed)
    age = generator.normal(40, 10, count)
    on = generator.random((count, 3)) < expit(
        np.array([-0.8, -1.0, -1.3]) + np.outer((age - 40) / 10, effects)
    )
    return pd.DataFrame(on.astype(int), columns=list("ABC")).assign(age=age)[on.any(axis=1)]


def test_the_interpolated_solver_matches_a_dense_chain_for_each_person(float64):
    data = people_with_age(200, [1, 1, 1])
    observed = read_overlaps(read_table(data), Roles(), "~ age")
    model = specify("ctmc", list("ABC"), absorbing="C")
    built = build_regression(model, observed, is_auto=True, is_pooled=False)
    assert built.solver.is_interpolated
    coefficients = np.random.default_rng(1).normal(0.2, 0.4, len(built.names))
    filled, flat = fill(built.layout, observed.profiles), np.zeros((1, *coefficients.shape * 2))
    job = jax.tree.map(lambda part: part[0], built.jobs(filled, coefficients, 0 * coefficients[None], flat))
    job.far[1] = np.inf
    evaluate = eqx.filter_jit(lambda solver, at: solver.evaluate(at, jax.device_put(job)))
    found = evaluate(built.solver, coefficients)

    effects = dict(zip(built.names, coefficients, strict=True))
    log_factors, left = frailty(jax.numpy.array(effects["heterogeneity"]))
    effects |= {name: np.log(np.logaddexp(0, effects[name])) for name in "ABC"}
    effects |= {name: effects[name] + float(left) for name in ("A:B", "A:C", "B:C")}
    generator = dense.generator(specify("ctmc", list("ABC"), absorbing="C", term="A*B*C"), effects)
    shifts = effects["age"] * (data["age"] - data["age"].mean()) / data["age"].std(ddof=0)
    shares = np.array(
        [
            np.exp(FRAILTY_LOG_WEIGHTS)
            @ expm(np.exp(shift + np.asarray(log_factors))[:, None, None] * generator)[:, 0]
            for shift in shifts
        ]
    )
    own = shares[np.arange(len(data)), data[list("ABC")] @ [1, 2, 4]]
    assert found.value == pytest.approx(np.log(own / (1 - shares[:, 0])).sum(), abs=1e-4)
    slow = dense.gradient(lambda at: evaluate(built.solver, at).value, coefficients)
    np.testing.assert_allclose(found.gradient, slow, rtol=1e-5, atol=1e-5)
    slow = dense.gradient(lambda at: evaluate(built.solver, at).gradient, coefficients)
    np.testing.assert_allclose(-found.information, slow, rtol=1e-3, atol=1e-3)


def test_a_continuous_covariate_removes_the_bias_even_where_it_is_often_unknown():
    data, options = people_with_age(6000, [0.8] * 3), {"model": "loglinear", "select": "none"}
    assert multilist.fit(data, **options).estimates["N"].upper < 5500
    # The second list alone seldom records an age.
    hidden = (data[["A", "C"]].sum(axis=1) == 0) & (np.arange(len(data)) % 3 > 0)
    for ages in (data["age"], data["age"].mask(hidden, 999)):
        found = multilist.fit(
            data.assign(age=ages), covariates="~ age", unknown=999 if ages.max() == 999 else None, **options
        )
        size, effect = found.estimates["N"], found.tables["coefficients"].set_index("parameter").loc["age"]
        assert found.details["observed"] == len(data)
        assert size.lower < 6000 < size.upper < 7000
        assert effect["lower"] < 0.08 < effect["upper"]


def test_a_covariate_may_act_on_each_list_in_its_own_way():
    generator = np.random.default_rng(0)
    is_old = generator.random(20_000) < 0.5
    on = generator.random((20_000, 3)) < np.where(is_old[:, None], [0.6, 0.1, 0.3], [0.1, 0.5, 0.3])
    data = pd.DataFrame(on.astype(int), columns=list("ABC")).assign(old=is_old)[on.any(axis=1)]
    found = multilist.fit(data, covariates="~ old", model="loglinear")
    effects = found.tables["coefficients"].set_index("parameter")["estimate"]
    assert (effects["old"] + effects[["A:old", "B:old"]]).tolist() == pytest.approx([2.6, -2.2], abs=0.25)
    assert found.estimates["N"].estimate == pytest.approx(20_000, rel=0.1)


def test_a_given_model_without_an_estimate_is_refused_with_unknown_strata_too(three):
    data = three.query("A + B + C == 1 or A == 0")
    data = pd.concat([data.assign(part="a"), data.assign(part="")])
    assert "no finite, unique" in str(multilist.fit(data, by="part", term="B:C").failures["a"])


def test_the_prinias_match_vgam(public):
    options = {"model": "loglinear", "select": "none", "diagnostics": False}
    size = multilist.fit(public("prinia"), covariates="~ length + fat", **options).estimates["N"]
    assert (size.estimate, size.standard_error) == pytest.approx((404.6, 91.0), abs=0.05)


def test_seventeen_lists_hold_the_counted_cottontails(public):
    found = multilist.fit(public("cottontail"))
    assert found.model["kind"] == "ctmc"
    assert found.estimates["N"].lower < 135 < found.estimates["N"].upper < 300


def test_the_latent_classes_match_lcmcr(public):
    found = multilist.fit(public("kosovo"), classes=10)
    size = found.estimates["N"]
    # LCMCR with ten classes, from 800,000 iterations. Its upper limit is only known to about 3%.
    assert (size.estimate, size.lower) == pytest.approx((10_389, 9_001), rel=0.02)
    assert size.upper == pytest.approx(14_007, rel=0.07)
    assert found.to_datatree()["log_likelihood"]["counts"].shape == (4, 1000, 15)


def test_the_latent_classes_take_forty_lists():
    generator = np.random.default_rng(0)
    chances = np.repeat(generator.uniform(0, [[0.03], [0.15]], (2, 40)), [300, 100], axis=0)
    data = pd.DataFrame(generator.random(chances.shape) < chances).add_prefix("L")
    size = multilist.fit(data[data.any(axis=1)], classes=2, chains=2).estimates["N"]
    assert size.lower < 400 < size.upper < 800


def test_the_solvers_for_many_lists_match_the_whole_table(float64, monkeypatch):
    data = multilist.simulate(400, rate=[0.2, 0.1, 0.3, 0.05], term={"A:B": 0.5}).data.query(
        "A + B + C + D < 4"
    )
    observed = read_overlaps(read_table(data), Roles())

    def evaluated(model, is_auto):
        built = build_regression(specify(model, list("ABCD")), observed, is_auto, is_pooled=False)
        at = np.random.default_rng(0).normal(-0.2, 0.4, len(built.names))
        jobs = built.jobs(fill(built.layout, observed.profiles), at, at[None], np.eye(len(at))[None])
        found = eqx.filter_jit(lambda solver, job: solver.evaluate(at, job))(
            built.solver, jax.tree.map(lambda part: part[0], jobs)
        )
        return built.solver.is_whole, found

    for model, is_auto in [("loglinear", True), ("ctmc", False)]:
        with monkeypatch.context() as patched:
            patched.setattr(regression, "_ALWAYS_WHOLE", 3)
            is_whole, short = evaluated(model, is_auto)
        whole = evaluated(model, is_auto)[1]
        assert not is_whole
        np.testing.assert_allclose([short.value, *short.gradient], [whole.value, *whole.gradient], atol=1e-6)
        if model == "loglinear":  # Its Hessian does not depend on the counts.
            np.testing.assert_allclose(short.information, whole.information, atol=1e-6)


def test_billions_of_people_give_the_same_share_unseen_as_thousands(three):
    few, many = (
        multilist.fit(three.assign(count=times * three["count"])).estimates["N"] for times in (1000, 10**8)
    )
    assert (many.estimate, many.upper) == pytest.approx((1e5 * few.estimate, 1e5 * few.upper), rel=0.02)
