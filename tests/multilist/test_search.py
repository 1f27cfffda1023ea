import numpy as np
import pytest

from popest_jax import multilist
from popest_jax.multilist.fitting.search import chosen, procedure, stepwise
from popest_jax.multilist.solvers import batching, maximum_likelihood
from popest_jax.multilist.solvers.chain import resolvent

QUICK = {"interval": "none", "diagnostics": False}


@pytest.fixture(scope="module")
def dependent():
    return multilist.simulate(20_000, term={"A:B": 0.7, "C:D": -0.5}).data


@pytest.mark.parametrize("select", ["forward", "backward", "both", "accelerated", "threshold", "all"])
def test_every_search_finds_the_true_terms(dependent, select):
    found = multilist.fit(dependent, select=select, criterion="bic", **QUICK)
    assert found.model["terms"] == ["A:B", "C:D"]
    assert found.estimates["N"].estimate == pytest.approx(20_000, rel=0.01)
    given = multilist.fit(dependent, term=found.model["terms"], **QUICK)
    assert found.log_likelihood == pytest.approx(given.log_likelihood, abs=1e-7)


def test_the_trace_shows_each_step(dependent):
    trace = multilist.fit(dependent, criterion="bic", **QUICK).tables["search"]
    assert trace["change"].tolist() == ["start with no terms", "add A:B", "add C:D"]
    assert trace["bic"].is_monotonic_decreasing


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_no_neighbour_beats_the_accelerated_choice(model):
    for seed in range(12):
        data = multilist.simulate(300, term={"A:B": 0.5}, seed=seed).data
        models = multilist.fit(data, model=model, select="accelerated", interval="none").tables["models"]
        assert len(models) >= 7
        assert models["difference"].min() == 0


def test_given_terms_stay_and_higher_orders_keep_the_hierarchy():
    data = multilist.simulate(
        50_000, model="loglinear", term={"A:B": 0.3, "A:C": 0.3, "B:C": 0.3, "A:B:C": 1}
    )
    options = {"term": "A:D", "select": "both", "max_order": 3, "criterion": "bic"}
    found = multilist.fit(data.data, model="loglinear", **options, **QUICK)
    assert set(found.model["terms"]) == {"A:D", "A:B", "A:C", "B:C", "A:B:C"}
    for terms in found.tables["models"]["terms"].str.split(", "):
        assert "A:D" in terms
        assert "A:B:C" not in terms or {"A:B", "A:C", "B:C"} <= set(terms)


def test_directed_terms_with_ordered_and_absorbing_lists():
    structure = {"ordered": "A,B", "absorbing": "D"}
    data = multilist.simulate(2_000_000, term={"A->C": 0.9}, **structure).data
    found = multilist.fit(data, directed=True, criterion="bic", **structure, **QUICK)
    assert found.model["terms"] == ["A->C"]
    assert found.estimates["N"].estimate == pytest.approx(2_000_000, rel=0.002)
    redundant = multilist.fit(data, term=["A:B", "D->A", "A->C"], **structure, **QUICK)
    assert redundant.aic == pytest.approx(found.aic)
    assert any("A:B, D->A" in note for note in redundant.notes)


def test_all_directed_models_are_distinct(three):
    found = multilist.fit(three, select="all", directed=True, **QUICK)
    assert len(found.tables["models"]) == 5**3


@pytest.mark.parametrize("absorbing", [[], ["D"], ["B"]])
def test_the_data_choose_the_absorbing_list(absorbing):
    found = multilist.fit(
        multilist.simulate(3000, absorbing=absorbing).data, absorbing="auto", select="accelerated", **QUICK
    )
    evidence = found.tables["absorbing_evidence"]
    assert found.model["absorbing"] == absorbing
    assert set(evidence["absorbing"]) == {"(none)", "A", "B", "C", "D"}
    assert evidence["bic"].iloc[0] == evidence["bic"].min() == pytest.approx(found.details["bic"])


def test_the_comparison_shows_the_bias_of_ignoring_an_absorbing_list():
    data = multilist.simulate(100_000, absorbing="D").data
    found = multilist.fit(data, model=["ctmc", "loglinear"], absorbing="D", select="none")
    sizes = found.tables["comparison"].set_index("model")["N"] / 100_000
    assert (sizes["chain"], sizes["log-linear"]) == pytest.approx((1, 1.16), abs=0.01)
    forced = multilist.fit(data, model="loglinear", absorbing="D", select="none", **QUICK)
    assert forced.model["terms"] == ["A:D", "B:D", "C:D"]
    assert sizes["log-linear, forced"] == pytest.approx(forced.estimates["N"].estimate / 100_000)


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_latent_classes_remove_the_bias_of_heterogeneity(model):
    data = multilist.simulate(1_000_000, model=model, class_factor=[0.5, 3]).data
    assert multilist.fit(data, model=model, select="none", **QUICK).estimates["N"].estimate < 900_000
    size = multilist.fit(data, model=model, classes=2, method="mle", diagnostics=False).estimates["N"]
    assert size.lower < size.estimate < size.upper
    assert size.estimate == pytest.approx(1_000_000, rel=0.03)


def test_classes_that_the_data_do_not_need_collapse_into_one():
    pairs = {f"{a}:{b}": -0.2 for a, b in ["AB", "AC", "AD", "BC", "BD", "CD"]}
    data = multilist.simulate(100_000, term=pairs).data
    plain, mixed = (
        multilist.fit(data, select="none", **QUICK),
        multilist.fit(data, classes=2, select="none", **QUICK),
    )
    assert mixed.estimates["N"].estimate == pytest.approx(plain.estimates["N"].estimate)
    assert any("Fewer than 2 classes" in note for note in mixed.notes)


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_classes_without_a_maximum_get_a_weak_prior_and_a_note(model):
    penalised = 0
    for seed in range(8):
        data = multilist.simulate(600, rate=[0.3] * 4, class_factor=[0.7, 1.3], seed=seed).data
        found = multilist.fit(data, model=model, classes=2, select="none", diagnostics=False)
        if any("no maximum" in note for note in found.notes):
            size, penalised = found.estimates["N"], penalised + 1
            assert size.lower < 600 < size.upper < np.inf
            assert size.estimate < 2 * 600  # It has not run away.
    assert penalised > 0


def test_windows_and_uniform_entry_recover_the_truth():
    structure = {"absorbing": "D", "window": {"A": (0, 0.5), "D": (0.5, 1)}, "exposure": "uniform"}
    data = multilist.simulate(1_000_000, **structure).data
    found = multilist.fit(data, select="none", **structure, **QUICK)
    assert found.estimates["N"].estimate == pytest.approx(1_000_000, rel=0.005)
    rates = np.exp(found.tables["coefficients"]["estimate"][1:])
    np.testing.assert_allclose(rates, [0.6, 0.5, 0.4, 0.5], rtol=0.02)


def test_many_sparse_lists_on_a_sparse_graph_match_the_whole_one(monkeypatch):
    data = multilist.simulate(3000, rate=[0.03] * 7, term={"A:B": 1.5, "F:G": 1.5}).data
    found = multilist.fit(data, criterion="bic", interval="profile")
    both = multilist.fit(data, select="both", criterion="bic", **QUICK)
    assert {"A:B", "F:G"} <= set(found.model["terms"]) == set(both.model["terms"])
    assert len(found.tables["residuals"]) == 127
    assert found.tables["residuals"]["expected"].sum() == pytest.approx(data["count"].sum())
    monkeypatch.setattr(chosen, "_ALWAYS_SHOWN", 0)
    short = multilist.fit(data, criterion="bic", interval="none")
    assert short.tables["residuals"]["expected"].sum() == pytest.approx(data["count"].sum())
    assert short.tables["residuals"]["residual"].isna().tolist()[-2:] == [False, True]
    assert any("goodness-of-fit test was not run" in note for note in short.notes)
    monkeypatch.setattr(procedure, "_ALWAYS_WHOLE", 7)
    whole = multilist.fit(data, criterion="bic", interval="profile", diagnostics=False)
    assert whole.estimates["N"].to_dict() == pytest.approx(found.estimates["N"].to_dict(), rel=1e-4)


def test_giving_up_on_hopeless_moves_changes_no_replicate(monkeypatch):
    data = multilist.simulate(300, term={"A:B": 0.5}).data
    quick = multilist.fit(data, replicates=200, diagnostics=False).fitted
    monkeypatch.setattr(stepwise, "_goals", lambda *_: None)
    np.testing.assert_array_equal(multilist.fit(data, replicates=200, diagnostics=False).fitted, quick)


def test_the_shapes_for_an_accelerator_give_the_same_replicates_and_lower_for_cuda(
    three, monkeypatch, lowering
):
    usual = multilist.fit(three, replicates=30, diagnostics=False).fitted
    monkeypatch.setattr(resolvent, "platform", lambda: "gpu")
    monkeypatch.setattr(batching, "batch_shape", lambda *_: (4, 64))
    with lowering(maximum_likelihood):
        found = multilist.fit(three, replicates=30, diagnostics=False).fitted
    np.testing.assert_allclose(found, usual, rtol=1e-6)


def test_a_class_that_is_all_but_certain_to_be_listed_converges_in_every_replicate(public):
    found = multilist.fit(public("hare"), classes=2, replicates=30, diagnostics=False)
    assert found.details["bootstrap"]["infinite"] == 0
