"""Where the outbreak stood in each interval, given all the counts: Bryson and Frazier's backward pass.

It needs no inverse, so it serves a state whose covariance is singular, as it is when nothing is random.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.epidemic.models.base import Named
from popest_jax.epidemic.solvers import filtering, state_space, updating
from popest_jax.epidemic.solvers.filtering import Course
from popest_jax.epidemic.solvers.state_space import Belief, Either, Matrix, Mean, System, Track

Quantities = Float[Array, "*interval quantity draw"]

_FURTHEST = 3.0  # The pass is linear, and says nothing of a larger shift in a logarithm.


class Trace(NamedTuple):
    """The forward pass. The quantities are the logarithms of R and of each stream's expected count.

    Attributes:
        transition: of the state's deviations over the interval.
        means: of the quantities, with their `variances`, and their `covariances` with the state.
    """

    transition: Float[Either, "*interval row column draw"]
    corrections: list[updating.Correction]
    means: Quantities
    variances: Quantities
    covariances: Float[Either, "*interval quantity row draw"]


@partial(jax.jit, static_argnums=0)
def smooth(system: System, p: Named, course: Course) -> tuple[Quantities, Quantities, Trace]:
    """The quantities' means and variances given all the counts, and the forward pass."""
    pace, streams = filtering.safe_pace(system, p), range(len(system.delays))

    def forward(belief: Belief, row: Track) -> tuple[Belief, Trace]:
        identity = np.eye(len(system.rows))[:, :, None] + 0 * belief.mean
        belief, transition = filtering.predict(system, belief, p, row, course.changes, pace, identity)
        assert transition is not None
        corrections, stepped = [], transition[:, system.rows.index("z")] if system.drifting else None
        for stream in streams:
            belief, _, correction = updating.correct(system, belief, stepped, p, row, stream)
            corrections.append(correction)

        def log_reproduction(mean: Mean) -> Array:
            y = dict(zip(system.rows, mean, strict=True))
            now = state_space.transmitting(
                system, y, p, row.starts + row.lengths / 2, course.changes, row.lengths + 1e-9
            )
            return jnp.log(system.dynamics.reproduction(y, now) + 1e-30 + 0 * mean[0])

        log_r, gradient = jax.vjp(log_reproduction, belief.mean)
        counts = [updating.expected_count(system, belief.mean, p, row, stream) for stream in streams]
        means = jnp.stack([log_r, *(jnp.log(expected) for expected, _, _ in counts)])
        directions = jnp.stack(
            [gradient(jnp.ones_like(log_r))[0], *(direction for _, _, direction in counts)]
        )
        covariances = _product(directions, belief.covariance)
        return belief, Trace(
            transition, corrections, means, jnp.sum(covariances * directions, 1), covariances
        )

    def backward(later: tuple[Mean, Matrix], step: Trace) -> tuple[tuple[Mean, Matrix], tuple[Array, Array]]:
        score, information = later
        # A count's shift is relative to its mean, and can be many times that after a run of zeros.
        shifts = jnp.sum(step.covariances * score, 1)
        by_count = jnp.sign(shifts) * jnp.log1p(jnp.abs(shifts))
        shifts = jnp.where(np.arange(len(shifts))[:, None] > 0, by_count, shifts)
        means = step.means + shifts.clip(-_FURTHEST, _FURTHEST)
        variances = step.variances - jnp.sum(_product(step.covariances, information) * step.covariances, 1)
        for direction, gain, own_score, own_information, stretch in reversed(step.corrections):
            score, information = score * stretch, information * stretch * stretch[:, None]
            score += direction * (own_score - own_information * jnp.sum(gain * score, 0))
            shared = own_information * jnp.sum(information * gain, 1)
            weight = own_information * (1 + jnp.sum(gain * shared, 0))
            information += direction[:, None] * (weight * direction - shared) - shared[:, None] * direction
        score = jnp.sum(step.transition * score[:, None], 0)
        information = _product(step.transition.swapaxes(0, 1), _product(information, step.transition))
        return (score, information), (means, jnp.maximum(variances, 0))

    last, trace = jax.lax.scan(forward, state_space.first_belief(system, p), course.track)
    nothing = (jnp.zeros_like(last.mean), jnp.zeros_like(last.covariance))
    means, variances = jax.lax.scan(backward, nothing, trace, reverse=True)[1]
    return means, variances, trace


def _product(left: Matrix, right: Matrix) -> Matrix:
    # Written out, since a batched matrix product would want the draws on the first axis.
    return sum((left[:, index, None] * right[index] for index in range(len(right))), jnp.zeros(()))
