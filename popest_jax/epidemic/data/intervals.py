"""Rows of counts as a series: their spacing, gaps, running totals and corrections."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.data.series import Series, check_length, on_clock, spelled
from popest_jax.errors import InputError, first_few

Column = Float[np.ndarray, " row"]
# The least and the most that each count can be, then any imported cases, then each further stream.
Values = Float[np.ndarray, "row value"]

GAPS = ("zero", "unreported", "accumulated")

_LONG_SERIES = 10
_ROUNDING = 0.03  # Times such as 0.33, 0.67, 1 are evenly spaced.


class Rows(NamedTuple):
    """A table's counts. `starts` is None where only the ends of the intervals are given."""

    starts: Column | None
    ends: Column
    values: Values


def series_from_counts(
    rows: Rows,
    *,
    dated: bool,
    gaps: str | None,
    cumulative: bool | None,
    periods: bool,
    names: Sequence[str],
    imported: bool,
    notes: list[str],
) -> Series:
    """Rows with the same time are added up.

    Args:
        cumulative: None when nothing says whether the counts are running totals.
        periods: whether the starts are those of named weeks or months, and so beyond doubt.
        names: of the values after the first two. The first is that of the `imported` cases, if there are any.
    """
    ends, firsts, places = np.unique(rows.ends, return_index=True, return_inverse=True)
    values = np.zeros((len(ends), rows.values.shape[1]))
    np.add.at(values, places, rows.values)
    if cumulative is None:
        check_not_running_totals(values[:, 0], notes)
    if cumulative and gaps not in (None, "accumulated"):
        raise InputError("Running totals already hold the cases in any gap. Leave out --gaps.")
    gaps = "accumulated" if cumulative else gaps
    if rows.starts is None:
        starts = _implied_starts(ends, dated, gaps, notes)
    else:
        starts = (
            rows.starts[firsts] if periods else _given_starts(rows.starts[firsts], ends, dated, gaps, notes)
        )
    edges, values = _without_gaps(starts, ends, values, dated, gaps, notes)
    step = float(np.median(ends - starts))
    if cumulative:
        edges, values = _differenced(edges, values, notes)
    skipped = _skipped(edges, values, gaps, notes)
    if skipped.any():
        edges, values = _merged(edges, np.where(skipped[:, None], np.nan_to_num(values), values), skipped)
    if skipped.any() or cumulative:
        step = float(np.median(np.diff(edges))) if len(values) else step
    check_length(len(values))
    edges, values = _without_negatives(edges, values, dated, notes)
    return assembled(edges, values, step, dated, names, imported, notes)


def assembled(
    edges: Column,
    values: Values,
    step: float,
    dated: bool,
    names: Sequence[str],
    imported: bool,
    notes: list[str],
) -> Series:
    """The series that has these values between these edges."""
    low, high, *rest = values.T
    if absent := int(np.isnan(low).sum()):
        notes.append(f"{absent:,} of the {len(low):,} intervals have no report. They are not read as zero.")
    if suppressed := int((high > low).sum()):
        notes.append(
            f"{suppressed:,} counts are known only by their range, and were fitted by its probability."
        )
    if np.isinf(high).any():
        raise InputError("A suppressed count has no upper limit. Write it as a range, or leave it empty.")
    others = {name: np.where(counts < 0, np.nan, counts) for name, counts in zip(names, rest, strict=True)}
    notes += [
        f"Negative counts of {name} were left out."
        for name, c in zip(names, rest, strict=True)
        if (c < 0).any()
    ]
    return Series(
        edges - edges[0],
        low,
        float(edges[0]),
        step,
        dated,
        tuple(notes),
        highs=high if suppressed else None,
        imported=np.nan_to_num(others.pop(names[0])) if imported else None,
        streams=others,
    )


def check_not_running_totals(counts: Column, notes: list[str]) -> None:
    """Ask about counts that never fall, or that fall as seldom as corrected totals do."""
    known = counts[np.isfinite(counts)]
    if len(known) < 3 or known[-1] <= known[0]:
        return
    falls = np.diff(known) < 0
    if len(known) < _LONG_SERIES:
        note = (
            "The counts never fall, and were read as new cases. If they are running totals, give "
            "--cumulative."
        )
        notes += [note] * (not falls.any())
        return
    # New cases vary from one interval to the next at least as Poisson counts do, and totals far less.
    smooth = np.median(np.diff(known, 2) ** 2 / (6 * known[1:-1].clip(1))) < 0.05 and np.median(known) > 20
    rare = len(known) >= 20 and falls.sum() <= len(known) / 20 and (known[:-1][falls] > 30).all()
    recovers = known[-1] >= 0.98 * np.sort(known)[-2] and not (falls[-1] and falls[-2])
    if not falls.any() or (recovers and (rare or (smooth and falls.mean() < 0.2))):
        raise InputError(
            f"The {len(known):,} counts {'hardly ever' if falls.any() else 'never'} fall, so they may "
            "be running totals. Give --cumulative if they are, or "
            "--no-cumulative if each is the new cases in its "
            "interval."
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


def _differenced(edges: Column, totals: Values, notes: list[str]) -> tuple[Column, Values]:
    known = np.isfinite(totals[:, 0])
    if (totals[known, 1] > totals[known, 0]).any():
        known &= totals[:, 1] == totals[:, 0]
    if not known.any():
        return edges, totals
    notes.append("The counts were read as running totals, and differenced.")
    if not known.all():
        notes.append(
            f"{(~known).sum():,} totals are empty or suppressed, so their cases count with the next total."
        )
    edges, values = edges[np.append(True, known)], np.diff(totals[known], axis=0, prepend=0)
    rates = values[:, 0] / np.diff(edges)
    if len(values) > 1 and values[0, 0] > 2 + rates[1:4].max() * (edges[1] - edges[0]):
        notes.append(
            f"The first total, {values[0, 0]:,.0f}, holds earlier cases too, so the series starts after it."
        )
        return edges[1:], values[1:]
    return edges, values


def _skipped(edges: Column, values: Values, gaps: str | None, notes: list[str]) -> np.ndarray:
    """The rows whose cases are in a later row: the empty ones, or all but one in each week."""
    counts, daily = values[:, 1], bool((np.diff(edges) == 1).all())
    filled = np.flatnonzero(counts > 0)
    weekly = daily and len(filled) >= 3 and np.median(counts[filled]) >= 5 and not (np.diff(filled) % 7).any()
    if weekly and gaps not in ("zero", "unreported"):
        skipped = (np.arange(len(counts)) - filled[0]) % 7 > 0
        if gaps is None and np.isnan(counts[skipped]).all():
            raise _ambiguous("Only one day in each week has a count.")
        notes.append(
            "Only one day in each week has cases, so they were read as that week's. --gaps zero undoes this."
        )
        return skipped
    empty = np.isnan(counts) & (gaps == "accumulated")
    if empty.any():
        notes.append(f"The cases of the {empty.sum():,} empty rows were read as being in the next count.")
    return empty


def _merged(edges: Column, values: Values, skipped: np.ndarray) -> tuple[Column, Values]:
    """Each skipped interval joined to the next. Those at the end have not been reported yet."""
    kept = np.flatnonzero(~skipped)
    if not len(kept):
        return edges, np.nan * values
    merged = np.add.reduceat(values[: kept[-1] + 1], np.append(0, kept[:-1] + 1))
    edges = edges[np.append(0, kept + 1)]
    if len(kept) > 2 and np.ptp(lengths := np.diff(edges[1:])) == 0 and edges[1] - edges[0] < lengths[0]:
        edges[0] = edges[1] - lengths[0]
    return edges, merged


def _without_gaps(
    starts: Column, ends: Column, counts: Values, dated: bool, gaps: str | None, notes: list[str]
) -> tuple[Column, Values]:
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
    return np.insert(edges, places + 1, np.concatenate(added)), np.insert(counts, places, filling, 0)


def _without_negatives(edges: Column, counts: Values, dated: bool, notes: list[str]) -> tuple[Column, Values]:
    """Merge each correction with the intervals before it, until their sum is not negative."""
    if not (negative := counts[:, 0] < 0).any():
        return edges, counts
    kept_edges, kept = [edges[0]], []
    for end, count in zip(edges[1:], counts, strict=True):
        while count[0] < 0:
            if not kept:
                raise InputError(
                    f"The negative count at {spelled(end, dated)} takes back more cases than were reported "
                    "before it. Correct it, or leave the cell empty."
                )
            count = count + np.nan_to_num(kept.pop())
            kept_edges.pop()
        kept_edges.append(end)
        kept.append(count)
    when = first_few(spelled(end, dated) for end in edges[1:][negative])
    notes.append(
        f"A negative count (at {when}) was read as a correction, and merged with the intervals before it "
        "until their sum was not negative. The total is unchanged."
    )
    return np.array(kept_edges), np.array(kept)
