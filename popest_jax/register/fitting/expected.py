"""Goodness of fit: each year's events and patterns, beside what the model expects from the years before."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from popest_jax.register.data import events as kinds
from popest_jax.register.data.panel import Panel, running_registers
from popest_jax.register.fitting.decoding import Smoothed
from popest_jax.register.models.base import Params, Record
from popest_jax.register.models.register import RegisterModel
from popest_jax.register.report.goodness import Row
from popest_jax.register.solvers.states import Forecast, forecast
from popest_jax.register.solvers.stretches import Data, only_chunk
from popest_jax.register.solvers.tables import by_state, log_emissions, move_matrix, predictors

_MOST_PATTERNS = 16
_WHILE_LISTED = (kinds.LISTED, kinds.EMIGRATED, kinds.DIED, kinds.STRUCK_OFF)
_EVENTS = {
    "death": (kinds.DIED, _WHILE_LISTED),
    "emigration": (kinds.EMIGRATED, _WHILE_LISTED),
    "struck_off": (kinds.STRUCK_OFF, _WHILE_LISTED),
    "reimmigration": (kinds.RETURNED, (kinds.UNLISTED, kinds.RETURNED)),
}


def common_patterns(panel: Panel) -> Int[np.ndarray, " pattern"]:
    """The empty pattern, and then the most frequent others."""
    counts = np.zeros(2 ** len(panel.spec.registers), int)
    for first in range(0, len(panel.pattern), 2**22):
        rows = slice(first, first + 2**22)
        counts += np.bincount(panel.pattern[rows][kinds.is_listed(panel.kind[rows])], minlength=len(counts))
    order = 1 + np.argsort(-counts[1:], kind="stable")[: _MOST_PATTERNS - 1]
    return np.append(0, order[counts[order] > 0])


@jax.jit
def _chances(
    model: RegisterModel, params: Params, data: Data, events: Record, seen: Record
) -> tuple[Float[Array, "profile event state #class"], Float[Array, "profile outcome state class"]]:
    """The chance of each of these events; and of each of these patterns, and then of each register."""
    moving, observed = (
        predictors(model, params, only_chunk(data).design, of) for of in ("transition", "emission")
    )
    moves = moving.over(lambda logit: jax.vmap(partial(move_matrix, model, logit))(events))
    patterns = observed.over(lambda logit: jax.vmap(partial(log_emissions, model, logit))(seen))
    registers = observed.over(lambda logit: by_state(model, model.on_each_register(logit)))
    return moves.sum(axis=3), jnp.concatenate([jnp.exp(patterns), jnp.moveaxis(registers, 3, 1)], axis=1)


def register_rows(part: Smoothed, shown: Int[np.ndarray, " pattern"]) -> Iterator[Row]:
    """The observed and expected events, registers and `shown` patterns of one partition."""
    spec, steps = part.people.spec, part.encoded.steps
    ahead = forecast(part.encoded, part.posterior, part.people.counts)
    running = running_registers(spec, part.people.times)
    events = {"kind": np.array([kind for kind, _ in _EVENTS.values()]), "first": np.zeros(len(_EVENTS), bool)}
    for number, registers in enumerate(np.unique(running)):
        patterns = np.resize(shown, _MOST_PATTERNS) & registers
        seen = {name: np.zeros(_MOST_PATTERNS, values.dtype) for name, values in steps.seen.items()}
        seen |= {"pattern": patterns, "scored": patterns >= 0, "running": np.full_like(patterns, registers)}
        moves, outcomes = map(np.asarray, _chances(part.model, part.params, part.data, events, seen))
        if number == 0:
            yield from _event_rows(part, ahead, moves)
        for time in np.flatnonzero(running == registers).tolist():
            yield from _pattern_rows(part, ahead, outcomes, shown, time, int(registers))


def _event_rows(part: Smoothed, ahead: Forecast, moves: np.ndarray) -> Iterator[Row]:
    steps = part.encoded.steps
    years = len(part.people.times)
    profile = part.encoded.moving.of_step[ahead.step]
    kind = steps.events["kind"]
    before = ahead.before if moves.shape[3] > 1 else np.einsum("gsc->gs", ahead.before)[..., None]
    for event in part.people.spec.events:
        own, possible = _EVENTS[event]
        chance = np.einsum("gsc,gsc->g", before, moves[profile, list(_EVENTS).index(event)])
        observed = np.bincount(steps.time[kind == own], minlength=years)
        expected = np.bincount(
            steps.time[ahead.step], chance * kinds.among(kind[ahead.step], *possible), years
        )
        yield from (("event", event, time, observed[time], expected[time]) for time in range(1, years))


def _pattern_rows(
    part: Smoothed, ahead: Forecast, outcomes: np.ndarray, shown: np.ndarray, time: int, running: int
) -> Iterator[Row]:
    steps, names = part.encoded.steps, part.people.spec.registers
    now = steps.seen["scored"] & (steps.time == time)
    if not now.any():
        return
    groups = np.flatnonzero(now[ahead.step])
    used, profile = np.unique(part.encoded.observed.of_step[ahead.step[groups]], return_inverse=True)
    people = np.stack(
        [np.bincount(profile, one) for one in ahead.after[groups].reshape(len(groups), -1).T], axis=1
    )
    expected = np.einsum("px,pox->o", people, outcomes[used].reshape(len(used), outcomes.shape[1], -1))
    patterns, observed = np.unique(steps.seen["pattern"][now], return_counts=True)
    for place, name in enumerate(names):
        if running >> place & 1:
            yield (
                "register",
                name,
                time,
                float(observed @ (patterns >> place & 1)),
                expected[_MOST_PATTERNS + place],
            )
    possible = np.flatnonzero(shown & running == shown)
    for place in possible:
        name = " + ".join(name for bit, name in enumerate(names) if shown[place] >> bit & 1)
        yield "pattern", name or "(no register)", time, observed @ (patterns == shown[place]), expected[place]
    if len(shown) < 2 ** len(names):
        rest = float(observed @ ~np.isin(patterns, shown))
        yield "pattern", "(any other)", time, rest, max(observed.sum() - expected[possible].sum(), 0)
