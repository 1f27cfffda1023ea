"""The profile likelihood of N under one model, and its limits."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import gammaln, xlog1py, xlogy

from popest_jax.inference.wald import normal_quantile
from popest_jax.multilist.fitting.search.lockstep import Task, fit_models, together
from popest_jax.multilist.fitting.search.selection import NOBODY
from popest_jax.multilist.models.heterogeneity import class_penalty
from popest_jax.multilist.solvers.maximum_likelihood import Fits
from popest_jax.multilist.solvers.model_space import ModelSpace, Tally

Points = Float[np.ndarray, " point"]

# The profile is followed up to this multiple of the estimate; beyond it, there is no upper limit.
_FURTHEST = 1e5
_FIRST_STEPS = np.array([-1.4, -0.95, -0.45, 0.0, 0.45, 0.95, 1.4])
_LONGEST_STEP = 2.0
_MOST_ROUNDS = 80
# In standard errors: how near a limit's root deviance must be to the normal quantile.
_TOLERANCE = 1e-4


class Profile(NamedTuple):
    """The limits, and the points evaluated with their log-likelihood below the peak.

    `settled` is false if some fit along the way did not converge.
    """

    lower: float
    upper: float
    points: Points
    drops: Points
    settled: bool = True


def _log_poisson_at_mean(count: Points) -> Points:
    """The log probability that a Poisson count equals its mean, without cancellation for large counts."""
    large = np.maximum(count, 1e4)
    stirling = -np.log(2 * np.pi * large) / 2 - 1 / (12 * large)
    return np.where(count < 1e4, xlogy(count, count) - count - gammaln(count + 1), stirling)


def _multinomial_log_likelihood(space: ModelSpace, tally: Tally, fit: Fits) -> float:
    """The Poisson likelihood of the complete table, given its total."""
    total = _log_poisson_at_mean(fit.filled.sum())
    if tally.span.any():
        return float(fit.log_likelihood - total)
    # The same value, in a form whose rounding does not grow with N.
    is_held = tally.low[0] > 0
    low = tally.low[0, is_held]
    excess = fit.means[is_held] - low
    cells = xlog1py(low, excess / low) - excess + _log_poisson_at_mean(low)
    if space.model.is_penalised:
        total += class_penalty(len(fit.params), space.model.classes) @ fit.params**2 / 2
    return float(cells.sum() - fit.means[~is_held].sum() - total)


def profile_interval(space: ModelSpace, tally: Tally, fit: Fits, level: float) -> Task[Profile]:
    """The multinomial profile, followed along the log of one more than the unseen count."""
    centre = float(np.log1p(fit.unseen))
    known = {centre: fit.params} if fit.unseen > NOBODY else {}
    unsettled = []

    def at(point: float) -> Task[float]:
        complete = Tally(np.append(np.expm1(point), tally.low[0, 1:])[None], tally.span, complete=True)
        nearest = known[min(known, key=lambda other: abs(other - point))] if known else None
        found = (yield from fit_models(space, complete, fit.mask, nearest)).take(0)
        if not found.converged:
            again = (yield from fit_models(space, complete, fit.mask)).take(0)
            found = again if again.log_likelihood > found.log_likelihood - 1e-6 else found
        if not found.converged:
            unsettled.append(point)
        elif point > 0:
            known[point] = found.params
        return max(_multinomial_log_likelihood(space, complete, found), -1e300)

    def profile(points: Points) -> Task[Points]:
        return np.array((yield from together(at(point) for point in points.tolist())))

    furthest = float(np.log(_FURTHEST * fit.size))
    found = yield from profile_limits(profile, centre, _guessed_error(space, fit), (0.0, furthest), level)
    upper = np.inf if found.upper >= furthest else np.expm1(found.upper)
    seen = float(fit.observed)
    doubtful = found.drops[np.isin(found.points, unsettled)]
    is_settled = not (doubtful > -20).any()
    sizes = seen + np.expm1(found.points)
    # The multinomial peak lies below the Poisson estimate, by much where the likelihood is flat.
    lower, upper = min(np.expm1(found.lower), fit.unseen), max(upper, fit.unseen)
    return Profile(float(seen + lower), float(seen + upper), sizes, found.drops, is_settled)


def _guessed_error(space: ModelSpace, fit: Fits) -> float:
    """Roughly the standard error of the log of the unseen count."""
    own = slice(fit.mask.sum())
    variance = np.linalg.pinv(fit.information[own, own], hermitian=True)[0, 0]
    if space.model.in_time:
        variance = max(variance - 1 / fit.size, 0) * (fit.size / (1 + fit.unseen)) ** 2
    return float(np.clip(np.sqrt(abs(variance) + (not space.model.in_time) / (1 + fit.unseen)), 1e-6, 0.8))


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
    points, values, (lower, upper) = np.zeros(0), np.zeros(0), bounds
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
        if not len(wanted):
            break
    return Profile(lower, upper, points, values - values.max())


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
