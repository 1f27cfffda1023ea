"""The fast likelihood beside a slow and plain one, on SciPy's solver and SciPy's densities."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import integrate, special, stats

from popest_jax import InputError
from popest_jax.epidemic import Dynamics, Model, Observations
from popest_jax.epidemic.models import MODELS
from popest_jax.epidemic.solvers import densities
from popest_jax.epidemic.solvers.stepper import solve

pytestmark = pytest.mark.usefixtures("float64")

value_and_gradient = jax.jit(
    lambda model, params, data: jax.value_and_grad(model.log_likelihood)(params, data)
)


def reference_curve(kind, p, edges, change=np.inf):
    """Each interval's mass, the incidence at its end, and the share never counted."""

    def field(time, state, beta):
        s, e, i, _ = state
        infections = beta * max(s, 0) ** (1 + p.get("nu", 0) ** 2) * i
        onsets = p["sigma"] * e if kind == "seir" else infections
        return [-infections, infections - onsets, onsets - p["gamma"] * i, onsets]

    state, masses, incidences = np.array([1, 0, p["rho"], 0.0]), [], []
    for start, end in pairwise(edges):
        state[3] = 0
        for span in pairwise(np.unique([start, np.clip(change, start, end), end])):
            beta = p["beta"] * (p["change_1"] if span[0] >= change else 1)
            options = {
                "rtol": 1e-11,
                "atol": 1e-200,
                "first_step": 1e-3 * (span[1] - span[0]),
                "args": (beta,),
            }
            state = integrate.solve_ivp(field, span, state, "DOP853", **options).y[:, -1]
        masses.append(state[3])
        incidences.append(field(end, state, beta)[3])
    return np.array(masses), np.array(incidences), state[0] + state[1]


def reference(kind, noise, p, edges, counts, population, change=np.inf):
    masses, _, never = reference_curve(kind, p, edges, change)
    known = np.isfinite(counts)
    shares, seen = p.get("reporting", 1) * masses[known], counts[known]
    unseen = never + masses[~known].sum() + (1 - p.get("reporting", 1)) * masses[known].sum()
    if noise == "multinomial":
        rest = (
            -seen.sum() * np.log(shares.sum())
            if population is None
            else (population - seen.sum()) * np.log(unseen)
        )
        return special.xlogy(seen, shares).sum() + rest
    shape = p["cv"] ** -2
    if population is None or "reporting" in p:
        return stats.nbinom.logpmf(seen, shape, shape / (shape + (population or p["N"]) * shares)).sum()
    hazards, trials = shares / (unseen + np.cumsum(shares[::-1])[::-1]), population - np.cumsum(seen) + seen
    return stats.betabinom.logpmf(seen, trials, shape / (1 - hazards), shape / hazards).sum()


def assert_matches(model, params, data, slow):
    value, gradient = jax.tree.map(float, value_and_gradient(model, params, data))
    assert value == pytest.approx(slow(params), rel=2e-6)
    for name, at in params.items():
        up, down = (slow(params | {name: at * (1 + step)}) for step in (1e-5, -1e-5))
        assert at * gradient[name] == pytest.approx((up - down) / 2e-5, rel=1e-4, abs=1e-5 * abs(value)), name


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("kind", "noise", "population", "more"),
    [
        ("sir", "multinomial", 900, {}),
        ("sir", "overdispersed", 900, {"cv": 0.3}),
        ("sir", "overdispersed", 900, {"cv": 0.05, "reporting": 0.6, "change_1": 0.4}),
        ("frailty", "multinomial", None, {"nu": 1.3}),
        ("seir", "multinomial", 900, {"sigma": 1.5, "reporting": 0.6}),
        ("seir", "overdispersed", None, {"sigma": 1.5, "cv": 0.4, "N": 700.0}),
    ],
)
def test_value_and_gradient_on_random_models(kind, noise, population, more, seed):
    generator = np.random.default_rng(seed)
    edges = np.append(0, np.cumsum(generator.uniform(0.2, 1.5, 10)))
    counts = generator.poisson(30, 10) * np.array([1, 1, np.nan, 1, 0, 1, 1, np.nan, 1, 1])
    params = {
        "beta": generator.uniform(1, 3),
        "gamma": generator.uniform(0.3, 1),
        "rho": generator.uniform(0.001, 0.1),
        **more,
    }
    changes = [3.3] * ("change_1" in more)
    data = Observations.from_counts(edges, counts, population=population, changes=changes)
    assert_matches(
        Model(kind, noise),
        params,
        data,
        lambda p: reference(kind, noise, p, edges, counts, population, *changes),
    )


@pytest.mark.parametrize(
    "params",
    [
        {"beta": 40.0, "gamma": 0.5, "rho": 1e-9},
        {"beta": 30.0, "gamma": 10.0, "rho": 0.01},
        {"beta": 0.01, "gamma": 8.0, "rho": 1e-6},
    ],
)
def test_stiff_rates_keep_their_relative_accuracy_far_into_the_tail(params):
    edges, counts = np.arange(7.0), np.array([50, 20, 3, 0, 0, 1.0])
    data = Observations.from_counts(edges, counts, population=100)
    assert_matches(Model(), params, data, lambda p: reference("sir", "multinomial", p, edges, counts, 100))


@pytest.mark.parametrize(("noise", "more"), [("multinomial", {}), ("overdispersed", {"cv": 0.2})])
def test_masses_that_underflow_leave_everything_finite(noise, more):
    counts = np.array([50, 45, 5] + [0] * 60)
    data = Observations.from_counts(np.append([0, 1, 2], 3 + 10 * np.arange(61)), counts, population=100)
    found = value_and_gradient(Model("sir", noise), {"beta": 9.0, "gamma": 2.0, "rho": 0.01, **more}, data)
    assert np.isfinite(jax.tree.leaves(found)).all()


@pytest.mark.parametrize(("kind", "more"), [("sir", {}), ("seir", {"sigma": 2.0})])
def test_exact_times_match_the_sum_over_every_case(kind, more):
    generator = np.random.default_rng(0)
    onsets, periods = np.sort(generator.gamma(3, 1.3, 200)), generator.exponential(2, 120)
    data = Observations.from_times(onsets, end=20, periods=periods, censored=[1.5, 2.0], population=300)
    params = {"beta": 1.5, "gamma": 0.5, "rho": 0.01, **more}
    _, incidences, never = reference_curve(kind, params, [0, *onsets, 20])
    removals = stats.expon(scale=2).logpdf(periods).sum() + stats.expon(scale=2).logsf([1.5, 2.0]).sum()
    expected = np.log(incidences[:-1]).sum() + 100 * np.log(never) + removals
    assert Model(kind).log_likelihood(params, data) == pytest.approx(expected, abs=1e-3)


def test_the_network_curve_solves_its_own_equation():
    params, edges, counts = {"beta": 1.2, "gamma": 0.5, "rho": 0.02}, np.arange(9.0), np.arange(1.0, 9)

    def field(time, s):
        return -1.2 * s * (1 - s + 0.02) - 0.5 * s * np.log(s)

    s = integrate.solve_ivp(field, (0, 8), [1.0], t_eval=edges, rtol=1e-11, atol=1e-13).y[0]
    expected = counts @ np.log(-np.diff(s) / (1 - s[-1]))
    assert Model("network").log_likelihood(params, Observations.from_counts(edges, counts)) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("size", [30, 1e9])
def test_the_densities_reach_the_papers_as_the_noise_vanishes(size):
    counts, hazard = np.round(size * np.array([0, 0.3, 1])), np.array([1 / size, 0.3, 1 - 1e-12])
    choices = -np.log1p(size) - special.betaln(counts + 1, size - counts + 1)
    chain = densities.beta_binomial(counts, np.full(3, size), hazard, 1 - hazard, 0.0) + choices
    assert np.asarray(chain) == pytest.approx(
        stats.binom.logpmf(counts, size, hazard), abs=1e-10 + 1e-13 * size
    )
    independent = densities.negative_binomial(counts, size * hazard, 0.0) - special.gammaln(counts + 1)
    assert np.asarray(independent) == pytest.approx(
        stats.poisson.logpmf(counts, size * hazard), abs=1e-10 + 1e-13 * size
    )


EDGES, COUNTS = np.arange(8.0), np.array([4, 11, 30, 41, 22, 9, 3.0])
PARAMS = {"beta": 2.0, "gamma": 0.9, "rho": 0.02}


def test_works_under_the_callers_transformations():
    data = Observations.from_counts(EDGES, COUNTS, population=200)

    def of_beta(beta):
        return Model().log_likelihood(PARAMS | {"beta": beta}, data)

    betas = np.array([2 - 1e-4, 2, 2 + 1e-4])
    values, slopes = np.array(jax.jit(jax.vmap(jax.value_and_grad(of_beta)))(betas))
    assert values[1] == pytest.approx(reference("sir", "multinomial", PARAMS, EDGES, COUNTS, 200), rel=1e-6)
    assert slopes[1] == pytest.approx((values[2] - values[0]) / 2e-4, rel=1e-5)
    assert jax.jit(jax.hessian(of_beta))(2.0) == pytest.approx((slopes[2] - slopes[0]) / 2e-4, rel=1e-5)


@pytest.mark.parametrize(("kind", "more"), [("seir", {"sigma": 1.5, "change_1": 0.6})])
def test_the_stepper_gives_the_plain_solvers_numbers(kind, more):
    data = Observations.from_counts(EDGES, COUNTS * [1, 1, np.nan, 1, 1, 1, 1], population=200, changes=[2.5])
    fast, plain = (
        jax.tree.leaves(value_and_gradient(Model(kind, solver=solver), PARAMS | more, data))
        for solver in ("stepper", "plain")
    )
    assert np.array(fast) == pytest.approx(np.array(plain), rel=2e-5)


def test_flows_may_depend_on_time_and_hold_any_operation():
    class Fading(Dynamics):
        def flows(self, y, p):
            # A sort cannot be part of one kernel.
            rate = jnp.sort(jnp.array([p["beta"] * jnp.exp(-0.1 * p["time"]), 0.0]))[1]
            return {"s->i": rate * y["s"] * y["i"], "i->": p["gamma"] * y["i"]}

        def reproduction(self, y, p):
            return p["beta"] * jnp.exp(-0.1 * p["time"]) * y["s"] / p["gamma"]

    def field(time, y):
        infections = 2 * np.exp(-0.1 * time) * y[0] * y[1]
        return [-infections, infections - 0.9 * y[1]]

    s = integrate.solve_ivp(field, (0, 7), [1, 0.02], t_eval=EDGES, rtol=1e-11, atol=1e-13).y[0]
    value = Model(Fading()).log_likelihood(PARAMS, Observations.from_counts(EDGES, COUNTS))
    assert value == pytest.approx(COUNTS @ np.log(-np.diff(s) / (1 - s[-1])), rel=1e-6)


def test_a_suppressed_count_has_the_probability_of_its_range():
    low, high, mean = np.array([0.0, 1, 7, 0]), np.array([4.0, 9, 7, 99]), np.array([3.0, 12, 5, 120])
    found, centre, _ = densities.negative_binomial_range(low, high, mean, 0.3)
    counts = stats.nbinom(0.3**-2, 1 / (1 + mean * 0.09))
    expected = np.log(counts.cdf(high) - counts.cdf(low - 1))
    assert np.asarray(found) - special.gammaln(low + 1) == pytest.approx(expected, abs=3e-3)
    assert centre[2] == pytest.approx(7) and 2 < centre[0] < 3


def test_compiles_with_constant_inputs_unused_outputs_and_inside_numpyro():
    data = Observations.from_counts(EDGES, COUNTS)
    expected = reference("sir", "multinomial", PARAMS, EDGES, COUNTS, None)
    assert float(jax.jit(lambda: Model().log_likelihood(PARAMS, data))()) == pytest.approx(expected, rel=1e-6)
    assert 0 < jax.jit(lambda p: solve(MODELS["sir"], p, data.grid).unseen[0])(PARAMS) < 1

    def model():
        beta = numpyro.sample("beta", numpyro.distributions.LogNormal(0.5, 1))
        numpyro.factor("counts", Model().log_likelihood(PARAMS | {"beta": beta}, data))

    sampler = MCMC(NUTS(model), num_warmup=50, num_samples=50, progress_bar=False)
    sampler.run(jax.random.key(0))
    assert 1.5 < np.median(sampler.get_samples()["beta"]) < 2.5


def test_a_similar_series_does_not_compile_again(compilations):
    value_and_gradient(Model(), PARAMS, Observations.from_counts(EDGES, COUNTS, population=200))
    with compilations() as compiled:
        value_and_gradient(
            Model(), PARAMS, Observations.from_counts(np.arange(41), np.full(40, 1e6), population=1e8)
        )
    assert compiled == []


def test_lowers_for_cuda_with_no_host_callback():
    data = Observations.from_counts(EDGES, COUNTS, population=200)
    function = jax.jit(jax.value_and_grad(Model("frailty", "overdispersed").log_likelihood))
    exported = jax.export.export(jax.jit(lambda params: function(params, data)), platforms=["cuda"])(
        PARAMS | {"nu": 1.0, "cv": 0.1}
    )
    assert exported.platforms == ("cuda",) and "custom_call" not in exported.mlir_module()


def test_says_what_it_lacks():
    data = Observations.from_counts(EDGES, COUNTS)
    with pytest.raises(InputError, match="lack nu, cv, N"):
        Model("frailty", "overdispersed").log_likelihood(PARAMS, data)
    with jax.enable_x64(False), pytest.raises(InputError, match="float64"):
        Model().log_likelihood(PARAMS, data)


def test_a_users_own_flows():
    def flows(y, p):
        return {
            "s->i": p["beta"] * y["s"] * y["i"],
            "i->r": p["gamma"] * y["i"],
            "i->d": jnp.abs(p["mu"]) * y["i"],
        }

    own = Dynamics("sird", flows, lambda y, p: p["beta"] * y["s"] / (p["gamma"] + p["mu"]), ("mu",))
    value = Model(own).log_likelihood(
        PARAMS | {"gamma": 0.6, "mu": 0.3}, Observations.from_counts(EDGES, COUNTS)
    )
    assert value == pytest.approx(reference("sir", "multinomial", PARAMS, EDGES, COUNTS, None), rel=1e-6)
    with pytest.raises(InputError, match="'mu'"):
        Dynamics("sird", flows, own.reproduction)
    with pytest.raises(InputError, match="at most once"):
        Dynamics("sis", lambda y, p: {"s->i": y["s"] * y["i"], "i->s": y["i"]}, lambda y, p: 1.0)
