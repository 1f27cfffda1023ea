"""A model written outside the package, as an argument and as a built-in."""

import pytest

from popest_jax import epidemic
from popest_jax.epidemic.models import MODELS
from tests.epidemic.isolation import Isolation

KNOWN = {"gamma": 0.2, "time_to_isolation": 10}


def test_listed_once_it_works_by_name(monkeypatch, popest, tmp_path):
    monkeypatch.setitem(MODELS, "isolation", Isolation())
    made = popest(
        "epidemic",
        "simulate",
        "--model=isolation",
        "--beta=0.53",
        "--initial=100",
        "--out",
        tmp_path,
        "--json",
    )
    assert made.status == 0
    known = [f"--fix={name}={value}" for name, value in KNOWN.items()]
    found = popest(
        "epidemic", "fit", tmp_path / "data.csv", "--model=isolation", "--method=mle", *known, "--json"
    ).json
    r0 = found["estimates"]["R0"]
    assert r0["lower"] < 0.53 * 1.15 / 0.3 < r0["upper"] < 1.15 * r0["lower"]


def test_its_transmission_drifts_and_its_growth_rate_is_its_own():
    options = {"beta": 0.6, "change": {20: 0.33}, "intervals": 60, "process": "dsa", "cv": 0.05}
    data = epidemic.simulate(Isolation(), population=10**9, initial=500, **options).data
    result = epidemic.fit(data, model=Isolation(), fix=KNOWN)
    assert result.estimates["R_now"].estimate == pytest.approx(0.6 * 0.33 * 1.15 / 0.3, rel=0.1)
    # The larger root of (r + 0.3 - beta)(r + 0.2) = 0.03 beta, for beta = 0.198.
    assert result.estimates["growth_rate"].estimate == pytest.approx(-0.0597, abs=0.02)
    assert {"forecast", "fit", "reproduction", "posterior"} <= set(result.plots)
