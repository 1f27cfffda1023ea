"""How much more the estimates vary than the likelihood claims, because one case changes everyone's hazard.

Near the estimate the score is a weighted sum of the counts. Its variance under the stochastic epidemic comes
from the linear noise approximation, and the sandwich formula does the rest.
"""

from typing import Any

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.randomness import Track, follow, path_draws
from popest_jax.epidemic.target import Target, inspect, logs_in
from popest_jax.errors import EstimationError
from popest_jax.inference import sandwich
from popest_jax.inference.laplace import neighbours, slopes

Weights = Float[np.ndarray, "interval coordinate"]


def calibrate(
    target: Target, mode: Float[np.ndarray, " coordinate"]
) -> tuple[sandwich.Adjustment, sandwich.Adjustment]:
    """The adjustment around the mode: in the coordinates of the search, and in those that `Target` takes."""
    coordinates, bins = target.coordinates, target.counted
    size, reported = len(coordinates.curve_names), np.asarray(bins.grid.reported)
    found = inspect(target, neighbours(mode, size))
    logs = logs_in(found)
    draw = path_draws(
        target, {name: values[:1] for name, values in found.items()}, bins.weekdays, len(reported)
    )
    means, gradients = reported * found["expected"][0], reported[:, None] * slopes(found["expected"])
    cv, reporting = draw["cv"][0], draw["reporting"][0]
    if target.is_chain:
        weights = _chain_weights(means, gradients, float(draw["N"][0]), cv)
    else:
        weights = gradients / (means + (cv * means) ** 2 + 1e-100)[:, None]
    information = weights.T @ gradients
    variance = weights.T @ (weights * (means * (1 - reporting) + (cv * means) ** 2)[:, None])
    per_share = (reported * draw["pattern"][0] * draw["N"][0] * reporting)[:, None]
    variance += _epidemic_variance(target, draw, weights * per_share)
    if target.data.removals is not None and "gamma" in coordinates.names:
        own, shared = _removal_terms(target, logs, information, reporting)
        information, variance = information + own, variance + own + shared
    precision = 1e-6 * np.eye(size)
    for name, prior in coordinates.priors.items():
        direction = slopes(logs[target.scale_name if name == "total" else name]) / prior.spread
        precision += target.prior_weight * np.outer(direction, direction)
    if not np.isfinite(variance + information).all():
        raise EstimationError(
            "The epidemic's randomness cannot be computed at this estimate. Fix the infectious period with "
            "--fix, or give --no-calibration for the plain intervals."
        )
    adjustment = sandwich.adjustment(
        mode[:size], slopes(found["log_likelihood"]), information, variance, precision
    )
    if target.adjustment is None:
        return adjustment, adjustment
    folded = coordinates.fold(logs, np).T
    return adjustment, adjustment.carried(folded[0], slopes(folded))


def _chain_weights(means: np.ndarray, gradients: Weights, population: float, cv: float) -> Weights:
    """A count enters its own term, and lowers the number at risk in every later one."""
    at_risk = np.maximum(population - np.cumsum(means) + means, 1e-9 * population)
    hazard = np.minimum(means / at_risk, 1 - 1e-9)[:, None]
    spread = at_risk[:, None] * hazard * (1 - hazard)
    own = (gradients + hazard * (np.cumsum(gradients, 0) - gradients)) / (
        spread + (cv * spread) ** 2 + 1e-100
    )
    return own + np.cumsum((own * hazard)[::-1], 0)[::-1] - own * hazard


def _epidemic_variance(target: Target, draw: dict[str, np.ndarray], weights: Weights) -> np.ndarray:
    """The variance of a weighted sum of the intervals' masses, summed backwards over the shocks in each."""
    grid, nothing = target.counted.grid, np.zeros(len(weights))
    track: Any = (grid.edges, grid.changes, nothing, nothing, nothing)
    found = follow(Track(target.model.dynamics, *track), draw, ["transition", "noise"])
    transitions, noises = found["transition"][0], found["noise"][0]
    effects = np.zeros((len(weights) + 1, transitions.shape[1], weights.shape[1]))
    for index in reversed(range(len(weights))):
        effects[index, -1] += weights[index]
        effects[index - 1] = transitions[index].T @ effects[index]
    return np.einsum("jap,jaq->pq", effects[:-1], noises @ effects[:-1])


def _removal_terms(
    target: Target, logs: dict[str, np.ndarray], information: np.ndarray, reporting: float
) -> tuple[np.ndarray, np.ndarray]:
    """The infectious periods' information, and the covariance of their score with that of the onsets.

    Long periods also cause more cases. The covariance of any statistic with the complete data's score for a
    parameter is the derivative of its mean, so no further solve is needed.
    """
    ended = float(np.asarray(target.data.removals)[0])
    rate = np.exp(logs["gamma"]) - (0.0 if target.degree is None else np.exp(logs["beta"]) / target.degree)
    direction = slopes(np.log(rate))
    held = [name for name in logs if name not in ("gamma", "R0", "total", "cv")]
    if target.data.population is None:
        held.remove("N")
    jacobian = np.array([slopes(logs[name]) for name in ("gamma", *held)])
    along = np.linalg.pinv(jacobian)[:, 0] * rate[0] / np.exp(logs["gamma"][0])
    recorded = ended * reporting / float(np.sum(target.data.counts))
    shared = recorded * np.outer(information @ along, direction)
    return ended * np.outer(direction, direction), shared + shared.T
