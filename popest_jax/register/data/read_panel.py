"""From a table of person-years to a checked panel, with a count of everything unusual in it."""

import dataclasses

import numpy as np

from popest_jax.errors import InputError, first_few
from popest_jax.formulas.parsing import Factor
from popest_jax.register.data import events as kinds
from popest_jax.register.data.covariates import MISSING, Covariate
from popest_jax.register.data.events import among, is_listed
from popest_jax.register.data.findings import Finding, Reading
from popest_jax.register.data.panel import Panel, running_registers
from popest_jax.register.data.rows import ENTRY, RowMask, Rows, read_rows
from popest_jax.register.data.rules import Listing, disagreeing_repeats, follow_listing, offenders
from popest_jax.register.data.spec import EVENTS, Spec
from popest_jax.register.data.steps import carried, distinct
from popest_jax.tables import Table, name_key

MAX_STOPPED_REGISTERS = 12
# With this many people, a year without a single row is a year that the file lacks.
_MANY_PEOPLE = 200
# A register that should show this many people in a year, and shows none, cannot have been running.
SURELY_SEEN = 30


def read_panel(table: Table, spec: Spec, factors: list[Factor], leave_out: bool) -> Reading:
    notes: list[str] = []
    rows, ids, times = read_rows(table, spec, factors, notes)
    repeat, differs = disagreeing_repeats(rows)
    broken = {"two rows for one year that disagree": rows.person[differs]}
    rows = rows.take(~repeat)
    early = _before_entry(rows, spec, times)
    rows = rows.take(~early)
    if not len(rows):
        raise InputError(
            f"{table.name} has no row at or after anyone's entry. Check the registers and entry_time."
        )
    times = range(times[0] + int(rows.time.min()), times[-1] + 1)
    rows = dataclasses.replace(rows, time=rows.time - rows.time.min())

    listing = follow_listing(rows, spec, _in_stock(rows, spec, times))
    broken |= {
        rule: rows.person[mask]
        for rule, mask in (listing.broken | _faults_at_entry(table, rows, spec, times)).items()
    }
    left_out = offenders(broken, ids, table.name, leave_out)
    findings = [
        Finding("rows read", len(table)),
        Finding("rows that repeat another exactly", int((repeat & ~differs).sum()), "counted once"),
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
    panel = _panel(rows, kind, spec, times, findings)
    _check_years(table, panel, notes)
    _refuse_silent_years(table, panel)
    return Reading(panel, ids[rows.person[panel.bounds[:-1]]], findings, notes, left_out)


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
    panel = Panel(spec, times, bounds, rows.time, kind, pattern, covariates, entry, death).under(spec)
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


def _refuse_silent_years(table: Table, panel: Panel) -> None:
    """Scoring a register in a year when it did not run would make present people look absent."""
    spec, times = panel.spec, panel.times
    scored = among(panel.kind, kinds.LISTED, kinds.STOCK, kinds.RETURNED)
    time, pattern = panel.time[scored], panel.pattern[scored]
    record, examples = distinct(len(time), time, pattern)
    time, pattern, count = time[examples], pattern[examples], np.bincount(record)
    rows = np.bincount(time, count, len(times))
    for bit, name in enumerate(spec.registers):
        seen = np.bincount(time, count * (pattern >> bit & 1), len(times))
        if name in spec.register_years or not seen.any():
            continue
        expected = rows * seen.sum() / rows[seen > 0].sum()
        if len(silent := np.flatnonzero((seen == 0) & (expected > SURELY_SEEN))):
            raise InputError(
                f"{table.name}: nobody is on {name!r} in {first_few(times[year] for year in silent)}, though "
                "many are in other years. Give the first and last year in which it runs under "
                f"[register_years]; if it did run throughout, write [{times[0]}, {times[-1]}] there."
            )


def _check_years(table: Table, panel: Panel, notes: list[str]) -> None:
    spec, times = panel.spec, panel.times
    intake = np.bincount(panel.time[panel.bounds[:-1]], minlength=len(times))
    if len(times) < 2:
        raise InputError(f"{table.name} holds only the year {times[0]}. The model needs two years or more.")
    lacking = np.flatnonzero(
        (np.bincount(panel.time, minlength=len(times)) == 0) & (np.cumsum(intake) >= _MANY_PEOPLE)
    )
    if len(lacking):
        raise InputError(
            f"{table.name} has no row at all for the year {first_few(times[year] for year in lacking)}, "
            "which would read as nobody showing any sign of life. Add the year, or number equally long "
            "periods 1, 2, 3, ..."
        )
    if spec.first_year is None and intake[0] > 3 * np.median(intake[1:]):
        raise InputError(
            f"{table.name} opens in {times[0]} with {intake[0]:,} people, against about "
            f"{np.median(intake[1:]):,.0f} in each later year. If they are the stock of people already "
            "listed, "
            'add first_year = "stock" to the '
            'spec. If they all arrived, or were all present, in that year, add first_year = "arrivals".'
        )
    running = running_registers(spec, times)
    if len(spec.registers) - int(np.bitwise_count(running).min()) > MAX_STOPPED_REGISTERS:
        raise InputError(
            f"At most {MAX_STOPPED_REGISTERS} registers may be out of use in one year. Start the data later."
        )
    uses_entry = any(
        name_key(name) == "yearssinceentry" for factor in spec.factors() for name in factor.variables
    )
    if spec.first_year == "stock" and spec.entry_time is None and uses_entry:
        notes.append(
            f"For the stock, years_since_entry counts from {times[0]}. Name entry_time to use the true year."
        )
    if "reimmigration" not in spec.events and {"emigration", "struck_off"} & set(spec.events):
        notes.append(
            "The spec names no reimmigration column, so people who leave the register are never listed again."
        )
