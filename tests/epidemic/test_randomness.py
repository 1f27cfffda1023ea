"""Each term of the filter's randomness, by what goes wrong without it.

`test_filter` and `test_simulation` hold the Poisson noise of the flows and the variance of the drift, and
`test_public_data` the factor for superspreading.
"""

import dataclasses

import numpy as np
import pytest
from scipy import integrate, stats

from popest_jax import epidemic
from popest_jax.epidemic.fitting import outlook, posterior
from popest_jax.epidemic.fitting.curve import problem, sandwich, search
from popest_jax.epidemic.fitting.delays import Delay
from popest_jax.epidemic.fitting.estimation import prepare
from popest_jax.epidemic.solvers.state_space import INERTIA
from tests.epidemic.filters import job, posed

pytestmark = pytest.mark.usefixtures("float64")

# A thousand cases a day, in a population too large to run short.
STEADY = {"beta": 0.2, "gamma": 0.2, "size": 1e10, "rho": 5e-7, "reporting": 1, "cv": 0.1, "drift": 0.15}
FLAT = np.full(40, 1000.0)


def filtered(counts, options=None, late=None, **changed):
    """The last belief by row, and the predictions as (interval, stream), at one value of the parameters."""
    posed_problem, reporting = posed(counts, weekday=False, **options or {})
    p = posterior.values_at(posed_problem, np.zeros((len(posed_problem.free), 1)))
    p |= {name: np.array([value], float) for name, value in (STEADY | changed).items() if name in p}
    found = outlook.follow_past(dataclasses.replace(reporting, delay=late), p).take(0)
    rows, belief = reporting.system.rows, found.belief
    moments = (dict(zip(rows, part, strict=True)) for part in (belief.mean, np.diagonal(belief.covariance)))
    return *moments, found.predictions


@pytest.mark.parametrize(("cv", "factor"), [(0.2, 6), (0.004, 2)])
def test_one_outlier_is_no_change_of_trend(cv, factor):
    predicted = filtered([*FLAT, 1000 * factor, 1000], cv=cv)[2]
    assert predicted.mean[-1, 0] < 1150


def test_a_steady_series_says_nothing_against_a_short_generation():
    densities = [
        filtered(FLAT, beta=rate, gamma=rate, rho=1e-7 / rate, cv=0.02, randomness=0)[2]
        .log_density[10:]
        .sum()
        for rate in (0.2, 0.8)
    ]
    assert abs(np.diff(densities)) < 2


def test_noisier_counts_have_wilder_outliers():
    counts = np.random.default_rng(0).gamma(4, 250, 40).round()
    densities = [filtered([*counts, last], cv=0.5)[2].log_density[-1, 0] for last in (1000, 10_000)]
    factorials = posterior.gammaln([1001, 10_001])
    assert np.diff(densities - factorials) > -12


def test_an_abrupt_step_is_followed_within_days():
    after = (400 * np.exp(-0.12 * np.arange(0.5, 10))).round()
    # At first it could as well be a jump in the level.
    means, variances, _ = filtered([*FLAT, *after[:4]])
    assert abs(means["z"] - np.log(0.4)) < 2 * np.sqrt(variances["z"])
    assert np.exp(filtered([*FLAT, *after])[0]["z"]) == pytest.approx(0.4, abs=0.1)


def test_a_past_lockdown_does_not_make_the_forecast_explode():
    for seed in range(3):
        options = {"change": {25: 0.4}, "intervals": 50, "reporting": 0.4, "cv": 0.15, "seed": seed}
        data = epidemic.simulate(population=10**6, initial=100, **options).data
        last = epidemic.fit(data).tables["forecast"].iloc[-1]
        assert last["upper"] < 10 * last["estimate"]


def test_surprises_raise_the_noise_and_calm_lowers_it():
    noisy = np.random.default_rng(0).gamma(11, 1000 / 11, 40).round()
    noise = filtered([*FLAT, *noisy], cv=0.15)[2].noise[:, 0]
    assert noise[39] < 0.12**2 and noise[-1] > 0.2**2


def test_calm_lowers_the_drift_and_waves_keep_it_up():
    waves = (1000 * np.exp(0.8 * np.sin(np.arange(60) / 5) * np.minimum(np.arange(60) / 20, 1))).round()
    calm, wavy = (filtered(counts, cv=0.02, drift=0.6)[1]["w"] for counts in (0 * waves + 1000, waves))
    assert wavy > 1.5 * calm


def test_the_work_stops_growing_with_the_population():
    runs = (epidemic.simulate(population=10**n, initial=2 * 10 ** (n - 3), process="dsa") for n in (5, 8, 10))
    rounds = [epidemic.fit(run.data).details["sampler"]["rounds"] for run in runs]
    assert max(rounds) < 1.5 * rounds[0]


def test_a_case_can_follow_a_long_silence():
    predicted = filtered([3, 1, *[0] * 120, 1], rho=1e-9, beta=0.1)[2]
    assert predicted.log_density[-1, 0] > np.log(1e-3)


def test_noisy_counts_do_not_drag_the_state_down():
    counts = np.random.default_rng(0).gamma(2.5, 400, 128).round()
    assert np.median(filtered(counts, cv=0.63)[2].mean[20:, 0]) == pytest.approx(1000, rel=0.07)


def after_a_silence(*last):
    """An outbreak from few cases, whose size is therefore very uncertain when it is next counted."""
    options = {"transmission": "constant", "fix": "gamma=0.2"}
    return filtered([4, *[np.nan] * 30, *last], options, rho=2e-10, beta=0.4, cv=0.3)


def test_a_correction_is_none_on_average():
    means, _, predicted = after_a_silence(np.nan)
    variance = predicted.variance[-1, 0]
    counts = stats.gamma(1 / variance, scale=variance * predicted.mean[-1, 0]).ppf(np.arange(0.5, 60) / 60)
    corrected = [after_a_silence(count)[0]["i"] for count in counts.round()]
    assert np.mean(corrected) == pytest.approx(means["i"], rel=0.06)


def test_under_proportional_noise_the_uncertainty_is_proportional_too():
    found = (after_a_silence(last) for last in (300, 1200))
    low, high = (variances["i"] / means["i"] ** 2 for means, variances, _ in found)
    assert high == pytest.approx(low, rel=0.2)


def test_a_high_r_is_pulled_down_and_a_shortage_of_susceptibles_is_made_up_for_only_so_far():
    def field(time, state):
        s, i, z, w = state
        infections, log_r = 1.2 * np.exp(z) * s * i, np.log(6 * np.exp(z) * max(s, 0.3))
        pulled = 0.15 * log_r * (1 + max(log_r, 0))
        return [-infections, infections - 0.2 * i, w / 5, -(w + pulled) / (5 * INERTIA)]

    expected = integrate.solve_ivp(field, (0, 40), [1, 1e-2, 0, 0], rtol=1e-8).y[:, -1]
    counts = [2e8, *[np.nan] * 39]
    means = filtered(counts, beta=1.2, rho=1e-2, pull=0.15, cv=1e3)[0]
    assert [means["s"], means["z"]] == pytest.approx(expected[[0, 2]], abs=0.02)


def test_with_every_case_reported_noise_moves_cases_in_time_and_invents_none():
    counts = epidemic.simulate(intervals=30, cv=0.3).data["cases"]
    options = {"transmission": "constant", "population": 10_000, "reporting": 1}
    means = filtered(counts, options, size=1e4, rho=0.002, beta=0.4, cv=0.3)[0]
    assert 1e4 * (1 - means["s"]) == pytest.approx(counts.sum(), rel=0.015)


def test_a_further_stream_may_part_from_the_cases():
    deaths = (100 * np.exp(-np.arange(80) / 80)).round()
    options = {"streams": {"deaths": deaths}, "stream": "deaths=10,10"}
    predicted = filtered(np.full(80, 1000), options, **{"cv 1": 0.05})[2]
    assert predicted.mean[-1] == pytest.approx([1000, deaths[-1]], rel=0.1)


def test_the_errors_of_the_reporting_delay_enter_the_prediction():
    def last(error, noise, lateness):
        ones = np.ones(40)
        late = Delay(np.append(ones[1:] - 1e-9, 0.5), error * ones, np.append(0 * ones[1:], noise), ones, 1.0)
        return [part[-1, 0] for part in filtered(FLAT, late=late, lateness=lateness)[2][:2]]

    (mean, variance), (earlier, noisier) = last(0, 0, 3), last(1, 0.2, 3)
    assert earlier / mean == pytest.approx(1.5, rel=0.01) and noisier - variance == pytest.approx(
        0.2, rel=0.02
    )


def test_the_sandwich_has_the_variance_of_the_score_over_exact_epidemics():
    design = {"population": 1500, "initial": 150, "intervals": 10, "step": 3, "reporting": 0.2, "cv": 0.2}
    runs = np.array([epidemic.simulate(seed=seed, **design).data["cases"] for seed in range(1200)])
    one = job(runs.mean(0), 1500, method="mle", reporting=0.2, fix=["gamma=0.6", "cv=0.2"])
    parameters, reporting, _ = prepare(one, one.options.models[0])
    target = problem.build_target(parameters, reporting, one.options)
    known = posterior.known_values(parameters, reporting, one.options)
    mode = search.find_peaks(target, one.series)[0].mode
    weights, _, variance = sandwich.score_moments(target, mode, reporting, known)
    ratios = np.linalg.eigvals(np.linalg.solve(variance, np.cov((runs @ weights).T)))
    assert ratios == pytest.approx(1, abs=0.15)
