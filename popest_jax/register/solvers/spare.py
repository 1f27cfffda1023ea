"""Give several small models the same number of columns, so that one compiled program fits them all.

Compiling takes several times longer than such a fit. A spare column is all zeros, so its coefficient is one
that the data do not determine, and it is neither counted nor seen in any probability.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from popest_jax.formulas.design import Basis, Scored
from popest_jax.register.solvers.partitions import Prepared, prepare

# Beyond this, the spare columns cost more than the programs that they save.
_MOST_STEPS, _MOST_COLUMNS = 100_000, 64


@dataclasses.dataclass(frozen=True)
class _Widened(Basis):
    own: Basis = dataclasses.field(kw_only=True)

    @property
    def numeric(self) -> Int[np.ndarray, " number"]:
        return np.zeros(0, int)  # One layout of the design for all.

    def matrix(self, scored: Scored) -> Float[np.ndarray, "profile column"]:
        return np.pad(self.own.matrix(scored), ((0, 0), (0, len(self.columns) - len(self.own.columns))))


def in_one_shape(models: Sequence[Prepared]) -> list[Prepared]:
    """The same models, with spare columns where that pays."""
    widths: dict[str, int] = {}
    for name, basis in (item for one in models for item in one.structure.bases.items()):
        widths[name] = max(widths.get(name, 0), len(basis.columns))
    if (
        len(models) < 3
        or models[0].people.lengths.sum() > _MOST_STEPS
        or sum(widths.values()) > _MOST_COLUMNS
    ):
        return list(models)

    def widened(basis: Basis) -> Basis:
        spare = [((f"spare {place}", None),) for place in range(len(basis.columns), widths[basis.name])]
        wider = {"columns": [*basis.columns, *spare], "scaling": np.eye(widths[basis.name])}
        return _Widened(**vars(basis) | wider, own=basis)

    structures = (
        dataclasses.replace(
            one.structure, bases={name: widened(basis) for name, basis in one.structure.bases.items()}
        )
        for one in models
    )
    return [prepare(one.people, structure, []) for one, structure in zip(models, structures, strict=True)]
