"""Adaptive importance sampling of a few parameters whose prior is standard normal, as one program.

Each round draws a batch from the proposal, weighs it, and refits the proposal to the weighted draws of the
latest rounds. The proposal aims at the prior times a power of the likelihood, which rises to 1. While the
weights are too uneven to fit to, the largest are clipped. The proposal is autoregressive: each coordinate is
a t variable whose centre and scale depend on those before it, so it follows curved ridges and funnels. No
gradient is needed.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import gammaln

Points = Float[Array, "coordinate draw"]
Weights = Float[Array | np.ndarray, "*round draw"]

BATCH = 256

_REFILLS = 3  # Of the rounds that are kept, before the sampler gives up.
_DEGREES = 9.0
_WINDOW = 8
_RANKS = np.array([0, 1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 72])
_LEAST_POWER = 1e-12
_FACTORS = np.exp(np.geomspace(0.05, 28, 40))
_KEPT_SHARE = 0.4
_KNOTS = np.array([-2.2, -1.1, 0.0, 1.1, 2.2])
_SHRINKAGE = 10.0
_WIDENING = 1.4  # Of the first coordinate, along which a ridge runs furthest.
_REACH = 2.8  # Polynomials are not trusted further from the centre.


class Sample(NamedTuple):
    """The latest rounds' points, with log weights whose mean exponential is the marginal likelihood."""

    points: Float[Array | np.ndarray, "round coordinate draw"]
    log_weights: Weights
    rounds: Int[Array, ""]


class _State(NamedTuple):
    """`log_ratios` are of the prior to the proposal, and `power` is that of the likelihood."""

    sample: Sample
    log_ratios: Float[Array, "round draw"]
    power: Float[Array, ""]
    effective: Float[Array, ""]


@functools.lru_cache(maxsize=4)
def shocks_for(seed: int, rounds: int, size: int) -> Float[np.ndarray, "round size draw"]:
    """All the randomness that `sample` needs. It keeps this many rounds, and then overwrites the oldest."""
    return np.random.default_rng(seed).standard_t(_DEGREES, (rounds, size, BATCH))


def pooled_weights(log_weights: Weights, xp: ModuleType = jnp) -> tuple[Array, Array]:
    """The weights of several rounds together, scaled to add up to their effective size, and their log mean.

    Each round counts by its own effective size, less the one draw that any round has.
    """
    tops = xp.maximum(xp.max(log_weights, -1, keepdims=True), -1e300)
    weights = xp.exp(log_weights - tops)
    trust = xp.maximum(_effective(weights, xp)[:, None] - 1, 0)
    top = xp.max(xp.where(trust > 0, tops + xp.log(trust + 1e-300), -1e300))
    weights = weights * xp.exp(xp.minimum(tops + xp.log(trust + 1e-300) - top, 0)) * (trust > 0)
    log_mean = top + xp.log((xp.sum(weights) + 1e-300) / (BATCH * xp.sum(trust) + 1e-300))
    return weights * _effective(weights.ravel(), xp) / (xp.sum(weights) + 1e-300), log_mean


def _effective(weights: Weights, xp: ModuleType = jnp) -> Array:
    return xp.sum(weights, -1) ** 2 / (xp.sum(weights**2, -1) + 1e-300)


def sample(
    log_likelihood: Callable[[Points], Float[Array, " draw"]],
    shocks: Float[Array, "round coordinate draw"],
    wanted: Float[Array, ""],
    curved: tuple[int, ...] = (0,),
    scales: tuple[int, ...] = (),
) -> Sample:
    """Draw until the effective sample size reaches `wanted`, or the shocks have been used `_REFILLS` times.

    `curved` are the coordinates on which later ones may depend by splines. `scales` are sizes of noise, on
    which only the spread of later ones depends. A centre that followed the noise would confine the draws to
    one line into the peak, along which they could only creep.
    """
    rounds, size, _ = shocks.shape
    constant = gammaln((_DEGREES + 1) / 2) - gammaln(_DEGREES / 2) - np.log(_DEGREES / 2) / 2

    def one(now: _State) -> _State:
        (points, log_weights, done), power = map(jnp.asarray, now.sample), now.power
        place, recent = done % rounds, (done - 1 - np.arange(_WINDOW)) % rounds
        power = _raised(power, now.log_ratios[recent[0]], log_weights[recent[0]] - now.log_ratios[recent[0]])
        tempered = (1 - power) * now.log_ratios[recent] + power * log_weights[recent]
        weights = pooled_weights(tempered)[0]
        weights = weights.at[0].add(_clipped(tempered[0]) * jnp.clip(1.5 - jnp.sum(weights) / 200, 0, 1))
        known = points[recent].swapaxes(0, 1).reshape(size, -1)
        drawn, log_scales = _proposed(known, weights.ravel(), shocks[place], curved, scales)
        drawn, log_scales = jnp.where(done, drawn, shocks[0]), jnp.where(done, log_scales, 0.0)
        log_proposal = constant - log_scales - (_DEGREES + 1) / 2 * jnp.log1p(shocks[place] ** 2 / _DEGREES)
        log_ratios = jnp.nan_to_num(-jnp.sum(drawn**2 / 2 + log_proposal, 0))
        new = log_likelihood(drawn) + log_ratios
        log_weights = log_weights.at[place].set(jnp.where(jnp.isfinite(new), new, -jnp.inf))
        effective = jnp.sum(pooled_weights(log_weights)[0])
        found = Sample(points.at[place].set(jnp.nan_to_num(drawn)), log_weights, done + 1)
        return _State(
            found, now.log_ratios.at[place].set(log_ratios), jnp.where(done, power, now.power), effective
        )

    blank = Sample(jnp.zeros(shocks.shape), jnp.full((rounds, BATCH), -jnp.inf), jnp.zeros((), int))
    first = _State(blank, jnp.zeros((rounds, BATCH)), jnp.array(_LEAST_POWER), jnp.zeros(()))
    return jax.lax.while_loop(
        lambda now: (now.sample.rounds < _REFILLS * rounds) & (now.effective < wanted), one, first
    ).sample


def _raised(power: Array, log_ratios: Float[Array, " draw"], log_likelihoods: Float[Array, " draw"]) -> Array:
    """The next power of the likelihood: the highest that keeps enough of the draws that suit this one."""
    powers = jnp.minimum(power * _FACTORS, 1.0)
    weights = _clipped(log_ratios + power * log_likelihoods)
    lifts = jnp.exp(
        (powers - power)[:, None] * jnp.maximum(log_likelihoods - jnp.max(log_likelihoods), -1e300)
    )
    kept = (lifts @ weights) ** 2 / (lifts**2 @ weights * jnp.sum(weights) + 1e-300)
    return jnp.max(jnp.where(jnp.cumprod(kept > _KEPT_SHARE), powers, power))


def _clipped(log_weights: Float[Array, " draw"]) -> Float[Array, " draw"]:
    """The weights, with as few of the largest made equal as leaves enough of them effective."""
    ordered = -jnp.sort(-log_weights)
    ceilings = jnp.maximum(ordered[jnp.minimum(_RANKS, jnp.sum(jnp.isfinite(ordered)) - 1), None], -1e300)
    weights = jnp.exp(jnp.minimum(log_weights - ceilings, 0))
    sizes = _effective(weights)
    chosen = jnp.argmax(jnp.minimum(sizes, _RANKS[-1]))
    return weights[chosen] * sizes[chosen] / (jnp.sum(weights[chosen]) + 1e-300)


def _proposed(
    known: Points,
    weights: Float[Array, " known"],
    shocks: Points,
    curved: tuple[int, ...],
    scales: tuple[int, ...],
) -> tuple[Points, Points]:
    """Fit the proposal to weighted points, and turn the shocks into draws, each with its log scale."""
    size, count = len(known), jnp.sum(weights) + 1e-9
    centre = known @ weights / count
    spread = jnp.sqrt((known - centre[:, None]) ** 2 @ weights / count) + 1e-12
    known = (known - centre[:, None]) / spread[:, None]
    # Whose term each is: the intercept, the linear terms, the squares, and the splines.
    owners = np.array([-1, *range(size), *range(size), *np.repeat(curved, len(_KNOTS))])
    is_nonlinear = np.arange(len(owners)) > size
    widening = np.where(np.arange(size) == 0, _WIDENING, 1.0)

    def terms(values: Points, residuals: Points) -> tuple[Array, Array]:
        near, ones = jnp.clip(residuals, -_REACH, _REACH), jnp.ones_like(values[:1])
        bends = [jnp.sqrt((values[index] - _KNOTS[:, None]) ** 2 + 1) for index in curved]
        return jnp.vstack([ones, values, near**2 - 1, *bends]), jnp.vstack([ones, near])

    def regress(gram: Array, moments: Array, used: Array, penalty: Array | float) -> Array:
        factor = jax.scipy.linalg.cho_factor(
            gram * used * used[:, None] + jnp.diag(penalty + 1 - used + 1e-9)
        )
        return jax.scipy.linalg.cho_solve(factor, moments * used)

    def coordinate(index: Array, now: tuple[Points, Points, Points]) -> tuple[Points, Points, Points]:
        (residuals, drawn, log_scales), used, target = now, jnp.asarray(owners < index, float), known[index]
        for_centre, for_scale = terms(known, residuals)
        gram, moments, errors = (for_centre * weights) @ for_centre.T, (for_centre * weights) @ target, target
        for _ in range(2):  # The thinner a ridge proves, the less its curvature is shrunk.
            penalty = (errors**2 @ weights / count) ** 1.5 * _SHRINKAGE * is_nonlinear
            coefficients = regress(gram, moments, used * ~np.isin(owners, scales), penalty)
            errors = target - coefficients @ for_centre
        sizes = jnp.abs(errors) / (jnp.abs(errors) @ weights / count + 1e-12) - 1
        tilts = regress(
            (for_scale * weights) @ for_scale.T, (for_scale * weights) @ sizes, used[: size + 1], 30.0
        )
        errors = errors * jnp.exp(-tilts @ for_scale)
        # Errors of new points exceed those of the fitted ones, and more so with more terms.
        scale = jnp.sqrt(errors**2 @ weights / count * (1 + jnp.sum(used) / count)) + 1e-12
        for_centre, for_scale = terms(drawn, shocks * widening[:, None])
        log_scale = jnp.log(scale * jnp.asarray(widening)[index]) + tilts @ for_scale
        value = coefficients @ for_centre + jnp.exp(log_scale) * shocks[index]
        return (
            residuals.at[index].set(errors / scale),
            drawn.at[index].set(value),
            log_scales.at[index].set(log_scale),
        )

    blank = (jnp.zeros_like(known), jnp.zeros_like(shocks), jnp.zeros_like(shocks))
    _, drawn, log_scales = jax.lax.fori_loop(0, size, coordinate, blank)
    return centre[:, None] + spread[:, None] * drawn, log_scales + jnp.log(spread)[:, None]
