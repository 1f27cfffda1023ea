"""The variance of the score under the stochastic epidemic and its reporting.

Near the estimate the score is a weighted sum of the counts, and the linear noise approximation gives their
covariance.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.randomness import Track, follow, path_draws, track_size
from popest_jax.epidemic.target import Target
from popest_jax.errors import EstimationError
from popest_jax.inference.laplace import Square

Weights = Float[np.ndarray, "interval coordinate"]
Draw = dict[str, np.ndarray]

_NO_CASES = 1e-12
_DEVIATIONS = 3.0  # Chance is taken never to reach further than this many standard deviations.


def score_moments(
    target: Target, found: Mapping[str, np.ndarray], gradients: Weights
) -> tuple[Square, Square]:
    """The information and the score's variance, at the first point found, for these slopes of the means."""
    bins = target.counted
    reported = np.asarray(bins.grid.reported)
    draw = path_draws(
        target, {name: values[:1] for name, values in found.items()}, bins.weekdays, len(reported)
    )
    means, gradients = reported * found["expected"][0], reported[:, None] * gradients
    if draw["cv"][0] and not target.is_chain:
        draw = _with_reporting_noise(target, draw, means)
    cv, reporting = draw["cv"][0], draw["reporting"][0]
    if target.is_chain:
        weights, overdispersion = _chain_weights(means, gradients, float(draw["N"][0]), cv)
    else:
        weights = gradients / (means + (cv * means) ** 2 + _NO_CASES)[:, None]
        overdispersion = weights * (cv * means)[:, None]
    variance = overdispersion.T @ overdispersion + (1 - reporting) * weights.T @ (weights * means[:, None])
    per_share = (reported * draw["pattern"][0] * draw["N"][0] * reporting)[:, None]
    variance += _epidemic_variance(target, draw, weights * per_share)
    if not np.isfinite(variance).all():
        raise EstimationError(
            "The epidemic's randomness cannot be computed at this estimate. Fix the infectious period with "
            "--fix, or give --no-calibration for the plain intervals."
        )
    return weights.T @ gradients, variance


def _with_reporting_noise(target: Target, draw: Draw, means: Float[np.ndarray, " interval"]) -> Draw:
    """Draw two conclusions from the noise in the reports, as far as the counts really show any."""
    cv, shown = draw["cv"][0], _noise_shown(target, draw)
    # The posterior averages over `cv`, and is wider than at its mode, as a t is wider than a normal. A
    # stretch found at the mode would pass that on to the epidemic's part of the variance, which is known.
    parts = cv**2 * means / (1 + cv**2 * means)
    excess = len(target.coordinates.curve_names) / (parts.sum() + 1) + 2 / (parts @ parts + 1)
    averaged = "cv" in target.coordinates.names and target.prior_weight > 0
    typical = cv * np.sqrt(1 + averaged * shown * min(excess, 1.0))
    # The more cases go unreported, the larger and steadier the epidemic behind the counts. Without a
    # population they cannot tell how many do, so the largest share is taken, which gives the widest
    # intervals. A share that varies must leave room below 1 to do so.
    room = _DEVIATIONS * typical * np.sqrt(shown) * (target.data.population is None)
    return draw | {
        "cv": np.array([typical]),
        "N": draw["N"] * (1 + room),
        "reporting": draw["reporting"] / (1 + room),
    }


def _noise_shown(target: Target, draw: Draw) -> float:
    """From 0 to 1: how plainly the counts stray from one-step predictions that have no overdispersion.

    The estimate of `cv` cannot say, since it also takes up the prior and the epidemic's own randomness.
    """
    found = _followed(target, draw | {"cv": np.zeros(1)}, ["mean", "variance"], filtered=True)
    reporting, bins = draw["reporting"][0], target.counted
    reports = np.asarray(bins.grid.reported) * draw["N"][0] * reporting * draw["pattern"][0]
    means = reports * found["mean"]
    variances = reports**2 * found["variance"] + np.maximum(1 - reporting * draw["pattern"][0], 0) * means
    excess = np.sum((np.asarray(bins.counts) - means) ** 2 - variances)
    deviations = np.nan_to_num(excess / np.sqrt(2 * np.sum(variances**2) + _NO_CASES))
    return float(1 - (_DEVIATIONS / max(deviations, _DEVIATIONS)) ** 2)


def _followed(
    target: Target, draw: Draw, keep: Sequence[str], *, filtered: bool = False
) -> dict[str, np.ndarray]:
    """One epidemic over the series' intervals, `filtered` by its counts or not."""
    bins, size = target.counted, len(target.counted.counts)
    padded = partial(np.pad, pad_width=(0, track_size(target) - size))
    observed = padded(np.asarray(bins.grid.reported) * filtered)
    edges = padded(bins.grid.edges, mode="edge")
    track: Any = (edges, bins.grid.changes, padded(bins.counts), observed, 0 * observed)
    draw = draw | {"pattern": padded(draw["pattern"][0], mode="edge")[None], "shock": 0 * observed[None]}
    found = follow(Track(target.model.dynamics, *track), draw, keep)
    return {name: values[0, :size] for name, values in found.items()}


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


def _epidemic_variance(target: Target, draw: Draw, weights: Weights) -> np.ndarray:
    """The variance of a weighted sum of the intervals' masses, summed backwards over the shocks in each."""
    found = _followed(target, draw, ["transition", "noise"])
    transitions, noises = found["transition"], found["noise"]
    effects = np.zeros((len(weights) + 1, transitions.shape[1], weights.shape[1]))
    for index in reversed(range(len(weights))):
        effects[index, -1] += weights[index]
        effects[index - 1] = transitions[index].T @ effects[index]
    return np.einsum("jap,jaq->pq", effects[:-1], noises @ effects[:-1])
