"""A model written outside the package, as an argument and as a built-in."""

import math

import jax
import jax.numpy as jnp
import pytest

from popest_jax import InputError, epidemic
from popest_jax.epidemic.models import MODELS
from popest_jax.epidemic.options import checked_options
from tests.epidemic.filters import DEFAULTS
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


class Seasons(epidemic.Dynamics):
    """Transmission is `beta` at first, and a further multiple of it in each later period of 12 days."""

    parameters = {"contacts": epidemic.Parameter("LogNormal(0, 1)", typical=1.0, shape=(2,))}  # noqa: RUF012

    def factor(self, p):
        begun = (0.5 + 0.5 * jnp.tanh(p["time"] - start) for start in (12, 24))
        return math.prod(value**share for value, share in zip(p["contacts"], begun, strict=True))

    def flows(self, y, p):
        return {"s->i": self.factor(p) * p["beta"] * y["s"] * y["i"], "i->": p["gamma"] * y["i"]}

    def reproduction(self, y, p):
        return self.factor(p) * p["beta"] * y["s"] / p["gamma"]


def test_a_vector_parameter_is_estimated_fixed_and_differentiated_by_element(float64):
    truth = {"contacts": [0.5, 1.8]}
    outbreak = epidemic.simulate(Seasons(), population=10**5, initial=500, parameters=truth, process="dsa")
    assert outbreak.truth["contacts_2"] == 1.8
    options = {"model": Seasons(), "transmission": "constant", "population": 10**5, "reporting": 1}
    found = epidemic.fit(outbreak.data, fix="gamma=0.2", **options).estimates
    for name in ("contacts_1", "contacts_2"):
        assert found[name].lower < outbreak.truth[name] < found[name].upper < 1.3 * found[name].lower
    checked = checked_options(DEFAULTS | {"model": Seasons(), "fix": "contacts=0.5,2"})
    assert checked.fixed == {"contacts_1": 0.5, "contacts_2": 2}
    with pytest.raises(InputError, match="2 elements"):
        epidemic.fit(outbreak.data, fix={"contacts": [1, 2, 3]}, **options)
    data = epidemic.Observations.from_counts(range(61), outbreak.data["cases"], population=10**5)
    p = {"beta": 0.4, "gamma": 0.2, "rho": 0.005, "contacts": jnp.array([0.6, 1.8])}
    assert jax.grad(epidemic.Model(Seasons()).log_likelihood)(p, data)["contacts"][0] < -1000
