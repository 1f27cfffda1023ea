"""Goodness of fit: each year's events and patterns, beside what the model expects from the years before."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.register.data import transitions as kinds
from popest_jax.register.data.histories import Histories
from popest_jax.register.data.panel import Panel, among, is_listed, running_registers
from popest_jax.register.data.transitions import ABROAD, DEAD, PRESENT
from popest_jax.register.models.patterns import Patterns, bits
from popest_jax.register.solvers.encoding import Encoded
from popest_jax.register.solvers.lanes import move_cells
from popest_jax.register.solvers.states import Posterior, filtered_before

_MOST_PATTERNS = 16
_WHILE_LISTED = (kinds.LISTED, kinds.EMIGRATED, kinds.DIED, kinds.STRUCK_OFF)
_EVENTS = {
    "death": (kinds.DIED, _WHILE_LISTED),
    "emigration": (kinds.EMIGRATED, _WHILE_LISTED),
    "struck_off": (kinds.STRUCK_OFF, _WHILE_LISTED),
    "reimmigration": (kinds.RETURNED, (kinds.UNLISTED, kinds.RETURNED)),
}

# What is counted, its name, the time, and the observed and expected counts.
Row = tuple[str, str, int, float, float]
Joint = Float[np.ndarray, "step class state"]


def common_patterns(panel: Panel) -> Int[np.ndarray, " pattern"]:
    """The empty pattern, and then the most frequent others."""
    counts = np.zeros(2 ** len(panel.spec.registers), int)
    for first in range(0, len(panel.pattern), 2**22):
        rows = slice(first, first + 2**22)
        counts += np.bincount(panel.pattern[rows][is_listed(panel.kind[rows])], minlength=len(counts))
    order = 1 + np.argsort(-counts[1:], kind="stable")[: _MOST_PATTERNS - 1]
    return np.append(0, order[counts[order] > 0])


def _matrices(encoded: Encoded, found: Posterior) -> Float[np.ndarray, "profile kind state state"]:
    size, cells = encoded.moving.size, encoded.cells
    index = move_cells(cells, np.broadcast_to(cells.move, (size, *cells.move.shape)), np.arange(size))
    return np.exp(np.asarray(found.tables.moves, float))[index]


def _predicted(encoded: Encoded, matrices: np.ndarray, before: Joint, rows: np.ndarray) -> Joint:
    """Class and state after these steps, given their events but not what else they show."""
    flat = encoded.moving.of_step[rows] * matrices.shape[1] + encoded.steps.kind[rows]
    moves, before = (
        np.take(matrices.reshape(-1, *matrices.shape[2:]), flat, axis=0),
        np.take(before, rows, axis=0),
    )
    after = sum(before[:, :, state, None] * moves[:, None, state] for state in range(moves.shape[1]))
    return after / np.maximum(np.einsum("ncs->n", after), 1e-300)[:, None, None]


def register_rows(
    panel: Panel,
    encoded: Encoded,
    found: Posterior,
    patterns: Patterns,
    absent_logits: dict[int, Float[np.ndarray, "profile register"]],
    shown: Int[np.ndarray, " pattern"],
) -> Iterator[Row]:
    spec, steps, years = panel.spec, encoded.steps, len(panel.times)
    before, matrices = filtered_before(encoded, found), _matrices(encoded, found)
    state = np.einsum("ncs->ns", before)
    for event in spec.events:
        kind, possible = _EVENTS[event]
        chance = np.einsum(
            "ns,ns->n", state, np.take(matrices[:, kind].sum(axis=-1), encoded.moving.of_step, axis=0)
        )
        at_risk = among(steps.kind, *possible)
        observed = np.bincount(steps.time[steps.kind == kind], minlength=years)
        expected = np.bincount(steps.time, chance * at_risk, years)
        yield from (("event", event, time, observed[time], expected[time]) for time in range(1, years))

    rows = np.flatnonzero(steps.scored["registers"])
    after, times = _predicted(encoded, matrices, before, rows), steps.time[rows]
    everything = np.arange(2 ** len(spec.registers))
    for time, running in enumerate(running_registers(spec, panel.times)):
        if (now := times == time).any():
            full = _expected_patterns(
                panel, after[now], encoded.observed.of_step[rows[now]], patterns, absent_logits
            )
            expected = np.bincount(everything & running, full, len(everything))
            observed = np.bincount(steps.seen[rows[now]], minlength=len(everything))
            for place, name in enumerate(spec.registers):
                if running >> place & 1:
                    holds = everything >> place & 1 == 1
                    yield "register", name, time, observed[holds].sum(), expected[holds].sum()
            for pattern in map(int, shown[shown & running == shown]):
                name = " + ".join(name for place, name in enumerate(spec.registers) if pattern >> place & 1)
                yield "pattern", name or "(no register)", time, observed[pattern], expected[pattern]
            if len(shown) < len(everything):
                rest = np.setdiff1d(everything, shown)
                yield "pattern", "(any other)", time, observed[rest].sum(), expected[rest].sum()


def _expected_patterns(
    panel: Panel, after: Joint, profile: np.ndarray, patterns: Patterns, absent_logits: dict[int, np.ndarray]
) -> Float[np.ndarray, " pattern"]:
    used, profile = np.unique(profile, return_inverse=True)
    people = np.stack([np.bincount(profile, column) for column in after.reshape(len(after), -1).T], axis=1)
    people = people.reshape(len(used), -1, 3)
    low, high = (np.exp(np.asarray(half[used], float)) for half in patterns[:2])
    both = np.tensordot(high, low * people[:, :, PRESENT, None], ([0, 1], [0, 1]))
    expected = (both * np.exp(np.asarray(patterns.pairs, float)).T).ravel()
    places = [panel.spec.registers.index(name) for name in panel.spec.false_positives]
    holds = bits(len(places))
    for state in (ABROAD, DEAD):
        absent = people[:, :, state].sum(axis=1)
        if state in absent_logits:
            logits = absent_logits[state][used]
            chances = np.exp(logits @ holds.T - np.logaddexp(0, logits).sum(axis=1, keepdims=True))
            expected[(holds @ 2.0 ** np.array(places)).astype(int)] += absent @ chances
        else:
            expected[0] += absent.sum()
    return expected


def capture_rows(animals: Histories, encoded: Encoded, found: Posterior) -> Iterator[Row]:
    steps, occasions = encoded.steps, len(animals.times)
    rows = np.flatnonzero(steps.scored["detection"])
    after = _predicted(encoded, _matrices(encoded, found), filtered_before(encoded, found), rows)
    counts, times = animals.counts[steps.person[rows]], steps.time[rows]
    for state, name in enumerate(animals.states[:-1]):
        seen = np.exp(np.asarray(found.tables.shows, float)[encoded.cells.show[rows, state] | 1])
        expected = np.bincount(times, counts * (after[:, :, state] * seen).sum(axis=1), occasions)
        observed = np.bincount(times, counts * (steps.seen[rows] == state), occasions)
        label = "recaptures" if len(animals.states) == 2 else f"recaptures in {name}"
        yield from (("event", label, time, observed[time], expected[time]) for time in range(1, occasions))


def goodness_table(rows: list[Row], times: range) -> pd.DataFrame:
    """Add up the parts' rows. The residual takes a count as Poisson, so a common one's is too small."""
    frame = pd.DataFrame(rows, columns=["kind", "name", "time", "observed", "expected"])
    frame = frame.groupby(["time", "kind", "name"], sort=False, as_index=False).sum()
    frame = frame[(frame["expected"] > 1e-9) | (frame["observed"] > 0)].sort_values("time", kind="stable")
    residual = (frame["observed"] - frame["expected"]) / np.sqrt(frame["expected"].clip(lower=1e-9))
    return frame.assign(time=frame["time"] + times[0], residual=residual).reset_index(drop=True)
