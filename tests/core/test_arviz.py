"""Our draws in ArviZ's hands, and our diagnostics beside its own."""

import arviz_plots
import arviz_stats
import numpy as np
import pytest
from matplotlib import pyplot
from scipy import signal

from popest_jax import Result, inference
from popest_jax.inference import diagnostics


@pytest.mark.parametrize("stickiness", [-0.3, 0.0, 0.5, 0.95])
@pytest.mark.parametrize("shift", [0.0, 0.5])
def test_r_hat_and_ess_are_those_of_arviz(stickiness, shift):
    noise = np.random.default_rng(0).normal(size=(4, 1000))
    draws = np.exp(signal.lfilter([1], [1, -stickiness], noise) + np.array([[0], [0], [0], [shift]]))
    found = diagnostics.mixing(draws)
    assert found.r_hat == pytest.approx(arviz_stats.rhat(draws), abs=1e-9)
    assert found.ess == pytest.approx(arviz_stats.ess(draws), rel=0.01)


def test_the_energy_is_that_of_a_hamiltonian():
    fit = inference.sample_posterior(lambda params, _: -(params["x"] ** 2) / 2, {"x": np.zeros(3)})
    tree = fit.to_datatree()
    kinetic = (tree["sample_stats"]["energy"] + tree["sample_stats"]["lp"]).to_numpy()
    assert kinetic.min() > 0 and kinetic.mean() == pytest.approx(1.5, rel=0.05)
    arviz_plots.plot_energy(tree, backend="matplotlib")
    pyplot.close("all")


def test_thinned_groups_keep_their_draw_numbers():
    rate = np.arange(20.0).reshape(2, 10)
    posterior = {"rate": rate, "log_likelihood/cases": rate[:, ::5, None], "observed_data/cases": np.ones(1)}
    tree = Result(
        family="test", headline="", model={}, estimates={}, level=0.95, posterior=posterior,
        thinning={"log_likelihood": 5},
    ).to_datatree()  # fmt: skip
    thinned = tree["log_likelihood"]["cases"]
    assert (tree["posterior"]["rate"].sel(draw=thinned["draw"]) == thinned).all()
    assert tree["observed_data"]["cases"].dims == ("cases_dim_0",)
