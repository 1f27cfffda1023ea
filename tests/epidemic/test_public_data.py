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
    ("name", "group"),
    [
        ("plague_eyam_1666", None),
        ("flu_baltimore_1918", None),
        ("h1n1_wsu_2009", None),
        ("sars_hong_kong_2003", None),
        ("smallpox_abakaliki_1967", None),
        ("measles_hagelloch_1861_linelist", None),
        ("ebola_drc_2018", 3),
        ("ebola_kikwit_1995", None),
    ],
)
def test_default_fits_converge(name, group, table):
    result = epidemic.fit(table(name, group))
    assert_converged(result)
    if name.startswith("flu"):
        assert any("Separate values of R0" in note for note in result.notes)
    if name.startswith("ebola"):
        assert {"R0", "gamma"} <= set(result.details["decided_by_prior"])


def test_baltimores_two_peaks_get_the_weights_that_brute_force_gives(table):
    data, edges = table("flu_baltimore_1918"), [1, 1.5, 2.5, 4, 8, 50]
    box = (-3.0, -2.05, -0.3), (3.8, -1.55, 1.35)
    r0, weights, outermost = weighted_r0(data["cases"].to_numpy(float), *box, peak_day=40)
    expected = np.histogram(r0, edges, weights=weights)[0]
    assert outermost < 1e-3 and expected[2] < 0.2 * min(expected[1], expected[3])
    draws = epidemic.fit(data, calibration=False).posterior["R0"]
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
