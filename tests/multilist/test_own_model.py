"""A model written outside the package, and the plain path beside the fast solvers."""

import equinox as eqx
import numpy as np
import pytest

from popest_jax import InputError, multilist
from popest_jax.multilist.models import MODELS, LogLinearModel, MarkovChain


class Referral(multilist.RateModel):
    """Anyone who is on some list joins the last one faster."""

    name = "referral"
    parameters = (multilist.Parameter("referral", mean=0.0, scale=1.0),)

    def log_rates(self, on, effects):
        is_known, is_last = on.any(axis=1, keepdims=True), np.arange(on.shape[1]) == on.shape[1] - 1
        return effects.lists + effects.terms_on_rates(on) + effects.own["referral"] * (is_known & is_last)


@pytest.mark.parametrize(
    ("built_in", "options"),
    [
        (
            MarkovChain,
            {"term": ["A:B", "C->A", "A:C:D"], "absorbing": "D", "exposure": "exponential", "classes": 2},
        ),
        (MarkovChain, {"term": "A:C", "ordered": "A,B", "exposure": "uniform", "window": "C=0,0.4"}),
        (LogLinearModel, {"term": ["A:C", "B:C:D"], "ordered": "A,B", "heterogeneity": "chao"}),
        (LogLinearModel, {"absorbing": "D", "classes": 2}),
    ],
)
def test_each_statement_gives_the_numbers_of_its_fast_solver(float64, built_in, options):
    plain = multilist.Likelihood(type("Copy", (built_in,), {})(), list("ABCD"), **options)
    fast = multilist.Likelihood(built_in(), list("ABCD"), **options)
    assert type(plain.kernel) is not type(fast.kernel)
    params = np.random.default_rng(0).normal(-0.3, 0.7, len(fast.parameter_names))
    found = eqx.filter_jit(plain.expected_counts)(params)[fast.patterns]
    np.testing.assert_allclose(found, eqx.filter_jit(fast.expected_counts)(params), rtol=1e-8, atol=1e-14)


def test_a_model_of_ones_own_is_fitted_and_works_by_name_once_listed(monkeypatch, popest, tmp_path):
    data = multilist.simulate(20_000, rate=[0.5] * 3, model=Referral(), parameter={"referral": 1.0}).data
    found = multilist.fit(data, model=Referral(), out=tmp_path / "fit")
    size, effect = found.estimates["N"], found.tables["coefficients"].set_index("parameter").loc["referral"]
    assert size.lower < 20_000 < size.upper
    assert effect["lower"] < 1 < effect["upper"]
    assert "referral" in (tmp_path / "fit" / "report.html").read_text()
    with pytest.raises(InputError, match=r"Referral\(\)"):
        multilist.fit(data, model=Referral)

    monkeypatch.setitem(MODELS, "referral", Referral)
    options = ["--rate=A=0.5", "--rate=B=0.5", "--rate=C=0.5", "--population=20000", "--parameter=referral=1"]
    assert popest("multilist", "simulate", "--model", "referral", *options, "--out", tmp_path).status == 0
    by_name = popest("multilist", "fit", tmp_path / "data.csv", "--model", "referral", "--json").json
    assert by_name["estimates"]["N"]["estimate"] == pytest.approx(size.estimate)
