"""Split people into chunks of bounded size, and learn the model's columns from them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.design import learn_basis
from popest_jax.formulas.parsing import Factor
from popest_jax.inference.partitioned import Sample
from popest_jax.register.data.findings import Reading
from popest_jax.register.data.histories import read_histories
from popest_jax.register.data.read_panel import read_panel
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import People
from popest_jax.register.models.parameters import Structure
from popest_jax.register.solvers.encoding import Piece, encode, formulas_of, is_state, piece_of, with_design
from popest_jax.register.solvers.lanes import common_sizes, stack
from popest_jax.register.solvers.stretches import Data
from popest_jax.runtime import thread_map
from popest_jax.tables import Table

# These depend on the data alone, never on the machine, so that every machine adds up the same partitions.
_MOST_STEPS = 2**18
_FEWEST_STEPS = 2**12
# Larger tables leave the processor's cache, and their memory is fetched anew from the system in every pass.
_MOST_TABLE_CELLS = 2**19
_WORTH_SPLITTING = 2**15
_PROBE_PEOPLE = 1000
_MOST_EXAMPLES = 200
_MOST_NUMBERS = 30
_MAY_BE_IDLE = ("reimmigration", "struck_off", "initially_absent")

Members = Int[np.ndarray, " member"]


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


def read_people(table: Table, spec: Spec, extra: Sequence[Factor] = (), leave_out: bool = False) -> Reading:
    read = read_panel if spec.is_register else read_histories
    return read(table, spec, [*spec.factors(), *extra], leave_out)


def pieces_of(
    people: People, members: Sequence[Members], weights: Sequence[np.ndarray] | None = None
) -> list[Piece]:
    def piece(part: int) -> Piece:
        some = people.take(members[part])
        return piece_of(some, encode(some), None if weights is None else weights[part])

    return list(thread_map(piece, range(len(members))))


def _is_scored(name: str, pieces: Sequence[Piece]) -> bool:
    return any(piece.scored[name].steps.any() for piece in pieces)


def learn_structure(people: People, pieces: Sequence[Piece], notes: list[str]) -> Structure:
    idle = [name for name in _MAY_BE_IDLE if name in pieces[0].scored and not _is_scored(name, pieces)]
    notes += [f"No year in the data bears on {name}, so it is left out of the model." for name in idle]
    bases = {
        name: learn_basis(name, formula, [piece.scored[name] for piece in pieces], notes)
        for name, formula in formulas_of(people).items()
        if name not in idle
    }
    return Structure(people.spec, people.states, bases, getattr(people, "removes_at_once", False))


def _table_cells(people: People) -> tuple[int, int]:
    """The size of these people's tables, and their number of steps."""
    encoded = encode(people)
    halves = 2 * 2 ** -(-len(people.spec.registers) // 2) + 2 * len(people.states)
    cells = encoded.observed.size * halves + encoded.moving.size * encoded.cells.moves_per_profile
    if "pattern_owner" in encoded.cells.records:
        cells += len(encoded.cells.records["pattern"]) * people.spec.classes
    return cells, len(encoded.steps)


def chunk_steps(people: People) -> int:
    """How many steps a chunk may hold. Continuous covariates give each step its own tables, so fewer fit."""
    probe = np.arange(0, len(people.counts), -(-len(people.counts) // _PROBE_PEOPLE))
    # Only the growth counts: what half of the probe needs as well, every chunk would need.
    cells, steps = np.subtract(_table_cells(people.take(probe)), _table_cells(people.take(probe[::2])))
    fitting = _MOST_TABLE_CELLS * steps // cells if cells > 0 else _MOST_STEPS
    return int(min(max(fitting, _FEWEST_STEPS), _MOST_STEPS))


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
    pieces = pieces_of(people, members)
    structure = structure or learn_structure(people, pieces, notes)
    for name in pieces[0].scored:
        if name not in structure.bases and _is_scored(name, pieces):
            raise InputError(
                f"These data need {name}, on which the model's own data did not bear. Fit it again."
            )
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
    # The values of a continuous covariate belong to individuals.
    if any(frame[label].dtype == float and frame[label].nunique() > _MOST_NUMBERS for label in labels):
        return None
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
    pieces = pieces_of(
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
