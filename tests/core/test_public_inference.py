"""The public inference functions, on a linear regression whose answers are known in closed form."""

import jax.numpy as jnp
import numpy as np
import pytest

from popest_jax import InputError, inference

START = {"coefficients": np.zeros(2)}


def unit_normal(params, data):
    design, y = data
    return -((y - design @ params["coefficients"]) ** 2) / 2


@pytest.fixture(scope="module")
def regression():
    """The noise grows with x, so the model's own standard errors are too small."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=20_000)
    design, y = np.column_stack([np.ones_like(x), x]), 1 + 2 * x + 2 * x * rng.normal(size=len(x))
    covariance = np.linalg.inv(design.T @ design)
    best = covariance @ design.T @ y
    scores = design * (y - design @ best)[:, None]
    return (design, y), best, np.sqrt(np.diag(covariance)), np.linalg.norm(scores @ covariance, axis=0)


def test_maximum_likelihood(regression):
    data, best, errors, _ = regression
    fit = inference.maximum_likelihood(unit_normal, START, data)
    assert fit.fitted["coefficients"] == pytest.approx(best)
    assert fit.summary()["standard_error"].tolist() == pytest.approx(errors)
    assert list(fit.estimates) == ["coefficients[0]", "coefficients[1]"]


def test_a_ridge_has_no_interval_whatever_the_units():
    def ridge(params, data):
        return -((params["a"] + params["b"] - 1) ** 2) - ((params["wide"] - 5) / 1000) ** 2 / 2

    fit = inference.maximum_likelihood(ridge, {"a": 0.0, "b": 0.0, "wide": 0.0})
    assert (fit.estimates["a"].lower, fit.n_parameters) == (None, 2)
    assert fit.estimates["wide"].standard_error == pytest.approx(1000)


def test_the_posterior(regression):
    data, best, errors, _ = regression
    fit = inference.sample_posterior(unit_normal, START, data)
    draws = np.array([fit.posterior[name].ravel() for name in fit.estimates])
    assert (draws.mean(1) - best) / errors == pytest.approx([0, 0], abs=0.1)
    assert draws.std(1) == pytest.approx(errors, rel=0.06)


def test_little_bootstraps_give_the_sandwich_errors(regression):
    data, _, _, sandwich = regression
    table = inference.bag_of_little_bootstraps(unit_normal, START, data).summary()
    assert (table["upper"] - table["lower"]).tolist() == pytest.approx(3.92 * sandwich, rel=0.1)


def test_refusals(regression):
    with pytest.raises(InputError, match="not finite"):
        inference.maximum_likelihood(lambda params, data: jnp.log(params["rate"]), {"rate": -1.0})
    with pytest.raises(InputError, match="one term for each unit"):
        inference.bag_of_little_bootstraps(lambda *given: unit_normal(*given).sum(), START, regression[0])
