"""The filter, the smoother and the sampler, each beside a plain version or an exact answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, linalg, stats

from popest_jax import epidemic
from popest_jax.epidemic.fitting import batches, evidence, outlook, posterior
from popest_jax.epidemic.fitting.weekdays import weekly_pattern
from popest_jax.epidemic.models import MODELS
from popest_jax.epidemic.models.stages import Chain, generation_moments, with_generation_time
from popest_jax.epidemic.solvers import importance
from popest_jax.epidemic.solvers.state_space import INERTIA, ROUGHNESS
from tests.epidemic.filters import job, posed

pytestmark = pytest.mark.usefixtures("float64")


def dense_gaussian(days, p):
    """The mean and covariance of the daily masses and of the last log R, by SciPy's solver and dense
    matrices.
    """

    def field(time, packed):
        (s, i, _), covariance = packed[:3], packed[3:].reshape(3, 3)
        infections, removals = p["beta"] * s * i, p["gamma"] * i
        slope = np.array([p["beta"] * i, p["beta"] * s, 0])
        jacobian = np.array([-slope, slope - [0, p["gamma"], 0], slope])
        noise = (np.outer([-1, 1, 1], [-1, 1, 1]) * infections + np.diag([0, removals, 0])) / p["size"]
        both = jacobian @ covariance
        return [-infections, infections - removals, infections, *(both + both.T + noise).ravel()]

    def transition(start, state):
        def moving(time, packed):
            s, i = packed[:2]
            slope = np.array([p["beta"] * i, p["beta"] * s, 0])
            jacobian = np.array([-slope, slope - [0, p["gamma"], 0], slope])
            return [
                *field(time, np.append(packed[:3], np.zeros(9)))[:3],
                *(jacobian @ packed[3:].reshape(3, 3)).ravel(),
            ]

        return (
            integrate.solve_ivp(moving, (0, 1), np.append(state, np.eye(3)), rtol=1e-9, atol=1e-14)
            .y[3:, -1]
            .reshape(3, 3)
        )

    path = integrate.solve_ivp(
        field, (0, days), [1, p["rho"], *[0] * 10], t_eval=range(days + 1), rtol=1e-9, atol=1e-20
    ).y.T
    steps, joint = [transition(day, path[day, :3]) for day in range(days)], np.zeros((days + 1, days + 1))
    for early in range(days + 1):
        carried = path[early, 3:].reshape(3, 3)
        for late in range(early, days + 1):
            joint[early, late] = joint[late, early] = carried[2, 2]
            carried = steps[late] @ carried if late < days else carried
    return np.diff(path[:, 2]), np.diff(np.diff(joint, axis=0), axis=1)


def test_the_filter_and_the_smoother_match_one_dense_gaussian():
    p = {"beta": 0.4, "gamma": 0.2, "rho": 0.002, "size": 1e7, "reporting": 0.5, "cv": 0.004}
    masses, covariance = dense_gaussian(40, p)
    means, epidemic_part = 5e6 * masses, 5e6**2 * covariance
    total = epidemic_part + np.diag(0.5 * means + (0.004 * means) ** 2)
    counts = np.random.default_rng(0).multivariate_normal(means, total).round()
    problem, reporting = posed(counts, transmission="constant", fix="gamma=0.2")
    rest = posterior.values_at(problem, np.zeros((len(problem.free), 1)))

    def log_likelihood(**changed):
        values = rest | {name: np.array([value]) for name, value in (p | changed).items()}
        terms = outlook.follow_past(reporting, values).predictions.log_density
        return terms.sum() - posterior.log_factorials(reporting.past()).sum(), values

    expected = stats.multivariate_normal(means, total).logpdf(counts)
    assert log_likelihood()[0] == pytest.approx(expected, abs=0.7)
    independent = stats.norm(means, np.sqrt(means + (0.004 * means) ** 2)).logpdf(counts).sum()
    assert log_likelihood(randomness=0.0)[0] == pytest.approx(independent, abs=0.2)
    assert abs(independent - expected) > 1
    logs, variances, _ = outlook.smoothed(reporting.system, log_likelihood()[1], reporting.past())
    gain = linalg.solve(total, epidemic_part).T
    spread = np.sqrt(np.diagonal(epidemic_part - gain @ epidemic_part))
    assert (np.abs(np.exp(logs[:40, 1, 0]) - means - gain @ (counts - means)) < 0.3 * spread).all()
    assert np.asarray(np.sqrt(variances[:40, 1, 0]) * means) == pytest.approx(spread, rel=0.1)


def test_drift_spreads_log_r_as_its_equation_says():
    problem, reporting = posed([100, np.nan, np.nan, np.nan, 100, 100])
    p = posterior.values_at(problem, np.zeros((len(problem.free), 1)))
    p |= {"size": np.array([1e12]), "rho": np.array([1e-6]), "beta": p["gamma"]}
    course = reporting.past()
    course = course._replace(track=course.track._replace(observed=0 * course.track.observed))
    variance = outlook.smoothed(reporting.system, p, course)[1][5, 0, 0]
    drift, pull = p["drift"][0], p["pull"][0]
    matrix = np.array([[0, 1], [-pull / INERTIA, -1 / INERTIA]])
    shocks = [(ROUGHNESS * drift) ** 2, (drift / INERTIA) ** 2]
    settled = linalg.solve_continuous_lyapunov(matrix, -np.diag(shocks))
    moved = linalg.expm(matrix * 6 / p["timescale"][0])
    expected = settled + moved @ (np.diag([0, drift**2 / (2 * INERTIA)]) - settled) @ moved.T
    assert variance == pytest.approx(expected[0, 0], rel=0.02)


def test_the_sampler_finds_a_thin_curved_ridge_and_its_mass():
    def log_likelihood(u):
        return jax.scipy.stats.norm.logpdf(
            u[1], jnp.sin(u[0]) + 0.3 * u[0] ** 2, 0.01
        ) + jax.scipy.stats.norm.logpdf(u[2], 2, 0.001)

    shocks = importance.shocks_for(0, 64, 3)
    found = jax.device_get(jax.jit(lambda shocks: importance.sample(log_likelihood, shocks, 1000.0))(shocks))
    weights, log_mass = importance.pooled_weights(found.log_weights, np)
    grid = np.linspace(-5, 5, 2001)
    density = stats.norm.pdf(grid) * stats.norm.pdf(np.sin(grid) + 0.3 * grid**2) * stats.norm.pdf(2)
    assert found.rounds < 40 and log_mass == pytest.approx(np.log(density.sum() * 0.005), abs=0.2)
    for power in (1, 2):
        estimate = np.average(found.points[:, 0] ** power, weights=weights)
        assert estimate == pytest.approx(np.average(grid**power, weights=density), abs=0.1)


def test_the_whole_batched_program_lowers_for_cuda_with_no_return_to_the_host():
    jobs = [job(epidemic.simulate(intervals=days, seed=days, cv=0.2).data["cases"]) for days in (20, 31)]
    program = batches.fit_batch.trace(*batches.arguments([batches.pose(one) for one in jobs], jobs[0]))
    assert program.out_info.future.predictions.count.shape == (2, 14, 1, 4096)
    text = program.lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text and "lapack" not in text


@pytest.mark.parametrize("kind", ["sir", "seir"])
@pytest.mark.parametrize(("mean", "spread"), [(5, 2), (5, 5), (12, 9.5), (3, 4.5), (7, 1.75)])
def test_stages_have_the_generation_time_asked_for(kind, mean, spread):
    model, rates = with_generation_time(MODELS[kind], mean, spread)
    expected = (mean, min(spread, mean) ** 2 if kind == "seir" else spread**2)
    assert generation_moments(model, rates) == pytest.approx(
        expected, rel=0.05 if spread >= mean and kind == "seir" else 1e-9
    )
    assert Chain.matching(mean, 0).length == 15


def test_weekday_factors_are_found_only_where_there_are_some():
    generator, weekdays = np.random.default_rng(0), np.eye(7)[np.arange(70) % 7]
    factors, curve = np.array([1.5, 1.3, 1.2, 1.1, 1.0, 0.9, 0.0]), 50 * np.exp(0.05 * np.arange(70))

    def found(factors):
        counts = generator.poisson(curve * (weekdays @ factors) * generator.gamma(100, 0.01, 70))
        return weekly_pattern(counts.astype(float), np.arange(71.0), weekdays, insist=False)

    assert np.mean([found(factors).latest for _ in range(20)], 0) == pytest.approx(factors, abs=0.04)
    assert sum(found(np.ones(7)) is not None for _ in range(50)) <= 6


def test_pareto_smoothing_agrees_with_arviz():
    import arviz_stats
    import xarray

    generator = np.random.default_rng(0)
    terms = stats.norm.logpdf(generator.standard_t(3, 12), generator.normal(0, 0.4, (4, 1000, 1)))
    dims = ("chain", "draw", "interval")
    groups = {"posterior": {"x": (dims, terms)}, "log_likelihood": {"y": (dims, terms)}}
    tree = xarray.DataTree.from_dict({name: xarray.Dataset(arrays) for name, arrays in groups.items()})
    theirs = arviz_stats.loo(tree, pointwise=True, reff=1.0)
    ours = evidence.leave_one_out(terms.reshape(4000, 12))
    assert ours.terms == pytest.approx(theirs.elpd_i.to_numpy(), abs=1e-3)
    assert ours.shapes == pytest.approx(theirs.pareto_k.to_numpy(), abs=0.02)
