"""From a table to checked capture histories, with a count of everything unusual in it."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import InputError, first_few, unknown
from popest_jax.formulas.parsing import Factor, level_name
from popest_jax.register.data.captures import layouts
from popest_jax.register.data.captures.covariates import read_capture_covariates
from popest_jax.register.data.captures.histories import (
    MISSED,
    NOT_SURVEYED,
    RECOVERED,
    Histories,
    Notation,
    is_caught,
)
from popest_jax.register.data.captures.layouts import Encounters
from popest_jax.register.data.captures.marks import read_marks
from popest_jax.register.data.covariates import MISSING, Covariate, from_numbers
from popest_jax.register.data.findings import Finding, Reading
from popest_jax.register.data.rules import offenders
from popest_jax.register.data.spec import Spec
from popest_jax.tables import Table, name_key, roles
from popest_jax.tables.roles import Doubt


def read_histories(
    table: Table, spec: Spec, factors: Sequence[Factor], leave_out: bool, notation: Notation
) -> Reading:
    """Read the histories, and the covariates of these factors and of the conditions under [fixed]."""
    table = layouts.with_names(table, spec)
    found = layouts.find_encounters(table, spec)
    if found.animal is not None and (notation.live_dead or (notation.several_states and not spec.history)):
        raise InputError(
            f"{table.name} has a row for each detection. For states, name their column in the spec, as in "
            'history = "site". Dead recoveries need one history of pairs for each animal.'
        )
    notes, columns = list(found.notes), dict(found.columns)
    ids = _ids(table, spec, found, columns)
    sizes, lost = _sizes(table, spec, found, columns)
    seen, marks = read_marks(table, found, np.abs(sizes).sum(axis=1), spec, notation)
    clock = _clock(found, spec, seen.shape[1], notation, notes)
    _check_fixed(spec, marks)
    if len(marks) > 1 and {"U", "u"} & set(marks) - set(spec.states):
        notes.append(
            'U is read as a state. If it means that the state is unknown, write model = "uncertain".'
        )

    # A history gets a row for each group that has animals with it.
    history, group = np.nonzero(sizes)
    groups = [name.removeprefix("S:") or "1" for name, role in columns.items() if role == "count"]
    given = {"group": Covariate(group[:, None], pd.Index(groups))} if len(groups) > 1 else {}
    if found.clock is not None and not notation.live_dead:
        label = next((name for name, role in columns.items() if role == "time"), "year")
        if name_key(label) != "time" and (
            found.animal is not None or (clock[0] > 1000 and not table.find(label))
        ):
            codes, values = from_numbers(found.clock)
            given[name_key(label)] = Covariate(codes[None], values)
    conditions = [one.condition for one in spec.fixed_values() if one.condition]
    covariates, used = read_capture_covariates(
        table, found, clock, spec, [*factors, *conditions], given, notes
    )
    covariates = {
        key: one if key in given or len(one.codes) < len(sizes) else one.take(history)
        for key, one in covariates.items()
    }
    columns = roles.account(table, columns | used, _doubts(table, found, columns | used))

    seen, counts, ids = seen[history], sizes[history, group], ids[history]
    caught, lost = is_caught(seen), lost[history] | (counts < 0)
    broken = {
        f"{table.column(key)!r} missing": one.codes[:, 0] == MISSING
        for key, one in covariates.items()
        if one.codes.shape[1] == 1 and key not in given
    }
    broken["a history without a capture"] = ~caught.any(axis=1)
    left_out = offenders(
        {rule: np.flatnonzero(rows) for rule, rows in broken.items()}, ids, table.name, leave_out
    )
    kept = np.setdiff1d(np.arange(len(seen)), left_out.index)
    if not len(kept):
        raise InputError(
            f"{table.name} holds no animal that can be used. Check the histories and the counts."
        )
    release, ended = caught.argmax(axis=1), (seen == RECOVERED) | (caught & lost[:, None])
    end = seen.shape[1] - np.where(ended.any(axis=1), ended[:, ::-1].argmax(axis=1), 0)
    animals = Histories(spec, marks, seen, np.abs(counts), release, end - release, lost, clock, covariates)
    kept = kept[_fixed_order(animals.take(kept))]
    animals = animals.take(kept)

    notes += _notes_on_time(animals, factors)
    read = _description(animals, found, notation, groups)
    return Reading(
        animals, ids[kept], _findings(animals, len(table), left_out), notes, left_out, read, columns
    )


def _notes_on_time(animals: Histories, factors: Sequence[Factor]) -> Iterator[str]:
    if any(one.is_variable and not one.as_levels and name_key(one.label) == "time" for one in factors):
        yield "'time' enters as a straight line. For one value on each occasion, write C(time)."
    caught = is_caught(animals.seen)
    at_risk = (animals.seen == MISSED) & (np.cumsum(caught, axis=1) > 0)
    empty = np.flatnonzero(at_risk.any(axis=0) & ~caught.any(axis=0))
    if len(empty) and not animals.spec.fixed:
        yield (
            f"No animal was seen on occasion {first_few(empty + 1)}, which is taken as a survey that "
            "found none. If there was no survey, write . for it, or "
            f'detection = {{ "time == {empty[0] + 1}" = 0 }} under [fixed].'
        )


def _findings(animals: Histories, rows: int, left_out: pd.DataFrame) -> list[Finding]:
    counts, by_rule = animals.counts.astype(int), left_out.groupby("rule").size()
    is_late = animals.release == len(animals.clock) - 1
    return [
        Finding("rows read", rows),
        *(Finding(f"rows with {rule}", count, "left out") for rule, count in by_rule.items()),
        Finding("animals", int(counts.sum())),
        Finding("animals lost at their last capture", int(counts[animals.lost].sum()), "followed no further"),
        Finding("animals first seen on the last occasion", int(counts[is_late].sum())),
    ]


def _ids(table: Table, spec: Spec, found: Encounters, columns: dict[str, str]) -> pd.Index:
    if (name := layouts.id_column(table, spec)) is None:
        return pd.Index(table.frame.index).astype("str")
    ids = pd.Index(table.text(name)).astype("str")[found.rows]
    if len(twice := ids[ids.duplicated() & (ids != "")].unique()):
        remedy = "If each row is one detection, name the column of occasions with time in the spec."
        raise InputError(
            f"{table.name}: the ids {first_few(twice)} have more than one history. Merge the rows of each "
            f"animal or, if they are different animals, give --unused {name}. {remedy}"
        )
    columns[name] = "id"
    return ids


def _sizes(
    table: Table, spec: Spec, found: Encounters, columns: dict[str, str]
) -> tuple[Float[np.ndarray, "history group"], np.ndarray]:
    """The animals with each history in each group, and whether a column says that they were lost."""
    names, lost = layouts.count_columns(table, spec, set(columns)), np.zeros(len(found.rows), bool)
    if found.animal is not None and names:
        raise InputError("With a row for each detection, each id is one animal. Remove count from the spec.")
    sizes = np.ones((len(found.rows), max(len(names), 1)))
    for place, name in enumerate(names):
        sizes[:, place], columns[name] = table.counts(name, negative=True), "count"
    if (empty := np.isfinite(sizes).sum(axis=1) == 0).any():
        raise table.fault(names[0], empty, "is empty", "Give every history a count.")
    for name in [table.column(spec.lost)] if spec.lost else layouts.headed(table, "RC"):
        flags = table.indicators(name) if spec.lost else np.nan_to_num(table.numbers(name)) != 0
        lost[(np.arange(len(table)) if found.animal is None else found.animal)[flags]] = True
        columns[name] = "lost"
    return np.nan_to_num(sizes), lost


def _clock(
    found: Encounters, spec: Spec, occasions: int, notation: Notation, notes: list[str]
) -> Float[np.ndarray, " occasion"]:
    written = None if notation.live_dead else found.clock
    if spec.time_intervals:
        if len(spec.time_intervals) != occasions - 1:
            last = ", the last being the time for which deaths were still reported" * notation.live_dead
            raise InputError(
                f"time_intervals has {len(spec.time_intervals)} gaps, and needs {occasions - 1}{last}."
            )
        return np.cumsum([1.0 if written is None else written[0], *spec.time_intervals])
    if written is None:
        return np.arange(1.0, occasions + 1)
    if (gaps := np.diff(written)).max() >= 50 * gaps.min() or gaps.min() >= 50:
        raise InputError(
            f"The occasions are numbered {first_few(map(level_name, written))}, which may not measure the "
            f"time between them. List the {len(gaps)} gaps in the spec, as in time_intervals = [1, 1, ...]."
        )
    if (gaps != 1).any():
        notes.append(
            f"The occasions are taken to be {first_few(map(level_name, gaps), limit=20)} apart, as they are "
            "numbered, and survival is for one such unit of time. If that is wrong, give time_intervals."
        )
    return written


def _check_fixed(spec: Spec, marks: Sequence[str]) -> None:
    for name, state, _, _ in spec.fixed_values():
        valid = [f"{a}->{b}" for a in marks for b in marks if a != b] if name == "movement" else marks
        if (state is not None or name == "movement") and state not in valid:
            raise unknown("move" if name == "movement" else "state", state or "", valid, f"fixed.{name}")


def _doubts(table: Table, found: Encounters, columns: dict[str, str]) -> list[Doubt]:
    ends = Doubt(
        roles.could_be_event,
        "deaths or removals",
        'write lost = "{column}" in the spec for animals that were not let go again, or see model = '
        '"recovery"',
    )
    if found.animal is not None:
        animal = found.animal

        def differs_between_rows(table: Table, name: str) -> bool:
            codes, spellings = table.spelt(name)
            own = (spellings != "")[codes] & (spellings != "")[codes[found.rows]][animal]
            is_mark = (
                len(spellings) <= 3 and table.kind(name) == "indicator" and "history" not in columns.values()
            )
            return is_mark and bool((codes != codes[found.rows][animal])[own].any())

        return [
            ends,
            Doubt(
                differs_between_rows, "whether the animal was seen", 'write history = "{column}" in the spec'
            ),
        ]
    spare = [name for name in table.columns if name not in columns and not name.startswith("column ")]
    counts = [name for name in spare if roles.could_be_count(table, name)]
    named = ", ".join(
        f'"{name}"' for name in [*(name for name, role in columns.items() if role == "count"), *counts]
    )
    return [
        Doubt(
            lambda _, name: name in counts,
            "numbers of animals",
            f"write count = {f'[{named}]' if ',' in named else named} in the spec",
        ),
        ends,
        Doubt(
            roles.could_be_clock, "when each history starts", "lay all histories out on the same occasions"
        ),
    ]


def _fixed_order(animals: Histories) -> Int[np.ndarray, " animal"]:
    """An order by content, so that the order of the rows does not move the resamples."""
    keys = [
        np.append(values, np.nan)[column] if isinstance(values, np.ndarray) else column
        for codes, values in animals.covariates.values()
        if len(codes) == len(animals.counts)
        for column in codes.T
    ]
    return np.lexsort([np.where(animals.lost, -animals.counts, animals.counts), *keys, *animals.seen.T])


def _description(animals: Histories, found: Encounters, notation: Notation, groups: list[str]) -> str:
    occasions = len(animals.times) - notation.live_dead
    text = f"{animals.counts.sum():,.0f} animals on {occasions} occasions"
    if found.clock is not None and 1000 < found.clock[0] < 2200:
        text += f", from {level_name(found.clock[0])} to {level_name(found.clock[-1])}"
    if (gaps := np.diff(animals.clock)).min() != gaps.max():
        text += f", {level_name(gaps.min())} to {level_name(gaps.max())} units of time apart"
    if len(animals.marks) > 1:
        text += f", in the states {', '.join(animals.marks)}"
    if len(groups) > 1:
        text += f", in the groups {first_few(groups, limit=12)}"
    if (animals.seen == NOT_SURVEYED)[:, :occasions].any():
        text += ", not all surveyed every time"
    return text + ", with dead recoveries" * notation.live_dead
