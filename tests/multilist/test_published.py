"""Agreement with Rcapture, SparseMSE, MultipleSystemsEstimation and a dense chain, on public data."""

import pandas as pd
import pytest

from popest_jax import multilist


def rows(path):
    return list(pd.read_csv(path).fillna({"terms": "", "absorbing": "", "heterogeneity": ""}).itertuples())


def test_the_command_reproduces_the_dense_chain(public, popest):
    expected = rows(public("expected_ctmc"))
    assert len(expected) == 8
    for row in expected:
        options = [f"--term={term}" for term in row.terms.split()]
        options += [f"--absorbing={name}" for name in row.absorbing.split()]
        options += ["--exposure", row.exposure, "--select", "none", "--no-diagnostics", "--json"]
        found = popest("multilist", "fit", public(row.data), *options).json
        assert found["estimates"]["N"]["estimate"] == pytest.approx(row.N, abs=0.01), row
        assert found["log_likelihood"] == pytest.approx(row.log_likelihood, abs=1e-5), row


@pytest.mark.parametrize("heterogeneity", ["", "darroch", "chao"])
def test_the_command_reproduces_rcapture(public, popest, heterogeneity):
    expected = [row for row in rows(public("expected_loglinear")) if row.heterogeneity == heterogeneity]
    assert len(expected) >= 10
    for row in expected:
        options = [f"--term={term}" for term in row.terms.split()]
        options += ["--heterogeneity", heterogeneity] if heterogeneity else []
        options += ["--model", "loglinear", "--select", "none", "--no-diagnostics", "--json"]
        found = popest("multilist", "fit", public(row.data), *options).json
        size = found["estimates"]["N"]
        assert size["estimate"] == pytest.approx(row.N, rel=1e-5), row
        assert (size["lower"], size["upper"]) == pytest.approx((row.lower, row.upper), rel=0.002), row
        assert found["deviance"] == pytest.approx(row.deviance, abs=1e-4), row
        assert pd.isna(row.aic) or found["aic"] == pytest.approx(row.aic, abs=1e-4), row


def test_the_threshold_search_reproduces_sparsemse(public):
    expected = rows(public("expected_threshold"))
    assert len(expected) == 10
    for row in expected:
        found = multilist.fit(public(row.data), model="loglinear", select="threshold", interval="none")
        assert set(found.model["terms"]) == set(row.terms.split()), row
        assert found.estimates["N"].estimate == pytest.approx(row.N, abs=0.002), row


@pytest.mark.parametrize(("criterion", "size"), [("aic", 5551.77), ("bic", 25311.29)])
def test_the_best_of_all_models_of_five_lists(public, criterion, size):
    options = {"select": "all", "max_order": 4, "interval": "none", "diagnostics": False}
    found = multilist.fit(public("uk5"), model="loglinear", criterion=criterion, **options)
    models = found.tables["models"]
    assert found.estimates["N"].estimate == pytest.approx(size, abs=0.01)
    assert len(models) == models["terms"].nunique() == 6893
    assert found.estimates["N_averaged"].estimate == pytest.approx((models["weight"] * models["N"]).sum())
    assert models["N"].min() > 2745  # No model that rules out the unseen takes part.


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_korea_with_all_pairs_has_no_estimate(public, popest, model):
    run = popest(
        "multilist", "fit", public("korea"), "--model", model, "--term=b:c", "--term=b:d", "--term=c:d"
    )
    assert (run.status, run.out) == (3, "")
    assert "no finite, unique estimate" in run.err


def test_eighteen_occasions_with_an_empty_one(public):
    found = multilist.fit(public("cottontail"), model="loglinear", select="none", diagnostics=False)
    assert found.estimates["N"].estimate == pytest.approx(96.0, abs=0.5)
    assert len(found.model["lists"]) == 17
    assert any("Nobody is on" in note for note in found.notes)


def test_the_note_on_close_models_covers_those_that_the_search_never_met(public):
    women = pd.read_csv(public("brighton_pwid")).query("sex == 'female' and age == '30_44'")
    found = multilist.fit(women, select="accelerated", interval="none", diagnostics=False)
    assert any("from 199.4 to 696.9 over all" in note for note in found.notes)
