"""The prior parser, the options, and the coordinates that carry the priors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import distributions
from scipy import stats

from popest_jax import InputError, PopestError, epidemic
from popest_jax.epidemic.fitting.curve.problem import build_target
from popest_jax.epidemic.fitting.estimation import prepare
from popest_jax.epidemic.fitting.parameters import Stated
from popest_jax.epidemic.fitting.priors import prior_from
from popest_jax.epidemic.fitting.quantile_tables import NORMAL_GRID, log_quantiles
from popest_jax.epidemic.options import checked_options
from popest_jax.epidemic.parsing import FAMILIES, parse_distribution
from popest_jax.inference.kernels import one_kernel
from tests.epidemic.filters import DEFAULTS, job

pytestmark = pytest.mark.usefixtures("float64")


@pytest.mark.parametrize(
    ("text", "exact"),
    [
        ("Gamma(0.2,0.2)", stats.gamma(0.2, scale=5)),
        (" dist.gamma(rate=1/4, concentration=2) ", stats.gamma(2, scale=4)),
        ("Uniform(0.16, 0.17)", stats.uniform(0.16, 0.01)),
        ("Normal(0.5, 1e-4)", stats.norm(0.5, 1e-4)),
        ("Normal(-1, 2)", stats.truncnorm(0.5, np.inf, -1, 2)),
        ("TruncatedNormal(1, 1, low=0.1, high=2)", stats.truncnorm(-0.9, 1, 1, 1)),
    ],
)
def test_a_prior_is_normalised_on_the_parameters_range(text, exact):
    prior, value = prior_from(parse_distribution(text), "beta"), exact.median()
    assert prior.log_density(np.log(value)) == pytest.approx(exact.logpdf(value) + np.log(value), abs=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Gama(1, 1)", "Did you mean 'Gamma'"),
        ("Gamma()", "takes concentration, rate"),
        ("Gamma(-1, 1)", "concentration must be above zero"),
        ("Uniform(2, 1)", "low must be below high"),
        ("Uniform(-2, -1)", "no mass"),
        ("Gamma(exit(), 1)", "needs a number"),
        ("__import__('os').getcwd()", "Cannot read"),
    ],
)
def test_bad_priors_name_the_cause(text, message):
    with pytest.raises(InputError, match=message):
        prior_from(parse_distribution(text), "beta")


@pytest.mark.parametrize(
    ("stated", "exact"),
    [
        (Stated("beta", "LogNormal(0.7, 1)"), stats.lognorm(1, scale=np.exp(0.7))),
        (Stated("beta", "Exponential(3)"), stats.expon(scale=1 / 3)),
        (Stated("beta", "HalfNormal(2)", low=1.0), stats.truncnorm(0.5, np.inf, scale=2)),
        (Stated("beta", "Kumaraswamy(0.5, 1)", high=1.0), stats.beta(0.5, 1)),
        (Stated("N", "10 + LogLogistic(3, 0.5)"), stats.fisk(2, 10, np.exp(3))),
        (Stated("beta", "Gamma(2, 4)"), stats.gamma(2, scale=0.25)),
        (Stated("gamma", "Gamma(3, 2)", reciprocal=True), stats.invgamma(3, scale=2)),
    ],
)
def test_a_prior_as_a_table_of_quantiles(stated, exact):
    central = np.abs(NORMAL_GRID) < 3.5
    expected = exact.ppf(stats.norm.cdf(NORMAL_GRID[central]))
    assert np.exp(log_quantiles(stated))[central] == pytest.approx(expected, rel=5e-3)


def test_every_family_compiles_into_one_kernel():
    single = ("Chi2", "Exponential", "HalfCauchy", "HalfNormal")
    texts = [f"{name}({'1' if name in single else '0.5, 2'})" for name in FAMILIES]
    texts += [
        "TruncatedNormal(1, 2, low=0.5, high=3)",
        "TruncatedCauchy(1, 2, low=0.5)",
        "TruncatedNormal(high=3)",
    ]
    priors = [prior_from(parse_distribution(text), "beta") for text in texts]

    def slopes(value, priors):
        return jax.grad(lambda value: sum(prior.log_density(value) for prior in priors))(value)

    assert jax.jit(one_kernel(slopes))(-0.1, priors) == pytest.approx(float(jax.jit(slopes)(-0.1, priors)))


NUMBERS = st.sampled_from(
    ["0", "1", "-1", "0.5", "1/6", "1/0", "1e300", "1e-300", "1e999", "nan", "x", "2**3", "low=1", "scale=2"]
)
CALLS = st.builds(
    lambda name, parts: f"{name}({','.join(parts)})", st.sampled_from(FAMILIES), st.lists(NUMBERS, max_size=3)
)


@given(st.text(max_size=30) | st.text("Gam(),.=/*-01 ", max_size=20) | CALLS)
def test_any_text_gives_a_proper_prior_or_our_own_error(text):
    try:
        prior = prior_from(parse_distribution(text), "rho", high=1.0)
    except PopestError:
        return
    assert np.isfinite([prior.log_mass, prior.centre, prior.spread]).all() and prior.upper <= 0


@given(st.lists(st.text("betagm R0=/.1-", max_size=12), max_size=2))
def test_any_fix_gives_positive_values_or_our_own_error(texts):
    try:
        settings = checked_options(DEFAULTS | {"fix": texts})
    except PopestError:
        return
    assert all(value > 0 for value in settings.fixed.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fix": "gama=1"}, "Did you mean 'gamma'"),
        ({"fix": "nu=1"}, "Unknown parameter"),
        ({"fix": ["gamma=1", "infectious_period=2"]}, "twice"),
        ({"fix": "beta=1", "prior": "R0=Gamma(2,1)"}, "twice"),
        ({"fix": "N=100"}, "--population"),
        ({"fix": {"gamma": 0}}, "above zero"),
        ({"fix": "cv=0.1", "noise": "multinomial"}, "--noise overdispersed"),
        ({"fix": "R0=2", "min_r0": 3}, "--min-r0"),
        ({"method": "mle", "draws": 100}, "--method nuts"),
        ({"method": "mle", "prior": "beta=Gamma(1,1)"}, "--method nuts"),
        ({"reporting": 0.5}, "--population"),
        ({"reporting": 1.5, "population": 1e5}, "at most 1"),
        ({"pool": True}, "--by"),
        ({"degree": 5}, "network"),
        ({"change": 1000}, "must lie between"),
        ({"change": "2020-01-01"}, "must be a number"),
        ({"forecast": 10**6}, "--forecast"),
        ({"draws": 10**9}, "--draws"),
        ({"method": "mle", "transmission": "drifting"}, "--method nuts"),
        ({"method": "mle", "delay": "3,1"}, "--method nuts"),
        ({"generation_time": "5"}, "mean and a standard deviation"),
        ({"generation_time": "5,2", "fix": "infectious_period=5"}, "set by --generation-time"),
        ({"transmission": "constant", "fix": "drift=0.1"}, "--transmission drifting"),
        ({"stream": "deaths"}, "COLUMN=MEAN,SD"),
        ({"stream": "deaths=20,8"}, "Unknown column"),
        ({"scheduler": "tcp://127.0.0.1:1"}, "--by"),
        ({"cumulative": "perhaps"}, "True or False"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        epidemic.fit(epidemic.simulate(population=500).data, **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model": "frailty", "prior": {"beta": distributions.Uniform(0.1, 3)}, "min_r0": 1},
        {"model": "seir", "change": [8, 12], "prior": "infectious_period=Uniform(2, 9)"},
        {"population": 900, "reporting": 1, "fix": "gamma=0.3"},
        {"population": 900, "reporting": 1, "fix": "R0=2"},
    ],
)
def test_the_coordinates_invert_and_carry_the_right_jacobian(options):
    one = job(np.full(20, 9), transmission="constant", calibration=False, **options)
    coordinates = build_target(*prepare(one, one.options.models[0])[:2], one.options).coordinates

    def logs_of(position):
        logs, jacobian = coordinates.unfold(position)
        logs["total"] = position[coordinates.names.index("total")] if "total" in coordinates.names else None
        return jnp.stack([logs[name] for name in coordinates.names]), jacobian

    positions = np.random.default_rng(0).normal(-0.3, 0.7, (20, coordinates.size))
    matrices, jacobians = jax.jit(jax.vmap(jax.jacfwd(logs_of, has_aux=True)))(positions)
    assert np.asarray(jacobians) == pytest.approx(np.linalg.slogdet(matrices)[1], abs=1e-6)
    logs = coordinates.unfold(positions.T)[0] | {"total": np.zeros(20)}
    logs = {name: np.broadcast_to(value, 20) for name, value in logs.items()}
    again = coordinates.unfold(np.vstack([coordinates.fold(logs, np), logs["cv"]]), bounded=False)[0]
    for name, values in again.items():
        assert values == pytest.approx(logs[name], abs=1e-6), name
