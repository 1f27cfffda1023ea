"""Overdispersed count densities that stay accurate as the dispersion vanishes and as counts reach billions.

Both leave out their combinatorial constant, which the data carry.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

Terms = Float[Array | np.ndarray, " interval"]

_SHIFT = 6
_RANGE_POINTS = 12
_SMALL_COUNTS = 16
_LEAST_CV_SQUARED = 1e-24
_LEAST_MEAN = 1e-110


def log_rising(base: Float[ArrayLike, "..."], count: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """log Gamma(base + count) - log Gamma(base), without taking the difference of two huge numbers."""
    low, count = jnp.asarray(base) + _SHIFT, jnp.asarray(count)
    high = low + count
    # Stirling's series holds at the shifted arguments; the products undo the shift.
    over_low, over_high = 1 / low, 1 / high
    below, above = base * over_low, (base + count) * over_high
    for step in range(1, _SHIFT):
        below, above = below * (1 - step * over_low), above * (1 - step * over_high)
    stirling = (low - 0.5 - _SHIFT) * jnp.log1p(count * over_low) + count * (jnp.log(high) - 1)
    return stirling + _stirling_error(over_high) - _stirling_error(over_low) + jnp.log(below / above)


def _stirling_error(inverse: Float[Array, "..."]) -> Float[Array, "..."]:
    square = inverse * inverse
    return inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square / 1188))))


def negative_binomial(counts: Terms, mean: Terms, cv: Float[ArrayLike, ""]) -> Terms:
    """Poisson counts whose mean has gamma noise with this coefficient of variation."""
    shape = 1 / (jnp.square(cv) + _LEAST_CV_SQUARED)
    ratio = (mean + _LEAST_MEAN) / shape
    return log_rising(shape, counts) + counts * jnp.log(ratio) - (shape + counts) * jnp.log1p(ratio)


def beta_binomial(counts: Terms, trials: Terms, mass: Terms, rest: Terms, cv: Float[ArrayLike, ""]) -> Terms:
    """Binomial counts with odds `mass : rest`, where `cv` is the noise in the odds.

    Both shapes of the beta are at least 1 / cv^2, so it stays proper as the hazard nears 0 or 1.
    """
    shape = 1 / (jnp.square(cv) + _LEAST_CV_SQUARED)
    odds = (mass + _LEAST_MEAN) / (rest + _LEAST_MEAN)
    hits, misses, spared = shape * (1 + odds), shape * (1 + 1 / odds), trials - counts
    # The four gamma functions of `misses` pair up in two ways. The shorter rise keeps more digits.
    short = jnp.where(hits < spared, hits, spared)
    long = jnp.where(hits < spared, spared, hits)
    return log_rising(hits, counts) + log_rising(misses, short) - log_rising(misses + long, short + counts)


def negative_binomial_range(
    low: Terms, high: Terms, mean: Terms, cv: Float[ArrayLike, "..."]
) -> tuple[Terms, ...]:
    """For a count known to lie from `low` to `high`: the log probability, and its mean and variance then.

    The constant left out is that of `low`. A range of over `_RANGE_POINTS` values is summed by the midpoint
    rule.
    """
    shape = jnp.broadcast_shapes(jnp.shape(low), jnp.shape(mean), jnp.shape(cv))
    places = np.arange(_RANGE_POINTS).reshape(-1, *[1] * len(shape))
    stride = jnp.maximum((high - low + 1) / _RANGE_POINTS, 1.0)
    counts = low + stride * places + (stride - 1) / 2
    terms = negative_binomial(counts, mean, cv) - log_rising(low + 1, counts - low) + jnp.log(stride)
    terms = jnp.where(counts <= high, terms, -1e300)
    total = jax.nn.logsumexp(terms, 0)
    weights = jnp.exp(terms - total)
    centre = jnp.sum(weights * counts, 0)
    return total, centre, jnp.sum(weights * (counts - centre) ** 2, 0)


def poisson_quantile(mean: Terms, normal: Terms) -> Terms:
    """The Poisson count at the same quantile as a standard normal value: exact for small means."""
    counts = np.arange(_SMALL_COUNTS)[:, None]
    masses = jnp.exp(
        counts * jnp.log(mean + _LEAST_MEAN) - mean - np.cumsum(np.log(np.maximum(counts, 1)))[:, None]
    )
    below = np.tri(_SMALL_COUNTS) @ masses < jax.scipy.special.ndtr(normal)
    large = jnp.round(mean + jnp.sqrt(mean) * normal + (normal**2 - 1) / 6)  # Cornish and Fisher's expansion.
    return jnp.where(mean < _SMALL_COUNTS / 4, jnp.sum(below, 0), jnp.maximum(large, 0))
