"""What one count says of the state: its negative binomial prediction, and a correction by linear Bayes
(West, Harrison and Migon 1985).

Under drifting transmission a few counts are outliers, far noisier than the rest, as after a backlog or a
holiday. One alone moves the state little. Two in a row on the same side suggest an abrupt step in
transmission, or a jump in the level as when testing changes. Each enters as one more shock to the state.
Without them, a single lockdown could be explained only by a drift so large that any forecast would explode,
and a new case definition only by an absurd generation time.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from popest_jax.epidemic.models.base import Named
from popest_jax.epidemic.solvers import densities
from popest_jax.epidemic.solvers.state_space import Belief, Draws, Either, Mean, System, Track

Kinds = Float[Either, "kind draw"]  # Of count: usual, and an outlier.

_TINY = 1e-60
# The outliers' share of the counts, and their further variance: a multiple of the noise, and a constant.
_OUTLIERS, _OUTLIER_NOISE, _OUTLIER_VARIANCE = 0.04, 12.0, 0.04
_WILD = 1e-6  # No count is less likely than this over its size, or one count could decide the whole fit.
_STEP_VARIANCE = 0.2  # Of log R, after two certain outliers.
_JUMP_FACTOR, _MOST_JUMP_VARIANCE = 3.0, 2.0  # Of the log level then, from the square of the count's gap.
# Surprises raise the noise and the drift for a while, and calm lowers them.
_MEMORY, _NOISE_RESPONSE, _DRIFT_RESPONSE = 0.95, 0.15, 0.25
_LEAST_CV = 0.02  # No real counts are steadier, so the work stops growing with their size.
_LEAST_KEPT = 0.02  # A correction is linear, and must not empty a compartment.


class Prediction(NamedTuple):
    """Of one count. `variance` is the relative variance beyond Poisson, and `noise` the part due to `cv`."""

    mean: Draws
    variance: Draws
    noise: Draws
    count: Draws
    log_density: Draws


class Correction(NamedTuple):
    """What a count did to the state, for the smoother.

    The mean moved by `gain * score`, where the gain is `covariance @ direction`, and the deviations were then
    scaled by `stretch`.
    """

    direction: Mean
    gain: Mean
    score: Draws
    information: Draws
    stretch: Mean


def expected_count(
    system: System, mean: Mean, p: Named, row: Track, stream: int
) -> tuple[Draws, Draws, Mean]:
    """A stream's expected count, the share of the population behind it, and the gradient of its logarithm."""
    share = sum((mean[system.rows.index(name)] for name in system.watched(stream)), jnp.asarray(_TINY))
    if stream:
        reported = p[f"ratio {stream}"] * jnp.exp(mean[system.rows.index(f"share {stream}")])
    else:
        reported = jax.nn.sigmoid(row.log_odds + row.log_odds_error * jnp.log(p["lateness"]))
    expected = share * p["size"] * p["reporting"] * reported * row.factors[stream] + _TINY
    return expected, share, system.mask(*system.watched(stream)) / share + system.mask(f"share {stream}")


def correct(
    system: System,
    belief: Belief,
    stepped: Mean | None,
    p: Named,
    row: Track,
    stream: int,
    shocks: Float[Array, "3 draw"] | None = None,
    future: Array | bool = False,
) -> tuple[Belief, Prediction, Correction]:
    """Take in one stream's count. In the `future`, that count is drawn with the standard normal `shocks`.

    `stepped` is what a unit step in log R at the start of the interval would have done to the state.
    """
    mean, covariance, observed = belief.mean, belief.covariance, row.observed[stream]
    expected, share, direction = expected_count(system, mean, p, row, stream)
    rows = [
        system.rows.index(name) for name in (*system.watched(stream), *[f"share {stream}"] * (stream > 0))
    ]
    gain = sum((covariance[index] * direction[index] for index in rows), 0 * mean)
    # The count's own Poisson variance is in the state already, and must not be added twice.
    counted = jnp.minimum(p["randomness"], 1) / jnp.maximum(p["size"] * share, expected)
    own = jnp.maximum(sum(direction[index] * gain[index] for index in rows) - counted, 1e-14)
    noise = p[f"cv {stream}" if stream else "cv"] ** 2 * jnp.exp(belief.noisiness[stream])
    noise = (noise + system.drifting * _LEAST_CV**2) * row.noise[stream]
    variance = own + (noise + row.extra_noise[stream]) * (1 + jnp.minimum(own, 1))

    apart = noise  # From the state.
    if system.exhaustive and not stream:
        moved = share * (system.mask("count 0") - system.mask(system.dynamics.not_yet_counted[0]))
        covariance, gain, apart = covariance + noise * moved * moved[:, None], gain + noise * moved, 0.0

    # A count is usual or, under drift, an outlier.
    chances = np.array([[1 - _OUTLIERS], [_OUTLIERS]] if system.drifting else [[1.0]])
    variances = variance + np.arange(len(chances))[:, None] * (_OUTLIER_NOISE * noise + _OUTLIER_VARIANCE)

    low, high = row.counts[stream], row.highs[stream]
    if shocks is not None:
        drawn = _drawn(shocks, expected, variances)
        low, high = jnp.where(future, drawn, low), jnp.where(future, drawn, high)
    if system.censored:
        terms, counts, spreads = densities.negative_binomial_range(low, high, expected, jnp.sqrt(variances))
    else:
        terms, counts, spreads = densities.negative_binomial(low, expected, jnp.sqrt(variances)), low, 0.0
    top = jnp.max(terms, 0)
    weights = chances * jnp.exp(observed * (terms - top))
    total = jnp.sum(weights, 0)
    log_density = top + jnp.log(total)
    if system.drifting:
        log_density = jnp.maximum(log_density, np.log(_WILD) + gammaln(low + 1) - jnp.log1p(low))
    prediction = Prediction(expected, variance, noise, low + 0 * expected, observed * log_density)
    weights /= total
    outlying = belief.outlying
    if stepped is not None and not stream:
        outlying = observed * weights[1] * jnp.sign(low - expected)
        twice, gap = jnp.maximum(outlying * belief.outlying, 0), jnp.log((low + 0.5) / (expected + 0.5))
        jump = jnp.minimum(_JUMP_FACTOR * gap**2, _MOST_JUMP_VARIANCE)
        for size, effect in ((twice * _STEP_VARIANCE, stepped), (twice * jump, mean * system.infected)):
            seen = sum(direction[index] * effect[index] for index in rows)
            covariance, gain = covariance + size * effect * effect[:, None], gain + size * seen * effect
            variances += size * seen**2

    score, log_score, information = _scores(observed * weights, counts, spreads, expected, variances)
    # Rows of people move in proportion to a Poisson count, and with the logarithm of a noisier one.
    poisson = 1 / (1 + apart * expected)
    moved, relative = score * poisson + log_score * (1 - poisson), gain / (jnp.abs(mean) + _TINY)
    by_log = relative * (1 - poisson)
    # Less half its variance, so that the correction is none on average.
    factor = jnp.exp((by_log * log_score - by_log**2 * information / 2).clip(-4, 4))
    ratio = jnp.where(system.people, jnp.maximum(1 + relative * score * poisson, _LEAST_KEPT) * factor, 1.0)
    mean = jnp.where(system.people, mean * ratio, mean + gain * jnp.where(system.logs, log_score, moved))
    # A Poisson variance grows with the mean, and other variances with its square.
    stretch = poisson * jnp.sqrt(ratio) + (1 - poisson) * ratio
    corrected = (covariance - information * gain * gain[:, None]) * (stretch * stretch[:, None])

    noisiness, volatility = jnp.asarray(belief.noisiness), belief.volatility
    if system.drifting:
        # The noise and the drift each answer for their part of a surprise.
        spread, z = variances[0] + 1 / expected, system.rows.index("z")
        surprise = observed * (jnp.minimum(log_score**2 * spread, 6.0) - 1)
        raised = _MEMORY * noisiness[stream] + _NOISE_RESPONSE * surprise * noise / spread
        noisiness = noisiness.at[stream].set(raised)
        if not stream:
            part = jnp.minimum(gain[z] ** 2 / spread / (covariance[z, z] + _TINY), 1)
            volatility = _MEMORY * volatility + _DRIFT_RESPONSE * surprise * part * weights[0]
    correction = Correction(direction, gain, moved, information, stretch)
    return Belief(mean, corrected, noisiness, volatility, outlying), prediction, correction


def _scores(
    weights: Kinds, counts: Kinds, spreads: Kinds | float, expected: Draws, variances: Kinds
) -> tuple[Draws, Draws, Draws]:
    """The count's pull on its own expected value, on the logarithm of that, and its information."""
    dispersions = 1 + variances * expected
    scores = (counts - expected) / dispersions
    score = jnp.sum(weights * scores, 0)
    informations = (expected - spreads / dispersions) / dispersions - (scores - score) ** 2
    # A logarithm is low on average, by half its variance, which would drag the state down at every count.
    centred = jnp.log1p(variances * scores + 1e-9) + jnp.minimum(variances**2 * expected / dispersions, 1) / 2
    log_score = jnp.where(variances[0] > 1e-4, jnp.sum(weights * centred / variances, 0), score)
    return score, log_score, jnp.maximum(jnp.sum(weights * informations, 0), 0.0)


def _drawn(shocks: Array, mean: Draws, variances: Kinds) -> Draws:
    """A Poisson count with a log-normal mean."""
    spread = jnp.log1p(jnp.where(jax.scipy.special.ndtr(shocks[0]) < _OUTLIERS, variances[-1], variances[0]))
    rate = jnp.minimum(mean * jnp.exp(jnp.sqrt(spread) * shocks[1] - spread / 2), 1e15)
    return densities.poisson_quantile(rate, shocks[2])
