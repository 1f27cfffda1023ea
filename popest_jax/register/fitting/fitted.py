"""A fitted model apart from its data, and its form as a JSON file."""

import dataclasses
import json
import os
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from popest_jax import files
from popest_jax.errors import InputError
from popest_jax.formulas.design import Basis
from popest_jax.register.data.spec import Spec
from popest_jax.register.models import model_and_spec
from popest_jax.register.models.base import Model
from popest_jax.register.models.parameters import Structure, Vector
from popest_jax.results import Result
from popest_jax.results.strict_json import to_json_types

FORMAT = 1
_KIND = "popest-jax register model"
# A step along a flat direction: short enough to follow a curved ridge.
_NUDGE = 0.01


class Shrunk(NamedTuple):
    """The effects of one (1 | x): their `spread` between levels, and each level's `covariance`."""

    group: str
    spread: Float[np.ndarray, "effect effect"]
    covariance: Float[np.ndarray, "level effect effect"]


@dataclasses.dataclass(frozen=True, eq=False)
class FittedModel:
    """Parameters on the fitted scale, with draws that stand for their uncertainty. It holds no one's data.

    Attributes:
        structure: the spec, the model and the columns of its formulas.
        drawn_from: how the `draws` of the `params` were made.
        flat: the directions that the data could not determine.
        provenance: that of the fit.
        shrunk: the uncertainty of the effects of each (1 | x).
        doubt: for each hidden count and year, the standard deviation from the choice of model, as a share of
            what is in doubt.
    """

    structure: Structure
    params: Vector
    draws: Float[np.ndarray, "draw parameter"]
    flat: Float[np.ndarray, "direction parameter"]
    drawn_from: Literal["resamples", "normal", "posterior"] = "resamples"
    provenance: dict[str, Any] = dataclasses.field(default_factory=dict)
    shrunk: Sequence[Shrunk] = ()
    doubt: Float[np.ndarray, "time hidden"] | None = None

    @property
    def spec(self) -> Spec:
        """The spec as it was fitted."""
        return self.structure.spec

    @property
    def coefficients(self) -> dict[str, float]:
        """By name, on the logit scale and in the covariates' own units."""
        return dict(zip(self.structure.names, (self.structure.to_user @ self.params).tolist(), strict=True))

    def points(self) -> Float[np.ndarray, "point parameter"]:
        """Where to evaluate a quantity: at the estimate, a nudge along each flat direction, and each draw."""
        return np.vstack([self.params, self.params + _NUDGE * self.flat, self.draws])

    def split(self, changes: Float[np.ndarray, "later *shape"]) -> tuple[np.ndarray, np.ndarray]:
        """From the changes at all points after the first: the slopes along flat directions, and the rest."""
        return changes[: len(self.flat)] / _NUDGE, changes[len(self.flat) :]


ModelLike = FittedModel | Result | files.PathLike


def as_model(model: ModelLike) -> FittedModel:
    """The fitted model in a result, or in a saved file."""
    found = model.fitted if isinstance(model, Result) else model
    if isinstance(found, FittedModel):
        return found
    if isinstance(found, str | os.PathLike):
        return load(found)
    raise InputError(
        "Give the result of register.fit, a model from register.load, or the path of a saved model."
    )


def save(fitted: FittedModel | Result, path: files.PathLike, overwrite: bool = False) -> None:
    """Write a fitted model as JSON.

    Args:
        fitted: a result of `fit`, or its `fitted`.
        overwrite: replace a file that popest did not write, or that has changed since.
    """
    fitted = as_model(fitted)
    structure = fitted.structure
    content = {
        "format": FORMAT,
        "kind": _KIND,
        "spec": structure.spec.to_dict(),
        "coefficients": fitted.coefficients,
        "states": structure.statement.states,
        **structure.statement.traits,
        "bases": [vars(basis) for basis in structure.bases.values()],
        **{name: value for name, value in vars(fitted).items() if name != "structure"},
        "shrunk": [one._asdict() for one in fitted.shrunk],
        "unasked": structure.unasked,
        "effects": [[*key, values] for key, values in structure.effects.items()],
    }
    files.write_text(path, json.dumps(to_json_types(content), allow_nan=False), overwrite=overwrite)


def load(path: files.PathLike, model: Model | None = None) -> FittedModel:
    """Read a model that `save` wrote. Like a spec, the file is data and never runs code.

    Args:
        model: your own model, if that is what was fitted.
    """
    text = files.decode(files.read_bytes(path))
    try:
        content = json.loads(text)
        if content["kind"] != _KIND:
            raise KeyError("kind")
        if content["format"] != FORMAT:
            raise ValueError(f"its format is {content['format']!r}, and this version reads {FORMAT}")
        return _from_content(content, model)
    except (ValueError, KeyError, TypeError, IndexError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is not a saved register model ({error}). Write one with --save-model."
        ) from error


def _from_content(content: dict[str, Any], statement: Model | None) -> FittedModel:
    (statement, spec), bases = model_and_spec(content["spec"], statement), {}
    traits = {name: content[name] for name in statement.traits if name in content}
    traits = {name: tuple(value) if isinstance(value, list) else value for name, value in traits.items()}
    statement = statement.given(None, **{"marks": tuple(content["states"][:-1])} | traits)
    for basis in content["bases"]:
        columns = [tuple((factor, level) for factor, level in column) for column in basis["columns"]]
        scaling = np.array(basis["scaling"], float).reshape(len(columns), len(columns))
        known = {factor.label for factor in statement.formulas(spec)[basis["name"]].factors}
        if not {factor for column in columns for factor, _ in column} | set(basis["levels"]) <= known:
            raise ValueError("its columns do not match its formulas")
        bases[basis["name"]] = Basis(
            basis["name"],
            basis["levels"],
            columns,
            scaling,
            basis.get("groups", {}),
            basis.get("open_ended", ()),
        )
    effects = {(name, group): np.array(values, float) for name, group, values in content.get("effects", ())}
    structure = Structure(spec, statement, bases, effects, content.get("unasked", ()))
    params, draws, flat = (
        np.array(content[name], float).reshape(-1, len(structure.names))
        for name in ("params", "draws", "flat")
    )
    shrunk = [
        Shrunk(one["group"], np.array(one["spread"]), np.array(one["covariance"]))
        for one in content.get("shrunk", ())
    ]
    doubt = None if content.get("doubt") is None else np.array(content["doubt"], float)
    model = FittedModel(
        structure, params[0], draws, flat, content["drawn_from"], dict(content["provenance"]), shrunk, doubt
    )
    stated = [content["coefficients"][name] for name in structure.names]
    if not np.isfinite(model.points()).all() or not np.allclose(stated, list(model.coefficients.values())):
        raise ValueError("its coefficients were changed after it was saved")
    return model
