"""Split people into chunks of bounded size, and learn the model's columns from them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.design import Scored, learn_basis
from popest_jax.inference.partitioned import Partitioned, Sample
from popest_jax.inference.workers import Workers
from popest_jax.register.data.steps import People
from popest_jax.register.models.base import Model
from popest_jax.register.models.parameters import Structure
from popest_jax.register.solvers.encoding import covariates_of, design_of, encode, is_by_state
from popest_jax.register.solvers.packing import common_sizes, stack
from popest_jax.register.solvers.stretches import Data, weighted_log_likelihood
from popest_jax.runtime import thread_map

# These depend on the data alone, never on the machine, so that every machine adds up the same partitions.
_MOST_STEPS = 2**18
_FEWEST_STEPS = 2**12
# Larger tables leave the processor's cache, and their memory is fetched anew from the system in every pass.
_MOST_TABLE_CELLS = 2**19
_WORTH_SPLITTING = 2**15
_MOST_EXAMPLES = 200
_MOST_NUMBERS = 30

Members = Int[np.ndarray, " member"]
Weighted = tuple[Members, Float[np.ndarray, " member"]]


class Chunk(NamedTuple):
    """Data that still lack their design matrices, and the profiles from which to make them."""

    data: Data
    scored: dict[str, Scored]

    def under(self, structure: Structure) -> Data:
        return self.data._replace(design=design_of(structure, self.scored))


class Prepared(NamedTuple):
    """People and a model, ready to fit.

    Attributes:
        members: the people of each partition.
        sizes: the padded lengths that all partitions share.
        chunk_steps: how many steps a chunk may hold.
        examples: the covariate values of each formula that has only a few.
    """

    people: People
    structure: Structure
    members: list[Members]
    partitions: list[Sample]
    sizes: Data
    chunk_steps: int
    examples: dict[str, pd.DataFrame]

    def on(self, workers: Workers) -> Partitioned:
        return Partitioned(weighted_log_likelihood, workers.share(self.partitions), workers)

    def everyone(self) -> Sample:
        """All partitions as one sample of several chunks."""
        data = jax.tree.map(
            lambda *leaves: np.concatenate(leaves), *(part.data[1] for part in self.partitions)
        )
        return Sample((self.structure.model, data), data.weights)

    @property
    def profiles(self) -> int:
        """About the rows of the longest design matrix, in all partitions together."""
        return len(self.partitions) * max(jax.tree.leaves(self.sizes.design))

    def samples(self, groups: Sequence[Weighted], rounded: bool = False) -> list[Sample]:
        """Several weighted groups of people, all in one shape. `rounded` is as for `Steps.profiles`."""
        lengths, most = self.people.lengths, _MOST_STEPS if rounded else self.chunk_steps
        parts = -(-max(int(lengths[members].sum()) for members, _ in groups) // most)
        cuts = [
            cut
            for group in groups
            for cut in zip(*(np.array_split(one, parts) for one in group), strict=True)
        ]
        chunks = _chunks(self.people, self.structure.statement, cuts, rounded)
        data = [chunks.pop(0).under(self.structure) for _ in cuts]
        sizes = common_sizes(data)
        return [
            _sample(self.structure, data[first : first + parts], sizes)
            for first in range(0, len(data), parts)
        ]


def prepare(people: People, model: Model | Structure, notes: list[str], most: int | None = None) -> Prepared:
    """Partition everyone. A model's columns are learnt from these people; a structure has its own.

    Args:
        most: the steps in a partition, where the size of the tables is not to decide that.
    """
    statement = model.statement if isinstance(model, Structure) else model.given(people.spec, **people.traits)
    lengths, counts, most = people.lengths, people.counts, most or _chunk_steps(people, statement)
    parts = -(-int(lengths.sum()) // most)
    members = _cut(lengths, parts + parts % 2 if lengths.sum() > _WORTH_SPLITTING else parts)
    chunks = _chunks(people, statement, [(some, counts[some]) for some in members])
    borne = [name for name in chunks[0].scored if any(chunk.scored[name].steps.any() for chunk in chunks)]
    structure = model if isinstance(model, Structure) else _learn(people, statement, chunks, borne, notes)
    for name in set(borne) - set(structure.bases):
        raise InputError(f"These data need {name}, on which the model's own data did not bear. Fit it again.")
    examples = {
        name: frame for name in structure.bases if (frame := _examples(structure, name, chunks)) is not None
    }
    data = [chunks.pop(0).under(structure) for _ in members]
    sizes = common_sizes(data)
    partitions = [_sample(structure, [data.pop(0)], sizes) for _ in members]
    return Prepared(people, structure, members, partitions, sizes, most, examples)


def _chunks(people: People, model: Model, groups: Sequence[Weighted], rounded: bool = False) -> list[Chunk]:
    def chunk(group: Weighted) -> Chunk:
        encoded = encode(people.take(group[0]), model, rounded)
        return Chunk(encoded.data(group[1], {}), encoded.scored)

    return list(thread_map(chunk, groups))


def _sample(structure: Structure, chunks: Sequence[Data], sizes: Data) -> Sample:
    data = stack(chunks, sizes)
    return Sample((structure.model, data), data.weights)


def _learn(
    people: People, model: Model, chunks: Sequence[Chunk], borne: list[str], notes: list[str]
) -> Structure:
    idle = [name for name, one in model.regressions().items() if one.optional and name not in borne]
    notes += [f"No year in the data bears on {name}, so it is left out of the model." for name in idle]
    bases = {
        name: learn_basis(name, formula, [chunk.scored[name] for chunk in chunks], notes)
        for name, formula in model.formulas(people.spec).items()
        if name not in idle
    }
    # A level's effects are drawn together, so each (1 | x) has the same levels in every formula.
    for group in {group for basis in bases.values() for group in basis.groups}:
        sharing = [basis for basis in bases.values() if group in basis.groups]
        levels = max((basis.groups[group] for basis in sharing), key=len)
        levels = list(dict.fromkeys(itertools.chain(levels, *(basis.groups[group] for basis in sharing))))
        for basis in sharing:
            basis.groups[group] = levels
    return Structure(people.spec, model, bases)


def _chunk_steps(people: People, model: Model) -> int:
    """Continuous covariates give each step its own row in the tables, so that fewer steps fit."""
    every = -(-int(people.lengths.sum()) // _MOST_STEPS)
    steps = people.take(np.arange(0, len(people.counts), every)).steps()
    moving, observed = (
        steps.profiles(covariates_of(model, people.spec, of)).size for of in ("transition", "emission")
    )
    states = len(model.states)
    cells = observed * (2 * 2 ** -(-len(people.spec.registers) // 2) + 2 * states) + moving * states**2
    return int(np.clip(_MOST_TABLE_CELLS * len(steps) // cells, min(_FEWEST_STEPS, _MOST_STEPS), _MOST_STEPS))


def _cut(lengths: np.ndarray, parts: int) -> list[Members]:
    """Runs of people with about equal numbers of steps."""
    ends = np.cumsum(lengths)
    edges = np.unique([0, *np.searchsorted(ends, ends[-1] * np.arange(1, parts) / parts), len(lengths)])
    return [np.arange(low, high) for low, high in itertools.pairwise(edges)]


def _examples(structure: Structure, name: str, chunks: Sequence[Chunk]) -> pd.DataFrame | None:
    """The combinations of a formula's factors that occur, unless they are many."""
    formulas, names = structure.statement.formulas(structure.spec), structure.shown_together(name)
    if structure.regressions[name].shown_with:
        return None
    factors = (factor for one in names for factor in formulas[one].factors)
    labels = list({one.label: 0 for one in factors if not is_by_state(structure.regressions[name], one)})
    frames = []
    for chunk in chunks if labels else ():
        values = {label: column for one in names for label, column in chunk.scored[one].values.items()}
        steps = chunk.scored[name].steps
        frames.append(pd.DataFrame({label: values[label][steps > 0] for label in labels}).drop_duplicates())
        if len(frames[-1]) > _MOST_EXAMPLES:
            return None
    frame = pd.concat(frames).drop_duplicates() if frames else pd.DataFrame()
    # The values of a continuous covariate belong to individuals.
    if any(frame[label].dtype == float and frame[label].nunique() > _MOST_NUMBERS for label in labels):
        return None
    text = {label: "category" for label in labels if frame[label].dtype != float}
    return frame.astype(text).sort_values(labels) if len(frame) <= _MOST_EXAMPLES else None
