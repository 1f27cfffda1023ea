"""The likelihood of counts under `state_space`, by an extended Kalman filter with negative binomial updates.

The state is held as a mean and a covariance. Each count is predicted from those before it, and then corrects
the state by linear Bayes (West, Harrison and Migon 1985). Past the data, counts are drawn from the same
predictions, so a forecast is the filter run on counts of its own making.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from popest_jax.epidemic.models.base import Named
from popest_jax.epidemic.solvers import densities, state_space
from popest_jax.epidemic.solvers.state_space import Draws, Either, Forcing, Matrix, Mean, System

Streams = Float[Either, "*interval stream"]
Intervals = Float[Either, "*interval"]

_Moving = tuple[Mean, Sequence[Mean], list[Mean] | None]

_TINY = 1e-60
_OUTLIERS = 0.04
_OUTLIER_NOISE = 12.0  # Times the usual.
# Under drifting transmission, surprises raise the noise and the drift for a while, and calm lowers them.
_MEMORY, _NOISE_RESPONSE, _DRIFT_RESPONSE = 0.95, 0.15, 0.25
_LEAST_KEPT = 0.02  # A correction is linear, and must not empty a compartment.


class Track(NamedTuple):
    """The intervals to follow an outbreak over, padded to a fixed length.

    Attributes:
        counts: with `highs`, the least and the most that each count can be.
        observed: 1 where a count is known, or is to be drawn.
        factors: the expected reports for each reportable case, such as a weekday's factor.
        noise: multiplies the square of `cv`.
        extra_noise: is added to it.
        log_odds: of a case having been reported yet. `lateness` moves it by `log_odds_error`.
        imports: the cases infected elsewhere, per unit of time.
    """

    starts: Intervals
    lengths: Intervals
    counts: Streams
    highs: Streams
    observed: Streams
    factors: Streams
    noise: Streams
    extra_noise: Streams
    log_odds: Intervals
    log_odds_error: Intervals
    imports: Intervals


class Course(NamedTuple):
    """A track, how many of its intervals are real, and the times of steps in transmission."""

    track: Track
    used: Int[Either, ""]
    changes: Float[Either, " change"]


class Belief(NamedTuple):
    """Where an outbreak stands. The last two are the logarithms of factors on `cv` and `drift`, squared."""

    mean: Mean
    covariance: Matrix
    noisiness: Float[Either, "stream draw"]
    volatility: Draws


class Prediction(NamedTuple):
    """Of one count. `variance` is the relative variance beyond Poisson, and `noise` the part due to `cv`."""

    mean: Draws
    variance: Draws
    noise: Draws
    count: Draws
    log_density: Draws


class Correction(NamedTuple):
    """What a count did to the state, for the smoother.

    The mean moved by `covariance @ direction * score`, and the deviations were then scaled by `stretch`.
    """

    direction: Mean
    gain: Mean
    score: Draws
    information: Draws
    stretch: Mean


def first_belief(system: System, p: Named) -> Belief:
    mean, covariance = state_space.initial_state(system, p)
    return Belief(mean, covariance, jnp.zeros_like(mean[: len(system.delays)]), jnp.zeros_like(mean[0]))


@partial(jax.jit, static_argnums=0)
def predict(
    system: System, belief: Belief, p: Named, row: Track, changes: Either, pace: Array, carried: Matrix | None
) -> tuple[Belief, Matrix | None]:
    """Move to the end of an interval. `carried` is moved as the deviations are."""
    steps = state_space.step_count(row.lengths, pace)
    step, forcing, volatility = (
        row.lengths / jnp.maximum(steps, 1),
        Forcing(changes, row.imports),
        jnp.exp(belief.volatility),
    )

    def one(index: Array, now: _Moving) -> _Moving:
        mean, covariance, carried = now
        time = row.starts + index * step
        mean, transition, noise = state_space.advance(system, mean, p, time, step, forcing, volatility)
        halfway = jnp.stack(transition(list(map(jnp.add, covariance, noise))), 1)
        covariance = list(map(jnp.add, transition(list(halfway)), noise))
        return mean, covariance, None if carried is None else transition(carried)

    # Each count starts from zero in each interval.
    kept = 1 - system.mask(*(system.chain(stream)[-1] for stream in range(len(system.delays))))
    emptied = None if carried is None else list(carried * kept[:, None])
    start = (belief.mean * kept, list(belief.covariance * (kept * kept[:, None])), emptied)
    mean, covariance, carried = jax.lax.fori_loop(0, steps, one, start)
    return belief._replace(mean=mean, covariance=jnp.stack(covariance)), carried and jnp.stack(carried)


def expected_count(
    system: System, mean: Mean, p: Named, row: Track, stream: int
) -> tuple[Draws, Draws, Mean]:
    """A stream's expected count, the share of the population behind it, and the gradient of its logarithm."""
    share = jnp.sum(mean * system.mask(*system.watched(stream)), 0) + _TINY
    if stream:
        reported = p[f"ratio {stream}"] * jnp.exp(mean[system.rows.index(f"share {stream}")])
    else:
        reported = jax.nn.sigmoid(row.log_odds + row.log_odds_error * jnp.log(p["lateness"]))
    expected = share * p["size"] * p["reporting"] * reported * row.factors[stream] + _TINY
    return expected, share, system.mask(*system.watched(stream)) / share + system.mask(f"share {stream}")


def correct(
    system: System,
    belief: Belief,
    p: Named,
    row: Track,
    stream: int,
    shocks: Float[Array, "3 draw"] | None = None,
    future: Array | bool = False,
) -> tuple[Belief, Prediction, Correction]:
    """Take in one stream's count. In the `future`, that count is drawn with the standard normal `shocks`."""
    mean, covariance = belief.mean, belief.covariance
    expected, share, direction = expected_count(system, mean, p, row, stream)
    rows = [
        system.rows.index(name) for name in (*system.watched(stream), *[f"share {stream}"] * bool(stream))
    ]
    gain = sum((covariance[index] * direction[index] for index in rows), 0 * mean)
    # The count's own Poisson variance is in the state already, and must not be added twice.
    own = jnp.maximum(
        jnp.sum(direction * gain, 0)
        - jnp.minimum(p["randomness"], 1) / jnp.maximum(p["size"] * share, expected),
        1e-14,
    )
    noise = p[f"cv {stream}" if stream else "cv"] ** 2 * row.noise[stream] * jnp.exp(belief.noisiness[stream])
    variance = own + (noise + row.extra_noise[stream]) * (1 + jnp.minimum(own, 1))

    apart = noise  # From the state.
    if system.exhaustive and not stream:
        moved = share * (system.mask("count 0") - system.mask(system.dynamics.not_yet_counted[0]))
        covariance, gain, apart = covariance + noise * moved * moved[:, None], gain + noise * moved, 0.0

    low, high = row.counts[stream], row.highs[stream]
    if shocks is not None:
        drawn = _drawn(system, shocks, expected, variance, noise)
        low, high = jnp.where(future, drawn, low), jnp.where(future, drawn, high)
    outliers = _OUTLIERS * system.drifting
    # A few counts are far noisier than the rest: backlogs, holidays.
    variances = jnp.stack([variance, variance + _OUTLIER_NOISE * noise])
    if system.censored:
        terms, counts, spreads = densities.negative_binomial_range(low, high, expected, jnp.sqrt(variances))
    else:
        terms, counts, spreads = densities.negative_binomial(low, expected, jnp.sqrt(variances)), low, 0.0
    terms += np.log([[1 - outliers], [outliers + _TINY]])
    log_density = jnp.logaddexp(terms[0], terms[1])
    weights, dispersions = row.observed[stream] * jnp.exp(terms - log_density), 1 + variances * expected
    scores = (counts - expected) / dispersions
    score = jnp.sum(weights * scores, 0)
    information = jnp.sum(
        weights * ((expected - spreads / dispersions) / dispersions - (scores - score) ** 2), 0
    )
    information = jnp.maximum(information, 0.0)

    # Rows of people move in proportion to the count, and the logarithms among the rows with its logarithm.
    # A logarithm is low on average, by half its variance, which would drag the state down at every count.
    centred = jnp.log1p(variances * scores + 1e-9) + jnp.minimum(variances**2 * expected / dispersions, 1) / 2
    log_score = jnp.sum(weights * centred / variances, 0)
    log_score = jnp.where(variance > 1e-4, log_score, score)
    poisson = 1 / (1 + apart * expected)
    moved = score * poisson + log_score * (1 - poisson)
    relative = gain / (jnp.abs(mean) + _TINY)
    ratio = jnp.maximum(1 + relative * score * poisson, _LEAST_KEPT) * jnp.exp(
        jnp.clip(relative * log_score * (1 - poisson), -4, 4)
    )
    ratio = jnp.where(system.people, ratio, 1.0)
    logs = system.mask("z", "w", *(f"share {other}" for other in range(len(system.delays))))
    mean = jnp.where(system.people, mean * ratio, mean + gain * jnp.where(logs, log_score, moved))
    # A Poisson variance grows with the mean, and other variances with its square.
    stretch = poisson * jnp.sqrt(ratio) + (1 - poisson) * ratio
    covariance = (covariance - information * gain * gain[:, None]) * (stretch * stretch[:, None])

    surprise = row.observed[stream] * (jnp.minimum(log_score**2 * dispersions[0] / expected, 6.0) - 1)
    noisiness = _MEMORY * belief.noisiness[stream] + system.drifting * _NOISE_RESPONSE * surprise * noise / (
        variance + 1 / expected
    )
    volatility = belief.volatility
    if system.drifting and not stream:
        z = system.rows.index("z")
        part = jnp.minimum(gain[z] ** 2 * expected / dispersions[0] / (belief.covariance[z, z] + _TINY), 1)
        volatility = _MEMORY * volatility + _DRIFT_RESPONSE * surprise * part
    belief = Belief(mean, covariance, jnp.asarray(belief.noisiness).at[stream].set(noisiness), volatility)
    prediction = Prediction(expected, variance, noise, low + 0 * expected, row.observed[stream] * log_density)
    return belief, prediction, Correction(direction, gain, moved, information, stretch)


def log_likelihood(system: System, p: Named, course: Course) -> Draws:
    """Without the factorials of the counts. Minus infinity for a draw whose rates are too fast to follow."""
    pace, needed = state_space.pace(system, p)

    def interval(index: Array, now: tuple[Belief, Draws]) -> tuple[Belief, Draws]:
        (belief, total), row = now, jax.tree.map(lambda column: column[index], course.track)
        belief, _ = predict(system, belief, p, row, course.changes, pace, None)
        for stream in range(len(system.delays)):
            belief, prediction, _ = correct(system, belief, p, row, stream)
            total += prediction.log_density
        return belief, total

    last, total = jax.lax.fori_loop(0, course.used, interval, (first_belief(system, p), 0 * p["rho"]))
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
    belief = jax.tree.map(partial(jnp.where, future), belief, first_belief(system, p))

    def interval(index: Array, now: tuple[Belief, Prediction]) -> tuple[Belief, Prediction]:
        (belief, kept), row = now, jax.tree.map(lambda column: column[index], course.track)
        belief, _ = predict(system, belief, p, row, course.changes, pace, None)
        for stream in range(len(system.delays)):
            belief, prediction, _ = correct(system, belief, p, row, stream, shocks[index, stream], future)
            kept = jax.tree.map(
                lambda every, one, stream=stream: every.at[index, stream].set(one), kept, prediction
            )
        return belief, kept

    return jax.lax.fori_loop(0, course.used, interval, (belief, Prediction(*[0 * shocks[:, :, 0]] * 5)))


def _drawn(system: System, shocks: Array, mean: Draws, variance: Draws, noise: Draws) -> Draws:
    """A Poisson count with a log-normal mean."""
    outlier = jax.scipy.special.ndtr(shocks[0]) < _OUTLIERS * system.drifting
    spread = jnp.log1p(variance + outlier * _OUTLIER_NOISE * noise)
    rate = jnp.minimum(mean * jnp.exp(jnp.sqrt(spread) * shocks[1] - spread / 2), 1e15)
    return densities.poisson_quantile(rate, shocks[2])
