"""Find what few people stand behind: rare cells of the formulas, and levels nested in others."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.formulas.design import Scored
from popest_jax.formulas.parsing import Factor, Values, as_levels
from popest_jax.register.data import events as kinds
from popest_jax.register.data.steps import People, StepMask, Steps, distinct, distinct_rows
from popest_jax.register.fitting.tallies import groups_of
from popest_jax.register.models.parameters import Structure
from popest_jax.register.report.withholding import Level
from popest_jax.register.solvers.encoding import in_each_state, is_by_state
from popest_jax.register.solvers.partitions import Prepared

# A regression, the factors of one of its terms, and their values.
Cell = tuple[str, tuple[str, ...], tuple[object, ...]]
Directions = Float[np.ndarray, "parameter direction"]

# The recorded event whose yearly count a coefficient for each year would give away.
_EVENTS = {
    "survival": kinds.DIED,
    "emigration": kinds.EMIGRATED,
    "deregistration": kinds.EMIGRATED,
    "reimmigration": kinds.RETURNED,
    "struck_off": kinds.STRUCK_OFF,
}
_MANY = "(many values)"


def _parts(prepared: Prepared) -> Iterator[tuple[People, Steps]]:
    for members in prepared.members:
        people = prepared.people.take(members)
        yield people, people.steps()


def _factor_values(structure: Structure, name: str, steps: Steps) -> tuple[dict[str, Values], StepMask]:
    """The covariates that a regression reads in each step, and the steps on which it bears."""
    regression, formula = structure.regressions[name], structure.statement.formulas(structure.spec)[name]
    own = [factor for factor in (*formula.factors, *formula.groups) if not is_by_state(regression, factor)]
    profiles = steps.profiles(own, year_before=regression.of == "transition")
    rows = regression.bears_on(steps)
    return {label: values[profiles.of_step[rows]] for label, values in profiles.values.items()}, rows


def _cells(
    structure: Structure, name: str, values: Mapping[str, Values], size: int
) -> Iterator[tuple[np.ndarray, list[Cell]]]:
    """For each term of a formula: the cell that each step falls in, and those cells."""
    levels = {label: _as_levels(column) for label, column in values.items()}
    terms = {
        tuple(label for label, _ in column if label in levels) for column in structure.bases[name].columns
    }
    for term in terms | {(), *((group,) for group in structure.bases[name].groups)}:
        code, examples = distinct_rows(size, [levels[label] for label in term])
        yield code, [(name, term, tuple(levels[label][row] for label in term)) for row in examples]


def _as_levels(values: Values) -> Values:
    """A number that takes two values tells two groups apart. Of any other, only being zero or not does."""
    if isinstance(values, pd.Categorical):
        return values
    if len(pd.unique(values)) <= 2:
        return as_levels(values)
    return pd.Categorical.from_codes((values != 0).astype(np.int8), pd.Index([_MANY, f"{_MANY}, not 0"]))


def rare_cells(prepared: Prepared, limit: int) -> set[Cell]:
    """The cells of a term with too few people or, in a term for each year, too few events."""
    structure, spec = prepared.structure, prepared.structure.spec
    people_in: Counter[tuple[Cell, int]] = Counter()
    for people, steps in _parts(prepared):
        for name in structure.regressions:
            values, rows = _factor_values(structure, name, steps)
            outcomes = []
            if spec.is_register and name in _EVENTS:
                outcomes = [steps.events["kind"][rows] == _EVENTS[name]]
            elif name == "registers":
                outcomes = [steps.seen["pattern"][rows] >> bit & 1 == 1 for bit in range(len(spec.registers))]
            person, time = steps.person[rows], steps.time[rows]
            for code, cells in _cells(structure, name, values, len(person)):
                is_yearly = len(distinct(len(code), code, time)[1]) == len(cells)
                for kind, counted in enumerate([np.ones(len(code), bool), *outcomes * is_yearly]):
                    once = np.flatnonzero(counted)[distinct(counted.sum(), code[counted], person[counted])[1]]
                    counts = np.bincount(code[once], people.counts[person[once]], len(cells))
                    people_in.update({(cell, kind): count for cell, count in zip(cells, counts, strict=True)})
    return {cell for (cell, _), count in people_in.items() if 0 < count < limit and _MANY not in cell[2]}


def resting_on(prepared: Prepared, rare: set[Cell]) -> Directions:
    """The ways in which the parameters can move without changing any probability outside the rare cells."""
    structure, size = prepared.structure, len(prepared.structure.names)
    names, formulas = {name for name, *_ in rare}, structure.statement.formulas(structure.spec)
    # The last row and column gather the coefficients that are fixed at zero.
    gram = np.diag(
        ~np.isin(np.arange(size + 1), np.concatenate([structure.positions[n].ravel() for n in names]))
    )
    gram = gram.astype(float)
    for (_, steps), name in ((part, name) for part in _parts(prepared) for name in names):
        values, rows = _factor_values(structure, name, steps)
        common = np.ones(rows.sum(), bool)
        for code, cells in _cells(structure, name, values, len(common)):
            common &= np.array([cell not in rare for cell in cells], bool)[code]
        values = {label: column[common] for label, column in values.items()}
        examples = distinct_rows(int(common.sum()), values.values())[1]
        scored = Scored({label: column[examples] for label, column in values.items()}, np.ones(len(examples)))
        basis = structure.bases[name]
        design = basis.matrix(in_each_state(structure.regressions[name], formulas[name], scored))
        for places in structure.positions[name].reshape(len(basis.columns), -1).T:
            np.add.at(gram, np.ix_(places, places), design.T @ design)
    lengths, vectors = np.linalg.eigh(gram[:-1, :-1])
    return vectors[:, lengths < 1e-10 * max(lengths.max(), 1)]


def nested_levels(
    prepared: Prepared, breakdowns: Sequence[Factor]
) -> Iterator[tuple[list[Level], list[Level]]]:
    """Levels of one breakdown that hold the same people as some of another, as a county does its towns."""
    from scipy.sparse import coo_array, csgraph

    if len(breakdowns) < 2:
        return
    together = set()
    for _, steps in _parts(prepared):
        groups = groups_of(steps, breakdowns)
        examples = distinct(len(steps), *groups.of_step.T)[1]
        together |= set(
            map(tuple, groups.index.get_level_values("level").to_numpy()[groups.of_step[examples, 1:]])
        )
    for pair in itertools.combinations(range(len(breakdowns)), 2):
        ends = [[(breakdowns[side].label, levels[side]) for levels in together] for side in pair]
        levels = sorted({*ends[0], *ends[1]})
        place = {level: number for number, level in enumerate(levels)}
        links = coo_array(
            (np.ones(len(together)), [[place[one] for one in end] for end in ends]), [len(levels)] * 2
        )
        count, part = csgraph.connected_components(links, directed=False)
        for number in range(count if count > 1 else 0):
            inside = list(itertools.compress(levels, part == number))
            left, right = ([one for one in inside if one[0] == breakdowns[side].label] for side in pair)
            yield left, right
