"""One chunk of people as the arrays of the likelihood."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.design import Scored
from popest_jax.formulas.parsing import Factor, Formula
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import OBSERVATION_FORMULAS, Cells, People, Profiles, Steps, distinct
from popest_jax.register.models.parameters import Structure
from popest_jax.register.solvers.lanes import Layout, lay_out
from popest_jax.register.solvers.stretches import Data, SplitMatrix
from popest_jax.tables import name_key


class Encoded(NamedTuple):
    """Steps with their profiles and cells. `moving` has each step's profile in the year before."""

    steps: Steps
    moving: Profiles
    observed: Profiles
    cells: Cells
    layout: Layout


class Piece(NamedTuple):
    """A chunk that still lacks its design matrices, and the profiles from which to make them."""

    data: Data
    scored: dict[str, Scored]


def is_state(spec: Spec, factor: Factor) -> bool:
    """The hidden state is no covariate of a step: a formula gets a row for each state instead."""
    if spec.is_register or "state" not in map(name_key, factor.variables):
        return False
    if not factor.is_variable:
        raise InputError(f"{factor.label}: the state is a category. Write state or C(state).")
    return True


def formulas_of(people: People) -> dict[str, Formula]:
    formulas = people.spec.parsed_formulas()
    if len(people.states) == 2:
        formulas.pop("movement", None)
    return formulas


def encode(people: People) -> Encoded:
    steps, factors = people.steps(), ([], [])
    for name, formula in formulas_of(people).items():
        own = [factor for factor in formula.factors if not is_state(people.spec, factor)]
        factors[name in OBSERVATION_FORMULAS].extend(own)
    moving, observed = steps.profiles(factors[0], year_before=True), steps.profiles(factors[1])
    cells = people.cells(steps, observed)
    return Encoded(steps, moving, observed, cells, lay_out(steps, cells, moving, len(people.times)))


def in_each_state(spec: Spec, states: Sequence[str], name: str, scored: Scored) -> Scored:
    """For capture histories, repeat each profile for every live state."""
    if spec.is_register:
        return scored
    live = len(states) - 1
    values = {label: column.repeat(live) for label, column in scored.values.items()}
    # Each move has its own coefficients already, so its formula is read in one state, which drops `state`.
    codes = np.tile(np.arange(live) * (name != "movement"), len(scored.steps))
    for factor in spec.parsed_formulas()[name].factors:
        if is_state(spec, factor):
            values[factor.label] = pd.Categorical.from_codes(codes, pd.Index(states[:-1]))
    return Scored(values, scored.steps.repeat(live))


def piece_of(people: People, encoded: Encoded, weights: np.ndarray | None = None) -> Piece:
    steps, scored = encoded.steps, {}
    for name in formulas_of(people):
        profiles = encoded.observed if name in OBSERVATION_FORMULAS else encoded.moving
        counts = np.bincount(profiles.of_step[steps.scored[name]], minlength=profiles.size).astype(float)
        scored[name] = in_each_state(people.spec, people.states, name, Scored(profiles.values, counts))
    weights = people.counts if weights is None else weights
    return Piece(Data(weights, *encoded.layout[:-1], encoded.cells.records), scored)  # pyright: ignore


def design_matrices(structure: Structure, scored: dict[str, Scored]) -> dict[str, Any]:
    bases = structure.bases
    matrices = {name: basis.matrix(scored[name]) for name, basis in bases.items()}
    if not structure.spec.is_register:
        return {
            name: matrix.reshape(-1, len(structure.states) - 1, matrix.shape[1])
            for name, matrix in matrices.items()
        }
    # One continuous covariate can give every person-year its own profile, which all the formulas share.
    if any(len(basis.numeric) for basis in bases.values()):
        return {name: _split(matrix, bases[name].numeric) for name, matrix in matrices.items()}
    return matrices


def _split(matrix: Float[np.ndarray, "profile column"], numeric: Int[np.ndarray, " number"]) -> SplitMatrix:
    numbers = matrix[:, numeric]
    matrix[:, numeric] = 0
    row, examples = distinct(len(matrix), *(pd.factorize(column)[0] for column in matrix.T))
    return SplitMatrix(matrix[examples], row[:, None].astype(np.int32), numbers, numeric)  # pyright: ignore


def with_design(piece: Piece, structure: Structure) -> Data:
    return piece.data._replace(design=piece.data.design | design_matrices(structure, piece.scored))
