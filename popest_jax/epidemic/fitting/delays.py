"""The delay from a case's date to its report, and so how complete the latest counts are.

Recent dates can show only short delays. The chance that a case's delay is d, given that it is at most d, does
not suffer from that truncation (Lawless 1994), and a product of such chances is the share reported by an age.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import gammainc, softmax, xlog1py, xlogy

from popest_jax.epidemic.data.series import Reports, Series, binned

Intervals = Float[np.ndarray, " interval"]
Triangle = Float[np.ndarray, "interval delay"]

_LONGEST = 120
_HALF_LIFE = 21.0  # Of a report's weight, in units of the delay.
_PRIOR_CASES = 10.0  # What the gamma delay is worth at each length of delay.
_MOST_CASES = 200.0  # A gamma delay is never trusted more than this many cases would warrant.
_LEAST_ERROR = 0.15  # In the log odds: reporting may always have changed since it could last be measured.


class Delay(NamedTuple):
    """For each interval, the share of its cases that has been reported.

    Attributes:
        error: of the log odds of that share, common to all intervals.
        noise: the relative variance of the share, of each interval alone.
        dated: the share of the interval's cases whose date is known.
    """

    completeness: Intervals
    error: Intervals
    noise: Intervals
    dated: Intervals
    mean: float


def estimate_delay(series: Series) -> Delay | None:
    """None for a series without report dates."""
    if (reports := series.reports) is None:
        return None
    unit = 1.0 if series.dated else series.step
    # Delays count from the first day of an interval.
    firsts = series.edges[1:] - series.step + unit
    ages = np.floor((reports.as_of - firsts) / unit + 1e-9).astype(int).clip(0)
    size = min(ages.max() + 1, _LONGEST)
    triangle = _triangle(series, reports, firsts, unit, size)
    so_far, lags = triangle.cumsum(1), ages[:, None] - np.arange(size)
    weights = (lags >= 0) * 0.5 ** (lags.clip(0) / _HALF_LIFE)
    prior, log_tail, tail_variance = _gamma_delay(triangle, so_far, np.sqrt(weights))
    exposure = (weights * so_far).sum(0) + _PRIOR_CASES
    hazards = ((weights * triangle).sum(0) + _PRIOR_CASES * prior) / exposure
    each = np.tile(hazards, (len(ages), 1))
    if series.has_weekdays:
        each = _by_weekday(triangle, so_far, weights, hazards, series.weekdays(series.edges).argmax(1))
    shares = np.exp(log_tail + _beyond(np.log1p(-each.clip(0, 0.999))))
    variance = tail_variance + _beyond(hazards / (1 - hazards.clip(0, 0.999)) / exposure)
    rows, now = np.arange(len(ages)), np.minimum(ages, size - 1)
    completeness = shares[rows, now].clip(1e-4, 1 - 1e-9)
    noise = _scatter(so_far, shares, completeness, weights * (lags > 0))[now]
    error = np.sqrt((variance[now] + noise / 2) / (1 - completeness + 0.01) ** 2 + _LEAST_ERROR**2)
    mean = unit * float(np.sum(1 - shares[-7:].mean(0))) - (series.step - unit) / 2
    return Delay(completeness, error.clip(0, 1.5), noise, _dated_share(series, reports, unit), mean)


def _beyond(terms: Float[np.ndarray, "... delay"]) -> Float[np.ndarray, "... delay"]:
    """The sum over the longer delays."""
    return terms.sum(-1, keepdims=True) - terms.cumsum(-1)


def _triangle(series: Series, reports: Reports, firsts: Intervals, unit: float, size: int) -> Triangle:
    known = np.isfinite(reports.times + reports.known) & (reports.times > 0)
    rows = (np.searchsorted(series.edges, reports.times[known] - 1e-9) - 1).clip(0, len(firsts) - 1)
    delays = np.floor((reports.known[known] - firsts[rows]) / unit + 1e-9).astype(int).clip(0, size - 1)
    triangle = np.zeros((len(firsts), size))
    np.add.at(triangle, (rows, delays), reports.counts[known])
    # A case that was later withdrawn is taken never to have been reported.
    return np.diff(np.minimum.accumulate(triangle.cumsum(1)[:, ::-1], 1)[:, ::-1].clip(0), axis=1, prepend=0)


def _gamma_delay(triangle: Triangle, so_far: Triangle, weights: Triangle) -> tuple[np.ndarray, float, float]:
    """Under a gamma delay: the hazards, and the mean and variance of the log share within the longest age."""
    events, exposure = (weights * triangle).sum(0), (weights * so_far).sum(0)
    means, shapes = (
        grid.reshape(-1, 1) for grid in np.meshgrid(np.geomspace(0.3, 80, 32), np.geomspace(0.7, 20, 7))
    )
    below = gammainc(shapes, (np.arange(len(events)) + 0.5) * shapes / means).clip(1e-200)
    hazards = (np.diff(below, axis=1, prepend=0) / below).clip(1e-6, 1 - 1e-6)
    fit = (xlogy(events, hazards) + xlog1py(exposure - events, -hazards)).sum(1)
    posterior = softmax(fit * min(1, _MOST_CASES / (events.sum() + 1e-9)) - np.log(means[:, 0] / 5) ** 2 / 2)
    log_tail = np.log(below[:, -1])
    return (
        posterior @ hazards,
        float(posterior @ log_tail),
        float(np.cov(log_tail, aweights=posterior, ddof=0)),
    )


def _by_weekday(
    triangle: Triangle, so_far: Triangle, weights: Triangle, hazards: np.ndarray, weekdays: np.ndarray
) -> Triangle:
    """Each weekday's hazards, drawn towards the common ones as far as chance explains the differences."""
    days = np.eye(7)[weekdays].T
    events, exposure = days @ (weights * triangle), days @ (weights * so_far)
    # Of two ways to predict each cell from the other weeks, the better one decides the shrinkage.
    others = events[weekdays] - weights * triangle, exposure[weekdays] - weights * so_far

    def fit(strength: float) -> float:
        predicted = ((others[0] + strength * hazards) / (others[1] + strength)).clip(1e-4, 1 - 1e-4)
        return float(np.sum(weights * (xlogy(triangle, predicted) + xlog1py(so_far - triangle, -predicted))))

    strength = max(np.geomspace(1, 1e6, 7), key=fit)
    return ((events + strength * hazards) / (exposure + strength))[weekdays]


def _scatter(so_far: Triangle, shares: Triangle, completeness: Intervals, weights: Triangle) -> np.ndarray:
    """At each age, how much the share reported has varied between dates that are now nearly complete."""
    totals = (so_far[:, -1] / completeness)[:, None]
    expected, weights = totals * shares, weights * (completeness > 0.7)[:, None] / (1 + 0.05 * totals) ** 2
    excess = (so_far - expected) ** 2 - expected * (1 - shares)
    return ((weights * excess).sum(0) / ((weights * expected**2).sum(0) + 5)).clip(0, 3)


def _dated_share(series: Series, reports: Reports, unit: float) -> Intervals:
    """A case with no date of its own is taken to have the delay of the others reported about then."""
    undated = np.isnan(reports.times) & np.isfinite(reports.known)
    dated = np.isfinite(reports.times + reports.known)
    spread = np.zeros(len(series.counts))
    for known, count in zip(reports.known[undated], reports.counts[undated], strict=True):
        weights = reports.counts[dated].clip(0) * (
            np.exp(-np.abs(reports.known[dated] - known) / (4 * unit)) + 1e-9
        )
        times = known - (reports.known - reports.times)[dated]
        spread += binned(times, series.edges, count * weights / (weights.sum() + 1e-300))
    near = np.exp(-np.abs(np.arange(-8, 9)) / 2)
    seen, unseen = (np.convolve(part, near)[8:-8] for part in (np.nan_to_num(series.counts), spread))
    return (seen + 0.5) / (seen + unseen + 0.5)
