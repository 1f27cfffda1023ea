"""One outbreak's data, checked: counts on intervals from time zero and, if they are known, exact times."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float

from popest_jax.errors import EstimationError, InputError
from popest_jax.results import format_number

DAY, MONTH = np.timedelta64(86_400, "s"), np.timedelta64(1, "M")
EPOCH = np.datetime64("1970-01-01", "s")
MOST_INTERVALS = 4096
DAYS_IN = {"day": 1.0, "week": 7.0, "month": 365.25 / 12, "year": 365.25}

_EPOCH_WEEKDAY = 3  # A Thursday.
_LONG_WAIT = 5


class ExactTimes(NamedTuple):
    """Onsets, the infectious periods that ended, and the lengths so far of those that had not."""

    onsets: Float[np.ndarray, " case"]
    periods: Float[np.ndarray, " ended"]
    censored: Float[np.ndarray, " ongoing"]


class Reports(NamedTuple):
    """`counts` cases of these `times` became known at `known`. Either may be NaN, and both count from zero.

    Attributes:
        as_of: the time up to which reports had come in.
    """

    times: Float[np.ndarray, " row"]
    known: Float[np.ndarray, " row"]
    counts: Float[np.ndarray, " row"]
    as_of: float


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """`counts[j]`, NaN if unreported, fell between `edges[j]` and `edges[j + 1]`.

    Attributes:
        origin: time zero on the data's own clock, which for dates counts days from 1970.
        step: the usual length of an interval.
        highs: where some counts are suppressed, the most that each can be. `counts` is then the least.
        imported: cases infected elsewhere, which `counts` leaves out.
        streams: further counts on the same intervals, such as deaths, by name.
        prevalence: whether the counts are of those ill at each interval's end.
        unit: of time, if it is known.
        scale: how many units of time make one on the data's own clock.
    """

    edges: Float[np.ndarray, " edge"]
    counts: Float[np.ndarray, " interval"]
    origin: float
    step: float
    dated: bool
    notes: tuple[str, ...] = ()
    population: float | None = None
    times: ExactTimes | None = None
    highs: Float[np.ndarray, " interval"] | None = None
    imported: Float[np.ndarray, " interval"] | None = None
    streams: Mapping[str, Float[np.ndarray, " interval"]] = dataclasses.field(default_factory=dict)
    reports: Reports | None = None
    prevalence: bool = False
    unit: str | None = None
    scale: float = 1.0

    @property
    def cases(self) -> float:
        """The cases so far: at least, if some are suppressed. Of prevalence, the most at one time."""
        return float(np.nanmax(self.counts, initial=0) if self.prevalence else np.nansum(self.counts))

    @property
    def typical(self) -> Float[np.ndarray, " interval"]:
        """The counts, with a suppressed one at the middle of its range."""
        return self.counts if self.highs is None else (self.counts + self.highs) / 2

    @property
    def has_weekdays(self) -> bool:
        """Whether the counts are on whole days, more often than weekly, for two weeks or more."""
        return (
            self.unit in (None, "day")
            and self.step < 7
            and self.edges[-1] >= 14
            and not (self.edges % 1).any()
        )

    @property
    def usual_horizon(self) -> int:
        """How many intervals a forecast has by default: 14 days, or 4 of any other length."""
        return 14 if self.step < 2 and (self.unit == "day" or (self.unit is None and self.step == 1)) else 4

    @property
    def lengths(self) -> Float[np.ndarray, " interval"]:
        return np.diff(self.edges)

    @property
    def clock(self) -> str:
        """The name of the column of times in tables."""
        return "date" if self.dated else "time"

    @property
    def reported(self) -> np.ndarray:
        return np.isfinite(self.counts)

    @property
    def middles(self) -> Float[np.ndarray, " interval"]:
        return (self.edges[:-1] + self.edges[1:]) / 2

    @property
    def spread(self) -> float:
        """The standard deviation of the cases' times: the outbreak's own time scale."""
        weights = np.nan_to_num(self.typical)
        within = np.average(np.diff(self.edges) ** 2 / 12, weights=weights)
        return float(np.sqrt(np.cov(self.middles, aweights=weights, ddof=0) + within))

    def labels(self, times: Float[ArrayLike, "..."]) -> Any:
        """Times since zero as the data write them."""
        return on_clock((self.origin + np.asarray(times, float)) / self.scale, self.dated)

    def spelled(self, time: float) -> str:
        """A time since zero, for a sentence."""
        return spelled((self.origin + time) / self.scale, self.dated)

    def future_edges(self, count: int) -> Float[np.ndarray, " edge"]:
        """The last edge, and those of `count` more intervals. Months follow the calendar."""
        last = self.labels(self.edges[-1] + 1)
        if self.dated and self.step >= 28 and last == last.astype("datetime64[M]"):
            length = round(self.step / DAYS_IN["month"]) * MONTH
            months = last.astype("datetime64[M]") + np.arange(count + 1) * length
            return (months - EPOCH) / DAY - 1 - self.origin
        return self.edges[-1] + self.step * np.arange(count + 1)

    def rescaled(self, scale: float) -> "Series":
        """In a unit of time that is this many times shorter."""
        reports, times = self.reports, self.times
        return dataclasses.replace(
            self,
            edges=self.edges * scale,
            origin=self.origin * scale,
            step=self.step * scale,
            scale=scale,
            times=times and ExactTimes(*(part * scale for part in times)),
            reports=reports
            and Reports(reports.times * scale, reports.known * scale, reports.counts, reports.as_of * scale),
        )

    def between(self, first: int, last: int) -> "Series":
        """The intervals from `first` up to `last`, with time zero at their start."""
        chosen, zero, reports = slice(first, last), self.edges[first], self.reports
        return dataclasses.replace(
            self,
            edges=self.edges[first : last + 1] - zero,
            origin=self.origin + zero,
            counts=self.counts[chosen],
            highs=None if self.highs is None else self.highs[chosen],
            imported=None if self.imported is None else self.imported[chosen],
            streams={name: counts[chosen] for name, counts in self.streams.items()},
            reports=reports
            and Reports(reports.times - zero, reports.known - zero, reports.counts, reports.as_of - zero),
        )

    def as_known_after(self, intervals: int) -> "Series":
        """The series as it stood at the end of this many intervals."""
        early, reports = dataclasses.replace(self.between(0, intervals), times=None), self.reports
        if reports is None:
            return early
        as_of = float(early.edges[-1])
        kept = np.fmax(reports.times, reports.known) <= as_of
        reports = Reports(reports.times[kept], reports.known[kept], reports.counts[kept], as_of)
        counts = np.maximum(binned(reports.times, early.edges, reports.counts), 0)
        return dataclasses.replace(early, counts=counts, reports=reports)

    def from_first_case(self) -> "Series":
        """Without a long run of zeros at the start: there was no outbreak yet."""
        seen = np.nan_to_num(self.counts) + (0 if self.imported is None else np.nan_to_num(self.imported))
        first = min(int(np.argmax(seen > 0)), len(seen) - 3)
        if first < _LONG_WAIT or self.times is not None or not (self.counts[:first] == 0).any():
            return self
        note = f"The fit starts at the first case, after {first:,} intervals with none."
        return dataclasses.replace(self.between(first, len(seen)), notes=(*self.notes, note))

    def weekdays(self, edges: Float[np.ndarray, " edge"]) -> Float[np.ndarray, "interval 7"]:
        """Each interval's share in each day of the week: from Monday for dates, else from days 1, 8, 15..."""
        # The day named d runs from d - 1 to d.
        clock = (self.origin + edges + (1 + _EPOCH_WEEKDAY) * self.dated)[:, None] - np.arange(7)
        days = np.diff(clock // 7 + np.minimum(clock % 7, 1), axis=0) + 1e-300
        return days / days.sum(1, keepdims=True)

    def checked(self) -> "Series":
        """The series, if an epidemic can be fitted to it."""
        if not np.nansum(self.typical):
            raise EstimationError(
                "Every count is zero or empty, so there is no epidemic to fit. Check the data."
            )
        if self.population is not None and self.cases > self.population:
            raise InputError(
                f"There are {self.cases:,.0f} cases, more than the --population of {self.population:,.0f}. "
                "Correct the population, or leave it out to have it estimated."
            )
        if (intervals := int(self.reported.sum())) < 3:
            raise EstimationError(
                f"A curve needs at least 3 intervals with a count, and this series has {intervals}."
            )
        return self


def binned(
    times: Float[np.ndarray, " row"],
    edges: Float[np.ndarray, " edge"],
    counts: Float[np.ndarray, " row"] | None = None,
) -> Float[np.ndarray, " interval"]:
    """The number of times, or the sum of their counts, in each interval. Unknown times are left out."""
    known = np.isfinite(times)
    intervals = np.clip(np.searchsorted(edges, times[known] - 1e-9) - 1, 0, len(edges) - 2)
    return np.bincount(intervals, None if counts is None else counts[known], len(edges) - 1).astype(float)


def on_clock(values: Float[ArrayLike, "..."], dated: bool) -> Any:
    """Values on the data's clock, as dates or as plain numbers."""
    if not dated:
        return np.round(values, 10)
    seconds = np.round(np.clip(np.asarray(values) * 86_400, -6e10, 2.5e11))
    return EPOCH + seconds.astype("timedelta64[s]")


def spelled(value: float, dated: bool) -> str:
    """A time on the data's clock, for a message."""
    if dated:
        return str(pd.Timestamp(on_clock(np.ceil(value), True)).date())
    return format_number(value) if abs(value) < 1000 else f"{value:.10g}"


def check_length(intervals: float) -> None:
    """Refuse a series that is too long, before it is laid out."""
    if intervals > MOST_INTERVALS:
        raise InputError(
            f"The series has {intervals:,.0f} intervals, and the limit is {MOST_INTERVALS:,}. "
            "Look for a mistyped "
            "time, or add the counts up over longer intervals."
        )
