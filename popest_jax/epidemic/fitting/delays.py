"""How complete each count is, from the dates on which its cases were reported."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

from popest_jax.epidemic.data.series import DAYS_IN, Reports, Series, binned
from popest_jax.epidemic.fitting.report_hazard import Cells, Delays, Hazard, fit_hazard, report_weights

Intervals = Float[np.ndarray, " interval"]

_REPORT_DATES = 84  # The latest ones, to which the hazard is fitted.
_CLOSED, _LATELY = 0.03, 29  # A share of the reports a date, and a number of dates.
_BUSY, _MANY = 3, 20  # Reports a date.
_LONGEST = 365  # Of the delays that count towards their mean, in intervals.
# In the log odds. Reporting may always have changed in a way that the hazard does not describe.
_LEAST_ERROR, _MOST_ERROR = 0.35, 1.5


class Delay(NamedTuple):
    """For each interval, the share of its cases that has been reported.

    Attributes:
        error: of the log odds of that share, common to all intervals.
        noise: the relative variance of the share, of each interval alone.
        dated: the share of the interval's cases whose date is known.
        mean: the mean delay at the pace of the last seven report dates.
    """

    completeness: Intervals
    error: Intervals
    noise: Intervals
    dated: Intervals
    mean: float


class _Triangle(NamedTuple):
    """The cases of each interval known before the first report date, and then by each.

    Attributes:
        is_open: whether reports came in on each date.
        offset: how long after an interval's end the report date with no delay ends.
    """

    so_far: Float[np.ndarray, "interval report+1"]
    delays: Delays
    is_open: Bool[np.ndarray, " report"]
    offset: float


def estimate_delay(series: Series) -> Delay | None:
    """None for a series without report dates."""
    if (reports := series.reports) is None:
        return None
    so_far, delays, is_open, offset = triangle = _triangle(series, reports)
    days = series.step * DAYS_IN[series.unit] if series.unit else 1.0
    hazard = fit_hazard(np.diff(so_far), delays, is_open, max(delays.max() + 1, _LONGEST), days)
    cumulative, spread = _cumulative_hazard(hazard, delays)
    shares = -np.expm1(-cumulative)
    completeness = shares[:, -1].clip(1e-4, 1 - 1e-9)
    error = np.hypot(spread / completeness, _LEAST_ERROR).clip(0, _MOST_ERROR)
    waiting = np.exp(-np.cumsum(hazard.by_delay[:_LONGEST] * hazard.by_date[-7:].mean()))
    mean = float(max(series.step * waiting.sum() + offset, 0))
    return Delay(completeness, error, _scatter(triangle, shares), _dated_share(series, reports), mean)


def _triangle(series: Series, reports: Reports) -> _Triangle:
    """Report dates are as long as the intervals, and count back from the time up to which all is known."""
    beyond = max(np.ceil((reports.as_of - series.edges[-1]) / series.step - 1e-9), 0)
    edges = np.append(series.edges, series.edges[-1] + series.step * np.arange(1, beyond + 1))
    offset, intervals = reports.as_of - edges[-1], len(series.counts)
    known = np.isfinite(reports.times + reports.known) & (reports.times > 0)
    rows = (np.searchsorted(series.edges, reports.times[known] - 1e-9) - 1).clip(0, intervals - 1)
    columns = (np.searchsorted(edges + offset, reports.known[known] - 1e-9) - 1).clip(rows, len(edges) - 2)
    is_open = _open_dates(np.bincount(columns, reports.counts[known].clip(0), len(edges) - 1))
    first = max(len(is_open) - _REPORT_DATES, 0)
    if first:  # A batch is not cut in two.
        first += int(np.argmax(is_open[first - 1 : first + _REPORT_DATES // 3]))
    counts = np.zeros((intervals, len(edges) - first))
    np.add.at(counts, (rows, (columns - first + 1).clip(0)), reports.counts[known])
    # A case that was later withdrawn is taken never to have been reported.
    so_far = np.minimum.accumulate(counts.cumsum(1)[:, ::-1], 1)[:, ::-1].clip(0)
    delays = np.arange(first, len(is_open)) - np.arange(intervals)[:, None]
    return _Triangle(so_far[:, : delays.shape[1] + 1], delays, is_open[first:], offset)


def _open_dates(reported: Float[np.ndarray, " report"]) -> Bool[np.ndarray, " report"]:
    """A date is closed if it has next to nothing of what soon follows.

    Silent dates at the end are cut off if a busy series has lately been closed for as long, or if they follow
    at once on a date with many reports, as no outbreak's end does.
    """
    spans = np.arange(1, _REPORT_DATES + 1)
    following = sliding_window_view(np.append(reported, 0 * spans[1:]), len(spans))
    is_open = reported >= _CLOSED * np.max(following.cumsum(1) / spans, axis=1)
    end = np.flatnonzero(reported).max(initial=0) + 1
    usual = np.diff(np.flatnonzero(is_open[:end][-_LATELY:])).max(initial=1)
    usual = _LATELY if reported[end - 1] >= _MANY else usual
    is_paused = len(reported) - end < usual and reported[:end][-7:].sum() >= 7 * _BUSY
    return is_open[:end] if is_paused else is_open


def _cumulative_hazard(hazard: Hazard, delays: Delays) -> tuple[Cells, Intervals]:
    """By each report date, and its standard error on the last. Earlier dates had the mean pace."""
    h, waited = hazard.at(delays), delays.clip(0)
    before = hazard.by_date.mean() * hazard.by_delay[:, None]
    of_shape, total = ((part.cumsum(0) - part)[waited[:, 0]] for part in (before * hazard.basis, before))
    slopes = np.hstack([of_shape + np.einsum("tj,tjk->tk", h, hazard.basis[waited]), h])
    return total + h.cumsum(1), np.sqrt(np.einsum("tk,tk->t", slopes @ hazard.covariance, slopes).clip(0))


def _scatter(triangle: _Triangle, shares: Cells) -> Intervals:
    """How much the share reported at each interval's present age has varied among nearly complete ones."""
    so_far, ages = triangle.so_far[:, 1:], triangle.delays.clip(0)
    totals = so_far[:, -1:] / shares[:, -1:].clip(1e-4)
    weights = triangle.is_open * report_weights(ages.shape[1]) * (shares[:, -1:] > 0.7)
    weights[:, -1], expected = 0, totals * shares
    excess, size = (
        np.bincount(ages.ravel(), (weights * part / (1 + 0.05 * totals) ** 2).ravel())
        for part in ((so_far - expected) ** 2 - expected * (1 - shares), expected**2)
    )
    return (excess / (size + 5)).clip(0, 3)[ages[:, -1]]


def _dated_share(series: Series, reports: Reports) -> Intervals:
    """A case with no date of its own is taken to have the delay of the others reported about then."""
    unit = 1.0 if series.dated else series.step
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
