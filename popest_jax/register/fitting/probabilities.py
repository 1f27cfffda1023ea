"""Fitted probabilities for covariate profiles, with intervals."""

import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float
from scipy.special import expit

from popest_jax.errors import InputError, first_few, unknown
from popest_jax.formulas.design import Scored
from popest_jax.formulas.parsing import Factor, Values, level_name
from popest_jax.inference.spread import central_quantiles
from popest_jax.inference.wald import normal_quantile
from popest_jax.options import LEVEL, check_level
from popest_jax.register.fitting.fitted import FittedModel, ModelLike, as_model
from popest_jax.register.models.base import Model
from popest_jax.register.models.parameters import Structure
from popest_jax.register.options import Profile, parse_profiles
from popest_jax.register.solvers.encoding import covariates_of, in_each_state, is_by_state
from popest_jax.register.solvers.packing import pad
from popest_jax.register.solvers.tables import Design, predictors
from popest_jax.runtime import in_float64, padded_size
from popest_jax.tables import Table, name_key
from popest_jax.tables.table import as_text

# For each formula: the values of its factors in some profiles, and a label for each profile.
Labelled = Mapping[str, tuple[Mapping[str, Values], Sequence[str]]]
_COLUMNS = ["probability", "profile", "estimate", "lower", "upper"]


@in_float64
def predict(
    fitted: ModelLike, profile: Profile | Sequence[Profile] = (), *, level: float = LEVEL
) -> pd.DataFrame:
    """Every fitted probability at each profile, such as `{"female": 1, "age": 40}` or `"female=1,age=40"`.

    Args:
        fitted: a result of `fit`, a `FittedModel` or a saved model's path.
        level: of the intervals.

    Returns:
        A row for each probability and profile. A formula is left out where it has no value, as for the
        registers in the year of entry.
    """
    fitted, level = as_model(fitted), check_level(level)
    frames = []
    for given in parse_profiles(profile) or [{}]:
        label = ", ".join(f"{name}={value}" for name, value in given.items())
        wanted = {name: (values, [label]) for name, values in profile_values(fitted.structure, given).items()}
        frames.append(table_at(fitted, wanted, level))
    return pd.concat(frames).drop_duplicates(_COLUMNS[:2], keep="last").reset_index(drop=True)


def tables(
    model: FittedModel, examples: Mapping[str, pd.DataFrame], profiles: Sequence[Profile], level: float
) -> dict[str, pd.DataFrame]:
    """The probabilities at the covariate values that each formula has in the data, and at --profile."""
    wanted = {}
    for name, frame in examples.items():
        values = {
            str(label): pd.Categorical(column) if column.dtype == "category" else column.to_numpy()
            for label, column in frame.items()
        }
        wanted[name] = values, profile_labels(values)
    found = {"probabilities": table_at(model, wanted, level)}
    return found | ({"profiles": predict(model, profiles, level=level)} if profiles else {})


def profile_labels(values: Mapping[str, Values]) -> list[str]:
    """Such as "sex=F, age=40" for each profile. With no factors there is one, with an empty label."""
    cells = [[f"{label}={level_name(item)}" for item in column] for label, column in values.items()]
    return [", ".join(parts) for parts in zip(*cells, strict=True)] or [""]


def profile_values(structure: Structure, given: Mapping[str, Any]) -> dict[str, dict[str, Values]]:
    """The factors of each formula that has a value at this profile."""
    spec, by_key = structure.spec, {name_key(name): value for name, value in given.items()}
    factors = {factor.label: factor for factor in covariates_of(structure.statement, spec)}
    needed = {name_key(name): name for factor in factors.values() for name in factor.variables}
    for name in given:
        if name_key(name) not in needed:
            raise unknown("covariate", name, needed.values(), "--profile")
    # What the fit added, and a shrunk effect, may be left out.
    factors = {
        label: one
        for label, one in factors.items()
        if not label.startswith("(1 | ") or name_key(one.variables[0]) in by_key
    }
    left_out = [
        label
        for label in structure.unasked
        if label in factors and not set(map(name_key, factors[label].variables)) <= by_key.keys()
    ]
    needed = {
        name_key(name): name
        for label, one in factors.items()
        if label not in left_out
        for name in one.variables
    }
    if lacking := [name for key, name in needed.items() if key not in by_key]:
        raise InputError(
            f"--profile needs a value for {first_few(lacking, limit=20)}, as in '{lacking[0]}=1'."
        )
    values = {
        label: _usual_value(structure, label)
        if label in left_out
        else _factor_value(structure, factor, by_key)
        for label, factor in factors.items()
    }
    return {
        name: values
        for name, basis in structure.bases.items()
        if not structure.regressions[name].shown_with
        and all(
            values[label][0] in levels or label in basis.open_ended
            for label, levels in basis.levels.items()
            if label in values
        )
    }


def _usual_value(structure: Structure, label: str) -> Values:
    """The last year, the first level that all formulas have, or zero."""
    bases = [basis for basis in structure.bases.values() if label in basis.levels]
    if not bases:
        return np.zeros(1)
    if label in bases[0].open_ended:
        return pd.Categorical([max((basis.levels[label][-1] for basis in bases), key=float)])
    return pd.Categorical(
        [level for level in bases[0].levels[label] if all(level in one.levels[label] for one in bases)][:1]
        or [""]
    )


def _factor_value(structure: Structure, factor: Factor, given: Mapping[str, Any]) -> Values:
    bases = structure.bases.values()
    levels = [level for basis in bases for level in (basis.levels | basis.groups).get(factor.label, ())]
    if factor.is_variable and levels:
        text = level_name(given[name_key(factor.variables[0])])
        if text not in levels:
            raise unknown("level", text, dict.fromkeys(levels), factor.label)
        return pd.Categorical([text])

    def number(name: str) -> np.ndarray:
        text = as_text(pd.Series([str(given[name_key(name)])]))
        cell = Table(pd.DataFrame({name: text}, [1]), "--profile", "", decimal=".")
        value = cell.indicators(name) if cell.kind(name) == "indicator" else cell.numbers(name)
        if np.isnan(value).any():
            raise InputError(f"--profile needs a number for {name}.")
        return value.astype(float)

    return factor.evaluate(number)


@jax.jit
def _evaluate(
    model: Model, points: Float[Array, "point parameter"], design: Mapping[str, Design]
) -> list[OrderedDict]:
    """By label, each formula's probabilities at each point and profile, and last the classes' shares."""

    def at(params: Array) -> list[OrderedDict]:
        found = [
            predictors(model, params, design[name]).over(partial(_in_order, model.probabilities, name))
            for name in design
        ]
        return [
            *found,
            jax.tree.map(jnp.atleast_1d, _in_order(model.shares, predictors(model, params, {}).constant)),
        ]

    return jax.lax.map(at, points)


def _in_order(function: Callable[..., dict[str, Array]], *arguments: object) -> OrderedDict:
    return OrderedDict(function(*arguments))  # JAX sorts the keys of a plain dict.


def summary_of(model: FittedModel, values: Float[np.ndarray, "point profile"], level: float) -> np.ndarray:
    """The estimate and limits for each profile. A probability at 0 or 1 has a value and no limits."""
    along_flat, drawn = model.split(values[1:] - values[0])
    estimate, limits = values[0], np.full((2, values.shape[1]), np.nan)
    if model.drawn_from == "normal":
        # The Wald interval of the logit, without the noise of quantiles.
        inside = (estimate + np.vstack([0 * estimate, drawn])).clip(1e-300, 1 - 1e-16)
        logits = np.log(inside) - np.log1p(-inside)
        limits = expit(logits[0] + np.outer([-1, 1], normal_quantile(level) * logits[1:].std(axis=0)))
    elif len(drawn):
        limits = (estimate + central_quantiles(drawn, level)).clip(0, 1)
        estimate = estimate + np.median(drawn, axis=0) if model.drawn_from == "posterior" else estimate
    undetermined = (np.abs(along_flat) > 2e-3).any(axis=0)
    at_edge = (len(model.flat) > 0) & (np.minimum(estimate, 1 - estimate) < 1e-5)
    return np.column_stack(
        [np.where(undetermined, np.nan, estimate), *np.where(undetermined | at_edge, np.nan, limits)]
    )


def table_at(model: FittedModel, wanted: Labelled, level: float) -> pd.DataFrame:
    """Each formula's probabilities at its `wanted` profiles, with intervals, and the classes' shares."""
    structure, points, design = model.structure, model.points(), OrderedDict()
    formulas, constant = structure.statement.formulas(structure.spec), set()
    for name, (values, labels) in wanted.items():
        regression, size, design[name] = structure.regressions[name], len(labels), {}
        for part in structure.shown_together(name):
            basis, factors = structure.bases[part], (*formulas[part].factors, *formulas[part].groups)
            own = {factor.label: values[factor.label] for factor in factors if factor.label in values}
            scored = in_each_state(regression, formulas[part], Scored(own, np.ones(size)))
            matrices = {
                f"{part} {group}": basis.members(group, scored) for group in basis.groups if group in own
            }
            for key, matrix in (matrices | {part: basis.matrix(scored)}).items():
                design[name][key] = pad(matrix.reshape(size, *regression.rows, -1), padded_size(size))
        if not any(is_by_state(regression, factor) for factor in formulas[name].factors):
            constant.add(name)
    found = jax.device_get(_evaluate(structure.model, pad(points, padded_size(len(points), 512)), design))
    rows = []
    for name, by_label in zip([*wanted, ""], found, strict=True):
        labels = wanted[name][1] if name else [""]
        shown = _without_states(structure, name, by_label) if name in constant else by_label
        for probability, values in shown.items():
            figures = summary_of(model, np.asarray(values, float)[: len(points), : len(labels)], level)
            rows += [(probability, label, *row) for label, row in zip(labels, figures, strict=True)]
    return pd.DataFrame(rows, columns=_COLUMNS)


def _without_states(structure: Structure, name: str, by_label: Mapping[str, Array]) -> dict[str, Array]:
    """One label for all states, where the formula does not tell them apart."""
    states = "|".join(map(re.escape, structure.regressions[name].state_labels()))
    return {
        re.sub(rf"^({re.escape(name)})(?:{states})(?=$|[/\[])", r"\1", label): one
        for label, one in by_label.items()
    }
