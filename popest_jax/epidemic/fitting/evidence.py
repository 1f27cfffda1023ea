"""Compare models from their posterior draws: the marginal likelihood, and leave-one-out prediction."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp, softmax

if TYPE_CHECKING:
    from popest_jax.inference.mixture import Mixture

Points = Float[np.ndarray, "point parameter"]
Values = Float[np.ndarray, " draw"]

UNRELIABLE_SHAPE = 0.7


class Evidence(NamedTuple):
    """A log marginal likelihood, and its Monte Carlo error."""

    log_value: float
    standard_error: float


class LeaveOneOut(NamedTuple):
    """Each term's log predictive density, and the Pareto shape that says how far to trust it."""

    terms: Float[np.ndarray, " term"]
    shapes: Float[np.ndarray, " term"]


def bridge_evidence(
    log_density: Callable[[Points], Values],
    draws: Points,
    proposal: "Mixture",
    generator: np.random.Generator,
) -> Evidence:
    """The integral of a density, by Meng and Wong's bridge. `proposal` must not be fitted to these draws."""
    offers = proposal.draw(len(draws), generator)
    inside, outside = (log_density(points) - proposal.log_density(points) for points in (draws, offers))
    value = float(np.median(inside))
    above = below = np.ones(1)
    for _ in range(50):
        above = np.exp(outside - np.logaddexp(outside, value))
        below = np.exp(value - np.logaddexp(inside, value))
        value += np.log(above.mean() / below.mean())
    variance = sum(part.var() / part.mean() ** 2 / len(part) for part in (above, below))
    return Evidence(float(value), float(np.sqrt(variance)))


def leave_one_out(log_terms: Float[np.ndarray, "draw term"]) -> LeaveOneOut:
    """Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017). The terms must be normalised."""
    ordered = -np.sort(-log_terms, axis=0)
    tail = int(min(len(ordered) / 5, 3 * np.sqrt(len(ordered))))
    log_weights = ordered[-1] - ordered
    cutoff = np.exp(log_weights[-tail - 1])
    excess = np.exp(log_weights[-tail:]) - cutoff
    # A term that hardly varies has no tail to smooth.
    varies = excess[tail // 4] > 1e-12 * excess[-1] + 1e-300
    shapes = np.where(excess[-1] > 0.5, np.inf, 0.0)
    shapes[varies], scales = _fit_pareto(excess[:, varies])
    steps = -np.log1p(-(np.arange(tail) + 0.5) / tail)[:, None]
    smoothed = cutoff[varies] + scales * np.expm1(np.minimum(shapes[varies] * steps, 500)) / shapes[varies]
    log_weights[-tail:, varies] = np.minimum(np.log(smoothed), 0.0)
    return LeaveOneOut(
        np.subtract(logsumexp(log_weights + ordered, axis=0), logsumexp(log_weights, axis=0)), shapes
    )


def _fit_pareto(excess: Float[np.ndarray, "rank term"]) -> tuple[np.ndarray, np.ndarray]:
    """The generalised Pareto shape and scale of sorted columns, by Zhang and Stephens's (2009) method."""
    count = len(excess)
    points = 30 + int(np.sqrt(count))
    spread = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    ratios = 1 / excess[-1] + spread[:, None] / (3 * excess[count // 4])
    shapes = np.array([np.log1p(-ratio * excess).mean(0) for ratio in ratios])
    weights = softmax(count * (np.log(-ratios / shapes) - shapes - 1), axis=0)
    ratio = (weights * ratios).sum(0)
    shape = np.log1p(-ratio * excess).mean(0)
    return (count * shape + 5) / (count + 10), -shape / ratio
