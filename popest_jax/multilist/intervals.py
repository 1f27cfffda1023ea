"""Intervals for N: the profile likelihood of one model, and the bootstrap of a whole search."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammaln, xlog1py, xlogy

from popest_jax.inference.profile import Points, profile_limits
from popest_jax.inference.tasks import Task, together
from popest_jax.multilist import cost
from popest_jax.multilist.fits import Fits
from popest_jax.multilist.fitting import fit_models
from popest_jax.multilist.plan import Plan
from popest_jax.multilist.problem import Problem, Tally, Values
from popest_jax.multilist.search import NOBODY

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
    excess = fit.means - tally.low
    cells = xlog1py(tally.low, excess / np.where(tally.low > 0, tally.low, 1)) - excess
    return float(np.sum(cells + _log_poisson_at_mean(tally.low)) - total)


def profile_interval(problem: Problem, tally: Tally, fit: Fits, level: float) -> Task[ProfileInterval]:
    """The multinomial profile, followed along the log of one more than the unseen count."""
    centre = float(np.log1p(fit.unseen))
    known = {centre: fit.params} if fit.unseen > NOBODY else {}
    unsettled = []

    def at(point: float) -> Task[float]:
        complete = Tally(np.append(np.expm1(point), tally.low[1:]), tally.span, complete=True)
        nearest = known[min(known, key=lambda other: abs(other - point))][None] if known else None
        found = (yield from fit_models(problem, complete, fit.mask[None], nearest)).take(0)
        if not found.converged:
            again = (yield from fit_models(problem, complete, fit.mask[None])).take(0)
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
    if problem.model.is_chain:
        variance = max(variance - 1 / fit.size, 0) * (fit.size / (1 + fit.unseen)) ** 2
    return float(np.clip(np.sqrt(abs(variance) + (not problem.model.is_chain) / (1 + fit.unseen)), 1e-6, 0.8))


def resampled(tally: Tally, people: int, weights: Values, count: int, seed: int) -> Iterator[Tally]:
    """Tables of `people` drawn by the cells' weights. A suppressed cell stays so while it is in its range."""
    generator = np.random.default_rng(seed)
    cells = np.flatnonzero(weights > 0)
    shares, has_ranges = weights[cells] / weights[cells].sum(), tally.span.any()
    for _ in range(count):
        drawn: Int[np.ndarray, " cell"] = generator.multinomial(people, shares)
        low, span = np.zeros(len(weights)), tally.span
        low[cells] = drawn
        low[0] = 0
        if has_ranges:
            is_hidden = (low >= tally.low) & (low <= tally.low + tally.span)
            low, span = np.where(is_hidden, tally.low, low), tally.span * is_hidden
        yield Tally(low, span)


def bootstrap_tables(tally: Tally, fit: Fits, count: int, seed: int) -> Iterator[Tally]:
    """Resample the whole estimated population, the unseen included."""
    return resampled(tally, round(float(fit.size)), np.append(fit.unseen, fit.filled[1:]), count, seed)


def bootstrap(
    plan: Plan, problems: list[Problem], tally: Tally, fit: Fits, advance: Callable[[int], None]
) -> Task[Float[np.ndarray, "replicate 2"]]:
    """N and the model-averaged N in each replicate, which repeats every choice. Infinity for no estimate."""

    def replicate(table: Tally) -> Task[tuple[float, float]]:
        found = (yield from plan.select(problems, table)).found
        advance(1)
        return (float(found.fit.size), found.averaged) if found.fit.valid else (np.inf, np.inf)

    tables = bootstrap_tables(tally, fit, plan.options.replicates, plan.options.seed)
    return np.array((yield from together(map(replicate, tables), tables_in_hand(plan))))


def tables_in_hand(plan: Plan) -> int:
    """How many searches to run side by side: enough to fill the batches, few enough for a steady bar."""
    fits_at_once = plan.search_seconds() / plan.fit_seconds() / 25
    most = min(
        cost.table_capacity(plan.problem(plan.model)) / max(fits_at_once, 1), 10 / plan.search_seconds()
    )
    return max(2, int(most))
