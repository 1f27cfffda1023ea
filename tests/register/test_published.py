"""Public data sets, against an independent NumPy likelihood."""

import numpy as np
import pytest

from popest_jax import register


@pytest.fixture
def fitted(shared_data, popest, tmp_path):
    def run(name, **keys):
        (tmp_path / "spec.toml").write_text(register.Spec(**keys).to_toml())
        data = shared_data / "register" / f"{name}.csv"
        done = popest(
            "register",
            "fit",
            data,
            "--spec",
            tmp_path / "spec.toml",
            "--select",
            "none",
            "--interval",
            "wald",
            "--json",
        )
        assert done.status == 0, done.err
        return done.json

    return run


def test_simulated_small(fitted):
    result = fitted(
        "simulated_small",
        registers=["job", "studies", "family_income"],
        false_positives=["family_income"],
        pairs=["job:studies"],
        classes=2,
        class_registers=["job"],
        events={"death": "died", "emigration": "emigrated", "reimmigration": "returned"},
        formulas=dict.fromkeys(
            ("survival", "emigration", "reimmigration", "deregistration", "false_positives"), "~ female"
        ),
    )
    assert -2 * result["log_likelihood"] == pytest.approx(28817.2832, abs=1e-4)
    assert result["n_parameters"] == 16
    assert result["population"][9]["present"]["estimate"] == pytest.approx(1211.4, abs=0.05)


def test_german_panel(fitted):
    keys = {"registers": ["doctor", "hospital", "working"], "pairs": "all", "class_registers": ["working"]}
    result = fitted("german_health", first_year="arrivals", classes=2, **keys)
    assert -2 * result["log_likelihood"] == pytest.approx(52561.607, abs=1e-3)
    years = result["tables"]["population"][1:]
    np.testing.assert_allclose(
        [year["present"] for year in years], [3812.5, 3769.0, 3677.2, 4390.7], atol=0.06
    )
    assert [year["registered"] for year in years] == [4839, 5362, 5676, 6127]
    assert [year["signs_of_life"] for year in years] == [3528, 3490, 3340, 4140]
