"""Published values, and default fits of real series."""

import numpy as np
import pandas as pd
import pytest

from popest_jax import epidemic
from tests.epidemic.reference_posterior import weighted_r0

PLAIN = {"noise": "multinomial", "calibration": False}
PAPER = {"fix": {"gamma": 1 / 6}, "prior": {"beta": "Gamma(0.2, 0.2)", "rho": "Uniform(0, 1)"}, **PLAIN}


@pytest.fixture
def table(shared_data):
    def read(name, group=None):
        frame = pd.read_csv(shared_data / "epidemic" / f"{name}.csv")
        return frame if group is None else frame[frame.iloc[:, 0].astype(str) == str(group)]

    return read


@pytest.mark.parametrize("row", range(5))
def test_maximum_likelihood(row, table, popest, tmp_path):
    expected = table("expected_mle").iloc[row]
    table(expected["data"], None if pd.isna(expected["group"]) else expected["group"]).to_csv(
        tmp_path / "d.csv", index=False
    )
    options = [
        "--method",
        "mle",
        "--noise",
        "multinomial",
        "--no-calibration",
        "--model",
        expected["model"],
        "--json",
    ]
    options += [] if pd.isna(expected["population"]) else ["--population", int(expected["population"])]
    options += [] if pd.isna(expected["fixed"]) else ["--fix", f"gamma={expected['gamma']}"]
    found = popest("epidemic", "fit", tmp_path / "d.csv", *options).json
    assert found["log_likelihood"] == pytest.approx(expected["log_likelihood"], abs=1e-3)
    for name, value in expected[["beta", "gamma", "rho", "nu"]].dropna().items():
        assert found["estimates"][name]["estimate"] == pytest.approx(value, rel=2e-4)


def test_the_papers_r0_in_all_53_cities(table):
    result = epidemic.fit(table("covid_china_53_cities_smoothed"), by="region", **PAPER)
    published = table("published_covid").set_index("region")["R0_mean_sir"]
    found = result.summary().xs("R0", level="quantity")["mean"]
    assert len(found) == 53 and np.abs(found / published - 1).max(skipna=False) < 0.02


def test_frailty_is_preferred_in_yichang(table):
    options = PAPER | {"prior": PAPER["prior"] | {"nu": "Gamma(0.2, 0.2)"}, "min_r0": 1}
    result = epidemic.fit(
        table("covid_china_53_cities_smoothed", "Yichang"), model=["sir", "frailty"], **options
    )
    comparison = result.tables["comparison"]
    assert result.model["kind"] == "frailty" and comparison["bayes_factor"]["sir"] < 0.1
    assert result.estimates["R0"].mean == pytest.approx(3.8015, rel=0.03)
    assert result.estimates["nu"].mean == pytest.approx(1.3706, rel=0.1)
    assert np.isfinite(comparison["elpd_loo"]).all()


@pytest.mark.parametrize(
    ("wave", "beta", "gamma", "r0"), [(2, 0.217, 0.178, 1.214), (3, 0.235, 0.214, 1.098)]
)
def test_ebola_from_onsets_and_removals(wave, beta, gamma, r0, table):
    found = epidemic.fit(table("ebola_drc_2018_linelist", wave), **PLAIN).summary()["estimate"]
    assert found["R0"] == pytest.approx(r0, rel=0.01)
    assert list(found[["beta", "gamma"]]) == pytest.approx([beta, gamma], rel=0.05)


def assert_converged(result):
    summary = result.summary()
    assert result.converged and summary["r_hat"].max() <= 1.01 and summary["ess"].min() >= 400


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("plague_eyam_1666", "flu_baltimore_1918", "sars_hong_kong_2003")),
        *((name, {}) for name in ("smallpox_abakaliki_1967", "measles_hagelloch_1861_linelist")),
        ("mers_korea_2015_linelist", {}),
        ("ebola_drc_2018", {"by": "wave"}),
        ("zika_girardot_2015", {"gaps": "unreported"}),
    ],
)
def test_default_fits_converge_with_no_question(name, options, table):
    assert_converged(epidemic.fit(table(name), **options))


def holds(bands, counts):
    return ((bands["lower"].to_numpy() <= counts) & (counts <= bands["upper"].to_numpy())).mean()


def total_covers(result, total):
    return result.details["forecast_total"]["lower"] <= total <= result.details["forecast_total"]["upper"]


def test_a_lockdown_is_not_herd_immunity(table):
    europe = table("covid_europe_2020")
    result = epidemic.fit(
        europe, by="country", population="pop", as_of="2020-04-15", fix="infectious_period=5"
    )
    assert result.groups["Germany"].estimates["R_now"].upper < 1
    # Without the factor for superspreading, erratic counts would show that nearly all cases were reported.
    assert all(result.groups[name].estimates["reporting"].lower < 0.5 for name in ("Germany", "Italy"))
    for country, total in europe.groupby("country")["cases"].sum().items():
        outlook = result.groups[country].details["outlook"]
        assert outlook["attack_rate"]["lower"] < 0.03 and outlook["final_size"]["upper"] > total
    assert result.tables["groups"]["growth_rate"].is_monotonic_decreasing and "R0" not in repr(result)


def test_italys_epidemic_does_not_end_on_day_59(table):
    italy = table("covid_italy")
    result = epidemic.fit(italy[:50])
    assert holds(result.tables["forecast"], italy["confirm"][50:64]) >= 13 / 14
    assert result.details["outlook"]["final_size"]["upper"] > italy["confirm"].sum()


def test_germanys_next_wave_is_seen(table):
    result = epidemic.fit(table("hub_cases", "DE"), as_of="2021-07-10", forecast=2)
    assert (
        holds(result.tables["forecast"], np.array([8089, 10_616])) == 1
        and result.estimates["R_now"].upper > 1
    )


def test_late_reports_are_not_a_decline(table):
    result = epidemic.fit(table("ebola_sierra_leone_2014"), as_of="2014-09-22")
    assert total_covers(result, 902) and result.estimates["R_now"].upper > 1


def test_a_wave_with_weekend_gaps_rises_and_falls(table):
    result = epidemic.fit(table("h1n1_wsu_2009"))
    assert result.estimates["R0"].estimate > 1 and 6 < result.details["outlook"]["peak_time"]["estimate"] < 22
    assert min(result.estimates[f"weekday_{day}"].estimate for day in range(1, 8)) < 0.3


def test_the_boarding_school_empties(table):
    for options in ({}, {"prevalence": True}):
        result = epidemic.fit(table("flu_boarding_school_1978"), cases_column="in_bed", forecast=1, **options)
        assert result.tables["forecast"]["upper"][0] < 20


def test_baltimores_two_peaks_get_the_weights_that_brute_force_gives(table):
    data, edges = table("flu_baltimore_1918"), [1, 1.5, 2.5, 4, 8, 50]
    box = (-3.0, -2.05, -0.3), (3.8, -1.55, 1.35)
    r0, weights, outermost = weighted_r0(data["cases"].to_numpy(float), *box, peak_day=40)
    expected = np.histogram(r0, edges, weights=weights)[0]
    assert outermost < 1e-3 and expected[2] < 0.2 * min(expected[1], expected[3])
    result = epidemic.fit(data, calibration=False, transmission="constant")
    assert any("Separate values of R0" in note for note in result.notes)
    draws = result.posterior["R0"]
    # Three times the two Monte Carlo errors together.
    assert np.histogram(draws, edges)[0] / draws.size == pytest.approx(expected, abs=0.04)


def test_raw_reports_with_corrections_converge(table):
    reports = table("covid_china_53_cities")
    corrected = reports[reports.groupby("region")["cases"].transform("min") < 0]
    result = epidemic.fit(corrected, by="region")
    assert_converged(result)
    for region, total in corrected.groupby("region")["cases"].sum().items():
        assert result.groups[region].details["cases"] == total
        assert any("correction" in note for note in result.groups[region].notes)


def test_a_fast_epidemic_and_then_zeros_converges():
    cases = [*epidemic.simulate(beta=3, gamma=1, intervals=12).data["cases"], *[0] * 300]
    result = epidemic.fit(pd.DataFrame({"day": range(312), "cases": cases}))
    assert_converged(result)
    assert np.isfinite(result.log_likelihood)
    assert 1.5 < result.estimates["R0"].lower < 3 < result.estimates["R0"].upper
