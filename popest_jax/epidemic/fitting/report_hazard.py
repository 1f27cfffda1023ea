"""The hazard with which a case that is still unreported is reported on a date j, d intervals after its own:

    log h(d, j) = shape(d) + pace(j),    pace(j) = walk(j) + own(j) + weekday(j)

The pace belongs to the date of the report, and its steps have heavy tails. So when a backlog is cleared, or
reporting speeds up once an outbreak is known, that is not read as a surge of cases. Dates on which next to
nothing came in form one batch with the next date, since their reports may only have been held back.

Given how many cases of an interval have been reported in all, their batches are multinomial, which is free of
the epidemic's curve. The posterior is Laplace's, with a quasi-likelihood for the overdispersion.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import block_diag

Cells = Float[np.ndarray, "interval report"]
Delays = Int[np.ndarray, "interval report"]
Effects = Float[np.ndarray, " effect"]

_KNOTS = np.array([0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 144])
# Early on, the data cannot tell how many cases still wait. In real series that settles at about this daily
# hazard after this many days, within this standard deviation of its logarithm.
_USUAL_HAZARD, _USUAL_WAIT, _USUAL_SPREAD = 0.11, 13, 0.5
_FIRST_BENDS, _LATER_BEND = (1.4, 0.7, 0.7, 0.7), 0.3  # Of the shape, from knot to knot.
_HEAPED, _HEAP = 10, 0.3  # Short delays also have an effect each, since some are customary.
_PACE_SCALES = np.array([0.04, 0.2, 0.7])  # Of the walk's steps, a date's own effect and a weekday's.
_SCALE_WEIGHT, _FREEDOM = 4, 2
_HALF_LIFE = 28  # Of a report date's weight, in intervals, since the shape changes too.
_HIGHEST = 2.5  # Of the log hazard, where all but a few in a million are reported at once.
_LEAST_DISPERSION = 0.005  # Or large counts would bend the pace to fit every flaw in the shape.
_ROUNDS, _LOOSE_ROUNDS, _TOLERANCE = 60, 3, 0.01


class Hazard(NamedTuple):
    """The shape's coefficients and then each report date's pace, with their covariance."""

    basis: Float[np.ndarray, "delay coefficient"]
    base: float
    mode: Effects
    covariance: Float[np.ndarray, "effect effect"]

    @property
    def by_delay(self) -> Float[np.ndarray, " delay"]:
        return np.exp(self.base + self.basis @ self.mode[: self.basis.shape[1]])

    @property
    def by_date(self) -> Float[np.ndarray, " report"]:
        return np.exp(self.mode[self.basis.shape[1] :])

    def at(self, delays: Delays) -> Cells:
        """Zero where the delay is negative."""
        return (delays >= 0) * (self.by_delay[delays.clip(0)] * self.by_date).clip(1e-9, np.exp(_HIGHEST))


def report_weights(count: int) -> Float[np.ndarray, " report"]:
    """How much each report date counts, the latest most."""
    return 0.5 ** (np.arange(count)[::-1] / _HALF_LIFE)


def _shape(longest: int, days: float) -> tuple[Float[np.ndarray, "delay coefficient"], Effects]:
    """A basis that is linear in log(1 + d) between the knots, and its coefficients' standard deviations."""
    knots, places = np.log1p(_KNOTS), np.arange(len(_KNOTS))
    anchor = np.abs(knots - np.log1p(max(_USUAL_WAIT / days, 2))).argmin()
    # One coefficient is the level at the anchor. Each other one bends the shape on its side of that.
    moved = np.where(places < anchor, places[:, None] <= places, places[:, None] >= places)
    moved[:, anchor] = True
    basis = np.column_stack([np.interp(np.log1p(np.arange(longest)), knots, column) for column in moved.T])
    spreads = np.append(_FIRST_BENDS, [_LATER_BEND] * (len(knots) - len(_FIRST_BENDS)))
    spreads[anchor] = _USUAL_SPREAD
    return np.hstack([basis, np.eye(longest, _HEAPED)]), np.append(spreads, [_HEAP] * _HEAPED)


def _pace(count: int, daily: bool) -> tuple[Float[np.ndarray, "report effect"], Int[np.ndarray, " effect"]]:
    """The design of the pace, whose walk runs back from zero today, and each effect's kind."""
    dates = np.arange(count)
    parts = [dates[:, None] < dates[1:], np.eye(count), np.eye(7)[dates % 7] * daily]
    return np.hstack(parts), np.repeat(range(3), [part.shape[1] for part in parts])


def _shares(hazard: Hazard, delays: Delays, batches: Int[np.ndarray, " batch"]) -> tuple[Cells, np.ndarray]:
    """Each batch's share of an interval's reports, and its logarithm's slopes. `batches` are first dates."""
    h, terms, dates = hazard.at(delays), hazard.basis[delays.clip(0)], delays.shape[1]
    shares = np.exp(h - h.cumsum(1)) * -np.expm1(-h)
    shares /= shares.sum(1, keepdims=True)
    # A higher hazard raises its own cell, and leaves fewer cases for the later ones.
    own, h = (h / np.expm1(h + 1e-300))[..., None], h[..., None]
    of_shape = (own + h) * terms - (h * terms).cumsum(1)
    slopes = np.dstack([of_shape, own * np.eye(dates) - h.swapaxes(1, 2) * np.tri(dates, k=-1)])
    slopes = np.add.reduceat(shares[..., None] * (slopes - shares[:, None] @ slopes), batches, 1)
    shares = np.add.reduceat(shares, batches, 1)
    return shares, slopes / (shares[..., None] + 1e-300)


def fit_hazard(
    counts: Cells, delays: Delays, is_open: Bool[np.ndarray, " report"], longest: int, days: float
) -> Hazard:
    """Fisher scoring, in turn with updates of the pace's variances and of the overdispersion.

    Args:
        is_open: whether each report date ends a batch, as the last must.
        longest: the number of delays for which the shape is wanted.
        days: in an interval.
    """
    batches = np.flatnonzero(np.roll(is_open, 1))
    rows = counts.any(1) & (delays[:, 0] < _KNOTS[-1])
    counts, delays = np.add.reduceat(counts[rows], batches, 1), delays[rows]
    (basis, spreads), (pace, kind) = _shape(longest, days), _pace(len(is_open), days == 1)
    design, paced = np.asarray(block_diag(np.eye(len(spreads)), pace)), slice(len(spreads), None)
    totals, possible, scales = counts.sum(1, keepdims=True), delays[:, is_open] >= 0, _PACE_SCALES**2
    # The walk starts loose, or a sudden step would be spread over the other effects and never found.
    variances = np.append(spreads**2, scales[kind] * np.where(kind == 0, 100, 1))
    hazard = Hazard(basis, np.log(min(_USUAL_HAZARD * days, 0.8)), np.zeros(len(design)), np.eye(0))
    effects, dispersion, covariance = np.zeros(len(variances)), 0.1, np.diag(variances)
    for turn in range(_ROUNDS):
        shares, slopes = _shares(hazard, delays, batches)
        expected, deflation = totals * shares, 1 / (1 + dispersion * totals)
        weights, slopes = deflation * report_weights(len(is_open))[is_open], slopes[possible]
        information = design.T @ (slopes.T * (weights * expected)[possible] @ slopes) @ design
        covariance = np.linalg.inv(information + np.diag(1 / variances))
        step = covariance @ (
            (weights * (counts - expected))[possible] @ slopes @ design - effects / variances
        )
        reach = np.abs(design @ step).max()
        effects = effects + step * min(1 if turn < 8 else 0.6, 1 / (reach + 1e-9))
        hazard = hazard._replace(mode=design @ effects)
        if turn > _LOOSE_ROUNDS and reach < _TOLERANCE:
            break
        determined = 1 - np.diag(covariance) / variances
        # MacKay's update of each kind's scale, and then each effect's variance under a t distribution.
        squares = np.bincount(kind, effects[paced] ** 2 * scales[kind] / variances[paced], 3)
        scales = squares + _SCALE_WEIGHT * _PACE_SCALES**2
        scales /= np.bincount(kind, determined[paced], 3) + _SCALE_WEIGHT
        if turn >= _LOOSE_ROUNDS:
            own = effects[paced] ** 2 + np.diag(covariance)[paced]
            variances[paced] = (_FREEDOM * scales[kind] + own) / (_FREEDOM + 1)
        dispersion = _dispersion(counts, expected, weights * deflation, len(counts) + determined.sum())
    return hazard._replace(covariance=design @ covariance @ design.T)


def _dispersion(counts: Cells, expected: Cells, weights: Cells, fitted: float) -> float:
    """By moments, where a cell's variance is its mean times 1 + dispersion x its interval's total."""
    totals = counts.sum(1, keepdims=True)
    kept = 1 - min(fitted / (np.minimum(expected, 1).sum() + 1e-9), 0.5)
    weights = weights * totals / np.maximum(expected, 0.5)
    excess = np.sum(weights * ((counts - expected) ** 2 / kept - expected))
    return float(np.clip((excess + 2) / (np.sum(weights * totals * expected) + 100), _LEAST_DISPERSION, 3))
