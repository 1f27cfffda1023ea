"""Overdispersed count densities that stay accurate as the dispersion vanishes and as counts reach billions.

Both leave out their combinatorial constant, which the data carry.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Terms = Float[Array, " interval"]

_SHIFT = 6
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
