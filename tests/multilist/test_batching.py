import jax
import jax.numpy as jnp
import numpy as np
import pytest

from popest_jax.inference.maximize import Evaluation, Settings
from popest_jax.multilist.fitting.search.lockstep import run, together
from popest_jax.multilist.fitting.search.profile import profile_limits
from popest_jax.multilist.report.strata import sum_in_squares
from popest_jax.multilist.solvers.optimiser import maximize_many
from popest_jax.results import Estimate


@pytest.mark.parametrize("lanes", [1, 3])
def test_a_queue_fits_more_jobs_than_it_has_lanes(float64, lanes):
    def poisson(params, counts):
        means = jnp.exp(params)
        return Evaluation(jnp.sum(counts * params - means), counts - means, jnp.diag(means))

    counts = jnp.geomspace(0.01, 1e6, 20).reshape(10, 2)
    climb = jax.jit(
        lambda count: maximize_many(poisson, lambda _: Settings(), 0 * counts, counts, count, lanes)
    )
    for count in (1, 8, 10):
        ends = climb(count)
        assert ends.converged.tolist() == [True] * count + [False] * (10 - count)
        np.testing.assert_allclose(np.exp(ends.params[:count]), counts[:count], rtol=1e-3)


@pytest.mark.parametrize(("most", "largest"), [(None, 4), (2, 2)])
def test_tasks_share_batches_and_keep_their_order(most, largest):
    def count_down(number):
        total = 0
        for step in range(number):
            total += (yield [step])[0]
        return total

    sizes = []

    def serve(requests):
        sizes.append(len(requests))
        return [10 * request + 1 for request in requests]

    assert run(together(map(count_down, [3, 0, 1, 4, 2]), most), serve) == [33, 0, 1, 64, 12]
    assert max(sizes) == largest


def test_the_limits_of_a_sum_add_in_squares():
    assert sum_in_squares([Estimate(10, 7, 15), Estimate(20, 16, 32)]) == Estimate(30, 25, 43)
    assert sum_in_squares([Estimate(10, 7, 15), Estimate(20, 16, np.inf)]) == Estimate(30, 25, np.inf)


@pytest.mark.parametrize(
    ("curve", "limits"),
    [
        (lambda x: -((x - 3) ** 2) / 2, (3 - 1.959964, 3 + 1.959964)),
        (lambda x: -(((x - 3) / 0.01) ** 2) / 2, (3 - 0.0195996, 3 + 0.0195996)),
        (lambda x: -x, (0, 1.920729)),
        (lambda x: -(np.minimum(x - 5, 0) ** 2) / 2, (5 - 1.959964, 20)),
    ],
)
def test_profile_limits_from_a_poor_guess(curve, limits):
    def profile(points):
        return (yield [points])[0]

    found = run(profile_limits(profile, 2.5, 0.1, (0, 20), 0.95), lambda asked: [curve(asked[0])])
    assert (found.lower, found.upper) == pytest.approx(limits, abs=1e-4)
