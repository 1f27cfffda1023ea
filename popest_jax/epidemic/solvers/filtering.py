"""The likelihood of counts under `state_space`, by an extended Kalman filter with negative binomial updates.

The state is held as a mean and a covariance. Each count is predicted from those before it, and then corrects
the state. Past the data, counts are drawn from the same predictions, so a forecast is the filter run on
counts of its own making.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from popest_jax.epidemic.models.base import Named
from popest_jax.epidemic.solvers import state_space
from popest_jax.epidemic.solvers.state_space import Belief, Draws, Either, Matrix, Mean, System, Track
from popest_jax.epidemic.solvers.updating import Prediction, correct

_Moving = tuple[Mean, Sequence[Mean], list[Mean] | None]


class Course(NamedTuple):
    """A track, how many of its intervals are real, and the times of steps in transmission."""

    track: Track
    used: Int[Either, ""]
    changes: Float[Either, " change"]


def predict(
    system: System, belief: Belief, p: Named, row: Track, changes: Either, pace: Array, carried: Matrix | None
) -> tuple[Belief, Matrix | None]:
    """Move to the end of an interval. `carried` is moved as the deviations are."""
    steps = state_space.step_count(row.lengths, pace)
    step, volatility = row.lengths / jnp.maximum(steps, 1), jnp.exp(belief.volatility)

    def one(index: Array, now: _Moving) -> _Moving:
        mean, covariance, carried = now
        time = row.starts + index * step
        mean, transition, noise = state_space.advance(
            system, mean, p, time, step, changes, row.imports, volatility
        )
        halfway = jnp.stack(transition(list(map(jnp.add, covariance, noise))), 1)
        covariance = list(map(jnp.add, transition(list(halfway)), noise))
        return mean, covariance, None if carried is None else transition(carried)

    # Each count starts from zero in each interval.
    kept = 1 - system.mask(*(system.chain(stream)[-1] for stream in range(len(system.delays))))
    emptied = None if carried is None else list(carried * kept[:, None])
    start = (belief.mean * kept, list(belief.covariance * (kept * kept[:, None])), emptied)
    mean, covariance, carried = jax.lax.fori_loop(0, steps, one, start)
    return belief._replace(mean=mean, covariance=jnp.stack(covariance)), carried and jnp.stack(carried)


@partial(jax.jit, static_argnums=0)
def _interval(
    system: System,
    belief: Belief,
    p: Named,
    course: Course,
    index: Array,
    pace: Array,
    shocks: Array,
    future: Array,
) -> tuple[Belief, Prediction]:
    """Predict one interval's counts, as (stream, draw), and take them in."""
    row, predictions = jax.tree.map(lambda column: column[index], course.track), []
    step = (system.mask("z") + 0 * belief.mean)[:, None] if system.drifting else None
    belief, stepped = predict(system, belief, p, row, course.changes, pace, step)
    stepped = None if stepped is None else stepped[:, 0]
    for stream in range(len(system.delays)):
        belief, prediction, _ = correct(system, belief, stepped, p, row, stream, shocks[stream], future)
        predictions.append(prediction)
    return belief, jax.tree.map(lambda *streams: jnp.stack(streams), *predictions)


def log_likelihood(system: System, p: Named, course: Course) -> Draws:
    """Without the factorials of the counts. Minus infinity for a draw whose rates are too fast to follow."""
    pace, needed = state_space.pace(system, p)
    no_shocks = jnp.zeros((len(system.delays), 3, len(needed)))

    def interval(index: Array, now: tuple[Belief, Draws]) -> tuple[Belief, Draws]:
        belief, prediction = _interval(system, now[0], p, course, index, pace, no_shocks, jnp.array(False))
        return belief, now[1] + jnp.sum(prediction.log_density, 0)

    first = state_space.first_belief(system, p)
    last, total = jax.lax.fori_loop(0, course.used, interval, (first, 0 * p["rho"]))
    longest = jnp.max(course.track.lengths)
    stable = needed * longest <= state_space.step_count(longest, pace)
    stable &= jnp.all(jnp.diagonal(last.covariance) > -1e-9, -1)
    return jnp.where(stable & jnp.isfinite(total), total, -jnp.inf)


def safe_pace(system: System, p: Named) -> Array:
    """Steps per unit of time that suit every draw."""
    usual, needed = state_space.pace(system, p)
    return jnp.maximum(usual, 1.5 * jnp.max(needed))


@partial(jax.jit, static_argnums=0)
def follow(
    system: System,
    p: Named,
    course: Course,
    belief: Belief,
    shocks: Float[Array, "interval stream 3 draw"],
    future: Array,
) -> tuple[Belief, Prediction]:
    """The last belief, and the predictions as (interval, stream, draw).

    In the `future` the counts are drawn with the standard normal `shocks`. Otherwise they are the track's,
    from the start of the outbreak, and `belief` gives only a shape.
    """
    pace = safe_pace(system, p)
    belief = jax.tree.map(partial(jnp.where, future), belief, state_space.first_belief(system, p))

    def interval(index: Array, now: tuple[Belief, Prediction]) -> tuple[Belief, Prediction]:
        belief, prediction = _interval(system, now[0], p, course, index, pace, shocks[index], future)
        return belief, jax.tree.map(lambda kept, one: kept.at[index].set(one), now[1], prediction)

    return jax.lax.fori_loop(0, course.used, interval, (belief, Prediction(*[0 * shocks[:, :, 0]] * 5)))
