"""Draw data from any model, by its own `transition` and `emission`."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import unknown
from popest_jax.files import write_text
from popest_jax.formulas.design import Basis
from popest_jax.register.data import events as kinds
from popest_jax.register.data.captures.histories import MISSED, UNIDENTIFIED, Notation
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import Columns
from popest_jax.register.models.base import Model
from popest_jax.register.models.parameters import Structure
from popest_jax.register.scenario import FIRST_YEAR, yearly_truth
from popest_jax.register.solvers.tables import log_emissions, move_matrix, predictors
from popest_jax.results import Simulation
from popest_jax.runtime import in_float64


@dataclasses.dataclass(frozen=True, eq=False)
class ModelSimulation(Simulation):
    """Data drawn from a model, with the `spec` that fits it."""

    spec: Spec

    def _writers(self) -> dict[str, Callable[..., None]]:
        return super()._writers() | {"spec.toml": partial(write_text, text=self.spec.to_toml())}


class Chances(NamedTuple):
    """A model without covariates at its `truth`, for each of some events and of some things to be seen."""

    truth: dict[str, Any]
    shares: Float[np.ndarray, " class"]
    moves: Float[np.ndarray, "class state event state"]
    emissions: Float[np.ndarray, "class state seen"]


@in_float64
def chances(
    model: Model, spec: Spec, coefficients: Mapping[str, float], events: Columns, seen: Columns
) -> Chances:
    """Coefficients that are not given have the values from which a fit starts."""
    regressions = model.regressions()
    structure = Structure(spec, model, {name: Basis(name, {}, [()], np.eye(1)) for name in regressions})
    truth = dict(zip(structure.names, structure.starting_point().tolist(), strict=True))
    for name in coefficients.keys() - truth.keys():
        raise unknown("coefficient", name, truth)
    truth |= coefficients
    design = {name: np.ones((1, *one.rows, 1)) for name, one in regressions.items()}

    @jax.jit
    def tables(model: Model, params: jax.Array) -> tuple[jax.Array, ...]:
        moving, observed = (predictors(model, params, design, of) for of in ("transition", "emission"))
        moves = moving.over(
            lambda logit: jax.vmap(partial(move_matrix, model, logit))(jax.device_put(dict(events)))
        )
        logs = observed.over(
            lambda logit: jax.vmap(partial(log_emissions, model, logit))(jax.device_put(dict(seen)))
        )
        return model.log_shares(moving.constant), moves[0], logs[0]

    log_shares, moves, logs = jax.device_get(tables(structure.model, np.array(list(truth.values()))))
    moves = np.broadcast_to(moves, (*moves.shape[:3], len(log_shares)))
    return Chances(truth, np.exp(log_shares), moves.transpose(3, 1, 0, 2), np.exp(logs).T)


def draw(
    rng: np.random.Generator, weights: Float[np.ndarray, "row outcome"], rows: np.ndarray
) -> Int[np.ndarray, " draw"]:
    """An outcome by the weights in each of these rows. Each row's sums are raised by its number."""
    sums = np.cumsum(weights, axis=1)
    raised = np.arange(len(sums))[:, None] + sums / np.maximum(sums[:, -1:], 1e-300)
    return np.searchsorted(raised.ravel(), rows + rng.random(len(rows)), side="right") % sums.shape[1]


def person_years(
    model: Model, spec: Spec, coefficients: Mapping[str, float], people: int, years: int, seed: int
) -> ModelSimulation:
    """People arrive evenly over the years, and are then followed by the model's own chances."""
    rng, count, states = np.random.default_rng(seed), len(spec.registers), len(model.states)
    kind, patterns = np.array(kinds.KINDS), np.arange(2**count)
    seen = {"pattern": patterns, "scored": patterns >= 0}
    truth, shares, moves, emissions = chances(
        model, spec, coefficients, {"kind": kind, "first": kind == kinds.ARRIVED}, seen
    )
    events = {
        "death": kinds.DIED,
        "emigration": kinds.EMIGRATED,
        "reimmigration": kinds.RETURNED,
        "struck_off": kinds.STRUCK_OFF,
    }
    # What can be recorded before entry, while listed and while unlisted.
    allowed = (
        [kinds.ARRIVED],
        [kinds.LISTED, kinds.EMIGRATED, kinds.DIED, kinds.STRUCK_OFF],
        [kinds.UNLISTED, kinds.RETURNED],
    )
    weights = np.stack([moves * np.isin(kind, some)[:, None] for some in allowed])
    weights = weights.reshape(-1, len(kind) * states)
    entry, klass = rng.integers(years, size=people), rng.choice(len(shares), people, p=shares)
    (state, status), frames, counts = np.zeros((2, people), int), [], []
    for time in range(years):
        who = np.flatnonzero((entry <= time) & (status < 3))
        now, state[who] = np.divmod(
            draw(rng, weights, (status[who] * len(shares) + klass[who]) * states + state[who]), states
        )
        listed = kinds.is_listed(now)
        status[who] = np.select([listed, now == kinds.DIED], [1, 3], 2)
        pattern = listed * draw(rng, emissions.reshape(-1, len(patterns)), klass[who] * states + state[who])
        columns = {name: pattern >> place & 1 for place, name in enumerate(spec.registers)}
        columns |= {column: (now == events[event]).astype(int) for event, column in spec.events.items()}
        frames.append(
            pd.DataFrame({"id": who + 1, "year": FIRST_YEAR + time, **columns})[now != kinds.UNLISTED]
        )
        counts.append((listed.sum(), (np.array(model.states)[state[who]] == "present").sum()))
    data = pd.concat(frames).sort_values(["id", "year"], ignore_index=True)
    return ModelSimulation("register", data, truth | {"population": yearly_truth(np.array(counts))}, spec)


def capture_histories(
    model: Model, spec: Spec, coefficients: Mapping[str, float], animals: int, occasions: int, seed: int
) -> ModelSimulation:
    """Animals are first caught evenly over the occasions, and over the states, which are then identified."""
    notation = getattr(model, "notation", Notation())
    marks = model.traits["marks"] if notation.several_states else ("1",)
    model = model.given(marks=("alive",) if marks == ("1",) else marks)
    rng, states, live = np.random.default_rng(seed), len(model.states), len(marks)
    # The events are a plain step, a recovery, and a first capture in each state.
    released = np.array([MISSED, MISSED, *range(live)])
    events = {"released": released, "recovered": np.arange(2 + live) == 1, "interval": np.ones(2 + live)}
    sights = np.array([MISSED, *range(live), *[UNIDENTIFIED] * notation.unidentified])
    truth, shares, moves, emissions = chances(
        model, spec, coefficients, events | {"first": released >= 0}, {"mark": sights}
    )
    later = moves[:, :, : 1 + notation.live_dead].reshape(len(shares) * states, -1)
    steps = occasions + notation.live_dead
    entry, klass = rng.integers(steps - 1, size=animals), rng.choice(len(shares), animals, p=shares)
    state, (found, dead) = np.zeros(animals, int), np.zeros((2, animals, steps), int)
    for time in range(steps):
        old, new = np.flatnonzero(entry < time), np.flatnonzero(entry == time)
        dead[old, time], state[old] = np.divmod(draw(rng, later, klass[old] * states + state[old]), states)
        found[old, time] = draw(rng, emissions.reshape(-1, len(sights)), klass[old] * states + state[old])
        found[new, time] = mark = rng.integers(1, live + 1, size=len(new))
        state[new] = draw(rng, moves[:, 0].reshape(-1, states), klass[new] * len(released) + 1 + mark)
    written = np.array(["0", *marks, "U"])[found[:, :occasions]]
    if notation.live_dead:
        written = np.char.add(written, dead[:, 1:].astype(str))
    truth = {name: value for name, value in truth.items() if not name.startswith("first_state/")}
    return ModelSimulation("register", pd.DataFrame({"ch": ["".join(row) for row in written]}), truth, spec)
