"""Questions about a panel that could be read in more than one way."""

from collections.abc import Iterable

import numpy as np

from popest_jax.errors import EstimationError, InputError, first_few
from popest_jax.formulas.parsing import Factor, lagged
from popest_jax.register.data import events as kinds
from popest_jax.register.data.covariates import derived_variables
from popest_jax.register.data.events import among
from popest_jax.register.data.panel import Panel, running_registers
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import distinct
from popest_jax.tables import Table, name_key
from popest_jax.tables.roles import Doubt, account, could_be_clock, could_be_count, could_be_event, words_of

MAX_STOPPED_REGISTERS = 12
# With this many people, a year without a single row is a year that the file lacks.
_MANY_PEOPLE = 200
# A register that should show this many people in a year, and shows none, cannot have been running.
SURELY_SEEN = 30
_FREQUENCY_WORDS = {"n", "count", "freq", "frequency", "people", "persons", "number", "of"}


def _is_frequency(table: Table, name: str) -> bool:
    """Rows of a panel differ by id anyway, so only its name can mark a count of people."""
    return _FREQUENCY_WORDS.issuperset(words_of(name) or [""]) and could_be_count(table, name)


_DOUBTS = (
    Doubt(
        could_be_event,
        "events that the spec leaves out",
        'name each under [events], as in death = "{column}"',
    ),
    Doubt(could_be_clock, "the time of arrival", 'add entry_time = "{column}" to the spec, as a year'),
    Doubt(_is_frequency, "a number of people", "give each person rows of their own"),
)


def column_roles(table: Table, spec: Spec, factors: Iterable[Factor]) -> dict[str, str]:
    """What the fit takes each column for. One that it would ignore at a risk raises a question."""
    names = (lagged(name) or name for factor in factors for name in factor.variables)
    roles = {
        name: "covariate"
        for name in names
        if name_key(name) not in derived_variables(spec) and table.find(name)
    }
    roles |= dict.fromkeys(spec.registers, "register") | {
        column: event for event, column in spec.events.items()
    }
    named = {
        "birth year": spec.birth_time,
        "entry year": spec.entry_time,
        "known presence": spec.known_presence,
    }
    named |= {"id": spec.id or "id", "year": spec.time or "year"}
    return account(table, roles | {column: role for role, column in named.items() if column}, _DOUBTS)


def refuse_silent_years(table: Table, panel: Panel) -> None:
    """Scoring a register in a year when it did not run would make present people look absent."""
    spec, times = panel.spec, panel.times
    scored = among(panel.kind, kinds.LISTED, kinds.STOCK, kinds.RETURNED)
    time, pattern = panel.time[scored], panel.pattern[scored]
    if not pattern.any():
        raise EstimationError(
            f"Nobody in {table.name} is on any register after arriving, so absence cannot be told from "
            "silence. Check the columns of the registers."
        )
    record, examples = distinct(len(time), time, pattern)
    time, pattern, count = time[examples], pattern[examples], np.bincount(record)
    rows = np.bincount(time, count, len(times))
    for bit, name in enumerate(spec.registers):
        seen = np.bincount(time, count * (pattern >> bit & 1), len(times))
        if name in spec.register_years or not seen.any():
            continue
        expected = rows * seen.sum() / rows[seen > 0].sum()
        if len(silent := np.flatnonzero((seen == 0) & (expected > SURELY_SEEN))):
            # The first year shows nothing if it has only arrivals, and goes with the second.
            runs = ~np.isin(np.arange(len(times)).clip(int(rows[0] == 0)), silent)
            spans = np.flatnonzero(np.diff(runs, prepend=False, append=False)).reshape(-1, 2) + times[0]
            raise InputError(
                f"{table.name}: nobody is on {name!r} in {first_few(times[year] for year in silent)}, though "
                "many are in other years. If it did not run then, give its years under [register_years] as "
                f"{(spans - [0, 1]).squeeze().tolist()}; if it did, as [{times[0]}, {times[-1]}]."
            )


def check_years(table: Table, panel: Panel, notes: list[str]) -> None:
    """Refuse years that are too few, lacking or ambiguous, and note what the spec leaves to a default."""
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
            'listed, add first_year = "stock" to the spec. If they all arrived, or were all present, in that '
            'year, add first_year = "arrivals".'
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
