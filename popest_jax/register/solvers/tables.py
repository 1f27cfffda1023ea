"""A model's statement, evaluated for many records at once."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from popest_jax.register.models.base import LOG_ZERO, Logits, Model, Params, Record, dot, once

Output = TypeVar("Output")
# In a `Design`: the profiles at which to work out the normalisers, and each profile's place among those.
NORMALISED, NORMALISER = "(normalised)", "(normaliser)"


class SplitMatrix(NamedTuple):
    """A long design matrix made small: the distinct rows of its 0/1 columns, and the other `columns`."""

    indicators: Float[ArrayLike, "distinct column"]
    row: Int[ArrayLike, "*profile 1"]
    numbers: Float[ArrayLike, "*profile number"]
    columns: Int[ArrayLike, " number"]


# For each regression, a row for each profile of covariates; and for each (1 | x) in it, that profile's level.
Design = Mapping[str, Float[ArrayLike, "*profile column"] | SplitMatrix]


class Records(NamedTuple):
    """Steps as a model reads them: the `profile` of their covariates, and their events or what was seen."""

    profile: Int[ArrayLike, " record"]
    fields: dict[str, Shaped[ArrayLike, " record"]]


def take(table: ArrayLike, index: ArrayLike) -> Array:
    """Rows of a table, by an index that is known to be in bounds."""
    return once(jnp.asarray(table)).at[index].get(mode="promise_in_bounds")


def _linear(matrix: ArrayLike | SplitMatrix, coefficients: Float[Array, "column ..."]) -> Array:
    if not isinstance(matrix, SplitMatrix):
        return dot(matrix, coefficients)
    indicators, row, numbers, columns = map(jnp.asarray, matrix)
    of_numbers = coefficients[columns[: numbers.shape[-1]]]
    return take(dot(indicators, coefficients), row[..., 0]) + dot(numbers, of_numbers)


class Predictors(NamedTuple):
    """The values of a model's parameters: those that differ `by_profile`, and the `constant` ones."""

    by_profile: dict[str, Array]
    constant: Logits

    def over(self, function: Callable[..., Output], *items: object) -> Output:
        """`function(logit, *item)` at each profile."""

        def at(own: dict[str, Array], *item: object) -> Output:
            return function(Logits(self.constant.common | own, self.constant.shifts), *item)

        return jax.vmap(at)(self.by_profile, *items)

    def at(self, function: Callable[[Logits, Record], Output], records: Records) -> Output:
        own = {name: take(values, records.profile) for name, values in self.by_profile.items()}
        return self._replace(by_profile=own).over(function, records.fields)


def with_effects(model: Model, params: Params) -> tuple[Model, Params]:
    """From a vector that holds the parameters and then all shrunk effects."""
    flat, unravel = ravel_pytree(model.effects)
    count = len(params) - len(flat)
    return model.given(effects=unravel(params[count:])), params[:count]


def predictors(model: Model, params: Params, design: Design, of: str | None = None) -> Predictors:
    """Those of the regressions in `design`, or only of those that "transition" or "emission" reads."""
    regressions, padded = model.regressions(), jnp.append(params, 0.0)
    found = Predictors({}, Logits({}, {}))
    for name, places in model.positions.items():
        coefficients = padded[places]
        if name not in regressions:
            found.constant.common[name] = coefficients
        elif name in design and of in (None, regressions[name].of):
            if regressions[name].by_class:
                # Classes differ only in the intercept, which is the first column.
                found.constant.shifts[name] = coefficients[0] - coefficients[0].mean(axis=0)
                coefficients = coefficients.mean(axis=1)
            found.by_profile[name] = _linear(design[name], coefficients)
            for (_, group), effects in (item for item in model.effects.items() if item[0][0] == name):
                if f"{name} {group}" in design:
                    found.by_profile[name] += take(effects, jnp.asarray(design[f"{name} {group}"])[..., 0])
    if of == "emission" and found.by_profile:
        found.by_profile.update(_normalisers(model, found, design))
    return found


def _normalisers(model: Model, found: Predictors, design: Design) -> dict[str, Array]:
    if NORMALISED not in design:
        return found.over(model.normalisers)
    profiles, places = (jnp.asarray(design[key])[:, 0] for key in (NORMALISED, NORMALISER))
    values = found.at(lambda logit, _: model.normalisers(logit), Records(profiles, {}))
    return {name: take(one, places) for name, one in values.items()}


def by_state(
    model: Model, values: Mapping[int, ArrayLike], missing: float = 0.0
) -> Float[Array, "state ..."]:
    """A dict of states as an array."""
    count = len(model.states)
    own = {state % count: jnp.asarray(value, float) for state, value in values.items()}
    return jnp.stack(jnp.broadcast_arrays(*(own.get(state, missing) for state in range(count))))


def move_matrix(model: Model, logit: Logits, events: Record) -> Float[Array, "state state #class"]:
    """A person's first step leads from state 0, by convention."""
    count, first, moves = len(model.states), events["first"], {}
    for (before, after), value in model.transition(logit, events).items():
        moves[before % count * count + after % count] = jnp.where(first, 0.0, value)
    for state, value in model.initial(logit, events).items():
        moves[state % count] = jnp.where(first, value, moves.get(state % count, 0.0))
    values = jnp.stack(jnp.broadcast_arrays(*map(jnp.atleast_1d, moves.values())), axis=-1)
    return dot(values, np.eye(count**2)[list(moves)]).T.reshape(count, count, -1)


def log_emissions(model: Model, logit: Logits, seen: Record) -> Float[Array, "state class"]:
    """`model.emission` as an array."""
    logs = by_state(model, model.emission(logit, seen), LOG_ZERO).reshape(len(model.states), -1)
    return jnp.broadcast_to(jnp.maximum(logs, LOG_ZERO), (len(logs), len(model.classes)))
