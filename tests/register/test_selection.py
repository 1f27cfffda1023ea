"""The default choice of model, shrunk effects and known presence, on data that break the plain model."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from popest_jax import InputError, register
from popest_jax.formulas.parsing import parse_factor
from popest_jax.register.data.read_panel import read_panel
from popest_jax.register.fitting.selection import doubt, terms
from popest_jax.register.fitting.selection.breakdowns import breakdown_terms
from popest_jax.register.fitting.selection.search import Choice
from popest_jax.register.models import model_and_spec
from popest_jax.tables import read_table

SMALL = {"years": 6, "registers": 3, "classes": 1, "covariates": False, "false_positives": False}


def truth_of(years):
    return pd.DataFrame(years).set_index("time")["overcoverage"]


def panel_of(data, spec, *breakdowns):
    model, spec = model_and_spec(spec)
    factors = [*spec.factors(), *map(parse_factor, breakdowns)]
    return read_panel(read_table(data), spec, factors, False).people, model


@pytest.fixture(scope="module")
def lasting():
    return register.simulate(6000, lasting=0.65, **SMALL)


@pytest.fixture(scope="module")
def chosen(lasting, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chosen")
    return register.fit(lasting.data, lasting.spec, out=folder), folder


def test_lasting_activity_is_found_and_the_interval_holds(lasting, chosen):
    result, truth = chosen[0], truth_of(lasting.truth["population"])
    years = result.tables["population"].set_index("time")
    assert "lag(" in result.fitted.spec.formulas["registers"]
    assert "lags" in result.headline
    assert result.estimates["returning/job"].lower > 0
    assert "No model tried fits" not in result.headline
    assert truth.between(years["overcoverage_lower"], years["overcoverage_upper"]).all()
    last = years.iloc[-1]
    for part in ("sampling", "model"):
        assert last["overcoverage_lower"] < last[f"overcoverage_{part}_lower"] < last["overcoverage"]
    tried = (
        result.tables["overcoverage_by_model_tried"].query("time == 2008").set_index("model")["overcoverage"]
    )
    assert tried.iloc[0] == last["overcoverage"]
    assert tried["as written"] > truth[2008] + 0.02
    assert len(result.plot("models").axes[0].lines) > len(tried)


def test_the_written_spec_gives_the_same_fit_and_a_rerun_chooses_nothing_anew(lasting, chosen, monkeypatch):
    result, folder = chosen
    again = register.fit(lasting.data, folder / "chosen_spec.toml", select="none", interval="wald")
    pd.testing.assert_frame_equal(again.summary(), result.summary())
    monkeypatch.delattr("popest_jax.register.fitting.selection.search._search")
    assert register.fit(lasting.data, lasting.spec, out=folder).headline == result.headline


def test_a_saved_choice_keeps_its_doubt_and_needs_no_lags_in_a_profile(lasting, chosen, tmp_path):
    register.save(chosen[0], tmp_path / "model.json")
    applied = register.apply(lasting.data, tmp_path / "model.json")
    pd.testing.assert_frame_equal(applied.tables["population"], chosen[0].tables["population"])
    never, again = (
        register.predict(tmp_path / "model.json", profile).set_index("probability")["estimate"][
            "registers/job"
        ]
        for profile in ({}, "lag(job)=1")
    )
    assert again - never == pytest.approx(0.65, abs=0.05)


def test_a_share_never_linked_lowers_overcoverage_by_about_that_share(chosen):
    table = chosen[0].tables["never_linked"].query("time == 2008").set_index("share")["overcoverage"]
    assert table[0] == chosen[0].tables["population"]["overcoverage"].iloc[-1]
    assert table.is_monotonic_decreasing
    assert 0 < table[0] - table[0.01] < 0.01


def test_what_the_spec_states_is_not_offered(lasting):
    formulas = {"emigration": "~ year", "reimmigration": "~ 1", "registers": "~ female + lag(job)"}
    panel, model = panel_of(
        lasting.data, dataclasses.replace(lasting.spec, classes=2, pairs=[], formulas=formulas)
    )
    offered = terms.open_terms(panel, model)
    assert not {"lags", "years in emigration", "years in reimmigration", "years abroad"} & set(offered)
    widest = terms.widest_spec(panel, offered)
    assert (widest.classes, widest.pairs, widest.formulas["reimmigration"]) == (2, "none", "~ 1")
    assert widest.formulas["emigration"].startswith("~ year + bands(years_since_entry")


def doubt_about(misfit, freedom=10, people=1000, formula="~ 1", surveyed=0):
    """A tenth are absent and 5% in doubt. A rival that fits far worse would move the count by 5%."""
    models = pd.DataFrame(
        {"log_likelihood": [0, -people / 10], "n_parameters": [9, 8], "rival": [False, True]}
    )
    spec = register.Spec(registers=["job"], formulas={"registers": formula})
    choice = Choice(
        [spec], models, np.array([0, 0.05])[:, None, None] * np.ones((1, 4)), people, misfit, freedom
    )
    index = pd.MultiIndex.from_tuples([(0, 0, "", 0)], names=["breakdown", "rank", "level", "time"])
    shares = {"registered": 1, "present": 0.9, **{f"{name}_variance": 0.05 for name in doubt.HIDDEN}}
    goodness = pd.DataFrame({"expected": [], "kind": [], "residual": []})
    return doubt.doubt_of(choice, people * pd.DataFrame(shares, index), goodness, people, surveyed)


@pytest.mark.parametrize(("misfit", "fits"), [(10, True), (900, False)])
def test_a_worse_rival_counts_only_where_no_model_fits(misfit, fits):
    found = doubt_about(misfit)
    assert found.fits == fits
    assert found.ratios[0, 0] == pytest.approx(0.1 if fits else 0.67, abs=0.01)


def test_long_spells_add_doubt_until_many_regular_people_or_a_survey_rule_them_out():
    few, many, surveyed = (
        doubt_about(10, formula="~ lag(job)", **given).ratios[0, 0]
        for given in ({"people": 200}, {"people": 10**6}, {"people": 200, "surveyed": 10**4})
    )
    assert few**2 - doubt_about(10, people=200).ratios[0, 0] ** 2 == pytest.approx((0.12 * 0.09 / 0.05) ** 2)
    assert many == pytest.approx(0.1, abs=0.001)
    assert surveyed == pytest.approx(doubt_about(10, people=200).ratios[0, 0], abs=0.001)


def test_towns_are_shrunk_and_their_intervals_hold(tmp_path):
    simulated = register.simulate(12_000, towns=80, **SMALL)
    panel, model = panel_of(simulated.data, simulated.spec, "town", "female")
    fixed, shrunk = breakdown_terms(panel, model, [parse_factor("town"), parse_factor("female")])
    assert ("emigration", "C(female)") in fixed
    assert shrunk == [(name, "(1 | town)") for name in ("emigration", "deregistration", "reimmigration")]
    spec = terms.with_terms(dataclasses.replace(simulated.spec, pairs="all"), shrunk)
    result = register.fit(simulated.data, spec, select="none", interval="wald", breakdown="town")
    assert result.estimates["emigration/sd(1 | town)"].estimate == pytest.approx(0.5, abs=0.15)
    last = result.tables["population_breakdown"].query("time == 2008").set_index("level")
    truth = pd.Series({town: truth_of(years)[2008] for town, years in simulated.truth["towns"].items()})
    assert truth.between(last["overcoverage_lower"], last["overcoverage_upper"]).mean() > 0.85
    assert len(result.plot("breakdown_1").axes[0].lines[0].get_xdata()) == 80

    register.save(result, tmp_path / "model.json")
    effects = result.tables["shrunk_effects"].query("formula == 'emigration'").set_index("level")["estimate"]
    table = register.predict(tmp_path / "model.json", [{}, {"town": "0101"}]).query(
        "probability == 'emigration'"
    )
    assert np.diff(np.log(table["estimate"] / (1 - table["estimate"]))) == pytest.approx(effects["0101"])


def test_a_census_settles_its_year():
    simulated = register.simulate(3000, lasting=0.65, survey=1.0, **SMALL)
    data = simulated.data.copy()
    # An absent person on a register, as a late payment would put them.
    data.loc[data.index[data["surveyed"].eq(0).fillna(False)][0], "job"] = 1
    result = register.fit(data, simulated.spec, select="none", interval="wald")
    last = result.tables["population"].iloc[-1]
    assert list(last[["present", "present_lower", "present_upper"]]) == pytest.approx(
        [simulated.truth["population"][-1]["present"]] * 3
    )
    assert any("while known to be absent: 1 " in note for note in result.notes)


@pytest.mark.parametrize("formula", ["~ female:(1 | town)", "~ (1 | )", "~ (female | town)", "~ lag(1)"])
def test_bad_terms_get_a_message(formula):
    with pytest.raises(InputError):
        register.Spec(registers=["job"], formulas={"emigration": formula})
