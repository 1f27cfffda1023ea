"""How much more the estimates vary than the likelihood claims, because one case changes everyone's hazard.

Near the estimate the score is a weighted sum of the counts. Its variance under the stochastic epidemic comes
from the linear noise approximation, and the sandwich formula does the rest.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.randomness import Track, follow, path_draws, track_size
from popest_jax.epidemic.target import Target, inspect, logs_in
from popest_jax.errors import EstimationError
from popest_jax.inference import sandwich
from popest_jax.inference.laplace import Laplace, Square, neighbours, slopes

Weights = Float[np.ndarray, "interval coordinate"]

_NO_CASES = 1e-12
_MOST_LIFT = 4.0
_DEVIATIONS = 3.0  # Chance is taken never to reach further than this many standard deviations.


class Local(NamedTuple):
    """Calibration at one peak: what it does to a distance from the mode, and the form that `Target` takes."""

    stretch: Square
    adjustment: sandwich.Adjustment
    jacobian: Square


def calibrated(target: Target, peaks: Sequence[Laplace]) -> tuple[Target, list[Laplace]]:
    """The target with its adjustment, and its peaks as they then are, roughly."""
    local = [calibrate(target, peak.mode) for peak in peaks[:2]]
    widened = [
        peak._replace(covariance=one.stretch @ peak.covariance @ one.stretch.T)
        for peak, one in zip(peaks, local, strict=False)
    ]
    adjustment = sandwich.alone(local[0].adjustment)
    if len(local) > 1:
        size, lift = len(adjustment.gate), _lift(target, peaks[0].mode, peaks[1].mode)
        spreads = [
            one.jacobian @ peak.covariance[:size, :size] @ one.jacobian.T
            for peak, one in zip(widened, local, strict=True)
        ]
        adjustment = sandwich.blended(local[0].adjustment, local[1].adjustment, spreads[0] + spreads[1], lift)
        widened[1] = widened[1]._replace(value=widened[1].value + lift)
    return dataclasses.replace(target, adjustment=adjustment), [*widened, *peaks[2:]]


def calibrate(target: Target, mode: Float[np.ndarray, " coordinate"]) -> Local:
    coordinates, size = target.coordinates, len(target.coordinates.curve_names)
    found = inspect(target, neighbours(mode, size))
    logs = logs_in(found)
    information, variance = _score_moments(target, found, slopes(found["expected"]))
    if target.data.removals is not None and "gamma" in coordinates.names:
        own, shared = _removal_terms(target, logs, information)
        information, variance = information + own, variance + own + shared
    precision = 1e-6 * np.eye(size)
    for name, prior in coordinates.priors.items():
        direction = slopes(logs[target.scale_name if name == "total" else name]) / prior.spread
        precision += target.prior_weight * np.outer(direction, direction)
    adjustment = sandwich.adjustment(
        mode[:size], slopes(found["log_likelihood"]), information, variance, precision
    )
    stretch, jacobian = np.eye(len(mode)), np.eye(size)
    stretch[:size, :size] = np.linalg.inv(adjustment.contraction)
    if target.adjustment is not None:
        folded = coordinates.fold(logs, np).T
        jacobian = slopes(folded)
        adjustment = adjustment.carried(folded[0], jacobian)
    return Local(stretch, adjustment, jacobian)


def _lift(target: Target, mode: np.ndarray, rival: np.ndarray) -> float:
    """The gap in log-likelihood between two curves is a score too, and shrinks by its own excess variance.

    That holds only for curves that are alike. So the gap shrinks no more than the noise at either peak
    warrants, and by a few units at most: a rival that plainly fits worse stays dismissed.
    """
    found, trust = inspect(target, np.array([mode, rival])), 0.0
    for order in (slice(None), slice(None, None, -1)):
        ordered = {name: values[order] for name, values in found.items()}
        information, variance = _score_moments(target, ordered, np.diff(found["expected"], axis=0).T)
        trust = max(trust, min(1.0, (information.item() + 1e-9) / (variance.item() + 1e-9)))
    lift = np.clip((trust - 1) * np.diff(found["log_likelihood"]).item(), -_MOST_LIFT, _MOST_LIFT)
    # Infectious periods tell the peaks apart directly, whatever the curve does.
    return float(lift) * (target.data.removals is None)


def _score_moments(
    target: Target, found: Mapping[str, np.ndarray], gradients: Weights
) -> tuple[Square, Square]:
    """The information and the score's variance, at the first point found, for these slopes of the means."""
    bins = target.counted
    reported = np.asarray(bins.grid.reported)
    draw = path_draws(
        target, {name: values[:1] for name, values in found.items()}, bins.weekdays, len(reported)
    )
    means, gradients = reported * found["expected"][0], reported[:, None] * gradients
    if target.data.population is None:
        share = _largest_share(target, draw)
        draw |= {"N": draw["N"] / share, "reporting": draw["reporting"] * share}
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


def _largest_share(target: Target, draw: dict[str, np.ndarray]) -> float:
    """The most of the cases that can have been reported, for when no population says.

    The more go unreported, the larger and steadier the epidemic behind the counts. The counts cannot tell
    how many do, so the largest share is taken, which gives the widest intervals. That is 1, unless they show
    reporting noise: a share that varies must leave room below 1 to do so.
    """
    cv, counts = draw["cv"][0], np.asarray(target.counted.counts)
    if not cv:
        return 1.0
    # The estimate of `cv` also takes up the prior and the epidemic's own noise. So it counts only as far as
    # the counts stray from one-step predictions that allow for a fully reported epidemic.
    found = _followed(target, draw | {"cv": np.zeros(1)}, ["mean", "variance"], filtered=True)
    reports = np.asarray(target.counted.grid.reported) * draw["N"][0] * draw["pattern"][0]
    misses, variances = counts - reports * found["mean"], reports**2 * found["variance"]
    excess = np.nan_to_num(np.sum(misses**2 - variances) / np.sqrt(2 * np.sum(variances**2) + _NO_CASES))
    shown = cv * np.sqrt(1 - (_DEVIATIONS / max(excess, _DEVIATIONS)) ** 2)
    return float(1 / (1 + _DEVIATIONS * shown))


def _followed(
    target: Target, draw: dict[str, np.ndarray], keep: Sequence[str], *, filtered: bool = False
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


def _epidemic_variance(target: Target, draw: dict[str, np.ndarray], weights: Weights) -> np.ndarray:
    """The variance of a weighted sum of the intervals' masses, summed backwards over the shocks in each."""
    found = _followed(target, draw, ["transition", "noise"])
    transitions, noises = found["transition"], found["noise"]
    effects = np.zeros((len(weights) + 1, transitions.shape[1], weights.shape[1]))
    for index in reversed(range(len(weights))):
        effects[index, -1] += weights[index]
        effects[index - 1] = transitions[index].T @ effects[index]
    return np.einsum("jap,jaq->pq", effects[:-1], noises @ effects[:-1])


def _removal_terms(
    target: Target, logs: dict[str, np.ndarray], information: np.ndarray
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
    recorded = (
        ended
        * (np.exp(logs["reporting"][0]) if "reporting" in logs else 1.0)
        / float(np.sum(target.data.counts))
    )
    shared = recorded * np.outer(information @ along, direction)
    return ended * np.outer(direction, direction), shared + shared.T
