"""From a table of person-years to a checked panel, with a count of everything unusual in it."""

import dataclasses

import numpy as np

from popest_jax.errors import InputError
from popest_jax.formulas.parsing import Factor
from popest_jax.register.data import checks
from popest_jax.register.data import events as kinds
from popest_jax.register.data.covariates import MISSING, Covariate
from popest_jax.register.data.events import among, is_listed
from popest_jax.register.data.findings import Finding, Reading
from popest_jax.register.data.panel import FOUND, NOT_FOUND, Panel, register_mask, running_registers
from popest_jax.register.data.rows import ENTRY, RowMask, Rows, read_rows
from popest_jax.register.data.rules import Listing, disagreeing_repeats, follow_listing, offenders
from popest_jax.register.data.spec import EVENTS, Spec
from popest_jax.register.data.steps import carried
from popest_jax.tables import Table


def read_panel(table: Table, spec: Spec, factors: list[Factor], leave_out: bool) -> Reading:
    """The checked panel, with the columns of `factors`. `leave_out` drops people who break a rule."""
    notes: list[str] = []
    rows, ids, times = read_rows(table, spec, factors, notes)
    columns, count = checks.column_roles(table, spec, factors), len(rows)
    if spec.years is not None:
        rows = rows.take((rows.time >= spec.years[0] - times[0]) & (rows.time <= spec.years[1] - times[0]))
        times = range(times[0], min(times[-1], spec.years[1]) + 1)
    outside = count - len(rows)
    repeat, differs = disagreeing_repeats(rows)
    broken = {"two rows for one year that disagree": rows.person[differs]}
    rows = rows.take(~repeat)
    early = _before_entry(rows, spec, times)
    rows = rows.take(~early)
    if not len(rows):
        raise InputError(
            f"{table.name} has no row at or after anyone's entry. Check the registers, years and entry_time."
        )
    times = range(times[0] + int(rows.time.min()), times[-1] + 1)
    rows = dataclasses.replace(rows, time=rows.time - rows.time.min())
    rows, late = _from_entry(rows, times)

    listing = follow_listing(rows, spec, _in_stock(rows, spec, times))
    broken |= {
        rule: rows.person[mask]
        for rule, mask in (listing.broken | _faults_at_entry(table, rows, spec, times)).items()
    }
    left_out = offenders(broken, ids, table.name, leave_out)
    findings = [
        Finding("rows read", len(table)),
        Finding("rows that repeat another exactly", int((repeat & ~differs).sum()), "counted once"),
        *[Finding("rows outside the spec's years", outside, "left out")] * (spec.years is not None),
        *[Finding("people whose first row is after their entry", late, "listed and silent until then")]
        * bool(late),
        Finding("empty rows before a person's entry", int(early.sum()), "skipped"),
        *(
            Finding(f"people with {rule}", count, "left out")
            for rule, count in left_out.groupby("rule").size().items()
        ),
    ]
    if len(left_out):
        rows = rows.take(~np.isin(rows.person, left_out.index))
        if not len(rows):
            raise InputError(
                f"Everyone in {table.name} breaks a rule, such as {left_out['rule'].iloc[0]}. Check the spec."
            )
        listing = follow_listing(rows, spec, _in_stock(rows, spec, times))
    _refuse_blanks(table, rows, spec, listing)
    findings += _unscored(rows, spec, times, listing)
    rows, kind = rows.take(~listing.after_death), listing.kind[~listing.after_death]
    if spec.known_presence is not None:
        rows = _with_usable_answers(rows, kind, spec, findings)
    panel = _panel(rows, kind, spec, times, findings)
    checks.check_years(table, panel, notes)
    checks.refuse_silent_years(table, panel)
    registers = f"{len(spec.registers)} register{'s' * (len(spec.registers) > 1)}"
    events = f"recorded events: {', '.join(spec.events)}" if spec.events else "no recorded events"
    read = f"{len(panel.counts):,} people on {registers}, by year from {times[0]} to {times[-1]}; {events}"
    return Reading(panel, ids[rows.person[panel.bounds[:-1]]], findings, notes, left_out, read, columns)


def _entry_times(rows: Rows, where: np.ndarray | slice) -> np.ndarray:
    return np.asarray(rows.covariates[ENTRY].at(where))


def _before_entry(rows: Rows, spec: Spec, times: range) -> RowMask:
    """Leading rows that only fill a grid: their register cells are blank, or they precede `entry_time`."""
    filler = np.zeros(len(rows), bool)
    if rows.blank.any():
        filler = rows.blank & (2 ** len(spec.registers) - 1) == running_registers(spec, times)[rows.time]
    if ENTRY in rows.covariates:
        filler |= _entry_times(rows, slice(None)) - times[0] > rows.time
    filler &= (rows.pattern == 0) & (rows.events == 0)
    return carried(filler, rows.first | ~filler) if filler.any() else filler


def _from_entry(rows: Rows, times: range) -> tuple[Rows, int]:
    """Give a silent row at their entry to those whose first row is later, unless that row is a return."""
    if ENTRY not in rows.covariates:
        return rows, 0
    firsts = np.flatnonzero(rows.first & ~rows.event("reimmigration"))
    entry = np.maximum(_entry_times(rows, firsts) - times[0], 0)
    late = entry < rows.time[firsts]
    if not late.any():
        return rows, 0
    added = firsts[late] + np.arange(late.sum())
    rows = rows.take(np.insert(np.arange(len(rows)), firsts[late], firsts[late]))
    rows.time[added] = entry[late]
    rows.pattern[added] = rows.events[added] = rows.blank[added] = rows.known[added] = 0
    return rows, len(added)


def _with_usable_answers(rows: Rows, kind: np.ndarray, spec: Spec, findings: list[Finding]) -> Rows:
    """A survey is the truth about a listed person, except where a recorded event says otherwise."""
    absent, open_ = rows.known == NOT_FOUND, among(kind, kinds.LISTED, kinds.STOCK)
    must_be_present = np.roll(
        among(kind, kinds.DIED, kinds.EMIGRATED) & (rows.time == np.roll(rows.time, 1) + 1), -1
    )
    at_odds = np.where(
        absent, is_listed(kind) & (~open_ | must_be_present), (rows.known == FOUND) & ~is_listed(kind)
    )
    known = rows.known * (open_ & ~at_odds)
    allowed = register_mask(spec, spec.false_positives)
    pattern = np.where(known == NOT_FOUND, rows.pattern & allowed, rows.pattern)
    findings += [
        Finding("person-years of known presence", int(np.count_nonzero(known))),
        Finding("answers on presence that a recorded event rules out", int(at_odds.sum()), "not used"),
        Finding(
            "rows with register activity while known to be absent",
            int((pattern != rows.pattern).sum()),
            "the activity is not scored",
        ),
    ]
    return dataclasses.replace(rows, known=known, pattern=pattern)


def _in_stock(rows: Rows, spec: Spec, times: range) -> RowMask:
    in_stock = (rows.time == 0) & (spec.first_year == "stock")
    if ENTRY in rows.covariates:
        # Those who are known to have arrived in the first year are present in it, like any arrival.
        in_stock[in_stock] = _entry_times(rows, in_stock) != times[0]
    return in_stock


def _faults_at_entry(table: Table, rows: Rows, spec: Spec, times: range) -> dict[str, RowMask]:
    first, broken = rows.first, {}
    for key, column in rows.covariates.items():
        missing = first & (column.codes == MISSING)
        if key == ENTRY:
            missing &= (rows.time == 0) & (spec.first_year == "stock")
            late = first.copy()
            late[first] = _entry_times(rows, first) - times[0] > rows.time[first]
            broken[f"a record before their {spec.entry_time!r}"] = late
        broken[f"{table.column(str(spec.entry_time) if key == ENTRY else key)!r} missing at entry"] = missing
    return broken


def _refuse_blanks(table: Table, rows: Rows, spec: Spec, listing: Listing) -> None:
    """A blank among cells that say no is accepted only where it could not matter."""
    if not rows.blank.any():
        return
    scored = among(listing.kind, kinds.LISTED, kinds.STOCK, kinds.RETURNED)
    columns = [(name, scored) for name in spec.registers]
    columns += [(spec.events.get(event), ~listing.after_death) for event in EVENTS]
    for bit, (name, matters) in enumerate(columns):
        if name is not None and (blank := matters & (rows.blank >> bit & 1 == 1)).any():
            cells = np.zeros(len(table), bool)
            cells[rows.place[blank]] = True
            years = ", or give the years in which it runs under [register_years]" * (name in spec.registers)
            raise table.fault(name, cells, "is neither yes nor no", f"Write 1 or 0{years}.")


def _unscored(rows: Rows, spec: Spec, times: range, listing: Listing) -> list[Finding]:
    kind, active = listing.kind, rows.pattern != 0
    unlisted = among(kind, kinds.UNLISTED, kinds.LOST)
    died, returned = rows.event("death"), rows.event("reimmigration")
    left = rows.event("emigration") | rows.event("struck_off")
    stopped = (2 ** len(spec.registers) - 1) ^ running_registers(spec, times)
    counted = {
        "rows with register activity in the year of a death, emigration or removal": (
            active & ~is_listed(kind) & ~unlisted,
            "the activity is not scored",
        ),
        "rows with register activity while unlisted": (active & unlisted, "the activity is not scored"),
        "rows with activity on a register outside its years": (
            rows.pattern & stopped.astype(rows.pattern.dtype)[rows.time] != 0,
            "that register is not scored",
        ),
        "deaths recorded while unlisted": (died & (unlisted | (kind == kinds.EMIGRATED)), "not scored"),
        "people who left or died in their first year": (
            among(kind, kinds.GONE, kinds.DEAD_ON_ARRIVAL),
            "the event is not scored",
        ),
        "years with both a departure and a return": (left & returned, "the two cancel"),
        "people whose first row is a return": (rows.first & returned & ~left, "taken as arrivals"),
    }
    return [
        Finding(what, int(np.count_nonzero(mask)), treatment) for what, (mask, treatment) in counted.items()
    ]


def _panel(rows: Rows, kind: np.ndarray, spec: Spec, times: range, findings: list[Finding]) -> Panel:
    starts = np.flatnonzero(rows.first)
    entry = rows.time[starts] + float(times[0])
    if ENTRY in rows.covariates:
        entry = np.fmin(entry, _entry_times(rows, starts))
    covariates, gaps = {}, np.zeros(len(rows), bool)
    for key, (codes, values) in rows.covariates.items():
        if key != ENTRY:
            missing = codes == MISSING
            covariates[key] = Covariate(carried(codes, ~missing) if missing.any() else codes, values)
            gaps |= missing
    death = np.full(len(starts), len(times), np.int16)
    deaths = np.flatnonzero(rows.event("death"))
    death[np.searchsorted(starts, deaths, side="right") - 1] = rows.time[deaths]
    pattern = rows.pattern & running_registers(spec, times).astype(rows.pattern.dtype)[rows.time]
    bounds = np.append(starts, len(rows))
    arrivals = kind == kinds.ARRIVED
    has_records = bool(
        pattern[arrivals].any() and not (rows.blank[arrivals] & 2 ** len(spec.registers) - 1).any()
    )
    if spec.score_arrivals and not has_records:
        raise InputError("score_arrivals needs the registers filled in for the years of arrival. Remove it.")
    arrays = (bounds, rows.time, kind, pattern, rows.known, covariates, entry, death)
    panel = Panel(spec, times, *arrays, has_arrival_records=has_records).under(spec)
    person_years = int(panel.lengths.sum())
    findings += [
        Finding("rows with a covariate missing", int(gaps.sum()), "the last known value is used"),
        Finding(
            "removals in the year after a sure sign of life",
            panel.removals_at_once(),
            "removal in the year of leaving gets a coefficient of its own",
        ),
        Finding("people", len(starts)),
        Finding("person-years followed", person_years),
        Finding("person-years without a row", person_years - len(rows)),
        Finding("people first seen in the last year", int((rows.time[starts] == len(times) - 1).sum())),
    ]
    return panel
