"""Strata under the default: pooling, unknown values, totals, and thousands at once."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from benchmarks import multilist_study as study
from popest_jax import InputError, multilist
from popest_jax.cli.common import use_compilation_cache
from popest_jax.multilist.fitting import pipeline
from popest_jax.multilist.fitting.laplace import regression


def total(data, **options):
    return multilist.fit(data, **options).estimates["N"].estimate


@pytest.fixture(scope="module")
def sparse():
    return study.sparse_strata(np.random.default_rng(0), between=0.15, within=0.0)


def test_pooling_gives_every_sparse_stratum_a_better_estimate(sparse, table):
    data, sizes = sparse
    data = pd.concat(
        [data, pd.DataFrame({"L0": [1], "L1": [0], "L2": [0], "count": [3], "stratum": ["tiny"]})]
    )
    pooled, apart = (multilist.fit(data, by="stratum", pool=pool) for pool in (True, False))
    (point, lower, upper), alone = study.by_stratum(pooled, 50), study.by_stratum(apart, 50)[0]
    assert not pooled.failures
    assert np.mean((lower <= sizes) & (sizes <= upper)) >= 0.9
    assert np.mean((point - sizes) ** 2) < np.nanmean((alone - sizes) ** 2) / 2
    assert "--pool" in str(apart.failures["tiny"])
    assert "--unknown" in str(apart.failures["tiny"])
    assert not apart.estimates


@pytest.mark.parametrize("written", [0, None])
def test_a_list_may_be_absent_from_some_strata(written):
    generator = np.random.default_rng(0)
    people = [generator.random((1500, 3)) < [0.3, 0.25, 0.3 * (at > 1)] for at in range(8)]
    data = study.stacked(people).astype({"L2": object})
    data.loc[data["stratum"].isin(["s0", "s1"]), "L2"] = written
    found = multilist.fit(data, by="stratum", pool=True)
    assert study.by_stratum(found, 8)[0] == pytest.approx(1500, rel=0.2)
    assert any("s0, s1" in note and "'L2'" in note for note in found.notes)


def test_people_of_unknown_stratum_may_come_from_one_that_a_list_did_not_cover(three):
    uncovered = three.query("C == 0").assign(C=None)
    parts = {"a": three, "b": uncovered, None: pd.concat([three.head(2), uncovered.head(2)])}
    data = pd.concat(rows.assign(part=name) for name, rows in parts.items()).astype({"C": "Int64"})
    found = multilist.fit(data, by="part", pool=True)
    assert found.details["observed"] == pytest.approx(data["count"].sum())


def test_an_empty_cell_elsewhere_is_a_fault(three):
    data = pd.concat([three.assign(part="a"), three.assign(part="b", A=[None, 0, 0, 1, 1, 0, 1])])
    with pytest.raises(InputError, match="'A' is neither yes nor no"):
        multilist.fit(data, by="part")


@pytest.mark.parametrize(
    ("code", "options"),
    [("", {}), ("missing", {}), ("99", {"unknown": 99, "pool": True}), ("", {"select": "none"})],
)
def test_an_unknown_stratum_that_depends_on_the_list_loses_nobody(code, options):
    generator = np.random.default_rng(0)
    known = study.stacked(
        [generator.random((4000, 3)) < shares for shares in ([0.3, 0.2, 0.3], [0.2, 0.4, 0.2])]
    )
    lost = known.query("L0 + L1 == 0").assign(count=lambda rows: rows["count"] * 3 // 5)
    data = pd.concat(
        [
            known.assign(count=known["count"].mask(known["L0"] + known["L1"] == 0, lambda n: n - n * 3 // 5)),
            lost.assign(stratum=code),
        ]
    )
    found = multilist.fit(data, by="stratum", **options)
    whole = multilist.fit(known, by="stratum", **options | {"unknown": None})
    assert list(found.groups) == ["s0", "s1"]
    assert found.details["observed"] == pytest.approx(known["count"].sum())
    assert study.by_stratum(found, 2)[0] == pytest.approx(study.by_stratum(whole, 2)[0], rel=0.01)


def test_a_search_keeps_a_stratum_named_missing_and_says_so(three):
    data = pd.concat([three.assign(part="north"), three.assign(part="missing")])
    found = multilist.fit(data, by="part", select="accelerated", interval="none")
    assert any(note.startswith("missing:") and "--unknown" in note for note in found.notes)
    assert list(multilist.fit(data, by="part", unknown="").groups) == ["north", "missing"]
    with pytest.raises(InputError, match="unknown stratum"):
        multilist.fit(data, by="part", select="accelerated", unknown="missing")


def test_the_strata_are_sorted_with_subtotals_and_a_log_scale(three):
    sizes = {("f", "old"): 1, ("f", "young"): 300, ("m", "old"): 20, ("m", "young"): 2}
    data = pd.concat(
        three.assign(sex=sex, age=age, count=times * three["count"]) for (sex, age), times in sizes.items()
    )
    found = multilist.fit(data, by=["sex", "age"])
    strata, subtotals = found.tables["strata"], found.tables["subtotals"].set_index("level")
    assert strata["stratum"].tolist() == ["f/young", "m/old", "m/young", "f/old"]
    np.testing.assert_allclose(strata["share_unseen"], 1 - strata["seen"] / strata["N"])
    assert subtotals.loc["m", "N"] == pytest.approx(strata["N"][1:3].sum())
    assert subtotals.loc[["f", "m"], "N"].sum() == pytest.approx(found.estimates["N"].estimate)
    figure = found.plot()
    assert figure.axes[0].get_xscale() == "log"
    pyplot.close(figure)


def test_gaza_agrees_with_itself_however_it_is_cut(public):
    found = multilist.fit(public("gaza")).estimates["N"]
    assert found.lower < 55_298 < 78_525 < found.upper  # The published interval.
    assert 55_298 < found.estimate < 78_525
    for options in (
        {"by": "governorate"},
        {"by": ["sex", "age"]},
        {"by": "age"},
        {"by": "governorate", "pool": True},
    ):
        assert total(public("gaza"), **options) == pytest.approx(found.estimate, rel=0.1), options


def test_peru_is_not_carried_off_by_its_stratum_of_unknown_place(public):
    found = multilist.fit(public("peru"), by="stratum")
    assert found.estimates["N"].lower < 69_280 < found.estimates["N"].estimate < 100_000
    assert "in 59, which has been shrunk" in found.headline
    assert 61_007 < total(public("peru"), by="stratum", unknown=59) < 77_552  # The published interval.
    shining_path = pd.read_csv(public("peru")).query("perpetrator == 'SLU' and stratum != 59")
    pooled = multilist.fit(shining_path, by="stratum", pool=True)
    assert len(pooled.groups) == 58
    assert np.isfinite(pooled.tables["strata"]["upper"]).all()


@pytest.mark.parametrize("who", ["perpetrator != ''", "perpetrator == 'SLU'"])
def test_the_strata_do_not_decide_what_no_table_can_show(public, who):
    # The log-linear model's strata cannot, as its ridge is the same in all. Unchecked, the chain's doubled N.
    data, options = pd.read_csv(public("peru")).query(who), {"by": "stratum", "unknown": 59, "pool": True}
    assert total(data, **options) == pytest.approx(total(data, model="loglinear", **options), rel=0.15)


def test_a_pooled_stratum_far_beyond_the_others_is_shrunk(public):
    found = multilist.fit(public("peru"), by="stratum", pool=True)
    assert found.estimates["N"].lower < 69_280 < found.estimates["N"].estimate < 115_000
    assert "in 59, which has been shrunk" in found.headline


def test_manila_agrees_with_lcmcr(public):
    found = multilist.fit(public("manila"), by="perpetrator").tables["strata"]
    for (_, row), (published, lower, upper) in zip(
        found.iterrows(), [(575, 534, 639), (414, 314, 635)], strict=True
    ):
        assert row["lower"] < published < row["upper"]
        assert lower < row["N"] < upper


@pytest.mark.parametrize("pool", [False, True])
def test_an_accelerators_lanes_give_the_same_strata_and_lower_for_cuda(sparse, monkeypatch, lowering, pool):
    usual = multilist.fit(sparse[0], by="stratum", pool=pool).tables["strata"]
    monkeypatch.setattr(regression.Regression, "batch_shape", lambda _: (50, 50))
    monkeypatch.setattr(pipeline, "_STRATA_FOR_AN_ACCELERATOR", 50)
    monkeypatch.setattr(pipeline, "preferring_cpu", lambda: pytest.fail("many strata were kept on the CPU"))
    with lowering(regression):
        found = multilist.fit(sparse[0], by="stratum", pool=pool).tables["strata"]
    pd.testing.assert_frame_equal(found, usual, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"select": "none"}])
def test_strata_run_on_other_processes(three, options):
    data = pd.concat([three.assign(part="a"), three.assign(part="b", count=2 * three["count"])])
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), initializer=use_compilation_cache
    ) as executor:
        found = multilist.fit(data, by="part", scheduler=executor, **options)
    pd.testing.assert_frame_equal(found.summary(), multilist.fit(data, by="part", **options).summary())
