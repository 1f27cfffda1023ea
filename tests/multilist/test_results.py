import pickle

import arviz_stats
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from popest_jax import EstimationError, multilist
from popest_jax.multilist import demo
from popest_jax.multilist.fitting.search import chosen


@pytest.fixture
def strata(three, table):
    other = table(A=30, B=45, AB=14).assign(C=0)
    return pd.concat([three.assign(region="north"), other.assign(region="NA")])


def test_the_bootstrap_follows_the_seed_and_agrees_with_the_profile(three):
    data = three.assign(count=three["count"] * 20)
    profile = multilist.fit(data, select="none").estimates["N"]
    first, again, other = (
        multilist.fit(data, select="none", replicates=1000, seed=seed).estimates["N"] for seed in (1, 1, 2)
    )
    assert first == again != other
    width = profile.upper - profile.lower
    assert (first.lower, first.upper) == pytest.approx((profile.lower, profile.upper), abs=0.08 * width)


def test_repeating_the_search_widens_the_interval(three):
    chosen = multilist.fit(three, replicates=300)
    fixed = multilist.fit(three, term=chosen.model["terms"], select="none", replicates=300)
    assert chosen.fitted.std() > 1.3 * fixed.fitted.std()


def test_the_goodness_of_fit_test_holds_its_size_on_sparse_tables_and_has_power():
    def p_value(population, seed, **terms):
        data = multilist.simulate(population, rate=[0.1] * 4, seed=seed, **terms).data
        return multilist.fit(data, select="none", interval="none", seed=seed).details["goodness_of_fit"][
            "p_value"
        ]

    values = np.array([p_value(300, seed) for seed in range(40)])
    assert 0.38 < values.mean() < 0.62
    assert np.count_nonzero(values <= 0.05) <= 5
    assert p_value(3000, 0, term={"A:B": 1.5}) == 1 / 500


def test_leaving_a_list_out_equals_the_fit_of_the_smaller_table(three):
    found = multilist.fit(three, select="none").tables["left_out"].set_index("without")["N"]
    on_a, on_b, on_both = 120 + 22 + 49, 90 + 18 + 49, 49
    assert found["C"] == pytest.approx(on_a * on_b / on_both)


def test_sensitivity_follows_the_top_order_term(three):
    found = multilist.fit(three, model="loglinear", term=["A:B", "A:C", "B:C"])
    unseen = 120 * 90 * 70 * 9 / (40 * 22 * 18)
    table = found.tables["sensitivity"]
    np.testing.assert_allclose(table["N"], 369 + unseen / table["odds_ratio"], rtol=1e-6)


@pytest.mark.parametrize("options", [{"select": "none"}, {"replicates": 100}])
def test_strata_equal_their_own_fits_and_have_a_total(strata, options):
    found = multilist.fit(
        strata, by="region", interval="bootstrap" if "replicates" in options else None, **options
    )
    parts = [found.groups[name].estimates["N"] for name in ("north", "NA")]
    alone = multilist.fit(strata[strata["region"] == "north"].drop(columns="region"), **options)
    assert parts[0].to_dict() == pytest.approx(alone.estimates["N"].to_dict())
    assert parts[1].estimate == pytest.approx(44 * 59 / 14)
    total = found.estimates["N"]
    assert total.estimate == pytest.approx(sum(part.estimate for part in parts))
    assert sum(part.lower for part in parts) < total.lower < total.estimate
    assert total.estimate < total.upper < sum(part.upper for part in parts)


def test_a_failed_stratum_leaves_the_others_and_no_total(strata, table, tmp_path, popest):
    pd.concat([strata, table(A=4, B=3, C=2).assign(region="east")]).to_csv(tmp_path / "data.csv", index=False)
    outcome = popest(
        "multilist", "fit", tmp_path / "data.csv", "--by", "region", "--select", "none", "--json"
    )
    assert outcome.status == 3
    assert "more than one list" in outcome.json["groups"]["east"]["error"]
    assert outcome.json["groups"]["north"]["estimates"]["N"]["estimate"] > 369
    assert outcome.json["estimates"] == {}
    assert "--unknown" in outcome.err
    assert "--pool" in outcome.err


@pytest.mark.parametrize("model", ["ctmc", "loglinear"])
def test_the_posterior_agrees_with_the_profile(three, model):
    data = three.assign(count=three["count"] * 10)
    profile = multilist.fit(data, model=model, term="A:B").estimates["N"]
    found = multilist.fit(data, model=model, term="A:B", method="nuts")
    size, width = found.estimates["N"], profile.upper - profile.lower
    expected = (profile.estimate, profile.lower, profile.upper)
    assert (size.estimate, size.lower, size.upper) == pytest.approx(expected, abs=0.06 * width)
    assert size.r_hat < 1.01
    assert size.ess > 400
    assert found.posterior["N"].shape == (4, 1000)
    tree = found.to_datatree()
    assert tree["observed_data"]["counts"].sum() == data["count"].sum()
    chances = arviz_stats.loo_pit(tree)["counts"]
    assert ((chances >= 0) & (chances <= 1)).all()


def test_sampled_strata_add_their_draws_and_a_model_without_an_estimate_is_not_sampled(three, table):
    data = pd.concat([three.assign(region="a"), three.assign(region="b")])
    found = multilist.fit(data, model="loglinear", term="A:B", method="nuts", by="region")
    first, second = (found.groups[name].posterior["N"].ravel() for name in "ab")
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
    assert found.estimates["N"].estimate == np.median(first + second)
    with pytest.raises(EstimationError):
        multilist.fit(table(A=40, B=30, C=20), method="nuts")


def test_every_plot_draws_and_the_result_survives_pickling(three):
    found = pickle.loads(pickle.dumps(multilist.fit(three, replicates=50)))
    assert list(found.plots) == ["overlaps", "profile", "models", "bootstrap", "sensitivity"]
    for kind in found.plots:
        figure = found.plot(kind)
        assert any(axes.has_data() for axes in figure.axes)
        pyplot.close(figure)


def test_a_long_wait_is_announced_before_any_fit(monkeypatch, capsys):
    class Started(Exception):
        pass

    def serve(requests):
        raise Started

    monkeypatch.setattr(chosen, "serve", serve)
    data = pd.DataFrame(np.random.default_rng(0).random((500, 13)) < 0.4).add_prefix("L")
    with pytest.raises(Started):
        multilist.fit(data[data.any(axis=1)], select="accelerated")
    assert "Expected time" in capsys.readouterr().err


def test_simulate_then_fit_from_the_command(popest, tmp_path):
    simulated = popest("multilist", "simulate", "--population", 5000, "--absorbing", "D", "--out", tmp_path)
    assert simulated.status == 0
    options = ["--absorbing", "D", "--replicates", 50, "--out", tmp_path / "fit"]
    outcome = popest("multilist", "fit", tmp_path / "data.csv", *options, "--json")
    assert (outcome.status, outcome.err) == (0, "")
    assert outcome.json["model"]["kind"] == "ctmc"
    assert outcome.json["estimates"]["N"]["estimate"] == pytest.approx(5000, rel=0.05)
    assert {"report.html", "residuals.csv", "models.csv"} <= {
        path.name for path in (tmp_path / "fit").iterdir()
    }
    assert popest("multilist", "fit", tmp_path / "data.csv", "--term", "A:Z").status == 2
    assert popest("multilist", "simulate", "--rate", "A=-1", "--rate", "B=1").status == 2


def test_the_demo_sets_the_chain_beside_the_truth():
    _, result, comparison = demo.run(0)
    chain, loglinear = comparison.itertuples()
    assert chain.estimate == result.estimates["N"].estimate
    assert chain.lower < chain.truth < chain.upper
    assert loglinear.estimate > chain.estimate
