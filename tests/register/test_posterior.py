"""The sampler for large data draws from the true posterior, not from its normal approximation."""

import numpy as np
import pytest
from scipy import special

from popest_jax import register
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.register.fitting import posterior, split_hmc


def log_gamma_posterior(shapes, checkpoints=None, draws=4000, precision=1.0):
    """Logs of gamma variables, whose means lie half a unit over their shape below their modes."""
    return split_hmc.sample(
        lambda x: (np.sum(shapes * x - np.exp(x)), shapes - np.exp(x)),
        np.log(shapes),
        precision * np.diag(shapes),
        lambda positions: {f"x{k}": positions[..., k] for k in range(len(shapes))},
        checkpoints or Checkpoints(),
        chains=4,
        draws=draws,
        seed=0,
    )


def test_a_skewed_posterior_has_its_true_moments_and_tails():
    shapes = np.array([4.0, 6.0, 10.0, 50.0])
    found = log_gamma_posterior(shapes)
    draws, deviation = found.positions.reshape(-1, 4), np.sqrt(special.polygamma(1, shapes))
    assert found.converged
    assert (np.abs(draws.mean(axis=0) - special.digamma(shapes)) < 0.04 * deviation).all()
    assert draws.std(axis=0) == pytest.approx(deviation, rel=0.04)
    below = (draws < np.log(special.gammaincinv(shapes, 0.025))).mean(axis=0)
    assert below == pytest.approx(0.025, abs=0.008)


def test_draws_that_fall_short_are_thinned_from_more(monkeypatch):
    verdicts = iter([None, "too few", None])
    monkeypatch.setattr("popest_jax.inference.diagnostics.shortfall", lambda *_: next(verdicts))
    whole, thinned = (log_gamma_posterior(np.full(4, 30.0), draws=draws) for draws in (240, 120))
    assert thinned.thinning == 2
    np.testing.assert_array_equal(thinned.positions, whole.positions[:, ::2])


def test_it_gives_up_far_from_its_approximation():
    assert log_gamma_posterior(np.full(40, 5.0), precision=1e-3) is None


def test_it_draws_until_converged_and_continues_from_its_checkpoints(tmp_path, monkeypatch):
    shapes, checkpoints = np.full(20, 100.0), Checkpoints(tmp_path)
    first = log_gamma_posterior(shapes, checkpoints, draws=None)
    assert first.converged and first.positions.shape[1] < 1000
    monkeypatch.setattr(split_hmc, "_chain", None)
    np.testing.assert_array_equal(
        log_gamma_posterior(shapes, checkpoints, draws=None).positions, first.positions
    )


def test_it_agrees_with_nuts_on_a_register(small, small_posterior, monkeypatch):
    by_nuts = small_posterior.summary()
    monkeypatch.setattr(posterior, "_NEARLY_NORMAL", 0)
    monkeypatch.setattr(posterior.nuts, "sample", None)
    found = register.fit(small.data, small.spec, select="none", method="nuts").summary()
    width = by_nuts["upper"] - by_nuts["lower"]
    assert ((found["estimate"] - by_nuts["estimate"]).abs() < 0.06 * width).all()
    assert ((found["upper"] - found["lower"]) / width).between(0.8, 1.25).all()
