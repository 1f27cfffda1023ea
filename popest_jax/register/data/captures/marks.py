"""What the characters of a history mean."""

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from popest_jax.errors import InputError, first_few
from popest_jax.register.data.captures.histories import (
    MISSED,
    NOT_SURVEYED,
    RECOVERED,
    UNIDENTIFIED,
    Notation,
)
from popest_jax.register.data.captures.layouts import MISSED_MARK, UNSURVEYED_MARK, Encounters
from popest_jax.register.data.spec import Spec
from popest_jax.tables import Table

MAX_STATES = 12
_UNIDENTIFIED_MARKS = ("U", "u", "?")
# With this many animals, histories do not keep the rules of live and dead pairs by chance.
_SURELY_PAIRS = 20

Marks = Shaped[np.ndarray, "history occasion"]


def read_marks(
    table: Table, found: Encounters, counts: Float[np.ndarray, " history"], spec: Spec, notation: Notation
) -> tuple[Int[np.ndarray, "history occasion"], tuple[str, ...]]:
    """Each mark as a position among the states, or as a constant of `histories`; and those states."""

    def fault(rows: Bool[np.ndarray, " history"], problem: str, remedy: str) -> InputError:
        named = [name for name, role in found.columns.items() if role == "history"]
        if named and found.animal is None:
            return table.fault(named[0], rows, problem, remedy)
        where = first_few(table.frame.index[found.rows[rows]])
        return InputError(f"{table.name}: the history {problem} in row {where}. {remedy}")

    marks, dead = found.marks, None
    if notation.live_dead:
        broken = np.ones(len(marks), bool) if marks.shape[1] % 2 else ~_are_pairs(marks)
        if broken.any():
            remedy = (
                "Write two marks for each occasion: 0 or the state in which the animal was seen alive, and "
                "then 1 if it was found dead before the next occasion, else 0. Nothing follows a death."
            )
            raise fault(broken, "is not live and dead pairs", remedy)
        marks, dead = marks[:, ::2], marks[:, 1::2] == "1"
    elif _look_like_pairs(marks, counts) and not spec.time_intervals:
        raise InputError(
            f"{table.name}: the histories look like live and dead pairs, since every second mark is 0 "
            'unless it ends the history. If so, write model = "recovery" in the spec. If not, list the '
            f"{marks.shape[1] - 1} gaps between their occasions, as in time_intervals = [1, 1, ...]."
        )

    special = {MISSED_MARK: MISSED, UNSURVEYED_MARK: NOT_SURVEYED}
    if notation.unidentified:
        special |= {mark: UNIDENTIFIED for mark in _UNIDENTIFIED_MARKS if mark not in spec.states}
    written, codes = np.unique(marks, return_inverse=True)
    states = [str(mark) for mark in written if mark not in special]
    allowed = (
        spec.states or [mark for mark in states if mark[0].isalnum()] if notation.several_states else ["1"]
    )
    if stray := [mark for mark in states if mark not in allowed]:
        remedy = (
            'Write 0, 1 or . (not surveyed); with model = "multistate", a digit or letter for each '
            'state; and with model = "uncertain", U where the state is unknown. If the spec has states, '
            "list them all."
        )
        raise fault(np.isin(marks, stray).sum(axis=1) > 0, f"holds the unknown mark {stray[0]!r}", remedy)
    _check_states(table, states, spec, notation)
    states = list(spec.states) or states
    meanings = [special[mark] if mark in special else states.index(mark) for mark in written]
    seen = np.array(meanings, np.int8)[codes]
    if dead is not None:
        # The last interval ends on an occasion without a survey.
        seen = np.pad(seen, ((0, 0), (0, 1)), constant_values=NOT_SURVEYED)
        seen[:, 1:][dead] = RECOVERED
    return seen, ("alive",) if states == ["1"] and notation != Notation() else tuple(states)


def _are_pairs(marks: Marks) -> Bool[np.ndarray, " history"]:
    alive, dead = ~np.isin(marks[:, ::2], (MISSED_MARK, UNSURVEYED_MARK)), marks[:, 1::2]
    found = dead == "1"
    is_over = np.cumsum(found, axis=1) - found > 0
    wrong = ~np.isin(dead, ("1", MISSED_MARK, UNSURVEYED_MARK)) | (is_over & (alive | found))
    return ~(wrong | (found & (np.cumsum(alive, axis=1) == 0))).any(axis=1)


def _look_like_pairs(marks: Marks, counts: Float[np.ndarray, " history"]) -> bool:
    occasions = marks.shape[1]
    if occasions % 2 or occasions < 4 or counts.sum() < _SURELY_PAIRS or not (marks[:, 1::2] == "1").any():
        return False
    # A few slips in the data do not make them ordinary histories.
    return bool(counts[~_are_pairs(marks)].sum() <= 0.01 * counts.sum() and (marks[:, 1:-1:2] == "1").any())


def _check_states(table: Table, states: list[str], spec: Spec, notation: Notation) -> None:
    if not states or len(spec.states or states) > MAX_STATES:
        raise InputError(
            f"Histories need from 1 to {MAX_STATES} states, and {table.name} has: "
            f"{first_few(states) or 'none'}."
        )
    if spec.states:
        if not notation.several_states:
            raise InputError(
                'states applies only to a model with several. Remove it, or write model = "multistate".'
            )
        return
    listed = "states = [" + ", ".join(f'"{state}"' for state in states) + "]"
    folded = [state.casefold() for state in states]
    if alike := [state for state in states if folded.count(state.casefold()) > 1]:
        raise InputError(
            f"{table.name}: {' and '.join(alike)} both stand in the histories. Write them alike or, if they "
            f"are different states, add {listed} to the spec."
        )
