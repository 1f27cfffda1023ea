"""Fitted probabilities for covariate profiles, with intervals."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from popest_jax.errors import InputError, first_few, unknown
from popest_jax.formulas.design import Basis, Scored
from popest_jax.formulas.parsing import Factor, Values, level_name
from popest_jax.inference.spread import central_quantiles
from popest_jax.inference.wald import normal_quantile
from popest_jax.options import LEVEL, check_level, repeated
from popest_jax.register.fitting.fitted import FittedModel, ModelLike, as_model
from popest_jax.register.models.parameters import Structure
from popest_jax.register.models.patterns import bits
from popest_jax.register.models.register import RegisterModel
from popest_jax.register.solvers.encoding import in_each_state, is_state
from popest_jax.register.solvers.lanes import pad
from popest_jax.runtime import in_float64, padded_size
from popest_jax.tables import Table, name_key
from popest_jax.tables.table import as_text

Profile = Mapping[str, Any] | str
_COLUMNS = ["probability", "profile", "estimate", "lower", "upper"]


@in_float64
def predict(
    fitted: ModelLike, profile: Profile | Sequence[Profile] = (), *, level: float = LEVEL
) -> pd.DataFrame:
    """Every fitted probability at each profile, such as `{"female": 1, "age": 40}` or `"female=1,age=40"`.

    A formula is left out where it has no value, as for the registers in the year of entry.
    """
    fitted, level = as_model(fitted), check_level(level)
    rows = []
    for given in parse_profiles(profile) or [{}]:
        label = ", ".join(f"{name}={value}" for name, value in given.items())
        for name, scored in profile_values(fitted.structure, given).items():
            rows += _rows(fitted, name, scored, [label], level)
    return pd.DataFrame(rows + _class_rows(fitted, level), columns=_COLUMNS)


def at_examples(model: FittedModel, examples: Mapping[str, pd.DataFrame], level: float) -> pd.DataFrame:
    """The probabilities at the combinations of covariates that each formula has in the data."""
    rows = []
    for name, frame in examples.items():
        values = {
            label: column.array if column.dtype == "category" else column.to_numpy()
            for label, column in frame.items()
        }
        cells = [
            [f"{label}={item if isinstance(item, str) else level_name(item)}" for item in column]
            for label, column in frame.items()
        ]
        labels = [", ".join(parts) for parts in zip(*cells, strict=True)] or [""]
        rows += _rows(model, name, Scored(values, np.ones(len(labels))), labels, level)  # pyright: ignore
    return pd.DataFrame(rows + _class_rows(model, level), columns=_COLUMNS)


def parse_profiles(profile: Profile | Sequence[Profile] | None) -> list[dict[str, Any]]:
    return [_parse(one) for one in ([profile] if isinstance(profile, Mapping) else repeated(profile))]


def _parse(profile: Profile) -> dict[str, Any]:
    if isinstance(profile, Mapping):
        return {str(name): value for name, value in profile.items()}
    pairs = [part.partition("=") for part in re.split(r",(?=[^,]*=)", str(profile))]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise InputError(f"--profile must look like 'female=1,age=40', not {profile!r}.")
    return {name.strip(): value.strip() for name, _, value in pairs}


def profile_values(structure: Structure, given: Mapping[str, Any]) -> dict[str, Scored]:
    """The factors of each formula that has a value at this profile."""
    spec, by_key = structure.spec, {name_key(name): value for name, value in given.items()}
    factors = {factor.label: factor for factor in spec.factors() if not is_state(spec, factor)}
    needed = {name_key(name): name for factor in factors.values() for name in factor.variables}
    for name in given:
        if name_key(name) not in needed:
            raise unknown("covariate", name, needed.values(), "--profile")
    if lacking := [name for key, name in needed.items() if key not in by_key]:
        raise InputError(
            f"--profile needs a value for {first_few(lacking, limit=20)}, as in '{lacking[0]}=1'."
        )
    values = {label: _factor_value(structure, factor, by_key) for label, factor in factors.items()}
    return {
        name: Scored(values, np.ones(1))
        for name, basis in structure.bases.items()
        if all(values[label][0] in levels for label, levels in basis.levels.items() if label in values)
    }


def _factor_value(structure: Structure, factor: Factor, given: Mapping[str, Any]) -> Values:
    levels = [level for basis in structure.bases.values() for level in basis.levels.get(factor.label, ())]
    if factor.is_variable and levels:
        value = given[name_key(factor.variables[0])]
        text = value if isinstance(value, str) else level_name(value)
        if text not in levels:
            raise unknown("level", text, dict.fromkeys(levels), factor.label)
        return pd.Categorical([text])

    def number(name: str) -> np.ndarray:
        cell = Table(
            pd.DataFrame({name: as_text(pd.Series([str(given[name_key(name)])]))}, [1]),
            "--profile",
            "",
            decimal=".",
        )
        value = cell.indicators(name) if cell.kind(name) == "indicator" else cell.numbers(name)
        if np.isnan(value).any():
            raise InputError(f"--profile needs a number for {name}.")
        return value.astype(float)

    return factor.evaluate(number)


@jax.jit
def _on_each_register(
    model: RegisterModel, points: Array, matrix: Array
) -> Float[Array, "point profile class register"]:
    def at(params: Array) -> Array:
        low, high, pairs = map(jnp.exp, model.patterns(params, {"registers": matrix}).every_pattern())
        halves = low * (high @ pairs.T), high * (low @ pairs)
        return jnp.concatenate([half @ bits(half.shape[-1].bit_length() - 1) for half in halves], axis=-1)

    return jax.lax.map(at, points)


def _expit(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def _softmax(logits: np.ndarray) -> np.ndarray:
    return np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))


def _probabilities(model: FittedModel, basis: Basis, scored: Scored) -> Iterator[tuple[str, np.ndarray]]:
    """Each probability of a formula by name, at each point and profile."""
    structure, spec, name, points = model.structure, model.spec, basis.name, model.points()
    matrix = basis.matrix(in_each_state(spec, structure.states, name, scored))
    classes = [f"[class {c + 1}]" for c in range(spec.classes)] if spec.classes > 1 else [""]
    if name == "registers":
        padded = pad(points, padded_size(len(points), 512)), pad(matrix, padded_size(len(matrix)))
        found = np.asarray(_on_each_register(structure.model, *padded), float)[: len(points), : len(matrix)]
        for (k, register), (c, suffix) in itertools.product(enumerate(spec.registers), enumerate(classes)):
            yield f"registers/{register}{suffix}", found[:, :, c, k]
        return
    coefficients = np.pad(points, ((0, 0), (0, 1)))[:, structure.positions[name]]
    logits = np.einsum("rj,pj...->pr...", matrix, coefficients)
    live = structure.states[:-1]
    if name == "movement":
        found = _softmax(logits[:, :: len(live)])
        for (a, origin), (b, destination) in itertools.product(enumerate(live), repeat=2):
            yield f"movement/{origin}->{destination}", found[:, :, a, b]
        return
    found = _expit(logits).reshape(len(points), len(scored.steps), -1, logits[0, 0].size)
    by_state = any(is_state(spec, factor) for factor in spec.parsed_formulas()[name].factors)
    outputs = classes if name == "detection" else [""]
    if name.startswith("false_positives"):
        outputs = [f"/{register}" for register in spec.false_positives]
    for (s, state), (k, suffix) in itertools.product(
        enumerate(live if by_state else [""]), enumerate(outputs)
    ):
        yield f"{name}{f'/{state}' if state else ''}{suffix}", found[:, :, s, k]


def _summary(model: FittedModel, values: Float[np.ndarray, "point profile"], level: float) -> np.ndarray:
    """The estimate and limits for each profile. A probability at 0 or 1 has a value and no limits."""
    along_flat, drawn = model.split(values[1:] - values[0])
    estimate, limits = values[0], np.full((2, values.shape[1]), np.nan)
    if model.drawn_from == "normal":
        # The Wald interval of the logit, without the noise of quantiles.
        inside = (estimate + np.vstack([0 * estimate, drawn])).clip(1e-300, 1 - 1e-16)
        logits = np.log(inside) - np.log1p(-inside)
        limits = _expit(logits[0] + np.outer([-1, 1], normal_quantile(level) * logits[1:].std(axis=0)))
    elif len(drawn):
        limits = (estimate + central_quantiles(drawn, level)).clip(0, 1)
        estimate = estimate + np.median(drawn, axis=0) if model.drawn_from == "posterior" else estimate
    undetermined = (np.abs(along_flat) > 2e-3).any(axis=0)
    at_edge = (len(model.flat) > 0) & (np.minimum(estimate, 1 - estimate) < 1e-5)
    return np.column_stack(
        [np.where(undetermined, np.nan, estimate), *np.where(undetermined | at_edge, np.nan, limits)]
    )


def _rows(model: FittedModel, name: str, scored: Scored, labels: Sequence[str], level: float) -> list[tuple]:
    return [
        (probability, label, *figures)
        for probability, values in _probabilities(model, model.structure.bases[name], scored)
        for label, figures in zip(labels, _summary(model, values, level), strict=True)
    ]


def _class_rows(model: FittedModel, level: float) -> list[tuple]:
    shares = _softmax(np.pad(model.points(), ((0, 0), (0, 1)))[:, model.structure.positions["classes"]])
    figures = _summary(model, shares, level) if model.spec.classes > 1 else []
    return [(f"classes/class {c + 1}", "", *row) for c, row in enumerate(figures)]
