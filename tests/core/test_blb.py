"""The Bag of Little Bootstraps on a logistic regression, whose right intervals are known."""

import jax
import numpy as np
import pytest

from popest_jax.inference import blb
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.partitioned import Partitioned, Sample
from popest_jax.inference.rounds import FOR_HESSIAN, maximize_in_rounds
from popest_jax.inference.spread import central_quantiles, spread_of
from popest_jax.inference.subsets import draw_subsets
from popest_jax.inference.workers import open_workers

PEOPLE, RARE = 50_000, 60


def log_likelihood(params, data, weights):
    design, sign = data
    return weights @ jax.nn.log_sigmoid(sign * (design @ params))


def sample(data, units, weights, size):
    return Sample(
        tuple(np.resize(part[units], (size, *part.shape[1:])) for part in data),
        np.pad(weights, (0, size - len(units))),
    )


@pytest.fixture(scope="module")
def problem():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(PEOPLE), rng.normal(size=PEOPLE), np.arange(PEOPLE) < RARE])
    data = design, np.where(rng.logistic(size=PEOPLE) < design @ [-0.5, 1.0, 0.5], 1.0, -1.0)
    with jax.enable_x64(True), open_workers() as workers:
        halves = [
            sample(data, half, np.ones(len(half)), len(half)) for half in np.split(np.arange(PEOPLE), 2)
        ]
        whole = Partitioned(log_likelihood, workers.share(halves), workers)
        found = maximize_in_rounds(
            whole.value_and_gradient, whole.information, np.zeros(3), np.eye(3), FOR_HESSIAN, Checkpoints()
        )
        covariance = np.linalg.inv(found.information)
        errors = np.sqrt(np.diag(covariance))
        scores = [
            whole.scores(found.params, covariance / errors[:, None], method)
            for method in ("exact", "forward")
        ]
    return data, found, errors, scores


def test_the_optimum_information_and_scores_are_exact(problem):
    (design, sign), found, _, scores = problem
    p = 1 / (1 + np.exp(-design @ found.params))
    each = design * ((sign > 0) - p)[:, None]
    assert found.converged
    np.testing.assert_allclose(each.sum(axis=0), 0, atol=1e-3)
    np.testing.assert_allclose(found.information, design.T * (p * (1 - p)) @ design, rtol=1e-6, atol=1e-5)
    for kind in scores:
        np.testing.assert_allclose(kind.outer, each.T @ each, rtol=1e-5)


def spread(problem, influence):
    data, found, errors, _ = problem
    subsets = draw_subsets(np.ones(PEOPLE), 20, 0, influence)
    with jax.enable_x64(True), open_workers() as workers:
        littles = blb.little_bootstraps(
            log_likelihood,
            lambda: [sample(data, *subset, 2200) for subset in subsets],
            found.params,
            found.information,
            subsets=20,
            replicates=100,
            seed=0,
            workers=workers,
            checkpoints=Checkpoints(),
        )
    return spread_of(littles, np.eye(3), errors, 0.95)


def test_widths_are_right_even_for_a_category_that_most_subsets_would_lack(problem):
    found = spread(problem, np.concatenate(problem[3][0].by_unit))
    np.testing.assert_allclose(found.upper - found.lower, 3.92 * problem[2], rtol=0.08)


def test_subsets_that_lack_a_category_give_no_interval_for_it(problem):
    found = spread(problem, None)
    assert list(np.isnan(found.lower)) == [False, False, True]


def test_subsets_are_disjoint_and_weigh_as_much_as_the_data():
    subsets = draw_subsets(np.ones(10_000), 5, 0)
    units = np.concatenate([subset.units for subset in subsets])
    assert len(set(units)) == len(units) == 5 * int(10_000**0.7)
    for subset in subsets + draw_subsets(np.full(50, 200.0), 5, 0):
        assert subset.weights.sum() == pytest.approx(10_000)


def test_resamples_under_vmap_match_those_in_turn(problem, float64):
    data, found, _, _ = problem
    weights = np.random.default_rng(1).poisson(20.0, (4, 2200)) * np.array([[1.0], [1], [1], [0]])
    resamples = Sample(tuple(part[:2200] for part in data), weights)
    fits = [
        blb.fit_resamples(
            log_likelihood, size, found.params, 0.01 * np.eye(3), resamples, np.zeros((4, 3)), 1e-12
        )
        for size in (None, 4)
    ]
    np.testing.assert_allclose(*fits, atol=1e-6)
    assert list(np.isnan(fits[0]).all(axis=1)) == [False, False, False, True]


@pytest.mark.parametrize("count", [10, 100])
def test_quantiles_of_few_draws_are_not_too_close(count):
    lower, upper = central_quantiles(np.random.default_rng(2).normal(size=(count, 20_000)), 0.95)
    assert np.mean(upper - lower) == pytest.approx(3.92, rel=0.035)
