"""The one rule for the limits of an interval from draws or replicates."""

from typing import Literal

import numpy as np
from jaxtyping import ArrayLike, Float

# NumPy's default takes the draws for the whole distribution, so with 100 of them it spans 94% where 95% is
# asked. "normal_unbiased" does not fall short.
Method = Literal["linear", "normal_unbiased"]


def quantiles(
    draws: Float[ArrayLike, "draw *shape"], shares: Float[ArrayLike, " share"], method: Method = "linear"
) -> Float[np.ndarray, "share *shape"]:
    """Quantiles along the first axis. A draw may be infinite, and then so may a quantile."""
    draws, shares = np.asarray(draws, float), np.asarray(shares, float)
    with np.errstate(invalid="ignore"):
        found = np.quantile(draws, shares, axis=0, method=method)
    if not np.isfinite(found).all():  # Interpolating towards an infinite draw gives NaN.
        below, above = (np.quantile(draws, shares, axis=0, method=side) for side in ("lower", "higher"))
        found = np.where(np.isfinite(found), found, np.where(np.isneginf(below), below, above))
    return found


def central_limits(
    draws: Float[ArrayLike, "draw *shape"], level: float, method: Method = "linear"
) -> Float[np.ndarray, "2 *shape"]:
    """The lower and upper limits that hold the share `level` of the draws between them."""
    return quantiles(draws, np.array([1 - level, 1 + level]) / 2, method)
