"""How much more the estimates vary than the likelihood claims, because one case changes everyone's hazard.

The sandwich formula turns the score's true variance into a stretch of the likelihood.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.score import score_moments
from popest_jax.epidemic.target import Target, inspect, logs_in
from popest_jax.inference import sandwich
from popest_jax.inference.laplace import Laplace, Square, neighbours, slopes

Point = Float[np.ndarray, " coordinate"]

_ROUNDS = 2
_LONGEST_STEP = 0.5  # In the logarithm of the rates. A flat posterior is not normal any further out.
_MOST_LIFT = 4.0
_TWINS_OVERLAP = 0.99  # Bhattacharyya's coefficient of the two curves.


class Local(NamedTuple):
    """Calibration at one peak: what it does to a distance from the mode, and the form that `Target` takes."""

    stretch: Square
    adjustment: sandwich.Adjustment
    jacobian: Square


def calibrated(target: Target, peaks: Sequence[Laplace]) -> tuple[Target, list[Laplace]]:
    """The target with its adjustment, and its peaks as they then are, roughly."""
    data = target.data
    by_skew = "gamma" in target.coordinates.names and data.population is None and data.removals is None
    local = [_at_lower_limit(target, peak) if by_skew else calibrate(target, peak.mode) for peak in peaks[:2]]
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


def _at_lower_limit(target: Target, peak: Laplace) -> Local:
    """Calibration by the noise at R0's lower limit, for when only the curve's skew informs R0.

    A lucky start looks like a larger R0 with more initial cases, and so like an epidemic with less noise. A
    limit must be judged by the noise at that limit, which is found by going there and measuring again.
    """
    names, local = target.coordinates.names, calibrate(target, peak.mode)
    place, is_curve = names.index("gamma"), np.arange(len(peak.mode)) < len(target.coordinates.curve_names)
    ridge = is_curve * peak.covariance[place] / peak.covariance[place, place]
    for _ in range(_ROUNDS):
        deviation = np.sqrt(local.stretch[place] @ peak.covariance @ local.stretch[place])
        local = calibrate(target, peak.mode, peak.mode + min(2 * deviation, _LONGEST_STEP) * ridge)
    return local


def calibrate(target: Target, mode: Point, measured_at: Point | None = None) -> Local:
    coordinates, size = target.coordinates, len(target.coordinates.curve_names)
    found = inspect(target, neighbours(mode, size))
    there = found if measured_at is None else inspect(target, neighbours(measured_at, size))
    adjustment = sandwich.adjustment(mode[:size], slopes(found["log_likelihood"]), *_moments(target, there))
    stretch, jacobian = np.eye(len(mode)), np.eye(size)
    stretch[:size, :size] = np.linalg.inv(adjustment.contraction)
    if target.adjustment is not None:
        folded = coordinates.fold(logs_in(found), np).T
        jacobian = slopes(folded)
        adjustment = adjustment.carried(folded[0], jacobian)
    return Local(stretch, adjustment, jacobian)


def _moments(target: Target, found: dict[str, np.ndarray]) -> tuple[Square, Square, Square]:
    """The information, the score's variance and the prior's precision, from a point and its neighbours."""
    coordinates, logs = target.coordinates, logs_in(found)
    information, variance = score_moments(target, found, slopes(found["expected"]))
    if target.data.removals is not None and "gamma" in coordinates.names:
        own, shared = _removal_terms(target, logs, information)
        information, variance = information + own, variance + own + shared
    precision = 1e-6 * np.eye(len(information))
    for name, prior in coordinates.priors.items():
        direction = slopes(logs[target.scale_name if name == "total" else name]) / prior.spread
        precision += target.prior_weight * np.outer(direction, direction)
    return information, variance, precision


def _lift(target: Target, mode: np.ndarray, rival: np.ndarray) -> float:
    """The gap in log-likelihood between two curves is a score too, and shrinks by its own excess variance.

    That holds only for curves that are alike. So the gap shrinks no more than the noise at either peak
    warrants, and by a few units at most, so that a rival that plainly fits worse stays dismissed. The cap
    is waived for the twin curves that an open scale allows, which differ only by what chance could do.
    """
    found, trust = inspect(target, np.array([mode, rival])), 0.0
    for order in (slice(None), slice(None, None, -1)):
        ordered = {name: values[order] for name, values in found.items()}
        information, variance = score_moments(target, ordered, np.diff(found["expected"], axis=0).T)
        trust = max(trust, min(1.0, (information.item() + 1e-9) / (variance.item() + 1e-9)))
    curves = found["expected"] * np.asarray(target.counted.grid.reported)
    overlap = np.sqrt(curves.prod(0) / curves.sum(1).prod()).sum()
    most = np.inf if target.coordinates.shape_only and overlap > _TWINS_OVERLAP else _MOST_LIFT
    lift = np.clip((trust - 1) * np.diff(found["log_likelihood"]).item(), -most, most)
    # Infectious periods tell the peaks apart directly, whatever the curve does.
    return float(lift) * (target.data.removals is None)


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
