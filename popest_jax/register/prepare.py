"""From checked people to the arrays of the likelihood, in chunks of bounded size."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.inference.partitioned import Sample
from popest_jax.register.design import Scored, learn_basis
from popest_jax.register.engine import Data, Model
from popest_jax.register.findings import Reading
from popest_jax.register.formulas import Factor, Formula
from popest_jax.register.histories import read_histories
from popest_jax.register.layout import Layout, common_sizes, lay_out, stack
from popest_jax.register.parameters import Structure
from popest_jax.register.read_panel import read_panel
from popest_jax.register.spec import Spec, SpecLike, as_spec
from popest_jax.register.steps import OBSERVATION_FORMULAS, Cells, People, Profiles, Steps
from popest_jax.runtime import thread_map
from popest_jax.tables import Data as TableLike
from popest_jax.tables import Table, name_key, read_table

# These depend on the data alone, never on the machine, so that every machine adds up the same partitions.
_MOST_STEPS = 2**18
_MOST_TABLE_CELLS = 2**22
_WORTH_SPLITTING = 2**15
_PROBE_PEOPLE = 1000
_MOST_EXAMPLES = 200

Members = Int[np.ndarray, " member"]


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


class Prepared(NamedTuple):
    """`members` are the people of each partition, and `sizes` the padded lengths that all partitions share.

    `examples` holds the covariate values of each formula that has only a few.
    """

    people: People
    structure: Structure
    members: list[Members]
    partitions: list[Sample]
    sizes: Data
    examples: dict[str, pd.DataFrame]


class Problem(NamedTuple):
    """What `build` returns: `model.log_likelihood(params, data)`, with `params` named by `names`."""

    model: Model
    params: Float[np.ndarray, " parameter"]
    data: Data
    names: list[str]


def build(
    data: TableLike, spec: SpecLike, *, sheet: str | None = None, decimal: str | None = None
) -> Problem:
    """A model, starting parameters and data for use under your own `jit`, `grad`, `vmap` or NumPyro model.

    The parameters are on the logit scale and in the covariates' own units, like the estimates of `fit`.
    """
    people = read_people(read_table(data, sheet=sheet, decimal=decimal), as_spec(spec)).people
    pieces = _pieces(people, split(people))
    structure = _learn_structure(people, pieces, []).unscaled()
    chunks = [with_design(piece, structure) for piece in pieces]
    model, arrays = jax.device_put((structure.model, stack(chunks, common_sizes(chunks))))
    return Problem(model, structure.starting_point(), arrays, structure.names)


def read_people(table: Table, spec: Spec, extra: Sequence[Factor] = (), leave_out: bool = False) -> Reading:
    read = read_panel if spec.is_register else read_histories
    return read(table, spec, [*spec.factors(), *extra], leave_out)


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


def design_matrices(structure: Structure, scored: dict[str, Scored]) -> dict[str, np.ndarray]:
    shape = (-1,) if structure.spec.is_register else (-1, len(structure.states) - 1)
    return {
        name: basis.matrix(scored[name]).reshape(*shape, len(basis.columns))
        for name, basis in structure.bases.items()
    }


def with_design(piece: Piece, structure: Structure) -> Data:
    return piece.data._replace(design=piece.data.design | design_matrices(structure, piece.scored))


def _pieces(
    people: People, members: Sequence[Members], weights: Sequence[np.ndarray] | None = None
) -> list[Piece]:
    def piece(part: int) -> Piece:
        some = people.take(members[part])
        return piece_of(some, encode(some), None if weights is None else weights[part])

    return list(thread_map(piece, range(len(members))))


def _learn_structure(people: People, pieces: Sequence[Piece], notes: list[str]) -> Structure:
    bases = {
        name: learn_basis(name, formula, [piece.scored[name] for piece in pieces], notes)
        for name, formula in formulas_of(people).items()
    }
    return Structure(people.spec, people.states, bases, getattr(people, "removes_at_once", False))


def chunk_steps(people: People) -> int:
    """How many steps a chunk may hold. Continuous covariates give each step its own tables, so fewer fit."""
    count = len(people.counts)
    probe = encode(people.take(np.arange(0, count, -(-count // _PROBE_PEOPLE))))
    halves = 2 * 2 ** -(-len(people.spec.registers) // 2) + 2 * len(people.states)
    cells = (
        probe.observed.size * halves * people.spec.classes + probe.moving.size * probe.cells.moves_per_profile
    )
    if "pattern_owner" in probe.cells.records:
        cells += len(probe.cells.records["pattern"]) * people.spec.classes
    return int(np.clip(_MOST_TABLE_CELLS * len(probe.steps) // cells, 2 * len(people.times), _MOST_STEPS))


def _cut(lengths: np.ndarray, parts: int) -> list[Members]:
    """Runs of people with about equal numbers of steps."""
    ends = np.cumsum(lengths)
    edges = np.unique([0, *np.searchsorted(ends, ends[-1] * np.arange(1, parts) / parts), len(lengths)])
    return [np.arange(low, high) for low, high in itertools.pairwise(edges)]


def split(people: People) -> list[Members]:
    lengths = people.lengths
    total = int(lengths.sum())
    parts = -(-total // chunk_steps(people))
    return _cut(lengths, parts + parts % 2 if total > _WORTH_SPLITTING else parts)


def as_sample(structure: Structure, chunks: Sequence[Data], sizes: Data) -> Sample:
    data = stack(chunks, sizes)
    return Sample((structure.model, data), data.weights)


def prepare(people: People, notes: list[str], structure: Structure | None = None) -> Prepared:
    """Partition everyone. The model's columns are learnt from these people unless `structure` gives them."""
    members = split(people)
    pieces = _pieces(people, members)
    structure = structure or _learn_structure(people, pieces, notes)
    examples = {name: _examples(people.spec, name, pieces) for name in structure.bases}
    examples = {name: frame for name, frame in examples.items() if frame is not None}
    chunks = [with_design(pieces.pop(0), structure) for _ in members]
    sizes = common_sizes(chunks)
    partitions = [as_sample(structure, [chunks.pop(0)], sizes) for _ in members]
    return Prepared(people, structure, members, partitions, sizes, examples)


def _examples(spec: Spec, name: str, pieces: Sequence[Piece]) -> pd.DataFrame | None:
    """The combinations of a formula's factors that occur, unless they are many."""
    labels = [factor.label for factor in spec.parsed_formulas()[name].factors if not is_state(spec, factor)]
    frames = []
    for piece in pieces if labels else ():
        values, steps = piece.scored[name]
        frames.append(pd.DataFrame({label: values[label][steps > 0] for label in labels}).drop_duplicates())
        if len(frames[-1]) > _MOST_EXAMPLES:
            return None
    frame = pd.concat(frames).drop_duplicates() if frames else pd.DataFrame()
    text = {label: "category" for label in labels if frame[label].dtype != float}
    return frame.astype(text).sort_values(labels) if len(frame) <= _MOST_EXAMPLES else None


def weighted_samples(
    prepared: Prepared, groups: Sequence[tuple[Members, Float[np.ndarray, " member"]]]
) -> list[Sample]:
    """Several weighted groups of people, all in one shape."""
    people, structure, lengths = prepared.people, prepared.structure, prepared.people.lengths
    parts = -(-max(int(lengths[members].sum()) for members, _ in groups) // chunk_steps(people))
    cuts = [
        (members, weights, cut)
        for members, weights in groups
        for cut in np.array_split(np.arange(len(members)), parts)
    ]
    pieces = _pieces(
        people, [members[cut] for members, _, cut in cuts], [weights[cut] for _, weights, cut in cuts]
    )
    chunks = [with_design(pieces.pop(0), structure) for _ in cuts]
    sizes = common_sizes(chunks)
    return [
        as_sample(structure, chunks[first : first + parts], sizes) for first in range(0, len(chunks), parts)
    ]


def everyone(prepared: Prepared) -> Sample:
    """All partitions as one sample of several chunks."""
    data = jax.tree.map(
        lambda *leaves: np.concatenate(leaves), *(sample.data[1] for sample in prepared.partitions)
    )
    return Sample((prepared.structure.model, data), data.weights)
