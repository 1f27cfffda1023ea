"""Limits from bootstrap replicates, and for a sum of independent estimates."""

import numpy as np
from jaxtyping import ArrayLike, Float


def percentile_limits(replicates: Float[ArrayLike, " replicate"], level: float) -> tuple[float, float]:
    """The central percentiles. A replicate may be infinite, and then so may a limit."""
    ordered = np.sort(np.asarray(replicates, float))
    positions = (len(ordered) - 1) * np.array([1 - level, 1 + level]) / 2
    below, above = ordered[np.floor(positions).astype(int)], ordered[np.ceil(positions).astype(int)]
    gap = np.subtract(above, below, out=np.zeros(2), where=np.isfinite(above))
    lower, upper = np.where(np.isfinite(above), below + gap * (positions % 1), above)
    return float(lower), float(upper)


def limits_of_sum(
    estimates: Float[ArrayLike, " part"], lowers: Float[ArrayLike, " part"], uppers: Float[ArrayLike, " part"]
) -> tuple[float, float]:
    """Limits for the sum of independent estimates, from their own limits, which may be skewed.

    The distances to the limits add in squares on each side (the method of variance estimates recovery).
    """
    total = np.sum(estimates)
    down = np.linalg.norm(np.maximum(np.subtract(estimates, lowers), 0))
    up = np.linalg.norm(np.maximum(np.subtract(uppers, estimates), 0))
    return float(total - down), float(total + up)
