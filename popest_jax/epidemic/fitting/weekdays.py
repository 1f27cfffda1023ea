"""The pattern of reporting over the week, as far as the counts show one.

Each day's count is compared with the mean of the week around it. A day's factor comes from the same weekday
in the other weeks, the nearest counting most, so the pattern may change slowly and no count explains itself.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtrc

Days = Float[np.ndarray, " interval"]

_MEMORY = 0.88  # The weight of a week, over that of the next nearer one.
_PLAIN = 0.05  # A pattern this unlikely by chance is allowed for.


class Pattern(NamedTuple):
    """`factors` are for each interval, and `latest` and its relative `errors` for each weekday."""

    factors: Days
    latest: Float[np.ndarray, " 7"]
    errors: Float[np.ndarray, " 7"]


def weekly_pattern(
    counts: Days, edges: Float[np.ndarray, " edge"], weekdays: Float[np.ndarray, "interval 7"], insist: bool
) -> Pattern | None:
    """None if the counts show no pattern, unless the user insists. `counts` are NaN where not to be used."""
    lengths = np.diff(edges)
    usable = np.isfinite(counts) & (lengths < 7)
    counts, days = np.where(usable, counts, 0.0), edges[1:]
    shares, latest = weekdays * usable[:, None], np.ones(7)
    near = np.abs(days[:, None] - days).astype(np.float32)
    window = (near < 3.5).astype(np.float32)
    for _ in range(3):
        level = _local_level(counts, usable * lengths * (weekdays @ latest), window) * lengths
        # Quasi-likelihood weights, for noise that is Poisson in small counts and proportional in large ones.
        ratios, weights = counts / (level + 1e-9), level / (1 + 0.1 * level)
        weighted = shares * weights[:, None]
        latest = (ratios @ weighted + 0.5) / (weighted.sum(0) + 0.5)
        latest /= latest.mean()
    informative = np.sum(usable & (level > 0.5))
    if informative < 10:
        return None
    freedom = max(informative * 6 / 7 - 6, 2)
    dispersion = np.sum(usable * weights * (ratios - weekdays @ latest) ** 2) / freedom
    errors = dispersion / (weighted.sum(0) + 1e-9)
    statistic = np.sum((latest - 1) ** 2 / (errors + 1e-12))
    if chdtrc(6, statistic) > _PLAIN and not insist:
        return None
    # The prior for each factor, worth this much data, has the variance that the factors show beyond chance.
    prior = dispersion / max(np.mean((latest - 1) ** 2) * (1 - 6 / max(statistic, 1e-9)), 1e-3)
    closeness = _MEMORY ** (near / 7) * (near > 0)
    each = (closeness @ (weighted * ratios[:, None]) + prior) / (closeness @ weighted + prior)
    last = _MEMORY ** (near[-1] / 7)
    latest = ((last * ratios) @ weighted + prior) / (last @ weighted + prior)
    each = np.maximum(each / each.mean(1, keepdims=True), 1e-3)
    latest = np.maximum(latest / latest.mean(), 1e-3)
    return Pattern(
        np.sum(each * weekdays, 1), latest, np.sqrt(dispersion / (last @ weighted + prior)) / latest
    )


def _local_level(counts: Days, exposures: Days, window: Float[np.ndarray, "interval interval"]) -> Days:
    """The rate in the week around each day, or zero where that week is not all there."""
    covered = window @ np.sign(exposures)
    return (window @ counts) / (window @ exposures + 1e-9) * (covered >= min(6, covered.max()))
