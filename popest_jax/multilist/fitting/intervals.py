"""Intervals for N: the profile likelihood of one model, and the bootstrap of a whole search."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike, Float
from scipy.special import gammaln, xlog1py, xlogy

from popest_jax.inference.wald import normal_quantile
from popest_jax.multilist.fitting.plan import Plan
from popest_jax.multilist.fitting.selection import NOBODY
from popest_jax.multilist.fitting.tasks import Task, fit_models, together
from popest_jax.multilist.solvers import cost
from popest_jax.multilist.solvers.fits import Fits
from popest_jax.multilist.solvers.problem import Problem, Tally, Values

Points = Float[np.ndarray, " point"]

# The profile is followed up to this multiple of the estimate; beyond it, there is no upper limit.
_FURTHEST = 1e5


class ProfileInterval(NamedTuple):
    """`settled` is false if some fit along the profile did not converge."""

    lower: float
    upper: float
    sizes: Points
    drops: Points
    settled: bool


def _log_poisson_at_mean(count: Values) -> Values:
    """The log probability that a Poisson count equals its mean, without cancellation for large counts."""
    large = np.maximum(count, 1e4)
    stirling = -np.log(2 * np.pi * large) / 2 - 1 / (12 * large)
    return np.where(count < 1e4, xlogy(count, count) - count - gammaln(count + 1), stirling)


def _multinomial_log_likelihood(tally: Tally, fit: Fits) -> float:
    """The Poisson likelihood of the complete table, given its total."""
    total = _log_poisson_at_mean(fit.filled.sum())
    if tally.span.any():
        return float(fit.log_likelihood - total)
    # The same value, in a form whose rounding does not grow with N.
    is_held = tally.low[0] > 0
    low = tally.low[0, is_held]
    excess = fit.means[is_held] - low
    cells = xlog1py(low, excess / low) - excess + _log_poisson_at_mean(low)
    return float(cells.sum() - fit.means[~is_held].sum() - total)


def profile_interval(problem: Problem, tally: Tally, fit: Fits, level: float) -> Task[ProfileInterval]:
    """The multinomial profile, followed along the log of one more than the unseen count."""
    centre = float(np.log1p(fit.unseen))
    known = {centre: fit.params} if fit.unseen > NOBODY else {}
    unsettled = []

    def at(point: float) -> Task[float]:
        complete = Tally(np.append(np.expm1(point), tally.low[0, 1:])[None], tally.span, complete=True)
        nearest = known[min(known, key=lambda other: abs(other - point))] if known else None
        found = (yield from fit_models(problem, complete, fit.mask, nearest)).take(0)
        if not found.converged:
            again = (yield from fit_models(problem, complete, fit.mask)).take(0)
            found = again if again.log_likelihood > found.log_likelihood - 1e-6 else found
        if not found.converged:
            unsettled.append(point)
        elif point > 0:
            known[point] = found.params
        return max(_multinomial_log_likelihood(complete, found), -1e300)

    def profile(points: Points) -> Task[Points]:
        return np.array((yield from together(at(point) for point in points.tolist())))

    furthest = float(np.log(_FURTHEST * fit.size))
    found = yield from profile_limits(profile, centre, _guessed_error(problem, fit), (0.0, furthest), level)
    upper = np.inf if found.upper >= furthest else np.expm1(found.upper)
    seen = float(fit.observed)
    doubtful = found.drops[np.isin(found.points, unsettled)]
    is_settled = not (doubtful > -20).any()
    sizes = seen + np.expm1(found.points)
    # The multinomial peak lies below the Poisson estimate, by much where the likelihood is flat.
    lower, upper = min(np.expm1(found.lower), fit.unseen), max(upper, fit.unseen)
    return ProfileInterval(float(seen + lower), float(seen + upper), sizes, found.drops, is_settled)


def _guessed_error(problem: Problem, fit: Fits) -> float:
    """Roughly the standard error of the log of the unseen count."""
    own = slice(fit.mask.sum())
    variance = np.linalg.pinv(fit.information[own, own], hermitian=True)[0, 0]
    if problem.model.in_time:
        variance = max(variance - 1 / fit.size, 0) * (fit.size / (1 + fit.unseen)) ** 2
    return float(np.clip(np.sqrt(abs(variance) + (not problem.model.in_time) / (1 + fit.unseen)), 1e-6, 0.8))


def resampled(
    tally: Tally, people: int, weights: Values, count: int, generator: np.random.Generator
) -> Tally:
    """Tables of `people` drawn by the cells' weights. A suppressed cell stays so while it is in its range."""
    cells, low = np.flatnonzero(weights > 0), np.zeros((count, len(weights)))
    low[:, cells] = generator.multinomial(people, weights[cells] / weights[cells].sum(), count)
    low[:, 0] = 0
    if not tally.span.any():
        return Tally(low, np.broadcast_to(tally.span, low.shape))
    is_hidden = (low >= tally.low) & (low <= tally.low + tally.span)
    return Tally(np.where(is_hidden, tally.low, low), tally.span * is_hidden)


def bootstrap(
    plan: Plan, problems: list[Problem], tally: Tally, fit: Fits, advance: Callable[[int], None]
) -> Task[Float[np.ndarray, "replicate 2"]]:
    """N and the model-averaged N in each replicate, which repeats every choice. Infinity for no estimate.

    The whole estimated population is resampled, the unseen included.
    """
    # Whole numbers keep the draws the same whatever the fit's rounding errors.
    people = round(float(fit.size))
    weights = np.append(max(people - fit.observed, 0), fit.filled[1:]).round(3)
    generator, total, sizes = np.random.default_rng(plan.options.seed), plan.options.replicates, []
    for block in np.array_split(np.arange(total), -(-total // tables_in_hand(plan))):
        rivals, chosen = yield from plan.select(
            problems, resampled(tally, people, weights, len(block), generator)
        )
        found = np.array([(rival.fits.size, rival.averaged) for rival in rivals])[
            chosen, :, np.arange(len(block))
        ]
        sizes.append(np.where(np.isinf(found[:, :1]), np.inf, found))
        advance(len(block))
    return np.concatenate(sizes)


def tables_in_hand(plan: Plan) -> int:
    """How many tables to search side by side: enough to fill the batches, few enough for a steady bar."""
    fits_at_once = max(plan.search_seconds() / plan.fit_seconds() / 10, 1)
    most = cost.fits_in_hand(plan.problem(plan.model)) / fits_at_once
    return max(2, int(min(most, cost.SECONDS_PER_BLOCK / plan.search_seconds())))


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
