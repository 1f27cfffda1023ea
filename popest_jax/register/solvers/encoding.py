"""One chunk of people as the arrays of the likelihood."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.design import Scored
from popest_jax.formulas.parsing import Factor, Formula
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import (
    Columns,
    People,
    Profiles,
    StepInts,
    StepMask,
    Steps,
    distinct,
    distinct_rows,
)
from popest_jax.register.models.base import Logits, Model, Record, Regression
from popest_jax.register.models.parameters import Structure, plain_coefficients
from popest_jax.register.solvers.packing import UNKNOWN, Packed, Path, pack
from popest_jax.register.solvers.plain import Sequences
from popest_jax.register.solvers.stretches import Data
from popest_jax.register.solvers.tables import (
    NORMALISED,
    NORMALISER,
    Design,
    Records,
    SplitMatrix,
    log_emissions,
    move_matrix,
)
from popest_jax.tables import name_key

_PROBED_TOGETHER = 256
_FEW_REGISTERS = 10


class Encoded(NamedTuple):
    """Steps with their profiles and records. `moving` has each step's profile in the year before."""

    steps: Steps
    moving: Profiles
    observed: Profiles
    scored: dict[str, Scored]
    records: tuple[Records, ...]
    path: Path
    packed: Packed

    def data(self, weights: Float[np.ndarray, " person"], design: Design) -> Data:
        return Data(weights, self.packed.terms, self.packed.lanes, self.records, design)


def is_by_state(regression: Regression, factor: Factor) -> bool:
    """What depends on the hidden state is no covariate of a step: a formula gets a row for each state."""
    known = [name_key(name) in map(name_key, regression.by_state) for name in factor.variables]
    if any(known) and not all(known):
        raise InputError(f"{factor.label} mixes the hidden state with a covariate. Join the two by ':'.")
    return any(known)


def covariates_of(model: Model, spec: Spec, of: str | None = None) -> list[Factor]:
    """The factors that the data must supply: for all regressions, or for those of one part of the model."""
    regressions = model.regressions()
    return [
        factor
        for name, formula in model.formulas(spec).items()
        for factor in (*formula.factors, *formula.groups)
        if of in (None, regressions[name].of) and not is_by_state(regressions[name], factor)
    ]


def in_each_state(regression: Regression, formula: Formula, scored: Scored) -> Scored:
    """Repeat each profile along the regression's axis of states."""
    if not regression.rows:
        return scored
    (count,) = regression.rows
    states = {name_key(name): values for name, values in regression.by_state.items()}
    values = {label: column.repeat(count) for label, column in scored.values.items()}
    for factor in formula.factors:
        if is_by_state(regression, factor):
            own = factor.evaluate(lambda name: states[name_key(name)])
            values[factor.label] = own[np.tile(np.arange(count), len(scored.steps))]
    return Scored(values, scored.steps.repeat(count))


@jax.jit
def _probe(model: Model, events: Record, seen: Record) -> tuple[Array, Array]:
    """The model at arbitrary parameters, where only what is impossible or certain has probability 0 or 1."""

    def arbitrary(*shape: int) -> Array:
        return jnp.asarray(0.4 + 0.3 * np.sin(1 + np.arange(np.prod(shape, dtype=int))).reshape(shape))

    logit = Logits(
        {
            name: arbitrary(*np.array(one.names, object).shape)
            for name, one in plain_coefficients(model).items()
        },
        {},
    )
    for name, regression in model.regressions().items():
        outputs = np.array(regression.outputs, object).shape
        logit.common[name] = arbitrary(*regression.rows, *outputs)
        if regression.by_class:
            logit.shifts[name] = arbitrary(model.spec.class_count, *outputs)
    logit.common.update(model.normalisers(logit))
    moves = jax.vmap(partial(move_matrix, model, logit))(events)
    return moves, jnp.exp(jax.vmap(partial(log_emissions, model, logit))(seen))


def _support(model: Model, events: Columns, seen: Columns) -> list[np.ndarray]:
    """For the moves and then the emissions of these records: which are possible, and which certain."""
    sizes, found = [len(next(iter(fields.values()))) for fields in (events, seen)], []
    for first in range(0, max(sizes), _PROBED_TOGETHER):
        rows = first + np.arange(_PROBED_TOGETHER)
        block = jax.tree.map(partial(np.take, indices=rows, mode="clip"), (dict(events), dict(seen)))
        found.append(jax.device_get(_probe(model.given(positions={}, effects={}), *block)))
    tables = [
        np.concatenate(parts)[:size] for parts, size in zip(zip(*found, strict=True), sizes, strict=True)
    ]
    return [np.stack([(table > 0).any(axis=-1), (table == 1).all(axis=-1)]) for table in tables]


def _records(
    profile: StepInts, code: StepInts, fields: Columns, rows: StepMask | slice
) -> tuple[StepInts, Records]:
    """Each of these steps' row among their distinct records, and those records."""
    profile, code = profile[rows], code[rows]
    record, examples = distinct(len(code), profile, code)
    return record, Records(
        profile[examples].astype(np.int32), {name: one[code[examples]] for name, one in fields.items()}
    )


def _distinct_fields(fields: Columns, size: int) -> tuple[StepInts, Columns]:
    code, examples = distinct_rows(size, fields.values())
    return code, {name: values[examples] for name, values in fields.items()}


def _known_states(
    first: StepMask,
    event: StepInts,
    sight: StepInts,
    can_move: Bool[np.ndarray, "event state state"],
    can_emit: Bool[np.ndarray, "sight state"],
) -> StepInts:
    """The one state that a step's record and the record before it leave possible, or else `UNKNOWN`."""
    record, examples = distinct(len(first), event, sight)
    moves = can_move[event[examples]] & can_emit[sight[examples], None]
    supports, support = np.unique(moves.any(axis=1), axis=0, return_inverse=True)
    # The last row is for a first step, which leads from state 0.
    supports = np.vstack([supports, np.arange(moves.shape[1]) == 0])
    possible = np.einsum("sa,rab->srb", supports, moves)
    states = np.where(possible.sum(axis=2) == 1, possible.argmax(axis=2), UNKNOWN)
    return states[np.where(first, -1, np.roll(support[record], 1)), record]


def encode(people: People, model: Model, rounded: bool = False) -> Encoded:
    """Find the distinct records of these people, and the states that they leave no doubt of."""
    steps, count, formulas = people.steps(), len(model.states), model.formulas(people.spec)
    profiles = {
        of: steps.profiles(
            covariates_of(model, people.spec, of), year_before=of == "transition", rounded=rounded
        )
        for of in ("transition", "emission")
    }
    scored, borne = {}, {of: np.zeros(len(steps), bool) for of in profiles}
    for name, regression in model.regressions().items():
        own, rows = profiles[regression.of], regression.bears_on(steps)
        borne[regression.of] |= rows
        counts = np.bincount(own.of_step[rows], minlength=own.size).astype(float)
        values = {
            factor.label: own.values[factor.label]
            for factor in (*formulas[name].factors, *formulas[name].groups)
            if factor.label in own.values
        }
        scored[name] = in_each_state(regression, formulas[name], Scored(values, counts))
    # Steps on which no formula bears are alike whatever their covariates.
    moving, observed = (profiles[of].of_step * borne[of] for of in profiles)

    event, events = _distinct_fields({**steps.events, "first": steps.first}, len(steps))
    sight, seen = _distinct_fields(steps.seen, len(steps))
    (can_move, must_move), (can_emit, must_emit) = _support(model, events, seen)
    state = _known_states(steps.first, event, sight, can_move, can_emit)
    before, usual = np.where(steps.first, 0, np.roll(state, 1)), state == 0

    move, moves = _records(moving, event, events, slice(None))
    row = np.empty(len(steps), np.int64)
    row[usual], usual_records = _records(observed, sight, seen, usual)
    row[~usual], other_records = _records(observed, sight, seen, ~usual)
    known, edge = state != UNKNOWN, before * count + state
    moved = known & (before != UNKNOWN) & ~must_move.ravel()[event * count**2 + edge.clip(min=0)]
    emitted = known & ~must_emit.ravel()[sight * count + state]
    cells = (
        np.where(moved, move * count**2 + edge, -1),
        np.where(emitted & usual, row, -1),
        np.where(emitted & ~usual, row * count + state, -1),
    )
    # The emission that ends a stretch is a term of its own. Without it, far more stretches are alike.
    path = Path(before, state, move, np.where(known, state, count + row), cells)
    records = (moves, usual_records, other_records)
    return Encoded(
        steps,
        profiles["transition"],
        profiles["emission"],
        scored,
        records,
        path,
        pack(steps.person, path, len(people.times)),
    )


def design_of(structure: Structure, scored: dict[str, Scored]) -> Design:
    """The design matrices of those regressions that the structure has."""
    # One continuous covariate can give every person-year its own profile, which all the formulas share.
    is_long, design = any(len(basis.numeric) for basis in structure.bases.values()), {}
    for name, regression in structure.regressions.items():
        if name in scored:
            basis = structure.bases[name]
            matrix = basis.matrix(scored[name]).reshape(-1, *regression.rows, len(basis.columns))
            design[name] = _split(matrix, basis.numeric) if is_long else matrix
            for group in basis.groups:
                levels = basis.members(group, scored[name]).astype(np.int32)
                design[f"{name} {group}"] = levels.reshape(-1, *regression.rows, 1)
    # Profiles that differ only in what is hidden share their normalisers.
    emitted = {name: one.hidden for name, one in structure.regressions.items() if one.of == "emission"}
    if (
        not is_long
        and set(emitted.values()) == {True, False}
        and len(structure.spec.registers) > _FEW_REGISTERS
    ):
        read = np.hstack([one for key, one in design.items() if emitted.get(key.split()[0]) is False])
        design[NORMALISED], design[NORMALISER] = (
            one[:, None] for one in distinct_rows(len(read), read.T)[::-1]
        )
    return design


def _split(matrix: Float[np.ndarray, "*profile column"], numeric: Int[np.ndarray, " number"]) -> SplitMatrix:
    numbers = matrix[..., numeric]
    matrix[..., numeric] = 0
    flat = matrix.reshape(-1, matrix.shape[-1])
    row, examples = distinct_rows(len(flat), flat.T)
    return SplitMatrix(flat[examples], row.reshape(*matrix.shape[:-1], 1).astype(np.int32), numbers, numeric)


def sequences(people: People, structure: Structure) -> Sequences:
    """The same people for the plain path, which shares nothing between steps."""
    steps, moving, observed, scored = encode(people, structure.model)[:4]
    offsets, lengths = np.arange(people.lengths.max()), people.lengths[:, None]
    return Sequences(
        people.counts,
        np.flatnonzero(steps.first)[:, None] + np.minimum(offsets, lengths - 1),
        offsets < lengths,
        Records(moving.of_step, {**steps.events, "first": steps.first}),
        Records(observed.of_step, dict(steps.seen)),
        design_of(structure, scored),
    )
