"""Rows of counts as a series: their spacing, gaps, running totals and corrections."""

import math

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.series import Series, check_length, on_clock, spelled
from popest_jax.errors import InputError, first_few

Column = Float[np.ndarray, " row"]

GAPS = ("zero", "unreported", "accumulated")

_LONG_SERIES = 10
_ROUNDING = 0.03  # Times such as 0.33, 0.67, 1 are evenly spaced.


def series_from_counts(
    starts: Column | None,
    ends: Column,
    counts: Column,
    *,
    dated: bool,
    gaps: str | None,
    cumulative: bool | None,
) -> Series:
    """`cumulative` is None when nothing says whether the counts are running totals."""
    order = np.argsort(ends, kind="stable")
    ends, counts, notes = ends[order], counts[order], []
    if len(repeats := np.unique(ends[1:][np.diff(ends) == 0])):
        raise InputError(
            f"More than one row has the time {first_few(spelled(time, dated) for time in repeats)}. "
            "If the rows belong to several groups, name their column with --by; otherwise add them up."
        )
    if cumulative is None:
        _check_not_running_totals(counts, notes)
    if starts is None:
        starts = _implied_starts(ends, dated, "accumulated" if cumulative and not gaps else gaps, notes)
    else:
        starts = _given_starts(starts[order], ends, dated, gaps, notes)
    if cumulative:
        starts, ends, counts = _differenced(starts, ends, counts, notes)
        if gaps not in (None, "accumulated"):
            raise InputError("Running totals already hold the cases in any gap. Leave out --gaps.")
        gaps = "accumulated"
    step = float(np.median(ends - starts))
    edges, counts = _without_gaps(starts, ends, counts, dated, gaps, notes)
    check_length(len(counts))
    edges, counts = _without_negatives(edges, counts, dated, notes)
    if absent := int(np.isnan(counts).sum()):
        notes.append(
            f"{absent:,} of the {len(counts):,} intervals have no report. They are not read as zero."
        )
    return Series(edges - edges[0], counts, float(edges[0]), step, dated, tuple(notes))


def _check_not_running_totals(counts: Column, notes: list[str]) -> None:
    known = counts[np.isfinite(counts)]
    if len(known) < 3 or (np.diff(known) < 0).any() or known[0] == known[-1]:
        return
    if len(known) >= _LONG_SERIES:
        raise InputError(
            f"The {len(known):,} counts never fall, so they may be running totals. "
            "Give --cumulative if they are, or --no-cumulative if each is the new cases in its interval."
        )
    notes.append(
        "The counts never fall, and were read as new cases. If they are running totals, give --cumulative."
    )


def _implied_starts(ends: Column, dated: bool, gaps: str | None, notes: list[str]) -> Column:
    steps = np.diff(ends)
    if not len(steps):
        return ends - 1
    monthly = dated and ((steps >= 28) & (steps <= 31)).all() and _same_day_of_month(ends)
    if monthly or np.ptp(steps) <= _ROUNDING * steps.min() * (steps % 1 > 0).any():
        return np.append(ends[0] - np.median(steps), ends[:-1])
    if gaps is None:
        lengths = first_few(f"{step:g}" for step in np.unique(steps.round(6)))
        first = spelled(ends[np.argmax(steps > steps.min())], dated)
        raise _ambiguous(
            f"The rows are unevenly spaced, with steps of {lengths}; the first gap follows {first}."
        )
    if gaps == "accumulated":
        notes.append(
            "Each count was read as all the cases since the row before, and the first as covering "
            f"{steps[0]:g}, like the second."
        )
        return np.append(ends[0] - steps[0], ends[:-1])
    unit = math.gcd(*steps.astype(np.int64).tolist()) if (steps % 1 == 0).all() else steps.min()
    return np.append(ends[0] - unit, np.where(steps < unit * (1 + _ROUNDING), ends[:-1], ends[1:] - unit))


def _same_day_of_month(ends: Column) -> bool:
    dates = pd.DatetimeIndex(on_clock(ends, True))
    return bool(dates.is_month_end.all() or dates.day.nunique() == 1)


def _given_starts(starts: Column, ends: Column, dated: bool, gaps: str | None, notes: list[str]) -> Column:
    between = starts[1:] - ends[:-1]
    whole = (starts % 1 == 0).all() and (ends % 1 == 0).all()
    # 1 to 7 January and then 8 to 14 January leave no day out.
    if whole and len(between) and (between.min() == 1 if dated else (between == 1).all() and gaps is None):
        notes.append("Each interval was read as including both its first and its last day.")
        starts = starts - 1
    overlap = np.append(False, starts[1:] < ends[:-1] - 1e-9 * (ends - starts)[1:])
    if (bad := overlap | (starts >= ends)).any():
        raise InputError(
            f"The interval ending at {first_few(spelled(end, dated) for end in ends[bad])} "
            "overlaps another, or "
            "does not end after it starts. Correct the times, or name a column of groups with --by."
        )
    return starts


def _ambiguous(problem: str) -> InputError:
    return InputError(
        f"{problem} Say what the gaps mean: --gaps zero (no cases), --gaps unreported (not known), "
        "or --gaps accumulated (their cases are in the next row)."
    )


def _differenced(
    starts: Column, ends: Column, totals: Column, notes: list[str]
) -> tuple[Column, Column, Column]:
    known = np.isfinite(totals)
    if not known.any():
        return starts, ends, totals
    notes.append(
        "The counts were read as running totals, and differenced. The first is its interval's cases."
    )
    if not known.all():
        notes.append(
            f"{(~known).sum():,} totals are empty, so their cases count with the next total, if any."
        )
    return np.append(starts[0], ends[known][:-1]), ends[known], np.diff(totals[known], prepend=0)


def _without_gaps(
    starts: Column, ends: Column, counts: Column, dated: bool, gaps: str | None, notes: list[str]
) -> tuple[Column, Column]:
    edges, unit = np.append(starts[0], ends), float(np.median(ends - starts))
    after = np.flatnonzero(starts[1:] - ends[:-1] > 1e-9 * unit)
    if len(after) and gaps is None:
        raise _ambiguous(
            f"No interval covers the time after {first_few(spelled(ends[row], dated) for row in after)}."
        )
    if not len(after) or gaps == "accumulated":
        return edges, counts
    pieces = np.maximum(np.round((starts[after + 1] - ends[after]) / unit), 1)
    check_length(len(counts) + pieces.sum())
    pieces = pieces.astype(int)
    added = [
        np.linspace(ends[row], starts[row + 1], count + 1)[1:]
        for row, count in zip(after, pieces, strict=True)
    ]
    notes.append(f"{pieces.sum():,} intervals that no row covers were read as {gaps}.")
    places = np.repeat(after + 1, pieces)
    filling = 0.0 if gaps == "zero" else np.nan
    return np.insert(edges, places + 1, np.concatenate(added)), np.insert(counts, places, filling)


def _without_negatives(edges: Column, counts: Column, dated: bool, notes: list[str]) -> tuple[Column, Column]:
    """Merge each correction with the intervals before it, until their sum is not negative."""
    if not (negative := counts < 0).any():
        return edges, counts
    kept_edges, kept = [edges[0]], []
    for end, count in zip(edges[1:], counts, strict=True):
        while count < 0:
            if not kept:
                raise InputError(
                    f"The negative count at {spelled(end, dated)} takes back more cases than were reported "
                    "before it. Correct it, or leave the cell empty."
                )
            count += np.nan_to_num(kept.pop())
            kept_edges.pop()
        kept_edges.append(end)
        kept.append(count)
    when = first_few(spelled(end, dated) for end in edges[1:][negative])
    notes.append(
        f"A negative count (at {when}) was read as a correction, and merged with the intervals before it "
        "until their sum was not negative. The total is unchanged."
    )
    return np.array(kept_edges), np.array(kept)
