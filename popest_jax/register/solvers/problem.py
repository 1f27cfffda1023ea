"""The model and its data, for use outside `fit`."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from popest_jax.register.data.steps import People
from popest_jax.register.models.base import Model
from popest_jax.register.solvers.encoding import sequences
from popest_jax.register.solvers.partitions import prepare
from popest_jax.register.solvers.plain import Sequences
from popest_jax.register.solvers.stretches import Data


class Problem(NamedTuple):
    """What `build` returns: `model.log_likelihood(params, data)`, with `params` named by `names`."""

    model: Model
    params: Float[np.ndarray, " parameter"]
    data: Data | Sequences
    names: list[str]


def problem_of(people: People, model: Model, plain: bool) -> Problem:
    """The model of these people, with its parameters in the user's units."""
    structure = prepare(people, model, []).structure.unscaled()
    data = sequences(people, structure) if plain else prepare(people, structure, []).everyone().data[1]
    return Problem(
        jax.device_put(structure.model), structure.starting_point(), jax.device_put(data), structure.names
    )
