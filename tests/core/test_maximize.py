import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from popest_jax.inference.directions import FISHER_SCORING, LBFGS, NEWTON
from popest_jax.inference.maximize import Settings, maximize, maximize_on_host, with_gradient, with_hessian
from popest_jax.inference.wald import uncertainty, wald_estimate

pytestmark = pytest.mark.usefixtures("float64")

RNG = np.random.default_rng(1)
DESIGN = np.column_stack([np.ones(60), RNG.normal(size=(60, 3))])
COUNTS = RNG.poisson(np.exp(DESIGN @ [2.0, 0.5, -0.3, 0.0]), size=(5, 60)).astype(float)
METHODS = [(FISHER_SCORING, with_hessian), (NEWTON, with_hessian), (LBFGS, with_gradient)]


def poisson(counts, weight=1.0):
    return lambda params: weight * jnp.sum(counts * (DESIGN @ params) - jnp.exp(DESIGN @ params))


def reference(counts, bounds=None):
    def loss(params):
        mean = np.exp(DESIGN @ params)
        return np.sum(mean - counts * np.log(mean)), DESIGN.T @ (mean - counts)

    options = {"ftol": 1e-16, "gtol": 1e-10}
    return optimize.minimize(loss, np.zeros(4), jac=True, method="L-BFGS-B", bounds=bounds, options=options).x


@pytest.mark.parametrize(("direction", "wrap"), METHODS)
@pytest.mark.parametrize("weight", [1.0, 1e7])
def test_batched_fits_match_scipy(direction, wrap, weight):
    def fit(counts):
        return maximize(wrap(poisson(counts, weight)), jnp.zeros(4), Settings(direction))

    found = jax.jit(jax.vmap(fit))(COUNTS)
    assert found.converged.all()
    np.testing.assert_allclose(found.params, [reference(counts) for counts in COUNTS], atol=1e-5)


@pytest.mark.parametrize(("direction", "wrap"), METHODS[1:])
def test_curved_valley(direction, wrap):
    def valley(point):
        return -((1 - point[0]) ** 2) - 100 * (point[1] - point[0] ** 2) ** 2

    found = maximize(wrap(valley), jnp.array([-1.2, 1.0]), Settings(direction))
    assert found.converged
    np.testing.assert_allclose(found.params, 1.0, atol=1e-4)


def test_host_loop_with_a_preconditioner():
    objective = jax.jit(with_gradient(poisson(COUNTS[0])))
    information = DESIGN.T * COUNTS[0] @ DESIGN

    def on_host(params):
        return jax.device_get(objective(params))._replace(information=information)

    found = maximize_on_host(on_host, np.zeros(4), Settings(LBFGS))
    assert found.converged and found.evaluations < 25
    np.testing.assert_allclose(found.params, reference(COUNTS[0]), atol=1e-5)


def test_held_and_bounded_parameters():
    settings = Settings(
        free=jnp.array([True, True, True, False]), lower=jnp.array([-jnp.inf, 0, 0, -jnp.inf])
    )
    found = maximize(with_hessian(poisson(COUNTS[0])), jnp.array([0, 0, 0.5, 0.1]), settings)
    expected = reference(COUNTS[0], [(None, None), (0, None), (0, None), (0.1, 0.1)])
    assert found.converged and found.params[2] == 0
    np.testing.assert_allclose(found.params, expected, atol=1e-5)


@pytest.mark.parametrize(("direction", "wrap"), METHODS)
@pytest.mark.parametrize("function", [lambda x: jnp.sum(x) * jnp.nan, jnp.sum], ids=["nan", "unbounded"])
def test_failure_is_never_called_convergence(direction, wrap, function):
    assert not maximize(wrap(function), jnp.ones(2), Settings(direction)).converged


def test_backs_out_of_an_undefined_region():
    found = maximize(with_hessian(lambda x: jnp.sum(jnp.log(x) - 10 * x)), jnp.ones(1), Settings(NEWTON))
    assert found.converged
    np.testing.assert_allclose(found.params, 0.1, rtol=1e-5)


def test_names_what_the_data_cannot_determine():
    design = np.column_stack([DESIGN[:, :2], DESIGN[:, 1]])
    found = uncertainty(design.T @ design)
    expected = np.sqrt(np.diag(np.linalg.inv(DESIGN[:, :2].T @ DESIGN[:, :2])))
    assert found.rank == 2 and found.undetermined.tolist() == [False, True, True]
    np.testing.assert_allclose(found.standard_errors([[1, 0, 0], [0, 1, 1]]), expected)
    assert wald_estimate(1.0, np.nan, 0.95).lower is None
    assert wald_estimate(1.0, 2.0, 0.95).upper == pytest.approx(4.919928)
