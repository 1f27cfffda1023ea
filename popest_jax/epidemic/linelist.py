"""One row per case, as a series: counted by day, or with its exact times."""

import numpy as np
from jaxtyping import Bool, Float

from popest_jax.epidemic.series import ExactTimes, Series, check_length, spelled
from popest_jax.errors import EstimationError, InputError

Column = Float[np.ndarray, " row"]

_BINS = 64


def series_from_cases(
    onsets: Column,
    removals: Column,
    ongoing: Bool[np.ndarray, " row"],
    *,
    dated: bool,
    exact: bool,
    start: float | None,
    end: float | None,
) -> Series:
    """NaN marks a time that was not seen. For those `ongoing`, `removals` is when they were last seen."""
    notes, known = [], np.isfinite(onsets)
    if not known.any():
        raise EstimationError("No case has a date of onset, so there is no epidemic to fit. Check the data.")
    if not known.all():
        notes.append(f"Left out {(~known).sum():,} of the {len(known):,} cases, which have no time of onset.")
    onsets, removals, ongoing = onsets[known], removals[known], ongoing[known]
    whole = bool((onsets % 1 == 0).all())
    if dated and not whole:
        # The day named d runs from d - 1 to d, so noon on it is d - 1/2.
        onsets, removals = onsets - 1, removals - 1
    start = _time_zero(onsets, whole, dated, notes) if start is None else start
    if onsets.min() < start + whole or (end is not None and onsets.max() > end):
        raise InputError(
            f"The onsets run from {spelled(onsets.min(), dated)} to "
            f"{spelled(onsets.max(), dated)}, which is not "
            "after --start and up to --end. Widen the period, or remove those cases."
        )
    if not exact:
        days = np.ceil((onsets.max() if end is None else end) - start)
        check_length(days)
        notes.append(
            f"Read {len(onsets):,} rows as one case each, and counted them "
            f"by {'day' if dated else 'unit of time'}."
        )
        if np.isfinite(removals).any():
            notes.append("The removal times were not used. They are with --times exact.")
        edges = np.arange(max(days, 1) + 1.0)
        return Series(edges, _binned(onsets - start, edges), start, 1.0, dated, tuple(notes))
    duration = (onsets.max() if end is None else end) - start
    if duration <= 0:
        raise EstimationError("Every case is at time zero, so there is no curve to fit. Check the times.")
    periods = np.where(ongoing & np.isnan(removals), start + duration, removals) - onsets
    ended = np.isfinite(periods) & ~ongoing
    times = ExactTimes(onsets - start - 0.5 * whole, periods[ended], periods[ongoing])
    notes.append(
        f"Read {len(onsets):,} exact onsets{', each at the middle of its day' * whole}, "
        f"{ended.sum():,} removals, "
        f"and {ongoing.sum():,} cases known to be still infectious."
    )
    step = 1.0 if 16 <= duration <= 256 else duration / _BINS
    edges = np.append(np.arange(0, duration - step / 2, step), duration)
    return Series(edges, _binned(times.onsets, edges), start, step, dated, tuple(notes), times=times)


def _time_zero(onsets: Column, whole: bool, dated: bool, notes: list[str]) -> float:
    first = float(onsets.min())
    if whole or dated:
        return first - 1 if whole else float(np.floor(first))
    if 0 <= first <= np.ptp(onsets):
        return 0.0
    notes.append(f"Time zero is the first onset, {spelled(first, False)}. --start sets another.")
    return first


def _binned(times: Column, edges: Float[np.ndarray, " edge"]) -> Float[np.ndarray, " interval"]:
    intervals = np.clip(np.searchsorted(edges, times) - 1, 0, len(edges) - 2)
    return np.bincount(intervals, minlength=len(edges) - 1).astype(float)
