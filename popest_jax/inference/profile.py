"""The interval within which a profile log-likelihood stays near its peak."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.inference.tasks import Task
from popest_jax.inference.wald import normal_quantile

Points = Float[np.ndarray, " point"]

_FIRST_STEPS = np.array([-1.4, -0.95, -0.45, 0.0, 0.45, 0.95, 1.4])
_LONGEST_STEP = 2.0
_MOST_ROUNDS = 80
# In standard errors: how near a limit's root deviance must be to the normal quantile.
_TOLERANCE = 1e-4


class Profile(NamedTuple):
    """The limits, and the points evaluated with their log-likelihood below the peak."""

    lower: float
    upper: float
    points: Points
    drops: Points


def profile_limits(
    profile: Callable[[Points], Task[Points]],
    centre: float,
    scale: float,
    bounds: tuple[float, float],
    level: float,
) -> Task[Profile]:
    """Find the outermost points at which `profile` lies half the chi-squared quantile below its peak.

    `centre` and `scale` are a guess at the peak and its standard error. A limit equals its bound when the
    profile is still above the cut there.
    """
    quantile = normal_quantile(level)
    wanted = np.unique(np.clip(centre + scale * quantile * _FIRST_STEPS, *bounds))
    points, values = np.zeros(0), np.zeros(0)
    for round_ in range(_MOST_ROUNDS):
        found = yield from profile(wanted)
        points, order = np.unique(np.append(points, wanted), return_index=True)
        values = np.append(values, found)[order]
        # The root of the deviance is nearly straight on each side, so a chord almost finds the limit.
        roots = np.sqrt(2 * (values.max() - values))
        halve = round_ > 5 and round_ % 2 == 0
        lower, below = _limit(points[::-1], roots[::-1], quantile, bounds[0], halve)
        upper, above = _limit(points, roots, quantile, bounds[1], halve)
        wanted = np.setdiff1d([*below, *_toward_peak(points, values), *above], points)
        if not len(wanted) or round_ == _MOST_ROUNDS - 1:
            return Profile(lower, upper, points, values - values.max())
    raise AssertionError("the last round returns")


def _limit(
    points: Points, roots: Points, quantile: float, bound: float, halve: bool
) -> tuple[float, list[float]]:
    """The limit toward the end of `points`, and the point to try next if it is not settled."""
    last = np.flatnonzero(roots <= quantile)[-1]
    if last == len(points) - 1:
        step = np.clip(points[-1] - points[0], -_LONGEST_STEP, _LONGEST_STEP)
        return bound, [bound if abs(step) >= abs(bound - points[-1]) else points[-1] + step]
    inner, outer = points[last : last + 2]
    short, over = quantile - roots[last], roots[last + 1] - quantile
    limit = float(inner + (outer - inner) * short / (short + over))
    if min(short, over) < _TOLERANCE or abs(outer - inner) < 1e-9:
        return limit, []
    return limit, [(inner + outer) / 2 if halve else limit]


def _toward_peak(points: Points, values: Points) -> list[float]:
    """The top of the parabola through the best point and its neighbours, while that promises a rise."""
    best = int(np.argmax(values))
    middle = min(max(best, 1), len(points) - 2)
    if middle < 1:
        return []
    x, y = points[middle - 1 : middle + 2] - points[best], values[middle - 1 : middle + 2]
    first, second = np.diff(y) / np.diff(x)
    curvature = (second - first) / (x[2] - x[0])
    if not curvature < 0:
        return []
    top = (x[0] + x[1]) / 2 - first / (2 * curvature)
    worthwhile = x[0] < top < x[2] and -curvature * top**2 > _TOLERANCE / 10
    return [points[best] + top] if worthwhile else []
