"""One row per case, or per date and report date, as a series: counted, or with its exact times."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from popest_jax.epidemic.data.intervals import Rows, assembled
from popest_jax.epidemic.data.series import (
    DAY,
    DAYS_IN,
    EPOCH,
    MONTH,
    ExactTimes,
    Reports,
    Series,
    binned,
    check_length,
    on_clock,
    spelled,
)
from popest_jax.errors import EstimationError, InputError

Column = Float[np.ndarray, " row"]

_BINS = 64


class Cases(NamedTuple):
    """NaN marks a time that was not seen.

    Attributes:
        removals: for those `ongoing`, when they were last seen.
        starts: where the onsets name weeks or months, the start of each.
    """

    onsets: Column
    removals: Column
    ongoing: Bool[np.ndarray, " row"]
    starts: Column | None
    reports: Column | None
    imported: Bool[np.ndarray, " row"] | None


def series_from_cases(
    cases: Cases, *, dated: bool, exact: bool, start: float | None, end: float | None, as_of: float | None
) -> Series:
    """`start` and `end` are those of the period in which cases were looked for."""
    notes, known = [], np.isfinite(cases.onsets)
    if not known.any():
        raise EstimationError("No case has a date of onset, so there is no epidemic to fit. Check the data.")
    if not known.all():
        notes.append(f"Left out {(~known).sum():,} of the {len(known):,} cases, which have no time of onset.")
    times = np.floor(cases.onsets) if dated and not exact else cases.onsets
    whole = bool((times[known] % 1 == 0).all())
    if dated and not whole:
        # The day named d runs from d - 1 to d, and a date without an hour stands for its noon.
        times, removals = (np.where(part % 1 > 0, part - 1, part - 0.5) for part in (times, cases.removals))
        cases = cases._replace(removals=removals)
    onsets = times[known]
    if (start is not None and onsets.min() < start + whole) or (end is not None and onsets.max() > end):
        raise InputError(
            f"The onsets run from {spelled(onsets.min(), dated)} to {spelled(onsets.max(), dated)}, which is "
            "not after --start and up to --end. Widen the period, or remove those cases."
        )
    if exact:
        start = _time_zero(onsets, whole, dated, notes) if start is None else start
        last = next(time for time in (end, as_of, onsets.max()) if time is not None)
        return _with_exact_times(
            onsets, cases.removals[known], cases.ongoing[known], start, last, dated, notes
        )
    if np.isfinite(cases.removals).any():
        notes.append("The removal times were not used. They are with --times exact.")
    length = _usual_length(times, cases.starts, dated) if whole and start is None else 1.0
    if start is None:
        start = _time_zero(onsets, whole, dated, notes) - (length - 1)
    local = np.ones(len(times)) if cases.imported is None else 1.0 * ~cases.imported
    now = _now(times, cases.reports, as_of)
    edges = _edges(start, onsets.max() if end is None else end, now if end is None else end, length, dated)
    counted = "day" if dated and length == 1 else "period" if length > 1 else "unit of time"
    notes.append(f"Read {len(onsets):,} rows as one case each, and counted them by {counted}.")
    values = np.column_stack([binned(times, edges, part) for part in (local, local, 1 - local)])
    imported, step = cases.imported is not None, float(np.median(np.diff(edges)))
    series = assembled(
        edges, values[:, : 2 + imported], step, dated, ["imported"] * imported, imported, notes
    )
    return series if cases.reports is None else _reported(series, times, cases.reports, local, now)


def with_reports(
    rows: Rows,
    reports: Column,
    as_of: float | None,
    *,
    dated: bool,
    cumulative: bool | None,
    names: Sequence[str],
    imported: bool,
    notes: list[str],
) -> Series:
    """Counts by their time and by the date on which they became known. A pair with no row had no cases."""
    if (rows.values[:, 1] > rows.values[:, 0]).any():
        raise InputError(
            "Suppressed counts cannot go with report dates. Set the report dates aside with --unused."
        )
    order = np.lexsort((reports, rows.ends))
    times, reports, values = rows.ends[order], reports[order], np.nan_to_num(rows.values[order])
    later, changes = np.diff(times) == 0, np.diff(values[:, 0])
    if cumulative is None and later.sum() >= 10 and np.mean(changes[later] < 0) < 0.05 and values.max() > 3:
        raise InputError(
            "The counts for a date hardly ever fall from one report to the next, so each may be the total "
            "known by then. Give --cumulative if it is, or --no-cumulative if it is the newly reported cases."
        )
    if cumulative:
        values = values - np.append(False, later)[:, None] * np.roll(values, 1, 0)
        notes.append("Each count was read as the total known for its date by its report date.")
    if not np.isfinite(times).any():
        raise EstimationError("No count has a time, so there is no epidemic to fit. Check the data.")
    length = _usual_length(times, None if rows.starts is None else rows.starts[order], dated)
    now = _now(times, reports, as_of)
    edges = _edges(np.nanmin(times) - length, np.nanmax(times), now, length, dated)
    totals = np.column_stack([binned(times, edges, column) for column in values.T])
    if (totals[:, 0] < 0).any():
        raise InputError("The reports for some date add up to less than zero. Correct them.")
    series = assembled(edges, totals, float(np.median(np.diff(edges))), dated, names, imported, notes)
    return _reported(series, times, reports, values[:, 0], now)


def _now(times: Column, reports: Column | None, as_of: float | None) -> float:
    return float(np.nanmax(times if reports is None else np.fmax(times, reports))) if as_of is None else as_of


def _usual_length(times: Column, starts: Column | None, dated: bool) -> float:
    """Of the periods that the times stand for: a week if the dates all fall on one weekday."""
    if starts is not None:
        return float(np.nanmedian(times - starts))
    steps = np.diff(np.unique(times[np.isfinite(times)]))
    if (steps % 1 > 0).any():
        return float(steps.min())
    return 7.0 if dated and len(steps) > 3 and not (steps % 7).any() else 1.0


def _edges(start: float, last: float, now: float, length: float, dated: bool) -> Column:
    """From `start` past the `last` time, and on over each whole period up to `now`."""
    count = max(np.ceil((last - start) / length - 1e-9), np.floor((now - start) / length + 1e-9), 1)
    check_length(count)
    if not dated or length < 28:
        return start + length * np.arange(count + 1)
    first = on_clock(start + 15, True).astype("datetime64[M]")
    edges = (first + np.arange(int(count) + 3) * round(length / DAYS_IN["month"]) * MONTH - EPOCH) / DAY - 1
    return edges[: max(np.searchsorted(edges, last), np.searchsorted(edges, now, "right") - 1) + 1]


def _reported(series: Series, times: Column, reports: Column, counts: Column, now: float) -> Series:
    notes = list(series.notes)
    if len(np.unique(reports[np.isfinite(reports)])) < 2:
        note = "The report dates are all alike, so they say nothing of the delay and were not used."
        return dataclasses.replace(series, notes=(*notes, note))
    if early := counts[reports <= times - series.step].sum():
        notes.append(f"{early:,.0f} cases were reported before their own date, and count as reported on it.")
    # Many cases share their two dates.
    rows = pd.DataFrame({"time": times, "known": reports, "count": counts})
    times, reports, counts = (
        rows.groupby(["time", "known"], dropna=False).sum().reset_index().to_numpy(float).T
    )
    found = Reports(times - series.origin, reports - series.origin, counts, now - series.origin)
    return dataclasses.replace(series, reports=found, notes=tuple(notes))


def _with_exact_times(
    onsets: Column,
    removals: Column,
    ongoing: np.ndarray,
    start: float,
    end: float,
    dated: bool,
    notes: list[str],
) -> Series:
    whole, duration = bool((onsets % 1 == 0).all()), end - start
    if duration <= 0:
        raise EstimationError("Every case is at time zero, so there is no curve to fit. Check the times.")
    periods = np.where(ongoing & np.isnan(removals), end, removals) - onsets
    ended = np.isfinite(periods) & ~ongoing
    times = ExactTimes(onsets - start - 0.5 * whole, periods[ended], periods[ongoing])
    notes.append(
        f"Read {len(onsets):,} exact onsets{', each at the middle of its day' * whole}, "
        f"{ended.sum():,} removals, and {ongoing.sum():,} cases known to be still infectious."
    )
    step = 1.0 if 16 <= duration <= 256 else duration / _BINS
    edges = np.append(np.arange(0, duration - step / 2, step), duration)
    return Series(edges, binned(times.onsets, edges), start, step, dated, tuple(notes), times=times)


def _time_zero(onsets: Column, whole: bool, dated: bool, notes: list[str]) -> float:
    first = float(onsets.min())
    if whole or dated:
        return first - 1 if whole else float(np.floor(first))
    if 0 <= first <= np.ptp(onsets):
        return 0.0
    notes.append(f"Time zero is the first onset, {spelled(first, False)}. --start sets another.")
    return first
