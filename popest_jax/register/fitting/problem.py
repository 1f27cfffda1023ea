"""The model and its data, for use outside `fit`."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from popest_jax.register.data.spec import SpecLike, as_spec
from popest_jax.register.solvers.encoding import with_design
from popest_jax.register.solvers.lanes import common_sizes, stack
from popest_jax.register.solvers.partitions import learn_structure, pieces_of, read_people, split
from popest_jax.register.solvers.stretches import Data, Model
from popest_jax.tables import Data as TableLike
from popest_jax.tables import read_table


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
    pieces = pieces_of(people, split(people))
    structure = learn_structure(people, pieces, []).unscaled()
    chunks = [with_design(piece, structure) for piece in pieces]
    model, arrays = jax.device_put((structure.model, stack(chunks, common_sizes(chunks))))
    return Problem(model, structure.starting_point(), arrays, structure.names)
