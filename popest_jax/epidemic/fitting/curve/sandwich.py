"""How much more a maximum likelihood estimate varies than the curve's likelihood claims.

That likelihood treats people as independent, but one early case changes everyone's hazard. Near the estimate
the score is a weighted sum of the counts. The filter's equations give their covariance, and so the score's
variance J, and the estimate has the covariance H^-1 J H^-1 for the information H (Godambe 1960).
"""

import jax
import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.fitting.curve.target import Target, filter_values, inspect
from popest_jax.epidemic.fitting.outlook import smoothed
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.solvers.smoothing import Trace
from popest_jax.errors import EstimationError
from popest_jax.inference.laplace import Square, jacobian, neighbours
from popest_jax.inference.matrices import floored_eigh

Weights = Float[np.ndarray, "interval coordinate"]

_NO_CASES = 1e-12


def score_moments(
    target: Target, mode: np.ndarray, reporting: Reporting, known: dict[str, float]
) -> tuple[Weights, Square, Square]:
    """The counts' weights in the score, the information H, and the score's variance J."""
    size, used = len(target.coordinates.curve_names), len(reporting.series.counts)
    found, reported = inspect(target, neighbours(mode, size)), reporting.series.reported
    p = filter_values(target, {name: values[:1] for name, values in found.items()}, known)
    means = reported * found["expected"][0, :used]
    gradients, cv = reported[:, None] * jacobian(found["expected"][:, :used]), p["cv"][0]
    if target.is_chain:
        weights, noise = _chain_weights(means, gradients, p["size"][0], cv)
    else:
        weights = gradients / (means + (cv * means) ** 2 + _NO_CASES)[:, None]
        noise = weights * (cv * means)[:, None]
    course = reporting.past()
    unseen = course._replace(track=course.track._replace(observed=0 * course.track.observed))
    information, by_mean = weights.T @ gradients, weights * means[:, None]
    thinning = (1 - p["reporting"][0]) * weights.T @ by_mean
    variance = (
        noise.T @ noise + thinning + _epidemic_variance(smoothed(reporting.system, p, unseen)[2], by_mean)
    )
    if target.data.removals is not None:
        rates = target.model.dynamics.removal_rate(filter_values(target, found, known))
        own = float(target.data.removals[0]) * np.outer(*[jacobian(np.log(rates))] * 2)
        information, variance = information + own, variance + own
    return weights, information, variance


def stretch_at(target: Target, mode: np.ndarray, reporting: Reporting, known: dict[str, float]) -> Square:
    """What calibration does to a distance from the mode. No direction is narrowed."""
    _, information, variance = score_moments(target, mode, reporting, known)
    size = len(variance)
    if not np.isfinite(variance).all():
        raise EstimationError(
            "The epidemic's randomness cannot be computed at this estimate. Fix the infectious period with "
            "--fix, or give --no-calibration for the plain intervals."
        )
    stretch, ridge = np.eye(len(mode)), 1e-6 * np.eye(size)
    scale = np.sqrt(np.diagonal(information + ridge))
    values, vectors = floored_eigh((information + ridge) / np.outer(scale, scale), 1e-14)
    whitening = vectors / np.sqrt(values) / scale[:, None]
    inflation, rotation = np.linalg.eigh(whitening.T @ (variance + ridge) @ whitening)
    directions = whitening @ rotation
    stretch[:size, :size] = directions * np.sqrt(np.maximum(inflation, 1.0)) @ np.linalg.inv(directions)
    return stretch


def _chain_weights(
    means: np.ndarray, gradients: Weights, population: float, cv: float
) -> tuple[Weights, Weights]:
    """A count enters its own term, and lowers the number at risk in every later one.

    Also gives the effect of each interval's noise. That noise moves cases in time and invents none, so it
    reaches only its own term.
    """
    at_risk = np.maximum(population - np.cumsum(means) + means, 1e-9 * population)
    hazard = np.minimum(means / at_risk, 1 - 1e-9)[:, None]
    spread = at_risk[:, None] * hazard * (1 - hazard)
    own = (gradients + hazard * (np.cumsum(gradients, 0) - gradients)) / (
        spread + (cv * spread) ** 2 + _NO_CASES
    )
    return own + np.cumsum((own * hazard)[::-1], 0)[::-1] - own * hazard, own * cv * spread


def _epidemic_variance(trace: Trace, weights: Weights) -> Square:
    """Of a weighted sum of the logarithms of the intervals' masses, summed backwards in time."""
    parts = jax.device_get((trace.transition, *trace.corrections[0][:2]))
    transitions, directions, gains = (part[..., 0] for part in parts)
    later, half = np.zeros((transitions.shape[1], weights.shape[1])), np.zeros((weights.shape[1],) * 2)
    for index in reversed(range(len(weights))):
        own = np.outer(directions[index], weights[index])
        half += np.outer(weights[index], gains[index] @ (later + own / 2))
        later = transitions[index].T @ (later + own)
    return half + half.T
