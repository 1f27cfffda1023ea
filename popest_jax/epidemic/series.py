"""One outbreak's data, checked: counts on intervals from time zero and, if they are known, exact times."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import ArrayLike, Float

from popest_jax.errors import EstimationError, InputError
from popest_jax.results import format_number

DAY = np.timedelta64(86_400, "s")
EPOCH = np.datetime64("1970-01-01", "s")
MOST_INTERVALS = 4096

_EPOCH_WEEKDAY = 3  # A Thursday.


class ExactTimes(NamedTuple):
    """Onsets, the infectious periods that ended, and the lengths so far of those that had not."""

    onsets: Float[np.ndarray, " case"]
    periods: Float[np.ndarray, " ended"]
    censored: Float[np.ndarray, " ongoing"]


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """`counts[j]`, NaN if unreported, fell between `edges[j]` and `edges[j + 1]`.

    Attributes:
        origin: time zero on the data's own clock, which for dates counts days from 1970.
        step: the usual length of an interval.
    """

    edges: Float[np.ndarray, " edge"]
    counts: Float[np.ndarray, " interval"]
    origin: float
    step: float
    dated: bool
    notes: tuple[str, ...] = ()
    population: float | None = None
    times: ExactTimes | None = None

    @property
    def cases(self) -> float:
        return float(np.nansum(self.counts))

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
        weights = np.nan_to_num(self.counts)
        within = np.average(np.diff(self.edges) ** 2 / 12, weights=weights)
        return float(np.sqrt(np.cov(self.middles, aweights=weights, ddof=0) + within))

    def labels(self, times: Float[ArrayLike, "..."]) -> Any:
        """Times since zero as the data write them."""
        return on_clock(self.origin + np.asarray(times, float), self.dated)

    def weekdays(self, edges: Float[np.ndarray, " edge"]) -> Float[np.ndarray, "interval 7"]:
        """Each interval's share in each day of the week: from Monday for dates, else from days 1, 8, 15..."""
        # The day named d runs from d - 1 to d.
        clock = (self.origin + edges + (1 + _EPOCH_WEEKDAY) * self.dated)[:, None] - np.arange(7)
        days = np.diff(clock // 7 + np.minimum(clock % 7, 1), axis=0) + 1e-300
        return days / days.sum(1, keepdims=True)

    def checked(self) -> "Series":
        if self.cases == 0:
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


def on_clock(values: Float[ArrayLike, "..."], dated: bool) -> Any:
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
    if intervals > MOST_INTERVALS:
        raise InputError(
            f"The series has {intervals:,.0f} intervals, and the limit is {MOST_INTERVALS:,}. "
            "Look for a mistyped "
            "time, or add the counts up over longer intervals."
        )
