"""A model written outside the package."""

import jax
import pytest

from popest_jax import InputError, register
from popest_jax.register import events
from popest_jax.register.models import MODELS

NAME = "reimmigration/de-registered"


class Settled(register.RegisterModel):
    def parameters(self):
        return super().parameters() | {"settled": register.Coefficients(NAME)}

    def transition(self, logit, year):
        unlisted = (year["kind"] == events.UNLISTED) | (year["kind"] == events.RETURNED)
        return super().transition(logit.shifted("reimmigration", unlisted * logit["settled"]), year)


def test_it_is_simulated_fitted_and_saved_like_a_built_in(monkeypatch, popest, tmp_path):
    simulated = register.simulate(3000, model=Settled(), coefficients={NAME: -1.5}, years=8, registers=4)
    result = register.fit(
        simulated.data, simulated.spec, model=Settled(), select="none", interval="wald", out=tmp_path / "run"
    )
    assert result.estimates[NAME].lower < -1.5 < result.estimates[NAME].upper < 0
    last = result.tables["population"].iloc[-1]
    assert last["present_lower"] < simulated.truth["population"][-1]["present"] < last["present_upper"]
    register.save(result, tmp_path / "model.json")
    with pytest.raises(InputError, match="Unknown model 'settled'"):
        register.load(tmp_path / "model.json")
    assert register.load(tmp_path / "model.json", Settled()).coefficients == result.fitted.coefficients

    monkeypatch.setitem(MODELS, Settled.name, Settled)
    assert popest("register", "simulate", "--model", "settled", "--people", 10, "--out", tmp_path).status == 0
    simulated.write(tmp_path)
    done = popest(
        "register",
        "fit",
        tmp_path / "data.csv",
        "--spec",
        tmp_path / "spec.toml",
        "--select",
        "none",
        "--interval",
        "wald",
        "--json",
    )
    assert done.json["log_likelihood"] == pytest.approx(result.log_likelihood)


@pytest.mark.parametrize("model", ["cjs", "multistate"])
def test_simulated_histories_have_no_slope_at_their_truth(model, float64):
    simulated = register.simulate(4000, model=model, years=5)
    statement, _, data, names = register.build(simulated.data, simulated.spec)
    slope = jax.jit(jax.grad(statement.log_likelihood))([simulated.truth[name] for name in names], data)
    assert max(map(abs, slope)) < 2 * 4000**0.5
